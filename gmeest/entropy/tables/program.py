"""The one program behind balanced tables, transitions, weights and `maxent`.

    minimise    sum_c [ |x_c| ln(x_c / q_c) - |x_c| + |q_c| ] / rho_c  +  sum_r error_r(e_r)
    subject to  A x + e = b,  and any bounds on the magnitudes |x_c|

The cells x start from the prior q, and rho_c |q_c| is a cell's prior variance. At the optimum
x_c = q_c exp(sign(q_c) rho_c (A' lambda)_c), clipped to its bounds, so signs and zeros persist.
An inequality is a total whose error is free within an interval.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import logsumexp, rel_entr, softmax

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.errors import InfeasibleError

Matrix: TypeAlias = Any  # an ndarray or a SciPy sparse array
TOLERANCE = 1e-10
BLOCK_SIZE = 30_000  # cells that fit in the CPU cache


@dataclass(frozen=True)
class Targets:
    """The right side b, and the distribution of each total's error: none, normal, or uniform on a support.

    Attributes
    ----------
    values : ndarray
        NaN leaves a total unconstrained.
    sd : ndarray
        The standard deviation of a normal error, or zero.
    support : ndarray, (totals, points), optional
        The points of an error support, or zeros.
    intervals : ndarray, (totals, 2), optional
        For an inequality, its lower and upper limit minus ``values``, which is one of the two. Zeros for
        other totals.
    scale_floor : ndarray or float
        A lower limit on each total's scale, such as the magnitude of the fixed cells subtracted from it.
    tolerance : float
        The largest accepted residual, relative to the total's scale.
    """

    values: Array
    sd: Array
    support: Array | None = None
    intervals: Array | None = None
    scale_floor: Array | float = 0.0
    tolerance: float = TOLERANCE

    @classmethod
    def from_exact(cls, values: Array, tolerance: float = TOLERANCE) -> "Targets":
        """Return targets without errors."""
        return cls(values, np.zeros(len(values)), tolerance=tolerance)

    @classmethod
    def from_limits(cls, lower: Array, upper: Array, tolerance: float = TOLERANCE) -> "Targets":
        """Return the inequalities lower <= A x <= upper. Two infinite limits are no constraint."""
        values = np.where(np.abs(lower) < np.abs(upper), lower, upper)
        is_known = np.isfinite(values)
        values[~is_known] = np.nan
        intervals = np.where(is_known[:, None], np.column_stack([lower, upper]) - values[:, None], 0.0)
        return cls(values, np.zeros(len(values)), intervals=intervals, tolerance=tolerance)

    @classmethod
    def concatenate(cls, parts: Sequence["Targets"]) -> "Targets":
        """Concatenate targets. All error supports must have the same number of points."""
        lengths = [len(part.values) for part in parts]
        return cls(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.sd for part in parts]),
            _stack_optional([part.support for part in parts], lengths),
            _stack_optional([part.intervals for part in parts], lengths),
            tolerance=max(part.tolerance for part in parts),
        )

    def transform(self, function: Callable[[Array], Array]) -> "Targets":
        """Apply a positive scaling or a selection of totals to every array."""
        support, intervals = (None if x is None else function(x) for x in (self.support, self.intervals))
        return Targets(function(self.values), function(self.sd), support, intervals, tolerance=self.tolerance)

    @cached_property
    def is_known(self) -> Array:
        """Mask of the totals that constrain the cells."""
        return ~np.isnan(self.values)

    @cached_property
    def variance(self) -> Array:
        """Each error's prior variance."""
        return self.sd**2 if self.support is None else self.sd**2 + self.support.var(axis=1)

    @cached_property
    def is_inequality(self) -> Array:
        """Mask of the totals that are constrained to an interval."""
        if self.intervals is None:
            return np.zeros(len(self.values), dtype=bool)
        return self.is_known & (self.intervals[:, 0] < self.intervals[:, 1])

    @cached_property
    def is_noisy(self) -> Array:
        """Mask of the totals that are known and have an error."""
        return self.is_known & (self.variance > 0)

    @cached_property
    def is_exact(self) -> Array:
        """Mask of the equalities that have no error."""
        return self.is_known & (self.variance == 0) & ~self.is_inequality

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        """The lowest and highest feasible A x of each total."""
        half_width = np.where(self.sd > 0, np.inf, 0.0)
        lower = self.values - half_width
        upper = self.values + half_width
        if self.support is not None:
            lower -= self.support.max(axis=1)
            upper -= self.support.min(axis=1)
        if self.intervals is not None:
            lower += self.intervals[:, 0]
            upper += self.intervals[:, 1]
        return np.where(self.is_known, lower, -np.inf), np.where(self.is_known, upper, np.inf)

    def select(self, mask: Array) -> "Targets":
        """Return a copy in which the totals outside ``mask`` are unconstrained."""
        return replace(self, values=np.where(mask, self.values, np.nan))

    def compute_error_moments(self, multipliers: Array) -> tuple[Array, Array]:
        """Return each error's mean and variance under its prior, exponentially tilted by the multiplier."""
        variance = self.sd**2
        if self.support is None:
            return variance * multipliers, variance
        weights = softmax(multipliers[:, None] * self.support, axis=1)
        mean = np.vecdot(weights, self.support)
        support_variance = np.vecdot(weights, (self.support - mean[:, None]) ** 2)
        return variance * multipliers + mean, variance + support_variance

    def compute_remainder(self, multipliers: Array, step: Array) -> float:
        """Return the errors' part of the dual's first-order Taylor remainder over ``step``."""
        remainder = np.sum((self.sd * step) ** 2) / 2
        if self.support is not None:
            log_weights = multipliers[:, None] * self.support
            log_weights -= logsumexp(log_weights, axis=1, keepdims=True)
            weights = np.exp(log_weights)
            change = step[:, None] * (self.support - np.vecdot(weights, self.support)[:, None])
            if np.abs(change).max() > 1:
                remainder += logsumexp(log_weights + change, axis=1).sum()
            else:
                remainder += np.log1p(np.vecdot(weights, np.expm1(change) - change)).sum()
        return float(remainder)

    def compute_divergence(self, multipliers: Array) -> float:
        """Return the errors' part of the primal objective."""
        active_multipliers = np.where(self.variance > 0, multipliers, 0.0)
        divergence = np.sum((self.sd * active_multipliers) ** 2) / 2
        if self.support is not None:
            divergence += rel_entr(
                softmax(active_multipliers[:, None] * self.support, axis=1), 1 / self.support.shape[1]
            ).sum()
        return float(divergence)

    def compute_min_scales(self, prior_magnitudes: Array | float) -> Array:
        """Return the minimum scale against which each total's residual is measured.

        It is the target's magnitude. A zero target uses 1e-3 of its prior's magnitude or of the largest
        target.
        """
        magnitudes = np.maximum(np.abs(np.where(self.is_known, self.values, 0.0)), self.scale_floor)
        fallback_scales = 1e-3 * np.minimum(prior_magnitudes, magnitudes.max(initial=0.0) or np.inf)
        return np.maximum(np.where(magnitudes > 0, magnitudes, fallback_scales), 1e-300)


