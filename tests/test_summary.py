"""Summaries with long names and extreme numbers, and their other forms."""

import csv
import io

import pytest

from gmeest.report.summary import Summary, Table
from tests.support import fit, simulate_regression

LONG = "household_income_" * 6 + "<&>"


def test_long_names_and_extreme_numbers_stay_within_a_hundred_columns():
    data = simulate_regression().assign(**{LONG: lambda d: d["x1"] * 1e-12, "x2": lambda d: d["x2"] * 1e12})
    text = str(fit(data, formula=f"Q('{LONG}') ~ x2 + Q('{LONG}'):x3", constraints="x2 >= 0").summary())
    assert max(map(len, text.splitlines())) <= 100
    assert text.count("<&>") == 3


def test_tables_and_csv():
    results = fit(simulate_regression())
    summary = results.summary(yname="a,b", xname=["<i>", "b", "c", "d"], alpha=0.1)
    rows = list(csv.reader(io.StringIO(summary.as_csv())))
    assert rows[1][:2] == ["Dep. Variable:", "a,b"]
    assert ["b", f"{results.params['x1']:.4f}"] in [row[:2] for row in rows]
    assert "[0.05" in summary.tables[1].as_text()
    assert "&lt;i&gt;" in summary.tables[1].as_html()
    summary.add_extra_txt(["A note."])
    assert str(summary).rstrip().endswith("A note.")


@pytest.mark.parametrize("name", ["=1+1", "@SUM(A1)", "+cmd|x", "-2+3", "\t=A1", " =A1", "\r=A1"])
def test_spreadsheet_runs_no_name(name):
    summary = Summary(name, [(name, name)], [], [Table([name], {name: [-1.5], "b": [-2e-9]}, name)], [name])
    expected_cell = "'" + name.replace("\t", " ").replace("\r", " ")
    assert list(csv.reader(io.StringIO(summary.as_csv()))) == [
        [expected_cell],
        [expected_cell, expected_cell, "", ""],
        [expected_cell],
        ["", expected_cell, "b"],
        [expected_cell, "-1.5000", "-2.000e-09"],
        [expected_cell],
    ]
    assert summary.tables[1].as_csv().endswith(f"{expected_cell},-1.5000,-2.000e-09")


def test_control_characters_do_not_reach_latex_or_the_terminal():
    name = "a\r\rb\x0c\x1b---c"
    summary = Summary("t", [("n", name)], [], [Table([name], {"b": [1.0]})], [name])
    assert summary.as_latex().count("a  b  -{}-{}-c") == 3
    assert summary.as_text().count("a  b  ---c") == 3
