"""The saved state of `NonlinearResults`."""

from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.nonlinear.estimator import NonlinearEstimator, NonlinearNuisance
from gmeest.nonlinear.family import NonlinearFamily
from gmeest.nonlinear.function import FormulaFunction, PythonFunction
from gmeest.nonlinear.model import NonlinearGME
from gmeest.nonlinear.noise import OutcomeMoments, ResidualSummary
from gmeest.nonlinear.results import NonlinearDiagnostics, ResidualStatistics
from gmeest.nonlinear.starts import SearchReport

_FUNCTION_KEYS = "param_names equation_names typical_sizes is_elementwise"
_SCHEMAS = (
    Schema("formula_function", FormulaFunction, f"{_FUNCTION_KEYS} formulas expressions constants"),
    Schema("python_function", PythonFunction, f"{_FUNCTION_KEYS} function column_names is_vector"),
    Schema("nonlinear_family", NonlinearFamily, "function"),
    Schema(
        "nonlinear_estimator",
        NonlinearEstimator,
        "function is_noisy param_fractions start start_count seed iterate",
    ),
    Schema("nonlinear_nuisance", NonlinearNuisance, "covariance start_params"),
    Schema("outcome_moments", OutcomeMoments, "moments"),
    Schema("residual_summary", ResidualSummary, "loss covariance params residual_products residual_df"),
    Schema(
        "search_report", SearchReport, "starts optimum_indices optima excess_objectives has_better_failure"
    ),
    Schema(
        "nonlinear_diagnostics", NonlinearDiagnostics, "sigma has_default_variance is_unidentified report"
    ),
    Schema("residual_statistics", ResidualStatistics, "ssr tss"),
)

_CODEC = FitCodec([NonlinearGME], _SCHEMAS)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
