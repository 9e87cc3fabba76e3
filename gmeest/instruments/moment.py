"""Golan's (2008) estimator: every row keeps an error on a support, and Z'(y - X beta - e) = 0.

With multipliers lambda, row i's error has the natural parameter z_i'lambda. Newton's method updates beta and
lambda together. Each step takes the errors to first order, which leaves a Gaussian row for each instrument.

The minimizer of smooth losses does not apply. As a function of beta alone, the loss is infinite wherever the
error support cannot satisfy the moments, and no start of finite loss is known. These steps need none.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.information import compute_divergence
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.rank import EIGENVALUE_TOLERANCE
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.solvers.feasibility import find_restriction_conflict
from gmeest.entropy.support import Support
from gmeest.errors import GMEError, InfeasibleError
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.problem import Problem
from gmeest.estimation.quadratic import (
    BlockStatistics,
    QuadraticOptimum,
    QuadraticProblem,
    add_refit,
    build_pilot,
    compute_row_weights,
)
from gmeest.instruments.fuller import FullerEstimator, get_criterion
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.selection import PilotFit

_MAX_ITERATIONS = 100
# The limit on a step in an error's natural parameter, times its support's standard deviation.
_MAX_STEP_SIZE = 3.0


@dataclass(frozen=True, eq=False)
class MomentOptimum(QuadraticOptimum):
    """An optimum whose program is that of the last Newton step.

    Attributes
    ----------
    error_multipliers, row_weights : ndarray, (batch_size, row_count)
    sample_loss : QuadraticLoss
        The sample's part of the program's loss.
    whitened_instruments : ndarray, (batch_size, row_count, instrument_count)
        The gradient is minus ``sample_loss.factor`` times their weighted products with the errors.
    mean_curvature : ndarray, (batch_size,)
        One over the mean variance of the errors' posteriors.
    """

    error_multipliers: Array
    row_weights: Array
    sample_loss: QuadraticLoss
    whitened_instruments: Array
    mean_curvature: Array

    def compute_objective(self) -> Array:
        divergences = compute_divergence(self.regularization.get_errors().support, self.error_multipliers)
        error_entropy = np.vecdot(self.row_weights, divergences)
        return super().compute_objective() - self.sample_loss.compute_value(self.params) + error_entropy

    def get_error_multipliers(self) -> tuple[Array, Array]:
        return self.error_multipliers, self.row_weights

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        return find_restriction_conflict(self.program) or InfeasibleError(
            "No coefficients and errors within their supports satisfy the instruments' moments. Widen "
            "error_support, or the coefficients' supports."
        )


@dataclass(frozen=True, eq=False)
class MomentEstimator(FullerEstimator):
    """``error_support`` is on [-1, 1] if ``is_three_sigma``, and that rule then scales it."""

    error_support: Support
    is_three_sigma: bool

    def can_pool(self, problem: Problem) -> bool:
        """Return False: no summary of the earlier rows gives the fit to all rows."""
        return False

    def fit_pilot(self, problem: QuadraticProblem) -> PilotFit:
        """Return Fuller's pilot, with priors that offset the errors' weight so as to shrink as it does."""
        criterion = self.build_criterion(problem, None)
        error_support = self._scale_error_support(problem.statistics)
        variance_factor = error_support.variance / criterion.noise_variance
        pilot = build_pilot(problem, criterion, criterion.fit_ridge(variance_factor))
        pilot = replace(pilot, errors=ErrorTerm(error_support))
        return add_refit(pilot, criterion.loss.scale_by(1 / variance_factor))

    def _scale_error_support(self, statistics: BlockStatistics) -> Support:
        if not self.is_three_sigma:
            return self.error_support
        outcome = statistics.moments.factor[:, :, -1]
        total_squares = np.vecdot(outcome, outcome) * statistics.weight_scale
        if not total_squares.any():
            raise GMEError("error_support='three_sigma' has no width, as the outcome is constant.")
        outcome_sd = np.sqrt(total_squares / np.maximum(statistics.moments.row_count - 1, 1))
        return self.error_support.shift_and_scale(0.0, 3 * outcome_sd[:, None])

    def solve(
        self,
        problem: QuadraticProblem,
        regularization: Regularization,
        method: str = "dual",
        start: Any = None,
    ) -> MomentOptimum:
        criterion = start or self.build_criterion(problem, regularization)
        sample = problem.sample
        support = regularization.get_errors().support
        solve_program = get_solver(method, problem.spec.convex)
        instruments = sample.stack_blocks() @ criterion.instrument_basis
        weights = sample.total_weights * problem.statistics.weight_scale[:, None]
        weighted_instruments = instruments.mT * weights[:, None]
        jacobian = weighted_instruments @ sample.exog
        tolerance = 1e-9 if method == "dual" and not problem.spec.convex else 1e-4
        tolerance += (
            1e-13 * np.abs(sample.endog).max(axis=1) / support.standard_deviation[:, 0]
        )  # rounding error

        multipliers = np.zeros(weights.shape)
        for _ in range(_MAX_ITERATIONS):
            mean, variance = _compute_error_moments(support, multipliers)
            whitening = _compute_whitening(weighted_instruments * variance[:, None] @ instruments)
            working_response = sample.endog - mean + variance * multipliers
            sample_loss = QuadraticLoss(
                whitening @ jacobian, matvec(whitening @ weighted_instruments, working_response)
            )
            program = regularization.build_program(sample_loss + problem.get_extra_loss())
            solution = solve_program(program)
            step = matvec(instruments, matvec(whitening.mT, sample_loss.compute_residuals(solution.params)))
            step = step - multipliers
            step_size = np.abs(step * support.standard_deviation * (weights > 0)).max(axis=1)
            damping = np.maximum(step_size / _MAX_STEP_SIZE, 1.0)
            multipliers = multipliers + np.nan_to_num(step / damping[:, None])
            if ((step_size < tolerance) | ~solution.converged).all():
                break
        return MomentOptimum(
            problem=problem,
            regularization=regularization,
            program=program,
            solution=replace(solution, converged=solution.converged & (step_size < tolerance)),
            criterion=criterion,
            error_multipliers=multipliers,
            row_weights=weights,
            sample_loss=sample_loss,
            whitened_instruments=instruments @ whitening.mT,
            mean_curvature=weights.sum(axis=1) / np.maximum(np.vecdot(weights, variance), 1e-300),
        )

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        assert isinstance(optimum, MomentOptimum) and optimum.program.quadratic_loss is not None
        problem = optimum.problem
        statistics = problem.statistics
        df_model = get_criterion(optimum).df_model
        factor = statistics.data_factor
        residuals = factor[:, :, -1] - matvec(factor[:, :, : problem.param_count], optimum.params)
        noise_variance = np.vecdot(residuals, residuals) / np.maximum(
            statistics.net_row_count - df_model, 1.0
        )
        dispersion = noise_variance * optimum.mean_curvature
        hessian_factor = optimum.program.quadratic_loss.factor
        return SandwichParts(
            hessian_factor=hessian_factor,
            hessian_inverse=optimum.regularization.invert_hessian(hessian_factor),
            nobs=statistics.nobs,
            df_resid=np.maximum(statistics.net_nobs - df_model, 0.0),
            dispersion=dispersion,
            score_factor=None if problem.is_pooled else optimum.sample_loss.scale_by(dispersion).factor,
            omits_extra_scores=not problem.is_pooled,
        )

    def compute_deletion_scores(self, optimum: Optimum) -> Scores:
        """Row i enters the gradient X'Z lambda directly, and through lambda by the error in its moments."""
        assert isinstance(optimum, MomentOptimum)
        scores = self.compute_scores(optimum)
        weights = compute_row_weights(optimum.problem)
        multipliers = optimum.error_multipliers
        errors = _compute_error_moments(optimum.regularization.get_errors().support, multipliers)[0]
        direct = optimum.problem.sample.exog[0] * multipliers[0, :, None] - scores.exog * errors[0, :, None]
        return Scores(
            scores.exog * scores.multipliers[:, None] + weights[:, None] * direct, np.ones(len(weights))
        )

    def compute_scores(self, optimum: Optimum) -> Scores:
        assert isinstance(optimum, MomentOptimum)
        sample = optimum.problem.sample
        residuals = sample.endog[0] - sample.exog[0] @ optimum.params[0]
        return Scores(
            optimum.whitened_instruments[0] @ optimum.sample_loss.factor[0],
            compute_row_weights(optimum.problem) * residuals,
        )


def _compute_error_moments(support: Support, multipliers: Array) -> tuple[Array, Array]:
    """Return the mean and the variance of each error's posterior. The variance is never zero."""
    probabilities = support.compute_probabilities(multipliers)
    mean = np.vecdot(probabilities, support.points)
    variance = np.vecdot(probabilities, (support.points - mean[:, :, None]) ** 2)
    return mean, variance + 1e-12 * support.variance


def _compute_whitening(covariance: Array) -> Array:
    """Return W such that W'W is the pseudo-inverse of each ``covariance``."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    is_nonzero = eigenvalues > EIGENVALUE_TOLERANCE * eigenvalues[:, -1:]
    return eigenvectors.mT / np.sqrt(np.where(is_nonzero, eigenvalues, np.inf))[:, :, None]
