"""The solvers on arrays, against classical algorithms, cvxpy and linear programs."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import linprog

from gmeest.entropy.tables.balancing import solve_balancing
from gmeest.entropy.tables.calibration import calibrate_prior
from gmeest.entropy.tables.dual import solve_dual
from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.primal import solve_primal
from gmeest.entropy.tables.problem import BalancingProblem, Constraint
from gmeest.entropy.tables.program import ConflictError, TableProgram, Targets
from tests.tables.classical import fit_gras, fit_proportionally, sum_margin


def build_problem(prior, margins, sd=0.0, stored=None):
    grid = Grid(prior.shape)
    cells = prior.ravel().astype(float)
    if stored == "sparse":
        grid = Grid(prior.shape, np.array(np.nonzero(prior)))
        cells = cells[cells != 0]
    constraints = [
        Constraint(Targets(totals.ravel() * 1.0, sd * np.abs(totals).ravel()), axes)
        for axes, totals in margins.items()
    ]
    problem = BalancingProblem(grid, cells, prior.min() < 0, constraints, np.zeros(0, int), np.zeros(0))
    return calibrate_prior(problem, scale_prior=not problem.has_negative_cells)


def draw_problem(seed, shape, margin_axes, zeros=0.0, negative=0.0):
    rng = np.random.default_rng(seed)
    prior = (
        rng.lognormal(0, 1, shape)
        * (rng.random(shape) >= zeros)
        * np.where(rng.random(shape) < negative, -1, 1)
    )
    truth = prior * rng.lognormal(0.5, 0.5, shape)
    return prior, {axes: sum_margin(truth, axes) for axes in margin_axes}


@pytest.mark.parametrize("stored", ["dense", "sparse"])
@pytest.mark.parametrize(
    ("shape", "margin_axes"),
    [
        ((12, 9), [(0,), (1,)]),
        ((6, 5, 4), [(0,), (1, 2)]),
        ((6, 5, 4, 3), [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)]),
    ],
)
def test_equals_proportional_fitting(shape, margin_axes, stored):
    prior, margins = draw_problem(1, shape, margin_axes, zeros=0.2)
    problem = build_problem(prior, margins, stored=stored)
    expected = fit_proportionally(prior, margins, 300)
    expected = expected.ravel() if stored == "dense" else expected[prior != 0]
    assert_allclose(solve_balancing(problem).cells, expected, rtol=1e-8)
    assert_allclose(solve_dual(problem.build_program()).cells, expected, rtol=1e-8)


@pytest.mark.parametrize("shape", [(8, 7), (160, 170)])
def test_equals_gras(shape):
    prior, margins = draw_problem(2, shape, [(0,), (1,)], zeros=0.2, negative=0.15)
    expected = fit_gras(prior, margins[0,], margins[1,], 300)
    assert_allclose(solve_balancing(build_problem(prior, margins)).cells, expected.ravel(), rtol=1e-8)


@pytest.mark.parametrize("size", [40, 400])
def test_nearly_separate_blocks_take_few_steps(size):
    rng = np.random.default_rng(3)
    block = np.arange(size) * 10 // size
    prior = rng.lognormal(0, 1, (size, size)) * np.where(block[:, None] == block, 1, 1e-4)
    truth = prior * rng.lognormal(0, 1, size) * rng.lognormal(0, 1, (size, 1))
    actual = solve_balancing(build_problem(prior, {(0,): truth.sum(1), (1,): truth.sum(0)}))
    assert_allclose(actual.cells, truth.ravel(), rtol=1e-5)
    assert actual.iterations < 20


def test_conjugate_gradients_on_many_totals():
    rng = np.random.default_rng(4)
    prior = rng.random((900, 900)) * (rng.random((900, 900)) < 0.005) + np.eye(900)
    truth = prior * rng.lognormal(0, 1, 900) * rng.lognormal(0, 1, (900, 1))
    problem = build_problem(prior, {(0,): truth.sum(1), (1,): truth.sum(0)}, stored="sparse")
    assert_allclose(solve_dual(problem.build_program()).cells, truth[prior != 0], rtol=1e-7)
    assert_allclose(solve_balancing(problem).cells, truth[prior != 0], rtol=1e-7)


@pytest.mark.parametrize("seed", range(12))
def test_any_program_equals_cvxpy(seed):
    rng = np.random.default_rng(seed)
    prior = rng.lognormal(0, 1, 25) * rng.choice([1, 1, 1, -1, 0], 25)
    matrix = rng.normal(size=(9, 25)) * (rng.random((9, 25)) < 0.5)
    kind = np.arange(9) % 3
    values = matrix @ (prior * rng.lognormal(0, 0.5, 25)) + rng.normal(size=9) * (kind == 1)
    targets = Targets(values, 0.5 * (kind == 1), np.outer(kind == 2, [-1.0, 0.0, 2.0]))
    program = TableProgram(
        prior, sparse.csr_array(matrix) if seed % 2 else matrix, targets, rng.lognormal(0, 1, 25)
    )
    actual = solve_dual(program)
    expected = solve_primal(program)
    assert_allclose(actual.cells, expected.cells, rtol=1e-4, atol=1e-6)
    assert_allclose(actual.multipliers, expected.multipliers, atol=1e-4)


@pytest.mark.parametrize("negative", [0.0, 0.1])
def test_noisy_and_missing_margins_equal_cvxpy(negative):
    prior, margins = draw_problem(5, (7, 6), [(0,), (1,)], negative=negative)
    margins[0,] *= 1.1
    problem = build_problem(prior, margins, sd=0.05)
    rows, columns = problem.constraints
    problem = replace(
        problem, constraints=[replace(rows, targets=rows.targets.select(np.arange(7) != 2)), columns]
    )
    assert_allclose(solve_balancing(problem).cells, solve_balancing(problem, "cvxpy").cells, rtol=1e-4)


def find_feasible_cells(program):
    """Which cells can be other than zero, by one linear program. None if the totals cannot be met."""
    is_known = program.targets.is_known
    size = len(program.prior)
    matrix = program.matrix.toarray()[is_known] * np.sign(program.prior)
    values = program.targets.values[is_known]
    # A cell is u + v with v at most 1. The targets may be scaled up, so v is 1 unless it must be 0.
    result = linprog(
        np.r_[np.zeros(size), -np.ones(size), 0],
        A_eq=np.column_stack([matrix, matrix, -values]),
        b_eq=0 * values,
        bounds=[(0, None)] * size + [(0, 1)] * size + [(1, None)],
    )
    return result.x[size:-1] > 0.5 if result.success else None


@pytest.mark.parametrize("log_sd", [0, 12])
def test_forced_zeros_and_conflicts_agree_with_a_linear_program(log_sd):
    outcome_counts = {"interior": 0, "forced": 0, "conflict": 0}
    for seed in range(100):
        rng = np.random.default_rng(seed)
        shape, margin_axes = ((5, 6), [(0,), (1,)]) if seed % 3 else ((3, 4, 3), [(0, 1), (1, 2), (0, 2)])
        prior = draw_problem(seed, shape, [], zeros=0.4, negative=0.15 * (seed % 2))[0]
        truth = np.sign(prior) * rng.integers(1, 50, shape) * (rng.random(shape) < rng.uniform(0.5, 1.2))
        truth += 30 * (rng.random(shape) < 0.03)
        problem = build_problem(
            prior * rng.lognormal(0, log_sd, shape),
            {axes: sum_margin(truth, axes) for axes in margin_axes},
            stored=None if seed % 4 else "sparse",
        )
        program = problem.build_program()
        is_feasible = find_feasible_cells(program)
        if is_feasible is None:
            with pytest.raises(ConflictError) as caught:
                solve_balancing(problem)
            is_reported = np.isin(np.arange(len(program.targets.values)), caught.value.row_indices)
            assert find_feasible_cells(replace(program, targets=program.targets.select(is_reported))) is None
            outcome_counts["conflict"] += 1
        else:
            actual = solve_balancing(problem)
            assert list(actual.forced_indices) == list(np.flatnonzero(~is_feasible))
            assert not actual.cells[actual.forced_indices].any()
            assert_allclose(
                problem.compute_totals(actual.cells), program.targets.values, rtol=1e-9, atol=1e-8
            )
            outcome_counts["forced" if len(actual.forced_indices) else "interior"] += 1
    assert min(outcome_counts.values()) >= 10


@pytest.mark.parametrize("stored", ["dense", "sparse"])
def test_triangular_prior_with_unit_margins_gives_identity(stored):
    prior = np.triu(np.ones((140, 140)))
    actual = solve_balancing(build_problem(prior, {(0,): np.ones(140), (1,): np.ones(140)}, stored=stored))
    assert_allclose(actual.cells, np.eye(140).ravel() if stored == "dense" else np.eye(140)[prior > 0])
    assert len(actual.forced_indices) == 140 * 139 // 2


def test_small_required_cell_is_not_forced_to_zero():
    actual = solve_balancing(
        build_problem(np.triu(np.ones((2, 2))), {(0,): np.r_[1e8, 1e8], (1,): np.r_[1e8 - 1, 1e8 + 1]})
    )
    assert not len(actual.forced_indices)
    assert actual.cells[1] == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("copies", [70, 340])
def test_forced_zeros_among_many_totals_of_three_dimensions(copies):
    # With two opposite corners of a 2 x 2 x 2 table empty, its two-way margins allow no other table.
    row, *within = np.indices((copies, 2, 2, 2)).reshape(4, -1)
    coordinates = np.array([2 * row + k for k in within])
    truth = np.tile([0.0, 1, 2, 3, 4, 5, 6, 0], copies)
    grid = Grid((2 * copies,) * 3, coordinates)
    matrix = sparse.vstack(
        [grid.build_margin_matrix(axes) for axes in [(0, 1), (1, 2), (0, 2)]], format="csr"
    )
    matrix = matrix[np.diff(matrix.indptr) > 0]
    actual = solve_dual(TableProgram(np.ones(len(truth)), matrix, Targets.from_exact(matrix @ truth)))
    assert_allclose(actual.cells, truth, rtol=1e-8)
    assert list(actual.forced_indices) == list(np.flatnonzero(truth == 0))


def test_banded_table_converges_quickly():
    rng = np.random.default_rng(5)
    size = 5000
    coordinates = np.array(
        sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(size, size)).tocoo().coords
    )
    grid = Grid((size, size), coordinates)
    prior = rng.lognormal(0, 1, coordinates.shape[1])
    truth = prior * rng.lognormal(0, 1, size)[coordinates[0]] * rng.lognormal(0, 1, size)[coordinates[1]]
    constraints = [
        Constraint(Targets.from_exact(grid.sum_margin(truth, axes)), axes) for axes in [(0,), (1,)]
    ]
    problem = calibrate_prior(
        BalancingProblem(grid, prior, False, constraints, np.zeros(0, int), np.zeros(0))
    )
    for actual in (solve_balancing(problem), solve_dual(problem.build_program())):
        assert_allclose(actual.cells, truth, rtol=1e-5)
        assert actual.iterations < 30


@pytest.mark.parametrize("order", "CF")
def test_log_domain_cells_match_general_solver(order):
    prior, margins = draw_problem(6, (260, 170), [(0,), (1,)], zeros=0.1, negative=0.02)
    problem = replace(
        build_problem(prior, margins, sd=0.01 * (order == "F")),
        grid=Grid(prior.shape, order=order),
        prior=prior.ravel(order),
        dispersion=np.random.default_rng(6).lognormal(0, 1, prior.size),
    )
    assert_allclose(solve_balancing(problem).cells, solve_dual(problem.build_program()).cells, rtol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_cvxpy_reaches_cells_far_above_their_prior(seed):
    rng = np.random.default_rng(seed)
    prior = rng.lognormal(0, 4, (7, 5))
    truth = rng.uniform(1, 20, (7, 5))
    margins = {axes: sum_margin(truth, axes) for axes in [(0,), (1,)]}
    actual = solve_balancing(build_problem(prior, margins), "cvxpy").cells
    assert_allclose(actual, fit_proportionally(prior, margins).ravel(), atol=1e-3)
