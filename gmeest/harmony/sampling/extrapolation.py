"""The translation of a row's density when a known value lies outside the observed range.

Scales are fitted inside the range, and the relation on them can diverge outside it: a logged variable is
exponential in a linear one. The prediction therefore starts from that at the edge of the range, and takes the
shorter of two steps, one on the scales and one along the least-squares line in the data's units. If either
relation has a high R-squared, the prediction follows that one instead.
"""

from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.harmony.kernels.curves import GRID_START, GRID_STOP, HALF_WIDTH, integrate_curve_batch
from gmeest.harmony.learning.em import Moments, impute_from_moments, impute_from_natural_params
from gmeest.harmony.variables.space import Space

# The R-squared from which a line, a mild relation on the scales and a steep one are followed.
_MIN_LINE_R2 = 0.25
_MIN_MILD_R2 = 0.6
_MIN_STEEP_R2 = 0.97
# A relation is followed in full once it also explains this fraction of the remaining variance.
_RAMP_FRACTION = 0.6
# The standard deviations by which a mean may exceed a bound. Truncation also shifts correlated variables.
_MAX_BOUND_VIOLATION = 2.0
# Beyond this many standard deviations from its mean, a linear variable's range depends on a few rows.
_OUTLIER_DISTANCE = 3.0
# The eigenvalue of the correlations below which a relation is an identity.
_IDENTITY_EIGENVALUE = 1e-4
_BISECTION_COUNT = 18
_BATCH_CELLS = 300_000


