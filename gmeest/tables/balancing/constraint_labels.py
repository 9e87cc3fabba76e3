"""The names of a table's constraints, and of the totals in each."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.alignment import to_builtin
from gmeest.entropy.tables.problem import BalancingProblem
from gmeest.errors import InfeasibleError
from gmeest.tables.labels import format_list
from gmeest.tables.total import describe_target


class ConstraintLabels(NamedTuple):
    """A constraint's name. It has a total for each combination of the labels in ``levels``."""

    name: str
    levels: list[pd.Index]

    @property
    def size(self) -> int:
        """The number of totals."""
        return math.prod(map(len, self.levels))

    def get_label(self, index: int) -> Any:
        """Return the label of one total."""
        codes = np.unravel_index(index, [len(labels) for labels in self.levels])
        parts = tuple(to_builtin(labels[k]) for labels, k in zip(self.levels, codes, strict=True))
        return parts[0] if len(parts) == 1 else parts

    def list_labels(self) -> list[Any]:
        """Return the labels of all totals. A scalar total has an empty label."""
        if len(self.levels) > 1:
            return list(product(*self.levels))
        return self.levels[0].tolist() if self.levels else [""]


def build_conflict_error(
    constraint_labels: Sequence[ConstraintLabels], problem: BalancingProblem, row_indices: Array
) -> InfeasibleError:
    """Return the error that names the jointly infeasible totals at ``row_indices``."""
    targets = problem.raw_targets
    is_two_sided = np.isfinite(targets.limits).all(axis=0) & targets.is_inequality
    parts = []
    for constraint, total_slice in zip(constraint_labels, problem.constraint_slices, strict=True):
        indices = row_indices[(row_indices >= total_slice.start) & (row_indices < total_slice.stop)]
        if len(indices) and constraint.levels:
            descriptions = [
                f"{constraint.get_label(index - total_slice.start)!r} ({describe_target(targets, index)})"
                for index in indices[:8]
            ]
            parts.append(f"{constraint.name} {format_list(descriptions, len(indices))}")
            values = targets.values[indices]

            if len(indices) > 1 and values.any() and not is_two_sided[indices].any():
                parts[-1] += f", which sum to {values.sum():.12g}"
        elif len(indices):
            parts.append(f"{constraint.name!r} ({describe_target(targets, total_slice.start)})")
    if len(parts) > 12:
        parts = [*parts[:12], "..."]
    preserved = ["the prior's zeros and signs"]
    if len(problem.fixed_indices):
        preserved.append("the fixed cells")
    if problem.bounds is not None:
        preserved.append("the cells' bounds")
    subject = "this total" if len(row_indices) == 1 else "these totals together"
    remedy = "Correct a total" if problem.bounds is None else "Widen bounds, correct a total"
    if not targets.is_inequality[row_indices].all():
        remedy += ", give it an error as in Total(value, sd=...)"
    return InfeasibleError(
        f"No table that keeps {format_list(preserved)} can meet {subject}: {'; '.join(parts)}. {remedy}, or "
        "put a small value in a cell of the prior that need not be zero."
    )
