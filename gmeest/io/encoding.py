"""Encoding of a state as JSON and a list of arrays, so that a saved file names no gmeest class."""

import datetime as dt
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.stored import StoredValue
from gmeest.io.designs import (
    decode_stored,
    encode_stored,
)

# Smaller arrays of numbers share one member of the archive, as a member's headers cost more than they do.
_MAX_PACKED_BYTES = 16_384
# Types that round-trip through str. datetime subclasses date, so it must be tested before these.
_STRING_PARSERS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "date": (dt.date, dt.date.fromisoformat),
    "time": (dt.time, dt.time.fromisoformat),
    "decimal": (Decimal, Decimal),
}


class Encoder:
    """Converts values to JSON types. Any value other than a list or a scalar becomes ``{tag: parts}``."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.packed_bytes = bytearray()

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":
            return self._encode_array(value)
        tag, parts = _decompose_value(value)
        return {tag: self.encode(parts)}

    def _encode_array(self, array: Array) -> dict[str, Any]:
        if array.nbytes > _MAX_PACKED_BYTES or array.dtype.kind not in "biuf":
            self.arrays.append(array)
            return {"array": len(self.arrays) - 1}
        offset = len(self.packed_bytes)
        self.packed_bytes += array.tobytes()
        return {"packed": [offset, array.dtype.str, array.shape]}


def _decompose_value(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, Mapping):
        return "dict", [_wrap_labels(list(value)), list(value.values())]
    if isinstance(value, tuple):
        return "tuple", list(value)
    if isinstance(value, np.generic):
        return "scalar", [np.asarray(value)]
    if isinstance(value, bytes):
        return "bytes", [np.frombuffer(value, dtype=np.uint8)]
    if isinstance(value, np.ndarray):
        return "objects", [_wrap_labels(value.ravel().tolist()), value.shape]
    if isinstance(value, pd.Index):
        return _decompose_index(value)
    return _decompose_label(value)


def _decompose_label(value: Any) -> tuple[str, list[Any]]:
    if value is pd.NaT or value is pd.NA:
        return "gap", [value is pd.NaT]
    if isinstance(value, dt.datetime | dt.timedelta | pd.Period):
        return "first", [pd.Index([value])]
    if isinstance(value, pd.Interval):
        return "interval", [value.left, value.right, value.closed]
    for tag, (label_type, _) in _STRING_PARSERS.items():
        if isinstance(value, label_type):
            return tag, [str(value)]
    if isinstance(value, _OpaqueLabel):
        state = encode_stored(StoredValue("a label", value.label))
        if "failure" in state:
            raise TypeError(f"the label {value.label!r} is not a plain value, and {state['failure']}")
        return "stored", [state]
    raise TypeError(f"a {type(value).__name__} is not a plain value")


class _OpaqueLabel:
    """A label serialized through `StoredValue`, such as a time zone, frequency, UUID or enum member."""

    def __init__(self, label: Any) -> None:
        self.label = label


_ENCODABLE_LABEL_TYPES = (
    bytes,
    np.generic,
    dt.date,
    dt.time,
    dt.timedelta,
    Decimal,
    pd.Period,
    pd.Interval,
    type(pd.NA),
)


def _wrap_labels(labels: list[Any]) -> list[Any]:
    return list(map(_wrap_label, labels))


def _wrap_label(label: Any) -> Any:
    if isinstance(label, tuple):
        return tuple(map(_wrap_label, label))
    is_primitive = type(label) in (type(None), bool, int, float, str)
    return label if is_primitive or isinstance(label, _ENCODABLE_LABEL_TYPES) else _OpaqueLabel(label)


def _decompose_index(index: pd.Index) -> tuple[str, list[Any]]:
    if isinstance(index, pd.MultiIndex):
        return "multi", [list(index.levels), list(map(np.asarray, index.codes)), list(index.names)]
    if isinstance(index, pd.RangeIndex):
        return "range", [index.start, index.stop, index.step, index.name]
    if isinstance(index, pd.CategoricalIndex):
        return "categories", [np.asarray(index.codes), index.categories, bool(index.ordered), index.name]
    if isinstance(index, pd.DatetimeIndex):
        utc_index = index if index.tz is None else index.tz_convert(None)
        return "datetimes", [utc_index.to_numpy(), *_wrap_labels([index.tz, index.freq]), index.name]
    if isinstance(index, pd.TimedeltaIndex):
        return "timedeltas", [index.to_numpy(), *_wrap_labels([index.freq]), index.name]
    if isinstance(index, pd.PeriodIndex):
        return "periods", [index.asi8, _OpaqueLabel(index.freq), index.name]
    if isinstance(index, pd.IntervalIndex):
        return "intervals", [index.left, index.right, index.closed, index.name]
    if isinstance(index.dtype, np.dtype):
        return "index", [index.to_numpy(), str(index.dtype), index.name]
    # Arrow dtypes are loaded as the default pandas dtypes, so that the file opens without pyarrow.
    dtype = None if isinstance(index.dtype, pd.ArrowDtype) else str(index.dtype)
    return "index", [index.to_numpy(dtype=object), dtype, index.name]


def _build_datetime_index(values: Array, timezone: Any, freq: Any, name: Any) -> pd.Index:
    """``values`` are in UTC. In format 1, ``timezone`` is a name or an offset in seconds."""
    index = pd.DatetimeIndex(values, name=name)
    if isinstance(timezone, float):
        timezone = dt.timezone(dt.timedelta(seconds=timezone))
    if timezone is not None:
        index = index.tz_localize("UTC").tz_convert(timezone)
    return _restore_frequency(index, freq)


def _restore_frequency(index: pd.Index, freq: Any) -> pd.Index:
    """Set ``freq`` if ``index`` conforms to it. Format 1 stored only its name, which can be ambiguous."""
    with suppress(ValueError):
        return type(index)(index, freq=freq)
    return index


def _build_index(values: Array, dtype: str | None, name: Any) -> pd.Index:
    dtype = None if dtype == "str" else dtype  # use the installed pandas' default string dtype
    return pd.Index(values if dtype else values.tolist(), dtype=dtype, name=name, tupleize_cols=False)


_DECODERS: dict[str, Callable[..., Any]] = {
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "tuple": lambda *items: items,
    "scalar": lambda array: array[()],
    "bytes": lambda array: array.tobytes(),
    "objects": lambda items, shape: np.fromiter(items, dtype=object, count=len(items)).reshape(shape),
    "gap": lambda is_nat: pd.NaT if is_nat else pd.NA,
    "first": lambda index: index[0],
    "interval": pd.Interval,
    "stored": lambda state: decode_stored(state).get(),
    "multi": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "categories": lambda codes, levels, ordered, name: pd.CategoricalIndex(
        pd.Categorical.from_codes(codes, levels, ordered), name=name
    ),
    "datetimes": _build_datetime_index,
    "timedeltas": lambda values, freq, name: _restore_frequency(pd.TimedeltaIndex(values, name=name), freq),
    "periods": lambda ordinals, freq, name: pd.PeriodIndex.from_ordinals(ordinals, freq=freq, name=name),
    "intervals": lambda left, right, closed, name: pd.IntervalIndex.from_arrays(
        left, right, closed, name=name
    ),
    "index": _build_index,
} | {tag: parse for tag, (_, parse) in _STRING_PARSERS.items()}


def decode(node: Any, read_array: Callable[[int], Array], packed_bytes: bytes) -> Any:
    """Invert `Encoder.encode`. ``read_array`` returns the array with a given index."""
    if isinstance(node, list):
        return [decode(item, read_array, packed_bytes) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, parts),) = node.items()
    if tag == "array":
        return read_array(parts)
    if tag == "packed":
        offset, dtype, shape = parts
        return np.frombuffer(packed_bytes, dtype, math.prod(shape), offset).reshape(shape).copy()
    return _DECODERS[tag](*decode(parts, read_array, packed_bytes))
