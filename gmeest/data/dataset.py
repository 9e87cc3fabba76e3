"""The reader that all models share: named blocks on one aligned set of complete rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array, to_kernel_array
from gmeest.data.arrays import ArrayReader, to_row_data
from gmeest.data.design import Block, BlockReader, Design
from gmeest.data.frames import copy_frame, to_frame, validate_finite
from gmeest.data.levels import validate_label_types
from gmeest.data.rows import RowSelection, is_observed, reduce_rows_any
from gmeest.errors import GMEError

__all__ = ["Block", "Dataset", "Source", "read_dataset"]


@dataclass(frozen=True, slots=True)
class Source:
    """A model's input data. Create it with `from_formulas`, `from_arrays` or `from_table`."""

    rows: RowSelection
    formulas: Mapping[str, str] | None = None
    pairs: Mapping[str, tuple[Any, Any]] | None = None
    env: Mapping[str, Any] | None = None

    @classmethod
    def from_formulas(
        cls, formulas: Mapping[str, str], data: Any, env: Mapping[str, Any], subset: Any = None
    ) -> "Source":
        """Take a formula for each block. Terms are evaluated on all rows, before ``subset`` is applied."""
        return cls(RowSelection.from_frame(copy_frame(to_frame(data))).subset(subset), formulas, None, env)

    @classmethod
    def from_arrays(cls, pairs: Mapping[str, tuple[Any, Any]]) -> "Source":
        """Take an ``(endog, exog)`` for each block. The first object with an index labels the rows."""
        converted_pairs: dict[str, tuple[Any, Any]] = {}
        rows = None
        for name, (endog, exog) in pairs.items():
            exog_label = "exog" if rows is None else f"exog of {name!r}"
            if exog is None:
                raise GMEError(f"{exog_label} is needed. For an intercept alone, pass a column of ones.")
            exog = to_row_data(exog, exog_label)
            endog = None if endog is None else to_row_data(endog, "endog")
            rows = rows or RowSelection(len(exog))
            for label, value in (
                (exog_label, exog),
                ("endog" if not converted_pairs else f"endog of {name!r}", endog),
            ):
                if value is not None and len(value) != rows.size:
                    raise GMEError(f"exog has {rows.size} rows, but {label} has shape {value.shape}.")
                if rows.labels is None and value is not None and not isinstance(value, np.ndarray):
                    rows.labels = value.index
                    rows.frame = copy_frame(value) if value is exog and value.ndim == 2 else None
            converted_pairs[name] = endog, exog
        assert rows is not None
        return cls(rows, None, converted_pairs)

    @classmethod
    def from_table(cls, data: Any, subset: Any = None) -> "Source":
        """Take a later sample as one table, which the designs of the first sample read."""
        return cls(RowSelection.from_frame(copy_frame(to_frame(data))).subset(subset))

    @property
    def size(self) -> int:
        """The number of input rows, before ``subset`` and the dropping of incomplete rows."""
        return self.rows.size


@dataclass(slots=True)
class Dataset:
    """The rows that a model is fitted to.

    Attributes
    ----------
    blocks : dict of Block
    extras : dict of ndarray
        Row-wise numbers, such as weights.
    factors : dict of Index
        Row-wise labels, such as absorbed effects.
    rows : RowSelection
        The selection of these rows from the input.
    n_dropped : int
        Rows dropped for missing values. Rows outside ``subset`` do not count.
    selected : ndarray or None
        Which rows a selection model selects.
    """

    blocks: dict[str, Block]
    extras: dict[str, Array]
    factors: dict[str, pd.Index]
    rows: RowSelection
    n_dropped: int
    selected: Array | None

    @property
    def labels(self) -> pd.Index:
        """The rows' labels, or for plain arrays their positions in the input."""
        return self.rows.names

    @property
    def labelled(self) -> bool:
        return self.rows.labels is not None

    @property
    def frame(self) -> pd.DataFrame | None:
        """The data with all its rows, as it was when it was read."""
        return self.rows.frame

    def align(self, value: Any, parameter_name: str, keep_type: bool = False) -> Any:
        """Return row-wise data, such as cluster labels, on these rows. A missing value raises.

        ``value`` is a column name or a list of them, a Series or DataFrame, or an array as long as the data
        or as these rows. ``keep_type`` leaves a Series as it is, with the order of its categories.
        """
        matched = self.rows.match(value, parameter_name)
        if missing_count := np.count_nonzero(reduce_rows_any(np.asarray(pd.isna(matched)))):
            raise GMEError(
                f"{parameter_name} is missing in {missing_count} of the rows in use. Fill it in or drop "
                "those rows."
            )
        _validate_column_label_types(matched, parameter_name)
        return matched.copy() if keep_type else np.array(matched)

    def validate_unchanged(self) -> None:
        """Raise if a matrix that was too large to copy has been modified since it was read."""
        for block in self.blocks.values():
            if block.checksum is not None:
                block.checksum.validate_matrix(block.exog)


