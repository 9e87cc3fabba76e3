"""Docstrings: every example runs, and every public callable documents what it takes and gives."""

import doctest
import importlib
import inspect
import pkgutil
from typing import NoReturn

import numpy as np
import pandas as pd
import pytest

import gmeest

NAMES = {"gmeest": gmeest, "np": np, "pd": pd} | {name: getattr(gmeest, name) for name in gmeest.__all__}
MODULES = [
    importlib.import_module(module_info.name)
    for module_info in pkgutil.walk_packages(gmeest.__path__, "gmeest.")
]
EXAMPLES = [
    test for module in MODULES for test in doctest.DocTestFinder().find(module, globs=NAMES) if test.examples
]
# What the package's own layers call on each other, and users do not.
INTERNAL = {
    "from_parts",
    "from_state",
    "get_equation_labels",
    "get_level_contrasts",
    "read_exog",
    "read_params",
    "replace_history",
    "replace_options",
    "replace_parts",
    "solve",
    "to_state",
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda test: test.name)
def test_example(example):
    report = []
    failed = (
        doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(example, out=report.append).failed
    )
    assert not failed, "".join(report)


def is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def iter_public_callables():
    for name in gmeest.__all__:
        if inspect.isfunction(owner := getattr(gmeest, name)):
            yield name, owner
        for member, method in inspect.getmembers(owner, is_method) if inspect.isclass(owner) else ():
            if (
                member[0] != "_"
                and member not in INTERNAL
                and getattr(method, "__module__", "").startswith("gmeest")
            ):
                yield f"{name}.{member}", method


def test_public_callables_have_parameters_and_returns():
    lacking = set()
    for name, function in iter_public_callables():
        signature = inspect.signature(function)
        text = inspect.getdoc(function) or ""
        takes = (
            set(signature.parameters) - {"self", "unknown"} and signature.return_annotation is not NoReturn
        )
        if takes and (
            "Parameters" not in text or ("Returns" not in text and signature.return_annotation is not None)
        ):
            lacking.add(name)
    assert not lacking
