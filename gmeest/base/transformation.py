"""Functions of the estimates, by the delta method and on the fit's draws."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.coefficient_results import CoefficientResults
from gmeest.base.estimates import DerivedEstimates, derive_uncertainty
from gmeest.errors import GMEError, build_unknown_name_error
from gmeest.inference.covariance import Covariance


def _evaluate_function(function: Callable[..., Any], params: Array, names: pd.Index, where: str) -> pd.Series:
    try:
        with np.errstate(all="ignore"):
            output = function(pd.Series(params, names, copy=True))
    except KeyError as error:
        raise build_unknown_name_error("coefficient", error.args[0], names) from error
    except AttributeError as error:
        if not isinstance(error.obj, pd.Series):
            raise
        raise build_unknown_name_error("coefficient", error.name, names) from error
    try:
        values = pd.Series(
            output if isinstance(output, Mapping | pd.Series) else {"value": output}, dtype=float
        )
    except (TypeError, ValueError) as error:
        raise GMEError(
            f"function must return a number, or a dict or Series of numbers; got {output!r}."
        ) from error
    if values.empty or not np.isfinite(values.to_numpy()).all():
        raise GMEError(f"function must return finite numbers; got {values.to_dict()} {where}.")
    return values


def transform_estimates(
    results: CoefficientResults,
    function: Callable[..., Any],
    title: str = "Functions of the coefficients",
    bounds: tuple[float, float] | None = None,
) -> DerivedEstimates:
    """Return ``function`` of the estimates of ``results``. Its intervals stop at ``bounds``."""
    if not callable(function):
        raise GMEError(f"function must be callable, as in lambda b: b['x'] / b['z']; got {function!r}.")
    params = results._params
    names = results._names
    estimates = _evaluate_function(function, params, names, "at the estimates")
    if not estimates.index.is_unique:
        raise GMEError(f"function must return distinct names; got {estimates.index.tolist()}.")

    def evaluate(values: Array, where: str) -> Array:
        output = _evaluate_function(function, values, names, where)
        if not output.index.equals(estimates.index):
            raise GMEError(
                f"function must always return the same names; got {estimates.index.tolist()} at the "
                f"estimates and {output.index.tolist()} {where}."
            )
        return output.to_numpy()

    errors = results._compute_standard_errors()
    steps = 1e-5 * np.maximum(np.abs(params), 1e-3 * errors)
    jacobian = np.zeros((len(estimates), len(params)))
    for index in np.flatnonzero(errors > 0):
        shift = np.where(np.arange(len(params)) == index, steps, 0.0)
        upper, lower = (evaluate(params + sign * shift, "next to the estimates") for sign in (1, -1))
        jacobian[:, index] = (upper - lower) / (2 * steps[index])
    uncertainty = derive_uncertainty(
        results.uncertainty, results.uncertainty.covariance.transform_factor(jacobian)
    )
    draws = results.uncertainty.draws
    if draws is not None and results.cov_type == "bootstrap":
        values = draws.values[:, : len(params)]
        # Linearized like the covariance, so that the two differ by the allowance for shrinkage alone.
        factor = replace(draws, values=values @ jacobian.T).compute_covariance_factor(len(estimates))
        uncertainty = replace(
            uncertainty,
            draws=replace(draws, values=np.array([evaluate(row, "on a resample") for row in values])),
            sampling_errors=np.sqrt(Covariance(factor).compute_variances()),
        )
    return DerivedEstimates(
        list(map(str, estimates.index)),
        estimates.to_numpy(),
        uncertainty,
        title=title,
        nobs=round(results.nobs),
        notes=["Standard errors are by the delta method."],
        bounds=bounds,
    )
