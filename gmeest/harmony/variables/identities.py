"""Detection and enforcement of linear identities among the variables, such as a total and its parts.

An identity is a row ``(c, k)``, which means ``c'x = k`` in the data's units. Its tolerance is the largest
residual that rounding of the data explains, and zero if it is exact. The scale of ``c`` is such that
residuals are in standard deviations.
"""

import numpy as np
from scipy.linalg import qr

from gmeest._jit import Array

# The largest residual of an exact identity, in standard deviations. Single precision stays below it.
_TOLERANCE = 3e-6
# With fewer rows than this beyond the number of variables, an exact relation may be chance.
_MIN_EXTRA_ROWS = 3
# The largest standard deviation of the residuals of an identity that holds only to the data's rounding.
_MAX_ROUNDING_STD = 0.01
_MAX_PASSES = 6


def find_identities(values: Array, columns: Array) -> tuple[Array, Array]:
    """Return the identities among ``columns``, and their tolerances."""
    exact, pivots = _find_null_space(values, columns, _TOLERANCE)
    exact = exact[is_satisfied(exact, np.zeros(len(exact)), values)]
    rounded = _find_null_space(values, np.setdiff1d(columns, pivots), _MAX_ROUNDING_STD)[0]
    tolerances = np.zeros(len(rounded))
    for k, identity in enumerate(rounded):
        tolerances[k] = sum(
            0.5 * abs(identity[i]) * _infer_resolution(values[:, i]) for i in np.flatnonzero(identity[:-1])
        )
    is_valid = is_satisfied(rounded, tolerances, values) & (tolerances > 0)
    return np.vstack([exact, rounded[is_valid]]), np.append(np.zeros(len(exact)), tolerances[is_valid])


def _infer_resolution(column: Array) -> float:
    """Return the decimal unit to which a column is rounded. It is zero for a dummy and for full precision."""
    distinct = np.unique(column[~np.isnan(column)])
    for unit in 0.1 ** np.arange(7 if distinct.size > 2 else 0):
        if np.abs(distinct / unit - np.round(distinct / unit)).max() < 0.01:
            return float(unit)
    return 0.0


def _find_null_space(values: Array, columns: Array, max_std: float) -> tuple[Array, Array]:
    """Return the relations with a residual std below ``max_std``, and one column that only each one has."""
    complete_rows = values[:, columns]
    complete_rows = complete_rows[~np.isnan(complete_rows).any(axis=1)]
    no_identities = np.zeros((0, values.shape[1] + 1)), columns[:0]
    if len(complete_rows) < columns.size + _MIN_EXTRA_ROWS:
        return no_identities
    is_varying = np.ptp(complete_rows, axis=0) > 0
    columns = columns[is_varying]
    complete_rows = complete_rows[:, is_varying]
    mean = complete_rows.mean(axis=0)
    std = complete_rows.std(axis=0)
    standardized = (complete_rows - mean) / std
    correlation = standardized.T @ standardized / len(complete_rows)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    null_space = eigenvectors[:, eigenvalues < max_std**2].T
    if null_space.size == 0:
        return no_identities
    # In echelon form each identity has few members, and one that no other has.
    pivots = qr(null_space, mode="r", pivoting=True)[1][: len(null_space)]
    null_space = np.linalg.solve(null_space[:, pivots], null_space)
    slopes = np.array([_prune_identity(identity, correlation, max_std) for identity in null_space]) / std
    identities = np.zeros((len(null_space), values.shape[1] + 1))
    identities[:, columns] = slopes
    identities[:, -1] = slopes @ mean
    return identities, columns[pivots]


def _prune_identity(identity: Array, correlation: Array, max_std: float) -> Array:
    """Remove the negligible members that rounding errors add to an identity."""
    for threshold in (1e-2, 1e-3, 1e-4, 1e-5):
        members = np.flatnonzero(np.abs(identity) > threshold)
        eigenvalues, eigenvectors = np.linalg.eigh(correlation[np.ix_(members, members)])
        if eigenvalues[0] < max_std**2:
            pruned = np.zeros(identity.size)
            pruned[members] = eigenvectors[:, 0] / np.abs(eigenvectors[:, 0]).max()
            return pruned
    return identity


def is_satisfied(identities: Array, tolerances: Array, values: Array) -> Array:
    """Return the mask of the identities that hold in every row in which all their members are observed."""
    satisfied = np.ones(len(identities), dtype=bool)
    for k, identity in enumerate(identities):
        members = np.flatnonzero(identity[:-1])
        residuals = values[:, members] @ identity[members] - identity[-1]
        satisfied[k] = not (np.abs(residuals) > tolerances[k] + 100 * _TOLERANCE).any()
    return satisfied


