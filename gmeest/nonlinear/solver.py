"""Minimize sum_k a_k KL(p_k | q_k) + L(beta) for a loss that need not be convex, from a batch of starts.

This is Levenberg and Marquardt's method. Each step solves the entropy program of the linearized equations
with a damping term, so that every iterate satisfies the supports and the restrictions. A start has converged
only if the undamped step is negligible.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.information import compute_divergence
from gmeest.entropy.program import Program, QuadraticLoss, Restrictions, Solution
from gmeest.entropy.solvers.dispatch import Solver
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.entropy.support import Support, take_batch
from gmeest.nonlinear.loss import Linearization, ResidualLoss

MAX_ITERATIONS = 1000
COLD_DAMPING = 1e-2
WARM_DAMPING = 1e-10
_MAX_DAMPING = 1e12
# Bounds on the squared length of the undamped step, in standard errors. That step is then taken. The looser
# applies once rounding error hides any further decrease of the objective.
_TOLERANCE = 1e-8
_LOOSE_TOLERANCE = 1e-3
# A large sample may stop between those bounds, if the error after the step is this fraction of one row's
# influence. Convergence is linear, so that error is about the step times its ratio to the one before. The
# expansion then replaces a new evaluation after that step.
_MIN_LARGE_ROW_COUNT = 10_000
_INFLUENCE_FRACTION = 1e-2
# An unpenalized parameter enters each program on a support of this many conditional standard errors, with
# the inverse as its weight, so that its curvature is below rounding error.
_FREE_WIDTH = 1e8


@dataclass(frozen=True, eq=False)
class Penalty:
    """The supports and restrictions of a batch of problems, and the solver of their programs.

    Attributes
    ----------
    support, weights, restrictions
        As in `Regularization`.
    is_free : ndarray, (K,)
        True for an unpenalized parameter, whose support is ignored.
    solve_program : Solver
    is_constrained : bool
        Whether there are restrictions, or ``solve_program`` imposes convex constraints.
    """

    support: Support
    weights: Array
    restrictions: Restrictions | None
    is_free: Array
    solve_program: Solver
    is_constrained: bool

    @property
    def precision(self) -> Array:
        """The priors' curvature about their centers, of shape (1 or batch_size, K)."""
        return self.weights * ~self.is_free / self.support.standard_deviation**2

    def compute_value(self, params: Array, indices: Array) -> Array:
        """Return the penalty of the problems at ``indices``."""
        if self.is_free.all():
            return np.zeros(len(params))
        support = self.support.take(indices)
        natural_params = solve_natural_params(support, np.where(self.is_free, support.center, params))[0]
        weights = take_batch(self.weights, indices) * ~self.is_free
        return np.vecdot(weights, compute_divergence(support, natural_params))

    def build_program(
        self, loss: QuadraticLoss | None, params: Array, scales: Array, indices: Array
    ) -> Program:
        """Return the program of ``loss``, which has the inverse conditional standard errors ``scales``."""
        support = self.support.take(indices)
        weights = take_batch(self.weights, indices)
        if self.is_free.any():
            stretch = _FREE_WIDTH / scales / support.standard_deviation
            free_points = params[:, :, None] + stretch[:, :, None] * support.offsets
            support = Support(
                np.where(self.is_free[:, None], free_points, support.points),
                support.weights,
                None if support.natural_params is None else support.natural_params * ~self.is_free,
            )
            weights = np.where(self.is_free, 1 / _FREE_WIDTH, weights)
        return Program.from_quadratic_loss(loss, support, weights, self.restrictions)

    def project_starts(self, starts: Array, typical_sizes: Array) -> tuple[Array, Array]:
        """Return the nearest points within the supports and restrictions, and whether there are any."""
        is_outside = ~self.is_free & ((starts < self.support.lower) | (starts > self.support.upper))
        if not (self.is_constrained or is_outside.any()):
            return starts, np.ones(len(starts), dtype=bool)
        sizes = np.where(
            self.is_free, np.maximum(np.abs(starts), typical_sizes), self.support.standard_deviation
        )
        factor = np.eye(starts.shape[1]) * (1e2 / sizes)[:, None]
        loss = QuadraticLoss(factor, 1e2 * starts / sizes)
        solution = self.solve_program(self.build_program(loss, starts, 1e-4 / sizes, np.arange(len(starts))))
        return np.where(solution.converged[:, None], solution.params, starts), solution.converged


@dataclass(frozen=True, eq=False)
class Descent(Linearization):
    """The last iterate of each start. Its multipliers are those of `Solution`, once it has converged."""

    penalty: Array
    converged: Array
    iterations: Array
    natural_params: Array
    variance: Array
    restriction_multipliers: Array

    @classmethod
    def from_starts(cls, loss: ResidualLoss, penalty: Penalty, starts: Array) -> Self:
        """Return the state before the first iteration."""
        batch_size = len(starts)
        indices = np.arange(batch_size)
        restriction_count = 0 if penalty.restrictions is None else len(penalty.restrictions.labels)
        return cls(
            **vars(loss.expand(starts, indices)),
            penalty=penalty.compute_value(starts, indices),
            converged=np.zeros(batch_size, dtype=bool),
            iterations=np.zeros(batch_size, dtype=int),
            natural_params=np.zeros(starts.shape),
            variance=np.ones(starts.shape),
            restriction_multipliers=np.zeros((batch_size, restriction_count)),
        )

    @property
    def objective(self) -> Array:
        """The loss plus the penalty, of shape (batch_size,)."""
        return self.value + self.penalty


