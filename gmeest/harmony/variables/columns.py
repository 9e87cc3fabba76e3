"""Conversion between the user's tables and numeric rows with NaN for missing values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data import frames
from gmeest.data.design import Design
from gmeest.data.levels import factorize_levels
from gmeest.errors import GMEError, build_unknown_name_error, validate_names

MAX_LEVELS = 100
KINDS = ("linear", "log", "scores", "count", "category")


def to_table(data: Any, columns: list[Any] | None = None) -> pd.DataFrame:
    """Convert any table to a DataFrame. An array's columns are named ``columns``, or x1, x2, ..."""
    if frames.is_table(data) or (isinstance(data, list) and data and isinstance(data[0], Mapping)):
        return frames.to_row_frame(data)
    values = frames.to_float_array(data, "The data")
    if values.ndim not in (1, 2):
        raise GMEError(f"The data must be a DataFrame, a dict or a 2-d array, not {data!r:.60}.")
    if columns is None:
        values = values if values.ndim == 2 else values[:, None]
        return pd.DataFrame(values, columns=[f"x{k + 1}" for k in range(values.shape[1])])
    if values.shape[-1] != len(columns):
        raise GMEError(f"A row has {values.shape[-1]} values, but the variables are {columns}.")
    return pd.DataFrame(np.atleast_2d(values), columns=columns)


def format_lag_name(name: Any, lag: int) -> str:
    return f"{name}.L{lag}"


def _list_levels(values: pd.Series, description: str) -> list[Any]:
    """Return the levels of cleaned values. Codes that a missing value turned into floats become integers."""
    levels = factorize_levels(values, description)[1]
    are_integer_codes = values.dtype.kind == "f" and all(float(level).is_integer() for level in levels)
    return list(map(int, levels)) if are_integer_codes else levels


def _infer_levels(values: pd.Series, name: Any, kind: str | None) -> list[Any] | None:
    """Return the levels of a text or categorical column, and None for a numeric one."""
    values = frames.normalize_dtype(values)
    description = f"Column {name!r}"
    if kind != "category":
        if kind is not None or values.dtype.kind in "biuf":
            return None
        frames.validate_categorical(values, description, f", or pass kinds={{{name!r}: 'category'}}")
    levels = _list_levels(values, description)
    if len(levels) > MAX_LEVELS or 10 <= values.count() == len(levels):
        raise GMEError(
            f"{description} has {len(levels):,} levels in {len(values):,} rows; the limit is {MAX_LEVELS}, "
            "and "
            "fewer than the rows. Drop it if it is an identifier, or group its levels."
        )
    return levels or None


def _collapse_dummies(table: pd.DataFrame, design: Any) -> pd.DataFrame:
    """Replace the dummies of each categorical term in a formula's table by one categorical column."""
    table = table.copy()
    for block in design.blocks:
        coding = block[0]
        if len(block) > 1 or coding.indicators is None or coding.matrix is not None or not coding.suffixes:
            continue
        levels = design.levels[coding.factor]
        names = [coding.factor + suffix for suffix in coding.suffixes]
        dummies = table[names].to_numpy()
        reference = min(set(range(len(levels))) - set(coding.indicators), default=-1)
        codes = np.where(np.isnan(dummies).any(axis=1), -1, reference)
        codes = np.where(
            (dummies == 1).any(axis=1), np.take(coding.indicators, (dummies == 1).argmax(1)), codes
        )
        table.insert(table.columns.get_loc(names[0]), coding.factor, pd.Categorical.from_codes(codes, levels))
        table = table.drop(columns=names)
    return table


