"""Results whose coefficients have supports: posteriors, entropies and the value of information."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.base.chain_results import ChainResults
from gmeest.base.contributions import compute_contributions
from gmeest.base.fit_record import DerivedValues, DiagnosticsT, StatisticsT
from gmeest.base.fit_results import SummaryFields
from gmeest.base.sensitivity import compute_sensitivity
from gmeest.entropy.information import compute_divergence, compute_normalized_entropies
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.errors import BoundWarning, warn
from gmeest.report import estimates, support_plots
from gmeest.report.sensitivity import SensitivityTable
from gmeest.report.summary import Table

_MAX_LISTED_NAMES = 10


class SupportResults(ChainResults[DiagnosticsT, StatisticsT]):
    """The results of an estimator that puts its coefficients on supports."""

    _sensitivity_class: type[SensitivityTable] = SensitivityTable

    def emit_warnings(self) -> None:
        super().emit_warnings()
        is_at_bound = self._find_unexplained_bounds()
        if np.count_nonzero(is_at_bound):
            indices = np.flatnonzero(is_at_bound)[:_MAX_LISTED_NAMES]
            names = ", ".join(repr(self._labels[index]) for index in indices)
            warn(
                f"The estimate is at a bound of its support for {names}, and the data imply a "
                "value beyond it. Widen the support, unless the bound is known.",
                BoundWarning,
            )

    def _find_unexplained_bounds(self) -> Array:
        """Return a mask of the estimates at a bound that no other warning accounts for."""
        return self.record.is_at_bound

    def compute_derived_values(self) -> DerivedValues[DiagnosticsT, StatisticsT]:
        self.derived.shrinkage = self._shrinkage
        return super().compute_derived_values()

    @property
    def _point_counts(self) -> Array:
        return self.model.definition.spec.point_counts

    def _label_points(self, values: Array) -> pd.DataFrame:
        is_point = np.arange(values.shape[-1]) < self._point_counts[:, None]
        return pd.DataFrame(np.where(is_point, values[0], np.nan), index=self._names.view())

    @property
    def support(self) -> pd.DataFrame:
        """The points of each coefficient's support. They can be passed back as ``support``."""
        return self._label_points(self.record.support.points)

    @property
    def prior(self) -> pd.DataFrame:
        """The prior probabilities on those points. In a chain they are the last posterior."""
        return self._label_points(self.record.support.prior)

    @property
    def posterior(self) -> pd.DataFrame:
        """The estimated probabilities on those points. Their means are `params`."""
        return self._label_points(
            self.record.support.compute_probabilities(self.record.posterior_natural_params[None])
        )

    @cached_property
    def _entropies(self) -> tuple[Array, Array]:
        return compute_normalized_entropies(
            self.record.support, self.record.posterior_natural_params[None], self._point_counts
        )

    @property
    def normalized_entropy(self) -> pd.Series:
        """S = H(p) / ln M for each coefficient: 1 is uniform over its M points, and 0 is certain."""
        return self._label_params(self._entropies[0][0])

    @property
    def signal_entropy(self) -> float:
        """The normalised entropy of all the coefficients: sum H(p) / sum ln M."""
        return float(self._entropies[1][0])

    @property
    def information_gain(self) -> pd.Series:
        """KL(posterior | prior) for each coefficient, in nats."""
        return self._label_params(
            compute_divergence(self.record.support, self.record.posterior_natural_params[None])[0]
        )

    @property
    def shrinkage(self) -> pd.Series:
        """The fraction of each estimate that its prior determines, from 0 (data alone) to 1 (prior alone)."""
        return self._label_params(self._shrinkage)

    @property
    def _shrinkage(self) -> Array:
        if self.derived.shrinkage is None:
            self.derived.shrinkage = self.get_solved_sample().errors.compute_shrinkage()
        return self.derived.shrinkage

    @property
    def at_bound(self) -> pd.Series:
        """True for each estimate that a bound of its support holds back."""
        return self._label_params(self.record.is_at_bound)

    @property
    def entropy_draws(self) -> pd.DataFrame | None:
        """The normalised entropies in each of `draws`."""
        draws = self.uncertainty.draws
        if draws is None:
            return None
        support = self.record.support
        param_count = len(self._labels)
        natural_params = solve_natural_params(support, draws.values[:, :param_count])[0]
        entropies = compute_normalized_entropies(support, natural_params, self._point_counts)
        values = np.column_stack([*entropies, draws.values[:, param_count : param_count + 1]])
        return pd.DataFrame(values, draws.units, [*self._labels, "signal", "noise"][: values.shape[1]])

    def entropy_conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return bootstrap percentile intervals for each normalised entropy, and for signal and noise.

        Parameters
        ----------
        alpha : float
            Their level is 1 - ``alpha``.

        Returns
        -------
        DataFrame
        """
        return self._compute_percentiles(self.entropy_draws, alpha)

    def contributions(self, n_jobs: int | None = None, progress: bool = True) -> pd.DataFrame:
        """Return what each observation and each linear restriction adds, by refitting without it.

        Parameters
        ----------
        n_jobs : int, optional
            Workers, through joblib.
        progress : bool
            Whether long work shows a progress bar.

        Returns
        -------
        DataFrame
            A row for each, with its ``kind``; the signal entropy without it (``entropy_without``); the fall
            in that entropy which it brings (``entropy_reduction``, negative if it adds uncertainty); and the
            rise in the coefficients' divergence from their priors (``information_gain``).
        """
        return compute_contributions(
            self._get_refittable_sample("contributions"), self.record, n_jobs, progress
        )

    def sensitivity(
        self,
        widths: Sequence[float] | None = None,
        error_widths: Sequence[float] | None = None,
        n_points: Sequence[int] | None = None,
        n_error_points: Sequence[int] | None = None,
        noise_weight: Sequence[float] | None = None,
    ) -> SensitivityTable:
        """Refit while varying one setting at a time: those given, or else all over default grids.

        Parameters
        ----------
        widths, error_widths : sequence of float, optional
            Multiples of the fit's supports, stretched about their priors' means.
        n_points, n_error_points : sequence of int, optional
            Numbers of evenly spaced points over the same ranges, under priors of the same means.
        noise_weight : sequence of float, optional
            The default multiplies the fit's own odds by 1/9 to 9.

        Returns
        -------
        Sensitivity
            A tidy DataFrame, whose ``plot`` draws the paths.
        """
        grids = {
            "width": widths,
            "error_width": error_widths,
            "n_points": n_points,
            "n_error_points": n_error_points,
            "noise_weight": noise_weight,
        }
        estimate = self._get_refittable_sample("sensitivity").estimate
        return self._sensitivity_class(
            compute_sensitivity(estimate, self._labels, self._compute_standard_errors(), grids)
        )

    def plot_sensitivity(self, terms: Sequence[str] | str | None = None, ax: Any = None) -> Any:
        """Draw the default `sensitivity`.

        Parameters
        ----------
        terms : str or list of str, optional
        ax : an Axes for each setting, optional

        Returns
        -------
        Figure
        """
        return self.sensitivity().plot(terms, ax)

    def plot_posterior(self, terms: Sequence[str] | str | None = None, ax: Any = None) -> Any:
        """Draw the prior and the posterior over each support.

        Parameters
        ----------
        terms : str or list of str, optional
            The default is all, or as many as ``ax`` holds.
        ax : an Axes for each term, optional

        Returns
        -------
        Figure
        """
        return support_plots.plot_posterior(self, support_plots.select_terms(self._labels, terms, ax), ax)

    def plot_estimates(
        self, terms: Sequence[str] | str | None = None, alpha: float = 0.05, ax: Any = None
    ) -> Any:
        """Draw each estimate and its interval against its support.

        Parameters
        ----------
        terms : str or list of str, optional
        alpha : float
        ax : Axes, optional

        Returns
        -------
        Figure
        """
        return support_plots.plot_estimates(
            self, support_plots.select_terms(self._labels, terms, None), alpha, ax
        )

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        return left, [*right, ("Signal entropy:", f"{self.signal_entropy:.4f}")]

    def _build_support_tables(self, names: Sequence[str]) -> list[Table]:
        record = self.record
        table = estimates.build_support_table(
            names,
            record.support,
            self._point_counts,
            self._entropies[0][0],
            self._shrinkage,
            record.is_at_bound,
        )
        if record.is_unpenalized is not None:
            table.columns["norm. entropy"] = np.where(
                record.is_unpenalized, "-", table.columns["norm. entropy"]
            ).tolist()
        sampling_errors = self.uncertainty.sampling_errors
        if sampling_errors is not None and self.uncertainty.bias_aware:
            table.columns[f"{self.cov_type} se"] = sampling_errors.tolist()
        return [table]

    def _list_support_table_notes(self) -> list[str]:
        if self.record.is_unpenalized is None or not self.record.is_unpenalized.any():
            return []
        return ["A dash marks an unpenalized coefficient, whose entropy says nothing of the data."]

    def _list_support_notes(self) -> list[str]:
        record = self.record
        notes = []
        if self.uncertainty.sampling_errors is not None and self.uncertainty.bias_aware:
            notes.append(f"The {self.cov_type} se is the standard deviation of the draws.")
        if self.model.definition.spec.is_automatic.any():
            notes.append(self._describe_automatic_supports())
        if record.is_at_bound.any():
            notes.append(
                "! The estimate is at a bound of its support, which determines it more than the data do."
            )
        if record.sample_count > 1:
            notes.append(estimates.format_memory_note(self._reported_memory))
        if self._reports_chain and _has_nan_field(self._statistics):
            notes.append("Fit statistics that need the removed rows are nan. See results.last_sample.")
        return notes

    def _describe_automatic_supports(self) -> str:
        is_automatic = self.model.definition.spec.is_automatic
        subject = f"{is_automatic.sum()} of the supports {'was' if is_automatic.sum() == 1 else 'were'}"
        if is_automatic.all():
            subject = "The coefficients' supports were"
        suffix = ", and widened for this sample" if self.record.was_widened else ""
        return f"{subject} chosen {self._describe_support_rule()}{suffix}."

    def _describe_support_rule(self) -> str:
        return "by empirical Bayes" if self.model.definition.spec.empirical_bayes else "from the data"


def _has_nan_field(record: Any) -> bool:
    return any(isinstance(value, float) and np.isnan(value) for value in astuple(record))
