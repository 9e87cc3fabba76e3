"""Rubin's rules for fits of multiply imputed data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from gmeest.base.hypotheses import compute_t_ratios
from gmeest.base.options import validate_fraction
from gmeest.errors import GMEError


def pool_imputations(fits: Iterable[Any], alpha: float = 0.05) -> pd.DataFrame:
    """Pool fits by Rubin's rules, with Barnard and Rubin's (1999) degrees of freedom for each term.

    Parameters
    ----------
    fits : iterable of results
        Of gmeest or statsmodels, one for each imputed data set. The complete-data degrees of freedom are the
        least ``df_resid_inference`` of the fits, or else ``df_resid``.
    alpha : float
        Intervals have the level 1 - ``alpha``.

    Returns
    -------
    DataFrame
        The columns of ``tidy``, then ``df`` and ``missing_information``, the fraction due to imputation.
    """
    alpha = validate_fraction("alpha", alpha, inclusive=False)
    fits = list(fits) if isinstance(fits, Iterable) else [fits]
    if len(fits) < 2 or not all(hasattr(fit, "bse") for fit in fits):
        raise GMEError(f"fits must hold two or more fitted results; got {[type(f).__name__ for f in fits]}.")
    if any(np.ndim(fit.params) != 1 for fit in fits):
        raise GMEError(
            f"fits must have vectors of params; got the shapes {[np.shape(f.params) for f in fits]}."
        )
    params = pd.concat([pd.Series(fit.params) for fit in fits], axis=1)
    if params.isna().any(axis=None):
        names = params.index[params.isna().any(axis=1)].tolist()
        raise GMEError(f"fits must have the same coefficients; some have no estimate of {names}.")
    variances = pd.concat([pd.Series(fit.bse) ** 2 for fit in fits], axis=1).loc[params.index]
    estimates = params.mean(axis=1).to_numpy()
    between = (1 + 1 / len(fits)) * params.var(axis=1).to_numpy()
    total = variances.to_numpy().mean(axis=1) + between
    complete_df = min(getattr(f, "df_resid_inference", getattr(f, "df_resid", np.inf)) for f in fits)
    fraction = between / np.where(total > 0, total, 1.0)
    with np.errstate(divide="ignore", invalid="ignore"):
        observed_df = (1 - 2 / (complete_df + 3)) * complete_df * (1 - fraction)
        df = 1 / (fraction**2 / (len(fits) - 1) + 1 / observed_df)
    errors = np.sqrt(total)
    statistics = compute_t_ratios(estimates, errors)
    margins = special.stdtrit(df, 1 - alpha / 2) * errors
    columns = {
        "estimate": estimates,
        "std_error": errors,
        "statistic": statistics,
        "p_value": 2 * special.stdtr(df, -np.abs(statistics)),
        "conf_low": estimates - margins,
        "conf_high": estimates + margins,
        "df": df,
        "missing_information": fraction + (1 - fraction) * 2 / (df + 3),
    }
    return pd.DataFrame(columns, params.index.rename("term"))
