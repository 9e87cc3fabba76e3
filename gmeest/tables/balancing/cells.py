"""Parse the forms in which a user selects cells of a table and assigns them values."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from gmeest._jit import Array
from gmeest.data.alignment import locate_labels, to_builtin, validate_unique
from gmeest.data.frames import to_float_array
from gmeest.errors import GMEError
from gmeest.tables.balancing.layout import Layout
from gmeest.tables.labels import set_label_index


def read_cells(
    layout: Layout, user_value: Any, parameter_name: str, must_exist: bool = False, keep_zeros: bool = True
) -> tuple[Array, Array]:
    """Return the indices of the cells to which ``user_value`` assigns a number other than NaN, and those.

    Cells that a sparse table does not store are skipped. With ``must_exist`` they raise unless their value is
    0.
    """
    if _is_selection(layout, user_value := set_label_index(user_value)):
        selected = _read_selection(layout, user_value, parameter_name)
        return selected, np.ones(len(selected))
    if isinstance(user_value, tuple) and len(user_value) == len(layout.axes) > 1:
        user_value = [user_value]
    if isinstance(user_value, list | set) and all(isinstance(cell, tuple | str) for cell in user_value):
        user_value = dict.fromkeys(user_value, 1.0)
    if isinstance(user_value, Mapping):
        if not user_value:
            return np.zeros(0, dtype=int), np.zeros(0)
        user_value = pd.Series(list(user_value.values()), pd.Index(list(user_value), tupleize_cols=False))

    if isinstance(user_value, pd.Series | pd.DataFrame) or sparse.issparse(user_value):
        coordinates, values = _read_entries(layout, user_value, parameter_name, keep_zeros)
        cell_indices = layout.get_cell_indices(coordinates)
    else:
        values = _read_positional(layout, to_float_array(user_value, parameter_name), parameter_name)
        cell_indices = np.flatnonzero(_mask_entries(values, keep_zeros))
        values = values[cell_indices]
    if np.isinf(values).any():
        raise GMEError(f"{parameter_name} holds an infinite value.")
    if must_exist and (is_absent := (cell_indices < 0) & (np.abs(values) > 0)).any():
        cell = tuple(
            labels[k] for labels, k in zip(layout.axes, coordinates[:, is_absent.argmax()], strict=True)
        )
        raise GMEError(
            f"{parameter_name} names the cell {to_builtin(cell)!r}, which the prior lacks. "
            "Add it to the prior."
        )
    is_included = (cell_indices >= 0) & _mask_entries(values, keep_zeros)
    return cell_indices[is_included], values[is_included]


def read_all_cells(layout: Layout, user_value: Any, parameter_name: str) -> Array:
    """Return a value for every cell, NaN where none is given. It may be a view of ``user_value``."""
    is_frame = isinstance(user_value, pd.DataFrame) and layout.form == "frame"
    if isinstance(user_value, np.ndarray | Real) or (
        is_frame and user_value.index.equals(layout.axes[0]) and user_value.columns.equals(layout.axes[1])
    ):
        return _read_positional(layout, to_float_array(user_value, parameter_name), parameter_name)
    all_values = np.full(layout.grid.size, np.nan)
    (cell_indices, values) = read_cells(layout, user_value, parameter_name)
    all_values[cell_indices] = values
    return all_values


def _mask_entries(values: Array, keep_zeros: bool) -> Array:
    return ~np.isnan(values) & (keep_zeros or values != 0)


def is_selection_only(layout: Layout, user_value: Any) -> bool:
    """Return whether ``user_value`` selects cells without values: a selection dict, a list or a mask."""
    if isinstance(user_value, list | set | tuple):
        return bool(user_value) and all(isinstance(cell, tuple | str) for cell in user_value)
    dtypes = (
        user_value.dtypes if isinstance(user_value, pd.DataFrame) else [getattr(user_value, "dtype", float)]
    )
    return _is_selection(layout, user_value) or all(map(pd.api.types.is_bool_dtype, dtypes))


def _is_selection(layout: Layout, user_value: Any) -> bool:
    keys = list(user_value) if isinstance(user_value, Mapping) else []
    return bool(keys) and all(isinstance(key, str) and layout.get_dimension(key) is not None for key in keys)


def _read_selection(layout: Layout, user_value: Mapping[str, Any], parameter_name: str) -> Array:
    selected = np.ones(layout.grid.size, dtype=bool)
    for key, requested in user_value.items():
        dimension = layout.get_dimension(key)
        assert dimension is not None
        is_collection = pd.api.types.is_list_like(requested) and not (
            isinstance(requested, tuple) and dimension.labels.nlevels > 1
        )
        axis_selection = np.zeros(len(dimension.labels), dtype=bool)
        axis_selection[
            locate_labels(
                dimension.labels, pd.Index(list(requested) if is_collection else [requested]), parameter_name
            )
        ] = True
        axis_selection = axis_selection if dimension.codes is None else axis_selection[dimension.codes]
        selected &= axis_selection[layout.grid.get_margin_codes((dimension.axis,))]
    return np.flatnonzero(selected)


def _read_entries(
    layout: Layout, user_value: Any, parameter_name: str, keep_zeros: bool
) -> tuple[Array, Array]:
    """Return the coordinates and values of the entries of a labelled or sparse table."""
    axis_count = len(layout.axes)
    if sparse.issparse(user_value):
        if user_value.shape != layout.grid.shape:
            raise GMEError(
                f"{parameter_name} has the shape {user_value.shape}, but the table has {layout.grid.shape}."
            )
        entries = sparse.coo_array(user_value.tocsr(), dtype=float)
        return np.array(entries.coords), entries.data
    for labels in user_value.axes:
        validate_unique(labels, parameter_name)
    values = to_float_array(user_value, parameter_name)
    if isinstance(user_value, pd.DataFrame) and axis_count == 2:
        axis_selection = [
            locate_labels(labels, requested, parameter_name)
            for labels, requested in zip(layout.axes, user_value.axes, strict=True)
        ]
        row_indices, column_indices = np.nonzero(_mask_entries(values, keep_zeros))
        return np.array([axis_selection[0][row_indices], axis_selection[1][column_indices]]), values[
            row_indices, column_indices
        ]
    keys = user_value.index
    if (
        axis_count > 1
        and keys.nlevels == 1
        and all(isinstance(key, tuple) and len(key) == axis_count for key in keys)
    ):
        keys = pd.MultiIndex.from_tuples(keys.tolist())
    if user_value.ndim > 1 or (axis_count > 1 and keys.nlevels != axis_count):
        example = to_builtin(layout.get_cell_labels(np.array([0]))[0])
        raise GMEError(
            f"{parameter_name} must name each cell by {axis_count} labels, as in {example!r}, "
            f"or name dimensions among {layout.keys}."
        )
    names = [labels.name for labels in layout.axes]
    if axis_count > 1 and len(set(names)) == axis_count and set(keys.names) == set(names):
        keys = keys.reorder_levels(names)
    levels = [keys.get_level_values(k) for k in range(axis_count)]
    return np.array(
        [locate_labels(*pair, parameter_name) for pair in zip(layout.axes, levels, strict=True)]
    ), values


def _read_positional(layout: Layout, values: Array, parameter_name: str) -> Array:
    grid = layout.grid
    shape = (grid.size,) if layout.form == "long" else grid.shape
    if values.ndim and values.shape != shape:
        raise GMEError(f"{parameter_name} has the shape {values.shape}, but the table has {shape}.")
    values = np.broadcast_to(values, shape)
    return (
        values.ravel(grid.order)
        if grid.coordinates is None or layout.form == "long"
        else values[tuple(grid.coordinates)]
    )
