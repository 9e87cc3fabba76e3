"""What both selection estimators share: two equations solved separately, and restrictions that link them.

A linking restriction R beta = r with the multiplier m adds -m'R beta to the objective. That shifts the
priors' natural parameters, under which the equations can again be solved separately. One program of both
equations then gives the next m.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.linalg import matvec, scatter_columns
from gmeest.entropy.program import (
    Program,
    QuadraticLoss,
    Restrictions,
    Solution,
    compute_row_curvature,
    stack_rows,
)
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.solvers.feasibility import explain_failure, find_restriction_conflict
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Estimate, Optimum, SandwichParts
from gmeest.estimation.estimator import Capabilities, Estimator
from gmeest.estimation.likelihood import LikelihoodOptimum
from gmeest.estimation.linear import LinearEstimator, LinearOptimum
from gmeest.estimation.linear_summaries import compute_outcome_range, merge_ranges
from gmeest.estimation.problem import ExtraTerm, Problem
from gmeest.selection.equations import (
    RowSubset,
    SelectionNuisance,
    join_diagonally,
    join_regularizations,
    join_supports,
    restrict_convex_constraints,
    split_equations,
    validate_first_sample,
)
from gmeest.supports.error_support import NAMED_ERROR_RULES, ErrorSpec
from gmeest.supports.placement import remove_support_bounds
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import get_adjustable_mask

_MAX_ROUNDS = 100
_PILOT_TOLERANCE = 1e-2


@dataclass(frozen=True, eq=False)
class SelectionStatistics:
    """The selected outcomes' range, of shape (batch_size, 2). The summary has the other statistics."""

    outcome_range: Array | None

    def merge(self, other: Self, weight: float) -> Self:
        """Return the statistics of both sets of rows."""
        return replace(self, outcome_range=merge_ranges(self.outcome_range, other.outcome_range))


