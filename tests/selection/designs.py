"""Simulated selection models, and Heckman's estimators written with statsmodels and SciPy."""

import numpy as np
import pandas as pd
from scipy import optimize, special, stats
from statsmodels.discrete.discrete_model import Probit
from statsmodels.regression.linear_model import OLS

from gmeest import SampleSelectionGME

OUTCOME = "y ~ x1 + x2"
SELECTION = "d ~ x1 + x2 + z"
BETA = np.array([1.0, 1.0, -0.5])


def get_gamma(instrument: float = 1.0) -> np.ndarray:
    return np.array([0.3, 0.7, -0.4, instrument])


def simulate_frame(rng, n, rho=0.5, instrument=1.0, skewed=False) -> pd.DataFrame:
    """Standard normal regressors, and errors of variance one. About 59% of the rows are selected."""
    x1, x2, z, u, e = np.random.default_rng(rng).normal(size=(5, n))
    e = (e**2 - 1) / np.sqrt(2) if skewed else e
    d = np.column_stack([np.ones(n), x1, x2, z]) @ get_gamma(instrument) + u > 0
    y = BETA[0] + BETA[1] * x1 + BETA[2] * x2 + rho * u + np.sqrt(1 - rho**2) * e
    return pd.DataFrame({"y": np.where(d, y, np.nan), "d": d.astype(int), "x1": x1, "x2": x2, "z": z})


def build_model(data, outcome=OUTCOME, selection=SELECTION, **options) -> SampleSelectionGME:
    return SampleSelectionGME.from_formula(outcome, data, selection, **options)


def to_arrays(frame: pd.DataFrame, excluded: bool = True):
    """(endog, exog, (indicator, selection regressors))."""
    columns = np.column_stack([np.ones(len(frame)), frame[["x1", "x2", "z"]]])
    pair = frame["d"].to_numpy(), np.ascontiguousarray(columns[:, : 3 + excluded])
    return frame["y"].to_numpy(), np.ascontiguousarray(columns[:, :3]), pair


def compute_mills(index):
    return np.exp(stats.norm.logpdf(index) - special.log_ndtr(index))


def fit_two_step(endog, exog, selection):
    """Heckman's (beta, theta, g), their joint covariance, and sigma."""
    selected = selection[0] == 1
    regressors = selection[1]
    probit = Probit(selection[0], regressors).fit(disp=False)
    selected_exog = regressors[selected]
    index = selected_exog @ probit.params
    ratio = compute_mills(index)
    design = np.column_stack([exog[selected], ratio])
    delta = ratio * (ratio + index)
    second = OLS(endog[selected], design).fit()
    theta = second.params[-1]
    bread = second.normalized_cov_params
    first = probit.cov_params()
    variance = second.ssr / len(design) + theta**2 * delta.mean()
    cross = theta * bread @ (design.T * delta) @ selected_exog
    outcome_covariance = bread @ (design.T * (variance - min(theta**2, variance) * delta)) @ design @ bread
    covariance = np.block(
        [[outcome_covariance + cross @ first @ cross.T, cross @ first], [first @ cross.T, first]]
    )
    return np.append(second.params, probit.params), covariance, np.sqrt(variance)


def fit_maximum_likelihood(endog, exog, selection, start, sigma):
    """Heckman's ML estimate of beta, from the two-step's ``start``."""
    selected = selection[0] == 1
    regressors = selection[1]
    k = exog.shape[1]
    y = endog[selected]
    x = exog[selected]
    selected_exog = regressors[selected]
    unselected_exog = regressors[~selected]

    def compute_loss(values):
        beta = values[:k]
        angle = values[k]
        log_sigma = values[k + 1]
        g = values[k + 2 :]
        scale = np.exp(-log_sigma)
        cosh = np.cosh(angle)
        sinh = np.sinh(angle)
        e = (y - x @ beta) * scale
        index = selected_exog @ g
        other = -unselected_exog @ g
        conditional_index = cosh * index + sinh * e
        logs = special.log_ndtr(conditional_index)
        other_logs = special.log_ndtr(other)
        ratio, other_ratio = (
            np.exp(-(u**2) / 2 - p) / np.sqrt(2 * np.pi)
            for u, p in ((conditional_index, logs), (other, other_logs))
        )
        score = e - ratio * sinh
        gradient = np.r_[
            scale * score @ x,
            ratio @ (sinh * index + cosh * e),
            score @ e - len(e),
            cosh * ratio @ selected_exog - other_ratio @ unselected_exog,
        ]
        return e @ e / 2 + len(e) * log_sigma - logs.sum() - other_logs.sum(), -gradient

    rho = np.clip(start[k] / sigma, -0.9, 0.9)
    start_values = np.r_[start[:k], np.arctanh(rho), np.log(sigma), start[k + 1 :]]
    bounds = [(None, None)] * k + [(-5, 5), (-10, 10)] + [(None, None)] * regressors.shape[1]
    return optimize.minimize(compute_loss, start_values, jac=True, method="L-BFGS-B", bounds=bounds).x[:k]
