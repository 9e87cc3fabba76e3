"""The two records that make a model: its definition, which holds no rows, and one sample's parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

import numpy as np

from gmeest._jit import Array
from gmeest.base.family import Designs, Family, ParamLayout, get_designs
from gmeest.base.options import Constraints
from gmeest.data.dataset import Source
from gmeest.errors import GMEError
from gmeest.estimation.estimator import Estimator
from gmeest.sequential.chain import Regularizer
from gmeest.sequential.state import ChainLink, ChainState, LabeledSample
from gmeest.supports.specification import SupportSpec

FamilyT = TypeVar("FamilyT", bound=Family, covariant=True)
InputFamilyT = TypeVar("InputFamilyT", bound=Family)


@dataclass(frozen=True, eq=False)
class DataSchema(Generic[FamilyT]):
    """How data becomes a sample, and what the next sample inherits.

    Attributes
    ----------
    family : Family
    designs : mapping
        The `Design` of each block.
    missing : str
        The policy for missing values.
    row_columns : mapping
        The row-wise options that were given as column names.
    array_weights : tuple of str
        The `Family.array_options` that were given as arrays, and so must be given again with the next sample.
    """

    family: FamilyT
    designs: Designs
    missing: str
    row_columns: Mapping[str, str]
    array_weights: tuple[str, ...]

    def read_next_sample(
        self, source: Source, missing: str, row_options: Mapping[str, Any]
    ) -> tuple["DataSchema[FamilyT]", LabeledSample]:
        """Read further rows, whose columns mean the same."""
        options = {
            **self.row_columns,
            **{name: value for name, value in row_options.items() if value is not None},
        }
        return read_labeled_sample(self.family, source, self.designs, missing, options)

    def find_previous_indices(self, previous_names: Sequence[str], names: Sequence[str]) -> Array:
        """Return the indices in ``names`` of an earlier sample's coefficients."""
        indices = {name: index for index, name in enumerate(names)}
        return np.array([indices[name] for name in self.family.rename_params(previous_names, self.designs)])


def read_labeled_sample(
    family: InputFamilyT,
    source: Source,
    designs: Designs | None,
    missing: str,
    row_options: Mapping[str, Any],
) -> tuple[DataSchema[InputFamilyT], LabeledSample]:
    """Return a sample, and the schema for reading the next one."""
    family, dataset, sample = family.read_sample(source, designs, missing, row_options)
    schema = DataSchema(
        family=family,
        designs=get_designs(dataset),
        missing=missing,
        row_columns={name: value for name, value in row_options.items() if isinstance(value, str)},
        array_weights=tuple(
            name for name in family.array_options if not isinstance(row_options.get(name), str | None)
        ),
    )
    return schema, LabeledSample(sample, dataset=dataset)


@dataclass(frozen=True, eq=False)
class ModelDefinition(Generic[FamilyT]):
    """Everything about a model but its rows. Build one with `assemble`."""

    schema: DataSchema[FamilyT]
    estimator: Estimator
    spec: SupportSpec
    constraints: Constraints
    layout: ParamLayout

    @classmethod
    def assemble(
        cls,
        schema: DataSchema[Any],
        estimator: Estimator,
        spec: SupportSpec,
        constraints: Constraints,
        layout: ParamLayout | None = None,
    ) -> Self:
        """Return the definition, with the columns' roles and the parsed ``constraints`` in its ``spec``."""
        layout = layout or schema.family.build_layout(schema.designs)
        restrictions = spec.append_bound_restrictions(
            constraints.build_restrictions(layout.names), layout.names
        )
        spec = replace(
            spec,
            column_roles=layout.roles,
            restrictions=restrictions,
            convex=constraints.bind_names(layout.names),
        )
        return cls(schema, estimator, spec, constraints, layout)


@dataclass(frozen=True, eq=False)
class ModelParts(Generic[FamilyT]):
    """The whole state of a model.

    Attributes
    ----------
    definition : ModelDefinition
    data : LabeledSample or None
        None once the rows have been removed.
    link : ChainLink or None
        The samples before this one.
    regularizer : callable or None
        Replaces the estimator's selection of supports, for this sample alone.
    """

    definition: ModelDefinition[FamilyT]
    data: LabeledSample | None = None
    link: ChainLink | None = None
    regularizer: Regularizer | None = None


def read_next_parts(
    definition: ModelDefinition[FamilyT],
    state: ChainState,
    data: Any,
    memory: float | str,
    missing: str,
    row_options: Mapping[str, Any],
    interval: float | None = None,
) -> ModelParts[FamilyT]:
    """Return the parts of the model for the sample ``data``, ``interval`` after the chain ``state``."""
    definition.estimator.validate_chain()
    schema = definition.schema
    for name in schema.array_weights:
        if name not in row_options:
            raise GMEError(
                f"{name} was an array in the previous sample, so this sample needs {name} too. Pass an "
                f"array or a column name, or {name}=None for none."
            )
    source = data if isinstance(data, Source) else schema.family.read_source(data, schema.designs)
    schema, labeled = schema.read_next_sample(source, missing, row_options)
    layout = schema.family.build_layout(schema.designs)
    indices = schema.find_previous_indices(state.names, layout.names)
    spec = schema.family.extend_spec(definition.spec, indices, len(layout.names), schema.designs)
    definition = ModelDefinition.assemble(schema, definition.estimator, spec, definition.constraints, layout)
    is_intercept = None if state.summary.drift is None else layout.intercept_mask
    transition = state.build_transition(memory, indices, interval, is_intercept)
    return ModelParts(definition, labeled, ChainLink(state, transition))
