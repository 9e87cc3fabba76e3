"""The plots of tables, transitions and weights."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.report.figures import add_legend, escape_label, get_axes
from gmeest.tables.labels import format_label

MAX_MAP_SIDE = 100
_MAX_TICKS = 40
_MAX_POINTS = 20_000
_MAX_COVARIATES = 40


def _plot_heatmap(table: pd.DataFrame, ax: Any, label: str, **style: Any) -> tuple[Any, Any, Any]:
    """Draw a table as a heatmap. Return the figure, the axes and the colour bar."""
    height, width = np.minimum(table.shape, _MAX_TICKS)
    figure, (panel,) = get_axes(ax, size=(max(6.4, 3 + 0.2 * width), max(4.4, 1.8 + 0.2 * height)))
    image = panel.imshow(table.to_numpy(), aspect="auto", interpolation="nearest", **style)
    for axis, labels in zip((panel.yaxis, panel.xaxis), table.axes, strict=True):
        ticks = np.arange(0, len(labels), -(-len(labels) // _MAX_TICKS))
        axis.set_ticks(
            ticks, [escape_label(format_label(label)) for label in labels[ticks]], fontsize="small"
        )
        axis.set_label_text("" if labels.name is None else escape_label(labels.name))
    if sum(len(format_label(label)) + 2 for label in table.columns) > 50:
        for text in panel.get_xticklabels():
            text.set(rotation=45, ha="right", rotation_mode="anchor")
    return figure, panel, figure.colorbar(image, ax=panel, label=label)


def plot_ratios(ratios: pd.DataFrame, ax: Any) -> Any:
    """Plot estimate / prior on a logarithmic colour scale. Cells that are not free are grey."""
    values = ratios.to_numpy()
    max_log_ratio = max(np.abs(np.log(values[values > 0])).max(initial=0.0), 1e-3)
    log_ratios = np.log(ratios.clip(lower=np.exp(-max_log_ratio)))
    figure, panel, colorbar = _plot_heatmap(
        log_ratios, ax, "estimate / prior", cmap="RdBu_r", vmin=-max_log_ratio, vmax=max_log_ratio
    )
    ticks = np.linspace(-max_log_ratio, max_log_ratio, 5)
    colorbar.set_ticks(ticks, labels=[f"{ratio:.{3 + (max_log_ratio < 0.05)}g}" for ratio in np.exp(ticks)])
    panel.set_facecolor("0.7")
    return figure


def plot_against_prior(prior_magnitudes: Array, magnitudes: Array, ax: Any) -> Any:
    """Plot each cell's magnitude against its prior's. A large table is subsampled evenly."""
    figure, (panel,) = get_axes(ax, size=(5.0, 4.6))
    indices = np.flatnonzero(magnitudes > 0)
    indices = indices[:: len(indices) // _MAX_POINTS + 1]
    panel.loglog(
        prior_magnitudes[indices],
        magnitudes[indices],
        ".",
        markersize=5 if len(indices) < 500 else 2,
        alpha=0.6,
    )
    if len(indices):
        limits = [prior_magnitudes[indices].min(), prior_magnitudes[indices].max()]
        panel.plot(limits, limits, color="0.4", linewidth=0.8)
    panel.set(xlabel="size in the prior, scaled to the same total", ylabel="size in the estimate")
    return figure


def plot_transition(transition: pd.DataFrame, allowed: Array, ax: Any) -> Any:
    """Plot transition probabilities, annotated up to 12 states. Forbidden transitions are grey."""
    figure, panel, _ = _plot_heatmap(
        transition.where(allowed), ax, "probability", cmap="Blues", vmin=0, vmax=1
    )
    panel.set(xlabel="to", ylabel="from", facecolor="0.7")
    if max(transition.shape) <= 12:
        for row, column in np.argwhere(allowed):
            value = transition.iloc[row, column]
            colour = "white" if value > 0.6 else "black"
            panel.text(column, row, f"{value:.2f}", ha="center", va="center", color=colour, fontsize="small")
    return figure


def plot_balance(balance: pd.DataFrame, ratios: Array | None, ax: Any) -> Any:
    """Plot the largest standardised differences before and after, and a histogram of the weight ratios."""
    differences = balance[["gap_before", "gap_after"]].dropna()
    differences = differences.iloc[
        np.sort(np.argsort(-differences["gap_before"].abs().to_numpy())[:_MAX_COVARIATES])
    ]
    panel_count = 1 if ratios is None or (ax is not None and np.size(ax) == 1) else 2
    figure, axes = get_axes(ax, panel_count, size=(4.6, max(3.2, 1.2 + 0.22 * len(differences))))
    tick_positions = np.arange(len(differences))
    panel = axes[0]
    panel.axvline(0, color="0.7", linewidth=0.8)
    panel.plot(differences["gap_before"], tick_positions, "o", color="C1", fillstyle="none", label="before")
    panel.plot(differences["gap_after"], tick_positions, "o", color="C0", label="after")
    panel.set_yticks(tick_positions, map(escape_label, differences.index), fontsize="small")
    panel.set(ylim=(max(len(differences), 1) - 0.5, -0.5), xlabel="mean minus target, in standard deviations")
    panel.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize="small")
    if ratios is not None and panel_count == 2:
        # Weights far below the rest would stretch the axis, so they share its first bar.
        label = "new share of the weight / old share"
        if ratios.min() < 1e-4:
            label += ", at least 0.0001"
        ratios = np.maximum(ratios, 1e-4)
        axes[1].hist(ratios, np.geomspace(ratios.min() / 1.05, ratios.max() * 1.05, 31), color="C0")
        axes[1].set(xscale="log", xlabel=label, ylabel="rows")
    return figure


def plot_fitted_shares(fitted: pd.DataFrame, observed: Array, is_series: bool, ax: Any) -> Any:
    """Plot observed shares as points and fitted ones as lines over time, or else one against the other."""
    figure, (panel,) = get_axes(ax)
    positions = np.arange(len(fitted))
    has_numeric_periods = fitted.index.nlevels == 1 and fitted.index.dtype.kind in "iufM"
    times = fitted.index.to_numpy() if has_numeric_periods else positions
    entries = {}
    for index, (state, values) in enumerate(fitted.items()):
        if is_series:
            panel.plot(times, values.to_numpy(), color=f"C{index}")
        x_values = times if is_series else values.to_numpy()
        (points,) = panel.plot(x_values, observed[:, index], "o", markersize=4, color=f"C{index}")
        entries[escape_label(format_label(state))] = points
    if is_series:
        panel.set(
            xlabel=escape_label(fitted.index.name or "period"), ylabel="share: observed (points) and fitted"
        )
        if fitted.index.dtype.kind in "iu":
            panel.xaxis.get_major_locator().set_params(integer=True)
        elif not has_numeric_periods:
            ticks = positions[:: len(positions) // 8 + 1]
            panel.set_xticks(ticks, [escape_label(format_label(label)) for label in fitted.index[ticks]])
    else:
        panel.axline((0, 0), slope=1, color="0.4", linewidth=0.8)
        panel.set(xlabel="fitted share", ylabel="observed share")
    add_legend([panel], ax, entries)
    return figure
