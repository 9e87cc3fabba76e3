"""The state of one labelled chain: its summary, its options, and any stored samples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.dataset import Dataset
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError
from gmeest.estimation.sample import Sample
from gmeest.sequential.options import FitOptions
from gmeest.sequential.replay import ChainStep
from gmeest.sequential.summary import ChainSummary, Transition
from gmeest.supports.regularization import Regularization


@dataclass(frozen=True, eq=False)
class LabeledSample:
    """One sample's rows, with their labels.

    Attributes
    ----------
    sample : Sample
        A batch of one.
    labels : Index or None
        The rows' labels; None while ``dataset`` has them.
    label_columns : dict
        The columns of ``dataset`` that have served as clusters or times, by name. Only these are saved.
    dataset : Dataset or None
    """

    sample: Sample
    labels: pd.Index | None = None
    label_columns: dict[str, Any] = field(default_factory=dict)
    dataset: Dataset | None = None

    @property
    def index(self) -> pd.Index:
        """The rows' labels."""
        return self.labels if self.dataset is None else self.dataset.labels

    def get_column(self, value: Any, parameter_name: str) -> Array:
        """Return, on these rows, a column by name, several by a list of names, or given labels."""
        if is_name_list(value, len(self.index)):
            return np.column_stack([self.get_column(name, parameter_name).astype(object) for name in value])
        if isinstance(value, str) and value in self.label_columns:
            return self.label_columns[value]
        if self.dataset is not None:
            column = self.dataset.align(value, parameter_name)
        elif isinstance(value, str):
            raise GMEError(f"A saved fit keeps only the columns it used, not {value!r}. Pass the labels.")
        else:
            column = np.asarray(RowSelection(len(self.index), self.index).match(value, parameter_name))
        if isinstance(value, str):
            self.label_columns[value] = column
        return column


def is_name_list(value: Any, row_count: int) -> bool:
    """Return whether ``value`` lists one or two column names, and not a label for each row."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= 2 < row_count
        and all(isinstance(item, str) for item in value)
    )


@dataclass(frozen=True, eq=False)
class StoredSample:
    """One sample of a chain, stored to be fitted again. The first has no ``transition``."""

    data: LabeledSample
    regularization: Regularization
    transition: Transition | None

    @property
    def step(self) -> ChainStep:
        """The same without labels."""
        return ChainStep(self.data.sample, self.regularization, self.transition)


@dataclass(frozen=True, eq=False)
class StoredSamples:
    """A linked list, which shares all but its last sample with the previous fit."""

    last: StoredSample
    previous: "StoredSamples | None"

    def __iter__(self) -> Iterator[StoredSample]:
        samples = []
        node: StoredSamples | None = self
        while node is not None:
            samples.append(node.last)
            node = node.previous
        return reversed(samples)

    def iterate_samples(self) -> Iterator[Sample]:
        """Yield each sample's rows. The list is traversed only once they are requested."""
        for stored in self:
            yield stored.data.sample

    def __reduce__(self) -> tuple[Any, ...]:
        return link_samples, (list(self),)  # pickle would recurse once for each sample


def link_samples(samples: Iterable[StoredSample]) -> StoredSamples | None:
    """Return the linked list of ``samples``, or None if there are none."""
    linked = None
    for sample in samples:
        linked = StoredSamples(sample, linked)
    return linked


@dataclass(frozen=True, eq=False)
class ChainState:
    """The samples so far.

    Attributes
    ----------
    summary : ChainSummary
    names, params
        Of the last estimates.
    sample_count, dropped_count : int
        The samples, and their rows that were dropped for missing values.
    options : FitOptions
        Of the last fit. Its ``cov_type`` is that of the score covariance in ``summary``.
    stored_samples : StoredSamples or None
        None once the rows of any sample have been removed.
    """

    summary: ChainSummary
    names: Sequence[str]
    params: Array
    sample_count: int
    dropped_count: int
    options: FitOptions
    stored_samples: StoredSamples | None

    def build_transition(
        self, memory: float | str, previous_indices: Array, interval: float | None, is_intercept: Array | None
    ) -> Transition:
        """Return the transition to the next sample.

        Without a `DriftHistory`, ``"auto"`` takes that sample at the chain's own memory, and starts after it.
        """
        if self.summary.drift is not None:
            is_automatic = isinstance(memory, str)
            weight = 0.0 if isinstance(memory, str) else memory
            return Transition(weight, previous_indices, False, is_automatic, interval, is_intercept)
        if isinstance(memory, str):
            return Transition(float(self.options.memory), previous_indices, is_automatic=True)
        return Transition(memory, previous_indices)


@dataclass(frozen=True, eq=False)
class ChainLink:
    """What makes a model the next sample of a chain."""

    state: ChainState
    transition: Transition

    def iterate_samples(self) -> Iterator[Sample] | None:
        """Return an iterator over the earlier samples' rows, or None if any were removed."""
        stored = self.state.stored_samples
        return None if stored is None else stored.iterate_samples()
