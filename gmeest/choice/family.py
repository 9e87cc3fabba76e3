"""How a choice model reads its categories, and names a block of coefficients for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.base.family import Designs, Family, ParamLayout, Term, read_sample_arrays
from gmeest.base.limits import validate_column_count
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.data.design import Design
from gmeest.errors import GMEError, validate_names
from gmeest.estimation.sample import Sample

MAX_CATEGORIES = 50


@dataclass(frozen=True, eq=False)
class ChoiceFamily(Family):
    """A sample's ``endog`` holds `codes`.

    Attributes
    ----------
    categories : tuple
        Empty until a sample is read, unless ``is_declared``.
    is_declared : bool
        Whether the user listed the categories. Otherwise a later sample may append others.
    base
        The category whose coefficients are zero. None until a sample is read, unless the user gave it.
    """

    categories: tuple[Any, ...]
    is_declared: bool
    base: Any

    has_linear_outcome: ClassVar = False

    @classmethod
    def from_options(cls, categories: Any, base: Any) -> Self:
        """Return the family for the model's ``categories`` and ``base``."""
        if categories is None:
            return cls((), False, base)
        levels = [] if isinstance(categories, str) or not np.iterable(categories) else list(categories)
        levels = [level.item() if isinstance(level, np.generic) else level for level in levels]
        if len(set(levels)) < max(len(levels), 2):
            raise GMEError(f"categories must list two or more different values, not {categories!r}.")
        return cls(tuple(levels), True, base)

    @property
    def other_categories(self) -> list[Any]:
        """The categories besides the base, in the order of their blocks of coefficients."""
        return [category for category in self.categories if category != self.base]

    @property
    def codes(self) -> Array:
        """For each of ``categories``, 0 if it is the base, and otherwise the number of its block."""
        indices = np.arange(len(self.categories))
        base_index = self.categories.index(self.base)
        return np.where(indices == base_index, 0, indices + (indices < base_index))

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, Sample]:
        dataset = read_dataset(source, designs, missing=missing, extras=row_options, categorical=["main"])
        arrays = read_sample_arrays(dataset)
        block = dataset.blocks["main"]
        family = self._add_categories(block.design, len(block.exog))
        level_indices = [family.categories.index(level) for level in block.design.outcome_levels or ()]
        arrays["endog"] = family.codes[level_indices].astype(float)[arrays["endog"].astype(np.intp)]
        return family, dataset, Sample(**arrays)

    def _add_categories(self, design: Design, row_count: int) -> Self:
        """Return the family with the categories and base for the outcome of ``design``, or raise."""
        levels = tuple(design.outcome_levels or ())
        categories = self.categories if self.is_declared else levels
        if self.is_declared:
            validate_names(f"category of {design.outcome!r}:", levels, categories)
        if len(categories) == 1:
            raise GMEError(
                f"The outcome {design.outcome!r} has the one category {levels[0]!r}, so there is no choice "
                "to model. If others may come in later samples, list them all in categories."
            )
        has_fractions = not self.is_declared and any(isinstance(level, float) for level in levels)
        if len(categories) > MAX_CATEGORIES or (has_fractions and len(levels) > max(row_count / 2, 2)):
            raise GMEError(
                f"The outcome {design.outcome!r} has {len(categories):,} values in {row_count:,} rows. For a "
                f"quantity, use GME. Categories are limited to {MAX_CATEGORIES}, and fractions must be "
                "listed in categories."
            )
        validate_column_count(
            (len(categories) - 1) * len(design.names), "coefficients of a choice model", row_count
        )
        base_index = 0
        if self.base is not None:
            validate_names("base category", [self.base], categories)
            base_index = categories.index(self.base)
        return replace(self, categories=categories, base=categories[base_index])

    def _name_params(self, column_names: Sequence[str]) -> list[str]:
        """Return the names of these columns' coefficients, for one category after another."""
        if len(self.categories) == 2:
            return list(column_names)
        return [f"{name}[{category}]" for category in self.other_categories for name in column_names]

    def build_layout(self, designs: Designs) -> ParamLayout:
        layout = super().build_layout(designs)
        roles = np.tile(layout.roles, len(self.categories) - 1)
        return replace(layout, names=self._name_params(layout.names), roles=roles)

    def list_terms(self, designs: Designs) -> dict[str, Term]:
        return {
            name: replace(term, param_names=self._name_params(term.param_names))
            for name, term in super().list_terms(designs).items()
        }

    def inherit(self, previous: Self) -> Self:
        if self.base not in (None, previous.base) or (
            self.is_declared and self.categories != previous.categories
        ):
            raise GMEError(
                f"The earlier fit has base={previous.base!r} and categories={list(previous.categories)!r}, "
                "which this model inherits. Omit base and categories."
            )
        return previous

    def rename_params(self, previous_names: Sequence[str], designs: Designs) -> Sequence[str]:
        """A binary model's coefficients take their category's name once a third category occurs."""
        column_names = designs["main"].names
        was_binary = previous_names[0] == column_names[0]
        return self._name_params(column_names)[: len(previous_names)] if was_binary else previous_names
