"""The saved state of an `EffectsTable`."""

from typing import Any

from gmeest.base.effects_table import EffectsTable
from gmeest.io.states import estimates
from gmeest.io.states.uncertainty import decode_uncertainty


def encode_state(results: EffectsTable) -> dict[str, Any]:
    return estimates.encode_state(results) | {"header": results._header, "label": results._label}


def decode_state(state: dict[str, Any]) -> EffectsTable:
    options = {key: state[key] for key in ("nobs", "notes", "header", "label")}
    return EffectsTable(state["names"], state["params"], decode_uncertainty(state["uncertainty"]), **options)
