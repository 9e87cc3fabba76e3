"""Nonlinear problems, and a direct evaluation of the entropy objective, for tests and benchmarks."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize

NIST_CASES = json.loads((Path(__file__).parents[1] / "reference" / "nist_nonlinear.json").read_text())[
    "cases"
]
CES_FORMULA = "y ~ a * (d * K**-r + (1 - d) * L**-r) ** (-1 / r)"
CES_OPTIONS = {"support": {"d": (0, 1), "r": (-0.9, 3)}, "start": {"a": 1}}


def compute_ces(params, data):
    d = params["d"]
    r = params["r"]
    return params["a"] * (d * data["K"] ** -r + (1 - d) * data["L"] ** -r) ** (-1 / r)


def simulate_ces(row_count, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(np.exp(rng.normal(0, 0.6, (row_count, 2))), columns=["K", "L"])
    return data.assign(y=compute_ces({"a": 2, "d": 0.4, "r": 0.5}, data) + rng.normal(0, 0.2, row_count))


def compute_divergence(value, interval):
    """Return the least KL from the uniform weights on five even points to weights whose mean is ``value``."""
    points = np.linspace(*interval, 5)
    dual = optimize.minimize_scalar(
        lambda t: np.logaddexp.reduce(t * (points - value)) - np.log(5), tol=1e-12
    )
    return -dual.fun
