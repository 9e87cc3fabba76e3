"""Mixture beliefs, against the distributions that generated the data and against grids."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from gmeest import GMEError, HarmonyAgent, datasets
from tests.support import reloaded


def draw_regimes(row_count, seed=0):
    """Return y = 4 + x with probability 0.3, and otherwise y = -2 - x, with noise of std 0.4."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, row_count)
    y = np.where(np.arange(row_count) % 10 < 3, 4 + x, -2 - x) + rng.normal(0, 0.4, row_count)
    return pd.DataFrame({"x": x, "y": y})


@pytest.fixture(scope="module")
def regimes():
    return HarmonyAgent(draw_regimes(600), "mixture").fit(rng=0)


@pytest.fixture(scope="module")
def women():
    data = datasets.load("mroz")[["hours", "kidslt6", "educ", "huswage", "city"]]
    return data.assign(g=np.array(list("abc"))[np.digitize(data["educ"], [12, 13])])


@pytest.fixture(scope="module")
def women_beliefs(women):
    return HarmonyAgent(women.mask(np.random.default_rng(0).random(women.shape) < 0.1), "mixture").fit(rng=0)


def test_queries_recover_two_regimes(regimes):
    known = {"x": 0.5}
    assert regimes.component_count > 1
    assert regimes.expect(known, rng=0)["y"] == pytest.approx(0.3 * 4.5 - 0.7 * 2.5, abs=0.3)
    assert regimes.complete(known, rng=0)["y"] == pytest.approx(-2.5, abs=0.1)
    draws = regimes.sample(known, 4000, rng=0)["y"]
    assert (draws > 1).mean() == pytest.approx(0.3, abs=0.04)
    assert draws.between(-0.5, 2.5).mean() < 0.02
    expected = -2.5 + 0.4 * stats.norm.ppf(0.05 / 0.7), 4.5 + 0.4 * stats.norm.isf(0.05 / 0.3)
    np.testing.assert_allclose(regimes.interval(known, rng=0, draws=4000)["y"], expected, atol=0.2)


def test_normal_data_give_one_component_and_least_squares():
    data = pd.DataFrame(
        np.random.default_rng(0).normal(size=(300, 2)) @ [[1, 0.5], [0, 1]], columns=["x", "y"]
    )
    beliefs = HarmonyAgent(data, "mixture").fit(rng=0)
    assert beliefs.component_count == 1
    expected = np.polyval(np.polyfit(data["x"], data["y"], 1), [-1, 2])
    np.testing.assert_allclose(beliefs.expect({"x": [-1, 2]}, rng=0)["y"], expected, atol=1e-6)


def test_parabola_is_recovered():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 1000)
    beliefs = HarmonyAgent({"x": x, "y": x**2 + rng.normal(0, 0.05, x.size)}, "mixture").fit(rng=0)
    queries = np.linspace(-0.9, 0.9, 7)
    np.testing.assert_allclose(beliefs.expect({"x": queries}, rng=0)["y"], queries**2, atol=0.03)


@pytest.mark.parametrize("known", [{}, {"x": -0.9}, {"y": 3.5}])
@pytest.mark.parametrize("schedule", ["geometric", "logarithmic"])
def test_completion_is_the_highest_mode_on_a_grid(regimes, known, schedule):
    axes = {"x": np.linspace(-1.5, 1.5, 121), "y": np.linspace(-5, 7, 241)} | {
        k: [v] for k, v in known.items()
    }
    grid = pd.MultiIndex.from_product(axes.values(), names=list(axes)).to_frame(index=False)
    peak = regimes.complete(known, rng=0, schedule=schedule)
    assert regimes.harmony(peak) >= regimes.harmony(grid).max() - 1e-6


def test_harmony_is_the_log_sum_exp_of_the_weighted_gains(regimes):
    data = draw_regimes(600)
    x, y = 0.5 + (np.array([0.2, -2.0]) - (data.min() + data.max()) / 2) / (1.5 * (data.max() - data.min()))
    assert list(regimes.weights.index[:3]) == ["component0", "component0:x", "component0:y"]
    harmonies = regimes.weights.to_numpy().reshape(-1, 6) @ [1, x, y, x * x, x * y, y * y]
    assert regimes.harmony({"x": 0.2, "y": -2.0}) == pytest.approx(np.logaddexp.reduce(harmonies))


def test_draws_keep_counts_categories_and_boundary_masses(women, women_beliefs):
    draws = women_beliefs.sample(draws=20_000, rng=0)
    numbers = draws.drop(columns="g")
    assert (numbers.drop(columns="huswage") % 1 == 0).all().all() and (numbers >= 0).all().all()
    assert draws["huswage"].min() > 0 and draws["educ"].max() == 17
    actual = women.drop(columns="g")
    np.testing.assert_allclose((numbers == 0).mean(), (actual == 0).mean(), atol=0.04)
    np.testing.assert_allclose((numbers.mean() - actual.mean()) / actual.std(), 0, atol=0.07)
    np.testing.assert_allclose(numbers.std() / actual.std(), 1, atol=0.12)
    np.testing.assert_allclose(
        pd.get_dummies(draws["g"]).mean(), pd.get_dummies(women["g"]).mean(), atol=0.03
    )


