"""Quasi-likelihood: the loss is half the deviance over the dispersion, which joins the rows' mean weight."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import compute_gram_factor, matvec, scatter_columns
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.solvers.smooth import Expansion, Loss
from gmeest.estimation.estimate import Optimum, Scores
from gmeest.estimation.estimator import Capabilities
from gmeest.estimation.likelihood import (
    IndexStatistics,
    LikelihoodEstimator,
    LikelihoodOptimum,
    get_row_weights,
)
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.estimation.taylor import TaylorSummary
from gmeest.generalized.distribution import Distribution
from gmeest.inference.bias import FLOOR_PRIOR_WEIGHT
from gmeest.supports.index import IndexDesign
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit

# The dispersion rests on at least this many degrees of freedom. Any that are lacking have the outcome's own.
_MIN_DF_RESID = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class OffsetSample(Sample):
    """A sample with a known term in each row's index."""

    offset: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class OutcomeStatistics(IndexStatistics):
    """Adds the cross products of the offset and the outcome."""

    outcome_moments: CrossProducts

    def merge(self, other: Self, weight: float) -> Self:
        return replace(
            super().merge(other, weight), outcome_moments=self.outcome_moments + other.outcome_moments
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class PearsonSummary(TaylorSummary):
    """Adds Pearson's statistic at ``params``."""

    pearson_chi2: Array
    params: Array

    def add_columns(self, indices: Array, param_count: int) -> Self:
        return replace(
            super().add_columns(indices, param_count),
            params=scatter_columns(self.params, indices, param_count),
        )


@dataclass(frozen=True, eq=False)
class QuasiLikelihoodEstimator(LikelihoodEstimator):
    """Newton's method or Fisher scoring, under priors in natural units of the index, such as log odds."""

    distribution: Distribution

    capabilities: ClassVar = Capabilities(
        cov_types=(*Capabilities().cov_types, "HC2", "HC3"),
        has_variance_floor=True,
        has_empirical_scores=True,
    )
    min_prior_variance: ClassVar = 1 / 3
    level_variance: ClassVar = 4.0

    def expand_rows(self, sample: OffsetSample, params: Array) -> tuple[Array, Array, Array]:
        """Return `Distribution.expand_deviance` at ``params``."""
        return self.distribution.expand_deviance(sample.endog, matvec(sample.exog, params) + sample.offset)

    def build_loss(self, sample: OffsetSample, weights: Array, regularization: Regularization | None) -> Loss:
        def expand(params: Array) -> Expansion:
            values, scores, curvatures = self.expand_rows(sample, params)
            step = CrossProducts.from_rows(
                sample.exog, scores / curvatures, weights * curvatures
            ).quadratic_loss
            return Expansion(
                params,
                np.vecdot(weights, values),
                QuadraticLoss(step.factor, step.target + matvec(step.factor, params)),
            )

        return expand

    def compute_statistics(self, problem: Problem) -> OutcomeStatistics:
        sample = problem.sample
        moments = CrossProducts.from_rows(sample.offset[:, :, None], sample.endog, sample.frequencies)
        return OutcomeStatistics(**vars(super().compute_statistics(problem)), outcome_moments=moments)

    def _get_typical_mean(self, problem: Problem) -> Array:
        """Return the mean outcome, moved half an observation inside its range if it is on a bound."""
        mean = problem.statistics.outcome_moments.mean[:, 1]
        lower, upper = self.distribution.mean_range
        margin = 0.5 / (problem.statistics.nobs + 1)
        return np.where(mean <= lower, margin, np.where(mean >= upper, 1 - margin, mean))

    def is_binary(self, problem: Problem) -> Array:
        """Return True for each binomial problem whose outcomes are all 0 or 1."""
        moments = problem.statistics.outcome_moments
        return (self.distribution.family_name == "Binomial") & (
            moments.mean[:, 1] - moments.root_mean_square[:, 1] ** 2 < 1e-12
        )

    def compute_index_unit(self, problem: Problem) -> Array:
        link = self.distribution.family.link
        if self.distribution.family_name == "Binomial":
            return np.abs(link.deriv(np.array([0.5]))) / 4
        mean = self._get_typical_mean(problem)
        outcome_sd = np.sqrt(problem.statistics.outcome_moments.variance[:, 1])
        is_real_line = (
            self.distribution.family_name == "Gaussian" and self.distribution.link_name == "Identity"
        )
        return np.abs(link.deriv(mean) * (outcome_sd + (outcome_sd == 0) if is_real_line else mean))

    def compute_index_origin(self, problem: Problem) -> Array:
        return (
            self.distribution.family.link(self._get_typical_mean(problem))
            - problem.statistics.outcome_moments.mean[:, 0]
        )

    def compute_pearson_chi2(self, problem: Problem, params: Array) -> Array:
        """Return Pearson's statistic over the sample and the extra term, under the user's weights."""
        sample = problem.sample
        means = self.distribution.compute_means(matvec(sample.exog, params) + sample.offset)[0]
        chi2 = np.vecdot(
            sample.total_weights, (sample.endog - means) ** 2 / self.distribution.family.variance(means)
        )
        summary = problem.extra_summary
        if summary is None:
            return chi2
        increase = (
            2 * (summary.loss.compute_value(params) - summary.loss.compute_value(summary.params))
            if problem.is_pooled
            else 0.0
        )
        return chi2 + np.maximum(summary.pearson_chi2 + increase, 0.0)

    def estimate_dispersion(self, problem: Problem, params: Array | None) -> Array:
        """Return Pearson's estimate for a row of mean weight; without ``params``, that about the mean."""
        statistics = problem.statistics
        variance = statistics.outcome_moments.variance[:, 1]
        dispersion = np.where(
            variance > 0, variance / self.distribution.family.variance(self._get_typical_mean(problem)), 1.0
        )
        if params is not None:
            df = np.maximum(statistics.nobs - problem.param_count, 0.0)
            chi2 = self.compute_pearson_chi2(problem, params) * statistics.nobs / statistics.total_weight
            lacking_df = np.maximum(_MIN_DF_RESID - df, 1e-12)
            dispersion = (chi2 + lacking_df * dispersion) / (df + lacking_df)
        return np.where(self.is_binary(problem), 1.0, dispersion)

    def estimate_score_dispersion(self, problem: Problem, params: Array | None) -> Array:
        """Return the dispersion that weighs the loss: Pearson's, but at most twice that about the mean.

        If the model is true, its dispersion is less than that about the mean. Pearson's has no such bound:
        one outcome whose fitted mean is near zero can make it any size, and yet add little to the score.
        """
        return np.minimum(
            self.estimate_dispersion(problem, params), 2 * self.estimate_dispersion(problem, None)
        )

    def fit_ridge(self, problem: Problem, pilot: PilotFit, design: IndexDesign) -> PilotFit:
        """Fit twice: with the outcome's own dispersion, and then with that of the first fit's residuals."""
        mean_weight = pilot.mean_weight
        params = None
        for _ in range(1 if self.is_binary(problem).all() else 2):
            pilot = replace(pilot, mean_weight=mean_weight * self.estimate_score_dispersion(problem, params))
            pilot = super().fit_ridge(problem, pilot, design)
            assert pilot.ridge is not None
            params = pilot.start.params if pilot.start.value.max() > 1e90 else pilot.ridge.params
            pilot = replace(pilot, nuisance=replace(pilot.nuisance, start_params=params))
        return pilot

    def compute_scores(self, optimum: Optimum) -> Scores:
        sample = optimum.problem.sample
        _, scores, curvatures = self.expand_rows(sample, optimum.params)
        weights = get_row_weights(optimum)[0]
        return Scores(sample.exog[0], weights * scores[0], weights * curvatures[0])

    def has_information_equality(self, problem: Problem) -> bool:
        return super().has_information_equality(problem) and bool(self.is_binary(problem).all())

    def compute_score_factor(self, optimum: LikelihoodOptimum) -> Array:
        """Mix each row's squared score with the model's variance, so as to be unbiased if the model is true.

        The model supplies the fraction h that the fit took from the residual, and more where the fitted index
        is uncertain, as in a level without events, whose residuals show no noise. That part vanishes as rows
        are added, which leaves the sandwich, whatever the true variance function.
        """
        problem = optimum.problem
        sample = problem.sample
        _, scores, curvatures = self.expand_rows(sample, optimum.params)
        weights = get_row_weights(optimum)
        hessian_factor = (
            optimum.expansion.quadratic_loss + self.get_extra_loss(problem, optimum.regularization)
        ).factor
        whitened = sample.exog @ optimum.regularization.invert_hessian(hessian_factor).factor
        index_variances = np.vecdot(whitened, whitened)
        leverage = np.minimum(index_variances * weights * curvatures, 1.0)
        residual_fraction = 1 / (
            1 + FLOOR_PRIOR_WEIGHT * index_variances / self.compute_index_unit(problem)[:, None] ** 2
        )
        mean_weight = problem.statistics.total_weight / problem.statistics.nobs
        dispersion = self.estimate_score_dispersion(problem, optimum.params) * mean_weight
        information = self.distribution.compute_information(
            matvec(sample.exog, optimum.params) + sample.offset
        )
        model_variances = information * dispersion[:, None] / sample.unit_weights
        variances = residual_fraction * scores**2 + (1 - residual_fraction * (1 - leverage)) * model_variances
        variances = np.where(self.is_binary(problem)[:, None], curvatures, variances)
        return compute_gram_factor(sample.exog, sample.frequencies * weights**2 * variances)

    def compute_third_derivatives(self, sample: OffsetSample, params: Array) -> tuple[Array, Array]:
        """Differentiate the curvature numerically. For the observed one that is the third derivative."""
        index = matvec(sample.exog, params) + sample.offset
        step = 1e-5 * np.abs(index).max(axis=1, keepdims=True) + 1e-300
        above, below = (
            self.distribution.expand_deviance(sample.endog, index + change)[2] for change in (step, -step)
        )
        return sample.exog, sample.total_weights * (above - below) / (2 * step)

    def get_summary_order(self, problem: Problem) -> int:
        return super().get_summary_order(problem) if self.distribution.has_observed_curvature else 2

    def summarize_loss(self, optimum: Optimum) -> Any:
        chi2 = self.compute_pearson_chi2(optimum.problem, optimum.params)
        return PearsonSummary(
            **vars(super().summarize_loss(optimum)), pearson_chi2=chi2, params=optimum.params
        )
