"""Read a factor from a frame by name. ``"region:year"`` names the interaction of two columns."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest.data.frames import get_column
from gmeest.data.levels import validate_label_types
from gmeest.errors import build_unknown_name_error


def split_factor_name(frame: pd.DataFrame, name: str) -> list[str]:
    """Return the columns that ``name`` interacts. The name of a column is never split."""
    return [name] if name in frame.columns else [part.strip() for part in name.split(":")]


def read_factor(frame: pd.DataFrame, name: str, description: str = "column") -> pd.Series:
    """Return the column ``name``, or for an interaction a categorical whose levels are tuples.

    An interaction is missing wherever one of its columns is. ``description`` is for the error message.
    """
    column_names = split_factor_name(frame, name)
    for column_name in column_names:
        if column_name not in frame.columns:
            advice = f"Write an interaction as {name.replace('^', ':')!r}."
            hints = {column_name: advice} if "^" in column_name else None
            raise build_unknown_name_error(description, column_name, frame.columns, hints)
    if len(column_names) == 1:
        return get_column(frame, column_names[0])
    return pd.Series(_interact_columns(frame, column_names), frame.index, name=name)


def _interact_columns(frame: pd.DataFrame, column_names: list[str]) -> pd.Categorical:
    parts: list[Any] = [pd.factorize(get_column(frame, name)) for name in column_names]
    complete_rows = np.flatnonzero(np.logical_and.reduce([codes >= 0 for codes, _ in parts]))
    joint_codes = np.zeros(len(complete_rows), dtype=np.int64)
    for name, (codes, levels) in zip(column_names, parts, strict=True):
        if levels.dtype == object:
            validate_label_types(levels, name)
        joint_codes, joint_levels = pd.factorize(joint_codes * len(levels) + codes[complete_rows])
    example_rows = np.empty(len(joint_levels), dtype=np.intp)
    example_rows[joint_codes] = complete_rows
    labels = zip(*(levels[codes[example_rows]].tolist() for codes, levels in parts), strict=True)
    all_codes = np.full(len(frame), -1)
    all_codes[complete_rows] = joint_codes
    return pd.Categorical.from_codes(all_codes, pd.Index(list(labels), dtype=object, tupleize_cols=False))
