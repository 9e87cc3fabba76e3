"""Impose exact equations by an augmented Lagrangian.

Each round minimizes the objective plus |r / (s c) + u|^2 / 2, for the exact equations' residuals r. c is the
scale of each equation, s falls tenfold a round, and the shift u accumulates the Lagrange multipliers.
"""

from dataclasses import replace

import numpy as np

from gmeest._jit import Array
from gmeest.nonlinear.loss import ResidualLoss
from gmeest.nonlinear.solver import COLD_DAMPING, WARM_DAMPING, Descent, Penalty, minimize_objective

_MAX_ROUNDS = 30
_MIN_SOFTNESS = 1e-6
# The largest residual of an exact equation, relative to its scale.
EXACT_TOLERANCE = 1e-10


def compute_equation_scales(loss: ResidualLoss, penalty: Penalty, params: Array) -> Array:
    """Return how far each equation can vary in each row over the priors, of shape (1, N, G)."""
    residuals, jacobian = loss.linearize_rows(params)
    sizes = np.maximum(np.abs(params), loss.function.typical_sizes)
    sizes = np.where(penalty.is_free, sizes, penalty.support.standard_deviation)
    with np.errstate(all="ignore"):
        scales = np.hypot(np.linalg.norm(jacobian * sizes[:, None, None], axis=3), residuals)
    scales = np.ma.median(np.ma.masked_where(~(np.isfinite(scales) & (scales > 0)), scales), axis=0)
    outcomes = loss.sample.endog[0].reshape(scales.shape)
    return np.maximum(scales.filled(1.0), 1e-4 * np.abs(outcomes))[None]


def add_exact_equations(
    loss: ResidualLoss, is_exact: Array, scales: Array, softness: float, shifts: Array
) -> ResidualLoss:
    """Return ``loss`` with the augmented term. It takes no account of the scale of the rows' weights."""
    row_scale = np.sqrt(loss.sample.unit_weights)[:, :, None]
    return replace(
        loss,
        whitening=loss.whitening + np.diag(1.0 * is_exact),
        residual_scales=np.where(is_exact, softness * scales * row_scale, 1.0),
        residual_shifts=shifts / row_scale,
    )


def minimize_exactly(
    loss: ResidualLoss, penalty: Penalty, starts: Array, is_exact: Array, is_warm: bool
) -> Descent:
    """Return the descents under the exact equations.

    ``loss`` must leave the exact equations out. The descents' values do too, but their factors hold them as
    rows of negligible variance.
    """
    scales = compute_equation_scales(loss, penalty, starts)
    indices = np.arange(len(starts))
    shifts = np.zeros((len(starts), *scales.shape[1:]))
    softness = 1e-2 if is_warm else 1e-1
    params = starts
    iterations = np.zeros(len(starts), dtype=int)
    previous_violation = np.full(len(starts), np.inf)
    for round_index in range(_MAX_ROUNDS):
        augmented = add_exact_equations(loss, is_exact, scales, softness, shifts)
        descent = minimize_objective(
            augmented, penalty, params, WARM_DAMPING if round_index else COLD_DAMPING
        )
        params = descent.params
        iterations = iterations + descent.iterations
        is_finite = np.isfinite(descent.value)
        residuals = np.where(
            is_exact & is_finite[:, None, None], loss.linearize_rows(params)[0] / scales, 0.0
        )
        violation = np.abs(residuals).max(axis=(1, 2))
        has_stalled = (softness <= _MIN_SOFTNESS) & (violation > previous_violation / 2)
        if ((violation <= EXACT_TOLERANCE) | has_stalled).all():
            break
        previous_violation = violation
        next_softness = max(softness / 10, _MIN_SOFTNESS)
        shifts = (shifts + residuals / softness) * next_softness / softness
        softness = next_softness
    stiff = add_exact_equations(loss, is_exact, scales, _MIN_SOFTNESS / 10, 0 * shifts).expand(
        params, indices
    )
    return replace(
        descent,
        value=np.where(is_finite, loss.expand(params, indices).value, np.inf),
        factor=stiff.factor,
        residuals=stiff.residuals,
        converged=descent.converged & (violation <= EXACT_TOLERANCE),
        iterations=iterations,
    )
