import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_series_equal
from scipy import stats

import gmeest
from gmeest import GMEError, InfeasibleError, Reweighting, Total
from tests.support import reloaded
from tests.tables.classical import fit_proportionally

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "age": RNG.integers(18, 80, 120),
        "sex": RNG.choice(["f", "m"], 120),
        "area": RNG.choice([1, 2, 3], 120),
        "owner": RNG.random(120) < 0.4,
        "w": RNG.uniform(1, 3, 120),
    },
    index=[f"person {k}" for k in range(120)],
)
SEX = {"m": 0.4, "f": 0.6}
AREA = {3: 0.5, 1: 0.2, 2: 0.3}
MEANS = {"age": 42, "sex": SEX}


def fit_weights(formula="~ age + C(sex)", data=DATA, means=MEANS, **options):
    return Reweighting.from_formula(formula, data, means, **options).fit()


def test_categories_alone_are_raking():
    cells = DATA.pivot_table("w", "sex", "area", aggfunc="sum")
    raked = fit_proportionally(cells, {(0,): np.array([600, 400]), (1,): np.array([200, 300, 500])}, 100)
    expected = DATA["w"] * (raked / cells).to_numpy()[(DATA["sex"] == "m").astype(int), DATA["area"] - 1]
    counts = {"sex": pd.Series(SEX) * 1000, "area": pd.Series(AREA) * 1000}
    for options in (
        {"means": {"sex": SEX, "C(area)": AREA}, "population": 1000},
        {"means": None, "totals": counts},
        {"means": None, "totals": [values.rename_axis(name) for name, values in counts.items()]},
        {"means": None, "totals": counts | {"sex": pl.DataFrame({"sex": ["m", "f"], "n": [400, 600]})}},
        {"means": {"area": AREA}, "totals": {"sex[T.m]": 400, "Intercept": 1000}},
    ):
        assert_series_equal(
            fit_weights("~ sex + C(area)", weights="w", **options).weights, expected, check_names=False
        )


def test_weights_are_log_linear_and_meet_the_means():
    results = fit_weights(
        "~ age + owner + np.log(age)", means={"age": 42, "owner": 0.5, "np.log(age)": 3.65}, weights="w"
    )
    covariates = np.column_stack([DATA["age"], DATA["owner"], np.log(DATA["age"])])
    assert_allclose(np.average(covariates, axis=0, weights=results.weights), [42, 0.5, 3.65], rtol=1e-9)
    regression = sm.OLS(np.log(results.weights / DATA["w"]), sm.add_constant(covariates)).fit()
    assert regression.ssr < 1e-20
    assert_allclose(
        results.balance["multiplier"][["age", "owner[True]", "np.log(age)"]], regression.params.iloc[1:]
    )
    assert results.weights.sum() == pytest.approx(DATA["w"].sum())
    assert results.effective_sample_size == pytest.approx(
        results.weights.sum() ** 2 / (results.weights**2).sum()
    )
    assert results.information_gain == pytest.approx(stats.entropy(results.weights, DATA["w"]))
    assert results.normalized_entropy == pytest.approx(stats.entropy(results.weights) / np.log(120))


def test_information_is_added_term_by_term():
    results = fit_weights("~ C(sex) + age")
    alone = stats.entropy([0.6, 0.4], DATA["sex"].value_counts().sort_index())
    assert_allclose(results.information, [alone, stats.entropy(results.weights, np.ones(120)) - alone])


def test_arrays_equal_the_formula():
    exog = DATA[["age"]].assign(male=DATA["sex"] == "m")
    expected = fit_weights().weights
    assert_allclose(Reweighting(exog, pd.Series({"male": 0.4, "age": 42})).fit().weights, expected)
    assert_allclose(Reweighting(sm.add_constant(exog.to_numpy(float)), [42, 0.4]).fit().weights, expected)


