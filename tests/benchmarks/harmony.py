"""The harmony agent's speed beside NUTS, emcee, dual_annealing and IterativeImputer.

python -m tests.benchmarks.harmony [draws] [modes] [learning] [imputing] [neighbors] [economy] [first]

Times are CPU seconds, without compiling. The peers' warm-up is not counted; the agent's is.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
import pandas as pd
from scipy.optimize import dual_annealing
from threadpoolctl import threadpool_limits

from gmeest import HarmonyAgent
from tests.benchmarks.harmony_coverage import draw_normal_rows
from tests.benchmarks.harmony_real import build_iterative_imputer, load_frame
from tests.harmony.quadrature import build_corner_problem, build_quadratic_beliefs

SIZES = (5, 20, 100)
CORRELATIONS = (0.2, 0.95)


def measure_time(function, repeats=1):
    """Return the median CPU time of ``function``, and its last result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return float(np.median(times)), result


def build_correlated_problem(variable_count, correlation):
    """b and q of an equicorrelated normal, cut off by the unit box 2.3 to 4.3 deviations from its mean."""
    q = np.linalg.inv(0.15**2 * (correlation + (1 - correlation) * np.eye(variable_count)))
    return q @ np.linspace(0.35, 0.65, variable_count), q


def estimate_min_ess(chains):
    """The least effective sample size over the variables of (chains, draws, variables), by Geyer's rule."""
    count, length, _ = chains.shape
    spectrum = np.abs(np.fft.rfft(chains - chains.mean(axis=(0, 1)), 2 * length, axis=1)) ** 2
    covariance = np.fft.irfft(spectrum.mean(axis=0), axis=0)[: length - length % 2]
    pairs = (covariance[::2] + covariance[1::2]) / covariance[0]
    return count * length / np.max(2 * np.sum(pairs * np.cumprod(pairs > 0, axis=0), axis=0) - 1)


def measure_nuts_rate(b, q, dense_mass):
    import jax
    import numpyro
    from numpyro import distributions
    from numpyro.infer import NUTS

    numpyro.enable_x64()

    def model():
        r = numpyro.sample("r", distributions.Uniform(0.0, 1.0).expand([b.size]))
        numpyro.factor("harmony", r @ b - 0.5 * r @ q @ r)

    kernel = NUTS(model, dense_mass=dense_mass)
    warmup = 2000
    state = kernel.init(jax.random.PRNGKey(0), warmup, model_args=(), model_kwargs={})

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, jax.nn.sigmoid(state.z["r"])

    run = jax.jit(lambda state: jax.lax.scan(step, state, length=warmup)).lower(state).compile()
    state, _ = jax.block_until_ready(run(state))
    seconds, (_, draws) = measure_time(lambda: jax.block_until_ready(run(state)))
    return estimate_min_ess(np.asarray(draws)[None]) / seconds


def measure_emcee_rate(b, q, start):
    import emcee

    def log_density(r):
        return np.where(((r >= 0) & (r <= 1)).all(axis=1), r @ b - 0.5 * np.sum(r @ q * r, axis=1), -np.inf)

    sampler = emcee.EnsembleSampler(len(start), b.size, log_density, vectorize=True)
    seconds, _ = measure_time(lambda: sampler.run_mcmc(start, 800, thin_by=10))
    return estimate_min_ess(sampler.get_chain().transpose(1, 0, 2)) / seconds


def benchmark_draws():
    """Effective draws a second. NUTS gets the better of two mass matrices; emcee starts in equilibrium."""
    rows = {}
    for variable_count in SIZES:
        for correlation in CORRELATIONS:
            b, q = build_correlated_problem(variable_count, correlation)
            beliefs = build_quadratic_beliefs(b, q)
            start = beliefs.sample(draws=max(32, 2 * variable_count + 2), thin=5, rng=0).to_numpy()
            seconds, draws = measure_time(lambda beliefs=beliefs: beliefs.sample(draws=20_000, rng=0), 5)
            row = {"agent": estimate_min_ess(draws.to_numpy().reshape(4, -1, variable_count)) / seconds}
            row |= {"NUTS": max(measure_nuts_rate(b, q, dense) for dense in (False, True))}
            row |= {"emcee": measure_emcee_rate(b, q, start)}
            rows[variable_count, correlation] = row | {"ratio": row["agent"] / max(list(row.values())[1:])}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["n", "correlation"]).round(0)


