"""Solve one entropy program over the probabilities p and w, with cvxpy.

This is the independent check on the dual solver, and the only solver for nonlinear convex constraints. The
dual solution serves only as the origin of the coordinates, which does not affect the optimum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.program import Program, Restrictions, Solution
from gmeest.entropy.solvers.active_set import solve_within_restrictions
from gmeest.entropy.solvers.conic import solve_conic_problem
from gmeest.entropy.solvers.dual import clip_to_bounds, solve_natural_params
from gmeest.entropy.solvers.whitening import compute_whitening
from gmeest.entropy.support import Support
from gmeest.errors import GMEError

MAX_ROWS = 20_000
MAX_CELLS = 1_000_000


def solve_primal(program: Program, convex: Sequence[Callable[[Any], Any]] = ()) -> Solution:
    """Solve a batch of one. Each function in ``convex`` maps the coefficients to cvxpy constraints."""
    row_count, param_count = program.exog.shape[1:]
    _validate_size(row_count, param_count)
    import cvxpy as cp

    coefficients = program.coefficients
    param_mask = np.ones(param_count, dtype=bool)
    means, objective, constraints = _build_entropy_term(
        coefficients, param_mask, program.coefficient_weight[0]
    )
    reference = solve_within_restrictions(program).with_failures_reset(program).params[0]
    variable = _CoefficientVariable(_compute_hessian_factor(program), reference, program.restrictions, convex)
    beta = variable.expression
    # The geometric mean of the two sides' scales balances the entries of the rows beta = Z p.
    link_scale = np.sqrt(variable.whitening.scale * coefficients.standard_deviation[0])
    constraints += [cp.multiply(1 / link_scale, beta - means) == 0, *variable.constraints]
    if (program.row_weight > 0).any():
        error_divergence, data_constraints = _build_data_term(program, beta)
        objective += error_divergence
        constraints += data_constraints
    if program.quadratic_loss is not None:
        objective += (
            cp.sum_squares(program.quadratic_loss.factor[0] @ beta - program.quadratic_loss.target[0]) / 2
        )
    objective_scale = max(program.row_weight.mean(), 1.0)
    status = solve_conic_problem(cp.Problem(cp.Minimize(objective / objective_scale), constraints))

    params = coefficients.center.copy()
    multipliers = np.zeros((1, 0 if program.restrictions is None else len(program.restrictions.labels)))
    if status.is_optimal:
        params[0] = beta.value
        multipliers[0] = objective_scale * variable.get_multipliers()
    clip_to_bounds(program, params, multipliers)
    return Solution(
        params,
        *solve_natural_params(coefficients, params),
        *solve_natural_params(program.errors, _compute_errors(program, params)),
        multipliers,
        converged=np.array([status.is_optimal]),
        iterations=status.iterations,
        is_infeasible=status.is_infeasible,
    )


def project_onto_constraints(
    start: Array, metric: Array, program: Program, bounded: Array, convex: Sequence[Callable[[Any], Any]]
) -> Array:
    """Return the beta that minimizes ||metric (beta - start)|| under the constraints of a batch of one.

    Only the supports in the mask ``bounded`` constrain beta. If the solve fails, ``start`` is returned.
    """
    _validate_size(len(start), len(start))
    import cvxpy as cp

    variable = _CoefficientVariable(metric, start, program.restrictions, convex)
    beta = variable.expression
    constraints = list(variable.constraints)
    if bounded.any():
        support = program.coefficients
        for sign, bounds in ((-1, support.lower[0]), (1, support.upper[0])):
            magnitude = np.abs(bounds - start) + variable.whitening.scale
            constraints.append(cp.multiply(sign / magnitude, beta - bounds)[bounded] <= 0)
    problem = cp.Problem(cp.Minimize(cp.sum_squares(metric @ (beta - start))), constraints)
    return np.array(beta.value) if solve_conic_problem(problem).is_optimal else start


def evaluate_with_names(function: Callable[[Any], Any], names: Sequence[str], params: Any) -> list[Any]:
    """Return the constraints ``function(params)``, with ``params`` indexable by the leading ``names``."""
    from gmeest.entropy.solvers.convex import NamedCoefficients, evaluate_constraint_function

    placeholder = NamedCoefficients(names[: params.size])
    constraints = evaluate_constraint_function(function, placeholder)
    return [constraint.tree_copy({id(placeholder): params}) for constraint in constraints]


def _validate_size(row_count: int, param_count: int) -> None:
    if row_count + param_count > MAX_ROWS or row_count * param_count > MAX_CELLS:
        raise GMEError(
            f"method='cvxpy' is limited to {MAX_ROWS:,} rows plus coefficients and {MAX_CELLS:,} cells, and "
            f"this problem is {row_count:,} x {param_count:,}. Use method='dual', or form='moment' if a "
            "constraint needs cvxpy."
        )


def _build_entropy_term(support: Support, mask: Array, weight: Array) -> tuple[Any, Any, list[Any]]:
    """Return the means z_k'p_k, sum_k weight_k KL(p_k | q_k), and the constraints 1'p_k = 1, on ``mask``."""
    import cvxpy as cp
    from scipy.sparse import csr_array

    shape = (len(mask), support.points.shape[2])
    log_prior = support.compute_log_probabilities(
        0.0 if support.natural_params is None else support.natural_params
    )
    log_prior = np.broadcast_to(log_prior[0], shape)[mask]
    offsets = np.broadcast_to(support.offsets[0], shape)[mask]
    variable_index, point_index = np.nonzero(np.isfinite(log_prior))
    probabilities = cp.Variable(len(variable_index))

    def compute_expectations(values: Array) -> Any:
        return csr_array((values, (variable_index, np.arange(len(values))))) @ probabilities

    terms = -cp.entr(probabilities) - cp.multiply(log_prior[variable_index, point_index], probabilities)
    center = np.broadcast_to(support.center[0], len(mask))[mask]
    means = center + compute_expectations(offsets[variable_index, point_index])
    adding_up = compute_expectations(np.ones(len(variable_index))) == 1
    return means, weight[mask][variable_index] @ terms, [adding_up]


def _build_data_term(program: Program, beta: Any) -> tuple[Any, list[Any]]:
    """Return sum_i n_i KL(w_i | u_i) and the constraints X beta + e = y, on the rows of positive weight."""
    import cvxpy as cp

    row_mask = program.row_weight[0] > 0
    errors, divergence, constraints = _build_entropy_term(program.errors, row_mask, program.row_weight[0])
    scale = np.broadcast_to(np.sqrt(program.errors.variance[0]), len(row_mask))[row_mask]
    exog = program.exog[0, row_mask] / scale[:, None]
    violations = exog @ beta + cp.multiply(errors, 1 / scale) - program.endog[0, row_mask] / scale
    is_inequality = _get_inequality_mask(program)[row_mask]
    if is_inequality.any():
        constraints.append(violations[is_inequality] <= 0)
    if not is_inequality.all():
        constraints.append(violations[~is_inequality] == 0)
    return divergence, constraints


def _compute_hessian_factor(program: Program) -> Array:
    """Return F, of shape (rows, K), such that F'F is the objective's Hessian in beta at uniform weights."""
    row_scale = np.sqrt(program.row_weight[0]) / program.errors.standard_deviation[0]
    prior_scale = np.sqrt(program.coefficient_weight[0]) / program.coefficients.standard_deviation[0]
    blocks = [row_scale[:, None] * program.exog[0], np.diag(prior_scale)]
    if program.quadratic_loss is not None:
        blocks.append(program.quadratic_loss.factor[0])
    return np.vstack(blocks)


def _get_inequality_mask(program: Program) -> Array:
    row_count = program.exog.shape[1]
    return np.arange(row_count) >= row_count - program.inequality_count


def _compute_errors(program: Program, params: Array) -> Array:
    """Return e = y - X beta, or the support's center on a row with slack or with zero weight."""
    center = program.errors.center
    errors = program.endog - params @ program.exog[0].T
    errors = np.where(_get_inequality_mask(program), np.minimum(errors, center), errors)
    return np.where(program.row_weight > 0, errors, center)


