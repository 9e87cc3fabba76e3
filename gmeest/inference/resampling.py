"""The bootstrap and the jackknife, for anything that can be refitted on reweighted rows.

A `Refit` takes frequencies of shape (draw_count, row_count), or of shape (1, row_count) beside outcomes of
shape (draw_count, row_count). It returns a row of statistics for each draw, NaN where it was not solved.
``cell_count`` is the size of one draw's work, usually N K. Batches depend on it alone, so one seed gives the
same numbers on any number of workers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.information import compute_noise_entropy
from gmeest.errors import GMEError, warn
from gmeest.estimation.estimate import Optimum
from gmeest.estimation.problem import Problem
from gmeest.inference.downdating import Downdating
from gmeest.inference.jobs import run_jobs, split_seeded_batches
from gmeest.inference.options import CovarianceOptions, to_integer_counts
from gmeest.supports.regularization import Regularization

Refit: TypeAlias = Callable[[Array, Array | None], Array]

MAX_TOTAL_CELLS = 2e11
MAX_STORED_VALUES = 2e8
_BATCH_CELLS = 250_000
_MAX_BATCH_SIZE = 250


@dataclass(frozen=True, eq=False)
class Draws:
    """The statistics of the resamples that were solved.

    Attributes
    ----------
    values : ndarray, (draw_count, statistic_count)
    units : ndarray, (draw_count,)
        The index of each draw, or of the row or cluster that it leaves out.
    weights : ndarray, (draw_count,)
        Each draw's weight in a covariance.
    failed_count : int
    """

    values: Array
    units: Array
    weights: Array
    failed_count: int

    def compute_covariance_factor(self, statistic_count: int) -> Array:
        """Return F such that F F' is the covariance of the first ``statistic_count`` statistics."""
        values = self.values[None, :, :statistic_count]
        return (
            CrossProducts.from_rows(values, values[:, :, 0] * 0, self.weights[None])
            .factor[0, :, :statistic_count]
            .T
        )


@dataclass(frozen=True, eq=False)
class ResidualPool:
    """What the residual and wild schemes build outcomes from, on rows of frequency one."""

    fitted: Array
    residuals: Array
    scale: Array  # proportional to each row's error sd: residuals move between rows in these units


def resample_problem(problem: Problem, frequencies: Array, endog: Array | None) -> Problem:
    """Return the batch of problems with these frequencies, and these outcomes if given."""
    sample = problem.raw_sample
    return replace(
        problem,
        raw_sample=replace(sample, frequencies=frequencies, endog=sample.endog if endog is None else endog),
    )


def get_draw_statistics(optimum: Optimum, includes_noise_entropy: bool) -> Array:
    """Return the estimates, followed by the normalized noise entropy if requested and defined."""
    errors = optimum.get_error_multipliers() if includes_noise_entropy else None
    if errors is None:
        return optimum.params
    return np.column_stack(
        [optimum.params, compute_noise_entropy(optimum.regularization.get_errors().support, *errors)]
    )


@dataclass(frozen=True, eq=False)
class ProblemRefit:
    """A `Refit` of one problem, with its regularization and any extra term fixed."""

    problem: Problem
    regularization: Regularization

    def __call__(self, frequencies: Array, endog: Array | None) -> Array:
        problem = resample_problem(self.problem, frequencies, endog)
        solution = problem.estimator.solve(problem, self.regularization).solution
        return np.where(solution.converged[:, None], solution.params, np.nan)


