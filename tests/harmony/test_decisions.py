"""Decisions and economies with known answers."""

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq

from gmeest import GMEError, HarmonyAgent, simulate_agents


@pytest.fixture(scope="module")
def vendor():
    return HarmonyAgent.from_moments({"demand": 0.3}, bounds=(0, 1)).fit(rng=0)


def compute_profit(order, draws):
    return 4 * np.minimum(order, draws["demand"]) - order


def test_newsvendor(vendor):
    slope = brentq(lambda b: 1 / -np.expm1(-b) - 1 / b - 0.3, -50, -0.1)
    quantile = np.log1p(0.75 * np.expm1(slope)) / slope
    assert vendor.decide(compute_profit, (0, 1), rng=0) == pytest.approx(quantile, abs=0.008)
    assert vendor.decide(compute_profit, [0, 0.2, 0.45, 0.7], rng=0) == 0.45
    assert vendor.decide(compute_profit, (0, 1), rule="completion", rng=0) == 0
    assert vendor.decide(compute_profit, (0, 1), rule="representative", rng=0) == pytest.approx(
        0.3, abs=0.005
    )


def test_representative_agent_averages_actions_not_beliefs():
    uniform = HarmonyAgent.from_weights({}, {"x": (0, 1)})
    action = uniform.decide(
        lambda a, draws: -((a - draws["x"] ** 2) ** 2), (0, 1), rule="representative", rng=0
    )
    assert action == pytest.approx(1 / 3, abs=0.006)
    shares = uniform.decide(
        lambda a, draws: draws["x"] if a == "buy" else 0 * draws["x"] + 0.8,
        ["buy", "wait"],
        rule="representative",
        rng=0,
    )
    assert shares.to_dict() == pytest.approx({"buy": 0.2, "wait": 0.8}, abs=0.01)


def test_squared_loss_chooses_the_expectation_in_each_row(beliefs):
    known = pd.DataFrame({"tbilrate": [2.0, 9.0]}, index=["low", "high"])
    actions = beliefs.decide(lambda a, draws: -((a - draws["infl"]) ** 2), (-5, 15), known, rng=0)
    pd.testing.assert_series_equal(
        actions, beliefs.expect(known, lambda draws: draws["infl"], rng=0), check_names=False, atol=1e-4
    )


@pytest.mark.parametrize("rule", ["expected", "completion", "representative"])
def test_vector_of_actions_matches_its_closed_form(rule):
    beliefs = HarmonyAgent.from_moments({"x": 2.0}, {"x": 0.04}).fit(rng=0)

    def compute_payoff(action, draws):
        price, quantity, stock = action
        return -((price - draws["x"]) ** 2) - (quantity / 30 - price) ** 2 + stock

    action = beliefs.decide(compute_payoff, [(0, 6), (40, 100), (0, 1)], rule=rule, rng=0)
    assert (np.abs(action - [2, 60, 1]) <= [0.03, 1, 0.005]).all()


def test_named_actions_give_a_row_for_each_situation(beliefs):
    known = pd.DataFrame({"tbilrate": [2.0, 9.0]}, index=["low", "high"])

    def compute_payoff(action, draws):
        return -((action["infl"] - draws["infl"]) ** 2) - (action["unemp"] - draws["unemp"]) ** 2

    actions = beliefs.decide(compute_payoff, {"infl": (-5, 15), "unemp": (0, 12)}, known, rng=0, draws=1000)
    expected = beliefs.expect(known, lambda draws: draws[["infl", "unemp"]], rng=0, draws=1000)
    pd.testing.assert_frame_equal(actions, expected, atol=1e-3)


def test_pairs_written_as_lists_are_choices(vendor):
    assert vendor.decide(lambda pair, draws: pair[0] * draws["demand"], [[0, 6], [40, 100]], rng=0) == [
        40,
        100,
    ]


def test_scalar_function_matches_vectorized_function(vendor):
    by_row = vendor.expect(f=lambda draw: max(draw["demand"], 0.5), draws=400, rng=0)
    assert by_row == vendor.expect(f=lambda draws: np.maximum(draws["demand"], 0.5), draws=400, rng=0)


def test_cobweb_forecast_tends_to_the_rational_one():
    start = np.random.default_rng(0).normal([0, 5], 1, (6, 2))
    farmer = HarmonyAgent(pd.DataFrame(start, columns=["w", "price"])).fit(rng=0, draws=5000)
    history = simulate_agents(
        {
            "forecast": (
                farmer,
                lambda beliefs, known, rng: beliefs.expect(known, rng=rng, draws=400)["price"],
            )
        },
        400,
        signals=lambda previous, rng: {"w": rng.normal()},
        outcomes=lambda row, rng: {"price": 5 - 0.5 * row["forecast"] + row["w"] + rng.normal(0, 0.3)},
        update_every=10,
        rng=0,
    )
    assert list(history) == ["w", "forecast", "price"]
    np.testing.assert_allclose(
        np.polyfit(history["w"][300:], history["forecast"][300:], 1), [1 / 1.5, 5 / 1.5], atol=0.07
    )


def test_duopolists_learn_the_cournot_quantity():
    def build_firm(rival):
        beliefs = HarmonyAgent.from_moments({rival: 5.0}, bounds=(0, 12)).fit(rng=0, draws=10_000)
        return beliefs, lambda beliefs, known, rng: (12 - beliefs.expect(rng=rng)[rival]) / 2

    history, final_beliefs = simulate_agents(
        {"q1": build_firm("q2"), "q2": build_firm("q1")}, 12, memory=0.5, return_beliefs=True, rng=0
    )
    np.testing.assert_allclose(history.iloc[[0, -1]], [[3.5, 3.5], [4, 4]], atol=0.06)
    assert final_beliefs["q1"].expect(rng=0)["q2"] == pytest.approx(4, abs=0.1)


