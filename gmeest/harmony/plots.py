"""Plots of conditional densities, chain traces and annealing paths."""

from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError, validate_names
from gmeest.harmony.sampling.density import Density
from gmeest.harmony.sampling.heat_bath import Draws
from gmeest.harmony.variables.columns import Variables
from gmeest.harmony.variables.space import Space
from gmeest.report.figures import escape_label, get_axes

_MAX_PANELS = 12
_BIN_COUNT = 60
# A long anneal is plotted as this many segments of sweeps.
_SEGMENT_COUNT = 40


def select_variables(variables: Variables, space: Space, row: Array, names: Any) -> list[Any]:
    """Return the names of the variables to plot."""
    unknown = [
        name
        for name, column_slice in variables.column_slices.items()
        if (np.isnan(row) & space.is_varying)[column_slice].any()
    ]
    if names is None:
        if not unknown:
            raise GMEError("Every variable is known, so there is nothing to plot.")
        return unknown[:_MAX_PANELS]
    names = names if isinstance(names, list) else [names]
    validate_names("variable", names, variables.columns)
    for name in names:
        if name not in unknown:
            raise GMEError(f"{name!r} is known or constant, so it has no density to plot.")
    return names


def _extract_column(variables: Variables, name: Any, points: Array) -> Array:
    """Return one variable at ``points``: its value, or the index of its level."""
    columns = points[..., variables.column_slices[name]]
    return columns.argmax(axis=-1) if name in variables.levels else columns[..., 0]


def _add_legend_above(axis: Any, *entries: Any, columns: int = 2) -> None:
    options = {"frameon": False, "fontsize": "small", "borderaxespad": 0.1}
    axis.legend(*entries, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, **options)


def plot_densities(
    variables: Variables, space: Space, draws: Array, peak: Array, plotted_names: list[Any], ax: Any
) -> Any:
    figure, axes = get_axes(ax, len(plotted_names))
    for axis, name in zip(axes, plotted_names, strict=True):
        x = _extract_column(variables, name, draws)
        mode = _extract_column(variables, name, peak)
        i = variables.column_slices[name].start
        low, high = np.quantile(x, [0.001, 0.999], method="nearest")
        axis.set(xlabel=escape_label(name), ylabel="probability")
        if name in variables.levels:
            levels = [escape_label(level) for level in variables.levels[name]]
            axis.bar(range(len(levels)), np.bincount(x, minlength=len(levels)) / x.size, 0.6, alpha=0.35)
            axis.set_xticks(range(len(levels)), levels, rotation=90 * (sum(map(len, levels)) > 30))
        elif not space.is_continuous[i]:
            endpoints = space.bounds[:, i]
            axis.bar(
                endpoints, [np.mean(x == bound) for bound in endpoints], 0.3 * np.ptp(endpoints), alpha=0.35
            )
            axis.set_xticks(endpoints)
        elif space.is_integer[i] and high - low <= _BIN_COUNT:
            values, counts = np.unique(x[(low <= x) & (x <= high)], return_counts=True)
            axis.bar(values, counts / x.size, 0.8, alpha=0.35)
            axis.locator_params(axis="x", integer=True)
        else:
            _plot_histogram(
                axis, x, (min(low, mode), max(high, mode)), space.bounds[:, i], space.is_integer[i]
            )
        if name not in variables.levels:
            axis.axvline(x.mean(), color="C0", label="expectation")
        axis.axvline(mode, color="C1", linestyle="--", label="completion")
    _add_legend_above(max(axes, key=lambda axis: len(axis.lines)))
    return figure


def _plot_histogram(axis: Any, x: Array, plot_range: Any, bounds: Array, is_integer: bool) -> None:
    """Plot a histogram. A boundary mass has no density, so the axis label states its probability."""
    boundary_masses = {bound: fraction for bound in bounds if (fraction := np.mean(x == bound)) > 0.005}
    low, high = plot_range
    edges = np.linspace(low, high, _BIN_COUNT + 1)
    if is_integer:  # every bin holds the same number of integers
        bin_width = np.ceil((high - low) / _BIN_COUNT)
        edges = np.arange(low - 0.5, high + bin_width, bin_width)
    counts = np.histogram(x[~np.isin(x, list(boundary_masses))], edges)[0]
    axis.stairs(counts / (x.size * np.diff(edges)), edges, fill=True, alpha=0.35)
    mass_text = ", ".join(f"{fraction:.0%} at {bound:g}" for bound, fraction in boundary_masses.items())
    axis.set_ylabel("density")
    if boundary_masses:
        axis.set_xlabel(f"{axis.get_xlabel()} ({mass_text})")


