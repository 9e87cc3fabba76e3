"""Refit while varying one setting of the regularization at a time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.base.options import validate_fraction
from gmeest.base.support_points import build_even_points, validate_point_count
from gmeest.entropy.information import compute_noise_entropy, compute_normalized_entropies
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Estimate
from gmeest.supports.placement import set_prior_means
from gmeest.supports.regularization import Regularization

_DEFAULT_GRIDS = {
    "width": (0.25, 0.5, 1, 2, 4, 8),
    "error_width": (0.5, 0.75, 1, 2, 4, 8),
    "n_points": (2, 3, 5, 7, 9),
    "n_error_points": (2, 3, 5, 7, 9),
    "noise_weight": (0.1, 0.3, 0.5, 0.7, 0.9),
}


def compute_sensitivity(
    estimate: Estimate, names: list[str], standard_errors: Array, grids: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the columns of a `SensitivityTable`. ``grids`` has the values of each setting, or None."""
    settings = _list_settings(estimate.regularization, grids)
    refits = [_refit_setting(estimate, setting, value) for setting, value in settings]
    params, entropies, signal_entropies, noise_entropies = np.hstack(refits)
    scale = np.tile(np.where(standard_errors > 0, standard_errors, np.nan), len(settings))
    return {
        "setting": np.repeat([setting for setting, _ in settings], len(names)),
        "value": np.repeat([float(value) for _, value in settings], len(names)),
        "term": names * len(settings),
        "estimate": params,
        "change": (params - np.tile(estimate.params[0], len(settings))) / scale,
        "normalized_entropy": entropies,
        "signal_entropy": signal_entropies,
        "noise_entropy": noise_entropies,
        "feasible": ~np.isnan(params),
    }


def _list_settings(regularization: Regularization, grids: Mapping[str, Any]) -> list[tuple[str, Any]]:
    has_errors = regularization.errors is not None
    grids = {setting: grid for setting, grid in grids.items() if grid is not None}
    if not has_errors and any("error" in setting for setting in grids):
        raise GMEError("This model has no error support to vary.")
    if not grids:
        grids = {
            setting: grid for setting, grid in _DEFAULT_GRIDS.items() if has_errors or "error" not in setting
        }
        weights = np.array(_DEFAULT_GRIDS["noise_weight"])
        noise_ratio = _get_noise_ratio(regularization)
        grids["noise_weight"] = weights * noise_ratio / (1 - weights + weights * noise_ratio)
    settings = [(setting, value) for setting, grid in grids.items() for value in np.ravel(grid).tolist()]
    if not settings:
        raise GMEError("sensitivity needs at least one value to try.")
    return settings


def _get_noise_ratio(regularization: Regularization) -> Array:
    return np.ones(1) if regularization.errors is None else regularization.errors.noise_ratio


def _refit_setting(estimate: Estimate, setting: str, value: Any) -> Array:
    """Return the estimates and three entropies as rows; NaN if the program is infeasible."""
    problem = estimate.problem
    regularization = _vary_regularization(estimate.regularization, setting, value, problem.spec.is_normal)
    optimum = problem.estimator.solve(problem, regularization)
    values = np.full((4, problem.param_count), np.nan)
    if not optimum.solution.converged[0]:
        return values
    point_counts = problem.spec.point_counts
    if setting == "n_points":
        is_normal = problem.spec.is_normal
        point_counts = value if is_normal is None else np.where(is_normal, point_counts, value)
    values[0] = optimum.params[0]
    values[1], values[2] = compute_normalized_entropies(
        regularization.support, optimum.solution.natural_params, point_counts
    )
    multipliers = optimum.get_error_multipliers()
    if multipliers is not None:
        values[3] = compute_noise_entropy(regularization.get_errors().support, *multipliers)
    return values


def _vary_regularization(
    regularization: Regularization, setting: str, value: Any, is_normal: Array | None
) -> Regularization:
    support = regularization.support
    if setting == "noise_weight":
        weight = validate_fraction(setting, value, inclusive=False)
        factor = _get_noise_ratio(regularization)[:, None] * (1 - weight) / weight
        return replace(regularization, penalty_weights=regularization.penalty_weights * factor)
    if setting == "n_points":
        respaced = _respace_support(support, validate_point_count(setting, value))
        if is_normal is not None:
            # The points of a normal prior only discretize it, and fewer would change its variance.
            indices = np.arange(len(is_normal))
            respaced = respaced.concatenate(support).select(indices + len(indices) * is_normal)
        return replace(regularization, support=respaced)
    if setting != "n_error_points" and not (isinstance(value, int | float) and 0 < value < np.inf):
        raise GMEError(f"{setting}s must be positive multiples of the fit's own, not {value!r}.")
    if setting == "width":
        return replace(regularization, support=support.scale_about(value, support.prior_mean))
    errors = regularization.get_errors()
    if setting == "n_error_points":
        respaced = _respace_support(errors.support, validate_point_count(setting, value))
        varied = Support(respaced.points, respaced.prior)
    else:
        varied = errors.support.scale_about(value, errors.support.prior_mean)
    variance_ratio = varied.variance.mean() / errors.support.variance.mean()
    errors = replace(
        errors,
        support=varied,
        noise_ratio=errors.noise_ratio * (variance_ratio if errors.is_calibrated else 1.0),
        unit_variance=errors.unit_variance * variance_ratio,
    )
    return replace(regularization, errors=errors)


def _respace_support(support: Support, point_count: int) -> Support:
    """Return evenly spaced points over the same ranges, under priors of the same means."""
    means = support.prior_mean
    points = build_even_points(np.stack(support.bounds, axis=2), point_count, "support")
    points = np.broadcast_to(points, (*means.shape, point_count))
    return set_prior_means(Support(points, np.full((1, 1, point_count), 1 / point_count)), means)
