"""Updates of beliefs with new rows: by refitting if the earlier rows are stored, and else from a summary."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.harmony.gains.mixture import Mixture
from gmeest.harmony.gains.tents import Tents
from gmeest.harmony.learning.calibration import compute_std_tolerance
from gmeest.harmony.learning.covariance_selection import build_projection
from gmeest.harmony.learning.em import Moments
from gmeest.harmony.learning.factored import fit_moments
from gmeest.harmony.learning.learner import build_gains, fit_observed_moments, fit_rows, has_automatic_scale
from gmeest.harmony.learning.mixture import update_mixture
from gmeest.harmony.learning.moment_inputs import remove_box
from gmeest.harmony.learning.normal_rows import build_incomplete_rows
from gmeest.harmony.learning.raw_moments import estimate_raw_moments
from gmeest.harmony.learning.scale_check import find_misfit_scale_from_moments
from gmeest.harmony.learning.targets import ObservedMoments
from gmeest.harmony.sampling.density import Generator
from gmeest.harmony.sampling.heat_bath import Draws, Sampler
from gmeest.harmony.state import BeliefState, TrainingRows
from gmeest.harmony.variables.bounds import extend_space
from gmeest.harmony.variables.columns import Variables
from gmeest.harmony.variables.space import UNBOUNDED, Space, validate_user_bounds

_SYNTHETIC_ROW_COUNT = 40_000
# Discounted rows keep this weight, or a variable that has stopped changing would become a constant.
_MIN_ROW_WEIGHT = 1e-9
# A stored row is dropped once discounting has reduced its weight below this.
_NEGLIGIBLE_ROW_WEIGHT = 1e-6


def validate_memory(memory: Any) -> None:
    if not (isinstance(memory, Real) and 0 <= float(memory) <= 1):
        raise GMEError(f"memory must lie between 0 and 1, not {memory!r}.")


def update_state(previous: BeliefState, data: Any, previous_nobs: float, rng: Generator) -> BeliefState:
    """Refit with the options of ``previous``, whose rows count as ``previous_nobs`` observations."""
    unlagged = previous.variables.unlagged
    lags = previous.variables.lags
    values = unlagged.encode_numeric_records([data] if isinstance(data, dict) else data)
    variables = previous.variables
    recent = previous.recent
    if values is None:
        table = unlagged.select_columns(data)
        if previous.rows is not None and (extended := unlagged.add_levels(table)) is not unlagged:
            variables = replace(extended, unused_columns=variables.unused_columns).add_lags(lags)
            recent = None if recent is None else extended.encode(unlagged.decode(recent))
        values = variables.unlagged.encode(table)
    if np.isnan(values).all():
        raise GMEError("The new data has no values to learn from.")
    if lags:
        values = np.vstack([np.full((lags, values.shape[1]), np.nan) if recent is None else recent, values])
        recent = values[-lags:]
        values = variables.append_lags(values)
    new_rows = TrainingRows(values, np.ones(len(values))).drop_uninformative()
    if previous.rows is not None:
        return replace(
            _update_from_rows(previous, variables, previous.rows, previous_nobs, new_rows, rng), recent=recent
        )
    if previous.gains_spec.kind == "mixture":
        updated = _update_from_components(previous, previous_nobs, new_rows, rng)
    elif previous.moments is None:
        updated = _update_from_synthetic_rows(previous, previous_nobs, new_rows, rng)
    else:
        updated = _update_from_moments(previous, previous_nobs, new_rows, rng)
    return replace(updated, nobs=previous_nobs + len(new_rows.counts), recent=recent)


def _pool_rows(values: Array, counts: Array, previous_nobs: float, new_rows: TrainingRows) -> TrainingRows:
    counts = np.maximum(counts * (previous_nobs / counts.sum()), _MIN_ROW_WEIGHT * (previous_nobs > 0))
    return TrainingRows(
        np.vstack([values, new_rows.values]), np.append(counts, new_rows.counts)
    ).drop_uninformative()


def _update_from_rows(
    previous: BeliefState,
    variables: Variables,
    stored_rows: TrainingRows,
    previous_nobs: float,
    new_rows: TrainingRows,
    rng: Generator,
) -> BeliefState:
    """Fit all rows. ``variables`` may have new levels."""
    gains_spec = previous.gains_spec
    user_bounds = previous.density.space.user_bounds
    values = stored_rows.values
    if variables is not previous.variables:
        indices = previous.variables.index.get_indexer(variables.index)
        user_bounds = np.where(indices >= 0, user_bounds[:, indices], UNBOUNDED)
        values = variables.encode(previous.variables.decode(values))
        if gains_spec.events is not None:
            gains_spec = replace(
                gains_spec, events=np.where(indices >= 0, gains_spec.events[:, indices], np.nan)
            )
        if gains_spec.pairs is not None:
            gains_spec = replace(
                gains_spec, pairs=_extend_pairs(gains_spec.pairs, previous.variables, variables)
            )
    validate_user_bounds(variables.names, new_rows.values, user_bounds)
    pooled = _pool_rows(values, stored_rows.counts, previous_nobs, new_rows)
    if previous_nobs < stored_rows.counts.sum():
        pooled = _drop_negligible_rows(pooled)
    return fit_rows(
        variables,
        gains_spec,
        pooled,
        user_bounds,
        previous.options,
        rng,
    )


def _extend_pairs(pairs: Array, previous: Variables, variables: Variables) -> Array:
    """Return the mask of neighbours for ``variables``, in which a new level is like its variable's others."""
    starts = [previous.column_slices[name].start for name in variables.columns]
    indices = np.repeat(
        starts, [columns.stop - columns.start for columns in variables.column_slices.values()]
    )
    return pairs[np.ix_(indices, indices)]


