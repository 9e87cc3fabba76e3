"""The heat bath for a quadratic harmony, U = b'r - r'Qr/2. Its model is ``(b, Q)``.

A sweep updates each coordinate and then each of a set of Q-conjugate directions. Away from the bounds the
second pass is an independent draw at any correlation. The first pass keeps the chain mixing near the bounds.
"""

import math
from typing import Any

import numpy as np

from gmeest._jit import Array, inline_helper, kernel
from gmeest.harmony.kernels.moves import (
    Generator,
    accept_move,
    draw_exponential,
    integrate_exponential,
    list_free_coordinates,
    propose_flips,
)

Flips = tuple[int, int, int, int]
# Below this curvature the bounds, not Q, set the variance along a direction (a uniform's precision is 12).
_MIN_CURVATURE = 4.0
# Rows of the workspace, which holds one chain's free coordinates.
_POINT = 0
_GRADIENT = 1
_LOW = 2
_HIGH = 3
_CURVATURE = 4


@inline_helper
def draw_quadratic(a: float, b: float, low: float, high: float, rng: Generator) -> float:
    """Draw from exp(a x^2 + b x) on [low, high], by rejection with an acceptance rate of at least 1/3."""
    width = high - low
    if a * width * width < -1.0:
        mode = -0.5 * b / a
        scale = math.sqrt(-0.5 / a)
        tail_distance = max(low - mode, mode - high) / scale
        while tail_distance < 0.3:
            x = mode + scale * rng.standard_normal()
            if low <= x <= high:
                return x
        rate = 0.5 * (
            tail_distance + math.sqrt(tail_distance * tail_distance + 4.0)
        )  # the best exponential over a normal tail
        while True:
            distance = draw_exponential(-rate, 0.0, width / scale, rng)
            if rng.random() < math.exp(-0.5 * (distance - 1.0 / rate) ** 2):
                return low + scale * distance if mode < low else high - scale * distance
    # An exponential envelope: the middle tangent if concave, the chord (two, around a vertex) if convex.
    split = high
    left_probability = 1.0
    if a * width * width > 1.0 and low < -0.5 * b / a < high:
        split = -0.5 * b / a
        left = a * (split - low) ** 2
        right = a * (high - split) ** 2
        max_height = max(left, right)
        mass = integrate_exponential(left - max_height, -max_height, split - low)
        left_probability = mass / (
            mass + integrate_exponential(-max_height, right - max_height, high - split)
        )
    while True:
        start, end = (
            (low, split) if left_probability == 1.0 or rng.random() < left_probability else (split, high)
        )
        x = draw_exponential(b + a * (start + end), start, end, rng)
        log_ratio = a * (x - start) * (x - end) if a > 0 else a * (x - 0.5 * (start + end)) ** 2
        uniform_draw = rng.random()
        if uniform_draw < 1.0 + log_ratio or uniform_draw < math.exp(log_ratio):
            return x


@inline_helper
def maximize_quadratic(a: float, b: float, low: float, high: float) -> float:
    """Return the maximiser of a x^2 + b x on [low, high], which contains 0. Ties go to 0."""
    if a < 0:
        return min(max(-0.5 * b / a, low), high)
    at_low = (a * low + b) * low
    at_high = (a * high + b) * high
    if max(at_low, at_high) <= 0:
        return 0.0
    return low if at_low > at_high else high


@inline_helper
def _conjugate_directions(
    directions: Array,
    gradient_changes: Array,
    workspace: Array,
    continuous_count: int,
    free_count: int,
    is_at_bound: Array,
) -> None:
    """Set ``directions[1]`` to conjugate directions d by Gram-Schmidt, and ``gradient_changes[1]`` to Q d.

    Direction j changes coordinate j and the earlier continuous coordinates that are not at a bound. For a
    discrete j it therefore moves them to their new conditional mean.
    """
    for j in range(free_count):
        for i in range(free_count):
            directions[1, j, i] = 1.0 if i == j else 0.0
            gradient_changes[1, j, i] = gradient_changes[0, j, i]
        for p in range(min(j, continuous_count)):
            if workspace[_CURVATURE, p] > _MIN_CURVATURE and not is_at_bound[p]:
                projection = gradient_changes[1, p, j] / workspace[_CURVATURE, p]
                for i in range(p + 1):
                    directions[1, j, i] -= projection * directions[1, p, i]
                for i in range(free_count):
                    gradient_changes[1, j, i] -= projection * gradient_changes[1, p, i]
        curvature = 0.0
        for i in range(j + 1):
            curvature += directions[1, j, i] * gradient_changes[1, j, i]
        workspace[_CURVATURE, j] = curvature


