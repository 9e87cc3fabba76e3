"""Find the sums of a system's outcomes that have only rounding error, such as the sum of budget shares.

A *sum projection* has the shape (batch_size, G, G). It replaces each outcome of a sum by that sum's mean, and
the other outcomes by zero.
"""

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.program import Restrictions
from gmeest.supports.standardization import compute_orthonormal_basis
from gmeest.systems.layout import SystemLayout

# A sum is a candidate if its variance is below a fraction of its outcomes': the first for all the outcomes,
# and the second for a subset. Without this, any sum of 0/1 outcomes would be within rounding.
_MAX_TOTAL_FRACTION = 1e-2
_MAX_SUBSET_FRACTION = 1e-5
# A sum of coefficients is rounded to an integer that lies within this many of its standard errors.
_MAX_ROUNDING_DISTANCE = 6.0


def compute_residual_covariance(data_factor: Array, equation_count: int, nobs: Array) -> tuple[Array, Array]:
    """Return the outcomes' covariance net of all the regressors, and whether it has enough rows.

    Where it does not, the covariance is net of a constant. ``nobs`` has the shape (batch_size,).
    """
    regressors = data_factor[:, :, :-equation_count]
    outcomes = data_factor[:, :, -equation_count:]
    basis = compute_orthonormal_basis(regressors, np.ones(regressors.shape[2], dtype=bool))[0]
    df = nobs - np.count_nonzero(basis.any(axis=1), axis=1)
    has_enough_rows = df >= 2 * equation_count + 2
    residuals = outcomes - basis @ (basis.mT @ outcomes)
    residual_covariance = residuals.mT @ residuals / np.maximum(df, 1.0)[:, None, None]
    outcome_covariance = outcomes[:, 1:].mT @ outcomes[:, 1:] / np.maximum(nobs - 1, 1.0)[:, None, None]
    return np.where(has_enough_rows[:, None, None], residual_covariance, outcome_covariance), has_enough_rows


def find_rounding_units(outcomes: Array) -> Array:
    """Return the unit of the last decimal of each outcome, of shape (batch_size, G).

    The unit is at least the spacing of float32, in which the data may have been stored.
    """
    tolerance = np.finfo(np.float32).eps * np.abs(outcomes)
    units = tolerance.max(axis=1)
    for decimals in range(7, -1, -1):
        is_rounded = (np.abs(outcomes - outcomes.round(decimals)) <= tolerance).all(axis=1)
        if not is_rounded.any():
            break
        units = np.maximum(units, is_rounded * 10.0**-decimals)
    return units


def find_sum_projection(
    covariance: Array, has_enough_rows: Array, min_variance: Array, rounding_units: Array
) -> Array:
    """Return the projection on the sums whose error is within rounding.

    Without enough rows only the sum of all outcomes is tried. An outcome whose variance is at most
    ``min_variance`` is fitted exactly, and belongs to no sum.
    """
    equation_count = covariance.shape[1]
    variances = np.diagonal(covariance, axis1=1, axis2=2)
    is_exact = variances <= min_variance
    # With few rows the variances include the signal.
    max_fraction = np.where(has_enough_rows, _MAX_TOTAL_FRACTION, _MAX_TOTAL_FRACTION / 10)
    has_total = (covariance.sum(axis=(1, 2)) < max_fraction * variances.sum(axis=1)) & ~is_exact.any(axis=1)
    total_projection = has_total[:, None, None] * np.full(covariance.shape[1:], 1 / equation_count)
    total_projection = _keep_sums_within_rounding(total_projection, covariance, rounding_units)

    scale = np.sqrt(np.maximum(variances, min_variance))
    correlation = covariance / scale[:, None] / scale[:, :, None]
    correlation = np.where(is_exact[:, None] | is_exact[:, :, None], np.eye(equation_count), correlation)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    is_null = eigenvalues < _MAX_SUBSET_FRACTION
    has_subsets = has_enough_rows & (is_null.sum(axis=1) > has_total)
    if not has_subsets.any():
        return total_projection
    null_vectors = eigenvectors / scale[:, :, None] * is_null[:, None]
    null_basis = compute_orthonormal_basis(null_vectors, np.ones(equation_count, dtype=bool))[0]
    null_projection = null_basis @ null_basis.mT
    # Only unweighted sums count. A difference, as of one outcome in two equations, is not adding up.
    subset_projection = _round_to_unweighted_sums(null_projection)
    has_subsets &= np.abs(null_projection - subset_projection).max(axis=(1, 2)) < 1e-3
    has_subsets &= (np.count_nonzero(subset_projection, axis=2) != 1).all(axis=1)
    subset_projection = _keep_sums_within_rounding(subset_projection, covariance, rounding_units)
    return np.where(has_subsets[:, None, None], subset_projection, total_projection)


def _keep_sums_within_rounding(projection: Array, covariance: Array, rounding_units: Array) -> Array:
    """Zero the sums whose variance exceeds sum(unit^2) / 4, three times that expected of rounding."""
    members = (projection > 0).astype(float)
    variances = np.vecdot(members @ covariance, members)
    max_variances = (members * rounding_units[:, None] ** 2).sum(axis=2) / 4
    return projection * (variances <= max_variances)[:, :, None]


def _round_to_unweighted_sums(projection: Array) -> Array:
    is_member = projection > 2e-3
    return is_member / np.maximum(is_member.sum(axis=2, keepdims=True), 1)


def build_sum_restrictions(
    layout: SystemLayout, projection: Array, data_factor: Array, params: Array, covariance_factor: Array
) -> Restrictions | None:
    """Return the equalities on each regressor's coefficients, in sums whose equations share all regressors.

    The loss nearly imposes them. As equalities, they are also known to tests. ``params`` satisfy the user's
    equalities, and ``covariance_factor`` is a factor of their covariance.
    """
    if not projection.any() or (projection != _round_to_unweighted_sums(projection[:1])).any():
        return None
    regressor_names = np.array(layout.regressor_names)
    masks = []
    names = []
    for is_member in np.unique(projection[0, projection[0].any(axis=1)] > 0, axis=0):
        is_in_sum = is_member[layout.equation_indices]
        sum_names = list(dict.fromkeys(regressor_names[is_in_sum].tolist()))
        mask = is_in_sum & (regressor_names == np.array(sum_names)[:, None])
        if (mask.sum(axis=1) != is_member.sum()).any():
            continue
        param_indices = np.nonzero(mask)[1].reshape(len(sum_names), -1)
        columns = data_factor[:, :, layout.column_indices[param_indices]]
        if (np.ptp(columns, axis=3).max(axis=1) <= 1e-10 * np.abs(columns).max(axis=(1, 3))).all():
            masks.append(mask)
            names += sum_names
    if not masks:
        return None
    matrix = np.vstack(masks).astype(float)
    totals = params @ matrix.T
    tolerance = _MAX_ROUNDING_DISTANCE * np.linalg.norm(matrix @ covariance_factor, axis=2)
    tolerance += 1e-12 * np.abs(params) @ matrix.T
    integers = np.where(np.abs(totals) <= tolerance, 0.0, np.rint(totals))
    bound = np.where(np.abs(totals - integers) <= tolerance, integers, totals)
    labels = tuple(f"{name} adds up to {value:g}" for name, value in zip(names, bound[0], strict=True))
    return Restrictions(matrix[None], bound, np.ones(len(matrix), dtype=bool), labels)