@pytest.mark.parametrize("known", [{}, {"educ": 16, "city": 1}, {"hours": 0, "g": "a", "kidslt6": 2}])
def test_expectation_is_the_mean_of_the_draws(women_beliefs, known):
    averaged = women_beliefs.diagnose(known, rng=0)
    drawn = women_beliefs.diagnose(known, rng=1, thin=1, draws=100_000)
    assert (
        (averaged["mean"] - drawn["mean"]).abs() <= 4 * np.hypot(averaged["mcse"], drawn["mcse"]) + 1e-4
    ).all()


def test_completion_takes_the_most_probable_level(women_beliefs):
    peak = women_beliefs.complete({"educ": 16}, rng=0)
    assert peak[["g", "city", "kidslt6"]].tolist() == ["c", 1, 0] and peak["huswage"] > 0


@pytest.mark.parametrize("probabilities", [(0.46, 0.54), (0.9, 0.1)])
def test_completion_finds_a_narrow_and_a_wide_majority(probabilities):
    """The first needs the full run of draws, and the second is decided by the pilot."""
    flags = np.repeat([0, 1], np.multiply(probabilities, 200).round().astype(int))
    data = pd.DataFrame({"flag": flags, "x": np.random.default_rng(0).normal(size=200)})
    beliefs = HarmonyAgent(data, "mixture").fit(rng=0)
    peaks = beliefs.complete(pd.DataFrame({"flag": [np.nan] * 100}), rng=0)
    assert (peaks["flag"] == np.argmax(probabilities)).all()


def test_imputations_keep_the_regimes():
    data = draw_regimes(400)
    incomplete = data.assign(y=data["y"].mask(np.random.default_rng(1).random(400) < 0.3))
    frames = HarmonyAgent(incomplete, "mixture").fit(rng=0).impute(incomplete, 5, rng=0)
    imputed = pd.concat([frame["y"][incomplete["y"].isna()] for frame in frames])
    assert (imputed > 1).mean() == pytest.approx((incomplete["y"].dropna() > 1).mean(), abs=0.08)
    assert imputed.between(-0.5, 2.5).mean() < 0.06


def test_identity_constant_and_named_scale():
    a, b, noise = np.random.default_rng(0).lognormal(0, 0.6, (3, 300))
    data = pd.DataFrame({"a": a, "b": b, "total": a + b, "c": 2.0, "z": a**2 * noise**0.1})
    beliefs = HarmonyAgent(data, "mixture", kinds={"z": "log"}).fit(rng=0)
    for table in (
        beliefs.sample(rng=0),
        beliefs.expect(data[["a"]][:3], rng=0),
        beliefs.complete(data[["a"]][:3], rng=0),
    ):
        np.testing.assert_allclose(table["total"], table["a"] + table["b"], atol=1e-8)
        assert (table["c"] == 2).all() and (table >= 0).all().all()
    assert beliefs.expect({"a": 1.5}, rng=0)["z"] == pytest.approx(2.25, rel=0.08)


def test_save_and_pickle_keep_the_draws(women_beliefs):
    for restored in (reloaded(women_beliefs, remove_data=True), pickle.loads(pickle.dumps(women_beliefs))):
        pd.testing.assert_frame_equal(restored.sample(rng=0), women_beliefs.sample(rng=0))
    assert f"{women_beliefs.component_count}" in str(women_beliefs.summary()).split("No. components:")[1][:30]


@pytest.mark.parametrize("stores_rows", [True, False])
def test_update_pools_the_rows(regimes, stores_rows):
    new_rows = draw_regimes(1000, seed=1).query("y > 1")
    beliefs = reloaded(regimes, remove_data=not stores_rows).update(new_rows, memory=0.5, rng=0)
    assert beliefs.nobs == 600
    assert beliefs.expect(f=lambda draws: draws["y"] > 1, rng=0) == pytest.approx(0.65, abs=0.02)
    expected = (draw_regimes(600).mean() + new_rows.mean()) / 2
    np.testing.assert_allclose(beliefs.expect(rng=0), expected, atol=1e-6)


def test_forecast_follows_a_nonlinear_map():
    rng = np.random.default_rng(0)
    series = [0.3]
    for _ in range(500):
        series.append(3.6 * series[-1] * (1 - series[-1]) + rng.normal(0, 0.005))
    beliefs = HarmonyAgent({"x": series}, "mixture", lags=1).fit(rng=0)
    forecast = beliefs.forecast(2, pd.DataFrame({"x": [0.5]}), rng=0, draws=500)
    # The map's slope of -2.9 at 0.9 carries the first step's tolerance into the second.
    assert (np.abs(forecast["x"] - [0.9, 0.324]) < [0.01, 0.039]).all()


def test_plots_mark_the_completion(regimes):
    axis = regimes.plot_density({"x": 0.5}, rng=0).axes[0]
    assert axis.lines[1].get_xdata()[0] == pytest.approx(-2.5, abs=0.1)
    harmony_axis = regimes.plot_annealing({"x": 0.5}, rng=0).axes[1]
    assert harmony_axis.lines[-1].get_ydata()[-1] == pytest.approx(
        regimes.harmony(regimes.complete({"x": 0.5}))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HarmonyAgent(np.eye(51), "mixture"), "limit is 50"),
        (lambda: HarmonyAgent(draw_regimes(20), "mixture").fit(exact=True), "exact=False"),
        (lambda: HarmonyAgent.from_weights({}, {"x": (0, 1)}, "mixture"), "components from rows"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(GMEError, match=message):
        call()
