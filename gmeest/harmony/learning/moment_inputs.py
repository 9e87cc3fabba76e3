"""Parsing of the bounds, moments and weights that a user passes in place of data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.frames import to_float_array
from gmeest.errors import GMEError, InfeasibleError, validate_names
from gmeest.harmony.gains.pairwise import Pairwise, extract_precision
from gmeest.harmony.gains.whitening import Whitening
from gmeest.harmony.learning.targets import StatedMoments
from gmeest.harmony.sampling.density import Density
from gmeest.harmony.variables.space import Space

# The standard deviations from the mean at which an infinite bound is truncated, by type of tail.
_NORMAL_HALF_WIDTH = 8.0
_EXPONENTIAL_HALF_WIDTH = 20.0


def get_keys(values: Any) -> list[Any] | None:
    """Return the keys of a dict or a Series, and None for other types."""
    return list(values.keys()) if isinstance(values, Mapping | pd.Series) else None


def read_bounds(bounds: Any, names: Sequence[Any]) -> Array:
    """Return the bounds, of shape (2, variables), with infinity where there is none."""
    user_bounds = np.tile([[-np.inf], [np.inf]], len(names))
    if bounds is None:
        return user_bounds
    if isinstance(bounds, pd.DataFrame):
        bounds = dict(zip(bounds.index, bounds.to_numpy(), strict=True))
    if not isinstance(bounds, Mapping):
        pairs = bounds if np.ndim(np.array(bounds, dtype=object)) == 2 else [bounds] * len(names)
        if len(pairs) != len(names):
            raise GMEError(f"bounds has {len(pairs)} pairs for {len(names)} variables.")
        bounds = dict(zip(names, pairs, strict=True))
    validate_names("variable in bounds", bounds, names)
    for name, pair in bounds.items():
        endpoints = to_float_array(pair, f"The bounds of {name!r}")
        i = list(names).index(name)
        if (
            endpoints.shape != (2,)
            or endpoints[0] >= endpoints[1]
            or endpoints[0] == np.inf
            or endpoints[1] == -np.inf
        ):
            raise GMEError(f"The bounds of {name!r} must be (low, high) with low < high, not {pair!r}.")
        user_bounds[:, i] = np.where(np.isnan(endpoints), user_bounds[:, i], endpoints)
    return user_bounds


def read_vector(values: Any, labels: Sequence[Any], parameter_name: str, default: float = np.nan) -> Array:
    """Return one number for each label, from a mapping or a sequence."""
    if (keys := get_keys(values)) is not None:
        validate_names(f"name in {parameter_name}", keys, labels)
        values = [values.get(label, default) for label in labels]
    vector = np.array(to_float_array(values, parameter_name), ndmin=1)
    if vector.shape != (len(labels),):
        raise GMEError(
            f"{parameter_name} has {vector.size} values, but needs {len(labels)}: {list(labels)[:12]}."
        )
    if not np.isfinite(vector).all():
        raise GMEError(
            f"{parameter_name} needs a finite value for {labels[int(np.isfinite(vector).argmin())]!r}."
        )
    return vector


def read_covariance(cov: Any, names: list[Any]) -> Array:
    """Return a symmetric matrix with NaN for the entries that are not stated."""
    matrix = np.full((len(names), len(names)), np.nan)
    if isinstance(cov, pd.DataFrame):
        validate_names("variable in cov", [*cov.index, *cov.columns], names)
        matrix = to_float_array(cov.reindex(index=names, columns=names), "cov")
    elif get_keys(cov) is not None:
        for key, value in cov.items():
            pair = key if isinstance(key, tuple) and len(key) == 2 and key not in names else (key, key)
            validate_names("variable in cov", pair, names)
            matrix[names.index(pair[0]), names.index(pair[1])] = to_float_array([value], "cov").item()
    elif cov is not None:
        matrix = to_float_array(cov, "cov")
        if matrix.ndim < 2 and matrix.size == len(names):
            matrix = np.where(np.eye(len(names), dtype=bool), matrix, np.nan)
    if matrix.shape != (len(names), len(names)) or np.isinf(matrix).any():
        raise GMEError(
            f"cov must be a finite {len(names)} x {len(names)} matrix, with NaN where it is unknown; "
            f"got shape {matrix.shape} with {np.isinf(matrix).sum()} infinite entries."
        )
    if (np.abs(matrix - matrix.T) > 1e-8 * np.abs(matrix)).any():
        raise GMEError(
            f"cov must be symmetric; it differs from its transpose by "
            f"{np.nanmax(np.abs(matrix - matrix.T)):g}."
        )
    return np.where(np.isnan(matrix), matrix.T, matrix)


def build_bounded_space(names: Sequence[Any], user_bounds: Array) -> Space:
    """Return the space on ``user_bounds``, which must all be finite."""
    if (is_unbounded := np.isinf(user_bounds).any(axis=0)).any():
        raise GMEError(f"{names[int(is_unbounded.argmax())]!r} needs a lower and an upper bound.")
    return Space.from_box(tuple(names), user_bounds, user_bounds)


def build_moment_space(names: list[Any], mean: Array, cov: Array, user_bounds: Array) -> Space:
    """Return the space for stated moments. Infinite bounds are truncated where the density is negligible."""
    box = user_bounds.copy()
    for i, name in enumerate(names):
        bound_distances = np.array([mean[i] - user_bounds[0, i], user_bounds[1, i] - mean[i]])
        variance = cov[i, i]
        if bound_distances.min() <= 0:
            raise InfeasibleError(
                "No density has these moments: the mean of {!r}, {:g}, is not inside its bounds "
                "({:g}, {:g}).".format(name, mean[i], *user_bounds[:, i])
            )
        if variance <= 0 or variance >= bound_distances.prod():
            raise InfeasibleError(
                f"No density has these moments: the variance of {name!r} is {variance:g}, but with its mean "
                f"and bounds it must lie between 0 and {bound_distances.prod():g}."
            )
        if np.isnan(variance) and np.isinf(bound_distances).all():
            raise GMEError(f"{name!r} needs a bound or a variance: with neither, entropy has no maximum.")
        std = bound_distances.min() if np.isnan(variance) else np.sqrt(variance)
        half_width = std * (
            _NORMAL_HALF_WIDTH if bound_distances.min() > 2 * std else _EXPONENTIAL_HALF_WIDTH
        )
        if np.isinf(bound_distances).any() and std > 1.001 * bound_distances.min():
            raise InfeasibleError(
                f"The standard deviation of {name!r} exceeds the distance from its mean to its one bound, so "
                "entropy has no maximum. Pass the other bound too."
            )
        box[:, i] = np.where(
            np.isinf(bound_distances), [mean[i] - half_width, mean[i] + half_width], user_bounds[:, i]
        )
    scale = np.sqrt(np.diag(cov))
    if (is_collinear := np.triu(np.abs(cov) >= np.outer(scale, scale), 1)).any():
        first, second = (names[k] for k in np.argwhere(is_collinear)[0])
        raise InfeasibleError(
            f"No density has these moments: {first!r} and {second!r} have |correlation| >= 1."
        )
    return Space.from_box(tuple(names), box, user_bounds)


def remove_box(density: Density) -> Density:
    """Return the density without the box on the unbounded variables, which are normal."""
    space = density.space
    gains = density.gains
    is_unbounded = np.isinf(space.user_bounds).all(axis=0)
    if not (isinstance(gains, Pairwise) and is_unbounded.any()):
        return density
    precision_matrix = extract_precision(gains.terms.to_matrix(density.weights))[
        np.ix_(is_unbounded, is_unbounded)
    ]
    if np.linalg.eigvalsh(precision_matrix)[0] <= 0:
        return density
    space = replace(space, is_boxed=False, bounds=np.where(is_unbounded, space.user_bounds, space.bounds))
    return Density(Pairwise(space, gains.pairs), density.weights)


def build_pairwise_target(gains: Pairwise, mean: Array, cov: Array) -> tuple[Whitening, StatedMoments]:
    """Return the whitening and the target for means and covariances in the data's units."""
    space = gains.space
    mean = space.to_unit(mean)
    cov = cov / np.outer(space.width, space.width)
    # An entry that is not stated is in no gain, and serves only as a scale.
    cov = np.where(np.isnan(cov), np.diag(np.minimum(np.minimum(mean, 1 - mean) ** 2, 1 / 12)), cov)
    whitening = gains.whiten_moments(mean, cov)

    def compute_means(family: Any) -> Array:
        center = family.compute_basis(mean[None])
        slopes = family.compute_basis(mean + np.eye(mean.size)) - center
        return (center.T @ center + slopes.T @ cov @ slopes)[family.terms.first, family.terms.second]

    return whitening, StatedMoments(compute_means(gains), compute_means(whitening))
