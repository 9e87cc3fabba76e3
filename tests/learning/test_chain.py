"""One sample after another: Eq. 8, memory, widening, and the standard errors of a chain."""

from functools import reduce

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gmeest import GCE, GME, GMEError, InfeasibleError, learn
from tests.support import (
    FORMULA,
    GIVEN,
    build_design,
    fit,
    reloaded,
    simulate_regression,
    solve_primal_program,
)

WAVES = [simulate_regression(30, seed).assign(t=seed) for seed in range(12)]
ALL = pd.concat(WAVES, ignore_index=True)
Z = np.linspace(-4, 4, 5)
V = np.array([-6.0, 0, 6])


def fit_chain(waves, memory=1.0, formula=FORMULA, **options):
    return reduce(
        lambda last, wave: last.update(wave, memory), waves[1:], fit(waves[0], formula=formula, **options)
    )


def distance(actual, expected):
    return ((actual.params - expected.params) / expected.bse).abs().max()


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
def test_earlier_results_as_prior_are_equation_8(method):
    q = None
    results = None
    for wave in WAVES[:4]:
        beta, q, _ = solve_primal_program(wave["y"], build_design(wave), Z, V, q)
        options = GIVEN if results is None else {"prior": results, "error_support": (-6, 6)}
        results = fit(wave, GCE, method=method, **options)
        assert_allclose(results.params, beta, atol=5e-5)
    assert_allclose(fit_chain(WAVES[:4], 0, **GIVEN).params, beta, atol=5e-5)


def test_memory_follows_its_formula():
    memory = 0.7
    q = None
    a = np.zeros((4, 4))
    beta = np.zeros(4)
    results = None
    for wave in WAVES[:4]:
        x = build_design(wave)
        last = beta
        beta, q, _ = solve_primal_program(
            wave["y"], x, Z, V, q, penalty=lambda b, a=a, last=last: memory / 2 * cp.quad_form(b - last, a)
        )
        results = fit(wave, **GIVEN) if results is None else results.update(wave, memory)
        assert_allclose(results.params, beta, atol=5e-5)
        w = results.error_posterior.to_numpy()
        a = memory * a + x.T @ (x / (w @ V**2 - (w @ V) ** 2)[:, None])


@pytest.mark.parametrize("memory", [0, 0.7])
def test_discounted_chain_covariance_matches_linear_filter(memory):
    """On supports this wide the chain is linear in the outcomes and in the first prior's error."""
    options = {"support": 300, "error_support": 3000}
    waves = WAVES[:4]
    prior = (300 * Z / 4).var()
    noise = (3000 * V / 6).var()
    loadings = np.eye(4, 124)  # of the estimates' error, on that error and 120 others
    a = np.zeros((4, 4))
    for t, wave in enumerate(waves):
        x = build_design(wave)
        prior_precision = np.eye(4) / prior + memory * a
        sample_selector = np.eye(30, 124, 4 + 30 * t)
        loadings = np.linalg.solve(
            prior_precision + x.T @ x / noise, prior_precision @ loadings + x.T @ sample_selector / noise
        )
        a = memory * a + x.T @ x / noise
    within = sum(np.linalg.lstsq(build_design(wave), wave["y"])[1][0] for wave in waves) / (4 * 26)
    results = fit_chain(waves, memory, **options)
    variance = min(within, ((ALL["y"] - build_design(ALL) @ results.params)[:120] ** 2).sum() / 116)
    expected = loadings * np.repeat([prior, variance], [4, 120]) @ loadings.T
    assert_allclose(results.cov_params(), expected, rtol=2e-3)


