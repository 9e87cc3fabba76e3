"""The columns whose means are matched, and a user's targets for them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.alignment import to_builtin, validate_unique
from gmeest.data.design import Design
from gmeest.entropy.tables.program import Targets
from gmeest.errors import GMEError, InfeasibleError, build_unknown_name_error
from gmeest.tables.total import Total, as_series, as_total, get_template, read_targets, scatter_targets

# Shares are published to two decimals or more, and counts as integers.
_ROUNDING_PER_LEVEL = {"means": 0.004, "totals": 0.5}
_MAX_ROUNDING = 0.025
_VARIABLE = re.compile(r"""(?:C\(\s*)?(?:Q\(['"](.*?)['"]\)|([^\W\d]\w*))\s*(?:,.*\)|\))?""")


@dataclass(frozen=True)
class Term:
    """Covariates that belong together. A category has one for each of its ``levels``.

    ``columns`` are their positions in the design; -1 is the reference level, which the design leaves out.
    """

    name: str
    covariates: list[str]
    columns: list[int]
    levels: list[Any] | None = None

    @property
    def variable(self) -> str:
        """The name of the data column, if the term is a single column."""
        match = _VARIABLE.fullmatch(self.name)
        return (match[1] or match[2]) if match else self.name


def list_terms(design: Design, exog: Array) -> list[Term]:
    """Return the design's terms without the intercept."""
    column_indices = {name: k for k, name in enumerate(design.names)}
    terms = []
    categories: Mapping[str, list[Any]] = getattr(design, "levels", {})
    for name, columns in design.term_columns.items():
        if name in ("Intercept", "const") and (exog[:, column_indices[name]] == 1).all():
            continue
        texts = [level if isinstance(level, str) else repr(level) for level in categories.get(name, [])]
        level_columns = [
            column_indices.get(f"{name}[T.{text}]", column_indices.get(f"{name}[{text}]", -1))
            for text in texts
        ]
        if texts and level_columns.count(-1) == len(texts) - len(columns):
            terms.append(
                Term(
                    name, [f"{name}[{level}]" for level in categories[name]], level_columns, categories[name]
                )
            )
        else:
            terms.append(Term(name, columns, [column_indices[column] for column in columns]))
    if not terms:
        raise GMEError("There is no covariate to match. Give at least one besides the intercept.")
    return terms


def build_features(terms: list[Term], exog: Array) -> Array:
    """Return the covariates, reference levels included, with shape (covariate_count, row_count)."""
    features = np.ascontiguousarray(exog.T[[column for term in terms for column in term.columns]])
    for term, term_range in zip(terms, get_term_ranges(terms), strict=True):
        if -1 in term.columns:
            reference = term_range[term.columns.index(-1)]
            features[reference] = 0.0
            features[reference] = 1 - features[term_range.start : term_range.stop].sum(axis=0)
    return features


def get_term_ranges(terms: list[Term]) -> list[range]:
    """Return the range of each term's covariates."""
    offsets = np.cumsum([len(term.columns) for term in terms])
    return [range(end - len(term.columns), end) for term, end in zip(terms, offsets, strict=True)]


def _read_named_targets(terms: list[Term], user_value: Any, parameter_name: str) -> tuple[Targets, Array]:
    """Return the means or totals by covariate, and a mask of those that were named, even as NaN."""
    if (
        isinstance(user_value, list)
        and user_value
        and all(isinstance(item, pd.Series) for item in user_value)
    ):
        names = [item.index.name for item in user_value]
        user_value = dict(zip(names, user_value, strict=True))
        if len(user_value) < len(names) or None in user_value:
            raise GMEError(
                f"Each Series in {parameter_name} needs its own category as the name of its index."
            )
    covariate_count = sum(len(term.columns) for term in terms)
    total = as_total(user_value)
    if total.cells is not None:
        raise GMEError(f"A Total in {parameter_name} takes no cells.")
    template = get_template(total)
    if not isinstance(template, Mapping | pd.Series):
        targets = read_targets(total, parameter_name)
        if len(targets.values) != covariate_count or any(term.levels for term in terms):
            raise GMEError(
                f"Give {parameter_name} as a dict, by name: {[term.variable for term in terms][:12]}."
            )
        return targets, np.ones(covariate_count, dtype=bool)
    if isinstance(template, pd.Series):
        validate_unique(template.index, parameter_name)

    covariate_indices, categories = _index_names(terms)
    parts = []
    positions = []
    for key, entry in [(None, total)] if isinstance(user_value, Total) else user_value.items():
        entry = as_total(entry)
        value = get_template(entry)
        value = value if isinstance(value, Mapping) else as_series(value)
        labels = value.keys() if isinstance(value, Mapping | pd.Series) else None
        parts.append(read_targets(entry, f"{parameter_name}[{key!r}]"))
        if labels is None:
            if key in categories and key not in covariate_indices:
                raise GMEError(
                    f"{key!r} is a category, so {parameter_name} needs a dict from its levels to numbers."
                )
            positions.append(
                _find_covariate(covariate_indices, key, f"covariate in {parameter_name}", [*categories])
            )
        elif key is None:
            positions += [
                _find_covariate(covariate_indices, label, f"covariate in {parameter_name}", [])
                for label in labels
            ]
        elif key in categories:
            positions += _find_levels(*categories[key], list(labels), parts[-1].values, parameter_name)
        elif key in covariate_indices:
            raise GMEError(
                f"{parameter_name} gives levels for {key!r}, which is numeric. Write C({key}) in a formula."
            )
        else:
            raise build_unknown_name_error(f"category in {parameter_name}", key, categories)
        if len(positions) != sum(len(part.values) for part in parts):
            raise GMEError(f"{parameter_name}[{key!r}] must be one number.")
    if not parts:
        raise GMEError(f"{parameter_name} is empty.")
    target_counts = np.bincount(
        [position for position in positions if position >= 0], minlength=covariate_count
    )
    if target_counts.max() > 1:
        names = [name for term in terms for name in term.covariates]
        raise GMEError(f"{parameter_name} gives {names[target_counts.argmax()]!r} twice.")
    return scatter_targets(
        Targets.concatenate(parts), np.array(positions), covariate_count
    ), target_counts > 0


def _index_names(terms: list[Term]) -> tuple[dict[str, int], dict[str, tuple[Term, int]]]:
    """Map every name of a covariate to its index, and every category to its term and first index."""
    covariate_indices: dict[str, int] = {}
    categories = {}
    for term, term_range in zip(terms, get_term_ranges(terms), strict=True):
        covariate_indices |= dict(zip(term.covariates, term_range, strict=True))
        if term.levels is not None:
            categories[term.name] = categories[term.variable] = term, term_range.start
            covariate_indices |= {
                name.replace(f"{term.name}[", f"{term.name}[T."): k
                for name, k in zip(term.covariates, term_range, strict=True)
            }
        if term.levels == [False, True] or (term.levels is None and len(term_range) == 1):
            covariate_indices[term.variable] = term_range[-1]
    return covariate_indices, categories


def _find_covariate(
    covariate_indices: dict[str, int], key: Any, parameter_name: str, other_names: list[str]
) -> int:
    if key in ("Intercept", "const") and key not in covariate_indices:
        return -1
    if str(key) not in covariate_indices:
        raise build_unknown_name_error(parameter_name, key, [*other_names, *covariate_indices])
    return covariate_indices[str(key)]


def _find_levels(term: Term, start: int, labels: list[Any], values: Array, parameter_name: str) -> list[int]:
    position = {level: start + k for k, level in enumerate(term.levels or [])}
    for label, value in zip(labels, values, strict=True):
        if label not in position and abs(value) > 0:
            error = build_unknown_name_error(
                f"level of {term.variable!r} in {parameter_name}:", to_builtin(label), position
            )
            if str(label) in map(str, position):
                raise GMEError(f"{error} Its type differs from the data's.")
            raise GMEError(f"{error} A level without observations can get no weight: merge it with another.")
    return [position.get(label, -1) for label in labels]


def read_means(
    terms: list[Term], means: Any, totals: Any, population: float | None
) -> tuple[Targets, float | None]:
    """Return each covariate's target mean, from ``means`` and ``totals``, and any population size."""
    covariate_count = sum(len(term.columns) for term in terms)
    parts = []
    target_counts = np.zeros(covariate_count, dtype=int)
    for parameter_name, user_value in (("means", means), ("totals", totals)):
        if user_value is None:
            continue
        targets, mask = _read_named_targets(terms, user_value, parameter_name)
        if parameter_name == "totals":
            population = population or _infer_population(terms, targets, user_value)
        size = population if population and parameter_name == "totals" else 1.0
        targets = _normalize_level_sums(terms, targets, size, parameter_name)
        targets = targets.transform(partial(_divide, divisor=size))
        parts.append((targets, np.where(mask, np.arange(covariate_count), -1)))
        target_counts += mask
    for term, term_range in zip(terms, get_term_ranges(terms), strict=True):
        if target_counts[term_range].max() > 1:
            raise GMEError(f"{term.name!r} has both a mean and a total. Give one.")
        if not (target_counts[term_range].any() if term.levels else target_counts[term_range].all()):
            name = term.name if term.levels else term.covariates[target_counts[term_range].argmin()]
            raise GMEError(f"{name!r} has no target. Give it one, or NaN to leave it free.")
    positions = np.concatenate([positions for _, positions in parts])
    return scatter_targets(
        Targets.concatenate([targets for targets, _ in parts]), positions, covariate_count
    ), population


def _divide(values: Array, divisor: float) -> Array:
    return values / divisor


def _infer_population(terms: list[Term], totals: Targets, user_value: Any) -> float:
    """Return the intercept's total, or else the sum over the most precisely known category."""
    for key in ("Intercept", "const"):
        if isinstance(user_value, Mapping | pd.Series) and key in user_value:
            population = as_total(user_value[key]).value
            if not (isinstance(population, Real) and 0 < float(population) < np.inf):
                raise GMEError(f"totals[{key!r}] must be a positive number; got {user_value[key]!r}.")
            return float(population)
    candidates = [
        (totals.variance[term_range].sum(), totals.values[term_range].sum())
        for term, term_range in zip(terms, get_term_ranges(terms), strict=True)
        if term.levels and totals.values[term_range].sum() > 0 and not totals.is_inequality[term_range].any()
    ]
    if not candidates:
        raise GMEError(
            "totals need the population's size: give population=, or a total for every level of a category."
        )
    return float(min(candidates, key=lambda pair: pair[0])[1])


def _normalize_level_sums(terms: list[Term], targets: Targets, size: float, parameter_name: str) -> Targets:
    """Scale each category's exact targets to sum to ``size``, if they differ from it only by rounding."""
    values = targets.values.copy()
    for term, term_range in zip(terms, get_term_ranges(terms), strict=True):
        if not term.levels:
            continue
        if parameter_name == "means" and (largest := np.fmax.reduce(values[term_range])) > 1.5:
            raise GMEError(
                f"The means of {term.variable!r} are its levels' shares, but one is {largest:g}. Divide "
                "percentages by 100, and give counts as totals."
            )
        if not targets.is_exact[term_range].all():
            continue
        level_sum = values[term_range].sum()
        rounding = _ROUNDING_PER_LEVEL[parameter_name] * len(term_range)
        if abs(level_sum - size) > np.clip(rounding, targets.tolerance * size, _MAX_ROUNDING * size):
            raise InfeasibleError(
                f"The {parameter_name} of {term.variable!r} sum to {level_sum:.12g}, and must sum to "
                f"{size:.12g}. Scale them, or give them an error, as in Total(values, cv=0.01)."
            )
        values[term_range] *= size / level_sum
    return replace(targets, values=values)
