"""Outcomes and clusters aligned to reweighted rows, and the estimates that they give."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.estimates import DerivedEstimates
from gmeest.data.frames import to_float_array
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError
from gmeest.inference.covariance import Covariance
from gmeest.inference.uncertainty import Uncertainty
from gmeest.tables.weighting.influence import LinearizedMeans


def read_outcomes(rows: RowSelection, outcome: Any, has_weight: Array) -> tuple[list[str], Array]:
    """Return the outcomes' names, and their values of shape (row_count, outcome_count)."""
    matched = _match_rows(rows, outcome, "outcome")
    values = to_float_array(matched, "outcome").reshape(rows.count, -1)
    if isinstance(matched, pd.DataFrame):
        names = list(map(str, matched.columns))
    elif values.shape[1] == 1:
        names = ["y" if getattr(matched, "name", None) is None else str(matched.name)]
    else:
        names = [f"y{k + 1}" for k in range(values.shape[1])]
    values = np.where(has_weight[:, None], values, 0.0)
    if (invalid_counts := np.count_nonzero(~np.isfinite(values), axis=0)).any():
        raise GMEError(
            f"The outcome {names[invalid_counts.argmax()]!r} is missing or infinite in "
            f"{invalid_counts.max():,} weighted rows, and the other rows would not meet the targets. Fit the "
            "weights without those rows, as with subset=."
        )
    return names, values


def read_clusters(rows: RowSelection, clusters: Any) -> Array:
    """Return each row's cluster as a code from 0."""
    labels = np.asarray(_match_rows(rows, clusters, "clusters"))
    if labels.size != len(labels):
        raise GMEError(f"clusters must be one column; got the shape {labels.shape}.")
    codes = pd.factorize(labels.ravel())[0]
    if codes.min() < 0:
        raise GMEError(f"clusters is missing in {np.count_nonzero(codes < 0):,} of the rows in use.")
    if codes.max() < 1:
        raise GMEError("clusters must have at least 2 distinct values; got 1.")
    return codes


def _match_rows(rows: RowSelection, user_value: Any, parameter_name: str) -> Any:
    if isinstance(user_value, str) and rows.frame is None:
        raise GMEError(
            f"{parameter_name} names the column {user_value!r}, but results that were saved, copied or "
            f"fitted to arrays hold no data frame. Pass the values, as in data[{user_value!r}]."
        )
    return rows.match(user_value, parameter_name)


def build_estimates(
    group_means: list[LinearizedMeans],
    contrasts: Mapping[str, Array],
    outcome_names: list[str],
    cluster_codes: Array | None,
    cov_type: str,
    title: str,
) -> DerivedEstimates:
    """Return each named contrast of the groups' means, for each outcome, with its sandwich covariance."""
    params, row_scores, target_scores = (
        np.concatenate([np.tensordot(contrast, field, 1) for contrast in contrasts.values()], axis=-1)
        for field in zip(*group_means, strict=True)
    )
    row_count = len(row_scores)
    cluster_count = 0
    if cluster_codes is not None:
        cluster_count = int(cluster_codes.max()) + 1
        row_scores = np.column_stack([np.bincount(cluster_codes, scores) for scores in row_scores.T])
        row_scores *= np.sqrt(cluster_count / (cluster_count - 1))
    factor = np.asarray(np.linalg.qr(np.vstack([row_scores, target_scores]), mode="r")).T
    uncertainty = Uncertainty(
        Covariance(factor),
        "cluster" if cluster_count else cov_type,
        df=cluster_count - 1 if cluster_count else np.inf,
        use_t=cluster_count > 0,
        cluster_count=cluster_count,
    )
    names = [f"{name}[{group}]" if group else name for group in contrasts for name in outcome_names]
    notes = ["Standard errors allow for the estimation of the weights."]
    return DerivedEstimates(names, params, uncertainty, title=title, nobs=row_count, notes=notes)
