"""Solve the primal table program with cvxpy, as an independent check on the dual solver."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest.entropy.solvers.conic import FEASIBILITY_TOLERANCE, solve_conic_problem
from gmeest.entropy.tables.feasibility import check_feasible
from gmeest.entropy.tables.matrix_cells import build_cells
from gmeest.entropy.tables.newton import DualState
from gmeest.entropy.tables.program import CellBounds, Matrix, TableProgram, TableSolution, Targets
from gmeest.errors import ConvergenceError, GMEError

MAX_CELLS = 20_000
_LARGE_RATIO = 100.0


def validate_size(cell_count: int) -> None:
    """Raise `GMEError` for a program that would take cvxpy minutes."""
    if cell_count > MAX_CELLS:
        raise GMEError(
            f"method='cvxpy' is limited to {MAX_CELLS:,} unknowns, and this problem has {cell_count:,}. "
            "Use method='dual'."
        )


def solve_primal(program: TableProgram) -> TableSolution:
    """Solve to about 1e-7. Only the cells of a zero target are reported as forced to zero."""
    validate_size(int(np.count_nonzero(program.prior)))

    cells = build_cells(program)
    state = DualState.from_prior(cells, program.targets)
    targets = state.targets
    is_free = cells.sign != 0
    row_indices = np.flatnonzero(targets.is_known)
    values = np.zeros(len(is_free))
    multipliers = state.infinite_multipliers.copy()
    forced_indices = np.flatnonzero(~is_free & (program.prior != 0))
    if not (len(row_indices) and is_free.any()):
        check_feasible(program, cells.magnitudes)
        return TableSolution(
            cells.compute_cells(), multipliers, forced_indices, 0, cells.compute_bound_multipliers()
        )

    # Each total is divided by its size.
    prior = program.prior[is_free]
    scales = np.maximum(cells.compute_totals()[1], state.min_scales)[row_indices]
    matrix = sparse.csr_array(program.matrix)[row_indices][:, is_free] @ sparse.diags_array(prior)
    weights = (np.abs(program.prior) / program.dispersion)[is_free]
    ratio_bounds = program.bounds and CellBounds(
        *(bound[is_free] / np.abs(prior) for bound in program.bounds)
    )
    solve = partial(_solve_ratios, matrix, weights, targets, row_indices, scales, ratio_bounds)
    solution = solve(np.ones(len(prior)))
    # Clarabel stops early on unknowns far above one, so a first answer sets the units for a second.
    if solution is not None and solution[0].max() > _LARGE_RATIO:
        solution = solve(np.maximum(solution[0], 1.0))
    if solution is None:
        check_feasible(program, cells.magnitudes)
        raise ConvergenceError("cvxpy did not converge. Use method='dual'.")
    values[is_free] = prior * solution[0]
    multipliers[row_indices] = solution[1]
    cells.apply_step(np.where(np.isfinite(multipliers), multipliers, 0.0))
    return TableSolution(values, multipliers, forced_indices, solution[2], cells.compute_bound_multipliers())


def _solve_ratios(
    matrix: Matrix,
    weights: Array,
    targets: Targets,
    row_indices: Array,
    scales: Array,
    ratio_bounds: CellBounds | None,
    units: Array,
) -> tuple[Array, Array, int] | None:
    """Return the ratios x / q, the multipliers and the iteration count. The variables are x / q / units."""
    import cvxpy as cp

    unknowns = cp.Variable(len(units))
    weights = weights * units
    errors, penalty, constraints = _build_error_terms(targets, row_indices, scales)
    if ratio_bounds is not None:
        constraints += _build_limits(unknowns, ratio_bounds.lower / units, ratio_bounds.upper / units)
    totals = matrix @ sparse.diags_array(units) @ unknowns
    residuals = cp.multiply(1 / scales, totals + errors - targets.values[row_indices])
    entropy = weights @ (1 / units - cp.entr(unknowns) + cp.multiply(np.log(units) - 1, unknowns))
    problem = cp.Problem(cp.Minimize((entropy + penalty) / weights.mean()), [residuals == 0, *constraints])
    status = solve_conic_problem(problem)
    if not status.is_optimal:
        return None
    multipliers = -problem.constraints[0].dual_value * weights.mean() / scales
    lower, upper = (limits[row_indices] for limits in targets.limits)
    slack = np.where(multipliers > 0, totals.value - lower, upper - totals.value)
    multipliers[targets.is_inequality[row_indices] & (slack > FEASIBILITY_TOLERANCE * scales)] = 0.0
    return units * np.maximum(np.asarray(unknowns.value), 0.0), multipliers, status.iterations


def _build_limits(variable: Any, lower: Array, upper: Array) -> list[Any]:
    """Return the finite ones of the constraints lower <= variable <= upper."""
    has_lower = np.isfinite(lower)
    has_upper = np.isfinite(upper)
    constraints = [variable[has_lower] >= lower[has_lower]] if has_lower.any() else []
    return constraints + ([variable[has_upper] <= upper[has_upper]] if has_upper.any() else [])


def _build_error_terms(targets: Targets, row_indices: Array, scales: Array) -> tuple[Any, Any, list[Any]]:
    """Return the totals' errors, their part of the objective, and the constraints on them."""
    import cvxpy as cp

    identity = sparse.eye_array(len(row_indices), format="csc")
    errors: Any = 0.0
    penalty: Any = 0.0
    constraints = []
    if (is_normal := targets.sd[row_indices] > 0).any():
        scores = cp.Variable(int(is_normal.sum()))
        errors += identity[:, is_normal] @ cp.multiply(targets.sd[row_indices][is_normal], scores)
        penalty += cp.sum_squares(scores) / 2
    if targets.support is not None and (has_support := targets.support[row_indices].any(axis=1)).any():
        points = targets.support[row_indices][has_support]
        weights = cp.Variable(points.shape)
        errors += identity[:, has_support] @ cp.sum(cp.multiply(weights, points), axis=1)
        penalty -= cp.sum(cp.entr(weights))
        constraints.append(cp.sum(weights, axis=1) == 1)
    if targets.intervals is not None and (is_inequality := targets.is_inequality[row_indices]).any():
        offsets = cp.Variable(int(is_inequality.sum()))
        errors -= identity[:, is_inequality] @ cp.multiply(scales[is_inequality], offsets)
        constraints += _build_limits(offsets, *(targets.intervals[row_indices].T / scales)[:, is_inequality])
    return errors, penalty, constraints
