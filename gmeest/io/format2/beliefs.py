"""Migration of format 2 beliefs, whose identities were exact and whose boundary masses were calibrated."""

from typing import Any

import numpy as np


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    space = state["space"]
    # A linked variable's masses and standard deviation now follow from ``piles`` and ``skew`` alone.
    is_linked = space["skew"][1] > 0
    space = space | {
        "skew": space["skew"][:2],
        "capture": np.where(is_linked, 0.0, space["capture"]),
        "identity_tolerances": np.zeros(len(space["identities"])),
    }
    return state | {"space": space, "gains": state["gains"] | {"components": None}}
