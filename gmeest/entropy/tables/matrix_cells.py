"""The general representation of cells, with A as a dense or a sparse matrix."""

from functools import partial

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.tables.newton import (
    MAX_DIRECT_TOTALS,
    RIDGE,
    StepSolver,
    compute_exp_remainder,
    compute_gram,
    compute_jacobi_scale,
    compute_sparse_gram,
    compute_step_limit,
    solve_cholesky,
    solve_sparse_lu,
)
from gmeest.entropy.tables.program import CellBounds, ConflictError, Matrix, TableProgram


class MatrixCells:
    """Cells stored individually, with their log ratios to the prior so that underflow is reversible."""

    def __init__(self, program: TableProgram) -> None:
        self.matrix = program.matrix
        self.abs_matrix = program.abs_matrix
        self.prior = program.prior
        self.transpose = self.matrix.T
        self.dispersion = program.dispersion
        self.sign = np.sign(self.prior).astype(np.int8)
        self.magnitudes = np.abs(self.prior)
        self.log_ratios = np.zeros(len(self.prior))
        self.solver = StepSolver("dense" if self.matrix.shape[0] <= MAX_DIRECT_TOTALS else "iterative")

    @cached_property
    def squared_matrix(self) -> Matrix:
        """The squares of the entries of A."""
        is_binary = sparse.issparse(self.matrix) and (self.abs_matrix.data == 1).all()
        return self.abs_matrix if is_binary else self.matrix**2

    def compute_cells(self) -> Array:
        return self.sign * self.magnitudes

    def compute_log_change(self, step: Array) -> Array:
        """Return the change in each cell's log ratio under ``step``."""
        change = self.transpose @ step
        change *= self.sign
        change *= self.dispersion
        return change

    def compute_totals(self) -> tuple[Array, Array]:
        return self.matrix @ (self.sign * self.magnitudes), self.abs_matrix @ self.magnitudes

    def find_signs(self) -> tuple[Array, Array]:
        net = self.matrix @ self.sign
        gross = self.abs_matrix @ np.abs(self.sign)
        return gross + net > 1e-14 * gross, gross - net > 1e-14 * gross

    def zero_cells(self, total_mask: Array) -> None:
        cells = self.abs_matrix.T @ total_mask.astype(float) > 0
        self.sign[cells] = 0.0
        self.magnitudes[cells] = 0.0
        self.log_ratios[cells] = -np.inf

    def compute_bound_multipliers(self) -> Array | None:
        """Return the multiplier of each cell's bound, or None if there are no bounds."""
        return None

    def compute_hessian_weights(self, accuracy: float) -> Array:
        return self.magnitudes * self.dispersion

    def compute_newton_step(self, gradient: Array, variance: Array, accuracy: float) -> Array:
        weights = self.compute_hessian_weights(accuracy)
        step = self._solve_iterative(weights, gradient, variance, accuracy)
        if step is None:
            step = self._solve_direct(weights, gradient, variance)
        return step * self.compute_step_limit(step)

    def compute_step_limit(self, step: Array) -> float:
        """Return the largest fraction of ``step`` to try."""
        return compute_step_limit(self.compute_log_change(step), self.log_ratios)

    def _solve_direct(self, weights: Array, gradient: Array, variance: Array) -> Array:
        """Return the Newton step from a factorisation of the Hessian."""
        hessian = (compute_sparse_gram if self.solver.method == "sparse" else compute_gram)(
            self.matrix, weights
        )
        scale = compute_jacobi_scale(hessian.diagonal() + variance)
        if self.solver.method == "sparse":
            return scale * solve_sparse_lu(hessian, scale, scale * gradient)
        hessian *= scale
        hessian *= scale[:, None]
        np.fill_diagonal(hessian, 1.0)
        return scale * solve_cholesky(hessian, scale * gradient)

    def _solve_iterative(
        self, weights: Array, gradient: Array, variance: Array, accuracy: float
    ) -> Array | None:
        if self.solver.method in ("dense", "sparse"):
            return None
        scale = compute_jacobi_scale(self.squared_matrix @ weights + variance)
        diagonal = np.where(scale > 0, variance, 0.0) * scale**2 + RIDGE
        step = self.solver.solve_iteratively(
            lambda v: scale * (self.matrix @ (weights * (self.transpose @ (scale * v)))) + diagonal * v,
            scale * gradient,
            accuracy,
            partial(compute_sparse_gram, self.abs_matrix, self.magnitudes)
            if sparse.issparse(self.matrix)
            else None,
        )
        return None if step is None else scale * step

    def compute_remainder(self, step: Array) -> float:
        remainder = compute_exp_remainder(
            self.compute_log_change(step), self.magnitudes, self.prior, self.log_ratios
        )
        remainder /= self.dispersion
        return float(remainder.sum())

    def apply_step(self, step: Array) -> None:
        self.log_ratios += self.compute_log_change(step)
        np.exp(self.log_ratios, out=self.magnitudes)
        self.magnitudes *= np.abs(self.prior)


