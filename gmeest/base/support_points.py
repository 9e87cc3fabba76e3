"""Read the points and prior weights of one support. A ``description`` names it in error messages."""

import reprlib
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.base.limits import validate_total_points
from gmeest.entropy.support import Support, get_unit_grid, get_unit_support
from gmeest.errors import GMEError, validate_count

MAX_POINTS = 1000


def validate_point_count(parameter_name: str, count: Any) -> int:
    """Return ``count`` as a number of support points."""
    if validate_count(parameter_name, count, 2) > MAX_POINTS:
        raise GMEError(
            f"{parameter_name} is limited to {MAX_POINTS}. Estimates hardly change beyond about seven."
        )
    return int(count)


def read_floats(value: Any, description: str) -> Array:
    """Return ``value`` as a new array of floats."""
    try:
        return np.array(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise GMEError(f"{description} must be numbers, not {reprlib.repr(value)}.") from error


def read_common_support(
    support: Any, prior: Any, n_points: int, are_points: bool, description: str, variable_count: int
) -> Support:
    """Return `read_points_and_weights` as the support of each of ``variable_count`` variables."""
    if support is None and prior is None:
        validate_total_points(variable_count, n_points, "coefficients")
        return get_unit_support(variable_count, n_points)
    points, weights = read_points_and_weights(support, prior, n_points, are_points, description)
    validate_total_points(variable_count, len(points), "coefficients")
    return Support(points[None, None].repeat(variable_count, axis=1), weights[None, None])


def read_points_and_weights(
    support: Any, prior: Any, n_points: int, are_points: bool, description: str
) -> tuple[Array, Array]:
    """Return the points and prior weights of one variable.

    Without ``support`` the points lie on [-1, 1]. Two numbers are an interval, unless ``are_points``.
    """
    weights = None if prior is None else read_prior_weights(prior, f"The prior for the {description}")
    point_count = n_points if weights is None else len(weights)
    if support is None:
        points = get_unit_grid(point_count)
    else:
        points = read_floats(support, f"The {description}")
        points = np.array([-points, points]) if points.ndim == 0 else _strip_padding(points)
        if points.ndim != 1 or len(points) < 2 or not np.isfinite(points).all():
            raise GMEError(
                f"The {description} must be an interval or a list of points, all finite, not "
                f"{reprlib.repr(support)}."
            )
        if len(points) == 2 and not are_points:
            points = build_even_points(points, point_count, description)
        elif points.min() == points.max():
            raise GMEError(f"The {description} has no width. To fix a coefficient, use constraints.")
    if weights is None:
        return points, np.full(len(points), 1 / len(points))
    if len(weights) != len(points):
        raise GMEError(
            f"The {description} has {len(points)} points, but its prior has {len(weights)} weights."
        )
    return points, weights


def build_even_points(intervals: Array, point_count: int, description: str) -> Array:
    """Return evenly spaced points on each interval along the last axis."""
    lower = intervals[..., :1]
    upper = intervals[..., 1:]
    if not (lower < upper).all():
        invalid = intervals.reshape(-1, 2)[np.argmin(lower < upper)]
        raise GMEError(
            f"The {description} must run from lower to higher, not ({invalid[0]:g}, {invalid[1]:g})."
        )
    points = (lower + upper) / 2 + (upper - lower) / 2 * get_unit_grid(point_count)
    points[..., :1] = lower
    points[..., -1:] = upper
    return points


def is_evenly_spaced(points: Array) -> bool:
    """Return whether one variable's ``points`` could come from `build_even_points`."""
    return np.allclose(np.diff(points, 2), 0, atol=1e-12 * np.ptp(points))


def read_prior_weights(prior: Any, description: str, ndim: int = 1) -> Array:
    """Return weights of at most ``ndim`` dimensions that sum to one along the last axis."""
    weights = _strip_padding(read_floats(prior, description))
    is_well_formed = 1 <= weights.ndim <= ndim and weights.shape[-1] >= 2 and np.isfinite(weights).all()
    if not is_well_formed or weights.min() < 0 or not weights.any(axis=-1).all():
        raise GMEError(
            f"{description} must be a weight for each point, none negative and not all zero, not "
            f"{reprlib.repr(prior)}."
        )
    return weights / weights.sum(axis=-1, keepdims=True)


def _strip_padding(values: Array) -> Array:
    """Return a row of a table without its trailing NaN."""
    if values.ndim != 1 or len(values) == 0 or not np.isnan(values[-1]):
        return values
    return values[: np.flatnonzero(~np.isnan(values)).max(initial=-1) + 1]
