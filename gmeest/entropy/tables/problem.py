"""A balancing problem in structured form, from which the matrix A is built only on demand."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.tables.grid import Axes, Grid
from gmeest.entropy.tables.program import CellBounds, Matrix, TableProgram, Targets
from gmeest.errors import GMEError

MAX_MATRIX_CELLS = 25_000_000


@dataclass(frozen=True)
class Constraint:
    """A block of totals: the margin over ``axes``, or ``matrix`` times that margin.

    If ``axes`` is None, ``matrix`` acts on the cells or, with ``acts_on_margins``, on a two-way table's row
    sums followed by its column sums.
    """

    targets: Targets
    axes: Axes | None = None
    matrix: Matrix | None = None
    acts_on_margins: bool = False

    def compute_totals(self, grid: Grid, cells: Array, power: int | None = None) -> Array:
        """Return A x, or |A|**power x if ``power`` is given."""
        if self.acts_on_margins:
            margin_sums = np.concatenate([grid.sum_margin(cells, (0,)), grid.sum_margin(cells, (1,))])
        else:
            margin_sums = cells if self.axes is None else grid.sum_margin(cells, self.axes)
        return (
            margin_sums
            if self.matrix is None
            else (abs(self.matrix) ** power if power else self.matrix) @ margin_sums
        )

    def mask_small_cells(self, grid: Grid, magnitudes: Array, thresholds: Array, mask: Array) -> None:
        """Clear ``mask``, in place, at each cell that contributes at least its threshold to any total."""
        if self.matrix is not None and self.axes is None and not self.acts_on_margins:
            entries = self.matrix.tocoo()
            mask[entries.col[np.abs(entries.data) * magnitudes[entries.col] >= thresholds[entries.row]]] = (
                False
            )
            return
        if self.matrix is not None:
            with np.errstate(divide="ignore"):
                thresholds = 1 / ((1 / thresholds) @ abs(self.matrix))
        margins = [(0,), (1,)] if self.axes is None else [self.axes]
        for axes, margin_thresholds in zip(
            margins, np.split(thresholds, grid.shape[: len(margins) - 1]), strict=True
        ):
            view = grid.reshape_cells(mask)
            view &= grid.reshape_cells(magnitudes) < grid.broadcast_margin(margin_thresholds, axes)

    def build_matrix(self, grid: Grid) -> Matrix:
        """Return this block's rows of A."""
        if self.axes is None:
            return self.matrix @ grid.build_margins_matrix() if self.acts_on_margins else self.matrix
        return (
            grid.build_margin_matrix(self.axes)
            if self.matrix is None
            else self.matrix @ grid.build_margin_matrix(self.axes)
        )


@dataclass(frozen=True)
class BalancingProblem:
    """A table program with its structure.

    Attributes
    ----------
    grid : Grid
    prior : ndarray
        Zero at the fixed cells.
    has_negative_cells : bool
    constraints : sequence of Constraint
    fixed_indices, fixed_values : ndarray
    dispersion : ndarray or float, optional
        rho. If None, `calibrate_prior` chooses it and ``level``.
    level : float
        The program's prior is ``prior * level``.
    row_sums : ndarray, optional
        The sums of ``prior`` along the first axis, if already computed.
    bounds : CellBounds, optional
    """

    grid: Grid
    prior: Array
    has_negative_cells: bool
    constraints: Sequence[Constraint]
    fixed_indices: Array
    fixed_values: Array
    dispersion: Array | float | None = None
    level: float = 1.0
    row_sums: Array | None = None
    bounds: CellBounds | None = None

    def calibrate(self, level: float, dispersion: Array | float, row_sums: Array) -> Self:
        """Return a copy with these fields. It keeps the cached properties, as none depends on them."""
        problem = copy(self)
        vars(problem).update(level=level, dispersion=dispersion, row_sums=row_sums)
        return problem

    @cached_property
    def constraint_slices(self) -> list[slice]:
        """The slice of each constraint in the concatenated totals."""
        offsets = accumulate((len(constraint.targets.values) for constraint in self.constraints), initial=0)
        return [slice(*span) for span in pairwise(offsets)]

    def compute_totals(self, cells: Array, power: int | None = None) -> Array:
        """Return the concatenated totals of all constraints."""
        return np.concatenate(
            [constraint.compute_totals(self.grid, cells, power) for constraint in self.constraints]
        )

    def find_small_cells(self, magnitudes: Array, thresholds: Array) -> Array:
        """Return a mask of the cells that contribute less than the threshold to each of their totals."""
        mask = np.ones(len(magnitudes), dtype=bool)
        for constraint, total_slice in zip(self.constraints, self.constraint_slices, strict=True):
            constraint.mask_small_cells(self.grid, magnitudes, thresholds[total_slice], mask)
        return mask

    @cached_property
    def raw_targets(self) -> Targets:
        """The concatenated targets, before fixed cells are subtracted."""
        return Targets.concatenate([constraint.targets for constraint in self.constraints])

    @cached_property
    def targets(self) -> Targets:
        """The targets of the free cells: `raw_targets` minus the fixed cells' contribution."""
        targets = self.raw_targets
        if not len(self.fixed_indices):
            return targets
        cells = np.zeros(self.grid.size)
        cells[self.fixed_indices] = self.fixed_values
        values = targets.values - self.compute_totals(cells)
        fixed_magnitudes = self.compute_totals(np.abs(cells, out=cells), power=1)
        values[np.abs(values) <= targets.tolerance / 100 * fixed_magnitudes] = 0.0
        return replace(targets, values=values, scale_floor=fixed_magnitudes)

    @cached_property
    def complete_margins(self) -> list[slice]:
        """The slices of the margins whose equalities cover every free cell exactly once."""
        margins = [
            (constraint, total_slice)
            for constraint, total_slice in zip(self.constraints, self.constraint_slices, strict=True)
            if constraint.axes is not None
        ]
        is_unknown = ~self.targets.is_known | self.targets.is_inequality
        return [
            total_slice
            for constraint, total_slice in margins
            if not is_unknown[total_slice].any()
            or not constraint.compute_totals(self.grid, np.abs(self.prior))[is_unknown[total_slice]].any()
        ]

    def build_program(self) -> TableProgram:
        """Return the equivalent `TableProgram`, with A as a sparse matrix."""
        if self.grid.size > MAX_MATRIX_CELLS:
            raise GMEError(
                f"This table has {self.grid.size:,} cells, and the limit is {MAX_MATRIX_CELLS:,} for totals "
                "that conflict or need the general solver, as bounds do. If most cells are zero, pass a "
                "sparse matrix or long data."
            )
        matrix = sparse.vstack(
            [constraint.build_matrix(self.grid) for constraint in self.constraints], format="csr"
        )
        dispersion = 1.0 if self.dispersion is None else self.dispersion
        prior = self.prior if self.level == 1 else self.prior * self.level
        return TableProgram(prior, matrix, self.targets, dispersion, self.bounds)

    @cached_property
    def margin_axes(self) -> list[Axes]:
        """The axes of each constraint if all are ungrouped margins; otherwise an empty list."""
        margin_axes = [
            constraint.axes
            for constraint in self.constraints
            if constraint.axes is not None and constraint.matrix is None
        ]
        return margin_axes if len(margin_axes) == len(self.constraints) else []

    @property
    def is_two_way(self) -> bool:
        """Whether the constraints are exactly the row and column margins of a two-way table."""
        return len(self.grid.shape) == 2 and self.margin_axes == [(0,), (1,)]
