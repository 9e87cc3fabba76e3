"""The covariance that allows for shrinkage. Informative supports narrow it, and automatic ones do not.

Let A be the Hessian of the loss, B the covariance of its gradient, P the priors' precision and S their
variances. Subscript g keeps the informative priors and zeroes the others. With H = A + P_g,

    C = H^-1 (B + P_g S P_g) H^-1 + 3 E S E' + d d',        E = H^-1 A H^-1 P_g.

P_g S P_g is the bias that an informative support can cause. d is H^-1 times the gradient of the other priors,
and so is how far those moved the estimate. For E, see `BOUND_MARGIN`. Equalities reduce C, and inequalities
do not. The first term is the covariance of H^-1 (s + P_g e), for the gradient s and the priors' errors e.
Inherited priors are earlier estimates, whose errors are correlated with s, and they need no E. Nor do
normal priors, whose stated variance is that of their errors.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.inverse import HessianInverse, compute_principal_axes
from gmeest.entropy.linalg import compress_rows, scatter_columns
from gmeest.entropy.program import stack_rows
from gmeest.entropy.rank import find_nonzero_singular_values
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.estimation.estimate import BOUND_MARGIN, Estimate, SandwichParts, Scores
from gmeest.estimation.problem import TermCovariance
from gmeest.inference.covariance import Covariance, invert_with_priors

# Past this many coefficients, a fit with far fewer rows avoids K x K matrices.
_MIN_WIDE_PARAMS = 300
# The rows reveal their own noise where their curvature is this many times the priors'.
FLOOR_PRIOR_WEIGHT = 20.0


@dataclass(frozen=True, eq=False)
class ErrorDecomposition:
    """The sources of error in a batch of estimates, and the covariances that follow from them.

    Attributes
    ----------
    estimate : Estimate
    sandwich : SandwichParts
        The estimate's, or with an observed Hessian or empirical scores in place of the model's.
    is_robust : bool
        Whether ``sandwich.score_factor`` is empirical.
    given_sources : tuple of ndarray, optional
        Replaces `source_factors`.
    """

    estimate: Estimate
    sandwich: SandwichParts
    is_robust: bool = False
    given_sources: tuple[Array, Array] | None = None

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Self:
        """Return the decomposition if the model is true."""
        return cls(estimate, estimate.sandwich)

    @classmethod
    def from_scores(cls, estimate: Estimate, scores: Scores) -> Self:
        """Return the decomposition under the Hessian that goes with ``scores``."""
        if scores.hessian_factor is None:
            return cls.from_estimate(estimate)
        inverse = estimate.regularization.invert_hessian(scores.hessian_factor)
        return cls(
            estimate,
            replace(estimate.sandwich, hessian_factor=scores.hessian_factor, hessian_inverse=inverse),
        )

    def with_empirical_scores(self, score_factor: Array) -> Self:
        """Return the decomposition with this factor of the sample's B."""
        sandwich = replace(self.sandwich, score_factor=score_factor, omits_extra_scores=True)
        return replace(self, sandwich=sandwich, is_robust=True)

    @cached_property
    def data_standard_errors(self) -> Array:
        """The classical standard errors without the priors, of shape (batch_size, param_count)."""
        sandwich = self.estimate.sandwich
        factor = np.sqrt(sandwich.dispersion)[:, None, None] * sandwich.hessian_inverse.factor
        return np.sqrt(_compute_batch_variances(factor, sandwich.hessian_inverse))

    @cached_property
    def secant_precision(self) -> Array:
        """P: each prior's gradient over the distance from its mean, of shape (batch_size, param_count).

        On an informative support it is evaluated at least one standard error inside the bounds. Closer than
        that the gradient only enforces the bound, which like an inequality causes no bias if it is true.
        """
        regularization = self.estimate.regularization
        support = regularization.support
        weights = regularization.penalty_weights
        mean = support.prior_mean
        point = self.estimate.params
        gradient = self.estimate.optimum.prior_gradient
        variance = self.estimate.solution.variance
        if regularization.has_informative_priors:
            margin = self.data_standard_errors
            inner_point = np.clip(
                point, np.minimum(support.lower + margin, mean), np.maximum(support.upper - margin, mean)
            )
            is_moved = regularization.is_informative & (inner_point != point)
            if is_moved.any():
                natural_params, inner_variance = solve_natural_params(support, inner_point)
                inner_gradient = weights * (
                    natural_params
                    if support.natural_params is None
                    else natural_params - support.natural_params
                )
                point = np.where(is_moved, inner_point, point)
                gradient = np.where(is_moved, inner_gradient, gradient)
                variance = np.where(is_moved, inner_variance, variance)
        is_near_mean = np.abs(point - mean) < 1e-4 * support.standard_deviation
        secant = np.abs(gradient / np.where(is_near_mean, 1.0, point - mean))
        return np.where(is_near_mean, weights / variance, secant)

    @property
    def tangent_precision(self) -> Array:
        """The priors' curvature at the estimate, of shape (batch_size, param_count)."""
        return self.estimate.regularization.penalty_weights / self.estimate.solution.variance

    @cached_property
    def source_factors(self) -> tuple[Array, Array]:
        """A joint factor of s and e. That of e has no columns without informative priors."""
        extra = self.estimate.problem.extra
        if self.given_sources is not None:
            return self.given_sources
        covariance = None
        if extra is not None:
            covariance = (self.is_robust and extra.robust_covariance) or extra.covariance
        return self.compute_source_factors(covariance)

    def compute_source_factors(self, covariance: TermCovariance | None) -> tuple[Array, Array]:
        """Return `source_factors`, if the extra term has this ``covariance``."""
        regularization = self.estimate.regularization
        param_count = regularization.param_count
        has_fresh_prior = regularization.is_informative.copy()
        joint_width = 2 * param_count if has_fresh_prior.any() else param_count
        joint = scatter_columns(self.sandwich.get_score_factor(), np.arange(param_count), joint_width)
        extra = self.estimate.problem.extra
        if extra is not None and covariance is not None and self.sandwich.omits_extra_scores:
            # The term's scores follow the rows' weight in the objective, and the model's follow the
            # noise too.
            scale = np.atleast_2d(self.sandwich.score_scale)
            previous_scale = covariance.score_scale
            if not self.is_robust:
                scale = scale * np.sqrt(self.sandwich.noise_variance)
                previous_scale = previous_scale * np.sqrt(covariance.noise_variance)
            ratio = scale / np.where(previous_scale > 0, previous_scale, np.inf)
            factor = covariance.score_factor * extra.weight * ratio[:, None]
            if joint_width > param_count and covariance.prior_error_factor is not None:
                has_fresh_prior &= ~covariance.has_prior_error
                factor = stack_rows(factor.mT, covariance.prior_error_factor.mT).mT
            joint = stack_rows(scatter_columns(factor, np.arange(factor.shape[2]), joint_width), joint)
        if has_fresh_prior.any():
            prior_sd = np.sqrt(regularization.support.prior_variance)[:, has_fresh_prior, None]
            columns = param_count + np.flatnonzero(has_fresh_prior)
            joint = stack_rows(joint, scatter_columns(prior_sd * np.eye(len(columns)), columns, joint_width))
        return joint[:, :, :param_count], joint[:, :, param_count:]

    def _compute_responses(self, inverse: HessianInverse, gradients: Array) -> Array:
        """Return the change in the estimates for each row of ``gradients``."""
        responses = inverse.apply(gradients)
        cross_jacobian = self.sandwich.cross_jacobian
        if cross_jacobian is None:
            return responses
        return np.linalg.solve(
            np.eye(responses.shape[2]) - inverse.apply(cross_jacobian.mT).mT, responses.mT
        ).mT

    @property
    def _is_classical(self) -> bool:
        return self.sandwich.score_factor is None and self.sandwich.cross_jacobian is None

    @property
    def _is_wide(self) -> bool:
        _, row_count, param_count = self.sandwich.hessian_factor.shape
        is_wide = param_count > max(_MIN_WIDE_PARAMS, 2 * row_count)
        return is_wide and self._is_classical and self.estimate.regularization.has_informative_priors

    @cached_property
    def _random_part(self) -> tuple[HessianInverse, Array]:
        """H^-1, and a factor of the first term of C."""
        sandwich = self.sandwich
        regularization = self.estimate.regularization
        if not regularization.has_informative_priors:
            inverse = sandwich.hessian_inverse
            if self._is_classical:
                return inverse, np.sqrt(sandwich.dispersion)[:, None, None] * inverse.factor.mT
            return inverse, self._compute_responses(inverse, self.source_factors[0])
        precision = self.secant_precision * regularization.is_informative
        is_used = precision.any(axis=0)
        prior_factor = np.sqrt(precision[:, is_used, None]) * np.eye(regularization.param_count)[is_used]
        inverse = regularization.invert_hessian(stack_rows(prior_factor, sandwich.hessian_factor))
        scores, prior_errors = self.source_factors
        return inverse, self._compute_responses(inverse, scores + prior_errors * precision[:, None])

    def _compute_total_factor(self) -> tuple[HessianInverse, Array]:
        """Return H^-1, and a factor of C."""
        sandwich = self.sandwich
        is_informative = self.estimate.regularization.is_informative
        gradient = self.estimate.optimum.prior_gradient * ~is_informative + sandwich.penalty_gradient
        gradients = gradient[:, None]
        if self._is_classical and not self.estimate.regularization.has_informative_priors:
            inverse = sandwich.hessian_inverse
            factor = np.concatenate([inverse.factor.mT, inverse.apply(gradients)], axis=1)
            # In place, as the factor of a wide fit is as large as its design.
            factor[:, :-1] *= np.sqrt(sandwich.dispersion)[:, None, None]
            return inverse, factor
        inverse, random_factor = self._random_part
        margin = is_informative * np.sqrt(sandwich.bound_margin)
        is_normal = self.estimate.problem.spec.is_normal
        if is_normal is not None:
            margin = margin * ~is_normal
        if margin.any() and (self.estimate.problem.is_pooled or not sandwich.omits_extra_scores):
            bias = inverse.apply(self.source_factors[1] * (self.secant_precision * margin)[:, None])
            gradients = stack_rows(
                gradients, compress_rows(bias) @ sandwich.hessian_factor.mT @ sandwich.hessian_factor
            )
        factor = np.concatenate([random_factor, self._compute_responses(inverse, gradients)], axis=1)
        if sandwich.excess_factor is not None:
            factor = stack_rows(factor, sandwich.excess_factor)
        return inverse, factor

    def compute_variances(self) -> Array:
        """Return the diagonal of C for the whole batch."""
        inverse, factor = self._compute_total_factor()
        return _compute_batch_variances(factor.mT, inverse)

    def compute_bias_aware_covariance(self) -> Covariance:
        """Return C for a batch of one."""
        if not self._is_wide:
            inverse, factor = self._compute_total_factor()
            return Covariance.from_inverse(factor[0].T, inverse)
        # Here the priors determine nearly everything, and all count as informative.
        regularization = self.estimate.regularization
        prior_sd = np.sqrt(np.maximum(regularization.support.prior_variance[0], 1e-200))
        prior_sd = prior_sd * np.atleast_2d(regularization.null_space_inflation)[0]
        restricted_axes, data_axes, singular_values = compute_principal_axes(
            self.sandwich.hessian_factor[0], prior_sd, regularization.equalities
        )
        eigenvalues = singular_values**2
        margin = BOUND_MARGIN * (eigenvalues / (1 + eigenvalues)) ** 2
        axis_sd = np.sqrt(self.sandwich.dispersion[0] * eigenvalues + 1 + margin) / (1 + eigenvalues)
        return Covariance(
            prior_sd[:, None] * data_axes * axis_sd, prior_sd, np.hstack([restricted_axes, data_axes])
        )

    @property
    def _binding_rows(self) -> Array:
        regularization = self.estimate.regularization
        if regularization.restrictions is None:
            return regularization.equalities
        return regularization.restrictions.matrix[0, self.estimate.optimum.is_binding]

    def compute_textbook_covariance(self) -> Covariance:
        """Return A^-1 B A^-1 for a batch of one, with the binding inequalities taken as equalities."""
        sandwich = self.sandwich
        regularization = self.estimate.regularization
        inverse = sandwich.hessian_inverse
        binding_rows = self._binding_rows
        if len(binding_rows) > len(regularization.equalities):
            inverse = HessianInverse.from_factor(
                sandwich.hessian_factor, binding_rows, regularization.null_space_sd
            )
        if not self._is_classical:
            return Covariance.from_inverse(
                self._compute_responses(inverse, self.source_factors[0])[0].T, inverse
            )
        df_resid = sandwich.df_resid[0]
        df_gained = sandwich.hessian_inverse.rank[0] - inverse.rank[0]
        dispersion = sandwich.dispersion[0] * (df_resid / (df_resid + df_gained) if df_resid else 1)
        return Covariance.from_inverse(inverse.factor[0] * np.sqrt(dispersion), inverse)

    def get_penalized_factor(self, penalty_weight: float = 1.0) -> Array:
        """Return, for a batch of one, a factor of A plus the Hessian of any penalty besides the supports'."""
        sandwich = self.sandwich
        if sandwich.penalty_factor is None:
            return sandwich.hessian_factor[0]
        return np.vstack([sandwich.hessian_factor[0], penalty_weight**0.5 * sandwich.penalty_factor[0]])

    def invert_penalized_hessian(self, equalities: Array | None = None) -> Covariance:
        """Return the inverse Hessian of the whole objective, by default within the binding restrictions."""
        equalities = self._binding_rows if equalities is None else equalities
        return invert_with_priors(self.get_penalized_factor(), self.tangent_precision[0], equalities)

    def compute_shrinkage(self) -> Array:
        """Return diag((A + P)^-1 P), the fraction of each estimate that its prior determines."""
        inverse = self.invert_penalized_hessian()
        shrinkage = inverse.compute_variances() * self.tangent_precision[0]
        penalty_factor = self.sandwich.penalty_factor
        if penalty_factor is not None:
            shrinkage += np.vecdot(inverse.apply(penalty_factor[0]).T, penalty_factor[0].T)
        return np.clip(shrinkage, 0.0, 1.0)

    def compute_prior_bias(self, index: int) -> Array:
        """Return the errors that informative prior ``index`` causes if its mean is one sd off."""
        prior_sd = np.sqrt(self.estimate.regularization.support.prior_variance)
        gradient = np.zeros(self.secant_precision.shape)
        gradient[:, index] = (self.secant_precision * prior_sd)[:, index]
        return self._compute_responses(self._random_part[0], gradient[:, None])[:, 0]

    def compute_sampling_factor(self) -> Array:
        """Return a factor (param_count, rank) of the sampling covariance, (A + P)^-1 B (A + P)^-1."""
        inverse = self.invert_penalized_hessian(self.estimate.regularization.equalities)
        factor = inverse.apply(self.sandwich.get_score_factor()[0])
        if self.sandwich.cross_jacobian is not None:
            factor = factor + inverse.apply(factor @ self.sandwich.cross_jacobian[0].T)
        return factor.T

    def compute_excess_covariance(self, factor: Array) -> Covariance:
        """Return the positive part of C - ``factor @ factor.T``, for a batch of one.

        It is taken in the metric of C, and so depends on neither units nor parameterization.
        """
        total = self.compute_bias_aware_covariance()
        standard_errors = np.sqrt(total.compute_variances())[:, None]
        scale = 1 / np.where(standard_errors > 0, standard_errors, np.inf)
        axes, singular_values, _ = np.linalg.svd(total.factor * scale, full_matrices=False)
        is_nonzero = find_nonzero_singular_values(singular_values)
        axes = axes[:, is_nonzero]
        singular_values = singular_values[is_nonzero]
        whitened = axes.T @ (total.project_identified(factor) * scale) / singular_values[:, None]
        # The eigenvalues of I - W W' come from W's singular values, as W W' can be 1e24 where C is singular.
        padding = np.zeros((len(singular_values), max(len(singular_values) - whitened.shape[1], 0)))
        directions, ratios, _ = np.linalg.svd(np.hstack([whitened, padding]), full_matrices=False)
        excess = directions * np.sqrt(np.maximum(1 - ratios**2, 0.0))
        return replace(total, factor=standard_errors * axes * singular_values @ excess)

    def apply_variance_floor(self, robust: Covariance) -> Covariance:
        """Return ``robust``, raised to C as far as the priors determine the estimates.

        Separated rows have no residuals, and every resample of them is separated too. The floor is
        C - (A + 20 P)^-1, which vanishes as rows are added.
        """
        revealed = invert_with_priors(
            self.get_penalized_factor(FLOOR_PRIOR_WEIGHT),
            FLOOR_PRIOR_WEIGHT * self.tangent_precision[0],
            self.estimate.regularization.equalities,
        )
        shortfall = self.compute_excess_covariance(np.hstack([robust.factor, revealed.factor]))
        return replace(robust, factor=np.hstack([robust.factor, shortfall.factor]))

    def get_joint_factors(self) -> tuple[Array, Array, Array]:
        """Return a joint factor of s, e and the estimates' error.

        The last two have no columns without informative priors, and in a wide fit, where they are K x K.
        """
        if self._is_wide:
            scores = self.sandwich.get_score_factor()
            return scores, scores[:, :, :0], scores[:, :, :0]
        scores, prior_errors = self.source_factors
        return scores, prior_errors, self._random_part[1] if prior_errors.shape[2] else prior_errors


def _compute_batch_variances(factor: Array, inverse: HessianInverse) -> Array:
    """Return the diagonal of F F' for each problem, plus the priors' variance in its null space."""
    variances = np.vecdot(factor, factor)
    for index in inverse.null_spaces:
        variances[index] = Covariance.from_inverse(factor[index], inverse, index).compute_variances()
    return variances
