"""The saved state of `ReweightingResults`. Of the data frame, only the covariates are saved."""

from typing import Any

import pandas as pd

from gmeest.tables.information import InformationSteps
from gmeest.tables.weighting.influence import Calibration
from gmeest.tables.weighting.results import ReweightingResults, RowWeights, WeightStatistics


def encode_state(results: ReweightingResults) -> dict[str, Any]:
    rows = results._rows
    calibration = results._calibration
    statistics = results._statistics
    balance = results.balance
    return {
        "rows": rows
        and {
            "labels": rows.labels,
            "new": rows.new,
            "old": rows.old,
            "moved": rows.reweighted_indices,
            "forced": rows.forced_indices,
            "bound_multipliers": rows.bound_multipliers,
        },
        "calibration": calibration
        and {
            "features": calibration.features,
            "treated": calibration.is_treated,
            "penalties": calibration.penalties,
            "target_variances": calibration.target_variances,
        },
        "covariates": balance.index,
        "balance": {name: values.to_numpy() for name, values in balance.items()},
        "counts": {
            "reweighted": statistics.nobs,
            "treated": statistics.treated_count,
            "dropped": statistics.dropped_count,
            "forced": statistics.forced_count,
            "bounded": statistics.bounded_count,
        },
        "total": statistics.total,
        "largest_share": statistics.largest_share,
        "effective_size": {"after": statistics.effective_size, "before": statistics.effective_size_before},
        "group_effective_sizes": statistics.group_effective_sizes,
        "normalized_entropy": statistics.normalized_entropy,
        "information": results.information.to_dict(),
        "estimand": results.estimand,
        "method": results.method,
    }


def decode_state(state: dict[str, Any]) -> ReweightingResults:
    rows = state["rows"]
    calibration = state["calibration"]
    counts = state["counts"]
    return ReweightingResults(
        rows
        and RowWeights(
            rows["labels"], rows["new"], rows["old"], rows["moved"], rows["forced"], rows["bound_multipliers"]
        ),
        pd.DataFrame(state["balance"], state["covariates"]),
        WeightStatistics(
            counts["reweighted"],
            counts["treated"],
            counts["dropped"],
            counts["forced"],
            counts["bounded"],
            state["total"],
            state["largest_share"],
            state["effective_size"]["after"],
            state["effective_size"]["before"],
            state["normalized_entropy"],
            state.get("group_effective_sizes", {}),
        ),
        InformationSteps(pd.Series(state["information"], name="information").copy),
        calibration
        and Calibration(
            calibration["features"],
            calibration["treated"],
            calibration["penalties"],
            calibration["target_variances"],
        ),
        None,
        estimand=state["estimand"],
        method=state["method"],
    )
