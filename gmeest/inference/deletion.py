"""The estimates without each row or cluster, at a total cost linear in the rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows
from gmeest.entropy.solvers.pivoting import solve_restriction_multipliers
from gmeest.estimation.demeaning import Demeaned
from gmeest.estimation.estimate import Estimate, Scores
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.clusters import iterate_clusters_by_size
from gmeest.inference.covariance import Covariance
from gmeest.inference.downdating import Downdating
from gmeest.inference.options import CovarianceOptions
from gmeest.inference.resampling import Draws, ProblemRefit, run_jackknife

_CHUNK_CELLS = 60_000
_MIN_CORRECTED_SHRINKAGE = 0.01


def delete_units(errors: ErrorDecomposition, options: CovarianceOptions) -> Draws:
    """Return the estimates without each of the problem's rows or clusters, with any extra term fixed."""
    estimate = errors.estimate
    problem = estimate.problem
    frequencies = problem.raw_sample.frequencies[0]
    inverse = errors.invert_penalized_hessian(np.empty((0, problem.param_count)))
    return run_jackknife(
        ProblemRefit(problem, estimate.regularization),
        frequencies,
        options,
        cell_count=len(frequencies) * problem.param_count,
        approximate=partial(approximate_deletions, estimate, options.groups),
        tolerance=problem.estimator.get_capabilities(problem).deletion_tolerance,
        rounding_error=1e-9 * np.sqrt(estimate.sandwich.dispersion[0] * inverse.compute_variances()),
        downdating=Downdating.from_optimum(estimate.optimum) if options.groups is None else None,
    )


def approximate_deletions(estimate: Estimate, groups: Array | None) -> Array:
    """Return one Newton step towards the fit without one copy of each row, or without each cluster.

    With H^-1 = F F' over the rows' span, and U the deleted rows of X F times the square root of their
    curvature, the inverse Hessian becomes F (I + U'(I - U U')^-1 U) F'. Restrictions are then imposed on that
    quadratic model, so each may start or cease to bind.
    """
    scores = compute_unit_scores(estimate, groups is not None)
    params = estimate.params[0]
    restrictions = estimate.regularization.restrictions
    errors = ErrorDecomposition.from_scores(estimate, scores)
    inverse = errors.invert_penalized_hessian(np.empty((0, len(params))))
    factor = inverse.factor
    feedback = compute_feedback(estimate, scores, inverse)
    row_count = len(estimate.problem.raw_sample)
    block_offsets = np.arange(0, len(scores.exog), row_count)
    multipliers = scores.multipliers
    curvature = np.zeros(len(multipliers)) if scores.row_curvature is None else scores.row_curvature
    if groups is not None:
        frequencies = np.tile(estimate.problem.raw_sample.frequencies[0], len(block_offsets))
        multipliers = multipliers * frequencies
        curvature = curvature * frequencies

    deletions = np.empty((row_count if groups is None else groups.max() + 1, len(params)))
    restriction_count = 0 if restrictions is None else len(restrictions.labels)
    for units, unit_rows in _iterate_unit_chunks(groups, row_count, restriction_count, len(params)):
        row_indices = (unit_rows[:, :, None] + block_offsets).reshape(len(units), -1)
        unit_size = row_indices.shape[1]
        rows = (scores.exog[row_indices.ravel()] @ factor).reshape(len(units), unit_size, -1)
        gradient = -(multipliers[row_indices][:, :, None] * rows).sum(axis=1)
        rows *= np.sqrt(curvature[row_indices])[:, :, None]
        if unit_size > rows.shape[2]:
            rows = compress_rows(rows)
        complement = (1 + 1e-14) * np.eye(rows.shape[1]) - rows @ rows.mT
        solved_rows = rows / complement if unit_size == 1 else np.linalg.solve(complement, rows)
        step = (
            gradient + (np.vecdot(rows, gradient[:, None])[:, :, None] * solved_rows).sum(axis=1)
        ) @ factor.T
        if feedback is not None:
            step = step @ feedback.T
        if restrictions is not None:
            matrix = restrictions.matrix[0]
            start = estimate.solution.restriction_multipliers
            responses = inverse.apply(matrix) + (matrix @ factor) @ rows.mT @ solved_rows @ factor.T
            if feedback is not None:
                responses = responses @ feedback.T
            slack = restrictions.bound - (params + step) @ matrix.T
            solved = solve_restriction_multipliers(
                matrix @ responses.mT, slack, start, restrictions.is_equality
            )
            step += ((solved - start)[:, None] @ responses)[:, 0]
        deletions[units] = params + step
    _correct_for_priors(deletions, errors)
    return deletions


