"""Which estimates are at a bound of their supports."""

import numpy as np
from scipy import special

from gmeest._jit import Array
from gmeest.inference.bias import ErrorDecomposition

_MAX_RANGE_FRACTION = 0.025
_MAX_STANDARD_ERRORS = 0.5
_TAIL_PROBABILITY = 0.005


def find_params_at_bound(errors: ErrorDecomposition) -> Array:
    """Return a mask over the coefficients of a batch of one.

    It marks the estimates that the data have moved to the outer fortieth of their supports and to within half
    a standard error of the bound, and those that the data alone would put significantly outside an
    informative support.
    """
    estimate = errors.estimate
    sandwich = estimate.sandwich
    regularization = estimate.regularization
    support = regularization.support
    params = estimate.params[0]
    natural_params = estimate.solution.natural_params[0]
    lower = support.lower[0]
    upper = support.upper[0]
    distance = np.where(natural_params < 0, params - lower, upper - params)
    is_near = distance < _MAX_RANGE_FRACTION * (upper - lower)
    if np.count_nonzero(is_near):
        # The rule for wide designs narrows automatic supports on purpose, so their bounds signal no conflict.
        is_near &= np.atleast_2d(regularization.null_space_inflation)[0] == 1
        is_near &= distance <= _MAX_STANDARD_ERRORS * errors.data_standard_errors[0]
        is_near &= natural_params != 0
        if support.natural_params is not None and estimate.problem.extra is None:
            is_near &= natural_params * (natural_params - support.natural_params[0]) > 0
    df_resid = sandwich.df_resid[0]
    if df_resid <= 0 or not regularization.has_informative_priors:
        return is_near

    # Under a wide error support the prior keeps an estimate far from the bound, so its position does not show
    # the conflict. One Newton step along the priors' gradient gives the fit without them.
    gradient = estimate.optimum.prior_gradient[0]
    step = sandwich.hessian_inverse.apply(gradient[None, None])[0, 0]
    violation = np.maximum(lower - params - step, params + step - upper) - 1e-6 * (upper - lower)
    if not np.count_nonzero(violation > 0):
        return is_near
    variances = errors.compute_textbook_covariance().compute_variances()
    if (
        sandwich.score_factor is None and regularization.errors is not None
    ):  # the step also lowers the residuals
        variances = variances * max(1 - gradient @ step / df_resid / max(sandwich.dispersion[0], 1e-300), 0.0)
    is_significant = violation > -special.stdtrit(df_resid, _TAIL_PROBABILITY) * np.sqrt(variances)
    return is_near | (regularization.is_informative & (lower < upper) & is_significant)
