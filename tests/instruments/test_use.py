"""IVGME on edge cases, in chains and files, and with the shared tools."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

from gmeest import IVGME, GMEError, LearningStudy, learn
from tests.instruments.classical import fit_k_class, simulate_frame
from tests.support import reloaded

pytestmark = pytest.mark.filterwarnings("ignore:.*The instruments are weak")
FORMULA = "y ~ w + [x1 ~ z1 + z2 + z3 + z4]"
DATA = simulate_frame(n=120, strength=40)
INSTRUMENTS = DATA[["z1", "z2", "z3", "z4"]]
parametrize_estimator = pytest.mark.parametrize("estimator", ["fuller", "moment"])


def fit_model(data=DATA, formula=FORMULA, **options):
    return IVGME.from_formula(formula, data, **options).fit()


def get_table(results):
    return results.summary2().tables[1]


def test_arrays_in_each_convention():
    exog = DATA[["w", "x1"]].assign(Intercept=1.0).iloc[:, [2, 0, 1]]
    for model in (
        IVGME(DATA["y"], exog, INSTRUMENTS, endogenous="x1"),
        IVGME(DATA["y"], exog, INSTRUMENTS.join(DATA["w"])),
        IVGME(DATA["y"].to_numpy(), exog.to_numpy(), np.hstack([exog[["Intercept", "w"]], INSTRUMENTS])),
        IVGME(DATA["y"].to_numpy(), exog.to_numpy(), INSTRUMENTS.to_numpy(), endogenous=[2]),
    ):
        assert_allclose(get_table(model.fit()), get_table(fit_model()), rtol=1e-7)
    first = IVGME(DATA["y"][:60], exog[:60], INSTRUMENTS[:60], endogenous="x1").fit()
    for later in ((DATA["y"][60:], exog[60:], INSTRUMENTS[60:]), DATA[60:].assign(Intercept=1.0)):
        assert_allclose(reloaded(first).update(later).params, fit_model().params)


@pytest.mark.parametrize(
    ("formula", "endogenous", "instruments"),
    [
        ("y ~ [x1 ~ z1] + w - 1", ["x1"], ["z1"]),
        ("y ~ [x1 ~ z1] + [w ~ z2]", ["x1", "w"], ["z1", "z2"]),
        ("y ~ w * [x1 ~ z1]", ["x1", "w:x1"], ["z1", "w:z1"]),
        ("y ~ I(~(g > 3)) + [x1 ~ C(g % 2, levels=[1, 0])]", ["x1"], ["C(g % 2, levels=[1, 0])[T.0]"]),
        ("y ~ [Q('a]~[b') ~ z1]", ["Q('a]~[b')"], ["z1"]),
    ],
)
def test_formulas(formula, endogenous, instruments):
    model = IVGME.from_formula(formula, DATA.assign(**{"a]~[b": DATA["x1"]}))
    assert (model.endogenous_names, model.instrument_names, model.formula) == (
        endogenous,
        instruments,
        formula,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_model(formula="y ~ w + x1"), "Write it as"),
        (lambda: fit_model(formula="y ~ w + x1 | w + z1"), "Write it as"),
        (lambda: fit_model(formula="y ~ w + [x1 ~ ]"), "Write it as"),
        (lambda: fit_model(formula="y ~ x1 + [x1 ~ z1]"), "'x1' is endogenous"),
        (lambda: fit_model(formula="y ~ [x1 ~ y + z1]"), "'y' is the outcome"),
        (lambda: fit_model(formula="y ~ [x1 + w ~ z1]"), "2 endogenous regressors .* 1 excluded"),
        (lambda: fit_model(formula="y ~ w + [x1 ~ I(2 * w)]"), "1 endogenous regressors, but 0"),
        (lambda: fit_model(DATA[:6]), "6 rows are too few for 6 instruments"),
        (lambda: fit_model(DATA.assign(z2=np.inf)), "z2"),
        (lambda: fit_model(error_support=3), "estimator='moment'"),
        (lambda: fit_model(estimater="moment"), "Did you mean 'estimator'"),
        (lambda: fit_model(support="empirical_bayes"), "no support='empirical_bayes'"),
        (lambda: IVGME(DATA["y"], DATA[["x1"]]), r"\(endog, exog, instruments\)"),
        (lambda: IVGME(DATA["y"], DATA[["x1"]], DATA[["x1", "z1"]]), "No regressor is endogenous"),
        (lambda: IVGME(DATA["y"], DATA[["x1"]], DATA[["x1", "z1"]], endogenous="x1"), "'x1' is endogenous"),
        (lambda: fit_model().get_robustcov_results("HC3"), "no cov_type 'HC3'"),
        (lambda: fit_model().get_robustcov_results("bootstrap", scheme="wild"), "no bootstrap scheme 'wild'"),
        (lambda: reloaded(fit_model(estimator="moment"), remove_data=True).update(DATA), "needs the rows"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(GMEError, match=message):
        call()


@parametrize_estimator
def test_fit_is_equivariant_to_scale_and_origin(estimator):
    expected = get_table(fit_model(estimator=estimator))
    scaled = get_table(
        fit_model(
            DATA.assign(y=DATA["y"] * 1e9, x1=DATA["x1"] * 1e-9, z1=DATA["z1"] * 1e9), estimator=estimator
        )
    )
    assert_allclose(scaled.iloc[2, [0, 1, 4, 5]] / 1e18, expected.iloc[2, [0, 1, 4, 5]], rtol=1e-6)
    shifted = fit_model(
        DATA.assign(y=DATA["y"] + 1e9, z1=DATA["z1"] + 1e6, w=DATA["w"] + 2000), estimator=estimator
    )
    assert_allclose(get_table(shifted).iloc[1:, [0, 1, 4, 5]], expected.iloc[1:, [0, 1, 4, 5]], rtol=1e-3)


@parametrize_estimator
def test_redundant_columns(estimator):
    expected = get_table(fit_model(estimator=estimator))
    data = DATA.assign(duplicate=DATA["w"], sum=DATA["z1"] + DATA["w"], x2=DATA["x1"])
    assert_allclose(
        get_table(fit_model(data, FORMULA.replace("z4", "z4 + sum"), estimator=estimator)),
        expected,
        rtol=1e-6,
    )
    doubled = fit_model(data, FORMULA + " + duplicate", estimator=estimator)
    assert_allclose(get_table(doubled).loc["x1"], expected.loc["x1"], rtol=1e-3)
    assert doubled.bse["w"] > 10
    twice = fit_model(data, FORMULA.replace("x1", "x1 + x2"), estimator=estimator)
    assert_allclose(twice.params[["x1", "x2"]].sum(), expected.loc["x1", "Coef."], atol=0.02)
    assert twice.bse["x1"] > 0.2
    assert np.ptp(twice.conf_int().loc["x1"].to_numpy()) > 1


@pytest.mark.parametrize("x1", [2.0, 2 * DATA["w"]])
def test_endogenous_regressor_spanned_by_exogenous_regressors(x1):
    results = fit_model(DATA.assign(x1=x1))
    assert results.first_stage.loc["x1", "F"] == 0
    assert results.conf_int().loc["x1"].tolist() == [-np.inf, np.inf]
    assert "weak" in str(results.summary())


def test_degenerate_outcomes():
    exact = fit_model(DATA.assign(y=1 + 2 * DATA["x1"]))
    assert_allclose(exact.params, [1, 0, 2], atol=1e-9)
    assert_allclose(exact.conf_int().loc["x1"], 2, atol=1e-6)
    assert_allclose(fit_model(DATA.assign(y=3.0)).params, [3, 0, 0], atol=1e-9)
    assert "x1" in str(fit_model(DATA.assign(y=0.0)).summary())


def test_endogenous_regressor_spanned_by_instruments_and_another():
    """As experience is age less schooling."""
    data = DATA.assign(x2=3 * DATA["z4"] - DATA["x1"])
    results = fit_model(data, FORMULA.replace("x1", "x1 + x2"), support=1e6)
    exog = results.model.exog
    assert_allclose(
        results.params, fit_k_class(data["y"], exog, np.hstack([exog[:, :2], INSTRUMENTS]))[0], rtol=1e-6
    )
    assert_allclose(results.conf_set("x1")[0], results.conf_int(method="wald").loc["x1"], atol=0.08)


def test_centring_quadratic_trend_keeps_estimates():
    data = DATA.assign(year=1980 + DATA["g"])
    raw, centred = (fit_model(data, f"{FORMULA} + year + I((year - {origin})**2)") for origin in (0, 1990))
    assert_allclose(get_table(raw).iloc[-1], get_table(centred).iloc[-1], rtol=0.01)


def test_missing_instrument_drops_row_but_not_its_prediction():
    incomplete = DATA.assign(z2=DATA["z2"].mask(DATA.index == 5))
    results = fit_model(incomplete)
    assert_allclose(results.params, fit_model(DATA.drop(5)).params)
    assert results.predict(incomplete[["x1", "w"]]).notna().all()
    assert_allclose(results.resid + results.fittedvalues, DATA["y"].drop(5))


@pytest.mark.parametrize(
    "options", [{}, {"weights": "v"}, {"constraints": "x1 <= 0.9"}, {"estimator": "moment"}]
)
def test_full_memory_matches_pooled_fit_with_new_levels(options):
    data = DATA.assign(v=1 + DATA["g"], h=np.arange(120) // 50, k=np.arange(120) % 2 + (np.arange(120) > 100))
    formula = "y ~ C(h) + w + [x1 ~ z1 + z2 + z3 + z4 + C(k)]"
    chain = fit_model(data[:60], formula, **options)
    pooled = fit_model(data, formula, **options)
    for rows in (data[60:61], data[61:]):
        chain = reloaded(chain, remove_data="estimator" not in options).update(rows)
    assert_allclose(get_table(chain).loc[pooled.params.index], get_table(pooled), rtol=1e-6)
    assert_allclose(chain.first_stage, pooled.first_stage, rtol=1e-6)


def test_robust_chains():
    model = IVGME.from_formula(FORMULA, data := simulate_frame(n=600, strength=20, heteroskedastic=True))
    pooled = model.fit(cov_type="HC1")
    first = IVGME.from_formula(FORMULA, data[:300]).fit(cov_type="HC1")
    assert_allclose(get_table(first.update(data[300:], cov_type="HC1")), get_table(pooled), rtol=1e-6)
    rowless = reloaded(first, remove_data=True).update(data[300:], cov_type="HC1")
    assert_allclose(rowless.bse, pooled.bse, rtol=0.2)
    assert np.ptp(rowless.conf_int().to_numpy()[2]) >= np.ptp(rowless.conf_int(method="wald").to_numpy()[2])


@parametrize_estimator
@pytest.mark.parametrize("memory", [0.0, 0.3])
def test_discounted_chain_tracks_coefficient_change(estimator, memory):
    results = fit_model(simulate_frame(n=200, strength=200), estimator=estimator)
    for seed in range(1, 6):
        later = simulate_frame(seed, n=200, strength=200)
        results = results.update(later.assign(y=later["y"] + later["x1"]), memory)
    assert abs(results.params["x1"] - 2) < 3 * results.bse["x1"] < 0.3
    single_row_fit = results.update(later.assign(y=later["y"] + later["x1"])[:1], memory)
    assert abs(single_row_fit.params["x1"] - 2) < 3 * single_row_fit.bse["x1"]
    assert np.isfinite(
        single_row_fit.update(later[:40], memory, cov_type="bootstrap", cov_kwds={"reps": 20}).bse
    ).all()


@parametrize_estimator
def test_saved_fit_keeps_robust_tests(estimator):
    results = IVGME.from_formula(FORMULA, simulate_frame(strength=3), estimator=estimator).fit(cov_type="HC1")
    for loaded in (reloaded(results), reloaded(results, remove_data=True)):
        assert str(loaded.summary()) == str(results.summary())
        assert loaded.conf_set("x1", 0.2) == results.conf_set("x1", 0.2)
    assert_allclose(reloaded(results).get_robustcov_results("HC0").bse, results.bse * 0.97**0.5, rtol=0.01)


@parametrize_estimator
def test_shared_tools(estimator):
    results = fit_model(estimator=estimator)
    varied = results.sensitivity().query("setting == 'width' and term == 'x1'").set_index("value")
    assert_allclose(varied.loc[1, "estimate"], results.params["x1"])
    assert_allclose(
        results.entropy_ratio_test("x1 = 0.9").pvalue, results.t_test("x1 = 0.9").pvalue, atol=0.02
    )
    assert len(results.contributions()) == len(results.get_influence().summary_frame()) == 120
    assert f"{results.params['x1']:.4f}" in str(summary_col([results], stars=True))
    second = fit_model(DATA[60:], prior=fit_model(DATA[:60], estimator=estimator), estimator=estimator)
    assert_allclose(
        second.params, fit_model(DATA[:60], estimator=estimator).update(DATA[60:], 0.0).params, atol=0.02
    )


@parametrize_estimator
def test_learning(estimator):
    path = learn(FORMULA, DATA, by=np.arange(120) // 40, model=IVGME, estimator=estimator)
    pd.testing.assert_series_equal(
        path.params.iloc[-1], fit_model(estimator=estimator).params, check_names=False, rtol=0.02
    )
    assert str(reloaded(path).summary()) == str(path.summary())
    population = simulate_frame(n=5000, strength=1000)
    study = LearningStudy(FORMULA, population, samples=3, size=80, model=IVGME, estimator=estimator)
    last = study.run(reps=60, rng=0).table.query("sample == 3 and term == 'x1'").set_index("learner")
    assert last.loc["full memory", "mse"] < 0.3 * last.loc["pooled OLS", "mse"]
    assert last.drop("pooled OLS")["coverage"].min() > 0.85


@pytest.mark.parametrize(
    ("regressors", "instruments", "message"),
    [
        (1, 20_000, "instruments of IVGME are limited to 2,000"),
        (20_000, 1, "coefficients of IVGME are limited to 2,000"),
        (16, 20, "limited to 15 endogenous"),
        (10, 19, "robust covariance is limited to 18 excluded"),
    ],
)
def test_size_over_limit_raises(regressors, instruments, message):
    y, x, z = (np.random.default_rng(k).normal(size=(50, k)) for k in (2, regressors, instruments))
    with pytest.raises(GMEError, match=message):
        IVGME(y[:, 0], x, z).fit(cov_type="HC1")


@parametrize_estimator
@pytest.mark.parametrize("options", [{}, {"support": {"x1": (0, 2)}, "constraints": "w <= -0.6"}])
def test_regularization_as_support_reproduces_fit(estimator, options):
    expected = fit_model(estimator=estimator, weights="v", data=DATA.eval("v = 1 + g"), **options)
    regularization = reloaded(expected).regularization
    actual = fit_model(estimator=estimator, weights="v", data=DATA.eval("v = 1 + g"), support=regularization)
    assert_allclose(get_table(actual), get_table(expected), rtol=1e-9)


def test_regularization_as_support_still_checks_identification():
    with pytest.raises(GMEError, match="6 rows are too few for 6 instruments"):
        fit_model(DATA[:6], support=fit_model().regularization)


@pytest.mark.parametrize(("first", "second"), [("fuller", "moment"), ("moment", "fuller")])
def test_prior_from_other_estimator(first, second):
    previous = fit_model(DATA[:60], estimator=first)
    results = fit_model(DATA[60:], prior=previous, estimator=second)
    assert results.model.estimator == second
    assert_allclose(results.prior, previous.posterior)
    assert (abs(results.params - [1, -0.5, 1]) < 3 * results.bse).all()
