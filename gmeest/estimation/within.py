"""The linear form on rows from which fixed effects have been partialled out.

Putting the effects on supports instead would shrink them, and so bias the slopes.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.estimation.demeaning import (
    Demeaned,
    FactorSample,
    compute_within_residuals,
    demean_sample,
    find_absorbed_columns,  # noqa: F401
    validate_rows_remain,
)
from gmeest.estimation.estimate import Scores
from gmeest.estimation.estimator import Capabilities
from gmeest.estimation.linear import LinearEstimator, LinearOptimum, LinearProblem
from gmeest.estimation.linear_summaries import LinearSample, LinearStatistics
from gmeest.supports.selection import PilotFit


@dataclass(frozen=True, eq=False, kw_only=True)
class PanelSample(FactorSample, LinearSample):
    """A sample of the linear form with factors."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DemeanedSample(Demeaned, PanelSample):
    """The same, net of the effects."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PanelStatistics(LinearStatistics):
    """Adds the number of levels of each factor, and the sum of the singletons' frequencies."""

    level_counts: Array
    singleton_count: float

    def merge(self, other: Self, weight: float) -> Self:
        return replace(
            super().merge(other, weight),
            level_counts=np.maximum(self.level_counts, other.level_counts),
            singleton_count=self.singleton_count + other.singleton_count,
        )


@dataclass(frozen=True, eq=False)
class WithinEstimator(LinearEstimator):
    """The within estimator. An extra term's rows have effects of their own."""

    capabilities: ClassVar = replace(
        LinearEstimator.capabilities,
        cov_types=Capabilities().cov_types,
        is_batched=False,
        has_leverage=False,
        # A deletion changes the other rows of its levels, which one step follows only as least squares does.
        deletion_tolerance=Capabilities().deletion_tolerance,
    )

    def transform_sample(self, sample: PanelSample) -> DemeanedSample:
        demeaned = demean_sample(
            sample, sample.drop_singletons(), self.scale_weights(sample, sample.unit_weights)
        )
        return DemeanedSample(**vars(sample) | vars(demeaned))

    def compute_statistics(self, problem: LinearProblem) -> PanelStatistics:
        raw = problem.raw_sample
        demeaned = problem.sample
        assert isinstance(demeaned, DemeanedSample)
        statistics = super().compute_statistics(problem)
        statistics = replace(
            statistics,
            within_df=np.maximum(statistics.within_df - demeaned.absorbed_df, 0.0),
            absorbed_df=float(demeaned.absorbed_df[0]),
            raw_moments=CrossProducts.from_rows(
                raw.exog, raw.endog, self.scale_weights(raw, raw.total_weights)
            ),
        )
        return PanelStatistics(
            **vars(statistics),
            level_counts=demeaned.level_counts,
            singleton_count=float(raw.nobs[0] - demeaned.nobs[0]),
        )

    def fit_pilot(self, problem: LinearProblem) -> PilotFit:
        validate_rows_remain(problem.statistics.moments.row_count)
        return super().fit_pilot(problem)

    def can_pool(self, problem: LinearProblem) -> bool:
        assert problem.extra is not None and isinstance(problem.extra.statistics, PanelStatistics)
        assert isinstance(problem.raw_sample, PanelSample)
        level_counts = problem.extra.statistics.level_counts
        return problem.raw_sample.has_only_new_levels(level_counts) and super().can_pool(problem)

    def compute_scores(self, optimum: LinearOptimum) -> Scores:
        scores = super().compute_scores(optimum)
        is_fitted = optimum.problem.sample.frequencies[0] > 0
        curvature = None if scores.row_curvature is None else scores.row_curvature * is_fitted
        return replace(scores, multipliers=scores.multipliers * is_fitted, row_curvature=curvature)

    def decompose_outcome(self, problem: LinearProblem, params: Array) -> tuple[Array, Array]:
        fitted = problem.raw_sample.endog[0] - compute_within_residuals(problem.sample, params)
        return fitted, super().decompose_outcome(problem, params)[1]
