"""The solution of the pure maximum entropy problem: one distribution with given moments."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array


@dataclass(frozen=True)
class MaxentResults:
    """The distribution nearest the prior among those with the moments.

    Attributes
    ----------
    probabilities : ndarray
        One for each point: the prior times exp(multipliers' features), normalised and clipped to any bounds.
    multipliers : ndarray
        One for each moment; infinite for a moment at the very end of its range, and zero for an inequality
        that does not bind.
    entropy, normalized_entropy : float
        H(p), and H(p) over the logarithm of the number of points.
    information_gain : float
        KL(p | prior).
    """

    probabilities: Array
    multipliers: Array
    entropy: float
    normalized_entropy: float
    information_gain: float
    _tabulate_binding: Callable[[], pd.DataFrame] = field(repr=False)

    @property
    def binding(self) -> pd.DataFrame:
        """The inequalities and bounds that bind: each one's ``side``, ``bound`` and ``multiplier``.

        The constraint is "moments" for a moment, and "bounds" for the probability at a point's position.
        """
        return self._tabulate_binding()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.probabilities, dtype=dtype, copy=copy)
