"""A balanced table, with its totals and what they added to the prior."""

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.base.results import Results
from gmeest.data.frames import copy_frame
from gmeest.entropy.tables.program import TableSolution, Targets
from gmeest.errors import GMEError, validate_names
from gmeest.report.summary import Summary, Table, format_number
from gmeest.tables import plots
from gmeest.tables.balancing.constraint_labels import ConstraintLabels
from gmeest.tables.balancing.layout import Layout
from gmeest.tables.bounds import summarize_binding, tabulate_binding
from gmeest.tables.information import InformationSteps, compute_normalized_entropy
from gmeest.tables.labels import format_label, format_list

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ERRORS_SHOWN = 10
_SUSPECT_ERROR = 4.0


class FittedTotals(NamedTuple):
    """Each total's target, error sd and fitted value. An inequality has ``limits`` (totals, 2) instead."""

    constraint_labels: list[ConstraintLabels]
    target: Array
    sd: Array
    fit: Array
    limits: Array | None

    @classmethod
    def from_targets(cls, constraint_labels: list[ConstraintLabels], targets: Targets, fit: Array) -> Self:
        limits = None
        if targets.is_inequality.any():
            limits = np.where(targets.is_inequality, targets.limits, np.nan).T
        values = np.where(targets.is_inequality, np.nan, targets.values)
        return cls(constraint_labels, values, np.sqrt(targets.variance), fit, limits)

    @property
    def is_constrained(self) -> Array:
        """Mask of the totals that have a target or limits."""
        has_target = ~np.isnan(self.target)
        return has_target if self.limits is None else has_target | ~np.isnan(self.limits[:, 0])


class ScaledPrior(NamedTuple):
    """The prior of the free cells is ``cells * level``. `TableResults.remove_data` keeps only their count."""

    cells: Array | None
    level: float
    fixed_count: int
    mean_cell_cv: float | None  # the estimated prior sd of a cell of mean magnitude, over that magnitude
    stored_free_count: int = 0

    @property
    def free_count(self) -> int:
        return self.stored_free_count if self.cells is None else int(np.count_nonzero(self.cells))


