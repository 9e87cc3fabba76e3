"""The results of `CensoredGME`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.effect_averages import ResponseValues
from gmeest.base.effects import EffectOptions, EffectTarget, estimate_marginal_effects, pool_chain_rows
from gmeest.base.effects_table import EffectsTable
from gmeest.base.fit_record import PredictionError
from gmeest.base.fit_results import SummaryFields
from gmeest.base.likelihood_results import LikelihoodStatistics, LikelihoodSupportResults, format_name_warning
from gmeest.base.prediction import Prediction, build_prediction
from gmeest.base.support_points import read_floats
from gmeest.censored.diagnostics import CensoredDiagnostics, compute_diagnostics
from gmeest.censored.likelihood import CensoredSample, compute_log_likelihood, compute_null_log_likelihood
from gmeest.censored.response import (
    RESPONSE_DESCRIPTIONS,
    Response,
    compute_response,
)
from gmeest.data.frames import get_column, is_table, to_row_frame
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError, validate_names
from gmeest.report import estimates

if TYPE_CHECKING:
    from gmeest.censored.model import CensoredGME

_HINTS = {"linear": "latent", "xb": "latent", "ystar": "observed", "pr": "prob"}


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoredStatistics(LikelihoodStatistics):
    """Adds the counts of the rows that are censored below, uncensored, and censored above."""

    side_counts: Array


class CensoredResults(LikelihoodSupportResults[CensoredDiagnostics, CensoredStatistics]):
    """A fitted `CensoredGME`. Its coefficients are effects on the latent outcome."""

    saved_kind = "censored"
    model: "CensoredGME"

    @property
    def _sample(self) -> CensoredSample:
        sample = super()._sample
        assert isinstance(sample, CensoredSample)
        return sample

    def _compute_diagnostics(self) -> CensoredDiagnostics:
        return compute_diagnostics(self.get_solved_sample().estimate, self._labels, self._list_slope_names())

    def _compute_sample_statistics(self) -> CensoredStatistics:
        return self._compute_statistics(self._sample)

    def _compute_statistics(self, sample: CensoredSample) -> CensoredStatistics:
        return CensoredStatistics(
            log_likelihood=compute_log_likelihood(sample, self._params, self.sigma),
            null_log_likelihood=compute_null_log_likelihood(sample),
            is_weighted=sample.weights is not None,
            side_counts=sample.count_sides()[0],
        )

    def _compute_chain_statistics(self) -> CensoredStatistics:
        pooled = self._pool_chain_samples()
        if pooled is not None:
            return self._compute_statistics(pooled)
        return replace(
            self._sample_statistics,
            log_likelihood=np.nan,
            null_log_likelihood=np.nan,
            side_counts=self._chain_summary.statistics.side_counts[0],
        )

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        """The previous sigma is not stored, so the current one is used."""
        endog = self._sample.endog[0]
        weights = self._sample.normalized_weights
        predictions = self._compute_response("observed", self._sample.exog[0] @ previous_params).value
        return PredictionError(
            ssr=float(weights @ (endog - predictions) ** 2),
            tss=float(weights @ (endog - weights @ endog / self._sample_nobs) ** 2),
            total_weight=self._sample_nobs,
        )

    def _compute_response(self, which: str, latent_mean: Array) -> Response:
        """Return the response under the limits of the rows in use."""
        return compute_response(which, latent_mean, self.sigma, self._sample.lower[0], self._sample.upper[0])

    def _list_warnings(self) -> list[str]:
        return format_name_warning(
            self._diagnostics.undetermined_names,
            "The uncensored rows do not determine {}, as when a whole category is censored. Tobit may have "
            "no estimate, and the supports decide much of this one.",
        )

    @property
    def sigma(self) -> float:
        """The standard deviation of the latent outcome's error."""
        return self._diagnostics.sigma

    @property
    def sigma_se(self) -> float:
        """The standard error of `sigma`. Whatever the fit's covariance, it assumes normal errors."""
        jacobian = np.append(np.zeros(len(self._params)), self.sigma)[None]
        return float(np.linalg.norm(self._transform_factor(jacobian)))

    def _transform_factor(self, jacobian: Array) -> Array:
        """Return G of the covariance G G', for a Jacobian by the coefficients and then by ln sigma."""
        diagnostics = self._diagnostics
        sigma_column = jacobian[:, -1:]
        total_jacobian = jacobian[:, :-1] + sigma_column * diagnostics.log_sigma_gradient
        factor = self.uncertainty.covariance.transform_factor(total_jacobian)
        return np.hstack([factor, sigma_column * np.sqrt(diagnostics.log_sigma_variance)])

    @property
    def _identified_param_count(self) -> float:
        return self._diagnostics.rank + 1.0  # with sigma

    @property
    def df_model(self) -> float:
        """The number of identified coefficients, minus the intercept."""
        return float(self._diagnostics.rank - np.count_nonzero(self.model.design.intercept_mask))

    @property
    def n_censored(self) -> pd.Series:
        """The number of rows at the ``"lower"`` and ``"upper"`` limits, over all the samples of a chain."""
        counts = pd.Series(np.rint(self._statistics.side_counts[::2]), ["lower", "upper"])
        return counts if counts.hasnans else counts.astype(np.int64)

    @property
    def fittedvalues(self) -> pd.Series:
        """X beta on the rows in use."""
        return self._label_rows(self._sample.exog[0] @ self._params)

    @property
    def resid(self) -> pd.Series:
        """The outcome minus its mean as it is recorded, which is ``predict(which="observed")``."""
        return self._label_rows(self._sample.endog[0] - self.predict(which="observed").to_numpy())

    def _read_limits(self, lower: Any, upper: Any, exog: Any, rows: RowSelection) -> tuple[Array, Array]:
        lower = self._read_limit("lower", lower, exog, rows)
        upper = self._read_limit("upper", upper, exog, rows)
        if np.any(lower >= upper):
            raise GMEError("lower must be below upper in every row.")
        return lower, upper

    def _read_limit(self, name: str, value: Any, exog: Any, rows: RowSelection) -> Array:
        """Return the limit ``name`` on the rows of ``predict``. ``value`` overrides the model's."""
        if value is None and exog is None:
            return self._sample.get_limit(name)[0]
        if value is None:
            value = self.model.limit(name)
        if isinstance(value, str) and exog is None:
            value = self._data.get_column(value, name)
        elif isinstance(value, str) and (is_table(exog) or isinstance(exog, pd.Series)):
            value = get_column(to_row_frame(exog), value).to_numpy(float, na_value=np.nan)
        elif value is None or isinstance(value, str):
            raise GMEError(f"The limit {name} varies by row, so these rows need {name} too.")
        return read_floats(value if np.ndim(value) == 0 else rows.match(value, name), name)

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        which: str = "latent",
        *,
        lower: Any = None,
        upper: Any = None,
    ) -> Any:
        """Predict the outcome, by default on the rows of the fit.

        Parameters
        ----------
        exog : DataFrame, dict or array, optional
            Columns are matched by name. A row with a missing value gives NaN.
        transform : bool
            False if ``exog`` holds the design's columns, and not the formula's variables.
        which : {"latent", "observed", "prob"}
            The mean before censoring, X beta; the mean of the outcome as it is recorded; or the probability
            that it lies between its limits.
        lower, upper : float, str or array_like, optional
            Other limits than the model's. They are needed for new rows if the model had them as arrays.

        Returns
        -------
        Series, or an array for rows without labels
        """
        validate_names("value of which", [which], RESPONSE_DESCRIPTIONS, _HINTS)
        matrix, index = self._read_exog(exog, transform)
        predictions = matrix @ self._params
        if which != "latent":
            limits = self._read_limits(lower, upper, exog, RowSelection(len(matrix), index))
            predictions = compute_response(which, predictions, self.sigma, *limits).value
        return predictions if index is None else pd.Series(predictions, index=index)

    def get_prediction(
        self,
        exog: Any = None,
        transform: bool = True,
        which: str = "latent",
        *,
        lower: Any = None,
        upper: Any = None,
    ) -> Prediction:
        """Return `predict` with standard errors, and intervals inside the prediction's range.

        Parameters
        ----------
        exog, transform, which, lower, upper
            As in `predict`.

        Returns
        -------
        Prediction
        """
        validate_names("value of which", [which], RESPONSE_DESCRIPTIONS, _HINTS)
        matrix, index = self._read_exog(exog, transform)
        latent_means = matrix @ self._params
        if which == "latent":
            variances = self.uncertainty.covariance.transform_variances(matrix)
            return build_prediction(self, pd.Series(latent_means, index), variances)
        limits = self._read_limits(lower, upper, exog, RowSelection(len(matrix), index))
        response = compute_response(which, latent_means, self.sigma, *limits)
        means = pd.Series(response.value, index)
        factor = self._transform_factor(
            np.column_stack([response.slope[:, None] * matrix, response.log_sigma_slope])
        )
        variances = np.vecdot(factor, factor)
        return build_prediction(self, means, variances, *((0.0, 1.0) if which == "prob" else limits))

    def get_margeff(
        self, which: str = "observed", at: str = "overall", dummy: bool = False, **options: Any
    ) -> EffectsTable:
        """Return each variable's marginal effect on the outcome, with delta-method standard errors.

        Parameters
        ----------
        which : {"observed", "prob", "latent"}
            What is affected, as in `predict`. The standard errors include the variance of sigma.
        at, dummy, **options
            As in `GMEResults.get_margeff`: ``method``, ``atexog``, ``by`` and ``data``.

        Returns
        -------
        EffectsTable
        """
        validate_names("value of which", [which], RESPONSE_DESCRIPTIONS, _HINTS)
        results = pool_chain_rows(self)

        def evaluate(exog: Array) -> ResponseValues:
            response = results._compute_response(which, exog @ self._params)
            return response.value[None], lambda weights: np.column_stack(
                [weights * response.slope @ exog, weights @ response.log_sigma_slope]
            )

        target = EffectTarget(
            which=which,
            description=RESPONSE_DESCRIPTIONS[which],
            evaluate=evaluate,
            transform_factor=self._transform_factor,
        )
        return estimate_marginal_effects(results, [target], EffectOptions(at, dummy, **options), EffectsTable)

    def _get_title(self) -> str:
        return "Censored GME Regression Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        side_counts = self._statistics.side_counts
        fields = [("Sigma:", f"{self.sigma:.5g}"), ("Uncensored:", _format_count(side_counts[1]))]
        for (name, limit), row_count in zip(self.model.limits.items(), side_counts[::2], strict=True):
            if limit is None:
                fields.append((f"At {name} limit:", _format_count(row_count)))
            elif np.isfinite(limit):
                fields.append((f"At {name} limit {limit:g}:", _format_count(row_count)))
        fields += right
        if self.model.estimator == "tobit":
            fields.append(("Log-Likelihood:", f"{self.llf:.2f}"))
        else:
            fields.append(("Noise entropy:", f"{self.noise_entropy:.4f}"))
        return [("Estimator:", self.model.estimator), *left], fields

    def summary_notes(self) -> list[str]:
        note = "Coefficients are effects on the latent outcome. get_margeff gives those on the recorded one."
        if self.model.estimator == "inequality":
            note = (
                "! Golan, Judge and Perloff's (1997) estimator is inconsistent: censoring biases its slopes "
                "towards zero however many rows there are, and its intervals do not allow for that."
            )
        return [*super().summary_notes(), note]


def _format_count(row_count: float) -> str:
    """Format a count, which is NaN if it needs the removed rows of a chain saved in format 2."""
    return "unknown" if np.isnan(row_count) else estimates.format_count(row_count)