OPTIONS = [
    GIVEN,
    {},
    {"support": 4},
    {"error_support": 6, "weights": "w"},
    {"error_support": "range"},
    {"error_support": "three_sigma", "support": 2},
    {"noise_weight": 0.5, "support": 2},
    {"form": "moment"},
    GIVEN | {"constraints": "x1 + x2 = 1"},
    GIVEN | {"constraints": "x3 >= -0.55"},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("order", ["t", "y"])
@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
def test_full_memory_ends_at_the_pooled_fit(options, order):
    data = ALL.assign(x2=ALL["x1"] + ALL["x2"] / 10, w=1 + ALL["g"]).sort_values(order)
    waves = [data[start : start + 45] for start in range(0, 360, 45)]
    actual = learn(FORMULA, iter(waves), **options).results[-1]
    pooled = fit(data, **options)
    assert distance(actual, pooled) < 0.03
    assert_allclose(actual.bse, pooled.bse, rtol=0.05)
    assert actual.df_resid == pooled.df_resid
    assert actual.model.endog is None


def test_without_its_rows_a_chain_is_near_the_pooled_fit():
    def fit_without_rows(waves, **options):
        results = fit(waves[0], **options)
        for wave in waves[1:]:
            results.remove_data()
            results = results.update(wave)
        return results

    ordered = [wave for _, wave in ALL.groupby(pd.qcut(ALL["y"], 6), observed=True)]
    assert distance(fit_without_rows(WAVES, **GIVEN), fit(ALL, **GIVEN)) < 0.05
    assert distance(fit_without_rows(ordered), fit(ALL)) < 0.05
    assert distance(fit_without_rows(ordered, error_support=4), fit(ALL, error_support=4)) < 0.3
    with pytest.raises(GMEError, match="needs the rows of the earlier samples"):
        fit_without_rows(WAVES, model=GCE, error_support="range", error_prior=[1, 2, 2])


def test_chain_continues_when_outlier_exceeds_named_error_rule():
    late = WAVES[1].assign(y=WAVES[1]["y"] + 30 * (np.arange(30) == 3))
    with pytest.raises(InfeasibleError):
        fit(pd.concat([WAVES[0], late]), error_support="three_sigma", support=2)
    assert fit_chain([WAVES[0], late, WAVES[2]], error_support="three_sigma", support=2).df_resid == 86


@pytest.mark.parametrize("rows", [1, 2, 3, 6])
@pytest.mark.parametrize("noise", [1, 1e-3])
def test_tiny_first_sample_does_not_constrain_chain(rows, noise):
    data = simulate_regression(400, noise=noise)
    data["y"] += 50 * data["x1"]
    waves = [data.iloc[:rows], *(data.iloc[rows:].iloc[k::5] for k in range(5))]
    assert distance(fit_chain(waves), fit(data)) < 0.05
    assert_allclose(fit_chain(waves).bse, fit(data).bse, rtol=0.1)


def test_unrepresentative_first_sample_does_not_constrain_chain():
    data = ALL.assign(
        year=1990.0 + ALL["t"], y=ALL["y"] + 0.5 * ALL["t"], x2=ALL["x2"] * 1e-3 * (ALL["t"] > 0)
    )
    path = learn("y ~ x1 + x2 + year", data, by="t")
    assert distance(path.results[-1], fit(data, formula="y ~ x1 + x2 + year")) < 0.05
    assert path.table["widened"].tolist()[:2] == [False, True]


def test_outlier_widens_automatic_supports_and_never_given_ones():
    late = WAVES[1].assign(y=WAVES[1]["y"] + 500 * (np.arange(30) == 3))
    assert fit(WAVES[0]).update(late).error_support[-1] > 500
    wide_fit = fit(WAVES[0], support=4000)
    pd.testing.assert_frame_equal(wide_fit.update(late).support, wide_fit.support)
    with pytest.raises(InfeasibleError, match=r"Rows in conflict: .*3"):
        fit(WAVES[0], **GIVEN).update(late)


@pytest.mark.parametrize("options", [{}, {"support": 30, "error_support": 9}])
def test_transform_state_is_fixed_by_first_sample(options):
    data = ALL.assign(
        h=np.where(ALL["t"] < 3, np.array(["a", "b"])[ALL["g"] % 2], np.array(["a", "c"])[ALL["g"] % 2])
    )
    data = data.assign(y=data["y"] + 3 * (data["h"] == "c"), x1=data["x1"] + data["t"] / 5)
    path = learn("y ~ center(x1) + bs(x2, df=3) + h", data, by="t", **options)
    first = data[data["t"] == 0]
    pooled = fit(
        data.assign(c=data["x1"] - first["x1"].mean()), formula="y ~ c + x2 + I(x2**2) + I(x2**3) + h"
    )
    assert path.params["h[T.c]"].isna().tolist() == [True] * 3 + [False] * 9
    assert_allclose(path.results[3].prior.loc["h[T.c]"], 0.2)
    assert_allclose(path.results[-1].predict(data), pooled.fittedvalues, atol=0.25)
    assert abs(path.params["h[T.c]"].iloc[-1] - pooled.params["h[T.c]"]) < 0.3 * pooled.bse["h[T.c]"]


def test_new_level_under_earlier_results_as_prior():
    first = fit(WAVES[0].query("g < 2"), formula="y ~ x1 + C(g)")
    later = WAVES[1].query("g < 3")
    later = fit(later.assign(y=later["y"] + 5 * (later["g"] == 2)), GCE, "y ~ C(g) + x1", prior=first)
    pd.testing.assert_frame_equal(later.support.iloc[:3], first.support)
    assert abs(later.params["C(g)[T.2]"] - 5) < 2 * later.bse["C(g)[T.2]"]


def test_prior_must_belong_to_the_model():
    first = fit(WAVES[0], **GIVEN)
    assert_allclose(fit(WAVES[1], GCE, prior=first, **GIVEN).prior, first.posterior)
    with pytest.raises(GMEError, match="differs from that of the prior"):
        fit(WAVES[1], GCE, prior=first, support=5)
    with pytest.raises(GMEError, match="this model differs"):
        fit(WAVES[1], GCE, "y ~ x1", prior=first)


def test_chains_from_arrays():
    pairs = [(wave["y"].to_numpy(), build_design(wave)) for wave in WAVES[:2]]
    first = GME(*pairs[0]).fit()
    assert_allclose(first.update(pairs[1]).params, fit_chain(WAVES[:2]).params)
    assert_allclose(GCE(*pairs[1], prior=first).fit().params, fit(WAVES[1], GCE, prior=fit(WAVES[0])).params)


def test_unidentified_coefficient_keeps_prior_variance():
    waves = [wave.assign(x3=0.0) for wave in WAVES[:3]]
    assert_allclose(fit_chain(waves, support=4, error_support=100).bse["x3"], Z.std(), rtol=1e-3)


@pytest.mark.parametrize("memory", [0, 0.7, 1])
def test_jackknife_of_a_chain_equals_brute_force(memory):
    data = pd.concat([simulate_regression(8, seed).assign(t=seed) for seed in range(3)], ignore_index=True)
    path = learn(FORMULA, data, by="t", memory=memory, cov_type="jackknife", **GIVEN)
    for t in range(3):
        rows = data[data["t"] <= t]
        rests = [rows.drop(row) for row in rows.index]
        waves = [[rest] if memory == 1 else [wave for _, wave in rest.groupby("t")] for rest in rests]
        prior_std = np.sqrt(
            (len(rows) - 1) * np.var([fit_chain(w, memory, **GIVEN).params for w in waves], axis=0)
        )
        assert_allclose(path.results[t].sampling_bse, prior_std, rtol=1e-6)
        assert (path.bse.iloc[t] >= prior_std * (1 - 1e-6)).all()


@pytest.mark.parametrize("groups", [None, "pair"])
def test_long_discounted_chain_jackknife_approximates_refits(groups):
    """Too many rows to refit, as here, are followed to first order. The chain is linear on these supports."""
    data = pd.concat([simulate_regression(200, seed).assign(t=seed) for seed in range(3)], ignore_index=True)
    data["pair"] = np.arange(600) % 300
    options = {"support": 3e3, "error_support": 3e3}
    path = learn(FORMULA, data, "t", 0.5, cov_type="jackknife", cov_kwds={"groups": groups}, **options)
    x = build_design(data)
    y = data["y"].to_numpy()
    units = data.index if groups is None else data[groups]
    for t in (1, 2):
        weights = 0.5 ** (t - data["t"]) * (data["t"] <= t)
        left = [x.T * (weights * (units != unit)).to_numpy() for unit in np.unique(units[weights > 0])]
        refits = np.array([np.linalg.solve(part @ x, part @ y) for part in left])
        assert_allclose(
            path.results[t].sampling_bse, np.sqrt((len(left) - 1) * refits.var(axis=0)), rtol=0.02
        )


@pytest.mark.parametrize(
    ("cov_type", "keywords"),
    [
        ("bootstrap", {"rng": 0}),
        ("bootstrap", {"rng": 0, "scheme": "wild"}),
        ("HC1", None),
        ("jackknife", {"groups": "pair"}),
    ],
)
def test_robust_errors_of_a_chain_match_the_pooled_sandwich(cov_type, keywords):
    data = ALL.assign(pair=np.arange(360) // 2, t=ALL["t"] // 4, y=ALL["y"] + 0.5 * ALL["x1"] * ALL["x2"])
    actual = learn(FORMULA, data, by="t", cov_type=cov_type, cov_kwds=keywords, support=9, error_support=20)
    assert_allclose(
        actual.bse.iloc[-1], fit(data, cov_type="HC1", support=9, error_support=20).bse, rtol=0.12
    )


@pytest.mark.parametrize("scheme", ["pairs", "residual"])
@pytest.mark.parametrize("rows", [1, 2])
def test_bootstrap_of_tiny_samples_keeps_their_variance(scheme, rows):
    data = ALL.head(80)
    keywords = {"scheme": scheme, "rng": 0, "reps": 300}
    path = learn(
        FORMULA,
        data,
        np.arange(80) // rows,
        cov_type="bootstrap",
        cov_kwds=keywords,
        support=9,
        error_support=20,
    )
    pooled = fit(data, cov_type="HC1" if scheme == "pairs" else "asymptotic", support=9, error_support=20)
    assert_allclose(path.bse.iloc[-1], pooled.bse, rtol=0.2)


def test_skewed_error_prior_at_full_memory():
    late = WAVES[1].assign(y=WAVES[1]["y"] + 9 * (np.arange(30) == 3))
    actual = fit(WAVES[0], GCE, error_prior=[1, 2, 3]).update(late)
    assert distance(actual, fit(pd.concat([WAVES[0], late]), GCE, error_prior=[1, 2, 3])) < 0.15


def test_chain_without_rows_updates_but_cannot_resample():
    with_rows = fit_chain(WAVES[:3])
    without_rows = reloaded(fit_chain(WAVES[:2]), remove_data=True)
    assert_allclose(without_rows.update(WAVES[2]).cov_params(), with_rows.cov_params())
    with pytest.raises(GMEError, match="keep_data"):
        without_rows.update(WAVES[2], cov_type="bootstrap")


def test_row_wise_error_supports_in_an_update():
    widths = 6 + np.arange(30) / 10
    named = fit_chain([wave.assign(v=widths) for wave in WAVES[:2]], error_support="v")
    first = fit(WAVES[0], error_support=widths)
    assert_allclose(first.update(WAVES[1], error_support=widths).bse, named.bse)
    with pytest.raises(GMEError, match="need an error_support too"):
        first.update(WAVES[1])


def test_chain_on_given_moment_supports_pools_its_moments():
    options = {"form": "moment", "support": 50, "error_support": 0.5}
    assert_allclose(fit_chain(WAVES, **options).params, fit(ALL, **options).params)
    assert_allclose(fit_chain(WAVES, **options).bse, fit(ALL, **options).bse)


@pytest.mark.parametrize("form, tolerance", [("moment", 1e-4), ("data", 0.03)])
@pytest.mark.parametrize("options", [{}, {"constraints": "x1 + x2 = 1"}])
def test_chain_of_far_more_columns_than_rows_ends_at_the_pooled_fit(options, form, tolerance):
    """The residuals are not zero, so the data form is approximate, as it is in a narrow design."""
    options = options | {"form": form}
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(30), rng.normal(size=(30, 1100))])
    y = x[:, :5].sum(axis=1) + rng.normal(size=30)
    actual = GME(y[:20], x[:20], **options).fit().update((y[20:], x[20:]))
    assert distance(actual, GME(y, x, **options).fit()) < tolerance
