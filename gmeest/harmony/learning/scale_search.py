"""The loss of an assignment of scales, approximated by regressions of each variable on the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit, logit

from gmeest._jit import Array, to_kernel_array
from gmeest.harmony.kernels import TWO_VALUED
from gmeest.harmony.kernels.curves import integrate_curve_batch
from gmeest.harmony.learning.calibration import CoordinateMarginal, calibrate_scale, smooth_shifts
from gmeest.harmony.learning.em import IncompleteRows, Moments, impute_from_moments
from gmeest.harmony.learning.normal_rows import compute_variance_jitter, select_independent_columns
from gmeest.harmony.variables.bounds import apply_scales
from gmeest.harmony.variables.scales import SCORE_HALF_WIDTH, restore_tail
from gmeest.harmony.variables.space import UNBOUNDED, Space

# Errors are relative to least squares. The excess over the allowed ratio is penalised further.
_ALLOWED_ERROR_RATIO = 1.05
_EXCESS_PENALTY = 4.0
# The total number of cells over all evaluations, which sets the number of rows used.
_CELL_BUDGET = 2.5e6
_GRID = np.linspace(0.0, 1.0, 48)


@dataclass(frozen=True)
class _ScaledColumn:
    """One variable on one scale, in the rows of the search.

    ``column`` is its standardised coordinate, with censored values at their conditional mean, which retains
    ``uncensored_fraction`` of the variance. Calibration would move the mean by ``shift``, and its tail
    stretch would move known values by ``tail_offsets``.
    """

    column: Array
    penalty: float = 0.0
    curve: Array | None = None
    mean: float = 0.0
    std: float = 1.0
    uncensored_fraction: float = 1.0
    shift: float = 0.0
    tail_offsets: Array | None = None


def select_available_scale(name: str, candidates: Mapping[str, Any]) -> str:
    """Return ``name`` if it is among the ``candidates``, and otherwise the first candidate."""
    return name if name in candidates else next(iter(candidates))


def subsample_rows(values: Array, row_count: int) -> tuple[Array, Array]:
    """Return row indices and sampling weights. Extreme rows dominate the errors, so all are kept."""
    extremity = np.nan_to_num(
        np.abs(values - np.nanmean(values, axis=0)) / (np.nanstd(values, axis=0) + 1e-300)
    )
    order = np.argsort(-extremity.max(axis=1), kind="stable")
    extreme_count = row_count // 4
    row_indices = np.append(
        order[:extreme_count],
        order[np.linspace(extreme_count, len(order) - 1, row_count - extreme_count).astype(int)],
    )
    return row_indices, np.where(
        np.arange(row_count) < extreme_count, 1.0, (len(order) - extreme_count) / (row_count - extreme_count)
    )


def _impute_censored(column: Array, counts: Array, censoring_limits: Array) -> tuple[Array, float]:
    """Return the coordinate with censored values at their normal mean, and the variance that this removes."""
    lower = np.where(column <= censoring_limits[0], -np.inf, np.minimum(column, censoring_limits[1]))[:, None]
    upper = np.where(column >= censoring_limits[1], np.inf, np.maximum(column, censoring_limits[0]))[:, None]
    # On the box, a scale is standard normal between -4 and 4.
    means, variances, _ = impute_from_moments(
        Moments(np.full(1, 0.5), np.full((1, 1), (0.5 / SCORE_HALF_WIDTH) ** 2), 1.0), lower, upper, counts
    )
    return means[:, 0], float(counts @ variances[:, 0] / max(counts.sum(), 1e-300))


def _compute_discriminant_log_odds(dummy: _ScaledColumn, fitted: Array, variance: float) -> Array:
    """Return a dummy's log odds under normal predictors, from its standardised regression on them."""
    middle = (1.0 - variance) * (0.5 - dummy.mean) / dummy.std
    return logit(dummy.mean) + (fitted - middle) / (dummy.std * variance)


