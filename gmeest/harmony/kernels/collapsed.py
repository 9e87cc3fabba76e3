"""A collapsed Gibbs sampler for expectations under a quadratic harmony. It averages conditional means.

In each row the *unconstrained* coordinates, which are continuous and unbounded, are normal given the others
and are integrated out. The chains run on the remaining *constrained* coordinates. The result is exact if
there are none, or only discrete ones with fewer joint states than the number of draws.
"""

import math

import numpy as np

from gmeest._jit import Array, helper, inline_helper, kernel
from gmeest.harmony.kernels import CONTINUOUS, TWO_VALUED, quadratic
from gmeest.harmony.kernels.curves import GRID_START, GRID_STOP, HALF_WIDTH, integrate_curve
from gmeest.harmony.kernels.moves import Generator
from gmeest.harmony.kernels.normal import compute_truncated_mean, integrate_out, load_block
from gmeest.harmony.kernels.support import LOWER, UPPER, apply_link

# Rows of the workspace, by free coordinate.
_POINT, _MEAN, _CHAIN_MEAN, _SUM, _SQUARES, _LOW, _HIGH, _DRAWS, _DRAW_SQUARES = range(9)
# Chains start at the temperature that reduces the curvature to this, so a narrow ridge cannot trap them.
_WARM_CURVATURE = 1000.0


@inline_helper
def _find_variable_end(free_groups: Array, j: int, free_count: int) -> int:
    """Return the end index of the variable that starts at ``j``. A dummy set spans several coordinates."""
    end = j + 1
    while free_groups[j] >= 0 and end < free_count and free_groups[end] == free_groups[j]:
        end += 1
    return end


@inline_helper
def _compute_constrained_means(
    block: Array, free_groups: Array, unconstrained_count: int, free_count: int, workspace: Array
) -> None:
    """Write each constrained variable's conditional mean, given the current values of the others."""
    j = unconstrained_count
    while j < free_count:
        end = _find_variable_end(free_groups, j, free_count)
        max_harmony = -math.inf
        total = 0.0
        for k in range(j, end):
            gradient = block[k, free_count]
            for i in range(unconstrained_count, free_count):
                gradient -= 0.0 if j <= i < end else block[k, i] * workspace[_POINT, i]
            workspace[_MEAN, k] = gradient if free_groups[j] == CONTINUOUS else gradient - 0.5 * block[k, k]
            max_harmony = max(max_harmony, workspace[_MEAN, k])
        if free_groups[j] == TWO_VALUED:
            workspace[_MEAN, j] = 0.5 + 0.5 * math.tanh(0.5 * max_harmony)
        elif free_groups[j] >= 0:
            for k in range(j, end):
                workspace[_MEAN, k] = math.exp(workspace[_MEAN, k] - max_harmony)
                total += workspace[_MEAN, k]
            for k in range(j, end):
                workspace[_MEAN, k] /= total
        elif _is_well_conditioned(block[j, j], workspace[_LOW, j], workspace[_HIGH, j]):
            mode = max_harmony / block[j, j]
            std = 1.0 / math.sqrt(block[j, j])
            low = (workspace[_LOW, j] - mode) / std
            high = (workspace[_HIGH, j] - mode) / std
            workspace[_MEAN, j] = mode + std * compute_truncated_mean(low, high)
        else:
            workspace[_MEAN, j] = workspace[_POINT, j]
        j = end


@inline_helper
def _is_well_conditioned(curvature: float, low: float, high: float) -> bool:
    """Return whether the formulas of the truncated normal are numerically accurate."""
    return curvature > 1e-4 and curvature * (high - low) ** 2 > 1e-4


@inline_helper
def _compute_unconstrained_mean(
    block: Array, j: int, unconstrained_count: int, free_count: int, point: Array
) -> float:
    mean = block[j, free_count]
    for i in range(unconstrained_count, free_count):
        mean -= block[j, i] * point[i]
    return mean


