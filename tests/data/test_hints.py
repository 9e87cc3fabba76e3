"""Errors for unknown names give a hint only where it is unambiguous."""

import numpy as np
import pytest

from gmeest.errors import build_unknown_name_error

COV_TYPES = ["asymptotic", "HC0", "HC1", "HAC", "cluster", "bootstrap"]
KEYWORDS = ["support", "error_support", "freq_weights", "constraints"]


@pytest.mark.parametrize(
    ("name", "valid", "expected"),
    [
        ("hc1", COV_TYPES, "HC1"),
        ("boostrap", COV_TYPES, "bootstrap"),
        ("clutser", COV_TYPES, "cluster"),
        ("suppart", KEYWORDS, "support"),
        ("constraint", KEYWORDS, "constraints"),
        ("errorSupport", KEYWORDS, "error_support"),
        ("xx", ["x", "y"], "x"),
        ("hac-panel", COV_TYPES, None),
        ("robust", [*COV_TYPES, "nonrobust"], None),
        ("HC4", COV_TYPES, None),
        ("noise_weight", KEYWORDS, None),
        ("weights", KEYWORDS, None),
        ("x4", ["x1", "y"], None),
        ("x12", ["x1", "y"], None),
        ("z", ["x"], None),
        ("wage", ["lwage"], None),
        ("male", ["female"], None),
        ("region[T.c]", ["region[T.b]"], None),
        ("-1", ["1"], None),
    ],
)
def test_only_typo_gets_hint(name, valid, expected):
    message = str(build_unknown_name_error("name", name, valid))
    assert f"Did you mean {expected!r}?" in message if expected else "Did you mean" not in message


def test_hints_from_the_caller():
    hints = {"robust": "HC1", "hac_panel": "It needs groups.", "boot": "absent"}
    assert "Did you mean 'HC1'?" in str(build_unknown_name_error("cov_type", "Robust", COV_TYPES, hints))
    assert "'hac-panel'. It needs groups. Valid" in str(
        build_unknown_name_error("cov_type", "hac-panel", COV_TYPES, hints)
    )
    assert "absent" not in str(build_unknown_name_error("cov_type", "boot", COV_TYPES, hints))


def test_hint_distinguishes_text_from_numbers():
    message = str(build_unknown_name_error("level", "1", np.arange(2)))
    assert message == "Unknown level '1'. Did you mean 1, which is not text? Valid: 0, 1."


def test_long_list_starts_with_closest_name():
    assert "Valid: 'log_income', 'x0'" in str(
        build_unknown_name_error("column", "income", [*(f"x{k}" for k in range(30)), "log_income"])
    )
