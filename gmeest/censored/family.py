"""How a censored regression reads its limits, and finds the rows that are at them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.base.family import WEIGHT_OPTIONS, Designs, Family, read_sample_arrays
from gmeest.base.limits import validate_column_count
from gmeest.base.support_points import read_floats
from gmeest.censored.likelihood import CensoredSample
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.errors import GMEError

# `CensoredSample.side` of a row at each limit.
_LIMIT_SIDES = {"lower": -1.0, "upper": 1.0}


@dataclass(frozen=True, eq=False)
class CensoredFamily(Family):
    """The last sample's limits, which are the next one's defaults. A limit is None if it varies by row."""

    lower: float | None = -np.inf
    upper: float | None = np.inf

    row_options: ClassVar = (*WEIGHT_OPTIONS, *_LIMIT_SIDES)

    @property
    def limits(self) -> dict[str, float | None]:
        """Both limits by name."""
        return {"lower": self.lower, "upper": self.upper}

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, CensoredSample]:
        family = replace(
            self,
            lower=_read_common_limit("lower", row_options.get("lower"), self.lower),
            upper=_read_common_limit("upper", row_options.get("upper"), self.upper),
        )
        extras = {name: value for name, value in row_options.items() if name not in _LIMIT_SIDES}
        row_limits = {name: row_options[name] for name, limit in family.limits.items() if limit is None}
        dataset = read_dataset(source, designs, missing=missing, extras=extras, factors=row_limits)
        block = dataset.blocks["main"]
        validate_column_count(len(block.design.names), "coefficients of a censored model", len(block.exog))
        arrays = read_sample_arrays(dataset)
        lower = _read_row_limits("lower", family.lower, dataset)
        upper = _read_row_limits("upper", family.upper, dataset)
        if (lower >= upper).any():
            row = int((lower >= upper).argmax())
            raise GMEError(
                f"lower must be below upper, but they are {lower[row]:g} and {upper[row]:g} in row "
                f"{dataset.labels[row]}. None is no limit."
            )
        side = np.zeros(len(lower))
        for name, limits in (("lower", lower), ("upper", upper)):
            if family.limits[name] != _LIMIT_SIDES[name] * np.inf:
                side[_find_rows_at_limit(name, limits, arrays["endog"][0], dataset)] = _LIMIT_SIDES[name]
        return (
            family,
            dataset,
            CensoredSample(**arrays, side=side[None], lower=lower[None], upper=upper[None]),
        )


def validate_first_sample(sample: CensoredSample, outcome_name: str) -> None:
    """Raise if every row is censored, or if ties suggest another limit. A later sample may be either."""
    if not sample.total_weights[0] @ (sample.side[0] == 0):
        raise GMEError(
            f"Every row of {outcome_name!r} is censored, so nothing shows the outcome's scale. Check "
            "lower and upper, or model the limit that each row is at with ChoiceGME."
        )
    for name in _LIMIT_SIDES:
        _validate_limit(name, sample, outcome_name)


def _validate_limit(name: str, sample: CensoredSample, outcome_name: str) -> None:
    """Raise if no row is at the limit ``name`` while several are tied at the value nearest to it."""
    side = _LIMIT_SIDES[name]
    has_limit = (sample.total_weights[0] > 0) & np.isfinite(sample.get_limit(name)[0])
    if not has_limit.any() or (sample.side[0, has_limit] == side).any():
        return
    limits = sample.get_limit(name)[0, has_limit]
    endog = sample.endog[0, has_limit]
    distances = side * (limits - endog)
    nearest_index = distances.argmin()
    tie_count = sample.frequencies[0, has_limit] @ (distances == distances[nearest_index])
    if tie_count > 1:
        value = float(endog[nearest_index])
        raise GMEError(
            f"No row of {outcome_name!r} is at {name}={limits[nearest_index]:.10g}, but "
            f"{tie_count:,.0f} rows are at its {'minimum' if side < 0 else 'maximum'}, {value!r}. Pass "
            f"{name}={value!r} if they are censored, or {name}=None if they are not."
        )


def _read_common_limit(name: str, value: Any, previous_limit: float | None) -> float | None:
    """Return the limit that all rows share, or None if it varies by row."""
    if value is None:
        if previous_limit is None:
            raise GMEError(f"The limit {name} was given row by row, so these rows need {name} too.")
        return previous_limit
    if not isinstance(value, Real):
        return None
    if np.isnan(float(value)):
        raise GMEError(f"{name} is NaN. None is no limit.")
    return float(value)


def _read_row_limits(name: str, common_limit: float | None, dataset: Dataset) -> Array:
    """Return the limit ``name`` of each row."""
    if common_limit is not None:
        return np.full(len(dataset.blocks["main"].exog), common_limit)
    limits = read_floats(dataset.factors[name], name)
    if limits.ndim > 1:
        raise GMEError(
            f"{name} must be a number, a column, or one value for each row; got shape {limits.shape}."
        )
    return limits


def _find_rows_at_limit(name: str, limits: Array, endog: Array, dataset: Dataset) -> Array:
    """Return a mask of the rows whose outcome equals the limit ``name``. Raise if any is beyond it."""
    excess = _LIMIT_SIDES[name] * (endog - limits)
    # A limit may have been stored in single precision, or transformed by other arithmetic.
    magnitude = np.abs(endog)
    tolerance = np.minimum(2e-7 * magnitude, 1e-6 * np.ptp(endog) + 1e-15 * magnitude)
    invalid_rows = np.flatnonzero(excess > tolerance)
    if len(invalid_rows):
        row = invalid_rows[0]
        outcome_name = str(dataset.blocks["main"].design.outcome)
        raise GMEError(
            f"{outcome_name!r} is beyond its {name} limit in {len(invalid_rows)} of its rows, as in row "
            f"{dataset.labels[row]}: {endog[row]:.10g} against {limits[row]:.10g}. Give the right "
            f"limit, {name}=None for none, or clip the outcome to the limit."
        )
    return excess >= -tolerance
