"""Format 3 records, as tagged dicts, from the format 2 values that every kind of fit has."""

from typing import Any, TypeAlias

import numpy as np

from gmeest._jit import Array

State: TypeAlias = dict[str, Any]


def build_record(tag: str, /, **values: Any) -> State:
    """Return a format 3 record."""
    return {"__type__": tag, **values}


def extend_record(record: State, tag: str, /, **values: Any) -> State:
    """Return ``record`` under another ``tag``, with further ``values``."""
    return record | build_record(tag, **values)


def select_prefix(values: State, prefix: str) -> State:
    """Return the items whose keys begin with ``prefix``, without it."""
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def convert_support(support: State | None) -> State | None:
    """Return a ``support`` record, or None for None."""
    if support is None:
        return None
    return build_record(
        "support", points=support["points"], weights=support["weights"], natural_params=support["tilt"]
    )


def convert_loss(matrix: Array) -> State:
    """Return the ``quadratic_loss`` of a factor that has its target as a last column."""
    return build_record("quadratic_loss", factor=matrix[:, :, :-1], target=matrix[:, :, -1])


def convert_cross_products(saved_statistics: State, prefix: str = "") -> State:
    """Return the ``cross_products`` that ``saved_statistics`` holds under ``prefix``."""
    return build_record(
        "cross_products",
        count=saved_statistics[f"{prefix}count"],
        weight=saved_statistics[f"{prefix}weight"],
        mean=saved_statistics[f"{prefix}means"],
        factor=saved_statistics[f"{prefix}scatter"],
    )


def convert_error_spec(errors: State) -> State:
    """Return an ``error_spec`` record."""
    return build_record(
        "error_spec",
        rule=errors["rule"],
        support=convert_support(errors["law"]),
        noise_weight=errors["noise_weight"],
        noise_variance=errors["noise_variance"],
    )


def convert_support_spec(coefficients: State) -> State:
    """Return a ``support_spec`` record."""
    return build_record(
        "support_spec",
        support=convert_support(coefficients["support"]),
        is_automatic=coefficients["automatic"],
        point_counts=coefficients["counts"],
        n_points=coefficients["n_points"],
        is_common=coefficients["one_for_all"],
        prior_mean=coefficients["prior_mean"],
        empirical_bayes=coefficients["empirical_bayes"],
        bounds=None,
        is_reused=None,
    )


def convert_rows(rows: State, tag: str, *array_names: str) -> State:
    """Return a sample record with ``endog``, ``exog`` and ``array_names``, of which absent ones are None."""
    arrays = rows["arrays"] | {"frequencies": rows["frequencies"], "weights": rows["weights"]}
    names = ("endog", "exog", "frequencies", "weights", *array_names)
    return build_record(tag, **{name: add_batch_axis(arrays.get(name)) for name in names})


def add_batch_axis(array: Array | None) -> Array | None:
    """Return ``array`` as a batch of one, or None for None."""
    return None if array is None else array[None]


def convert_plan(saved_regularization: State, nuisance: Any) -> State:
    """Return the ``regularization`` of a format 2 ``plan``."""
    restrictions = None
    if saved_regularization["restrictions"] is not None:
        matrix, bound, is_equality, labels = saved_regularization["restrictions"]
        restrictions = build_record(
            "restrictions", matrix=matrix, bound=bound, is_equality=is_equality, labels=labels
        )
    errors = None
    if saved_regularization["error_support"] is not None:
        errors = build_record(
            "error_term",
            support=convert_support(saved_regularization["error_support"]),
            noise_ratio=saved_regularization["noise_ratio"],
            is_calibrated=saved_regularization["calibrated"],
            unit_variance=saved_regularization["constants"].get("unit", np.ones(1)),
        )
    return build_record(
        "regularization",
        support=convert_support(saved_regularization["support"]),
        penalty_weights=saved_regularization["weight"],
        is_informative=saved_regularization["asserted"],
        is_unpenalized=None,
        null_space_inflation=1.0,
        restrictions=restrictions,
        errors=errors,
        mean_weight=saved_regularization["constants"].get("mean_weight", np.ones(1)),
        nuisance=nuisance,
    )


def convert_chain_covariance(covariance: State | None) -> State | None:
    """Return a ``chain_covariance`` record, or None for None."""
    if covariance is None:
        return None
    return build_record(
        "chain_covariance",
        score_factor=covariance["scores"],
        prior_error_factor=covariance["prior_errors"],
        estimate_error_factor=covariance["estimate_errors"],
        score_scale=covariance["level"],
        noise_variance=covariance["noise"],
    )
