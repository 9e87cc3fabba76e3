"""The design of a likelihood's linear indices, and the weak priors that keep unpenalized columns finite.

Those normal priors are on the part of the index that the unpenalized columns span, and not on each
coefficient. So they depend on no origin, reference level or coding.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import (
    compress_rows,
    compute_gram_factor,
    compute_pseudo_inverse,
    matvec,
    scatter_columns,
)
from gmeest.entropy.program import stack_rows
from gmeest.supports.specification import ColumnRole, SupportSpec
from gmeest.supports.standardization import Standardization, compute_orthonormal_basis

# The prior variance of that part of the index, over the rows.
FREE_VARIANCE = 100.0


@dataclass(frozen=True, eq=False)
class IndexDesign:
    """The scales of the coefficients. A factor has the shape (batch_size, rank, param_count).

    Attributes
    ----------
    columns : Standardization
    factor : ndarray
        |factor beta|^2 is the mean over rows of the squared indices.
    roles : ndarray or None
        The `ColumnRole` of each column of one index.
    nobs : ndarray, (batch_size,)
    level_factor : ndarray or None
        For the sum over a category's levels of their squared indices, in one index.
    deviation_factor : ndarray or None
        Likewise for their squared deviations from the mean over levels, in all the indices.
    mixing : ndarray
        Symmetric. Several indices' coefficients on one column are independent a priori once it mixes them.
    """

    columns: Standardization
    factor: Array
    roles: Array | None
    nobs: Array
    level_factor: Array | None = None
    deviation_factor: Array | None = None
    mixing: Array = field(default_factory=lambda: np.ones((1, 1)))

    @classmethod
    def from_moments(cls, moments: CrossProducts, spec: SupportSpec) -> Self:
        """Return the design of one index, whose columns are the first of ``spec``."""
        roles = None if spec.column_roles is None else spec.column_roles[: moments.mean.shape[1] - 1]
        factor = moments.quadratic_loss.factor / np.sqrt(moments.total_weight)[:, None, None]
        return cls(Standardization.from_moments(moments, roles)[0], factor, roles, moments.total_weight)

    def add_levels(
        self, exog: Array, frequencies: Array, sample_moments: CrossProducts, previous_factor: Array | None
    ) -> Self:
        """Return the design with its two level factors. ``previous_factor`` is that of the other rows."""
        is_level = self.columns.is_unpenalized
        if self.roles is not None:
            is_level = is_level & (self.roles != ColumnRole.LOWER_ORDER.value)
        design = self
        if np.count_nonzero(is_level) > 1:
            design = design._add_category_levels(exog, frequencies, is_level, sample_moments, previous_factor)
        if (is_level != self.columns.is_unpenalized).any():
            design = design._add_lower_order_terms(is_level)
        return design

    def _add_category_levels(
        self,
        exog: Array,
        frequencies: Array,
        is_level: Array,
        sample_moments: CrossProducts,
        previous_factor: Array | None,
    ) -> Self:
        """Weighting rows by their leverage on the dummies weights all levels equally, whatever their size."""
        nobs = self.nobs[:, None]
        basis, whitening = compute_orthonormal_basis(self.factor, is_level)
        whitened = exog[:, :, is_level] @ whitening
        levels = compute_gram_factor(whitened, frequencies * np.vecdot(whitened, whitened) / nobs)
        if previous_factor is not None:  # the other rows keep their fraction of each level's weight
            sample_factor = sample_moments.quadratic_loss.factor[:, :, is_level] @ whitening
            fractions, axes = np.linalg.eigh(sample_factor.mT @ sample_factor / nobs[:, None])
            previous_factor = scatter_columns(
                previous_factor, np.arange(previous_factor.shape[2]), len(is_level)
            )
            discount = axes * np.sqrt(np.maximum(1 - fractions, 0.0))[:, None] @ axes.mT
            levels = compress_rows(stack_rows(levels, previous_factor[:, :, is_level] @ whitening @ discount))
        constant = basis[:, 0] * (np.vecdot(basis[:, 0], basis[:, 0]) > 1 - 1e-9)[:, None]
        mean = matvec(levels, constant)[:, :, None]
        mean /= np.maximum(np.linalg.norm(mean, axis=1, keepdims=True), 1e-300)
        levels = levels @ basis.mT @ self.factor
        return replace(self, level_factor=levels, deviation_factor=levels - mean @ (mean.mT @ levels))

    def _add_lower_order_terms(self, is_level: Array) -> Self:
        """Give each standardized direction that only those terms span the prior variance of one level."""
        basis = compute_orthonormal_basis(self.factor, self.columns.is_unpenalized)[0]
        projection = basis @ (basis.mT @ self.factor)
        if is_level.any():
            level_basis = compute_orthonormal_basis(self.factor, is_level)[0]
            projection = projection - level_basis @ (level_basis.mT @ self.factor)
        rows = basis.mT @ projection
        deviations = self.deviation_factor
        return replace(self, deviation_factor=rows if deviations is None else stack_rows(deviations, rows))

    def rescale_index(self, unit: Array) -> Self:
        """Return the design of the index over ``unit``. `level_factor` keeps its units."""
        deviations = self.deviation_factor
        return replace(
            self,
            columns=replace(self.columns, scale=self.columns.scale / unit[:, None]),
            factor=self.factor / unit[:, None, None],
            deviation_factor=None if deviations is None else deviations / unit[:, None, None],
        )

    def fit_constant_index(self, values: Array) -> Array:
        """Return the coefficients whose index is nearest to a constant, unpenalized ones if any."""
        is_used = self.columns.is_unpenalized | ~self.columns.is_unpenalized.any()
        # The first row of the factor holds the columns' means, and the others are centered.
        return compute_pseudo_inverse(self.factor * is_used)[:, :, 0] * values[:, None]

    def repeat_indices(self, mixing: Array) -> Self:
        """Return the design of several indices on the same columns, one after another."""
        if len(mixing) == 1:
            return self
        return replace(
            self,
            columns=Standardization.concatenate([self.columns] * len(mixing)),
            factor=np.kron(mixing, self.factor),
            deviation_factor=None
            if self.deviation_factor is None
            else np.kron(mixing, self.deviation_factor),
            mixing=mixing,
        )

    def mix_factor(self, factor: Array, inverse: bool = False) -> Array:
        """Convert a factor on the mixed coefficients to one on the coefficients, or the ``inverse``."""
        if len(self.mixing) == 1:
            return factor
        mixing = np.linalg.inv(self.mixing) if inverse else self.mixing
        return (mixing @ factor.reshape(*factor.shape[:2], len(mixing), -1)).reshape(factor.shape)

    def build_stabilizer(self, is_automatic: Array, level_variance: float) -> Array:
        """Return a factor of the prior precision of the unpenalized columns with automatic supports."""
        is_stabilized = self.columns.is_unpenalized & is_automatic
        if not is_stabilized.any():
            return np.zeros((1, 1, len(is_stabilized)))
        basis, whitening = compute_orthonormal_basis(self.factor, is_stabilized)
        projection = basis.mT @ self.factor
        if self.deviation_factor is None:
            return projection / FREE_VARIANCE**0.5
        levels = self.deviation_factor[:, :, is_stabilized] @ whitening @ projection / level_variance**0.5
        return stack_rows(projection / FREE_VARIANCE**0.5, levels)
