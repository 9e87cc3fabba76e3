"""Answers from SAS, R, NIST and Jaynes. Each file in tests/reference names its source."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmeest

REFERENCE_DIRECTORY = Path(__file__).parent.parent / "reference"


def load_case(name):
    reference = json.loads((REFERENCE_DIRECTORY / f"{name}.json").read_text())
    return reference, pd.read_csv(REFERENCE_DIRECTORY / f"{name}.csv")


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
@pytest.mark.parametrize("name", ["cement_weight08", "longley", "sas_priors", "stackloss_2pt"])
def test_published_fit(name, method):
    expected, data = load_case(name)
    model = gmeest.GCE.from_formula(expected["formula"], data, **expected["options"])
    results = model.fit(method, cov_kwds={"use_correction": False}, bias_aware=False)
    # cvxpy stops at its own tolerance, which is looser than the dual's.
    rtol = expected["rtol"] if method == "dual" else 1e-3
    for key in {"params", "normalized_entropy"} & expected.keys():
        assert_allclose(getattr(results, key)[list(expected[key])], list(expected[key].values()), rtol=rtol)
    for key in {"signal_entropy", "noise_entropy"} & expected.keys():
        assert_allclose(getattr(results, key), expected[key], rtol=rtol)
    for term, printed in expected.get("bse_without_correction", {}).items():
        assert_allclose(results.bse[term], printed, atol=5e-5)


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_infeasible_fit_names_a_width_that_works(method):
    expected, data = load_case("sas_infeasible")
    with pytest.raises(
        gmeest.InfeasibleError, match=str(expected["smallest_feasible_error_bound"])
    ) as caught:
        gmeest.GME.from_formula(expected["formula"], data, **expected["options"]).fit(method)
    advised = [float(end) for end in str(caught.value).split("error_support=(")[1].split(")")[0].split(",")]
    options = expected["options"] | {"error_support": advised}
    resid = gmeest.GME.from_formula(expected["formula"], data, **options).fit(method).resid
    assert advised[0] < resid.min() < resid.max() < advised[1]


def test_wide_supports_give_nists_certified_longley_values():
    certified = [-3482258.63459582, 15.0618722713733, -0.358191792925910e-01, -2.02022980381683]
    certified += [-1.03322686717359, -0.511041056535807e-01, 1829.15146461355]
    errors = [890420.383607373, 84.9149257747669, 0.334910077722432e-01, 0.488399681651699]
    errors += [0.214274163161675, 0.226073200069370, 455.478499142212]
    formula = "TOTEMP ~ GNPDEFL + GNP + UNEMP + ARMED + POP + YEAR"
    data = gmeest.datasets.load("longley")
    results = gmeest.GME.from_formula(formula, data, support=1e16, error_support=1e8).fit(bias_aware=False)
    assert_allclose(results.params, certified, rtol=1e-7)
    assert_allclose(results.bse, errors, rtol=1e-7)
