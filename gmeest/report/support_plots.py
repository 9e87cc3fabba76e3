"""Plots of estimates on their supports."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from gmeest.errors import GMEError, validate_names
from gmeest.report.figures import add_legend, escape_label, get_axes

MAX_TERMS = 48


def select_terms(names: Sequence[str], terms: Sequence[str] | str | None, ax: Any) -> list[str]:
    """Return the terms to plot: by default all of ``names``, up to the number of axes in ``ax``."""
    if terms is None:
        terms = list(names) if ax is None else list(names)[: np.size(ax)]
    terms = [terms] if isinstance(terms, str) else list(terms)
    validate_names("term", terms, names)
    if not 0 < len(terms) <= MAX_TERMS:
        raise GMEError(
            f"A plot shows 1 to {MAX_TERMS} terms; got {len(terms)}. Select them with terms=[...]."
        )
    return terms


class PlottableResults(Protocol):
    """The members of results that these plots read."""

    @property
    def params(self) -> pd.Series: ...
    @property
    def support(self) -> pd.DataFrame: ...
    @property
    def prior(self) -> pd.DataFrame: ...
    @property
    def posterior(self) -> pd.DataFrame: ...
    @property
    def normalized_entropy(self) -> pd.Series: ...
    @property
    def at_bound(self) -> pd.Series: ...
    def conf_int(self, alpha: float) -> pd.DataFrame: ...


def plot_posterior(results: PlottableResults, terms: list[str], ax: Any) -> Any:
    """Plot each term's prior and posterior probabilities on its support, and return the figure."""
    figure, axes = get_axes(ax, len(terms))
    support = results.support
    prior_weights = results.prior
    posterior_weights = results.posterior
    entropy = results.normalized_entropy
    for term, panel in zip(terms, axes, strict=True):
        points = support.loc[term].dropna()
        width = 0.3 * min(np.diff(np.unique(points)).min(initial=np.inf), np.ptp(points) / 4)
        panel.bar(points - width / 2, prior_weights.loc[term].dropna(), width, color="0.75", label="prior")
        panel.bar(
            points + width / 2, posterior_weights.loc[term].dropna(), width, color="C0", label="posterior"
        )
        panel.axvline(results.params[term], color="C3", linestyle="--", linewidth=1, label="estimate")
        panel.set_title(f"{escape_label(term)}  (S = {entropy[term]:.4f})", fontsize="medium")
        panel.locator_params(axis="x", nbins=5)
    axes[0].set_ylabel("probability")
    add_legend(axes, ax)
    return figure


def plot_estimates(results: PlottableResults, terms: list[str], alpha: float, ax: Any) -> Any:
    """Plot each estimate and its interval on its support, and return the figure.

    Supports differ in their units, so each is scaled to [-1, 1] and labelled with its bounds.
    """
    figure, (panel,) = get_axes(ax, size=(7.0, 1.1 + 0.5 * len(terms)))
    support = results.support
    intervals = results.conf_int(alpha)
    for row, term in enumerate(terms):
        points = support.loc[term].dropna().to_numpy()
        estimate = results.params[term]
        lower = points.min()
        upper = points.max()
        scaled_points, scaled_interval, scaled_estimate = (
            (2 * np.asarray(values) - lower - upper) / (upper - lower)
            for values in (points, intervals.loc[term], estimate)
        )
        interval_label = f"{1 - alpha:.0%} interval"
        labels = ["support", interval_label, "estimate"] if row == 0 else [""] * 3
        panel.plot(
            np.sort(scaled_points), np.full(len(scaled_points), row), "|-", color="0.7", label=labels[0]
        )
        panel.plot(
            np.clip(scaled_interval, -1.04, 1.04), [row, row], color="C0", linewidth=3, label=labels[1]
        )
        panel.plot(scaled_estimate, row, "o", color="C3" if results.at_bound[term] else "k", label=labels[2])
        for side, arrow in ((-1, "<"), (1, ">")):
            if (side * scaled_interval).max() > 1.04:
                panel.plot(side * 1.04, row, arrow, color="C0")
        text_options = {"fontsize": "small", "textcoords": "offset points"}
        panel.annotate(f"{estimate:.4g}", (scaled_estimate, row), (0, 6), ha="center", **text_options)
        panel.annotate(
            f"{lower:.4g}", (-1.04, row), (-7, 0), ha="right", va="center", color="0.4", **text_options
        )
        panel.annotate(f"{upper:.4g}", (1.04, row), (7, 0), va="center", color="0.4", **text_options)
    panel.set_yticks(range(len(terms)), map(escape_label, terms))
    panel.set(xlim=(-1.45, 1.45), ylim=(len(terms) - 0.5, -0.7), xticks=[-1, 0, 1])
    panel.set_xticklabels(["lower bound", "middle of the support", "upper bound"])
    panel.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False, fontsize="small")
    return figure
