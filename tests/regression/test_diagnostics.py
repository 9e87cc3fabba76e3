"""Contributions, comparisons, sensitivity, cross-validation and the plots."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

from gmeest import CV, GCE, GME, GMEError, compare
from gmeest.regression.crossval import select_width
from tests.support import GIVEN, NAMES, fit, get_supports, simulate_regression

DATA = simulate_regression(30)


def test_contributions_equal_refits():
    restrictions = ["x1 + x2 = 1", "x3 >= 0"]
    results = fit(DATA, constraints=restrictions, **GIVEN)
    others = {
        5: fit(DATA.drop(5), constraints=restrictions, **GIVEN),
        restrictions[1]: fit(DATA, constraints=restrictions[0], **GIVEN),
    }
    table = results.contributions()
    assert table["kind"].tolist() == ["observation"] * 30 + ["restriction"] * 2
    for label, other in others.items():
        assert_allclose(table.loc[label, "entropy_reduction"], other.signal_entropy - results.signal_entropy)
        assert_allclose(
            table.loc[label, "information_gain"], (results.information_gain - other.information_gain).sum()
        )


def test_interpolated_contributions_of_many_rows_equal_refits():
    rng = np.random.default_rng(0)
    exog = rng.normal(size=(1200, 3))
    endog = exog @ [1.0, -0.5, 0.0] + rng.standard_t(3, 1200)
    supports = [(0, 1), (-2, 2), (-2, 2)]
    results = GME(endog, exog, supports, 40).fit()
    table = results.contributions()
    for index in (0, table["entropy_reduction"].idxmin(), table["entropy_reduction"].idxmax()):
        other = GME(np.delete(endog, index), np.delete(exog, index, axis=0), supports, 40).fit()
        expected = other.signal_entropy - results.signal_entropy
        assert_allclose(table.loc[index, "entropy_reduction"], expected, rtol=1e-4)


def test_compare_requires_same_supports():
    large = fit(DATA)
    small = fit(
        DATA, formula="y ~ x1", support=large.support.loc[NAMES[:2]], error_support=large.error_support
    )
    table = compare(
        {
            "large": large,
            "small": small,
            "tilted": fit(DATA, GCE, prior_mean={"x1": 0.5}, **get_supports(large)),
        }
    )
    assert table.loc["signal_entropy", "small"] == small.signal_entropy
    assert table.loc["information_gain", "tilted"] < table.loc["information_gain", "large"]
    assert np.isnan(table.loc["S(x2)", "small"])
    with pytest.raises(GMEError, match=r"support=first\.support"):
        compare(large, fit(DATA, formula="y ~ x1"))
    with pytest.raises(GMEError, match="error support"):
        compare(large, fit(DATA, support=large.support, error_support=20))


@pytest.mark.parametrize(
    ("setting", "value", "options"),
    [
        ("width", 2, {"support": 8}),
        ("error_width", 0.75, {"error_support": 4.5}),
        ("n_points", 3, {"n_points": 3}),
        ("n_error_points", 7, {"n_error_points": 7}),
        ("noise_weight", 0.1, {"noise_weight": 0.1}),
    ],
)
def test_sensitivity_equals_refits(setting, value, options):
    table = fit(DATA, **GIVEN).sensitivity()
    other = fit(DATA, **GIVEN | options)
    part = table[(table["setting"] == setting) & (table["value"] == value)]
    assert_allclose(part["estimate"], other.params)
    assert_allclose(part["normalized_entropy"], other.normalized_entropy)
    assert_allclose(part["noise_entropy"], other.noise_entropy)


def test_sensitivity_marks_infeasible_settings():
    table = fit(DATA, **GIVEN).sensitivity(error_widths=[0.01, 1])
    assert table["feasible"].tolist() == [False] * 4 + [True] * 4
    assert "infeasible" in [line.get_label() for line in table.plot().axes[0].get_lines()]


def compute_held_out_error(train, test, width):
    support = {name: width * train["y"].std() / train[name].std() for name in NAMES[1:]}
    return ((test["y"] - fit(train, support=support).predict(test)) ** 2).mean()


@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
@pytest.mark.parametrize("width", [0.3, 4])
def test_cross_validation_equals_separate_fits_to_training_rows(width):
    data = DATA.assign(block=np.arange(30) % 3)
    by_group = [
        compute_held_out_error(data[data["block"] != b], data[data["block"] == b], width) for b in range(3)
    ]
    table = fit(data, support=CV(3, groups="block", widths=[width, 9])).cv_table
    assert_allclose(
        table.loc[0, ["mse", "se"]].tolist(), [np.mean(by_group), np.std(by_group, ddof=1) / 3**0.5]
    )
    in_time = [
        compute_held_out_error(data[data["block"] < b], data[data["block"] == b], width) for b in (1, 2)
    ]
    assert_allclose(fit(data, support=CV(2, time="block", widths=[width])).cv_table["mse"], np.mean(in_time))


def test_chosen_width_is_used():
    results = fit(DATA, support=CV(rng=0, fixed={"x3": (-2, 2)}))
    width = results.cv_table.loc[results.cv_table["mse"].idxmin(), "width"]
    assert_allclose(results.support.loc[["x1", "x3"], 4], [width * DATA["y"].std() / DATA["x1"].std(), 2])


def test_one_standard_error_rule():
    errors = np.array([1.0, 2, 3, 4])[:, None] + [0.7, 0.6, 0.2, 0, 0.1]
    table = select_width(np.arange(1.0, 6), errors, "1se")
    assert_allclose(table["se"], np.std([1, 2, 3, 4], ddof=1) / 2)
    assert table["chosen"].tolist() == [False, True, False, False, False]


def test_plots_draw_the_fit_on_the_given_axes():
    results = fit(DATA, support=CV(rng=0))
    figure, axes = pyplot.subplots(1, 5)
    assert results.plot_posterior("x1", ax=axes[0]) is figure
    assert_allclose([bar.get_height() for bar in axes[0].containers[1]], results.posterior.loc["x1"])
    assert results.plot_cv(axes[1]) is figure
    assert_allclose(axes[1].lines[0].get_ydata().astype(float), results.cv_table["mse"])
    assert results.plot_residuals(axes[2:]) is figure
    assert_allclose(axes[2].lines[0].get_ydata(), results.resid)
    assert [label.get_text() for label in results.plot_estimates().axes[0].get_yticklabels()] == NAMES
    assert len(results.plot_sensitivity().axes) == 5
