"""Read a selection model's options for its coefficients and errors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.error_support import build_error_spec, validate_common_error_support
from gmeest.base.support_points import read_common_support, validate_point_count
from gmeest.base.supports import read_supports
from gmeest.errors import GMEError, validate_names
from gmeest.estimation.estimator import Estimator
from gmeest.selection.control import ControlFunctionEstimator
from gmeest.selection.family import LATENT, LIKELIHOOD, SELECTION_PREFIX
from gmeest.selection.latent import LatentEstimator
from gmeest.selection.likelihood import HeckmanEstimator
from gmeest.supports.error_support import ERROR_RULES, ErrorSpec
from gmeest.supports.specification import SupportSpec


@dataclass(frozen=True)
class CoefficientOptions:
    """The user's options for a group of coefficients."""

    support: Any
    prior: Any
    prior_mean: Any
    prior_sd: Any


@dataclass(frozen=True)
class ErrorOptions:
    """The user's options for the errors, and for the latent estimator's z*."""

    error_support: Any
    latent_support: Any
    selection_error_support: Any
    n_error_points: int


@dataclass(frozen=True)
class NameGroups:
    """The names of the outcome's regressors, of the errors' parameters, and of the selection regressors."""

    outcome: list[str]
    errors: list[str]
    selection: list[str]  # without their prefix


def read_coefficient_specs(
    names: NameGroups, outcome: CoefficientOptions, selection: CoefficientOptions, n_points: int
) -> list[SupportSpec]:
    """Return the specification of each group of ``names`` that is not empty."""
    supports = _split_option("support", outcome.support, selection.support, names)
    priors = _split_option("prior", outcome.prior, selection.prior, names)
    prior_means = _split_option("prior_mean", outcome.prior_mean, selection.prior_mean, names)
    prior_sds = _split_option("prior_sd", outcome.prior_sd, selection.prior_sd, names)
    if isinstance(selection.support, str):
        validate_names("selection_support rule", [selection.support], ("automatic", "auto"))
    groups = ((names.outcome, ""), (names.errors, ""), (names.selection, "selection_"))
    return [
        read_supports(group_names, support, prior, prior_mean, n_points, prefix, prior_sd=prior_sd)
        for (group_names, prefix), support, prior, prior_mean, prior_sd in zip(
            groups, supports, priors, prior_means, prior_sds, strict=True
        )
        if group_names
    ]


def build_estimator(estimator_name: str, options: ErrorOptions, n_points: int, row_count: int) -> Estimator:
    """Return the estimator. The control function always calibrates the weight of its errors."""
    support = options.error_support
    for name in ("latent_support", "selection_error_support"):
        if estimator_name != LATENT and getattr(options, name) is not None:
            raise GMEError(f"{name} belongs to estimator='latent'. {estimator_name!r} does not use it.")
    if estimator_name == LIKELIHOOD:
        if support is not None or options.n_error_points != 3:
            raise GMEError(
                "estimator='likelihood' has normal errors, and takes neither error_support nor "
                "n_error_points. To bound sigma, give 'log_sigma' a support."
            )
        return HeckmanEstimator()
    error_point_count = validate_point_count("n_error_points", options.n_error_points)
    validate_common_error_support(support, row_count)
    rule = "automatic" if support is None else None
    if isinstance(support, str):
        rule = "automatic" if support == "auto" else support
        validate_names("error_support rule", [rule], ERROR_RULES)
    errors = read_common_support(
        None if rule else support, None, error_point_count, False, "error support", 1
    )
    if estimator_name == LATENT:
        return LatentEstimator(
            build_error_spec(rule, errors, support, None),
            _read_points(options.latent_support, n_points, "latent support"),
            _read_points(options.selection_error_support, error_point_count, "selection error support"),
        )
    return ControlFunctionEstimator(ErrorSpec(rule, errors))


def _read_points(support: Any, point_count: int, parameter_name: str) -> Array | None:
    if support is None:
        return None
    return read_common_support(support, None, point_count, False, parameter_name, 1).points[0]


def _split_option(
    option_name: str, value: Any, selection_value: Any, names: NameGroups
) -> tuple[Any, Any, Any]:
    """Return the option's value for each group of ``names``.

    ``value`` may name any coefficient of ``params``, so that a fit's own table can be passed back.
    """
    unprefixed_names = {SELECTION_PREFIX + name: name for name in names.selection}
    all_names = [*names.outcome, *names.errors, *unprefixed_names]
    longer_lengths = {len(names.outcome) + len(names.errors), len(all_names)} - {len(names.outcome)}
    if _has_entry_per_coefficient(option_name, value) and len(value) in longer_lengths:
        value = dict(zip(all_names, value, strict=False))

    selection_keys = _list_keys(selection_value)
    if selection_keys:
        renames = {
            key: key if key in names.selection else unprefixed_names.get(key, key) for key in selection_keys
        }
        selection_value = _select_entries(selection_value, renames)
    keys = _list_keys(value)
    if not keys:
        return value, None, selection_value

    validate_names(f"coefficient in {option_name}:", keys, all_names)
    outcome_entries = _select_entries(value, {key: key for key in keys if key in names.outcome})
    error_entries = _select_entries(value, {key: key for key in keys if key in names.errors})
    selection_entries = _select_entries(
        value, {key: unprefixed_names[key] for key in keys if key in unprefixed_names}
    )
    if selection_entries is None:
        return outcome_entries, error_entries, selection_value
    if selection_value is not None:
        raise GMEError(
            f"{option_name} names selection coefficients, and selection_{option_name} is given too. Use one "
            "of them."
        )
    return outcome_entries, error_entries, selection_entries


def _has_entry_per_coefficient(option_name: str, value: Any) -> bool:
    """Return whether ``value`` is an unlabeled sequence over coefficients, and not over support points."""
    is_moment = option_name in ("prior_mean", "prior_sd")
    if isinstance(value, list | tuple):
        return is_moment or any(hasattr(entry, "__len__") for entry in value)
    return isinstance(value, np.ndarray) and value.ndim == (1 if is_moment else 2)


def _list_keys(value: Any) -> list[Any]:
    """Return the coefficients that an option names, if any."""
    if isinstance(value, pd.Series | pd.DataFrame):
        return list(value.index) if value.index.inferred_type == "string" else []
    return list(map(str, value)) if isinstance(value, Mapping) else []


def _select_entries(value: Any, renames: dict[str, str]) -> Any:
    """Return the entries of ``value`` that ``renames`` has, under their new names; None without any."""
    if not renames:
        return None
    if isinstance(value, Mapping):
        return {renames[str(key)]: entry for key, entry in value.items() if str(key) in renames}
    return value[value.index.isin(renames)].rename(index=renames)
