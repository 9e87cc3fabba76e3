"""The schemas of saved records, which must not lose a field silently."""

import dataclasses
import pkgutil
from importlib import import_module

import pytest

from gmeest.io import states
from gmeest.io.records import Schema
from gmeest.io.states.fits import FitCodec

# The fields that are not saved, by tag. A new field needs a saved key and a migration, or an entry here.
UNSAVED_FIELDS = {
    # ModelDefinition.assemble derives these from the designs and the constraints.
    "model_definition": {"layout"},
    "support_spec": {"column_roles", "restrictions", "convex"},
    # The chain sets these for each problem.
    "equation_summary": {"weight", "covariance", "robust_covariance"},
    # Only a temporary refit sets this.
    "selection_nuisance": {"fixed_params"},
    # A learning path reads these once, while it fits.
    "uncertainty": {"previous_draws"},
}
MODULE_VALUES = [
    value
    for module in pkgutil.iter_modules(states.__path__)
    for value in vars(import_module(f"{states.__name__}.{module.name}")).values()
]
CODECS = [value.codec for value in MODULE_VALUES if isinstance(value, FitCodec)]
SCHEMAS = {
    schema
    for schema in [*MODULE_VALUES, *(schema for codec in CODECS for schema in codec.schemas)]
    if isinstance(schema, Schema)
}


@pytest.mark.parametrize(
    "schema", sorted(SCHEMAS, key=lambda schema: schema.tag), ids=lambda schema: schema.tag
)
def test_schema_lists_every_field(schema):
    fields = {field.name for field in dataclasses.fields(schema.record_class) if field.init}
    expected = fields - UNSAVED_FIELDS.get(schema.tag, set())
    assert sorted(schema.fields_by_key.values()) == sorted(expected)


def test_each_tag_has_one_schema():
    tags = [schema.tag for schema in SCHEMAS]
    assert sorted(tags) == sorted(set(tags))
    assert set(tags) >= UNSAVED_FIELDS.keys()


def test_only_optional_keys_may_be_absent():
    record_class = dataclasses.make_dataclass("Record", [("first", int, 1), ("second", int, 2)])
    schema = Schema("record", record_class, "first other?=second")
    assert schema.encode(record_class(3, 4)) == {"first": 3, "other": 4}
    assert schema.decode({"first": 3, "other": 4}) == record_class(3, 4)
    assert schema.decode({"first": 3}) == record_class(3, 2)
    with pytest.raises(KeyError, match="first"):
        schema.decode({"other": 4})
