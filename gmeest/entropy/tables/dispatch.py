"""Choose the fastest cell representation for a table's structure. On a stall, use the general one."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest.entropy.tables.dual import maximize_program, solve_dual
from gmeest.entropy.tables.forced_zeros import (
    NO_CELLS,
    SMALL_CELL_FACTOR,
    find_binding_totals,
    find_forced_in_network,
    find_forced_in_program,
    remove_forced_zeros,
)
from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.log_domain import LogDomainCells
from gmeest.entropy.tables.matrix_cells import MatrixCells
from gmeest.entropy.tables.mixed import MixedCells
from gmeest.entropy.tables.newton import MAX_STALLED_STEPS, DualState
from gmeest.entropy.tables.problem import MAX_MATRIX_CELLS, BalancingProblem, Constraint
from gmeest.entropy.tables.program import Matrix, TableProgram, TableSolution
from gmeest.entropy.tables.proportional_fitting import solve_by_sweeps
from gmeest.entropy.tables.two_way import ScaledCells

_MIN_MIXED_CELLS = 50_000


def solve_table(problem: BalancingProblem) -> TableSolution:
    """Solve for the free cells, or raise `ConflictError`."""
    if problem.bounds is not None:
        return solve_dual(problem.build_program())
    solution = _maximize_dual(problem)

    def solve_without(cells: Array) -> TableSolution:
        prior = problem.prior.copy()
        prior[cells] = 0.0
        return solve_table(replace(problem, prior=prior, row_sums=None))

    return remove_forced_zeros(solution, partial(_find_forced_zeros, problem, solution), solve_without)


def _maximize_dual(problem: BalancingProblem) -> TableSolution:
    grid = problem.grid
    targets = problem.targets
    if not isinstance(problem.dispersion, np.ndarray):
        dispersion = problem.dispersion or 1.0
        if problem.is_two_way:
            return _solve_two_way(problem, dispersion)
        if (
            problem.margin_axes
            and not problem.has_negative_cells
            and (targets.is_exact == targets.is_known).all()
        ):
            solution = solve_by_sweeps(grid, problem.prior, problem.level, problem.margin_axes, targets)
            if solution is not None:
                return replace(solution, multipliers=solution.multipliers / dispersion)
        if (cells := _build_mixed_cells(problem, dispersion)) is not None:
            return _finish_iteration(problem, cells, DualState.from_prior(cells, targets))
    elif problem.is_two_way and grid.coordinates is None:
        log_cells = _build_log_domain_cells(problem)
        return _finish_iteration(problem, log_cells, DualState.from_prior(log_cells, targets))
    return maximize_program(problem.build_program())


def _build_log_domain_cells(problem: BalancingProblem) -> LogDomainCells:
    dispersion = 1.0 if problem.dispersion is None else problem.dispersion
    has_redundant_total = bool(problem.targets.is_exact.all())
    return LogDomainCells(
        problem.grid,
        problem.prior,
        problem.has_negative_cells,
        problem.level,
        dispersion,
        has_redundant_total,
    )


def _solve_two_way(problem: BalancingProblem, dispersion: float) -> TableSolution:
    targets = problem.targets
    cells = ScaledCells(
        problem.grid,
        problem.prior,
        problem.has_negative_cells,
        problem.level,
        dispersion,
        bool(targets.is_exact.all()),
    )
    if problem.row_sums is not None and not problem.has_negative_cells:
        cells.set_row_sums(problem.row_sums)
    cells.run_sweeps(targets)
    state = DualState.from_prior(cells, targets)
    if state.infinite_multipliers.any():
        cells.run_sweeps(state.targets)
    state.multipliers = cells.log_factors / dispersion
    # Rounding may leave an inactive inequality's multiplier slightly off zero, with an infeasible sign.
    state.multipliers[targets.is_inequality & (np.abs(cells.log_factors) < 1e-14)] = 0.0
    state.steps = cells.sweep_count
    return _finish_iteration(problem, cells, state)


def _finish_iteration(
    problem: BalancingProblem, cells: ScaledCells | LogDomainCells | MixedCells, state: DualState
) -> TableSolution:
    if not state.maximize_dual(cells, MAX_STALLED_STEPS):
        if not (isinstance(cells, ScaledCells) and problem.grid.coordinates is None):
            return maximize_program(problem.build_program(), state)
        log_cells = _build_log_domain_cells(problem)
        log_cells.zero_cells(state.infinite_multipliers != 0)
        log_cells.apply_step(state.multipliers)
        return _finish_iteration(problem, log_cells, state)
    values = cells.compute_cells(reuse=True)
    forced_indices = NO_CELLS
    if state.infinite_multipliers.any():
        is_unaffected = problem.find_small_cells(values, np.where(state.infinite_multipliers, 0.0, np.inf))
        forced_indices = np.flatnonzero((problem.prior != 0) & ~is_unaffected)
    return TableSolution(values, state.multipliers + state.infinite_multipliers, forced_indices, state.steps)


def _find_forced_zeros(problem: BalancingProblem, solution: TableSolution, threshold: float) -> Array:
    """Return the indices of the forced zeros that ``solution`` does not yet list."""
    grid = problem.grid
    targets = problem.targets
    prior = problem.prior
    is_binding = find_binding_totals(targets, solution.multipliers)
    if not is_binding.any() or _has_spanning_cells(problem, solution.cells):
        return NO_CELLS
    magnitudes = np.abs(solution.cells, out=solution.cells)  # in place, to spare a copy of the table
    scales = targets.compute_min_scales(np.inf)
    if problem.has_negative_cells or not targets.values[is_binding].all():
        scales = np.maximum(scales, problem.compute_totals(magnitudes, power=1))
    is_small = problem.find_small_cells(
        magnitudes, np.where(is_binding, threshold * targets.tolerance * scales, np.inf)
    )
    if problem.has_negative_cells:
        np.negative(magnitudes, out=solution.cells, where=(prior < 0) & (magnitudes > 0))
    is_free = prior != 0
    is_free[solution.forced_indices] = False
    if not (is_small := is_small & is_free).any():
        return NO_CELLS
    constraints = [
        pair
        for pair in zip(problem.constraints, problem.constraint_slices, strict=True)
        if is_binding[pair[1]].any()
    ]
    if len(grid.shape) == 2 and all(
        constraint.acts_on_margins or constraint.axes in ((), (0,), (1,)) for constraint, _ in constraints
    ):
        margin_maps = sparse.vstack(
            [
                _build_margin_map(constraint, grid)[is_binding[total_slice]]
                for constraint, total_slice in constraints
            ],
            format="csc",
        )
        if (counts := np.diff(margin_maps.indptr)).max() <= 1:
            # Unconstrained rows and columns share one node.
            nodes = np.full(len(counts), margin_maps.shape[0])
            nodes[counts > 0] = margin_maps.indices
            return find_forced_in_network(grid, prior, nodes, is_free, is_small)
    if grid.size > MAX_MATRIX_CELLS:
        return NO_CELLS
    return find_forced_in_program(problem.build_program(), solution, threshold)


def _has_spanning_cells(problem: BalancingProblem, cells: Array) -> bool:
    """Return whether the first row and column are large, which connects all totals of a two-way table."""
    if not (problem.is_two_way and problem.grid.coordinates is None):
        return False
    table = problem.grid.reshape_cells(cells)
    targets = problem.targets
    first_row_and_column = np.abs(np.concatenate([table[:, 0], table[0]]))
    return bool(
        first_row_and_column.min()
        > SMALL_CELL_FACTOR
        * targets.tolerance
        * max(np.fmax.reduce(targets.values), first_row_and_column.max())
    )


def _build_mixed_cells(problem: BalancingProblem, dispersion: float) -> MixedCells | None:
    """Return None unless the table is two-way and large, and its totals select at most a quarter of it."""
    grid = problem.grid
    constraints = problem.constraints
    if (
        len(grid.shape) != 2
        or grid.size < _MIN_MIXED_CELLS
        or any(constraint.axes == (0, 1) for constraint in constraints)
    ):
        return None
    cell_matrices = [
        constraint.build_matrix(grid) if constraint.axes is None and not constraint.acts_on_margins else None
        for constraint in constraints
    ]
    selected_indices = np.unique(
        np.concatenate(
            [np.zeros(0, dtype=int), *(matrix.indices for matrix in cell_matrices if matrix is not None)]
        )
    )
    if len(selected_indices) > grid.size / 4:
        return None
    margin_maps = [_build_margin_map(constraint, grid) for constraint in constraints]
    selected_margins = Grid(grid.shape, grid.get_coordinates(selected_indices)).build_margins_matrix()
    blocks = [
        margin_map @ selected_margins if cell_matrix is None else cell_matrix[:, selected_indices]
        for margin_map, cell_matrix in zip(margin_maps, cell_matrices, strict=True)
    ]
    program = TableProgram(
        problem.prior[selected_indices] * problem.level,
        sparse.vstack(blocks, format="csr"),
        problem.targets,
        dispersion,
    )
    scaled = ScaledCells(
        grid,
        problem.prior,
        problem.has_negative_cells,
        problem.level,
        dispersion,
        excluded_indices=selected_indices,
    )
    return MixedCells(
        scaled, sparse.vstack(margin_maps, format="csr"), MatrixCells(program), selected_indices
    )


def _build_margin_map(constraint: Constraint, grid: Grid) -> Matrix:
    """Return the matrix from row and column sums to the totals; zero for totals over selected cells."""
    margin_count = sum(grid.shape)
    if constraint.axes is None:
        return (
            constraint.matrix
            if constraint.acts_on_margins
            else sparse.csr_array((len(constraint.targets.values), margin_count))
        )
    side = constraint.axes[0] if constraint.axes else 0
    margin = sparse.eye_array(grid.shape[side], margin_count, k=side * grid.shape[0], format="csr")
    if not constraint.axes:
        return sparse.csr_array(np.ones((1, grid.shape[0]))) @ margin
    return margin if constraint.matrix is None else constraint.matrix @ margin
