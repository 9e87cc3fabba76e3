"""The saved state of `CensoredResults`."""

from gmeest.censored.diagnostics import CensoredDiagnostics
from gmeest.censored.estimator import TobitEstimator, TobitNuisance, TobitStatistics, TobitSummary
from gmeest.censored.family import CensoredFamily
from gmeest.censored.inequality import InequalityEstimator
from gmeest.censored.likelihood import CensoredSample
from gmeest.censored.model import CensoredGME
from gmeest.censored.results import CensoredStatistics
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.schemas import (
    INDEX_STATISTICS_KEYS,
    LIKELIHOOD_NUISANCE_KEYS,
    LIKELIHOOD_STATISTICS_KEYS,
    SAMPLE_KEYS,
)

_CODEC = FitCodec(
    [CensoredGME],
    [
        Schema("censored_family", CensoredFamily, "lower upper"),
        Schema("censored_sample", CensoredSample, f"{SAMPLE_KEYS} side lower upper"),
        Schema("tobit_estimator", TobitEstimator),
        Schema("inequality_estimator", InequalityEstimator, "error_supports is_automatic"),
        Schema("tobit_statistics", TobitStatistics, f"{INDEX_STATISTICS_KEYS} side_counts"),
        Schema("tobit_summary", TobitSummary, "loss uncensored_loss uncensored_weight"),
        Schema("tobit_nuisance", TobitNuisance, f"{LIKELIHOOD_NUISANCE_KEYS} sigma df_fraction"),
        Schema("censored_statistics", CensoredStatistics, f"{LIKELIHOOD_STATISTICS_KEYS} side_counts"),
        Schema(
            "censored_diagnostics",
            CensoredDiagnostics,
            "sigma log_sigma_gradient log_sigma_variance rank undetermined_names",
        ),
    ],
)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
