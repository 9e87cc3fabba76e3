"""Probabilities with given moments: the table program with a single row of cells."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from gmeest._jit import Array
from gmeest.entropy.tables.dual import solve_dual
from gmeest.entropy.tables.forced_zeros import NO_CELLS, SMALL_CELL_FACTOR
from gmeest.entropy.tables.newton import MAX_STALLED_STEPS, compute_gram
from gmeest.entropy.tables.primal import solve_primal
from gmeest.entropy.tables.program import (
    CellBounds,
    ConflictError,
    TableProgram,
    TableSolution,
    Targets,
    compute_cross_entropy,
)
from gmeest.entropy.tables.variance import estimate_dispersion

_MAX_UNDAMPED_SIZE = 20_000
_COLLINEARITY_TOLERANCE = 1e-10


@dataclass(frozen=True)
class MomentProblem:
    """Minimise the cross entropy from ``prior`` subject to features @ p = ``means``."""

    features: Array
    prior: Array
    means: Targets
    dispersion: float = 1.0
    bounds: CellBounds | None = None


def match_moments(problem: MomentProblem, method: str = "dual") -> TableSolution:
    """Solve for the probabilities. Multipliers and conflicts exclude the adding-up constraint."""
    means = problem.means
    # Each feature is measured from its target, so that a large mean costs no digits.
    matrix = np.ones((len(problem.features) + 1, len(problem.prior)))
    np.subtract(problem.features, np.where(means.is_known, means.values, 0.0)[:, None], out=matrix[1:])
    # A feature that equals its target but for rounding must not seem to lie all on one side of it.
    deviations = np.abs(matrix[1:])
    matrix[1:][deviations <= 1e-14 * np.abs(means.values)[:, None]] = 0.0
    if method == "dual" and (solution := _solve_undamped(matrix, problem)) is not None:
        return solution
    mean_deviations = deviations @ problem.prior
    del deviations
    targets = Targets.concatenate(
        [Targets.from_exact(np.ones(1), means.tolerance), replace(means, values=0 * means.values)]
    )
    targets = replace(targets, scale_floor=np.r_[0.0, 1e-3 * mean_deviations])
    program = TableProgram(problem.prior, matrix, targets, problem.dispersion, problem.bounds)
    try:
        solution = solve_primal(program) if method == "cvxpy" else solve_dual(program)
    except ConflictError as conflict:
        raise ConflictError(_find_conflicting_moments(program, conflict.row_indices)) from None
    if problem.bounds is None:
        cells = solution.cells / solution.cells.sum()
    else:
        cells = np.clip(solution.cells, *problem.bounds)
    return replace(solution, cells=cells, multipliers=solution.multipliers[1:])


def _solve_undamped(matrix: Array, problem: MomentProblem) -> TableSolution | None:
    """Run Newton's method without a line search, which dominates a small problem's time.

    Return None unless the means are exact and it converges quickly with no probability near zero.
    """
    if matrix.size > _MAX_UNDAMPED_SIZE or not problem.means.is_exact.all() or problem.bounds is not None:
        return None
    tolerance = problem.means.tolerance
    multipliers = np.zeros(len(matrix))
    cells = problem.prior
    with np.errstate(all="ignore"):
        for step in range(MAX_STALLED_STEPS):
            weighted = matrix * cells
            hessian = weighted @ matrix.T
            residuals = hessian[0].copy()
            residuals[0] -= 1.0
            factor, change, failed = lapack.dposv(hessian, residuals)
            if failed or (
                not step and (factor.diagonal() ** 2 / hessian.diagonal()).min() < _COLLINEARITY_TOLERANCE
            ):
                break
            # The squared residual, in standard deviations, is a cheap first test.
            if (
                change @ residuals < tolerance**2
                and (np.abs(residuals) <= tolerance * np.abs(weighted).sum(1)).all()
            ):
                if cells.min() < SMALL_CELL_FACTOR * tolerance:
                    break
                return TableSolution(
                    cells / cells.sum(), multipliers[1:] / problem.dispersion, NO_CELLS, step
                )
            multipliers -= change
            cells = problem.prior * np.exp(multipliers @ matrix)
    return None


def _find_conflicting_moments(program: TableProgram, row_indices: Array) -> Array:
    """Return one moment that is outside its feature's range, or else the moments among ``row_indices``."""
    deviations = program.matrix[1:, program.prior > 0]
    lower, upper = program.targets.limits
    out_of_range = np.flatnonzero((deviations.min(axis=1) > upper[1:]) | (deviations.max(axis=1) < lower[1:]))
    return out_of_range[:1] if len(out_of_range) else row_indices[row_indices > 0] - 1


def calibrate_dispersion(problem: MomentProblem) -> MomentProblem:
    """Choose rho, which weighs the prior against means that have errors.

    In a random sample of effective size n it would be 1 / n. It is raised if the means are further away.
    """
    means = problem.means
    if not means.is_noisy.any():
        return problem
    means = means.select(~means.is_inequality)
    prior_means = problem.features @ problem.prior
    covariance = compute_gram((problem.features - prior_means[:, None])[means.is_known], problem.prior)
    return replace(
        problem,
        dispersion=estimate_dispersion(means, prior_means, covariance, float(problem.prior @ problem.prior)),
    )


def compute_information(problem: MomentProblem, moment_count: int) -> float:
    """Return rho times the objective under the first moments; KL(p | prior) if they are exact."""
    means = problem.means.transform(lambda array: array[:moment_count])
    solution = match_moments(replace(problem, features=problem.features[:moment_count], means=means))
    errors = means.compute_divergence(solution.multipliers)
    return compute_cross_entropy(solution.cells, problem.prior, 1.0) + problem.dispersion * errors