def read_dataset(
    source: Source,
    designs: Mapping[str, Design] | None = None,
    *,
    missing: str = "drop",
    extras: Mapping[str, Any] | None = None,
    factors: Mapping[str, Any] | None = None,
    categorical: Collection[str] = (),
    selection: tuple[str, str] | None = None,
) -> Dataset:
    """Read each block on the rows that have no missing value in any block, extra or factor.

    Parameters
    ----------
    source : Source
    designs : mapping, optional
        Those of an earlier sample, by block. Columns keep their meaning, and new levels append columns.
    missing : {"drop", "raise", "none"}
        Whether to drop incomplete rows. The last two both raise an error that names the column.
    extras, factors : mapping, optional
        Row-wise numbers and row-wise labels, in any form that `Dataset.align` takes. None is skipped.
    categorical : collection of str
        The blocks whose outcome is categorical. Their ``endog`` holds positions in ``design.outcome_levels``.
    selection : (str, str), optional
        The outcome block and the selection block. The latter's outcome is the indicator; without one, the
        rows that have an outcome are selected. The outcome design is fitted to the selected rows, and only
        they must be complete. On the others the block is NaN where values are missing or invalid.

    Returns
    -------
    Dataset
    """
    input_rows = source.rows
    readers = _create_readers(source, designs or {}, categorical, selection)
    outcome_block = selection and selection[0]
    missing_masks: dict[str, Array] = {}
    for name, reader in readers.items():
        if name != outcome_block:
            missing_masks = _merge_masks(missing_masks, reader.find_missing(input_rows))
    extra_values = input_rows.read_extras(extras) if extras else {}
    factor_values = {
        key: input_rows.match(value, key) for key, value in (factors or {}).items() if value is not None
    }
    for key, values in factor_values.items():
        _validate_column_label_types(values, key)
        missing_masks = _merge_masks(missing_masks, {key: reduce_rows_any(np.asarray(pd.isna(values)))})
    rows = input_rows.narrow(input_rows.find_complete_rows(missing_masks, extra_values, missing))
    selected = None
    if selection is not None:
        rows, selected = _select_rows(
            readers[selection[0]], readers[selection[1]], rows, missing, not designs
        )

    blocks = {
        name: reader.build_block(rows, selected if name == outcome_block else None)
        for name, reader in readers.items()
    }
    if selection is not None and selected is not None:
        blocks[selection[1]] = replace(blocks[selection[1]], endog=selected.astype(np.float64))
    row_indexer = slice(None) if rows is input_rows else input_rows.take(rows.mask)
    for key, values in extra_values.items():
        extra_values[key] = values = to_kernel_array(values[row_indexer].copy())
        validate_finite(np.isinf(values), values, key, rows.names)
    factor_labels = {key: _to_index(values[row_indexer]) for key, values in factor_values.items()}
    return Dataset(blocks, extra_values, factor_labels, rows, input_rows.count - rows.count, selected)


