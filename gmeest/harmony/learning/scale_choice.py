"""Joint choice of the variables' scales, by leave-one-out prediction error in the data's units."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from gmeest._jit import Array
from gmeest.harmony.learning.calibration import compute_std_tolerance
from gmeest.harmony.learning.scale_search import ScaleSearch, select_available_scale
from gmeest.harmony.variables.bounds import Marginal, apply_scales
from gmeest.harmony.variables.space import Space

# The reductions in loss for a scale that models a boundary mass, and for one that removes strong skewness.
_BOUNDARY_MASS_BONUS = 0.06
_SHAPE_BONUS = 0.05
# The loss of a logarithm whose standard deviation is wrong by a factor of e.
_STD_PENALTY = 0.1
_MAX_SEARCHED_VARIABLES = 30


def _measure_nonnormality(marginal: Marginal, scale: Any = None) -> float:
    """Return 1 minus the squared correlation of a normal probability plot."""
    probabilities = marginal.counts / marginal.counts.sum()
    scores = ndtri(np.clip(np.cumsum(probabilities) - 0.5 * probabilities, 1e-12, 1 - 1e-12))
    x = marginal.values if scale is None else scale.transform(marginal.values)
    x = x - probabilities @ x
    scores = scores - probabilities @ scores
    return max(
        float(
            1.0 - (probabilities @ (x * scores)) ** 2 / ((probabilities @ x**2) * (probabilities @ scores**2))
        ),
        0.0,
    )


def _list_candidate_scales(marginal: Marginal, user_bounds: Array) -> dict[str, tuple[Any, float]]:
    """Return the candidate scales with their penalties relative to the linear one. Normal data have none."""
    nobs = marginal.counts.sum()
    has_mass = marginal.has_mass.any()
    if marginal.values.size < 3 or np.isfinite(user_bounds).all():
        return {}
    probabilities = marginal.counts / nobs
    normality_threshold = 0.01 + 1.5 / nobs
    deviations = marginal.values - probabilities @ marginal.values
    # Random rounding adds a sixth to a linear count's variance.
    is_coarse = (
        marginal.is_integer / (12.0 * probabilities @ deviations**2) > compute_std_tolerance(nobs) + 0.01
    )
    if (nonnormality := _measure_nonnormality(marginal)) < normality_threshold and not (
        has_mass or is_coarse
    ):
        return {}
    # A linear scale extrapolates best, so only a skewed variable gets the bonus for its shape.
    shape_bonus = _SHAPE_BONUS * (
        abs(probabilities @ deviations**3) > 0.5 * (probabilities @ deviations**2) ** 1.5
    )
    # In few rows, a scale may predict better by chance.
    complexity_penalty = 0.005 + 1.0 / nobs
    candidates = {}
    candidates["scores"] = (
        marginal.fit_scale("scores"),
        2 * complexity_penalty
        - shape_bonus * np.sqrt(nonnormality)
        - _BOUNDARY_MASS_BONUS * (has_mass or is_coarse),
    )
    if (
        marginal.values[0] > 0
        and not (has_mass or is_coarse)
        and user_bounds[0] <= 0
        and np.isinf(user_bounds[1])
    ):
        logarithm = marginal.fit_scale("log")
        if (log_nonnormality := _measure_nonnormality(marginal, logarithm[0])) < nonnormality:
            t = np.log(marginal.values)
            variation = np.sqrt(probabilities @ deviations**2) / (probabilities @ marginal.values)
            log_std_error = abs(
                np.log(np.sqrt(np.expm1(min(probabilities @ (t - probabilities @ t) ** 2, 50.0))) / variation)
            )
            candidates["log"] = (
                logarithm,
                0.5 * complexity_penalty
                - shape_bonus * (np.sqrt(nonnormality) - np.sqrt(log_nonnormality))
                + _STD_PENALTY * log_std_error,
            )
            if (
                log_nonnormality < 0.5 * normality_threshold and log_std_error < 0.25
            ):  # scores would only follow the noise of the largest values
                del candidates["scores"]
    return candidates


def choose_scales(
    space: Space, marginals: Mapping[int, Marginal], values: Array, counts: Array, series_count: int
) -> Space:
    """Return the space with the scales that minimise the loss, for the variables in ``marginals``.

    Columns ``series_count`` apart are lags of one variable, and share its scale.
    """
    identity_counts = np.count_nonzero(space.identities[:, :-1].reshape(-1, series_count), axis=0)
    candidates = {
        i: _list_candidate_scales(marginal, space.user_bounds[:, i])
        for i, marginal in marginals.items()
        if not identity_counts[i % series_count]
    }
    candidates = {i: scales for i, scales in candidates.items() if scales}
    if not candidates:
        return space
    search = ScaleSearch(space, candidates, values, counts)
    starts = [
        dict.fromkeys(candidates, "linear"),
        *(
            {i: select_available_scale(name, scales) for i, scales in candidates.items()}
            for name in ("scores", "log")
        ),
    ]
    if len(candidates) <= _MAX_SEARCHED_VARIABLES:
        starts = [search.run_coordinate_descent(start, series_count) for start in starts]
    # There are too many for coordinate descent, so also try each variable's best scale among the starts.
    else:
        variable_losses = [
            dict(zip(search.columns.tolist(), search.compute_losses(start), strict=True)) for start in starts
        ]
        starts.append(
            {
                i: starts[int(np.argmin([losses[i % series_count] for losses in variable_losses]))][i]
                for i in candidates
            }
        )
    best = min(starts, key=search.compute_total_loss)
    return apply_scales(space, {i: candidates[i][name][0] for i, name in best.items() if name != "linear"})
