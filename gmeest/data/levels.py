"""The levels of a categorical variable, in a first sample and in later ones."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError

_MIN_ROWS_FOR_LEVEL_LIMIT = 1000
_MAX_LEVELS_PER_ROW = 0.9
_DTYPE_ADVICE = "Give the column one type throughout: a file read in chunks needs dtype= for it."


def factorize_levels(values: Any, description: str) -> tuple[Array, list[Any]]:
    """Return integer codes, with -1 for missing values, and the levels that occur.

    The levels of a pandas categorical keep their order. Others are sorted.
    """
    if values.ndim > 1:
        raise GMEError(f"{description} has several columns, so it cannot be categorical.")
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    try:
        codes, unique_values = pd.factorize(values, sort=is_categorical)
    except TypeError as error:
        raise GMEError(
            f"{description} holds values that are neither numbers nor categories: {error}."
        ) from error
    levels = unique_values.tolist()
    if is_categorical:
        return codes, levels
    is_sortable = unique_values.dtype.kind in "bif" or all(type(level) is str for level in levels)
    if not is_sortable:
        validate_label_types(levels, description)
    sort_keys = levels if is_sortable else list(map(_get_sort_key, levels))
    order = sorted(range(len(levels)), key=sort_keys.__getitem__)
    return np.append(np.argsort(order), -1)[codes], [levels[index] for index in order]


def validate_level_count(level_count: int, row_count: int, description: str) -> None:
    """Raise if a variable has nearly as many levels as rows, as an identifier does."""
    if row_count >= _MIN_ROWS_FOR_LEVEL_LIMIT and level_count > _MAX_LEVELS_PER_ROW * row_count:
        raise GMEError(
            f"{description} has {level_count:,} levels in {row_count:,} rows, so nearly every row would get "
            f"its own coefficient. From {_MIN_ROWS_FOR_LEVEL_LIMIT:,} rows on, the limit is "
            f"{_MAX_LEVELS_PER_ROW:.0%} of the rows. Remove it if it is an identifier, or group its levels."
        )


def validate_label_types(levels: Iterable[Any], description: str) -> None:
    """Raise if one code occurs among ``levels`` both as text and as a number, as "03" and 3."""
    levels = list(levels)
    texts = [level for level in levels if isinstance(level, str)]
    numbers = {level for level in levels if isinstance(level, Real)}
    for text, number in zip(texts, pd.to_numeric(texts, errors="coerce") if numbers else (), strict=False):
        if number in numbers:
            raise GMEError(
                f"{description} holds one code both as the text {text!r} and as a number. {_DTYPE_ADVICE}"
            )


def extend_levels(known_levels: list[Any], sample_levels: list[Any], description: str) -> list[Any]:
    """Return ``known_levels`` followed by the new ones among ``sample_levels``."""
    levels = list(dict.fromkeys([*known_levels, *sample_levels]))
    if known_levels and len(levels) > len(known_levels):
        validate_label_types(levels, description)
        known_types = {isinstance(level, str) for level in known_levels}
        sample_types = {isinstance(level, str) for level in sample_levels}
        if not known_types & sample_types:
            raise GMEError(
                f"{description} had levels such as {known_levels[0]!r}, and now has {sample_levels[0]!r}. "
                f"{_DTYPE_ADVICE}"
            )
    return levels


def match_float32_levels(sample_levels: list[Any], known_levels: list[Any]) -> list[Any]:
    """Replace each fractional level by a known one of which it is the float32 rounding, or the reverse."""
    fractions = {level for level in known_levels if isinstance(level, float) and level % 1 > 0}
    if not fractions:
        return sample_levels
    known_by_rounding = {float(np.float32(level)): level for level in fractions}
    matched_levels = []
    for level in sample_levels:
        if isinstance(level, float) and level % 1 > 0 and level not in fractions:
            rounded = float(np.float32(level))
            level = rounded if rounded in fractions else known_by_rounding.get(level, level)
        matched_levels.append(level)
    return matched_levels


def remap_codes(codes: Array, sample_levels: list[Any], levels: list[Any]) -> Array:
    """Convert ``codes`` from indices into ``sample_levels`` to indices into ``levels``. -1 stays -1."""
    index_by_level = {level: index for index, level in enumerate(levels)}
    return np.array([*(index_by_level[level] for level in sample_levels), -1], dtype=np.intp)[codes]


def _get_sort_key(level: Any) -> tuple[str, Any]:
    """Return a key that sorts numbers first, and other levels within their type."""
    if isinstance(level, tuple):
        return "tuple", tuple(map(_get_sort_key, level))
    if isinstance(level, Real):
        return "", level
    is_ordered = hasattr(level, "isoformat") or isinstance(level, pd.Interval | pd.Period)
    return type(level).__name__, level if is_ordered else str(level)


def encode_outcome(
    values: pd.Series, known_levels: list[Any] | None, description: str
) -> tuple[Array, list[Any]]:
    """Return a categorical outcome's level indices, as floats, and its levels, with new ones last."""
    codes, sample_levels = factorize_levels(values, description)
    if values.dtype.kind == "f":
        if np.isinf(sample_levels).any():
            raise GMEError(f"{description} is infinite in some rows. Correct or drop those rows.")
        sample_levels = [int(level) if level.is_integer() else level for level in sample_levels]
    levels = extend_levels(known_levels or [], sample_levels, description)
    return remap_codes(codes, sample_levels, levels).astype(np.float64), levels
