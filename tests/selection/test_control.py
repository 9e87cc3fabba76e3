"""The control-function estimator against its definition, and against Heckman's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special
from statsmodels.discrete.discrete_model import Probit

from gmeest import BoundWarning, GMEError, InfeasibleError, SampleSelectionGME
from gmeest.estimation.normal import compute_mills_ratio
from tests.selection.designs import BETA, build_model, compute_mills, fit_two_step, simulate_frame, to_arrays

# Heckman's two-step on Mroz (1987), Wooldridge's example 17.5, from R's sampleSelection 1.2-12.
MROZ = {
    "Intercept": (-0.578103, 0.305006),
    "educ": (0.109066, 0.015523),
    "exper": (0.043887, 0.016261),
    "expersq": (-0.000859, 0.000439),
    "mills": (0.032262, 0.133625),
    "select_Intercept": (0.270077, 0.508593),
    "select_nwifeinc": (-0.012024, 0.00484),
    "select_educ": (0.130905, 0.025254),
    "select_exper": (0.123348, 0.018716),
    "select_expersq": (-0.001887, 0.0006),
    "select_age": (-0.052853, 0.008477),
    "select_kidslt6": (-0.868329, 0.118522),
    "select_kidsge6": (0.036005, 0.043477),
}


def compute_natural_param(mean):
    """Return that of the distribution on (-1, 0, 1) that has this mean and maximum entropy."""
    return np.log((mean + np.sqrt(4 - 3 * mean**2)) / (2 * (1 - mean)))


def compute_divergence(mean):
    """Return the KL divergence of that distribution from the uniform one."""
    mean = np.clip(mean, -1 + 1e-9, 1 - 1e-9)
    natural_param = compute_natural_param(mean)
    return mean * natural_param - np.log((1 + 2 * np.cosh(natural_param)) / 3)


def find_minimum(function, param_count, constraints=()):
    options = {"ftol": 1e-15, "maxiter": 500}
    start = np.zeros(param_count)
    return optimize.minimize(
        function, start, method="SLSQP", jac="3-point", constraints=constraints, options=options
    ).x


def fit_by_definition(endog, exog, selection, support):
    """Return the estimates, their covariance, sigma and theta's bound, from a general optimizer."""
    is_selected = selection[0] == 1
    z = selection[1]
    sign = 2.0 * is_selected - 1
    y = endog[is_selected]
    x = exog[is_selected]
    center = support[:, 1]
    half_width = np.diff(support)[:, 0]
    weights = np.r_[1, 1, 1, 2, np.ones(z.shape[1])]
    g = find_minimum(
        lambda g: compute_divergence(g / half_width[4:]).sum() - special.log_ndtr(sign * (z @ g)).sum(),
        z.shape[1],
    )
    index = sign * (z @ g)
    curvature = compute_mills(index) * (compute_mills(index) + index)
    delta = curvature[is_selected]
    w = np.column_stack([x, compute_mills(index)[is_selected]])
    s2, s2_without_mills = (
        np.linalg.lstsq(columns, y)[1].item() / (len(y) - columns.shape[1]) for columns in (w, x)
    )
    bound = np.sqrt(max(s2_without_mills, s2) / (1 - delta.mean()))

    def compute_objective(offsets):
        penalty = weights[:4] @ compute_divergence(offsets / half_width[:4])
        return penalty + np.sum((y - w @ (center[:4] + offsets)) ** 2) / s2 / 2

    outcome_params = center[:4] + find_minimum(compute_objective, 4)
    theta = outcome_params[3]
    params = np.r_[outcome_params, g]
    variance = np.sum((y - w @ outcome_params) ** 2) / (len(y) - 4) + theta**2 * delta.mean()

    probit_hessian = (z.T * curvature) @ z
    hessian = linalg.block_diag(w.T @ w / s2, probit_hessian)
    gradient = weights * compute_natural_param((params - center) / half_width) / half_width
    is_informative = np.arange(len(params)) >= 3
    # The secant precision is taken at least one standard error inside the bounds.
    max_distance = np.maximum(half_width - np.sqrt(np.diagonal(np.linalg.inv(hessian))), 1e-6 * half_width)
    distance = np.minimum(np.abs(params - center), max_distance)
    precision = np.diag(
        is_informative * weights * compute_natural_param(distance / half_width) / half_width / distance
    )
    jacobian = hessian + precision
    jacobian[:4, 4:] = -theta * (w.T * delta) @ z[is_selected] / s2
    meat = linalg.block_diag((w.T * (variance - min(theta**2, variance) * delta)) @ w / s2**2, probit_hessian)
    prior_variance = 2 / 3 * half_width**2
    meat += precision**2 * prior_variance + np.outer(gradient * ~is_informative, gradient * ~is_informative)
    margin = probit_hessian @ np.linalg.solve(jacobian[4:, 4:], precision[4:, 4:])
    meat[4:, 4:] += 3 * margin * prior_variance[4:] @ margin.T
    return params, np.linalg.solve(jacobian, np.linalg.solve(jacobian, meat).T), np.sqrt(variance), bound


