"""One Newton step on the dual.

The dual's Hessian is X D X' + diag(var w_i / n_i), with D = diag(var p_k / a_k). By Woodbury's identity the
step is a weighted ridge regression: a K x K system when rows outnumber coefficients, else N x N.
"""

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.entropy.linalg import MIN_NEWTON_PIVOT, factorize_least_squares, matvec, solve_with_factor
from gmeest.entropy.program import stack_rows
from gmeest.entropy.solvers.kernels import DualProblem, DualState, DualStep
from gmeest.entropy.solvers.pivoting import run_block_pivoting, solve_restriction_multipliers


class _TallSystem:
    """The Newton system through the K x K matrix H = X'WX + L'L + D^-1, over the rows in ``active_mask``."""

    def __init__(
        self,
        dual: DualProblem,
        state: DualState,
        quadratic_count: int,
        quadratic_gram: Array | None,
        active_mask: Array | None,
    ) -> None:
        self.dual = dual
        self.state = state
        weights = dual.row_weight / state.error_variance
        if active_mask is not None:
            weights *= active_mask
        quadratic_factor = dual.side_matrix[:, :quadratic_count] if quadratic_count else None
        response = state.error_variance * state.row_multipliers
        response += state.residual
        ridge = dual.coefficient_weight / state.variance
        # The multipliers enter the right-hand side, so each step also corrects earlier rounding errors.
        targets = np.sqrt(ridge) * state.variance * (dual.prior_natural_params - state.natural_params)
        if quadratic_count:
            side_response = state.side_multipliers + state.side_residual
            targets = np.hstack([targets, side_response[:, :quadratic_count]])
        self.factor, rotated_response, _ = factorize_least_squares(
            dual.exog,
            weights,
            response,
            ridge=ridge,
            extra=quadratic_factor,
            extra_gram=quadratic_gram,
            targets=targets,
            min_pivot=MIN_NEWTON_PIVOT,
        )
        step = solve_with_factor(self.factor, rotated_response[:, None], solve_transpose=False)
        self.unrestricted_step = step[:, 0]
        self.current_restriction_term = matvec(
            dual.side_matrix[:, quadratic_count:].mT, state.side_multipliers[:, quadratic_count:]
        )

    def apply_inverse(self, vectors: Array) -> Array:
        """Return H^-1 v for each row v of ``vectors``."""
        return solve_with_factor(self.factor, vectors)

    def compute_param_step(self, restriction_term: Array | float) -> Array:
        """Return the step in beta, given R' times the change in the restrictions' multipliers."""
        right_side = self.current_restriction_term + restriction_term
        return self.unrestricted_step + self.apply_inverse(right_side[:, None])[:, 0]

    def compute_row_step(self, param_step: Array, restriction_term: Array | float) -> Array:
        """Return the step in the data rows' multipliers lambda."""
        step = matvec(self.dual.exog, param_step)
        np.subtract(self.state.residual, step, out=step)
        step /= self.state.error_variance
        return step


class _WideSystem:
    """The Newton system through the N x N dual Hessian. The rows of L are further rows, of unit variance."""

    def __init__(self, dual: DualProblem, state: DualState, quadratic_count: int) -> None:
        self.exog = dual.exog
        self.residual = state.residual
        self.prior_variance = state.variance / dual.coefficient_weight
        self.weights = np.maximum(dual.row_weight, 1e-100)
        error_variance = state.error_variance / self.weights
        if quadratic_count:
            self.exog = stack_rows(self.exog, dual.side_matrix[:, :quadratic_count])
            self.residual = stack_rows(self.residual, state.side_residual[:, :quadratic_count])
            error_variance = stack_rows(error_variance, np.ones((1, quadratic_count)))
        self.factor = factorize_least_squares(
            to_kernel_array(self.exog.mT), self.prior_variance, ridge=error_variance
        )[0]

    def apply_inverse(self, vectors: Array) -> Array:
        prior_variance = self.prior_variance[:, None]
        multipliers = solve_with_factor(self.factor, (prior_variance * vectors) @ self.exog.mT)
        return prior_variance * (vectors - multipliers @ self.exog)

    def _solve_multipliers(self, restriction_term: Array | float) -> Array:
        residual = self.residual - matvec(self.exog, self.prior_variance * restriction_term)
        return solve_with_factor(self.factor, residual[:, None])[:, 0]

    def compute_param_step(self, restriction_term: Array | float) -> Array:
        multipliers = self._solve_multipliers(restriction_term)
        return self.prior_variance * (matvec(self.exog.mT, multipliers) + restriction_term)

    def compute_row_step(self, param_step: Array, restriction_term: Array | float) -> Array:
        return self._solve_multipliers(restriction_term)[:, : self.weights.shape[1]] / self.weights


