"""A support with an infinite end is an automatic support whose finite end is imposed."""

import io

import numpy as np
import pytest

import gmeest
from gmeest import GCE, GME, GMEError
from tests.test_default_supports import FAMILIES, build_model, simulate_data

TERMS = "x + w"


@pytest.fixture(scope="module")
def data():
    return simulate_data()


def find_slope_name(results):
    """Return the name of the first coefficient of x, whose unrestricted estimate is positive."""
    return results.params.filter(regex=r"(^|\W|_)x($|\W)").index[-1 if hasattr(results, "categories") else 0]


def reload_results(results):
    buffer = io.BytesIO()
    results.save(buffer)
    buffer.seek(0)
    return gmeest.load(buffer)


@pytest.mark.parametrize("family", FAMILIES)
def test_bound_is_imposed_after_saving_and_update(data, family):
    unrestricted = build_model(family, TERMS, data[:50]).fit()
    name = find_slope_name(unrestricted)
    bound = unrestricted.params[name] - 3 * unrestricted.bse[name]
    first = build_model(family, TERMS, data[:50], support={name: (-np.inf, bound)}).fit()
    expected = build_model(family, TERMS, data[:50], constraints=f"`{name}` <= {bound:.17g}").fit()
    np.testing.assert_allclose(first.params, expected.params, rtol=1e-8)
    for results in (first, reload_results(first), reload_results(first).update(data[50:])):
        assert results.params[name] == pytest.approx(bound, abs=1e-6)
        assert results.conf_int().loc[name].iloc[1] <= bound


def test_instrumented_coefficient_keeps_its_bound(data):
    model = gmeest.IVGME.from_formula("y ~ w + [x ~ instrument]", data, support={"x": (2, np.inf)})
    results = model.fit()
    assert results.params["x"] == pytest.approx(2)
    assert results.conf_int().loc["x"].iloc[0] == pytest.approx(2)


def test_slack_bound_does_not_change_the_estimates(data):
    expected = build_model("linear", TERMS, data).fit()
    actual = build_model("linear", TERMS, data, support={"x": (0, np.inf), "w": (-np.inf, np.inf)}).fit()
    np.testing.assert_allclose(actual.params, expected.params, atol=1e-4)


def test_common_bound_applies_to_levels_of_later_samples(data):
    frame = data.assign(y=data.y + 5 - 20 * (data.firm == 5))
    first = GME.from_formula("y ~ 0 + C(firm)", frame[frame.firm < 5], support=(0, np.inf)).fit()
    assert first.update(frame[frame.firm == 5]).params["C(firm)[5]"] == pytest.approx(0, abs=1e-6)


def test_results_as_prior_keep_their_bound(data):
    first = GME.from_formula("y ~ x", data[:50], support={"x": (-np.inf, 0)}).fit()
    assert GCE.from_formula("y ~ x", data[50:], prior=first).fit().params["x"] <= 1e-9
    with pytest.raises(GMEError, match=r"'x', \(0, inf\), differs"):
        GCE.from_formula("y ~ x", data[50:], prior=first, support={"x": (0, np.inf)})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"support": {"x": (np.inf, 0)}}, r"support of 'x' must run from lower to higher, not \(inf, 0\)"),
        ({"support": {"x": (0, 1, np.inf)}}, "all finite"),
        ({"support": {"x": (0, np.inf)}, "prior_mean": {"x": -1}}, r"inside its support, \(0, inf\)"),
        ({"error_support": (-1, np.inf)}, "finite"),
    ],
)
def test_invalid_infinite_support_raises(data, options, message):
    with pytest.raises(GMEError, match=message):
        GCE.from_formula("y ~ x", data, **options)
