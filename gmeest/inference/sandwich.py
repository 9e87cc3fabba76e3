"""Empirical covariances of a sum of scores: HC0 to HC3, clustered and HAC, with statsmodels' corrections."""

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compute_gram_factor, iterate_row_blocks
from gmeest.errors import GMEError
from gmeest.estimation.demeaning import Demeaned
from gmeest.estimation.estimate import SandwichParts, Scores
from gmeest.estimation.sample import Sample
from gmeest.inference.clusters import find_nested_effects, intersect_clusters
from gmeest.inference.covariance import compute_psd_factor
from gmeest.inference.options import CovarianceOptions, count_repeats

# The leverages on absorbed effects are costly, and are computed only if a row has this much besides them.
_MIN_EXAMINED_LEVERAGE = 0.1
# The effects are projected under least squares' weights, so with them an exact row's leverage is not quite 1.
_EXACT_ABSORBED_LEVERAGE = 0.99
# The two groupings' effects share the constant, up to this relative error.
_NESTED_TOLERANCE = 1e-6


def estimate_score_factor(
    scores: Scores,
    frequencies: Array,
    sandwich: SandwichParts,
    correction: Array,
    options: CovarianceOptions,
    sample: Sample | None = None,
) -> Array:
    """Return a factor (1, rank, param_count) of B. ``correction`` multiplies it, besides G / (G - 1).

    ``sample`` holds the rows of ``scores``, for their leverages on any absorbed effects.
    """
    exog = scores.exog
    multipliers = scores.multipliers
    inverse_factor = sandwich.hessian_inverse.factor[0]
    imputed_rows = np.empty((0, exog.shape[1]))
    if scores.row_curvature is not None:
        slack = 1 - compute_leverage(scores, inverse_factor)
        # A row that has a coefficient to itself is fitted exactly. It gets the average noise, not zero.
        is_exact = (slack < 1e-6) & (frequencies > 0)
        if isinstance(sample, Demeaned) and slack.min() < 1 - _MIN_EXAMINED_LEVERAGE and sample.has_leverages:
            is_exact |= (1 - slack) * sample.deletion_factors > _EXACT_ABSORBED_LEVERAGE
        imputed_rows = (
            exog[is_exact] * np.sqrt(sandwich.dispersion[0] * scores.row_curvature[is_exact])[:, None]
        )
        exponent = {"HC2": 0.5, "HC3": 1.0}.get(options.cov_type, 0.0)
        multipliers = np.where(is_exact, 0.0, multipliers / np.maximum(slack, 1e-6) ** exponent)
    if not options.use_correction or options.cov_type in ("HC0", "HC2", "HC3"):
        correction = np.ones(1)

    if options.cov_type in ("HAC", "hac-panel"):
        factor = _compute_window_sums(exog * multipliers[:, None], frequencies, options)
        if options.has_cluster_correction:
            correction = correction * options.cluster_count / (options.cluster_count - 1)
    elif options.groups is None:
        factor = compute_gram_factor(exog[None], (frequencies * multipliers**2)[None])[0]
    elif options.other_groups is None:
        factor = _compute_cluster_sums(exog, frequencies * multipliers, options.groups, options)
    else:
        factor = _compute_two_way_factor(exog, multipliers, frequencies, sandwich, options, sample)
    factor = np.vstack([np.sqrt(correction) * factor, imputed_rows])
    return compute_gram_factor(factor[None], np.ones((1, len(factor))))


def compute_leverage(scores: Scores, inverse_factor: Array) -> Array:
    """Return the diagonal of the hat matrix, for one copy of each row."""
    assert scores.row_curvature is not None
    leverage = np.empty(len(scores.exog))
    for rows, row_scale in iterate_row_blocks(scores.exog[None], scores.row_curvature[None]):
        whitened = scores.exog[rows] @ inverse_factor
        leverage[rows] = np.vecdot(whitened, whitened) * row_scale[0, :, 0] ** 2
    return leverage


