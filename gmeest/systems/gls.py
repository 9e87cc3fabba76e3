"""The default estimator: feasible generalised least squares as the loss, with a covariance that is shrunk.

Restricted least squares leaves residuals E. For G equations on T rows, with nu = T - free coefficients / G,

    Sigma = E'E / nu,   L = sum_t r_t' Sigma*^-1 r_t / 2,

where Sigma* is from `shrink_covariance`.

Where outcomes add up, as budget shares do, all of that holds within the G - 1 contrasts that have an error.
The sum keeps only the variance of its rounding, so the coefficients add up too, and no equation is left out.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.inverse import HessianInverse
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss, Restrictions
from gmeest.entropy.rank import SINGULAR_VALUE_TOLERANCE
from gmeest.entropy.support import take_batch
from gmeest.errors import InfeasibleError
from gmeest.estimation.error_covariance import shrink_covariance
from gmeest.estimation.estimate import Optimum, Scores
from gmeest.estimation.problem import Problem
from gmeest.estimation.quadratic import (
    BlockStatistics,
    QuadraticEstimator,
    QuadraticOptimum,
    QuadraticProblem,
    add_refit,
    build_pilot,
    compute_row_weights,
)
from gmeest.supports.pilot import Directions, Pilot
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit
from gmeest.supports.standardization import Standardization
from gmeest.systems.adding_up import (
    build_sum_restrictions,
    compute_residual_covariance,
    find_rounding_units,
    find_sum_projection,
)
from gmeest.systems.layout import SystemSample

# An exact sum gets this fraction of the errors' standard deviation. Its coefficients then add up to within
# about its square.
_EXACT_SUM_FRACTION = 1e-4
# The outcome's variance replaces the residual degrees of freedom that are missing below this.
_MIN_DF_RESID = 3.0
# The floor on the prior variance of a standardized slope.
_MIN_PRIOR_VARIANCE = 1 / 3


class GLSCriterion:
    """The loss of a batch of systems.

    Attributes
    ----------
    sum_projection : ndarray, (batch_size, G, G)
        On the sums of outcomes that have only rounding error. They are found from the data unless given.
    whitening : ndarray, (batch_size, G, G)
        The inverse of a Cholesky factor of Sigma*.
    loss, df_model, noise_variance
        As in `Criterion`. ``df_model`` counts the free coefficients for each contrast.
    """

    def __init__(
        self, problem: Problem[SystemSample, BlockStatistics, Any], sum_projection: Array | None = None
    ) -> None:
        self._layout = problem.sample.layout
        self._spec = problem.spec
        self._moments = problem.statistics.moments
        self._data_factor = problem.statistics.data_factor
        equation_count = self._layout.equation_count
        identity = np.eye(equation_count)
        nobs = self._moments.row_count

        outcomes = self._data_factor[:, :, -equation_count:].mT
        mean_squares = np.vecdot(outcomes, outcomes) / np.maximum(nobs, 1.0)[:, None]
        # Residuals of the size of rounding error do not show that the noise variance is any smaller.
        self._min_variance = 1e-28 * mean_squares + 1e-200
        variances = np.vecdot(outcomes[:, :, 1:], outcomes[:, :, 1:]) / np.maximum(nobs - 1, 1.0)[:, None]
        self._outcome_variance = np.where(
            variances > self._min_variance, variances, mean_squares + (mean_squares == 0)
        )
        self._residual_covariance, has_enough_rows = compute_residual_covariance(
            self._data_factor, equation_count, nobs
        )
        if sum_projection is None:
            rounding_units = find_rounding_units(problem.sample.endog)
            sum_projection = find_sum_projection(
                self._residual_covariance, has_enough_rows, self._min_variance, rounding_units
            )
        self.sum_projection = sum_projection
        self._contrasts = identity - sum_projection

        # The first step weights all contrasts equally, by the largest residual variance.
        residual_variances = np.diagonal(self._residual_covariance, axis1=1, axis2=2)
        self._max_variance = (residual_variances + self._min_variance).max(axis=1)
        self._first_whitening = self._compute_whitening(self._max_variance[:, None, None] * identity)
        self._first_params, self._first_factor = fit_restricted_least_squares(
            self._layout.build_loss(self._data_factor, self._first_whitening), self._spec.restrictions
        )
        self._first_residuals = self._layout.compute_residuals(self._data_factor, self._first_params)
        sigma, self.df_model, contrast_count = self._estimate_covariance()
        df_resid = np.maximum(nobs - self.df_model, 1.0)
        whitening = self._compute_whitening(shrink_covariance(sigma, contrast_count, df_resid))
        sigma, self.whitening = self._refine_covariance(sigma, whitening, df_resid)
        self.noise_variance = np.diagonal(sigma, axis1=1, axis2=2)[:, self._layout.equation_indices]
        self.loss = self.build_loss(self._data_factor)

    def _refine_covariance(self, sigma: Array, whitening: Array, df_resid: Array) -> tuple[Array, Array]:
        """Return the final Sigma and `whitening`, from those of the first step's residuals."""
        return sigma, whitening

    def _add_rounding_error(self, covariance: Array, problem_indices: Any = slice(None)) -> Array:
        """Return ``covariance`` in the contrasts, and rounding error in the sums."""
        projection = take_batch(self.sum_projection, problem_indices)
        identity = np.eye(projection.shape[1])
        contrasts = identity - projection
        rounding = self._residual_covariance[problem_indices] + _EXACT_SUM_FRACTION**2 * covariance * identity
        return contrasts @ covariance @ contrasts + projection @ rounding @ projection

    def _compute_whitening(self, covariance: Array) -> Array:
        return np.linalg.inv(np.linalg.cholesky(self._add_rounding_error(covariance)))

    def _estimate_covariance(self) -> tuple[Array, Array, Array]:
        """Return Sigma from the first step's residuals, `df_model`, and the number of contrasts.

        Each equation's degrees of freedom are net of its own leverage, as in SAS.
        """
        identity = np.eye(self._layout.equation_count)
        residuals = self._first_residuals @ self._contrasts
        leverage = self._layout.compute_leverage(self._data_factor, self._contrasts, self._first_factor)
        leverage = leverage / self._max_variance[:, None]
        fractions = np.diagonal(self._contrasts, axis1=1, axis2=2)
        df = np.maximum(self._moments.row_count[:, None] - leverage / np.maximum(fractions, 1e-6), 0.0)
        added_squares = np.maximum(_MIN_DF_RESID - df, 0.0) * self._outcome_variance
        products = residuals.mT @ residuals + added_squares[:, None] * identity
        scale = np.sqrt(np.maximum(df, _MIN_DF_RESID))
        sigma = products / scale[:, None] / scale[:, :, None] + self._min_variance[:, None] * identity
        contrast_count = np.maximum(np.rint(fractions.sum(axis=1)), 1.0)
        return sigma, np.round(leverage.sum(axis=1) / contrast_count, 3), contrast_count

    def build_loss(self, data_factor: Array) -> QuadraticLoss:
        return self._layout.build_loss(data_factor, self.whitening)

    def compute_scores(self, columns: Array, weights: Array, params: Array) -> Scores:
        return Scores(self._compute_row_scores(columns, params, self.whitening[0]), weights)

    def _compute_row_scores(self, columns: Array, params: Array, whitening: Array) -> Array:
        layout = self._layout
        residuals = layout.compute_residuals(columns[None], params[None])[0]
        weighted_residuals = residuals @ (whitening.T @ whitening)
        return columns[:, layout.column_indices] * weighted_residuals[:, layout.equation_indices]

    def compute_deletion_scores(self, columns: Array, weights: Array, params: Array) -> Scores:
        """Return `compute_scores` plus each row's effect through Sigma, which the first step estimates."""
        first_params = self._first_params[0]
        influence, jacobian = self._differentiate_through_sigma(columns, params, first_params)
        first_scores = self._compute_row_scores(columns, first_params, self._first_whitening[0])
        first_factor = self._first_factor[0]
        return Scores(influence + first_scores @ first_factor @ (jacobian @ first_factor).T, weights)

    def _differentiate_through_sigma(
        self, columns: Array, params: Array, sigma_params: Array
    ) -> tuple[Array, Array]:
        """Return the derivatives of the score at ``params`` by each row's weight and by ``sigma_params``.

        Sigma is E'E / nu for the residuals E at ``sigma_params``. With A its inverse, a change in Sigma moves
        score k by -A_g' dSigma A R' x_k, for its equation g, its regressor x_k and the residuals R.
        """
        layout = self._layout
        equations = layout.equation_indices
        contrasts = self._contrasts[0]
        data_factor = self._data_factor[:1]
        regressors = data_factor[0][:, layout.column_indices]
        precision = contrasts @ self.whitening[0].T @ self.whitening[0] @ contrasts
        df_resid = np.maximum(self._moments.row_count - self.df_model, 1.0)[0]
        left = precision[equations] / df_resid
        right = regressors.T @ layout.compute_residuals(data_factor, params[None])[0] @ precision
        products = regressors.T @ layout.compute_residuals(data_factor, sigma_params[None])[0]
        jacobian = left[:, equations] * (right @ products.T) + right[:, equations] * (left @ products.T)
        residuals = layout.compute_residuals(columns[None], sigma_params[None])[0]
        scores = self._compute_row_scores(columns, params, self.whitening[0])
        return scores - (residuals @ left.T) * (residuals @ right.T), jacobian

    def fit_ridge(self) -> Pilot:
        """Return the ridge estimate. Slopes are standardized by their regressor's sd over the errors'."""
        layout = self._layout
        columns = Standardization.concatenate(
            list(map(self._standardize_equation, range(layout.equation_count)))
        )
        directions = Directions.from_loss(
            self.loss,
            columns.scale / np.sqrt(self.noise_variance),
            columns.is_unpenalized,
            row_count=self._moments.row_count,
            equation_count=layout.equation_count,
        )
        ones = np.ones(len(self.noise_variance))
        variance = directions.select_prior_variance(ones, _MIN_PRIOR_VARIANCE, 2.0)
        ridge = directions.fit_ridge(1 / variance, variance, columns, ones, _MIN_PRIOR_VARIANCE)
        min_sd = np.sqrt(self._outcome_variance[:, layout.equation_indices]) / columns.scale
        return replace(
            ridge,
            prior_sd=np.where(columns.is_unpenalized, np.maximum(ridge.prior_sd, min_sd), ridge.prior_sd),
        )

    def _standardize_equation(self, equation_index: int) -> Standardization:
        layout = self._layout
        indices = layout.get_param_indices(equation_index)
        outcome_index = equation_index - layout.equation_count
        moments = self._moments.select(np.append(layout.column_indices[indices], outcome_index))
        roles = self._spec.column_roles
        return Standardization.from_moments(moments, None if roles is None else roles[indices])[0]

    def build_implied_restrictions(self) -> Restrictions | None:
        """Return the equalities that adding up implies, or raise if no problem of the batch can add up."""
        sum_ssr = ((self._first_residuals @ self.sum_projection) ** 2).sum(axis=(1, 2))
        if (sum_ssr > self._moments.row_count * self._max_variance).all():
            raise InfeasibleError(
                "The outcomes add up, but the model cannot. Check that the constraints allow it, and that "
                "the equations have an intercept."
            )
        return build_sum_restrictions(
            self._layout, self.sum_projection, self._data_factor, self._first_params, self._first_factor
        )


