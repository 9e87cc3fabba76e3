"""Instrumental variables on rows from which fixed effects have been partialled out.

The effects are exogenous regressors. So by the Frisch-Waugh-Lovell theorem the k-class estimate and the
reduced form are those with dummies, once the effects' rank is subtracted from the number of rows.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.estimation.demeaning import Demeaned, FactorSample, demean_sample, validate_rows_remain
from gmeest.estimation.problem import Problem
from gmeest.estimation.quadratic import BlockStatistics, QuadraticProblem
from gmeest.instruments.fuller import FullerCriterion, FullerEstimator, IVSample
from gmeest.instruments.moment import MomentEstimator
from gmeest.supports.regularization import Regularization


@dataclass(frozen=True, eq=False, kw_only=True)
class IVPanelSample(FactorSample, IVSample):
    """A sample with excluded instruments and factors."""

    def get_regressors(self) -> Array:
        return np.hstack([self.exog[0], self.instruments[0]])


@dataclass(frozen=True, eq=False, kw_only=True)
class DemeanedIVSample(Demeaned, IVPanelSample):
    """The same, net of the effects."""


@dataclass(frozen=True, eq=False)
class IVPanelStatistics(BlockStatistics):
    """The cross products net of the effects.

    Attributes
    ----------
    absorbed_df, recent_absorbed_df : ndarray, (batch_size,)
        The degrees of freedom that the effects took from all rows, and from those of ``moments``.
    outcome_moments : CrossProducts
        Of the outcome before the effects were partialled out, over all rows but the singletons.
    level_counts, singleton_count
        The number of levels of each factor, and the sum of the singletons' frequencies.
    """

    absorbed_df: Array
    recent_absorbed_df: Array
    outcome_moments: CrossProducts
    level_counts: Array
    singleton_count: float

    @property
    def net_nobs(self) -> Array:
        return self.nobs - self.absorbed_df

    @property
    def net_row_count(self) -> Array:
        return self.moments.row_count - self.recent_absorbed_df

    def merge(self, other: Self, weight: float) -> Self:
        discount = self.compute_discount(other, weight)
        return replace(
            super().merge(other, weight),
            absorbed_df=self.absorbed_df + other.absorbed_df,
            recent_absorbed_df=self.recent_absorbed_df + discount * other.recent_absorbed_df,
            outcome_moments=self.outcome_moments + other.outcome_moments,
            level_counts=np.maximum(self.level_counts, other.level_counts),
            singleton_count=self.singleton_count + other.singleton_count,
        )


@dataclass(frozen=True, eq=False)
class WithinFullerEstimator(FullerEstimator):
    """Instrumental variables on an `IVPanelSample`. An extra term's rows have effects of their own."""

    capabilities: ClassVar = replace(FullerEstimator.capabilities, is_batched=False, has_leverage=False)

    def transform_sample(self, sample: IVPanelSample) -> DemeanedIVSample:
        demeaned = demean_sample(sample, sample.drop_singletons(), sample.unit_weights)
        exog, instruments = np.split(demeaned.exog, [sample.exog.shape[2]], axis=2)
        demeaned = replace(demeaned, exog=exog)
        return DemeanedIVSample(**vars(demeaned), instruments=instruments, is_endogenous=sample.is_endogenous)

    def compute_statistics(self, problem: QuadraticProblem) -> IVPanelStatistics:
        raw = problem.raw_sample
        demeaned = problem.sample
        return IVPanelStatistics(
            **vars(super().compute_statistics(problem)),
            absorbed_df=demeaned.absorbed_df,
            recent_absorbed_df=demeaned.absorbed_df,
            outcome_moments=CrossProducts.from_rows(raw.exog[:, :, :0], raw.endog, demeaned.total_weights),
            level_counts=raw.level_counts,
            singleton_count=float(raw.nobs[0] - demeaned.nobs[0]),
        )

    def build_criterion(
        self, problem: QuadraticProblem, regularization: Regularization | None
    ) -> FullerCriterion:
        if regularization is None:
            validate_rows_remain(problem.statistics.nobs)
        return super().build_criterion(problem, regularization)

    def can_pool(self, problem: Problem) -> bool:
        assert problem.extra is not None
        level_counts = problem.extra.statistics.level_counts
        return problem.raw_sample.has_only_new_levels(level_counts) and super().can_pool(problem)


@dataclass(frozen=True, eq=False)
class WithinMomentEstimator(WithinFullerEstimator, MomentEstimator):
    """Golan's estimator on the rows net of their effects."""
