"""`Design.intercept_mask` marks the intercept, and no column whose name resembles it."""

import numpy as np
import pandas as pd
import pytest

from gmeest import GME

DATA = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["y", "Interceptions", "const"])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [("y ~ Interceptions + const", [True, False, False]), ("y ~ 0 + Interceptions + const", [False, False])],
)
def test_formula_marks_only_its_intercept(formula, expected):
    assert GME.from_formula(formula, DATA).design.intercept_mask.tolist() == expected


def test_arrays_mark_exact_names():
    exog = DATA[["Interceptions"]].assign(const=1.0)
    assert GME(DATA.y, exog).design.intercept_mask.tolist() == [False, True]
