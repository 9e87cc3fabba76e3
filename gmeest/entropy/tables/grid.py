"""The index structure of a table whose cells are stored as one flat array."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.tables.program import Matrix

Axes: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """A table's shape, and for a sparse table the coordinates of its cells, a row for each axis.

    A dense table's cells are in C order, except that a two-way table may keep pandas' own, Fortran's. The
    totals of a margin, whose ``axes`` are ascending, are always in C order.
    """

    shape: tuple[int, ...]
    coordinates: Array | None = None
    order: Literal["C", "F"] = "C"

    @property
    def size(self) -> int:
        """The number of cells that are stored."""
        return math.prod(self.shape) if self.coordinates is None else self.coordinates.shape[1]

    def get_margin_shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def get_margin_size(self, axes: Axes) -> int:
        return math.prod(self.get_margin_shape(axes))

    def reshape_cells(self, cells: Array) -> Array:
        """Return a view of a dense table's cells in its shape. Sparse cells are returned unchanged."""
        return cells.reshape(self.shape, order=self.order) if self.coordinates is None else cells

    def broadcast_margin(self, values: Array, axes: Axes) -> Array:
        """Arrange one value per total of a margin so that it broadcasts against `reshape_cells`."""
        if self.coordinates is None:
            return values.reshape(self._get_broadcast_shape(axes))
        return values[self.get_margin_codes(axes)]

    def get_coordinates(self, cell_indices: Array) -> Array:
        """Return the coordinates of the cells, of shape (axis_count, len(cell_indices))."""
        if self.coordinates is None:
            return np.array(np.unravel_index(cell_indices, self.shape, self.order))
        return self.coordinates[:, cell_indices]

    def sum_margin(self, cells: Array, axes: Axes) -> Array:
        """Sum the cells over every axis that is not in ``axes``."""
        if self.coordinates is not None:
            return np.bincount(self.get_margin_codes(axes), cells, self.get_margin_size(axes))
        if len(self.shape) == 2 and len(axes) == 1:
            table = self.reshape_cells(cells)
            return np.ones(len(table)) @ table if axes[0] else table @ np.ones(table.shape[1])
        if len(axes) == len(self.shape):
            return self.reshape_cells(cells).flatten()
        # Summing out one axis at a time, outermost first, keeps each sum a matrix product.
        outer_size = 1
        inner_size = self.size
        for axis, length in enumerate(self.shape):
            inner_size //= length
            if axis in axes:
                outer_size *= length
            elif inner_size == 1:
                cells = cells.reshape(outer_size, length) @ np.ones(length)
            else:
                cells = np.ones(length) @ cells.reshape(outer_size, length, inner_size)
        return cells.ravel()

    def scale_cells(self, cells: Array, axes: Axes, factors: Array) -> None:
        """Multiply each cell, in place, by the factor of its total in a margin."""
        table = self.reshape_cells(cells)
        cell_factors = self.broadcast_margin(factors, axes)
        # NumPy is slow along a short last axis, so the factors are materialised over all axes but the first.
        if self.coordinates is None and 0 not in axes:
            cell_factors = np.ascontiguousarray(np.broadcast_to(cell_factors, (1, *self.shape[1:])))
        table *= cell_factors

    def get_margin_codes(self, axes: Axes) -> Array:
        """Return, for each cell, the index of its total in the margin."""
        if self.coordinates is None:
            totals = np.arange(self.get_margin_size(axes), dtype=np.int32).reshape(
                self._get_broadcast_shape(axes)
            )
            return np.broadcast_to(totals, self.shape).ravel(self.order)
        if not axes:
            return np.zeros(self.size, dtype=int)
        if len(axes) == 1:
            return self.coordinates[axes[0]]
        if axes not in self._code_cache:
            margin_coordinates = tuple(self.coordinates[axis] for axis in axes)
            self._code_cache[axes] = np.asarray(
                np.ravel_multi_index(margin_coordinates, self.get_margin_shape(axes))
            )
        return self._code_cache[axes]

    def build_margin_matrix(self, axes: Axes) -> Matrix:
        """Return the sparse rows of A that compute the margin."""
        column_pointers = np.arange(self.size + 1, dtype=np.int32)
        parts = (
            np.ones(self.size),
            self.get_margin_codes(axes).astype(np.int32, copy=False),
            column_pointers,
        )
        return sparse.csc_array(parts, shape=(self.get_margin_size(axes), self.size)).tocsr()

    def build_margins_matrix(self) -> Matrix:
        """Return the rows of A that compute a two-way table's row sums, then its column sums."""
        return sparse.vstack([self.build_margin_matrix((0,)), self.build_margin_matrix((1,))], format="csr")

    def _get_broadcast_shape(self, axes: Axes) -> tuple[int, ...]:
        return tuple(length if axis in axes else 1 for axis, length in enumerate(self.shape))

    @cached_property
    def _code_cache(self) -> dict[Axes, Array]:
        return {}
