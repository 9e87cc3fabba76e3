"""Streams, and what a file saved without data may hold."""

import gzip
import io
import re
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmeest
from gmeest import GME, GMEError
from gmeest.io.archive import write
from gmeest.io.designs import encode_design
from tests.support import fit, reloaded, simulate_regression

DATA = simulate_regression(40)
COLUMN = DATA["x1"].to_numpy()
PRICES = pd.Series([1.0, 1.1, 1.3])


def test_compressed_stream_round_trip(tmp_path):
    results = fit(DATA)
    with gzip.open(tmp_path / "fit.gz", "wb") as stream:
        results.save(stream)
    with gzip.open(tmp_path / "fit.gz") as stream:
        assert_allclose(gmeest.load(stream).resid, results.resid)


@pytest.mark.parametrize("path", [io.StringIO(), None])
def test_non_binary_file_raises(path):
    for operation in (fit(DATA).save, gmeest.load):
        with pytest.raises(GMEError, match="binary mode"):
            operation(path)


def test_unserializable_value_raises():
    with pytest.raises(GMEError, match="a set is not a plain value"):
        write(io.BytesIO(), "kind", {"a": {1}})
    with pytest.raises(GMEError, match="could not be stored"):
        write(io.BytesIO(), "kind", {"a": pd.Index([threading.Lock()])})


def scale_by_frame(x):
    return x / DATA["x1"].std()


def scale_by_array(x):
    return x / COLUMN.std()


def scale_by_helper(x):
    return scale_by_frame(x) + 1


def scale_by_default(x, rows=COLUMN.tolist()):  # noqa: B008
    return x / max(rows)


def scale_by_table(x):
    return x / PRICES[1]


@pytest.mark.parametrize("name", ["scale_by_frame", "scale_by_array", "scale_by_helper", "scale_by_default"])
def test_function_that_reads_rows_cannot_be_saved_without_data(name, tmp_path):
    results = GME.from_formula(f"y ~ {name}(x1)", DATA).fit()
    for fitted in (results, reloaded(results)):
        with pytest.raises(GMEError, match=f"'{name}' is stored with .* of 40 rows"):
            fitted.save(tmp_path / "fit", remove_data=True)
    assert not list(tmp_path.iterdir())


def test_short_table_of_constants_is_saved_without_data():
    results = GME.from_formula("y ~ scale_by_table(x1) + np.tanh(x2)", DATA).fit()
    assert np.allclose(reloaded(results, remove_data=True).predict(DATA), results.fittedvalues)


def test_format_1_transforms():
    """The expected values are those that release 0.1.0 predicted."""
    saved = Path(__file__).parent.parent / "saved"
    rows = pd.read_csv(saved / "format1" / "rows.csv").query("t == 2").head(4)
    loaded = gmeest.load(saved / "transforms.gmeest")
    for results in (loaded, reloaded(loaded)):
        assert_allclose(results.predict(rows), [2.3915098432, 0.4801369579, -0.1646663487, 1.1392499658])
    assert not re.search(r"'_[a-z]", str(encode_design(loaded.model.design)))


def test_loading_another_kind_raises():
    write(stream := io.BytesIO(), "other", {})
    with pytest.raises(GMEError, match="holds a saved 'other'"):
        type(fit(DATA)).load(stream)