@pytest.mark.parametrize(
    "data",
    [
        DATA.convert_dtypes(dtype_backend="pyarrow"),
        DATA.astype({"age": object, "sex": pd.CategoricalDtype(["x", "m", "f"])}).set_axis([0] * 120),
        pl.from_pandas(DATA),
    ],
)
def test_frame_types_give_equal_weights(data):
    assert_allclose(fit_weights(data=data, weights="w").weights, fit_weights(weights=DATA["w"][::-1]).weights)


def test_invariant_to_units():
    moved = fit_weights(data=DATA.assign(age=DATA["age"] + 1e9), means=MEANS | {"age": 42 + 1e9})
    assert_allclose(moved.weights, fit_weights().weights, rtol=1e-8)


def test_missing_value_gives_nan_weight():
    results = fit_weights(data=DATA.assign(age=DATA["age"].mask(np.arange(120) == 1)))
    assert_series_equal(results.weights, fit_weights(data=DATA.drop("person 1")).weights.reindex(DATA.index))
    assert_series_equal(results.weights, fit_weights(subset=np.arange(120) != 1).weights)
    assert (results.nobs, results.n_dropped) == (119, 1)


def test_controls_take_the_treated_means():
    data = gmeest.datasets.load("jtrain3")
    names = ["age", "educ", "black", "hisp", "married", "re74", "re75", "unem74", "unem75"]
    results = Reweighting.from_formula("train ~ " + " + ".join(names), data).fit()
    treated = data["train"] == 1
    assert (results.weights[treated] == 1).all()
    assert_allclose(
        results.weights[~treated] @ data.loc[~treated, names], data.loc[treated, names].sum(), rtol=1e-9
    )
    difference = (data.loc[~treated, names].mean() - data.loc[treated, names].mean()) / data.loc[
        treated, names
    ].std(ddof=0)
    assert_allclose(results.balance["gap_before"], difference)
    from_rows = Reweighting(data.loc[~treated, names], data[treated], population=185).fit()
    assert_allclose(from_rows.weights, results.weights[~treated], rtol=1e-7)
    assert_allclose(Reweighting(data[names], treated=treated).fit().weights, results.weights, rtol=1e-7)


def test_zero_share_forces_zero_weights():
    results = fit_weights("~ C(area)", means={"area": {1: 0.5, 2: 0.5, 3: 0, 4: 0}})
    assert results.forced_zeros.equals(DATA.index[DATA["area"] == 3])
    assert not results.weights[results.forced_zeros].any()


def test_noisy_mean_is_weighted_by_precision():
    start = DATA["age"].mean()
    variance = DATA["age"].var(ddof=0) / 120
    near = fit_weights("~ age", means={"age": Total(start + 0.1, sd=variance**0.5)})
    assert near.balance.loc["age", "after"] == pytest.approx(start + 0.05, abs=1e-3)
    far = fit_weights("~ age", means={"age": Total(start + 15, sd=1)})
    assert far.balance.loc["age", "after"] == pytest.approx(start + 15, abs=0.1)


@pytest.mark.parametrize(
    "means", [MEANS, {"age": Total(42, sd=2), "sex": Total({"f": 0.6, "m": 0.45}, cv=0.05)}]
)
def test_equals_cvxpy(means):
    model = Reweighting.from_formula("~ age + sex", DATA, means, weights="w")
    assert_allclose(model.fit().weights, model.fit("cvxpy").weights, rtol=1e-4)


def test_results_are_accepted_as_base_weights():
    first = fit_weights("~ age", means={"age": 55})
    assert_allclose(fit_weights(weights=first).weights, fit_weights().weights, rtol=1e-8)


