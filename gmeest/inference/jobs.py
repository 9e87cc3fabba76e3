"""Distribute independent jobs over joblib's workers, with a progress bar for long work."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from gmeest._progress import track_progress
from gmeest.errors import GMEError

_Result = TypeVar("_Result")


def create_generator(rng: Any) -> np.random.Generator:
    """Return the generator for a user's ``rng``: None, a seed or a generator."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise GMEError(f"rng must be a seed or a numpy.random.Generator, not {rng!r}.") from error


def spawn_seeds(rng: Any, count: int) -> list[np.random.SeedSequence]:
    """Return an independent stream for each job, so that the numbers do not depend on the workers."""
    return np.random.SeedSequence(create_generator(rng).integers(2**63, size=2).tolist()).spawn(count)


def split_seeded_batches(rng: Any, total: int, size: int) -> list[tuple[int, np.random.SeedSequence]]:
    """Return the count and the stream of each batch, for ``total`` draws in batches of at most ``size``."""
    counts = [min(size, total - start) for start in range(0, total, size)]
    return list(zip(counts, spawn_seeds(rng, len(counts)), strict=True))


def run_jobs(
    function: Callable[..., _Result],
    jobs: Sequence[tuple[Any, ...]],
    *,
    n_jobs: int | None = None,
    progress: bool = True,
    label: str = "",
) -> Iterator[_Result]:
    """Yield ``function(*job)`` for each job, in order.

    ``n_jobs=None`` follows ``joblib.parallel_config``, and is serial outside one. Keep each job under a
    second or so: Ctrl-C and the progress bar act between jobs.
    """
    results: Iterable[_Result]
    # Without joblib loaded no parallel_config can be in force, and a serial run need not import it.
    if n_jobs == 1 or (n_jobs is None and "joblib" not in sys.modules):
        results = (function(*job) for job in jobs)
    else:
        from joblib import Parallel, delayed
        from joblib.parallel import get_active_backend

        # The multiprocessing backend gives its results only all at once.
        is_streaming = get_active_backend()[0].supports_return_generator
        parallel = Parallel(n_jobs=n_jobs, return_as="generator" if is_streaming else "list")
        results = parallel(delayed(function)(*job) for job in jobs)
    yield from track_progress(results, len(jobs), label, "batch", progress)
