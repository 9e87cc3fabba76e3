"""The saved state of a fit of any `EntropyModel`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gmeest.base.chain_results import ChainResults
from gmeest.base.definition import ModelParts
from gmeest.base.fit_results import FitResults
from gmeest.base.model import EntropyModel
from gmeest.base.regularization import FixedRegularizer
from gmeest.errors import GMEError
from gmeest.io.designs import (
    validate_no_stored_rows,
)
from gmeest.io.records import Codec, Converter, Schema, State
from gmeest.io.states.schemas import SHARED_SCHEMAS
from gmeest.io.states.uncertainty import decode_uncertainty, encode_uncertainty
from gmeest.sequential.state import ChainLink


class FitCodec:
    """Converts the fits of one family, given its model classes and the schemas of its own records."""

    def __init__(
        self, model_classes: Iterable[type[EntropyModel[Any, Any]]], schemas: Iterable[Schema | Converter]
    ) -> None:
        self._model_classes = {model_class.__name__: model_class for model_class in model_classes}
        self.codec = Codec([*SHARED_SCHEMAS, *schemas])

    def encode_state(self, results: FitResults, includes_history: bool = True) -> State:
        """Return the saved form. The earlier samples are left out unless ``includes_history``."""
        parts = results.model.parts
        definition = self.codec.encode(parts.definition)
        if parts.data is None:
            validate_no_stored_rows(definition)
        records = {
            "record": results.record,
            "derived": results.compute_derived_values(),
            "stored_sample": None if parts.data is None else results.get_stored_sample(),
            "previous_state": parts.link.state if parts.link is not None and includes_history else None,
        }
        # A user's subclass is saved as the class that it extends.
        class_name = next(
            base.__name__ for base in type(results.model).__mro__ if base in self._model_classes.values()
        )
        return self.codec.encode(records) | {
            "model_class": class_name,
            "definition": definition,
            "uncertainty": encode_uncertainty(results.uncertainty),
        }

    def decode_state(self, state: State, previous: ChainResults | None = None) -> Any:
        """Return the results. ``previous`` is the fit before, and restores an omitted history."""
        class_name = state["model_class"]
        if class_name not in self._model_classes:
            raise GMEError(
                f"The file holds a model of class {class_name!r}, which this version cannot open. "
                "Upgrade gmeest."
            )
        parts: ModelParts = ModelParts(self.codec.decode(state["definition"]))
        stored = self.codec.decode(state["stored_sample"])
        if stored is not None:
            previous_state = (
                self.codec.decode(state["previous_state"]) if previous is None else previous.get_chain_state()
            )
            link = None if stored.transition is None else ChainLink(previous_state, stored.transition)
            parts = replace(
                parts, data=stored.data, link=link, regularizer=FixedRegularizer(stored.regularization)
            )
        model = self._model_classes[class_name].from_parts(parts)
        record = self.codec.decode(state["record"])
        uncertainty = decode_uncertainty(state["uncertainty"])
        return model.get_results_class()(
            model, record, uncertainty, None, self.codec.decode(state["derived"])
        )
