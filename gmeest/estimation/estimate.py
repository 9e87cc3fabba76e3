"""What an estimator returns: the optimum, and the derivatives that every covariance is built from."""

from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.information import compute_objective
from gmeest.entropy.inverse import HessianInverse
from gmeest.entropy.program import Program, Solution
from gmeest.entropy.solvers.feasibility import apply_infeasibility_certificate, explain_failure
from gmeest.errors import GMEError
from gmeest.estimation.problem import Problem
from gmeest.supports.regularization import NuisanceT, Regularization

ProblemT = TypeVar("ProblemT", bound=Problem, covariant=True)

# Intervals that cover on average over a given prior undercover for values near its bounds, most of all where
# prior and data determine the estimate equally. So the bias times the data's fraction counts this many times
# more in the covariance.
BOUND_MARGIN = 3.0


@dataclass(frozen=True, eq=False)
class Optimum(Generic[ProblemT, NuisanceT]):
    """A batch of solved problems, with the entropy program that the solver last saw."""

    problem: ProblemT
    regularization: Regularization[NuisanceT]
    program: Program
    solution: Solution

    @property
    def params(self) -> Array:
        """The estimates, of shape (batch_size, param_count)."""
        return self.solution.params

    @property
    def prior_gradient(self) -> Array:
        """The gradient of sum_k a_k KL(p_k | q_k), of shape (batch_size, param_count)."""
        prior = self.regularization.support.natural_params
        difference = self.solution.natural_params if prior is None else self.solution.natural_params - prior
        return self.regularization.penalty_weights * difference

    @property
    def is_binding(self) -> Array:
        """For each restriction of a batch of one, whether it is an equality or a binding inequality."""
        restrictions = self.regularization.restrictions
        if restrictions is None:
            return np.zeros(0, dtype=bool)
        return restrictions.get_binding_mask(self.solution.restriction_multipliers[0])

    def compute_objective(self) -> Array:
        """Return the minimized value for each problem."""
        return compute_objective(self.program, self.solution)

    def get_error_multipliers(self) -> tuple[Array, Array] | None:
        """Return the multipliers and weights of the errors on the error support, or None without one."""
        if self.regularization.errors is None:
            return None
        return self.solution.error_natural_params, self.program.row_weight

    def explain_failure(self, row_labels: Any) -> GMEError:
        """Return the error to raise for a batch of one that did not converge."""
        return apply_infeasibility_certificate(self.diagnose_failure(row_labels), self.solution)

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        """Return the error that the program itself shows, without the solver's certificate."""
        return explain_failure(self.program, row_labels, bool(self.problem.spec.convex))

    def reset_failures(self) -> Self:
        """Return the optimum with finite values in the problems that failed, so that a batch can go on."""
        solution = self.solution.with_failures_reset(self.program)
        return self if solution is self.solution else replace(self, solution=solution)


@dataclass(frozen=True, eq=False, kw_only=True)
class SandwichParts:
    """The one input of the analytic covariances.

    A is the Hessian of the loss, and B the covariance of its gradient. A factor F of a matrix M satisfies
    F'F = M, and has the shape (batch_size, rank, param_count).

    Attributes
    ----------
    hessian_factor, hessian_inverse
        A factor of A, and the inverse of A within the equality restrictions.
    nobs, df_resid : ndarray, (batch_size,)
    dispersion : ndarray, (batch_size,)
        B is ``dispersion`` times A, unless ``score_factor`` is given.
    score_factor : ndarray, optional
        A factor of B.
    omits_extra_scores : bool
        Whether ``score_factor`` covers the sample alone, and not the rows of the extra term.
    cross_jacobian : ndarray, (batch_size, param_count, param_count), optional
        In a two-step estimator, minus the derivative of the second step's gradient by the first's estimates.
    penalty_gradient, penalty_factor
        The gradient and a factor of the Hessian of any penalty besides the supports'.
    score_scale, noise_variance : ndarray, (batch_size, param_count or 1)
        The weight of a row in the objective, and the variance of an error of unit weight. The scores of a
        row are proportional to ``score_scale * sqrt(noise_variance)``.
    bound_margin : ndarray or float
        `BOUND_MARGIN`, for all coefficients or for each.
    excess_factor : ndarray, optional
        A factor of the error that the curvature of a loss that is not convex does not show. It needs an
        informative support.
    """

    hessian_factor: Array
    hessian_inverse: HessianInverse
    nobs: Array
    df_resid: Array
    dispersion: Array
    score_factor: Array | None = None
    omits_extra_scores: bool = False
    cross_jacobian: Array | None = None
    penalty_gradient: Array | float = 0.0
    penalty_factor: Array | None = None
    score_scale: Array | float = 1.0
    noise_variance: Array | float = 1.0
    bound_margin: Array | float = BOUND_MARGIN
    excess_factor: Array | None = None

    def get_score_factor(self) -> Array:
        """Return a factor of B."""
        if self.score_factor is not None:
            return self.score_factor
        return np.sqrt(self.dispersion)[:, None, None] * self.hessian_factor


@dataclass(frozen=True, eq=False)
class Scores:
    """Minus the gradient of the loss of one copy of row i is ``multipliers[i] * exog[i]``, weight included.

    Attributes
    ----------
    exog : ndarray, (row_count, param_count)
    multipliers : ndarray, (row_count,)
    row_curvature : ndarray, (row_count,), optional
        Given if the Hessian of row i is ``row_curvature[i]`` times the outer product of ``exog[i]``.
    hessian_factor : ndarray, (1, rank, param_count), optional
        A factor of the observed Hessian, if `SandwichParts` has the expected one.
    cross_jacobian : ndarray, (1, param_count, param_count), optional
        Likewise, the observed `SandwichParts.cross_jacobian`.
    """

    exog: Array
    multipliers: Array
    row_curvature: Array | None = None
    hessian_factor: Array | None = None
    cross_jacobian: Array | None = None


@dataclass(frozen=True, eq=False)
class Estimate:
    """An optimum with the parts of its model-based covariance."""

    optimum: Optimum
    sandwich: SandwichParts

    @property
    def problem(self) -> Problem:
        """The problem that was solved."""
        return self.optimum.problem

    @property
    def regularization(self) -> Regularization:
        """The regularization that it was solved under."""
        return self.optimum.regularization

    @property
    def solution(self) -> Solution:
        """The estimates and their multipliers."""
        return self.optimum.solution

    @property
    def params(self) -> Array:
        """The estimates, of shape (batch_size, param_count)."""
        return self.optimum.solution.params
