"""Linear hypotheses on labelled coefficients, with statsmodels' `ContrastResults` as their results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, t_test_multi

from gmeest._jit import Array
from gmeest.base.options import validate_fraction
from gmeest.base.support_points import read_floats
from gmeest.data.restrictions import parse_restrictions
from gmeest.errors import GMEError, validate_names

MAX_RESTRICTIONS = 5000
MAX_PAIRED_LEVELS = 100


def read_hypothesis(hypothesis: Any, names: Sequence[str]) -> tuple[Array, Array]:
    """Return R and q of R beta = q, from text, a dict of values, a matrix R or a pair (R, q)."""
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    if isinstance(texts, list | tuple) and texts and isinstance(texts[0], str):
        matrix, values, is_equality, labels = parse_restrictions(texts, names)
        if not is_equality.all():
            raise GMEError(f"A hypothesis must be an equality, not {labels[is_equality.argmin()]!r}.")
        return matrix, values
    if isinstance(hypothesis, dict):
        indices = {name: index for index, name in enumerate(names)}
        validate_names("coefficient", hypothesis, indices)
        if len(hypothesis) > MAX_RESTRICTIONS:
            raise GMEError(
                f"A test is limited to {MAX_RESTRICTIONS:,} restrictions, not {len(hypothesis):,}."
            )
        columns = np.array([indices[name] for name in hypothesis], dtype=np.intp)
        hypothesis = np.equal.outer(columns, np.arange(len(names))), list(hypothesis.values())
    is_pair = isinstance(hypothesis, tuple) and len(hypothesis) == 2 and np.ndim(hypothesis[0]) > 0
    matrix, values = hypothesis if is_pair else (hypothesis, np.zeros(1))
    if isinstance(matrix, pd.DataFrame) and matrix.columns.inferred_type == "string":
        validate_names("coefficient", matrix.columns, names)
        matrix = matrix.reindex(columns=names, fill_value=0.0)
    matrix = np.atleast_2d(read_floats(matrix, "R"))
    values = read_floats(values, "q").ravel()
    if matrix.ndim != 2 or matrix.shape[1] != len(names) or len(values) not in (1, len(matrix)):
        raise GMEError(f"A hypothesis needs a matrix with {len(names)} columns, and a value for each row.")
    return matrix, np.broadcast_to(values, len(matrix))


def compute_t_ratios(effects: Array, standard_errors: Array) -> Array:
    """Return effects over their standard errors; NaN where a restriction fixes one."""
    return effects / np.where(standard_errors > 0, standard_errors, np.nan)


def build_t_test(
    effects: Array, values: Array, standard_errors: Array, df: float, use_t: bool
) -> ContrastResults:
    """Return a test of each row on its own."""
    ratios = compute_t_ratios(effects - values, standard_errors)
    if use_t:
        return ContrastResults(effect=effects, t=ratios, sd=standard_errors, df_denom=df)
    return ContrastResults(
        effect=effects, statistic=ratios, sd=standard_errors, df_denom=df, distribution="norm"
    )


def compute_critical_value(alpha: float, df: Any) -> Any:
    """Return the two-sided critical value of Student's t, which is the normal's at infinite ``df``."""
    return -special.stdtrit(df, validate_fraction("alpha", alpha, inclusive=False) / 2)


def build_joint_test(statistic: Any, restriction_count: int, df: float, use_f: bool) -> ContrastResults:
    """Return the test for a chi-square statistic, or for its F form."""
    if not use_f:
        return ContrastResults(
            statistic=statistic,
            df_denom=restriction_count,
            distribution="chi2",
            dist_args=(restriction_count,),
        )
    if df <= 0:
        raise GMEError("An F test needs residual degrees of freedom, and this fit has none. Use wald_test.")
    return ContrastResults(F=statistic / restriction_count, df_denom=df, df_num=restriction_count)


def run_pairwise_tests(
    results: Any,
    term: str,
    levels: Sequence[Any],
    level_rows: Array,
    method: Any,
    alpha: float,
    labels: Sequence[str] | None,
) -> MultiCompResult:
    """Test the difference of every two levels. ``level_rows`` has each level's row of the design."""
    if len(levels) > MAX_PAIRED_LEVELS:
        raise GMEError(
            f"Pairwise tests are limited to {MAX_PAIRED_LEVELS} levels, and {term!r} has {len(levels):,}. "
            "Use t_test for the pairs of interest."
        )
    labels = [str(level) for level in levels] if labels is None else list(labels)
    if len(labels) != len(levels):
        raise GMEError(f"factor_labels has {len(labels)} names for {len(levels)} levels.")
    first_indices, second_indices = np.triu_indices(len(levels), 1)
    names = [
        f"{labels[second]}-{labels[first]}"
        for first, second in zip(first_indices, second_indices, strict=True)
    ]
    contrasts = level_rows[second_indices] - level_rows[first_indices]
    table = t_test_multi(results, contrasts, method=method, alpha=alpha, contrast_names=names)
    return MultiCompResult(
        result_frame=table,
        contrasts=contrasts,
        contrast_labels=names,
        term=term,
        term_encoding_matrix=level_rows,
    )