@pytest.fixture(scope="module")
def price_beliefs():
    return HarmonyAgent({"price": [-1.0, 0.5, 1.0, -0.5]}).fit(rng=0)


def draw_price(row, rng):
    return {"price": rng.normal(2, 1)}


def test_memory_and_update_every_are_set_by_agent(price_beliefs):
    agents = dict.fromkeys(["all", "recent", "slow", "never"], (price_beliefs, "price"))
    history = simulate_agents(
        agents,
        7,
        outcomes=draw_price,
        memory={"recent": 0.5},
        update_every={"slow": 4, "never": None},
        rng=0,
    )
    prices = history["price"].to_numpy()[:6]
    discounts = 0.5 ** np.arange(6)[::-1]
    expected = [prices.sum() / 10, discounts @ prices / (discounts.sum() + 4 / 64), prices[:4].sum() / 8, 0]
    np.testing.assert_allclose(history.iloc[-1][list(agents)], expected, atol=2e-3)


def test_reps_are_independent_of_the_backend(price_beliefs):
    def run_simulation(**options):
        return simulate_agents(
            {"f": (price_beliefs, "price")}, 3, outcomes=draw_price, reps=3, rng=0, **options
        )

    history, final_beliefs = run_simulation(return_beliefs=True)
    assert history.index.names == ["rep", "period"] and history["price"].nunique() == 9
    assert [agents["f"].nobs for agents in final_beliefs] == [7] * 3
    with joblib.parallel_config(backend="threading"):
        pd.testing.assert_frame_equal(run_simulation(n_jobs=2), history)


def test_policy_receives_lagged_values():
    walk = np.cumsum(np.random.default_rng(0).normal(size=30))
    beliefs = HarmonyAgent({"price": walk}, lags=2).fit(rng=0)
    agents = {"seen": (beliefs, lambda beliefs, known, rng: (known["price.L1"], known["price.L2"]))}
    history, final_beliefs = simulate_agents(
        agents, 4, outcomes=draw_price, update_every=3, return_beliefs=True, rng=0
    )
    prices = [*walk[-2:], *history["price"]]
    assert history["seen"].tolist() == list(zip(prices[1:5], prices[:4], strict=True))
    assert final_beliefs["seen"].recent["price"].tolist() == prices[3:5]


def test_variable_that_is_never_revealed_raises():
    beliefs = HarmonyAgent({"price": [-1.0, 0.5, 1.0], "weather": [0.3, -1.0, 2.0]}).fit(rng=0)

    def run_simulation(name, periods):
        def outcomes(row, rng):
            return {"price": rng.normal()} | ({name: 0.1} if name == "wether" or rng.random() < 0.3 else {})

        return simulate_agents({"f": (beliefs, "price")}, periods, outcomes=outcomes, rng=0)

    assert run_simulation("weather", 12)["weather"].isna().any()
    with pytest.raises(GMEError, match=r"'weather', which is never revealed.*Is 'wether' meant"):
        run_simulation("wether", 10**6)
    with pytest.raises(GMEError, match="'weather', which is never revealed"):
        run_simulation("rain", 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.decide(compute_profit, (1, 0)), "low < high"),
        (lambda b: b.decide(compute_profit, [(0, 1), (3, 2)]), "write each pair as a list"),
        (lambda b: b.decide(compute_profit, []), "list of choices"),
        (lambda b: b.decide(compute_profit, [1], rule="expcted"), "Did you mean 'expected'"),
        (lambda b: b.decide(lambda a, draws: draws["demand"] * np.nan, [1]), "payoff of 1 is NaN"),
        (lambda b: simulate_agents({"q": b}, 2), r"\(beliefs, policy\)"),
        (lambda b: simulate_agents({"q": (b, "demnd")}, 2), "Did you mean 'demand'"),
        (lambda b: simulate_agents({"q": (b, "demand")}, 2), "nothing to learn from"),
        (lambda b: simulate_agents({"q": (b, "demand")}, 2, outcomes=lambda row, rng: {"q": 1}), "already"),
        (lambda b: simulate_agents({"q": (b, "demand")}, 2, outcomes=lambda row, rng: 1), "return a dict"),
        (lambda b: simulate_agents({"q": (b, "demand")}, 2, memory={"p": 0.5}), "agent in memory 'p'"),
        (lambda b: simulate_agents({"q": (b, "demand")}, 10**6, reps=10**6), "The limit is"),
        (lambda b: simulate_agents([b], 2), "must be a dict"),
        (lambda b: b.decide(3, [1]), "payoff must be a function"),
        (
            lambda b: b.decide(lambda a, draws: {"u": draws["demand"], "v": draws["demand"]}, [1]),
            "one number",
        ),
        (lambda b: b.expect(None, 0), "Pass a seed as rng="),
        (lambda b: b.expect(f=lambda draws: "high", draws=400), "must return numbers"),
        (lambda b: b.expect(f=lambda draws: draws["demand"] + np.inf), "no mean"),
    ],
)
def test_invalid_arguments_raise(vendor, call, message):
    with pytest.raises(GMEError, match=message):
        call(vendor)
