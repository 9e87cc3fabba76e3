"""Heckman's negative log likelihood, in the coefficients (beta, a, s, g) with a = atanh rho and s = ln sigma.

With b = (-beta, 1) / sigma, a selected row has the standardized error e = [x, y]'b and costs

    e^2 / 2 + s - ln Phi(e sinh a + z'g cosh a).

Any other row costs -ln Phi(-z'g). The sum is not convex in the coefficients, but each term is convex in its
own linear index. So the terms are expanded and summarized in their indices, and the chain rule does the rest.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.entropy.solvers.smooth import Expansion
from gmeest.estimation.likelihood import build_homogeneous_loss
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.selection.equations import RowSubset, SelectionSample
from gmeest.supports.standardization import compute_orthonormal_basis

# The least curvature of an expansion in any direction, as a fraction of the Gauss-Newton curvature.
_MIN_RELATIVE_CURVATURE = 1e-4
# In a small sample the likelihood often rises all the way to |rho| = 1. About this weight on sinh(a)^2 / 2
# gives it a maximum on any support, near |rho| = 0.99999, and is negligible below 0.999.
_BARRIER_WEIGHT = 1e-6
# Past these a trial step is evaluated at the limit and rejected, so that nothing overflows.
_MAX_ATANH_RHO = 20.0
_MAX_LOG_SIGMA_CHANGE = 50.0


@dataclass(frozen=True, eq=False)
class HeckmanParams:
    """A batch of coefficients by role. The last two fields have the shape (batch_size, 1)."""

    error_params: Array  # b
    selection_params: Array  # g
    sinh: Array
    cosh: Array
    precision: Array  # 1 / sigma

    @classmethod
    def from_params(cls, params: Array, outcome_count: int) -> Self:
        """Split ``params``, of which the first ``outcome_count`` belong to the outcome's regressors."""
        atanh_rho = params[:, outcome_count, None]
        precision = np.exp(-params[:, outcome_count + 1, None])
        error_params = -precision * params[:, : outcome_count + 1]
        error_params[:, -1:] = precision
        return cls(
            error_params, params[:, outcome_count + 2 :], np.sinh(atanh_rho), np.cosh(atanh_rho), precision
        )

    @property
    def conditional_params(self) -> Array:
        """The coefficients (b sinh a, g cosh a) of a selected row's index, on the columns [x, y, z]."""
        return np.concatenate([self.sinh * self.error_params, self.cosh * self.selection_params], axis=1)


