"""A study's learners that call the user's own estimator, one replication and one sample at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.estimation.sample import Sample
from gmeest.learning.learners import MEASURE_COUNT
from gmeest.learning.sources import FrameRows

_INTERCEPT_NAMES = {"const": "Intercept", "Intercept": "const"}


@dataclass(frozen=True, eq=False)
class UserLearner(ABC):
    """Fits all rows so far if ``is_pooled``, and otherwise each sample alone. A fit that raises gives NaN."""

    estimator: Any
    terms: list[str]
    is_pooled: bool
    max_batch_size = 20

    @abstractmethod
    def fit_replication(self, samples: Sequence[Any], replication: int) -> Array:
        """Return the estimates, standard errors and degrees of freedom, of shape (3, term_count)."""

    def __call__(self, samples: Sequence[Sample] | Sequence[FrameRows]) -> Array:
        batch_size = samples[0].batch_size
        metrics = np.full((len(samples), MEASURE_COUNT, batch_size, len(self.terms)), np.nan)
        for replication, index in np.ndindex(batch_size, len(samples)):
            start = 0 if self.is_pooled else index
            with suppress(Exception):
                metrics[index, :3, replication] = self.fit_replication(
                    samples[start : index + 1], replication
                )
        return np.where(np.isfinite(metrics[:, :1]), metrics, np.nan)


@dataclass(frozen=True, eq=False)
class FunctionLearner(UserLearner):
    """Its estimator is a function of a DataFrame. Unlabelled estimates are those of ``positional_terms``."""

    estimator: Callable[[pd.DataFrame], Any]
    positional_terms: list[str]

    def fit_replication(self, samples: Sequence[FrameRows], replication: int) -> Array:
        output = self.estimator(FrameRows.join_samples(samples, replication))
        if isinstance(output, tuple) and len(output) == 2 and not np.isscalar(output[0]):
            params, standard_errors = output
        else:
            params = getattr(output, "params", output)
            standard_errors = getattr(output, "bse", getattr(output, "std_errors", None))
        estimates = self._read_values(params)
        if estimates.index.intersection(self.terms).empty:
            raise GMEError(f"It estimates {list(estimates.index)}, and none of the terms {self.terms}.")
        metrics = np.full((3, len(self.terms)), np.nan)
        metrics[0] = estimates.reindex(self.terms)
        if standard_errors is not None:
            metrics[1] = self._read_values(standard_errors, estimates.index).reindex(self.terms)
        metrics[2] = np.inf
        if getattr(output, "use_t", getattr(output, "debiased", False)):
            metrics[2] = getattr(output, "df_resid_inference", None) or output.df_resid
        return metrics

    def _read_values(self, values: Any, names: pd.Index | None = None) -> pd.Series:
        if isinstance(values, Mapping | pd.Series):
            series = pd.Series(values, dtype=float)
            aliases = {
                alias: name
                for alias, name in _INTERCEPT_NAMES.items()
                if alias in series.index and name not in series.index and name in self.terms
            }
            return series.rename(aliases) if aliases else series
        labels = self.positional_terms if names is None else list(names)
        if np.shape(values) != (len(labels),):
            raise GMEError(
                f"It must return results with params, a Series or dict by term, or an array of {len(labels)} "
                f"numbers; got {type(values).__name__} of shape {np.shape(values)}."
            )
        return pd.Series(values, labels, dtype=float)


@dataclass(frozen=True, eq=False)
class ScikitLearner(UserLearner):
    """A scikit-learn linear model, on the formula's columns. It fits its own intercept if it has one."""

    intercept_mask: Array

    def fit_replication(self, samples: Sequence[Sample], replication: int) -> Array:
        from sklearn.base import clone

        sample = Sample.concatenate([sample.take_problems([replication]) for sample in samples])
        sample = sample.take_rows(sample.frequencies[0] > 0)
        estimator = clone(self.estimator)
        has_intercept = bool(getattr(estimator, "fit_intercept", False))
        if has_intercept and not self.intercept_mask.any():
            raise GMEError("It fits an intercept, and the formula has none. Pass fit_intercept=False.")
        is_slope = ~(self.intercept_mask & has_intercept)
        options = {} if sample.weights is None else {"sample_weight": sample.weights[0]}
        estimator.fit(sample.exog[0][:, is_slope], sample.endog[0], **options)
        if np.size(getattr(estimator, "coef_", ())) != is_slope.sum():
            raise GMEError(
                "It has no coef_ with a value for each column. Wrap it in a function of a DataFrame."
            )
        metrics = np.full((3, len(self.terms)), np.nan)
        metrics[0, is_slope] = np.ravel(estimator.coef_)
        if has_intercept:
            metrics[0, ~is_slope] = estimator.intercept_
        return metrics


def is_scikit_estimator(estimator: Any) -> bool:
    """Return whether ``estimator`` is an instance with scikit-learn's interface."""
    return hasattr(estimator, "get_params") and hasattr(estimator, "fit") and not isinstance(estimator, type)
