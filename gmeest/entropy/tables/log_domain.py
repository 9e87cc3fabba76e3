"""A log-domain representation of a dense two-way table under row and column totals.

It applies when rho differs by cell, or when row and column factors would overflow. Cells are recomputed from
the multipliers block by block, and only the Hessian weights rho |x| are stored.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.tables.grid import Grid
from gmeest.entropy.tables.newton import compute_exp_remainder, compute_step_limit
from gmeest.entropy.tables.two_way import TwoWayCells

_BLOCK_CELLS = 30_000


class _Block(NamedTuple):
    """A block's row and column slices, prior, sign(q) rho and ln(x / q)."""

    slices: tuple[slice, slice]
    prior: Array
    signed_dispersion: Array | float
    log_ratios: Array

    def add_outer(self, rows: Array, columns: Array) -> Array:
        return np.add(rows[self.slices[0], None], columns[self.slices[1]], out=np.empty_like(self.prior))


class LogDomainCells(TwoWayCells):
    """Cells represented by the row multipliers followed by the column multipliers."""

    def __init__(
        self,
        grid: Grid,
        prior: Array,
        has_negative_cells: bool,
        level: float,
        dispersion: Array | float,
        has_redundant_total: bool,
    ) -> None:
        super().__init__(grid, has_redundant_total)
        self.prior = grid.reshape_cells(prior)
        self.has_negative_cells = has_negative_cells
        self.cell_dispersion = (
            grid.reshape_cells(dispersion) if isinstance(dispersion, np.ndarray) else dispersion
        )
        self.multipliers = np.zeros(sum(grid.shape))
        self.offsets = np.repeat([np.log(level), 0.0], grid.shape)  # -inf for a zeroed row or column
        self.weights = np.empty_like(self.prior)
        self.apply_step(self.multipliers)

    def _split_sides(self, values: Array) -> tuple[Array, Array]:
        return values[self.sides[0]], values[self.sides[1]]

    def _iterate_blocks(self) -> Iterator[_Block]:
        major = int(self.grid.order == "F")
        block_length = _BLOCK_CELLS // self.grid.shape[1 - major] + 1
        for start in range(0, self.grid.shape[major], block_length):
            block_slice = slice(start, start + block_length)
            full_slice = slice(None)
            slices = (full_slice, block_slice) if major else (block_slice, full_slice)
            prior = self.prior[slices]
            rho = (
                self.cell_dispersion[slices]
                if isinstance(self.cell_dispersion, np.ndarray)
                else self.cell_dispersion
            )
            block = _Block(slices, prior, np.copysign(rho, prior) if self.has_negative_cells else rho, prior)
            log_ratios = block.add_outer(*self._split_sides(self.multipliers)) * block.signed_dispersion
            log_ratios += block.add_outer(*self._split_sides(self.offsets))
            np.copyto(log_ratios, -np.inf, where=prior == 0)
            yield block._replace(log_ratios=log_ratios)

    def compute_totals(self) -> tuple[Array, Array]:
        return self._margin_sums[0], self._margin_sums[1]

    def compute_hessian_diagonal(self) -> Array:
        return self._margin_sums[2]

    def multiply_coupling(self, side: int, vector: Array) -> Array:
        return vector @ self.weights if side else self.weights @ vector

    def compute_hessian_weights(self) -> Array:
        return self.weights.flatten(self.grid.order)

    def find_signs(self) -> tuple[Array, Array]:
        sign_masks = np.zeros((2, len(self.multipliers)), dtype=bool)
        for block in self._iterate_blocks():
            is_nonzero = block.log_ratios > -np.inf
            for sign_mask, cells in zip(
                sign_masks, (is_nonzero & (block.prior > 0), is_nonzero & (block.prior < 0)), strict=True
            ):
                for side, side_values in enumerate(self._split_sides(sign_mask)):
                    side_values[block.slices[side]] |= cells.any(axis=1 - side)
        return sign_masks[0], sign_masks[1]

    def zero_cells(self, total_mask: Array) -> None:
        self.offsets[total_mask] = -np.inf
        self.apply_step(np.zeros(len(total_mask)))

    def compute_step_limit(self, step: Array) -> float:
        side_steps = self._split_sides(step)
        return min(
            compute_step_limit(block.add_outer(*side_steps) * block.signed_dispersion, block.log_ratios)
            for block in self._iterate_blocks()
        )

    def compute_remainder(self, step: Array) -> float:
        remainder = 0.0
        for block in self._iterate_blocks():
            rho = np.abs(block.signed_dispersion)
            change = block.add_outer(*self._split_sides(step)) * block.signed_dispersion
            cell_remainders = compute_exp_remainder(
                change, self.weights[block.slices] / rho, block.prior, block.log_ratios
            )
            remainder += float(np.sum(cell_remainders / rho))
        return remainder

    def apply_step(self, step: Array) -> None:
        self.multipliers = self.multipliers + step
        self._margin_sums = np.zeros((3, len(step)))
        for block in self._iterate_blocks():
            cells = block.prior * np.exp(block.log_ratios)
            weights = np.multiply(cells, block.signed_dispersion, out=self.weights[block.slices])
            np.copyto(weights, 0.0, where=weights < 1e-250)  # numbers near underflow are very slow
            for margin_sums, part in zip(self._margin_sums, (cells, np.abs(cells), weights), strict=True):
                for side, side_values in enumerate(self._split_sides(margin_sums)):
                    side_values[block.slices[side]] += part.sum(axis=1 - side)

    def compute_cells(self, reuse: bool = False) -> Array:
        """Return the cells. With ``reuse`` they overwrite the Hessian weights, which ends the iteration."""
        table = self.weights if reuse else np.empty_like(self.weights)
        for block in self._iterate_blocks():
            np.multiply(block.prior, np.exp(block.log_ratios), out=table[block.slices])
        return table.ravel(self.grid.order)
