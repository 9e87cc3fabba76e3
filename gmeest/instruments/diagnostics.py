"""The first stage and the reduced form of a fit, under its covariance."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.linalg import compute_pseudo_inverse
from gmeest.estimation.estimate import Optimum
from gmeest.instruments.fuller import get_criterion
from gmeest.instruments.weak import ReducedForm


@dataclass(frozen=True, eq=False, kw_only=True)
class IVDiagnostics:
    """The regressions of `FullerCriterion.reduced_form_outcomes` on orthonormal excluded instruments.

    Attributes
    ----------
    coefficients : ndarray, (excluded_rank, endogenous_count + 1)
    error_products : ndarray, (endogenous_count + 1, endogenous_count + 1)
        The cross products of the regressions' residuals.
    df : float
        The residuals' degrees of freedom.
    overid_count : int
        The rank of the excluded instruments less that of the endogenous regressors.
    origin, units : ndarray, (endogenous_count,)
        The reduced form measures a coefficient as (beta - origin) / units. The origin is Fuller's estimate.
    kappa : float
    is_pooled : bool
        Whether all rows of a chain have their full weight.
    """

    coefficients: Array
    error_products: Array
    df: float
    overid_count: int
    origin: Array
    units: Array
    kappa: float
    is_pooled: bool

    @classmethod
    def from_optimum(cls, optimum: Optimum) -> Self:
        """Return the diagnostics of a batch of one."""
        criterion = get_criterion(optimum)
        factor = criterion.data_factor[0]
        errors = factor @ criterion.reduced_form_errors
        norms = criterion.reduced_form_norms
        return cls(
            coefficients=(factor @ criterion.excluded_basis).T @ (factor @ criterion.reduced_form_outcomes),
            error_products=errors.T @ errors,
            df=float(criterion.first_stage_df[0]),
            overid_count=int(criterion.excluded_rank[0] - criterion.endogenous_rank[0]),
            origin=-criterion.residual[0, np.flatnonzero(criterion.is_endogenous), 0],
            units=norms[-1] / norms[:-1],
            kappa=float(criterion.kappa[0]),
            is_pooled=optimum.problem.is_pooled,
        )


@dataclass(frozen=True, eq=False)
class InstrumentTests:
    """The statistics of the instruments. ``moments`` is `Uncertainty.moments`, and empty unless robust."""

    diagnostics: IVDiagnostics
    moments: tuple[Array, ...]
    use_t: bool

    @property
    def is_robust(self) -> bool:
        """Whether the reduced form has a robust covariance."""
        return bool(self.moments)

    @property
    def is_testable(self) -> bool:
        """False if the covariance is singular, as there are no more clusters than excluded instruments."""
        return not self.is_robust or len(self.moments[0]) - 1 > len(self.diagnostics.coefficients)

    @cached_property
    def reduced_form(self) -> ReducedForm:
        """The reduced form with its covariance."""
        diagnostics = self.diagnostics
        if not self.is_robust:
            return ReducedForm.from_error_covariance(
                diagnostics.coefficients,
                diagnostics.error_products / diagnostics.df,
                diagnostics.overid_count,
                diagnostics.df if self.use_t else np.inf,
            )
        coefficients = self.moments[0][0].reshape(diagnostics.coefficients.shape[::-1]).T
        form, *jackknife_forms = (
            ReducedForm.from_covariance_factor(coefficients, moments[1:], diagnostics.overid_count)
            for moments in self.moments[::2]
        )
        return replace(form, jackknife_forms=tuple(jackknife_forms))

    @cached_property
    def first_stage(self) -> dict[str, Array]:
        """The columns of `IVResults.first_stage`."""
        diagnostics = self.diagnostics
        slopes = diagnostics.coefficients[:, :-1]
        error_products = diagnostics.error_products[:-1, :-1]
        df = diagnostics.df
        excluded_count, endogenous_count = slopes.shape
        fitted_products = slopes.T @ slopes
        explained_squares = np.diag(fitted_products)
        f_statistic = explained_squares / excluded_count / np.maximum(np.diag(error_products) / df, 1e-300)
        # Column j of the inverse is regressor j net of its two-stage regression on the others.
        slopes_inverse = compute_pseudo_inverse(slopes[None])[0]
        inverse = slopes_inverse @ slopes_inverse.T
        net_squares = np.diag(inverse)
        net_ssr = np.maximum(np.diag(inverse @ error_products @ inverse), 1e-300 + 1e-30 * net_squares**2)
        ols_variances = np.diag(np.linalg.pinv(fitted_products + error_products))
        columns = {
            "partial_rsquared": explained_squares,
            "shea_rsquared": ols_variances / np.maximum(net_squares, 1e-300),
            "F": f_statistic,
            "pvalue": special.fdtrc(excluded_count, df, f_statistic),
            "conditional_F": net_squares / (diagnostics.overid_count + 1) / (net_ssr / df),
        }
        if self.is_robust:
            variances = (self.moments[1][1:] ** 2).sum(axis=0).reshape(endogenous_count, excluded_count)
            columns["effective_F"] = explained_squares / np.maximum(variances.sum(axis=1), 1e-300)
        return columns

    @cached_property
    def strength(self) -> float:
        """The minimum conditional F, each times its regressor's ratio of the effective F to the classical."""
        columns = self.first_stage
        ratio = columns.get("effective_F", columns["F"]) / np.maximum(columns["F"], 1e-300)
        return float(np.min(columns["conditional_F"] * ratio))

    def test_coefficient(self, index: int, value: float) -> tuple[float, float]:
        """Return the likelihood ratio and its p value for the endogenous coefficient at ``index``."""
        if not self.is_testable:
            return 0.0, 1.0
        distance = np.array([value - self.diagnostics.origin[index]]) / self.diagnostics.units[index]
        ratios, pvalues = self.reduced_form.test_values(index, distance)
        return ratios[0], pvalues[0]

    def compute_confidence_set(self, index: int, alpha: float) -> Array:
        """Return the intervals that `test_coefficient` accepts, of shape (interval_count, 2)."""
        if not self.is_testable:
            return np.array([[-np.inf, np.inf]])
        diagnostics = self.diagnostics
        precision = max(self.first_stage["shea_rsquared"][index] * diagnostics.df, 1.0)
        intervals = self.reduced_form.compute_confidence_set(index, alpha, precision**-0.5)
        return diagnostics.origin[index] + diagnostics.units[index] * intervals
