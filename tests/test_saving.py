"""Saving and loading: in a new process, from earlier releases, and with damaged files or failed writes."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gmeest
from gmeest import GME, GMEError
from gmeest.io import archive, format2, states
from tests.saved_files import SAVED_DIRECTORY
from tests.support import fit, reloaded, simulate_regression

DATA = simulate_regression(40)


def test_new_process_predicts_and_updates(tmp_path):
    def squash(values):
        return np.tanh(values / 2)

    results = GME.from_formula("y ~ squash(x1) + np.log(g + 1) + center(x2) + C(g > 3)", DATA).fit()
    results.save(tmp_path / "fit")
    script = f"""
import gmeest
results = gmeest.load({str(tmp_path / "fit")!r})
rows = {DATA.head(5).to_dict("list")}
print([*results.predict(rows).tolist(), *results.update(rows).bse.tolist()])
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert_allclose(
        json.loads(process.stdout), [*results.predict(DATA.head(5)), *results.update(DATA.head(5)).bse]
    )


def test_unpicklable_function_is_named_on_first_use():
    lock = threading.Lock()

    def square(values):
        with lock:
            return values**2

    results = GME.from_formula("y ~ square(x1)", DATA).fit()
    loaded = reloaded(results)
    assert_allclose(loaded.resid, results.resid)
    with pytest.raises(GMEError, match="'square'"):
        loaded.predict(DATA)


def test_loaded_fit_has_draws_and_can_be_refitted():
    results = fit(DATA, constraints="x3 >= 0", cov_type="bootstrap")
    loaded = reloaded(results)
    assert_allclose(loaded.draws, results.draws)
    assert_allclose(loaded.sensitivity()["estimate"], results.sensitivity()["estimate"])
    assert_allclose(loaded.model.fit(cov_type="HC1").bse, results.model.fit(cov_type="HC1").bse)


def test_remove_data_leaves_original_model_usable():
    model = GME.from_formula("y ~ x1", DATA)
    results = model.fit(cov_type="jackknife")
    results.remove_data()
    assert results.draws is results.model.exog is results.model.data.frame is None
    assert_allclose(model.fit().params, results.params)
    with pytest.raises(GMEError, match="removed"):
        results.predict()


class CustomGME(GME):
    def count_columns(self):
        return len(self.exog_names)


