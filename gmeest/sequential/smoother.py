"""From the losses of the samples to the estimates at one time, under random walks of unknown variances."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows, invert_triangular, matvec
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.estimation.estimate import Estimate, Optimum, SandwichParts
from gmeest.estimation.problem import Problem
from gmeest.sequential.history import DriftObjective, DriftRates, SampleLoss, compute_noise_ratio
from gmeest.sequential.random_walk import RATIO_GRID, RandomWalkModel, RandomWalkPosterior, fit_random_walks

# Given T losses and the responses of r coordinates to their gradients, of shape (T, K, r), it returns a
# factor of the coordinates' covariance, of shape (rank, r).
ResponseCovariance: TypeAlias = Callable[[Sequence[SampleLoss], Array], Array]

# A sandwich from a few rows can be near zero, and would make their noise look like drift.
_MIN_DESIGN_EFFECT = 0.5


@dataclass(frozen=True, eq=False)
class Smoother:
    """The coefficients at the time of each loss, given all of them.

    They are ``origin`` plus ``basis`` times r coordinates, which span what the samples identify within the
    equalities, and in which the sum of the losses has the identity as its Hessian.

    Attributes
    ----------
    losses : sequence of SampleLoss
    noise_variance : ndarray, (batch_size, K)
        That of the last loss, which applies to all.
    origin : ndarray, (batch_size, K)
    basis : ndarray, (batch_size, K, r)
    projection : ndarray, (batch_size, r, K)
        The coordinates of a change in the coefficients.
    step_scales : ndarray, (batch_size, K, K)
        Column j has the steps of the centered coefficients along direction j, per unit of time and of ratio.
    posterior : RandomWalkPosterior
    """

    losses: Sequence[SampleLoss]
    noise_variance: Array
    origin: Array
    basis: Array
    projection: Array
    step_scales: Array
    posterior: RandomWalkPosterior

    @classmethod
    def from_losses(
        cls,
        losses: Sequence[SampleLoss],
        objective: DriftObjective,
        origin: Array,
        mean_interval: float,
        start_ratios: Array,
    ) -> Self:
        """Estimate the drift. ``origin`` is any estimate that satisfies the equality restrictions."""
        noise_variance = losses[-1].noise_variance
        noise_variances = np.stack([loss.noise_variance for loss in losses], axis=1)
        noise_ratios = compute_noise_ratio(noise_variances, noise_variance[:, None])
        matrices = np.stack([loss.matrix for loss in losses], axis=1) * np.sqrt(noise_ratios)[..., None]
        factors = matrices[..., :-1]
        residuals = matrices[..., -1:] - factors @ origin[:, None, :, None]
        total_factor = compress_rows(factors.reshape(len(factors), -1, factors.shape[3]))
        basis = objective.regularization.invert_hessian(total_factor).factor
        projection = (total_factor @ basis).mT @ total_factor
        whitened = factors @ basis[:, None]
        information = whitened.mT @ whitened
        information[:, -1] += np.eye(basis.shape[2]) * ~basis.any(axis=1, keepdims=True)  # padding

        sample_counts = np.array([loss.sample_count for loss in losses])
        directions, centered = _build_directions(total_factor, objective)
        norms = np.linalg.norm(projection @ directions, axis=1)
        informative_counts = sample_counts @ factors.any(axis=2)
        scale = (np.sqrt(informative_counts) / np.where(norms > 1e-6, norms, np.inf))[:, None]
        directions = directions * scale
        model = RandomWalkModel(
            information,
            (whitened.mT @ residuals)[..., 0],
            np.diff([loss.time for loss in losses]) / mean_interval,
            projection @ directions,
            _compute_design_effects(losses, noise_ratios, factors, directions),
            int(sample_counts.sum()),
        )
        step_scales = centered * scale * np.sqrt(model.design_effects / mean_interval)[:, None]
        posterior = fit_random_walks(model, start_ratios)
        return cls(losses, noise_variance, origin, basis, projection, step_scales, posterior)

    def compute_rates(self) -> DriftRates:
        """Return each coefficient's rate of drift. One that a restriction fixes has none."""
        probabilities = self.posterior.probabilities
        can_drift = self.step_scales.any(axis=1)
        ratios = RATIO_GRID[(probabilities.cumsum(axis=2) < 0.5).sum(axis=2)] * can_drift
        return DriftRates(
            probability=(1 - probabilities[:, :, 0]) * can_drift,
            ratio=ratios,
            step_sd=np.sqrt(matvec(self.step_scales**2, ratios)),
            working_ratio=self.posterior.states.ratios,
        )

    def marginalize(self, index: int) -> "StateMarginal":
        """Return the distribution of the coefficients at the time of loss ``index``."""
        states = self.posterior.states
        cross_covariances = states.compute_cross_covariances(index)
        step_responses = self.posterior.compute_step_responses(index, cross_covariances)
        shift, ratio_factor = self.posterior.average_over_ratios(step_responses)
        covariance = states.covariances[:, index] + ratio_factor.mT @ ratio_factor
        return StateMarginal(
            self,
            self.origin + matvec(self.basis, states.means[:, index] + shift),
            np.linalg.cholesky(covariance).mT,
            cross_covariances,
            step_responses,
            ratio_factor,
        )


