"""Chains without rows, and the pooled fit: python -m tests.benchmarks.chains_without_rows [design ...]

All replications of a chain run as one batch, and go on past the sample at which the check would raise.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from statsmodels.genmod import families

import gmeest
from gmeest.estimation.problem import Problem
from gmeest.inference.bias import ErrorDecomposition
from gmeest.learning.sources import RowTable
from gmeest.sequential.chain import fit_problem
from gmeest.sequential.summary import ChainSummary, Transition

POISSON = {"family": families.Poisson()}
GAMMA = {"family": families.Gamma(families.links.Log())}
# Each design's model, formula, options, and outcome.
DESIGNS = {
    "logit": (gmeest.ChoiceGME, "binary ~ x1 + x2", {}, "binary"),
    "logit, 6% events": (gmeest.ChoiceGME, "event ~ x1 + x2", {}, "event"),
    "logit, rare level": (gmeest.ChoiceGME, "binary ~ x1 + x2 + rare", {}, "binary"),
    "multinomial": (gmeest.ChoiceGME, "job ~ x1 + x2", {}, "job"),
    "Tobit": (gmeest.CensoredGME, "spent ~ x1 + x2", {"lower": 0}, "spent"),
    "Tobit, 83% censored": (gmeest.CensoredGME, "luxury ~ x1 + x2", {"lower": 0}, "luxury"),
    "Tobit, rare level": (gmeest.CensoredGME, "spent ~ x1 + x2 + rare", {"lower": 0}, "spent"),
    "Poisson, rare level": (gmeest.GeneralizedLinearGME, "count ~ x1 + x2 + rare", POISSON, "count"),
    "gamma": (gmeest.GeneralizedLinearGME, "cost ~ x1 + x2", GAMMA, "cost"),
    "selection": (gmeest.SampleSelectionGME, "wage ~ x1 + x2", {"selection": "works ~ x1 + z1"}, "wage"),
    "selection, rare level": (
        gmeest.SampleSelectionGME,
        "wage ~ x1 + x2 + rare",
        {"selection": "works ~ x1 + z1 + rare"},
        "wage",
    ),
    "instruments": (gmeest.IVGME, "y1 ~ x1 + x2 + [price ~ z1 + z2]", {}, "y1"),
    "system": (gmeest.SystemGME, {"a": "y2 ~ x1 + x2", "b": "y3 ~ x1 + z1"}, {}, "y2"),
}
# Each scenario's sort key, and its (sample count, rows in each, replications).
SCENARIOS = {
    "shuffled": (None, [(20, 15, 300), (8, 60, 100)]),
    "by a regressor": ("x1", [(20, 15, 50), (10, 200, 50)]),
    "by the outcome": ("outcome", [(10, 30, 10), (10, 200, 6)]),
}


def simulate_population(rng, size=100_000):
    x1, x2, z1, z2, u, v, w = rng.normal(size=(7, size))
    rare = 1.0 * (rng.random(size) < 0.03)
    index = (x1 - x2 + rare) / 2
    works = 0.3 + (x1 + rare) / 2 + z1 + v > 0
    price = z1 + z2 / 2 + v
    columns = {
        "binary": 1 * (2 * index + rng.logistic(size=size) > 0),
        "event": 1 * (index + rng.logistic(size=size) > 3),
        "job": (np.column_stack([0 * x1, index, -x1 / 2]) + rng.gumbel(size=(size, 3))).argmax(axis=1),
        "spent": np.maximum(index + u, 0),
        "luxury": np.maximum(index + u - 1.2, 0),
        "count": rng.poisson(np.exp(index)),
        "cost": rng.gamma(2, np.exp(index) / 2),
        "works": 1 * works,
        "wage": np.where(works, 1 + index + u + v / 2, np.nan),
        "y1": index + price + u + v / 2,
        "y2": index + u,
        "y3": index + u + w,
    }
    return pd.DataFrame(columns).assign(x1=x1, x2=x2, z1=z1, z2=z2, rare=rare, price=price)


def draw_positions(rng, population, key, shape, has_selection):
    """Return (replication, sample, row) positions. Every other sorted replication is in descending order."""
    sample_count, size, reps = shape
    positions = rng.integers(len(population), size=(reps, sample_count * size))
    if key is not None:
        keys = population[key].to_numpy(float)[positions] * np.resize([1, -1], reps)[:, None]
        positions = np.take_along_axis(positions, np.argsort(keys, axis=1, kind="stable"), axis=1)
    works = population["works"].to_numpy()
    for row in positions if has_selection else ():  # a first sample needs rows of both kinds
        index = np.argmax(works[row] != works[row[0]])
        row[[1, index]] = row[[index, 1]]
    return positions.reshape(reps, sample_count, size)


def run_chains(model, positions):
    """Return each replication's last fit, its pooled fit, and whether any of its updates would raise."""
    table = RowTable.from_data(model.parts.data)
    transition = Transition(1.0, np.arange(len(model.exog_names)))

    def build_problem(rows):
        return Problem(model.definition.estimator, table.gather_rows(rows), model.definition.spec)

    raises = np.zeros(len(positions), dtype=bool)
    summary = points = None
    for rows in positions.swapaxes(0, 1):
        problem = build_problem(rows)
        estimate = fit_problem(summary.extend_problem(problem, transition) if summary else problem, "dual")
        if points is not None:
            raises |= points.is_unreliable(estimate)
        errors = ErrorDecomposition.from_estimate(estimate)
        summary = ChainSummary.from_errors(errors, points)
        points = summary.expansion_points
    pooled = fit_problem(build_problem(positions.reshape(len(positions), -1)), "dual")
    return errors, ErrorDecomposition.from_estimate(pooled), raises


