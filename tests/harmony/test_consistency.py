"""Expectations, draws, intervals and completions of default beliefs describe one distribution."""

import numpy as np
import pandas as pd
import pytest

from gmeest import GMEError, GMEWarning, HarmonyAgent, simulate_agents
from tests.support import reloaded


@pytest.fixture(scope="module")
def price_beliefs():
    """Beliefs whose least-squares line for the price is negative at small sizes."""
    rng = np.random.default_rng(0)
    size = rng.lognormal(0, 0.5, 400)
    data = pd.DataFrame({"size": size, "price": size**2 * rng.lognormal(0, 0.2, 400)})
    data = data.assign(tax=data["price"] + rng.normal(size=400), large=size + rng.normal(size=400) > 1)
    return HarmonyAgent(data, kinds={"size": "linear", "price": "linear"}).fit(rng=0)


@pytest.mark.parametrize("known", [{"size": 0.3}, {"size": 0.3, "large": 0, "tax": -1}, {"tax": -2}, {}])
def test_positive_expectation_is_the_mean_of_the_draws(price_beliefs, known):
    means = price_beliefs.expect(known, rng=0)
    drawn = price_beliefs.diagnose(known, rng=1, thin=1, draws=100_000)
    assert ((means - drawn["mean"]).abs() <= 4 * drawn["mcse"] + 1e-9).all()
    lower, upper = price_beliefs.interval(known, rng=0, draws=2000)["price"]
    assert 0 < lower < means["price"] < upper
    assert 0 < price_beliefs.complete(known, rng=0)["price"] < means["price"]


def test_skewed_linear_variable_completes_to_the_lognormal_mode():
    price = np.random.default_rng(0).lognormal(1, 0.8, 2000)
    beliefs = HarmonyAgent({"price": price}, kinds={"price": "linear"}).fit(rng=0)
    expected = price.mean() * (1 + price.var() / price.mean() ** 2) ** -1.5
    assert beliefs.complete(rng=0)["price"] == pytest.approx(expected, rel=1e-4)


def test_count_completes_to_its_most_probable_value():
    counts = np.repeat([1, 2, 3, 4, 5, 6, 7, 8, 24], [20, 24, 38, 80, 85, 26, 17, 24, 132])
    assert HarmonyAgent({"n": counts}).fit(rng=0).complete(rng=0)["n"] == 24


def test_count_with_two_boundary_masses_keeps_both():
    rng = np.random.default_rng(0)
    counts = np.repeat([1, 2, 3, 4, 5, 6, 7, 8, 24], [20, 24, 38, 110, 115, 26, 17, 24, 132])
    other = rng.poisson(3, counts.size)
    draws = (
        HarmonyAgent({"n": counts, "m": other, "total": counts + other})
        .fit(rng=0)
        .sample(draws=40_000, rng=0)
    )
    for bound in (1, 24):
        assert (draws["n"] == bound).mean() == pytest.approx((counts == bound).mean(), abs=0.02)
    assert draws["n"].std() == pytest.approx(counts.std(), rel=0.03)


def test_rounded_shares_sum_to_one_and_keep_their_zeros():
    rng = np.random.default_rng(0)
    amounts = rng.gamma([8, 2, 1.5, 4], size=(800, 4)) * (rng.random((800, 4)) > [0, 0, 0.05, 0])
    data = pd.DataFrame(amounts / amounts.sum(axis=1, keepdims=True), columns=list("abcd")).round(4)
    incomplete = data.copy()
    incomplete.loc[::2, ["b", "c", "d"]] = np.nan
    beliefs = reloaded(HarmonyAgent(incomplete).fit(rng=0))
    draws = beliefs.sample(draws=20_000, rng=0)
    assert (draws["c"] == 0).mean() == pytest.approx((incomplete["c"].dropna() == 0).mean(), abs=0.01)
    for table in (draws, *beliefs.impute(incomplete, 2, rng=0), beliefs.expect(incomplete[:10], rng=0)):
        np.testing.assert_allclose(table.sum(axis=1), 1, atol=3e-4)


@pytest.mark.parametrize("stores_rows", [True, False])
def test_imputations_preserve_the_linear_regression(stores_rows):
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.6, 4000)
    data = pd.DataFrame({"x": x, "y": np.log(x) + rng.normal(0, 0.3, x.size)})
    beliefs = reloaded(HarmonyAgent(data).fit(rng=0), remove_data=not stores_rows)
    assert beliefs.kinds["x"] == "log"
    imputed = pd.concat(beliefs.impute(data.assign(y=np.nan), 4, rng=0))
    residuals = imputed["y"] - np.polyval(np.polyfit(x, data["y"], 1), imputed["x"])
    assert abs(residuals[imputed["x"] > 3].mean()) < 0.08 and abs(residuals.corr(imputed["x"])) < 0.04


@pytest.mark.parametrize("stores_rows", [True, False])
def test_two_valued_variable_accepts_a_third_value(stores_rows):
    rng = np.random.default_rng(0)
    rate = np.append(np.tile([4.0, 4.25], 20), [4.5, 3.75])
    data = pd.DataFrame({"rate": rate, "y": rng.normal(-2 * rate, 0.1)})
    beliefs = reloaded(HarmonyAgent(data[:40]).fit(rng=0), remove_data=not stores_rows)
    updated = beliefs.update(data[40:], rng=0)
    assert (beliefs.kinds["rate"], updated.kinds["rate"]) == ("two values", "linear")
    for fitted, rows in ((beliefs, data[:40]), (updated, data)):
        expected = np.polyval(np.polyfit(rows["rate"], rows["y"], 1), 4.5)
        assert fitted.expect({"rate": 4.5}, rng=0)["y"] == pytest.approx(expected, abs=1e-4)


def test_third_value_of_a_dummy_warns(small):
    with pytest.warns(GMEWarning, match="'d' = 0.5, but the training rows have only 0 and 1"):
        HarmonyAgent(small.assign(d=[0, 1] * 3)).fit(rng=0).expect({"d": 0.5}, rng=0)


def test_economy_runs_through_a_stepwise_signal():
    beliefs = HarmonyAgent({"rate": [4.0] * 8, "y": np.random.default_rng(0).normal(2, 0.01, 8)}).fit(rng=0)
    history = simulate_agents(
        {"forecast": (beliefs, "y")},
        4,
        signals=lambda previous, rng: {"rate": previous.get("rate", 4.0) + 0.25},
        outcomes=lambda row, rng: {"y": 4 - 0.5 * row["rate"] + rng.normal(0, 0.01)},
        rng=0,
    )
    np.testing.assert_allclose(history["forecast"][1:], history["y"][1:], atol=0.06)


def test_histogram_bins_hold_equal_numbers_of_integers():
    beliefs = HarmonyAgent({"n": np.round(np.random.default_rng(0).normal(0, 15, 500))}).fit(rng=0)
    edges = beliefs.plot_density(rng=0).axes[0].patches[0].get_data().edges
    assert (edges % 1 == 0.5).all() and set(np.diff(edges)) == {2}


def test_advice_for_numbers_mixed_with_text_works():
    data = {"cylinders": ["4", "6", "4", "rotary", "8", "6"], "price": [10, 20, 12, 30, 41, 22]}
    with pytest.raises(GMEError, match=r"kinds=\{'cylinders': 'category'\}"):
        HarmonyAgent(data)
    beliefs = HarmonyAgent(data, kinds={"cylinders": "category"}).fit(rng=0)
    assert beliefs.expect({"cylinders": "rotary"}, rng=0)["cylinders[rotary]"] == 1
