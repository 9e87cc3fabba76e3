"""A covariance as a thin factor and a diagonal, so that no K x K matrix is formed unless it is requested."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.inverse import HessianInverse, compute_principal_axes
from gmeest.entropy.linalg import factorize_least_squares, invert_triangular
from gmeest.errors import GMEError

MAX_FULL_COVARIANCE = 10_000


@dataclass(frozen=True, eq=False)
class Covariance:
    """F F' + D (I - Q Q') D, for F = ``factor``, D = diag(``prior_sd``) and Q = ``identified_basis``.

    The second term is the priors' variance over the null space of the design. It is absent at full rank.
    """

    factor: Array  # (param_count, rank)
    prior_sd: Array | None = None  # (param_count,)
    identified_basis: Array | None = None  # (param_count, basis_size), orthonormal

    @classmethod
    def from_inverse(cls, factor: Array, inverse: HessianInverse, problem_index: int = 0) -> Self:
        """Return the covariance with this ``factor``, and the null space that ``inverse`` found."""
        return cls(factor, *inverse.null_spaces.get(problem_index, ()))

    def _get_null_space_part(self) -> tuple[Array, Array]:
        """Return each coefficient's squared norm in the null space, and its sd if that exceeds rounding."""
        assert self.prior_sd is not None and self.identified_basis is not None
        fraction = 1 - np.vecdot(self.identified_basis, self.identified_basis)
        return fraction, self.prior_sd * (fraction > 1e-13)

    def compute_variances(self) -> Array:
        """Return the diagonal."""
        variances = np.vecdot(self.factor, self.factor)
        if self.identified_basis is None:
            return variances
        fraction, prior_sd = self._get_null_space_part()
        return variances + fraction * prior_sd**2

    def apply(self, vectors: Array) -> Array:
        """Return the matrix times each row of ``vectors``."""
        product = vectors @ self.factor @ self.factor.T
        basis = self.identified_basis
        if basis is None:
            return product
        prior_sd = self._get_null_space_part()[1]
        scaled = vectors * prior_sd
        return product + (scaled - scaled @ basis @ basis.T) * prior_sd

    def project_identified(self, factor: Array) -> Array:
        """Remove the null-space part of each column of ``factor``. No identified combination changes."""
        if self.prior_sd is None or self.identified_basis is None:
            return factor
        prior_sd = self.prior_sd[:, None]
        standardized = factor / np.where(prior_sd > 0, prior_sd, np.inf)
        return prior_sd * (self.identified_basis @ (self.identified_basis.T @ standardized))

    def to_matrix(self) -> Array:
        """Return the whole K x K matrix."""
        param_count = len(self.factor)
        if param_count > MAX_FULL_COVARIANCE:
            raise GMEError(
                f"The full covariance is limited to {MAX_FULL_COVARIANCE:,} coefficients, and this fit has "
                f"{param_count:,}. bse and t_test work without it."
            )
        matrix = self.factor @ self.factor.T
        if self.identified_basis is not None:
            prior_sd = self._get_null_space_part()[1]
            scaled_basis = self.identified_basis * prior_sd[:, None]
            matrix -= scaled_basis @ scaled_basis.T
            matrix[np.diag_indices(param_count)] += prior_sd**2
        return matrix

    def transform(self, matrix: Array) -> Array:
        """Return the covariance of ``matrix @ beta``. A combination whose terms cancel gets exactly zero."""
        factor = self.transform_factor(matrix)
        return factor @ factor.T

    def transform_variances(self, matrix: Array) -> Array:
        """Return the diagonal of `transform`."""
        factor = self.transform_factor(matrix)
        return np.vecdot(factor, factor)

    def transform_factor(self, matrix: Array) -> Array:
        """Return G such that G G' is `transform`."""
        identified = matrix @ self.factor
        rounding_error = 1e-13 * np.abs(matrix) @ np.linalg.norm(self.factor, axis=1)
        identified[np.vecdot(identified, identified) < rounding_error**2] = 0.0
        basis = self.identified_basis
        if basis is None:
            return identified
        scaled = matrix * self._get_null_space_part()[1]
        unidentified = scaled - scaled @ basis @ basis.T
        unidentified[np.vecdot(unidentified, unidentified) < 1e-20 * np.vecdot(scaled, scaled)] = 0.0
        return np.hstack([identified, unidentified])


def compute_psd_factor(matrix: Array) -> Array:
    """Return F such that F'F is the positive part of a symmetric matrix."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0.0))).T


def invert_with_priors(hessian_factor: Array, precision: Array, equalities: Array) -> Covariance:
    """Return (F'F + diag(precision))^-1 for one problem, within the ``equalities``."""
    if len(hessian_factor) >= len(precision) and len(equalities) == 0:
        ones = np.ones((1, len(hessian_factor)))
        return Covariance(
            invert_triangular(factorize_least_squares(hessian_factor[None], ones, ridge=precision[None])[0])[
                0
            ]
        )
    prior_sd = precision**-0.5
    restricted_axes, data_axes, singular_values = compute_principal_axes(hessian_factor, prior_sd, equalities)
    factor = prior_sd[:, None] * data_axes / np.sqrt(1 + singular_values**2)
    return Covariance(factor, prior_sd, np.hstack([restricted_axes, data_axes]))
