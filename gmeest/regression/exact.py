"""The results of GME and GCE with ``error_support=0``."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gmeest.base.fit_results import SummaryFields
from gmeest.base.influence import Influence
from gmeest.base.support_results import SupportResults
from gmeest.errors import GMEError
from gmeest.regression.results import ErrorDiagnostics, GMEResults


class ExactResults(GMEResults):
    """A fit whose rows hold exactly. Each row is among its restrictions, under its position in the data."""

    saved_kind = "exact"

    def _compute_diagnostics(self) -> ErrorDiagnostics:
        return replace(
            super()._compute_diagnostics(), scale=0.0, error_points=np.zeros((1, 1)), cv_table=None
        )

    @property
    def error_support(self) -> float:
        """Zero."""
        return 0.0

    @property
    def noise_entropy(self) -> float:
        """NaN, as the fit has no errors."""
        return float("nan")

    def contributions(self, n_jobs: int | None = None, progress: bool = True) -> pd.DataFrame:
        return super().contributions(n_jobs, progress).query("kind == 'restriction'")

    def get_influence(self, n_jobs: int | None = None, progress: bool = True) -> Influence:
        raise GMEError("With error_support=0 the rows have no residuals to measure. Use contributions().")

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = SupportResults._list_summary_fields(self)
        return [("Model:", type(self.model).__name__), *left], [("Error support:", "0, exact"), *right]
