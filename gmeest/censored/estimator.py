"""The default estimator of a censored regression: the Tobit likelihood, with the coefficients on supports."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.censored.likelihood import (
    CensoredSample,
    ProfileExpansion,
    ProfileLoss,
    to_coefficient_loss,
    to_olsen_params,
)
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.entropy.solvers.smooth import minimize_ridge
from gmeest.estimation.estimate import Estimate, Optimum, SandwichParts, Scores
from gmeest.estimation.likelihood import (
    IndexStatistics,
    LikelihoodEstimator,
    LikelihoodNuisance,
    LikelihoodOptimum,
    LikelihoodProblem,
    build_homogeneous_loss,
    get_row_weights,
    thin_sample,
)
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.estimation.summaries import AugmentedLossSummary, add_loss_columns
from gmeest.supports.index import IndexDesign
from gmeest.supports.pilot import Directions
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit
from gmeest.supports.standardization import Standardization, compute_orthonormal_basis

_MAX_PILOT_FITS = 60
# With fewer residual degrees of freedom among the uncensored rows, they say too little of sigma.
_MIN_DF_RESID = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class TobitStatistics(IndexStatistics):
    """The last column of its moments is the outcome."""

    side_counts: Array  # `CensoredSample.count_sides`

    @property
    def uncensored_nobs(self) -> Array:
        """The sum of the uncensored rows' frequencies."""
        return self.side_counts[:, 1]

    def merge(self, other: Self, weight: float) -> Self:
        return replace(super().merge(other, weight), side_counts=self.side_counts + other.side_counts)


@dataclass(frozen=True, eq=False)
class TobitSummary(AugmentedLossSummary):
    """Losses in Olsen's parameters under the user's weights. ``loss`` is that of the censored rows."""

    uncensored_loss: QuadraticLoss
    uncensored_weight: Array  # (batch_size,): the coefficient of ln sigma

    def add_columns(self, indices: Array, param_count: int) -> Self:
        uncensored_loss = add_loss_columns(
            self.uncensored_loss, np.append(indices, param_count), param_count + 1
        )
        return replace(super().add_columns(indices, param_count), uncensored_loss=uncensored_loss)


@dataclass(frozen=True, eq=False, kw_only=True)
class TobitNuisance(LikelihoodNuisance):
    """Adds the pilot's sigma, and the fraction of the uncensored rows' degrees of freedom that it left."""

    sigma: Array
    df_fraction: Array


def get_profile(optimum: Optimum) -> ProfileExpansion:
    """Return the loss at an optimum of `TobitEstimator`."""
    assert isinstance(optimum, LikelihoodOptimum) and isinstance(optimum.expansion, ProfileExpansion)
    return optimum.expansion


def compute_sigma(optimum: Optimum) -> Array:
    """Return the errors' standard deviation at an optimum of `TobitEstimator`."""
    profile = get_profile(optimum)
    step = np.where(optimum.solution.converged[:, None], optimum.params - profile.params, 0.0)
    return profile.sigma * np.exp(np.vecdot(profile.log_sigma_gradient, step))


def compute_rank_correction(estimate: Estimate) -> Array:
    """Return N / (N - K) over all rows, censored or not."""
    sandwich = estimate.sandwich
    return sandwich.nobs / np.maximum(sandwich.nobs - sandwich.hessian_inverse.rank, 1.0)


