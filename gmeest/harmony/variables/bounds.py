"""Inference of each column's bounds, boundary masses and integer support, and the resulting `Space`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import ndtr

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.harmony.kernels import CONTINUOUS, TWO_VALUED
from gmeest.harmony.variables import identities
from gmeest.harmony.variables.scales import (
    SCORE_HALF_WIDTH,
    Logarithm,
    Scale,
    choose_log_shift,
    fit_normal_scores,
)
from gmeest.harmony.variables.space import UNBOUNDED, Space

_PADDING = 0.25
# Zero bounds a variable of one sign if it is within this many standard deviations of the mean, or within two
# of a value.
_MAX_ZERO_DISTANCE = 6.0
# The largest distance from the centre of the box at which a scale is valid: six standard deviations.
_MAX_CENTER_DISTANCE = 0.75


@dataclass(frozen=True)
class Marginal:
    """The sorted distinct ``values`` of a continuous variable, with their frequencies ``counts``.

    ``has_mass`` marks the ends with a boundary mass. ``bounds`` are those ends, the user's bounds, or zero.
    """

    values: Array
    counts: Array
    has_mass: Array
    bounds: Array
    is_integer: bool

    @classmethod
    def from_frequencies(
        cls, values: Array, counts: Array, user_bounds: Array, is_integer: bool
    ) -> "Marginal":
        mean = counts @ values / counts.sum()
        std = np.sqrt(counts @ (values - mean) ** 2 / counts.sum())
        endpoints = values[[0, -1]]
        has_mass = np.array(
            [
                _has_lower_mass(values, counts, mean, std),
                _has_lower_mass(-values[::-1], counts[::-1], -mean, std),
            ]
        )
        has_mass &= np.isinf(user_bounds) | (user_bounds == endpoints)
        is_near_zero = abs(mean) < _MAX_ZERO_DISTANCE * std or np.abs(endpoints).min() < 2.0 * std
        is_bounded_by_zero = np.array([endpoints[0] >= 0, endpoints[1] <= 0]) & is_near_zero
        bounds = np.where(
            np.isfinite(user_bounds),
            user_bounds,
            np.where(has_mass, endpoints, np.where(is_bounded_by_zero, 0.0, user_bounds)),
        )
        return cls(
            values,
            counts,
            has_mass,
            np.array([np.ceil(bounds[0]), np.floor(bounds[1])]) if is_integer else bounds,
            is_integer,
        )

    def fit_scale(self, name: str) -> tuple[Scale, Array, Array]:
        """Return the scale "log" or "scores", its box and its censoring limits."""
        endpoints = self.values[[0, -1]]
        scale = self._fit_logarithm() if name == "log" else None
        if scale is None:
            scores = fit_normal_scores(self.values, self.counts, self.has_mass, self.bounds)
            box = np.array([-SCORE_HALF_WIDTH, SCORE_HALF_WIDTH])
            return scores, box, np.where(self.has_mass, scores.transform(endpoints), UNBOUNDED[:, 0])
        t = scale.transform(self.values)
        mean = self.counts @ t / self.counts.sum()
        half_width = SCORE_HALF_WIDTH * np.sqrt(self.counts @ (t - mean) ** 2 / self.counts.sum())
        box = np.array([min(mean - half_width, t[0]), max(mean + half_width, t[-1])])
        censoring_limits = scale.transform(endpoints + (np.array([0.5, -0.5]) if self.is_integer else 0.0))
        return scale, box, np.where(self.has_mass, censoring_limits, UNBOUNDED[:, 0])

    def _fit_logarithm(self) -> Logarithm:
        shift = choose_log_shift(self.values, self.counts) if self.values[0] == 0 else 0.0
        return Logarithm(shift, 0.1 * (self.values[0] + shift))


def _has_lower_mass(values: Array, counts: Array, mean: float, std: float) -> bool:
    """Return whether the minimum is a boundary mass: a spike, a common value, or a truncation of a normal."""
    count = counts[0]
    total = counts.sum()
    if count < 3:
        return False
    is_spike = count >= 5 and count > 2 * counts[1 : 4 + counts.size // 10].max() + 2 * np.sqrt(count) - 2
    is_common = count > 0.1 * total and (values[0] == 0 or count >= 15)
    expected_below = total * ndtr((1.5 * values[0] - 0.5 * values[1] - mean) / std)
    return bool(
        is_spike or is_common or (count >= 0.02 * total and expected_below >= 4 and 2 * count >= counts[1])
    )


def _pad_range(observed_range: Array, is_integer: bool) -> Array:
    padding = _PADDING * (observed_range[1] - observed_range[0])
    return observed_range + (np.ceil(padding) if is_integer else padding) * np.array([-1.0, 1.0])


def _mark_dummy_sets(values: Array, groups: Array, observed_range: Array) -> None:
    """Mark in ``groups`` each run of adjacent 0/1 columns of which exactly one is 1 in every row."""
    is_dummy = (groups == TWO_VALUED) & (observed_range[0] == 0) & (observed_range[1] == 1)
    start = 0
    while start < groups.size:
        total = np.zeros(len(values))
        stop = start
        while stop < groups.size and is_dummy[stop] and not (total > 1).any():
            total = total + values[:, stop]
            stop = stop + 1
            if np.isfinite(total).mean() > 0.25 and (total[np.isfinite(total)] == 1).all():
                groups[start:stop] = groups.max(initial=-1) + 1
                start = stop - 1
                break
        start += 1


def _validate_kind(name: Any, kind: str | None, values: Array) -> None:
    if kind == "log" and values[0] < 0:
        raise GMEError(f"{name!r} = {values[0]:g} is negative, so its kind cannot be 'log'.")
    if kind == "count" and (fractional := values[values != np.round(values)]).size:
        raise GMEError(f"{name!r} = {fractional[0]:g} is not an integer, so its kind cannot be 'count'.")


def infer_space(
    names: tuple[Any, ...],
    values: Array,
    counts: Array,
    user_bounds: Array,
    set_indices: Array,
    kinds: Mapping[Any, str],
    series_count: int,
    *,
    is_boxed: bool,
) -> tuple[Space, dict[int, Marginal]]:
    """Return the space of the training rows, and each continuous variable's marginal.

    ``set_indices`` numbers the dummies of each categorical column, and is negative elsewhere. Variables are
    linear unless ``kinds`` names a scale. Columns ``series_count`` apart are lags of one variable.
    """
    variable_count = len(names)
    marginals = {}
    groups = np.where(set_indices >= 0, set_indices, CONTINUOUS)
    is_integer = np.zeros(variable_count, dtype=bool)
    box, bounds, observed_range, boundary_masses = np.zeros((4, 2, variable_count))
    for i, name in enumerate(names):
        if np.isnan(values[:, i]).all():
            raise GMEError(f"{name!r} has no values to learn from: all are missing.")
        column = values[:, i % series_count :: series_count]
        kind = kinds.get(name)
        is_observed = ~np.isnan(column)
        if set_indices[i] >= 0:
            box[:, i] = 0.0, 1.0
            bounds[:, i] = 0.0, 1.0
            observed_range[:, i] = 0.0, 1.0
            continue
        x, frequencies = _count_distinct(
            column[is_observed],
            np.broadcast_to(counts[:, None] * series_count / variable_count, is_observed.shape)[is_observed],
        )
        _validate_kind(name, kind, x)
        box[:, i] = x[0], x[-1]
        bounds[:, i] = x[0], x[-1]
        observed_range[:, i] = x[0], x[-1]
        if x.size == 2 and is_observed.sum() > 2 * variable_count // series_count and kind is None:
            groups[i] = TWO_VALUED
        elif x.size > 1:
            is_integer[i] = kind == "count" or (
                kind is None and not is_boxed and x.size > 2 and (x == np.round(x)).all()
            )
            marginal = Marginal.from_frequencies(x, frequencies, user_bounds[:, i], bool(is_integer[i]))
            marginals[i] = marginal
            bounds[:, i] = marginal.bounds
            boundary_masses[:, i] = marginal.has_mass * frequencies[[0, -1]] / frequencies.sum()
            box[:, i] = np.clip(_pad_range(observed_range[:, i], is_integer[i]), *marginal.bounds)
            if is_boxed or np.isfinite(user_bounds[:, i]).all():
                box[:, i] = np.where(np.isfinite(user_bounds[:, i]), marginal.bounds, box[:, i])
                bounds[:, i] = box[:, i]
    if not (observed_range[0] < observed_range[1]).any():
        raise GMEError("No variable takes two different values, so there is nothing to learn.")
    _mark_dummy_sets(values, groups, observed_range)
    space = replace(
        Space.from_box(names, box, user_bounds, groups),
        is_boxed=is_boxed,
        bounds=bounds,
        observed_range=observed_range,
        is_integer=is_integer,
        boundary_masses=boundary_masses,
    )
    user_scales = {
        i: marginals[i].fit_scale(kinds[names[i]])
        for i in marginals
        if kinds.get(names[i]) in ("log", "scores")
    }
    return apply_scales(space, user_scales), marginals


def _count_distinct(values: Array, counts: Array) -> tuple[Array, Array]:
    if (counts == 1).all():
        distinct, frequencies = np.unique(values, return_counts=True)
        return distinct, frequencies.astype(float)
    distinct, indices = np.unique(values, return_inverse=True)
    return distinct, np.bincount(indices, counts)


def apply_scales(space: Space, new_scales: Mapping[int, tuple[Scale, Array, Array]]) -> Space:
    """Return the space with ``new_scales``, each as `Marginal.fit_scale` returns it."""
    if not new_scales:
        return space
    scales = dict(space.scales)
    box = space.box.copy()
    bounds = space.bounds.copy()
    censoring_limits = space.censoring_limits.copy()
    for i, (scale, box[:, i], censoring_limits[:, i]) in new_scales.items():
        scales[i] = scale
        if space.is_boxed:
            endpoints = np.round(scale.invert(box[:, i])) if space.is_integer[i] else scale.invert(box[:, i])
            bounds[:, i] = _clip_to_bounds(
                endpoints, space.bounds[:, i], space.user_bounds[:, i], censoring_limits[:, i]
            )
        # A scale's long tail could cross a zero that a normal tail would not reach.
        elif space.observed_range[0, i] >= 0:
            bounds[0, i] = max(bounds[0, i], 0.0)
    return replace(space, scales=scales, box=box, bounds=bounds, censoring_limits=censoring_limits)


def _clip_to_bounds(endpoints: Array, bounds: Array, user_bounds: Array, censoring_limits: Array) -> Array:
    """Clip the ends of a scale's box to zero and the user's bounds. A boundary mass keeps its bound."""
    return np.where(
        np.isfinite(censoring_limits), bounds, np.clip(endpoints, *np.where(bounds == 0, 0.0, user_bounds))
    )


def is_beyond_scale(space: Space, values: Array) -> Array:
    """Return the mask of the nonlinear variables with ``values`` outside their scale's valid range."""
    is_far = (
        (np.abs(space.to_unit(values) - 0.5) > _MAX_CENTER_DISTANCE)
        | (values < space.bounds[0])
        | (values > space.bounds[1])
    )
    return ~space.is_linear & is_far.any(axis=0)