def time_mode_search(b, q, mode):
    beliefs = build_quadratic_beliefs(b, q)
    max_harmony = mode @ b - 0.5 * mode @ q @ mode
    box = [(0, 1)] * b.size
    beliefs.complete(rng=0)

    def compute_energy(r):
        return 0.5 * r @ q @ r - r @ b

    def run_dual_annealing(seed, stop):
        callback = (lambda r, value, context: value < 1e-4 - max_harmony) if stop else None
        return measure_time(lambda: dual_annealing(compute_energy, box, rng=seed, callback=callback).x)

    agent_runs = [measure_time(lambda seed=seed: beliefs.complete(rng=seed), 3) for seed in range(9)]
    early_stopping_runs = [run_dual_annealing(seed, stop=True) for seed in range(9)]
    agent_seconds, early_stopping_seconds = (
        np.median([seconds for seconds, _ in runs]) for runs in (agent_runs, early_stopping_runs)
    )
    default_seconds = run_dual_annealing(0, stop=False)[0]
    success_counts = [
        sum(compute_energy(np.asarray(r)) < 1e-4 - max_harmony for _, r in runs)
        for runs in (agent_runs, early_stopping_runs)
    ]
    return {
        "agent ms": 1e3 * agent_seconds,
        "peer ms": 1e3 * default_seconds,
        "ratio": default_seconds / agent_seconds,
        "early stop ms": 1e3 * early_stopping_seconds,
        "early stop ratio": early_stopping_seconds / agent_seconds,
        "found": "{} and {} of 9".format(*success_counts),
    }


def benchmark_modes():
    """Time to the global mode, beside dual_annealing with its defaults and stopped at the known optimum."""
    rows = {}
    for variable_count in SIZES:
        for correlation in CORRELATIONS:
            b, q = build_correlated_problem(variable_count, correlation)
            rows[variable_count, f"correlation {correlation}"] = time_mode_search(b, q, np.linalg.solve(q, b))
        rows[variable_count, "many peaks"] = time_mode_search(*build_corner_problem(variable_count))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["n", "density"]).round(2)


def benchmark_fitting():
    """Seconds to learn from 2,000 rows."""
    rng = np.random.default_rng(0)
    rows = {}
    for variable_count in SIZES:
        for correlation in CORRELATIONS:
            data = draw_normal_rows(2000, variable_count, correlation, rng)
            mixed = np.exp(data).mask(
                np.tile(np.arange(variable_count) % 4 == 0, (2000, 1)), 1.0 * (data > 0.5)
            )
            cases = {
                "default": (data, False),
                "exact": (data, True),
                "skewed, dummies": (mixed, False),
                "10% missing": (data.mask(rng.random(data.shape) < 0.1), False),
            }
            rows[variable_count, correlation] = {
                name: measure_time(
                    lambda frame=frame, exact=exact: HarmonyAgent(frame).fit(exact=exact, rng=0)
                )[0]
                for name, (frame, exact) in cases.items()
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["n", "correlation"]).round(2)


def benchmark_imputation():
    """Seconds to learn from 20,000 rows with 20% of the cells missing, and to fill those cells."""
    rng = np.random.default_rng(0)
    rows = {}
    frames = {
        f"normal, {variable_count}": draw_normal_rows(20_000, variable_count, 0.6, rng)
        for variable_count in (5, 20)
    }
    frames["lognormal, 10"] = np.exp(draw_normal_rows(20_000, 10, 0.6, rng))
    frames |= {
        name: load_frame(name).sample(20_000, replace=True, random_state=0)
        for name in ("401ksubs", "gpa2", "mroz")
    }
    for name, data in frames.items():
        known = data.mask(rng.random(data.shape) < 0.2)
        fit, beliefs = measure_time(lambda known=known: HarmonyAgent(known).fit(rng=0), 3)
        expect, agent_result = measure_time(partial(beliefs.expect, known, rng=0, progress=False), 3)
        impute, _ = measure_time(partial(beliefs.impute, known, 5, rng=0, progress=False))
        peer, peer_result = measure_time(partial(build_iterative_imputer().fit_transform, known), 3)
        errors = [np.linalg.norm((filled - data) / data.std()) for filled in (agent_result, peer_result)]
        rows[name] = {"fit": fit, "expect": expect, "one imputation": impute / 5, "peer": peer}
        rows[name] |= {"ratio": (fit + expect) / peer, "error ratio": errors[0] / errors[1]}
    return pd.DataFrame.from_dict(rows, orient="index").round(2)