@dataclass(frozen=True, eq=False)
class IndexLosses:
    """The three terms of the loss, each as a quadratic in the coefficients of its own index.

    Attributes
    ----------
    normal : QuadraticLoss
        The sum of e^2 / 2, in b. It is exact.
    selected : QuadraticLoss
        The selected rows' -ln Phi, in `HeckmanParams.conditional_params`.
    unselected : QuadraticLoss
        The other rows' -ln Phi, in g.
    log_sigma_weight : ndarray, (batch_size,)
        The coefficient of s.
    """

    normal: QuadraticLoss
    selected: QuadraticLoss
    unselected: QuadraticLoss
    log_sigma_weight: Array

    @property
    def outcome_count(self) -> int:
        """The number of the outcome's regressors."""
        return self.normal.factor.shape[2] - 1

    @property
    def _log_sigma_curvature(self) -> Array:
        """That of the row for the linear term in s. `compute_hessian_remainder` cancels it."""
        return np.abs(self.log_sigma_weight) + 1

    def linearize(self, point: HeckmanParams) -> QuadraticLoss:
        """Return the Gauss-Newton loss of a step in the coefficients. Its last row is the term in s."""
        a = self.outcome_count
        s = a + 1
        parts = (self.normal, self.selected, self.unselected)
        first, second, third = np.cumsum([part.factor.shape[1] for part in parts])
        batch_size = max(len(point.sinh), *(len(part.target) for part in parts))
        rows = np.zeros((batch_size, third + 1, s + point.selection_params.shape[1] + 2))
        sinh, cosh, precision = (value[:, :, None] for value in (point.sinh, point.cosh, point.precision))

        errors = matvec(self.normal.factor, point.error_params)
        rows[:, :first, :a] = -precision * self.normal.factor[:, :, :a]
        rows[:, :first, s] = -errors
        rows[:, :first, -1] = self.normal.target - errors

        factor = self.selected.factor
        errors = matvec(factor[:, :, :s], point.error_params)
        index = matvec(factor[:, :, s:], point.selection_params)
        rows[:, first:second, :a] = -sinh * precision * factor[:, :, :a]
        rows[:, first:second, a] = point.cosh * errors + point.sinh * index
        rows[:, first:second, s] = -point.sinh * errors
        rows[:, first:second, s + 1 : -1] = cosh * factor[:, :, s:]
        rows[:, first:second, -1] = self.selected.target - point.sinh * errors - point.cosh * index

        rows[:, second:third, s + 1 : -1] = self.unselected.factor
        rows[:, second:third, -1] = self.unselected.compute_residuals(point.selection_params)
        rows[:, -1, s] = np.sqrt(self._log_sigma_curvature)
        rows[:, -1, -1] = -self.log_sigma_weight / rows[:, -1, s]
        return QuadraticLoss.from_matrix(rows)

    def compute_hessian_remainder(self, point: HeckmanParams) -> Array:
        """Return C, of shape (batch_size, 2, param_count), for the Hessian less that of `linearize`.

        That difference is E'C + C'E, where E selects a and s.
        """
        a = self.outcome_count
        s = a + 1
        gradient = -matvec(self.selected.factor.mT, self.selected.compute_residuals(point.conditional_params))
        error_gradient = gradient[:, :s]
        selection_gradient = gradient[:, s:]
        total_gradient = point.sinh * error_gradient - matvec(
            self.normal.factor.mT, self.normal.compute_residuals(point.error_params)
        )
        remainder = np.zeros((len(gradient), 2, gradient.shape[1] + 1))
        remainder[:, 0, :a] = -point.cosh * point.precision * error_gradient[:, :a]
        remainder[:, 0, a] = np.vecdot(gradient, point.conditional_params) / 2
        remainder[:, 0, s] = -np.vecdot(point.cosh * error_gradient, point.error_params)
        remainder[:, 0, s + 1 :] = point.sinh * selection_gradient
        remainder[:, 1, :a] = point.precision * total_gradient[:, :a]
        remainder[:, 1, s] = (np.vecdot(total_gradient, point.error_params) - self._log_sigma_curvature) / 2
        return remainder

    def expand_convexly(self, point: HeckmanParams, extra: QuadraticLoss | None) -> QuadraticLoss:
        """Return the loss of a step to second order, with any negative curvature raised to about zero.

        In the basis where the Gauss-Newton Hessian is the identity, the Hessian differs from it in at most
        four directions. Working there keeps the null space of the design, and never squares its condition.
        """
        step_loss = self.linearize(point) + extra
        basis, whitening = compute_orthonormal_basis(
            step_loss.factor, np.ones(step_loss.factor.shape[2], bool)
        )
        selector = whitening[:, self.outcome_count : self.outcome_count + 2]
        remainder = self.compute_hessian_remainder(point) @ whitening
        span = np.linalg.qr(stack_rows(selector, remainder).mT)[0]
        half = (selector @ span).mT @ (remainder @ span)
        eigenvalues, eigenvectors = np.linalg.eigh(half + half.mT)
        axes = span @ eigenvectors
        scales = np.sqrt(np.maximum(1 + eigenvalues, _MIN_RELATIVE_CURVATURE))
        factor = basis.mT @ step_loss.factor
        target = matvec(basis.mT, step_loss.target)
        return QuadraticLoss(
            factor + (axes * (scales - 1)[:, None]) @ (axes.mT @ factor),
            target + matvec(axes, (1 / scales - 1) * matvec(axes.mT, target)),
        )


@dataclass(frozen=True, eq=False)
class ProbitRows:
    """Rows that cost -``weights`` ln Phi(u), for u = ``columns[:, :, column_indices]`` times coefficients.

    Most regressors are in both equations. Each is stored once, which keeps the cross products regular.
    """

    columns: Array
    column_indices: Array
    weights: Array

    @classmethod
    def from_columns(cls, blocks: list[Array], weights: Array) -> Self:
        """Return the rows of ``blocks`` side by side, each of shape (batch_size, row_count, column_count)."""
        batch_size = max(map(len, blocks))
        distinct_columns: list[Array] = []
        candidates: dict[float, list[int]] = {}
        column_indices = []
        for block in blocks:
            for column in np.moveaxis(np.broadcast_to(block, (batch_size, *block.shape[1:])), 2, 0):
                column = np.ascontiguousarray(column)
                indices = candidates.setdefault(float(column.sum()), [])
                index = next((i for i in indices if np.array_equal(distinct_columns[i], column)), None)
                if index is None:
                    index = len(distinct_columns)
                    indices.append(index)
                    distinct_columns.append(column)
                column_indices.append(index)
        return cls(np.stack(distinct_columns, axis=2), np.array(column_indices), weights)

    def expand_loss(self, params: Array) -> tuple[Array, QuadraticLoss]:
        """Return the rows' loss at ``params``, and a quadratic with the same gradient and Hessian."""
        merged_params = params @ np.eye(self.columns.shape[2])[self.column_indices]
        index = matvec(self.columns, merged_params)
        log_cdf = np.empty(index.shape)
        mills, excess = compute_mills_ratio(index, log_cdf)
        step_loss = CrossProducts.from_rows(
            self.columns, 1 / excess, self.weights * mills * excess
        ).quadratic_loss
        target = step_loss.target + matvec(step_loss.factor, merged_params)
        return -np.vecdot(self.weights, log_cdf), QuadraticLoss(
            step_loss.factor[:, :, self.column_indices], target
        )


