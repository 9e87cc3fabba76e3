"""Learning from repeated samples under selection."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import gmeest
from gmeest import GMEError, SampleSelectionGME
from gmeest.estimation.problem import Problem
from gmeest.inference.bias import ErrorDecomposition
from gmeest.selection.equations import SelectionSample
from gmeest.sequential.chain import advance_chain, fit_problem
from gmeest.sequential.summary import ChainSummary, Transition
from tests.selection.designs import (
    BETA,
    OUTCOME,
    SELECTION,
    build_model,
    compute_mills,
    get_gamma,
    simulate_frame,
    to_arrays,
)


def fit_chain(samples, memory=1.0, **options):
    fit = build_model(samples[0], **options).fit()
    for sample in samples[1:]:
        fit = fit.update(sample, memory)
    return fit


def compute_distance(fit, samples, **options):
    """From the fit to all the rows, in its standard errors."""
    pooled = build_model(pd.concat(samples), **options).fit()
    names = pooled.params.index if "mills" in pooled.params else pooled.outcome_params.index
    assert_allclose(fit.bse[names], pooled.bse[names], rtol=0.15)
    return ((fit.params - pooled.params) / pooled.bse)[names].abs().max()


def test_earlier_results_as_prior_are_eq_8(frame):
    options = {"support": dict.fromkeys(("Intercept", "x1", "x2", "mills"), 3), "selection_support": 3}
    previous_fit = build_model(frame, **options).fit()
    next_sample = simulate_frame(2, 25)
    fit = build_model(next_sample, prior=previous_fit, error_support=40, **options).fit()
    assert_allclose(fit.prior, previous_fit.posterior)
    endog, exog, (indicator, z) = to_arrays(next_sample)
    prior = previous_fit.posterior.to_numpy()
    points = np.array([-3.0, 0, 3])

    def find_optimum(prior, loss, weight=1.0):
        def compute_objective(logits):
            p = special.softmax(logits.reshape(-1, 3), axis=1)
            return (weight * special.rel_entr(p, prior).sum(axis=1)).sum() + loss(p @ points)

        actual = optimize.minimize(compute_objective, np.log(prior).ravel(), jac="3-point", tol=1e-9).x
        return special.softmax(actual.reshape(-1, 3), axis=1) @ points

    g = find_optimum(prior[4:], lambda g: -special.log_ndtr((2 * indicator - 1) * (z @ g)).sum())
    assert_allclose(fit.selection_params, g, atol=1e-5)
    both = pd.concat([frame, next_sample]).dropna()
    noise = np.linalg.lstsq(to_arrays(both)[1], both["y"])[1].item() / (len(both) - 3)
    w = np.column_stack([exog, compute_mills(z @ g)])[indicator == 1]
    y = endog[indicator == 1]
    actual = find_optimum(prior[:4], lambda b: ((y - w @ b) ** 2).sum() / noise / 2, np.array([1, 1, 1, 2]))
    assert_allclose(fit.params[:4], actual, atol=1e-3)  # errors this far inside their support are quadratic


def test_no_memory_is_eq_8(frame, estimator):
    previous_fit = build_model(frame, estimator=estimator).fit()
    next_sample = simulate_frame(3, 100)
    updated = previous_fit.update(next_sample, 0.0)
    fit = build_model(next_sample, prior=previous_fit).fit()
    assert not updated.widened
    assert_allclose([updated.params, updated.bse], [fit.params, fit.bse], atol=1e-6)
    assert_allclose(previous_fit.update(next_sample, 1e-9).outcome_params, fit.outcome_params, atol=1e-6)
    for options, message in [
        ({"support": {"x1": 0.5}}, "'x1' differs"),
        ({"selection_prior": [1, 2, 1]}, "prior of both"),
        ({"selection": "d ~ z"}, "differs"),
    ]:
        with pytest.raises(GMEError, match=message):
            build_model(next_sample, prior=previous_fit, **options)


@pytest.mark.parametrize("rho", [-0.8, 0.8])
def test_a_long_chain_ends_at_the_pooled_fit_without_bias(rho):
    samples = [simulate_frame(seed, 1000, rho) for seed in range(30)]
    fit = fit_chain(samples)
    assert compute_distance(fit, samples) < 0.1
    assert (np.abs(fit.params - np.r_[BETA, rho, get_gamma()]) < 3 * fit.bse).all()
    assert abs(fit.rho - rho) < 0.04


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
@pytest.mark.parametrize("kind", ["two rows", "narrow", "constant"])
def test_chain_from_tiny_first_sample_matches_pooled_fit(estimator, kind):
    first = simulate_frame(9, 40).groupby("d").head(1 if kind == "two rows" else 4)
    if kind == "narrow":
        first = first.assign(y=first["y"] * 1e-4, x1=first["x1"] * 1e-3, z=first["z"] * 1e-3)
    if kind == "constant":
        first = first.assign(y=first["y"] * 0 + 1, x2=0.0, z=0.0)
    samples = [first, *(simulate_frame(seed, 500, 0.7) for seed in range(4))]
    assert compute_distance(fit_chain(samples, estimator=estimator), samples, estimator=estimator) < 0.3


def test_chain_accepts_single_row_and_constant_indicator_samples(any_estimator):
    rest = simulate_frame(5, 200)
    selected_rows = rest[rest["d"] == 1]
    unselected_rows = rest[rest["d"] == 0]
    samples = [
        simulate_frame(4, 600),
        selected_rows[:1],
        unselected_rows[:1],
        unselected_rows[1:],
        selected_rows[1:],
        simulate_frame(6, 600),
    ]
    assert (
        compute_distance(fit_chain(samples, estimator=any_estimator), samples, estimator=any_estimator) < 0.3
    )
    previous_fit = build_model(samples[0], estimator=any_estimator).fit()
    fit = previous_fit.update(unselected_rows[:3], cov_type="bootstrap", cov_kwds={"reps": 20, "rng": 0})
    assert np.isnan(fit.prediction_rmse) and fit.last_sample.nobs_selected == 0 and fit.failed_draws == 0
    assert len(fit.predict()) == 3 and "Sample:" in str(fit.summary())
    assert_allclose(fit.outcome_params, previous_fit.outcome_params, atol=0.01)
    assert (
        previous_fit.update(selected_rows[:2].assign(x1=np.nan).combine_first(unselected_rows[:1])).n_dropped
        == 2
    )


@pytest.mark.parametrize("support", [None, 6])
def test_new_levels_start_from_a_fresh_prior(any_estimator, support):
    rng = np.random.default_rng(7)
    samples = [
        simulate_frame(rng, 400).assign(g=rng.choice(list(levels), 400)) for levels in ("ab", "ac", "abcd")
    ]
    samples = [sample.assign(y=sample["y"] + 2 * (sample["g"] == "c")) for sample in samples]
    options = {"outcome": "y ~ x1 + x2 + g", "selection": "d ~ g + x1 + x2 + z", "estimator": any_estimator}
    options |= {"support": support, "selection_support": support}
    fit = fit_chain(samples, **options)
    assert compute_distance(fit, samples, **options) < 0.3
    assert (
        list(fit.outcome_params.index[-2:]) == list(fit.selection_params.index[-2:]) == ["g[T.c]", "g[T.d]"]
    )
    previous_fit = fit_chain(samples[:2], **options)
    assert abs(build_model(samples[2], prior=previous_fit, **options).fit().params["g[T.d]"]) < 0.5
    resampled = previous_fit.update(samples[2], cov_type="bootstrap", cov_kwds={"reps": 100, "rng": 0})
    assert_allclose(resampled.outcome_bse, fit.outcome_bse, rtol=0.3)
    discounted = previous_fit.update(samples[2], 0.7, cov_type="bootstrap", cov_kwds={"reps": 100, "rng": 0})
    assert_allclose(discounted.outcome_bse, previous_fit.update(samples[2], 0.7).outcome_bse, rtol=0.3)


def fit_chain_without_rows(samples, **options):
    fit = build_model(samples[0], **options).fit()
    for sample in samples[1:]:
        fit.remove_data()
        fit = fit.update(sample)
    return fit


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
@pytest.mark.parametrize("order", ["file", "status", "outcome"])
def test_sorted_rows_give_the_pooled_fit_or_an_error(mroz, estimator, order):
    options = {"estimator": estimator}
    data = simulate_frame(0, 1000, 0.8)
    if order == "file":
        samples = [mroz[:450], mroz[450:]]
        options |= {"outcome": "lwage ~ educ + exper", "selection": "inlf ~ educ + age + kidslt6"}
    elif order == "status":
        data = data.sort_values("d")
        samples = [data[:450], data[450:700], data[700:]]
    else:
        data = data.iloc[np.argsort(data["y"].fillna(data["x2"] + 1.5))]
        samples = [data[:500], data[500:]]
    pooled = build_model(pd.concat(samples), **options).fit()
    assert (np.abs(fit_chain(samples, **options).params - pooled.params) < 0.05 * pooled.bse).all()
    if estimator == "latent":  # its first equation is least squares, and its second stays at its bound
        fit = fit_chain_without_rows(samples, **options)
        assert (np.abs(fit.params - pooled.params) < 0.05 * pooled.bse).all()
        assert_allclose(fit.bse, pooled.bse, rtol=0.01)
    else:
        with pytest.raises(GMEError, match="keep_data=True"):
            fit_chain_without_rows(samples, **options)


@pytest.mark.parametrize("constraints", [None, "x1 = select_x1"])
def test_shuffled_rows_need_not_be_kept(constraints):
    """The year's square leaves the third derivatives no digits, unless they have a basis of their own."""
    rng = np.random.default_rng(1)
    samples = [simulate_frame(rng, 200).assign(year=rng.integers(1990, 2020, 200)) for _ in range(6)]
    options = {"selection": f"{SELECTION} + year + I(year**2)", "constraints": constraints}
    assert compute_distance(fit_chain_without_rows(samples, **options), samples, **options) < 0.1


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
@pytest.mark.parametrize("seed", [944, 1477])
def test_separated_rare_level_does_not_affect_other_coefficients(seed):
    rng = np.random.default_rng(seed)
    data = simulate_frame(rng, 800).assign(rare=1.0 * (rng.random(800) < 0.01))
    data["d"] *= (data["rare"] == 0) | (rng.random(800) < 0.6)
    options = {"selection": f"{SELECTION} + rare"}
    samples = [data[i : i + 200] for i in range(0, 800, 200)]
    pooled = build_model(data, **options).fit()
    assert (
        np.abs(fit_chain_without_rows(samples, **options).params - pooled.params) < 0.1 * pooled.bse
    ).all()


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
def test_without_memory_mills_is_marked_on_its_bound_which_follows_the_noise():
    fit = build_model(simulate_frame(0, 300)).fit()
    bound = fit.support.loc["mills", 2]
    next_sample = simulate_frame(1, 3000, 0.9).eval("y = 1.5 * y")
    assert fit.update(next_sample, 0.0).support.loc["mills", 2] > 1.3 * bound
    assert not fit.update(next_sample, 0.0).at_bound["mills"]
    for seed in range(4):  # z acts on the outcome too, which takes theta past what any rho allows
        fit = fit.update(simulate_frame(seed, 1000, 0.9, 0.3).eval("y = y - 0.5 * z"), 0.0)
    assert fit.at_bound["mills"] and fit.rho == 1 and "next to its bound" in str(fit.summary())


