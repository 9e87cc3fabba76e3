"""Choose the width of the coefficients' supports by cross-validation."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.support_points import read_floats
from gmeest.data.dataset import Dataset
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import matvec
from gmeest.errors import GMEError, InfeasibleError, validate_count, validate_names
from gmeest.estimation.estimate import Optimum
from gmeest.estimation.problem import Problem
from gmeest.inference.jobs import create_generator, run_jobs
from gmeest.inference.resampling import get_batch_size, resample_problem
from gmeest.sequential.labels import factorize_labels
from gmeest.supports.placement import set_prior_means
from gmeest.supports.regularization import Regularization
from gmeest.supports.standardization import Standardization

_RULES = {"min": "min", "minimum": "min", "1se": "1se", "one_se": "1se"}
_DEFAULT_WIDTHS = 2.0 ** np.arange(-5, 11)


@dataclass(frozen=True)
class CV:
    """Pass as ``support`` to choose the width of the coefficients' supports by cross-validation.

    At width w, a slope's support is plus and minus w sd(y) / sd(x). Those standard deviations, the
    supports of the intercept and of dummies, and an automatic error support all come from each fold's
    training rows alone.

    Parameters
    ----------
    folds : int
    rule : {"min", "1se"}
        The width of least held-out squared error, or the narrowest within one standard error of it.
    rng : seed or Generator, optional
        For assigning rows or groups to folds.
    groups : str or array_like, optional
        A column or labels. Rows that share a label share a fold.
    time : str or array_like, optional
        A column or values that order the rows. They are cut into ``folds + 1`` blocks, and each block but the
        first is predicted from those before it.
    widths : array_like, optional
        The candidates. The default is the powers of two from 1/32 to 1024.
    fixed : dict, optional
        Supports of coefficients that take no part, by name.
    n_jobs : int, optional
    progress : bool

    Examples
    --------
    >>> cement = gmeest.datasets.load("cement")
    >>> results = GME.from_formula("y ~ x1 + x2", cement, support=CV(5, "1se", rng=0)).fit()
    >>> int(results.cv_table["chosen"].sum())
    1
    """

    folds: int = 5
    rule: str = "min"
    rng: Any = None
    _: KW_ONLY
    groups: Any = None
    time: Any = None
    widths: Any = None
    fixed: Mapping[str, Any] | None = None
    n_jobs: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        validate_count("folds", self.folds, 2)
        validate_names("rule", [self.rule], _RULES)
        if self.groups is not None and self.time is not None:
            raise GMEError("Folds follow either groups or time, not both.")
        widths = self.candidate_widths
        if not (len(widths) and np.isfinite(widths).all() and widths.min() > 0):
            raise GMEError(f"widths must be positive numbers, not {self.widths!r}.")

    @property
    def candidate_widths(self) -> Array:
        """`widths`, sorted."""
        return _DEFAULT_WIDTHS if self.widths is None else np.unique(read_floats(self.widths, "widths"))


@dataclass(frozen=True, eq=False)
class CrossValidator:
    """A `Regularizer`. Its regularization's ``nuisance`` is the table of held-out errors."""

    options: CV
    dataset: Dataset

    def __call__(self, problem: Problem) -> Regularization:
        options = self.options
        sample = problem.sample
        row_folds = self._assign_folds(sample.frequencies[0])
        widths = options.candidate_widths
        trials = np.stack(np.meshgrid(np.arange(options.folds), widths, indexing="ij"), axis=2).reshape(-1, 2)
        batch_size = get_batch_size(sample.exog.size)
        is_ordered = options.time is not None
        jobs = [
            (problem, row_folds, is_ordered, trials[start : start + batch_size])
            for start in range(0, len(trials), batch_size)
        ]
        batches = run_jobs(
            _compute_held_out_errors,
            jobs,
            n_jobs=options.n_jobs,
            progress=options.progress,
            label="Cross-validation",
        )
        errors = np.concatenate(list(batches)).reshape(options.folds, len(widths))
        table = select_width(widths, errors, _RULES[options.rule])
        regularization = _solve_at_widths(problem, table["width"].to_numpy()[table["chosen"]]).regularization
        return replace(regularization, is_informative=~problem.spec.is_automatic, nuisance=table)

    def _assign_folds(self, frequencies: Array) -> Array:
        """Return each row's fold. In time order, the first block is fold -1, and is never held out."""
        options = self.options
        is_ordered = options.time is not None
        if is_ordered:
            unit_name = "times"
            units = pd.factorize(self.dataset.align(options.time, "time", keep_type=True), sort=True)[0]
        elif options.groups is None:
            unit_name = "rows"
            units = factorize_labels(np.arange(len(frequencies)), frequencies)[:, 0]
        else:
            unit_name = "groups"
            units = factorize_labels(self.dataset.align(options.groups, "groups"), frequencies)[:, 0]
        present_units = np.flatnonzero(np.bincount(units, frequencies))
        unit_count = len(present_units)
        block_count = options.folds + is_ordered
        if unit_count < block_count:
            raise GMEError(
                f"{options.folds} folds need at least {block_count} {unit_name}, and there are {unit_count}."
            )
        if not is_ordered:
            present_units = create_generator(options.rng).permutation(present_units)
        unit_folds = np.zeros(units.max() + 1, dtype=int)
        unit_folds[present_units] = np.arange(unit_count) * block_count // unit_count - is_ordered
        return unit_folds[units]