@dataclass(frozen=True, eq=False)
class HeckmanLoss:
    """A `Loss`. The last two fields correct sigma for the degrees of freedom.

    Attributes
    ----------
    outcome_moments : CrossProducts
        Of [x, y] over the selected rows.
    selected, unselected : ProbitRows
    reference_sigma : ndarray, (batch_size,)
        The pilot's sigma.
    extra : QuadraticLoss or None
    df_correction : ndarray or float
        Is subtracted from the coefficient of s.
    pseudo_row_weight : float
        That of one more row with the error ``reference_sigma``, which keeps sigma positive in any resample.
    """

    outcome_moments: CrossProducts
    selected: ProbitRows
    unselected: ProbitRows
    reference_sigma: Array
    extra: QuadraticLoss | None = None
    df_correction: Array | float = 0.0
    pseudo_row_weight: float = 0.0

    @classmethod
    def from_sample(cls, sample: SelectionSample, weights: Array, reference_sigma: Array) -> Self:
        """Return the loss of the rows under ``weights``."""
        selected = RowSubset.from_mask(sample.selected == 1)
        unselected = RowSubset.from_mask(sample.selected == 0)
        exog = selected.gather(sample.exog)
        endog = selected.gather(sample.endog)
        selected_weights = selected.gather(weights)
        return cls(
            CrossProducts.from_rows(exog, endog, selected_weights),
            ProbitRows.from_columns(
                [exog, endog[:, :, None], selected.gather(sample.selection_exog)], selected_weights
            ),
            ProbitRows(
                -unselected.gather(sample.selection_exog),
                np.arange(sample.selection_exog.shape[2]),
                unselected.gather(weights),
            ),
            reference_sigma,
        )

    def __call__(self, params: Array) -> Expansion:
        outcome_count = self.outcome_moments.mean.shape[1] - 1
        log_sigma = np.log(self.reference_sigma)
        limited = params.copy()
        limited[:, outcome_count].clip(-_MAX_ATANH_RHO, _MAX_ATANH_RHO, limited[:, outcome_count])
        limited[:, outcome_count + 1].clip(
            log_sigma - _MAX_LOG_SIGMA_CHANGE,
            log_sigma + _MAX_LOG_SIGMA_CHANGE,
            limited[:, outcome_count + 1],
        )
        point = HeckmanParams.from_params(limited, outcome_count)

        selected_value, selected_loss = self.selected.expand_loss(point.conditional_params)
        unselected_value, unselected_loss = self.unselected.expand_loss(point.selection_params)
        normal_loss = build_homogeneous_loss(self.outcome_moments.quadratic_loss.matrix)
        # One row whose only entry is y = reference_sigma serves both as the pseudo-row and as the barrier.
        row = np.zeros((len(log_sigma), 1, selected_loss.factor.shape[2]))
        row[:, 0, outcome_count] = self.reference_sigma
        pseudo_row = build_homogeneous_loss(self.pseudo_row_weight**0.5 * row[:, :, : outcome_count + 1])
        barrier = build_homogeneous_loss(_BARRIER_WEIGHT**0.5 * row)
        losses = IndexLosses(
            normal_loss + pseudo_row,
            selected_loss + barrier,
            unselected_loss,
            self.outcome_moments.total_weight - self.df_correction + self.pseudo_row_weight,
        )

        value = selected_value + unselected_value + losses.normal.compute_value(point.error_params)
        value += losses.log_sigma_weight * (limited[:, outcome_count + 1] - log_sigma)
        value += barrier.compute_value(point.conditional_params)
        extra = self.extra
        if extra is not None:
            value += extra.compute_value(limited)
            extra = QuadraticLoss(extra.factor, extra.compute_residuals(limited))
        step_loss = losses.expand_convexly(point, extra)
        return Expansion(
            params,
            np.where((limited == params).all(axis=1), value, np.inf),
            QuadraticLoss(step_loss.factor, step_loss.target + matvec(step_loss.factor, limited)),
        )


def evaluate_rows(sample: SelectionSample, params: Array) -> tuple[Array, Array]:
    """Return each row's log likelihood, and its gradient of shape (batch_size, row_count, param_count)."""
    outcome_count = sample.exog.shape[2]
    point = HeckmanParams.from_params(params, outcome_count)
    is_selected = sample.selected == 1
    exog = np.where(is_selected[:, :, None], sample.exog, 0.0)
    errors = point.precision * (
        np.where(is_selected, sample.endog, 0.0) - matvec(exog, params[:, :outcome_count])
    )
    index = matvec(sample.selection_exog, point.selection_params)
    index_slope = np.where(is_selected, point.cosh, -1.0)
    log_cdf = np.empty(index.shape)
    mills = compute_mills_ratio(index_slope * index + point.sinh * errors, log_cdf)[0]
    log_density = np.log(point.precision / np.sqrt(2 * np.pi)) - errors**2 / 2

    error_scores = is_selected * (errors - point.sinh * mills)
    scores = np.empty((*index.shape, params.shape[1]))
    scores[:, :, :outcome_count] = (point.precision * error_scores)[:, :, None] * exog
    scores[:, :, outcome_count] = is_selected * mills * (point.sinh * index + point.cosh * errors)
    scores[:, :, outcome_count + 1] = error_scores * errors - is_selected
    scores[:, :, outcome_count + 2 :] = (index_slope * mills)[:, :, None] * sample.selection_exog
    return log_cdf + is_selected * log_density, scores
