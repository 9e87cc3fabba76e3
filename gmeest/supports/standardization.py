"""The scale of each column, and the mask of the columns that automatic supports do not penalize."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array, Input1D, Input2D, Output3D, OutputMask, typed_kernel
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.program import stack_rows
from gmeest.entropy.rank import SINGULAR_VALUE_TOLERANCE
from gmeest.entropy.svd import compute_svd
from gmeest.supports.specification import ColumnRole

# A residual below this fraction of its column's root mean square is treated as rounding error.
_RESIDUAL_TOLERANCE = 1e-12
_SAME_VALUE_TOLERANCE = 1e-7
# Dummies are sought among this many columns, or as many as there are rows.
_MAX_PAIRED_COLUMNS = 200
_PLAIN = ColumnRole.PLAIN.value
_CATEGORICAL = ColumnRole.CATEGORICAL.value
_LOWER_ORDER = ColumnRole.LOWER_ORDER.value


@dataclass(frozen=True, eq=False)
class Standardization:
    """The scales and means of the regressors, and the mask of the unpenalized ones.

    The unpenalized columns are intercepts, dummies and lower-order terms. A penalty on them would make the
    fit depend on an arbitrary origin or reference level.
    """

    scale: Array  # (batch_size, column_count); a coefficient times its scale has the outcome's units
    mean: Array  # (batch_size, column_count)
    is_unpenalized: Array  # (column_count,) True for unpenalized columns
    intercepts: tuple[tuple[int, slice], ...]  # each intercept's index, and the columns of its equation

    @classmethod
    def from_moments(cls, moments: CrossProducts, roles: Array | None) -> tuple["Standardization", Array]:
        """Return the standardization of the regressors, and the outcome's scale, of shape (batch_size,).

        ``roles`` holds each column's `ColumnRole`. Penalized columns are scaled after partialling out the
        unpenalized ones.
        """
        columns, outcome_scale = standardize_columns(moments, roles)
        return partial_out_unpenalized(columns, moments), outcome_scale

    @classmethod
    def concatenate(cls, parts: Sequence["Standardization"]) -> "Standardization":
        """Concatenate the standardizations of several equations."""
        result = parts[0]
        for part in parts[1:]:
            start = len(result.is_unpenalized)
            stop = start + len(part.is_unpenalized)
            intercepts = [(index, slice(*equation.indices(start))) for index, equation in result.intercepts]
            intercepts += [(start + index, slice(start, stop)) for index, _ in part.intercepts]
            result = cls(
                stack_rows(result.scale, part.scale),
                stack_rows(result.mean, part.mean),
                np.append(result.is_unpenalized, part.is_unpenalized),
                tuple(intercepts),
            )
        return result


def standardize_columns(
    moments: CrossProducts, roles: Array | None, has_absorbed_effects: bool = False
) -> tuple[Standardization, Array]:
    """Return the standardization of the regressors before any partialling out, and the outcome's scale.

    Scales are standard deviations if the model has a constant, and root mean squares otherwise. The constant
    may be an intercept, a combination of unpenalized columns, or part of the absorbed effects.
    """
    mean = moments.mean
    column_count = mean.shape[1] - 1
    roles = np.zeros(column_count) if roles is None else roles.astype(np.float64)
    unpenalized_mask = np.empty(column_count, dtype=bool)
    scale = np.empty((2, *mean.shape))
    can_search_pairs = column_count <= max(moments.factor.shape[1] + 1, _MAX_PAIRED_COLUMNS)
    intercept_index, has_dummy_pair = _classify_columns(
        mean, moments.variance, roles, can_search_pairs, unpenalized_mask, scale
    )
    if has_dummy_pair:
        unpenalized_mask |= _find_exclusive_dummies(moments, roles)
    intercepts: tuple[tuple[int, slice], ...] = ()
    if intercept_index >= 0 and not has_absorbed_effects:
        unpenalized_mask[intercept_index] = True
        intercepts = ((intercept_index, slice(None)),)
    has_constant = intercepts or has_absorbed_effects or _is_constant_in_span(moments, unpenalized_mask)
    scale = scale[0 if has_constant else 1]
    return Standardization(scale[:, :-1], mean[:, :-1], unpenalized_mask, intercepts), scale[:, -1]


@typed_kernel
def _classify_columns(
    mean: Input2D,
    variance: Input2D,
    roles: Input1D,
    can_search_pairs: bool,
    is_unpenalized: OutputMask,
    scale: Output3D,
) -> tuple[int, bool]:
    """Fill in the mask that ``roles`` imply, and positive scales about the means and then about zero.

    Returns the index of a constant column, preferably of ones, or -1; and whether two plain columns may be
    dummies, as mean(x^2) / mean(x) is equal in both.
    """
    batch_size, column_count = mean.shape
    intercept_index = -1
    has_dummy_pair = False
    for j in range(column_count):
        is_constant = True
        for b in range(batch_size):
            magnitude = abs(mean[b, j])
            is_constant &= variance[b, j] == 0 and magnitude > 0
            root_mean_square = math.sqrt(variance[b, j] + magnitude * magnitude)
            scale[1, b, j] = root_mean_square if root_mean_square > 0 else 1.0
            scale[0, b, j] = math.sqrt(variance[b, j]) if variance[b, j] > 0 else scale[1, b, j]
        if j == len(roles):  # the outcome
            break
        if is_constant and (intercept_index < 0 or (mean[0, j] == 1 and mean[0, intercept_index] != 1)):
            intercept_index = j
        is_unpenalized[j] = roles[j] == _CATEGORICAL or roles[j] == _LOWER_ORDER
        if can_search_pairs and not has_dummy_pair and roles[j] == _PLAIN and variance[0, j] > 0:
            for other in range(j):
                product = scale[1, 0, j] * scale[1, 0, j] * mean[0, other]
                difference = product - scale[1, 0, other] * scale[1, 0, other] * mean[0, j]
                is_equal = abs(difference) < 2 * _SAME_VALUE_TOLERANCE * abs(product)
                has_dummy_pair |= is_equal and variance[0, other] > 0
    return intercept_index, has_dummy_pair


def partial_out_unpenalized(
    columns: Standardization, moments: CrossProducts, raw_moments: CrossProducts | None = None
) -> Standardization:
    """Rescale each penalized column by the root mean square of its residual on the unpenalized columns.

    That residual does not change with the origin or coding of a lower-order term. A column with no residual
    keeps its scale. If ``moments`` are net of absorbed effects, ``raw_moments`` are those before absorption.
    """
    has_only_intercepts = np.count_nonzero(columns.is_unpenalized) == len(columns.intercepts)
    if (has_only_intercepts and raw_moments is None) or columns.is_unpenalized.all():
        return columns
    raw_moments = raw_moments or moments
    residuals = (moments.centered_loss if columns.intercepts else moments.quadratic_loss).factor
    if not has_only_intercepts:
        basis = compute_orthonormal_basis(residuals, columns.is_unpenalized)[0]
        residuals = residuals - basis @ (basis.mT @ residuals)
    total_weight = np.maximum(raw_moments.total_weight, 1e-300)[:, None]
    residual_scale = np.sqrt(np.vecdot(residuals.mT, residuals.mT) / total_weight)
    has_residual = residual_scale > _RESIDUAL_TOLERANCE * raw_moments.root_mean_square[:, :-1]
    return replace(
        columns, scale=np.where(has_residual & ~columns.is_unpenalized, residual_scale, columns.scale)
    )


def _find_exclusive_dummies(moments: CrossProducts, roles: Array) -> Array:
    """Return a mask of the plain columns that are mutually exclusive dummies.

    Two columns qualify if their cross product is zero and both take only the values 0 and v. A chain keeps no
    rows, so the test for the latter is that mean(x^2) / mean(x), which is then v, is equal in both.
    """
    factor = moments.quadratic_loss.factor
    is_exclusive = np.abs(factor.mT @ factor) < 1e-9 * np.abs(factor[:, 0, :, None] * factor[:, :1])
    mean = moments.mean[:, :-1]
    root_mean_square = moments.root_mean_square[:, :-1]
    is_plain = (roles == _PLAIN) & (moments.variance[:, :-1] > 0)
    candidate_mask = is_plain & (np.abs(mean) > 1e-5 * root_mean_square)
    nonzero_value = root_mean_square**2 / np.where(candidate_mask, mean, np.nan)
    has_same_value = np.isclose(
        nonzero_value[:, None], nonzero_value[:, :, None], rtol=_SAME_VALUE_TOLERANCE, atol=0.0
    )
    return (is_exclusive & has_same_value).all(axis=0).any(axis=1)


def _is_constant_in_span(moments: CrossProducts, column_mask: Array) -> bool:
    """Return whether the columns in ``column_mask`` span a constant in every problem of the batch."""
    if not column_mask.any():
        return False
    basis = compute_orthonormal_basis(moments.quadratic_loss.factor, column_mask)[0]
    return bool((np.sum(basis[:, 0] ** 2, axis=1) > 1 - 1e-9).all())


def compute_orthonormal_basis(factor: Array, column_mask: Array) -> tuple[Array, Array]:
    """Return an orthonormal basis U of the columns of ``factor`` in the mask, and B with columns @ B = U.

    Where the columns are linearly dependent, U and B are padded with columns of zeros.
    """
    columns = factor[:, :, column_mask]
    norms = np.sqrt(np.vecdot(columns.mT, columns.mT))
    inverse_norms = 1 / np.where(norms > 0, norms, np.inf)
    left_vectors, values, right_vectors = compute_svd(columns * inverse_norms[:, None])
    is_identified = values > SINGULAR_VALUE_TOLERANCE
    transform = (
        right_vectors.mT * inverse_norms[:, :, None] / np.where(is_identified, values, np.inf)[:, None]
    )
    return left_vectors * is_identified[:, None], transform
