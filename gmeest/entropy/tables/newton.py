"""Newton's method on the dual of the table program.

The dual is  b' lambda - sum_c (|x_c| - |q_c|) / rho_c - sum_r ln E exp(lambda_r e_r).  Its gradient is the
residual b - A x - e, and its Hessian is -(A diag(rho |x|) A' + diag(var e)).

An inequality adds its lower limit times a positive multiplier, or its upper limit times a negative one. The
dual is smooth while no such multiplier changes sign, so steps are projected to stop each at zero.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg, splu

from gmeest._jit import Array
from gmeest._progress import track_progress
from gmeest.entropy.tables.program import ConflictError, Matrix, Targets

MAX_STEPS = 400
MAX_STALLED_STEPS = 12
RIDGE = 1e-13
# Cholesky's method is quicker than conjugate gradients up to the first size, and affordable up to the second.
MAX_DIRECT_TOTALS = 1200
MAX_DENSE_UNKNOWNS = 4000
_MAX_SPARSE_FLOPS = 2e11
_GRAM_BLOCK_LENGTH = 4096  # columns scaled at a time, so that A is not copied
_MAX_LOG_RISE = 5.0
_MAX_ACTIVE_SET_UPDATES = 4
_PROGRESS_DELAY_SECONDS = 10.0


class CellRepresentation(Protocol):
    """The cells as a function of the multipliers. Each table structure has its own implementation."""

    def compute_totals(self) -> tuple[Array, Array]:
        """Return A x and |A| |x|."""

    def find_signs(self) -> tuple[Array, Array]:
        """Return masks of the totals that have a positive term, and of those that have a negative term."""

    def zero_cells(self, total_mask: Array) -> None:
        """Permanently set every cell of the masked totals to zero."""

    def compute_newton_step(self, gradient: Array, variance: Array, accuracy: float) -> Array:
        """Return the length-limited Newton step. An infinite ``variance`` fixes that multiplier."""

    def compute_remainder(self, step: Array) -> float:
        """Return the cells' part of the dual's first-order Taylor remainder over ``step``."""

    def apply_step(self, step: Array) -> None:
        """Add ``step`` to the multipliers."""


@dataclass
class DualState:
    """The state of the dual iteration, which can be transferred between cell representations.

    In ``targets``, totals without remaining cells are unconstrained. ``infinite_multipliers`` is -inf or inf
    where a zero target forced its cells to zero, and 0 elsewhere.
    """

    targets: Targets
    min_scales: Array
    infinite_multipliers: Array
    multipliers: Array
    steps: int = 0

    @classmethod
    def from_prior(cls, cells: CellRepresentation, targets: Targets) -> "DualState":
        """Zero the cells that zero targets force to zero. Raise `ConflictError` for an unreachable total."""
        min_scales = targets.compute_min_scales(cells.compute_totals()[1])
        infinite_multipliers = np.zeros(len(targets.values))
        lower, upper = targets.limits
        rounding = targets.tolerance / 100 * targets.scale_floor
        has_zero_lower, has_zero_upper = ((np.abs(x) <= rounding) & ~targets.is_noisy for x in (lower, upper))
        slack = targets.tolerance * min_scales
        while True:
            has_positive, has_negative = cells.find_signs()
            is_unreachable = (~has_positive & (lower > slack)) | (~has_negative & (upper < -slack))
            if is_unreachable.any():
                if infinite_multipliers.any():
                    break  # the zero targets are part of the conflict, which check_feasible reports
                raise ConflictError(np.flatnonzero(is_unreachable)[:1])
            is_zeroed = np.where(has_positive, has_zero_upper, has_zero_lower) & (
                has_positive != has_negative
            )
            if not is_zeroed.any():
                break
            infinite_multipliers[is_zeroed] = np.where(has_positive[is_zeroed], -np.inf, np.inf)
            cells.zero_cells(is_zeroed)
        is_active = has_positive | has_negative | is_unreachable | targets.is_noisy
        return cls(
            targets.select(is_active), min_scales, infinite_multipliers, np.zeros(len(infinite_multipliers))
        )

    def compute_residuals(self, cells: CellRepresentation) -> tuple[Array, Array, Array]:
        """Return the residuals, the scales that they are measured against, and the errors' variances."""
        totals, scales = cells.compute_totals()
        errors, variance = self.targets.compute_error_moments(self.multipliers)
        is_known = self.targets.is_known
        residuals = np.where(is_known, self.targets.values - totals - errors, 0.0)
        if self.targets.intervals is not None:
            lower, upper = self.targets.limits
            active_limits = np.select(
                [self.multipliers > 0, self.multipliers < 0], [lower, upper], np.clip(totals, lower, upper)
            )
            residuals = np.where(self.targets.is_inequality, active_limits - totals, residuals)
            is_known = is_known & ~(self.targets.is_inequality & (self.multipliers == 0) & (residuals == 0))
        scales = np.maximum(np.maximum(scales, np.abs(errors)), self.min_scales)
        return residuals, scales, np.where(is_known, variance, np.inf)

    def maximize_dual(self, cells: CellRepresentation, max_stalled_steps: int = MAX_STEPS) -> bool:
        """Iterate to convergence. Return False once ``max_stalled_steps`` fail to halve the residual."""
        tolerance = self.targets.tolerance
        history = []
        for _ in iterate_with_progress(MAX_STEPS):
            gradient, scales, variance = self.compute_residuals(cells)
            residual = float((np.abs(gradient) / scales).max())
            if residual <= tolerance:
                return True
            history.append(residual)
            if (
                len(history) > max_stalled_steps
                and not min(history[-max_stalled_steps:]) < min(history[:-max_stalled_steps]) / 2
            ):
                return False
            accuracy = min(0.1, max(residual**0.5, 0.1 * tolerance / residual))
            if self.targets.intervals is None:
                trial_steps = _halve_repeatedly(cells.compute_newton_step(gradient, variance, accuracy))
            else:
                trial_steps = self._project_steps(cells, gradient, variance, accuracy)
            step = self._backtrack(cells, trial_steps, gradient)
            if step is None:
                return False
            cells.apply_step(step)
            self.multipliers = self.multipliers + step
            self.steps += 1
        return False

    def _project_steps(
        self, cells: CellRepresentation, gradient: Array, variance: Array, accuracy: float
    ) -> Iterator[Array]:
        """Yield ever shorter Newton steps, in which no inequality's multiplier changes sign.

        This is Bertsekas's projected Newton method. A multiplier that both the step and the gradient take to
        zero goes there directly, and the step is recomputed without it.
        """
        multipliers = self.multipliers
        sides = np.sign(np.where(multipliers == 0, gradient, multipliers)) * self.targets.is_inequality
        can_release = (multipliers == 0) | (sides * gradient < 0)
        is_released = np.zeros(len(sides), dtype=bool)
        for _ in range(_MAX_ACTIVE_SET_UPDATES):
            step = cells.compute_newton_step(gradient, np.where(is_released, np.inf, variance), accuracy)
            step[is_released] = -multipliers[is_released]
            is_crossing = sides * (multipliers + step) < 0
            if not (is_crossing & can_release).any():
                break
            is_released |= is_crossing & can_release
        # Halving alone might approach the first zero crossing without ever reaching it.
        is_crossing &= multipliers != 0
        first_crossing = np.min(-multipliers[is_crossing] / step[is_crossing], initial=1.0) * (1 + 1e-12)
        fractions = 0.5 ** np.arange(60)
        for fraction in np.sort(np.append(fractions, min(first_crossing, 1.0)))[::-1]:
            yield np.where(sides * (multipliers + fraction * step) < 0, -multipliers, fraction * step)

    def _backtrack(
        self, cells: CellRepresentation, trial_steps: Iterator[Array], gradient: Array
    ) -> Array | None:
        """Return the first of ``trial_steps`` that satisfies the Armijo condition.

        The increase is the directional derivative minus the remainder, which avoids cancellation.
        """
        for step in trial_steps:
            directional_derivative = gradient @ step
            if not 0 < directional_derivative < np.inf:
                continue
            with np.errstate(over="ignore", invalid="ignore"):
                remainder = cells.compute_remainder(step)
            remainder += self.targets.compute_remainder(self.multipliers, step)
            if remainder <= 0.9 * directional_derivative:
                return step
        return None


