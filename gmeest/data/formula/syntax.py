"""Compilation of a formula's expression, such that its names, calls and operators are intercepted."""

import ast
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from gmeest.errors import GMEError

OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Pow": operator.pow,
    "USub": operator.neg,
    "BitAnd": operator.and_,
    "BitOr": operator.or_,
    "BitXor": operator.xor,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}


@dataclass(frozen=True)
class CompiledExpression:
    """An expression's code object, and the properties that its syntax determines.

    Attributes
    ----------
    compiled : code
        It looks up names in ``_variables`` and ``_functions``, which are separate because a column may be
        named C or I. Calls and operators go through the methods of ``_operations``, an `Operations`.
    variable_names, function_names : tuple
        The names that it reads and calls. ``Q(name)`` appears as that text.
    quoted_arguments : mapping
        The source of the argument of each such ``Q(name)``.
    keyword_value_names : frozenset
        The names inside keyword arguments, which are never treated as row-wise data of the caller.
    is_bare_name : bool
        Whether the expression is a single name.
    base_name : hashable or None
        That name, or the one that ``C`` is called on.
    may_read_other_rows : bool
        Whether it has subscripts or attributes, which can read other rows without a call.
    is_arithmetic : bool
        Whether it has only names, numbers, ``+ - * / **`` and ``I``, and so is continuous in its columns.
    """

    compiled: CodeType
    variable_names: tuple[Hashable, ...]
    function_names: tuple[str, ...]
    quoted_arguments: Mapping[Hashable, str]
    keyword_value_names: frozenset[str]
    is_bare_name: bool
    base_name: Hashable | None
    may_read_other_rows: bool
    is_arithmetic: bool


@lru_cache(maxsize=4096)
def compile_expression(code: str) -> CompiledExpression:
    """Compile one expression of a formula."""
    try:
        tree = ast.parse(code, mode="eval")
    except SyntaxError as error:
        raise GMEError(
            f"The formula's term {code!r} is not a Python expression. Write a column whose name has spaces "
            'or symbols, or is a keyword, as Q("its name").'
        ) from error
    nodes = list(ast.walk(tree))
    bound_names = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    keyword_nodes = [inner for node in nodes if isinstance(node, ast.keyword) for inner in ast.walk(node)]
    rewriter = _ExpressionRewriter(
        code, tree.body, bound_names | {node.arg for node in nodes if isinstance(node, ast.arg)}
    )
    is_bare_name = isinstance(tree.body, ast.Name) or _is_quote(tree.body)
    categorical_arguments = (
        isinstance(tree.body, ast.Call) and getattr(tree.body.func, "id", None) == "C" and tree.body.args
    )
    has_base_name = is_bare_name or (
        categorical_arguments
        and (isinstance(categorical_arguments[0], ast.Name) or _is_quote(categorical_arguments[0]))
    )
    is_arithmetic = all(map(_is_arithmetic, nodes))
    return CompiledExpression(
        compile(ast.fix_missing_locations(rewriter.visit(tree)), "<formula>", "eval"),
        tuple(rewriter.variable_names),
        tuple(rewriter.function_names),
        rewriter.quoted_arguments,
        frozenset(node.id for node in keyword_nodes if isinstance(node, ast.Name)),
        is_bare_name,
        next(iter(rewriter.variable_names)) if has_base_name else None,
        rewriter.may_read_other_rows,
        is_arithmetic,
    )


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", None) in ("I", "Q")
    return not isinstance(node, ast.Compare | ast.FloorDiv | ast.Mod)


def _is_quote(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Q" and len(node.args) == 1


def _build_operation_call(method: str, *arguments: Any, keywords: Any = ()) -> ast.Call:
    """Return the node for ``_operations.method(*arguments, **keywords)``."""
    parts = [part if isinstance(part, ast.expr) else ast.Constant(part) for part in arguments]
    return ast.Call(
        ast.Attribute(ast.Name("_operations", ast.Load()), method, ast.Load()), parts, list(keywords)
    )


class _ExpressionRewriter(ast.NodeTransformer):
    """Rewrites names as dictionary lookups, and calls and operators as methods of `Operations`."""

    def __init__(self, code: str, root_node: ast.AST, bound_names: set[str]) -> None:
        self._code = code
        self._root_node = root_node
        self._bound_names = bound_names
        self._is_intercepting = True
        self.variable_names: dict[Hashable, None] = {}
        self.function_names: dict[str, None] = {}
        self.quoted_arguments: dict[Hashable, str] = {}
        self.may_read_other_rows = False

    def _get_source(self, node: ast.AST) -> str:
        return ast.get_source_segment(self._code, node) or ""

    def _build_lookup(self, namespace: str, recorded_names: dict[Any, None], name: Any) -> ast.expr:
        recorded_names[name] = None
        return ast.Subscript(ast.Name(namespace, ast.Load()), ast.Constant(name), ast.Load())

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return (
            node
            if node.id in self._bound_names
            else self._build_lookup("_variables", self.variable_names, node.id)
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _is_quote(node):
            if isinstance(node.args[0], ast.Constant):
                return self._build_lookup("_variables", self.variable_names, node.args[0].value)
            self.quoted_arguments[self._get_source(node)] = self._get_source(node.args[0])
            return self._build_lookup("_variables", self.variable_names, self._get_source(node))
        text = self._get_source(node)
        owner = node.func
        path = list[str]()
        while isinstance(owner, ast.Attribute):
            path.insert(0, owner.attr)
            owner = owner.value
        if isinstance(owner, ast.Name) and not path and owner.id not in self._bound_names:
            owner = self._build_lookup("_functions", self.function_names, owner.id)
        else:
            owner = self.visit(owner)
        arguments = list(map(self.visit, node.args))
        keywords = list(map(self.visit, node.keywords))
        if self._is_intercepting:
            return _build_operation_call(
                "call_function", text, owner, tuple(path), *arguments, keywords=keywords
            )
        for name in path:
            owner = ast.Attribute(owner, name, ast.Load())
        return ast.Call(owner, arguments, keywords)

    def _rewrite_operation(
        self, node: ast.AST, method: str, operator_node: ast.AST, *operands: ast.expr
    ) -> ast.AST:
        name = type(operator_node).__name__
        if not self._is_intercepting or name not in OPERATORS:
            self.may_read_other_rows |= name == "MatMult"
            return self.generic_visit(node)
        return _build_operation_call(method, name, *map(self.visit, operands))

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if node is self._root_node and isinstance(node.op, ast.BitOr):
            method = "apply_or"
        elif isinstance(node.op, ast.BitXor):
            method = "apply_xor"
        else:
            method = "apply_operator"
        return self._rewrite_operation(node, method, node.op, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        return self._rewrite_operation(node, "apply_operator", node.op, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1:
            return self.generic_visit(node)
        return self._rewrite_operation(node, "apply_comparison", node.ops[0], node.left, node.comparators[0])

    def _visit_non_local(self, node: ast.AST) -> ast.AST:
        self.may_read_other_rows = True
        return self.generic_visit(node)

    def _visit_nested_scope(self, node: ast.AST) -> ast.AST:
        """Visit a lambda or comprehension without interception, as its body runs on parts of columns."""
        was_intercepting = self._is_intercepting
        self._is_intercepting = False
        node = self._visit_non_local(node)
        self._is_intercepting = was_intercepting
        return node

    visit_Subscript = visit_Attribute = _visit_non_local
    visit_Lambda = visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _visit_nested_scope
