"""Sandwiches of a chain with memory below 1, whose clusters and lags span its samples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gmeest import GME, learn
from tests.families import COVARIANCES, FAMILIES, simulate_panel
from tests.support import reloaded

DATA = simulate_panel(4, firm_count=40, period_count=12).eval("wave = period // 3")
WAVES = [wave for _, wave in DATA.groupby("wave")]
FORMULA = "y ~ x1 + x2"


@pytest.mark.parametrize("covariance", ["cluster", "two_way", "HAC", "hac-panel"])
def test_matches_discounted_least_squares(covariance):
    weights = 0.7 ** (3 - DATA["wave"])
    expected = GME.from_formula(FORMULA, DATA, weights=weights).fit(**COVARIANCES[covariance])
    path = learn(FORMULA, WAVES, memory=0.7, **COVARIANCES[covariance])
    assert_allclose(path.bse.iloc[-1], expected.bse, rtol=0.15)


@pytest.mark.parametrize(("memory", "support"), [(0.7, None), (0.7, (-1, 1)), (0.0, (-1, 1))])
def test_clusters_match_cluster_jackknife(memory, support):
    results = learn(FORMULA, DATA, "wave", memory, support=support).results[-1]
    actual = results.get_robustcov_results("cluster", groups="firm")
    expected = results.get_robustcov_results("jackknife", groups="firm")
    assert_allclose(actual.bse, expected.bse, rtol=0.15)
    assert (
        actual.bse["Intercept"] > 1.1 * results.get_robustcov_results("HC1").bse["Intercept"] or memory == 0
    )


@pytest.mark.parametrize("name", ["linear", "iv_fuller", "system_gls", "binary", "tobit", "control_function"])
def test_late_request_matches_request_from_first_sample(name):
    family = FAMILIES[name]
    data = pd.concat(WAVES[:3]).assign(row=np.arange(360))
    expected = family.learn(data, by="wave", memory=0.7, cov_type="HC1").results[-1]
    classical = reloaded(family.learn(data, by="wave", memory=0.7).results[-1])
    assert_allclose(classical.get_robustcov_results("HC1").bse, expected.bse, rtol=1e-3)
    # Clusters of one row differ from HC1 only in when the small-sample factor is applied.
    in_memory = family.learn(data, by="wave", memory=0.7, cov_type="cluster", cov_kwds={"groups": "row"})
    assert_allclose(in_memory.bse.iloc[-1], expected.bse, rtol=0.03)
