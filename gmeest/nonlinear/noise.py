"""The covariance of a nonlinear model's errors, from the residuals of a sample and of any before it."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.rank import compute_row_rank
from gmeest.errors import GMEError
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.estimation.summaries import LossSummary

# Residuals below this fraction of the outcome's root mean square are rounding error.
_MIN_RELATIVE_SD = 1e-12


@dataclass(frozen=True, eq=False)
class OutcomeMoments:
    """The weighted moments of the G outcomes, and of a last column of zeros."""

    moments: CrossProducts

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """Return the moments of the rows of ``sample``."""
        outcomes = sample.endog.reshape(len(sample.endog), len(sample), -1)
        zeros = np.zeros((1, len(sample)))
        return cls(CrossProducts.from_rows(outcomes, zeros, sample.total_weights, sample.nobs))

    def merge(self, other: Self, weight: float) -> Self:
        """Return the moments of both sets of rows."""
        return type(self)(self.moments + other.moments)

    @property
    def mean_weight(self) -> Array:
        """The mean of the rows' weights, of shape (batch_size,)."""
        return self.moments.total_weight / self.moments.row_count


@dataclass(frozen=True, eq=False)
class ResidualSummary(LossSummary):
    """The samples so far, with their equations linearized. Exact equations are left out.

    Attributes
    ----------
    loss : QuadraticLoss
        Under ``covariance``.
    covariance : ndarray, (G, G)
    params : ndarray, (batch_size, K)
        The last estimates.
    residual_products : ndarray, (batch_size, G, G)
    residual_df : ndarray, (G,)
        The degrees of freedom of ``residual_products``.
    """

    covariance: Array
    params: Array
    residual_products: Array
    residual_df: Array


NonlinearProblem: TypeAlias = Problem[Sample, OutcomeMoments, Any]


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """How a problem's residuals estimate the covariance of its errors, for a row of unit weight.

    Attributes
    ----------
    problem : Problem
    is_noisy : ndarray, (G,)
        False for an exact equation.
    param_counts : ndarray, (G,)
        The number of free parameters that each equation's degrees of freedom are net of.
    """

    problem: NonlinearProblem
    is_noisy: Array
    param_counts: Array

    @classmethod
    def from_problem(cls, problem: NonlinearProblem, is_noisy: Array, param_fractions: Array) -> Self:
        """Divide the parameters, less any equality restrictions, by ``param_fractions``."""
        restrictions = problem.spec.restrictions
        equality_count = 0 if restrictions is None else compute_row_rank(restrictions.equalities)
        return cls(problem, is_noisy, (problem.param_count - equality_count) * param_fractions)

    @cached_property
    def df(self) -> Array:
        """Each equation's residual degrees of freedom. A discounted sample loses those that it refits."""
        problem = self.problem
        if problem.extra is None or problem.is_pooled:
            df = problem.statistics.moments.row_count[0] - self.param_counts
        else:
            sample_df = problem.sample.nobs[0] - (1 - problem.extra.weight) * self.param_counts
            df = problem.extra.summary.residual_df + np.maximum(sample_df, 0.0)
        return np.maximum(df, 0.0) * self.is_noisy

    @cached_property
    def is_estimable(self) -> Array:
        """True for each equation whose residuals have a degree of freedom."""
        return self.df >= 1

    @cached_property
    def min_squares(self) -> Array:
        """The sum of squared residuals that rounding error can cause in each equation, of shape (G,)."""
        moments = self.problem.statistics.moments
        root_mean_square = moments.root_mean_square[0, :-1]
        return (
            moments.total_weight[0] * (_MIN_RELATIVE_SD * (root_mean_square + (root_mean_square == 0))) ** 2
        )

    def get_default_variances(self) -> Array:
        """Return each outcome's variance or, if it is constant, its square. These stand for the errors'."""
        statistics = self.problem.statistics
        moments = statistics.moments
        nobs = moments.row_count[0]
        variances = moments.variance[0, :-1] * nobs / max(nobs - 1, 1.0)
        variances = np.where(variances > 0, variances, moments.mean[0, :-1] ** 2)
        if (self.is_noisy & ~self.is_estimable & (variances == 0)).any():
            raise GMEError(
                "An equation has no more rows than parameters and its outcome is zero, so nothing gives the "
                "scale of its errors. If it holds exactly, pass error_support=0."
            )
        return np.where(variances > 0, variances * statistics.mean_weight[0], 1.0)

    def get_previous_products(self, params: Array | None = None) -> Array:
        """Return the earlier samples' residual products; in a pooled chain, moved to ``params`` if given."""
        summary = self.problem.extra_summary
        if summary is None:
            return np.zeros((1, len(self.is_noisy), len(self.is_noisy)))
        if params is None or not self.problem.is_pooled:
            return summary.residual_products
        increase = 2 * (summary.loss.compute_value(params) - summary.loss.compute_value(summary.params))
        increase = np.maximum(increase, 0.0) / max(self.is_noisy.sum(), 1)
        return summary.residual_products + increase[:, None, None] * summary.covariance

    def estimate_covariance(self, residual_products: Array, params: Array) -> Array:
        """Return Sigma, (batch_size, G, G). An equation that is not estimable has its default variance."""
        products = residual_products + self.get_previous_products(params) + np.diag(self.min_squares)
        scale = self.is_estimable / np.sqrt(np.maximum(self.df, 1.0))
        return products * scale * scale[:, None] + np.diag(~self.is_estimable * self.get_default_variances())


def compute_whitening(covariance: Array, is_noisy: Array) -> Array:
    """Return W such that W'W inverts ``covariance`` over the noisy equations, and is zero elsewhere."""
    whitening = np.zeros(covariance.shape)
    block = np.ix_(is_noisy, is_noisy)
    if is_noisy.any():
        sd = np.sqrt(covariance[block].diagonal())
        whitening[block] = np.linalg.inv(np.linalg.cholesky(covariance[block] / sd / sd[:, None])) / sd
    return whitening