def test_a_subclass_survives_update(frame, estimator):
    class CustomModel(SampleSelectionGME):
        pass

    fit = CustomModel.from_formula(OUTCOME, frame, SELECTION, estimator=estimator).fit()
    assert type(fit.update(frame).model) is CustomModel


def stack_samples(frames):
    endog, exog, selection = zip(*map(to_arrays, frames), strict=True)
    selected, selection_exog = zip(*selection, strict=True)
    return SelectionSample(
        endog=np.array(endog),
        exog=np.array(exog),
        frequencies=np.ones(np.shape(endog)),
        selected=np.array(selected, dtype=float),
        selection_exog=np.array(selection_exog),
    )


@pytest.mark.parametrize("memory", [0.5, 1.0])
def test_batched_replications_match_single_fits(any_estimator, memory):
    chains = [[simulate_frame(seed, 400), simulate_frame(seed + 5, 15)] for seed in range(3)]
    chains[1][1] = chains[1][1].assign(d=0)
    definition = build_model(chains[0][0], estimator=any_estimator).definition
    first, second = (
        Problem(definition.estimator, stack_samples(frames), definition.spec)
        for frames in zip(*chains, strict=True)
    )
    summary = ChainSummary.from_errors(ErrorDecomposition.from_estimate(fit_problem(first, "dual")), None)
    estimate = advance_chain(second, summary, Transition(memory, np.arange(first.param_count)), None)
    batch_variances = ErrorDecomposition.from_estimate(estimate).compute_variances()
    for chain, params, variances in zip(chains, estimate.params, batch_variances, strict=True):
        single = build_model(chain[0], estimator=any_estimator).fit()
        single.remove_data()
        single = single.update(chain[1], memory)
        assert (np.abs(params - single.params) < 0.01 * single.bse).all()
        assert_allclose(np.sqrt(variances), single.bse, rtol=0.01)


