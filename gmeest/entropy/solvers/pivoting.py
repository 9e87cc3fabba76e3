"""Quadratic programs with sign-constrained multipliers, by block principal pivoting (Judice and Pires)."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gmeest._jit import Array

_SolutionT = TypeVar("_SolutionT")
# Added to a unit diagonal, so that duplicate restrictions share their multiplier.
_JITTER = 1e-13


def run_block_pivoting(
    solve_active_set: Callable[[Array], tuple[_SolutionT, Array]], active_mask: Array
) -> _SolutionT:
    """Return the solution at the optimal active set. ``solve_active_set`` returns (solution, is_violated).

    All violated rows are exchanged while their number decreases. After five iterations without a decrease
    only the last one is, which cannot cycle.
    """
    min_violation_count = np.full(len(active_mask), np.inf)
    remaining_attempts = np.zeros(len(active_mask))
    for _ in range(50 + 3 * min(active_mask.shape[1], 300)):
        solution, is_violated = solve_active_set(active_mask)
        violation_count = is_violated.sum(axis=1)
        if not violation_count.any():
            break
        remaining_attempts = np.where(violation_count < min_violation_count, 5, remaining_attempts - 1)
        min_violation_count = np.minimum(min_violation_count, violation_count)
        is_last_violated = is_violated & (is_violated.cumsum(axis=1) == violation_count[:, None])
        active_mask = active_mask ^ np.where(remaining_attempts[:, None] > 0, is_violated, is_last_violated)
    return solution


def solve_restriction_multipliers(
    schur_complement: Array, slack: Array, start: Array, is_equality: Array
) -> Array:
    """Return the multipliers m, of shape (batch_size, J), at which the restrictions R beta <= r hold.

    Moving from ``start`` to m changes ``slack`` = r - R beta by -S (m - start), where S = R H^-1 R' is
    ``schur_complement``. Equalities end with zero slack, and inequalities with m <= 0 <= slack, one of
    them zero.
    """
    scale = np.sqrt(np.maximum(np.diagonal(schur_complement, axis1=1, axis2=2), 1e-300))
    identity = np.eye(scale.shape[1])
    schur_complement = schur_complement / scale[:, :, None] / scale[:, None, :] + _JITTER * identity
    slack = slack / scale
    scaled_start = start * scale
    tolerance = 1e-12 * np.abs(slack).min(axis=1, keepdims=True)

    def solve_active_set(active_mask: Array) -> tuple[Array, Array]:
        system = np.where(active_mask[:, :, None], schur_complement, identity)
        scaled_step = np.linalg.solve(system, np.where(active_mask, slack, -scaled_start)[:, :, None])
        remaining_slack = slack - (schur_complement @ scaled_step)[:, :, 0]
        multipliers = np.where(active_mask, start + scaled_step[:, :, 0] / scale, 0.0)
        return multipliers, ~is_equality & np.where(
            active_mask, multipliers > 0, remaining_slack < -tolerance
        )

    multipliers = run_block_pivoting(solve_active_set, is_equality | (start < 0) | (slack < 0))
    return np.where(is_equality, multipliers, np.minimum(multipliers, 0.0))
