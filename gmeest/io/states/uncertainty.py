"""The saved state of an `Uncertainty`."""

from gmeest.inference.covariance import Covariance
from gmeest.inference.resampling import Draws
from gmeest.inference.uncertainty import Uncertainty
from gmeest.io.records import Schema, State

_COVARIANCE = Schema(
    "covariance", Covariance, "factor unseen_spread=prior_sd seen_directions=identified_basis"
)
_DRAWS = Schema("draws", Draws, "values units shares=weights failed=failed_count")
_UNCERTAINTY = Schema(
    "uncertainty",
    Uncertainty,
    "covariance cov_type detail df use_t bias_aware clusters=cluster_count draws sampling_errors moments",
)


def encode_uncertainty(uncertainty: Uncertainty) -> State:
    """Return the saved form, which has no type tags."""
    return _UNCERTAINTY.encode(uncertainty) | {
        "covariance": _COVARIANCE.encode(uncertainty.covariance),
        "draws": uncertainty.draws and _DRAWS.encode(uncertainty.draws),
    }


def decode_uncertainty(state: State) -> Uncertainty:
    """Return the `Uncertainty` that `encode_uncertainty` saved as ``state``."""
    values = {
        "covariance": _COVARIANCE.decode(state["covariance"]),
        "draws": state["draws"] and _DRAWS.decode(state["draws"]),
        "moments": tuple(state.get("moments") or ()),
    }
    return _UNCERTAINTY.decode(state | values)