@inline_helper
def _sample_direction(
    directions: Array,
    gradient_changes: Array,
    workspace: Array,
    direction_type: int,
    j: int,
    free_count: int,
    temperature: float,
    rng: Generator,
) -> float:
    """Redraw the point along direction ``j``, and return the step length. Type 0 is the coordinate axis."""
    first = np.uint64(j if direction_type == 0 else 0)  # unsigned indices let the loops vectorise
    stop = np.uint64(j + 1)
    curvature = gradient_changes[0, j, j] if direction_type == 0 else workspace[_CURVATURE, j]
    slope = 0.0
    for i in range(first, stop):
        slope += directions[direction_type, j, i] * workspace[_GRADIENT, i]
    step = 0.0
    violation_count = 1
    if temperature > 0 and curvature > _MIN_CURVATURE * temperature:
        # Try the untruncated normal first: it is mostly inside, and that is cheaper to check than to solve.
        step = slope / curvature + math.sqrt(temperature / curvature) * rng.standard_normal()
        violation_count = 0
        for i in range(first, stop):
            x = workspace[_POINT, i] + step * directions[direction_type, j, i]
            violation_count += (x < workspace[_LOW, i]) | (x > workspace[_HIGH, i])
    if violation_count:
        low = -math.inf
        high = math.inf
        for i in range(first, stop):
            if directions[direction_type, j, i] != 0.0:
                scale = 1.0 / directions[direction_type, j, i]
                step_to_lower = (workspace[_LOW, i] - workspace[_POINT, i]) * scale
                step_to_upper = (workspace[_HIGH, i] - workspace[_POINT, i]) * scale
                low = max(low, min(step_to_lower, step_to_upper))
                high = min(high, max(step_to_lower, step_to_upper))
        if not low < high:
            return 0.0
        if temperature > 0:
            step = draw_quadratic(-0.5 * curvature / temperature, slope / temperature, low, high, rng)
        else:
            step = maximize_quadratic(-0.5 * curvature, slope, low, high)
    for i in range(first, stop):
        workspace[_POINT, i] = min(
            max(workspace[_POINT, i] + step * directions[direction_type, j, i], workspace[_LOW, i]),
            workspace[_HIGH, i],
        )
    for k in range(free_count):
        workspace[_GRADIENT, k] -= step * gradient_changes[direction_type, j, k]
    return abs(step)


@inline_helper
def _sum_flipped_rows(table: Array, direction_type: int, flips: Flips, signs: Any, i: int) -> float:
    """Return entry ``i`` of the signed sum of the flipped coordinates' rows."""
    total = signs[0] * table[direction_type, flips[0], i] + signs[1] * table[direction_type, flips[1], i]
    return (
        total + signs[2] * table[direction_type, flips[2], i] + signs[3] * table[direction_type, flips[3], i]
    )


@inline_helper
def _get_flip_sign(workspace: Array, j: int) -> float:
    return 1.0 - 2.0 * workspace[_POINT, j] if j >= 0 else 0.0


@inline_helper
def _attempt_flips(
    directions: Array,
    gradient_changes: Array,
    workspace: Array,
    direction_type: int,
    flips: Flips,
    free_count: int,
    temperature: float,
    rng: Generator,
) -> float:
    """Propose to flip the coordinates in ``flips`` (-1 is none). Return 1 if accepted, and else 0."""
    signs = (
        _get_flip_sign(workspace, flips[0]),
        _get_flip_sign(workspace, flips[1]),
        _get_flip_sign(workspace, flips[2]),
        _get_flip_sign(workspace, flips[3]),
    )
    flips = (flips[0], max(flips[1], 0), max(flips[2], 0), max(flips[3], 0))
    harmony_change = 0.0
    for i in range(free_count):
        step = _sum_flipped_rows(directions, direction_type, flips, signs, i)
        if step != 0.0:
            if not workspace[_LOW, i] <= workspace[_POINT, i] + step <= workspace[_HIGH, i]:
                return 0.0
            harmony_change += step * (
                workspace[_GRADIENT, i]
                - 0.5 * _sum_flipped_rows(gradient_changes, direction_type, flips, signs, i)
            )
    if not accept_move(harmony_change, temperature, rng):
        return 0.0
    for i in range(free_count):
        workspace[_POINT, i] += _sum_flipped_rows(directions, direction_type, flips, signs, i)
        workspace[_GRADIENT, i] -= _sum_flipped_rows(gradient_changes, direction_type, flips, signs, i)
    return 1.0


