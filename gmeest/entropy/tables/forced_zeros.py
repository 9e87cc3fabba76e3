"""The cells that are zero in every table that meets the totals.

Such cells put the dual's optimum at infinity, so a solver leaves them tiny, as it leaves others whose prior
is tiny. From a solution the large cells may move either way, and the small ones only grow. A small cell is
forced to zero if no such move that keeps the exact totals makes it grow. That depends on the pattern alone.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from gmeest._jit import Array
from gmeest.entropy.tables.feasibility import TIMEOUT_SECONDS
from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.newton import (
    MAX_DENSE_UNKNOWNS,
    MAX_DIRECT_TOTALS,
    compute_gram,
    compute_jacobi_scale,
    solve_conjugate_gradients,
)
from gmeest.entropy.tables.program import Matrix, TableProgram, TableSolution, Targets
from gmeest.errors import GMEError

NO_CELLS = np.zeros(0, dtype=int)
SMALL_CELL_FACTOR = 1e3  # a cell is small below this multiple of the tolerance of each of its totals
_ZERO_TOLERANCE = 1e-7
_SAMPLES_PER_NODE = 16
_MAX_PROJECTED = 2_000_000


def remove_forced_zeros(
    solution: TableSolution, search: Callable[[float], Array], solve_without: Callable[[Array], TableSolution]
) -> TableSolution:
    """Solve again without the forced zeros that ``search(threshold)`` finds among the small cells.

    If the reduced problem is infeasible, one of those cells was needed, and a lower threshold is tried.
    """
    for threshold in (SMALL_CELL_FACTOR, 1.0):
        if not len(cells := search(threshold)):
            break
        try:
            reduced_solution = solve_without(cells)
        except GMEError:
            continue
        forced_indices = np.union1d(reduced_solution.forced_indices, cells)
        return replace(
            reduced_solution,
            forced_indices=forced_indices,
            iterations=solution.iterations + reduced_solution.iterations,
        )
    return solution


def find_binding_totals(targets: Targets, multipliers: Array) -> Array:
    """Return a mask of the totals that are exact, at a limit, or have an error at a bound of its support."""
    is_binding = targets.is_exact | (targets.is_inequality & (multipliers != 0))
    if targets.support is None:
        return is_binding
    variance = targets.compute_error_moments(np.where(targets.is_noisy, multipliers, 0.0))[1]
    return is_binding | (targets.is_noisy & (variance <= _ZERO_TOLERANCE * targets.variance))


def find_forced_in_program(program: TableProgram, solution: TableSolution, threshold: float) -> Array:
    """Return the indices of the forced zeros of a general program that ``solution`` does not yet list."""
    targets = program.targets
    abs_matrix = program.abs_matrix
    magnitudes = np.abs(solution.cells)
    is_binding = find_binding_totals(targets, solution.multipliers)
    scales = np.maximum(
        abs_matrix @ magnitudes, targets.compute_min_scales(abs_matrix @ np.abs(program.prior))
    )
    relative_weights = (is_binding / scales) @ abs_matrix
    is_free = (program.prior != 0) & (relative_weights > 0)
    is_free[solution.forced_indices] = False
    magnitudes *= np.minimum(relative_weights, 1e200)
    is_large = magnitudes >= threshold * targets.tolerance
    if program.bounds is not None:
        is_interior = solution.bound_multipliers == 0
        is_large &= is_interior
        is_free &= is_interior & (program.bounds.lower == 0)
    if not len(small_indices := np.flatnonzero(is_free & ~is_large)):
        return NO_CELLS
    matrix = program.matrix if is_binding.all() else program.matrix[np.flatnonzero(is_binding)]
    return small_indices[
        _find_blocked_cells(matrix, is_large, small_indices, np.sign(program.prior[small_indices]))
    ]


def _find_blocked_cells(matrix: Matrix, is_large: Array, small_indices: Array, signs: Array) -> Array:
    """Return a mask of the small cells that no feasible direction increases."""
    is_blocked = np.zeros(len(small_indices), dtype=bool)
    weights = is_large.astype(float)
    total_count = matrix.shape[0]
    squares = matrix**2
    diagonal = squares @ weights
    scale = compute_jacobi_scale(np.where(diagonal > 0, diagonal, np.maximum(squares.sum(axis=1), 1.0)))
    column_norms = np.sqrt(scale**2 @ squares)[small_indices]
    del squares

    # Usually the large cells can offset any change in a small one. A random vector orthogonal to the
    # large cells' columns identifies the exceptions.
    rng = np.random.default_rng(0)
    null_basis = None
    if total_count <= MAX_DIRECT_TOTALS:
        null_basis = scale[:, None] * _compute_null_space(
            compute_gram(matrix, weights) * scale * scale[:, None]
        )
        probe = null_basis @ rng.normal(size=null_basis.shape[1])
    else:

        def matvec(vector: Array) -> Array:
            return scale * (matrix @ (weights * ((scale * vector) @ matrix)))

        probe = rng.normal(size=total_count)
        probe = scale * (probe - solve_conjugate_gradients(matvec, matvec(probe), 1e-12, 2000)[0])
    if not len(
        candidates := np.flatnonzero(np.abs(probe @ matrix)[small_indices] > _ZERO_TOLERANCE * column_norms)
    ):
        return is_blocked

    columns = sparse.csc_array(matrix[:, small_indices[candidates]]) @ sparse.diags_array(
        (signs / column_norms)[candidates]
    )
    if null_basis is None and total_count <= MAX_DENSE_UNKNOWNS:
        null_basis = scale[:, None] * _compute_null_space(
            compute_gram(matrix, weights) * scale * scale[:, None]
        )
    if null_basis is None or (
        sparse.issparse(matrix) and null_basis.shape[1] * len(candidates) > _MAX_PROJECTED
    ):
        is_blocked[candidates] = _solve_blocking_program(
            columns, sparse.csr_array(matrix)[:, np.flatnonzero(is_large)]
        )
        return is_blocked
    projections = columns.T @ null_basis
    projections /= np.abs(projections).max(axis=1, keepdims=True)
    projections[np.abs(projections) < _ZERO_TOLERANCE] = 0.0
    _, first, inverse = np.unique(projections.round(9), axis=0, return_index=True, return_inverse=True)
    is_blocked[candidates] = _solve_blocking_program(
        sparse.csr_array(projections[first].T), sparse.csr_array((projections.shape[1], 0))
    )[inverse]
    return is_blocked


def _compute_null_space(matrix: Array) -> Array:
    """Return a null-space basis by pivoted Cholesky factorisation. Unlike eigenvectors, it is sparse."""
    factor, order, rank, _ = lapack.dpstrf(matrix, tol=1e-11)
    basis = np.empty((len(matrix), len(matrix) - rank))
    basis[order[rank:] - 1] = np.eye(len(matrix) - rank)
    if rank:
        basis[order[:rank] - 1] = -solve_triangular(factor[:rank, :rank], factor[:rank, rank:])
    return basis


def _solve_blocking_program(columns: Matrix, free_columns: Matrix) -> Array:
    """Return a mask of the u that must be zero if columns @ u + free_columns @ d = 0 and u >= 0.

    The mask is all False on timeout.
    """
    from scipy.optimize import linprog

    # Each u is the sum of two parts. Moves may be scaled up, so the first part is 1 unless it must be 0.
    column_count = columns.shape[1]
    free_count = free_columns.shape[1]
    result = linprog(
        np.repeat([-1.0, 0.0], [column_count, column_count + free_count]),
        A_eq=sparse.hstack([columns, columns, free_columns]),
        b_eq=np.zeros(columns.shape[0]),
        bounds=np.repeat(
            [(0, 1), (0, np.inf), (-np.inf, np.inf)], [column_count, column_count, free_count], axis=0
        ),
        options={"time_limit": TIMEOUT_SECONDS},
    )
    return result.x[:column_count] < 0.5 if result.success else np.zeros(column_count, dtype=bool)


def find_forced_in_network(grid: Grid, prior: Array, nodes: Array, is_free: Array, is_small: Array) -> Array:
    """Return the forced zeros of a two-way table whose rows and columns each belong to one total.

    ``nodes`` gives that total. A cell is an edge from its row's node to its column's node, and it can
    increase only if it lies on a cycle.
    """
    from scipy.sparse.csgraph import connected_components

    def merge_components(nodes: Array, cells: Array) -> Array:
        rows, columns = grid.get_coordinates(cells)
        tails = nodes[rows]
        heads = nodes[grid.shape[0] + columns]
        is_positive = prior[cells] > 0
        is_large = ~is_small[cells]
        is_forward = is_positive | is_large
        is_backward = ~is_positive | is_large
        edges = np.r_[tails[is_forward], heads[is_backward]], np.r_[heads[is_forward], tails[is_backward]]
        graph = sparse.csr_array((np.ones(len(edges[0]), dtype=bool), edges), shape=(nodes.max() + 1,) * 2)
        return connected_components(graph, connection="strong")[1][nodes]

    def find_crossing_cells(nodes: Array) -> Array:
        rows = grid.broadcast_margin(nodes[: grid.shape[0]], (0,))
        columns = grid.broadcast_margin(nodes[grid.shape[0] :], (1,))
        return np.flatnonzero(((rows != columns) & grid.reshape_cells(is_free)).ravel(grid.order))

    # A sample of a large table closes most cycles, which leaves few cells to look at.
    if grid.size > 4 * (sample_size := _SAMPLES_PER_NODE * len(nodes)):
        sample = np.random.default_rng(0).integers(grid.size, size=sample_size)
        nodes = merge_components(nodes, sample[is_free[sample]])
    cells = find_crossing_cells(nodes)
    return find_crossing_cells(merge_components(nodes, cells)) if len(cells) else cells
