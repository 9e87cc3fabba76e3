"""The abstract design, which maps data to a model's named columns."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.checksum import Checksum
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError


@dataclass(frozen=True, eq=False, repr=False)
class Design(ABC):
    """The mapping from data to a model's columns, through a formula or as plain arrays. It holds no rows.

    Attributes
    ----------
    names : list of str
        The columns' names.
    outcome : str or None
        The outcome's name; None for a formula with no left side.
    formula : str or None
        None for the array interface.
    labelled : bool
        Whether the names came from the user. If not, a frame may also match by position.
    outcome_levels : list or None
        The levels of a categorical outcome.
    """

    names: list[str]
    outcome: str | None
    formula: str | None
    labelled: bool
    outcome_levels: list[Any] | None = field(default=None, kw_only=True)

    @property
    def regressor_variables(self) -> list[Any]:
        """The columns of the data that the right side reads."""
        return list(self.names)

    @property
    def intercept_mask(self) -> Array:
        """Boolean mask over `names`: the formula's intercept, or an array column "Intercept" or "const"."""
        return np.array([name in ("Intercept", "const") for name in self.names], dtype=bool)

    @property
    def column_roles(self) -> Array:
        """The `ColumnRole` of each column, which decides whether automatic supports penalize it."""
        return np.zeros(len(self.names), dtype=bool)

    @abstractmethod
    def create_reader(self, rows: RowSelection) -> "BlockReader":
        """Return a reader of a later sample, whose columns keep the meaning that they had in the first.

        A level that is absent gives a column of zeros. A new level adds columns after all the others.
        """

    def build_mismatch_error(self) -> GMEError:
        """Return the error for a model that continues this design's fit, but has other columns."""
        return GMEError(
            f"The prior is a fit of {self.formula or self.names!r}, and this model differs. To carry "
            "some coefficients over, pass their rows of its support and posterior as support and prior."
        )

    @property
    @abstractmethod
    def variables(self) -> list[Any]:
        """The columns of the data that the design reads, the outcome's included."""

    @abstractmethod
    def exog(self, data: Any) -> tuple[Array, pd.Index | None]:
        """Return the (N, K) design matrix for new rows, and their index if they have one.

        A row with a missing value is all NaN. Columns are matched by name, and a Series or a dict of scalars
        is one row. An unseen level or an infinite value raises.
        """

    @abstractmethod
    def build_partial_exog(self, data: Any) -> pd.DataFrame:
        """Return the design's columns for incomplete rows, with NaN only in the cells that are undetermined.

        The data may lack variables, and may give a column directly under its name, such as ``np.log(b)``.
        Other keys are ignored.
        """

    def to_array_design(self) -> "Design":
        """Return the array design that has the same columns."""
        from gmeest.data.arrays import ArrayDesign

        return ArrayDesign(self.names, self.outcome, None, self.labelled, outcome_levels=self.outcome_levels)

    def level_contrasts(self, term: str) -> tuple[list[Any], Array]:
        """Return the levels of a term that is one categorical factor, and its contrast matrix.

        The matrix has a row for each level and a column for each of the term's columns.
        """
        raise GMEError(f"{term!r} is not a categorical term of a formula, so it has no levels to compare.")

    def has_formula(self, formula: str) -> bool:
        """Return whether ``formula`` equals this design's, up to spacing and the order of terms."""
        return False

    @property
    def term_columns(self) -> dict[str, list[str]]:
        """The names of the columns of each term."""
        return {name: [name] for name in self.names}

    @property
    def column_keys(self) -> list[Hashable]:
        """A key for each column that is independent of spelling: ``a:b`` and ``b:a`` have the same key."""
        return list(self.names)

    def __repr__(self) -> str:
        suffix = "" if self.formula is None else f": {self.formula}"
        return f"<Design of {len(self.names)} columns{suffix}>"


@dataclass(frozen=True, slots=True)
class Block:
    """One equation's rows as C-contiguous float64 arrays, with the design that gave its columns."""

    design: Design
    endog: Array | None
    exog: Array
    checksum: Checksum | None = None  # of an ``exog`` that is the caller's array, not a copy
    is_rounded: Array | None = None  # the columns of ``exog`` that have the rounding error of float32


class BlockReader(Protocol):
    """A reader of one block's data. Its masks and values have an entry for each row in use."""

    @property
    def outcome(self) -> str | None:
        """The outcome's name."""

    def read_endog(self, rows: RowSelection) -> pd.Series:
        """Return the outcome as numbers, text or categories, with any missing or infinite values."""

    def read_numeric_endog(self, rows: RowSelection) -> Array:
        """Return the outcome as float64."""

    def find_missing(self, rows: RowSelection) -> dict[str, Array]:
        """Return a mask of the missing values of each variable that has any."""

    def build_block(self, rows: RowSelection, required_mask: Array | None) -> Block:
        """Return the block's arrays.

        Rows outside ``required_mask`` do not affect the design, and are NaN where they cannot be evaluated.
        """