def extend_space(
    space: Space, values: Array, previous_nobs: float, is_misfit: Any = False, *, is_boxed: bool
) -> Space:
    """Extend a space to new rows, when the ``previous_nobs`` earlier observations are not stored.

    The box and the scales are kept where possible. Bounds, integer supports and identities that the rows
    violate are dropped. A variable that `is_beyond_scale`, or is marked in ``is_misfit``, becomes linear, as
    does a two-valued variable with a third value.
    """
    space.validate_values(values)
    observed_range = np.array(
        [
            np.fmin(space.observed_range[0], np.fmin.reduce(values)),
            np.fmax(space.observed_range[1], np.fmax.reduce(values)),
        ]
    )
    is_integer = space.is_integer & ~(np.abs(values - np.round(values)) > 0).any(axis=0)
    becomes_linear = is_beyond_scale(space, values) | is_misfit
    box = space.box.copy()
    bounds = np.where(np.isinf(space.bounds) & is_boxed, space.box, space.bounds)
    is_crossed = np.array([observed_range[0] < bounds[0], observed_range[1] > bounds[1]])
    # Beliefs that are no longer boxed keep only the user's bounds and zero.
    is_relaxed = is_crossed | (space.is_continuous & (bounds != 0) & (space.is_boxed and not is_boxed))
    becomes_continuous = space.is_new_level(values).any(axis=0)
    is_relaxed |= becomes_continuous
    for i in np.flatnonzero(is_relaxed.any(axis=0) | becomes_linear):
        is_bounded_by_zero = np.array([observed_range[0, i] >= 0, observed_range[1, i] <= 0]) & (
            is_boxed or space.is_varying[i]
        )
        relaxed_bounds = np.where(
            np.isinf(space.user_bounds[:, i]) & is_bounded_by_zero, 0.0, space.user_bounds[:, i]
        )
        is_reset = is_relaxed[:, i] | (not space.is_varying[i])
        if is_boxed or becomes_linear[i] or not space.is_varying[i]:
            box[:, i] = np.where(
                is_reset | becomes_linear[i],
                np.clip(_pad_range(observed_range[:, i], is_integer[i]), *relaxed_bounds),
                box[:, i],
            )
        bounds[:, i] = box[:, i] if is_boxed else np.where(is_reset, relaxed_bounds, bounds[:, i])
    bound_counts = (values[:, None] == bounds).sum(axis=0)
    observed_counts = np.count_nonzero(~np.isnan(values), axis=0)
    boundary_masses = (previous_nobs * space.boundary_masses + bound_counts) / np.maximum(
        previous_nobs + observed_counts, 1e-300
    )
    is_satisfied = identities.is_satisfied(space.identities, space.identity_tolerances, values)
    return replace(
        space,
        groups=np.where(becomes_continuous, CONTINUOUS, space.groups),
        scales={i: scale for i, scale in space.scales.items() if not becomes_linear[i]},
        box=box,
        is_boxed=is_boxed,
        bounds=bounds,
        observed_range=observed_range,
        censoring_limits=np.where(becomes_linear, UNBOUNDED, space.censoring_limits),
        is_integer=is_integer,
        boundary_masses=boundary_masses * ((space.boundary_masses > 0) & ~is_crossed),
        snap_distances=np.zeros_like(space.snap_distances),
        identities=space.identities[is_satisfied],
        identity_tolerances=space.identity_tolerances[is_satisfied],
    )
