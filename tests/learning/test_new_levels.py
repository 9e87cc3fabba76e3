"""Chains whose coefficients grow in number, because a level or a category first appears in a later sample."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gmeest import IVGME, ChoiceGME, SystemGME, learn


def simulate_waves(n=60):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=n), "wave": np.arange(n) * 2 // n})
    data["g"] = np.arange(n) % (2 + data["wave"])
    data["y"] = data["x"] + data["g"] + rng.normal(size=n)
    data["z"] = rng.normal(size=n) - data["x"]
    return data


@pytest.mark.parametrize("memory", [1, 0.5, "auto"])
def test_binary_choice_path_accepts_third_category(memory):
    data = simulate_waves()
    path = learn("g ~ x", data, by="wave", memory=memory, model=ChoiceGME)
    binary = ChoiceGME.from_formula("g ~ x", data[data["wave"] == 0]).fit()
    assert_allclose(path.params.iloc[0], [*binary.params, np.nan, np.nan])
    assert path.uncertainty_removed.iloc[1].notna().all()
    assert 0 <= path.stability_test().pvalue <= 1


@pytest.mark.parametrize(
    ("model", "formulas"),
    [
        (SystemGME, {"a": "y ~ x + C(g)", "b": "z ~ x"}),
        (SystemGME, {"a": "y ~ x + C(g)", "b": "z ~ C(g) + x"}),
        (IVGME, "y ~ 1 + C(g) + [x ~ z]"),
    ],
)
def test_chain_that_gains_a_level_is_resampled(model, formulas):
    data = simulate_waves(200)
    options = {"by": "wave", "memory": 0.5, "model": model, "bias_aware": False}
    sandwich = learn(formulas, data, cov_type="HC1", **options).bse
    for cov_type, keywords in (("jackknife", None), ("bootstrap", {"reps": 300, "rng": 0})):
        actual = learn(formulas, data, cov_type=cov_type, cov_kwds=keywords, **options).bse
        assert_allclose(actual, sandwich, rtol=0.2)