@pytest.mark.parametrize(("n", "excluded"), [(40, True), (60, False), (300, True)])
def test_estimator_matches_its_definition(n, excluded):
    data = to_arrays(simulate_frame(n, n).add([0, 0, 3, -2, 1]), excluded)
    fit = SampleSelectionGME(*data, selection_support=6, error_support=1e3).fit()
    params, covariance, sigma, bound = fit_by_definition(*data, fit.support.to_numpy())
    assert_allclose(fit.params, params, atol=2e-5)
    assert_allclose(fit.cov_params(), covariance, atol=2e-5, rtol=1e-4)
    assert_allclose(
        [fit.sigma, fit.rho, fit.support.loc["mills", 2]], [sigma, params[3] / sigma, bound], atol=1e-5
    )
    assert_allclose((fit.support * fit.posterior).sum(axis=1), fit.params, atol=1e-9)
    assert_allclose(fit.error_posterior @ fit.error_support, fit.resid, atol=1e-8)


def test_mroz_agrees_with_heckmans_two_step(mroz):
    selection = "inlf ~ nwifeinc + educ + exper + expersq + age + kidslt6 + kidsge6"
    fit = build_model(mroz, "lwage ~ educ + exper + expersq", selection).fit()
    params, errors = np.array(list(MROZ.values())).T
    assert list(fit.params.index) == list(MROZ)
    assert (np.abs(fit.params - params) < 0.1 * errors).all()
    assert_allclose(fit.bse, errors, rtol=0.01)
    assert abs(fit.sigma - 0.663629) < 0.005 and fit.rho == fit.params["mills"] / fit.sigma
    assert list(fit.outcome_params.index) == list(fit.outcome_bse.index) == list(MROZ)[:4]
    assert fit.selection_params["age"] == fit.params["select_age"]
    assert fit.selection_bse["age"] == fit.bse["select_age"]


def test_wide_supports_give_heckmans_estimates_and_covariance():
    data = to_arrays(simulate_frame(2, 400, 0.7))
    wide = {"support": dict.fromkeys(("const", "x1", "x2", "mills"), 10000.0), "selection_support": 1e4}
    fit = SampleSelectionGME(*data, error_support=1e4, **wide).fit()
    params, covariance, sigma = fit_two_step(*data)
    assert_allclose(fit.params, params, atol=1e-6)
    assert_allclose(fit.sigma, sigma, rtol=0.01)  # Heckman's has no correction for degrees of freedom
    assert_allclose(fit.cov_params(), covariance, rtol=0.025, atol=1e-6)
    difference = np.array([0, 1, 0, 0, 0, -1, 0, 0])
    assert_allclose(
        fit.t_test("x1 = select_x1").sd.item(), np.sqrt(difference @ covariance @ difference), rtol=0.01
    )


@pytest.mark.parametrize("rho", [-0.8, 0.8])
def test_no_bias_in_a_large_sample(rho):
    data = to_arrays(simulate_frame(3, 100_000, rho))
    fit = SampleSelectionGME(*data).fit()
    assert (np.abs(fit.params - fit_two_step(*data)[0]) < 0.15 * fit.bse).all()
    assert (np.abs(fit.params[:4] - np.r_[BETA, rho]) < 3 * fit.bse[:4]).all()
    assert_allclose([fit.rho, fit.sigma], [rho, 1.0], atol=0.03)


