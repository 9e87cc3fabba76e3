"""Predicted means with standard errors, and intervals inside the outcome's range."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from gmeest._jit import Array


@dataclass(frozen=True, eq=False)
class Prediction:
    """The result of ``get_prediction`` for a mean.

    Attributes
    ----------
    predicted_mean, se_mean : Series
        With several categories or equations, the first level of the index names them.
    """

    predicted_mean: pd.Series
    se_mean: pd.Series
    _compute_critical_value: Callable[[float], float]
    _compute_endpoint: Callable[[float], Array]  # from a signed number of standard errors

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return confidence intervals for the means.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``.

        Returns
        -------
        DataFrame
            The lower ends in column 0, and the upper in column 1.
        """
        critical_value = self._compute_critical_value(alpha)
        endpoints = np.column_stack([self._compute_endpoint(sign * critical_value) for sign in (-1, 1)])
        return pd.DataFrame(np.sort(endpoints, axis=1), self.predicted_mean.index)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the columns ``mean``, ``mean_se``, ``mean_ci_lower`` and ``mean_ci_upper``.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``.

        Returns
        -------
        DataFrame
        """
        values = np.column_stack([self.predicted_mean, self.se_mean, self.conf_int(alpha)])
        columns = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
        return pd.DataFrame(values, self.predicted_mean.index, columns)

    def __repr__(self) -> str:
        return repr(self.summary_frame())


def build_prediction(
    results: Any, means: Any, variances: Array, lower: Any = -np.inf, upper: Any = np.inf
) -> Prediction:
    """Return Wald intervals on the logit scale between two finite bounds, and the log scale beside one.

    A DataFrame of ``means`` is stacked by column, and ``variances`` follow that order.
    """
    means = pd.concat(dict(means.items())) if isinstance(means, pd.DataFrame) else pd.Series(means)
    values = means.to_numpy()
    errors = np.sqrt(np.maximum(variances, 0.0))

    def compute_endpoint(multiple: float) -> Array:
        shift = multiple * errors
        above = values - lower
        below = upper - values
        with np.errstate(all="ignore"):
            logit = np.log(above / below) + shift / above + shift / below
            return np.select(
                [
                    (above <= 0) | (below <= 0),
                    np.isfinite(above + below),
                    np.isfinite(above),
                    np.isfinite(below),
                ],
                [
                    values,
                    lower + (upper - lower) * special.expit(logit),
                    lower + above * np.exp(shift / above),
                    upper - below * np.exp(-shift / below),
                ],
                values + shift,
            )

    return Prediction(
        means, pd.Series(errors, means.index), results._compute_critical_value, compute_endpoint
    )
