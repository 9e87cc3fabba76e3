"""The observations that an estimator is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import scatter_columns
from gmeest.entropy.support import take_batch


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """Arrays on the same rows, for a batch of problems.

    A row array has the shape (batch_size, row_count) or (batch_size, row_count, column_count). Its batch
    axis has length one if all problems share it: resamples differ only in `frequencies`, and the
    replications of a study in every array. A subclass may add row arrays, and other fields of at most one
    dimension.

    Attributes
    ----------
    endog, exog : ndarray
        The outcome and the regressors.
    frequencies : ndarray
        How many times each row counts.
    weights : ndarray or None
        As in weighted least squares, on any scale.
    """

    endog: Array
    exog: Array
    frequencies: Array
    weights: Array | None = None

    def __len__(self) -> int:
        return self.frequencies.shape[1]

    @property
    def batch_size(self) -> int:
        """The number of problems."""
        return max(len(self.frequencies), len(self.endog))

    @property
    def nobs(self) -> Array:
        """The sum of the frequencies, of shape (batch_size,)."""
        return np.add.reduce(self.frequencies, axis=1)

    @property
    def total_weights(self) -> Array:
        """Frequencies times weights."""
        return self.frequencies if self.weights is None else self.frequencies * self.weights

    @property
    def unit_weights(self) -> Array:
        """The weight of one copy of each row."""
        return np.ones((1, len(self))) if self.weights is None else self.weights

    @property
    def normalized_weights(self) -> Array:
        """`total_weights` of a batch of one, scaled to sum to `nobs`, of shape (row_count,)."""
        weights = self.total_weights[0]
        return weights * (self.frequencies.sum() / weights.sum())

    def get_row_arrays(self) -> dict[str, Array]:
        """Return the row arrays by field name."""
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray) and value.ndim > 1
        }

    def map_row_arrays(self, function: Callable[[Array], Array]) -> Self:
        """Return the sample with ``function`` applied to each row array."""
        return replace(self, **{name: function(array) for name, array in self.get_row_arrays().items()})

    def take_rows(self, row_indices: Any) -> Self:
        """Return the same rows of every problem, by indices, slice or mask."""
        return self.map_row_arrays(lambda array: np.ascontiguousarray(array[:, row_indices]))

    def take_problems(self, problem_indices: Any) -> Self:
        """Return some problems of the batch, by a list of indices or a slice."""
        return self.map_row_arrays(lambda array: take_batch(array, problem_indices))

    def pad_columns(self, template: Self) -> Self:
        """Return the sample with zeros in the columns that ``template`` has appended."""
        padded = {
            name: scatter_columns(array, np.arange(array.shape[2]), getattr(template, name).shape[2])
            for name, array in self.get_row_arrays().items()
            if array.ndim == 3
        }
        return replace(self, **padded)

    @classmethod
    def concatenate(cls, samples: Sequence[Self]) -> Self:
        """Return the rows of all ``samples`` in order, on the columns of the last."""
        last = samples[-1]
        if len(samples) == 1:
            return last
        parts = [sample.pad_columns(last) for sample in samples]
        if any(part.weights is not None for part in parts):
            parts = [replace(part, weights=part.unit_weights) for part in parts]
        arrays = {
            name: _concatenate_rows([getattr(part, name) for part in parts])
            for name in parts[-1].get_row_arrays()
        }
        return replace(last, **arrays)


def _concatenate_rows(arrays: list[Array]) -> Array:
    batch_size = max(map(len, arrays))
    if batch_size > 1:
        arrays = [np.broadcast_to(array, (batch_size, *array.shape[1:])) for array in arrays]
    return np.concatenate(arrays, axis=1)
