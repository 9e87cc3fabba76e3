"""`Reweighting`: the weights nearest a sample's own under which it has given means."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.dataset import Block, Dataset, Source, read_dataset
from gmeest.data.environment import get_caller_environment
from gmeest.data.frames import get_column, to_float_array, to_frame
from gmeest.data.memory import validate_memory_use
from gmeest.entropy.tables.moments import (
    MomentProblem,
    calibrate_dispersion,
    compute_information,
    match_moments,
)
from gmeest.entropy.tables.program import CellBounds, ConflictError, TableSolution, Targets
from gmeest.errors import GMEError, InfeasibleError, validate_keywords, validate_names
from gmeest.tables.bounds import get_active_limits, read_bounds
from gmeest.tables.information import InformationSteps
from gmeest.tables.labels import format_list
from gmeest.tables.total import describe_target
from gmeest.tables.weighting.covariates import Term, build_features, get_term_ranges, list_terms, read_means
from gmeest.tables.weighting.influence import Calibration
from gmeest.tables.weighting.results import ReweightingResults, RowWeights, WeightStatistics

MAX_WORK = 10**11  # rows times covariates squared: one Newton step takes a few seconds
_TREATMENT_CODES = {"no": 0, "yes": 1, "false": 0, "true": 1}


class _Group(NamedTuple):
    """Rows that are reweighted together, and the sum of their new weights. ATE has two such groups."""

    name: str
    row_mask: Array
    problem: MomentProblem
    population: float


class Reweighting:
    """Reweight rows to known means or totals, or to a treated group's means, at least cross entropy.

    This is raking, calibration and entropy balancing. Weights stay positive.

    Parameters
    ----------
    exog : DataFrame or array_like
        The covariates, as numbers. `from_formula` also takes categories.
    means : dict, Series, array_like or DataFrame, optional
        A target for each covariate, by name; for a category, a dict of its levels' shares. A `Total` gives a
        target an error or limits, and NaN leaves it free. A DataFrame holds rows of the target population,
        which are weighted if it has the column that ``weights`` names.
    totals : dict, Series or array_like, optional
        The same as totals over the population.
    treated : array_like, optional
        1, True or "yes" in the treated rows, and 0, False or "no" in the control rows.
    estimand : {"ATT", "ATE"}, optional
        With "ATT", the default, the controls are reweighted to the treated group's means. With "ATE", each
        group is reweighted to the means of all rows.
    weights : array_like, str or ReweightingResults, optional
        The weights to start from. The default is equal weights.
    population : float, optional
        The sum of the new weights. The default comes from ``totals``, from the treated group, or from
        ``weights``.
    bounds : pair, optional
        The lower and upper bound on the ratio of a new weight to the old: each None, a number, or a value
        for each row.
    missing : {"drop", "raise"}
        What to do with a row that has a missing value. A dropped row's weight is NaN.

    Examples
    --------
    >>> sample = pd.DataFrame({"age": [20, 30, 40, 50], "sex": list("ffmf")})
    >>> targets = {"age": 38, "sex": {"f": 0.5, "m": 0.5}}
    >>> Reweighting.from_formula("~ age + sex", sample, means=targets).fit().weights.round(2).tolist()
    [0.52, 0.62, 2.0, 0.86]
    """

    def __init__(
        self,
        exog: Any,
        means: Any = None,
        *,
        totals: Any = None,
        treated: Any = None,
        estimand: Literal["ATT", "ATE"] | None = None,
        weights: Any = None,
        population: float | None = None,
        bounds: Any = None,
        missing: Literal["drop", "raise"] = "drop",
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, Reweighting.__init__)
        validate_names("estimand", [estimand], ("ATT", "ATE", None))
        if population is not None and not (isinstance(population, Real) and 0 < population < np.inf):
            raise GMEError(f"population must be a positive number, not {population!r}.")
        source = exog if isinstance(exog, Source) else Source.from_arrays({"covariates": (None, exog)})
        weights = weights.weights if isinstance(weights, ReweightingResults) else weights
        data = read_dataset(
            source,
            missing=missing,
            extras={"weights": weights},
            factors={"treated": treated},
            categorical=["covariates"],
        )
        block = data.blocks["covariates"]
        base_weights = _validate_weights(data.extras.get("weights", np.ones(data.rows.count)), "weights")
        is_treated = _read_treatment(block, data.factors.get("treated"), base_weights)
        if (is_treated is None) == (means is None and totals is None):
            raise GMEError(
                "Give either means or totals, or else a treated group: treated=, or a formula's left side."
            )
        if is_treated is None and estimand is not None:
            raise GMEError(f"estimand={estimand!r} needs a treated group, in place of means and totals.")
        terms = list_terms(block.design, block.exog)
        _validate_size(len(base_weights), get_term_ranges(terms)[-1].stop)
        features = build_features(terms, block.exog)

        self._reference_sd = np.zeros(len(features))
        if is_treated is None:
            row_masks = {"": np.ones(len(base_weights), dtype=bool)}
            if hasattr(means, "columns"):
                targets = _read_population_means(terms, block, means, totals, weights)
            else:
                targets, population = read_means(terms, means, totals, population)
        else:
            estimand = estimand or "ATT"
            is_target = is_treated | (estimand == "ATE")
            target_means, self._reference_sd = _compute_moments(
                features[:, is_target], base_weights[is_target]
            )
            targets = Targets.from_exact(target_means)
            if estimand == "ATE":
                row_masks = {"control": ~is_treated, "treated": is_treated}
            else:
                row_masks = {"": ~is_treated}
                population = population or base_weights[is_treated].sum()

        ratio_bounds = None if bounds is None else _read_ratio_bounds(bounds, data)
        self._groups = []
        for name, row_mask in row_masks.items():
            group_weights = base_weights[row_mask]
            group_features = features if row_mask.all() else features[:, row_mask]
            problem = MomentProblem(group_features, group_weights / group_weights.sum(), targets)
            # Under ATE, the groups divide the population in proportion to their old weights.
            fraction = group_weights.sum() / base_weights.sum() if estimand == "ATE" else 1.0
            group_total = population * fraction if population else group_weights.sum()
            group = _Group(name, row_mask, problem, float(group_total))
            self._groups.append(
                group if ratio_bounds is None else _add_bounds(group, ratio_bounds, group_weights)
            )

        self._terms = terms
        self._features = features
        self._is_treated = is_treated
        self._estimand = estimand
        self._base_weights = base_weights
        self._row_indices = data.rows.take(np.arange(source.size))
        self._row_count = source.size
        self._labels = None if data.rows.labels is None else data.rows.labels.copy(deep=True)
        self._frame = data.frame
        self._dropped_count = data.n_dropped

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        means: Any = None,
        *,
        subset: Any = None,
        eval_env: Any = None,
        **options: Any,
    ) -> Self:
        """Reweight on the terms of a formula.

        Parameters
        ----------
        formula : str
            ``"~ age + C(sex)"``, or ``"treated ~ age + C(sex)"`` to match the rows where ``treated`` is 1.
        data : DataFrame
        means, **options
            As for `Reweighting`. ``weights``, ``treated`` and each of ``bounds`` may name columns.
        subset : array_like, optional
            A mask or labels of the rows to use. The others get a weight of NaN.
        eval_env : int or mapping, optional
            Where the formula finds other names, as in statsmodels.

        Returns
        -------
        Reweighting
        """
        return cls(
            Source.from_formulas({"covariates": formula}, data, get_caller_environment(eval_env), subset),
            means,
            **options,
        )

    def fit(self, method: Literal["dual", "cvxpy"] = "dual", **unknown: Any) -> ReweightingResults:
        """Estimate the weights.

        Parameters
        ----------
        method : {"dual", "cvxpy"}
            cvxpy solves the program as it is stated, and is a slow, independent check.

        Returns
        -------
        ReweightingResults

        Raises
        ------
        InfeasibleError
            If no weights within ``bounds`` give these means. The message names those in conflict.
        """
        validate_keywords(unknown, Reweighting.fit)
        validate_names("method", [method], ("dual", "cvxpy"))
        names = [name for term in self._terms for name in term.covariates]
        weights = self._base_weights.copy()
        bound_multipliers = np.zeros(len(weights))
        is_forced = np.zeros(len(weights), dtype=bool)
        problems = []
        balances = []
        penalties = []
        for group in self._groups:
            problem = calibrate_dispersion(group.problem)
            try:
                solution = match_moments(problem, method)
            except ConflictError as conflict:
                raise _build_conflict_error(group, names, conflict.row_indices, self._estimand) from None
            weights[group.row_mask] = group.population * solution.cells
            is_forced[np.flatnonzero(group.row_mask)[solution.forced_indices]] = True
            if solution.bound_multipliers is not None:
                # The bound on the probability is the bound on the ratio times old weight / population.
                factors = self._base_weights[group.row_mask] / group.population
                bound_multipliers[group.row_mask] = solution.bound_multipliers * factors
            row_names = [f"{group.name}: {name}" for name in names] if group.name else names
            problems.append(problem)
            balances.append(_tabulate_balance(problem, solution, self._reference_sd, row_names))
            penalties.append(_compute_penalties(problem, solution))

        is_reweighted = np.logical_or.reduce([group.row_mask for group in self._groups])
        rows = RowWeights(
            self._labels,
            self._scatter_rows(weights, np.nan),
            self._scatter_rows(self._base_weights, np.nan),
            self._row_indices[is_reweighted],
            self._row_indices[is_forced],
            self._scatter_rows(bound_multipliers, 0.0),
        )
        treated_count = 0 if self._is_treated is None else int(self._is_treated.sum())
        group_weights = {group.name: weights[group.row_mask] for group in self._groups if group.name}
        term_ends = [term_range.stop for term_range in get_term_ranges(self._terms)]
        return ReweightingResults(
            rows,
            balances[0] if len(balances) == 1 else pd.concat(balances),
            WeightStatistics.from_rows(rows, treated_count, self._dropped_count, group_weights),
            InformationSteps.from_refits(
                [term.name for term in self._terms], partial(_compute_term_information, problems, term_ends)
            ),
            Calibration(self._features, self._is_treated, np.array(penalties), problems[0].means.variance),
            self._frame,
            estimand=self._estimand,
            method=method,
        )

    def _scatter_rows(self, values: Array, fill_value: float) -> Array:
        """Expand values for the rows in use to all rows of the data."""
        scattered = np.full(self._row_count, fill_value)
        scattered[self._row_indices] = values
        return scattered


def _compute_term_information(problems: list[MomentProblem], term_ends: list[int], term_count: int) -> float:
    return sum(compute_information(problem, term_ends[term_count - 1]) for problem in problems)


def _validate_weights(weights: Array, parameter_name: str) -> Array:
    if weights.ndim != 1:
        raise GMEError(f"{parameter_name} must be one column; got the shape {weights.shape}.")
    if (is_invalid := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise GMEError(f"{parameter_name} must be finite and non-negative; got {weights[is_invalid][0]:g}.")
    if not weights.any():
        raise GMEError(f"{parameter_name} must not all be zero.")
    return weights


def _read_treatment(block: Block, treated: pd.Index | None, base_weights: Array) -> Array | None:
    """Return a mask of the treated rows, or None if there is no treatment."""
    if block.endog is not None and treated is not None:
        raise GMEError("The formula's left side marks the treated rows, so leave out treated=.")
    if block.endog is not None:
        name = block.design.outcome
        codes = block.endog.astype(int)
        levels = list(block.design.outcome_levels or [])
    elif treated is not None:
        name = "treated"
        codes, unique_values = treated.factorize()
        levels = unique_values.tolist()
    else:
        return None
    indicators = [
        _TREATMENT_CODES.get(level.lower()) if isinstance(level, str) else level for level in levels
    ]
    for level, indicator in zip(levels, indicators, strict=True):
        if indicator not in (0, 1):
            raise GMEError(
                f"{name!r} marks the treated rows, so it must be 0 or 1, a boolean, or 'no' or 'yes'; got "
                f"{level!r}. Pass a comparison, such as I({name} == {level!r}) in a formula."
            )
    is_treated = np.array(indicators, dtype=bool)[codes]
    for role, row_mask in (("treated", is_treated), ("control", ~is_treated)):
        if not base_weights[row_mask].any():
            raise GMEError(f"{name!r} marks no {role} row that has weight. Both groups are needed.")
    return is_treated


def _validate_size(row_count: int, covariate_count: int) -> None:
    advice = "If the covariates are all categories, rake the table of their counts with TableGCE."
    validate_memory_use("Reweighting's work space", 2 * row_count, covariate_count, advice)
    if row_count * covariate_count**2 > MAX_WORK:
        raise GMEError(
            f"Reweighting is limited to {MAX_WORK:.0e} rows times covariates squared, and this problem has "
            f"{row_count:,} rows and {covariate_count:,} covariates. {advice}"
        )


def _compute_moments(features: Array, weights: Array) -> tuple[Array, Array]:
    """Return each covariate's weighted mean and standard deviation."""
    shares = weights / weights.sum()
    means = np.clip(features @ shares, features.min(axis=1), features.max(axis=1))
    return means, np.sqrt([(row - mean) ** 2 @ shares for row, mean in zip(features, means, strict=True)])


