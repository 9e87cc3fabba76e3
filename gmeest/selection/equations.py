"""Each equation's part of a selection model's rows, coefficients and regularization.

The outcome's coefficients come first, and the selection equation's last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.program import Restrictions, stack_rows
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.estimator import Estimator
from gmeest.estimation.linear_summaries import LinearSample
from gmeest.estimation.problem import ExtraTerm, Problem
from gmeest.estimation.sample import Sample
from gmeest.supports.placement import InheritedPrior
from gmeest.supports.regularization import Regularization


@dataclass(frozen=True, eq=False, kw_only=True)
class SelectionSample(Sample):
    """A sample whose ``endog`` and ``exog`` may be NaN on the rows that are not selected."""

    selected: Array  # 0.0 or 1.0
    selection_exog: Array

    @property
    def is_selected(self) -> Array:
        """The mask of the selected rows of a batch of one, of shape (row_count,)."""
        return self.selected[0] > 0

    def to_selection_sample(self) -> Sample:
        """Return the rows of the selection equation."""
        return Sample(
            endog=self.selected, exog=self.selection_exog, frequencies=self.frequencies, weights=self.weights
        )


@dataclass(frozen=True, eq=False)
class SelectionNuisance:
    """The selection equation's part of a joint regularization, whose own fields are the outcome's.

    Attributes
    ----------
    mean_weight, nuisance
        As in `Regularization`.
    fixed_params : ndarray, optional
        Selection coefficients at which the Mills ratio is held.
    """

    mean_weight: Array
    nuisance: Any
    fixed_params: Array | None = None


@dataclass(frozen=True)
class Equation:
    """The coefficients of one equation."""

    columns: slice

    @property
    def is_outcome(self) -> bool:
        """Whether it is the outcome equation."""
        return self.columns.start == 0

    def find_own_restrictions(self, restrictions: Restrictions) -> Array:
        """Return True for each restriction that involves no other equation."""
        return ~np.delete(restrictions.matrix[0], self.columns, axis=1).any(axis=1)

    def build_problem(
        self, joint: Problem, estimator: Estimator, sample: Sample, extra: ExtraTerm | None
    ) -> Problem:
        """Return this equation's problem. Convex constraints and empirical Bayes apply to the outcome."""
        spec = joint.spec.select(self.columns)
        if not self.is_outcome:
            spec = replace(spec, convex=(), empirical_bayes=False)
        prior = joint.inherited_prior
        if prior is not None:
            prior = InheritedPrior(
                prior.support.select(self.columns), prior.is_inherited[self.columns], prior.is_fixed
            )
        if extra is not None and joint.extra is not None:
            extra = replace(extra, weight=joint.extra.weight)
        return Problem(estimator, sample, spec, extra, prior)

    def select_regularization(self, joint: Regularization[SelectionNuisance] | None) -> Regularization | None:
        """Return this equation's part of ``joint``, without the restrictions that link the equations."""
        if joint is None:
            return None
        restrictions = joint.restrictions
        if restrictions is not None:
            is_own = self.find_own_restrictions(restrictions)
            restrictions = replace(restrictions, matrix=restrictions.matrix[:, :, self.columns]).select(
                is_own
            )
        return Regularization(
            support=joint.support.select(self.columns),
            penalty_weights=joint.penalty_weights[:, self.columns],
            is_informative=joint.is_informative[self.columns],
            is_unpenalized=None if joint.is_unpenalized is None else joint.is_unpenalized[self.columns],
            null_space_inflation=_broadcast_inflation(joint)[:, self.columns],
            restrictions=restrictions,
            errors=joint.errors if self.is_outcome else None,
            mean_weight=joint.mean_weight if self.is_outcome else joint.nuisance.mean_weight,
            nuisance=None if self.is_outcome else joint.nuisance.nuisance,
        )


def split_equations(problem: Problem) -> tuple[Equation, Equation]:
    """Return the outcome equation and the selection equation."""
    boundary = problem.param_count - problem.sample.selection_exog.shape[2]
    return Equation(slice(0, boundary)), Equation(slice(boundary, problem.param_count))


def validate_first_sample(problem: Problem) -> None:
    """Raise `GMEError` if a sample without an extra term lacks selected or unselected rows."""
    sample = problem.sample
    selected_nobs = np.vecdot(sample.frequencies, sample.selected)
    if problem.extra is None and not (selected_nobs * (sample.nobs - selected_nobs)).all():
        raise GMEError("A first sample needs a selected row and an unselected row of positive weight.")


