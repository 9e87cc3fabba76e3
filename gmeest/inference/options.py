"""Parse ``cov_type`` and ``cov_kwds``."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError, SampleTooSmallError, validate_count, validate_names
from gmeest.estimation.estimator import Capabilities

_KEYWORDS = {
    "asymptotic": ("use_correction",),
    "HC0": (),
    "HC1": (),
    "HC2": (),
    "HC3": (),
    "cluster": ("groups", "use_correction"),
    "HAC": ("maxlags", "use_correction"),
    "hac-panel": ("groups", "time", "maxlags", "use_correction"),
    "jackknife": ("groups", "n_jobs", "progress"),
    "bootstrap": ("reps", "scheme", "groups", "block_length", "rng", "n_jobs", "progress"),
}
_CANONICAL_NAMES = {name.lower(): name for name in _KEYWORDS} | {"nonrobust": "asymptotic"}
_HINTS = {
    "robust": "HC1",
    "white": "HC0",
    "clustered": "cluster",
    "newey-west": "HAC",
    "nw-panel": "hac-panel",
}
# statsmodels' names for ``use_correction``.
_NAMED_CORRECTIONS: dict[str, dict[Any, bool | str]] = {
    "cluster": {"cluster": True},
    "HAC": {"hac": True},
    "hac-panel": {"hac": True, "cluster": "cluster", "clu": "cluster", "c": "cluster"},
}
_SCHEMES = ("pairs", "residual", "wild", "cluster", "block")

MAX_REPEATED_ROWS = 10_000_000


@dataclass(frozen=True, eq=False)
class CovarianceOptions:
    """A validated request for standard errors. Fields that are not described are ``fit``'s keywords.

    Attributes
    ----------
    groups, other_groups : ndarray, optional
        Each row's cluster, numbered from zero, in one or two ways of clustering.
    exact_row_count : float
        The rows in clusters that do not count, as their dummies fit them exactly.
    times : ndarray, optional
        The index of each row's period, in a panel.
    use_correction : bool or "cluster"
        The latter gives a panel HAC the correction of clusters.
    """

    cov_type: str = "asymptotic"
    bias_aware: bool = True
    use_t: bool | None = None
    groups: Array | None = None
    other_groups: Array | None = None
    exact_row_count: float = 0.0
    times: Array | None = None
    maxlags: int | None = None
    use_correction: bool | str = True
    reps: int = 999
    scheme: str = "pairs"
    block_length: int | None = None
    rng: Any = None
    n_jobs: int | None = None
    progress: bool = True

    @property
    def is_resampled(self) -> bool:
        """Whether the model is refitted on resamples."""
        return is_resampled(self.cov_type)

    @property
    def groupings(self) -> list[Array]:
        """Each row's cluster, for each way of clustering."""
        return [groups for groups in (self.groups, self.other_groups) if groups is not None]

    @property
    def has_cluster_correction(self) -> bool:
        """Whether a sandwich's small-sample factor is G / (G - 1) (N - 1) / (N - K)."""
        return self.use_correction == "cluster" or (self.cov_type == "cluster" and bool(self.use_correction))

    @property
    def cluster_count(self) -> int:
        """The number of clusters, the smaller if there are two ways, or zero."""
        return 0 if self.groups is None else min(int(groups.max()) + 1 for groups in self.groupings)


def is_resampled(cov_type: str) -> bool:
    """Return whether ``cov_type`` refits the model on resamples."""
    return str(cov_type).lower() in ("jackknife", "bootstrap")


def has_dependent_scores(cov_type: str) -> bool:
    """Return whether ``cov_type`` is a sandwich that allows for correlation between rows."""
    return str(cov_type).lower() in ("cluster", "hac", "hac-panel")


def is_model_based(cov_type: str) -> bool:
    """Return whether ``cov_type`` is the asymptotic covariance, under any of its names."""
    return _CANONICAL_NAMES.get(str(cov_type).lower()) == "asymptotic"


def get_matching_sandwich(cov_type: str, scheme: str | None, has_groups: bool) -> str:
    """Return the analytic ``cov_type`` that a resampling scheme would equal without shrinkage."""
    if has_groups:
        return "cluster"
    if cov_type.lower() == "jackknife":
        return "HC3"
    return {"block": "HAC", "residual": "asymptotic"}.get(scheme or "pairs", "HC2")


