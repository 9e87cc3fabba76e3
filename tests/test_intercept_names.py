"""A regressor's name does not decide whether it is the intercept."""

import json
from dataclasses import replace

import pytest
from numpy.testing import assert_allclose

from tests.families import FAMILIES, simulate_panel

DATA = simulate_panel(3)


@pytest.mark.parametrize("regressor", ["Interceptions", "const"])
@pytest.mark.parametrize(
    "name", ["linear", "one_effect", "iv_fuller", "system_gls", "multinomial", "tobit", "control_function"]
)
def test_regressor_named_like_intercept_is_a_slope(name, regressor):
    family = FAMILIES[name]
    expected = family.build_model(DATA).fit()
    renamed = replace(family, formula=json.loads(json.dumps(family.formula).replace("x2", regressor)))
    actual = renamed.build_model(DATA.rename(columns={"x2": regressor})).fit()
    assert_allclose(actual.params, expected.params)
    assert_allclose(actual.fvalue, expected.fvalue)
    if hasattr(expected, "get_margeff"):
        assert_allclose(actual.get_margeff().margeff, expected.get_margeff().margeff)
