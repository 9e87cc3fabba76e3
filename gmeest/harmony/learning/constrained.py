"""The weights among the discrete and the truncated variables, which have no closed form.

For a few such variables the moments are computed by quadrature, and for more by the heat bath.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations
from math import prod

import numpy as np

from gmeest._jit import Array
from gmeest.errors import ConvergenceError
from gmeest.harmony.gains.family import get_unconditional_limits
from gmeest.harmony.gains.pairwise import Pairwise, compute_second_moments, extract_precision
from gmeest.harmony.gains.whitening import Penalty, Products, Whitening
from gmeest.harmony.kernels import TWO_VALUED
from gmeest.harmony.learning.em import Moments, iterate_with_progress
from gmeest.harmony.learning.newton import fit_by_newton, solve_conjugate_gradients
from gmeest.harmony.learning.targets import StatedMoments
from gmeest.harmony.sampling.density import Density, Generator, assemble_points, normalize_log_weights
from gmeest.harmony.state import LearnerOptions
from gmeest.harmony.variables.space import Space

# The prior variance of the log odds ratio of two dummies.
_ODDS_VARIANCE = 9.0
# The prior variance of a fixed weight, times the number of observations.
_FIXED_VARIANCE = 1e-6
# The ridge on the continuous variables' products, centred on the normal fit, and the weight of the barrier.
_RIDGE = 0.015
_BARRIER = 0.01
# The decrease in harmony when an identity among dummies is violated.
_IDENTITY_PENALTY = 50.0
# The decrease in harmony when two exclusive dummies are both 1. They are exclusive if that never occurs
# although its expected count under independence exceeds the minimum.
_EXCLUSION_PENALTY = 15.0
_MIN_EXPECTED_COUNT = 7.0
_MIN_STD = 0.03
# The limits on a grid's points times gains and, with more gains, on its points times variables squared.
_MAX_DENSE_GAINS = 300
_MAX_GRID_CELLS = 1_500_000
_MAX_GRID_PRODUCTS = 2e8
_MAX_STEPS = 200
_MIN_NODES = 32
_MAX_NODES = 400
_get_legendre_rule = cache(np.polynomial.legendre.leggauss)


@dataclass(frozen=True)
class ConstrainedFit:
    """A quadratic form in (1, r), with weighted points from its density and their moments."""

    form: Array
    points: Array
    probabilities: Array
    moments: Moments
    iterations: int = 0
    error: float = 0.0


class _DataMoments(StatedMoments):
    advice = "Raise maxiter or draws, or use fewer categories or levels."
    may_be_infeasible = False  # the penalty keeps the weights finite


@dataclass(frozen=True, kw_only=True)
class _ConcavityPenalty(Penalty):
    """The ridge plus the barrier tr Qc - ln det Qc on the continuous block, least at the normal fit."""

    terms: Products
    continuous_indices: Array

    def _extract_continuous_precision(self, theta: Array) -> Array:
        return extract_precision(self.terms.to_matrix(theta))[
            np.ix_(self.continuous_indices, self.continuous_indices)
        ]

    def _to_theta_derivative(self, block: Array) -> Array:
        """Convert a derivative with respect to Qc to one with respect to theta."""
        full = np.zeros((self.terms.width,) * 2)
        full[np.ix_(self.continuous_indices + 1, self.continuous_indices + 1)] = block
        return -2.0 * _BARRIER * full[self.terms.first, self.terms.second]

    def compute_value(self, theta: Array) -> float:
        eigenvalues = np.linalg.eigvalsh(self._extract_continuous_precision(theta))
        if (eigenvalues <= 0).any():
            return np.inf
        return super().compute_value(theta) + _BARRIER * float(np.sum(eigenvalues - np.log(eigenvalues)))

    def compute_gradient(self, theta: Array) -> Array:
        inverse = np.linalg.inv(self._extract_continuous_precision(theta))
        return super().compute_gradient(theta) + self._to_theta_derivative(np.eye(len(inverse)) - inverse)

    def build_hessian_product(self, theta: Array) -> Callable[[Array], Array]:
        if self.continuous_indices.size == 0:
            return super().build_hessian_product(theta)
        inverse = np.linalg.inv(self._extract_continuous_precision(theta))
        return lambda vector: (
            self.ridge * vector
            + self._to_theta_derivative(inverse @ self._extract_continuous_precision(vector) @ inverse)
        )


def compute_residual_map(moments: Moments, outcomes: Array, regressors: Array) -> tuple[Array, Array]:
    """Return C, for which (1, r) C are the regression residuals of ``outcomes``, and their covariance."""
    correlation = moments.compute_correlation()
    std = moments.std
    cross_correlation = correlation[np.ix_(regressors, outcomes)]
    slopes = np.linalg.solve(correlation[np.ix_(regressors, regressors)], cross_correlation)
    covariance = (correlation[np.ix_(outcomes, outcomes)] - cross_correlation.T @ slopes) * np.outer(
        *[std[outcomes]] * 2
    )
    combination = np.zeros((std.size + 1, outcomes.size))
    combination[1 + outcomes, np.arange(outcomes.size)] = 1.0
    combination[1 + regressors] = -slopes * std[outcomes] / std[regressors, None]
    combination[0] = -moments.mean @ combination[1:]
    return combination, 0.5 * (covariance + covariance.T)


def compute_inverse_sqrt(covariance: Array) -> Array:
    """Return the A that whitens x while x A stays most correlated with x."""
    std = np.sqrt(np.diag(covariance))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(std, std))
    return eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-12)) @ eigenvectors.T / std[:, None]


def compute_odds_variances(space: Space, moments: Moments) -> Array:
    """Return the prior variance of each dummy pair's weight; a large table's is from its chi-square."""
    variances = np.full(moments.cov.shape, _ODDS_VARIANCE)
    for first, second in combinations(
        [*np.flatnonzero(space.groups == TWO_VALUED)[:, None], *space.dummy_sets], 2
    ):
        if (degrees_of_freedom := max(first.size - 1, 1) * max(second.size - 1, 1)) >= 10:
            frequencies = [
                np.maximum(
                    np.diag(moments.cov)[indices] if indices.size == 1 else moments.mean[indices], 1e-9
                )
                for indices in (first, second)
            ]
            excess = (
                np.sum(moments.cov[np.ix_(first, second)] ** 2 / np.outer(*frequencies))
                - degrees_of_freedom / moments.nobs
            )
            variances[np.ix_(first, second)] = np.clip(4.0 * excess, 0.02, _ODDS_VARIANCE)
    return variances


def _build_whitening(
    gains: Pairwise, moments: Moments, constraints: Array, fixed_weights: Array | None
) -> tuple[Whitening, Array, Array]:
    """Return the whitening by standardised dummies and the other variables' whitened residuals on them.

    Also returns the target means of its statistics, and the mask of those that involve only dummies.
    """
    space = gains.space
    terms = gains.terms
    mean = moments.mean
    continuous = np.flatnonzero(space.is_continuous)
    discrete = np.flatnonzero(~space.is_continuous)
    frequencies = np.clip(mean[discrete], 1e-9, 1 - 1e-9)
    std = np.ones(mean.size + 1)
    std[1 + discrete] = np.maximum(np.sqrt(frequencies * (1 - frequencies)), _MIN_STD)
    whitening_matrix = np.diag(1.0 / std)
    whitening_matrix[0, 1:] = -mean / std[1:]
    combination, covariance = compute_residual_map(moments, continuous, discrete)
    whitening_matrix[:, 1 + continuous] = combination @ compute_inverse_sqrt(covariance)

    def form_to_theta(form: Array) -> Array:
        """Return the theta of a form in the dummies alone."""
        inverse_transform = np.diag(std)
        inverse_transform[0, 1:] = mean
        return terms.from_matrix(
            inverse_transform @ terms.to_matrix(gains.form_to_weights(form)) @ inverse_transform.T
        )

    log_odds = np.zeros((mean.size + 1,) * 2)
    log_odds[0, 1 + discrete] = np.log(frequencies) - np.where(
        space.groups[discrete] >= 0, 0.0, np.log1p(-frequencies)
    )
    # Two dummies are exclusive if they are never both 1, although under independence they often would be.
    independent_probabilities = np.outer(frequencies, frequencies)
    is_exclusive = (moments.cov[np.ix_(discrete, discrete)] + independent_probabilities < 1e-9) & (
        moments.nobs * independent_probabilities > _MIN_EXPECTED_COUNT
    )
    log_odds[np.ix_(1 + discrete, 1 + discrete)] = -_EXCLUSION_PENALTY * np.triu(is_exclusive, 1)
    odds_variances = compute_odds_variances(space, moments)
    if fixed_weights is not None:
        is_fixed = np.triu(~np.isnan(fixed_weights), 1)
        log_odds[1:, 1:][is_fixed] = fixed_weights[is_fixed]
        odds_variances[is_fixed] = _FIXED_VARIANCE / moments.nobs
    constraints = constraints / np.abs(np.where(constraints[:, 1:] == 0, np.inf, constraints[:, 1:])).min(
        axis=1, keepdims=True
    )
    is_dummy = np.append(False, ~space.is_continuous)
    is_square = terms.first == terms.second
    center = form_to_theta(log_odds - _IDENTITY_PENALTY * constraints.T @ constraints) - 0.5 * is_square
    ridge = np.where(terms.first == 0, 1e-4 * is_dummy[terms.second], _RIDGE * np.where(is_square, 4.0, 2.0))
    is_dummy_pair = is_dummy[terms.first] & is_dummy[terms.second]
    prior_variances = odds_variances[terms.first[is_dummy_pair] - 1, terms.second[is_dummy_pair] - 1]
    ridge[is_dummy_pair] = 1.0 / (
        moments.nobs * prior_variances * (std[terms.first] * std[terms.second])[is_dummy_pair] ** 2
    )
    whitening = Whitening(
        terms,
        lambda points: gains.compute_basis(points) @ whitening_matrix,
        lambda theta: gains.form_to_weights(whitening_matrix @ terms.to_matrix(theta) @ whitening_matrix.T),
        center,
        _ConcavityPenalty(ridge, center, terms=terms, continuous_indices=continuous),
    )
    target = (whitening_matrix.T @ compute_second_moments(mean, moments.cov) @ whitening_matrix)[
        terms.first, terms.second
    ]
    is_continuous = np.append(False, space.is_continuous)
    return whitening, target, ~is_continuous[terms.first] & ~is_continuous[terms.second]


def _build_grid(space: Space, node_counts: Array, gain_count: int) -> tuple[Array, Array] | None:
    """Return every discrete state crossed with Gauss-Legendre nodes, and log weights; None if too many."""
    blocks = [*np.flatnonzero(space.groups < 0)[:, None], *space.dummy_sets]
    sizes = [
        int(node_counts[block[0]]) if space.is_continuous[block[0]] else max(block.size, 2)
        for block in blocks
    ]
    max_points = (
        _MAX_GRID_CELLS / gain_count
        if gain_count <= _MAX_DENSE_GAINS
        else _MAX_GRID_PRODUCTS / len(space.names) ** 2
    )
    if prod(sizes) > max_points or max(sizes) > _MAX_NODES:
        return None
    points = np.zeros((prod(sizes), len(space.names)))
    log_weights = np.zeros(prod(sizes))
    for block, size, codes in zip(blocks, sizes, np.indices(sizes).reshape(len(sizes), -1), strict=True):
        if space.is_continuous[block[0]]:
            nodes, weights = _get_legendre_rule(size)
            points[:, block[0]] = 0.5 + 0.5 * nodes[codes]
            log_weights = log_weights + np.log(weights)[codes]
        else:
            points[:, block] = np.eye(size)[codes, -block.size :]
    return points, log_weights


def _fit_on_grid(
    terms: Products,
    basis: Array,
    log_weights: Array,
    target: Array,
    penalty: Penalty,
    theta: Array,
    progress: bool,
) -> tuple[Array, Array, int]:
    """Run Newton's method on a grid. Return theta, the points' probabilities and the number of steps."""
    columns = terms.expand_columns(basis) if theta.size <= _MAX_DENSE_GAINS else None

    def compute_objective(theta: Array) -> tuple[float, Array]:
        probabilities, log_z, _ = normalize_log_weights(log_weights + terms.combine(theta, basis))
        return log_z - theta @ target + penalty.compute_value(theta), probabilities

    def multiply_hessian(vector: Array) -> Array:
        harmony_change = terms.combine(vector, basis)
        return terms.compute_mean(
            basis, probabilities * (harmony_change - probabilities @ harmony_change)
        ) + multiply_penalty_hessian(vector)

    value, probabilities = compute_objective(theta)
    for iteration in iterate_with_progress(_MAX_STEPS, "Newton steps", progress):
        mean = terms.compute_mean(basis, probabilities)
        multiply_penalty_hessian = penalty.build_hessian_product(theta)
        gradient = mean - target + penalty.compute_gradient(theta)
        if columns is None:
            diagonal = terms.compute_mean(basis**2, probabilities) - mean**2 + penalty.ridge
            direction = solve_conjugate_gradients(
                multiply_hessian, partial(np.multiply, 1.0 / diagonal), -gradient
            )
        else:
            scaled = (columns - mean) * np.sqrt(probabilities)[:, None]
            direction = -np.linalg.solve(
                scaled.T @ scaled + list(map(multiply_penalty_hessian, np.eye(theta.size))), gradient
            )
        if -gradient @ direction < (1e-7 if columns is None else 1e-11):
            return theta, probabilities, iteration - 1
        while (trial := compute_objective(theta + direction))[0] > value + 1e-11:
            direction *= 0.5
        theta = theta + direction
        value, probabilities = trial
    raise ConvergenceError(f"After {_MAX_STEPS} steps the moments do not match. " + _DataMoments.advice)


def fit_constrained(
    space: Space,
    moments: Moments,
    constraints: Array,
    options: LearnerOptions,
    rng: Generator,
    fixed_weights: Array | None = None,
) -> ConstrainedFit:
    """Match ``moments`` on a boxed space. ``constraints`` are identities c'(1, r) = 0 among its dummies.

    On a space of dummies, ``fixed_weights`` sets the weight of each pair for which it is not NaN.
    """
    gains = Pairwise(space)
    whitening, target, is_discrete_term = _build_whitening(gains, moments, constraints, fixed_weights)
    # Nodes lie about a conditional standard deviation apart.
    node_counts = np.maximum(1.7 * np.sqrt(np.diag(moments.to_natural_params()[1])), _MIN_NODES)
    if (grid := _build_grid(space, node_counts, target.size)) is not None:
        theta, probabilities, step_count = _fit_on_grid(
            gains.terms,
            whitening.compute_basis(grid[0]),
            grid[1],
            target,
            whitening.penalty,
            whitening.start,
            options.progress,
        )
        return ConstrainedFit(
            gains.terms.to_matrix(whitening.to_weights(theta)),
            grid[0],
            probabilities,
            Moments.from_points(grid[0], probabilities),
            step_count,
        )
    if (
        is_discrete_term.any()
        and (grid := _build_grid(space, np.ones(node_counts.size), is_discrete_term.sum())) is not None
    ):
        terms = Products(
            gains.terms.first[is_discrete_term], gains.terms.second[is_discrete_term], gains.terms.width
        )
        start = whitening.start.copy()
        penalty = Penalty(whitening.penalty.ridge[is_discrete_term], whitening.start[is_discrete_term])
        start[is_discrete_term] = _fit_on_grid(
            terms,
            whitening.compute_basis(grid[0]),
            grid[1],
            target[is_discrete_term],
            penalty,
            start[is_discrete_term],
            options.progress,
        )[0]
        whitening = replace(whitening, start=start)
    # The simulation's error should stay well below the data's.
    draw_count = options.draws or int(np.clip(30 * moments.nobs, 40_000, max(5e6 / len(space.names), 40_000)))
    moment_target = _DataMoments(gains.moments_to_means(moments.mean, moments.cov), target)
    fit = fit_by_newton(gains, whitening, moment_target, replace(options, draws=draw_count), rng)
    limits = get_unconditional_limits(space)
    series = Density(gains, fit.weights).sample_chains(limits, 200, rng, max(draw_count // 800, 50), 1, False)
    points = assemble_points(limits[0], limits[0] < limits[1], series)[0]
    fitted = gains.terms.to_matrix(fit.fitted)
    mean = fitted[0, 1:]
    fitted = (fitted + np.triu(fitted, 1).T)[1:, 1:] + np.diag(fitted[0, 1:] * ~space.is_continuous)
    return ConstrainedFit(
        gains.terms.to_matrix(fit.weights),
        points,
        np.full(len(points), 1.0 / len(points)),
        Moments(mean, fitted - np.outer(mean, mean), 1.0),
        fit.iterations,
        fit.error,
    )
