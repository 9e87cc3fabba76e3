"""`NonlinearGME` against certified values, SciPy's optimizers and the linear models."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special

import gmeest
from gmeest import NonlinearGME
from tests.nonlinear.problems import (
    CES_FORMULA,
    CES_OPTIONS,
    NIST_CASES,
    compute_ces,
    compute_divergence,
    simulate_ces,
)
from tests.support import reloaded

DATA = simulate_ces(25)
SUPPORTS = CES_OPTIONS["support"]
BOUNDS = [(1, 3), (0.1, 0.9), (0.001, 2)]


def fit_ces(data=DATA, **options):
    return NonlinearGME.from_formula(CES_FORMULA, data, **(CES_OPTIONS | options)).fit()


def compute_penalty(params):
    return sum(compute_divergence(params[name], interval) for name, interval in SUPPORTS.items())


def assert_same_fit(actual, expected, tolerance=1e-3):
    names = expected.params.index
    assert_allclose((actual.params - expected.params)[names] / expected.bse, 0, atol=tolerance)
    assert_allclose(actual.bse[names], expected.bse, rtol=tolerance)


@pytest.mark.parametrize("name", [name for name in NIST_CASES if name != "Bennett5"])
def test_nist_certified_values(name):
    """From the second start. The benchmark runs both, and Bennett5, which takes hundreds of iterations."""
    case = NIST_CASES[name]
    data = {"x": case["x"], "y": case["y"]}
    results = NonlinearGME.from_formula(case["formula"], data, start=case["starts"][1]).fit()
    standard_errors = pd.Series(case["bse"])
    assert_allclose((results.params - pd.Series(case["params"])) / standard_errors, 0, atol=1e-3)
    assert_allclose(results.bse / standard_errors, 1, rtol=1e-3)


def test_failed_start_is_retried_at_other_magnitudes():
    case = NIST_CASES["BoxBOD"]
    arguments = (case["formula"], {"x": case["x"], "y": case["y"]})
    results = NonlinearGME.from_formula(*arguments, start=case["starts"][0]).fit()
    assert_allclose(results.params, list(case["params"].values()), rtol=1e-4)
    with pytest.raises(gmeest.ConvergenceError, match=r"No start converged.*b2="):
        NonlinearGME.from_formula(*arguments, start=case["starts"][0], n_starts=1).fit()


def test_estimates_minimize_the_entropy_objective():
    def compute_objective(values):
        params = dict(zip("adr", values, strict=True))
        ssr = np.sum((DATA["y"].to_numpy() - compute_ces(params, columns)) ** 2)
        return (len(DATA) - 3) / 2 * np.log(ssr) + compute_penalty(params)

    columns = {name: DATA[name].to_numpy() for name in "KL"}
    expected = optimize.minimize(compute_objective, [2, 0.4, 0.5], bounds=BOUNDS, method="SLSQP", tol=1e-12).x
    results = fit_ces()
    assert_allclose(results.params, expected, atol=1e-4)
    assert_allclose((results.posterior * results.support).sum(axis=1), results.params)
    assert_allclose(results.scale, np.sum(results.resid**2) / 22)
    assert results.starts["status"].tolist() == ["optimum 0"] * 8


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC3", "cluster"])
def test_linear_formula_matches_weighted_least_squares(cov_type):
    data = DATA.assign(w=np.arange(25) % 4 + 1.0, g=np.arange(25) % 6)
    keywords = {"cov_type": cov_type, "cov_kwds": {"groups": data["g"]} if cov_type == "cluster" else None}
    expected = smf.wls("y ~ np.log(K) + L", data, weights=data["w"]).fit(**keywords)
    start = dict.fromkeys("abc", 0)
    results = NonlinearGME.from_formula("y ~ a + b * np.log(K) + c * L", data, start=start, weights="w")
    results = results.fit(**keywords)
    assert_allclose([results.params, results.bse], [expected.params, expected.bse], rtol=1e-6)
    assert_allclose(results.rsquared, expected.rsquared)
    assert_allclose(results.get_prediction(data[:3]).se_mean, expected.get_prediction(data[:3]).se_mean, 1e-6)


def test_normal_prior_matches_mixed_estimation():
    results = NonlinearGME.from_formula("y ~ b * K", DATA, prior_mean={"b": 1}, prior_sd={"b": 0.1}).fit()
    precision = DATA["K"] @ DATA["K"] / results.scale + 100
    assert_allclose(results.params["b"], (DATA["K"] @ DATA["y"] / results.scale + 100) / precision, rtol=1e-5)


def test_python_function_matches_formula():
    results = NonlinearGME(DATA["y"], DATA[["K", "L"]], compute_ces, **CES_OPTIONS, n_starts=2).fit()
    expected = fit_ces()
    assert_same_fit(results, expected)
    assert_allclose(reloaded(results).predict(DATA[:3]), expected.fittedvalues[:3], rtol=1e-5)
    assert_allclose(results.get_margeff().summary_frame(), expected.get_margeff().summary_frame(), 1e-3, 1e-9)


@pytest.mark.parametrize(
    "expression",
    [
        "a * special.ndtr(b * K)",
        "a * np.tanh(K / b) + np.sqrt(b) * np.log1p(a * L) - np.expm1(-b) * np.arctan(a)",
        "np.where(K > 1, a * np.sin(b * K), np.cos(a) * L) + abs(a - 9) ** 2",
        "np.maximum(a * K, b * L) - np.minimum(a * K, b * L) / 3 + b * (K > a) + b * (L > a / 2)",
        "a * (np.floor(K) / b) ** 0.5",
        "a * K / np.mean(K**b)",
    ],
)
def test_jacobian_matches_finite_differences(expression):
    model = NonlinearGME.from_formula(f"y ~ {expression}", DATA, start={"a": 1, "b": 1})
    namespace = {"np": np, "special": special, **DATA}
    expected = optimize.approx_fprime(
        [1.3, 0.7], lambda values: np.asarray(eval(expression, namespace | {"a": values[0], "b": values[1]}))
    )
    jacobian = model.model_family.function.linearize(np.array([[1.3, 0.7]]), model.exog)[1]
    assert_allclose(jacobian[0, :, 0], expected, atol=1e-5)


def test_restrictions_match_substitution():
    expected = NonlinearGME.from_formula("y ~ a * K**b * L**(1 - b)", DATA, start={"a": 1, "b": 0}).fit()
    start = {"a": 1, "b": 0, "c": 0}
    assert_same_fit(
        NonlinearGME.from_formula("y ~ a * K**b * L**c", DATA, start=start, constraints="b + c = 1").fit(),
        expected,
    )
    formulas = {"y": "y ~ a * K**b * L**c", "returns": "1 ~ b + c"}
    results = NonlinearGME.from_formula(formulas, DATA, start=start, error_support={"returns": 0}).fit()
    assert_same_fit(results, expected)
    with pytest.raises(gmeest.GMEError, match="error_support=0"):
        results.update(DATA, "auto")
    bounded = NonlinearGME.from_formula(
        "y ~ a * K**b", DATA, start={"a": 1, "b": 2}, support={"b": (1, np.inf)}
    )
    assert_allclose(bounded.fit().params, [DATA["K"] @ DATA["y"] / (DATA["K"] @ DATA["K"]), 1], rtol=1e-5)


def test_restriction_far_from_the_start():
    results = NonlinearGME.from_formula("y ~ a * K", DATA, start={"a": 1}, constraints="a >= 5e7").fit()
    assert results.params["a"] == 5e7


def test_exact_equations_match_constrained_optimizer():
    data = DATA[2:4].assign(y=compute_ces({"a": 2, "d": 0.3, "r": 1.5}, DATA[2:4]))
    constraint = {
        "type": "eq",
        "fun": lambda v: compute_ces(dict(zip("adr", v, strict=True)), data) - data["y"],
    }
    expected = optimize.minimize(
        lambda values: compute_penalty(dict(zip("adr", values, strict=True))),
        [2, 0.3, 1.5],
        constraints=constraint,
        tol=1e-12,
    )
    results = fit_ces(data, error_support=0)
    assert_allclose(results.params, expected.x, rtol=1e-3)
    assert_allclose(results.resid, 0, atol=1e-9)
    assert_allclose(results.get_prediction().se_mean, 0, atol=1e-5)
    assert results.bse["r"] > 0.5
    with pytest.raises(gmeest.InfeasibleError, match=r"exact equations.*'y' in row"):
        fit_ces(DATA[:6], error_support=0, n_starts=2)


def test_fewer_rows_than_parameters():
    def compute_objective(values):
        params = dict(zip("adr", values, strict=True))
        residuals = data["y"] - compute_ces(params, data)
        return residuals @ residuals / data["y"].var() / 2 + compute_penalty(params)

    data = DATA[:2]
    results = fit_ces(data)
    expected = optimize.minimize(compute_objective, [2, 0.4, 0.5], bounds=BOUNDS, method="SLSQP", tol=1e-12).x
    assert_allclose(results.params, expected, rtol=1e-3)
    assert results.unidentified == ["a", "d", "r"]
    assert "outcome's own variance" in " ".join(results.summary_notes())


def simulate_system(row_count):
    rng = np.random.default_rng(1)
    x, z, first, second = rng.normal(size=(4, row_count))
    return pd.DataFrame(
        {"x": x, "z": z, "u": np.exp(0.5 * x) + first / 4, "v": 1 + z / 2 + first + second / 2}
    )


SYSTEM = {"u": "u ~ a * np.exp(b * x)", "v": "v ~ c + b * z"}


def test_iterated_system_is_maximum_likelihood():
    def compute_log_determinant(values):
        a, b, c = values
        residuals = np.array([data["u"] - a * np.exp(b * data["x"]), data["v"] - c - b * data["z"]])
        return np.linalg.slogdet(residuals @ residuals.T)[1]

    data = simulate_system(60)
    expected = optimize.minimize(compute_log_determinant, [1, 0.5, 1], tol=1e-9).x
    start = dict.fromkeys("abc", 0)
    results = NonlinearGME.from_formula(SYSTEM, data, start=start, iterate=True).fit()
    assert_allclose(results.params, expected, rtol=1e-4)
    assert_allclose(results.sigma, results.resid.T @ results.resid / 58.5)
    assert_same_fit(NonlinearGME.from_formula(SYSTEM, data, start=start).fit(), results, tolerance=0.1)
    assert_allclose(results.get_robustcov_results("jackknife").bse, results.get_robustcov_results().bse, 0.15)


def test_iteration_raises_if_the_covariance_collapses():
    model = NonlinearGME.from_formula(SYSTEM, simulate_system(3), start=dict.fromkeys("abc", 0), iterate=True)
    with pytest.raises(gmeest.ConvergenceError, match="became singular"):
        model.fit()


def test_shares_that_add_up_match_the_system_without_one():
    rng = np.random.default_rng(2)
    x = rng.normal(size=40)
    shares = special.softmax(np.outer(x, [0.5, -0.3, 0]), axis=1) + rng.normal(0, 0.03, (40, 3)) @ (
        np.eye(3) - 1 / 3
    )
    data = pd.DataFrame(shares, columns=list("uvw")).assign(x=x)
    total = "(np.exp(a * x) + np.exp(b * x) + 1)"
    formulas = [f"u ~ np.exp(a * x) / {total}", f"v ~ np.exp(b * x) / {total}", f"w ~ 1 / {total}"]
    results, *others = (
        NonlinearGME.from_formula(subset, data, start={"a": 0, "b": 0}, iterate=True).fit()
        for subset in (formulas, formulas[:2], formulas[1:])
    )
    for other in others:
        assert_same_fit(other, results, tolerance=0.01)
    assert_allclose(results.fittedvalues, special.softmax(np.outer(x, [*results.params, 0]), axis=1))


@pytest.mark.parametrize("formula", [SYSTEM["u"], SYSTEM], ids=["equation", "system"])
def test_chain_without_rows_is_near_the_pooled_fit(formula):
    data = simulate_system(400)
    options = {"support": {"b": (-2, 2)}, "start": dict.fromkeys("ac" if formula is SYSTEM else "a", 1)}
    first = reloaded(NonlinearGME.from_formula(formula, data[:200], **options).fit(), remove_data=True)
    assert_same_fit(first.update(data[200:]), NonlinearGME.from_formula(formula, data, **options).fit(), 0.15)


def test_chain_without_rows_raises_if_its_linearization_fails():
    data = simulate_system(400)
    first = NonlinearGME.from_formula(SYSTEM["u"], data[:30], start={"a": 1, "b": 0}).fit()
    first.remove_data()
    with pytest.raises(gmeest.GMEError, match="no longer stands"):
        first.update(data[30:].assign(u=4 * np.exp(-data["x"])))


@pytest.mark.parametrize("sample_size", [1, 20])
def test_automatic_memory_matches_the_linear_model(sample_size):
    data = simulate_system(40 + 5 * sample_size)
    samples = np.maximum((np.arange(len(data)) - 40) // sample_size, -1)
    options = {"by": samples, "memory": "auto", "progress": False}
    expected = gmeest.learn("u ~ x", data, **options).results[-1]
    path = gmeest.learn("u ~ a + b * x", data, model=NonlinearGME, start={"a": 0, "b": 0}, **options)
    assert_allclose((path.results[-1].params.to_numpy() - expected.params) / expected.bse, 0, atol=0.25)
    assert_allclose(path.results[-1].bse, expected.bse, rtol=0.25)


def test_large_sample_matches_curve_fit():
    data = simulate_ces(20_000)
    expected, covariance = optimize.curve_fit(
        lambda _, a, d, r: compute_ces({"a": a, "d": d, "r": r}, data), None, data["y"], [1, 0.5, 1]
    )
    results = fit_ces(data)
    assert_allclose((results.params - expected) / results.bse, 0, atol=0.01)
    assert_allclose(results.bse, np.sqrt(np.diag(covariance)), rtol=1e-3)


def test_large_sample_with_a_function_tied_to_its_rows():
    x = np.random.default_rng(0).random(20_000)
    trend = np.linspace(0, 1, len(x))
    results = NonlinearGME(2 * x + trend, x, lambda params, x: params["a"] * x + trend, start={"a": 1}).fit()
    assert_allclose(results.params, 2)


def test_earlier_results_as_prior():
    first = fit_ces(DATA[:12])
    results = NonlinearGME.from_formula(CES_FORMULA, DATA[12:], prior=first).fit()
    assert_allclose(results.prior.loc[["d", "r"]], first.posterior.loc[["d", "r"]])
    assert_same_fit(results, first.update(DATA[12:], memory=0))
    assert_same_fit(
        NonlinearGME.from_formula(CES_FORMULA, DATA[:12], support=first.regularization).fit(), first
    )


def test_sensitivity_holds_the_variance_fixed():
    def compute_objective(value):
        residuals = DATA["y"] - 2 * DATA["K"] ** value
        return residuals @ residuals / results.scale / 2 + compute_divergence(value, (0.75, 1.25))

    results = NonlinearGME.from_formula("y ~ 2 * K**b", DATA, support={"b": (0, 2)}).fit()
    expected = optimize.minimize_scalar(compute_objective, bounds=(0.7501, 1.2)).x
    assert_allclose(results.sensitivity(widths=[0.25])["estimate"], expected, rtol=1e-3)


def test_marginal_effects_match_the_closed_form():
    results = NonlinearGME.from_formula(
        "y ~ a * np.exp(b * np.log(K)) * L**c", DATA, start=dict.fromkeys("abc", 1)
    )
    results = results.fit()
    effects = results.get_margeff(method="eyex")
    assert_allclose([effects.margeff, effects.margeff_se], [results.params[1:], results.bse[1:]], rtol=1e-5)
