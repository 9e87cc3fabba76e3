"""Preparation of training rows for a normal model: their limits, identities and variance regularisation."""

from dataclasses import replace

import numpy as np
from scipy.special import binom

from gmeest._jit import Array
from gmeest.harmony.learning.em import VARIANCE_JITTER, IncompleteRows, Moments
from gmeest.harmony.variables.identities import find_identities
from gmeest.harmony.variables.space import Space

# The fraction added to the variance of a nonlinear variable, as two can have the same ranks by chance.
_SCALE_JITTER = 1e-4


def compute_variance_jitter(is_linear: Array, nobs: float, variable_count: int | Array) -> Array:
    """Return the fraction that is added to each continuous variable's variance.

    It rises to 0.5 as ``nobs`` falls below twice ``variable_count``, where sample correlations are
    overstated.
    """
    return np.maximum(
        np.where(is_linear, VARIANCE_JITTER, _SCALE_JITTER), 0.5 - nobs / (4.0 * variable_count)
    )


def build_incomplete_rows(
    space: Space, values: Array, counts: Array, previous_moments: Moments | None = None
) -> IncompleteRows:
    """Return the rows as coordinates of ``space``, with missing values unbounded."""
    constraints = space.unit_identities
    for members in space.dummy_sets:
        constraints = np.vstack([constraints, np.append(np.isin(np.arange(len(space.names)), members), 1.0)])
    return IncompleteRows(*space.compute_normal_limits(values), counts, constraints, previous_moments)


def select_independent_columns(space: Space) -> Array:
    """Return the indices of the non-constant variables, without the first dummy of each set."""
    is_kept = space.is_varying.copy()
    is_kept[[members[0] for members in space.dummy_sets]] = False
    return np.flatnonzero(is_kept)


def detect_identities(space: Space, values: Array, counts: Array) -> Space:
    """Return the space with the identities that hold among its linear variables."""
    columns = select_independent_columns(space)
    columns = columns[space.is_linear[columns]]
    complete_count = np.count_nonzero(~np.isnan(values[:, columns]).any(axis=1))
    if complete_count < min(2 * columns.size + 2, len(values)):
        # Too few rows are complete, so search among the variables with the least residual variance.
        moments = build_incomplete_rows(space, values, counts).estimate_moments(0.5)
        unexplained = 1.0 / np.diag(np.linalg.inv(moments.compute_correlation()[np.ix_(columns, columns)]))
        columns = columns[np.argsort(unexplained)]
        complete_counts = np.logical_and.accumulate(~np.isnan(values[:, columns]), axis=1).sum(axis=0)
        columns = np.sort(columns[complete_counts >= 2 * np.arange(columns.size) + 4])
    if columns.size < 2:
        return space
    identities, tolerances = find_identities(values, columns)
    if len(identities) == 0:
        return space
    # An identity among rare dummies depends on a few rows, and may be chance.
    is_observed = ~np.isnan(values)
    minority_counts = np.minimum(
        counts @ (values == space.observed_range[0]),
        counts @ (is_observed & (values != space.observed_range[0])),
    )
    is_reliable = space.is_continuous | (minority_counts >= 4) | (binom(counts.sum(), minority_counts) > 5e3)
    is_kept = ((identities[:, :-1] != 0) & is_reliable).any(axis=1)
    return replace(space, identities=identities[is_kept], identity_tolerances=tolerances[is_kept])
