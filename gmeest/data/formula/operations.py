"""The calls and operators of one expression, with the propagation of missing values.

A result is missing where it is NaN. Python evaluates a comparison with NaN as False, so such results become
pandas' nullable booleans, which propagate missing values. A NaN that arithmetic produces from non-missing
values, such as the log of a negative number, is undefined rather than missing, and raises in any row in use.
"""

import datetime as dt
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import patsy.builtins

from gmeest._jit import Array
from gmeest.data.formula.syntax import OPERATORS
from gmeest.data.formula.transforms import Transforms, is_transform
from gmeest.data.frames import is_changed_by_float64
from gmeest.data.rows import reduce_rows_any
from gmeest.errors import GMEError

_Columns = pd.Series | pd.DataFrame | np.ndarray
_MAX_SAFE_INTEGER = 2.0**62
_PROBE_NUMBERS = [np.nan, -1e300, -1.0, 0.0, 0.5, 1.0, 1e300]
_PROBE_TEXTS = [None, "", " ", "0", "1", "a", "Z"]


class Operations:
    """The runtime that a compiled expression calls for each operator and function.

    Attributes
    ----------
    statistics : dict
        The scalar that each call computed from a column, such as ``x.mean()``, by its source text. A given
        statistic replaces the call, so that later rows use the first sample's value.
    is_row_wise : bool
        Whether every function called so far is known to be elementwise.
    """

    def __init__(self, index: pd.Index, transforms: Transforms, statistics: dict[str, Any]) -> None:
        self._index = index
        self._transforms = transforms
        self._undefined_masks: dict[int, tuple[Any, Array]] = {}  # holds each value, so its id is not reused
        self.statistics = dict(statistics)
        self.is_row_wise = True

    def get_undefined_mask(self, value: Any) -> Array | None:
        """Return a mask of the rows in which ``value`` is NaN though its inputs were not, or None."""
        return self._undefined_masks.get(id(value), (None, None))[1]

    def apply_operator(self, name: str, *operands: Any) -> Any:
        return self._record_undefined(_call_without_overflow(OPERATORS[name], operands, {}), operands)

    def apply_comparison(self, name: str, left: Any, right: Any) -> Any:
        _validate_comparison(left, right)
        _validate_comparison(right, left)
        return self._mask_missing(OPERATORS[name](left, right), self._find_missing((left, right)))

    def apply_xor(self, name: str, left: Any, right: Any) -> Any:
        if not (_is_boolean(left) and _is_boolean(right)):
            raise GMEError("in Python ^ is the exclusive or. For a power, write I(x**2)")
        return self.apply_operator(name, left, right)

    def apply_or(self, name: str, left: Any, right: Any) -> Any:
        if not (_is_boolean(left) and _is_boolean(right)):
            raise GMEError(
                "| has no meaning between terms. For fixed effects, pass absorb= or add C(g); for the "
                "logical or, write I(a | b)"
            )
        return self.apply_operator(name, left, right)

    def call_function(
        self, text: str, owner: Any, path: tuple[str, ...], /, *args: Any, **options: Any
    ) -> Any:
        """Return ``owner.path(*args, **options)``, whose source text is ``text``."""
        if text in self.statistics:
            return self.statistics[text]
        function = reduce(getattr, path, owner)
        if function is patsy.builtins.I or function is patsy.builtins.C:
            return function(*args, **options)
        if path[-1:] in (("isin",), ("eq",), ("ne",)) and args:
            values, *others = args if owner is np else (owner, *args)
            for constant in _flatten_arguments(
                list(other) if isinstance(other, set | range) else other for other in others
            ):
                _validate_comparison(values, constant)
        if is_transform(function):
            return self._record_undefined(
                self._transforms.call(function, args, dict(options)), [*args, *options.values()]
            )
        if function is np.where and args and (missing_mask := self._find_missing(args[:1])) is not None:
            args = (self._mask_missing(args[0] != 0, missing_mask), *args[1:])  # NaN would be true

        def invoke(convert: Callable[[Any], Any]) -> Any:
            keywords = {key: _map_arguments(convert, value) for key, value in options.items()}
            return reduce(getattr, path, convert(owner))(*_map_arguments(convert, args), **keywords)

        inputs = list(_flatten_arguments([owner, *args, *options.values()]))
        if isinstance(function, np.ufunc) and "where" not in options:
            result = self._record_undefined(_call_without_overflow(function, args, options), args)
        else:
            result = self._to_numpy_dtype(self._call_with_missing_booleans(invoke, owner, inputs))
        if isinstance(result, Real | dt.date | np.datetime64) and function is not len:
            if any(isinstance(value, _Columns) for value in inputs):
                self.statistics[text] = result
        elif self._is_column(result) or any(map(self._is_column, inputs)):
            self.is_row_wise &= isinstance(function, np.ufunc) or function is np.where
        if function is np.digitize or _is_boolean(result):  # equivalent to a comparison
            missing_mask = self._find_missing(
                [value for value in inputs if self._is_column(value) and not _is_boolean(value)]
            )
            if (
                missing_mask is not None
                and function is not np.where
                and not self._is_missing_value_test(invoke)
            ):
                return self._mask_missing(result, missing_mask)
        return result

    def _is_column(self, value: Any) -> bool:
        return isinstance(value, _Columns) and value.shape[:1] == (len(self._index),)

    def _find_missing(self, values: Any) -> Array | None:
        """Return a mask of the rows in which any of ``values`` is missing, or None for no rows."""
        missing_mask = np.zeros(len(self._index), dtype=bool)
        for value in values:
            if self._is_column(value):
                missing_mask |= reduce_rows_any(np.asarray(pd.isna(value)))
            elif isinstance(value, float):
                missing_mask |= np.isnan(value)
        return missing_mask if missing_mask.any() else None

    def _mask_missing(self, result: Any, missing_mask: Array | None) -> Any:
        """Return ``result`` with missing values in the rows of ``missing_mask``."""
        if missing_mask is None or not self._is_column(result):
            return result
        if isinstance(result, np.ndarray):
            result = (pd.Series if result.ndim == 1 else pd.DataFrame)(result, index=self._index)
        result = result.astype("boolean") if _is_boolean(result) else result
        return result.mask(
            missing_mask if result.ndim == 1 else np.broadcast_to(missing_mask[:, None], result.shape)
        )

    def _to_numpy_dtype(self, result: Any) -> Any:
        """Convert nullable numbers, which arithmetic on nullable booleans gives, to float64 for NumPy."""
        if (
            isinstance(result, pd.Series)
            and not isinstance(result.dtype, np.dtype)
            and result.dtype.kind in "iuf"
            and not is_changed_by_float64(result)
        ):
            return result.astype(np.float64)
        return result

    def _record_undefined(self, result: Any, operands: Any) -> Any:
        """Return the result of an elementwise operation, after recording its undefined rows."""
        result = self._to_numpy_dtype(result)
        if self._is_column(result) and (nan_mask := self._find_missing([result])) is not None:
            missing_mask = self._find_missing(operands)
            undefined_mask = np.ones_like(nan_mask) if missing_mask is None else ~missing_mask
            for operand_mask in map(self.get_undefined_mask, operands):
                undefined_mask |= False if operand_mask is None else operand_mask
            self._undefined_masks[id(result)] = result, nan_mask & undefined_mask
        return result

    def _call_with_missing_booleans(self, invoke: Callable[..., Any], owner: Any, inputs: list[Any]) -> Any:
        """Call a function that may not accept booleans with missing values.

        It is called with those values set to False and to True. Rows where the results differ are missing.
        """
        nullable_inputs = [
            value for value in inputs if isinstance(value, pd.Series) and _is_boolean(value) and value.hasnans
        ]
        try:
            result = invoke(lambda value: value)
            # Series.where accepts a missing condition, but treats it as False.
            if not (isinstance(owner, pd.Series) and self._is_column(result)) or all(
                value is owner for value in nullable_inputs
            ):
                return result
        except (TypeError, ValueError):
            if not nullable_inputs:
                raise
        input_ids = {id(value) for value in nullable_inputs}

        def invoke_filled(true_ids: set[int]) -> Any:
            filled = {
                id(value): value.fillna(id(value) in true_ids).astype(bool) for value in nullable_inputs
            }
            return deepcopy(invoke(lambda value: filled.get(id(value), value)))  # its buffer may be reused

        first_result, *other_results = map(
            invoke_filled, [set(), input_ids, *({key} for key in input_ids if len(input_ids) > 1)]
        )
        if not self._is_column(first_result):
            raise GMEError("a condition in it has missing values. Fill them in, as with fillna(False)")
        return self._mask_missing(
            first_result,
            np.logical_or.reduce([find_differing_rows(first_result, other) for other in other_results]),
        )

    def _is_missing_value_test(self, invoke: Callable[..., Any]) -> bool:
        """Return whether a function, like ``isna``, gives missing values a result that no other gets."""

        def make_probe(value: Any) -> Any:
            if not self._is_column(value):
                return value
            column = pd.Series(_PROBE_NUMBERS if np.asarray(value).dtype.kind in "biuf" else _PROBE_TEXTS)
            return column if value.ndim == 1 else pd.concat([column] * value.shape[1], axis=1)

        with suppress(Exception):
            probe_results = np.asarray(invoke(make_probe))
            return bool((probe_results[1:] != probe_results[0]).all())
        return False


