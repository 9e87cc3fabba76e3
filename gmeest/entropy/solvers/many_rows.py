"""Solve a program of many rows with one Gram matrix, and one pass over the rows for each step.

On a wide support an error's cross entropy is nearly quadratic, and over many rows its Hessian averages to a
scalar psi times that of least squares. Each proximal step therefore uses the exact gradient and that
approximate Hessian. The error support must be the default one: equal weights on (-V, 0, V).
"""

import math
from dataclasses import replace

import numpy as np

from gmeest._jit import Array, lean_kernel, to_kernel_array
from gmeest.entropy.linalg import factorize_least_squares, invert_triangular
from gmeest.entropy.program import Program, QuadraticLoss, Solution
from gmeest.entropy.solvers.active_set import solve_within_restrictions
from gmeest.entropy.solvers.smooth import Expansion, ProximalStep, run_proximal_newton

_MIN_CELLS = 100_000
_MIN_ROWS_PER_PARAM = 20
_BLOCK_CELLS = 60_000
_TOLERANCE = 1e-6  # on the length of the last step, in standard errors
_MAX_CONTRACTION_RATE = 0.2  # of successive step lengths; at a slower rate the dual solver is faster


def solve_many_rows(program: Program, least_squares: QuadraticLoss) -> Solution | None:
    """Return the solution of a batch of one, or None if this method does not apply or converges slowly.

    ``least_squares`` is the second-order expansion of the data rows' cross entropy about zero error.
    """
    if not _is_applicable(program):
        return None
    subproblem = Program.from_quadratic_loss(
        least_squares + program.quadratic_loss,
        program.coefficients,
        program.coefficient_weight,
        program.restrictions,
    )
    start = solve_within_restrictions(subproblem)
    if not start.converged[0]:
        return None
    loss = _DataLoss(program, least_squares, start.variance)
    residual_scale = np.linalg.norm(least_squares.compute_residuals(start.params)) / np.sqrt(
        program.exog.shape[1]
    )
    tolerance = float(_TOLERANCE * residual_scale) ** 2
    no_step = ProximalStep(np.zeros_like(start.params), np.full(1, np.nan))

    def compute_step(expansion: Expansion, previous_step: ProximalStep | None) -> ProximalStep:
        if np.isnan(expansion.quadratic_loss.target).any():
            return no_step
        solution = solve_within_restrictions(
            replace(subproblem, quadratic_loss=expansion.quadratic_loss + program.quadratic_loss)
        )
        direction = solution.params - expansion.params
        squared_length = ((direction @ least_squares.factor[0].T) ** 2).sum(axis=1)
        is_slow = previous_step is not None and squared_length[0] > max(
            _MAX_CONTRACTION_RATE**2 * previous_step.squared_length[0], tolerance
        )
        if is_slow or not solution.converged[0]:
            return no_step
        return ProximalStep(direction, squared_length, skip_line_search=True, solution=solution)

    # There is no line search, so neither the loss nor the penalty is evaluated.
    step = run_proximal_newton(loss, np.zeros_like, compute_step, loss(start.params), tolerance).last_step
    if step.solution is None or not step.squared_length[0] <= tolerance:
        return None
    return replace(step.solution, error_natural_params=loss.natural_params, error_variance=loss.variances)


def _is_applicable(program: Program) -> bool:
    _, row_count, param_count = program.exog.shape
    if row_count * param_count < _MIN_CELLS or row_count < _MIN_ROWS_PER_PARAM * param_count:
        return False
    if program.batch_size > 1 or program.inequality_count or program.errors.offsets.shape != (1, 1, 3):
        return False
    lower, middle, upper = program.errors.points[0, 0]
    return bool(lower == -upper and middle == 0 and np.ptp(program.errors.weights) == 0)


class _DataLoss:
    """sum_i n_i KL(w_i | u_i) as a function of beta, with the errors' distributions at the last beta."""

    def __init__(self, program: Program, least_squares: QuadraticLoss, coefficient_variance: Array) -> None:
        self._program = program
        self._least_squares = least_squares
        # A negligible multiple of the prior precision keeps the factor of a singular design invertible.
        ridge = 1e-12 * program.coefficient_weight / coefficient_variance
        factor = factorize_least_squares(
            least_squares.factor, np.ones(least_squares.target.shape), ridge=ridge
        )[0]
        self._inverse_factor = invert_triangular(factor)[0]
        self.natural_params = np.empty((1, program.exog.shape[1]))
        self.variances = np.empty_like(self.natural_params)

    def __call__(self, params: Array) -> Expansion:
        """Return the expansion at ``params``, without a value. It is NaN if an error leaves its support."""
        least_squares = self._least_squares
        psi, excess_score = self._accumulate_derivatives(params[0])
        residuals = least_squares.compute_residuals(params)
        excess_step = self._inverse_factor @ (excess_score @ self._inverse_factor)
        adjusted_residuals = residuals + least_squares.factor[0] @ excess_step
        target = least_squares.target - residuals + adjusted_residuals / psi
        return Expansion(
            params, np.full(1, np.nan), QuadraticLoss(least_squares.factor, target).scale_by(psi)
        )

    def _accumulate_derivatives(self, params: Array) -> tuple[float, Array]:
        """Return psi, and the score minus that of least squares, (K,). Blocks of rows fit the CPU's cache."""
        exog = self._program.exog[0]
        endog = self._program.endog[0]
        weights = to_kernel_array(self._program.row_weight[0])
        half_width = self._program.errors.points[0, 0, 2]
        total_curvature = 0.0
        excess_score = np.zeros(len(params))
        block_size = _BLOCK_CELLS // len(params) + 16
        for start in range(0, len(exog), block_size):
            block = slice(start, start + block_size)
            errors = endog[block] - exog[block] @ params
            total_curvature += _invert_three_point_means(
                errors, weights[block], half_width, self.natural_params[0, block], self.variances[0, block]
            )
            excess_score += errors @ exog[block]
        return total_curvature / weights.sum(), excess_score


@lean_kernel
def _invert_three_point_means(
    errors: Array, weights: Array, half_width: float, natural_params: Array, variances: Array
) -> float:
    """Fill in ``natural_params`` and ``variances`` of errors with equal prior weights on (-V, 0, V).

    With r = e / V and q = sqrt(4 - 3 r^2), the natural parameter is ln((r + q) / (2 - 2 r)) / V, whose linear
    term is 1.5 r / V, and the variance is V^2 q (q - 1) / 3. ``errors`` is overwritten with the weighted
    nonlinear term. Returns the weighted sum of the curvatures relative to that at zero, or NaN if |r| >= 1.
    """
    total_curvature = 0.0
    inverse_width = 1 / half_width
    for i in range(len(errors)):
        r = errors[i] * inverse_width * (weights[i] > 0)
        square = r * r
        if not square < 1:
            return math.nan
        q = math.sqrt(4 - 3 * square)
        if square < 4e-4:
            nonlinear_term = r * square * (0.5625 + square * (0.35859375 + square * 0.26555524553571427))
        else:
            nonlinear_term = math.copysign(math.log((abs(r) + q) / (2 - 2 * abs(r))), r) - 1.5 * r
        natural_params[i] = (1.5 * r + nonlinear_term) * inverse_width
        variances[i] = half_width * half_width * q * (q - 1) * (1 / 3)
        total_curvature += weights[i] * 2 / (q * (q - 1))
        errors[i] = weights[i] * nonlinear_term * inverse_width
    return total_curvature
