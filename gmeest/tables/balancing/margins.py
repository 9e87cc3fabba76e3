"""A user's margins, matched to a table's dimensions and labels."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from gmeest._jit import Array
from gmeest.data.alignment import build_label_error, find_labels, to_builtin, validate_unique
from gmeest.data.frames import to_frame
from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.problem import Constraint
from gmeest.errors import GMEError, InfeasibleError, build_unknown_name_error
from gmeest.tables.balancing.constraint_labels import ConstraintLabels
from gmeest.tables.balancing.layout import Dimension, Layout
from gmeest.tables.total import (
    Total,
    as_series,
    as_total,
    convert_values,
    get_template,
    read_targets,
    scatter_targets,
)

MAX_TOTALS = 10_000_000


def read_margins(layout: Layout, prior: Array, margins: Any) -> list[tuple[ConstraintLabels, Constraint]]:
    """Return the margins' constraints in the order given, but a two-way table's rows before its columns."""
    if isinstance(margins, Mapping):
        keyed_margins = list(margins.items())
    elif isinstance(margins, list | tuple):
        keyed_margins = [(None, margin) for margin in margins]
    else:
        keyed_margins = [(None, margins)]
    constraints = []
    for margin_index, (key, margin) in enumerate(keyed_margins):
        if margin is None:
            continue
        total = as_total(margin)
        if total.cells is not None:
            raise GMEError("A margin takes no cells. Give a Total over chosen cells in totals={name: ...}.")
        total = convert_values(total, partial(_convert_margin, layout))
        if key is None:
            dimensions = _infer_dimensions(layout, get_template(total), margin_index, len(keyed_margins))
        else:
            dimensions = _resolve_key(layout, get_template(total), key)
        constraints.append(_build_constraint(layout, prior, total, dimensions))
    return sorted(constraints, key=lambda pair: pair[1].axes or ()) if len(layout.axes) == 2 else constraints


def _convert_margin(layout: Layout, values: Any) -> Any:
    """Convert a margin to a Series, also from long form: label columns and one column of totals."""
    if isinstance(values, pd.Series):
        return values
    if hasattr(values, "lazy") or hasattr(values, "columns"):
        values = to_frame(values)
        names = [name for name in values.columns if layout.find_dimensions(name)]
        if names and len(names) == values.shape[1] - 1:
            return values.set_index(names).iloc[:, 0]
        if names and isinstance(values.index, pd.RangeIndex):
            raise GMEError(
                f"A margin with the labels {names} must have one more column, of totals, and has "
                f"{[name for name in values.columns if name not in names]}."
            )
    return as_series(values)


def _resolve_key(layout: Layout, values: Any, key: Any) -> list[Dimension]:
    dimensions = []
    for name in key if isinstance(key, tuple) else (key,):
        if (dimension := layout.get_dimension(name)) is None:
            raise build_unknown_name_error("dimension", name, layout.keys)
        dimensions.append(dimension)
    if isinstance(values, pd.Series):
        # The margin's own names may put these axes in another order, or pick levels of them.
        axes = {dimension.axis for dimension in dimensions}
        named_dimensions = [
            [d for d in layout.find_dimensions(name) if d.axis in axes] for name in values.index.names
        ]
        is_entire_axis = len(dimensions) == 1 and values.index.names == dimensions[0].labels.names
        if (
            not is_entire_axis
            and all(len(d) == 1 for d in named_dimensions)
            and {d[0].axis for d in named_dimensions} == axes
        ):
            return [d[0] for d in named_dimensions]
    return dimensions


def _infer_dimensions(layout: Layout, values: Any, margin_index: int, margin_count: int) -> list[Dimension]:
    """Infer the dimensions of a margin in a list: from its index names, its labels, or its position."""

    def build_error(message: str) -> GMEError:
        return GMEError(f"{message} Give margins as a dict, with keys among {layout.keys}.")

    if not (layout.is_labelled and isinstance(values, pd.Series)):
        if margin_count != len(layout.axes) or np.ndim(values) != 1:
            raise build_error("Margins without labels need a list with one for each axis, or None.")
        return [Dimension(margin_index, layout.axes[margin_index])]
    index = values.index
    candidates = [
        Dimension(axis, labels) for axis, labels in enumerate(layout.axes) if labels.nlevels == index.nlevels
    ]
    if None not in index.names:
        if len(same_names := [d for d in candidates if d.labels.names == index.names]) == 1:
            return same_names
        named_dimensions = [layout.find_dimensions(name) for name in index.names]
        if not same_names and all(len(dimensions) == 1 for dimensions in named_dimensions):
            return [dimensions[0] for dimensions in named_dimensions]
    # Only an axis with the same labels could tie with an equal one.
    first_label = index[0] if len(index) else None
    similar = [d for d in candidates if len(d.labels) == len(index) and first_label in d.labels]
    if len(similar) == 1 and similar[0].labels.equals(index):
        return similar
    matches = [2 * np.count_nonzero(find_labels(d.labels, index) >= 0) - len(d.labels) for d in candidates]
    best_matches = [
        d for d, score in zip(candidates, matches, strict=True) if score == max(matches) > -len(d.labels)
    ]
    if len(best_matches) == 1:
        return best_matches
    for labels in () if best_matches or index.nlevels > 1 else (d.labels for d in candidates):
        if len(index) and str(first_label) in map(str, labels):
            raise build_label_error(first_label, labels, f"Margin {margin_index + 1}")
    reason = "fit more than one axis" if best_matches else "fit no axis"
    raise build_error(
        f"The labels of margin {margin_index + 1}, such as {to_builtin(first_label)!r}, {reason}, "
        "and the name of its index does not identify one."
    )


def _build_constraint(
    layout: Layout, prior: Array, total: Total, dimensions: list[Dimension]
) -> tuple[ConstraintLabels, Constraint]:
    order = sorted(range(len(dimensions)), key=lambda k: dimensions[k].axis)
    ordered = [dimensions[k] for k in order]
    names = [layout.get_axis_name(d.axis) if d.codes is None else str(d.labels.name) for d in ordered]
    constraint_labels = ConstraintLabels(" x ".join(names), [d.labels for d in ordered])
    description = f"The margin {constraint_labels.name!r}"
    shape = [len(d.labels) for d in ordered]
    axes = tuple(dict.fromkeys(d.axis for d in ordered))
    if len(set(names)) < len(names) and len(axes) < len(names):
        raise GMEError(f"{description} names a dimension twice.")
    if (size := max(math.prod(shape), layout.grid.get_margin_size(axes))) > MAX_TOTALS:
        raise GMEError(f"{description} spans {size:,} combinations of labels. The limit is {MAX_TOTALS:,}.")

    targets = read_targets(total, description)
    if total.value is None and np.isscalar(get_template(total)):
        targets = targets.transform(partial(np.repeat, repeats=math.prod(shape), axis=0))
        codes = np.indices(shape).reshape(len(shape), -1)
    else:
        codes = _encode_labels(layout, get_template(total), targets.values, dimensions, description)[order]
    positions = np.where(codes.min(axis=0) < 0, -1, np.ravel_multi_index(tuple(codes), shape, mode="clip"))
    constraint = Constraint(
        scatter_targets(targets, positions, math.prod(shape)),
        axes,
        _build_grouping_matrix(layout, axes, ordered),
    )
    is_absent = np.ones(math.prod(shape), dtype=bool)
    is_absent[positions[positions >= 0]] = False
    if (
        is_absent.any()
        and (is_absent := is_absent & (constraint.compute_totals(layout.grid, np.abs(prior)) > 0)).any()
    ):
        label = constraint_labels.get_label(int(is_absent.argmax()))
        raise GMEError(
            f"{description} lacks the label {label!r}, where the prior has cells. "
            "Give its total: 0 if it is empty, or NaN if it is unknown."
        )
    return constraint_labels, constraint


def _encode_labels(
    layout: Layout, user_value: Any, values: Array, dimensions: list[Dimension], description: str
) -> Array:
    """Return each total's label index in each dimension; -1 for an empty total that the table lacks."""
    shape = tuple(len(d.labels) for d in dimensions)
    if not (
        isinstance(user_value, pd.Series) and (layout.is_labelled or _is_positional(user_value.index, shape))
    ):
        if layout.form == "long":
            raise GMEError(
                f"{description} must be a Series with labels, as long data has no order of its own."
            )
        if np.shape(user_value) != shape:
            raise GMEError(
                f"{description} has the shape {np.shape(user_value)}, but the table needs {shape}."
            )
        return np.indices(shape).reshape(len(shape), -1)
    index = user_value.index
    validate_unique(index, description)
    if index.nlevels != (level_count := sum(d.labels.nlevels for d in dimensions)):
        raise GMEError(f"{description} needs {level_count} levels of labels, but has {index.nlevels}.")
    codes = []
    first = 0
    for dimension in dimensions:
        level_indices = range(first, first := first + dimension.labels.nlevels)
        if len(level_indices) == 1:
            labels = index.get_level_values(level_indices[0])
        else:
            labels = index.droplevel([k for k in range(level_count) if k not in level_indices])
        codes.append(find_labels(dimension.labels, labels))
        if (is_unknown := (codes[-1] < 0) & (np.abs(values) > 0)).any():
            raise build_label_error(labels[is_unknown.argmax()], dimension.labels, description)
    return np.array(codes)


