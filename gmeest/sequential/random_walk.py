"""Coefficients that follow random walks, whose variances are averaged over by their marginal likelihood.

Sample t has the loss x_t' A_t x_t / 2 - b_t' x_t, and x_{t+1} = x_t + sum_k u_k w_tk, where w_tk has the
variance q_k d_t. The interval d_t averages one, and u_k' A_t u_k averages one, so that the *ratio* q_k is the
variance of a step over that of one sample's estimate. The first x has a flat prior.

Given the other ratios, one pass of the smoother gives the likelihood of q_k + delta exactly. Let N be the
information for the means of w_k / sqrt(d), with eigenvalues lambda_j, and r_j the score along eigenvector j:

    2 log L(delta) = sum_j delta r_j^2 / (1 + delta lambda_j) - log(1 + delta lambda_j).

Each ratio gets a posterior over a grid from that. The smoother is then run again, at the ratios that give
each coefficient its posterior mean variance, until those settle. Arrays have a leading batch axis.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from gmeest._jit import Array

RATIO_GRID = np.append(0.0, 2.0 ** np.arange(-22.0, 27.0, 1.5))
# Under the prior, all coefficients share one ratio; or each has its own, which is zero unless it drifts.
_COMMON_RATIO_PROBABILITY = 0.2
_DRIFT_PROBABILITY = 0.35
# A ratio times the squared number of samples, below which drift is too slow to be detected or to matter.
_MIN_TOTAL_RATIO = 12.0
_VARIANCE_TOLERANCE = 0.1
_MAX_PASSES = 8


@dataclass(frozen=True, eq=False)
class RandomWalkModel:
    """The losses of T samples on r coordinates, and the K directions in which those may drift.

    Attributes
    ----------
    information : ndarray, (batch_size, T, r, r)
        A_t. Their sum must be nonsingular.
    scores : ndarray, (batch_size, T, r)
        b_t.
    intervals : ndarray, (T - 1,)
    directions : ndarray, (batch_size, r, K)
        u_k, or zero for a coefficient that cannot drift.
    design_effects : ndarray, (batch_size, K)
        The variance of u_k' b_t over u_k' A_t u_k. It multiplies the variance of the steps too.
    sample_count : int
        It exceeds T if samples were merged.
    """

    information: Array
    scores: Array
    intervals: Array
    directions: Array
    design_effects: Array
    sample_count: int

    def take(self, indices: Array) -> "RandomWalkModel":
        """Return the problems at ``indices`` of the batch."""
        names = ("information", "scores", "directions", "design_effects")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})


@dataclass(frozen=True, eq=False)
class SmoothedStates:
    """The distribution of the states given all the samples, under fixed ``ratios``.

    E(x_t | x_{t+1}) changes by ``gains[:, t]`` times x_{t+1}.
    """

    ratios: Array  # (batch_size, K)
    means: Array  # (batch_size, T, r)
    covariances: Array  # (batch_size, T, r, r)
    gains: Array  # (batch_size, T - 1, r, r)

    def compute_cross_covariances(self, index: int) -> Array:
        """Return Cov(x_t, x_index) for every t, of shape (batch_size, T, r, r)."""
        cross = np.empty_like(self.covariances)
        cross[:, index] = self.covariances[:, index]
        for previous_index in range(index - 1, -1, -1):
            cross[:, previous_index] = self.gains[:, previous_index] @ cross[:, previous_index + 1]
        product = np.eye(cross.shape[2])
        for next_index in range(index + 1, cross.shape[1]):
            product = product @ self.gains[:, next_index - 1]
            cross[:, next_index] = self.covariances[:, next_index] @ product.mT
        return cross


def smooth_states(model: RandomWalkModel, ratios: Array) -> SmoothedStates:
    """Run the information filter and Rauch, Tung and Striebel's smoother."""
    step_covariance = (model.directions * ratios[:, None]) @ model.directions.mT
    batch_size, count, rank = model.scores.shape
    identity = np.eye(rank)
    losses = np.concatenate([model.information, model.scores[..., None]], axis=3)
    gains = np.empty((batch_size, count - 1, rank, rank))
    for index, interval in enumerate(model.intervals):
        # A <- A - A (A + Q^-1)^-1 A, in a form that allows a singular A and a singular Q.
        discount = np.linalg.inv(identity + losses[:, index, :, :rank] @ (interval * step_covariance))
        losses[:, index + 1] += discount @ losses[:, index]
        gains[:, index] = discount.mT
    covariances = np.empty_like(model.information)
    covariances[:, :-1] = gains @ (model.intervals[:, None, None] * step_covariance[:, None])
    covariances[:, -1] = np.linalg.inv(losses[:, -1, :, :rank])
    means = covariances @ losses[..., rank:]
    for index in range(count - 2, -1, -1):
        gain = gains[:, index]
        means[:, index] += gain @ means[:, index + 1]
        covariances[:, index] += gain @ covariances[:, index + 1] @ gain.mT
    return SmoothedStates(ratios, means[..., 0], covariances, gains)


