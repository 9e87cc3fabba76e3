"""Influence functions of weighted means, allowing for the estimation of the weights.

A reweighted mean mu = sum p_i y_i is, to first order, a regression estimator. With b the coefficients of y
on the calibrated covariates, row i contributes its weighted residual p_i (y_i - b_0 - b'(x_i - m)), and the
targets m contribute b' dm. This is the sandwich of the stacked weight and outcome equations.
"""

from typing import NamedTuple

import numpy as np

from gmeest._jit import Array


class Calibration(NamedTuple):
    """What the weights were fitted to, over the rows in use.

    Attributes
    ----------
    features : ndarray, (covariate_count, row_count)
    is_treated : ndarray or None
    penalties : ndarray, (group_count, covariate_count)
        The ridge penalty of each covariate in the outcome regression; inf if it does not constrain the
        weights. Under ATE the controls come first.
    target_variances : ndarray
        The variance of each target's error.
    """

    features: Array
    is_treated: Array | None
    penalties: Array
    target_variances: Array


class LinearizedMeans(NamedTuple):
    """Means of shape (outcome_count,), and the contributions of rows and targets to their error.

    The covariance is the sum of the Gram matrices of ``row_scores`` and ``target_scores``.
    """

    means: Array
    row_scores: Array
    target_scores: Array


def linearize_means(
    calibration: Calibration,
    outcomes: Array,
    new_weights: Array,
    old_weights: Array,
    is_at_bound: Array,
    correct_leverage: bool,
    is_conditional: bool,
) -> list[LinearizedMeans]:
    """Return the column means of ``outcomes``: over all rows, or over the controls and the treated.

    With ``is_conditional`` the covariates, and so the targets that they give, are treated as fixed.
    """
    is_treated = calibration.is_treated
    all_rows = np.ones(len(outcomes), dtype=bool)

    def linearize_group(
        row_mask: Array, penalties: Array, target_mask: Array | None, size_mask: Array
    ) -> LinearizedMeans:
        probabilities = _normalize(new_weights, row_mask)
        means = probabilities @ outcomes
        is_active = np.isfinite(penalties)
        features = calibration.features[is_active]
        design = np.column_stack([np.ones(len(outcomes)), features.T - features @ probabilities])
        # The weights of rows at a bound do not respond to the multipliers.
        coefficients, leverage = _regress(
            design, outcomes - means, probabilities * ~is_at_bound, np.r_[0.0, penalties[is_active]]
        )
        row_scores = probabilities[:, None] * (outcomes - means - design @ coefficients)
        if correct_leverage:
            row_scores /= np.maximum(1 - leverage, 1e-8)[:, None]
        # The intercept is zero unless bounds bind. Those depend on the sum of the weights of size_mask.
        row_scores += _normalize(old_weights, size_mask)[:, None] * coefficients[0]
        if target_mask is not None and not is_conditional:
            row_scores += _normalize(old_weights, target_mask)[:, None] * (design[:, 1:] @ coefficients[1:])
        target_scores = np.zeros((len(penalties), outcomes.shape[1]))
        target_scores[is_active] = (
            np.sqrt(calibration.target_variances[is_active])[:, None] * coefficients[1:]
        )
        return LinearizedMeans(means, row_scores, target_scores)

    penalties = calibration.penalties
    if is_treated is None:
        return [linearize_group(all_rows, penalties[0], None, all_rows)]
    if len(penalties) == 2:
        return [
            linearize_group(row_mask, group_penalties, all_rows, row_mask)
            for row_mask, group_penalties in zip((~is_treated, is_treated), penalties, strict=True)
        ]
    return [
        linearize_group(~is_treated, penalties[0], is_treated, is_treated),
        linearize_group(is_treated, penalties[0], is_treated, is_treated),
    ]


def _normalize(weights: Array, row_mask: Array) -> Array:
    return weights * row_mask / weights[row_mask].sum()


def _regress(design: Array, outcomes: Array, weights: Array, penalties: Array) -> tuple[Array, Array]:
    """Return the coefficients and leverages of a weighted ridge regression, whose design may be collinear."""
    weighted_design = design * np.sqrt(weights)[:, None]
    gram = weighted_design.T @ weighted_design + np.diag(penalties)
    # A covariate that is constant among the weighted rows differs from its mean only by rounding.
    norms = np.sqrt(gram.diagonal())
    scale = 1 / np.where(norms > 1e-12 * np.abs(design).max(axis=0), norms, np.inf)
    inverse = np.linalg.pinv(gram * scale * scale[:, None], 1e-12, hermitian=True) * scale * scale[:, None]
    leverage = np.vecdot(weighted_design @ inverse, weighted_design)
    return inverse @ (design.T @ (weights[:, None] * outcomes)), leverage
