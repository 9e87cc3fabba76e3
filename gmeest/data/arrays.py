"""The design of the array interface: columns as given, matched by name where they have names."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array, to_kernel_array
from gmeest.data.checksum import MAX_COPIED_CELLS, Checksum
from gmeest.data.design import Block, Design
from gmeest.data.frames import (
    from_polars,
    get_column,
    is_polars,
    is_table,
    normalize_dtype,
    normalize_dtype_where,
    series_to_floats,
    to_float_array,
    to_frame,
    to_numeric_frame,
    to_row_frame,
    validate_finite,
)
from gmeest.data.levels import encode_outcome
from gmeest.data.memory import validate_memory_use
from gmeest.data.precision import find_float32_columns, find_rounded_columns, restore_collinearity
from gmeest.data.rows import RowSelection, expand_rows
from gmeest.errors import GMEError, validate_names


@dataclass(frozen=True, eq=False, repr=False)
class ArrayDesign(Design):
    """A design whose columns are given directly, without a formula."""

    def create_reader(self, rows: RowSelection) -> "ArrayReader":
        frame = to_frame(rows.frame)
        endog = None
        label_by_name = {str(label): label for label in frame.columns}
        validate_names("column", self.variables, label_by_name)
        if self.outcome is not None:
            endog = get_column(frame, label_by_name[self.outcome])
        return ArrayReader(
            endog, self.select_columns(frame), self.outcome, self, self.outcome_levels is not None
        )

    def to_array_design(self) -> "ArrayDesign":
        return self

    @property
    def variables(self) -> list[Any]:
        return list(self.names) if self.outcome is None else [self.outcome, *self.names]

    def exog(self, data: Any) -> tuple[Array, pd.Index | None]:
        data = self.select_columns(data)
        matrix = to_kernel_array(_to_matrix(data))
        index = getattr(data, "index", None)
        if not _is_all_finite(matrix):
            matrix = np.where(np.isnan(matrix).any(axis=1, keepdims=True), np.nan, matrix)
            _validate_no_infinity(matrix, self.names, index)
        return matrix, index

    def select_columns(self, data: Any) -> Any:
        """Return new rows as a frame or a 2-d array, with the design's columns in the design's order."""
        column_count = len(self.names)
        if isinstance(data, pd.Series) and column_count == 1 and self.names[0] not in data.index:
            return data.to_frame()
        if is_table(data) or isinstance(data, pd.Series):
            frame = to_row_frame(data)
            label_by_name = {str(label): label for label in frame.columns}
            if not all(name in label_by_name for name in self.names):
                has_default_columns = frame.columns.equals(pd.RangeIndex(column_count))
                matches_by_position = (
                    not self.labelled
                    and frame.shape[1] == column_count
                    and self._matches_positions(list(label_by_name))
                )
                if has_default_columns or matches_by_position:
                    return frame
                validate_names("column", self.names, label_by_name)
            selected = frame[[label_by_name[name] for name in self.names]]
            _get_column_names(selected)
            return selected
        matrix = to_float_array(data, "exog")
        if matrix.ndim < 2:
            matrix = matrix.reshape((-1, 1) if column_count == 1 else (1, -1))
        if matrix.ndim > 2 or matrix.shape[1] != column_count:
            raise GMEError(
                f"exog must have the fit's {column_count} columns, but its shape is {np.shape(data)}."
            )
        return matrix

    def _matches_positions(self, labels: list[str]) -> bool:
        """Return whether each label that names a design column is at that column's position."""
        return all(
            label == name or label not in self.names for label, name in zip(labels, self.names, strict=False)
        )

    def build_partial_exog(self, data: Any) -> pd.DataFrame:
        frame = to_row_frame(data).rename(columns=str)
        return to_numeric_frame(frame.loc[:, frame.columns.isin(self.names)]).reindex(columns=self.names)


