"""ChoiceGME against cvxpy, statsmodels and its own invariances."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special

from gmeest import ChoiceGME, GMEError, GMEWarning, LearningStudy, learn
from tests.classical import fit_firth
from tests.support import reloaded

pytestmark = pytest.mark.filterwarnings("ignore:The data are separated")
SLOPES = np.array([[0, 0.3, -0.4, 0.1], [0, 0.8, -0.5, 0.2], [0, -0.4, 0.3, 0.9]])
FORMULA = "y ~ a + b"


def simulate_choices(n=200, categories=2, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(size=n), "g": rng.integers(4, size=n)})
    utility = build_exog(data) @ SLOPES[:, :categories] + rng.gumbel(size=(n, categories))
    return data.assign(y=utility.argmax(axis=1), w=rng.integers(1, 4, n), firm=np.arange(n) % 25)


def build_exog(data):
    return np.column_stack([np.ones(len(data)), data[["a", "b"]]])


def fit_model(data, formula=FORMULA, **options):
    return ChoiceGME.from_formula(formula, data, **options).fit()


def compute_distance(actual, expected):
    """Return the largest difference of the estimates, in the standard errors of ``expected``."""
    return np.abs(
        (actual.params.to_numpy() - np.ravel(expected.params, "F")) / np.ravel(expected.bse, "F")
    ).max()


@pytest.mark.parametrize("categories", [2, 3])
@pytest.mark.parametrize("restricted", [False, True])
def test_given_supports_solve_the_stated_program(categories, restricted):
    data = simulate_choices(40, categories)
    points = np.array([-2.0, 0, 3])
    prior = np.array([0.2, 0.5, 0.3])
    p = cp.Variable((3 * (categories - 1), 3))
    index = cp.hstack(
        [np.zeros((40, 1)), build_exog(data) @ cp.reshape(p @ points, (3, categories - 1), "F")]
    )
    loss = cp.sum(cp.log_sum_exp(index, axis=1)) - cp.sum(cp.multiply(np.eye(categories)[data["y"]], index))
    constraints = [cp.sum(p, axis=1) == 1]
    if restricted:
        constraints.append((p @ points)[1] + (p @ points)[2] >= 1.5)
    cp.Problem(
        cp.Minimize(loss + cp.sum(cp.rel_entr(p, np.broadcast_to(prior, p.shape)))), constraints
    ).solve()
    restriction = ("a + b >= 1.5" if categories == 2 else "a[1] + b[1] >= 1.5") if restricted else None
    results = fit_model(data, support=points, prior=prior, constraints=restriction)
    assert_allclose(results.posterior, p.value, atol=2e-4)
    assert results.binding.all()


def test_a_convex_constraint_is_the_same_as_a_linear_one():
    data = simulate_choices()
    convex = fit_model(data, constraints=lambda beta: [cp.abs(beta[1]) <= 0.2])
    assert_allclose(convex.params, fit_model(data, constraints="a <= 0.2").params, atol=1e-3)


def test_gjp_is_the_published_primal():
    data = simulate_choices(30, 3)
    points = np.array([-1, 0, 1]) / 30**0.5
    p = cp.Variable((30, 3))
    w = [cp.Variable((30, 3)) for _ in range(2)]
    x = build_exog(data)
    y = np.eye(3)[data["y"]]
    moments = [x.T @ (p[:, j + 1] + w[j] @ points) == x.T @ y[:, j + 1] for j in range(2)]
    sums = [cp.sum(part, axis=1) == 1 for part in (p, *w)]
    cp.Problem(cp.Maximize(sum(cp.sum(cp.entr(part)) for part in (p, *w))), moments + sums).solve()
    results = fit_model(data, estimator="gjp")
    entropy = special.entr(p.value).sum() / (30 * np.log(3))
    assert_allclose(results.predict(), p.value, atol=1e-4)
    assert_allclose(np.abs(results.params), np.abs([m.dual_value for m in moments]).ravel(), atol=1e-3)
    assert_allclose(
        [results.signal_entropy, results.entropy_ratio], [entropy, 60 * np.log(3) * (1 - entropy)], 1e-3
    )
    noise_entropy = sum(special.entr(part.value).sum() for part in w) / (30 * np.log(3))
    assert_allclose(results.noise_entropy, (1 + noise_entropy) / 3, 1e-4)
    assert str(reloaded(results).summary()) == str(results.summary())
    assert results.sensitivity(error_widths=[1])["change"].abs().max() < 1e-3
    assert not hasattr(results, "posterior")
    assert not hasattr(results, "contributions")
    with pytest.raises(GMEError, match="gjp"):
        results.update(data)


@pytest.mark.parametrize("categories", [2, 4])
def test_large_samples_give_maximum_likelihood(categories):
    data = simulate_choices(20_000, categories)
    formula = FORMULA + " + C(g)"
    actual = fit_model(data, formula)
    expected = smf.mnlogit(formula, data).fit(disp=0)
    assert compute_distance(actual, expected) < 0.1
    assert_allclose(actual.bse, np.ravel(expected.bse, "F"), rtol=0.01)
    assert_allclose(
        [actual.llf, actual.llnull, actual.prsquared],
        [expected.llf, expected.llnull, expected.prsquared],
        1e-4,
    )
    assert actual.df_model == expected.df_model


@pytest.mark.parametrize("clustered", [False, True])
def test_sandwiches_are_statsmodels(clustered):
    data = simulate_choices(300)
    options = (
        {"cov_type": "cluster", "cov_kwds": {"groups": data["firm"]}} if clustered else {"cov_type": "HC0"}
    )
    actual = ChoiceGME.from_formula(FORMULA, data, support=1e4).fit(**options)
    assert_allclose(actual.bse, smf.logit(FORMULA, data).fit(disp=0, **options).bse, 1e-4)


@pytest.mark.parametrize("categories", [2, 3])
@pytest.mark.parametrize("at", ["overall", "mean"])
def test_predictions_and_marginal_effects_are_statsmodels(categories, at):
    data = simulate_choices(300, categories)
    actual = fit_model(data, support=1e4)
    expected = (smf.logit if categories == 2 else smf.mnlogit)(FORMULA, data).fit(disp=0)
    assert_allclose(actual.predict().iloc[:, -1], expected.predict().reshape(300, -1)[:, -1], atol=1e-6)
    assert_allclose(actual.pred_table(), expected.pred_table())
    effects = actual.get_margeff(at)
    expected_effects = expected.get_margeff(at)
    assert_allclose(effects.margeff, np.ravel(expected_effects.margeff, "F"), atol=1e-6)
    assert_allclose(effects.margeff_se, np.ravel(expected_effects.margeff_se, "F"), rtol=1e-4)


def test_the_effect_of_a_level_is_a_difference_of_predictions():
    data = simulate_choices(300, 3)
    results = fit_model(data, "y ~ a + C(g)", base=1)
    effects = results.get_margeff(dummy=True)

    def compute_difference(params):
        columns = [results.model.design.exog(data.assign(g=level))[0] for level in (2, 0)]
        return np.subtract(*(results.model.predict(params, x)[:, 1].mean() for x in columns))

    gradient = optimize.approx_fprime(results.params.to_numpy(), compute_difference)
    assert_allclose(effects.margeff["C(g)[T.2][1]"], compute_difference(results.params))
    assert_allclose(effects.margeff_se["C(g)[T.2][1]"] ** 2, gradient @ results.cov_params() @ gradient, 1e-4)


def test_fit_is_invariant_to_base_reference_level_and_units():
    data = simulate_choices(50, 4)
    first = fit_model(data, "y ~ a + b + C(g)")
    transformed = data.assign(a=data["a"] * 1e-6, b=data["b"] + 2000)
    second = fit_model(transformed, "y ~ a + b + C(g, Treatment(2))", base=3)
    assert_allclose(second.predict(), first.predict(), atol=5e-4)
    assert_allclose(second.bse["b[0]"], first.bse["b[3]"], rtol=1e-3)
    assert first.normalized_entropy.filter(like="a[").between(0.8, 0.9999).all()


def test_weights():
    data = simulate_choices(150, 3)
    repeated = data.loc[data.index.repeat(data["w"])]
    for attribute in ("params", "bse", "llf"):
        assert_allclose(
            getattr(fit_model(data, freq_weights="w"), attribute),
            getattr(fit_model(repeated), attribute),
            1e-6,
        )
    assert_allclose(fit_model(data, weights="w").bse, fit_model(data, weights=data["w"] * 1e4).bse)
    skewed = simulate_choices(4000).assign(w=lambda data: data["w"] ** 4)
    weighted = fit_model(skewed, weights="w")
    assert_allclose(weighted.bse, weighted.get_robustcov_results("HC0").bse, rtol=0.06)


@pytest.mark.filterwarnings("error")
def test_separation_gives_a_finite_slope_a_wide_error_and_a_warning():
    with pytest.warns(GMEWarning, match="separated: 'x'"):
        results = fit_model({"x": range(1, 7), "y": [0, 0, 0, 1, 1, 1]}, "y ~ x")
    assert 0.5 < results.params["x"] < 2
    assert results.bse["x"] > 0.8
    assert "separated" in str(reloaded(results, remove_data=True).summary())


@pytest.mark.parametrize("cov_type", ["HC1", "jackknife", "bootstrap"])
def test_robust_errors_stay_large_under_separation(cov_type):
    data = simulate_choices(100).assign(rare=np.arange(100) < 5)
    asymptotic = fit_model(data.assign(y=data["y"] | data["rare"]), "y ~ a + rare")
    robust = asymptotic.get_robustcov_results(
        cov_type, **{"reps": 99, "rng": 0} if "boot" in cov_type else {}
    )
    assert robust.bse["rare[T.True]"] > 0.9 * asymptotic.bse["rare[T.True]"] > 1.5


def test_the_bias_of_shrinkage_is_two_newton_steps():
    x = np.column_stack([np.ones(8), np.arange(8) - 3.0])
    y = 1.0 * (x[:, 1] > 0)
    steps = []
    results = ChoiceGME(y, x).fit()
    for _ in range(2):
        p = special.expit(x @ (results.params + sum(steps[1::2])))
        inverse = np.linalg.inv(x.T * p * (1 - p) @ x)
        steps += [inverse, inverse @ x.T @ (y - p)]
    bias = steps[1] + steps[3]
    assert_allclose(results.bse, np.sqrt(np.diag(steps[0]) + bias**2), rtol=0.01)


@pytest.mark.parametrize("categories", [2, 3])
def test_reused_supports_give_the_same_fit(categories):
    data = simulate_choices(40, categories)
    formula = "y ~ a + b + C(g)"
    first = fit_model(data, formula)
    refitted = fit_model(data, formula, support=reloaded(first).support)
    assert_allclose(refitted.params, first.params, atol=1e-8)
    assert_allclose(reloaded(refitted).model.fit().params, first.params, atol=1e-4)
    assert_allclose(
        fit_model(simulate_choices(40, categories, 1), formula, support=refitted.support).support,
        first.support,
    )
    assert_allclose(refitted.update(data, 0.5).params, first.update(data, 0.5).params, atol=1e-6)
    wider = 2 * first.support
    assert_allclose(
        fit_model(data, formula, support=wider).params,
        fit_model(data, formula, support=wider.to_numpy()).params,
    )


@pytest.mark.parametrize("estimator", ["logit", "gjp"])
@pytest.mark.parametrize("categories", [2, 3])
def test_regularization_as_support_reproduces_fit(categories, estimator):
    data = simulate_choices(60, categories)
    formula = "y ~ a + b + C(g)"
    expected = fit_model(data, formula, estimator=estimator, base=1, weights="w")
    support = reloaded(expected).regularization
    actual = fit_model(data, formula, estimator=estimator, support=support, weights="w")
    assert actual.model.base == 1
    assert_allclose(actual.params, expected.params, atol=1e-5)
    assert_allclose(actual.bse, expected.bse, rtol=1e-4)


@pytest.mark.parametrize("categories", [2, 3])
def test_likelihood_statistics_are_statsmodels(categories):
    data = simulate_choices(3000, categories)
    actual = fit_model(data)
    expected = smf.mnlogit(FORMULA, data).fit(disp=0)
    for name in ("llf", "llnull", "llr", "aic", "bic"):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=0.05)
    actual = fit_model(data, "y ~ C(g)")
    expected = smf.mnlogit("y ~ C(g)", data).fit(disp=0)
    assert_allclose(actual.llr_pvalue, expected.llr_pvalue, atol=1e-3)
    for other in (fit_model(data, weights="w"), actual.update(data)):
        with pytest.raises(GMEError, match="not chi-square"):
            _ = other.llr_pvalue


def test_separation_warning_matches_linear_program():
    detections = []
    for seed in range(60):
        data = simulate_choices(8 + seed // 4, 2 + seed % 2, seed).assign(
            b=lambda data: 1.0 * (data["b"] > 0.6)
        )
        category_count = data["y"].max() + 1
        x = build_exog(data)
        y = np.eye(category_count)[data["y"]]
        if y.any(axis=0).all():
            margins = np.vstack(
                [(y - indicator)[:, :, None] * x[:, None] for indicator in np.eye(category_count)]
            ).reshape(-1, 3 * category_count)
            solution = optimize.linprog(
                -margins.sum(axis=0), -margins, np.zeros(len(margins)), bounds=(-1, 1)
            )
            detections.append((-solution.fun > 1e-7, "separated" in str(fit_model(data).summary())))
    exact, has_warning = np.transpose(detections)
    assert 10 < exact.sum() < 50
    assert exact.tolist() == has_warning.tolist()


def test_unidentified_coefficients_have_large_standard_errors():
    data = simulate_choices(60)
    duplicated = fit_model(data.assign(c=data["a"]), "y ~ a + c + b")
    assert duplicated.bse["a"] > 2 * fit_model(data).bse["a"]
    assert_allclose(duplicated.bse["b"], fit_model(data).bse["b"], rtol=0.05)
    wide = ChoiceGME([0, 1] * 4, np.random.default_rng(0).normal(size=(8, 20))).fit()
    assert (wide.bse > np.abs(wide.params)).all()
    singleton = fit_model(data.assign(y=np.where(data.index == 0, 2, data["y"])))
    assert np.isfinite(singleton.params).all()
    assert singleton.bse["a[2]"] > 2 * singleton.bse["a[1]"]


def test_a_year_and_its_square_stay_near_maximum_likelihood():
    rng = np.random.default_rng(0)
    year = rng.integers(1975, 2020, 2000)
    data = pd.DataFrame({"year": year, "y": 1 * (rng.logistic(size=2000) < 0.002 * (year - 1995) ** 2 - 0.3)})
    formula = "y ~ year + I(year**2)"
    actual = fit_model(data, formula)
    expected = smf.logit("y ~ year + I((year - 2000)**2)", data).fit(disp=0)
    assert abs(actual.params.iloc[2] - expected.params.iloc[2]) < 0.5 * expected.bse.iloc[2]


def test_small_collinear_samples_beat_firths_logit():
    errors = []
    rng = np.random.default_rng(0)
    for _ in range(40):
        x = np.column_stack([np.ones(30), rng.normal(size=(30, 1)) + 0.3 * rng.normal(size=(30, 3))])
        y = 1 * (rng.logistic(size=30) < x[:, 1:].sum(axis=1) / 2)
        errors.append([ChoiceGME(y, x).fit().params.to_numpy()[1:] - 0.5, fit_firth(y, x)[0][1:] - 0.5])
    mse, firth_mse = np.mean(np.square(errors), axis=(0, 2))
    assert mse < 0.5 * firth_mse


def test_the_benchmarks_firth_adds_a_half_to_each_cell():
    y = np.r_[0, 0, 1, 2, 2, 2, 0, 1, 1]
    x = np.c_[np.ones(9), np.arange(9) > 5]
    odds = np.log(np.array([[1.5, 3.5], [2.5, 0.5]]) / [[2.5], [1.5]])
    assert_allclose(fit_firth(y, x, 3)[0], np.column_stack([odds[0], odds[1] - odds[0]]).ravel(), atol=1e-5)


@pytest.mark.parametrize(
    "recode",
    [
        lambda y: y.astype(bool),
        lambda y: y.astype("Int64") + 1,
        lambda y: y.map({0: "no", 1: "yes"}),
        lambda y: pd.Categorical.from_codes(y, ["out", "in", "unused"], ordered=True),
    ],
)
def test_any_coding_of_the_outcome_gives_the_same_fit(recode):
    data = simulate_choices()
    recoded = data.assign(y=recode(data["y"]))
    results = fit_model(recoded)
    assert_allclose(results.params, fit_model(data).params)
    assert_allclose(ChoiceGME(recoded["y"], build_exog(data)).fit().params, results.params)
    predicted = reloaded(results).predict(data.assign(a=[np.nan, *data["a"][1:]]), which="category")
    assert predicted.isna().tolist() == [True] + [False] * 199
    assert (predicted == recoded["y"].astype(object))[1:].mean() > 0.6


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": "same"}, {}, "one category 'same'"),
        ({"y": np.linspace(0, 1, 40)}, {}, "40 values in 40 rows"),
        ({}, {"base": "1"}, "base category '1'"),
        ({}, {"categories": [0, 2]}, "category of 'y': 1"),
        ({}, {"categories": "ab"}, "two or more"),
        ({}, {"error_support": 0.1}, "Only estimator='gjp'"),
        ({}, {"estimator": "gjp", "support": 5}, "no supports"),
        ({}, {"estimator": "gjp", "error_support": (0, 1)}, "both sides"),
        ({}, {"support": "empirical_bayes"}, "linear models"),
        ({}, {"constraints": ["a >= 1", "a <= 0"]}, "a >= 1"),
    ],
)
def test_invalid_input_raises(change, options, message):
    with pytest.raises(GMEError, match=message):
        fit_model(simulate_choices(40).assign(**change), **options)


@pytest.mark.parametrize("categories", [2, 3])
def test_chain_without_rows_matches_pooled_fit(categories):
    data = simulate_choices(3000, categories)
    formula = FORMULA + " + C(g)"
    results = fit_model(data[:1000], formula)
    for start in (1000, 2000):
        results = reloaded(results, remove_data=True).update(data[start : start + 1000])
    pooled = fit_model(data, formula)
    assert compute_distance(results, pooled) < 0.1
    assert_allclose(results.bse, pooled.bse, rtol=0.02)


@pytest.mark.parametrize("categories", [2, 3])
def test_small_samples_need_not_keep_their_rows(categories):
    data = simulate_choices(1000, categories)
    results = fit_model(data[:100])
    for start in range(100, 1000, 100):
        results.remove_data()
        results = results.update(data[start : start + 100])
    assert compute_distance(results, fit_model(data)) < 0.05


def test_sorted_rows_give_the_pooled_fit_or_an_error():
    data = simulate_choices(600, 3).sort_values("y")
    first = fit_model(data[:100], categories=[0, 1, 2])
    assert compute_distance(first.update(data[100:]), fit_model(data)) < 0.02
    with pytest.raises(GMEError, match="Keep"):
        reloaded(first, remove_data=True).update(data[100:])


def test_update_adds_categories_and_levels():
    data = simulate_choices(400, 3)
    formula = FORMULA + " + C(g)"
    is_first_sample = (data["y"] < 2) & (data["g"] < 3) & (data.index < 200)
    first = fit_model(data[is_first_sample], formula)
    pooled = fit_model(data, formula)
    pd.testing.assert_series_equal(
        first.update(data[~is_first_sample]).params[pooled.params.index], pooled.params, atol=1e-4
    )
    discounted = first.update(
        data[~is_first_sample], memory=0.5, cov_type="bootstrap", cov_kwds={"reps": 20, "rng": 0}
    )
    assert abs(discounted.params["a[1]"] - pooled.params["a[1]"]) < pooled.bse["a[1]"]
    with pytest.raises(GMEError, match="rows"):
        reloaded(first, remove_data=True).update(data[~is_first_sample])


def test_a_column_that_turns_out_to_be_a_dummy():
    level = np.repeat([0, 2, 0, 1], [300, 6, 300, 40])
    x = np.column_stack([np.ones(646), level == 1, level == 2])
    y = np.arange(646) % 2 * (level < 2)
    chain = ChoiceGME(y[:606], x[:606]).fit().update((y[606:], x[606:]))
    assert compute_distance(chain, ChoiceGME(y, x).fit()) < 0.02


def test_earlier_results_as_the_prior_are_equation_8():
    data = simulate_choices(200, 3)
    first = fit_model(data[:100], support=(-3, 3), base=2)
    expected = fit_model(data[100:], support=first.support, prior=first.posterior, base=2)
    assert_allclose(fit_model(data[100:], prior=first).params, expected.params, atol=1e-6)
    assert_allclose(first.update(data[100:], memory=0).params, expected.params, atol=1e-6)


def test_paths_and_studies():
    data = simulate_choices(600, 3)
    path = learn(FORMULA, data, by=np.arange(600) // 200, model=ChoiceGME)
    assert compute_distance(path.results[-1], fit_model(data)) < 0.1
    table = LearningStudy(FORMULA, data, samples=4, size=40, model=ChoiceGME).run(reps=40, rng=0).table
    errors = table.query("sample == 4 and term == 'a[1]'").set_index("learner")["mse"]
    assert errors["full memory"] < errors["stand-alone GME"] / 2


def test_the_classifier_is_the_model():
    from sklearn.linear_model import LogisticRegression

    from gmeest.sklearn import GMEClassifier

    data = simulate_choices(3000, 3)
    x = data[["a", "b"]]
    y = data["y"].map(dict(enumerate("pqr")))
    pooled = GMEClassifier().fit(x, y)
    streamed = GMEClassifier()
    assert_allclose(pooled.predict_proba(x), fit_model(data).predict(), atol=1e-9)
    assert_allclose(pooled.coef_, LogisticRegression(C=1e6).fit(x, y).coef_, atol=0.01)
    for row_indices in np.split(np.arange(3000), [1, 5, 40, 500]):
        streamed.partial_fit(x.iloc[row_indices], y.iloc[row_indices], classes=list("pqr"))
    assert_allclose(streamed.coef_, pooled.coef_, atol=2e-3)
    assert GMEClassifier(support=0.1).fit(x[:30], y[:30]).results_.support.loc["b[r]"].max() == 0.1
