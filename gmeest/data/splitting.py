"""Splitting of data into an ordered sequence of samples."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.formula.parsing import parse_formula
from gmeest.data.frames import is_dask_frame, is_table, to_frame
from gmeest.data.levels import validate_label_types
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError, validate_names

_ROW_WISE_FUNCTIONS = {
    "C",
    "I",
    "Q",
    "center",
    "standardize",
    "scale",
    "bs",
    "cr",
    "cc",
    "Treatment",
    "np.where",
}


@dataclass(frozen=True)
class SamplePartition:
    """One sample, as positions in its source frame, whose other rows lags may read."""

    label: Any  # None if it has none
    frame: pd.DataFrame
    positions: Array

    @property
    def mask(self) -> Array:
        """A boolean mask of the sample's rows in ``frame``, for use as ``subset``."""
        return np.bincount(self.positions, minlength=len(self.frame)) > 0

    def to_frame(self) -> pd.DataFrame:
        """Return a frame of only the sample's rows."""
        return self.frame if len(self.positions) == len(self.frame) else self.frame.take(self.positions)


@lru_cache(maxsize=256)
def is_row_wise_formula(formula: str) -> bool:
    """Return whether a fitted formula is known to read no other rows, so that rows may be cut out first."""
    parsed = parse_formula(formula)
    for code in filter(None, (parsed.outcome, *parsed.factors)):
        for node in ast.walk(ast.parse(code, mode="eval")):
            if isinstance(node, ast.Call | ast.Attribute):
                name = ast.unparse(node.func if isinstance(node, ast.Call) else node)
                function = vars(np).get(name[3:]) if name.startswith("np.") else None
                if name not in _ROW_WISE_FUNCTIONS and not (
                    isinstance(function, np.ufunc) and not function.signature
                ):
                    return False
            elif isinstance(node, ast.Subscript | ast.MatMult | ast.comprehension):
                return False
    return True


def is_single_table(data: Any) -> bool:
    """Return whether ``data`` is a single table. A dict of tables, or a Dask DataFrame, is several."""
    if is_dask_frame(data):
        return False
    return is_table(data) and not (isinstance(data, Mapping) and any(map(is_table, data.values())))


def split_samples(data: Any, by: Any, subset: Array | None = None) -> Iterator[SamplePartition]:
    """Yield the samples.

    Several tables, or the partitions of a Dask DataFrame, are read one at a time. ``subset`` is a mask over a
    single table.
    """
    parts = _split_dask_frame(data, by) if is_dask_frame(data) else _split_tables(data, by, subset)
    if by is None:
        yield from parts
        return
    previous_labels = []
    for label, group in groupby(parts, key=attrgetter("label")):
        previous_labels.append(label if isinstance(label, tuple) else (label,))
        for position in (
            index
            for index, key in enumerate(previous_labels[0])
            if type(previous_labels[-1][index]) is not type(key)
        ):
            validate_label_types((labels[position] for labels in previous_labels), "by")
        first_part, *other_parts = group_parts = list(group)
        if other_parts:  # a file read in chunks may split a sample
            mask = np.concatenate([piece.mask for piece in group_parts])
            first_part = SamplePartition(
                label, pd.concat([piece.frame for piece in group_parts]), np.flatnonzero(mask)
            )
        yield first_part


def _split_tables(data: Any, by: Any, subset: Array | None) -> Iterator[SamplePartition]:
    if is_single_table(data):
        data = [data]
    elif isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise GMEError(
            f"data must be a DataFrame, or an iterable or dict of them; got {type(data).__name__}."
        )
    for item in data.items() if isinstance(data, Mapping) else data:
        label, table = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        yield from _partition_frame(label, to_frame(table), by, subset)


def _split_dask_frame(data: Any, by: Any) -> Iterator[SamplePartition]:
    """Compute and split one partition at a time. ``by`` must not decrease from one to the next."""
    if not (by is None or is_column_spec(by) or isinstance(by, pd.Grouper)):
        raise GMEError(
            f"With a Dask DataFrame, by must be column names or a pandas.Grouper; got {type(by).__name__}."
        )
    last_row = None
    for index, partition in enumerate(data.to_delayed()):
        frame = partition.compute()
        if not len(frame):
            continue
        parts = list(_partition_frame(None, frame, by, None))
        if by is not None and last_row is not None:
            boundary_rows = pd.concat([last_row, frame.take(parts[0].positions[:1])])
            if next(_partition_frame(None, boundary_rows, by, None)).positions[0]:
                raise GMEError(
                    f"The Dask DataFrame is not sorted by {by!r}: partition {index} goes back to "
                    f"{parts[0].label!r}. Sort it with sort_values, or omit by to take each partition "
                    "as a sample."
                )
        last_row = frame.take(parts[-1].positions[:1])
        yield from parts


