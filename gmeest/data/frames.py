"""Conversion of tables to pandas frames, and of their columns to a few standard dtypes."""

import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError, build_unknown_name_error

_COPIES_ON_WRITE = int(pd.__version__.partition(".")[0]) >= 3
_SIGN_PATTERN = r"[-+\u2212$\u00a2-\u00a5\u20a0-\u20bf\s]*"
_NUMBER_PATTERN = re.compile(
    rf"\(?{_SIGN_PATTERN}[.,]?\d[\d.,'_\s]*([eE][-+]?\d+)?[%$\u00a2-\u00a5\u20a0-\u20bf\s]*\)?"
)
_MISSING_VALUE_MARKERS = {"", ".", "..", "-", "--", "?", "na", "n/a", "#n/a", "nan", "null", "missing"}


def is_polars(data: Any) -> bool:
    return type(data).__module__.startswith("polars.")


def is_dask_frame(data: Any) -> bool:
    """Return whether ``data`` is a Dask DataFrame, without importing Dask."""
    return hasattr(type(data), "to_delayed") and hasattr(type(data), "groupby") and data.ndim == 2


def is_table(data: Any) -> bool:
    """Return whether ``data`` has named columns."""
    if isinstance(data, np.ndarray | pd.Series):  # a Series would look "columns" up in its index
        return bool(_get_field_names(data))
    return isinstance(data, Mapping) or hasattr(data, "columns")


def _get_field_names(data: Any) -> Any:
    return data.dtype.names if isinstance(data, np.ndarray) else None


def to_frame(data: Any) -> pd.DataFrame:
    """Convert a pandas, polars or Arrow table, a record array or a dict of columns to a DataFrame."""
    if isinstance(data, pd.DataFrame):
        return data
    if is_dask_frame(data):
        raise GMEError(
            "data is a Dask DataFrame, which only gmeest.learn reads, one partition at a time. Use that, or "
            "pass data.compute()."
        )
    if is_polars(data) and hasattr(data, "lazy"):
        return pd.DataFrame({series.name: from_polars(series) for series in data.lazy().collect()})
    if isinstance(data, Mapping) or _get_field_names(data):
        try:
            return pd.DataFrame(dict(data) if isinstance(data, Mapping) else data)
        except ValueError as error:
            raise GMEError(f"The data's columns must be 1-d and of one length: {error}.") from error
    if hasattr(data, "to_pandas") and hasattr(data, "columns"):
        return data.to_pandas()
    raise GMEError(f"data must be a DataFrame or a dict of columns; got {type(data).__name__}.")


def copy_frame(frame: Any) -> Any:
    """Return a copy of a frame or Series that is independent of it. From pandas 3 on, the copy is lazy."""
    return frame.copy(deep=not _COPIES_ON_WRITE)


def to_row_frame(data: Any) -> pd.DataFrame:
    """As `to_frame`, but a Series or a dict of scalars is one row, and a list of dicts is several."""
    if isinstance(data, pd.Series):
        return pd.DataFrame([data.to_dict()], index=[0 if data.name is None else data.name])
    if isinstance(data, Mapping) and all(np.ndim(value) == 0 for value in data.values()):
        return pd.DataFrame([dict(data)])
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return pd.DataFrame(data)
    return to_frame(data)


def from_polars(series: Any) -> pd.Series:
    """Convert a polars column to pandas without pyarrow, which polars' conversion requires."""
    dtype_name = type(series.dtype).__name__
    if dtype_name in ("Enum", "Categorical"):
        levels = series.dtype.categories.to_list() if dtype_name == "Enum" else None
        return pd.Series(pd.Categorical(series.to_list(), categories=levels), name=series.name)
    if dtype_name in ("Int64", "UInt64") and series.null_count():
        return pd.Series(series.to_list(), dtype=dtype_name, name=series.name)
    has_numpy_dtype = dtype_name.startswith(
        ("Int", "UInt", "Float", "String", "Boolean")
    ) and not dtype_name.endswith("128")
    return pd.Series(series.to_numpy() if has_numpy_dtype else series.to_list(), name=series.name)


