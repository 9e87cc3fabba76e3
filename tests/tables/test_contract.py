"""Contract tests shared by `TableGCE`, `MarkovGCE` and `Reweighting`."""

import copy
import csv
import inspect
import io
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import sparse

from gmeest import GMEError, MarkovGCE, Reweighting, TableGCE, Total
from tests.support import reloaded

SPECIAL_TEXT = "=a<b> & $c_d^$%"
STATES = [SPECIAL_TEXT, "mill", "shop"]
DISTRICTS = [f"private {k}" for k in range(12)]


def build_inputs():
    rng = np.random.default_rng(0)
    prior = pd.DataFrame(rng.uniform(1, 9, (3, 3)), pd.Index(STATES, name="seller"), ["x", "y", "z"])
    return {
        "prior": prior,
        "cells": prior.to_numpy().copy(),
        "rows": pd.Series([30.0, 0, 20], prior.index.copy()),
        "columns": pd.Series([10.0, 20, 22], ["x", "y", "z"]),
        "fixed": np.where(np.eye(3) * [1, 0, 0], 2.0, np.nan),
        "before": pd.DataFrame(rng.uniform(20, 90, (12, 3)), DISTRICTS, STATES),
        "after": pd.DataFrame(rng.uniform(20, 90, (12, 3)), DISTRICTS, STATES),
        "moves": np.eye(3) + 0.5,
        "means": pd.Series([50.0, 55, 58], STATES),
        "weights": rng.uniform(1, 3, 12),
    }


def build_table_model(prior, data, **options):
    columns = Total(data["columns"], cv=0.1)
    return TableGCE(prior, [data["rows"], columns], totals={SPECIAL_TEXT: Total(51, sd=2)}, **options)


MODELS = {
    "frame": lambda data, **options: build_table_model(data["prior"], data, fixed=data["fixed"], **options),
    "array": lambda data, **options: build_table_model(
        data["cells"], data, prior_sd=data["moves"], **options
    ),
    "sparse": lambda data, **options: build_table_model(sparse.csr_array(data["cells"]), data, **options),
    "long": lambda data, **options: TableGCE.from_long(
        data["prior"].rename_axis(columns="buyer").stack().reset_index(name="n"),
        "n",
        ["seller", "buyer"],
        [data["rows"]],
        totals={SPECIAL_TEXT: Total(51, sd=2)},
        **options,
    ),
    "series": lambda data, **options: MarkovGCE(
        data["before"], prior=data["moves"], entry_exit=False, **options
    ),
    "chain": lambda data, **options: MarkovGCE(
        data["after"], prior=MarkovGCE(data["before"], entry_exit=False).fit(), **options
    ),
    "textbook": lambda data, **options: MarkovGCE(
        data["before"], error_support=1, entry_exit=False, **options
    ),
    "bounded": lambda data, **options: build_table_model(
        data["prior"], data, bounds=(None, 9 * data["moves"] + 8), **options
    ),
    "ate": lambda data, **options: Reweighting(
        data["before"].iloc[:, :1], treated=np.arange(12) % 2, estimand="ATE", **options
    ),
    "local": lambda data, **options: MarkovGCE.from_pairs(
        data["before"], data["after"], entry_exit=True, **options
    ),
    "exog": lambda data, **options: MarkovGCE(
        data["before"].iloc[:, :2], exog=data["after"].iloc[:, :1], entry_exit=False, **options
    ),
    "means": lambda data, **options: Reweighting(
        data["before"], data["means"], weights=data["weights"], **options
    ),
    "treated": lambda data, **options: Reweighting.from_formula(
        f"I(mill > 70) ~ Q('{SPECIAL_TEXT}')", data["before"], **options
    ),
}
every_model = pytest.mark.parametrize("name", MODELS)


def fit_model(name, model=None, **options):
    return (model or MODELS[name](build_inputs())).fit(
        **options, **({"local": True} if name == "local" else {})
    )


def collect_members(results):
    """Collect each public attribute and each argument-free method's result, or the `GMEError` raised."""
    values = {}
    for name in dir(results):
        if name.startswith(("_", "plot")) or name in ("remove_data", "to_state", "uncertainty"):
            continue
        try:
            value = getattr(results, name)
            if inspect.ismethod(value):
                options = inspect.signature(value).parameters.values()
                if any(p.default is p.empty and p.kind != p.VAR_KEYWORD for p in options):
                    continue
                value = value()
        except GMEError as error:
            value = error
        values[name] = value
    return values


@cache
def get_expected_members(name):
    return collect_members(fit_model(name))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(actual, expected, check_exact=True)
    elif isinstance(expected, pd.Index):
        pd.testing.assert_index_equal(actual, expected)
    elif isinstance(expected, np.ndarray) or sparse.issparse(expected):
        np.testing.assert_array_equal(*(x.toarray() if sparse.issparse(x) else x for x in (actual, expected)))
    elif hasattr(expected, "as_text"):
        assert actual.as_text() == expected.as_text()
    elif hasattr(expected, "to_grid"):
        assert actual.to_grid() == expected.to_grid()
    else:
        assert str(actual) == str(expected)


