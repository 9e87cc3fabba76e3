"""What a selection model's results compute from the rows, and still report after they are removed."""

from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array
from gmeest.base.family import Designs
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.information import compute_noise_entropy
from gmeest.entropy.linalg import compute_pseudo_inverse, matvec
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.inference.bias import ErrorDecomposition
from gmeest.selection.equations import SelectionSample
from gmeest.selection.estimator import JointOptimum, SelectionEstimator
from gmeest.selection.latent import LatentSupports, build_uniform_support
from gmeest.selection.probit import ProbitEstimator
from gmeest.selection.response import Response

_RANK_TOLERANCE = 1e-6
# Residuals below this fraction of the outcome are the solver's error, and show nothing of its distribution.
_EXACT_FIT_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False, kw_only=True)
class OutcomeStatistics:
    """The selected rows' count by frequency, and their weighted residual and total sums of squares."""

    nobs_selected: float
    ssr: float
    tss: float


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentDiagnostics:
    """The support points of z* and e2, and the normalised entropy of each over the unselected rows."""

    latent_points: Array
    error_points: Array
    latent_entropy: float
    noise_entropy: float


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectionDiagnostics:
    """What the results report besides the estimates and the measures of fit.

    Attributes
    ----------
    sigma : float
    error_points : ndarray, (point_count,)
        Of the outcome's errors.
    noise_variance : float or None
        The variance that the errors' weight was calibrated to, if a model can take it with ``error_points``.
    is_separated : bool
        Whether the probit predicts every row.
    has_exclusion : bool
        Whether some selection regressor is excluded from the outcome equation.
    mills_bias : float
        The allowance for shrinkage in the standard error of theta.
    latent : LatentDiagnostics or None
        Under the latent estimator.
    """

    sigma: float
    error_points: Array
    noise_variance: float | None = None
    is_separated: bool = False
    has_exclusion: bool = False
    mills_bias: float = 0.0
    latent: LatentDiagnostics | None = None


def compute_outcome_statistics(sample: SelectionSample, response: Response) -> OutcomeStatistics:
    """Return the fit of ``response`` to the selected rows of a batch of one."""
    weights = sample.total_weights[0, sample.is_selected]
    endog = sample.endog[0, sample.is_selected]
    centered = endog - endog[:1]  # exactly zero if the outcome is constant
    centered -= weights @ centered / (weights.sum() or 1.0)
    return OutcomeStatistics(
        nobs_selected=float(sample.frequencies[0, sample.is_selected].sum()),
        ssr=float(weights @ response.compute_residuals(sample) ** 2),
        tss=float(weights @ centered**2),
    )


def compute_sigma(optimum: JointOptimum) -> float:
    """Return the standard deviation of the outcome's error in a batch of one."""
    estimator = optimum.problem.estimator
    assert isinstance(estimator, SelectionEstimator)
    return float(estimator.compute_sigma(optimum)[0])


def is_separated(optimum: JointOptimum) -> bool:
    """Return whether the selection equation is a probit that predicts every row, and has no extra term."""
    probit = optimum.selection
    estimator = probit.problem.estimator
    if not isinstance(estimator, ProbitEstimator) or optimum.problem.extra is not None:
        return False
    return estimator.is_separated(probit.problem.sample, probit.params, probit.regularization)


def compute_mills_bias(errors: ErrorDecomposition, theta_index: int, sigma: float) -> float:
    """Return the allowance for shrinking theta towards zero. It is zero if the prior has another mean."""
    estimate = errors.estimate
    prior_mean = estimate.regularization.support.prior_mean[0, theta_index]
    if not estimate.problem.is_pooled or abs(prior_mean) >= 1e-9 * sigma:
        return 0.0
    return abs(float(errors.compute_prior_bias(theta_index)[0, theta_index]))


def has_exclusion(designs: Designs, sample: SelectionSample) -> bool:
    """Return whether some variable enters the selection equation and not the outcome equation."""
    outcome = designs["main"]
    selection = designs["selection"]
    outcome_count = len(outcome.names)
    has_formulas = outcome.formula is not None and selection.formula is not None
    if has_formulas or sample.is_selected.sum() <= outcome_count + 1:
        return not set(selection.regressor_variables) <= set(outcome.regressor_variables)
    columns = np.concatenate([sample.exog, sample.selection_exog], axis=2).compress(
        sample.is_selected, axis=1
    )
    factor = CrossProducts.from_rows(columns, np.zeros(columns.shape[:2]), np.ones(columns.shape[:2])).factor[
        0
    ]
    factor = factor / np.maximum(np.linalg.norm(factor, axis=0), 1e-300)
    outcome_rank = np.linalg.matrix_rank(factor[:, :outcome_count], _RANK_TOLERANCE)
    return bool(np.linalg.matrix_rank(factor, _RANK_TOLERANCE) > outcome_rank)


def compute_mills_score(sample: SelectionSample, response: Response) -> float:
    """Return the robust t ratio with which the Mills ratio, net of the regressors, explains the residuals.

    The control function makes it zero, and needs no normal outcome for that. At the likelihood's estimate
    its variance is at most one if the outcome is normal, so it serves as a conservative Hausman test.
    """
    is_selected = sample.is_selected
    exog = sample.exog[:, is_selected]
    weights = sample.total_weights[0, is_selected]
    mills = response.evaluate_link(sample.selection_exog[0, is_selected])[0]
    if weights.sum() == 0:
        return 0.0
    loss = CrossProducts.from_rows(exog, mills[None], weights[None]).quadratic_loss
    net_mills = mills - exog[0] @ matvec(compute_pseudo_inverse(loss.factor), loss.target)[0]
    if weights @ net_mills**2 <= _RANK_TOLERANCE**2 * (weights @ mills**2):
        return 0.0
    residuals = response.compute_residuals(sample)
    if weights @ residuals**2 <= _EXACT_FIT_TOLERANCE**2 * (weights @ sample.endog[0, is_selected] ** 2):
        return 0.0
    scores = net_mills * residuals
    variance = (weights * sample.unit_weights[0, is_selected]) @ scores**2
    return float(weights @ scores / np.sqrt(variance + 1e-300))


def compute_unselected_multipliers(
    supports: LatentSupports, sample: SelectionSample, selection_params: Array
) -> Array:
    """Return the natural parameter of e2 in each unselected row. That of z* is its negative."""
    errors = supports.build_difference()
    slack = supports.bound - sample.selection_exog[0, ~sample.is_selected] @ selection_params
    return np.minimum(solve_natural_params(errors, np.minimum(slack, errors.center))[0][0], 0.0)


def compute_latent_diagnostics(
    supports: LatentSupports, sample: SelectionSample, selection_params: Array
) -> LatentDiagnostics:
    """Return the diagnostics of the unselected rows of a batch of one."""
    multipliers = compute_unselected_multipliers(supports, sample, selection_params)[None]
    weights = sample.total_weights[:, ~sample.is_selected]
    latent_entropy = compute_noise_entropy(
        build_uniform_support(supports.latent_points), -multipliers, weights
    )
    error_entropy = compute_noise_entropy(build_uniform_support(supports.error_points), multipliers, weights)
    return LatentDiagnostics(
        latent_points=supports.latent_points[0],
        error_points=supports.error_points[0],
        latent_entropy=float(latent_entropy[0]),
        noise_entropy=float(error_entropy[0]),
    )