def _read_population_means(
    terms: list[Term], block: Block, population_rows: Any, totals: Any, weights: Any
) -> Targets:
    """Return the means of the population's complete rows, weighted if they have the column ``weights``."""
    if totals is not None:
        raise GMEError("means holds the population's rows, which give every target. Leave out totals.")
    frame = to_frame(population_rows)
    exog = block.design.exog(frame)[0]
    is_complete = ~np.isnan(exog).any(axis=1)
    if not is_complete.any():
        raise GMEError("means has no row without missing values.")
    name = weights if isinstance(weights, str) else getattr(weights, "name", None)
    row_weights = np.ones(len(exog))[is_complete]
    if name in frame.columns and name not in block.design.regressor_variables:
        description = f"The column {name!r} of means"
        row_weights = _validate_weights(
            to_float_array(get_column(frame, name), description)[is_complete], description
        )
    return Targets.from_exact(_compute_moments(build_features(terms, exog[is_complete]), row_weights)[0])


def _read_ratio_bounds(bounds: Any, data: Dataset) -> CellBounds:
    row_count = data.rows.count

    def read_side(side: Any, description: str) -> Array:
        values = to_float_array(
            side if isinstance(side, Real) else data.rows.match(side, description), description
        )
        if values.ndim > 1:
            raise GMEError(f"{description} must be a number or one column; got the shape {values.shape}.")
        return np.broadcast_to(values, row_count)

    lower, upper = read_bounds(
        bounds, np.ones(row_count), read_side, lambda index: f"row {data.labels[index]}"
    )
    if upper.min() == 0:
        raise GMEError("The upper bound must be positive; got 0. To exclude a row, give it a weight of 0.")
    return CellBounds(np.maximum(lower, 0.0), upper)


