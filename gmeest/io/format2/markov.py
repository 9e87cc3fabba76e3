"""Format 2 transitions had one series, steps of one period, and no covariates or constraints."""

from typing import Any

import numpy as np
import pandas as pd


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    products = state["products"]
    observed = state["observed"]
    step_length = 1.0
    if observed is not None:
        row_count = len(observed["sizes"])
        periods = observed["periods"]
        if isinstance(periods, pd.PeriodIndex) or (periods is not None and periods.dtype.kind in "iuf"):
            times = periods.asi8 if isinstance(periods, pd.PeriodIndex) else periods.to_numpy()
            step_length = float(np.quantile(np.diff(times), 0.5, method="lower"))
        observed = observed | {
            "steps": np.ones(row_count),
            "times": np.zeros(row_count),
            "fitted": observed["before"] @ state["transition"],
            "regions": None,
            "last": observed["last"][None],
        }
    options: dict[str, Any] = {
        "constraints": [],
        "entry_exit": None,
        "pool_size": None,
        "closed_panel": False,
        "step_length": step_length,
        "time_unit": "",
        "drift_evidence": None,
    }
    return state | {
        # The rows' times were not saved, so all are dated at the last period.
        "products": [products | {"step": 1.0, "trend": np.zeros_like(products["before"])}],
        "observed": observed,
        "effects": None,
        "facts": state["facts"] | options,
    }
