"""The saved state of `Design` and `StoredValue`, in the schema of docs/file-format.md.

`gmeest.data.formula` imports patsy, so it is imported only for a design that has a formula.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from gmeest.data.arrays import ArrayDesign
from gmeest.data.design import Design
from gmeest.data.stored import PayloadType, SerializedValue, StoredValue
from gmeest.errors import GMEError

if TYPE_CHECKING:
    from gmeest.data.formula.design import FormulaDesign

_PAYLOAD_KEYS = {
    PayloadType.CONSTANT: "value",
    PayloadType.MODULE_NAME: "module",
    PayloadType.PICKLE: "pickle",
    PayloadType.ERROR_MESSAGE: "failure",
}


def encode_design(design: Design) -> dict[str, Any]:
    """Return the saved state of ``design``."""
    state = {
        "formula": design.formula,
        "columns": list(design.names),
        "named_by_user": design.labelled,
        "outcome": design.outcome,
        "categories": _encode_levels(design.outcome_levels),
    }
    if design.formula is None:
        return state
    return state | _encode_formula(design)


def decode_design(state: Mapping[str, Any]) -> Design:
    """Return the design that `encode_design` saved as ``state``."""
    outcome_levels = None if state["categories"] is None else list(state["categories"])
    array_design = ArrayDesign(
        list(state["columns"]), state["outcome"], None, state["named_by_user"], outcome_levels=outcome_levels
    )
    if state["formula"] is None:
        return array_design
    return _decode_formula(array_design, state)


def encode_stored(stored: StoredValue) -> dict[str, Any]:
    """Return the saved state of a user's function, module or constant."""
    serialized = stored.serialize()
    state = {"name": stored.name, _PAYLOAD_KEYS[serialized.payload_type]: serialized.payload}
    if serialized.payload_type is PayloadType.PICKLE:
        state["python"] = serialized.python_version
    if serialized.data_description:
        state["holds_rows"] = serialized.data_description
    return state


def decode_stored(state: Mapping[str, Any]) -> StoredValue:
    """Return the value that `encode_stored` saved as ``state``. No code is run before `StoredValue.get`."""
    payload_type = next(payload_type for payload_type, key in _PAYLOAD_KEYS.items() if key in state)
    payload = state[_PAYLOAD_KEYS[payload_type]]
    serialized = SerializedValue(payload_type, payload, state.get("python"), state.get("holds_rows"))
    return StoredValue.from_serialized(state["name"], serialized)


def validate_no_stored_rows(state: Any) -> None:
    """Raise if any stored value within the nested ``state`` contains rows of data."""
    if isinstance(state, dict) and isinstance(state.get("holds_rows"), str):
        raise GMEError(
            f"{state['name']!r} is stored with the values that it reads, among them {state['holds_rows']}, "
            "so the file would contain data. Pass it columns as arguments, or only the numbers that it "
            "needs; or save with remove_data=False."
        )
    if isinstance(state, dict | list | tuple):
        for child in state.values() if isinstance(state, dict) else state:
            validate_no_stored_rows(child)


def _encode_levels(levels: list[Any] | None) -> pd.Index | None:
    """Return ``levels`` as an object index, in which the archive takes labels of any type."""
    return None if levels is None else pd.Index(levels, dtype=object, tupleize_cols=False)


def _encode_formula(design: Design) -> dict[str, Any]:
    from gmeest.data.formula.design import FormulaDesign

    assert isinstance(design, FormulaDesign)
    return {
        "data_columns": dict(design.scope.columns),
        "values": list(map(encode_stored, design.scope.constants.values())),
        "callables": list(map(encode_stored, design.scope.functions.values())),
        "expressions": {
            code: {
                "categories": _encode_levels(design.levels.get(code)),
                "stateful_calls": [
                    _convert_attributes(call, encode_stored) for call in factor_state.transforms
                ],
                "sample_statistics": dict(factor_state.statistics),
                "reads_other_rows": not factor_state.is_row_wise,
                "sample_hash": factor_state.digest,
            }
            for code, factor_state in design.factor_states.items()
        },
        "products": [
            [
                {
                    "expression": coding.factor,
                    "column_endings": list(coding.suffixes),
                    "contrasts": coding.matrix,
                    "dummies": coding.indicators,
                    "dummy_mark": coding.prefix,
                }
                for coding in subterm
            ]
            for subterm in design.blocks
        ],
    }


def _decode_formula(array_design: Design, state: Mapping[str, Any]) -> "FormulaDesign":
    from gmeest.data.formula.coding import Coding
    from gmeest.data.formula.design import FormulaDesign
    from gmeest.data.formula.evaluation import FactorState
    from gmeest.data.formula.scope import Scope

    constants = {item["name"]: decode_stored(item) for item in state["values"]}
    functions = {item["name"]: decode_stored(item) for item in state["callables"]}
    expressions = state["expressions"].items()
    factor_states = {
        code: FactorState(
            [_convert_attributes(call, decode_stored) for call in item["stateful_calls"]],
            dict(item["sample_statistics"]),
            not item["reads_other_rows"],
            item["sample_hash"],
        )
        for code, item in expressions
    }
    subterms = [
        [
            Coding(
                item["expression"],
                item["column_endings"],
                item["dummies"],
                item["contrasts"],
                item["dummy_mark"],
            )
            for item in product
        ]
        for product in state["products"]
    ]
    return FormulaDesign(
        array_design.names,
        array_design.outcome,
        state["formula"],
        True,
        Scope(dict(state["data_columns"]), constants, functions),
        factor_states,
        {code: list(item["categories"]) for code, item in expressions if item["categories"] is not None},
        subterms,
        outcome_levels=array_design.outcome_levels,
    )


def _convert_attributes(transform_state: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply ``convert`` to the attributes of a user's transform, its only entry that is not a plain value."""
    return {key: convert(value) if key == "attributes" else value for key, value in transform_state.items()}
