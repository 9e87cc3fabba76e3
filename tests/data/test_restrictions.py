"""Parsed restrictions equal rows that are written out explicitly."""

import pytest
from numpy.testing import assert_allclose

from gmeest import GMEError
from gmeest.data.restrictions import parse_restrictions

NAMES = ["x1", "x10", "C(g)[T.a-b]", "I(x ** 2)", "2020"]


@pytest.mark.parametrize(
    ("text", "expected_rows", "expected_equalities"),
    [
        ("x1 + x10 = 1", [[1, 1, 0, 0, 0, 1]], [True]),
        ("2*x10 <= x1", [[-1, 2, 0, 0, 0, 0]], [False]),
        ("-(x1 - 3) / 2 >= 1e-1", [[0.5, 0, 0, 0, 0, 1.4]], [False]),
        ("0 < C(g)[T.a-b] <= 2**3", [[0, 0, -1, 0, 0, 0], [0, 0, 1, 0, 0, 8]], [False, False]),
        ("I(x**2) == x1, `2020` = 2020", [[-1, 0, 0, 1, 0, 0], [0, 0, 0, 0, 1, 2020]], [True, True]),
        ("(x1 = 0), (x10 = 1)", [[1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 0, 1]], [True, True]),
        ("x1 - x10", [[1, -1, 0, 0, 0, 0]], [True]),
    ],
)
def test_parsed_rows(text, expected_rows, expected_equalities):
    actual = parse_restrictions(text, NAMES)
    assert_allclose(
        [[*row, bound] for row, bound in zip(actual.matrix, actual.bound, strict=True)], expected_rows
    )
    assert actual.is_equality.tolist() == expected_equalities


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x11 = 0", "Unknown coefficient 'x11'"),
        ("abs(x1) <= 1", "must be linear"),
        ("1 / x1 = 2", "not linear"),
        ("x1 - x1 = 1", "no coefficient"),
        ("x1 = 1 / 0", "not finite"),
        ("x1 != 0", "Cannot read"),
        ("x1 + = 0", "Cannot read"),
        ("x1 = 0, x10", "needs its own"),
    ],
)
def test_invalid_restriction_raises(text, message):
    with pytest.raises(GMEError, match=message):
        parse_restrictions(text, NAMES)
