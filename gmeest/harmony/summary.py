"""The summary table of beliefs."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest.harmony.gains.explicit_gains import KnowledgeAtoms
from gmeest.harmony.gains.mixture import Mixture
from gmeest.harmony.state import BeliefState
from gmeest.report.summary import Summary, Table, format_number


def _to_cells(values: Any) -> list[str | float]:
    return ["" if not np.isfinite(value) else float(value) for value in values]


def build_summary(
    state: BeliefState, moments: pd.DataFrame, draw_statistics: pd.DataFrame, max_gains: int | None
) -> Summary:
    """Return the summary. ``draw_statistics`` holds each variable's mean and std under the beliefs."""
    density = state.density
    fit = state.fit
    options = state.options
    nobs = state.nobs
    space = density.space
    gain_count = len(moments)
    left = [
        ("Gains:", state.gains_spec.kind),
        ("No. variables:", str(len(state.variables.columns))),
        ("No. gains:", str(gain_count)),
        *([] if nobs is None else [("No. observations:", f"{nobs:.1f}".removesuffix(".0"))]),
        ("Entropy:", f"{density.entropy:.1f}"),
    ]
    method = f"{options.method}, {'exact' if options.exact else 'penalised'}"
    if isinstance(density.gains, Mixture):
        components = density.gains.components
        method = "EM, penalised"
        left.insert(1, ("No. components:", str(components.component_count)))
    right = [("Method:", "given weights")]
    if fit is not None:
        right = [
            ("Method:", method),
            ("Converged:", str(fit.converged)),
            ("Iterations:", str(fit.iterations)),
            ("Moment error (sd):", format_number(fit.error, 3)),
        ]
    mean_and_std = (
        np.full((2, len(draw_statistics)), np.nan) if state.mean_and_std is None else state.mean_and_std
    )
    variables: dict[str, list[Any]] = {
        "kind": space.kinds,
        "lower": _to_cells(space.bounds[0]),
        "upper": _to_cells(space.bounds[1]),
        "data mean": _to_cells(mean_and_std[0]),
        "mean": _to_cells(draw_statistics["mean"]),
        "data std": _to_cells(mean_and_std[1]),
        "std": _to_cells(draw_statistics["std"]),
    }
    gains = {"weight": _to_cells(density.weights[:max_gains])}
    if isinstance(density.gains, KnowledgeAtoms):
        gains["strength"] = _to_cells(density.weights[:max_gains] / (1.0 - density.gains.kappa))
        left.insert(1, ("Kappa:", f"{density.gains.kappa:g}"))
    gains |= {name: _to_cells(moments[name].iloc[:max_gains]) for name in ("target", "fitted")}
    notes = ["Entropy is in nats, relative to uniform beliefs on the unit box."]
    if state.gains_spec.kind != "function":
        notes.append("Gains are functions of the variables on their scales, mapped to the unit box.")
    if (
        not space.is_boxed
        and (np.isfinite(space.bounds) & np.isinf(space.user_bounds) & space.is_continuous).any()
    ):
        notes.append("An automatic bound is a boundary mass in the data, or a zero that they never cross.")
    if space.is_boxed and (np.isinf(space.user_bounds) & space.is_continuous).any():
        notes.append("These beliefs are truncated at automatic bounds.")
    if isinstance(density.gains, Mixture) and components.component_count > 1:
        member_count = components.probabilities.size // components.component_count
        notes.append(f"The beliefs average {member_count} mixtures with that number of components.")
    for identity in space.identities:
        notes.append(
            "A linear identity holds among "
            f"{', '.join(str(space.names[i]) for i in np.flatnonzero(identity[:-1]))}."
        )
    if fit is not None and fit.error > 0:
        notes.append("The moment error is the largest before the last step, including simulation noise.")
    if max_gains is not None and gain_count > max_gains:
        notes.append(
            f"The first {max_gains} of {gain_count:,} gains are shown; weights and moments hold them all."
        )
    if fit is not None and not fit.converged:
        notes.append("The fit stopped before the moments matched.")
    tables = [
        Table(
            list(rows), {name: cells for name, cells in columns.items() if any(cell != "" for cell in cells)}
        )
        for rows, columns in ((draw_statistics.index, variables), (moments.index[:max_gains], gains))
    ]
    return Summary("Harmony Agent Beliefs", left, right, tables, notes)
