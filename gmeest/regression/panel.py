"""The results of a regression with absorbed fixed effects."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest.base.absorbed_results import (
    AbsorbedResults,
    EffectEstimates,
    WithinSquares,
    compute_centered_squares,
)
from gmeest.estimation.within import PanelSample, PanelStatistics
from gmeest.regression.results import ErrorDiagnostics, GMEResults, RegressionStatistics


@dataclass(frozen=True, eq=False, kw_only=True)
class WithinStatistics(WithinSquares, RegressionStatistics):
    """The sums of squares with and without the effects."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PanelDiagnostics(EffectEstimates, ErrorDiagnostics):
    """The error term, and the effects."""


class PanelResults(AbsorbedResults, GMEResults):
    """A `GME` or `GCE` model fitted with ``absorb=``. Residuals and R-squared include the effects."""

    saved_kind = "panel"

    def _compute_diagnostics(self) -> PanelDiagnostics:
        return PanelDiagnostics(**vars(super()._compute_diagnostics()), **vars(self._estimate_effects()))

    def _compute_sample_statistics(self) -> WithinStatistics:
        return WithinStatistics(k_constant=1, **vars(self._compute_sample_squares()))

    def _compute_chain_statistics(self) -> WithinStatistics:
        within = super()._compute_chain_statistics()
        statistics: PanelStatistics = self._chain_summary.statistics
        assert statistics.raw_moments is not None
        tss = float(statistics.raw_moments.total_weight[0] * statistics.raw_moments.variance[0, -1])
        return WithinStatistics(
            k_constant=1,
            ssr=within.ssr,
            tss=self._compute_chain_tss() if statistics.singleton_count else tss,
            within_tss=within.tss,
            singleton_count=statistics.singleton_count,
        )

    def _compute_chain_tss(self) -> float:
        """Return the total sum of squares without the singletons, or NaN if the rows were removed."""
        samples: Any = self._list_chain_samples()
        if samples is None:
            return np.nan
        pooled = PanelSample.concatenate(samples)
        parts = [pooled] if self._chain_summary.is_pooled else samples
        frequencies = [part.drop_singletons()[0] for part in parts]
        return compute_centered_squares(pooled.endog[0], np.concatenate(frequencies) * pooled.unit_weights[0])
