"""The selection of input rows that a model uses, and the alignment of other row-wise data with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.alignment import find_labels
from gmeest.data.factors import read_factor, split_factor_name
from gmeest.data.frames import from_polars, is_polars, is_table, to_float_array, to_frame
from gmeest.errors import GMEError, NoRowsError, validate_names


def is_observed(outcome: Array) -> Array:
    """Return the rows that a selection model without an indicator selects: those not NaN or -inf."""
    return outcome > -np.inf


def reduce_rows_any(mask: Array) -> Array:
    """Return the mask of the rows of a 1-d or 2-d ``mask`` that have any true entry."""
    return mask if mask.ndim == 1 else np.asarray(mask.any(axis=1))


def is_default_index(index: pd.Index) -> bool:
    """Return whether ``index`` is the unnamed 0, 1, 2, ... that pandas assigns by default."""
    return index.nlevels == 1 and index.name is None and index.equals(pd.RangeIndex(len(index)))


def expand_rows(values: Array, mask: Array | None) -> Array:
    """Return an array with ``values`` in the rows where ``mask`` is true, and NaN in the others."""
    if mask is None:
        return values
    expanded = np.full((len(mask), *values.shape[1:]), np.nan)
    expanded[mask] = values
    return expanded


@dataclass(slots=True)
class RowSelection:
    """The input's row count, its index and frame if it has them, and a mask of the rows in use."""

    size: int
    labels: pd.Index | None = None
    frame: pd.DataFrame | None = None
    mask: Array | None = None  # (size,); None if every row is in use

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> "RowSelection":
        return cls(len(frame), frame.index, frame)

    @property
    def count(self) -> int:
        """The number of rows in use."""
        return self.size if self.mask is None else int(np.count_nonzero(self.mask))

    @property
    def index(self) -> pd.Index | None:
        """The labels of the rows in use, or None for unlabelled input."""
        return None if self.labels is None else self.take(self.labels)

    @property
    def names(self) -> pd.Index:
        """`index`, or for plain arrays the positions of the rows in use."""
        return self.take(pd.RangeIndex(self.size) if self.labels is None else self.labels)

    def take(self, values: Any) -> Any:
        """Return the entries of ``values``, which is as long as the input, for the rows in use."""
        return values if self.mask is None else values[self.mask]

    def narrow(self, row_mask: Array | None) -> "RowSelection":
        """Return the selection restricted by ``row_mask``, which has an entry for each row in use."""
        if row_mask is None or row_mask.all():
            return self
        input_mask = np.ones(self.size, dtype=bool) if self.mask is None else self.mask.copy()
        input_mask[input_mask.copy()] = row_mask
        return RowSelection(self.size, self.labels, self.frame, input_mask)

    def subset(self, subset: Any) -> "RowSelection":
        """Return the selection restricted by a boolean mask, a boolean column or a list of row labels."""
        if subset is None:
            return self
        selector = pd.Series(self.match(subset, "subset") if isinstance(subset, str) else subset)
        if isinstance(subset, str) or pd.api.types.infer_dtype(selector, skipna=True) == "boolean":
            return self.narrow(np.nan_to_num(to_float_array(self.match(subset, "subset"), "subset")) != 0)
        labels = pd.RangeIndex(self.size) if self.labels is None else self.labels
        if selector.duplicated().any():
            raise GMEError(
                "subset must be a boolean mask or unique row labels; got "
                f"{selector[selector.duplicated()].tolist()[0]!r} more than once."
            )
        validate_names("row label in subset", selector[~selector.isin(labels)], labels)
        return self.narrow(labels.isin(selector))

    def match(self, value: Any, parameter_name: str) -> Any:
        """Return a column name's values, a pandas object or an array on the rows in use, keeping its type."""
        if self.is_column_list(value):
            return pd.concat([self.match(name, parameter_name) for name in value], axis=1)
        if isinstance(value, str):
            if self.frame is None:
                raise GMEError(
                    f"{parameter_name} names the column {value!r}, but the model has no data frame."
                )
            return self.take(read_factor(self.frame, value, f"column for {parameter_name}"))
        if isinstance(value, pd.Series | pd.DataFrame):
            if self.labels is not None:
                return self._match_labels(value, self.labels, parameter_name)
        elif is_table(value):
            value = to_frame(value)
        elif is_polars(value):
            value = from_polars(value)
        elif not isinstance(value, np.ndarray):
            try:
                value = np.asarray(value)
            except ValueError as error:
                raise GMEError(f"The rows of {parameter_name} differ in length.") from error
        return self._match_positions(value, parameter_name)

    def is_column_list(self, value: Any) -> bool:
        """Return whether ``value`` is a list of column names, rather than a text label for each row."""
        if not (isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value)):
            return False
        frame = self.frame
        are_in_frame = frame is not None and all(
            name in frame.columns for item in value for name in split_factor_name(frame, item)
        )
        return (are_in_frame and len(set(value)) == len(value)) or len(value) not in (self.size, self.count)

    def _match_positions(self, value: Any, parameter_name: str) -> Any:
        if value.ndim not in (1, 2) or len(value) not in (self.size, self.count):
            alternative = "" if self.mask is None else f", or for each of the {self.count} rows in use"
            raise GMEError(
                f"{parameter_name} must have one entry for each of the data's {self.size} rows{alternative}; "
                f"its shape is {value.shape}."
            )
        return self.take(value) if len(value) == self.size else value

    def _match_labels(self, value: Any, labels: pd.Index, parameter_name: str) -> Any:
        if value.index.equals(labels):
            return self.take(value)
        used_labels = self.take(labels)
        if value.index.equals(used_labels):
            return value
        if value.index.is_unique and labels.is_unique and value.index.nlevels == labels.nlevels:
            positions = find_labels(value.index, used_labels)
            if (positions >= 0).all():
                self._validate_unambiguous_index(value.index, labels, positions, parameter_name)
                return value.iloc[positions]
        if is_default_index(value.index):
            return self._match_positions(value, parameter_name)
        raise GMEError(
            f"The index of {parameter_name} does not match the data's: labels are missing or duplicated. "
            "Give it the data's index, or pass an array in the order of the rows."
        )

    def _validate_unambiguous_index(
        self, index: pd.Index, labels: pd.Index, positions: Array, parameter_name: str
    ) -> None:
        """Raise if one index is the default, and matching by label and by position would differ."""
        if len(index) in (self.size, self.count) and (is_default_index(index) or is_default_index(labels)):
            sequential_positions = np.arange(len(index))
            if not np.array_equal(
                positions,
                self.take(sequential_positions) if len(index) == self.size else sequential_positions,
            ):
                raise GMEError(
                    f"The index of {parameter_name} and the data's are in different orders, and one is a "
                    f"plain 0, 1, 2, ..., so their rows could be matched in two ways. Pass {parameter_name} "
                    "as an array to match by position, or reindex it to match by label."
                )

    def read_extras(self, extras: Mapping[str, Any] | None) -> dict[str, Array]:
        """Return numeric row-wise options on the rows in use, with NaN for missing values."""
        return {
            key: to_float_array(self.match(value, key), key)
            for key, value in (extras or {}).items()
            if value is not None
        }

    def find_complete_rows(
        self, missing_masks: Mapping[str, Array], extras: Mapping[str, Array], missing: str
    ) -> Array | None:
        """Return a mask over the rows in use of those without missing values, or None if all are complete.

        ``missing_masks`` and ``extras`` are keyed by the names that an error reports. Unless ``missing`` is
        "drop", a missing value raises.
        """
        if missing not in ("drop", "raise", "none"):
            validate_names("value of missing", [missing], ("drop", "raise", "none"))
        if not self.count:
            raise NoRowsError("The data has no rows." if not self.size else "subset leaves no rows.")
        if not missing_masks and not extras:
            return None
        missing_masks = {
            **missing_masks,
            **{key: reduce_rows_any(np.isnan(values)) for key, values in extras.items()},
        }
        missing_counts = {
            name: int(np.count_nonzero(mask)) for name, mask in missing_masks.items() if mask.any()
        }
        if not missing_counts:
            return None
        description = ", ".join(
            f"{name!r} ({missing_counts[name]})"
            for name in sorted(missing_counts, key=lambda n: -missing_counts[n])[:8]
        )
        if missing != "drop":
            raise GMEError(f"Values are missing in {description}. Pass missing='drop' to drop those rows.")
        row_mask = ~np.logical_or.reduce([missing_masks[name] for name in missing_counts])
        if not row_mask.any():
            raise NoRowsError(
                f"No rows are left: each of the {self.count} has a missing value, in {description}."
            )
        return row_mask
