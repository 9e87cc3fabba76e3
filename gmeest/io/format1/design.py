"""Format 1 to format 2 for a design. Format 1 has the raw attributes of patsy's stateful transforms."""

from typing import Any

import numpy as np

from gmeest.data.stored import StoredValue
from gmeest.errors import GMEError
from gmeest.io.designs import (
    decode_stored,
    encode_stored,
)


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a design."""
    design = {
        "formula": state["formula"],
        "columns": state["names"],
        "named_by_user": state.get("labelled", True),
        "outcome": state["outcome"],
        "categories": None,
    }
    if state["formula"] is None:
        return design
    transforms = {item["name"]: item for item in state["learnt"]}
    expressions = [
        *filter(None, [state["outcome"]]),
        *(part["factor"] for parts in state["blocks"] for part in parts),
    ]
    return design | {
        "data_columns": state["scope"]["columns"],
        "values": list(map(_convert_stored_value, state["scope"]["read"])),
        "callables": list(map(_convert_stored_value, state["scope"]["called"])),
        "expressions": {
            code: {
                "categories": state["levels"].get(code),
                "stateful_calls": _convert_stateful_calls(transforms[code]) if code in transforms else [],
                "sample_statistics": {},
                "reads_other_rows": not code.isidentifier(),
                "sample_hash": None,
            }
            for code in expressions
        },
        "products": [
            [
                {
                    "expression": part["factor"],
                    "column_endings": part["suffixes"],
                    "contrasts": part["matrix"],
                    "dummies": part["indicators"],
                    "dummy_mark": part["prefix"],
                }
                for part in parts
            ]
            for parts in state["blocks"]
        ],
    }


def _convert_stored_value(item: dict[str, Any]) -> dict[str, Any]:
    return item | {"holds_rows": "a DataFrame"} if b"DataFrame" in item.get("pickle", b"") else item


def _convert_stateful_calls(item: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        calls = decode_stored(item).get()
    except GMEError as error:  # a user-defined transform; the error is raised on first use
        return [{"attributes": {"name": item["name"], "failure": str(error.__cause__)}}]
    return [_convert_stateful_call(item["name"], attributes) for attributes in calls]


def _convert_stateful_call(name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    custom = {"attributes": encode_stored(StoredValue(name, attributes))}
    if attributes.keys() == {"_sum", "_count"}:
        return {"mean": np.asarray(attributes["_sum"]) / attributes["_count"], "scale": 1.0}
    if attributes.keys() == {"mean", "scale"}:
        return attributes | custom  # a user-defined transform may have the same attributes
    if attributes.keys() == {"_degree", "_all_knots"}:
        return {"knots": attributes["_all_knots"]}
    if attributes.keys() == {"_name", "_cyclic", "_all_knots", "_constraints"}:
        return {"knots": attributes["_all_knots"], "constraints": attributes["_constraints"]}
    return {"constraints": attributes["_constraints"]} if attributes.keys() == {"_constraints"} else custom
