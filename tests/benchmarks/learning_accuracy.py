"""Monte Carlo accuracy of chains: python -m tests.benchmarks.learning_accuracy [part [family ...]]"""

import sys
import warnings
from functools import reduce
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats

from gmeest import GCE, GMEError, LearningStudy, learn
from tests.learning.families import FAMILIES, get_family_arguments, simulate_families

FORMULA = "y ~ x1 + x2 + x3"
NAMES = ["Intercept", "x1", "x2", "x3"]
TRUTH = np.array([1.0, 0.6, 0.4, -0.5])
OPTIONS = {
    "automatic": {},
    "automatic, weights": {"weights": "w"},
    "automatic, restricted": {"constraints": ["x1 + x2 = 0.9", "x3 >= -0.45"]},
    "given coefficients": {"support": (-2, 2)},
    "given errors, wide": {"support": (-4, 4), "error_support": 12},
    "given errors, tight": {"support": (-4, 4), "error_support": 5},
    "given errors, weights": {"error_support": 8, "weights": "w", "constraints": "x3 >= -0.45"},
    "row-wise errors": {"error_support": "v"},
    "range": {"error_support": "range"},
    "three_sigma": {"error_support": "three_sigma", "support": (-2, 2)},
    "noise_weight": {"noise_weight": 0.5, "support": (-2, 2)},
    "skewed prior, given": {"error_support": 9, "error_prior": [1, 2, 2]},
    "skewed prior, range": {"error_support": "range", "error_prior": [1, 2, 2]},
    "skewed prior, automatic": {"error_prior": [1, 2, 2]},
    "moments": {"form": "moment"},
    "cross moments": {"form": "moment", "error_support": 1, "support": 5},
}


def simulate_regression(rng, size, correlation=0.0, skewed=False, shift=0.0):
    x = np.sqrt(1 - correlation) * rng.normal(size=(size, 3)) + np.sqrt(correlation) * rng.normal(
        size=(size, 1)
    )
    errors = (rng.gamma(4, size=size) - 4) / 2 if skewed else rng.normal(size=size)
    columns = dict(zip(NAMES[1:], x.T, strict=True)) | {
        "y": TRUTH[0] + x @ TRUTH[1:] + shift * x[:, 0] + errors
    }
    return pd.DataFrame(columns | {"w": rng.lognormal(0, 0.7, size), "v": rng.uniform(6, 12, size)})


def compute_max_distance(fit, pooled):
    return ((fit.params - pooled.params).abs() / pooled.bse.where(pooled.bse > 0)).max()


def fit_chain_without_rows(chunks, options):
    def update_without_rows(last, chunk):
        last.remove_data()
        return last.update(chunk)

    return reduce(update_without_rows, chunks[1:], GCE.from_formula(FORMULA, chunks[0], **options).fit())


def report_order_dependence(seed=0):
    """The greatest distance from the pooled fit in standard errors (target 0.15), and the share that
    raise."""
    rng = np.random.default_rng(seed)
    measurements = []
    cases = product(OPTIONS.items(), ("shuffled", "y", "x1"), ((60, 3), (240, 8), (600, 50), (6000, 1000)))
    for (name, options), key, (size, chunk) in cases:
        data = simulate_regression(rng, size, rng.choice([0, 0.98]), rng.random() < 0.5)
        data = data if key == "shuffled" else data.sort_values(key)
        chunks = [data[start : start + chunk] for start in range(0, size, chunk)]
        try:
            pooled = GCE.from_formula(FORMULA, data, **options).fit()
        except GMEError:
            continue
        for how, chain in (
            ("learn", lambda chunks, options: learn(FORMULA, iter(chunks), **options).results[-1]),
            ("no rows", fit_chain_without_rows),
        ):
            try:
                away = compute_max_distance(chain(chunks, options), pooled)
            except GMEError:
                away = np.nan
            measurements.append((name, how, "shuffled" if key == "shuffled" else "sorted", chunk, away))
    return pd.DataFrame(measurements, columns=["options", "chain", "rows", "chunk", "away"])


def report_order():
    measurements = report_order_dependence().assign(raised=lambda table: table["away"].isna())
    table = measurements.groupby(["options", "chain", "rows"], sort=False).agg(
        {"away": "max", "raised": "mean"}
    )
    print(report_order_dependence.__doc__, table.unstack([1, 2], sort=False).round(2).to_string(), sep="\n")


