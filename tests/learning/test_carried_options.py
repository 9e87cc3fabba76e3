"""A chain keeps its options, its covariance is that of all its rows or an error, and so are its counts."""

import io
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import gmeest
from gmeest import GME, GMEError, learn
from tests.families import COVARIANCES, FAMILIES, simulate_panel
from tests.saved_files import FORMAT2_DIRECTORY
from tests.support import reloaded

DATA = simulate_panel(0).eval("wave = period // 5")
WAVES = [wave for _, wave in DATA.groupby("wave")]
FORMULA = "y ~ x1 + x2"
DEPENDENT_COVARIANCES = ["cluster", "two_way", "HAC", "hac-panel"]
# One estimator of each family.
FAMILY_NAMES = ["linear", "iv_fuller", "system_gls", "multinomial", "tobit", "control_function"]


def assert_same_fit(actual, expected, rtol=1e-7):
    assert (actual.cov_type, actual.use_t) == (expected.cov_type, expected.use_t)
    assert_allclose(actual.params, expected.params, rtol=rtol)
    assert_allclose(actual.bse, expected.bse, rtol=rtol)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_options_carry_over_through_file_and_prior(name):
    family = FAMILIES[name]
    options = {"cov_type": "HC1", "use_t": True, "bias_aware": False}
    expected = family.build_model(WAVES[0]).fit(**options)
    for wave in WAVES[1:]:
        expected = expected.update(wave, 0.7, **options)

    path = family.learn(WAVES[:1], memory=0.7, **options)
    resumed = reloaded(path.results[-1], remove_data=True)
    assert_same_fit(resumed.update(WAVES[1]).update(WAVES[2]), expected)
    for prior in (path, resumed):
        assert_same_fit(family.learn(WAVES[1:], prior=prior).results[-1], expected)


def test_given_options_replace_carried_options():
    first = GME.from_formula(FORMULA, WAVES[0]).fit(**COVARIANCES["HAC"])
    assert "maxlags=3" in first.update(WAVES[1], cov_type="hac").uncertainty.detail
    assert "maxlags=1" in first.update(WAVES[1], cov_kwds={"maxlags": 1}).uncertainty.detail
    second = first.update(WAVES[1], 0.5, cov_type="asymptotic")
    assert_same_fit(second.update(WAVES[2]), second.update(WAVES[2], 0.5, cov_type="asymptotic"))
    assert second.update(WAVES[2], 0.9).model.memory == 0.9


def test_solver_missing_policy_and_automatic_memory_carry_over():
    first = reloaded(GME.from_formula(FORMULA, WAVES[0][:30], missing="raise").fit("cvxpy"))
    assert first.update(WAVES[1][:30]).method == "cvxpy"
    with pytest.raises(GMEError, match="x1"):
        first.update(WAVES[1].assign(x1=WAVES[1]["x1"].shift()))
    path = learn(FORMULA, WAVES[2:], prior=learn(FORMULA, WAVES[:2], memory="auto"))
    assert path.settings.memory == path.results[-1].fit_options.memory == "auto"


def test_bootstrap_options_carry_over_and_need_rows():
    keywords = {"reps": 30, "rng": np.random.default_rng(0)}
    path = learn(FORMULA, DATA.query("wave < 2"), "wave", 0.5, cov_type="bootstrap", cov_kwds=keywords)
    for fit in path.results:
        assert len(reloaded(fit).update(WAVES[2]).draws) == 30
    for without_rows in (reloaded(path, remove_data=True), reloaded(path.results[-1], remove_data=True)):
        with pytest.raises(GMEError, match="cov_type='asymptotic'"):
            without_rows.update(WAVES[2])
        assert np.isfinite(without_rows.update(WAVES[2], cov_type="asymptotic").bse).all(axis=None)


