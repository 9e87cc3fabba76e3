"""A formula's terms as groups of columns, named and ordered as patsy does."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any, TypeAlias

import numpy as np
from patsy import LookupFactor, Term, design_matrix_builders

from gmeest._jit import Array
from gmeest.data.formula.coding import Coding

Subterm: TypeAlias = list[Coding]  # its columns are all products of one column from each coding


def build_subterms(
    terms: tuple[tuple[str, ...], ...],
    widths: Mapping[str, int],
    categories: Mapping[str, tuple[list[Any], Any]],
) -> list[Subterm]:
    """Return the coded subterms, given the numeric factors' widths and the others' levels and contrasts."""
    return [
        [
            Coding.from_width(factor, widths[factor])
            if factor in widths
            else Coding.from_levels(factor, *categories[factor], is_full_rank)
            for factor, is_full_rank in subterm
        ]
        for subterm in _find_subterm_structure(terms, frozenset(categories))
    ]


@lru_cache(maxsize=256)
def _find_subterm_structure(
    terms: tuple[tuple[str, ...], ...], categorical: frozenset[str]
) -> list[list[tuple[str, bool]]]:
    """Return each subterm's factors, each with whether it is coded at full rank.

    patsy determines this from two synthetic rows.
    """
    factors = {code: LookupFactor(code) for term in terms for code in term}
    data = {code: np.array(["a", "b"] if code in categorical else [0.0, 1.0]) for code in factors}
    patsy_terms = [Term([factors[code] for code in term]) for term in terms]
    (design_info,) = design_matrix_builders([patsy_terms], lambda: iter([data]), 0)
    return [
        [
            (
                factor.name(),
                factor in subterm_info.contrast_matrices
                and subterm_info.contrast_matrices[factor].matrix.shape[1] == 2,
            )
            for factor in subterm_info.factors
        ]
        for subterm_infos in design_info.term_codings.values()
        for subterm_info in subterm_infos
    ]


def format_name(subterm: Subterm) -> str:
    return ":".join(coding.factor for coding in subterm) or "Intercept"


def count_columns(subterm: Subterm) -> int:
    return prod(len(coding.suffixes) for coding in subterm)


def get_column_names(subterm: Subterm) -> list[str]:
    """Return the names of a subterm's columns, with the first factor varying fastest."""
    factor_names = [[coding.factor + suffix for suffix in coding.suffixes] for coding in reversed(subterm)]
    return [":".join(reversed(combination)) or "Intercept" for combination in product(*factor_names)]


def fill_columns(
    matrix: Array,
    column_indices: Array,
    subterm: Subterm,
    values: Mapping[str, Array],
    levels: Mapping[str, list[Any]],
) -> None:
    """Write a subterm into the given columns of a zeroed matrix.

    ``values`` holds 2-d numbers or 1-d level codes. At most one product of indicators is 1 in a row,
    so the cost is that of the numeric columns, however many levels there are.
    """
    row_count = len(matrix)
    stride = 1
    numeric_product: Array | None = None
    offsets = np.zeros(1, dtype=np.intp)
    indicator_offsets: Array | None = None
    active_mask = np.ones(row_count, dtype=bool)
    for coding in subterm:
        factor_values = values[coding.factor]
        column_count = len(coding.suffixes)
        if coding.indicators is not None and coding.matrix is None:
            indicator_indices = coding.get_indicator_indices(factor_values, len(levels[coding.factor]))
            active_mask &= indicator_indices >= 0
            indicator_offsets = (
                stride * indicator_indices
                if indicator_offsets is None
                else indicator_offsets + stride * indicator_indices
            )
        else:
            if coding.matrix is not None:
                factor_values = coding.apply_contrasts(factor_values, len(levels[coding.factor]))
            offsets = (stride * np.arange(column_count)[:, None] + offsets).ravel()
            if numeric_product is not None:
                factor_values = (factor_values[:, :, None] * numeric_product[:, None, :]).reshape(
                    row_count, len(offsets)
                )
            numeric_product = factor_values
        stride *= column_count
    if indicator_offsets is not None:
        row_indices = np.flatnonzero(active_mask)
        matrix[row_indices[:, None], column_indices[indicator_offsets[row_indices, None] + offsets]] = (
            1.0 if numeric_product is None else numeric_product[row_indices]
        )
    elif len(column_indices) == 1:
        matrix[:, column_indices[0]] = 1.0 if numeric_product is None else numeric_product[:, 0]
    else:
        matrix[:, column_indices] = numeric_product
