"""Calibration of the beliefs to the data's means, standard deviations and boundary masses."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from gmeest._jit import Array, to_kernel_array
from gmeest.harmony.kernels.curves import integrate_curve_batch, square_standardized_curve
from gmeest.harmony.variables.space import Space

# The logarithm of the largest factor by which a tail is stretched or shrunk.
_MAX_LOG_STRETCH = 3.0


def _find_root(compute_residual: Callable[[float], float], radius: float) -> float:
    """Return the root of an increasing function within ``radius`` of 0, by damped Newton steps."""
    current = 0.0
    for _ in range(20):
        residual = compute_residual(current)
        step = (
            -1e-3
            * residual
            / max(compute_residual(current + 1e-3) - residual, 1e-12 * abs(residual) + 1e-300)
        )
        previous = current
        current = min(max(current + min(max(step, -0.2 * radius), 0.2 * radius), -radius), radius)
        if abs(current - previous) < 1e-5:
            break
    return current


def compute_std_tolerance(nobs: float) -> float:
    """Return the relative error allowed in a standard deviation: about the influence of one row."""
    return max(0.01, 3.0 / nobs)


@dataclass(frozen=True)
class CoordinateMarginal:
    """A coordinate's marginal: a mixture of normals with means ``centers`` and a common ``std``."""

    centers: Array
    probabilities: Array
    std: float

    def merge_centers(self) -> "CoordinateMarginal":
        """Return an approximation with at most 200 centers."""
        if self.centers.size <= 200:
            return self
        bins = ((self.centers - self.centers.min()) * (199 / (np.ptp(self.centers) or 1.0))).astype(int)
        totals = np.bincount(bins, self.probabilities * self.centers)
        probabilities = np.bincount(bins, self.probabilities)
        return CoordinateMarginal(
            totals[probabilities > 0] / probabilities[probabilities > 0],
            probabilities[probabilities > 0],
            self.std,
        )

    def integrate(self, curve: Array, offset: float, stretch: float) -> float:
        """Return the mean of ``curve`` at ``offset + stretch r``."""
        stds = np.full(self.centers.size, stretch * self.std)
        return float(
            self.probabilities
            @ integrate_curve_batch(curve, to_kernel_array(offset + stretch * self.centers), stds)
        )


def _match_mean(
    space: Space, i: int, curve: Array, marginal: CoordinateMarginal, mean: float
) -> tuple[float, float]:
    """Return a and b such that a + b r gives variable ``i`` its ``mean`` and its boundary mass."""
    offset = 0.0
    stretch = 1.0
    if np.count_nonzero(space.boundary_masses[:, i]) == 1:
        end = int(space.boundary_masses[:, i].argmax())
        censoring_limit = space.map_to_box(space.censoring_limits)[end, i]
        side = 1 - 2 * end
        mass = space.boundary_masses[end, i]
        distances = censoring_limit - marginal.centers
        shift = _find_root(
            lambda shift: (
                side * (mass - marginal.probabilities @ ndtr(side * (distances - shift) / marginal.std))
            ),
            0.04,
        )
        stretch += _find_root(
            lambda extra_stretch: (
                side
                * (
                    marginal.integrate(
                        curve, shift + extra_stretch * (shift - censoring_limit), 1.0 + extra_stretch
                    )
                    - mean
                )
            ),
            0.4,
        )
        offset = censoring_limit + stretch * (shift - censoring_limit)
    return offset + _find_root(
        lambda shift: marginal.integrate(curve, offset + shift, stretch) - mean, 0.3
    ), stretch


def calibrate_scale(
    space: Space, i: int, marginal: CoordinateMarginal, mean: float, std: float, nobs: float
) -> tuple[Array, float, float, float]:
    """Return variable ``i``'s `Space.tail_stretch`, a and b for its coordinate a + b r, and the std error.

    Data are not exactly normal on their scale. A few extreme values determine a skewed variable's standard
    deviation, so the tail is adjusted and the bulk is not.
    """
    marginal = marginal.merge_centers()
    tail_stretch = np.zeros_like(space.tail_stretch)

    def evaluate_stretch(log_length: float) -> tuple[Array, float, float, float]:
        tail_stretch[2, i] = np.expm1(log_length)
        curve = (
            replace(space, tail_stretch=tail_stretch).tabulate_curve(i) if log_length else space.get_curve(i)
        )
        offset, stretch = _match_mean(space, i, curve, marginal, mean)
        error = (
            np.sqrt(
                max(marginal.integrate(square_standardized_curve(curve, mean, std), offset, stretch), 0.0)
            )
            - 1.0
        )
        return tail_stretch[:, i].copy(), offset, stretch, error

    best = evaluate_stretch(0.0)
    tail_lengths = np.abs(space.observed_range[:, i] - mean) * (space.boundary_masses[:, i] == 0)
    if abs(best[3]) <= compute_std_tolerance(nobs) or not tail_lengths.any():
        return best
    end = int(tail_lengths.argmax())
    target_error = np.sign(best[3]) * compute_std_tolerance(nobs)
    start = mean + (2 * end - 1) * min(std, 0.5 * tail_lengths[end])
    tail_stretch[:2, i] = (
        start,
        (min, max)[end](space.observed_range[end, i], space.column_from_unit(i, np.full(1, end))[0]),
    )
    previous = (0.0, best[3] - target_error)
    log_stretch = -1.5 * np.log1p(best[3] - target_error)
    for _ in range(8):  # secant steps
        trial = evaluate_stretch(
            log_stretch := float(np.clip(log_stretch, -_MAX_LOG_STRETCH, _MAX_LOG_STRETCH))
        )
        best = trial if abs(trial[3]) < abs(best[3]) else best
        residual = trial[3] - target_error
        if abs(residual) < 0.002 or log_stretch == previous[0]:
            break
        slope = max((residual - previous[1]) / (log_stretch - previous[0]), 0.05)
        previous = (log_stretch, residual)
        log_stretch = log_stretch - residual / slope
    return best


def smooth_shifts(shifts: Array, precision: Array, nobs: float) -> Array:
    """Smooth the shifts of standardised means, changing each by under half a standard error.

    Between nearly collinear variables, a small difference in shifts would distort the relation.
    """
    smoothed = np.linalg.solve(0.97 * np.eye(shifts.size) + 0.03 * precision, shifts)
    max_change = min(0.4 / np.sqrt(nobs), max(0.02, compute_std_tolerance(nobs)))
    return shifts + np.clip(smoothed - shifts, -max_change, max_change)
