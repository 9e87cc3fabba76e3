"""The results of a nonlinear model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.effect_averages import ResponseValues
from gmeest.base.effect_results import EffectResults
from gmeest.base.effects import EffectOptions, EffectTarget
from gmeest.base.fit_record import PredictionError
from gmeest.base.fit_results import SummaryFields
from gmeest.base.prediction import Prediction, build_prediction
from gmeest.base.support_results import SupportResults
from gmeest.errors import GMEWarning
from gmeest.estimation.sample import Sample
from gmeest.nonlinear.diagnosis import find_unidentified, format_names, format_point
from gmeest.nonlinear.estimator import NonlinearOptimum
from gmeest.nonlinear.function import MeanFunction
from gmeest.nonlinear.noise import OutcomeMoments
from gmeest.nonlinear.starts import SearchReport, StartFailure

if TYPE_CHECKING:
    from gmeest.nonlinear.model import NonlinearGME

# Marginal effects difference the Jacobian again, so any finite differences in it need a longer step.
_NESTED_STEP = 1e-3
_START_STATUSES = {StartFailure.NOT_CONVERGED: "not converged", StartFailure.NOT_FINITE: "not finite"}


@dataclass(frozen=True, eq=False)
class NonlinearDiagnostics:
    """What a nonlinear fit reports besides its estimates.

    Attributes
    ----------
    sigma : ndarray, (G, G)
        The errors' covariance for a row of mean weight.
    has_default_variance : ndarray, (G,)
        True for a noisy equation without a residual degree of freedom.
    is_unidentified : ndarray, (K,)
    report : SearchReport
    """

    sigma: Array
    has_default_variance: Array
    is_unidentified: Array
    report: SearchReport


@dataclass(frozen=True, eq=False)
class ResidualStatistics:
    """Each equation's weighted sums of squares: of the residuals, and of the outcome about its mean."""

    ssr: Array
    tss: Array


