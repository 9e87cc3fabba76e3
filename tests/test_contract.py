"""What every model promises, whichever way it was built."""

import copy
import inspect
import io
import pickle
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.base.model import LikelihoodModelResults, Model
from statsmodels.iolib.summary2 import summary_col

import gmeest
from gmeest import (
    GCE,
    GME,
    IVGME,
    CensoredGME,
    ChoiceGME,
    GMEError,
    HarmonyAgent,
    SampleSelectionGME,
    SystemGME,
    learn,
)
from tests.support import reloaded, simulate_regression

ODD = "a<b> & c_d%"
DATA = simulate_regression(120).rename(columns={"x2": ODD}).set_axis([f"person {k}" for k in range(120)])
DATA["s"] = DATA["x3"] + np.random.default_rng(1).normal(size=120) > -0.5
DATA["z"] = DATA[ODD] + 0.3 * np.random.default_rng(2).normal(size=120)
FORMULA = f"y ~ x1 + Q('{ODD}')"
TERM = f"Q('{ODD}')"


def select_columns(data, *names):
    return (
        data[list(names)].rename(columns={ODD: TERM}).assign(Intercept=1.0).iloc[:, np.arange(-1, len(names))]
    )


def build_regression_case(model, **options):
    return (
        lambda data: model.from_formula(FORMULA, data, **options).fit(),
        lambda data: model(data["y"], select_columns(data, "x1", ODD), **options).fit(),
    )


def build_selection_case(estimator):
    return (
        lambda data: SampleSelectionGME.from_formula(
            FORMULA, data, selection="s ~ x1 + x3", estimator=estimator
        ).fit(),
        lambda data: SampleSelectionGME(
            data["y"],
            select_columns(data, "x1", ODD),
            data["s"],
            select_columns(data, "x1", "x3"),
            estimator=estimator,
        ).fit(),
    )


def build_instruments_case(estimator):
    return (
        lambda data: IVGME.from_formula(f"y ~ x1 + [{TERM} ~ z + x3]", data, estimator=estimator).fit(),
        lambda data: IVGME(
            data["y"], select_columns(data, "x1", ODD), data[["x1", "z", "x3"]], estimator=estimator
        ).fit(),
    )


def build_system_case(estimator):
    return (
        lambda data: SystemGME.from_formula([FORMULA, "z ~ x3"], data, estimator=estimator).fit(),
        lambda data: SystemGME(
            {"y": (data["y"], select_columns(data, "x1", ODD)), "z": (data["z"], select_columns(data, "x3"))},
            estimator=estimator,
        ).fit(),
    )


def get_param_name(results, column):
    """A column's coefficient in the equation of y."""
    return f"y_{column}" if isinstance(results.model, SystemGME) else column


def build_limited_case(model, outcome):
    """Its outcome is a function of y, which later samples need too."""
    return (
        lambda data: model.from_formula(FORMULA.replace("y", outcome, 1), data).fit(),
        lambda data: model(eval(outcome, {"np": np}, data), select_columns(data, "x1", ODD)).fit(),
    )


FITS = {
    "GME": build_regression_case(GME),
    "GCE": build_regression_case(GCE, prior_mean={"x1": 0.2}, constraints="x1 >= 0"),
    "moment form": build_regression_case(GME, form="moment"),
    "control function": build_selection_case("control_function"),
    "selection likelihood": build_selection_case("likelihood"),
    "latent": build_selection_case("latent"),
    "instruments": build_instruments_case("fuller"),
    "instruments' moments": build_instruments_case("moment"),
    "system": build_system_case("gls"),
    "stacked system": build_system_case("stacked"),
    "choice": build_limited_case(ChoiceGME, "np.greater(y, 0.8)"),
    "censored": build_limited_case(CensoredGME, "np.maximum(y, 0)"),
}
ALL = {name: pair[0] for name, pair in FITS.items()} | {
    "path": lambda data: learn(FORMULA, data, by=np.arange(len(data)) % 3),
    "selection path": lambda data: learn(FORMULA, data, by=np.arange(len(data)) % 2, selection="s ~ x1 + x3"),
    "beliefs": lambda data: HarmonyAgent(data[["y", "x1", ODD]]).fit(rng=0),
}
every_fit = pytest.mark.parametrize("name", FITS)
everything = pytest.mark.parametrize("name", ALL)


@every_fit
def test_formula_and_arrays_agree(name):
    by_formula, by_arrays = (build(DATA) for build in FITS[name])
    pd.testing.assert_series_equal(by_formula.params, by_arrays.params)
    pd.testing.assert_frame_equal(by_formula.cov_params(), by_arrays.cov_params())
    assert isinstance(by_formula, LikelihoodModelResults)
    assert isinstance(by_formula.model, Model)


