"""What a learning study found."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.hypotheses import compute_critical_value
from gmeest.errors import validate_names
from gmeest.io.archive import Saveable
from gmeest.learning import plots
from gmeest.report.summary import Summary, Table, format_cells, format_number

# The summary's headings, each with its column of the table and its format.
_SUMMARY_COLUMNS = {
    "bias": ("bias", "{:.3g}"),
    "variance": ("variance", "{:.3g}"),
    "mse": ("mse", "{:.3g}"),
    "(se)": ("mse_se", "({:.2g})"),
    "coverage": ("coverage", "{:.3f}"),
    "entropy": ("entropy", "{:.4f}"),
    "info.": ("information", "{:.2g}"),
}


class StudyResults(Saveable):
    """The learners' performance after each sample, over the replications.

    Attributes
    ----------
    table : DataFrame
        A row for each ``learner``, ``sample`` (from 1) and ``term``. It holds the ``truth``; the ``bias``,
        ``variance`` and ``mse`` of the estimates; the ``coverage`` of their intervals; their mean normalised
        ``entropy`` and ``information`` gain; the Monte Carlo error of each of those six, as ``bias_se`` and
        so on; and ``reps``, the replications that gave an estimate.
    """

    saved_kind = "study"

    def __init__(self, table: pd.DataFrame, reps: int, alpha: float, header: Mapping[str, str]) -> None:
        self.table = table
        self.reps = reps
        self._alpha = alpha
        self._header = dict(header)

    @classmethod
    def from_runs(
        cls, runs: Mapping[str, Array], truth: pd.DataFrame, alpha: float, header: Mapping[str, str]
    ) -> Self:
        """Tabulate each learner's measures. `LearningStudy.run` calls this.

        Parameters
        ----------
        runs : dict
            Each learner's measures in every sample and replication, by its name.
        truth : DataFrame
            The true coefficients in each sample.
        alpha : float
            The intervals had the level 1 - ``alpha``.
        header : dict
            The fields at the top of the summary.

        Returns
        -------
        StudyResults
        """
        tables = [_tabulate_run(name, run, truth, alpha) for name, run in runs.items()]
        return cls(pd.concat(tables, ignore_index=True), next(iter(runs.values())).shape[2], alpha, header)

    def summary(self, sample: int | None = None) -> Summary:
        """Return a table for each term, of the learners after one sample: by default the last.

        Parameters
        ----------
        sample : int, optional
            From 1.

        Returns
        -------
        Summary
        """
        sample = int(self.table["sample"].max()) if sample is None else sample
        validate_names("sample", [sample], self.table["sample"].unique().tolist())
        rows = self.table[self.table["sample"] == sample]
        tables = []
        for term, part in rows.groupby("term", sort=False):
            columns = {
                heading: format_cells(part[name], style.format)
                for heading, (name, style) in _SUMMARY_COLUMNS.items()
            }
            tables.append(
                Table(
                    part["learner"].tolist(),
                    columns,
                    f"{term} (truth {format_number(part['truth'].iloc[0])})",
                )
            )
        header = [
            *self._header.items(),
            ("Replications:", str(self.reps)),
            ("Shown after sample:", str(sample)),
        ]
        notes = [
            f"(se) is the Monte Carlo error of mse. Coverage is that of {1 - self._alpha:.0%} intervals."
        ]
        for name, counts in rows.groupby("learner", sort=False)["reps"]:
            # A term that a learner never estimates is not one of its own.
            min_count = min(counts[counts > 0], default=0)
            if min_count < self.reps:
                notes.append(
                    f"{name} lacks an estimate in {self.reps - min_count} replications, which are left out."
                )
        return Summary("Learning Study", header[:3], header[3:], tables, notes)

    def plot(
        self, term: str | None = None, statistics: Sequence[str] | str | None = None, ax: Any = None
    ) -> Any:
        """Draw one term's learning curves, with bands of two Monte Carlo errors.

        Parameters
        ----------
        term : str, optional
            The default is the first that is not the intercept.
        statistics : str or list of str, optional
            Columns of `table`, a panel each. The default is all six, or ``"mse"`` on a single ``ax``.
        ax : Axes, or one for each statistic, optional

        Returns
        -------
        Figure
        """
        terms = list(self.table["term"].unique())
        term = next((name for name in terms if name != "Intercept"), terms[0]) if term is None else term
        if statistics is None:
            statistics = (
                "mse"
                if ax is not None and np.size(ax) < len(plots.CURVE_TITLES)
                else list(plots.CURVE_TITLES)
            )
        statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        validate_names("term", [term], terms)
        validate_names("statistic", statistics, plots.CURVE_TITLES)
        return plots.plot_learning_curves(self.table, term, statistics, 1 - self._alpha, ax)

    def __repr__(self) -> str:
        return f"<StudyResults of {self.reps} replications; see table and summary()>"


def _tabulate_run(name: str, run: Array, truth: pd.DataFrame, alpha: float) -> pd.DataFrame:
    estimates, standard_errors, df, entropy, information = run.transpose(1, 0, 2, 3)
    errors = estimates - truth.to_numpy()[:, None]
    distinct_df, df_indices = np.unique(np.where(df > 0, df, np.inf), return_inverse=True)
    is_covered = (
        np.abs(errors)
        <= compute_critical_value(alpha, distinct_df)[df_indices.reshape(df.shape)] * standard_errors
    )
    counts = np.isfinite(estimates).sum(axis=1)
    correction = counts / np.where(counts > 1, counts - 1, np.nan)
    squared_deviations = (errors - _compute_mean(errors)[0][:, None]) ** 2 * correction[:, None]
    coverage = np.where(np.isnan(standard_errors), np.nan, is_covered)
    metrics = (errors, squared_deviations, errors**2, coverage, entropy, information)
    sample_count, term_count = truth.shape
    columns = {
        "learner": name,
        "sample": np.repeat(np.arange(1, sample_count + 1), term_count),
        "term": list(truth) * sample_count,
        "truth": truth.to_numpy().ravel(),
    }
    for statistic, values in zip(plots.CURVE_TITLES, metrics, strict=True):
        mean, standard_error = _compute_mean(values)
        columns[statistic] = mean.ravel()
        columns[f"{statistic}_se"] = standard_error.ravel()
    return pd.DataFrame(columns | {"reps": counts.ravel()})


def _compute_mean(values: Array) -> tuple[Array, Array]:
    """Return the mean over the replications that have a value, and its standard error."""
    count = np.isfinite(values).sum(axis=1)
    mean = np.nansum(values, axis=1) / np.where(count > 0, count, np.nan)
    squares = np.nansum((values - mean[:, None]) ** 2, axis=1)
    return mean, np.sqrt(squares / np.where(count > 1, count * (count - 1), np.nan))
