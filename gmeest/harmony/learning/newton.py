"""Minimisation of ln Z - theta'target + penalty by Newton's method with Monte Carlo moments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from gmeest._jit import Array, to_kernel_array
from gmeest.data.memory import validate_memory_use
from gmeest.errors import ConvergenceError, InfeasibleError
from gmeest.harmony.gains.family import Gains, draw_uniform_states, get_unconditional_limits
from gmeest.harmony.gains.whitening import Whitening
from gmeest.harmony.learning.em import iterate_with_progress
from gmeest.harmony.learning.targets import MomentFit, MomentTarget
from gmeest.harmony.sampling.density import (
    Density,
    Generator,
    assemble_points,
    normalize_log_weights,
    resample_indices,
)
from gmeest.harmony.state import LearnerOptions

_DRAWS_PER_CHAIN = 10
# The data's weight in the Hessian. It limits steps towards rows that no draw is near.
_DATA_FRACTION = 0.1
_MAX_DENSE_PARAMS = 800
_MAX_STALLED_ITERATIONS = 40
# Probes are uniform points and earlier draws, in regions that the chains do not visit. They prevent a step
# from creating a mode there, which the draws would not detect.
_PROBE_COUNT = 1500
_NEW_PROBE_COUNT = 150
_PROBE_WEIGHT = 0.1


@dataclass(frozen=True)
class _NewtonStep:
    """A Newton step, and measures of its starting point's distance from the optimum."""

    direction: Array
    error: float  # the largest moment error, in standard deviations
    decrement: float  # the variance of the change in U


def solve_conjugate_gradients(
    multiply_hessian: Callable[[Array], Array], precondition: Callable[[Array], Array], right_side: Array
) -> Array:
    """Solve multiply_hessian(x) = right_side to a few per cent, which suffices for simulated moments."""
    x = np.zeros_like(right_side)
    residual = right_side.copy()
    direction = precondition(residual)
    squared_norm = residual @ direction
    initial_norm = squared_norm
    for _ in range(40):
        hessian_product = multiply_hessian(direction)
        if not direction @ hessian_product > 0:
            break
        step_length = squared_norm / (direction @ hessian_product)
        x = x + step_length * direction
        residual = residual - step_length * hessian_product
        preconditioned = precondition(residual)
        previous_norm = squared_norm
        squared_norm = residual @ preconditioned
        if squared_norm < 2e-3 * initial_norm:
            break
        direction = preconditioned + squared_norm / previous_norm * direction
    return x


