"""Beliefs saved by gmeest 0.1.0, against the numbers that it gave for them."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import gmeest
from tests.support import reloaded

FILES = sorted((Path(__file__).parents[1] / "saved" / "format1").glob("beliefs_*.gmeest"))
# These hold a function's bytecode, which only the Python that saved it can run.
WITH_CODE = ("function", "formula", "moments_of_gains")


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_opens_answers_updates_and_saves(path):
    if sys.version_info[:2] != (3, 11) and any(name in path.stem for name in WITH_CODE):
        pytest.skip("saved by Python 3.11")
    saved = json.loads(path.with_suffix(".json").read_text())
    beliefs = reloaded(gmeest.load(path))
    assert (beliefs.variables, beliefs.nobs) == (saved["variables"], saved["nobs"])
    assert beliefs.converged == saved["converged"]
    assert beliefs.weights.to_dict() == saved["weights"]
    assert beliefs.bounds.to_numpy().tolist() == saved["bounds"]
    assert saved["target"] is None or beliefs.moments["target"].tolist() == saved["target"]
    assert beliefs.harmony(saved["point"]) == pytest.approx(saved["harmony"])

    table = beliefs.diagnose(saved["known"], rng=0, draws=10_000)
    assert (np.abs(table["mean"] - saved["mean"]) <= 0.06 * np.array(saved["std"]) + 1e-9).all()
    assert beliefs.harmony(beliefs.complete(saved["known"], rng=0)) == pytest.approx(saved["peak"], abs=1e-5)

    if "trace" not in path.stem:  # that learner takes seconds
        updated = beliefs.update(saved["point"], nobs=saved["nobs"] or 20, rng=0)
        assert reloaded(updated).nobs == pytest.approx((saved["nobs"] or 20) + 1)