def report_coverage():
    """The coverage of 95% intervals after 12 samples of 25 rows: the least over terms (target 0.92)."""
    learners = {"paper's chain": {"memory": 0}, "memory 0.7": {"memory": 0.7}, "stand-alone GME": None}
    off_centre = dict(zip(NAMES, [(-2, 1.5), (0, 0.75), (0.25, 1), (-0.65, 0.1)], strict=True))
    cases = {
        "automatic": {},
        "given, off centre": {"support": off_centre},
        "and given errors": {"support": off_centre, "error_support": 8},
        "and three_sigma": {"support": off_centre, "error_support": "three_sigma"},
    }
    measurements = {}
    for name, options in cases.items():
        study = LearningStudy(
            FORMULA,
            simulate_regression(np.random.default_rng(0), 50_000),
            None,
            None,
            12,
            25,
            learners,
            **options,
        )
        table = study.run(2000, rng=1, progress=False).table.query("sample == 12")
        measurements[name] = table.groupby("learner", sort=False)["coverage"].min()
    print(report_coverage.__doc__, pd.DataFrame(measurements).T.round(3).to_string(), sep="\n")


def report_stability_test(reps=300):
    """How often the 5% test rejects, beside Chow's F test. A change is in errors of the pooled slope."""
    rng = np.random.default_rng(3)
    measurements = {}
    cases = {
        "stable": {},
        "stable, memory 0": {"memory": 0},
        "stable, memory 0.7, samples of 3": {"memory": 0.7, "rows": 3, "samples": 20},
        "stable, given supports": {"support": (-1.5, 1.5), "error_support": 7},
        "stable, uneven noise, HC1": {"cov_type": "HC1", "uneven": True},
        "drift of 10": {"change": lambda share: 10 * share},
        "break of 6, midway": {"change": lambda share: 6 * (share > 0.5)},
        "break of 8, late": {"change": lambda share: 8 * (share > 0.8)},
    }
    for name, case in cases.items():
        rows = case.pop("rows", 30)
        samples = case.pop("samples", 10)
        uneven = case.pop("uneven", False)
        wave = np.arange(rows * samples) // rows
        change = case.pop("change", lambda share: 0)
        rejects = []
        for _ in range(reps):
            data = simulate_regression(rng, len(wave))
            data["y"] += change(wave / (samples - 1)) * data["x1"] / np.sqrt(len(wave))
            data["y"] += uneven * 2 * data["x1"] * rng.normal(size=len(wave))
            test = learn(FORMULA, data, wave, **case).stability_test()
            rejects.append(
                np.array([test.pvalue, test.pvalues["x1"], compute_chow_test(data, samples)]) < 0.05
            )
        measurements[name] = pd.Series(np.mean(rejects, axis=0), ["all terms", "x1", "Chow"])
    print(report_stability_test.__doc__, pd.DataFrame(measurements).T.round(3).to_string(), sep="\n")


def compute_chow_test(data, samples):
    table = np.column_stack([np.ones(len(data)), data[[*NAMES[1:], "y"]]])
    if (df := len(data) - 4 * samples) <= 0:
        return np.nan
    pooled, apart = ((np.linalg.qr(table.reshape(n, -1, 5), "r")[:, -1, -1] ** 2).sum() for n in (1, samples))
    return stats.f.sf((pooled - apart) / (4 * samples - 4) / (apart / df), 4 * samples - 4, df)


def report_families(reps=200):
    """How often the 5% test rejects stable samples, 5 of 100 rows, at each memory."""
    rng = np.random.default_rng(4)
    wave = np.arange(500) // 100
    measurements = {}
    for family, memory in product(sys.argv[2:] or FAMILIES, (1, 0.5)):
        paths = (
            learn(data=simulate_families(rng, 500), by=wave, memory=memory, **get_family_arguments(family))
            for _ in range(reps)
        )
        measurements[family, memory] = np.mean([path.stability_test().pvalue < 0.05 for path in paths])
    print(report_families.__doc__, pd.Series(measurements).unstack().to_string(), sep="\n")


PARTS = {
    "order": report_order,
    "coverage": report_coverage,
    "stability": report_stability_test,
    "families": report_families,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:2] or PARTS:
        PARTS[part]()
