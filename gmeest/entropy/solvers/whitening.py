"""Coordinates for the coefficients in which a conic solver's problem is well conditioned."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse

from gmeest._jit import Array
from gmeest.entropy.program import Restrictions

_MAX_CONDITION_NUMBER = 1e3
_RANK_TOLERANCE = 1e-12


@dataclass(frozen=True)
class Whitening:
    """The parameterization beta = origin + null_basis z + range_basis w.

    The equality restrictions R beta = r hold if and only if w = 0, even if they are redundant, and the
    Hessian in z is near the identity. Scaling each coefficient would not suffice: in a system whose outcomes
    add up, the Hessian's condition number is about 1e14.
    """

    origin: Array  # (K,)
    null_basis: Any  # (K, K - rank), sparse if it is diagonal
    range_basis: Array  # (K, rank)
    multiplier_map: Array  # (equality_count, rank): maps the multipliers of w = 0 to those of R beta = r
    scale: Array  # (K,): approximate standard errors
    is_consistent: bool  # whether R beta = r has a solution


def compute_whitening(
    hessian_factor: Array, reference: Array, restrictions: Restrictions | None
) -> Whitening:
    """Return coordinates centered near ``reference``, given F (rows, K) with Hessian F'F."""
    param_count = len(reference)
    column_scale = 1 / np.linalg.norm(hessian_factor, axis=0)
    factor = np.linalg.qr(hessian_factor * column_scale, mode="r")
    matrix = np.empty((0, param_count))
    bound = np.empty(0)
    if restrictions is not None:
        matrix = restrictions.equalities
        bound = restrictions.bound[0, restrictions.is_equality]
    if len(matrix) == 0 and np.linalg.cond(factor) < _MAX_CONDITION_NUMBER:
        # A diagonal basis keeps a problem with many coefficients sparse.
        basis = sparse.diags_array(column_scale, format="csr")
        return Whitening(reference, basis, matrix.T, np.empty((0, 0)), column_scale, is_consistent=True)

    row_norms = np.linalg.norm(matrix * column_scale, axis=1)
    row_norms[row_norms == 0] = 1.0
    left, singular_values, right = np.linalg.svd(matrix * column_scale / row_norms[:, None])
    rank = np.count_nonzero(singular_values > _RANK_TOLERANCE)
    left_inverse = left[:, :rank] / singular_values[:rank] / row_norms[:, None]
    origin = reference + column_scale * (right[:rank].T @ (left_inverse.T @ (bound - matrix @ reference)))

    null_factor = np.linalg.qr(factor @ right[rank:].T, mode="r")
    null_basis = column_scale[:, None] * linalg.solve_triangular(null_factor, right[rank:], trans="T").T
    scale = np.maximum(np.linalg.norm(null_basis, axis=1), column_scale)
    magnitude = np.abs(matrix) @ (np.abs(origin) + scale)
    is_consistent = bool((np.abs(matrix @ origin - bound) <= 1e-9 * magnitude).all())
    range_basis = column_scale[:, None] * right[:rank].T
    return Whitening(origin, null_basis, range_basis, left_inverse, scale, is_consistent)
