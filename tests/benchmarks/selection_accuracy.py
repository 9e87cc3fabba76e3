"""SampleSelectionGME against Heckman's estimators and least squares, by Monte Carlo.

python -m tests.benchmarks.selection_accuracy [replications] [designs] [intervals] [chains]
"""

import sys
import warnings
from collections.abc import Sequence
from itertools import pairwise, product

import numpy as np
import pandas as pd

from gmeest import GMEError, SampleSelectionGME
from tests.selection.designs import (
    BETA,
    fit_maximum_likelihood,
    fit_two_step,
    get_gamma,
    simulate_frame,
    to_arrays,
)

# Rows, rho, whether z is excluded from the outcome, and whether the outcome's own error is skewed.
DESIGNS = [
    *((n, rho, excluded, False) for n in (30, 100) for excluded in (True, False) for rho in (0.0, 0.9)),
    (100, 0.5, True, True),
    (500, 0.9, True, False),
    (500, 0.9, False, False),
    (500, 0.5, True, True),
]
ESTIMATORS = ("control_function", "likelihood")


def get_truth(estimator: str, rho: float, excluded: bool = True) -> np.ndarray:
    error_params = [np.arctanh(rho), 0.0] if estimator == "likelihood" else [rho]
    return np.r_[BETA, error_params, get_gamma()[: 3 + excluded]]


def check_coverage(fit, truth: np.ndarray) -> np.ndarray:
    low, high = fit.conf_int().to_numpy().T
    return (low <= truth) & (truth <= high)


def fit_classical_estimators(data: tuple) -> np.ndarray:
    """beta by the two-step, maximum likelihood and least squares; NaN if the probit diverges."""
    endog, exog, (indicator, _) = data
    try:
        start, _, sigma = fit_two_step(*data)
    except np.linalg.LinAlgError:
        return np.full((3, 3), np.nan)
    if not (np.abs(start[4:]) < 20).all():
        return np.full((3, 3), np.nan)
    least_squares = np.linalg.lstsq(exog[indicator == 1], endog[indicator == 1])[0]
    return np.array([start[:3], fit_maximum_likelihood(*data, start, sigma), least_squares])


def measure_small_sample(n: int, rho: float, excluded: bool, skewed: bool, reps: int) -> list[dict]:
    """Squared errors of the outcome's coefficients, over the samples that Heckman's probit can fit."""
    rng = np.random.default_rng(n)
    samples = [to_arrays(simulate_frame(rng, n, rho, float(excluded), skewed), excluded) for _ in range(reps)]
    classical_errors = ((np.array(list(map(fit_classical_estimators, samples))) - BETA) ** 2).sum(axis=2)
    has_probit = np.isfinite(classical_errors[:, 0])
    rows = []
    for estimator in ESTIMATORS:
        truth = get_truth(estimator, rho, excluded)
        errors = []
        covered = []
        rejections = []
        warning_count = 0
        for data in samples:  # a failure to converge raises
            fit = SampleSelectionGME(*data, estimator=estimator).fit()
            errors.append(((fit.outcome_params - BETA) ** 2).sum())
            covered.append(check_coverage(fit, truth))
            warning_count += len(fit._list_specification_warnings()) if estimator == "likelihood" else 0
            if rho == 0:
                rejections.append(fit.selection_test().pvalue < 0.05)
        error = np.mean(errors, where=has_probit)
        ratios = error / classical_errors[has_probit].mean(axis=0)
        coverage = np.mean(covered, axis=0)
        rows.append(
            {
                "estimator": estimator,
                "N": n,
                "rho": rho,
                "excluded": "yes, skewed" if skewed else "yes" if excluded else "no",
                "sq. error": error,
                **dict(zip(("/ two-step", "/ ML", "/ OLS"), ratios, strict=True)),
                "cover outcome": coverage[:4].min(),
                "cover sigma": coverage[4] if estimator == "likelihood" else np.nan,
                "cover selection": coverage[-3 - excluded :].min(),
                "test size": np.mean(rejections) if rejections else np.nan,
                "warned": warning_count / reps,
                "probit failed": 1 - has_probit.mean(),
            }
        )
    return rows


