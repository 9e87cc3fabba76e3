"""Marginal effects of any response, with their covariance by the delta method."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeVar

import numpy as np

from gmeest._jit import Array
from gmeest.base.chain_results import ChainResults
from gmeest.base.effect_averages import EffectAverager, ResponseValues
from gmeest.base.effects_table import EffectsTable
from gmeest.base.estimates import derive_uncertainty
from gmeest.base.fit_results import FitResults
from gmeest.base.regressors import (
    ColumnGroups,
    PooledSample,
    Regressors,
    read_column_regressors,
    read_variable_regressors,
)
from gmeest.data.design import Design
from gmeest.errors import GMEError, validate_names

ResultsT = TypeVar("ResultsT", bound=FitResults[Any, Any])
TableT = TypeVar("TableT", bound=EffectsTable)

_METHOD_LABELS = {"dydx": "dy/dx", "eyex": "d(lny)/d(lnx)", "dyex": "dy/d(lnx)", "eydx": "d(lny)/dx"}


@dataclass(frozen=True)
class EffectOptions:
    """The validated arguments of ``get_margeff``."""

    at: str = "overall"
    dummy: bool = False
    _: KW_ONLY
    method: str = "dydx"
    atexog: Mapping[Any, Any] | None = None
    by: str = "variable"
    data: Any = None

    def __post_init__(self) -> None:
        validate_names("value of at", [self.at], ("overall", "mean"))
        validate_names("value of dummy", [self.dummy], (False, True))
        validate_names("method", [self.method], _METHOD_LABELS)
        validate_names("value of by", [self.by], ("variable", "column"))
        if self.atexog is not None and not isinstance(self.atexog, Mapping):
            raise GMEError(f"atexog must be a dict from regressors' names to values; got {self.atexog!r}.")


@dataclass(frozen=True, kw_only=True)
class EffectTarget:
    """What a family supplies for marginal effects. Its default designs and matrices are the main block's."""

    which: str
    description: str
    evaluate: Callable[..., ResponseValues]  # takes a matrix for each design, which it must not modify
    output_suffixes: Sequence[str] = ("",)
    designs: Sequence[Design] | None = None
    matrices: Sequence[Array] | None = None
    column_groups: ColumnGroups | None = None
    transform_factor: Callable[[Array], Array] | None = None  # replaces that of the fit's `Covariance`


def build_linear_target(params: Array) -> EffectTarget:
    """Return the target X beta."""

    def evaluate(exog: Array) -> ResponseValues:
        return (exog @ params)[None], lambda weights: weights @ exog

    return EffectTarget(which="mean", description="the mean outcome", evaluate=evaluate)


def pool_chain_rows(results: ResultsT) -> ResultsT:
    """Return results on the rows that effects average over: all those of a chain at full memory."""
    if not (
        isinstance(results, ChainResults) and results._reports_chain and results._chain_summary.is_pooled
    ):
        return results
    stored_samples = results.get_chain_state().stored_samples
    if stored_samples is None:
        raise GMEError(
            "Marginal effects average over the rows of all the samples of a chain, and some were removed. "
            "results.last_sample.get_margeff() averages over the last sample."
        )
    data = PooledSample.from_samples([stored.data for stored in stored_samples])
    derived = replace(results.derived, diagnostics=results._diagnostics)
    return type(results)(
        results.model.replace_parts(data=data), results.record, results.uncertainty, None, derived
    )


def estimate_marginal_effects(
    results: FitResults[Any, Any],
    targets: Sequence[EffectTarget],
    options: EffectOptions,
    table_class: type[TableT],
) -> TableT:
    """Return the table of ``get_margeff``. The first target describes all of them."""
    weights = results._sample.total_weights[0]
    regressors_by_target = [_read_regressors(results, target, options) for target in targets]
    _validate_atexog(options.atexog or {}, regressors_by_target)
    rows: dict[str, Array] = {}
    for target, regressors in zip(targets, regressors_by_target, strict=True):
        averager = EffectAverager(
            target.evaluate, regressors, weights / weights.sum(), options.at, options.method, options.atexog
        )
        effects = averager.compute_effects()
        for output_index, suffix in enumerate(target.output_suffixes):
            rows |= {name + suffix: values[output_index] for name, values in effects.items()}
    if not rows:
        raise GMEError("There are no marginal effects: the model has no regressor but a constant.")
    stacked = np.stack(list(rows.values()))
    target = targets[0]
    transform_factor = target.transform_factor or results.uncertainty.covariance.transform_factor
    header = [
        ("Dep. Variable:", results.model.endog_names),
        ("Effect on:", target.which),
        ("At:", options.at),
    ]
    notes = [f"Effects on {target.description}. {regressors_by_target[0].description}"]
    if options.dummy:
        notes.append("The effect of a 0/1 column is that of a change from 0 to 1.")
    if options.atexog:
        notes.append(f"Evaluated at {dict(options.atexog)}.")
    return table_class(
        list(rows),
        stacked[:, 0],
        derive_uncertainty(results.uncertainty, transform_factor(stacked[:, 1:])),
        nobs=round(results._sample.nobs[0]),
        notes=notes,
        header=header,
        label=_METHOD_LABELS[options.method],
    )


def _read_regressors(
    results: FitResults[Any, Any], target: EffectTarget, options: EffectOptions
) -> Regressors:
    designs = target.designs or [results.model.design]
    matrices = [np.asfortranarray(matrix) for matrix in target.matrices or [results._sample.exog[0]]]
    if options.by == "variable" and all(design.formula for design in designs):
        return read_variable_regressors(designs, matrices, results._data, options.data, options.dummy)
    return read_column_regressors(designs, matrices, target.column_groups, options.dummy)


def _validate_atexog(atexog: Mapping[Hashable, Any], regressors_by_target: Sequence[Regressors]) -> None:
    by_name = {name: item for regressors in regressors_by_target for name, item in regressors.by_name.items()}
    validate_names("regressor in atexog", atexog, list(by_name))
    for name, value in atexog.items():
        is_finite_number = isinstance(value, int | float | np.number) and np.isfinite(value)
        if np.ndim(value) or (by_name[name].values is not None and not is_finite_number):
            raise GMEError(
                f"atexog[{name!r}] must be one finite number, or a category's level; got {value!r}."
            )
        if by_name[name].values is None:
            levels = [by_name[name].reference, *by_name[name].contrasts.values()]
            validate_names(f"level of {name!r}:", [value], levels)
