"""Carry a posterior over to the next sample's supports, which may have moved."""

import numpy as np

from gmeest._jit import Array, lean_kernel, to_kernel_array
from gmeest.entropy.solvers.kernels import compute_moments, invert_mean
from gmeest.entropy.support import Support


def transfer_posterior(
    previous: Support, posterior_natural_params: Array, support: Support, indices: Array
) -> tuple[Support, Array]:
    """Return ``support`` with the posteriors on ``previous`` as the priors at ``indices``.

    On a support that has moved, the prior is the one of least cross entropy whose mean is the last estimate.
    The second value tells, for each problem, whether any support became over twice as wide.
    """
    natural_params = np.zeros((len(posterior_natural_params), support.points.shape[1]))
    if support.natural_params is not None:
        natural_params += support.natural_params
    was_widened = np.zeros(len(natural_params), dtype=bool)
    _fill_natural_params(
        previous.offsets,
        to_kernel_array(previous.weights),
        previous.center,
        *previous.bounds,
        to_kernel_array(posterior_natural_params),
        support.offsets,
        to_kernel_array(support.weights),
        support.center,
        *support.bounds,
        support.standard_deviation,
        np.array(indices, dtype=np.intp),
        natural_params,
        was_widened,
    )
    return support.with_natural_params(natural_params), was_widened


@lean_kernel
def _fill_natural_params(
    previous_offsets: Array,
    previous_weights: Array,
    previous_center: Array,
    previous_lower: Array,
    previous_upper: Array,
    posterior_natural_params: Array,
    offsets: Array,
    weights: Array,
    center: Array,
    lower: Array,
    upper: Array,
    standard_deviation: Array,
    indices: Array,
    natural_params: Array,
    was_widened: Array,
) -> None:
    for b in range(len(natural_params)):
        previous_batch = b % len(previous_center)
        batch = b % len(center)
        for i, j in enumerate(indices):
            natural_params[b, j] = posterior_natural_params[b, i]
            old_lower = previous_lower[previous_batch, i]
            old_upper = previous_upper[previous_batch, i]
            if lower[batch, j] == old_lower and upper[batch, j] == old_upper:
                continue
            width = upper[batch, j] - lower[batch, j]
            was_widened[b] |= width > 2 * (old_upper - old_lower)
            mean = compute_moments(natural_params[b, j], previous_offsets, previous_weights, b, i)[0]
            mean += previous_center[previous_batch, i]
            mean = min(max(mean, lower[batch, j] + width / 100), upper[batch, j] - width / 100)
            natural_params[b, j] = invert_mean(
                mean - center[batch, j], offsets, weights, standard_deviation[batch, j], b, j
            )[0]
