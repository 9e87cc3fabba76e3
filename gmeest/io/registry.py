"""The mapping from each saved kind to its class, and `load`."""

from importlib import import_module
from typing import Any

from gmeest.errors import GMEError
from gmeest.io.archive import VERSION, File, Saveable, read

_CLASS_PATHS = {
    "regression": "gmeest.regression.results.GMEResults",
    "panel": "gmeest.regression.panel.PanelResults",
    "exact": "gmeest.regression.exact.ExactResults",
    "selection": "gmeest.selection.results.SelectionResults",
    "instruments": "gmeest.instruments.results.IVResults",
    "system": "gmeest.systems.results.SystemResults",
    "choice": "gmeest.choice.results.ChoiceResults",
    "choice_gjp": "gmeest.choice.results.GJPResults",
    "censored": "gmeest.censored.results.CensoredResults",
    "generalized": "gmeest.generalized.results.GeneralizedLinearResults",
    "nonlinear": "gmeest.nonlinear.results.NonlinearResults",
    "path": "gmeest.learning.path.LearningPath",
    "study": "gmeest.learning.outcomes.StudyResults",
    "beliefs": "gmeest.harmony.beliefs.Beliefs",
    "table": "gmeest.tables.balancing.results.TableResults",
    "estimates": "gmeest.base.estimates.DerivedEstimates",
    "effects": "gmeest.base.effects_table.EffectsTable",
    "markov": "gmeest.tables.markov.results.MarkovResults",
    "weights": "gmeest.tables.weighting.results.ReweightingResults",
}


def get_saved_class(kind: str) -> type[Saveable]:
    """Import and return the class whose ``saved_kind`` is ``kind``."""
    if kind not in _CLASS_PATHS:
        raise GMEError(f"The file holds a saved {kind!r}, which this version cannot open. Upgrade gmeest.")
    module_name, _, class_name = _CLASS_PATHS[kind].rpartition(".")
    return getattr(import_module(module_name), class_name)


def load(path: File) -> Any:
    """Open a fit, a learning path, a study's results or beliefs written by their ``save`` method.

    Parameters
    ----------
    path : str, path or binary file

    Returns
    -------
    The object that was saved.

    Raises
    ------
    GMEError
        If the file is truncated, was not saved by gmeest, or is in a newer format.

    Notes
    -----
    A file may hold a formula and the functions it calls, which run as code. As with pickle, open only
    files that you trust.
    """
    kind, state = read(path)
    return get_saved_class(kind).from_state(state, VERSION)
