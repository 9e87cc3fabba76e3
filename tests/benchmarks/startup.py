"""A whole script in a new process: import, fit and print a summary."""

import os
import subprocess
import sys
import tempfile
import time

from tests.benchmarks.timing import best_times, heading, report

SCRIPT = """
import pandas as pd, {module}
data = pd.DataFrame({{"y": [1, 3, 2, 5, 4, 7, 9, 8, 9], "x": range(9), "g": list("abcabcabc")}})
print({model}("y ~ x + g", data).fit().summary())
"""


def main():
    heading("A whole script")
    with tempfile.TemporaryDirectory() as cache:

        def build_script_task(module, model):
            command = [sys.executable, "-c", SCRIPT.format(module=module, model=model)]
            # An installed package has its bytecode, as statsmodels does here.
            env = os.environ | {"NUMBA_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            return lambda: subprocess.run(command, env=env, check=True, capture_output=True)

        gmeest_task = build_script_task("gmeest", "gmeest.GME.from_formula")
        start = time.perf_counter()
        gmeest_task()
        cold = time.perf_counter() - start
        warm, baseline_task = best_times(
            gmeest_task, build_script_task("statsmodels.formula.api as smf", "smf.ols"), seconds=15
        )
    report("with a warm cache", warm, "the OLS script", warm / baseline_task, 1.2)
    report("compiling, in the first run ever", cold - warm, "the warm script", (cold - warm) / warm)


if __name__ == "__main__":
    main()
