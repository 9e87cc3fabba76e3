"""Completions: the most probable values of counts, and by annealing the mode of the other variables."""

from functools import partial
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.data.frames import to_float_array
from gmeest.data.memory import validate_memory_use
from gmeest.errors import GMEError, validate_count, validate_names
from gmeest.harmony.gains.whitening import split_into_chunks
from gmeest.harmony.sampling.density import Density, Generator
from gmeest.harmony.sampling.heat_bath import Limits, draw_rows, map_row_batches, validate_duration
from gmeest.inference.jobs import create_generator

# A count with no value of this probability is completed as a continuous variable, and rounded.
_MIN_MODE_PROBABILITY = 0.05
_PILOT_DRAW_COUNT = 400


def read_schedule(density: Density, schedule: Any, sweeps: int | None) -> Array:
    """Return each sweep's temperature, from a name, a function of t = 1, 2, ..., or an array."""
    if sweeps is not None:
        validate_memory_use("The schedule", validate_count("sweeps", sweeps, 1), 4, "Ask for fewer sweeps.")
    if isinstance(schedule, str):
        validate_names("schedule", [schedule], ["geometric", "logarithmic"])
        if schedule == "geometric":
            return density.build_geometric_schedule(sweeps)
        return density.build_logarithmic_schedule(sweeps or 1000)
    if callable(schedule):
        schedule = [schedule(t) for t in range(1, (sweeps or 1000) + 1)]
    elif sweeps is not None:
        raise GMEError(
            f"sweeps={sweeps} cannot be combined with a list of temperatures, which has its own length."
        )
    temperatures = to_float_array(schedule, "schedule")
    if temperatures.ndim != 1 or not (np.isfinite(temperatures) & (temperatures >= 0)).all():
        raise GMEError(
            "schedule must be a name, a function, or a list of finite, non-negative temperatures; "
            f"got {schedule!r:.60}."
        )
    return np.where(temperatures < 1e-12, 0.0, temperatures)


