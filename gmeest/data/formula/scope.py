"""Resolution of a formula's names to columns of the data or to values in the caller's scope."""

import builtins
import copy
import unicodedata
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import patsy.builtins

from gmeest.data.formula.syntax import compile_expression
from gmeest.data.stored import StoredValue, is_plain
from gmeest.errors import GMEError, build_unknown_name_error

_BUILTINS = {
    **vars(builtins),
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__},
    "np": np,
    "pd": pd,
}
# Hints for the function names of R and Stata.
_HINTS = dict.fromkeys(["factor", "as_factor", "ordered"], "C") | {
    "ns": "cr",
    "ln": "Write np.log(x).",
    "ifelse": "Write np.where(condition, a, b).",
    "lag": "Write x.shift(1), or in a panel x.groupby(unit).shift(1).",
    "poly": "Write the powers, as in x + I(x**2).",
    "relevel": "Write C(g, Treatment('level')).",
    "offset": "Pass offset= to GeneralizedLinearGME, or in a linear model write I(y - z) ~ x.",
}


@dataclass(frozen=True)
class Scope:
    """The bindings of a formula's names. ``columns`` maps a name to the data's column label."""

    columns: dict[Hashable, Hashable]
    constants: dict[Hashable, StoredValue]
    functions: dict[str, StoredValue]

    @classmethod
    def resolve(cls, codes: Iterable[str], frame: pd.DataFrame, env: Any) -> tuple["Scope", dict[Any, Any]]:
        """Return the scope of the expressions ``codes``, and the row-wise arrays that they read from ``env``.

        Those arrays are data, so the scope does not store them.
        """
        scope = cls({}, {}, {})
        external_columns = {}
        row_count = len(frame)
        for code in codes:
            expression = compile_expression(code)
            for name in expression.function_names:
                if name in env and callable(env[name]) and env[name] is not _BUILTINS.get(name):
                    scope.functions[name] = StoredValue(name, env[name], row_count)
                elif name not in _BUILTINS:
                    hints = {name: f"Write np.{name}."} if callable(vars(np).get(name)) else {}
                    raise build_unknown_name_error("function", name, patsy.builtins.__all__, hints | _HINTS)
            names = {
                key: _evaluate_quoted_name(expression.quoted_arguments[key], env)
                if key in expression.quoted_arguments
                else key
                for key in expression.variable_names
            }
            labels = {key: _find_column_label(name, frame) for key, name in names.items()}
            scope.columns.update({key: label for key, label in labels.items() if label is not None})
            reads_no_column = all(label is None for label in labels.values())
            for key in (key for key, label in labels.items() if label is None):
                name = str(names[key])
                if (
                    name in env
                    and name not in expression.keyword_value_names
                    and _is_row_data(env[name], row_count, reads_no_column)
                ):
                    scope.columns[key] = name
                    external_columns[name] = env[name]
                elif expression.is_bare_name or (name not in env and key not in _BUILTINS):
                    raise _build_unknown_column_error(names[key], code, frame)
                elif name in env:
                    value = copy.deepcopy(env[name]) if is_plain(env[name]) else env[name]
                    scope.constants[key] = StoredValue(str(key), value, row_count)
        return scope, external_columns

    def labels(self, code: str) -> list[Hashable]:
        """Return the labels of the data's columns that an expression reads."""
        return list(
            dict.fromkeys(
                self.columns[name] for name in compile_expression(code).variable_names if name in self.columns
            )
        )

    def get_constant(self, name: Hashable) -> Any:
        return self.constants[name].get() if name in self.constants else _BUILTINS[str(name)]

    def get_function(self, name: str) -> Any:
        return self.functions[name].get() if name in self.functions else _BUILTINS[name]


def _evaluate_quoted_name(argument: str, env: Any) -> Hashable:
    """Return the column name in ``Q(argument)``. Later assignments do not change it."""
    try:
        name = eval(argument, {}, ChainMap({}, env))
        hash(name)
    except Exception as error:
        raise GMEError(f"Cannot determine which column Q({argument}) names: {error}.") from error
    return name


def _find_column_label(name: Hashable, frame: pd.DataFrame) -> Hashable | None:
    """Return the column label for ``name``, or None.

    Python applies NFKC to identifiers, and pandas does not.
    """
    if name in frame.columns:
        return name
    if str(name).isascii():
        return None
    return next((label for label in frame.columns if unicodedata.normalize("NFKC", str(label)) == name), None)


def _is_row_data(value: Any, row_count: int, allow_lists: bool) -> bool:
    shape = (len(value),) if allow_lists and isinstance(value, list) else getattr(value, "shape", None)
    return isinstance(shape, tuple) and shape[:1] == (row_count,)


def _build_unknown_column_error(name: Any, code: str, frame: pd.DataFrame) -> GMEError:
    hints: Mapping[str, str] = {}
    if name in frame.index.names:
        hints = {name: "It is a level of the index: call reset_index() on the data."}
    for label in map(str, frame.columns):
        if label.startswith(f"{name}.") and label in code:
            hints = {name: f"Write the column {label!r} as Q({label!r})."}
    return build_unknown_name_error("column", name, frame.columns, hints)
