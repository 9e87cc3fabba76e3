"""The times of a path's samples, from their labels."""

from collections.abc import Iterable
from datetime import date, timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

_DAY = pd.Timedelta(days=1)


class SampleClock:
    """Labels are times for as long as they are increasing numbers, dates, durations, periods or intervals.

    After the first label that is not, samples follow each other at the mean interval so far.

    Attributes
    ----------
    times : list of float
        Since the first sample.
    unit : str or None
        "day", "period", or "unit" for numbers. None if the labels are not times.
    """

    def __init__(self, labels: Iterable[Any]) -> None:
        self.times: list[float] = []
        self.unit: str | None = None
        self._last_value = 0.0
        for label in labels:
            self.append(label)

    @property
    def mean_interval(self) -> float:
        """The mean time between two samples, or one if there are none."""
        return self.times[-1] / (len(self.times) - 1) if len(self.times) > 1 else 1.0

    def compute_interval(self, label: Any) -> float | None:
        """Return the time from the last sample to ``label``, or None if the labels do not give it."""
        value, unit = _read_time(label)
        is_later = unit is not None and unit == self.unit and self._last_value < value < np.inf
        return value - self._last_value if is_later else None

    def append(self, label: Any) -> None:
        """Add a sample."""
        interval = self.compute_interval(label)
        self._last_value, unit = _read_time(label)
        self.unit = unit if interval or not self.times else None
        self.times.append(self.times[-1] + (interval or self.mean_interval) if self.times else 0.0)


def _read_time(label: Any) -> tuple[float, str | None]:
    """Return a label as a number, and its unit."""
    if isinstance(label, pd.Interval):
        label = label.mid
    if isinstance(label, pd.Period):
        return float(label.ordinal), "period"
    if isinstance(label, timedelta | np.timedelta64):
        return pd.Timedelta(label) / _DAY, "day"
    if isinstance(label, date | np.datetime64) and label is not pd.NaT:
        return pd.Timestamp(label).timestamp() / _DAY.total_seconds(), "day"
    if isinstance(label, Real) and np.isfinite(float(label)):
        return float(label), "unit"
    return np.nan, None