def _compute_newton_step(
    whitening: Whitening,
    theta: Array,
    basis: Array,
    target: Array,
    data_basis: Array | None,
    probe_basis: Array,
    probe_deficits: Array,
) -> _NewtonStep:
    """Return the Newton step. A probe's harmony may change in proportion to its deficit from the draws'."""
    terms = whitening.terms
    draw_count = len(basis)
    gradient = (
        terms.compute_mean(basis, np.full(draw_count, 1.0 / draw_count))
        - target
        + whitening.penalty.compute_gradient(theta)
    )
    # The Hessian need not be precise, so it uses a subsample of the draws.
    sample = basis[:: max(1, draw_count // max(10_000, 8 * theta.size))]
    probabilities = np.full(len(sample), 1.0 / len(sample))
    if data_basis is not None:
        sample = np.vstack([sample, data_basis])
        probabilities = np.append(
            (1 - _DATA_FRACTION) * probabilities, np.full(len(data_basis), _DATA_FRACTION / len(data_basis))
        )
    sample = np.vstack([sample, probe_basis])
    probabilities = np.append(probabilities, _PROBE_WEIGHT / (len(probe_deficits) * probe_deficits**2))
    probabilities /= probabilities.sum()
    mean = terms.compute_mean(sample, probabilities)
    multiply_penalty_hessian = whitening.penalty.build_hessian_product(theta)
    variance = np.maximum(terms.compute_mean(sample**2, probabilities) - mean**2, 0.0)
    ridge = whitening.penalty.ridge + 1e-9 * (1.0 + variance)

    def multiply_hessian(vector: Array) -> Array:
        direction = terms.combine(vector, sample)
        return (
            terms.compute_mean(sample, probabilities * (direction - probabilities @ direction))
            + multiply_penalty_hessian(vector)
            + 1e-9 * vector
        )

    if theta.size <= _MAX_DENSE_PARAMS:
        indices = np.r_[0 : len(probabilities) : max(1, len(probabilities) // max(3000, 10 * theta.size))]
        scaled = (terms.expand_columns(sample[indices]) - mean) * np.sqrt(
            probabilities[indices] / probabilities[indices].sum()
        )[:, None]
        factor = cho_factor(scaled.T @ scaled + np.diag(ridge + 1e-5 * variance), check_finite=False)
        direction = solve_conjugate_gradients(
            multiply_hessian, lambda right_side: cho_solve(factor, right_side), -gradient
        )
    else:
        sample = sample.astype(np.float32)
        direction = solve_conjugate_gradients(
            multiply_hessian, lambda right_side: right_side / (variance + ridge + 0.01), -gradient
        )
    error = np.max(np.abs(gradient) / np.sqrt(np.maximum(variance + whitening.penalty.ridge, 1.0)))
    return _NewtonStep(direction, float(error), float(-gradient @ direction))


def _search_step_length(
    whitening: Whitening,
    theta: Array,
    direction: Array,
    harmony_change: Array,
    target: Array,
    step_length: float,
) -> float:
    """Halve the step until the objective decreases and the reweighted draws keep half their ESS."""
    initial_penalty = whitening.penalty.compute_value(theta)
    while step_length > 1e-12:
        _, log_z, relative_ess = normalize_log_weights(step_length * harmony_change)
        decrease = (
            step_length * direction @ target
            - log_z
            + initial_penalty
            - whitening.penalty.compute_value(theta + step_length * direction)
        )
        if relative_ess >= 0.5 and decrease >= -1e-12:
            return step_length
        step_length *= 0.5
    return 0.0


def _validate_feasibility(density: Density, excess: float, points: Array, rng: Generator) -> None:
    """Raise `InfeasibleError` if the target mean of U, ``excess`` above all ``points``, exceeds max U."""
    peak = density.find_peaks(
        get_unconditional_limits(density.space), density.build_geometric_schedule(), 32, rng
    )
    if density.compute_harmony(peak)[0] < density.compute_harmony(points).max() + excess - 1e-6:
        labels = density.gains.get_labels()
        scale = np.abs(density.weights)
        conflicting_labels = [labels[k] for k in np.argsort(-scale)[:4] if scale[k] > 0.05 * scale.max()]
        raise InfeasibleError(
            f"No density within the bounds has these moments: those of {conflicting_labels} conflict. Check "
            "them, or "
            "widen the bounds."
        )


def _estimate_autocorrelation_time(series: Array) -> float:
    """Return the largest autocorrelation time over the variables, which is at most the chain length."""
    subsample = series[:, :: max(1, series.shape[1] // 1000)]
    between_variance = subsample.mean(axis=2).var(axis=1)
    total_variance = subsample.var(axis=(1, 2))
    return max(1.0, _DRAWS_PER_CHAIN * float(np.max(between_variance / np.maximum(total_variance, 1e-300))))


def fit_by_newton(
    gains: Gains, whitening: Whitening, moment_target: MomentTarget, options: LearnerOptions, rng: Generator
) -> MomentFit:
    """Fit the weights on small samples until the moments nearly match, and then on a large one."""
    theta = whitening.start
    limits = get_unconditional_limits(gains.space)
    density = Density(gains, whitening.to_weights(theta))
    draw_count = options.draws
    maxiter = options.maxiter
    if draw_count is None:
        seconds = (
            density.update_seconds * limits[0].size + 5e-9 * whitening.compute_basis(0.5 * limits[1]).size
        )
        draw_count = int(np.clip(0.1 / seconds, 40_000 if seconds < 2e-5 else 10_000, 200_000))
    width = whitening.compute_basis(0.5 * limits[1]).size + limits[0].size
    validate_memory_use("The draws of a Newton step", 3 * draw_count, width, "Ask for fewer draws.")
    final_chain_count = max(draw_count, 8 * theta.size, min(50 * theta.size, 40_000)) // _DRAWS_PER_CHAIN
    chain_count = min(final_chain_count, max(10_000, 4 * theta.size) // _DRAWS_PER_CHAIN)
    states = density.initialize_chains(limits, chain_count, rng)
    probes = draw_uniform_states(gains.space, *limits, _PROBE_COUNT, rng)[0]
    may_temper = True
    full_step_count = 0
    last_error = np.inf
    best_progress = (np.inf, 0)
    for iteration in iterate_with_progress(maxiter or 200, "Newton steps", options.progress):
        run_sweeps = partial(
            density.run_sweeps, draws=_DRAWS_PER_CHAIN, thin=min(1 + max(full_step_count - 5, 0) // 2, 6)
        )
        series = run_sweeps(states, limits, np.ones(4 if iteration == 1 else 2), rng)
        autocorrelation_time = _estimate_autocorrelation_time(series)
        # Chains trapped in separate modes keep their initial proportions. Tempering corrects them.
        is_stuck = autocorrelation_time > 0.85 * _DRAWS_PER_CHAIN
        if is_stuck and may_temper:
            states = density.temper_population(limits, chain_count, rng)[0][None]
            is_stuck = False
            series = run_sweeps(states, limits, np.empty(0), rng)
        points = assemble_points(limits[0], limits[0] < limits[1], series)[0]
        basis = whitening.compute_basis(points)
        target, data_basis = moment_target.compute_target(whitening, rng)
        harmony = whitening.terms.combine(theta, basis)
        probe_basis = whitening.compute_basis(probes)
        if moment_target.may_be_infeasible and (excess := theta @ target - harmony.max()) > 0:
            _validate_feasibility(density, excess, points, rng)
        probe_deficits = 1.0 + np.maximum(harmony.mean() - whitening.terms.combine(theta, probe_basis), 0.0)
        step = _compute_newton_step(whitening, theta, basis, target, data_basis, probe_basis, probe_deficits)
        harmony_change = whitening.terms.combine(step.direction, basis)
        probe_increase = np.max(
            (whitening.terms.combine(step.direction, probe_basis) - harmony_change.mean())
            / (0.5 * probe_deficits + 4.0)
        )
        step_length = _search_step_length(
            whitening, theta, step.direction, harmony_change, target, 1.0 / max(probe_increase, 1.0)
        )
        theta = theta + step_length * step.direction
        if step.decrement < 0.9 * best_progress[0] or moment_target.remaining_rounds:
            best_progress = step.decrement, iteration
        if not np.abs(theta).max() < 1e9 or (
            maxiter is None and iteration > best_progress[1] + _MAX_STALLED_ITERATIONS
        ):
            break
        noise = np.sqrt(1.0 / len(points) + moment_target.noise**2)
        is_within_noise = (
            step.decrement < (0.003 if chain_count == final_chain_count else 0.03) + 3 * theta.size * noise**2
        )
        density = Density(gains, whitening.to_weights(theta))
        is_full_step = step_length >= (0.25 if is_within_noise else 1.0)
        full_step_count += is_full_step and not moment_target.remaining_rounds
        is_error_small = step.error < (
            0.02 if chain_count == final_chain_count else 0.05
        ) + 5 * noise * np.sqrt(min(autocorrelation_time, 4.0))
        is_converged = (
            is_full_step and is_within_noise and is_error_small and not moment_target.remaining_rounds
        )
        if is_converged and chain_count == final_chain_count and not is_stuck:
            fitted = gains.compute_means(points, normalize_log_weights(step_length * harmony_change)[0])
            return MomentFit(
                density.weights, moment_target.compute_gain_means(gains), fitted, True, iteration, step.error
            )
        if is_full_step and (step.error < 0.3 or not moment_target.remaining_rounds):
            moment_target.redraw_missing(density, rng)
        is_finishing = is_converged or (chain_count < final_chain_count and full_step_count > 12)
        may_temper = is_finishing or step.error > 0.1 + 1.5 * last_error
        last_error = step.error
        chain_count = final_chain_count if is_finishing else chain_count
        final_probabilities = normalize_log_weights(
            step_length * harmony_change[_DRAWS_PER_CHAIN - 1 :: _DRAWS_PER_CHAIN]
        )[0]
        states = to_kernel_array(states[:, resample_indices(final_probabilities, chain_count, rng)])
        probes = np.vstack(
            [probes[: 2 * _PROBE_COUNT - _NEW_PROBE_COUNT], points[:: len(points) // _NEW_PROBE_COUNT]]
        )
    raise ConvergenceError(
        f"After {iteration} steps a moment is still {step.error:.2g} standard deviations off. "
        + moment_target.advice
    )
