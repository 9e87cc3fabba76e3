"""Stateful formula functions, such as ``center`` and ``bs``.

Each of patsy's is a pair of functions here: one fits a dict of plain values, and the other applies it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import patsy

from gmeest._jit import Array
from gmeest.data.formula.internals import get_transform_class
from gmeest.data.frames import to_float_array
from gmeest.data.rows import reduce_rows_any
from gmeest.data.stored import StoredValue

TransformState: TypeAlias = dict[str, Any]


def _fit_center(x: Array) -> TransformState:
    return {"mean": x.mean(axis=0), "scale": 1.0}


def _fit_standardize(x: Array, center: bool = True, rescale: bool = True, ddof: int = 0) -> TransformState:
    return {"mean": x.mean(axis=0) if center else 0.0, "scale": x.std(axis=0, ddof=ddof) if rescale else 1.0}


def _shift_and_scale(state: TransformState, x: Array, *args: Any, **options: Any) -> Array:
    return (x - state["mean"]) / state["scale"]


def _get_spline_bounds(x: Array, lower: Any, upper: Any) -> list[float]:
    if x.size != len(x):
        raise ValueError("a spline takes one column")
    return [x.min() if lower is None else lower, x.max() if upper is None else upper]


def _compute_quantile_knots(x: Array, knot_count: int) -> Array:
    """Return ``knot_count`` interior knots at equally spaced quantiles of ``x``."""
    return np.quantile(x, np.linspace(0, 1, max(knot_count, 0) + 2)[1:-1])


def _fit_b_spline(
    x: Array,
    df: Any = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: Any = None,
    upper_bound: Any = None,
) -> TransformState:
    bounds = _get_spline_bounds(x, lower_bound, upper_bound)
    if knots is None and df is not None:
        knots = _compute_quantile_knots(x, df - degree - include_intercept)
    patsy.bs(bounds, df, knots, degree, include_intercept, *bounds)  # patsy checks the arguments
    return {"knots": np.sort(np.concatenate([bounds * (degree + 1), knots])).astype(np.float64)}


def _apply_b_spline(
    state: TransformState,
    x: Array,
    df: Any = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    *args: Any,
    **options: Any,
) -> Array:
    """Evaluate the B-spline basis. As in R, the end polynomials extrapolate beyond the outer knots."""
    from scipy.interpolate import splev

    unit_vectors = np.eye(len(state["knots"]) - degree - 1)[0 if include_intercept else 1 :]
    return np.column_stack(
        [splev(x.ravel(), (state["knots"], unit_vector, degree)) for unit_vector in unit_vectors]
    )


def _build_constraints(constraints: Any, compute_basis: Callable[[], Array]) -> Array | None:
    if isinstance(constraints, str) and constraints == "center":
        return compute_basis().mean(axis=0)[None]
    return None if constraints is None else np.array(constraints, dtype=np.float64, ndmin=2)


def _fit_cubic_spline(
    spline: Callable[..., Array],
    x: Array,
    df: Any = None,
    knots: Any = None,
    lower_bound: Any = None,
    upper_bound: Any = None,
    constraints: Any = None,
) -> TransformState:
    bounds = lower, upper = _get_spline_bounds(x, lower_bound, upper_bound)
    if knots is None and df is not None:
        knot_count = (
            df - 2 + (spline is patsy.cc) + (0 if constraints is None else len(np.atleast_2d(constraints)))
        )
        knots = _compute_quantile_knots(np.unique(x[(lower <= x) & (x <= upper)]), knot_count)
    spline(bounds, df, knots, lower, upper, constraints)  # patsy checks the arguments
    unconstrained_state = {
        "knots": np.unique(np.concatenate([bounds, knots])).astype(np.float64),
        "constraints": None,
    }
    return unconstrained_state | {
        "constraints": _build_constraints(
            constraints, lambda: _apply_cubic_spline(spline, unconstrained_state, x)
        )
    }


def _apply_cubic_spline(
    spline: Callable[..., Array], state: TransformState, x: Array, *args: Any, **options: Any
) -> Array:
    knots = state["knots"]
    return spline(x, None, knots[1:-1], knots[0], knots[-1], state["constraints"])


def _fit_tensor(*bases: Array, constraints: Any = None) -> TransformState:
    return {"constraints": _build_constraints(constraints, lambda: patsy.te(*bases))}


def _apply_tensor(state: TransformState, *bases: Array, **options: Any) -> Array:
    return patsy.te(*bases, constraints=state["constraints"])


def _fit_user_transform(transform_type: type, *args: Any, **options: Any) -> TransformState:
    """Fit a user's stateful transform, whose state is its instance attributes."""
    transform = transform_type()
    transform.memorize_chunk(*args, **options)
    transform.memorize_finish()
    return {"attributes": StoredValue(transform_type.__name__, vars(transform), len(args[0]))}


