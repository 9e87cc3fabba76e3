"""The dual Newton method in one compiled loop, for few, well-conditioned columns and no inequality rows.

It takes the steps of `gmeest.entropy.solvers.newton` without returning to Python, whose overhead would
dominate a small fit. The general solver resumes any problem that does not converge here.
"""

import numpy as np

from gmeest._jit import Array, helper, pruned_kernel
from gmeest.entropy.linalg import (
    MAX_NARROW_COLUMNS,
    MIN_NEWTON_PIVOT,
    allocate_gram_workspace,
    fill_cholesky_factors,
    fill_narrow_gram,
    substitute_in_place,
)
from gmeest.entropy.solvers.fast_restrictions import (
    RestrictionWorkspace,
    add_restriction_step,
    allocate_restriction_workspace,
)
from gmeest.entropy.solvers.kernels import (
    DualProblem,
    DualState,
    DualStep,
    compute_row_product,
    search_line,
)

_MAX_ITERATIONS = 8


def has_fast_path(dual: DualProblem, quadratic_count: int, inequality_count: int) -> bool:
    """Return whether `solve_fast_path` applies to the batch."""
    _, row_count, param_count = dual.exog.shape
    return (
        param_count < MAX_NARROW_COLUMNS
        and (param_count <= row_count or quadratic_count > 0)
        and dual.side_matrix.shape[1] - quadratic_count <= param_count
        and not inequality_count
    )


def solve_fast_path(
    dual: DualProblem,
    state: DualState,
    step: DualStep,
    quadratic_count: int,
    is_inequality: Array,
    tolerance: float,
) -> tuple[Array, int]:
    """Iterate from zero multipliers and a zero ``step``.

    Returns a mask of the converged problems, and the largest number of iterations.
    """
    batch_size, row_count = state.residual.shape
    param_count = state.natural_params.shape[1]
    converged = np.zeros(batch_size, dtype=bool)
    workspace = (
        np.empty((1, row_count)),
        np.zeros((1, param_count + 1)),
        np.empty((1, param_count)),
        np.zeros((1, param_count, param_count)),
        np.empty((1, 1, param_count)),
        *allocate_gram_workspace(1, param_count),
    )
    restriction_count = len(is_inequality) - quadratic_count
    restriction_workspace = (
        allocate_restriction_workspace(restriction_count, param_count) if restriction_count else None
    )
    iterations = _run_newton_iterations(
        dual,
        state,
        step,
        quadratic_count,
        is_inequality,
        tolerance,
        converged,
        restriction_workspace,
        *workspace,
    )
    return converged, iterations


@pruned_kernel
def _run_newton_iterations(
    dual: DualProblem,
    state: DualState,
    step: DualStep,
    quadratic_count: int,
    is_inequality: Array,
    tolerance: float,
    converged: Array,
    restriction_workspace: RestrictionWorkspace | None,
    weights: Array,
    origin: Array,
    ridge: Array,
    factor: Array,
    param_step: Array,
    tile: Array,
    gram_matrix: Array,
) -> int:
    max_iterations = 0
    # numba would compile the callees again for the literals 0 and True.
    zero = quadratic_count * 0
    true = quadratic_count >= 0
    for b in range(len(converged)):
        exog = dual.exog[min(b, len(dual.exog) - 1) :][:1]
        for iteration in range(_MAX_ITERATIONS + 1):
            search_line(dual, state, step, quadratic_count, zero, is_inequality, b, b + 1)
            # On wide supports the first step is exact up to rounding, which the second step refines.
            if iteration > 1 and state.relative_residual[b] <= tolerance:
                converged[b] = True
                max_iterations = max(max_iterations, iteration)
                break
            _fill_working_regression(dual, state, b, weights, step.row_multipliers)
            fill_narrow_gram(exog, step.row_multipliers[b : b + 1], weights, origin, tile, gram_matrix)
            _assemble_normal_equations(dual, state, b, quadratic_count, gram_matrix, ridge, param_step)
            failure_count = fill_cholesky_factors(
                gram_matrix, ridge, MIN_NEWTON_PIVOT, factor, converged[b : b + 1]
            )
            if failure_count or iteration == _MAX_ITERATIONS:
                converged[b] = False
                break
            substitute_in_place(factor, param_step, true, true)
            if restriction_workspace is not None:
                is_solved = add_restriction_step(
                    dual,
                    state,
                    step,
                    b,
                    quadratic_count,
                    is_inequality,
                    factor,
                    param_step[0],
                    restriction_workspace,
                )
                if not is_solved:
                    converged[b] = False
                    break
            _fill_dual_step(dual, state, b, quadratic_count, param_step[0], step)
    return max_iterations


@helper
def _fill_working_regression(
    dual: DualProblem, state: DualState, b: int, weights: Array, response: Array
) -> None:
    """Fill in the weights n_i / var(w_i) and the response var(w_i) lambda_i + residual_i of problem b."""
    weight_batch = min(b, len(dual.row_weight) - 1)
    for i in range(weights.shape[1]):
        weights[0, i] = dual.row_weight[weight_batch, i] / state.error_variance[b, i]
        response[b, i] = state.error_variance[b, i] * state.row_multipliers[b, i] + state.residual[b, i]


@helper
def _assemble_normal_equations(
    dual: DualProblem,
    state: DualState,
    b: int,
    quadratic_count: int,
    gram_matrix: Array,
    ridge: Array,
    right_side: Array,
) -> None:
    """Add the quadratic loss and the priors to the data rows' Gram matrix and right-hand side."""
    param_count = ridge.shape[1]
    side_matrix = dual.side_matrix[min(b, len(dual.side_matrix) - 1)]
    weight_batch = min(b, len(dual.coefficient_weight) - 1)
    prior_batch = min(b, len(dual.prior_natural_params) - 1)
    for j in range(param_count):
        ridge[0, j] = dual.coefficient_weight[weight_batch, j] / state.variance[b, j]
        change = state.natural_params[b, j] - dual.prior_natural_params[prior_batch, j]
        prior_gradient = dual.coefficient_weight[weight_batch, j] * change
        right_side[0, 0, j] = gram_matrix[0, j, param_count] - prior_gradient
        for g in range(quadratic_count):
            side_response = state.side_multipliers[b, g] + state.side_residual[b, g]
            right_side[0, 0, j] += side_matrix[g, j] * side_response
            for other in range(j, param_count):
                gram_matrix[0, j, other] += side_matrix[g, j] * side_matrix[g, other]


@helper
def _fill_dual_step(
    dual: DualProblem, state: DualState, b: int, quadratic_count: int, param_step: Array, step: DualStep
) -> None:
    """Fill ``step`` with the change in the multipliers that corresponds to ``param_step``."""
    param_count = param_step.shape[1]
    zero = b - b  # numba would compile the callee again for the literal 0
    exog_batch = min(b, len(dual.exog) - 1)
    side_batch = min(b, len(dual.side_matrix) - 1)
    for j in range(param_count):
        step.natural_params[b, j] = param_step[0, j] / state.variance[b, j]
    for i in range(state.residual.shape[1]):
        fitted_change = compute_row_product(dual.exog, exog_batch, i, param_step, zero, param_count)[0]
        step.row_multipliers[b, i] = (state.residual[b, i] - fitted_change) / state.error_variance[b, i]
    for g in range(quadratic_count):
        fitted_change = compute_row_product(dual.side_matrix, side_batch, g, param_step, zero, param_count)[0]
        step.side_multipliers[b, g] = state.side_residual[b, g] - fitted_change
