"""Draws, expectations and modes, against quadrature and enumeration."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import lsq_linear

from gmeest import Atoms, GMEWarning, HarmonyAgent
from tests.harmony import quadrature


def assert_distributed(draws, harmony):
    """A Kolmogorov-Smirnov test on [0, 1], on a grid that follows the draws into any tail."""
    grid = np.unique(np.concatenate([np.linspace(0, 1, 200_001), draws]))
    mass = cumulative_trapezoid(np.exp(harmony(grid) - harmony(grid).max()), grid, initial=0)
    assert stats.kstest(draws, lambda x: np.interp(x, grid, mass / mass[-1])).pvalue > 1e-3


@pytest.mark.parametrize(
    ("a", "b"),
    [
        pytest.param(0, 0, id="flat"),
        pytest.param(0, -3000, id="steep exponential"),
        pytest.param(-0.7, 2, id="mildly concave"),
        pytest.param(-1.5, 1, id="wide normal"),
        pytest.param(-200, 150, id="narrow normal"),
        pytest.param(-50, -5, id="near tail"),
        pytest.param(-50, -400, id="far left tail"),
        pytest.param(-5000, 14_000, id="far right tail"),
        pytest.param(0.8, -0.5, id="mildly convex"),
        pytest.param(12, -11, id="convex with a vertex"),
        pytest.param(900, -901, id="two spikes"),
        pytest.param(30, 10, id="convex and rising"),
    ],
)
def test_quadratic_draw_is_exact(a, b):
    draws = HarmonyAgent.from_weights([b, a], {"x": (0, 1)}).sample(draws=20_000, rng=0)["x"].to_numpy()
    assert_distributed(draws, lambda x: a * x**2 + b * x)
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("heights", [(0, 0, 0, 0, 0), (1, -2, 3, 0, 2), (0, -300, -600, 0, -900)])
def test_tent_draw_is_exact(heights):
    agent = HarmonyAgent({"x": np.tile([0.2, 0.5, 0.6], 10)}, "tent", (0, 1))
    draws = agent.with_weights(heights).sample(draws=20_000, rng=0)["x"].to_numpy()
    assert_distributed(draws, lambda x: np.interp(x, [0, 0.2, 0.5, 0.6, 1], heights))


@pytest.mark.parametrize("known_value", [None, 0.3])
@pytest.mark.parametrize("variable_count", [2, 3])
@pytest.mark.parametrize("kind", quadrature.KINDS)
def test_expectation_and_mode_match_quadrature(kind, variable_count, known_value):
    case = quadrature.build_reference_density(kind, variable_count)
    known = {} if known_value is None else {"a": known_value}
    mean, std = quadrature.integrate_moments(case, known_value)
    table = case.beliefs.diagnose(known, rng=0)
    assert (np.abs(table["mean"] - mean) <= 4 * table["mcse"] + 1e-9).all()
    assert (table["mcse"] <= 0.03 * std).all()
    np.testing.assert_allclose(table["std"], std, rtol=0.04, atol=1e-9)
    peak = case.beliefs.complete(known, rng=0)
    harmony_at_peak = case.harmony((peak.to_numpy() - case.low) / case.width)
    assert harmony_at_peak >= quadrature.find_max_harmony(case, known_value) - 1e-6
    assert case.beliefs.harmony(peak) == pytest.approx(harmony_at_peak)


@pytest.mark.parametrize("kind", ["pairwise", "atoms"])
def test_random_scan_has_the_same_distribution(kind):
    case = quadrature.build_reference_density(kind, 3)
    table = case.beliefs.diagnose(rng=0, scan="random")
    assert (np.abs(table["mean"] - quadrature.integrate_moments(case)[0]) < 4 * table["mcse"]).all()


def test_dummies_and_levels_match_enumeration():
    data = pd.DataFrame({"x": np.linspace(0, 1, 12), "d": [0, 1] * 6, "g": list("abc") * 4})
    agent = HarmonyAgent(data, bounds={"x": (0, 1)})
    weights = {"x": 9, "x^2": -12, "x:d": 5, "d": -2, "x:g[b]": 3, "d:g[c]": 1.5, "g[a]": 0.5}
    x, d, g = np.array(list(itertools.product(np.arange(0.001, 1, 0.002), [0, 1], [0, 1, 2]))).T
    harmony = 9 * x - 12 * x**2 + 5 * x * d - 2 * d + 3 * x * (g == 1) + 1.5 * d * (g == 2) + 0.5 * (g == 0)
    beliefs = agent.with_weights(weights)
    expected = quadrature.normalize_harmony(harmony) @ np.column_stack([x, d, g == 0, g == 1, g == 2])
    np.testing.assert_allclose(beliefs.expect(rng=0), expected, atol=0.012)
    best_index = harmony.argmax()
    assert beliefs.complete(rng=0).tolist() == [
        pytest.approx(x[best_index], abs=0.002),
        d[best_index],
        "abc"[int(g[best_index])],
    ]


def test_monte_carlo_error_is_calibrated():
    case = quadrature.build_reference_density("pairwise", 3)
    rows = pd.DataFrame({"a": np.full(300, 0.3)})
    table = case.beliefs.diagnose(rows, rng=0, scan="random", draws=2000).xs("b", level="variable")
    scores = (table["mean"] - quadrature.integrate_moments(case, 0.3)[0][1]) / table["mcse"]
    assert 0.85 < np.sqrt(np.mean(scores**2)) < 1.15


@pytest.fixture(scope="module")
def two_peaks():
    atoms = Atoms([{"a": 0.2, "b": 0.2}, {"a": 0.8, "b": 0.8}], kappa=0.97)
    return HarmonyAgent.from_weights([31, 30], {"a": (0, 1), "b": (0, 1)}, atoms)


def test_unmixed_chains_warn(two_peaks):
    with pytest.warns(GMEWarning, match="has not mixed.*R-hat"):
        assert two_peaks.diagnose(rng=0, thin=1, draws=2000)["rhat"].min() > 2


def test_separate_modes_have_correct_probabilities(two_peaks):
    # A paraboloid of height h over a disc holds mass in proportion to about exp(h) / h.
    probability = 1 / (1 + np.e * 30 / 31)
    assert two_peaks.expect(f=lambda draws: draws["a"] > 0.5, rng=0) == pytest.approx(probability, abs=0.025)


@pytest.mark.parametrize("variable_count", [5, 20, 60])
def test_annealing_finds_the_optimal_corner(variable_count):
    b, q, corner = quadrature.build_corner_problem(variable_count)
    np.testing.assert_array_equal(quadrature.build_quadratic_beliefs(b, q).complete(rng=0), corner)


def test_annealing_finds_a_narrow_mode_beside_a_wide_one():
    names = list("abcdef")
    wide_event = dict.fromkeys(names[:2], 0.2)
    narrow_event = dict.fromkeys(names, 0.9)
    beliefs = HarmonyAgent.from_weights(
        [3, 4], dict.fromkeys(names, (0, 1)), Atoms([wide_event, narrow_event], 0.99)
    )
    peak = beliefs.complete(rng=0)
    np.testing.assert_allclose(peak, 0.9, atol=1e-6)
    atoms = beliefs.activations(peak)
    assert atoms["active"].tolist() == [False, True]
    np.testing.assert_allclose(atoms[["match", "strength", "harmony"]], [[0.51, 300, 0], [1, 400, 4]])


def test_bounded_ascent_matches_bounded_least_squares():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(40, 30)) + 3 * rng.normal(size=(40, 1))
    center = rng.uniform(-0.5, 1.5, 30)
    peak = quadrature.build_quadratic_beliefs(factor.T @ factor @ center, factor.T @ factor).complete(rng=0)
    np.testing.assert_allclose(peak, lsq_linear(factor, factor @ center, (0, 1), "bvls").x, atol=1e-6)


@pytest.mark.parametrize("schedule", ["logarithmic", np.linspace(5, 0.1, 40), lambda t: 5 / t])
def test_other_schedules_reach_the_mode(schedule):
    case = quadrature.build_reference_density("convex", 3)
    assert case.beliefs.harmony(case.beliefs.complete(rng=0, schedule=schedule)) == pytest.approx(
        quadrature.find_max_harmony(case), abs=1e-6
    )


def test_logarithmic_schedule_is_the_papers():
    beliefs = HarmonyAgent.from_weights({"a": 2, "b": -3}, {"a": (0, 1), "b": (0, 1)})
    np.testing.assert_allclose(beliefs._density.build_logarithmic_schedule(3), 2 * 5 / np.log([2, 3, 4]))


def test_entropy_matches_quadrature():
    case = quadrature.build_reference_density("pairwise", 2)
    probabilities = quadrature.normalize_harmony(case.harmony(quadrature.build_grid(2)))
    assert case.beliefs.entropy == pytest.approx(
        -probabilities @ np.log(probabilities * probabilities.size), abs=0.03
    )