def test_format2_files_carry_their_options():
    later = pd.read_csv(FORMAT2_DIRECTORY / "rows.csv").query("t == 2")
    faded = gmeest.load(FORMAT2_DIRECTORY / "gme_faded_bare.gmeest")
    assert faded.update(later).model.memory == faded.fit_options.memory < 1
    assert gmeest.load(FORMAT2_DIRECTORY / "gme_hc1_bare.gmeest").update(later).cov_type == "HC1"
    path = gmeest.load(FORMAT2_DIRECTORY / "path_cluster.gmeest")
    assert_same_fit(path.results[-1].update(later), path.update(later).results[-1])
    with pytest.raises(GMEError, match="Pass cov_kwds again"):
        gmeest.load(FORMAT2_DIRECTORY / "gme_cluster.gmeest").update(later)


def test_row_wise_groups_must_be_given_again():
    first = GME.from_formula(FORMULA, WAVES[0]).fit(cov_type="cluster", cov_kwds={"groups": WAVES[0]["firm"]})
    with pytest.raises(GMEError, match="Pass cov_kwds again"):
        first.update(WAVES[1])
    pooled = GME.from_formula(FORMULA, pd.concat(WAVES[:2])).fit(**COVARIANCES["cluster"])
    assert_same_fit(first.update(WAVES[1], cov_kwds={"groups": "firm"}), pooled, rtol=1e-3)


@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.parametrize(("option", "column"), [("weights", "weight"), ("freq_weights", "frequency")])
def test_array_weights_must_be_given_again(name, option, column):
    family = FAMILIES[name]
    first = reloaded(family.build_model(WAVES[0], **{option: WAVES[0][column]}).fit())
    with pytest.raises(GMEError, match=f"this sample needs {option} too"):
        first.update(WAVES[1])
    expected = family.build_model(WAVES[0], **{option: column}).fit().update(WAVES[1])
    assert_allclose(first.update(WAVES[1], **{option: WAVES[1][column]}).params, expected.params, rtol=1e-6)
    assert_allclose(family.learn(WAVES[1], prior=first, **{option: column}).params.iloc[-1], expected.params)
    unit_weights = first.update(WAVES[1], **{option: np.ones(len(WAVES[1]))})
    assert_allclose(first.update(WAVES[1], **{option: None}).params, unit_weights.params, rtol=1e-6)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_sandwich_without_rows_raises_unless_it_is_exact(name):
    model = FAMILIES[name].build_model(pd.concat(WAVES[:2]))
    classical = reloaded(model.fit(), remove_data=True)
    for memory in (1.0, 0.8):
        with pytest.raises(GMEError, match="fitted with 'asymptotic' and then removed"):
            classical.update(WAVES[2], memory, cov_type="HC1")
    with pytest.raises(GMEError, match="fitted with 'asymptotic' and then removed"):
        classical.update(WAVES[2]).get_robustcov_results("HC1")
    for covariance in DEPENDENT_COVARIANCES:
        with pytest.raises(GMEError, match="clusters and lags can span samples"):
            reloaded(model.fit(**COVARIANCES[covariance]), remove_data=True).update(WAVES[2])


def test_clusters_within_samples_need_no_rows():
    data = simulate_panel(1, firm_count=300, period_count=4)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "firm", "independent_samples": True}}
    results = GME.from_formula(FORMULA, data.query("firm < 200")).fit(**options)
    results.remove_data()
    expected = smf.ols(FORMULA, data).fit(cov_type="cluster", cov_kwds={"groups": data["firm"]})
    assert_allclose(results.update(data.query("firm >= 200")).bse, expected.bse, rtol=0.03)
    with pytest.raises(GMEError, match="other groups"):
        results.update(data.query("firm >= 200"), cov_kwds={"groups": "period", "independent_samples": True})


def test_stream_is_clustered_over_all_rows_or_raises(monkeypatch):
    expected = GME.from_formula(FORMULA, DATA).fit(**COVARIANCES["cluster"])
    assert_same_fit(learn(FORMULA, iter(WAVES), **COVARIANCES["cluster"]).results[-1], expected, rtol=1e-3)
    monkeypatch.setattr("gmeest.learning.chains._MAX_RETAINED_SAMPLES", 1)
    with pytest.raises(GMEError, match="keep_data=True"):
        learn(FORMULA, iter(WAVES), **COVARIANCES["cluster"])


