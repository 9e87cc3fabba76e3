"""A formula's design matrix with one data variable changed, as marginal effects need it."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.formula import subterms
from gmeest.data.formula.design import FormulaDesign
from gmeest.data.formula.syntax import compile_expression
from gmeest.data.rows import expand_rows
from gmeest.errors import GMEError, validate_names


def get_base_variable(design: FormulaDesign, code: str) -> Hashable:
    """Return the column that the factor ``code`` names, as in ``g`` or ``C(g)``, or else ``code`` itself."""
    base_name = compile_expression(code).base_name
    return code if base_name is None else design.scope.columns.get(base_name, code)


def recover_variables(design: FormulaDesign, matrix: Array) -> dict[Hashable, Any]:
    """Return the variables that have a main effect in ``matrix``, as they are or centered or scaled."""
    variables: dict[Hashable, Any] = {}
    for code in design.widths.keys() & design.term_columns.keys():
        columns = matrix[:, [design.names.index(name) for name in design.term_columns[code]]]
        if code in design.levels:
            levels, contrasts = design.level_contrasts(code)
            indices = np.argmin([np.abs(columns - row).sum(axis=1) for row in contrasts], axis=0)
            variables[get_base_variable(design, code)] = pd.Series(levels).to_numpy()[indices]
        elif re.fullmatch(r"(center|standardize|scale)\(\w+\)", code):
            (variable,) = design.scope.labels(code)
            at_zero, at_one = design.encode_factors(pd.DataFrame({variable: [0.0, 1.0]}), [code])[code][:, 0]
            variables.setdefault(variable, (columns[:, 0] - at_zero) / (at_one - at_zero))
        else:
            variables[get_base_variable(design, code)] = columns[:, 0]
    return variables


@dataclass(frozen=True, eq=False)
class CounterfactualDesign:
    """One formula on the complete rows of a fit, with some variables changed."""

    design: FormulaDesign
    frame: pd.DataFrame
    row_mask: Array | None  # of the complete rows, or None if all are
    factors: dict[str, Array]  # as `FormulaDesign.encode_factors` returns them
    changed_codes: frozenset[str] = frozenset()  # of the factors that the last change affected

    @classmethod
    def from_fit(cls, design: FormulaDesign, matrix: Array, frame: pd.DataFrame) -> Self:
        """Return the design on the rows of ``frame`` that have no NaN in ``matrix``."""
        for code in design.widths:
            if not design.factor_states[code].is_row_wise:
                raise GMEError(
                    f"The factor {code!r} depends on other rows, so it has no derivative by a data variable. "
                    "Compute it as a column of the data, or pass by='column'."
                )
        frame = frame[design.regressor_variables]
        row_mask = ~np.isnan(matrix.sum(axis=1))
        if row_mask.all():
            return cls(design, frame, None, design.encode_factors(frame, list(design.widths)))
        frame = frame[row_mask]
        return cls(design, frame, row_mask, design.encode_factors(frame, list(design.widths)))

    def assign(self, assignments: Mapping[Hashable, Any]) -> Self:
        """Return the design with variables set to scalars."""
        design = self.design
        factors = {}
        computed_codes = []
        for code in design.widths:
            variable = get_base_variable(design, code)
            if code in design.levels and variable in assignments:
                validate_names(f"level of {code!r}:", [assignments[variable]], design.levels[code])
                factors[code] = np.full(len(self.frame), design.levels[code].index(assignments[variable]))
            elif assignments.keys() & design.scope.labels(code):
                computed_codes.append(code)
        return self._update_factors(assignments, computed_codes, factors)

    def change_variable(self, variable: Hashable, value: Any) -> Self:
        """Return the design with ``variable`` at one level, or perturbed to an array of values by row.

        A computed category, such as ``I(x > 0)``, ignores a perturbation, as its jump is no derivative.
        """
        if np.ndim(value) == 0:
            return self.assign({variable: value})
        design = self.design
        codes = [
            code
            for code in design.widths
            if code not in design.levels and variable in design.scope.labels(code)
        ]
        values = value if self.row_mask is None else value[self.row_mask]
        if all(compile_expression(code).is_bare_name for code in codes):
            return self._update_factors({}, [], dict.fromkeys(codes, values[:, None]))
        return self._update_factors({variable: values}, codes, {})

    def _update_factors(
        self, values: Mapping[Hashable, Any], codes: list[str], factors: dict[str, Array]
    ) -> Self:
        """Return the design with these ``factors``, and with ``codes`` evaluated at the new ``values``."""
        frame = self.frame.copy(deep=False) if values else self.frame
        for variable, value in values.items():
            frame[variable] = value
        factors = factors | self.design.encode_factors(frame, codes)
        return replace(self, frame=frame, factors=self.factors | factors, changed_codes=frozenset(factors))

    def build_columns(self) -> dict[int, Array]:
        """Return the columns that the last change affected, by index. They are NaN on incomplete rows."""
        design = self.design
        columns: dict[int, Array] = {}
        for block in design.blocks:
            if any(coding.factor in self.changed_codes for coding in block):
                indices = [design.names.index(name) for name in subterms.get_column_names(block)]
                matrix = np.zeros((len(self.frame), len(indices)), order="F")
                subterms.fill_columns(matrix, np.arange(len(indices)), block, self.factors, design.levels)
                columns.update(zip(indices, expand_rows(matrix, self.row_mask).T, strict=True))
        return columns
