"""The coding of one factor as columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from patsy import ContrastMatrix, PatsyError, Treatment

from gmeest._jit import Array
from gmeest.data.memory import validate_memory_use
from gmeest.errors import GMEError


def _format_suffix(prefix: str, level: Any) -> str:
    return f"[{prefix}{level if isinstance(level, str) else repr(level)}]"


@dataclass(frozen=True)
class Coding:
    """The columns of one factor in one term: those of a contrast matrix, if any, then indicators of levels.

    A numeric factor has neither. Indicators need no levels-by-levels matrix, and a new level just adds one.
    """

    factor: str
    suffixes: list[str]
    indicators: list[int] | None = None
    matrix: Array | None = None
    prefix: str = ""

    @classmethod
    def from_width(cls, factor: str, width: int) -> "Coding":
        """Return the coding of a numeric factor with ``width`` columns."""
        return cls(factor, [""] if width == 1 else [f"[{index}]" for index in range(width)])

    @classmethod
    def from_levels(cls, factor: str, levels: Sequence[Any], contrast: Any, is_full_rank: bool) -> "Coding":
        """Return the coding of a categorical factor. With ``is_full_rank`` it has no reference level."""
        prefix = "" if is_full_rank else "T."
        if contrast is None or contrast is Treatment or type(contrast) is Treatment:
            reference = (
                None
                if is_full_rank
                else _find_reference_index(factor, levels, getattr(contrast, "reference", None))
            )
            indicators = [index for index in range(len(levels)) if index != reference]
            return cls(
                factor,
                [_format_suffix(prefix, levels[index]) for index in indicators],
                indicators,
                None,
                prefix,
            )
        validate_memory_use(
            f"The contrasts of {factor!r}", len(levels), len(levels), "Use the default coding."
        )
        try:
            contrast_matrix = _build_contrast_matrix(contrast, list(levels), is_full_rank)
        except (PatsyError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise GMEError(f"Cannot code {factor!r}: {error}") from error
        if len(contrast_matrix.matrix) != len(levels):
            raise GMEError(
                f"The contrasts of {factor!r} have {len(contrast_matrix.matrix)} rows for {len(levels)} "
                "levels."
            )
        return cls(
            factor,
            list(contrast_matrix.column_suffixes),
            [],
            contrast_matrix.matrix.astype(np.float64),
            prefix,
        )

    def add_levels(self, levels: Sequence[Any], known_level_count: int) -> "Coding":
        """Return the coding with an added indicator for each level from ``known_level_count`` on."""
        new_indices = range(known_level_count, len(levels))
        suffixes = self.suffixes + [_format_suffix(self.prefix, levels[index]) for index in new_indices]
        return Coding(
            self.factor, suffixes, [*(self.indicators or []), *new_indices], self.matrix, self.prefix
        )

    def get_indicator_indices(self, codes: Array, level_count: int) -> Array:
        """Return the index of the indicator that is 1 in each row, or -1 if none is."""
        columns = np.full(level_count + 1, -1)
        columns[self.indicators or []] = np.arange(len(self.indicators or []))
        return columns[codes]

    def apply_contrasts(self, codes: Array, level_count: int) -> Array:
        """Return the (N, columns) values of a coding that has a contrast matrix."""
        assert self.matrix is not None
        known_level_count, width = self.matrix.shape
        table = np.zeros((level_count + 1, len(self.suffixes)))
        table[:known_level_count, :width] = self.matrix
        table[self.indicators or [], np.arange(width, len(self.suffixes))] = 1
        return table[codes]


def _build_contrast_matrix(contrast: Any, levels: list[Any], is_full_rank: bool) -> ContrastMatrix:
    """Convert a coding scheme or its class, a `ContrastMatrix` or a plain matrix, as ``C`` accepts."""
    contrast = contrast() if callable(contrast) else contrast
    if isinstance(contrast, ContrastMatrix):
        return contrast
    if hasattr(contrast, "code_without_intercept"):
        return (
            contrast.code_with_intercept(levels) if is_full_rank else contrast.code_without_intercept(levels)
        )
    matrix = np.array(contrast, dtype=np.float64)
    return ContrastMatrix(matrix, [f"[custom{index}]" for index in range(matrix.shape[1])])


def _find_reference_index(factor: str, levels: Sequence[Any], reference: Any) -> int:
    """Return the index of the reference level, which patsy accepts by value or by position."""
    if reference is None:
        return 0
    if reference in levels:
        return levels.index(reference)
    if isinstance(reference, int) and -len(levels) <= reference < len(levels):
        return reference % len(levels)
    raise GMEError(f"The reference level {reference!r} of {factor!r} is in none of the rows in use.")
