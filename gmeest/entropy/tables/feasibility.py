"""Identification of a jointly infeasible subset of the totals."""

import time

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest.entropy.tables.program import ConflictError, Matrix, TableProgram

TIMEOUT_SECONDS = 30.0
_CELLS_PER_TOTAL = 4
_MAX_PRUNED = 40
_CANDIDATE_COUNT = 1000


def check_feasible(
    program: TableProgram,
    importance: Array,
    violations: Array | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> bool:
    """Raise `ConflictError` if the totals are infeasible. Return False on timeout, otherwise True.

    The linear program minimises the largest relative violation, and its nonzero multipliers identify one
    conflicting set. It is solved by column generation, starting from the cells of greatest ``importance`` in
    each total. In a large problem the totals with the largest ``violations`` are tried first.
    """
    targets = program.targets
    lower, upper = targets.limits
    row_indices = np.flatnonzero(np.isfinite(lower) | np.isfinite(upper))
    if not len(row_indices):
        return True
    matrix = sparse.csr_array(program.matrix)[row_indices] @ sparse.diags_array(np.sign(program.prior))
    scales = targets.compute_min_scales(program.abs_matrix @ np.abs(program.prior))[row_indices]
    if (target_scales := targets.compute_min_scales(0.0)[row_indices]).max() > 1e-300:
        # A zero target over tiny cells would dwarf the other totals that those cells are in.
        scales = np.maximum(scales, 1e-3 * target_scales[target_scales > 1e-300].min())
    matrix = sparse.diags_array(1 / scales) @ matrix
    lower = lower[row_indices] / scales
    upper = upper[row_indices] / scales
    # The variables are the magnitudes above their lower bounds, scaled to give unit columns.
    column_norms = np.maximum(np.sqrt((matrix**2).sum(axis=0)), 1e-300)
    capacities = np.full(len(column_norms), np.inf)
    if program.bounds is not None:
        lower -= matrix @ program.bounds.lower
        upper -= matrix @ program.bounds.lower
        capacities = (program.bounds.upper - program.bounds.lower) * column_norms
    matrix = matrix @ sparse.diags_array(1 / column_norms)

    # Deterministic jitter breaks ties, which would otherwise select the same few cells.
    jitter = np.random.default_rng(0).uniform(0.5, 1.0, len(importance))
    is_selected = _select_top_cells(matrix, importance * jitter) | _select_top_cells(matrix, jitter)
    is_selected |= np.isfinite(capacities)
    deadline = time.monotonic() + timeout

    def find_conflict(subset: Array) -> Array | None:
        submatrix = matrix[subset]
        while (remaining_time := deadline - time.monotonic()) > 0:
            violation, multipliers = _minimize_violation(
                submatrix[:, is_selected],
                lower[subset],
                upper[subset],
                capacities[is_selected],
                remaining_time,
            )
            if violation <= targets.tolerance / 2:
                break
            reduced_costs = np.where(is_selected, 0.0, multipliers @ submatrix)
            if not (is_improving := reduced_costs > 1e-12).any():
                return subset[np.abs(multipliers) > 1e-12 * np.abs(multipliers).max()]
            is_selected[is_improving & _select_top_cells(submatrix, reduced_costs * jitter)] = True
        return None

    conflict = None
    if violations is not None and len(row_indices) > 4 * _CANDIDATE_COUNT:
        conflict = find_conflict(np.sort(np.argsort(violations[row_indices])[-_CANDIDATE_COUNT:]))
    if conflict is None and (conflict := find_conflict(np.arange(len(row_indices)))) is None:
        return time.monotonic() < deadline
    # Deletion filter: drop each total without which the rest are still infeasible.
    for row in conflict[::-1] if 1 < len(conflict) <= _MAX_PRUNED else ():
        if (
            len(conflict) > 1
            and row in conflict
            and (smaller_conflict := find_conflict(conflict[conflict != row])) is not None
        ):
            conflict = smaller_conflict
    raise ConflictError(row_indices[conflict])


def check_certificate(program: TableProgram, multipliers: Array) -> None:
    """Raise `ConflictError` if the diverging ``multipliers`` prove that the totals are infeasible.

    By Farkas's lemma a direction d does if d' A x < d' b for every x within the bounds. The candidates are
    the signs of the largest multipliers, which suit margins, and the multipliers, which suit bounded cells.
    """
    lower, upper = program.targets.limits
    limits = np.where(multipliers > 0, lower, upper)
    is_usable = np.isfinite(limits) & (multipliers != 0)
    limits[~is_usable] = 0.0
    min_magnitudes, max_magnitudes = program.bounds or (0.0, np.inf)

    def is_certificate(direction: Array) -> bool:
        slopes = np.sign(program.prior) * (direction @ program.matrix)
        terms = slopes * np.where(slopes > 0, max_magnitudes, min_magnitudes)
        rounding = program.targets.tolerance * np.abs(direction) @ np.abs(limits)
        return direction @ limits - terms.sum() > rounding + program.targets.tolerance * np.abs(terms).sum()

    finite_multipliers = np.where(is_usable & np.isfinite(multipliers), multipliers, 0.0)
    thresholds = np.abs(finite_multipliers).max() * 0.7 ** np.arange(1, 16)
    candidates = [np.sign(multipliers) * (is_usable & (np.abs(multipliers) > t)) for t in thresholds]
    if np.count_nonzero(finite_multipliers) <= _MAX_PRUNED:
        candidates.append(finite_multipliers)
    for direction in filter(is_certificate, candidates):
        # A zero target is needed only if, without it, one of its cells could increase d' A x.
        is_finite = np.isfinite(multipliers)
        is_increasing = np.sign(program.prior) * ((direction * is_finite) @ program.matrix) > 0
        direction = direction * (is_finite | (program.abs_matrix @ is_increasing > 0))
        indices = np.flatnonzero(direction)
        for index in indices if len(indices) <= _MAX_PRUNED else ():
            reduced_direction = np.where(np.arange(len(direction)) == index, 0.0, direction)
            if is_certificate(reduced_direction):
                direction = reduced_direction
        raise ConflictError(np.flatnonzero(direction))


def _select_top_cells(matrix: Matrix, score: Array) -> Array:
    """Return a mask of the highest-scoring cells of each total."""
    is_selected = np.zeros(len(score), dtype=bool)
    cells_per_total = max(_CELLS_PER_TOTAL, 2000 // matrix.shape[0])
    for cells in np.split(matrix.indices, matrix.indptr[1:-1]):
        is_selected[
            cells
            if len(cells) <= cells_per_total
            else cells[np.argpartition(score[cells], -cells_per_total)[-cells_per_total:]]
        ] = True
    return is_selected


def _minimize_violation(
    matrix: Matrix, lower: Array, upper: Array, capacities: Array, timeout: float
) -> tuple[float, Array]:
    """Minimise t subject to lower - t <= A x <= upper + t and 0 <= x <= capacities.

    Return t and the multipliers. Both are zero on timeout.
    """
    from scipy.optimize import linprog

    total_count, cell_count = matrix.shape
    limits = np.r_[upper, -lower]
    is_finite = np.isfinite(limits)
    inequalities = sparse.hstack([sparse.vstack([matrix, -matrix]), -np.ones((2 * total_count, 1))], "csr")
    result = linprog(
        np.r_[np.zeros(cell_count), 1.0],
        A_ub=inequalities[is_finite],
        b_ub=limits[is_finite],
        bounds=np.column_stack([np.zeros(cell_count + 1), np.r_[capacities, np.inf]]),
        options={
            "time_limit": timeout,
            "primal_feasibility_tolerance": 1e-10,
            "dual_feasibility_tolerance": 1e-10,
        },
    )
    if not result.success:
        return 0.0, np.zeros(total_count)
    marginals = np.zeros(2 * total_count)
    marginals[is_finite] = result.ineqlin.marginals
    return result.fun, marginals[:total_count] - marginals[total_count:]
