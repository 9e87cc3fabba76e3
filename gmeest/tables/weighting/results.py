"""New weights, with the balance that they reach and the estimates that use them."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.estimates import DerivedEstimates
from gmeest.base.results import Results
from gmeest.data.rows import RowSelection
from gmeest.errors import GMEError, validate_names
from gmeest.report.summary import Summary, Table, format_cells, format_number
from gmeest.tables import plots
from gmeest.tables.bounds import summarize_binding, tabulate_binding
from gmeest.tables.information import InformationSteps, compute_normalized_entropy
from gmeest.tables.weighting.influence import Calibration, linearize_means
from gmeest.tables.weighting.outcomes import build_estimates, read_clusters, read_outcomes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class RowWeights(NamedTuple):
    """The new and old weight and the bound's multiplier of every row of the data. Unused rows have NaN."""

    labels: pd.Index | None
    new: Array
    old: Array
    reweighted_indices: Array
    forced_indices: Array
    bound_multipliers: Array


class WeightStatistics(NamedTuple):
    """Summary statistics of the weights of the reweighted rows."""

    nobs: int
    treated_count: int
    dropped_count: int
    forced_count: int
    bounded_count: int
    total: float
    largest_share: float
    effective_size: float
    effective_size_before: float
    normalized_entropy: float
    group_effective_sizes: dict[str, float]  # under ATE, those of "control" and "treated"

    @classmethod
    def from_rows(
        cls, rows: RowWeights, treated_count: int, dropped_count: int, group_weights: dict[str, Array]
    ) -> Self:
        new = rows.new[rows.reweighted_indices]
        old = rows.old[rows.reweighted_indices]
        return cls(
            nobs=len(new),
            treated_count=treated_count,
            dropped_count=dropped_count,
            forced_count=len(rows.forced_indices),
            bounded_count=int(np.count_nonzero(rows.bound_multipliers)),
            total=float(new.sum()),
            largest_share=float(new.max() / new.sum()),
            effective_size=_compute_effective_size(new),
            effective_size_before=_compute_effective_size(old),
            normalized_entropy=compute_normalized_entropy(new, int(np.count_nonzero(old))),
            group_effective_sizes={name: _compute_effective_size(w) for name, w in group_weights.items()},
        )


def _compute_effective_size(weights: Array) -> float:
    return float(1 / np.sum((weights / weights.sum()) ** 2))


