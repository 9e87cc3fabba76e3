"""Convex deviances as functions of the index, which keep their digits in both tails.

Each expansion gives a row's half deviance, its score by the index, and its observed curvature. A deviance
that is computed from the mean saturates: a probit's probability rounds to one from an index of 8. A row there
would lose its score, and the deviance would have several minima.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.estimation.normal import compute_mills_ratio

# ln F at each index, its derivative, and minus its second derivative.
_LogProbability: TypeAlias = Callable[[Array], tuple[Array, Array, Array]]

# Keeps the exponential of an index, and its square, finite and positive.
_MAX_EXPONENT = 200.0


def _expand_logit(index: Array) -> tuple[Array, Array, Array]:
    odds = np.exp(-np.abs(index))  # of the less likely outcome
    complement = np.where(index > 0, odds, 1.0) / (1 + odds)
    return np.minimum(index, 0.0) - np.log1p(odds), complement, odds / (1 + odds) ** 2


def _expand_probit(index: Array) -> tuple[Array, Array, Array]:
    log_probability = np.empty(index.shape)
    mills, excess = compute_mills_ratio(index, log_probability)
    return log_probability, mills, mills * excess


def _expand_loglog(index: Array) -> tuple[Array, Array, Array]:
    hazard = np.exp(np.minimum(-index, _MAX_EXPONENT))
    return -hazard, hazard, hazard


def _expand_cloglog(index: Array) -> tuple[Array, Array, Array]:
    hazard = np.exp(np.clip(index, -_MAX_EXPONENT, _MAX_EXPONENT))
    probability = -np.expm1(-hazard)
    slope = hazard * np.exp(-hazard) / probability
    return np.log(probability) + np.minimum(index + _MAX_EXPONENT, 0.0), slope, slope * (slope - 1 + hazard)


# For each link, the probability of a success, and that of a failure as a function of minus the index.
LOG_CONCAVE_LINKS: dict[str, tuple[_LogProbability, _LogProbability]] = {
    "Logit": (_expand_logit, _expand_logit),
    "Probit": (_expand_probit, _expand_probit),
    "LogLog": (_expand_loglog, _expand_cloglog),
    "CLogLog": (_expand_cloglog, _expand_loglog),
}


def expand_binomial(link_name: str, endog: Array, index: Array) -> tuple[Array, Array, Array]:
    """Return the expansion under one of `LOG_CONCAVE_LINKS`."""
    expand_success, expand_failure = LOG_CONCAVE_LINKS[link_name]
    log_success, success_slopes, success_curvatures = expand_success(index)
    log_failure, failure_slopes, failure_curvatures = expand_failure(-index)
    complement = 1 - endog
    entropies = -(endog * np.log(endog + 1e-300) + complement * np.log(complement + 1e-300))
    return (
        -(endog * log_success + complement * log_failure + entropies),
        endog * success_slopes - complement * failure_slopes,
        endog * success_curvatures + complement * failure_curvatures,
    )


def expand_negative_binomial(alpha: float, endog: Array, index: Array) -> tuple[Array, Array, Array]:
    """Return the expansion under the log link: that of a logit with y successes and 1 / alpha failures."""
    trials = endog + 1 / alpha
    values, scores, curvatures = expand_binomial("Logit", endog / trials, index + np.log(alpha))
    return trials * values, trials * scores, trials * curvatures


def expand_gamma(endog: Array, index: Array) -> tuple[Array, Array, Array]:
    """Return the expansion under the log link."""
    log_ratios = np.minimum(np.log(endog) - index, _MAX_EXPONENT)
    ratios = np.exp(log_ratios)
    return ratios - 1 - log_ratios, ratios - 1, ratios


def expand_tweedie(power: float, endog: Array, index: Array) -> tuple[Array, Array, Array]:
    """Return the expansion under the log link, for a variance of mu^power with 1 < power < 2."""
    falling = endog * np.exp(np.minimum((1 - power) * index, _MAX_EXPONENT))
    rising = np.exp(np.minimum((2 - power) * index, _MAX_EXPONENT))
    saturated = endog ** (2 - power)
    values = (falling - saturated) / (power - 1) + (rising - saturated) / (2 - power)
    return values, falling - rising, (power - 1) * falling + (2 - power) * rising
