"""Estimates after reweighting, against numerical influence functions and simulation."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

from gmeest import GMEError, Reweighting, Total
from tests.support import reloaded


def simulate_sample(seed, row_count=60):
    """The effect is 1 + x, so the ATE is 1."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=row_count), "z": rng.choice(["a", "b"], row_count)})
    data["d"] = (rng.random(row_count) < 1 / (1 + np.exp(0.3 - 0.6 * data["x"]))).astype(int)
    data["y"] = 2 * data["x"] + (data["z"] == "a") + data["d"] * (1 + data["x"]) + rng.normal(size=row_count)
    return data.assign(w=rng.uniform(1, 2, row_count), village=np.arange(row_count) // 3)


DATA = simulate_sample(0)
MEANS = {"x": 0.3, "z": {"a": 0.4, "b": 0.6}}


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("d ~ x + z", {}),
        ("d ~ x + z", {"estimand": "ATE"}),
        ("d ~ x + z", {"bounds": (0.1, None)}),
        ("d ~ x + z", {"estimand": "ATE", "bounds": (0.35, None)}),
        ("~ x + z", {"means": MEANS}),
        ("~ x + z", {"means": MEANS, "bounds": (0.5, 1.7)}),
        ("~ x + z", {"means": {"x": Total(lower=-5), "z": Total(upper={"a": 0.3})}}),
    ],
)
def test_standard_errors_match_numerical_influence(formula, options):
    def fit_weights(weights):
        return Reweighting.from_formula(formula, DATA, weights=weights, **options).fit()

    def compute_estimate(weights):
        new_weights = fit_weights(weights).weights
        if formula.startswith("~"):
            return np.average(DATA["y"], weights=new_weights)
        return np.average(DATA["y"], weights=new_weights * DATA["d"]) - np.average(
            DATA["y"], weights=new_weights * (1 - DATA["d"])
        )

    weights = DATA["w"].to_numpy()
    expected = compute_estimate(weights)
    influence = (
        np.array([compute_estimate(weights * (1 + 1e-4 * unit)) - expected for unit in np.eye(60)]) / 1e-4
    )
    results = fit_weights(weights)
    assert ("bounds" in options) == ("bounds" in results.binding.index)
    estimate = results.estimate_mean if formula.startswith("~") else results.estimate_effect
    assert estimate("y").params["y"] == pytest.approx(expected)
    assert estimate("y").bse["y"] == pytest.approx(np.linalg.norm(influence), rel=1e-3)
    clustered = estimate("y", clusters="village")
    cluster_influence = influence.reshape(20, 3).sum(axis=1)
    assert clustered.bse["y"] == pytest.approx(np.linalg.norm(cluster_influence) * (20 / 19) ** 0.5, rel=1e-3)
    assert clustered.df_resid_inference == 19


@pytest.mark.parametrize("cov_type", ["HC0", "HC3"])
def test_conditional_effect_matches_interacted_regression(cov_type):
    results = Reweighting.from_formula("d ~ x", DATA).fit()
    centered = DATA.assign(x=DATA["x"] - DATA.query("d == 1")["x"].mean())
    expected = smf.wls("y ~ d * x", centered, weights=results.weights).fit(cov_type=cov_type)
    actual = results.estimate_effect("y", conditional=True, cov_type=cov_type)
    assert_allclose(actual.conf_int().loc["y"], expected.conf_int().loc["d"], rtol=1e-7)


def test_intervals_cover_heterogeneous_effect():
    is_covered = []
    for seed in range(150):
        results = Reweighting.from_formula("d ~ x + z", simulate_sample(seed, 300), estimand="ATE").fit()
        lower, upper = results.estimate_effect("y").conf_int().loc["y"]
        is_covered.append(lower < 1 < upper)
    assert 0.91 < np.mean(is_covered) < 0.99


def test_calibrated_variable_has_only_its_targets_error():
    exact = Reweighting.from_formula("~ x + z", DATA, MEANS, population=500).fit()
    assert_allclose(exact.estimate_total("x").conf_int(), [[150, 150]])
    assert_allclose(exact.estimate_total("y").bse, 500 * exact.estimate_mean("y").bse)
    noisy = Reweighting.from_formula("~ x", DATA, {"x": Total(0.3, sd=0.01)}).fit()
    assert noisy.estimate_mean("x").bse["x"] == pytest.approx(0.01, rel=0.02)


def test_group_means_and_totals_give_the_effect():
    results = Reweighting.from_formula("d ~ x + z", DATA, estimand="ATE").fit()
    contrast = results.estimate_mean(["y", "x"]).t_test("y[treated] = y[control]")
    assert_allclose(contrast.conf_int(), results.estimate_effect("y").conf_int())
    assert_allclose(results.estimate_total("x").params, DATA["x"].sum())
    assert_allclose(results.weights.groupby(DATA["d"]).sum(), DATA["d"].value_counts().sort_index())
    scaled = Reweighting.from_formula("d ~ x + z", DATA, estimand="ATE", population=600).fit()
    assert_allclose(scaled.estimate_total("x").params, 600 * DATA["x"].mean())


def test_outcomes_align_with_dropped_rows_and_saved_results():
    data = DATA.set_axis([f"row {k}" for k in range(60)])
    expected = Reweighting.from_formula("d ~ x", data[1:]).fit().estimate_effect("y")
    results = Reweighting.from_formula("d ~ x", data.assign(x=data["x"][1:])).fit()
    for actual in (
        results.estimate_effect("y"),
        results.estimate_effect(data["y"].to_numpy()),
        reloaded(results).estimate_effect(data["y"][::-1]),
        pickle.loads(pickle.dumps(expected)),
    ):
        assert str(actual.summary()) == str(expected.summary())
    assert f"{expected.params['y']:.4f}" in str(summary_col([expected]))
    expected.save(stream := io.BytesIO())
    stream.seek(0)
    assert_allclose(type(expected).load(stream).conf_int(), expected.conf_int())


def test_invalid_requests_raise():
    results = Reweighting.from_formula("~ x + z", DATA, MEANS).fit()
    for call, message in [
        (lambda: results.estimate_effect("y"), "needs a treated group"),
        (lambda: results.estimate_mean(DATA["y"].shift()), "'y' is missing or infinite in 1 "),
        (lambda: results.estimate_mean("y", clusters=np.ones(60)), "at least 2"),
        (lambda: results.estimate_mean("y", clusters=DATA["village"].shift()), "clusters is missing in 1"),
        (lambda: reloaded(results).estimate_mean("y"), r"as in data\['y'\]"),
        (lambda: reloaded(results, remove_data=True).estimate_mean(DATA["y"]), "remove_data"),
        (lambda: Reweighting.from_formula("~ x + z", DATA, MEANS, estimand="ATE"), "needs a treated group"),
    ]:
        with pytest.raises(GMEError, match=message):
            call()
