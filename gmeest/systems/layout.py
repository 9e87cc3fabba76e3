"""The mapping between a system's coefficients, its equations and its data's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.linalg import compress_rows, compute_cholesky_factors, scatter_columns
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.estimation.quadratic import BlockSample

_CHUNK_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class SystemLayout:
    """The data's columns are the distinct regressors, in order of first use, and then the G outcomes.

    Attributes
    ----------
    equation_indices, column_indices : ndarray, (param_count,)
        The equation and the regressor of each coefficient.
    regressor_names : list of str
        The name of each coefficient within its equation.
    """

    equation_indices: Array
    column_indices: Array
    regressor_names: list[str]

    @classmethod
    def from_names(cls, names_by_equation: Sequence[Sequence[str]], shares_columns: bool) -> Self:
        """Return the layout of these regressors. With ``shares_columns``, equal names are one column."""
        indices_by_key: dict[tuple[int, str], int] = {}
        equation_indices = []
        column_indices = []
        for equation_index, names in enumerate(names_by_equation):
            for name in names:
                key = (0 if shares_columns else equation_index, name)
                equation_indices.append(equation_index)
                column_indices.append(indices_by_key.setdefault(key, len(indices_by_key)))
        regressor_names = [name for names in names_by_equation for name in names]
        return cls(np.array(equation_indices), np.array(column_indices), regressor_names)

    @property
    def equation_count(self) -> int:
        """G."""
        return int(self.equation_indices[-1]) + 1

    def get_param_indices(self, equation_index: int) -> Array:
        """Return the indices of one equation's coefficients."""
        return np.flatnonzero(self.equation_indices == equation_index)

    @cached_property
    def _is_first_use(self) -> Array:
        """For each coefficient, whether no earlier one has its regressor."""
        is_first_use = np.zeros(len(self.column_indices), dtype=bool)
        is_first_use[np.unique(self.column_indices, return_index=True)[1]] = True
        return is_first_use

    @property
    def block_widths(self) -> Array:
        """The number of regressors that each equation is the first to use."""
        return np.bincount(self.equation_indices[self._is_first_use], minlength=self.equation_count)

    def collect_regressors(self, matrices: Sequence[Array]) -> Array:
        """Return the distinct columns of the equations' design ``matrices``."""
        return np.hstack(
            [
                matrix.compress(self._is_first_use[self.equation_indices == equation_index], axis=1)
                for equation_index, matrix in enumerate(matrices)
            ]
        )

    def compute_residuals(self, columns: Array, params: Array) -> Array:
        """Return residuals of shape (batch_size, row_count, G), from rows of the data's ``columns``."""
        equation_count = self.equation_count
        slopes = np.zeros((len(params), columns.shape[2] - equation_count, equation_count))
        slopes[:, self.column_indices, self.equation_indices] = params
        return columns[:, :, -equation_count:] - columns[:, :, :-equation_count] @ slopes

    def build_loss(self, data_factor: Array, mixing: Array) -> QuadraticLoss:
        """Return the loss sum_t |mixing r_t|^2 / 2 of the residuals r_t in the rows of ``data_factor``.

        ``mixing`` has the shape (batch_size, rank, G). The loss's Gram matrix is the elementwise product of
        two. Where its Cholesky factor would be inaccurate, the rows are decomposed instead.
        """
        boundaries = np.arange(len(self.column_indices) + 1)  # summing from the last joins the outcomes
        outcome_indices = np.arange(-self.equation_count, 0)
        columns = data_factor[:, :, np.append(self.column_indices, outcome_indices)]
        loadings = mixing[:, :, np.append(self.equation_indices, outcome_indices)]
        gram = (columns.mT @ columns) * (loadings.mT @ loadings)
        for axis in (1, 2):
            gram = np.add.reduceat(gram, boundaries, axis)
        factor, is_accurate = compute_cholesky_factors(
            np.ascontiguousarray(gram), np.zeros((1, len(boundaries)))
        )
        if not is_accurate.all():
            factor = np.zeros(factor.shape)
            chunk_count = loadings.shape[1] * columns[0].size // _CHUNK_CELLS + 1
            for chunk in np.array_split(loadings, chunk_count, axis=1):
                rows = (columns[:, None] * chunk[:, :, None]).reshape(len(factor), -1, columns.shape[2])
                factor = compress_rows(stack_rows(factor, np.add.reduceat(rows, boundaries, 2)))
        return QuadraticLoss.from_matrix(factor)

    def compute_leverage(self, data_factor: Array, mixing: Array, inverse_factor: Array) -> Array:
        """Return the hat matrix's trace for each row of ``mixing``, from a factor of the inverse Hessian."""
        bases = []
        projections = []
        for equation_index in range(self.equation_count):
            indices = self.get_param_indices(equation_index)
            basis, triangle = np.linalg.qr(data_factor[:, :, self.column_indices[indices]])
            bases.append(basis.mT)
            projections.append(triangle @ inverse_factor[:, indices])
        starts = np.cumsum([0, *(basis.shape[1] for basis in bases[:-1])])
        left = np.concatenate(bases, axis=1)
        right = np.concatenate(projections, axis=1)
        products = (left @ left.mT) * (right @ right.mT)
        traces = np.add.reduceat(np.add.reduceat(products, starts, 1), starts, 2)
        return np.vecdot(mixing @ traces, mixing)


@dataclass(frozen=True, eq=False, kw_only=True)
class SystemSample(BlockSample):
    """``exog`` holds the distinct regressors, and ``endog`` has the shape (batch_size, row_count, G)."""

    layout: SystemLayout

    def get_blocks(self) -> list[Array]:
        """Return the regressors that each equation is the first to use, and then the outcomes."""
        return [*np.split(self.exog, np.cumsum(self.layout.block_widths[:-1]), axis=2), self.endog]

    def pad_columns(self, template: Self) -> Self:
        blocks = [
            scatter_columns(block, np.arange(block.shape[2]), width)
            for block, width in zip(self.get_blocks()[:-1], template.layout.block_widths, strict=True)
        ]
        return replace(self, exog=np.concatenate(blocks, axis=2), layout=template.layout)
