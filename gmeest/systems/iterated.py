"""Iterated feasible GLS as the loss, whose minimum is the estimate of maximum likelihood under normal errors.

Restricted GLS and Sigma = E'E / nu alternate until Sigma stops changing (Oberhofer and Kmenta 1974). Sigma is
not shrunk, and has one divisor for all equations, so the loss does not depend on which linear combinations of
the equations are written down. In a demand system, any one share equation may be left out (Barten 1969).
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.support import take_batch
from gmeest.errors import ConvergenceError, GMEError
from gmeest.estimation.estimate import Scores
from gmeest.estimation.quadratic import Criterion, QuadraticOptimum, QuadraticProblem
from gmeest.supports.regularization import Regularization
from gmeest.systems.gls import GLSCriterion, GLSEstimator, fit_restricted_least_squares

_MAX_ITERATIONS = 2000
# On the change in Sigma, relative to Sigma.
_TOLERANCE = 1e-8
# Sigma counts as singular once it falls below this fraction of its two-step estimate in some direction.
_MIN_VARIANCE_FRACTION = 1e-8


class IteratedGLSCriterion(GLSCriterion):
    """``is_singular`` and ``is_converged``, of shape (batch_size,), tell how the iterations ended."""

    is_singular: Array
    is_converged: Array

    def _refine_covariance(self, sigma: Array, whitening: Array, df_resid: Array) -> tuple[Array, Array]:
        self.is_singular = np.zeros(len(sigma), dtype=bool)
        self.is_converged = np.zeros(len(sigma), dtype=bool)
        first_whitening = whitening.copy()
        active = np.arange(len(sigma))
        for iteration in range(_MAX_ITERATIONS):
            data_factor = self._data_factor[active]
            contrasts = take_batch(self._contrasts, active)
            loss = self._layout.build_loss(data_factor, whitening[active])
            params = fit_restricted_least_squares(loss, self._spec.restrictions)[0]
            residuals = self._layout.compute_residuals(data_factor, params) @ contrasts
            trial_sigma = residuals.mT @ residuals / df_resid[active, None, None]
            covariance = self._add_rounding_error(trial_sigma, active)
            relative = first_whitening[active] @ covariance @ first_whitening[active].mT
            is_regular = np.linalg.eigvalsh(relative)[:, 0] > _MIN_VARIANCE_FRACTION
            metric = whitening[active] @ contrasts
            change = np.abs(metric @ (trial_sigma - sigma[active]) @ metric.mT).max(axis=(1, 2))
            self.is_singular[active] = ~is_regular
            # The first whitening is that of the shrunken Sigma, so the first change does not count.
            self.is_converged[active] = is_regular & (change < _TOLERANCE) & (iteration > 0)
            sigma[active[is_regular]] = trial_sigma[is_regular]
            whitening[active[is_regular]] = np.linalg.inv(np.linalg.cholesky(covariance[is_regular]))
            active = active[is_regular & ~self.is_converged[active]]
            if not len(active):
                break
        return sigma, whitening

    def compute_deletion_scores(self, columns: Array, weights: Array, params: Array) -> Scores:
        """Sigma follows the estimates themselves."""
        influence, jacobian = self._differentiate_through_sigma(columns, params, params)
        return Scores(influence, weights, cross_jacobian=jacobian[None])


@dataclass(frozen=True, eq=False)
class IteratedOptimum(QuadraticOptimum):
    """An optimum that may have failed in the iterations on Sigma."""

    criterion: IteratedGLSCriterion

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        if self.criterion.is_singular[0]:
            return ConvergenceError(
                "With iterate=True the errors' covariance becomes singular, so the likelihood has no "
                "maximum. There are too few rows for these equations and regressors, or a combination of "
                "the equations fits exactly. Use iterate=False, which shrinks the covariance."
            )
        if not self.criterion.is_converged[0]:
            return ConvergenceError(
                f"With iterate=True the errors' covariance did not converge in {_MAX_ITERATIONS:,} "
                "iterations. Use iterate=False."
            )
        return super().diagnose_failure(row_labels)


@dataclass(frozen=True, eq=False)
class IteratedGLSEstimator(GLSEstimator):
    """`GLSEstimator` with ``iterate=True``. A problem fails if its Sigma does not converge."""

    def build_criterion(
        self, problem: QuadraticProblem, regularization: Regularization | None
    ) -> IteratedGLSCriterion:
        return IteratedGLSCriterion(problem, None if regularization is None else regularization.nuisance)

    def solve(
        self,
        problem: QuadraticProblem,
        regularization: Regularization,
        method: str = "dual",
        start: Criterion | None = None,
    ) -> IteratedOptimum:
        optimum = super().solve(problem, regularization, method, start)
        assert isinstance(optimum.criterion, IteratedGLSCriterion)
        converged = optimum.solution.converged & optimum.criterion.is_converged
        optimum = replace(optimum, solution=replace(optimum.solution, converged=converged))
        return IteratedOptimum(**vars(optimum))
