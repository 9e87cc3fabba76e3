"""The published estimator: the linear form on the stacked rows, with an error support for each equation.

The estimate ignores the correlation between equations, but its covariance allows for it.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.estimator import Capabilities, Estimator
from gmeest.estimation.linear import LinearEstimator, LinearOptimum, LinearProblem
from gmeest.estimation.linear_summaries import LinearSample, LinearStatistics, LinearSummary
from gmeest.estimation.problem import Problem
from gmeest.estimation.quadratic import BlockStatistics, add_refit, build_pilot, compute_sample_factor
from gmeest.estimation.summaries import add_moment_columns
from gmeest.supports.error_support import ErrorSpec
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.selection import PilotFit
from gmeest.systems.gls import GLSCriterion
from gmeest.systems.layout import SystemSample

_LINEAR_ESTIMATOR = LinearEstimator(ErrorSpec(rule=None, support=None, noise_weight=0.5))


@dataclass(frozen=True, eq=False)
class StackedSummary:
    """The linear form's records of the stacked rows, and their ``error_points``, (1, G, point_count)."""

    linear_summary: LinearSummary
    linear_statistics: LinearStatistics
    error_points: Array

    def add_columns(self, indices: Array, param_count: int) -> Self:
        """Return the summary on ``param_count`` coefficients, with its own at ``indices``."""
        moments = add_moment_columns(self.linear_statistics.moments, indices, param_count)
        return replace(
            self,
            linear_summary=self.linear_summary.add_columns(indices, param_count),
            linear_statistics=replace(self.linear_statistics, moments=moments),
        )

    def recenter(self, params: Array) -> Self:
        """Return this object, since its loss is quadratic."""
        return self


StackedProblem: TypeAlias = Problem[SystemSample, BlockStatistics, StackedSummary]


@dataclass(frozen=True, eq=False)
class StackedOptimum(Optimum[StackedProblem, Array]):
    """An optimum of a system, whose program is that of ``linear_problem``."""

    linear_problem: LinearProblem


