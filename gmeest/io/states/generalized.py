"""The saved state of `GeneralizedLinearResults`."""

from gmeest.generalized.distribution import Distribution
from gmeest.generalized.estimator import (
    OffsetSample,
    OutcomeStatistics,
    PearsonSummary,
    QuasiLikelihoodEstimator,
)
from gmeest.generalized.family import GeneralizedFamily
from gmeest.generalized.model import GeneralizedLinearGME
from gmeest.generalized.results import DevianceStatistics, DispersionDiagnostics
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.schemas import INDEX_STATISTICS_KEYS, LIKELIHOOD_STATISTICS_KEYS, SAMPLE_KEYS

_SCHEMAS = (
    Schema("distribution", Distribution, "family_name family_arguments link_name link_arguments"),
    Schema("generalized_family", GeneralizedFamily, "distribution"),
    Schema("quasi_likelihood_estimator", QuasiLikelihoodEstimator, "distribution"),
    Schema("offset_sample", OffsetSample, f"{SAMPLE_KEYS} offset"),
    Schema("generalized_statistics", OutcomeStatistics, f"{INDEX_STATISTICS_KEYS} outcome_moments"),
    Schema("pearson_summary", PearsonSummary, "loss cubic level_factor score_factor pearson_chi2 params"),
    Schema("deviance_statistics", DevianceStatistics, f"{LIKELIHOOD_STATISTICS_KEYS} deviance null_deviance"),
    Schema("dispersion_diagnostics", DispersionDiagnostics, "scale is_binary"),
)

_CODEC = FitCodec([GeneralizedLinearGME], _SCHEMAS)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
