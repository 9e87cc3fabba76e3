"""Format 2 to format 3 for the sums of the linear, quadratic and likelihood forms."""

from collections.abc import Sequence

import numpy as np

from gmeest._jit import Array
from gmeest.io.format2.records import State, build_record, convert_cross_products, convert_loss


def convert_linear_statistics(saved_statistics: State) -> State:
    """Return a ``linear_statistics`` record."""
    return build_record(
        "linear_statistics",
        moments=convert_cross_products(saved_statistics),
        mean_weight=saved_statistics["mean_weight"],
        within_ssr=saved_statistics["within"][:, 0],
        within_df=saved_statistics["within"][:, 1],
        outcome_range=saved_statistics.get("extent"),
        absorbed_df=float(saved_statistics["absorbed"][0]) if "absorbed" in saved_statistics else 0.0,
        raw_moments=convert_cross_products(saved_statistics, "overall_")
        if "overall_count" in saved_statistics
        else None,
    )


def convert_linear_summary(saved_statistics: State) -> State:
    """Return a ``linear_summary`` record."""
    relative_curvature, squared_multipliers, squared_residuals = saved_statistics["departures"].T
    departures = build_record(
        "departures",
        relative_curvature=relative_curvature,
        squared_multipliers=squared_multipliers,
        squared_residuals=squared_residuals,
    )
    return build_record(
        "linear_summary",
        loss=convert_loss(saved_statistics["loss"]),
        departures=departures,
        max_residual=saved_statistics["largest"][:, 0] if "largest" in saved_statistics else None,
    )


def convert_block_statistics(saved_statistics: State) -> State:
    """Return the quadratic form's ``block_statistics`` record."""
    return build_record(
        "block_statistics",
        moments=convert_cross_products(saved_statistics, "recent_"),
        nobs=saved_statistics["rows"],
        block_widths=tuple(int(width) for width in saved_statistics["widths"][0]),
    )


def convert_quadratic_summary(saved_statistics: State) -> State:
    """Return a ``quadratic_summary`` record."""
    return build_record(
        "quadratic_summary",
        loss=convert_loss(saved_statistics["loss"]),
        score_scale=saved_statistics["level"],
    )


def convert_index_statistics(saved_statistics: State, index_count: int = 1) -> State:
    """Return the likelihood form's ``index_statistics`` record."""
    return build_record(
        "index_statistics",
        moments=convert_cross_products(saved_statistics),
        total_weight=saved_statistics["total_weight"],
        index_count=index_count,
    )


def convert_taylor_summary(saved_statistics: State) -> State:
    """Return a ``taylor_summary`` record."""
    cubic = None
    if "third_derivatives" in saved_statistics:
        cubic = build_record(
            "cubic_term",
            basis=saved_statistics["basis"],
            derivatives=saved_statistics["third_derivatives"],
            params=saved_statistics["params"],
        )
    return build_record(
        "taylor_summary",
        loss=convert_loss(saved_statistics["loss"]),
        cubic=cubic,
        level_factor=saved_statistics.get("levels"),
        score_factor=saved_statistics.get("scores"),
    )


def convert_likelihood_nuisance(constants: State, level_factor: Array | None = None) -> State:
    """Return the ``likelihood_nuisance`` of a plan's ``constants``."""
    factor = constants["stabiliser"]
    return build_record(
        "likelihood_nuisance",
        stabilizer=build_record("quadratic_loss", factor=factor, target=np.zeros(factor.shape[:2])),
        start_params=constants["start"],
        level_factor=level_factor,
    )


def mark_reused_supports(spec: State, chosen_supports: Sequence[Sequence[float]]) -> State:
    """Return the format 3 ``spec`` with ``is_reused`` true where given bounds are in ``chosen_supports``."""
    points = spec["support"]["points"][0]
    chosen_bounds = set(map(tuple, chosen_supports))
    is_chosen = np.array([(row.min(), row.max()) in chosen_bounds for row in points])
    is_reused = is_chosen & ~spec["is_automatic"]
    return spec | {"is_reused": is_reused if is_reused.any() else None}


