"""Read the coefficients' supports and priors, in every shape that users give them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.limits import validate_total_points
from gmeest.base.normal_priors import set_normal_priors
from gmeest.base.support_points import (
    is_evenly_spaced,
    read_common_support,
    read_floats,
    read_points_and_weights,
    validate_point_count,
)
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.entropy.support import Support
from gmeest.errors import GMEError, validate_names
from gmeest.supports.specification import SupportSpec

# In the ``attrs`` of a likelihood's ``results.support``: the ends of the supports that were
# selected from data.
SELECTED_BOUNDS_KEY = "chosen"


def read_supports(
    names: Sequence[str],
    support: Any = None,
    prior: Any = None,
    prior_mean: Any = None,
    n_points: int = 5,
    prefix: str = "",
    *,
    prior_sd: Any = None,
) -> SupportSpec:
    """Validate and arrange the user's options. ``prefix`` precedes their names in error messages."""
    param_count = len(names)
    n_points = validate_point_count("n_points", n_points)
    support_name = f"{prefix}support"
    is_empirical_bayes = isinstance(support, str) and support == "empirical_bayes"
    if isinstance(support, str):
        validate_names(f"{support_name} rule", [support], ("automatic", "auto", "empirical_bayes"))
        support = None
    supports, are_points = _split_by_coefficient(support, names, support_name)
    bounds = None
    if prefix != "error_" and not are_points:
        supports, bounds = _extract_one_sided_bounds(supports, names, support_name)
    priors, _ = _split_by_coefficient(prior, names, f"{prefix}prior")
    has_single_entries = len(supports) == len(priors) == 1
    if has_single_entries:
        distributions = read_common_support(
            supports[0], priors[0], n_points, are_points, support_name, param_count
        )
        point_counts = np.full(param_count, distributions.points.shape[2])
    else:
        validate_total_points(param_count, n_points, "coefficients")
        entries = zip(
            names,
            supports * (param_count // len(supports)),
            priors * (param_count // len(priors)),
            strict=True,
        )
        distributions, point_counts = _pad_supports(
            [
                read_points_and_weights(points, weights, n_points, are_points, f"{support_name} of {name!r}")
                for name, points, weights in entries
            ]
        )
    spec = SupportSpec(
        support=distributions,
        is_automatic=np.array([entry is None for entry in supports] * (param_count // len(supports))),
        point_counts=point_counts,
        n_points=n_points,
        is_common=has_single_entries and not (_is_labeled(support) or _is_labeled(prior)),
        empirical_bayes=is_empirical_bayes,
        bounds=bounds,
    )
    if prior_mean is None and prior_sd is None:
        return spec
    means = _read_moments(prior_mean, names, f"{prefix}prior_mean")
    _validate_prior_means(spec, means, names, f"{prefix}prior_mean")
    if prior_sd is not None:
        standard_deviations = _read_moments(prior_sd, names, f"{prefix}prior_sd")
        spec = set_normal_priors(spec, means, standard_deviations, names, prefix)
        means = np.where(np.isnan(standard_deviations), means, np.nan)
    return _set_prior_means(spec, means)


def _pad_supports(supports: Sequence[tuple[Array, Array]]) -> tuple[Support, Array]:
    """Return the pairs of points and weights as one `Support`, and their numbers of points."""
    point_counts = np.array([len(points) for points, _ in supports])
    all_points, all_weights = np.zeros((2, 1, len(supports), point_counts.max()))
    for index, (points, weights) in enumerate(supports):
        all_points[0, index] = points[0]
        all_points[0, index, : len(points)] = points
        all_weights[0, index, : len(points)] = weights
    return Support(all_points, all_weights), point_counts


def _extract_one_sided_bounds(
    supports: list[Any], names: Sequence[str], parameter_name: str
) -> tuple[list[Any], Array | None]:
    """Replace each interval that has an infinite end by None, which requests an automatic support.

    ``supports`` has one entry, or one for each of ``names``. Also return those intervals, as
    `SupportSpec.bounds`.
    """
    intervals = {}
    for index, support in enumerate(supports):
        if support is None:
            continue
        description = parameter_name if len(supports) == 1 else f"{parameter_name} of {names[index]!r}"
        interval = read_floats(support, f"The {description}")
        if interval.shape == (2,) and np.isinf(interval).any():
            if not interval[0] < interval[1]:
                interval_text = f"({interval[0]:g}, {interval[1]:g})"
                raise GMEError(f"The {description} must run from lower to higher, not {interval_text}.")
            intervals[index] = interval
    if not intervals:
        return supports, None
    bounds = np.array([intervals.get(index, (-np.inf, np.inf)) for index in range(len(supports))])
    finite_supports = [None if index in intervals else support for index, support in enumerate(supports)]
    return finite_supports, bounds.repeat(len(names) // len(supports), axis=0)


def _is_labeled(value: Any) -> bool:
    if isinstance(value, pd.Series):
        return value.index.inferred_type == "string"
    return value is not None and isinstance(value, Mapping | pd.DataFrame)


def _split_by_coefficient(value: Any, names: Sequence[str], parameter_name: str) -> tuple[list[Any], bool]:
    """Return one entry for all coefficients or for each, and whether two numbers are two points."""
    if value is None:
        return [None], False
    is_table = isinstance(value, pd.DataFrame)
    if is_table and value.index.equals(pd.RangeIndex(len(names))) and "0" not in names:
        value = read_floats(value, parameter_name)
    if _is_labeled(value):
        items = list(
            zip(value.index, read_floats(value, parameter_name), strict=True) if is_table else value.items()
        )
        entries = {str(name): entry for name, entry in items}
        if len(entries) < len(items):
            raise GMEError(f"{parameter_name} names a coefficient twice.")
        validate_names(f"coefficient in {parameter_name}:", entries, dict.fromkeys(names))
        return [entries.get(name) for name in names], is_table
    if isinstance(value, list | tuple):
        is_nested = any(entry is None or hasattr(entry, "__len__") for entry in value)
    else:
        is_nested = np.ndim(value) > 1
    if not is_nested:
        return [value], False
    if len(value) not in (1, len(names)):
        raise GMEError(
            f"{parameter_name} has {len(value)} rows for {len(names)} coefficients. Give a row for each, the "
            "intercept included, or a dict by name."
        )
    return list(value), is_table


def _read_moments(value: Any, names: Sequence[str], parameter_name: str) -> Array:
    """Return a number for each coefficient, or NaN where ``value`` has none."""
    if _is_labeled(value):
        value = _split_by_coefficient(value, names, parameter_name)[0]
    moments = read_floats(value, parameter_name)
    if moments.shape not in ((), (len(names),)) or np.isinf(moments).any():
        raise GMEError(
            f"{parameter_name} must be a finite number, one for each coefficient, or a dict by name."
        )
    return np.broadcast_to(moments, len(names))


def _validate_prior_means(spec: SupportSpec, means: Array, names: Sequence[str], parameter_name: str) -> None:
    lower, upper = spec.get_given_intervals()
    for index in np.flatnonzero((means <= lower) | (means >= upper)).tolist():
        raise GMEError(
            f"{parameter_name} of {names[index]!r} is {means[index]:g}, and must lie strictly inside its "
            f"support, ({lower[index]:g}, {upper[index]:g})."
        )


def _set_prior_means(spec: SupportSpec, means: Array) -> SupportSpec:
    """Return ``spec`` with the priors of least cross entropy that have ``means``, where not NaN."""
    support = spec.support
    is_on_given_support = ~np.isnan(means) & ~spec.is_automatic
    natural_params = solve_natural_params(support, np.where(is_on_given_support, means, support.center))[0]
    return replace(
        spec,
        support=support.with_natural_params(natural_params),
        prior_mean=np.where(spec.is_automatic, means, np.nan),
    )


def mark_reused_supports(spec: SupportSpec, support: Any) -> SupportSpec:
    """Return ``spec`` with `is_reused` set, if ``support`` is the table of a likelihood's results."""
    selected_bounds = support.attrs.get(SELECTED_BOUNDS_KEY) if isinstance(support, pd.DataFrame) else None
    if not selected_bounds:
        return spec
    selected = set(map(tuple, selected_bounds))
    is_selected = np.array(
        [tuple(bounds) in selected for bounds in np.concatenate(spec.support.bounds).T.tolist()]
    )
    return replace(spec, is_reused=is_selected & ~spec.is_automatic)


def validate_same_bounds(spec: SupportSpec, previous: SupportSpec, names: Sequence[str]) -> None:
    """Raise `GMEError` if a one-sided support in ``spec`` differs from that in ``previous``."""
    bounds = spec.get_bounds()
    is_changed = np.isfinite(bounds).any(axis=1) & (bounds != previous.get_bounds()).any(axis=1)
    for index in np.flatnonzero(is_changed).tolist():
        raise GMEError(
            f"The support of {names[index]!r}, ({bounds[index, 0]:g}, {bounds[index, 1]:g}), differs from "
            "that of the results given as prior. Omit the support, and give a new bound in constraints."
        )


def validate_same_supports(
    spec: SupportSpec, previous: Support, previous_counts: Array, names: Sequence[str]
) -> None:
    """Raise `GMEError` if a support that is given beside earlier results differs from theirs."""
    for index in np.flatnonzero(~spec.is_automatic).tolist():
        points = spec.support.points[0, index, : spec.point_counts[index]]
        expected = previous.points[0, index, : previous_counts[index]]
        if len(points) == spec.n_points and is_evenly_spaced(points):
            points = np.linspace(points[0], points[-1], len(expected))
        if len(points) != len(expected) or np.abs(points - expected).max() > 1e-9 * np.ptp(expected):
            raise GMEError(
                f"The support of {names[index]!r} differs from that of the prior, whose probabilities belong "
                "to its own points. Leave the support out."
            )
