"""The driver that solves every cvxpy problem of the package, with Clarabel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

FEASIBILITY_TOLERANCE = 1e-6
_REDUCED_TOLERANCE = 1e-8
# (tolerance, max_step_fraction), tightest first. Clarabel can stall on exponential cones at long steps.
_ATTEMPTS = ((1e-11, 0.9), (1e-9, 0.7), (1e-8, 0.5))


@dataclass(frozen=True)
class ConicStatus:
    """The outcome of a solve. If neither flag is set, the solver failed and feasibility is unknown."""

    is_optimal: bool = False
    is_infeasible: bool = False  # the solver returned a certificate of infeasibility
    iterations: int = 0


def solve_conic_problem(problem: Any) -> ConicStatus:
    """Solve a ``cvxpy.Problem``, and set its primal and dual values if it is optimal.

    A solution that violates a constraint by more than `FEASIBILITY_TOLERANCE` is rejected, so the caller
    must scale the constraints to order one. The steps of ``Problem.solve`` are called separately because it
    warns of inaccurate attempts, and a warning cannot be filtered without changing process-wide state.
    """
    import cvxpy as cp

    data, chain, inverse_data = problem.get_problem_data(cp.CLARABEL, solver_opts={})
    for tolerance, max_step_fraction in _ATTEMPTS:
        options = {"max_step_fraction": max_step_fraction}
        for name in ("tol_gap_abs", "tol_gap_rel", "tol_feas"):
            options[name] = tolerance
            options[f"reduced_{name}"] = _REDUCED_TOLERANCE
        solution = chain.invert(chain.solve_via_data(problem, data, solver_opts=options), inverse_data)
        if solution.status == cp.INFEASIBLE:
            return ConicStatus(is_infeasible=True)
        if solution.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
            with np.errstate(invalid="ignore", divide="ignore"):
                problem.unpack(solution)
                is_violated = any(
                    np.any(constraint.violation() > FEASIBILITY_TOLERANCE)
                    for constraint in problem.constraints
                )
            if not is_violated:
                return ConicStatus(is_optimal=True, iterations=solution.attr["num_iters"])
    return ConicStatus()
