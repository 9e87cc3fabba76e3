"""The regressors of marginal effects: data variables through a formula, or a design's columns."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.design import Design
from gmeest.data.formula.counterfactual import CounterfactualDesign, get_base_variable, recover_variables
from gmeest.data.formula.syntax import compile_expression
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError
from gmeest.estimation.sample import Sample
from gmeest.sequential.state import LabeledSample

_MAX_TEXT_LEVELS = 100

# For each regressor's name, its column in each design, or None where it is absent.
ColumnGroups: TypeAlias = Mapping[str, Sequence[int | None]]
# For each design, the new values of some columns, by index.
ChangedColumns: TypeAlias = list[dict[int, Any]]
# Takes a regressor's name with one level, or with an array of values by row.
ColumnChanger: TypeAlias = Callable[[Hashable, Any], ChangedColumns]


@dataclass(frozen=True)
class Regressor:
    """A numeric regressor with ``values`` by row, or a category with levels to contrast with a reference."""

    values: Array | None = None
    contrasts: dict[str, Any] = field(default_factory=dict)  # the level of each effect, by its name
    reference: Any = 0.0
    bounds: tuple[float, float] = (-np.inf, np.inf)  # outside them the formula cannot be evaluated


@dataclass(frozen=True)
class Regressors:
    """The regressors by name, and each design's matrix.

    ``assign`` holds some regressors at scalars. It returns the columns that this changes, and a function for
    a further change in one regressor.
    """

    by_name: dict[Hashable, Regressor]
    matrices: Sequence[Array]
    assign: Callable[[Mapping[Hashable, Any]], tuple[ChangedColumns, ColumnChanger]]
    description: str


@dataclass(frozen=True, eq=False)
class PooledSample(LabeledSample):
    """The rows of all the samples of a chain, with those samples."""

    parts: Sequence[LabeledSample] = ()

    @classmethod
    def from_samples(cls, parts: Sequence[LabeledSample]) -> Self:
        """Return the rows of ``parts`` in order."""
        labels = parts[0].index.append([part.index for part in parts[1:]])
        return cls(Sample.concatenate([part.sample for part in parts]), labels, parts=parts)


def list_varying_columns(design: Design, exog: Array) -> list[int]:
    """Return the indices of the columns that are neither the intercept nor a non-zero constant."""
    is_constant = (len(exog) > 1) & exog[:1].any(axis=0) & (exog == exog[:1]).all(axis=0)
    return np.flatnonzero(~(design.intercept_mask | is_constant)).tolist()


def _build_numeric_regressor(name: Hashable, values: Array, dummy: bool) -> Regressor:
    is_dummy = dummy and np.isin(values[~np.isnan(values)], (0, 1)).all()
    return Regressor(values, {str(name): 1.0} if is_dummy else {})


def read_column_regressors(
    designs: Sequence[Design], matrices: Sequence[Array], groups: ColumnGroups | None, dummy: bool
) -> Regressors:
    """Treat each column as a regressor. Setting a dummy zeroes the other dummies of its term."""
    if groups is None:
        groups = {designs[0].names[index]: [index] for index in list_varying_columns(designs[0], matrices[0])}
    by_name: dict[Hashable, Regressor] = {}
    for name, indices in groups.items():
        columns = [m[:, index] for m, index in zip(matrices, indices, strict=True) if index is not None]
        by_name[name] = _build_numeric_regressor(name, columns[-1], dummy)

    def set_columns(assignments: Mapping[Hashable, Any]) -> ChangedColumns:
        changed: ChangedColumns = [{} for _ in designs]
        for name, value in assignments.items():
            for design, columns, index in zip(designs, changed, groups[str(name)], strict=True):
                if index is None:
                    continue
                if by_name[name].contrasts:
                    term = next(
                        names for names in design.term_columns.values() if design.names[index] in names
                    )
                    for other in set(term).intersection(by_name).difference(assignments):
                        if by_name[other].contrasts:
                            columns[design.names.index(other)] = 0.0
                columns[index] = value
        return changed

    def assign(assignments: Mapping[Hashable, Any]) -> tuple[ChangedColumns, ColumnChanger]:
        return set_columns(assignments), lambda name, value: set_columns({name: value})

    return Regressors(by_name, matrices, assign, "Each column of the design counts as a regressor.")


def _read_stored_variables(sample: LabeledSample, variables: list[Hashable]) -> pd.DataFrame:
    """Return those of ``variables`` that the sample's data frames hold."""
    if isinstance(sample, PooledSample):
        return pd.concat([_read_stored_variables(part, variables) for part in sample.parts], join="inner")
    dataset = sample.dataset
    if dataset is None or dataset.frame is None:
        return pd.DataFrame(index=sample.index)
    dataset.validate_unchanged()
    return dataset.rows.take(dataset.frame.loc[:, dataset.frame.columns.isin(variables)])


