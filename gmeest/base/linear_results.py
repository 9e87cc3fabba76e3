"""What the results of all models with the mean X beta share."""

from typing import Any, Protocol, TypeVar

import pandas as pd

from gmeest._jit import Array
from gmeest.base.effect_results import EffectResults
from gmeest.base.effects import EffectOptions, EffectTarget, build_linear_target
from gmeest.base.fit_record import DiagnosticsT, PredictionError
from gmeest.base.support_results import SupportResults


class HasTotalSquares(Protocol):
    """Fit statistics with the outcome's total sum of squares."""

    @property
    def tss(self) -> float: ...


LinearStatisticsT = TypeVar("LinearStatisticsT", bound=HasTotalSquares)


class LinearResults(
    SupportResults[DiagnosticsT, LinearStatisticsT], EffectResults[DiagnosticsT, LinearStatisticsT]
):
    """The residuals, predictions and marginal effects of one linear equation."""

    def _compute_residuals(self, params: Array) -> Array:
        return self._sample.endog[0] - self._sample.exog[0] @ params

    def _compute_ssr(self, params: Array) -> float:
        return float(self._sample.total_weights[0] @ self._compute_residuals(params) ** 2)

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        total_weight = float(self._sample.total_weights.sum())
        return PredictionError(self._compute_ssr(previous_params), self._sample_statistics.tss, total_weight)

    @property
    def fittedvalues(self) -> pd.Series:
        """X beta on the rows in use."""
        return self._label_rows(self._sample.exog[0] @ self._params)

    @property
    def resid(self) -> pd.Series:
        """y - X beta on the rows in use."""
        return self._label_rows(self._compute_residuals(self._params))

    def predict(self, exog: Any = None, transform: bool = True) -> Any:
        """Predict the outcome, by default on the rows of the fit.

        Parameters
        ----------
        exog : DataFrame, dict or array, optional
            Columns are matched by name. A row with a missing value gives NaN.
        transform : bool
            False if ``exog`` holds the design's columns, and not the formula's variables.

        Returns
        -------
        Series, or an array for rows without labels
        """
        matrix, index = self._read_exog(exog, transform)
        predictions = matrix @ self._params
        return predictions if index is None else pd.Series(predictions, index=index)

    def _list_effect_targets(self, options: EffectOptions) -> list[EffectTarget]:
        return [self._build_effect_target(options.method)]

    def _build_effect_target(self, method: str) -> EffectTarget:
        return build_linear_target(self._params)
