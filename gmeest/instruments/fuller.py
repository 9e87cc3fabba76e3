"""The default estimator: a normal loss about Fuller's estimate, on supports centred on least squares.

With l instruments, K regressors, the instruments' residual maker M, and Fuller's estimate f with residuals e,

    kappa = kappa_LIML - 1 / (N - l),   G = X'(I - kappa M) X,   Omega = [X'MX - X'Me e'MX / e'Me] / (N - l),
    V = e'e / (N - K) [G^-1 + (l - K)(N - K) / (N - l) G^-1 Omega G^-1],
    L = (beta - f)' V^-1 (beta - f) / 2.

The second term of V is Bekker's (1994), for many instruments. Net of the exogenous regressors V is block
diagonal, so these formulas apply to the endogenous block alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.data.memory import validate_memory_use
from gmeest.entropy.linalg import matvec, scatter_columns
from gmeest.entropy.program import QuadraticLoss
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Optimum, Scores
from gmeest.estimation.quadratic import (
    BlockSample,
    BlockStatistics,
    QuadraticEstimator,
    QuadraticOptimum,
    QuadraticProblem,
    compute_row_weights,
)
from gmeest.inference.clusters import compute_prediction_errors
from gmeest.supports.pilot import Directions, Pilot
from gmeest.supports.regularization import Regularization
from gmeest.supports.specification import is_unpenalized
from gmeest.supports.standardization import Standardization, compute_orthonormal_basis

# The limit on instruments times m (m + 1), for m endogenous regressors. A robust weak-instrument test inverts
# the instruments' covariance at every step of every search.
_MAX_ROBUST_SIZE = 2000


@dataclass(frozen=True, eq=False, kw_only=True)
class IVSample(BlockSample):
    """A sample with excluded instruments."""

    instruments: Array  # (batch_size, row_count, excluded_count)
    is_endogenous: Array  # (param_count,)

    def get_blocks(self) -> list[Array]:
        return [self.exog, self.instruments, self.endog[:, :, None]]


class FullerCriterion:
    """The loss of a batch of problems, whose columns are the regressors, the excluded instruments and y.

    A matrix of *combinations* has a row for each of those columns, and so applies to any rows of the data.

    Attributes
    ----------
    instrument_basis : ndarray
        Orthonormal combinations that span all the instruments, the exogenous regressors included.
    residual : ndarray, (batch_size, column_count, 1)
        The combination y - X f.
    kappa, first_stage_df : ndarray, (batch_size,)
        The latter is N - l.
    excluded_rank, endogenous_rank : ndarray, (batch_size,)
        Net of the exogenous regressors.
    loss, df_model, noise_variance
        As in `Criterion`.
    """

    def __init__(self, statistics: BlockStatistics, is_endogenous: Array, roles: Array | None) -> None:
        self.data_factor = statistics.data_factor
        self.is_endogenous = is_endogenous
        self._moments = statistics.moments
        self._row_count = statistics.net_row_count
        self._is_penalized = is_endogenous if roles is None else is_endogenous & ~is_unpenalized(roles)
        self._column_norms = np.sqrt(np.vecdot(self.data_factor.mT, self.data_factor.mT))
        self._outcome_indices = np.append(np.flatnonzero(is_endogenous), -1)

        param_count = len(is_endogenous)
        identity = np.eye(self.data_factor.shape[2])
        exogenous = identity[:, np.flatnonzero(~is_endogenous)]
        self._exogenous_basis, exogenous_rank = self._orthonormalize(exogenous)
        instruments = np.delete(identity, self._outcome_indices, axis=1)
        self.instrument_basis, self._instrument_rank = self._orthonormalize(instruments)
        self._net_outcomes = self._partial_out(identity[:, self._outcome_indices], self._exogenous_basis)
        self._endogenous_basis, self.endogenous_rank = self._orthonormalize(self._net_outcomes[:, :, :-1])
        self.excluded_rank = self._instrument_rank - exogenous_rank
        self.df_model = exogenous_rank + self.endogenous_rank
        self.first_stage_df = np.maximum(self._row_count - self._instrument_rank, 1.0)

        self.kappa = self._compute_liml_kappa() - 1 / self.first_stage_df
        endogenous_loss, self.residual, self.noise_variance, self._inverse, whitening = self._fit_k_class()
        self._moment_map = np.concatenate(
            [self._exogenous_basis, self._endogenous_basis @ self._inverse @ whitening.mT], axis=2
        )
        projection = (self.data_factor @ self._exogenous_basis).mT @ self.data_factor
        exogenous_loss = QuadraticLoss(projection[:, :, :param_count], projection[:, :, -1])
        self.loss = (exogenous_loss + endogenous_loss).scale_by(1 / self.noise_variance)

    def _compute_liml_kappa(self) -> Array:
        basis = self._orthonormalize(self._net_outcomes)[0]
        errors = self.data_factor @ self._partial_out(basis, self.instrument_basis)
        return 1 / np.maximum(np.linalg.eigvalsh(errors.mT @ errors)[:, -1], 1e-12)

    def _fit_k_class(self) -> tuple[QuadraticLoss, Array, Array, Array, Array]:
        """Fit the endogenous block, on its orthonormal basis.

        Return its loss at a noise variance of one, `residual`, `noise_variance`, G^-1, and the matrix
        that whitens V at that variance.
        """
        factor = self.data_factor
        basis = self._endogenous_basis
        kappa = self.kappa[:, None, None]
        regressors = factor @ basis
        errors = factor @ self._partial_out(basis, self.instrument_basis)  # M X
        outcome = factor @ self._net_outcomes[:, :, -1:]
        inverse = np.linalg.inv(np.eye(regressors.shape[2]) - kappa * errors.mT @ errors)  # G^-1
        estimate = inverse @ (regressors - kappa * errors).mT @ outcome
        residual = self._net_outcomes[:, :, -1:] - basis @ estimate
        df_resid = np.maximum(self._row_count - self.df_model, 1.0)
        # Residuals of the size of rounding error do not show that the noise variance is any smaller.
        min_ssr = (1e-14 * self._column_norms[:, -1:]) ** 2 + 1e-200
        noise_variance = np.maximum(((factor @ residual) ** 2).sum(axis=1), min_ssr) / df_resid[:, None]

        net_residual = factor @ self._partial_out(residual, self.instrument_basis)  # M e
        net_ssr = np.maximum(net_residual.mT @ net_residual, 1e-300)
        errors = errors - net_residual @ (net_residual.mT @ errors) / net_ssr
        overid_count = np.maximum(self._instrument_rank - self.df_model, 0)
        bekker_weight = (overid_count * df_resid / self.first_stage_df**2)[:, None, None]
        covariance = inverse + bekker_weight * inverse @ errors.mT @ errors @ inverse
        whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        loss_factor = whitening @ regressors.mT @ factor @ self._net_outcomes[:, :, :-1]
        loss_factor = scatter_columns(loss_factor, self._outcome_indices[:-1], len(self.is_endogenous))
        return (
            QuadraticLoss(loss_factor, (whitening @ estimate)[:, :, 0]),
            residual,
            noise_variance,
            inverse,
            whitening,
        )

    def _orthonormalize(self, combinations: Array) -> tuple[Array, Array]:
        """Return orthonormal combinations with the same span, padded with zeros, and their rank."""
        columns = self.data_factor @ combinations
        rounding_error = 1e-13 * (self._column_norms[:, None] @ np.abs(combinations))[:, 0]
        is_nonzero = np.sqrt(np.vecdot(columns.mT, columns.mT)) > rounding_error
        basis, whitening = compute_orthonormal_basis(
            columns * is_nonzero[:, None], np.ones(is_nonzero.shape[1], dtype=bool)
        )
        return combinations @ whitening, np.count_nonzero(basis.any(axis=1), axis=1)

    def _partial_out(self, combinations: Array, basis: Array) -> Array:
        """Return ``combinations`` less their projection on ``basis``."""
        basis_columns = self.data_factor @ basis
        for _ in range(2):  # the second pass removes the rounding error of the first
            combinations = combinations - basis @ (basis_columns.mT @ (self.data_factor @ combinations))
        return combinations

    def validate_identification(self) -> None:
        """Raise `GMEError` if no problem of the batch is identified."""
        nobs = self._row_count
        has_effects = (nobs < self._moments.row_count).any()
        if (self._instrument_rank >= nobs).all():
            rows = f"{nobs[0]:g} rows, net of the absorbed effects," if has_effects else f"{nobs[0]:g} rows"
            instrument_count = self.data_factor.shape[2] - len(self._outcome_indices)
            raise GMEError(
                f"{rows} are too few for {instrument_count} instruments, the exogenous regressors "
                "included: the first stage would fit exactly. Use fewer instruments."
            )
        if (self.excluded_rank < self.endogenous_rank).all():
            raise GMEError(
                f"The model has {self.endogenous_rank[0]} endogenous regressors, but {self.excluded_rank[0]} "
                "excluded instruments that are not combinations of the others and of the exogenous "
                f"regressors{' and absorbed effects' if has_effects else ''}. It needs at least as many."
            )

    def fit_ridge(self, variance_factor: Array | float = 1.0) -> Pilot:
        """Return the ridge estimate about least squares, with its prior variance times ``variance_factor``.

        The distance from least squares is standardized by Fuller's noise, and so is the correlation of the
        regressor with the error. Its prior variance has the floor 1. Least squares' own noise is too small
        under strong endogeneity, and doubles the worst loss.
        """
        param_count = len(self.is_endogenous)
        is_endogenous = self.is_endogenous
        is_penalized = self._is_penalized
        moments = self._moments.select(np.append(np.arange(param_count), -1))
        columns, outcome_scale = Standardization.from_moments(moments, None)
        scale = columns.scale / outcome_scale[:, None]
        net_sd = self._compute_net_regressor_sd()
        has_variation = net_sd > 1e-10 * columns.scale[:, is_endogenous]
        scale[:, is_endogenous] = np.where(
            has_variation, net_sd / np.sqrt(self.noise_variance), scale[:, is_endogenous]
        )

        basis = self._endogenous_basis
        least_squares = (self.data_factor @ basis).mT @ self.data_factor @ self._net_outcomes[:, :, -1:]
        center = (basis @ least_squares)[:, :param_count, 0] * is_endogenous
        centered_loss = QuadraticLoss(self.loss.factor, self.loss.compute_residuals(center))
        directions = Directions.from_loss(centered_loss, scale, ~is_penalized)
        ones = np.ones(len(self.data_factor))
        variance = directions.select_prior_variance(ones, 1.0, 2.0)
        ridge = directions.fit_ridge(
            1 / variance, variance, replace(columns, is_unpenalized=~is_penalized), ones
        )
        prior_sd = np.where(is_penalized, ridge.prior_sd, np.maximum(ridge.prior_sd, 1 / scale))
        return Pilot(ridge.params + center, prior_sd * np.sqrt(variance_factor), ridge.columns, center)

    def _compute_net_regressor_sd(self) -> Array:
        """Return the endogenous regressors' standard deviations, net of all unpenalized columns."""
        regressors = self._net_outcomes[:, :, :-1]
        is_lower_order = ~self._is_penalized[self.is_endogenous]
        if is_lower_order.any():
            lower_order_basis = self._orthonormalize(regressors[:, :, is_lower_order])[0]
            regressors = self._partial_out(regressors, lower_order_basis)
        columns = self.data_factor @ regressors
        df = np.maximum(self._row_count - self.df_model + self.endogenous_rank, 1.0)
        return np.sqrt(np.vecdot(columns.mT, columns.mT) / df[:, None])

    @cached_property
    def _score_combinations(self) -> Array:
        """The combinations whose products with the errors sum to minus the gradient of the loss."""
        combinations = self._moment_map.copy()
        endogenous = combinations[:, :, self._exogenous_basis.shape[2] :]
        endogenous -= self.kappa[:, None, None] * self._partial_out(endogenous, self.instrument_basis)
        return combinations @ self.loss.factor

    def build_loss(self, data_factor: Array) -> QuadraticLoss:
        """Return the loss to first order about Fuller's estimate, on the first stage's fitted values."""
        estimate = -self.residual[:, : len(self.is_endogenous), 0]
        regressors = data_factor @ self._score_combinations
        residuals = (data_factor @ self.residual)[:, :, 0] / np.sqrt(self.noise_variance)
        return QuadraticLoss(regressors, matvec(regressors, estimate) + residuals)

    def compute_scores(self, columns: Array, weights: Array, params: Array) -> Scores:
        """Return the scores at Fuller's residuals. Those at ``params`` would understate the endogeneity."""
        residuals = columns @ self.residual[0, :, 0]
        multipliers = weights * residuals / np.sqrt(self.noise_variance[0])
        return Scores(columns @ self._score_combinations[0], multipliers, weights)

    def differentiate_gradient(self, columns: Array, weights: Array, params: Array) -> Array:
        """Return the derivative of minus the gradient at ``params`` by the frequency of each row.

        Minus the gradient is X'(I - kappa M) u / s2 for u = y - X beta, times Bekker's factor, which is taken
        as fixed. Where a restriction holds beta far from f, the changes in M, kappa and s2 count as much as
        that in f.
        """
        param_count = len(params)
        factor = self.data_factor[0]
        combinations = np.zeros((factor.shape[1], param_count + 2))  # [X, u, e]
        combinations[:param_count, :-1] = np.column_stack([np.eye(param_count), -params])
        combinations[-1, -2] = 1.0
        combinations[:, -1] = self.residual[0, :, 0]
        net_combinations = self._partial_out(combinations, self.instrument_basis)[0]
        rows = columns @ combinations
        net_rows = columns @ net_combinations
        net_products = (factor @ net_combinations).T @ (factor @ net_combinations)
        liml_kappa = self.kappa + 1 / self.first_stage_df
        kappa_changes = rows[:, -1] ** 2 - liml_kappa * net_rows[:, -1] ** 2
        kappa_changes /= max(net_products[-1, -1], 1e-300)

        def differentiate_moments(index: int) -> Array:
            products = rows[:, :-2] * rows[:, [index]] - self.kappa * net_rows[:, :-2] * net_rows[:, [index]]
            return weights[:, None] * (products - np.outer(kappa_changes, net_products[:-2, index]))

        basis = self._endogenous_basis[0]
        ssr_slopes = -2 * basis @ self._inverse[0] @ (factor @ basis).T @ (factor @ combinations[:, -1])
        ssr_changes = weights * rows[:, -1] ** 2 + differentiate_moments(-1) @ ssr_slopes[:param_count]
        variance = self.noise_variance[0, 0]
        log_variance_changes = (ssr_changes / variance - 1) / max(self._row_count[0] - self.df_model[0], 1.0)
        gradient_map = self._moment_map[0, :param_count] @ self.loss.factor[0] / np.sqrt(variance)
        gradient = self.loss.compute_residuals(params[None])[0] @ self.loss.factor[0]
        return differentiate_moments(-2) @ gradient_map - np.outer(log_variance_changes, gradient)

    @cached_property
    def excluded_basis(self) -> Array:
        """For a batch of one, an orthonormal basis of the instruments net of the exogenous regressors."""
        instruments = self._partial_out(self.instrument_basis, self._exogenous_basis)[0]
        right_vectors = np.linalg.svd(self.data_factor[0] @ instruments, full_matrices=False)[2]
        return instruments @ right_vectors[: self.excluded_rank[0]].T

    @cached_property
    def _normalized_outcomes(self) -> tuple[Array, Array]:
        combinations = np.hstack([self._net_outcomes[0, :, :-1], self.residual[0]])
        norms = np.linalg.norm(self.data_factor[0] @ combinations, axis=0)
        rounding_error = 1e-12 * self._column_norms[0, self._outcome_indices] + 1e-100
        is_nonzero = norms > rounding_error
        norms = np.maximum(norms, rounding_error)
        return combinations * is_nonzero / norms, norms

    @property
    def reduced_form_outcomes(self) -> Array:
        """For a batch of one, the endogenous regressors and Fuller's residual.

        They are net of the exogenous regressors, and have the norm one, or zero if those span them.
        """
        return self._normalized_outcomes[0]

    @property
    def reduced_form_norms(self) -> Array:
        """The norms by which `reduced_form_outcomes` were divided."""
        return self._normalized_outcomes[1]

    @cached_property
    def reduced_form_errors(self) -> Array:
        """`reduced_form_outcomes`, net of all the instruments."""
        return self._partial_out(self.reduced_form_outcomes, self.instrument_basis)[0]