class ReweightingResults(Results):
    """Weights under which the rows have the target means. It can be the ``weights`` of a later `Reweighting`.

    Attributes
    ----------
    effective_sample_size : float
        Kish's (sum w)^2 / sum w^2, over the reweighted rows.
    group_effective_sizes : dict
        Under "ATE", the same for "control" and for "treated". Otherwise it is empty.
    normalized_entropy : float
        The entropy of their shares of the weight. It is 1 if all are equal.
    nobs : int
        The number of reweighted rows.
    n_dropped : int
        The number of rows dropped for missing values.
    estimand : {"ATT", "ATE"} or None
    method : str
    """

    saved_kind = "weights"

    def __init__(
        self,
        rows: RowWeights | None,
        balance: pd.DataFrame,
        statistics: WeightStatistics,
        information: InformationSteps,
        calibration: Calibration | None,
        frame: pd.DataFrame | None,
        *,
        estimand: str | None,
        method: str,
    ) -> None:
        self._rows = rows
        self._balance = balance
        self._statistics = statistics
        self._information = information
        self._calibration = calibration
        self._frame = frame
        self.estimand = estimand
        self.method = method
        self.nobs = statistics.nobs
        self.n_dropped = statistics.dropped_count
        self.effective_sample_size = statistics.effective_size
        self.group_effective_sizes = dict(statistics.group_effective_sizes)
        self.normalized_entropy = statistics.normalized_entropy

    def __repr__(self) -> str:
        return f"<ReweightingResults: {self.nobs} rows, {len(self.balance)} covariates>"

    def _get_rows(self) -> RowWeights:
        if self._rows is None:
            raise GMEError("The weights are rows of the data, which remove_data has dropped.")
        return self._rows

    @property
    def balance(self) -> pd.DataFrame:
        """Each covariate's ``target``, its means ``before`` and ``after``, and their standardised gaps.

        ``gap_before`` and ``gap_after`` are in standard deviations of the target group, if there is one.
        ``sd`` is that of the target's error, and ``multiplier`` the slope of the weights' logarithm. If there
        are inequalities, ``lower`` and ``upper`` hold their limits.
        """
        return self._balance.copy()

    @property
    def weights(self) -> pd.Series:
        """A weight for every row of the data; NaN for an unused row. Under ATT, treated rows keep theirs."""
        rows = self._get_rows()
        return pd.Series(
            rows.new, None if rows.labels is None else rows.labels.copy(), name="weight", copy=True
        )

    @property
    def forced_zeros(self) -> pd.Index:
        """The rows whose weight the targets force to zero."""
        return self.weights.index[self._get_rows().forced_indices]

    @property
    def binding(self) -> pd.DataFrame:
        """The inequalities and bounds that bind: each one's ``side``, ``bound`` and ``multiplier``.

        The constraint is "means" for a covariate, and "bounds" for a row's ratio of new weight to old.
        """
        blocks = self._list_binding_means()
        if self._statistics.bounded_count:
            rows = self._get_rows()
            indices = np.flatnonzero(rows.bound_multipliers)
            ratios = rows.new[indices] / rows.old[indices]
            blocks["bounds"] = (self.weights.index[indices], ratios, rows.bound_multipliers[indices])
        return tabulate_binding(blocks)

    def _list_binding_means(self) -> dict[str, tuple[pd.Index, Array, Array]]:
        if "lower" not in self._balance:
            return {}
        binding = self._balance.dropna(subset="lower").query("multiplier != 0")
        multipliers = binding["multiplier"].to_numpy()
        limits = np.where(multipliers > 0, binding["lower"], binding["upper"])
        return {"means": (binding.index, limits, multipliers)}

    @property
    def information(self) -> pd.Series:
        """What each term adds to those before it, in nats. This refits the weights once for each."""
        return self._information.steps.copy()

    @property
    def information_gain(self) -> float:
        """The sum of `information`. With exact targets, the weights' cross entropy from the old."""
        return float(self.information.sum())

    def estimate_effect(
        self,
        outcome: Any,
        *,
        clusters: Any = None,
        cov_type: Literal["HC0", "HC3"] = "HC0",
        conditional: bool = False,
    ) -> DerivedEstimates:
        """Estimate the treatment effect that ``estimand`` names, allowing for the estimated weights.

        Parameters
        ----------
        outcome : str, list of str, Series, DataFrame or array_like
            Columns of the model's data, or a value for each row. Saved results hold no columns.
        clusters : str, Series or array_like, optional
            The cluster of each row, such as its primary sampling unit.
        cov_type : {"HC0", "HC3"}
            HC0 is the sandwich of the weight and outcome equations. HC3 also corrects each residual for its
            leverage, which matters when the effective sample size is small.
        conditional : bool
            Treat the covariates as fixed, as R's WeightIt does. The standard error is then that of the mean
            effect at this sample's covariates, and not that of the effect in the population.

        Returns
        -------
        DerivedEstimates
        """
        if self.estimand is None:
            raise GMEError("estimate_effect needs a treated group, and this fit has none. Use estimate_mean.")
        title = f"Treatment Effect ({self.estimand})"
        return self._estimate(outcome, clusters, cov_type, title, {"": np.array([-1.0, 1.0])}, conditional)

    def estimate_mean(
        self, outcome: Any, *, clusters: Any = None, cov_type: Literal["HC0", "HC3"] = "HC0"
    ) -> DerivedEstimates:
        """Estimate the weighted mean, allowing for the estimated weights; with a treatment, in each group.

        Parameters
        ----------
        outcome : str, list of str, Series, DataFrame or array_like
            Columns of the model's data, or a value for each row. Saved results hold no columns.
        clusters : str, Series or array_like, optional
            The cluster of each row, such as its primary sampling unit.
        cov_type : {"HC0", "HC3"}
            HC0 is the sandwich of the weight and outcome equations. HC3 also corrects each residual for its
            leverage, which matters when the effective sample size is small.

        Returns
        -------
        DerivedEstimates
        """
        return self._estimate(outcome, clusters, cov_type, "Weighted Mean", self._list_groups(1.0))

    def estimate_total(
        self, outcome: Any, *, clusters: Any = None, cov_type: Literal["HC0", "HC3"] = "HC0"
    ) -> DerivedEstimates:
        """Estimate the weighted total: `estimate_mean` times the population size, which is taken as known.

        Parameters
        ----------
        outcome : str, list of str, Series, DataFrame or array_like
            Columns of the model's data, or a value for each row. Saved results hold no columns.
        clusters : str, Series or array_like, optional
            The cluster of each row, such as its primary sampling unit.
        cov_type : {"HC0", "HC3"}
            HC0 is the sandwich of the weight and outcome equations. HC3 also corrects each residual for its
            leverage, which matters when the effective sample size is small.

        Returns
        -------
        DerivedEstimates
        """
        return self._estimate(
            outcome, clusters, cov_type, "Weighted Total", self._list_groups(self._statistics.total)
        )

    def _list_groups(self, factor: float) -> dict[str, Array]:
        """Return the contrasts that select each group's mean, times ``factor``."""
        if self.estimand is None:
            return {"": np.array([factor])}
        return {"control": np.array([factor, 0.0]), "treated": np.array([0.0, factor])}

    def _estimate(
        self,
        outcome: Any,
        clusters: Any,
        cov_type: str,
        title: str,
        contrasts: dict[str, Array],
        conditional: bool = False,
    ) -> DerivedEstimates:
        validate_names("cov_type", [cov_type], ("HC0", "HC3"), {"cluster": "Pass clusters= instead."})
        weights = self._get_rows()
        if self._calibration is None:
            raise GMEError(
                "Estimates need the covariates, which gmeest 0.2 did not save. Fit the model again."
            )
        is_used = ~np.isnan(weights.old)
        rows = RowSelection(len(is_used), weights.labels, self._frame).narrow(is_used)
        names, outcomes = read_outcomes(rows, outcome, weights.old[is_used] > 0)
        group_means = linearize_means(
            self._calibration,
            outcomes,
            weights.new[is_used],
            weights.old[is_used],
            weights.bound_multipliers[is_used] != 0,
            correct_leverage=cov_type == "HC3",
            is_conditional=conditional,
        )
        cluster_codes = None if clusters is None else read_clusters(rows, clusters)
        return build_estimates(group_means, contrasts, names, cluster_codes, cov_type, title)

    def summary(self) -> Summary:
        """Summarise the weights, the balance of each covariate, and the information in each term.

        Returns
        -------
        Summary
        """
        statistics = self._statistics
        balance = self.balance
        left = [("Rows reweighted:", str(statistics.nobs))]
        if self.estimand is not None:
            left += [("Treated rows:", str(statistics.treated_count)), ("Estimand:", self.estimand)]
        left += [
            ("Rows dropped:", str(statistics.dropped_count)),
            ("Forced zeros:", str(statistics.forced_count)),
        ]
        if statistics.bounded_count:
            left.append(("Weights at a bound:", str(statistics.bounded_count)))
        right = [
            ("Sum of weights:", format_number(statistics.total, 1)),
            ("Effective sample size:", format_number(statistics.effective_size, 1)),
            *(
                (f"Effective size, {name}:", format_number(size, 1))
                for name, size in statistics.group_effective_sizes.items()
            ),
            ("Effective size before:", format_number(statistics.effective_size_before, 1)),
            ("Largest share of weight:", format_number(statistics.largest_share)),
            ("Normalized entropy:", format_number(statistics.normalized_entropy)),
            ("Information gain:", format_number(self.information_gain)),
        ]
        columns = {name: format_cells(balance[name]) for name in ("target", "before", "after")}
        for time in ("before", "after"):
            columns[f"std diff {time}"] = format_cells(balance[f"gap_{time}"].round(3) + 0.0, "{:.3f}".format)
        if balance["sd"].any():
            columns["sd"] = format_cells(balance["sd"].where(balance["sd"] > 0))
        tables = [
            Table(balance.index, columns),
            *summarize_binding(tabulate_binding(self._list_binding_means())),
            Table(self.information.index, {"information added": self.information}),
        ]
        group = "the treated group" if self.estimand == "ATT" else "all rows"
        notes = [f"Differences are in standard deviations of {group}. Information is in nats."]
        return Summary("Reweighting Results", left, right, tables, notes)

    def plot(self, ax: Any = None) -> "Figure":
        """Plot each covariate's standardised difference before and after, and the weights' ratios.

        Parameters
        ----------
        ax : matplotlib Axes or two of them, optional
            With one, only the differences are drawn.

        Returns
        -------
        Figure
        """
        ratios = None
        if self._rows is not None:
            new = self._rows.new[self._rows.reweighted_indices]
            old = self._rows.old[self._rows.reweighted_indices]
            ratios = new[old > 0] / old[old > 0] * (old.sum() / new.sum())
        return plots.plot_balance(self.balance, ratios, ax)

    def remove_data(self) -> None:
        """Drop the weights, the covariates and the rows' labels. The summary and the balance stay."""
        self._information = InformationSteps(self.information.copy)
        self._rows = None
        self._calibration = None
        self._frame = None
