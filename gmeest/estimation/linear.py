"""The linear form: y = X beta + e, with every error on a support."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gmeest._jit import Array, to_batch
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import matvec
from gmeest.entropy.moment_form import compute_cross_moments, compute_orthogonal_moments
from gmeest.entropy.program import Program, QuadraticLoss, compute_row_curvature, stack_rows
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.solvers.many_rows import solve_many_rows
from gmeest.entropy.support import Support
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.estimator import Capabilities, Estimator
from gmeest.estimation.linear_summaries import (
    Departures,
    LinearSample,
    LinearStatistics,
    LinearSummary,
    compute_max_residuals,
    compute_outcome_range,
)
from gmeest.estimation.problem import Problem
from gmeest.supports.error_support import NAMED_ERROR_RULES, ErrorSpec
from gmeest.supports.least_squares import fit_least_squares_pilot
from gmeest.supports.pilot import Pilot
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.selection import PilotFit, get_adjustable_mask, is_unconstrained, refit_ridge

LinearProblem: TypeAlias = Problem[LinearSample, LinearStatistics, LinearSummary]
LinearOptimum: TypeAlias = Optimum[LinearProblem, None]

# An error next to its bound has almost no variance left. Without this floor on the fraction that is left,
# that one row's curvature would take every standard error to zero.
_MIN_VARIANCE_FRACTION = 0.02
_MIN_ROWS_FOR_GRAM_SOLVER = 2000


@dataclass(frozen=True, eq=False)
class LinearEstimator(Estimator):
    """Linear regression. ``form`` is ``"data"``, or the moments ``"cross"`` or ``"orthogonal"``."""

    error_spec: ErrorSpec
    form: str = "data"

    capabilities: ClassVar = Capabilities(
        cov_types=(
            "asymptotic",
            "HC0",
            "HC1",
            "HC2",
            "HC3",
            "cluster",
            "HAC",
            "hac-panel",
            "jackknife",
            "bootstrap",
        ),
        bootstrap_schemes=("pairs", "residual", "wild", "cluster", "block"),
        deletion_tolerance=5e-5,
        chain_deletion_tolerance=2e-2,
    )

    @property
    def has_named_error_rule(self) -> bool:
        return self.error_spec.rule in NAMED_ERROR_RULES

    def can_pool(self, problem: LinearProblem) -> bool:
        """A named rule rescales the support with each sample, which moves the earlier errors' prior mean."""
        return not (self.has_named_error_rule and self.get_unscaled_errors(problem.sample).center.any())

    def get_unscaled_errors(self, sample: LinearSample) -> Support:
        """Return the errors' support before any rule has scaled it."""
        common = self.error_spec.support
        if sample.error_prior is None:
            assert common is not None
            return common
        points = sample.error_points if common is None else common.points
        assert points is not None
        return Support(points, sample.error_prior)

    def scale_weights(self, sample: LinearSample, weights: Array) -> Array:
        """Return ``weights`` in the units of least squares: over the variance of a row-wise support."""
        return weights if sample.error_prior is None else weights / self.get_unscaled_errors(sample).variance

    def compute_score_scale(self, problem: LinearProblem, errors: ErrorTerm, mean_weight: Array) -> Array:
        """Return the curvature at zero error of a row of unit weight, of shape (batch_size,)."""
        is_row_wise = problem.sample.error_prior is not None
        variance = errors.unit_variance if is_row_wise else errors.support.mean_variance
        return errors.noise_ratio / (mean_weight * variance)

    def _get_score_scale(self, problem: LinearProblem, regularization: Regularization) -> Array:
        return self.compute_score_scale(problem, regularization.get_errors(), regularization.mean_weight)

    def _is_quadratic(self, regularization: Regularization) -> bool:
        """Return whether the errors' entropy is indistinguishable from least squares."""
        if self.form != "data":
            return True
        spec = self.error_spec
        is_wide = regularization.get_errors().is_calibrated and spec.rule == "automatic"
        return is_wide and spec.support is not None and spec.support.is_symmetric

    def compute_statistics(self, problem: LinearProblem) -> LinearStatistics:
        sample = problem.sample
        nobs = sample.nobs
        weights = sample.total_weights
        moments = CrossProducts.from_rows(
            sample.exog, sample.endog, self.scale_weights(sample, weights), nobs
        )
        column_count = sample.exog.shape[2]
        if len(sample) > column_count + 1:
            within_df = np.maximum(nobs - column_count, np.zeros(len(moments.factor)))
            within_ssr = moments.factor[:, -1, -1] ** 2 * (within_df > 0)
        else:
            within_ssr = within_df = np.zeros(len(moments.factor))
        total_weight = nobs if sample.weights is None else weights.sum(axis=1)
        return LinearStatistics(
            moments=moments,
            mean_weight=total_weight / np.maximum(nobs, 1e-300),
            within_ssr=within_ssr,
            within_df=within_df,
            outcome_range=compute_outcome_range(sample) if self.has_named_error_rule else None,
        )

    def build_pilot(self, problem: LinearProblem, **fields: Any) -> PilotFit:
        """Return the `PilotFit` with these ``fields``, and the others that ``problem`` determines."""
        rule = self.error_spec.rule
        # A named rule is a textbook program, and stays infeasible, unless it must hold rows that are gone.
        has_pooled_rows = problem.extra is not None and problem.is_pooled
        return PilotFit(
            spec=problem.spec,
            inherited_prior=problem.inherited_prior,
            widens_supports=True,
            widens_errors=rule == "automatic" or (rule is not None and has_pooled_rows),
            mean_weight=problem.statistics.mean_weight,
            **fields,
        )

    def fit_pilot(self, problem: LinearProblem) -> PilotFit:
        error_spec = self.error_spec
        statistics = problem.statistics
        needs_noise = error_spec.noise_weight is None and error_spec.noise_variance is None
        needs_residuals = error_spec.rule == "automatic" or (error_spec.rule and problem.extra is not None)
        if not (
            needs_noise or needs_residuals or get_adjustable_mask(problem.spec, problem.inherited_prior).any()
        ):
            return self.build_pilot(problem, errors=self.select_errors(problem, None, None))
        ridge, noise_variance = fit_least_squares_pilot(
            statistics.moments,
            problem.spec.column_roles,
            problem.spec.empirical_bayes,
            None if problem.is_pooled else statistics.within_variance,
            statistics.absorbed_df,
            statistics.raw_moments,
        )
        pilot = self.scale_pilot(problem, ridge, noise_variance)
        if is_unconstrained(problem.spec, problem.inherited_prior):
            return pilot
        return replace(pilot, refit=partial(self._refit_pilot, problem, ridge, noise_variance))

    def _refit_pilot(
        self, problem: LinearProblem, ridge: Pilot, noise_variance: Array, regularization: Regularization
    ) -> PilotFit:
        spec = problem.spec
        moments = problem.statistics.moments
        loss = (
            moments.quadratic_loss
            if problem.is_pooled
            else problem.sample_statistics.moments.quadratic_loss + problem.get_extra_loss()
        )
        loss = loss.scale_by(self._get_score_scale(problem, regularization))
        refitted = refit_ridge(self.build_pilot(problem, ridge=ridge), regularization, loss)
        is_outside = (ridge.params <= spec.support.lower) | (ridge.params >= spec.support.upper)
        if problem.is_pooled and (
            spec.restrictions or spec.convex or (is_outside & ~spec.is_automatic).any()
        ):
            # False restrictions leave larger residuals.
            noise_variance = np.maximum(
                2 * moments.quadratic_loss.compute_value(refitted.params) / moments.row_count, noise_variance
            )
        return self.scale_pilot(problem, refitted, noise_variance)

    def scale_pilot(self, problem: LinearProblem, ridge: Pilot, noise_variance: Array) -> PilotFit:
        """Return the pilot with an error term, and priors that offset its weight."""
        errors = self.select_errors(problem, ridge.params, noise_variance)
        if not np.count_nonzero(get_adjustable_mask(problem.spec, problem.inherited_prior)):
            return self.build_pilot(problem, errors=errors)
        statistics = problem.statistics
        moments = statistics.moments
        margin = 3 * np.sqrt(noise_variance * moments.row_count / moments.total_weight)
        spec = self.error_spec
        # A weight that is calibrated to ``noise_variance`` needs no offset.
        if self.form == "cross" or spec.noise_weight is not None or spec.noise_variance is not None:
            score_scale = self.compute_score_scale(problem, errors, statistics.mean_weight)
            if self.form == "cross":
                score_scale = score_scale * ridge.columns.scale.min(axis=1) ** 2 / moments.row_count
            offset = 1 / np.sqrt(score_scale * noise_variance)
            margin = margin * offset
            ridge = replace(ridge, prior_sd=ridge.prior_sd * offset[:, None])
        if self.form == "data":
            max_error = np.maximum(errors.support.upper, -errors.support.lower)
            margin = np.maximum(margin, np.maximum.reduce(max_error, axis=1))
        return self.build_pilot(problem, errors=errors, ridge=ridge, intercept_margin=margin)

    def select_errors(
        self, problem: LinearProblem, params: Array | None, noise_variance: Array | None
    ) -> ErrorTerm:
        """Return the error term. ``noise_variance`` is that of a row of unit weight about ``params``."""
        spec = self.error_spec
        support = self.get_unscaled_errors(problem.sample)
        half_width = to_batch(1.0)
        if spec.rule is not None:
            if spec.rule == "automatic":
                assert params is not None and noise_variance is not None
                half_width = self._compute_automatic_width(problem, params, noise_variance)
            else:
                half_width = self._compute_named_width(problem, params)
            support = support.shift_and_scale(0.0, half_width[:, None])
        unit_variance = support.mean_variance if problem.sample.error_prior is None else half_width**2
        if spec.noise_weight is not None:
            noise_ratio = np.array([spec.noise_weight / (1 - spec.noise_weight)])
        elif spec.noise_variance is not None:
            noise_ratio = support.mean_variance / spec.noise_variance
        else:
            assert noise_variance is not None
            noise_ratio = unit_variance * problem.statistics.mean_weight / noise_variance
        return ErrorTerm(support, noise_ratio, spec.noise_weight is None, unit_variance)

    def _compute_automatic_width(self, problem: LinearProblem, params: Array, noise_variance: Array) -> Array:
        moments = problem.statistics.moments
        # The second term keeps the rounding error of an exact fit within the support.
        max_residual = np.maximum(
            self._compute_max_residual(problem, params),
            1e-11 * np.vecdot(moments.root_mean_square[:, :-1], np.abs(params)),
        )
        summary = problem.extra_summary
        if problem.is_pooled and summary is not None and summary.max_residual is not None:
            max_residual = np.maximum(max_residual, summary.max_residual)
        noise_sd = np.sqrt(noise_variance * moments.row_count / moments.total_weight)
        return self.error_spec.compute_automatic_width(noise_sd, max_residual, moments.row_count)

    def _compute_named_width(self, problem: LinearProblem, params: Array | None) -> Array:
        prior = problem.inherited_prior
        is_standalone = prior is not None and prior.is_fixed
        statistics = problem.sample_statistics if is_standalone else problem.statistics
        assert statistics.outcome_range is not None
        nobs = statistics.moments.row_count
        variance = statistics.moments.variance[:, -1] * nobs / np.maximum(nobs - 1, nobs / 2)
        half_width = self.error_spec.compute_named_width(statistics.outcome_range, np.sqrt(variance))
        if problem.is_pooled or is_standalone or params is None:
            return half_width
        max_residual = self._compute_max_residual(problem, params)
        return np.where(max_residual < half_width, half_width, 2 * max_residual)

    def _compute_max_residual(self, problem: LinearProblem, params: Array) -> Array:
        if self.form != "data":
            equations = self._build_moment_equations(problem, problem.statistics.mean_weight)
            return np.abs(equations.compute_residuals(params)).max(axis=1)
        return compute_max_residuals(problem.sample, params)

    def _get_exact_moments(self, problem: LinearProblem) -> CrossProducts:
        """Return the cross products of the rows whose loss has full weight."""
        return (problem.statistics if problem.is_pooled else problem.sample_statistics).moments

    def _build_moment_equations(self, problem: LinearProblem, mean_weight: Array) -> QuadraticLoss:
        moments = self._get_exact_moments(problem)
        if self.form == "cross":
            return compute_cross_moments(moments)
        return compute_orthogonal_moments(moments).scale_by(1 / mean_weight)

    def _get_extra_loss(self, problem: LinearProblem, scale: Array | float = 1.0) -> QuadraticLoss | None:
        """Return the extra term, unless the moment equations cover its rows already."""
        return None if self.form != "data" and problem.is_pooled else problem.get_extra_loss(scale)

    def solve(
        self,
        problem: LinearProblem,
        regularization: Regularization,
        method: str = "dual",
        start: None = None,
    ) -> LinearOptimum:
        sample = problem.sample
        errors = regularization.get_errors()
        score_scale = self._get_score_scale(problem, regularization)
        if self.form == "data":
            equations = QuadraticLoss(sample.exog, sample.endog)
            row_weights = sample.total_weights * (errors.noise_ratio / regularization.mean_weight)[:, None]
        else:
            equations = self._build_moment_equations(problem, regularization.mean_weight)
            row_weights = errors.noise_ratio[:, None] * np.ones(equations.target.shape[1])
        program = Program(
            equations.factor,
            equations.target,
            regularization.support,
            errors.support,
            row_weights,
            regularization.penalty_weights,
            regularization.restrictions,
            self._get_extra_loss(problem, score_scale),
        )
        solution = None
        is_dual = method == "dual" and not problem.spec.convex
        if (
            is_dual
            and program.exog.shape[1] > _MIN_ROWS_FOR_GRAM_SOLVER
            and self.form == "data"
            and program.batch_size == 1
        ):
            solution = solve_many_rows(
                program, problem.sample_statistics.moments.quadratic_loss.scale_by(score_scale)
            )
        if solution is None:
            solution = get_solver(method, problem.spec.convex)(program)
        return Optimum(problem, regularization, program, solution)

    def compute_departures(self, optimum: LinearOptimum) -> Departures:
        """Return the departures from least squares, summed over the sample and the extra term."""
        problem = optimum.problem
        if self._is_quadratic(optimum.regularization):
            zeros = np.zeros(len(optimum.params))
            return Departures(zeros, zeros, zeros)
        sample = problem.sample
        scaled_multipliers = optimum.solution.error_natural_params * optimum.program.errors.variance
        departures = Departures(
            np.vecdot(sample.frequencies, _compute_relative_curvature(optimum)),
            np.vecdot(self.scale_weights(sample, sample.total_weights), scaled_multipliers**2),
            2 * problem.sample_statistics.moments.quadratic_loss.compute_value(optimum.params),
        )
        return departures if problem.extra is None else departures + problem.extra.summary.departures

    def compute_sandwich(self, optimum: LinearOptimum) -> SandwichParts:
        """Return Mittelhammer and Cardell's A = psi X'X and B = s2 X'X.

        psi is the rows' mean curvature, and s2 the multipliers' mean square. Where the errors' entropy is
        quadratic, these are the matrices of least squares.
        """
        problem = optimum.problem
        regularization = optimum.regularization
        statistics = problem.statistics
        nobs = statistics.moments.row_count
        score_scale = self._get_score_scale(problem, regularization)
        psi = inflation = np.ones(len(optimum.params))
        if not self._is_quadratic(regularization):
            departures = self.compute_departures(optimum)
            psi = departures.compute_mean_curvature(nobs)
            inflation = departures.compute_variance_inflation(nobs)
        curvature = score_scale * psi

        design_factor = self._get_exact_moments(problem).quadratic_loss.factor
        if self.form == "cross":
            hessian_factor = (
                optimum.program.exog
                * np.sqrt(compute_row_curvature(optimum.program, optimum.solution))[:, :, None]
            )
        else:
            hessian_factor = design_factor * np.sqrt(curvature)[:, None, None]
        if not problem.is_pooled and optimum.program.quadratic_loss is not None:
            hessian_factor = stack_rows(hessian_factor, optimum.program.quadratic_loss.factor)
        inverse = regularization.invert_hessian(hessian_factor)
        rank = (
            inverse
            if problem.is_pooled
            else regularization.invert_hessian(statistics.moments.quadratic_loss.factor)
        ).rank
        df_resid = np.maximum(nobs - statistics.absorbed_df - rank, 0.0)

        ssr = 2 * statistics.moments.quadratic_loss.compute_value(optimum.params)
        has_df = df_resid > 0
        residual_variance = ssr / np.where(has_df, df_resid, 1.0)
        if not problem.is_pooled:
            residual_variance = np.minimum(residual_variance, statistics.within_variance)
        noise_variance = inflation * residual_variance
        if np.count_nonzero(has_df) < len(has_df):
            # The residuals then say nothing, and the error support stands for the noise.
            errors = regularization.get_errors()
            assumed_variance = (1.0 if errors.is_calibrated else errors.noise_ratio) / curvature
            noise_variance = np.where(has_df, noise_variance, assumed_variance)

        score_factor = None
        if self.form == "cross":
            score_factor = (
                np.sqrt(noise_variance)[:, None, None] * design_factor @ self._compute_moment_mixing(optimum)
            )
        elif not problem.is_pooled:
            score_factor = (np.sqrt(noise_variance) * curvature)[:, None, None] * design_factor
        return SandwichParts(
            hessian_factor=hessian_factor,
            hessian_inverse=inverse,
            nobs=nobs,
            df_resid=df_resid,
            dispersion=noise_variance * curvature,
            score_factor=score_factor,
            omits_extra_scores=not problem.is_pooled,
            score_scale=score_scale[:, None],
            noise_variance=(noise_variance * psi**2)[:, None],
        )

    def _compute_moment_mixing(self, optimum: LinearOptimum) -> Array:
        """Return the matrix that maps the gradient of least squares to that under cross moments."""
        total_weight = self._get_exact_moments(optimum.problem).total_weight[:, None]
        return (
            optimum.program.exog
            * (compute_row_curvature(optimum.program, optimum.solution) / total_weight)[:, :, None]
        )

    def compute_scores(self, optimum: LinearOptimum) -> Scores:
        sample = optimum.problem.sample
        exog = sample.exog[0]
        score_scale = self._get_score_scale(optimum.problem, optimum.regularization)
        weights = self.scale_weights(sample, sample.unit_weights)[0] * score_scale[0]
        if self.form != "data":
            residuals = sample.endog[0] - exog @ optimum.params[0]
            if self.form == "cross":
                return Scores(
                    exog @ self._compute_moment_mixing(optimum)[0], residuals * sample.unit_weights[0]
                )
            return Scores(exog, weights * residuals, weights)
        curvature = weights * _compute_relative_curvature(optimum)[0]
        observed = CrossProducts.from_rows(
            sample.exog, sample.endog, sample.frequencies * curvature
        ).quadratic_loss
        multipliers = weights * (optimum.solution.error_natural_params * optimum.program.errors.variance)[0]
        return Scores(exog, multipliers, curvature, (observed + optimum.program.quadratic_loss).factor)

    def summarize_loss(self, optimum: LinearOptimum) -> LinearSummary:
        problem = optimum.problem
        program = optimum.program
        solution = optimum.solution
        is_quadratic = self._is_quadratic(optimum.regularization)
        if self.form == "data" and is_quadratic:
            moments = problem.sample_statistics.moments
        else:
            working_response = (
                matvec(program.exog, solution.params)
                + solution.error_natural_params * solution.error_variance
            )
            score_scale = self._get_score_scale(problem, optimum.regularization)
            weights = compute_row_curvature(program, solution) / score_scale[:, None]
            moments = CrossProducts.from_rows(program.exog, working_response, weights)
        max_residual = None
        if not is_quadratic and problem.is_pooled:
            max_residual = self._compute_max_residual(problem, solution.params)
            if problem.extra is not None and problem.extra.summary.max_residual is not None:
                max_residual = np.maximum(max_residual, problem.extra.summary.max_residual)
        loss = (moments.quadratic_loss + self._get_extra_loss(problem)).compress_rows()
        return LinearSummary(loss, self.compute_departures(optimum), max_residual)

    def compute_index_factor(self, optimum: LinearOptimum) -> Array | None:
        """Return the design in units of the error support's standard deviation."""
        if self._is_quadratic(optimum.regularization):
            return None
        problem = optimum.problem
        errors = optimum.regularization.get_errors()
        scale = self._get_score_scale(problem, optimum.regularization) / errors.noise_ratio
        return problem.sample_statistics.moments.quadratic_loss.scale_by(scale).factor

    def get_summary_order(self, problem: LinearProblem) -> int:
        """A row's loss is nearly even in its residual, so the third derivatives cancel."""
        return 3

    def adapt_regularization(self, regularization: Regularization, sample: LinearSample) -> Regularization:
        if sample.error_prior is None:
            return regularization
        errors = regularization.get_errors()
        support = self.get_unscaled_errors(sample).shift_and_scale(
            0.0, np.sqrt(errors.unit_variance)[:, None]
        )
        return replace(regularization, errors=replace(errors, support=support))

    def decompose_outcome(self, problem: LinearProblem, params: Array) -> tuple[Array, Array]:
        sample = problem.raw_sample
        return sample.exog[0] @ params, self.scale_weights(sample, sample.total_weights)[0] ** -0.5


def _compute_relative_curvature(optimum: LinearOptimum) -> Array:
    """Return each row's curvature over that at zero error."""
    prior_variance = optimum.program.errors.variance
    return prior_variance / np.maximum(
        optimum.solution.error_variance, _MIN_VARIANCE_FRACTION * prior_variance
    )
