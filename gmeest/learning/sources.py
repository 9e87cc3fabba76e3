"""Where a study's samples come from: a population, or the user's simulator.

A source gives each learner the same samples, with a leading axis of replications.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.definition import DataSchema
from gmeest.data.dataset import Source
from gmeest.data.frames import to_frame
from gmeest.errors import GMEError, NoRowsError, collect_warnings
from gmeest.estimation.sample import Sample
from gmeest.sequential.state import LabeledSample

_ARGUMENT_ALIASES = {"rng": "rng", "size": "size", "n": "size", "sample": "sample", "t": "sample"}


@dataclass(frozen=True, eq=False)
class RowTable:
    """A model's rows, by their positions in the frame that they were read from.

    ``row_indices`` has each position's row, or -1 if it was dropped. A last entry of -1 stands for padding.
    """

    sample: Sample
    row_indices: Array

    @classmethod
    def from_data(cls, data: LabeledSample, is_least_squares: bool = False) -> Self:
        """For least squares, take just the outcome and its regressors, where they were observed."""
        dataset = data.dataset
        assert dataset is not None
        sample = data.sample
        positions = dataset.rows.take(np.arange(dataset.rows.size))
        if is_least_squares:
            sample = Sample(
                endog=sample.endog, exog=sample.exog, frequencies=sample.frequencies, weights=sample.weights
            )
            if dataset.selected is not None:
                sample = sample.take_rows(dataset.selected)
                positions = positions[dataset.selected]
        row_indices = np.full(dataset.rows.size + 1, -1)
        row_indices[positions] = np.arange(len(positions))
        return cls(sample, row_indices)

    def equals(self, other: "RowTable") -> bool:
        """Return whether the two hold the same numbers."""
        arrays = self.sample.get_row_arrays()
        other_arrays = other.sample.get_row_arrays()
        return (
            type(self.sample) is type(other.sample)
            and np.array_equal(self.row_indices, other.row_indices)
            and arrays.keys() == other_arrays.keys()
            and all(np.array_equal(arrays[name], other_arrays[name], equal_nan=True) for name in arrays)
        )

    def gather_rows(self, positions: Array) -> Sample:
        """Return the rows at ``positions``, (replication_count, row_count). An absent one has zero frequency.

        It copies a row of its own sample, so that a column which is constant there stays exactly so.
        """
        indices = self.row_indices[positions]
        filled_indices = np.where(indices < 0, indices.max(axis=1, keepdims=True), indices)
        sample = self.sample.map_row_arrays(lambda array: array[0, filled_indices])
        return replace(sample, frequencies=sample.frequencies * (indices >= 0))


@dataclass(frozen=True, eq=False)
class FrameRows:
    """A sample as ``positions`` in a frame, of shape (replication_count, row_count), with -1 for padding."""

    frame: pd.DataFrame
    positions: Array

    @property
    def batch_size(self) -> int:
        """The number of replications."""
        return len(self.positions)

    @staticmethod
    def join_samples(samples: Sequence["FrameRows"], replication: int) -> pd.DataFrame:
        """Return a new frame of one replication's rows in ``samples``, which share their frame."""
        positions = np.concatenate([sample.positions[replication] for sample in samples])
        return samples[0].frame.take(positions[positions >= 0]).reset_index(drop=True)


def _gather_samples(
    tables: Sequence[RowTable], frame: pd.DataFrame | None, drawn: Sequence[Array]
) -> list[list[Any]]:
    """Return each sample for each table, and last for ``frame`` if it is given."""
    samples: list[list[Any]] = [[table.gather_rows(positions) for positions in drawn] for table in tables]
    return samples if frame is None else [*samples, [FrameRows(frame, positions) for positions in drawn]]


@dataclass(frozen=True, eq=False)
class PopulationSource:
    """Rows drawn with replacement from ``positions``, with these ``probabilities``.

    ``frame`` is the population itself, if a learner takes frames.
    """

    tables: Sequence[RowTable]
    positions: Array
    probabilities: Array | None
    frame: pd.DataFrame | None

    def draw_samples(
        self, rng: np.random.Generator, replication_count: int, sizes: Sequence[int]
    ) -> list[list[Any]]:
        """Return each sample, for each table."""
        drawn = [
            rng.choice(self.positions, (replication_count, size), p=self.probabilities) for size in sizes
        ]
        return _gather_samples(self.tables, self.frame, drawn)