class _CoefficientVariable:
    """beta as a cvxpy expression in whitened variables, with its restrictions and convex constraints."""

    def __init__(
        self,
        hessian_factor: Array,
        reference: Array,
        restrictions: Restrictions | None,
        convex: Sequence[Callable[[Any], Any]],
    ) -> None:
        import cvxpy as cp

        from gmeest.entropy.solvers.convex import build_scaled_constraints

        whitening = compute_whitening(hessian_factor, reference, restrictions)
        self.whitening = whitening
        self.expression = cp.Constant(whitening.origin)
        self.constraints = [] if whitening.is_consistent else [cp.Constant(1.0) <= 0]
        self._restrictions = restrictions
        self._equality = None
        if whitening.null_basis.shape[1]:
            self.expression += whitening.null_basis @ cp.Variable(whitening.null_basis.shape[1])
        if rank := whitening.range_basis.shape[1]:
            # w is fixed at zero, and is a variable only so that the solver reports its multipliers.
            range_coordinates = cp.Variable(rank)
            self.expression += whitening.range_basis @ range_coordinates
            self._equality = range_coordinates == 0
            self.constraints.append(self._equality)
        self._inequality = None
        if restrictions is not None and not restrictions.is_equality.all():
            matrix = restrictions.matrix[0, ~restrictions.is_equality]
            violations = matrix @ self.expression - restrictions.bound[0, ~restrictions.is_equality]
            scale = np.abs(matrix) @ whitening.scale
            self._inequality_scale = np.where(scale > 0, scale, 1.0)
            self._inequality = cp.multiply(1 / self._inequality_scale, violations) <= 0
            self.constraints.append(self._inequality)
        self.constraints += build_scaled_constraints(convex, self.expression, whitening)

    def get_multipliers(self) -> Array:
        """Return the restrictions' multipliers. That of an inequality is zero unless it exceeds the slack."""
        if self._restrictions is None:
            return np.empty(0)
        is_equality = self._restrictions.is_equality
        multipliers = np.zeros(len(is_equality))
        if self._equality is not None:
            multipliers[is_equality] = -self.whitening.multiplier_map @ self._equality.dual_value
        if self._inequality is not None:
            dual_values = self._inequality.dual_value
            is_active = dual_values > np.abs(self._inequality.expr.value)
            multipliers[~is_equality] = np.where(is_active, -dual_values / self._inequality_scale, 0.0)
        return multipliers
