"""The mean of g(r) for a normal coordinate r, where the curve g maps it to the data's units.

A curve is stored as its cumulative sum over `CELL_COUNT` equal cells from `GRID_START` to `GRID_STOP`.
Differences of that sum average over steps and kinks, which a quadrature rule with fixed nodes would miss.
"""

import numpy as np

from gmeest._jit import Array, inline_helper, kernel

GRID_START = -1.5
GRID_STOP = 2.5
CELL_COUNT = 4096
MIDPOINTS = GRID_START + (GRID_STOP - GRID_START) * (np.arange(CELL_COUNT) + 0.5) / CELL_COUNT
HALF_WIDTH = 6.0
_SLICE_COUNT = 30
_SLICE_WEIGHTS = np.exp(
    -0.5 * (2 * HALF_WIDTH * (np.arange(_SLICE_COUNT) + 0.5) / _SLICE_COUNT - HALF_WIDTH) ** 2
)
_SLICE_WEIGHTS /= _SLICE_WEIGHTS.sum()
# Sheppard's correction: even slices add a twelfth of their squared width to the variance.
_SLICE_WIDTH = 2 * HALF_WIDTH / _SLICE_COUNT / np.sqrt(1 + (2 * HALF_WIDTH / _SLICE_COUNT) ** 2 / 12)


def accumulate_curve(values: Array) -> Array:
    """Return the stored form of the curve that has ``values`` at `MIDPOINTS`."""
    return np.concatenate([[0.0], np.cumsum(values)])


def square_standardized_curve(curve: Array, mean: float, std: float) -> Array:
    """Return the curve of ((x - mean) / std) ** 2, given that of x."""
    return accumulate_curve(np.clip((np.diff(curve) - mean) / std, -1e100, 1e100) ** 2)


@inline_helper
def integrate_curve(curve: Array, mean: float, std: float) -> float:
    """Return the curve's mean under a normal distribution. The curve is constant beyond the grid."""
    cells_per_unit = CELL_COUNT / (GRID_STOP - GRID_START)
    width = max(std * cells_per_unit * _SLICE_WIDTH, 1.0)
    left = (mean - GRID_START) * cells_per_unit - 0.5 * _SLICE_COUNT * width
    total = 0.0
    previous_integral = 0.0
    for k in range(_SLICE_COUNT + 1):
        position = left + k * width
        cell = int(min(max(position, 0.0), CELL_COUNT - 1.0))
        integral = curve[cell] + (position - cell) * (curve[cell + 1] - curve[cell])
        if k:
            total += _SLICE_WEIGHTS[k - 1] * (integral - previous_integral)
        previous_integral = integral
    return total / width


@kernel
def integrate_curve_batch(curve: Array, means: Array, stds: Array) -> Array:
    """Apply `integrate_curve` to each pair of ``means`` and ``stds``."""
    integrals = np.empty(means.size)
    for k in range(means.size):
        integrals[k] = integrate_curve(curve, means[k], stds[k])
    return integrals