def _add_bounds(group: _Group, ratio_bounds: CellBounds, base_weights: Array) -> _Group:
    """Convert the bounds on new weight / old weight to bounds on the group's probabilities."""
    factors = base_weights / group.population
    lower = ratio_bounds.lower[group.row_mask] * factors
    upper = ratio_bounds.upper[group.row_mask] * np.where(factors > 0, factors, 1.0)
    if not lower.sum() - 1e-12 <= 1 <= upper[factors > 0].sum() + 1e-12:
        raise InfeasibleError(
            f"The new weights must sum to {group.population:.12g} and the old sum to "
            f"{base_weights.sum():.12g}, so their mean ratio is {1 / factors.sum():.4g}, which bounds "
            "exclude. Give bounds around that ratio, or set population to the sum of the old weights."
        )
    return group._replace(problem=replace(group.problem, bounds=CellBounds(lower, upper)))


def _tabulate_balance(
    problem: MomentProblem, solution: TableSolution, reference_sd: Array, names: list[str]
) -> pd.DataFrame:
    targets = problem.means
    means_before, sd = _compute_moments(problem.features, problem.prior)
    means_after = problem.features @ solution.cells
    sd = np.where(reference_sd > 0, reference_sd, np.where(sd > 0, sd, 1.0))
    # An inequality's standardised difference is measured from the nearest point within its limits.
    nearest_before, nearest_after = (
        np.where(targets.is_inequality, np.clip(means, *targets.limits), targets.values)
        for means in (means_before, means_after)
    )
    columns = {
        "target": np.where(targets.is_inequality, np.nan, targets.values),
        "before": means_before,
        "after": means_after,
        "gap_before": (means_before - nearest_before) / sd,
        "gap_after": (means_after - nearest_after) / sd,
        "sd": np.sqrt(targets.variance),
        "multiplier": solution.multipliers,
    }
    if targets.is_inequality.any():
        columns["lower"], columns["upper"] = np.where(targets.is_inequality, targets.limits, np.nan)
    return pd.DataFrame(columns, names)


