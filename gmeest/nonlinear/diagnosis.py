"""Name the cause of a search that failed, and the parameters that a Jacobian does not identify."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.inverse import compute_principal_axes
from gmeest.errors import GMEError

_MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class Failure:
    """An error to raise. If it concerns a row, its label follows ``message``, and then ``advice``."""

    error_class: type[GMEError]
    message: str
    advice: str
    row_index: int | None = None

    def to_error(self, row_labels: Any) -> GMEError:
        """Return the error, with the row named by ``row_labels``."""
        row_text = "" if self.row_index is None else f" in row {row_labels[self.row_index]}"
        return self.error_class(f"{self.message}{row_text}. {self.advice}")


def format_point(names: Sequence[str], params: Array) -> str:
    """Return text such as ``a=1, r=0.5``."""
    items = [f"{name}={value:.6g}" for name, value in zip(names, params, strict=True)]
    return _join_truncated(items)


def format_names(names: Sequence[str], mask: Array) -> str:
    """Return the quoted ``names`` where ``mask`` is true."""
    items = [repr(names[index]) for index in np.flatnonzero(mask).tolist()]
    return _join_truncated(items)


def _join_truncated(items: Sequence[str]) -> str:
    return ", ".join(items[:_MAX_LISTED_NAMES]) + (", ..." if len(items) > _MAX_LISTED_NAMES else "")


def describe_nonfinite_start(
    param_names: Sequence[str], equation_names: Sequence[str], start: Array, residuals: Array, jacobian: Array
) -> Failure:
    """Return the failure for the ``residuals`` (N, G) and ``jacobian`` (N, G, K) at ``start``."""
    magnitudes = np.nan_to_num(np.abs(np.dstack([residuals, jacobian])), nan=np.inf, posinf=np.inf)
    if np.isinf(magnitudes[:, :, 0]).any():
        magnitudes = magnitudes[:, :, :1]
    row_index, equation_index, position = np.unravel_index(magnitudes.argmax(), magnitudes.shape)
    subject = f"the equation of {equation_names[equation_index]!r}"
    if position:
        subject = f"the derivative by {param_names[position - 1]!r} of {subject}"
    problem = "is not finite" if np.isinf(magnitudes.max()) else "overflows"
    return Failure(
        GMEError,
        f"At the start {format_point(param_names, start)}, {subject} {problem}",
        "Give another start, or supports on which the function is defined.",
        int(row_index),
    )


def describe_unidentified(names: Sequence[str], params: Array, is_unidentified: Array) -> Failure:
    """Return the failure for unpenalized parameters that are not identified at ``params``."""
    return Failure(
        GMEError,
        f"The data do not identify {format_names(names, is_unidentified)}: the Jacobian is singular at "
        f"{format_point(names, params)}",
        "Give each a support or a prior_sd, fix it in constraints, or try another start.",
    )


def find_unidentified(factor: Array, equalities: Array, tolerance: float) -> Array:
    """Return a mask of the parameters that vary in the null space of ``factor`` and ``equalities``."""
    norms = np.linalg.norm(factor, axis=0)
    scale = 1 / np.where(norms > 1e-100, norms, 1.0)
    restricted_axes, data_axes, singular_values = compute_principal_axes(factor, scale, equalities)
    basis = np.hstack([restricted_axes, data_axes[:, singular_values > tolerance]])
    return np.vecdot(basis, basis) < 1 - 1e-8
