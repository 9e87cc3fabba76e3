"""How the linear model reads a sample: with row-wise error supports, and with factors to absorb."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gmeest.base.absorbed import AbsorbingFamily
from gmeest.base.family import (
    WEIGHT_OPTIONS,
    Designs,
    read_sample_arrays,
)
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.errors import GMEError
from gmeest.estimation.linear_summaries import LinearSample
from gmeest.estimation.within import PanelSample
from gmeest.regression.error_support import RowWiseErrors


@dataclass(frozen=True, eq=False)
class LinearFamily(AbsorbingFamily):
    """The family of `GME` and `GCE`."""

    row_wise_errors: RowWiseErrors

    row_options: ClassVar = (*WEIGHT_OPTIONS, "error_support", "error_prior", "absorb")

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, LinearSample]:
        extras = {name: value for name, value in row_options.items() if value is not None}
        if extras.get("error_support") is None:
            extras |= self.row_wise_errors.column_requests
        elif self.row_wise_errors.common_support is not None:
            raise GMEError("update keeps the error support, unless it is row-wise. To change it, use GCE.")
        factors = self.select_factors(extras.pop("absorb", None), source)
        dataset = read_dataset(source, designs, missing=missing, extras=extras, factors=factors)
        arrays = read_sample_arrays(dataset) | self.row_wise_errors.read_arrays(dataset.extras)
        if self.absorbed is None:
            return self, dataset, LinearSample(**arrays)
        family, factor_arrays = self.read_levels(dataset)
        return family, dataset, PanelSample(**arrays | factor_arrays)