@pytest.mark.parametrize("groups", ["firm", "firm " + DATA["firm"].astype(str)], ids=["name", "labels"])
def test_file_without_rows_has_no_cluster_labels(groups):
    data = DATA.assign(firm="firm " + DATA["firm"].astype(str))
    results = GME.from_formula(FORMULA, data).fit(cov_type="cluster", cov_kwds={"groups": groups})
    results.save(stream := io.BytesIO(), remove_data=True)
    assert b"firm 1" not in zipfile.ZipFile(stream).read("gmeest.json")


@pytest.mark.parametrize("memory", [1.0, 0.6])
@pytest.mark.parametrize("keep_data", [True, False])
def test_regression_statistics_describe_all_rows(memory, keep_data):
    data = DATA.assign(x2=DATA["x2"].mask(DATA.index % 40 == 0))
    path = learn(FORMULA, data, "wave", memory, keep_data=keep_data, weights="weight")
    complete = data.dropna(subset="x2")
    results = reloaded(path.results[-1])
    for actual, rows in ((results, complete), (results.last_sample, complete.query("wave == 2"))):
        ssr = rows["weight"] @ (rows["y"] - results.predict(rows)) ** 2
        tss = rows["weight"] @ (rows["y"] - np.average(rows["y"], weights=rows["weight"])) ** 2
        assert actual.nobs == len(rows)
        assert_allclose([actual.ssr, actual.rsquared], [ssr, 1 - ssr / tss])
        assert_allclose(actual.rsquared_adj, 1 - ssr / tss * (len(rows) - 1) / (len(rows) - 3))
    assert (results.n_dropped, results.last_sample.n_dropped) == (8, 3)
    assert path.table["nobs"].tolist() == complete.groupby("wave").size().tolist()


def test_likelihood_is_nan_once_previous_rows_are_removed():
    for name in ("tobit", "multinomial"):
        first = reloaded(FAMILIES[name].build_model(pd.concat(WAVES[:2])).fit(), remove_data=True)
        results = first.update(WAVES[2])
        assert results.nobs == len(DATA)
        assert np.isnan(results.llf) and np.isfinite(results.last_sample.llf)
        assert "are nan" in str(results.summary())
        if name == "tobit":
            assert results.n_censored["lower"] == (DATA["spending"] == 0).sum()


@pytest.mark.parametrize("options", [COVARIANCES["HC1"], COVARIANCES["cluster"], {"absorb": "firm"}])
def test_path_memory_is_linear_in_sample_count(options):
    def measure_path_bytes(period_count):
        data = simulate_panel(2, firm_count=300, period_count=period_count)
        tracemalloc.start()
        path = learn(FORMULA, data, data["period"] // 2, progress=False, **options)
        assert len(path.table) > 1
        allocated_bytes = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return allocated_bytes

    measure_path_bytes(4)  # imports and compilation
    assert measure_path_bytes(24) < 2.3 * measure_path_bytes(12)


def test_released_fit_of_path_still_has_row_results():
    actual = learn(FORMULA, DATA, "wave", absorb="firm", **COVARIANCES["cluster"]).results[1]
    expected = GME.from_formula(FORMULA, pd.concat(WAVES[:2]), absorb="firm").fit(**COVARIANCES["cluster"])
    assert_allclose(actual.resid, expected.resid[WAVES[1].index], atol=1e-9)
    assert_same_fit(actual.get_robustcov_results("HC1"), expected.get_robustcov_results("HC1"))


def test_get_robustcov_results_keeps_use_t_and_bias_aware():
    expected = smf.ols(FORMULA, DATA).fit().get_robustcov_results("HC1")
    model = GME.from_formula(FORMULA, DATA, support=1e5)
    actual = model.fit(bias_aware=False).get_robustcov_results("HC1")
    assert actual.use_t and not actual.uncertainty.bias_aware
    assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-3)
    assert not model.fit(use_t=False).get_robustcov_results("cluster", groups="firm").use_t
    assert not model.fit().get_robustcov_results("HC1", use_t=False).use_t
