"""Solve a batch of entropy programs by Newton's method on the dual, which needs no feasible start."""

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import Program, Solution, stack_rows
from gmeest.entropy.solvers.centering import center_program, uncenter_solution
from gmeest.entropy.solvers.fast_path import has_fast_path, solve_fast_path
from gmeest.entropy.solvers.kernels import DualProblem, DualState, DualStep, apply_line_search, invert_means
from gmeest.entropy.solvers.newton import compute_newton_step
from gmeest.entropy.support import Support, take_batch

# Convergence is tested on the residuals relative to the largest error, never on the step size, because an
# optimum can be exponentially close to a bound. The looser tolerance applies once rounding stalls progress.
_TOLERANCE = 1e-10
_STALLED_TOLERANCE = 1e-6
_MAX_ITERATIONS = 500
_TYPICAL_ITERATIONS = 6
_MAX_RESTRICTED_COLUMNS = 1000


def solve_dual(program: Program, allow_centering: bool = True) -> Solution:
    """Solve every problem in the batch. An infeasible problem is returned as not converged."""
    dual, quadratic_count, is_inequality = _build_dual_problem(program)
    state = _create_initial_state(dual, quadratic_count)
    zero_step = DualStep(
        natural_params=np.zeros(state.natural_params.shape),
        row_multipliers=np.zeros(state.row_multipliers.shape),
        side_multipliers=np.zeros(state.side_multipliers.shape),
    )
    if has_fast_path(dual, quadratic_count, program.inequality_count):
        converged, iterations = solve_fast_path(
            dual, state, zero_step, quadratic_count, is_inequality, _TOLERANCE
        )
    else:
        converged = np.zeros(len(state.natural_params), dtype=bool)
        iterations = 0
        apply_line_search(dual, state, zero_step, quadratic_count, program.inequality_count, is_inequality)
    del zero_step
    if np.count_nonzero(converged) < len(converged):
        if allow_centering and (centered := center_program(program)) is not None:
            return uncenter_solution(solve_dual(centered, allow_centering=False))
        _, row_count, param_count = dual.exog.shape
        is_wide = param_count > row_count
        if len(is_inequality):
            # The N x N system imposes side rows less accurately, so they need many columns to justify it.
            is_wide = param_count > max(row_count + quadratic_count, _MAX_RESTRICTED_COLUMNS)
        iterations += _run_newton_iterations(
            dual, state, converged, quadratic_count, program.inequality_count, is_inequality, is_wide
        )
    params = program.coefficients.center + state.centered_params
    restriction_multipliers = state.side_multipliers[:, quadratic_count:]
    clip_to_bounds(program, params, restriction_multipliers)
    return Solution(
        params,
        state.natural_params,
        state.variance,
        state.row_multipliers,
        state.error_variance,
        restriction_multipliers,
        converged,
        iterations,
    )


def _run_newton_iterations(
    dual: DualProblem,
    batch_state: DualState,
    converged: Array,
    quadratic_count: int,
    inequality_count: int,
    is_inequality: Array,
    is_wide: bool,
) -> int:
    """Iterate on the problems that have not ``converged``, in place. Return the number of iterations."""
    state = batch_state
    active_indices = np.arange(len(converged))
    is_finished = converged.copy()
    quadratic_gram = None
    if quadratic_count and not is_wide and len(dual.side_matrix) == 1:
        quadratic_factor = dual.side_matrix[:, :quadratic_count]
        quadratic_gram = quadratic_factor.mT @ quadratic_factor
    for iteration in range(1, _MAX_ITERATIONS + 1):
        if is_finished.any():
            remaining = np.flatnonzero(~is_finished)
            active_indices = active_indices[remaining]
            is_finished = is_finished[remaining]
            dual = DualProblem(*(take_batch(array, remaining) for array in dual))
            state = DualState(*(array[remaining] for array in state))
        previous_residual = state.relative_residual.copy()
        step = compute_newton_step(
            dual, state, quadratic_count, inequality_count, is_inequality, is_wide, quadratic_gram
        )
        min_residual = apply_line_search(dual, state, step, quadratic_count, inequality_count, is_inequality)
        del step
        # On wide supports the first step is exact up to rounding, which the second step refines.
        if iteration == 1 or (iteration < _TYPICAL_ITERATIONS and min_residual > _STALLED_TOLERANCE):
            continue
        has_stalled = state.relative_residual > previous_residual / 2
        has_converged = state.relative_residual <= np.where(has_stalled, _STALLED_TOLERANCE, _TOLERANCE)
        is_finished = has_converged
        if iteration >= _TYPICAL_ITERATIONS:
            is_finished = (
                has_converged
                | ~np.isfinite(state.relative_residual)
                | _is_proved_infeasible(dual, state, quadratic_count)
            )
        if is_finished.any():
            converged[active_indices] = has_converged
            if state is not batch_state:
                for batch_array, active_array in zip(batch_state, state, strict=True):
                    batch_array[active_indices] = active_array
            if is_finished.all():
                break
    return iteration