class TableResults(Results):
    """A table that meets its totals. It can be the prior of a later `TableGCE`.

    Attributes
    ----------
    objective, method : str
        The options of the fit.
    iterations : int
    """

    saved_kind = "table"

    def __init__(
        self,
        layout: Layout,
        solution: TableSolution,
        totals: FittedTotals,
        prior: ScaledPrior,
        information: InformationSteps,
        *,
        objective: str,
        method: str,
    ) -> None:
        self._layout = layout
        self._solution = solution
        self._totals = totals
        self._prior = prior
        self._information = information
        self.objective = objective
        self.method = method
        self.iterations = solution.iterations

    def __repr__(self) -> str:
        return f"<TableResults: {' x '.join(map(str, self._layout.grid.shape))}>"

    @property
    def table(self) -> Any:
        """The table, in the form of the prior. From long data it is a Series indexed by the dimensions.

        An array is read-only, to spare a copy.
        """
        return copy_frame(self._table) if self._layout.is_labelled else self._table

    @cached_property
    def _table(self) -> Any:
        cells = self._solution.cells.view()
        cells.flags.writeable = self._layout.form != "array"
        return self._layout.build_table(cells)

    @property
    def constraints(self) -> pd.DataFrame:
        """Each total's ``target``, ``fit``, ``error`` (target minus fit), ``sd`` and ``multiplier``.

        If there are inequalities, ``lower`` and ``upper`` hold their limits.
        """
        return self._constraints.copy()

    @cached_property
    def _constraints(self) -> pd.DataFrame:
        constraint_labels, target, sd, fit, limits = self._totals
        names = [constraint.name for constraint in constraint_labels]
        labels = pd.Index(
            [label for constraint in constraint_labels for label in constraint.list_labels()],
            dtype=object,
            tupleize_cols=False,
        )
        codes = [
            np.repeat(np.arange(len(names)), [constraint.size for constraint in constraint_labels]),
            *labels.factorize(),
        ]
        index = pd.MultiIndex([names, codes[2]], codes[:2], names=["constraint", "label"])
        columns = {"target": target, "fit": fit, "error": target - fit, "sd": sd}
        if limits is not None:
            columns |= {"lower": limits[:, 0], "upper": limits[:, 1]}
        columns["multiplier"] = self._solution.multipliers
        return pd.DataFrame(columns, index)[self._totals.is_constrained]

    @property
    def binding(self) -> pd.DataFrame:
        """The inequalities and cell bounds that bind: each one's ``side``, ``bound`` and ``multiplier``.

        Cell bounds have the constraint name "bounds". A multiplier is d objective / d bound.
        """
        blocks = {}
        if self._totals.limits is not None:
            inequalities = self._constraints.dropna(subset="lower").query("multiplier != 0")
            for name, rows in inequalities.groupby(level=0, sort=False):
                multipliers = rows["multiplier"].to_numpy()
                limits = np.where(multipliers > 0, rows["lower"], rows["upper"])
                blocks[name] = (rows.index.get_level_values(1), limits, multipliers)
        if (multipliers := self._solution.bound_multipliers) is not None:
            indices = self._layout.sort_row_major(np.flatnonzero(multipliers))
            labels = self._layout.get_cell_labels(indices)
            blocks["bounds"] = (labels, self._solution.cells[indices], multipliers[indices])
        return tabulate_binding(blocks)

    @cached_property
    def forced_zeros(self) -> pd.Index:
        """The cells that are not zero in the prior, but are in every table that meets the totals."""
        return self._layout.get_cell_labels(self._layout.sort_row_major(self._solution.forced_indices))

    @cached_property
    def normalized_entropy(self) -> float:
        """The entropy of the cells' shares, by absolute size: 1 if all free and fixed cells are equal."""
        return compute_normalized_entropy(
            self._solution.cells, self._prior.free_count + self._prior.fixed_count
        )

    @property
    def information(self) -> pd.Series:
        """What each constraint adds to those before it, in nats. This refits the table once for each."""
        return self._information.steps.copy()

    @property
    def information_gain(self) -> float:
        """The sum of `information`. With exact margins, the shares' cross entropy from the prior's."""
        return float(self.information.sum())

    def summary(self) -> Summary:
        """Summarise the table, its constraints, the largest errors and the cells forced to zero.

        Returns
        -------
        Summary
        """
        left = [
            ("Shape:", " x ".join(map(str, self._layout.grid.shape))),
            ("Free cells:", str(self._prior.free_count)),
            ("Fixed cells:", str(self._prior.fixed_count)),
            ("Forced zeros:", str(len(self._solution.forced_indices))),
        ]
        right = [
            ("Objective:", self.objective.replace("_", " ")),
            ("Prior scaled by:", format_number(self._prior.level)),
            ("Normalized entropy:", format_number(self.normalized_entropy)),
            ("Information gain:", format_number(self.information_gain)),
        ]
        if self._prior.mean_cell_cv is not None:
            right.insert(2, ("Prior cv of a mean cell:", format_number(self._prior.mean_cell_cv)))
        information = self.information
        columns: dict[str, Any] = {"information added": information.tolist()}
        if len(information) == len(self._totals.constraint_labels):
            offsets = np.cumsum([constraint.size for constraint in self._totals.constraint_labels])[:-1]
            known_masks, noisy_masks = (
                np.split(mask, offsets) for mask in (self._totals.is_constrained, self._totals.sd > 0)
            )
            counts = {"totals": known_masks, "with errors": noisy_masks}
            columns = {name: [int(part.sum()) for part in parts] for name, parts in counts.items()} | columns
        tables = [Table(information.index, columns)]
        notes = ["Every exact total is met. Information is in nats."]
        if self._totals.sd.any():
            errors = self.constraints.query("sd > 0")[["target", "fit", "error", "sd"]]
            errors = errors.assign(**{"error / sd": errors["error"] / errors["sd"]})
            largest = errors.iloc[
                np.argsort(-errors["error / sd"].abs().to_numpy(), kind="stable")[:_ERRORS_SHOWN]
            ]
            rows = [f"{name} {format_label(label)}".strip() for name, label in largest.index]
            title = (
                "Totals with errors" if len(largest) == len(errors) else f"The {len(largest)} largest errors"
            )
            tables.append(Table(rows, largest.to_dict("list"), title))
            if abs(largest["error / sd"].iloc[0]) > _SUSPECT_ERROR:
                notes.append(
                    f"{rows[0]} has an error above 4 sd: the sources disagree more than their sd allows."
                )
        tables += summarize_binding(self.binding)
        if len(forced_zeros := self.forced_zeros):
            cell_names = [f"({format_label(cell)})" for cell in forced_zeros[:8]]
            notes.append(
                f"The totals force these cells to zero: {format_list(cell_names, len(forced_zeros))}."
            )
        return Summary("Table GCE Results", left, right, tables, notes)

    def plot(self, kind: Literal["map", "scatter"] | None = None, ax: Any = None) -> "Figure":
        """Show how far each free cell moved from the prior, once that is scaled to the same total.

        Parameters
        ----------
        kind : {"map", "scatter"}, optional
            A map of a two-way table, the default up to 100 x 100; or each cell against its prior.
        ax : matplotlib Axes, optional

        Returns
        -------
        Figure
        """
        if self._prior.cells is None:
            raise GMEError("The plot needs the prior, which remove_data has dropped.")
        grid = self._layout.grid
        limit = plots.MAX_MAP_SIDE
        fits_heatmap = len(grid.shape) == 2 and max(grid.shape) <= limit
        kind = kind or ("map" if fits_heatmap else "scatter")
        validate_names("kind", [kind], ("map", "scatter"))
        is_free = self._prior.cells != 0
        prior_magnitudes = np.abs(self._prior.cells[is_free])
        magnitudes = np.abs(self._solution.cells[is_free])
        prior_magnitudes *= (magnitudes.sum() or 1.0) / (prior_magnitudes.sum() or 1.0)
        if kind == "scatter":
            return plots.plot_against_prior(prior_magnitudes, magnitudes, ax)
        if not fits_heatmap:
            raise GMEError(f"A map shows a two-way table of up to {limit} x {limit}. Use kind='scatter'.")
        ratios = np.full(grid.shape, np.nan)
        ratios[tuple(grid.get_coordinates(np.flatnonzero(is_free)))] = magnitudes / prior_magnitudes
        return plots.plot_ratios(pd.DataFrame(ratios, *self._layout.axes), ax)

    def remove_data(self) -> None:
        """Drop the prior. Only `plot` needs it."""
        self._information = InformationSteps(self.information.copy)
        self._prior = self._prior._replace(cells=None, stored_free_count=self._prior.free_count)
