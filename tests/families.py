"""Every family and estimator with supports, and one data set that suits them all.

A new model joins `tests/test_invariance.py` and the tests of chains through one entry in `FAMILIES`.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from statsmodels.genmod.families import Poisson

import gmeest

# Each formula has the numeric regressor x1 and the categorical regressor region.
REGRESSORS = "x1 + x2 + region"
OUTCOME_COLUMNS = ["y", "y2", "spending", "wage"]
COVARIANCES = {
    "asymptotic": {},
    "HC1": {"cov_type": "HC1"},
    "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": "firm"}},
    "two_way": {"cov_type": "cluster", "cov_kwds": {"groups": ["firm", "period"]}},
    "HAC": {"cov_type": "HAC", "cov_kwds": {"maxlags": 3}},
    "hac-panel": {"cov_type": "hac-panel", "cov_kwds": {"groups": "firm", "time": "period", "maxlags": 2}},
    "jackknife": {"cov_type": "jackknife", "cov_kwds": {"groups": "firm"}},
}


@dataclass(frozen=True)
class Family:
    model_class: type
    formula: object
    options: dict = field(default_factory=dict)
    slope_name: str = "{}"  # the template from a regressor to the name of one of its coefficients
    supports_update: bool = True
    unitless_prefixes: tuple = ()  # of the coefficients that do not scale with the outcome

    @property
    def has_numeric_outcome(self):
        return self.model_class not in (gmeest.ChoiceGME, gmeest.GeneralizedLinearGME)

    def build_model(self, data, **options):
        return self.model_class.from_formula(self.formula, data, **self.options, **options)

    def learn(self, data, **options):
        return gmeest.learn(self.formula, data, model=self.model_class, **self.options, **options)


_LINEAR = f"y ~ {REGRESSORS}"
_SELECTION = {"selection": "is_selected ~ x1 + z1"}
_INSTRUMENTED = f"y ~ {REGRESSORS} + [endogenous ~ z1 + z2]"
_SYSTEM = {"a": _LINEAR, "b": "y2 ~ x1 + z1"}
FAMILIES = {
    "linear": Family(gmeest.GME, _LINEAR),
    "linear_moments": Family(gmeest.GME, _LINEAR, {"form": "moment"}),
    "one_effect": Family(gmeest.GME, _LINEAR, {"absorb": "firm"}),
    "two_effects": Family(gmeest.GME, _LINEAR, {"absorb": ["firm", "period"]}),
    "iv_fuller": Family(gmeest.IVGME, _INSTRUMENTED),
    "iv_moment": Family(gmeest.IVGME, _INSTRUMENTED, {"estimator": "moment"}),
    "iv_effects": Family(gmeest.IVGME, _INSTRUMENTED, {"absorb": ["firm", "period"]}),
    "system_gls": Family(gmeest.SystemGME, _SYSTEM, slope_name="a_{}"),
    "system_iterated": Family(gmeest.SystemGME, _SYSTEM, {"iterate": True}, "a_{}"),
    "system_stacked": Family(gmeest.SystemGME, _SYSTEM, {"estimator": "stacked"}, "a_{}"),
    "binary": Family(gmeest.ChoiceGME, f"is_selected ~ {REGRESSORS}"),
    "multinomial": Family(gmeest.ChoiceGME, f"job ~ {REGRESSORS}", slope_name="{}[1]"),
    "choice_gjp": Family(
        gmeest.ChoiceGME, f"job ~ {REGRESSORS}", {"estimator": "gjp"}, "{}[1]", supports_update=False
    ),
    "generalized": Family(gmeest.GeneralizedLinearGME, f"spending ~ {REGRESSORS}", {"family": Poisson()}),
    "tobit": Family(gmeest.CensoredGME, f"spending ~ {REGRESSORS}", {"lower": 0}),
    "censored_inequality": Family(
        gmeest.CensoredGME,
        f"spending ~ {REGRESSORS}",
        {"lower": 0, "estimator": "inequality"},
        supports_update=False,
    ),
    "control_function": Family(
        gmeest.SampleSelectionGME, f"wage ~ {REGRESSORS}", _SELECTION, unitless_prefixes=("select_",)
    ),
    "selection_likelihood": Family(
        gmeest.SampleSelectionGME,
        f"wage ~ {REGRESSORS}",
        _SELECTION | {"estimator": "likelihood"},
        unitless_prefixes=("select_", "atanh_rho", "log_sigma"),
    ),
    "latent": Family(gmeest.SampleSelectionGME, f"wage ~ {REGRESSORS}", _SELECTION | {"estimator": "latent"}),
    "nonlinear": Family(
        gmeest.NonlinearGME,
        "y ~ level + (b_x1 * x1 + b_x2 * x2) * np.exp(rate * (region == 'south'))",
        {"start": dict.fromkeys(["level", "b_x1", "b_x2", "rate"], 0), "support": {"rate": (-2, 2)}},
        "b_{}",
        unitless_prefixes=("rate",),
    ),
}


def simulate_panel(seed, firm_count=20, period_count=15):
    """Return a panel sorted by period, with heteroskedastic errors that are correlated within firms."""
    rng = np.random.default_rng(seed)
    row_count = firm_count * period_count
    firm = np.tile(np.arange(firm_count), period_count)
    x1, x2, z1, z2, noise, second_noise, selection_noise = rng.normal(size=(7, row_count))
    x1 = x1 + rng.normal(size=firm_count)[firm]
    region = rng.choice(["north", "south", "west"], row_count)
    error = noise * (0.6 + 0.3 * np.abs(x1)) + 0.6 * rng.normal(size=firm_count)[firm] + selection_noise / 2
    index = 0.4 + 0.5 * x1 - 0.3 * x2 + 0.4 * (region == "south")
    is_selected = 0.4 + x1 / 3 + z1 + selection_noise > 0
    utilities = np.column_stack([np.zeros(row_count), index, -x1 / 2]) + rng.gumbel(size=(row_count, 3))
    return pd.DataFrame(
        {
            "firm": firm,
            "period": np.repeat(np.arange(period_count), firm_count),
            "x1": x1,
            "x2": x2,
            "z1": z1,
            "z2": z2,
            "region": region,
            "endogenous": z1 + z2 + selection_noise,
            "y": index + error,
            "y2": index + error / 2 + second_noise,
            "spending": np.maximum(index + error, 0.0),
            "wage": np.where(is_selected, index + error, np.nan),
            "is_selected": is_selected.astype(int),
            "job": utilities.argmax(axis=1),
            "weight": rng.uniform(500, 2000, row_count),
            "frequency": rng.integers(1, 4, row_count),
        }
    )
