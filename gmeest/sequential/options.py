"""The options of a fit, which are the defaults of its ``update``."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest.errors import GMEError
from gmeest.inference.jobs import create_generator

FIT_KEYWORDS = ("method", "cov_type", "cov_kwds", "use_t", "bias_aware")


@dataclass(frozen=True, eq=False)
class FitOptions:
    """The arguments of ``fit`` as the user gave them, and the memory of the next ``update``.

    ``cov_kwds`` is None if it cannot be reused: it had row-wise labels, or a format 2 file did not store it.
    """

    method: str | None
    cov_type: str
    cov_kwds: dict[str, Any] | None
    use_t: bool | None
    bias_aware: bool
    memory: float | str

    def has_cov_type(self, cov_type: str) -> bool:
        """Return whether ``cov_type`` is this one, in any letter case."""
        return str(cov_type).lower() == self.cov_type.lower()

    def merge_keywords(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keywords of the next ``fit``. Another ``cov_type`` does not inherit ``cov_kwds``."""
        keywords = {name: getattr(self, name) for name in FIT_KEYWORDS} | dict(overrides)
        if overrides.get("cov_kwds") is not None:
            return keywords
        if not self.has_cov_type(keywords["cov_type"]):
            return keywords | {"cov_kwds": {}}
        if self.cov_kwds is None:
            raise GMEError(
                f"The previous fit has cov_type={self.cov_type!r}, but its cov_kwds cannot be reused: they "
                "held row-wise labels instead of column names, or come from a file of gmeest 0.2 or earlier. "
                "Pass cov_kwds again, or another cov_type."
            )
        return keywords | {"cov_kwds": self.cov_kwds}


def copy_reusable_keywords(cov_kwds: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return a copy of ``cov_kwds``, or None if its ``groups`` or ``time`` has a label for each row."""
    keywords = {name: value for name, value in (cov_kwds or {}).items() if value is not None}
    for name in keywords.keys() & {"groups", "time"}:
        columns = keywords[name] if isinstance(keywords[name], list | tuple) else [keywords[name]]
        if len(columns) > 2 or not all(isinstance(column, str) for column in columns):
            return None
    return keywords


def replace_generator_with_seed(cov_kwds: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``cov_kwds`` with an integer ``rng``, which can be saved. The generator is not advanced."""
    keywords = dict(cov_kwds)
    if not isinstance(keywords.get("rng"), int | np.integer | None):
        keywords["rng"] = int(create_generator(deepcopy(keywords["rng"])).integers(2**63))
    return keywords
