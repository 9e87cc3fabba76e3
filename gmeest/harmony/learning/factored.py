"""The default fit of pairwise gains, from the means and covariances of the coordinates.

The maximum-entropy density factorises. The *unconstrained* variables, which are continuous and far from any
bound, are normal given the *constrained* rest, and their weights follow from a regression.
"""

from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array
from gmeest.errors import ConvergenceError
from gmeest.harmony.gains.pairwise import Pairwise
from gmeest.harmony.kernels import CONTINUOUS
from gmeest.harmony.learning.calibration import (
    CoordinateMarginal,
    calibrate_scale,
    smooth_shifts,
)
from gmeest.harmony.learning.constrained import (
    ConstrainedFit,
    compute_inverse_sqrt,
    compute_residual_map,
    fit_constrained,
)
from gmeest.harmony.learning.covariance_selection import complete_covariance, list_variable_columns
from gmeest.harmony.learning.em import Moments
from gmeest.harmony.learning.normal_rows import compute_variance_jitter
from gmeest.harmony.learning.targets import MomentFit
from gmeest.harmony.sampling.density import Density, Generator
from gmeest.harmony.sampling.extrapolation import Extrapolation
from gmeest.harmony.state import LearnerOptions
from gmeest.harmony.variables.space import Space

# A bound that would shift a mean by fewer standard errors than this is ignored in the fit.
_MIN_TRUNCATION_EFFECT = 0.15
# The largest ratio of a standard deviation to the mean's distance from a bound. An exponential's is 1.
_MAX_VARIATION = 0.85
_MAX_DUMMIES_WITH_TRUNCATION = 20
# With neighbours no variable is fitted as truncated, so one within this many standard deviations of a bound
# is linked.
MIN_BOUND_DISTANCE = 3.0
_MAX_NEIGHBOR_ROUNDS = 200


@dataclass(frozen=True)
class FactoredFit:
    """A density, its ``moments`` on the box, and the relative error in each scale's standard deviation."""

    density: Density
    fit: MomentFit
    moments: Moments
    std_errors: Array


def regularize_moments(space: Space, moments: Moments, pairs: Array | None = None) -> Moments:
    """Return the moments with `compute_variance_jitter` added to each continuous variable's variance."""
    variable_count = space.is_varying.sum() if pairs is None else pairs.sum(axis=1)
    jitter = compute_variance_jitter(space.is_linear, moments.nobs, variable_count) * space.is_continuous
    return replace(moments, cov=moments.cov + np.diag(jitter * moments.std**2))