@pytest.mark.parametrize("copy_object", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("model_class", [GME, CustomGME])
def test_copied_model_fits_like_original(copy_object, model_class):
    model = model_class.from_formula("y ~ center(x1) + C(g > 3)", DATA, constraints="Intercept >= 0")
    model_copy = copy_object(model)
    assert type(model_copy) is model_class
    assert_allclose(model_copy.fit().bse, model.fit().bse)
    assert_allclose(copy_object(model.fit()).update(DATA).params, model.fit().update(DATA).params)


def test_subclass_survives_update_and_is_saved_as_its_base_class():
    results = CustomGME.from_formula("y ~ x1", DATA).fit().update(DATA)
    assert results.model.count_columns() == 2
    loaded = reloaded(results, remove_data=True)
    assert type(loaded.model) is GME
    assert_allclose(loaded.update(DATA).params, results.update(DATA).params)


@pytest.mark.parametrize(
    ("known_name", "message"),
    [
        ("linear_family", "record of type 'future'"),
        ("GME", "class 'future'"),
        ("regression", "saved 'future'"),
    ],
)
def test_unknown_record_class_or_kind_is_named(known_name, message):
    original = io.BytesIO()
    fit(DATA).save(original)
    modified = io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(modified, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(f'"{known_name}"'.encode(), b'"future"'))
    with pytest.raises(GMEError, match=f"{message}.*Upgrade gmeest"):
        gmeest.load(modified)


# These files are in format 1. They are never rewritten: a change of format must still open them.
def test_format_1_regression():
    cement = gmeest.datasets.load("cement")
    loaded = gmeest.load(SAVED_DIRECTORY / "regression.gmeest")
    options = {"support": loaded.support, "error_support": loaded.error_support, "constraints": "x3 >= 0"}
    refitted = GME.from_formula("y ~ x1 + np.log(x2) + x3 + C(x4 > 30)", cement, **options).fit()
    assert_allclose(loaded.params, refitted.params, atol=1e-8)
    assert_allclose(loaded.predict(cement), refitted.fittedvalues)
    assert_allclose(loaded.bse, loaded.draws.std())
    doubled = GME.from_formula(
        refitted.model.formula, cement, constraints="x3 >= 0", freq_weights=[2] * 13
    ).fit()
    assert ((loaded.update(cement).params - doubled.params).abs() < 0.05 * doubled.bse).all()
    assert "x3 >= 0" in str(loaded.summary())


def test_format_1_path():
    data = gmeest.datasets.load("fertil1")
    loaded = gmeest.load(SAVED_DIRECTORY / "path.gmeest")
    refitted = gmeest.learn(
        "kids ~ educ + center(age)", data, by="year", memory=0.9, support=10, error_support=9
    )
    assert_allclose(loaded.update(data[data["year"] > 76]).params, refitted.params)
    # The saved standard errors omit the bias of shrinkage. Their weight decays with the memory.
    assert_allclose(loaded.update(data[data["year"] > 76]).bse.iloc[-1], refitted.bse.iloc[-1], rtol=0.1)
    assert_allclose(loaded.update(data[data["year"] > 76]).table["nobs"], refitted.table["nobs"])


def test_failed_save_leaves_existing_file(tmp_path, monkeypatch):
    fit(DATA).save(tmp_path / "fit")
    before = (tmp_path / "fit").read_bytes()

    def raise_disk_full(*args, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fit(DATA.head(9)).save(tmp_path / "fit")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="the platform has no FIFOs")
def test_save_writes_to_fifo_without_replacing_it(tmp_path):
    results = fit(DATA)
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    reader_descriptor = os.open(fifo_path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reader_descriptor, True)
    # A second writer delays the end of file until save has returned, even if save never opens the FIFO.
    with open(reader_descriptor, "rb") as reader, ThreadPoolExecutor(1) as executor, open(fifo_path, "wb"):
        received = executor.submit(reader.read)
        results.save(fifo_path)
    assert fifo_path.is_fifo()
    assert_allclose(gmeest.load(io.BytesIO(received.result())).resid, results.resid)


@pytest.fixture
def add_module(tmp_path, monkeypatch):
    """Return a function that adds a module to a package for the duration of the test."""
    module_names = []

    def write_module(package, name, source):
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setattr(package, "__path__", [str(tmp_path), *package.__path__])
        module_names.append(f"{package.__name__}.{name}")

    yield write_module
    for module_name in module_names:
        sys.modules.pop(module_name, None)


@pytest.mark.parametrize(
    ("kind", "version", "expected"),
    [("example", 2, {"new_key": 1}), ("example", 3, {"key": 1}), ("unchanged", 2, {"key": 1})],
)
def test_format_2_migration_applies_to_its_kind_and_version(kind, version, expected, add_module, monkeypatch):
    add_module(format2, "example", "def migrate_state(state): return {'new_key': state['key']}")
    stream = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(archive, "VERSION", version)
        archive.write(stream, kind, {"key": 1})
    assert archive.read(stream) == (kind, expected)


def test_format_1_state_passes_through_format_2_migration(monkeypatch):
    monkeypatch.setattr(format2, "migrate_state", lambda kind, state: {"format_2_keys": list(state)})
    _, state = archive.read(SAVED_DIRECTORY / "path.gmeest")
    assert "chains" in state["format_2_keys"]  # added by the format 1 migration


def test_saveable_uses_state_module_of_its_kind(add_module):
    class Example(archive.Saveable):
        saved_kind = "example"
        value = 3

    source = "def encode_state(results): return {'key': results.value}\n"
    add_module(states, "example", source + "def decode_state(state): return state['key']")
    stream = io.BytesIO()
    Example().save(stream)
    assert archive.read(stream) == ("example", {"key": 3})
    assert Example.load(stream) == 3


def test_truncated_and_newer_files(tmp_path):
    (tmp_path / "truncated").write_bytes((SAVED_DIRECTORY / "regression.gmeest").read_bytes()[:-200])
    with pytest.raises(GMEError, match="truncated"):
        gmeest.load(tmp_path / "truncated")
    with zipfile.ZipFile(tmp_path / "new", "w") as zip_file:
        zip_file.writestr("gmeest.json", json.dumps({"version": 99, "gmeest": "9.0"}))
    with pytest.raises(GMEError, match=r"newer.*Upgrade"):
        gmeest.load(tmp_path / "new")
