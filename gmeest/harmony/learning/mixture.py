"""The fit of mixture gains: an average of normal mixtures, each fitted by EM from a random start.

Averaging removes most of the variance that local optima add. Each covariance has a conjugate prior that is
proportional to the pooled covariance, so it is regular in a small component and keeps the data's identities.
"""

from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.harmony.gains.mixture import Components, Mixture
from gmeest.harmony.gains.pairwise import compute_second_moments
from gmeest.harmony.gains.whitening import split_into_chunks
from gmeest.harmony.learning.em import VARIANCE_JITTER, Moments, impute_from_moments, iterate_with_progress
from gmeest.harmony.learning.normal_rows import build_incomplete_rows, compute_variance_jitter
from gmeest.harmony.learning.targets import MomentFit
from gmeest.harmony.sampling.density import Generator, assemble_points
from gmeest.harmony.sampling.mixture_density import MixtureDensity, compute_unit_bounds
from gmeest.harmony.state import TrainingRows
from gmeest.harmony.variables.space import Space

_MEMBER_COUNT = 10
_COMPONENT_COUNTS = (1, 2, 4, 8, 16, 32)
_EM_STEPS = 12
# Cross-validation of the number of components: its folds, the mixtures averaged in each, and its rows.
_FOLD_COUNT = 3
_VALIDATION_MEMBER_COUNT = 3
_MAX_VALIDATION_ROWS = 1500
# Stochastic EM: the rounds of imputation under the mixture, and the EM steps after each.
_IMPUTATION_ROUNDS = 6
_STEPS_PER_ROUND = 3


@dataclass(frozen=True)
class _Sample:
    """Complete coordinates with their frequency weights, on a ``space``."""

    space: Space
    points: Array
    counts: Array

    def select_rows(self, rows: Array) -> "_Sample":
        return _Sample(self.space, self.points[rows], self.counts[rows])