class Simulator:
    """Calls the user's function with those of ``rng``, ``size`` and ``sample`` that it takes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise GMEError("simulator must be a function of (rng, size, sample) that returns a DataFrame.")
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        known_names = [
            each.name
            for each in parameters
            if each.name in _ARGUMENT_ALIASES and each.kind != each.POSITIONAL_ONLY
        ]
        required_names = [
            each.name for each in parameters if each.default is each.empty and each.kind < each.VAR_POSITIONAL
        ]
        uses_keywords = bool(known_names) and set(required_names) <= set(known_names)
        self.keyword_names = known_names if uses_keywords else []
        self.positional_count = 0 if uses_keywords else len(required_names)
        if self.positional_count > 3 or (not self.positional_count and "rng" not in self.keyword_names):
            raise GMEError("simulator must take (rng, size, sample), or the first one or two of those.")

    def __call__(self, rng: np.random.Generator, size: int, sample_index: int) -> pd.DataFrame:
        arguments: dict[str, Any] = {"rng": rng, "size": size, "sample": sample_index}
        keywords = {name: arguments[_ARGUMENT_ALIASES[name]] for name in self.keyword_names}
        return to_frame(self.function(*list(arguments.values())[: self.positional_count], **keywords))


@dataclass(frozen=True, eq=False)
class FrameReader:
    """Reads frames as a model read its own, so that a coefficient means the same in every replication."""

    schema: DataSchema
    names: list[str]
    is_least_squares: bool
    empty_sample: Sample  # one row of zero frequency

    def read_frame(self, frame: pd.DataFrame) -> RowTable:
        """Return the table of one frame."""
        for name in self.schema.array_weights:
            raise GMEError(f"{name} must be a column name to apply to simulated samples; got an array.")
        try:
            with collect_warnings():
                schema, data = self.schema.read_next_sample(Source.from_table(frame), "drop", {})
        except NoRowsError:
            return RowTable(self.empty_sample, np.full(len(frame) + 1, -1))
        for name in schema.family.build_layout(schema.designs).names:
            if name not in self.names:
                raise GMEError(
                    f"The simulator gave a level that the first replication lacked: {name!r}. "
                    "List the levels in the formula, as in C(x, levels=[...])."
                )
        table = RowTable.from_data(data, self.is_least_squares)
        return table if len(table.sample) else replace(table, sample=self.empty_sample)

    def read_separately(self, frames: Sequence[pd.DataFrame]) -> RowTable:
        """Return the table of the frames one after another, where no term reads beyond its own."""
        tables = list(map(self.read_frame, frames))
        starts = np.cumsum([0, *(len(table.sample) for table in tables)])
        row_indices = [
            np.where(table.row_indices < 0, -1, table.row_indices + start)[:-1]
            for table, start in zip(tables, starts, strict=False)
        ]
        return RowTable(
            Sample.concatenate([table.sample for table in tables]), np.concatenate([*row_indices, [-1]])
        )


@dataclass(frozen=True, eq=False)
class SimulatorSource:
    """A simulator's samples. It is asked for those of a replication in order, and so may keep a state."""

    simulator: Simulator
    readers: Sequence[FrameReader]
    reads_other_rows: bool  # whether a term does, as a lag does, so that samples cannot be read together
    yields_frames: bool

    @classmethod
    def from_trial(
        cls,
        simulator: Simulator,
        readers: Sequence[FrameReader],
        trial: Sequence[pd.DataFrame],
        yields_frames: bool,
    ) -> Self:
        """``trial`` holds the frames of one replication."""
        frames = [trial[0], trial[-1]]
        joint_frame = pd.concat(frames, ignore_index=True)
        reads_other_rows = any(
            not reader.read_frame(joint_frame).equals(reader.read_separately(frames))
            for reader in readers[:1]
        )
        return cls(simulator, readers, reads_other_rows, yields_frames)

    def draw_samples(
        self, rng: np.random.Generator, replication_count: int, sizes: Sequence[int]
    ) -> list[list[Any]]:
        """Return each sample, for each reader."""
        frames = [
            self.simulator(rng, size, index)
            for _ in range(replication_count)
            for index, size in enumerate(sizes)
        ]
        joint_frame = pd.concat(frames, ignore_index=True)
        if self.reads_other_rows:
            tables = [reader.read_separately(frames) for reader in self.readers]
        else:
            tables = [reader.read_frame(joint_frame) for reader in self.readers]
        lengths = np.array([len(frame) for frame in frames]).reshape(replication_count, len(sizes))
        starts = np.cumsum(lengths).reshape(lengths.shape) - lengths
        drawn = []
        for sample_lengths, sample_starts in zip(lengths.T[:, :, None], starts.T[:, :, None], strict=True):
            offsets = np.arange(max(sample_lengths.max(), 1))
            drawn.append(np.where(offsets < sample_lengths, sample_starts + offsets, -1))
        return _gather_samples(tables, joint_frame if self.yields_frames else None, drawn)
