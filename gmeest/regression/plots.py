"""Plots that check a regression: residuals and cross-validation."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from gmeest._jit import Array
from gmeest.report.figures import add_legend, get_axes

_MIN_RASTERIZED_ROWS = 2001


def plot_residuals(residuals: Array, fitted: Array, bounds: tuple[float, float] | None, ax: Any) -> Any:
    """``bounds`` are those of the error support, which is drawn if it is near the residuals."""
    figure, (fitted_axes, quantile_axes, order_axes) = get_axes(ax, 3)
    is_large = len(residuals) >= _MIN_RASTERIZED_ROWS
    style = {
        "marker": "," if is_large else ".",
        "linestyle": "",
        "alpha": 0.3 if is_large else 0.8,
        "rasterized": is_large,
    }
    fitted_axes.plot(fitted, residuals, **style)
    order_axes.plot(residuals, **style)
    for axes, label in ((fitted_axes, "fitted value"), (order_axes, "row")):
        axes.axhline(0, color="0.5", linewidth=0.8)
        axes.set(xlabel=label, ylabel="residual")
        if bounds is not None and bounds[1] - bounds[0] < 3 * np.ptp(residuals):
            axes.axhline(bounds[0], color="C3", linestyle="--", linewidth=1, label="error support")
            axes.axhline(bounds[1], color="C3", linestyle="--", linewidth=1)
    quantiles = special.ndtri((np.arange(len(residuals)) + 0.5) / len(residuals))
    quantile_axes.plot(quantiles, residuals.mean() + residuals.std() * quantiles, color="0.5", linewidth=0.8)
    quantile_axes.plot(quantiles, np.sort(residuals), **style)
    quantile_axes.set(xlabel="normal quantile", ylabel="residual")
    add_legend([fitted_axes], ax)
    return figure


def plot_cross_validation(table: pd.DataFrame, ax: Any) -> Any:
    """``table`` is a fit's ``cv_table``."""
    figure, (axes,) = get_axes(ax)
    best = table.loc[table["mse"].idxmin()]
    chosen_width = table.loc[table["chosen"], "width"].iloc[0]
    axes.errorbar(table["width"], table["mse"], table["se"], fmt="o-", markersize=4, ecolor="0.7")
    axes.axhline(best["mse"] + best["se"], color="0.4", linestyle=":", label="minimum + 1 standard error")
    axes.axvline(chosen_width, color="C3", linestyle="--", label=f"chosen: {chosen_width:.3g}")
    axes.set(xscale="log", xlabel="half-width, in sd(y) / sd(x)", ylabel="held-out mean squared error")
    if table["mse"].max() > 20 * best["mse"] > 0:
        axes.set_yscale("log")
    add_legend([axes], ax)
    return figure
