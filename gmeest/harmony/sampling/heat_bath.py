"""The heat bath for batches of partly known rows, with results that do not depend on the joblib backend."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.data.memory import validate_memory_use
from gmeest.errors import GMEError, validate_count, validate_names, warn
from gmeest.harmony.gains.family import draw_uniform_states
from gmeest.harmony.learning.em import impute_from_moments
from gmeest.harmony.sampling import mixing
from gmeest.harmony.sampling.density import Density, assemble_points
from gmeest.harmony.variables.space import Space
from gmeest.inference.jobs import create_generator, run_jobs, spawn_seeds

Limits = tuple[Array, Array]
JOB_SECONDS = 0.1
_MIN_DRAWS = 400
_MIN_ESS = 100
_MAX_SECONDS = 86_400


def validate_duration(seconds: float, advice: str) -> None:
    if seconds > _MAX_SECONDS:
        raise GMEError(
            f"The heat bath would run for about {seconds / _MAX_SECONDS:,.0f} days; the limit is one. "
            + advice
        )


def _split_by_cost(costs: Array) -> list[slice]:
    """Return slices of rows that each cost about `JOB_SECONDS`."""
    starts = [0, *(np.flatnonzero(np.diff(np.cumsum(costs) // JOB_SECONDS)) + 1), len(costs)]
    return [slice(*starts[k : k + 2]) for k in range(len(starts) - 1)]


def map_row_batches(
    run_job: Callable[..., Any],
    values: Array,
    limits: Limits,
    costs: Array,
    rng: Any,
    n_jobs: int | None,
    progress: bool,
) -> list[Any]:
    """Return ``run_job(values, limits, seed)`` for each batch of rows."""
    if costs.sum() < JOB_SECONDS or len(batches := _split_by_cost(costs)) == 1:
        return [run_job(values, limits, create_generator(rng))]
    jobs = [
        (values[batch], (limits[0][batch], limits[1][batch]), seed)
        for batch, seed in zip(batches, spawn_seeds(rng, len(batches)), strict=True)
    ]
    return list(run_jobs(run_job, jobs, n_jobs=n_jobs, progress=progress, label="Heat bath"))


def fill_implied_values(space: Space, values: Array, limits: Limits) -> Array:
    """Fill the missing values that have only one possible value, such as those of a constant."""
    return np.where(np.isnan(values), np.where(limits[0] == 1.0, space.box[1], space.box[0]), values)


def _compute_snap_distances(density: Density, values: Array) -> Array | None:
    """Return each row's `Space.snap_distances`, which shrink with the conditional standard deviation."""
    space = density.space
    if density.extrapolation is None or not space.snap_distances.any():
        return None
    moments = density.extrapolation.unit_moments
    variances = impute_from_moments(moments, *space.compute_normal_limits(values), np.ones(len(values)))[1]
    return space.snap_distances * np.clip(3.0 * np.sqrt(variances) / moments.std, 1e-9, 1.0)[:, None]


def _to_data_units(
    density: Density, coordinates: Array, values: Array, is_free: Array, rng: np.random.Generator
) -> Array:
    """Convert the free cells' draws from coordinates to the data's units."""
    space = density.space
    columns = np.nonzero(is_free)[1]
    for i in np.flatnonzero(is_free.any(axis=0)).tolist():
        coordinates[columns == i] = space.column_from_unit(i, coordinates[columns == i])
    if not space.needs_discretization:
        return coordinates
    points = assemble_points(values, is_free, coordinates)
    space.discretize_draws(
        points, is_free, rng, _compute_snap_distances(density, np.where(is_free, np.nan, values))
    )
    return points.transpose(0, 2, 1)[is_free].reshape(coordinates.shape)