@dataclass(frozen=True)
class Extrapolation:
    """The data's moments on the unit box and in the data's units."""

    unit_moments: Moments
    raw_moments: Moments

    def _clip_to_range(self, space: Space, values: Array) -> Array:
        """Clip values to the observed range, which excludes a linear variable's outliers."""
        bulk = self.raw_moments.mean + np.outer(
            [-_OUTLIER_DISTANCE, _OUTLIER_DISTANCE], self.raw_moments.mean_and_std[1]
        )
        endpoints = np.where(space.is_linear, np.clip(space.observed_range, *bulk), space.observed_range)
        return np.where(space.is_continuous, np.clip(values, *endpoints), values)

    def is_outside_range(self, space: Space, values: Array) -> Array:
        """Return the mask of the rows with a value outside that range."""
        return (np.abs(values - self._clip_to_range(space, values)) > 0).any(axis=1)

    def _find_edge(
        self, space: Space, values: Array, coordinates: Array, is_free: Array
    ) -> tuple[Array, Array]:
        """Return where each row leaves the observed range, in the data's units and as coordinates.

        Clipping only the outlying values would break a close relation among the known ones, which shrinking
        all towards their means would keep. The edge is the combination with the least Mahalanobis distance.
        """
        clipped = self._clip_to_range(space, values)
        clipped_coordinates = space.to_unit(clipped)
        deviations = coordinates - self.unit_moments.mean
        is_outside = np.abs(coordinates - clipped_coordinates) > 0
        shrinkage = np.divide(
            clipped_coordinates - self.unit_moments.mean,
            deviations,
            out=np.ones(values.shape),
            where=is_outside,
        )
        shrunk = self.unit_moments.mean + np.clip(shrinkage.min(axis=1, keepdims=True), 0.0, 1.0) * deviations
        inward = np.where(space.is_continuous & ~is_free, shrunk - clipped_coordinates, 0.0)
        precision = self.unit_moments.to_natural_params()[1]
        step, inward_step = (
            _regress_step(precision, np.nan_to_num(part), is_free)[0]
            for part in (coordinates - clipped_coordinates, inward)
        )
        inward_gradient = inward_step @ precision
        fraction = np.sum(inward_gradient * step, axis=1) / (
            np.abs(np.sum(inward_gradient * inward_step, axis=1)) + 1e-300
        )
        edge = clipped_coordinates + np.clip(fraction, 0.0, 1.0)[:, None] * inward
        return clipped + (space.from_unit(edge) - space.from_unit(clipped_coordinates)), edge

    def _project_onto_identities(self, shifts: Array, is_free: Array, space: Space) -> Array:
        """Return the nearest shifts that keep the identities on the scales, such as that of x and ln x."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.unit_moments.compute_correlation())
        null_space = eigenvectors[:, eigenvalues < _IDENTITY_EIGENVALUE]
        null_space = null_space * ((np.sum(null_space**2, axis=1) > 0.01) & space.is_continuous)[:, None]
        if not null_space.any():
            return shifts
        # Changes to a shift are penalised, more so on a nonlinear scale, where it prevents divergence.
        penalty = np.diag(np.where(space.is_linear, 1.0, 100.0))
        precision = np.block([[penalty + 1e6 * null_space @ null_space.T, -penalty], [-penalty, penalty]])
        augmented = (
            np.hstack([np.zeros(shifts.shape), shifts / self.unit_moments.std]),
            np.hstack([is_free, is_free & False]),
        )
        return _regress_step(precision, *augmented)[0][:, : len(penalty)] * self.unit_moments.std

    def compute_shifts(self, space: Space, precision: Array, values: Array) -> Array:
        """Return the shift of each free coordinate in each row, for a density with this ``precision``."""
        shifts = np.zeros(values.shape)
        if space.scales and not space.is_boxed:
            outside_indices = np.flatnonzero(self.is_outside_range(space, values))
            batch_size = _BATCH_CELLS // values.shape[1]
            for start in range(0, outside_indices.size, batch_size):
                actual_step, scale_step, _ = self.compute_steps(
                    space, precision, values[row_indices := outside_indices[start : start + batch_size]]
                )
                shifts[row_indices] = actual_step - scale_step
        return shifts

    def compute_steps(self, space: Space, precision: Array, values: Array) -> tuple[Array, Array, Array]:
        """Return the continuous coordinates' steps from the edge: as taken, and as implied by the scales.

        Also returns the known values at the edge. A censored value's coordinate is free, but takes no step.
        """
        lower, upper = space.compute_normal_limits(values)
        coordinates = space.to_unit(values)
        is_free = (lower < upper) & space.is_continuous
        is_requested = np.isnan(values) & space.is_continuous
        edge, edge_coordinates = self._find_edge(space, values, coordinates, is_free)
        step = np.nan_to_num(coordinates - edge_coordinates)
        scale_step, scale_r2 = _regress_step(precision, step, is_free)
        raw_precision = self.raw_moments.rescale(space.range_width).to_natural_params()[1]
        raw_line_step, line_r2 = _regress_step(
            raw_precision, np.nan_to_num(values - edge) / space.range_width, is_requested
        )
        raw_line_step *= space.range_width
        start, variances, _ = impute_from_moments(
            self.unit_moments, lower - step, upper - step, np.ones(len(values))
        )
        line_step = raw_line_step / space.width
        std = np.sqrt(variances)
        for i in space.scales:
            row_mask = is_requested[:, i]
            line_step[row_mask, i] = _solve_step(
                space, i, start[row_mask, i], std[row_mask, i], raw_line_step[row_mask, i]
            )

        actual_step = np.clip(scale_step, np.minimum(line_step, 0.0), np.maximum(line_step, 0.0))
        # A line crosses a bound that a curve only approaches, so towards a bound it must fit better than the
        # curve.
        is_bounded = np.isfinite(np.where(raw_line_step < 0, *space.bounds)) & ~space.is_linear
        actual_step += _compute_blend_weight(line_r2, np.maximum(scale_r2 * is_bounded, _MIN_LINE_R2)) * (
            line_step - actual_step
        )
        required_r2 = _compute_required_r2(space, step / self.unit_moments.std, line_r2)
        actual_step += _compute_blend_weight(scale_r2, required_r2) * (scale_step - actual_step)
        actual_step = scale_step + self._project_onto_identities(
            actual_step - scale_step, is_requested, space
        )
        min_step = space.truncation_bounds[0] - _MAX_BOUND_VIOLATION * std - start
        max_step = space.truncation_bounds[1] + _MAX_BOUND_VIOLATION * std - start
        return (
            np.clip(actual_step, np.minimum(min_step, 0.0), np.maximum(max_step, 0.0)) * is_requested,
            scale_step * is_free,
            edge,
        )


def _regress_step(precision: Array, step: Array, is_free: Array) -> tuple[Array, Array]:
    """Return the change in the free coordinates' normal means when the others move by ``step``.

    Also returns each one's squared partial correlation with the direction of the step.
    """
    limits = np.where(is_free, -np.inf, step), np.where(is_free, np.inf, step)
    responses, variances, _ = impute_from_natural_params(
        (np.zeros(len(precision)), precision), *limits, np.ones(len(step))
    )
    distance = np.abs(np.sum(responses @ precision * responses, axis=1, keepdims=True))
    return responses, responses**2 / (responses**2 + variances * distance + 1e-300)


def _compute_required_r2(space: Space, step: Array, line_r2: Array) -> Array:
    """Return the R-squared from which the relation on the scales is followed, by row and variable.

    Known variables are weighted by their part of the step. Lines, logarithms and power laws are mild.
    Exponentials, and the tails of normal scores, must also halve the line's residual variance.
    """
    is_logged = np.array([i in space.scales and space.scales[i].name == "log" for i in range(step.shape[1])])
    is_mild = np.outer(is_logged, is_logged | space.is_linear) | np.outer(space.is_linear, space.is_linear)
    mild_fraction = step**2 @ is_mild / (np.sum(step**2, axis=1, keepdims=True) + 1e-300)
    return mild_fraction * _MIN_MILD_R2 + (1.0 - mild_fraction) * np.maximum(
        0.5 + 0.5 * line_r2, _MIN_STEEP_R2
    )


def _compute_blend_weight(r2: Array, required_r2: Array | float) -> Array:
    return np.clip((r2 - required_r2) / (_RAMP_FRACTION * (1.0 - required_r2) + 1e-12), 0.0, 1.0)


def _solve_step(space: Space, i: int, start: Array, std: Array, change: Array) -> Array:
    """Return the step of a normal coordinate that changes the mean of variable ``i`` by ``change``."""
    curve = space.get_curve(i)
    start = to_kernel_array(start)
    target = integrate_curve_batch(curve, start, std) + change
    search_range = np.array(
        [np.minimum(GRID_START + HALF_WIDTH * std, start), np.maximum(GRID_STOP - HALF_WIDTH * std, start)]
    )
    low = np.where(change < 0, search_range[0], start)
    high = np.where(change > 0, search_range[1], start)
    for _ in range(_BISECTION_COUNT):
        is_below_target = integrate_curve_batch(curve, middle := 0.5 * (low + high), std) < target
        low = np.where(is_below_target, middle, low)
        high = np.where(is_below_target, high, middle)
    solution = 0.5 * (low + high)
    is_beyond_grid = (low == search_range[0]) | (high == search_range[1])
    is_beyond_grid &= (space.bounds[0, i] < target) & (target < space.bounds[1, i]) & (change != 0)
    # Beyond its grid a scale is linear or exponential, so the ratio of median to mean is constant.
    ratio = space.column_from_unit(i, solution[is_beyond_grid]) / integrate_curve_batch(
        curve, solution[is_beyond_grid], std[is_beyond_grid]
    )
    solution[is_beyond_grid] = space.column_to_unit(i, target[is_beyond_grid] * ratio)
    return solution - start
