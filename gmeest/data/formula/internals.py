"""The parts of patsy that we use and that its manual does not document."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import patsy.builtins
from patsy import Origin
from patsy.infix_parser import ParseNode
from patsy.parse_formula import parse_formula as parse_patsy_formula

_CATEGORICAL_BOX_TYPE = type(patsy.builtins.C(()))


class CategoricalSpec(NamedTuple):
    """The arguments of ``C``."""

    data: Any
    contrast: Any
    levels: Any


def get_categorical_spec(value: Any) -> CategoricalSpec | None:
    """Return the arguments of ``C`` if ``value`` is its result, and otherwise None."""
    return (
        CategoricalSpec(value.data, value.contrast, value.levels)
        if isinstance(value, _CATEGORICAL_BOX_TYPE)
        else None
    )


def get_transform_class(function: Any) -> type | None:
    """Return the class that `patsy.stateful_transform` wrapped as ``function``, or None."""
    return getattr(function, "__patsy_stateful_transform__", None)


def parse_tree(formula: str) -> ParseNode:
    """Return patsy's parse tree with balanced sums, as patsy's evaluator recurses once for each level."""
    return _balance_sums(parse_patsy_formula(formula))


def iterate_nodes(tree: ParseNode) -> Iterator[ParseNode]:
    """Yield ``tree`` and all its descendants."""
    stack = [tree]
    while stack:
        node = stack.pop()
        yield node
        stack.extend(reversed(node.args))


def _balance_sums(node: ParseNode) -> ParseNode:
    summands = []
    while node.type == "+" and len(node.args) == 2 and not _has_intercept_token(node.args[1]):
        summands.append(_balance_sums(node.args[1]))
        node = node.args[0]
    node = ParseNode(node.type, node.token, list(map(_balance_sums, node.args)), node.origin)
    return _build_sum([node, _build_sum(summands[::-1])]) if summands else node


def _has_intercept_token(tree: ParseNode) -> bool:
    """Return whether ``tree`` contains 0 or 1, with which patsy's + is not associative."""
    return any(node.type in ("ZERO", "ONE") for node in iterate_nodes(tree))


def _build_sum(summands: list[ParseNode]) -> ParseNode:
    if len(summands) == 1:
        return summands[0]
    middle = len(summands) // 2
    operands = [_build_sum(summands[:middle]), _build_sum(summands[middle:])]
    return ParseNode("+", None, operands, Origin.combine(operands))
