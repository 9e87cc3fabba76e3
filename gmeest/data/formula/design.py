"""The design of a formula, which is fitted to a first sample and applied to later rows."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.design import BlockReader, Design
from gmeest.data.formula import subterms
from gmeest.data.formula.coding import Coding
from gmeest.data.formula.dependence import hash_inputs, validate_sample_independence
from gmeest.data.formula.evaluation import Evaluator, FactorState, FactorValue
from gmeest.data.formula.hierarchy import classify_columns
from gmeest.data.formula.parsing import parse_formula
from gmeest.data.formula.scope import Scope
from gmeest.data.formula.syntax import compile_expression
from gmeest.data.frames import (
    get_column,
    series_to_floats,
    to_float_array,
    to_row_frame,
    validate_categorical,
    validate_finite,
)
from gmeest.data.levels import (
    extend_levels,
    factorize_levels,
    match_float32_levels,
    remap_codes,
    validate_level_count,
)
from gmeest.data.memory import validate_memory_use
from gmeest.data.rows import RowSelection, expand_rows
from gmeest.errors import GMEError, build_unknown_name_error


@dataclass(frozen=True, eq=False, repr=False)
class FormulaDesign(Design):
    """A formula with its fitted state: that of each expression, the levels, and the terms' codings."""

    formula: str
    scope: Scope
    factor_states: dict[str, FactorState]
    levels: dict[str, list[Any]]
    blocks: list[subterms.Subterm]

    @classmethod
    def from_sample(
        cls, formula: str, evaluator: Evaluator, values: Mapping[str, FactorValue]
    ) -> "FormulaDesign":
        """Fit a design to ``values`` without missing entries. `assign_names` then names its columns."""
        parsed = parse_formula(formula)
        widths = {}
        categories = {}
        for code in parsed.factors:
            data = values[code].data
            spec = values[code].categorical_spec
            if spec is None and (data.ndim == 2 or data.dtype in (np.float64, np.int64)):
                widths[code] = 1 if data.ndim == 1 else data.shape[1]
            else:
                contrast = None if spec is None else spec.contrast
                categories[code] = (_find_initial_levels(values[code], code), contrast)
        factor_states = {
            code: value.state
            if value.state.is_row_wise
            else replace(value.state, digest=hash_inputs(evaluator, code))
            for code, value in values.items()
        }
        levels = {code: levels for code, (levels, _) in categories.items()}
        blocks = subterms.build_subterms(parsed.terms, widths, categories)
        return cls([], parsed.outcome, formula, True, evaluator.scope, factor_states, levels, blocks)

    @property
    def widths(self) -> dict[str, int]:
        """The number of columns in the coding of each factor of the right side."""
        return {coding.factor: len(coding.suffixes) for block in self.blocks for coding in block}

    @property
    def variables(self) -> list[Any]:
        return list(dict.fromkeys(self.scope.columns.values()))

    @property
    def regressor_variables(self) -> list[Any]:
        return list(dict.fromkeys(label for code in self.widths for label in self.scope.labels(code)))

    @property
    def intercept_mask(self) -> Array:
        has_intercept = any(not block for block in self.blocks)
        return np.array([has_intercept and name == "Intercept" for name in self.names], dtype=bool)

    @property
    def column_roles(self) -> Array:
        return classify_columns(self.formula, self.blocks, self.levels, self.names)

    @property
    def term_columns(self) -> dict[str, list[str]]:
        names_by_term: dict[str, list[str]] = {}
        for block in self.blocks:
            names_by_term.setdefault(subterms.format_name(block), []).extend(subterms.get_column_names(block))
        return names_by_term

    @property
    def column_keys(self) -> list[Hashable]:
        keys: dict[str, Hashable] = {}
        for block in self.blocks:
            combinations = product(*map(self._get_coding_keys, reversed(block)))
            for name, combination in zip(subterms.get_column_names(block), combinations, strict=True):
                keys[name] = ":".join(sorted(combination)) or "Intercept"
        return [keys[name] for name in self.names]

    def level_contrasts(self, term: str) -> tuple[list[Any], Array]:
        codings = [block[0] for block in self.blocks if len(block) == 1 and block[0].factor == term]
        if term not in self.levels or not codings:
            return super().level_contrasts(term)
        levels = self.levels[term]
        (coding,) = codings
        codes = np.arange(len(levels))
        if coding.matrix is not None:
            return levels, coding.apply_contrasts(codes, len(levels))
        indicator_indices = coding.get_indicator_indices(codes, len(levels))
        return levels, np.equal.outer(indicator_indices, np.arange(len(coding.suffixes))).astype(float)

    def _get_coding_keys(self, coding: Coding) -> list[str]:
        """Return a key for each column of ``coding``.

        A level's indicator has the same key under ``g`` and ``C(g)``, with or without a reference level.
        """
        base = compile_expression(coding.factor).base_name
        if coding.matrix is not None or (base is None and coding.indicators is None):
            return [coding.factor + suffix for suffix in coding.suffixes]
        base = coding.factor if base is None else self.scope.columns.get(base, base)
        return [f"{base}{suffix.replace('[' + coding.prefix, '[', 1)}" for suffix in coding.suffixes]

    def has_formula(self, formula: str) -> bool:
        parsed = parse_formula(self.formula)
        other_parsed = parse_formula(formula)
        has_same_terms = set(map(frozenset, parsed.terms)) == set(map(frozenset, other_parsed.terms))
        return parsed.outcome == other_parsed.outcome and has_same_terms

    def create_reader(self, rows: RowSelection) -> BlockReader:
        from gmeest.data.formula.reading import FormulaReader

        return FormulaReader(self.formula, rows, self.scope, {}, self, self.outcome_levels is not None)

    def evaluate(self, evaluator: Evaluator, codes: Iterable[str]) -> dict[str, FactorValue]:
        """Evaluate the expressions ``codes`` on later rows, with their state from the first sample."""
        values = {}
        for code in codes:
            validate_sample_independence(evaluator, code, self.factor_states[code])
            values[code] = evaluator.evaluate(code, self.factor_states[code])
        return values

    def exog(self, data: Any) -> tuple[Array, pd.Index | None]:
        frame = to_row_frame(data)
        values = self.evaluate(Evaluator(self.scope, frame), self.widths)
        return self.build_complete_rows(values, frame.index), frame.index

    def build_partial_exog(self, data: Any) -> pd.DataFrame:
        frame = to_row_frame(data)
        available_codes = [
            code for code in self.widths if all(label in frame for label in self.scope.labels(code))
        ]
        table = self.build_terms(self.evaluate(Evaluator(self.scope, frame), available_codes), frame.index)
        name_by_compact_name = {"".join(name.split()): name for name in self.names}
        for label in frame.columns.difference(self.variables, sort=False):
            if (name := name_by_compact_name.get("".join(str(label).split()))) is not None:
                column_values = series_to_floats(get_column(frame, label), f"Column {label!r}")
                validate_finite(np.isinf(column_values), column_values, f"Column {label!r}", frame.index)
                table[name] = np.where(np.isnan(column_values), table[name], column_values)
        return table

    def build_matrix(
        self, values: Mapping[str, FactorValue], index: pd.Index, allow_new_levels: bool
    ) -> tuple[Array, "FormulaDesign"]:
        """Return the matrix for ``values`` without missing entries, and the design with any new levels."""
        arrays = {}
        levels = dict(self.levels)
        for code, column_count in self.widths.items():
            if code in levels:
                arrays[code], levels[code] = _encode_levels(values[code], levels[code], allow_new_levels)
            else:
                arrays[code] = _to_finite_matrix(values[code], column_count, index)
        design = (self if levels == self.levels else self._add_levels(levels)).assign_names(len(index))
        matrix = np.zeros((len(index), len(design.names)))
        index_by_name = {name: column_index for column_index, name in enumerate(design.names)}
        with np.errstate(over="ignore"):
            for block in design.blocks:
                names = subterms.get_column_names(block)
                column_indices = np.array([index_by_name[name] for name in names], dtype=np.intp)
                subterms.fill_columns(matrix, column_indices, block, arrays, levels)
                if sum(coding.indicators is None for coding in block) > 1:
                    products = matrix[:, column_indices]
                    description = f"The term {subterms.format_name(block)!r}"
                    validate_finite(~np.isfinite(products), products, description, index)
        return matrix, design

    def encode_factors(self, frame: pd.DataFrame, codes: list[str]) -> dict[str, Array]:
        """Return the factors ``codes`` on complete rows: a category's level indices, or a numeric matrix."""
        return {
            code: _encode_levels(value, self.levels[code], allow_new_levels=False)[0]
            if code in self.levels
            else _to_finite_matrix(value, self.widths[code], frame.index)
            for code, value in self.evaluate(Evaluator(self.scope, frame), codes).items()
        }

    def build_complete_rows(
        self, values: Mapping[str, FactorValue], index: pd.Index, row_mask: Array | None = None
    ) -> Array:
        """Return the matrix, with NaN throughout the rows that are incomplete or outside ``row_mask``."""
        for code in self.widths:
            if (missing_mask := values[code].missing_mask) is not None:
                row_mask = ~missing_mask if row_mask is None else row_mask & ~missing_mask
        if row_mask is not None and not row_mask.any():
            return np.full((len(index), len(self.names)), np.nan)
        complete_values = {code: values[code].take(row_mask) for code in self.widths}
        complete_index = index if row_mask is None else index[row_mask]
        matrix, _ = self.build_matrix(complete_values, complete_index, allow_new_levels=False)
        return expand_rows(matrix, row_mask)

    def build_terms(self, values: Mapping[str, FactorValue], index: pd.Index) -> pd.DataFrame:
        """Return a frame of the columns, each NaN only where a factor of its own term is missing."""
        matrix = np.full((len(index), len(self.names)), np.nan)
        index_by_name = {name: column_index for column_index, name in enumerate(self.names)}
        for block in self.blocks:
            names = subterms.get_column_names(block)
            if names and all(coding.factor in values for coding in block):
                term_design = replace(self, names=names, blocks=[block])
                column_indices = [index_by_name[name] for name in names]
                matrix[:, column_indices] = term_design.build_complete_rows(values, index)
        return pd.DataFrame(matrix, index=index, columns=self.names)

    def _add_levels(self, levels: dict[str, list[Any]]) -> "FormulaDesign":
        def extend_coding(coding: Coding) -> Coding:
            code = coding.factor
            return coding.add_levels(levels[code], len(self.levels[code])) if code in levels else coding

        return replace(self, levels=levels, blocks=[list(map(extend_coding, block)) for block in self.blocks])

    def assign_names(self, row_count: int) -> "FormulaDesign":
        """Return the design with a name for every column, new ones last. Raise if the matrix is too large."""
        column_count = sum(map(subterms.count_columns, self.blocks))
        if not column_count:
            raise GMEError(f"The formula {self.formula!r} gives no columns.")
        widest_term = subterms.format_name(max(self.blocks, key=subterms.count_columns))
        advice = f"Its widest term is {widest_term!r}. Use fewer columns, or pass chunks to gmeest.learn."
        validate_memory_use("The design", row_count, column_count, advice)
        if column_count == len(self.names):
            return self
        all_names = pd.Index(
            [name for block in self.blocks for name in subterms.get_column_names(block)], dtype=object
        )
        if not all_names.is_unique:
            raise GMEError(
                f"Two columns would be named {all_names[all_names.duplicated()][0]!r}. Rename a column or a "
                "level."
            )
        return replace(self, names=list(dict.fromkeys([*self.names, *all_names])))


