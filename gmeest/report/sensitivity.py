"""How a fit depends on its supports and its noise weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gmeest.report.figures import add_legend, escape_label, get_axes
from gmeest.report.support_plots import select_terms

_AXES = {
    "width": "coefficient supports, times",
    "error_width": "error support, times",
    "n_points": "points per coefficient",
    "n_error_points": "points per error",
    "noise_weight": "noise weight",
}


class SensitivityTable(pd.DataFrame):
    """A tidy DataFrame of refits, with a row for each ``setting``, ``value`` and ``term``.

    The other columns are ``estimate``; ``change``, from the fit's own estimate in its standard errors;
    ``normalized_entropy``, ``signal_entropy`` and ``noise_entropy``; and ``feasible``. Where the supports
    cannot hold the data, the numbers are NaN.
    """

    def plot(self, terms: Sequence[str] | str | None = None, ax: Any = None) -> Any:
        """Draw each term's ``change``, in a panel for each setting.

        Parameters
        ----------
        terms : str or list of str, optional
        ax : an Axes for each setting, optional

        Returns
        -------
        Figure
        """
        terms, settings = (
            select_terms(list(self["term"].unique()), terms, None),
            list(self["setting"].unique()),
        )
        figure, axes = get_axes(ax, len(settings))
        lines = {}
        for setting, panel in zip(settings, axes, strict=True):
            part = self[self["setting"] == setting].sort_values("value")
            panel.axhspan(-1, 1, color="0.93")
            for term in terms:
                path = part[part["term"] == term]
                (lines[escape_label(term)],) = panel.plot(
                    path["value"], path["change"], ".-", label=escape_label(term)
                )
            if len(infeasible := part.loc[~part["feasible"], "value"].unique()):
                (lines["infeasible"],) = panel.plot(
                    infeasible, np.zeros(len(infeasible)), "kx", label="infeasible"
                )
            panel.set_xscale(
                "log" if setting.endswith("width") else "logit" if setting == "noise_weight" else "linear"
            )
            panel.minorticks_off()
            values = part["value"].unique()
            values = values[:: len(values) // 8 + 1]
            panel.set_xticks(
                values, [f"{value:.3g}" if not 0.999 < value < 1 else f"{value:.5f}" for value in values]
            )
            panel.set(xlabel=_AXES[setting], ylabel="change, in standard errors")
        add_legend(axes, ax, lines)
        return figure