def _halve_repeatedly(step: Array) -> Iterator[Array]:
    return (step / 2**count for count in range(50))


def iterate_with_progress(steps: int) -> Iterator[int]:
    """Iterate over ``range(steps)``, showing a progress bar after a delay."""
    return track_progress(range(steps), None, "Balancing", "step", delay=_PROGRESS_DELAY_SECONDS)


def compute_step_limit(change: Array, log_ratios: Array) -> float:
    """Return the fraction of ``change`` that keeps each log ratio within 5 of max(current value, 0)."""
    change /= _MAX_LOG_RISE - np.minimum(log_ratios, 0.0)
    return 1 / change.max(initial=1.0)


def compute_exp_remainder(change: Array, magnitudes: Array, prior: Array, log_ratios: Array) -> Array:
    """Return |x| (exp(change) - 1 - change), also for cells that have underflowed."""
    if change.max(initial=0.0) >= 30:
        return np.abs(prior) * np.exp(log_ratios + change) - magnitudes * (1 + change)
    remainder = np.expm1(change)
    remainder -= change
    remainder *= magnitudes
    return remainder


def compute_gram(matrix: Matrix, weights: Array) -> Array:
    """Return A diag(weights) A' as a dense matrix."""
    if sparse.issparse(matrix):
        return compute_sparse_gram(matrix, weights).toarray()
    gram = np.zeros((len(matrix), len(matrix)))
    for start in range(0, len(weights), _GRAM_BLOCK_LENGTH):
        columns = slice(start, start + _GRAM_BLOCK_LENGTH)
        factor = matrix[:, columns] * np.sqrt(weights[columns])
        gram += factor @ factor.T
    return gram


