"""Format 1 to format 2 for the kind ``path``, which had one chain and no evidence for a stability test."""

from gmeest.io import format1
from gmeest.io.format1.common import State


def migrate_state(state: State) -> State:
    """Convert each fit."""
    fits = [format1.migrate_state(state["kind"], fit) for fit in state["results"]]
    chain = {"memory": state["settings"]["memory"], "fits": fits, "evidence": [None] * len(fits)}
    unchanged = {key: state[key] for key in ("kind", "settings", "labels", "skipped")}
    return unchanged | {"chains": [chain], "prediction_losses": None}
