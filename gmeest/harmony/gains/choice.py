"""The ``gains`` argument, and the family of gains that it specifies on a space."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.frames import to_row_frame
from gmeest.errors import GMEError, validate_names
from gmeest.harmony.gains import mixture, pairwise, tents
from gmeest.harmony.gains.explicit_gains import FunctionGains, KnowledgeAtoms
from gmeest.harmony.gains.family import Gains
from gmeest.harmony.gains.neighbors import read_neighbors
from gmeest.harmony.variables.columns import Variables
from gmeest.harmony.variables.space import Space

_MAX_VARIABLES = 500


class Atoms:
    """El-Gamal's knowledge atoms, as the gains of a `HarmonyAgent`.

    An atom stands for an event, which gives values to some of the variables. Its match ``xi`` is 1 less the
    mean squared distance from those values, with each variable's bounds scaled to 0 and 1. It is active
    where ``xi >= kappa``, and its gain is ``max(xi - kappa, 0) / (1 - kappa)``.

    Parameters
    ----------
    events : list of dict, dict of dicts, or DataFrame
        An event a row, in the data's own units, with NaN or no entry for the variables that it leaves open.
        The keys of a dict of dicts, or a frame's text index, name the atoms.
    kappa : float
        The threshold, at least -1 and below 1. An atom reaches ``sqrt(1 - kappa)`` of the bounds' width, so
        0.96 reaches a fifth of it. At 0 the gain is the paper's example (2.1), which is active everywhere
        and makes the variables independent.

    Examples
    --------
    >>> atoms = Atoms({"boom": {"infl": 8, "unemp": 4}, "slump": {"infl": 1, "unemp": 9}}, kappa=0.9)
    >>> data = gmeest.datasets.load("macrodata")
    >>> beliefs = HarmonyAgent(data[["infl", "unemp"]], gains=atoms).fit(rng=0)
    """

    def __init__(self, events: Any, kappa: float) -> None:
        if not (isinstance(kappa, Real) and -1 <= float(kappa) < 1):
            raise GMEError(f"kappa must be at least -1 and below 1, not {kappa!r}.")
        if isinstance(events, Mapping) and all(isinstance(event, Mapping) for event in events.values()):
            events = pd.DataFrame(list(events.values()), index=list(map(str, events)))
        if len(events) == 0:
            raise GMEError("Atoms needs at least one event.")
        self.events: pd.DataFrame = to_row_frame(events).copy()
        self.kappa: float = float(kappa)

    def __repr__(self) -> str:
        return f"<Atoms: {len(self.events)} events, kappa={self.kappa:g}>"


@dataclass(frozen=True)
class GainsSpec:
    """The user's choice of gains, independent of any space. Each ``kind`` uses its own fields."""

    kind: str
    pairs: Array | None = None
    events: Array | None = None
    kappa: float = 0.0
    names: list[str] | None = None
    function: Callable[[Array], Any] | None = None

    @classmethod
    def from_argument(cls, gains: Any, variables: Variables, neighbors: Any = None) -> "GainsSpec":
        """Validate the ``gains`` and ``neighbors`` arguments, and the number of variables."""
        if neighbors is not None:
            if not (isinstance(gains, str) and gains == "pairwise"):
                raise GMEError(f"neighbors requires gains='pairwise'; got gains={gains!r:.60}.")
            return cls("pairwise", pairs=read_neighbors(neighbors, variables))
        if (variable_count := len(variables.names)) > _MAX_VARIABLES and gains not in (
            "pairwise",
            "mixture",
            "tent",
        ):
            raise GMEError(
                f"{variable_count:,} variables are too many; the limit is {_MAX_VARIABLES}. Use fewer."
            )
        if isinstance(gains, Atoms):
            events = variables.encode(variables.select_columns(gains.events, strict=True))
            names = [name if isinstance(name, str) else f"atom{name}" for name in gains.events.index]
            if (is_empty := np.isnan(events).all(axis=1)).any():
                raise GMEError(f"The event {names[is_empty.argmax()]!r} gives no variable a value.")
            return cls("atoms", events=events, kappa=gains.kappa, names=names)
        if callable(gains):
            return cls("function", function=gains)
        if not isinstance(gains, str):
            raise GMEError(f"gains must be a name, Atoms or a function, not {type(gains).__name__}.")
        validate_names("kind of gains", [gains], ["pairwise", "mixture", "tent", "example"])
        if gains != "example":
            {"pairwise": pairwise, "mixture": mixture, "tent": tents}[gains].validate_size(variable_count)
        return cls(gains)

    def build_gains(self, space: Space, knots: list[Array] | None = None) -> Gains:
        """Return the family of gains on ``space``. Tents require ``knots``."""
        if self.kind == "pairwise":
            return pairwise.Pairwise(space, self.pairs)
        if self.kind == "mixture":
            raise GMEError(
                "gains='mixture' takes its components from rows of data. Use HarmonyAgent(data, "
                "gains='mixture').fit()."
            )
        if self.kind == "tent":
            if knots is None:
                raise GMEError(
                    "Tents take their knots from rows of data. Use HarmonyAgent(data, gains='tent')."
                )
            return tents.Tents(space, knots)
        if self.function is not None:
            return FunctionGains(space, self.function)
        if self.events is not None and self.names is not None:
            space.validate_values(self.events)
            return KnowledgeAtoms(space, self.events, self.kappa, self.names)
        # Events at both bounds of each variable span all example gains.
        endpoints = [(i, bound) for i in np.flatnonzero(space.is_varying) for bound in space.bounds[:, i]]
        events = np.array(
            [np.where(np.arange(len(space.names)) == i, bound, np.nan) for i, bound in endpoints]
        )
        return KnowledgeAtoms(space, events, 0.0, [f"{space.names[i]}={bound:.6g}" for i, bound in endpoints])
