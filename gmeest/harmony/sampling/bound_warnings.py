"""Warnings for known values outside the observed range."""

import numpy as np

from gmeest._jit import Array
from gmeest.errors import warn
from gmeest.harmony.kernels import TWO_VALUED
from gmeest.harmony.learning.em import Moments, impute_from_moments
from gmeest.harmony.sampling.density import Density
from gmeest.harmony.variables.space import Space


def warn_of_extrapolation(density: Density, values: Array) -> None:
    """Warn of known ``values`` for which the answer may not be what the user intends."""
    space = density.space
    is_dummy = (space.groups == TWO_VALUED) & (space.bounds[0] == 0) & (space.bounds[1] == 1)
    if is_dummy.any() and (is_new := space.is_new_level(values) & is_dummy).any():
        row, i = np.argwhere(is_new)[0]
        warn(
            f"{space.names[i]!r} = {values[row, i]:g}, but the training rows have only 0 and 1. Its effect "
            "is "
            f"taken to be linear. If other values are valid, pass kinds={{{space.names[i]!r}: 'linear'}}."
        )
    _warn_of_active_bounds(density, values)


def _warn_of_active_bounds(density: Density, values: Array) -> None:
    """Warn if an automatic bound binds, compared with the unbounded normal regression."""
    space = density.space
    extrapolation = density.extrapolation
    if not (is_outside := space.is_outside_range(values) & space.is_continuous).any():
        return
    space.validate_values(values)
    row_mask = is_outside.any(axis=1)
    values = values[row_mask]
    is_outside = is_outside[row_mask]
    has_automatic_bound = (
        (np.isfinite(space.bounds) & np.isinf(space.user_bounds))[:, None]
        & np.isnan(values)
        & space.is_continuous
    )
    if space.is_boxed or extrapolation is None or density.has_neighbors:
        is_outside &= (values < space.bounds[0]) | (values > space.bounds[1])
        is_binding = (has_automatic_bound | (space.is_boxed & np.isnan(values))) & is_outside.any(
            axis=1, keepdims=True
        )
        if is_binding.any():
            row = is_binding.any(axis=(0, 2)).argmax()
            i = is_outside[row].argmax()
            warn(
                f"{space.names[i]!r} = {values[row, i]:g} is outside the automatic bounds at which these "
                "beliefs end, ({:g}, {:g}), so the answer may not follow the relation. ".format(
                    *space.bounds[:, i]
                )
                + "Pass wider bounds, or fit the default gains without exact=True."
            )
        return
    if not has_automatic_bound.any():
        return
    moments = extrapolation.unit_moments
    means_at_range, variances = _regress_unbounded(space, moments, np.clip(values, *space.observed_range))
    if space.scales:
        step, _, edge_values = extrapolation.compute_steps(space, density.natural_params[1], values)
        extrapolated_means = _regress_unbounded(space, moments, edge_values)[0] + step
    else:
        extrapolated_means = _regress_unbounded(space, moments, values)[0]
    unit_bounds = space.to_unit(np.where(np.isinf(space.bounds), space.observed_range, space.bounds))
    violations = np.array(
        [
            np.minimum(unit_bounds[0], means_at_range) - extrapolated_means,
            extrapolated_means - np.maximum(unit_bounds[1], means_at_range),
        ]
    )
    if (
        is_binding := has_automatic_bound
        & (violations > np.maximum(0.5 * np.sqrt(variances), 0.05 * moments.std))
    ).any():
        side, row, i = np.argwhere(is_binding)[0]
        k = is_outside[row].argmax()
        row_count = int(is_binding.any(axis=(0, 2)).sum())
        warn(
            f"{space.names[k]!r} = {values[row, k]:g} is outside the observed range, and the relation would "
            "put "
            f"{space.names[i]!r} beyond the {('lower', 'upper')[side]} bound of {space.bounds[side, i]:g} "
            "that "
            f"the data show. That bound is binding in {row_count:,} of the rows. Pass bounds to change it."
        )


def _regress_unbounded(space: Space, moments: Moments, values: Array) -> tuple[Array, Array]:
    coordinates = space.to_unit(values)
    is_missing = np.isnan(values)
    lower = np.where(is_missing, -np.inf, coordinates)
    upper = np.where(is_missing, np.inf, coordinates)
    return impute_from_moments(moments, lower, upper, np.ones(len(values)))[:2]
