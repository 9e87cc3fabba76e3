"""Evaluation of one expression of a formula, such as ``np.log(x)``, on the rows of a frame."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.formula.internals import CategoricalSpec, get_categorical_spec
from gmeest.data.formula.operations import Operations
from gmeest.data.formula.scope import Scope
from gmeest.data.formula.syntax import compile_expression
from gmeest.data.formula.transforms import Transforms, TransformState
from gmeest.data.frames import (
    copy_frame,
    get_column,
    normalize_dtype,
    normalize_dtype_losslessly,
    validate_categorical,
)
from gmeest.data.rows import RowSelection, is_default_index, reduce_rows_any
from gmeest.errors import GMEError


@dataclass(frozen=True)
class FactorState:
    """The state of an expression, fitted to its first sample.

    Attributes
    ----------
    transforms : list of dict
        One for each stateful call.
    statistics : dict
        See `Operations`.
    is_row_wise : bool
        Whether a row's value is known to depend on that row alone.
    digest : int or None
        Otherwise, a hash of the columns that it read.
    """

    transforms: list[TransformState] = field(default_factory=list)
    statistics: dict[str, Any] = field(default_factory=dict)
    is_row_wise: bool = True
    digest: int | None = None


@dataclass(frozen=True)
class FactorValue:
    """An expression's values, as a normalized Series or a 2-d array."""

    data: Any
    description: str  # for error messages
    missing_masks: dict[str, Array]  # by the name of the variable or expression that is missing
    categorical_spec: CategoricalSpec | None = None
    state: FactorState = FactorState()

    @property
    def declared_levels(self) -> Any:
        """The ``levels`` argument of ``C``, or None."""
        return None if self.categorical_spec is None else self.categorical_spec.levels

    @property
    def missing_mask(self) -> Array | None:
        return np.logical_or.reduce(list(self.missing_masks.values())) if self.missing_masks else None

    def take(self, row_mask: Array | None) -> "FactorValue":
        """Return the values in the rows of ``row_mask``."""
        if row_mask is None:
            return self
        missing_masks = {name: mask[row_mask] for name, mask in self.missing_masks.items()}
        return replace(
            self,
            data=self.data[row_mask],
            missing_masks={name: mask for name, mask in missing_masks.items() if mask.any()},
        )


