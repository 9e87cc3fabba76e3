"""Entropy and cross entropy of the distributions on a support, from their natural parameters."""

from typing import Any

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.entropy.program import Program, Solution
from gmeest.entropy.solvers.kernels import fill_mean_entropy
from gmeest.entropy.support import Support


def compute_entropy(support: Support, natural_params: Array) -> Array:
    """Return H(p) = -sum_j p_j ln p_j, of shape (batch_size, variable_count)."""
    log_p = support.compute_log_probabilities(natural_params)
    return -np.vecdot(np.exp(log_p), np.where(np.isfinite(log_p), log_p, 0.0)) + 0.0


def compute_normalized_entropies(
    support: Support, natural_params: Array, point_counts: Any
) -> tuple[Array, Array]:
    """Return S_k = H(p_k) / ln M_k for each variable of M_k points, and sum_k H(p_k) / sum_k ln M_k."""
    entropies = compute_entropy(support, natural_params)
    max_entropies = np.broadcast_to(np.log(point_counts), entropies.shape)
    return np.minimum(entropies / max_entropies, 1.0), np.minimum(
        entropies.sum(axis=-1) / max_entropies.sum(axis=-1), 1.0
    )


def compute_noise_entropy(errors: Support, natural_params: Array, row_weights: Array) -> Array:
    """Return the weighted average of H(w_i) / ln M over the rows, of shape (batch_size,)."""
    with np.errstate(divide="ignore"):
        log_prior = np.log(errors.weights)
    mean_entropies = np.empty(len(natural_params))
    fill_mean_entropy(
        errors.offsets,
        to_kernel_array(log_prior),
        to_kernel_array(natural_params),
        to_kernel_array(row_weights),
        mean_entropies,
    )
    return np.minimum(mean_entropies / np.log(errors.points.shape[2]), 1.0)


def compute_divergence(support: Support, natural_params: Array) -> Array:
    """Return KL(p | q) from the support's prior q, of shape (batch_size, variable_count)."""
    log_p = support.compute_log_probabilities(natural_params)
    log_q = support.compute_log_probabilities(
        0.0 if support.natural_params is None else support.natural_params
    )
    log_ratio = np.subtract(log_p, log_q, out=np.zeros_like(log_p), where=support.weights > 0)
    p = np.exp(log_p)
    q = np.exp(log_q)
    # Each term p ln(p/q) - p + q is of second order in ln(p/q), so its series avoids cancellation.
    return np.where(
        np.abs(log_ratio) < 1e-4, q * log_ratio**2 * (1 / 2 + log_ratio / 3), p * log_ratio - p + q
    ).sum(axis=-1)


def compute_objective(program: Program, solution: Solution) -> Array:
    """Return the primal objective at ``solution``, of shape (batch_size,)."""
    value = np.vecdot(
        program.coefficient_weight, compute_divergence(program.coefficients, solution.natural_params)
    )
    value += np.vecdot(program.row_weight, compute_divergence(program.errors, solution.error_natural_params))
    return (
        value
        if program.quadratic_loss is None
        else value + program.quadratic_loss.compute_value(solution.params)
    )
