"""A Gibbs density on the unit box, with sampling, tempering and annealing by its heat bath."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest._progress import track_progress
from gmeest.harmony.gains.family import Gains, draw_uniform_states, get_unconditional_limits
from gmeest.harmony.gains.pairwise import Pairwise
from gmeest.harmony.kernels import lognormal, quadratic, sparse
from gmeest.harmony.sampling.extrapolation import Extrapolation

Generator = np.random.Generator
# Python sees Ctrl-C only between calls of a kernel.
_CALL_SECONDS = 0.2
_ASCENT_SCHEDULE = np.zeros(1)
_LEADER_COUNT = 4
_MAX_REANNEALS = 4


def normalize_log_weights(log_weights: Array) -> tuple[Array, float, float]:
    """Return probabilities proportional to exp(log_weights), ln of the mean weight, and the relative ESS."""
    max_log_weight = log_weights.max()
    weights = np.exp(log_weights - max_log_weight)
    probabilities = weights / weights.sum()
    return (
        probabilities,
        float(max_log_weight + np.log(weights.mean())),
        float(1.0 / (probabilities @ probabilities) / probabilities.size),
    )


def resample_indices(probabilities: Array, draw_count: int, rng: Generator) -> Array:
    """Return indices by systematic resampling: each occurs draw_count * probability times, rounded."""
    indices = np.searchsorted(np.cumsum(probabilities), (rng.random() + np.arange(draw_count)) / draw_count)
    return np.minimum(indices, probabilities.size - 1)


def assemble_points(values: Array, is_free: Array, series: Array) -> Array:
    """Return (rows, draws, variables) points from ``values`` and the ``series`` of the free cells."""
    series = series.reshape(len(series), series.shape[1] * series.shape[2])
    points = np.repeat(values[:, None], series.shape[1], axis=1)
    points.transpose(0, 2, 1)[is_free] = series
    return points


class Density:
    """The density exp(U) / Z, with U = weights'gains.

    Methods take ``limits``, the lower and upper limit of each coordinate in each row. A coordinate with equal
    limits is clamped.
    """

    # Whether `sample_chains` returns independent draws, which need no diagnostics.
    has_exact_draws = False
    # The default length of a geometric anneal, and the least default number of anneals.
    anneal_sweeps = 60
    min_restarts = 16

    def __init__(self, gains: Gains, weights: Array, extrapolation: Extrapolation | None = None) -> None:
        self.gains = gains
        self.weights = weights
        self.space = gains.space
        self.extrapolation = extrapolation
        self._kernel, self.model, self.update_seconds = gains.build_sampler(weights)
        self.groups = np.array(self.space.groups, dtype=np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild the density in a worker, which then loads the kernel from its cache."""
        return Density, (self.gains, self.weights, self.extrapolation)

    @property
    def has_neighbors(self) -> bool:
        """Whether only some pairs of variables interact."""
        return isinstance(self.gains, Pairwise) and self.gains.pairs is not None

    @property
    def is_sparse(self) -> bool:
        """Whether the heat bath updates one coordinate at a time from its neighbours."""
        return self._kernel is sparse.run_chains

    @cached_property
    def natural_params(self) -> tuple[Array, Array]:
        """b and Q of a quadratic harmony, as dense arrays."""
        if isinstance(self.gains, Pairwise) and self.is_sparse:
            return self.gains.compute_natural_params(self.weights)
        return self.model

    def compute_shifts(self, values: Array) -> Array:
        """Return the translation of each row's density, which is zero within the observed range.

        The heat bath runs within the limits minus the shifts, which are then added to its draws.
        """
        if self.extrapolation is None or self.has_neighbors:
            return np.zeros(values.shape)
        return self.extrapolation.compute_shifts(self.space, self.natural_params[1], values)

    def compute_harmony(self, points: Array) -> Array:
        """Return U at points of shape (..., variables)."""
        return self.gains.compute_harmony(self.weights, points.reshape(-1, points.shape[-1])).reshape(
            points.shape[:-1]
        )

    def run_sweeps(
        self,
        states: Array,
        limits: tuple[Array, Array],
        temperatures: Array,
        rng: Generator,
        *,
        draws: int = 0,
        thin: int = 1,
        random_scan: bool = False,
        progress: bool = False,
    ) -> Array:
        """Update ``states`` by one sweep at each temperature, then record ``draws`` states at T = 1.

        Returns an array of shape (free cells, chains, draws).
        """
        lower, upper = map(to_kernel_array, limits)
        cell_count = int(np.count_nonzero(lower < upper))
        chain_count = states.shape[1]
        sweeps_per_call = max(
            1, int(_CALL_SECONDS / (self.update_seconds * max(cell_count, 1) * chain_count))
        )

        call_thin = min(thin, sweeps_per_call)  # the sweeps that share a call with the draw that they lead to

        def split_unrecorded(schedule: Array) -> Iterator[tuple[Array, int]]:
            return (
                (np.array(schedule[start : start + sweeps_per_call]), 0)
                for start in range(0, schedule.size, sweeps_per_call)
            )

        def generate_calls() -> Iterator[tuple[Array, int]]:
            if temperatures.size + draws * thin <= sweeps_per_call:
                yield np.append(temperatures, np.ones(draws * thin)), draws
                return
            yield from split_unrecorded(temperatures)
            for start in range(0, draws, batch_size := max(1, sweeps_per_call // thin)):
                yield from split_unrecorded(np.broadcast_to(1.0, thin - call_thin))
                yield np.ones(min(batch_size, draws - start) * call_thin), min(batch_size, draws - start)

        batches = []
        call_count = (temperatures.size + draws * thin) // sweeps_per_call + 1
        for call_temperatures, draw_count in track_progress(
            generate_calls(), call_count, "Sweeps", "batch", progress
        ):
            batches.append(np.empty((cell_count, chain_count, draw_count)))
            self._kernel(
                self.model,
                self.groups,
                states,
                lower,
                upper,
                call_temperatures,
                call_thin,
                random_scan,
                batches[-1],
                rng,
            )
        return batches[0] if len(batches) == 1 else np.concatenate(batches, axis=2)

    def initialize_chains(self, limits: tuple[Array, Array], chain_count: int, rng: Generator) -> Array:
        """Return uniform states cooled gradually to T = 1. Sudden cooling could trap them beside a ridge."""
        states = draw_uniform_states(self.space, *limits, chain_count, rng)
        start_temperature = max(self._initial_temperature, 1.0)
        self.run_sweeps(
            states, limits, np.geomspace(start_temperature, 1.0, 2 + int(2 * np.log(start_temperature))), rng
        )
        return states

    def sample_chains(
        self,
        limits: tuple[Array, Array],
        chain_count: int,
        rng: Generator,
        draws: int,
        thin: int,
        random_scan: bool,
        progress: bool = False,
    ) -> Array:
        """Return draws from chains with dispersed starting points, so that R-hat detects a failure to mix."""
        states = self.initialize_chains(limits, chain_count, rng)
        burn_in = np.broadcast_to(1.0, thin * int(np.clip(draws // 10, 5, 200)))
        return self.run_sweeps(
            states, limits, burn_in, rng, draws=draws, thin=thin, random_scan=random_scan, progress=progress
        )

    def transform_draws(
        self, limits: tuple[Array, Array], shifts: Array, series: Array, is_peak: bool = False
    ) -> Array:
        """Translate the draws of the free cells by ``shifts``, and map linked variables to their supports."""
        space = self.space
        lower, upper = map(to_kernel_array, limits)
        if space.is_linked.any():
            flat_series = to_kernel_array(series.reshape(len(series), series.shape[1] * series.shape[2]))
            lognormal.transform_series(
                self.natural_params,
                lower,
                upper,
                shifts,
                *space.linked_order,
                space.supports,
                space.is_linear,
                is_peak,
                flat_series,
            )
            series = flat_series.reshape(series.shape)
        return series + shifts[lower < upper, None, None] if shifts.any() else series

    def temper_population(
        self, limits: tuple[Array, Array], draw_count: int, rng: Generator
    ) -> tuple[Array, float]:
        """Return a population for one row, and ln Z, by sequential Monte Carlo from the uniform to T = 1.

        Unlike a single chain, it gives separate modes their correct probabilities.
        """
        limits = self._close_limits(limits, rng)
        lower, upper = limits
        states = draw_uniform_states(self.space, np.zeros_like(lower), (lower < upper) * 1.0, draw_count, rng)
        states = to_kernel_array(lower + states * (upper - lower))
        inverse_temperature = 0.0
        log_z = float(np.log((upper - lower)[lower < upper]).sum())
        while inverse_temperature < 1.0:
            harmony = self.compute_harmony(states[0])
            step = 1.0 - inverse_temperature
            while (reweighting := normalize_log_weights(step * harmony))[2] < 0.7:
                step *= 0.7
            inverse_temperature = 1.0 if step == 1.0 - inverse_temperature else inverse_temperature + step
            log_z = log_z + reweighting[1]
            states = to_kernel_array(states[:, resample_indices(reweighting[0], draw_count, rng)])
            self.run_sweeps(
                states, limits, np.full(3 if inverse_temperature < 1.0 else 8, 1.0 / inverse_temperature), rng
            )
        return states[0], log_z

    def _close_limits(self, limits: tuple[Array, Array], rng: Generator) -> tuple[Array, Array]:
        """Return the limits of one row, with infinite ones replaced by values far beyond the draws."""
        lower, upper = limits
        if self.space.is_boxed:
            return limits
        points = assemble_points(lower, lower < upper, self.sample_chains(limits, 32, rng, 20, 1, False))[0]
        minimum = points.min(axis=0)
        maximum = points.max(axis=0)
        low = np.maximum(lower, 2 * minimum - maximum)
        high = np.minimum(upper, 2 * maximum - minimum)
        return np.where(self.space.is_continuous, low, lower), np.where(self.space.is_continuous, high, upper)

    @cached_property
    def population(self) -> tuple[Array, float]:
        """Unconditional draws and ln Z, from a fixed seed."""
        draw_count = int(
            np.clip(
                0.01 / (self.update_seconds * self.groups.size), 500, 40_000 if self.space.is_boxed else 6000
            )
        )
        return self.temper_population(
            get_unconditional_limits(self.space), draw_count, np.random.default_rng(0)
        )

    @property
    def entropy(self) -> float:
        """ln Z - E U, relative to the uniform density."""
        if self.is_sparse and self.is_unimodal:  # the bounds are too distant to matter, so it is normal
            block = np.ix_(self.space.is_continuous, self.space.is_continuous)
            return float(-0.5 * np.linalg.slogdet(self.natural_params[1][block] / (2.0 * np.pi * np.e))[1])
        points, log_z = self.population
        return log_z - float(self.compute_harmony(points).mean())

    @property
    def is_unimodal(self) -> bool:
        return self.is_concave and not (self.space.is_varying & ~self.space.is_continuous).any()

    @cached_property
    def is_concave(self) -> bool:
        """Whether U is known to be concave in the continuous variables."""
        continuous = np.flatnonzero(self.space.is_continuous)
        if self._kernel not in (quadratic.run_chains, sparse.run_chains):
            return False
        return bool((np.linalg.eigvalsh(self.natural_params[1][np.ix_(continuous, continuous)]) >= 0).all())

    def build_geometric_schedule(self, sweeps: int | None = None) -> Array:
        """Return temperatures that fall from free movement until similar modes are separated."""
        final_temperature = min(0.05, self._initial_temperature / 200)
        return np.geomspace(self._initial_temperature, final_temperature, sweeps or self.anneal_sweeps)

    @cached_property
    def _initial_temperature(self) -> float:
        points = draw_uniform_states(
            self.space, *get_unconditional_limits(self.space), 256, np.random.default_rng(0)
        )
        harmony_std = float(self.compute_harmony(points).std() / np.sqrt(self.space.is_varying.sum()))
        return harmony_std if harmony_std > 0 else 1.0

    def build_logarithmic_schedule(self, sweeps: int = 1000) -> Array:
        """Return the paper's T = N Delta / ln t, where Delta is the range of U on the box."""
        harmony_range = self._estimate_harmony_range()
        delta = harmony_range if harmony_range > 0 else 1.0
        return self.space.is_varying.sum() * delta / np.log(np.arange(2, sweeps + 2))

    def _estimate_harmony_range(self) -> float:
        """Return max U - min U on the box, by annealing U and -U."""
        rng = np.random.default_rng(0)
        harmony_range = 0.0
        lower, upper = np.clip(get_unconditional_limits(self.space), 0.0, 1.0)
        for density in (self, Density(self.gains, -self.weights)):
            peak = density.find_peaks((lower, upper), density.build_geometric_schedule(), 16, rng)
            harmony_range += float(density.compute_harmony(peak)[0])
        return harmony_range

    def run_anneals(
        self,
        limits: tuple[Array, Array],
        temperatures: Array,
        restarts: int,
        rng: Generator,
        callback: Callable[[Array], None] | None = None,
        progress: bool = False,
    ) -> Array:
        """Return the final states of ``restarts`` anneals in each row. ``callback`` receives every sweep."""
        states = draw_uniform_states(self.space, *limits, restarts, rng)
        schedule = np.append(temperatures, 0.0)
        for segment in [schedule] if callback is None else schedule[:, None]:
            self.run_sweeps(states, limits, segment, rng, progress=progress)
            if callback is not None:
                callback(states)
        return states

    def _reanneal_disputed(
        self, run_anneals: Callable[..., Array], limits: tuple[Array, Array], rng: Generator
    ) -> Array:
        """Return each row's best point, reannealing the coordinates on which the best anneals differ.

        In many dimensions each anneal misses the optimum in some coordinates, but seldom in the same ones.
        """
        states = run_anneals(limits)
        row_indices = np.arange(len(limits[0]))
        if states.shape[1] < _LEADER_COUNT:
            return self._select_best(states)
        best = np.empty_like(limits[0])
        for remaining in range(_MAX_REANNEALS, -1, -1):
            harmony = self.compute_harmony(states)
            order = np.argsort(-harmony, axis=1)[:, :_LEADER_COUNT]
            leaders = np.take_along_axis(states, order[..., None], axis=1)
            best[row_indices] = leaders[:, 0]
            is_disputed = np.ptp(np.take_along_axis(harmony, order, axis=1), axis=1) > 1e-6
            if not (remaining and is_disputed.any()):
                break
            row_indices = row_indices[is_disputed]
            is_agreed = np.ptp(leaders[is_disputed], axis=1) < 0.02
            lower, upper = (np.where(is_agreed, best[row_indices], limit[row_indices]) for limit in limits)
            states = run_anneals((lower, upper))
            self.run_sweeps(states, (limits[0][row_indices], limits[1][row_indices]), _ASCENT_SCHEDULE, rng)
            states = np.concatenate([best[row_indices, None], states], axis=1)
        return best

    def find_peaks(
        self,
        limits: tuple[Array, Array],
        temperatures: Array,
        restarts: int,
        rng: Generator,
        progress: bool = False,
    ) -> Array:
        """Return the point of highest harmony found in each row."""
        lower, upper = limits
        run_anneals = partial(
            self.run_anneals, temperatures=temperatures, restarts=restarts, rng=rng, progress=progress
        )
        best = self._reanneal_disputed(run_anneals, limits, rng)
        candidates = self.gains.get_peak_candidates()
        if candidates is None or self.is_concave:
            return best
        # Annealing can miss a narrow mode, so also ascend from the best candidates of the gains.
        candidates = np.where(np.isnan(candidates) | ~self.space.is_continuous, best[:, None], candidates)
        states = np.clip(candidates, lower[:, None], upper[:, None])
        order = np.argsort(-self.compute_harmony(states), axis=1)[:, :restarts, None]
        states = to_kernel_array(np.take_along_axis(states, order, axis=1))
        self.run_sweeps(states, limits, _ASCENT_SCHEDULE, rng)
        return self._select_best(np.concatenate([best[:, None], states], axis=1))

    def _select_best(self, states: Array) -> Array:
        if states.shape[1] == 1:
            return states[:, 0]
        return states[np.arange(len(states)), self.compute_harmony(states).argmax(axis=1)]
