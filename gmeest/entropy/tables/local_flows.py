"""Ecological inference: flows that differ between districts and meet each district's totals."""

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.tables.balancing import solve_balancing
from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.pairs import Pairs
from gmeest.entropy.tables.problem import BalancingProblem, Constraint
from gmeest.entropy.tables.program import Targets

_ITERATION_COUNT = 30
_MIN_PROBABILITY = 1e-4


def estimate_local_flows(pairs: Pairs, transition: Array, is_allowed: Array) -> tuple[Array, Array]:
    """Return the pooled transition, and each row's flows of shape (rows, origins, destinations).

    Each iteration balances the pooled transition to every row's margins, and pools the resulting flows. A
    `ConflictError` indexes the totals of ``before``, followed by those of ``after``.
    """
    shape = (len(pairs.sizes), *transition.shape)
    # All the rows' tables lie along the diagonal of one sparse table.
    row, origin, destination = np.indices(shape).reshape(3, -1)
    coordinates = np.array([row * shape[1] + origin, row * shape[2] + destination])
    grid = Grid((pairs.before.size, pairs.after.size), coordinates)
    margins = [
        Constraint(Targets.from_exact(shares.ravel()), (axis,))
        for axis, shares in enumerate((pairs.before, pairs.after))
    ]
    factors = np.ones(shape)
    for _ in range(_ITERATION_COUNT):
        prior = (transition + _MIN_PROBABILITY) * is_allowed
        problem = BalancingProblem(
            grid, (factors * prior).ravel(), False, margins, np.zeros(0, int), np.zeros(0), 1.0
        )
        flows = solve_balancing(problem).cells.reshape(shape)
        # The last iteration's factors are a warm start, and do not change the solution.
        np.divide(flows, prior, out=factors, where=is_allowed)
        pooled_flows = np.tensordot(pairs.sizes, flows, 1)
        outflows = pooled_flows.sum(axis=1, keepdims=True)
        transition = np.divide(pooled_flows, outflows, out=transition.copy(), where=outflows > 0)
    return transition, flows * pairs.sizes[:, None, None]


def compute_duncan_davis_bounds(pairs: Pairs) -> Array:
    """Return the limits (2, origins, destinations) that the margins put on the pooled probabilities.

    A row's flow is at most min(x_i, y_j) and at least x_i + y_j - 1. A step of another length than one
    period limits nothing.
    """
    before = pairs.before[:, :, None]
    after = pairs.after[:, None, :]
    is_unit_step = (pairs.steps == 1)[:, None, None]
    flow_limits = [
        np.maximum(before + after - 1, 0.0) * is_unit_step,
        np.where(is_unit_step, np.minimum(before, after), before),
    ]
    lower, upper = np.tensordot(pairs.sizes * pairs.steps, flow_limits, (0, 1))
    exposure = pairs.exposure.sum(axis=0)[:, None]
    divisors = np.where(exposure > 0, exposure, 1.0)
    return np.array([lower / divisors, np.where(exposure > 0, upper / divisors, 1.0)])