def test_automatic_selection_supports_cover_collinear_powers():
    rng = np.random.default_rng(4)
    data = simulate_frame(rng, 5000).assign(year=rng.integers(1990, 2020, 5000))
    data["d"] = data["z"] + 0.8 - ((data["year"] - 2005) / 10) ** 2 + rng.normal(size=5000) > 0
    fit = build_model(
        data.assign(y=data["x1"] + rng.normal(size=5000)), selection="d ~ z + year + I(year**2)"
    ).fit()
    centred = np.column_stack([np.ones(5000), data["z"], data["year"] - 2005, (data["year"] - 2005) ** 2])
    probit = Probit(data["d"].to_numpy(), centred).fit(disp=False)
    assert abs(fit.selection_params["I(year ** 2)"] - probit.params[3]) < 0.1 * probit.bse[3]


def test_mills_ratio_is_accurate_in_the_far_tail():
    index = np.array([-1e4, -300, -40, -12.01, -11.99, -3, 0, 5, 40.0])
    logs = np.empty(9)
    ratio, excess = compute_mills_ratio(index, logs)
    assert_allclose(ratio, np.sqrt(2 / np.pi) / special.erfcx(-index / np.sqrt(2)), rtol=1e-12)
    assert_allclose(logs, special.log_ndtr(index), rtol=1e-12, atol=1e-15)
    assert_allclose(excess[:2], -1 / index[:2] + 2 / index[:2] ** 3, rtol=1e-8)


@pytest.mark.parametrize("n", [20, 3000])
def test_perfect_separation_is_finite_and_flagged(n):
    data = simulate_frame(5, n)
    data = data.assign(d=data["z"] > 0, y=data["x1"] + np.random.default_rng(0).normal(size=n))
    with pytest.warns(BoundWarning, match="separate"):
        fit = build_model(data).fit()
    assert 2 < fit.params["select_z"] < 2 * np.sqrt(n)
    assert (fit.bse > 0.01).all() and np.isfinite(fit.bse).all()
    assert "perfectly" in str(fit.summary())


def test_one_shared_error_puts_rho_at_its_bound():
    with pytest.warns(BoundWarning, match="rho is"):
        fit = build_model(simulate_frame(6, 3000, rho=1.0)).fit()
    assert fit.rho_at_bound and fit.rho <= 1 and "next to its bound" in str(fit.summary())
    assert (np.abs(fit.outcome_params - BETA) < 3 * fit.outcome_bse).all()


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
def test_every_tiny_sample_converges_and_the_test_of_selection_has_its_size():
    rng = np.random.default_rng(7)
    rejected = []
    for n in [*range(2, 22)] * 3:
        data = simulate_frame(rng, n, 0.9)
        if data["d"].nunique() == 2:
            fit = SampleSelectionGME(*to_arrays(data)).fit()
            assert np.isfinite(fit.params).all() and (fit.bse > 0).all()
    for _ in range(300):
        rejected.append(
            SampleSelectionGME(*to_arrays(simulate_frame(rng, 60, 0.0))).fit().selection_test().pvalue < 0.1
        )
    assert 0.06 < np.mean(rejected) < 0.14


def test_given_supports_priors_and_restrictions_are_on_the_printed_coefficients(frame):
    _, _, (indicator, z) = data = to_arrays(frame.add([0, 0, 2, 0, 1]))
    fit = SampleSelectionGME(
        *data,
        selection_support={"const": (-4, 4), "x1": (-4, 4), "x2": (-4, 4), "x3": (-4, 4)},
        constraints=["select_x1 + select_x3 = 1.5", "select_x2 >= 0", "x1 <= 0.7", "mills >= -5"],
        support={"x2": (-1, 0)},
        prior={"x2": [0, 1, 3]},
    ).fit()
    constraints = [
        {"type": "eq", "fun": lambda g: g[1] + g[3] - 1.5},
        {"type": "ineq", "fun": lambda g: g[2]},
    ]
    g = find_minimum(
        lambda g: compute_divergence(g / 4).sum() - special.log_ndtr((2 * indicator - 1) * (z @ g)).sum(),
        4,
        constraints,
    )
    assert_allclose(fit.selection_params, g, atol=1e-5)
    assert fit.params["x1"] == 0.7 and fit.bse["x1"] > 0.1 and fit.bse["select_x2"] > 0.1
    assert -0.5 < fit.params["x2"] < 0 and fit.posterior.loc["x2", 0] == 0
    assert fit.binding.tolist() == [True, True, True, False]
    assert "slack" in str(fit.summary())


def test_restrictions_beyond_automatic_supports_widen_them(frame):
    fit = build_model(frame, constraints=["x1 = 50", "mills = 300", "select_z = 20", "Intercept = 100"]).fit()
    assert_allclose(fit.params[["x1", "mills", "select_z", "Intercept"]], [50, 300, 20, 100], rtol=1e-8)


