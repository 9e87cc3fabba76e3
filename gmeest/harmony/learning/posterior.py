"""Posterior draws of the weights, which represent the uncertainty of the fit."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import gammaincinv, stdtrit

from gmeest._jit import Array
from gmeest.harmony.gains.pairwise import Pairwise
from gmeest.harmony.learning.constrained import (
    compute_inverse_sqrt,
    compute_odds_variances,
    compute_residual_map,
)
from gmeest.harmony.learning.em import Moments
from gmeest.harmony.learning.factored import regularize_moments
from gmeest.harmony.learning.learner import refit_rows
from gmeest.harmony.learning.normal_rows import build_incomplete_rows
from gmeest.harmony.sampling.density import Density, Generator
from gmeest.harmony.sampling.heat_bath import draw_rows
from gmeest.harmony.state import BeliefState, LearnerOptions, TrainingRows
from gmeest.inference.jobs import run_jobs, spawn_seeds

_REFIT_DRAWS = 10_000
_MAX_SYNTHETIC_ROWS = 20_000


@dataclass(frozen=True)
class PosteriorDraw:
    """One draw of the weights. A default fit's is generated on demand from the completed-data ``moments``."""

    density: Density
    fitted: Moments | None = None
    moments: Moments | None = None
    seed: np.random.SeedSequence | None = None

    def build_density(self, known_count: int) -> Density:
        """Return the density for rows with ``known_count`` known continuous variables."""
        if self.fitted is None or self.moments is None:
            return self.density
        return _perturb_density(
            self.density, self.fitted, self.moments, known_count, np.random.default_rng(self.seed)
        )

    def draw_rows(self, values: Array, draw_count: int, rng: Generator) -> Array:
        """Return (rows, draw_count, variables) draws under these weights."""
        known_counts = np.count_nonzero(~np.isnan(values) & self.density.space.is_continuous, axis=1)
        group_width = values.shape[1] + 1 if self.fitted is None else max(int(self.fitted.nobs // 25), 1)
        points = np.empty((len(values), draw_count, values.shape[1]))
        for group in np.unique(known_counts // group_width):
            row_mask = known_counts // group_width == group
            points[row_mask] = draw_rows(
                self.build_density(int(known_counts[row_mask].max())), values[row_mask], draw_count, rng
            )
        return points


def needs_refits(state: BeliefState) -> bool:
    """Return whether the posterior has no closed form, so that each draw is a bootstrap refit."""
    return state.moments is None or state.gains_spec.pairs is not None


def draw_posterior(
    state: BeliefState,
    draw_count: int,
    rng: Generator,
    *,
    is_thinned: bool,
    n_jobs: int | None,
    progress: bool,
) -> list[PosteriorDraw]:
    """Return ``draw_count`` draws of the weights, which are nearly independent if ``is_thinned``."""
    if state.nobs is None:  # stated moments and weights are certain
        return [PosteriorDraw(state.density)] * draw_count
    streams = spawn_seeds(rng, draw_count)
    space = state.density.space
    if needs_refits(state):
        jobs = [(seed,) for seed in streams]
        refits = run_jobs(
            partial(_refit_bootstrap, state), jobs, n_jobs=n_jobs, progress=progress, label="Refits"
        )
        return [PosteriorDraw(density) for density in refits]
    assert state.moments is not None
    completed = [state.moments] * draw_count
    if state.rows is not None and not space.is_boxed:
        rows = build_incomplete_rows(space.drop_tail_stretch(), state.rows.values, state.rows.counts)
        if rows.is_incomplete.any():
            # Data augmentation (Tanner and Wong, 1987): alternately draw missing values and moments.
            chain = [rows.estimate_moments()]
            thin = int(np.clip(2.0 / (1.0 - rows.missing_information), 2, 50))

            def advance_chain(steps: int) -> Moments:
                for _ in range(steps):
                    chain[0] = rows.run_em_step(_draw_moments(regularize_moments(space, chain[0]), rng), rng)
                return chain[0]

            steps = [(thin,)] + [(thin if is_thinned else -(-thin // 4),)] * (draw_count - 1)
            completed = list(run_jobs(advance_chain, steps, n_jobs=1, progress=progress, label="Posterior"))
    fitted = regularize_moments(space, state.moments)
    return [
        PosteriorDraw(state.density, fitted, regularize_moments(space, moments), seed)
        for moments, seed in zip(completed, streams, strict=True)
    ]


def _refit_bootstrap(state: BeliefState, seed: np.random.SeedSequence) -> Density:
    """Return the fit to a Bayesian bootstrap of the rows, or for rows drawn from the beliefs."""
    rng = np.random.default_rng(seed)
    density = state.density
    if state.rows is None:
        row_count = int(np.clip(state.nobs or 0, len(density.space.names) + 2, _MAX_SYNTHETIC_ROWS))
        values = draw_rows(density, np.full((1, len(density.space.names)), np.nan), row_count, rng)[0]
        counts = np.ones(row_count)
    else:
        values = state.rows.values
        counts = np.maximum(rng.gamma(state.rows.counts), 1e-3 * state.rows.counts)
    options = LearnerOptions(
        exact=state.options.exact, draws=state.options.draws or _REFIT_DRAWS, progress=False
    )
    return refit_rows(state, TrainingRows(values, counts), options, rng)


def _draw_wishart_sqrt(dimension: int, degrees_of_freedom: float, rng: Generator) -> Array:
    """Draw the symmetric square root of a standard Wishart matrix, smoothly in ``degrees_of_freedom``."""
    factor = np.tril(rng.standard_normal((dimension, dimension)), -1)
    factor += np.diag(
        np.sqrt(2.0 * gammaincinv(0.5 * (degrees_of_freedom - np.arange(dimension)), rng.random(dimension)))
    )
    eigenvalues, eigenvectors = np.linalg.eigh(factor @ factor.T)
    return eigenvectors * np.sqrt(eigenvalues) @ eigenvectors.T


def _draw_moments(moments: Moments, rng: Generator) -> Moments:
    """Draw from the posterior of a normal distribution's moments, under Jeffreys' prior."""
    variable_count = moments.mean.size
    nobs = moments.nobs
    std = moments.std * (np.diag(moments.cov) > 0)
    degrees_of_freedom = max(nobs - 1.0, variable_count + 2.0)
    covariance_factor = (
        np.linalg.cholesky(moments.compute_correlation()) * std[:, None] * np.sqrt(degrees_of_freedom + 1.0)
    )
    covariance_factor = covariance_factor @ np.linalg.inv(
        _draw_wishart_sqrt(variable_count, degrees_of_freedom, rng)
    )
    return Moments(
        moments.mean + covariance_factor @ rng.standard_normal(variable_count) / np.sqrt(nobs),
        covariance_factor @ covariance_factor.T,
        nobs,
    )


def _perturb_density(
    density: Density, fitted: Moments, moments: Moments, known_count: int, rng: Generator
) -> Density:
    """Return the density at a posterior draw of the continuous variables' regression on the discrete ones.

    The map is affine, so it preserves concavity and identities. The degrees of freedom are those of a
    regression on ``known_count`` variables, which gives Student's intervals for normal data.
    """
    space = density.space
    gains = density.gains
    nobs = moments.nobs
    assert isinstance(gains, Pairwise)
    continuous = np.flatnonzero(space.is_continuous)
    discrete = np.flatnonzero(space.is_varying & ~space.is_continuous)
    continuous_count = continuous.size
    dummies = np.eye(space.is_continuous.size + 1)[:, 1 + discrete]
    dummies[0] = -fitted.mean[discrete]
    dummy_covariance = fitted.cov[np.ix_(discrete, discrete)]
    whitened_dummies = dummies @ compute_inverse_sqrt(nobs * dummy_covariance + 0.25 * np.eye(discrete.size))
    regressors = np.column_stack([np.eye(len(whitened_dummies), 1) / np.sqrt(nobs), whitened_dummies])

    regression_df = max(nobs - 1 - known_count - (discrete.size - len(space.dummy_sets)), 2.0)
    wishart_df = max(regression_df + continuous_count - known_count - 1, continuous_count + 1.0)
    # If the Wishart needs more degrees of freedom than the regression has, a larger scale compensates.
    implied_df = wishart_df - continuous_count + known_count + 1
    scale_factor = (
        (stdtrit(regression_df, 0.95) / stdtrit(implied_df, 0.95)) ** 2 * implied_df / regression_df
    )
    combination, covariance = compute_residual_map(moments, continuous, discrete)
    errors = (
        combination
        @ compute_inverse_sqrt(nobs * scale_factor * covariance)
        @ _draw_wishart_sqrt(continuous_count, wishart_df, rng)
    )
    errors += regressors @ rng.standard_normal((regressors.shape[1], continuous_count))
    combination, covariance = compute_residual_map(fitted, continuous, discrete)
    to_fitted = np.eye(len(whitened_dummies))
    to_fitted[:, 1 + continuous] += errors @ np.linalg.inv(compute_inverse_sqrt(covariance)) - combination
    form = to_fitted @ gains.terms.to_matrix(density.weights) @ to_fitted.T

    # The dummies' own odds and odds ratios move by their standard errors.
    form[0] += whitened_dummies @ rng.standard_normal(discrete.size)
    information = (
        nobs * np.outer(np.diag(dummy_covariance), np.diag(dummy_covariance))
        + 1.0 / compute_odds_variances(space, fitted)[np.ix_(discrete, discrete)]
    )
    is_distinct_variable = (space.groups[discrete, None] != space.groups[discrete]) | (
        space.groups[discrete] < 0
    )
    form += (
        dummies
        @ np.triu(
            is_distinct_variable * rng.standard_normal(dummy_covariance.shape) / np.sqrt(information), 1
        )
        @ dummies.T
    )
    extrapolation = density.extrapolation
    if extrapolation is not None and space.scales:
        raw_moments = _draw_moments(extrapolation.raw_moments.rescale(space.range_width), rng)
        extrapolation = replace(extrapolation, raw_moments=raw_moments.rescale(1.0 / space.range_width))
    return Density(gains, gains.form_to_weights(form), extrapolation)
