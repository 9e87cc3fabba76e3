"""The heat bath of a normal mixture, with two exact blocks: the component, and the unknowns given it.

The model is ``(log_scales, means, precisions)``. Component k has the harmony
``log_scales[k] - (r - means[k])' precisions[k] (r - means[k]) / 2``, and U is the log-sum-exp of those.
"""

import math

import numpy as np

from gmeest._jit import Array, helper, inline_helper, kernel, summing_helper
from gmeest.harmony.kernels import CONTINUOUS, TWO_VALUED, quadratic
from gmeest.harmony.kernels.moves import Generator, list_free_coordinates
from gmeest.harmony.kernels.support import PARAM_COUNT, apply_link, fit_distribution, transform_score

Model = tuple[Array, Array, Array]
# A component with a smaller conditional probability is skipped.
_MIN_PROBABILITY = 1e-9
_MAX_ASCENT_STEPS = 500


@helper
def _list_discrete_first(groups: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return a row's free coordinates, discrete first, and their ranks in column order."""
    free_indices = np.zeros(groups.size, np.int64)
    cell_ranks = np.zeros(groups.size, np.int64)
    continuous_count, free_count = list_free_coordinates(groups, lower, upper, free_indices, cell_ranks)
    order = np.empty(free_count, np.int64)
    for j in range(free_count):
        order[j] = (j + continuous_count) % free_count
    return free_indices[order], cell_ranks[order]


@helper
def _condition_components(model: Model, values: Array, free_indices: Array) -> tuple[Array, Array, Array]:
    """Return the components' probabilities given ``values``, and their free coordinates' means and factors.

    A factor F is upper triangular, with F F' the conditional precision. Coordinate j, given the earlier free
    ones, then has the standard deviation 1 / F[j, j] and the slopes -F[:j, j] / F[j, j].
    """
    log_scales, means, precisions = model
    free_count = free_indices.size
    probabilities = np.empty(log_scales.size)
    conditional_means = np.empty((log_scales.size, free_count))
    factors = np.zeros((log_scales.size, free_count, free_count))
    deviations = np.empty(values.size)
    gradient = np.empty(values.size)
    for k in range(log_scales.size):
        for i in range(values.size):
            deviations[i] = values[i] - means[k, i]
            gradient[i] = 0.0
        for i in free_indices:
            deviations[i] = 0.0
        for i in range(values.size):
            for other in range(values.size):
                gradient[other] -= precisions[k, i, other] * deviations[i]
        log_weight = log_scales[k]
        for i in range(values.size):
            log_weight += 0.5 * gradient[i] * deviations[i]

        # Factor from the last coordinate, and solve F y = gradient and then F' step = y.
        step = conditional_means[k]
        for j in range(free_count - 1, -1, -1):
            for i in range(j, -1, -1):
                entry = precisions[k, free_indices[i], free_indices[j]]
                for later in range(j + 1, free_count):
                    entry -= factors[k, i, later] * factors[k, j, later]
                factors[k, i, j] = math.sqrt(entry) if i == j else entry / factors[k, j, j]
            step[j] = gradient[free_indices[j]]
            for later in range(j + 1, free_count):
                step[j] -= factors[k, j, later] * step[later]
            step[j] /= factors[k, j, j]
            log_weight += 0.5 * step[j] ** 2 - math.log(factors[k, j, j])
        for j in range(free_count):
            for i in range(j):
                step[j] -= factors[k, i, j] * step[i]
            step[j] /= factors[k, j, j]
        for j in range(free_count):
            step[j] += means[k, free_indices[j]]
        probabilities[k] = log_weight
    _normalize_in_place(probabilities)
    return probabilities, conditional_means, factors


@inline_helper
def _normalize_in_place(log_weights: Array) -> float:
    """Replace ``log_weights`` by probabilities, and return their log-sum-exp."""
    max_log_weight = -math.inf
    for log_weight in log_weights:
        max_log_weight = max(max_log_weight, log_weight)
    total = 0.0
    for k in range(log_weights.size):
        difference = log_weights[k] - max_log_weight
        log_weights[k] = math.exp(difference) if difference > -40.0 else 0.0
        total += log_weights[k]
    for k in range(log_weights.size):
        log_weights[k] /= total
    return max_log_weight + math.log(total)


@inline_helper
def _draw_index(probabilities: Array, rng: Generator) -> int:
    remainder = rng.random()
    for k in range(probabilities.size - 1):
        remainder -= probabilities[k]
        if remainder < 0.0:
            return k
    return probabilities.size - 1


@inline_helper
def _predict_coordinate(mean: Array, factor: Array, point: Array, j: int) -> float:
    """Return the linear predictor of free coordinate ``j``, given the earlier ones in ``point``."""
    total = 0.0
    for i in range(j):
        total += factor[i, j] * (point[i] - mean[i])
    return mean[j] - total / factor[j, j]


@inline_helper
def _draw_from_component(
    mean: Array,
    factor: Array,
    supports: Array,
    groups: Array,
    free_indices: Array,
    skips_last: bool,
    workspace: Array,
    params: Array,
    rng: Generator,
) -> None:
    """Draw each free variable in turn on its support, with a mean that is linear in the earlier draws.

    ``workspace`` receives the draws, their conditional means and their linear predictors, as three rows.
    With ``skips_last``, a continuous last variable gets only its mean.
    """
    point = workspace[0]
    linked_means = workspace[1]
    predictors = workspace[2]
    j = 0
    while j < free_indices.size:
        group = groups[free_indices[j]]
        end = j + 1
        while group >= 0 and end < free_indices.size and groups[free_indices[end]] == group:
            end += 1
        total = 0.0
        for level in range(j, end):
            predictors[level] = _predict_coordinate(mean, factor, point, level)
            point[level] = predictors[level]
            linked_means[level] = min(max(predictors[level], 1e-12 if group >= 0 else 0.0), 1.0)
            total += linked_means[level]
        if group == CONTINUOUS:
            support = supports[free_indices[j]]
            linked_means[j] = apply_link(predictors[j], 1.0 / factor[j, j], support)
            if not (skips_last and end == free_indices.size):
                fit_distribution(predictors[j], 1.0 / factor[j, j], support, params)
                point[j] = transform_score(rng.standard_normal(), support, params)
        elif group == TWO_VALUED:
            point[j] = 1.0 if rng.random() < total else 0.0
        else:
            for level in range(j, end):
                linked_means[level] /= total
                point[level] = 0.0
            point[j + _draw_index(linked_means[j:end], rng)] = 1.0
        j = end


@kernel
def draw_series(
    model: Model, supports: Array, groups: Array, lower: Array, upper: Array, out: Array, rng: Generator
) -> None:
    """Write independent draws of each row's free coordinates to ``out``, of shape (free cells, draws)."""
    workspace = np.empty((3, groups.size))
    params = np.empty(PARAM_COUNT)
    cell = 0
    for row in range(len(lower)):
        free_indices, cell_ranks = _list_discrete_first(groups, lower[row], upper[row])
        if free_indices.size == 0:
            continue
        probabilities, means, factors = _condition_components(model, lower[row], free_indices)
        cumulative = probabilities[:-1].cumsum()
        for draw in range(out.shape[1]):
            k = np.searchsorted(cumulative, rng.random())
            _draw_from_component(
                means[k], factors[k], supports[k], groups, free_indices, draw < 0, workspace, params, rng
            )
            for j in range(free_indices.size):
                out[cell + cell_ranks[j], draw] = workspace[0, j]
        cell += free_indices.size


@kernel
def average_conditional_means(
    model: Model,
    supports: Array,
    groups: Array,
    lower: Array,
    upper: Array,
    draw_count: int,
    means: Array,
    errors: Array,
    rng: Generator,
) -> None:
    """Write the means of the distribution of `draw_series`, and their Monte Carlo errors.

    The draws are stratified by component. A draw has zero mean about its linked mean, so only the link's
    corrections to the linear predictors are averaged. The result is exact if one variable is unknown.
    """
    workspace = np.empty((3, groups.size))
    params = np.empty(PARAM_COUNT)
    estimate = np.empty(groups.size)
    sums = np.empty((2, groups.size))
    for row in range(len(lower)):
        free_indices, _ = _list_discrete_first(groups, lower[row], upper[row])
        if free_indices.size == 0:
            continue
        probabilities, component_means, factors = _condition_components(model, lower[row], free_indices)
        first_group = groups[free_indices[0]]
        is_exact = free_indices.size == 1 or (first_group >= 0 and first_group == groups[free_indices[-1]])
        for k in range(probabilities.size):
            if probabilities[k] < _MIN_PROBABILITY:
                continue
            count = 1 if is_exact else max(int(probabilities[k] * draw_count), 2)
            sums[:] = 0.0
            for _ in range(count):
                _draw_from_component(
                    component_means[k],
                    factors[k],
                    supports[k],
                    groups,
                    free_indices,
                    count > 0,
                    workspace,
                    params,
                    rng,
                )
                start = 0
                for j in range(free_indices.size):
                    estimate[j] = _predict_coordinate(component_means[k], factors[k], estimate, j)
                    group = groups[free_indices[j]]
                    if group >= 0 and j + 1 < free_indices.size and groups[free_indices[j + 1]] == group:
                        continue  # the levels of a category are corrected together
                    for i in range(start, j + 1):
                        estimate[i] += workspace[1, i] - workspace[2, i]
                        sums[0, i] += estimate[i] - component_means[k, i]
                        sums[1, i] += (estimate[i] - component_means[k, i]) ** 2
                    start = j + 1
            for j in range(free_indices.size):
                means[row, free_indices[j]] += probabilities[k] * (component_means[k, j] + sums[0, j] / count)
                variance = max(sums[1, j] - sums[0, j] ** 2 / count, 0.0) / max(count - 1, 1)
                errors[row, free_indices[j]] += probabilities[k] ** 2 * variance / count
        for i in free_indices:
            errors[row, i] = math.sqrt(errors[row, i])


@inline_helper
def _compute_responsibilities(components: Model, point: Array, out: Array) -> float:
    """Write each component's probability at the free coordinates ``point`` to ``out[0]``, and return U.

    ``components`` holds their log scales, means and factors, with the component as the last axis so that the
    loops are vectorized. ``out[1]`` is a workspace.
    """
    log_scales, means, factors = components
    log_weights = out[0]
    scores = out[1]
    for k in range(log_scales.size):
        log_weights[k] = log_scales[k]
    for j in range(point.size):
        for k in range(log_scales.size):
            scores[k] = 0.0
        for i in range(j + 1):
            value = point[i]
            for k in range(log_scales.size):
                scores[k] += factors[i, j, k] * (value - means[i, k])
        for k in range(log_scales.size):
            log_weights[k] -= 0.5 * scores[k] ** 2
    return _normalize_in_place(log_weights)


@summing_helper
def _add_minorant(components: Model, responsibilities: Array, linear: Array, precision: Array) -> None:
    """Add the components' quadratics, weighted by their ``responsibilities``."""
    _, means, factors = components
    for j in range(linear.size):
        for i in range(j + 1):
            for other in range(j + 1):
                entry_sum = 0.0
                linear_sum = 0.0
                for k in range(responsibilities.size):
                    entry = responsibilities[k] * factors[i, j, k] * factors[other, j, k]
                    entry_sum += entry
                    linear_sum += entry * means[other, k]
                precision[i, other] += entry_sum
                linear[i] += linear_sum


@helper
def _ascend(components: Model, limits: Array, point: Array, responsibilities: Array, rng: Generator) -> None:
    """Move ``point`` to a local maximum by EM: each step maximises a quadratic minorant within ``limits``."""
    free_count = point.size
    linear = np.empty(free_count)
    precision = np.empty((free_count, free_count))
    groups = np.full(free_count, CONTINUOUS)
    no_draws = np.empty((free_count, 1, 0))
    harmony = -math.inf
    for step in range(_MAX_ASCENT_STEPS):
        previous = harmony
        harmony = _compute_responsibilities(components, point, responsibilities)
        if harmony < previous + 1e-10:
            return
        linear[:] = 0.0
        precision[:] = 0.0
        _add_minorant(components, responsibilities[0], linear, precision)
        # Constants would have literal types, for which numba would compile the sampler again.
        thin = min(step + 1, 1)
        quadratic.run_chains(
            (linear, precision),
            groups,
            point.reshape(1, 1, free_count),
            limits[:1],
            limits[1:],
            np.zeros(1),
            thin,
            step < 0,
            no_draws,
            rng,
        )


@kernel
def run_anneals(
    model: Model,
    groups: Array,
    states: Array,
    lower: Array,
    upper: Array,
    temperatures: Array,
    rng: Generator,
) -> None:
    """Update ``states`` by one Metropolis step on U at each temperature, and at zero ascend to a maximum.

    The proposal is an exact draw of the normal mixture, so a chain can move between any two modes.
    """
    for row in range(len(lower)):
        free_indices, _ = _list_discrete_first(groups, lower[row], upper[row])
        free_count = free_indices.size
        if free_count == 0:
            continue
        probabilities, means, factors = _condition_components(model, lower[row], free_indices)
        active = np.flatnonzero(probabilities > _MIN_PROBABILITY)
        probabilities = probabilities[active]
        means = means[active]
        factors = factors[active]
        log_scales = np.log(probabilities)
        limits = np.empty((2, free_count))
        for j in range(free_count):
            limits[0, j] = lower[row, free_indices[j]]
            limits[1, j] = upper[row, free_indices[j]]
            for k in range(active.size):
                log_scales[k] += math.log(factors[k, j, j])
        components = (log_scales, means.T.copy(), factors.transpose(1, 2, 0).copy())
        responsibilities = np.empty((2, active.size))
        point = np.empty(free_count)
        proposal = np.empty(free_count)
        for chain in range(states.shape[1]):
            for j in range(free_count):
                point[j] = min(max(states[row, chain, free_indices[j]], limits[0, j]), limits[1, j])
            harmony = _compute_responsibilities(components, point, responsibilities)
            for temperature in temperatures:
                if temperature == 0.0:
                    _ascend(components, limits, point, responsibilities, rng)
                    continue
                k = _draw_index(probabilities, rng)
                for j in range(free_count):
                    value = (
                        _predict_coordinate(means[k], factors[k], proposal, j)
                        + rng.standard_normal() / factors[k, j, j]
                    )
                    proposal[j] = min(max(value, limits[0, j]), limits[1, j])
                proposed_harmony = _compute_responsibilities(components, proposal, responsibilities)
                # The target is exp(U / T) and the proposal exp(U). Above T = 1 every proposal is accepted.
                if math.log(1.0 - rng.random()) <= max(1.0 / temperature - 1.0, 0.0) * (
                    proposed_harmony - harmony
                ):
                    harmony = proposed_harmony
                    for j in range(free_count):
                        point[j] = proposal[j]
            for j in range(free_count):
                states[row, chain, free_indices[j]] = point[j]
