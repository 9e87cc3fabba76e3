"""The pilot of a linear model, which also estimates the noise variance."""

from dataclasses import replace

import numpy as np

from gmeest._jit import Array, Input1D, Input2D, InputMask, Output2D, to_batch, typed_kernel
from gmeest.entropy.cross_products import CrossProducts
from gmeest.supports.empirical_bayes import maximize_marginal_likelihood
from gmeest.supports.pilot import Directions, Pilot
from gmeest.supports.standardization import Standardization, partial_out_unpenalized, standardize_columns
from gmeest.supports.wide import compute_wide_weight

# With fewer residual degrees of freedom than this, a design is treated as saturated.
_MIN_DF_RESID = 3


def fit_least_squares_pilot(
    moments: CrossProducts,
    roles: Array | None,
    empirical_bayes: bool,
    noise: Array | None = None,
    absorbed: Array | float = 0.0,
    overall: CrossProducts | None = None,
) -> tuple[Pilot, Array]:
    """Return the pilot of a linear model, and the variance of an error of unit weight.

    The floor is var(y) / 4 and k is 2. With fewer than 3 residual degrees of freedom, least squares gives no
    usable t statistics, and the uniform prior on R-squared alone determines the penalty.

    Parameters
    ----------
    moments : CrossProducts
        Net of any absorbed effects.
    roles : ndarray or None
        The `ColumnRole` of each column.
    empirical_bayes : bool
        Whether to maximize the marginal likelihood instead, with only the intercept unpenalized.
    noise : ndarray, optional
        (batch_size,). An upper bound on the error variance.
    absorbed : ndarray or float
        The degrees of freedom of the absorbed effects.
    overall : CrossProducts, optional
        The cross products before the effects were absorbed.
    """
    raw_moments = overall or moments
    raw_columns, outcome_scale = standardize_columns(raw_moments, roles, overall is not None)
    columns = partial_out_unpenalized(raw_columns, moments, overall)
    directions = _decompose_moments(moments, columns, absorbed, raw_moments)
    has_saturated = directions.min_df_resid < _MIN_DF_RESID
    if empirical_bayes or (has_saturated and _is_interpolated(directions)):
        intercept_mask = np.isin(
            np.arange(len(columns.is_unpenalized)), [index for index, _ in columns.intercepts]
        )
        columns = replace(raw_columns, is_unpenalized=intercept_mask)
        directions = _decompose_moments(moments, columns, absorbed, raw_moments)

    variances = np.empty((5, len(directions.ssr)))
    _fill_variances(
        directions.ssr,
        directions.row_count,
        directions.slope_rank,
        to_batch(np.inf if noise is None else noise),
        moments.total_weight,
        moments.row_count,
        outcome_scale,
        moments.mean,
        variances,
    )
    noise_variance, floor, rounding_variance, df_resid, mean_weight = variances
    prior_variance = directions.select_prior_variance(noise_variance, floor, 2.0, mean_weight=mean_weight)
    if directions.is_wide:
        # A noise variance that is too small by chance would give supports too narrow for the estimates.
        # Raising both variances towards the marginal likelihood's estimate keeps the penalty.
        row_count = directions.row_count
        wide_weight = compute_wide_weight(directions.slope_rank, row_count)
        inflation = 1 + directions.singular_values**2 * (prior_variance / noise_variance)[:, None]
        squared_t = np.vecdot(directions.projections, directions.projections / inflation) / noise_variance
        correction = np.maximum((df_resid + squared_t) / np.maximum(row_count, 1), 1.0) ** wide_weight
        noise_variance = noise_variance * correction
        prior_variance = prior_variance * correction
        # Most slopes may be unidentified. Their intervals must cover one that alone explains the outcome.
        floor = floor ** (1 - wide_weight) * outcome_scale ** (2 * wide_weight)
    if empirical_bayes or has_saturated:
        total_squares = directions.ssr + np.vecdot(directions.projections, directions.projections)
        is_constant = total_squares <= moments.row_count * rounding_variance
        penalty, marginal_variance = _fit_marginal_likelihood(
            directions, mean_weight, is_constant, empirical_bayes
        )
        marginal_variance = np.where(is_constant, mean_weight * outcome_scale**2, marginal_variance)
        is_marginal = (df_resid < _MIN_DF_RESID) | empirical_bayes
        noise_variance = np.where(is_marginal, marginal_variance, noise_variance)
        prior_variance = np.where(is_marginal, marginal_variance / penalty, prior_variance)

    penalty = noise_variance / prior_variance
    pilot = directions.fit_ridge(
        penalty, prior_variance, columns, noise_variance, 0.0 if empirical_bayes else floor
    )
    intercept_index = columns.intercepts[0][0] if columns.intercepts else -1
    _complete_unpenalized(
        columns.is_unpenalized,
        intercept_index,
        columns.scale,
        outcome_scale,
        moments.mean,
        pilot.params,
        pilot.prior_sd,
    )
    return pilot, noise_variance


