"""Place automatic supports around a pilot estimate, and widen them where constraints require it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmeest._jit import Array, Input2D, InputMask, Output2D, typed_kernel
from gmeest.entropy.program import UNIT_ERRORS, Program, QuadraticLoss
from gmeest.entropy.solvers.active_set import solve_within_restrictions
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.entropy.solvers.feasibility import find_min_widening
from gmeest.entropy.solvers.primal import project_onto_constraints
from gmeest.entropy.support import Support, take_batch
from gmeest.supports.pilot import Pilot
from gmeest.supports.specification import SupportSpec

# The half-width of an unpenalized column's support, over the plausible magnitude of its coefficient.
_UNPENALIZED_WIDTH_FACTOR = 100.0
# A chain with memory below 1 keeps a support until the rule's width is this multiple of it,
_MAX_WIDTH_RATIO = 2.0
# or until the estimate's distance from its midpoint is this fraction of its half-width.
_MAX_RELATIVE_OFFSET = 0.75


@dataclass(frozen=True, eq=False)
class InheritedPrior:
    """The priors that a chain passes to its next sample, on the previous supports."""

    support: Support
    is_inherited: Array  # (param_count,) False for a coefficient that the previous samples did not have
    is_fixed: bool  # whether the previous supports must remain unchanged


def place_supports(
    coefficients: SupportSpec, pilot: Pilot, error_bound: Array, inherited: InheritedPrior | None = None
) -> Support:
    """Return the supports of all coefficients, with the automatic ones sized from ``pilot``.

    A penalized coefficient's support has the pilot's prior variance, and a half-width c_k of at least twice
    its estimate. An intercept's is centered on its estimate, with the half-width
    10 (``error_bound`` + sum_k |mean x_k| c_k), so that only the slopes' priors shrink. ``error_bound`` has
    shape (batch_size,), or (batch_size, param_count) for several equations.
    """
    template = coefficients.support
    columns = pilot.columns
    param_count = len(columns.is_unpenalized)
    shape = (max(len(pilot.params), len(pilot.prior_sd)), param_count)
    center = np.zeros(shape)
    center += pilot.prior_center
    half_width = np.empty(shape)
    equations = [(index, *equation.indices(param_count)[:2]) for index, equation in columns.intercepts]
    _fill_half_widths(
        pilot.params,
        pilot.prior_sd,
        columns.mean,
        columns.is_unpenalized,
        np.array(equations, np.float64).reshape(-1, 3),
        error_bound.reshape(len(error_bound), -1),
        coefficients.is_automatic,
        template.standard_deviation,
        template.lower,
        template.upper,
        center,
        half_width,
    )
    prior_mean = coefficients.prior_mean
    if prior_mean is not None:
        half_width = np.fmax(half_width, 2 * np.abs(prior_mean - center))
    if inherited is not None:
        return _update_inherited_supports(inherited, coefficients, pilot.params, center, half_width)
    support = template.shift_and_scale(center, half_width)
    return support if prior_mean is None else set_prior_means(support, prior_mean)


@typed_kernel
def _fill_half_widths(
    params: Input2D,
    prior_sd: Input2D,
    mean: Input2D,
    is_unpenalized: InputMask,
    equations: Input2D,
    error_bound: Input2D,
    is_automatic: InputMask,
    template_sd: Input2D,
    template_lower: Input2D,
    template_upper: Input2D,
    center: Output2D,
    half_width: Output2D,
) -> None:
    """Fill in the shift and scale of each template, which are 0 and 1 for a given support.

    ``center`` starts at the priors' centers. A row of ``equations`` holds the index of an intercept, and the
    start and stop of its equation's columns.
    """
    batch_size, param_count = center.shape
    for b in range(batch_size):
        param_batch = b % len(params)
        mean_batch = b % len(mean)
        for j in range(param_count):
            magnitude = abs(params[param_batch, j] - center[b, j])
            standard_deviation = prior_sd[b % len(prior_sd), j]
            if not is_automatic[j]:
                half_width[b, j] = (template_upper[0, j] - template_lower[0, j]) / 2
            elif is_unpenalized[j]:
                half_width[b, j] = _UNPENALIZED_WIDTH_FACTOR * max(standard_deviation, magnitude)
            else:
                half_width[b, j] = max(standard_deviation / max(template_sd[0, j], 1e-3), 2 * magnitude)
        for equation in range(len(equations)):
            index = int(equations[equation, 0])
            bound = error_bound[b % len(error_bound), index % error_bound.shape[1]]
            for j in range(int(equations[equation, 1]), int(equations[equation, 2])):
                if j != index:
                    bound += abs(mean[mean_batch, j]) * half_width[b, j]
            center[b, index] = params[param_batch, index]
            half_width[b, index] = 10 * bound / abs(mean[mean_batch, index])
        for j in range(param_count):
            if not is_automatic[j]:
                center[b, j] = 0.0
                half_width[b, j] = 1.0


def set_prior_means(support: Support, means: Array) -> Support:
    """Return ``support`` with the priors of minimum cross entropy that have ``means``, where not NaN."""
    is_specified = ~np.isnan(means)
    natural_params = solve_natural_params(support, np.where(is_specified, means, support.center))[0]
    if support.natural_params is not None:
        natural_params = np.where(is_specified, natural_params, support.natural_params)
    return support.with_natural_params(natural_params)


def _update_inherited_supports(
    inherited: InheritedPrior, coefficients: SupportSpec, params: Array, center: Array, half_width: Array
) -> Support:
    """Return the inherited supports, with those that are new or too narrow replaced. Prior means are kept."""
    previous = inherited.support
    lower, upper = previous.bounds
    is_near_bound = np.abs(2 * params - lower - upper) > _MAX_RELATIVE_OFFSET * (upper - lower)
    is_too_narrow = is_near_bound | (2 * half_width > _MAX_WIDTH_RATIO * (upper - lower))
    is_replaced = coefficients.is_automatic & (
        (is_too_narrow & (not inherited.is_fixed)) | ~inherited.is_inherited
    )
    if not is_replaced.any():
        return previous
    prior_mean = previous.prior_mean
    min_half_width = np.maximum((upper - lower) / 2, 2 * np.abs(prior_mean - center)) * inherited.is_inherited
    points = coefficients.support.shift_and_scale(center, np.maximum(half_width, min_half_width)).points
    support = replace(previous, points=np.where(is_replaced[:, :, None], points, previous.points))
    return set_prior_means(support, np.where(is_replaced & inherited.is_inherited, prior_mean, np.nan))


def remove_support_bounds(
    support: Support, weight: Array, which: Array, stretch: float = 1e4
) -> tuple[Support, Array]:
    """Return supports and weights that make the priors in the mask ``which`` normal, with the same moments.

    Scaling a support by ``stretch`` and its weight by the square keeps its curvature and removes its bounds.
    """
    factor = np.where(which, stretch, 1.0)
    return support.scale_about(factor, support.prior_mean), weight * factor**2


def fit_restricted_pilot(
    rows: QuadraticLoss,
    program: Program,
    is_adjustable: Array,
    start: Array,
    convex: Sequence[Callable[[Any], Any]],
) -> Array:
    """Return the ridge estimate on ``rows`` under the priors, supports and restrictions of ``program``.

    Supports in the mask ``is_adjustable`` do not bound it. It equals ``start`` for an infeasible problem.
    """
    params = start + np.zeros((max(len(rows.target), program.batch_size), 1))
    unsolved_indices = np.arange(len(params))
    unit_weights = np.ones((1, rows.target.shape[1]))
    for stretch in (1e4, 1e8, 1e12):
        support, weight = remove_support_bounds(
            program.coefficients, program.coefficient_weight, is_adjustable, stretch
        )
        errors = UNIT_ERRORS.scale_about(stretch * 1.5**0.5)
        ridge_program = Program(
            rows.factor, rows.target, support, errors, unit_weights * stretch**2, weight, program.restrictions
        )
        solution = solve_within_restrictions(ridge_program.take(unsolved_indices))
        params[unsolved_indices[solution.converged]] = solution.params[solution.converged]
        unsolved_indices = unsolved_indices[~solution.converged]
        if not len(unsolved_indices):
            break
    if not convex:
        return params
    for index in range(len(params)):
        problem = program.take([index])
        prior_factor = np.diag(
            np.sqrt(problem.coefficient_weight[0]) / problem.coefficients.standard_deviation[0]
        )
        hessian_factor = np.vstack([take_batch(rows.factor, [index])[0], prior_factor])
        params[index] = project_onto_constraints(
            params[index], hessian_factor, problem, ~is_adjustable, convex
        )
    return params


def widen_until_feasible(
    program: Program, has_failed: Array, automatic: Array, adjust_errors: bool
) -> Program:
    """Return ``program`` with the ``automatic`` supports at twice the width that makes it feasible.

    Only problems in the mask ``has_failed`` change. Error supports are widened too if ``adjust_errors``.
    """
    support = program.coefficients
    midpoint = np.add(*support.bounds) / 2
    factor = np.ones((len(has_failed), 1))
    for index in np.flatnonzero(has_failed):
        problem = program.take([index])
        center = take_batch(midpoint, [index])
        half_widths = np.concatenate(
            [center - problem.coefficients.lower, problem.coefficients.upper - center]
        )
        error_half_widths = np.concatenate([-problem.errors.lower, problem.errors.upper])
        stretch = find_min_widening(problem, half_widths * automatic, error_half_widths * adjust_errors)
        if stretch is not None and stretch.amount > 0:
            factor[index] = 2 * (1 + stretch.amount)
    if (factor == 1).all():
        return program
    widened = support.scale_about(np.where(automatic, factor, 1.0), midpoint)
    widened = replace(widened, points=np.where(automatic[:, None], widened.points, support.points))
    if support.natural_params is not None:
        widened = set_prior_means(widened, np.where(automatic, support.prior_mean, np.nan))
    errors = program.errors.shift_and_scale(0.0, factor) if adjust_errors else program.errors
    return replace(program, coefficients=widened, errors=errors)
