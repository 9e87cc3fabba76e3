"""Moves shared by all samplers: truncated exponential draws, and flips of discrete variables."""

import math

import numpy as np

from gmeest._jit import Array, inline_helper
from gmeest.harmony.kernels import CONTINUOUS, TWO_VALUED

Generator = np.random.Generator


@inline_helper
def draw_exponential(slope: float, low: float, high: float, rng: Generator) -> float:
    """Draw from the density proportional to exp(slope x) on [low, high], by inversion from the denser end."""
    rate = abs(slope)
    width = high - low
    if rate * width < 1e-12:
        return low + width * rng.random()
    distance = -math.log1p(rng.random() * math.expm1(-rate * width)) / rate
    return high - distance if slope > 0 else low + distance


@inline_helper
def integrate_exponential(left: float, right: float, width: float) -> float:
    """Return the integral of exp(h) over ``width``, where h is linear from ``left`` to ``right``."""
    difference = abs(left - right)
    return (
        width
        * math.exp(max(left, right))
        * (-math.expm1(-difference) / difference if difference > 1e-12 else 1.0)
    )


@inline_helper
def list_free_coordinates(
    groups: Array, lower: Array, upper: Array, free_indices: Array, cell_ranks: Array
) -> tuple[int, int]:
    """Write the free coordinates, continuous first, to ``free_indices`` and their ranks to ``cell_ranks``.

    Returns the number of continuous free coordinates and the number of all free coordinates.
    """
    free_count = 0
    continuous_count = 0
    for discrete in range(2):
        continuous_count = free_count
        rank = 0
        for i in range(groups.size):
            if lower[i] < upper[i]:
                if (groups[i] != CONTINUOUS) == (discrete == 1):
                    free_indices[free_count] = i
                    cell_ranks[free_count] = rank
                    free_count += 1
                rank += 1
    return continuous_count, free_count


@inline_helper
def _propose_level(
    groups: Array, values: Array, i: int, first: int, stop: int, is_greedy: bool, rng: Generator
) -> tuple[int, int]:
    """Return the two coordinates in ``first:stop`` whose flips change discrete variable ``i``; -1 is none.

    A two-valued variable flips alone. In a dummy set the active level changes to a random one, or to ``i`` if
    ``is_greedy``. The random proposal is symmetric.
    """
    if groups[i] == TWO_VALUED:
        return i, -1
    start = i
    while start > first and groups[start - 1] == groups[i]:
        start -= 1
    end = start
    active = end
    while end < stop and groups[end] == groups[i]:
        if values[end] > 0.5:
            active = end
        end += 1
    other = i if is_greedy else start + int(rng.random() * (end - start))
    return (active, other) if other != active else (-1, -1)


@inline_helper
def propose_flips(
    groups: Array,
    values: Array,
    i: int,
    first: int,
    stop: int,
    is_paired: bool,
    is_greedy: bool,
    rng: Generator,
) -> tuple[int, int, int, int]:
    """Propose to change variable ``i`` and, if ``is_paired``, a random other, for tied variables.

    Returns four coordinates to flip. There is no move if the first is -1.
    """
    old_level, new_level = _propose_level(groups, values, i, first, stop, is_greedy, rng)
    if not is_paired or old_level < 0:
        return old_level, new_level, -1, -1
    other = first + int(rng.random() * (stop - first))
    if other == i or (groups[other] == groups[i] and groups[i] != TWO_VALUED):
        return -1, -1, -1, -1
    other_old_level, other_new_level = _propose_level(groups, values, other, first, stop, False, rng)
    return (
        (old_level, new_level, other_old_level, other_new_level) if other_old_level >= 0 else (-1, -1, -1, -1)
    )


@inline_helper
def accept_move(harmony_change: float, temperature: float, rng: Generator) -> bool:
    """Return True with probability 1 / (1 + exp(-harmony_change / temperature))."""
    if temperature == 0.0:
        return harmony_change > 1e-10
    return rng.random() * (1.0 + math.exp(-harmony_change / temperature)) < 1.0