def select_width(widths: Array, errors: Array, rule: str) -> pd.DataFrame:
    """Return the table of mean errors over folds (the rows of ``errors``), with the chosen width marked."""
    means = errors.mean(axis=0)
    standard_errors = errors.std(axis=0, ddof=1) / np.sqrt(len(errors))
    if np.isnan(means).all():
        raise InfeasibleError(
            "No width is feasible in every fold. Widen error_support, or check the constraints."
        )
    best_index = np.nanargmin(means)
    if rule != "min":
        best_index = np.argmax(means <= means[best_index] + standard_errors[best_index])
    is_chosen = np.arange(len(widths)) == best_index
    return pd.DataFrame({"width": widths, "mse": means, "se": standard_errors, "chosen": is_chosen})


def _compute_held_out_errors(problem: Problem, row_folds: Array, is_ordered: bool, trials: Array) -> Array:
    """Return the mean squared error for each pair of fold and width in ``trials``; NaN if infeasible."""
    sample = problem.sample
    is_held_out = row_folds == trials[:, :1]
    is_training = row_folds < trials[:, :1] if is_ordered else ~is_held_out
    training_problem = resample_problem(problem, sample.frequencies * is_training, None)
    solution = _solve_at_widths(training_problem, trials[:, 1]).solution
    weights = sample.total_weights * is_held_out
    ssr = np.vecdot(weights, (sample.endog - matvec(sample.exog, solution.params)) ** 2)
    return np.where(solution.converged, ssr / weights.sum(axis=1), np.nan)


def _solve_at_widths(problem: Problem, widths: Array) -> Optimum:
    """Return the optimum with the automatic slopes on these widths. The other supports stay automatic."""
    spec = problem.spec
    sample = problem.sample
    moments = CrossProducts.from_rows(sample.exog, sample.endog, sample.total_weights)
    columns, outcome_sd = Standardization.from_moments(moments, spec.column_roles)
    is_slope = spec.is_automatic & ~columns.is_unpenalized
    half_widths = (widths * outcome_sd)[:, None] / columns.scale
    if spec.prior_mean is not None:
        half_widths = np.fmax(half_widths, 2 * np.abs(spec.prior_mean))
    support = spec.support.shift_and_scale(0.0, np.where(is_slope, half_widths, 1.0))
    if spec.prior_mean is not None:
        support = set_prior_means(support, np.where(is_slope, spec.prior_mean, np.nan))
    spec = replace(spec, support=support, is_automatic=spec.is_automatic & ~is_slope)
    return problem.estimator.optimize(replace(problem, spec=spec), "dual", None)
