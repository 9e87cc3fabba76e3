"""Transitions that are nonlinear in P: uneven steps, covariates, and the covariance of a closed panel.

The objective is kappa KL(P | Q) + |beta|^2 / (2 EFFECT_SD^2) minus a normal log likelihood. Fisher scoring
replaces the last by a sum of squares, so each iteration solves the linear model's table program.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert, solve_triangular
from scipy.special import rel_entr

from gmeest._jit import Array
from gmeest._progress import track_progress
from gmeest.entropy.tables.transition_maps import compute_exposure_weights, expand_logit, raise_to_power
from gmeest.entropy.tables.transitions import (
    EFFECT_SD,
    LeastSquares,
    TransitionFit,
    TransitionProblem,
    build_least_squares,
    estimate_noise_variance,
    fit_linear,
    solve_normal,
)
from gmeest.errors import ConvergenceError

MAX_DENSE_MOVES = 400  # the Jacobian is dense over the moves
_MAX_ITERATIONS = 500
_MAX_SCALE_UPDATES = 50
_OBJECTIVE_TOLERANCE = 1e-6
_ROUNDING_VARIANCE = 1 / 12  # of a count, which keeps the likelihood bounded where counts never change


class Linearization(NamedTuple):
    """The weighted residuals, and the Jacobian of the fitted values by (P, beta).

    ``trend_design`` is that Jacobian with x_t multiplied by t. ``loss`` is minus the log likelihood at a
    variance of one, up to a constant.
    """

    residuals: Array
    design: Array
    trend_design: Array
    loss: float


def fit_transition(problem: TransitionProblem, method: str = "dual") -> TransitionFit:
    """Estimate P and any effects."""
    if problem.is_linear:
        return fit_linear(problem, method)
    transition, linear_scale, df_resid, _ = fit_linear(problem, method)
    covariate_count = 0 if problem.exog is None else problem.exog.shape[1]
    params = np.r_[transition.ravel(), np.zeros(transition.size * covariate_count)]
    scale = 1.0 if problem.is_closed_panel else linear_scale
    current = linearize(problem, *split_params(problem, params))
    for iteration in track_progress(range(_MAX_ITERATIONS), None, "Transitions", "step", delay=10.0):
        squares = _compress(current.design, current.residuals + current.design @ params)
        is_scale_stable = True
        if not problem.is_closed_panel and iteration < _MAX_SCALE_UPDATES:
            new_scale, df_resid = estimate_noise_variance(problem, squares)
            if not (is_scale_stable := abs(new_scale / scale - 1) < 1e-4):
                scale = new_scale
        step = _minimize_quadratic(problem, squares.standardize(scale), method) - params
        objective = _compute_penalty(problem, params) + current.loss / scale
        decrease = 0.0
        for fraction in 0.5 ** np.arange(20):
            trial_params = params + fraction * step
            trial = linearize(problem, *split_params(problem, trial_params))
            decrease = objective - _compute_penalty(problem, trial_params) - trial.loss / scale
            if decrease > 0:
                params = trial_params
                current = trial
                break
        if is_scale_stable and not decrease > _OBJECTIVE_TOLERANCE:
            transition, effects = split_params(problem, params)
            return TransitionFit(transition, scale, 0 if problem.is_closed_panel else df_resid, effects)
    raise ConvergenceError(
        f"The transition probabilities did not converge in {_MAX_ITERATIONS} iterations. Raise prior_weight, "
        "use fewer covariates, or forbid impossible moves with allowed."
    )


def split_params(problem: TransitionProblem, params: Array) -> tuple[Array, Array]:
    """Return P and beta."""
    shape = problem.prior.shape
    effects = params[problem.prior.size :]
    return params[: problem.prior.size].reshape(shape), effects.reshape(
        *shape, len(effects) // problem.prior.size
    )


def estimate_panel_persistence(problem: TransitionProblem) -> float:
    """Return the persistence theta that the variance of a closed panel's errors implies.

    Under the persistent prior, n sigma^2 = 1 - theta^2.
    """
    pooled = problem.pooled
    scale = estimate_noise_variance(problem, build_least_squares(pooled, pooled.precision))[0]
    return float(np.sqrt(np.clip(1 - scale * pooled.mean_size, 0.0, 0.998)))


def compute_row_matrices(
    problem: TransitionProblem, transition: Array, effects: Array, steps: Array
) -> tuple[Array, Array]:
    """Return the matrix over each of ``steps`` (G, K, J), and its Jacobian (G, K, J, param_count)."""
    if problem.exog is None:
        matrices = np.tile(transition, (len(steps), 1, 1))
        jacobian = np.tile(np.eye(transition.size).reshape(*transition.shape, -1), (len(steps), 1, 1, 1))
    else:
        weights = compute_exposure_weights(problem.pairs.exposure)
        matrices, jacobian, _ = expand_logit(transition, effects, problem.exog, weights)
    for index in np.flatnonzero(steps != 1):
        matrices[index], derivative = raise_to_power(matrices[index], float(steps[index]))
        jacobian[index] = np.tensordot(derivative, jacobian[index], 2)
    return matrices, jacobian


def linearize(problem: TransitionProblem, transition: Array, effects: Array) -> Linearization:
    """Linearise the model at the given parameters."""
    pairs = problem.pairs
    if problem.needs_rows:
        matrices, jacobian = compute_row_matrices(problem, transition, effects, pairs.steps)
        residuals = pairs.after - np.einsum("tk,tkj->tj", pairs.before, matrices)
        design = np.einsum("tk,tkjp->tjp", pairs.before, jacobian)
        if problem.is_closed_panel:
            return _linearize_closed_panel(problem, matrices, jacobian, residuals, design)
        weights = np.sqrt(np.outer(pairs.sizes / pairs.steps, problem.pooled.precision))
        trend_design = design * pairs.times[:, None, None]
    else:
        matrices, jacobian = compute_row_matrices(
            problem, transition, effects, np.array(list(problem.products))
        )
        parts = list(zip(problem.products.values(), matrices, jacobian, strict=True))
        residuals = np.concatenate([part.after - part.before @ matrix for part, matrix, _ in parts])
        design = np.concatenate([np.tensordot(part.before, derivative, 1) for part, _, derivative in parts])
        trend_design = np.concatenate(
            [np.tensordot(part.trend, derivative, 1) for part, _, derivative in parts]
        )
        weights = np.sqrt(problem.pooled.precision)
    residuals = (weights * residuals).ravel()
    design, trend_design = (
        (weights[..., None] * x).reshape(len(residuals), -1) for x in (design, trend_design)
    )
    return Linearization(residuals, design, trend_design, float(residuals @ residuals / 2))


def _linearize_closed_panel(
    problem: TransitionProblem, matrices: Array, jacobian: Array, residuals: Array, design: Array
) -> Linearization:
    """Linearise the normal likelihood whose S_t = (diag(x_t' P_t) - P_t' diag(x_t) P_t) / n_t.

    Common shocks can only add variance, so S_t is multiplied by an estimated factor of at least one. With u
    the whitened residuals, the covariance's score is that of the residuals (u u' - I) / sqrt(2).
    """
    pairs = problem.pairs
    row_count, destination_count = residuals.shape
    contrasts = helmert(destination_count)  # shares sum to one, so S_t is singular along a vector of ones
    identity = np.eye(destination_count - 1)
    probabilities = np.maximum(matrices, 0.0)  # a fractional power may have slightly negative entries
    probabilities /= probabilities.sum(axis=2, keepdims=True)
    flows = pairs.before[:, :, None] * probabilities
    covariance = (
        np.einsum("tj,jl->tjl", flows.sum(axis=1), np.eye(destination_count))
        - flows.transpose(0, 2, 1) @ probabilities
    )
    sizes = pairs.sizes[:, None, None]
    factors = np.linalg.cholesky(
        contrasts @ covariance @ contrasts.T / sizes + _ROUNDING_VARIANCE / sizes**2 * identity
    )
    whitening = np.linalg.inv(factors) @ contrasts
    scores = np.einsum("taj,tj->ta", whitening, residuals)
    overdispersion = max(float(np.mean(scores**2)), 1.0)
    scores /= np.sqrt(overdispersion)

    cross_term = np.einsum("taj,tkj,tbl,tklp->tabp", whitening, flows, whitening, jacobian, optimize=True)
    covariance_design = np.einsum("taj,tbj,tjp->tabp", whitening, whitening, design, optimize=True)
    covariance_design -= cross_term + cross_term.transpose(0, 2, 1, 3)
    covariance_design = covariance_design.reshape(row_count, identity.size, -1) / (sizes * np.sqrt(2))
    if overdispersion > 1:
        # The overdispersion absorbs any change in the covariance's overall level.
        mean_diagonal = covariance_design[:, identity.ravel() == 1].mean(axis=(0, 1))
        covariance_design -= np.outer(identity, mean_diagonal)
    covariance_residuals = (scores[:, :, None] * scores[:, None, :] - identity) / np.sqrt(2)

    design = np.concatenate([whitening @ design / np.sqrt(overdispersion), covariance_design], axis=1)
    residuals = np.hstack([scores, covariance_residuals.reshape(row_count, -1)]).ravel()
    return Linearization(
        residuals,
        design.reshape(len(residuals), -1),
        (design * pairs.times[:, None, None]).reshape(len(residuals), -1),
        float(
            np.log(np.diagonal(factors, axis1=1, axis2=2)).sum()
            + np.sum(scores**2 + np.log(overdispersion)) / 2
        ),
    )


def _compress(design: Array, response: Array) -> LeastSquares:
    factor = np.asarray(np.linalg.qr(np.column_stack([design, response]), mode="r"))
    param_count = design.shape[1]
    return LeastSquares(
        factor[:param_count, :-1], factor[:param_count, -1], float(np.sum(factor[param_count:] ** 2))
    )


def _compute_penalty(problem: TransitionProblem, params: Array) -> float:
    transition, effects = split_params(problem, params)
    cross_entropy = rel_entr(transition, problem.prior).sum()
    return float(problem.prior_weight * cross_entropy + np.sum(effects**2) / (2 * EFFECT_SD**2))


def _minimize_quadratic(problem: TransitionProblem, squares: LeastSquares, method: str) -> Array:
    """Minimise the penalty plus half the sum of ``squares``. The effects are eliminated by a QR step."""
    cell_count = problem.prior.size
    effect_count = squares.design.shape[1] - cell_count
    if not effect_count:
        return solve_normal(problem, squares, method).ravel()
    rows = np.column_stack([squares.design[:, cell_count:], squares.design[:, :cell_count], squares.response])
    factor = np.asarray(
        np.linalg.qr(np.vstack([rows, np.eye(effect_count, rows.shape[1]) / EFFECT_SD]), mode="r")
    )
    effect_rows, cell_rows = np.split(factor, [effect_count])
    cells = solve_normal(
        problem, LeastSquares(cell_rows[:, effect_count:-1], cell_rows[:, -1]), method
    ).ravel()
    response = effect_rows[:, -1] - effect_rows[:, effect_count:-1] @ cells
    return np.r_[cells, solve_triangular(effect_rows[:, :effect_count], response)]


def predict_shares(problem: TransitionProblem, fit: TransitionFit) -> Array:
    """Return the fitted shares after, of shape (row_count, destination_count)."""
    pairs = problem.pairs
    if problem.exog is not None:
        matrices = compute_row_matrices(problem, fit.transition, fit.effects, pairs.steps)[0]
        return np.einsum("tk,tkj->tj", pairs.before, matrices)
    fitted = pairs.before @ fit.transition
    for step in np.unique(pairs.steps[pairs.steps != 1]):
        fitted[pairs.steps == step] = (
            pairs.before[pairs.steps == step] @ raise_to_power(fit.transition, float(step))[0]
        )
    return fitted
