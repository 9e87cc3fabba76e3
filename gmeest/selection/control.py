"""The control-function estimator: a probit, then the outcome on its regressors and the Mills ratio m.

A summary of the outcome's rows must move their m when the probit's g moves. To first order about g_t,
m(g) = m + delta z'g_t - delta z'g. So the summary is kept on the *linearized* columns
[x, m + delta z'g_t, -delta z], whose coefficients are (beta, theta, theta g).
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import compress_rows, compute_gram_factor, matvec
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.estimation.estimate import BOUND_MARGIN, Optimum, SandwichParts, Scores
from gmeest.estimation.linear import LinearEstimator, LinearProblem
from gmeest.estimation.linear_summaries import LinearSample, LinearStatistics, LinearSummary
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.estimation.problem import ExtraTerm, Problem
from gmeest.estimation.summaries import add_loss_columns, add_moment_columns
from gmeest.selection.equations import RowSubset, join_diagonally, split_equations, split_indices
from gmeest.selection.estimator import JointOptimum, SelectionEstimator, join_sandwiches, summarize_equation
from gmeest.selection.probit import ProbitEstimator
from gmeest.supports.pilot import Pilot
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit

_MILLS_PENALTY_WEIGHT = 2.0
# What is shrunk from a slope passes to theta, so priors are this many times as wide as a regression's.
OUTCOME_PRIOR_WIDTH_FACTOR = 4.0


@dataclass(frozen=True, eq=False, kw_only=True)
class ControlledSample(LinearSample):
    """The selected rows, with m as the last regressor."""

    selection_exog: Array
    delta: Array  # -dm / d(z'g)

    def linearize_columns(self, selection_params: Array) -> Array:
        """Return the linearized columns about ``selection_params``."""
        columns = stack_rows(self.exog.mT, -(self.delta[:, :, None] * self.selection_exog).mT).mT
        columns[:, :, self.exog.shape[2] - 1] += self.delta * matvec(self.selection_exog, selection_params)
        return np.ascontiguousarray(columns)


@dataclass(frozen=True, eq=False)
class ControlSummary:
    """The summary of both steps.

    Attributes
    ----------
    outcome : ExtraTerm
        The linear form's summary and statistics on the linearized columns.
    selection : ExtraTerm
        The probit's.
    delta_sum : ndarray, (batch_size,)
        The weighted sum of delta over the selected rows.
    complement_loss : QuadraticLoss
        The linearized columns under the weights times 1 - delta, with a zero target.
    """

    outcome: ExtraTerm[LinearStatistics, LinearSummary]
    selection: ExtraTerm
    delta_sum: Array
    complement_loss: QuadraticLoss

    @property
    def selection_count(self) -> int:
        """The number of selection coefficients."""
        return self.selection.summary.loss.factor.shape[2]

    def add_columns(self, indices: Array, param_count: int) -> Self:
        """Return the summary on ``param_count`` coefficients, with its own at ``indices``."""
        statistics = self.outcome.statistics
        selection_columns = split_indices(indices, param_count, self.selection_count)[1]
        return replace(
            self,
            outcome=ExtraTerm(
                self.outcome.summary.add_columns(indices, param_count),
                replace(statistics, moments=add_moment_columns(statistics.moments, indices, param_count)),
            ),
            selection=replace(self.selection, summary=self.selection.summary.add_columns(*selection_columns)),
            complement_loss=add_loss_columns(self.complement_loss, indices, param_count),
        )

    def recenter(self, params: Array) -> Self:
        """Return the summary with the probit's loss expanded about ``params``."""
        summary = self.selection.summary.recenter(params[:, -self.selection_count :])
        return (
            self
            if summary is self.selection.summary
            else replace(self, selection=replace(self.selection, summary=summary))
        )

    def evaluate_outcome(self, selection_params: Array) -> ExtraTerm[LinearStatistics, LinearSummary]:
        """Return the outcome's term on the columns [x, m], with m moved to ``selection_params``."""
        summary = self.outcome.summary
        statistics = self.outcome.statistics
        outcome_count = summary.loss.factor.shape[2] - self.selection_count
        moments = replace(
            statistics.moments,
            mean=evaluate_columns(statistics.moments.mean[:, None], outcome_count, selection_params)[:, 0],
            factor=evaluate_columns(statistics.moments.factor, outcome_count, selection_params),
        )
        loss = QuadraticLoss.from_matrix(
            evaluate_columns(summary.loss.matrix, outcome_count, selection_params)
        )
        return ExtraTerm(replace(summary, loss=loss), replace(statistics, moments=moments))


