"""The prior variance for wide designs, in which the penalized columns use up most of the rows.

A fixed prior variance for each slope implies an R-squared that tends to 1 as columns are added. The prior
here is uniform on R-squared instead, so that K standardized slopes each have the variance

    tau^2 = sigma^2 R^2 / (K (1 - R^2)).
"""

import numpy as np
from scipy import special

from gmeest._jit import Array

# A grid on log(R^2 / (1 - R^2)), and the log density there of a uniform R^2.
_LOG_ODDS = np.arange(-8.0, 18.6, 0.25)
_LOG_PRIOR = special.log_expit(_LOG_ODDS) + special.log_expit(-_LOG_ODDS)
_SIGNIFICANCE_LEVEL = 0.05


def compute_wide_weight(rank: Array, row_count: Array) -> Array:
    """Return the weight of the wide rule, which rises from 0 at ``rank / row_count`` = 1/3 to 1 at 2/3."""
    return np.clip(3 * rank / np.maximum(row_count, 1.0) - 1, 0.0, 1.0)


def compute_bonferroni_threshold(rank: Array, df_resid: Array | float) -> Array:
    """Return the squared t statistic that any of ``rank`` null directions exceeds with probability 0.05."""
    return special.stdtrit(df_resid, _SIGNIFICANCE_LEVEL / 2 / np.maximum(rank, 1)) ** 2


def estimate_signal_to_noise(
    eigenvalues: Array, projections: Array, ssr: Array | None, row_count: Array
) -> Array:
    """Return the posterior geometric mean of R^2 / (1 - R^2), of shape (batch_size,).

    Parameters
    ----------
    eigenvalues : ndarray
        (batch_size, direction_count). The variance of each projection, over the noise variance, is
        1 + eigenvalue * R^2 / (1 - R^2).
    projections : ndarray
        (batch_size, direction_count). The outcome's component in each principal direction.
    ssr : ndarray or None
        (batch_size,). The residual sum of squares of least squares. The noise variance is integrated out
        under Jeffreys' prior. If None, the noise variance is known to be 1.
    row_count : ndarray
        (batch_size,). The number of rows minus the rank of the unpenalized columns.
    """
    inflation = 1 + np.exp(_LOG_ODDS)[:, None] * eigenvalues[:, None]
    deviance = (projections[:, None] ** 2 / inflation).sum(axis=2)
    if ssr is not None:
        deviance = row_count[:, None] * np.log(np.maximum(ssr[:, None] + deviance, 1e-300))
    log_posterior = _LOG_PRIOR - (np.log(inflation).sum(axis=2) + deviance) / 2
    return np.exp(special.softmax(log_posterior, axis=1) @ _LOG_ODDS)
