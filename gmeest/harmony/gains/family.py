"""The interface that the heat bath and the learners require of a family of gains."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.harmony.gains.whitening import Statistics, Whitening, average_statistics, split_into_chunks
from gmeest.harmony.variables.space import Space


@dataclass(frozen=True)
class WeightedPoints:
    """Points on the unit box, with ``probabilities`` that sum to one, representing ``nobs`` observations."""

    points: Array
    probabilities: Array
    nobs: float

    def compute_moments(self) -> tuple[Array, Array]:
        """Return the mean and the covariance matrix."""
        mean = self.probabilities @ self.points
        deviations = self.points - mean
        return mean, deviations.T @ (deviations * self.probabilities[:, None])


class Gains(ABC):
    """Gains xi(r) on one space. The harmony is U = weights'xi."""

    terms: Statistics = Statistics()

    def __init__(self, space: Space) -> None:
        self.space = space

    @abstractmethod
    def get_labels(self) -> list[str]:
        """Return the name of each gain."""

    @abstractmethod
    def compute_basis(self, points: Array) -> Array:
        """Return the (points, columns) basis from which ``terms`` forms the gains."""

    @abstractmethod
    def build_sampler(self, weights: Array) -> tuple[Callable[..., None], Any, float]:
        """Return the sampler, its model, and the approximate seconds for one coordinate update."""

    @abstractmethod
    def build_whitening(self, rows: WeightedPoints, exact: bool, rng: np.random.Generator) -> Whitening:
        """Return the parameterisation in which the weights are fitted to complete ``rows``."""

    def validate_exact_target(self, means: Array) -> None:
        """Raise `InfeasibleError` if it is evident that no density has these mean gains."""
        return None

    def get_peak_candidates(self) -> Array | None:
        """Return points near which maxima are likely, with NaN for irrelevant coordinates."""
        return None

    def compute_harmony(self, weights: Array, points: Array) -> Array:
        """Return U at each point."""
        slices = (
            split_into_chunks(len(points), self.compute_basis(points[:1]).shape[1])
            if len(points) > 256
            else [slice(None)]
        )
        return np.concatenate(
            [self.terms.combine(weights, self.compute_basis(points[chunk])) for chunk in slices]
        )

    def compute_means(self, points: Array, probabilities: Array) -> Array:
        """Return the weighted mean of each gain."""
        return average_statistics(self.terms, self.compute_basis, points, probabilities)


def draw_uniform_states(
    space: Space, lower: Array, upper: Array, chain_count: int, rng: np.random.Generator
) -> Array:
    """Return uniform points within each row's limits, of shape (rows, chain_count, variables)."""
    states = rng.random((len(lower), chain_count, lower.shape[1]))
    for members in space.dummy_sets:
        scores = (1.0 + states[..., members]) * upper[:, None, members]
        states[..., members] = np.arange(members.size) == scores.argmax(axis=-1)[..., None]
    is_discrete = space.is_varying & ~space.is_continuous
    states[..., is_discrete] = np.round(states[..., is_discrete])
    # An infinite limit is replaced by the end of the box, or by a point one unit from the other limit.
    if not space.is_boxed:
        lower = np.where(lower < upper, np.maximum(lower, np.minimum(0.0, upper - 1.0)), lower)
        upper = np.minimum(upper, np.maximum(1.0, lower + 1.0))
    return lower[:, None] + states * (upper - lower)[:, None]


def get_unconditional_limits(space: Space) -> tuple[Array, Array]:
    """Return the limits of one row in which every variable is unknown."""
    return space.truncation_bounds[:1], space.truncation_bounds[1:]
