"""The hierarchy of a formula's terms, which determines the columns that automatic supports penalize.

Each term is reduced to a monomial: a mapping from base expressions to their exponents, without constant
shifts and factors. ``x:z`` and ``I((x - 1) * z / 2)`` both give {x: 1, z: 1}. A term contains another if its
monomial is a multiple of the other's, or has the other's bases as subexpressions, as ``np.log(x)`` has ``x``.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.data.formula import subterms
from gmeest.data.formula.parsing import parse_formula
from gmeest.data.formula.syntax import compile_expression
from gmeest.supports.specification import ColumnRole

_AFFINE_FUNCTIONS = ("I", "center", "standardize", "scale")


def classify_columns(
    formula: str, blocks: Sequence[subterms.Subterm], levels: Mapping[str, list[Any]], names: Sequence[str]
) -> Array:
    """Return the `ColumnRole` of each column in ``names``, as integers of shape (column_count,).

    ``levels`` has the levels of each non-numeric factor. A Boolean factor is categorical only inside ``C()``.
    """
    categorical_factors = {
        code
        for code, factor_levels in levels.items()
        if "C" in compile_expression(code).function_names
        or not all(isinstance(level, bool) for level in factor_levels)
    }
    categorical_terms = [
        term for term in map(set, parse_formula(formula).terms) if term & categorical_factors
    ]
    terms = tuple(tuple(coding.factor for coding in block) for block in blocks)
    role_by_name = {}
    for block, term, role in zip(blocks, terms, _classify_terms(terms), strict=True):
        is_categorical = bool(term) and any(other.issuperset(term) for other in categorical_terms)
        for name in subterms.get_column_names(block):
            role_by_name[name] = ColumnRole.CATEGORICAL if is_categorical else role
    return np.array([role_by_name[name] for name in names], dtype=np.int8)


@lru_cache(maxsize=256)
def _classify_terms(terms: tuple[tuple[str, ...], ...]) -> tuple[ColumnRole, ...]:
    """Return the role that containment gives each term, a tuple of factor expressions."""
    monomials = []
    max_exponents = []
    term_indices_by_base = defaultdict(list)
    for index, term in enumerate(terms):
        trees = [ast.parse(code, mode="eval").body for code in term]
        monomial = sum(map(_compute_monomial, trees), Counter[str]())
        nested_bases = {_format_base(node) for tree in trees for node in ast.walk(tree)}
        monomials.append(monomial)
        max_exponents.append(monomial | Counter(nested_bases))
        for base in max_exponents[index]:
            term_indices_by_base[base].append(index)

    roles = [ColumnRole.PLAIN] * len(terms)
    for index, monomial in enumerate(monomials):
        for other_index in term_indices_by_base[next(iter(monomial), "")]:
            if monomial != monomials[other_index] and monomial <= max_exponents[other_index]:
                roles[index] = ColumnRole.LOWER_ORDER
                if roles[other_index] == ColumnRole.PLAIN:
                    roles[other_index] = ColumnRole.HIGHEST_ORDER
    return tuple(roles)


def _compute_monomial(node: ast.expr) -> Counter[str]:
    """Return the exponent of each base expression in ``node``. A constant has no base."""
    match node:
        case ast.Constant():
            return Counter()
        case ast.UnaryOp(ast.USub() | ast.UAdd(), operand):
            return _compute_monomial(operand)
        case ast.Call(ast.Name(name), [argument, *_]) if name in _AFFINE_FUNCTIONS:
            return _compute_monomial(argument)
        case ast.Call(ast.Name("square") | ast.Attribute(attr="square"), [base]):
            return _compute_monomial(ast.BinOp(base, ast.Pow(), ast.Constant(2)))
        case ast.Call(ast.Name("pow" | "power") | ast.Attribute(attr="pow" | "power"), [base, exponent]):
            return _compute_monomial(ast.BinOp(base, ast.Pow(), exponent))
        case ast.BinOp(base, ast.Pow(), ast.Constant(int() | float() as power)) if power % 1 == 0:
            return Counter({name: count * int(power) for name, count in _compute_monomial(base).items()})
        case ast.BinOp(left, ast.Mult() | ast.Div() | ast.Add() | ast.Sub() as operator, right):
            left_monomial = _compute_monomial(left)
            right_monomial = _compute_monomial(right)
            is_shift = isinstance(operator, ast.Add | ast.Sub) and not left_monomial
            if isinstance(operator, ast.Mult) or is_shift or not right_monomial:
                return left_monomial + right_monomial
    return Counter([_format_base(node)])


def _format_base(node: ast.AST) -> str:
    """Return a canonical text for ``node``, which is the same for ``x`` and ``Q("x")``."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
            return name
    return ast.dump(node)
