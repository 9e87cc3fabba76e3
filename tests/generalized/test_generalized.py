"""`GeneralizedLinearGME` against statsmodels' GLM, and crossed with the features that it inherits."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess

import gmeest
from gmeest import GeneralizedLinearGME, GMEError
from gmeest.generalized.distribution import Distribution

families = sm.families
links = families.links
POISSON = families.Poisson()
FORMULA = "count ~ x1 + x2 + g"
CASES = {
    "poisson": ("count", POISSON),
    "negative_binomial": ("count", families.NegativeBinomial(alpha=0.5)),
    "tweedie": ("count", families.Tweedie(var_power=1.5)),
    "poisson_sqrt": ("count", families.Poisson(links.Sqrt())),
    "logit": ("binary", families.Binomial()),
    "probit": ("binary", families.Binomial(links.Probit())),
    "cloglog": ("binary", families.Binomial(links.CLogLog())),
    "fractional": ("fraction", families.Binomial()),
    "gamma_log": ("cost", families.Gamma(links.Log())),
    "gamma_inverse": ("cost", families.Gamma()),
    "inverse_gaussian": ("cost", families.InverseGaussian(links.Log())),
    "gaussian": ("cost", families.Gaussian()),
}


def simulate(row_count, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(-1.7, 1.7, (row_count, 2)), columns=["x1", "x2"])
    frame["g"] = rng.choice(list("abc"), row_count)
    frame["years"] = rng.uniform(0.5, 3, row_count)
    frame["cluster"] = np.arange(row_count) % 40
    index = 0.3 * frame.x1 - 0.2 * frame.x2 + 0.3 * (frame.g == "b")
    probability = 1 / (1 + np.exp(-index))
    return frame.assign(
        count=rng.poisson(frame.years * np.exp(1 + index) * rng.gamma(2, 0.5, row_count)),
        binary=rng.binomial(1, probability),
        fraction=rng.beta(10 * probability, 10 * (1 - probability)),
        cost=1e4 * rng.gamma(5, np.exp(index / 2) / 5),
    )


@pytest.fixture(scope="module")
def frame():
    return simulate(4000)


def fit_poisson(data, formula=FORMULA, **options):
    return GeneralizedLinearGME.from_formula(formula, data, family=POISSON, **options).fit()


def assert_within_errors(results, expected, tolerance):
    assert (np.abs(results.params - expected.params) / expected.bse).max() < tolerance


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize("case", CASES)
def test_large_samples_match_statsmodels(case, frame):
    outcome, family = CASES[case]
    formula = f"{outcome} ~ x1 + x2 + g"
    results = GeneralizedLinearGME.from_formula(formula, frame, family=family).fit()
    expected = smf.glm(formula, frame, family=family).fit(
        cov_type="nonrobust" if outcome == "binary" else "HC0"
    )
    assert_within_errors(results, expected, 0.1)
    assert_allclose(results.bse, expected.bse, rtol=0.06)
    assert_allclose(results.deviance, expected.deviance, rtol=1e-4)
    assert_allclose(results.null_deviance, expected.null_deviance, rtol=1e-6)
    assert_allclose(results.fittedvalues, expected.fittedvalues, rtol=5e-3)
    assert family.__class__.__name__ in str(results.summary())


@pytest.mark.parametrize(
    ("link", "errors"),
    [
        (links.Logit(), stats.logistic),
        (links.Probit(), stats.norm),
        (links.CLogLog(), stats.gumbel_l),
        (links.LogLog(), stats.gumbel_r),
    ],
)
def test_mispredicted_rows_in_the_tails_keep_their_influence(link, errors):
    """One failure has a fitted probability that rounds to one, or would if it were ignored."""
    rng = np.random.default_rng(0)
    exog = sm.add_constant(np.append(rng.normal(size=3000), 50.0))
    endog = np.append(exog[:-1, 1] > errors.rvs(size=3000, random_state=rng), 0.0)

    def compute_loss(params):
        index = exog @ params
        return -np.where(endog == 1, errors.logcdf(index), errors.logsf(index)).sum()

    expected = optimize.minimize(compute_loss, [0.0, 0.0], method="Nelder-Mead", options={"xatol": 1e-6})
    results = GeneralizedLinearGME(endog, exog, family=families.Binomial(link), support=1e3).fit()
    assert (np.abs(results.params - expected.x) < 0.01 * results.bse).all()
    assert_allclose([results.llf, -results.deviance / 2], -compute_loss(results.params), rtol=1e-9)
    assert_allclose(results.bse**2, np.diag(np.linalg.inv(approx_hess(expected.x, compute_loss))), rtol=0.05)


@pytest.mark.parametrize("case", ["negative_binomial", "tweedie", "fractional", "gamma_log"])
def test_expansion_matches_differences_of_the_deviance(case, frame):
    outcome, family = CASES[case]
    endog = frame[outcome].to_numpy()[:50]
    index = family.link(endog.mean()) + np.linspace(-2, 2, 50)
    below, center, above = (
        family.resid_dev(endog, family.fitted(index + step)) ** 2 for step in (-1e-3, 0, 1e-3)
    )
    values, scores, curvatures = Distribution.from_family(family).expand_deviance(endog, index)
    assert_allclose(values, center / 2, rtol=1e-7)
    assert_allclose(scores, (below - above) / 4e-3, rtol=1e-4)
    assert_allclose(curvatures, (below - 2 * center + above) / 2e-6, rtol=1e-4)


@pytest.mark.parametrize("case", ["negative_binomial", "gamma_log"])
def test_grossly_overpredicted_row_keeps_its_influence(case, frame):
    outcome, family = CASES[case]
    data = frame.assign(
        x1=frame["x1"].mask(frame.index == 0, 500.0), copies=np.where(frame.index == 0, 1, 10)
    )
    options = {"family": family, "support": 1e3, "freq_weights": "copies"}
    results = GeneralizedLinearGME.from_formula(f"{outcome} ~ x1", data, **options).fit()
    means = results.fittedvalues
    assert means[0] > 1e16 * data[outcome].max()
    quasi_scores = data["copies"] * (data[outcome] - means) * means / family.variance(means)
    assert_allclose(quasi_scores @ results.model.exog, 0, atol=0.01)


def test_outcome_with_a_tiny_fitted_mean_does_not_shrink_the_slopes():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.append(rng.uniform(0, 3, 1000), 30.0)})
    data["y"] = np.append(rng.poisson(np.exp(3 - data["x"][:-1])), 1)
    expected = smf.glm("y ~ x", data, family=POISSON).fit(cov_type="HC0")
    results = fit_poisson(data, "y ~ x")
    assert results.scale > 1e6
    assert_within_errors(results, expected, 0.5)
    assert (results.bse / expected.bse).between(1, 1.5).all()


def test_exposure_statistics_and_predictions_match_statsmodels(frame):
    results = fit_poisson(frame, exposure="years")
    expected = smf.glm(FORMULA, frame, family=POISSON, exposure=frame.years).fit()
    assert_within_errors(results, expected, 0.1)
    assert_allclose([results.llf, results.llnull], [expected.llf, expected.llnull], rtol=1e-5)
    assert_allclose(results.scale, expected.pearson_chi2 / expected.df_resid, rtol=1e-3)
    assert_allclose(results.resid_pearson, expected.resid_pearson, atol=0.02)
    assert_allclose(results.resid_deviance, expected.resid_deviance, atol=0.02)
    rows = frame[:5]
    assert_allclose(results.predict(rows), expected.predict(rows, exposure=rows.years), rtol=2e-3)
    assert_allclose(results.predict(rows, exposure=1), expected.predict(rows), rtol=2e-3)
    assert_allclose(fit_poisson(frame, offset=np.log(frame.years)).params, results.params)


@pytest.mark.parametrize("at", ["overall", "mean"])
def test_probit_marginal_effects_match_statsmodels(at, frame):
    effects = (
        GeneralizedLinearGME.from_formula("binary ~ x1 + x2", frame, family=CASES["probit"][1])
        .fit()
        .get_margeff(at)
    )
    expected = smf.probit("binary ~ x1 + x2", frame).fit(disp=False).get_margeff(at)
    assert_allclose(effects.margeff, expected.margeff, rtol=5e-3)
    assert_allclose(effects.margeff_se, expected.margeff_se, rtol=0.02)


def test_clustered_errors_match_statsmodels(frame):
    results = fit_poisson(frame).get_robustcov_results("cluster", groups="cluster")
    expected = smf.glm(FORMULA, frame, family=POISSON).fit(
        cov_type="cluster", cov_kwds={"groups": frame.cluster}
    )
    assert_allclose(results.bse, expected.bse, rtol=0.03)


@pytest.mark.parametrize("cov_type", ["HC3", "jackknife", "bootstrap"])
def test_resampled_and_leverage_errors_match_the_sandwich(cov_type, frame):
    keywords = {"reps": 300, "rng": 0} if cov_type == "bootstrap" else {}
    results = fit_poisson(frame[:400]).get_robustcov_results(cov_type, **keywords)
    assert_allclose(
        results.bse, smf.glm(FORMULA, frame[:400], family=POISSON).fit(cov_type="HC0").bse, rtol=0.15
    )


def test_trials_as_weights_match_grouped_binomial(frame):
    rng = np.random.default_rng(1)
    trials = rng.integers(1, 30, len(frame))
    data = frame.assign(trials=trials, rate=rng.binomial(trials, 1 / (1 + np.exp(-frame.x1))) / trials)
    results = GeneralizedLinearGME.from_formula(
        "rate ~ x1", data, family=families.Binomial(), weights="trials"
    ).fit()
    expected = smf.glm("rate ~ x1", data, family=families.Binomial(), var_weights=trials).fit()
    assert_within_errors(results, expected, 0.1)
    assert_allclose(results.bse, expected.bse, rtol=0.05)


@pytest.mark.parametrize("family", [POISSON, CASES["gamma_log"][1], CASES["gamma_inverse"][1]])
def test_fit_does_not_depend_on_the_outcome_s_unit(family, frame):
    first, second = (
        GeneralizedLinearGME.from_formula(f"I({factor} * cost) ~ x1 + g", frame[:30], family=family).fit()
        for factor in (1, 1e-6)
    )
    assert_allclose(1e-6 * first.fittedvalues, second.fittedvalues, rtol=1e-4)
    assert_allclose(first.tvalues[1:], second.tvalues[1:], rtol=1e-3)


@pytest.mark.parametrize("link", [links.Logit(), links.Probit()])
def test_separation_gives_finite_estimates(link, frame):
    data = frame[:40].assign(binary=lambda rows: rows.x1 > 0)
    results = GeneralizedLinearGME.from_formula(
        "binary ~ x1 + x2", data, family=families.Binomial(link)
    ).fit()
    assert 1 < results.params["x1"] < 10
    assert np.isfinite(results.bse).all()


def test_level_without_events_is_finite_and_uncertain(frame):
    data = frame[:60].assign(count=lambda rows: rows["count"] * (rows.g != "c"))
    results = fit_poisson(data)
    assert -10 < results.params["g[T.c]"] < -2
    assert results.bse["g[T.c]"] > 1
    expected = smf.glm(FORMULA, data[data.g != "c"], family=POISSON).fit(cov_type="HC0")
    assert abs(results.params["x1"] - expected.params["x1"]) < 0.5 * expected.bse["x1"]


def test_restrictions_match_the_reparameterized_model(frame):
    results = fit_poisson(frame, "count ~ x1 + x2", constraints="x1 + x2 = 0")
    expected = smf.glm("count ~ I(x1 - x2)", frame, family=POISSON).fit()
    assert_allclose(results.params, expected.params.iloc[[0, 1, 1]] * [1, 1, -1], atol=1e-3)
    assert fit_poisson(frame, support={"x2": (0, np.inf)}).params["x2"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("keep_data", [True, False])
def test_saved_chain_matches_the_pooled_fit(keep_data, frame):
    results = fit_poisson(frame[:300], exposure="years")
    for start in (300, 600):
        stream = io.BytesIO()
        results.save(stream, remove_data=not keep_data)
        results = gmeest.load(stream).update(frame[start : start + 300])
    pooled = fit_poisson(frame[:900], exposure="years")
    assert_within_errors(results, pooled, 1e-4 if keep_data else 0.05)
    assert_allclose(results.bse, pooled.bse, rtol=1e-4 if keep_data else 0.05)
    assert_allclose(results.scale, pooled.scale, rtol=0.03)


def test_regularization_reproduces_the_fit(frame):
    results = fit_poisson(frame[:30])
    again = fit_poisson(frame[:30], support=results.regularization)
    assert_allclose([again.params, again.bse], [results.params, results.bse], rtol=1e-5)


def test_paths_and_studies_take_the_family(frame):
    options = {"model": GeneralizedLinearGME, "family": POISSON}
    path = gmeest.learn(FORMULA, frame[:400], by=np.arange(400) // 100, exposure=frame.years[:400], **options)
    assert_allclose(path.params.iloc[-1], fit_poisson(frame[:400], exposure="years").params, rtol=1e-5)
    assert path.stability_test().pvalue > 0.01
    study = gmeest.LearningStudy("count ~ x1 + x2", population=frame, samples=2, size=40, **options)
    table = study.run(reps=200, rng=0).table.query("learner == 'full memory' and sample == 2")
    assert table["coverage"].min() > 0.9


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("x1 ~ x2", {"family": POISSON}, "non-negative, but 'x1' is -"),
        ("count ~ x2", {"family": families.Binomial()}, "between 0 and 1"),
        ("count ~ x2", {"family": families.Gamma()}, "positive, but 'count' is 0"),
        ("count ~ x2", {"family": families.Poisson}, "family must be an instance"),
        ("count ~ x2", {}, "family must be an instance"),
        ("count ~ x2", {"family": POISSON, "exposure": "x1"}, "exposure must be positive"),
        ("binary ~ x2", {"family": families.Binomial(), "exposure": "years"}, "needs the Log link"),
    ],
)
def test_bad_input_names_its_cause(formula, options, message, frame):
    with pytest.raises(GMEError, match=message):
        GeneralizedLinearGME.from_formula(formula, frame, **options)


def test_exposure_array_must_be_given_again(frame):
    results = fit_poisson(frame[:50], exposure=frame.years[:50].to_numpy())
    with pytest.raises(GMEError, match="needs exposure too"):
        results.update(frame[50:100])
    with pytest.raises(GMEError, match="needs exposure too"):
        results.predict(frame[50:100])
