"""The saved state of `SelectionResults`."""

from gmeest.estimation.problem import ExtraTerm
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.schemas import (
    INDEX_STATISTICS_KEYS,
    LIKELIHOOD_NUISANCE_KEYS,
    LIKELIHOOD_STATISTICS_KEYS,
    SAMPLE_KEYS,
)
from gmeest.selection.control import ControlFunctionEstimator, ControlSummary
from gmeest.selection.diagnostics import LatentDiagnostics, OutcomeStatistics, SelectionDiagnostics
from gmeest.selection.equations import SelectionNuisance, SelectionSample
from gmeest.selection.estimator import SelectionStatistics
from gmeest.selection.family import SelectionFamily
from gmeest.selection.heckman_summary import HeckmanSummary
from gmeest.selection.latent import IndicatorStatistics, LatentEstimator, LatentSummary, LatentSupports
from gmeest.selection.likelihood import HeckmanEstimator, HeckmanNuisance, HeckmanStatistics
from gmeest.selection.likelihood_results import HeckmanDiagnostics, HeckmanFitStatistics
from gmeest.selection.model import SampleSelectionGME

_OUTCOME_STATISTICS_KEYS = "nobs_selected ssr tss"
_DIAGNOSTICS_KEYS = "sigma error_points noise_variance is_separated has_exclusion mills_bias latent"
_SCHEMAS = (
    Schema("selection_family", SelectionFamily, "estimator_name has_common_support"),
    Schema("selection_sample", SelectionSample, f"{SAMPLE_KEYS} selected selection_exog"),
    Schema("selection_nuisance", SelectionNuisance, "mean_weight nuisance"),
    Schema("selection_statistics", SelectionStatistics, "outcome_range"),
    Schema("equation_summary", ExtraTerm, "summary statistics"),
    Schema("control_function_estimator", ControlFunctionEstimator, "error_spec"),
    Schema("control_summary", ControlSummary, "outcome selection delta_sum complement_loss"),
    Schema("latent_estimator", LatentEstimator, "error_spec latent_points selection_error_points"),
    Schema("latent_supports", LatentSupports, "latent_points error_points"),
    Schema("latent_summary", LatentSummary, "outcome selection"),
    Schema("indicator_statistics", IndicatorStatistics, "moments"),
    Schema("outcome_statistics", OutcomeStatistics, _OUTCOME_STATISTICS_KEYS),
    Schema("selection_diagnostics", SelectionDiagnostics, _DIAGNOSTICS_KEYS),
    Schema(
        "latent_diagnostics", LatentDiagnostics, "latent_points error_points latent_entropy noise_entropy"
    ),
    Schema("heckman_estimator", HeckmanEstimator),
    Schema(
        "heckman_statistics", HeckmanStatistics, f"{INDEX_STATISTICS_KEYS} outcome_moments squared_weight"
    ),
    Schema(
        "heckman_nuisance",
        HeckmanNuisance,
        f"{LIKELIHOOD_NUISANCE_KEYS} reference_sigma outcome_rank df_fraction pseudo_row_weight",
    ),
    Schema(
        "heckman_summary",
        HeckmanSummary,
        "loss cubic level_factor score_factor probit params selected_weight",
    ),
    Schema(
        "heckman_fit_statistics",
        HeckmanFitStatistics,
        f"{_OUTCOME_STATISTICS_KEYS} {LIKELIHOOD_STATISTICS_KEYS}",
    ),
    Schema("heckman_diagnostics", HeckmanDiagnostics, f"{_DIAGNOSTICS_KEYS} rank ratio_root mills_score"),
)

_CODEC = FitCodec([SampleSelectionGME], _SCHEMAS)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
