"""The coefficients of several fits on one axis."""

import inspect
import re
from collections.abc import Hashable, Mapping
from itertools import cycle
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError, validate_names
from gmeest.report.figures import add_legend, escape_label, get_axes

MAX_TERMS = 200
_COLUMNS = ["estimate", "conf_low", "conf_high"]
_MARKERS = "osD^vPX"  # they tell fits apart without color
_CARETS = {False: (4, 5), True: (7, 6)}  # matplotlib's left and right carets, and its down and up ones
_LEVEL = re.compile(r"\[(?:T\.)?([^\[\]]*)\](?=:|$)")
_MAX_PERIOD_TICKS = 16
_CHARACTERS_PER_INCH = 11


def plot_coefficients(
    fits: Any,
    terms: Any = None,
    *,
    alpha: float = 0.05,
    vertical: bool = False,
    reference: Any = None,
    ax: Any = None,
) -> Any:
    """Draw estimates with their confidence intervals.

    Parameters
    ----------
    fits : dict or results
        By the name to show in the legend: results of gmeest, statsmodels or linearmodels, marginal effects,
        or tables from ``tidy`` or `pool_imputations`, which keep their own intervals.
    terms : list, dict or str, optional
        The coefficients in order, or a dict from each to its label. Different fits' coefficients may share a
        label. A categorical term, such as ``"C(period)"``, stands for its coefficients, and alone it labels
        them by level. The default is all but the intercept.
    alpha : float
        Intervals have the level 1 - ``alpha``.
    vertical : bool
        Put the terms on the horizontal axis, as in an event study. Numeric labels are then drawn to scale.
    reference : optional
        The label of an omitted level, such as the period -1, which is drawn at zero.
    ax : Axes, optional

    Returns
    -------
    Figure
    """
    has_legend = isinstance(fits, Mapping)
    fits = fits if has_legend else {"": fits}
    tables = {name: _read_estimates(name, fit, alpha) for name, fit in fits.items()}
    label_by_term = _read_terms(
        terms, list(dict.fromkeys(t for table in tables.values() for t in table.index))
    )
    labels = list(dict.fromkeys(label_by_term.values()))
    if reference in labels:
        raise GMEError(f"reference must be an omitted level, but {reference!r} has a coefficient.")
    if reference is not None:
        labels.insert(0, reference)
    if len(labels) > MAX_TERMS:
        raise GMEError(
            f"This plot is limited to {MAX_TERMS} terms; got {len(labels):,}. Select some by terms."
        )
    is_numeric = all(isinstance(label, Real) for label in labels)
    is_to_scale = is_numeric and vertical
    if is_numeric and (vertical or reference is not None):
        labels.sort()
    positions = pd.Series(labels if is_to_scale else range(len(labels)), pd.Index(labels, object), float)
    spacing = float(np.diff(positions).min()) if len(labels) > 1 else 1.0

    length = len(labels) * (0.16 + 0.08 * len(tables))
    size = (min(max(6.4, length), 12.0), 4.0) if vertical else (6.4, max(length + 1.0, 2.0))
    figure, (axes,) = get_axes(ax, size=size)
    entries = {}
    interval_groups = []
    offsets = (np.arange(len(tables)) - (len(tables) - 1) / 2) * spacing * min(0.22, 0.7 / len(tables))
    for (name, table), offset, marker in zip(tables.items(), offsets, cycle(_MARKERS)):
        table = table.loc[[term for term in label_by_term if term in table.index]]
        table.index = pd.Index([label_by_term[term] for term in table.index], object)
        if table.index.has_duplicates:
            label = table.index[table.index.duplicated()][0]
            raise GMEError(f"terms gives two coefficients of fits[{name!r}] the label {label!r}.")
        locations = positions.loc[table.index].to_numpy() + offset
        estimates, lower, upper = table.to_numpy(float).T
        points = _draw_points(axes, locations, estimates, vertical, marker=marker)
        entries[escape_label(name)] = points
        interval_groups.append((locations, np.column_stack([lower, upper]), points.get_color()))
    (axes.axhline if vertical else axes.axvline)(0, color="0.5", linewidth=0.8, zorder=1)
    if reference is not None:
        _draw_points(
            axes, positions.loc[reference], 0.0, vertical, marker="o", color="0.3", markerfacecolor="white"
        )
    _draw_intervals(axes, interval_groups, vertical)

    _label_term_axis(axes, positions, spacing, vertical, is_to_scale)
    value_axis = axes.yaxis if vertical else axes.xaxis
    has_own_level = any(isinstance(fit, pd.DataFrame) for fit in fits.values())
    value_axis.set_label_text(
        f"Estimate and {'confidence' if has_own_level else f'{100 * (1 - alpha):g}%'} interval"
    )
    if ax is None:
        axes.spines[["top", "right"]].set_visible(False)
    if has_legend:
        add_legend([axes], ax, entries)
    return figure


