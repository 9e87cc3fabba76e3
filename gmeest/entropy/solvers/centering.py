"""Reformulate a program on centered columns, for a regressor whose level is far larger than its range.

With a timestamp, for example, any change in the slope adds a large constant to every row, which the intercept
must cancel, and the dual's line search loses all precision. With X = 1 m' + C, the rows become
a + C beta + e = y. The new variable a has a flat prior, and the restriction a = m'beta defines it.
"""

from dataclasses import replace

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.program import Program, Restrictions, Solution
from gmeest.entropy.support import Support

_MAX_LEVEL_TO_RANGE = 1e5
_FLAT_SUPPORT_FACTOR = 1e7  # the half-width of a's support, as a multiple of its largest possible value


def center_program(program: Program) -> Program | None:
    """Return the program with a as its last coefficient and restriction, or None if it needs no centering."""
    exog = program.exog
    support = program.coefficients
    row_count = program.exog.shape[1]
    level = exog[:, 0]
    sampled_rows = exog[:, :: row_count // 100 + 1]
    ranges = np.abs(sampled_rows - level[:, None]).max(axis=1)
    # A column that does not vary is an intercept, unless it is large.
    if not (np.abs(level) > _MAX_LEVEL_TO_RANGE * np.where(ranges > 0, ranges, 1.0)).any():
        return None
    max_params = np.maximum(-support.bounds[0], support.bounds[1])
    max_level = np.vecdot(np.abs(level), max_params) + np.abs(program.endog[:, 0])
    level_support = Support.uniform(program.endog[:, :1], _FLAT_SUPPORT_FACTOR * max_level[:, None], 3)
    level_restriction = Restrictions(
        _append_column(level, -1.0)[:, None], np.zeros((1, 1)), np.ones(1, dtype=bool), ("",)
    )
    restrictions = program.restrictions
    quadratic_loss = program.quadratic_loss
    if quadratic_loss is not None:
        # Each row of the quadratic loss contains the level in proportion to its entry for the intercept.
        intercept_index = np.flatnonzero((ranges == 0).all(axis=0) & (level == 1).all(axis=0))[:1]
        intercept_column = quadratic_loss.factor[:, :, intercept_index].sum(axis=2, keepdims=True)
        quadratic_loss = replace(
            quadratic_loss,
            factor=_append_column(
                quadratic_loss.factor - intercept_column * level[:, None], intercept_column
            ),
        )
    return replace(
        program,
        exog=_append_column(exog - level[:, None], 1.0),
        coefficients=support.concatenate(level_support),
        coefficient_weight=_append_column(program.coefficient_weight, program.coefficient_weight[:, :1]),
        restrictions=level_restriction.append_to(
            restrictions and replace(restrictions, matrix=_append_column(restrictions.matrix, 0.0))
        ),
        quadratic_loss=quadratic_loss,
    )


def uncenter_solution(solution: Solution) -> Solution:
    """Return the solution of the original program, without the last coefficient and restriction."""
    return replace(
        solution,
        params=solution.params[:, :-1].copy(),
        natural_params=solution.natural_params[:, :-1].copy(),
        variance=solution.variance[:, :-1].copy(),
        restriction_multipliers=solution.restriction_multipliers[:, :-1].copy(),
    )


def _append_column(array: Array, column: Array | float) -> Array:
    return np.concatenate([array, np.broadcast_to(column, (*array.shape[:-1], 1))], axis=-1)