@dataclass(frozen=True, eq=False)
class TobitEstimator(LikelihoodEstimator):
    """Priors are on the slopes in units of sigma, which is profiled out of the loss.

    As in least squares, the uncensored rows lose the degrees of freedom that the pilot spent on them. They
    gain one row at the pilot's sigma, so that a resample without an uncensored row still has a sigma.
    """

    capabilities: ClassVar = replace(LikelihoodEstimator.capabilities, uses_t=True)
    min_prior_variance: ClassVar = 1 / 3
    latent_variance: ClassVar = None

    def build_loss(
        self, sample: CensoredSample, weights: Array, regularization: Regularization
    ) -> ProfileLoss:
        return ProfileLoss.from_sample(sample, weights, regularization.nuisance.sigma)

    def compute_statistics(self, problem: LikelihoodProblem) -> TobitStatistics:
        sample = problem.sample
        return TobitStatistics(
            moments=CrossProducts.from_rows(sample.exog, sample.endog, sample.frequencies),
            total_weight=sample.total_weights.sum(axis=1),
            side_counts=sample.count_sides(),
        )

    def get_extra_loss(self, problem: LikelihoodProblem, regularization: Regularization) -> None:
        """The extra term shares sigma with the sample, and so is part of `build_sample_loss`."""

    def build_sample_loss(self, problem: LikelihoodProblem, regularization: Regularization) -> ProfileLoss:
        weights = problem.sample.total_weights / regularization.mean_weight[:, None]
        loss = self.build_loss(problem.sample, weights, regularization)
        return _complete_loss(loss, problem, regularization.mean_weight, regularization.nuisance)

    def fit_ridge(self, problem: LikelihoodProblem, pilot: PilotFit, design: IndexDesign) -> PilotFit:
        columns = design.columns
        summary = problem.extra_summary
        outcome_scale, params = _fit_unpenalized_columns(problem, design)
        stabilizer_factor = pilot.nuisance.stabilizer.factor / outcome_scale[:, None, None]
        stabilizer = QuadraticLoss(stabilizer_factor, matvec(stabilizer_factor, params))

        sigma = outcome_scale
        variance = np.ones(len(outcome_scale))
        thinned = thin_sample(problem.sample, problem.param_count)
        for sample in [problem.sample] if thinned is None else [thinned, problem.sample]:
            sample_loss = ProfileLoss.from_sample(
                sample, sample.total_weights / pilot.mean_weight[:, None], sigma
            )
            loss = _add_summary(sample_loss, summary, 1 / pilot.mean_weight)
            profile, variance, directions = self._iterate_prior_variance(
                problem, loss, design, stabilizer, outcome_scale, params, variance
            )
            params = profile.params
            sigma = profile.sigma

        uncensored_loss = profile.uncensored_loss
        if summary is not None:
            uncensored_loss += summary.uncensored_loss.scale_by(1 / pilot.mean_weight)
        df_spent = _compute_hat_trace(
            to_coefficient_loss(uncensored_loss, sigma).factor, directions, variance
        )
        nuisance = TobitNuisance(
            stabilizer=stabilizer,
            start_params=pilot.nuisance.start_params,
            sigma=sigma,
            df_fraction=np.maximum(1 - df_spent / np.maximum(loss.log_sigma_weight, 1e-3), 0.0),
        )
        estimate = directions.fit_ridge(
            1 / variance,
            variance,
            replace(columns, scale=directions.scale),
            np.ones(1),
            self.min_prior_variance,
        )
        unpenalized_sd = np.maximum(estimate.prior_sd, outcome_scale[:, None] / columns.scale)
        return replace(
            pilot,
            ridge=replace(
                estimate, prior_sd=np.where(columns.is_unpenalized, unpenalized_sd, estimate.prior_sd)
            ),
            intercept_margin=pilot.intercept_margin * outcome_scale,
            nuisance=nuisance,
            start=_complete_loss(sample_loss, problem, pilot.mean_weight, nuisance)(estimate.params),
        )

    def _iterate_prior_variance(
        self,
        problem: LikelihoodProblem,
        loss: ProfileLoss,
        design: IndexDesign,
        stabilizer: QuadraticLoss,
        outcome_scale: Array,
        params: Array,
        variance: Array,
    ) -> tuple[ProfileExpansion, Array, Directions]:
        """Fit under normal priors and estimate tau^2 again, until it changes by under half.

        A prior that is too tight inflates sigma, and so hides how large the slopes are in its units.
        """
        columns = design.columns
        param_count = problem.param_count
        extra_loss = loss.extra_loss
        has_few_rows = loss.log_sigma_weight < param_count + _MIN_DF_RESID
        # Residuals near rounding error are no evidence that the noise is smaller still.
        outcome_mean = problem.statistics.moments.mean[:, -1]
        min_squares = loss.log_sigma_weight * (1e-9 * outcome_scale + 1e-11 * np.abs(outcome_mean)) ** 2
        loss = replace(
            loss,
            log_sigma_weight=loss.log_sigma_weight + has_few_rows,
            extra_squares=np.where(has_few_rows, outcome_scale**2 / 4, min_squares),
        )
        slopes = (columns.scale[:, :, None] * np.eye(param_count + 1)[:param_count])[
            :, ~columns.is_unpenalized
        ]
        for _ in range(_MAX_PILOT_FITS):
            loss.extra_loss = build_homogeneous_loss(slopes).scale_by(1 / variance) + extra_loss
            params, profile = minimize_ridge(
                loss, stabilizer, columns.scale / outcome_scale[:, None], loss(params)
            )
            olsen_loss = profile.uncensored_loss + profile.censored_loss + extra_loss
            directions = Directions.from_loss(
                to_coefficient_loss(olsen_loss, profile.sigma) + stabilizer,
                columns.scale / profile.sigma[:, None],
                columns.is_unpenalized,
                row_count=problem.statistics.nobs,
            )
            next_variance = self.compute_prior_variance(directions)
            # Only the rule for wide designs gives a variance below the minimum.
            has_changed = (next_variance > 1.5 * variance) & ~has_few_rows
            has_changed |= next_variance < np.minimum(variance / 1.5, self.min_prior_variance)
            if not has_changed.any():
                break
            variance = np.where(has_changed, next_variance, variance)
        return profile, next_variance, directions

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        sandwich = super().compute_sandwich(optimum)
        variance = compute_sigma(optimum)[:, None] ** 2
        df_resid = optimum.problem.statistics.uncensored_nobs * optimum.regularization.nuisance.df_fraction
        return replace(
            sandwich,
            df_resid=np.round(df_resid) + 1,
            score_scale=sandwich.score_scale / variance,
            noise_variance=variance,
        )

    def compute_correction(self, estimate: Estimate, is_robust: bool) -> Array:
        return compute_rank_correction(estimate)

    def compute_score_factor(self, optimum: LikelihoodOptimum) -> Array:
        """The scores are those of beta, with sigma moving as it does along the profile."""
        sample = optimum.problem.sample
        profile = get_profile(optimum)
        loss = ProfileLoss.from_sample(
            sample, sample.frequencies * get_row_weights(optimum) ** 2, profile.sigma
        )
        expansion = loss(profile.params, optimizes_sigma=False)
        factor = (expansion.uncensored_loss + expansion.censored_loss).factor
        factor = stack_rows(factor, np.zeros((1, 1, factor.shape[2])))
        sigma_column = matvec(factor, to_olsen_params(profile.params, profile.sigma))
        sigma_column[:, -1] = np.sqrt(loss.log_sigma_weight)
        beta_columns = factor[:, :, :-1] / profile.sigma[:, None, None]
        return beta_columns - sigma_column[:, :, None] * profile.log_sigma_gradient[:, None]

    def compute_scores(self, optimum: Optimum) -> Scores:
        sample = optimum.problem.sample
        exog = sample.exog[0]
        side = sample.side[0]
        sigma = compute_sigma(optimum)[0]
        index = (exog @ optimum.params[0] - sample.endog[0]) / sigma
        index_scores = np.where(side == 0, -index, side * compute_mills_ratio(side * index)[0])
        scores = exog * (index_scores / sigma)[:, None]
        scores -= (index_scores * index + (side == 0))[:, None] * get_profile(optimum).log_sigma_gradient
        return Scores(scores, get_row_weights(optimum)[0])

    def summarize_loss(self, optimum: Optimum) -> TobitSummary:
        sample = optimum.problem.sample
        extra = optimum.problem.extra
        profile = get_profile(optimum)
        censored_loss = profile.censored_loss.scale_by(optimum.regularization.mean_weight)
        uncensored_loss = profile.uncensored_loss.scale_by(optimum.regularization.mean_weight)
        uncensored_weight = np.vecdot(sample.total_weights, sample.side == 0)
        if extra is not None:
            censored_loss += extra.summary.loss.scale_by(extra.weight)
            uncensored_loss += extra.summary.uncensored_loss.scale_by(extra.weight)
            uncensored_weight = uncensored_weight + extra.weight * extra.summary.uncensored_weight
        return TobitSummary(censored_loss.compress_rows(), uncensored_loss.compress_rows(), uncensored_weight)

    def compute_index_factor(self, optimum: Optimum) -> Array:
        """Return a factor of [x, y] on the censored rows. The other rows' loss is summarized exactly."""
        sample = optimum.problem.sample
        moments = CrossProducts.from_rows(sample.exog, sample.endog, sample.frequencies * np.abs(sample.side))
        return moments.quadratic_loss.matrix

    def compute_index_params(self, optimum: Optimum) -> tuple[Array, Array]:
        """Return Olsen's parameters, since a change in sigma moves the indices too."""
        sigma = compute_sigma(optimum)
        param_count = optimum.problem.param_count
        jacobian = np.eye(param_count + 1, param_count) / sigma[:, None, None]
        return to_olsen_params(optimum.params, sigma), jacobian