def _read_variables(
    designs: Sequence[Any], matrices: Sequence[Array], sample: LabeledSample, data: Any
) -> pd.DataFrame:
    """Return the variables on the fit's rows. A loaded fit has no frame, so its matrices supply them."""
    required = [variable for design in designs for variable in design.regressor_variables]
    if data is not None:
        frame = RowSelection(len(sample.index), sample.index).match(data, "data")
    else:
        frame = _read_stored_variables(sample, required)
    frame = frame.copy(deep=False)
    for design, matrix in reversed(list(zip(designs, matrices, strict=True))):
        if not set(design.regressor_variables).issubset(frame.columns):
            for variable, values in recover_variables(design, matrix).items():
                if variable not in frame:
                    frame[variable] = values
    if missing := [variable for variable in required if variable not in frame]:
        raise GMEError(
            f"Marginal effects need the variable {missing[0]!r}, which these results do not store. Pass the "
            "fit's DataFrame as data, or by='column'."
        )
    return frame


def read_variable_regressors(
    designs: Sequence[Any], matrices: Sequence[Array], sample: LabeledSample, data: Any, dummy: bool
) -> Regressors:
    """Treat each variable of the formulas as a regressor, which changes in every term that reads it."""
    frame = _read_variables(designs, matrices, sample, data)
    counterfactuals = [
        CounterfactualDesign.from_fit(*pair, frame) for pair in zip(designs, matrices, strict=True)
    ]
    by_name: dict[Hashable, Regressor] = {}
    for design in designs:
        for code in design.widths:
            if code in design.levels:
                by_name[get_base_variable(design, code)] = _build_category(design, code)
                continue
            for variable in design.scope.labels(code):
                if variable in by_name and by_name[variable].values is None:
                    continue
                column = frame[variable]
                if column.dtype.kind not in "biufO" or _is_text(column):
                    by_name[variable] = _build_text_regressor(code, column)
                    continue
                values = column.to_numpy(float, na_value=np.nan)
                regressor = by_name.setdefault(variable, _build_numeric_regressor(variable, values, dummy))
                if "bs" in compile_expression(code).function_names:
                    bounds = (np.nanmin(values), np.nanmax(values))
                    by_name[variable] = replace(regressor, bounds=bounds)

    def assign(assignments: Mapping[Hashable, Any]) -> tuple[ChangedColumns, ColumnChanger]:
        assigned = [counterfactual.assign(assignments) for counterfactual in counterfactuals]
        return (
            [design.build_columns() for design in assigned],
            lambda name, value: [design.change_variable(name, value).build_columns() for design in assigned],
        )

    return Regressors(by_name, matrices, assign, "A category's effect is a change from its reference level.")


def _is_text(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("string", "categorical", "mixed", "date")


def _build_text_regressor(code: str, column: pd.Series) -> Regressor:
    """Contrast each level of a variable that the numeric factor ``code`` reads with the first level."""
    levels = pd.factorize(column, sort=True)[1].tolist()
    if len(levels) > _MAX_TEXT_LEVELS or pd.api.types.infer_dtype(column) not in ("string", "categorical"):
        raise GMEError(
            f"The factor {code!r} reads {column.name!r}, which is neither numeric nor text with at most "
            f"{_MAX_TEXT_LEVELS} levels. Compute the factor as a column of the data, or pass by='column'."
        )
    return Regressor(None, {f"{column.name}[T.{level}]": level for level in levels[1:]}, levels[0])


def _build_category(design: Any, code: str) -> Regressor:
    """Contrast each level with the formula's reference level, or else with the first."""
    names = {level: f"{code}[T.{level}]" for level in design.levels[code]}
    reference = next((level for level, name in names.items() if name not in design.names), next(iter(names)))
    return Regressor(None, {name: level for level, name in names.items() if level != reference}, reference)
