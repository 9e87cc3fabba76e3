"""One equation of a fitted system."""

from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from gmeest._jit import Array
from gmeest.base.coefficient_results import CoefficientResults
from gmeest.base.model import ModelData
from gmeest.entropy.linalg import scatter_columns
from gmeest.errors import GMEError
from gmeest.inference.covariance import Covariance
from gmeest.inference.uncertainty import Uncertainty
from gmeest.report import estimates
from gmeest.report.summary import Summary


@dataclass(frozen=True)
class EquationModel:
    """The attributes of a model that statsmodels' tables read."""

    data: ModelData
    outcome: str

    @property
    def endog_names(self) -> str:
        return self.data.ynames

    @property
    def exog_names(self) -> list[str]:
        return self.data.xnames


class EquationResults(CoefficientResults):
    """One equation of a fitted system, with the system's estimates and covariance.

    It has their tests and intervals, and ``nobs``, ``df_resid`` and ``rsquared``.
    """

    def __init__(
        self,
        model: EquationModel,
        params: Array,
        uncertainty: Uncertainty,
        *,
        nobs: float,
        df_resid: float,
        rsquared: float,
    ) -> None:
        super().__init__(model.exog_names, params, uncertainty)
        self.model = model
        self.nobs = nobs
        self.df_resid = df_resid
        self.rsquared = rsquared

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the equation's table of estimates.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``.

        Returns
        -------
        Summary
        """
        left = [
            ("Dep. Variable:", self.model.outcome),
            ("No. Observations:", estimates.format_count(self.nobs)),
        ]
        right = [("R-squared:", f"{self.rsquared:.3f}"), ("Covariance Type:", self.cov_type)]
        notes = [estimates.format_covariance_note(self.uncertainty)]
        return Summary(
            f"Equation {self.model.endog_names}", left, right, [self.coefficient_table(alpha)], notes
        )

    def to_state(self) -> NoReturn:
        """Raise `GMEError`, since only a whole system is saved."""
        raise GMEError("An equation is saved with its system. Save the system's results.")

    def __repr__(self) -> str:
        return f"<Results of the equation {self.model.endog_names!r}; see summary()>"


def select_covariance(covariance: Covariance, indices: Array) -> Covariance:
    """Return the covariance of the coefficients at ``indices``."""
    if covariance.identified_basis is None:
        return Covariance(covariance.factor[indices])
    # Some rows of an orthonormal basis are not orthonormal, so the null space's part joins the factor.
    selection = scatter_columns(np.eye(len(indices)), indices, len(covariance.factor))
    return Covariance(covariance.transform_factor(selection))


def select_uncertainty(uncertainty: Uncertainty, indices: Array) -> Uncertainty:
    """Return the uncertainty of the coefficients at ``indices``."""
    draws = uncertainty.draws
    sampling_errors = uncertainty.sampling_errors
    return replace(
        uncertainty,
        covariance=select_covariance(uncertainty.covariance, indices),
        draws=draws and replace(draws, values=draws.values[:, indices]),
        sampling_errors=None if sampling_errors is None else sampling_errors[indices],
    )