@pytest.mark.parametrize("relation", ["=", ">=", "<="])
def test_a_restriction_across_equations_minimises_both_steps_at_the_fits_own_mills_ratio(frame, relation):
    endog, exog, (indicator, z) = data = to_arrays(frame)
    options = {
        "support": dict.fromkeys(("const", "x1", "x2", "mills"), 3),
        "selection_support": 3,
        "error_support": 1e3,
    }
    fit = SampleSelectionGME(*data, constraints=f"x1 {relation} select_x3 + 0.2", **options).fit()
    unrestricted_fit = SampleSelectionGME(*data, **options).fit()
    if relation == "<=":
        assert_allclose([fit.params, fit.bse], [unrestricted_fit.params, unrestricted_fit.bse], atol=1e-6)
        assert not fit.binding.any()
        return
    y = endog[indicator == 1]
    is_selected = indicator == 1
    w, unrestricted = (
        np.column_stack([exog, compute_mills(z @ each.selection_params)])[is_selected]
        for each in (fit, unrestricted_fit)
    )
    noise = np.linalg.lstsq(unrestricted, y)[1].item() / (len(y) - 4)

    def compute_objective(c):
        priors = np.r_[1, 1, 1, 2, np.ones(4)] @ compute_divergence(c / 3)
        return (
            priors
            + np.sum((y - w @ c[:4]) ** 2) / noise / 2
            - special.log_ndtr((2 * indicator - 1) * (z @ c[4:])).sum()
        )

    assert_allclose(
        fit.params,
        find_minimum(compute_objective, 8, {"type": "eq", "fun": lambda c: c[1] - c[7] - 0.2}),
        atol=2e-5,
    )
    assert fit.binding.all() and abs(fit.params["x1"] - fit.params["select_x3"] - 0.2) < 1e-9
    assert (fit.t_test("x1 = select_x3").sd.item() == 0) == (relation == "=")


def test_errors_under_a_restriction_across_equations_are_those_of_the_bootstrap():
    model_instance = build_model(simulate_frame(1, 600, 0.8), constraints="x1 = select_z")
    fit = model_instance.fit(cov_type="bootstrap", cov_kwds={"reps": 200, "rng": 0})
    assert_allclose(fit.draws["x1"], fit.draws["select_z"], rtol=1e-8)
    assert_allclose(fit.sampling_bse, model_instance.fit().bse, rtol=0.17)


def test_a_restriction_across_equations_widens_automatic_supports(frame, estimator):
    fit = build_model(frame, estimator=estimator, constraints="x1 + select_x1 = 60").fit()
    assert_allclose(fit.params["x1"] + fit.params["select_x1"], 60)


@pytest.mark.parametrize(("estimator", "errors"), [("control_function", None), ("latent", "automatic")])
def test_a_binary_outcome_is_not_biased_in_a_large_sample(estimator, errors):
    data = simulate_frame(0, 60_000).eval("b = (x1 > 0) * 1.0")
    data["y"] = 1.0 * (np.random.default_rng(1).random(len(data)) < 0.15 + 0.7 * data["b"])
    fit = build_model(data, "y ~ b", estimator=estimator, error_support=errors).fit()
    assert abs(fit.params["b"] - 0.7) < 2.5 * fit.bse["b"] < 0.015


def test_the_reference_level_does_not_matter(frame):
    data = frame.assign(g=frame.index % 6)
    first, other = (
        build_model(
            data, f"y ~ x1 + C(g, Treatment({level}))", f"d ~ x1 + z + C(g, Treatment({level}))"
        ).fit()
        for level in (0, 4)
    )
    assert_allclose(first.predict(which="selected"), other.predict(which="selected"), atol=1e-4)
    assert_allclose(first.bse[["x1", "mills", "select_z"]], other.bse[["x1", "mills", "select_z"]], rtol=1e-4)


def test_prior_means_reach_both_equations(frame, estimator):
    named = build_model(frame, estimator=estimator, prior_mean={"x1": 3, "select_z": -1}).fit()
    separate = build_model(
        frame, estimator=estimator, prior_mean={"x1": 3}, selection_prior_mean={"z": -1}
    ).fit()
    assert_allclose(
        (named.prior * named.support).sum(axis=1)[["x1", "x2", "select_z"]], [3, 0, -1], atol=1e-9
    )
    assert_allclose(named.params, separate.params)
    assert named.params["x1"] > build_model(frame, estimator=estimator).fit().params["x1"]


