"""Read the arguments that only a nonlinear model has: its equations, starts and exact equations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.regularization import LabeledRegularization
from gmeest.base.support_points import read_floats
from gmeest.data.arrays import to_row_data
from gmeest.data.dataset import Source
from gmeest.data.stored import StoredValue
from gmeest.errors import GMEError, validate_names
from gmeest.nonlinear.family import build_array_source, split_outcomes
from gmeest.nonlinear.formula import parse_formulas
from gmeest.nonlinear.function import FormulaFunction, MeanFunction, PythonFunction
from gmeest.supports.specification import SupportSpec

_MAX_PROBED_ROWS = 1000


@dataclass(frozen=True)
class FormulaInput:
    """What ``from_formula`` passes to the constructor, which knows the parameters' names."""

    formula: Any
    table: Source
    env: Mapping[str, Any]


def list_param_names(options: Mapping[str, Any]) -> list[str]:
    """Return the names in the labelled ``options``, such as ``support`` and ``start``, in their order."""
    names: list[str] = []
    for option_name, value in options.items():
        if isinstance(value, pd.Series | pd.DataFrame):
            value = dict.fromkeys(value.index)
        if value is None or isinstance(value, LabeledRegularization):
            continue
        if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
            raise GMEError(f"{option_name} must be a dict by the parameters' names; got {value!r}.")
        names += value
    return list(dict.fromkeys(names))


def read_equations(
    endog: Any, exog: Any, function: Any, param_names: list[str]
) -> tuple[MeanFunction, Source]:
    """Return the mean function, with typical sizes of one, and the source of its rows."""
    if not param_names:
        raise GMEError("The model has no parameters. Name each in support or start, as in start={'a': 1}.")
    typical_sizes = np.ones(len(param_names))
    if isinstance(endog, FormulaInput):
        rows = endog.table.rows
        parsed = parse_formulas(endog.formula, param_names, rows.frame, endog.env)
        formula_function = FormulaFunction(
            param_names=parsed.param_names,
            equation_names=parsed.equation_names,
            typical_sizes=typical_sizes,
            is_elementwise=parsed.is_elementwise,
            formulas=parsed.formulas,
            expressions=parsed.expressions,
            constants=parsed.constants,
        )
        return formula_function, Source(rows, parsed.block_formulas, None, endog.env)
    if not callable(function):
        raise GMEError(f"function must be callable as function(params, exog); got {function!r}.")
    source = build_array_source(endog, exog)
    exog = to_row_data(exog, "exog")
    column_names = None
    if isinstance(exog, pd.Series | pd.DataFrame):
        column_names = [exog.name] if exog.ndim == 1 else exog.columns.tolist()
    python_function = PythonFunction(
        param_names=param_names,
        equation_names=list(split_outcomes(endog)),
        typical_sizes=typical_sizes,
        function=StoredValue("function", function, max(source.size, 100)),
        column_names=column_names,
        is_vector=exog.ndim == 1,
    )
    return python_function, source


def read_start(start: Any, spec: SupportSpec, names: Sequence[str]) -> Array:
    """Return each parameter's start, or NaN where it has a support and no start."""
    values = np.full(len(names), np.nan)
    lower, upper = spec.get_given_intervals()
    for name, value in dict({} if start is None else start).items():
        index = names.index(name)
        value = read_floats(value, f"The start of {name!r}")
        if value.ndim or not np.isfinite(value):
            raise GMEError(f"The start of {name!r} must be one finite number; got {value}.")
        if not lower[index] <= value <= upper[index]:
            raise GMEError(
                f"The start of {name!r} is {value:g}, outside its support "
                f"({lower[index]:g}, {upper[index]:g})."
            )
        values[index] = value
    return values


def validate_free_params(spec: SupportSpec, start: Array, names: Sequence[str]) -> None:
    """Raise unless each unpenalized parameter has a start and no prior."""
    for index in np.flatnonzero(spec.is_automatic).tolist():
        weights = spec.support.select([index]).weights[0, 0, : spec.point_counts[index]]
        if np.ptp(weights) > 0 or (spec.prior_mean is not None and not np.isnan(spec.prior_mean[index])):
            raise GMEError(f"The prior of {names[index]!r} needs a finite support or a prior_sd.")
        if np.isnan(start[index]):
            raise GMEError(f"{names[index]!r} has no finite support, so it needs a value in start.")


def compute_typical_sizes(spec: SupportSpec, start: Array) -> Array:
    """Return each start's magnitude or, if it is zero or absent, the prior's sd up to 1."""
    sizes = np.where(spec.is_automatic, 1.0, np.minimum(spec.support.standard_deviation[0], 1.0))
    return np.where(np.abs(start) > 0, np.abs(start), sizes)


def read_noisy_mask(error_support: Any, equation_names: Sequence[str]) -> Array:
    """Return False for each equation that ``error_support`` makes exact."""
    if not isinstance(error_support, Mapping):
        error_support = dict.fromkeys(equation_names, error_support)
    validate_names("equation in error_support:", error_support, equation_names)
    for value in error_support.values():
        if value is not None and not (isinstance(value, int | float | np.number) and value == 0):
            raise GMEError(
                f"error_support must be 0, for an exact equation, or None, for errors whose variance is "
                f"estimated; got {value!r}."
            )
    return np.array([error_support.get(name) is None for name in equation_names])


def compute_param_fractions(function: MeanFunction, exog: Array, point: Array) -> Array:
    """Return each equation's fraction of the parameters. Equations divide a shared parameter equally."""
    if len(function.equation_names) == 1:
        return np.ones(1)
    # At a start of zero, one parameter can hide another that it multiplies.
    point = point + 1e-2 * function.typical_sizes * np.random.default_rng(0).uniform(0.5, 1.0, len(point))
    stride = len(exog) // _MAX_PROBED_ROWS + 1 if function.is_elementwise else 1
    is_used = (function.linearize(point[None], exog[::stride])[1][0] != 0).any(axis=0)
    return (is_used / np.maximum(is_used.sum(axis=0), 1)).mean(axis=1)