@dataclass(frozen=True, eq=False)
class StateMarginal:
    """The coefficients at one time, before their priors and inequalities apply.

    Attributes
    ----------
    smoother : Smoother
    params : ndarray, (batch_size, K)
    covariance_factor : ndarray, (batch_size, r, r)
        Upper triangular; for the coordinates, if the model is true.
    cross_covariances, step_responses, ratio_factor : ndarray
        As `RandomWalkPosterior` returns them.
    """

    smoother: Smoother
    params: Array
    covariance_factor: Array
    cross_covariances: Array
    step_responses: Array
    ratio_factor: Array

    def build_loss(self, dispersion: Array | float = 1.0) -> QuadraticLoss:
        """Return ``dispersion`` times minus the log density."""
        factor = invert_triangular(self.covariance_factor).mT @ self.smoother.projection
        factor = factor * np.sqrt(np.atleast_2d(dispersion))[:, None]
        return QuadraticLoss(factor, matvec(factor, self.params))

    def compute_error_factor(
        self,
        is_robust: bool,
        losses: Sequence[SampleLoss] | None = None,
        response_covariance: ResponseCovariance | None = None,
    ) -> Array:
        """Return a factor of the covariance of the error in ``params``, of shape (batch_size, r, K).

        The error has three sources: the samples' scores, the steps, and the ratios. ``losses`` may have later
        estimates of the scores' covariances, and ``response_covariance`` replaces those.
        """
        smoother = self.smoother
        model = smoother.posterior.model
        losses = losses or smoother.losses
        if not is_robust and all(loss.model_factor is None for loss in losses):
            return self.covariance_factor @ smoother.basis.mT
        responses = smoother.basis[:, None] @ self.cross_covariances
        if response_covariance is None:
            factors = [
                loss.replace_noise(smoother.noise_variance).get_score_factor(is_robust) @ responses[:, index]
                for index, loss in enumerate(losses)
            ]
        else:
            factors = [response_covariance(losses, responses[0])[None]]
        step_sd = np.sqrt(smoother.posterior.states.ratios * model.design_effects)
        step_factor = self.step_responses * step_sd[:, :, None, None]
        factors += [step_factor.reshape(len(step_sd), -1, responses.shape[3]), self.ratio_factor]
        return compress_rows(np.concatenate(factors, axis=1)) @ smoother.basis.mT


