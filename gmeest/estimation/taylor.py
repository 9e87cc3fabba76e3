"""The loss summary of a likelihood: a quadratic, and third derivatives that let it follow the estimates.

A quadratic taken at one sample's estimate is off by about 0.3 standard errors once a second sample of a
hundred rows has moved it. With the cubic term the error is a fraction of that.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from gmeest._jit import Array
from gmeest.entropy.linalg import factorize_least_squares, invert_triangular, matvec, scatter_columns
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.rank import EIGENVALUE_TOLERANCE
from gmeest.estimation.summaries import LossSummary

MAX_CUBIC_PARAMS = 24
# A loss that is nearly linear has a target of its gradient over its factor, which must not cost all digits.
_MIN_LOG_DECAY = -20.0


@dataclass(frozen=True, eq=False)
class CubicTerm:
    """Third derivatives by ``basis @ beta``, in which large levels and collinear columns cost no digits.

    Attributes
    ----------
    basis : ndarray, (batch_size, K, K)
        Upper triangular.
    derivatives : ndarray, (batch_size, K, K, K)
    params : ndarray, (batch_size, K)
        The point at which the quadratic has the gradient and Hessian of the cubic.
    """

    basis: Array
    derivatives: Array
    params: Array

    @classmethod
    def from_design(cls, design_factor: Array, prior_sd: Array, params: Array) -> Self:
        """Return a zero term, in the basis that whitens the design plus its priors."""
        basis = factorize_least_squares(
            design_factor, np.ones((1, design_factor.shape[1])), ridge=prior_sd**-2.0
        )[0]
        return cls(basis, np.zeros((1, *[params.shape[1]] * 3)), params)

    def add_rows(self, exog: Array, third_derivatives: Array, params: Array) -> Self:
        """Return the term with rows whose losses have these derivatives by their index at ``params``."""
        exog = exog @ invert_triangular(self.basis)
        slices = [
            exog.mT @ (exog * (third_derivatives * column)[:, :, None]) for column in np.moveaxis(exog, 2, 0)
        ]
        return replace(self, derivatives=self.derivatives + np.stack(slices, 1), params=params)

    def add_columns(self, indices: Array, param_count: int) -> Self | None:
        """Return the term on ``param_count`` coefficients, or None if they are too many."""
        if param_count > MAX_CUBIC_PARAMS:
            return None
        embedding = np.eye(param_count)[indices]
        derivatives = _transform_axes(self.derivatives, embedding[None])
        basis = embedding.T @ self.basis @ embedding + np.diag(1 - embedding.sum(axis=0))
        return replace(self, basis=basis, derivatives=derivatives, params=self.params @ embedding)

    def move_expansion(self, loss: QuadraticLoss, params: Array) -> tuple[QuadraticLoss, Self]:
        """Return ``loss`` and this term, both expanded about ``params``.

        Along each eigenvector of the Hessian's relative change a, the cubic multiplies the curvature by
        1 + a. Where a < 0 the factor is exp(a) instead, as in the tail of a logit or a Poisson loss, and the
        third derivatives decay with it. So the loss stays convex along a separated level.
        """
        left, singular_values, right = np.linalg.svd(
            loss.factor @ invert_triangular(self.basis), full_matrices=False
        )
        is_identified = singular_values**2 > EIGENVALUE_TOLERANCE * singular_values[:, :1] ** 2
        whitening = right.mT * (is_identified / np.where(is_identified, singular_values, 1.0))[:, None]
        step = matvec(self.basis, params - self.params)
        hessian_change = np.vecdot(self.derivatives, step[:, None, None])
        changes, rotation = np.linalg.eigh(whitening.mT @ hessian_change @ whitening)
        factor = rotation.mT @ (singular_values[:, :, None] * right)

        log_decay = np.clip(changes, _MIN_LOG_DECAY, 0.0)
        growth = np.maximum(changes, 0.0)
        factor_ratio = np.sqrt(np.exp(log_decay) + growth)
        mean_curvature_ratio = special.exprel(log_decay) + growth / 2  # along the step
        residuals = matvec((left @ rotation).mT, loss.compute_residuals(self.params))
        residuals -= mean_curvature_ratio * matvec(factor, step)
        moved_factor = factor_ratio[:, :, None] * factor @ self.basis
        moved_loss = QuadraticLoss(moved_factor, residuals / factor_ratio + matvec(moved_factor, params))
        decay = whitening @ rotation @ (np.exp(log_decay / 3)[:, :, None] * factor)
        return moved_loss, replace(self, derivatives=_transform_axes(self.derivatives, decay), params=params)


def _transform_axes(derivatives: Array, matrix: Array) -> Array:
    """Multiply each of the last three axes by ``matrix``, of shape (batch_size or 1, K, any)."""
    for _ in range(3):
        derivatives = np.moveaxis(derivatives @ matrix[:, None], 3, 1)
    return derivatives


@dataclass(frozen=True, eq=False)
class TaylorSummary(LossSummary):
    """A negative log likelihood under the user's weights.

    Attributes
    ----------
    cubic : CubicTerm, optional
    level_factor : ndarray, optional
        `IndexDesign.level_factor`, which depends on the rows of every level.
    score_factor : ndarray, optional
        A factor of the scores' covariance, if the estimator keeps one and it differs from the Hessian.
    """

    cubic: CubicTerm | None = None
    level_factor: Array | None = None
    score_factor: Array | None = None

    def add_columns(self, indices: Array, param_count: int) -> Self:
        return replace(
            super().add_columns(indices, param_count),
            cubic=self.cubic and self.cubic.add_columns(indices, param_count),
            score_factor=None
            if self.score_factor is None
            else scatter_columns(self.score_factor, indices, param_count),
        )

    def recenter(self, params: Array) -> Self:
        """Return the summary with its quadratic taken again at ``params``."""
        if self.cubic is None:
            return self
        loss, cubic = self.cubic.move_expansion(self.loss, params)
        return replace(self, loss=loss, cubic=cubic)
