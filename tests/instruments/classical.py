"""Textbook estimators computed directly from the rows, and simulated data."""

import numpy as np
import pandas as pd


def compute_residuals(values, columns):
    basis = np.linalg.qr(columns)[0]
    return values - basis @ (basis.T @ values)


def fit_k_class(y, exog, instruments, fuller=1.0):
    """Return the estimate and its classical standard errors. ``fuller`` is 0 for LIML, and None for 2SLS."""
    n, k = exog.shape
    columns = np.column_stack([exog, y])
    basis, factor = np.linalg.qr(columns)
    net_columns = compute_residuals(basis, instruments)
    kappa = (
        1.0
        if fuller is None
        else 1 / np.linalg.norm(net_columns, 2) ** 2 - fuller / (n - instruments.shape[1])
    )
    gram = (np.eye(k + 1) - kappa * net_columns.T @ net_columns)[:k]
    inverse_factor = np.linalg.inv(factor[:k, :k])
    params = inverse_factor @ np.linalg.solve(gram[:, :k], gram @ factor[:, k])
    noise = np.sum((y - exog @ params) ** 2) / (n - k)
    return params, np.sqrt(noise * np.diag(inverse_factor @ np.linalg.inv(gram[:, :k]) @ inverse_factor.T))


def simulate_data(
    rng,
    n=100,
    instrument_count=4,
    strength=10.0,
    rho=0.5,
    endogenous=1,
    collinear=0.0,
    heteroskedastic=False,
    clusters=0,
):
    """Return y, the regressors, the excluded instruments, the true coefficients and the endogenous count.

    ``strength`` is each first stage's concentration for each instrument, which is its mean F less one.
    """

    def draw_noise(columns):
        row_noise = rng.normal(size=(n, columns))
        return (
            (row_noise + rng.normal(size=(clusters, columns))[np.arange(n) % clusters]) / 2**0.5
            if clusters
            else row_noise
        )

    z = (1 - collinear) ** 0.5 * draw_noise(instrument_count) + collinear**0.5 * draw_noise(1)
    w = draw_noise(1)
    v = draw_noise(endogenous)
    slopes = 1.0 * (np.arange(instrument_count)[:, None] % endogenous == np.arange(endogenous))
    variances = np.diag(slopes.T @ ((1 - collinear) * np.eye(instrument_count) + collinear) @ slopes)
    u = rho * v.sum(axis=1) / endogenous**0.5 + (1 - rho**2) ** 0.5 * draw_noise(1)[:, 0]
    if heteroskedastic:
        u = u * np.sqrt(0.2 + 0.8 * z[:, 0] ** 2)
        v = v * np.sqrt(0.7 + 0.3 * z[:, :1] ** 2)
    exog = np.column_stack(
        [np.ones(n), w, 1 + 0.5 * w + z @ slopes * np.sqrt(strength * instrument_count / n / variances) + v]
    )
    truth = np.r_[1.0, -0.5, np.ones(endogenous)]
    return exog @ truth + u, exog, z, truth, endogenous


def simulate_frame(seed=0, **design):
    """Return a table with y, w, x1..., z1... and a category g."""
    y, exog, z, _, m = simulate_data(np.random.default_rng(seed), **design)
    names = ["y", "w", *(f"x{j + 1}" for j in range(m)), *(f"z{j + 1}" for j in range(z.shape[1]))]
    return pd.DataFrame(np.column_stack([y, exog[:, 1:], z]), columns=names).assign(g=np.arange(len(y)) % 20)