def _compute_two_way_factor(
    exog: Array,
    multipliers: Array,
    frequencies: Array,
    sandwich: SandwichParts,
    options: CovarianceOptions,
    sample: Sample | None,
) -> Array:
    """Return a factor of the two one-way covariances minus that of their intersection.

    That may be indefinite, and its negative part is dropped in the basis where the Hessian is the identity.
    Dummies that are nested in the clusters always make it so. They form a block of their own, so that the
    other coefficients have the covariance that they have when the dummies are absorbed.
    """
    inverse_factor = sandwich.hessian_inverse.factor[0]
    hessian_factor = sandwich.hessian_factor[0]
    projection = (hessian_factor @ inverse_factor).T @ hessian_factor
    first_groups, second_groups = options.groupings
    first, second, overlap = (
        _compute_cluster_sums(exog, frequencies * multipliers, groups, options) @ inverse_factor
        for groups in (
            first_groups,
            second_groups,
            intersect_clusters(first_groups, second_groups, frequencies),
        )
    )
    covariance = first.T @ first + second.T @ second - overlap.T @ overlap
    nested = _find_nested_directions(exog, frequencies, options, sample) @ projection.T
    if not len(nested):
        return compute_psd_factor(covariance) @ projection
    _, singular_values, axes = np.linalg.svd(nested)
    blocks = np.split(axes, [np.count_nonzero(singular_values > _NESTED_TOLERANCE * singular_values[0])])
    return (
        np.vstack([compute_psd_factor(block @ covariance @ block.T) @ block for block in blocks]) @ projection
    )


def _find_nested_directions(
    exog: Array, frequencies: Array, options: CovarianceOptions, sample: Sample | None
) -> Array:
    """Return, as rows, the combinations of coefficients that are the effects of one cluster's rows."""
    param_count = exog.shape[1]
    if isinstance(sample, Demeaned) and param_count + 1 >= options.cluster_count:
        exog = np.column_stack([sample.restore_exog(), np.ones(len(exog))])
    effects = [
        directions[:, :param_count]
        for groups in options.groupings
        for directions in find_nested_effects(exog, frequencies, groups)
    ]
    return np.vstack([np.empty((0, param_count)), *effects])


def _compute_cluster_sums(
    exog: Array, multipliers: Array, groups: Array, options: CovarianceOptions
) -> Array:
    from scipy.sparse import csc_array

    cluster_count = int(groups.max()) + 1
    sums = csc_array((multipliers, groups, np.arange(len(groups) + 1)), (cluster_count, len(groups))) @ exog
    return sums * np.sqrt(cluster_count / (cluster_count - 1)) if options.use_correction else sums


def _compute_window_sums(scores: Array, frequencies: Array, options: CovarianceOptions) -> Array:
    """Under Bartlett's kernel with L lags, B is the Gram matrix of sums of L + 1 periods, over L + 1."""
    from scipy.ndimage import uniform_filter1d

    assert options.maxlags is not None
    window = options.maxlags + 1
    if options.times is None:
        row_indices = np.repeat(np.arange(len(scores)), count_repeats(frequencies, "HAC"))
        periods = np.arange(len(row_indices))
    else:
        row_indices = np.flatnonzero(frequencies)
        periods = options.times[row_indices]
        scores = scores * frequencies[:, None]
    units = np.zeros(len(row_indices), dtype=int) if options.groups is None else options.groups[row_indices]
    order = np.lexsort((periods, units))
    # Rows of different units, or more than L periods apart, are placed L + 1 apart and share no window.
    steps = np.ones(len(order) - 1, dtype=int) if options.times is None else np.diff(periods[order])
    steps = np.where(np.diff(units[order]) == 0, np.minimum(steps, window), window)
    positions = options.maxlags + np.append(0, np.cumsum(steps))
    length = int(positions[-1]) + window
    if length > 20 * len(order) + 1_000_000:
        raise GMEError(f"maxlags={options.maxlags} is far more than the rows of a series. Use fewer lags.")
    padded = np.zeros((length, scores.shape[1]))
    if steps.all():
        padded[positions] = scores[row_indices[order]]
    else:  # a unit has several rows in one period
        np.add.at(padded, positions, scores[row_indices[order]])
    return uniform_filter1d(padded, window, axis=0, mode="constant") * np.sqrt(window)