def test_restrictions_hold_along_a_chain(any_estimator):
    samples = [simulate_frame(seed, 300) for seed in range(4)]
    options = {"constraints": ["x1 + x2 = 0.4", "x1 <= 0.8", "select_z = 0.9"], "estimator": any_estimator}
    fit = fit_chain(samples, **options)
    pooled = build_model(pd.concat(samples), **options).fit()
    assert_allclose(fit.params[["x1", "x2", "select_z"]], [0.8, -0.4, 0.9])
    assert abs(fit.params["Intercept"] - pooled.params["Intercept"]) < 0.2 * pooled.bse["Intercept"]


def test_prediction_error_uses_previous_estimates(frame, estimator):
    previous_fit = build_model(frame, estimator=estimator).fit()
    next_sample = simulate_frame(8, 50)
    prediction_errors = (next_sample["y"] - previous_fit.predict(next_sample, "selected")).dropna()
    fit = previous_fit.update(next_sample)
    assert_allclose(fit.prediction_rmse, np.sqrt((prediction_errors**2).mean()))
    assert_allclose(fit.prediction_rsquared, 1 - (prediction_errors**2).mean() / next_sample["y"].var(ddof=0))


def test_a_chain_of_arrays_is_the_chain_of_frames(frame, estimator):
    next_sample = simulate_frame(8, 50)
    fit = SampleSelectionGME(*to_arrays(frame), estimator=estimator).fit()
    expected = fit_chain([frame, next_sample], estimator=estimator).params
    assert_allclose(fit.update(to_arrays(next_sample)).params, expected)
    frame = frame.assign(one=1)
    next_sample = next_sample.assign(one=1)
    pair = frame["d"], frame[["one", "x1", "x2", "z"]]
    named = SampleSelectionGME(frame["y"], frame[["one", "x1", "x2"]], pair, estimator=estimator).fit()
    assert_allclose(named.update(next_sample).params, expected)
    with pytest.raises(GMEError, match=r"\(endog, exog, selection\)"):
        fit.update(to_arrays(next_sample)[:2])


