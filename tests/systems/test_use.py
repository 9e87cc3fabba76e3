"""SystemGME on edge cases, in chains and files, and with the shared tools."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col

from gmeest import GMEError, LearningStudy, SystemGME, learn
from tests.support import reloaded
from tests.systems.classical import fit_feasible_gls, simulate_data, simulate_demand, simulate_frame

FORMULAS = {"a": "ya ~ x1 + x2", "b": "yb ~ x1 + x3", "c": "yc ~ x3"}
DATA = simulate_frame()
parametrize_estimator = pytest.mark.parametrize("estimator", ["gls", "stacked"])


def fit_model(data=DATA, formulas=FORMULAS, **options):
    return SystemGME.from_formula(formulas, data, **options).fit()


def build_equations(data):
    columns = {"a": ["Intercept", "x1", "x2"], "b": ["Intercept", "x1", "x3"], "c": ["Intercept", "x3"]}
    return {
        name: (data[f"y{name}"], data.assign(Intercept=1.0)[column_names])
        for name, column_names in columns.items()
    }


@parametrize_estimator
def test_arrays(estimator):
    expected = fit_model(estimator=estimator)
    results = SystemGME(build_equations(DATA), estimator=estimator).fit()
    pd.testing.assert_frame_equal(results.conf_int(), expected.conf_int())
    pd.testing.assert_frame_equal(
        results.predict({name: x for name, (_, x) in build_equations(DATA).items()}), expected.predict(DATA)
    )
    first = reloaded(SystemGME(build_equations(DATA[:30]), estimator=estimator).fit())
    for later in (dict(reversed(build_equations(DATA[30:]).items())), DATA[30:].assign(Intercept=1.0)):
        assert_allclose(first.update(later).params, expected.params)


def test_missing_values_in_fit_and_prediction():
    incomplete = DATA.assign(x2=DATA["x2"].mask(DATA.index == 5))
    results = fit_model(incomplete)
    assert_allclose(results.params, fit_model(DATA.drop(5)).params)
    assert results.predict(incomplete).loc[5].isna().tolist() == [True, False, False]
    assert_allclose(
        results.predict(incomplete)["c"], results.params["c_Intercept"] + results.params["c_x3"] * DATA["x3"]
    )
    assert_allclose(results.fittedvalues + results.resid, DATA.drop(5)[["ya", "yb", "yc"]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_model(formulas="ya ~ x1"), "takes a dict"),
        (lambda: fit_model(formulas=["ya ~ x1", "ya ~ x2"]), "same outcome"),
        (lambda: fit_model(formulas={"a": "ya ~ x1", "b": "~ x2"}), "'b' needs an outcome"),
        (
            lambda: fit_model(DATA.assign(b_x1=DATA["x2"]), {"a": "ya ~ b_x1", "a_b": "yb ~ x1"}),
            "named 'a_b_x1'",
        ),
        (lambda: fit_model(constraints="x1 = 0"), "Unknown coefficient 'x1'"),
        (lambda: fit_model(constraints=["a_x1 = b_x1", "a_x1 = 1", "b_x1 = 2"]), "a_x1 = b_x1"),
        (lambda: fit_model(error_support=3), "estimator='stacked'"),
        (lambda: fit_model(estimator="stacked", error_support={"d": 3}), "Unknown equation"),
        (lambda: fit_model(support="empirical_bayes"), "no support='empirical_bayes'"),
        (
            lambda: fit_model(formulas={"a": FORMULAS["a"]}, prior=fit_model()),
            "earlier fit has the equations",
        ),
        (lambda: fit_model(estimator="stacked", prior=fit_model()), "fit with estimator='gls'"),
        (lambda: fit_model(prior=fit_model(estimator="stacked")), "fit with estimator='stacked'"),
        (
            lambda: fit_model(estimator="stacked", error_support=9, prior=fit_model(estimator="stacked")),
            "error_support differs",
        ),
        (lambda: SystemGME(FORMULAS), "use from_formula"),
        (lambda: fit_model().get_robustcov_results("bootstrap", scheme="residual"), "no bootstrap scheme"),
        (lambda: reloaded(fit_model(estimator="stacked"), remove_data=True).update(DATA), "needs the rows"),
        (lambda: reloaded(fit_model().equations["a"]), "saved with its system"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(GMEError, match=message):
        call()


@parametrize_estimator
def test_fit_is_equivariant_to_scale_and_origin(estimator):
    changed = DATA.assign(ya=DATA["ya"] * 1e9, yb=DATA["yb"] + 1e9, x3=DATA["x3"] * 1e-9)
    slopes = ["a_x1", "a_x2", "b_x1", "b_x3", "c_x3"]
    factors = np.array([[1e9, 1e9, 1, 1e9, 1e9]]).T
    expected = fit_model(estimator=estimator).conf_int().loc[slopes]
    assert_allclose(
        fit_model(changed, estimator=estimator).conf_int().loc[slopes] / factors, expected, rtol=1e-3
    )


def test_fit_is_invariant_to_reference_level():
    first, second = (
        fit_model(formulas=[f"{y} ~ x1 + C(g, Treatment({k}))" for y in ("ya", "yb")]) for k in (0, 5)
    )
    assert_allclose(first.fittedvalues, second.fittedvalues, atol=1e-3)
    assert len(first.t_test_pairwise("yb_C(g, Treatment(0))").result_frame) == 66
    assert first.wald_test_terms().table.loc["ya_C(g, Treatment(0))", "df_constraint"] == 11


@parametrize_estimator
def test_unidentified_coefficient_has_large_standard_error(estimator):
    doubled = fit_model(
        DATA.assign(duplicate=DATA["x3"]), FORMULAS | {"c": "yc ~ x3 + duplicate"}, estimator=estimator
    )
    assert doubled.bse["c_duplicate"] > 0.2
    assert_allclose(doubled.bse["a_x1"], fit_model(estimator=estimator).bse["a_x1"], rtol=0.05)
    for n in (2, 3, 4):
        assert fit_model(DATA[:n], estimator=estimator).bse[["a_x1", "a_x2", "b_x1", "b_x3"]].min() > 0.05


def test_one_row_and_outcomes_without_noise():
    assert fit_model(DATA[:1]).bse.min() > 0.05
    for outcome, expected in ((2 * DATA["x3"], [0, 2]), (3.0, [3, 0]), (0.0, [0, 0])):
        results = fit_model(DATA.assign(yc=outcome))
        assert_allclose(results.equations["c"].params, expected, atol=1e-8)
        assert_allclose(
            results.params[:6], fit_model(formulas={k: FORMULAS[k] for k in "ab"}).params, atol=0.1
        )


@pytest.mark.parametrize(("design", "bound"), [({"collinear": 0.99}, 0.6), ({"errors": 0.995}, 1.6)])
def test_squared_error_against_feasible_gls(design, bound):
    rng = np.random.default_rng(0)
    errors = np.zeros(2)
    for outcomes, designs, truth in (simulate_data(rng, **design) for _ in range(60)):
        params = (
            SystemGME({name: pair for name, *pair in zip("abc", outcomes.T, designs, strict=True)})
            .fit()
            .params
        )
        errors += [
            np.sum((b - truth)[np.arange(12) % 4 > 0] ** 2)
            for b in (params, fit_feasible_gls(outcomes, designs)[0])
        ]
    assert errors[0] < bound * errors[1]


def test_more_equations_than_rows():
    outcomes, designs, truth = simulate_data(np.random.default_rng(0), 12, 20, (1.0,))
    results = SystemGME({f"e{g}": (outcomes[:, g], x) for g, x in enumerate(designs)}).fit()
    assert np.mean(abs(results.params - truth) < 2.2 * results.bse) > 0.85


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "v"},
        {"constraints": "a_x1 = b_x1"},
        {"estimator": "stacked"},
        {"estimator": "stacked", "error_support": 12, "weights": "v"},
    ],
)
def test_full_memory_matches_pooled_fit_with_new_levels(options):
    data = DATA.assign(v=1 + DATA["g"], h=np.arange(60) // 25)
    formulas = FORMULAS | {"a": "ya ~ C(h) + x1", "c": "yc ~ C(h) + x2"}
    chain = fit_model(data[:30], formulas, **options)
    pooled = fit_model(data, formulas, **options)
    for rows in (data[30:31], data[31:]):
        chain = reloaded(chain, remove_data="estimator" not in options).update(rows)
    assert_allclose(chain.conf_int().loc[pooled.params.index], pooled.conf_int(), rtol=1e-6)
    assert_allclose(chain.sigma, pooled.sigma, rtol=1e-6)


def test_chains_of_shares_and_robust_chains():
    table, formulas, restrictions, _ = simulate_demand(np.random.default_rng(0), 300, collinear=0)
    first, pooled = (
        SystemGME.from_formula(formulas, t, constraints=restrictions).fit(cov_type="HC1")
        for t in (table[:150], table)
    )
    rowless = reloaded(first, remove_data=True).update(table[150:], cov_type="HC1")
    assert_allclose(rowless.params, pooled.params, atol=1e-8)
    assert_allclose(rowless.bse, pooled.bse, rtol=0.2)
    assert_allclose(first.update(table[150:151], 0.0).predict(table).sum(axis=1), 1, atol=1e-6)


@parametrize_estimator
@pytest.mark.parametrize("memory", [0.0, 0.3])
def test_discounted_chain_tracks_coefficient_change(estimator, memory):
    results = fit_model(simulate_frame(200), estimator=estimator)
    for later in (simulate_frame(200, seed).eval("ya = ya + x1") for seed in range(1, 6)):
        results = results.update(later, memory)
    assert abs(results.params["a_x1"] - 2) < 3 * results.bse["a_x1"] < 0.3
    single_row_fit = results.update(later[:1], memory)
    assert abs(single_row_fit.params["a_x1"] - 2) < 3 * single_row_fit.bse["a_x1"]
    assert np.isfinite(
        single_row_fit.update(later[:40], memory, cov_type="bootstrap", cov_kwds={"reps": 20}).bse
    ).all()


@parametrize_estimator
def test_shared_tools(estimator):
    results = fit_model(estimator=estimator, prior_mean={"a_x1": 1.0})
    varied = results.sensitivity().query("setting == 'width' and term == 'a_x1'").set_index("value")
    assert_allclose(varied.loc[1, "estimate"], results.params["a_x1"])
    hypothesis = "a_x2 = b_x1"
    assert_allclose(
        results.entropy_ratio_test(hypothesis).pvalue, results.t_test(hypothesis).pvalue, atol=0.02
    )
    assert len(results.contributions()) == len(results.get_influence().summary_frame()) == 60
    for fits in ([results], list(results.equations.values())):
        assert f"{results.params['b_x3']:.4f}" in str(summary_col(fits, stars=True))
    assert f"{results.params['b_x3']:.4f}" in str(results.equations["b"].summary())
    assert_allclose(
        reloaded(results).get_robustcov_results("HC1").bse, results.get_robustcov_results("HC1").bse
    )


@parametrize_estimator
def test_learning(estimator):
    path = learn(FORMULAS, DATA, by=np.arange(60) // 20, model=SystemGME, estimator=estimator)
    assert_allclose(path.params.iloc[-1], fit_model(estimator=estimator).params)
    assert str(reloaded(path).summary()) == str(path.summary())
    study = LearningStudy(
        FORMULAS, simulate_frame(3000), samples=3, size=25, model=SystemGME, estimator=estimator
    )
    last = study.run(reps=30, rng=0).table.query("sample == 3").groupby("learner")[["mse", "coverage"]].mean()
    assert last.loc["full memory", "mse"] < 0.5 * last.loc["stand-alone GME", "mse"]
    assert last["coverage"].min() > 0.88


@pytest.mark.parametrize(("equation_count", "k", "message"), [(201, 1, "200 equations"), (3, 700, "2,000")])
def test_size_over_limit_raises(equation_count, k, message):
    x = np.random.default_rng(0).normal(size=(9, k))
    with pytest.raises(GMEError, match=f"limited to {message}"):
        SystemGME({f"e{g}": (x[:, 0], x) for g in range(equation_count)})


def test_infeasibility_error_names_row_and_equation():
    data = DATA.assign(yb=DATA["yb"].mask(DATA.index == 21, 500))
    with pytest.raises(GMEError, match=r"\b21 of b\b"):
        SystemGME.from_formula(FORMULAS, data, estimator="stacked", support=5, error_support=20).fit()


@parametrize_estimator
@pytest.mark.parametrize("options", [{}, {"support": {"a_x1": (0, 2)}, "constraints": "a_x2 = b_x1"}])
def test_regularization_as_support_reproduces_fit(estimator, options):
    data = DATA.eval("v = 1 + g")
    expected = fit_model(data, estimator=estimator, weights="v", **options)
    regularization = reloaded(expected).regularization
    actual = fit_model(data, estimator=estimator, weights="v", support=regularization)
    assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-9)
    subset = fit_model(data[:40], estimator=estimator, weights="v", support=regularization)
    assert_allclose(subset.support, expected.support)


def test_regularization_as_support_keeps_adding_up():
    table, formulas, restrictions, _ = simulate_demand(np.random.default_rng(0))
    expected = fit_model(table, formulas, constraints=restrictions)
    actual = fit_model(table, formulas, support=expected.regularization)
    assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-9)
    assert actual.binding.index.equals(expected.binding.index)


def test_stacked_summary_does_not_claim_adding_up():
    table, formulas, _, _ = simulate_demand(np.random.default_rng(0))
    assert "add up" not in str(fit_model(table, formulas, estimator="stacked").summary())
