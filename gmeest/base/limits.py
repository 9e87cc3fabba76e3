"""The sizes past which a model would take minutes or gigabytes, and raises instead."""

from gmeest.errors import GMEError

MAX_WIDTH = 2000
_MAX_STEP_OPERATIONS = 1e11
_MAX_RANK = 4000
_MAX_OPERATIONS = 1e12
_ALWAYS_ALLOWED_POINTS = 25
_MAX_TOTAL_POINTS = 10_000_000


def validate_column_count(column_count: int, description: str, row_count: int = 0) -> None:
    """``description`` is a plural, such as "coefficients of a choice model".

    A model that iterates gives its ``row_count``, as it computes their cross products at every step.
    """
    limit = min(MAX_WIDTH, int((_MAX_STEP_OPERATIONS / max(row_count, 1)) ** 0.5))
    if column_count > limit:
        condition = f" on {row_count:,} rows" if limit < MAX_WIDTH else ""
        raise GMEError(
            f"The {description} are limited to {limit:,}{condition}, and here are {column_count:,}. "
            "Merge rare levels, or use fewer columns."
        )


def validate_design_size(row_count: int, column_count: int) -> None:
    """A linear model factors the smaller of X'X and XX'."""
    rank = min(row_count, column_count)
    if rank > _MAX_RANK or row_count * column_count * rank > _MAX_OPERATIONS:
        raise GMEError(
            f"A design of {row_count:,} rows and {column_count:,} columns is too large. The lesser of the "
            f"two is limited to {_MAX_RANK:,}, and its square times the greater to {_MAX_OPERATIONS:.0e}. "
            "For the dummies of a category, use absorb."
        )


def validate_total_points(variable_count: int, point_count: int, description: str) -> None:
    """``description`` is the plural of the variables, each of which has ``point_count`` support points."""
    if point_count > _ALWAYS_ALLOWED_POINTS and variable_count * point_count > _MAX_TOTAL_POINTS:
        limit = max(_ALWAYS_ALLOWED_POINTS, _MAX_TOTAL_POINTS // variable_count)
        raise GMEError(
            f"With {variable_count:,} {description}, a support is limited to {limit:,} points. "
            "Estimates hardly change beyond seven."
        )