@every_fit
def test_regularization_reproduces_the_fit(name):
    results = ALL[name](DATA)
    model = results.model
    formula = list(model.formula.values()) if isinstance(model, SystemGME) else model.formula
    options = {"estimator": model.estimator} if hasattr(model, "estimator") else {}
    if isinstance(model, SampleSelectionGME):
        options["selection"] = "s ~ x1 + x3"
    refitted = (
        type(model).from_formula(formula, DATA, support=reloaded(results).regularization, **options).fit()
    )
    assert_allclose([refitted.params, refitted.bse], [results.params, results.bse], rtol=1e-4, atol=1e-7)


@every_fit
def test_labels_and_identities(name):
    results = ALL[name](DATA)
    for labelled in (results.bse, results.pvalues, results.conf_int(), results.support, results.shrinkage):
        assert labelled.index.equals(results.params.index)
    assert_allclose(results.posterior.sum(axis=1), 1)
    assert_allclose(np.diag(results.cov_params()), results.bse**2)
    assert_allclose(results.t_test(x1 := get_param_name(results, "x1")).pvalue, results.pvalues[x1])
    assert results.normalized_entropy.between(0, 1).all()


# Members that do not apply to some of these fits, all of which have the asymptotic covariance.
OPTIONAL_MEMBERS = {
    "initialize",
    "normalized_cov_params",
    "llf",
    "entropy_conf_int",
    "plot_cv",
}
OPTIONAL_MEMBERS_BY_FIT = {
    "control function": {
        "latent",
        "latent_posterior",
        "latent_support",
        "selection_error_posterior",
        "selection_error_support",
    },
    "latent": {"rho", "rho_at_bound", "selection_test"},
}
OPTIONAL_MEMBERS_BY_FIT["selection likelihood"] = OPTIONAL_MEMBERS_BY_FIT["control function"] | {
    "error_posterior",
    "error_support",
    "multipliers",
}
MEMBERS_WITHOUT_ROWS = {
    "params",
    "bse",
    "conf_int",
    "cov_params",
    "summary",
    "posterior",
    "shrinkage",
    "nobs",
}


def list_raising_members(results, calls_plots):
    """Return the public members of the results and of their model that raise `GMEError` without arguments."""
    raising = set()
    for owner in (results, results.model):
        for member in (member for member in dir(owner) if not member.startswith("_")):
            try:
                value = getattr(owner, member)
                is_skipped = member == "remove_data" or (member.startswith("plot") and not calls_plots)
                if inspect.ismethod(value) and not is_skipped and has_no_required_arguments(value):
                    value()
            except GMEError:
                raising.add(member)
    return raising


@every_fit
def test_members_work_before_and_after_saving(name):
    results = ALL[name](DATA)
    raising = list_raising_members(results, calls_plots=True)
    assert raising <= OPTIONAL_MEMBERS | OPTIONAL_MEMBERS_BY_FIT.get(name, set())
    assert list_raising_members(reloaded(results), calls_plots=False) <= raising
    assert (
        not list_raising_members(reloaded(results, remove_data=True), calls_plots=False)
        & MEMBERS_WITHOUT_ROWS
    )
    with pytest.raises(GMEError, match="cov_params"):
        _ = results.normalized_cov_params


def has_no_required_arguments(method):
    return all(
        p.default is not p.empty or p.kind == p.VAR_KEYWORD
        for p in inspect.signature(method).parameters.values()
    )


@every_fit
@pytest.mark.parametrize("cov_type", ["jackknife", "bootstrap"])
def test_resampling_agrees_with_the_formula_and_allows_for_shrinkage(name, cov_type):
    baseline = ALL[name](DATA)
    keywords = {"reps": 150, "rng": 0} if cov_type == "bootstrap" else {}
    results = baseline.get_robustcov_results(cov_type, **keywords)
    assert_allclose(results.params, baseline.params)
    assert_allclose(results.bse[x1 := get_param_name(baseline, "x1")], baseline.bse[x1], rtol=0.35)
    assert (results.bse >= results.sampling_bse * (1 - 1e-9)).all()
    assert_allclose(reloaded(results).sampling_bse, results.sampling_bse)


@every_fit
def test_value_of_information(name):
    results = ALL[name](DATA)
    x1 = get_param_name(results, "x1")
    table = results.sensitivity(widths=[1, 0.1]).query("term == @x1")
    assert_allclose(table["change"].iloc[0], 0, atol=1e-3)
    assert abs(table["estimate"].iloc[1]) <= abs(results.params[x1])
    hypothesis = f"{x1} = {results.params[x1] - results.bse[x1]}"
    assert_allclose(results.entropy_ratio_test(hypothesis).statistic, 1, rtol=0.2)
    assert results.contributions().query("kind == 'observation'").index.equals(DATA.index)
    assert gmeest.compare(results, results).loc["signal_entropy"].tolist() == [results.signal_entropy] * 2
    assert f"{results.params[x1]:.4f}" in str(summary_col([results]))


