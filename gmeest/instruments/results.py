"""The results of IVGME."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.stats.contrast import ContrastResults

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.base import hypotheses
from gmeest.base.block_results import BlockResults
from gmeest.base.chain_results import compute_rsquared
from gmeest.base.fit_results import SummaryFields
from gmeest.base.linear_results import LinearResults
from gmeest.base.options import validate_fraction
from gmeest.base.prediction import Prediction, build_prediction
from gmeest.errors import GMEError, GMEWarning, validate_names
from gmeest.instruments.diagnostics import InstrumentTests, IVDiagnostics
from gmeest.report.summary import Table, format_number

if TYPE_CHECKING:
    from gmeest.instruments.model import IVGME

# Below this first-stage F the instruments are called weak (Staiger and Stock).
_WEAK_F = 10.0
# From this one on, Wald intervals have their nominal coverage.
_STRONG_F = 50.0


@dataclass(frozen=True, eq=False)
class IVStatistics:
    """The weighted sums of squares of the residuals, and of the outcome about its mean."""

    ssr: float
    tss: float


@dataclass(frozen=True, eq=False)
class _ExogenousEstimates:
    """The exogenous coefficients at ``indices``, as `ReducedForm.compute_exogenous_pvalues` takes them."""

    indices: Array
    loadings: Array
    conditional_variances: Array


class IVResults(LinearResults[IVDiagnostics, IVStatistics], BlockResults[IVDiagnostics, IVStatistics]):
    """A fitted `IVGME` model. Its `predict` needs no instruments."""

    saved_kind = "instruments"
    model: "IVGME"
    _warning_category = GMEWarning

    def _compute_diagnostics(self) -> IVDiagnostics:
        return IVDiagnostics.from_optimum(self.get_solved_sample().estimate.optimum)

    def _compute_sample_statistics(self) -> IVStatistics:
        weights = self._sample.total_weights[0]
        endog = self._sample.endog[0]
        tss = float(weights @ (endog - np.average(endog, weights=weights)) ** 2)
        return IVStatistics(self._compute_ssr(self._params), tss)

    def _compute_chain_statistics(self) -> IVStatistics:
        moments = self._pool_cross_products()
        if moments is None:
            return IVStatistics(np.nan, np.nan)
        columns = moments.quadratic_loss.matrix[0]
        residuals = columns[:, -1] - columns[:, : len(self._params)] @ self._params
        return IVStatistics(
            float(residuals @ residuals), float(moments.total_weight[0] * moments.variance[0, -1])
        )

    @cached_property
    def _tests(self) -> InstrumentTests:
        return InstrumentTests(self._diagnostics, self.uncertainty.moments, self.use_t)

    @cached_property
    def _is_endogenous(self) -> Array:
        return np.isin(self._labels, self.model.endogenous_names)

    @property
    def first_stage(self) -> pd.DataFrame:
        """The strength of the excluded instruments, with a row for each endogenous regressor.

        ``partial_rsquared``, ``F`` and ``pvalue`` are of its own regression. ``shea_rsquared`` and Sanderson
        and Windmeijer's ``conditional_F`` allow for the other endogenous regressors. A robust covariance adds
        Montiel Olea and Pflueger's ``effective_F``.
        """
        return pd.DataFrame(self._tests.first_stage, index=self.model.endogenous_names, copy=True)

    @property
    def kappa(self) -> float:
        """The k of Fuller's k-class estimate."""
        return self._diagnostics.kappa

    def overid_test(self) -> ContrastResults:
        """Test the over-identifying restrictions.

        It is Basmann's F at the limited-information maximum, or under a robust covariance Hansen's J at the
        continuously updated estimate. Neither depends on supports, priors or constraints.

        Returns
        -------
        ContrastResults
        """
        diagnostics = self._diagnostics
        tests = self._tests
        if diagnostics.overid_count <= 0:
            raise GMEError(
                "The model is exactly identified, so it has no over-identifying restriction to test."
            )
        if not tests.is_testable:
            raise GMEError("This test needs more clusters than excluded instruments.")
        return hypotheses.build_joint_test(
            tests.reduced_form.min_statistic, diagnostics.overid_count, diagnostics.df, not tests.is_robust
        )

    def clr_test(self, name: str, value: float = 0.0) -> pd.Series:
        """Test an endogenous coefficient by the conditional likelihood ratio, valid under weak instruments.

        It uses the data alone, under the fit's covariance. `t_test` and `wald_test` are Wald tests.

        Parameters
        ----------
        name : str
        value : float

        Returns
        -------
        Series
            The ``statistic`` and its ``pvalue``.
        """
        statistic, pvalue = self._tests.test_coefficient(self._get_endogenous_index(name), value)
        return pd.Series({"statistic": statistic, "pvalue": pvalue})

    def conf_set(self, name: str, alpha: float = 0.05) -> list[tuple[float, float]]:
        """Return the values of an endogenous coefficient that `clr_test` accepts.

        Parameters
        ----------
        name : str
        alpha : float
            Its level is 1 - ``alpha``.

        Returns
        -------
        list of (lower, upper)
            One interval if the instruments are strong. If not, it may be two half-lines or the whole line.
        """
        index = self._get_endogenous_index(name)
        intervals = self._tests.compute_confidence_set(
            index, validate_fraction("alpha", alpha, inclusive=False)
        )
        return [(lower, upper) for lower, upper in intervals.tolist()]

    def _get_endogenous_index(self, name: str) -> int:
        validate_names("endogenous regressor", [name], self.model.endogenous_names)
        return self.model.endogenous_names.index(name)

    @property
    def _is_approximate(self) -> bool:
        """Whether the reduced form is not the fit's: a chain discounts, or a sandwich lacks its rows."""
        lacks_moments = self.cov_type != "asymptotic" and not self.uncertainty.moments
        return self.record.sample_count > 1 and (lacks_moments or not self._diagnostics.is_pooled)

    @cached_property
    def _clr_indices(self) -> list[int]:
        """The coefficients whose intervals and p values come from `clr_test`."""
        spec = self.model.definition.spec
        is_unconstrained = spec.is_automatic.all() and not spec.restrictions and not spec.convex
        is_classical = is_unconstrained and self.cov_type == "asymptotic" and not self._is_approximate
        if not is_classical and self._tests.strength >= _STRONG_F:
            return []
        return np.flatnonzero(self._is_endogenous & (self._compute_standard_errors() > 0)).tolist()

    @cached_property
    def _exogenous_estimates(self) -> _ExogenousEstimates | None:
        """The exogenous estimates as linear functions of the endogenous ones; None if Wald intervals hold.

        They hold under strong instruments, and where given supports bound all endogenous coefficients.
        """
        is_endogenous = self._is_endogenous
        variances = self._compute_standard_errors() ** 2
        is_unbounded = is_endogenous & self.model.definition.spec.is_automatic & (variances > 0)
        is_affected = ~is_endogenous & (variances > 0)
        if self._tests.strength >= _WEAK_F or not is_unbounded.any() or not is_affected.any():
            return None
        scale = np.sqrt(np.where(variances > 0, variances, 1.0))[is_endogenous]
        covariances = self.uncertainty.covariance.apply(np.eye(len(variances))[is_endogenous]).T / scale
        slopes = covariances[is_affected] @ np.linalg.pinv(covariances[is_endogenous] / scale[:, None])
        conditional_variances = np.maximum(
            variances[is_affected] - np.vecdot(slopes, covariances[is_affected]),
            1e-12 * variances[is_affected],
        )
        slopes = slopes / scale
        diagnostics = self._diagnostics
        intercepts = self._params[is_affected] + slopes @ (diagnostics.origin - self._params[is_endogenous])
        loadings = np.column_stack([-slopes * diagnostics.units, intercepts])
        return _ExogenousEstimates(np.flatnonzero(is_affected), loadings, conditional_variances)

    def _compute_pvalues(self) -> Array:
        wald_pvalues = super()._compute_pvalues()
        pvalues = wald_pvalues.copy()
        for index in self._clr_indices:
            pvalues[index] = self.clr_test(self._labels[index])["pvalue"]
        exogenous = self._exogenous_estimates
        if exogenous is not None:
            pvalues[exogenous.indices] = self._tests.reduced_form.compute_exogenous_pvalues(
                exogenous.loadings, exogenous.conditional_variances
            )
        return np.maximum(pvalues, wald_pvalues) if self._is_approximate else pvalues

    def _compute_confidence_sets(self, alpha: float) -> dict[int, Array]:
        """Return the sets that allow for weak instruments, each of shape (interval_count, 2), by index."""
        sets = {
            index: np.reshape(self.conf_set(self._labels[index], alpha), (-1, 2))
            for index in self._clr_indices
        }
        exogenous = self._exogenous_estimates
        if exogenous is not None:
            intervals = self._tests.reduced_form.compute_exogenous_intervals(
                exogenous.loadings, exogenous.conditional_variances, alpha
            )
            sets |= zip(exogenous.indices.tolist(), intervals[:, None], strict=True)
        return sets

    def _compute_intervals(self, alpha: float) -> Array:
        """Return the convex hull of each estimate and its confidence set within any known bounds."""
        intervals = super()._compute_intervals(alpha)
        lower, upper = self._get_known_bounds()
        for index, confidence_set in self._compute_confidence_sets(alpha).items():
            if np.isfinite([lower[index], upper[index]]).any():
                clipped = np.clip(confidence_set, lower[index], upper[index])
                is_nonempty = clipped[:, 0] < clipped[:, 1]
                confidence_set = clipped[is_nonempty] if is_nonempty.any() else intervals[index]
            values = [self._params[index], *confidence_set.ravel()]
            if self._is_approximate:
                values.extend(intervals[index])
            intervals[index] = min(values), max(values)
        return intervals

    def conf_int(self, alpha: float = 0.05, method: str = "clr") -> pd.DataFrame:
        """Return confidence intervals.

        Parameters
        ----------
        alpha : float
            Their level is 1 - ``alpha``.
        method : {"clr", "wald", "percentile"}
            The default gives each endogenous regressor the smallest interval around its `conf_set` and its
            estimate, and that may be infinite. Under a robust covariance, given supports or constraints, it
            does so only while the first stage's F is below 50. Exogenous regressors get such intervals below
            10.

        Returns
        -------
        DataFrame
            The lower bounds in column 0, and the upper in column 1.
        """
        validate_names("method", [method], ("clr", "wald", "percentile"))
        if method == "percentile":
            return super().conf_int(alpha, method)
        intervals = self._compute_intervals(alpha) if method == "clr" else super()._compute_intervals(alpha)
        return pd.DataFrame(intervals, index=self._names.view())

    @property
    def rsquared(self) -> float:
        """1 - the squared residuals over those about the mean. With instruments it may be negative."""
        return compute_rsquared(self._statistics.ssr, self._statistics.tss)

    def get_prediction(self, exog: Any = None, transform: bool = True) -> Prediction:
        """Return X beta with standard errors and Wald intervals, which need strong instruments.

        Parameters
        ----------
        exog, transform
            As in `predict`.

        Returns
        -------
        Prediction
        """
        matrix, index = self._read_exog(exog, transform)
        variances = self.uncertainty.covariance.transform_variances(matrix)
        return build_prediction(self, pd.Series(matrix @ self._params, index), variances)

    def _get_title(self) -> str:
        return "IVGME Regression Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        right = [("R-squared:", f"{self.rsquared:.3f}"), *right]
        if self.model.estimator == "moment":
            right.append(("Noise entropy:", f"{self.noise_entropy:.4f}"))
        right.append(("Excluded instruments:", str(len(self._diagnostics.coefficients))))
        if self._diagnostics.overid_count > 0 and self._tests.is_testable:
            right.append(("Over-identification p:", f"{float(self.overid_test().pvalue):.3f}"))
        return [("Estimator:", self.model.estimator), *left], right

    def _build_tables(self, names: Sequence[str], alpha: float) -> list[Table]:
        first_stage = self._tests.first_stage
        row_names = np.array(names)[self._is_endogenous].tolist()
        keys = ["F"]
        if len(row_names) > 1:
            keys.append("conditional_F")
        if self._tests.is_robust:
            keys.append("effective_F")
        columns = {"partial R2": [f"{value:.4f}" for value in first_stage["partial_rsquared"]]}
        columns |= {
            key.replace("_", " "): [format_number(value, 2) for value in first_stage[key]] for key in keys
        }
        return [*super()._build_tables(names, alpha), Table(row_names, columns, "First stage")]

    def _describe_support_rule(self) -> str:
        return "from the data, around least squares for the endogenous regressors"

    def summary_notes(self) -> list[str]:
        notes = super().summary_notes()
        if self._clr_indices:
            subject = "The endogenous regressors'" if self._exogenous_estimates is None else "All"
            suffix = ", or Wald's where those are more conservative" if self._is_approximate else ""
            notes.append(f"{subject} p values and intervals are the conditional likelihood ratio's{suffix}.")
        if self.model.estimator == "moment":
            notes.append(
                "This estimator tends to two-stage least squares, and is biased under many instruments."
            )
        return notes

    def _list_warnings(self) -> list[str]:
        strength = self._tests.strength
        if strength >= _WEAK_F:
            return []
        return [
            f"The instruments are weak: the first stage's F is {strength:.2f}. The p values and intervals "
            "allow for that, and the intervals may be unbounded. Standard errors and Wald tests do not."
        ]
