"""The default gains, r_i and r_i r_j, whose harmony is quadratic."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gmeest._jit import Array, to_kernel_array
from gmeest.errors import GMEError, InfeasibleError
from gmeest.harmony.gains.family import Gains, WeightedPoints
from gmeest.harmony.gains.whitening import Products, Whitening
from gmeest.harmony.kernels import quadratic, sparse
from gmeest.harmony.variables.space import Space

MAX_VARIABLES = 200
# The smallest fraction of a variable's variance that the others may leave unexplained in an exact fit.
_MIN_RESIDUAL_VARIANCE = 1e-9


def validate_size(variable_count: int) -> None:
    """Raise `GMEError` if there are too many variables for pairwise gains."""
    if variable_count > MAX_VARIABLES:
        raise GMEError(
            f"Pairwise gains on {variable_count:,} variables have "
            f"{variable_count * (variable_count + 3) // 2:,} weights; the limit is "
            f"{MAX_VARIABLES} variables, counting each level of a category. Use fewer columns, or pass "
            "neighbors to list the pairs that interact."
        )


def build_quadratic_sampler(linear: Array, precision_matrix: Array) -> tuple[Callable[..., None], Any, float]:
    """Return the sampler for U = linear'r - r'precision_matrix r / 2, as `Gains.build_sampler` does."""
    return (
        quadratic.run_chains,
        (to_kernel_array(linear), to_kernel_array(precision_matrix)),
        7e-8 + 1e-9 * linear.size,
    )


def extract_precision(form: Array) -> Array:
    """Return Q, given the matrix of a quadratic form in (1, r)."""
    return -(form + form.T)[1:, 1:]


def compute_second_moments(mean: Array, covariance: Array) -> Array:
    """Return the mean of (1, r)(1, r)'."""
    moments = np.outer(*[np.append(1.0, mean)] * 2)
    moments[1:, 1:] += covariance
    return moments


