"""SampleSelectionGME's speed beside a two-step made of statsmodels' Probit and OLS.

python -m tests.benchmarks.selection

Times are CPU seconds on one thread, the least of several runs, with standard errors and without compiling.
The two-step's standard errors are OLS's own, without Heckman's correction.
"""

import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.discrete.discrete_model import Probit
from statsmodels.regression.linear_model import OLS
from threadpoolctl import threadpool_limits

from gmeest import LearningStudy, SampleSelectionGME, datasets

OUTCOME = "y ~ x0 + x1 + x2 + x3"
SELECTION = "d ~ x0 + x1 + x2 + x3 + x4 + x5"
MROZ_NAMES = {"lwage": "y", "inlf": "d"} | {
    name: f"x{index}" for index, name in enumerate(["educ", "exper", "expersq", "age", "kidslt6", "nwifeinc"])
}


def simulate_sample(n: int, levels: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n, 6))
    u = rng.normal(size=n)
    d = 0.3 + x @ [0.5, -0.3, 0.2, 0.1, 0.8, -0.4] + u > 0
    y = 1 + x[:, :4] @ [1, -0.5, 0.3, 0.2] + 0.6 * u + 0.8 * rng.normal(size=n)
    return (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(y=np.where(d, y, np.nan), d=d * 1, g=rng.integers(levels, size=n))
    )


def to_arrays(frame: pd.DataFrame) -> tuple:
    z = np.column_stack([np.ones(len(frame)), frame.iloc[:, :6]])
    return (
        frame["y"].to_numpy(),
        np.ascontiguousarray(z[:, :5]),
        frame["d"].to_numpy(),
        np.ascontiguousarray(z),
    )


def compute_mills(index):
    return np.exp(-(index**2) / 2) / np.sqrt(2 * np.pi) / special.ndtr(index)


def fit_formula_two_step(frame, extra=""):
    probit = Probit.from_formula(SELECTION + extra, frame).fit(disp=False)
    selected = frame.assign(mills=compute_mills(probit.fittedvalues))[frame["d"] == 1]
    return OLS.from_formula(f"{OUTCOME}{extra} + mills", selected).fit().bse, probit.bse


def fit_array_two_step(y, x, d, z):
    probit = Probit(d, z).fit(disp=False)
    indicator = d == 1
    return OLS(
        y[indicator], np.column_stack([x[indicator], compute_mills(z[indicator] @ probit.params)])
    ).fit().bse, probit.bse


def from_formula(frame, extra="", **options):
    return SampleSelectionGME.from_formula(OUTCOME + extra, frame, SELECTION + extra, **options).fit().bse


def from_arrays(*data, **fit_options):
    return SampleSelectionGME(*data).fit(**fit_options).bse


def fit_likelihood(*data):
    return SampleSelectionGME(*data, estimator="likelihood").fit().bse


def measure_seconds(task) -> float:
    times = []
    while len(times) < 3 or (sum(times) < 0.5 and len(times) < 50):
        start = time.process_time()
        task()
        times.append(time.process_time() - start)
    return min(times)


def iterate_cases():
    """A name, the rows, our work, the two-step's, and how many two-steps the work stands for."""
    women = datasets.load("mroz").rename(columns=MROZ_NAMES)
    yield "formula, mroz", len(women), partial(from_formula, women), partial(fit_formula_two_step, women), 1
    for n in (100, 200_000):
        frame = simulate_sample(n)
        data = to_arrays(frame)
        baseline = partial(fit_formula_two_step, frame)
        yield "formula", n, partial(from_formula, frame), baseline, 1
        yield "arrays", n, partial(from_arrays, *data), partial(fit_array_two_step, *data), 1
        yield "arrays, likelihood", n, partial(fit_likelihood, *data), partial(fit_array_two_step, *data), 1
        yield "formula, latent", n, partial(from_formula, frame, estimator="latent"), baseline, 1
    frame = simulate_sample(20_000, 100)
    yield (
        "formula, 100 levels",
        20_000,
        *(partial(task, frame, " + C(g)") for task in (from_formula, fit_formula_two_step)),
        1,
    )
    data = to_arrays(simulate_sample(2000))
    baseline = partial(fit_array_two_step, *data)
    no_progress = {"progress": False}
    yield "update", 2000, partial(SampleSelectionGME(*data).fit().update, data), baseline, 1
    for n in (100, 2000):
        data = to_arrays(simulate_sample(n))
        task = partial(from_arrays, *data, cov_type="bootstrap", cov_kwds=no_progress | {"rng": 0})
        yield "bootstrap, 999 draws", n, task, partial(fit_array_two_step, *data), 999
    for n in (100, 2000, 20_000):
        data = to_arrays(simulate_sample(n))
        task = partial(from_arrays, *data, cov_type="jackknife", cov_kwds=no_progress)
        yield "jackknife", n, task, partial(fit_array_two_step, *data), n
    for name, options in (
        ("latent", {"estimator": "latent"}),
        ("restricted", {"constraints": "x1 + x2 = 0.5"}),
    ):
        task = partial(SampleSelectionGME(*data, **options).fit, cov_type="jackknife", cov_kwds=no_progress)
        yield f"jackknife, {name}", n, task, partial(fit_array_two_step, *data), n
    study = LearningStudy(OUTCOME, simulate_sample(20_000), samples=10, size=100, selection=SELECTION)
    baseline = partial(fit_array_two_step, *to_arrays(simulate_sample(500)))
    yield "study, 60 x 10 samples", 100, partial(study.run, reps=60, rng=0), baseline, 600


def fit_chain(parts, memory, options, **fitting):
    results = SampleSelectionGME(*parts[0], **options).fit(**fitting if len(parts) == 1 else {})
    for part in parts[1:]:
        results = results.update(part, memory, **fitting if part is parts[-1] else {})
    return results.bse


def time_jackknives() -> None:
    """The time with a jackknife over that without, for 6,000 rows."""
    frame = simulate_sample(6000)
    fit_options = {"cov_type": "jackknife", "cov_kwds": {"progress": False}}
    pooled = [to_arrays(frame)]
    parts = [to_arrays(frame[i::6]) for i in range(6)]
    print(f"\n{'jackknife / fit':38}{'one fit':>9}{'chain':>9}{'memory 0.7':>12}")
    for options in (
        {},
        {"constraints": "x1 + x2 = 0.5"},
        {"estimator": "likelihood"},
        {"estimator": "latent"},
    ):
        tasks = [partial(fit_chain, *case, options) for case in ((pooled, 1), (parts, 1), (parts, 0.7))]
        ratios = [measure_seconds(partial(task, **fit_options)) / measure_seconds(task) for task in tasks]
        print("{:38}{:9.1f}{:9.1f}{:12.1f}".format(str(options), *ratios), flush=True)


def main() -> None:
    print(f"{'':24}{'rows':>9}{'gmeest, ms':>13}{'two-step, ms':>15}{'ratio':>8}")
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name, n, task, baseline, count in iterate_cases():
            actual_time = measure_seconds(task)
            baseline_time = count * measure_seconds(baseline)
            times = f"{1e3 * actual_time:13,.1f}{1e3 * baseline_time:15,.1f}"
            print(f"{name:24}{n:9,}{times}{actual_time / baseline_time:8.3f}", flush=True)
        time_jackknives()


if __name__ == "__main__":
    main()