@dataclass(frozen=True, eq=False)
class JointOptimum(Optimum[Problem, SelectionNuisance]):
    """The optima of both equations. Its own program holds only their priors and restrictions."""

    outcome: LinearOptimum
    selection: Optimum
    selected_rows: RowSubset

    @classmethod
    def from_equations(
        cls,
        problem: Problem,
        outcome: LinearOptimum,
        selection: Optimum,
        selected_rows: RowSubset,
        restrictions: Restrictions | None,
    ) -> Self:
        """Join the two. The restrictions that link them have no multipliers yet."""
        first = outcome.solution
        second = selection.solution
        params = stack_rows(first.params, second.params)
        multipliers = np.zeros((len(params), 0 if restrictions is None else len(restrictions.labels)))
        if restrictions is not None:
            for equation, part in zip(split_equations(problem), (first, second), strict=True):
                multipliers[:, equation.find_own_restrictions(restrictions)] = part.restriction_multipliers
        solution = Solution(
            params,
            stack_rows(first.natural_params, second.natural_params),
            stack_rows(first.variance, second.variance),
            first.error_natural_params,
            first.error_variance,
            multipliers,
            first.converged & second.converged,
            max(first.iterations, second.iterations),
            is_infeasible=first.is_infeasible or second.is_infeasible,
        )
        regularization = join_regularizations(outcome.regularization, selection.regularization, restrictions)
        return cls(
            problem,
            regularization,
            regularization.build_program(None),
            solution,
            outcome,
            selection,
            selected_rows,
        )

    @cached_property
    def outcome_sandwich(self) -> SandwichParts:
        """That of the outcome equation, as if it were a regression on its own."""
        return self.outcome.problem.estimator.compute_sandwich(self.outcome)

    @cached_property
    def mean_curvature(self) -> Array:
        """The selected rows' mean curvature over that at zero error."""
        estimator = self.outcome.problem.estimator
        assert isinstance(estimator, LinearEstimator)
        return estimator.compute_departures(self.outcome).compute_mean_curvature(self.outcome_sandwich.nobs)

    @property
    def residual_variance(self) -> Array:
        """The error variance of a selected row of mean weight."""
        mean_weight = self.outcome.problem.statistics.mean_weight
        return np.ravel(self.outcome_sandwich.noise_variance) / self.mean_curvature**2 / mean_weight

    def compute_objective(self) -> Array:
        return self.outcome.compute_objective() + self.selection.compute_objective()

    def get_error_multipliers(self) -> tuple[Array, Array]:
        rows = self.selected_rows
        return rows.scatter(self.outcome.solution.error_natural_params), rows.scatter(
            self.outcome.program.row_weight
        )

    def reset_failures(self) -> Self:
        """Each equation has reset its own."""
        return self

    def build_quadratic_terms(self) -> QuadraticLoss:
        """Return the extra terms and normal priors of both equations, and a likelihood to second order."""
        first, second = (
            QuadraticLoss(part.program.exog[:1, :1] * 0, np.zeros((1, 1))) + part.program.quadratic_loss
            for part in (self.outcome, self.selection)
        )
        if isinstance(self.selection, LikelihoodOptimum):
            second += self.selection.expansion.quadratic_loss
        return QuadraticLoss(
            join_diagonally(first.factor, second.factor), stack_rows(first.target, second.target)
        )

    def build_joint_program(self, priors: Program) -> Program:
        """Return one program of both equations under ``priors``."""
        first = self.outcome.program
        second = self.selection.program
        program = replace(
            priors, quadratic_loss=self.build_quadratic_terms(), inequality_count=second.inequality_count
        )
        if not second.inequality_count:  # a probit has no data rows
            exog = scatter_columns(first.exog, np.arange(first.exog.shape[2]), priors.exog.shape[2])
            return replace(
                program, exog=exog, endog=first.endog, errors=first.errors, row_weight=first.row_weight
            )
        errors = [part.errors.select(np.zeros(part.exog.shape[1], dtype=int)) for part in (first, second)]
        return replace(
            program,
            exog=join_diagonally(first.exog, second.exog),
            endog=stack_rows(first.endog, second.endog),
            errors=join_supports(*errors),
            row_weight=stack_rows(first.row_weight, second.row_weight),
        )

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        labels = np.asarray(
            row_labels.to_flat_index() if hasattr(row_labels, "to_flat_index") else row_labels
        )
        conflict = find_restriction_conflict(self.program)
        if conflict is not None:
            return conflict
        if not self.selection.solution.converged[0]:
            return self.selection.explain_failure(np.delete(labels, self.selected_rows.indices[0]))
        if not self.outcome.solution.converged[0]:
            return self.outcome.explain_failure(labels[self.selected_rows.indices[0]])
        program = self.build_joint_program(self.program)
        error = explain_failure(program, range(2 * len(labels)), bool(self.problem.spec.convex))
        return type(error)(
            "No fit was found under the restrictions that link the two equations. The data may reject them "
            "beyond what the supports allow: test them with wald_test, or widen the supports."
        )


