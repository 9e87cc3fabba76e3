"""Row and column totals of a two-way table, as in RAS and GRAS.

With P and N the prior's positive and negative parts, the table is diag(u) P diag(v) - diag(1/u) N diag(1/v).
Only u and v are updated, so the table is read but never written until the end.
"""

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.newton import (
    RIDGE,
    StepSolver,
    compute_jacobi_scale,
    solve_cholesky,
    solve_sparse_lu,
)
from gmeest.entropy.tables.program import BLOCK_SIZE, Matrix, Targets

_MAX_DIRECT_COLUMNS = 150
_MAX_DIRECT_CELLS = 1_000_000
_MAX_LOG_STEP = 10.0
_MAX_LOG_FACTOR = 300.0


class TwoWayCells(ABC):
    """Cells with a multiplier for each row, followed by one for each column.

    The Hessian is ``dispersion`` times a matrix with the Hessian weights off its diagonal and their margins
    on it. ``has_redundant_total`` means that both margins are exact and complete.
    """

    def __init__(self, grid: Grid, has_redundant_total: bool, dispersion: float = 1.0) -> None:
        self.grid = grid
        self.has_redundant_total = has_redundant_total
        self.dispersion = dispersion
        self.sides = (slice(0, grid.shape[0]), slice(grid.shape[0], None))
        # Writing out the Hessian takes a copy of the table.
        is_small = grid.shape[1] <= _MAX_DIRECT_COLUMNS and grid.size <= _MAX_DIRECT_CELLS
        self.solver = StepSolver("dense" if is_small else "iterative")

    @abstractmethod
    def compute_hessian_diagonal(self) -> Array:
        """Return the row sums of the Hessian weights, followed by their column sums."""

    @abstractmethod
    def compute_hessian_weights(self) -> Array:
        """Return a new array of rho |x| / ``dispersion``."""

    @abstractmethod
    def multiply_coupling(self, side: int, vector: Array) -> Array:
        """Multiply ``vector`` by the table of Hessian weights (side 0) or by its transpose (side 1)."""

    @abstractmethod
    def compute_step_limit(self, step: Array) -> float:
        """Return the largest fraction of ``step`` to try."""

    def compute_newton_step(self, gradient: Array, variance: Array, accuracy: float) -> Array:
        """Eliminate the rows, whose block of the Hessian is diagonal, and solve for the columns."""
        rows, columns = self.sides
        diagonal = self.compute_hessian_diagonal()
        scale = compute_jacobi_scale(diagonal + variance / self.dispersion)
        # Raising every row and lowering every column is a null direction, which is projected out.
        null_direction = np.repeat([1.0, -1.0], self.grid.shape) * (scale > 0) * self.has_redundant_total
        mass = diagonal.sum() or 1.0
        rhs = scale * (gradient - null_direction * diagonal * (null_direction @ gradient) / mass)

        def multiply_scaled(side: int, vector: Array) -> Array:
            return scale[self.sides[side]] * self.multiply_coupling(
                side, scale[self.sides[1 - side]] * vector
            )

        reduced_rhs = rhs[columns] - multiply_scaled(1, rhs[rows])
        column_step = self.solver.solve_iteratively(
            lambda v: (1 + RIDGE) * v - multiply_scaled(1, multiply_scaled(0, v)),
            reduced_rhs,
            accuracy,
            None if self.grid.coordinates is None else self._build_sparse_hessian,
        )
        if self.solver.method == "sparse":
            step = scale * solve_sparse_lu(self._build_sparse_hessian(), scale, rhs)
        else:
            column_step = (
                solve_cholesky(self._build_schur_complement(scale), reduced_rhs)
                if column_step is None
                else column_step
            )
            step = scale * np.concatenate([rhs[rows] - multiply_scaled(0, column_step), column_step])
        step -= null_direction * ((null_direction * diagonal) @ step) / mass
        step /= self.dispersion
        return step * self.compute_step_limit(step)

    def _to_matrix(self, cells: Array) -> Matrix:
        if self.grid.coordinates is None:
            return self.grid.reshape_cells(cells)
        return sparse.csr_array((cells, self.grid.coordinates), shape=self.grid.shape)

    def _build_sparse_hessian(self) -> Matrix:
        block = self._to_matrix(self.compute_hessian_weights())
        return sparse.block_array([[None, block], [block.T, None]], format="csr")

    def _build_schur_complement(self, scale: Array) -> Array:
        rows, columns = self.sides
        cells = self.compute_hessian_weights()
        self.grid.scale_cells(cells, (0,), scale[rows])
        self.grid.scale_cells(cells, (1,), scale[columns])
        cells[cells < 1e-100] = 0.0  # products that underflow are very slow
        block = self._to_matrix(cells)
        return np.eye(block.shape[1]) - block.T @ block


