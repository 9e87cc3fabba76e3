"""Collinearity of float32 columns, judged at their precision."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.estimation.collinearity import FLOAT32_EPSILON, restore_dependencies

_MAX_EXACT_INTEGER = 2**24


def find_float32_columns(values: Any) -> Array | None:
    """Return a mask of the float32 columns of a DataFrame, a Series or an array; None if there are none."""
    if isinstance(values, pd.DataFrame):
        is_float32 = [_is_float32(dtype) for dtype in values.dtypes]
    else:
        is_float32 = [_is_float32(values.dtype)] * (values.shape[1] if values.ndim == 2 else 1)
    return np.array(is_float32) if any(is_float32) else None


def _is_float32(dtype: Any) -> bool:
    return bool(dtype.kind == "f" and getattr(dtype, "itemsize", 8) == 4)


def find_rounded_columns(matrix: Array, float32_mask: Array) -> Array:
    """Return ``float32_mask`` without the columns of integers, which float32 holds exactly."""
    is_rounded = float32_mask.copy()
    for index in np.flatnonzero(float32_mask):
        column = matrix[:, index]
        is_rounded[index] = (column != np.rint(column)).any() or np.abs(column).max() > _MAX_EXACT_INTEGER
    return is_rounded


def restore_collinearity(matrix: Array, is_rounded: Array) -> Array:
    """Return ``matrix`` with the dependencies that hold to the precision of float32 made exact.

    ``is_rounded`` is from `find_rounded_columns`. If there is no such dependency, ``matrix`` is returned.
    """
    if not is_rounded.any():
        return matrix
    rounding_errors = FLOAT32_EPSILON * is_rounded * np.sqrt(np.einsum("ij,ij->j", matrix, matrix))
    return restore_dependencies(matrix, rounding_errors, is_rounded)
