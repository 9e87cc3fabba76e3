"""Covariance selection (Dempster, 1972): the covariance of greatest entropy that matches given entries.

Its inverse is zero on every other pair, so only neighbours interact.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gmeest._jit import Array
from gmeest.errors import ConvergenceError
from gmeest.harmony.learning.em import VARIANCE_JITTER, Moments
from gmeest.harmony.variables.space import Space

# The largest change in a correlation over a sweep at convergence.
_TOLERANCE = 1e-8
_MAX_SWEEPS = 5000


def list_variable_columns(space: Space) -> list[Array]:
    """Return the column indices of each variable that is not constant. A dummy set is one variable."""
    return [*np.flatnonzero(space.is_varying & (space.groups < 0))[:, None], *space.dummy_sets]


def complete_covariance(
    moments: Moments, pairs: Array, blocks: list[Array], start: Array | None = None
) -> Moments:
    """Return the moments of greatest entropy that equal ``moments`` on the entries marked in ``pairs``.

    Each step regresses one of the ``blocks`` on its neighbours, and takes its other covariances from that
    regression. Entries outside the blocks' rows and columns keep their values in ``start``.
    """
    scale = np.outer(moments.std, moments.std)
    target = moments.compute_correlation()
    correlation = target.copy() if start is None else start / scale + VARIANCE_JITTER * np.eye(len(scale))
    neighbors = [np.setdiff1d(np.flatnonzero(pairs[block[0]]), block) for block in blocks]
    for _ in range(_MAX_SWEEPS):
        max_change = 0.0
        for block, regressors in zip(blocks, neighbors, strict=True):
            rows = correlation[regressors]
            updated = np.linalg.solve(rows[:, regressors], target[regressors[:, None], block]).T @ rows
            updated[:, block] = target[block[:, None], block]
            max_change = max(max_change, np.abs(updated - correlation[block]).max())
            correlation[block] = updated
            correlation[:, block] = updated.T
        if max_change < _TOLERANCE:
            np.fill_diagonal(correlation, np.diag(moments.cov) / np.diag(scale))
            return replace(moments, cov=correlation * scale)
    raise ConvergenceError(
        f"After {_MAX_SWEEPS:,} sweeps a correlation between variables that are not neighbors still changes "
        "by "
        f"{max_change:.2g}. Some neighbors are nearly collinear: drop one of them, or use fewer pairs."
    )


def build_projection(space: Space, pairs: Array | None) -> Callable[[Moments], Moments] | None:
    """Return the M-step's restriction to the neighbours in ``pairs``, or None if all pairs interact."""
    if pairs is None:
        return None
    return partial(complete_covariance, pairs=pairs, blocks=list_variable_columns(space))
