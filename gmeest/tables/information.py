"""The information that each constraint adds to those before it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import entr

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.tables.program import split_blocks
from gmeest.inference.jobs import run_jobs

MAX_REFITS = 20


class InformationSteps:
    """The information added by each constraint. It needs many refits, so it is computed on first use."""

    def __init__(self, compute: Callable[[], pd.Series]) -> None:
        self._compute = compute

    @classmethod
    def from_refits(
        cls, names: Sequence[str], compute_cumulative: Callable[[int], float]
    ) -> "InformationSteps":
        """Difference ``compute_cumulative(count)``, the information in the first ``count`` constraints."""
        return cls(partial(_compute_steps, names, compute_cumulative))

    @cached_property
    def steps(self) -> pd.Series:
        """In nats, by constraint."""
        return self._compute()


def _compute_steps(names: Sequence[str], compute_cumulative: Callable[[int], float]) -> pd.Series:
    """Each step needs a refit, so the constraints are grouped into at most `MAX_REFITS` batches."""
    batches = np.array_split(np.arange(len(names)), min(len(names), MAX_REFITS))
    labels = [
        names[batch[0]] if len(batch) == 1 else f"{names[batch[0]]} ... {names[batch[-1]]}"
        for batch in batches
    ]
    counts = [(int(batch[-1]) + 1,) for batch in batches]
    steps = np.diff([0.0, *run_jobs(compute_cumulative, counts, n_jobs=1, label="Information added")])
    return pd.Series(np.where(np.abs(steps) < 1e-12, 0.0, steps), labels, name="information")


def compute_normalized_entropy(cells: Array, cell_count: int) -> float:
    """Return the entropy of the cells' shares by magnitude, divided by ln(cell_count)."""
    blocks = split_blocks(cells)
    total = sum(np.abs(block).sum() for block in blocks) or 1.0
    entropy = sum(entr(np.abs(block) / total).sum() for block in blocks)
    return float(entropy / np.log(cell_count)) if cell_count > 1 else 0.0