def compute_design_factor(saved_statistics: State) -> Array:
    """Return a factor of X'WX, of shape (1, rank, column_count), from ``saved_statistics``."""
    means = np.sqrt(saved_statistics["weight"])[:, None, None] * saved_statistics["means"][:, None]
    return np.concatenate([means, saved_statistics["scatter"]], axis=1)[:, :, :-1]


def build_expansion_points(
    index_factor: Array, params: Array, hessian_factor: Array, nobs: float, sample_count: int
) -> State:
    """Return an ``expansion_points`` record that is centred on the last estimates ``params``.

    Format 2 does not have the estimates about which the earlier samples were expanded. In their place the
    displacement and its expectation both gain sqrt(``nobs``). That raises the error bound, so the next
    update is more likely to use any stored rows, and without them it is no more likely to raise.

    Parameters
    ----------
    index_factor : ndarray, (1, rank, param_count)
        The estimator's ``compute_index_factor``, for all the rows.
    params : ndarray, (param_count,)
    hessian_factor : ndarray, (1, rank, param_count)
        A factor of the inverse of the covariance of ``params``.
    nobs : float
    sample_count : int
    """
    offset = np.sqrt(nobs) if sample_count > 1 else 0.0
    factor = np.concatenate([index_factor, np.zeros((1, 1, len(params)))], axis=1)
    target = factor @ params
    target[:, -1] = np.sqrt(offset)
    column_norms = np.linalg.norm(hessian_factor[0], axis=0)
    column_norms[column_norms == 0] = 1.0
    covariance_factor = np.linalg.pinv(hessian_factor[0] / column_norms, 1e-10) / column_norms[:, None]
    # With equal samples, sample t contributes 1 / t of the last estimates' trace.
    harmonic_sum = np.sum(1 / np.arange(1, sample_count + 1))
    expected_displacement = harmonic_sum * np.sum((index_factor[0] @ covariance_factor) ** 2) + offset
    return build_record(
        "expansion_points",
        displacement=build_record("quadratic_loss", factor=factor, target=target),
        expected_displacement=np.array([expected_displacement]),
        row_count=int(nobs),
    )


def build_linear_expansion_points(
    saved_statistics: State, params: Array, sample_count: int, index_scale: float
) -> State:
    """Return the linear form's points. ``index_scale`` is 1 / (mean weight * error support's variance)."""
    design_factor = compute_design_factor(saved_statistics)
    nobs = float(saved_statistics["count"][0])
    mean_residual = saved_statistics["means"][0] @ np.append(-params, 1.0)
    centered_residuals = saved_statistics["scatter"][0] @ np.append(-params, 1.0)
    ssr = saved_statistics["weight"][0] * mean_residual**2 + centered_residuals @ centered_residuals
    df_resid = nobs - len(params)
    noise_variance = ssr / df_resid if df_resid > 0 and ssr > 0 else 1 / index_scale
    return build_expansion_points(
        np.sqrt(index_scale) * design_factor,
        params,
        design_factor / np.sqrt(noise_variance),
        nobs,
        sample_count,
    )


def build_likelihood_expansion_points(
    saved_statistics: State, params: Array, sample_count: int, mixing: Array | None = None
) -> State:
    """Return the likelihood form's points. ``mixing`` is that of the indices, if there are several."""
    index_factor = compute_design_factor(saved_statistics)
    if mixing is not None:
        index_factor = np.kron(mixing, index_factor)
    nobs = float(saved_statistics["count"][0])
    hessian_factor = saved_statistics["loss"][:, :, :-1] * np.sqrt(nobs / saved_statistics["total_weight"][0])
    return build_expansion_points(index_factor, params, hessian_factor, nobs, sample_count)
