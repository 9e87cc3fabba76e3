"""Format 2 weights had no bounds, only the estimand ATT, and no covariates for later estimates."""

from typing import Any

import numpy as np


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    rows = state["rows"]
    return state | {
        "rows": rows and rows | {"bound_multipliers": np.zeros(len(rows["new"]))},
        "calibration": None,
        "counts": state["counts"] | {"bounded": 0},
        "estimand": "ATT" if state["counts"]["treated"] else None,
    }
