"""The step of a chain under ``memory="auto"``, for every estimator.

1. The sample is fitted by Eq. 8, at memory 0. That selects the supports, and gives its loss to second order.
2. The `Smoother` turns the losses so far into one loss for the present coefficients.
3. That loss is minimized under the user's priors and restrictions.
4. The estimator is evaluated at that minimum, for the sample's residuals and scores and for its stored loss.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss, Solution
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Estimate
from gmeest.estimation.estimator import Estimator
from gmeest.estimation.problem import Problem
from gmeest.inference.bias import ErrorDecomposition
from gmeest.sequential.history import DriftHistory, DriftObjective, SampleLoss, append_loss
from gmeest.sequential.scores import ScoreSummary, compute_loss_score
from gmeest.sequential.smoother import (
    ResponseCovariance,
    Smoother,
    StateMarginal,
    build_sandwich,
    solve_filtered,
)
from gmeest.supports.placement import set_prior_means
from gmeest.supports.regularization import Regularization
from gmeest.supports.specification import SupportSpec

MAX_DRIFT_COEFFICIENTS = 300
# The priors that hold an estimator at given coefficients have this many times the curvature of its loss.
_PIN_WEIGHT = 1e4


@dataclass(frozen=True, eq=False)
class DriftEstimate(Estimate):
    """An estimate whose sandwich covers all the samples, and the drift between them.

    Attributes
    ----------
    sample_estimate : Estimate
        At the same coefficients, with the derivatives of this sample's loss alone.
    marginal : StateMarginal
    history : DriftHistory
        With this sample.
    discounted_loss : SampleLoss or None
        The earlier samples' part of the only loss, if the memory is a number.
    """

    sample_estimate: Estimate
    marginal: StateMarginal
    history: DriftHistory
    discounted_loss: SampleLoss | None

    def with_robust_losses(
        self, losses: tuple[SampleLoss, ...], response_covariance: ResponseCovariance | None = None
    ) -> Self:
        """Return the estimate under the sandwiches in ``losses``, which replace those of `history`."""
        hessian_factor = self.sandwich.hessian_factor
        error_factor = self.marginal.compute_error_factor(True, losses, response_covariance)
        sandwich = replace(self.sandwich, score_factor=error_factor @ hessian_factor.mT @ hessian_factor)
        return replace(self, sandwich=sandwich, history=replace(self.history, losses=losses))


def validate_drift(estimator: Estimator, param_count: int) -> None:
    """Raise `GMEError` if the coefficients cannot each have a rate of drift."""
    if estimator.capabilities.has_exact_equations:
        raise GMEError(
            "memory='auto' measures drift against sampling error, and an equation with error_support=0 has "
            "none. Pass a number as memory, or substitute the exact equation into the others."
        )
    if param_count > MAX_DRIFT_COEFFICIENTS:
        raise GMEError(
            f"memory='auto' is limited to {MAX_DRIFT_COEFFICIENTS} coefficients, and this model has "
            f"{param_count:,}. Pass a number as memory."
        )


def summarize_sample(errors: ErrorDecomposition, time: float, is_first: bool = False) -> SampleLoss:
    """Return the loss of a fit at memory 0 or, if ``is_first``, the whole loss of any fit."""
    return SampleLoss.from_summary(ScoreSummary.from_errors(errors, is_first), time)


def advance_drift(
    problem: Problem,
    provisional: Estimate,
    history: DriftHistory,
    previous_indices: Array,
    discount: float | None,
    interval: float | None,
    is_intercept: Array | None,
    method: str,
) -> DriftEstimate:
    """Return the estimate after the sample of ``problem``, which ``provisional`` has fitted at memory 0.

    ``interval`` is the time since the last sample; None is the mean so far. A ``discount`` replaces the
    random walks: the samples so far then count as one loss of that weight.
    """
    param_count = problem.param_count
    validate_drift(problem.estimator, param_count)
    time = history.elapsed_time + (history.mean_interval if interval is None else interval)
    objective = _build_objective(problem, provisional, is_intercept)
    start_ratios = history.get_start_ratios(previous_indices, param_count)
    previous_losses = history.losses
    if len(previous_indices) < param_count:
        previous_losses = tuple(loss.add_columns(previous_indices, param_count) for loss in previous_losses)

    def smooth(losses: tuple[SampleLoss, ...], elapsed_time: float) -> StateMarginal:
        mean_interval = DriftHistory(losses, elapsed_time).mean_interval
        smoother = Smoother.from_losses(losses, objective, provisional.params, mean_interval, start_ratios)
        return smoother.marginalize(len(losses) - 1)

    loss = summarize_sample(ErrorDecomposition.from_estimate(provisional), time)
    if len(problem.raw_sample) <= param_count + 1:
        # The provisional fit interpolates these rows, so its residuals overstate the noise of the others.
        previous_noise = previous_losses[-1].noise_variance
        loss = loss.replace_noise(np.where(previous_noise > 0, previous_noise, loss.noise_variance))
    remembered = None
    if discount is None:
        losses = append_loss(previous_losses, loss)
    else:
        remembered = _collapse_losses(smooth(previous_losses, history.elapsed_time)).scale_by(discount)
        losses = (replace(remembered.merge(loss), time=time),)
    marginal = smooth(losses, time)
    present_loss = marginal.build_loss(objective.dispersion)
    target = solve_filtered(problem, objective, present_loss, method).solution
    regularization = replace(provisional.regularization, support=objective.regularization.support)
    pinned = evaluate_at(provisional, regularization, target)
    if discount is None and problem.estimator.compute_index_factor(pinned.optimum) is not None:
        last_loss = summarize_sample(ErrorDecomposition.from_estimate(pinned), time)
    else:
        last_loss = losses[-1].replace_noise(pinned.sandwich.noise_variance * np.ones(pinned.params.shape))
    losses = (*losses[:-1], last_loss)

    solution = replace(
        pinned.solution,
        restriction_multipliers=target.restriction_multipliers,
        converged=pinned.solution.converged & target.converged & provisional.solution.converged,
    )
    regularization = replace(regularization, nuisance=pinned.regularization.nuisance)
    optimum = replace(pinned.optimum, regularization=regularization, solution=solution)
    error_factor = marginal.compute_error_factor(problem.estimator.capabilities.has_empirical_scores, losses)
    sandwich = build_sandwich(pinned.sandwich, objective, present_loss, error_factor)
    rates = marginal.smoother.compute_rates() if discount is None else None
    history = DriftHistory(losses, time, rates, objective)
    return DriftEstimate(optimum, sandwich, pinned, marginal, history, remembered)


def evaluate_at(estimate: Estimate, regularization: Regularization, target: Solution) -> Estimate:
    """Return the fit of the same problem under narrow priors whose optimum is ``target``.

    Their natural parameters offset the loss's gradient there, which is exact for a quadratic loss. A given
    error support that cannot hold the residuals at ``target`` moves the optimum.
    """
    sandwich = estimate.sandwich
    step = target.params - estimate.params
    hessian = sandwich.hessian_factor.mT @ sandwich.hessian_factor
    if sandwich.penalty_factor is not None:
        hessian = hessian + sandwich.penalty_factor.mT @ sandwich.penalty_factor
    score = compute_loss_score(estimate) - sandwich.penalty_gradient - matvec(hessian, step)
    if sandwich.cross_jacobian is not None:
        score = score + matvec(sandwich.cross_jacobian, step)
    if regularization.restrictions is not None:
        score = score + matvec(regularization.restrictions.matrix.mT, target.restriction_multipliers)
    support = regularization.support
    weights = _PIN_WEIGHT * (hessian.diagonal(0, 1, 2) * support.variance + regularization.penalty_weights)
    support = support.with_natural_params(target.natural_params - score / weights)
    pinned = replace(regularization, support=support, penalty_weights=weights)
    # An estimator may ignore automatic supports. The copy keeps the problem's cached rows and statistics.
    problem = copy(estimate.problem)
    vars(problem)["spec"] = replace(problem.spec, is_automatic=np.zeros(problem.param_count, dtype=bool))
    optimum = replace(problem.estimator.optimize(problem, "dual", pinned), problem=estimate.problem)
    return Estimate(optimum, problem.estimator.compute_sandwich(optimum))


def _collapse_losses(marginal: StateMarginal) -> SampleLoss:
    """Return one loss that stands for all the samples behind ``marginal``."""
    losses = marginal.smoother.losses
    loss = marginal.build_loss()
    hessian = loss.factor.mT @ loss.factor
    has_sandwich = any(sample_loss.robust_factor is not None for sample_loss in losses)
    return replace(
        SampleLoss.from_loss(loss, marginal.smoother.noise_variance, losses[-1].time),
        sample_count=sum(sample_loss.sample_count for sample_loss in losses),
        model_factor=marginal.compute_error_factor(False) @ hessian,
        robust_factor=marginal.compute_error_factor(True) @ hessian if has_sandwich else None,
    )


def _restore_priors(support: Support, spec: SupportSpec) -> Support:
    """Return ``support`` with the priors of a first sample."""
    natural_params = spec.support.natural_params
    support = support.with_natural_params(
        None if natural_params is None else natural_params * ~spec.is_automatic
    )
    return support if spec.prior_mean is None else set_prior_means(support, spec.prior_mean)


def _build_objective(problem: Problem, provisional: Estimate, is_intercept: Array | None) -> DriftObjective:
    sandwich = provisional.sandwich
    regularization = replace(
        provisional.regularization,
        support=_restore_priors(provisional.regularization.support, problem.spec),
        errors=None,
        nuisance=None,
    )
    penalty = None
    if sandwich.penalty_factor is not None:
        gradient = sandwich.penalty_gradient + np.zeros(provisional.params.shape)
        hessian = sandwich.penalty_factor.mT @ sandwich.penalty_factor + np.zeros((len(gradient), 1, 1))
        penalty = QuadraticLoss.from_derivatives(provisional.params, gradient, hessian)
    # The coefficients of one equation are those that share the scale of their scores.
    scales = sandwich.score_scale * sandwich.noise_variance * np.ones(provisional.params.shape)
    curvatures = (sandwich.hessian_factor**2).sum(axis=1)
    is_counted = (scales[:, :, None] == scales[:, None]) & (curvatures[:, None] > 0)
    ratios = (sandwich.get_score_factor() ** 2).sum(axis=1) / np.maximum(curvatures, 1e-300)
    dispersion = matvec(is_counted, ratios) / np.maximum(is_counted.sum(axis=2), 1)
    return DriftObjective(
        regularization,
        penalty,
        np.where(dispersion > 0, dispersion, 1.0),
        sandwich.bound_margin,
        np.zeros(problem.param_count, dtype=bool) if is_intercept is None else is_intercept,
        problem.raw_sample.take_rows(np.empty(0, dtype=int)) if problem.spec.convex else None,
    )