def evaluate_columns(matrix: Array, outcome_count: int, selection_params: Array) -> Array:
    """Convert rows on the linearized columns, and perhaps y, to rows on the ``outcome_count`` of [x, m]."""
    slope_columns = slice(outcome_count, outcome_count + selection_params.shape[1])
    evaluated = np.delete(matrix, slope_columns, axis=2) + np.zeros((len(selection_params), 1, 1))
    evaluated[:, :, outcome_count - 1] += matvec(matrix[:, :, slope_columns], selection_params)
    return evaluated


@dataclass(frozen=True, eq=False)
class OutcomeEstimator(LinearEstimator):
    """The second step. Its last regressor is m, whose coefficient theta is rho sigma.

    Selection leaves the variance s^2 = sigma^2 - theta^2 delta, so |rho| <= 1 bounds theta by
    s / sqrt(1 - ``mean_delta``). That support is placed from the data, but counts as informative.
    """

    mean_delta: Array | float = 0.0

    def scale_pilot(self, problem: LinearProblem, ridge: Pilot, noise_variance: Array) -> PilotFit:
        spec = problem.spec
        moments = problem.statistics.moments
        regressor_count = problem.param_count - 1
        is_mills = np.arange(problem.param_count) == regressor_count
        errors = self.select_errors(problem, ridge.params, noise_variance)
        # Least squares without m leaves the larger s, and so some slack in the bound.
        ssr = compress_rows(np.delete(moments.quadratic_loss.matrix, regressor_count, axis=2))[:, -1, -1] ** 2
        df_resid = moments.row_count - regressor_count
        variance = np.maximum(np.where(df_resid >= 3, ssr / np.maximum(df_resid, 1), 0), noise_variance)
        bound = np.sqrt(variance / problem.statistics.mean_weight / (1 - self.mean_delta))[:, None]
        slope_sd = ridge.prior_sd * (1.0 if spec.empirical_bayes else OUTCOME_PRIOR_WIDTH_FACTOR)
        prior_sd = np.where(is_mills, bound * np.maximum(spec.support.standard_deviation, 1e-3), slope_sd)
        # The estimate of theta must not move its own bound. An inherited support is placed again when an
        # estimate passes 0.75 of its half-width, which this value does once the bound has grown by a fifth.
        nominal_theta = 0.0 if problem.is_pooled else 0.625 * bound
        return self.build_pilot(
            problem,
            ridge=replace(ridge, params=np.where(is_mills, nominal_theta, ridge.params), prior_sd=prior_sd),
            intercept_margin=np.maximum(errors.support.upper, -errors.support.lower)[:, 0],
            weight_factors=np.where(is_mills, _MILLS_PENALTY_WEIGHT, 1.0),
            is_informative=is_mills,
            errors=errors,
        )


