"""Bernardini Papalia's two-equation program (her Eq. 1-8).

Selected rows satisfy y = x1'beta1 + e1, and the others x2'beta2 + e2 <= z*, with z* on a support of its own.
The two blocks share nothing, so each is an entropy program. In the second, e2 and z* enter only through
e2 - z*: at the optimum they are independent and have opposite natural parameters, which makes them one error
on the differences of their points. The paper's second stage, with the estimated z* as the bound, has the same
optimum.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.inverse import HessianInverse
from gmeest.entropy.linalg import compute_gram_factor, matvec
from gmeest.entropy.program import Program, QuadraticLoss, compute_row_curvature, stack_rows
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.solvers.feasibility import explain_failure
from gmeest.entropy.support import Support, get_unit_grid
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.estimator import Capabilities, Estimator
from gmeest.estimation.linear import LinearEstimator
from gmeest.estimation.problem import ExtraTerm, Problem
from gmeest.estimation.summaries import AugmentedLossSummary, merge_moments
from gmeest.selection.equations import RowSubset, split_equations, split_indices
from gmeest.selection.estimator import JointOptimum, SelectionEstimator, join_sandwiches, summarize_equation
from gmeest.supports.pilot import Pilot
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.selection import PilotFit
from gmeest.supports.standardization import Standardization

# The ridge penalty, on standardized columns, of the second equation's automatic supports.
_RIDGE_PENALTY = 3.0


def build_uniform_support(points: Array) -> Support:
    """Return one variable with equal weights on each problem's ``points``."""
    return Support(points[:, None], np.full((1, 1, points.shape[1]), 1 / points.shape[1]))


@dataclass(frozen=True, eq=False)
class LatentSupports:
    """The points of z* and of e2, each of shape (batch_size, point_count)."""

    latent_points: Array
    error_points: Array

    @property
    def bound(self) -> Array:
        """The prior mean of z*, of shape (batch_size, 1)."""
        return self.latent_points.mean(axis=1, keepdims=True)

    def build_difference(self) -> Support:
        """Return the distribution of e2 - (z* - E z*)."""
        points = self.error_points[:, :, None] - (self.latent_points - self.bound)[:, None]
        return build_uniform_support(points.reshape(len(points), -1))


@dataclass(frozen=True, eq=False)
class IndicatorStatistics:
    """The cross products of the selection regressors and the indicator, over all rows."""

    moments: CrossProducts

    def merge(self, other: Self, weight: float) -> Self:
        """Return the statistics of both sets of rows."""
        return replace(self, moments=merge_moments(self.moments, other.moments))


@dataclass(frozen=True, eq=False)
class LatentSummary:
    """The summary and statistics of each equation."""

    outcome: ExtraTerm
    selection: ExtraTerm

    def add_columns(self, indices: Array, param_count: int) -> "LatentSummary":
        """Return the summary on ``param_count`` coefficients, with its own at ``indices``."""
        selection_count = self.selection.summary.loss.factor.shape[2] - 1
        terms = zip(
            (self.outcome, self.selection), split_indices(indices, param_count, selection_count), strict=True
        )
        return LatentSummary(
            *(replace(term, summary=term.summary.add_columns(*columns)) for term, columns in terms)
        )

    def recenter(self, params: Array) -> Self:
        """Return this object, since both losses are quadratic."""
        return self


@dataclass(frozen=True, eq=False)
class UnselectedOptimum(Optimum[Problem, LatentSupports]):
    """The optimum of the unselected rows' equation."""

    @property
    def score_scale(self) -> Array:
        """The curvature of a row of unit weight that just binds."""
        return 1 / (self.regularization.mean_weight * self.program.errors.variance[:, 0])

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        error = explain_failure(
            self.program, row_labels, False, error_advice="Check selection_support and latent_support."
        )
        return type(error)(f"In the equation of the unselected rows: {error}")