@every_fit
def test_chain_at_full_memory_ends_at_the_pooled_fit_in_any_order(name):
    data = DATA.sort_values("y")
    pooled = ALL[name](DATA)
    with warnings.catch_warnings(action="ignore", category=gmeest.GMEWarning):
        chain = ALL[name](data.iloc[:70]).update(data.iloc[70:71]).update(data.iloc[71:])
    assert ((chain.params - pooled.params).abs() <= 0.15 * pooled.bse).all()
    assert type(chain.model) is type(pooled.model)


@every_fit
def test_missing_rows_and_prediction(name):
    incomplete_data = DATA.assign(x1=DATA["x1"].mask(DATA.index == "person 5"))
    results = ALL[name](incomplete_data)
    assert_allclose(results.params, ALL[name](DATA.drop("person 5")).params)
    assert results.n_dropped == 1
    expected = (
        select_columns(incomplete_data, "x1", ODD)
        @ results.params[[get_param_name(results, c) for c in ("Intercept", "x1", TERM)]].to_numpy()
    )
    if name == "choice":
        predicted = results.predict(incomplete_data.iloc[:, ::-1], which="linear")[True]
    else:
        predicted = pd.DataFrame(results.predict(incomplete_data.iloc[:, ::-1])).iloc[:, 0]
    pd.testing.assert_series_equal(predicted, expected, check_names=False)


@every_fit
def test_results_outlive_changes_to_the_data_and_to_what_they_return(name):
    data = DATA.copy()
    results = ALL[name](data)
    expected = str(ALL[name](DATA).summary())
    data.loc[:, ["y", "x1"]] = 0.0
    results.params.iloc[:] = 0
    results.params.index.name = "renamed"
    assert str(results.summary()) == expected
    assert ALL[name](DATA).params.index.name is None


@everything
def test_summaries(name):
    results = ALL[name](DATA)
    summary = results.summary()
    assert 80 <= max(map(len, str(summary).splitlines())) <= 100
    assert ODD in str(summary)
    assert "a&lt;b&gt; &amp; c_d%" in summary.as_html()
    assert "<b>" not in summary.as_html()
    assert r"\& c\_d\%" in summary.as_latex()
    assert " at 0x" not in repr(results)


@everything
@pytest.mark.parametrize(
    "copy_results", [reloaded, copy.deepcopy, lambda fit: pickle.loads(pickle.dumps(fit))]
)
def test_copies_are_complete(name, copy_results):
    results = ALL[name](DATA.iloc[:90])
    later = DATA.iloc[90:]
    options = {"rng": 1} if name == "beliefs" else {}
    assert str(copy_results(results).summary()) == str(results.summary())
    assert str(copy_results(results).update(later, **options).summary()) == str(
        results.update(later, **options).summary()
    )


@everything
def test_remove_data_leaves_no_rows(name):
    results = ALL[name](DATA)
    stream = io.BytesIO()
    before = str(results.summary())
    results.remove_data()
    results.save(stream)
    with zipfile.ZipFile(stream) as archive:
        saved = b"".join(map(archive.read, archive.namelist()))
    assert b"person " not in saved
    assert not any(
        value.tobytes() in saved for value in DATA[["y", "x1", ODD]].to_numpy()[DATA["s"]][10:20].ravel()
    )
    assert str(results.summary()) == before


@everything
def test_threads(name):
    with ThreadPoolExecutor(4) as pool:
        summaries = set(pool.map(lambda _: str(ALL[name](DATA).summary()), range(4)))
    assert summaries == {str(ALL[name](DATA).summary())}


@everything
def test_numeric_strings_raise(name):
    with pytest.raises(GMEError, match=r"'x1'.*1,5"):
        ALL[name](DATA.assign(x1="1,5"))


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda: GME.from_formula(FORMULA, DATA).fit(cov_typ="HC1"), "cov_type"),
        (lambda: ALL["GME"](DATA).update(DATA, memroy=0), "memory"),
        (
            lambda: SampleSelectionGME.from_formula(FORMULA, DATA, selection="s ~ x3", estimater="latent"),
            "estimator",
        ),
        (lambda: HarmonyAgent.from_formula("~ y + x1", DATA, gain="tent"), "gains"),
        (lambda: HarmonyAgent(DATA[["y", "x1"]]).fit(exakt=True), "exact"),
        (lambda: ALL["beliefs"](DATA).complete(shedule="logarithmic"), "schedule"),
    ],
)
def test_misspelt_keyword_gets_the_nearest_name(call, meant):
    with pytest.raises(GMEError, match=f"Did you mean '{meant}'"):
        call()
