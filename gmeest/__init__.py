"""Entropy econometrics in statsmodels' style.

Names are imported on first use, so a script pays only for the models it fits.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gmeest.errors import (
    BoundWarning,
    ConvergenceError,
    GMEError,
    GMEWarning,
    InfeasibleError,
    SeparationWarning,
)

if TYPE_CHECKING:
    from gmeest import datasets
    from gmeest.base.comparison import compare
    from gmeest.base.estimates import DerivedEstimates
    from gmeest.base.imputation import pool_imputations
    from gmeest.censored.model import CensoredGME
    from gmeest.censored.results import CensoredResults
    from gmeest.choice.model import ChoiceGME
    from gmeest.choice.results import ChoiceResults
    from gmeest.entropy.pure import MaxentResults
    from gmeest.generalized.model import GeneralizedLinearGME
    from gmeest.generalized.results import GeneralizedLinearResults
    from gmeest.harmony.agent import HarmonyAgent
    from gmeest.harmony.beliefs import Beliefs
    from gmeest.harmony.economy.simulation import simulate_agents
    from gmeest.harmony.gains.choice import Atoms
    from gmeest.instruments.model import IVGME
    from gmeest.instruments.panel_results import IVPanelResults
    from gmeest.instruments.results import IVResults
    from gmeest.io.registry import load
    from gmeest.learning.learn import learn
    from gmeest.learning.outcomes import StudyResults
    from gmeest.learning.path import LearningPath
    from gmeest.learning.study import LearningStudy
    from gmeest.nonlinear.model import NonlinearGME
    from gmeest.nonlinear.results import NonlinearResults
    from gmeest.regression.crossval import CV
    from gmeest.regression.model import GCE, GME
    from gmeest.regression.panel import PanelResults
    from gmeest.regression.results import GMEResults
    from gmeest.report.coefficient_plot import plot_coefficients
    from gmeest.selection.model import SampleSelectionGME
    from gmeest.selection.results import SelectionResults
    from gmeest.systems.model import SystemGME
    from gmeest.systems.results import SystemResults
    from gmeest.tables.balancing.model import TableGCE
    from gmeest.tables.balancing.results import TableResults
    from gmeest.tables.distribution import maxent
    from gmeest.tables.markov.model import MarkovGCE
    from gmeest.tables.markov.results import MarkovResults
    from gmeest.tables.total import Total
    from gmeest.tables.weighting.model import Reweighting
    from gmeest.tables.weighting.results import ReweightingResults

__version__ = "0.3.0"

__all__ = [
    "CV",
    "GCE",
    "GME",
    "IVGME",
    "Atoms",
    "Beliefs",
    "BoundWarning",
    "CensoredGME",
    "CensoredResults",
    "ChoiceGME",
    "ChoiceResults",
    "ConvergenceError",
    "DerivedEstimates",
    "GMEError",
    "GMEResults",
    "GMEWarning",
    "GeneralizedLinearGME",
    "GeneralizedLinearResults",
    "HarmonyAgent",
    "IVPanelResults",
    "IVResults",
    "InfeasibleError",
    "LearningPath",
    "LearningStudy",
    "MarkovGCE",
    "MarkovResults",
    "MaxentResults",
    "NonlinearGME",
    "NonlinearResults",
    "PanelResults",
    "Reweighting",
    "ReweightingResults",
    "SampleSelectionGME",
    "SelectionResults",
    "SeparationWarning",
    "StudyResults",
    "SystemGME",
    "SystemResults",
    "TableGCE",
    "TableResults",
    "Total",
    "compare",
    "datasets",
    "learn",
    "load",
    "maxent",
    "plot_coefficients",
    "pool_imputations",
    "simulate_agents",
]

_HOMES = {
    "Atoms": "harmony.gains.choice",
    "Beliefs": "harmony.beliefs",
    "CV": "regression.crossval",
    "ChoiceGME": "choice.model",
    "ChoiceResults": "choice.results",
    "CensoredGME": "censored.model",
    "CensoredResults": "censored.results",
    "DerivedEstimates": "base.estimates",
    "GCE": "regression.model",
    "GME": "regression.model",
    "GMEResults": "regression.results",
    "GeneralizedLinearGME": "generalized.model",
    "GeneralizedLinearResults": "generalized.results",
    "NonlinearGME": "nonlinear.model",
    "NonlinearResults": "nonlinear.results",
    "PanelResults": "regression.panel",
    "HarmonyAgent": "harmony.agent",
    "IVGME": "instruments.model",
    "IVPanelResults": "instruments.panel_results",
    "IVResults": "instruments.results",
    "LearningPath": "learning.path",
    "LearningStudy": "learning.study",
    "MarkovGCE": "tables.markov.model",
    "MarkovResults": "tables.markov.results",
    "MaxentResults": "entropy.pure",
    "Reweighting": "tables.weighting.model",
    "ReweightingResults": "tables.weighting.results",
    "SampleSelectionGME": "selection.model",
    "SelectionResults": "selection.results",
    "StudyResults": "learning.outcomes",
    "SystemGME": "systems.model",
    "SystemResults": "systems.results",
    "TableGCE": "tables.balancing.model",
    "TableResults": "tables.balancing.results",
    "Total": "tables.total",
    "compare": "base.comparison",
    "learn": "learning.learn",
    "load": "io.registry",
    "maxent": "tables.distribution",
    "plot_coefficients": "report.coefficient_plot",
    "pool_imputations": "base.imputation",
    "simulate_agents": "harmony.economy.simulation",
}


def __getattr__(name: str) -> Any:
    if name in ("datasets", "sklearn"):
        return import_module(f"gmeest.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gmeest' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"gmeest.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