class ArrayReader:
    """A reader of an outcome and a matrix, each an array or a pandas object, in the order of the rows."""

    __slots__ = (
        "_checksum",
        "_design",
        "_endog",
        "_exog",
        "_float_arrays",
        "_is_categorical",
        "_is_finite",
        "outcome",
    )

    def __init__(
        self, endog: Any, exog: Any, outcome: str | None, design: ArrayDesign | None, is_categorical: bool
    ) -> None:
        if endog is not None and endog.ndim != 1:
            if endog.shape[1:] != (1,):
                raise GMEError(f"endog must be one column, but its shape is {endog.shape}.")
            endog = endog[:, 0] if isinstance(endog, np.ndarray) else endog.iloc[:, 0]
        self._endog = endog
        self._exog = exog
        self._design = design
        self._is_categorical = is_categorical
        self.outcome = outcome
        self._float_arrays: tuple[Array | None, Array] | None = None
        self._checksum: Checksum | None = None
        self._is_finite = False

    @classmethod
    def from_arrays(
        cls,
        endog: Any,
        exog: Any,
        rows: RowSelection,
        previous_design: Design | None,
        is_categorical: bool,
        default_name: str,
    ) -> "ArrayReader":
        """Return a reader of ``endog`` and ``exog``, aligned with ``rows``.

        ``default_name`` names an outcome that has no name.
        """
        if rows.labels is not None:
            all_rows = RowSelection(rows.size, rows.labels)
            endog = None if endog is None else all_rows.match(endog, "endog")
            exog = all_rows.match(exog, "exog")
        outcome = _get_outcome_name(endog, default_name)
        if previous_design is None:
            if isinstance(exog, pd.Series):
                exog = exog.to_frame("x1" if exog.name is None else exog.name)
            return cls(endog, exog, outcome, None, is_categorical)
        design = previous_design.to_array_design()
        assert isinstance(design, ArrayDesign)
        if (exog.shape[1] if exog.ndim == 2 else 1) != len(design.names):
            raise previous_design.build_mismatch_error()
        try:
            exog = design.select_columns(exog)
        except GMEError as error:
            raise GMEError(f"{previous_design.build_mismatch_error()} {error}") from error
        outcome = outcome and (design.outcome or outcome)
        return cls(endog, exog, outcome, design, is_categorical or design.outcome_levels is not None)

    def read_endog(self, rows: RowSelection) -> pd.Series:
        return normalize_dtype(rows.take(pd.Series(self._endog)))

    def read_numeric_endog(self, rows: RowSelection) -> Array:
        return series_to_floats(self.read_endog(rows), f"The outcome {self.outcome!r}")

    def _read_floats(self, rows: RowSelection) -> tuple[Array | None, Array]:
        """Return the outcome, or None if it is categorical, and the matrix, as float64 on all input rows."""
        if self._float_arrays is None:
            endog = None if self._is_categorical else self._endog
            exog = self._exog
            if rows.mask is not None and not (isinstance(exog, np.ndarray) and exog.dtype != object):
                exog = pd.DataFrame(exog).apply(normalize_dtype_where, args=(rows.mask,))
            if type(endog) is np.ndarray and endog.dtype.kind in "biuf":
                endog = endog.astype(np.float64)
            elif endog is not None:
                endog = normalize_dtype_where(pd.Series(endog), rows.mask)
                endog = np.array(series_to_floats(endog, f"The outcome {self.outcome!r}"))
            matrix = _to_matrix(exog)
            # Results read their rows lazily, by when the caller may have reused the array.
            if matrix.size <= MAX_COPIED_CELLS:
                matrix = finite_check_values = np.array(matrix, order="C")
            else:
                matrix = to_kernel_array(matrix)
                self._checksum = Checksum.from_matrix(matrix)
                finite_check_values = self._checksum.sums
            self._float_arrays = endog, matrix
            self._is_finite = _is_all_finite(finite_check_values) and (endog is None or _is_all_finite(endog))
        return self._float_arrays

    def _get_names(self, matrix: Array) -> list[str]:
        if self._design is not None:
            return self._design.names
        return (
            _make_default_names(matrix)
            if isinstance(self._exog, np.ndarray)
            else _get_column_names(self._exog)
        )

    def find_missing(self, rows: RowSelection) -> dict[str, Array]:
        endog, matrix = self._read_floats(rows)
        missing_masks = {}
        if not self._is_finite:
            nan_mask = np.isnan(matrix := rows.take(matrix))
            names = self._get_names(matrix[~nan_mask.any(axis=1)])
            missing_masks = {
                names[column_index]: nan_mask[:, column_index]
                for column_index in np.flatnonzero(nan_mask.any(axis=0))
            }
        if self.outcome is not None and (self._is_categorical or not self._is_finite):
            endog_missing_mask = (
                np.asarray(self.read_endog(rows).isna()) if endog is None else np.isnan(rows.take(endog))
            )
            if endog_missing_mask.any():
                missing_masks[self.outcome] = endog_missing_mask | missing_masks.get(self.outcome, False)
        return missing_masks

    def build_block(self, rows: RowSelection, required_mask: Array | None) -> Block:
        required_rows = rows.narrow(required_mask)
        endog, matrix = self._read_floats(required_rows)
        endog = None if endog is None else rows.take(endog)
        matrix = rows.take(matrix)
        design = self._design
        if design is None:
            names = self._get_names(
                matrix if required_mask is None or self._is_finite else matrix[required_mask]
            )
            design = ArrayDesign(names, self.outcome, None, not isinstance(self._exog, np.ndarray))
        if self._is_categorical and self.outcome is not None:
            codes, levels = encode_outcome(
                self.read_endog(required_rows), design.outcome_levels, f"The outcome {self.outcome!r}"
            )
            endog = expand_rows(codes, required_mask)
            design = replace(design, outcome_levels=levels)
        if not self._is_finite:
            _validate_no_infinity(
                matrix if required_mask is None else matrix[required_mask], design.names, required_rows.names
            )
            if endog is not None:
                values = endog if required_mask is None else endog[required_mask]
                validate_finite(
                    np.isinf(values), values, f"The outcome {self.outcome!r}", required_rows.names
                )
            if required_mask is not None:
                matrix = np.where(np.isfinite(matrix).all(axis=1, keepdims=True), matrix, np.nan)
                endog = None if endog is None else np.where(np.isfinite(endog), endog, np.nan)
        is_rounded = None
        if (float32_mask := find_float32_columns(self._exog)) is not None:
            row_indexer = slice(None) if required_mask is None else required_mask
            matrix = matrix.copy()
            is_rounded = find_rounded_columns(matrix[row_indexer], float32_mask)
            matrix[row_indexer] = restore_collinearity(matrix[row_indexer], is_rounded)
        is_shared = self._float_arrays is not None and matrix is self._float_arrays[1]
        if is_shared and self._checksum is not None and not self._is_finite:
            matrix = matrix.copy()
            is_shared = False
        return Block(design, endog, matrix, self._checksum if is_shared else None, is_rounded)


