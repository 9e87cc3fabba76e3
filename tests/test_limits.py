"""Hopeless requests, interruptions, and installs that cannot be written to."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gmeest
from gmeest import GME, GMEError
from tests.benchmarks.timing import peak_bytes
from tests.support import FORMULA, fit, simulate_regression

LARGE = simulate_regression(200_000)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda: fit(LARGE, method="cvxpy"), "limited to 20,000 .* Use method='dual'"),
        (
            lambda: fit(LARGE.assign(id=[f"u{k}" for k in LARGE.index]), formula="y ~ id"),
            "200,000 levels.*limit",
        ),
        (lambda: fit(LARGE, cov_type="bootstrap", cov_kwds={"reps": 10**7}), "past the limits.*fewer reps"),
        (lambda: fit(LARGE.head(9), n_points=10**9), "limited to 1000"),
        (lambda: fit(LARGE, n_error_points=1000), "200,000 rows, a support is limited to 50 points"),
        (lambda: GME(np.ones(3), np.ones((3, 30_000)), n_points=1000), "limited to 333 points"),
        (lambda: GME(np.ones(4001), np.eye(4001)), "limited to 4,000.*absorb"),
        (
            lambda: fit(LARGE.head(505).assign(g=np.arange(505) % 101), formula="y ~ C(g)").t_test_pairwise(
                "C(g)"
            ),
            "limited to 100 levels.*t_test",
        ),
        (
            lambda: gmeest.ChoiceGME(np.arange(100_000) % 50, np.ones((100_000, 30))),
            "limited to 1,000 on 100,000 rows",
        ),
        (lambda: gmeest.LearningStudy(FORMULA, LARGE.head(99)).run(reps=10**9), "limit.*fewer reps"),
        (lambda: GME(np.ones(3), np.ones((3, 30_000))).fit().cov_params(), "limited to 10,000 .* t_test"),
        (
            lambda: GME(np.ones(3), x := np.ones((3, 30_000))).fit().update((np.ones(3), x)),
            "limited to .* coefficients",
        ),
        (
            lambda: gmeest.HarmonyAgent(
                pd.DataFrame(np.eye(300) + np.arange(300)[:, None]), gains="tent"
            ).fit(),
            "pairwise",
        ),
    ],
)
def test_size_error_names_limit_and_alternative(request_, message):
    with pytest.raises(GMEError, match=message):
        request_()


def test_wide_design_is_not_reported_as_nearly_singular():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 100_000))
    y = x[:, :3].sum(axis=1) + rng.normal(size=30)
    params = np.asarray(GME(y, x).fit().params)
    assert np.corrcoef(params, np.linalg.pinv(x) @ y)[0, 1] > 0.9


def test_long_chain_shares_its_kept_rows_and_pickles():
    data = LARGE.head(1200).assign(wave=np.arange(1200) // 3)
    *_, before, last = gmeest.learn(FORMULA, data, by="wave", memory=0.9, progress=False).results
    assert last.model.parts.link.state.stored_samples.previous is before.model.parts.link.state.stored_samples
    np.testing.assert_allclose(pickle.loads(pickle.dumps(last.model)).fit().params, last.params)


def test_long_path_counts_its_samples(monkeypatch, capsys):
    monkeypatch.setattr("gmeest._progress._DEFAULT_DELAY_SECONDS", 0.0)
    samples = [LARGE[:20], LARGE[20:40]]
    gmeest.learn(FORMULA, samples, progress=False)
    assert not capsys.readouterr().err
    gmeest.learn(FORMULA, samples)
    assert "Learning" in capsys.readouterr().err


def test_memory_stays_near_the_size_of_the_data():
    rng = np.random.default_rng(0)
    for shape, max_memory_ratio in (((100_000, 20), 1.5), ((40, 10_000), 8)):
        x = rng.normal(size=shape)
        y = rng.normal(size=shape[0])
        GME(y[:30], x[:30]).fit()
        assert peak_bytes(lambda x=x, y=y: GME(y, x).fit().bse) < max_memory_ratio * x.nbytes
    few, many = (
        peak_bytes(lambda reps=reps: fit(LARGE.head(5000), cov_type="bootstrap", cov_kwds={"reps": reps}))
        for reps in (50, 500)
    )
    assert many < 1.2 * few


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_keyboard_interrupt_stops_computation():
    script = """
import gmeest
model = gmeest.GME.from_formula("kids ~ educ + age", gmeest.datasets.load("fertil1"))
model.fit(cov_type="bootstrap", cov_kwds={"reps": 9})
print(flush=True)
model.fit(cov_type="bootstrap", cov_kwds={"reps": 2_000_000, "progress": False})
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(1)
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=20)[1]


def test_fit_needs_no_writable_directory_and_imports_lazily(tmp_path):
    # A file in a folder's place cannot be written into, even by root.
    shutil.copytree(
        Path(gmeest.__file__).parent, tmp_path / "gmeest", ignore=shutil.ignore_patterns("__pycache__")
    )
    for package in tmp_path.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    env = {key: value for key, value in os.environ.items() if not key.startswith(("NUMBA_", "XDG_"))}
    script = """
import sys, gmeest
print(gmeest.__file__, gmeest.GME([1, 2, 3], [1, 1, 1]).fit().params.round(6).item())
print(sorted({"cvxpy", "joblib", "matplotlib", "sklearn", "tqdm", "gmeest.harmony"} & set(sys.modules)))
"""
    options = {
        "cwd": tmp_path,
        "env": env | {"HOME": str(tmp_path / "home")},
        "capture_output": True,
        "text": True,
    }
    done = subprocess.run([sys.executable, "-c", script], check=True, **options)
    assert done.stdout.splitlines() == [f"{tmp_path / 'gmeest' / '__init__.py'} 2.0", "[]"]
    assert not list(tmp_path.rglob("*.nbi"))
