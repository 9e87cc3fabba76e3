"""Whitened parameterisations in which the weights are fitted.

The gains are nearly collinear. A `Whitening` recombines them into statistics of about unit variance, with U =
theta'statistics, and holds the penalty on theta that keeps the weights finite.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest._jit import Array

_CHUNK_CELLS = 2_000_000


class Statistics:
    """Statistics that are the columns of a basis."""

    def combine(self, theta: Array, basis: Array) -> Array:
        """Return theta'statistics at each point."""
        return basis @ theta.astype(basis.dtype)

    def compute_mean(self, basis: Array, probabilities: Array) -> Array:
        """Return the statistics' weighted sum over the points."""
        return probabilities.astype(basis.dtype) @ basis

    def expand_columns(self, basis: Array) -> Array:
        """Return the statistics, of shape (points, statistics)."""
        return basis


@dataclass(frozen=True)
class Products(Statistics):
    """Products of columns ``first`` and ``second`` of a basis whose column 0 is 1, evaluated implicitly."""

    first: Array
    second: Array
    width: int

    @classmethod
    def from_mask(cls, mask: Array) -> "Products":
        """Return the products marked in the upper triangle of a square mask."""
        first, second = np.nonzero(np.triu(mask))
        return cls(first, second, len(mask))

    def to_matrix(self, theta: Array) -> Array:
        """Return the upper triangular M for which theta'statistics = basis' M basis."""
        matrix = np.zeros((self.width, self.width))
        matrix[self.first, self.second] = theta
        return matrix

    def from_matrix(self, matrix: Array) -> Array:
        """Return the theta of any square M. This inverts `to_matrix`."""
        return (matrix + matrix.T - np.diag(np.diag(matrix)))[self.first, self.second]

    def combine(self, theta: Array, basis: Array) -> Array:
        return np.einsum("ij,ij->i", basis @ self.to_matrix(theta).astype(basis.dtype), basis)

    def compute_mean(self, basis: Array, probabilities: Array) -> Array:
        return (basis.T @ (basis * probabilities.astype(basis.dtype)[:, None]))[self.first, self.second]

    def expand_columns(self, basis: Array) -> Array:
        rows = np.ascontiguousarray(basis.T)
        return (rows[self.first] * rows[self.second]).T


def split_into_chunks(point_count: int, width: int) -> list[slice]:
    """Return slices of the points such that a basis of ``width`` columns fits in a few megabytes."""
    chunk_size = max(1, _CHUNK_CELLS // max(width, 1))
    return [slice(start, start + chunk_size) for start in range(0, point_count, chunk_size)]


def average_statistics(
    terms: Statistics, compute_basis: Callable[[Array], Array], points: Array, probabilities: Array
) -> Array:
    """Return the statistics' weighted sum, computed in chunks."""
    chunks = split_into_chunks(len(points), compute_basis(points[:1]).shape[1])
    return np.sum(
        [terms.compute_mean(compute_basis(points[chunk]), probabilities[chunk]) for chunk in chunks], axis=0
    )


@dataclass(frozen=True)
class Penalty:
    """The ridge penalty sum(ridge (theta - center)^2) / 2."""

    ridge: Any = 0.0
    center: Any = 0.0

    def compute_value(self, theta: Array) -> float:
        return float(0.5 * np.sum(self.ridge * (theta - self.center) ** 2))

    def compute_gradient(self, theta: Array) -> Array:
        return self.ridge * (theta - self.center)

    def build_hessian_product(self, theta: Array) -> Callable[[Array], Array]:
        """Return the function that multiplies a vector by the Hessian at ``theta``."""
        return lambda vector: self.ridge * vector


@dataclass(frozen=True)
class Whitening:
    """The statistics to match, and the map from their coefficients theta to the gains' weights.

    Attributes
    ----------
    terms, compute_basis
        The statistics at ``points`` are the ``terms`` of ``compute_basis(points)``.
    to_weights
        Maps theta to the gains' weights.
    start
        The initial theta.
    adjust_target
        Maps the data's mean statistics to those that the fit matches.
    """

    terms: Statistics
    compute_basis: Callable[[Array], Array]
    to_weights: Callable[[Array], Array]
    start: Array
    penalty: Penalty = Penalty()
    adjust_target: Callable[[Array], Array] = np.asarray

    def compute_mean(self, points: Array, probabilities: Array) -> Array:
        """Return the statistics' weighted mean."""
        return average_statistics(self.terms, self.compute_basis, points, probabilities)