class _MixtureEM:
    """EM for several mixtures at once. Both steps are products with the rows' quadratic monomials.

    ``previous`` summarises ``previous_nobs`` rows that are not stored, and that stay in their components.
    """

    def __init__(
        self,
        sample: _Sample,
        component_count: int,
        previous: Components | None = None,
        previous_nobs: float = 0.0,
    ) -> None:
        self.sample = sample
        self.component_count = component_count
        self.pooled = Moments.from_points(sample.points, sample.counts)
        space = sample.space
        self._first, self._second = np.triu_indices(len(space.names) + 1)
        self._previous_sums: Array | float = 0.0
        if previous is not None:
            counts = previous.probabilities * previous_nobs
            scatter = np.tensordot(counts, previous.sample_covariances, 1)
            self.pooled += Moments.from_points(previous.means, counts, scatter)
            second_moments = np.array(
                list(map(compute_second_moments, previous.means, previous.sample_covariances))
            )
            averages = np.hstack([second_moments[:, self._first, self._second], *previous.boundary_masses])
            self._previous_sums = counts[:, None] * (counts.size // component_count) * averages
        variable_count = space.is_varying.sum()
        self._prior_nobs = float(variable_count)
        jitter = compute_variance_jitter(space.is_linear, self.pooled.nobs, variable_count) - VARIANCE_JITTER
        # Components that tile the data have the pooled covariance shrunk by this factor.
        self._prior_covariance = self.pooled.cov * component_count ** (-2.0 / variable_count)
        self._jitter = np.diag((VARIANCE_JITTER + jitter * space.is_continuous) * self.pooled.std**2)
        self._is_on_bound = np.hstack(
            (sample.points == compute_unit_bounds(space)[:, None]) & (space.boundary_masses[:, None] > 0)
        )

    def run(self, components: Components, step_count: int) -> Components:
        """Return the ``components`` after ``step_count`` steps."""
        for _ in range(step_count):
            components = self._maximize(self._sum_statistics(components) + self._previous_sums)
        return components

    def draw_start(self, member_count: int, rng: Generator) -> Components:
        """Return components that are centred on random rows, with half of each variable's variance."""
        total = member_count * self.component_count
        probabilities = self.sample.counts / self.sample.counts.sum()
        means = np.vstack(
            [
                self.sample.points[
                    rng.choice(probabilities.size, self.component_count, replace=False, p=probabilities)
                ]
                for _ in range(member_count)
            ]
        )
        covariances = np.tile(np.diag(0.5 * self.pooled.std**2), (total, 1, 1))
        return Components(
            np.full(total, 1.0 / total),
            means,
            covariances,
            covariances,
            np.zeros((2, *means.shape)),
            self.component_count,
        )

    def _sum_statistics(self, components: Components) -> Array:
        """Return each component's sums of the monomials and of the boundary indicators (the E-step)."""
        coefficients = components.forms[:, self._first, self._second] * np.where(
            self._first == self._second, 1.0, 2.0
        )
        sums = np.zeros((len(coefficients), self._first.size + self._is_on_bound.shape[1]))
        for chunk in split_into_chunks(len(self.sample.counts), 8 * max(coefficients.shape)):
            points = self.sample.points[chunk]
            basis = np.vstack([np.ones(len(points)), points.T])
            monomials = basis[self._first] * basis[self._second]
            weights = (coefficients @ monomials).reshape(-1, self.component_count, len(points))
            weights -= weights.max(axis=1, keepdims=True)
            np.exp(np.maximum(weights, -50.0, out=weights), out=weights)
            weights *= self.sample.counts[chunk] / weights.sum(axis=1, keepdims=True)
            sums += weights.reshape(-1, len(points)) @ np.hstack([monomials.T, self._is_on_bound[chunk]])
        return sums

    def _maximize(self, sums: Array) -> Components:
        """Return the posterior mode given the summed statistics (the M-step)."""
        variable_count = self.pooled.mean.size
        counts = sums[:, 0]
        averages = sums / counts[:, None]
        second_moments = np.empty((counts.size, variable_count + 1, variable_count + 1))
        second_moments[:, self._first, self._second] = averages[:, : self._first.size]
        second_moments[:, self._second, self._first] = averages[:, : self._first.size]
        means = second_moments[:, 0, 1:]
        covariances = second_moments[:, 1:, 1:] - means[:, :, None] * means[:, None]
        prior_fractions = (self._prior_nobs / (counts + self._prior_nobs))[:, None, None]
        regularized = covariances + prior_fractions * (self._prior_covariance - covariances) + self._jitter
        masses = averages[:, self._first.size :].reshape(-1, 2, variable_count).transpose(1, 0, 2)
        return Components(
            counts / counts.sum(), means, regularized, covariances, masses, self.component_count
        )


def _choose_component_count(sample: _Sample, rng: Generator) -> int:
    """Double the number of components while the cross-validated log likelihood rises by a standard error."""
    order = rng.permutation(len(sample.counts))[:_MAX_VALIDATION_ROWS]
    sample = sample.select_rows(order)
    folds = np.arange(order.size) % _FOLD_COUNT
    # Rows with tiny weights, as after discounting, count for little in the standard error.
    weights = sample.counts / sample.counts.sum()
    max_count = min(order.size, sample.counts.sum()) / (2.0 * (sample.space.is_varying.sum() + 1))
    best_count = 1
    best_log_density = None
    for component_count in (count for count in _COMPONENT_COUNTS if 2 <= max_count >= count):
        log_density = np.empty(order.size)
        for fold in range(_FOLD_COUNT):
            em = _MixtureEM(sample.select_rows(folds != fold), component_count)
            components = _fit_components(em, _VALIDATION_MEMBER_COUNT, rng)
            log_density[folds == fold] = components.compute_log_density(sample.points[folds == fold])
        if best_log_density is not None:
            # One row that a fold's identity excludes must not decide the comparison.
            gains = np.clip(log_density - best_log_density, -10.0, 10.0)
            if weights @ gains <= np.linalg.norm(weights * (gains - weights @ gains)):
                if component_count >= 4 * best_count:
                    break
                continue
        best_count = component_count
        best_log_density = log_density
    return best_count


def _fit_components(em: _MixtureEM, member_count: int, rng: Generator) -> Components:
    if em.component_count == 1:
        return em.run(em.draw_start(1, rng), 1)
    return em.run(em.draw_start(member_count, rng), _EM_STEPS)


def fit_mixture(
    space: Space,
    rows: TrainingRows,
    rng: Generator,
    progress: bool,
    component_count: int | None = None,
    member_count: int = _MEMBER_COUNT,
) -> tuple[MixtureDensity, MomentFit]:
    """Fit a mixture on ``space``. By default cross-validation chooses ``component_count``.

    Missing values are first drawn from a single normal distribution, and then from the mixture in rounds.
    """
    points = space.compute_limits(rows.values)[0]
    incomplete = build_incomplete_rows(space, rows.values, rows.counts)
    if incomplete.is_incomplete.any():
        lower, upper, _ = incomplete.limits_and_counts
        moments = incomplete.estimate_moments(0.5, progress)
        points[incomplete.is_incomplete] = impute_from_moments(
            moments, lower, upper, np.ones(len(lower)), rng
        )[0]
    sample = _Sample(space, points, rows.counts)
    component_count = component_count or _choose_component_count(sample, rng)
    components = _fit_components(_MixtureEM(sample, component_count), member_count, rng)

    round_count = _IMPUTATION_ROUNDS if incomplete.is_incomplete.any() else 0
    for _ in iterate_with_progress(round_count, "Imputation rounds", progress):
        em = _MixtureEM(_impute_sample(space, rows, components, rng), component_count)
        components = em.run(components, _STEPS_PER_ROUND)
    return _build_fit(space, components, _EM_STEPS + round_count * _STEPS_PER_ROUND)


def update_mixture(
    previous: Mixture, previous_nobs: float, space: Space, rows: TrainingRows, rng: Generator
) -> tuple[MixtureDensity, MomentFit]:
    """Add ``rows`` to the components' sums (incremental EM). ``space`` extends that of ``previous``."""
    if changed := sorted(previous.space.scales.keys() - space.scales.keys()):
        raise GMEError(
            f"The new values of {space.names[changed[0]]!r} are outside the range of its scale, and the "
            "earlier "
            "rows are not stored. Fit all the rows again, or make its kind 'linear'."
        )
    # The box changes only for a constant that starts to vary.
    components = previous.components
    is_new = space.is_varying & ~previous.space.is_varying
    summary = replace(
        components,
        means=np.where(is_new, space.map_to_box(previous.space.box[0]), components.means),
        boundary_masses=components.boundary_masses * (space.boundary_masses[:, None] > 0),
    )
    sample = _impute_sample(
        space, rows, replace(summary, covariances=summary.covariances + np.diag(is_new)), rng
    )
    em = _MixtureEM(sample, summary.component_count, summary, previous_nobs)
    return _build_fit(space, em.run(summary, _STEPS_PER_ROUND), _STEPS_PER_ROUND)


def _impute_sample(space: Space, rows: TrainingRows, components: Components, rng: Generator) -> _Sample:
    """Return the rows' coordinates, with one draw from ``components`` for each missing value."""
    lower, upper = space.compute_limits(rows.values)
    series = MixtureDensity(Mixture(space, components)).sample_chains((lower, upper), 1, rng, 1)
    return _Sample(space, assemble_points(lower, lower < upper, series)[:, 0], rows.counts)


def _build_fit(space: Space, components: Components, step_count: int) -> tuple[MixtureDensity, MomentFit]:
    gains = Mixture(space, components)
    density = MixtureDensity(gains)
    target = gains.compute_component_means(components.sample_covariances)
    fitted = gains.compute_component_means(components.covariances)
    return density, MomentFit(density.weights, target, fitted, True, step_count, 0.0)