def assert_all_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


def overwrite_in_place(value):
    """Overwrite an array or a table in place, with its axes' names."""
    if isinstance(value, pd.Series | pd.DataFrame):
        value.iloc[:] = 7
        for labels in value.axes:
            labels.names = [f"scribble {k}" for k in range(labels.nlevels)]
    elif sparse.issparse(value):
        value.data[:] = 7
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        value[...] = 7


@every_model
def test_copies_preserve_all_members(name):
    for make_copy in (reloaded, copy.deepcopy, lambda results: pickle.loads(pickle.dumps(results))):
        assert_all_same(collect_members(make_copy(fit_model(name))), get_expected_members(name))
    assert_all_same(
        collect_members(fit_model(name, pickle.loads(pickle.dumps(MODELS[name](build_inputs()))))),
        get_expected_members(name),
    )


@every_model
def test_remove_data_drops_rows_and_members_work_or_raise(name):
    results = fit_model(name)
    stream = io.BytesIO()
    results.save(stream, remove_data=True)
    assert_all_same(collect_members(results), get_expected_members(name))
    with zipfile.ZipFile(stream) as archive:
        saved = b"".join(map(archive.read, archive.namelist()))
    data = build_inputs()
    shares = data["before"].div(data["before"].sum(axis=1), axis=0)
    assert b"private" not in saved
    assert not any(
        value.tobytes() in saved for value in np.r_[data["weights"], data["cells"][2], shares["mill"]]
    )

    results.remove_data()
    assert_all_same(
        remaining := collect_members(results), collect_members(reloaded(fit_model(name), remove_data=True))
    )
    for member, value in remaining.items():
        if isinstance(value, GMEError) and not isinstance(get_expected_members(name)[member], GMEError):
            assert "remove_data" in str(value)
        elif not (results.saved_kind == "markov" and member in ("information", "summary")):
            assert_same(value, get_expected_members(name)[member])


@every_model
def test_inputs_are_not_mutated_or_aliased(name):
    model = MODELS[name](data := build_inputs())
    fit_model(name, model).summary()
    assert_all_same(data, build_inputs())
    for value in data.values():
        overwrite_in_place(value)
    assert_all_same(collect_members(fit_model(name, model)), get_expected_members(name))


@every_model
def test_returned_values_are_not_aliased(name):
    results = fit_model(name, model := MODELS[name](build_inputs()))
    for value in collect_members(results).values():
        overwrite_in_place(value)
    assert str(results.summary()) == str(get_expected_members(name)["summary"])
    assert_all_same(collect_members(reloaded(results)), get_expected_members(name))
    assert_all_same(collect_members(fit_model(name, model)), get_expected_members(name))


@every_model
def test_user_text_is_escaped(name):
    summary = get_expected_members(name)["summary"]
    assert SPECIAL_TEXT in str(summary)
    assert "=a&lt;b&gt; &amp; <span>$</span>c_d^<span>$</span>%" in summary.as_html()
    assert "<b>" not in summary.as_html()
    assert r"\& \$c\_d\textasciicircum{}\$\%" in summary.as_latex()
    cells = [cell for row in csv.reader(io.StringIO(summary.as_csv())) for cell in row]
    assert any(SPECIAL_TEXT in cell for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    assert " at 0x" not in repr(fit_model(name))


@every_model
def test_unknown_keywords_raise(name):
    with pytest.raises(GMEError, match="Unknown keyword 'tolerance'"):
        MODELS[name](build_inputs(), tolerance=1)
    with pytest.raises(GMEError, match="Did you mean 'method'"):
        fit_model(name, methd="dual")
    with pytest.raises(GMEError, match="Did you mean 'cvxpy'"):
        fit_model(name, method="cvxyp")


@pytest.mark.parametrize("name", ["frame", "long", "series", "means"])
def test_plots_draw(name):
    results = reloaded(fit_model(name))
    figure = Figure()
    results.plot().savefig(io.BytesIO(), format="png", dpi=30)
    assert results.plot(ax=figure.add_subplot()) is figure
    assert any(
        SPECIAL_TEXT.replace("$", r"\$") in label.get_text() for label in figure.axes[0].get_yticklabels()
    )


@pytest.mark.parametrize("name", ["frame", "series", "means"])
def test_concurrent_fits_agree(name):
    model = MODELS[name](build_inputs())
    with ThreadPoolExecutor(4) as pool:
        actual = set(pool.map(lambda _: str(fit_model(name, model).summary()), range(4)))
    assert actual == {str(get_expected_members(name)["summary"])}
