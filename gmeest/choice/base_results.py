"""What the results of both estimators of `ChoiceGME` share: probabilities, fit statistics and effects."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd
from scipy import special

from gmeest._jit import Array
from gmeest.base.effect_results import EffectResults
from gmeest.base.effects import EffectOptions, EffectTarget
from gmeest.base.fit_results import SummaryFields
from gmeest.base.likelihood_results import LikelihoodResults, LikelihoodStatistics, format_name_warning
from gmeest.base.options import validate_fraction
from gmeest.base.prediction import Prediction, build_prediction
from gmeest.choice.effects import evaluate_probabilities
from gmeest.choice.logit import (
    build_indicators,
    compute_indices,
    compute_log_probabilities,
    compute_probabilities,
)
from gmeest.choice.separation import find_diverging_params
from gmeest.errors import GMEError, SeparationWarning, validate_names
from gmeest.estimation.likelihood import LikelihoodOptimum
from gmeest.estimation.sample import Sample

if TYPE_CHECKING:
    from gmeest.choice.model import ChoiceGME


@dataclass(frozen=True, eq=False, kw_only=True)
class ChoiceStatistics(LikelihoodStatistics):
    """Adds the measures of the fitted probabilities.

    Attributes
    ----------
    total_entropy : float
        sum H(p_i), under weights of mean one.
    confusion_matrix : ndarray or None
        The count of rows by observed and by most likely category. None if it needs rows that were removed.
    """

    total_entropy: float
    confusion_matrix: Array | None


@dataclass(frozen=True, eq=False, kw_only=True)
class ChoiceDiagnostics:
    """The names of the coefficients that maximum likelihood would send to infinity."""

    diverging_names: list[str]


ChoiceDiagnosticsT = TypeVar("ChoiceDiagnosticsT", bound=ChoiceDiagnostics)


class BaseChoiceResults(
    LikelihoodResults[ChoiceDiagnosticsT, ChoiceStatistics],
    EffectResults[ChoiceDiagnosticsT, ChoiceStatistics],
):
    """The base class of `ChoiceResults` and `GJPResults`."""

    model: "ChoiceGME"

    def _compute_sample_statistics(self) -> ChoiceStatistics:
        return self._compute_statistics(self._sample)

    def _compute_statistics(self, sample: Sample) -> ChoiceStatistics:
        log_probabilities = compute_log_probabilities(compute_indices(sample.exog, self._params[None]))[0]
        weights = sample.normalized_weights
        is_observed = build_indicators(sample.endog, len(log_probabilities))[0]
        counts = is_observed @ weights
        return ChoiceStatistics(
            log_likelihood=float((log_probabilities * is_observed).sum(axis=0) @ weights),
            null_log_likelihood=float(special.xlogy(counts, counts / counts.sum()).sum()),
            is_weighted=sample.weights is not None,
            total_entropy=-float((log_probabilities * np.exp(log_probabilities)).sum(axis=0) @ weights),
            confusion_matrix=self._count_predictions(sample, log_probabilities.argmax(axis=0)),
        )

    def _count_predictions(self, sample: Sample, predicted_codes: Array) -> Array:
        """Return the confusion matrix, in the order of the model's categories."""
        codes = self.model.codes
        cells = sample.endog[0].astype(np.intp) * len(codes) + predicted_codes
        counts = np.bincount(cells, sample.frequencies[0], len(codes) ** 2)
        return counts.reshape(len(codes), len(codes))[np.ix_(codes, codes)]

    def _get_reported_sample(self) -> Sample | None:
        """Return the rows that the fit statistics cover, or None if some of a chain's were removed."""
        return self._sample

    @property
    def _is_slope(self) -> Array:
        return np.tile(~self.model.design.intercept_mask, len(self.model.categories) - 1)

    def _list_slope_names(self) -> list[str]:
        return [self._labels[index] for index in np.flatnonzero(self._is_slope)]

    def _list_diverging_names(self) -> list[str]:
        optimum = self.get_solved_sample().estimate.optimum
        assert isinstance(optimum, LikelihoodOptimum)
        return [
            self._labels[index] for index in np.flatnonzero(find_diverging_params(optimum, self._is_slope))
        ]

    _warning_category = SeparationWarning

    def _list_warnings(self) -> list[str]:
        return format_name_warning(
            self._diagnostics.diverging_names,
            "The data are separated: {} can predict some choices perfectly, so maximum likelihood has no "
            "estimate. The data give the direction of such an effect, and the priors decide its size.",
        )

    @property
    def prsquared(self) -> float:
        """McFadden's pseudo R-squared, 1 - llf / llnull."""
        return 1 - self.llf / self.llnull if self.llnull < 0 else float("nan")

    @property
    def df_model(self) -> float:
        """The number of identified coefficients, minus the intercepts."""
        return self._identified_param_count - int(np.count_nonzero(~self._is_slope))

    @property
    def probability_entropy(self) -> float:
        """S = sum H(p_i) / (N ln J) over the fitted probabilities: 1 if they are all equal, 0 if certain."""
        return self._statistics.total_entropy / self._max_entropy

    @property
    def entropy_ratio(self) -> float:
        """2 N ln J (1 - S): Stata's statistic for the hypothesis that all categories are equally likely."""
        return 2 * self._max_entropy * (1 - self.probability_entropy)

    @property
    def _max_entropy(self) -> float:
        return self.nobs * float(np.log(len(self.model.categories)))

    @property
    def fittedvalues(self) -> pd.DataFrame:
        """The probabilities on the rows in use."""
        return self.predict()

    @property
    def resid_response(self) -> pd.DataFrame:
        """Each category's indicator minus its probability."""
        return (self._sample.endog[0, :, None] == self.model.codes) - self.predict()

    def predict(self, exog: Any = None, transform: bool = True, which: str = "prob") -> Any:
        """Predict the choice, by default on the rows of the fit.

        Parameters
        ----------
        exog : DataFrame, dict or array, optional
            Columns are matched by name. A row with a missing value gives NaN.
        transform : bool
            False if ``exog`` holds the design's columns, and not the formula's variables.
        which : {"prob", "linear", "category"}
            Each category's probability, its log odds against the base, or the most likely category.

        Returns
        -------
        DataFrame with a column for each category, or for ``"category"`` a Series
        """
        validate_names("value of which", [which], ("prob", "linear", "category"), {"mean": "prob"})
        matrix, row_labels = self._read_exog(exog, transform)
        categories = self.model.categories
        index = compute_indices(matrix[None], self._params[None])[:, self.model.codes]
        is_missing = np.isnan(index[0]).any(axis=0)
        if which == "category":
            codes = np.where(is_missing, -1, index[0].argmax(axis=0))
            return pd.Series(pd.Categorical.from_codes(codes, pd.Index(categories)), row_labels)
        if which == "linear":
            return pd.DataFrame(np.where(is_missing, np.nan, index[0]).T, row_labels, categories)
        return pd.DataFrame(np.exp(compute_log_probabilities(index))[0].T, row_labels, categories)

    def get_prediction(self, exog: Any = None, transform: bool = True) -> Prediction:
        """Return each category's probability, with standard errors and intervals on the logit scale.

        Parameters
        ----------
        exog, transform
            As in `predict`.

        Returns
        -------
        Prediction
        """
        matrix, row_labels = self._read_exog(exog, transform)
        probabilities = compute_probabilities(matrix, self._params)
        variances = []
        for code in self.model.codes:
            slopes = probabilities[code] * ((np.arange(len(probabilities)) == code)[:, None] - probabilities)
            jacobian = np.hstack([slope[:, None] * matrix for slope in slopes[1:]])
            variances.append(self.uncertainty.covariance.transform_variances(jacobian))
        means = pd.DataFrame(probabilities[self.model.codes].T, row_labels, self.model.categories)
        return build_prediction(self, means, np.concatenate(variances), 0.0, 1.0)

    def pred_table(self, threshold: float | None = None) -> pd.DataFrame:
        """Count the rows by their category and their most likely one.

        Parameters
        ----------
        threshold : float, optional
            With two categories, predict the one that is not the base where its probability is above this.

        Returns
        -------
        DataFrame
        """
        categories = self.model.categories
        if threshold is None:
            counts = self._statistics.confusion_matrix
        elif len(categories) > 2:
            raise GMEError(
                f"threshold needs two categories, and the model has {len(categories)}. Omit it to predict "
                "the most likely one."
            )
        else:
            counts = self._count_threshold_predictions(
                validate_fraction("threshold", threshold, inclusive=True)
            )
        if counts is None:
            raise GMEError("pred_table needs the rows of all the samples of a chain, and some were removed.")
        return pd.DataFrame(
            np.rint(counts).astype(np.int64),
            pd.Index(categories, name="observed"),
            pd.Index(categories, name="predicted"),
        )

    def _count_threshold_predictions(self, threshold: float) -> Array | None:
        sample = self._get_reported_sample()
        if sample is None:
            return None
        return self._count_predictions(
            sample, compute_probabilities(sample.exog[0], self._params)[1] > threshold
        )

    def _list_effect_targets(self, options: EffectOptions) -> list[EffectTarget]:
        model = self.model
        if len(model.categories) == 2:
            codes = np.array([1])
            suffixes = [""]
            description = f"the probability of {model.model_family.other_categories[0]}"
        else:
            codes = model.codes
            suffixes = [f"[{category}]" for category in model.categories]
            description = "the probability of each category"
        evaluate = partial(evaluate_probabilities, self._params, codes)
        return [
            EffectTarget(which="prob", description=description, evaluate=evaluate, output_suffixes=suffixes)
        ]

    def _get_title(self) -> str:
        return f"{'Binary' if len(self.model.categories) == 2 else 'Multinomial'} Choice GME Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        others = self.model.model_family.other_categories
        numerator = others[0] if len(others) == 1 else f"{len(others)} others"
        left = [
            ("Estimator:", self.model.estimator),
            ("Log odds of:", f"{numerator} against {self.model.base}"),
            *left,
        ]
        right = [
            ("Pseudo R-squ.:", f"{self.prsquared:.4f}"),
            ("Log-Likelihood:", f"{self.llf:.2f}"),
            ("LL-Null:", f"{self.llnull:.2f}"),
            *right,
        ]
        return left, right
