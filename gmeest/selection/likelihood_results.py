"""The results of `SampleSelectionGME` with ``estimator="likelihood"``."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.contrast import ContrastResults

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.base.coefficient_results import NotApplicableError
from gmeest.base.fit_results import SummaryFields
from gmeest.base.hypotheses import build_t_test
from gmeest.base.likelihood_results import LikelihoodStatistics, LikelihoodSupportResults
from gmeest.errors import BoundWarning, GMEWarning, warn
from gmeest.report.summary import Table, format_number
from gmeest.selection.diagnostics import (
    OutcomeStatistics,
    SelectionDiagnostics,
    compute_mills_score,
    compute_outcome_statistics,
    has_exclusion,
)
from gmeest.selection.equations import SelectionSample
from gmeest.selection.heckman import evaluate_rows
from gmeest.selection.probit import ProbitEstimator
from gmeest.selection.profile import compute_ratio_root
from gmeest.selection.results import SelectionResults

_MAX_MILLS_SCORE = 2.58  # the 1% level


@dataclass(frozen=True, eq=False, kw_only=True)
class HeckmanFitStatistics(OutcomeStatistics, LikelihoodStatistics):
    """The fit to the selected outcomes, and the likelihood of all rows."""


@dataclass(frozen=True, eq=False, kw_only=True)
class HeckmanDiagnostics(SelectionDiagnostics):
    """Adds the number of identified coefficients, `compute_ratio_root` and `compute_mills_score`."""

    rank: int
    ratio_root: float
    mills_score: float


class SelectionLikelihoodResults(SelectionResults, LikelihoodSupportResults):
    """A `SampleSelectionGME` fitted by Heckman's likelihood.

    In ``params``, ``atanh_rho`` and ``log_sigma`` stand between the outcome's coefficients and the selection
    equation's. ``llnull`` is the maximum without regressors and at rho = 0.

    Examples
    --------
    >>> mroz = gmeest.datasets.load("mroz")
    >>> selection = "inlf ~ educ + kidslt6"
    >>> model = SampleSelectionGME.from_formula("lwage ~ educ", mroz, selection, estimator="likelihood")
    >>> model.fit().get_error_table().index.tolist()
    ['rho', 'sigma', 'mills']
    """

    _warning_category = BoundWarning

    def emit_warnings(self) -> None:
        self.record = replace(self.record, is_at_bound=self._find_params_at_bound())
        super().emit_warnings()
        for message in self._list_specification_warnings():
            warn(message, GMEWarning)

    def summary_notes(self) -> list[str]:
        return super().summary_notes() + self._list_specification_warnings()

    @cached_property
    def _mills_score(self) -> float:
        diagnostics = self.derived.diagnostics
        if isinstance(diagnostics, HeckmanDiagnostics):
            return diagnostics.mills_score
        sample = self.get_solved_sample().estimate.problem.sample
        return compute_mills_score(sample, self._build_response("selected"))

    def _list_specification_warnings(self) -> list[str]:
        spec = self.model.definition.spec
        # A restriction or a given support moves the estimates from the control function's on purpose.
        is_restricted = spec.restrictions is not None or spec.convex
        if (
            is_restricted
            or not spec.is_automatic[self._outcome_count]
            or abs(self._mills_score) <= _MAX_MILLS_SCORE
        ):
            return []
        return [
            f"The likelihood's rho ({self.rho:.3f}) contradicts the control function, with "
            f"t = {self._mills_score:.1f}. The outcome's error is probably not normal, which biases the "
            "likelihood. Use estimator='control_function'."
        ]

    def _find_params_at_bound(self) -> Array:
        """The shared test extrapolates to the fit without priors, which needs the data to identify rho."""
        record = self.record
        errors = self.get_solved_sample().errors
        is_reliable = np.full(len(self._params), errors.data_standard_errors[0, self._outcome_count] < 1)
        is_reliable[self._outcome_count] &= not self.model.definition.spec.is_automatic[self._outcome_count]
        lower, upper = (bound[0] for bound in record.support.bounds)
        is_near = np.abs(2 * self._params - lower - upper) > 0.95 * (upper - lower)
        return record.is_at_bound & (is_reliable | is_near)

    @property
    def sigma(self) -> float:
        """The standard deviation of the outcome's error before selection."""
        return float(np.exp(self._params[self._outcome_count + 1]))

    @property
    def rho(self) -> float:
        """The correlation of the two equations' errors."""
        return float(np.tanh(self._params[self._outcome_count]))

    @property
    def df_model(self) -> float:
        """The number of identified coefficients, less two intercepts and sigma."""
        return self._identified_param_count - 3

    @property
    def _identified_param_count(self) -> float:
        assert isinstance(self._diagnostics, HeckmanDiagnostics)
        return float(self._diagnostics.rank)

    def get_error_table(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return rho, sigma and their product ``mills``, with delta-method standard errors.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``. Those of rho and sigma are the transformed intervals of
            ``atanh_rho`` and ``log_sigma``, and so stay within (-1, 1) and above zero.

        Returns
        -------
        DataFrame
            With the columns ``estimate``, ``std_err``, ``lower`` and ``upper``.
        """
        columns = slice(self._outcome_count, self._outcome_count + 2)
        response = self._build_response("selected")
        jacobian = np.zeros((3, len(self._params)))
        jacobian[:, columns] = [[1 - self.rho**2, 0.0], [0.0, self.sigma], response.theta_gradient]
        errors = np.sqrt(self.uncertainty.covariance.transform_variances(jacobian))
        atanh_bounds, log_bounds = self._compute_intervals(alpha)[columns]
        theta = self.rho * self.sigma
        mills_bounds = theta + self._compute_critical_value(alpha) * errors[2] * np.array([-1, 1])
        with np.errstate(over="ignore"):
            bounds = np.array([np.tanh(atanh_bounds), np.exp(log_bounds), mills_bounds])
        return pd.DataFrame(
            np.column_stack([np.array([self.rho, self.sigma, theta]), errors, bounds]),
            ["rho", "sigma", "mills"],
            ["estimate", "std_err", "lower", "upper"],
        )

    def selection_test(self) -> ContrastResults:
        """Test the hypothesis of no selection, rho = 0.

        The likelihood is far from quadratic in rho. So the statistic is the signed root of twice the rise in
        the objective at rho = 0, which on wide supports is the likelihood ratio test. Under unequal weights,
        a memory below 1 or any other covariance than the asymptotic one, it is the t ratio of ``atanh_rho``.

        Returns
        -------
        ContrastResults
            As from `t_test`. Its ``sd`` is the estimate over the statistic.
        """
        index = [self._outcome_count]
        estimate = self._params[index]
        standard_error = self._compute_standard_errors()[index]
        if self._ratio_root:
            standard_error = estimate / self._ratio_root
        return build_t_test(estimate, np.zeros(1), standard_error, self.df_resid_inference, self.use_t)

    @property
    def _ratio_root(self) -> float:
        assert isinstance(self._diagnostics, HeckmanDiagnostics)
        return self._diagnostics.ratio_root if self.cov_type == "asymptotic" else 0.0

    def _describe_selection_test(self) -> str:
        statistic = "the signed root of the entropy ratio" if self._ratio_root else "the t ratio of atanh_rho"
        return f"The test of no selection uses {statistic}."

    def _get_error_points(self) -> Array:
        raise NotApplicableError("estimator='likelihood' has normal errors, and no error support. Use resid.")

    def _detect_separation(self) -> bool:
        optimum = self.get_solved_sample().estimate.optimum
        problem = optimum.problem
        return problem.extra is None and ProbitEstimator().is_separated(
            problem.sample.to_selection_sample(),
            optimum.params[:, self._outcome_count + 2 :],
            optimum.regularization,
        )

    def _compute_diagnostics(self) -> HeckmanDiagnostics:
        errors = self.get_solved_sample().errors
        return HeckmanDiagnostics(
            sigma=self.sigma,
            error_points=np.empty(0),
            is_separated=self._is_separated,
            has_exclusion=has_exclusion(self.model.designs, self._sample),
            rank=int(errors.sandwich.hessian_inverse.rank[0]),
            ratio_root=compute_ratio_root(errors.estimate, self._outcome_count),
            mills_score=self._mills_score,
        )

    def _compute_statistics(self, sample: SelectionSample) -> HeckmanFitStatistics:
        statistics = compute_outcome_statistics(sample, self._build_response("selected"))
        weights = sample.normalized_weights
        counts = np.array([weights @ sample.is_selected, weights @ ~sample.is_selected])
        null_log_likelihood = special.xlogy(counts, counts / counts.sum()).sum()
        if counts[0]:
            variance = statistics.tss / (sample.total_weights[0] @ sample.is_selected)
            null_log_likelihood -= counts[0] * np.log(2 * np.pi * np.e * (variance or np.nan)) / 2
        return HeckmanFitStatistics(
            **asdict(statistics),
            log_likelihood=float(weights @ evaluate_rows(sample, self._params[None])[0][0]),
            null_log_likelihood=float(null_log_likelihood),
            is_weighted=sample.weights is not None,
        )

    def _compute_summary_statistics(self) -> HeckmanFitStatistics:
        assert isinstance(self._sample_statistics, HeckmanFitStatistics)
        return HeckmanFitStatistics(
            nobs_selected=float(self._chain_summary.statistics.outcome_moments.row_count[0]),
            ssr=np.nan,
            tss=np.nan,
            log_likelihood=np.nan,
            null_log_likelihood=np.nan,
            is_weighted=self._sample_statistics.is_weighted,
        )

    def _list_noise_fields(self) -> SummaryFields:
        return [("Log-Likelihood:", format_number(self.llf)), ("AIC:", format_number(self.aic))]

    def _build_tables(self, names: Sequence[str], alpha: float) -> list[Table]:
        table = self.get_error_table(alpha)
        headings = ["estimate", "std err", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
        columns = dict(zip(headings, table.to_numpy().T.tolist(), strict=True))
        return [*super()._build_tables(names, alpha), Table(table.index.tolist(), columns, "Errors")]
