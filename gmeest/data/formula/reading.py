"""The reader of a block that a formula specifies."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.arrays import ArrayDesign
from gmeest.data.design import Block, Design
from gmeest.data.formula.design import FormulaDesign
from gmeest.data.formula.evaluation import Evaluator, FactorValue
from gmeest.data.formula.parsing import parse_formula, validate_powers
from gmeest.data.formula.scope import Scope
from gmeest.data.formula.subterms import get_column_names
from gmeest.data.formula.syntax import compile_expression
from gmeest.data.frames import normalize_dtype, series_to_floats, to_finite_or_nan, validate_finite
from gmeest.data.levels import encode_outcome
from gmeest.data.precision import find_float32_columns, find_rounded_columns, restore_collinearity
from gmeest.data.rows import RowSelection, expand_rows, reduce_rows_any
from gmeest.errors import GMEError, validate_names


class FormulaReader:
    """Evaluates terms on the whole frame, so that lags can read any row, and then takes the rows in use."""

    def __init__(
        self,
        formula: str,
        rows: RowSelection,
        scope: Scope,
        external_columns: Mapping[Any, Any],
        previous_design: Design | None,
        is_categorical: bool,
    ) -> None:
        self._formula = formula
        self._scope = scope
        self._external_columns = external_columns
        self._previous_design = previous_design
        self._design = previous_design if isinstance(previous_design, FormulaDesign) else None
        self.outcome = parse_formula(formula).outcome if self._design is None else self._design.outcome
        self._codes = list(dict.fromkeys([*filter(None, [self.outcome]), *parse_formula(formula).factors]))
        self._is_categorical = is_categorical
        self._values: dict[str, FactorValue] = {}
        self._frame = rows.frame
        self._frame_mask = None
        if self._design is not None and all(
            state.is_row_wise for state in self._design.factor_states.values()
        ):
            self._frame = rows.take(rows.frame)  # no term reads the other rows
            self._frame_mask = rows.mask

    @classmethod
    def from_formula(
        cls, formula: str, rows: RowSelection, env: Any, previous_design: Design | None, is_categorical: bool
    ) -> Any:
        if not isinstance(previous_design, FormulaDesign):
            scope, external_columns = _resolve_scope(formula, rows.frame, env)
            return cls(formula, rows, scope, external_columns, previous_design, is_categorical)
        if not previous_design.has_formula(formula):
            raise previous_design.build_mismatch_error()
        return previous_design.create_reader(rows)

    def _get_mask(self, rows: RowSelection) -> Array | None:
        """Return the mask of ``rows`` within the frame that is evaluated, or None for all of it."""
        return rows.mask if self._frame_mask is None or rows.mask is None else rows.mask[self._frame_mask]

    def _create_evaluator(self, rows: RowSelection) -> Evaluator:
        return Evaluator(self._scope, self._frame, self._get_mask(rows), self._external_columns)

    def _evaluate(self, rows: RowSelection, codes: Iterable[str]) -> dict[str, FactorValue]:
        """Return the values of the expressions ``codes`` on ``rows``. Each is evaluated only once."""
        evaluator = self._create_evaluator(rows)
        mask = self._get_mask(rows)
        new_codes = [code for code in codes if code not in self._values]
        if self._design is None:
            self._values |= {code: evaluator.evaluate(code, None) for code in new_codes}
        else:
            self._values |= self._design.evaluate(evaluator, new_codes)
        return {code: self._values[code].take(mask) for code in codes}

    def read_endog(self, rows: RowSelection) -> pd.Series:
        (value,) = self._evaluate(rows, self._codes[:1]).values()
        if value.data.ndim > 1 or (value.categorical_spec is not None and not self._is_categorical):
            raise GMEError(f"{value.description} is the outcome, so it must be one numeric column.")
        if value.declared_levels is not None:
            validate_names("level of the outcome:", value.data.dropna().unique(), list(value.declared_levels))
            return value.data.astype(object).astype(pd.CategoricalDtype(value.declared_levels))
        return normalize_dtype(value.data)

    def read_numeric_endog(self, rows: RowSelection) -> Array:
        return series_to_floats(
            self.read_endog(rows), f"{self._values[self._codes[0]].description}, the outcome,"
        )

    def find_missing(self, rows: RowSelection) -> dict[str, Array]:
        missing_masks: dict[str, Array] = {}
        for value in self._evaluate(rows, self._codes).values():
            missing_masks |= {
                name: mask | missing_masks.get(name, False) for name, mask in value.missing_masks.items()
            }
        return missing_masks

    def build_block(self, rows: RowSelection, required_mask: Array | None) -> Block:
        required_rows = rows.narrow(required_mask)
        design = self._design
        if design is None and required_rows.mask is not None:  # refit the transforms to the rows that remain
            self._values = {code: value for code, value in self._values.items() if not value.state.transforms}
        values = self._evaluate(required_rows, self._codes)
        evaluator = self._create_evaluator(required_rows)
        design = design or FormulaDesign.from_sample(self._formula, evaluator, values)
        exog, design = design.build_matrix(values, required_rows.index, allow_new_levels=True)
        is_rounded = _restore_input_collinearity(exog, design, evaluator)
        if isinstance(self._previous_design, ArrayDesign) and self._previous_design.names != design.names:
            raise self._previous_design.build_mismatch_error()
        endog = None
        description = f"The outcome {self.outcome!r}"
        if self.outcome is not None and self._is_categorical:
            known_levels = (self._previous_design or design).outcome_levels
            endog, levels = encode_outcome(self.read_endog(required_rows), known_levels, description)
            design = replace(design, outcome_levels=levels)
        elif self.outcome is not None:
            endog = np.array(self.read_numeric_endog(required_rows))
            validate_finite(~np.isfinite(endog), endog, description, required_rows.index)
        if required_mask is None or required_mask.all():
            return Block(design, endog, exog, is_rounded=is_rounded)
        other_rows = rows.narrow(~required_mask)
        exog = expand_rows(exog, required_mask)
        other_values = self._evaluate(other_rows, design.widths)
        exog[~required_mask] = _build_valid_rows(design, other_values, other_rows.index)
        if endog is not None:
            endog = expand_rows(endog, required_mask)
            if not self._is_categorical:
                endog[~required_mask] = to_finite_or_nan(self.read_endog(other_rows))
        return Block(design, endog, exog, is_rounded=is_rounded)


def _resolve_scope(formula: str, frame: pd.DataFrame, env: Any) -> tuple[Scope, dict[Any, Any]]:
    codes = parse_formula(formula).expressions
    validate_powers(formula)
    return Scope.resolve(codes, frame, env)


def _restore_input_collinearity(exog: Array, design: FormulaDesign, evaluator: Evaluator) -> Array | None:
    """Apply `restore_collinearity` in place to the columns that are products of untransformed variables.

    A transformed variable, such as a power of the year, may be nearly collinear for another reason. Return
    `Block.is_rounded`.
    """
    bare_codes = {code for code in design.widths if compile_expression(code).is_bare_name}
    float32_codes = {
        code
        for code in bare_codes
        if find_float32_columns(evaluator.get_column(*design.scope.labels(code))) is not None
    }
    if not float32_codes:
        return None
    input_codes = bare_codes | design.levels.keys()
    is_float32_by_name = {
        name: any(coding.factor in float32_codes for coding in block)
        for block in design.blocks
        if all(coding.factor in input_codes for coding in block)
        for name in get_column_names(block)
    }
    column_indices = pd.Index(design.names).get_indexer(list(is_float32_by_name))
    float32_mask = np.array(list(is_float32_by_name.values()), dtype=bool)
    columns = exog[:, column_indices]
    is_rounded = np.zeros(exog.shape[1], dtype=bool)
    is_rounded[column_indices] = find_rounded_columns(columns, float32_mask)
    exog[:, column_indices] = restore_collinearity(columns, is_rounded[column_indices])
    return is_rounded


def _build_valid_rows(design: FormulaDesign, values: dict[str, FactorValue], index: pd.Index) -> Array:
    """Return the matrix without raising: a row with a missing value, new level or infinity is NaN."""
    valid_mask = np.ones(len(index), dtype=bool)
    for code, value in values.items():
        if code in design.levels:
            valid_mask &= np.asarray(value.data.isin(design.levels[code]))
        else:
            values[code] = replace(value, data=to_finite_or_nan(value.data))
            valid_mask &= ~reduce_rows_any(np.isnan(values[code].data))
    return design.build_complete_rows(values, index, valid_mask)


def build_first_table(formula: str, frame: pd.DataFrame, env: Any) -> tuple[pd.DataFrame, FormulaDesign]:
    """Return the columns of a formula such as ``"~ a + np.log(b)"``, without an intercept, and their design.

    Missing values stay NaN, and each term is fitted to the rows where it is present. A boolean is one column
    of 0 and 1.
    """
    parsed = parse_formula(formula)
    if parsed.outcome is not None:
        raise GMEError(f"This formula takes no left side: write '~ {parsed.outcome} + ...'.")
    scope, external_columns = _resolve_scope(formula, frame, env)
    evaluator = Evaluator(scope, frame, None, external_columns)
    values = {code: evaluator.evaluate(code, None) for code in parsed.factors}
    for code, value in values.items():
        if value.categorical_spec is None and value.data.dtype.kind == "b":
            values[code] = replace(value, data=value.data.astype(np.float64))
    complete_values = {
        code: value.take(None if (missing_mask := value.missing_mask) is None else ~missing_mask)
        for code, value in values.items()
    }
    design = FormulaDesign.from_sample(formula, evaluator, complete_values)
    design = replace(design, blocks=[block for block in design.blocks if block]).assign_names(len(frame))
    return design.build_terms(values, frame.index), design
