"""Format 2 tables had no bounds or inequalities, and did not record the prior's variance."""

from typing import Any


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    return state | {
        "bound_multipliers": None,
        "totals": state["totals"] | {"limits": None},
        "prior": state["prior"] | {"mean_cell_cv": None},
    }
