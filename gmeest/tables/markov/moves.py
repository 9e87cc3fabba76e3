"""Options that describe the moves: the prior, the allowed moves, restrictions and covariates."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.alignment import align_labels, find_labels, to_builtin, validate_unique
from gmeest.data.frames import is_table, to_float_array, to_frame
from gmeest.data.restrictions import parse_restrictions
from gmeest.entropy.tables.program import Targets
from gmeest.entropy.tables.transitions import Restrictions
from gmeest.errors import GMEError, InfeasibleError
from gmeest.tables.labels import format_label, set_label_index
from gmeest.tables.markov.counts import PERIOD_NAMES
from gmeest.tables.markov.shares import Shares


class Covariates(NamedTuple):
    """Standardised covariates with a row for each pair, and the names, means and sds of the original ones."""

    values: Array
    names: list[str]
    means: Array
    sd: Array


def list_move_names(origins: pd.Index, destinations: pd.Index, is_allowed: Array) -> list[str]:
    """Return "origin to destination" for each allowed move."""
    origin_names, destination_names = (list(map(format_label, states)) for states in (origins, destinations))
    return [f"{origin_names[i]} to {destination_names[j]}" for i, j in np.argwhere(is_allowed)]


def align_states(table: Any, shares: Shares, parameter_name: str) -> tuple[Array, Array]:
    """Return the origins' and destinations' indices in a table of moves, by label if both have labels."""
    if is_table(table) and shares.is_labelled:
        if not isinstance(table, pd.DataFrame):
            raise GMEError(f"{parameter_name} has no index, so it needs a column that names the origins.")
        return (
            align_labels(shares.origins, table.index, f"{parameter_name}'s index of origins"),
            align_labels(shares.destinations, table.columns, f"{parameter_name}'s columns"),
        )
    shape = (len(shares.origins), len(shares.destinations))
    if np.shape(table) != shape:
        raise GMEError(
            f"{parameter_name} must have a row for each origin and a column for each destination: "
            f"{shape}, not {np.shape(table)}."
        )
    return np.arange(shape[0]), np.arange(shape[1])


def _as_move_table(user_value: Any) -> Any:
    if isinstance(user_value, Mapping):
        return pd.DataFrame.from_dict(dict(user_value), orient="index")
    return set_label_index(user_value)


def read_move_table(user_value: Any, shares: Shares, parameter_name: str) -> Array:
    """Return a non-negative number for each origin and destination."""
    table = _as_move_table(user_value)
    values = to_float_array(table, parameter_name)
    values = values[np.ix_(*align_states(table if is_table(table) else values, shares, parameter_name))]
    if (is_invalid := ~(np.isfinite(values) & (values >= 0))).any():
        raise GMEError(f"{parameter_name} must be finite and not negative; got {values[is_invalid][0]:g}.")
    return values


def read_allowed(allowed: Any, shares: Shares, data_shares: Shares) -> Array:
    """Return a mask of the allowed moves. ``data_shares`` lacks the states that ``entry_exit`` added."""
    is_allowed = np.ones((len(shares.origins), len(shares.destinations)), dtype=bool)
    data_shape = (len(data_shares.origins), len(data_shares.destinations))
    if shares.timeline is None:
        is_allowed[data_shape[0] :, data_shape[1] :] = False  # no unit both enters and exits
    if allowed is not None:
        allowed = _as_move_table(allowed)
        values = read_move_table(
            allowed, data_shares if np.shape(allowed) == data_shape else shares, "allowed"
        )
        is_allowed[: values.shape[0], : values.shape[1]] &= values > 0
    return is_allowed


def normalize_prior(prior: Array, shares: Shares) -> Array:
    """Scale the prior's rows to sum to one. Raise `InfeasibleError` if it excludes an observed state."""
    if (has_no_move := ~prior.any(axis=1)).any():
        raise InfeasibleError(
            f"No move from {to_builtin(shares.origins[has_no_move.argmax()])!r} is allowed and has prior "
            "weight. If it is absorbing, allow it to stay."
        )
    if (is_unreachable := ~prior.any(axis=0) & shares.after.any(axis=0)).any():
        raise InfeasibleError(
            f"No move to {to_builtin(shares.destinations[is_unreachable.argmax()])!r} is allowed and has "
            "prior weight, yet it has a share. Rows are origins, and columns destinations."
        )
    return prior / prior.sum(axis=1, keepdims=True)


