"""What a family tells the shared model: how data becomes a sample, and how its coefficients are named."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.base.options import read_weights
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.data.design import Design
from gmeest.data.frames import is_table
from gmeest.errors import GMEError
from gmeest.estimation.sample import Sample
from gmeest.supports.specification import SupportSpec

Designs: TypeAlias = Mapping[str, Design]
WEIGHT_OPTIONS = ("weights", "freq_weights")

_INTERCEPT_PATTERN = re.compile(r"(.*_)?(Intercept|const)(\[.*\])?")


@dataclass(frozen=True, eq=False)
class ParamLayout:
    """The coefficients of a model. A later sample keeps them all, in their order, and may add others.

    Attributes
    ----------
    names : list of str
    roles : ndarray, (param_count,)
        The `ColumnRole` of each coefficient's column.
    outcome_name : str
    """

    names: list[str]
    roles: Array
    outcome_name: str

    @property
    def intercept_mask(self) -> Array:
        """True for each equation's intercept, such as ``select_Intercept`` or ``const[2]``."""
        return np.array([bool(_INTERCEPT_PATTERN.fullmatch(name)) for name in self.names])


@dataclass(frozen=True, eq=False)
class Term:
    """The coefficients of a term, which ``design``, if it has one, calls ``design_term``."""

    param_names: list[str]
    design: Design | None = None
    design_term: str | None = None


@dataclass(frozen=True, eq=False)
class Family:
    """A family's options for reading data, and what it has learned from the samples so far.

    It holds no rows, and is saved with the fit. These defaults suit one equation, in the block "main".
    """

    # Options that have a value for each row. Those that name a column carry over to later samples.
    row_options: ClassVar[tuple[str, ...]] = WEIGHT_OPTIONS
    # Those which, if they were arrays, must be given again with the next sample.
    array_options: ClassVar[tuple[str, ...]] = WEIGHT_OPTIONS
    # Whether the coefficients are those of a linear equation for one numeric outcome.
    has_linear_outcome: ClassVar[bool] = True
    # Options of the regularization that also define the model, so that a study's reference fit keeps them.
    defining_options: ClassVar[tuple[str, ...]] = ()

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, Sample]:
        """Read one sample with the previous one's ``designs``. The family returned reads the next."""
        dataset = read_dataset(source, designs, missing=missing, extras=row_options)
        return self, dataset, Sample(**read_sample_arrays(dataset))

    def build_layout(self, designs: Designs) -> ParamLayout:
        """Return the names and roles of the coefficients."""
        design = designs["main"]
        return ParamLayout(design.names, design.column_roles, str(design.outcome))

    def list_terms(self, designs: Designs) -> dict[str, Term]:
        """Return the terms by name."""
        design = designs["main"]
        return {term: Term(names, design, term) for term, names in design.term_columns.items()}

    def read_source(self, data: Any, designs: Designs) -> Source:
        """Return the source for the ``data`` of ``update``."""
        if isinstance(data, tuple | list) and len(data) == 2:
            return Source.from_arrays({"main": (data[0], data[1])})
        if designs["main"].formula is None and not is_table(data):
            raise GMEError("A model made from arrays takes new data as (endog, exog), or as a DataFrame.")
        return Source.from_table(data)

    def inherit(self, previous: Self) -> Self:
        """Return the family of a model that builds on a fit of ``previous``, or raise on a conflict."""
        return self

    def rename_params(self, previous_names: Sequence[str], designs: Designs) -> Sequence[str]:
        """Return the current names of an earlier sample's coefficients."""
        return previous_names

    def extend_spec(
        self, spec: SupportSpec, previous_indices: Array, param_count: int, designs: Designs
    ) -> SupportSpec:
        """Return the previous sample's ``spec`` with supports for the coefficients that are new."""
        return spec.add_coefficients(previous_indices, param_count)


def read_sample_arrays(dataset: Dataset, block_name: str = "main") -> dict[str, Any]:
    """Return the fields of a `Sample` for one block of ``dataset``."""
    block = dataset.blocks[block_name]
    if block.endog is None:
        raise GMEError("The model needs an outcome: endog, or a left side in the formula.")
    frequencies, weights = read_weights(
        dataset.extras.get("freq_weights"), dataset.extras.get("weights"), len(block.exog)
    )
    return {
        "endog": block.endog[None],
        "exog": block.exog[None],
        "frequencies": frequencies[None],
        "weights": None if weights is None else weights[None],
    }


def get_designs(dataset: Dataset) -> dict[str, Design]:
    """Return the design of each block."""
    return {name: block.design for name, block in dataset.blocks.items()}


def list_slope_names(design: Design) -> list[str]:
    """Return the names of the design's columns, without its intercept."""
    return [design.names[index] for index in np.flatnonzero(~design.intercept_mask)]
