"""The uncertainty in rho that the curvature at the estimate does not show.

Without a strong excluded variable, the profile of the objective over a = atanh rho is often flat, or has a
second minimum at the opposite sign. So it is traced on a grid, and turned into probabilities under a uniform
prior on rho. Wherever a grid point is more probable than the curvature implies, the covariance gains that
excess probability times the outer product of the point's distance from the estimate.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from gmeest._jit import Array
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss, Restrictions
from gmeest.entropy.solvers.smooth import Expansion, Loss
from gmeest.estimation.estimate import Estimate
from gmeest.estimation.likelihood import LikelihoodOptimum

_GRID_STEP = 0.3
_MAX_STEP_COUNT = 20
# Tracing stops where the objective has risen by this much. A large sample is past that at the first step.
_MAX_RISE = 8.0


def compute_profile_excess(optimum: LikelihoodOptimum, loss: Loss, index: int) -> Array:
    """Return a factor (batch_size, rank, param_count) of the addition. a is coefficient ``index``."""
    regularization = optimum.regularization
    params = optimum.params
    priors = _approximate_priors(optimum)
    prior_mean = regularization.support.prior_mean[:, index]

    def minimize_quadratic(expansion: Expansion) -> tuple[Array, Array, Array]:
        """Return the minimizer at fixed a, its derivative by a, and the variance of a."""
        quadratic = expansion.quadratic_loss + priors
        inverse = regularization.invert_hessian(quadratic.factor)
        gradient = matvec(quadratic.factor.mT, quadratic.compute_residuals(expansion.params))
        step = inverse.apply(gradient[:, None])[:, 0]
        covariances = matvec(inverse.factor, inverse.factor[:, index])
        variance = np.maximum(covariances[:, index], 1e-12)
        tangent = covariances / variance[:, None]
        return expansion.params + step - tangent * step[:, index, None], tangent, variance

    def compute_value(expansion: Expansion, point: Array) -> Array:
        """Return the objective, with the prior of a replaced by that of a uniform rho."""
        value = expansion.approximate_value(point) + priors.compute_value(point)
        own_prior = priors.compute_residuals(point)[:, index] ** 2 / 2
        return value - own_prior + 2 * np.log(np.cosh(point[:, index] - prior_mean))

    _, central_tangent, variance = minimize_quadratic(optimum.expansion)
    central_value = compute_value(optimum.expansion, params)
    is_traced = optimum.solution.converged & (2 * _MAX_RISE * variance > _GRID_STEP**2)
    points = [params]
    rises = [np.zeros(len(params))]
    for step in (-_GRID_STEP, _GRID_STEP):
        point = params
        tangent = central_tangent
        is_active = is_traced
        for _ in range(_MAX_STEP_COUNT):
            if not is_active.any():
                break
            expansion = loss(np.where(is_active[:, None], point + step * tangent, params))
            point, tangent, _ = minimize_quadratic(expansion)
            rise = np.where(is_active, compute_value(expansion, point) - central_value, np.inf)
            points.append(point)
            rises.append(rise)
            is_active = rise < _MAX_RISE

    distances = np.stack(points, axis=1) - params[:, None]
    all_rises = np.column_stack(rises)
    quadratic_rises = np.where(
        np.isfinite(all_rises), distances[:, :, index] ** 2 / (2 * variance[:, None]), np.inf
    )
    excess = special.softmax(-all_rises, axis=1) - special.softmax(-quadratic_rises, axis=1)
    return np.sqrt(np.maximum(excess, 0.0))[:, :, None] * distances


def compute_ratio_root(estimate: Estimate, index: int) -> float:
    """Return the signed root of twice the rise in the objective at a = 0, for a batch of one.

    It is zero where that is not standard normal: without the information equality, or if a cannot be zero.
    """
    problem = estimate.problem
    if estimate.sandwich.score_factor is not None:
        return 0.0
    row = np.eye(1, problem.param_count, index)
    hypothesis = Restrictions(row[None], np.zeros((1, 1)), np.ones(1, dtype=bool), ("rho = 0",))
    restrictions = hypothesis.append_to(estimate.regularization.restrictions)
    restricted = problem.estimator.solve(problem, replace(estimate.regularization, restrictions=restrictions))
    rise = restricted.compute_objective()[0] - estimate.optimum.compute_objective()[0]
    if not restricted.solution.converged[0] or rise < 1e-8:
        return 0.0
    return float(np.copysign(np.sqrt(2 * rise), estimate.params[0, index]))


def _approximate_priors(optimum: LikelihoodOptimum) -> QuadraticLoss:
    """Return all priors to second order at the estimate. Row k is that of coefficient k's support."""
    root_precision = np.sqrt(optimum.regularization.penalty_weights / optimum.solution.variance)
    supports = QuadraticLoss(
        root_precision[:, None] * np.eye(optimum.problem.param_count),
        root_precision * optimum.params - optimum.prior_gradient / root_precision,
    )
    return supports + optimum.program.quadratic_loss
