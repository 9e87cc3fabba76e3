"""Dispatch from rows or stated moments to the estimator that the options select."""

from dataclasses import replace
from itertools import count

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError, warn
from gmeest.harmony.gains.choice import GainsSpec
from gmeest.harmony.gains.family import Gains
from gmeest.harmony.gains.mixture import Mixture
from gmeest.harmony.gains.pairwise import MAX_VARIABLES
from gmeest.harmony.gains.tents import choose_knots
from gmeest.harmony.gains.whitening import Whitening
from gmeest.harmony.learning.covariance_selection import build_projection
from gmeest.harmony.learning.em import Moments
from gmeest.harmony.learning.factored import MIN_BOUND_DISTANCE, FactoredFit, fit_moments
from gmeest.harmony.learning.mixture import fit_mixture
from gmeest.harmony.learning.newton import fit_by_newton
from gmeest.harmony.learning.normal_rows import build_incomplete_rows, detect_identities
from gmeest.harmony.learning.raw_moments import estimate_raw_moments
from gmeest.harmony.learning.scale_check import find_misfit_scale
from gmeest.harmony.learning.scale_choice import choose_scales
from gmeest.harmony.learning.targets import MomentFit, MomentTarget, ObservedMoments
from gmeest.harmony.learning.trace import fit_by_trace
from gmeest.harmony.sampling.density import Density, Generator
from gmeest.harmony.state import BeliefState, LearnerOptions, TrainingRows
from gmeest.harmony.variables.bounds import Marginal, apply_scales, infer_space
from gmeest.harmony.variables.columns import Variables
from gmeest.harmony.variables.space import UNBOUNDED, Space

# After this many choices of scales fail validation, all variables are linear.
_MAX_SCALE_ATTEMPTS = 4
# The mixtures that each bootstrap refit averages.
_REFIT_MEMBER_COUNT = 2


def is_factored(gains_spec: GainsSpec, exact: bool) -> bool:
    """Return whether the options select the default fit, which needs no box."""
    return gains_spec.kind == "pairwise" and not exact


def has_automatic_scale(variables: Variables, i: int) -> bool:
    """Return whether ``kinds`` leaves the scale of variable ``i`` to the fit."""
    return variables.kinds.get(variables.names[i], "count") == "count"


def _infer_training_space(
    variables: Variables, gains_spec: GainsSpec, rows: TrainingRows, user_bounds: Array, is_boxed: bool
) -> tuple[Space, dict[int, Marginal]]:
    series_count = len(variables.unlagged.names)
    space, marginals = infer_space(
        variables.names,
        rows.values,
        rows.counts,
        user_bounds,
        variables.dummy_sets,
        variables.kinds,
        series_count,
        is_boxed=is_boxed,
    )
    dense_count = len(space.names) if is_boxed else np.count_nonzero(space.is_varying & ~space.is_continuous)
    if gains_spec.pairs is not None and dense_count > MAX_VARIABLES:
        raise GMEError(
            f"With neighbors, at most {MAX_VARIABLES} variables can be discrete, or be fitted with "
            f"exact=True; got {dense_count:,}."
        )
    if gains_spec.function is not None and space.scales:
        raise GMEError(
            "kinds cannot set a scale: a gains function receives the variables in their own units."
        )
    return space, marginals


def _choose_graph_scales(space: Space, marginals: dict[int, Marginal], rows: TrainingRows) -> Space:
    """Return the space for a fit with neighbours. It is linear, except near a bound in a large graph.

    The draws of linked variables cost the square of their number, so there those take normal scores instead.
    """
    if len(space.names) <= MAX_VARIABLES:
        return space
    mean, std = rows.compute_mean_and_std()
    is_near_bound = (np.abs(space.bounds - mean) < MIN_BOUND_DISTANCE * std) | (space.boundary_masses > 0)
    return apply_scales(
        space,
        {i: marginal.fit_scale("scores") for i, marginal in marginals.items() if is_near_bound[:, i].any()},
    )


def _estimate_moments(
    space: Space, rows: TrainingRows, pairs: Array | None, progress: bool
) -> tuple[Moments, Moments]:
    """Return the rows' moments on the box and in the data's units."""
    incomplete = build_incomplete_rows(space, rows.values, rows.counts)
    moments = incomplete.estimate_moments(progress=progress, project=build_projection(space, pairs))
    return moments, estimate_raw_moments(space, rows, incomplete, moments)


def _fit_on_space(
    space: Space, rows: TrainingRows, pairs: Array | None, options: LearnerOptions, rng: Generator
) -> tuple[Moments, FactoredFit]:
    """Return the moments in the data's units, and the default fit on given scales."""
    moments, raw_moments = _estimate_moments(space, rows, pairs, options.progress)
    return raw_moments, fit_moments(space, moments, raw_moments, options, rng, pairs)