def parse_covariance_options(
    cov_type: str,
    cov_kwds: Mapping[str, Any] | None,
    use_t: bool | None,
    bias_aware: bool,
    read_labels: Callable[[Any, str], Array],
    capabilities: Capabilities,
) -> CovarianceOptions:
    """Validate a request against an estimator's ``capabilities``.

    ``read_labels`` converts the user's ``groups`` or ``time`` to a column of indices for each labelling.
    """
    cov_type = _CANONICAL_NAMES.get(str(cov_type).lower(), cov_type)
    if not cov_kwds and cov_type == "asymptotic":
        return CovarianceOptions(cov_type, bias_aware, use_t)
    _validate_offered("cov_type", cov_type, _KEYWORDS, capabilities.cov_types)
    validate_names(f"keyword in cov_kwds for cov_type={cov_type!r}:", cov_kwds or (), _KEYWORDS[cov_type])
    keywords = {name: value for name, value in (cov_kwds or {}).items() if value is not None}
    if "time" in keywords:
        keywords["times"] = read_labels(keywords.pop("time"), "time")[:, 0]
    if "groups" in keywords:
        keywords |= _split_groupings(read_labels(keywords["groups"], "groups"), cov_type)
    elif "times" in keywords:  # as in statsmodels, a new unit begins where time falls
        keywords["groups"] = np.cumsum(np.diff(keywords["times"], prepend=0) < 0)
    for name, minimum in (("maxlags", 0), ("reps", 2), ("block_length", 1)):
        if name in keywords:
            keywords[name] = validate_count(name, keywords[name], minimum)
    if "use_correction" in keywords:
        keywords["use_correction"] = _parse_correction(keywords["use_correction"], cov_type)
    if cov_type == "HAC":
        keywords.setdefault("use_correction", False)
    if cov_type == "bootstrap":
        keywords["scheme"] = _parse_scheme(keywords, capabilities.bootstrap_schemes)
    if {"cluster", "hac-panel"} & {cov_type, keywords.get("scheme")} and "groups" not in keywords:
        raise GMEError("Clustered standard errors need cov_kwds={'groups': ...}: a column name or labels.")
    return CovarianceOptions(cov_type, bias_aware, use_t, **keywords)


def _parse_scheme(keywords: Mapping[str, Any], offered: Collection[str]) -> str:
    default = "block" if "block_length" in keywords else "pairs"
    scheme = keywords.get("scheme", "cluster" if "groups" in keywords else default)
    _validate_offered("bootstrap scheme", scheme, _SCHEMES, offered)
    if "groups" in keywords and scheme not in ("cluster", "wild"):
        allowed = " or ".join(repr(name) for name in ("cluster", "wild") if name in offered)
        raise GMEError(f"scheme={scheme!r} ignores clusters. With groups, use scheme={allowed}.")
    if "block_length" in keywords and scheme != "block":
        raise GMEError(f"block_length belongs to scheme='block', not {scheme!r}.")
    return scheme


def _parse_correction(value: Any, cov_type: str) -> bool | str:
    corrections = {True: True, False: False} | _NAMED_CORRECTIONS.get(cov_type, {})
    if not isinstance(value, Hashable) or value not in corrections:
        raise GMEError(
            f"use_correction must be one of {', '.join(map(repr, corrections))} for "
            f"cov_type={cov_type!r}; got {value!r}."
        )
    return corrections[value]


def _validate_offered(
    parameter_name: str, value: str, known: Collection[str], offered: Collection[str]
) -> None:
    if value in known and value not in offered:
        raise GMEError(
            f"This model has no {parameter_name} {value!r}. It has {', '.join(map(repr, offered))}."
        )
    validate_names(parameter_name, [value], offered, _HINTS)


def _split_groupings(indices: Array, cov_type: str) -> dict[str, Array]:
    if indices.shape[1] > (2 if cov_type == "cluster" else 1):
        raise GMEError("groups must be one label for each row. Only cov_type='cluster' takes two.")
    if not indices.max(axis=0).all():
        raise SampleTooSmallError(
            "groups holds a single cluster, and clustered standard errors need at least two."
        )
    return dict(zip(("groups", "other_groups"), indices.T.copy(), strict=False))


def count_repeats(frequencies: Array, purpose: str) -> Array:
    """Return ``frequencies`` as integers, for repeating each row that many times."""
    if frequencies.sum() > max(MAX_REPEATED_ROWS, len(frequencies)):
        raise GMEError(
            f"{purpose} repeats each row by its freq_weights, and is limited to {MAX_REPEATED_ROWS:,} such "
            "rows. Use the pairs bootstrap, or an HC covariance."
        )
    return to_integer_counts(frequencies)


def to_integer_counts(frequencies: Array) -> Array:
    """Return ``frequencies`` as integers. Those of a format 1 file may be fractional, which raises."""
    counts = np.rint(frequencies)
    if np.abs(counts - frequencies).max() > 1e-9:
        raise GMEError("This covariance counts rows, so freq_weights must be whole numbers.")
    return counts.astype(np.int64)
