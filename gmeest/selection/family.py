"""How a selection model reads a sample, and how it names the coefficients of its two equations."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.base.family import Designs, Family, ParamLayout, Term, read_sample_arrays
from gmeest.base.limits import validate_column_count
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.data.frames import is_table
from gmeest.errors import GMEError
from gmeest.selection.equations import SelectionSample
from gmeest.supports.specification import SupportSpec

CONTROL_FUNCTION = "control_function"
LATENT = "latent"
LIKELIHOOD = "likelihood"
MILLS_NAME = "mills"
# For each estimator, the coefficients of the errors' distribution, which follow the outcome's regressors.
ERROR_PARAM_NAMES = {CONTROL_FUNCTION: [MILLS_NAME], LIKELIHOOD: ["atanh_rho", "log_sigma"], LATENT: []}
SELECTION_PREFIX = "select_"


@dataclass(frozen=True, eq=False)
class SelectionFamily(Family):
    """The blocks "main" and "selection" hold the outcome equation and the selection equation.

    Attributes
    ----------
    estimator_name : str
        A key of `ERROR_PARAM_NAMES`.
    has_common_support : tuple of bool
        For each equation, whether one support was given for all its coefficients. New levels then take it.
    """

    estimator_name: str
    has_common_support: tuple[bool, bool] = (False, False)

    @property
    def corrects_selection(self) -> bool:
        """Whether the equations' errors may be correlated, as under every estimator but the latent one."""
        return self.estimator_name != LATENT

    @property
    def error_param_names(self) -> list[str]:
        """The names of the coefficients between the outcome's and the selection equation's."""
        return ERROR_PARAM_NAMES[self.estimator_name]

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, SelectionSample]:
        dataset = read_dataset(
            source, designs, missing=missing, extras=row_options, selection=("main", "selection")
        )
        block = dataset.blocks["selection"]
        assert block.endog is not None
        sample = SelectionSample(
            **read_sample_arrays(dataset), selected=block.endog[None], selection_exog=block.exog[None]
        )
        return self, dataset, sample

    def build_layout(self, designs: Designs) -> ParamLayout:
        outcome = designs["main"]
        selection = designs["selection"]
        other_names = self.error_param_names + _add_prefix(selection.names)
        validate_column_count(len(outcome.names) + len(other_names), "coefficients of a selection model")
        for name in set(outcome.names).intersection(other_names):
            raise GMEError(
                f"The outcome's regressor {name!r} has the name of another coefficient. Rename it."
            )
        error_roles = np.zeros(len(self.error_param_names), dtype=outcome.column_roles.dtype)
        roles = np.concatenate([outcome.column_roles, error_roles, selection.column_roles])
        return ParamLayout([*outcome.names, *other_names], roles, str(outcome.outcome))

    def list_terms(self, designs: Designs) -> dict[str, Term]:
        selection = designs["selection"]
        terms = super().list_terms(designs) | {name: Term([name]) for name in self.error_param_names}
        for term, names in selection.term_columns.items():
            terms[SELECTION_PREFIX + term] = Term(_add_prefix(names), selection, term)
        return terms

    def read_source(self, data: Any, designs: Designs) -> Source:
        if isinstance(data, tuple | list) and len(data) in (3, 4):
            return read_selection_source(*data)
        if designs["main"].formula is None and not is_table(data):
            raise GMEError(
                "A model made from arrays takes new data as (endog, exog, selection), or as a DataFrame."
            )
        return Source.from_table(data)

    def inherit(self, previous: Self) -> Self:
        if self.estimator_name != previous.estimator_name:
            raise GMEError(
                f"The earlier results were fitted with estimator={previous.estimator_name!r}, not "
                f"{self.estimator_name!r}."
            )
        return previous

    def extend_spec(
        self, spec: SupportSpec, previous_indices: Array, param_count: int, designs: Designs
    ) -> SupportSpec:
        """A new level takes the support that was given for all the coefficients of its own equation."""
        if len(previous_indices) == param_count:
            return spec
        boundary = param_count - len(designs["selection"].names)
        equation_ranges = ((0, boundary), (boundary, param_count))
        specs = []
        for (start, stop), is_common in zip(equation_ranges, self.has_common_support, strict=True):
            is_in_equation = (start <= previous_indices) & (previous_indices < stop)
            equation_spec = replace(spec.select(is_in_equation), is_common=is_common)
            specs.append(
                equation_spec.add_coefficients(previous_indices[is_in_equation] - start, stop - start)
            )
        return specs[0].concatenate(specs[1])


def read_selection_source(endog: Any, exog: Any, selection: Any, selection_exog: Any = None) -> Source:
    """Return the source for the model's first four arguments. ``from_formula`` passes one as the first."""
    if isinstance(endog, Source):
        if selection_exog is not None:
            raise GMEError("selection_exog is for arrays. A formula for selection gives its own regressors.")
        return endog
    if isinstance(selection, str):
        raise GMEError("A formula for selection needs SampleSelectionGME.from_formula.")
    if selection_exog is None:
        selection, selection_exog = _split_selection(selection)
    for name, value in (("endog", endog), ("exog", exog), ("selection", selection_exog)):
        if value is None:
            raise GMEError(f"{name} is needed. Give endog, exog, the selection indicator and its regressors.")
    return Source.from_arrays({"main": (endog, exog), "selection": (selection, selection_exog)})


def _split_selection(selection: Any) -> tuple[Any, Any]:
    """Return the indicator, or None, and the regressors in a ``selection`` without ``selection_exog``."""
    if isinstance(selection, tuple | list) and len(selection) == 2:
        # A list of two one-dimensional entries is a matrix of two rows.
        min_ndim = 2 if isinstance(selection, list) else 1
        if np.ndim(selection[1]) >= min_ndim:
            return selection[0], selection[1]
    if np.ndim(selection) == 1 and np.isin(selection, (0, 1)).all():
        raise GMEError(
            "selection looks like the indicator alone. Give its regressors too, as selection_exog."
        )
    return None, selection


def _add_prefix(names: list[str]) -> list[str]:
    return [SELECTION_PREFIX + name for name in names]