def find_differing_rows(first: Any, second: Any) -> Array:
    """Return a mask of the rows where two results differ beyond rounding. Missing equals only missing."""
    first = np.asarray(first)
    second = np.asarray(second)
    if first.dtype.kind in "biuf" and second.dtype.kind in "biuf":
        return reduce_rows_any(~np.isclose(first, second, rtol=1e-9, atol=0, equal_nan=True))
    first, second = (np.where(pd.isna(values), None, values.astype(object)) for values in (first, second))
    return reduce_rows_any(first != second)


def _validate_comparison(values: Any, constant: Any) -> None:
    """Raise if a column of text is compared with a number, or a column of numbers with text."""
    if not isinstance(values, pd.Series) or not isinstance(constant, str | Real):
        return
    if values.dtype.kind in "biuf":
        examples = values.dropna()[:1].tolist() if isinstance(constant, str) else []
    else:
        examples = values.dropna().unique().tolist()
    texts = [value for value in examples if isinstance(value, str)]
    if texts and isinstance(constant, Real):
        raise GMEError(
            f"it compares text, such as {texts[0]!r}, with the number {constant!r}. Compare with a label, or "
            "convert the column to numbers; pandas.read_stata keeps them with convert_categoricals=False"
        )
    if isinstance(constant, str) and values.dtype.kind in "biuf" and examples:
        raise GMEError(
            f"it compares numbers, such as {examples[0]!r}, with the text {constant!r}. Compare with a number"
        )


