"""A user's shares or counts, as pairs of rows before and after."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.alignment import align_labels, to_builtin, validate_unique
from gmeest.data.frames import is_table
from gmeest.entropy.tables.pairs import Pairs
from gmeest.errors import GMEError, NoRowsError
from gmeest.tables.labels import set_label_index
from gmeest.tables.markov.counts import PERIOD_NAMES, find_complete_rows, read_counts
from gmeest.tables.markov.periods import looks_like_periods, normalize_steps, parse_periods, read_clock

OUTSIDE = "outside"
_MAX_TOTAL_CHANGE = 0.05


class Timeline(NamedTuple):
    """The times of a series' pairs, and where each region's series ends.

    Attributes
    ----------
    start_times, end_times, region_codes : ndarray
        One for each pair.
    unit : str
        That of the times, as in `Clock`.
    step_length : float
        The median time between consecutive periods.
    periods : Index
        The observed periods, in order.
    regions : Index or None
    last_counts : ndarray, (region_count, state_count)
    """

    start_times: Array
    end_times: Array
    region_codes: Array
    unit: str
    step_length: float
    periods: pd.Index
    regions: pd.Index | None
    last_counts: Array


@dataclass(frozen=True)
class Shares:
    """Pairs of rows in the data's units. A pair of periods has the label of the later one.

    ``source_indices`` locates each pair among ``source_labels``, the rows as the user gave them.
    """

    before: Array
    after: Array
    labels: pd.Index
    origins: pd.Index
    destinations: pd.Index
    source_labels: pd.Index
    source_indices: Array
    is_labelled: bool
    dropped_count: int
    timeline: Timeline | None = None

    @property
    def is_square(self) -> bool:
        """Whether the states are the same before and after."""
        return bool(self.origins.equals(self.destinations))

    def to_pairs(self) -> Pairs:
        """Return the rows as shares, with times in steps of the transition matrix."""
        sizes = self.before.sum(axis=1)
        steps = np.ones(len(sizes))
        times = np.zeros(len(sizes))
        if (timeline := self.timeline) is not None:
            steps = normalize_steps(
                timeline.end_times - timeline.start_times, timeline.step_length, timeline.unit
            )
            times = (timeline.end_times - timeline.end_times.max()) / timeline.step_length
        after = self.after / self.after.sum(axis=1, keepdims=True)
        return Pairs(self.before / sizes[:, None], after, sizes, steps, times)


def read_series(shares: Any) -> Shares:
    """Pair each observed period with the next one of its region."""
    table = read_counts(set_label_index(shares, PERIOD_NAMES), "shares")
    index = table.index
    if index.nlevels > 2:
        raise GMEError(
            f"shares must be indexed by period, or by (region, period); got {index.nlevels} levels."
        )
    period_codes, period_labels = index.get_level_values(-1).factorize()
    region_codes, regions = index.get_level_values(0).factorize()
    if min(period_codes.min(initial=0), region_codes.min(initial=0)) < 0:
        raise GMEError("shares has a row with a missing label. Label it, or drop it.")
    periods = parse_periods(period_labels.rename(index.names[-1]))
    if not looks_like_periods(periods):
        if looks_like_periods(table.columns):
            raise GMEError("The columns of shares look like periods. It needs a row for each: pass shares.T.")
        if index.nlevels == 2 and looks_like_periods(regions):
            raise GMEError(
                "shares must be indexed by (region, period), in that order. Pass shares.swaplevel()."
            )
    labels = periods[period_codes]
    if index.nlevels == 1:
        region_codes = np.zeros(len(index), dtype=int)
        regions = None
    else:
        regions = regions.rename(index.names[0])
        labels = pd.MultiIndex.from_arrays([regions[region_codes], labels])
    validate_unique(labels, "shares")

    clock = read_clock(periods)
    times = clock.times[period_codes]
    order = np.lexsort((times, region_codes))
    is_same_region = np.diff(region_codes[order]) == 0
    if periods.inferred_type == "string" and (np.diff(order)[is_same_region] < 0).any():
        raise GMEError("The regions of shares list their periods in different orders. Give numbers or dates.")
    spacings = np.diff(times[order])[is_same_region]
    order = order[find_complete_rows(table, "shares")[order]]
    is_pair = np.diff(region_codes[order]) == 0
    if not is_pair.any():
        raise NoRowsError("shares needs a complete row for each of at least two periods.")
    start_indices = order[:-1][is_pair]
    end_indices = order[1:][is_pair]
    last_rows = order[np.r_[~is_pair, True]]
    observed_codes = np.unique(period_codes[order])
    values = table.to_numpy()
    timeline = Timeline(
        times[start_indices],
        times[end_indices],
        np.searchsorted(region_codes[last_rows], region_codes[end_indices]),
        clock.unit,
        float(np.sort(spacings)[(len(spacings) - 1) // 2]),
        periods[observed_codes[np.argsort(clock.times[observed_codes])]],
        None if regions is None else regions[region_codes[last_rows]],
        values[last_rows],
    )
    return Shares(
        values[start_indices],
        values[end_indices],
        labels[end_indices],
        origins=table.columns,
        destinations=table.columns,
        source_labels=index,
        source_indices=end_indices,
        is_labelled=is_table(shares),
        dropped_count=len(index) - len(order),
        timeline=timeline,
    )


def read_districts(before: Any, after: Any) -> Shares:
    """Pair each district's two rows, by label if both have labels."""
    before = set_label_index(before)
    after = set_label_index(after)
    first = read_counts(before, "before")
    second = read_counts(after, "after")
    if isinstance(before, pd.DataFrame) and isinstance(after, pd.DataFrame):
        order = align_labels(first.index, second.index, "after, which needs the rows of before,")
        if len({table.index.equals(pd.RangeIndex(len(table))) for table in (first, second)}) > 1:
            raise GMEError(
                "One of before and after is indexed 0, 1, 2, ... and the other is in another order, so it is "
                "unclear which rows belong together. Index both by district, or call reset_index on both."
            )
        second = second.iloc[order]
    elif len(first) != len(second):
        raise GMEError(
            f"before has {len(first)} rows and after has {len(second)}. Each needs one for each district."
        )
    if set(first.columns) == set(second.columns):
        second = second.iloc[:, list(map(second.columns.tolist().index, first.columns))]
    indices = np.flatnonzero(find_complete_rows(first, "before") & find_complete_rows(second, "after"))
    if not len(indices):
        raise NoRowsError("No district has a complete row in both before and after.")
    return Shares(
        first.to_numpy()[indices],
        second.to_numpy()[indices],
        first.index[indices],
        origins=first.columns,
        destinations=second.columns,
        source_labels=first.index,
        source_indices=indices,
        is_labelled=is_table(before) and is_table(after),
        dropped_count=len(first) - len(indices),
    )


