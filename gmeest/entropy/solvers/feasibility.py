"""Linear programs that test whether an entropy program is feasible, and diagnose it if it is not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.program import Program, Restrictions, Solution
from gmeest.entropy.solvers.centering import center_program
from gmeest.entropy.support import Support
from gmeest.errors import ConvergenceError, GMEError, InfeasibleError

_ROWS_PER_ITERATION = 200
_MAX_LISTED_ROWS = 10
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Widening:
    """The minimum widening of the supports that makes a program feasible, and the rows that determine it."""

    amount: float
    row_indices: Array


def find_min_widening(program: Program, coefficient_rates: Array, error_rates: Array) -> Widening | None:
    """Return the minimum g >= 0 that makes a batch of one feasible, or None if there is none.

    Each lower bound decreases by g rates[0], and each upper bound increases by g rates[1], for
    ``coefficient_rates`` (2, K) and ``error_rates`` (2, N or 1). Few rows bind, so the linear program is
    solved by constraint generation.
    """
    exog = program.exog[0]
    endog = program.endog[0]
    errors = program.errors
    coefficients = program.coefficients
    row_count, param_count = exog.shape
    center = coefficients.center[0]
    error_width = (errors.upper - errors.lower).max()
    min_column_size = error_width / np.maximum(_get_support_widths(program), 1e-300)
    scale = error_width / np.maximum(np.abs(exog).max(axis=0), min_column_size)
    residuals = endog - exog @ center
    # Each row gives two inequalities: sign * x'(beta - center) - g * rate <= slack.
    sign = np.array([[1.0], [-1.0]])
    slack = np.stack([residuals - errors.lower[0], errors.upper[0] - residuals])
    slack[:, program.row_weight[0] == 0] = np.inf
    slack[1, row_count - program.inequality_count :] = np.inf
    rates = np.broadcast_to(error_rates, (2, row_count))

    support_matrix = np.column_stack(
        [np.vstack([-np.eye(param_count), np.eye(param_count)]), -(coefficient_rates / scale).ravel()]
    )
    support_slack = np.concatenate([center - coefficients.lower[0], coefficients.upper[0] - center])
    support_slack /= np.tile(scale, 2)
    matrix, bound, _ = _build_inequalities(program.restrictions, center, scale)
    fixed_matrix = np.vstack([support_matrix, np.column_stack([matrix, np.zeros(len(matrix))])])

    is_included = np.zeros((2, row_count), dtype=bool)
    violations = -slack
    while True:
        order = np.argsort(-np.where(is_included, -np.inf, violations), axis=None)
        most_violated = order[: _ROWS_PER_ITERATION + 2 * param_count]
        is_included.flat[most_violated[np.isfinite(slack.flat[most_violated])]] = True
        side, row = np.nonzero(is_included)
        data_matrix = np.column_stack([sign[side] * exog[row] * scale, -rates[side, row]]) / error_width
        result = _minimize_last_variable(
            np.vstack([data_matrix, fixed_matrix]),
            np.concatenate([slack[is_included] / error_width, support_slack, bound]),
        )
        if result is None:
            return None
        optimum, is_binding = result
        violations = sign * (exog @ (scale * optimum[:-1])) - optimum[-1] * rates - slack
        if violations.max(where=~is_included, initial=-np.inf) <= _TOLERANCE * error_width:
            return Widening(float(optimum[-1]), np.unique(row[is_binding[: len(row)]]))


def explain_failure(
    program: Program,
    row_labels: Sequence[Any] | Array,
    convex: bool = False,
    *,
    error_advice: str | None = None,
) -> GMEError:
    """Return the exception that diagnoses a batch of one on which a solver did not converge.

    ``convex`` indicates that the solver also imposed convex constraints. ``error_advice`` replaces the advice
    about ``error_support``, for a model that specifies its errors through other parameters.
    """
    magnitudes = np.append(np.abs(program.exog[0]).max(axis=0), np.abs(program.endog).max())
    is_out_of_range = (magnitudes > 1e70) | ((magnitudes > 0) & (magnitudes < 1e-70))
    if is_out_of_range.any():
        return GMEError(
            "The largest absolute value of each column must be between 1e-70 and 1e70; got "
            f"{magnitudes[is_out_of_range][0]:.3g}. Change the column's units."
        )
    if (conflict := find_restriction_conflict(program)) is not None:
        return conflict
    error_width = float((program.errors.upper - program.errors.lower).max())
    centered = center_program(program) or program
    widening = find_min_widening(
        centered, np.zeros((2, centered.exog.shape[2])), np.full((2, 1), error_width)
    )
    if widening is None or widening.amount <= _TOLERANCE:
        if convex:
            return ConvergenceError(
                "cvxpy did not converge under the convex constraints, and did not prove them infeasible. "
                "Write linear constraints as text, remove redundant ones, and leave the supports automatic."
            )
        return ConvergenceError(
            "The solver did not converge, although the program is feasible. The supports may be barely wide "
            "enough, or many orders of magnitude too wide: change their widths, or leave them automatic. "
            "Also center any regressor whose mean is far larger than its standard deviation."
        )
    labels = [str(row_labels[index]) for index in widening.row_indices[:_MAX_LISTED_ROWS]]
    if len(widening.row_indices) > _MAX_LISTED_ROWS:
        labels.append("...")
    restriction_clause = " and the restrictions" if program.restrictions else ""
    advice = error_advice or _format_error_advice(program.errors, widening.amount * error_width)
    return InfeasibleError(
        f"No coefficients within their supports{restriction_clause} keep every error within its support. "
        f"Rows in conflict: {', '.join(labels)}. {advice}"
    )


def _format_error_advice(errors: Support, shortfall: float) -> str:
    """Return advice for an error support whose bounds must each move outward by more than ``shortfall``."""
    if errors.points.shape[1] == 1:
        lower = errors.lower.item() - shortfall
        upper = errors.upper.item() + shortfall
        margin = (upper - lower) / 10
        advice = (
            f"The error support must reach past ({lower:.4g}, {upper:.4g}); "
            f"error_support=({lower - margin:.4g}, {upper + margin:.4g}) would do."
        )
    else:
        advice = f"Both bounds of each row's error support must move outward by more than {shortfall:.4g}."
    return f"{advice} Wider coefficient supports may also help, and an automatic error support always fits."


def apply_infeasibility_certificate(error: GMEError, solution: Solution) -> GMEError:
    """Return an InfeasibleError in place of a ConvergenceError if cvxpy proved the program infeasible."""
    if not (solution.is_infeasible and isinstance(error, ConvergenceError)):
        return error
    return InfeasibleError(
        "cvxpy proved that no coefficients within their supports satisfy the constraints and keep the errors "
        "within theirs. Check that the constraints are consistent, or widen the supports that were given."
    )


def find_restriction_conflict(program: Program) -> InfeasibleError | None:
    """Return an error that names restrictions inconsistent with each other or the supports, or None."""
    restrictions = program.restrictions
    coefficients = program.coefficients
    if restrictions is None:
        return None
    center = coefficients.center[0]
    scale = np.where(_get_support_widths(program) > 0, _get_support_widths(program), 1.0)
    variable_bounds = list(
        zip((coefficients.lower[0] - center) / scale, (coefficients.upper[0] - center) / scale, strict=True)
    )
    inequalities = _build_inequalities(restrictions, center, scale)
    return find_contradiction(restrictions) or _find_conflict(
        restrictions, *inequalities, variable_bounds, "cannot hold within the supports"
    )


def find_contradiction(restrictions: Restrictions) -> InfeasibleError | None:
    """Return an error that names mutually inconsistent restrictions, or None if there are none."""
    param_count = restrictions.matrix.shape[2]
    matrix, bound, restriction_indices = _build_inequalities(
        restrictions, np.zeros(param_count), np.ones(param_count)
    )
    bound = bound / (np.abs(bound).max() or 1.0)
    return _find_conflict(restrictions, matrix, bound, restriction_indices, None, "contradict each other")


def _find_conflict(
    restrictions: Restrictions,
    matrix: Array,
    bound: Array,
    restriction_indices: Array,
    variable_bounds: list[Any] | None,
    description: str,
) -> InfeasibleError | None:
    result = _minimize_last_variable(np.column_stack([matrix, -np.ones(len(matrix))]), bound, variable_bounds)
    if result is None or result[0][-1] <= _TOLERANCE:
        return None
    labels = dict.fromkeys(restrictions.labels[row] for row in restriction_indices[result[1]])
    return InfeasibleError(f"These restrictions {description}: {'; '.join(labels)}.")


def _get_support_widths(program: Program) -> Array:
    return program.coefficients.upper[0] - program.coefficients.lower[0]


def _build_inequalities(
    restrictions: Restrictions | None, center: Array, scale: Array
) -> tuple[Array, Array, Array]:
    """Return A and b of A u <= b, for beta = center + scale * u, and the restriction behind each row."""
    if restrictions is None:
        return np.empty((0, len(center))), np.empty(0), np.empty(0, dtype=int)
    restriction_count = len(restrictions.labels)
    restriction_indices = np.concatenate(
        [np.arange(restriction_count), np.flatnonzero(restrictions.is_equality)]
    )
    matrix = restrictions.matrix[0, restriction_indices]
    bound = restrictions.bound[0, restriction_indices]
    norm = np.abs(matrix * scale).max(axis=1)
    factor = np.where(np.arange(len(restriction_indices)) < restriction_count, 1.0, -1.0) / np.where(
        norm > 0, norm, 1.0
    )
    return matrix * scale * factor[:, None], (bound - matrix @ center) * factor, restriction_indices


def _minimize_last_variable(
    matrix: Array, bound: Array, bounds: list[Any] | None = None
) -> tuple[Array, Array] | None:
    """Minimize the last variable, which is non-negative, subject to A u <= b.

    Returns the optimum and a mask of the binding rows, or None if the linear program has no solution.
    """
    from scipy.optimize import linprog

    free_count = matrix.shape[1] - 1
    bounds = [(None, None)] * free_count if bounds is None else bounds
    result = linprog(np.r_[np.zeros(free_count), 1.0], A_ub=matrix, b_ub=bound, bounds=[*bounds, (0, None)])
    if not result.success:
        return None
    return result.x, np.abs(result.ineqlin.marginals) > _TOLERANCE