def _compute_penalties(problem: MomentProblem, solution: TableSolution) -> Array:
    """Return each target's error variance over rho: 0 if it is exact or binds, and inf if it is inactive."""
    targets = problem.means
    is_binding = ~np.isnan(get_active_limits(targets, solution.multipliers))
    variance = targets.compute_error_moments(np.where(targets.is_noisy, solution.multipliers, 0.0))[1]
    return np.where(targets.is_exact | targets.is_noisy | is_binding, variance / problem.dispersion, np.inf)


def _build_conflict_error(
    group: _Group, names: list[str], indices: Array, estimand: str | None
) -> InfeasibleError:
    problem = group.problem
    targets = format_list([f"{names[k]!r} ({describe_target(problem.means, k)})" for k in indices])
    rows = f"the {group.name} rows" if group.name else "the rows to reweight"
    if len(indices) == 1:
        values = problem.features[indices[0], problem.prior > 0]
        lower, upper = (limits[indices[0]] for limits in problem.means.limits)
        if problem.bounds is None or upper < values.min() or lower > values.max():
            return InfeasibleError(
                f"No weights give the mean of {targets}: in {rows} it runs only from {values.min():.12g} to "
                f"{values.max():.12g}. Check the target, or leave that covariate out."
            )
    # The targets of a treatment come from the data, so they take no errors or limits.
    advice = "leave a covariate out"
    if estimand is None:
        advice = "relax a target, as in Total(value, sd=...) or Total(lower=..., upper=...)"
    if problem.bounds is not None:
        return InfeasibleError(
            f"No weights within bounds give {rows} the means of {targets}. Widen bounds, or {advice}."
        )
    return InfeasibleError(
        f"No weights give the means of {targets} together: {rows} lack that combination. "
        f"{advice[0].upper()}{advice[1:]}."
    )
