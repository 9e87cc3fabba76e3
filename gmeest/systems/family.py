"""How SystemGME reads a sample, with a block for each equation, and names its coefficients."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from gmeest.base.family import Designs, Family, ParamLayout, Term, get_designs, read_sample_arrays
from gmeest.base.limits import validate_column_count
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.data.frames import is_table
from gmeest.errors import GMEError
from gmeest.systems.layout import SystemLayout, SystemSample

MAX_EQUATIONS = 200
# A longer list of the equations' names is replaced by their count in the summary's header.
_MAX_OUTCOME_NAME_LENGTH = 24


@dataclass(frozen=True, eq=False)
class SystemFamily(Family):
    """A coefficient or term is named by its equation and its column, joined by an underscore."""

    has_linear_outcome: ClassVar = False

    def read_source(self, data: Any, designs: Designs) -> Source:
        if not _has_formulas(designs) and isinstance(data, Mapping) and data.keys() == designs.keys():
            return read_equation_arrays({name: data[name] for name in designs})
        return Source.from_table(data) if is_table(data) else read_equation_arrays(data)

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, SystemSample]:
        if designs is not None:
            names = list(source.pairs or source.formulas or designs)
            if names != list(designs):
                raise GMEError(
                    f"The earlier fit has the equations {list(designs)}, in that order; got {names}."
                )
        dataset = read_dataset(source, designs, missing=missing, extras=row_options)
        outcomes = []
        for name, block in dataset.blocks.items():
            if block.endog is None:
                raise GMEError(
                    f"The equation {name!r} needs an outcome: endog, or a left side in its formula."
                )
            outcomes.append(block.endog)
        layout = build_system_layout(get_designs(dataset))
        arrays = read_sample_arrays(dataset, next(iter(dataset.blocks)))
        arrays["endog"] = np.column_stack(outcomes)[None]
        arrays["exog"] = layout.collect_regressors([block.exog for block in dataset.blocks.values()])[None]
        return self, dataset, SystemSample(**arrays, layout=layout)

    def build_layout(self, designs: Designs) -> ParamLayout:
        names = [f"{equation}_{name}" for equation, design in designs.items() for name in design.names]
        validate_column_count(len(names), "coefficients of a system")
        for name, count in Counter(names).items():
            if count > 1:
                raise GMEError(f"Two coefficients would be named {name!r}. Rename an equation.")
        outcome_name = ", ".join(designs)
        if len(outcome_name) > _MAX_OUTCOME_NAME_LENGTH:
            outcome_name = f"{len(designs)} equations"
        roles = np.concatenate([design.column_roles for design in designs.values()])
        return ParamLayout(names, roles, outcome_name)

    def list_terms(self, designs: Designs) -> dict[str, Term]:
        return {
            f"{equation}_{term}": Term([f"{equation}_{name}" for name in names], design, term)
            for equation, design in designs.items()
            for term, names in design.term_columns.items()
        }


def _has_formulas(designs: Designs) -> bool:
    return next(iter(designs.values())).formula is not None


def build_system_layout(designs: Designs) -> SystemLayout:
    """Return the layout. Formulas share columns by name, but arrays may reuse a name."""
    return SystemLayout.from_names([design.names for design in designs.values()], _has_formulas(designs))


def read_equations(equations: Any, example: str) -> dict[str, Any]:
    """Return ``equations`` as a dict by name. ``example`` is shown in the error message."""
    if not isinstance(equations, Mapping) or not equations or not all(isinstance(n, str) for n in equations):
        raise GMEError(f"A system takes a dict with a name, as text, for each equation: {example}.")
    if len(equations) > MAX_EQUATIONS:
        raise GMEError(f"A system is limited to {MAX_EQUATIONS} equations; got {len(equations):,}.")
    return dict(equations)


def read_equation_arrays(equations: Any) -> Source:
    """Return the source for a dict with an ``(endog, exog)`` for each equation."""
    example = "{'a': (endog, exog), 'b': (endog, exog)}"
    pairs = read_equations(equations, example)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs.values()):
        raise GMEError(f"Each equation is a pair of arrays: {example}. For formulas, use from_formula.")
    return Source.from_arrays(pairs)
