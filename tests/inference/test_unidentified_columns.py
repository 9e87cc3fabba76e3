"""An unidentified coefficient does not affect the robust standard errors of the others."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmeest

pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.GMEWarning")

FAMILIES = {
    "linear": (gmeest.GME, "hours ~ educ + {}", {}),
    "instruments": (gmeest.IVGME, "hours ~ {} + [educ ~ motheduc + fatheduc]", {}),
    "logit": (gmeest.ChoiceGME, "inlf ~ educ + {}", {}),
    "multinomial": (gmeest.ChoiceGME, "work ~ educ + {}", {}),
    "censored": (gmeest.CensoredGME, "hours ~ educ + {}", {}),
    "selection": (
        gmeest.SampleSelectionGME,
        "lwage ~ educ + {}",
        {"selection": "inlf ~ educ + age + kidslt6"},
    ),
}
COVARIANCES = {"HC1": None, "jackknife": {"groups": "age"}, "cluster": {"groups": "age"}}


@pytest.fixture(scope="module")
def mroz():
    data = gmeest.datasets.load("mroz")
    return data.assign(work=np.digitize(data.hours, [1, 1500]), region=np.arange(len(data)) % 4)


def fit_standard_errors(family, terms, data, cov_type, **options):
    model_class, formula, family_options = FAMILIES[family]
    model = model_class.from_formula(formula.format(terms), data, **family_options, **options)
    return model.fit(cov_type=cov_type, cov_kwds=COVARIANCES[cov_type]).bse.filter(like="educ")


@pytest.mark.parametrize("cov_type", COVARIANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_level_with_zero_weight_matches_dropped_rows(mroz, family, cov_type):
    data = mroz.assign(weight=1.0 * (mroz.region < 3))
    actual = fit_standard_errors(family, "C(region)", data, cov_type, weights="weight")
    expected = fit_standard_errors(family, "C(region)", data[data.weight > 0], cov_type)
    assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("cov_type", COVARIANCES)
@pytest.mark.parametrize("family", FAMILIES)
def test_empty_cell_matches_one_dummy_for_each_cell(mroz, family, cov_type):
    data = mroz[(mroz.region < 3) | (mroz.city == 0)].assign(cell=lambda rows: 2 * rows.region + rows.city)
    actual = fit_standard_errors(family, "C(region) * C(city)", data, cov_type)
    assert_allclose(actual, fit_standard_errors(family, "C(cell)", data, cov_type), rtol=0.01)


@pytest.mark.parametrize("seed", [10, 18, 20])
def test_level_with_one_row_does_not_inflate_cluster_jackknife(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(120, 3)), columns=["x1", "x2", "x3"])
    data["firm"] = rng.permutation(np.arange(120) % 15)
    data["level"] = ["d", *rng.choice(list("abc"), 119)]
    utility = np.column_stack([np.zeros(120), 0.3 + 0.7 * data.x1 - 0.4 * data.x2, 0.5 * data.x2])
    data["choice"] = (utility + rng.gumbel(size=(120, 3))).argmax(axis=1)
    actual, expected = (
        gmeest.ChoiceGME.from_formula("choice ~ x1 + x2 + x3 + level", rows)
        .fit(cov_type="jackknife", cov_kwds={"groups": "firm"})
        .bse.filter(like="x")
        for rows in (data, data[1:])
    )
    assert_allclose(actual, expected, rtol=0.1)
