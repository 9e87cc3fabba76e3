"""Short seeded simulations: intervals cover the truth, and the default supports help where they should."""

import numpy as np
import pytest
import statsmodels.api as sm

from gmeest import GME

REPLICATION_COUNT = 300
# Two and a half Monte Carlo errors below 0.95.
MIN_COVERAGE = 0.92


def draw_sample(rng, truth, correlation, row_count=30):
    common = rng.standard_normal((row_count, 1))
    own = rng.standard_normal((row_count, len(truth) - 1))
    exog = sm.add_constant(correlation**0.5 * common + (1 - correlation) ** 0.5 * own)
    return exog @ truth + rng.standard_normal(row_count), exog


def measure_coverage(results, truth):
    lower, upper = results.conf_int().to_numpy().T
    return (lower <= truth) & (truth <= upper)


@pytest.mark.parametrize("slopes", [(0.3, 0.3, 0.0), (1.5, -1.5, 0.0)])
def test_default_intervals_cover_under_collinearity(slopes):
    rng = np.random.default_rng(0)
    truth = np.array([1.0, *slopes])
    is_covered = [
        measure_coverage(GME(*draw_sample(rng, truth, 0.95)).fit(), truth) for _ in range(REPLICATION_COUNT)
    ]
    assert np.mean(is_covered, axis=0).min() >= MIN_COVERAGE


@pytest.mark.filterwarnings("ignore::gmeest.BoundWarning")
def test_intervals_cover_truths_drawn_from_a_given_support():
    rng = np.random.default_rng(1)
    is_covered = []
    for _ in range(REPLICATION_COUNT):
        truth = rng.uniform(-1, 1, 4)
        is_covered.append(measure_coverage(GME(*draw_sample(rng, truth, 0.9), support=(-1, 1)).fit(), truth))
    assert np.mean(is_covered, axis=0).min() >= MIN_COVERAGE


def test_default_beats_least_squares_under_collinearity():
    rng = np.random.default_rng(2)
    truth = np.array([1.0, 0.3, 0.3, 0.0])
    squared_errors = np.zeros(2)
    for _ in range(100):
        endog, exog = draw_sample(rng, truth, 0.95)
        estimates = GME(endog, exog).fit().params.to_numpy(), np.linalg.lstsq(exog, endog)[0]
        squared_errors += np.sum((np.array(estimates) - truth) ** 2, axis=1)
    assert squared_errors[0] < 0.7 * squared_errors[1]