def complete_rows(
    density: Density,
    values: Array,
    rng: Any,
    schedule: Any = "geometric",
    sweeps: int | None = None,
    restarts: int | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Array:
    """Return the rows with their missing values set to the mode.

    The peak of the harmony need not round to a count's most probable value. While draws show that a count has
    a more probable one, the most probable such value is fixed, and the peak is found again.
    """
    rng = create_generator(rng)
    space = density.space
    anneal = partial(_anneal_rows, density, rng, schedule, sweeps, restarts, n_jobs, progress)
    known = values.copy()
    if density.has_exact_draws:
        # A mixture's harmony treats dummies as continuous, so they take their most probable values first.
        pending = np.arange(len(values))
        while pending.size:
            pending = _fix_modes(density, known, pending, space.is_varying & ~space.is_continuous, None, rng)
    completed = anneal(known)
    pending = np.arange(len(values))
    while (pending := _fix_modes(density, known, pending, space.is_integer, completed, rng)).size:
        completed[pending] = anneal(known[pending])
    return completed


def _fix_modes(
    density: Density,
    known: Array,
    row_indices: Array,
    is_discrete: Array,
    completed: Array | None,
    rng: Generator,
) -> Array:
    """Set the most certain discrete unknown of each row to its mode, in place. Return the changed rows.

    With ``completed``, a mode must be more probable than the value there by two standard errors.
    """
    is_changed = np.zeros(len(known), dtype=bool)
    row_indices = row_indices[(np.isnan(known[row_indices]) & is_discrete).any(axis=1)]
    max_draw_count = int(np.clip(400_000 // max(len(known), 1), _PILOT_DRAW_COUNT, 4000))
    # A short run decides most rows, and the others are drawn again at full length.
    for draw_count in sorted({_PILOT_DRAW_COUNT, max_draw_count}):
        is_decided = np.ones(len(row_indices), dtype=bool)
        for chunk in split_into_chunks(row_indices.size, draw_count * known.shape[1]):
            rows = row_indices[chunk]
            draws = draw_rows(density, known[rows], draw_count, rng)[..., is_discrete]
            modes, mode_counts, runner_up_counts = _count_modes(draws, density.groups[is_discrete] >= 0)
            mode_counts *= np.isnan(known[rows][:, is_discrete])
            min_count = 1 if completed is None else _MIN_MODE_PROBABILITY * draw_count
            if draw_count < max_draw_count:
                is_rare = (mode_counts == 0) | _exceeds(min_count, mode_counts, 2.0)
                is_clear = _exceeds(mode_counts, np.maximum(runner_up_counts, min_count), 3.0)
                is_decided[chunk] = (is_rare | is_clear).all(axis=1)
            mode_counts *= (mode_counts >= min_count) & is_decided[chunk, None]
            if completed is not None:
                counts = np.count_nonzero(draws == completed[rows, None][..., is_discrete], axis=1)
                mode_counts *= _exceeds(mode_counts, counts, 2.0)
            changed = np.flatnonzero(mode_counts.any(axis=1))
            best = mode_counts[changed].argmax(axis=1)
            known[rows[changed], np.flatnonzero(is_discrete)[best]] = modes[changed, best]
            is_changed[rows[changed]] = True
        row_indices = row_indices[~is_decided]
    return np.flatnonzero(is_changed)


def _count_modes(draws: Array, is_level: Array) -> tuple[Array, Array, Array]:
    """Return each row and variable's most frequent value, its count, and the count of the next most frequent.

    ``draws`` has the shape (rows, draws, variables), and ``is_level`` marks the dummies of categories.
    """
    values = np.sort(np.ascontiguousarray(draws.transpose(0, 2, 1)))
    positions = np.arange(values.shape[2], dtype=np.int32)
    is_run_start = np.diff(values, prepend=-np.inf) > 0
    run_lengths = 1 + positions - np.maximum.accumulate(is_run_start * positions, axis=2)
    # Only the active level of a category identifies it.
    is_eligible = (values == 1) | ~is_level[:, None]
    modes = np.take_along_axis(values, (run_lengths * is_eligible).argmax(axis=2, keepdims=True), axis=2)
    is_mode = (values == modes) & is_eligible
    return modes[..., 0], is_mode.sum(axis=2), (run_lengths * ~is_mode).max(axis=2)


def _exceeds(counts: Array | float, other_counts: Array, standard_errors: float) -> Array:
    """Return a mask of the Poisson ``counts`` that exceed ``other_counts`` by so many standard errors."""
    return counts - other_counts > standard_errors * np.sqrt(counts + other_counts)


def _anneal_rows(
    density: Density,
    rng: Generator,
    schedule: Any,
    sweeps: int | None,
    restarts: int | None,
    n_jobs: int | None,
    progress: bool,
    values: Array,
) -> Array:
    """Return the rows completed by the peak of the density on the variables' scales."""
    limits = density.space.compute_completion_limits(values)
    is_free = limits[0] < limits[1]
    is_automatic = (
        isinstance(schedule, str) and schedule == "geometric" and sweeps is None and restarts is None
    )
    if is_automatic and density.is_concave and density.space.is_continuous[is_free.any(axis=0)].all():
        temperatures = np.empty(0)
        restarts = 1  # the ascent alone reaches the only mode
    else:
        temperatures = read_schedule(density, schedule, sweeps)
    costs = density.update_seconds * is_free.sum(axis=1) * (temperatures.size + 10)
    if restarts is None:
        restarts = int(np.clip(0.01 / max(costs.sum(), 1e-9), density.min_restarts, 48))
    validate_memory_use(
        "The anneals", 5 * validate_count("restarts", restarts, 1), values.shape[1], "Ask for fewer."
    )
    validate_duration(restarts * costs.sum(), "Ask for fewer sweeps or restarts.")
    run_job = partial(_anneal_batch, density, temperatures, restarts, progress)
    peaks = np.concatenate(map_row_batches(run_job, values, limits, restarts * costs, rng, n_jobs, progress))
    return density.space.fill_from_peak(values, peaks)


def _anneal_batch(
    density: Density,
    temperatures: Array,
    restarts: int,
    progress: bool,
    values: Array,
    limits: Limits,
    seed: Any,
) -> Array:
    shifts = density.compute_shifts(values)
    rng = np.random.default_rng(seed)
    limits = limits[0] - shifts, limits[1] - shifts
    peaks = density.find_peaks(limits, temperatures, restarts, rng, progress)
    is_free = limits[0] < limits[1]
    peaks[is_free] = density.transform_draws(limits, shifts, peaks[is_free, None, None], is_peak=True).ravel()
    return peaks
