"""The paper's trace learning: each weight increases by its gain in the data minus its gain in the draws."""

import numpy as np

from gmeest.harmony.gains.family import Gains, draw_uniform_states, get_unconditional_limits
from gmeest.harmony.gains.whitening import Whitening
from gmeest.harmony.learning.em import iterate_with_progress
from gmeest.harmony.learning.targets import MomentFit, MomentTarget
from gmeest.harmony.sampling.density import Density, Generator, assemble_points
from gmeest.harmony.state import LearnerOptions

_CHAIN_COUNT = 128
_WINDOW_LENGTH = 500
_TOLERANCE = 0.02


def fit_by_trace(
    gains: Gains, whitening: Whitening, moment_target: MomentTarget, options: LearnerOptions, rng: Generator
) -> MomentFit:
    """Fit the weights by gradient descent on the paper's F, averaged over the last window of steps.

    The paper's unit step diverges if the gains' covariance has an eigenvalue above 2, so the step size is the
    inverse of the largest eigenvalue. ``whitening`` only standardises the moment errors.
    """
    limits = get_unconditional_limits(gains.space)
    probabilities = np.full(_CHAIN_COUNT, 1.0 / _CHAIN_COUNT)
    states = draw_uniform_states(gains.space, *limits, _CHAIN_COUNT, rng)
    temperatures = np.ones(1)
    weights = np.zeros(len(gains.get_labels()))
    density = Density(gains, weights)
    step_count = 0
    max_steps = options.maxiter or 100_000
    for _ in iterate_with_progress(-(-max_steps // _WINDOW_LENGTH), "Trace learning", options.progress):
        target = moment_target.compute_target(whitening, rng)[0]
        gain_means = moment_target.compute_gain_means(gains)
        visited_states = []
        weight_path = []
        for window_step in range(min(_WINDOW_LENGTH, max_steps - step_count)):
            if window_step % 50 == 0:
                step_size = 1.0 / _estimate_max_eigenvalue(density, states.copy(), rng)
            density.run_sweeps(states, limits, temperatures, rng)
            weights = weights + step_size * (
                gain_means - gains.terms.compute_mean(gains.compute_basis(states[0]), probabilities)
            )
            density = Density(gains, weights)
            visited_states.append(states[0].copy())
            weight_path.append(weights)
        step_count = step_count + len(weight_path)
        points = np.concatenate(visited_states)
        uniform_probabilities = np.full(len(points), 1.0 / len(points))
        error = float(np.abs(whitening.compute_mean(points, uniform_probabilities) - target).max())
        converged = error < _TOLERANCE + 3 * moment_target.noise and not moment_target.remaining_rounds
        if converged or step_count >= max_steps:
            break
        if error < 0.1:
            moment_target.redraw_missing(density, rng)
    return MomentFit(
        np.mean(weight_path, axis=0),
        gain_means,
        gains.compute_means(points, uniform_probabilities),
        converged,
        step_count,
        error,
    )


def _estimate_max_eigenvalue(density: Density, states: np.ndarray, rng: Generator) -> float:
    """Return the largest eigenvalue of the gains' covariance, by power iteration."""
    gains = density.gains
    limits = get_unconditional_limits(density.space)
    series = density.run_sweeps(states, limits, np.empty(0), rng, draws=8)
    basis = gains.compute_basis(assemble_points(limits[0], limits[0] < limits[1], series)[0])
    vector = rng.standard_normal(density.weights.size)
    eigenvalue = 1.0
    for _ in range(12):
        change = gains.terms.combine(vector, basis)
        vector = gains.terms.compute_mean(basis, (change - change.mean()) / len(basis))
        eigenvalue = max(float(np.linalg.norm(vector)), 1e-3)
        vector /= eigenvalue
    return eigenvalue