def compute_newton_step(
    dual: DualProblem,
    state: DualState,
    quadratic_count: int,
    inequality_count: int,
    is_inequality: Array,
    is_wide: bool,
    quadratic_gram: Array | None,
) -> DualStep:
    """Return the step to the optimum of the dual's quadratic model, with inequality multipliers <= 0.

    ``quadratic_gram`` is L'L, which is the same in every step, or None.
    """
    if not inequality_count:
        system = (
            _WideSystem(dual, state, quadratic_count)
            if is_wide
            else _TallSystem(dual, state, quadratic_count, quadratic_gram, None)
        )
        return _compute_restricted_step(system, dual, state, quadratic_count, is_inequality)

    is_equality = np.arange(state.residual.shape[1]) < state.residual.shape[1] - inequality_count

    def solve_active_set(active_mask: Array) -> tuple[DualStep, Array]:
        system = _TallSystem(dual, state, quadratic_count, quadratic_gram, active_mask)
        step = _compute_restricted_step(system, dual, state, quadratic_count, is_inequality)
        multipliers = state.row_multipliers + step.row_multipliers
        is_binding = is_equality | (active_mask & (multipliers < 0))
        step.row_multipliers[...] = np.where(is_binding, step.row_multipliers, -state.row_multipliers)
        tolerance = 1e-13 * np.abs(multipliers).max(axis=1, keepdims=True, where=active_mask, initial=0.0)
        has_wrong_sign = np.where(active_mask, multipliers > tolerance, multipliers < -tolerance)
        return step, ~is_equality & (dual.row_weight > 0) & has_wrong_sign

    initial_active_mask = is_equality | (state.row_multipliers < 0) | (state.residual < 0)
    return run_block_pivoting(solve_active_set, initial_active_mask)


def _compute_restricted_step(
    system: _TallSystem | _WideSystem,
    dual: DualProblem,
    state: DualState,
    quadratic_count: int,
    is_inequality: Array,
) -> DualStep:
    restriction_term: Array | float = 0.0
    param_step = system.compute_param_step(restriction_term)
    side_step = np.empty_like(state.side_multipliers)
    if len(is_inequality) > quadratic_count:
        matrix = dual.side_matrix[:, quadratic_count:]
        multipliers = state.side_multipliers[:, quadratic_count:]
        schur_complement = system.apply_inverse(matrix) @ matrix.mT
        scale = state.side_scale[:, quadratic_count:]
        if np.isinf(scale).any():  # a residual's unit is its standard deviation at the first step
            scale[...] = np.sqrt(np.maximum(np.diagonal(schur_complement, axis1=1, axis2=2), 1e-300))
        slack = state.side_residual[:, quadratic_count:] - matvec(matrix, param_step)
        is_equality = ~is_inequality[quadratic_count:]
        new_multipliers = solve_restriction_multipliers(schur_complement, slack, multipliers, is_equality)
        multiplier_step = new_multipliers - multipliers
        side_step[:, quadratic_count:] = multiplier_step
        restriction_term = matvec(matrix.mT, multiplier_step)
        param_step = system.compute_param_step(restriction_term)
    if quadratic_count:
        fitted_change = matvec(dual.side_matrix[:, :quadratic_count], param_step)
        side_step[:, :quadratic_count] = state.side_residual[:, :quadratic_count] - fitted_change
    row_step = system.compute_row_step(param_step, restriction_term)
    return DualStep(param_step / state.variance, row_step, side_step)
