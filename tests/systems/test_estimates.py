"""SystemGME's estimates and covariances, against SAS, cvxpy and formulas on the rows."""

import json
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import linalg

from gmeest import InfeasibleError, SystemGME
from tests.support import solve_primal_program
from tests.systems.classical import (
    fit_demand_by_gls,
    fit_feasible_gls,
    simulate_data,
    simulate_demand,
    simulate_frame,
)

REFERENCE = Path(__file__).parents[1] / "reference"
GRUNFELD = pd.read_csv(REFERENCE / "sas_sur.csv")
SAS = json.loads((REFERENCE / "sas_sur.json").read_text())
FORMULAS = {"a": "ya ~ x1 + x2", "b": "yb ~ x1 + x3", "c": "yc ~ x2 + x3"}
DATA = simulate_frame()
parametrize_estimator = pytest.mark.parametrize("estimator", ["gls", "stacked"])


def get_matrices(model):
    return model.endog, np.split(model.exog, len(model.designs), axis=1)


def compute_precision(outcomes, designs):
    """Return the inverse of Sigma*, with the expected log eigenvalue under independence simulated."""
    n, equation_count = outcomes.shape
    df = len(outcomes) - designs[0].shape[1]
    errors = np.array([y - x @ np.linalg.lstsq(x, y)[0] for y, x in zip(outcomes.T, designs, strict=True)])
    draws = np.random.default_rng(0).normal(size=(20_000, equation_count, df))
    sigma = errors @ errors.T / df
    logs = np.linalg.slogdet(np.corrcoef(errors))[1] - np.linalg.slogdet(draws @ draws.mT / df)[1].mean()
    weight = 1 / (1 + df / equation_count / np.exp(logs / equation_count))
    return np.kron(np.linalg.inv((1 - weight) * sigma + weight * np.diag(np.diag(sigma))), np.eye(n))


def test_estimates_match_sas():
    results = SystemGME.from_formula(SAS["formula"], GRUNFELD).fit()
    params = pd.Series(SAS["params"])
    errors = pd.Series(SAS["bse"])
    assert_allclose(
        fit_feasible_gls(*get_matrices(results.model)), [params, errors], rtol=SAS["rtol_classical"]
    )
    assert (abs(results.params - params) < SAS["default_within_se"] * errors).all()
    assert results.params.index.equals(params.index)
    assert results.df_resid == 17


def test_default_estimator_matches_cvxpy():
    results = SystemGME.from_formula(FORMULAS, DATA, constraints="a_x1 <= 0.8").fit()
    outcomes, designs = get_matrices(results.model)
    p = cp.Variable((9, 5))
    beta = cp.Variable(9)
    factor = np.linalg.cholesky(compute_precision(outcomes, designs)).T
    loss = cp.sum_squares(factor @ (outcomes.T.ravel() - linalg.block_diag(*designs) @ beta)) / 2
    restrictions = [
        beta == cp.sum(cp.multiply(p, results.support.to_numpy()), 1),
        cp.sum(p, 1) == 1,
        beta[1] <= 0.8,
    ]
    cp.Problem(cp.Minimize(loss - cp.sum(cp.entr(p))), restrictions).solve(cp.CLARABEL)
    assert_allclose(results.params, beta.value, atol=1e-4)
    assert results.binding.all()


def test_wide_supports_give_generalised_least_squares_and_its_covariances():
    model = SystemGME.from_formula(FORMULAS, DATA, support=1e6)
    outcomes, designs = get_matrices(model)
    exog = linalg.block_diag(*designs)
    weight = compute_precision(outcomes, designs)
    results = model.fit()
    inverse = np.linalg.inv(exog.T @ weight @ exog)
    assert_allclose(results.params, inverse @ exog.T @ weight @ outcomes.T.ravel(), atol=1e-4)
    assert_allclose(results.bse, np.sqrt(np.diag(inverse)), rtol=1e-3)
    assert_allclose(results.sigma, results.resid.T @ results.resid / 57)
    influence = (exog * (weight @ results.resid.to_numpy().T.ravel())[:, None]).reshape(3, 60, 9).sum(
        axis=0
    ) @ inverse
    assert_allclose(
        model.fit(cov_type="HC1").bse, np.linalg.norm(influence, axis=0) * (60 / 57) ** 0.5, rtol=1e-3
    )
    cluster_sums = pd.DataFrame(influence).groupby(DATA["g"]).sum()
    clustered = model.fit(cov_type="cluster", cov_kwds={"groups": "g", "use_correction": False})
    assert_allclose(clustered.bse, np.linalg.norm(cluster_sums, axis=0), rtol=1e-3)