@dataclass(frozen=True, eq=False)
class ControlFunctionEstimator(SelectionEstimator):
    """Heckman's two steps, each on supports. The coefficients are beta, theta and g."""

    def solve_separately(
        self, problem: Problem, method: str, regularization: Regularization | None
    ) -> JointOptimum:
        sample = problem.sample
        summary: ControlSummary | None = problem.extra_summary
        outcome_equation, selection_equation = split_equations(problem)

        probit = ProbitEstimator()
        probit_problem = selection_equation.build_problem(
            problem, probit, sample.to_selection_sample(), summary.selection if summary else None
        )
        selection = probit.optimize(
            probit_problem, "dual", selection_equation.select_regularization(regularization)
        )
        selection_params = selection.params
        if regularization is not None and regularization.nuisance.fixed_params is not None:
            selection_params = regularization.nuisance.fixed_params

        selected_rows = RowSubset.from_mask(sample.selected == 1)
        selected = selected_rows.build_outcome_sample(sample)
        selection_exog = selected_rows.gather(sample.selection_exog)
        mills, excess = compute_mills_ratio(matvec(selection_exog, selection_params))
        exog = np.empty((*mills.shape, selected.exog.shape[2] + 1))
        exog[:, :, :-1] = selected.exog
        exog[:, :, -1] = mills
        controlled = ControlledSample(
            **(vars(selected) | {"exog": exog}), selection_exog=selection_exog, delta=mills * excess
        )

        total_weight = controlled.total_weights.sum(axis=1)
        if summary is not None:
            total_weight = total_weight + summary.outcome.statistics.moments.total_weight
        mean_delta = _sum_delta(controlled, summary) / np.maximum(total_weight, 1e-300)
        estimator = OutcomeEstimator(self.error_spec, mean_delta=np.minimum(mean_delta, 1 - 1e-6))
        outcome_problem = outcome_equation.build_problem(
            problem, estimator, controlled, summary.evaluate_outcome(selection_params) if summary else None
        )
        outcome = estimator.optimize(
            outcome_problem, method, outcome_equation.select_regularization(regularization)
        )
        restrictions = (regularization or problem.spec).restrictions
        return JointOptimum.from_equations(problem, outcome, selection, selected_rows, restrictions)

    def compute_sigma(self, optimum: JointOptimum) -> Array:
        estimator = optimum.outcome.problem.estimator
        assert isinstance(estimator, OutcomeEstimator)
        theta = optimum.outcome.params[:, -1]
        return np.sqrt(np.maximum(optimum.residual_variance, 1e-300) + theta**2 * estimator.mean_delta)

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        assert isinstance(optimum, JointOptimum)
        problem = optimum.problem
        sample = optimum.outcome.problem.sample
        assert isinstance(sample, ControlledSample)
        outcome = optimum.outcome_sandwich
        theta = optimum.outcome.params[:, -1]
        residual_variance = np.maximum(optimum.residual_variance, 1e-300)
        curvature = np.ravel(outcome.score_scale) * optimum.mean_curvature

        # Row i's variance, sigma^2 - theta^2 delta_i, is (sigma^2 - theta^2) + theta^2 (1 - delta_i).
        total_variance = self.compute_sigma(optimum) ** 2
        shared_variance = np.minimum(theta**2, total_variance)
        complement_factor = compute_gram_factor(sample.exog, sample.total_weights * (1 - sample.delta))
        if problem.extra is not None and problem.is_pooled:
            extra_factor = problem.extra.summary.complement_loss.factor
            extra_factor = evaluate_columns(extra_factor, sample.exog.shape[2], optimum.selection.params)
            complement_factor = stack_rows(complement_factor, extra_factor)
        independent_scale = (total_variance - shared_variance) / residual_variance
        shared_scale = shared_variance / residual_variance * outcome.dispersion * curvature
        score_factor = stack_rows(
            outcome.get_score_factor() * np.sqrt(independent_scale)[:, None, None],
            complement_factor * np.sqrt(shared_scale)[:, None, None],
        )

        selection = optimum.selection.problem.estimator.compute_sandwich(optimum.selection)
        sandwich = join_sandwiches(optimum, replace(outcome, score_factor=score_factor), selection)
        outcome_equation, selection_equation = split_equations(problem)
        cross_jacobian = np.zeros((len(theta), problem.param_count, problem.param_count))
        cross_block = (theta * curvature)[:, None, None] * _compute_mills_sensitivity(optimum, sample)
        cross_jacobian[:, outcome_equation.columns, selection_equation.columns] = cross_block
        # The automatic support of theta is wide enough to need no margin.
        bound_margin = np.where(problem.spec.is_automatic, 0.0, BOUND_MARGIN)
        return replace(sandwich, cross_jacobian=cross_jacobian, bound_margin=bound_margin)

    def compute_scores(self, optimum: Optimum) -> Scores:
        """A row has a multiplier in each equation, so ``exog`` holds the products."""
        assert isinstance(optimum, JointOptimum)
        sample = optimum.problem.sample
        regularization = optimum.regularization
        outcome_equation, selection_equation = split_equations(optimum.problem)
        indices = optimum.selected_rows.indices[0]
        row_weights = (sample.unit_weights * sample.selected)[0, indices] / regularization.mean_weight
        multipliers = (
            optimum.outcome.solution.error_natural_params[0]
            * regularization.get_errors().noise_ratio
            * row_weights
        )
        probit_scores = optimum.selection.problem.estimator.compute_scores(optimum.selection)
        scores = np.zeros((len(sample), optimum.problem.param_count))
        scores[indices, outcome_equation.columns] = optimum.outcome.program.exog[0] * multipliers[:, None]
        scores[:, selection_equation.columns] = probit_scores.exog * probit_scores.multipliers[:, None]
        return Scores(scores, np.ones(len(sample)))

    def compute_deletion_scores(self, optimum: Optimum) -> Scores:
        """A row has a leverage in each equation. Near one, its score alone understates its influence."""
        assert isinstance(optimum, JointOptimum)
        outcome, selection = (
            part.problem.estimator.compute_scores(part) for part in (optimum.outcome, optimum.selection)
        )
        assert outcome.row_curvature is not None and selection.row_curvature is not None
        rows = optimum.selected_rows
        outcome_exog = np.zeros((1, rows.row_count, outcome.exog.shape[1]))
        outcome_exog[0, rows.indices[0]] = outcome.exog
        exog = join_diagonally(outcome_exog, selection.exog[None])
        multipliers = np.append(rows.scatter(outcome.multipliers[None]), selection.multipliers)
        curvature = np.append(rows.scatter(outcome.row_curvature[None]), selection.row_curvature)
        hessian_factor = compute_gram_factor(exog, np.tile(optimum.problem.sample.frequencies, 2) * curvature)

        # g moves m both in the residuals and as a regressor. Under a restriction the latter term is O(N).
        sample = optimum.outcome.problem.sample
        assert isinstance(sample, ControlledSample)
        boundary = outcome.exog.shape[1]
        mills_slopes = (sample.frequencies * sample.delta)[0, :, None] * sample.selection_exog[0]
        cross_jacobian = np.zeros((1, exog.shape[2], exog.shape[2]))
        theta = optimum.outcome.params[0, -1]
        cross_jacobian[0, :boundary, boundary:] = (
            theta * (outcome.exog.T * outcome.row_curvature) @ mills_slopes
        )
        cross_jacobian[0, boundary - 1, boundary:] -= outcome.multipliers @ mills_slopes
        extra = optimum.problem.extra
        if extra is not None and extra.weight > 0:
            extra_factor, extra_cross_block = _differentiate_extra_term(optimum, extra)
            hessian_factor = stack_rows(hessian_factor, extra_factor)
            cross_jacobian[:, :boundary, boundary:] += extra_cross_block
        return Scores(exog[0], multipliers, curvature, hessian_factor, cross_jacobian)

    def summarize_loss(self, optimum: Optimum) -> ControlSummary:
        assert isinstance(optimum, JointOptimum)
        summary: ControlSummary | None = optimum.problem.extra_summary
        outcome = optimum.outcome
        sample = outcome.problem.sample
        assert isinstance(sample, ControlledSample)
        columns = sample.linearize_columns(optimum.selection.params)
        params = stack_rows(outcome.params, outcome.params[:, -1:] * optimum.selection.params)
        extra = outcome.problem.extra
        if summary is not None and extra is not None:
            extra = replace(summary.outcome, weight=extra.weight)
        linearized = replace(
            outcome,
            problem=replace(outcome.problem, raw_sample=replace(sample, exog=columns), extra=extra),
            program=replace(outcome.program, exog=columns),
            solution=replace(outcome.solution, params=params),
        )
        statistics = replace(outcome.problem.statistics, moments=linearized.problem.statistics.moments)
        complement_loss = CrossProducts.from_rows(
            columns, 0 * sample.endog, sample.total_weights * (1 - sample.delta)
        ).quadratic_loss
        if summary is not None:
            complement_loss += summary.complement_loss
        return ControlSummary(
            outcome=ExtraTerm(outcome.problem.estimator.summarize_loss(linearized), statistics),
            selection=summarize_equation(optimum.selection),
            delta_sum=_sum_delta(sample, summary),
            complement_loss=complement_loss.compress_rows(),
        )

    def get_test_regularization(self, optimum: Optimum) -> Regularization:
        """The first step does not minimize the outcome's terms, so a hypothesis must not move m."""
        assert isinstance(optimum, JointOptimum)
        nuisance = replace(optimum.regularization.nuisance, fixed_params=optimum.selection.params)
        return replace(optimum.regularization, nuisance=nuisance)