def fit_moments(
    space: Space,
    moments: Moments,
    raw_moments: Moments,
    options: LearnerOptions,
    rng: Generator,
    pairs: Array | None = None,
) -> FactoredFit:
    """Fit pairwise gains to the coordinates' ``moments``, and calibrate them to ``raw_moments``.

    With a mask of ``pairs``, only those interact and have their moments matched.
    """
    target_moments = regularize_moments(space, moments, pairs)
    space = _select_linked_variables(space, target_moments, has_neighbors=pairs is not None)
    if pairs is None:
        distances = np.min(np.abs(space.truncation_bounds - target_moments.mean), axis=0) / target_moments.std
        truncation_effects = 0.4 * np.exp(-0.5 * np.minimum(distances, 30.0) ** 2) * np.sqrt(moments.nobs)
        is_unconstrained = space.is_continuous & (truncation_effects <= _MIN_TRUNCATION_EFFECT)
    else:
        is_unconstrained = space.is_continuous
    unconstrained = np.flatnonzero(is_unconstrained)
    constrained = np.flatnonzero(space.is_varying & ~is_unconstrained)
    if pairs is None:
        constrained_fit = _fit_constrained_block(space, target_moments, constrained, options, rng)
    else:
        target_moments, constrained_fit = _fit_neighbors(space, target_moments, pairs, options, rng)
    combination, covariance = compute_residual_map(target_moments, unconstrained, constrained)

    # r = origin + slopes' (constrained coordinates) + residuals
    origin = np.zeros(is_unconstrained.size)
    slopes = np.eye(is_unconstrained.size)[constrained]
    origin[unconstrained] = -combination[0]
    slopes[:, unconstrained] = -combination[1 + constrained]
    deviations = constrained_fit.points - constrained_fit.probabilities @ constrained_fit.points
    stds = np.zeros(is_unconstrained.size)
    stds[unconstrained] = np.sqrt(np.diag(covariance))
    tail_stretch = space.tail_stretch.copy()
    std_errors = np.zeros(is_unconstrained.size)

    for i in space.scales:
        centers = target_moments.mean[i] + deviations @ slopes[:, i]
        marginal = CoordinateMarginal(centers, constrained_fit.probabilities, stds[i])
        tail_stretch[:, i], shift, stretch, std_errors[i] = calibrate_scale(
            space, i, marginal, raw_moments.mean[i], raw_moments.mean_and_std[1, i], moments.nobs
        )
        origin[i] = shift + stretch * origin[i]
        slopes[:, i] = stretch * slopes[:, i]
        covariance[unconstrained == i] *= stretch
        covariance[:, unconstrained == i] *= stretch
    if scaled := list(space.scales):
        # The coordinate of a censored value is free, and moves with its mean.
        shifts = (
            (origin + target_moments.mean[constrained] @ slopes - target_moments.mean)
            * (1.0 - space.boundary_masses.sum(axis=0))
        )[scaled]
        precision = np.linalg.inv(target_moments.compute_correlation())[np.ix_(scaled, scaled)]
        std = target_moments.std[scaled]
        origin[scaled] += smooth_shifts(shifts / std, precision, moments.nobs) * std - shifts
    combination[0] = -origin[unconstrained]
    combination[1 + constrained] = -slopes[:, unconstrained]
    space = replace(space, tail_stretch=tail_stretch) if tail_stretch.any() else space

    whitened_residuals = combination @ compute_inverse_sqrt(covariance)
    form = -0.5 * whitened_residuals @ whitened_residuals.T
    indices = np.append(0, 1 + constrained)
    form[np.ix_(indices, indices)] += constrained_fit.form
    fitted = Moments(
        origin + constrained_fit.moments.mean @ slopes,
        slopes.T @ constrained_fit.moments.cov @ slopes,
        moments.nobs,
    )
    fitted.cov[np.ix_(unconstrained, unconstrained)] += covariance
    gains = Pairwise(space, pairs)
    weights = gains.form_to_weights(form)
    target = gains.moments_to_means(moments.mean, moments.cov)
    fit = MomentFit(
        weights,
        target,
        gains.moments_to_means(fitted.mean, fitted.cov),
        True,
        constrained_fit.iterations,
        constrained_fit.error,
    )
    return FactoredFit(Density(gains, weights, Extrapolation(moments, raw_moments)), fit, fitted, std_errors)


def _fit_neighbors(
    space: Space, moments: Moments, pairs: Array, options: LearnerOptions, rng: Generator
) -> tuple[Moments, ConstrainedFit]:
    """Return the moments of greatest entropy that match on ``pairs``, and the fit of the dummies.

    This alternates covariance selection for the continuous variables with a fit of the dummies. There the
    weight of two that are not neighbours is fixed, to cancel that which the regression on them implies.
    """
    continuous = np.flatnonzero(space.is_continuous)
    dummies = np.flatnonzero(space.is_varying & ~space.is_continuous)
    dummy_block = np.ix_(dummies, dummies)
    completed = complete_covariance(moments, pairs, list_variable_columns(space))
    if pairs[dummy_block].all():
        return completed, _fit_constrained_block(space, completed, dummies, options, rng)
    step = 0.5
    previous_change = None
    for _ in range(_MAX_NEIGHBOR_ROUNDS):
        combination, covariance = compute_residual_map(completed, continuous, dummies)
        slopes = -combination[1 + dummies]
        fixed_weights = np.where(pairs[dummy_block], np.nan, slopes @ np.linalg.solve(covariance, slopes.T))
        dummy_fit = _fit_constrained_block(space, completed, dummies, options, rng, fixed_weights)
        change = np.where(pairs[dummy_block], 0.0, dummy_fit.moments.cov - completed.cov[dummy_block])
        max_change = np.abs(change / np.outer(moments.std[dummies], moments.std[dummies])).max()
        if continuous.size == 0 or max_change < max(1e-4, 2.0 * dummy_fit.error):
            return completed, dummy_fit
        loadings = np.eye(len(pairs))[dummies]
        loadings[:, continuous] = slopes
        # The full change overshoots where the dummies explain most of a variable, so take a secant step.
        if previous_change is not None:
            difference = previous_change - change
            step = float(
                np.clip(step * np.sum(previous_change * difference) / np.sum(difference**2), 0.01, 1.0)
            )
        previous_change = change
        while True:
            start = completed.cov + step * loadings.T @ change @ loadings
            trial = complete_covariance(moments, pairs, list(continuous[:, None]), start)
            if np.linalg.eigvalsh(trial.compute_correlation())[0] > 0 or step < 1e-3:
                break
            step *= 0.5
        completed = trial
    raise ConvergenceError(
        f"After {_MAX_NEIGHBOR_ROUNDS} rounds a correlation between dummies that are not neighbors still "
        f"changes by {max_change:.2g}. "
        "Add pairs among the discrete variables."
    )


