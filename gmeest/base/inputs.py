"""Read a model's constructor arguments: first the rows, and then the options that depend on their names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, runtime_checkable

import pandas as pd

from gmeest.base.definition import (
    DataSchema,
    FamilyT,
    InputFamilyT,
    ModelDefinition,
    ModelParts,
    read_labeled_sample,
)
from gmeest.base.family import ParamLayout
from gmeest.base.options import Constraints
from gmeest.base.regularization import FixedRegularizer, LabeledRegularization
from gmeest.base.supports import validate_same_bounds, validate_same_supports
from gmeest.data.dataset import Source
from gmeest.errors import GMEError
from gmeest.estimation.estimator import Estimator
from gmeest.sequential.chain import Regularizer
from gmeest.sequential.state import ChainLink, ChainState, LabeledSample
from gmeest.sequential.summary import Transition
from gmeest.supports.specification import SupportSpec


@runtime_checkable
class PreviousResults(Protocol):
    """Results that can be a prior."""

    model: Any

    def get_chain_state(self) -> ChainState: ...


@dataclass(frozen=True, eq=False)
class ModelInput(Generic[FamilyT]):
    """The rows of a new model, and any fit that it builds on.

    Attributes
    ----------
    schema, data, layout
        As in `ModelDefinition` and `ModelParts`.
    support, prior
        The user's, or None where they held a regularization or results.
    previous : results or None
        Those given as ``prior``.
    regularization : LabeledRegularization or None
        That given as ``support``.
    """

    schema: DataSchema[FamilyT]
    data: LabeledSample
    layout: ParamLayout
    support: Any
    prior: Any
    previous: PreviousResults | None
    regularization: LabeledRegularization | None

    def build_parts(
        self,
        estimator: Estimator,
        spec: SupportSpec,
        constraints: Any,
        regularizer: Regularizer | None = None,
    ) -> ModelParts[FamilyT]:
        """Return the model's parts. ``spec`` is read from `support` and `prior`."""
        constraints = Constraints.from_option(constraints)
        if self.regularization is not None:
            return self._reuse_regularization(self.regularization, estimator, constraints)
        link = None
        if self.previous is not None:
            estimator.validate_chain()
            spec, link = self._follow_previous(self.previous, spec)
        definition: ModelDefinition[FamilyT] = ModelDefinition.assemble(
            self.schema, estimator, spec, constraints, self.layout
        )
        return ModelParts(definition, self.data, link, regularizer)

    def _follow_previous(self, previous: PreviousResults, spec: SupportSpec) -> tuple[SupportSpec, ChainLink]:
        """Results bring their own supports, and their posterior is the prior."""
        if spec.prior_mean is not None:
            raise GMEError("Earlier results fix the whole prior, so prior_mean cannot be given with them.")
        state = previous.get_chain_state()
        previous_spec = previous.model.definition.spec
        indices = self.schema.find_previous_indices(state.names, self.layout.names)
        validate_same_supports(
            spec.select(indices), state.summary.prior, previous_spec.point_counts, state.names
        )
        validate_same_bounds(spec.select(indices), previous_spec, state.names)
        spec = self.schema.family.extend_spec(
            previous_spec, indices, len(self.layout.names), self.schema.designs
        )
        return spec, ChainLink(state, Transition(0.0, indices, fixes_supports=True))

    def _reuse_regularization(
        self, regularization: LabeledRegularization, estimator: Estimator, added: Constraints
    ) -> ModelParts[FamilyT]:
        origin = regularization.definition
        if type(estimator) is not type(origin.estimator):
            raise GMEError(
                "support is the regularization of another estimator. Pass the same estimator again."
            )
        if self.layout.names != origin.layout.names:
            raise GMEError(
                f"support is the regularization of the coefficients {origin.layout.names}, but this model "
                f"has {self.layout.names}. Pass results.support, which is matched by name."
            )
        constraints = Constraints(
            origin.constraints.texts + added.texts, origin.constraints.convex + added.convex
        )
        definition: ModelDefinition[FamilyT] = ModelDefinition.assemble(
            self.schema, origin.estimator, origin.spec, constraints, self.layout
        )
        return ModelParts(
            definition,
            self.data,
            None,
            FixedRegularizer(regularization, added.build_restrictions(self.layout.names)),
        )


def read_model_input(
    family: InputFamilyT,
    source: Source,
    missing: str,
    row_options: Mapping[str, Any],
    support: Any,
    prior: Any,
    other_settings: Mapping[str, Any],
) -> ModelInput[InputFamilyT]:
    """Read the rows, with the designs of any fit behind ``prior`` or ``support``.

    ``other_settings`` are the further options that a regularization replaces, by name; None if not given.
    """
    previous = get_previous_results(prior)
    regularization = support if isinstance(support, LabeledRegularization) else None
    origin = None
    if regularization is not None:
        for name, value in {"prior": prior, **other_settings}.items():
            if value is not None:
                raise GMEError(f"support is a regularization, which includes {name}. Omit {name}.")
        origin = regularization.definition
    elif previous is not None:
        origin = previous.model.definition
        origin.estimator.validate_chain()
    if origin is not None:
        if type(origin.schema.family) is not type(family):
            parameter_name = "prior" if regularization is None else "support"
            raise GMEError(f"{parameter_name} comes from a model of another class. Try prior_mean=params.")
        family = family.inherit(origin.schema.family)
    designs = None if origin is None else origin.schema.designs
    schema, data = read_labeled_sample(family, source, designs, missing, row_options)
    return ModelInput(
        schema=schema,
        data=data,
        layout=schema.family.build_layout(schema.designs),
        support=support if regularization is None else None,
        prior=prior if previous is None else None,
        previous=previous,
        regularization=regularization,
    )


def get_previous_results(prior: Any) -> PreviousResults | None:
    """Return the results that ``prior`` is, or the last of a learning path; None if it holds weights."""
    if not hasattr(prior, "params") or isinstance(prior, pd.Series | pd.DataFrame):
        return None
    results = getattr(prior, "results", [prior])[-1]
    if not isinstance(results, PreviousResults):
        raise GMEError(
            f"prior takes results of the same model, not {type(results).__name__}. Try prior_mean=params."
        )
    return results


def read_array_source(endog: Any, exog: Any) -> Source:
    """Return the source for a constructor's first two arguments. ``from_formula`` passes one as the first."""
    return endog if isinstance(endog, Source) else Source.from_arrays({"main": (endog, exog)})
