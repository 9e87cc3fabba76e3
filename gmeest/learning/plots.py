"""Plots of learning paths and of studies."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.learning.messages import format_label
from gmeest.learning.times import SampleClock
from gmeest.report.figures import add_legend, escape_label, get_axes

CURVE_TITLES = {
    "bias": "bias",
    "variance": "variance",
    "mse": "mean squared error",
    "coverage": "coverage",
    "entropy": "normalised entropy",
    "information": "information gained",
}


def plot_path(path: Any, terms: list[str], alpha: float, ax: Any) -> Any:
    figure, axes = get_axes(ax, len(terms) + 2, columns=2 if len(terms) == 2 else 3)
    params = path.params
    intervals = path.conf_int(alpha)
    table = path.table
    steps = _set_time_axes(axes, table.index)
    at_bound = path.at_bound
    for term, panel in zip(terms, axes, strict=False):
        _draw_estimates(panel, steps, params[term], intervals, alpha, "estimate")
        is_marked = at_bound[term].to_numpy()
        if is_marked.any():
            panel.plot(steps[is_marked], params[term][is_marked], "x", color="C3", label="on its bound")
    removed, information = axes[-2:]
    width = 0.8 * np.diff(steps).min(initial=np.ptp(steps) or 1.0)
    removed.bar(
        steps, table["uncertainty_removed"], width, color="C2", alpha=0.35, label="removed by the sample"
    )
    removed.plot(steps, table["total_removed"], ".-", color="C2", label="removed so far")
    removed.set_title("uncertainty removed (bits)", fontsize="medium")
    information.plot(steps, table["information_gain"], ".-", color="C1")
    was_widened = table["widened"].to_numpy()
    if was_widened.any():
        gains = table["information_gain"][was_widened]
        information.plot(
            steps[was_widened], gains, "o", color="k", fillstyle="none", label="supports widened"
        )
    if 0 < 30 * table["information_gain"].min() < table["information_gain"].max():
        information.set_yscale("log")
    information.set_title(CURVE_TITLES["information"], fontsize="medium")
    add_legend(axes, ax)
    return figure


def plot_smoothed_path(smoothed: Any, terms: list[str], alpha: float, ax: Any) -> Any:
    figure, axes = get_axes(ax, len(terms), columns=2 if len(terms) == 4 else 3)
    intervals = smoothed.conf_int(alpha)
    times = _set_time_axes(axes, smoothed.params.index)
    for term, panel in zip(terms, axes, strict=True):
        _draw_estimates(panel, times, smoothed.params[term], intervals, alpha, "given all samples")
        # The first estimates of the path can be far outside the band, and must not set the scale.
        lower, upper = panel.get_ylim()
        panel.plot(times, smoothed.filtered_params[term], ".", color="0.4", label="given the samples so far")
        panel.set_ylim(lower - (upper - lower) / 4, upper + (upper - lower) / 4)
    add_legend(axes, ax)
    return figure


def _draw_estimates(
    panel: Any, times: Array, params: pd.Series, intervals: pd.DataFrame, alpha: float, label: str
) -> None:
    lower, upper = (intervals[side][params.name] for side in ("lower", "upper"))
    panel.fill_between(times, lower, upper, alpha=0.25, linewidth=0, label=f"{1 - alpha:.0%} interval")
    panel.plot(times, params, ".-", label=label)
    panel.set_title(escape_label(params.name), fontsize="medium")


def _set_time_axes(axes: list[Any], index: pd.Index) -> Array:
    """Label up to seven samples on each panel, and return the samples' positions."""
    times = np.array(SampleClock(index).times)
    if pd.api.types.is_any_real_numeric_dtype(index) and index.is_monotonic_increasing and index.is_unique:
        times = times + index[0]
    ticks = [0]
    for position, time in enumerate(times):
        if time - times[ticks[-1]] > np.ptp(times) / 7:
            ticks.append(position)
    labels = [format_label(label) for label in index[ticks]]
    style = {"rotation": 40, "ha": "right", "fontsize": "small"} if max(map(len, labels)) > 4 else {}
    for panel in axes:
        panel.set_xticks(times[ticks], [escape_label(label) for label in labels], **style)
        panel.set_xlabel(escape_label(index.name))
    return times


def plot_learning_curves(table: pd.DataFrame, term: str, statistics: list[str], level: float, ax: Any) -> Any:
    figure, axes = get_axes(ax, len(statistics))
    learners = list(table[table["term"] == term].groupby("learner", sort=False))
    entries = {}
    for statistic, panel in zip(statistics, axes, strict=True):
        for index, (name, part) in enumerate(learners):
            mean = part[statistic]
            margin = 2 * part[f"{statistic}_se"]
            style = "-" if index % 2 == 0 else "--"
            (entries[escape_label(name)],) = panel.plot(
                part["sample"], mean, style, color=f"C{index}", label=escape_label(name)
            )
            panel.fill_between(
                part["sample"], mean - margin, mean + margin, color=f"C{index}", alpha=0.15, linewidth=0
            )
        if statistic in ("bias", "coverage"):
            panel.axhline(0 if statistic == "bias" else level, color="0.3", linewidth=0.8, linestyle=":")
        elif statistic == "entropy":
            panel.ticklabel_format(axis="y", useOffset=False)
        elif (values := pd.concat([part[statistic] for _, part in learners])).min() > 0:
            panel.set(yscale="log", ylim=(values.min() / 1.5, values.max() * 1.5))
        panel.set_title(f"{escape_label(term)}: {CURVE_TITLES[statistic]}", fontsize="medium")
        panel.set_xlabel("sample")
        panel.locator_params(axis="x", integer=True, nbins=6)
    add_legend(axes, ax, entries)
    return figure
