"""The saved state of `IVResults`."""

from gmeest.instruments.diagnostics import IVDiagnostics
from gmeest.instruments.family import ArrayRoles, IVFamily
from gmeest.instruments.fuller import FullerEstimator, IVSample
from gmeest.instruments.model import IVGME
from gmeest.instruments.moment import MomentEstimator
from gmeest.instruments.panel import (
    IVPanelSample,
    IVPanelStatistics,
    WithinFullerEstimator,
    WithinMomentEstimator,
)
from gmeest.instruments.panel_results import IVPanelDiagnostics, IVWithinStatistics
from gmeest.instruments.results import IVStatistics
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.panel import FACTORS_SCHEMA
from gmeest.io.states.schemas import SAMPLE_KEYS

_SAMPLE_KEYS = f"{SAMPLE_KEYS} instruments is_endogenous"
_DIAGNOSTICS_KEYS = "coefficients error_products df overid_count origin units kappa is_pooled"
_SCHEMAS = (
    Schema("iv_family", IVFamily, "formula array_roles absorbed?"),
    Schema("array_roles", ArrayRoles, "exogenous_names repeated_instrument_names"),
    Schema("iv_sample", IVSample, _SAMPLE_KEYS),
    Schema("fuller_estimator", FullerEstimator),
    Schema("moment_estimator", MomentEstimator, "error_support is_three_sigma"),
    Schema("iv_diagnostics", IVDiagnostics, _DIAGNOSTICS_KEYS),
    Schema("iv_statistics", IVStatistics, "ssr tss"),
    FACTORS_SCHEMA,
    Schema("iv_panel_sample", IVPanelSample, f"{_SAMPLE_KEYS} levels is_rounded"),
    Schema("within_fuller_estimator", WithinFullerEstimator),
    Schema("within_moment_estimator", WithinMomentEstimator, "error_support is_three_sigma"),
    Schema(
        "iv_panel_statistics",
        IVPanelStatistics,
        "moments nobs block_widths absorbed_df recent_absorbed_df outcome_moments level_counts "
        "singleton_count",
    ),
    Schema("iv_panel_diagnostics", IVPanelDiagnostics, f"{_DIAGNOSTICS_KEYS} effects null_effects"),
    Schema("iv_within_statistics", IVWithinStatistics, "ssr tss within_tss singleton_count"),
)

_CODEC = FitCodec([IVGME], _SCHEMAS)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