def _is_positional(index: pd.Index, shape: tuple[int, ...]) -> bool:
    return index.nlevels == len(shape) and all(
        set(index.unique(level)) == set(range(length)) for level, length in enumerate(shape)
    )


def _build_grouping_matrix(layout: Layout, axes: tuple[int, ...], dimensions: list[Dimension]) -> Any:
    """Return the matrix that sums an axis's entries into the groups of its levels; None for entire axes."""
    if all(d.codes is None for d in dimensions):
        return None
    axis_indices = dict(
        zip(axes, np.indices(layout.grid.get_margin_shape(axes)).reshape(len(axes), -1), strict=True)
    )
    codes = [axis_indices[d.axis] if d.codes is None else d.codes[axis_indices[d.axis]] for d in dimensions]
    groups = Grid(tuple(len(d.labels) for d in dimensions), np.array(codes))
    return sparse.csr_array(groups.build_margin_matrix(tuple(range(len(dimensions)))))


def validate_overlaps(
    layout: Layout, all_labels: Sequence[ConstraintLabels], constraints: Sequence[Constraint]
) -> None:
    """Raise `InfeasibleError` if two exact margins imply different sums over the same cells."""
    margins = [
        (
            constraint_labels,
            constraint,
            constraint.axes,
            np.where(constraint.targets.is_exact, constraint.targets.values, np.nan),
        )
        for constraint_labels, constraint in zip(all_labels, constraints, strict=True)
        if constraint.axes is not None
    ]
    for pair in combinations(margins, 2):
        is_grouped = any(constraint.matrix is not None for _, constraint, _, _ in pair)
        shared = () if is_grouped else tuple(axis for axis in pair[0][2] if axis in pair[1][2])
        shared_totals = []
        magnitudes = []
        for constraint_labels, _, margin_axes, values in pair:
            table = values.reshape([len(labels) for labels in constraint_labels.levels])
            others = tuple(k for k in range(table.ndim) if is_grouped or margin_axes[k] not in shared)
            shared_totals.append(table.sum(axis=others).ravel())
            magnitudes.append(np.abs(table).sum(axis=others).ravel())
        tolerance = max(constraint.targets.tolerance for _, constraint, _, _ in pair) / 2
        if (
            differs := np.abs(shared_totals[0] - shared_totals[1]) > tolerance * np.maximum(*magnitudes)
        ).any():
            k = int(differs.argmax())
            where = (
                f" for {ConstraintLabels('', [layout.axes[axis] for axis in shared]).get_label(k)!r}"
                if shared
                else ""
            )
            raise InfeasibleError(
                f"The margins disagree{where}: {pair[0][0].name!r} sums to {shared_totals[0][k]:.12g}, and "
                f"{pair[1][0].name!r} to {shared_totals[1][k]:.12g}. Scale one to the other, or give the "
                "less certain one an error, as in Total(margin, sd=...) or Total(margin, cv=0.01)."
            )