def get_batch_size(cell_count: float) -> int:
    """Return how many problems of this size to solve at once, so that memory stays bounded."""
    return int(min(max(_BATCH_CELLS // cell_count, 1), _MAX_BATCH_SIZE))


def run_bootstrap(
    refit: Refit,
    frequencies: Array,
    options: CovarianceOptions,
    cell_count: float,
    strata: Array,
    residuals: ResidualPool | None,
) -> Draws:
    """Refit on ``options.reps`` resamples. Rows and residuals are drawn within ``strata``."""
    _validate_size(
        options.reps, cell_count, len(frequencies), f"A bootstrap of {options.reps:,} draws", "fewer reps"
    )
    stratum_rows = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    arguments = (refit, to_integer_counts(frequencies), replace(options, rng=None), stratum_rows, residuals)
    jobs = [
        (*arguments, *batch)
        for batch in split_seeded_batches(options.rng, options.reps, get_batch_size(cell_count))
    ]
    batches = run_jobs(
        _run_bootstrap_batch, jobs, n_jobs=options.n_jobs, progress=options.progress, label="Bootstrap"
    )
    values = np.concatenate(list(batches))
    solved = _find_solved_draws(values, "bootstrap")
    return Draws(
        values[solved], solved, np.full(len(solved), 1 / (len(solved) - 1)), len(values) - len(solved)
    )


def run_jackknife(
    refit: Refit,
    frequencies: Array,
    options: CovarianceOptions,
    cell_count: float,
    approximate: Callable[[], Array],
    tolerance: float | None,
    rounding_error: Array | float = 0.0,
    downdating: Downdating | None = None,
) -> Draws:
    """Refit without each row, or without each of ``options.groups``.

    If that takes more than one batch, ``approximate`` gives the statistics for each unit. The most
    influential units are refitted, in growing batches, until nine tenths of a batch are within the fraction
    ``tolerance`` of their approximations; None accepts them all. Differences below a statistic's
    ``rounding_error`` are ignored, since a restriction may leave it no other variation. Those refits use
    ``downdating`` if it is given.
    """
    if options.groups is None:
        repeats = to_integer_counts(frequencies)
    else:
        repeats = (np.bincount(options.groups, frequencies) > 0).astype(np.int64)
    units = np.flatnonzero(repeats)
    total_count = repeats.sum()
    if total_count < 2:
        raise GMEError("The jackknife needs at least two rows or clusters.")
    batch_size = get_batch_size(cell_count)

    def refit_units(indices: Array) -> Array:
        description = f"A jackknife of {len(indices):,} refits"
        _validate_size(len(indices), cell_count, len(frequencies), description, "the bootstrap")
        jobs = [
            (refit, frequencies, options.groups, units[indices[start : start + batch_size]])
            for start in range(0, len(indices), batch_size)
        ]
        batches = run_jobs(
            _run_jackknife_batch, jobs, n_jobs=options.n_jobs, progress=options.progress, label="Jackknife"
        )
        return np.concatenate(list(batches))

    def downdate_units(indices: Array) -> Array:
        assert downdating is not None
        size = get_batch_size(downdating.cell_count)
        jobs = [(units[indices[start : start + size]],) for start in range(0, len(indices), size)]
        batches = run_jobs(
            downdating.delete_rows, jobs, n_jobs=options.n_jobs, progress=options.progress, label="Jackknife"
        )
        values, is_skipped = map(np.concatenate, zip(*batches, strict=True))
        if is_skipped.any():
            values[is_skipped] = refit_units(indices[is_skipped])
        return values

    if len(units) <= batch_size:
        values = refit_units(np.arange(len(units)))
    else:
        values = approximate()
        if len(values) > len(units):
            values = values[units]
        if tolerance is not None:
            _refit_influential_units(
                values, refit_units if downdating is None else downdate_units, tolerance, rounding_error
            )
    solved = _find_solved_draws(values, "jackknife")
    weights = repeats[units[solved]]
    if len(solved) < len(values):
        values = values[solved]
    return Draws(values, units[solved], weights * (total_count - 1) / weights.sum(), len(units) - len(solved))


def _refit_influential_units(
    values: Array, refit_units: Callable[[Array], Array], tolerance: float, rounding_error: Array | float
) -> None:
    """Replace, in place, the approximations in ``values`` that are not accurate."""
    scale = np.full(values.shape[1], 1e-300) + rounding_error
    influence = np.zeros(len(values), dtype=np.float32)
    for index, column in enumerate(values.T):  # one at a time, as together they are as large as the design
        changes = np.nan_to_num(column - np.nanmedian(column), copy=False)
        scale[index] = max(np.linalg.norm(changes), scale[index])
        influence += (changes / scale[index]) ** 2
        del changes
    order = np.argsort(-influence).astype(np.int32)
    start = 0
    count = 4
    while start < len(order):
        indices = order[start : start + count]
        exact = refit_units(indices)
        excess = np.abs(exact - values[indices]) - 1e-13 * np.abs(exact) - rounding_error
        values[indices] = exact
        is_accurate = (excess <= tolerance * scale * np.sqrt(influence[indices, None])).all(axis=1)
        if is_accurate.mean() >= 0.9:  # a large batch always has an exception
            return
        start += count
        count *= 2


def _run_bootstrap_batch(
    refit: Refit,
    counts: Array,
    options: CovarianceOptions,
    stratum_rows: list[Array],
    residuals: ResidualPool | None,
    draw_count: int,
    seed: np.random.SeedSequence,
) -> Array:
    rng = np.random.default_rng(seed)
    row_count = len(counts)
    groups = options.groups
    is_stratified = len(stratum_rows) > 1
    if options.scheme == "cluster" and groups is not None:
        is_present = (np.bincount(groups, counts) > 0).astype(np.int64)
        return refit(_draw_frequencies(rng, is_present, draw_count)[:, groups] * counts, None)
    if options.scheme == "block" and options.block_length is not None:  # circular blocks of consecutive rows
        starts = rng.integers(row_count, size=(draw_count, -(-row_count // options.block_length), 1))
        row_indices = (starts + np.arange(options.block_length)).reshape(draw_count, -1)[
            :, :row_count
        ] % row_count
        return refit(_count_indices(row_indices, row_count) * counts * 1.0, None)
    if options.scheme == "pairs":
        frequencies = np.empty((draw_count, row_count))
        for rows in stratum_rows:
            frequencies[:, rows] = _draw_frequencies(rng, counts[rows], draw_count, is_stratified)
        return refit(frequencies, None)
    assert residuals is not None
    if options.scheme == "wild":
        units = np.arange(row_count) if groups is None else groups
        noise = rng.choice([-1.0, 1.0], (draw_count, units.max() + 1))[:, units] * residuals.residuals
    else:
        noise = np.empty((draw_count, row_count))
        standardized = residuals.residuals / residuals.scale
        for rows in stratum_rows:
            pool = standardized[rows] if len(rows) > 1 else standardized
            # Centering costs each of several strata a degree of freedom.
            pool = (pool - pool.mean()) * np.sqrt(len(pool) / (len(pool) - is_stratified))
            noise[:, rows] = rng.choice(pool, (draw_count, len(rows)))
        noise *= residuals.scale
    return refit(np.ones((1, row_count)), residuals.fitted + noise)


def _count_indices(indices: Array, unit_count: int) -> Array:
    """Return how often each unit occurs in each row of ``indices``."""
    offsets = unit_count * np.arange(len(indices))[:, None]
    return np.bincount((indices + offsets).ravel(), minlength=len(indices) * unit_count).reshape(
        -1, unit_count
    )


def _draw_frequencies(
    rng: np.random.Generator, counts: Array, draw_count: int, is_stratum: bool = False
) -> Array:
    """Return the frequency of each unit in ``draw_count`` samples with replacement.

    Drawing n of n understates a variance by (n - 1) / n, which many small strata would not average away. So a
    stratum draws one unit fewer and scales up, after Rao and Wu (1988); a single unit counts 0 or 2 times.
    """
    total_count = counts.sum()
    if is_stratum and total_count <= 1:
        return 2.0 * counts * rng.integers(2, size=(draw_count, 1))
    sample_size = total_count - is_stratum
    if (counts == 1).all():
        frequencies = _count_indices(rng.integers(len(counts), size=(draw_count, sample_size)), len(counts))
    else:
        frequencies = rng.multinomial(sample_size, counts / total_count, draw_count)
    return frequencies * (total_count / sample_size)


def _run_jackknife_batch(refit: Refit, frequencies: Array, groups: Array | None, units: Array) -> Array:
    if groups is not None:
        return refit(frequencies * (groups != units[:, None]), None)
    deleted = np.tile(frequencies, (len(units), 1))
    deleted[np.arange(len(units)), units] -= 1
    return refit(deleted, None)


def _validate_size(
    draw_count: int, cell_count: float, row_count: int, description: str, alternative: str
) -> None:
    if draw_count * cell_count > MAX_TOTAL_CELLS or draw_count * cell_count / row_count > MAX_STORED_VALUES:
        raise GMEError(
            f"{description} is past the limits of {MAX_TOTAL_CELLS:.0e} refitted cells and "
            f"{MAX_STORED_VALUES:.0e} stored values. Use {alternative}, or an analytic cov_type."
        )


def _find_solved_draws(values: Array, cov_type: str) -> Array:
    """Return the indices of the draws that were solved. Warn of any others, or raise if too few are left."""
    solved = np.flatnonzero(np.isfinite(values).all(axis=1))
    if len(solved) < len(values):
        failed_count = len(values) - len(solved)
        message = f"{failed_count} of {len(values)} {cov_type} draws could not be solved within the supports"
        if len(solved) < 2:
            raise GMEError(f"{message}. Widen them, or use an analytic cov_type.")
        warn(f"{message}. They are left out, so the standard errors may be too small.")
    return solved
