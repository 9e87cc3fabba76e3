"""Name a path's samples in its warnings."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from gmeest.errors import GMEWarning, warn

_MAX_LISTED_SAMPLES = 100
_NUMBER_PATTERN = re.compile(r"(?<![\w'])-?\d[\d.,e+-]*")


def format_label(label: Any) -> str:
    """Return a sample's label as text."""
    if isinstance(label, tuple):
        return ", ".join(map(format_label, label))
    return str(label).removesuffix(" 00:00:00")


def emit_grouped_warnings(warnings: Iterable[tuple[Any, Warning]]) -> None:
    """Emit once, with their samples' labels, the warnings that differ only in their numbers."""
    groups: dict[tuple[type[Warning], str], list[tuple[Any, Warning]]] = {}
    for label, warning in warnings:
        groups.setdefault((type(warning), _NUMBER_PATTERN.sub("", str(warning))), []).append((label, warning))
    for (category, _), group in groups.items():
        labels = [label for label, _ in group]
        warn(
            f"In {'samples' if len(labels) > 1 else 'sample'} {_list_labels(labels)}: {group[-1][1]}",
            category,
        )


def warn_of_skipped_samples(labels: Sequence[Any], reason: Exception) -> None:
    """Warn that these samples had no complete row. ``reason`` is the error of the last."""
    subject = (
        f"Samples {_list_labels(labels)} are" if len(labels) > 1 else f"Sample {_list_labels(labels)} is"
    )
    warn(f"{subject} skipped. {reason}", GMEWarning)


def _list_labels(labels: Sequence[Any]) -> str:
    label_list = ", ".join(map(format_label, labels[:_MAX_LISTED_SAMPLES]))
    if len(labels) > _MAX_LISTED_SAMPLES:
        label_list += f" and {len(labels) - _MAX_LISTED_SAMPLES} more, up to {format_label(labels[-1])}"
    return label_list
