"""Default supports do not depend on the origin or coding of variables, and regularize wide designs."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.linalg import hadamard

import gmeest
from gmeest import GME
from gmeest.supports.specification import ColumnRole

ROW_COUNT = 90


def simulate_data():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 4)), columns=["x", "z", "w", "error"])
    frame["a"] = 1.0 * (rng.random(ROW_COUNT) < 0.4)
    frame["b"] = 1.0 * (rng.random(ROW_COUNT) < 0.5)
    # This dummy is zero wherever a * b is 1, but not wherever another coding of that product is.
    frame["rare"] = (rng.random(ROW_COUNT) < 0.3) * (1 - frame.a * frame.b)
    frame["firm"] = np.arange(ROW_COUNT) % 6
    frame["instrument"] = frame.x + 0.5 * rng.normal(size=ROW_COUNT)
    signal = 0.5 * frame.x + 0.3 * frame.x * frame.z - 0.3 * frame.x**2 + 0.8 * frame.a * frame.b
    frame["y"] = signal + 0.3 * frame.w + frame.error
    frame["y2"] = 0.5 * frame.error + frame.z + rng.normal(size=ROW_COUNT)
    frame["binary"] = 1 * (frame.y > 0)
    frame["category"] = np.digitize(frame.y, [-0.6, 0.6])
    frame["censored"] = frame.y.clip(lower=0)
    frame["selected"] = 1 * (frame.y2 + frame.w + rng.normal(size=ROW_COUNT) > -1)
    return frame


@pytest.fixture(scope="module")
def data():
    return simulate_data()


def build_model(family, terms, data, **options):
    if family == "system":
        return gmeest.SystemGME.from_formula({"y": f"y ~ {terms}", "y2": "y2 ~ z + w"}, data, **options)
    if family == "selection":
        return gmeest.SampleSelectionGME.from_formula(
            f"y ~ {terms}", data, selection=f"selected ~ {terms} + y2", **options
        )
    model_class, outcome, family_options = {
        "linear": (GME, "y", {}),
        "absorbed": (GME, "y", {"absorb": "firm"}),
        "logit": (gmeest.ChoiceGME, "binary", {}),
        "multinomial": (gmeest.ChoiceGME, "category", {}),
        "censored": (gmeest.CensoredGME, "censored", {"lower": 0}),
    }[family]
    return model_class.from_formula(f"{outcome} ~ {terms}", data, **family_options, **options)


FAMILIES = ["linear", "absorbed", "logit", "multinomial", "censored", "system", "selection"]
# Each case has terms, a change of variables, and the terms whose coefficients that leaves unchanged.
REPARAMETERIZATIONS = {
    "quadratic": ("x + I(x**2) + w", lambda frame: frame.assign(x=frame.x + 2000), ["I(x ** 2)", "w"]),
    "cubic": ("x + I(x**2) + I(x**3) + w", lambda frame: frame.assign(x=frame.x + 40), ["I(x ** 3)", "w"]),
    "interaction": ("x * z + w", lambda frame: frame.assign(x=frame.x + 50, z=frame.z - 7), ["x:z", "w"]),
    "dummies": ("a * b + rare", lambda frame: frame.assign(a=1 - frame.a, b=1 - frame.b), ["a:b", "rare"]),
}


def assert_same_coefficients(actual, expected, terms):
    names = [name for name in expected.params.index if any(term in name for term in terms)]
    assert len(names) >= len(terms)
    difference = (actual.params[names] - expected.params[names]) / expected.bse[names]
    np.testing.assert_allclose(difference, 0, atol=2e-3)
    np.testing.assert_allclose(actual.bse[names], expected.bse[names], rtol=2e-3)


@pytest.mark.parametrize("case", REPARAMETERIZATIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_fit_is_invariant_to_origin_and_coding(data, family, case):
    terms, transform, invariant_terms = REPARAMETERIZATIONS[case]
    expected = build_model(family, terms, data).fit()
    actual = build_model(family, terms, transform(data)).fit()
    assert_same_coefficients(actual, expected, invariant_terms)


@pytest.mark.parametrize("memory", [1.0, 0.7])
@pytest.mark.parametrize("family", FAMILIES)
def test_chain_is_invariant_to_origin(data, family, memory):
    terms, transform, invariant_terms = REPARAMETERIZATIONS["interaction"]

    def fit_chain(frame):
        return build_model(family, terms, frame[:50]).fit().update(frame[50:], memory=memory)

    assert_same_coefficients(fit_chain(transform(data)), fit_chain(data), invariant_terms)


def test_endogenous_quadratic_is_invariant_to_origin(data):
    formula = "y ~ w + [x + I(x**2) ~ instrument + I(instrument**2)]"
    expected = gmeest.IVGME.from_formula(formula, data).fit()
    actual = gmeest.IVGME.from_formula(formula, data.assign(x=data.x + 50)).fit()
    assert_same_coefficients(actual, expected, ["I(x ** 2)", "w"])


def test_cross_validation_is_invariant_to_origin(data):
    terms, transform, invariant_terms = REPARAMETERIZATIONS["interaction"]
    support = gmeest.CV(rng=0, progress=False)
    expected = build_model("linear", terms, data, support=support).fit()
    actual = build_model("linear", terms, transform(data), support=support).fit()
    assert_same_coefficients(actual, expected, invariant_terms)


def test_saturated_design_is_invariant_to_origin(data):
    terms = "(x + z + w + y2 + instrument)**2"
    expected = build_model("linear", terms, data[:14]).fit()
    actual = build_model("linear", terms, data[:14].assign(x=data.x + 50)).fit()
    np.testing.assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=2e-3)


def test_lower_order_terms_are_least_squares_given_the_others(data):
    results = GME.from_formula("y ~ x + I(x**2)", data[:20]).fit()
    adjusted = data[:20].assign(y=data.y - results.params["I(x ** 2)"] * data.x**2)
    np.testing.assert_allclose(results.params[:2], smf.ols("y ~ x", adjusted).fit().params, atol=5e-3)


def test_reference_level_does_not_affect_a_dummy_that_is_zero_in_one_level(data):
    frame = data.assign(a=data.a * (data.firm != 0))
    expected = GME.from_formula("y ~ a + C(firm, Treatment(0))", frame).fit()
    actual = GME.from_formula("y ~ a + C(firm, Treatment(1))", frame).fit()
    assert actual.params["a"] == pytest.approx(expected.params["a"], rel=1e-3)


def test_origin_does_not_affect_a_regressor_that_is_zero_where_a_dummy_is_one(data):
    frame = data.assign(x=data.x.abs() * (1 - data.a))
    expected = GME.from_formula("y ~ x + a", frame).fit()
    actual = GME.from_formula("y ~ x + a", frame.assign(x=frame.x + 1)).fit()
    assert_same_coefficients(actual, expected, ["x", "a"])


@pytest.mark.parametrize("family", FAMILIES)
def test_summary_has_no_entropy_for_unpenalized_terms(data, family):
    results = build_model(family, "x + I(x**2)", data).fit()
    results.remove_data()
    lines = str(pickle.loads(pickle.dumps(results)).summary()).splitlines()
    dashed_lines = [line for line in lines if " - " in line]
    assert any(re.search(r"(^|\W|_)x\W", line) for line in dashed_lines)
    assert not any("**" in line for line in dashed_lines)


@pytest.mark.parametrize(
    "terms, expected",
    [
        ("x * z + w", {"x", "z"}),
        ("x * z * w", {"x", "z", "w", "x:z", "x:w", "z:w"}),
        ("x + z + I(x * z / 2)", {"x", "z"}),
        ("x + np.square(x) + I((x - 1)**3)", {"x", "np.square(x)"}),
        ("np.exp(x) + I(0.5 * np.exp(x)**2) + z", {"np.exp(x)"}),
        ("Q('x') + I((x - x.mean())**2)", {"Q('x')"}),
        ("x + np.maximum(x - 1, 0) + z", {"x"}),
        ("x + I(2 * x) + z:w", set()),
    ],
)
def test_lower_order_terms_are_identified(data, terms, expected):
    design = GME.from_formula(f"y ~ {terms}", data).design
    assert set(np.array(design.names)[design.column_roles == ColumnRole.LOWER_ORDER]) == expected


def simulate_wide_data(rng, column_count):
    """Return 40 training rows and 400 test rows, with two slopes of 1 and an R-squared of 1/3."""
    exog = np.column_stack([np.ones(440), rng.normal(size=(440, column_count))])
    endog = exog[:, 1] + exog[:, 2] + 2 * rng.normal(size=440)
    return endog[:40], exog[:40], endog[40:], exog[40:]


@pytest.mark.filterwarnings("ignore:The uncensored rows do not determine")
@pytest.mark.parametrize("family", ["linear", "censored", "system"])
@pytest.mark.parametrize("column_count", [30, 36, 80])
def test_wide_design_predicts_about_as_well_as_the_best_ridge(family, column_count):
    rng = np.random.default_rng(0)
    errors = np.zeros(2)
    for _ in range(10):
        endog, exog, test_endog, test_exog = simulate_wide_data(rng, column_count)
        if family == "censored":
            model = gmeest.CensoredGME(np.maximum(endog, -2), exog, lower=-2)
        elif family == "system":
            model = gmeest.SystemGME({"a": (endog, exog), "b": (test_endog[:40], exog)})
        else:
            model = GME(endog, exog)
        # The noise variance is 4, and the mean squared slope is 2 / column_count.
        penalty = np.diag([0, *[2 * column_count] * column_count])
        oracle_params = np.linalg.solve(exog.T @ exog + penalty, exog.T @ endog)
        params = np.array([model.fit().params[: column_count + 1], oracle_params])
        errors += np.mean((test_endog - params @ test_exog.T) ** 2, axis=1)
    assert errors[0] < 1.25 * errors[1]


@pytest.mark.filterwarnings("ignore:The data are separated")
def test_wide_logit_predicts_about_as_well_as_equal_odds():
    rng = np.random.default_rng(0)
    losses = []
    for _ in range(10):
        endog, exog, test_endog, test_exog = simulate_wide_data(rng, 30)
        log_odds = test_exog @ gmeest.ChoiceGME(1 * (endog > 0), exog).fit().params
        losses.append(np.logaddexp(0, -np.sign(test_endog) * log_odds).mean())
    assert np.mean(losses) < 1.15 * np.log(2)


@pytest.mark.parametrize("column_count", [25, 80])
def test_wide_design_intervals_cover_the_large_slopes(column_count):
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(40):
        intervals = GME(*simulate_wide_data(rng, column_count)[:2]).fit().conf_int().to_numpy()[1:3]
        is_covered.append((intervals[:, 0] <= 1) & (intervals[:, 1] >= 1))
    assert np.mean(is_covered) >= 0.92


def test_interval_covers_a_dominant_slope_with_more_columns_than_rows():
    rng = np.random.default_rng(0)
    for _ in range(5):
        exog = np.column_stack([np.ones(30), rng.normal(size=(30, 90))])
        exog[:, 2] = 0.8 * exog[:, 1] + 0.6 * exog[:, 2]
        endog = exog[:, 1] - 0.8 * exog[:, 2] + 0.3 * rng.normal(size=30)
        lower, upper = gmeest.GME(endog, exog).fit().conf_int().iloc[1]
        assert lower < 1 < upper


def test_balanced_experiment_takes_its_prior_variance_from_the_largest_coefficient():
    """All eigenvalues are equal, so rounding error alone would choose the principal directions."""
    rng = np.random.default_rng(0)
    factors = hadamard(64)[:, 1:16]
    units = rng.uniform(1, 3, 15)
    exog = np.column_stack([np.ones(64), factors * units + rng.normal(size=15)])
    endog = 1.5 * factors[:, 0] + rng.normal(size=64)
    ols = sm.OLS(endog, exog).fit()
    expected = ols.scale * (ols.tvalues[1] ** 2 - 2) / (2 * 64)
    assert expected > endog.var() / 4
    for _ in range(5):
        order = rng.permutation(64)
        support = GME(endog[order], exog[order]).fit().support
        np.testing.assert_allclose(support.var(axis=1, ddof=0).iloc[2:] * units[1:] ** 2, expected)