def solve_filtered(problem: Problem, objective: DriftObjective, loss: QuadraticLoss, method: str) -> Optimum:
    """Return the optimum of ``objective`` plus a `StateMarginal`'s ``loss``."""
    program = objective.regularization.build_program(loss + objective.penalty)
    convex = problem.estimator.bind_convex_constraints(problem)
    solution = get_solver(method, convex)(program).with_failures_reset(program)
    return Optimum(problem, objective.regularization, program, solution)


def build_sandwich(
    base: SandwichParts, objective: DriftObjective, loss: QuadraticLoss, error_factor: Array
) -> SandwichParts:
    """Return ``base`` for a `StateMarginal`'s ``loss``, whose minimum has an error with this factor."""
    return replace(
        base,
        hessian_factor=loss.factor,
        hessian_inverse=objective.regularization.invert_hessian(loss.factor),
        score_factor=error_factor @ loss.factor.mT @ loss.factor,
        omits_extra_scores=False,
        cross_jacobian=None,
    )


def estimate_smoothed(
    problem: Problem, objective: DriftObjective, loss: QuadraticLoss, error_factor: Array
) -> Estimate:
    """Return the estimate for a `StateMarginal`'s ``loss``, without any rows. Its counts are NaN."""
    optimum = solve_filtered(problem, objective, loss, "dual")
    penalty = objective.penalty
    counts = np.full(len(error_factor), np.nan)
    base = SandwichParts(
        hessian_factor=loss.factor,
        hessian_inverse=objective.regularization.invert_hessian(loss.factor),
        nobs=counts,
        df_resid=counts,
        dispersion=objective.dispersion[:, 0] * np.ones(len(counts)),
        penalty_gradient=0.0
        if penalty is None
        else -matvec(penalty.factor.mT, penalty.compute_residuals(optimum.params)),
        bound_margin=objective.bound_margin,
    )
    return Estimate(optimum, build_sandwich(base, objective, loss, error_factor))


def _build_directions(total_factor: Array, objective: DriftObjective) -> tuple[Array, Array]:
    """Return each coefficient's direction of drift as a column, before and after centering.

    A slope drifts about the mean of its regressor, so that no origin matters, and within the equalities.
    """
    batch_size, _, param_count = total_factor.shape
    centering = np.tile(np.eye(param_count), (batch_size, 1, 1))
    is_intercept = objective.is_intercept
    if is_intercept.any():
        intercepts = total_factor[:, :, is_intercept]
        gram = intercepts.mT @ intercepts
        gram += np.eye(gram.shape[1]) * (1e-12 * gram + 1e-300)
        centering[:, is_intercept] -= np.linalg.solve(gram, intercepts.mT @ total_factor) * ~is_intercept
    norms = np.linalg.norm(total_factor @ centering, axis=1)
    is_identified = norms > 1e-9 * np.linalg.norm(total_factor, axis=1)
    centered = np.eye(param_count) / np.where(is_identified, norms, np.inf)[:, None]
    equalities = objective.regularization.equalities
    if len(equalities):
        rows = equalities @ centering @ centered
        rows /= np.maximum(np.linalg.norm(rows, axis=2, keepdims=True), 1e-300)
        centered = centered - centered @ np.linalg.pinv(rows) @ rows
    return centering @ centered, centered


def _compute_design_effects(
    losses: Sequence[SampleLoss], noise_ratios: Array, factors: Array, directions: Array
) -> Array:
    """Return the scores' robust variance over the model's along each direction, or one without a sandwich."""
    indices = [index for index, loss in enumerate(losses) if loss.robust_factor is not None]
    if not indices:
        return np.ones(directions.shape[:2])
    robust_factor = np.concatenate(
        [losses[index].get_score_factor(True) * noise_ratios[:, index, None] for index in indices], axis=1
    )
    robust_variances = ((robust_factor @ directions) ** 2).sum(axis=1)
    model_variances = ((factors[:, indices] @ directions[:, None]) ** 2).sum(axis=(1, 2))
    return compute_noise_ratio(robust_variances, model_variances).clip(_MIN_DESIGN_EFFECT)
