"""Draw the starts of a search, and group the points at which they end into distinct optima."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.inference.covariance import invert_with_priors
from gmeest.nonlinear.solver import Descent, Penalty

# Two optima are distinct if any estimate differs by more than this many standard errors.
_MIN_DISTANCE = 0.1


class StartFailure(IntEnum):
    """Why a start reached no optimum. Arrays hold the values in place of the index of an optimum."""

    NOT_CONVERGED = -1
    NOT_FINITE = -2


@dataclass(frozen=True, eq=False)
class SearchReport:
    """Where each start ended.

    Attributes
    ----------
    starts : ndarray, (start_count, K)
    optimum_indices : ndarray, (start_count,)
        The row of ``optima`` that each start reached, or a `StartFailure`.
    optima : ndarray, (optimum_count, K)
        The best comes first.
    excess_objectives : ndarray, (optimum_count,)
        The objective at each, less that at the best.
    has_better_failure : bool
        Whether a start that did not converge got below the best optimum's objective.
    """

    starts: Array
    optimum_indices: Array
    optima: Array
    excess_objectives: Array
    has_better_failure: bool

    @classmethod
    def from_descent(
        cls, starts: Array, descent: Descent, penalty: Penalty, has_better_failure: bool
    ) -> Self:
        """Return the report of a search in which some start converged."""
        representatives, optimum_indices = group_optima(descent, penalty)
        objectives = descent.objective[representatives]
        return cls(
            starts,
            optimum_indices,
            descent.params[representatives],
            objectives - objectives[0],
            has_better_failure,
        )


def draw_starts(first: Array, penalty: Penalty, count: int, seed: int, varies_free: bool) -> Array:
    """Return ``first`` and ``count - 1`` points of a Latin hypercube over the supports.

    The hypercube stops two standard deviations from the priors' means. Unpenalized parameters keep their
    values in ``first``, or if ``varies_free`` are multiplied by factors between 1/100 and 100.
    """
    rng = np.random.default_rng(seed)
    shape = (count - 1, len(first))
    fractions = (rng.random(shape).argsort(axis=0) + rng.uniform(0.1, 0.9, shape)) / max(count - 1, 1)
    support = penalty.support
    radius = 2 * np.sqrt(support.prior_variance)
    lower = np.maximum(support.lower, support.prior_mean - radius)
    upper = np.minimum(support.upper, support.prior_mean + radius)
    free_values = first * 100 ** (2 * fractions - 1) if varies_free else first
    return np.vstack([first, np.where(penalty.is_free, free_values, lower + fractions * (upper - lower))])


def group_optima(descent: Descent, penalty: Penalty) -> tuple[Array, Array]:
    """Return the index of one start for each distinct optimum, best first, and each start's optimum."""
    optimum_indices = np.where(
        np.isfinite(descent.value), StartFailure.NOT_CONVERGED, StartFailure.NOT_FINITE
    )
    is_ungrouped = descent.converged.copy()
    representatives: list[int] = []
    while is_ungrouped.any():
        objectives = np.where(is_ungrouped, descent.objective, np.inf)
        # Of optima that tie by symmetry, the earliest start's is taken, whatever their rounding errors.
        index = int(np.argmax(objectives <= objectives.min() + 1e-6))
        is_same = is_ungrouped.copy()
        if is_ungrouped.sum() > 1:
            factor = descent.factor[index]
            precision = penalty.precision[0] + 1e-24 * np.vecdot(factor.T, factor.T) + 1e-200
            variances = invert_with_priors(
                factor, precision, np.empty((0, len(precision)))
            ).compute_variances()
            is_same &= ((descent.params - descent.params[index]) ** 2 <= _MIN_DISTANCE**2 * variances).all(
                axis=1
            )
        optimum_indices[is_same] = len(representatives)
        representatives.append(index)
        is_ungrouped &= ~is_same
    return np.array(representatives, dtype=int), optimum_indices