def _find_initial_levels(value: FactorValue, code: str) -> list[Any]:
    if value.categorical_spec is None:
        validate_categorical(value.data, value.description, f", or write C({code}) for categories")
    if value.declared_levels is not None:
        levels = pd.Index(value.declared_levels, tupleize_cols=False).tolist()
    elif value.data.dtype.kind == "b":
        levels = [False, True]
    else:
        _, levels = factorize_levels(value.data, value.description)
    validate_level_count(len(levels), len(value.data), value.description)
    return levels


def _to_finite_matrix(value: FactorValue, column_count: int, index: pd.Index) -> Array:
    if not len(index):
        return np.empty((0, column_count))
    array = to_float_array(value.data, value.description)
    array = array[:, None] if array.ndim == 1 else array
    validate_finite(~np.isfinite(array), array, value.description, index)
    if array.shape[1] != column_count:
        raise GMEError(
            f"{value.description} gives {array.shape[1]} columns here, but gave {column_count} in the fit."
        )
    return array


def _encode_levels(value: FactorValue, levels: list[Any], allow_new_levels: bool) -> tuple[Array, list[Any]]:
    """Return each row's index in ``levels``, and the levels, extended if ``allow_new_levels`` is true."""
    codes, sample_levels = factorize_levels(value.data, value.description)
    sample_levels = match_float32_levels(sample_levels, levels)
    if new_levels := set(sample_levels).difference(levels):
        if not allow_new_levels or value.declared_levels is not None:
            first_new_level = next(level for level in sample_levels if level in new_levels)
            description = f"level of {value.description[0].lower()}{value.description[1:]}:"
            raise build_unknown_name_error(description, first_new_level, levels, match_typos=False)
        levels = extend_levels(levels, sample_levels, value.description)
        validate_level_count(len(new_levels), len(codes), value.description)
    return remap_codes(codes, sample_levels, levels), levels
