"""The saved state of `Beliefs`, in the schema of docs/file-format.md."""

from typing import Any

import pandas as pd

from gmeest.data.stored import StoredValue
from gmeest.harmony.beliefs import Beliefs
from gmeest.harmony.gains.choice import GainsSpec
from gmeest.harmony.gains.mixture import Components, Mixture
from gmeest.harmony.gains.tents import Tents
from gmeest.harmony.learning.em import Moments
from gmeest.harmony.learning.targets import MomentFit
from gmeest.harmony.sampling.density import Density
from gmeest.harmony.sampling.extrapolation import Extrapolation
from gmeest.harmony.sampling.mixture_density import MixtureDensity
from gmeest.harmony.state import BeliefState, LearnerOptions, TrainingRows
from gmeest.harmony.variables.columns import Variables
from gmeest.harmony.variables.scales import Logarithm, NormalScores, Scale
from gmeest.harmony.variables.space import Space
from gmeest.io.designs import (
    decode_design,
    decode_stored,
    encode_design,
    encode_stored,
)

SavedState = dict[str, Any]


def encode_state(beliefs: Beliefs) -> SavedState:
    state = beliefs._state
    gains_spec = state.gains_spec
    options = state.options
    fit = state.fit
    rows = state.rows
    gains = state.density.gains
    moments = state.density.extrapolation
    return {
        "variables": _encode_variables(state.variables),
        "space": _encode_space(gains.space),
        "gains": {
            "kind": gains_spec.kind,
            "pairs": gains_spec.pairs,
            "events": gains_spec.events,
            "event_names": gains_spec.names,
            "kappa": gains_spec.kappa,
            "function": gains_spec.function
            and encode_stored(StoredValue("the gains function", gains_spec.function)),
            "knots": gains.knots if isinstance(gains, Tents) else None,
            "components": _encode_components(gains.components) if isinstance(gains, Mixture) else None,
        },
        "weights": state.density.weights,
        "options": {
            "method": options.method,
            "exact": options.exact,
            "draws": options.draws,
            "maxiter": options.maxiter,
        },
        "fit": fit
        and {
            "target": fit.target,
            "fitted": fit.fitted,
            "converged": fit.converged,
            "iterations": fit.iterations,
            "error": fit.error,
        },
        "nobs": state.nobs,
        "mean_and_std": state.mean_and_std,
        "moments": moments
        and {
            "mean": moments.unit_moments.mean,
            "covariance": moments.unit_moments.cov,
            "own_covariance": moments.raw_moments.cov,
        },
        "rows": rows and {"values": rows.values, "counts": rows.counts},
        "recent": state.recent,
    }


def decode_state(saved: SavedState) -> Beliefs:
    gains, options, fit, rows, moments = (
        saved[key] for key in ("gains", "options", "fit", "rows", "moments")
    )
    variables = _decode_variables(saved["variables"])
    weights = saved["weights"]
    function = gains["function"] and decode_stored(gains["function"]).get()
    gains_spec = GainsSpec(
        gains["kind"], gains["pairs"], gains["events"], gains["kappa"], gains["event_names"], function
    )
    extrapolation = moments and Extrapolation(
        Moments(moments["mean"], moments["covariance"], saved["nobs"]),
        Moments(saved["mean_and_std"][0], moments["own_covariance"], saved["nobs"]),
    )
    space = _decode_space(variables.names, saved["space"])
    density: Density
    if gains["components"] is None:
        density = Density(gains_spec.build_gains(space, gains["knots"]), weights, extrapolation)
    else:
        density = MixtureDensity(Mixture(space, _decode_components(gains["components"])))
    state = BeliefState(
        variables,
        gains_spec,
        density,
        LearnerOptions(options["method"], options["exact"], options["draws"], options["maxiter"]),
        fit
        and MomentFit(
            weights, fit["target"], fit["fitted"], fit["converged"], fit["iterations"], fit["error"]
        ),
        saved["mean_and_std"],
        saved["nobs"],
        rows and TrainingRows(rows["values"], rows["counts"]),
        saved["recent"],
    )
    return Beliefs(state)


def _to_index(items: list[Any]) -> pd.Index:
    return pd.Index(items, dtype=object, tupleize_cols=False)


def _encode_variables(variables: Variables) -> SavedState:
    unlagged = variables.unlagged
    return {
        "columns": _to_index(unlagged.columns),
        "levels": [_to_index(unlagged.levels.get(name, [])) for name in unlagged.columns],
        "kinds": [unlagged.kinds.get(name) for name in unlagged.columns],
        "design": None if unlagged.design is None else encode_design(unlagged.design),
        "unused_columns": _to_index(variables.unused_columns),
        "lags": variables.lags,
    }


def _decode_variables(saved: SavedState) -> Variables:
    columns = list(saved["columns"])
    return Variables(
        columns,
        {name: list(levels) for name, levels in zip(columns, saved["levels"], strict=True) if len(levels)},
        None if saved["design"] is None else decode_design(saved["design"]),
        list(saved["unused_columns"]),
        {name: kind for name, kind in zip(columns, saved["kinds"], strict=True) if kind},
    ).add_lags(saved["lags"])


def _encode_components(components: Components) -> SavedState:
    return {
        "probabilities": components.probabilities,
        "means": components.means,
        "covariances": components.covariances,
        "sample_covariances": components.sample_covariances,
        "boundary_masses": components.boundary_masses,
        "count": components.component_count,
    }


def _decode_components(saved: SavedState) -> Components:
    return Components(
        saved["probabilities"],
        saved["means"],
        saved["covariances"],
        saved["sample_covariances"],
        saved["boundary_masses"],
        saved["count"],
    )


def _encode_scale(scale: Scale | None) -> SavedState | None:
    if isinstance(scale, Logarithm):
        return {"kind": "log", "shift": scale.shift, "tangent_below": scale.tangent_below}
    return None if scale is None else {"kind": "scores", "values": scale.values, "scores": scale.scores}


def _decode_scale(saved: SavedState) -> Scale:
    if saved["kind"] == "log":
        return Logarithm(saved["shift"], saved["tangent_below"])
    return NormalScores(saved["values"], saved["scores"])


def _encode_space(space: Space) -> SavedState:
    return {
        "groups": space.groups,
        "scales": [_encode_scale(space.scales.get(i)) for i in range(len(space.names))],
        "box": space.box,
        "boxed": space.is_boxed,
        "bounds": space.bounds,
        "given_bounds": space.user_bounds,
        "range": space.observed_range,
        "censored": space.censoring_limits,
        "whole": space.is_integer,
        "piles": space.boundary_masses,
        "capture": space.snap_distances,
        "skew": space.lognormal_params,
        "tails": space.tail_stretch,
        "identities": space.identities,
        "identity_tolerances": space.identity_tolerances,
    }


def _decode_space(names: tuple[Any, ...], saved: SavedState) -> Space:
    return Space(
        names,
        groups=saved["groups"],
        scales={i: _decode_scale(scale) for i, scale in enumerate(saved["scales"]) if scale},
        box=saved["box"],
        is_boxed=saved["boxed"],
        bounds=saved["bounds"],
        user_bounds=saved["given_bounds"],
        observed_range=saved["range"],
        censoring_limits=saved["censored"],
        is_integer=saved["whole"],
        boundary_masses=saved["piles"],
        snap_distances=saved["capture"],
        lognormal_params=saved["skew"],
        tail_stretch=saved["tails"],
        identities=saved["identities"],
        identity_tolerances=saved["identity_tolerances"],
    )
