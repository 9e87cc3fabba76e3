"""How a nonlinear model reads a sample: one block of columns, and a block for each further outcome."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from gmeest.base.family import Designs, Family, ParamLayout, Term
from gmeest.base.options import read_weights
from gmeest.data.arrays import to_row_data
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.errors import GMEError
from gmeest.estimation.sample import Sample
from gmeest.nonlinear.formula import CATEGORY_ADVICE, get_block_name
from gmeest.nonlinear.function import FormulaFunction, MeanFunction


@dataclass(frozen=True, eq=False)
class NonlinearFamily(Family):
    """``function`` is also the estimator's. A sample's ``endog`` has a third axis only in a system."""

    function: MeanFunction

    has_linear_outcome: ClassVar = False
    defining_options: ClassVar = ("support", "error_support", "prior", "prior_mean", "prior_sd")

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, Sample]:
        dataset = read_dataset(source, designs, missing=missing, extras=row_options)
        main = dataset.blocks["main"]
        if isinstance(self.function, FormulaFunction):
            for term, names in main.design.term_columns.items():
                if names != [term]:
                    raise GMEError(f"{term!r} must be one numeric column. {CATEGORY_ADVICE}")
        row_count = len(main.exog)
        outcomes = [
            np.zeros(row_count) if block.endog is None else block.endog for block in dataset.blocks.values()
        ]
        if len(outcomes) != len(self.function.equation_names):
            raise GMEError(f"endog must have the outcomes {self.function.equation_names}.")
        frequencies, weights = read_weights(
            dataset.extras.get("freq_weights"), dataset.extras.get("weights"), row_count
        )
        sample = Sample(
            endog=(outcomes[0] if len(outcomes) == 1 else np.column_stack(outcomes))[None],
            exog=main.exog[None],
            frequencies=frequencies[None],
            weights=None if weights is None else weights[None],
        )
        return self, dataset, sample

    def build_layout(self, designs: Designs) -> ParamLayout:
        names = self.function.param_names
        return ParamLayout(names, np.zeros(len(names), dtype=int), ", ".join(self.function.equation_names))

    def list_terms(self, designs: Designs) -> dict[str, Term]:
        return {name: Term([name]) for name in self.function.param_names}

    def read_source(self, data: Any, designs: Designs) -> Source:
        if isinstance(data, tuple | list) and len(data) == 2:
            return build_array_source(*data)
        return super().read_source(data, designs)

    def inherit(self, previous: Self) -> Self:
        for attribute in ("param_names", "equation_names", "expressions"):
            if getattr(self.function, attribute, None) != getattr(previous.function, attribute, None):
                raise GMEError(
                    "The earlier fit has other equations or parameters than this model. To carry some "
                    "estimates over, pass them as prior_mean and prior_sd."
                )
        return self


def split_outcomes(endog: Any) -> dict[str, Any]:
    """Return each column of ``endog`` by its name."""
    if endog is None:
        raise GMEError("endog is needed. For equations of the form 0 = function(params, exog), pass zeros.")
    endog = to_row_data(endog, "endog")
    if endog.ndim == 1:
        name = getattr(endog, "name", None)
        return {"y" if name is None else str(name): endog}
    if isinstance(endog, pd.DataFrame):
        outcomes = {str(name): column for name, column in endog.items()}
    else:
        outcomes = {f"y{index + 1}": endog[:, index] for index in range(endog.shape[1])}
    if not 0 < len(outcomes) == endog.shape[1]:
        raise GMEError("endog must have at least one column, and its columns must have different names.")
    return outcomes


def build_array_source(endog: Any, exog: Any) -> Source:
    """Return the source of a model with a Python function. A further outcome is its block's only column."""
    outcomes = split_outcomes(endog).values()
    return Source.from_arrays(
        {
            get_block_name(index): (outcome, outcome if index else exog)
            for index, outcome in enumerate(outcomes)
        }
    )
