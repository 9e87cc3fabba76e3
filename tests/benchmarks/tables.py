"""Balancing, transitions and weights beside POT's Sinkhorn, ipfn and SciPy, all to margins within 1e-9."""

import contextlib
import io
import time
import warnings
from itertools import combinations

import cvxpy as cp
import numpy as np
import ot
import pandas as pd
import statsmodels.formula.api as smf
from ipfn.ipfn import ipfn
from scipy import sparse
from scipy.optimize import minimize
from scipy.special import logsumexp

from gmeest import MarkovGCE, Reweighting, TableGCE, Total, datasets, maxent
from tests.benchmarks.timing import best_times, heading, peak_bytes, race, report
from tests.tables.classical import fit_restricted_least_squares, sum_margin

ACCURACY = 1e-9
PEER_SECONDS = 10


def draw_tables(rng, shape, coupling=1.0):
    """Draw a prior with ten diagonal blocks, and a true table with random row and column growth."""
    prior = rng.lognormal(0, 1, shape)
    blocks = [np.arange(length) * 10 // length for length in shape[:2]]
    prior *= np.where(blocks[0][:, None] == blocks[1], 1, coupling).reshape(
        shape[:2] + (1,) * (len(shape) - 2)
    )
    truth = prior * rng.lognormal(0, 0.3, shape)
    for axis, length in enumerate(shape):
        truth *= np.expand_dims(rng.lognormal(0, 0.5, length), [k for k in range(len(shape)) if k != axis])
    return prior, truth


def compute_max_residual(table, margins):
    return max(
        np.abs(sum_margin(np.asarray(table), axes) / totals - 1).max() for axes, totals in margins.items()
    )


def compare_with_peer(case, run_fit, name, peer, margins, target):
    """Time ``peer(sweeps)`` at the fewest sweeps that reach the accuracy, or at its time limit."""
    assert compute_max_residual(run_fit(), margins) < ACCURACY
    sweeps = 1
    while True:
        start = time.perf_counter()
        residual = compute_max_residual(peer(sweeps), margins)
        elapsed = time.perf_counter() - start
        if residual < ACCURACY or elapsed > PEER_SECONDS / 2:
            break
        sweeps = sweeps + 1 if sweeps < 12 else int(sweeps * (1.2 if residual < 1e-6 else 2))
    fit_time, peer_time = (
        best_times(run_fit, lambda: peer(sweeps)) if elapsed < 0.5 else (best_times(run_fit)[0], elapsed)
    )
    report(
        case,
        fit_time,
        name if residual < ACCURACY else f"{name}, off by {residual:.0e}",
        fit_time / peer_time,
        target,
    )


def time_two_way(rng, size, coupling, target):
    prior, truth = draw_tables(rng, (size, size), coupling)
    rows = truth.sum(axis=1)
    columns = truth.sum(axis=0)
    cost = -np.log(prior)
    margins = {(0,): rows, (1,): columns}

    def run_sinkhorn(sweeps):
        return ot.sinkhorn(rows, columns, cost, 1.0, numItermax=sweeps, stopThr=0, warn=False)

    case = f"{size:,} x {size:,}, {'easy' if coupling == 1 else 'ten blocks'}"
    compare_with_peer(
        case, lambda: TableGCE(prior, [rows, columns]).fit().table, "POT", run_sinkhorn, margins, target
    )
    if coupling == 1 and size >= 2000:
        stop = ACCURACY * columns.min()
        race(
            f"{case}, POT stopping itself",
            lambda: TableGCE(prior, [rows, columns]).fit().table,
            "POT",
            lambda: ot.sinkhorn(rows, columns, cost, 1.0, stopThr=stop),
            target,
        )
    if coupling == 1:
        # Stored by column, as a frame read from a file is.
        frame = pd.DataFrame(
            np.asfortranarray(prior), *([f"{side}{k}" for k in range(size)] for side in "rc")
        )
        totals = [pd.Series(rows, frame.index), pd.Series(columns, frame.columns)]
        compare_with_peer(
            f"{case}, labelled",
            lambda: TableGCE(frame, totals).fit().table,
            "POT",
            run_sinkhorn,
            margins,
            2 if size == 50 else target,
        )


def time_four_way(rng, coupling):
    prior, truth = draw_tables(rng, (30, 20, 20, 10), coupling)
    margins = {axes: sum_margin(truth, axes) for axes in combinations(range(4), 2)}

    def run_ipfn(sweeps):
        peer = ipfn(
            prior.copy(),
            list(margins.values()),
            list(map(list, margins)),
            convergence_rate=0,
            rate_tolerance=-1,
            max_iteration=sweeps - 1,
        )
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            return peer.iteration()

    case = f"30 x 20 x 20 x 10, six margins, {'easy' if coupling == 1 else 'blocks'}"
    compare_with_peer(case, lambda: TableGCE(prior, margins).fit().table, "ipfn", run_ipfn, margins, 0.1)


def measure_memory(rng):
    prior, truth = draw_tables(rng, (2000, 2000))
    rows = truth.sum(axis=1)
    columns = truth.sum(axis=0)
    blocks, blocks_truth = draw_tables(rng, (2000, 2000), 1e-4)
    cube, cube_truth = draw_tables(rng, (40, 30, 30, 20), 1e-2)
    signed = np.where(rng.random(prior.shape) < 0.01, -prior, prior)
    corner = Total(1.1 * truth[0, :9].sum(), [(0, k) for k in range(9)])
    pairs = {axes: sum_margin(cube_truth, axes) for axes in combinations(range(4), 2)}
    cases = {
        "two-way": (prior, [rows, columns], {}),
        "ten blocks": (blocks, [blocks_truth.sum(axis=1), blocks_truth.sum(axis=0)], {}),
        "negative cells": (signed, [rows, columns], {}),
        "fixed cells, noisy margin": (prior, [rows, Total(columns, cv=0.05)], {"fixed": {(0, 0): 1}}),
        "four-way": (cube, pairs, {}),
        "a total over chosen cells": (prior, [rows, columns], {"totals": {"corner": corner}}),
        "balanced accounts": (prior, None, {"balanced": True}),
        "prior_sd": (prior, [rows, columns], {"prior_sd": 0.2 * prior}),
        "four-way, noisy pairs": (cube, {axes: Total(pairs[axes], cv=0.05) for axes in pairs}, {}),
        "balanced accounts, prior_sd": (prior, None, {"balanced": True, "prior_sd": 0.2 * prior}),
    }
    for case, (table, margins, options) in cases.items():

        def run_fit(table=table, margins=margins, options=options):
            return TableGCE(table, margins, **options).fit().table

        start = time.perf_counter()
        peak = peak_bytes(run_fit)
        report(f"peak memory, {case}", time.perf_counter() - start, "the table", peak / table.nbytes, 3)


def time_other_models(rng):
    size = 100_000
    prior = sparse.random_array((size, size), density=1e-4, rng=rng, format="csr") + sparse.eye_array(size)
    truth = prior * rng.lognormal(0, 0.5, size) * rng.lognormal(0, 0.5, (size, 1))
    rows = truth.sum(axis=1)
    columns = truth.sum(axis=0)

    def run_ras():
        v = np.ones(size)
        while np.abs(v * (column_sums := (rows / (prior @ v)) @ prior) / columns - 1).max() > ACCURACY:
            v = columns / column_sums

    race(
        "sparse, 1.1 million cells",
        lambda: TableGCE(prior, [rows, columns]).fit().table,
        "RAS in SciPy",
        run_ras,
    )

    for count, width in ((1000, 5), (500_000, 20)):
        exog = rng.normal(size=(count, width))
        means = np.full(width, 0.2)

        def compute_dual(multipliers, exog=exog, means=means):
            logs = exog @ multipliers
            total = logsumexp(logs)
            return total - multipliers @ means, np.exp(logs - total) @ exog - means

        race(
            f"Reweighting, {count:,} x {width}",
            lambda exog=exog, means=means: Reweighting(exog, means).fit().weights,
            "SciPy's BFGS on the dual",
            lambda compute_dual=compute_dual, width=width: minimize(
                compute_dual, np.zeros(width), jac=True, tol=ACCURACY
            ),
        )

    for periods, states in ((15, 4), (100, 20)):
        transition = 0.7 * np.eye(states) + 0.3 * rng.dirichlet(np.ones(states), states)
        counts = [rng.multinomial(10_000, rng.dirichlet(np.ones(states)))]
        for _ in range(periods):
            counts.append(rng.multinomial(counts[-1], transition).sum(axis=0))
        shares = np.array(counts) / 10_000
        race(
            f"MarkovGCE, {periods} periods, {states} states",
            lambda shares=shares: MarkovGCE(shares).fit().bse,
            "restricted least squares",
            lambda shares=shares: fit_restricted_least_squares(shares[:-1], shares[1:]),
        )


def solve_in_cvxpy(prior, build_constraints):
    cells = cp.Variable(prior.shape)
    problem = cp.Problem(cp.Minimize(cp.sum(cp.kl_div(cells, prior))), build_constraints(cells))
    with contextlib.suppress(cp.SolverError):
        problem.solve(cp.CLARABEL)
    return cells.value


def compare_with_cvxpy(case, run_fit, prior, build_constraints):
    start = time.process_time()
    expected = solve_in_cvxpy(prior, build_constraints)
    peer_time = time.process_time() - start
    fit_time = best_times(run_fit)[0]
    if expected is None:
        baseline = "cvxpy, which failed"
    else:
        baseline = f"cvxpy, within {np.abs(run_fit() / prior.sum() - expected / expected.sum()).sum():.0e}"
    report(case, fit_time, baseline, fit_time / peer_time, 0.05)


def time_entropy_pooling(rng):
    """Nine equalities and three inequalities on 10,000 scenarios, as in Vorobets's example."""
    from entropy_pooling import ep

    scores = rng.normal(size=(10_000, 5)) @ np.linalg.cholesky(0.4 * np.eye(5) + 0.6).T
    features = np.vstack([scores.T, scores.T[:3] ** 2, scores[:, 0] * scores[:, 1]])
    features = np.vstack([features, scores[:, 3] ** 2, scores[:, 2] ** 3, -(scores[:, 2] ** 4)])
    targets = np.array([0, 0, 0, 0, -0.3, 1, 1, 1, 0.5, 0.6, -0.75, -3.5])
    moments = [*targets[:9], *(Total(upper=limit) for limit in targets[9:])]
    prior = np.full((10_000, 1), 1e-4)

    def run_fit():
        return maxent(features, moments).probabilities

    def run_peer():
        equalities = np.vstack([np.ones(10_000), features[:9]])
        return ep(prior, equalities, np.r_[1, targets[:9]][:, None], features[9:], targets[9:, None])

    def build_constraints(cells):
        means = features @ cells / 10_000
        return [cells.sum() == 10_000, means[:9] == targets[:9], means[9:] <= targets[9:]]

    assert np.abs(run_peer().ravel() - run_fit()).sum() < 1e-2
    race("entropy pooling", run_fit, "entropy-pooling", run_peer, 0.5)
    race("entropy pooling", run_fit, "all as equalities", lambda: maxent(features, targets), 3)
    race("entropy pooling", run_fit, "no inequalities", lambda: maxent(features[:9], targets[:9]), 3)
    compare_with_cvxpy("entropy pooling", lambda: 10_000 * run_fit(), np.ones(10_000), build_constraints)


def time_downscaling(rng):
    """Five crops' totals over 20,000 pixels, which use 85% of their cropland."""
    cropland = rng.lognormal(0, 1, 20_000)
    prior = rng.lognormal(0, 1, (20_000, 5)) * cropland[:, None] ** 0.5
    crops = 0.85 * cropland.sum() * rng.dirichlet(np.full(5, 3.0))
    prior *= crops.sum() / prior.sum()
    case = "crops under 20,000 ceilings"

    def run_fit():
        return TableGCE(prior, [Total(upper=cropland), crops]).fit().table

    race(case, run_fit, "as equalities", lambda: TableGCE(prior, [0.85 * cropland, crops]).fit().table, 3)
    race(case, run_fit, "no ceilings", lambda: TableGCE(prior, [None, crops]).fit().table, 3)
    compare_with_cvxpy(case, run_fit, prior, lambda x: [x.sum(axis=1) <= cropland, x.sum(axis=0) == crops])


def time_bounded_weights(rng):
    exog = rng.normal(size=(100_000, 10))
    means = np.full(10, 0.12)
    race(
        "Reweighting, 100,000 x 10, bounds",
        lambda: Reweighting(exog, means, bounds=(0.5, 2)).fit(),
        "no bounds",
        lambda: Reweighting(exog, means).fit(),
        3,
    )


def time_real_data():
    """Time the options of transitions and weights on the shipped data, beside the plain fit."""
    careers = datasets.load("careers")
    counts = pd.crosstab(careers["year"], careers["occupation"])
    membership = careers.groupby("year")["union"].mean()
    before, after = (pd.crosstab(careers["industry"], careers[name]) for name in ("occupation", "union"))
    districts = MarkovGCE.from_pairs(before, after)
    cases = {
        "closed_panel": lambda: MarkovGCE(counts, closed_panel=True).fit().bse,
        "a covariate": lambda: MarkovGCE(counts, exog=membership).fit().bse,
        "a missing year": lambda: MarkovGCE(counts.drop(1983)).fit().bse,
        "summary": lambda: MarkovGCE(counts).fit().summary(),
    }
    for case, run_fit in cases.items():
        race(
            f"MarkovGCE, 9 occupations, {case}", run_fit, "the plain fit", lambda: MarkovGCE(counts).fit().bse
        )
    race("Local flows, 12 industries", districts.fit, "local=False", lambda: districts.fit(local=False))

    men = datasets.load("jtrain3")
    terms = "age + educ + black + hisp + married + re74 + re75 + unem74 + unem75"
    for rows in (men, men.sample(200_000, replace=True, random_state=0, ignore_index=True)):
        race(
            f"An ATT from a formula, {len(rows):,} rows",
            lambda rows=rows: (
                Reweighting.from_formula(f"train ~ {terms}", rows).fit().estimate_effect("re78")
            ),
            "OLS with HC0",
            lambda rows=rows: smf.ols(f"re78 ~ train + {terms}", rows).fit(cov_type="HC0").bse,
        )


def main():
    rng = np.random.default_rng(2027)
    heading("Tables")
    for size in (50, 500, 2000, 3000):
        time_two_way(rng, size, 1, 0.45 if size >= 2000 else None)
    for size in (50, 500, 2000):
        time_two_way(rng, size, 1e-4, 0.02)
    for coupling in (1, 1e-2):
        time_four_way(rng, coupling)
    measure_memory(rng)
    time_other_models(rng)
    time_entropy_pooling(rng)
    time_downscaling(rng)
    time_bounded_weights(rng)
    time_real_data()


if __name__ == "__main__":
    main()
