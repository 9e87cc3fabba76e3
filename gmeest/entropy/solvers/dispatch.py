"""Select the dual or the cvxpy solver, as a function from a batch of programs to its solution."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gmeest.entropy.program import BATCH_FIELDS, Program, Solution
from gmeest.entropy.solvers.active_set import solve_within_restrictions
from gmeest.entropy.solvers.primal import solve_primal

Solver: TypeAlias = Callable[[Program], Solution]


def get_solver(method: str = "dual", convex: Sequence[Callable[[Any], Any]] = ()) -> Solver:
    """Return the solver named ``method``, or the cvxpy solver if there are ``convex`` constraints."""
    if method == "dual" and not convex:
        return solve_within_restrictions
    return partial(_solve_each, convex=convex)


def _solve_each(program: Program, convex: Sequence[Callable[[Any], Any]]) -> Solution:
    solutions = [
        solve_primal(program.take([batch_index]), convex) for batch_index in range(program.batch_size)
    ]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(solution, name) for solution in solutions]) for name in BATCH_FIELDS
    }
    return Solution(
        **arrays,
        iterations=max(solution.iterations for solution in solutions),
        is_infeasible=all(solution.is_infeasible for solution in solutions),
    )
