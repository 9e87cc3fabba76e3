"""What each row and each restriction contributes to a fit's entropy."""

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.fit_record import FitRecord
from gmeest.base.influence import refit_without_rows
from gmeest.base.solving import SolvedSample
from gmeest.entropy.information import compute_divergence, compute_entropy
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.entropy.support import Support
from gmeest.inference.information import refit_without_restrictions

_CHUNK_CELLS = 50_000
# Chebyshev nodes on [0, 1]. They are densest at the ends, where a bound makes the entropy steep.
_NODES = (1 - np.cos(np.linspace(0, np.pi, 1000))) / 2


def compute_contributions(
    solved: SolvedSample, record: FitRecord, n_jobs: int | None, progress: bool
) -> pd.DataFrame:
    """Return the table of `SupportResults.contributions`."""
    row_indices, params = refit_without_rows(solved, n_jobs, progress)
    other_params = np.vstack([record.params, refit_without_restrictions(solved.estimate)])
    other_totals = _compute_measures(record.support, other_params).sum(axis=1)
    row_totals = _sum_measures(record.support, params)
    entropy, gain = np.vstack([other_totals[:1], row_totals, other_totals[1:]]).T
    point_counts = solved.estimate.problem.spec.point_counts
    entropy = np.minimum(entropy / np.log(point_counts).sum(), 1.0)
    labels = solved.stored.data.index[row_indices]
    kinds = pd.array(["observation", "restriction"], dtype="str").repeat(
        [len(labels), len(record.restriction_labels)]
    )
    if record.restriction_labels:
        labels = labels.to_flat_index().append(pd.Index(record.restriction_labels))
    columns = {
        "kind": kinds,
        "entropy_without": entropy[1:],
        "entropy_reduction": entropy[1:] - entropy[0],
        "information_gain": gain[0] - gain[1:],
    }
    return pd.DataFrame(columns, index=labels)


def _compute_measures(support: Support, params: Array) -> Array:
    """Return the entropy and the divergence of each coefficient, of shape (len(params), param_count, 2)."""
    measures = []
    for chunk in np.array_split(params, params.size // _CHUNK_CELLS + 1):
        natural_params = solve_natural_params(support, chunk)[0]
        pair = [compute_entropy(support, natural_params), compute_divergence(support, natural_params)]
        measures.append(np.stack(pair, axis=2))
    return np.concatenate(measures)


def _sum_measures(support: Support, params: Array) -> Array:
    """Return `_compute_measures` summed over the coefficients.

    Each term is a smooth function of one coefficient, which is interpolated if the rows outnumber the nodes.
    """
    if len(params) <= len(_NODES):
        return _compute_measures(support, params).sum(axis=1)
    from scipy.interpolate import CubicSpline

    lower = params.min(axis=0)
    widths = params.max(axis=0) - lower
    values = _compute_measures(support, lower + _NODES[:, None] * widths)
    totals = np.zeros((len(params), 2))
    for index, column in enumerate(params.T):
        totals += CubicSpline(_NODES, values[:, index])((column - lower[index]) / (widths[index] or 1.0))
    return totals
