"""The reporting tools on every family, when it is resampled, chained or loaded."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gmeest
from tests.families import COVARIANCES, FAMILIES, simulate_panel
from tests.support import reloaded

DATA = simulate_panel(0, 20, 10)
EFFECT_NAMES = {gmeest.SystemGME: "x1[a]", gmeest.NonlinearGME: "x1"}
EFFECT_TARGETS = {gmeest.CensoredGME: {"which": "observed"}, gmeest.SampleSelectionGME: {"which": "selected"}}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module", params=["jackknife", "loaded_chain"])
def results(request, family):
    if request.param == "jackknife":
        return family.build_model(DATA).fit(**COVARIANCES["jackknife"])
    if not family.supports_update:
        return reloaded(family.build_model(DATA).fit())
    return reloaded(family.build_model(DATA[:120]).fit().update(DATA[120:]))


def get_prediction_options(family):
    return {"effects": False} if "absorb" in family.options else EFFECT_TARGETS.get(family.model_class, {})


def select_output(family, values):
    """Return the equation or category that ``family.slope_name`` refers to."""
    if np.ndim(values) == 1:
        return np.asarray(values)
    return values["a" if family.model_class is gmeest.SystemGME else 1].to_numpy()


def compute_delta_errors(results, function):
    """Return the standard errors of ``function(results)``, by differences in each coefficient."""
    columns = []
    for step in 1e-5 * np.eye(len(results.params)):
        upper, lower = (object.__new__(type(results)) for _ in range(2))
        vars(upper).update(vars(results), _params=results.params.to_numpy() + step)
        vars(lower).update(vars(results), _params=results.params.to_numpy() - step)
        columns.append((function(upper) - function(lower)) / 2e-5)
    return np.sqrt(np.diagonal(results.cov_params(np.column_stack(columns))))


def test_linear_function_matches_t_test(family, results):
    first, second = (family.slope_name.format(name) for name in ("x1", "x2"))
    contrast = 1.0 * (results.params.index == first) - 2.0 * (results.params.index == second)
    actual = results.transform_params(lambda b: b[first] - 2 * b[second]).tidy()
    assert_allclose(actual, results.t_test(contrast).summary_frame(), rtol=1e-6, atol=1e-12)
    assert_allclose(results.tidy().loc[first], results.t_test({first: 0}).summary_frame().iloc[0], atol=1e-12)


def test_effects_match_differences_of_predictions(family, results):
    rows = {"upper": DATA.assign(x1=DATA.x1 + 1e-4), "lower": DATA.assign(x1=DATA.x1 - 1e-4)}

    def compute_slope(fit):
        upper, lower = (fit.predict(frame, **get_prediction_options(family)) for frame in rows.values())
        return np.mean(select_output(family, upper - lower), keepdims=True) / 2e-4

    name = EFFECT_NAMES.get(family.model_class, family.slope_name.format("x1"))
    effects = results.get_margeff(data=DATA if family.model_class is gmeest.NonlinearGME else None)
    assert_allclose(effects.margeff[name], compute_slope(results), rtol=1e-6)
    if family.model_class is not gmeest.CensoredGME:  # its errors also allow for sigma
        assert_allclose(effects.margeff_se[name], compute_delta_errors(results, compute_slope), rtol=1e-4)


def test_prediction_errors_follow_the_delta_method(family, results):
    if "absorb" in family.options:
        with pytest.raises(gmeest.GMEError, match="Absorbed effects"):
            results.get_prediction()
        return
    prediction = results.get_prediction(DATA[:3]).summary_frame()
    expected = compute_delta_errors(results, lambda fit: np.ravel(fit.predict(DATA[:3]), order="F"))
    assert_allclose(prediction["mean"], np.ravel(results.predict(DATA[:3]), order="F"))
    assert_allclose(prediction["mean_se"], expected, rtol=1e-6)


def test_pooling_equal_fits_keeps_their_errors(results):
    assert_allclose(gmeest.pool_imputations([results, results]).iloc[:, :2], results.tidy().iloc[:, :2])
