"""Parse formulas in the manner of R's ``nls``, whose right sides are Python expressions.

Each largest subexpression that reads the data but no parameter becomes a column of an ordinary design. The
shared reader then evaluates it once, and handles its missing values, new rows and marginal effects.
"""

import ast
import builtins
import copy
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from gmeest.data.frames import get_column
from gmeest.data.stored import StoredValue, is_plain
from gmeest.errors import GMEError, build_unknown_name_error
from gmeest.nonlinear.function import COLUMNS_NAME

_BUILTINS = {"np": np} | {name: getattr(builtins, name) for name in ("abs", "min", "max", "sum", "pow")}
_ELEMENTWISE_NODES = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Name, ast.Constant)
_REDUCTIONS = ("mean", "median", "std", "var", "sum", "min", "max", "quantile")
CATEGORY_ADVICE = "Compare a category with its levels, as in b * (region == 'south')."


@dataclass(frozen=True)
class ParsedFormulas:
    """The parts of a model's formulas.

    Attributes
    ----------
    formulas, equation_names, expressions, constants, is_elementwise
        As in `FormulaFunction`.
    param_names : list of str
        In the order of their first appearance.
    block_formulas : dict
        A linear formula for each equation's outcome. The first also has the columns of all right sides.
    """

    formulas: list[str]
    equation_names: list[str]
    expressions: list[str]
    constants: dict[str, StoredValue]
    is_elementwise: bool
    param_names: list[str]
    block_formulas: dict[str, str]


def get_block_name(equation_index: int) -> str:
    """Return the name of the data block that holds an equation's outcome."""
    return f"equation {equation_index + 1}" if equation_index else "main"


def parse_formulas(
    formula: Any, param_names: Collection[str], frame: pd.DataFrame, env: Mapping[str, Any]
) -> ParsedFormulas:
    """Parse one formula, or a dict or list of them."""
    formulas = [formula] if isinstance(formula, str) else formula
    labels = list(map(str, formulas)) if isinstance(formulas, Mapping) else None
    formulas = list(formulas.values()) if isinstance(formulas, Mapping) else formulas
    if not (isinstance(formulas, list | tuple) and formulas and all(isinstance(f, str) for f in formulas)):
        raise GMEError(
            f"formula must be text such as 'y ~ a * x**b', or a dict or list of such; got {formula!r}. Give "
            "a Python function as NonlinearGME(endog, exog, function)."
        )
    for name in param_names:
        if name in frame.columns:
            raise GMEError(f"{name!r} is both a parameter and a column of the data. Rename one of them.")
    rewriter = _Rewriter(param_names, frame, env)
    try:
        outcomes, expressions = zip(*map(rewriter.read_equation, formulas), strict=True)
    except RecursionError:
        raise GMEError(
            "A formula has more terms in one sum or product than Python can parse. Group them in "
            "parentheses, or give a function as NonlinearGME(endog, exog, function)."
        ) from None
    for name in param_names:
        if name not in rewriter.param_names:
            raise GMEError(f"The parameter {name!r} has a support, start or prior, but is in no formula.")
    if labels is None:
        labels = [outcome or f"equation {index + 1}" for index, outcome in enumerate(outcomes)]
    if len(set(labels)) < len(labels):
        raise GMEError("Two formulas have the same outcome. Give a dict, with a name for each equation.")
    terms = " + ".join(["0", *rewriter.terms]) if rewriter.terms else "1"
    block_formulas = {
        get_block_name(index): f"{_format_outcome(outcome)} ~ {'1' if index else terms}"
        for index, outcome in enumerate(outcomes)
    }
    return ParsedFormulas(
        list(formulas),
        labels,
        list(expressions),
        rewriter.constants,
        rewriter.is_elementwise,
        rewriter.param_names,
        block_formulas,
    )


def _format_outcome(outcome: str) -> str:
    """Return the left side of a linear formula, with any operator protected by ``I``."""
    is_factor = not outcome or isinstance(ast.parse(outcome, mode="eval").body, ast.Name | ast.Call)
    return outcome if is_factor else f"I({outcome})"


def _parse_expression(text: str, formula: str) -> ast.expr:
    try:
        return ast.parse(f"({text}\n)", mode="eval").body
    except SyntaxError as error:
        raise GMEError(
            f"{text.strip()!r} in the formula {formula!r} is not a Python expression. Write a column whose "
            'name has spaces or symbols as Q("its name"), and do not name a parameter lambda.'
        ) from error