@dataclass(frozen=True, eq=False)
class FullerEstimator(QuadraticEstimator):
    """Instrumental variables on an `IVSample`."""

    def build_criterion(
        self, problem: QuadraticProblem, regularization: Regularization | None
    ) -> FullerCriterion:
        criterion = FullerCriterion(
            problem.statistics, problem.sample.is_endogenous, problem.spec.column_roles
        )
        if regularization is None:
            criterion.validate_identification()
        return criterion

    def compute_deletion_scores(self, optimum: Optimum) -> Scores:
        """Return `compute_scores`, for its curvature, above the rest of the rows' exact influence."""
        scores = self.compute_scores(optimum)
        problem = optimum.problem
        if not problem.is_pooled:
            return scores
        weights = compute_row_weights(problem)
        columns = problem.sample.stack_blocks()[0]
        influence = get_criterion(optimum).differentiate_gradient(columns, weights, optimum.params[0])
        return Scores(
            np.vstack([scores.exog, influence - scores.exog * scores.multipliers[:, None]]),
            np.append(scores.multipliers, np.ones(len(weights))),
            np.append(weights, np.zeros(len(weights))),
        )

    def compute_moment_scores(self, optimum: Optimum, groups: Array | None) -> Iterator[Scores]:
        """Yield the products of the excluded instruments with three sets of columns.

        These are the reduced form's outcomes, the first stage's errors, and the errors of the reduced form
        refitted without each row or cluster.
        """
        criterion = get_criterion(optimum)
        sample = optimum.problem.sample
        endogenous_count = int(sample.is_endogenous.sum())
        _validate_robust_size(len(sample), criterion.excluded_basis.shape[1], endogenous_count)
        columns = sample.stack_blocks()[0]
        instruments = columns @ criterion.excluded_basis
        weights = compute_row_weights(optimum.problem)
        errors = columns @ criterion.reduced_form_errors
        prediction_errors = compute_prediction_errors(
            instruments, errors, weights, sample.frequencies[0], groups
        )
        for outcomes in (columns @ criterion.reduced_form_outcomes, errors[:, :-1], prediction_errors):
            yield Scores(np.einsum("ij,ik->ijk", outcomes, instruments).reshape(len(sample), -1), weights)


def _validate_robust_size(row_count: int, excluded_count: int, endogenous_count: int) -> None:
    advice = "Use fewer instruments, or cov_type='asymptotic'."
    max_excluded_count = _MAX_ROBUST_SIZE // (endogenous_count * (endogenous_count + 1))
    if excluded_count > max_excluded_count:
        noun = "regressor" if endogenous_count == 1 else "regressors"
        raise GMEError(
            f"With {endogenous_count} endogenous {noun}, a robust covariance is limited to "
            f"{max_excluded_count:,} excluded instruments; got {excluded_count:,}. {advice}"
        )
    validate_memory_use(
        "The reduced form's scores", row_count, excluded_count * (endogenous_count + 1), advice
    )


def get_criterion(optimum: Optimum) -> FullerCriterion:
    """Return the criterion of an optimum of either instrumental variables estimator."""
    assert isinstance(optimum, QuadraticOptimum) and isinstance(optimum.criterion, FullerCriterion)
    return optimum.criterion