def to_row_data(values: Any, parameter_name: str) -> Any:
    """Convert data with an entry for each row to a pandas object or a plain array."""
    values = _convert_if_labelled(values)
    if type(values) is not np.ndarray:
        if isinstance(values, pd.Series | pd.DataFrame):
            return values
        if hasattr(values, "toarray") or isinstance(values, np.ma.MaskedArray):
            return _to_matrix(values)
        if isinstance(values, pd.api.extensions.ExtensionArray | pd.Index):
            return pd.Series(values)
        try:
            array = np.asarray(values)
        except ValueError as error:
            raise GMEError(f"The rows of {parameter_name} differ in length.") from error
        values = np.array(values, dtype=object) if array.dtype.kind == "U" else array
    if values.ndim == 0:
        raise GMEError(
            f"{parameter_name} must have one entry for each row, but is the scalar {values.item()!r}."
        )
    return values


def _convert_if_labelled(values: Any) -> Any:
    """Convert tables and polars columns to pandas, and return anything else unchanged."""
    if type(values) is np.ndarray and values.dtype.names is None:
        return values
    if is_table(values):
        return to_frame(values)
    return from_polars(values) if is_polars(values) else values


def _to_matrix(exog: Any) -> Array:
    if hasattr(exog, "toarray"):
        validate_memory_use(
            "exog, made dense,", exog.shape[0], exog.shape[1], "Give the rows in parts to update."
        )
    matrix = to_float_array(exog, "exog")
    if matrix.ndim == 1:
        return matrix[:, None]
    if matrix.ndim != 2 or not matrix.shape[1]:
        raise GMEError(f"exog must be a matrix with at least one column, but its shape is {matrix.shape}.")
    return matrix


def _is_all_finite(values: Array) -> bool:
    """Test in one BLAS pass, without a temporary. Overflow gives False, after which callers check exactly."""
    return math.isfinite(np.vdot(values, values))


def _validate_no_infinity(matrix: Array, names: list[str], index: Any) -> None:
    infinite_mask = np.isinf(matrix)
    for column_index in np.flatnonzero(infinite_mask.any(axis=0)):
        validate_finite(
            infinite_mask[:, column_index], matrix[:, column_index], f"Column {names[column_index]!r}", index
        )


def _get_column_names(frame: pd.DataFrame) -> list[str]:
    names = [str(label) for label in frame.columns.tolist()]
    if len(set(names)) < len(names):
        duplicate_name = next(name for name in names if names.count(name) > 1)
        raise GMEError(f"exog has several columns named {duplicate_name!r}. Column names must be unique.")
    return names


def _get_outcome_name(endog: Any, default_name: str = "y") -> str | None:
    if endog is None:
        return None
    name = (
        endog.columns[0]
        if isinstance(endog, pd.DataFrame) and endog.shape[1]
        else getattr(endog, "name", None)
    )
    return default_name if name is None or name == "" else str(name)


def _make_default_names(matrix: Array) -> list[str]:
    """Return statsmodels' names: x1, x2, ..., with ``const`` for a constant column, preferably of ones."""
    names = [f"x{column_index}" for column_index in range(1, matrix.shape[1] + 1)]
    if len(matrix):
        first_row = matrix[0].tolist()
        middle_row = matrix[len(matrix) // 2].tolist()
        last_row = matrix[-1].tolist()
        candidates = [
            column_index
            for column_index, value in enumerate(first_row)
            if value and value == middle_row[column_index] == last_row[column_index]
        ]
        for column_index in sorted(candidates, key=lambda column_index: first_row[column_index] != 1):
            if not np.count_nonzero(matrix[:, column_index] != first_row[column_index]):
                return [*names[:column_index], "const", *names[column_index:-1]]
    return names
