"""Means and covariances of rows with missing and censored values, by the EM algorithm for a normal."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest._progress import track_progress
from gmeest.harmony.kernels.moves import Generator
from gmeest.harmony.kernels.normal import impute_rows

# The fraction added to each variance, so that an identity has a finite density.
VARIANCE_JITTER = 1e-8
# The limit on rows times EM cycles. It stops the slow convergence of a nearly singular fit.
_ROW_BUDGET = 1e6
_UNUSED_RNG = np.random.default_rng(0)


def iterate_with_progress(max_iterations: int, label: str, progress: bool) -> Iterable[int]:
    """Yield 1, 2, ..., ``max_iterations``, with a progress bar if the loop runs long."""
    return track_progress(range(1, max_iterations + 1), max_iterations, label, "step", progress)


@dataclass(frozen=True)
class Moments:
    """The mean and covariance of ``nobs`` observations."""

    mean: Array
    cov: Array
    nobs: float

    @classmethod
    def from_points(cls, points: Array, counts: Array, extra_scatter: Array | float = 0.0) -> "Moments":
        """Return the moments of weighted points, with ``extra_scatter`` added to their cross products."""
        nobs = float(counts.sum())
        mean = counts @ points / (nobs or 1.0)
        deviations = points - mean
        return cls(
            mean, (deviations.T @ (deviations * counts[:, None]) + extra_scatter) / (nobs or 1.0), nobs
        )

    def __add__(self, other: "Moments") -> "Moments":
        fraction = other.nobs / ((self.nobs + other.nobs) or 1.0)
        mean_difference = other.mean - self.mean
        cov = (
            (1 - fraction) * self.cov
            + fraction * other.cov
            + fraction * (1 - fraction) * np.outer(mean_difference, mean_difference)
        )
        return Moments(self.mean + fraction * mean_difference, cov, self.nobs + other.nobs)

    @property
    def std(self) -> Array:
        """The standard deviations, with 1 for a constant."""
        variance = np.diag(self.cov)
        return np.sqrt(np.where(variance > 1e-30, variance, 1.0))

    @property
    def mean_and_std(self) -> Array:
        """The means and standard deviations, of shape (2, variables)."""
        return np.array([self.mean, np.sqrt(np.diag(self.cov))])

    def rescale(self, units: Array) -> "Moments":
        """Return the moments of the variables divided by ``units``."""
        return Moments(self.mean / units, self.cov / np.outer(units, units), self.nobs)

    def compute_correlation(self) -> Array:
        """Return the correlation matrix, with `VARIANCE_JITTER` added to its diagonal."""
        correlation = self.cov / np.outer(self.std, self.std)
        np.fill_diagonal(correlation, 1.0 + VARIANCE_JITTER)
        return correlation

    def to_natural_params(self) -> tuple[Array, Array]:
        """Return b = Q mean and the precision matrix Q."""
        precision = np.linalg.inv(self.compute_correlation()) / np.outer(self.std, self.std)
        precision = 0.5 * (precision + precision.T)
        return to_kernel_array(precision @ self.mean), to_kernel_array(precision)


def impute_from_moments(
    moments: Moments, lower: Array, upper: Array, counts: Array, rng: Generator | None = None
) -> tuple[Array, Array, Array]:
    """Return the rows' conditional means, their variances, and the weighted sum of their covariances.

    With ``rng``, draws replace the means.
    """
    return impute_from_natural_params(moments.to_natural_params(), lower, upper, counts, rng)


def impute_from_natural_params(
    natural_params: tuple[Array, Array],
    lower: Array,
    upper: Array,
    counts: Array,
    rng: Generator | None = None,
) -> tuple[Array, Array, Array]:
    """Apply `impute_from_moments` to the normal distribution with parameters (b, Q)."""
    filled, variances = np.empty((2, *lower.shape))
    arrays = to_kernel_array(lower), to_kernel_array(upper), to_kernel_array(counts)
    covariance_sum = impute_rows(
        natural_params, *arrays, rng is not None, filled, variances, rng or _UNUSED_RNG
    )
    return filled, variances, covariance_sum


class IncompleteRows:
    """Rows whose coordinates are each observed, censored or missing, as their limits specify.

    ``constraints`` holds known identities, and ``previous_moments`` the moments of rows that are not stored.
    """

    def __init__(
        self,
        lower: Array,
        upper: Array,
        counts: Array,
        constraints: Array,
        previous_moments: Moments | None = None,
    ) -> None:
        self.is_incomplete: Array = np.asarray((lower < upper).any(axis=1))
        self.limits_and_counts = (
            lower[self.is_incomplete],
            upper[self.is_incomplete],
            counts[self.is_incomplete],
        )
        self.complete_moments = Moments.from_points(lower[~self.is_incomplete], counts[~self.is_incomplete])
        self.complete_moments = (
            self.complete_moments if previous_moments is None else previous_moments + self.complete_moments
        )
        self.nobs = self.complete_moments.nobs + float(self.limits_and_counts[2].sum())
        self.missing_information = 0.0
        if self.is_incomplete.any():
            self._start = self._compute_start(constraints)
            # With few complete rows the likelihood is unbounded, which a weak prior prevents.
            complete_nobs = self.nobs - self.limits_and_counts[2] @ (
                np.isinf(self.limits_and_counts[0]) & np.isinf(self.limits_and_counts[1])
            ).any(axis=1)
            self._prior_weight = max(1.0 - complete_nobs / (2.0 * lower.shape[1] + 2.0), 0.0) / self.nobs

    def _compute_start(self, constraints: Array) -> Moments:
        """Return each variable's marginal mean and variance, conditioned only on the identities."""
        lower, upper, counts = self.limits_and_counts
        observed = np.where(np.isinf(lower), upper, lower)
        weights = np.isfinite(observed) * counts[:, None]
        observed = np.where(np.isinf(observed), 0.0, observed)
        complete = self.complete_moments
        observed_nobs = self.complete_moments.nobs + weights.sum(axis=0)
        mean = (complete.nobs * complete.mean + (weights * observed).sum(axis=0)) / observed_nobs
        squares = complete.nobs * (np.diag(complete.cov) + (complete.mean - mean) ** 2)
        cov = np.diag((squares + (weights * (observed - mean) ** 2).sum(axis=0)) / observed_nobs)
        if len(constraints):
            projection = (
                cov
                @ constraints[:, :-1].T
                @ np.linalg.pinv(constraints[:, :-1] @ cov @ constraints[:, :-1].T)
            )
            mean = mean - projection @ (constraints[:, :-1] @ mean - constraints[:, -1])
            cov = cov - projection @ constraints[:, :-1] @ cov
        return Moments(mean, cov, self.nobs)

    def run_em_step(self, moments: Moments, rng: Generator | None = None) -> Moments:
        """Return the moments of the rows completed under ``moments``, by draws if ``rng`` is passed."""
        filled, _, covariance_sum = impute_from_moments(moments, *self.limits_and_counts, rng)
        pooled = self.complete_moments + Moments.from_points(
            filled, self.limits_and_counts[2], covariance_sum
        )
        return Moments(
            pooled.mean,
            (pooled.cov + self._prior_weight * self._start.cov) / (1 + self._prior_weight),
            self.nobs,
        )

    def estimate_moments(
        self,
        relative_tolerance: float = 0.02,
        progress: bool = False,
        project: Callable[[Moments], Moments] | None = None,
    ) -> Moments:
        """Return the maximum-likelihood moments, to ``relative_tolerance`` standard errors.

        Sets ``missing_information``, the largest fraction of missing information. Each pair of EM steps is
        extrapolated, as in SQUAREM (Varadhan and Roland, 2008). ``project`` restricts the result of each
        step.
        """
        if not self.is_incomplete.any():
            return self.complete_moments

        def run_step(moments: Moments) -> Moments:
            moments = self.run_em_step(moments)
            return moments if project is None else project(moments)

        current = run_step(self._start)
        max_length = 4.0
        # With many rows, a thousandth of a standard deviation is close enough.
        tolerance = max(np.clip(1e-3, *np.array([1.0, 5.0]) * relative_tolerance / np.sqrt(self.nobs)), 1e-4)
        for _ in iterate_with_progress(
            int(np.clip(_ROW_BUDGET / len(self.limits_and_counts[2]), 20, 200)), "EM cycles", progress
        ):
            first = run_step(current)
            second = run_step(first)
            whitening_matrix = np.linalg.inv(np.linalg.cholesky(second.compute_correlation())) / second.std
            path = [
                np.append(
                    whitening_matrix @ iterate.mean, whitening_matrix @ iterate.cov @ whitening_matrix.T
                )
                for iterate in (current, first, second)
            ]
            first_step = path[1] - path[0]
            second_step = path[2] - path[1]
            length = float(np.linalg.norm(first_step) / (np.linalg.norm(second_step - first_step) + 1e-300))
            self.missing_information = max(1.0 - 1.0 / max(length, 1.0), 0.5 * self.missing_information)
            if np.abs(second_step).max() * np.clip(length, 1.0, 100.0) < tolerance:
                return second
            if length > max_length:
                length = max_length
                max_length *= 2.0
            current = _extrapolate_steps(current, first, second, length, whitening_matrix)
        return current


def _extrapolate_steps(
    start: Moments, first: Moments, second: Moments, length: float, whitening_matrix: Array
) -> Moments:
    """Return the extrapolated moments, shortening the step until no variance falls by over three quarters."""
    while length > 1.05:
        coefficients = (1 - length) ** 2, 2 * length * (1 - length), length**2
        mean, cov = (
            coefficients[0] * a + coefficients[1] * b + coefficients[2] * c
            for a, b, c in ((start.mean, first.mean, second.mean), (start.cov, first.cov, second.cov))
        )
        if np.linalg.eigvalsh(whitening_matrix @ (cov - second.cov) @ whitening_matrix.T)[0] > -0.75:
            return Moments(mean, cov, start.nobs)
        length = 0.5 * (length + 1.0)
    return second
