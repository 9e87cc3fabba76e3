"""`maxent`: one distribution on given points that has given moments."""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr, rel_entr

from gmeest._jit import Array
from gmeest.data.alignment import align_labels, validate_unique
from gmeest.data.frames import to_float_array
from gmeest.entropy.pure import MaxentResults
from gmeest.entropy.tables.moments import MomentProblem, match_moments
from gmeest.entropy.tables.program import CellBounds, ConflictError, Targets
from gmeest.errors import GMEError, InfeasibleError, validate_names
from gmeest.tables.bounds import get_active_limits, read_bounds, tabulate_binding, to_magnitude_bounds
from gmeest.tables.total import Total, as_total, describe_target, get_template, read_targets

_TOLERANCE = 1e-11


def maxent(points: Any, moments: Any, prior: Any = None, *, bounds: Any = None) -> MaxentResults:
    """Find the distribution of greatest entropy, or least cross entropy from a prior, with given moments.

    Parameters
    ----------
    points : array_like
        The M values of one variable. For several moments, a table with the value of each function at each
        point: a row per moment, or a column per moment in a DataFrame or where only that fits.
    moments : float, Total, array_like or dict
        The mean of each function; a dict names columns of ``points``. With one-dimensional ``points``, each
        is a mean of the points. A `Total` gives a moment limits, or an error whose cost is added to the
        cross entropy.
    prior : array_like, optional
        Weights on the points. The default is uniform. A Series or dict is matched by label: to the index of
        ``points``, or to their values.
    bounds : pair, optional
        The lower and upper bound of the probabilities: each None, a number, or one for each point.

    Returns
    -------
    MaxentResults

    Raises
    ------
    InfeasibleError
        If no distribution has these moments.

    Examples
    --------
    >>> maxent([1, 2, 3, 4, 5, 6], 4.5).probabilities.round(3)
    array([0.054, 0.079, 0.114, 0.165, 0.24 , 0.347])
    >>> maxent([1, 2, 3, 4, 5, 6], Total(lower=4.5), bounds=(None, 0.3)).probabilities.round(3)
    array([0.045, 0.071, 0.114, 0.181, 0.289, 0.3  ])
    """
    names, features, targets = _read_moments(points, moments)
    point_count = features.shape[1]
    weights = (
        np.ones(point_count)
        if prior is None
        else _read_finite(_align_to_points(prior, points, "prior"), "prior")
    )
    if weights.shape != (point_count,) or weights.min() < 0 or not weights.any():
        raise GMEError(f"prior must be {point_count} weights, none negative and not all zero.")
    weights = weights / weights.sum()
    cell_bounds = None if bounds is None else _read_probability_bounds(bounds, points, weights)
    if cell_bounds is not None:
        start = np.where(cell_bounds.upper > 0, weights, 0.0)
        cell_bounds = CellBounds(cell_bounds.lower, np.where(start > 0, cell_bounds.upper, np.inf))
    else:
        start = weights

    try:
        solution = match_moments(MomentProblem(features, start, targets, bounds=cell_bounds))
    except ConflictError as conflict:
        raise _build_conflict_error(names, targets, conflict.row_indices, bounds is not None) from None
    binding = {}
    if targets.intervals is not None:
        limits = get_active_limits(targets, solution.multipliers)
        indices = np.flatnonzero(~np.isnan(limits))
        binding["moments"] = ([names[k] for k in indices], limits[indices], solution.multipliers[indices])
    if solution.bound_multipliers is not None:
        indices = np.flatnonzero(solution.bound_multipliers)
        binding["bounds"] = (indices.tolist(), solution.cells[indices], solution.bound_multipliers[indices])
    entropy = float(entr(solution.cells).sum())
    information_gain = float(rel_entr(solution.cells, weights).sum())
    return MaxentResults(
        solution.cells,
        solution.multipliers,
        entropy,
        entropy / math.log(point_count),
        information_gain,
        partial(tabulate_binding, binding),
    )


