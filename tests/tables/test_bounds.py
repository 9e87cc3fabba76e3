"""Bounds on cells and inequalities on totals, against programs stated directly in cvxpy."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from gmeest import GMEError, InfeasibleError, Reweighting, TableGCE, Total, maxent

PRIOR = pd.DataFrame([[40.0, 10, 5], [20, 30, 0], [5, 15, 25], [1, 2, 3]], list("abcd"), list("xyz"))
ROWS = pd.Series([60.0, 70, 50, 20], list("abcd"))
COLUMNS = pd.Series([90.0, 70, 40], list("xyz"))
CEILINGS = pd.Series([62.0, 80, 55, 30], list("abcd"))
DIE = np.arange(1, 7)


def solve_in_cvxpy(prior, build_constraints):
    prior = np.asarray(prior)
    cells = cp.Variable(prior.shape, nonneg=True)
    constraints = build_constraints(cells)
    objective = cp.sum(cp.kl_div(cells[prior > 0], prior[prior > 0]))
    zeros = cp.multiply(cells, prior == 0) == 0
    cp.Problem(cp.Minimize(objective), [*constraints, zeros]).solve(cp.CLARABEL)
    return cells.value, constraints


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_ceilings_match_cvxpy(method):
    results = TableGCE(PRIOR, [Total(upper=CEILINGS[::-1]), COLUMNS]).fit(method)
    expected, constraints = solve_in_cvxpy(
        PRIOR, lambda x: [x.sum(axis=1) <= CEILINGS.to_numpy(), x.sum(axis=0) == COLUMNS.to_numpy()]
    )
    assert_allclose(results.table, expected, atol=2e-3)
    assert_allclose(results.constraints.loc["rows", "multiplier"], -constraints[0].dual_value, atol=1e-4)
    assert results.binding.index.tolist() == [("rows", "a"), ("rows", "c")]
    assert results.binding["bound"].tolist() == [62, 55]
    assert set(results.binding["side"]) == {"upper"}
    assert "Binding bounds" in str(results.summary())


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_cell_bounds_match_cvxpy(method):
    results = TableGCE(PRIOR, [ROWS, COLUMNS], bounds=({("d", "x"): 6}, 40)).fit(method)
    expected, constraints = solve_in_cvxpy(
        PRIOR,
        lambda x: [
            x[3, 0] >= 6,
            x <= 40,
            x.sum(axis=1) == ROWS.to_numpy(),
            x.sum(axis=0) == COLUMNS.to_numpy(),
        ],
    )
    assert_allclose(results.table, expected, atol=2e-3)
    multipliers = results.binding.loc["bounds", "multiplier"].to_dict()
    assert multipliers.pop(("d", "x")) == pytest.approx(constraints[0].dual_value, abs=1e-3)
    upper_multipliers = pd.DataFrame(-constraints[1].dual_value, *PRIOR.axes).stack()
    assert multipliers == pytest.approx(upper_multipliers[upper_multipliers < -1e-4].to_dict(), abs=1e-3)


def test_bounds_agree_across_table_forms():
    margins = [ROWS.rename_axis("row"), COLUMNS.rename_axis("column")]
    expected = TableGCE(PRIOR, margins, bounds=(4, 40)).fit().table
    assert expected.loc["b", "z"] == 0
    assert expected.min(axis=None, skipna=True) == 0 and expected[expected > 0].min(axis=None) >= 4
    assert_allclose(
        TableGCE(sparse.csr_array(PRIOR), margins, bounds=(4, 40)).fit().table.toarray(), expected
    )
    long = PRIOR.rename_axis(index="row", columns="column").stack().reset_index(name="n").assign(cap=40)
    actual = TableGCE.from_long(long, "n", ["row", "column"], margins, bounds=(4, "cap")).fit().table
    assert_allclose(actual, expected.stack(), rtol=1e-8)


@pytest.mark.parametrize("seed", range(12))
def test_random_bounds_and_inequalities_match_primal(seed):
    rng = np.random.default_rng(seed)
    prior = rng.lognormal(0, 1.5, (8, 5)) * rng.choice([1, 0, -1], (8, 5), p=[0.8, 0.1, 0.1])
    truth = prior * rng.lognormal(0, 0.7, prior.shape) * (rng.random(prior.shape) > 0.1)

    def draw_limits(values):
        widths = np.abs(values) * rng.uniform(0, 0.4, (2, *values.shape))
        widths[rng.random(widths.shape) < 0.3] = np.nan
        return values - widths[0], values + widths[1]

    lower, upper = draw_limits(truth.sum(axis=1))
    model = TableGCE(
        prior,
        [Total(lower=lower, upper=upper), Total(truth.sum(axis=0), cv=0.05 * (seed % 2))],
        bounds=draw_limits(truth) if seed % 3 else None,
        prior_sd=np.abs(prior) if seed % 4 == 0 else None,
        fixed={(0, 0): truth[0, 0]},
    )
    assert_allclose(model.fit().table, model.fit("cvxpy").table, rtol=2e-3, atol=2e-4)


def test_zero_ceiling_forces_zeros_and_scalar_limit_is_broadcast():
    results = TableGCE(np.ones((3, 2)), [Total(upper=[0, 1, 9]), [2, 2]]).fit()
    assert_allclose(results.table, [[0, 0], [0.5, 0.5], [1.5, 1.5]])
    assert results.forced_zeros.tolist() == [(0, 0), (0, 1)]
    table = TableGCE([[8, 8], [1, 1]], {"index": Total(upper=10), "columns": [9, 9]}).fit().table
    assert_allclose(table, [[5, 5], [4, 4]])


def test_inequality_over_selected_cells_of_large_table():
    prior = np.ones((300, 200))
    totals = {"corner": Total(cells=[(0, 0), (0, 1)], lower=6), "slack": Total(cells=[(1, 1)], upper=5)}
    results = TableGCE(prior, [prior.sum(axis=1), None], totals=totals).fit()
    assert_allclose(results.table[0], np.r_[3, 3, np.full(198, 194 / 198)])
    assert results.binding.index.tolist() == [("corner", "")]


def test_many_ceilings_satisfy_optimality_conditions():
    rng = np.random.default_rng(0)
    prior = rng.lognormal(0, 1, (3000, 4))
    land = rng.lognormal(0, 1, 3000)
    crops = land.sum() * np.array([0.1, 0.2, 0.3, 0.35])
    results = TableGCE(prior, [Total(upper=land), crops], scale_prior=False).fit()
    rows, columns = (results.constraints.loc[name, "multiplier"].to_numpy() for name in ("rows", "columns"))
    assert_allclose(results.table, prior * np.exp(rows[:, None] + columns), rtol=1e-8)
    used_fractions = results.table.sum(axis=1) / land
    assert rows.max() == 0 and used_fractions.max() < 1 + 1e-9
    assert_allclose(used_fractions[rows < 0], 1, rtol=1e-9)
    with pytest.raises(InfeasibleError, match=r"rows 0 \(at most .* 2,992 more, which sum to .*; columns 0"):
        TableGCE(prior, [Total(upper=land), 1.1 * crops]).fit()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (None, 30)}, r"the cells' bounds can meet this total: rows 'b' \(70\)"),
        ({"bounds": (5, 4)}, r"\(5, 4\) for the cell \('a', 'x'\)"),
        ({"bounds": ({("b", "z"): 1}, None)}, r"\('b', 'z'\), which exclude"),
        ({"bounds": (None, 45), "fixed": {("a", "x"): 50}}, "which is fixed at 50"),
        ({"margins": [Total(upper=ROWS - 1), COLUMNS]}, r"'a' \(at most 59\).* sum to 196; .* sum to 200"),
        ({"margins": [Total(lower=ROWS, upper=55), COLUMNS]}, "lower=60 and upper=55 for 'a'"),
    ],
)
def test_infeasible_table_bounds_are_reported(options, message):
    with pytest.raises(InfeasibleError, match=message):
        TableGCE(PRIOR, **{"margins": [ROWS, COLUMNS]} | options).fit()


def test_invalid_limits_raise():
    for options in ({}, {"value": 1, "upper": 2}, {"upper": 2, "sd": 1}):
        with pytest.raises(GMEError, match="either a value"):
            Total(**options)
    with pytest.raises(GMEError, match=r"pair \(lower, upper\)"):
        TableGCE(PRIOR, [ROWS], bounds=3)


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_bounded_weights_match_cvxpy(method):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=80), "z": rng.normal(size=80), "w": rng.uniform(1, 3, 80)})
    data["sex"] = rng.choice(["f", "m"], 80)
    old = data["w"].to_numpy()
    means = {"x": 0.35, "z": Total(lower=-1, upper=-0.15), "sex": Total(lower={"f": 0.2, "m": 0.2})}
    results = Reweighting.from_formula("~ x + z + sex", data, means, weights="w", bounds=(0.6, 1.5)).fit(
        method
    )
    shares = data[["x", "z"]].to_numpy() / old.sum()
    expected, constraints = solve_in_cvxpy(
        old,
        lambda w: [
            w <= 1.5 * old,
            w >= 0.6 * old,
            w.sum() == old.sum(),
            w @ shares[:, 0] == 0.35,
            w @ shares[:, 1] <= -0.15,
        ],
    )
    assert_allclose(results.weights, expected, atol=1e-3)
    assert results.binding.loc["means"].index.tolist() == ["z"]
    multipliers = results.binding.loc["bounds", "multiplier"].reindex(data.index, fill_value=0)
    assert_allclose(
        multipliers, (constraints[1].dual_value - constraints[0].dual_value) * old / old.sum(), atol=1e-5
    )
    assert "Weights at a bound" in str(results.summary())


@pytest.mark.parametrize("row_count", [100, 8000])
def test_infeasible_weight_bounds_are_reported(row_count):
    exog = np.random.default_rng(0).normal(size=(row_count, 2))
    with pytest.raises(InfeasibleError, match=r"within bounds .* means of 'x1' \(0.8\)\. Widen"):
        Reweighting(exog, [0.8, 0], bounds=(0.7, 1.4)).fit()
    with pytest.raises(InfeasibleError, match="mean ratio is 30"):
        Reweighting(exog, [0, 0], bounds=(0.5, 2), population=30 * row_count)


def test_maxent_inequality_binds_only_if_violated():
    results = maxent(DIE, Total(lower=4.5))
    assert_allclose(results.probabilities, [0.05435, 0.07877, 0.11416, 0.16545, 0.23977, 0.34749], atol=5e-6)
    assert results.binding.loc[("moments", 0), ["side", "bound"]].tolist() == ["lower", 4.5]
    assert_allclose(maxent(DIE, Total(lower=2, upper=4.5)).probabilities, 1 / 6)
    assert maxent(DIE, Total(upper=4.5)).binding.empty
    with pytest.raises(InfeasibleError, match=r"at least 7\): it lies outside"):
        maxent(DIE, Total(lower=7))


def test_maxent_bounds_and_errors_match_cvxpy():
    points = pd.DataFrame({"x": DIE, "square": DIE**2})
    moments = {"square": Total(upper=20), "x": Total(4.5, sd=0.3)}
    results = maxent(points, moments, bounds=(0.06, [1, 1, 1, 1, 1, 0.2]))
    p = cp.Variable(6)
    objective = cp.sum(cp.entr(p)) - cp.square((p @ DIE - 4.5) / 0.3) / 2
    cp.Problem(cp.Maximize(objective), [p.sum() == 1, p >= 0.06, p[5] <= 0.2, p @ DIE**2 <= 20]).solve()
    assert_allclose(results.probabilities, p.value, atol=1e-4)
    assert ("bounds", 0) in results.binding.index
    assert_allclose(maxent(DIE, 3, bounds=(None, [1, 1, 1, 1, 1, 0])).probabilities, [0.2] * 5 + [0])
    with pytest.raises(InfeasibleError, match=r"sum from 0 to 0\.6"):
        maxent(DIE, 3, bounds=(None, 0.1))
