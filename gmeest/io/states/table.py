"""The saved state of `TableResults`."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.program import TableSolution
from gmeest.tables.balancing.constraint_labels import ConstraintLabels
from gmeest.tables.balancing.layout import Layout
from gmeest.tables.balancing.results import FittedTotals, ScaledPrior, TableResults
from gmeest.tables.information import InformationSteps


def encode_state(results: TableResults) -> dict[str, Any]:
    solution = results._solution
    totals = results._totals
    prior = results._prior
    return {
        "layout": _encode_layout(results._layout),
        "cells": solution.cells,
        "forced": solution.forced_indices,
        "bound_multipliers": solution.bound_multipliers,
        "constraints": [
            {"name": constraint.name, "levels": constraint.levels} for constraint in totals.constraint_labels
        ],
        "totals": {
            "target": totals.target,
            "sd": totals.sd,
            "fit": totals.fit,
            "limits": totals.limits,
            "multiplier": solution.multipliers,
        },
        "prior": {
            "cells": prior.cells,
            "level": prior.level,
            "mean_cell_cv": prior.mean_cell_cv,
            "free": prior.free_count,
            "fixed": prior.fixed_count,
        },
        "information": results.information.to_dict(),
        "objective": results.objective,
        "method": results.method,
        "iterations": results.iterations,
    }


def decode_state(state: dict[str, Any]) -> TableResults:
    totals = state["totals"]
    prior = state["prior"]
    constraint_labels = [ConstraintLabels(item["name"], item["levels"]) for item in state["constraints"]]
    return TableResults(
        _decode_layout(state["layout"]),
        TableSolution(
            state["cells"],
            totals["multiplier"],
            state["forced"],
            state["iterations"],
            state["bound_multipliers"],
        ),
        FittedTotals(constraint_labels, totals["target"], totals["sd"], totals["fit"], totals["limits"]),
        ScaledPrior(prior["cells"], prior["level"], prior["fixed"], prior["mean_cell_cv"], prior["free"]),
        InformationSteps(pd.Series(state["information"], name="information").copy),
        objective=state["objective"],
        method=state["method"],
    )


def _encode_layout(layout: Layout) -> dict[str, Any]:
    return {
        "axes": list(layout.axes),
        "coordinates": layout.grid.coordinates,
        "order": layout.grid.order,
        "form": layout.form,
        "name": layout.name,
    }


def _decode_layout(state: Mapping[str, Any]) -> Layout:
    return Layout(
        Grid(tuple(map(len, state["axes"])), state["coordinates"], state["order"]),
        state["axes"],
        state["form"],
        state["name"],
    )
