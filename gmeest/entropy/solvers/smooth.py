"""Minimize sum_k a_k KL(p_k | q_k) + L(beta), for a smooth convex loss L, by proximal Newton steps.

Each step replaces L by its second-order expansion and solves the resulting entropy program exactly. Every
iterate after the start therefore satisfies the supports and the restrictions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.information import compute_divergence
from gmeest.entropy.linalg import factorize_least_squares, matvec, solve_with_factor
from gmeest.entropy.program import Program, QuadraticLoss, Solution
from gmeest.entropy.solvers.dispatch import Solver
from gmeest.entropy.solvers.dual import solve_natural_params

_MAX_ITERATIONS = 300
_MAX_HALVINGS = 30
# Within 1/30 of a standard error the expansion is accurate, and rounding could hide the objective's decrease.
_FULL_STEP_SQUARED_LENGTH = 1e-3


@dataclass(frozen=True)
class Expansion:
    """The second-order expansions of a batch of losses about ``params``."""

    params: Array  # (batch_size, K)
    value: Array  # (batch_size,)
    quadratic_loss: QuadraticLoss  # has the loss's gradient and Hessian at params

    def approximate_value(self, params: Array) -> Array:
        """Return the second-order approximation of the loss at ``params``, of shape (batch_size,)."""
        scaled_step = matvec(self.quadratic_loss.factor, params - self.params)
        return self.value + np.vecdot(
            scaled_step, scaled_step / 2 - self.quadratic_loss.compute_residuals(self.params)
        )


Loss: TypeAlias = Callable[[Array], Expansion]
_ExpansionT = TypeVar("_ExpansionT", bound=Expansion)


@dataclass(frozen=True)
class ProximalStep:
    """The step to the minimum of the penalty plus the loss's expansion."""

    direction: Array  # (batch_size, K)
    squared_length: Array  # (batch_size,), in standard errors; NaN if there is no step
    skip_line_search: Array | bool = False
    solution: Solution | None = None  # of the subproblem, if that is an entropy program


@dataclass(frozen=True)
class ProximalResult(Generic[_ExpansionT]):
    """The final state of `run_proximal_newton`."""

    expansion: _ExpansionT
    last_step: ProximalStep
    iterations: int
    is_step_applied: bool  # whether expansion already includes last_step


def run_proximal_newton(
    loss: Callable[[Array], _ExpansionT],
    penalty: Callable[[Array], Array],
    compute_step: Callable[[_ExpansionT, ProximalStep | None], ProximalStep],
    start: _ExpansionT,
    tolerance: float,
) -> ProximalResult[_ExpansionT]:
    """Minimize ``loss`` + ``penalty`` until each step's squared length is at most ``tolerance``, or stalls.

    ``compute_step(expansion, previous_step)`` solves the subproblem. ``previous_step`` is None at the start.
    """
    expansion = start
    step = None
    for iteration in range(1, _MAX_ITERATIONS + 1):
        step = compute_step(expansion, step)
        is_active = step.squared_length > tolerance
        if not is_active.any():
            return ProximalResult(expansion, step, iteration, is_step_applied=False)
        expansion, has_stalled = _backtrack(loss, penalty, expansion, step)
        if (has_stalled | ~is_active).all():
            break
    assert step is not None
    return ProximalResult(expansion, step, iteration, is_step_applied=True)


