"""Iterative proportional fitting of a non-negative table to exact margins, in any number of dimensions."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.tables.grid import Axes, Grid
from gmeest.entropy.tables.newton import compute_jacobi_scale, iterate_with_progress, solve_cholesky
from gmeest.entropy.tables.program import TableSolution, Targets

_MAX_SWEEPS = 500
_MAX_STALLED_SWEEPS = 25
_ANDERSON_DEPTH = 8


def solve_by_sweeps(
    grid: Grid, prior: Array, level: float, margins: Sequence[Axes], targets: Targets
) -> TableSolution | None:
    """Scale ``prior * level`` to each margin in turn. Return None if Newton's method is needed.

    Once convergence is slow, Anderson acceleration is applied wherever it increases the dual.
    """
    offsets = np.cumsum([0, *map(grid.get_margin_size, margins)])
    blocks = [(axes, slice(*span)) for axes, span in zip(margins, pairwise(offsets), strict=True)]
    cells = prior * level
    is_positive = targets.values > 0
    is_zero = targets.values == 0
    target_totals = np.where(is_positive, targets.values, 0.0)
    if (targets.values < 0).any():
        return None
    for axes, total_slice in blocks:
        if is_zero[total_slice].any():
            grid.scale_cells(cells, axes, 1.0 - is_zero[total_slice])
    forced_indices = np.flatnonzero((cells == 0) & (prior != 0)) if is_zero.any() else np.zeros(0, dtype=int)

    def apply_step(table: Array, step: Array) -> None:
        for axes, total_slice in blocks:
            grid.scale_cells(table, axes, np.exp(step[total_slice]))

    log_factors = np.zeros(len(target_totals))
    max_changes = []
    is_slow = False
    history: deque[tuple[Array, Array]] = deque(maxlen=_ANDERSON_DEPTH + 1)
    for sweep in iterate_with_progress(_MAX_SWEEPS):
        factors = np.ones(len(target_totals))
        for axes, total_slice in blocks:
            margin_sums = grid.sum_margin(cells, axes)
            if (margin_sums <= 1e-200 * target_totals[total_slice])[is_positive[total_slice]].any():
                return None
            np.divide(
                target_totals[total_slice],
                margin_sums,
                out=factors[total_slice],
                where=is_positive[total_slice],
            )
            grid.scale_cells(cells, axes, factors[total_slice])
        change = np.log(factors)
        log_factors = log_factors + change
        max_changes.append(np.abs(change).max())
        if max_changes[-1] * len(blocks) < targets.tolerance:
            break
        if sweep >= _MAX_STALLED_SWEEPS and max_changes[-1] > max_changes[-_MAX_STALLED_SWEEPS] / 10:
            return None
        history.append((log_factors, change * np.sqrt(target_totals)))
        if is_slow := is_slow or (sweep > 1 and max_changes[-1] > max_changes[-2] / 2):
            step = _extrapolate_step(history)
            mass = cells.sum()
            apply_step(cells, step)
            if target_totals @ step - (cells.sum() - mass) > -1e-13 * mass:
                log_factors = log_factors + step
            else:
                apply_step(cells, -step)
    else:
        return None
    return TableSolution(cells, np.where(is_zero, -np.inf, log_factors), forced_indices, sweep + 1)


def _extrapolate_step(history: deque[tuple[Array, Array]]) -> Array:
    """Return the Anderson step: to the combination of recent log factors with the smallest residual."""
    log_factors, residuals = (np.diff(column, axis=0) for column in zip(*history, strict=True))
    scale = compute_jacobi_scale(np.vecdot(residuals, residuals))
    residuals *= scale[:, None]
    step = -(scale * solve_cholesky(residuals @ residuals.T, residuals @ history[-1][1], 1e-10)) @ log_factors
    return step / max(1.0, np.abs(step).max() / 5)
