"""Estimates derived from a fit, such as treatment effects and marginal effects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gmeest._jit import Array
from gmeest.base.coefficient_results import CoefficientResults
from gmeest.inference.covariance import Covariance
from gmeest.inference.uncertainty import Uncertainty
from gmeest.report.summary import Summary


class ModelNames(NamedTuple):
    """The attributes of ``results.model`` that table tools such as statsmodels' ``summary_col`` read."""

    endog_names: str
    exog_names: list[str]


def derive_uncertainty(uncertainty: Uncertainty, factor: Array) -> Uncertainty:
    """Return the covariance F F' of derived estimates, with the reference distribution of ``uncertainty``."""
    if factor.shape[1] > len(factor):  # a wide factor can have a column for each row of the data
        factor = np.asarray(np.linalg.qr(factor.T, mode="r")).T
    return replace(
        uncertainty,
        covariance=Covariance(factor),
        draws=None,
        sampling_errors=None,
        moments=(),
        previous_draws=(),
    )


class DerivedEstimates(CoefficientResults):
    """Estimates derived from a fit, with ``params``, ``bse``, ``conf_int``, tests and a summary.

    Attributes
    ----------
    nobs : int
    """

    saved_kind = "estimates"

    def __init__(
        self,
        names: Sequence[str],
        params: Array,
        uncertainty: Uncertainty,
        *,
        title: str,
        nobs: int,
        notes: Sequence[str],
        bounds: tuple[float, float] | None = None,
    ) -> None:
        super().__init__(names, params, uncertainty)
        self._title = title
        self._notes = list(notes)
        self._bounds = bounds
        self.nobs = nobs

    def __repr__(self) -> str:
        return repr(self.summary())

    def _get_known_bounds(self) -> tuple[Any, Any]:
        return self._bounds or super()._get_known_bounds()

    @property
    def model(self) -> ModelNames:
        """The names that table tools print."""
        return ModelNames(self._title, self.params.index.tolist())

    def summary(self, alpha: float = 0.05) -> Summary:
        """Summarise the estimates with their tests and intervals.

        Parameters
        ----------
        alpha : float
            The intervals have the level 1 - ``alpha``.

        Returns
        -------
        Summary
        """
        left = [("Observations:", str(self.nobs))]
        right = [("Covariance:", self.cov_type)]
        if self.uncertainty.cluster_count:
            left.append(("Clusters:", str(self.uncertainty.cluster_count)))
        return Summary(self._title, left, right, [self.coefficient_table(alpha)], self._notes)

    def remove_data(self) -> None:
        """Do nothing, as these estimates hold no rows."""
