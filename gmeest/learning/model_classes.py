"""Which model a path or a study fits."""

from collections.abc import Mapping
from typing import Any

from gmeest.base.model import EntropyModel
from gmeest.errors import GMEError
from gmeest.regression.model import GCE, GME


def select_model_class(model: Any, options: Mapping[str, Any]) -> type[EntropyModel[Any, Any]]:
    """Return the user's ``model``, or else the class that takes these options."""
    previous_model = getattr(options.get("prior"), "model", None)
    if model is not None:
        if not (isinstance(model, type) and issubclass(model, EntropyModel)):
            raise GMEError(
                f"model must be a class of model with supports, such as gmeest.GME, not {model!r}."
            )
        return GCE if model is GME and previous_model is not None else model
    if "selection" in options:
        from gmeest.selection.model import SampleSelectionGME

        return SampleSelectionGME
    if isinstance(previous_model, EntropyModel) and not isinstance(previous_model, GME):
        return type(previous_model)
    return GCE if options.keys() & {"prior", "prior_mean", "prior_sd", "error_prior"} else GME