@pytest.mark.parametrize(
    ("formula", "means", "message"),
    [
        (
            "~ age + sex",
            MEANS | {"age": 90},
            r"'age' \(90\): in the rows to reweight it runs only from 18 to 79",
        ),
        (
            "~ age + I(age**2)",
            {"age": 50, "I(age ** 2)": 2400},
            r"'age' \(50\) and 'I\(age \*\* 2\)' \(2400\) together",
        ),
        ("~ sex", {"sex": {"f": 0.5, "m": 0.49}}, "'sex' sum to 0.99"),
    ],
)
def test_infeasible_means_are_reported(formula, means, message):
    with pytest.raises(InfeasibleError, match=message):
        fit_weights(formula, means=means)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"means": {"agee": 1, "sex": SEX}}, "Did you mean 'age'"),
        ({"means": {"age": 40}}, r"'C\(sex\)' has no target"),
        ({"means": {"age": 40, "sex": 0.5}}, "needs a dict from its levels"),
        ({"means": {"age": 40, "sex": {"F": 0.5, "m": 0.5}}}, "level of 'sex' in means: 'F'"),
        ({"means": MEANS | {"C(sex)[m]": 0.4}}, "twice"),
        ({"means": {"age": 40, "sex": Total({"f": 60, "m": 40}, cv=0.1)}}, "Divide percentages"),
        ({"formula": "~ area", "means": {"area": AREA}}, r"Write C\(area\)"),
        ({"means": [40, 0.5]}, "as a dict"),
        ({"means": None}, "either means or totals"),
        ({"means": {"sex": SEX}, "totals": {"age": 1e4}}, "population"),
        ({"formula": "area ~ age", "means": None}, "must be 0 or 1"),
        ({"formula": "I(age > 0) ~ sex", "means": None}, "no control row"),
        ({"weights": -DATA["w"]}, "non-negative"),
        ({"population": 0}, "positive"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(GMEError, match=message):
        fit_weights(**options)


def test_only_the_means_in_conflict_are_named():
    exog = np.random.default_rng(1).exponential(size=(3000, 8))
    exog[:, 4] = exog[:, 2] ** 2
    with pytest.raises(InfeasibleError, match=r"means of 'x3' \(2\) and 'x5' \(3\) together"):
        Reweighting(exog, [1, 1, 2, 1, 3, 1, 1, 1]).fit()


def test_size_limit_raises():
    with pytest.raises(GMEError, match="rows times covariates squared"):
        Reweighting(np.zeros((300, 20_000)), np.zeros(20_000))


def test_plot():
    results = fit_weights()
    balance_axes, weights = results.plot().axes
    assert_allclose(balance_axes.lines[1].get_xdata(), results.balance["gap_before"])
    assert sum(bar.get_height() for bar in weights.patches) == 120


def test_population_rows_are_weighted_by_their_weights_column():
    population = DATA.assign(w=DATA["age"] ** 2)
    results = fit_weights("~ age", means=population, weights="w")
    assert results.balance["target"].item() == pytest.approx(np.average(DATA["age"], weights=population["w"]))
    unweighted = fit_weights("~ age", means=population[["age"]], weights="w")
    assert unweighted.balance["target"].item() == pytest.approx(DATA["age"].mean())


def test_rounded_shares_are_normalized():
    results = fit_weights("~ C(area)", means={"area": {1: 0.334, 2: 0.334, 3: 0.333}})
    assert_allclose(results.balance["after"], np.array([0.334, 0.334, 0.333]) / 1.001)


def test_yes_no_treatment_equals_boolean():
    expected = fit_weights("owner ~ age", means=None).weights
    data = DATA.assign(owner=DATA["owner"].map({True: "Yes", False: "No"}))
    assert_allclose(fit_weights("owner ~ age", data, None).weights, expected)
    assert_allclose(
        fit_weights("~ age", data.astype({"owner": "category"}), None, treated="owner").weights, expected
    )
    with pytest.raises(GMEError, match=r"I\(sex == 'f'\)"):
        fit_weights("sex ~ age", means=None)


def test_ate_reports_each_groups_effective_size():
    men = gmeest.datasets.load("jtrain3")
    results = reloaded(Reweighting.from_formula("train ~ age + educ + married", men, estimand="ATE").fit())
    expected = results.weights.groupby(men["train"]).agg(lambda w: w.sum() ** 2 / (w**2).sum())
    assert results.group_effective_sizes == pytest.approx({"control": expected[0], "treated": expected[1]})
    assert f"{expected[1]:.1f}" in str(results.summary())