@dataclass(frozen=True, eq=False)
class UnselectedEstimator(Estimator):
    """x2'beta2 + (e2 - z* + E z*) <= E z* on the rows whose ``endog`` is zero.

    It has no outcome, and so no noise to measure. All its supports count as informative. Its summary has a
    last column of -1, whose coefficient is E z*, so that the summary follows that bound.

    Attributes
    ----------
    outcome_range, outcome_errors
        Of the selected rows. They size the automatic supports.
    latent_points, error_points : ndarray or None
        Those of z* and e2, if they are given.
    """

    outcome_range: Array
    outcome_errors: ErrorTerm
    latent_points: Array | None
    error_points: Array | None

    def compute_statistics(self, problem: Problem) -> IndicatorStatistics:
        sample = problem.sample
        return IndicatorStatistics(
            CrossProducts.from_rows(sample.exog, sample.endog, sample.total_weights, sample.nobs)
        )

    def fit_pilot(self, problem: Problem) -> PilotFit:
        """Return the paper's supports for e2 and z*, and for beta2 those of an unexplained outcome."""
        moments = problem.statistics.moments
        selected_fraction = moments.mean[:, -1:]
        minimum, maximum = self.outcome_range.T[:, :, None]
        width = np.where(maximum > minimum, maximum - minimum, np.abs(minimum) + (minimum == 0))
        latent_points = self.latent_points
        if latent_points is None:
            latent_points = (
                minimum + width * (1 / selected_fraction - 1) * (get_unit_grid(problem.spec.n_points) - 1) / 2
            )
        error_points = self.error_points
        if error_points is None:
            error_points = self.outcome_errors.support.points[:, 0]
            if self.outcome_errors.is_calibrated:  # its width then says nothing, as its weight offsets it
                error_points = 0.75**0.5 * width * get_unit_grid(error_points.shape[1])
            error_points = error_points / selected_fraction
        supports = LatentSupports(latent_points, error_points)
        errors = supports.build_difference()
        columns = Standardization.from_moments(moments, problem.spec.column_roles)[0]
        prior_sd = np.sqrt(errors.variance / _RIDGE_PENALTY) / columns.scale
        return PilotFit(
            spec=problem.spec,
            inherited_prior=problem.inherited_prior,
            ridge=Pilot(0 * prior_sd, prior_sd, columns),
            intercept_margin=((errors.upper - errors.lower) / 2 + np.abs(supports.bound) / 5)[:, 0],
            is_informative=True,
            widens_supports=True,
            mean_weight=moments.total_weight / moments.row_count,
            nuisance=supports,
        )

    def solve(
        self, problem: Problem, regularization: Regularization, method: str = "dual", start: None = None
    ) -> UnselectedOptimum:
        sample = problem.sample
        unselected_rows = RowSubset.from_mask(sample.endog == 0)
        exog = unselected_rows.gather(sample.exog)
        bound = regularization.nuisance.bound
        errors = regularization.nuisance.build_difference()
        extra_loss = problem.get_extra_loss(1 / (regularization.mean_weight * errors.variance[:, 0]))
        if extra_loss is not None:
            extra_loss = QuadraticLoss(
                extra_loss.factor[:, :, :-1], extra_loss.target - extra_loss.factor[:, :, -1] * bound
            )
        program = Program(
            exog,
            bound + np.zeros(exog.shape[1]),
            regularization.support,
            errors,
            unselected_rows.gather(sample.total_weights) / regularization.mean_weight[:, None],
            regularization.penalty_weights,
            regularization.restrictions,
            extra_loss,
            inequality_count=exog.shape[1],
        )
        return UnselectedOptimum(problem, regularization, program, get_solver(method)(program))

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        """The rows are inequalities, which move the estimates but do not narrow their covariance.

        So they count as a penalty. Which of them bind often turns on a millionth of a standard error.
        """
        assert isinstance(optimum, UnselectedOptimum)
        program = optimum.program
        penalty_factor = compute_gram_factor(program.exog, compute_row_curvature(program, optimum.solution))
        gradient = -matvec(program.exog.mT, program.row_weight * optimum.solution.error_natural_params)
        if program.quadratic_loss is not None:
            penalty_factor = stack_rows(penalty_factor, program.quadratic_loss.factor)
            gradient -= matvec(
                program.quadratic_loss.factor.mT, program.quadratic_loss.compute_residuals(optimum.params)
            )
        hessian_factor = 0 * gradient[:, None]
        nobs = optimum.problem.statistics.moments.row_count
        return SandwichParts(
            hessian_factor=hessian_factor,
            hessian_inverse=HessianInverse(hessian_factor.mT, np.zeros(len(gradient), dtype=int), {}),
            nobs=nobs,
            df_resid=nobs,
            dispersion=np.ones(len(gradient)),
            penalty_gradient=gradient,
            penalty_factor=penalty_factor,
            score_scale=optimum.score_scale[:, None],
            noise_variance=1 / optimum.score_scale[:, None],
        )

    def compute_scores(self, optimum: Optimum) -> Scores:
        """Return the scores of the unselected rows alone, which have no curvature."""
        sample = optimum.problem.sample
        frequencies = sample.frequencies[0, sample.endog[0] == 0]
        multipliers = (optimum.program.row_weight * optimum.solution.error_natural_params)[
            0, : len(frequencies)
        ]
        return Scores(optimum.program.exog[0, : len(frequencies)], multipliers / np.maximum(frequencies, 1.0))

    def summarize_loss(self, optimum: Optimum) -> AugmentedLossSummary:
        assert isinstance(optimum, UnselectedOptimum)
        program = optimum.program
        solution = optimum.solution
        exog = stack_rows(program.exog.mT, -np.ones((1, 1, program.exog.shape[1]))).mT
        working_response = (
            matvec(program.exog, solution.params) + solution.error_natural_params * solution.error_variance
        )
        weights = compute_row_curvature(program, solution) / optimum.score_scale[:, None]
        loss = CrossProducts.from_rows(exog, working_response - program.endog, weights).quadratic_loss
        return AugmentedLossSummary((loss + optimum.problem.get_extra_loss()).compress_rows())

    def compute_index_factor(self, optimum: Optimum) -> Array:
        """Return the unselected rows' design in units of the error's standard deviation."""
        return compute_gram_factor(
            optimum.program.exog, optimum.program.row_weight / optimum.program.errors.variance
        )


