"""Migration of format 1 beliefs, which were boxed, had only logarithmic scales and stored no moments."""

from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.io.format1 import design

_CONTINUOUS = -2


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    variables, gains, fit, rows = (state[key] for key in ("variables", "choice", "learned", "record"))
    is_default_fit = gains["kind"] == "pairwise" and not state["recipe"]["exact"]
    return {
        "variables": {
            "columns": variables["columns"],
            "levels": variables["levels"],
            "kinds": [None] * len(variables["columns"]),
            "design": variables["design"] and design.migrate_state(variables["design"]),
            "unused_columns": variables["spare"],
            "lags": 0,
        },
        "space": _upgrade_space(state["space"]),
        "gains": {
            "kind": gains["kind"],
            "pairs": gains["pairs"],
            "events": gains["events"],
            "event_names": gains["names"],
            "kappa": gains["kappa"],
            "function": gains["function"],
            "knots": state["knots"],
        },
        "weights": state["weights"],
        "options": {key: state["recipe"][key] for key in ("method", "exact", "draws", "maxiter")},
        "fit": fit and {key: fit[key] for key in ("target", "fitted", "converged", "iterations", "error")},
        "nobs": state["nobs"],
        "mean_and_std": state["spread"],
        "moments": _recover_moments(state["space"], fit["target"], state["spread"][1])
        if is_default_fit
        else None,
        "rows": rows and {"values": rows["values"], "counts": rows["counts"]},
        "recent": None,
    }


def _upgrade_space(space: dict[str, Any]) -> dict[str, Any]:
    shift = space["shift"]
    box = space["box"]
    variable_count = space["shift"].size
    threshold = np.log(space["threshold"] + shift)
    return {
        "groups": space["groups"],
        "scales": [
            None
            if np.isnan(log_shift)
            else {"kind": "log", "shift": float(log_shift), "tangent_below": 0.25 * float(np.exp(low))}
            for log_shift, low in zip(shift, box[0], strict=True)
        ],
        "box": box,
        "boxed": True,
        "bounds": space["bounds"],
        "given_bounds": space["given"],
        "range": space["span"],
        "censored": np.array(
            [np.where(np.isnan(threshold), -np.inf, threshold), np.full(variable_count, np.inf)]
        ),
        "whole": np.zeros(variable_count, dtype=bool),
        "piles": np.zeros((2, variable_count)),
        "capture": np.zeros((2, variable_count)),
        "skew": np.zeros((3, variable_count)),
        "tails": np.zeros((3, variable_count)),
        "identities": np.zeros((0, variable_count + 1)),
    }


def _recover_moments(space: dict[str, Any], target: Array, raw_std: Array) -> dict[str, Array]:
    """Return the coordinates' moments from the mean gains, the entries of (1, r)(1, r)' that dummies do not
    imply.
    """
    groups = space["groups"]
    is_varying = space["box"][0] < space["box"][1]
    is_dummy = is_varying & (groups != _CONTINUOUS)
    is_implied = np.diag(is_dummy) | ((groups[:, None] == groups) & (groups >= 0))
    products = np.zeros((groups.size,) * 2)
    mean = np.zeros(groups.size)
    mean[is_varying] = target[: is_varying.sum()]
    products[np.triu(np.outer(is_varying, is_varying) & ~is_implied)] = target[is_varying.sum() :]
    products += np.triu(products, 1).T + np.diag(mean * is_dummy)
    covariance = products - np.outer(mean, mean)
    # Format 1 has no correlations in the data's units, so those on the scales replace them.
    ratio = raw_std / np.sqrt(np.maximum(np.diag(covariance), 1e-30))
    return {"mean": mean, "covariance": covariance, "own_covariance": covariance * np.outer(ratio, ratio)}
