"""The wheel carries the data sets, and runs the README's example outside the checkout."""

import os
import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.manual import ROOT


def test_wheel_runs_the_example(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    script = (ROOT / "docs" / "examples" / "first_fit.py").read_text() + "print(gmeest.__file__)"
    # Another location has its own cache. test_limits.py compiles in one, which takes most of a minute.
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True, check=True
    )
    assert "GME Regression Results" in done.stdout
    assert done.stdout.splitlines()[-1].startswith(str(tmp_path / "site"))
