"""The summary of a path, which takes about one screen however many samples the path has."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from gmeest.errors import GMEError
from gmeest.learning.messages import format_label
from gmeest.learning.stability import StabilityTest
from gmeest.learning.times import SampleClock
from gmeest.report.estimates import format_count, format_memory, format_memory_note
from gmeest.report.summary import Summary, Table, format_cells, format_number

if TYPE_CHECKING:
    from gmeest.learning.path import LearningPath

_MAX_WHOLE_PATH = 7
_SHOWN_SAMPLES = 5
_MAX_SHOWN_TERMS = 12


def build_path_summary(path: "LearningPath", alpha: float) -> Summary:
    """Return `LearningPath.summary`."""
    last = path.results[-1]
    table = path.table
    memory = path.settings.memory
    test = None
    with suppress(GMEError):
        test = path.stability_test()
    left = [
        ("Dep. Variable:", last.model.endog_names),
        ("Samples:", str(len(table))),
        ("No. Observations:", format_count(last.nobs)),
        ("Rows dropped:", str(last.n_dropped)),
    ]
    right = [("Memory:", format_memory(memory)), ("Covariance Type:", last.cov_type)]
    if test is not None:
        right += [
            ("Stability test:", format_number(test.statistic, 3)),
            ("Prob (stability):", f"{test.pvalue:.3g}"),
        ]
    shown_count = len(table) if len(table) <= _MAX_WHOLE_PATH else _SHOWN_SAMPLES
    sample_indices = np.linspace(0, len(table) - 1, shown_count).round().astype(int)
    tables = [
        _build_sample_table(table.iloc[sample_indices]),
        _build_estimate_table(path, sample_indices),
        last.coefficient_table(alpha, title="After the last sample"),
    ]
    notes = []
    if memory == "auto" and path.drift["probability"].notna().all():
        drifting = path.drift.query("step_sd > 0")
        tables += [_build_drift_table(drifting, path.index)] if len(drifting) else []
        notes += [] if len(drifting) else ["No coefficient is more likely to drift than not."]
    elif test is not None and test.pvalue < alpha:
        notes.append(_describe_instability(test, alpha, last.fit_options.memory))
    notes += dict.fromkeys([format_memory_note(last.fit_options.memory), *last.summary_notes()])
    if table["at_bound"].iloc[sample_indices].any() and not last.at_bound.any():
        notes.append("! The estimate is at a bound of its support.")
    notes.append(
        "One bit removed halves the standard errors. Information is KL(posterior | prior). pred. RMSE is "
        "the error of the estimates before."
    )
    if len(sample_indices) < len(table) or len(last.params) > _MAX_SHOWN_TERMS:
        notes.append("path.table and path.params have every sample and term.")
    if path.skipped:
        notes.append(f"Skipped, with no complete row: {', '.join(map(format_label, path.skipped))}.")
    return Summary("Learning Path", left, right, tables, notes)


def _build_sample_table(table: pd.DataFrame) -> Table:
    columns = {
        "rows": [format_count(value) for value in table["nobs"]],
        "bits removed": format_cells(table["uncertainty_removed"], "{:.3f}".format),
        "in all": format_cells(table["total_removed"], "{:.3f}".format),
        "signal entropy": format_cells(table["signal_entropy"], "{:.4f}".format),
        "information": format_cells(table["information_gain"], "{:.4f}".format),
        "pred. RMSE": format_cells(table["prediction_rmse"]),
        "widened": ["yes" if flag else "" for flag in table["widened"]],
    }
    columns = {heading: values for heading, values in columns.items() if any(values)}
    return Table([format_label(label) for label in table.index], columns, "Information in each sample")


def _build_estimate_table(path: "LearningPath", sample_indices: np.ndarray) -> Table:
    params = path.params.iloc[sample_indices, :_MAX_SHOWN_TERMS]
    is_at_bound = path.at_bound.iloc[sample_indices, :_MAX_SHOWN_TERMS].to_numpy()
    columns: dict[str, list[str]] = {}
    for (label, values), flags in zip(params.iterrows(), is_at_bound, strict=True):
        heading = format_label(label)
        while heading in columns:  # several samples may have one label
            heading += " "
        cells = zip(format_cells(values), flags, strict=True)
        columns[heading] = [f"! {cell}" if flag else cell for cell, flag in cells]
    return Table(list(params.columns), columns, "Estimates after each sample")


def _build_drift_table(drifting: pd.DataFrame, index: pd.Index) -> Table:
    unit = SampleClock(index).unit or "sample"
    columns = {
        "probability": format_cells(drifting["probability"], "{:.2f}".format),
        f"sd of change per {index.name if unit == 'unit' else unit}": format_cells(drifting["step_sd"]),
        "memory": format_cells(drifting["memory"], "{:.2f}".format),
    }
    return Table(list(drifting.index), columns, "Coefficients that drift")


def _describe_instability(test: StabilityTest, alpha: float, memory: float | str) -> str:
    terms = test.pvalues[test.pvalues < alpha].nsmallest(3).index
    examples = f", most clearly {', '.join(terms)}" if len(terms) else ""
    consequence = (
        "Full memory then estimates their average, and its intervals need not cover their present values."
    )
    if memory != 1:
        consequence = "The estimates follow them with a lag, which the intervals do not allow for."
    return (
        f"The coefficients differ between samples{examples}. {consequence} To follow them, use "
        "memory='auto'; or put the change in the formula."
    )