@dataclass(frozen=True, eq=False)
class StackedEstimator(Estimator):
    """The regressions of a `SystemSample`. `Regularization.nuisance` holds each equation's error points.

    Attributes
    ----------
    error_support : Support
        That of each equation.
    is_three_sigma : ndarray, (G,)
        True where that support is on [-1, 1], and the rule scales it.
    """

    error_support: Support
    is_three_sigma: Array

    capabilities: ClassVar = Capabilities(is_batched=False)

    def can_pool(self, problem: Problem) -> bool:
        """Return False under the rule, which would give the pooled rows other error supports."""
        return not self.is_three_sigma.any()

    def compute_statistics(self, problem: StackedProblem) -> BlockStatistics:
        return BlockStatistics.from_sample(problem.sample)

    def fit_pilot(self, problem: StackedProblem) -> PilotFit:
        """Return the default's pilot, with priors that offset the errors' weight to shrink as it does."""
        layout = problem.sample.layout
        statistics = problem.statistics
        points = self._select_error_points(problem)
        variances = replace(self.error_support, points=points).variance
        criterion = GLSCriterion(problem)
        ridge = criterion.fit_ridge()
        variance_factor = variances[:, layout.equation_indices] / criterion.noise_variance
        ridge = replace(ridge, prior_sd=ridge.prior_sd * np.sqrt(variance_factor))
        pilot = replace(
            build_pilot(problem, criterion, ridge),
            errors=ErrorTerm(self._repeat_error_support(points, len(problem.sample))),
            mean_weight=1 / statistics.weight_scale,
            nuisance=points,
        )
        whitening = np.eye(layout.equation_count) / np.sqrt(variances)[:, None]
        return add_refit(pilot, layout.build_loss(statistics.data_factor, whitening))

    def _select_error_points(self, problem: StackedProblem) -> Array:
        """Return each equation's error points. An extra term fixes them, as its loss is in their units."""
        if problem.extra is not None:
            return problem.extra.summary.error_points
        statistics = problem.statistics
        outcomes = statistics.data_factor[:, 1:, -len(self.is_three_sigma) :].mT
        df = np.maximum(statistics.moments.row_count - 1, 1.0)
        outcome_sd = np.sqrt(np.vecdot(outcomes, outcomes) / df[:, None])
        if not outcome_sd[:, self.is_three_sigma].all():
            raise GMEError(
                "error_support='three_sigma' has no width, as an outcome is constant. Give it in numbers."
            )
        return self.error_support.points * np.where(self.is_three_sigma, 3 * outcome_sd, 1.0)[:, :, None]

    def _repeat_error_support(self, points: Array, row_count: int) -> Support:
        """Return the support of each stacked row."""
        repeats = (1, row_count, 1)
        return Support(np.tile(points, repeats), np.tile(self.error_support.prior, repeats))

    def adapt_regularization(self, regularization: Regularization, sample: SystemSample) -> Regularization:
        support = self._repeat_error_support(regularization.nuisance, len(sample))
        return replace(regularization, errors=replace(regularization.get_errors(), support=support))

    def _stack_problem(self, problem: StackedProblem, points: Array) -> LinearProblem:
        """Return the linear problem, in which the G equations of each row are consecutive rows."""
        sample = problem.sample
        layout = sample.layout
        equation_count = layout.equation_count
        param_count = problem.param_count
        exog = np.zeros((*sample.exog.shape[:2], equation_count, param_count))
        exog[:, :, layout.equation_indices, np.arange(param_count)] = sample.exog[:, :, layout.column_indices]
        errors = self._repeat_error_support(points, len(sample))
        stacked = LinearSample(
            endog=sample.endog.reshape(len(sample.endog), -1),
            exog=exog.reshape(len(exog), -1, param_count),
            frequencies=sample.frequencies.repeat(equation_count, axis=1),
            weights=None if sample.weights is None else sample.weights.repeat(equation_count, axis=1),
            error_points=errors.points,
            error_prior=errors.weights,
        )
        extra: Any = problem.extra
        if extra is not None:
            extra = replace(
                extra, summary=extra.summary.linear_summary, statistics=extra.summary.linear_statistics
            )
        return Problem(_LINEAR_ESTIMATOR, stacked, problem.spec, extra, problem.inherited_prior)

    def solve(
        self, problem: StackedProblem, regularization: Regularization, method: str = "dual", start: Any = None
    ) -> StackedOptimum:
        linear_problem = self._stack_problem(problem, regularization.nuisance)
        optimum = _LINEAR_ESTIMATOR.solve(linear_problem, regularization, method)
        return StackedOptimum(problem, regularization, optimum.program, optimum.solution, linear_problem)

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        """Return the linear form's Hessian, with scores that are correlated across equations."""
        problem = optimum.problem
        layout = problem.sample.layout
        sandwich = _LINEAR_ESTIMATOR.compute_sandwich(_to_linear(optimum))
        nobs = problem.statistics.nobs
        df_resid = sandwich.df_resid / layout.equation_count
        score_factor = sandwich.score_factor
        if df_resid[0] >= 1:
            multipliers = optimum.solution.error_natural_params * np.sqrt(optimum.program.row_weight)
            covariance_factor = compress_rows(multipliers.reshape(1, -1, layout.equation_count))
            covariance_factor = covariance_factor * np.sqrt(
                nobs / df_resid / np.maximum(problem.sample.nobs, 1.0)
            )
            score_factor = layout.build_loss(compute_sample_factor(problem), covariance_factor).factor
        return replace(
            sandwich,
            nobs=nobs,
            df_resid=df_resid,
            score_factor=score_factor,
            omits_extra_scores=score_factor is not None,
            noise_variance=1.0,
        )

    def compute_scores(self, optimum: Optimum) -> Scores:
        """Return the sums of the scores over the equations of each row."""
        scores = _LINEAR_ESTIMATOR.compute_scores(_to_linear(optimum))
        row_count = len(optimum.problem.sample)
        products = (scores.exog * scores.multipliers[:, None]).reshape(
            row_count, len(self.is_three_sigma), -1
        )
        return Scores(products.sum(axis=1), np.ones(row_count), hessian_factor=scores.hessian_factor)

    def summarize_loss(self, optimum: Optimum) -> StackedSummary:
        linear_optimum = _to_linear(optimum)
        return StackedSummary(
            _LINEAR_ESTIMATOR.summarize_loss(linear_optimum),
            linear_optimum.problem.statistics,
            optimum.regularization.nuisance,
        )

    def compute_index_factor(self, optimum: Optimum) -> Array | None:
        return _LINEAR_ESTIMATOR.compute_index_factor(_to_linear(optimum))

    def get_summary_order(self, problem: StackedProblem) -> int:
        """That of the linear form."""
        return 3


def _to_linear(optimum: Optimum) -> LinearOptimum:
    """Return a `StackedOptimum` as an optimum of its linear problem."""
    assert isinstance(optimum, StackedOptimum)
    regularization: Regularization[Any] = optimum.regularization
    return Optimum(optimum.linear_problem, regularization, optimum.program, optimum.solution)
