"""The factors of ``absorb=``: how a family reads them, and the levels that the samples so far have had."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.family import Designs, Family, ParamLayout, Term, list_slope_names
from gmeest.data.dataset import Dataset, Source
from gmeest.data.design import Block
from gmeest.data.levels import validate_label_types
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError
from gmeest.estimation.demeaning import find_absorbed_columns
from gmeest.estimation.problem import Problem


def read_factors(absorb: Any, rows: RowSelection) -> dict[str, Any]:
    """Return each factor by name: the name of a column or an interaction, or labels for ``rows``.

    A list of strings names factors, unless it has an entry for each row and is not a set of columns.
    """
    if isinstance(absorb, pd.DataFrame | Mapping):
        return {str(name): values for name, values in absorb.items()}
    if isinstance(absorb, np.ndarray) and absorb.ndim == 2:
        return {f"effect {number}": column for number, column in enumerate(absorb.T, 1)}
    if not isinstance(absorb, list | tuple):
        absorb = [absorb]
    elif absorb and all(map(pd.api.types.is_scalar, absorb)) and not rows.is_column_list(absorb):
        absorb = [pd.Index(absorb).to_numpy()]  # NumPy would convert a NaN among strings to "nan"
    factors = {}
    for number, item in enumerate(absorb, 1):
        name = item if isinstance(item, str) else getattr(item, "name", None)
        factors[str(name or f"effect {number}")] = item
    if len(factors) < len(absorb) or not factors:
        raise GMEError(
            "absorb must list one or more different factors, or have a label for each of the "
            f"{rows.size:,} rows; got {len(absorb):,} entries, {len(factors):,} of them distinct."
        )
    return factors


@dataclass(frozen=True)
class AbsorbedFactors:
    """Levels are numbered in the order of their first appearance."""

    levels: dict[str, pd.Index]
    columns: dict[str, str]  # of the factors that were given by name

    @classmethod
    def from_factors(cls, factors: Mapping[str, Any]) -> Self:
        """Return the factors of `read_factors`, before any rows are read."""
        return cls({}, {name: value for name, value in factors.items() if isinstance(value, str)})

    def validate_regressors(self, problem: Problem, names: list[str]) -> None:
        """Raise if the effects span one of the regressors ``names``."""
        for index in find_absorbed_columns(problem):
            raise GMEError(
                f"{names[index]!r} does not vary within the levels of {' and '.join(self.levels)}, so the "
                "effects absorb it. Leave it out."
            )

    def factorize(self, labels: Mapping[str, pd.Index]) -> tuple["AbsorbedFactors", Array]:
        """Return the factors with any new levels in ``labels``, and a column of codes for each."""
        if self.levels and list(labels) != list(self.levels):
            raise GMEError(
                f"The model absorbs {list(self.levels)}, so these rows need absorb= with the same factors."
            )
        all_levels = {}
        all_codes = []
        for name, values in labels.items():
            codes, levels = pd.factorize(values)
            levels = pd.Index(np.asarray(levels), tupleize_cols=False)
            if name in self.levels:
                merged = self.levels[name].append(levels[~levels.isin(self.levels[name])])
                if merged.dtype == object:
                    is_interaction = all(isinstance(level, tuple) for level in merged)
                    for part in map(set, zip(*merged, strict=False)) if is_interaction else [merged]:
                        validate_label_types(part, name)
                codes = merged.get_indexer(levels)[codes]
                levels = merged
            all_levels[name] = levels
            all_codes.append(codes)
        return AbsorbedFactors(all_levels, self.columns), np.array(all_codes).T


@dataclass(frozen=True, eq=False, kw_only=True)
class AbsorbingFamily(Family):
    """A family that takes ``absorb``. The effects include the intercept, which is then no coefficient."""

    absorbed: AbsorbedFactors | None = None

    @property
    def absorbed_levels(self) -> dict[str, pd.Index]:
        """The levels of each factor."""
        return {} if self.absorbed is None else self.absorbed.levels

    def select_factors(self, absorb: Any, source: Source) -> Mapping[str, Any] | None:
        """Return the ``factors`` of `read_dataset` for a sample whose row option is ``absorb``."""
        if self.absorbed is not None:
            return self.absorbed.columns if absorb is None else read_factors(absorb, source.rows)
        if absorb is not None:
            raise GMEError("The first sample absorbed no effects, so this one cannot.")
        return None

    def read_levels(self, dataset: Dataset, *other_masks: Array) -> tuple[Self, dict[str, Any]]:
        """Return the family with any new levels, and the fields of a `FactorSample` that they change.

        ``other_masks`` are `get_rounded_mask` of any further regressors that the sample has.
        """
        assert self.absorbed is not None
        absorbed, levels = self.absorbed.factorize(dataset.factors)
        block = dataset.blocks["main"]
        is_slope = ~block.design.intercept_mask
        is_rounded = np.concatenate([get_rounded_mask(block)[is_slope], *other_masks])
        return replace(self, absorbed=absorbed), {
            "exog": block.exog.compress(is_slope, axis=1)[None],
            "levels": levels[None],
            "is_rounded": is_rounded if is_rounded.any() else None,
        }

    def build_layout(self, designs: Designs) -> ParamLayout:
        layout = super().build_layout(designs)
        if self.absorbed is None:
            return layout
        design = designs["main"]
        if design.intercept_mask.all():
            raise GMEError("With absorb, the model needs a regressor besides the intercept.")
        return replace(layout, names=list_slope_names(design), roles=layout.roles[~design.intercept_mask])

    def list_terms(self, designs: Designs) -> dict[str, Term]:
        names = set(self.build_layout(designs).names)
        return {
            name: term
            for name, term in super().list_terms(designs).items()
            if names.issuperset(term.param_names)
        }

    def inherit(self, previous: Self) -> Self:
        if (self.absorbed is None) != (previous.absorbed is None):
            raise GMEError(
                "A model that builds on an earlier fit needs absorb if, and only if, that fit had it."
            )
        if self.absorbed is None or previous.absorbed is None:
            return self
        return replace(self, absorbed=replace(self.absorbed, levels=previous.absorbed.levels))


def get_rounded_mask(block: Block) -> Array:
    """Return which columns of ``block`` have the rounding error of float32."""
    return np.zeros(block.exog.shape[1], dtype=bool) if block.is_rounded is None else block.is_rounded
