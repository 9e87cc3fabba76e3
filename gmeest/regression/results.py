"""The results of GME and GCE."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.chain_results import compute_rsquared
from gmeest.base.error_support import attach_noise_variance
from gmeest.base.fit_results import SummaryFields
from gmeest.base.linear_results import LinearResults
from gmeest.base.support_points import read_floats
from gmeest.data.rows import RowSelection
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.linear_summaries import LinearStatistics
from gmeest.estimation.sample import Sample
from gmeest.regression import plots
from gmeest.regression.error_support import list_orthogonal_labels
from gmeest.regression.sensitivity import Sensitivity
from gmeest.report.estimates import format_interval

if TYPE_CHECKING:
    from gmeest.regression.model import GME

# An error within this fraction of its support's range from a bound counts as being at it.
_BOUND_FRACTION = 0.01


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionStatistics:
    """Sums of squares under weights of mean one. ``tss`` is centred if the columns span a constant."""

    k_constant: int
    ssr: float
    tss: float


@dataclass(frozen=True, eq=False, kw_only=True)
class ErrorDiagnostics:
    """The error term of the last sample.

    Attributes
    ----------
    scale : float
        The variance of an error of unit weight.
    equation_count, errors_at_bound : int
        The rows or moments of the program, and how many of their errors are at a bound.
    error_points : ndarray or None
        None if they vary by row.
    noise_weight, is_calibrated, noise_variance
        The weight of the errors' entropy, and the variance that it stands for.
    moment_multipliers : ndarray or None
        In the moment form.
    cv_table : DataFrame or None
    """

    scale: float
    equation_count: int
    errors_at_bound: int
    error_points: Array | None
    noise_weight: float
    is_calibrated: bool
    noise_variance: float
    moment_multipliers: Array | None
    cv_table: pd.DataFrame | None


class GMEResults(LinearResults[ErrorDiagnostics, RegressionStatistics]):
    """A fitted `GME` or `GCE` model."""

    saved_kind = "regression"
    model: "GME"
    _sensitivity_class = Sensitivity

    @property
    def _form(self) -> str:
        return self.model.linear_estimator.form

    def _compute_diagnostics(self) -> ErrorDiagnostics:
        estimate = self.get_solved_sample().estimate
        error_term = estimate.regularization.get_errors()
        support, multipliers, weights = self._get_error_multipliers()
        errors = support.center
        if np.abs(multipliers).max() * np.ptp(support.points) > 2:
            errors = np.vecdot(support.compute_probabilities(multipliers), support.points)
        bound_distance = np.minimum(errors - support.lower, support.upper - errors) / (
            support.upper - support.lower
        )
        if self.record.sample_count > 1 or self.df_resid <= 0:
            is_row_wise = estimate.problem.sample.error_prior is not None
            scale = np.ravel(estimate.sandwich.noise_variance)[0] * (
                support.variance.mean() if is_row_wise else 1.0
            )
        else:
            scale = self._sample_statistics.ssr / self.df_resid
        noise_ratio = error_term.noise_ratio[0]
        return ErrorDiagnostics(
            scale=float(scale),
            equation_count=estimate.optimum.program.exog.shape[1],
            errors_at_bound=int(np.count_nonzero((bound_distance < _BOUND_FRACTION) & (weights > 0))),
            error_points=support.points[0] if support.points.shape[1] == 1 or self._form != "data" else None,
            noise_weight=float(noise_ratio / (1 + noise_ratio)),
            is_calibrated=error_term.is_calibrated,
            noise_variance=float(support.variance.mean() / noise_ratio),
            moment_multipliers=None if self._form == "data" else multipliers[0],
            cv_table=estimate.regularization.nuisance,
        )

    def _compute_sample_statistics(self) -> RegressionStatistics:
        sample = self._sample
        k_constant, tss = _compute_total_squares(_compute_moments(sample), len(sample))
        return RegressionStatistics(k_constant=k_constant, ssr=self._compute_ssr(self._params), tss=tss)

    def _compute_chain_statistics(self) -> RegressionStatistics:
        statistics: LinearStatistics = self._chain_summary.statistics
        moments = statistics.moments
        # Row-wise error supports and priors enter the weights of those moments, but not those of R-squared.
        has_plain_weights = np.allclose(
            moments.total_weight, statistics.mean_weight * moments.row_count, 1e-10, 0.0
        )
        if self.model.linear_estimator.error_spec.support is None or not has_plain_weights:
            pooled = self._pool_chain_samples()
            if pooled is None:
                return RegressionStatistics(
                    k_constant=self._sample_statistics.k_constant, ssr=np.nan, tss=np.nan
                )
            moments = _compute_moments(pooled)
        k_constant, tss = _compute_total_squares(moments, int(self.record.total_nobs))
        return RegressionStatistics(
            k_constant=k_constant,
            ssr=2 * float(moments.quadratic_loss.compute_value(self._params[None])[0]),
            tss=tss,
        )

    def _get_error_multipliers(self) -> tuple[Support, Array, Array]:
        """A loaded fit recovers them without solving again."""
        if self._form != "data":
            support = self.get_stored_sample().regularization.get_errors().support
            if self.derived.diagnostics is None:
                optimum = self.get_solved_sample().estimate.optimum
                return support, optimum.solution.error_natural_params, optimum.program.row_weight
            assert self.derived.diagnostics.moment_multipliers is not None
            multipliers = self.derived.diagnostics.moment_multipliers[None]
            return support, multipliers, np.ones(multipliers.shape)
        if self._solved is not None:
            errors = super()._get_error_multipliers()
            assert errors is not None
            return errors
        regularization = self.model.definition.estimator.adapt_regularization(
            self.get_stored_sample().regularization, self._sample
        )
        support = regularization.get_errors().support
        return (
            support,
            solve_natural_params(support, self._compute_residuals(self._params)[None])[0],
            self._sample.total_weights,
        )

    @property
    def cv_table(self) -> pd.DataFrame | None:
        """Under ``support=CV(...)``, the held-out error at each width."""
        table = self._diagnostics.cv_table
        return None if table is None else table.copy()

    @property
    def noise_weight(self) -> float:
        """The weight that the errors' entropy had."""
        return self._diagnostics.noise_weight

    @property
    def df_model(self) -> float:
        """The rank of the design, less the intercept and any equality restrictions."""
        return self.record.total_nobs - self.df_resid - self.k_constant

    @property
    def k_constant(self) -> int:
        """1 if the columns span a constant, else 0."""
        return self._statistics.k_constant

    @property
    def ssr(self) -> float:
        """The weighted sum of squared residuals."""
        return self._statistics.ssr

    @property
    def scale(self) -> float:
        """The variance of an error of unit weight, pooled over a chain.

        With no degrees of freedom, that which the fit assumed.
        """
        return self._diagnostics.scale

    @property
    def rsquared(self) -> float:
        """1 - ssr over the total sum of squares, which is centred if the model has a constant."""
        return compute_rsquared(self.ssr, self._statistics.tss)

    @property
    def rsquared_adj(self) -> float:
        """R-squared adjusted for degrees of freedom."""
        df = self.nobs - self.df_model - self.k_constant
        return 1 - (1 - self.rsquared) * (self.nobs - self.k_constant) / df if df > 0 else float("nan")

    def _get_equation_labels(self) -> Any:
        return (
            self._data.index
            if self._form == "data"
            else self.model.get_equation_labels(self.get_solved_sample())
        )

    @property
    def multipliers(self) -> pd.Series:
        """The Lagrange multiplier m of each row or moment: its posterior is the prior times exp(m v)."""
        return pd.Series(self._get_error_multipliers()[1][0], index=self._get_equation_labels(), copy=True)

    @property
    def error_support(self) -> Any:
        """The errors' support points. Passed back with `support`, they give the same fit.

        They are an array, with a row for each row of the data if those differ. The default moment form gives
        a DataFrame whose labels mark its moments. Points that were chosen from the data carry their weight.
        """
        diagnostics = self._diagnostics
        points = diagnostics.error_points
        if points is None:
            points = self._get_error_multipliers()[0].points[0]
        spec = self.model.linear_estimator.error_spec
        noise_variance = (
            diagnostics.noise_variance if spec.rule == "automatic" or spec.noise_variance else None
        )
        if self._form != "orthogonal":
            return attach_noise_variance(points[0] if len(points) == 1 else points, noise_variance)
        labels = list_orthogonal_labels(diagnostics.equation_count)
        table = pd.DataFrame(np.broadcast_to(points, (len(labels), points.shape[1])), index=labels, copy=True)
        table.attrs["noise_variance"] = noise_variance
        return table

    @property
    def error_posterior(self) -> pd.DataFrame:
        """The estimated probabilities on the error support, for each row or moment."""
        support, multipliers, _ = self._get_error_multipliers()
        return pd.DataFrame(support.compute_probabilities(multipliers)[0], index=self._get_equation_labels())

    def get_prediction(self, exog: Any = None, transform: bool = True, weights: Any = None) -> Any:
        """Return `predict` with standard errors and intervals, as statsmodels gives them.

        Parameters
        ----------
        exog, transform
            As in `predict`.
        weights : float or array_like, optional
            The rows' precision weights, on the scale of the fit's, for the interval of an observation. By
            default the fit's rows have their own, and new rows the mean weight.

        Returns
        -------
        PredictionResults
        """
        from statsmodels.regression.linear_model import PredictionResults

        matrix, index = self._read_exog(exog, transform)
        if weights is None and exog is None and self._sample.weights is not None:
            weights = self._sample.weights[0]
        if weights is None:
            statistics = (
                self._chain_summary.statistics
                if self._solved is None
                else self._solved.estimate.problem.statistics
            )
            weights = statistics.mean_weight.item()
        if np.ndim(weights):
            weights = RowSelection(len(matrix), index).match(weights, "weights")
        weights = read_floats(weights, "weights")
        if weights.ndim > 1 or (weights <= 0).any():
            raise GMEError("weights must be one positive number, or one for each row.")
        variances = self.uncertainty.covariance.transform_variances(matrix)
        distribution = "t" if self.use_t else "norm"
        return PredictionResults(
            matrix @ self._params,
            variances,
            self.scale / weights,
            self.df_resid_inference,
            distribution,
            index,
        )

    def plot_cv(self, ax: Any = None) -> Any:
        """Draw the held-out error against the supports' width.

        Parameters
        ----------
        ax : Axes, optional

        Returns
        -------
        Figure
        """
        if self.cv_table is None:
            raise GMEError("This plot needs a fit with support=gmeest.CV().")
        return plots.plot_cross_validation(self.cv_table, ax)

    def plot_residuals(self, ax: Any = None) -> Any:
        """Draw the residuals against fitted values, normal quantiles and row order.

        Parameters
        ----------
        ax : three Axes, optional

        Returns
        -------
        Figure
        """
        points = self._diagnostics.error_points if self._form == "data" else None
        bounds = None if points is None else (points.min(), points.max())
        return plots.plot_residuals(
            self._compute_residuals(self._params), self.fittedvalues.to_numpy(), bounds, ax
        )

    def _get_title(self) -> str:
        return f"{type(self.model).__name__} Regression Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        points = self._diagnostics.error_points
        weight = self.noise_weight
        name = type(self.model).__name__
        return [("Model:", name if self._form == "data" else f"{name}, moment form"), *left], [
            ("R-squared:" if self.k_constant else "R-squared (uncentered):", f"{self.rsquared:.3f}"),
            *right,
            ("Noise entropy:", f"{self.noise_entropy:.4f}"),
            ("Error support:", "by row" if points is None or len(points) > 1 else format_interval(points)),
            (
                "Noise weight:",
                f"{weight:.4f}, calibrated" if self._diagnostics.is_calibrated else f"{weight:g}",
            ),
        ]

    def _describe_support_rule(self) -> str:
        return super()._describe_support_rule() if self.cv_table is None else "by cross-validation"

    def summary_notes(self) -> list[str]:
        notes = super().summary_notes()
        count = self._diagnostics.errors_at_bound
        if count:
            notes.append(f"{count} of the errors are at a bound of their support, and may determine the fit.")
        return notes


def _compute_moments(sample: Sample) -> CrossProducts:
    return CrossProducts.from_rows(sample.exog, sample.endog, sample.total_weights)


def _compute_total_squares(moments: CrossProducts, row_count: int) -> tuple[int, float]:
    """Return `RegressionStatistics.k_constant` and `RegressionStatistics.tss`."""
    k_constant = int(_spans_constant(moments, row_count))
    outcome = moments.quadratic_loss.target[0, k_constant:]
    return k_constant, float(outcome @ outcome)


def _spans_constant(moments: CrossProducts, row_count: int) -> bool:
    """Return whether a column is constant, or a combination is, as with a full set of dummies."""
    factor = moments.quadratic_loss.factor[0]
    if (~factor[1:].any(axis=0) & (factor[0] != 0)).any():
        return True
    if row_count <= factor.shape[1]:
        return False
    columns = factor / np.maximum(np.linalg.norm(factor, axis=0), 1e-300)
    return bool(columns[0] @ np.linalg.lstsq(columns, np.eye(len(factor))[0])[0] > 1 - 1e-12)
