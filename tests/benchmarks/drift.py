"""Accuracy and cost of ``memory="auto"``: python -m tests.benchmarks.drift [part]"""

import io
import sys
import time
import warnings

import numpy as np
import pandas as pd

from gmeest import GME, learn
from gmeest.estimation.linear_summaries import LinearSample
from gmeest.learning.learners import EntropyLearner

SAMPLE_COUNT = 20
ROW_COUNT = 40
BASE_PARAMS = np.array([1.0, 0.6, 0.4, -0.5])
TIMES = np.arange(SAMPLE_COUNT)
TREND = TIMES / (SAMPLE_COUNT - 1)


def change_one(index, values):
    return lambda rng, reps: np.tile(np.outer(values, np.eye(4)[index]), (reps, 1, 1))


def draw_random_walks(step_sd):
    return lambda rng, reps: (step_sd * rng.normal(size=(reps, SAMPLE_COUNT, 4))).cumsum(axis=1)


# The changes, of shape (reps, SAMPLE_COUNT, 4), in standard errors of one sample.
SERIES = {
    "stable": change_one(0, 0 * TREND),
    "the intercept trends by 12": change_one(0, 12 * TREND),
    "a slope trends by 3": change_one(1, 3 * TREND),
    "a slope trends by 6": change_one(1, 6 * TREND),
    "a slope breaks by 4, midway": change_one(1, 4 * (TIMES >= 10)),
    "a slope breaks by 4, four samples from the end": change_one(1, 4 * (TIMES >= 16)),
    "a slope cycles by 2": change_one(1, 2 * np.sin(TIMES / 2.5)),
    "a slope is a random walk, steps of 0.5": draw_random_walks(np.array([0, 0.5, 0, 0])),
    "all are random walks, steps of 0.2": draw_random_walks(0.2),
    "all are random walks, steps of 0.5": draw_random_walks(0.5),
    "all are random walks, steps of 2": draw_random_walks(2.0),
}


def measure_series(draw_changes, reps, memory="auto"):
    """Return the errors and standard errors after each sample, of shape (SAMPLE_COUNT, reps, 4)."""
    rng = np.random.default_rng(0)
    truth = (BASE_PARAMS + draw_changes(rng, reps) / np.sqrt(ROW_COUNT)).swapaxes(0, 1)
    shape = (SAMPLE_COUNT, reps, ROW_COUNT)
    exog = rng.normal(size=(*shape, 4))
    exog[..., 0] = 1.0
    endog = np.vecdot(exog, truth[:, :, None]) + rng.normal(size=(2, *shape))[1]
    samples = [
        LinearSample(endog=y, exog=x, frequencies=np.ones(y.shape), weights=None)
        for y, x in zip(endog, exog, strict=True)
    ]
    measures = EntropyLearner(GME(endog[0, 0], exog[0, 0]).parts, memory)(samples)
    return measures[:, 0] - truth, measures[:, 1]


def report_accuracy(reps=400):
    """Squared error over all four coefficients, in variances of one sample, and coverage of 95% intervals."""
    rows = {}
    for name, draw_changes in SERIES.items():
        errors, standard_errors = measure_series(draw_changes, reps)
        squared_errors = ROW_COUNT * (errors**2).sum(axis=2).mean(axis=1)
        coverage = (np.abs(errors) < 1.96 * standard_errors).mean(axis=1)
        rows[name] = {
            "last: error": squared_errors[-1],
            "mean coverage": coverage[-1].mean(),
            "least": coverage[-1].min(),
            "all samples: error": squared_errors.mean(),
            "least coverage": coverage.mean(axis=0).min(),
        }
    print(report_accuracy.__doc__, pd.DataFrame(rows).T.round(3).to_string(), sep="\n")


def report_selection(reps=80):
    """Coverage of 95% intervals on 12 uneven waves of 300 rows with selection; two coefficients trend."""
    rng = np.random.default_rng(1)
    years = np.array([0, 1, 2, 4, 6, 7, 8, 12, 14, 15, 18, 20])
    truth = np.tile([1.0, 0.5, 0.5, 0.0, 0.5, 1.0], (len(years), 1))
    truth[:, [1, 3]] += np.outer(years / 20, [0.5, 0.6])
    is_covered = []
    for _ in range(reps):
        waves = {}
        for year, params in zip(years, truth, strict=True):
            x, z, u, v = rng.normal(size=(4, 300))
            is_selected = params[3] + params[4] * x + params[5] * z + v > 0
            outcome = np.where(is_selected, params[0] + params[1] * x + params[2] * v + u, np.nan)
            waves[year] = pd.DataFrame({"y": outcome, "s": is_selected, "x": x, "z": z})
        path = learn("y ~ x", waves, selection="s ~ x + z", memory="auto", progress=False)
        is_covered.append([abs(fit.params - truth) < 1.96 * fit.bse for fit in (path, path.smooth())])
    filtered, smoothed = np.mean(is_covered, axis=0)
    columns = {"last": filtered[-1], "all waves": filtered.mean(axis=0), "smoothed": smoothed.mean(axis=0)}
    print(report_selection.__doc__, pd.DataFrame(columns, path.params.columns).round(3), sep="\n")


def report_cost():
    """Time and file size without rows, over those at memory 0.7."""
    rng = np.random.default_rng(2)
    rows = {}
    for param_count, sample_count, row_count in [(4, 20, 40), (4, 200, 40), (10, 30, 500), (30, 30, 500)]:
        data = pd.DataFrame(rng.normal(size=(sample_count * row_count, param_count - 1))).add_prefix("x")
        formula = "y ~ " + " + ".join(data.columns)
        waves = np.arange(len(data)) // row_count
        data["y"] = data.sum(axis=1) / 3 + waves / sample_count * data["x0"] + rng.normal(size=len(data))
        costs = {}
        for memory in (0.7, "auto") * 2:
            start = time.process_time()
            path = learn(formula, data, waves, memory, keep_data=False, progress=False)
            elapsed = time.process_time() - start
            stream = io.BytesIO()
            path.save(stream)
            costs[memory] = np.minimum(costs.get(memory, np.inf), [elapsed, len(stream.getvalue())])
        rows[param_count, sample_count, row_count] = costs["auto"] / costs[0.7]
    print(report_cost.__doc__, pd.DataFrame(rows, ["time", "size"]).T.round(2), sep="\n")


PARTS = {"accuracy": report_accuracy, "selection": report_selection, "cost": report_cost}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