@inline_helper
def _sweep_directions(
    directions: Array,
    gradient_changes: Array,
    workspace: Array,
    free_groups: Array,
    direction_type: int,
    continuous_count: int,
    free_count: int,
    temperature: float,
    random_scan: bool,
    rng: Generator,
) -> float:
    """Update ``free_count`` directions of one type, and return the longest step."""
    max_step = 0.0
    point = workspace[_POINT]
    for visit in range(free_count):
        j = int(rng.random() * free_count) if random_scan else visit
        if j < continuous_count:
            max_step = max(
                max_step,
                _sample_direction(
                    directions, gradient_changes, workspace, direction_type, j, free_count, temperature, rng
                ),
            )
            continue
        for paired in range(2):
            flips = propose_flips(
                free_groups, point, j, continuous_count, free_count, paired == 1, temperature == 0, rng
            )
            if flips[0] >= 0:
                max_step = max(
                    max_step,
                    _attempt_flips(
                        directions,
                        gradient_changes,
                        workspace,
                        direction_type,
                        flips,
                        free_count,
                        temperature,
                        rng,
                    ),
                )
    return max_step


@inline_helper
def _load_chain(
    model: tuple[Array, Array], state: Array, free_indices: Array, free_count: int, workspace: Array
) -> None:
    """Copy a chain's free coordinates, and the gradient of U along them, to ``workspace``."""
    linear, curvature = model
    for j in range(free_count):
        gradient = linear[free_indices[j]]
        for i in range(state.size):
            gradient -= curvature[free_indices[j], i] * state[i]
        workspace[_POINT, j] = state[free_indices[j]]
        workspace[_GRADIENT, j] = gradient


@kernel
def run_chains(
    model: tuple[Array, Array],
    groups: Array,
    states: Array,
    lower: Array,
    upper: Array,
    temperatures: Array,
    thin: int,
    random_scan: bool,
    out: Array,
    rng: Generator,
) -> None:
    """Run the chains. A sweep at temperature zero ascends until the steps vanish."""
    variable_count = groups.size
    directions = np.zeros((2, variable_count, variable_count))
    gradient_changes = np.zeros((2, variable_count, variable_count))
    workspace = np.zeros((5, variable_count))
    index_workspace = np.zeros((4, variable_count), np.int64)
    free_indices = index_workspace[0]
    cell_ranks = index_workspace[1]
    free_groups = index_workspace[2]
    is_at_bound = index_workspace[3]
    burn_in = temperatures.size - thin * out.shape[2]
    cell = 0
    for row in range(states.shape[0]):
        continuous_count, free_count = list_free_coordinates(
            groups, lower[row], upper[row], free_indices, cell_ranks
        )
        for j in range(free_count):
            workspace[_LOW, j] = lower[row, free_indices[j]]
            workspace[_HIGH, j] = upper[row, free_indices[j]]
            free_groups[j] = groups[free_indices[j]]
            directions[0, j, j] = 1.0
            for i in range(free_count):
                gradient_changes[0, j, i] = model[1][free_indices[j], free_indices[i]]
        is_stale = True
        for chain in range(states.shape[1]):
            _load_chain(model, states[row, chain], free_indices, free_count, workspace)
            draw = 0
            next_recorded_sweep = burn_in + thin - 1
            for sweep in range(temperatures.size):
                temperature = temperatures[sweep]
                for _ in range(1 if temperature > 0 else 500):
                    step = 0.0
                    for direction_type in range(1 if random_scan and temperature > 0 else 2):
                        # The ascent fixes coordinates that are at a bound, which would block the others.
                        for j in range(
                            continuous_count
                            if direction_type == 1 and (temperature == 0 or sweep == 0)
                            else 0
                        ):
                            touches_bound = (
                                workspace[_POINT, j] <= workspace[_LOW, j]
                                or workspace[_POINT, j] >= workspace[_HIGH, j]
                            )
                            bound_flag = 1 if temperature == 0 and touches_bound else 0
                            is_stale = is_stale or bound_flag != is_at_bound[j]
                            is_at_bound[j] = bound_flag
                        if direction_type == 1 and is_stale:
                            _conjugate_directions(
                                directions,
                                gradient_changes,
                                workspace,
                                continuous_count,
                                free_count,
                                is_at_bound,
                            )
                            is_stale = False
                        is_random = random_scan and temperature > 0
                        step += _sweep_directions(
                            directions,
                            gradient_changes,
                            workspace,
                            free_groups,
                            direction_type,
                            continuous_count,
                            free_count,
                            temperature,
                            is_random,
                            rng,
                        )
                    if step < 1e-11:
                        break
                if sweep == next_recorded_sweep:
                    for j in range(free_count):
                        out[cell + cell_ranks[j], chain, draw] = workspace[_POINT, j]
                    draw = draw + 1
                    next_recorded_sweep = next_recorded_sweep + thin
            for j in range(free_count):
                states[row, chain, free_indices[j]] = workspace[_POINT, j]
        cell += free_count
