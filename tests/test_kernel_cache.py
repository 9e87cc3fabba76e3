"""The disk cache of a kernel is invalidated by its dependencies, and by nothing else."""

import importlib
import sys

import pytest

HELPER = """
from typing import NamedTuple
from gmeest._jit import helper

OFFSET = 1.0
UNRELATED = 1

class Pair(NamedTuple):
    first: float
    second: float

@helper
def transform(value):
    return 2.0 * value
"""
KERNEL = """
from gmeest._jit import kernel
from cache_fixture import helpers
from cache_fixture.helpers import transform

@kernel
def compute(pair):
    return transform(pair.first) + helpers.OFFSET
"""


def run_kernel(directory, helper_source, class_name="Pair"):
    """Import the package afresh, and return the kernel's result and whether it came from the cache."""
    (directory / "helpers.py").write_text(helper_source)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module("cache_fixture.kernels")
        result = module.compute(getattr(module.helpers, class_name)(10.0, 20.0))
        return result, bool(module.compute.stats.cache_hits)
    finally:
        for name in [name for name in sys.modules if name.startswith("cache_fixture")]:
            del sys.modules[name]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("UNRELATED = 1", "UNRELATED = 2", (21.0, True)),
        ("2.0 * value", "3.0 * value", (31.0, False)),
        ("OFFSET = 1.0", "OFFSET = 5.0", (25.0, False)),
        ("first: float\n    second", "second: float\n    first", (41.0, False)),
        ("Pair", "Renamed", (21.0, False)),
    ],
)
def test_edit_to_helper_file(tmp_path, monkeypatch, old, new, expected):
    directory = tmp_path / "cache_fixture"
    directory.mkdir()
    (directory / "__init__.py").touch()
    (directory / "kernels.py").write_text(KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert run_kernel(directory, HELPER) == (21.0, False)
    assert run_kernel(directory, HELPER.replace(old, new), new if old == "Pair" else "Pair") == expected
