"""Compare fits by their entropies."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from gmeest.base.support_results import SupportResults
from gmeest.errors import GMEError


def compare(*fits: Any, names: Sequence[str] | None = None) -> pd.DataFrame:
    """Compare fits by normalised entropy and information gained.

    Parameters
    ----------
    *fits : results, or one list or dict of them
        Fits with other restrictions, priors or regressors. Entropies compare only on the same supports, so
        the errors and any coefficient that two fits share must have the same points.
    names : list of str, optional
        A name for each fit. A dict's keys serve.

    Returns
    -------
    DataFrame
        A column for each fit. The rows are ``signal_entropy``, ``noise_entropy``, the total
        ``information_gain``, ``rsquared``, counts, and then each coefficient's normalised entropy.

    Examples
    --------
    >>> cement = gmeest.datasets.load("cement")
    >>> free = GME.from_formula("y ~ x1 + x2", cement).fit()
    >>> same = {"support": free.support, "error_support": free.error_support}
    >>> restricted = GME.from_formula("y ~ x1 + x2", cement, constraints="x1 = 2 * x2", **same).fit()
    >>> compare({"free": free, "restricted": restricted}).loc["restrictions"].tolist()
    [0.0, 1.0]
    """
    results: Any = fits[0] if len(fits) == 1 and isinstance(fits[0], Mapping | list | tuple) else fits
    if isinstance(results, Mapping):
        names = names or list(results)
        results = list(results.values())
    names = [f"fit {number}" for number in range(1, len(results) + 1)] if names is None else list(names)
    if not results or not all(isinstance(fit, SupportResults) for fit in results):
        raise GMEError("compare takes the results of models whose coefficients have supports, such as GME.")
    if len(set(names)) != len(results):
        raise GMEError(f"names must hold {len(results)} different names, one for each fit.")
    results_by_name = dict(zip(names, results, strict=True))
    for first, second in combinations(names, 2):
        difference = _describe_difference(results_by_name[first], results_by_name[second])
        if difference is not None:
            raise GMEError(
                f"{first!r} and {second!r} differ in {difference}, and entropies compare only on the same "
                "supports. Fit the largest model first, and give the others support=first.support (or "
                "first.support.loc[their terms]) and error_support=first.error_support."
            )
    columns = {name: _build_column(fit) for name, fit in results_by_name.items()}
    row_labels = dict.fromkeys(label for column in columns.values() for label in column)
    return pd.DataFrame(columns, index=list(row_labels), dtype=float)


def _describe_difference(first: SupportResults, second: SupportResults) -> str | None:
    supports = first.support, second.support
    for term in supports[0].index.intersection(supports[1].index):
        if not _has_same_points(*(table.loc[term].dropna().to_numpy() for table in supports)):
            return f"the support of {term!r}"
    estimators = first.model.definition.estimator, second.model.definition.estimator
    if len({(type(estimator), getattr(estimator, "form", None)) for estimator in estimators}) > 1:
        return "their estimator or form"
    if not hasattr(first, "error_support"):
        return None
    error_points = [np.unique(np.atleast_2d(fit.error_support), axis=0) for fit in (first, second)]
    return None if _has_same_points(*error_points) else "their error support"


def _has_same_points(first: Any, second: Any) -> bool:
    return first.shape == second.shape and np.abs(first - second).max() <= 1e-9 * np.ptp(first)


def _build_column(fit: SupportResults) -> dict[str, float]:
    return {
        "signal_entropy": fit.signal_entropy,
        "noise_entropy": fit.noise_entropy,
        "information_gain": fit.information_gain.sum(),
        "rsquared": getattr(fit, "rsquared", np.nan),
        "nobs": fit.nobs,
        "coefficients": len(fit.params),
        "restrictions": len(fit.binding),
    } | {f"S({term})": value for term, value in fit.normalized_entropy.items()}