class Evaluator:
    """Evaluates expressions on all the rows of a frame, so that lags can read rows that are not in use.

    Only the rows in ``required_mask`` must be valid, and stateful transforms are fitted to them alone.
    ``external_columns`` holds the columns that come from the caller's scope.
    """

    def __init__(
        self,
        scope: Scope,
        frame: pd.DataFrame,
        required_mask: Array | None = None,
        external_columns: Mapping[Any, Any] | None = None,
    ) -> None:
        self.scope = scope
        self._frame = frame
        self._required_mask = required_mask
        self._external_columns = external_columns or {}
        self._columns: dict[Hashable, Any] = {}

    def get_column(self, label: Hashable) -> Any:
        """Return a normalized Series, or a table or matrix from the caller's scope."""
        if label not in self._columns:
            if label in self._external_columns:
                values = RowSelection.from_frame(self._frame).match(
                    self._external_columns[label], repr(label)
                )
                values = pd.Series(values) if values.ndim == 1 else values
                values = values if isinstance(values, np.ndarray) else values.set_axis(self._frame.index)
            else:
                values = get_column(self._frame, label)
            self._columns[label] = (
                normalize_dtype_losslessly(values, self._required_mask) if values.ndim == 1 else values
            )
        return self._columns[label]

    def evaluate(self, code: str, state: FactorState | None) -> FactorValue:
        """Evaluate ``code`` with a fitted ``state``, or fit a new one if ``state`` is None."""
        expression = compile_expression(code)
        labels = self.scope.columns
        columns = {
            name: self.get_column(labels[name]) for name in expression.variable_names if name in labels
        }
        if (
            expression.is_arithmetic
        ):  # in float32, a cubic in the calendar year would be mostly rounding error
            columns = {
                name: normalize_dtype(values) if values.ndim == 1 else values
                for name, values in columns.items()
            }
        if expression.is_bare_name and (values := columns[expression.variable_names[0]]).ndim == 1:
            label = labels[expression.variable_names[0]]
            mask = _find_missing(values)
            return FactorValue(values, f"Column {label!r}", {} if mask is None else {str(label): mask})
        try:
            return self._compute_value(code, columns, state)
        except GMEError:
            if self._required_mask is None:
                raise
        masked_columns = {
            name: _mask_unused_rows(values, self._required_mask) for name, values in columns.items()
        }
        return self._compute_value(code, masked_columns, state)

    def _compute_value(
        self, code: str, columns: dict[Hashable, Any], state: FactorState | None
    ) -> FactorValue:
        expression = compile_expression(code)
        scope = self.scope
        index = self._frame.index
        transforms = Transforms(index, self._required_mask, state.transforms if state else None)
        operations = Operations(index, transforms, state.statistics if state else {})
        variables = {
            name: scope.get_constant(name) for name in expression.variable_names if name not in columns
        }
        # A function may write into its argument.
        variables |= {
            name: values.copy() if isinstance(values, np.ndarray) else copy_frame(values)
            for name, values in columns.items()
        }
        functions = {name: scope.get_function(name) for name in expression.function_names}
        try:
            with np.errstate(all="ignore"):
                result = eval(
                    expression.compiled,
                    {"_variables": variables, "_functions": functions, "_operations": operations},
                )
        except Exception as error:
            for name, values in columns.items() if isinstance(error, TypeError) else ():
                if values.ndim == 1 and values.dtype.kind == "O":
                    validate_categorical(values, f"Column {scope.columns[name]!r}")
            cause = (
                f"{str(error).rstrip('.')}."
                if isinstance(error, GMEError)
                else f"{type(error).__name__}: {error}"
            )
            raise GMEError(f"Cannot evaluate {code!r}: {cause}") from error
        categorical_spec = get_categorical_spec(result)
        data = _align_result(result if categorical_spec is None else categorical_spec.data, index, code)
        if categorical_spec is None and data.ndim == 1:
            data = normalize_dtype(data)
        missing_masks = {}
        if (missing_mask := _find_missing(data)) is not None:
            if (undefined_mask := operations.get_undefined_mask(result)) is not None:
                missing_mask = missing_mask & ~undefined_mask
            column_masks = {
                str(scope.columns[name]): _find_missing(values)
                for name, values in columns.items()
                if values.ndim == 1
            }
            missing_masks = {
                name: mask & missing_mask for name, mask in column_masks.items() if mask is not None
            }
            missing_masks[code] = missing_mask & ~np.logical_or.reduce(
                [*missing_masks.values(), np.zeros_like(missing_mask)]
            )
        is_row_wise = operations.is_row_wise and not expression.may_read_other_rows
        return FactorValue(
            data,
            f"The term {code!r}",
            {name: mask for name, mask in missing_masks.items() if mask.any()},
            categorical_spec,
            state or FactorState(transforms.states, operations.statistics, is_row_wise),
        )


def _mask_unused_rows(values: Any, required_mask: Array) -> Any:
    if not isinstance(values, pd.Series):
        return values
    return (values.astype("boolean") if values.dtype.kind == "b" else values).where(required_mask)


def _align_result(result: Any, index: pd.Index, code: str) -> Any:
    """Return ``result`` in the order of ``index``, as a normalized Series or a 2-d array."""
    shape = np.shape(result)
    if len(shape) not in (1, 2) or shape[0] != len(index):
        raise GMEError(
            f"The term {code!r} must give a value for each of {len(index)} rows; got shape {shape}."
        )
    if isinstance(result, pd.Series | pd.DataFrame) and not result.index.equals(index):
        # A result that is ordered differently from a default index was sorted by the expression itself.
        rows = RowSelection(len(index), index.rename("row") if is_default_index(index) else index)
        result = rows.match(result, repr(code))
    if len(shape) == 1:
        return normalize_dtype_losslessly(
            result if isinstance(result, pd.Series) else pd.Series(result, copy=False)
        )
    array = np.asarray(result)
    return normalize_dtype_losslessly(pd.Series(array[:, 0])) if shape[1] == 1 else array


def _find_missing(values: Any) -> Array | None:
    """Return a mask of the rows with a missing value, or None if there is no such row."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "bi":
        return None
    mask = reduce_rows_any(np.asarray(pd.isna(values if isinstance(values, np.ndarray) else values.array)))
    return mask if mask.any() else None
