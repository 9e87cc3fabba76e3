"""The saved state of `MarkovResults`."""

from typing import Any

import pandas as pd

from gmeest.entropy.tables.pairs import Pairs, Products
from gmeest.io.states.uncertainty import decode_uncertainty, encode_uncertainty
from gmeest.tables.information import InformationSteps
from gmeest.tables.markov.records import CovariateEffects, FitOptions, FitStatistics, Observed, Transition
from gmeest.tables.markov.results import MarkovResults

# The saved key of each field, by record.
_PRODUCT_KEYS = {
    "before": "before",
    "after": "after",
    "trend": "trend",
    "row_count": "count",
    "has_counts": "counted",
}
_PAIR_KEYS = {name: name for name in ("before", "after", "sizes", "steps", "times")}
_OBSERVED_KEYS = {
    "labels": "rows",
    "fitted": "fitted",
    "periods": "periods",
    "regions": "regions",
    "last_counts": "last",
    "flows": "flows",
}
_TRANSITION_KEYS = {
    "origins": "origins",
    "destinations": "destinations",
    "probabilities": "transition",
    "prior": "prior",
    "exposure": "leaving",
    "steady_state": "steady_state",
}
_EFFECT_KEYS = {
    name: name
    for name in (
        "names",
        "means",
        "baseline",
        "coefficients",
        "marginal_effects",
        "covariance_factor",
        "evidence",
    )
}
_OPTION_KEYS = {
    "is_districts": "districts",
    "prior_name": "prior",
    "prior_weight": "prior_weight",
    "error_support": "error_support",
    "constraints": "constraints",
    "entry_exit": "entry_exit",
    "pool_size": "pool_size",
    "closed_panel": "closed_panel",
    "step_length": "step_length",
    "time_unit": "time_unit",
}
_STATISTIC_KEYS = {
    "nobs": "nobs",
    "dropped_count": "n_dropped",
    "df_resid": "df_resid",
    "scale": "scale",
    "rmse": "rmse",
    "drift_evidence": "drift_evidence",
    "method": "method",
}


def encode_state(results: MarkovResults) -> dict[str, Any]:
    observed = results._observed
    products = results._transition.products
    return _encode(results._transition, _TRANSITION_KEYS) | {
        "shrinkage": results.shrinkage.to_numpy(),
        "products": [{"step": step} | _encode(part, _PRODUCT_KEYS) for step, part in products.items()],
        "uncertainty": encode_uncertainty(results.uncertainty),
        "observed": observed and _encode(observed, _OBSERVED_KEYS) | _encode(observed.pairs, _PAIR_KEYS),
        "effects": results._effects and _encode(results._effects, _EFFECT_KEYS),
        "information": {"rows": results.information.index, "nats": results.information.to_numpy()},
        "facts": _encode(results._options, _OPTION_KEYS) | _encode(results._statistics, _STATISTIC_KEYS),
    }


def decode_state(state: dict[str, Any]) -> MarkovResults:
    observed = state["observed"]
    information = state["information"]
    products = {part["step"]: Products(**_decode(part, _PRODUCT_KEYS)) for part in state["products"]}
    return MarkovResults(
        Transition(products=products, **_decode(state, _TRANSITION_KEYS)),
        decode_uncertainty(state["uncertainty"]),
        observed
        and Observed(pairs=Pairs(**_decode(observed, _PAIR_KEYS)), **_decode(observed, _OBSERVED_KEYS)),
        state["effects"] and CovariateEffects(**_decode(state["effects"], _EFFECT_KEYS)),
        FitOptions(**_decode(state["facts"], _OPTION_KEYS)),
        FitStatistics(**_decode(state["facts"], _STATISTIC_KEYS)),
        InformationSteps(pd.Series(information["nats"], information["rows"], name="information").copy),
        state["shrinkage"].copy,
    )


def _encode(record: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(record, field) for field, key in keys.items()}


def _decode(state: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {field: state[key] for field, key in keys.items()}