class ScaleSearch:
    """Leave-one-out regressions of each variable on the rest, for any assignment of scales."""

    def __init__(
        self,
        space: Space,
        candidates: Mapping[int, Mapping[str, tuple[Any, float]]],
        values: Array,
        counts: Array,
    ) -> None:
        self.space = space
        self.columns = select_independent_columns(space)
        max_rows = max(
            int(_CELL_BUDGET / (12 * len(candidates) * self.columns.size)), 25 * self.columns.size, 500
        )
        missing_counts = np.isnan(values).sum(axis=1)
        if np.count_nonzero(missing_counts == 0) >= min(
            max(0.7 * len(values), 3 * self.columns.size), max_rows
        ):
            values = values[missing_counts == 0]
            counts = counts[missing_counts == 0]
        sampling_weights = np.ones(len(values))
        if len(values) > max_rows:
            row_indices, sampling_weights = subsample_rows(values[:, list(candidates)], max_rows)
            values = values[row_indices]
            counts = counts[row_indices]
        self._leverage_weights = np.minimum(counts, 1.0) * sampling_weights
        self.values = values
        self.counts = (counts := counts * sampling_weights)
        self.scaled_columns: dict[int, dict[str, _ScaledColumn]] = {i: {} for i in self.columns}
        self._add_scale("linear", space, dict.fromkeys(self.columns, 0.0))
        for name in ("scores", "log"):
            scaled = apply_scales(
                space,
                {
                    i: by_scale[select_available_scale(name, by_scale)][0]
                    for i, by_scale in candidates.items()
                },
            )
            if penalties := {i: by_scale[name][1] for i, by_scale in candidates.items() if name in by_scale}:
                self._add_scale(name, scaled, penalties)
        self._loss_cache: dict[tuple[str, ...], float] = {}
        self._is_scored: Array = space.groups[self.columns] < 0
        self._targets = np.nan_to_num(values[:, self.columns].T)
        self._weights: Array = ~np.isnan(values[:, self.columns].T) * counts
        self._least_squares_errors = self._compute_rmse(self._predict_each({}, is_bounded=False))

    def _add_scale(self, name: str, space: Space, penalties: Mapping[int, float]) -> None:
        coordinates = space.to_unit(self.values)
        censored_variances = np.zeros(len(space.names))
        for i in np.flatnonzero(np.isfinite(space.censoring_limits).any(axis=0)).tolist():
            is_observed = ~np.isnan(coordinates[:, i])
            coordinates[is_observed, i], censored_variances[i] = _impute_censored(
                coordinates[is_observed, i],
                self.counts[is_observed],
                space.map_to_box(space.censoring_limits)[:, i],
            )
        if (missing_mask := np.isnan(coordinates)).any():
            limits = np.where(missing_mask, -np.inf, coordinates), np.where(missing_mask, np.inf, coordinates)
            rows = IncompleteRows(*limits, self.counts, space.unit_identities)
            ones = np.ones(len(rows.limits_and_counts[2]))
            coordinates[rows.is_incomplete] = impute_from_moments(
                rows.estimate_moments(2.0), *rows.limits_and_counts[:2], ones, np.random.default_rng(0)
            )[0]
        probabilities = self.counts / self.counts.sum()
        for i, penalty in penalties.items():
            column = coordinates[:, i]
            mean = probabilities @ column
            std = np.sqrt(probabilities @ (column - mean) ** 2) or 1.0
            scaled_column = _ScaledColumn(
                (column - mean) / std, penalty, None, mean, std, std**2 / (std**2 + censored_variances[i])
            )
            self.scaled_columns[i][name] = (
                self._attach_curve(scaled_column, space, i) if i in space.scales else scaled_column
            )

    def _attach_curve(self, scaled_column: _ScaledColumn, space: Space, i: int) -> _ScaledColumn:
        """Return the column with its curve, calibrated as in the fit."""
        x = self.values[:, i]
        nobs = self.counts.sum()
        curve = space.get_curve(i)
        if scaled_column.uncensored_fraction < 1 or np.isnan(x).any():
            return replace(scaled_column, curve=curve)
        raw_moments = Moments.from_points(x[:, None], self.counts)
        tail_stretch = space.tail_stretch.copy()
        marginal = CoordinateMarginal(np.full(1, scaled_column.mean), np.ones(1), scaled_column.std)
        tail_stretch[:, i], shift, _, _ = calibrate_scale(
            space, i, marginal, raw_moments.mean[0], raw_moments.std[0], nobs
        )
        if tail_stretch[2, i] == 0:
            return replace(scaled_column, curve=curve, shift=shift / scaled_column.std)
        displacement = space.scales[i].transform(restore_tail(x, *tail_stretch[:, i])) - space.scales[
            i
        ].transform(x)
        curve = replace(space, tail_stretch=tail_stretch).tabulate_curve(i)
        tail_offsets = displacement / (space.width[i] * scaled_column.std)
        return replace(scaled_column, curve=curve, shift=shift / scaled_column.std, tail_offsets=tail_offsets)

    def _regress_each(self, scaled_columns: list[_ScaledColumn]) -> tuple[Array, Array, Array]:
        """Return each column's fitted values from the others, shaped as in `_predict_each`.

        Also returns the precision matrix and the residual variances.
        """
        z = np.array([scaled_column.column for scaled_column in scaled_columns])
        nobs = self.counts.sum()
        jitter = compute_variance_jitter(
            np.array([scaled_column.curve is None for scaled_column in scaled_columns]),
            nobs,
            self.columns.size,
        )
        precision = np.linalg.inv(z * (self.counts / nobs) @ z.T + np.diag(jitter))
        precision_products = precision @ z
        variance = 1.0 / np.diag(precision)
        leverage = (
            1.0 + np.einsum("ij,ij->j", precision_products, z) - precision_products**2 * variance[:, None]
        )
        leverage *= self._leverage_weights / nobs
        residuals = precision_products * variance[:, None]
        fitted = np.stack([z - residuals / np.maximum(1.0 - leverage, 0.05), z - residuals], axis=1)
        return fitted, precision, variance

    @cached_property
    def _odds_offsets(self) -> dict[int, Array]:
        """The change in each dummy's log odds when the other dummies are treated as discrete, not normal."""
        dummies = {
            i: entry["linear"] for i, entry in self.scaled_columns.items() if not self.space.is_continuous[i]
        }
        dummies = {i: entry for i, entry in dummies.items() if 0 < entry.mean < 1}
        min_probability = 0.5 / self.counts.sum()
        fitted, _, variances = self._regress_each(list(dummies.values()))
        return {
            i: logit(np.clip(entry.mean + entry.std * fitted[k], min_probability, 1.0 - min_probability))
            - _compute_discriminant_log_odds(entry, fitted[k], variances[k])
            for k, (i, entry) in enumerate(dummies.items())
        }

    def _predict_each(self, assignment: Mapping[int, str], is_bounded: bool = True) -> Array:
        """Return (variables, 2, rows) predictions in the data's units: leave-one-out and in-sample."""
        scaled_columns = [self.scaled_columns[i][assignment.get(i, "linear")] for i in self.columns]
        fitted, precision, variance = self._regress_each(scaled_columns)
        shifts = np.array([scaled_column.shift for scaled_column in scaled_columns])
        nobs = self.counts.sum()
        if (shifted := np.flatnonzero(shifts)).size:
            shifts[shifted] = smooth_shifts(shifts[shifted], precision[np.ix_(shifted, shifted)], nobs)
            fitted += (precision @ shifts * variance)[:, None, None]
        if stretched := [
            k for k, scaled_column in enumerate(scaled_columns) if scaled_column.tail_offsets is not None
        ]:
            slopes = (np.eye(len(scaled_columns)) - precision * variance[:, None])[:, stretched]
            fitted += (slopes @ np.array([scaled_columns[k].tail_offsets for k in stretched]))[:, None]
        for k, (i, scaled_column) in enumerate(zip(self.columns, scaled_columns, strict=True)):
            if (
                is_bounded
                and self.space.groups[i] == TWO_VALUED
                and variance[k] > 1e-3
                and 0 < scaled_column.mean < 1
            ):
                fitted[k] = expit(
                    _compute_discriminant_log_odds(scaled_column, fitted[k], variance[k])
                    + self._odds_offsets[i]
                )
                fitted[k] = self.space.box[0, i] + self.space.width[i] * fitted[k]
                continue
            if scaled_column.curve is None:
                raw_predictions = self.space.box[0, i] + self.space.width[i] * (
                    scaled_column.mean + scaled_column.std * fitted[k]
                )
                fitted[k] = np.clip(
                    raw_predictions, *(self.space.bounds[:, i] if is_bounded else UNBOUNDED[:, 0])
                )
                continue
            explained = np.clip(
                (1.0 - variance[k]) / scaled_column.uncensored_fraction,
                0.0,
                1.0 - 0.25 * min(variance[k], 1.0),
            )
            stretch = np.sqrt(explained / max(1.0 - variance[k], 1e-12) / scaled_column.uncensored_fraction)
            minimum = fitted[k].min()
            width = np.ptp(fitted[k]) * (1.0 + 1e-9) + 1e-12
            grid = minimum + _GRID * width
            stds = np.full(
                grid.size, scaled_column.std * np.sqrt((1.0 - explained) / scaled_column.uncensored_fraction)
            )
            means = integrate_curve_batch(
                scaled_column.curve,
                to_kernel_array(scaled_column.mean + scaled_column.std * stretch * grid),
                stds,
            )
            # On an even grid the cells need no search, which is most of what np.interp would cost.
            positions = (fitted[k] - minimum) * ((grid.size - 1) / width)
            cells = positions.astype(np.intp)
            fitted[k] = means[cells] + (positions - cells) * np.diff(means)[cells]
        return fitted

    def _compute_rmse(self, fitted: Array) -> Array:
        squares = np.einsum("ikj,ij->ki", (fitted - self._targets[:, None]) ** 2, self._weights)
        error_floor = 1e-4 * self.space.range_width[self.columns]
        return np.sqrt(squares / np.maximum(self._weights.sum(axis=1), 1e-300)) + error_floor

    def compute_losses(self, assignment: Mapping[int, str]) -> Array:
        """Return each variable's term of the loss."""
        ratios, in_sample_ratios = (
            self._compute_rmse(self._predict_each(assignment)) / self._least_squares_errors * self._is_scored
        )
        penalties = [self.scaled_columns[i][assignment.get(i, "linear")].penalty for i in self.columns]
        excess = np.maximum(np.maximum(ratios, in_sample_ratios - 0.05) - _ALLOWED_ERROR_RATIO, 0.0)
        return ratios + _EXCESS_PENALTY * excess * (1.0 + 10.0 * excess) + penalties

    def compute_total_loss(self, assignment: Mapping[int, str]) -> float:
        if (key := tuple(assignment.values())) not in self._loss_cache:
            self._loss_cache[key] = float(self.compute_losses(assignment).sum())
        return self._loss_cache[key]

    def run_coordinate_descent(self, assignment: dict[int, str], series_count: int) -> dict[int, str]:
        """Change one variable's scale at a time while the loss decreases."""
        for _ in range(4):
            previous = assignment
            for i in filter(previous.__contains__, range(series_count)):
                lags = range(i, len(self.space.names), series_count)
                assignment = min(
                    [
                        assignment,
                        *(assignment | dict.fromkeys(lags, name) for name in self.scaled_columns[i]),
                    ],
                    key=self.compute_total_loss,
                )
            if assignment == previous:
                break
        return assignment
