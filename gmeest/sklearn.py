"""GME as a scikit-learn regressor and classifier. This module alone needs scikit-learn."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gmeest._jit import Array
from gmeest.choice.logit import compute_log_probabilities
from gmeest.choice.model import ChoiceGME
from gmeest.choice.results import ChoiceResults
from gmeest.errors import GMEError, SeparationWarning, collect_warnings, warn
from gmeest.regression.crossval import CV
from gmeest.regression.model import GCE, GME

# `GMEClassifier.partial_fit` stores its rows until it has this many for each coefficient.
_STORED_ROWS_PER_COEFFICIENT = 1000
# float32 is passed on, so that collinearity is judged at its precision.
_FIT_DTYPES = [np.float64, np.float32]
# The options that may have an entry for each feature, and the dimensions of one entry.
_PER_FEATURE_NDIM = {"support": 1, "prior": 1, "prior_mean": 0, "prior_sd": 0}


class GMERegressor(RegressorMixin, BaseEstimator):
    """Linear regression by generalised maximum entropy, for pipelines and searches.

    Coefficients are named by a DataFrame's columns, or else ``x0``, ``x1`` and so on, and ``Intercept``.

    Parameters
    ----------
    support, prior, prior_mean, prior_sd : optional
        As in `gmeest.GCE`, but for the features alone, unless a dict names ``Intercept`` too.
    error_support, n_points, n_error_points, noise_weight, constraints, form
        As in `gmeest.GME`.
    fit_intercept : bool
    memory : float
        The weight that `partial_fit` gives to earlier batches, as in ``results.update``.

    Attributes
    ----------
    coef_ : ndarray
    intercept_ : float
    results_ : GMEResults
        With standard errors and a summary, and without the training rows.
    """

    def __init__(
        self,
        support: Any = None,
        error_support: Any = None,
        *,
        fit_intercept: bool = True,
        prior: Any = None,
        prior_mean: Any = None,
        prior_sd: Any = None,
        n_points: int = 5,
        n_error_points: int = 3,
        noise_weight: float | None = None,
        constraints: Any = None,
        form: str = "data",
        memory: float = 1.0,
    ) -> None:
        self.support = support
        self.error_support = error_support
        self.fit_intercept = fit_intercept
        self.prior = prior
        self.prior_mean = prior_mean
        self.prior_sd = prior_sd
        self.n_points = n_points
        self.n_error_points = n_error_points
        self.noise_weight = noise_weight
        self.constraints = constraints
        self.form = form
        self.memory = memory

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X, y : array_like
        sample_weight : array_like, optional
            If all are integers they are passed as ``freq_weights``, and otherwise as ``weights``.

        Returns
        -------
        self
        """
        endog, exog, weight_options = self._validate_batch(X, y, sample_weight, reset=True)
        options = self.get_params(deep=False)
        del options["fit_intercept"], options["memory"]
        features = list(exog.columns[int(self.fit_intercept) :])
        for name, entry_ndim in _PER_FEATURE_NDIM.items():
            if (value := options.pop(name)) is not None:
                options[name] = _key_by_feature(value, features, entry_ndim, name)
        model_class = GCE if options.keys() & {"prior", "prior_mean", "prior_sd"} else GME
        return self._store_results(model_class(endog, exog, **weight_options, **options).fit())

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Update the fit with another batch of rows.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self
        """
        if not hasattr(self, "results_"):
            return self.fit(X, y, sample_weight)
        endog, exog, weight_options = self._validate_batch(X, y, sample_weight, reset=False)
        return self._store_results(self.results_.update((endog, exog), self.memory, **weight_options))

    def predict(self, X: Any) -> Array:
        """Predict ``X @ coef_ + intercept_``.

        Parameters
        ----------
        X : array_like

        Returns
        -------
        ndarray
        """
        check_is_fitted(self)
        return validate_data(self, X, reset=False, dtype=np.float64) @ self.coef_ + self.intercept_

    def _validate_batch(
        self, X: Any, y: Any, sample_weight: Any, reset: bool
    ) -> tuple[Array, pd.DataFrame, Any]:
        X, y = validate_data(self, X, y, reset=reset, y_numeric=True, dtype=_FIT_DTYPES)
        return y, _build_design_frame(self, X), _get_weight_options(sample_weight, len(y))

    def _store_results(self, results: Any) -> Self:
        results.remove_data()
        params = results.params.to_numpy()
        self.results_ = results
        self.coef_ = params[int(self.fit_intercept) :].copy()
        self.intercept_ = float(params[0]) if self.fit_intercept else 0.0
        return self


class GMEClassifier(ClassifierMixin, BaseEstimator):
    """Binary and multinomial logit by generalised maximum entropy: `gmeest.ChoiceGME`, for pipelines.

    It needs no scaling of features and no penalty to be tuned, and is finite when classes are separated.
    Features are named as in `GMERegressor`. With more than two classes a coefficient is named like
    ``"x0[b]"``, and is the log odds of class b against the first.

    Parameters
    ----------
    support, prior, prior_mean, prior_sd : optional
        As in `gmeest.GCE`, but for the features alone, unless a dict names the coefficients.
    n_points, constraints
        As in `gmeest.ChoiceGME`.
    fit_intercept : bool
    memory : float
        The weight that `partial_fit` gives to earlier batches, as in ``results.update``.

    Attributes
    ----------
    classes_ : ndarray
    coef_, intercept_ : ndarray
        As in scikit-learn's ``LogisticRegression``: a row for two classes, and else one for each class,
        adding up to zero.
    results_ : ChoiceResults
        With standard errors and a summary. After `fit` it holds no training rows.
    """

    def __init__(
        self,
        support: Any = None,
        *,
        fit_intercept: bool = True,
        prior: Any = None,
        prior_mean: Any = None,
        prior_sd: Any = None,
        n_points: int = 5,
        constraints: Any = None,
        memory: float = 1.0,
    ) -> None:
        self.support = support
        self.fit_intercept = fit_intercept
        self.prior = prior
        self.prior_mean = prior_mean
        self.prior_sd = prior_sd
        self.n_points = n_points
        self.constraints = constraints
        self.memory = memory

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model.

        Parameters
        ----------
        X, y, sample_weight
            As in `GMERegressor.fit`.

        Returns
        -------
        self
        """
        return self._fit_batch(X, y, None, sample_weight, is_first_batch=True, max_rows_per_coefficient=0)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update the fit with another batch of rows.

        A quadratic summary of the rows is inaccurate while the estimates still change substantially, so the
        rows are stored until there are 1,000 for each coefficient.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : array_like, optional
            All the classes. The first call needs them, unless its batch has every one.

        Returns
        -------
        self
        """
        max_rows_per_coefficient = _STORED_ROWS_PER_COEFFICIENT if self.memory == 1 else 0
        return self._fit_batch(
            X, y, classes, sample_weight, not hasattr(self, "results_"), max_rows_per_coefficient
        )

    def _fit_batch(
        self,
        X: Any,
        y: Any,
        classes: Any,
        sample_weight: Any,
        is_first_batch: bool,
        max_rows_per_coefficient: int,
    ) -> Self:
        X, y = validate_data(self, X, y, reset=is_first_batch, dtype=_FIT_DTYPES)
        check_classification_targets(y)
        exog = _build_design_frame(self, X)
        weight_options = _get_weight_options(sample_weight, len(y))
        classes = np.unique(y if classes is None else classes) if is_first_batch else self.classes_
        if len(classes) < 2:
            raise GMEError(f"y has one class, {classes.tolist()[0]!r}. A classifier needs at least two.")
        with collect_warnings() as fit_warnings:
            if is_first_batch:
                options = self._get_model_options(
                    list(exog.columns[int(self.fit_intercept) :]), classes.tolist()
                )
                results = ChoiceGME(y, exog, categories=classes.tolist(), **weight_options, **options).fit()
            else:
                results = self.results_.update((y, exog), self.memory, **weight_options)
        for warning in fit_warnings:
            # Separation is no fault in a classifier, and the summary notes it.
            if not isinstance(warning, SeparationWarning):
                warn(str(warning), type(warning))
        if results.df_resid + 1 > max_rows_per_coefficient * len(results.params):
            results.remove_data()
        coefficients = results.params.to_numpy().reshape(len(classes) - 1, -1)
        if len(classes) > 2:
            coefficients = np.vstack([np.zeros(coefficients.shape[1]), coefficients]) - coefficients.sum(
                axis=0
            ) / len(classes)
        self.results_: ChoiceResults = results
        self.classes_: Array = classes
        self.coef_ = coefficients[:, int(self.fit_intercept) :].copy()
        self.intercept_ = coefficients[:, 0] * self.fit_intercept
        return self

    def _get_model_options(self, features: list[str], classes: list[Any]) -> dict[str, Any]:
        options = self.get_params(deep=False)
        del options["fit_intercept"], options["memory"]
        for name, entry_ndim in _PER_FEATURE_NDIM.items():
            if (value := options[name]) is not None:
                options[name] = keyed_value = _key_by_feature(value, features, entry_ndim, name)
                if keyed_value is not value and len(classes) > 2:
                    options[name] = {
                        f"{key}[{label}]": entry
                        for label in classes[1:]
                        for key, entry in keyed_value.items()
                    }
        return options

    def decision_function(self, X: Any) -> Array:
        """Return ``X @ coef_.T + intercept_``: with two classes, the log odds of the second.

        Parameters
        ----------
        X : array_like

        Returns
        -------
        ndarray
        """
        check_is_fitted(self)
        scores = validate_data(self, X, reset=False, dtype=np.float64) @ self.coef_.T + self.intercept_
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`.

        Parameters
        ----------
        X : array_like

        Returns
        -------
        ndarray
        """
        scores = self.decision_function(X)
        return compute_log_probabilities(scores if scores.ndim > 1 else np.column_stack([0 * scores, scores]))

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each of ``classes_``.

        Parameters
        ----------
        X : array_like

        Returns
        -------
        ndarray
        """
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Any) -> Array:
        """Return the most probable class.

        Parameters
        ----------
        X : array_like

        Returns
        -------
        ndarray
        """
        class_indices = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


def _build_design_frame(estimator: GMERegressor | GMEClassifier, X: Array) -> pd.DataFrame:
    names = getattr(estimator, "feature_names_in_", [f"x{index}" for index in range(X.shape[1])])
    exog = pd.DataFrame(X, columns=names)
    if estimator.fit_intercept:
        exog.insert(0, "Intercept", 1.0, allow_duplicates=True)
    return exog


def _get_weight_options(sample_weight: Any, row_count: int) -> dict[str, Any]:
    """Return ``sample_weight`` as the model's ``weights`` and ``freq_weights``; at most one is set."""
    keywords: dict[str, Any] = {"weights": None, "freq_weights": None}
    if sample_weight is None:
        return keywords
    weights = np.asarray(sample_weight, dtype=float)
    if weights.ndim > 1:
        raise GMEError(f"sample_weight must be a number for each row; got shape {weights.shape}.")
    if np.isnan(weights).any():
        raise GMEError(
            f"sample_weight must be a number for each row; got NaN at index {np.isnan(weights).argmax()}."
        )
    weights = np.full(row_count, weights) if weights.ndim == 0 else weights
    return keywords | {"freq_weights" if (weights == np.rint(weights)).all() else "weights": weights}


def _key_by_feature(value: Any, features: list[str], entry_ndim: int, parameter_name: str) -> Any:
    """Return an option keyed by the features' names, so that it does not apply to the intercept."""
    if isinstance(value, pd.Series) and value.index.inferred_type == "string":
        return value.to_dict() if value.index.is_unique and value.index.isin(features).all() else value
    if isinstance(value, Mapping | pd.DataFrame | CV | str) or hasattr(value, "params"):
        return value
    if np.ndim(value) <= entry_ndim:
        return dict.fromkeys(features, value)
    if len(value) != len(features):
        raise GMEError(f"{parameter_name} has {len(value)} entries for {len(features)} features.")
    return dict(zip(features, value, strict=True))
