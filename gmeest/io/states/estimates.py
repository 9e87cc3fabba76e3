"""The saved state of `DerivedEstimates`."""

from typing import Any

from gmeest.base.estimates import DerivedEstimates
from gmeest.io.states.uncertainty import decode_uncertainty, encode_uncertainty


def encode_state(results: DerivedEstimates) -> dict[str, Any]:
    return {
        "names": results.params.index.tolist(),
        "params": results._params,
        "uncertainty": encode_uncertainty(results.uncertainty),
        "title": results._title,
        "nobs": results.nobs,
        "notes": results._notes,
        "bounds": results._bounds,
    }


def decode_state(state: dict[str, Any]) -> DerivedEstimates:
    return DerivedEstimates(
        state["names"],
        state["params"],
        decode_uncertainty(state["uncertainty"]),
        title=state["title"],
        nobs=state["nobs"],
        notes=state["notes"],
        bounds=state.get("bounds"),
    )