def measure_chains(model, truth, positions):
    """Return a row for each replication. Squared errors are in units of the pooled fit's median variance."""
    chain, pooled, raises = run_chains(model, positions)
    pooled_variances = pooled.compute_variances()
    distances = np.abs(chain.estimate.params - pooled.estimate.params) / np.sqrt(pooled_variances)
    columns = {"raises": raises, "distance": distances.max(axis=1)}
    for name, errors in (("chain", chain), ("pooled", pooled)):
        squares = (errors.estimate.params - truth) ** 2
        columns[f"{name} error"] = (squares / np.median(pooled_variances, axis=0)).mean(axis=1)
        columns[f"{name} coverage"] = (squares < 1.96**2 * errors.compute_variances()).mean(axis=1)
    return pd.DataFrame(columns)


def summarize_replications(replications):
    answered = replications[~replications["raises"]]
    means = answered.mean()
    return {
        "raise": replications["raises"].mean(),
        "error ratio": means["chain error"] / means["pooled error"],
        "coverage": means["chain coverage"],
        "pooled coverage": means["pooled coverage"],
        "median distance": replications["distance"].median(),
        "undetected > 1": (answered["distance"] > 1).sum() / len(replications),
        "worst undetected": answered["distance"].max(),
    }


def main():
    warnings.simplefilter("ignore")
    population = simulate_population(np.random.default_rng(7))
    rows = {}
    for name in sys.argv[1:] or DESIGNS:
        model_class, formula, options, outcome = DESIGNS[name]
        model = model_class.from_formula(formula, population, **options)
        truth = model.fit().params.to_numpy()
        rng = np.random.default_rng(8)
        for scenario, (key, shapes) in SCENARIOS.items():
            key = outcome if key == "outcome" else key
            draws = (draw_positions(rng, population, key, shape, "selection" in options) for shape in shapes)
            replications = pd.concat([measure_chains(model, truth, positions) for positions in draws])
            rows[scenario, name] = summarize_replications(replications)
    table = pd.DataFrame(rows).T
    for scenario in SCENARIOS:
        print(f"\nRows {scenario}", table.loc[scenario].round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main()