def _create_readers(
    source: Source,
    designs: Mapping[str, Design],
    categorical: Collection[str],
    selection: tuple[str, str] | None,
) -> dict[str, BlockReader]:
    rows = source.rows
    readers: dict[str, BlockReader] = {}
    if source.pairs is not None:
        for name, (endog, exog) in source.pairs.items():
            default_name = "selected" if selection and name == selection[1] else "y"
            readers[name] = ArrayReader.from_arrays(
                endog, exog, rows, designs.get(name), name in categorical, default_name
            )
    elif source.formulas is not None:
        from gmeest.data.formula.reading import FormulaReader

        for name, formula in source.formulas.items():
            readers[name] = FormulaReader.from_formula(
                formula, rows, source.env or {}, designs.get(name), name in categorical
            )
    else:
        readers = {name: design.create_reader(rows) for name, design in designs.items()}
    return readers


def _merge_masks(missing_masks: dict[str, Array], other_masks: Mapping[str, Array]) -> dict[str, Array]:
    for name, mask in other_masks.items():
        missing_masks[name] = mask | missing_masks.get(name, False)
    return missing_masks


def _validate_column_label_types(values: Any, parameter_name: str) -> None:
    if values.ndim == 2 and (isinstance(values, pd.DataFrame) or values.dtype == object):
        for _, column_values in pd.DataFrame(values).items():
            _validate_column_label_types(column_values, parameter_name)
    elif values.dtype == object:
        validate_label_types(pd.unique(values), parameter_name)


def _to_index(values: Any) -> pd.Index:
    if values.ndim == 2:
        return pd.MultiIndex.from_frame(pd.DataFrame(values))
    return pd.Index(values, copy=True, tupleize_cols=False)


def _select_rows(
    outcome: BlockReader, selection: BlockReader, rows: RowSelection, missing: str, is_first_sample: bool
) -> tuple[RowSelection, Array]:
    """Return the rows to keep, and a mask of the selected ones among them.

    Only a selected row needs the variables of the outcome equation.
    """
    if outcome.outcome is None:
        raise GMEError("The outcome equation needs an outcome: endog, or a left side in its formula.")
    selected = (
        is_observed(outcome.read_numeric_endog(rows))
        if selection.outcome is None
        else _read_indicator(selection, rows)
    )
    missing_masks = {}
    if selected.any():
        for name, mask in outcome.find_missing(rows.narrow(selected)).items():
            missing_masks[name] = selected.copy()
            missing_masks[name][selected] = mask
    complete_mask = rows.find_complete_rows(missing_masks, {}, missing)
    rows = rows.narrow(complete_mask)
    if complete_mask is not None:
        selected = selected[complete_mask]
    if is_first_sample and not selected.any():
        names = ", ".join(map(repr, missing_masks))
        detail = f" Every selected row has a missing value, in {names}." if missing_masks else ""
        raise GMEError(f"No row is selected, so the outcome equation has no data.{detail}")
    if is_first_sample and selected.all():
        raise GMEError("Every row is selected, so there is no selection to model. Use GME.")
    return rows, selected


def _format_level(level: Any) -> str:
    return f"{level:g}" if isinstance(level, float) else repr(level)


def _read_indicator(selection: BlockReader, rows: RowSelection) -> Array:
    """Return the selection indicator as a boolean mask. Raise unless it is coded as 0 and 1."""
    values = selection.read_endog(rows)
    unique_values = values.unique().tolist()
    invalid_values = [value for value in unique_values if isinstance(value, str) or value not in (0, 1)]
    if not invalid_values:
        return np.asarray(values == 1, dtype=bool)
    name = selection.outcome
    invalid_value = invalid_values[0]
    value_text = _format_level(invalid_value)
    if len(unique_values) == 2:
        indicators = [f"I({name} == {_format_level(level)})" for level in unique_values]
        hint = f"Specify which value means selected: {' or '.join(indicators)}."
    elif values.dtype.kind in "if" and 0 in unique_values and min(unique_values) == 0:
        hint = f"If any positive value means selected, write I({name} > 0)."
    else:
        hint = f"Specify which values mean selected, as in I({name} == {value_text})."
    row_label = rows.names[np.asarray(values == invalid_value, dtype=bool).argmax()]
    raise GMEError(
        f"The selection indicator {name!r} must be 0 or 1, or a boolean, but is {value_text} in row "
        f"{row_label}. {hint}"
    )
