"""The estimators of choice among J categories. ``endog`` numbers them, with 0 for the base."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gmeest._jit import Array
from gmeest.choice.logit import (
    NoiseLoss,
    build_indicators,
    build_logit_loss,
    compute_indices,
    compute_log_probabilities,
    get_category_pairs,
)
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.entropy.solvers.smooth import Expansion, Loss
from gmeest.entropy.support import Support
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.likelihood import (
    LikelihoodEstimator,
    LikelihoodNuisance,
    LikelihoodOptimum,
    LikelihoodProblem,
    build_homogeneous_loss,
    get_row_weights,
)
from gmeest.estimation.sample import Sample
from gmeest.supports.index import IndexDesign
from gmeest.supports.pilot import Directions
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.selection import PilotFit

# The loss is treated as quadratic along a step that moves no log odds by more than this.
_MAX_QUADRATIC_STEP = 0.2
# Under "gjp", supports this many times wider than the default's stand for no prior.
_GJP_VARIANCE_FACTOR = 1e4
_GJP_STRETCH = 1e3

# Past this size the jackknife's one-step deletions omit each row's own curvature.
_MAX_BLOCK_CELLS = 2e7


@dataclass(frozen=True, eq=False, kw_only=True)
class MultinomialNuisance(LikelihoodNuisance):
    """Adds the weights of the normal priors on differences between the slopes of two other categories."""

    contrast_weights: Array  # (batch_size, J - 1, column_count); zero for a coefficient that is not penalized


@dataclass(frozen=True, eq=False)
class LogitEstimator(LikelihoodEstimator):
    """The logit likelihood, under priors that treat all categories alike.

    Give each of the J categories its own slope, with variance tau^2 / 2. That equals giving each difference
    of two slopes the precision 2 / (J tau^2). The differences from the base are on supports, with variance
    tau^2 and weight 2 / J. The other differences, the *contrasts*, have normal priors.
    """

    level_variance: ClassVar = 4.0  # the curvature of Jeffreys' prior on the log odds, at its mode, is 1/4

    def get_noise_loss(self, regularization: Regularization) -> NoiseLoss | None:
        """Return the loss that errors in the probabilities add to each index."""
        return None

    def build_loss(self, sample: Sample, weights: Array, regularization: Regularization) -> Loss:
        return build_logit_loss(sample, weights, self.get_noise_loss(regularization))

    def compute_scores(self, optimum: Optimum) -> Scores:
        sample = optimum.problem.sample
        exog = sample.exog[0]
        weights = get_row_weights(optimum)[0]
        index = compute_indices(sample.exog, optimum.params)
        probabilities = np.exp(compute_log_probabilities(index))[0]
        residuals = (build_indicators(sample.endog, len(probabilities))[0] - probabilities)[1:]
        curvature = probabilities[0] * probabilities[1]
        noise_loss = self.get_noise_loss(optimum.regularization)
        if noise_loss is not None:
            _, noise_gradient, noise_curvature = noise_loss(index[:, 1:])
            residuals = residuals - noise_gradient[0]
            curvature = curvature + noise_curvature[0, 0]
        if len(residuals) == 1:
            return Scores(exog, weights * residuals[0], weights * curvature)
        return Scores((residuals.T[:, :, None] * exog[:, None]).reshape(len(exog), -1), weights)

    def compute_deletion_scores(self, optimum: Optimum) -> Scores:
        """With a block for each category j, a row's Hessian is sum_j p_j z_j z_j' and its score is z_y."""
        sample = optimum.problem.sample
        probabilities = np.exp(compute_log_probabilities(compute_indices(sample.exog, optimum.params)))
        category_count = probabilities.shape[1]
        if (
            category_count == 2
            or self.get_noise_loss(optimum.regularization) is not None
            or probabilities.size * optimum.problem.param_count > _MAX_BLOCK_CELLS
        ):
            return self.compute_scores(optimum)
        weights = get_row_weights(optimum)[0]
        return Scores(
            _center_regressors(sample.exog, probabilities)[0],
            (weights * build_indicators(sample.endog, category_count)[0]).ravel(),
            (weights * probabilities[0]).ravel(),
        )

    def compute_third_derivatives(self, sample: Sample, params: Array) -> tuple[Array, Array]:
        """The third derivative is the third central moment, over categories, of the change in the index."""
        weights = sample.total_weights
        probabilities = np.exp(compute_log_probabilities(compute_indices(sample.exog, params)))
        category_count = probabilities.shape[1]
        if category_count == 2:
            return sample.exog, weights * probabilities.prod(axis=1) * (
                probabilities[:, 0] - probabilities[:, 1]
            )
        factors = (probabilities * weights[:, None]).reshape(len(probabilities), -1)
        return _center_regressors(sample.exog, probabilities), factors

    def get_index_mixing(self, index_count: int) -> Array:
        """Return the symmetric square root of 2 (I - 1 1' / J)."""
        return 2**0.5 * (np.eye(index_count) - (1 - (index_count + 1) ** -0.5) / index_count)

    def can_pool(self, problem: LikelihoodProblem) -> bool:
        """Return False if a category is new, or if only the further rows show a column to be a dummy.

        The summary lacks its rows' evidence against that category, and the weights of that column's levels.
        """
        assert problem.extra is not None
        summarized = problem.extra.statistics
        if summarized.index_count < problem.sample_statistics.index_count:
            return False
        column_count = summarized.moments.mean.shape[1] - 1
        was_unpenalized = IndexDesign.from_moments(summarized.moments, problem.spec).columns.is_unpenalized
        is_unpenalized = IndexDesign.from_moments(
            problem.statistics.moments, problem.spec
        ).columns.is_unpenalized
        is_used = summarized.moments.mean[:, :-1].any(axis=0)
        return not (is_unpenalized[:column_count] & ~was_unpenalized & is_used).any()

    def fit_ridge(self, problem: LikelihoodProblem, pilot: PilotFit, design: IndexDesign) -> PilotFit:
        pilot = super().fit_ridge(problem, pilot, design)
        index_count = len(design.mixing)
        if index_count == 1:
            return pilot
        is_penalized = problem.spec.is_automatic & ~design.columns.is_unpenalized
        contrast_weights = np.zeros(design.columns.scale.shape) + is_penalized
        nuisance = MultinomialNuisance(
            **vars(pilot.nuisance),
            contrast_weights=contrast_weights.reshape(len(contrast_weights), index_count, -1),
        )
        return replace(
            pilot, nuisance=nuisance, weight_factors=np.where(is_penalized, 2 / (index_count + 1), 1.0)
        )

    def regularize(self, problem: LikelihoodProblem) -> tuple[Regularization, PilotFit]:
        """Give each support its normal prior's gradient at the estimate, so that no base is special."""
        regularization, pilot = super().regularize(problem)
        nuisance = regularization.nuisance
        if not isinstance(nuisance, MultinomialNuisance) or not problem.is_pooled:
            return regularization, pilot
        support = regularization.support
        distance = nuisance.start_params - support.prior_mean
        gradient = solve_natural_params(support, nuisance.start_params)[0]
        if support.natural_params is not None:
            gradient -= support.natural_params
        has_moved = (nuisance.contrast_weights.reshape(distance.shape) > 0) & (
            np.abs(distance) > 1e-4 * support.standard_deviation
        )
        factor = np.divide(
            distance, gradient * support.variance, out=np.ones(distance.shape), where=has_moved
        )
        contrast_weights = nuisance.contrast_weights / factor.reshape(nuisance.contrast_weights.shape)
        regularization = replace(
            regularization,
            penalty_weights=regularization.penalty_weights * factor,
            nuisance=replace(nuisance, contrast_weights=contrast_weights),
        )
        return regularization, pilot

    def build_normal_priors(self, regularization: Regularization) -> QuadraticLoss:
        nuisance = regularization.nuisance
        if not isinstance(nuisance, MultinomialNuisance):
            return nuisance.stabilizer
        batch_size, index_count, column_count = nuisance.contrast_weights.shape
        first, second, contrasts = (part[index_count:] for part in get_category_pairs(index_count + 1))
        support_precision = regularization.penalty_weights / regularization.support.variance
        precision = nuisance.contrast_weights * support_precision.reshape(-1, index_count, column_count)
        row_scale = (precision[:, first - 1] * precision[:, second - 1]).reshape(batch_size, -1, 1) ** 0.25
        factor = row_scale * np.kron(contrasts, np.eye(column_count))
        contrast_priors = QuadraticLoss(factor, matvec(factor, regularization.support.prior_mean))
        return nuisance.stabilizer + (contrast_priors if index_count < 4 else contrast_priors.compress_rows())

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        assert isinstance(optimum, LikelihoodOptimum)
        sandwich = super().compute_sandwich(optimum)
        second_step = self._compute_second_step_gradient(optimum, sandwich)
        return replace(sandwich, penalty_gradient=sandwich.penalty_gradient + second_step)

    def _compute_second_step_gradient(
        self, optimum: LikelihoodOptimum, sandwich: SandwichParts
    ) -> Array | float:
        """Return, as a gradient, a second Newton step towards the fit without the automatic priors.

        The covariance takes the first step as the bias of shrinkage. Near separation the loss flattens along
        that step, which then falls far short.
        """
        problem = optimum.problem
        regularization = optimum.regularization
        is_informative = regularization.is_informative
        prior_precision = regularization.penalty_weights / optimum.solution.variance
        prior_factor = (
            np.sqrt(prior_precision)[:, is_informative, None] * np.eye(problem.param_count)[is_informative]
        )
        hessian_factor = stack_rows(prior_factor, sandwich.hessian_factor)
        inverse = (
            regularization.invert_hessian(hessian_factor)
            if is_informative.any()
            else sandwich.hessian_inverse
        )
        gradient = optimum.prior_gradient * ~is_informative + sandwich.penalty_gradient
        first_step = inverse.apply(gradient[:, None])[:, 0]
        is_long = (
            np.abs(compute_indices(problem.sample.exog, first_step)).max(axis=(1, 2)) > _MAX_QUADRATIC_STEP
        )
        if not is_long.any():
            return 0.0

        trial_params = optimum.params + first_step
        current_loss = optimum.expansion.quadratic_loss
        trial_loss = self.build_sample_loss(problem, regularization)(trial_params).quadratic_loss
        remainder = matvec(trial_loss.factor.mT, trial_loss.compute_residuals(trial_params))
        remainder -= matvec(current_loss.factor.mT, current_loss.compute_residuals(trial_params))
        trial_factor = stack_rows(
            prior_factor, (trial_loss + self.get_extra_loss(problem, regularization)).factor
        )
        second_step = regularization.invert_hessian(trial_factor).apply(remainder[:, None])[:, 0]
        # Under separation the steps are about equal. A far longer one has crossed a region of flat loss.
        whitened_steps = [matvec(hessian_factor, step) for step in (first_step, second_step)]
        first_length, second_length = (
            np.linalg.norm(step, axis=1, keepdims=True) + 1e-300 for step in whitened_steps
        )
        damping = np.minimum(2 * first_length / second_length, 1.0) * is_long[:, None]
        return matvec(hessian_factor.mT, whitened_steps[1]) * damping


@dataclass(frozen=True, eq=False)
class GJPOptimum(LikelihoodOptimum):
    """An optimum with an error for each row and category, whose multiplier is that category's index."""

    def get_error_multipliers(self) -> tuple[Array, Array]:
        sample = self.problem.sample
        index = compute_indices(sample.exog, self.params)
        weights = np.broadcast_to(sample.total_weights[:, None], index.shape)
        return index.reshape(len(index), -1), weights.reshape(len(index), -1)


@dataclass(frozen=True, eq=False)
class GJPEstimator(LogitEstimator):
    """Golan, Judge and Perloff (1996): the dual of maximum entropy in the probabilities and their errors.

    The coefficients are its multipliers, and have no priors.

    Attributes
    ----------
    error_support : Support
    scales_errors : bool
        Whether that support is divided by the square root of N.
    """

    error_support: Support
    scales_errors: bool

    capabilities: ClassVar = replace(
        LogitEstimator.capabilities,
        chain_error="estimator='gjp' has no prior on its coefficients to carry to another sample. Fit the "
        "pooled rows.",
    )
    level_variance: ClassVar = np.inf

    def get_noise_loss(self, regularization: Regularization) -> NoiseLoss:
        return partial(_compute_log_partition, regularization.get_errors().support)

    def build_normal_priors(self, regularization: Regularization) -> QuadraticLoss:
        return build_homogeneous_loss(np.zeros((1, 1, regularization.param_count)))

    def compute_prior_variance(self, directions: Directions) -> Array:
        return _GJP_VARIANCE_FACTOR * super().compute_prior_variance(directions)

    def fit_ridge(self, problem: LikelihoodProblem, pilot: PilotFit, design: IndexDesign) -> PilotFit:
        scale = problem.statistics.nobs[0] ** -0.5 if self.scales_errors else 1.0
        errors = ErrorTerm(self.error_support.shift_and_scale(0.0, np.array([[scale]])))
        pilot = LikelihoodEstimator.fit_ridge(self, problem, replace(pilot, errors=errors), design)
        assert pilot.ridge is not None
        ridge = replace(pilot.ridge, prior_sd=_GJP_STRETCH * pilot.ridge.prior_sd)
        return replace(pilot, ridge=ridge, intercept_margin=_GJP_STRETCH * pilot.intercept_margin)

    def solve(
        self,
        problem: LikelihoodProblem,
        regularization: Regularization[Any],
        method: str = "dual",
        start: Expansion | None = None,
    ) -> GJPOptimum:
        return GJPOptimum(**vars(super().solve(problem, regularization, method, start)))


def _center_regressors(exog: Array, probabilities: Array) -> Array:
    """Return z_j = (e_j - p) kron x without the base category, as a block of rows for each category j."""
    category_count = probabilities.shape[1]
    deviations = np.eye(category_count)[:, None] - probabilities.mT[:, None]
    centered_exog = deviations[..., 1:, None] * exog[:, None, :, None]
    return centered_exog.reshape(len(centered_exog), category_count * exog.shape[1], -1)


def _compute_log_partition(errors: Support, index: Array) -> tuple[Array, Array, Array]:
    """Return ln sum_m q_m exp(v_m index) and its first two derivatives, the error's mean and variance."""
    points = errors.points[0, 0]
    exponents = index[..., None] * points
    max_exponent = exponents.max(axis=-1, keepdims=True)
    masses = np.exp(exponents - max_exponent) * errors.weights[0, 0]
    total_mass = masses.sum(axis=-1)
    mean = masses @ points / total_mass
    variance = np.vecdot(masses, (points - mean[..., None]) ** 2) / total_mass
    return max_exponent[..., 0] + np.log(total_mass), mean, variance
