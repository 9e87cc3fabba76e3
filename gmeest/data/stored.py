"""Serialization of a user's function, module or constant, so that another process can restore it."""

import importlib
import io
import pickle
import sys
import sysconfig
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from types import ModuleType
from typing import Any

import numpy as np

from gmeest.errors import GMEError

_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
_NOT_RESTORED = object()
_REGISTRY_LOCK = threading.Lock()
# Shorter lists and dicts occur among a function's own attributes, and are not treated as data.
_MIN_DATA_LENGTH = 32


class PayloadType(Enum):
    """The meaning of `SerializedValue.payload`."""

    CONSTANT = auto()
    MODULE_NAME = auto()
    PICKLE = auto()
    ERROR_MESSAGE = auto()


@dataclass(frozen=True)
class SerializedValue:
    """The serialized form of a `StoredValue` value."""

    payload_type: PayloadType
    payload: Any
    python_version: str | None = None  # required to load a pickle that contains bytecode
    data_description: str | None = None  # of any rows of data inside the value


class StoredValue:
    """A named value of any type that can be pickled and saved.

    Modules are stored by name, plain constants by value, installed functions by reference, and the user's
    functions as code, with the globals that they read. Nothing is restored before `get`, so a value that
    cannot be stored or restored raises only where it is needed.

    A table inside the value, or an array of ``row_count`` entries or more, is treated as rows of the data.
    """

    def __init__(self, name: str, value: Any, row_count: int = 100) -> None:
        self.name = name
        self._row_count = row_count
        self._value = value
        self._serialized: SerializedValue | None = None

    @classmethod
    def from_serialized(cls, name: str, serialized: SerializedValue) -> "StoredValue":
        """Return a value that is restored from ``serialized`` on first use."""
        stored = cls(name, _NOT_RESTORED)
        stored._serialized = serialized
        return stored

    def get(self) -> Any:
        """Return the value. Restoring a function runs saved code, as unpickling does."""
        if self._value is _NOT_RESTORED:
            try:
                self._value = _deserialize_value(self.serialize())
            except Exception as error:
                raise GMEError(
                    f"{self.name!r} is needed here, but cannot be restored: {error}. Fit the model again "
                    "where it is defined."
                ) from error
        return self._value

    def __call__(self, *arguments: Any) -> Any:
        """Call the stored function."""
        return self.get()(*arguments)

    def serialize(self) -> SerializedValue:
        """Return the form that `from_serialized` takes."""
        return self._serialized or _serialize_value(self._value, self._row_count)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredValue.from_serialized, (self.name, self.serialize())

    def __deepcopy__(self, memo: Any) -> "StoredValue":
        return self


def is_plain(value: Any) -> bool:
    """Return whether ``value`` consists only of numbers, strings, and containers or arrays of them."""
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    if type(value) is dict:
        return is_plain(list(value.items()))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return value.dtype.kind in "biufU"
    return value is None or type(value) in (bool, int, float, str, bytes)


def _serialize_value(value: Any, row_count: int) -> SerializedValue:
    if isinstance(value, ModuleType):
        return SerializedValue(PayloadType.MODULE_NAME, value.__name__)
    try:
        payload, data_description = _pickle_with_code(value, row_count)
    except Exception as error:
        return SerializedValue(PayloadType.ERROR_MESSAGE, f"it could not be stored ({error})")
    if is_plain(value):
        return SerializedValue(PayloadType.CONSTANT, value, None, data_description)
    # Only cloudpickle's constructors carry bytecode, which would crash another version of Python.
    python_version = _PYTHON_VERSION if b"cloudpickle" in payload else None
    return SerializedValue(PayloadType.PICKLE, payload, python_version, data_description)


def _describe_if_data(value: Any, row_count: int) -> str | None:
    """Return a description of ``value`` if it is a table or has at least ``row_count`` entries."""
    value_type = type(value)
    shape = getattr(value, "shape", None) if hasattr(value_type, "shape") else None
    if value_type in (list, dict):
        length = len(value)
        min_length = max(row_count, _MIN_DATA_LENGTH)
    elif isinstance(shape, tuple) and shape:
        length = shape[0]
        min_length = 1 if hasattr(value_type, "columns") else row_count
    else:
        return None
    return f"a {value_type.__name__} of {length:,} rows" if length >= min_length else None


def _pickle_with_code(value: Any, row_count: int) -> tuple[bytes, str | None]:
    """Return the pickle of ``value``, and a description of the first rows of data inside it, if any.

    Definitions in the user's module are pickled by value, as another script may be unable to import it.
    """
    import cloudpickle

    data_descriptions: list[str] = []

    class DataDetectingPickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> None:
            if not data_descriptions and (description := _describe_if_data(item, row_count)):
                data_descriptions.append(description)

    module = sys.modules.get(getattr(value, "__module__", None) or "")
    path = getattr(module, "__file__", None) or ""
    is_user_module = path and "-packages" not in path and not path.startswith(sysconfig.get_path("stdlib"))
    stream = io.BytesIO()
    with _REGISTRY_LOCK, ExitStack() as stack:
        if module and is_user_module and module.__name__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        DataDetectingPickler(stream).dump(value)
    return stream.getvalue(), data_descriptions[0] if data_descriptions else None


def _deserialize_value(serialized: SerializedValue) -> Any:
    if serialized.payload_type is PayloadType.CONSTANT:
        return serialized.payload
    if serialized.payload_type is PayloadType.MODULE_NAME:
        return importlib.import_module(serialized.payload)
    if serialized.payload_type is PayloadType.ERROR_MESSAGE:
        raise GMEError(serialized.payload)
    if serialized.python_version not in (None, _PYTHON_VERSION):
        raise GMEError(
            f"its code was stored by Python {serialized.python_version}, and this is {_PYTHON_VERSION}"
        )
    return pickle.loads(serialized.payload)