class NonlinearResults(
    SupportResults[NonlinearDiagnostics, ResidualStatistics],
    EffectResults[NonlinearDiagnostics, ResidualStatistics],
):
    """A fitted `NonlinearGME`. In a system, what belongs to an outcome has an entry for each equation."""

    saved_kind = "nonlinear"
    model: "NonlinearGME"
    _warning_category = GMEWarning

    @property
    def _function(self) -> MeanFunction:
        return self.model.model_family.function

    @property
    def _is_noisy(self) -> Array:
        estimator: Any = self.model.definition.estimator
        return estimator.is_noisy

    def _compute_diagnostics(self) -> NonlinearDiagnostics:
        estimate = self.get_solved_sample().estimate
        optimum = estimate.optimum
        assert isinstance(optimum, NonlinearOptimum)
        estimator: Any = estimate.problem.estimator
        noise = estimator.build_noise_model(estimate.problem)
        covariance = noise.estimate_covariance(optimum.descent.residual_products, optimum.params)[0]
        return NonlinearDiagnostics(
            covariance * np.outer(noise.is_noisy, noise.is_noisy) / estimate.problem.statistics.mean_weight,
            noise.is_noisy & ~noise.is_estimable,
            find_unidentified(
                estimate.sandwich.hessian_factor[0],
                optimum.regularization.equalities,
                self._function.rank_tolerance,
            ),
            optimum.report
            or SearchReport(optimum.params, np.zeros(1, int), optimum.params, np.zeros(1), False),
        )

    def _compute_statistics(self, sample: Sample, params: Array) -> ResidualStatistics:
        weights = sample.normalized_weights
        means = self._function.compute_means(params[None], sample.exog[0])[0]
        residuals = np.where(weights[:, None] > 0, sample.endog[0].reshape(means.shape) - means, 0.0)
        variances = OutcomeMoments.from_sample(sample).moments.variance[0, :-1]
        return ResidualStatistics(weights @ residuals**2, weights.sum() * variances)

    def _compute_sample_statistics(self) -> ResidualStatistics:
        return self._compute_statistics(self._sample, self._params)

    def _compute_chain_statistics(self) -> ResidualStatistics:
        pooled = self._pool_chain_samples()
        if pooled is None:
            return ResidualStatistics(*np.full((2, len(self._is_noisy)), np.nan))
        return self._compute_statistics(pooled, self._params)

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        statistics = self._compute_statistics(self._sample, previous_params)
        total_weight = self._sample.total_weights.sum()
        mean_weight = total_weight / self._sample.nobs[0]
        return PredictionError(
            float(mean_weight * statistics.ssr.sum()),
            float(mean_weight * statistics.tss.sum()),
            float(total_weight * len(statistics.ssr)),
        )

    def _label_equations(self, values: Array) -> Any:
        return (
            float(values[0])
            if len(values) == 1
            else pd.Series(values, self._function.equation_names, copy=True)
        )

    def _label_outcomes(self, values: Array, index: pd.Index | None) -> Any:
        if values.shape[1] > 1:
            return pd.DataFrame(values, index, self._function.equation_names)
        return values[:, 0] if index is None else pd.Series(values[:, 0], index)

    @property
    def sigma(self) -> pd.DataFrame:
        """The covariance of the equations' errors, for a row of mean weight. It is zero for exact ones."""
        names = self._function.equation_names
        return pd.DataFrame(self._diagnostics.sigma, names, names, copy=True)

    @property
    def scale(self) -> Any:
        """The variance of the errors: the diagonal of `sigma`."""
        return self._label_equations(self._diagnostics.sigma.diagonal())

    @property
    def ssr(self) -> Any:
        """The sum of squared residuals, under weights of mean one."""
        return self._label_equations(self._statistics.ssr)

    @property
    def rsquared(self) -> Any:
        """One less `ssr` over the outcome's sum of squares about its mean."""
        statistics = self._statistics
        return self._label_equations(
            1 - statistics.ssr / np.where(statistics.tss > 0, statistics.tss, np.nan)
        )

    @property
    def fittedvalues(self) -> Any:
        """The mean outcome on the rows in use."""
        return self.predict()

    @property
    def resid(self) -> Any:
        """The outcome less `fittedvalues`."""
        return self._sample.endog[0] - self.fittedvalues

    @property
    def unidentified(self) -> list[str]:
        """The parameters that the data alone do not identify, and that therefore depend on the priors."""
        return self._names[self._diagnostics.is_unidentified].tolist()

    @property
    def optima(self) -> pd.DataFrame:
        """The parameters at each distinct optimum, best first.

        ``excess_objective`` is in units of log likelihood above the best, and ``start_count`` counts the
        starts that ended there.
        """
        report = self._diagnostics.report
        start_counts = np.bincount(report.optimum_indices[report.optimum_indices >= 0])
        search = pd.DataFrame({"excess_objective": report.excess_objectives, "start_count": start_counts})
        return pd.concat([pd.DataFrame(report.optima, columns=self._labels), search], axis=1)

    @property
    def starts(self) -> pd.DataFrame:
        """Each start, with its ``status``: a row of `optima`, ``"not converged"`` or ``"not finite"``."""
        report = self._diagnostics.report
        statuses = [_START_STATUSES.get(index, f"optimum {index}") for index in report.optimum_indices]
        return pd.concat(
            [pd.DataFrame(report.starts, columns=self._labels), pd.Series(statuses, name="status")], axis=1
        )

    def predict(self, exog: Any = None, transform: bool = True) -> Any:
        """Predict the outcome, by default on the rows of the fit.

        Parameters
        ----------
        exog, transform
            As in `GMEResults.predict`.

        Returns
        -------
        Series, or an array for rows without labels. A system gives a DataFrame.
        """
        matrix, labels = self._read_exog(exog, transform)
        means = self._function.compute_means(self._params[None], matrix)[0]
        means[np.isnan(matrix).any(axis=1)] = np.nan
        return self._label_outcomes(means, labels)

    def get_prediction(self, exog: Any = None, transform: bool = True) -> Prediction:
        """Return the mean outcome, with standard errors by the delta method and intervals.

        Parameters
        ----------
        exog, transform
            As in `predict`.

        Returns
        -------
        Prediction
        """
        matrix = self._read_exog(exog, transform)[0]
        jacobian = self._function.linearize(self._params[None], matrix)[1][0]
        jacobian[np.isnan(matrix).any(axis=1)] = np.nan
        variances = self.uncertainty.covariance.transform_variances(
            np.concatenate(jacobian.transpose(1, 0, 2))
        )
        return build_prediction(self, self.predict(exog, transform), variances)

    def _list_effect_targets(self, options: EffectOptions) -> list[EffectTarget]:
        def evaluate(exog: Array) -> ResponseValues:
            means, jacobian = self._function.linearize(self._params[None], exog, _NESTED_STEP)
            return means[0].T, lambda weights: np.einsum("gn,ngk->gk", weights, jacobian[0])

        names = self._function.equation_names
        suffixes = [f"[{name}]" for name in names] if len(names) > 1 else [""]
        return [
            EffectTarget(
                which="mean", description="the mean outcome", evaluate=evaluate, output_suffixes=suffixes
            )
        ]

    def _test_all_slopes(self) -> None:
        return None

    def _list_warnings(self) -> list[str]:
        diagnostics = self._diagnostics
        report = diagnostics.report
        messages = []
        if len(report.optima) > 1:
            messages.append(
                f"The starts ended at {len(report.optima)} different optima, and the estimates are the best. "
                f"The objective is {max(report.excess_objectives[1], 0):.3g} higher at "
                f"{format_point(self._labels, report.optima[1])}. See results.optima."
            )
        if report.has_better_failure:
            messages.append(
                "A start that did not converge fitted better than the estimates, which may be only a local "
                "optimum. A parameter may be running off to infinity. See results.starts."
            )
        if diagnostics.is_unidentified.any() and not self._is_underdetermined:
            messages.append(self._describe_unidentified())
        return messages

    @property
    def _is_underdetermined(self) -> bool:
        return self.df_resid < 1

    def _describe_unidentified(self) -> str:
        names = format_names(self._labels, self._diagnostics.is_unidentified)
        return f"The data do not identify {names}, whose estimates depend on their priors."

    def _get_title(self) -> str:
        return "NonlinearGME Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        report = self._diagnostics.report
        fields = [("Starts at optimum:", f"{np.sum(report.optimum_indices == 0)} of {len(report.starts)}")]
        if len(self._is_noisy) > 1:
            fields.insert(0, ("Equations:", str(len(self._is_noisy))))
        elif self._is_noisy[0]:
            fields[:0] = [("R-squared:", f"{self.rsquared:.3f}"), ("Residual sd:", f"{self.scale**0.5:.4g}")]
        return left, [*fields, *right]

    def _describe_automatic_supports(self) -> str:
        return f"Unpenalized: {format_names(self._labels, self.model.definition.spec.is_automatic)}."

    def summary_notes(self) -> list[str]:
        notes = super().summary_notes()
        diagnostics = self._diagnostics
        function = self._function
        if diagnostics.is_unidentified.any() and self._is_underdetermined:
            notes.append(self._describe_unidentified())
        if not self._is_noisy.all():
            notes.append(f"Exact equations: {format_names(function.equation_names, ~self._is_noisy)}.")
        if diagnostics.has_default_variance.any():
            notes.append(
                f"Without residual degrees of freedom, the errors of "
                f"{format_names(function.equation_names, diagnostics.has_default_variance)} are given the "
                "outcome's own variance."
            )
        is_nonfinite = diagnostics.report.optimum_indices == StartFailure.NOT_FINITE
        if is_nonfinite.any():
            point = format_point(self._labels, diagnostics.report.starts[is_nonfinite.argmax()])
            notes.append(
                f"The function is not finite at {is_nonfinite.sum()} of the starts, such as {point}."
            )
        return notes