def solve_natural_params(support: Support, means: Array) -> tuple[Array, Array]:
    """Return the natural parameters at which ``support`` has these ``means``, and the variances there."""
    offsets = to_kernel_array(means - support.center)
    natural_params = np.empty(offsets.shape)
    variances = np.empty(offsets.shape)
    invert_means(
        support.offsets,
        to_kernel_array(support.weights),
        support.standard_deviation,
        offsets,
        natural_params,
        variances,
    )
    return natural_params, variances


def clip_to_bounds(program: Program, params: Array, multipliers: Array) -> None:
    """Clip ``params`` in place to their supports, and set those with a binding simple bound exactly to it."""
    restrictions = program.restrictions
    if restrictions is not None:
        is_nonzero = restrictions.matrix != 0
        problem, row = np.nonzero(restrictions.get_binding_mask(multipliers) & (is_nonzero.sum(axis=2) == 1))
        matrix = restrictions.matrix[problem % len(is_nonzero), row]
        bound = restrictions.bound[problem % len(restrictions.bound), row]
        params[problem, np.abs(matrix).argmax(axis=1)] = bound / matrix.sum(axis=1) + 0.0
    np.maximum(params, program.coefficients.lower, out=params)
    np.minimum(params, program.coefficients.upper, out=params)


def _build_dual_problem(program: Program) -> tuple[DualProblem, int, Array]:
    """Return the program's arrays, the number G of quadratic rows, and a mask of the inequality side rows."""
    coefficients = program.coefficients
    errors = program.errors
    quadratic_loss = program.quadratic_loss
    center = coefficients.center
    param_count = center.shape[1]
    matrix = np.empty((1, 0, param_count))
    target = np.empty((1, 0))
    is_inequality = np.zeros(0, dtype=bool)
    if quadratic_loss is not None:
        matrix = quadratic_loss.factor
        target = quadratic_loss.compute_residuals(center)
        is_inequality = np.zeros(target.shape[1], dtype=bool)
    quadratic_count = len(is_inequality)
    if (restrictions := program.restrictions) is not None:
        matrix = stack_rows(matrix, restrictions.matrix)
        target = stack_rows(target, restrictions.bound - matvec(restrictions.matrix, center))
        is_inequality = np.concatenate([is_inequality, ~restrictions.is_equality])
    fitted_center = errors.center
    if np.count_nonzero(center):
        fitted_center = matvec(program.exog, center) + errors.center
    arrays = (
        program.exog,
        program.endog - fitted_center,
        program.row_weight,
        program.coefficient_weight,
        coefficients.offsets,
        coefficients.weights,
        coefficients.standard_deviation,
        np.zeros((1, param_count)) if coefficients.natural_params is None else coefficients.natural_params,
        errors.offsets,
        errors.weights,
        errors.standard_deviation,
        matrix,
        target,
    )
    return DualProblem(*map(to_kernel_array, arrays)), quadratic_count, is_inequality


def _create_initial_state(dual: DualProblem, quadratic_count: int) -> DualState:
    """Return the state with zero multipliers, at which every distribution equals its prior."""
    batch_size = max(map(len, dual))
    _, row_count, param_count = dual.exog.shape
    side_count = dual.side_matrix.shape[1]
    side_scale = np.empty((batch_size, side_count))
    if side_count:
        side_scale[:, :quadratic_count] = 1.0
        side_scale[:, quadratic_count:] = np.inf  # set by the first Newton step
    return DualState(
        natural_params=np.zeros((batch_size, param_count)) + dual.prior_natural_params,
        centered_params=np.zeros((batch_size, param_count)),
        variance=np.empty((batch_size, param_count)),
        row_multipliers=np.zeros((batch_size, row_count)),
        error_variance=np.empty((batch_size, row_count)),
        residual=np.zeros((batch_size, row_count)),
        side_multipliers=np.zeros((batch_size, side_count)),
        side_residual=np.zeros((batch_size, side_count)),
        side_scale=side_scale,
        min_residual_norm=np.full(batch_size, np.inf),
        relative_residual=np.empty(batch_size),
    )


def _is_proved_infeasible(dual: DualProblem, state: DualState, quadratic_count: int) -> Array:
    """Return a mask of the problems whose multipliers are a Farkas certificate of infeasibility.

    They are if no choice of support points attains the multiplier-weighted sum of the rows' targets.
    """
    row_multipliers = dual.row_weight * state.row_multipliers
    restriction_multipliers = state.side_multipliers[:, quadratic_count:]
    coefficient_multipliers = matvec(dual.exog.mT, row_multipliers) + matvec(
        dual.side_matrix[:, quadratic_count:].mT, restriction_multipliers
    )
    weighted_target = np.vecdot(row_multipliers, dual.endog) + np.vecdot(
        restriction_multipliers, dual.side_target[:, quadratic_count:]
    )

    def maximize_over_support(multipliers: Array, offsets: Array, weights: Array) -> Array:
        offsets = np.where(weights > 0, offsets, 0.0)
        return np.maximum(multipliers * offsets.min(axis=2), multipliers * offsets.max(axis=2)).sum(axis=1)

    max_attainable = maximize_over_support(
        coefficient_multipliers, dual.coefficient_offsets, dual.coefficient_prior
    )
    max_attainable += maximize_over_support(row_multipliers, dual.error_offsets, dual.error_prior)
    return weighted_target > max_attainable * (1 + 1e-9)