def _apply_user_transform(transform_type: type, state: TransformState, *args: Any, **options: Any) -> Any:
    transform = transform_type()
    transform.__dict__ = dict(state["attributes"].get())
    return transform.transform(*args, **options)


_PATSY_TRANSFORMS: dict[Any, tuple[Callable[..., TransformState], Callable[..., Array]]] = {
    patsy.center: (_fit_center, _shift_and_scale),
    patsy.standardize: (_fit_standardize, _shift_and_scale),
    patsy.bs: (_fit_b_spline, _apply_b_spline),
    patsy.cr: (partial(_fit_cubic_spline, patsy.cr), partial(_apply_cubic_spline, patsy.cr)),
    patsy.cc: (partial(_fit_cubic_spline, patsy.cc), partial(_apply_cubic_spline, patsy.cc)),
    patsy.te: (_fit_tensor, _apply_tensor),
}


def is_transform(function: Any) -> bool:
    return isinstance(get_transform_class(function), type)


class Transforms:
    """The stateful calls of one evaluation of one expression, in call order.

    Each returns NaN in the rows where its input is not finite. Unless ``fitted_states`` is given, each is
    fitted to the finite rows in ``training_mask``.
    """

    def __init__(
        self, index: pd.Index, training_mask: Array | None, fitted_states: list[TransformState] | None
    ) -> None:
        self._index = index
        self._training_mask = training_mask
        self._fitted_states = fitted_states
        self.states: list[TransformState] = []

    def call(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not args and "x" in options:
            args = (options.pop("x"),)
        row_count = len(self._index)
        transform_type = get_transform_class(function)
        assert transform_type is not None
        fit_transform, apply_transform = _PATSY_TRANSFORMS.get(function) or (
            partial(_fit_user_transform, transform_type),
            partial(_apply_user_transform, transform_type),
        )
        columns = {
            position: to_float_array(arg, "Its argument") if function in _PATSY_TRANSFORMS else arg
            for position, arg in enumerate(args)
            if isinstance(arg, pd.Series | pd.DataFrame | np.ndarray) and arg.shape[:1] == (row_count,)
        }
        finite_mask = np.ones(row_count, dtype=bool)
        for values in map(np.asarray, columns.values()):
            finite_mask &= ~reduce_rows_any(
                ~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)
            )

        def get_arguments(row_mask: Array) -> list[Any]:
            return [
                columns[position][row_mask] if position in columns else arg
                for position, arg in enumerate(args)
            ]

        if self._fitted_states is not None:
            state = self._fitted_states[len(self.states)]
        else:
            training_mask = finite_mask if self._training_mask is None else finite_mask & self._training_mask
            state = fit_transform(*get_arguments(training_mask), **options) if training_mask.any() else {}
        self.states.append(state)
        if not state or not finite_mask.any():
            return pd.Series(np.nan, index=self._index)
        result = apply_transform(state, *get_arguments(finite_mask), **options)
        if not isinstance(result, pd.Series | pd.DataFrame | np.ndarray | pd.Categorical):
            return result
        table = (pd.DataFrame if result.ndim == 2 else pd.Series)(result)
        if not finite_mask.all():
            table = table.set_axis(np.flatnonzero(finite_mask)).reindex(range(row_count))
        return table.set_axis(self._index)