def _is_quoted_column(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Q"


class _Rewriter(ast.NodeTransformer):
    """Replaces the terms of the data by items of `COLUMNS_NAME`, and resolves the other names."""

    def __init__(self, param_names: Collection[str], frame: pd.DataFrame, env: Mapping[str, Any]) -> None:
        self._declared_names = param_names
        self._frame = frame
        self._env = ChainMap(env, _BUILTINS)  # type: ignore[arg-type]
        self._dependencies: dict[ast.AST, tuple[bool, bool]] = {}
        self.param_names: list[str] = []
        self.terms: list[str] = []
        self.constants: dict[str, StoredValue] = {}
        self.is_elementwise = True

    def read_equation(self, formula: str) -> tuple[str, str]:
        """Return the outcome, or an empty string for zero, and the rewritten right side."""
        left_text, separator, right_text = formula.partition("~")
        if not separator or not right_text.strip():
            raise GMEError(f"A formula must have the form 'outcome ~ expression'; got {formula!r}.")
        left = _parse_expression(left_text.strip() or "0", formula)
        right = _parse_expression(right_text, formula)
        reads_params, reads_data = self._find_dependencies(left)
        if reads_params:
            raise GMEError(
                f"The left side of {formula!r} has a parameter. Solve the equation for its outcome or, if it "
                "is exact, write it as '0 ~ expression'."
            )
        self._find_dependencies(right)
        if reads_data:
            return ast.unparse(left), ast.unparse(self.visit(right))
        return "", ast.unparse(ast.BinOp(self.visit(right), ast.Sub(), self.visit(left)))

    def _find_dependencies(self, node: ast.AST) -> tuple[bool, bool]:
        """Record and return whether ``node`` reads a parameter, and whether it reads the data."""
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            children.remove(node.func)
        if isinstance(node, ast.Name):
            dependencies = (node.id in self._declared_names, self._is_data(node.id))
            if not any(dependencies):
                self._validate_scope_name(node.id)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) == "C" and "C" not in self._env:
            raise GMEError(f"{ast.unparse(node)} has no parameters for its levels. {CATEGORY_ADVICE}")
        elif _is_quoted_column(node):
            dependencies = (False, True)
        else:
            pairs = list(map(self._find_dependencies, children))
            dependencies = (any(pair[0] for pair in pairs), any(pair[1] for pair in pairs))
        self._dependencies[node] = dependencies
        return dependencies

    def _validate_scope_name(self, name: str) -> None:
        """A number in the caller's scope may be a forgotten parameter, such as a simulation's true value."""
        if name not in self._env or isinstance(self._env[name], Number):
            error = build_unknown_name_error("name", name, [*self._declared_names, *self._frame.columns])
            raise GMEError(
                f"{error} If it is a parameter, give it a support or a start. If it is a constant, write its "
                "value in the formula."
            )

    def _is_data(self, name: str) -> bool:
        if name in self._declared_names:
            return False
        return name in self._frame.columns or getattr(self._env.get(name), "shape", ()) == (len(self._frame),)

    def visit(self, node: ast.AST) -> Any:
        reads_params, reads_data = self._dependencies.get(node, (False, False))
        is_container = isinstance(node, ast.List | ast.Tuple | ast.Dict | ast.keyword | ast.Slice)
        if reads_data and not reads_params and not is_container:
            return self._replace_term(node)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            raise GMEError(f"Write a power as **, not ^, in {ast.unparse(node)!r}.")
        if isinstance(node, ast.IfExp | ast.BoolOp) and reads_data:
            raise GMEError(f"Write {ast.unparse(node)!r} as np.where(condition, first, second).")
        if isinstance(node, ast.Name):
            self._resolve_name(node.id)
        if isinstance(node, ast.expr) and (reads_params or reads_data):
            self.is_elementwise &= self._is_elementwise(node)
        return self.generic_visit(node)

    def _replace_term(self, node: ast.AST) -> ast.expr:
        term = ast.unparse(node)
        nodes = list(ast.walk(node))
        numeric_names = [
            item.id for item in nodes if isinstance(item, ast.Name) and self._is_numeric(item.id)
        ]
        if numeric_names and any(getattr(item, "attr", None) in _REDUCTIONS for item in nodes):
            term = f"I(0 * {numeric_names[0]} + ({term}))"  # a statistic of a column, repeated on every row
        elif term not in numeric_names and not self._is_float_ufunc_call(node):
            term = f"I(1.0 * ({term}))"  # the reader would code booleans as a category, and expand operators
        if term not in self.terms:
            self.terms.append(term)
        return ast.Subscript(ast.Name(COLUMNS_NAME), ast.Constant(self.terms.index(term)))

    def _is_numeric(self, name: str) -> bool:
        return name in self._frame.columns and get_column(self._frame, name).dtype.kind in "iuf"

    def _is_float_ufunc_call(self, node: ast.AST) -> bool:
        function = self._get_function(node) if isinstance(node, ast.Call) else None
        return isinstance(function, np.ufunc) and not any(types.endswith("?") for types in function.types)

    def _resolve_name(self, name: str) -> None:
        if name in self._declared_names:
            if name not in self.param_names:
                self.param_names.append(name)
            return
        if name not in self._env:
            hints = {name: f"Write np.{name}."} if hasattr(np, name) else {}
            raise build_unknown_name_error("function", name, _BUILTINS, hints)
        value = self._env[name]
        if value is not _BUILTINS.get(name):
            self.constants[name] = StoredValue(
                name, copy.deepcopy(value) if is_plain(value) else value, len(self._frame)
            )

    def _get_function(self, node: ast.Call) -> Any:
        """Return the function of a call by a plain or dotted name, and otherwise None."""
        first_name, *attributes = ast.unparse(node.func).split(".")
        function = self._env.get(first_name)
        for attribute in attributes:
            function = getattr(function, attribute, None)
        return function

    def _is_elementwise(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, _ELEMENTWISE_NODES) and not isinstance(
                getattr(node, "op", None), ast.MatMult
            )
        function = self._get_function(node)
        is_ufunc = isinstance(function, np.ufunc) and function.signature is None and function.nout == 1
        return (is_ufunc or function is np.where or function is abs) and not node.keywords
