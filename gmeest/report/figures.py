"""Axes for plots. matplotlib is imported only when something is drawn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gmeest.errors import GMEError


def get_axes(ax: Any, count: int = 1, columns: int = 3, size: tuple[float, float] | None = None) -> Any:
    """Return a figure and a list of ``count`` axes: those in ``ax``, or new ones of ``size`` inches each."""
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) < count:
            raise GMEError(f"This plot has {count} panels, but ax holds {len(axes)}.")
        return axes[0].figure, axes[:count]
    import matplotlib.pyplot as plt

    columns = min(columns, count)
    row_count = -(-count // columns)
    width, height = size or ((6.4, 4.0) if count == 1 else (3.6, 2.8))
    figure, grid = plt.subplots(
        row_count, columns, figsize=(width * columns, height * row_count), squeeze=False, layout="constrained"
    )
    for unused_axes in grid.flat[count:]:
        unused_axes.remove()
    return figure, list(grid.flat[:count])


def add_legend(axes: Sequence[Any], ax: Any, entries: Mapping[str, Any] | None = None) -> None:
    """Add a legend below a new figure, or inside the user's ``ax``.

    By default it has all labelled artists.
    """
    if entries is None:
        entries_by_panel = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in axes)
        entries = {label: handle for panel_entries in entries_by_panel for handle, label in panel_entries}
    if not entries:
        return
    # The texts are set afterwards, as matplotlib hides those that begin with "_".
    figure = axes[0].figure
    handles_and_labels = (list(entries.values()), ["." + label for label in entries])
    if ax is None:
        characters_per_inch = 12
        handle_width = 8
        column_count = int(
            figure.get_figwidth() * characters_per_inch / (handle_width + max(map(len, entries)))
        )
        legend_artist = figure.legend(
            *handles_and_labels, loc="outside lower center", ncols=max(column_count, 1), frameon=False
        )
    else:
        legend_artist = axes[0].legend(*handles_and_labels, fontsize="small")
    for text, label in zip(legend_artist.get_texts(), entries, strict=True):
        text.set_text(label)


def escape_label(name: Any) -> str:
    """Return ``name`` with dollar signs escaped, which matplotlib would read as mathtext."""
    return str(name).replace("$", r"\$")
