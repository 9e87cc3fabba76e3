"""The results of IVGME with absorbed fixed effects."""

from dataclasses import dataclass

from gmeest.base.absorbed_results import AbsorbedResults, EffectEstimates, WithinSquares
from gmeest.entropy.cross_products import CrossProducts
from gmeest.estimation.quadratic import BlockStatistics
from gmeest.instruments.diagnostics import IVDiagnostics
from gmeest.instruments.panel import IVPanelStatistics
from gmeest.instruments.results import IVResults, IVStatistics


@dataclass(frozen=True, eq=False, kw_only=True)
class IVWithinStatistics(WithinSquares, IVStatistics):
    """The sums of squares with and without the effects."""


@dataclass(frozen=True, eq=False, kw_only=True)
class IVPanelDiagnostics(EffectEstimates, IVDiagnostics):
    """The reduced form net of the effects, and the effects."""


class IVPanelResults(AbsorbedResults, IVResults):
    """An `IVGME` model fitted with ``absorb=``. Residuals and R-squared include the effects."""

    def _compute_diagnostics(self) -> IVPanelDiagnostics:
        return IVPanelDiagnostics(**vars(super()._compute_diagnostics()), **vars(self._estimate_effects()))

    def _compute_sample_statistics(self) -> IVWithinStatistics:
        return IVWithinStatistics(**vars(self._compute_sample_squares()))

    def _compute_chain_statistics(self) -> IVWithinStatistics:
        within = super()._compute_chain_statistics()
        statistics: IVPanelStatistics = self._chain_summary.statistics
        outcome = statistics.outcome_moments
        return IVWithinStatistics(
            ssr=within.ssr,
            tss=float(outcome.total_weight[0] * outcome.variance[0, -1]),
            within_tss=within.tss,
            singleton_count=statistics.singleton_count,
        )

    def _pool_cross_products(self) -> CrossProducts | None:
        """In a discounted chain each sample has effects of its own."""
        samples = self._list_chain_samples()
        if self._chain_summary.is_pooled or samples is None:
            return super()._pool_cross_products()
        estimator = self.model.definition.estimator
        total = None
        for sample in samples:
            demeaned = estimator.transform_sample(sample.pad_columns(self._sample))
            total = BlockStatistics.from_sample(demeaned).moments + total
        return total
