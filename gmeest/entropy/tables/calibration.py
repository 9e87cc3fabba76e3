"""The level and the dispersion rho of a table's prior, chosen from its totals."""

from typing import NamedTuple

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.tables.newton import MAX_DIRECT_TOTALS, compute_gram
from gmeest.entropy.tables.problem import BalancingProblem
from gmeest.entropy.tables.variance import estimate_dispersion
from gmeest.errors import GMEError

_LEVEL_TOLERANCE = 0.1
# Totals over a smaller fraction of the prior's magnitude say nothing of the level of its other cells.
_MIN_COVERED_FRACTION = 0.05
_MIN_MEAN_CELL_CV = 0.2
# A total far above a tiny prior is met to about this many sd.
_MAX_ERROR_SCORE = 2.0


class ImpliedLevel(NamedTuple):
    """The ratio of the totals to the prior's, and its standard error from the totals' errors."""

    ratio: float
    standard_error: float


def calibrate_prior(problem: BalancingProblem, scale_prior: bool | None = None) -> BalancingProblem:
    """Return the problem with the prior's level and, unless the user has given it, rho."""
    row_sums = problem.grid.sum_margin(problem.prior, (0,))
    level = 1.0 if scale_prior is False else _choose_level(problem, row_sums.sum(), bool(scale_prior))
    if problem.dispersion is not None:
        dispersion = problem.dispersion if level == 1 else problem.dispersion * level
    elif problem.targets.is_noisy.any():
        dispersion = _choose_dispersion(problem, level)
    else:
        dispersion = 1.0  # a constant rho does not affect the solution
    return problem.calibrate(level, dispersion, row_sums)


def compute_grand_totals(problem: BalancingProblem) -> tuple[Array, Array, float]:
    """Return each complete margin's sum, its variance, and the precision-weighted mean of the sums."""
    targets = problem.targets
    values = np.where(targets.is_known & ~targets.is_inequality, targets.values, 0.0)
    grand_totals = np.array([values[total_slice].sum() for total_slice in problem.complete_margins])
    variances = np.array([targets.variance[total_slice].sum() for total_slice in problem.complete_margins])
    weights = 1 / variances if variances.all() else variances == 0
    return grand_totals, variances, grand_totals @ weights / weights.sum()


def compute_mean_cell(problem: BalancingProblem) -> float:
    """Return the mean magnitude of the unscaled prior's nonzero cells."""
    return float(np.linalg.norm(problem.prior, 1)) / max(int(np.count_nonzero(problem.prior)), 1) or 1.0


def _choose_level(problem: BalancingProblem, prior_sum: float, always_scale: bool) -> float:
    implied = _estimate_level(problem, prior_sum, 0.0 if always_scale else _MIN_COVERED_FRACTION)
    if always_scale or (problem.complete_margins and problem.dispersion is None):
        return implied.ratio
    if problem.complete_margins:
        # With prior_sd, the level changes only by more than the stated variances can explain.
        magnitudes = np.abs(problem.prior)
        prior_error = float(np.sum(problem.dispersion * magnitudes)) ** 0.5 / (float(magnitudes.sum()) or 1.0)
        is_explained = abs(implied.ratio - 1) <= 3 * np.hypot(implied.standard_error, prior_error)
        return 1.0 if is_explained else implied.ratio
    if abs(implied.ratio - 1) > _LEVEL_TOLERANCE + 2 * implied.standard_error:
        raise GMEError(
            f"The totals are {implied.ratio:.3g} times their values in the prior, and do not determine the "
            "grand total. Pass scale_prior=True if the other cells changed in the same proportion, as by "
            "growth or a change of units, or scale_prior=False if they stayed at the prior's level."
        )
    return 1.0


def _estimate_level(problem: BalancingProblem, prior_sum: float, min_covered_fraction: float) -> ImpliedLevel:
    """Compare the grand totals or, if those are unknown or largely cancel, the totals' magnitudes."""
    prior_magnitude = np.linalg.norm(problem.prior, 1) if problem.has_negative_cells else prior_sum
    if problem.complete_margins and abs(prior_sum) > 0.5 * prior_magnitude:
        _, variances, grand_total = compute_grand_totals(problem)
        if grand_total / prior_sum > 0:
            return ImpliedLevel(float(grand_total / prior_sum), np.sqrt(variances.min()) / abs(prior_sum))
    targets = problem.targets
    prior_totals = problem.compute_totals(problem.prior)
    is_used = ~targets.is_inequality & (targets.values * prior_totals > 0)
    covered_magnitude = np.abs(prior_totals[is_used]).sum()
    if problem.complete_margins:
        min_covered_fraction = 1e-12
    if covered_magnitude <= min_covered_fraction * prior_magnitude:
        return ImpliedLevel(1.0, 0.0)
    return ImpliedLevel(
        float(np.abs(targets.values[is_used]).sum() / covered_magnitude),
        np.sqrt(targets.variance[is_used].sum()) / covered_magnitude,
    )


def _choose_dispersion(problem: BalancingProblem, level: float) -> float:
    """Return the maximum likelihood estimate of rho, subject to two lower limits."""
    targets = problem.targets.select(~problem.targets.is_inequality)
    magnitudes = np.abs(problem.prior)
    prior_totals = level * problem.compute_totals(problem.prior)
    prior_variances = level * problem.compute_totals(magnitudes, power=2)
    if targets.is_known.sum() <= MAX_DIRECT_TOTALS and problem.grid.size <= 1_000_000:
        covariance = level * compute_gram(problem.build_program().matrix[targets.is_known], magnitudes)
    else:
        covariance = prior_variances[targets.is_known]

    # A total whose error is z sd has the multiplier z / sd, which scales its cells by exp(rho z / sd). The
    # normal likelihood misjudges that where the cells must more than double.
    is_used = targets.is_noisy & (prior_variances > 0)
    sd = np.sqrt(targets.variance[is_used])
    gross_totals = level * problem.compute_totals(magnitudes, power=1)[is_used]
    excess = np.maximum(np.abs(targets.values - prior_totals)[is_used] - _MAX_ERROR_SCORE * sd, 0.0)
    excess[excess < gross_totals] = 0.0
    mean_coefficients = prior_variances[is_used] / gross_totals
    required = np.log1p(excess / gross_totals) * sd / _MAX_ERROR_SCORE / mean_coefficients
    min_dispersion = required.max(initial=_MIN_MEAN_CELL_CV**2 * level * compute_mean_cell(problem))
    return estimate_dispersion(targets, prior_totals, covariance, min_dispersion)