def _compute_region_extremes(shares: Shares) -> tuple[Array, Array, Array]:
    """Return each pair's region or district, and the smallest and largest total of each of those."""
    codes = np.arange(len(shares.before)) if shares.timeline is None else shares.timeline.region_codes
    count = len(codes) if shares.timeline is None else len(shares.timeline.last_counts)
    totals = np.array([shares.before.sum(axis=1), shares.after.sum(axis=1)])
    min_totals = np.full(count, np.inf)
    max_totals = np.zeros(count)
    np.minimum.at(min_totals, codes, totals.min(axis=0))
    np.maximum.at(max_totals, codes, totals.max(axis=0))
    return codes, min_totals, max_totals


def validate_constant_totals(shares: Shares) -> None:
    """Raise `GMEError` if a region's or a district's total changes by more than 5%."""
    if shares.timeline is None:
        before_totals = shares.before.sum(axis=1)
        after_totals = shares.after.sum(axis=1)
        for totals, other_totals in ((before_totals, after_totals), (after_totals, before_totals)):
            is_shares = any(np.allclose(totals, unit, rtol=0.02) for unit in (1, 100))
            if is_shares and not 0.02 * totals.max() < other_totals.max() < 1.02 * totals.max():
                return  # only one table holds shares, so the totals cannot be compared
    _, min_totals, max_totals = _compute_region_extremes(shares)
    if (has_changed := max_totals > (1 + _MAX_TOTAL_CHANGE) * min_totals).any():
        code = int(has_changed.argmax())
        regions = shares.labels if shares.timeline is None else shares.timeline.regions
        location = "" if regions is None else f" in {to_builtin(regions[code])!r}"
        raise GMEError(
            f"The total over the states ranges from {min_totals[code]:.6g} to "
            f"{max_totals[code]:.6g}{location}. If units enter and exit, pass entry_exit=True, or add a "
            "column for those in no state. If the rows are samples of different sizes, pass "
            "entry_exit=False to use their shares."
        )


