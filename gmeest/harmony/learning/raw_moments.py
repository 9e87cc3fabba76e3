"""The moments of training rows in the data's units, with missing values imputed on the scales."""

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.harmony.kernels.curves import integrate_curve_batch, square_standardized_curve
from gmeest.harmony.learning.em import IncompleteRows, Moments, impute_from_moments
from gmeest.harmony.sampling.extrapolation import Extrapolation
from gmeest.harmony.state import TrainingRows
from gmeest.harmony.variables.space import Space


def estimate_raw_moments(
    space: Space,
    rows: TrainingRows,
    incomplete: IncompleteRows,
    moments: Moments,
    previous_moments: Moments | None = None,
) -> Moments:
    """Return the moments in the data's units, pooled with ``previous_moments``.

    Missing values are imputed under ``moments``, which are those of the coordinates.
    """
    # A missing value outside the incomplete rows has only one possible value.
    values = np.where(np.isnan(rows.values), space.box[0], rows.values)
    is_incomplete = incomplete.is_incomplete

    def pool_moments(covariance_sum: Array | float = 0.0) -> Moments:
        new_moments = Moments.from_points(values, rows.counts, covariance_sum)
        return new_moments if previous_moments is None else previous_moments + new_moments

    if not (is_missing := np.isnan(incomplete_values := rows.values[is_incomplete])).any():
        return pool_moments()
    coordinates, variances, covariance_sum = impute_from_moments(moments, *incomplete.limits_and_counts)
    filled, raw_variances = _transform_moments(space, coordinates, variances := variances * is_missing)
    # Beside an outlier an imputation could diverge, so it is extrapolated as a query would be.
    if space.scales:
        values[is_incomplete] = np.where(
            is_missing,
            np.where(space.is_linear, filled, np.clip(filled, *space.observed_range)),
            incomplete_values,
        )
        shifts = Extrapolation(moments, pool_moments()).compute_shifts(
            space, moments.to_natural_params()[1], incomplete_values
        )
        is_shifted = shifts.any(axis=1)
        filled[is_shifted], raw_variances[is_shifted] = _transform_moments(
            space, (coordinates + shifts * ~space.is_linear)[is_shifted], variances[is_shifted]
        )
    values[is_incomplete] = np.where(is_missing, filled, incomplete_values)
    # The imputation errors keep the correlations that they have on the scales.
    ratio = np.sqrt(
        incomplete.limits_and_counts[2] @ raw_variances / np.maximum(np.diag(covariance_sum), 1e-200)
    )
    return pool_moments(covariance_sum * ratio * ratio[:, None])


def _transform_moments(space: Space, coordinates: Array, variances: Array) -> tuple[Array, Array]:
    """Return the variables' means and variances, given those of their normal coordinates."""
    means = space.box[0] + coordinates * (space.box[1] - space.box[0])
    raw_variances = variances * space.width**2
    for i in space.scales:
        is_missing = variances[:, i] > 0
        curve = space.get_curve(i)
        minimum = space.observed_range[0, i]
        normal_params = (to_kernel_array(coordinates[is_missing, i]), np.sqrt(variances[is_missing, i]))
        range_width = space.range_width[i]
        means[is_missing, i] = integrate_curve_batch(curve, *normal_params)
        second_moments = (
            integrate_curve_batch(square_standardized_curve(curve, minimum, range_width), *normal_params)
            * range_width**2
        )
        raw_variances[is_missing, i] = np.maximum(second_moments - (means[is_missing, i] - minimum) ** 2, 0.0)
    return means, raw_variances
