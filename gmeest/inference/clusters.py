"""Array operations on clusters: their numbering, their leverage and the fixed effects nested in them."""

from collections.abc import Iterator, Sequence

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.inverse import HessianInverse
from gmeest.entropy.linalg import compute_gram_factor
from gmeest.estimation.demeaning import Demeaned
from gmeest.estimation.sample import Sample

# Keeps 1 - leverage positive for a row or cluster that is fitted exactly, and has no residual.
_MIN_SLACK = 1e-8


def renumber_clusters(groups: Array, frequencies: Array) -> Array:
    """Number from zero the clusters that have a positive frequency. Rows of the others join cluster 0."""
    is_present = np.bincount(groups, frequencies) > 0
    return ((np.cumsum(is_present) - 1) * is_present)[groups]


def intersect_clusters(groups: Array, other_groups: Array, frequencies: Array) -> Array:
    """Return the clusters of rows that share both labels."""
    pairs = np.unique(groups * (other_groups.max() + 1) + other_groups, return_inverse=True)[1]
    return renumber_clusters(pairs, frequencies)


def iterate_clusters_by_size(groups: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the clusters of each size, and the indices of their rows, of shape (cluster_count, size)."""
    # NumPy sorts integers of up to 16 bits in linear time.
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
    sizes = np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    for size in np.unique(sizes):
        clusters = np.flatnonzero(sizes == size)
        yield clusters, order[starts[clusters, None] + np.arange(size)]


def compute_prediction_errors(
    basis: Array, residuals: Array, weights: Array, frequencies: Array, groups: Array | None
) -> Array:
    """Return (N, outcomes) errors of a regression refitted without each row, or without each cluster.

    ``basis`` (N, L) is orthonormal under ``weights`` times ``frequencies``. A sandwich of these errors is the
    jackknife's covariance: HC3, or its clustered form.
    """
    if groups is None:
        slack = 1 - weights * np.vecdot(basis, basis)
        return residuals / np.maximum(slack, _MIN_SLACK)[:, None]
    errors = np.empty(residuals.shape)
    total_weights = weights * frequencies
    for _, members in iterate_clusters_by_size(groups):
        block = basis.take(members, axis=0)
        own_residuals = residuals.take(members, axis=0)
        weighted = (block * total_weights.take(members)[:, :, None]).mT
        if members.shape[1] <= basis.shape[1]:
            errors[members] = np.linalg.solve(_subtract_from_identity(block @ weighted), own_residuals)
        else:
            steps = np.linalg.solve(_subtract_from_identity(weighted @ block), weighted @ own_residuals)
            errors[members] = own_residuals + block @ steps
    return errors


def _subtract_from_identity(matrices: Array) -> Array:
    return (1 + _MIN_SLACK) * np.eye(matrices.shape[-1]) - matrices


def find_nested_effects(exog: Array, frequencies: Array, groups: Array) -> list[Array]:
    """For each cluster, return as rows the combinations of columns that are zero in all other clusters.

    They are the unit eigenvectors of the cluster's block of the hat matrix, whatever the coding of the
    dummies. The list is empty unless every cluster has such an effect.
    """
    if exog.shape[1] <= groups.max():
        return []
    design_factor = compute_gram_factor(exog[None], frequencies[None])
    factor = HessianInverse.from_factor(
        design_factor, np.empty((0, exog.shape[1])), np.ones((1, exog.shape[1]))
    ).factor[0]
    effects = []
    for row_indices in np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1]):
        block = exog[row_indices] @ factor * np.sqrt(frequencies[row_indices, None])
        _, singular_values, axes = np.linalg.svd(block, full_matrices=False)
        effects.append(axes[singular_values > 1 - 1e-8] @ factor.T)
        if not len(effects[-1]):
            return []
    return effects


def count_nested_effects(exog: Array, frequencies: Array, groups: Array) -> Array:
    """Return the number of `find_nested_effects` in each cluster."""
    counts = [len(effects) for effects in find_nested_effects(exog, frequencies, groups)]
    return np.array(counts or [0] * (groups.max() + 1), dtype=np.intp)


def count_nested_dummies(sample: Sample, param_count: int, groups: Array) -> Array:
    """Return `count_nested_effects` for a model with one index, and otherwise zeros."""
    if sample.exog.shape[2] != param_count or sample.endog.ndim > 2:
        return np.zeros(groups.max() + 1, dtype=np.intp)
    return count_nested_effects(sample.exog[0], sample.frequencies[0], groups)


def count_nested_params(sample: Sample, param_count: int, groupings: Sequence[Array]) -> int:
    """Count the fixed effects, besides a constant, that are nested in the clusters of any grouping."""
    frequencies = sample.frequencies[0]
    if isinstance(sample, Demeaned):
        return _count_nested_levels(sample, groupings)

    def count_dummies(groups: Array) -> int:
        groups = renumber_clusters(groups, frequencies)
        return max(int(count_nested_dummies(sample, param_count, groups).sum()) - 1, 0)

    count = sum(map(count_dummies, groupings))
    if count and len(groupings) == 2:
        count -= count_dummies(intersect_clusters(groupings[0], groupings[1], frequencies))
    return count


def _count_nested_levels(sample: Demeaned, groupings: Sequence[Array]) -> int:
    is_fitted = slice(None) if sample.frequencies.all() else sample.frequencies[0] > 0
    count = 0
    for levels in sample.codes[:, is_fitted]:
        if any(_is_nested(levels, groups[is_fitted]) for groups in groupings):
            count += int(np.count_nonzero(np.bincount(levels))) - 1
    return min(count, int(sample.absorbed_df[0]) - 1)


def _is_nested(levels: Array, groups: Array) -> bool:
    """Return whether all the rows of each level are in one cluster."""
    cluster_of_level = np.zeros(levels.max(initial=0) + 1, dtype=np.intp)
    cluster_of_level[levels] = groups
    return bool((cluster_of_level[levels] == groups).all())
