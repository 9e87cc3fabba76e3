"""The package leaves process-wide state unchanged."""

import re
from pathlib import Path

import gmeest


def test_source_does_not_change_warning_filters():
    """The filters are shared by all threads, so even ``catch_warnings`` can leave one installed."""
    pattern = re.compile(r"\b(catch_warnings|simplefilter|filterwarnings)\(")
    paths = list(Path(gmeest.__file__).parent.rglob("*.py"))
    assert paths
    assert [path.name for path in paths if pattern.search(path.read_text(encoding="utf-8"))] == []