class ScaledCells(TwoWayCells):
    """Cells represented by the row factors followed by the column factors.

    The prior is ``prior * level``, without the cells at ``excluded_indices``.
    """

    def __init__(
        self,
        grid: Grid,
        prior: Array,
        has_negative_cells: bool,
        level: float,
        dispersion: float,
        has_redundant_total: bool = False,
        excluded_indices: Array | None = None,
    ) -> None:
        super().__init__(grid, has_redundant_total, dispersion)
        self.prior = prior
        self.owns_positive = has_negative_cells or excluded_indices is not None
        positive = np.maximum(prior, 0.0) if self.owns_positive else prior
        self.negative_indices = np.flatnonzero(prior < 0) if has_negative_cells else np.zeros(0, dtype=int)
        if excluded_indices is not None:
            positive[excluded_indices] = 0.0
            self.negative_indices = np.setdiff1d(self.negative_indices, excluded_indices)
        self.positive = self._to_matrix(positive)
        self.negative = None
        if has_negative_cells:
            self.negative = sparse.csr_array(
                (-prior[self.negative_indices], grid.get_coordinates(self.negative_indices)), shape=grid.shape
            )
        self.log_factors = np.zeros(sum(grid.shape))
        self.sweep_count = 0
        self.base_factors = np.repeat([level, 1.0], grid.shape)
        self.factors = self.base_factors.copy()
        self.inverses = self.base_factors.copy()
        # Each total's positive and negative part, before its own factor. None after the other side changes.
        self._part_cache: list[tuple[Array, Array] | None] = [None, None]

    def set_row_sums(self, row_sums: Array) -> None:
        """Cache the row sums of a non-negative prior, which saves a pass over the table."""
        self._part_cache[0] = row_sums, np.zeros(len(row_sums))

    def _multiply_parts(
        self, side: int, positive_vector: Array, negative_vector: Array
    ) -> tuple[Array, Array]:
        """Multiply P and N by their vectors (side 0), or the transposes of P and N (side 1)."""
        positive = positive_vector @ self.positive if side else self.positive @ positive_vector
        if self.negative is None:
            return positive, np.zeros(len(positive))
        return positive, negative_vector @ self.negative if side else self.negative @ negative_vector

    def _compute_side_totals(self, side: int) -> tuple[Array, Array]:
        """Return the positive and the negative part of each row (side 0) or column (side 1)."""
        parts = self._part_cache[side]
        if parts is None:
            other_slice = self.sides[1 - side]
            parts = self._part_cache[side] = self._multiply_parts(
                side, self.factors[other_slice], self.inverses[other_slice]
            )
        return parts[0] * self.factors[self.sides[side]], parts[1] * self.inverses[self.sides[side]]

    def _compute_signed_totals(self) -> tuple[Array, Array]:
        positive, negative = np.concatenate([self._compute_side_totals(0), self._compute_side_totals(1)], 1)
        return positive, negative

    def multiply_coupling(self, side: int, vector: Array) -> Array:
        side_slice = self.sides[side]
        other_slice = self.sides[1 - side]
        positive_part, negative_part = self._multiply_parts(
            side, self.factors[other_slice] * vector, self.inverses[other_slice] * vector
        )
        return self.factors[side_slice] * positive_part + self.inverses[side_slice] * negative_part

    def compute_totals(self) -> tuple[Array, Array]:
        positive, negative = self._compute_signed_totals()
        return positive - negative, positive + negative

    def find_signs(self) -> tuple[Array, Array]:
        positive, negative = self._compute_signed_totals()
        return positive > 0, negative > 0

    def zero_cells(self, total_mask: Array) -> None:
        self.base_factors[total_mask] = self.factors[total_mask] = self.inverses[total_mask] = 0.0
        self._part_cache = [None, None]

    def compute_step_limit(self, step: Array) -> float:
        """Return the largest fraction of ``step`` to try; zero if the factors would nearly overflow."""
        change = self.dispersion * step
        fraction = 1 / max(1.0, np.abs(change).max() / _MAX_LOG_STEP)
        return fraction if np.abs(self.log_factors + fraction * change).max() < _MAX_LOG_FACTOR else 0.0

    def compute_hessian_diagonal(self) -> Array:
        return self.compute_totals()[1]

    def compute_hessian_weights(self) -> Array:
        cells = self.compute_cells()
        return np.abs(cells, out=cells)

    def compute_remainder(self, step: Array) -> float:
        # exp(a + b) - 1 - a - b = (expm1(a) - a) + (expm1(b) - b) + expm1(a) expm1(b)
        rows, columns = self.sides
        change = self.dispersion * step
        growth = np.expm1(change)
        inverse_growth = np.expm1(-change)
        positive, negative = self._compute_signed_totals()
        remainder = positive @ (growth - change) + negative @ (inverse_growth + change)
        growth = growth * self.factors
        inverse_growth = inverse_growth * self.inverses
        positive, negative = self._multiply_parts(0, growth[columns], inverse_growth[columns])
        return float(remainder + growth[rows] @ positive + inverse_growth[rows] @ negative) / self.dispersion

    def apply_step(self, step: Array) -> None:
        for side, side_slice in enumerate(self.sides):
            if step[side_slice].any():
                self._scale_side(side, self.dispersion * step[side_slice])

    def _scale_side(self, side: int, log_changes: Array) -> None:
        side_slice = self.sides[side]
        log_factors = self.log_factors[side_slice]
        log_factors += log_changes
        ratios = np.exp(log_factors)
        base_factors = self.base_factors[side_slice]
        self.factors[side_slice] = base_factors * ratios
        self.inverses[side_slice] = base_factors / ratios
        self._part_cache[1 - side] = None

    @np.errstate(all="ignore")
    def run_sweeps(self, targets: Targets) -> None:
        """Alternately scale rows and columns to their totals, while the iteration converges quickly.

        The update of a total with a normal error is damped by the cells' fraction of its variance.
        """
        error_variance = targets.sd**2
        is_noisy = error_variance.any()
        has_inequalities = targets.is_inequality.any()
        is_scalable = targets.is_known & (targets.variance == error_variance)
        previous_change = np.inf
        path_length = float(np.abs(self.log_factors).max())  # bounds each log factor
        for half_sweep in range(200):
            side = half_sweep % 2
            side_slice = self.sides[side]
            positive_part, negative_part = self._compute_side_totals(side)
            log_factors = self.log_factors[side_slice]
            target_totals = targets.values[side_slice]
            if is_noisy:
                target_totals = target_totals - error_variance[side_slice] * log_factors / self.dispersion
            change = self._solve_log_factors(target_totals, positive_part, negative_part)
            if has_inequalities:
                # Dykstra's correction: move as near to a factor of one as the limits allow.
                min_change, max_change = (
                    self._solve_log_factors(limits[side_slice], positive_part, negative_part)
                    for limits in targets.limits
                )
                clipped_change = np.fmin(np.fmax(-log_factors, min_change), max_change)
                change = np.where(targets.is_inequality[side_slice], clipped_change, change)
            if is_noisy:
                variance = self.dispersion * (positive_part + negative_part) * np.exp(-np.abs(change))
                change *= variance / (variance + error_variance[side_slice])
            step = np.where(is_scalable[side_slice] & np.isfinite(change), change, 0.0)
            step_size = float(np.abs(step).max())
            if half_sweep and step_size < 0.9 * targets.tolerance:
                return
            path_length += step_size
            if path_length > _MAX_LOG_FACTOR or (half_sweep > 3 and step_size > 0.7 * previous_change):
                return
            if half_sweep > 2:  # Young's over-relaxation, at the observed convergence rate
                relaxation = 2 / (1 + (1 - min(step_size / previous_change, 0.7) ** 2) ** 0.5)
                step *= (
                    np.where(targets.is_inequality[side_slice], 1.0, relaxation)
                    if has_inequalities
                    else relaxation
                )
            if step_size:
                self._scale_side(side, step)
            self.sweep_count += 1 - side
            previous_change = step_size

    def _solve_log_factors(self, target_totals: Array, positive_part: Array, negative_part: Array) -> Array:
        """Return the change in each log factor that gives its target; not finite if none does."""
        if self.negative is None:
            return np.log(target_totals / positive_part)
        return np.log(_compute_gras_factor(target_totals, positive_part, negative_part))

    def compute_cells(self, reuse: bool = False) -> Array:
        """Return the cells. With ``reuse`` they may overwrite the positive part, ending the iteration."""
        rows, columns = self.sides
        if self.grid.coordinates is None:
            table = self.positive if reuse and self.owns_positive else np.empty_like(self.positive)
            _scale_table(self.positive, self.factors[rows], self.factors[columns], table)
            cells = table.ravel(self.grid.order)
        else:
            row_indices, column_indices = self.grid.coordinates
            cells = (
                np.maximum(self.prior, 0.0)
                * self.factors[rows][row_indices]
                * self.factors[columns][column_indices]
            )
        if self.negative is not None:
            row_indices, column_indices = self.grid.get_coordinates(self.negative_indices)
            cells[self.negative_indices] = (
                self.prior[self.negative_indices]
                * self.inverses[rows][row_indices]
                * self.inverses[columns][column_indices]
            )
        return cells


def _scale_table(table: Array, row_factors: Array, column_factors: Array, out: Array) -> None:
    """Write diag(row_factors) table diag(column_factors) to ``out``, in blocks that stay in the cache."""
    if np.isfortran(table):
        _scale_table(table.T, column_factors, row_factors, out.T)
        return
    block_length = BLOCK_SIZE // table.shape[1] + 1
    for start in range(0, len(table), block_length):
        rows = slice(start, start + block_length)
        block = np.multiply(table[rows], column_factors, out=out[rows])
        block *= row_factors[rows, None]


def _compute_gras_factor(target_totals: Array, positive_part: Array, negative_part: Array) -> Array:
    """Solve f * positive_part - negative_part / f = target_totals for f > 0, without cancellation."""
    stable_sum = np.abs(target_totals) + np.hypot(
        target_totals, 2 * np.sqrt(positive_part) * np.sqrt(negative_part)
    )
    return np.where(target_totals < 0, 2 * negative_part / stable_sum, stable_sum / (2 * positive_part))
