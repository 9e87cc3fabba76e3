"""Data as users have it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from statsmodels.iolib.summary2 import summary_col
from statsmodels.regression.linear_model import OLS

from gmeest import GME, GMEError, SampleSelectionGME
from tests.selection.designs import build_model, simulate_frame, to_arrays

EQUIVALENT_DATA = {
    "zero": lambda d: d.fillna({"y": 0.0}),
    "infinite": lambda d: d.fillna({"y": -np.inf}),
    "text": lambda d: d.assign(y=d["y"].astype(object).fillna("n/a")),
    "bool": lambda d: d.astype({"d": bool}),
    "nullable": lambda d: d.astype({"d": "boolean", "y": "Float64"}),
    "Int64": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "objects": lambda d: d.astype(object),
    "unused gap": lambda d: d.assign(other=np.nan),
    "one label": lambda d: d.set_axis([7] * len(d)),
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
}


@pytest.mark.parametrize("change", EQUIVALENT_DATA)
def test_the_same_data_gives_the_same_fit(frame, estimator, change):
    fit = build_model(EQUIVALENT_DATA[change](frame), estimator=estimator).fit()
    expected = build_model(frame, estimator=estimator).fit()
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6, atol=1e-8)
    assert (fit.nobs, fit.n_dropped, len(fit.predict())) == (120, 0, 120)


@pytest.mark.parametrize("selection", ["d ~ x1 + x2 + z", "~ x1 + x2 + z", "I(wage > 0) ~ x1 + x2 + z"])
def test_unselected_rows_stay_whatever_their_outcome_variables(frame, selection):
    data = frame.assign(wage=np.exp(frame["y"]).fillna(0), w=frame["x2"].where(frame["d"] == 1))
    fit = build_model(data, "np.log(wage) ~ x1 + w", selection, missing="raise").fit()
    assert_allclose(fit.params, build_model(frame).fit().params)


def test_lags_in_the_outcome_equation_count_all_rows(frame):
    expected = build_model(frame.assign(lag=frame["x1"].shift()), "y ~ lag").fit()
    assert_allclose(build_model(frame, "y ~ x1.shift()").fit().params, expected.params)


def test_arrays_in_every_form(frame, any_estimator):
    endog, exog, (indicator, z) = to_arrays(frame)
    expected = build_model(frame, estimator=any_estimator).fit().params
    exog[indicator == 0, 1] = np.nan
    reversed_frame = pd.DataFrame(z, frame.index + 1).assign(d=indicator).iloc[::-1]
    for data in [
        (endog, exog, z),
        (endog, exog, None, z),
        (endog, exog, indicator, z),
        (np.nan_to_num(endog), exog, (indicator == 1, z)),
        (endog.tolist(), exog.tolist(), [indicator.tolist(), z.tolist()]),
        (endog, pd.DataFrame(exog, frame.index + 1), (reversed_frame.pop("d"), reversed_frame)),
    ]:
        assert_allclose(SampleSelectionGME(*data, estimator=any_estimator).fit().params, expected, atol=1e-8)
    with pytest.raises(GMEError, match="120 rows"):
        SampleSelectionGME(endog, exog, z[:50])
    with pytest.raises(GMEError, match="indicator alone"):
        SampleSelectionGME(endog, exog, indicator)
    with pytest.raises(GMEError, match="from_formula"):
        SampleSelectionGME(endog, exog, "d ~ z")
    with pytest.raises(GMEError, match="selection is needed"):
        SampleSelectionGME(endog, exog)


def test_incomplete_rows_leave_both_equations_with_their_weights_and_groups(frame):
    frame["g"] = frame.index // 5
    frame["n"] = 1 + frame.index % 3
    dropped_labels = [*frame.index[frame["d"] == 1][:2], *frame.index[frame["d"] == 0][:2]]
    incomplete = frame.astype({"d": float, "n": float})
    for row, name in zip(dropped_labels, ["y", "n", "z", "d"], strict=True):
        incomplete.loc[row, name] = np.nan
    repeated = frame.drop(index=dropped_labels).pipe(lambda rows: rows.loc[rows.index.repeat(rows["n"])])
    expected = build_model(repeated).fit(cov_type="cluster", cov_kwds={"groups": "g"})
    for weights, groups in (("n", "g"), (incomplete["n"].to_numpy(), incomplete["g"].to_numpy())):
        fit = build_model(incomplete, freq_weights=weights).fit(
            cov_type="cluster", cov_kwds={"groups": groups}
        )
        assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6)
        assert (fit.n_dropped, fit.nobs, fit.df_resid) == (4, expected.nobs, expected.df_resid)
    with pytest.raises(GMEError, match="'y'"):
        build_model(incomplete.dropna(subset=["z", "d"]), missing="raise")


def test_frequency_weights_repeat_rows(frame, any_estimator):
    counts = frame.index.to_numpy() % 3
    fit = build_model(frame, estimator=any_estimator, freq_weights=counts).fit()
    expected = build_model(frame.loc[frame.index.repeat(counts)], estimator=any_estimator).fit()
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], rtol=1e-6, atol=1e-8)


def test_subset(frame):
    fit = build_model(frame, selection="~ x1 + z", subset=frame["x2"] > -1).fit()
    assert_allclose(fit.params, build_model(frame[frame["x2"] > -1], selection="d ~ x1 + z").fit().params)
    assert fit.n_dropped == 0


def test_units_do_not_matter(frame, estimator):
    base = build_model(frame, estimator=estimator).fit()
    fit = build_model(frame.assign(y=frame["y"] * 1e9, x1=frame["x1"] * 1e-9), estimator=estimator).fit()
    assert_allclose(fit.outcome_params / [1e9, 1e18, 1e9], base.outcome_params, rtol=1e-6)
    assert_allclose(fit.outcome_bse / [1e9, 1e18, 1e9], base.outcome_bse, rtol=1e-6)
    fit = build_model(frame.assign(y=frame["y"] + 1e9, z=frame["z"] + 1e6), estimator=estimator).fit()
    assert_allclose(fit.outcome_params - [1e9, 0, 0], base.outcome_params, atol=1e-4)
    assert_allclose(fit.outcome_bse, base.outcome_bse, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
def test_singular_designs_give_finite_estimates_and_wide_errors(frame, any_estimator):
    def fit_and_check(data, outcome="y ~ x1 + x2", selection="d ~ x1 + x2 + z"):
        fit = build_model(data, outcome, selection, estimator=any_estimator).fit()
        assert np.isfinite([fit.params, fit.bse]).all() and str(fit.summary())
        return fit

    duplicated = fit_and_check(
        frame.assign(again=frame["x1"], one=1.0), "y ~ x1 + again + one", "d ~ x1 + again + z + one"
    )
    assert (duplicated.bse[["x1", "again", "one", "select_again", "select_one"]] > 0.5).all()
    exact = fit_and_check(frame.assign(y=2 + 3 * frame["x1"], again=frame["x2"]), "y ~ x1 + x2 + again")
    assert_allclose(exact.outcome_params, [2, 3, 0, 0], atol=0.01)
    assert exact.bse["again"] > 0.5
    assert_allclose(fit_and_check(frame.assign(y=5.0)).outcome_params, [5, 0, 0], atol=0.01)
    assert_allclose(fit_and_check(frame, "y ~ 0 + x1", "d ~ 0 + z").params["x1"], 1, atol=0.4)
    fit_and_check(frame, "y ~ 1", "d ~ 1")
    wide = frame[:12].join(pd.DataFrame(np.random.default_rng(0).normal(size=(12, 30))).add_prefix("v"))
    many = " + ".join(wide.columns[2:])
    assert (fit_and_check(wide, f"y ~ {many}", f"d ~ {many}").outcome_bse > 0.01).all()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d.assign(d=1, y=1.0), {}, "Every row is selected"),
        (lambda d: d.assign(d=0), {}, "No row is selected"),
        (lambda d: d.assign(d=2 * d["d"]), {}, "'d' must be 0 or 1"),
        (lambda d: d.assign(d=d["d"].map({0: "no", 1: "yes"})), {}, "Specify which value means selected"),
        (lambda d: d.assign(y=np.inf), {}, "'y' is not finite"),
        (lambda d: d.assign(y=np.nan), {}, "Every selected row has a missing value"),
        (lambda d: d.assign(z=np.inf), {}, "'z' is not finite"),
        (lambda d: d.assign(x1=d["x1"].map("{:.0%}".format)), {}, "numbers as text"),
        (lambda d: d.assign(mills=d["x1"]), {"outcome": "y ~ mills"}, "Rename it"),
        (lambda d: d, {"outcome": "~ x1"}, "a left side in its formula"),
        (lambda d: d, {"selection": None}, "selection must be a formula"),
        (lambda d: d, {"estimator": "heckman"}, "Did you mean 'control_function'"),
        (lambda d: d, {"weights": "d"}, "an unselected row of positive weight"),
        (lambda d: d.assign(n=1 - d["d"]), {"freq_weights": "n"}, "needs a selected row"),
        (lambda d: d, {"selection_exog": np.ones(120)}, "selection_exog is for arrays"),
        (
            lambda d: d,
            {"prior": GME.from_formula("y ~ x1", simulate_frame(0, 30)).fit()},
            "prior comes from a model of another class",
        ),
        (lambda d: d, {"estimator": "latnt"}, "Did you mean 'latent'"),
    ],
)
def test_invalid_data_raises(frame, change, options, message):
    with pytest.raises(GMEError, match=message):
        build_model(change(frame), **options).fit()


def test_size_limits_raise():
    with pytest.raises(GMEError, match="selection model are limited to 2,000"):
        SampleSelectionGME([1.0, np.nan], np.ones((2, 2001)), np.ones((2, 1)))
    large = SampleSelectionGME(*to_arrays(simulate_frame(0, 100_000)), constraints="x1 >= 0")
    with pytest.raises(GMEError, match="method='dual'"):
        large.fit("cvxpy")


def test_the_summary(frame):
    fit = build_model(frame).fit()
    text = str(fit.summary())
    for words in ("control_function", f"{fit.rho:.4f}", f"{fit.sigma:.4f}", "No selection", "norm. entropy"):
        assert words in text
    assert max(map(len, text.splitlines())) <= 100 and "No variable is excluded" not in text
    for same in (
        build_model(frame, selection="d ~ x1 + I(x2**2)"),
        SampleSelectionGME(*to_arrays(frame, False)),
    ):
        assert "No variable is excluded" in str(same.fit().summary())
    assert "No variable is excluded" not in str(SampleSelectionGME(*to_arrays(frame)).fit().summary())
    escaped = build_model(frame.rename(columns={"z": "<b>&_%"}), selection="d ~ Q('<b>&_%')").fit()
    for summary in (escaped.summary(), escaped.get_margeff().summary()):
        assert "<b>" not in summary.as_html() and r"\&\_\%" in summary.as_latex()
    table = str(summary_col([fit, OLS.from_formula("y ~ x1 + x2", frame).fit()]))
    assert f"{fit.params['mills']:.4f}" in table
