"""The inverse of a Hessian that may be singular, within any equality restrictions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import qr

from gmeest._jit import Array
from gmeest.entropy.linalg import compute_cholesky_factors, factorize_least_squares, invert_triangular
from gmeest.entropy.rank import DESIGN_TOLERANCE, SINGULAR_VALUE_TOLERANCE


@dataclass(frozen=True, eq=False)
class HessianInverse:
    """For each problem, ``factor @ factor.T`` inverts the Hessian over its identified directions.

    The priors determine the null space, so the identified directions are those orthogonal to it in units of
    the priors' standard deviations. A redundant column then changes no identified combination.

    Attributes
    ----------
    factor : ndarray, (batch_size, param_count, max_rank)
        Padded with zeros.
    rank : ndarray, (batch_size,)
    null_spaces : mapping
        For each singular problem, the priors' standard deviations, and in those units an orthonormal basis
        of the directions that are identified or restricted.
    """

    factor: Array
    rank: Array
    null_spaces: Mapping[int, tuple[Array, Array]]

    @classmethod
    def from_factor(cls, hessian_factor: Array, equalities: Array, prior_sd: Array) -> Self:
        """Invert F'F for ``hessian_factor`` F, holding the rows of ``equalities`` times beta fixed."""
        batch_size, row_count, param_count = hessian_factor.shape
        rank = np.array([param_count] * batch_size)
        is_well_conditioned = np.zeros(batch_size, dtype=bool)
        if row_count >= param_count and not len(equalities):
            hessian = hessian_factor.mT @ hessian_factor
            cholesky_factor, is_well_conditioned = compute_cholesky_factors(
                hessian, np.zeros((1, param_count))
            )
            if np.count_nonzero(is_well_conditioned) == batch_size:
                return cls(invert_triangular(cholesky_factor), rank, {})
        factor = np.zeros((batch_size, param_count, min(row_count, param_count)))
        if is_well_conditioned.any():
            factor[is_well_conditioned] = invert_triangular(cholesky_factor[is_well_conditioned])
        if row_count > 2 * param_count:
            hessian_factor = factorize_least_squares(hessian_factor, np.ones((1, row_count)))[0]
        null_spaces = {}
        for index in np.flatnonzero(~is_well_conditioned).tolist():
            problem_sd = prior_sd[index % len(prior_sd)]
            rank[index], basis = _invert_singular(
                hessian_factor[index], equalities, problem_sd, factor[index]
            )
            if basis is not None:
                null_spaces[index] = problem_sd, basis
        return cls(factor, rank, null_spaces)

    def apply(self, vectors: Array) -> Array:
        """Return the inverse times each row of ``vectors``, of shape (batch_size, count, param_count)."""
        return vectors @ self.factor @ self.factor.mT


def _invert_singular(
    hessian_factor: Array, equalities: Array, prior_sd: Array, out: Array
) -> tuple[int, Array | None]:
    """Write one problem's factor to ``out``. Return its rank, and the basis unless that spans everything."""
    norms = np.sqrt(np.vecdot(hessian_factor.T, hessian_factor.T))
    scale = np.where(norms > 0, 1 / np.where(norms > 0, norms, 1.0), prior_sd)
    restricted_axes, data_axes, singular_values = compute_principal_axes(hessian_factor, scale, equalities)
    rank = int((singular_values > DESIGN_TOLERANCE * np.sqrt(len(scale))).sum())
    factor = np.multiply(data_axes[:, :rank], scale[:, None], out=out[:, :rank])
    factor /= singular_values[:rank]
    if rank + restricted_axes.shape[1] == len(scale):
        return rank, None
    # Householder reflections keep the digits of small rows if the large ones come first.
    order = np.argsort(-prior_sd / scale)
    data_axes = data_axes[order, :rank]
    data_axes = np.hstack([restricted_axes[order], data_axes])
    data_axes = np.multiply(data_axes, (prior_sd / scale)[order, None], order="F")
    if data_axes.size:
        data_axes = qr(data_axes, mode="economic", overwrite_a=True)[0]
    basis = data_axes[np.argsort(order)]
    del data_axes  # it is as large as the design when the columns outnumber the rows
    factor /= prior_sd[:, None]
    np.matmul(basis, basis.T @ factor, out=factor)
    factor *= (prior_sd * (np.vecdot(restricted_axes, restricted_axes) < 1 - 1e-15))[:, None]
    return rank, basis


def compute_principal_axes(
    hessian_factor: Array, scale: Array, equalities: Array
) -> tuple[Array, Array, Array]:
    """Return orthonormal directions in coefficients divided by ``scale``.

    First come those that ``equalities`` fix; then the Hessian's among the rest, and their singular values.
    """
    scaled = hessian_factor * scale
    if len(equalities) == 0:
        _, singular_values, data_axes = np.linalg.svd(scaled, full_matrices=False)
        return np.empty((len(scale), 0)), data_axes.T, singular_values
    equalities = equalities * scale
    equalities = equalities / np.maximum(np.linalg.norm(equalities, axis=1, keepdims=True), 1e-300)
    _, equality_values, directions = np.linalg.svd(equalities, full_matrices=False)
    restricted_axes = directions[equality_values > SINGULAR_VALUE_TOLERANCE].T
    # Give the restricted directions the largest singular values: the others are then orthogonal to them.
    scaled = scaled - scaled @ restricted_axes @ restricted_axes.T
    leading_value = 2 * np.linalg.norm(scaled) + 1
    stacked = np.vstack([leading_value * restricted_axes.T, scaled])
    _, singular_values, data_axes = np.linalg.svd(stacked, full_matrices=False)
    restricted_count = restricted_axes.shape[1]
    data_axes = data_axes[restricted_count:].T
    data_axes[np.vecdot(restricted_axes, restricted_axes) > 1 - 1e-15] = 0.0
    return restricted_axes, data_axes, singular_values[restricted_count:]
