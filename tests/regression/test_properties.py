"""Properties that hold on any problem, tried on seeded random ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmeest import GCE, GME

pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")


def draw_problem(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 40)
    k = rng.integers(1, 9)
    m = rng.integers(2, 7)
    x = rng.normal(size=(n, k)) + rng.choice([0, 5]) * rng.normal(size=(n, 1))
    beta = rng.uniform(-1, 1, k)
    support = np.sort(
        np.column_stack([rng.uniform(-3, -1.5, k), rng.uniform(1.5, 3, k), rng.normal(size=(k, m - 1))])
    )
    options = {
        "support": support,
        "prior": rng.uniform(0.2, 1, support.shape),
        "noise_weight": rng.uniform(0.1, 0.9),
    }
    options |= {"error_support": [-4, rng.normal(0, 0.5), 3], "freq_weights": rng.integers(1, 4, n)}
    return x @ beta + rng.uniform(-2, 2, n), x, options


@pytest.mark.parametrize("seed", range(25))
def test_optimality_conditions_and_both_solvers(seed):
    y, x, options = draw_problem(seed)
    results = GCE(y, x, **options).fit()
    alpha = options["noise_weight"]
    p = results.posterior.to_numpy()
    w = results.error_posterior.to_numpy()
    lam = results.multipliers.to_numpy()
    assert_allclose([*p.sum(axis=1), *w.sum(axis=1)], 1)
    assert_allclose(x @ (p * options["support"]).sum(axis=1) + w @ options["error_support"], y, atol=1e-8)
    tilt = alpha / (1 - alpha) * x.T @ (options["freq_weights"] * lam)
    for probabilities, expected in (
        (p, options["prior"] * np.exp(tilt[:, None] * options["support"])),
        (w, np.exp(np.outer(lam, options["error_support"]))),
    ):
        assert_allclose(probabilities, expected / expected.sum(axis=1, keepdims=True), atol=1e-7)
    assert_allclose(GCE(y, x, **options).fit("cvxpy").params, results.params, atol=2e-4)


@pytest.mark.parametrize("form", ["data", "moment"])
@pytest.mark.parametrize("seed", range(12))
def test_defaults_are_invariant_to_units_and_order(seed, form):
    y, x, _ = draw_problem(seed)
    x = np.column_stack([np.ones(len(y)), x])
    rng = np.random.default_rng(seed)
    base = GME(y, x, form=form).fit()
    order = rng.permutation(len(y))
    units = np.r_[1, 10.0 ** rng.integers(-9, 9, x.shape[1] - 1)]
    other = GME(1e9 * y[order], (x * units)[order], form=form).fit()
    assert_allclose((other.params.to_numpy() * units / 1e9 - base.params) / base.bse, 0, atol=1e-6)
    assert_allclose(other.bse * units / 1e9, base.bse, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_defaults_are_invariant_to_large_offset(seed):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(30), rng.normal(size=(30, 3))])
    y = x.sum(axis=1) + rng.normal(size=30)
    base = GME(y, x).fit()
    moved = GME(y + 1e9, x).fit()
    assert_allclose(moved.params - [1e9, 0, 0, 0], base.params, atol=1e-5)
    assert_allclose(moved.bse, base.bse, rtol=1e-5)


@pytest.mark.parametrize("level", [1e6, 1e8, 1e9, 1e11])
@pytest.mark.parametrize("rows", [6, 300])
@pytest.mark.parametrize("constraints", [None, "x2 >= 1.5"])
def test_timestamp_fits_as_well_as_its_differences(level, rows, constraints):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(2 * rows), rng.integers(-9, 9, (2 * rows, 2))])
    y = x.sum(axis=1) + rng.normal(size=2 * rows)
    fits = []
    for columns in (x, x + np.array([0, level, 0])):
        first = GME(y[:rows], columns[:rows], constraints=constraints).fit()
        fits.append([first, first.update((y[rows:], columns[rows:])), first.model.fit(cov_type="jackknife")])
    for near, far in zip(*fits, strict=True):
        assert_allclose(far.params.iloc[1:], near.params.iloc[1:], atol=0.01 * near.bse["x1"])
        assert_allclose(far.bse.iloc[1:], near.bse.iloc[1:], rtol=0.01, atol=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_default_supports_are_always_feasible(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 60)
    k = rng.integers(1, 30)
    x = rng.standard_cauchy((n, k)) ** 3
    y = rng.standard_cauchy(n) ** 3
    x[:, 0] = 1 if seed % 2 else x[:, -1]
    results = GME(y, x, constraints=None if seed % 3 or k < 3 else ["x1 = 1e4", "x2 <= -7"]).fit()
    assert np.abs(results.resid).max() < results.error_support[-1]
    assert np.isfinite([*results.bse, *results.shrinkage]).all()


@pytest.mark.parametrize("cov_type", ["asymptotic", "HC1", "jackknife", "bootstrap"])
@pytest.mark.parametrize("noise", [0, 1])
def test_unidentified_direction_has_prior_variance(cov_type, noise):
    rng = np.random.default_rng(0)
    a = rng.normal(size=50)
    x = np.column_stack([np.ones(50), a, a, np.zeros(50)])
    results = GME(1 + a + noise * rng.normal(size=50), x, support=(-4, 4), error_support=9).fit(
        cov_type=cov_type
    )
    prior_std = np.linspace(-4, 4, 5).std()
    assert_allclose(results.bse["x3"], prior_std)
    assert_allclose(results.t_test("x1 - x2").sd, np.sqrt(2) * prior_std)
    assert results.model.fit(cov_type=cov_type, bias_aware=False).t_test("x1 + x2").sd < 0.3
    assert results.df_resid == 48


@pytest.mark.parametrize("y", [[3.0], [0.0], [2.0, 2, 2, 2], [1.0, 3, 5, 7]])
def test_degenerate_outcomes(y):
    x = np.column_stack([np.ones(len(y)), np.arange(1.0, len(y) + 1)])
    results = GME(y, x).fit()
    assert_allclose(results.fittedvalues, y, atol=1e-4)
    assert len(y) > 1 or results.bse.min() > 0.5
    assert "Signal entropy" in str(results.summary())