def get_column(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """Return the column ``name`` unconverted. Raise if it is absent or duplicated."""
    if name not in frame.columns:
        raise build_unknown_name_error("column", name, frame.columns)
    values = frame[name]
    if values.ndim > 1:
        raise GMEError(f"The data has {values.shape[1]} columns named {name!r}. Rename or drop all but one.")
    return values


def normalize_dtype(values: pd.Series) -> pd.Series:
    """Convert to float64, int64, bool (``boolean`` with missing values), datetime, categorical or text."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype | pd.StringDtype) or dtype in (np.float64, np.int64, np.bool_):
        return values
    if isinstance(dtype, pd.ArrowDtype) and dtype.name.startswith("dictionary"):
        return values.array.__arrow_array__().to_pandas().set_axis(values.index)
    kind = dtype.kind
    if kind in "OUS":
        values = values.astype(object)
        kind = _infer_dtype_kind(values)
    if kind == "b":
        return values.astype("boolean" if values.hasnans else bool)
    if (
        kind in "iu"
        and not values.hasnans
        and (values.empty or -(2**63) <= values.min() <= values.max() < 2**63)
    ):
        return pd.Series(values.to_numpy(dtype=np.int64), index=values.index)
    if kind in "iuf":
        return pd.Series(values.to_numpy(dtype=np.float64, na_value=np.nan), index=values.index)
    return pd.to_datetime(values) if kind == "M" and values.dtype == object else values


def is_changed_by_float64(values: pd.Series) -> bool:
    """Return whether comparisons differ after a cast to float64: for float32, and integers beyond 2**53."""
    if values.dtype.kind == "f":
        return getattr(values.dtype, "itemsize", 8) < 8
    if values.dtype.kind in "iu" and values.dtype != np.int64 and values.count():
        return max(-int(values.min()), int(values.max())) > 2**53
    return False


def normalize_dtype_losslessly(values: pd.Series, required_mask: Array | None = None) -> pd.Series:
    """As `normalize_dtype_where`, but float32 stays float32, and integers beyond 2**53 stay integers."""
    if values.dtype == object and pd.api.types.infer_dtype(values, skipna=True) == "integer":
        with suppress(OverflowError, TypeError):  # integers beyond 64 bits become floats
            values = values.astype("Int64")
    cleaned = normalize_dtype_where(values, required_mask)
    if cleaned.dtype != np.float64 or not is_changed_by_float64(values):
        return cleaned
    return cleaned.astype(np.float32) if values.dtype.kind == "f" else values


def normalize_dtype_where(values: pd.Series, required_mask: Array | None) -> pd.Series:
    """As `normalize_dtype`, with the dtype inferred from the rows in ``required_mask``.

    If those rows hold numbers, text in the other rows becomes NaN.
    """
    if required_mask is not None and values.dtype == object:
        non_missing = values[required_mask].dropna()
        if len(non_missing) and _infer_dtype_kind(non_missing) in "bif":
            values = values.where([isinstance(value, Real | Decimal | np.bool_) for value in values])
    return normalize_dtype(values)


def _infer_dtype_kind(values: pd.Series) -> str:
    """Return NumPy's ``dtype.kind`` for the values in an object column."""
    kind_by_inferred_type = {"boolean": "b", "integer": "i", "string": "O", "date": "M", "datetime64": "M"}
    inferred_type = pd.api.types.infer_dtype(values, skipna=True)
    if inferred_type in kind_by_inferred_type:
        return kind_by_inferred_type[inferred_type]
    return "f" if all(issubclass(kind, Real | Decimal) for kind in set(map(type, values.dropna()))) else "O"


def validate_categorical(values: pd.Series, description: str, advice: str = "") -> None:
    """Raise if normalized ``values`` would be misread as categories: dates, or numbers mixed with text.

    ``advice`` is appended to the last sentence of the error.
    """
    if values.dtype.kind in "biuf":
        return
    if isinstance(values.dtype, pd.CategoricalDtype):
        labels = [level for level in values.cat.categories.tolist() if isinstance(level, str)]
        codes = [level for level in values.cat.categories.tolist() if isinstance(level, Real)]
        if labels and codes:
            raise GMEError(
                f"{description} has both numbers and labels, such as {codes[0]!r} and {labels[0]!r}. "
                "Replace the labels by numbers, as pandas.read_stata does with "
                f"convert_categoricals=False{advice}."
            )
        return
    if values.dtype.kind == "c":
        raise GMEError(f"{description} holds complex numbers.")
    sampled_values = values.iloc[:: len(values) // 500 + 1].dropna().tolist()
    if values.dtype.kind in "mM" or (sampled_values and hasattr(sampled_values[0], "strftime")):
        raise GMEError(f"{description} holds dates or times. Convert them to numbers, such as years{advice}.")
    texts = [text for text in map(str, sampled_values) if text.strip().lower() not in _MISSING_VALUE_MARKERS]
    numeric_texts = [text for text in texts if _NUMBER_PATTERN.fullmatch(text)]
    if 2 * len(numeric_texts) > len(texts):
        malformed_texts = (
            text for text in map(str, values.dropna()) if not re.fullmatch(r"-?\d*\.?\d+", text)
        )
        raise GMEError(
            f"{description} holds numbers as text, such as {next(malformed_texts, numeric_texts[0])!r}. "
            f"Convert it with pandas.to_numeric{advice}."
        )


def series_to_floats(values: pd.Series, description: str) -> Array:
    """Convert to float64, with NaN for missing values and 0 or 1 for booleans. Raise for other types."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    values = normalize_dtype(values)
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "bif":
        return np.asarray(values.to_numpy(), dtype=np.float64)
    if values.dtype.kind == "b":
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    non_missing = values.dropna()
    if non_missing.empty:
        return np.full(len(values), np.nan)
    validate_categorical(non_missing, description)
    example = next(value for value in non_missing if not isinstance(value, Real | Decimal))
    raise GMEError(
        f"{description} must be numeric, but holds {example!r}. Code it as numbers, or as 0/1 columns."
    )


def to_finite_or_nan(values: Any) -> Array:
    """Convert to float64 without raising, with NaN for everything but finite numbers."""
    if isinstance(values, pd.Series) and values.dtype.kind not in "biuf":
        values = normalize_dtype_where(
            values.astype(object), np.array([isinstance(v, Real | Decimal) for v in values], bool)
        )
        values = values if values.dtype.kind in "biuf" else np.full(len(values), np.nan)
    floats = to_float_array(values, "A value")
    return np.where(np.isfinite(floats), floats, np.nan)


def frame_to_floats(frame: pd.DataFrame, description: str = "Column") -> Array:
    """Convert all columns to a float64 matrix, with NaN for missing values."""
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in frame.dtypes):
        return frame.to_numpy(dtype=np.float64)
    matrix = np.empty(frame.shape)
    for position, (name, values) in enumerate(frame.items()):
        matrix[:, position] = series_to_floats(values, f"{description} {name!r}")
    return matrix


def validate_finite(invalid_mask: Array, values: Array, description: str, index: pd.Index | None) -> None:
    """Raise if any entry of ``invalid_mask`` is true, reporting the first such value and its row label."""
    if invalid_mask.any():
        first_index = np.unravel_index(invalid_mask.argmax(), invalid_mask.shape)
        row_label = int(first_index[0]) if index is None else index[first_index[0]]
        raise GMEError(
            f"{description} is not finite in {len(np.unique(np.nonzero(invalid_mask)[0]))} of "
            f"{len(invalid_mask)} rows: it is {values[first_index]} in row {row_label}. Correct or drop "
            "those rows."
        )


def to_numeric_frame(data: Any) -> pd.DataFrame:
    """Convert a table to a float64 frame. Text, dates, infinities and duplicated names raise."""
    frame = to_frame(data)
    for name in frame.columns[frame.columns.duplicated()]:
        get_column(frame, name)
    matrix = frame_to_floats(frame)
    infinite_mask = np.isinf(matrix)
    for column_index in np.flatnonzero(infinite_mask.any(axis=0)):
        validate_finite(
            infinite_mask[:, column_index],
            matrix[:, column_index],
            f"Column {frame.columns[column_index]!r}",
            frame.index,
        )
    return pd.DataFrame(matrix, index=frame.index, columns=frame.columns, copy=True)


def to_float_array(values: Any, description: str) -> Array:
    """Convert an array-like to float64 in its own shape, with NaN for missing values.

    A float64 array is not copied.
    """
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values.astype(np.float64, copy=False)
    if isinstance(values, pd.Series):
        return series_to_floats(values, description)
    if is_table(values):
        return frame_to_floats(to_frame(values), f"{description} column")
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), np.nan, to_float_array(np.asarray(values), description))
    try:
        array = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
    except ValueError as error:
        raise GMEError(f"The rows of {description} differ in length.") from error
    if array.ndim == 2 and array.dtype.kind not in "biuf":
        return frame_to_floats(pd.DataFrame(array), f"{description} column")
    return series_to_floats(pd.Series(array.ravel()), description).reshape(array.shape)