@helper
def _sample_constrained(
    block: Array,
    free_groups: Array,
    unconstrained_count: int,
    free_count: int,
    workspace: Array,
    chain_count: int,
    chain_length: int,
    rng: Generator,
) -> Array:
    """Return draws of shape (constrained coordinates, chains, draws), from dispersed starting points."""
    constrained_count = free_count - unconstrained_count
    initial_temperature = 1.0
    linear = np.empty(constrained_count)
    precision_matrix = np.empty((constrained_count, constrained_count))
    states = np.zeros((1, chain_count, constrained_count))
    lower = np.empty((1, constrained_count))
    upper = np.empty((1, constrained_count))
    for j in range(constrained_count):
        linear[j] = block[unconstrained_count + j, free_count]
        initial_temperature = max(
            initial_temperature, block[unconstrained_count + j, unconstrained_count + j] / _WARM_CURVATURE
        )
        lower[0, j] = workspace[_LOW, unconstrained_count + j]
        upper[0, j] = workspace[_HIGH, unconstrained_count + j]
        for i in range(constrained_count):
            precision_matrix[j, i] = block[unconstrained_count + j, unconstrained_count + i]
    for chain in range(chain_count):
        j = 0
        while j < constrained_count:
            end = _find_variable_end(free_groups, unconstrained_count + j, free_count) - unconstrained_count
            uniform_draw = rng.random()
            if free_groups[unconstrained_count + j] == CONTINUOUS:
                low = max(lower[0, j], min(0.0, upper[0, j] - 1.0))
                states[0, chain, j] = low + uniform_draw * (min(upper[0, j], max(1.0, low + 1.0)) - low)
            elif free_groups[unconstrained_count + j] == TWO_VALUED:
                states[0, chain, j] = 1.0 if uniform_draw < 0.5 else 0.0
            else:
                states[0, chain, j + int(uniform_draw * (end - j))] = 1.0
            j = end
    cooling_sweeps = int(2.0 * math.log(initial_temperature))
    temperatures = np.empty(cooling_sweeps + min(4 + chain_length // 10, 200) + chain_length)
    for sweep in range(temperatures.size):
        temperatures[sweep] = math.exp(0.5 * max(cooling_sweeps - sweep, 0))
    series = np.empty((constrained_count, chain_count, chain_length))
    # Constants would have literal types, for which numba would compile the bath again.
    groups = free_groups[unconstrained_count:free_count]
    thin = min(chain_length, 1)
    random_scan = chain_length < 0
    quadratic.run_chains(
        (linear, precision_matrix), groups, states, lower, upper, temperatures, thin, random_scan, series, rng
    )
    return series


@inline_helper
def _count_states(free_groups: Array, unconstrained_count: int, free_count: int) -> float:
    """Return the number of joint states of the constrained variables; infinite if one is continuous."""
    j = unconstrained_count
    state_count = 1.0
    while j < free_count:
        end = _find_variable_end(free_groups, j, free_count)
        state_count = state_count * (math.inf if free_groups[j] == CONTINUOUS else max(end - j, 2))
        j = end
    return state_count


@helper
def _enumerate_states(
    block: Array, free_groups: Array, unconstrained_count: int, free_count: int, state_count: int
) -> tuple[Array, Array]:
    """Return all states of the constrained coordinates, shaped as one chain, and their probabilities."""
    series = np.zeros((free_count - unconstrained_count, 1, state_count))
    probabilities = np.zeros(state_count)
    max_harmony = -math.inf
    total = 0.0
    for state in range(state_count):
        j = unconstrained_count
        code = state
        while j < free_count:
            end = _find_variable_end(free_groups, j, free_count)
            if free_groups[j] == TWO_VALUED:
                series[j - unconstrained_count, 0, state] = code % 2
                code = code // 2
            else:
                series[j - unconstrained_count + code % (end - j), 0, state] = 1.0
                code = code // (end - j)
            j = end
        for j in range(unconstrained_count, free_count):
            if series[j - unconstrained_count, 0, state]:
                probabilities[state] += block[j, free_count]
                for i in range(unconstrained_count, free_count):
                    probabilities[state] -= 0.5 * block[j, i] * series[i - unconstrained_count, 0, state]
        max_harmony = max(max_harmony, probabilities[state])
    for state in range(state_count):
        probabilities[state] = math.exp(probabilities[state] - max_harmony)
        total += probabilities[state]
    for state in range(state_count):
        probabilities[state] /= total
    return series, probabilities


@kernel
def average_conditional_means(
    model: tuple[Array, Array],
    groups: Array,
    lower: Array,
    upper: Array,
    shifts: Array,
    curve_indices: Array,
    curves: Array,
    supports: Array,
    chain_count: int,
    chain_length: int,
    means: Array,
    errors: Array,
    relative_errors: Array,
    rng: Generator,
) -> None:
    """Write each free cell's mean and Monte Carlo error, for the density translated by ``shifts``.

    An unconstrained coordinate i with ``curve_indices[i] >= 0`` is mapped through that row of ``curves``, and
    one with a finite bound in ``supports`` through `apply_link`. ``relative_errors`` receives each row's
    largest error of a constrained coordinate, in standard deviations, or infinity if a coordinate left its
    curve's grid.
    """
    variable_count = groups.size
    block = np.zeros((variable_count, variable_count + 1))
    workspace = np.zeros((9, variable_count))
    values = np.zeros(variable_count)
    free_indices = np.zeros(variable_count, np.int64)
    free_groups = np.zeros(variable_count, np.int64)
    is_nonlinear = np.zeros(variable_count, np.bool_)
    for i in range(variable_count):
        is_nonlinear[i] = (
            curve_indices[i] >= 0 or supports[i, LOWER] > -math.inf or supports[i, UPPER] < math.inf
        )
    series = np.zeros((0, 0, 0))
    probabilities = np.zeros(0)
    for row in range(len(lower)):
        free_count = row - row
        unconstrained_count = free_count  # numba would compile the helpers again for a literal 0
        has_nonlinear = False
        for rank in range(3):  # unconstrained, then bounded, then discrete
            for i in range(variable_count):
                low = lower[row, i] - shifts[row, i]
                high = upper[row, i] - shifts[row, i]
                values[i] = 0.0 if low < high else low
                is_unconstrained = low == -math.inf and high == math.inf
                if low < high and rank == (0 if is_unconstrained else 1 if groups[i] == CONTINUOUS else 2):
                    free_indices[free_count] = i
                    free_groups[free_count] = groups[i]
                    workspace[_LOW, free_count] = low
                    workspace[_HIGH, free_count] = high
                    for accumulator in (_POINT, _SUM, _SQUARES, _DRAWS, _DRAW_SQUARES):
                        workspace[accumulator, free_count] = 0.0
                    free_count = free_count + 1
                    unconstrained_count = unconstrained_count + (rank == 0)
                    has_nonlinear = has_nonlinear or (rank == 0 and is_nonlinear[i])
        load_block(model, values, free_indices, free_count, block)
        integrate_out(block, unconstrained_count, free_count)
        is_exact = unconstrained_count == free_count or (
            not has_nonlinear
            and _find_variable_end(free_groups, unconstrained_count, free_count) == free_count
            and (
                free_groups[unconstrained_count] != CONTINUOUS
                or _is_well_conditioned(
                    block[unconstrained_count, unconstrained_count],
                    workspace[_LOW, unconstrained_count],
                    workspace[_HIGH, unconstrained_count],
                )
            )
        )
        state_count = _count_states(free_groups, unconstrained_count, free_count)
        is_enumerated = not is_exact and state_count <= chain_count * chain_length
        run_count = 1 if is_exact or is_enumerated else chain_count
        draw_count = 1 if is_exact else chain_length
        relative_error = 0.0
        if is_enumerated:
            draw_count = int(state_count)
            series, probabilities = _enumerate_states(
                block, free_groups, unconstrained_count, free_count, draw_count
            )
        elif not is_exact:
            series = _sample_constrained(
                block, free_groups, unconstrained_count, free_count, workspace, run_count, draw_count, rng
            )
        for chain in range(run_count):
            for j in range(free_count):
                workspace[_CHAIN_MEAN, j] = 0.0
            for draw in range(draw_count):
                weight = probabilities[draw] if is_enumerated else 1.0 / draw_count
                for j in range(free_count if is_exact else unconstrained_count, free_count):
                    workspace[_POINT, j] = series[j - unconstrained_count, chain, draw]
                _compute_constrained_means(block, free_groups, unconstrained_count, free_count, workspace)
                for j in range(unconstrained_count, free_count):
                    workspace[_CHAIN_MEAN, j] += weight * workspace[_MEAN, j]
                    point = workspace[_POINT, j] if free_groups[j] == CONTINUOUS else workspace[_MEAN, j]
                    workspace[_DRAWS, j] += point
                    workspace[_DRAW_SQUARES, j] += point * point if free_groups[j] == CONTINUOUS else point
                for j in range(unconstrained_count if has_nonlinear else 0):
                    i = free_indices[j]
                    if not is_nonlinear[i]:
                        continue
                    mean = shifts[row, i] + _compute_unconstrained_mean(
                        block, j, unconstrained_count, free_count, workspace[_POINT]
                    )
                    std = math.sqrt(-block[j, j])
                    if curve_indices[i] < 0:
                        workspace[_CHAIN_MEAN, j] += weight * (
                            apply_link(mean, std, supports[i]) - shifts[row, i]
                        )
                        continue
                    workspace[_CHAIN_MEAN, j] += weight * integrate_curve(curves[curve_indices[i]], mean, std)
                    if (
                        weight > 1e-12
                        and not GRID_START + HALF_WIDTH * std < mean < GRID_STOP - HALF_WIDTH * std
                    ):
                        relative_error = math.inf
            for j in range(free_count):
                if j < unconstrained_count and not is_nonlinear[free_indices[j]]:
                    workspace[_CHAIN_MEAN, j] = _compute_unconstrained_mean(
                        block, j, unconstrained_count, free_count, workspace[_CHAIN_MEAN]
                    )
                if chain == 0:
                    means[row, free_indices[j]] = workspace[_CHAIN_MEAN, j]
                workspace[_SUM, j] += workspace[_CHAIN_MEAN, j] - means[row, free_indices[j]]
                workspace[_SQUARES, j] += (workspace[_CHAIN_MEAN, j] - means[row, free_indices[j]]) ** 2
        for j in range(0 if is_exact or is_enumerated else free_count):
            means[row, free_indices[j]] += workspace[_SUM, j] / run_count
            error = math.sqrt(
                max(workspace[_SQUARES, j] - workspace[_SUM, j] ** 2 / run_count, 0.0)
                / (run_count * (run_count - 1))
            )
            errors[row, free_indices[j]] = error
            variance = (
                workspace[_DRAW_SQUARES, j] / (run_count * draw_count)
                - (workspace[_DRAWS, j] / (run_count * draw_count)) ** 2
            )
            if j >= unconstrained_count:
                relative_error = max(relative_error, error / math.sqrt(max(variance, 0.0) + 1e-6))
        relative_errors[row] = relative_error