# The truth is x1 = 1, x2 = -0.5, theta = 0.5, and g = (0.3, 0.7, -0.4, 1).
BOUNDS = {"support": {"x1": (0, 1.2), "x2": (-0.6, 1)}, "selection_support": {"x3": (0, 1.2)}}
INTERVALS = {
    "asymptotic": ({}, {}),
    "HC1": ({}, {"cov_type": "HC1"}),
    "jackknife": ({}, {"cov_type": "jackknife"}),
    "bootstrap": ({}, {"cov_type": "bootstrap", "cov_kwds": {"reps": 99, "rng": 0}}),
    "bounds, off centre": (BOUNDS, {}),
    "true signs": ({"constraints": ["x2 <= 0", "select_const >= 0"]}, {}),
    "x1 = select_z": ({"constraints": "x1 = select_x3"}, {}),
}


def measure_intervals(estimator: str, name: str, reps: int) -> dict:
    """The coverage of the worst 95% interval of each equation, at 100 rows and rho = 0.5."""
    rng = np.random.default_rng(1)
    truth = get_truth(estimator, 0.5)
    options, fitting = INTERVALS[name]
    if name == "true signs":
        theta_name = "atanh_rho" if estimator == "likelihood" else "mills"
        options = {"constraints": [f"{theta_name} >= 0", *options["constraints"]]}
    covered = []
    for _ in range(reps):
        model = SampleSelectionGME(*to_arrays(simulate_frame(rng, 100)), estimator=estimator, **options)
        covered.append(check_coverage(model.fit(**fitting), truth))
    coverage = np.mean(covered, axis=0)
    return {
        "estimator": estimator,
        "intervals": name,
        "cover outcome": coverage[:4].min(),
        "cover selection": coverage[-4:].min(),
    }


def measure_chain(estimator: str, rho: float, sizes: list[int], memory: float, reps: int) -> dict:
    """A chain that keeps no rows: its worst bias and coverage, and how far it ends from the pooled fit."""
    rng = np.random.default_rng(len(sizes))
    truth = get_truth(estimator, rho)
    rows = []
    row_ends = np.cumsum(sizes)
    for _ in range(reps):
        frame = simulate_frame(rng, sum(sizes), rho)
        fit = SampleSelectionGME(*to_arrays(frame[: row_ends[0]]), estimator=estimator).fit()
        try:
            for start, end in pairwise(row_ends):
                fit.remove_data()
                fit = fit.update(to_arrays(frame[start:end]), memory)
        except GMEError:
            continue
        pooled = fit
        if len(sizes) > 1 and memory == 1:
            pooled = SampleSelectionGME(*to_arrays(frame), estimator=estimator).fit()
        difference = ((fit.params - pooled.params) / pooled.bse).abs()
        rows.append([fit.params - truth, fit.bse, check_coverage(fit, truth), difference])
    errors, reported, covered, distances = np.array(rows).transpose(1, 0, 2)
    worst_index = np.abs(errors.mean(axis=0)).argmax()
    return {
        "estimator": estimator,
        "samples": f"{len(sizes)} x {sizes[-1]:,}",
        "rho": rho,
        "memory": memory,
        "reps": reps,
        "worst bias": errors.mean(axis=0)[worst_index],
        "its MC error": errors[:, worst_index].std() / np.sqrt(len(rows)),
        "its std err": reported[:, worst_index].mean(),
        "coverage": covered.mean(),
        "from pooled": distances.max(),
        "raised": 1 - len(rows) / reps,
    }


def print_table(rows: list[dict], digits: int) -> None:
    print(pd.DataFrame(rows).round(digits).to_string(index=False), end="\n\n", flush=True)


def main(reps: int = 500, sections: Sequence[str] = ("designs", "intervals", "chains")) -> None:
    warnings.simplefilter("ignore")
    if "designs" in sections:
        print_table([row for design in DESIGNS for row in measure_small_sample(*design, reps)], 3)
    if "intervals" in sections:
        print_table([measure_intervals(*case, reps) for case in product(ESTIMATORS, INTERVALS)], 3)
    if "chains" in sections:
        cases = [(0.8, [1000] * 30, 1.0, reps // 20)]
        cases += [(0.5, [100] * 10, memory, reps // 5) for memory in (1.0, 0.7, 0.0)]
        print_table([measure_chain(estimator, *case) for estimator in ESTIMATORS for case in cases], 3)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]), *[sys.argv[2:]] if sys.argv[2:] else [])