@dataclass(frozen=True, eq=False)
class SelectionEstimator(Estimator):
    """A subclass supplies `solve_separately`, and the sandwich, scores and summary of its equations."""

    error_spec: ErrorSpec

    capabilities: ClassVar = Capabilities(has_variance_floor=True)

    @property
    def has_named_error_rule(self) -> bool:
        return self.error_spec.rule in NAMED_ERROR_RULES

    @abstractmethod
    def solve_separately(
        self, problem: Problem, method: str, regularization: Regularization | None
    ) -> JointOptimum:
        """Return `optimize` without the restrictions that link the equations."""

    @abstractmethod
    def compute_sigma(self, optimum: JointOptimum) -> Array:
        """Return the standard deviation of the outcome's error."""

    def compute_statistics(self, problem: Problem) -> SelectionStatistics:
        sample = problem.sample
        return SelectionStatistics(
            compute_outcome_range(replace(sample, frequencies=sample.frequencies * sample.selected))
        )

    def optimize(self, problem: Problem, method: str, regularization: Regularization | None) -> JointOptimum:
        if regularization is not None:
            return self.solve(problem, regularization, method)
        validate_first_sample(problem)
        optimum = self.solve_separately(problem, method, None)
        if not _find_links(problem, problem.spec.restrictions).any():
            return optimum
        return self._solve_linked(problem, self._widen_for_links(problem, optimum.regularization))

    def solve(
        self, problem: Problem, regularization: Regularization, method: str = "dual", start: None = None
    ) -> JointOptimum:
        if _find_links(problem, regularization.restrictions).any():
            return self._solve_linked(problem, regularization)
        return self.solve_separately(problem, method, regularization)

    def bind_convex_constraints(self, problem: Problem) -> Sequence[Callable[[Any], Any]]:
        return restrict_convex_constraints(problem).spec.convex

    def _solve_linked(
        self, problem: Problem, regularization: Regularization, tolerance: float = 1e-12
    ) -> JointOptimum:
        """Iterate until the squared distance in standard errors between rounds is within ``tolerance``."""
        restrictions = regularization.restrictions
        assert restrictions is not None
        support = regularization.support
        equations = split_equations(problem)
        convex = self.bind_convex_constraints(problem)
        priors = regularization.build_program(None)
        is_link = _find_links(problem, restrictions)
        tolerance = max(tolerance, 1e-6 if convex else 0.0)
        shifted = regularization
        shift = np.zeros((1, 1))
        step_size = np.ones((1, 1))
        previous_distance = np.full(1, np.inf)
        history: list[tuple[Array, Array]] = []
        for _ in range(_MAX_ROUNDS):
            separate = self.solve_separately(problem, "dual", shifted)
            program = separate.build_joint_program(priors)
            solution = get_solver("dual", convex)(program)
            converged = solution.converged & separate.solution.converged
            solution = replace(solution, converged=converged).with_failures_reset(program)
            distance = _compute_squared_distance(program, solution, separate.params) * converged
            if (distance <= tolerance).all():
                break
            step_size = step_size / (1 + ((distance > previous_distance) & (distance > tolerance))[:, None])
            previous_distance = distance
            target_shift = matvec(restrictions.matrix.mT, solution.restriction_multipliers * is_link)
            target_shift = target_shift / regularization.penalty_weights
            history = [*history[-1:], (target_shift, (target_shift - shift) * support.standard_deviation)]
            shift = np.where(
                step_size == 1, _extrapolate(history), shift + step_size * (target_shift - shift)
            )
            natural_params = shift if support.natural_params is None else shift + support.natural_params
            shifted = replace(regularization, support=replace(support, natural_params=natural_params))
        outcome, selection = (
            replace(part, program=replace(part.program, coefficients=support.select(equation.columns)))
            for part, equation in zip((separate.outcome, separate.selection), equations, strict=True)
        )
        return replace(
            separate,
            regularization=replace(separate.regularization, support=support),
            program=priors,
            solution=replace(solution, converged=converged & (distance <= 1e3 * tolerance)),
            outcome=outcome,
            selection=selection,
        )

    def _widen_for_links(self, problem: Problem, regularization: Regularization) -> Regularization:
        """Return ``regularization`` with each adjustable support twice as wide as the links require."""
        restrictions = regularization.restrictions
        assert restrictions is not None
        support = regularization.support
        is_linked = restrictions.matrix[0, _find_links(problem, restrictions)].any(axis=0)
        is_adjustable = get_adjustable_mask(problem.spec, problem.inherited_prior)
        is_adjustable = is_adjustable & (~regularization.is_informative | is_linked)
        stretch = 1e2 if problem.spec.convex else 1e4
        relaxed_support, weights = remove_support_bounds(
            support, regularization.penalty_weights, is_adjustable, stretch
        )
        relaxed = replace(regularization, support=relaxed_support, penalty_weights=weights)
        solution = self._solve_linked(problem, relaxed, _PILOT_TOLERANCE).solution
        mean = support.prior_mean
        required_factor = 2 * np.maximum(
            (solution.params - mean) / np.maximum(support.upper - mean, 1e-300),
            (mean - solution.params) / np.maximum(mean - support.lower, 1e-300),
        )
        is_widened = is_adjustable & solution.converged[:, None] & (required_factor > 1.5)
        wider = support.scale_about(np.where(is_widened, required_factor, 1.0), mean)
        points = np.where(is_widened[:, :, None], wider.points, support.points)
        return replace(regularization, support=replace(wider, points=points))

    def compute_index_factor(self, optimum: Optimum) -> Array:
        assert isinstance(optimum, JointOptimum)
        outcome, selection = (
            part.problem.estimator.compute_index_factor(part) for part in (optimum.outcome, optimum.selection)
        )
        assert selection is not None
        return join_diagonally(
            np.zeros((1, 0, optimum.outcome.params.shape[1])) if outcome is None else outcome, selection
        )

    def compute_correction(self, estimate: Estimate, is_robust: bool) -> Array:
        optimum = estimate.optimum
        assert isinstance(optimum, JointOptimum)
        param_counts = [part.params.shape[1] for part in (optimum.outcome, optimum.selection)]
        nobs = estimate.sandwich.nobs[0]
        selection_df = max(nobs - param_counts[1], 1.0) if is_robust else nobs
        factors = optimum.outcome_sandwich.nobs[0] / estimate.sandwich.df_resid[0], nobs / selection_df
        return np.repeat(factors, param_counts)


