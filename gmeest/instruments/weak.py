"""Tests of one coefficient whose size does not depend on the strength of the instruments.

The reduced form Pi holds the regressions of [X, y] on the excluded instruments, and the model says that
Pi a = 0 for a = (-beta, 1). At a given a, let S be Pi a, whitened, and T the rest of Pi, made independent of
S and whitened. With l1 <= l2 the smallest eigenvalues of [S, T]'[S, T], the likelihood ratio is S'S - l1, and
its distribution given T depends only on l2 and on the number of over-identifying restrictions.

Under the classical covariance that is Moreira's (2003) conditional test. Under a robust one it is
Kleibergen's (2005) version. Other endogenous coefficients take the values that minimise S'S.

Kleibergen's covariance imposes the hypothesis, so it grows with the distance from the truth, and distant
values may never be rejected. The same test under the jackknife's covariance of Pi has power there, but
rejects too often in small samples. So it counts at a tenth of the level. Under the hypothesis the two
statistics agree in large samples, and the size is unchanged.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.linalg import compress_rows
from gmeest.entropy.program import stack_rows

_GRID_ANGLES = np.linspace(-np.pi / 2, np.pi / 2, 121)
_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = special.roots_legendre(96)
_JACKKNIFE_LEVEL_FRACTION = 0.1
_MAX_ITERATIONS = 30
_REFINEMENT_COUNT = 3
_CHUNK_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class ReducedForm:
    """Pi on orthonormal instruments, for m endogenous regressors. Its columns have comparable units.

    Attributes
    ----------
    coefficients : ndarray, (row_count, m + 1)
    covariance : ndarray, (m + 1, m + 1, row_count, row_count)
        That between each two columns.
    overid_count : int
        Excluded instruments less endogenous regressors.
    df : float
        The degrees of freedom of the covariance, which may be infinite.
    jackknife_forms : tuple of ReducedForm
        Under a robust covariance, the same Pi under the jackknife's.
    """

    coefficients: Array
    covariance: Array
    overid_count: int
    df: float
    jackknife_forms: tuple["ReducedForm", ...] = ()

    @classmethod
    def from_error_covariance(
        cls, coefficients: Array, error_covariance: Array, overid_count: int, df: float
    ) -> Self:
        """Return the form with one ``error_covariance`` in every row. Only Pi'Pi then matters."""
        factor = compress_rows(coefficients)
        return cls(factor, error_covariance[:, :, None, None] * np.eye(len(factor)), overid_count, df)

    @classmethod
    def from_covariance_factor(cls, coefficients: Array, factor: Array, overid_count: int) -> Self:
        """Return the form whose stacked columns have the covariance ``factor.T @ factor``."""
        row_count, column_count = coefficients.shape
        covariance = (factor.T @ factor).reshape(column_count, row_count, column_count, row_count)
        return cls(coefficients, covariance.swapaxes(1, 2), overid_count, np.inf)

    def _compute_gram(self, bases: Array) -> tuple[Array, Array]:
        """Return [S, T]'[S, T] at the first column of each basis, and the a behind each of its columns."""
        row_count = len(self.coefficients)
        optimize = "greedy" if row_count > 8 else False
        blocks = np.einsum("nai,nbj,abrs->nijrs", bases, bases, self.covariance, optimize=optimize)
        jitter = 1e-11 * np.einsum("aarr", self.covariance) / row_count + 1e-150
        blocks += jitter * np.eye(bases.shape[2])[:, :, None, None] * np.eye(row_count)
        inverse = np.linalg.inv(blocks[:, 0, 0])
        slopes = blocks[:, :, 0] @ inverse[:, None]
        slopes[:, 0] = 0.0
        moments = (self.coefficients @ bases).mT
        moments = moments - np.vecdot(slopes, moments[:, :1, None])
        variances = np.einsum("nrs,nijsr->nij", inverse, blocks)
        variances -= np.einsum("nirs,njsr->nij", slopes, blocks[:, 0] @ inverse[:, None])
        eigenvalues, eigenvectors = np.linalg.eigh(variances[:, 1:, 1:] / row_count)
        whitening = np.zeros(variances.shape)
        whitening[:, 0, 0] = 1.0
        whitening[:, 1:, 1:] = eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-11))[:, None]
        directions = bases - bases[:, :, :1] * np.trace(slopes, axis1=2, axis2=3)[:, None] / row_count
        return whitening.mT @ moments @ inverse @ moments.mT @ whitening, directions @ whitening

    def _minimize_statistic(self, subspaces: Array) -> Array:
        """Return the a that minimizes S'S in each subspace, starting at its first orthonormal column.

        Under the classical covariance one step gives it, and that is limited-information maximum likelihood.
        """
        minimizers = subspaces[:, :, 0].copy()
        if subspaces.shape[2] == 1:
            return minimizers
        statistics = np.full(len(subspaces), np.inf)
        active_indices = np.arange(len(subspaces))
        bases = subspaces
        for _ in range(_MAX_ITERATIONS):
            gram, directions = self._compute_gram(bases)
            decrease = statistics[active_indices] - gram[:, 0, 0]
            minimizers[active_indices[decrease > 0]] = bases[decrease > 0, :, 0]
            statistics[active_indices] = gram[:, 0, 0]
            is_improving = decrease > 1e-6
            active_indices = active_indices[is_improving]
            if not len(active_indices):
                break
            steps = directions[is_improving] @ np.linalg.eigh(gram[is_improving])[1][:, :, :1]
            bases = subspaces[active_indices] @ _complete_bases(subspaces[active_indices].mT @ steps)
        return minimizers

    def _compute_minimized_gram(self, subspaces: Array) -> Array:
        return self._compute_gram(_complete_bases(self._minimize_statistic(subspaces)[:, :, None]))[0]

    @cached_property
    def _minimizer(self) -> Array:
        """The a that minimizes S'S: the continuously updated estimate."""
        return self._minimize_statistic(np.eye(self.coefficients.shape[1])[None, :, ::-1])[0]

    @cached_property
    def min_statistic(self) -> float:
        """The minimum of S'S, which is Hansen's J."""
        return float(self._compute_gram(_complete_bases(self._minimizer[None, :, None]))[0][0, 0, 0])

    def test_values(self, index: int, values: Array) -> tuple[Array, Array]:
        """Return the likelihood ratio and its p value for each of the ``values`` of one coefficient."""
        other_columns = np.delete(np.eye(self.coefficients.shape[1]), index, axis=1)
        subspaces = np.tile(other_columns[:, ::-1], (len(values), 1, 1))
        angles = np.arctan(values)
        subspaces[:, index, 0] = -np.sin(angles)
        subspaces[:, -1, 0] = np.cos(angles)
        chunk_count = min(len(values) * self.covariance.size // _CHUNK_CELLS + 1, len(values))
        chunks = np.array_split(subspaces, chunk_count)
        gram = np.concatenate([self._compute_minimized_gram(chunk) for chunk in chunks])
        eigenvalues = np.linalg.eigvalsh(gram)
        ratios = np.maximum(gram[:, 0, 0] - eigenvalues[:, 0], 0.0)
        strengths = np.maximum(eigenvalues[:, 1] - ratios, 0.0)
        pvalues = compute_conditional_pvalues(ratios, strengths, self.overid_count, self.df)
        for form in self.jackknife_forms:
            pvalues = np.minimum(pvalues, form.test_values(index, values)[1] / _JACKKNIFE_LEVEL_FRACTION)
        return ratios, pvalues

    def compute_confidence_set(self, index: int, alpha: float, scale: float) -> Array:
        """Return the accepted intervals, (interval_count, 2). ``scale`` is about the standard error.

        The search is over angles whose tangents are the values divided by ``scale``.
        """

        def compute_margins(angles: Array) -> Array:
            return self.test_values(index, scale * np.tan(angles.ravel()))[1].reshape(angles.shape) - alpha

        minimizer = self._minimizer
        best_angle = np.arctan2(-minimizer[index] * np.copysign(1, minimizer[-1]), scale * abs(minimizer[-1]))
        angles = np.sort(np.append(_GRID_ANGLES, best_angle))
        points = np.stack([angles, compute_margins(angles)])
        is_accepted = points[1] > 0
        crossings = np.flatnonzero(is_accepted[1:] != is_accepted[:-1])
        lower = points[:, crossings]
        upper = points[:, crossings + 1]
        crossing_indices = np.arange(len(crossings))
        for _ in range(_REFINEMENT_COUNT if len(crossings) else 0):  # all brackets are narrowed at once
            angles = np.linspace(lower[0], upper[0], 12)[1:-1]
            interior = np.stack([angles, compute_margins(angles)])
            points = np.concatenate([lower[:, None], interior, upper[:, None]], axis=1)
            first_crossed = np.argmax((points[1] > 0) != is_accepted[crossings], axis=0)
            lower = points[:, first_crossed - 1, crossing_indices]
            upper = points[:, first_crossed, crossing_indices]
        bounds = scale * np.tan(lower[0] + (upper[0] - lower[0]) * lower[1] / (lower[1] - upper[1]))
        if is_accepted[0]:
            bounds = np.append(-np.inf, bounds)
        if is_accepted[-1]:
            bounds = np.append(bounds, np.inf)
        return bounds.reshape(-1, 2)

    @cached_property
    def _homoskedastic_form(self) -> tuple[Array, Array, Array]:
        """The mean covariance of a row of Pi, its whitening matrix, and a square factor of Pi whitened."""
        covariance = np.einsum("abrr", self.covariance) / len(self.coefficients)
        covariance = covariance + (1e-11 * np.trace(covariance) + 1e-150) * np.eye(len(covariance))
        whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
        whitened = np.vstack([self.coefficients @ whitening, np.zeros(covariance.shape)])
        return covariance, whitening, compress_rows(whitened)

    def _compute_homoskedastic_pvalues(self, statistics: Array) -> Array:
        """Return the p value for each minimum of S'S under a hypothesis."""
        eigenvalues = np.linalg.svd(self._homoskedastic_form[2], compute_uv=False) ** 2
        ratios = np.clip(statistics - eigenvalues[-1], 0.0, eigenvalues[-2])
        return compute_conditional_pvalues(ratios, eigenvalues[-2] - ratios, self.overid_count, self.df)

    def compute_exogenous_pvalues(self, loadings: Array, variances: Array) -> Array:
        """Return the p value of zero for each exogenous coefficient, estimated as ``loadings @ a``.

        Its row of ``loadings`` joins Pi, as the regressor is its own instrument. ``variances`` are those of
        the estimates at a = (0, 1).
        """
        covariance, whitening, whitened = self._homoskedastic_form
        added_rows = (loadings @ whitening * np.sqrt(covariance[-1, -1] / variances)[:, None])[:, None]
        singular_values = np.linalg.svd(stack_rows(added_rows, whitened[None]), compute_uv=False)
        return self._compute_homoskedastic_pvalues(singular_values[:, -1] ** 2)

    def compute_exogenous_intervals(self, loadings: Array, variances: Array, alpha: float) -> Array:
        """Return the intervals that this test accepts, which are the projections of a quadric on the axes."""
        from scipy.optimize import brentq

        def compute_margin(statistic: float) -> float:
            return self._compute_homoskedastic_pvalues(np.array([statistic]))[0] - alpha

        covariance, whitening, whitened = self._homoskedastic_form
        _, singular_values, right_vectors = np.linalg.svd(whitened)
        eigenvalues = singular_values**2
        unbounded = np.tile([-np.inf, np.inf], (len(loadings), 1))
        if not compute_margin(eigenvalues[-2]) < 0:
            return unbounded
        critical_value = brentq(compute_margin, eigenvalues[-1], eigenvalues[-2])
        inverse = whitening @ right_vectors.T / (eigenvalues - critical_value) @ right_vectors @ whitening.T
        pivot = inverse[-1, -1]
        if not pivot < 0:
            return unbounded
        centers = loadings @ inverse[-1] / pivot
        slopes = loadings[:, :-1]
        schur_complement = inverse[:-1, :-1] - np.outer(inverse[-1, :-1], inverse[-1, :-1]) / pivot
        squared_radii = (
            variances / covariance[-1, -1] + np.vecdot(slopes @ schur_complement, slopes)
        ) / -pivot
        return centers[:, None] + np.sqrt(np.maximum(squared_radii, 0.0))[:, None] * (-1, 1)


def _complete_bases(vectors: Array) -> Array:
    """Return orthonormal bases, each of which begins with the direction of one of the column ``vectors``."""
    return np.asarray(np.linalg.qr(vectors, mode="complete")[0])


def compute_conditional_pvalues(ratios: Array, strengths: Array, overid_count: int, df: float) -> Array:
    """Return P(LR > ratio | T'T = strength), by the integral of Andrews, Moreira and Stock (2007).

    Each ratio is first converted from the scale of F(1, df) to that of chi-square, which is exact under exact
    identification.
    """
    tail = special.stdtr(df, -np.sqrt(ratios))
    if overid_count <= 0:
        return 2 * tail
    ratios = np.maximum(np.where(tail > 0, special.ndtri(tail) ** 2, ratios), 1e-300)[:, None]
    strengths = strengths[:, None]
    angles = np.pi / 4 * (1 + _QUADRATURE_NODES)
    weights = _QUADRATURE_WEIGHTS * np.cos(angles) ** (overid_count - 1)
    thresholds = ratios * (ratios + strengths) / (ratios + strengths * np.sin(angles) ** 2)
    return special.chdtrc(overid_count + 1, thresholds) @ weights / weights.sum()
