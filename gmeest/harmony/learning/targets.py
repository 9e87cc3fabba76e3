"""The moments that a fit matches: stated ones, or those of rows that the heat bath completes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array
from gmeest.harmony.gains.family import Gains, WeightedPoints, draw_uniform_states
from gmeest.harmony.gains.whitening import Whitening
from gmeest.harmony.learning.initial_imputation import impute_by_chained_regressions
from gmeest.harmony.sampling.density import Density, Generator, resample_indices
from gmeest.harmony.variables.space import Space

_IMPUTED_ROW_COUNT = 20_000
_IMPUTATION_ROUNDS = 12


@dataclass(frozen=True)
class MomentFit:
    """Fitted weights and mean gains. ``error`` is the largest moment error, in standard deviations."""

    weights: Array
    target: Array
    fitted: Array
    converged: bool
    iterations: int
    error: float


class MomentTarget(ABC):
    """The moments to match.

    ``remaining_rounds`` is the number of calls of `redraw_missing` still required, and ``noise`` the standard
    deviation that they add to a standardised moment.
    """

    remaining_rounds = 0
    noise = 0.0
    advice = ""
    may_be_infeasible = False

    @abstractmethod
    def compute_target(self, whitening: Whitening, rng: Generator) -> tuple[Array, Array | None]:
        """Return the mean whitened statistics, and the basis at a sample of the rows if there are any."""

    @abstractmethod
    def compute_gain_means(self, gains: Gains) -> Array:
        """Return the mean of each gain."""

    @abstractmethod
    def redraw_missing(self, density: Density, rng: Generator) -> None:
        """Redraw the missing values under a ``density`` that nearly matches the current target."""


@dataclass
class StatedMoments(MomentTarget):
    """Stated means of the gains, and the corresponding means of the whitened statistics."""

    gain_means: Array
    statistic_means: Array
    advice = "The moments lie at or beyond the edge of what a density within the bounds can have."
    may_be_infeasible = True

    def compute_target(self, whitening: Whitening, rng: Generator) -> tuple[Array, None]:
        return self.statistic_means, None

    def compute_gain_means(self, gains: Gains) -> Array:
        return self.gain_means

    def redraw_missing(self, density: Density, rng: Generator) -> None:
        """Do nothing: stated moments have no missing values."""


class ObservedMoments(MomentTarget):
    """Weighted rows. Each incomplete row is replicated, with one chain for each copy (stochastic EM).

    ``correction``, if set, is added to the rows' mean gains.
    """

    advice = "Raise maxiter or draws, or use gains='pairwise' without exact=True."

    def __init__(self, space: Space, values: Array, weights: Array, rng: Generator) -> None:
        self.correction: Array | None = None
        lower, upper = space.compute_limits(values)
        is_incomplete = (lower < upper).any(axis=1)
        probabilities = weights / weights.sum()
        copy_count = (
            int(
                np.ceil(_IMPUTED_ROW_COUNT * probabilities[is_incomplete].sum() / max(is_incomplete.sum(), 1))
            )
            or 1
        )
        self._limits = lower[is_incomplete], upper[is_incomplete]
        filled = draw_uniform_states(space, *self._limits, copy_count, rng)
        points = np.vstack([lower[~is_incomplete], filled.reshape(-1, lower.shape[1])])
        probabilities = np.append(
            probabilities[~is_incomplete], np.repeat(probabilities[is_incomplete] / copy_count, copy_count)
        )
        self.rows = WeightedPoints(points, probabilities, float(weights.sum()))
        complete_count = np.count_nonzero(~is_incomplete)
        self._states = points[complete_count:].reshape(filled.shape)  # a view that the chains update
        self._target: tuple[Array, Array] | None = None
        if is_incomplete.any():
            low, high, is_missing = (
                np.repeat(array[is_incomplete], copy_count, axis=0)
                for array in (lower, upper, np.isnan(values))
            )
            impute_by_chained_regressions(space, self.rows, (low, high), is_missing, rng)
            self.remaining_rounds = _IMPUTATION_ROUNDS
            self.noise = float(np.linalg.norm(probabilities[complete_count:]))

    def redraw_missing(self, density: Density, rng: Generator) -> None:
        if self._states.size:
            density.run_sweeps(self._states, self._limits, np.ones(2), rng)
            self._target = None
            self.remaining_rounds = max(self.remaining_rounds - 1, 0)

    def compute_target(self, whitening: Whitening, rng: Generator) -> tuple[Array, Array]:
        if self._target is None:
            data_points = self.rows.points
            probabilities = self.rows.probabilities
            mean = whitening.compute_mean(data_points, probabilities)
            if self.correction is not None:  # the statistics are linear in the gains
                units = (np.eye(1, mean.size, k)[0] for k in range(mean.size))
                mean = mean + [whitening.to_weights(coordinates) @ self.correction for coordinates in units]
            mean = whitening.adjust_target(mean)
            if len(data_points) > 3000 or np.ptp(probabilities) > 0:
                data_points = data_points[resample_indices(probabilities, 3000, rng)]
            self._target = mean, whitening.compute_basis(data_points)
        return self._target

    def compute_gain_means(self, gains: Gains) -> Array:
        means = gains.compute_means(self.rows.points, self.rows.probabilities)
        return means if self.correction is None else means + self.correction
