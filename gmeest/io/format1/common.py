"""Format 1 to format 2 for what regression and selection share."""

from typing import Any, TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.inference.covariance import compute_psd_factor

State: TypeAlias = dict[str, Any]


def compute_variance(support: State) -> Array:
    """Return the variance of each variable of ``support`` under its weights."""
    points = support["points"]
    weights = support["weights"]
    return np.vecdot((points - np.vecdot(points, weights)[..., None]) ** 2, weights)


def normalize_support(support: State, is_normalized: Any = True) -> State:
    """Return ``support`` without a tilt, and on [-1, 1] where ``is_normalized``."""
    points = support["points"]
    lower = points.min(axis=2, keepdims=True)
    upper = points.max(axis=2, keepdims=True)
    unit_points = (2 * points - lower - upper) / np.where(upper > lower, upper - lower, 1.0)
    return {
        "points": np.where(np.reshape(is_normalized, (-1, 1)), unit_points, points),
        "weights": support["weights"],
        "tilt": None,
    }


def convert_coefficients(saved_spec: State, n_points: int, tilt: Array | None = None) -> State:
    """Return the supports and priors that the user specified. ``tilt`` is that of the first priors."""
    is_automatic = saved_spec["automatic"]
    support = normalize_support(saved_spec["support"], is_automatic)
    if tilt is not None:
        support["tilt"] = tilt * ~is_automatic
    return {
        "support": support,
        "automatic": is_automatic,
        "counts": saved_spec["counts"],
        "n_points": n_points,
        "one_for_all": saved_spec["uniform"],
        "prior_mean": saved_spec["prior_mean"],
        "empirical_bayes": False,
    }


def convert_restrictions(restrictions: State | None) -> list[Any] | None:
    """Return the ``restrictions`` of a format 2 plan."""
    if restrictions is None:
        return None
    return [restrictions[key] for key in ("matrix", "bound", "is_equality", "labels")]


def convert_fit(posterior: State, **values: Any) -> State:
    """Return the estimates and their distributions, with the other ``values`` of a format 2 ``fit``."""
    return {
        "params": posterior["params"],
        "support": posterior["support"],
        "posterior_tilt": posterior["tilt"],
        "at_bound": posterior["pressing"],
        **values,
    }


def convert_uncertainty(uncertainty: State) -> State:
    """Return the format 2 ``uncertainty``. No covariance of format 1 is bias-aware."""
    covariance = uncertainty["covariance"]
    factor = covariance["factor"]
    if covariance["core"] is not None:
        factor = factor @ compute_psd_factor(covariance["core"]).T
    draws = uncertainty["draws"]
    if draws is not None:
        draws = {
            "values": draws["values"],
            "units": draws["units"],
            "shares": draws["weights"],
            "failed": draws["n_failed"],
        }
    is_resampled = uncertainty["cov_type"] in ("jackknife", "bootstrap")
    return {key: uncertainty[key] for key in ("cov_type", "detail", "df", "use_t")} | {
        "covariance": {
            "factor": factor,
            "unseen_spread": covariance["spread"],
            "seen_directions": covariance["known"],
        },
        "bias_aware": False,
        "clusters": int(uncertainty["df"]) + 1 if "clusters" in uncertainty["detail"] else 0,
        "draws": draws,
        "sampling_errors": np.linalg.norm(factor, axis=1) if is_resampled else None,
    }


def build_loss_matrix(factor: Array, params: Array, negative_gradient: Array) -> Array:
    """Return [``factor``, target] for the quadratic loss with this ``negative_gradient`` at ``params``."""
    column_norms = np.maximum(np.linalg.norm(factor, axis=0), 1e-300)
    residuals = np.linalg.lstsq((factor / column_norms).T, negative_gradient / column_norms, rcond=1e-12)[0]
    return np.column_stack([factor, factor @ params + residuals])[None]


def build_chain_covariance(
    factor: Array,
    noise_variance: float,
    prior_precision: Array,
    prior_variance: Array,
    is_informative: Array,
) -> State:
    """Return the chain covariance for a loss with the Hessian ``factor``, at a score scale of one.

    Format 1 does not have the scores' covariance, so it is taken as that of undiscounted rows.
    """
    scores = np.sqrt(noise_variance) * factor
    prior_errors = estimate_errors = np.zeros((len(factor), 0))
    if is_informative.any():
        prior_errors = np.vstack([np.zeros(factor.shape), np.diag(np.sqrt(prior_variance))[is_informative]])
        scores = np.vstack([scores, np.zeros((is_informative.sum(), factor.shape[1]))])
        prior_precision = prior_precision * is_informative
        hessian = factor.T @ factor + np.diag(prior_precision)
        scale = 1 / np.sqrt(np.maximum(np.diagonal(hessian), 1e-300))
        scaled_inverse = np.linalg.pinv(hessian * scale * scale[:, None])
        estimate_errors = ((scores + prior_errors * prior_precision) * scale) @ scaled_inverse * scale
    return {
        "scores": scores[None],
        "prior_errors": prior_errors[None],
        "estimate_errors": estimate_errors[None],
        "level": np.ones((1, 1)),
        "noise": np.array([[noise_variance]]),
    }
