"""Read the ``groups`` and ``time`` of a robust covariance, over all the samples of a chain."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.sequential.state import LabeledSample, is_name_list

_TIME_ADVICE = "Pass period numbers, or an ordered Categorical whose categories are all the periods."
# The tolerance, in periods, for rounded times such as 2020.083 and 2020.167.
_PERIOD_TOLERANCE = 0.05


def read_row_labels(samples: Sequence[LabeledSample], value: Any, parameter_name: str) -> Array:
    """Return (N, columns) cluster indices for "groups", or (N, 1) period indices for "time"."""
    if parameter_name != "time":
        return _read_clusters(samples, value, parameter_name)
    has_weight = np.concatenate([data.sample.frequencies[0] for data in samples]) > 0
    times = _read_times(samples, value, len(has_weight))
    if missing_count := np.count_nonzero(pd.isna(times)):
        raise GMEError(
            f"time is missing in {missing_count} of the rows in use. Fill it in or drop those rows."
        )
    return _index_periods(times, has_weight)[:, None]


def _read_clusters(samples: Sequence[LabeledSample], value: Any, parameter_name: str) -> Array:
    """A label means the same in every sample."""
    frequencies = np.concatenate([data.sample.frequencies[0] for data in samples])
    if isinstance(value, str) or len(samples) == 1 or is_name_list(value, len(frequencies)):
        value = np.concatenate([data.get_column(value, parameter_name) for data in samples])
    elif np.shape(value)[:1] != frequencies.shape:
        raise GMEError(
            f"In a chain, {parameter_name} must name a column, or label all its {len(frequencies)} rows."
        )
    missing_count = np.count_nonzero(pd.isna(np.asarray(value)))
    if missing_count:
        raise GMEError(
            f"{parameter_name} is missing in {missing_count} of the rows in use. Fill it in or "
            "drop those rows."
        )
    return factorize_labels(value, frequencies)


def factorize_labels(labels: Any, frequencies: Array) -> Array:
    """Return a column of indices for each column of ``labels``. Rows of zero frequency do not count."""
    labels = np.asarray(labels)
    labels = labels.reshape(len(labels), -1)
    indices = np.zeros(labels.shape, dtype=np.intp)
    is_present = frequencies > 0
    for column_index, column in enumerate(labels.T):
        indices[is_present, column_index] = pd.factorize(column[is_present])[0]
    return indices


def _read_times(samples: Sequence[LabeledSample], value: Any, row_count: int) -> pd.Index:
    if isinstance(value, str):
        first, *others = (_read_time_column(sample, value) for sample in samples)
        return first.append(others)
    dtype = getattr(value, "dtype", None)
    times = samples[0].get_column(value, "time") if len(samples) == 1 else np.asarray(value)
    if times.shape not in ((row_count,), (row_count, 1)):
        raise GMEError(
            f"time must name one column, or have a value for each of the {row_count} rows; got shape "
            f"{times.shape}."
        )
    return pd.Index(times.ravel(), dtype=dtype if isinstance(dtype, pd.CategoricalDtype) else None)


def _read_time_column(sample: LabeledSample, name: str) -> pd.Index:
    """Return the column with its dtype, and store it in the sample so that it is saved with the fit."""
    key = f"{name} as time"
    if sample.dataset is not None:
        sample.label_columns[key] = pd.Index(sample.dataset.align(name, "time", keep_type=True))
    return pd.Index(
        sample.label_columns[key] if key in sample.label_columns else sample.get_column(name, "time")
    )


def _index_periods(times: pd.Index, has_weight: Array) -> Array:
    """Count periods from the first. One period is the smallest difference between two times."""
    if isinstance(times, pd.CategoricalIndex) and times.ordered:
        return np.asarray(times.codes, dtype=np.int64)
    numbers = _convert_to_numbers(times)
    distinct = np.unique(numbers[has_weight])
    steps = np.diff(distinct)
    if not len(steps):
        return np.zeros(len(times), dtype=np.int64)
    multiples = steps / steps.min()
    is_uneven = np.abs(multiples - np.rint(multiples)) > _PERIOD_TOLERANCE
    if is_uneven.any():
        index = is_uneven.argmax()
        start, end = (times[(numbers == number).argmax()] for number in distinct[index : index + 2])
        raise GMEError(
            f"time is unevenly spaced: the step from {start} to {end} is {multiples[index]:.3g} times the "
            f"smallest step, so its number of lags is undefined. {_TIME_ADVICE}"
        )
    periods = np.append(0, np.cumsum(np.rint(multiples))).astype(np.int64)
    return periods[np.searchsorted(distinct, numbers).clip(max=len(steps))]


def _convert_to_numbers(times: pd.Index) -> Array:
    """Dates that all fall in different months count in months, as months differ in length."""
    times = pd.Index(np.asarray(times)).infer_objects()
    if times.inferred_type in ("date", "datetime", "datetime64"):
        dates = pd.DatetimeIndex(times).tz_localize(None)
        months = np.asarray(12 * dates.year + dates.month)
        return months if len(np.unique(months)) == dates.nunique() else dates.asi8
    if isinstance(times, pd.PeriodIndex | pd.TimedeltaIndex):
        return times.asi8
    if not pd.api.types.is_numeric_dtype(times):
        raise GMEError(f"time has values such as {times[0]!r}, whose order is undefined. {_TIME_ADVICE}")
    return times.to_numpy(dtype=float)
