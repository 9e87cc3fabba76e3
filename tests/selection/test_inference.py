"""Resampling, sandwiches, predictions and marginal effects."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.discrete.discrete_model import Probit
from statsmodels.tools.numdiff import approx_fprime

from gmeest import BoundWarning, GMEError, SampleSelectionGME, compare
from gmeest.inference import resampling
from tests.selection.designs import build_model, compute_mills, fit_two_step, simulate_frame, to_arrays

WIDE = {
    "support": dict.fromkeys(("Intercept", "x1", "x2", "mills"), 10000.0),
    "selection_support": 1e4,
    "error_support": 1e4,
}


@pytest.mark.parametrize("groups", [None, "g"])
def test_the_jackknife_repeats_both_steps(groups):
    data = simulate_frame(1, 60).assign(g=np.arange(60) // 4)
    units = data.index if groups is None else data["g"]
    refits = np.array([fit_two_step(*to_arrays(data[units != unit]))[0] for unit in units.unique()])
    fit = build_model(data, **WIDE).fit(cov_type="jackknife", cov_kwds={"groups": groups})
    assert_allclose(fit.draws, refits, atol=1e-5)
    assert_allclose(fit.cov_params(), np.cov(refits.T, ddof=0) * (len(refits) - 1), atol=1e-5)


@pytest.mark.parametrize(
    ("constraints", "groups"),
    [
        (None, None),
        (["x1 + x2 = 0.5", "select_z <= 0.9", "rare <= 50"], None),
        ("x1 = select_z", None),
        (None, "g"),
    ],
)
def test_one_step_jackknife_matches_refits(monkeypatch, estimator, constraints, groups):
    data = simulate_frame(8, 1000 if constraints is None else 400).assign(
        rare=lambda d: (d.index == d["d"].idxmax()) * 1.0, g=lambda d: d.index // 3
    )
    model_instance = build_model(data, "y ~ x1 + x2 + rare", estimator=estimator, constraints=constraints)
    options = {"cov_type": "jackknife", "cov_kwds": {"groups": groups}}
    monkeypatch.setattr(resampling, "get_batch_size", lambda cells: 50)
    fit = model_instance.fit(**options)
    monkeypatch.setattr(resampling, "get_batch_size", lambda cells: 1000)
    refitted = model_instance.fit(**options)
    assert ((fit.draws - refitted.draws).abs() <= 0.01 * refitted.bse + 1e-12).all(axis=None)
    assert_allclose(fit.bse, refitted.bse, rtol=0.01)


@pytest.mark.parametrize(
    "constraints", [None, ["x1 <= 0.8", "select_z = 0.9"], ["idle = 0", "select_idle = 0"]]
)
def test_the_jackknife_of_many_rows_refits_few(monkeypatch, estimator, constraints):
    refit = resampling._run_jackknife_batch
    counts = []
    monkeypatch.setattr(
        resampling, "_run_jackknife_batch", lambda *job: counts.append(len(job[-1])) or refit(*job)
    )
    data = simulate_frame(9, 10_000).assign(idle=np.arange(10_000) % 7)
    model_instance = build_model(
        data, "y ~ x1 + x2 + idle", "d ~ x1 + x2 + z + idle", estimator=estimator, constraints=constraints
    )
    fit = model_instance.fit(cov_type="jackknife")
    assert len(fit.draws) == 10_000 and sum(counts) < 300
    assert_allclose(fit.bse["x2"], model_instance.fit(cov_type="HC1").bse["x2"], rtol=0.02)


def test_jackknife_refits_few_rows_with_mills_near_its_bound(monkeypatch):
    refit = resampling._run_jackknife_batch
    counts = []
    monkeypatch.setattr(
        resampling, "_run_jackknife_batch", lambda *job: counts.append(len(job[-1])) or refit(*job)
    )
    data = simulate_frame(9, 5000, 0.8)
    with pytest.warns(BoundWarning, match="'mills'"):
        fit = build_model(data, support={"mills": 0.75}).fit(cov_type="jackknife")
    assert len(fit.draws) == 5000 and sum(counts) <= 28


def test_the_latent_jackknife_equals_refits_on_the_same_supports():
    data = simulate_frame(2, 25)
    fit = build_model(data, estimator="latent").fit(cov_type="jackknife")
    names = ("support", "error_support", "latent_support", "selection_error_support")
    options = {name: getattr(fit, name) for name in names}
    refits = [
        build_model(data.drop(index=row), estimator="latent", **options).fit().params for row in data.index
    ]
    assert_allclose(fit.draws, refits, atol=1e-6)


def test_the_jackknife_of_a_chain_leaves_out_rows_of_every_sample():
    # These rows fit in one batch, so every deletion is a refit and none a one-step approximation.
    samples = [simulate_frame(seed, 70) for seed in (3, 4)]
    fit = build_model(samples[0], **WIDE).fit().update(samples[1], cov_type="jackknife")
    for row in (3, 50, 120):
        first, second = (sample.drop(index=row - 70 * k, errors="ignore") for k, sample in enumerate(samples))
        assert_allclose(fit.draws.loc[row], build_model(first, **WIDE).fit().update(second).params, atol=1e-6)


def test_the_bootstrap_agrees_with_the_formula_and_is_seeded():
    model_instance = build_model(simulate_frame(5, 1000, 0.7))
    keywords = {"reps": 300, "rng": 1}
    fit = model_instance.fit(cov_type="bootstrap", cov_kwds=keywords)
    assert_allclose(fit.bse, model_instance.fit().bse, rtol=0.15)
    assert_allclose(fit.conf_int(method="percentile"), fit.conf_int(), atol=0.04)
    entropies = fit.entropy_conf_int()[:8]
    assert (
        (entropies[0] <= fit.normalized_entropy + 1e-4) & (fit.normalized_entropy <= entropies[1] + 1e-4)
    ).all()
    few = {"reps": 40, "rng": 1}
    assert model_instance.fit(cov_type="bootstrap", cov_kwds=few).bse.equals(
        model_instance.fit(cov_type="bootstrap", cov_kwds=few).bse
    )


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
def test_every_resample_of_a_tiny_sample_is_solved(any_estimator):
    data = simulate_frame(6, 8).assign(g=list("abcabcab"))
    fit = build_model(data, "y ~ x1 + g", "d ~ z + g", estimator=any_estimator).fit(
        cov_type="bootstrap", cov_kwds={"reps": 200, "rng": 0}
    )
    assert fit.failed_draws == 0 and np.isfinite(fit.bse).all()


def test_resampling_keeps_prior_variance_of_unidentified_coefficient(frame, estimator):
    model_instance = build_model(frame.assign(none=0.0), "y ~ x1 + none", estimator=estimator)
    assert_allclose(
        model_instance.fit(cov_type="jackknife").bse["none"], model_instance.fit().bse["none"], rtol=1e-6
    )


def test_sandwiches():
    rng = np.random.default_rng(7)
    data = simulate_frame(rng, 1500, 0.3).assign(g=np.arange(1500) // 10)
    data["y"] += rng.normal(size=150)[data["g"]] + data["x1"] * rng.normal(size=1500)
    model_instance = build_model(data, **WIDE)
    indicator, z = to_arrays(data)[2]
    for kind, keywords in (("HC0", {}), ("cluster", {"groups": data["g"]})):
        probit = Probit(indicator, z).fit(
            disp=False, cov_type=kind, **({"cov_kwds": keywords} if keywords else {})
        )
        assert_allclose(
            model_instance.fit(cov_type=kind, cov_kwds=keywords).selection_bse, probit.bse, rtol=1e-5
        )
    clustered = model_instance.fit(cov_type="cluster", cov_kwds={"groups": "g"})
    assert_allclose(
        clustered.bse, model_instance.fit(cov_type="jackknife", cov_kwds={"groups": "g"}).bse, rtol=0.03
    )
    assert_allclose(
        model_instance.fit(cov_type="HC1").bse, model_instance.fit(cov_type="jackknife").bse, rtol=0.03
    )
    robust = model_instance.fit(cov_type="HC1")
    robust.remove_data()
    for size in (1, 50):
        next_sample = robust.update(simulate_frame(rng, size), cov_type="HC1")
        assert_allclose(next_sample.bse, robust.bse, rtol=0.1)
    with pytest.raises(GMEError, match="scheme"):
        model_instance.fit(cov_type="bootstrap", cov_kwds={"scheme": "wild"})


def test_weights_are_those_of_a_weighted_probit_and_weighted_least_squares():
    data = simulate_frame(3, 500).assign(w=lambda d: 1 + d.index % 3)
    fit = build_model(data, weights=1e3 * data["w"], **WIDE).fit(cov_type="HC0")
    repeated = data.loc[data.index.repeat(data["w"])].assign(row=lambda d: d.index)
    assert_allclose(fit.params, fit_two_step(*to_arrays(repeated))[0], atol=1e-6)
    options = {"groups": "row", "use_correction": False}
    assert_allclose(
        fit.bse, build_model(repeated, **WIDE).fit(cov_type="cluster", cov_kwds=options).bse, rtol=1e-5
    )


def test_the_scale_of_weights_does_not_matter(frame, estimator):
    frame["w"] = 1 + frame.index % 3
    first, other = (
        build_model(frame, estimator=estimator, weights=w).fit() for w in ("w", frame["w"] * 1e-6)
    )
    assert_allclose([first.params, first.bse], [other.params, other.bse], rtol=1e-6, atol=1e-9)
    assert_allclose(first.sigma, other.sigma)
    next_sample = simulate_frame(2, 30).assign(w=2.0)
    pooled = build_model(pd.concat([frame, next_sample]), estimator=estimator, weights="w").fit()
    first.remove_data()
    assert_allclose(first.update(next_sample).bse[:3], pooled.bse[:3], rtol=0.02)


def test_without_the_allowance_the_errors_are_heckmans():
    data = to_arrays(simulate_frame(4, 300, 0.3, 0.0), excluded=False)
    model_instance = SampleSelectionGME(*data)
    textbook = model_instance.fit(bias_aware=False)
    expected = np.sqrt(np.diagonal(fit_two_step(*data)[1]))
    assert_allclose(textbook.bse, expected, rtol=0.15)  # the same formula, at a smaller theta
    assert model_instance.fit().bse["mills"] < 0.8 * expected[3]
    resampled = model_instance.fit(cov_type="jackknife")
    assert resampled.bse["mills"] > 1.3 * resampled.sampling_bse["mills"]
    assert_allclose(resampled.selection_test().sd.item(), resampled.sampling_bse["mills"])


@pytest.mark.parametrize("hypothesis", ["x2 = -0.3", "mills = 0", "select_x2 = -0.2", "x1 = select_z"])
def test_the_entropy_ratio_is_near_the_wald_statistic(hypothesis):
    model_instance = build_model(simulate_frame(1, 500, 0.8))
    for fit in (
        model_instance.fit(),
        model_instance.fit(bias_aware=False),
        model_instance.fit(cov_type="HC1"),
    ):
        wald = fit.wald_test(hypothesis, use_f=False)
        assert_allclose(fit.entropy_ratio_test(hypothesis).statistic, wald.statistic, rtol=0.06)


def test_sensitivity_and_contributions_equal_refits(frame, estimator):
    names = ["error_support"]
    if estimator == "latent":
        names += ["latent_support", "selection_error_support"]
    first = build_model(frame, estimator=estimator).fit()
    same = {name: getattr(first, name) for name in names} | {"estimator": estimator}
    support = pd.DataFrame(
        first.support.to_numpy() - first.support.mean(axis=1).to_numpy()[:, None], first.params.index
    )
    fit = build_model(frame, support=support, **same).fit()
    narrow = build_model(frame, support=0.8 * support, **same).fit()
    assert_allclose(fit.sensitivity(widths=[0.8])["estimate"], narrow.params, atol=1e-4)
    assert fit.sensitivity()["feasible"].mean() > 0.9
    for row in frame.groupby("d").head(1).index:
        without = build_model(frame.drop(index=row), support=support, **same).fit()
        assert_allclose(fit.contributions().loc[row, "entropy_without"], without.signal_entropy, atol=2e-5)
    restricted = build_model(frame, support=support, constraints="x1 = select_x1", **same).fit()
    assert_allclose(restricted.contributions().iloc[-1]["entropy_without"], fit.signal_entropy, atol=1e-6)
    assert compare(fit, restricted).loc["signal_entropy"].tolist() == [
        fit.signal_entropy,
        restricted.signal_entropy,
    ]


def test_statsmodels_interface(frame, any_estimator):
    fit = build_model(
        frame.assign(g=frame.index % 3), "y ~ x1 + x2", "d ~ z + C(g)", estimator=any_estimator
    ).fit()
    assert_allclose(fit.fvalue, fit.f_test("x1 = 0, x2 = 0").fvalue)
    pairs = fit.t_test_pairwise("select_C(g)").result_frame
    assert_allclose(pairs.loc["2-1", "coef"], fit.params["select_C(g)[T.2]"] - fit.params["select_C(g)[T.1]"])
    assert fit.wald_test_terms().table.loc["select_C(g)", "df_constraint"] == 2
    assert len(fit.get_influence().summary_frame()) == len(frame)
    assert fit.summary2().tables[1].shape == (len(fit.params), 6) and "norm." not in str(
        fit.summary(slim=True)
    )
    assert_allclose(fit.get_robustcov_results("HAC", maxlags=0).bse, fit.get_robustcov_results("HC0").bse)
    with pytest.raises(GMEError, match="no cov_type 'HC3'"):
        fit.get_robustcov_results("HC3")


def test_an_interaction_has_one_effect_however_it_is_written(frame):
    same, reordered = (
        build_model(frame, "y ~ x1 * x2", f"d ~ {terms} + z").fit() for terms in ("x1 * x2", "x2 * x1")
    )
    effects = reordered.get_margeff(by="column").margeff
    assert list(effects.index) == ["x1", "x2", "x1:x2", "z"]
    assert_allclose(effects, same.get_margeff(by="column").margeff, atol=1e-7)


def compute_prediction(params, data, which):
    _, exog, (_, z) = to_arrays(data)
    mean = exog @ params[:3]
    theta = params[3]
    index = z @ params[4:]
    return {
        "mean": mean,
        "selected": mean + theta * compute_mills(index),
        "unselected": mean - theta * compute_mills(-index),
        "prob": stats.norm.cdf(index),
    }[which]


def compute_delta_errors(function, fit):
    jacobian = np.atleast_2d(approx_fprime(fit.params.to_numpy(), function, 1e-4, centered=True))
    return np.sqrt(np.diagonal(jacobian @ fit.cov_params().to_numpy() @ jacobian.T))


@pytest.mark.parametrize("which", ["mean", "selected", "unselected", "prob"])
def test_predictions_and_marginal_effects(frame, which):
    frame["z"] = (frame["z"] > 0).astype(float)
    fit = build_model(frame).fit()
    params = fit.params.to_numpy()
    assert_allclose(fit.predict(which=which), compute_prediction(params, frame, which))
    assert_allclose(fit.predict(frame[:4], which), compute_prediction(params, frame[:4], which))
    assert_allclose(
        fit.get_prediction(frame[:4], which).se_mean,
        compute_delta_errors(lambda b: compute_prediction(b, frame[:4], which), fit),
        rtol=1e-5,
    )

    for at, rows, dummy in (
        ("overall", frame, False),
        ("overall", frame, True),
        ("mean", frame.mean().to_frame().T, False),
    ):
        actual = fit.get_margeff(which, at, dummy)

        def compute_effects(b, rows=rows, dummy=dummy, names=actual.margeff.index):
            bounds = {
                name: (0.0, 1.0, 1.0)
                if dummy and name == "z"
                else (rows[name] - 1e-4, rows[name] + 1e-4, 2e-4)
                for name in names
            }
            return np.array(
                [
                    np.mean(
                        compute_prediction(b, rows.assign(**{name: high}), which)
                        - compute_prediction(b, rows.assign(**{name: low}), which)
                    )
                    / step
                    for name, (low, high, step) in bounds.items()
                ]
            )

        assert list(actual.margeff.index) == ["x1", "x2", "z"][: 2 if which == "mean" else 3]
        assert_allclose(actual.margeff, compute_effects(params), atol=1e-7)
        assert_allclose(actual.margeff_se, compute_delta_errors(compute_effects, fit), rtol=1e-4)
    assert "dy/dx" in str(actual.summary()) and actual.summary_frame().shape[1] == 6


def test_marginal_effects_on_selection_are_the_probits(frame):
    indicator, z = to_arrays(frame)[2]
    expected = Probit(indicator, z).fit(disp=False).get_margeff()
    actual = build_model(frame, **WIDE).fit(use_t=False).get_margeff("prob")
    assert_allclose([actual.margeff, actual.margeff_se], [expected.margeff, expected.margeff_se], rtol=1e-4)
    assert_allclose(actual.conf_int(), expected.conf_int(), rtol=1e-4)
    assert_allclose(actual.pvalues, expected.pvalues, atol=1e-5)


def test_arrays_predict_and_match_their_columns_by_value(frame):
    endog, exog, (indicator, z) = to_arrays(frame)
    fit = SampleSelectionGME(endog, exog, (indicator, z[:, ::-1])).fit()
    named = build_model(frame).fit()
    assert_allclose(fit.get_margeff().margeff, named.get_margeff().margeff)
    assert_allclose(fit.predict(exog, "selected", selection=z[:, ::-1]), named.predict(which="selected"))
    assert_allclose(fit.predict(z[:, ::-1], "prob"), named.predict(which="prob"))
    assert_allclose(fit.predict(), named.predict())
    with pytest.raises(GMEError, match="pass selection="):
        fit.predict(exog, "selected")


def test_predict_with_missing_values_and_unknown_levels(frame):
    frame["g"] = np.where(frame.index % 2, "a", "b")
    invalid_labels = frame.index[frame["d"] == 0][:2]
    frame.loc[invalid_labels[0], "g"] = "c"
    frame.loc[invalid_labels[1], "w"] = 1.0
    frame["w"] = frame["x2"].where(frame["w"].isna())
    fit = build_model(frame, "y ~ x1 + w + g").fit()
    assert (
        fit.predict().index[fit.predict().isna()].equals(invalid_labels)
        and fit.predict(which="prob").notna().all()
    )
    rows = frame[frame["d"] == 1][:3].iloc[:, ::-1].astype({"g": "category"})
    assert_allclose(fit.predict(rows[:1], "selected"), fit.fittedvalues[:1])
    assert fit.predict(rows.assign(z=[np.nan, 0, 0]), "selected").isna().tolist() == [True, False, False]
    assert isinstance(fit.predict(rows[["x1", "x2", "z"]], "prob"), pd.Series)
    with pytest.raises(GMEError, match="'c'"):
        fit.predict(frame)
    with pytest.raises(GMEError, match="Did you mean 'prob'"):
        fit.predict(which="probs")
