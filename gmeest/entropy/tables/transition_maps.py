"""The transition matrix of each row of data as a function of the parameters, with its Jacobian.

With covariates z_t, p_tij is proportional to b_ij exp(z_t' beta_ij): a multinomial logit for each origin.
The parameters are beta and the exposure-weighted average P of the P_t, from which b follows. The prior and
any restrictions then apply to the matrix that is reported.
"""

from typing import NamedTuple

import numpy as np

from gmeest._jit import Array

_MAX_SCALING_SWEEPS = 2000


class LogitMatrices(NamedTuple):
    """Each row's P_t (T, K, J), its Jacobian by (P, beta) of shape (T, K, J, param_count), and b (K, J)."""

    matrices: Array
    jacobian: Array
    baseline: Array


def compute_exposure_weights(exposure: Array) -> Array:
    """Return each row's weight in each origin's average. An empty origin weights the rows equally."""
    exposure = np.where(exposure.any(axis=0), exposure, 1.0)
    return exposure / exposure.sum(axis=0)


def expand_logit(transition: Array, effects: Array, exog: Array, weights: Array) -> LogitMatrices:
    """Return the P_t with these ``effects`` whose average under ``weights`` (T, K) is ``transition``."""
    origin_count, destination_count = transition.shape
    logits = np.einsum("tz,kjz->tkj", exog, effects)
    odds = np.exp(np.maximum(logits - logits.max(axis=2, keepdims=True), -300))
    # Proportional fitting, on the ratios P_t / P so that a probability near zero loses no precision.
    factors = np.ones(transition.shape)
    for _ in range(_MAX_SCALING_SWEEPS):
        ratios = factors * odds
        ratios /= np.vecdot(ratios, transition)[:, :, None]
        mean_ratios = np.einsum("tk,tkj->kj", weights, ratios)
        if np.abs(mean_ratios - 1).max() < 1e-13:
            break
        factors /= mean_ratios
    matrices = transition * ratios

    # With a = P d ln b, dP_t = (diag(r_t) - p_t r_t') a + V_t z_t' d beta, and their average is dP.
    identity = np.eye(destination_count)
    by_baseline = (identity - matrices[..., None]) * ratios[:, :, None, :]
    by_effects = np.einsum("tkjl,kl,tz->tkjlz", by_baseline, transition, exog).reshape(*matrices.shape, -1)
    mean_by_baseline, mean_by_effects = (
        np.einsum("tk,tkjp->kjp", weights, x) for x in (by_baseline, by_effects)
    )
    by_transition = by_baseline @ np.linalg.inv(mean_by_baseline + transition[:, :, None])
    by_effects -= by_transition @ mean_by_effects
    blocks = [
        np.einsum("tkjp,ki->tkjip", block, np.eye(origin_count)).reshape(*matrices.shape, -1)
        for block in (by_transition, by_effects)
    ]
    return LogitMatrices(matrices, np.concatenate(blocks, axis=3), transition * factors)


def compute_marginal_effects(logit: LogitMatrices, effects: Array, weights: Array) -> tuple[Array, Array]:
    """Return the average dP_t / dz of shape (Z, K, J), and its Jacobian by (P, beta)."""
    matrices = logit.matrices
    origin_count, destination_count, covariate_count = effects.shape
    centered_effects = effects - np.einsum("tkj,kjz->tkz", matrices, effects)[:, :, None, :]
    weighted = weights[:, :, None] * matrices
    marginal_effects = np.einsum("tkj,tkjz->zkj", weighted, centered_effects)

    jacobian = np.einsum("tk,tkjz,tkjp->zkjp", weights, centered_effects, logit.jacobian, optimize=True)
    jacobian -= np.einsum("tkj,klz,tklp->zkjp", weighted, effects, logit.jacobian, optimize=True)
    mean_covariance = np.einsum(
        "tkj,tkjl->kjl", weighted, np.eye(destination_count) - matrices[:, :, None, :]
    )
    direct = np.einsum("kjl,ki,zy->zkjily", mean_covariance, np.eye(origin_count), np.eye(covariate_count))
    jacobian[..., origin_count * destination_count :] += direct.reshape(*marginal_effects.shape, -1)
    return marginal_effects, jacobian


def raise_to_power(matrix: Array, exponent: float) -> tuple[Array, Array]:
    """Return the real part of matrix**exponent, and its derivative d[a, b] / d matrix[c, d] (K, K, K, K)."""
    if exponent.is_integer():
        powers = [np.eye(len(matrix))]
        for _ in range(int(exponent)):
            powers.append(powers[-1] @ matrix)
        return powers[-1], np.einsum("nac,ndb->abcd", powers[:-1], powers[-2::-1], optimize=True)
    # The Daleckii-Krein formula, with the divided differences of the eigenvalues' powers.
    values, vectors = np.linalg.eig(matrix)
    values = np.where(np.abs(values) < 1e-8, 1e-8, values).astype(complex)
    inverse = np.linalg.inv(vectors)
    powered = values**exponent
    differences = values[:, None] - values
    is_distinct = np.abs(differences) > 1e-8
    slopes = np.where(
        is_distinct,
        (powered[:, None] - powered) / np.where(is_distinct, differences, 1),
        exponent * powered / values,
    )
    derivative = np.einsum("am,mc,mn,dn,nb->abcd", vectors, inverse, slopes, vectors, inverse, optimize=True)
    return ((vectors * powered) @ inverse).real, derivative.real