def _read_estimates(name: Hashable, fit: Any, alpha: float) -> pd.DataFrame:
    """Return the estimates and their intervals, by term."""
    if isinstance(fit, pd.DataFrame) and set(_COLUMNS).issubset(fit.columns):
        return (fit.set_index("term") if "term" in fit else fit)[_COLUMNS]
    if not hasattr(fit, "conf_int") or np.ndim(getattr(fit, "params", 0)) != 1:
        raise GMEError(
            f"fits[{name!r}] must be results with a vector of params, or a table with {_COLUMNS}; "
            f"got {type(fit).__name__}."
        )
    takes_level = "level" in inspect.signature(fit.conf_int).parameters  # as in linearmodels
    intervals = fit.conf_int(level=1 - alpha) if takes_level else fit.conf_int(alpha=alpha)
    names = fit.params.index if isinstance(fit.params, pd.Series) else fit.model.exog_names
    return pd.DataFrame(np.column_stack([fit.params, intervals]), names, _COLUMNS)


def _read_terms(terms: Any, known_terms: list[Any]) -> dict[Any, Any]:
    """Return the label of each coefficient to draw."""
    if terms is None:
        terms = [term for term in known_terms if term not in ("Intercept", "const")]
    if not isinstance(terms, Mapping):
        names_by_term: dict[Any, list[Any]] = {}
        for name in known_terms:
            names_by_term.setdefault(_LEVEL.sub("", str(name)), []).append(name)
        names_by_term |= {name: [name] for name in known_terms}
        terms = [terms] if isinstance(terms, str) else list(terms)
        validate_names("coefficient or term in terms", terms, list(names_by_term))
        if len(terms) == 1 and terms[0] not in known_terms:
            return {name: _read_level(name) for name in names_by_term[terms[0]]}
        terms = {name: name for term in terms for name in names_by_term[term]}
    validate_names("coefficient in terms", terms, known_terms)
    if not terms:
        raise GMEError(f"terms selects no coefficient; the fits have {known_terms}.")
    return dict(terms)


def _read_level(name: str) -> Any:
    """Return the level in a coefficient's name, as a number if it is one."""
    level = ", ".join(_LEVEL.findall(name))
    return pd.to_numeric(level) if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", level) else level


def _draw_points(axes: Any, locations: Any, values: Any, vertical: bool, **style: Any) -> Any:
    coordinates = (locations, values) if vertical else (values, locations)
    return axes.plot(*coordinates, linestyle="none", markersize=4.5, zorder=3, **style)[0]


def _draw_intervals(axes: Any, groups: list[tuple[Array, Array, Any]], vertical: bool) -> None:
    """Draw each fit's intervals. An infinite one, as under weak instruments, ends in an arrow at the edge."""
    endpoints = np.concatenate([intervals.ravel() for _, intervals, _ in groups])
    finite_ends = np.append(
        endpoints[np.isfinite(endpoints)], axes.get_ylim() if vertical else axes.get_xlim()
    )
    edges = np.array([finite_ends.min(), finite_ends.max()]) + np.ptp(finite_ends) * np.array([-0.05, 0.05])
    for locations, intervals, color in groups:
        (axes.vlines if vertical else axes.hlines)(
            locations, *intervals.clip(*edges).T, color=color, linewidth=1.3
        )
        for is_infinite, edge, caret in zip(np.isinf(intervals).T, edges, _CARETS[vertical], strict=True):
            if is_infinite.any():
                _draw_points(
                    axes,
                    locations[is_infinite],
                    np.full(is_infinite.sum(), edge),
                    vertical,
                    marker=caret,
                    color=color,
                )


def _label_term_axis(
    axes: Any, positions: pd.Series, spacing: float, vertical: bool, is_to_scale: bool
) -> None:
    limits = (positions.iloc[0] - 0.6 * spacing, positions.iloc[-1] + 0.6 * spacing)
    if not vertical:
        axes.set_yticks(positions, list(map(escape_label, positions.index)))
        axes.set_ylim(limits[::-1])
        return
    axes.set_xlim(limits)
    if is_to_scale:
        axes.ticklabel_format(axis="x", useOffset=False)
        if limits[1] - limits[0] <= _MAX_PERIOD_TICKS * spacing:
            axes.set_xticks(positions)
        else:
            axes.locator_params(axis="x", integer=spacing >= 1)
        return
    texts = list(map(escape_label, positions.index))
    width = axes.get_position().width * axes.figure.bbox.width / axes.figure.dpi
    is_crowded = (1 + max(map(len, texts))) * len(texts) > _CHARACTERS_PER_INCH * width
    rotation = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    axes.set_xticks(positions, texts, **rotation)
