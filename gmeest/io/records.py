"""Conversions between records and plain values, by tables that hold every saved key."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from gmeest.errors import GMEError

State: TypeAlias = dict[str, Any]
TYPE_KEY = "__type__"


@dataclass(frozen=True)
class Schema:
    """The saved form of a record: a dict with ``tag`` under `TYPE_KEY`, and a key for each saved field.

    Attributes
    ----------
    tag : str
    record_class : type
    keys : str
        Separated by spaces. ``key=field`` saves a field under another key. Omitted fields have defaults.
        A key that ends in ``?`` may be absent from a file, and its field then has its default.
    """

    tag: str
    record_class: type
    keys: str = ""

    @property
    def fields_by_key(self) -> dict[str, str]:
        """The field behind each saved key."""
        items = self.keys.replace("?", "").split()
        return {item.partition("=")[0]: item.rpartition("=")[2] for item in items}

    def encode(self, record: Any) -> State:
        """Return the record's values by key."""
        return {key: getattr(record, field) for key, field in self.fields_by_key.items()}

    def decode(self, values: State) -> Any:
        """Return the record with these ``values`` by key."""
        optional_keys = {item.partition("?")[0] for item in self.keys.split() if "?" in item}
        absent_keys = optional_keys - values.keys()
        return self.record_class(
            **{field: values[key] for key, field in self.fields_by_key.items() if key not in absent_keys}
        )


@dataclass(frozen=True)
class Converter:
    """Like a `Schema`, for a class whose saved values are not its fields. They may hold further records."""

    tag: str
    record_class: type
    encode: Callable[[Any], State]
    decode: Callable[[State], Any]


class Codec:
    """Converts nested dicts, lists, tuples and the records of some schemas."""

    def __init__(self, schemas: Iterable[Schema | Converter]) -> None:
        self.schemas = tuple(schemas)
        self._by_class = {schema.record_class: schema for schema in self.schemas}
        self._by_tag = {schema.tag: schema for schema in self.schemas}

    def encode(self, value: Any) -> Any:
        """Return ``value`` with each record replaced by its saved form."""
        schema = self._by_class.get(type(value))
        if schema is None:
            return _map_items(self.encode, value)
        return {TYPE_KEY: schema.tag, **_map_items(self.encode, schema.encode(value))}

    def decode(self, value: Any) -> Any:
        """Return the value that `encode` converted to ``value``."""
        decoded = _map_items(self.decode, value)
        if not isinstance(decoded, dict) or TYPE_KEY not in decoded:
            return decoded
        tag = decoded.pop(TYPE_KEY)
        if tag not in self._by_tag:
            raise GMEError(
                f"The file holds a record of type {tag!r}, which this version cannot open. Upgrade gmeest."
            )
        return self._by_tag[tag].decode(decoded)


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: function(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    return value
