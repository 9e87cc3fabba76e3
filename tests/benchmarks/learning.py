"""Speed of chains and studies, beside statsmodels' OLS."""

from functools import partial

import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf

from gmeest import GME, LearningStudy, datasets, learn
from tests.benchmarks.regression import build_ols_task, simulate_arrays, simulate_frame
from tests.benchmarks.timing import best_times, heading, race, report


def main():
    heading("Learning")
    for n, k, target in [(30, 4, 2.5), (200_000, 15, None)]:
        pair = simulate_arrays(n, k, seed=1)
        first = GME(*simulate_arrays(n, k)).fit()
        race(
            f"update, {n:,} x {k}",
            lambda first=first, pair=pair: first.update(pair).bse,
            "OLS",
            build_ols_task(*pair),
            target,
        )
    gram_matrix = np.cov(simulate_arrays(2500, 2000)[1].T)
    for before in (200, 2500):
        first = GME(*simulate_arrays(before, 2000)).fit()
        pair = simulate_arrays(10, 2000, seed=1)
        seconds, eigenvalue_seconds = best_times(
            lambda first=first, pair=pair: first.update(pair).bse, partial(np.linalg.eigvalsh, gram_matrix)
        )
        case = f"update, 10 x 2,000 after {before:,} rows"
        report(case, seconds, "one second", seconds, 0.5)
        report(case, seconds, "2,000 eigenvalues", seconds / eigenvalue_seconds)
    for rows in (30, 10_000):
        formula, data = simulate_frame(20 * rows, 6)
        data["t"] = np.arange(len(data)) // rows
        race(
            f"learn, 20 samples of {rows:,}",
            lambda formula=formula, data=data: learn(formula, data, by="t").bse,
            "OLS on each sample",
            lambda formula=formula, data=data: [
                smf.ols(formula, part).fit().bse for _, part in data.groupby("t")
            ],
        )
    for size, samples in ((6000, 20), (6000, 200), (24_000, 20)):
        formula, data = simulate_frame(size, 5)
        for memory in (1, 0.7):
            chain = partial(learn, formula, data, np.arange(size) * samples // size, memory)
            case = f"jackknife, {samples} samples of {size // samples:,}, memory {memory}"
            race(case, partial(chain, cov_type="jackknife"), "the chain", chain, 20)
    race("automatic memory, 20 samples of 1,200", partial(learn, *chain.args[:3], "auto"), "the chain", chain)
    formula, data = simulate_frame(5000, 5)
    y, x = simulate_arrays(30, 5)
    peer = ("4,000 OLS fits", lambda: sm.OLS(y, x).fit())
    race(
        "study of 200 x 20 x 30, population", lambda: LearningStudy(formula, data).run(200), *peer, 1.5, 4000
    )

    def simulate_sample(rng, size):
        return {name: rng.normal(size=size) for name in data}

    study = LearningStudy(formula, simulator=simulate_sample, truth=np.zeros(5))
    race("study of 200 x 20 x 30, simulator", lambda: study.run(200), *peer, count=4000)
    work = "inlf ~ educ + exper + age + kidslt6"
    study = LearningStudy("lwage ~ educ + exper", datasets.load("mroz"), samples=10, size=100, selection=work)
    (seconds,) = best_times(lambda: study.run(60))
    report("study of 60 x 10 x 100, selection", seconds, "one second", seconds, 3)


if __name__ == "__main__":
    main()
