"""Supports: the points z_k that a coefficient or an error can take, and the prior weights q_k on them."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gmeest._jit import Array, Input3D, Output3D, typed_kernel
from gmeest._lazy import cached_property


@dataclass(frozen=True, eq=False)
class Support:
    """Discrete distributions, one for each variable of each problem.

    Every optimal distribution is in the exponential family p_j = q_j exp(t z_j) / Omega(t), so one natural
    parameter t identifies a variable's posterior. The prior is also a member of that family. A chain updates
    only the prior's t, so no point's probability is lost to underflow.

    Attributes
    ----------
    points, weights : ndarray, (batch_size, variable_count, point_count)
        z and q. An axis of length one is shared. Weights sum to one. Variables with fewer points than
        others are padded with points of zero weight.
    natural_params : ndarray, (batch_size, variable_count), optional
        The prior's natural parameters. None means zero.
    """

    points: Array
    weights: Array
    natural_params: Array | None = None

    @classmethod
    def uniform(cls, center: Any, half_width: Array, point_count: int) -> "Support":
        """Return equal weights on evenly spaced points. ``half_width`` is (batch_size, variable_count)."""
        points = np.asarray(center)[..., None] + half_width[..., None] * get_unit_grid(point_count)
        return cls(points, np.full((1, 1, point_count), 1 / point_count))

    @cached_property
    def _moments(self) -> tuple[Array, ...]:
        batch_size = max(len(self.points), len(self.weights))
        variable_count = max(self.points.shape[1], self.weights.shape[1]) if self.points.shape[1] else 0
        offsets = np.empty((batch_size, variable_count, self.points.shape[2]))
        moments = np.empty((7, batch_size, variable_count))
        _fill_moments(self.points, self.weights, offsets, moments)
        return offsets, moments[0], moments[1], moments[2], moments[3], moments[4], moments[5], moments[6]

    @property
    def offsets(self) -> Array:
        """The points minus q'z, which preserves the precision of a small mean on a wide support."""
        return self._moments[0]

    @property
    def center(self) -> Array:
        """The mean q'z. It is exactly zero for a support that is symmetric about zero, however wide."""
        return self._moments[1]

    @property
    def variance(self) -> Array:
        """The variance under ``weights``."""
        return self._moments[2]

    @property
    def standard_deviation(self) -> Array:
        """The standard deviation under ``weights``, floored at 1e-100 because solvers divide by it."""
        return self._moments[3]

    @property
    def lower(self) -> Array:
        """The minimum point of positive weight."""
        return self._moments[4]

    @property
    def upper(self) -> Array:
        """The maximum point of positive weight."""
        return self._moments[5]

    @cached_property
    def mean_variance(self) -> Array:
        """The average of the variables' variances, of shape (batch_size,)."""
        variance = self.variance
        return variance[:, 0] if variance.shape[1] == 1 else variance.mean(axis=1)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The minimum and maximum points, including those of zero weight."""
        return self._moments[6], self._moments[7]

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether the weights are unchanged when the points' order is reversed."""
        return bool(np.abs(self.weights - self.weights[..., ::-1]).max() < 1e-8)

    @property
    def prior(self) -> Array:
        """The prior probabilities."""
        if self.natural_params is None:
            return np.broadcast_to(self.weights, self.offsets.shape)
        return self.compute_probabilities(self.natural_params)

    @cached_property
    def prior_mean(self) -> Array:
        """The mean under `prior`."""
        return self.center if self.natural_params is None else np.vecdot(self.prior, self.points)

    @property
    def prior_variance(self) -> Array:
        """The variance under `prior`."""
        if self.natural_params is None:
            return self.variance
        prior = self.prior
        return np.vecdot(prior, (self.offsets - np.vecdot(prior, self.offsets)[..., None]) ** 2)

    def compute_log_probabilities(self, natural_params: Any) -> Array:
        """Return ln p_j = ln q_j + t z_j - ln Omega(t), which is -inf at points of zero weight."""
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.weights) + np.asarray(natural_params)[..., None] * self.offsets
        log_weights += _reduce_min(-log_weights)[..., None]
        return log_weights - np.log(np.exp(log_weights) @ np.ones(log_weights.shape[-1]))[..., None]

    def compute_probabilities(self, natural_params: Any) -> Array:
        """Return p_j = q_j exp(t z_j) / Omega(t), of shape (batch_size, variable_count, point_count)."""
        return np.exp(self.compute_log_probabilities(natural_params))

    def shift_and_scale(self, center: Array | float, scale: Array) -> "Support":
        """Return the same distributions on the points ``center + scale * points``, for positive ``scale``."""
        points = scale[..., None] * self.points
        if isinstance(center, np.ndarray) or center:
            points = points + np.asarray(center)[..., None]
        return Support(points, self.weights, self.natural_params)

    def with_natural_params(self, natural_params: Array | None) -> "Support":
        """Return the same points and weights with other prior natural parameters."""
        return Support(self.points, self.weights, natural_params)

    def scale_about(self, factor: Any, about: Array | None = None) -> "Support":
        """Return the same distributions, scaled by ``factor`` around ``about`` (by default the center)."""
        factor = np.asarray(factor, dtype=float)
        about = (self.center if about is None else about)[..., None]
        points = about + factor[..., None] * (self.points - about)
        return Support(
            points, self.weights, None if self.natural_params is None else self.natural_params / factor
        )

    def select(self, variable_indices: Any) -> "Support":
        """Return the supports of the variables at ``variable_indices``."""
        weights = self.weights if self.weights.shape[1] == 1 else self.weights[:, variable_indices]
        return Support(
            self.points[:, variable_indices],
            weights,
            None if self.natural_params is None else self.natural_params[:, variable_indices],
        )

    def concatenate(self, other: "Support") -> "Support":
        """Return these variables followed by those of ``other``, padded to the larger number of points."""
        batch_size = max(
            len(self.offsets),
            len(other.offsets),
            *(len(part.natural_params) for part in (self, other) if part.natural_params is not None),
        )
        point_count = max(self.points.shape[2], other.points.shape[2])

        def pad_support(support: Support) -> tuple[Array, Array, Array]:
            _, variable_count, unpadded_count = support.offsets.shape
            points = np.empty((batch_size, variable_count, point_count))
            weights = np.zeros((batch_size, variable_count, point_count))
            natural_params = np.zeros((batch_size, variable_count))
            points[..., :unpadded_count] = support.points
            points[..., unpadded_count:] = support.points[..., :1]
            weights[..., :unpadded_count] = support.weights
            natural_params[...] = 0.0 if support.natural_params is None else support.natural_params
            return points, weights, natural_params

        array_pairs = zip(pad_support(self), pad_support(other), strict=True)
        return Support(*(np.concatenate(pair, axis=1) for pair in array_pairs))

    def take(self, batch_indices: Any) -> "Support":
        """Return the supports of the problems at ``batch_indices``."""
        natural_params = (
            None if self.natural_params is None else take_batch(self.natural_params, batch_indices)
        )
        return Support(
            take_batch(self.points, batch_indices), take_batch(self.weights, batch_indices), natural_params
        )