@dataclass(frozen=True, eq=False)
class LatentEstimator(SelectionEstimator):
    """`GME` on the selected rows, and `UnselectedEstimator`, whose given points these are."""

    latent_points: Array | None = None
    selection_error_points: Array | None = None

    def get_capabilities(self, problem: Problem) -> Capabilities:
        """Without a row that binds, the next one binds. No formula follows that, and no bse depends on it.

        So refits check the one-step deletions only where other inequalities, or an outcome loss that is far
        from quadratic, may make them wrong.
        """
        restrictions = problem.spec.restrictions
        if problem.spec.convex or (restrictions is not None and not restrictions.is_equality.all()):
            return self.capabilities
        tolerance = None if self.error_spec.rule == "automatic" else self.capabilities.deletion_tolerance
        return replace(self.capabilities, deletion_tolerance=tolerance, chain_deletion_tolerance=None)

    def solve_separately(
        self, problem: Problem, method: str, regularization: Regularization | None
    ) -> JointOptimum:
        sample = problem.sample
        summary: LatentSummary | None = problem.extra_summary
        outcome_equation, selection_equation = split_equations(problem)
        selected_rows = RowSubset.from_mask(sample.selected == 1)
        linear = LinearEstimator(self.error_spec)
        outcome_problem = outcome_equation.build_problem(
            problem, linear, selected_rows.build_outcome_sample(sample), summary.outcome if summary else None
        )
        outcome = linear.optimize(
            outcome_problem, method, outcome_equation.select_regularization(regularization)
        )
        estimator = UnselectedEstimator(
            problem.statistics.outcome_range,
            outcome.regularization.get_errors(),
            self.latent_points,
            self.selection_error_points,
        )
        selection_problem = selection_equation.build_problem(
            problem, estimator, sample.to_selection_sample(), summary.selection if summary else None
        )
        selection = estimator.optimize(
            selection_problem, method, selection_equation.select_regularization(regularization)
        )
        restrictions = (regularization or problem.spec).restrictions
        return JointOptimum.from_equations(problem, outcome, selection, selected_rows, restrictions)

    def compute_sigma(self, optimum: JointOptimum) -> Array:
        return np.sqrt(optimum.residual_variance)

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        assert isinstance(optimum, JointOptimum)
        selection = optimum.selection.problem.estimator.compute_sandwich(optimum.selection)
        return join_sandwiches(optimum, optimum.outcome_sandwich, selection)

    def compute_scores(self, optimum: Optimum) -> Scores:
        assert isinstance(optimum, JointOptimum)
        sample = optimum.problem.sample
        outcome_equation, selection_equation = split_equations(optimum.problem)
        is_selected = sample.selected[0] == 1
        exog = np.zeros((len(sample), optimum.problem.param_count))
        multipliers = np.zeros(len(sample))
        curvature = np.zeros(len(sample))

        program = optimum.outcome.program
        frequencies = np.maximum(sample.frequencies[0, is_selected], 1.0)
        real_rows = slice(len(frequencies))
        exog[is_selected, outcome_equation.columns] = program.exog[0, real_rows]
        multipliers[is_selected] = (program.row_weight * optimum.outcome.solution.error_natural_params)[
            0, real_rows
        ] / frequencies
        curvature[is_selected] = (
            compute_row_curvature(program, optimum.outcome.solution)[0, real_rows] / frequencies
        )
        unselected = optimum.selection.problem.estimator.compute_scores(optimum.selection)
        exog[~is_selected, selection_equation.columns] = unselected.exog
        multipliers[~is_selected] = unselected.multipliers

        extra_factor = optimum.build_quadratic_terms().factor
        extra_factor[:, :, selection_equation.columns] = 0.0  # that equation's loss is a penalty
        hessian_factor = stack_rows(
            compute_gram_factor(exog[None], sample.frequencies * curvature), extra_factor
        )
        return Scores(exog, multipliers, curvature + 1e-300, hessian_factor)

    def summarize_loss(self, optimum: Optimum) -> LatentSummary:
        assert isinstance(optimum, JointOptimum)
        return LatentSummary(summarize_equation(optimum.outcome), summarize_equation(optimum.selection))
