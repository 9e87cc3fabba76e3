"""Bounds on cells, and the table of the bounds and inequalities that bind at a solution."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.entropy.tables.program import CellBounds, Targets
from gmeest.errors import GMEError, InfeasibleError
from gmeest.report.summary import Table
from gmeest.tables.labels import format_label

_MAX_SUMMARY_ROWS = 10


def read_bounds(
    bounds: Any, prior: Array, read_side: Callable[[Any, str], Array], describe_cell: Callable[[int], str]
) -> tuple[Array, Array]:
    """Return the lower and upper bound of each cell, infinite where there is none.

    ``read_side(value, name)`` converts one element of ``bounds`` to a number for each cell. Raise
    `InfeasibleError` if a cell's bounds exclude every value with the sign of its ``prior``.
    """
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise GMEError(f"bounds must be a pair (lower, upper), with None for no bound; got {bounds!r:.60}.")
    sides = []
    for side, name, default in zip(bounds, ("lower", "upper"), (-np.inf, np.inf), strict=True):
        values = np.full(len(prior), np.nan) if side is None else read_side(side, f"The {name} bound")
        sides.append(np.where(np.isnan(values), default, values))
    lower, upper = sides
    is_empty = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
    has_wrong_sign = ((prior >= 0) & (upper < 0)) | ((prior <= 0) & (lower > 0))
    if (is_infeasible := is_empty | has_wrong_sign).any():
        index = int(is_infeasible.argmax())
        reason = "no number satisfies" if is_empty[index] else "exclude the sign or the zero of its prior"
        raise InfeasibleError(
            f"bounds are ({lower[index]:g}, {upper[index]:g}) for {describe_cell(index)}, which {reason}. "
            "NaN is no bound."
        )
    return lower, upper


def to_magnitude_bounds(lower: Array, upper: Array, prior: Array) -> CellBounds:
    """Convert bounds on x to bounds on |x|. A cell whose ``prior`` is zero has none."""
    min_magnitudes = np.where(prior == 0, 0.0, np.maximum(np.where(prior < 0, -upper, lower), 0.0))
    return CellBounds(min_magnitudes, np.where(prior == 0, np.inf, np.where(prior < 0, -lower, upper)))


def get_active_limits(targets: Targets, multipliers: Array) -> Array:
    """Return the limit at which each inequality binds, and NaN for every other total."""
    is_binding = targets.is_inequality & (multipliers != 0)
    return np.where(is_binding, np.where(multipliers > 0, *targets.limits), np.nan)


def tabulate_binding(blocks: Mapping[str, tuple[Sequence[Any] | pd.Index, Array, Array]]) -> pd.DataFrame:
    """Return the ``binding`` table of results, from each constraint's labels, bounds and multipliers."""
    counts = [len(block[0]) for block in blocks.values()]
    labels = [label for block in blocks.values() for label in block[0]]
    bounds, multipliers = (np.concatenate([[], *(block[k] for block in blocks.values())]) for k in (1, 2))
    codes, unique_labels = pd.Index(labels, dtype=object, tupleize_cols=False).factorize()
    index = pd.MultiIndex(
        [pd.Index(list(blocks), dtype=object), unique_labels],
        [np.repeat(np.arange(len(blocks)), counts), codes],
        names=["constraint", "label"],
    )
    sides = np.where(multipliers > 0, "lower", "upper")
    return pd.DataFrame({"side": sides, "bound": bounds, "multiplier": multipliers}, index)


def summarize_binding(binding: pd.DataFrame) -> list[Table]:
    """Return a summary table of the binding bounds with the largest multipliers, if any bind."""
    if binding.empty:
        return []
    # The infinite multipliers of zero limits rank last.
    magnitudes = np.nan_to_num(binding["multiplier"].abs().to_numpy(), posinf=0.0)
    largest = binding.iloc[np.argsort(-magnitudes, kind="stable")[:_MAX_SUMMARY_ROWS]]
    row_names = [f"{name} {format_label(label)}".strip() for name, label in largest.index]
    title = "Binding bounds"
    if len(largest) < len(binding):
        title += f": the {len(largest)} largest multipliers of {len(binding):,}"
    return [Table(row_names, largest.to_dict("list"), title)]