def _drop_negligible_rows(rows: TrainingRows) -> TrainingRows:
    """Drop the rows that no longer affect the fit, except one at each end of each variable's range."""
    is_kept = rows.counts >= _NEGLIGIBLE_ROW_WEIGHT
    is_missing = np.isnan(rows.values)
    is_kept[np.where(is_missing, np.inf, rows.values).argmin(axis=0)] = True
    is_kept[np.where(is_missing, -np.inf, rows.values).argmax(axis=0)] = True
    return TrainingRows(rows.values[is_kept], rows.counts[is_kept])


def _pool_mean_and_std(mean_and_std: Array, previous_nobs: float, new_rows: TrainingRows) -> Array:
    """Return the pooled means and standard deviations, of shape (2, variables)."""
    new_mean_and_std = new_rows.compute_mean_and_std()
    new_nobs = new_rows.counts @ ~np.isnan(new_rows.values)
    fraction = new_nobs / np.maximum(previous_nobs + new_nobs, 1e-300)
    mean_difference = new_mean_and_std[0] - mean_and_std[0]
    variance = (
        (1 - fraction) * mean_and_std[1] ** 2
        + fraction * new_mean_and_std[1] ** 2
        + fraction * (1 - fraction) * mean_difference**2
    )
    return np.array([mean_and_std[0] + fraction * mean_difference, np.sqrt(variance)])


def _convert_moments(previous_space: Space, space: Space, moments: Moments, raw_moments: Moments) -> Moments:
    """Convert earlier moments to the box of ``space``, where some variables may have become linear."""
    ratio = previous_space.is_varying * previous_space.width / space.width
    became_linear = space.is_linear & ~previous_space.is_linear
    mean = (space.map_to_box(previous_space.box[0]) + ratio * moments.mean) * space.is_varying
    converted = replace(moments, mean=mean, cov=moments.cov * np.outer(ratio, ratio))
    if not became_linear.any():
        return converted
    # Covariances among linear variables are known. Those with nonlinear variables follow from the linear map
    # that reproduces them and leaves the previously linear variables unchanged.
    order = np.append(
        np.flatnonzero(previous_space.is_linear & previous_space.is_varying), np.flatnonzero(became_linear)
    )
    exact_moments = raw_moments.rescale(space.width)
    to_exact = np.eye(ratio.size)
    old_factor, new_factor = (
        np.linalg.cholesky(source.compute_correlation()[np.ix_(order, order)]) * source.std[order, None]
        for source in (converted, exact_moments)
    )
    to_exact[np.ix_(order[became_linear[order]], order)] = (new_factor @ np.linalg.inv(old_factor))[
        became_linear[order]
    ]
    mean = np.where(became_linear, space.map_to_box(raw_moments.mean), mean)
    return replace(moments, mean=mean, cov=to_exact @ converted.cov @ to_exact.T)


def _update_from_moments(
    previous: BeliefState,
    previous_nobs: float,
    new_rows: TrainingRows,
    rng: Generator,
    is_misfit: Any = False,
) -> BeliefState:
    """Update a default fit from its moments, which pool exactly.

    A variable becomes linear if its scale cannot match the data's standard deviation, or worsens the
    prediction of a linear variable. ``is_misfit`` marks those already found.
    """
    assert previous.density.extrapolation is not None
    pairs = previous.gains_spec.pairs
    previous_space = previous.density.space.drop_tail_stretch()
    previous_weight = max(previous_nobs, _MIN_ROW_WEIGHT)
    space = extend_space(previous_space, new_rows.values, previous_nobs, is_misfit, is_boxed=False)
    moments = replace(previous.density.extrapolation.unit_moments, nobs=previous_weight)
    raw_moments = replace(previous.density.extrapolation.raw_moments, nobs=previous_weight)
    incomplete = build_incomplete_rows(
        space, new_rows.values, new_rows.counts, _convert_moments(previous_space, space, moments, raw_moments)
    )
    moments = incomplete.estimate_moments(project=build_projection(space, pairs))
    raw_moments = estimate_raw_moments(space, new_rows, incomplete, moments, raw_moments)
    factored_fit = fit_moments(space, moments, raw_moments, previous.options, rng, pairs)
    is_rejected = np.abs(factored_fit.std_errors) > compute_std_tolerance(moments.nobs) + 0.02
    automatic_scales = [i for i in space.scales if has_automatic_scale(previous.variables, i)]
    if automatic_scales and pairs is None and not is_rejected.any():
        is_rejected = np.arange(is_rejected.size) == find_misfit_scale_from_moments(
            space, moments, raw_moments, automatic_scales
        )
    if is_rejected.any():
        return _update_from_moments(previous, previous_nobs, new_rows, rng, is_misfit | is_rejected)
    return replace(
        previous, density=factored_fit.density, fit=factored_fit.fit, mean_and_std=raw_moments.mean_and_std
    )


