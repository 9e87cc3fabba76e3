"""Saving, pickling and forgetting rows."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gmeest
from gmeest import GMEError
from tests.selection.designs import build_model, simulate_frame


def save_to_stream(fit, **options):
    stream = io.BytesIO()
    fit.save(stream, **options)
    return stream


@pytest.mark.parametrize("route", ["save", "pickle"])
def test_a_copy_behaves_as_the_original(frame, estimator, route):
    samples = [
        sample.assign(g=sample.index // 10)
        for sample in (frame, simulate_frame(2, 60), simulate_frame(3, 60))
    ]
    jackknife = {"cov_type": "jackknife", "cov_kwds": {"groups": "g"}}
    first = build_model(samples[0], "y ~ center(x1) + x2", estimator=estimator, constraints="x2 <= 0").fit()
    fit = first.update(samples[1], 0.8, **jackknife)
    copy = gmeest.load(save_to_stream(fit)) if route == "save" else pickle.loads(pickle.dumps(fit))
    assert str(copy.summary()) == str(fit.summary())
    for query in (
        lambda r: r.predict(which="selected"),
        lambda r: r.predict(samples[2]),
        lambda r: r.error_posterior,
        lambda r: r.get_margeff().margeff_se,
        lambda r: r.update(samples[2]).bse,
        lambda r: r.update(samples[2], **jackknife).bse,
        lambda r: r.model.fit().params,
    ):
        assert_allclose(query(copy), query(fit), rtol=1e-9)


def test_remove_data_leaves_no_rows(frame, any_estimator):
    fit = build_model(frame, estimator=any_estimator).fit(cov_type="jackknife")
    next_sample = simulate_frame(2, 60)
    fit.predict()
    expected = fit.update(next_sample).params
    text = str(fit.summary())
    stream = save_to_stream(fit, remove_data=True)
    fit.remove_data()
    values = frame[["x1", "x2", "z"]].to_numpy().ravel().tolist() + sorted(frame["y"].dropna())[1:-1]
    for payload in (stream.getvalue(), pickle.dumps(vars(fit)), pickle.dumps(vars(fit.model))):
        assert not any(np.float64(value).tobytes() in payload for value in values)
    for stripped in (fit, gmeest.load(stream)):
        assert_allclose(stripped.update(next_sample, cov_type="asymptotic").params, expected, atol=0.003)
        assert str(stripped.summary()).split("Supports")[0] == text.split("Supports")[0]
        for query in (stripped.predict, stripped.get_margeff, stripped.model.fit):
            with pytest.raises(GMEError, match="removed"):
                query()
        with pytest.raises(GMEError, match="keep_data"):
            stripped.update(next_sample, cov_type="bootstrap")


def test_a_new_script_predicts_with_the_callers_function(frame, tmp_path):
    def squash(values):
        return np.tanh(values)

    fit = gmeest.SampleSelectionGME.from_formula("y ~ squash(x1)", frame, "d ~ x1 + np.exp(z)").fit()
    fit.save(tmp_path / "fit")
    script = (
        "import gmeest, sys; print(gmeest.load(sys.argv[1]).predict({'x1': 1, 'z': 0}, 'selected').item())"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "fit"], capture_output=True, check=True
    ).stdout
    assert_allclose(float(printed), fit.predict({"x1": 1, "z": 0}, "selected"))


def test_the_saved_file_still_opens():
    """It holds the fit to Mroz's even rows, updated by the odd ones, without the rows."""
    mroz = gmeest.datasets.load("mroz")
    fit = gmeest.load(Path(__file__).parent.parent / "saved" / "selection.gmeest")
    fresh = (
        build_model(mroz[::2], "lwage ~ educ + exper", "inlf ~ educ + age + C(kidslt6 > 0)")
        .fit()
        .update(mroz[1::2])
    )
    assert_allclose(fit.params[["educ", "mills"]], [0.102869, -0.10648], atol=1e-6)
    assert_allclose(fit.bse[["educ", "mills"]], [0.016829, 0.155701], atol=1e-6)
    assert_allclose(fit.predict(mroz[:5], "selected"), fresh.predict(mroz[:5], "selected"), atol=0.005)
    fit = fit.update(mroz[::3])
    fresh = fresh.update(mroz[::3])
    assert (np.abs(fit.params - fresh.params) < 0.1 * fresh.bse).all()
    assert_allclose(fit.bse, fresh.bse, rtol=0.02)
    assert "Sample:" in str(fit.summary())
