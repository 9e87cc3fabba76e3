"""Absorbed fixed effects, against the same model with dummies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from gmeest import CV, GME, GMEError
from tests.support import reloaded


def simulate_panel(n=240, firms=30, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"firm": np.arange(n) % firms, "year": rng.integers(2001, 2007, n), "z": rng.normal(size=n)}
    )
    data = data.assign(
        x=np.sin(data["firm"]) + rng.normal(size=n),
        w=rng.uniform(0.5, 3, n),
        shop=rng.choice(list("abcd"), n),
    )
    return data.assign(
        y=data["x"] - 0.3 * data["z"] + 2 * np.sin(data["firm"]) + data["year"] / 5 + rng.normal(size=n)
    )


DATA = simulate_panel()
SLOPES = ["x", "z"]
WIDE = {"support": 1e13, "error_support": 1e4}


def build_absorbed_model(data=DATA, absorb="firm", **options):
    return GME.from_formula("y ~ x + z", data, absorb=absorb, **options)


def build_dummy_formula(factors):
    return "y ~ x + z + " + " + ".join(f"C({name})" for name in factors)


@pytest.mark.parametrize("factors", [["firm"], ["year", "firm"], ["firm", "year", "shop"]])
@pytest.mark.parametrize("weights", [None, "w"])
def test_defaults_equal_the_fit_with_dummies(factors, weights):
    actual = build_absorbed_model(absorb=factors, weights=weights).fit()
    expected = GME.from_formula(build_dummy_formula(factors), DATA, weights=weights).fit()
    assert_allclose((actual.params - expected.params[SLOPES]) / actual.bse, 0, atol=0.01)
    for name in ("df_resid", "df_model", "rsquared", "rsquared_adj", "scale"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-3)
    assert_allclose(actual.bse, expected.bse[SLOPES], rtol=1e-3)
    assert_allclose(actual.support, expected.support.loc[SLOPES], rtol=1e-6)


def test_influence_refits_the_effects_and_gives_no_leverage_without_them():
    actual = build_absorbed_model(absorb="firm", **WIDE).fit().get_influence()
    with np.errstate(all="ignore"):
        expected = smf.ols(build_dummy_formula(["firm"]), DATA).fit().get_influence().dfbeta
    assert_allclose(actual.dfbeta, np.nan_to_num(expected[:, -2:]), atol=1e-7)
    with pytest.raises(GMEError, match="no leverage"):
        _ = actual.hat_matrix_diag


@pytest.mark.parametrize("levels", [1000, 3])
def test_both_solvers_give_least_squares(levels, monkeypatch):
    monkeypatch.setattr("gmeest.estimation.fixed_effects._MAX_DIRECT_LEVELS", levels)
    factors = ["firm", "year", "shop"]
    actual = build_absorbed_model(absorb=factors, weights="w", **WIDE).fit()
    expected = smf.wls(build_dummy_formula(factors), DATA, weights=DATA["w"]).fit()
    assert_allclose(actual.params, expected.params[SLOPES], rtol=1e-6)
    assert_allclose(actual.bse, expected.bse[SLOPES], rtol=1e-6)
    assert_allclose(actual.resid, expected.resid, atol=1e-6)
    assert_allclose(reloaded(actual, remove_data=True).predict(DATA), expected.fittedvalues, rtol=1e-8)
    assert_allclose(
        actual.effects["shop", "b"] - actual.effects["shop", "a"], expected.params["C(shop)[T.b]"], rtol=1e-5
    )


@pytest.mark.parametrize("levels", [1000, 3])
def test_disconnected_levels_use_fewer_degrees_of_freedom(levels, monkeypatch):
    monkeypatch.setattr("gmeest.estimation.fixed_effects._MAX_DIRECT_LEVELS", levels)
    data = DATA.assign(year=DATA["year"] + 100 * (DATA["firm"] < 15))
    assert build_absorbed_model(data, ["firm", "year"]).fit().df_resid == 240 - 2 - (30 + 12 - 2)


def test_clusters_do_not_count_effects_nested_in_them():
    means = DATA.groupby("firm")[["y", *SLOPES]].transform("mean")
    expected = smf.ols("y ~ x + z", DATA[["y", *SLOPES]] - means).fit(
        cov_type="cluster", cov_kwds={"groups": DATA["firm"]}
    )
    actual = build_absorbed_model(**WIDE).fit(cov_type="cluster", cov_kwds={"groups": "firm"})
    assert_allclose(actual.bse, expected.bse[SLOPES], rtol=1e-6)
    assert_allclose(actual.rsquared_within, expected.rsquared, rtol=1e-6)
    robust = smf.ols(build_dummy_formula(["firm"]), DATA).fit(cov_type="HC1")
    assert_allclose(build_absorbed_model(**WIDE).fit(cov_type="HC1").bse, robust.bse[SLOPES], rtol=1e-6)


def test_resamples_reestimate_effects():
    factors = ["firm", "year"]
    formula = build_dummy_formula(["firm", "year"])
    actual = build_absorbed_model(absorb=factors, **WIDE).fit(
        cov_type="jackknife", cov_kwds={"groups": "shop"}
    )
    refits = [
        smf.ols(formula, DATA[DATA["shop"] != shop]).fit().params[SLOPES] for shop in DATA["shop"].unique()
    ]
    assert_allclose(actual.draws, refits, rtol=1e-6)
    for scheme in ("wild", "residual"):
        drawn = build_absorbed_model(absorb=factors).fit(
            cov_type="bootstrap", cov_kwds={"scheme": scheme, "reps": 300, "rng": 0}
        )
        assert_allclose(drawn.bse, smf.ols(formula, DATA).fit().bse[SLOPES], rtol=0.15)


def test_singletons_are_dropped_and_counted():
    extra = pd.DataFrame(
        {"firm": [90, 91, 91], "year": [2001, 2001, 2050], "y": 99.0, "x": [1.0, 2, 3], "z": 0.0}
    )
    actual = build_absorbed_model(pd.concat([DATA, extra], ignore_index=True), ["firm", "year"], **WIDE).fit()
    baseline = build_absorbed_model(absorb=["firm", "year"], **WIDE).fit()
    assert (actual.n_singletons, actual.nobs, actual.df_resid) == (3, 240, baseline.df_resid)
    assert_allclose(
        [*actual.params, *actual.bse, actual.rsquared], [*baseline.params, *baseline.bse, baseline.rsquared]
    )
    assert "Singletons dropped:" in str(actual.summary())


def test_array_factors_and_missing_values():
    data = DATA.assign(firm=DATA["firm"].mask(DATA.index == 3))
    by_name = build_absorbed_model(data).fit()
    by_labels = GME(data["y"], data[SLOPES].assign(const=1), absorb=data["firm"].to_numpy()).fit()
    assert by_name.n_dropped == by_labels.n_dropped == 1
    assert_allclose(by_labels.params, by_name.params)
    assert_allclose(
        by_labels.predict(data[SLOPES].assign(const=1), effects=False), data[SLOPES] @ by_name.params
    )


@pytest.mark.parametrize("first", [DATA["firm"] < 12, DATA["year"] < 2004])
def test_chain_ends_at_the_pooled_fit(first):
    start = build_absorbed_model(DATA[first]).fit()
    pooled = build_absorbed_model().fit()
    chain = reloaded(start).update(DATA[~first])
    assert_allclose((chain.params - pooled.params) / pooled.bse, 0, atol=0.02)
    assert chain.df_resid == pooled.df_resid
    assert start.update(DATA[~first], 0.5).bse["x"] < start.bse["x"]


def test_level_that_recurs_needs_the_rows():
    start = reloaded(build_absorbed_model(DATA[DATA["year"] < 2004]).fit(), remove_data=True)
    with pytest.raises(GMEError, match="Keep the rows"):
        start.update(DATA[DATA["year"] >= 2004])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: build_absorbed_model(DATA.assign(z=DATA["firm"] / 7 + 1e3)).fit(),
            "'z' does not vary within the levels of firm",
        ),
        (lambda: build_absorbed_model(DATA.head(30)).fit(), "Every row has an absorbed level to itself"),
        (lambda: build_absorbed_model(absorb="frim"), "frim"),
        (lambda: build_absorbed_model(absorb=["firm", "firm"]), "different factors"),
        (lambda: GME.from_formula("y ~ 1", DATA, absorb="firm"), "besides the intercept"),
        (lambda: build_absorbed_model(support=CV()).fit(), "Cross-validation"),
        (lambda: build_absorbed_model().fit(cov_type="HC3"), "has no cov_type 'HC3'"),
        (lambda: build_absorbed_model().fit().predict(DATA.assign(firm=77)), "77"),
        (lambda: build_absorbed_model().fit().get_prediction(DATA), "no standard errors"),
        (lambda: build_absorbed_model(absorb=DATA["firm"].to_numpy()).fit().update(DATA), "need absorb="),
    ],
)
def test_unsupported_options_raise(call, message):
    with pytest.raises(GMEError, match=message):
        call()


def test_rounding_at_large_offset_does_not_raise_rank():
    # Three differences within firms, for four slopes.
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = rng.normal(size=(6, 4))
        y = rng.normal(size=6)
        firm = np.arange(6) // 2
        baseline, shifted = (GME(y, x + level, absorb=firm).fit().params for level in (0, [0, 2000, 0, 0]))
        assert_allclose(shifted, baseline, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("levels", [1000, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_columns_spanned_by_two_factors_are_found_at_their_precision(dtype, levels, monkeypatch):
    age = 1.003 * DATA["year"] - (1950.3 + 0.71 * DATA["firm"])
    data = DATA.assign(age=age, tenure=age - DATA["z"])
    factors = ["firm", "year"]
    expected = GME.from_formula("y ~ x + z + tenure", data, absorb=factors).fit()
    monkeypatch.setattr("gmeest.estimation.fixed_effects._MAX_DIRECT_LEVELS", levels)
    stored = data.astype(dict.fromkeys(["age", "tenure", "z"], dtype))
    with pytest.raises(GMEError, match="'age' does not vary"):
        GME.from_formula("y ~ x + age", stored, absorb=factors).fit()
    with pytest.raises(GMEError, match="'age' does not vary"):
        GME(stored["y"], stored[["x", "age"]], absorb=stored[factors]).fit()

    whole = GME.from_formula("y ~ x + z + tenure", stored, absorb=factors).fit()
    first = GME.from_formula("y ~ x + z + tenure", stored[:150], absorb=factors).fit()
    for actual in (whole, reloaded(first).update(stored[150:])):
        assert actual.df_resid == expected.df_resid == 240 - 30 - 5 - 2
        assert_allclose(actual.params, expected.params, rtol=1e-3)
        assert_allclose(actual.bse, expected.bse, rtol=1e-3)


def test_float32_variation_beyond_rounding_is_fitted():
    data = DATA.assign(x=(DATA["year"] + 0.01 * DATA["x"]).astype("float32"))
    actual = build_absorbed_model(data, ["firm", "year"], **WIDE).fit()
    expected = smf.ols(build_dummy_formula(["firm", "year"]), data.astype({"x": float})).fit()
    assert_allclose(actual.params, expected.params[SLOPES], rtol=1e-6)


@pytest.mark.parametrize("groups", ["shop:year", ["firm", "shop : year"]])
def test_interactions_equal_a_column_of_joint_labels(groups):
    data = DATA.assign(shop=DATA["shop"].mask(DATA.index == 5))
    joint = data.assign(cell=data["shop"] + data["year"].astype(str))
    expected = build_absorbed_model(joint, ["firm", "cell"]).fit(
        cov_type="cluster", cov_kwds={"groups": "cell" if isinstance(groups, str) else ["firm", "cell"]}
    )
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    whole = build_absorbed_model(data, ["firm", "shop:year"]).fit(**options)
    first = reloaded(build_absorbed_model(data[:150], ["firm", "shop:year"]).fit(**options))
    for actual in (whole, first.update(data[150:].astype({"year": float, "shop": "category"}))):
        assert actual.n_dropped == 1
        assert_allclose(actual.params, expected.params)
        assert_allclose(actual.bse, expected.bse)
        assert_allclose(actual.predict(data), expected.predict(joint))
    assert whole.effects["shop:year"]["a", 2003] == pytest.approx(expected.effects["cell", "a2003"])
    with pytest.raises(GMEError, match="both as the text"):
        first.update(data[150:].astype({"year": str}))


def test_names_of_interactions():
    renamed = build_absorbed_model(DATA.assign(**{"shop:year": DATA["firm"]}), "shop:year").fit()
    assert_allclose(renamed.params, build_absorbed_model().fit().params)
    for name, message in (("shop:yeer", "Unknown .* 'yeer'"), ("shop^year", "as 'shop:year'")):
        with pytest.raises(GMEError, match=message):
            build_absorbed_model(absorb=name)


@pytest.mark.parametrize("factors", [["firm"], ["firm", "year", "shop"]])
def test_row_jackknife_needs_few_refits(factors, refitted_units):
    data = simulate_panel(600, firms=250).assign(count=1 + (np.arange(600) % 7 == 0))
    data.loc[0, "firm"] = -1
    options = {"weights": "w", "freq_weights": "count", **WIDE}
    actual = build_absorbed_model(data, factors, **options).fit().get_influence().dfbeta
    assert len(refitted_units) == 4

    repeated = data.loc[data.index.repeat(data["count"])]
    dummies = pd.get_dummies(repeated[factors].astype(str), dtype=float)
    rows = pd.concat([repeated[[*SLOPES, "y"]], dummies], axis=1).mul(repeated["w"] ** 0.5, axis=0)
    inverse = np.linalg.pinv(rows.drop(columns="y"), rcond=1e-10)
    residual_maker = np.eye(len(rows)) - rows.drop(columns="y").to_numpy() @ inverse
    expected = inverse[:2] * (residual_maker @ rows["y"]) / np.maximum(np.diag(residual_maker), 1e-3)
    assert_allclose(actual.loc[repeated.index], expected.T, atol=1e-7)


@pytest.mark.parametrize("row_count", [12, 40])
def test_list_of_strings_holds_labels_whatever_its_length(row_count):
    data = DATA[:row_count]
    actual = build_absorbed_model(data, [np.nan, *data["shop"][1:]]).fit()
    assert_allclose(actual.params, build_absorbed_model(data[1:], "shop").fit().params)
    assert_allclose(
        build_absorbed_model(data, list(data["shop"])).fit().bse, build_absorbed_model(data, "shop").fit().bse
    )
    with pytest.raises(GMEError, match=f"a label for each of the {row_count} rows"):
        build_absorbed_model(data, list(data["shop"][1:]))


def test_long_list_of_strings_can_name_factors():
    columns = {f"shop{index}": DATA["shop"] for index in range(20)}
    actual = build_absorbed_model(DATA.assign(**columns), list(columns)).fit()
    assert_allclose(actual.params, build_absorbed_model(absorb="shop").fit().params)


@pytest.mark.parametrize(
    "options", [{"cov_type": "HC1"}, {"cov_type": "cluster", "cov_kwds": {"groups": "unit"}}]
)
def test_event_study_of_one_treated_unit_has_the_errors_of_explicit_dummies(options):
    """The treated unit's rows are fitted exactly, so their residuals say nothing of their noise."""
    unit, period = np.divmod(np.arange(120), 6)
    data = pd.DataFrame({"unit": unit, "period": period, "since": np.where(unit == 0, period, 0)})
    data["y"] = np.random.default_rng(0).normal(size=120) + unit + period
    absorbed = GME.from_formula("y ~ C(since)", data, absorb=["unit", "period"]).fit(**options)
    explicit = GME.from_formula("y ~ C(since) + C(unit) + C(period)", data).fit(**options)
    assert_allclose(absorbed.bse, explicit.bse[absorbed.bse.index], rtol=0.01)
    # A difference in differences of unit noise has the variance 2 (1 + 1 / 19).
    assert_allclose(absorbed.bse, np.sqrt(2 * 20 / 19), rtol=0.2)
