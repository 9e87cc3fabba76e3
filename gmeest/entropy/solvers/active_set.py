"""Verify the restrictions at the dual solution, and fall back on an active-set method if they are violated.

If one coefficient's standard error is a million times another's, two restrictions on both are nearly
collinear in the dual, and their multipliers cancel. Such a problem is solved again with the binding
restrictions as orthonormal equalities, which enter and leave the active set one at a time.
"""

from dataclasses import replace

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import BATCH_FIELDS, Program, Restrictions, Solution, compute_row_curvature
from gmeest.entropy.solvers.dual import clip_to_bounds, solve_dual

_TOLERANCE = 1e-8


def solve_within_restrictions(program: Program) -> Solution:
    """Return the result of `solve_dual`, with every restriction verified at the estimates."""
    solution = solve_dual(program)
    if program.restrictions is None:
        return solution
    is_violated = (_compute_violations(program, solution) > _TOLERANCE).any(axis=1)
    # A single fit is retried after any failure. In a batch, most failures are infeasible resamples.
    needs_retry = np.where(solution.converged, is_violated, len(solution.converged) == 1)
    for batch_index in np.flatnonzero(needs_retry).tolist():
        single_program = program.take([batch_index])
        polished = _polish_solution(single_program, _take_solution(solution, batch_index))
        retry = polished or _solve_by_active_set(single_program)
        solution.converged[batch_index] = False
        if retry is not None:
            for name in BATCH_FIELDS:
                getattr(solution, name)[batch_index] = getattr(retry, name)[0]
    return solution


def _take_solution(solution: Solution, batch_index: int) -> Solution:
    return replace(solution, **{name: getattr(solution, name)[[batch_index]] for name in BATCH_FIELDS})


def _polish_solution(program: Program, solution: Solution) -> Solution | None:
    """Project the estimate onto the binding and violated restrictions.

    Returns None if that fails, or moves a coefficient by 1e-3 of its conditional standard error or more.
    """
    restrictions = program.restrictions
    exog = program.exog[0]
    assert restrictions is not None
    if not solution.converged[0]:
        return None
    hessian_diagonal = (
        program.coefficient_weight[0] / solution.variance[0]
        + compute_row_curvature(program, solution)[0] @ exog**2
    )
    if program.quadratic_loss is not None:
        hessian_diagonal = hessian_diagonal + (program.quadratic_loss.factor[0] ** 2).sum(axis=0)
    params = solution.params.copy()
    conditional_se = hessian_diagonal**-0.5
    active_mask = restrictions.get_binding_mask(solution.restriction_multipliers[0])
    for _ in range(4):
        violations = _compute_violations(program, replace(solution, params=params))[0]
        if violations.max() <= _TOLERANCE:
            max_change = np.abs((params - solution.params) / conditional_se).max()
            return replace(solution, params=params) if max_change < 1e-3 else None
        active_mask = active_mask | (violations > _TOLERANCE)
        scaled_matrix = restrictions.matrix[0, active_mask] * conditional_se
        residuals = (matvec(restrictions.matrix, params) - restrictions.bound)[0, active_mask]
        norms = np.linalg.norm(scaled_matrix, axis=1)
        scaled_step = np.linalg.lstsq(scaled_matrix / norms[:, None], residuals / norms, rcond=1e-15)[0]
        params -= conditional_se * scaled_step
        clip_to_bounds(program, params, np.where(active_mask, -1.0, 0.0)[None])
    return None


def _compute_violations(program: Program, solution: Solution) -> Array:
    """Return each restriction's violation relative to the magnitude of its terms, (batch_size, J)."""
    restrictions = program.restrictions
    assert restrictions is not None
    residuals = matvec(restrictions.matrix, solution.params) - restrictions.bound
    absolute_matrix = np.abs(restrictions.matrix)
    # If every term is zero, the smallest of their standard deviations sets the scale.
    min_term_sd = np.min(
        absolute_matrix * np.sqrt(solution.variance)[:, None],
        axis=2,
        where=absolute_matrix > 0,
        initial=np.inf,
    )
    magnitude = (
        matvec(absolute_matrix, np.abs(solution.params)) + np.abs(restrictions.bound) + 1e-6 * min_term_sd
    )
    return np.where(restrictions.is_equality, np.abs(residuals), residuals) / np.maximum(magnitude, 1e-300)


def _solve_by_active_set(program: Program) -> Solution | None:
    """Solve a batch of one with the active restrictions as equalities. Return None on failure."""
    restrictions = program.restrictions
    assert restrictions is not None
    scale = program.coefficients.standard_deviation[0] / np.sqrt(program.coefficient_weight[0])
    active_mask = restrictions.is_equality.copy()
    for _ in range(4 * len(active_mask) + 4):
        scaled_matrix = restrictions.matrix[0, active_mask] * scale
        multipliers = np.zeros((1, len(active_mask)))
        equalities = None
        if active_mask.any():
            norms = np.linalg.norm(scaled_matrix, axis=1)
            left, singular_values, _ = np.linalg.svd(scaled_matrix / norms[:, None], full_matrices=False)
            is_independent = singular_values > 1e-14 * singular_values[0]
            transform = (left[:, is_independent] / singular_values[is_independent]).T / norms
            rank = len(transform)
            equalities = Restrictions(
                transform @ restrictions.matrix[:, active_mask],
                restrictions.bound[:, active_mask] @ transform.T,
                np.ones(rank, bool),
                ("",) * rank,
            )
        solution = solve_dual(replace(program, restrictions=equalities))
        if not solution.converged[0]:
            return None
        if active_mask.any():
            multipliers[:, active_mask] = solution.restriction_multipliers @ transform
        solution = replace(solution, restriction_multipliers=multipliers)
        inequality_multipliers = np.where(restrictions.is_equality, 0.0, multipliers[0])
        if inequality_multipliers.max() > 0:
            active_mask[inequality_multipliers.argmax()] = False
            continue
        clip_to_bounds(program, solution.params, multipliers)
        if (polished := _polish_solution(program, solution)) is not None:
            return polished
        violations = _compute_violations(program, solution)[0]
        if not (is_entering := (violations > _TOLERANCE) & ~active_mask).any():
            return None
        active_mask[np.argmax(violations * is_entering)] = True
    return None