def compute_unit_scores(estimate: Estimate, has_groups: bool) -> Scores:
    """Return the deletion scores. A single row also takes with it its part of any absorbed effects."""
    scores = estimate.problem.estimator.compute_deletion_scores(estimate.optimum)
    sample = estimate.problem.sample
    if has_groups or not isinstance(sample, Demeaned):
        return scores
    inflation = np.tile(sample.deletion_factors, len(scores.exog) // len(sample))
    curvature = None if scores.row_curvature is None else scores.row_curvature * inflation
    return replace(scores, multipliers=scores.multipliers * inflation, row_curvature=curvature)


def compute_feedback(estimate: Estimate, scores: Scores, inverse: Covariance) -> Array | None:
    """Return (I - H^-1 J)^-1 for the cross Jacobian J, or None without one. It multiplies a step under H."""
    jacobian = estimate.sandwich.cross_jacobian if scores.cross_jacobian is None else scores.cross_jacobian
    if jacobian is None:
        return None
    return np.linalg.inv(np.eye(jacobian.shape[1]) - inverse.apply(jacobian[0].T).T)


def _correct_for_priors(deletions: Array, errors: ErrorDecomposition) -> None:
    """Add, in place, the second-order effect of the priors that determine part of their estimates.

    Near a bound a prior is far from quadratic over one row's step, however many rows there are. Where it
    dominates, the step is linear in its natural parameter and not in its mean. The correction is H^-1 P
    times the difference of those two steps.
    """
    estimate = errors.estimate
    inverse = errors.invert_penalized_hessian()
    precision = errors.tangent_precision[0]
    indices = np.flatnonzero(inverse.compute_variances() * precision > _MIN_CORRECTED_SHRINKAGE)
    if not len(indices):
        return
    support = estimate.regularization.support.select(indices)
    solution = estimate.solution
    responses = inverse.apply(np.eye(len(precision))[indices] * precision)
    for chunk in np.array_split(deletions, deletions.size // _CHUNK_CELLS + 1):
        steps = chunk[:, indices] - estimate.params[:, indices]
        natural_params = solution.natural_params[:, indices] + steps / solution.variance[:, indices]
        means = np.vecdot(support.compute_probabilities(natural_params), support.points)
        chunk += (means - chunk[:, indices]) @ responses


def _iterate_unit_chunks(
    groups: Array | None, row_count: int, restriction_count: int, param_count: int
) -> Iterator[tuple[Array, Array]]:
    """Yield chunks of units of one size, with the row indices of each unit."""

    def split_range(unit_count: int, unit_size: int) -> Iterator[Array]:
        chunk_size = _CHUNK_CELLS // ((unit_size + restriction_count) * (param_count + restriction_count)) + 1
        return (
            np.arange(start, min(start + chunk_size, unit_count))
            for start in range(0, unit_count, chunk_size)
        )

    if groups is None:
        yield from ((units, units[:, None]) for units in split_range(row_count, 1))
        return
    for units, unit_rows in iterate_clusters_by_size(groups):
        for chunk in split_range(*unit_rows.shape):
            yield units[chunk], unit_rows[chunk]
