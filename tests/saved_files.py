"""Access to the files under ``tests/saved``, which are never rewritten, and to their expected values.

``<name>.gmeest`` holds the rows and ``<name>_bare.gmeest`` was saved with ``remove_data=True``. In
``<name>.json``, ``values`` has the attributes of both files, and ``rows`` the first four entries of the
row-wise attributes. ``update`` and ``update_bare`` describe one further update of each file, and are null
where the release that saved it raised `GMEError`.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import gmeest
from gmeest.base.chain_results import ChainResults
from gmeest.base.support_results import SupportResults

SAVED_DIRECTORY = Path(__file__).parent / "saved"
FORMAT2_DIRECTORY = SAVED_DIRECTORY / "format2"


@dataclass(frozen=True)
class SavedFile:
    path: Path
    has_rows: bool
    expected: dict

    def __str__(self):
        return f"{self.path.parent.name}-{self.path.stem}"

    def read_csv(self, name, **options):
        """Return a table of the data that the file's directory was saved from."""
        return pd.read_csv(self.path.with_name(name), **options)

    @property
    def expected_update(self):
        return self.expected.get("update" if self.has_rows else "update_bare")

    def load(self):
        python_version = self.expected.get("python")
        if python_version and tuple(python_version) != sys.version_info[:2]:
            pytest.skip(f"the file holds bytecode of Python {python_version}")
        return gmeest.load(self.path)


def list_saved_files(kinds):
    """Return the files of these ``kinds`` in every format from 2 on."""
    saved_files = []
    for path in sorted(SAVED_DIRECTORY.glob("format[2-9]/*.json")):
        expected = json.loads(path.read_text())
        if expected["kind"] in kinds:
            saved_files.append(SavedFile(path.with_suffix(".gmeest"), True, expected))
            saved_files.append(SavedFile(path.with_name(f"{path.stem}_bare.gmeest"), False, expected))
    assert saved_files
    return saved_files


def get_last_results(loaded):
    return loaded.results[-1] if isinstance(loaded, gmeest.LearningPath) else loaded


def select_update_sample(rows, expected):
    """Return the rows with ``t == 2``, which no saved fit has used, in the form that its model takes."""
    sample = rows.query("t == 2")
    if "arrays" in expected:
        return tuple(sample[columns].to_numpy() for columns in expected["arrays"])
    return sample


def get_last_sample(loaded):
    """Return the results of the last sample alone, which gmeest 0.2.0 reported for a chain."""
    results = get_last_results(loaded)
    return results.last_sample if isinstance(results, ChainResults) else results


def get_update_options(loaded):
    """Return the defaults of ``update`` in gmeest 0.2.0, under which every saved update was computed."""
    if isinstance(loaded, gmeest.LearningPath):
        return {"cov_type": "asymptotic"}
    return {"cov_type": "asymptotic", "memory": 1.0}


def get_attribute(results, dotted_name):
    """Return an attribute as a float array, or None. Methods are called, and text columns are dropped."""
    value = results
    for name in dotted_name.split("."):
        value = getattr(value, name)
        value = value() if callable(value) else value
    if isinstance(value, dict):
        value = pd.concat(value)
    if isinstance(value, pd.DataFrame):
        value = value.select_dtypes(["number", "bool"])
    if sparse.issparse(value):
        value = value.toarray()
    return None if value is None else np.asarray(value, dtype=float)


def clip_saved_intervals(results, name, values):
    """gmeest 0.2.0 let the intervals of coefficients extend past given bounds."""
    if name == "conf_int" and isinstance(results, SupportResults):
        return np.clip(np.array(values, dtype=float).T, *results._get_known_bounds()).T
    return values


def assert_saved_values(results, expected, has_rows):
    for name, saved_values in expected["values"].items():
        if name.startswith("prediction_") and results.saved_kind == "choice_gjp":
            continue  # NaN in gmeest 0.2.0, as this estimator has no chains
        values = clip_saved_intervals(results, name, saved_values)
        assert_allclose(get_attribute(results, name), values, rtol=1e-9, atol=1e-12, err_msg=name)
    if has_rows:
        for name, values in expected["rows"].items():
            actual = np.atleast_1d(get_attribute(results, name))[:4]
            assert_allclose(actual, values, rtol=1e-9, atol=1e-12, err_msg=name)


def assert_saved_update(updated, expected):
    """Allow 0.3 standard errors, as an update follows the defaults of the release that runs it."""
    difference = np.abs(np.asarray(updated.params) - expected["params"])
    np.testing.assert_array_less(difference, 0.3 * np.array(expected["bse"]) + 1e-6)
    assert updated.nobs == pytest.approx(expected["nobs"])
