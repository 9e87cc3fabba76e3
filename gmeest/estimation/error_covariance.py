"""Shrink the estimated correlations of a system's errors.

For G equations and a covariance Sigma on nu degrees of freedom,

    Sigma* = (1 - w) Sigma + w diag Sigma,   w = G h / (G h + nu).

h is the geometric mean of the eigenvalues of the errors' correlations. It is 1 if they are independent, and
small if they are nearly dependent, where a weight of G / (G + nu) would dominate the small eigenvalues.
"""

import numpy as np
from scipy import special

from gmeest._jit import Array


def shrink_covariance(sigma: Array, rank: Array, df: Array) -> Array:
    """Return Sigma*. The geometric mean is over the eigenvalues that ``rank`` and ``df`` leave positive."""
    equation_count = sigma.shape[1]
    scale = np.sqrt(np.diagonal(sigma, axis1=1, axis2=2))
    eigenvalues = np.linalg.eigvalsh(sigma / scale[:, None] / scale[:, :, None])[:, ::-1]
    is_positive = np.arange(equation_count) < np.minimum(rank, np.floor(df))[:, None]
    # The expectations of the logarithms under independence, by Bartlett's decomposition.
    chi_square_df = np.maximum(np.maximum(rank, df)[:, None] - np.arange(equation_count), 1.0)
    expected_logs = special.digamma(chi_square_df / 2) - np.log(df / 2)[:, None]
    mean_log = np.mean(np.log(np.maximum(eigenvalues, 1e-8)) - expected_logs, axis=1, where=is_positive)
    prior_df = equation_count * np.exp(np.minimum(mean_log, 0.0))
    weight = (prior_df / (prior_df + df))[:, None, None]
    return sigma * (1 - weight * (1 - np.eye(equation_count)))