def _stack_optional(blocks: list[Array | None], lengths: list[int]) -> Array | None:
    """Stack matrices, with zeros in place of None. Return None if all are None."""
    widths = [block.shape[1] for block in blocks if block is not None]
    if not widths:
        return None
    pairs = zip(blocks, lengths, strict=True)
    return np.concatenate([np.zeros((length, widths[0])) if x is None else x for x, length in pairs])


class CellBounds(NamedTuple):
    """The minimum and maximum magnitude |x_c| of each cell. The maximum is positive, and may be infinite."""

    lower: Array
    upper: Array


@dataclass(frozen=True)
class TableProgram:
    """The prior q, the matrix A, the targets b, the dispersion rho and the bounds of the module's program."""

    prior: Array
    matrix: Matrix
    targets: Targets
    dispersion: Array | float = 1.0
    bounds: CellBounds | None = None

    @cached_property
    def abs_matrix(self) -> Matrix:
        """|A|."""
        entries = self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.data
        return abs(self.matrix) if entries.min(initial=0.0) < 0 else self.matrix


@dataclass(frozen=True)
class TableSolution:
    """The optimum.

    Attributes
    ----------
    cells : ndarray
    multipliers : ndarray
        Infinite for a zero target that empties its cells, and zero for an unconstrained total.
        That of an inequality is positive at its lower limit, negative at its upper limit, and otherwise zero.
    forced_indices : ndarray
        The cells that have prior weight but are zero in every feasible table.
    iterations : int
    bound_multipliers : ndarray, optional
        For each cell, positive at a lower bound on x_c, negative at an upper bound, and otherwise zero.
    """

    cells: Array
    multipliers: Array
    forced_indices: Array
    iterations: int
    bound_multipliers: Array | None = None


class ConflictError(InfeasibleError):
    """The totals at ``row_indices`` are jointly infeasible. Models re-raise this with the totals' names."""

    def __init__(self, row_indices: Array) -> None:
        super().__init__(row_indices)
        self.row_indices = row_indices


def split_blocks(cells: Array) -> list[Array]:
    """Split ``cells`` into views of about `BLOCK_SIZE`, so that a reduction does not copy the table."""
    return np.array_split(cells, len(cells) // BLOCK_SIZE + 1)


def compute_cross_entropy(cells: Array, prior: Array, dispersion: Array | float) -> float:
    """Return the cells' part of the primal objective."""
    magnitudes = np.abs(cells)
    prior_magnitudes = np.abs(prior)
    return float(
        np.sum((rel_entr(magnitudes, prior_magnitudes) - magnitudes + prior_magnitudes) / dispersion)
    )