def _sum_delta(sample: ControlledSample, summary: ControlSummary | None) -> Array:
    delta_sum = np.vecdot(sample.total_weights, sample.delta)
    return delta_sum if summary is None else delta_sum + summary.delta_sum


def _differentiate_extra_term(optimum: JointOptimum, extra: ExtraTerm) -> tuple[Array, Array]:
    """Return a factor of the extra term's Hessian in both steps, and its block of the cross-Jacobian."""
    outcome_params = optimum.outcome.params
    selection_params = optimum.selection.params
    outcome_count = outcome_params.shape[1]
    theta = outcome_params[:, -1:]
    loss = extra.summary.outcome.summary.loss.scale_by(
        extra.weight * np.ravel(optimum.outcome_sandwich.score_scale)
    )
    design = evaluate_columns(loss.factor, outcome_count, selection_params)
    slopes = loss.factor[:, :, outcome_count:]
    cross_block = -theta[:, :, None] * design.mT @ slopes
    residuals = loss.compute_residuals(stack_rows(outcome_params, theta * selection_params))
    cross_block[:, -1] += matvec(slopes.mT, residuals)
    probit_scale = extra.weight / optimum.selection.regularization.mean_weight
    probit_factor = extra.summary.selection.summary.loss.scale_by(probit_scale).factor
    return join_diagonally(design, probit_factor), cross_block


def _compute_mills_sensitivity(optimum: JointOptimum, sample: ControlledSample) -> Array:
    """Return W' diag(weight delta) Z for W = [x, m], over the sample and the extra term."""
    product = sample.exog.mT @ (sample.selection_exog * (sample.total_weights * sample.delta)[:, :, None])
    extra = optimum.problem.extra
    if extra is None or extra.weight == 0:
        return product
    term = extra.summary.outcome
    factor = (
        term.statistics.moments.quadratic_loss if optimum.problem.is_pooled else term.summary.loss
    ).factor
    outcome_count = sample.exog.shape[2]
    design = evaluate_columns(factor, outcome_count, optimum.selection.params)
    return product - extra.weight * design.mT @ factor[:, :, outcome_count:]
