"""How IVGME reads a sample, and decides which columns are endogenous regressors and excluded instruments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar, Self

import numpy as np

from gmeest.base.absorbed import AbsorbingFamily, get_rounded_mask
from gmeest.base.family import WEIGHT_OPTIONS, Designs, get_designs, read_sample_arrays
from gmeest.base.limits import validate_column_count
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.errors import GMEError, validate_names
from gmeest.instruments.formula import validate_exogenous_terms
from gmeest.instruments.fuller import IVSample
from gmeest.instruments.panel import IVPanelSample

# The time for intervals that allow for weak instruments grows steeply with this number.
MAX_ENDOGENOUS = 15
# Two columns are compared in full only if they agree in this many leading rows.
_SCREENING_ROW_COUNT = 20


@dataclass(frozen=True, slots=True)
class IVSource(Source):
    """The first sample's source, with the user's ``formula``, or with the ``endogenous`` of arrays."""

    formula: str | None = None
    endogenous: Any = None


@dataclass(frozen=True, eq=False)
class ArrayRoles:
    """For a model from arrays: its exogenous regressors, and the instruments that only repeat a regressor."""

    exogenous_names: list[str]
    repeated_instrument_names: list[str]


@dataclass(frozen=True, eq=False)
class IVFamily(AbsorbingFamily):
    """It reads the blocks "main" and "instruments". The first sample sets ``formula`` or ``array_roles``."""

    formula: str | None = None
    array_roles: ArrayRoles | None = None

    row_options: ClassVar = (*WEIGHT_OPTIONS, "absorb")

    def read_source(self, data: Any, designs: Designs) -> Source:
        if not isinstance(data, tuple | list):
            return super().read_source(data, designs)
        return read_instrument_arrays(data)

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, IVSample]:
        extras = dict(row_options)
        factors = self.select_factors(extras.pop("absorb", None), source)
        dataset = read_dataset(source, designs, missing=missing, extras=extras, factors=factors)
        arrays = read_sample_arrays(dataset)
        current_designs = get_designs(dataset)
        regressor_names = current_designs["main"].names
        instrument_names = current_designs["instruments"].names
        validate_column_count(len(regressor_names), "coefficients of IVGME")
        validate_column_count(len(instrument_names), "instruments of IVGME")
        family = self
        if isinstance(source, IVSource) and source.formula is not None:
            family = replace(self, formula=source.formula)
            validate_exogenous_terms(current_designs["main"], current_designs["instruments"])
        elif isinstance(source, IVSource):
            family = replace(self, array_roles=_find_array_roles(dataset, source.endogenous))
        endogenous_names = family.list_endogenous_names(current_designs)
        excluded_names = family.list_excluded_names(current_designs)
        _validate_endogenous_count(endogenous_names)
        # A later sample is identified together with the earlier rows, which the estimator checks.
        if designs is None and len(excluded_names) < len(endogenous_names):
            raise GMEError(
                f"The model has {len(endogenous_names)} endogenous regressors "
                f"({', '.join(endogenous_names)}) and {len(excluded_names)} excluded instruments. It needs "
                "at least as many instruments."
            )
        instruments = dataset.blocks["instruments"]
        is_excluded = np.isin(instrument_names, excluded_names)
        arrays["instruments"] = instruments.exog.compress(is_excluded, axis=1)[None]
        is_endogenous = np.isin(regressor_names, endogenous_names)
        if self.absorbed is None:
            return family, dataset, IVSample(**arrays, is_endogenous=is_endogenous)
        family, factor_arrays = family.read_levels(dataset, get_rounded_mask(instruments)[is_excluded])
        is_endogenous = is_endogenous[~current_designs["main"].intercept_mask]
        return family, dataset, IVPanelSample(**arrays | factor_arrays, is_endogenous=is_endogenous)

    def list_endogenous_names(self, designs: Designs) -> list[str]:
        """Return the regressors that are instrumented."""
        design = designs["main"]
        if self.array_roles is None:
            exogenous_names = {*compress(design.names, design.intercept_mask), *designs["instruments"].names}
        else:
            exogenous_names = set(self.array_roles.exogenous_names)
        return [name for name in design.names if name not in exogenous_names]

    def list_excluded_names(self, designs: Designs) -> list[str]:
        """Return the instruments that are not regressors."""
        roles = self.array_roles
        included_names = set(designs["main"].names if roles is None else roles.repeated_instrument_names)
        return [name for name in designs["instruments"].names if name not in included_names]


def read_instrument_arrays(arrays: Any, source_class: type[Source] = Source) -> Any:
    """Return a ``source_class`` for the arrays ``(endog, exog, instruments)``."""
    if len(arrays) != 3 or arrays[2] is None:
        raise GMEError("IVGME takes arrays as (endog, exog, instruments).")
    endog, exog, instruments = arrays
    return source_class.from_arrays({"main": (endog, exog), "instruments": (None, instruments)})


def _validate_endogenous_count(endogenous_names: list[str]) -> None:
    if not endogenous_names:
        raise GMEError("No regressor is endogenous: each is also an instrument. Use GME.")
    if len(endogenous_names) > MAX_ENDOGENOUS:
        raise GMEError(
            f"IVGME is limited to {MAX_ENDOGENOUS} endogenous regressors; got {len(endogenous_names):,}. "
            "Check that the exogenous ones are among the instruments."
        )


def _find_array_roles(dataset: Dataset, endogenous: Any) -> ArrayRoles:
    """Match regressors with instruments by their values. ``endogenous`` is the user's option."""
    regressors = dataset.blocks["main"]
    instruments = dataset.blocks["instruments"]
    names = regressors.design.names
    leading_rows = slice(_SCREENING_ROW_COUNT)
    is_equal = (regressors.exog[leading_rows, :, None] == instruments.exog[leading_rows, None]).all(axis=0)
    for regressor_index, instrument_index in np.argwhere(is_equal):
        is_equal[regressor_index, instrument_index] = np.array_equal(
            regressors.exog[:, regressor_index], instruments.exog[:, instrument_index]
        )
    is_instrument = is_equal.any(axis=1)
    if endogenous is None:
        is_exogenous = is_instrument | (regressors.exog == regressors.exog[0]).all(axis=0)
    else:
        keys = [endogenous] if np.ndim(endogenous) == 0 else list(endogenous)
        validate_names("regressor in endogenous:", keys, [*names, *range(len(names))])
        is_exogenous = ~np.isin(names, [key if isinstance(key, str) else names[key] for key in keys])
        is_conflicting = is_instrument & ~is_exogenous
        if is_conflicting.any():
            name = names[is_conflicting.argmax()]
            raise GMEError(f"{name!r} is endogenous, so it cannot also be an instrument.")
    return ArrayRoles(
        list(compress(names, is_exogenous)), list(compress(instruments.design.names, is_equal.any(axis=0)))
    )
