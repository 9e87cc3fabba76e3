"""Records of fixed size that stand for a sample's rows.

*Statistics* are computed before a fit. They size the automatic supports and estimate nuisance parameters.
A *loss summary* is computed after it, and approximates the loss near the estimate.
"""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import scatter_columns
from gmeest.entropy.program import QuadraticLoss


class Statistics(Protocol):
    """Additive statistics of a sample's rows."""

    def merge(self, other: Self, weight: float) -> Self:
        """Return the statistics of these rows and those of ``other``, whose loss has this ``weight``.

        ``other`` may lack trailing columns, which are zero in its rows.
        """


class Summary(Protocol):
    """The interface of a loss summary."""

    def add_columns(self, indices: Array, param_count: int) -> Self:
        """Return the summary on ``param_count`` coefficients, with its own at ``indices``."""

    def recenter(self, params: Array) -> Self:
        """Return the summary expanded about ``params``, or this object if that changes nothing."""


@dataclass(frozen=True, eq=False)
class LossSummary:
    """A loss to second order."""

    loss: QuadraticLoss

    def add_columns(self, indices: Array, param_count: int) -> Self:
        """Return the summary on ``param_count`` coefficients, with its own at ``indices``."""
        return replace(self, loss=add_loss_columns(self.loss, indices, param_count))

    def recenter(self, params: Array) -> Self:
        """Return this object, since a quadratic is the same about every point."""
        return self


@dataclass(frozen=True, eq=False)
class AugmentedLossSummary(LossSummary):
    """A loss of the coefficients and of one further parameter, which comes last."""

    def add_columns(self, indices: Array, param_count: int) -> Self:
        return super().add_columns(np.append(indices, param_count), param_count + 1)


def add_loss_columns(loss: QuadraticLoss, indices: Array, param_count: int) -> QuadraticLoss:
    """Return ``loss`` on ``param_count`` coefficients, of which it depends on those at ``indices``."""
    return QuadraticLoss(scatter_columns(loss.factor, indices, param_count), loss.target)


def add_moment_columns(moments: CrossProducts, indices: Array, regressor_count: int) -> CrossProducts:
    """Return ``moments`` with its regressors at ``indices`` of ``regressor_count``, and zero elsewhere."""
    columns = np.append(indices, regressor_count)
    mean = scatter_columns(moments.mean, columns, regressor_count + 1)
    return CrossProducts(
        moments.row_count,
        moments.total_weight,
        mean,
        scatter_columns(moments.factor, columns, regressor_count + 1),
    )


def merge_moments(moments: CrossProducts, other: CrossProducts) -> CrossProducts:
    """Return the cross products of both sets of rows. ``other`` may lack trailing regressors."""
    regressor_count = moments.mean.shape[1] - 1
    if other.mean.shape[1] <= regressor_count:
        other = add_moment_columns(other, np.arange(other.mean.shape[1] - 1), regressor_count)
    return moments + other
