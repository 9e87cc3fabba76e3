"""The saved state of `ChoiceResults`."""

from gmeest.choice.base_results import ChoiceDiagnostics, ChoiceStatistics
from gmeest.choice.estimator import LogitEstimator, MultinomialNuisance
from gmeest.choice.family import ChoiceFamily
from gmeest.choice.model import ChoiceGME
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.schemas import LIKELIHOOD_NUISANCE_KEYS, LIKELIHOOD_STATISTICS_KEYS

CHOICE_SCHEMAS = (
    Schema("choice_family", ChoiceFamily, "categories is_declared base"),
    Schema(
        "choice_statistics", ChoiceStatistics, f"{LIKELIHOOD_STATISTICS_KEYS} total_entropy confusion_matrix"
    ),
)

_CODEC = FitCodec(
    [ChoiceGME],
    [
        *CHOICE_SCHEMAS,
        Schema("logit_estimator", LogitEstimator),
        Schema("multinomial_nuisance", MultinomialNuisance, f"{LIKELIHOOD_NUISANCE_KEYS} contrast_weights"),
        Schema("choice_diagnostics", ChoiceDiagnostics, "diverging_names"),
    ],
)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