def _is_boolean(value: Any) -> bool:
    if isinstance(value, pd.DataFrame):
        return all(dtype.kind == "b" for dtype in value.dtypes)
    return isinstance(value, bool) or getattr(getattr(value, "dtype", None), "kind", None) == "b"


def _flatten_arguments(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flatten_arguments(value) if type(value) in (list, tuple) else [value]


def _map_arguments(convert: Callable[[Any], Any], value: Any) -> Any:
    return (
        type(value)(_map_arguments(convert, part) for part in value)
        if type(value) in (list, tuple)
        else convert(value)
    )


def _call_without_overflow(function: Callable[..., Any], operands: Any, options: dict[str, Any]) -> Any:
    """Call ``function``, in float64 if integers would overflow or be raised to a negative power."""

    def call_in_floats() -> Any:
        return function(
            *(value.astype(np.float64) if _is_integer(value) else value for value in operands), **options
        )

    try:
        result = function(*operands, **options)
    except (ValueError, OverflowError):
        return call_in_floats()
    if _is_integer(result):
        with suppress(TypeError):  # bitwise operators take no floats, and cannot overflow
            if (
                np.abs(np.asarray(float_result := call_in_floats(), dtype=np.float64)) > _MAX_SAFE_INTEGER
            ).any():
                return float_result
    return result


def _is_integer(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", None) in ("i", "u")
