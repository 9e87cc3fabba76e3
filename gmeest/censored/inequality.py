"""Golan, Judge and Perloff's (1997) estimator: a censored row is an inequality on x'beta + e.

An inequality with slack costs nothing, and one that binds costs as much as an uncensored row at the limit.
That is not the likelihood of a censored row, so the estimator is inconsistent.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gmeest._jit import Array
from gmeest.censored.estimator import TobitEstimator, compute_rank_correction, compute_sigma
from gmeest.entropy.linalg import compute_gram_factor
from gmeest.entropy.program import Program, compute_row_curvature
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Estimate, Optimum, SandwichParts, Scores
from gmeest.estimation.estimator import Capabilities, Estimator
from gmeest.estimation.problem import Problem
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.selection import PilotFit, open_reused_supports, place_regularization


@dataclass(frozen=True, eq=False)
class InequalityOptimum(Optimum[Problem, Support]):
    """Its program has the inequalities last, and those of rows censored above with their signs reversed."""

    row_order: Array  # the sample's row in each of the program's
    signs: Array

    def restore_order(self, values: Array) -> Array:
        """Return values of the program's rows in the order of the sample's."""
        restored = np.empty(values.shape)
        restored[:, self.row_order] = values
        return restored

    def get_error_multipliers(self) -> tuple[Array, Array]:
        return self.restore_order(self.solution.error_natural_params * self.signs), self.restore_order(
            self.program.row_weight
        )

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        return super().diagnose_failure(np.asarray(row_labels, dtype=object)[self.row_order])


@dataclass(frozen=True, eq=False)
class InequalityEstimator(Estimator):
    """`TobitEstimator` sizes any support that was not given.

    Attributes
    ----------
    error_supports : Support
        Two variables: for uncensored rows, and for censored ones.
    is_automatic : ndarray, (2,)
        Whether each of those lies on [-1, 1] and is still to be scaled.
    """

    error_supports: Support
    is_automatic: Array

    capabilities: ClassVar = Capabilities(
        is_batched=False,
        has_variance_floor=True,
        chain_error="estimator='inequality' cannot be continued on another sample, as no summary of a "
        "censored row says when its inequality would bind. Fit the pooled rows, or use the default.",
    )

    def regularize(self, problem: Problem) -> tuple[Regularization, PilotFit]:
        sample = problem.sample
        side = sample.side[0]
        pilot = PilotFit(
            spec=problem.spec,
            inherited_prior=None,
            mean_weight=sample.total_weights.sum(axis=1) / sample.nobs,
        )
        regularization = place_regularization(pilot)
        errors = self.error_supports
        is_selected_by_rule = open_reused_supports(problem.spec).is_automatic
        if is_selected_by_rule.any() or self.is_automatic.any():
            tobit = TobitEstimator()
            optimum = tobit.optimize(replace(problem, estimator=tobit), "dual", None)
            sigma = compute_sigma(optimum)
            residuals = sample.endog[0] - sample.exog[0] @ optimum.params[0]
            required_errors = np.where(side != 0, np.maximum(residuals * side, 0.0), np.abs(residuals))
            half_width = np.maximum(3 * sigma, 2 * required_errors[sample.frequencies[0] > 0].max())
            errors = errors.shift_and_scale(0.0, np.where(self.is_automatic, half_width[:, None], 1.0))
            # Automatic supports offset the errors' weight, as they do in the linear model.
            offset = np.where(is_selected_by_rule, sigma**2 / errors.variance[0, 0], 1.0)
            regularization = replace(
                regularization,
                support=optimum.regularization.support,
                penalty_weights=optimum.regularization.penalty_weights * offset,
            )
        return self.adapt_regularization(replace(regularization, nuisance=errors), sample), pilot

    def adapt_regularization(self, regularization: Regularization, sample: Any) -> Regularization:
        """Give each row its error support. The nuisance is `error_supports` after scaling."""
        is_censored = sample.side[0] != 0
        return replace(
            regularization, errors=ErrorTerm(regularization.nuisance.select(is_censored.astype(np.intp)))
        )

    def solve(
        self, problem: Problem, regularization: Regularization, method: str = "dual", start: None = None
    ) -> InequalityOptimum:
        sample = problem.sample
        side = sample.side[0]
        row_order = np.argsort(side != 0, kind="stable")
        signs = np.where(side[row_order] > 0, -1.0, 1.0)
        errors = regularization.get_errors().support.select(row_order)
        program = Program(
            sample.exog[:, row_order] * signs[:, None],
            sample.endog[:, row_order] * signs,
            regularization.support,
            Support(errors.points * signs[:, None], errors.weights),
            sample.total_weights[:, row_order] / regularization.mean_weight,
            regularization.penalty_weights,
            regularization.restrictions,
            inequality_count=int(np.count_nonzero(side)),
        )
        solution = get_solver(method, problem.spec.convex)(program).with_failures_reset(program)
        return InequalityOptimum(problem, regularization, program, solution, row_order, signs)

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        """As in the linear model, the multipliers' mean square stands for each one's variance."""
        assert isinstance(optimum, InequalityOptimum)
        sample = optimum.problem.sample
        curvature = compute_row_curvature(optimum.program, optimum.solution)
        hessian_factor = compute_gram_factor(optimum.program.exog, curvature)
        inverse = optimum.regularization.invert_hessian(hessian_factor)
        active_count = np.vecdot(sample.frequencies[:, optimum.row_order], curvature > 0)
        df_resid = np.maximum(active_count - inverse.rank, 0.0)
        squares = np.vecdot(optimum.program.row_weight, optimum.solution.error_natural_params**2)
        squares = squares * active_count / np.maximum(df_resid, 1.0)
        return SandwichParts(
            hessian_factor=hessian_factor,
            hessian_inverse=inverse,
            nobs=sample.nobs,
            df_resid=df_resid,
            dispersion=np.where(df_resid > 0, squares / np.maximum(curvature.sum(axis=1), 1e-300), 1.0),
        )

    def compute_scores(self, optimum: Optimum) -> Scores:
        assert isinstance(optimum, InequalityOptimum)
        sample = optimum.problem.sample
        weights = sample.unit_weights / optimum.regularization.mean_weight
        program = replace(optimum.program, row_weight=weights[:, optimum.row_order])
        curvature = optimum.restore_order(compute_row_curvature(program, optimum.solution))
        return Scores(sample.exog[0], (weights * optimum.get_error_multipliers()[0])[0], curvature[0])

    def compute_correction(self, estimate: Estimate, is_robust: bool) -> Array:
        return compute_rank_correction(estimate)

    def compute_statistics(self, problem: Problem) -> None:
        """There are none, as there are no chains."""

    def summarize_loss(self, optimum: Optimum) -> None:
        """There is no summary, as there are no chains."""