@parametrize_estimator
def test_identical_regressors_give_least_squares(estimator):
    options = {"error_support": 1e3} if estimator == "stacked" else {}
    model = SystemGME.from_formula(["ya ~ x1", "yb ~ x1"], DATA, support=1e8, estimator=estimator, **options)
    for cov_type in ("nonrobust", "HC1"):
        actual = model.fit(cov_type=cov_type).equations["yb"]
        expected = smf.ols("yb ~ x1", DATA).fit(cov_type=cov_type)
        pd.testing.assert_frame_equal(actual.conf_int(), expected.conf_int(), rtol=1e-4)
        assert_allclose(actual.rsquared, expected.rsquared)


def test_stacked_matches_textbook_program():
    results = SystemGME.from_formula(
        FORMULAS, DATA, estimator="stacked", support=(-3, 3), error_support={"b": 9}
    ).fit()
    outcomes, designs = get_matrices(results.model)
    widths = np.repeat([3 * DATA["ya"].std(), 9, 3 * DATA["yc"].std()], 60)
    expected = solve_primal_program(
        outcomes.T.ravel(), linalg.block_diag(*designs), np.linspace(-3, 3, 5), np.outer(widths, [-1, 0, 1])
    )
    assert_allclose(results.params, expected[0], atol=1e-5)
    with pytest.raises(InfeasibleError):
        SystemGME.from_formula(FORMULAS, DATA, estimator="stacked", error_support=0.1).fit()


def test_large_sample_matches_classical_estimator():
    outcomes, designs, _ = simulate_data(np.random.default_rng(0), 5000, slopes=(1, 1))
    rule = np.eye(9)[[1]] - np.eye(9)[[5]]
    params, errors = fit_feasible_gls(outcomes, designs, rule)
    model = SystemGME(
        {name: pair for name, *pair in zip("abc", outcomes.T, designs, strict=True)},
        constraints="a_x1 = b_x2",
    )
    assert (abs(model.fit().params - params) < 0.1 * errors).all()
    for cov_type, keywords in (
        ("asymptotic", None),
        ("HAC", None),
        ("jackknife", None),
        ("bootstrap", {"reps": 150, "rng": 0}),
    ):
        assert_allclose(model.fit(cov_type=cov_type, cov_kwds=keywords).bse, errors, rtol=0.2)


@parametrize_estimator
def test_jackknife_deletes_row_from_all_equations(estimator):
    options = {"support": 3, "estimator": estimator} | (
        {"error_support": 9} if estimator == "stacked" else {}
    )
    draws = SystemGME.from_formula(FORMULAS, DATA, **options).fit(cov_type="jackknife").draws
    assert_allclose(
        draws.loc[7], SystemGME.from_formula(FORMULAS, DATA.drop(7), **options).fit().params, rtol=1e-6
    )


@parametrize_estimator
@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1"])
def test_frequencies_repeat_rows(estimator, cov_type):
    counts = np.arange(60) % 3
    weighted, repeated = (
        SystemGME.from_formula(FORMULAS, data, estimator=estimator, **options).fit(cov_type=cov_type)
        for data, options in ((DATA, {"freq_weights": counts}), (DATA.loc[DATA.index.repeat(counts)], {}))
    )
    assert_allclose(weighted.conf_int(), repeated.conf_int(), rtol=1e-6)


@parametrize_estimator
def test_weights_match_weighted_least_squares(estimator):
    options = {"error_support": 1e3} if estimator == "stacked" else {}
    weights = 1e3 * (1 + DATA["g"])
    results = SystemGME.from_formula(
        ["ya ~ x1", "yb ~ x1"], DATA, support=1e8, weights=weights, estimator=estimator, **options
    )
    expected = smf.wls("ya ~ x1", DATA, weights=weights).fit().conf_int()
    assert_allclose(results.fit().equations["ya"].conf_int(), expected, rtol=1e-4)


