"""Alignment of labelled input, with errors that name the offending label."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError, build_unknown_name_error

_MAX_SEARCHED_LABELS = 5000


def to_builtin(label: Any) -> Any:
    """Convert NumPy scalars in a label to Python's types, whose repr is readable in a message."""
    if isinstance(label, tuple):
        return tuple(map(to_builtin, label))
    return label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label


def validate_unique(labels: pd.Index, parameter_name: str) -> None:
    """Raise `GMEError` if a label is duplicated."""
    if not labels.is_unique:
        raise GMEError(
            f"{parameter_name} has the label {to_builtin(labels[labels.duplicated()][0])!r} more than once. "
            "Add those entries together, or give them different labels."
        )


def build_label_error(label: Any, valid_labels: pd.Index, parameter_name: str) -> GMEError:
    """Return the error for a ``label`` of ``parameter_name`` that is not among ``valid_labels``."""
    label = to_builtin(label)
    candidates = valid_labels[:_MAX_SEARCHED_LABELS].tolist()
    for candidate in candidates:
        if str(candidate) == str(label):
            return GMEError(
                f"{parameter_name} has the label {label!r} where {candidate!r} is expected. "
                "Give both the same type."
            )
    return GMEError(f"{parameter_name}: {build_unknown_name_error('label', label, candidates)}")


def find_labels(labels: pd.Index, requested: pd.Index) -> Array:
    """Return the index of each requested label among the unique ``labels``, or -1 if it is absent."""
    if labels.equals(requested):
        return np.arange(len(labels))
    if isinstance(labels, pd.MultiIndex) and labels.nlevels != requested.nlevels:
        labels = labels.to_flat_index()
    return labels.get_indexer(requested)


def locate_labels(labels: pd.Index, requested: pd.Index, parameter_name: str) -> Array:
    """Return `find_labels`, but raise `GMEError` for a requested label that is absent."""
    indices = find_labels(labels, requested)
    if (indices < 0).any():
        raise build_label_error(requested[indices.argmin()], labels, parameter_name)
    return indices


def align_labels(expected: pd.Index, received: pd.Index, parameter_name: str) -> Array:
    """Return the indices that put ``received`` in the order of ``expected``.

    Both must hold the same labels, and ``received`` each only once unless the two are equal.
    """
    if received.equals(expected):
        return np.arange(len(expected))
    validate_unique(received, parameter_name)
    locate_labels(expected.unique(), received, parameter_name)
    indices = find_labels(received, expected)
    if (indices < 0).any():
        raise GMEError(f"{parameter_name} lacks the label {to_builtin(expected[indices.argmin()])!r}.")
    return indices
