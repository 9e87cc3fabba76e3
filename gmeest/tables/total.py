"""A total, with its error or its limits and the cells that it counts."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.alignment import align_labels, to_builtin
from gmeest.data.frames import normalize_dtype, to_float_array
from gmeest.entropy.tables.program import TOLERANCE, Targets
from gmeest.errors import GMEError, InfeasibleError
from gmeest.tables.labels import set_label_index

_SINGLE_PRECISION_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class Total:
    """A margin, a total or a mean. It is exact unless it has an error or limits.

    Parameters
    ----------
    value : float, Series or array_like, optional
        One total, or a margin. NaN leaves a total unconstrained.
    cells : optional
        For one of `TableGCE`'s ``totals``, the cells that it counts; by default all. Give a mask or weights
        in the table's layout, a list of cells, a dict from cells to weights, or a dict from dimensions to
        labels.
    sd : float, Series or array_like, optional
        The standard deviation of a normal error. Zero is exact.
    cv : float, Series or array_like, optional
        The same as a share of ``value``.
    support : float, Series or array_like, optional
        A bound v on the error, which then has the support (-v, 0, v).
    lower, upper : float, Series or array_like, optional
        Limits, in place of ``value``. NaN is no limit.

    Examples
    --------
    >>> sources = {"census": Total(10, sd=1), "survey": Total(20, sd=2)}
    >>> TableGCE([15.0], totals=sources, prior_sd=1e4).fit().table.round(3)
    array([12.])
    """

    value: Any = None
    cells: Any = None
    _: KW_ONLY
    sd: Any = None
    cv: Any = None
    support: Any = None
    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        error_count = sum(error is not None for error in (self.sd, self.cv, self.support))
        if error_count > 1:
            raise GMEError("A Total takes only one of sd, cv and support.")
        has_limits = self.lower is not None or self.upper is not None
        if has_limits == (self.value is not None) or (has_limits and error_count):
            raise GMEError("A Total takes either a value, with any sd, cv or support, or lower and upper.")


def get_template(total: Total) -> Any:
    """Return the field that gives a total its shape and labels: its value, or else a limit."""
    fields = [field for field in (total.value, total.upper, total.lower) if field is not None]
    return next((field for field in fields if not np.isscalar(field)), fields[0])


def convert_values(total: Total, convert: Callable[[Any], Any]) -> Total:
    """Apply ``convert`` to a total's value or limits."""
    fields = {"value": total.value, "lower": total.lower, "upper": total.upper}
    return replace(total, **{name: convert(field) for name, field in fields.items() if field is not None})


def as_total(user_value: Any) -> Total:
    """Wrap a plain value in an exact `Total`."""
    return (
        user_value if isinstance(user_value, Total) else Total(np.nan if user_value is None else user_value)
    )


def as_series(values: Any) -> Any:
    """Convert a dict or a table of totals to a Series. Other values are returned unchanged."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, dict):
        return pd.Series(values)
    if not isinstance(values := set_label_index(values), pd.DataFrame):
        return values
    if (
        values.shape[1] == 2
        and isinstance(values.index, pd.RangeIndex)
        and normalize_dtype(values.iloc[:, 0]).dtype.kind not in "biuf"
    ):
        values = values.set_index(values.columns[0])
    if values.shape[1] == 1 and values.columns.name is None:
        return values.iloc[:, 0]
    if len(values) == 1 and values.index.names == [None]:
        return values.iloc[0]
    return values.stack(list(range(values.columns.nlevels)), future_stack=True)


def read_targets(total: Total, parameter_name: str) -> Targets:
    """Return a total's values and errors, or its limits, as flat arrays in the order of `get_template`."""
    template = as_series(get_template(total))
    tolerance = _get_tolerance(getattr(template, "dtype", None))
    if total.value is None:
        return Targets.from_limits(*_read_limits(total, template, parameter_name), tolerance)
    values = _read_floats(template, parameter_name).flatten()
    if np.isinf(values).any():
        raise GMEError(f"{parameter_name} holds an infinite value. NaN leaves a total unconstrained.")

    def read_scales(name: str) -> Array:
        description = f"{parameter_name}: its {name}"
        scales = np.where(np.isnan(values), 0.0, _broadcast_like(getattr(total, name), template, description))
        if (is_invalid := ~(np.isfinite(scales) & (scales >= 0))).any():
            raise GMEError(f"{description} must be finite and not negative; got {scales[is_invalid][0]:g}.")
        return scales

    sd = np.zeros(len(values))
    support = None
    if total.sd is not None:
        sd = read_scales("sd")
    elif total.cv is not None:
        sd = read_scales("cv") * np.abs(np.nan_to_num(values))
    elif total.support is not None:
        support = np.outer(read_scales("support"), [-1.0, 0.0, 1.0])
    return Targets(values, sd, support, tolerance=tolerance)


