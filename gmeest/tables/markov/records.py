"""What a fit of `MarkovGCE` stores."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.entropy.tables.pairs import Pairs, Products


class Transition(NamedTuple):
    """P and its prior. ``exposure`` counts the units in each origin, and ``products`` serve a later fit."""

    origins: pd.Index
    destinations: pd.Index
    probabilities: Array
    prior: Array
    exposure: Array
    steady_state: Array | None
    products: dict[float, Products]


class Observed(NamedTuple):
    """The rows of the data, with their fitted shares and any local flows.

    ``last_counts`` has a row for each of ``regions``, or one row: the last period, or the districts' sum.
    """

    labels: pd.Index
    pairs: Pairs
    fitted: Array
    periods: pd.Index | None
    regions: pd.Index | None
    last_counts: Array
    flows: Array | None


class CovariateEffects(NamedTuple):
    """A logit in the original units of the covariates, and its average marginal effects.

    Attributes
    ----------
    names : list of str
    means : ndarray
    baseline : ndarray, (origins, destinations)
        Proportional, by row, to the probabilities at ``means``.
    coefficients : ndarray, (origins, destinations, covariates)
    marginal_effects : ndarray
        By covariate, then by allowed move.
    covariance_factor : ndarray
        That of ``marginal_effects``.
    evidence : ndarray
        The log Bayes factor for each covariate's effects.
    """

    names: list[str]
    means: Array
    baseline: Array
    coefficients: Array
    marginal_effects: Array
    covariance_factor: Array
    evidence: Array

    def compute_transition(self, covariates: Array) -> Array:
        """Return the transition matrix at one value of the covariates."""
        logits = np.where(self.baseline > 0, self.coefficients @ (covariates - self.means), -np.inf)
        odds = self.baseline * np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


class FitOptions(NamedTuple):
    """The options of a fit, as resolved. A later fit in a chain inherits them."""

    is_districts: bool
    prior_name: str
    prior_weight: float
    error_support: Array | None
    constraints: list[str]
    entry_exit: bool | None
    pool_size: float | None
    closed_panel: bool
    step_length: float
    time_unit: str


class FitStatistics(NamedTuple):
    """The scalar results of a fit."""

    nobs: int
    dropped_count: int
    df_resid: float
    scale: float
    rmse: float
    drift_evidence: float | None  # the log Bayes factor for a drift in time
    method: str
