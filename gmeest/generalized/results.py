"""The results of a generalized linear model."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.genmod.families import links

from gmeest._jit import Array
from gmeest.base.coefficient_results import NotApplicableError
from gmeest.base.effect_averages import ResponseValues
from gmeest.base.effect_results import EffectResults
from gmeest.base.effects import EffectOptions, EffectTarget
from gmeest.base.fit_record import PredictionError
from gmeest.base.fit_results import SummaryFields
from gmeest.base.likelihood_results import LikelihoodStatistics, LikelihoodSupportResults
from gmeest.base.prediction import Prediction
from gmeest.base.support_points import read_floats
from gmeest.data.frames import to_row_frame
from gmeest.data.rows import RowSelection
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.solvers.smooth import minimize_ridge
from gmeest.errors import GMEError, validate_names
from gmeest.generalized.estimator import OffsetSample
from gmeest.generalized.family import OFFSET_OPTIONS

if TYPE_CHECKING:
    from gmeest.generalized.model import GeneralizedLinearGME


@dataclass(frozen=True, eq=False, kw_only=True)
class DevianceStatistics(LikelihoodStatistics):
    """Adds the deviance at the estimates, and that with a constant and the offset alone."""

    deviance: float
    null_deviance: float


@dataclass(frozen=True)
class DispersionDiagnostics:
    """Pearson's estimate of the dispersion, and whether it is known to be one."""

    scale: float
    is_binary: bool