def _read_moments(points: Any, moments: Any) -> tuple[list[Any], Array, Targets]:
    """Return the moments' names, the features of shape (moment_count, point_count), and the targets."""
    template = get_template(moments) if isinstance(moments, Total) else moments
    is_frame = hasattr(points, "columns")
    if is_frame and hasattr(template, "keys"):
        validate_names("column", template.keys(), list(points.columns))
        points = points[list(template.keys())]
    if hasattr(moments, "keys"):
        moments = [value for _, value in moments.items()]
    entries = moments if isinstance(moments, list | tuple) else [moments]
    if any(isinstance(entry, Total) for entry in entries):
        if any(as_total(entry).cells is not None for entry in entries):
            raise GMEError("A Total in moments takes no cells. Add a column of 0 and 1 to points instead.")
        targets = Targets.concatenate([read_targets(as_total(entry), "moments") for entry in entries])
    else:
        targets = Targets.from_exact(_read_finite(moments, "moments").ravel(), _TOLERANCE)

    moment_count = len(targets.values)
    features = _read_finite(points, "points")
    if features.ndim == 1:
        features = features[None].repeat(moment_count, axis=0)
    elif is_frame or len(features) != moment_count:
        features = features.T
    if features.ndim != 2 or len(features) != moment_count or features.shape[1] < 2:
        raise GMEError(f"points must hold at least two values for each of the {moment_count} moments.")
    return list(points.columns if is_frame else range(moment_count)), features, targets


def _align_to_points(user_value: Any, points: Any, parameter_name: str) -> Any:
    """Put a Series or dict in the order of ``points``. Its labels are their index, or their values."""
    if not hasattr(user_value, "keys"):
        return user_value
    series = pd.Series(user_value)
    candidates = [pd.Index(np.asarray(points))] if np.ndim(points) == 1 else []
    has_index = isinstance(points, pd.Series | pd.DataFrame)
    if has_index:
        if series.index.equals(points.index):
            return series
        candidates.insert(0, points.index)
    validate_unique(series.index, parameter_name)
    matches = [labels for labels in candidates if set(labels) == set(series.index)]
    if len(matches) == 2 and not matches[0].equals(matches[1]):
        raise GMEError(
            f"The labels of {parameter_name} match both the points' index and their values. Pass an array."
        )
    if not (matches or has_index) and series.index.equals(pd.RangeIndex(len(series))):
        return series  # a default index labels nothing
    expected = (matches or candidates or [pd.RangeIndex(len(series))])[0]
    return series.iloc[align_labels(expected, series.index, parameter_name)]


def _read_probability_bounds(bounds: Any, points: Any, weights: Array) -> CellBounds:
    def read_side(side: Any, description: str) -> Array:
        values = to_float_array(_align_to_points(side, points, description), description)
        if values.shape not in ((), weights.shape):
            raise GMEError(f"{description} must be a number or {len(weights)} numbers; got {values.size}.")
        return values if values.ndim else np.where(weights > 0, values, np.nan)

    lower, upper = read_bounds(bounds, weights, read_side, lambda index: f"the point at position {index}")
    cell_bounds = to_magnitude_bounds(lower, upper, weights)
    min_sum, max_sum = (side[weights > 0].sum() for side in cell_bounds)
    if not min_sum - 1e-12 <= 1 <= max_sum + 1e-12:
        raise InfeasibleError(
            f"bounds allow the probabilities a sum from {min_sum:g} to {max_sum:g}, and not 1."
        )
    return cell_bounds


def _read_finite(values: Any, parameter_name: str) -> Array:
    try:
        array = np.atleast_1d(np.asarray(values, dtype=float))
    except (TypeError, ValueError) as error:
        raise GMEError(f"{parameter_name} must be numbers: {error}") from error
    if array.size == 0 or not np.isfinite(array).all():
        raise GMEError(f"{parameter_name} must be finite numbers, and at least one.")
    return array


def _build_conflict_error(
    names: list[Any], targets: Targets, indices: Array, has_bounds: bool
) -> InfeasibleError:
    moments = " and ".join(f"moment {names[k]!r} ({describe_target(targets, k)})" for k in indices)
    if has_bounds:
        return InfeasibleError(f"No distribution within bounds has {moments}.")
    if len(indices) == 1:
        return InfeasibleError(
            f"No distribution has {moments}: it lies outside the points that have prior weight."
        )
    return InfeasibleError(f"No distribution has {moments} together: they conflict.")