def _is_interpolated(directions: Directions) -> bool:
    """Return whether the unpenalized columns use most of the rows of a saturated design, in every problem."""
    is_saturated = directions.row_count - directions.slope_rank < _MIN_DF_RESID
    return bool((is_saturated & (directions.unpenalized_rank > directions.row_count)).all())


@typed_kernel
def _fill_variances(
    ssr: Input1D,
    net_row_count: Input1D,
    slope_rank: Input1D,
    max_noise_variance: Input1D,
    total_weight: Input1D,
    row_count: Input1D,
    outcome_scale: Input1D,
    mean: Input2D,
    variances: Output2D,
) -> None:
    """Fill in the noise variance, the floor of tau^2, the variance of rounding error, N - K and mean(w)."""
    for b in range(len(ssr)):
        df_resid = net_row_count[b] - slope_rank[b]
        mean_weight = total_weight[b] / row_count[b]
        # Residuals of the size of rounding error do not show that the noise variance is any smaller.
        rounding_error = 1e-8 * outcome_scale[b] + 1e-14 * abs(mean[b, mean.shape[1] - 1])
        rounding_variance = mean_weight * rounding_error * rounding_error
        variance = min(ssr[b] / max(df_resid, 1.0), max_noise_variance[b % len(max_noise_variance)])
        variances[0, b] = max(variance, rounding_variance)
        variances[1, b] = outcome_scale[b] * outcome_scale[b] / 4
        variances[2, b] = rounding_variance
        variances[3, b] = df_resid
        variances[4, b] = mean_weight


@typed_kernel
def _complete_unpenalized(
    is_unpenalized: InputMask,
    intercept_index: int,
    scale: Input2D,
    outcome_scale: Input1D,
    mean: Input2D,
    params: Output2D,
    prior_sd: Output2D,
) -> None:
    """Raise each unpenalized ``prior_sd`` to the outcome's scale, and fit any intercept to the means."""
    for b in range(len(params)):
        mean_residual = mean[b, len(is_unpenalized)]
        for j in range(len(is_unpenalized)):
            mean_residual -= params[b, j] * mean[b, j]
            if is_unpenalized[j]:
                prior_sd[b, j] = max(prior_sd[b, j], outcome_scale[b] / scale[b, j])
        if intercept_index >= 0:
            params[b, intercept_index] = mean_residual / mean[b, intercept_index]


def _fit_marginal_likelihood(
    directions: Directions, mean_weight: Array, is_constant: Array, maximize: bool
) -> tuple[Array, Array]:
    """Return the ridge penalty that the marginal likelihood gives, and the noise variance at that penalty.

    The likelihood is maximized if ``maximize``, and averaged over a uniform R-squared otherwise. Where the
    outcome ``is_constant`` given the unpenalized columns, its rounding error is ignored.
    """
    projections = directions.projections * ~is_constant[:, None]
    ssr = np.where(is_constant, 1.0, directions.ssr)
    row_count = directions.row_count
    if maximize:
        padding = ((0, 0), (0, 1))
        values = np.pad(directions.singular_values, padding) / np.sqrt(mean_weight)[:, None]
        total_squares = ssr + np.vecdot(projections, projections)
        penalty, noise_variance = maximize_marginal_likelihood(
            values, np.pad(projections, padding), total_squares, row_count
        )
        return penalty * mean_weight, noise_variance
    penalty = replace(directions, projections=projections, ssr=ssr).estimate_penalty(mean_weight)
    inflation = 1 + directions.singular_values**2 / penalty[:, None]
    return penalty, (ssr + np.vecdot(projections, projections / inflation)) / np.maximum(row_count, 1)


def _decompose_moments(
    moments: CrossProducts, columns: Standardization, absorbed_df: Array | float, raw_moments: CrossProducts
) -> Directions:
    """Return the principal directions of the rows, which are centered if the model has an intercept.

    Rounding error is measured relative to ``raw_moments``, from before any effects were absorbed.
    """
    return Directions.from_loss(
        moments.centered_loss if columns.intercepts else moments.quadratic_loss,
        columns.scale,
        columns.is_unpenalized,
        raw_moments.norm,
        row_count=moments.row_count - (absorbed_df + len(columns.intercepts)),
    )