def test_the_solvers_agree(frame):
    options = {"constraints": "x1 + x2 = 0.4", "support": {"x2": (-2, 1)}}
    dual, primal = (build_model(frame, **options).fit(method) for method in ("dual", "cvxpy"))
    assert_allclose(primal.params, dual.params, atol=1e-6)
    assert_allclose(primal.bse, dual.bse, rtol=1e-5)
    assert primal.method == "cvxpy"


def test_convex_constraint_applies_to_reported_coefficients(frame):
    linear = build_model(frame.add([0, 0, 2, 0, 0]), constraints=["Intercept >= -0.5", "mills <= 0.1"]).fit()
    convex = build_model(frame.add([0, 0, 2, 0, 0]), constraints=lambda b: [b[0] >= -0.5, b[3] <= 0.1])
    assert linear.binding.any()
    assert_allclose(convex.fit().params, linear.params, atol=1e-5)
    assert convex.fit(cov_type="bootstrap", cov_kwds={"reps": 3, "rng": 0}).draws["mills"].max() < 0.1 + 1e-6


def test_supports_passed_back_give_nearly_the_same_fit(frame, estimator):
    fit = build_model(frame, estimator=estimator).fit()
    again = build_model(
        frame, estimator=estimator, support=fit.support, error_support=fit.error_support
    ).fit()
    assert_allclose(again.support, fit.support)
    assert (np.abs(again.params - fit.params) <= (1e-7 if estimator == "latent" else 0.01) * fit.bse).all()


def test_a_support_that_is_too_narrow_is_marked(frame):
    with pytest.warns(BoundWarning, match="'x1', .*'select_z'"):
        fit = build_model(
            frame.assign(y=frame["y"] + 9 * frame["x1"]), support={"x1": 1}, selection_support={"z": 0.2}
        ).fit()
    assert fit.at_bound[["x1", "select_z"]].all() and "at a bound" in str(fit.summary())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"error_support": 0.1}, InfeasibleError, "Rows in conflict"),
        ({"constraints": ["select_z >= 1", "select_z <= 0"]}, InfeasibleError, "select_z >= 1"),
        ({"constraints": ["x1 >= 1", "x1 <= 0"]}, InfeasibleError, "x1 >= 1"),
        ({"constraints": "select_z = 3", "selection_support": {"z": 1}}, InfeasibleError, "select_z = 3"),
        (
            {"constraints": "x1 = select_x1 + 9", "support": 3, "selection_support": 5},
            InfeasibleError,
            r"select_x1 \+ 9",
        ),
        ({"noise_weight": 0.5}, TypeError, r"sensitivity\(noise_weight"),
        ({"prior_mean": {"select_z": 9}, "selection_support": 2}, GMEError, "strictly inside"),
        ({"weights": -np.ones(120)}, GMEError, "none negative"),
        ({"support": {"x11": 1}}, GMEError, "Did you mean 'x1'"),
        ({"selection_support": {"zz": 1}}, GMEError, "Did you mean 'z'"),
        ({"support": {"select_z": 1}, "selection_support": 3}, GMEError, "Use one of them"),
        ({"selection_support": "empirical_bayes"}, GMEError, "Unknown selection_support rule"),
        ({"suport": 1}, TypeError, "Did you mean 'support'"),
        ({"error_support": "rnge"}, GMEError, "Did you mean 'range'"),
    ],
)
def test_invalid_options_raise(frame, estimator, options, error, message):
    with pytest.raises(error, match=message):
        build_model(frame, estimator=estimator, **options).fit()


@pytest.mark.parametrize("constraints", [None, "x1 <= 0.8", "x1 = select_z"])
def test_regularization_as_support_reproduces_the_fit(frame, estimator, constraints):
    data = frame.assign(w=1 + frame.index % 3)
    expected = build_model(data, estimator=estimator, constraints=constraints, weights="w").fit()
    actual = build_model(data, support=expected.regularization, weights="w").fit()
    assert actual.model.estimator == estimator
    assert_allclose([actual.params, actual.bse], [expected.params, expected.bse], rtol=1e-6, atol=1e-7)
    with pytest.raises(GMEError, match="Omit selection_support"):
        build_model(data, support=expected.regularization, selection_support=3)
