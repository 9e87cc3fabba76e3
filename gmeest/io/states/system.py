"""The saved state of `SystemResults`."""

from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.schemas import SAMPLE_KEYS
from gmeest.systems.family import SystemFamily
from gmeest.systems.gls import GLSEstimator
from gmeest.systems.iterated import IteratedGLSEstimator
from gmeest.systems.layout import SystemLayout, SystemSample
from gmeest.systems.model import SystemGME
from gmeest.systems.results import SystemDiagnostics, SystemStatistics
from gmeest.systems.stacked import StackedEstimator, StackedSummary

_SCHEMAS = (
    Schema("system_family", SystemFamily),
    Schema("system_layout", SystemLayout, "equation_indices column_indices regressor_names"),
    Schema("system_sample", SystemSample, f"{SAMPLE_KEYS} layout"),
    Schema("gls_estimator", GLSEstimator),
    Schema("iterated_gls_estimator", IteratedGLSEstimator),
    Schema("stacked_estimator", StackedEstimator, "error_support is_three_sigma"),
    Schema("stacked_summary", StackedSummary, "linear_summary linear_statistics error_points"),
    Schema("system_diagnostics", SystemDiagnostics, "sigma sum_count"),
    Schema("system_statistics", SystemStatistics, "rsquared tss"),
)

_CODEC = FitCodec([SystemGME], _SCHEMAS)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