@dataclass(frozen=True, eq=False)
class RandomWalkPosterior:
    """The states, with the uncertainty of the ratios.

    Attributes
    ----------
    model : RandomWalkModel
    states : SmoothedStates
    probabilities : ndarray, (batch_size, K, len(RATIO_GRID))
    eigenvectors : ndarray, (batch_size, K, T - 1, T - 1)
        Those of N.
    gradients : ndarray, (batch_size, K, T - 1)
        r_j.
    variance_changes : ndarray, (batch_size, K, len(RATIO_GRID), T - 1)
        delta / (1 + delta lambda_j).
    """

    model: RandomWalkModel
    states: SmoothedStates
    probabilities: Array
    eigenvectors: Array
    gradients: Array
    variance_changes: Array

    def compute_step_responses(self, index: int, cross_covariances: Array) -> Array:
        """Return the error of state ``index`` per unit of each w / sqrt(d), as (batch_size, K, T - 1, r)."""
        model = self.model
        loadings = model.information[:, 1:] @ model.directions[:, None]
        responses = _sum_from(cross_covariances[:, 1:].mT @ loadings, axis=1)
        responses[:, :index] -= model.directions[:, None]
        return (responses * np.sqrt(model.intervals)[:, None, None]).transpose(0, 3, 1, 2)

    def average_over_ratios(self, step_responses: Array) -> tuple[Array, Array]:
        """Return the change in a state's mean, and a factor of the covariance that the ratios add."""
        shifts = -(self.variance_changes * self.gradients[:, :, None]) @ (
            self.eigenvectors.mT @ step_responses
        )
        mean_shifts = self.probabilities[:, :, None] @ shifts
        factor = np.sqrt(self.probabilities)[..., None] * (shifts - mean_shifts)
        return mean_shifts.sum(axis=(1, 2)), factor.reshape(len(factor), -1, factor.shape[3])


def fit_random_walks(model: RandomWalkModel, start_ratios: Array) -> RandomWalkPosterior:
    """Return the posterior. ``start_ratios``, of shape (batch_size, K), only saves passes."""
    ratios = start_ratios.copy()
    unsettled = np.arange(len(ratios))
    for pass_index in range(_MAX_PASSES):
        posterior = _profile_ratios(model.take(unsettled), ratios[unsettled])
        matched, variance_changes = _match_ratios(posterior)
        has_changed = (np.abs(variance_changes) > _VARIANCE_TOLERANCE).any(axis=1)
        if not has_changed.any() or pass_index == _MAX_PASSES - 1:
            break
        if pass_index > 1:  # collinear coefficients can pass their drift back and forth
            matched = ((np.sqrt(matched) + np.sqrt(ratios[unsettled])) / 2) ** 2
        unsettled = unsettled[has_changed]
        ratios[unsettled] = matched[has_changed]
    return posterior if len(unsettled) == len(ratios) else _profile_ratios(model, ratios)


def _apply_matrix(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]


def _sum_from(values: Array, axis: int) -> Array:
    """Return, for each index along ``axis``, the sum from it to the end."""
    reverse = (slice(None),) * axis + (slice(None, None, -1),)
    return values[reverse].cumsum(axis=axis)[reverse]


