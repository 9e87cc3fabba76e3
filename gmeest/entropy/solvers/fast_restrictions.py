"""The restrictions' part of a compiled Newton step, for those whose active rows are linearly independent.

Multipliers m on R beta <= r add H^-1 R'm to the unrestricted step, and so subtract S m from its slack, where
S = R H^-1 R'. Equalities end with zero slack, and inequalities with m <= 0 <= slack, one of them zero.
"""

import math
from typing import NamedTuple

import numpy as np

from gmeest._jit import Array, helper
from gmeest.entropy.linalg import MIN_RELATIVE_PIVOT, fill_cholesky_factors, substitute_in_place
from gmeest.entropy.solvers.kernels import DualProblem, DualState, DualStep


class RestrictionWorkspace(NamedTuple):
    """Arrays for J restrictions on K coefficients."""

    responses: Array  # (1, J, K), the rows of R H^-1
    schur_complement: Array  # (J, J)
    slack: Array  # (J,), after the unrestricted step
    is_active: Array  # (J,)
    active_system: Array  # (1, J, J)
    active_factor: Array  # (1, J, J)
    multipliers: Array  # (1, 1, J)
    zero_ridge: Array  # (1, J)
    is_well_conditioned: Array  # (1,)


def allocate_restriction_workspace(restriction_count: int, param_count: int) -> RestrictionWorkspace:
    """Return the workspace of `add_restriction_step`."""
    return RestrictionWorkspace(
        responses=np.empty((1, restriction_count, param_count)),
        schur_complement=np.empty((restriction_count, restriction_count)),
        slack=np.empty(restriction_count),
        is_active=np.empty(restriction_count, dtype=bool),
        active_system=np.empty((1, restriction_count, restriction_count)),
        active_factor=np.zeros((1, restriction_count, restriction_count)),
        multipliers=np.empty((1, 1, restriction_count)),
        zero_ridge=np.zeros((1, restriction_count)),
        is_well_conditioned=np.empty(1, dtype=bool),
    )


@helper
def add_restriction_step(
    dual: DualProblem,
    state: DualState,
    step: DualStep,
    b: int,
    quadratic_count: int,
    is_inequality: Array,
    hessian_factor: Array,
    param_step: Array,
    workspace: RestrictionWorkspace,
) -> bool:
    """Restrict problem b's ``param_step``, and fill in its multipliers' ``step``. Return False on failure."""
    responses = workspace.responses
    _, restriction_count, param_count = responses.shape
    matrix = dual.side_matrix[min(b, len(dual.side_matrix) - 1)]
    true = b >= 0  # numba would compile the callee again for the literal True
    for i in range(restriction_count):
        for j in range(param_count):
            responses[0, i, j] = matrix[quadratic_count + i, j]
    substitute_in_place(hessian_factor, responses, true, true)
    for i in range(restriction_count):
        row = quadratic_count + i
        slack = state.side_residual[b, row]
        for j in range(param_count):
            slack -= matrix[row, j] * param_step[0, j]
        for other in range(restriction_count):
            total = 0.0
            for j in range(param_count):
                total += matrix[row, j] * responses[0, other, j]
            workspace.schur_complement[i, other] = total
        workspace.slack[i] = slack
        workspace.is_active[i] = not is_inequality[row] or state.side_multipliers[b, row] < 0
        if (
            state.side_scale[b, row] == math.inf
        ):  # a residual's unit is its standard deviation at the first step
            state.side_scale[b, row] = math.sqrt(max(workspace.schur_complement[i, i], 1e-300))
    if not _solve_multipliers(workspace, is_inequality[quadratic_count:]):
        return False
    for i in range(restriction_count):
        multiplier = workspace.multipliers[0, 0, i]
        step.side_multipliers[b, quadratic_count + i] = (
            multiplier - state.side_multipliers[b, quadratic_count + i]
        )
        for j in range(param_count):
            param_step[0, j] += multiplier * responses[0, i, j]
    return True


@helper
def _solve_multipliers(workspace: RestrictionWorkspace, is_inequality: Array) -> bool:
    """Find the active set by exchanging its last violated row, which is Murty's rule and cannot cycle."""
    is_active = workspace.is_active
    multipliers = workspace.multipliers
    restriction_count = len(is_active)
    true = restriction_count >= 0
    for _ in range(4 * restriction_count + 4):
        for i in range(restriction_count):
            multipliers[0, 0, i] = workspace.slack[i] if is_active[i] else 0.0
            for other in range(restriction_count):
                workspace.active_system[0, i, other] = (
                    workspace.schur_complement[i, other]
                    if is_active[i] and is_active[other]
                    else 1.0 * (i == other)
                )
        if fill_cholesky_factors(
            workspace.active_system,
            workspace.zero_ridge,
            MIN_RELATIVE_PIVOT,
            workspace.active_factor,
            workspace.is_well_conditioned,
        ):
            return False
        substitute_in_place(workspace.active_factor, multipliers, true, true)
        violated_index = -1
        for i in range(restriction_count):
            slack = workspace.slack[i]
            for other in range(restriction_count):
                slack -= workspace.schur_complement[i, other] * multipliers[0, 0, other]
            if is_inequality[i] and (multipliers[0, 0, i] > 0 if is_active[i] else slack < 0):
                violated_index = i
        if violated_index < 0:
            return True
        is_active[violated_index] = not is_active[violated_index]
    return False
