"""Table makers, scikit-learn, joblib, Dask and numba."""

import os
import subprocess
import sys

import joblib
import maketables
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks
from statsmodels.iolib.summary2 import summary_col

from gmeest import HarmonyAgent, LearningStudy, SampleSelectionGME
from gmeest.sklearn import GMEClassifier, GMERegressor
from tests.manual import ROOT
from tests.support import FORMULA, NAMES, fit, simulate_regression

DATA = simulate_regression(80).assign(s=lambda data: data["x3"] + np.sin(data.index) > -0.5)


@pytest.mark.parametrize(
    "render",
    [
        lambda fits: str(summary_col(fits, float_format="%.3f")),
        lambda fits: maketables.ETable(fits).make("tex"),
    ],
)
def test_regression_tables_accept_results_beside_ols(render):
    selection = SampleSelectionGME.from_formula("y ~ x1", DATA, selection="s ~ x3").fit()
    fits = [smf.ols(FORMULA, DATA).fit(), fit(DATA, support=1.5), selection]
    table = render(fits)
    assert all(
        f"{results.params['x1']:.3f}" in table and f"({results.bse['x1']:.3f})" in table for results in fits
    )


@parametrize_with_checks([GMERegressor(), GMEClassifier()])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_regressor_is_gme():
    x = DATA[NAMES[1:]]
    y = DATA["y"]
    regressor = GMERegressor(support=(-2, 2), constraints="x1 + x2 = 1").fit(x[:50], y[:50])
    results = fit(DATA[:50], support=dict.fromkeys(x, (-2, 2)), constraints="x1 + x2 = 1")
    assert_allclose([regressor.intercept_, *regressor.coef_], results.params)
    assert_allclose(regressor.partial_fit(x[50:], y[50:]).predict(x), results.update(DATA[50:]).predict(DATA))


@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
def test_search_prefers_supports_that_hold_the_truth():
    search = GridSearchCV(GMERegressor(), {"support": [0.01, 5]}).fit(DATA[NAMES[1:]], DATA["y"])
    assert search.best_params_ == {"support": 5}


def test_dask_cluster_gives_the_serial_numbers():
    beliefs = HarmonyAgent(DATA[["y", "x1"]]).fit(rng=0)
    works = [
        lambda: fit(DATA, cov_type="bootstrap", cov_kwds={"rng": 0}).draws,
        lambda: LearningStudy(FORMULA, DATA, samples=3).run(reps=300, rng=0).table,
        lambda: beliefs.expect(DATA[["y", "x1"]].assign(y=np.nan), draws=40_000, thin=1, rng=0),
    ]
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        for work in works:
            before = len(client.get_task_stream())
            with joblib.parallel_config(backend="dask"):
                parallel_result = work()
            pd.testing.assert_frame_equal(parallel_result, work(), check_exact=True)
            assert len(client.get_task_stream()) > before


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
def test_joblibs_other_backends_give_the_serial_numbers(backend):
    serial = fit(DATA, cov_type="bootstrap", cov_kwds={"rng": 0}).draws
    with joblib.parallel_config(backend=backend):
        parallel_result = fit(DATA, cov_type="bootstrap", cov_kwds={"rng": 0, "n_jobs": 2}).draws
    pd.testing.assert_frame_equal(parallel_result, serial, check_exact=True)


def test_numba_can_be_disabled():
    script = (
        "from tests.support import fit, simulate_regression; "
        "print(*fit(simulate_regression(40), cov_type='jackknife').bse)"
    )
    env = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    printed = subprocess.check_output([sys.executable, "-W", "error", "-c", script], env=env, cwd=ROOT)
    assert_allclose(
        np.array(printed.split(), float), fit(simulate_regression(40), cov_type="jackknife").bse, rtol=1e-6
    )