def compute_sparse_gram(matrix: Matrix, weights: Array) -> Matrix:
    """Return A diag(weights) A' as a sparse matrix."""
    return matrix @ sparse.diags_array(weights) @ matrix.T


def compute_jacobi_scale(diagonal: Array) -> Array:
    """Return the factors that scale a Hessian to a unit diagonal; zero for a fixed multiplier."""
    return np.maximum(diagonal, 1e-200) ** -0.5


def solve_cholesky(hessian: Array, rhs: Array, ridge: float = RIDGE) -> Array:
    """Solve by Cholesky factorisation, with a ridge because redundant totals make the Hessian singular."""
    diagonal = hessian.diagonal().copy()
    while ridge < 1:
        np.fill_diagonal(hessian, diagonal + ridge)
        _, solution, failed = lapack.dposv(hessian, rhs)
        if not failed:
            return solution
        ridge *= 100
    return rhs


def solve_sparse_lu(hessian: Matrix, scale: Array, rhs: Array, order: str = "MMD_AT_PLUS_A") -> Array:
    """Solve with a sparse Hessian, to which ``scale`` and the errors' variances give a unit diagonal."""
    hessian = sparse.csc_array(hessian * scale * scale[:, None])
    hessian = hessian + sparse.diags_array(1 + RIDGE - hessian.diagonal())
    return splu(hessian, order, diag_pivot_thresh=0, options={"SymmetricMode": True}).solve(rhs)


def has_sparse_factors(hessian: Matrix) -> bool:
    """Return whether reverse Cuthill-McKee ordering gives a band that is cheap to factor."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    total_count = hessian.shape[0]
    hessian = sparse.csr_array(abs(hessian) + sparse.eye_array(total_count))
    # Dense rows are ordered last, where each widens the band by one.
    if not len(sparse_rows := np.flatnonzero(np.diff(hessian.indptr) < 10 * total_count**0.5)):
        return False
    order = sparse_rows[reverse_cuthill_mckee(hessian[sparse_rows][:, sparse_rows], symmetric_mode=True)]
    band = hessian[order][:, order]
    widths = (
        np.arange(len(order)) - np.minimum.reduceat(band.indices, band.indptr[:-1]) + total_count - len(order)
    )
    flop_count = np.sum(widths**2.0) + (total_count - len(order)) ** 3
    return bool(flop_count < min(_MAX_SPARSE_FLOPS, total_count**3 / 30))


def solve_conjugate_gradients(
    matvec: Callable[[Array], Array], rhs: Array, accuracy: float, max_steps: int
) -> tuple[Array, bool]:
    """Return the solution after at most ``max_steps``, and whether it reached ``accuracy``."""
    operator = LinearOperator((len(rhs), len(rhs)), matvec, dtype=float)
    with np.errstate(all="ignore"):
        solution, status = cg(operator, rhs, rtol=accuracy, maxiter=max_steps)
    return solution, not status


@dataclass
class StepSolver:
    """Solves Newton systems by conjugate gradients, and switches to a factorisation if they are slow."""

    method: Literal["iterative", "iterative_only", "dense", "sparse"] = "iterative"

    def solve_iteratively(
        self,
        matvec: Callable[[Array], Array],
        rhs: Array,
        accuracy: float,
        build_pattern: Callable[[], Matrix] | None = None,
    ) -> Array | None:
        """Return the solution, or None if the caller should factor the Hessian as ``method`` says.

        ``build_pattern`` returns the Hessian's sparsity pattern, if it may be sparse.
        """
        if self.method in ("dense", "sparse"):
            return None
        is_dense_affordable = len(rhs) <= MAX_DENSE_UNKNOWNS
        max_steps = len(rhs) // 30 + 30 if is_dense_affordable else 500
        solution, converged = solve_conjugate_gradients(matvec, rhs, accuracy, max_steps)
        if converged or self.method == "iterative_only":
            return solution
        if build_pattern is not None and has_sparse_factors(build_pattern()):
            self.method = "sparse"
        else:
            self.method = "dense" if is_dense_affordable else "iterative_only"
        return solution if self.method == "iterative_only" else None
