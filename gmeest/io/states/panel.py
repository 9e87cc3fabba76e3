"""The saved state of `PanelResults`."""

from gmeest.base.absorbed import AbsorbedFactors
from gmeest.estimation.within import PanelSample, PanelStatistics, WithinEstimator
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.regression import ERROR_DIAGNOSTICS_KEYS, REGRESSION_SCHEMAS, REGRESSION_STATISTICS_KEYS
from gmeest.io.states.schemas import LINEAR_SAMPLE_KEYS, LINEAR_STATISTICS_KEYS
from gmeest.regression.model import GCE, GME
from gmeest.regression.panel import PanelDiagnostics, WithinStatistics

FACTORS_SCHEMA = Schema("absorbed_factors", AbsorbedFactors, "levels columns")
_SCHEMAS = (
    FACTORS_SCHEMA,
    Schema("within_estimator", WithinEstimator, "error_spec form"),
    Schema("panel_sample", PanelSample, f"{LINEAR_SAMPLE_KEYS} levels is_rounded?"),
    Schema("panel_statistics", PanelStatistics, f"{LINEAR_STATISTICS_KEYS} level_counts singleton_count"),
    Schema("within_statistics", WithinStatistics, f"{REGRESSION_STATISTICS_KEYS} within_tss singleton_count"),
    Schema("panel_diagnostics", PanelDiagnostics, f"{ERROR_DIAGNOSTICS_KEYS} effects null_effects"),
)

_CODEC = FitCodec([GME, GCE], [*REGRESSION_SCHEMAS, *_SCHEMAS])
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