def minimize_composite(
    loss: Loss,
    program: Program,
    start: Expansion,
    solve: Solver,
    tolerance: float = 1e-8,
    convex: bool = False,
) -> tuple[Solution, Expansion]:
    """Return the optimum of ``program`` with ``loss`` added to its objective, and the last expansion.

    ``tolerance`` bounds the last step's squared length in standard errors. The remaining error is about its
    square. ``convex`` indicates that ``solve`` imposes constraints that are not in ``program``.
    """
    support = program.coefficients
    prior_precision = program.coefficient_weight / support.standard_deviation**2
    # The objective at a start that may be infeasible is not comparable with that at the next iterate.
    is_outside_support = ((start.params <= support.lower) | (start.params >= support.upper)).any(axis=1)
    may_be_infeasible = np.asarray(is_outside_support | (convex or program.restrictions is not None))

    def compute_penalty(params: Array) -> Array:
        value = np.vecdot(
            program.coefficient_weight, compute_divergence(support, solve_natural_params(support, params)[0])
        )
        return (
            value if program.quadratic_loss is None else value + program.quadratic_loss.compute_value(params)
        )

    def compute_step(expansion: Expansion, previous_step: ProximalStep | None) -> ProximalStep:
        quadratic_loss = expansion.quadratic_loss + program.quadratic_loss
        solution = solve(replace(program, quadratic_loss=quadratic_loss))
        direction = np.where(solution.converged[:, None], solution.params - expansion.params, 0.0)
        scaled_step = matvec(quadratic_loss.factor, direction)
        squared_length = np.vecdot(scaled_step, scaled_step) + np.vecdot(prior_precision, direction**2)
        return ProximalStep(direction, squared_length, may_be_infeasible & (previous_step is None), solution)

    result = run_proximal_newton(loss, compute_penalty, compute_step, start, tolerance)
    solution = result.last_step.solution
    assert solution is not None
    converged = solution.converged & (result.last_step.squared_length <= tolerance)
    return replace(solution, converged=converged, iterations=result.iterations), result.expansion


def minimize_ridge(
    loss: Callable[[Array], _ExpansionT],
    priors: QuadraticLoss,
    scale: Array,
    start: _ExpansionT,
    tolerance: float = 1e-2,
) -> tuple[Array, _ExpansionT]:
    """Return the minimizer of ``loss`` + ``priors``, of shape (batch_size, K), and the last expansion.

    Each step is a least-squares problem with the ridge term (1e-6 ``scale``)^2, which keeps unidentified
    combinations of the coefficients at their starting values.
    """
    damping = (1e-6 * scale) ** 2

    def compute_step(expansion: Expansion, previous_step: ProximalStep | None) -> ProximalStep:
        quadratic_loss = expansion.quadratic_loss + priors
        weights = np.ones((1, quadratic_loss.target.shape[1]))
        residuals = quadratic_loss.compute_residuals(expansion.params)
        factor, scaled_step, _ = factorize_least_squares(
            quadratic_loss.factor, weights, residuals, ridge=damping, targets=0 * damping
        )
        direction = solve_with_factor(factor, scaled_step[:, None], solve_transpose=False)[:, 0]
        return ProximalStep(direction, np.vecdot(scaled_step, scaled_step))

    result = run_proximal_newton(loss, priors.compute_value, compute_step, start, tolerance)
    if result.is_step_applied:
        return result.expansion.params, result.expansion
    return result.expansion.params + result.last_step.direction, result.expansion


def _backtrack(
    loss: Callable[[Array], _ExpansionT],
    penalty: Callable[[Array], Array],
    current: Expansion,
    step: ProximalStep,
) -> tuple[_ExpansionT, Array]:
    """Halve each step until the objective decreases. Return the new expansion, and which problems stall."""
    direction = step.direction
    takes_full_step = step.skip_line_search | (step.squared_length < _FULL_STEP_SQUARED_LENGTH)
    if takes_full_step.all():
        return loss(current.params + direction), ~takes_full_step
    current_objective = current.value + penalty(current.params)
    max_objective = current_objective + 1e-12 * np.abs(current_objective)
    for _ in range(_MAX_HALVINGS):
        trial = loss(current.params + direction)
        is_accepted = takes_full_step | (trial.value + penalty(trial.params) <= max_objective)
        if is_accepted.all():
            break
        direction = np.where(is_accepted[:, None], direction, direction / 2)
    return trial, ~is_accepted
