"""Parsing and validation of an agent's inputs: training rows or stated moments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.design import Design
from gmeest.data.frames import get_column, to_float_array
from gmeest.errors import GMEError, validate_count
from gmeest.harmony.gains.choice import GainsSpec
from gmeest.harmony.gains.family import Gains
from gmeest.harmony.learning import moment_inputs
from gmeest.harmony.state import TrainingRows
from gmeest.harmony.variables.columns import Variables
from gmeest.harmony.variables.space import UNBOUNDED, validate_user_bounds


@dataclass(frozen=True)
class RowInputs:
    """Training rows and the user's bounds. With lags, ``recent`` holds the last rows of the series."""

    variables: Variables
    gains_spec: GainsSpec
    rows: TrainingRows
    user_bounds: Array
    recent: Array | None


@dataclass(frozen=True)
class MomentInputs:
    """The variables' means and covariances, or without ``cov`` the gains' means."""

    variables: Variables
    gains_spec: GainsSpec
    gains: Gains
    mean: Array
    cov: Array | None


def read_rows(
    frame: pd.DataFrame,
    table: pd.DataFrame,
    design: Design | None,
    gains: Any,
    bounds: Any,
    kinds: Any,
    lags: Any,
    freq_weights: Any,
    neighbors: Any,
) -> RowInputs:
    """Return the inputs for ``table``, which holds columns of ``frame`` or the terms of ``design``."""
    used_columns = set(table.columns if design is None else design.variables)
    unlagged, values = Variables.from_table(
        table, design, [name for name in frame if name not in used_columns], kinds
    )
    counts = _read_freq_weights(freq_weights, frame)
    user_bounds = moment_inputs.read_bounds(bounds, unlagged.names)
    # A single pair of bounds for all variables does not apply to categories.
    for name in unlagged.levels:
        user_bounds[:, unlagged.column_slices[name]] = UNBOUNDED
    validate_user_bounds(unlagged.names, values[counts > 0], user_bounds)
    if validate_count("lags", lags, 0):
        _validate_series(frame, lags)
    variables = unlagged.add_lags(lags)
    gains_spec = GainsSpec.from_argument(gains, variables, neighbors)
    rows = TrainingRows(variables.append_lags(values), counts[lags:])
    return RowInputs(
        variables,
        gains_spec,
        rows.drop_uninformative(),
        np.tile(user_bounds, lags + 1),
        values[-lags:] if lags else None,
    )


def _validate_series(frame: pd.DataFrame, lags: int) -> None:
    if len(frame) < lags + 3:
        raise GMEError(f"lags={lags} needs at least {lags + 3} rows, but the data has {len(frame)}.")
    index = frame.index
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) and not (
        index.is_monotonic_increasing and index.is_unique
    ):
        raise GMEError(
            "lags needs one row a period in order of time, but the index is not increasing and unique. "
            "Use sort_index."
        )


def _read_freq_weights(counts: Any, frame: pd.DataFrame) -> Array:
    if counts is None:
        return np.ones(len(frame))
    if isinstance(counts, pd.Series) and not counts.index.equals(frame.index):
        raise GMEError("freq_weights has another index than the data. Align them, or pass an array.")
    counts = to_float_array(get_column(frame, counts) if isinstance(counts, str) else counts, "freq_weights")
    if counts.shape != (len(frame),):
        raise GMEError(
            f"freq_weights must have one value for each of {len(frame)} rows; got shape {counts.shape}."
        )
    if (is_invalid := (counts < 0) | np.isinf(counts)).any():
        row = is_invalid.argmax()
        raise GMEError(f"freq_weights must be finite and non-negative; got {counts[row]:g} in row {row}.")
    if not (counts > 0).any():
        raise GMEError("freq_weights must have a positive value; all are zero or missing.")
    counts = np.nan_to_num(counts)
    if counts.sum() < min(2.0, 0.5 * np.count_nonzero(counts)):
        raise GMEError(
            f"freq_weights sum to {counts.sum():g}, but each must say how many observations its row "
            "counts for. Divide shares by their mean."
        )
    return counts


def read_moments(mean: Any, cov: Any, bounds: Any, gains: Any) -> MomentInputs:
    if not (isinstance(gains, str) and gains == "pairwise"):
        if cov is not None:
            raise GMEError("cov goes with pairwise gains. For other gains, pass each gain's mean in mean.")
        variables, gains_spec, family = build_gains_from_bounds(bounds, gains)
        return MomentInputs(
            variables, gains_spec, family, moment_inputs.read_vector(mean, family.get_labels(), "mean"), None
        )
    names = moment_inputs.get_keys(mean) or moment_inputs.get_keys(bounds)
    names = names or [f"x{k + 1}" for k in range(np.size(mean))]
    variables = Variables(names)
    GainsSpec.from_argument(gains, variables)
    mean = moment_inputs.read_vector(mean, names, "mean")
    cov = moment_inputs.read_covariance(cov, names)
    gains_spec = GainsSpec("pairwise", pairs=~np.isnan(cov) if np.isnan(cov).any() else None)
    space = moment_inputs.build_moment_space(names, mean, cov, moment_inputs.read_bounds(bounds, names))
    return MomentInputs(variables, gains_spec, gains_spec.build_gains(space), mean, cov)


def build_gains_from_bounds(bounds: Any, gains: Any) -> tuple[Variables, GainsSpec, Gains]:
    """Return the variables that a dict of ``bounds`` names, the gains' specification, and the gains."""
    if not (isinstance(bounds, Mapping) and bounds):
        raise GMEError("Without data, bounds must be a dict that names each variable: {'price': (0, 10)}.")
    variables = Variables(list(bounds))
    gains_spec = GainsSpec.from_argument(gains, variables)
    user_bounds = moment_inputs.read_bounds(bounds, variables.names)
    return (
        variables,
        gains_spec,
        gains_spec.build_gains(moment_inputs.build_bounded_space(variables.names, user_bounds)),
    )
