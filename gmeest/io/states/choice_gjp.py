"""The saved state of `GJPResults`."""

from gmeest.choice.estimator import GJPEstimator
from gmeest.choice.model import ChoiceGME
from gmeest.choice.results import GJPDiagnostics
from gmeest.io.records import Schema
from gmeest.io.states.choice import CHOICE_SCHEMAS
from gmeest.io.states.fits import FitCodec

_CODEC = FitCodec(
    [ChoiceGME],
    [
        *CHOICE_SCHEMAS,
        Schema("gjp_estimator", GJPEstimator, "error_support scales_errors"),
        Schema("gjp_diagnostics", GJPDiagnostics, "diverging_names error_points"),
    ],
)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