def _compute_residual_range(identity: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return an identity's member indices, and the range of c'x - k within each row's limits."""
    members = np.flatnonzero(identity[:-1])
    terms = np.sort([lower[:, members] * identity[members], upper[:, members] * identity[members]], axis=0)
    return members, terms.sum(axis=2, keepdims=True) - identity[-1]


def release_limits(identities: Array, lower: Array, upper: Array, is_free: Array) -> None:
    """Remove, in place, the limits of an identity's free members where it is infeasible."""
    for identity in identities:
        members, residual_range = _compute_residual_range(identity, lower, upper)
        is_released = is_free[:, members] & ((residual_range[0] > 0) | (residual_range[1] < 0))
        lower[:, members] = np.where(is_released, -np.inf, lower[:, members])
        upper[:, members] = np.where(is_released, np.inf, upper[:, members])


def propagate_constraints(constraints: Array, lower: Array, upper: Array) -> None:
    """Fix, in place, the limits of each unknown dummy that the ``constraints`` determine."""
    # The second pass propagates what a later constraint fixes to the earlier ones.
    for constraint in (*constraints, *constraints[:-1]):
        members, residual_range = _compute_residual_range(constraint, lower, upper)
        slopes = constraint[members]
        low = lower[:, members]
        high = upper[:, members]
        # A member cannot change the sum by more than the slack in that direction.
        is_infeasible = (low < high) & (np.abs(slopes) > np.abs(residual_range) + 1e-6 * np.abs(slopes).max())
        is_infeasible &= (
            (residual_range[0] < 1e-6) & (residual_range[1] > -1e-6) & (is_infeasible[0] != is_infeasible[1])
        )
        lower[:, members] = np.where(np.where(slopes > 0, is_infeasible[1], is_infeasible[0]), high, low)
        upper[:, members] = np.where(np.where(slopes > 0, is_infeasible[0], is_infeasible[1]), low, high)


def restore_identities(
    identities: Array,
    tolerances: Array,
    points: Array,
    is_free: Array,
    is_integer: Array,
    bounds: Array,
    user_bounds: Array,
    widths: Array,
) -> None:
    """Restore the identities in ``points``, of shape (rows, draws, variables), after rounding and clipping.

    One free member absorbs each residual. In order of priority it stays within its bounds, is not an integer,
    is in no other identity, has the finest steps and has the widest range. A row's only free member is
    determined by the others, so only ``user_bounds`` limit it.
    """
    is_shared = np.count_nonzero(identities[:, :-1], axis=0) > 1
    for _ in range(_MAX_PASSES):
        has_changed = False
        for identity, tolerance in zip(identities, tolerances, strict=True):
            members = np.flatnonzero(identity[:-1])
            slopes = identity[members]
            residuals = points[..., members] @ slopes - identity[-1]
            row, draw = np.nonzero(
                (np.abs(residuals) > tolerance + 1e-11) & is_free[:, members].any(axis=1, keepdims=True)
            )
            current = points[row, draw][:, members]
            required = current - residuals[row, draw, None] / slopes
            is_only_free = np.count_nonzero(is_free[row][:, members], axis=1, keepdims=True) == 1
            is_out_of_bounds = (
                np.abs((np.clip(required, *bounds[:, members]) - required) * slopes) > tolerance + _TOLERANCE
            )
            low, high = np.where(
                is_only_free & is_out_of_bounds, user_bounds[:, None, members], bounds[:, None, members]
            )
            adjusted = np.clip(np.where(is_integer[members], np.round(required), required), low, high)
            # A rounding error must not move a value off its bound.
            for bound in bounds[:, members]:
                adjusted = np.where(np.abs((adjusted - bound) * slopes) < _TOLERANCE, bound, adjusted)
            is_coarse = is_integer[members] & (np.abs(slopes) > 1.001 * np.abs(slopes).min())
            sizes = np.abs(slopes) * widths[members]
            priority = (
                8.0 * ~is_integer[members]
                + 4.0 * ~is_shared[members]
                + 2.0 * ~is_coarse
                + sizes / sizes.max()
            )
            shortfall = np.abs(np.clip(required, low, high) - required) * np.abs(slopes)
            priority = np.where(shortfall > _TOLERANCE, -shortfall, priority)
            chosen = np.where(is_free[row][:, members], priority, -np.inf).argmax(axis=1)
            chosen_values = adjusted[np.arange(row.size), chosen]
            points[row, draw, members[chosen]] = chosen_values
            has_changed |= bool((chosen_values != current[np.arange(row.size), chosen]).any())
        if not has_changed:
            return
