"""A table's labels and container type, and conversion to and from a flat array of cells."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.data.alignment import to_builtin, validate_unique
from gmeest.data.frames import is_table, to_float_array, to_frame
from gmeest.data.memory import validate_memory_use
from gmeest.entropy.tables.grid import Grid
from gmeest.errors import GMEError
from gmeest.tables.labels import set_label_index
from gmeest.tables.subtotals import validate_no_sum_line, validate_no_total_label

_SIDES = {"index": 0, "rows": 0, "columns": 1}


class Dimension(NamedTuple):
    """An axis, or one level of a MultiIndex axis; ``codes`` then maps each entry of the axis to a label."""

    axis: int
    labels: pd.Index
    codes: Array | None = None


@dataclass(frozen=True, eq=False)
class Layout:
    """The grid of cells, each axis's labels, and the table's ``form``.

    The forms are "array", "frame", "sparse frame", "long", and the names of SciPy's sparse classes.
    A long table is a Series, and has that Series' ``name``.
    """

    grid: Grid
    axes: list[pd.Index]
    form: str
    name: Hashable = None

    @property
    def is_labelled(self) -> bool:
        """Whether the axes have user labels rather than positions."""
        return self.form in ("frame", "sparse frame", "long")

    def get_axis_name(self, axis: int) -> str:
        """Return the axis's name for messages and summaries."""
        if self.axes[axis].name is not None:
            return str(self.axes[axis].name)
        return ("rows", "columns")[axis] if len(self.axes) == 2 else f"axis {axis}"

    def find_dimensions(self, name: Hashable) -> list[Dimension]:
        """Return the axes and levels called ``name``."""
        dimensions = []
        for axis, labels in enumerate(self.axes):
            if name is not None and name in labels.names:
                codes, level = labels.get_level_values(labels.names.index(name)).factorize()
                dimensions.append(
                    Dimension(axis, level.rename(name), codes)
                    if labels.nlevels > 1
                    else Dimension(axis, labels)
                )
        return dimensions

    def get_dimension(self, key: Hashable) -> Dimension | None:
        """Return the dimension with this name or number, or "index" or "columns" of a two-way table."""
        if len(dimensions := self.find_dimensions(key)) > 1:
            raise GMEError(f"Both axes are named {key!r}. Call them 'index' and 'columns'.")
        if dimensions:
            return dimensions[0]
        axis = _SIDES.get(key) if isinstance(key, str) and len(self.axes) == 2 else key
        if isinstance(axis, int | np.integer) and 0 <= axis < len(self.axes):
            return Dimension(int(axis), self.axes[axis])
        return None

    @property
    def keys(self) -> list[Hashable]:
        """The keys that `get_dimension` accepts."""
        names = [name for labels in self.axes for name in labels.names if name is not None]
        return [
            *dict.fromkeys(names),
            *(("index", "columns") if len(self.axes) == 2 else range(len(self.axes))),
        ]

    def get_cell_labels(self, indices: Array) -> pd.Index:
        """Return the labels of the cells at ``indices``, with one level per axis."""
        levels = [labels.to_flat_index() for labels in self.axes]
        if len(levels) == 1:
            return levels[0][self.grid.get_coordinates(indices)[0]]
        return pd.MultiIndex(
            levels, self.grid.get_coordinates(indices), names=[labels.name for labels in levels]
        )

    def sort_row_major(self, indices: Array) -> Array:
        """Reorder ascending cell indices row by row if the table is stored by column."""
        return (
            indices[np.lexsort(self.grid.get_coordinates(indices)[::-1])]
            if self.grid.order == "F"
            else indices
        )

    def get_cell_indices(self, coordinates: Array) -> Array:
        """Return the storage index of each cell, or -1 if a sparse table does not store it."""
        if self.grid.coordinates is None:
            return np.asarray(
                np.ravel_multi_index(tuple(coordinates), self.grid.shape, order=self.grid.order)
            )
        return self._stored_index.get_indexer(pd.MultiIndex(self._stored_index.levels, coordinates))

    @cached_property
    def _stored_index(self) -> pd.MultiIndex:
        return pd.MultiIndex([range(length) for length in self.grid.shape], self.grid.coordinates)

    def build_table(self, cells: Array) -> Any:
        """Return the cells in the container type of the user's prior."""
        if self.form == "long":
            return pd.Series(cells, self.get_cell_labels(np.arange(len(cells))), name=self.name, copy=False)
        if self.grid.coordinates is None:
            values = self.grid.reshape_cells(cells)
            return (
                values
                if self.form == "array"
                else pd.DataFrame(values, *(a.view() for a in self.axes), copy=False)
            )
        matrix = sparse.coo_array((cells, tuple(self.grid.coordinates)), shape=self.grid.shape, copy=True)
        if self.form != "sparse frame":
            return getattr(sparse, self.form)(matrix)
        by_column = matrix.tocsc()
        columns = [pd.arrays.SparseArray.from_spmatrix(by_column[:, [k]]) for k in range(self.grid.shape[1])]
        return pd.DataFrame(dict(enumerate(columns)), self.axes[0]).set_axis(self.axes[1], axis=1)


