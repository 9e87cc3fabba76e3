"""The density of mixture beliefs, whose draws are exact and independent."""

from functools import cached_property
from typing import Any

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.harmony.gains.family import draw_uniform_states, get_unconditional_limits
from gmeest.harmony.gains.mixture import Mixture
from gmeest.harmony.kernels import mixture
from gmeest.harmony.kernels.support import build_support_table
from gmeest.harmony.sampling.density import Density, Generator, assemble_points
from gmeest.harmony.variables.space import UNBOUNDED, Space

_POPULATION_SIZE = 4000


def compute_unit_bounds(space: Space) -> Array:
    """Return the bounds in coordinates. A nonlinear scale enforces those without a boundary mass itself."""
    is_bounded = np.isfinite(space.bounds) & (space.is_linear | (space.boundary_masses > 0))
    return np.where(
        is_bounded, space.to_unit(np.where(is_bounded, space.bounds, space.observed_range)), UNBOUNDED
    )


class MixtureDensity(Density):
    """A normal mixture in which each draw is mapped to its variable's support, as in `kernels.support`."""

    gains: Mixture
    has_exact_draws = True
    # Each proposal is an independent draw that can reach any mode, so short anneals suffice.
    anneal_sweeps = 16
    min_restarts = 8

    def __init__(self, gains: Mixture) -> None:
        super().__init__(gains, gains.compute_weights())
        components = gains.components
        self._supports = build_support_table(
            compute_unit_bounds(self.space)[:, None],
            components.means,
            np.sqrt(np.einsum("kii->ki", components.covariances)),
            components.boundary_masses,
            self.space.is_integer * self.space.is_linear / self.space.width,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return MixtureDensity, (self.gains,)

    def sample_chains(
        self,
        limits: tuple[Array, Array],
        chain_count: int,
        rng: Generator,
        draws: int,
        thin: int = 1,
        random_scan: bool = False,
        progress: bool = False,
    ) -> Array:
        """Return independent draws, of shape (free cells, chain_count, draws), whatever the options."""
        lower, upper = map(to_kernel_array, limits)
        series = np.empty((np.count_nonzero(lower < upper), chain_count * draws))
        mixture.draw_series(self.model, self._supports, self.groups, lower, upper, series, rng)
        return series.reshape(len(series), chain_count, draws)

    def average_conditional_means(
        self, limits: tuple[Array, Array], draw_count: int, rng: Generator
    ) -> tuple[Array, Array]:
        """Return the means of the free coordinates and their Monte Carlo errors, by row."""
        lower, upper = map(to_kernel_array, limits)
        means, errors = np.zeros((2, *lower.shape))
        mixture.average_conditional_means(
            self.model, self._supports, self.groups, lower, upper, draw_count, means, errors, rng
        )
        return means, errors

    @cached_property
    def population(self) -> tuple[Array, float]:
        """Unconditional draws, and ln Z = 0."""
        lower, upper = get_unconditional_limits(self.space)
        series = self.sample_chains((lower, upper), 1, np.random.default_rng(0), _POPULATION_SIZE)
        return assemble_points(lower, lower < upper, series)[0], 0.0

    @cached_property
    def _initial_temperature(self) -> float:
        return 1.0

    def _estimate_harmony_range(self) -> float:
        uniform_points = draw_uniform_states(
            self.space, *get_unconditional_limits(self.space), 256, np.random.default_rng(0)
        )
        return float(
            self.compute_harmony(self.population[0]).max() - self.compute_harmony(uniform_points).min()
        )

    def run_anneals(self, limits: tuple[Array, Array], *arguments: Any, **options: Any) -> Array:
        """Anneal within the observed range on each side whose bound has no mass, and so is never drawn."""
        space = self.space
        is_open = np.isfinite(space.bounds) & (space.boundary_masses == 0) & space.is_continuous
        low, high = np.where(is_open, space.to_unit(space.observed_range), UNBOUNDED)
        lower, upper = limits
        is_free = lower < upper
        limits = (
            np.where(is_free, np.maximum(lower, low), lower),
            np.where(is_free, np.minimum(upper, high), upper),
        )
        return super().run_anneals(limits, *arguments, **options)
