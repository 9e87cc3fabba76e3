"""The sample, statistics and loss summary of the linear form.

They are in the units of weighted least squares, whatever the error support. A row has the weight w_i, or
w_i / var(v_i) if its error has its own support v_i.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array, lean_kernel, to_kernel_array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.solvers.kernels import compute_row_product
from gmeest.estimation.sample import Sample
from gmeest.estimation.summaries import LossSummary, merge_moments


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearSample(Sample):
    """A sample whose errors may have their own support points and prior weights in each row."""

    error_points: Array | None = None  # (batch_size, row_count, point_count)
    error_prior: Array | None = None  # likewise; given whenever either varies by row


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearStatistics:
    """The statistics of least squares. Arrays have the shape (batch_size,) unless stated.

    Attributes
    ----------
    moments : CrossProducts
        Of [X, y].
    mean_weight : ndarray
        Of the user's weights.
    within_ssr, within_df : ndarray
        The residual squares and degrees of freedom of each merged sample's own least squares, summed.
    outcome_range : ndarray, (batch_size, 2), optional
        The outcome's minimum and maximum, under a named error rule.
    absorbed_df : ndarray or float
        The degrees of freedom of fixed effects that were partialled out.
    raw_moments : CrossProducts, optional
        Those from before they were.
    """

    moments: CrossProducts
    mean_weight: Array
    within_ssr: Array
    within_df: Array
    outcome_range: Array | None = None
    absorbed_df: Array | float = 0.0
    raw_moments: CrossProducts | None = None

    def merge(self, other: Self, weight: float) -> Self:
        """Return the statistics of both sets of rows."""
        moments = merge_moments(self.moments, other.moments)
        total_weight = self.mean_weight * self.moments.row_count + other.mean_weight * other.moments.row_count
        raw_moments = None
        if self.raw_moments is not None and other.raw_moments is not None:
            raw_moments = merge_moments(self.raw_moments, other.raw_moments)
        return replace(
            self,
            moments=moments,
            mean_weight=total_weight / moments.row_count,
            within_ssr=self.within_ssr + other.within_ssr,
            within_df=self.within_df + other.within_df,
            outcome_range=merge_ranges(self.outcome_range, other.outcome_range),
            absorbed_df=self.absorbed_df + other.absorbed_df,
            raw_moments=raw_moments,
        )

    @property
    def within_variance(self) -> Array:
        """The noise variance within samples, which drift does not inflate; infinite on too few rows."""
        return np.where(self.within_df >= 3, self.within_ssr / np.maximum(self.within_df, 1), np.inf)


@dataclass(frozen=True, eq=False)
class Departures:
    """Sums over rows that measure how far the errors' entropy is from least squares.

    Each has the shape (batch_size,), and is zero where the entropy is treated as quadratic.
    """

    relative_curvature: Array  # of a row's curvature over that at zero error
    squared_multipliers: Array  # of the weighted squares of multiplier times prior variance
    squared_residuals: Array

    def __add__(self, other: "Departures") -> "Departures":
        return Departures(
            self.relative_curvature + other.relative_curvature,
            self.squared_multipliers + other.squared_multipliers,
            self.squared_residuals + other.squared_residuals,
        )

    def compute_mean_curvature(self, nobs: Array) -> Array:
        """Return Mittelhammer and Cardell's psi, relative to its value at zero error."""
        return np.where(self.relative_curvature > 0, self.relative_curvature / nobs, 1.0)

    def compute_variance_inflation(self, nobs: Array) -> Array:
        """Return the variance of the estimates over that of least squares."""
        psi = self.compute_mean_curvature(nobs)
        denominator = self.squared_residuals * psi**2
        return np.divide(self.squared_multipliers, denominator, out=1 / psi**2, where=denominator > 0)


@dataclass(frozen=True, eq=False)
class LinearSummary(LossSummary):
    """The loss in units of weighted least squares."""

    departures: Departures
    max_residual: Array | None = None  # (batch_size,); kept where the loss depends on the support's width


def compute_outcome_range(sample: Sample) -> Array:
    """Return the minimum and maximum outcome over rows of positive frequency, of shape (batch_size, 2)."""
    endog, is_present = np.broadcast_arrays(sample.endog, sample.frequencies > 0)
    minimum = endog.min(axis=1, where=is_present, initial=np.inf)
    return np.column_stack([minimum, endog.max(axis=1, where=is_present, initial=-np.inf)])


def compute_max_residuals(sample: Sample, params: Array) -> Array:
    """Return the largest absolute residual over rows of positive frequency, of shape (batch_size,)."""
    exog, endog, frequencies, params = map(
        to_kernel_array, (sample.exog, sample.endog, sample.frequencies, params)
    )
    maxima = np.zeros(max(len(exog), len(endog), len(frequencies), len(params)))
    _fill_max_residuals(exog, endog, frequencies, params, maxima)
    return maxima


@lean_kernel
def _fill_max_residuals(exog: Array, endog: Array, frequencies: Array, params: Array, maxima: Array) -> None:
    for b in range(len(maxima)):
        exog_batch = b % len(exog)
        endog_batch = b % len(endog)
        frequency_batch = b % len(frequencies)
        param_batch = b % len(params)
        for i in range(exog.shape[1]):
            if frequencies[frequency_batch, i] > 0:
                fitted = compute_row_product(exog, exog_batch, i, params, param_batch, exog.shape[2])[0]
                maxima[b] = max(maxima[b], abs(endog[endog_batch, i] - fitted))


def merge_ranges(first: Array | None, second: Array | None) -> Array | None:
    """Return the smallest range that contains both; None if ``first`` is."""
    if first is None or second is None:
        return first
    return np.column_stack([np.minimum(first[:, 0], second[:, 0]), np.maximum(first[:, 1], second[:, 1])])
