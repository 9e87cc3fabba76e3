"""Initial imputation of the training rows by chained regressions.

Stochastic EM converges slowly when many values are missing. Regressions on the rows in which each variable is
observed do not, so they provide its starting point.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from gmeest._jit import Array
from gmeest.harmony.gains.family import WeightedPoints
from gmeest.harmony.sampling.density import Generator
from gmeest.harmony.variables.space import Space

_CYCLE_COUNT = 8


def impute_by_chained_regressions(
    space: Space, rows: WeightedPoints, limits: tuple[Array, Array], is_missing: Array, rng: Generator
) -> None:
    """Redraw, in place, the free cells of the last ``len(is_missing)`` rows.

    A cell that is free but not missing is censored, and its coordinate lies beyond the censoring limit.
    """
    complete_count = len(rows.points) - len(is_missing)
    points = rows.points[complete_count:]
    probabilities = rows.probabilities[complete_count:]
    is_free = limits[0] < limits[1]
    mean = rows.probabilities @ rows.points

    def compute_gram(selected_points: Array, weights: Array) -> Array:
        design = (
            np.column_stack([selected_points - mean, np.ones(len(selected_points))])
            * np.sqrt(weights)[:, None]
        )
        return design.T @ design

    total_gram = compute_gram(rows.points, rows.probabilities)
    # A ridge with the weight of one observation, for variables that are observed in few rows.
    ridge = np.diag(np.append(np.diag(total_gram)[:-1], 0.0) / max(rows.nobs, 1.0) + 1e-13)
    blocks = [*np.flatnonzero(space.groups < 0)[:, None], *space.dummy_sets]
    for cycle in range(_CYCLE_COUNT):
        for block in blocks:
            row_indices = np.flatnonzero(is_free[:, block].any(axis=1))
            if row_indices.size == 0:
                continue
            selected = points[row_indices]
            weights = probabilities[row_indices]
            missing_mask = is_missing[row_indices, block[0]]
            previous_gram = compute_gram(selected, weights)
            observed_gram = total_gram - (
                previous_gram
                if missing_mask.all()
                else compute_gram(selected[missing_mask], weights[missing_mask])
            )
            regressors = np.setdiff1d(np.arange(mean.size + 1), block) if cycle else np.array([mean.size])
            cross_products = observed_gram[np.ix_(regressors, block)]
            slopes = np.zeros((mean.size + 1, block.size))
            slopes[regressors] = np.linalg.solve(
                (observed_gram + ridge)[np.ix_(regressors, regressors)], cross_products
            )
            predictions = mean[block] + (selected - mean) @ slopes[:-1] + slopes[-1]
            low, high = (limit[np.ix_(row_indices, block)] for limit in limits)
            if space.is_continuous[block[0]]:
                variance = (
                    observed_gram[block[0], block[0]] - np.sum(cross_products * slopes[regressors])
                ) / max(observed_gram[-1, -1], 1e-13)
                selected[:, block] = _draw_truncated_normal(
                    predictions, np.sqrt(max(variance, 1e-24)), low, high, rng
                )
            elif block.size == 1:
                selected[:, block] = rng.random(predictions.shape) < predictions
            else:
                scores = np.maximum(predictions, 1e-6) * high / rng.standard_exponential(predictions.shape)
                selected[:, block] = np.arange(block.size) == scores.argmax(axis=1)[:, None]
            points[row_indices] = selected
            total_gram += compute_gram(selected, weights) - previous_gram


def _draw_truncated_normal(mean: Array, std: float, low: Array, high: Array, rng: Generator) -> Array:
    start = ndtr((low - mean) / std)
    end = ndtr((high - mean) / std)
    quantile = np.clip(start + (end - start) * rng.random(mean.shape), 1e-300, 1 - 1e-16)
    return np.clip(mean + std * ndtri(quantile), low, high)
