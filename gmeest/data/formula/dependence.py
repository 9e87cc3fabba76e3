"""Detection of terms whose values depend on the whole sample, such as ``pd.qcut(x, 4)``.

A function's name does not reveal this, so the term is evaluated on synthetic rows, with and without
additional distant rows. Those change a rank, a group mean or a running sum, but not a lag.
"""

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.formula.evaluation import Evaluator, FactorState
from gmeest.data.formula.operations import find_differing_rows
from gmeest.data.rows import reduce_rows_any
from gmeest.errors import GMEError

_BASE_ROW_COUNT = 16
# Copies of the base rows are shifted by these multiples of their range. The sample has long tails, which
# reveal trimming. Its last two copies separate leads from the appended rows, which change every quantile.
_TAIL_SHIFTS = np.arange(_BASE_ROW_COUNT)
_SAMPLE_SHIFTS = np.concatenate(
    [_TAIL_SHIFTS, _TAIL_SHIFTS + 22, np.repeat([20, 17, 19, 18, 21, 16], _BASE_ROW_COUNT)]
)
_EXTENDED_SHIFTS = np.concatenate(
    [_SAMPLE_SHIFTS, np.repeat([-9, -8, -7, -6, -5, -4, 70, 71, 72], _BASE_ROW_COUNT)]
)
_COMPARED_ROW_COUNT = len(_SAMPLE_SHIFTS) - 2 * _BASE_ROW_COUNT
# Copies of the rows between prepended rows and the compared ones. A lag of up to this many stays within them.
_BUFFER_COPIES = 12


def hash_inputs(evaluator: Evaluator, code: str) -> int:
    """Return a hash of the columns that an expression reads, independent of the order of their rows."""
    columns = [pd.DataFrame(evaluator.get_column(label)) for label in evaluator.scope.labels(code)]
    if not columns:
        return 0
    table = pd.concat([part.reset_index(drop=True) for part in columns], axis=1, ignore_index=True)
    table = table.apply(lambda values: values.astype(np.float64 if values.dtype.kind in "biuf" else str))
    return int(pd.util.hash_pandas_object(table, index=False).to_numpy().sum() >> 12)


def validate_sample_independence(evaluator: Evaluator, code: str, state: FactorState) -> None:
    """Raise if an expression depends on the whole sample, and the sample is not the one it was fitted to."""
    if (
        not state.is_row_wise
        and _is_sample_dependent(evaluator, code, state)
        and hash_inputs(evaluator, code) != state.digest
    ):
        raise GMEError(
            f"The term {code!r} depends on all the rows that it is given, so its values here are not "
            "comparable with the fit's. Compute it beforehand as a column, or use center, standardize or "
            "fixed bins, as in pd.cut(x, [0, 10, 20])."
        )


def _is_sample_dependent(evaluator: Evaluator, code: str, state: FactorState) -> bool:
    columns = {label: evaluator.get_column(label) for label in evaluator.scope.labels(code)}
    if not columns or any(values.ndim > 1 or values.empty for values in columns.values()):
        return False
    missing_mask = np.logical_or.reduce([values.isna().to_numpy() for values in columns.values()])
    row_indices = np.resize(
        [*np.flatnonzero(~missing_mask)[: _BASE_ROW_COUNT - 2], *np.flatnonzero(missing_mask)[:2]],
        _BASE_ROW_COUNT,
    )
    try:
        shifted = pd.DataFrame(
            {label: _make_shifted_copies(values, row_indices) for label, values in columns.items()}
        )
        if _has_different_values(
            evaluator, code, state, shifted[: len(_SAMPLE_SHIFTS)], shifted, slice(_COMPARED_ROW_COUNT)
        ):
            return True
        # One column at a time is shifted, so that the prepended rows stay in the groups of the others.
        copies = pd.DataFrame(
            {
                label: values.array[np.resize(row_indices, len(_EXTENDED_SHIFTS))]
                for label, values in columns.items()
            }
        )
        prefixes = [copies.drop(columns=label).join(shifted[[label]]) for label in columns]
        sample_size = (_BUFFER_COPIES + 1) * _BASE_ROW_COUNT
        extended = pd.concat([*prefixes, copies[:sample_size]], ignore_index=True)
        return _has_different_values(
            evaluator, code, state, extended[-sample_size:], extended, slice(-_BASE_ROW_COUNT, None)
        )
    except (ValueError, OverflowError):  # the expression rejects synthetic rows
        return False


def _has_different_values(
    evaluator: Evaluator,
    code: str,
    state: FactorState,
    sample: pd.DataFrame,
    extended: pd.DataFrame,
    compared_rows: slice,
) -> bool:
    """Return whether the expression's non-missing values in ``compared_rows`` differ in the frames."""
    first, second = (
        np.asarray(Evaluator(evaluator.scope, frame).evaluate(code, state).data)[compared_rows]
        for frame in (sample, extended)
    )
    if first.shape != second.shape:
        return True
    return bool(
        (find_differing_rows(first, second) & ~reduce_rows_any(pd.isna(first) | pd.isna(second))).any()
    )


def _make_shifted_copies(values: pd.Series, row_indices: Array) -> pd.Series:
    copies = values.iloc[np.resize(row_indices, len(_EXTENDED_SHIFTS))].reset_index(drop=True)
    if values.dtype.kind in "iuf":
        copies = copies if values.dtype == np.int64 else copies.astype(np.float64)
        finite_values = copies[np.isfinite(copies)]
        return copies + _EXTENDED_SHIFTS * (
            finite_values.max() - finite_values.min() + 1 if len(finite_values) else 1
        )
    if values.dtype.kind == "M":
        return copies + pd.to_timedelta(_EXTENDED_SHIFTS * 3, unit="D") * 365
    if values.dtype.kind == "b":
        return copies | (_EXTENDED_SHIFTS < 0)
    labels = copies.astype(object)
    prefixes = pd.Series(_EXTENDED_SHIFTS).astype(str)
    return labels.where((copies.index < _BASE_ROW_COUNT) | labels.isna(), prefixes + " " + labels.astype(str))
