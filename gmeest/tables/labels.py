"""Labels in messages and summaries, and the label column of a table without an index."""

from collections.abc import Sequence
from typing import Any

from gmeest.data.frames import is_polars, normalize_dtype, to_frame


def format_label(label: Any) -> str:
    """Format a label for a summary or a plot."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def format_list(items: Sequence[str], count: int | None = None, limit: int = 8) -> str:
    """Join the first ``limit`` of ``count`` items as "a, b and 3 more"."""
    count = count or len(items)
    items = list(items[:limit])
    if count > len(items):
        items.append(f"{count - len(items):,} more")
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def set_label_index(table: Any, names: Sequence[str] = ()) -> Any:
    """Convert a polars or Arrow table to a pandas frame indexed by its one label column.

    That is the only non-numeric column, or else the one whose name is in ``names``. Other input is returned
    unchanged.
    """
    if not hasattr(type(table), "lazy" if is_polars(table) else "column_names"):
        return table
    frame = to_frame(table)
    labels = [name for name, values in frame.items() if normalize_dtype(values).dtype.kind not in "biuf"]
    labels = labels or [name for name in frame.columns if name.lower() in names]
    return frame.set_index(labels[0]) if len(labels) == 1 else table