@dataclass(frozen=True)
class Draws:
    """The output of the heat bath for a batch of rows, in the data's units.

    ``series`` has shape (cells, chains, draws) and ``statistics`` (cells, `mixing.STATISTIC_NAMES`). The
    cells are those that ``is_free`` marks in ``values``, in row order.
    """

    values: Array
    is_free: Array
    series: Array
    statistics: Array

    def to_points(self, count: int | None = None) -> Array:
        """Return (rows, draws, variables) points, chain after chain, or ``count`` evenly spaced ones."""
        if count is None:
            return assemble_points(self.values, self.is_free, self.series)
        _, chain_count, chain_length = self.series.shape
        chain, draw = np.divmod(np.arange(count) * (chain_count * chain_length) // count, chain_length)
        return assemble_points(self.values, self.is_free, self.series[:, chain, draw, None])

    def to_table(self) -> Array:
        """Return (rows, variables, `mixing.STATISTIC_NAMES`). A known value has no ESS or R-hat."""
        table = np.tile([0.0, 0.0, 0.0, np.nan, np.nan], (*self.values.shape, 1))
        table[..., 0] = self.values
        table[self.is_free] = self.statistics
        return table


@dataclass(frozen=True)
class Sampler:
    """The options of a run at T = 1. None selects a value automatically."""

    density: Density
    draws: int | None = None
    chains: int | None = None
    thin: int | None = None
    scan: str = "systematic"
    n_jobs: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        validate_names("scan", [self.scan], ["systematic", "random"])
        for name in ("draws", "chains", "thin"):
            if getattr(self, name) is not None:
                validate_count(name, getattr(self, name), 1)

    def sample_rows(self, values: Array, reduce_draws: Callable[[Draws], Any], rng: Any) -> list[Any]:
        """Return ``reduce_draws`` of each batch of rows, and warn if the chains have not mixed."""
        density = self.density
        limits = self.density.space.compute_limits(values)
        sweep_seconds = density.update_seconds * np.count_nonzero(limits[0] < limits[1], axis=1)
        affordable_draws = JOB_SECONDS / max(sweep_seconds.sum(), 1e-9)
        draw_count = self.draws or int(
            np.clip(affordable_draws, min(4000, 400_000 // max(len(values), 1)), 40_000)
        )
        draw_count = max(draw_count, _MIN_DRAWS)
        # Where there may be several peaks, a few chains could all miss one.
        chain_count = self.chains or (4 if density.is_unimodal else int(np.clip(draw_count // 50, 8, 32)))
        chain_length = max(-(-draw_count // chain_count), 10)
        validate_memory_use(
            "The draws for a row",
            chain_count * chain_length,
            values.shape[1],
            "Ask for fewer draws or chains.",
        )
        costs = (sweep_seconds * (self.thin or 1) + 2e-9 * values.shape[1]) * chain_count * chain_length
        validate_duration(costs.sum(), "Ask for fewer rows or draws.")
        run_job = partial(
            self._sample_batch,
            reduce_draws,
            chain_count,
            chain_length,
            self.n_jobs if len(values) == 1 else 1,
        )
        results = map_row_batches(run_job, values, limits, costs, rng, self.n_jobs, self.progress)
        if failures := [failure for _, batch_failures in results for failure in batch_failures]:
            rhat, ess, i = max(failures)
            warn(
                f"The heat bath has not mixed in {len(failures):,} of {len(values):,} rows: for "
                f"{density.space.names[i]!r}, R-hat is {rhat:.2f} and the effective sample size {ess:.0f}. "
                + ("Leave thin automatic, or raise it." if self.thin else "Raise draws.")
            )
        return [reduced for reduced, _ in results]

    def _sample_batch(
        self,
        reduce_draws: Callable[[Draws], Any],
        chain_count: int,
        chain_length: int,
        n_jobs: int | None,
        values: Array,
        limits: Limits,
        seed: Any,
    ) -> tuple[Any, list[tuple[float, float, int]]]:
        """Sample a batch. Rows that do not mix are rerun with thinning, and then as tempered populations."""
        space = self.density.space
        rng = np.random.default_rng(seed)
        is_sampled = limits[0] < limits[1]
        shifts = self.density.compute_shifts(values)
        # A censored value's coordinate is sampled, but the value stays at its bound.
        is_free = is_sampled & np.isnan(values)
        fixed_values = fill_implied_values(space, values, limits)
        row_indices, column_indices = np.nonzero(is_free)
        series = np.empty((row_indices.size, chain_count, chain_length))
        statistics = np.empty((row_indices.size, len(mixing.STATISTIC_NAMES)))
        needs_rerun = is_free.sum(axis=1) > 0
        is_unmixed = np.zeros(row_indices.size, dtype=bool)
        for thin in [self.thin] if self.thin else [1, 8, 64 if self.density.is_sparse else None]:
            if not needs_rerun.any():
                break
            shifted_limits = ((limits[0] - shifts)[needs_rerun], (limits[1] - shifts)[needs_rerun])
            cell_mask = needs_rerun[row_indices]
            if thin is None:
                coordinates = self._temper_populations(shifted_limits, chain_count, chain_length, rng)
            else:
                coordinates = self._run_chains(shifted_limits, chain_count, chain_length, thin, n_jobs, rng)
            coordinates = self.density.transform_draws(shifted_limits, shifts[needs_rerun], coordinates)
            coordinates = (
                coordinates
                if (is_free == is_sampled).all()
                else coordinates[is_free[needs_rerun][is_sampled[needs_rerun]]]
            )
            drawn = _to_data_units(
                self.density, coordinates, fixed_values[needs_rerun], is_free[needs_rerun], rng
            )
            series[cell_mask] = drawn
            statistics[cell_mask] = mixing.summarize_chains(drawn)
            if self.density.has_exact_draws:
                break
            is_unmixed = mixing.is_unmixed(
                statistics, max(_MIN_ESS, 0 if thin != 1 or self.thin else chain_count * chain_length // 20)
            )
            needs_rerun = np.bincount(row_indices[is_unmixed], minlength=len(values)) > 0
        failures = {
            row_indices[k]: (statistics[k, 4], statistics[k, 3], int(column_indices[k]))
            for k in np.flatnonzero(is_unmixed)
        }
        return reduce_draws(Draws(fixed_values, is_free, series, statistics)), list(failures.values())

    def _run_chains(
        self, limits: Limits, chain_count: int, chain_length: int, thin: int, n_jobs: int | None, rng: Any
    ) -> Array:
        """Run the chains. Long chains of a single row are separate jobs."""
        random_scan = self.scan == "random"
        run_job = partial(
            self.density.sample_chains,
            limits,
            draws=chain_length,
            thin=thin,
            random_scan=random_scan,
            progress=self.progress,
        )
        seconds = (
            self.density.update_seconds
            * np.count_nonzero(limits[0] < limits[1])
            * chain_count
            * chain_length
            * thin
        )
        job_count = min(chain_count, int(seconds / JOB_SECONDS)) if len(limits[0]) == 1 else 1
        if job_count <= 1:
            return run_job(chain_count, rng)
        sizes = np.diff(np.arange(job_count + 1) * chain_count // job_count)
        jobs = list(zip(sizes, map(np.random.default_rng, spawn_seeds(rng, job_count)), strict=True))
        results = run_jobs(
            run_job, jobs, n_jobs=n_jobs, progress=self.progress and n_jobs != 1, label="Heat bath"
        )
        return np.concatenate(list(results), axis=1)

    def _temper_populations(self, limits: Limits, chain_count: int, chain_length: int, rng: Any) -> Array:
        """Return independent populations in place of chains. Resampled copies are adjacent, as in a chain."""
        population_count = min(chain_count, 4)
        row_series = []
        for lower, upper in zip(*limits, strict=True):
            population_size = -(-chain_count * chain_length // population_count)
            points = [
                self.density.temper_population((lower[None], upper[None]), population_size, rng)[0]
                for _ in range(population_count)
            ]
            row_series.append(
                np.concatenate(points)[: chain_count * chain_length, lower < upper].T.reshape(
                    -1, chain_count, chain_length
                )
            )
        return np.concatenate(row_series)


def draw_rows(density: Density, values: Array, draw_count: int, rng: np.random.Generator) -> Array:
    """Return (rows, draw_count, variables) draws, efficiently for a few draws in each of many rows."""
    space = density.space
    # Chains that may mix slowly need the diagnostics of a full run.
    may_mix_slowly = space.is_boxed or density.is_sparse or not density.is_concave
    if len(values) == 0 or (may_mix_slowly and not density.has_exact_draws):
        return np.concatenate(
            Sampler(density, draw_count, n_jobs=1).sample_rows(
                values, partial(Draws.to_points, count=draw_count), rng
            )
        )
    lower, upper = space.compute_limits(values)
    shifts = density.compute_shifts(values)
    limits = lower - shifts, upper - shifts
    lower, upper = limits
    is_sampled = lower < upper
    chain_count = min(draw_count, 4)
    chain_length = -(-draw_count // chain_count)
    if density.has_exact_draws:
        series = density.sample_chains(limits, chain_count, rng, chain_length, 1, False)
    elif (is_sampled & (np.isfinite(lower) | np.isfinite(upper))).any():
        states = density.initialize_chains(limits, chain_count, rng)
        series = density.run_sweeps(states, limits, np.ones(8), rng, draws=chain_length)
    else:  # a sweep along conjugate directions is an independent draw
        states = draw_uniform_states(space, lower, upper, chain_count, rng)
        series = density.run_sweeps(states, limits, np.ones(1), rng, draws=chain_length)
    coordinates = density.transform_draws(limits, shifts, series)
    is_free = is_sampled & np.isnan(values)
    fixed_values = fill_implied_values(space, values, limits)
    return assemble_points(
        fixed_values,
        is_free,
        _to_data_units(density, coordinates[is_free[is_sampled]], fixed_values, is_free, rng),
    )[:, :draw_count]