def read_table(table: Any) -> tuple[Layout, Array, bool]:
    """Return a table's layout, a flat copy of its cells, and whether any cell is negative."""
    if isinstance(table := set_label_index(table), pd.Series):
        levels = [table.index.get_level_values(k) for k in range(table.index.nlevels)]
        layout = _read_long(levels, table.name)
        cells = to_float_array(table, "The prior").copy()
    elif sparse.issparse(table):
        layout, cells = _read_sparse(
            table, [pd.RangeIndex(length) for length in table.shape], type(table).__name__
        )
    elif is_table(table):
        layout, cells = _read_frame(to_frame(table))
    else:
        values = to_float_array(table, "The prior")
        axes = [pd.RangeIndex(length) for length in values.shape]
        layout, cells = _read_dense(values, axes, "array")
    if not (layout.axes and len(cells)):
        raise GMEError("The prior must be a table with at least one cell.")
    has_negative_cells = _has_negative_cells(layout, cells)
    for axis, labels in enumerate(layout.axes if layout.is_labelled else []):
        description = f"The prior's {layout.get_axis_name(axis)!r} axis"
        validate_unique(labels, description)
        validate_no_total_label(labels, partial(layout.grid.sum_margin, cells, (axis,)), description)
    if layout.form == "frame":
        validate_no_sum_line(layout.grid.reshape_cells(cells), layout.axes, "The prior")
    return layout, cells, has_negative_cells


def _read_dense(values: Array, axes: list[pd.Index], form: str) -> tuple[Layout, Array]:
    advice = "If most cells are zero, pass a sparse matrix or long data."
    validate_memory_use(
        "Three copies of the table", 3 * math.prod(values.shape[:1]), math.prod(values.shape[1:]), advice
    )
    grid = Grid(values.shape, order="F" if values.ndim == 2 and np.isfortran(values) else "C")
    return Layout(grid, axes, form), values.flatten(grid.order)


def _has_negative_cells(layout: Layout, cells: Array) -> bool:
    """Return whether any cell is negative. Raise `GMEError` if one is not finite."""
    # As unsigned integers, the finite numbers that are not negative come first: one pass clears most tables.
    if cells.view(np.uint64).max() < np.array(np.inf).view(np.uint64):
        return False
    if len(invalid_indices := np.flatnonzero(~np.isfinite(cells))):
        label = to_builtin(layout.get_cell_labels(invalid_indices[:1])[0])
        raise GMEError(
            f"The prior is {cells[invalid_indices[0]]} in the cell {label!r}, and has "
            f"{len(invalid_indices):,} non-finite cells. Put 0 in an empty cell, and an estimate in an "
            "unknown one."
        )
    return bool(cells.min() < 0)


def _read_frame(frame: pd.DataFrame) -> tuple[Layout, Array]:
    axes = [frame.index.view(), frame.columns.view()]
    dtypes = set(frame.dtypes.to_numpy())
    if dtypes and all(isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in dtypes):
        return _read_sparse(frame.sparse.to_coo(), axes, "sparse frame")
    try:
        values = frame.to_numpy() if dtypes == {np.dtype(float)} else to_float_array(frame, "The prior's")
    except GMEError as error:
        raise GMEError(f"{error} If it holds labels, make it the index, or use TableGCE.from_long.") from None
    return _read_dense(values, axes, "frame")


def _read_sparse(matrix: Any, axes: list[pd.Index], form: str) -> tuple[Layout, Array]:
    entries = sparse.csr_array(matrix, dtype=float, copy=True)
    entries.sum_duplicates()
    return Layout(Grid(entries.shape, np.array(entries.tocoo().coords)), axes, form), entries.data


def _read_long(levels: Sequence[pd.Index], name: Hashable) -> Layout:
    codes = []
    axes = []
    for level in levels:
        indices, labels = level.factorize()
        if (indices < 0).any():
            raise GMEError(f"The prior has a cell with no label for {level.name!r}. Label it, or drop it.")
        codes.append(indices)
        axes.append(labels.rename(level.name))
    layout = Layout(Grid(tuple(map(len, axes)), np.array(codes)), axes, "long", name)
    validate_unique(layout.get_cell_labels(np.arange(layout.grid.size)), "The prior")
    return layout
