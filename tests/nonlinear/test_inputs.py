"""What `NonlinearGME` reads, and what it says of bad input and of its search."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmeest
from gmeest import GMEError, GMEWarning, NonlinearGME
from tests.nonlinear.problems import CES_FORMULA, CES_OPTIONS, simulate_ces
from tests.support import reloaded

DATA = simulate_ces(25).assign(region=["north", "south"] * 12 + ["west"])
START = {"start": {"a": 1, "b": 1}}


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a * K**b + c", START, "Unknown name 'c'.*support or a start"),
        ("y ~ a * K", START, "'b'.*in no formula"),
        ("y ~ a * K^b", START, r"as \*\*"),
        ("y ~ a * exp(b * K)", START, "Write np.exp"),
        ("y ~ a * K**b", {}, "no parameters"),
        ("y ~ K * L", {"start": {"K": 1}}, "both a parameter and a column"),
        ("y / a ~ b * K", START, "left side"),
        ("a * K**b", START, "must have the form"),
        ("y ~ a * (K**b", START, "not a Python expression"),
        ("y ~ a * region + b", START, "region"),
        ("y ~ a + b * C(region)", START, "Compare a category with its levels"),
        pytest.param("y ~ a" + " + b * K" * 600, START, "more terms in one sum", id="long"),
        ("y ~ a if K > 1 else b", START, "np.where"),
        (["y ~ a * K", "y ~ b * L"], START, "same outcome"),
        (np.exp, START, r"NonlinearGME\(endog, exog, function\)"),
        ("y ~ a * K**b", {"start": [1, 1]}, "dict by the parameters' names"),
        ("y ~ a * K**b", {"start": {"a": 1, "b": np.nan}}, "'b' must be one finite number"),
        ("y ~ a * K**b", START | {"support": {"b": (2, 3)}}, r"'b' is 1, outside its support \(2, 3\)"),
        ("y ~ a * K**b", {"start": {"a": 1}, "support": {"b": (0, np.inf)}}, "'b'.*needs a value in start"),
        ("y ~ a * K**b", START | {"prior_mean": {"b": 1}}, "prior of 'b' needs a finite support"),
        ("y ~ a * K**b", START | {"error_support": {"z": 0}}, "Unknown equation"),
        ("y ~ a * K**b", START | {"n_starts": 0}, "n_starts must be"),
        ("y ~ a * K**b", {"support": {"a": (0, 1), "b": (0, 1)}, "constraints": "a + b = 3"}, "cannot hold"),
        ("y ~ a + np.log(K - b)", START, "start a=1, b=1, the equation of 'y' is not finite in row 2"),
        ("y ~ a * b * K + c", {"start": {"a": 1, "b": 2, "c": 0}}, "do not identify 'a', 'b':"),
        ("y ~ a * K + b * (K < 0)", START, "do not identify 'b':"),
    ],
)
def test_error_names_its_cause(formula, options, message):
    with pytest.raises(GMEError, match=message):
        NonlinearGME.from_formula(formula, DATA, **options).fit()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda params, exog: params["a"] * params["b"] * exog["K"], "do not identify '[ab]', '[ab]'"),
        (lambda params, exog: params["a"] * exog[["K", "L"]], r"25 rows and 1 outcomes.*\(25, 2\)"),
        (lambda params, exog: params["c"] * exog["K"], "Unknown parameter or column 'c'"),
        ("a * K", "must be callable"),
    ],
)
def test_error_of_a_function_names_its_cause(function, message):
    with pytest.raises(GMEError, match=message):
        NonlinearGME(DATA["y"], DATA[["K", "L"]], function, start={"a": 1, "b": 3}).fit()


def test_unidentified_parameters_on_supports_are_named():
    model = NonlinearGME.from_formula(
        "y ~ a * b * K + c", DATA, support={"a": (0, 3)}, start={"b": 1, "c": 0}
    )
    with pytest.warns(GMEWarning, match="do not identify 'a', 'b',"):
        results = model.fit()
    assert_allclose([results.params["a"], results.bse["a"]], [1.5, np.linspace(0, 3, 5).std()], rtol=1e-3)
    product = results.transform_params(lambda params: params["a"] * params["b"])
    assert_allclose(product.params, np.polyfit(DATA["K"], DATA["y"], 1)[0], rtol=1e-4)


def test_distinct_optima_are_reported_and_seeded():
    x = np.linspace(0, 6, 40)
    data = {"x": x, "y": np.sin(4 * x) + np.random.default_rng(0).normal(0, 0.1, 40)}
    model = NonlinearGME.from_formula("y ~ np.sin(w * x)", data, support={"w": (0, 5)})
    with pytest.warns(GMEWarning, match="different optima"):
        results = model.fit()
        repeated = model.fit()
    assert_allclose(results.params, 4, atol=0.02)
    optima = results.optima
    assert optima["start_count"].sum() == 8
    assert optima["excess_objective"].is_monotonic_increasing and optima["excess_objective"][1] > 20
    pd.testing.assert_frame_equal(repeated.starts, results.starts)
    pd.testing.assert_frame_equal(reloaded(results, remove_data=True).optima, optima)


def test_nonfinite_start_is_named_and_others_are_used():
    results = NonlinearGME.from_formula(
        "y ~ K * np.log(b)", DATA, support={"b": (0, 9)}, start={"b": 0}
    ).fit()
    assert results.starts["status"].tolist() == ["not finite"] + ["optimum 0"] * 7
    assert "not finite at 1 of the starts, such as b=0." in results.summary_notes()[-1]


def test_terms_of_the_data_keep_their_meaning_on_new_rows():
    def compute_saturation(values, rate):
        return 1 - np.exp(-rate * values)

    factors = [0.5]
    data = DATA.rename(columns={"L": "hours worked"}).assign(K=DATA["K"].mask(DATA.index == 3))
    formula = "np.log(y) ~ a * compute_saturation(Q('hours worked'), b)"
    formula += " + c * (K - K.mean()) / K.std() + d * factors[0] * (region == 'south')"
    start = {"a": 1, "b": 1, "c": 0, "d": 0.1}
    results = NonlinearGME.from_formula(formula, data, start=start, support={"d": (-1, 1)}, n_starts=1).fit()
    a, b, c, d = results.params
    expected = (
        a * compute_saturation(data["hours worked"], b) + c * (data["K"] - data["K"].mean()) / data["K"].std()
    )
    expected += d * factors[0] * (data["region"] == "south")
    assert results.n_dropped == 1
    assert_allclose(reloaded(results, remove_data=True).predict(data[:5]), expected[:5])


def test_number_in_the_scope_does_not_replace_a_forgotten_parameter():
    with pytest.raises(GMEError, match="Unknown name 'b'"):
        NonlinearGME.from_formula("y ~ a * K**b", DATA, start={"a": 1}, eval_env={"b": 0.5})


def test_function_of_arrays_for_a_system():
    def compute_means(params, x):
        return np.column_stack([params["a"] * x ** params["b"], params["b"] + 0 * x])

    expected = NonlinearGME.from_formula(["y ~ a * K**b", "L ~ b"], DATA, **START).fit()
    endog = DATA[["y", "L"]].to_numpy()
    exog = DATA["K"].to_numpy()
    results = (
        NonlinearGME(endog[:15], exog[:15], compute_means, **START).fit().update((endog[15:], exog[15:]))
    )
    assert_allclose([results.params, results.bse], [expected.params, expected.bse], rtol=1e-4)


def test_learning_path_ends_at_the_pooled_fit():
    path = gmeest.learn(CES_FORMULA, DATA, by=np.arange(25) % 2, model=NonlinearGME, **CES_OPTIONS)
    expected = NonlinearGME.from_formula(CES_FORMULA, DATA, **CES_OPTIONS).fit()
    assert_allclose(reloaded(path).results[-1].params, expected.params, rtol=1e-4)
