"""The results of SystemGME."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.block_results import BlockResults
from gmeest.base.effect_averages import ResponseValues
from gmeest.base.effect_results import EffectResults
from gmeest.base.effects import EffectOptions, EffectTarget
from gmeest.base.family import list_slope_names
from gmeest.base.fit_record import PredictionError
from gmeest.base.fit_results import SummaryFields
from gmeest.base.model import ModelData
from gmeest.base.prediction import Prediction, build_prediction
from gmeest.entropy.linalg import scatter_columns
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.report.summary import Table
from gmeest.systems.equation import EquationModel, EquationResults, select_covariance, select_uncertainty

if TYPE_CHECKING:
    from gmeest.systems.model import SystemGME


@dataclass(frozen=True, eq=False)
class SystemDiagnostics:
    """The errors' covariance, of shape (G, G), and the number of adding-up identities imposed."""

    sigma: Array
    sum_count: int


@dataclass(frozen=True, eq=False)
class SystemStatistics:
    """Each equation's R-squared, and the outcomes' weighted squares about their means, summed over all."""

    rsquared: Array
    tss: float

    @classmethod
    def from_squares(cls, ssr: Array, tss: Array) -> "SystemStatistics":
        """Return the statistics of each equation's residual and total sums of squares."""
        return cls(1 - ssr / np.where(tss > 0, tss, np.nan), float(tss.sum()))


