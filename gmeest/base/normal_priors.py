"""Supports for priors of a stated mean and standard deviation.

The distribution of greatest entropy with those moments is normal. On points one standard deviation apart,
its cumulant function equals the continuous one's to eight digits, so it acts exactly as a normal prior.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gmeest._jit import Array
from gmeest.base.limits import validate_total_points
from gmeest.base.support_points import is_evenly_spaced
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.supports.specification import SupportSpec, compute_insertion_order

# The half-width of the support in standard deviations. Data that contradict the prior by more reach a bound.
_HALF_WIDTH = 20
_POINT_COUNT = 2 * _HALF_WIDTH + 1


def set_normal_priors(
    spec: SupportSpec, means: Array, standard_deviations: Array, names: Sequence[str], prefix: str
) -> SupportSpec:
    """Return ``spec`` with normal priors, truncated to its intervals, where ``standard_deviations`` has one.

    ``prefix`` precedes the names of options in error messages.
    """
    is_normal = ~np.isnan(standard_deviations)
    for index in np.flatnonzero(is_normal).tolist():
        _validate_normal_prior(spec, index, means[index], standard_deviations[index], names[index], prefix)
    validate_total_points(len(names), _POINT_COUNT, "coefficients")
    mean = means[is_normal, None]
    standard_deviation = standard_deviations[is_normal, None]
    lower, upper = spec.get_given_intervals()[:, is_normal]
    points = np.linspace(
        np.maximum(lower, (mean - _HALF_WIDTH * standard_deviation)[:, 0]),
        np.minimum(upper, (mean + _HALF_WIDTH * standard_deviation)[:, 0]),
        _POINT_COUNT,
        axis=1,
    )
    weights = np.exp(-(((points - mean) / standard_deviation) ** 2) / 2)
    normal = Support(points[None], (weights / weights.sum(axis=1, keepdims=True))[None])
    order = compute_insertion_order(np.flatnonzero(is_normal), len(names))
    is_uniform = (means == means[0]).all() and (standard_deviations == standard_deviations[0]).all()
    return replace(
        spec,
        support=normal.concatenate(spec.support.select(~is_normal)).select(order).with_natural_params(None),
        is_automatic=spec.is_automatic & ~is_normal,
        point_counts=np.where(is_normal, _POINT_COUNT, spec.point_counts),
        is_common=spec.is_common and bool(is_uniform),
        is_normal=is_normal,
    )


def _validate_normal_prior(
    spec: SupportSpec, index: int, mean: float, standard_deviation: float, name: str, prefix: str
) -> None:
    description = f"{prefix}prior_sd of {name!r}"
    if np.isnan(mean):
        raise GMEError(f"{description} needs a {prefix}prior_mean for the same coefficient.")
    if not standard_deviation > 1e-12 * abs(mean):
        raise GMEError(
            f"{description} is {standard_deviation:g}, and must be positive and above the rounding error of "
            "its mean. To fix a coefficient, use constraints."
        )
    support = spec.support.select([index])
    point_count = spec.point_counts[index]
    points = support.points[0, 0, :point_count]
    if not is_evenly_spaced(points) or np.ptp(support.weights[0, 0, :point_count]) > 0:
        raise GMEError(
            f"{description} sets the points and their weights. Omit its {prefix}prior, and give its "
            f"{prefix}support, if any, as an interval."
        )