def fit_restricted_least_squares(
    loss: QuadraticLoss, restrictions: Restrictions | None
) -> tuple[Array, Array]:
    """Return the minimizer of ``loss`` under the equalities, and a factor of its inverse Hessian."""
    column_norms = np.sqrt(np.vecdot(loss.factor.mT, loss.factor.mT))
    scale = 1 / np.where(column_norms > 0, column_norms, 1.0)
    equalities = np.empty((0, scale.shape[1]))
    params = np.zeros(scale.shape)
    if restrictions is not None and restrictions.is_equality.any():
        equalities = restrictions.equalities
        row_norms = np.linalg.norm(equalities * scale[0], axis=1)
        matrix = equalities * scale[0] / row_norms[:, None]
        bounds = restrictions.bound[0, restrictions.is_equality] / row_norms
        params += scale[0] * np.linalg.lstsq(matrix, bounds, rcond=SINGULAR_VALUE_TOLERANCE)[0]
    factor = HessianInverse.from_factor(loss.factor, equalities, scale).factor
    basis = loss.factor @ factor
    for _ in range(2):  # the second pass removes the rounding error of the first
        params = params + matvec(factor, matvec(basis.mT, loss.compute_residuals(params)))
    return params, factor


@dataclass(frozen=True, eq=False)
class GLSEstimator(QuadraticEstimator):
    """The regressions of a `SystemSample`. `Regularization.nuisance` is the ``sum_projection``."""

    def build_criterion(
        self, problem: QuadraticProblem, regularization: Regularization | None
    ) -> GLSCriterion:
        return GLSCriterion(problem, None if regularization is None else regularization.nuisance)

    def compute_deletion_scores(self, optimum: Optimum) -> Scores:
        problem = optimum.problem
        if not problem.is_pooled:
            return self.compute_scores(optimum)
        assert isinstance(optimum, QuadraticOptimum) and isinstance(optimum.criterion, GLSCriterion)
        columns = problem.sample.stack_blocks()[0]
        return optimum.criterion.compute_deletion_scores(
            columns, compute_row_weights(problem), optimum.params[0]
        )

    def fit_pilot(self, problem: QuadraticProblem) -> PilotFit:
        criterion = self.build_criterion(problem, None)
        pilot = replace(
            build_pilot(problem, criterion, criterion.fit_ridge()),
            implied_restrictions=criterion.build_implied_restrictions(),
            nuisance=criterion.sum_projection,
        )
        return add_refit(pilot, self.build_loss(problem, criterion))
