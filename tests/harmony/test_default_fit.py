"""Default beliefs in the data's units: scales, bounds, boundary masses, counts and identities."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import softmax

from gmeest import GMEError, GMEWarning, HarmonyAgent, datasets
from tests.support import reloaded


def fit_ols(data, name):
    return sm.OLS(data[name], sm.add_constant(data.drop(columns=name))).fit()


def test_normal_data_give_least_squares_exactly():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(80, 3)) @ rng.normal(size=(3, 3)), columns=list("abc"))
    data["d"] = 1.0 * (data["a"] + rng.normal(size=80) > 0)
    beliefs = HarmonyAgent(data).fit(rng=0)
    actual = beliefs.diagnose(data.drop(columns="b")[:5], rng=0).xs("b", level="variable")
    np.testing.assert_allclose(actual["mean"], fit_ols(data, "b").fittedvalues[:5], atol=1e-5)
    assert (actual["mcse"] == 0).all() and np.isinf(beliefs.bounds.loc["b"]).all()


def test_real_data_keep_means_counts_and_boundary_masses():
    data = datasets.load("mroz")[["hours", "kidslt6", "educ", "huswage", "faminc", "city"]]
    beliefs = HarmonyAgent(data).fit(rng=0)
    assert ((beliefs.expect(rng=0) - data.mean()).abs() < 0.6 * data.sem()).all()
    draws = reloaded(beliefs).sample(draws=20_000, rng=0)
    np.testing.assert_allclose(draws.std() / data.std(), 1, atol=0.1)
    assert (draws.drop(columns="huswage") % 1 == 0).all().all() and (draws >= 0).all().all()
    assert draws["educ"].max() == 17
    np.testing.assert_allclose((draws == 0).mean(), (data == 0).mean(), atol=0.015)
    for name in data:
        errors = beliefs.expect(data.drop(columns=name), rng=0)[name] - data[name]
        assert np.sum(errors**2) < 1.1**2 * fit_ols(data, name).ssr


def test_conditional_means_agree_with_draws():
    data = datasets.load("mroz")[["inlf", "hours", "kidslt6", "huswage", "hushrs", "city"]]
    beliefs = HarmonyAgent(
        data.assign(g=np.array(list("abc"))[data["kidslt6"].clip(0, 1) + data["city"]][::-1])
    ).fit(rng=0)
    known = pd.DataFrame({"kidslt6": [0, 1, np.nan], "hours": [np.nan, 0, 1500], "g": [None, "b", None]})
    averaged = beliefs.diagnose(known, rng=0)
    drawn = beliefs.diagnose(known, rng=1, thin=1, draws=40_000)
    assert (
        (averaged["mean"] - drawn["mean"]).abs() <= 4 * np.hypot(averaged["mcse"], drawn["mcse"]) + 1e-4
    ).all()
    assert averaged["mean"].tolist() == beliefs.expect(known, rng=0).to_numpy().ravel().tolist()


def test_error_of_conditional_means_is_calibrated():
    data = datasets.load("mroz")[["inlf", "city", "huswage", "educ"]]
    table = HarmonyAgent(data).fit(rng=0).diagnose({"educ": np.full(150, 17)}, rng=0, draws=1600)
    table = table.xs("huswage", level="variable")
    assert (table["mcse"] > 0).all()
    assert table["mean"].std() == pytest.approx(np.sqrt(np.mean(table["mcse"] ** 2)), rel=0.2)


def test_a_few_discrete_unknowns_are_summed_exactly():
    rng = np.random.default_rng(0)
    x, y, noise = rng.normal(size=(3, 200))
    data = pd.DataFrame(
        {"y": x + y, "d": x + noise > 0, "g": np.array(list("abc"))[np.digitize(x, [-1, 0.5])]}
    )
    beliefs = HarmonyAgent(data).fit(rng=0)
    states = pd.DataFrame({"y": 1.0, "d": [False, True] * 3, "g": list("aabbcc")})
    shares = softmax(beliefs.harmony(states))
    actual = beliefs.diagnose({"y": 1.0}, rng=0)
    expected = [1.0, shares[1::2].sum(), *shares.reshape(3, 2).sum(axis=1)]
    np.testing.assert_allclose(actual["mean"], expected, rtol=1e-9)
    assert (actual["mcse"] == 0).all()


def test_bound_gives_truncated_normal_with_the_data_moments():
    distribution = stats.truncnorm(-1, np.inf, loc=1)
    beliefs = HarmonyAgent(
        {"x": distribution.ppf((np.arange(4000) + 0.5) / 4000)}, kinds={"x": "linear"}
    ).fit(rng=0)
    assert beliefs.expect(rng=0)["x"] == pytest.approx(distribution.mean(), abs=1e-3)
    assert stats.kstest(beliefs.sample(draws=4000, rng=0)["x"], distribution.cdf).statistic < 0.03


def test_linear_relation_with_negative_values_matches_ols():
    rng = np.random.default_rng(0)
    sales = rng.lognormal(7, 1.4, 40)
    data = pd.DataFrame({"sales": sales, "profits": 0.1 * sales + rng.normal(0, 40, 40)})
    beliefs = HarmonyAgent(data).fit(rng=0)
    assert beliefs.kinds.tolist() == ["linear", "linear"] and data["profits"].min() < 0
    np.testing.assert_allclose(
        beliefs.expect(data[["sales"]], rng=0)["profits"],
        fit_ols(data, "profits").fittedvalues,
        atol=0.01,
    )
    draws = beliefs.sample(draws=200_000, rng=0)
    assert draws["sales"].min() > 0
    np.testing.assert_allclose(draws.mean(), data.mean(), rtol=0.02)
    np.testing.assert_allclose(draws.cov(), data.cov(ddof=0), rtol=0.15)


def test_a_power_law_is_found_and_followed():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.5, 500)
    beliefs = HarmonyAgent({"x": x, "y": x**2 * rng.lognormal(-0.005, 0.1, 500)}).fit(rng=0)
    assert beliefs.kinds.tolist() == ["log", "log"]
    np.testing.assert_allclose(
        beliefs.expect({"x": [1.0, 20.0, 5000.0]}, rng=0)["y"], [1, 400, 2.5e7], rtol=0.15
    )


@pytest.mark.parametrize("missing_fraction", [0.0, 0.25])
@pytest.mark.parametrize("parts", ["skewed", "counts", "zeros"])
def test_total_equals_the_sum_of_its_parts(parts, missing_fraction):
    rng = np.random.default_rng(0)
    a, b = rng.poisson([0.6, 3], (300, 2)).T if parts == "counts" else rng.lognormal(0, [1, 1.5], (300, 2)).T
    a = a * (rng.random(300) < 0.5) if parts == "zeros" else a
    data = pd.DataFrame({"total": a + b, "a": a, "b": b})
    incomplete = data.mask(rng.random(data.shape) < missing_fraction)
    beliefs = HarmonyAgent(incomplete).fit(rng=0)
    means = beliefs.expect(data[["a"]], rng=0)
    draws = beliefs.sample(draws=5000, rng=0)
    others = (
        beliefs.sample(data[["total"]], 3, rng=0),
        beliefs.complete(incomplete, rng=0),
        *beliefs.impute(incomplete, 2, rng=0),
    )
    for actual in (means, draws, *others):
        np.testing.assert_allclose(actual["total"], actual["a"] + actual["b"], atol=1e-8)
        assert (actual >= 0).all().all()
    assert (draws["a"] == 0).mean() == pytest.approx((incomplete["a"].dropna() == 0).mean(), abs=0.04)
    assert parts != "counts" or (draws % 1 == 0).all().all()
    assert "identity holds among total, a, b" in str(beliefs.summary())


def test_identity_overrides_an_automatic_bound():
    a, b = np.random.default_rng(0).lognormal(size=(2, 100))
    beliefs = HarmonyAgent({"total": a + b, "a": a, "b": b}).fit(rng=0)
    assert beliefs.expect({"total": 1.0, "b": 2.0}, rng=0)["a"] == pytest.approx(-1)


def test_rounding_errors_add_no_member_to_an_identity():
    a, b, noise = np.random.default_rng(0).normal(size=(3, 40))
    data = pd.DataFrame({"a": a + 9, "b": b, "total": a + b + 9, "near": a + 1e-3 * noise}, dtype="float32")
    actual = HarmonyAgent(data).fit(rng=0).expect(data.drop(columns="near"), rng=0)["near"]
    np.testing.assert_allclose(actual, a, atol=2e-3)


def test_an_identity_is_found_where_few_rows_are_complete():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(80, 9)), columns=list("abcdefghi")).eval("total = a + b")
    draws = HarmonyAgent(data.mask(rng.random(data.shape) < 0.2)).fit(rng=0).sample(rng=0)
    np.testing.assert_allclose(draws["total"], draws["a"] + draws["b"], atol=1e-8)


@pytest.fixture(scope="module")
def capped():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    return pd.DataFrame({"x": x, "rate": np.minimum(97 + 15 * x + rng.normal(0, 10, 1000), 100)})


@pytest.mark.parametrize("kind", [None, "linear", "log"])
def test_upper_bound_keeps_its_mass(capped, kind):
    beliefs = HarmonyAgent(capped, kinds=kind and {"rate": kind}).fit(rng=0)
    rates = beliefs.sample(draws=20_000, rng=0)["rate"]
    assert rates.max() == beliefs.bounds.loc["rate", "upper"] == 100
    assert (rates == 100).mean() == pytest.approx((capped["rate"] == 100).mean(), abs=0.03)
    assert rates.mean() == pytest.approx(capped["rate"].mean(), abs=capped["rate"].sem())


def test_share_with_two_boundary_masses_has_a_linear_mean():
    x = np.random.default_rng(0).normal(size=(600, 2))
    data = pd.DataFrame({"x": x[:, 0], "share": np.clip(x.sum(axis=1) * 2 - 0.5, 0, 1)})
    beliefs = HarmonyAgent(data, kinds={"share": "linear"}).fit(rng=0)
    line = fit_ols(data, "share")
    shares = beliefs.sample(draws=20_000, rng=0)["share"]
    assert beliefs.sample({"x": 1}, 20_000, rng=0)["share"].mean() == pytest.approx(
        line.params.sum(), abs=0.01
    )
    for statistic in (np.mean, np.std, lambda share: np.mean(share == 0), lambda share: np.mean(share == 1)):
        assert statistic(shares) == pytest.approx(statistic(data["share"]), abs=0.03)


def test_binding_upper_bound_warns(capped):
    with pytest.warns(
        GMEWarning, match="'x' = 9 is outside the observed range.*'rate' beyond the upper bound of 100"
    ):
        assert HarmonyAgent(capped).fit(rng=0).expect({"x": 9}, rng=0)["rate"] == pytest.approx(100)


def test_a_value_far_outside_the_range_follows_the_relation():
    gdp = datasets.load("macrodata")["realgdp"]
    data = pd.DataFrame({"gdp": gdp, "lag": gdp.shift()})[1:121]
    beliefs = HarmonyAgent(data).fit(rng=0)
    line = fit_ols(data, "gdp").get_prediction([1, 12_902])
    for query in (beliefs.expect, beliefs.complete):
        assert query({"lag": 12_902}, rng=0)["gdp"] == pytest.approx(line.predicted_mean[0], abs=0.1)
    interval = beliefs.interval({"lag": 12_902}, rng=0)["gdp"]
    np.testing.assert_allclose(interval, line.conf_int(obs=True, alpha=0.1)[0], atol=25)
    with pytest.warns(GMEWarning, match="'lag' = 12902 is outside the automatic bounds"):
        HarmonyAgent(data).fit(exact=True, rng=0).expect({"lag": 12_902}, rng=0)


def test_stated_moments_need_no_box():
    beliefs = HarmonyAgent.from_moments({"a": 0, "b": 0}, [[1, 0.5], [0.5, 1]]).fit(rng=0)
    assert beliefs.expect({"a": 40}, rng=0)["b"] == pytest.approx(20, abs=0.3)
    assert beliefs.update({"a": 3, "b": 0}, nobs=9, rng=0).expect(rng=0)["a"] == pytest.approx(0.3, abs=0.02)


def test_a_rare_level_with_a_rare_dummy_is_learned_without_draws():
    x = np.random.default_rng(0).normal(size=51)
    beliefs = HarmonyAgent({"x": x, "g": [*"ab" * 25, "c"], "d": [0] * 50 + [1]}).fit(rng=0, maxiter=1)
    np.testing.assert_allclose(
        beliefs.expect(rng=0), [x.mean(), 25 / 51, 25 / 51, 1 / 51, 1 / 51], atol=0.005
    )
    assert beliefs.expect({"g": "c"}, rng=0)["d"] > 0.5


def test_a_dummy_that_a_category_implies_stays_tied():
    region = np.array(list("nsew"))[np.arange(200) % 4]
    draws = (
        HarmonyAgent({"region": region, "south": region == "s"}).fit(rng=0).sample(draws=4000, rng=0, thin=2)
    )
    assert ((draws["region"] == "s") == draws["south"]).all()
    assert draws["south"].mean() == pytest.approx(0.25, abs=0.04)


def test_a_large_table_keeps_its_margins():
    data = pd.DataFrame(np.random.default_rng(0).integers([25, 15], size=(400, 2)), columns=["g", "h"])
    moments = HarmonyAgent(data, kinds=dict.fromkeys("gh", "category")).fit(rng=0).moments
    np.testing.assert_allclose(moments["fitted"][:25], np.bincount(data["g"]) / 400, atol=2e-4)


def test_many_dummies_keep_their_means():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(200, 15)) + 0.6 * rng.normal(size=(200, 1)) > 0.5)
    assert (
        (HarmonyAgent(data).fit(rng=0, draws=10_000).expect(rng=0) - data.mean()).abs() < data.sem()
    ).all()


def test_entropy_is_the_normals():
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)) @ [[1, 0.5], [0, 1]])
    widths = 1.5 * (data.max() - data.min())
    expected = stats.multivariate_normal(cov=data.cov(ddof=0)).entropy() - np.log(widths).sum()
    assert HarmonyAgent(data).fit(rng=0).entropy == pytest.approx(expected, abs=0.04)


def test_kinds_override_the_choice():
    data = datasets.load("mroz")[["hours", "faminc", "kidslt6", "educ", "inlf", "huswage"]]
    kinds = dict(zip(data, ["log", "log", "category", "linear", "count", "scores"], strict=True))
    beliefs = HarmonyAgent(data.mask(np.eye(*data.shape, dtype=bool)), kinds=kinds).fit(rng=0)
    expected_kinds = kinds | {"inlf": "count, linear"}
    assert (
        beliefs.kinds.to_dict() == reloaded(beliefs).update(data[:3], rng=0).kinds.to_dict() == expected_kinds
    )
    assert all(kind in str(beliefs.summary()) for kind in expected_kinds.values())
    assert beliefs.expect(rng=0)["kidslt6[0]"] == pytest.approx((data["kidslt6"] == 0).mean(), abs=0.01)
    assert (beliefs.sample(rng=0)["educ"] % 1 > 0).any()


def test_other_gains_accept_kinds_and_boundary_masses(capped):
    data = capped[:100].assign(size=np.exp(capped["x"][:100]), n=np.arange(100) % 5).drop(columns="x")
    draws = (
        HarmonyAgent(data, "example", kinds={"size": "log", "n": "count"})
        .fit(rng=0, draws=5000)
        .sample(rng=0)
    )
    assert draws["rate"].max() <= 100 and set(draws["n"]) == set(range(5))
    assert np.log(draws["size"]).std() == pytest.approx(np.log(data["size"]).std(), abs=0.1)


def test_weights_with_no_peak_get_a_box():
    beliefs = HarmonyAgent({"x": [-1.0, 0.2, 1.0, 0.5]}).with_weights({})
    assert beliefs.bounds.loc["x"].tolist() == [-1.5, 1.5]
    assert beliefs.diagnose(rng=0).loc["x", "std"] == pytest.approx(3 / np.sqrt(12), abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"xx": "log"}}, "variable in kinds 'xx'"),
        ({"kinds": {"x": "logs"}}, "kind 'logs'"),
        ({"kinds": "log"}, "must be a dict"),
        ({"kinds": {"z": "log"}}, "'z' = -1.5 is negative"),
        ({"kinds": {"z": "count"}}, "not an integer"),
        ({"kinds": {"g": "linear"}}, "'g'"),
        ({"kinds": {"x": "log"}, "gains": lambda x: x[0]}, "own units"),
    ],
)
def test_invalid_kinds_raise(small, options, message):
    with pytest.raises(GMEError, match=message):
        HarmonyAgent(small.assign(z=small["x"] - 2.5), **options).fit(rng=0)


def compute_max_error_ratio(data):
    """The greatest error of a continuous column's expectation given the rest, over least squares'."""
    beliefs = HarmonyAgent(data).fit(rng=0)
    names = data.columns[data.nunique() > 2]
    errors = {name: beliefs.expect(data.drop(columns=name), rng=0)[name] - data[name] for name in names}
    return max(np.sqrt(np.sum(errors[name] ** 2) / fit_ols(data, name).ssr) for name in names)


def test_scale_that_fails_validation_is_dropped():
    rng = np.random.default_rng(533)  # here the search's scales have twice least squares' error
    sales = rng.lognormal(7, 1.4, 32)
    research, profits = (sales * rng.lognormal(share, 0.5, 32) for share in (-3, -2))
    assert (
        compute_max_error_ratio(pd.DataFrame({"sales": sales, "research": research, "profits": profits}))
        < 1.1
    )


@pytest.mark.parametrize("seed", [0, 8])
def test_outlier_does_not_inflate_missing_values_in_extreme_rows(seed):
    rng = np.random.default_rng(seed)
    population = np.append(rng.lognormal(0, 0.5, 98), [7, 8])
    renters = population * rng.lognormal(0, 0.15, 100)
    houses = population * rng.lognormal(0, 0.1, 100)
    houses[0] = 15
    houses[98:] = np.nan
    data = pd.DataFrame({"population": population, "renters": renters, "houses": houses})
    actual = HarmonyAgent(data).fit(rng=0).expect(data[98:], rng=0)["houses"]
    np.testing.assert_allclose(actual, population[98:], rtol=0.3)


@pytest.mark.parametrize("seed", [2, 5])
def test_gifts_with_many_zeros_are_predicted_as_well_as_by_a_line(seed):
    rng = np.random.default_rng(seed)
    last = np.round(rng.lognormal(2.5, 0.7, 600))
    gave = rng.random(600) < 0.4
    gift = gave * np.round(last * rng.lognormal(0, 0.3, 600))
    usual = last * rng.lognormal(0, 0.1, 600)
    assert (
        compute_max_error_ratio(
            pd.DataFrame({"gave": 1.0 * gave, "gift": gift, "last": last, "usual": usual})
        )
        < 1.1
    )


def test_scales_are_chosen_for_a_rare_dummy_within_another():
    rng = np.random.default_rng(10)
    weight = np.round(3400 + 500 * rng.normal(size=1500) - 1800 * (rng.random(1500) < 0.02))
    ill = np.maximum(2000 - weight, 0) / 200 + 4 * (rng.random(1500) < 0.01)
    scores = {k: np.clip(np.round(9 - k * ill - rng.normal(0, 0.5, 1500)), 0, 10) for k in (1, 0.7)}
    data = pd.DataFrame(
        scores | {"weight": weight, "low": 1.0 * (weight < 2000), "rare": 1.0 * (weight < 1500)}
    )
    errors = HarmonyAgent(data).fit(rng=0).expect(data.drop(columns="rare"), rng=0)["rare"] - data["rare"]
    assert np.sum(errors**2) < fit_ols(data, "rare").ssr


def test_rescaled_copy_keeps_the_boundary_mass():
    rng = np.random.default_rng(0)
    cigarettes = rng.poisson(12, 500) * (rng.random(500) < 0.2)
    data = pd.DataFrame({"cigarettes": cigarettes, "packs": np.float32(cigarettes / 20)})
    draws = HarmonyAgent(data).fit(rng=0).sample(draws=5000, rng=0)
    assert ((draws["packs"] == 0) == (draws["cigarettes"] == 0)).all()
    assert (draws["packs"] == 0).mean() == pytest.approx((cigarettes == 0).mean(), abs=0.03)


def test_precisely_predicted_value_is_not_snapped_to_a_bound():
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    hours = np.maximum(10 * x, 0)
    data = pd.DataFrame({"hours": hours, "pay": 3 * hours + 0.1 * noise})
    draws = HarmonyAgent(data, kinds={"hours": "linear"}).fit(rng=0).sample({"pay": 9}, 5000, rng=0)
    np.testing.assert_allclose(draws["hours"], 3, atol=0.2)


@pytest.mark.parametrize("extreme_value", [-1e4, 1e4])
def test_dummy_identities_hold_for_extreme_known_values(extreme_value):
    region = np.array(list("nsew"))[np.arange(200) % 4]
    x = (region == "s") + np.random.default_rng(0).normal(0, 0.3, 200)
    beliefs = HarmonyAgent(
        {"region": region, "south": region == "s", "zone": 7 - 2 * (region == "s"), "x": x}
    )
    known = pd.DataFrame(
        {"region": ["s", "e", None, None], "zone": [np.nan, np.nan, 5, 7], "x": extreme_value}
    )
    actual = beliefs.fit(rng=0).expect(known, rng=0)
    assert actual["south"].tolist() == actual["region[s]"].tolist() == [1, 0, 1, 0]
    assert actual["zone"].tolist() == [5, 7, 5, 7]


def test_a_year_and_its_dummies_are_answered_exactly():
    year = 97 + np.arange(200) % 4
    x = year + np.random.default_rng(0).normal(size=200)
    beliefs = HarmonyAgent({"year": year, "x": x} | {f"y{k}": year == k for k in (98, 99, 100)}).fit(rng=0)
    actual = beliefs.diagnose(rng=0)
    np.testing.assert_allclose(actual["mean"], [98.5, x.mean(), 0.25, 0.25, 0.25], atol=0.005)
    assert (actual["mcse"] == 0).all()
    draws = beliefs.sample(draws=5000, rng=0)
    assert set(draws["year"]) == {97, 98, 99, 100}
    assert (draws["year"] == 97 + draws["y98"] + 2 * draws["y99"] + 3 * draws["y100"]).all()


def test_update_without_rows_drops_a_scale_that_worsens_prediction():
    rng = np.random.default_rng(0)
    x = np.append(rng.lognormal(0, 0.6, 200), rng.lognormal(0.5, 0.6, 200))
    data = pd.DataFrame({"x": x, "y": np.append(np.log(x[:200]), x[200:] - 1) + rng.normal(0, 0.05, 400)})
    beliefs = HarmonyAgent(data[:200]).fit(rng=0)
    assert beliefs.kinds.tolist() == ["log", "linear"]
    beliefs.remove_data()
    actual = beliefs.update(data[200:], rng=0).expect(data[["x"]], rng=0)["y"]
    np.testing.assert_allclose(actual, fit_ols(data, "y").fittedvalues, atol=1e-4)
