"""Coefficients that change: the stability test, and the automatic memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmeest import GMEError, learn
from tests.support import FORMULA, build_design, reloaded, simulate_regression

STABLE = simulate_regression(240, seed=4).assign(t=np.arange(240) // 40)
BROKEN = STABLE.eval("y = y + 1.2 * x1 * (t > 3)")


def format_summary(path):
    return " ".join(str(path.summary()).split())


@pytest.mark.parametrize("cov_type", ["asymptotic", "HC0"])
def test_statistic_and_its_p_value_are_those_of_least_squares_scores(cov_type):
    data = STABLE.eval("y = y + 0.06 * x1 * t")
    x = build_design(data)
    y = data["y"].to_numpy()
    t = data["t"].to_numpy()
    residuals = y - x @ np.linalg.lstsq(x, y)[0]
    variances = []
    for cut in range(6):  # a sandwich is that of the fit to the rows so far
        xs = x[t <= cut]
        ys = y[t <= cut]
        squares = (
            residuals.var(ddof=4) if cov_type == "asymptotic" else (ys - xs @ np.linalg.lstsq(xs, ys)[0]) ** 2
        )
        variances.append(xs.T * squares @ xs)
    rng = np.random.default_rng(0)
    steps = np.diff(variances, axis=0, prepend=0)
    partial_sums = np.cumsum([rng.multivariate_normal(np.zeros(4), step, 20000) for step in steps], axis=0)
    statistic = 0
    draws = 0
    for cut in range(5):
        share = x[t <= cut].T @ x[t <= cut] @ np.linalg.inv(x.T @ x)
        rest = np.eye(4) - share
        before = variances[cut]
        total_variance = variances[-1]
        weight = (
            np.linalg.inv(
                rest @ before @ rest.T + share @ (total_variance - before) @ share.T + 0.02 * total_variance
            )
            / 5
        )
        score = residuals[t <= cut] @ x[t <= cut]
        drawn = partial_sums[cut] - partial_sums[-1] @ share.T
        statistic = statistic + score @ weight @ score
        draws = draws + np.vecdot(drawn @ weight, drawn)
    test = learn(FORMULA, data, by="t", cov_type=cov_type).stability_test()
    assert_allclose(test.statistic, statistic, rtol=0.01)
    assert_allclose(test.pvalue, (draws > statistic).mean(), atol=0.015)


@pytest.mark.parametrize(
    "options",
    [
        {"memory": 0},
        {"memory": 0.6, "support": 0.9, "error_support": 12},
        {"keep_data": False},
        {"form": "moment", "error_support": 1, "support": 5},
        {"cov_type": "jackknife"},
    ],
)
@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
def test_stability_test_is_insensitive_to_chain_options(options):
    """But for the noise, which a chain that forgets takes from within its samples."""
    for data in (STABLE, BROKEN):
        paths = learn(FORMULA, data, by="t"), reloaded(learn(FORMULA, data, "t", **options), remove_data=True)
        expected, actual = (path.stability_test().statistic * path.results[-1].scale for path in paths)
        assert_allclose(actual, expected, rtol=0.25 if "cov_type" in options else 0.05)


def test_summary_names_the_term_and_the_remedy():
    assert "most clearly x1" in format_summary(learn(FORMULA, BROKEN, by="t"))
    assert "use memory='auto'" in format_summary(learn(FORMULA, BROKEN, by="t"))
    assert "Prob (stability)" in format_summary(stable := learn(FORMULA, STABLE, by="t"))
    assert "differ between" not in format_summary(stable)


def test_fixed_coefficients_are_not_tested():
    test = learn(FORMULA, STABLE, by="t", constraints="x2 = 0.4").stability_test()
    offset = learn("I(y - 0.4 * x2) ~ x1 + x3", STABLE, by="t").stability_test()
    assert_allclose(test.pvalues.drop("x2"), offset.pvalues, atol=0.01)
    assert np.isnan(test.pvalues["x2"])
    shifted = STABLE.eval("y = y + 5 * t")
    assert learn("y ~ x1 + x2 + x3 + C(t)", shifted, by="t").stability_test().pvalue > 0.05
    with pytest.raises(GMEError, match="nothing to compare"):
        learn("y ~ C(t)", shifted, by="t").stability_test()
    with pytest.raises(GMEError, match="exactly"):
        learn("I(1 + 2 * x1) ~ x1", STABLE, by="t").stability_test()
    with pytest.raises(GMEError, match="two samples"):
        learn(FORMULA, STABLE).stability_test()


def test_stability_test_is_invariant_to_units_and_origins():
    moved = BROKEN.assign(y=1e6 * BROKEN["y"] + 1e9, x1=2000 + BROKEN["x1"], x2=1e-7 * BROKEN["x2"])
    expected, actual = (learn(FORMULA, data, by="t").stability_test() for data in (BROKEN, moved))
    assert_allclose(actual.statistic, expected.statistic, rtol=1e-3)
