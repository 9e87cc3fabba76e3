"""The path of a chain: a fit after each sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gmeest.base.options import read_memory
from gmeest.data.splitting import has_columns, split_samples
from gmeest.errors import GMEError
from gmeest.io.archive import Saveable
from gmeest.learning import plots
from gmeest.learning.chains import PathState
from gmeest.learning.drift import SmoothedPath, build_drift_table, smooth_path
from gmeest.learning.stability import MAX_TESTED_COEFFICIENTS, StabilityTest, run_stability_test
from gmeest.learning.steps import PathSettings, list_score_summaries
from gmeest.learning.summary import build_path_summary
from gmeest.learning.times import SampleClock
from gmeest.report.estimates import format_memory
from gmeest.report.summary import Summary
from gmeest.report.support_plots import select_terms

_FIT_ATTRIBUTES = (
    "signal_entropy",
    "noise_entropy",
    "prediction_rmse",
    "prediction_rsquared",
    "widened",
)


class LearningPath(Saveable):
    """The fits of a chain, one after each sample. Tables have a row for each sample.

    Attributes
    ----------
    results : tuple
        The fits themselves. The last holds the estimates from all the samples.
    skipped : tuple
        The labels of samples that had no complete row.
    """

    saved_kind = "path"

    def __init__(self, state: PathState) -> None:
        self.state = state
        self.skipped = tuple(state.skipped_labels)
        self.results = tuple(step.results for step in state.steps)

    def update(
        self,
        data: Any,
        by: Any = None,
        memory: float | str | None = None,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> Self:
        """Continue the path over further samples.

        Parameters
        ----------
        data : DataFrame, an iterable or dict of them, or a Dask DataFrame
        by : optional
            As in `learn`. A frame that has the column which split the first data is split by it too.
        memory : float or "auto", optional
            The default is the path's own.
        cov_type, cov_kwds : optional
            As in `learn`. The default is the path's own.
        progress : bool
            As in `learn`.

        Returns
        -------
        LearningPath
            A new one. This one stays as it is.
        """
        state = self.state
        if memory is not None:
            state = replace(state, settings=replace(state.settings, memory=read_memory(memory)))
        if cov_type is not None or cov_kwds is not None:
            cov_type = state.settings.cov_type if cov_type is None else cov_type
            keywords = self.results[-1].fit_options.merge_keywords(
                {"cov_type": cov_type, "cov_kwds": cov_kwds}
            )
            settings = replace(state.settings, cov_type=cov_type, cov_kwds=dict(keywords["cov_kwds"]))
            state = replace(state, settings=settings)
        by = state.settings.by if by is None and has_columns(data, state.settings.by) else by
        return type(self)(state.add_samples(split_samples(data, by), progress))

    @property
    def settings(self) -> PathSettings:
        """The options with which the path takes each sample."""
        return self.state.settings

    @property
    def memory(self) -> float | pd.Series:
        """The weight on earlier samples or, under ``"auto"``, each coefficient's equivalent: see `drift`."""
        memory = self.settings.memory
        return self.drift["memory"] if isinstance(memory, str) else memory

    @property
    def drift(self) -> pd.DataFrame:
        """Under ``memory="auto"``, how each coefficient changes.

        ``probability`` is that it drifts at all. ``step_sd`` is the posterior median, zero included, of the
        standard deviation of its change over one unit of the labels (a day for dates), or else over one
        sample. ``memory`` is the fixed memory that would weigh its samples alike. An intercept's row is for
        the index at the regressors' means.
        """
        return build_drift_table(self.state.steps[-1].results, self.settings, SampleClock(self.state.labels))

    def smooth(self) -> SmoothedPath:
        """Estimate each sample's coefficients from all the samples, later ones included.

        It needs ``memory="auto"``, and none of the rows.

        Returns
        -------
        SmoothedPath
            With ``params``, ``bse``, ``conf_int`` and ``plot``.

        Examples
        --------
        >>> fertil1 = gmeest.datasets.load("fertil1")
        >>> path = gmeest.learn("kids ~ educ + age", fertil1, by="year", memory="auto")
        >>> bool((path.smooth().bse.loc[72] < path.bse.loc[72]).all())
        True
        """
        return smooth_path(self.state.steps, self.settings, self.params)

    @property
    def index(self) -> pd.Index:
        """The samples' labels."""
        by = self.settings.by
        return pd.Index(self.state.labels, name=by if isinstance(by, str) else "sample", tupleize_cols=False)

    def _rename_params(self, row: pd.Series) -> pd.Series:
        """Return a fit's values under the last fit's names."""
        return row.set_axis(self.results[-1].model.get_current_names(row.index.tolist()))

    def _stack_rows(self, rows: Sequence[pd.Series]) -> pd.DataFrame:
        table = pd.DataFrame([self._rename_params(row) for row in rows])
        return table.set_axis(self.index).reindex(columns=self.results[-1].params.index)

    @property
    def params(self) -> pd.DataFrame:
        """The estimates. A level that has not yet appeared is NaN."""
        return self._stack_rows([fit.params for fit in self.results])

    @property
    def bse(self) -> pd.DataFrame:
        """Their standard errors, which account for the earlier samples."""
        return self._stack_rows([fit.bse for fit in self.results])

    @property
    def at_bound(self) -> pd.DataFrame:
        """True for each estimate that a bound of its support holds back."""
        return self._stack_rows([fit.at_bound.astype(float) for fit in self.results]) == 1

    @property
    def normalized_entropy(self) -> pd.DataFrame:
        """Each coefficient's normalised entropy. It jumps where automatic supports move."""
        return self._stack_rows([fit.normalized_entropy for fit in self.results])

    @property
    def information_gain(self) -> pd.DataFrame:
        """KL(posterior | last posterior): how far each sample moved each coefficient, in nats."""
        return self._stack_rows([fit.information_gain for fit in self.results])

    @property
    def uncertainty_removed(self) -> pd.DataFrame:
        """In bits, log2 of each standard error before the sample over that after it: one bit halves it.

        Before a coefficient's first sample, the standard deviation of its prior stands for the error.
        """
        after = self.bse
        before = after.shift().to_numpy(copy=True)
        for index in np.flatnonzero((np.isnan(before) & after.notna().to_numpy()).any(axis=1)):
            points = self.results[index].support
            prior = self.results[index].prior
            variance = (prior * points.sub((prior * points).sum(axis=1), axis=0) ** 2).sum(axis=1)
            prior_sd = self._rename_params(variance).reindex(after.columns) ** 0.5
            before[index] = np.where(np.isnan(before[index]), prior_sd, before[index])
        return np.log2(np.where(before > 0, before, np.nan) / after.where(after > 0))

    def conf_int(self, alpha: float = 0.05, method: str = "wald") -> pd.DataFrame:
        """Confidence intervals after each sample.

        Parameters
        ----------
        alpha, method
            As in the fits' own ``conf_int``.

        Returns
        -------
        DataFrame
            With the column groups ``"lower"`` and ``"upper"``.
        """
        intervals = [fit.conf_int(alpha, method) for fit in self.results]
        sides = {
            side: self._stack_rows([interval[index] for interval in intervals])
            for index, side in enumerate(("lower", "upper"))
        }
        return pd.concat(sides, axis=1)

    @property
    def table(self) -> pd.DataFrame:
        """Each sample's rows, entropies and total information gain; how well the last estimates predicted it;
        whether automatic supports widened for it; the mean `uncertainty_removed`, and its running total; and
        how many estimates are at a bound."""
        table = pd.DataFrame(
            {name: [getattr(fit, name) for fit in self.results] for name in _FIT_ATTRIBUTES}, self.index
        )
        table.insert(0, "nobs", [fit.last_sample.nobs for fit in self.results])
        table.insert(3, "information_gain", self.information_gain.sum(axis=1).to_numpy())
        removed = self.uncertainty_removed.mean(axis=1).fillna(0.0).to_numpy()
        bound_counts = self.at_bound.sum(axis=1).to_numpy()
        return table.assign(
            uncertainty_removed=removed, total_removed=removed.cumsum(), at_bound=bound_counts
        )

    def stability_test(self) -> StabilityTest:
        """Test whether all the samples have the same coefficients, against a drift or a break.

        It needs none of the rows, and holds at any memory. It is robust if the path's covariance is.

        Returns
        -------
        StabilityTest
            With ``statistic``, ``pvalue``, and each coefficient's in ``pvalues``.

        Examples
        --------
        >>> path = gmeest.learn("kids ~ educ + age", gmeest.datasets.load("fertil1"), by="year")
        >>> path.stability_test().pvalues.idxmin()
        'age'
        """
        model = self.results[-1].model
        names = model.exog_names
        if len(names) > MAX_TESTED_COEFFICIENTS:
            raise GMEError(f"The stability test is limited to {MAX_TESTED_COEFFICIENTS} coefficients.")
        summaries = list_score_summaries(self.state.steps, self.settings)
        if len(summaries) < 2:
            raise GMEError(
                "The stability test needs two samples. Those of a format 1 file without rows do not count."
            )
        restrictions = model.definition.spec.restrictions
        equalities = np.empty((0, len(names))) if restrictions is None else restrictions.equalities
        return run_stability_test(summaries, names, equalities)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The path at up to seven of its samples, its stability test, its drift and its last estimates.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``, and the test the size ``alpha``.

        Returns
        -------
        Summary
            It prints as text, and has ``as_html``, ``as_latex`` and ``as_csv``.
        """
        return build_path_summary(self, alpha)

    def plot(self, terms: Sequence[str] | str | None = None, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw each term's estimates with their bands, beside the uncertainty removed and the information.

        Parameters
        ----------
        terms : str or list of str, optional
        alpha : float
        ax : an Axes for each term and two more, optional

        Returns
        -------
        Figure
        """
        names = self.results[-1].params.index
        names = names if terms is not None or ax is None else names[: max(np.size(ax) - 2, 1)]
        return plots.plot_path(self, select_terms(names, terms, None), alpha, ax)

    def remove_data(self) -> None:
        """Remove every sample's rows. The path can continue, under a ``cov_type`` that does not need them."""
        self.state = self.state.remove_data()

    def __len__(self) -> int:
        return len(self.results)

    def __repr__(self) -> str:
        outcome = self.results[-1].model.endog_names
        memory = format_memory(self.settings.memory)
        return f"<LearningPath of {outcome!r} over {len(self)} samples, memory={memory}; see summary()>"
