"""How a generalized linear model reads a sample: with an offset, and an outcome within its family's range."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.base.family import WEIGHT_OPTIONS, Designs, Family, read_sample_arrays
from gmeest.base.limits import validate_column_count
from gmeest.data.dataset import Dataset, Source, read_dataset
from gmeest.errors import GMEError
from gmeest.generalized.distribution import Distribution
from gmeest.generalized.estimator import OffsetSample

OFFSET_OPTIONS = ("offset", "exposure")


@dataclass(frozen=True, eq=False)
class GeneralizedFamily(Family):
    """``distribution`` is also the estimator's."""

    distribution: Distribution

    row_options: ClassVar = (*WEIGHT_OPTIONS, *OFFSET_OPTIONS)
    array_options: ClassVar = row_options
    has_linear_outcome: ClassVar = False

    def read_sample(
        self, source: Source, designs: Designs | None, missing: str, row_options: Mapping[str, Any]
    ) -> tuple[Self, Dataset, OffsetSample]:
        dataset = read_dataset(source, designs, missing=missing, extras=row_options)
        arrays = read_sample_arrays(dataset)
        row_count, column_count = arrays["exog"].shape[1:]
        validate_column_count(column_count, "coefficients of a generalized linear model", row_count)
        self._validate_outcome(arrays["endog"][0], dataset)
        return (
            self,
            dataset,
            OffsetSample(**arrays, offset=self.compute_offset(dataset.extras, row_count)[None]),
        )

    def compute_offset(self, columns: Mapping[str, Array], row_count: int) -> Array:
        """Return the offset plus the logarithm of the exposure."""
        offset = np.zeros(row_count)
        for name in columns.keys() & OFFSET_OPTIONS:
            values = columns[name]
            if values.size not in (1, row_count) or np.isinf(values).any():
                raise GMEError(f"{name} must be one finite number for each of the {row_count} rows.")
            if name == "exposure" and self.distribution.link_name != "Log":
                raise GMEError(f"exposure needs the Log link; got {self.distribution.link_name}. Use offset.")
            if name == "exposure" and (values <= 0).any():
                raise GMEError(
                    f"exposure must be positive; got {np.nanmin(values):g}. Drop rows without exposure."
                )
            offset += (np.log(values) if name == "exposure" else values).ravel()
        return offset

    def _validate_outcome(self, endog: Array, dataset: Dataset) -> None:
        distribution = self.distribution
        lower, upper = distribution.mean_range
        is_outside = (endog > upper) | (endog < lower if distribution.allows_zero else endog <= lower)
        if is_outside.any():
            allowed = (
                "between 0 and 1"
                if upper == 1
                else "non-negative"
                if distribution.allows_zero
                else "positive"
            )
            index = is_outside.argmax()
            raise GMEError(
                f"The {distribution.family_name} family needs an outcome that is {allowed}, but "
                f"{dataset.blocks['main'].design.outcome!r} is {endog[index]:g} in row "
                f"{dataset.labels[index]}."
            )

    def inherit(self, previous: Self) -> Self:
        if repr(self.distribution) != repr(previous.distribution):
            raise GMEError(
                f"family must be that of the earlier fit: {previous.distribution.family_name} with "
                f"the {previous.distribution.link_name} link."
            )
        return self
