"""The estimates and the fit of each equation of a selection model."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.base.chain_results import compute_rsquared
from gmeest.base.fit_record import PredictionError
from gmeest.base.support_results import SupportResults
from gmeest.selection.diagnostics import (
    OutcomeStatistics,
    SelectionDiagnostics,
    compute_latent_diagnostics,
    compute_mills_bias,
    compute_outcome_statistics,
    compute_sigma,
    has_exclusion,
    is_separated,
)
from gmeest.selection.equations import SelectionSample
from gmeest.selection.estimator import JointOptimum, SelectionEstimator
from gmeest.selection.response import Response, build_latent_error

if TYPE_CHECKING:
    from gmeest.selection.model import SampleSelectionGME

_RHO_NEAR_BOUND = 0.95


class EquationResults(SupportResults[SelectionDiagnostics, OutcomeStatistics]):
    """The base of `SelectionResults`."""

    model: "SampleSelectionGME"

    @property
    def _sample(self) -> SelectionSample:
        sample = self._data.sample
        assert isinstance(sample, SelectionSample)
        return sample

    @property
    def _outcome_count(self) -> int:
        """The number of the outcome's regressors, and so the index of theta or of atanh rho."""
        return len(self.model.design.names)

    @property
    def _corrects_selection(self) -> bool:
        return self.model.model_family.corrects_selection

    def _build_response(self, which: str, params: Array | None = None) -> Response:
        params = self._params if params is None else params
        return Response.from_params(which, params, self._outcome_count, self.model.estimator)

    def _get_optimum(self) -> JointOptimum:
        optimum = self.get_solved_sample().estimate.optimum
        assert isinstance(optimum, JointOptimum)
        return optimum

    # Every fit needs `sigma` and `_is_separated` for its warnings, so they avoid the other diagnostics.
    @cached_property
    def _is_separated(self) -> bool:
        diagnostics = self.derived.diagnostics
        return self._detect_separation() if diagnostics is None else diagnostics.is_separated

    def _detect_separation(self) -> bool:
        return is_separated(self._get_optimum())

    def _compute_diagnostics(self) -> SelectionDiagnostics:
        optimum = self._get_optimum()
        errors = optimum.regularization.get_errors()
        diagnostics = SelectionDiagnostics(sigma=self.sigma, error_points=errors.support.points[0, 0])
        if self._corrects_selection:
            return replace(
                diagnostics,
                is_separated=self._is_separated,
                has_exclusion=has_exclusion(self.model.designs, self._sample),
                mills_bias=compute_mills_bias(
                    self.get_solved_sample().errors, self._outcome_count, diagnostics.sigma
                ),
            )
        estimator = optimum.problem.estimator
        assert isinstance(estimator, SelectionEstimator)
        noise_variance = None
        if estimator.error_spec.noise_weight is None:
            noise_variance = float(errors.support.variance[0, 0] / errors.noise_ratio[0])
        latent = compute_latent_diagnostics(
            optimum.selection.regularization.nuisance, self._sample, self._params[self._outcome_count :]
        )
        return replace(diagnostics, noise_variance=noise_variance, latent=latent)

    def _compute_statistics(self, sample: SelectionSample) -> OutcomeStatistics:
        return compute_outcome_statistics(sample, self._build_response("selected"))

    def _compute_sample_statistics(self) -> OutcomeStatistics:
        return self._compute_statistics(self._sample)

    def _compute_chain_statistics(self) -> OutcomeStatistics:
        pooled = self._pool_chain_samples()
        return self._compute_summary_statistics() if pooled is None else self._compute_statistics(pooled)

    def _compute_summary_statistics(self) -> OutcomeStatistics:
        """Return the statistics of a chain whose earlier rows were removed."""
        moments = self._chain_summary.loss_summary.outcome.statistics.moments
        return OutcomeStatistics(nobs_selected=float(moments.row_count[0]), ssr=np.nan, tss=np.nan)

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        sample = self._sample
        statistics = compute_outcome_statistics(sample, self._build_response("selected", previous_params))
        total_weight = float(sample.total_weights[0, sample.is_selected].sum())
        return PredictionError(statistics.ssr, statistics.tss, total_weight)

    def _select_outcome(self, values: pd.Series) -> pd.Series:
        return values.iloc[: self._outcome_count].copy()

    def _select_selection(self, values: pd.Series) -> pd.Series:
        names = self.model.selection_design.names
        return pd.Series(values.to_numpy()[-len(names) :], index=names, copy=True)

    @property
    def outcome_params(self) -> pd.Series:
        """The outcome's coefficients, without those of the errors' distribution."""
        return self._select_outcome(self.params)

    @property
    def outcome_bse(self) -> pd.Series:
        """The standard errors of `outcome_params`."""
        return self._select_outcome(self.bse)

    @property
    def selection_params(self) -> pd.Series:
        """The second equation's coefficients, named without their prefix."""
        return self._select_selection(self.params)

    @property
    def selection_bse(self) -> pd.Series:
        """The standard errors of `selection_params`."""
        return self._select_selection(self.bse)

    @property
    def sigma(self) -> float:
        """The standard deviation of the outcome's error: before selection, or under ``"latent"`` after it."""
        diagnostics = self.derived.diagnostics
        return compute_sigma(self._get_optimum()) if diagnostics is None else diagnostics.sigma

    @property
    def rho(self) -> float:
        """The correlation of the two equations' errors: ``mills`` over `sigma`, clipped to [-1, 1]."""
        if not self._corrects_selection:
            raise build_latent_error("rho")
        return max(-1.0, min(1.0, float(self._params[self._outcome_count] / self.sigma)))

    @property
    def rho_at_bound(self) -> bool:
        """Whether the absolute value of `rho` is 0.95 or more."""
        return abs(self.rho) >= _RHO_NEAR_BOUND

    @property
    def nobs_selected(self) -> float:
        """The number of selected rows, over all the samples of a chain."""
        return self._statistics.nobs_selected

    @property
    def nobs_unselected(self) -> float:
        """The number of rows that are not selected."""
        return self.nobs - self.nobs_selected

    @property
    def rsquared(self) -> float:
        """The fraction of the selected outcomes' variance that their mean given selection explains."""
        return compute_rsquared(self._statistics.ssr, self._statistics.tss)

    @property
    def fittedvalues(self) -> pd.Series:
        """The mean given selection, on the selected rows."""
        sample = self._sample
        return self._label_rows(
            self._build_response("selected").predict_selected_rows(sample), sample.is_selected
        )

    @property
    def resid(self) -> pd.Series:
        """The selected outcomes less `fittedvalues`."""
        sample = self._sample
        return self._label_rows(
            self._build_response("selected").compute_residuals(sample), sample.is_selected
        )
