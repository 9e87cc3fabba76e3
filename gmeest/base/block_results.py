"""Results of a family whose chain carries the cross products of its columns."""

from gmeest.base.fit_record import DiagnosticsT, StatisticsT
from gmeest.base.support_results import SupportResults
from gmeest.entropy.cross_products import CrossProducts
from gmeest.estimation.quadratic import BlockStatistics


class BlockResults(SupportResults[DiagnosticsT, StatisticsT]):
    """The results of an estimator whose statistics are `BlockStatistics`."""

    def _pool_cross_products(self) -> CrossProducts | None:
        """Return the cross products over all samples. A discounted chain without its rows gives None."""
        if self._chain_summary.is_pooled:
            statistics: BlockStatistics = self._chain_summary.statistics
            return statistics.moments
        pooled = self._pool_chain_samples()
        return None if pooled is None else BlockStatistics.from_sample(pooled).moments