def plot_traces(variables: Variables, draws: Draws, plotted_names: list[Any], ax: Any) -> Any:
    figure, axes = get_axes(ax, len(plotted_names), columns=2, size=(4.8, 2.4))
    points = draws.to_points()[0].reshape(*draws.series.shape[1:], -1)
    table = draws.to_table()[0]
    for axis, name in zip(axes, plotted_names, strict=True):
        *_, ess, rhat = table[variables.column_slices[name]].T
        axis.plot(_extract_column(variables, name, points).T, linewidth=0.6, alpha=0.7)
        axis.set(xlabel="draw", ylabel=escape_label(name))
        axis.set_title(
            f"R-hat {np.nanmax(rhat):.3f}, effective draws {np.nanmin(ess):,.0f}", fontsize="medium"
        )
        if name in variables.levels:
            axis.set_yticks(
                range(len(variables.levels[name])), list(map(escape_label, variables.levels[name]))
            )
    return figure


def plot_annealing(
    variables: Variables,
    density: Density,
    temperatures: Array,
    path: Array,
    shifts: Array,
    plotted_names: list[Any],
    ax: Any,
) -> Any:
    """Plot ``path``, of shape (sweeps, anneals, variables), which excludes ``shifts``."""
    figure, (temperature_axis, harmony_axis, path_axis) = get_axes(ax, 3)
    harmony = density.compute_harmony(path)
    sweeps = np.arange(1, len(path) + 1)
    best = harmony[-1].argmax()
    is_long = len(path) > 3 * _SEGMENT_COUNT
    temperature_axis.plot(sweeps[:-1], temperatures)
    is_steep = temperatures.size and temperatures.min() > 0 and temperatures.max() > 30 * temperatures.min()
    temperature_axis.set(xlabel="sweep", ylabel="temperature", yscale="log" if is_steep else "linear")
    if is_long:
        _plot_quartile_band(harmony_axis, harmony[:-1], "0.5", "middle half of the anneals")
        harmony_axis.plot(
            sweeps, np.maximum.accumulate(harmony.max(axis=1)), color="C3", label="highest so far"
        )
    else:
        harmony_axis.plot(sweeps, harmony, color="0.75", linewidth=0.7)[0].set_label("anneals")
        harmony_axis.plot(sweeps, harmony[:, best], color="C3", label="the best")
    harmony_axis.set(xlabel="sweep", ylabel="harmony")
    _add_legend_above(harmony_axis)
    markers = []
    for k, name in enumerate(plotted_names):
        line = _extract_column(variables, name, path[:, best] + shifts) / max(
            len(variables.levels.get(name, [])) - 1, 1
        )
        if is_long:
            _plot_quartile_band(path_axis, line[:-1, None], f"C{k}")
        else:
            path_axis.plot(sweeps, line, color=f"C{k}")
        markers += path_axis.plot(sweeps[-1], line[-1], "o", color=f"C{k}")
    path_axis.set(xlabel="sweep (a dot marks the final ascent)", ylabel="position on the unit box")
    _add_legend_above(path_axis, markers, list(map(escape_label, plotted_names)), columns=3)
    return figure


def _plot_quartile_band(axis: Any, series: Array, color: str, label: str | None = None) -> None:
    """Plot the median and quartiles of a (sweeps, anneals) series for each segment of sweeps."""
    segments = np.array_split(np.arange(len(series)), _SEGMENT_COUNT)
    low, middle, high = np.transpose(
        [np.quantile(series[segment], [0.25, 0.5, 0.75]) for segment in segments]
    )
    centers = [1 + segment.mean() for segment in segments]
    axis.fill_between(centers, low, high, color=color, alpha=0.2, linewidth=0, label=label)
    axis.plot(centers, middle, color=color)
