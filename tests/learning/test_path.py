"""`learn`: how data becomes samples, and what the path reports."""

import weakref

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from gmeest import BoundWarning, GMEError, GMEWarning, learn
from tests.support import FORMULA, GIVEN, fit, reloaded, simulate_regression

DATA = simulate_regression(90).assign(t=np.arange(90) // 30)
WAVES = [wave for _, wave in DATA.groupby("t")]
PATH = learn(FORMULA, DATA, by="t", memory=0.5)


def test_path_is_the_chain_of_updates():
    second = fit(WAVES[0]).update(WAVES[1], 0.5)
    for name in ("params", "bse", "normalized_entropy", "information_gain"):
        assert_allclose(getattr(PATH, name).loc[1], getattr(second, name))
    forecast_errors = WAVES[2]["y"] - second.predict(WAVES[2])
    assert_allclose(PATH.table.loc[2, "prediction_rmse"], np.sqrt((forecast_errors**2).mean()))
    assert_allclose(
        PATH.table.loc[2, "prediction_rsquared"], 1 - (forecast_errors**2).mean() / WAVES[2]["y"].var(ddof=0)
    )
    assert_allclose(PATH.conf_int()["upper"].loc[1], second.conf_int()[1])
    assert "memory=0 is the paper's rule" in " ".join(str(PATH.summary()).split())
    assert_allclose(PATH.plot().axes[1].lines[0].get_ydata(), PATH.params["x1"])


@pytest.mark.parametrize(
    "labels",
    [
        pd.to_datetime(["2001-12-01", "2002-01-01", "2002-02-01"]),
        pd.period_range("2001Q4", periods=3, freq="Q"),
        pd.Categorical(["low", "mid", "high"], categories=["low", "unused", "mid", "high"], ordered=True),
        pd.Index(["wave 2", "wave 10", "wave 11"]),
    ],
)
def test_samples_are_sorted_in_natural_order(labels):
    path = reloaded(learn(FORMULA, DATA.assign(t=labels[DATA["t"]]).iloc[::-1], by="t", memory=0.5))
    assert list(path.params.index) == list(labels)
    assert_allclose(path.params, PATH.params)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: (iter(WAVES),),
        lambda: (dict(enumerate(WAVES)),),
        lambda: (DATA.groupby("t"),),
        lambda: (DATA, DATA["t"].to_numpy()),
        lambda: ([DATA[:40], DATA[40:]], "t"),
        lambda: (DATA.set_index("t"), "t"),
        lambda: (DATA.assign(half=DATA["t"] > 0), ["half", "t"]),
        lambda: (pl.from_pandas(DATA), "t"),
    ],
)
def test_sample_input_forms(arguments):
    assert_allclose(learn(FORMULA, *arguments(), memory=0.5).params, PATH.params)


def test_stream_frames_are_released():
    references = []

    def iter_frames():
        for seed in range(6):
            assert sum(wave() is not None for wave in references) <= 1
            references.append(weakref.ref(wave := simulate_regression(50, seed)))
            yield wave

    assert len(learn(FORMULA, iter_frames())) == 6
    with pytest.raises(GMEError, match="keep_data"):
        learn(FORMULA, iter(WAVES), cov_type="bootstrap")


def test_row_wise_arrays_follow_their_rows():
    data = DATA.assign(w=1 + np.arange(90) % 3, v=6 + np.arange(90) / 30).iloc[::-1]
    named = learn(
        FORMULA, data, "t", freq_weights="w", error_support="v", cov_type="cluster", cov_kwds={"groups": "g"}
    )
    w, v, g = (data[name].to_numpy() for name in "wvg")
    array_path = learn(
        FORMULA, data, "t", freq_weights=w, error_support=v, cov_type="cluster", cov_kwds={"groups": g}
    )
    assert_allclose(array_path.bse, named.bse)
    assert named.table["nobs"].tolist() == [60] * 3


@pytest.mark.parametrize("kind", [list, tuple])
def test_unlabelled_half_widths_follow_their_rows(kind):
    data = DATA.assign(v=6 + np.arange(90) / 30)
    named = learn(FORMULA, data, "t", error_support="v")
    assert_allclose(learn(FORMULA, data, "t", error_support=kind(data["v"])).params, named.params)


