"""Two-step feasible generalised least squares computed directly from the rows, and simulated data."""

import numpy as np
import pandas as pd
from scipy import linalg


def fit_feasible_gls(outcomes, designs, restrictions=None):
    """Return the estimates and standard errors, under ``restrictions @ beta = 0``, with SAS's divisor."""
    n, equation_count = outcomes.shape
    stacked = linalg.block_diag(*designs)
    null_basis = np.eye(stacked.shape[1]) if restrictions is None else linalg.null_space(restrictions)
    exog = (stacked @ null_basis).reshape(equation_count, n, -1)
    endog = outcomes.T

    def solve_whitened(whitening):
        basis, factor = np.linalg.qr(np.tensordot(whitening, exog, 1).reshape(equation_count * n, -1))
        inverse = np.linalg.inv(factor)
        return inverse @ basis.T @ (whitening @ endog).ravel(), null_basis @ inverse

    residuals = endog - exog @ solve_whitened(np.eye(equation_count))[0]
    df = n - np.array([x.shape[1] for x in designs])
    params, factor = solve_whitened(
        np.linalg.inv(np.linalg.cholesky(residuals @ residuals.T / np.sqrt(np.outer(df, df))))
    )
    return null_basis @ params, np.linalg.norm(factor, axis=1)


def simulate_data(
    rng, n=20, equation_count=3, slopes=(1, 0.5, -0.5), errors=0.6, collinear=0.0, heteroskedastic=False
):
    """Return outcomes, designs and true coefficients. ``errors`` and ``collinear`` are correlations."""

    def draw_correlated(columns, correlation):
        return correlation**0.5 * rng.normal(size=(n, 1)) + (1 - correlation) ** 0.5 * rng.normal(
            size=(n, columns)
        )

    designs = [
        np.column_stack([np.ones(n), draw_correlated(len(slopes), collinear)]) for _ in range(equation_count)
    ]
    noise = draw_correlated(equation_count, errors)
    truth = np.r_[1.0, slopes]
    if heteroskedastic:
        noise = noise * np.sqrt(0.3 + 0.7 * designs[0][:, 1:2] ** 2)
    return np.column_stack([x @ truth for x in designs]) + noise, designs, np.tile(truth, equation_count)


def simulate_frame(n=60, seed=0):
    """Return three outcomes on x1 to x3, which differ by equation, and a category g."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3))
    noise = 0.8 * rng.normal(size=(n, 1)) + 0.6 * rng.normal(size=(n, 3))
    outcomes = 1 + x @ np.array([[1, 0.5, 0], [0.5, 0, -1], [0, -0.5, 0.5]]) + noise
    table = pd.DataFrame(np.hstack([outcomes, x]), columns=["ya", "yb", "yc", "x1", "x2", "x3"])
    return table.assign(g=np.arange(n) % 12)


def simulate_demand(rng, n=25, goods=4, collinear=0.95):
    """Return an almost ideal demand system: data, formulas, restrictions and true coefficients."""
    trend = np.linspace(-1.7, 1.7, n)[:, None]
    logs = 0.3 * (collinear**0.5 * trend + (1 - collinear) ** 0.5 * rng.normal(size=(n, goods + 1)))
    centering = np.eye(goods) - 1 / goods
    names = range(goods)
    prices = 0.08 * centering @ np.cos(np.subtract.outer(names, names)) @ centering
    truth = np.column_stack([np.full(goods, 1 / goods), prices, np.linspace(-0.05, 0.05, goods)])
    shares = truth[:, 0] + logs @ truth[:, 1:].T + 0.01 * rng.normal(size=(n, goods)) @ centering
    columns = [*(f"w{i}" for i in names), *(f"p{i}" for i in names), "spending"]
    formulas = [f"w{i} ~ {' + '.join(columns[goods:])}" for i in names]
    restrictions = [" + ".join(f"w{i}_p{j}" for j in names) + " = 0" for i in names]
    restrictions += [f"w{i}_p{j} = w{j}_p{i}" for i in names for j in range(i)]
    return pd.DataFrame(np.hstack([shares, logs]), columns=columns), formulas, restrictions, truth.ravel()


def fit_demand_by_gls(table, goods):
    """Return GLS without the last equation, whose coefficients follow from adding up."""
    exog = np.column_stack([np.ones(len(table)), table.iloc[:, goods:]])
    k = goods + 2
    unit = np.eye((goods - 1) * k).reshape(goods - 1, k, -1)
    restrictions = [
        *unit[:, 1:-1].sum(axis=1),
        *(unit[i, 1 + j] - unit[j, 1 + i] for i in range(goods - 1) for j in range(i)),
    ]
    params, errors = fit_feasible_gls(
        table.to_numpy()[:, : goods - 1], [exog] * (goods - 1), np.array(restrictions)
    )
    return np.r_[params, np.eye(k)[0] - params.reshape(-1, k).sum(axis=0)], errors