class BoundedCells(MatrixCells):
    """Cells clipped to their bounds. ``log_ratios`` holds the values before clipping."""

    def __init__(self, program: TableProgram, bounds: CellBounds) -> None:
        super().__init__(program)
        self.bounds = bounds
        self.base = np.abs(self.prior)  # zero once a cell is forced to zero
        with np.errstate(divide="ignore"):
            divisors = np.where(self.base > 0, self.base, 1.0)
            self.min_logs = np.log(bounds.lower / divisors)
            self.max_logs = np.log(bounds.upper / divisors)
        self.is_uncapped = np.isinf(self.max_logs)
        self._update_magnitudes()

    def _clip(self, log_ratios: Array) -> Array:
        return np.minimum(np.maximum(log_ratios, self.min_logs), self.max_logs)

    def _update_magnitudes(self) -> None:
        self.clipped_logs = self._clip(self.log_ratios)
        self.magnitudes = self.base * np.exp(self.clipped_logs)

    def zero_cells(self, total_mask: Array) -> None:
        is_conflicting = total_mask & (self.abs_matrix @ (self.bounds.lower * (self.base > 0)) > 0)
        if is_conflicting.any():
            raise ConflictError(np.flatnonzero(is_conflicting)[:1])
        is_zeroed = self.abs_matrix.T @ total_mask.astype(float) > 0
        self.sign[is_zeroed] = 0
        self.base[is_zeroed] = 0.0
        self._update_magnitudes()

    def compute_hessian_weights(self, accuracy: float) -> Array:
        """A clipped cell has no curvature. It keeps a vanishing fraction, so that the step stays finite."""
        weights = super().compute_hessian_weights(accuracy)
        weights[self.clipped_logs != self.log_ratios] *= accuracy**2
        return weights

    def compute_step_limit(self, step: Array) -> float:
        if not self.is_uncapped.any():
            return 1.0
        return compute_step_limit(self.compute_log_change(step) * self.is_uncapped, self.log_ratios)

    def compute_remainder(self, step: Array) -> float:
        """Integrate the change in |x_c| along the step: exponential within the bounds, flat beyond."""
        log_ratios = self.log_ratios + self.compute_log_change(step)
        clipped_logs = self._clip(log_ratios)
        change = clipped_logs - self.clipped_logs
        remainder = compute_exp_remainder(change, self.magnitudes, self.base, self.clipped_logs)
        remainder += (remainder + self.magnitudes * change) * (log_ratios - clipped_logs)
        remainder /= self.dispersion
        return float(remainder.sum())

    def apply_step(self, step: Array) -> None:
        self.log_ratios += self.compute_log_change(step)
        self._update_magnitudes()

    def compute_cells(self) -> Array:
        return self.sign * np.clip(self.magnitudes, self.bounds.lower, self.bounds.upper)

    def compute_bound_multipliers(self) -> Array:
        return self.sign * (self.clipped_logs - self.log_ratios) / self.dispersion


def build_cells(program: TableProgram) -> MatrixCells:
    """Return the program's cells at the prior."""
    return MatrixCells(program) if program.bounds is None else BoundedCells(program, program.bounds)