class TestDemand:
    table, formulas, restrictions, _ = simulate_demand(np.random.default_rng(0))
    names = ("Intercept", "p0", "p1", "p2", "p3", "spending")
    adding_up = tuple(
        " + ".join(f"w{i}_{name}" for i in range(4)) + f" = {int(name == 'Intercept')}" for name in names
    )

    def fit(self, table=None, order=1, extra=(), **options):
        table = self.table if table is None else table
        restrictions = [*self.restrictions, *extra]
        return SystemGME.from_formula(self.formulas[::order], table, constraints=restrictions).fit(**options)

    def test_adding_up_homogeneity_and_symmetry_hold(self):
        results = self.fit()
        params = results.params.to_numpy().reshape(4, 6)
        assert_allclose(params.sum(axis=0), np.eye(6)[0], atol=1e-8)
        assert_allclose(params[:, 1:5].sum(axis=1), 0, atol=1e-10)
        assert_allclose(params[:, 1:5], params[:, 1:5].T, atol=1e-10)
        assert results.df_resid == 25 - 12 / 3
        assert "add up" in str(results.summary())

    def test_fit_is_invariant_to_order_redundancy_and_rounding(self):
        expected = self.fit()
        rounded = self.table.round(4)
        for results, tolerance in (
            (self.fit(order=-1), 1e-6),
            (self.fit(extra=self.adding_up), 1e-6),
            (self.fit(rounded), 0.02),
            (self.fit(rounded, extra=self.adding_up), 0.02),
        ):
            assert (abs(results.params - expected.params) < tolerance * expected.bse).all()
            assert_allclose(results.bse[expected.bse.index], expected.bse, rtol=tolerance)
            assert_allclose(results.df_resid, 21, atol=0.01)

    def test_large_samples_agree_with_leaving_out_an_equation(self):
        table = simulate_demand(np.random.default_rng(0), 3000)[0]
        params, errors = fit_demand_by_gls(table, 4)
        assert (abs(self.fit(table).params - params)[:18] < 0.1 * errors).all()
        assert_allclose(self.fit(table).bse[:18], errors, rtol=0.01)

    def test_constraints_conflicting_with_adding_up_raise(self):
        with pytest.raises(InfeasibleError, match="add up, but the model cannot"):
            self.fit(extra=[self.adding_up[0].replace("= 1", "= 0.9")])

    def test_resampling(self):
        results = self.fit(cov_type="bootstrap", cov_kwds={"reps": 100, "rng": 0})
        assert_allclose(results.draws.filter(like="Intercept").sum(axis=1), 1, atol=1e-6)
        assert_allclose(results.bse, self.fit().bse, rtol=0.6)

    @pytest.mark.parametrize("digits", [15, 4, 3])
    def test_symmetry_can_be_tested(self, digits):
        unrestricted = SystemGME.from_formula(
            self.formulas, self.table.round(digits), constraints=self.restrictions[:4]
        ).fit()
        assert_allclose(unrestricted.predict(self.table).sum(axis=1), 1, atol=1e-10)
        wald = unrestricted.wald_test(self.restrictions[4:], use_f=False)
        ratio = unrestricted.entropy_ratio_test(self.restrictions[4:])
        assert wald.df_denom == ratio.df_denom == 3
        assert_allclose(ratio.statistic, wald.statistic, rtol=0.05)

    def test_expenditures_add_up_to_a_regressor(self):
        total = 100 * np.exp(self.table["spending"])
        table = self.table.assign(total=total, **{f"w{i}": self.table[f"w{i}"] * total for i in range(4)})
        results = SystemGME.from_formula([f"w{i} ~ total + p0" for i in range(4)], table).fit()
        assert_allclose(results.fittedvalues.sum(axis=1), total, rtol=1e-7)

    def test_shares_beside_another_equation_and_from_arrays(self):
        table = simulate_demand(np.random.default_rng(0), 60)[0].eval("cost = p0 + sin(1000 * p1) + w0")
        exog = np.column_stack([np.ones(60), table["p0"]])
        results = SystemGME({name: (table[name], exog) for name in ("cost", "w0", "w1", "w2", "w3")}).fit()
        assert results.binding.index.tolist() == ["const adds up to 1", "x1 adds up to 0"]

    def test_shares_with_different_regressors(self):
        results = SystemGME.from_formula(["w0 ~ p0 + p1", "w1 ~ p0", "w2 ~ p0", "w3 ~ p0"], self.table).fit()
        assert_allclose(results.fittedvalues.sum(axis=1), 1, atol=1e-7)
