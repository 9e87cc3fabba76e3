"""The user's specification of the coefficients, before any support is selected from the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.program import Restrictions
from gmeest.entropy.support import Support


class ColumnRole(IntEnum):
    """The position of a column's term in its formula. Arrays hold the integer values."""

    PLAIN = 0  # penalized, unless the data show that it is an intercept or one of a set of dummies
    CATEGORICAL = 1  # has a categorical factor, or is contained in a term that has one; unpenalized
    LOWER_ORDER = 2  # is contained in another term; unpenalized
    HIGHEST_ORDER = 3  # contains another term, and is contained in none; penalized


def is_unpenalized(roles: Array) -> Array:
    """Return a mask of the columns that are unpenalized because of their `ColumnRole`."""
    return (roles == ColumnRole.CATEGORICAL.value) | (roles == ColumnRole.LOWER_ORDER.value)


@dataclass(frozen=True, eq=False)
class SupportSpec:
    """Supports, priors and restrictions.

    Attributes
    ----------
    support : Support
        A batch of one. Automatic supports lie on [-1, 1] until they are chosen.
    is_automatic : ndarray
        True for each coefficient whose support is to be chosen.
    point_counts : ndarray
        Each coefficient's number of points, padding aside.
    n_points : int
        The number of points on a new automatic support.
    is_common : bool
        Whether one specification stands for all coefficients, and so for any that a later sample brings.
    prior_mean : ndarray or None
        The requested means on automatic supports, else NaN. Given supports hold theirs in natural parameters.
    empirical_bayes : bool
        Whether automatic supports follow the marginal likelihood.
    column_roles : ndarray or None
        The `ColumnRole` of each column.
    bounds : ndarray or None
        (param_count, 2). The lower and upper ends of one-sided supports, and infinite for other coefficients.
        A one-sided support is automatic, and `append_bound_restrictions` imposes its finite end.
    is_reused : ndarray or None
        True for each given support that an earlier fit selected from data, and that keeps that rule's weight.
    is_normal : ndarray or None
        True for each support that discretizes a normal prior of a stated standard deviation.
    """

    support: Support
    is_automatic: Array
    point_counts: Array
    n_points: int
    is_common: bool
    prior_mean: Array | None = None
    empirical_bayes: bool = False
    column_roles: Array | None = None
    restrictions: Restrictions | None = None
    convex: Sequence[Callable[[Any], Any]] = ()
    bounds: Array | None = None
    is_reused: Array | None = None
    is_normal: Array | None = None

    def get_bounds(self) -> Array:
        """Return ``bounds``, or infinite ones if no support is one-sided."""
        return np.tile([-np.inf, np.inf], (len(self.point_counts), 1)) if self.bounds is None else self.bounds

    def get_given_intervals(self) -> Array:
        """Return the lower and the upper ends that the user gave, or infinity, of shape (2, param_count)."""
        return np.where(
            self.is_automatic, self.get_bounds().T, [self.support.lower[0], self.support.upper[0]]
        )

    def append_bound_restrictions(
        self, restrictions: Restrictions | None, names: Sequence[str]
    ) -> Restrictions | None:
        """Return ``restrictions`` followed by an inequality for each one-sided support."""
        if self.bounds is None or not np.isfinite(self.bounds).any():
            return restrictions
        indices, is_upper = np.nonzero(np.isfinite(self.bounds))
        values = self.bounds[indices, is_upper]
        signs = np.where(is_upper, 1.0, -1.0)
        matrix = np.zeros((len(indices), len(names)))
        matrix[np.arange(len(indices)), indices] = signs
        labels = tuple(
            f"{names[index]} {'<=' if sign > 0 else '>='} {value:g}"
            for index, sign, value in zip(indices.tolist(), signs, values, strict=True)
        )
        is_equality = np.zeros(len(indices), dtype=bool)
        return Restrictions(matrix[None], (signs * values)[None], is_equality, labels).append_to(restrictions)

    def select(self, columns: Any) -> "SupportSpec":
        """Return some of the coefficients, with the restrictions that involve no other."""
        columns = np.arange(len(self.point_counts))[columns]
        restrictions = self.restrictions
        if restrictions is not None:
            is_contained = ~np.delete(restrictions.matrix[0], columns, axis=1).any(axis=1)
            restrictions = replace(restrictions, matrix=restrictions.matrix[:, :, columns]).select(
                is_contained
            )
        return replace(
            self,
            support=self.support.select(columns),
            is_automatic=self.is_automatic[columns],
            point_counts=self.point_counts[columns],
            prior_mean=None if self.prior_mean is None else self.prior_mean[columns],
            column_roles=None if self.column_roles is None else self.column_roles[columns],
            restrictions=restrictions,
            bounds=None if self.bounds is None else self.bounds[columns],
            is_reused=None if self.is_reused is None else self.is_reused[columns],
            is_normal=None if self.is_normal is None else self.is_normal[columns],
        )

    def concatenate(self, other: "SupportSpec") -> "SupportSpec":
        """Return these supports and priors followed by those of ``other``, without restrictions."""
        support = self.support.concatenate(other.support)
        means = None
        if self.support.natural_params is None and other.support.natural_params is None:
            support = replace(support, natural_params=None)
        if self.prior_mean is not None or other.prior_mean is not None:
            parts = [
                np.full(len(spec.point_counts), np.nan) if spec.prior_mean is None else spec.prior_mean
                for spec in (self, other)
            ]
            means = np.concatenate(parts)
        param_counts = (len(self.point_counts), len(other.point_counts))
        has_bounds = self.bounds is not None or other.bounds is not None
        return SupportSpec(
            support,
            np.append(self.is_automatic, other.is_automatic),
            np.append(self.point_counts, other.point_counts),
            self.n_points,
            self.is_common and other.is_common,
            means,
            self.empirical_bayes,
            bounds=np.vstack([self.get_bounds(), other.get_bounds()]) if has_bounds else None,
            is_reused=_concatenate_masks((self.is_reused, other.is_reused), param_counts),
            is_normal=_concatenate_masks((self.is_normal, other.is_normal), param_counts),
        )

    def add_coefficients(self, indices: Array, param_count: int) -> "SupportSpec":
        """Return these at ``indices`` of ``param_count``. Others get the common or an automatic support."""
        new_count = param_count - len(indices)
        if not new_count:
            return self
        added = replace(self.select(np.zeros(new_count, dtype=int)), prior_mean=None)
        if not self.is_common:
            unit_support = Support.uniform(0.0, np.ones((1, new_count)), self.n_points)
            added = SupportSpec(
                unit_support,
                np.ones(new_count, bool),
                np.full(new_count, self.n_points),
                self.n_points,
                False,
            )
        added = replace(added, support=added.support.with_natural_params(None))
        return self.concatenate(added).select(compute_insertion_order(indices, param_count))


def _concatenate_masks(masks: Sequence[Array | None], lengths: Sequence[int]) -> Array | None:
    """Concatenate ``masks``, of which None stands for all False."""
    if all(mask is None for mask in masks):
        return None
    pairs = zip(masks, lengths, strict=True)
    return np.concatenate([np.zeros(length, dtype=bool) if mask is None else mask for mask, length in pairs])


def compute_insertion_order(indices: Array, param_count: int) -> Array:
    """Return the permutation that moves the leading variables to ``indices``."""
    return np.argsort(np.concatenate([indices, np.delete(np.arange(param_count), indices)]))
