"""The estimate of sigma, and the coefficients that only censored rows identify."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array
from gmeest.censored.estimator import compute_sigma, get_profile
from gmeest.censored.inequality import InequalityOptimum
from gmeest.entropy.inverse import HessianInverse
from gmeest.estimation.estimate import Estimate
from gmeest.inference.covariance import Covariance


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoredDiagnostics:
    """What a censored regression reports besides its coefficients and fit statistics.

    Attributes
    ----------
    sigma : float
    log_sigma_gradient : ndarray, (param_count,)
        Of the estimate of ln sigma, by the coefficients.
    log_sigma_variance : float
        Of that estimate, given the coefficients.
    rank : int
        The number of identified coefficients.
    undetermined_names : list of str
        The coefficients that are identified, but not by the uncensored rows alone.
    """

    sigma: float
    log_sigma_gradient: Array
    log_sigma_variance: float
    rank: int
    undetermined_names: list[str]


def compute_diagnostics(
    estimate: Estimate, names: Sequence[str], slope_names: Sequence[str]
) -> CensoredDiagnostics:
    """Return the diagnostics of a batch of one, whose coefficients have these ``names``."""
    rank = int(estimate.sandwich.hessian_inverse.rank[0])
    if isinstance(estimate.optimum, InequalityOptimum):
        df_resid = max(float(estimate.sandwich.df_resid[0]), 1.0)
        return CensoredDiagnostics(
            sigma=float(np.sqrt(_compute_active_ssr(estimate) / df_resid)) + 1e-100,
            log_sigma_gradient=np.zeros(len(names)),
            log_sigma_variance=1 / (2 * df_resid),
            rank=rank,
            undetermined_names=[],
        )
    profile = get_profile(estimate.optimum)
    undetermined_names = [
        names[index] for index in np.flatnonzero(_find_undetermined_params(estimate)).tolist()
    ]
    return CensoredDiagnostics(
        sigma=float(compute_sigma(estimate.optimum)[0]),
        log_sigma_gradient=profile.log_sigma_gradient[0],
        log_sigma_variance=float(profile.log_sigma_variance[0]),
        rank=rank,
        undetermined_names=[name for name in undetermined_names if name in slope_names] or undetermined_names,
    )


def _compute_active_ssr(estimate: Estimate) -> float:
    """Return the sum of squared residuals of the uncensored rows, and of those whose inequality binds."""
    sample = estimate.problem.sample
    residuals = sample.endog[0] - sample.exog[0] @ estimate.params[0]
    return float(sample.normalized_weights @ (residuals**2 * (residuals * sample.side[0] >= 0)))


def _find_undetermined_params(estimate: Estimate) -> Array:
    """Return a mask of the coefficients that all the rows identify, and the uncensored rows do not."""
    param_count = estimate.problem.param_count
    no_params = np.zeros(param_count, dtype=bool)
    if estimate.problem.extra is not None:
        return no_params
    inverse = estimate.sandwich.hessian_inverse
    uncensored_factor = get_profile(estimate.optimum).uncensored_loss.factor[:, :, :-1]
    uncensored_inverse = estimate.regularization.invert_hessian(uncensored_factor)
    if uncensored_inverse.rank[0] >= inverse.rank[0]:
        return no_params
    return _find_unidentified_params(uncensored_inverse) & ~_find_unidentified_params(inverse)


def _find_unidentified_params(inverse: HessianInverse) -> Array:
    """Return a mask of the coefficients that have a component in the Hessian's null space."""
    zero_factor = np.zeros((inverse.factor.shape[1], 1))
    return Covariance.from_inverse(zero_factor, inverse).compute_variances() > 0