def has_columns(data: Any, by: Any) -> bool:
    """Return whether ``data`` is one table or Dask DataFrame with the columns or index levels in ``by``."""
    if by is None:
        return False
    if is_dask_frame(data):
        names = [*data.columns, data.index.name]
    elif is_single_table(data):
        frame = to_frame(data)
        names = [*frame.columns, *frame.index.names]
    else:
        return False
    return all(name in names for name in ([by] if isinstance(by, str) else by))


def is_column_spec(by: Any) -> bool:
    """Return whether ``by`` holds column names, rather than a label for each row."""
    return isinstance(by, str) or (isinstance(by, list) and 0 < len(by) <= 3 and len(set(by)) == len(by))


def _partition_frame(
    label: Any, frame: pd.DataFrame, by: Any, subset: Array | None
) -> Iterator[SamplePartition]:
    rows = RowSelection.from_frame(frame).narrow(subset)
    positions = rows.take(np.arange(len(frame)))
    if by is None:
        yield SamplePartition(label, frame, positions)
        return
    if isinstance(by, pd.Grouper):
        groups = rows.take(frame).assign(**{"(row)": positions}).groupby(by)["(row)"]
        yield from (
            SamplePartition(label, frame, np.sort(group.to_numpy())) for label, group in groups if len(group)
        )
        return
    if is_column_spec(by):
        names = [by] if isinstance(by, str) else by
        validate_names("column for by:", names, [*frame.columns, *filter(None, frame.index.names)])
        keys = [
            rows.match(name, "by") if name in frame.columns else rows.take(frame.index.get_level_values(name))
            for name in names
        ]
    else:
        keys = [rows.match(pd.Series(by) if isinstance(by, pd.Categorical) else by, "by")]
    ranked_keys = [_rank_labels(pd.Series(key)) for key in keys]
    sample_ranks, sample_indices = np.unique(
        np.column_stack([rank for rank, _ in ranked_keys]), axis=0, return_inverse=True
    )
    sorted_positions = positions[np.argsort(sample_indices.ravel(), kind="stable")]
    for rank, sample_positions in zip(
        sample_ranks,
        np.split(sorted_positions, np.cumsum(np.bincount(sample_indices.ravel()))[:-1]),
        strict=False,
    ):
        label = tuple(levels[level_index] for level_index, (_, levels) in zip(rank, ranked_keys, strict=True))
        yield SamplePartition(label if len(label) > 1 else label[0], frame, sample_positions)


def _rank_labels(key: pd.Series) -> tuple[Any, list[Any]]:
    """Return each row's level index, and the ordered levels.

    A categorical keeps its order. Other labels are sorted, and text in natural order: "w2" before "w10".
    """
    if missing_count := int(key.isna().sum()):
        raise GMEError(
            f"by is missing in {missing_count} rows, which belong to no sample. Fill it in or drop them."
        )
    try:
        codes, unique_values = pd.factorize(key, sort=True)
    except TypeError as error:
        raise GMEError(f"The labels in by cannot be put in order: {error}.") from error
    levels = unique_values.tolist()
    if isinstance(key.dtype, pd.CategoricalDtype) or not all(isinstance(level, str) for level in levels):
        return codes, levels
    sort_keys = [
        [int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", level))]
        for level in levels
    ]
    order = sorted(range(len(levels)), key=sort_keys.__getitem__)
    levels = [levels[index] for index in order]
    day_first_options = (False,) if re.match(r"\d{4}", levels[0] if levels else "") else (False, True)
    parsed_dates = [
        pd.to_datetime(levels, format="mixed", errors="coerce", utc=True, dayfirst=is_day_first)
        for is_day_first in day_first_options
    ]
    if not parsed_dates[0].hasnans and not all(dates.is_monotonic_increasing for dates in parsed_dates):
        raise GMEError(
            f"by holds dates as text, such as {levels[0]!r}, which may not sort in order of time. Convert "
            "it with pandas.to_datetime, or make it an ordered category."
        )
    return np.argsort(order)[codes], levels
