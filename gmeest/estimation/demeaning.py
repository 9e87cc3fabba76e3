"""Samples with categorical factors, and their columns net of the factors' effects, for any estimator."""

from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.support import take_batch
from gmeest.errors import GMEError
from gmeest.estimation.collinearity import FLOAT32_EPSILON, restore_dependencies
from gmeest.estimation.fixed_effects import (
    Projection,
    compute_effect_variances,
    drop_singletons,
    has_exact_variances,
    partial_out_factors,
)
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample

# Bounds on the error of a demeaned column: from the solver, relative to the column's centered norm, and from
# storage in float64, relative to its norm.
_SOLVER_ERROR = 1e-9
_FLOAT64_ERROR = 1e-14
# A leverage within this distance of one counts as one.
_MIN_SLACK = 1e-8


@dataclass(frozen=True, eq=False, kw_only=True)
class FactorSample(Sample):
    """A sample with the index of each row's level in each factor. Levels are numbered as they appear.

    Attributes
    ----------
    levels : ndarray, (1, row_count, factor_count)
    is_rounded : ndarray or None
        For each of `get_regressors`, whether it has the rounding error of float32. None if none has.
    """

    levels: Array
    is_rounded: Array | None = None

    @property
    def codes(self) -> Array:
        """`levels` with a row for each factor."""
        return np.ascontiguousarray(self.levels[0].T)

    @property
    def level_counts(self) -> Array:
        """For each factor, the number of levels up to the last that these rows have."""
        return np.array([levels.max() + 1 for levels in self.levels[0].T])

    def has_only_new_levels(self, previous_level_counts: Array) -> bool:
        """Return False if a level recurs. It has one effect in a pooled fit, which needs all its rows."""
        return bool((self.levels[0].min(axis=0) >= previous_level_counts).all())

    def get_regressors(self) -> Array:
        """Return the columns besides the outcome, of shape (row_count, column_count)."""
        return self.exog[0]

    def drop_singletons(self) -> Array:
        """Return the frequencies, with zero for the singletons of a batch of one."""
        if self.batch_size > 1:
            return self.frequencies
        return drop_singletons(self.codes, self.frequencies[0])[None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Demeaned(FactorSample):
    """Rows net of their effects. In a batch of one, singletons have zero frequency and values.

    Attributes
    ----------
    projection : Projection
        That of the first problem.
    absorbed_df : ndarray, (batch_size,)
        The degrees of freedom that the effects took.
    projection_weights : ndarray, (1, row_count)
        The weight that one copy of each row had in the least squares on the effects.
    """

    projection: Projection
    absorbed_df: Array
    projection_weights: Array

    @property
    def has_leverages(self) -> bool:
        """Whether `deletion_factors` are exact."""
        return has_exact_variances(self.level_counts)

    def restore_exog(self) -> Array:
        """Return the first problem's regressors with their effects, of shape (row_count, param_count)."""
        column_count = self.exog.shape[2]
        pairs = zip(self.projection.effects, self.codes, strict=True)
        return self.exog[0] + sum(effects[codes, :column_count] for effects, codes in pairs)

    @cached_property
    def deletion_factors(self) -> Array:
        """1 / (1 - h) for each row of a batch of one, where h is its leverage on the effects.

        Deleting a row, and estimating the effects again, subtracts from the demeaned cross products that
        multiple of the row's own. It is zero for a row that the effects fit exactly.
        """
        weights = self.projection_weights[0]
        slack = 1 - weights * compute_effect_variances(self.codes, weights * self.frequencies[0])
        return (self.frequencies[0] > 0) / np.where(slack > _MIN_SLACK, slack, np.inf)


def demean_sample(sample: FactorSample, frequencies: Array, unit_weights: Array) -> Demeaned:
    """Return ``sample`` at ``frequencies``, with all its regressors, net of the effects, as ``exog``.

    ``unit_weights``, (1, row_count), are those of least squares for one copy of each row.
    """
    has_rows = frequencies.any()
    weights = unit_weights * (frequencies if has_rows else sample.frequencies)
    codes = sample.codes
    regressors = sample.get_regressors()
    projections = []
    for index in range(sample.batch_size):
        own_weights = take_batch(weights, [index])[0]
        projection = partial_out_factors(regressors, take_batch(sample.endog, [index])[0], codes, own_weights)
        projections.append(_remove_rounding_error(projection, regressors, own_weights, sample.is_rounded))
    first = projections[0]
    is_single = len(projections) == 1
    if is_single and not frequencies.all():
        first.exog[frequencies[0] == 0] = first.endog[frequencies[0] == 0] = 0.0
    return Demeaned(
        endog=first.endog[None] if is_single else np.array([each.endog for each in projections]),
        exog=first.exog[None] if is_single else np.array([each.exog for each in projections]),
        frequencies=frequencies,
        weights=sample.weights,
        levels=sample.levels,
        is_rounded=sample.is_rounded,
        projection=first,
        projection_weights=unit_weights,
        absorbed_df=np.array([float(each.rank * has_rows) for each in projections]),
    )


def _remove_rounding_error(
    projection: Projection, regressors: Array, weights: Array, is_rounded: Array | None
) -> Projection:
    """Set to zero the columns that the effects span, and make exact the dependencies among the others."""
    exog = projection.exog
    raw_squares = np.einsum("i,ij,ij->j", weights, regressors, regressors)
    centered_squares = np.maximum(raw_squares - (weights @ regressors) ** 2 / weights.sum(), 0.0)
    if is_rounded is None:
        is_rounded = np.zeros(exog.shape[1], dtype=bool)
    storage_errors = np.where(is_rounded, FLOAT32_EPSILON, _FLOAT64_ERROR) * np.sqrt(raw_squares)
    solver_errors = _SOLVER_ERROR * np.sqrt(centered_squares)
    is_spanned = np.sqrt(np.einsum("i,ij,ij->j", weights, exog, exog)) <= storage_errors + solver_errors
    exog[:, is_spanned] = 0.0
    if not (projection.is_iterative or is_rounded.any()):
        return projection
    errors = (storage_errors + solver_errors * projection.is_iterative) * ~is_spanned
    return replace(projection, exog=restore_dependencies(exog, errors, is_rounded, weights))


def validate_rows_remain(nobs: Array) -> None:
    """Raise if no problem has rows besides its singletons."""
    if not nobs.any():
        raise GMEError("Every row has an absorbed level to itself, so nothing is left to fit.")


def compute_within_residuals(demeaned: Sample, params: Array) -> Array:
    """Return the residuals of a batch of one, which are zero on singletons."""
    return demeaned.endog[0] - demeaned.exog[0] @ params


def find_absorbed_columns(problem: Problem) -> Array:
    """Return the indices of the nonzero regressors of a batch of one, of which the effects leave nothing."""
    raw = problem.raw_sample
    demeaned = problem.sample
    indices = np.flatnonzero(demeaned.exog[0, 0] == 0)  # one row rules out nearly every column
    if not len(indices):
        return indices
    indices = indices[~demeaned.exog[0][:, indices].any(axis=0) & demeaned.frequencies.any()]
    return indices[raw.exog[0][:, indices][raw.frequencies[0] > 0].any(axis=0)]