class GeneralizedLinearResults(
    LikelihoodSupportResults[DispersionDiagnostics, DevianceStatistics],
    EffectResults[DispersionDiagnostics, DevianceStatistics],
):
    """A fitted `GeneralizedLinearGME`."""

    saved_kind = "generalized"
    model: "GeneralizedLinearGME"
    _sample: OffsetSample

    def _compute_diagnostics(self) -> DispersionDiagnostics:
        problem = self.get_solved_sample().estimate.problem
        estimator: Any = problem.estimator
        scale = estimator.estimate_dispersion(problem, self._params[None])
        return DispersionDiagnostics(float(scale[0]), bool(estimator.is_binary(problem)[0]))

    def _compute_sample_statistics(self) -> DevianceStatistics:
        return self._compute_statistics(self._sample)

    def _compute_chain_statistics(self) -> DevianceStatistics:
        pooled = self._pool_chain_samples()
        if pooled is not None:
            return self._compute_statistics(pooled)
        names = ("log_likelihood", "null_log_likelihood", "deviance", "null_deviance")
        return replace(self._sample_statistics, **dict.fromkeys(names, np.nan))  # type: ignore[arg-type]

    def _compute_statistics(self, sample: OffsetSample) -> DevianceStatistics:
        estimator: Any = self.model.definition.estimator
        endog = sample.endog[0]
        weights = sample.normalized_weights
        loss = estimator.build_loss(
            replace(sample, exog=np.ones((1, len(sample), 1))), weights[None] / self.scale, None
        )
        start = loss(np.average(sample.exog @ self._params, axis=1, weights=weights)[None])
        intercept = minimize_ridge(
            loss, QuadraticLoss(np.zeros((1, 1, 1)), np.zeros((1, 1))), np.zeros((1, 1)), start, 1e-10
        )[0][0]
        indices = np.stack(np.broadcast_arrays(sample.exog[0] @ self._params, intercept)) + sample.offset
        distribution = estimator.distribution
        log_likelihood, null_log_likelihood = (
            float(weights @ distribution.compute_log_likelihoods(endog, index, self.scale))
            for index in indices
        )
        deviance, null_deviance = (2 * distribution.expand_deviance(endog, indices)[0] @ weights).tolist()
        return DevianceStatistics(
            log_likelihood=log_likelihood,
            null_log_likelihood=null_log_likelihood,
            is_weighted=sample.weights is not None,
            deviance=deviance,
            null_deviance=null_deviance,
        )

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        endog = self._sample.endog[0]
        weights = self._sample.total_weights[0]
        ssr = weights @ (endog - self.model.predict(previous_params)) ** 2
        tss = weights @ (endog - np.average(endog, weights=weights)) ** 2
        return PredictionError(float(ssr), float(tss), float(weights.sum()))

    @property
    def scale(self) -> float:
        """Pearson's estimate of the dispersion, for a row of mean weight. It is 1 for a binary outcome."""
        return self._diagnostics.scale

    @property
    def deviance(self) -> float:
        """The deviance at the estimates, under weights of mean one."""
        return self._statistics.deviance

    @property
    def null_deviance(self) -> float:
        """The deviance with a constant and the offset alone."""
        return self._statistics.null_deviance

    @property
    def df_model(self) -> float:
        """The rank of the design, less one and less any equality restrictions."""
        return self._identified_param_count - 1

    @property
    def llr_pvalue(self) -> float:
        """The p value of `llr`, for a binary outcome. Otherwise use ``f_pvalue``."""
        if not self._diagnostics.is_binary:
            raise NotApplicableError(
                "llr is chi-square only if the family's variance is right. Use f_pvalue."
            )
        return super().llr_pvalue

    @property
    def fittedvalues(self) -> pd.Series:
        """The mean outcome on the rows in use."""
        return self.predict()

    @property
    def resid_response(self) -> pd.Series:
        """The outcome less its mean."""
        return self._sample.endog[0] - self.fittedvalues

    @property
    def resid_pearson(self) -> pd.Series:
        """`resid_response` over the square root of the family's variance function."""
        return self.resid_response / np.sqrt(self.model.family.variance(self.fittedvalues.to_numpy()))

    @property
    def resid_deviance(self) -> pd.Series:
        """The signed square root of each row's deviance."""
        return self._label_rows(
            self.model.family.resid_dev(self._sample.endog[0], self.fittedvalues.to_numpy())
        )

    def predict(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        offset: Any = None,
        exposure: Any = None,
        which: str = "mean",
    ) -> Any:
        """Predict the outcome, by default on the rows of the fit.

        Parameters
        ----------
        exog, transform
            As in `GMEResults.predict`.
        offset, exposure : float, array_like or str, optional
            The default is the fit's column. If the fit had an array, new rows need one too.
        which : {"mean", "linear"}
            The mean outcome, or the index with its offset.

        Returns
        -------
        Series, or an array for rows without labels
        """
        validate_names("value of which", [which], ("mean", "linear"))
        _, index, labels = self._compute_index(exog, transform, offset, exposure)
        predictions = index if which == "linear" else self.model.family.link.inverse(index)
        return predictions if labels is None else pd.Series(predictions, index=labels)

    def get_prediction(
        self,
        exog: Any = None,
        transform: bool = True,
        *,
        offset: Any = None,
        exposure: Any = None,
        which: str = "mean",
    ) -> Prediction:
        """Return the mean outcome, with standard errors and intervals on the scale of the link.

        Parameters
        ----------
        exog, transform, offset, exposure, which
            As in `predict`.

        Returns
        -------
        Prediction
        """
        validate_names("value of which", [which], ("mean", "linear"))
        link = self.model.family.link if which == "mean" else links.Identity()
        matrix, index, labels = self._compute_index(exog, transform, offset, exposure)
        errors = np.sqrt(self.uncertainty.covariance.transform_variances(matrix))
        return Prediction(
            pd.Series(link.inverse(index), labels),
            pd.Series(np.abs(link.inverse_deriv(index)) * errors, labels),
            self._compute_critical_value,
            lambda multiple: link.inverse(index + multiple * errors),
        )

    def _compute_index(
        self, exog: Any, transform: bool, offset: Any, exposure: Any
    ) -> tuple[Array, Array, pd.Index | None]:
        """Return the design matrix of `predict`, the index with its offset, and the rows' labels."""
        matrix, labels = self._read_exog(exog, transform)
        offset_options = {
            name: value
            for name, value in zip(OFFSET_OPTIONS, (offset, exposure), strict=True)
            if value is not None
        }
        if exog is None and not offset_options:
            offsets = self._sample.offset[0]
        else:
            offsets = self._read_offset(offset_options, exog, len(matrix), labels)
        return matrix, matrix @ self._params + offsets, labels

    def _read_offset(
        self, offset_options: dict[str, Any], exog: Any, row_count: int, labels: pd.Index | None
    ) -> Array:
        schema = self.model.definition.schema
        for name in set(schema.array_weights).intersection(OFFSET_OPTIONS) - offset_options.keys():
            raise GMEError(f"{name} was an array in the fit, so predict needs {name} too.")
        columns = {}
        for name, value in (
            {name: schema.row_columns.get(name) for name in OFFSET_OPTIONS} | offset_options
        ).items():
            if isinstance(value, str):
                value = (
                    self._data.get_column(value, name)
                    if exog is None
                    else RowSelection.from_frame(to_row_frame(exog)).match(value, name)
                )
            elif value is not None and np.ndim(value):
                value = RowSelection(row_count, labels).match(value, name)
            if value is not None:
                columns[name] = read_floats(value, name)
        return self.model.model_family.compute_offset(columns, row_count)

    def _list_effect_targets(self, options: EffectOptions) -> list[EffectTarget]:
        sample = self._sample
        link = self.model.family.link
        offset = sample.offset[0]
        if options.at == "mean":
            offset = np.average(offset, weights=sample.total_weights[0])

        def evaluate(exog: Array) -> ResponseValues:
            index = exog @ self._params + offset
            return link.inverse(index)[None], lambda weights: weights * link.inverse_deriv(index) @ exog

        return [EffectTarget(which="mean", description="the mean outcome", evaluate=evaluate)]

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        distribution = self.model.model_family.distribution
        fit_fields = [
            ("Deviance:", f"{self.deviance:.5g}"),
            ("Null deviance:", f"{self.null_deviance:.5g}"),
            ("Scale:", f"{self.scale:.4g}"),
        ]
        return [
            ("Model Family:", distribution.family_name),
            ("Link Function:", distribution.link_name),
            *left,
        ], [*fit_fields, *right]

    def summary_notes(self) -> list[str]:
        notes = super().summary_notes()
        if self.cov_type == "asymptotic" and not self._diagnostics.is_binary:
            notes.insert(1, "They do not rely on the family's variance function.")
        return notes
