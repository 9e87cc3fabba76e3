"""Shares before and after, and their cross products, which are sufficient under normal errors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property


@dataclass(frozen=True)
class Products:
    """The weighted cross products of the rows (x_t, y_t, t x_t), as R'R with R = [before, after, trend].

    Attributes
    ----------
    before, after, trend : ndarray
        The blocks of R. ``before`` is zero below its first ``origin_count`` rows.
    row_count : float
        The number of rows, discounted by any memory.
    has_counts : bool
        Whether the rows' sizes are numbers of units, rather than sums of shares or percentages.
    """

    before: Array
    after: Array
    trend: Array
    row_count: float
    has_counts: bool

    @classmethod
    def from_rows(cls, rows: Array, origin_count: int, row_count: float, has_counts: bool) -> Self:
        """Compress any matrix [before, after, trend] that has these cross products."""
        factor = np.asarray(np.linalg.qr(rows, mode="r"))
        before, after, trend = np.split(factor, [origin_count, factor.shape[1] - origin_count], axis=1)
        return cls(before, after, trend, row_count, has_counts)

    @cached_property
    def constant(self) -> Array:
        """The column of R that a constant regressor would have, since shares sum to one."""
        return self.before.sum(axis=1)

    @property
    def mean_size(self) -> float:
        """The mean weight of a row."""
        return float(self.constant @ self.constant / self.row_count)

    def compute_mean(self, block: Array) -> Array:
        """Return the weighted mean of the columns of ``before``, ``after`` or ``trend``."""
        return self.constant @ block / (self.constant @ self.constant)

    @cached_property
    def precision(self) -> Array:
        """W_tj / n_t. As in sampling, an error's variance rises with the share and falls with n_t."""
        return 1 / (self.mean_size * np.maximum(self.compute_mean(self.after), 1e-3))

    def reorder(self, origins: Array, destinations: Array) -> Self:
        """Return the products with the states in another order."""
        return replace(
            self,
            before=self.before[:, origins],
            after=self.after[:, destinations],
            trend=self.trend[:, origins],
        )


def pool_products(parts: Iterable[Products]) -> Products:
    """Return the cross products of all the parts' rows."""
    first, *others = parts = list(parts)
    if not others:
        return first
    rows = np.block([[part.before, part.after, part.trend] for part in parts])
    row_count = sum(part.row_count for part in parts)
    return Products.from_rows(rows, first.before.shape[1], row_count, parts[-1].has_counts)


def merge_products(
    earlier: Mapping[float, Products], later: Mapping[float, Products]
) -> dict[float, Products]:
    """Pool two sets of cross products by step length."""
    return {
        step: pool_products(part[step] for part in (earlier, later) if step in part)
        for step in sorted({*earlier, *later})
    }


@dataclass(frozen=True)
class Pairs:
    """Shares ``before`` and ``after``, with a row for each pair of periods or each district.

    Attributes
    ----------
    before, after : ndarray
    sizes : ndarray
        The number of units in each row.
    steps : ndarray
        The time between the two observations, in periods of the transition matrix.
    times : ndarray
        The time of the later observation, in the same unit, relative to the last one. Zero for districts.
    """

    before: Array
    after: Array
    sizes: Array
    steps: Array
    times: Array

    @cached_property
    def products(self) -> dict[float, Products]:
        """The cross products for each step length. A row's weight is its size over its step length."""
        rows = np.hstack([self.before, self.after, self.times[:, None] * self.before])
        rows *= np.sqrt(self.sizes / self.steps)[:, None]
        has_counts = all(np.abs(self.sizes / total - 1).max(initial=0.0) > 0.05 for total in (1, 100))
        masks = {float(step): self.steps == step for step in np.unique(self.steps)}
        return {
            step: Products.from_rows(rows[mask], self.before.shape[1], int(mask.sum()), has_counts)
            for step, mask in masks.items()
        }

    @property
    def exposure(self) -> Array:
        """The unit-periods that each row spends in each origin, of shape (row_count, origin_count)."""
        return (self.sizes * self.steps)[:, None] * self.before

    def select(self, rows: Array | slice) -> Self:
        """Return some of the rows."""
        return type(self)(
            self.before[rows], self.after[rows], self.sizes[rows], self.steps[rows], self.times[rows]
        )


def discount_products(
    earlier: Mapping[float, Products], memory: float, later: Pairs
) -> dict[float, Products]:
    """Weight earlier rows by ``memory``, and date them before the ``later`` ones.

    Unless both hold counts, the earlier rows are rescaled to the later rows' mean size.
    """
    pooled_earlier = pool_products(earlier.values())
    pooled_later = pool_products(later.products.values())
    weight = memory
    if not (pooled_earlier.has_counts and pooled_later.has_counts):
        weight *= pooled_later.mean_size / pooled_earlier.mean_size
    start_time = (later.times - later.steps).min() if pooled_earlier.trend.any() or later.times.any() else 0.0
    return {
        step: Products(
            weight**0.5 * part.before,
            weight**0.5 * part.after,
            weight**0.5 * (part.trend + start_time * part.before),
            memory * part.row_count,
            pooled_later.has_counts,
        )
        for step, part in earlier.items()
    }