def add_entry_exit(shares: Shares, pool_size: float | None) -> tuple[Shares, float | None]:
    """Add states that make the totals constant. Also return the pool size, if all regions share one.

    A series gains the state "outside", which holds the rest of a pool of twice its largest total. Districts
    gain the origin "entry" and the destination "exit", which hold their net changes.
    """
    before_totals = shares.before.sum(axis=1)
    after_totals = shares.after.sum(axis=1)
    timeline = shares.timeline
    if timeline is None:
        if pool_size is not None:
            raise GMEError("pool_size applies to a time series. Districts take their net entry and exit.")
        changes = np.where(
            np.isclose(after_totals, before_totals, rtol=1e-9), 0.0, after_totals - before_totals
        )
        if changes.max() > 0:
            before = np.column_stack([shares.before, np.maximum(changes, 0.0)])
            shares = replace(shares, before=before, origins=_append_state(shares.origins, "entry"))
        if changes.min() < 0:
            after = np.column_stack([shares.after, np.maximum(-changes, 0.0)])
            shares = replace(shares, after=after, destinations=_append_state(shares.destinations, "exit"))
        return shares, None

    codes, _, max_totals = _compute_region_extremes(shares)
    max_totals = np.maximum(max_totals, timeline.last_counts.sum(axis=1))
    if pool_size is not None and pool_size < max_totals.max():
        raise GMEError(
            f"pool_size must be at least the largest total, {max_totals.max():.12g}; got {pool_size:.12g}."
        )
    pools = 2 * max_totals if pool_size is None else np.full(len(max_totals), float(pool_size))
    states = _append_state(shares.origins, OUTSIDE)
    last_counts = np.column_stack([timeline.last_counts, pools - timeline.last_counts.sum(axis=1)])
    return replace(
        shares,
        before=np.column_stack([shares.before, pools[codes] - before_totals]),
        after=np.column_stack([shares.after, pools[codes] - after_totals]),
        origins=states,
        destinations=states,
        timeline=timeline._replace(last_counts=last_counts),
    ), float(pools[0]) if np.ptp(pools) == 0 else None


def _append_state(states: pd.Index, name: str) -> pd.Index:
    if name in states.tolist():
        raise GMEError(
            f"entry_exit=True adds the state {name!r}, which the data already has. Rename that column."
        )
    return pd.Index([*states, name], name=states.name, tupleize_cols=False)


def validate_closed_panel(shares: Shares) -> None:
    """Raise `GMEError` unless the rows count the same units before and after."""
    for table in (shares.before, shares.after):
        if (is_fractional := np.abs(table - table.round()) > 1e-6).any():
            raise GMEError(
                f"closed_panel=True needs counts of units; got {table[is_fractional][0]:g}. Multiply shares "
                "by the number of units, and round."
            )
    if (has_changed := np.abs(shares.after.sum(axis=1) - shares.before.sum(axis=1)) > 0.5).any():
        index = int(has_changed.argmax())
        raise GMEError(
            f"closed_panel=True needs the same units throughout, but the total changes from "
            f"{shares.before[index].sum():.12g} to {shares.after[index].sum():.12g} in row "
            f"{to_builtin(shares.labels[index])!r}. Pass entry_exit=True."
        )