def _fit_default(
    variables: Variables,
    gains_spec: GainsSpec,
    rows: TrainingRows,
    user_bounds: Array,
    options: LearnerOptions,
    rng: Generator,
    chooses_scales: bool = True,
) -> tuple[Space, Moments, FactoredFit]:
    """Return the uncalibrated space, the moments in the data's units, and a fit with validated scales."""
    linear_space, marginals = _infer_training_space(variables, gains_spec, rows, user_bounds, False)
    series_count = len(variables.unlagged.names)
    automatic_marginals = {
        i: marginal
        for i, marginal in marginals.items()
        if chooses_scales and has_automatic_scale(variables, i)
    }
    if gains_spec.pairs is not None:
        space = _choose_graph_scales(linear_space, automatic_marginals, rows)
        return space, *_fit_on_space(space, rows, gains_spec.pairs, options, rng)
    linear_space = detect_identities(linear_space, rows.values, rows.counts)
    for attempt in count(1):
        space = choose_scales(linear_space, automatic_marginals, rows.values, rows.counts, series_count)
        raw_moments, factored_fit = _fit_on_space(space, rows, None, options, rng)
        automatic_scales = space.scales.keys() & automatic_marginals.keys()
        if not automatic_scales:
            break
        linear_moments = raw_moments
        if np.isnan(rows.values).any():
            linear_moments = _estimate_moments(linear_space, rows, None, options.progress)[1]
        misfit_index = find_misfit_scale(
            factored_fit.density.space,
            factored_fit.moments,
            raw_moments,
            linear_moments,
            rows,
            automatic_scales,
        )
        if misfit_index is None:
            break
        automatic_marginals = {
            i: marginal
            for i, marginal in automatic_marginals.items()
            if (i - misfit_index) % series_count and attempt < _MAX_SCALE_ATTEMPTS
        }
    return space, raw_moments, factored_fit


def choose_space(
    variables: Variables, gains_spec: GainsSpec, rows: TrainingRows, user_bounds: Array, exact: bool
) -> Space:
    """Return the scales, bounds and identities of a fit to the training rows."""
    if gains_spec.kind == "mixture":
        space = _infer_training_space(variables, gains_spec, rows, user_bounds, False)[0]
        # A mixture models a boundary mass on any scale as a point mass, without censoring.
        space = replace(space, censoring_limits=UNBOUNDED.repeat(len(space.names), axis=1))
        return detect_identities(space, rows.values, rows.counts)
    if not is_factored(gains_spec, exact):
        return _infer_training_space(variables, gains_spec, rows, user_bounds, True)[0]
    rng = np.random.default_rng(0)
    return _fit_default(variables, gains_spec, rows, user_bounds, LearnerOptions(), rng)[0]


def build_gains(gains_spec: GainsSpec, space: Space, rows: TrainingRows) -> Gains:
    if gains_spec.kind != "tent":
        return gains_spec.build_gains(space)
    return gains_spec.build_gains(space, choose_knots(space, space.to_unit(rows.values), rows.counts.sum()))


def fit_weights(
    gains: Gains, whitening: Whitening, moment_target: MomentTarget, options: LearnerOptions, rng: Generator
) -> MomentFit:
    if options.method == "newton":
        if options.exact:
            gains.validate_exact_target(moment_target.compute_gain_means(gains))
        return fit_by_newton(gains, whitening, moment_target, options, rng)
    fit = fit_by_trace(gains, whitening, moment_target, options, rng)
    if not fit.converged:
        warn(
            f"Trace learning has not converged: after {fit.iterations:,} steps a moment is "
            f"{fit.error:.2g} standard deviations off. Raise maxiter, or use method='newton'."
        )
    return fit


def fit_observed_moments(
    gains: Gains, moment_target: ObservedMoments, options: LearnerOptions, rng: Generator
) -> tuple[Density, MomentFit]:
    fit = fit_weights(
        gains, gains.build_whitening(moment_target.rows, options.exact, rng), moment_target, options, rng
    )
    return Density(gains, fit.weights), fit


def refit_rows(state: BeliefState, rows: TrainingRows, options: LearnerOptions, rng: Generator) -> Density:
    """Fit other ``rows`` with the space, the gains and the number of components of ``state``."""
    gains = state.density.gains
    if isinstance(gains, Mixture):
        component_count = gains.components.component_count
        return fit_mixture(gains.space, rows, rng, options.progress, component_count, _REFIT_MEMBER_COUNT)[0]
    if state.moments is not None:
        return _fit_on_space(gains.space.drop_tail_stretch(), rows, state.gains_spec.pairs, options, rng)[
            1
        ].density
    return fit_observed_moments(
        gains, ObservedMoments(gains.space, rows.values, rows.counts, rng), options, rng
    )[0]


def fit_rows(
    variables: Variables,
    gains_spec: GainsSpec,
    rows: TrainingRows,
    user_bounds: Array,
    options: LearnerOptions,
    rng: Generator,
    chooses_scales: bool = True,
) -> BeliefState:
    """Choose a space for the training rows, and fit beliefs on it."""
    density: Density
    if is_factored(gains_spec, options.exact):
        _, raw_moments, factored_fit = _fit_default(
            variables, gains_spec, rows, user_bounds, options, rng, chooses_scales
        )
        mean_and_std = raw_moments.mean_and_std
        density = factored_fit.density
        fit = factored_fit.fit
    elif gains_spec.kind == "mixture":
        mean_and_std = rows.compute_mean_and_std()
        space = choose_space(variables, gains_spec, rows, user_bounds, False)
        density, fit = fit_mixture(space, rows, rng, options.progress)
    else:
        mean_and_std = rows.compute_mean_and_std()
        space = choose_space(variables, gains_spec, rows, user_bounds, options.exact)
        moment_target = ObservedMoments(space, rows.values, rows.counts, rng)
        density, fit = fit_observed_moments(build_gains(gains_spec, space, rows), moment_target, options, rng)
    return BeliefState(
        variables, gains_spec, density, options, fit, mean_and_std, float(rows.counts.sum()), rows
    )