def _fit_constrained_block(
    space: Space,
    moments: Moments,
    constrained: Array,
    options: LearnerOptions,
    rng: Generator,
    fixed_weights: Array | None = None,
) -> ConstrainedFit:
    """Fit the constrained variables alone, in a box that replaces infinite bounds by distant ones."""
    if constrained.size == 0:
        return ConstrainedFit(
            np.zeros((1, 1)), np.zeros((1, 0)), np.ones(1), Moments(np.zeros(0), np.zeros((0, 0)), 1.0)
        )
    truncation_bounds = space.truncation_bounds[:, constrained]
    std = moments.std[constrained]
    is_continuous = space.is_continuous[constrained]
    # Missing values are imputed without truncation, which can put a mean beyond a bound.
    margin = np.where(is_continuous, 1e-3 * std, 0.0)
    mean = np.clip(moments.mean[constrained], truncation_bounds[0] + margin, truncation_bounds[1] - margin)
    half_width = np.maximum(7.0 * std, 15.0 * np.minimum(np.abs(truncation_bounds - mean).min(axis=0), std))
    unit_range = space.to_unit(space.observed_range)[:, constrained]
    low = np.maximum(truncation_bounds[0], np.minimum(mean - half_width, unit_range[0]))
    width = np.minimum(truncation_bounds[1], np.maximum(mean + half_width, unit_range[1])) - low
    to_box = np.diag(np.append(1.0, 1.0 / width))
    to_box[0, 1:] = -low / width

    names = tuple(space.names[i] for i in constrained)
    box = np.array([low * 0, low * 0 + 1])
    constrained_fit = fit_constrained(
        Space.from_box(names, box, box, space.groups[constrained]),
        Moments(
            (mean - low) / width,
            moments.cov[np.ix_(constrained, constrained)] / np.outer(width, width),
            moments.nobs,
        ),
        np.column_stack([-space.dummy_constraints[:, -1], space.dummy_constraints[:, constrained]]),
        options,
        rng,
        fixed_weights,
    )
    return replace(
        constrained_fit,
        form=to_box @ constrained_fit.form @ to_box.T,
        points=low + constrained_fit.points * width,
        moments=Moments(
            low + constrained_fit.moments.mean * width,
            constrained_fit.moments.cov * np.outer(width, width),
            1.0,
        ),
    )


def _select_linked_variables(space: Space, moments: Moments, has_neighbors: bool) -> Space:
    """Link the linear variables that a truncated normal cannot represent, and then all one-sided ones."""
    mean = space.box[0] + space.width * moments.mean
    std = space.width * moments.std
    bound_distances = np.maximum([mean - space.bounds[0], space.bounds[1] - mean], 1e-3 * std)
    distance, far_distance = np.sort(bound_distances, axis=0)
    is_bounded = space.is_continuous & space.is_linear & np.isfinite(distance)
    is_overdispersed = is_bounded & (std > _MAX_VARIATION * distance)
    # With many dummies, truncation would also be slow to fit.
    has_many_dummies = np.count_nonzero(space.groups != CONTINUOUS) > _MAX_DUMMIES_WITH_TRUNCATION
    is_linked = is_overdispersed | (
        is_bounded & np.isinf(far_distance) & (has_many_dummies or is_overdispersed.any())
    )
    if has_neighbors:
        is_linked = is_bounded & (distance < MIN_BOUND_DISTANCE * std)
    is_linked |= is_bounded & space.boundary_masses.any(axis=0)
    if not (is_linked.any() or space.is_linked.any()):
        return space
    distance = np.where(bound_distances[0] <= bound_distances[1], distance, -distance)
    return replace(space, lognormal_params=np.where(is_linked, [distance, std], 0.0))