def _profile_ratios(model: RandomWalkModel, ratios: Array) -> RandomWalkPosterior:
    states = smooth_states(model, ratios)
    directions = model.directions
    batch_size, count, _ = model.scores.shape
    loadings = model.information @ directions[:, None]
    # products[:, k, s, t] = u_k' A_s Cov(x_s, x_t) A_t u_k, less u_k' A_t u_k on the diagonal.
    products = np.zeros((batch_size, directions.shape[2], count, count))
    responses = states.covariances @ loadings
    for index in range(count - 1, 0, -1):
        if index < count - 1:
            responses[:, index + 1 :] = states.gains[:, index, None] @ responses[:, index + 1 :]
        row = np.einsum("brk,btrk->bkt", loadings[:, index], responses[:, index:])
        products[:, :, index, index:] = row
        products[:, :, index:, index] = row
    diagonal = np.arange(count)
    products[:, :, diagonal, diagonal] -= np.einsum("brk,btrk->bkt", directions, loadings)
    scale = np.sqrt(model.intervals)
    information = -_sum_from(_sum_from(products[:, :, 1:, 1:], axis=2), axis=3) * scale * scale[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    residual_scores = (model.scores - _apply_matrix(model.information, states.means))[:, 1:] @ directions
    gradients = _apply_matrix(eigenvectors.mT, _sum_from(residual_scores, axis=1).mT * scale)

    changes = (RATIO_GRID - states.ratios[:, :, None])[..., None]
    determinants = np.maximum(1 + changes * eigenvalues.clip(0.0)[:, :, None], 1e-12)
    variance_changes = changes / determinants
    squares = _apply_matrix(variance_changes, gradients**2) / model.design_effects[:, :, None]
    log_likelihoods = (squares - np.log(determinants).sum(axis=3)) / 2
    probabilities = _compute_probabilities(log_likelihoods, model.sample_count)
    return RandomWalkPosterior(model, states, probabilities, eigenvectors, gradients, variance_changes)


@lru_cache(maxsize=64)
def _build_priors(sample_count: int) -> tuple[Array, Array]:
    """Return the weights of the prior's components, and each one's distribution of a ratio over the grid.

    A ratio that is not zero is log-uniform between the least that ``sample_count`` samples can detect and 10,
    with tails beyond both. Its mean is finite, as a coefficient that the last sample lacks needs it.
    """
    ratios = RATIO_GRID[1:]
    density = 1 / (1 + (_MIN_TOTAL_RATIO / sample_count**2 / ratios) ** 2) / (1 + (ratios / 10) ** 1.5)
    density /= density.sum()
    independent = np.append(1 - _DRIFT_PROBABILITY, _DRIFT_PROBABILITY * density)
    weights = np.append(1 - _COMMON_RATIO_PROBABILITY, _COMMON_RATIO_PROBABILITY * density)
    return weights, np.vstack([independent, np.eye(len(RATIO_GRID))[1:]])


def _compute_probabilities(log_likelihoods: Array, sample_count: int) -> Array:
    """Return each ratio's posterior over the grid, taking the likelihood to be a product over the ratios."""
    weights, components = _build_priors(sample_count)
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(axis=2, keepdims=True))
    marginals = np.maximum(likelihoods @ components.T, 1e-300)
    log_weights = np.log(weights) + np.log(marginals).sum(axis=1, keepdims=True)
    posterior_weights = np.exp(log_weights - log_weights.max(axis=2, keepdims=True))
    probabilities = likelihoods * ((posterior_weights / marginals) @ components)
    return probabilities / probabilities.sum(axis=2, keepdims=True)


def _match_ratios(posterior: RandomWalkPosterior) -> tuple[Array, Array]:
    """Return the ratios under which each u_k' x_T has its posterior mean variance, and the relative rise."""
    states = posterior.states
    directions = posterior.model.directions
    last = states.means.shape[1] - 1
    responses = posterior.compute_step_responses(last, states.compute_cross_covariances(last))
    own_responses = _apply_matrix(posterior.eigenvectors.mT, _apply_matrix(responses, directions.mT))
    changes = _apply_matrix(posterior.variance_changes, own_responses**2)
    mean_changes = np.vecdot(posterior.probabilities, changes)
    # The variance rises with the ratio, so each segment of the grid counts as far as it is below the mean.
    fractions = (mean_changes[..., None] - changes[..., :-1]) / np.maximum(np.diff(changes), 1e-300)
    variances = (directions * (states.covariances[:, -1] @ directions)).sum(axis=1)
    ratios = fractions.clip(0.0, 1.0) @ np.diff(RATIO_GRID)
    return ratios, mean_changes / np.maximum(variances, 1e-300)