def benchmark_neighbors():
    """Seconds to fit 500 rows on a lattice, and microseconds for one sweep of the heat bath."""
    rng = np.random.default_rng(0)
    rows = {}
    for height, width in ((20, 25), (25, 40), (40, 50)):
        noise = rng.normal(size=(500, height + 1, width + 1))
        data = (noise[:, 1:, 1:] + 0.5 * (noise[:, :-1, 1:] + noise[:, 1:, :-1])).reshape(500, -1)
        cells = np.arange(height * width).reshape(height, width)
        pairs = [
            *zip(cells[1:].flat, cells[:-1].flat, strict=True),
            *zip(cells[:, 1:].flat, cells[:, :-1].flat, strict=True),
        ]
        agent = HarmonyAgent(pd.DataFrame(data), neighbors=pairs)
        fit_seconds, beliefs = measure_time(partial(agent.fit, rng=0))
        sample = partial(beliefs.sample, draws=2000, rng=0, progress=False)
        sample(thin=1)  # loads the kernel
        # The difference leaves out the cost of storing and summarising the draws.
        extra_seconds = measure_time(partial(sample, thin=5))[0] - measure_time(partial(sample, thin=1))[0]
        rows[cells.size] = {
            "pairs": len(pairs),
            "fit": fit_seconds,
            "sweep": 1e6 * extra_seconds / (4 * 2200),
        }
    return pd.DataFrame.from_dict(rows, orient="index").round(1)


COBWEB = """
import time, numpy as np, gmeest
rng = np.random.default_rng(0)
farmer = gmeest.HarmonyAgent({"w": rng.normal(0, 1, 8), "price": rng.normal(6, 1, 8)}).fit(rng=0)
for periods, every in ((10, 1), (200, 1), (200, 5), (200, 10)):
    start = time.process_time()
    gmeest.simulate_agents(
        {"forecast": (farmer, "price")},
        periods,
        signals=lambda last, rng: {"w": rng.normal()},
        outcomes=lambda row, rng: {"price": 5 - 0.5 * row["forecast"] + row["w"] + rng.normal(0, 0.3)},
        update_every=every,
        rng=0,
        progress=False,
    )
    print(1e3 * (time.process_time() - start) / periods)
"""


def benchmark_economy():
    """Milliseconds a period of the cobweb. GMEEST_BASELINE may name another checkout, to time beside it."""
    columns = {}
    for name, directory in {"now": os.getcwd(), "baseline": os.environ.get("GMEEST_BASELINE")}.items():
        if directory:
            environment = os.environ | {"PYTHONPATH": directory}
            printed = subprocess.check_output([sys.executable, "-c", COBWEB], cwd=directory, env=environment)
            columns[name] = np.array(printed.split()[1:], dtype=float)
    table = pd.DataFrame(columns, pd.Index([1, 5, 10], name="update_every"))
    return table.assign(ratio=table.get("baseline", np.nan) / table["now"]).round(2)


def benchmark_first_run():
    """Seconds for a whole script that fits, expects and completes, with an empty and then a full cache."""
    rows = {}
    for gains in ('"pairwise"', '"tent"', 'Atoms([{"infl": 4}], 0.9)', "lambda x: (x[0], x[0] * x[1])"):
        script = (
            "import time; from gmeest import Atoms, HarmonyAgent, datasets; "
            f'beliefs = HarmonyAgent(datasets.load("macrodata")[["infl", "unemp"]], {gains}).fit(rng=0); '
            "beliefs.expect(); beliefs.complete(); print(time.process_time())"
        )
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            rows[gains] = {
                run: float(subprocess.check_output([sys.executable, "-c", script], env=environment))
                for run in ("first", "later")
            }
    return pd.DataFrame.from_dict(rows, orient="index").round(1)


TABLES = {
    "draws": benchmark_draws,
    "modes": benchmark_modes,
    "learning": benchmark_fitting,
    "imputing": benchmark_imputation,
    "neighbors": benchmark_neighbors,
    "economy": benchmark_economy,
    "first": benchmark_first_run,
}


def main(names=tuple(TABLES)) -> None:
    HarmonyAgent(np.eye(3) + np.arange(3)[:, None]).fit(rng=0)  # loads the kernel
    with threadpool_limits(1):
        for name in names:
            print(f"{TABLES[name].__doc__}\n{TABLES[name]().to_string()}\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or tuple(TABLES))