def restrict_convex_constraints(problem: Problem) -> Problem:
    """Return ``problem`` with convex constraints that take all coefficients, and use the outcome's."""
    if not problem.spec.convex:
        return problem
    columns = split_equations(problem)[0].columns
    convex = [partial(_apply_to_columns, function, columns) for function in problem.spec.convex]
    return replace(problem, spec=replace(problem.spec, convex=convex))


def _apply_to_columns(function: Callable[[Any], Sequence[Any]], columns: slice, params: Any) -> Any:
    return function(params[columns])


def split_indices(
    indices: Array, param_count: int, selection_count: int
) -> tuple[tuple[Array, int], tuple[Array, int]]:
    """Return each equation's arguments for ``add_columns``. The last ``selection_count`` are g's."""
    boundary = int(indices[-selection_count])
    return (indices[:-selection_count], boundary), (
        indices[-selection_count:] - boundary,
        param_count - boundary,
    )


def join_supports(first: Support, second: Support) -> Support:
    """Return both supports as one, with natural parameters only if either has them."""
    joined = first.concatenate(second)
    return (
        replace(joined, natural_params=None)
        if first.natural_params is None and second.natural_params is None
        else joined
    )


def join_regularizations(
    outcome: Regularization, selection: Regularization, restrictions: Restrictions | None
) -> Regularization[SelectionNuisance]:
    """Return the regularization of both equations."""
    unpenalized_masks = [
        np.zeros(part.param_count, dtype=bool) if part.is_unpenalized is None else part.is_unpenalized
        for part in (outcome, selection)
    ]
    return replace(
        outcome,
        support=join_supports(outcome.support, selection.support),
        penalty_weights=stack_rows(outcome.penalty_weights, selection.penalty_weights),
        is_informative=np.append(outcome.is_informative, selection.is_informative),
        is_unpenalized=np.concatenate(unpenalized_masks),
        null_space_inflation=stack_rows(_broadcast_inflation(outcome), _broadcast_inflation(selection)),
        restrictions=restrictions,
        nuisance=SelectionNuisance(selection.mean_weight, selection.nuisance),
    )


def _broadcast_inflation(regularization: Regularization) -> Array:
    """Return ``null_space_inflation`` in the shape (batch_size, param_count)."""
    return regularization.null_space_inflation * np.ones((1, regularization.param_count))


def join_diagonally(first: Array, second: Array) -> Array:
    """Return two batches of matrices as the diagonal blocks of one."""
    _, row_count, column_count = first.shape
    joined = np.zeros(
        (max(len(first), len(second)), row_count + second.shape[1], column_count + second.shape[2])
    )
    joined[:, :row_count, :column_count] = first
    joined[:, row_count:, column_count:] = second
    return joined


@dataclass(frozen=True, eq=False)
class RowSubset:
    """Some rows of each problem. Rows of zero weight pad them to a common length of at least one.

    Attributes
    ----------
    indices : ndarray, (batch_size, subset_size)
    is_real : ndarray or None
        False for the padding, if there is any.
    row_count : int
        Of the whole sample.
    """

    indices: Array
    is_real: Array | None
    row_count: int

    @classmethod
    def from_mask(cls, mask: Array) -> Self:
        """Return the rows where ``mask``, of shape (batch_size, row_count), is true."""
        if len(mask) == 1 and mask.any():
            return cls(np.flatnonzero(mask)[None], None, mask.shape[1])
        indices = np.argsort(~mask, axis=1, kind="stable")[:, : max(mask.sum(axis=1).max(), 1)]
        return cls(indices, np.take_along_axis(mask, indices, axis=1), mask.shape[1])

    def gather(self, values: Array, padding: float = 0.0) -> Array:
        """Return these rows of a row array."""
        if len(self.indices) == 1:
            values = values.take(self.indices[0], axis=1)
        else:
            values = values[np.arange(len(values))[:, None], self.indices]
        if self.is_real is None:
            return values
        return np.where(self.is_real if values.ndim == 2 else self.is_real[:, :, None], values, padding)

    def scatter(self, values: Array) -> Array:
        """Return the inverse of `gather`, with zero in the other rows."""
        scattered = np.zeros((max(len(values), len(self.indices)), self.row_count))
        scattered[np.arange(len(scattered))[:, None], self.indices] = values
        return scattered

    def build_outcome_sample(self, sample: SelectionSample) -> LinearSample:
        """Return the outcome equation on these rows."""
        return LinearSample(
            endog=self.gather(sample.endog),
            exog=self.gather(sample.exog),
            frequencies=self.gather(sample.frequencies),
            weights=None if sample.weights is None else self.gather(sample.weights, 1.0),
        )
