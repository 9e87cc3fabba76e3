"""Read the options that every model takes: fractions, constraints, the solver and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.data.restrictions import parse_restrictions
from gmeest.data.stored import StoredValue
from gmeest.entropy.program import Restrictions
from gmeest.entropy.solvers.primal import evaluate_with_names
from gmeest.errors import GMEError, validate_names


def read_memory(memory: Any) -> float | str:
    """Return a chain's ``memory``: a number between 0 and 1, or "auto"."""
    if isinstance(memory, str) and memory != "auto":
        raise GMEError(f"memory must be a number between 0 and 1, or 'auto', not {memory!r}.")
    return memory if isinstance(memory, str) else validate_fraction("memory", memory, inclusive=True)


def validate_fraction(parameter_name: str, value: Any, inclusive: bool) -> float:
    """Return a number between zero and one, which may equal either if ``inclusive``."""
    is_number = isinstance(value, int | float | np.number)
    if not is_number or not (0 <= value <= 1 if inclusive else 0 < value < 1):
        allowed = "between 0 and 1" if inclusive else "strictly between 0 and 1"
        raise GMEError(f"{parameter_name} must be {allowed}, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class Constraints:
    """The user's ``constraints``: linear ones as text, and functions that return convex ones."""

    texts: tuple[str, ...] = ()
    convex: tuple[StoredValue, ...] = ()

    @classmethod
    def from_option(cls, constraints: Any) -> Self:
        """Read one of either kind, a list of them, or None."""
        if constraints is None:
            return cls()
        items = list(constraints) if isinstance(constraints, list | tuple) else [constraints]
        convex = tuple(StoredValue("A function in constraints", item) for item in items if callable(item))
        return cls(tuple(item for item in items if not callable(item)), convex)

    def build_restrictions(self, names: Sequence[str]) -> Restrictions | None:
        """Return the linear ones on these coefficients, as a batch of one."""
        if not self.texts:
            return None
        matrix, bound, is_equality, labels = parse_restrictions(self.texts, names)
        return Restrictions(matrix[None], bound[None], is_equality, tuple(labels))

    def bind_names(self, names: Sequence[str]) -> tuple[Callable[[Any], Any], ...]:
        """Return the convex constraint functions, with their argument indexable by coefficient ``names``."""
        return tuple(partial(evaluate_with_names, function, tuple(names)) for function in self.convex)


def choose_method(method: str | None, has_convex_constraints: bool) -> str:
    """Return the solver's name: the dual, unless a constraint needs cvxpy."""
    method = method or ("cvxpy" if has_convex_constraints else "dual")
    validate_names("method", [method], ("dual", "cvxpy"))
    if has_convex_constraints and method == "dual":
        raise GMEError("A function in constraints needs method='cvxpy'. The dual takes linear ones, as text.")
    return method


def read_weights(
    frequencies: Array | None, weights: Array | None, row_count: int
) -> tuple[Array, Array | None]:
    """Return the validated ``freq_weights`` and ``weights``. A row of zero weight gets zero frequency."""
    for parameter_name, values in (("freq_weights", frequencies), ("weights", weights)):
        if values is not None and (values.size != row_count or values.min() < 0 or not values.any()):
            raise GMEError(
                f"{parameter_name} must be one number for each row, none negative and not all zero."
            )
    counts = np.ones(row_count)
    if frequencies is not None:
        frequencies = frequencies.ravel()
        counts = np.rint(frequencies)
        is_fractional = np.abs(counts - frequencies) > 1e-9 * (1 + counts)
        if is_fractional.any():
            raise GMEError(
                "freq_weights count rows, and must be whole numbers, not "
                f"{frequencies[is_fractional][0]:g}. For survey or precision weights, on any scale, use "
                "weights=."
            )
    if weights is None:
        return counts, None
    counts = counts * (weights.ravel() > 0)
    if not counts.any():
        raise GMEError("Every row has a zero in weights or in freq_weights.")
    return counts, np.where(counts > 0, weights.ravel(), weights.max())