def read_restrictions(
    constraints: Any, shares: Shares, is_allowed: Array
) -> tuple[Restrictions | None, list[str]]:
    """Return the restrictions on all cells, and the text of each."""
    names = list_move_names(shares.origins, shares.destinations, is_allowed)
    coefficients, values, is_equality, texts = parse_restrictions(constraints, names)
    if not texts:
        return None, []
    matrix = np.zeros((len(texts), is_allowed.size))
    matrix[:, is_allowed.ravel()] = coefficients
    return Restrictions(matrix, Targets.from_limits(np.where(is_equality, values, -np.inf), values)), list(
        texts
    )


def read_error_support(error_support: Any) -> Array:
    """Return the points of the support, from a bound, an interval or the points themselves."""
    points = to_float_array(error_support, "error_support").flatten()
    if len(points) in (1, 2):
        points = np.linspace(-points[0] if len(points) == 1 else points[0], points[-1], 3)
    if np.ndim(error_support) > 1 or not (
        len(points) and np.isfinite(points).all() and points.min() < 0 < points.max()
    ):
        raise GMEError(
            "error_support must be a bound, an interval or a list of points, on both sides of zero; got "
            f"{error_support!r}."
        )
    return points


def read_covariates(exog: Any, shares: Shares) -> Covariates:
    """Return the covariates of each pair: those of its district, or of its later period."""
    exog = set_label_index(exog, PERIOD_NAMES)
    if isinstance(exog, pd.Series):
        exog = exog.to_frame("x1" if exog.name is None else exog.name)
    values = to_float_array(exog, "exog")
    if values.ndim not in (1, 2) or not values.size:
        raise GMEError(f"exog must have a column for each covariate; got the shape {values.shape}.")
    values = values.reshape(len(values), -1)
    names = (
        list(map(str, to_frame(exog).columns))
        if is_table(exog)
        else [f"x{k + 1}" for k in range(values.shape[1])]
    )
    validate_unique(pd.Index(names), "exog")
    if isinstance(exog, pd.DataFrame) and shares.is_labelled:
        values = values[_align_covariate_rows(exog.index, shares)]
    elif len(values) == len(shares.source_labels):
        values = values[shares.source_indices]
    else:
        raise GMEError(
            f"exog must have one row for each of the data's {len(shares.source_labels)}; got {len(values)}."
        )
    if len(invalid_cells := np.argwhere(~np.isfinite(values))):
        row, index = invalid_cells[0]
        raise GMEError(
            f"exog {names[index]!r} is {values[row, index]} in row {to_builtin(shares.labels[row])!r}."
        )
    if (is_constant := np.ptp(values, axis=0) == 0).any():
        raise GMEError(
            f"exog {names[is_constant.argmax()]!r} is constant. Drop it: the average transition is the "
            "intercept."
        )
    means = values.mean(axis=0)
    sd = values.std(axis=0)
    return Covariates((values - means) / sd, names, means, sd)


def _align_covariate_rows(index: pd.Index, shares: Shares) -> Array:
    """Return the row of exog for each pair. One level of a (region, period) index is broadcast."""
    if index.equals(shares.source_labels):
        return shares.source_indices
    validate_unique(index, "exog")
    labels = shares.source_labels[shares.source_indices]
    if labels.nlevels > index.nlevels == 1:
        if index.name is None or index.name not in labels.names:
            raise GMEError(
                f"exog must be indexed as shares is, or by one of its named levels {list(labels.names)}; "
                f"got an index named {index.name!r}."
            )
        labels = labels.get_level_values(index.name)
    elif index.nlevels > 1 and None not in index.names and set(index.names) == set(labels.names):
        index = index.reorder_levels(labels.names)
    indices = find_labels(index, labels)
    if (indices < 0).any():
        raise GMEError(
            f"exog lacks the row {to_builtin(labels[indices.argmin()])!r}. Give it the index of the data."
        )
    return indices
