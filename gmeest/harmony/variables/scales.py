"""Nonlinear scales: increasing maps from a variable's units to those in which it is modelled as normal."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from gmeest._jit import Array

# Normal scores are modelled on a box of this half-width.
SCORE_HALF_WIDTH = 4.0
# The length of a tail beyond the last score, in standard deviations.
_TAIL_LENGTH = 2.0


@dataclass(frozen=True)
class Logarithm:
    """t = ln(x + shift), continued by its tangent where x + shift is below ``tangent_below``."""

    shift: float
    tangent_below: float
    name = "log"

    def transform(self, x: Array) -> Array:
        x = x + self.shift
        return np.log(np.maximum(x, self.tangent_below)) + np.minimum(x / self.tangent_below - 1.0, 0.0)

    def invert(self, t: Array) -> Array:
        return np.exp(np.minimum(t, 700.0)) - self.shift


@dataclass(frozen=True)
class NormalScores:
    """Linear interpolation through the knots (``values``, ``scores``), with linear extrapolation.

    A repeated value is a flat segment, and maps to the score at the segment's midpoint.
    """

    values: Array
    scores: Array
    name = "scores"

    @cached_property
    def _distinct_knots(self) -> tuple[Array, Array]:
        values, first_indices, counts = np.unique(self.values, return_index=True, return_counts=True)
        return values, 0.5 * (self.scores[first_indices] + self.scores[first_indices + counts - 1])

    def transform(self, x: Array) -> Array:
        return _interpolate_linearly(x, *self._distinct_knots)

    def invert(self, t: Array) -> Array:
        return _interpolate_linearly(t, self.scores, self.values)


Scale = Logarithm | NormalScores


def _interpolate_linearly(points: Array, x: Array, y: Array) -> Array:
    below = np.minimum(points - x[0], 0.0)
    above = np.maximum(points - x[-1], 0.0)
    return (
        np.interp(points, x, y)
        + below * ((y[1] - y[0]) / (x[1] - x[0]))
        + above * ((y[-1] - y[-2]) / (x[-1] - x[-2]))
    )


def stretch_tail(x: Array, start: float, end: float, stretch: float) -> Array:
    """Lengthen the segment from ``start`` to ``end`` by the fraction ``stretch``; shift what is beyond."""
    return x + stretch * (np.clip(x, min(start, end), max(start, end)) - start) if stretch else x


def restore_tail(x: Array, start: float, end: float, stretch: float) -> Array:
    """Invert `stretch_tail`."""
    return stretch_tail(x, start, end + stretch * (end - start), -stretch / (1.0 + stretch))


def fit_normal_scores(values: Array, counts: Array, has_mass: Array, bounds: Array) -> NormalScores:
    """Fit the scale on which sorted distinct ``values``, with frequencies ``counts``, are standard normal.

    Knots are evenly spaced in the scores, so the scale is smooth and does not store the data. Frequent values
    are knots too. A boundary mass has the score of its inner edge.
    """
    total = counts.sum()
    cumulative_counts = np.cumsum(counts)
    inset = np.minimum(0.5 * counts, 0.5)
    ranks = np.column_stack([cumulative_counts - counts + inset, cumulative_counts - inset])
    if has_mass[0]:
        ranks[0] = cumulative_counts[0]
    if has_mass[1]:
        ranks[-1] = cumulative_counts[-2]
    score_ranges = ndtri(np.clip(ranks / total, 1e-7, 1 - 1e-7))
    is_repeated = (counts >= max(3.0, 0.005 * total)) & (score_ranges[:, 0] < score_ranges[:, 1])
    grid = np.linspace(score_ranges[0, 0], score_ranges[-1, 1], int(np.clip(2 * np.sqrt(total), 4, 100)))
    scores = np.unique(np.append(grid, score_ranges[is_repeated]))
    knots = np.maximum.accumulate(np.interp(scores, score_ranges.ravel(), np.repeat(values, 2)))
    lower_tail = _extend_upper_tail(-knots[::-1], -scores[::-1], -bounds[0], has_mass[0])
    upper_tail = _extend_upper_tail(knots, scores, bounds[1], has_mass[1])
    return NormalScores(
        np.concatenate([-lower_tail[0, ::-1], knots, upper_tail[0]]),
        np.concatenate([-lower_tail[1, ::-1], scores, upper_tail[1]]),
    )


def _extend_upper_tail(values: Array, scores: Array, bound: float, has_mass: bool) -> Array:
    """Return knots above the last one, as a row of values and a row of scores.

    The tail keeps the slope of the last 1.5 scores up to ``bound``, and has at least the overall slope
    beyond.
    """
    overall_slope = (values[-1] - values[0]) / (scores[-1] - scores[0])
    slope = max((values[-1] - np.interp(scores[-1] - 1.5, scores, values)) / 1.5, 0.2 * overall_slope)
    if has_mass or bound == values[-1]:
        return np.array([[values[-1] + overall_slope], [scores[-1] + 1.0]])
    end = min(values[-1] + _TAIL_LENGTH * slope, bound)
    return np.array(
        [[end, end + max(slope, overall_slope)], [scores[-1] + _TAIL_LENGTH, scores[-1] + _TAIL_LENGTH + 1.0]]
    )


def choose_log_shift(values: Array, counts: Array) -> float:
    """Return the c that makes the normal probability plot of ln(x + c) straightest, with zeros censored."""
    ranks = np.cumsum(counts) - 0.5 * counts
    ranks[0] = counts[0]
    scores = ndtri(ranks / counts.sum())
    weights = np.sqrt(counts)
    weights[0] = np.sqrt(counts[1:].sum())

    def compute_residual_sum(shift: float) -> float:
        t = np.log(values + shift)
        slope, intercept = np.polyfit(scores, t, 1, w=weights)
        return float(np.sum((weights * ((t - intercept) / slope - scores)) ** 2))

    return float(min(np.median(values[1:]) * np.geomspace(0.03, 30, 13), key=compute_residual_sum))
