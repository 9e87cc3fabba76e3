"""The saved state of `ExactResults`."""

from gmeest.estimation.exact import ExactEstimator
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec
from gmeest.io.states.regression import REGRESSION_SCHEMAS
from gmeest.regression.model import GCE, GME

_CODEC = FitCodec(
    [GME, GCE], [*REGRESSION_SCHEMAS, Schema("exact_estimator", ExactEstimator, "error_spec form")]
)
encode_state = _CODEC.encode_state
decode_state = _CODEC.decode_state
