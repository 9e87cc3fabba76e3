"""Constraint functions: invariance to units, curvature, indexing by name, and infeasibility."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gmeest
from gmeest import GME, CensoredGME, ChoiceGME, GMEError, SystemGME
from gmeest.entropy.solvers import conic
from gmeest.errors import ConvergenceError, InfeasibleError

FORMULA = "y ~ a + b + c"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(4)
    frame = pd.DataFrame(rng.normal(size=(60, 4)), columns=["a", "b", "c", "z"])
    frame["y"] = 1 + frame.a - 0.5 * frame.b + rng.normal(size=60)
    frame["instrument"] = frame.a + rng.normal(size=60)
    frame["selected"] = (frame.z + rng.normal(size=60) > -0.5).astype(int)
    return frame


def bound_with_auxiliary_variable(beta, unit):
    magnitudes = cp.Variable(3)
    return [beta[1:] <= magnitudes, -beta[1:] <= magnitudes, cp.sum(magnitudes) <= 0.5 * unit]


@pytest.mark.parametrize(
    ("build_constraint", "order"),
    [
        (lambda beta, unit: cp.norm1(beta[1:]) <= 0.5 * unit, 1),
        (bound_with_auxiliary_variable, 1),
        (lambda beta, unit: cp.norm(beta[1:]) <= 0.5 * unit, 2),
        (lambda beta, unit: cp.sum_squares(beta[1:]) <= 0.25 * unit**2, 2),
        (lambda beta, unit: cp.sum(cp.square(beta[1:])) <= 0.25 * unit**2, 2),
        (lambda beta, unit: cp.quad_form(beta[1:], np.eye(3)) <= 0.25 * unit**2, 2),
        (lambda beta, unit: cp.SOC(cp.Constant(0.5 * unit), beta[1:]), 2),
        (lambda beta, unit: cp.abs(beta[1:]) <= 0.5 * unit, np.inf),
    ],
)
def test_estimate_is_invariant_to_outcome_units(data, build_constraint, order):
    def fit_params(unit):
        scaled = data.assign(y=data.y * unit)
        model = GME.from_formula(FORMULA, scaled, constraints=lambda beta: build_constraint(beta, unit))
        return model.fit().params / unit

    expected = fit_params(1.0)
    assert np.linalg.norm(expected.iloc[1:], order) == pytest.approx(0.5, abs=1e-6)
    for unit in (1e8, 1e-9):
        assert_allclose(fit_params(unit), expected, atol=2e-5)


def test_function_matches_text_constraint_in_dollars():
    mroz = gmeest.datasets.load("mroz").iloc[::4]
    formula = "faminc ~ educ + huseduc + city"
    expected = GME.from_formula(formula, mroz, constraints="educ <= 500").fit()
    options = {"support": expected.support, "error_support": expected.error_support}
    actual = GME.from_formula(formula, mroz, constraints=lambda beta: beta[1] <= 500, **options).fit()
    assert expected.binding.all()
    assert_allclose(actual.params, expected.params, rtol=1e-4)


@pytest.mark.parametrize("has_homogeneity", [True, False])
def test_singular_slutsky_matrix_can_be_negative_semidefinite(has_homogeneity):
    rng = np.random.default_rng(0)
    goods = range(4)
    log_prices = np.linspace(0, 1, 30)[:, None] + 0.05 * rng.normal(size=(30, 4))
    centering = np.eye(4) - 1 / 4
    shares = 0.25 + (0.3 * log_prices + 0.01 * rng.normal(size=(30, 4))) @ centering
    frame = pd.DataFrame(np.hstack([shares, log_prices]), columns=[f"{x}{i}" for x in "wp" for i in goods])
    formulas = [f"w{i} ~ p0 + p1 + p2 + p3" for i in goods]
    indices = np.arange(20).reshape(4, 5)[:, 1:]
    restrictions = [" + ".join(f"w{i}_p{j}" for j in goods) + " = 0" for i in goods] * has_homogeneity
    mean_shares = shares.mean(axis=0)
    offset = np.outer(mean_shares, mean_shares) - np.diag(mean_shares)

    def fit_slutsky(*constraints):
        params = (
            SystemGME.from_formula(formulas, frame, constraints=[*restrictions, *constraints]).fit().params
        )
        gamma = params.to_numpy()[indices]
        return (gamma + gamma.T) / 2 + offset

    assert np.linalg.eigvalsh(fit_slutsky()).max() > 0.01
    actual = fit_slutsky(lambda beta: beta[indices] + offset << 0)
    assert np.linalg.eigvalsh(actual).max() == pytest.approx(0, abs=1e-6)
    if has_homogeneity:
        expected = fit_slutsky(lambda beta: (beta[indices] + offset)[:-1, :-1] << 0)
        assert_allclose(actual, expected, atol=1e-5)


def test_solver_failure_is_not_reported_as_infeasible(data, monkeypatch):
    monkeypatch.setattr(conic, "FEASIBILITY_TOLERANCE", -1.0)
    with pytest.raises(ConvergenceError, match="did not prove them infeasible"):
        GME.from_formula(FORMULA, data, constraints=lambda beta: beta[1] >= 0).fit()


def test_boolean_variable_is_rejected(data):
    def select_columns(beta):
        return cp.abs(beta[1:]) <= 10 * cp.Variable(3, boolean=True)

    with pytest.raises(GMEError, match="boolean or integer variables"):
        GME.from_formula(FORMULA, data, constraints=select_columns).fit()


MODELS = {
    "regression": (lambda data, **options: GME.from_formula(FORMULA, data, **options), "a"),
    "choice": (lambda data, **options: ChoiceGME.from_formula("I(y > 1) ~ a + b", data, **options), "a"),
    "censored": (
        lambda data, **options: CensoredGME.from_formula(FORMULA, data.assign(y=data.y.clip(0)), **options),
        "a",
    ),
    "system": (lambda data, **options: SystemGME.from_formula(["c ~ b", FORMULA], data, **options), "y_a"),
    "instruments": (
        lambda data, **options: gmeest.IVGME.from_formula("y ~ b + [a ~ instrument]", data, **options),
        "a",
    ),
    "selection": (
        lambda data, **options: gmeest.SampleSelectionGME.from_formula(
            "y ~ a + b", data, selection="selected ~ z + a", **options
        ),
        "a",
    ),
}


@pytest.mark.parametrize("family", MODELS)
def test_coefficients_can_be_indexed_by_name(data, family):
    build_model, name = MODELS[family]
    results = build_model(data, constraints=lambda beta: cp.abs(beta[name]) <= 0.2).fit()
    assert results.params[name] == pytest.approx(0.2, abs=1e-5)


def test_nested_names_give_a_matrix_after_loading(data, tmp_path):
    by_name = GME.from_formula(FORMULA, data, constraints=lambda beta: beta[[["a", "c"], ["c", "b"]]] >> 0)
    by_index = GME.from_formula(FORMULA, data, constraints=lambda beta: beta[np.array([[1, 3], [3, 2]])] >> 0)
    by_name.fit().save(tmp_path / "fit.gme")
    assert_allclose(gmeest.load(tmp_path / "fit.gme").model.fit().params, by_index.fit().params, atol=1e-6)
    with pytest.raises(GMEError, match=r"Unknown coefficient 'A'\. Did you mean 'a'"):
        GME.from_formula(FORMULA, data, constraints=lambda beta: beta["A"] >= 0).fit()


@pytest.mark.parametrize("family", MODELS)
def test_certificate_raises_infeasible_error(data, family):
    model = MODELS[family][0](data, constraints=lambda beta: [cp.norm(beta) <= 1, beta[1] >= 2])
    with pytest.raises(InfeasibleError):
        model.fit()


def test_hypothesis_that_contradicts_constraint_has_infinite_statistic(data):
    results = GME.from_formula(FORMULA, data, constraints=lambda beta: cp.abs(beta[1]) <= 2).fit()
    assert results.entropy_ratio_test("a = 3").statistic == np.inf
