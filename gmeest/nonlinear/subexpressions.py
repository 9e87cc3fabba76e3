"""Compile expressions so that a part which they repeat, such as a price index, is evaluated once."""

import ast
from collections import Counter
from functools import lru_cache
from types import CodeType
from typing import Any


@lru_cache(maxsize=64)
def compile_expressions(expressions: tuple[str, ...], shares_subexpressions: bool) -> tuple[CodeType, ...]:
    """Return code objects to evaluate in order, in one namespace.

    With ``shares_subexpressions``, a repeated operation assigns its result to a name on first use. The
    expressions must then have no side effects, conditional evaluation or scopes of their own.
    """
    trees = [ast.parse(expression, mode="eval") for expression in expressions]
    if shares_subexpressions:
        trees = list(map(_SubexpressionSharer(trees).visit, trees))
    return tuple(compile(ast.fix_missing_locations(tree), "<formula>", "eval") for tree in trees)


class _SubexpressionSharer(ast.NodeTransformer):
    def __init__(self, trees: list[ast.Expression]) -> None:
        self._ids_by_structure: dict[tuple[object, ...], int] = {}
        self._ids_by_node: dict[ast.AST, int] = {}
        self._use_counts: Counter[int] = Counter()
        self._assigned_ids: set[int] = set()
        self._use_counts.update([self._assign_node_id(tree.body) for tree in trees])

    def _assign_node_id(self, node: ast.AST) -> int:
        """Return an id that equal subtrees share, and count the distinct parents of each."""
        child_ids = list(map(self._assign_node_id, ast.iter_child_nodes(node)))
        leaves = [repr(value) for _, value in ast.iter_fields(node) if not isinstance(value, ast.AST | list)]
        structure = (type(node), *leaves, *child_ids)
        if structure not in self._ids_by_structure:
            self._ids_by_structure[structure] = len(self._ids_by_structure)
            self._use_counts.update(child_ids)
        self._ids_by_node[node] = self._ids_by_structure[structure]
        return self._ids_by_node[node]

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.BinOp | ast.Call) or self._use_counts[self._ids_by_node[node]] < 2:
            return self.generic_visit(node)
        node_id = self._ids_by_node[node]
        name = f"_shared_{node_id}"
        if node_id in self._assigned_ids:
            return ast.Name(name, ast.Load())
        self._assigned_ids.add(node_id)
        self.generic_visit(node)
        return ast.NamedExpr(ast.Name(name, ast.Store()), node)
