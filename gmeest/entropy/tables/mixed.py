"""A representation of a large two-way table under general totals that does not build A.

Most totals sum entire rows and columns (margins, groups, account balances), so their multipliers only scale
rows and columns. The few cells that other totals select are stored individually.
"""

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.tables.matrix_cells import MatrixCells
from gmeest.entropy.tables.newton import RIDGE, StepSolver, compute_jacobi_scale
from gmeest.entropy.tables.program import Matrix
from gmeest.entropy.tables.two_way import ScaledCells


class MixedCells:
    """The ``scaled`` bulk of the table, and the ``selected`` cells at ``selected_indices``.

    ``margin_matrix`` maps the bulk's row sums, followed by its column sums, to the totals.
    """

    def __init__(
        self, scaled: ScaledCells, margin_matrix: Matrix, selected: MatrixCells, selected_indices: Array
    ) -> None:
        self.scaled = scaled
        self.margin_matrix = margin_matrix
        self.selected = selected
        self.selected_indices = selected_indices
        self.solver = StepSolver()

    def compute_totals(self) -> tuple[Array, Array]:
        net, gross = self.scaled.compute_totals()
        selected_net, selected_gross = self.selected.compute_totals()
        return self.margin_matrix @ net + selected_net, abs(self.margin_matrix) @ gross + selected_gross

    def find_signs(self) -> tuple[Array, Array]:
        has_positive, has_negative = self.scaled.find_signs()
        selected_positive, selected_negative = self.selected.find_signs()
        plus = self.margin_matrix > 0
        minus = self.margin_matrix < 0
        return (
            plus @ has_positive | minus @ has_negative | selected_positive,
            plus @ has_negative | minus @ has_positive | selected_negative,
        )

    def zero_cells(self, total_mask: Array) -> None:
        self.scaled.zero_cells(total_mask @ abs(self.margin_matrix) > 0)
        self.selected.zero_cells(total_mask)

    def compute_newton_step(self, gradient: Array, variance: Array, accuracy: float) -> Array:
        """Solve by conjugate gradients. If they are slow the step is zero, and the iteration stalls."""
        scaled = self.scaled
        margin_matrix = self.margin_matrix
        selected = self.selected
        magnitudes = scaled.compute_totals()[1]
        scale = compute_jacobi_scale(
            scaled.dispersion * (margin_matrix**2 @ magnitudes + selected.matrix**2 @ selected.magnitudes)
            + variance
        )
        diagonal = np.where(scale > 0, variance, 0.0) * scale**2 + RIDGE

        def matvec(vector: Array) -> Array:
            step = scale * vector
            log_changes = step @ margin_matrix
            coupled = np.concatenate(
                [scaled.multiply_coupling(side, log_changes[scaled.sides[1 - side]]) for side in (0, 1)]
            )
            total_changes = margin_matrix @ (magnitudes * log_changes + coupled) + selected.matrix @ (
                selected.magnitudes * (selected.transpose @ step)
            )
            return scaled.dispersion * scale * total_changes + diagonal * vector

        solution = self.solver.solve_iteratively(matvec, scale * gradient, accuracy)
        step = np.zeros(len(scale)) if solution is None else scale * solution
        return step * min(scaled.compute_step_limit(step @ margin_matrix), selected.compute_step_limit(step))

    def compute_remainder(self, step: Array) -> float:
        return self.scaled.compute_remainder(step @ self.margin_matrix) + self.selected.compute_remainder(
            step
        )

    def apply_step(self, step: Array) -> None:
        self.scaled.apply_step(step @ self.margin_matrix)
        self.selected.apply_step(step)

    def compute_cells(self, reuse: bool = False) -> Array:
        """Return the cells, as `ScaledCells.compute_cells` does."""
        cells = self.scaled.compute_cells(reuse)
        cells[self.selected_indices] = self.selected.compute_cells()
        return cells