class Pairwise(Gains):
    """Every variable, and the products of the pairs marked in ``pairs`` (by default all)."""

    terms: Products

    def __init__(self, space: Space, pairs: Array | None = None) -> None:
        super().__init__(space)
        variable_count = len(space.names)
        self.pairs = pairs
        is_used = np.outer(*[np.append(True, space.is_varying)] * 2)
        is_used[0, 0] = False
        is_used[1:, 1:] &= True if pairs is None else pairs
        self._all_terms = Products.from_mask(is_used)
        # A dummy is its own square, and two dummies of one set are never on together.
        is_same_variable = np.eye(variable_count, dtype=bool) | (
            (space.groups[:, None] == space.groups) & (space.groups >= 0)
        )
        is_used[1:, 1:] &= ~is_same_variable | space.is_continuous
        self.terms = Products.from_mask(is_used)

    def get_labels(self) -> list[str]:
        names = ["", *map(str, self.space.names)]
        return [
            names[j] if i == 0 else f"{names[i]}^2" if i == j else f"{names[i]}:{names[j]}"
            for i, j in zip(self.terms.first, self.terms.second, strict=True)
        ]

    def compute_basis(self, points: Array) -> Array:
        return np.column_stack([np.ones(len(points)), points])

    def compute_natural_params(self, weights: Array) -> tuple[Array, Array]:
        """Return b and Q, for which U = b'r - r'Qr / 2."""
        matrix = self.terms.to_matrix(weights)
        return to_kernel_array(matrix[0, 1:]), to_kernel_array(extract_precision(matrix))

    def build_sampler(self, weights: Array) -> tuple[Callable[..., None], Any, float]:
        linear, precision_matrix = self.compute_natural_params(weights)
        # Conjugate directions mix faster at any correlation, but cost the square of the number of variables.
        if linear.size <= MAX_VARIABLES:
            return build_quadratic_sampler(linear, precision_matrix)
        rows = csr_array(precision_matrix)
        model = linear, rows.indptr.astype(np.int64), rows.indices.astype(np.int64), rows.data
        return sparse.run_chains, model, 3e-8 + 2e-9 * rows.nnz / linear.size

    def form_to_weights(self, form: Array) -> Array:
        """Return the weights whose harmony equals a quadratic ``form`` in (1, r), up to a constant."""
        form = form.copy()
        dummies = 1 + np.flatnonzero(~self.space.is_continuous)
        form[0, dummies] += form[dummies, dummies]
        return self.terms.from_matrix(form)

    def moments_to_means(self, mean: Array, covariance: Array) -> Array:
        """Return the mean of each gain, given the moments of the coordinates."""
        return compute_second_moments(mean, covariance)[self.terms.first, self.terms.second]

    def build_whitening(self, rows: WeightedPoints, exact: bool, rng: np.random.Generator) -> Whitening:
        """Return the whitening of an exact fit. The default fit is in `gmeest.harmony.learning.factored`."""
        return self.whiten_moments(*rows.compute_moments())

    def whiten_moments(self, mean: Array, covariance: Array) -> Whitening:
        """Return the whitening whose statistics are products of z = A (r - mean), where z is uncorrelated."""
        space = self.space
        terms = self._all_terms
        variable_count = mean.size
        continuous = np.flatnonzero(space.is_continuous)
        discrete = np.flatnonzero(space.is_varying & ~space.is_continuous)
        transform, constraints = self._compute_whitening_matrix(covariance, continuous, discrete)
        whitening_matrix = np.eye(variable_count + 1)
        whitening_matrix[0, 1:] = -transform @ mean
        whitening_matrix[1:, 1:] = transform.T

        start_form = np.zeros((variable_count + 1, variable_count + 1))
        start_form[continuous + 1, continuous + 1] = -0.5
        start_form[np.ix_(discrete + 1, discrete + 1)] = -0.5 * constraints @ constraints.T
        # A set of dummies starts from its frequencies, and a lone one from its odds.
        frequencies = np.clip(mean[discrete], 1e-6, 1 - 1e-6)
        log_odds = np.log(frequencies) - np.where(space.groups[discrete] >= 0, 0.0, np.log1p(-frequencies))
        log_odds = np.linalg.solve(transform[np.ix_(discrete, discrete)].T, log_odds)
        start_form[0, discrete + 1] = log_odds - constraints @ (constraints.T @ log_odds)
        return Whitening(
            terms,
            lambda points: self.compute_basis(points) @ whitening_matrix,
            lambda theta: self.form_to_weights(
                whitening_matrix @ terms.to_matrix(theta) @ whitening_matrix.T
            ),
            terms.from_matrix(start_form),
        )

    def _compute_whitening_matrix(
        self, covariance: Array, continuous: Array, discrete: Array
    ) -> tuple[Array, Array]:
        """Return A, which partials out the discrete variables, and the null space of those."""
        scale = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), 1.0))
        correlation = covariance / np.outer(scale, scale)
        transform = np.eye(scale.size)
        if self.pairs is not None:  # any rotation would bring in products whose mean is not known
            return transform / scale, np.empty((discrete.size, 0))
        eigenvalues, eigenvectors = np.linalg.eigh(correlation[np.ix_(discrete, discrete)])
        transform[np.ix_(discrete, discrete)] = eigenvectors / np.sqrt(eigenvalues + 0.01) @ eigenvectors.T
        constraints = eigenvectors[:, eigenvalues <= 1e-9]
        inverse = (
            eigenvectors
            * np.where(eigenvalues > 1e-9, 1.0 / np.maximum(eigenvalues, 1e-9), 0.0)
            @ eigenvectors.T
        )
        cross_correlation = correlation[np.ix_(continuous, discrete)]
        eigenvalues, eigenvectors = np.linalg.eigh(
            correlation[np.ix_(continuous, continuous)] - cross_correlation @ inverse @ cross_correlation.T
        )
        if (eigenvalues < _MIN_RESIDUAL_VARIANCE).any():
            collinear_names = [self.space.names[i] for i in continuous[np.abs(eigenvectors[:, 0]) > 0.01]]
            raise InfeasibleError(
                f"No density has these moments: they leave a combination of {collinear_names} with "
                f"{'a negative' if eigenvalues[0] < -10 * _MIN_RESIDUAL_VARIANCE else 'no'} variance. Drop "
                "one of those variables, or fit to rows without exact=True."
            )
        inverse_sqrt = eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T
        transform[np.ix_(continuous, continuous)] = inverse_sqrt
        transform[np.ix_(continuous, discrete)] = -inverse_sqrt @ cross_correlation @ inverse
        return transform / scale, constraints