@typed_kernel
def _fill_moments(points: Input3D, weights: Input3D, offsets: Output3D, moments: Output3D) -> None:
    """Fill ``offsets``, and ``moments`` with the center, variance, sd, lower, upper and the two bounds."""
    batch_size, variable_count, point_count = offsets.shape
    for b in range(batch_size):
        point_batch = b % len(points)
        weight_batch = b % len(weights)
        for i in range(variable_count):
            point_index = i if points.shape[1] > 1 else 0
            weight_index = i if weights.shape[1] > 1 else 0
            center = 0.0
            for j in range(point_count):
                center += weights[weight_batch, weight_index, j] * points[point_batch, point_index, j]
            if abs(center) < 1e-15 * abs(points[point_batch, point_index, 0]):
                center = 0.0
            variance = 0.0
            lower = math.inf
            upper = -math.inf
            min_point = math.inf
            max_point = -math.inf
            for j in range(point_count):
                point = points[point_batch, point_index, j]
                weight = weights[weight_batch, weight_index, j]
                offsets[b, i, j] = point - center
                variance += weight * (point - center) * (point - center)
                min_point = min(min_point, point)
                max_point = max(max_point, point)
                if weight > 0:
                    lower = min(lower, point)
                    upper = max(upper, point)
            moments[0, b, i] = center
            moments[1, b, i] = variance
            moments[2, b, i] = math.sqrt(max(variance, 1e-200))
            moments[3, b, i] = lower
            moments[4, b, i] = upper
            moments[5, b, i] = min_point
            moments[6, b, i] = max_point


def _reduce_min(values: Array) -> Array:
    """Return the minimum over the last axis.

    NumPy reduces a short last axis slowly, so a large array is transposed first.
    """
    return np.minimum.reduce(values, -1) if values.size < 200 else np.minimum.reduce(values.T.copy()).T


def take_batch(array: Array, batch_indices: Any) -> Array:
    """Select along the batch axis, unless the array is shared by all problems."""
    return array if len(array) == 1 else array[batch_indices]


@lru_cache(maxsize=32)
def get_unit_grid(point_count: int) -> Array:
    """Return a read-only array of evenly spaced points on [-1, 1] that is exactly symmetric."""
    grid = np.arange(1 - point_count, point_count, 2) / (point_count - 1)
    grid.flags.writeable = False
    return grid


@lru_cache(maxsize=32)
def get_unit_support(variable_count: int, point_count: int) -> Support:
    """Return equal weights on [-1, 1] for each variable. Callers share it, and must not modify its arrays."""
    return Support.uniform(0.0, np.ones((1, variable_count)), point_count)
