"""Detection of rows and columns of totals that were left among a table's cells."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.tables.labels import format_list

_TOTAL_LABEL = re.compile(r"\s*((grand|row|column|col|sub)[ _-]?)?totals?\s*")
_NUMERIC_KINDS = "biufmM"
_SAMPLED_COLUMNS = 30
_SUM_TOLERANCE = 2e-3  # published tables are rounded
_MAX_CHANCE = 1e-4


def validate_no_total_label(labels: pd.Index, compute_sums: Callable[[], Array], description: str) -> None:
    """Raise `GMEError` if a label marks a row of totals. ``compute_sums`` returns the sum of each row.

    A label such as "All" or "Total output" raises only if its row is the sum of its neighbours.
    """
    items = [] if labels.dtype.kind in _NUMERIC_KINDS else np.asarray(labels).tolist()
    joined_labels = "".join(map(str, items)).lower()
    if not any(word in joined_labels for word in ("total", "all", "sum")):
        return
    for index, label in enumerate(items):
        for text in map(str.lower, map(str, label if isinstance(label, tuple) else (label,))):
            is_candidate = "total" in text or text.strip() in ("all", "sum")
            if is_candidate and (_TOTAL_LABEL.fullmatch(text) or _is_sum_of_neighbors(compute_sums(), index)):
                raise GMEError(
                    f"{description} includes {label!r}, which holds totals and would count everything twice. "
                    "Drop it, or rename it if it is not a total."
                )


def validate_no_sum_line(values: Array, axes: Sequence[pd.Index], description: str) -> None:
    """Raise `GMEError` if a row or column, of any name, is the sum of a run of those next to it."""
    for labels, table in zip(axes, (values, values.T), strict=True):
        if len(labels) < 3 or labels.dtype.kind in _NUMERIC_KINDS:
            continue
        sample = table[:, :: table.shape[1] // _SAMPLED_COLUMNS + 1].copy("K")
        sample[np.isnan(sample)] = 0.0
        # A total of subtotals becomes a sum of its neighbours once those are removed.
        is_total = np.zeros(len(labels), dtype=bool)
        while indices := _find_sum_rows(sample[~is_total]):
            is_total[np.flatnonzero(~is_total)[indices]] = True
        if is_total.any():
            names = format_list([repr(label) for label in labels[is_total]])
            subject = "which is the sum" if is_total.sum() == 1 else "each of which is the sum"
            raise GMEError(
                f"{description} includes {names}, {subject} of its neighbours and would count them twice. "
                "Drop totals and subtotals. If the sum is a coincidence, change the order of the labels."
            )


def _find_sum_rows(table: Array) -> list[int]:
    """Return the indices of the rows that sum at least two rows directly before or after them."""
    row_count = len(table)
    row_sums = table.sum(axis=1)
    tolerances = _SUM_TOLERANCE * np.abs(table).sum(axis=1)
    row_indices = np.arange(row_count)
    indices = set()
    for order in (slice(None), slice(None, None, -1)):
        # Row i sums the rows from j if their cumulative sums differ by it. Row sums give the nearest such j.
        keys = row_sums[order].cumsum() - row_sums[order]
        start_keys = keys - row_sums[order]
        sorter = keys.argsort(kind="stable")
        sorted_keys = keys[sorter]
        starts = sorter[(sorted_keys[1:] + sorted_keys[:-1]).searchsorted(2 * start_keys)]
        # The keys, which sum the cells' differences, exclude most rows.
        is_candidate = (np.abs(start_keys - keys[starts]) < tolerances[order]) & (starts < row_indices - 1)
        for index in is_candidate.nonzero()[0]:
            summands = table[order][starts[index] : index]
            row = table[order][index]
            if (np.abs(summands.sum(axis=0) - row) > _SUM_TOLERANCE * np.abs(row)).any():
                continue
            is_grand_total = len(summands) == row_count - 1
            if _has_enough_variation(row, summands) and (
                is_grand_total or row_count * _estimate_match_chance(row, summands) < _MAX_CHANCE
            ):
                indices.add(int(row_indices[order][index]))
    return sorted(indices)


def _estimate_match_chance(row: Array, summands: Array) -> float:
    """Return roughly the probability that an unrelated row is as near to the sum of ``summands``."""
    is_nonzero = row != 0
    resolution = 1.0 if (row % 1 == 0).all() else 0.0
    distances = np.maximum(2 * np.abs(summands.sum(axis=0) - row), resolution)[is_nonzero]
    # An unrelated entry is taken to be uniform over a fifth of its magnitude.
    return float(np.prod(np.minimum(5 * distances / np.abs(row[is_nonzero]), 1.0)))


def _has_enough_variation(row: Array, summands: Array) -> bool:
    """Return False for few distinct values or proportional rows, which often add up by chance."""
    return bool(
        np.count_nonzero(row) > 2
        and len(np.unique(summands)) > 6
        and np.linalg.matrix_rank(summands, rtol=1e-2) > 1
    )


def _is_sum_of_neighbors(row_sums: Array, index: int) -> bool:
    preceding = np.cumsum(row_sums[:index][::-1])
    following = np.cumsum(row_sums[index + 1 :])
    candidates = np.r_[preceding[1:], following[1:], row_sums.sum() - row_sums[index]]
    return bool(np.isclose(candidates, row_sums[index], rtol=1e-3, atol=0).any())
