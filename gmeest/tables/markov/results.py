"""Estimated transition probabilities, with their uncertainty, flows and forecasts."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from gmeest._jit import Array
from gmeest.base.coefficient_results import CoefficientResults
from gmeest.base.effects_table import EffectsTable
from gmeest.base.estimates import DerivedEstimates, ModelNames
from gmeest.base.transformation import transform_estimates
from gmeest.data.alignment import align_labels, locate_labels
from gmeest.data.frames import is_table, to_float_array, to_frame, to_row_frame
from gmeest.entropy.tables.local_flows import compute_duncan_davis_bounds
from gmeest.entropy.tables.transitions import compute_limiting_matrix
from gmeest.errors import GMEError, validate_count
from gmeest.inference.covariance import Covariance
from gmeest.inference.uncertainty import Uncertainty
from gmeest.report.summary import Summary
from gmeest.tables import plots
from gmeest.tables.information import InformationSteps, compute_normalized_entropy
from gmeest.tables.labels import set_label_index
from gmeest.tables.markov.moves import list_move_names
from gmeest.tables.markov.periods import extend_periods
from gmeest.tables.markov.records import CovariateEffects, FitOptions, FitStatistics, Observed, Transition
from gmeest.tables.markov.summary import build_summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_STEPS = 100_000


class MarkovResults(CoefficientResults):
    """Transition probabilities. They can be the prior of a later `MarkovGCE`.

    ``params`` has an entry for each allowed move, named "origin to destination". Its intervals lie within
    [0, 1]. With local flows, standard errors and intervals are NaN.

    Attributes
    ----------
    nobs : int
        The number of pairs of rows, without those of earlier results.
    n_dropped : int
        The number of rows dropped for missing values, or for a step that the model cannot take.
    df_resid : float
        The shares' degrees of freedom that the transition probabilities cannot absorb.
    scale : float
        The errors' variance, per unit of share. With ``error_support`` it is that support's variance, and
        with ``closed_panel`` it is 1.
    prior_weight : float
    method : str
    """

    saved_kind = "markov"

    def __init__(
        self,
        transition: Transition,
        uncertainty: Uncertainty,
        observed: Observed | None,
        effects: CovariateEffects | None,
        options: FitOptions,
        statistics: FitStatistics,
        information: InformationSteps,
        compute_shrinkage: Callable[[], Array],
    ) -> None:
        is_allowed = transition.prior > 0
        names = list_move_names(transition.origins, transition.destinations, is_allowed)
        super().__init__(names, transition.probabilities[is_allowed], uncertainty)
        self._transition = transition
        self._observed = observed
        self._effects = effects
        self._options = options
        self._statistics = statistics
        self._information = information
        self._compute_shrinkage = compute_shrinkage
        self.nobs = statistics.nobs
        self.n_dropped = statistics.dropped_count
        self.df_resid = statistics.df_resid
        self.scale = statistics.scale
        self.method = statistics.method
        self.prior_weight = options.prior_weight

    def __repr__(self) -> str:
        return f"<MarkovResults: {len(self.params)} moves, {self.nobs} pairs of rows>"

    def _label_moves(self, values: Array) -> pd.DataFrame:
        transition = self._transition
        return pd.DataFrame(values, transition.origins.copy(), transition.destinations.copy(), copy=True)

    def _get_observed(self) -> Observed:
        if self._observed is None:
            raise GMEError("That needs the rows of the data, which remove_data has dropped.")
        return self._observed

    def _get_effects(self) -> CovariateEffects:
        if self._effects is None:
            raise GMEError("That needs covariates, and this model has no exog.")
        return self._effects

    @property
    def model(self) -> ModelNames:
        """The names that table tools print."""
        return ModelNames("transition", self._names.tolist())

    @property
    def transition(self) -> pd.DataFrame:
        """The probability of each move, with a row for each origin. With covariates, the average."""
        return self._label_moves(self._transition.probabilities)

    @property
    def prior(self) -> pd.DataFrame:
        """The prior probabilities, zero for a forbidden move."""
        return self._label_moves(self._transition.prior)

    @property
    def flows(self) -> pd.DataFrame:
        """The units that made each move, over all periods or districts, in the units of the data."""
        return self._label_moves(self._transition.exposure[:, None] * self._transition.probabilities)

    @property
    def local_flows(self) -> pd.DataFrame | None:
        """Each row's own flows, indexed by row and origin. None unless the fit is local."""
        observed = self._get_observed()
        if observed.flows is None:
            return None
        index = pd.MultiIndex.from_product(
            [observed.labels.to_flat_index(), self._transition.origins.to_flat_index()]
        )
        return pd.DataFrame(
            observed.flows.reshape(len(index), -1), index, self._transition.destinations.copy(), copy=True
        )

    @property
    def bounds(self) -> pd.DataFrame:
        """Duncan and Davis's ``lower`` and ``upper`` bound on each probability.

        They hold without any model if each row counts the same units before and after.
        """
        limits = compute_duncan_davis_bounds(self._get_observed().pairs)[:, self._transition.prior > 0]
        return pd.DataFrame(limits.T, self._names.copy(), ["lower", "upper"])

    @property
    def shrinkage(self) -> pd.Series:
        """The change in each probability per unit change in its prior. Near 1, the prior decides.

        This refits twice: under a uniform prior, and under one in which 99% stay.
        """
        values = self._compute_shrinkage()
        self._compute_shrinkage = values.copy
        return pd.Series(values, self._names.copy(), copy=True)

    @property
    def constancy_test(self) -> pd.Series | None:
        """The ``log_bayes_factor`` for a linear trend in the probabilities, and a conservative ``pvalue``.

        None for districts, for one pair of periods, for over 150 moves, and with covariates, local flows or
        an error support.
        """
        evidence = self._statistics.drift_evidence
        return None if evidence is None else _tabulate_evidence(np.array([evidence]), ["constancy"]).iloc[0]

    def get_margeff(self) -> EffectsTable:
        """Return the average marginal effect of each covariate on each probability.

        Returns
        -------
        EffectsTable
            Its entries are named "covariate: origin to destination".
        """
        effects = self._get_effects()
        uncertainty = Uncertainty(
            Covariance(effects.covariance_factor), "posterior", df=self.df_resid_inference, use_t=self.use_t
        )
        names = [f"{covariate}: {move}" for covariate in effects.names for move in self._names]
        notes = ["Each effect is the derivative of a probability, averaged over the units in its origin."]
        return EffectsTable(names, effects.marginal_effects.copy(), uncertainty, nobs=self.nobs, notes=notes)

    @property
    def exog_tests(self) -> pd.DataFrame:
        """For each covariate, the ``log_bayes_factor`` for any effect, and a conservative ``pvalue``."""
        effects = self._get_effects()
        return _tabulate_evidence(effects.evidence, effects.names)

    def _get_known_bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def _compute_contrast(self, hypothesis: Any, cov_p: Any) -> tuple[Array, Array, Array]:
        if cov_p is None and self.cov_type == "none":
            raise GMEError(
                "A fit with local flows has no standard errors, and so no tests. Pass local=False."
            )
        return super()._compute_contrast(hypothesis, cov_p)

    @property
    def fittedvalues(self) -> pd.DataFrame:
        """The shares after, as the model predicts them from the shares before."""
        observed = self._get_observed()
        return pd.DataFrame(
            observed.fitted, observed.labels.copy(), self._transition.destinations.copy(), copy=True
        )

    @property
    def resid(self) -> pd.DataFrame:
        """The shares after, minus `fittedvalues`."""
        return self._get_observed().pairs.after - self.fittedvalues

    @property
    def normalized_entropy(self) -> pd.Series:
        """The entropy of each origin's moves: 1 if all allowed ones are as likely, 0 if one is certain."""
        rows = zip(self._transition.probabilities, self._transition.prior, strict=True)
        entropies = [compute_normalized_entropy(row, int(np.count_nonzero(prior))) for row, prior in rows]
        return pd.Series(entropies, self._transition.origins.copy())

    @property
    def information(self) -> pd.Series:
        """What each pair of rows adds to the cross entropy from the prior, in nats for each origin.

        It is negative where a row moves the estimate back towards the prior. This refits once for each. With
        covariates, a closed panel or local flows, it has one entry for all rows.
        """
        return self._information.steps.copy()

    @property
    def information_gain(self) -> float:
        """The cross entropy of `transition` from the prior, averaged over the origins."""
        return float(
            special.rel_entr(self._transition.probabilities, self._transition.prior).sum(axis=1).mean()
        )

    @property
    def steady_state(self) -> pd.Series | None:
        """The long-run shares from the last observed. None if the states differ before and after."""
        shares = self._transition.steady_state
        return None if shares is None else pd.Series(shares, self._transition.origins.copy(), copy=True)

    def get_steady_state(self) -> DerivedEstimates:
        """Return `steady_state` with standard errors by the delta method, and intervals within [0, 1].

        Returns
        -------
        DerivedEstimates
        """
        transition = self._transition
        if transition.steady_state is None:
            raise GMEError("The states differ before and after, so there is no steady state.")
        start = self._get_observed().last_counts.sum(axis=0)

        def compute_shares(params: pd.Series) -> pd.Series:
            matrix = np.zeros(transition.prior.shape)
            matrix[transition.prior > 0] = params
            matrix /= matrix.sum(axis=1, keepdims=True)
            return pd.Series(start / start.sum() @ compute_limiting_matrix(matrix), transition.origins)

        return transform_estimates(self, compute_shares, "Steady state", (0.0, 1.0))

    def predict_transition(self, exog: Any) -> pd.DataFrame:
        """Return the transition probabilities at one value of the covariates.

        Parameters
        ----------
        exog : dict, Series or array_like
            A value for each covariate.

        Returns
        -------
        DataFrame
        """
        return self._label_moves(self._compute_transitions(exog, 1)[0])

    def predict(self, start: Any = None, *, steps: int = 1, exog: Any = None) -> pd.DataFrame:
        """Forecast shares or counts.

        Parameters
        ----------
        start : Series, dict, DataFrame or array_like, optional
            Shares or counts by origin. The default is each region's last period, or the districts' totals
            after. A table of them is projected ``steps`` ahead, row by row.
        steps : int
        exog : dict, DataFrame or array_like, optional
            The covariates: one row, or a row for each step. The default uses the average `transition`.

        Returns
        -------
        DataFrame
            A row for each step, for each (region, step), or for each row of ``start``, in its units.
        """
        transition = self._transition
        steps = validate_count("steps", steps, 1)
        if (steps > 1 or start is None) and not transition.origins.equals(transition.destinations):
            raise GMEError("The states differ before and after, so predict takes a start and goes one step.")
        if steps > MAX_STEPS:
            raise GMEError(f"predict is limited to {MAX_STEPS:,} steps. steady_state gives the long run.")
        if is_table(start):
            start = pd.Series(start) if isinstance(start, Mapping) else to_frame(set_label_index(start))
        values = self._get_observed().last_counts if start is None else self._read_start(start)
        matrices = (
            [transition.probabilities] * steps if exog is None else self._compute_transitions(exog, steps)
        )
        columns = transition.destinations.copy()
        if start is not None and values.ndim == 2:
            index = start.index if isinstance(start, pd.DataFrame) else None
            return pd.DataFrame(values @ reduce(np.matmul, matrices), index, columns)

        path = np.stack([values := np.atleast_2d(values) @ matrix for matrix in matrices], axis=1)
        observed = self._observed if start is None else None
        periods = observed.periods if observed is not None and observed.regions is None else None
        index = extend_periods(periods, self._options.step_length, self._options.time_unit, steps)
        if observed is not None and observed.regions is not None:
            index = pd.MultiIndex.from_product([observed.regions, index])
        return pd.DataFrame(path.reshape(len(index), -1), index, columns)

    def _read_start(self, start: Any) -> Array:
        origins = self._transition.origins
        values = to_float_array(start, "start")
        if not values.ndim:
            raise GMEError(f"start takes shares or counts. To look ahead, write predict(steps={start!r}).")
        if isinstance(start, pd.Series | pd.DataFrame):
            values = values[..., align_labels(origins, start.axes[-1], "start")]
        if values.ndim not in (1, 2) or values.shape[-1] != len(origins) or (values < 0).any():
            raise GMEError(
                f"start must have a non-negative share or count for each of the {len(origins)} origins."
            )
        return values

    def _compute_transitions(self, exog: Any, step_count: int) -> list[Array]:
        effects = self._get_effects()
        if is_table(exog) or isinstance(exog, pd.Series):
            is_column = isinstance(exog, pd.Series) and [str(exog.name)] == effects.names
            frame = (exog.to_frame() if is_column else to_row_frame(exog)).rename(columns=str)
            exog = frame.iloc[:, locate_labels(frame.columns, pd.Index(effects.names), "exog")]
        values = to_float_array(exog, "exog")
        if values.ndim < 2:
            values = values.reshape((-1, 1) if len(effects.names) == 1 else (1, -1))
        if (
            values.shape not in ((1, len(effects.names)), (step_count, len(effects.names)))
            or not np.isfinite(values).all()
        ):
            raise GMEError(
                f"exog must have finite values of {effects.names}, in one row or one for each of the "
                f"{step_count} steps; got the shape {values.shape}."
            )
        matrices = [effects.compute_transition(row) for row in values]
        return matrices * (step_count // len(matrices))

    def summary(self, alpha: float = 0.05) -> Summary:
        """Summarise each move, any covariates' effects, each origin's entropy and the rows' information.

        Parameters
        ----------
        alpha : float
            The intervals have the level 1 - ``alpha``.

        Returns
        -------
        Summary
        """
        return build_summary(self, alpha)

    def plot(self, ax: Any = None) -> "Figure":
        """Draw the transition probabilities as a heatmap.

        Parameters
        ----------
        ax : matplotlib Axes, optional

        Returns
        -------
        Figure
        """
        return plots.plot_transition(self.transition, self._transition.prior > 0, ax)

    def plot_fit(self, ax: Any = None) -> "Figure":
        """Plot fitted and observed shares: over time for one series, and otherwise against each other.

        Parameters
        ----------
        ax : matplotlib Axes, optional

        Returns
        -------
        Figure
        """
        observed = self._get_observed()
        is_series = observed.periods is not None and observed.regions is None
        return plots.plot_fitted_shares(self.fittedvalues, observed.pairs.after, is_series, ax)

    def remove_data(self) -> None:
        """Drop the rows and their labels. `predict` then needs a ``start``.

        Their cross products stay, so these results can still be a later fit's prior.
        """
        total = pd.Series({"all rows": self.information.sum()}, name="information")
        self._information = InformationSteps(total.copy)
        self._compute_shrinkage = self.shrinkage.to_numpy().copy
        self._observed = None


def _tabulate_evidence(log_bayes_factors: Array, names: list[str]) -> pd.DataFrame:
    """By Markov's inequality, the reciprocal of a Bayes factor is a conservative p value."""
    pvalues = np.exp(-np.maximum(log_bayes_factors, 0.0))
    return pd.DataFrame({"log_bayes_factor": log_bayes_factors, "pvalue": pvalues}, names)
