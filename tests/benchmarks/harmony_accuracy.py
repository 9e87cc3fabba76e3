"""The harmony agent against quadrature and known answers.

python -m tests.benchmarks.harmony_accuracy
"""

import numpy as np
import pandas as pd
from scipy.optimize import brentq

from gmeest import HarmonyAgent, datasets, simulate_agents
from tests.harmony import quadrature


def compare_with_quadrature() -> pd.DataFrame:
    """The worst case for each kind, in two and three dimensions, with nothing or one variable known."""
    rows = {}
    for kind in quadrature.KINDS:
        errors = []
        scores = []
        successes = []
        for variable_count, known_value in ((2, None), (2, 0.3), (3, None), (3, 0.3)):
            case = quadrature.build_reference_density(kind, variable_count)
            known = {} if known_value is None else {"a": known_value}
            mean, std = quadrature.integrate_moments(case, known_value)
            max_harmony = quadrature.find_max_harmony(case, known_value)
            for seed in range(25):
                table = case.beliefs.diagnose(known, rng=seed).iloc[len(known) :]
                errors += list((table["mean"] - mean[len(known) :]) / std[len(known) :])
                scores += list((table["mean"] - mean[len(known) :]) / table["mcse"])
                peak = (case.beliefs.complete(known, rng=seed).to_numpy() - case.low) / case.width
                successes.append(case.harmony(peak) > max_harmony - 1e-6)
        rows[kind] = {
            "rms error (sd)": np.sqrt(np.mean(np.square(errors))),
            "rms error / mcse": np.sqrt(np.mean(np.square(scores))),
            "global modes": f"{sum(successes)}/{len(successes)}",
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def compare_with_closed_forms() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 1000)
    curved = HarmonyAgent({"x": x, "y": x**2 + rng.normal(0, 0.05, x.size)}, "tent").fit(rng=0)
    queries = pd.DataFrame({"x": np.linspace(-0.95, 0.95, 39)})
    max_error = (curved.expect(queries, rng=0)["y"] - queries["x"] ** 2).abs().max()
    vendor = HarmonyAgent.from_moments({"demand": 0.3}, bounds=(0, 1)).fit(rng=0)
    order = vendor.decide(lambda q, draws: 4 * np.minimum(q, draws["demand"]) - q, (0, 1), rng=0)
    slope = brentq(lambda b: 1 / -np.expm1(-b) - 1 / b - 0.3, -50, -0.1)
    farmer = HarmonyAgent({"price": rng.normal(8, 1, 5)}).fit(rng=0)
    history = simulate_agents(
        {"forecast": (farmer, "price")},
        1000,
        outcomes=lambda row, rng: {"price": 5 - 0.5 * row["forecast"] + rng.normal(0, 0.5)},
        update_every=10,
        rng=0,
        progress=False,
    )
    macro = datasets.load("macrodata")[["infl", "unemp", "tbilrate"]]
    peaks = [HarmonyAgent(macro).fit(rng=seed).complete({"unemp": 8.0}) for seed in range(30)]
    clusters = rng.normal(0, 0.1, (400, 2)) + np.repeat([1, -1], [120, 280])[:, None]
    shares = [
        HarmonyAgent(clusters, "tent").fit(rng=seed).expect(f=lambda draws: draws["x1"] > 0, rng=seed)
        for seed in range(10)
    ]
    rows = {
        "a completion's spread over 30 fits (sd)": ((pd.DataFrame(peaks).std() / macro.std()).max(), 0.0),
        "rms error of a separate cluster's share": (np.sqrt(np.mean((np.array(shares) - 0.3) ** 2)), 0.0),
        "tents, worst error of E[y | x] for y = x^2": (max_error, 0.0),
        "newsvendor's order": (order, np.log1p(0.75 * np.expm1(slope)) / slope),
        "cobweb forecast after 1,000 periods": (history["forecast"].iloc[-1], 5 / 1.5),
    }
    return pd.DataFrame.from_dict(rows, orient="index", columns=["actual", "expected"])


def main() -> None:
    print(compare_with_quadrature().round(4).to_string(), end="\n\n")
    print(compare_with_closed_forms().round(4).to_string())


if __name__ == "__main__":
    main()