def _update_from_components(
    previous: BeliefState, previous_nobs: float, new_rows: TrainingRows, rng: Generator
) -> BeliefState:
    """Update a mixture from its components' moments. Their number does not change."""
    gains = previous.density.gains
    assert isinstance(gains, Mixture) and previous.mean_and_std is not None
    previous_weight = max(previous_nobs, _MIN_ROW_WEIGHT)
    space = extend_space(gains.space, new_rows.values, previous_nobs, is_boxed=False)
    density, fit = update_mixture(gains, previous_weight, space, new_rows, rng)
    mean_and_std = _pool_mean_and_std(previous.mean_and_std, previous_nobs, new_rows)
    return replace(previous, density=density, fit=fit, mean_and_std=mean_and_std)


def linearize_scales(state: BeliefState, rng: Generator) -> BeliefState:
    """Refit default beliefs with a linear scale for each variable whose scale the fit chose."""
    space = state.density.space
    is_automatic = ~space.is_linear & [
        has_automatic_scale(state.variables, i) for i in range(len(space.names))
    ]
    if (
        space.is_boxed
        or state.moments is None
        or state.gains_spec.pairs is not None
        or not is_automatic.any()
    ):
        return state
    if state.rows is not None:
        return fit_rows(
            state.variables,
            state.gains_spec,
            state.rows,
            space.user_bounds,
            state.options,
            rng,
            chooses_scales=False,
        )
    no_rows = TrainingRows(np.full((1, len(space.names)), np.nan), np.zeros(1))
    return _update_from_moments(state, state.nobs or 0.0, no_rows, rng, is_automatic)


def _update_from_synthetic_rows(
    previous: BeliefState, previous_nobs: float, new_rows: TrainingRows, rng: Generator
) -> BeliefState:
    """Update with draws from the beliefs in place of the earlier rows.

    If the box is unchanged, the stored mean gains replace those of the draws, so that simulation noise does
    not accumulate.
    """
    previous_space = previous.density.space
    gains = previous.density.gains
    space = extend_space(previous_space, new_rows.values, previous_nobs, is_boxed=True)
    unknown_row = np.full((1, len(space.names)), np.nan)
    synthetic_rows = Sampler(previous.density, _SYNTHETIC_ROW_COUNT).sample_rows(
        unknown_row, Draws.to_points, rng
    )[0][0]
    synthetic_rows = (
        synthetic_rows if previous_space.is_boxed else np.clip(synthetic_rows, *previous_space.box)
    )
    pooled = _pool_rows(synthetic_rows, np.ones(len(synthetic_rows)), previous_nobs, new_rows)
    uniform_probabilities = np.full(len(synthetic_rows), 1.0 / len(synthetic_rows))
    moment_target = ObservedMoments(space, pooled.values, pooled.counts, rng)
    if (space.box == previous_space.box).all():
        gains = previous.gains_spec.build_gains(space, gains.knots if isinstance(gains, Tents) else None)
        if previous.fit is not None and not np.isfinite(space.censoring_limits).any():
            noise = (
                gains.compute_means(space.to_unit(synthetic_rows), uniform_probabilities)
                - previous.fit.target
            )
            moment_target.correction = -noise * previous_nobs / moment_target.rows.nobs
    else:
        gains = build_gains(previous.gains_spec, space, pooled)
    density, fit = fit_observed_moments(gains, moment_target, previous.options, rng)
    density = density if previous_space.is_boxed else remove_box(density)
    mean_and_std = TrainingRows(synthetic_rows, uniform_probabilities).compute_mean_and_std()
    mean_and_std = (
        mean_and_std
        if previous.mean_and_std is None
        else np.where(np.isnan(previous.mean_and_std), mean_and_std, previous.mean_and_std)
    )
    mean_and_std = _pool_mean_and_std(mean_and_std, previous_nobs, new_rows)
    return replace(previous, density=density, fit=fit, mean_and_std=mean_and_std)