@lru_cache(maxsize=32)
def _get_tolerance(dtype: Any) -> float:
    is_single_precision = str(dtype).lower() in ("float32", "float[pyarrow]")
    return _SINGLE_PRECISION_TOLERANCE if is_single_precision else TOLERANCE


def scatter_targets(targets: Targets, indices: Array, total_count: int) -> Targets:
    """Move the targets to ``indices`` among ``total_count`` unconstrained totals. Index -1 drops a target."""
    is_included = indices >= 0

    def scatter_values(values: Array) -> Array:
        scattered = np.zeros((total_count, *values.shape[1:]), values.dtype)
        scattered[indices[is_included]] = values[is_included]
        return scattered

    return targets.transform(scatter_values).select(scatter_values(is_included))


def describe_target(targets: Targets, index: int) -> str:
    """Format one total's value or limits for a message."""
    if not targets.is_inequality[index]:
        return f"{targets.values[index]:.12g}"
    lower, upper = (limits[index] for limits in targets.limits)
    if np.isfinite(lower) and np.isfinite(upper):
        return f"{lower:.12g} to {upper:.12g}"
    return f"at least {lower:.12g}" if np.isfinite(lower) else f"at most {upper:.12g}"


def _read_floats(values: Any, parameter_name: str) -> Array:
    """Return `to_float_array`, which is slow for a scalar that is not yet an array."""
    return to_float_array(np.asarray(values) if isinstance(values, int | float) else values, parameter_name)


def _read_limits(total: Total, template: Any, parameter_name: str) -> tuple[Array, Array]:
    lower, upper = (
        _broadcast_like(np.nan if limit is None else limit, template, f"{parameter_name}: its {name}")
        for name, limit in (("lower", total.lower), ("upper", total.upper))
    )
    lower = np.where(np.isnan(lower), -np.inf, lower)
    upper = np.where(np.isnan(upper), np.inf, upper)
    if (is_empty := (lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        index = int(is_empty.argmax())
        location = f" for {to_builtin(template.index[index])!r}" if isinstance(template, pd.Series) else ""
        raise InfeasibleError(
            f"{parameter_name} has lower={lower[index]:g} and upper={upper[index]:g}{location}, which no "
            "number satisfies."
        )
    return lower, upper


def _broadcast_like(user_value: Any, template: Any, parameter_name: str) -> Array:
    """Return one number for each entry of ``template``, aligned by label if both have labels."""
    user_value = as_series(user_value)
    if isinstance(user_value, pd.Series) and isinstance(template, pd.Series):
        names = template.index.names
        if len(names) > 1 and None not in names and set(names) == set(user_value.index.names):
            user_value = user_value.reorder_levels(names)
        user_value = user_value.iloc[align_labels(template.index, user_value.index, parameter_name)]
    values = _read_floats(user_value, parameter_name)
    total_count = np.size(template)
    if values.size != 1 and values.shape != np.shape(template):
        raise GMEError(
            f"{parameter_name} must be one number, or one for each of its {total_count} totals; got the "
            f"shape {values.shape}."
        )
    return np.broadcast_to(values.ravel(), total_count)
