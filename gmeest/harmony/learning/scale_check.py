"""Validation of fitted scales against least squares. The search that chose them only approximates the fit."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.harmony.kernels.curves import integrate_curve_batch
from gmeest.harmony.learning.em import Moments, impute_from_natural_params
from gmeest.harmony.learning.normal_rows import compute_variance_jitter
from gmeest.harmony.learning.scale_search import subsample_rows
from gmeest.harmony.sampling.extrapolation import Extrapolation
from gmeest.harmony.state import TrainingRows
from gmeest.harmony.variables.space import Space

# The largest ratio of a variable's prediction error to that of least squares.
_MAX_ERROR_RATIO = 1.2
# Errors below this fraction of a standard deviation are too small to compare.
_MIN_ERROR = 1e-3
# All variables are screened on a subsample. Those that fail are checked again on more rows.
_SCREENING_CELLS = 8000
_MIN_ROWS = 100
_MAX_RECHECKED = 10
_MAX_ROWS = 5000


def find_misfit_scale(
    space: Space,
    fitted: Moments,
    raw_moments: Moments,
    linear_moments: Moments,
    rows: TrainingRows,
    automatic_scales: Collection[int],
) -> int | None:
    """Return the index of the scale to drop if a variable's error exceeds the limit, and otherwise None.

    ``fitted`` holds the beliefs' moments on the box, and ``raw_moments`` the data's in their units. Least
    squares uses ``linear_moments``, in which missing values are imputed without the scales under test.
    """
    compute_ratios = partial(
        _compute_error_ratios, space, Extrapolation(fitted, raw_moments), linear_moments, rows
    )
    screening_rows = max(_SCREENING_CELLS // len(space.names), _MIN_ROWS)
    ratios = compute_ratios(np.flatnonzero(space.is_continuous), screening_rows)
    if len(rows.counts) > screening_rows and (failure_count := np.count_nonzero(ratios > _MAX_ERROR_RATIO)):
        ratios = compute_ratios(np.argsort(-ratios)[: min(failure_count, _MAX_RECHECKED)], _MAX_ROWS)
    return _select_responsible_scale(ratios, fitted, automatic_scales)


def _compute_error_ratios(
    space: Space,
    extrapolation: Extrapolation,
    linear_moments: Moments,
    rows: TrainingRows,
    columns: Array,
    max_rows: int,
) -> Array:
    """Return each variable's error given the rest, relative to least squares; 1 outside ``columns``.

    A missing cell has no error to measure. But if the beliefs' prediction is the conditional mean, its mean
    squared difference from that of least squares is at most the mean squared error of least squares. A second
    ratio therefore pools those differences with the errors, and the larger ratio is returned.
    """
    values = rows.values
    counts = rows.counts
    if len(values) > max_rows:
        row_indices, sampling_weights = subsample_rows(values[:, columns], max_rows)
        values = values[row_indices]
        counts = counts[row_indices] * sampling_weights
    std = np.where(space.is_varying, linear_moments.mean_and_std[1], 1.0)
    is_scored = np.isin(np.arange(len(space.names)), columns)
    is_missing = np.isnan(values)
    predictions = _predict_from_beliefs(space, extrapolation, values, columns)
    least_squares_predictions = _predict_by_least_squares(space, linear_moments, values, columns, std)

    def sum_squares(differences: Array, cell_mask: Array) -> Array:
        return counts @ np.where(is_scored & cell_mask, (differences / std) ** 2, 0.0)

    floor = _MIN_ERROR**2 * counts.sum()
    model_errors = sum_squares(predictions - values, ~is_missing) + floor
    least_squares_errors = sum_squares(least_squares_predictions - values, ~is_missing) + floor
    discrepancies = sum_squares(predictions - least_squares_predictions, is_missing)
    pooled_errors = (model_errors + discrepancies) * (counts @ ~is_missing) / counts.sum()
    return np.sqrt(np.maximum(model_errors, pooled_errors) / least_squares_errors)


def find_misfit_scale_from_moments(
    space: Space, moments: Moments, raw_moments: Moments, automatic_scales: Collection[int]
) -> int | None:
    """Apply `find_misfit_scale` without rows. Only the linear variables' errors follow from the moments."""
    residual_variances = [
        1.0 / np.diag(np.linalg.inv(source.compute_correlation()))
        for source in (moments, raw_moments.rescale(space.range_width))
    ]
    # Chance alone makes one regression fit the same rows better than another.
    floor = _MIN_ERROR**2 + residual_variances[1] * 4.0 * np.sqrt(len(automatic_scales)) / raw_moments.nobs
    ratios = np.sqrt(residual_variances[0] / (residual_variances[1] + floor))
    return _select_responsible_scale(
        ratios * (space.is_linear & space.is_continuous), moments, automatic_scales
    )


def _select_responsible_scale(
    ratios: Array, moments: Moments, automatic_scales: Collection[int]
) -> int | None:
    """Return the scale most correlated with the variable of largest ratio, or None if all pass."""
    if ratios.max() <= _MAX_ERROR_RATIO:
        return None
    precision = moments.to_natural_params()[1]
    partial_correlations = np.abs(precision[ratios.argmax()]) / np.sqrt(np.diag(precision))
    return max(automatic_scales, key=partial_correlations.__getitem__)


def _condition_on_others(moments: Moments, lower: Array, upper: Array, columns: Array) -> Array:
    """Return the conditional means and variances of each of ``columns``, given all other variables."""
    conditional_moments = np.zeros((2, *lower.shape))
    natural_params = moments.to_natural_params()
    ones = np.ones(len(lower))
    for i in columns:
        is_hidden = np.arange(lower.shape[1]) == i
        means, variances, _ = impute_from_natural_params(
            natural_params, np.where(is_hidden, -np.inf, lower), np.where(is_hidden, np.inf, upper), ones
        )
        conditional_moments[:, :, i] = means[:, i], variances[:, i]
    return conditional_moments


def _predict_from_beliefs(space: Space, fitted: Extrapolation, values: Array, columns: Array) -> Array:
    means, variances = _condition_on_others(
        fitted.unit_moments, *space.compute_normal_limits(values), columns
    )
    if (outside_indices := np.flatnonzero(fitted.is_outside_range(space, values))).size:
        row_indices = outside_indices.repeat(columns.size)
        hidden = np.tile(columns, outside_indices.size)
        queries = np.where(np.arange(values.shape[1]) == hidden[:, None], np.nan, values[row_indices])
        means[row_indices, hidden] += fitted.compute_shifts(
            space, fitted.unit_moments.to_natural_params()[1], queries
        )[np.arange(row_indices.size), hidden]
    predictions = space.box[0] + space.width * means
    for i in space.scales:
        curve = space.get_curve(i)
        predictions[:, i] = integrate_curve_batch(
            curve, to_kernel_array(means[:, i]), np.sqrt(variances[:, i])
        )
    return np.clip(predictions, *space.bounds)


def _predict_by_least_squares(
    space: Space, raw_moments: Moments, values: Array, columns: Array, std: Array
) -> Array:
    jitter = (
        compute_variance_jitter(space.is_continuous, raw_moments.nobs, space.is_varying.sum())
        * space.is_continuous
    )
    standardized = raw_moments.rescale(std)
    standardized = replace(standardized, cov=standardized.cov + np.diag(jitter))
    lower, upper = (np.where(np.isnan(values), limit, values / std) for limit in (-np.inf, np.inf))
    return std * _condition_on_others(standardized, lower, upper, columns)[0]