def join_sandwiches(optimum: JointOptimum, outcome: SandwichParts, selection: SandwichParts) -> SandwichParts:
    """Return the sandwich of both equations, as if their errors were independent."""
    outcome_equation, selection_equation = split_equations(optimum.problem)
    hessian_factor = join_diagonally(outcome.hessian_factor, selection.hessian_factor)

    def join_by_coefficient(outcome_value: Array | float, selection_value: Array | float) -> Array:
        joined = np.empty((len(hessian_factor), optimum.problem.param_count))
        joined[:, outcome_equation.columns] = outcome_value
        joined[:, selection_equation.columns] = selection_value
        return joined

    assert selection.penalty_factor is not None
    return SandwichParts(
        hessian_factor=hessian_factor,
        hessian_inverse=optimum.regularization.invert_hessian(hessian_factor),
        nobs=selection.nobs,
        df_resid=outcome.df_resid,
        dispersion=outcome.dispersion,
        score_factor=join_diagonally(outcome.get_score_factor(), selection.get_score_factor()),
        omits_extra_scores=outcome.omits_extra_scores,
        penalty_gradient=join_by_coefficient(outcome.penalty_gradient, selection.penalty_gradient),
        penalty_factor=join_diagonally(outcome.hessian_factor[:, :0], selection.penalty_factor),
        score_scale=join_by_coefficient(outcome.score_scale, selection.score_scale),
        noise_variance=join_by_coefficient(outcome.noise_variance, selection.noise_variance),
    )


def summarize_equation(optimum: Optimum) -> ExtraTerm:
    """Return the loss summary and the statistics of one equation."""
    return ExtraTerm(optimum.problem.estimator.summarize_loss(optimum), optimum.problem.statistics)


def _find_links(problem: Problem, restrictions: Restrictions | None) -> Array:
    """Return True for each restriction that involves both equations."""
    if restrictions is None:
        return np.zeros(0, dtype=bool)
    outcome, selection = split_equations(problem)
    return ~(outcome.find_own_restrictions(restrictions) | selection.find_own_restrictions(restrictions))


def _extrapolate(history: list[tuple[Array, Array]]) -> Array:
    """Return the secant estimate of a fixed point, from the last one or two pairs of value and residual."""
    (previous_value, previous_residual), (value, residual) = history[0], history[-1]
    change = residual - previous_residual
    weight = np.vecdot(residual, change) / np.maximum(np.vecdot(change, change), 1e-300)
    return value - np.clip(weight, -2.0, 2.0)[:, None] * (value - previous_value)


def _compute_squared_distance(program: Program, solution: Solution, params: Array) -> Array:
    """Return the squared distance of ``params`` from the solution, in standard errors."""
    assert program.quadratic_loss is not None
    difference = params - solution.params
    row_part = np.vecdot(compute_row_curvature(program, solution), matvec(program.exog, difference) ** 2)
    prior_part = np.vecdot(
        program.coefficient_weight / program.coefficients.standard_deviation**2, difference**2
    )
    return row_part + prior_part + np.sum(matvec(program.quadratic_loss.factor, difference) ** 2, axis=1)
