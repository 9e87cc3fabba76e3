"""Relations that must hold for every combination of family, weights, restriction and covariance.

Each relation runs on a seeded covering of the combinations. ``GMEEST_INVARIANCE_ROUNDS=20`` runs 20 times as
many, on other data and other combinations.
"""

import os
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.families import COVARIANCES, FAMILIES, OUTCOME_COLUMNS, simulate_panel
from tests.support import reloaded

ROUND_COUNT = int(os.environ.get("GMEEST_INVARIANCE_ROUNDS", "1"))
WEIGHTS = {"unweighted": {}, "weights": {"weights": "weight"}, "frequencies": {"freq_weights": "frequency"}}
# Each is homogeneous in x2, so that it holds in any units. The inequality binds, as the true slope is -0.3.
RESTRICTIONS = {"unrestricted": None, "equality": "{x2} = 0", "inequality": "{x2} >= 0"}
STATISTICS = [
    "nobs",
    "df_resid",
    "n_dropped",
    "rsquared",
    "rsquared_within",
    "n_singletons",
    "nobs_selected",
    "n_censored",
    "llf",
    "llnull",
]

pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")


@dataclass(frozen=True)
class Case:
    family_name: str
    weights: str
    restriction: str
    covariance: str
    seed: int

    def __str__(self):
        return "-".join(map(str, vars(self).values()))

    @property
    def family(self):
        return FAMILIES[self.family_name]

    def get_slope_name(self, regressor):
        return self.family.slope_name.format(regressor)

    def simulate_data(self):
        return simulate_panel(self.seed)

    def fit(self, data, **overrides):
        options = WEIGHTS[self.weights] | overrides
        if restriction := RESTRICTIONS[self.restriction]:
            options["constraints"] = restriction.format(x2=self.get_slope_name("x2"))
        return self.family.build_model(data, **options).fit(**COVARIANCES[self.covariance])


def draw_cases(relation_index, is_applicable=lambda case: True):
    """Return a case for each family and round. The other factors cycle through shuffled orders."""
    cases = []
    for round_index in range(ROUND_COUNT):
        seed = 100 * round_index + relation_index
        rng = np.random.default_rng(seed)
        levels = [
            rng.permutation(np.resize(rng.permutation(list(factor)), len(FAMILIES))).tolist()
            for factor in (WEIGHTS, RESTRICTIONS, COVARIANCES)
        ]
        cases += [Case(*combination, seed) for combination in zip(FAMILIES, *levels, strict=True)]
    return pytest.mark.parametrize("case", list(filter(is_applicable, cases)), ids=str)


def assert_same_inference(actual, expected, tolerance=1e-4, names=None, factors=1.0):
    """Compare estimates and standard errors, to a ``tolerance`` in units of the standard errors."""
    names = expected.params.index if names is None else names
    standard_errors = expected.bse[names]
    assert np.isfinite(standard_errors).all() and (standard_errors > 0).any()
    limit = tolerance * standard_errors + 1e-8
    for attribute in ("params", "bse"):
        difference = (getattr(actual, attribute) / factors - getattr(expected, attribute))[names].abs()
        assert (difference <= limit).all(), (
            f"{attribute}, in standard errors:\n{difference / standard_errors}"
        )
    assert (actual.cov_type, actual.use_t) == (expected.cov_type, expected.use_t)
    assert actual.df_resid_inference == pytest.approx(expected.df_resid_inference)


def assert_same_statistics(actual, expected, rtol):
    for name in STATISTICS:
        if hasattr(expected, name):
            assert_allclose(getattr(actual, name), getattr(expected, name), rtol, rtol / 5, err_msg=name)
    for name, equation in getattr(expected, "equations", {}).items():
        assert_allclose(actual.equations[name].rsquared, equation.rsquared, rtol, rtol / 5)


@draw_cases(0)
def test_units_of_regressor_and_weights(case):
    data = case.simulate_data()
    expected = case.fit(data)
    actual = case.fit(data.assign(x1=1e4 * data["x1"], x2=data["x2"] / 1e3, weight=data["weight"] / 700))
    names = expected.params.index
    factors = np.select([names.str.contains("x1"), names.str.contains("x2")], [1e-4, 1e3], 1.0)
    assert_same_inference(actual, expected, factors=factors)


@draw_cases(1, lambda case: case.family.has_numeric_outcome)
def test_units_of_outcome(case):
    data = case.simulate_data()
    expected = case.fit(data)
    actual = case.fit(data.assign(**{column: 1e3 * data[column] for column in OUTCOME_COLUMNS}))
    factors = np.where(expected.params.index.str.startswith(case.family.unitless_prefixes), 1.0, 1e3)
    names = expected.params.index.drop("log_sigma", errors="ignore")  # it shifts, and does not scale
    assert_same_inference(actual, expected, names=names, factors=factors)


@draw_cases(2, lambda case: case.covariance != "HAC")
def test_row_order(case):
    data = case.simulate_data()
    assert_same_inference(case.fit(data.sample(frac=1, random_state=case.seed)), case.fit(data))


@draw_cases(3)
def test_reference_level(case):
    data = case.simulate_data()
    expected = case.fit(data)
    actual = case.fit(data.assign(region=pd.Categorical(data["region"], ["west", "north", "south"])))
    assert_same_inference(actual, expected, names=[case.get_slope_name("x1"), case.get_slope_name("x2")])


@draw_cases(4)
def test_order_and_labels_of_groups(case):
    data = case.simulate_data()
    model = case.fit(data).model
    relabelled = case.fit(data.assign(firm="firm " + (7 * data["firm"] % 20).astype(str)))
    assert_same_inference(relabelled, model.fit(**COVARIANCES[case.covariance]))
    assert_same_inference(
        relabelled.model.fit(cov_type="cluster", cov_kwds={"groups": ["period", "firm"]}),
        model.fit(**COVARIANCES["two_way"]),
    )


@draw_cases(5)
def test_zero_weights_match_dropped_rows(case):
    data = case.simulate_data()
    is_dropped = (np.random.default_rng(case.seed).random(len(data)) < 0.1) | (data["firm"] == 3)
    if case.weights == "unweighted":
        actual = case.fit(data, freq_weights=(~is_dropped).astype(int))
    else:
        actual = case.fit(
            data.assign(**{name: data[name].mask(is_dropped, 0) for name in ("weight", "frequency")})
        )
    expected = case.fit(data[~is_dropped])
    assert_same_inference(actual, expected)
    assert_same_statistics(actual, expected, rtol=1e-5)


@draw_cases(6, lambda case: case.family.supports_update)
def test_chain_matches_pooled_fit(case):
    data = case.simulate_data()
    data.loc[[5, 250], "x2"] = np.nan
    data.loc[[7, 260], "firm"] = [100, 101]  # singletons, where firm is absorbed
    expected = case.fit(data)
    actual = case.fit(data[:140]).update(data[140:220]).update(data[220:])
    assert_same_inference(actual, expected, tolerance=0.05)
    assert_same_statistics(actual, expected, rtol=0.01)


@draw_cases(7)
def test_file_matches_memory(case):
    data = case.simulate_data()
    expected = case.fit(data[:200])
    for remove_data in (False, True):
        actual = reloaded(expected, remove_data=remove_data)
        assert_same_inference(actual, expected, tolerance=1e-12)
        assert_same_statistics(actual, expected, rtol=1e-12)
        assert_allclose(actual.conf_int(), expected.conf_int())
    if case.family.supports_update:
        for memory in (1.0, 0.7):
            assert_same_inference(
                reloaded(expected).update(data[200:], memory), expected.update(data[200:], memory)
            )
