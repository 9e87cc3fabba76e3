"""The solvers on seeded random programs, against cvxpy and against a plain NumPy dual."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.information import compute_objective
from gmeest.entropy.program import Program, QuadraticLoss, Restrictions
from gmeest.entropy.solvers import dual
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.solvers.kernels import DualStep, apply_line_search
from gmeest.entropy.support import Support


def create_random_support(rng, variable_count, half_width) -> Support:
    points = np.sort(rng.uniform(-1, 1, (1, variable_count, rng.integers(3, 6))))
    points[..., 0] = -1
    points[..., -1] = 1
    return Support(half_width * points, rng.dirichlet(np.full(points.shape[2], 5), (1, variable_count)))


def create_random_program(seed) -> Program:
    """Return a feasible program. The seed selects inequality rows, restrictions and a quadratic loss."""
    rng = np.random.default_rng(seed)
    row_count = rng.integers(1, 15)
    param_count = rng.integers(2, 12)
    exog = rng.normal(size=(1, row_count, param_count)) + rng.choice([0, 3]) * rng.normal(
        size=(1, row_count, 1)
    )
    beta = rng.uniform(-1, 1, param_count)
    restrictions = None
    quadratic_loss = None
    if seed % 2:
        matrix = rng.normal(size=(1, 3, param_count))
        is_equality = np.array([seed % 4 == 1, False, False])
        restrictions = Restrictions(matrix, matrix @ beta + 0.1 * ~is_equality, is_equality, ("a", "b", "c"))
    if seed % 3 == 0:
        quadratic_loss = QuadraticLoss(rng.normal(size=(1, 2, param_count)), rng.normal(size=(1, 2)))
    return Program(
        exog,
        exog @ beta + rng.uniform(-1, 1, row_count),
        replace(
            create_random_support(rng, param_count, 2), natural_params=rng.normal(0, 0.3, (1, param_count))
        ),
        create_random_support(rng, rng.choice([1, row_count]), 3),
        rng.uniform(0.5, 3, (1, row_count)),
        rng.uniform(0.2, 2, (1, param_count)),
        restrictions,
        quadratic_loss,
        int(rng.integers(row_count + 1)) if seed % 5 < 2 else 0,
    )


@pytest.mark.parametrize("seed", range(60))
def test_dual_matches_cvxpy(seed):
    program = create_random_program(seed)
    actual = get_solver("dual")(program)
    expected = get_solver("cvxpy")(program)
    assert actual.converged.all()
    assert_allclose(actual.params, expected.params, atol=3e-4)
    assert_allclose(compute_objective(program, actual), compute_objective(program, expected), atol=1e-6)


@pytest.mark.parametrize("seed", [0, 3, 4, 7, 9])
def test_residuals_match_dual_gradient(seed):
    program = replace(create_random_program(seed), inequality_count=0)
    rng = np.random.default_rng(seed)
    dual_problem, quadratic_count, is_inequality = dual._build_dual_problem(program)
    exog = program.exog[0]
    weights = program.row_weight[0]
    priors = program.coefficients
    errors = program.errors
    side_matrix = np.empty((0, exog.shape[1]))
    targets = np.empty(0)
    row_count = len(exog)
    if program.quadratic_loss is not None:
        side_matrix = program.quadratic_loss.factor[0]
        targets = program.quadratic_loss.target[0]
    if (restrictions := program.restrictions) is not None:
        side_matrix = np.vstack([side_matrix, restrictions.matrix[0]])
        targets = np.append(targets, restrictions.bound[0])

    def compute_natural_params(multipliers):
        return (
            exog.T @ (weights * multipliers[:row_count]) + side_matrix.T @ multipliers[row_count:]
        ) / program.coefficient_weight[0]

    def compute_dual_objective(multipliers):
        row_multipliers = multipliers[:row_count]
        side_multipliers = multipliers[row_count:]
        signal = logsumexp(
            compute_natural_params(multipliers)[:, None] * priors.points[0], b=priors.prior[0], axis=1
        )
        noise = logsumexp(row_multipliers[:, None] * errors.points[0], b=errors.weights[0], axis=1)
        side_term = (
            side_multipliers[:quadratic_count] @ side_multipliers[:quadratic_count] / 2
            - side_multipliers @ targets
        )
        return (
            program.coefficient_weight[0] @ signal
            + weights @ (noise - row_multipliers * program.endog[0])
            + side_term
        )

    point = rng.normal(0, 0.2, row_count + len(side_matrix))
    state = dual._create_initial_state(dual_problem, quadratic_count)
    state.natural_params[0] += compute_natural_params(point)
    state.row_multipliers[0] = point[:row_count]
    state.side_multipliers[0] = point[row_count:]
    apply_line_search(
        dual_problem,
        state,
        DualStep(*map(np.zeros_like, (state.natural_params, state.row_multipliers, state.side_multipliers))),
        quadratic_count,
        0,
        is_inequality,
    )
    gradient = [
        (compute_dual_objective(point + 1e-6 * direction) - compute_dual_objective(point - 1e-6 * direction))
        / 2e-6
        for direction in np.eye(len(point))
    ]
    assert_allclose(
        -np.append(weights * state.residual[0], state.side_residual[0]), gradient, rtol=1e-6, atol=1e-7
    )


@pytest.mark.parametrize(("row_count", "param_count"), [(3, 5), (40, 4), (300, 70), (400, 160)])
@pytest.mark.parametrize("duplicate", [False, True])
def test_merged_cross_products_match_weighted_covariance(row_count, param_count, duplicate):
    rng = np.random.default_rng(row_count)
    columns = rng.normal(size=(1, 2 * row_count, param_count + 1)) + 1e6 * np.eye(param_count + 1)[1]
    weights = rng.uniform(0, 2, (1, 2 * row_count))
    columns[..., 0] = 1.0
    columns[..., 3] = columns[..., 2 if duplicate else 3]
    first, second = (
        CrossProducts.from_rows(columns[:, rows, :-1], columns[:, rows, -1], weights[:, rows])
        for rows in (slice(row_count), slice(row_count, None))
    )
    pooled = first + second
    assert_allclose(pooled.mean[0], np.average(columns[0], 0, weights[0]), atol=1e-12)
    expected = np.cov(columns[0].T, aweights=weights[0], ddof=0) * weights.sum()
    assert_allclose(pooled.factor[0].T @ pooled.factor[0], expected, atol=1e-6)
