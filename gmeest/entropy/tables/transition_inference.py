"""The covariance of estimated transitions, their sensitivity to the prior, and tests of constancy."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, lapack, orth
from scipy.special import rel_entr, softmax

from gmeest._jit import Array
from gmeest.entropy.tables.pairs import Products
from gmeest.entropy.tables.transition_maps import compute_exposure_weights
from gmeest.entropy.tables.transition_scoring import fit_transition, linearize
from gmeest.entropy.tables.transitions import (
    EFFECT_SD,
    TransitionFit,
    TransitionProblem,
    build_least_squares,
    factor_multinomial_covariance,
    solve_normal,
    to_dense,
)

MAX_DRIFT_MOVES = 150
# Under the alternative, a log probability changes per sd of time or of a covariate with one of these sds.
_ALTERNATIVE_SDS = (0.03, 0.1, 0.3, 1.0)
_LOG_VARIANCE_GRID = np.linspace(np.log(1e-12), 0.0, 50)
_NEGLIGIBLE_DEVIANCE = 25.0
_CONCENTRATED_PRIOR = 0.99
# The prior sd of a slope's aggregation bias, in residual sds per sd of the districts' shares before.
_AGGREGATION_BIAS_SD = 0.35


class Posterior(NamedTuple):
    """A factor of the mean squared error of (P, beta), and log Bayes factors against constancy.

    With covariates, ``factor`` also has rows for the further effects of `_factor_covariate_error`. The Bayes
    factors are for a drift in time, if it can be tested, and for the effect of each covariate.
    """

    factor: Array
    drift_evidence: float | None
    effect_evidence: Array


def approximate_posterior(
    problem: TransitionProblem, fit: TransitionFit, has_aggregation_bias: bool
) -> Posterior:
    """Return the posterior of the model linearised at the estimate, under normal priors.

    P has the prior covariance D, with blocks 2 (diag(d_i) - d_i d_i') / kappa and d halfway from the prior to
    the estimate. The estimate's own curvature would give a probability near zero no variance at all.
    """
    prior_factor, change_factor = _factor_priors(problem, fit)
    contrast_weight = (1 + _AGGREGATION_BIAS_SD**2 * problem.pooled.row_count) ** -0.5
    constant_weight = contrast_weight if has_aggregation_bias else 1.0
    time_sd = _compute_time_sd(problem.pooled)
    may_drift = time_sd > 0 and problem.support is None and problem.prior.size <= MAX_DRIFT_MOVES
    if may_drift or not problem.is_linear:
        residuals, design, trend_design, _ = linearize(problem, fit.transition, fit.effects)
    elif problem.support is None:
        design = build_least_squares(problem.pooled, problem.pooled.precision).design
    else:
        unweighted = replace(problem.pairs, sizes=np.ones(len(problem.pairs.sizes))).products[1.0]
        design = build_least_squares(unweighted, np.ones(problem.prior.shape[1])).design
    if problem.exog is not None:
        evidence = [
            np.logaddexp.reduce(_test_covariate(problem, fit, index))
            for index in range(problem.exog.shape[1])
        ]
        factor = _factor_covariate_error(problem, fit, design, residuals, constant_weight)
        return Posterior(factor, None, np.array(evidence))
    loadings = design @ _discount_contrasts(problem, prior_factor, constant_weight)
    factor = prior_factor @ _factor_posterior(loadings / fit.scale**0.5)
    if not may_drift:
        return Posterior(factor, None, np.zeros(0))

    # Time is centred for each origin, so that P is the average over the units at risk.
    pooled = problem.pooled
    mean_times = pooled.compute_mean(pooled.trend) / np.maximum(pooled.compute_mean(pooled.before), 1e-12)
    drift_design = (trend_design - design * np.repeat(mean_times, problem.prior.shape[1])) / time_sd
    drift_loadings = drift_design @ change_factor
    log_factors, variances = _compare_alternatives(problem, loadings, drift_loadings, residuals)
    # The estimate ignores any drift, so its error averages each model's variance and squared shift.
    # Probabilities that change over time may vary with the shares, as those of districts do.
    discounted_loadings = design @ _discount_contrasts(problem, prior_factor, contrast_weight)
    factors = [factor]
    for sd, variance in zip(_ALTERNATIVE_SDS, variances, strict=True):
        joint_loadings = np.hstack([discounted_loadings, sd * drift_loadings])
        posterior_factor, shift = _solve_posterior(joint_loadings, residuals, variance)
        factors.append(prior_factor @ np.column_stack([posterior_factor, shift])[: problem.prior.size])
    probabilities = softmax([0.0, *log_factors])
    mixture = np.hstack([np.sqrt(weight) * part for weight, part in zip(probabilities, factors, strict=True)])
    return Posterior(
        np.asarray(np.linalg.qr(mixture.T, mode="r")).T, float(np.logaddexp.reduce(log_factors)), np.zeros(0)
    )


def _discount_contrasts(problem: TransitionProblem, factor: Array, weight: float) -> Array:
    """Multiply the differences between origins by ``weight``, in each column of a ``factor`` over the cells.

    Only the slopes of y on x identify those differences, and districts whose own probabilities vary with x
    bias the slopes. T rows give a slope the variance 1 / T in standard units, and a bias of sd c adds c^2,
    which is a weight of (1 + c^2 T)^(-1/2). The mean over the origins is observed, and has no such bias.
    """
    blocks = factor.reshape(len(problem.prior), -1)
    mean_shares = problem.pooled.compute_mean(problem.pooled.before)
    return (weight * blocks + (1 - weight) * mean_shares @ blocks).reshape(factor.shape)


def _factor_covariate_error(
    problem: TransitionProblem, fit: TransitionFit, design: Array, residuals: Array, contrast_weight: float
) -> Array:
    """Return a factor of the mean squared error of P, beta, and further effects that are linear in P_t.

    The logit's own Jacobian gives a probability estimated near zero no effects, and its prior sd is itself
    estimated. So each covariate may have a further effect, with the sd of the widest alternative.
    """
    assert problem.exog is not None
    cell_count = problem.prior.size
    prior_factor, change_factor = _factor_priors(problem, fit)
    weights = compute_exposure_weights(problem.pairs.exposure)
    factors = [prior_factor, EFFECT_SD * np.eye(fit.effects.size)]
    loadings = [
        design[:, :cell_count] @ _discount_contrasts(problem, prior_factor, contrast_weight),
        EFFECT_SD * design[:, cell_count:],
    ]
    for covariate in problem.exog.T:
        centered = np.repeat(covariate[:, None] - covariate @ weights, problem.prior.shape[1], axis=1)
        effect_design = np.repeat(centered, len(design) // len(covariate), axis=0) * design[:, :cell_count]
        factors.append(change_factor * _ALTERNATIVE_SDS[-1] / covariate.std())
        loadings.append(effect_design @ _discount_contrasts(problem, factors[-1], contrast_weight))
    joint_factor = block_diag(*factors)
    response = residuals + design[:, cell_count:] @ fit.effects.ravel()
    posterior_factor, mean = _solve_posterior(np.hstack(loadings), response, fit.scale)
    shift = joint_factor @ mean
    shift[cell_count : design.shape[1]] -= fit.effects.ravel()
    return np.column_stack([joint_factor @ posterior_factor, shift])


def _solve_posterior(loadings: Array, response: Array, variance: float) -> tuple[Array, Array]:
    """Return the posterior factor and mean of u ~ N(0, I), given response ~ N(loadings u, variance)."""
    factor = _factor_posterior(loadings / variance**0.5)
    return factor, factor @ (response @ loadings @ factor) / variance


def estimate_effect_sds(problem: TransitionProblem, covariate_count: int) -> Array:
    """Return the prior sd of each covariate's effects: its posterior geometric mean, at a constant P."""
    fit = fit_transition(replace(problem, exog=None))
    fit = fit._replace(effects=np.zeros((*problem.prior.shape, covariate_count)))
    probabilities = [softmax(_test_covariate(problem, fit, index)) for index in range(covariate_count)]
    return np.exp(probabilities @ np.log(_ALTERNATIVE_SDS))


def _factor_priors(problem: TransitionProblem, fit: TransitionFit) -> tuple[Array, Array]:
    """Return factors of the prior covariance of P, and of a change in P whose logarithms have unit sd."""
    factor = to_dense(factor_multinomial_covariance((fit.transition + problem.prior) / 2))
    return (
        _impose_equalities(problem, factor * np.sqrt(2 / problem.prior_weight)),
        _impose_equalities(problem, factor @ factor.T),
    )


def _test_covariate(problem: TransitionProblem, fit: TransitionFit, index: int) -> Array:
    """Return the log terms of the Bayes factor for one covariate, linearising where it has no effect."""
    assert problem.exog is not None
    cell_count = problem.prior.size
    is_retained = np.indices(fit.effects.shape)[2] != index
    effects = fit.effects * is_retained
    residuals, design, *_ = linearize(problem, fit.transition, effects)
    prior_factor, change_factor = _factor_priors(problem, fit)
    cell_design, effect_design = np.split(design, [cell_count], axis=1)
    loadings = np.hstack([cell_design @ prior_factor, EFFECT_SD * effect_design[:, is_retained.ravel()]])
    covariate = np.repeat(
        problem.exog[:, index] / problem.exog[:, index].std(), len(design) // len(problem.exog)
    )
    tested_loadings = covariate[:, None] * cell_design @ change_factor
    return _compare_alternatives(
        problem, loadings, tested_loadings, residuals + effect_design @ effects.ravel()
    )[0]


def _compare_alternatives(
    problem: TransitionProblem, loadings: Array, tested_loadings: Array, residuals: Array
) -> tuple[Array, Array]:
    """Return each alternative's term of the Bayes factor for ``tested_loadings`` in logs, and its variance.

    Lagged shares that trend make F and Wald tests reject far too often. A Bayes factor exceeds 1 / alpha with
    a probability of at most alpha under the null model's prior, whatever the regressors' dynamics.
    """
    rows = np.asarray(np.linalg.qr(np.column_stack([loadings, tested_loadings, residuals]), mode="r"))
    is_tested = np.arange(rows.shape[1] - 1) >= loadings.shape[1]
    column_sds = np.where(is_tested, np.array([0.0, *_ALTERNATIVE_SDS])[:, None, None], 1.0)
    log_likelihoods, variances = _compute_evidence(problem, rows[:, :-1] * column_sds, rows[:, -1])
    return log_likelihoods[1:] - log_likelihoods[0] - np.log(len(_ALTERNATIVE_SDS)), variances[1:]


def _compute_evidence(problem: TransitionProblem, loadings: Array, residuals: Array) -> tuple[Array, Array]:
    """Integrate N(residuals; 0, L L' + sigma^2 I) over a log-uniform sigma^2, for each L in ``loadings``.

    Return the log of each integral up to a common constant, and the sigma^2 that contributes most to it.
    """
    vectors, singular_values, _ = np.linalg.svd(loadings, full_matrices=False)
    scores = (residuals @ vectors)[:, None, :]
    remaining_squares = np.sum((residuals - scores @ vectors.mT) ** 2, axis=2)
    remaining_count = problem.pooled.row_count * (problem.prior.shape[1] - 1) - scores.shape[2]

    def compute_deviances(log_variances: Array) -> Array:
        variances = np.exp(log_variances)
        score_variances = singular_values[:, :, None] ** 2 + variances[:, None, :]
        score_terms = (np.log(score_variances) + scores.mT**2 / score_variances).sum(axis=1)
        return remaining_count * log_variances + remaining_squares / variances + score_terms

    if problem.is_closed_panel:
        return -compute_deviances(np.zeros((1, 1)))[:, 0] / 2, np.ones(len(loadings))
    # A coarse grid locates each integrand's mass, and a second grid of the same length integrates it.
    grid = _LOG_VARIANCE_GRID
    deviances = compute_deviances(grid[None])
    has_mass = deviances < deviances.min(axis=1, keepdims=True) + _NEGLIGIBLE_DEVIANCE
    lower = grid[np.maximum(has_mass.argmax(axis=1) - 1, 0)]
    upper = grid[::-1][np.maximum(has_mass[:, ::-1].argmax(axis=1) - 1, 0)]
    log_variances = np.linspace(lower, upper, len(grid), axis=1)
    deviances = compute_deviances(log_variances)
    return (
        np.logaddexp.reduce(-deviances / 2, axis=1) + np.log(upper - lower),
        np.exp(log_variances[np.arange(len(loadings)), deviances.argmin(axis=1)]),
    )


def _factor_posterior(loadings: Array) -> Array:
    """Return a factor of (I + loadings' loadings)^-1, from the QR factorization of [I; loadings]."""
    column_count = loadings.shape[1]
    triangle = lapack.dtpqrt(0, min(column_count, 32), np.eye(column_count), loadings)[0]
    return lapack.dtrtri(triangle, overwrite_c=True)[0]


def _impose_equalities(problem: TransitionProblem, factor: Array) -> Array:
    """Condition the covariance ``factor @ factor.T`` on the equality restrictions."""
    if problem.restrictions is None or not problem.restrictions.targets.is_exact.any():
        return factor
    matrix = problem.restrictions.matrix[problem.restrictions.targets.is_exact]
    basis = orth((matrix @ factor).T)
    conditioned = factor - factor @ basis @ basis.T
    conditioned[np.linalg.norm(conditioned, axis=1) < 1e-10 * np.linalg.norm(factor, axis=1)] = 0.0
    return conditioned


def _compute_time_sd(products: Products) -> float:
    times = products.trend.sum(axis=1)
    deviations = times - products.constant * products.compute_mean(times)
    sd = float(np.linalg.norm(deviations) / np.linalg.norm(products.constant))
    return sd if sd > 1e-8 else 0.0


def compute_prior_sensitivity(
    problem: TransitionProblem, modes: Array, estimate: Callable[[TransitionProblem], Array]
) -> Array:
    """Return the change in each probability over the change in its prior, between two contrasting priors.

    One is uniform over the allowed moves. The other puts 99% on each origin's destination in ``modes``.
    """
    is_allowed = problem.prior > 0
    uniform = is_allowed / is_allowed.sum(axis=1, keepdims=True)
    is_mode = np.arange(is_allowed.shape[1]) == modes[:, None]
    concentrated = _CONCENTRATED_PRIOR * is_mode + (1 - _CONCENTRATED_PRIOR) * uniform
    changes = np.abs(
        estimate(replace(problem, prior=concentrated)) - estimate(replace(problem, prior=uniform))
    )
    prior_changes = np.abs(concentrated - uniform)
    # An origin with one allowed move has its probability from the prior alone.
    ratios = np.divide(changes, prior_changes, out=np.ones(changes.shape), where=prior_changes > 1e-12)
    return np.minimum(ratios, 1.0)[is_allowed]


def compute_information(problem: TransitionProblem, scale: float, step_count: int) -> float:
    """Return the cross entropy from the prior, averaged over origins, of the fit to the first rows.

    Any earlier rows come first, and count as one step. A linear model keeps the full fit's error variances.
    """
    row_count = step_count - bool(problem.earlier)
    partial_problem = replace(problem, pairs=problem.pairs.select(slice(row_count)))
    if problem.is_linear and problem.support is None:
        squares = build_least_squares(partial_problem.pooled, problem.pooled.precision)
        transition = solve_normal(problem, squares.standardize(scale))
    else:
        transition = fit_transition(partial_problem).transition
    return float(rel_entr(transition, problem.prior).sum(axis=1).mean())
