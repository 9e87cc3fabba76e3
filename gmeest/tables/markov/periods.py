"""The periods of a time series: their order, their spacing, and those that follow them."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError

_YEAR = r"((?:1[6-9]|2[01])\d\d)"
_MONTH_NAME = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DAY_OR_MONTH_FIRST = r"\d\d?[-/.]\d\d?[-/.]"
# A period code's pattern, its rewriting for pandas, and its frequency unless it is a day.
_PERIOD_CODES = [
    (_YEAR + r"(0[1-9]|1[0-2])([0-3]\d)", r"\1-\2-\3", None),
    (_YEAR + r"[-/mM]?(0[1-9]|1[0-2])|" + _YEAR + r"[mM](\d)", r"\1\3-\2\4", "M"),
    (_YEAR + r"[- ]?[qQ]?([1-4])", r"\1Q\2", "Q"),
    (r"[qQ]([1-4])[- /]?" + _YEAR, r"\2Q\1", "Q"),
]
_DATE_TOLERANCE = 0.1


class Clock(NamedTuple):
    """Each period's time as a number, and the ``unit`` of that number. The unit "" only orders periods."""

    times: Array
    unit: str


def parse_periods(labels: pd.Index) -> pd.Index:
    """Convert categories, text and codes such as 202403 to the numbers, dates or periods that they denote."""
    if isinstance(labels, pd.CategoricalIndex) and not (
        labels.ordered and labels.categories.dtype.kind == "O"
    ):
        labels = labels.astype(labels.categories.dtype)
    if labels.inferred_type == "date":
        return pd.DatetimeIndex(labels)
    is_code = labels.dtype.kind in "iu" and len(labels) > 0 and labels.min() > 9999
    if not (is_code or labels.inferred_type == "string"):
        return labels
    text = labels.astype(str)
    years = text.str.extract(_YEAR)[0]
    # With one label per year, 2001-02 is a fiscal year and 20001 may be a mere number.
    for pattern, template, frequency in _PERIOD_CODES:
        if text.str.fullmatch(pattern).all():
            if frequency and years.is_unique:
                return text.astype(int) if text.str.isdecimal().all() else labels
            with contextlib.suppress(ValueError):
                rewritten = text.str.replace(f"^(?:{pattern})$", template, regex=True)
                return pd.PeriodIndex(rewritten, freq=frequency) if frequency else pd.DatetimeIndex(rewritten)
    if text.str.isdecimal().all():
        return text.astype(int)
    if years.notna().all() and not text.str.match(_DAY_OR_MONTH_FIRST).any():
        dates = pd.to_datetime(text, format="mixed", errors="coerce", utc=True).tz_localize(None)
        if (dates.year == years.astype(int)).all():
            return dates
    return labels


def read_clock(periods: pd.Index) -> Clock:
    """Return the times of unique, parsed periods. Text keeps the order in which it is given."""
    if isinstance(periods, pd.PeriodIndex):
        return Clock(periods.asi8.astype(float), periods.freqstr)
    if isinstance(periods, pd.DatetimeIndex | pd.TimedeltaIndex):
        return _read_date_clock(periods)
    if isinstance(periods, pd.CategoricalIndex):
        return Clock(periods.codes.argsort().argsort().astype(float), "")
    if periods.dtype.kind in "iuf":
        # Row positions may have been shuffled together with their rows.
        is_positional = periods.dtype.kind in "iu" and periods.name is None and periods.min() == 0
        if is_positional and not periods.is_monotonic_increasing:
            raise _build_order_error(periods)
        return Clock(periods.to_numpy(dtype=float), "" if is_positional else "number")
    if periods.inferred_type == "string":
        return _read_text_clock(periods)
    return Clock(np.arange(len(periods), dtype=float), "")


def _read_date_clock(dates: pd.DatetimeIndex | pd.TimedeltaIndex) -> Clock:
    if isinstance(dates, pd.DatetimeIndex):
        if (dates.day.nunique() == 1 or dates.is_month_end.all()) and dates.normalize().is_unique:
            return Clock(np.asarray(12.0 * dates.year + dates.month), "month")
        if _infer_frequency(dates.sort_values()) == "B":
            return Clock(dates.argsort().argsort().astype(float), "")
    return Clock(np.asarray((dates - dates.min()) / pd.Timedelta(days=1)), "day")


def _read_text_clock(labels: pd.Index) -> Clock:
    parts = labels.str.extract(r"^(\D*)(\d+)(\D*)$")
    is_numbered = parts[1].notna().all() and (parts[[0, 2]].nunique() == 1).all()
    times = parts[1].to_numpy().astype(float) if is_numbered else np.arange(len(labels), dtype=float)
    years = labels.str.extract(_YEAR)[0]
    has_unordered_years = years.notna().all() and not years.is_monotonic_increasing
    has_months = len(labels) > 3 and labels.str.match(r"[\d\W]*" + _MONTH_NAME).all()
    if (np.diff(times) <= 0).any() or has_unordered_years or (has_months and labels.is_monotonic_increasing):
        raise _build_order_error(labels)
    return Clock(times, "")


def _build_order_error(labels: pd.Index) -> GMEError:
    return GMEError(
        f"The periods of shares begin {labels[:3].tolist()}, and do not seem to be in the order of time. "
        "Convert them to numbers or with pandas.to_datetime, put the rows in order as by sort_index(), or "
        "call reset_index(drop=True) to follow the rows."
    )


def normalize_steps(steps: Array, step_length: float, unit: str) -> Array:
    """Divide by ``step_length``. Steps between dates are rounded to an integer if they are close to one."""
    ratios = steps / step_length
    tolerance = _DATE_TOLERANCE if unit == "day" else 1e-9
    return np.where(np.abs(ratios - ratios.round()) <= tolerance * ratios.round(), ratios.round(), ratios)


def looks_like_periods(labels: pd.Index) -> bool:
    """Return whether all the labels are years or dates."""
    labels = parse_periods(labels)
    is_dates = isinstance(labels, pd.PeriodIndex | pd.DatetimeIndex | pd.TimedeltaIndex)
    return is_dates or (labels.dtype.kind in "iu" and bool(is_year(labels.to_numpy()).all()))


def is_year(values: Any) -> Array:
    """Return a mask of the numbers that could be years."""
    return np.asarray((values >= 1800) & (values <= 2100))


def extend_periods(periods: pd.Index | None, step_length: float, unit: str, step_count: int) -> pd.Index:
    """Return the periods that follow ``periods``, or the steps' numbers if they have no calendar."""
    step_numbers = range(1, step_count + 1)
    if periods is None:
        return pd.Index(step_numbers, name="step")
    if isinstance(periods, pd.PeriodIndex) or periods.dtype.kind in "iuf":
        step = step_length if periods.dtype.kind == "f" else int(step_length)
        return pd.Index([periods[-1] + step * k for k in step_numbers], name=periods.name)
    if isinstance(periods, pd.DatetimeIndex) and unit == "month":
        offset = pd.offsets.MonthEnd() if periods.is_month_end.all() else pd.DateOffset(months=1)
        return pd.Index(
            [periods[-1] + offset * int(step_length * k) for k in step_numbers], name=periods.name
        )
    if isinstance(periods, pd.DatetimeIndex) and (frequency := _infer_frequency(periods)):
        return pd.date_range(periods[-1], periods=step_count + 1, freq=frequency, name=periods.name)[1:]
    return pd.Index(step_numbers, name="step")


def _infer_frequency(dates: pd.DatetimeIndex) -> Any:
    return dates.freq or pd.DatetimeIndex(dates, freq="infer").freq
