"""Row labels and levels of every type survive saving and loading."""

import datetime as dt
import io
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from dateutil import tz

from gmeest.io.archive import read, write
from gmeest.io.encoding import decode
from tests.support import fit, reloaded, simulate_regression

DATA = simulate_regression(8)
LABELS = {
    "text": pd.Index(list("abcdefgh"), name="who"),
    "mixed": pd.Index([1, "a", 2.5, None, (1, 2), b"x", Decimal("1.1"), dt.date(2020, 1, 1)], dtype=object),
    "zoned": pd.date_range("2020-03-28", periods=8, tz="Europe/Rome"),
    "offset": pd.date_range("2020", periods=8, tz=dt.timezone(dt.timedelta(hours=3))),
    "weeks": pd.date_range("2020", periods=8, freq=pd.offsets.Week()),
    "shop hours": pd.date_range("2020", periods=8, freq=pd.offsets.BusinessHour(start="11:30", end="14:30")),
    "holidays": pd.bdate_range("2020", periods=8, freq="C", holidays=["2020-01-06"]),
    "months": pd.date_range("2020-01-15", periods=8, freq=pd.DateOffset(months=2)),
    "zone by file": pd.date_range("2020-03-28", periods=8, tz=tz.gettz("Europe/Rome")),
    "pairs": pd.Index([(uuid.UUID(int=k), k) for k in range(8)], tupleize_cols=False),
    "periods": pd.period_range("2020", periods=8, freq="Q"),
    "durations": pd.timedelta_range("1D", periods=8),
    "intervals": pd.interval_range(0, 8),
    "categories": pd.CategoricalIndex(list("hgfedcba"), categories=list("hgfedcba"), ordered=True),
    "panel": pd.MultiIndex.from_product([["a", "b"], range(4)], names=["firm", "year"]),
    "nullable": pd.Index(range(8), dtype="Int64"),
    "foreign": pd.Index([uuid.UUID(int=k) for k in range(8)]),
}


@pytest.mark.parametrize("name", LABELS)
def test_row_labels_round_trip(name):
    results = fit(DATA.set_axis(LABELS[name]))
    pd.testing.assert_series_equal(reloaded(results).resid, results.resid)
    pd.testing.assert_index_equal(results.resid.index, LABELS[name])


@pytest.mark.parametrize(
    "name", ["text", "zoned", "periods", "durations", "intervals", "categories", "foreign"]
)
def test_levels_round_trip(name):
    data = DATA.assign(g=LABELS[name][np.arange(8) % 3])
    results = fit(data, formula="y ~ x1 + C(g)")
    pd.testing.assert_series_equal(reloaded(results, remove_data=True).predict(data), results.fittedvalues)


def test_rule_based_time_zone_round_trip():
    index = pd.DatetimeIndex(["2020-01-01", "2020-07-01"], tz="UTC").tz_convert(tz.tzstr("EST5EDT"))
    write(stream := io.BytesIO(), "labels", {"index": index})
    loaded = read(stream)[1]["index"]
    assert loaded.tz == index.tz and (loaded.asi8 == index.asi8).all()


def test_format_1_frequency_with_incomplete_name():
    days = pd.date_range("2020-01-01", periods=3, freq=pd.offsets.Week())
    assert decode({"datetimes": [{"array": 0}, None, "W", None]}, lambda _: days.to_numpy(), b"").equals(days)
