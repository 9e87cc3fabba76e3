"""Read the parts of ``error_support`` that families share: its weight, and whether it varies by row."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.options import validate_fraction
from gmeest.base.support_points import read_floats
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.supports.error_support import ErrorSpec

_TEXTBOOK_NOISE_WEIGHT = 0.5


def get_column_names(support: Any) -> tuple[str, ...]:
    """Return the column names that ``support`` is or lists; none if it holds numbers."""
    names = [support] if isinstance(support, str) else support
    is_name_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return tuple(names) if is_name_list else ()


def is_row_wise(support: Any, row_count: int) -> bool:
    """Return whether ``support`` is a table, or a half-width for each row. Points would straddle zero."""
    if support is None or get_column_names(support):
        return False
    if hasattr(support, "columns"):
        return True
    if isinstance(support, pd.Series):
        return len(support) == row_count and not (support < 0).any()
    values = read_floats(support, "error_support")
    return values.ndim > 1 or (row_count > 2 and values.shape == (row_count,) and not (values < 0).any())


def validate_common_error_support(
    support: Any, row_count: int, parameter_name: str = "error_support"
) -> None:
    """Raise if `GME` would read ``support`` row by row, for an estimator that has one for all rows."""
    if is_row_wise(support, row_count):
        raise GMEError(
            f"{parameter_name} has an entry for each of the {row_count:,} rows, but this estimator takes one "
            "support for all rows: a half-width, an interval, or points on both sides of zero."
        )


class CalibratedErrorPoints(np.ndarray):
    """The points of an automatic error support, with the noise variance that its weight was calibrated to.

    Only `build_error_spec` reads that variance, when the points are passed back as ``error_support``.
    """

    noise_variance: float | None

    def __array_finalize__(self, source: Any) -> None:
        self.noise_variance = getattr(source, "noise_variance", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array.shape == self.shape and array.dtype == float:
            array = array.view(type(self))
            array.noise_variance = self.noise_variance
        else:
            array = np.asarray(array)
        return array[()] if return_scalar else array

    def __reduce__(self) -> Any:
        return attach_noise_variance, (np.asarray(self), self.noise_variance)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def attach_noise_variance(points: Array, noise_variance: float | None) -> Array:
    """Return a copy of ``points``, which carries ``noise_variance`` unless that is None."""
    if noise_variance is None:
        return points.copy()
    calibrated = points.copy().view(CalibratedErrorPoints)
    calibrated.noise_variance = noise_variance
    return calibrated


def build_error_spec(
    rule: str | None, errors: Support | None, error_support: Any, noise_weight: float | None
) -> ErrorSpec:
    """Return the specification with its weight: the user's, calibrated, or else the textbook's.

    ``error_support`` is the user's argument, which may carry a noise variance to calibrate to.
    """
    if noise_weight is not None:
        return ErrorSpec(rule, errors, validate_fraction("noise_weight", noise_weight, inclusive=False))
    if isinstance(error_support, pd.DataFrame):
        noise_variance = error_support.attrs.get("noise_variance")
    else:
        noise_variance = getattr(error_support, "noise_variance", None)
    is_calibrated = rule == "automatic" or noise_variance
    return ErrorSpec(rule, errors, None if is_calibrated else _TEXTBOOK_NOISE_WEIGHT, noise_variance)
