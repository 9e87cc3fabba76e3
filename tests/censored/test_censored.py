"""CensoredGME against SAS, a plain Tobit, cvxpy and quadrature."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from gmeest import CensoredGME, GMEError, GMEWarning, InfeasibleError, LearningStudy, learn
from tests.classical import fit_tobit
from tests.support import FORMULA, TRUTH, build_design, reloaded, simulate_regression

REFERENCE = Path(__file__).parents[1] / "reference"


def load_reference(name):
    return pd.read_csv(REFERENCE / f"{name}.csv"), json.loads((REFERENCE / f"{name}.json").read_text())


def simulate_censored(n=200, lower=0.0, upper=None, **options):
    data = simulate_regression(n, **options)
    return data.assign(y=(data["y"] - 1).clip(lower, upper), w=1 + np.arange(n) % 3)


def fit_model(data, formula=FORMULA, **options):
    return CensoredGME.from_formula(formula, data, **options).fit()


def compute_distance(actual, expected):
    """Return the largest difference of the estimates, in the standard errors of ``expected``."""
    return ((actual.params - expected.params) / expected.bse).abs().max()


def test_sas_tobit():
    data, case = load_reference("sas_tobit")
    params = pd.Series(case["params"])
    errors = pd.Series(case["bse"])
    beta, covariance, sigma = fit_tobit(
        data["y"].to_numpy(), np.column_stack([np.ones(len(data)), data["x"]])
    )
    actual = [*beta, *np.sqrt(np.diag(covariance))[:2], sigma]
    assert_allclose(actual, [*params, *errors, case["sigma"]], atol=case["atol_classical"])
    results = fit_model(data, case["formula"], **case["options"])
    assert ((results.params - params) / errors).abs().max() < case["default_within_se"]
    assert_allclose([*results.bse, results.sigma], [*errors, case["sigma"]], rtol=0.01)


def test_sas_inequality():
    data, case = load_reference("sas_censored")
    with pytest.raises(InfeasibleError, match="error support"):
        fit_model(data, case["formula"], **case["options"])
    options = case["options"] | case["ours"]["options"]
    expected = pd.Series(case["ours"]["params"])
    results = fit_model(data, case["formula"], **options)
    assert_allclose(results.params, expected, rtol=case["ours"]["rtol"])
    assert "inconsistent" in str(reloaded(results).summary())
    mirrored = fit_model(data.assign(y=-data["y"]), case["formula"], **options | {"lower": None, "upper": 0})
    assert_allclose(mirrored.params, -results.params)
    with pytest.raises(GMEError, match="pooled rows"):
        results.update(data)


def test_the_inequality_estimator_attenuates_slopes():
    data = simulate_censored(4000)
    results = fit_model(data, estimator="inequality")
    assert_allclose(results.params[1:] / TRUTH[1:], 0.6, atol=0.12)
    for cov_type, keywords in (("HC1", {}), ("jackknife", {})):
        assert_allclose(
            results.get_robustcov_results(cov_type, **keywords).bse[1:], results.bse[1:], rtol=0.25
        )


@pytest.mark.parametrize("limits", [{}, {"upper": 1.0}, {"lower": -np.inf, "upper": 0.5}])
def test_large_samples_give_tobit(limits):
    data = simulate_censored(20_000, **limits)
    results = fit_model(data, **({"lower": 0} | limits))
    beta, covariance, sigma = fit_tobit(data["y"].to_numpy(), build_design(data), **limits)
    errors = np.sqrt(np.diag(covariance))
    assert np.abs((np.append(results.params, results.sigma) - [*beta, sigma]) / errors).max() < 0.1
    assert_allclose([*results.bse, results.sigma_se], errors, rtol=0.01)
    assert results.n_censored.sum() == data["y"].isin([limits.get("lower", 0), limits.get("upper")]).sum()


def compute_log_likelihoods(data, beta, sigma):
    mean = build_design(data) @ beta
    return np.where(
        data["y"] > 0, stats.norm.logpdf(data["y"], mean, sigma), stats.norm.logcdf(0, mean, sigma)
    )


def test_given_supports_and_restrictions_solve_the_stated_program():
    data = simulate_censored(40)
    results = fit_model(data, support=(-1.5, 1.5), n_points=2, constraints="x1 + x2 = 0.5")

    def compute_objective(beta):
        probabilities = (1 + np.outer([-1, 1], beta) / 1.5) / 2
        return (probabilities * np.log(probabilities)).sum() - compute_log_likelihoods(
            data, beta, results.sigma
        ).sum()

    constraint = {"type": "eq", "fun": lambda beta: beta[1] + beta[2] - 0.5}
    actual = optimize.minimize(
        compute_objective, np.zeros(4), bounds=[(-1.4, 1.4)] * 4, constraints=constraint, tol=1e-12
    )
    assert_allclose(results.params, actual.x, atol=1e-5)
    assert_allclose(results.llf, compute_log_likelihoods(data, results.params, results.sigma).sum())


def test_the_sandwich_is_that_of_the_likelihood_with_sigma():
    data = simulate_censored(3000, noise=np.linspace(0.2, 2, 3000))
    beta, covariance, sigma = fit_tobit(data["y"].to_numpy(), build_design(data))
    scores = optimize.approx_fprime([*beta, sigma], lambda p: compute_log_likelihoods(data, p[:-1], p[-1]))
    expected = np.sqrt(np.diag(covariance @ scores.T @ scores @ covariance))[:-1]
    results = fit_model(data)
    assert_allclose(results.get_robustcov_results("HC0").bse, expected, rtol=0.01)
    assert_allclose(results.get_robustcov_results("HC1").bse, expected, rtol=0.01)
    assert_allclose(results.get_robustcov_results("jackknife").bse, expected, rtol=0.02)


def test_weights():
    data = simulate_censored(100)
    repeated = data.loc[data.index.repeat(data["w"])]
    for name in ("params", "bse", "sigma"):
        assert_allclose(
            getattr(fit_model(data, freq_weights="w"), name), getattr(fit_model(repeated), name), rtol=1e-6
        )
    data = simulate_censored(6000).assign(w=lambda data: data["w"] ** 4)
    results = fit_model(data, weights="w")
    beta = fit_tobit(data["y"].to_numpy(), build_design(data), weights=data["w"].to_numpy())[0]
    assert ((results.params - beta) / results.bse).abs().max() < 0.1
    assert_allclose(results.bse, results.get_robustcov_results("HC0").bse, rtol=0.08)


def test_predictions_are_integrals():
    data = simulate_censored(upper=1.0)
    results = fit_model(data, lower=0, upper=1)
    distribution = stats.norm(results.predict(data[:1]).item(), results.sigma)
    assert_allclose(results.predict(data[:1], which="prob"), distribution.cdf(1) - distribution.cdf(0))
    expected = distribution.expect(lambda y: y, lb=0, ub=1) + distribution.sf(1)
    assert_allclose(results.predict(which="observed")[0], expected)
    assert_allclose(
        results.predict(data[:1], which="observed", lower=-np.inf, upper=np.inf), distribution.mean()
    )


@pytest.mark.parametrize("which", ["observed", "prob", "latent"])
@pytest.mark.parametrize("dummy", [False, True])
def test_marginal_effects_by_differences(which, dummy):
    data = simulate_censored(3000, upper=1.5).assign(x1=lambda data: 1.0 * (data["x1"] > 0))
    x = build_design(data)
    effects = fit_model(data, lower=0, upper=1.5).get_margeff(which, dummy=dummy)
    beta, covariance, sigma = fit_tobit(data["y"].to_numpy(), x, upper=1.5)

    def compute_response(mean, sigma):
        def compute_mean_excess(limit):
            return (mean - limit) * stats.norm.cdf((mean - limit) / sigma) + sigma**2 * stats.norm.pdf(
                limit, mean, sigma
            )

        mass_between = stats.norm.cdf(1.5, mean, sigma) - stats.norm.cdf(0, mean, sigma)
        return {
            "observed": compute_mean_excess(0) - compute_mean_excess(1.5),
            "prob": mass_between,
            "latent": mean,
        }[which].mean()

    def compute_effect(p):
        mean = x @ p[:-1]
        lower_step, upper_step = (-x[:, 1], 1 - x[:, 1]) if dummy else (-1e-3, 1e-3)
        return (
            compute_response(mean + upper_step * p[1], p[-1])
            - compute_response(mean + lower_step * p[1], p[-1])
        ) / np.mean(upper_step - lower_step)

    gradient = optimize.approx_fprime([*beta, sigma], compute_effect, 1e-5)
    assert_allclose(effects.margeff["x1"], compute_effect(np.append(beta, sigma)), rtol=0.01)
    assert_allclose(effects.margeff_se["x1"] ** 2, gradient @ covariance @ gradient, rtol=0.02)


def test_limits_by_row():
    data = simulate_regression(3000).assign(cap=lambda data: np.where(data["g"] == 0, np.inf, data["g"] / 4))
    data = data.assign(y=np.minimum(data["y"], data["cap"]))
    from_column = fit_model(data, lower=None, upper="cap")
    from_array = fit_model(data, lower=None, upper=data["cap"].to_numpy())
    beta = fit_tobit(data["y"].to_numpy(), build_design(data), -np.inf, data["cap"].to_numpy())[0]
    assert ((from_column.params - beta) / from_column.bse).abs().max() < 0.1
    assert_allclose(from_array.params, from_column.params)
    new = data[:9].assign(cap=lambda data: data["cap"].mask(data.index == 3))
    expected = from_column.predict(which="observed")[:9].mask(new.index == 3)
    assert_allclose(reloaded(from_column, remove_data=True).predict(new, which="observed"), expected)
    assert_allclose(from_array.predict(new, which="observed", upper=new["cap"]), expected)
    assert from_column.update(new).n_dropped == 1
    for call in (lambda: from_array.predict(new, which="prob"), lambda: from_array.update(new)):
        with pytest.raises(GMEError, match="need upper"):
            call()


def test_a_limit_in_single_precision_is_still_the_limit():
    data = simulate_censored(lower=np.log(1.3))
    rounded = data.astype({"y": "float32"})
    assert_allclose(
        fit_model(rounded, lower=np.log(1.3)).params, fit_model(data, lower=np.log(1.3)).params, atol=1e-5
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e9, 0), (1e-9, 0), (1, 1e9)])
def test_fit_is_invariant_to_units_and_reference_levels(scale, shift):
    data = simulate_censored(60)
    first = fit_model(data, "y ~ x1 + x2 + C(w)")
    transformed = data.assign(y=data["y"] * scale + shift, x1=data["x1"] * 1e-6, x2=data["x2"] + 2000)
    second = fit_model(transformed, "y ~ x1 + x2 + C(w, Treatment(3))", lower=shift)
    assert_allclose((second.predict() - shift) / scale, first.predict(), atol=1e-3)
    assert_allclose([second.sigma / scale, second.bse["x2"] / scale], [first.sigma, first.bse["x2"]], 1e-3)


@pytest.mark.parametrize("noise", [1e-5, 0.0])
def test_a_strong_signal_is_not_shrunk(noise):
    results = fit_model(simulate_censored(50, noise=noise))
    assert_allclose(results.params[1:], TRUTH[1:], atol=2e-5)
    assert results.sigma < 2e-5


@pytest.mark.filterwarnings("ignore:The uncensored rows")
def test_unidentified_coefficients_have_large_standard_errors():
    data = simulate_censored(60)
    rng = np.random.default_rng(0)
    duplicated = fit_model(data.assign(c=data["x1"]), FORMULA + " + c")
    assert duplicated.bse["x1"] > 2 * fit_model(data).bse["x1"]
    wide = CensoredGME(data["y"][:8], rng.normal(size=(8, 20))).fit()
    assert (wide.bse > np.abs(wide.params)).all()
    singleton = fit_model(data.assign(y=np.where(data.index == 0, 1.0, 0.0)))
    assert (singleton.pvalues > 0.05).all()


def test_a_category_that_is_all_censored():
    data = simulate_censored(80).assign(y=lambda data: data["y"] * (data["g"] != 3))
    with pytest.warns(GMEWarning, match=r"do not determine 'C\(g\)\[T.3\]',"):
        results = fit_model(data, "y ~ x1 + C(g)")
    assert -8 < results.params["C(g)[T.3]"] < -2
    assert results.bse["C(g)[T.3]"] > 3 * results.bse["C(g)[T.2]"]
    assert results.get_robustcov_results("jackknife").bse["C(g)[T.3]"] > 0.7 * results.bse["C(g)[T.3]"]


@pytest.mark.parametrize("estimator", ["tobit", "inequality"])
def test_reused_supports_give_the_same_fit(estimator):
    data = simulate_censored(80)
    formula = "y ~ x1 + x2 + C(g)"
    first = fit_model(data, formula, estimator=estimator)
    refitted = fit_model(data, formula, estimator=estimator, support=first.support)
    assert compute_distance(refitted, first) < 1e-4
    assert compute_distance(reloaded(refitted).model.fit(), first) < 1e-4


@pytest.mark.parametrize("estimator", ["tobit", "inequality"])
def test_regularization_as_support_reproduces_fit_on_reordered_rows(estimator):
    data = simulate_censored(80)
    options = {"estimator": estimator, "weights": "w"}
    errors = {"error_support": 8, "censored_error_support": 12} if estimator == "inequality" else {}
    expected = fit_model(data, **options, **errors)
    actual = fit_model(data[::-1], support=reloaded(expected).regularization, **options)
    assert compute_distance(actual, expected) < 1e-4
    assert_allclose([*actual.bse, actual.sigma], [*expected.bse, expected.sigma], rtol=1e-4)


def test_likelihood_statistics_are_those_of_a_plain_tobit():
    data = simulate_censored(3000, upper=2.0)
    results = fit_model(data, lower=0, upper=2.0)
    y = data["y"].to_numpy()
    x = build_design(data)
    log_likelihoods = []
    for columns in (x, x[:, :1]):
        beta, _, sigma = fit_tobit(y, columns, upper=2.0)
        distribution = stats.norm(columns @ beta, sigma)
        log_likelihoods.append(
            np.select(
                [y == 0, y == 2], [distribution.logcdf(y), distribution.logsf(y)], distribution.logpdf(y)
            ).sum()
        )
    assert_allclose(results.llnull, log_likelihoods[1], atol=1e-4)
    k = x.shape[1] + 1
    expected = (
        2 * (log_likelihoods[0] - log_likelihoods[1]),
        2 * k - 2 * log_likelihoods[0],
        k * np.log(3000) - 2 * log_likelihoods[0],
    )
    assert_allclose([results.llr, results.aic, results.bic], expected, atol=0.05)
    weak = fit_model(data, "y ~ C(w)", lower=0, upper=2.0)
    assert_allclose(weak.llr_pvalue, stats.chi2.sf(weak.llr, 2))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": 0}, {}, "Every row of 'y' is censored"),
        ({}, {"lower": 0.5}, "beyond its lower limit .* row"),
        ({}, {"upper": 1}, "beyond its upper limit"),
        ({}, {"lower": 0, "upper": -1}, "lower must be below upper"),
        ({}, {"lower": np.nan}, "NaN"),
        ({}, {"lower": "flor"}, "flor"),
        ({"cap": "high"}, {"upper": "cap"}, "upper must be numbers"),
        ({}, {"left": 0}, "Did you mean 'lower'"),
        ({}, {"error_support": 5}, "Only estimator='inequality'"),
    ],
)
def test_invalid_input_raises(change, options, message):
    with pytest.raises(GMEError, match=message):
        fit_model(simulate_censored(40).assign(**change), **options)


def test_chains():
    data = simulate_censored(3000)
    pooled = fit_model(data)
    results = fit_model(data[:1000])
    for start in (1000, 2000):
        results = reloaded(results, remove_data=True).update(data[start : start + 1000])
    assert compute_distance(results, pooled) < 0.1
    assert_allclose([*results.bse, results.sigma], [*pooled.bse, pooled.sigma], rtol=0.02)
    ordered = data.sort_values("y", ascending=False)
    assert (
        compute_distance(fit_model(ordered[:1000]).update(ordered[1000:2000]).update(ordered[2000:]), pooled)
        < 0.05
    )
    with pytest.raises(GMEError, match="Keep the rows"):
        reloaded(fit_model(ordered[:1600]), remove_data=True).update(ordered[1600:].assign(x1=3.0))
    discounted = results.update(ordered[-20:], memory=0).update(ordered[-20:], memory=0)
    assert np.isfinite([*discounted.params, *discounted.bse, discounted.sigma]).all()


def test_chain_without_rows_raises_when_large_outcomes_come_last():
    ordered = simulate_censored(3000).sort_values("y", ascending=False)
    first = reloaded(fit_model(ordered[1200:]), remove_data=True)
    with pytest.raises(GMEError, match="Keep the rows"):
        first.update(ordered[:1200])


def test_chain_matches_pooled_fit_when_only_sigma_changes():
    first = simulate_censored(10_000)
    second = simulate_censored(10_000, noise=3.0, seed=1)
    assert (
        compute_distance(
            fit_model(first).update(second), fit_model(pd.concat([first, second], ignore_index=True))
        )
        < 0.02
    )


def test_chain_without_rows_counts_censored_rows():
    data = simulate_censored(400, upper=1.5)
    results = reloaded(fit_model(data[:200], lower=0, upper=1.5), remove_data=True).update(
        data[200:], memory=0.5
    )
    assert results.n_censored.tolist() == [(data["y"] == 0).sum(), (data["y"] == 1.5).sum()]


def test_paths_and_studies():
    data = simulate_censored(600).assign(floor=0.0)
    path = learn(FORMULA, data, by=np.arange(600) // 200, model=CensoredGME, lower="floor")
    assert compute_distance(path.results[-1], fit_model(data)) < 0.1
    table = LearningStudy(FORMULA, data, samples=4, model=CensoredGME).run(reps=40, rng=0).table
    errors = table.query("sample == 4 and term == 'x1'").set_index("learner")["mse"]
    assert errors["full memory"] < min(errors["stand-alone GME"], errors["pooled OLS"]) / 2


def test_too_many_coefficients_raise():
    with pytest.raises(GMEError, match="limited to 2,000"):
        CensoredGME(np.arange(3.0), np.ones((3, 20_000)))
