"""The tables and notes that the summaries of all entropy fits share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.support import Support
from gmeest.inference.uncertainty import Uncertainty
from gmeest.report.summary import Table, format_number

_COVARIANCE_NAMES = {
    "asymptotic": "Asymptotic",
    "cluster": "Cluster-robust",
    "HAC": "HAC (Bartlett kernel)",
    "hac-panel": "Panel HAC (Bartlett kernel)",
}


def build_estimate_table(
    names: Sequence[str],
    heading: str,
    values: Array,
    statistic_name: str,
    alpha: float,
    title: str | None = None,
) -> Table:
    """Return the coefficient table.

    ``values`` has shape (K, 6): estimate, standard error, test statistic, p-value, and interval bounds.
    """
    estimates, standard_errors, statistics, p_values, lower_bounds, upper_bounds = values.T.tolist()
    columns = {
        heading: estimates,
        "std err": standard_errors,
        statistic_name: [format_number(value, 3) for value in statistics],
        f"P>|{statistic_name}|": [f"{value:.3f}" for value in p_values],
        f"[{alpha / 2:g}": lower_bounds,
        f"{1 - alpha / 2:g}]": upper_bounds,
    }
    return Table(names, columns, title)


def build_support_table(
    names: Sequence[str],
    support: Support,
    point_counts: Array,
    entropy: Array,
    shrinkage: Array,
    is_at_bound: Array,
) -> Table:
    """Return the table of each coefficient's support, normalized entropy and shrinkage.

    If any estimate is at a bound, a last column marks it with "!".
    """
    columns: dict[str, Any] = {
        "support from": support.bounds[0][0].tolist(),
        "to": support.bounds[1][0].tolist(),
        "points": point_counts.tolist(),
        "norm. entropy": _format_fractions(entropy),
        "shrinkage": _format_fractions(shrinkage),
    }
    if is_at_bound.any():
        columns["bound"] = ["!" if flag else "" for flag in is_at_bound]
    return Table(names, columns)


def build_restriction_table(labels: Sequence[str], is_binding: Array) -> Table:
    """Return the table that marks each restriction as binding or slack."""
    return Table(labels, {"restriction": ["binds" if flag else "slack" for flag in is_binding]})


def format_covariance_note(uncertainty: Uncertainty) -> str:
    """Return the note that names the covariance estimator."""
    cov_type = uncertainty.cov_type
    detail = uncertainty.detail
    name = _COVARIANCE_NAMES.get(cov_type, cov_type[0].upper() + cov_type[1:])
    allowance = "allow for" if uncertainty.bias_aware else "leave out"
    suffix = f" ({detail})" if detail else ""
    return f"{name} standard errors{suffix}, which {allowance} the bias of shrinkage."


def format_count(value: float) -> str:
    """Format a number of observations or degrees of freedom, with decimals only if it is fractional."""
    return str(int(value)) if value == int(value) else format_number(value, 2)


def format_interval(points: Array) -> str:
    """Format the range of a support's ``points`` as an interval."""
    return f"({points.min():.4g}, {points.max():.4g})"


def format_memory(memory: float | str) -> str:
    """Return a chain's ``memory`` as text."""
    return memory if isinstance(memory, str) else f"{memory:g}"


def format_memory_note(memory: float | str) -> str:
    """Return the note that explains a chain's ``memory``."""
    if isinstance(memory, str):
        return "memory='auto' gives each coefficient its own rate of drift. Intervals cover present values."
    if memory == 0:
        return (
            "memory=0 is the paper's rule (Eq. 8): the last posterior is the prior, and nothing else is kept."
        )
    description = "keeps all earlier samples" if memory == 1 else "forgets earlier samples geometrically"
    return f"memory={memory:g} {description}. memory=0 is the paper's rule (Eq. 8)."


def _format_fractions(values: Array) -> list[str]:
    return [f"{value:.4f}" for value in np.asarray(values)]