def _add_summary(loss: ProfileLoss, summary: TobitSummary | None, scale: Array) -> ProfileLoss:
    if summary is None or not scale.any():
        return loss
    return replace(
        loss,
        extra_loss=(summary.uncensored_loss + summary.loss).scale_by(scale),
        log_sigma_weight=loss.log_sigma_weight + scale * summary.uncensored_weight,
    )


def _complete_loss(
    sample_loss: ProfileLoss, problem: LikelihoodProblem, mean_weight: Array, nuisance: TobitNuisance
) -> ProfileLoss:
    """Return the loss with the extra term, the correction for degrees of freedom and the pseudo-row."""
    loss = sample_loss
    if problem.extra is not None:
        loss = _add_summary(loss, problem.extra.summary, problem.extra.weight / mean_weight)
    log_sigma_weight = loss.log_sigma_weight * nuisance.df_fraction + 1
    return replace(
        loss, log_sigma_weight=log_sigma_weight, extra_squares=nuisance.sigma**2, sigma=nuisance.sigma
    )


def _fit_unpenalized_columns(problem: LikelihoodProblem, design: IndexDesign) -> tuple[Array, Array]:
    """Return the latent outcome's scale, and least squares on the unpenalized columns, their priors' mean."""
    statistics = problem.statistics
    assert isinstance(statistics, TobitStatistics)
    moments = statistics.moments
    is_unpenalized = design.columns.is_unpenalized
    params = np.zeros(design.columns.scale.shape)
    if is_unpenalized.any():
        basis, whitening = compute_orthonormal_basis(moments.quadratic_loss.factor, is_unpenalized)
        params[:, is_unpenalized] = matvec(whitening, matvec(basis.mT, moments.quadratic_loss.target))
    # Under heavy censoring the outcome varies far less than the latent one.
    outcome_sd = Standardization.from_moments(moments, problem.spec.column_roles)[1]
    return outcome_sd * np.sqrt(moments.row_count / np.maximum(statistics.uncensored_nobs, 1)), params


def _compute_hat_trace(hessian_factor: Array, directions: Directions, prior_variance: Array) -> Array:
    """Return the part of the trace of the pilot's hat matrix that rows with this Hessian factor have."""
    is_unpenalized = directions.is_unpenalized
    trace = np.zeros(len(hessian_factor))
    slopes = (hessian_factor / directions.scale[:, None])[:, :, ~is_unpenalized]
    if directions.span is not None:
        basis, whitening = directions.span
        whitened = hessian_factor[:, :, is_unpenalized] @ whitening
        trace = (whitened**2).sum(axis=(1, 2))
        all_slopes = (directions.loss.factor / directions.scale[:, None])[:, :, ~is_unpenalized]
        slopes = slopes - whitened @ basis.mT @ all_slopes
    squares = ((slopes @ directions.basis.mT) ** 2).sum(axis=1) * (directions.singular_values > 0)
    return trace + (squares / (directions.singular_values**2 + 1 / prior_variance[:, None])).sum(axis=1)