@pytest.mark.parametrize(
    "options", [{}, {"cov_type": "bootstrap", "cov_kwds": {"rng": 1, "reps": 50, "groups": "g"}}]
)
def test_saved_path_continues(options):
    start = learn(FORMULA, DATA[DATA["t"] < 2], by="t", **options)
    full_path = learn(FORMULA, DATA, by="t", **options)
    pd.testing.assert_frame_equal(reloaded(start).update(WAVES[2]).bse, full_path.bse)
    without_rows = reloaded(start, remove_data=True).update(WAVES[2], cov_type="asymptotic")
    pd.testing.assert_frame_equal(without_rows.params, full_path.params)
    assert len(start) == 2


def test_earlier_results_continue_their_chain():
    first = fit(WAVES[0], **GIVEN)
    full_path = learn(FORMULA, DATA, by="t", **GIVEN)
    for options in ({}, GIVEN):
        assert_allclose(learn(FORMULA, WAVES[1:], prior=first, **options).params, full_path.params[1:])
    with pytest.raises(GMEError, match="noise_weight differs"):
        learn(FORMULA, WAVES[1:], prior=first, noise_weight=0.2)


def test_samples_of_one_row():
    path = learn(FORMULA, DATA, by=np.arange(90), **GIVEN)
    pooled = fit(DATA, **GIVEN)
    assert_allclose((path.params.iloc[-1] - pooled.params) / pooled.bse, 0, atol=0.1)
    assert_allclose(path.bse.iloc[-1], pooled.bse, rtol=0.1)


def test_sample_with_no_complete_row_is_skipped():
    with pytest.warns(GMEWarning, match="Sample 1 is skipped"):
        path = learn(FORMULA, DATA.assign(x1=DATA["x1"].where(DATA["t"] != 1)), by="t")
    assert path.skipped == (1,)
    assert_allclose(path.params, learn(FORMULA, [WAVES[0], WAVES[2]]).params)


@pytest.mark.parametrize("term", ["x1.shift(1)", "lag(x1)"])
def test_lags_are_computed_before_splitting_rows(term):
    def lag(values):
        return values.shift(1)

    data = DATA.assign(t=np.arange(90) % 3, before=DATA["x1"].shift(1))
    used = DATA["g"] != 2
    expected = learn("y ~ before", data[used], by="t").params
    assert_allclose(learn(f"y ~ {term}", data, by="t", subset=used).params, expected)
    assert_allclose(learn(f"y ~ {term}", data, by=data["t"], subset=used, weights=[2] * 90).params, expected)


def test_estimates_on_their_bounds_are_marked_and_named_in_one_warning():
    with pytest.warns(BoundWarning, match="In samples 1, 2: .*'x1'") as caught:
        path = learn(FORMULA, DATA.eval("y = y + 9 * x1 * (t > 0)"), "t", 0, support={"x1": (-1, 1)})
    assert len(caught) == 1
    assert path.at_bound["x1"].tolist() == [False, True, True]
    assert path.table["at_bound"].tolist() == [0, 1, 1]
    assert str(path.summary()).count("! 0.") + str(path.summary()).count("! 1.") == 2
    assert path.plot("x1").axes[0].lines[1].get_xdata().tolist() == [1, 2]


def test_four_times_the_rows_remove_one_more_bit():
    path = learn(FORMULA, simulate_regression(8000), by=np.arange(8000) // 500, support=4)
    total = path.table["total_removed"]
    assert total.is_monotonic_increasing
    assert_allclose([total[3] - total[0], total[15] - total[3]], 1, atol=0.06)
    assert_allclose(total[0], np.log2(8**0.5 * 500**0.5), atol=0.1)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DATA, {"by": "tt"}, "Did you mean 't'"),
        (DATA, {"by": "t", "memory": 1.5}, "between 0 and 1"),
        (DATA.assign(t=DATA["t"].where(DATA.index > 1)), {"by": "t"}, "missing in 2 rows"),
        (
            DATA.assign(t=np.array(["Jan 2020", "Feb 2020", "Mar 2020"])[DATA["t"]]),
            {"by": "t"},
            "dates as text",
        ),
        (DATA.assign(y=DATA["y"] + 99 * (DATA.index == 70)), {"by": "t", **GIVEN}, "In sample 2"),
        ([], {}, "no sample"),
        (DATA, {"by": "t", "memory": "Auto"}, "or 'auto'"),
        (DATA, {"by": "t", "model": "GME"}, "model must be a class"),
    ],
)
def test_invalid_input_raises(data, options, message):
    with pytest.raises(GMEError, match=message):
        learn(FORMULA, data, **options)