@dataclass(frozen=True)
class Variables:
    """The user's columns. A categorical column is encoded as one dummy for each of its ``levels``.

    ``unused_columns`` lists the training columns that are not variables, and ``kinds`` holds the user's
    choices. With ``lags``, the columns are followed by their first lags, then their second lags, and so on.
    """

    columns: list[Any]
    levels: dict[Any, list[Any]] = field(default_factory=dict)
    design: Design | None = None
    unused_columns: list[Any] = field(default_factory=list)
    kinds: dict[Any, str] = field(default_factory=dict)
    lags: int = 0

    @classmethod
    def from_table(
        cls, table: pd.DataFrame, design: Design | None, unused_columns: list[Any], kinds: Any
    ) -> tuple["Variables", Array]:
        """Return the variables of a training table, and its encoded rows."""
        table = table if design is None else _collapse_dummies(table, design)
        if 0 in table.shape:
            raise GMEError(
                f"The data has {len(table)} rows and {table.shape[1]} columns, so there is nothing to learn "
                "from."
            )
        kinds = {} if kinds is None else kinds
        if not isinstance(kinds, Mapping):
            raise GMEError(f"kinds must be a dict such as {{'x': 'log'}}, not {kinds!r:.60}.")
        validate_names("variable in kinds", kinds, list(table.columns))
        validate_names("kind", kinds.values(), KINDS)
        levels_by_column = {
            name: _infer_levels(frames.get_column(table, name), name, kinds.get(name))
            for name in table.columns
        }
        variables = cls(
            list(levels_by_column),
            {name: levels for name, levels in levels_by_column.items() if levels},
            design,
            unused_columns,
            dict(kinds),
        )
        if len(set(variables.names)) < len(variables.names):
            raise GMEError("A column has the name of another column's level, such as 'g[a]'. Rename it.")
        return variables, variables.encode(table)

    def add_lags(self, lags: int) -> "Variables":
        """Return these unlagged variables followed by ``lags`` lags of each."""
        if lags == 0:
            return self
        lag_sources = {
            format_lag_name(name, lag): name for lag in range(1, lags + 1) for name in self.columns
        }
        if conflicts := [name for name in self.columns if name in lag_sources]:
            raise GMEError(f"The column {conflicts[0]!r} has the name of a lag. Rename it, or leave it out.")
        levels = self.levels | {
            lag: self.levels[name] for lag, name in lag_sources.items() if name in self.levels
        }
        kinds = self.kinds | {
            lag: self.kinds[name] for lag, name in lag_sources.items() if name in self.kinds
        }
        return replace(self, columns=[*self.columns, *lag_sources], levels=levels, kinds=kinds, lags=lags)

    @cached_property
    def unlagged(self) -> "Variables":
        """The variables without their lags."""
        if self.lags == 0:
            return self
        columns = self.columns[: len(self.columns) // (self.lags + 1)]
        levels = {name: self.levels[name] for name in self.levels if name in columns}
        kinds = {name: self.kinds[name] for name in self.kinds if name in columns}
        unused_columns = list(dict.fromkeys([*self.unused_columns, *self.columns[len(columns) :]]))
        return Variables(columns, levels, self.design, unused_columns, kinds)

    def append_lags(self, rows: Array) -> Array:
        """Append lags to time-ordered rows of the unlagged variables. The first ``lags`` rows are dropped."""
        return np.hstack([rows[self.lags - lag : len(rows) - lag] for lag in range(self.lags + 1)])

    @cached_property
    def column_slices(self) -> dict[Any, slice]:
        """The slice of an encoded row that each column occupies."""
        offsets = np.cumsum([0, *(len(self.levels.get(name, [0])) for name in self.columns)]).tolist()
        return {name: slice(*offsets[k : k + 2]) for k, name in enumerate(self.columns)}

    @cached_property
    def names(self) -> tuple[Any, ...]:
        """The name of each entry of an encoded row."""
        dummies = {name: [f"{name}[{level}]" for level in levels] for name, levels in self.levels.items()}
        return tuple(label for name in self.columns for label in dummies.get(name, [name]))

    @cached_property
    def index(self) -> pd.Index:
        return pd.Index(self.names)

    @property
    def dummy_sets(self) -> Array:
        """The index of each dummy's categorical column, and -1 for the other variables."""
        set_indices = np.full(len(self.names), -1)
        for set_index, name in enumerate(self.levels):
            set_indices[self.column_slices[name]] = (
                set_index if len(self.levels[name]) > 1 else -1
            )  # one level is a constant
        return set_indices

    @property
    def input_names(self) -> list[Any]:
        """The names under which values can be passed."""
        return list(dict.fromkeys([*self.columns, *(self.design.variables if self.design else [])]))

    def read_known(self, known: Any) -> tuple[Array, pd.Index | None]:
        """Return encoded rows and their index, which is None for one row passed as a dict or a Series."""
        known = {} if known is None else known
        if (values := self.encode_numeric_records([known])) is not None:
            return values, None
        if isinstance(known, Mapping):
            is_single = all(np.ndim(value) == 0 for value in known.values())
        else:
            is_single = not frames.is_table(known) and np.ndim(known) == 1 and not isinstance(known, list)
            is_single |= isinstance(known, list) and bool(known) and isinstance(known[0], Real)
        table = self.select_columns(known, strict=is_single)
        return self.encode(table), None if is_single else table.index

    def encode_numeric_records(self, records: Any) -> Array | None:
        """Encode a list of dicts of numbers without the overhead of pandas; return None for others."""
        if not (isinstance(records, list) and all(isinstance(record, Mapping) for record in records)):
            return None
        values = np.full((len(records), len(self.names)), np.nan)
        for row_index, record in enumerate(records):
            for name, value in record.items():
                if not self._is_number(name, value):
                    return None
                values[row_index, self.column_slices[name]] = value
        return values

    def _is_number(self, name: Any, value: Any) -> bool:
        return (
            self.design is None
            and name in self.column_slices
            and name not in self.levels
            and isinstance(value, Real)
            and abs(value) != np.inf
        )

    def select_columns(self, data: Any, strict: bool = False) -> pd.DataFrame:
        """Return the data under the names in `columns`. A likely misspelling raises."""
        frame = frames.to_row_frame(data) if isinstance(data, pd.Series) else to_table(data, self.columns)
        sources = self.columns if self.design is None else self.design.variables
        if strict or not set(sources) <= set(frame.columns):
            term_names = {"".join(str(name).split()) for name in self.columns if self.design is not None}
            unknown_names = [
                name
                for name in frame
                if name not in self.unused_columns and "".join(str(name).split()) not in term_names
            ]
            validate_names("variable", unknown_names, self.input_names)
        if self.design is None:
            return frame
        passed_terms = [name for name in self.levels if name in frame.columns and name not in sources]
        table = _collapse_dummies(self.design.build_partial_exog(frame), self.design)
        for name in self.columns[len(self.unlagged.columns) :]:
            table[name] = frames.get_column(frame, name) if name in frame.columns else np.nan
        for name in passed_terms:
            table[name] = np.where(frame[name].isna(), table[name].astype(object), frame[name].astype(object))
        return table

    def encode(self, table: pd.DataFrame) -> Array:
        """Return the (rows, variables) array of a table. Absent columns are NaN."""
        values = np.full((len(table), len(self.names)), np.nan)
        for name, column_slice in self.column_slices.items():
            if name not in table.columns:
                continue
            column = frames.get_column(table, name)
            description = f"Column {name!r}"
            if name not in self.levels:
                numbers = frames.series_to_floats(column, description)
                values[:, column_slice.start] = numbers
                frames.validate_finite(np.isinf(numbers), numbers, description, table.index)
                continue
            codes, observed_levels = factorize_levels(frames.normalize_dtype(column), description)
            for level in observed_levels:
                if level not in self.levels[name]:
                    raise build_unknown_name_error(f"level of {name!r}:", level, self.levels[name])
            dummies = np.eye(len(self.levels[name]))[
                [self.levels[name].index(level) for level in observed_levels]
            ]
            values[codes >= 0, column_slice] = dummies[codes[codes >= 0]]
        return values

    def decode(self, values: Array, index: pd.Index | None = None) -> pd.DataFrame:
        """Invert `encode`."""
        if not self.levels:
            return pd.DataFrame(values, index=index, columns=self.index)
        table: dict[Any, Any] = {
            name: values[:, column_slice.start] for name, column_slice in self.column_slices.items()
        }
        for name, levels in self.levels.items():
            is_active = values[:, self.column_slices[name]] == 1
            table[name] = pd.Categorical.from_codes(
                np.where(is_active.any(axis=1), is_active.argmax(axis=1), -1), levels
            )
        return pd.DataFrame(table, index=index)

    def add_levels(self, table: pd.DataFrame) -> "Variables":
        """Return the variables with any levels that are new in ``table``."""
        levels = dict(self.levels)
        for name in set(levels) & set(table.columns):
            observed_levels = _list_levels(
                frames.normalize_dtype(frames.get_column(table, name)), f"Column {name!r}"
            )
            levels[name] = list(dict.fromkeys([*levels[name], *observed_levels]))
        return self if levels == self.levels else replace(self, levels=levels)
