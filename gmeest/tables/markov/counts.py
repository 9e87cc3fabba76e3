"""Validation of a user's table of shares or counts."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.alignment import to_builtin, validate_unique
from gmeest.data.frames import is_table, to_float_array, to_frame
from gmeest.errors import GMEError, warn
from gmeest.tables.labels import format_list
from gmeest.tables.markov.periods import is_year
from gmeest.tables.subtotals import validate_no_sum_line, validate_no_total_label

PERIOD_NAMES = ("year", "period", "date", "time", "month", "quarter", "wave", "t")


def read_counts(user_value: Any, parameter_name: str) -> pd.DataFrame:
    """Return a copy as floats, with a column for each state."""
    axes = [labels.copy(deep=True) for labels in to_frame(user_value).axes] if is_table(user_value) else []
    try:
        values = to_float_array(user_value, parameter_name)
    except GMEError as error:
        raise GMEError(f"{error} If it labels the rows, make it the index; pivot long data.") from None
    if values.ndim != 2 or values.shape[1] < 2:
        raise GMEError(
            f"{parameter_name} must be a table with a column for each of at least two states; got the shape "
            f"{values.shape}. Unstack long data."
        )
    table = pd.DataFrame(values, *axes, copy=True)
    if len(invalid_cells := np.argwhere((values < 0) | np.isinf(values))):
        row, state = invalid_cells[0]
        raise GMEError(
            f"{parameter_name} holds {values[row, state]:g} for {to_builtin(table.columns[state])!r} in row "
            f"{to_builtin(table.index[row])!r}. Shares and counts must be finite and not negative."
        )
    validate_unique(table.columns, parameter_name)
    validate_no_total_label(table.columns, lambda: np.nansum(values, axis=0), parameter_name)
    validate_no_total_label(table.index, lambda: np.nansum(values, axis=1), parameter_name)
    validate_no_sum_line(values, table.axes, parameter_name)
    if len(complete_rows := values[values.sum(axis=1) > 0]):
        _validate_columns_are_states(complete_rows, table.columns, parameter_name)
    return table


def _validate_columns_are_states(values: Array, states: pd.Index, parameter_name: str) -> None:
    """Raise `GMEError` for a column that numbers the rows, or that gives their sizes beside shares."""
    row_sums = values.sum(axis=1)
    differences = np.diff(values, axis=0)
    # Columns that always have the same sum are all states.
    has_varying_sums = len(values) > 3 and np.ptp(row_sums) > 1e-9 * row_sums.max()
    has_period_name = np.array([str(name).lower() in PERIOD_NAMES for name in states])
    holds_years = np.asarray(is_year(values).all(axis=0))
    is_regular = (differences == differences[:1]) & (
        (np.abs(differences) == 1) | (holds_years & (differences != 0))
    )
    for index in np.flatnonzero(has_period_name | (has_varying_sums & is_regular.all(axis=0))):
        column = values[:, index]
        if (column % 1 == 0).all() and (holds_years[index] or len(np.unique(column)) == len(column)):
            raise GMEError(
                f"{parameter_name} has the column {to_builtin(states[index])!r}, which would count as a "
                "state. Make it the index."
            )
    for total in (1, 100) if len(values) > 3 and len(states) > 2 else ():
        other_sums = (row_sums[:, None] - values) / total
        holds_sizes = ((np.abs(other_sums - 1) < 0.015) & (values > 0.1 * total) & (values % 1 == 0)).all(
            axis=0
        )
        if holds_sizes.any() and (has_varying_sums or (values % 1).any()):
            raise GMEError(
                f"The columns of {parameter_name} other than {to_builtin(states[holds_sizes.argmax()])!r} "
                f"sum to {total}, so that is no state. Drop it; if it holds the rows' sizes, multiply the "
                "shares by it first."
            )


def find_complete_rows(table: pd.DataFrame, parameter_name: str) -> Array:
    """Return a mask of the rows that have no missing value and are not all zero."""
    values = table.to_numpy()
    is_missing = np.isnan(values)
    if (is_partial := is_missing.any(axis=1) & ~is_missing.all(axis=1)).any():
        partial_rows = table.index[is_partial]
        labels = format_list([repr(to_builtin(label)) for label in partial_rows[:8]], len(partial_rows))
        warn(
            f"{parameter_name} has missing values for some states in row {labels}, which is dropped. "
            "If those states are empty, use fillna(0)."
        )
    return values.sum(axis=1) > 0