@dataclass(frozen=True, eq=False)
class _Step:
    solution: Solution
    squared_length: Array  # in standard errors; infinite if the program was not solved
    loss_decrease: Array  # by the expansion


def minimize_objective(
    loss: ResidualLoss, penalty: Penalty, starts: Array, initial_damping: float = COLD_DAMPING
) -> Descent:
    """Descend from each of ``starts``, which must satisfy the supports and restrictions."""
    batch_size = len(starts)
    state = Descent.from_starts(loss, penalty, starts)
    typical_sizes = loss.function.typical_sizes
    is_large = loss.sample.nobs[0] >= _MIN_LARGE_ROW_COUNT
    max_error = is_large * _INFLUENCE_FRACTION / np.sqrt(max(loss.sample.nobs[0], 1.0))
    previous_lengths = np.zeros(batch_size)
    # Without it, rounding error in a singular Jacobian would count as a direction of descent.
    min_damping = (1e2 * loss.function.rank_tolerance) ** 2 * penalty.is_free
    damping = np.full(batch_size, initial_damping)
    growth = np.full(batch_size, 2.0)
    max_scales = np.zeros(starts.shape)
    indices = np.flatnonzero(np.isfinite(state.value))
    for iteration in range(1, MAX_ITERATIONS + 1):
        if not len(indices):
            break
        current = state.take(indices)
        scales = np.sqrt(
            np.vecdot(current.factor.mT, current.factor.mT) + take_batch(penalty.precision, indices)
        )
        max_scales[indices] = np.maximum(max_scales[indices], scales)
        is_zero = scales < 1e-100
        scales = np.where(is_zero, 1 / typical_sizes, scales)
        min_curvature = min_damping * scales**2
        curvature = damping[indices, None] * np.maximum(max_scales[indices], scales) ** 2 + min_curvature
        step = _solve_step(current, penalty, curvature, scales, indices)
        trial_params = np.where(step.solution.converged[:, None], step.solution.params, current.params)

        tolerance = np.clip(max_error * previous_lengths[indices], _TOLERANCE, _LOOSE_TOLERANCE)
        has_stalled = (damping[indices] > _MAX_DAMPING) | (iteration == MAX_ITERATIONS)
        is_final = np.zeros(len(indices), dtype=bool)
        tested = np.flatnonzero((step.squared_length <= tolerance) | has_stalled)
        if len(tested):
            undamped = _solve_step(
                current.take(tested), penalty, min_curvature[tested], scales[tested], indices[tested]
            )
            is_short = undamped.squared_length <= np.where(
                has_stalled[tested], _LOOSE_TOLERANCE, tolerance[tested]
            )
            is_final[tested] = is_short
            trial_params[is_final] = undamped.solution.params[is_short]
            state.converged[indices[is_final]] = True
            for name in ("natural_params", "variance", "restriction_multipliers"):
                getattr(state, name)[indices[is_final]] = getattr(undamped.solution, name)[is_short]

        is_linear = is_large and is_final.all()
        trial = current.extrapolate(trial_params) if is_linear else loss.expand(trial_params, indices)
        trial_penalty = penalty.compute_value(trial_params, indices)
        decrease = current.objective - trial.value - trial_penalty
        is_accepted = decrease > np.where(is_final, -_LOOSE_TOLERANCE, 0.0)
        state.assign(indices[is_accepted], trial.take(is_accepted))
        state.penalty[indices[is_accepted]] = trial_penalty[is_accepted]
        previous_lengths[indices[is_accepted]] = np.sqrt(step.squared_length[is_accepted])
        state.iterations[indices] = iteration

        # Nielsen's update, from the ratio of the actual decrease to the predicted one.
        predicted = np.maximum(step.loss_decrease + current.penalty - trial_penalty, 1e-300)
        ratio = np.clip(decrease, 0.0, predicted) / predicted
        factor = np.where(is_accepted, np.maximum(1 - (2 * ratio - 1) ** 3, 0.1), growth[indices])
        damping[indices] = np.maximum(damping[indices] * factor, 1e-30)
        growth[indices] = np.where(is_accepted, 2.0, 2 * growth[indices])
        indices = indices[~(is_final | has_stalled)]
    return state


def _solve_step(
    current: Linearization, penalty: Penalty, curvature: Array, scales: Array, indices: Array
) -> _Step:
    """Return the step under a damping term with the diagonal Hessian ``curvature``."""
    diagonal = np.sqrt(curvature)
    damping_loss = QuadraticLoss(diagonal[:, None] * np.eye(diagonal.shape[1]), diagonal * current.params)
    program = penalty.build_program(
        current.to_quadratic_loss() + damping_loss, current.params, scales, indices
    )
    with np.errstate(all="ignore"):
        solution = penalty.solve_program(program)
    direction = np.where(solution.converged[:, None], solution.params - current.params, 0.0)
    change = np.vecdot(current.factor, direction[:, None])
    squared_length = np.vecdot(change, change) + np.vecdot(
        take_batch(penalty.precision, indices), direction**2
    )
    return _Step(
        solution,
        np.where(solution.converged, squared_length, np.inf),
        np.vecdot(change, current.residuals - change / 2),
    )