def test_learn_runs_the_chain(estimator, tmp_path):
    samples = [simulate_frame(seed, 300).assign(wave=seed) for seed in range(3)]
    options = {"selection": SELECTION, "estimator": estimator, "memory": 0.8}
    path = gmeest.learn(OUTCOME, pd.concat(samples), by="wave", **options)
    expected = fit_chain(samples, 0.8, estimator=estimator)
    assert_allclose([path.params.iloc[-1], path.bse.iloc[-1]], [expected.params, expected.bse])
    assert "select_z" in str(path.summary()) and path.table["nobs"].tolist() == [300] * 3
    gmeest.learn(OUTCOME, iter(samples[:2]), **options).save(tmp_path / "path")
    assert_allclose(gmeest.load(tmp_path / "path").update(samples[2]).params, path.params)

    resampling = {"cov_type": "bootstrap", "cov_kwds": {"reps": 150, "rng": 0}}
    resampled = gmeest.learn(OUTCOME, pd.concat(samples), by="wave", **options, **resampling)
    assert_allclose(resampled.bse[["x1", "x2"]], path.bse[["x1", "x2"]], rtol=0.3)
    gmeest.learn(OUTCOME, pd.concat(samples[:2]), by="wave", **options, **resampling).save(tmp_path / "path")
    assert_allclose(gmeest.load(tmp_path / "path").update(samples[2]).bse, resampled.bse)


def test_study_and_model_raise_on_infinite_outcome():
    data = simulate_frame(0, 200)
    data.loc[data["d"].idxmax(), "y"] = np.inf
    with pytest.raises(gmeest.GMEError, match="inf"):
        build_model(data, selection="x1 + x2 + z")
    with pytest.raises(gmeest.GMEError, match="inf"):
        gmeest.LearningStudy(OUTCOME, data, selection="x1 + x2 + z")


def test_a_study_shows_which_estimator_removes_the_bias():
    learners = {name: {"estimator": name} for name in ("control_function", "latent", "ols")}
    truth = dict(zip(["Intercept", "x1", "x2"], BETA, strict=True))
    study = gmeest.LearningStudy(
        OUTCOME,
        simulator=lambda rng, size: simulate_frame(rng, size, 0.8),
        truth=truth,
        samples=3,
        size=300,
        learners=learners,
        selection=SELECTION,
    )
    table = study.run(reps=12, rng=0).table.reset_index()
    bias = table[(table["term"] == "Intercept") & (table["sample"] == table["sample"].max())].set_index(
        "learner"
    )["bias"]
    assert abs(bias["control_function"]) < 0.06 and bias["latent"] > 0.3
    assert abs(bias["latent"] - bias["ols"]) < 0.02


@pytest.mark.filterwarnings("ignore::gmeest.GMEWarning")
def test_study_drops_first_samples_with_constant_indicator(estimator):
    learners = {"a": {"estimator": estimator}}
    study = gmeest.LearningStudy(
        OUTCOME, simulate_frame(0, 500), samples=2, size=3, selection=SELECTION, learners=learners
    )
    table = study.run(reps=12, rng=0).table.query("learner == 'a'")
    assert table["reps"].between(5, 11).all() and np.isfinite(table["bias"]).all()
