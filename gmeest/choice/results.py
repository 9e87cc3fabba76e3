"""The results of `ChoiceGME`, for each of its estimators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gmeest._jit import Array
from gmeest.base.fit_record import PredictionError
from gmeest.base.fit_results import SummaryFields
from gmeest.base.likelihood_results import LikelihoodSupportResults
from gmeest.base.sensitivity import compute_sensitivity
from gmeest.choice.base_results import BaseChoiceResults, ChoiceDiagnostics, ChoiceStatistics
from gmeest.choice.logit import build_indicators, compute_probabilities
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.sample import Sample
from gmeest.report.estimates import format_covariance_note, format_interval
from gmeest.report.sensitivity import SensitivityTable

if TYPE_CHECKING:
    from gmeest.choice.model import ChoiceGME

_DEFAULT_GJP_GRIDS = {"error_width": (0.25, 0.5, 1, 2, 4, 8), "n_error_points": (2, 3, 5, 7, 9)}


class ChoiceResults(
    BaseChoiceResults[ChoiceDiagnostics], LikelihoodSupportResults[ChoiceDiagnostics, ChoiceStatistics]
):
    """A fitted `ChoiceGME`."""

    saved_kind = "choice"
    model: "ChoiceGME"

    def _compute_diagnostics(self) -> ChoiceDiagnostics:
        return ChoiceDiagnostics(diverging_names=self._list_diverging_names())

    def _get_reported_sample(self) -> Sample | None:
        return self._pool_chain_samples() if self._reports_chain else self._sample

    def _compute_chain_statistics(self) -> ChoiceStatistics:
        pooled = self._pool_chain_samples()
        if pooled is not None:
            return self._compute_statistics(pooled)
        return replace(
            self._sample_statistics,
            log_likelihood=np.nan,
            null_log_likelihood=np.nan,
            total_entropy=np.nan,
            confusion_matrix=None,
        )

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        """Return half the Brier score, which with two categories is the squared error of one probability."""
        sample = self._sample
        weights = sample.normalized_weights
        is_observed = build_indicators(sample.endog, len(self.model.categories))[0]
        residuals = is_observed - compute_probabilities(sample.exog[0], previous_params)
        counts = is_observed @ weights
        return PredictionError(
            ssr=float((residuals**2).sum(axis=0) @ weights) / 2,
            tss=float(counts @ (1 - counts / self._sample_nobs)) / 2,
            total_weight=self._sample_nobs,
        )

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        return left, [*right, ("Probability entropy:", f"{self.probability_entropy:.4f}")]


@dataclass(frozen=True, eq=False, kw_only=True)
class GJPDiagnostics(ChoiceDiagnostics):
    """Adds the points of the errors' support."""

    error_points: Array


class GJPResults(BaseChoiceResults[GJPDiagnostics]):
    """A `ChoiceGME` fitted with ``estimator="gjp"``. Only its errors have a support."""

    saved_kind = "choice_gjp"

    def _compute_diagnostics(self) -> GJPDiagnostics:
        errors = self.get_stored_sample().regularization.get_errors()
        return GJPDiagnostics(
            diverging_names=self._list_diverging_names(), error_points=errors.support.points[0, 0]
        )

    def _get_error_multipliers(self) -> tuple[Support, Array, Array]:
        """Each row has an error for every category."""
        optimum = self.get_solved_sample().estimate.optimum
        multipliers = optimum.get_error_multipliers()
        assert multipliers is not None
        return optimum.regularization.get_errors().support, *multipliers

    @property
    def error_support(self) -> Array:
        """The errors' support points."""
        return self._diagnostics.error_points.copy()

    @property
    def signal_entropy(self) -> float:
        """`probability_entropy`, as the probabilities are this estimator's signal."""
        return self.probability_entropy

    def update(self, data: Any, memory: float | None = None, **options: Any) -> NoReturn:
        """Raise `GMEError`, as this estimator has no prior to carry to another sample.

        Parameters
        ----------
        data, memory, **options
            As in `ChoiceResults.update`.
        """
        raise GMEError(self.model.definition.estimator.capabilities.chain_error)

    def sensitivity(
        self, *, error_widths: Sequence[float] | None = None, n_error_points: Sequence[int] | None = None
    ) -> SensitivityTable:
        """Refit while varying the errors' support: the settings given, or else both over default grids.

        Parameters
        ----------
        error_widths, n_error_points : sequence, optional
            As in `GMEResults.sensitivity`.

        Returns
        -------
        Sensitivity
        """
        grids: dict[str, Any] = {"error_width": error_widths, "n_error_points": n_error_points}
        if error_widths is None and n_error_points is None:
            grids = _DEFAULT_GJP_GRIDS
        estimate = self.get_solved_sample().estimate
        table = SensitivityTable(
            compute_sensitivity(estimate, self._labels, self._compute_standard_errors(), grids)
        )
        table[["normalized_entropy", "signal_entropy"]] = np.nan
        return table

    def plot_sensitivity(self, terms: Sequence[str] | str | None = None, ax: Any = None) -> Any:
        """Draw the default `sensitivity`.

        Parameters
        ----------
        terms : str or list of str, optional
        ax : an Axes for each setting, optional

        Returns
        -------
        Figure
        """
        return self.sensitivity().plot(terms, ax)

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        return left, [
            *right,
            ("Signal entropy:", f"{self.signal_entropy:.4f}"),
            ("Entropy ratio:", f"{self.entropy_ratio:.2f}"),
            ("Error support:", format_interval(self.error_support)),
        ]

    def summary_notes(self) -> list[str]:
        # The errors shrink the estimates, and bias_aware allows only for the bias from priors.
        return [
            format_covariance_note(replace(self.uncertainty, bias_aware=False)),
            *super().summary_notes()[1:],
            "Golan, Judge and Perloff's (1996) estimator. Its probabilities depend on the base.",
        ]
