"""The balanced-table estimator: solve a calibrated problem, and verify its totals."""

from dataclasses import replace

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.solvers.conic import FEASIBILITY_TOLERANCE
from gmeest.entropy.tables.calibration import compute_grand_totals
from gmeest.entropy.tables.dispatch import solve_table
from gmeest.entropy.tables.primal import solve_primal, validate_size
from gmeest.entropy.tables.problem import BalancingProblem
from gmeest.entropy.tables.program import TableSolution, compute_cross_entropy, split_blocks
from gmeest.errors import ConvergenceError


def solve_balancing(problem: BalancingProblem, method: str = "dual") -> TableSolution:
    """Solve a calibrated problem. The returned cells include the fixed ones."""
    offsets: Array | float = 0.0
    if method == "cvxpy":
        validate_size(int(np.count_nonzero(problem.prior)))
        solution = solve_primal(problem.build_program())
    else:
        reconciled_problem, offsets = _reconcile_margins(problem)
        solution = solve_table(reconciled_problem)
    solution.cells[problem.fixed_indices] = problem.fixed_values
    return replace(solution, multipliers=_center_multipliers(problem, solution.multipliers + offsets))


def _reconcile_margins(problem: BalancingProblem) -> tuple[BalancingProblem, Array | float]:
    """Return an equivalent problem whose complete margins have equal sums, and the multipliers' offsets.

    Margins that disagree by many standard deviations otherwise need huge multipliers, which cancel in every
    cell and lose precision.
    """
    margins = problem.complete_margins
    targets = problem.targets
    if len(margins) < 2 or not targets.sd.any() or targets.support is not None:
        return problem, 0.0
    grand_totals, variances, pooled_total = compute_grand_totals(problem)
    shifts = np.divide(
        grand_totals - pooled_total, variances, out=np.zeros(len(grand_totals)), where=variances > 0
    )
    shifts[variances.argmin()] -= shifts.sum()
    offsets = np.zeros(len(targets.values))
    for total_slice, shift in zip(margins, shifts, strict=True):
        offsets[total_slice] = shift * ~targets.is_inequality[total_slice]
    constraints = [
        replace(
            constraint,
            targets=replace(
                constraint.targets, values=constraint.targets.values - (offsets * targets.sd**2)[total_slice]
            ),
        )
        for constraint, total_slice in zip(problem.constraints, problem.constraint_slices, strict=True)
    ]
    return replace(problem, constraints=constraints), offsets


def verify_totals(problem: BalancingProblem, solution: TableSolution, method: str) -> Array:
    """Recompute the totals from the solved cells. Raise `ConvergenceError` if one is violated."""
    raw_targets = problem.raw_targets
    fitted_totals = problem.compute_totals(solution.cells)
    tolerance = 10 * max(raw_targets.tolerance, FEASIBILITY_TOLERANCE if method == "cvxpy" else 0.0)
    violations = np.abs(fitted_totals - fitted_totals.clip(*raw_targets.limits)) * ~raw_targets.is_noisy
    min_scales = np.fmax(np.abs(raw_targets.values), problem.targets.compute_min_scales(np.inf))
    if not (violations <= tolerance * min_scales).all():
        magnitudes = problem.compute_totals(np.abs(solution.cells), power=1)
        if not (violations <= tolerance * np.maximum(magnitudes, min_scales)).all():
            raise ConvergenceError(
                f"Rounding errors left an exact total with a residual of {violations.max():.3g}."
            )
    return fitted_totals


def _center_multipliers(problem: BalancingProblem, multipliers: Array) -> Array:
    """Normalise the multipliers of exact, complete margins, which are identified only up to a constant.

    Every such margin after the first gets a weighted mean of zero.
    """
    targets = problem.targets
    multipliers = multipliers.copy()
    margins = [
        total_slice for total_slice in problem.complete_margins if not targets.variance[total_slice].any()
    ]
    for total_slice in margins[1:]:
        weights = np.abs(targets.values[total_slice])
        if (is_nonzero := weights > 0).any():
            mean = multipliers[total_slice][is_nonzero] @ weights[is_nonzero] / weights[is_nonzero].sum()
            multipliers[total_slice] -= mean * ~targets.is_inequality[total_slice]
            multipliers[margins[0]] += mean * ~targets.is_inequality[margins[0]]
    return multipliers


def compute_information(problem: BalancingProblem, constraint_count: int) -> float:
    """Return the objective under the first ``constraint_count`` constraints, divided by sum |q| / rho."""
    constraints = [
        constraint
        if k < constraint_count
        else replace(constraint, targets=constraint.targets.select(np.array(False)))
        for k, constraint in enumerate(problem.constraints)
    ]
    partial_problem = replace(problem, constraints=constraints)
    solution = solve_balancing(partial_problem)
    solution.cells[problem.fixed_indices] = 0.0
    dispersion = np.broadcast_to(1.0 if problem.dispersion is None else problem.dispersion, problem.grid.size)
    objective = partial_problem.targets.compute_divergence(solution.multipliers)
    weight = 0.0
    for cells, prior, rho in zip(
        *map(split_blocks, (solution.cells, problem.prior, dispersion)), strict=True
    ):
        objective += compute_cross_entropy(cells, prior * problem.level, rho)
        weight += problem.level * float(np.sum(np.abs(prior) / rho))
    return objective / (weight or 1.0)
