"""Marginal effects by data variable, against closed forms and differences of predictions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.genmod.families import Poisson

import gmeest
from gmeest import (
    GME,
    IVGME,
    CensoredGME,
    ChoiceGME,
    GeneralizedLinearGME,
    GMEError,
    SampleSelectionGME,
    SystemGME,
)
from tests.support import reloaded

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"x": RNG.uniform(1, 3, 200), "z": RNG.normal(size=200), "g": RNG.choice(list("abc"), 200)}
)
DATA["y"] = 5 + DATA.x**2 + (DATA.g == "b") + RNG.normal(size=200)
DATA["d"] = (DATA.y + 3 * DATA.z + 3 * RNG.normal(size=200) > 9).astype(int)
DATA["w"] = DATA.z + RNG.normal(size=200)
TERMS = "x * g + I(x**2)"


@pytest.mark.parametrize(
    ("build_model", "options"),
    [
        (lambda: GME.from_formula(f"y ~ {TERMS}", DATA), {}),
        (lambda: GME.from_formula("y ~ bs(x, df=4) + g", DATA), {}),
        (lambda: GME.from_formula("y ~ np.log(x) + g", DATA), {}),
        (lambda: GME.from_formula("y ~ x + I(x * (g == 'b'))", DATA), {}),
        (lambda: IVGME.from_formula(f"y ~ {TERMS} + [w ~ z]", DATA), {}),
        (lambda: ChoiceGME.from_formula(f"d ~ {TERMS}", DATA), {}),
        (lambda: GeneralizedLinearGME.from_formula(f"y ~ {TERMS}", DATA, family=Poisson()), {}),
        (
            lambda: CensoredGME.from_formula(f"np.maximum(y, 8) ~ {TERMS}", DATA, lower=8),
            {"which": "observed"},
        ),
        (
            lambda: SampleSelectionGME.from_formula(f"y ~ {TERMS}", DATA, selection="d ~ x + z"),
            {"which": "selected"},
        ),
    ],
)
def test_effects_match_differences_of_predictions(build_model, options):
    results = build_model().fit()

    def predict(**values):
        return np.asarray(results.predict(DATA.assign(**values), **options)).reshape(200, -1)[:, -1]

    effects = results.get_margeff().margeff
    shifted = DATA.x + 1e-7 * np.sign(2 - DATA.x)
    assert_allclose(effects["x"], np.mean((predict(x=shifted) - predict()) / (shifted - DATA.x)), rtol=1e-5)
    assert_allclose(effects["g[T.b]"], np.mean(predict(g="b") - predict(g="a")))


def test_quadratic_matches_closed_form():
    results = GME.from_formula("y ~ x + I(x**2)", DATA).fit()
    for options, value in (({}, DATA.x.mean()), ({"at": "mean"}, DATA.x.mean()), ({"atexog": {"x": 3}}, 3)):
        effects = results.get_margeff(**options)
        expected = results.t_test([0, 1, 2 * value])
        assert_allclose(
            [effects.margeff["x"], effects.margeff_se["x"]], [expected.effect[0], expected.sd.item()], 1e-6
        )
    assert_allclose(results.get_margeff(by="column").margeff, results.params[1:], 1e-6)
    slopes = results.params.iloc[1] + 2 * results.params.iloc[2] * DATA.x
    assert_allclose(results.get_margeff(method="eyex").margeff, np.mean(slopes * DATA.x / results.predict()))
    with pytest.raises(GMEError, match="atexog"):
        results.get_margeff(atexog={"age": 1})


def test_unknown_level_of_a_compared_variable_raises():
    results = GME.from_formula("y ~ I(x * (g == 'b'))", DATA).fit()
    with pytest.raises(GMEError, match="level of 'g'"):
        results.get_margeff(atexog={"g": "B"})


def test_absorbed_effects():
    results = GME.from_formula("y ~ x + I(x**2)", DATA, absorb="g").fit()
    assert_allclose(results.get_margeff().margeff, results.params @ [1, 2 * DATA.x.mean()])


def test_loaded_fit():
    results = GME.from_formula(f"y ~ {TERMS}", DATA).fit()
    assert_allclose(reloaded(results).get_margeff().margeff, results.get_margeff().margeff)
    results = GME.from_formula("y ~ np.log(x)", DATA).fit()
    with pytest.raises(GMEError, match="as data"):
        reloaded(results).get_margeff()
    assert_allclose(reloaded(results).get_margeff(data=DATA).margeff, results.get_margeff().margeff)


def test_computed_category_follows_atexog():
    results = GME.from_formula("y ~ x * I(x > 2)", DATA).fit()
    expected = results.params["x"] + results.params["x:I(x > 2)[T.True]"]
    assert_allclose(results.get_margeff(atexog={"x": 2.5}).margeff["x"], expected)


def test_selection_without_regressors_on_unselected_rows():
    effects = [
        SampleSelectionGME.from_formula("y ~ w + x", data, selection="d ~ x + z").fit().get_margeff().margeff
        for data in (DATA, DATA.assign(w=DATA.w.where(DATA.d == 1)))
    ]
    assert_allclose(*effects, 1e-6)


def test_system_has_an_effect_on_each_equation_that_reads_the_variable():
    results = SystemGME.from_formula({"a": "y ~ x + I(x**2) + g", "b": "w ~ x + z"}, DATA).fit()
    effects = results.get_margeff(atexog={"x": 2.0, "z": 1.0})
    assert list(effects.margeff.index) == ["g[T.b][a]", "g[T.c][a]", "x[a]", "x[b]", "z[b]"]
    contrasts = np.eye(8)[[1, 2, 3, 6, 7]]
    contrasts[2, 4] = 4.0
    assert_allclose(effects.margeff, contrasts @ results.params, 1e-6)
    assert_allclose(effects.margeff_cov, results.cov_params(contrasts), 1e-5, 1e-10)


def read_mroz():
    mroz = gmeest.datasets.load("mroz")
    return mroz.assign(kids=np.array(["none", "one", "several"])[np.minimum(mroz.kidslt6, 2)])


MROZ_TERMS = "educ * age + exper + I(exper**2) + kids"
WIDE = {"support": (-1e5, 1e5)}


def assert_matches_marginaleffects(table, expected):
    """Compare with the Python package marginaleffects 0.6.0, run on statsmodels 0.15's fit of the formula.

    Its standard errors of slopes are nested finite differences, and agree with closed forms to about 1e-3.
    """
    actual = table.tidy().loc[list(expected)]
    estimates, errors = np.transpose(list(expected.values()))
    assert_allclose(actual.estimate, estimates, rtol=2e-6)
    assert_allclose(actual.std_error, errors, rtol=2e-3)


def test_logit_matches_marginaleffects():
    results = ChoiceGME.from_formula(f"inlf ~ {MROZ_TERMS}", read_mroz(), **WIDE).fit()
    average_slopes = {
        "age": (-0.01756129, 0.002153519),
        "educ": (0.03275906, 0.006982739),
        "exper": (0.02648973, 0.002164724),
        "kids[T.one]": (-0.2737836, 0.04622175),
        "kids[T.several]": (-0.4938217, 0.05518306),
    }
    assert_matches_marginaleffects(results.get_margeff(), average_slopes)
    elasticities = {"educ": (0.9232928, 0.2023431), "exper": (0.396959, 0.04136486)}
    assert_matches_marginaleffects(results.get_margeff(method="eyex"), elasticities)
    assert_matches_marginaleffects(
        results.get_margeff(atexog={"age": 35}), {"educ": (0.02809424, 0.008714636)}
    )
    peak = results.transform_params(lambda b: -b["exper"] / (2 * b["I(exper ** 2)"]))
    assert_matches_marginaleffects(peak, {"value": (33.9068, 6.706337)})
    prediction = results.get_prediction().summary_frame().loc[1].iloc[:2, :2]
    assert_allclose(prediction, [[0.6994599, 0.05300086], [0.7577654, 0.03797081]], rtol=2e-6)


def test_poisson_matches_marginaleffects_and_closed_form():
    mroz = read_mroz()
    model = GeneralizedLinearGME.from_formula(f"hours ~ {MROZ_TERMS}", mroz, family=Poisson(), **WIDE)
    results = model.fit(cov_type="HC0")
    effects = results.get_margeff()
    expected = {
        "educ": (28.96389, 12.42954),
        "exper": (51.4352, 3.652818),
        "kids[T.one]": (-445.4505, 71.62851),
    }
    assert_matches_marginaleffects(effects, expected)
    design_slopes = pd.DataFrame({"educ": 1.0, "educ:age": mroz.age}).reindex(
        columns=model.exog_names, fill_value=0
    )
    gradient = results.predict() @ (
        design_slopes + model.exog * (design_slopes @ results.params).values[:, None]
    )
    assert_allclose(effects.bse["educ"], results.t_test(gradient.values / len(mroz)).sd.item(), rtol=1e-6)


def test_linear_effects_have_the_coefficients_tests_with_few_clusters():
    results = GME.from_formula("y ~ x + z", DATA).fit(cov_type="cluster", cov_kwds={"groups": "g"})
    effects = reloaded(results.get_margeff())
    assert_allclose(effects.summary_frame(), results.tidy()[1:], rtol=1e-6)
    assert "P>|t|" in str(effects.summary())


def test_chain_averages_over_the_rows_of_all_samples():
    first, second = DATA[DATA.x < 2], DATA[DATA.x >= 2]
    initial = GME.from_formula("y ~ x + I(x**2)", first).fit()
    chain = initial.update(second)
    for results, rows in (
        (chain, DATA),
        (reloaded(chain), DATA),
        (chain.last_sample, second),
        (initial.update(second, memory=0.5), second),
    ):
        assert_allclose(results.get_margeff().margeff, results.params @ [0, 1, 2 * rows.x.mean()])
    with pytest.raises(GMEError, match="last_sample"):
        reloaded(initial, remove_data=True).update(second).get_margeff()


def test_chain_with_a_new_level_and_a_transformed_variable():
    is_first = (DATA.g != "c") & (DATA.index < 100)
    chain = GME.from_formula("y ~ np.log(x) * g", DATA[is_first]).fit().update(DATA[~is_first])
    expected = np.mean(chain.predict(DATA.assign(g="c")) - chain.predict(DATA.assign(g="a")))
    assert_allclose(chain.get_margeff().margeff["g[T.c]"], expected)
    assert_allclose(
        reloaded(chain).get_margeff(data=pd.concat([DATA[is_first], DATA[~is_first]])).margeff["g[T.c]"],
        expected,
    )