class SystemResults(
    BlockResults[SystemDiagnostics, SystemStatistics], EffectResults[SystemDiagnostics, SystemStatistics]
):
    """A fitted `SystemGME` model."""

    saved_kind = "system"
    model: "SystemGME"

    def _compute_diagnostics(self) -> SystemDiagnostics:
        estimate = self.get_solved_sample().estimate
        moments = estimate.problem.statistics.moments
        residuals = self.model.system_layout.compute_residuals(
            moments.quadratic_loss.matrix, self._params[None]
        )[0]
        df_fraction = self.df_resid / self.record.total_nobs or np.nan
        sum_count = 0
        if self.model.estimator == "gls":
            sum_count = round(np.trace(estimate.regularization.nuisance[0]))
        return SystemDiagnostics(residuals.T @ residuals / moments.total_weight[0] / df_fraction, sum_count)

    def _compute_sample_statistics(self) -> SystemStatistics:
        weights = self._sample.total_weights[0]
        endog = self._sample.endog[0]
        tss = weights @ (endog - np.average(endog, axis=0, weights=weights)) ** 2
        return SystemStatistics.from_squares(self._compute_ssr(self._params), tss)

    def _compute_chain_statistics(self) -> SystemStatistics:
        layout = self.model.system_layout
        moments = self._pool_cross_products()
        if moments is None:
            return SystemStatistics(np.full(layout.equation_count, np.nan), np.nan)
        residuals = layout.compute_residuals(moments.quadratic_loss.matrix, self._params[None])[0]
        tss = moments.total_weight[0] * moments.variance[0, -layout.equation_count :]
        return SystemStatistics.from_squares((residuals**2).sum(axis=0), tss)

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        return PredictionError(
            float(self._compute_ssr(previous_params).sum()),
            self._sample_statistics.tss,
            float(self._sample.total_weights.sum() * len(self.model.designs)),
        )

    def _compute_residuals(self, params: Array) -> Array:
        return self._sample.endog[0] - self.model.predict(params)

    def _compute_ssr(self, params: Array) -> Array:
        return self._sample.total_weights[0] @ self._compute_residuals(params) ** 2

    def _get_error_multipliers(self) -> tuple[Support, Array, Array] | None:
        """Return those of this sample, which has an error for each row and equation."""
        optimum = self.get_solved_sample().estimate.optimum
        errors = optimum.get_error_multipliers()
        if errors is None:
            return None
        multipliers, weights = errors
        rows = slice(-self._sample.endog.size, None)
        return (
            optimum.regularization.get_errors().support.select(rows),
            multipliers[:, rows],
            weights[:, rows],
        )

    def _label_equations(self, values: Array, index: Any) -> pd.DataFrame:
        return pd.DataFrame(values, index=index, columns=list(self.model.designs), copy=True)

    @property
    def sigma(self) -> pd.DataFrame:
        """The covariance of the equations' errors, from the residuals, with the divisor `df_resid`."""
        return self._label_equations(self._diagnostics.sigma, list(self.model.designs))

    @property
    def fittedvalues(self) -> pd.DataFrame:
        """A column for each equation, on the rows in use."""
        index = self._data.index
        return self._label_equations(self.model.predict(self._params), index)

    @property
    def resid(self) -> pd.DataFrame:
        """The outcomes less `fittedvalues`."""
        return self._label_equations(self._compute_residuals(self._params), self._data.index)

    @property
    def equations(self) -> dict[str, EquationResults]:
        """Each equation's estimates and tests, under the names of its own columns."""
        equations = {}
        for equation_index, (name, design) in enumerate(self.model.designs.items()):
            indices = self.model.system_layout.get_param_indices(equation_index)
            equations[name] = EquationResults(
                EquationModel(ModelData(list(design.names), name, None), str(design.outcome)),
                self._params[indices],
                select_uncertainty(self.uncertainty, indices),
                nobs=self.nobs,
                df_resid=self.df_resid,
                rsquared=float(self._statistics.rsquared[equation_index]),
            )
        return equations

    def predict(self, exog: Any = None) -> pd.DataFrame:
        """Predict every outcome, by default on the rows of the fit.

        Parameters
        ----------
        exog : DataFrame or dict, optional
            Columns are matched by name. For a model made from arrays it may be a dict with each equation's
            ``exog``. A missing value gives NaN in the equations that need it.

        Returns
        -------
        DataFrame
            A column for each equation.
        """
        return self._compute_means(*self._read_equation_exog(exog))

    def _compute_means(self, matrices: Sequence[Array], index: pd.Index | None) -> pd.DataFrame:
        means = [
            matrix @ self._params[self.model.system_layout.get_param_indices(equation_index)]
            for equation_index, matrix in enumerate(matrices)
        ]
        return self._label_equations(np.column_stack(means), index)

    def get_prediction(self, exog: Any = None) -> Prediction:
        """Return `predict` with standard errors and intervals.

        Parameters
        ----------
        exog
            As in `predict`.

        Returns
        -------
        Prediction
        """
        matrices, index = self._read_equation_exog(exog)
        variances = []
        for equation_index, matrix in enumerate(matrices):
            indices = self.model.system_layout.get_param_indices(equation_index)
            variances.append(
                select_covariance(self.uncertainty.covariance, indices).transform_variances(matrix)
            )
        return build_prediction(self, self._compute_means(matrices, index), np.concatenate(variances))

    def _list_effect_targets(self, options: EffectOptions) -> list[EffectTarget]:
        def evaluate(equation_index: int, exog: Array) -> ResponseValues:
            indices = self.model.system_layout.get_param_indices(equation_index)
            means = exog @ self._params[indices]
            return means[None], lambda weights: scatter_columns(weights @ exog, indices, len(self._params))

        matrices = self._read_equation_exog(None)[0]
        return [
            EffectTarget(
                which="mean",
                description="the mean outcome of each equation",
                evaluate=partial(evaluate, equation_index),
                output_suffixes=[f"[{name}]"],
                designs=[design],
                matrices=[matrices[equation_index]],
            )
            for equation_index, (name, design) in enumerate(self.model.designs.items())
        ]

    def _read_equation_exog(self, exog: Any) -> tuple[Sequence[Array], pd.Index | None]:
        if exog is None:
            layout = self.model.system_layout
            return [
                self._sample.exog[0][:, layout.column_indices[layout.get_param_indices(equation_index)]]
                for equation_index in range(layout.equation_count)
            ], self._data.index
        designs = self.model.designs
        is_by_equation = (
            isinstance(exog, Mapping) and self.model.formula is None and exog.keys() == designs.keys()
        )
        matrices, indexes = zip(
            *(design.exog(exog[name] if is_by_equation else exog) for name, design in designs.items()),
            strict=True,
        )
        row_counts = [len(matrix) for matrix in matrices]
        if len(set(row_counts)) > 1:
            raise GMEError(f"Every equation's exog must have the same rows; got row counts {row_counts}.")
        return matrices, indexes[0]

    def _list_slope_names(self) -> list[str]:
        designs = self.model.designs.items()
        return [f"{equation}_{name}" for equation, design in designs for name in list_slope_names(design)]

    def _get_title(self) -> str:
        return "SystemGME Regression Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        right.append(("Equations:", str(len(self.model.designs))))
        if self.model.estimator == "stacked":
            right.append(("Noise entropy:", f"{self.noise_entropy:.4f}"))
        return [("Estimator:", "iterated gls" if self.model.iterate else self.model.estimator), *left], right

    def _build_tables(self, names: Sequence[str], alpha: float) -> list[Table]:
        tables = []
        for equation_index, (name, design) in enumerate(self.model.designs.items()):
            indices = self.model.system_layout.get_param_indices(equation_index)
            title = f"{name}: {design.outcome}, R-squared {self._statistics.rsquared[equation_index]:.3f}"
            tables.append(self.coefficient_table(alpha, [names[index] for index in indices], indices, title))
        return tables

    def summary_notes(self) -> list[str]:
        notes = super().summary_notes()
        if self._diagnostics.sum_count:
            notes.append("The outcomes add up, so the coefficients were made to add up too.")
        return notes
