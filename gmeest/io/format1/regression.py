"""Format 1 to format 2 for the kind ``regression``.

The saved results do not change. A further update follows the current defaults, which need only the cross
products that format 1 has too.
"""

import numpy as np

from gmeest._jit import Array
from gmeest.io.format1 import common, design
from gmeest.io.format1.common import State

_COPIED_FIT_KEYS = ("method", "iterations", "nobs", "n_dropped", "df_resid", "samples", "widened")
_COPIED_MEASURE_KEYS = ("ssr", "tss", "scale", "prediction_ssr", "equations", "pressing_errors")


def migrate_state(state: State) -> State:
    """Convert a fit. Within a path, ``state`` lacks the previous samples."""
    specification = state["model"]["specification"]
    is_informative = ~specification["given"]["automatic"]
    memory = convert_memory(
        state["link"],
        is_informative,
        specification["noise_weight"],
        _compute_error_variance(state),
        specification["errors"]["rule"],
        state["facts"]["samples"] == 1 or state["model"]["memory"] == 1,
    )
    if specification["convex"] and memory["complete"]:
        # The saved gradient omits the multipliers of convex constraints, so least squares is more accurate.
        memory["sums"]["loss"] = _build_least_squares_loss(memory["sums"])
    saved_chain = None if state.get("earlier") is None else _convert_earlier(state, memory["complete"])
    sample = None
    if state.get("wave") is not None:
        previous_param_count = 0 if saved_chain is None else len(saved_chain["names"])
        sample = _convert_sample(state["wave"], is_informative, None, previous_param_count)
        sample["plan"]["support"] = memory["prior"]
    return {
        "model": _convert_model(state["model"], memory["prior"]["tilt"]),
        "fit": _convert_fit(state),
        "uncertainty": common.convert_uncertainty(state["uncertainty"]),
        "measures": _convert_measures(state),
        "noise_entropy": state["noise_entropy"],
        "shrinkage": state["shrinkage"],
        "memory": memory,
        "sample": sample,
        "earlier": saved_chain,
    }


def _build_least_squares_loss(saved_statistics: State) -> Array:
    means = np.sqrt(saved_statistics["weight"])[:, None, None] * saved_statistics["means"][:, None]
    return np.concatenate([means, saved_statistics["scatter"]], axis=1)


def _has_common_error_points(state: State) -> bool:
    support = state["error_law"]
    if support is None:
        return False
    return support["points"].shape[1] == 1 or state["model"]["specification"]["form"] != "data"


def _compute_error_variance(state: State) -> float | None:
    """Return the variance of the error support, or None if its points or prior vary by row."""
    stage = None if state.get("wave") is None else state["wave"]["stage"]
    has_row_prior = (
        stage is not None and stage["form"] == "data" and stage["data"]["errors"]["weights"].shape[1] > 1
    )
    has_row_points = state["model"]["specification"]["errors"]["support"] is None
    if has_row_prior or has_row_points or not _has_common_error_points(state):
        return None
    return float(common.compute_variance(state["error_law"]).mean())


def _convert_model(model: State, prior_tilt: Array) -> State:
    specification = model["specification"]
    errors = specification["errors"]
    error_support = errors["support"]
    if error_support is not None and errors["rule"]:
        error_support = common.normalize_support(error_support)
    if error_support is not None and specification["form"] == "data":
        error_support = error_support | {"weights": error_support["weights"].mean(axis=1, keepdims=True)}
    is_default = errors["rule"] == "automatic" and specification["noise_weight"] == 0.5
    weights_column = specification["weights_column"]
    return {
        "class": model["class"],
        "designs": {"main": design.migrate_state(model["design"])},
        "coefficients": common.convert_coefficients(
            specification["given"], specification["n_points"], prior_tilt
        ),
        "constraints": {"linear": specification["restrictions"], "convex": specification["convex"]},
        "row_columns": {"freq_weights": weights_column} if weights_column else {},
        "memory": model["memory"],
        "options": {
            "form": specification["form"],
            "absorbed": None,
            "errors": {
                "rule": errors["rule"],
                "law": error_support,
                "noise_weight": None if is_default else specification["noise_weight"],
                "noise_variance": None,
            },
            "row_wise_errors": {
                "n_points": errors["n_points"],
                "prior": errors["prior"],
                "columns": errors["columns"],
                "points": errors["are_points"],
            },
        },
    }


def _convert_fit(state: State) -> State:
    counts = state["facts"]
    if counts["df_resid"]:
        total_nobs = counts["df_resid"] + counts["rank"]
    else:
        total_nobs = float(state["link"]["carried"]["nobs"][0])
    return common.convert_fit(
        state["posterior"],
        restrictions=state["measures"]["restrictions"],
        binding=state["measures"]["binding"],
        total_nobs=total_nobs,
        **{key: counts[key] for key in _COPIED_FIT_KEYS},
    )


def _convert_measures(state: State) -> State:
    specification = state["model"]["specification"]
    noise_weight = specification["noise_weight"]
    error_points = noise_variance = moment_multipliers = None
    if _has_common_error_points(state):
        error_points = state["error_law"]["points"][0]
        error_variance = float(common.compute_variance(state["error_law"]).mean())
        noise_variance = error_variance * (1 - noise_weight) / noise_weight
    if state.get("wave") is not None and specification["form"] != "data":
        moment_multipliers = state["solution"]["error_tilt"][0]
    return {key: state["measures"][key] for key in _COPIED_MEASURE_KEYS} | {
        "constant": state["measures"]["k_constant"],
        "predicted": state["facts"]["nobs"],
        "error_support": error_points,
        "noise_weight": noise_weight,
        "calibrated": False,
        "moment_multipliers": moment_multipliers,
        "noise_variance": noise_variance,
        "cross_validation": state["cv_table"],
    }


def _convert_earlier(state: State, is_pooled: bool) -> State:
    """Return the chain before the last sample. ``is_pooled`` describes the chain after it."""
    specification = state["model"]["specification"]
    is_informative = ~specification["given"]["automatic"]
    saved_chain = state["earlier"]
    params = saved_chain["link"]["past"]["params"][0]
    error_variance = _compute_error_variance(state)
    if error_variance is not None and state.get("wave") is not None:
        error_variance /= np.ravel(state["wave"]["stage"]["growth"])[0] ** 2
    samples = []
    previous_param_count = 0
    for saved_sample in saved_chain["waves"] or ():
        first_tilt = saved_chain["waves"][0]["stage"]["data"]["coefficients"]["tilt"]
        samples.append(_convert_sample(saved_sample, is_informative, first_tilt, previous_param_count))
        previous_param_count = saved_sample["stage"]["data"]["exog"].shape[2]
    return {
        "names": state["model"]["design"]["names"][: len(params)],
        "params": params,
        "samples": saved_chain["count"],
        "kept": samples or None,
        "memory": convert_memory(
            saved_chain["link"],
            is_informative[: len(params)],
            specification["noise_weight"],
            error_variance,
            specification["errors"]["rule"],
            saved_chain["count"] == 1 or is_pooled,
        ),
    }


def convert_memory(
    link: State,
    is_informative: Array,
    noise_weight: float,
    error_variance: float | None,
    error_rule: str | None,
    is_pooled: bool,
) -> State:
    """Return the ``memory`` of a linear chain. ``error_variance`` is None if the support varies by row."""
    saved_summary = link["past"]
    totals = link["carried"]
    pooled_factor = link["pooled"][0]
    nobs = totals["nobs"]
    df_resid = totals["df"][0]
    psi = totals["psi"][0]
    params = saved_summary["params"][0]
    unit_variance = error_variance or 1.0
    row_weight = 1.0 if error_variance else totals["level"][0] / psi
    # pooled_factor is that of [1, y, X], and its first row holds the means. data_factor is that of [X, y].
    data_factor = np.sqrt(row_weight) * pooled_factor[:, [*range(2, pooled_factor.shape[1]), 1]]
    hessian_factor = saved_summary["root"][0] * np.sqrt(unit_variance)
    loss = common.build_loss_matrix(
        hessian_factor, params, (saved_summary["pull"] + saved_summary["held"])[0] * unit_variance
    )
    if is_pooled and nobs[0] > df_resid + 1 and loss.shape[1] >= len(params):
        # A memory below 1 at any step leaves less curvature than this.
        is_pooled = bool(np.sum(hessian_factor**2) > 0.8 * np.sum(data_factor[:, :-1] ** 2))
    ssr = float(np.sum((data_factor[:, -1] - data_factor[:, :-1] @ params) ** 2))
    noise_variance = min(totals["squares"][0] / max(df_resid, 1) / psi**2, totals["ceiling"][0]) * row_weight
    means = data_factor[:1] / (np.sqrt(row_weight) * pooled_factor[0, 0])
    is_varying = np.linalg.norm(data_factor[1:], axis=0) > 1e-14 * np.abs(data_factor[0])
    centered_factor = np.where(is_varying, data_factor[1:], 0.0)
    is_least_squares = is_pooled and error_rule == "automatic"
    saved_statistics = {
        "count": nobs,
        "weight": nobs * row_weight,
        "means": means,
        "scatter": centered_factor[None] if len(centered_factor) else np.zeros((1, 1, len(params) + 1)),
        "mean_weight": np.ones(1),
        "within": np.array([[noise_variance * df_resid, df_resid]]),
        "departures": np.array([[psi * nobs[0], ssr * psi**2, ssr]]),
        "loss": data_factor[None] if is_least_squares else loss,
    }
    if not (is_least_squares and noise_weight == 0.5):
        displacement = np.column_stack([hessian_factor, hessian_factor @ params])
        saved_statistics["third_order"] = displacement[None] / (16 * unit_variance**2 * nobs[0]) ** (1 / 6)
    if error_rule == "range" and error_variance:
        saved_statistics["extent"] = means[:, -1:] + np.sqrt(error_variance / 2) * np.array([-1.0, 1.0])

    posterior = saved_summary["coefficients"]
    penalty_weight = (1 - noise_weight) / noise_weight
    prior_variance = common.compute_variance(posterior)[0]
    prior_precision = penalty_weight * unit_variance / np.maximum(prior_variance, 1e-200)
    return {
        "prior": posterior | {"tilt": posterior["tilt"] - saved_summary["pull"] / penalty_weight},
        "posterior_tilt": posterior["tilt"],
        "sums": saved_statistics,
        "complete": is_pooled,
        "covariance": common.build_chain_covariance(
            hessian_factor, noise_variance, prior_precision, prior_variance, is_informative
        ),
    }


def _convert_sample(
    sample: State, is_informative: Array, first_tilt: Array | None, previous_param_count: int
) -> State:
    """Return a format 2 ``sample``. ``first_tilt`` is that of the priors of the chain's first sample."""
    stage = sample["stage"]
    program = stage["data"]
    errors = program["errors"]
    _, row_count, param_count = program["exog"].shape
    arrays = {"endog": program["endog"][0], "exog": program["exog"][0]}
    unit_variance = common.compute_variance(errors).mean(axis=1)
    if stage["form"] == "data" and max(errors["points"].shape[1], errors["weights"].shape[1]) > 1:
        unit_variance = np.ones(1)
        arrays["error_prior"] = np.broadcast_to(errors["weights"][0], (row_count, errors["points"].shape[2]))
        if errors["points"].shape[1] > 1:
            arrays["error_points"] = errors["points"][0]
    support = program["coefficients"]
    if previous_param_count:
        tilt = None
        if first_tilt is not None:
            padding = ((0, 0), (0, param_count - first_tilt.shape[1]))
            tilt = np.pad(first_tilt, padding) * is_informative[:param_count]
        support = support | {"tilt": tilt}
    return {
        "rows": {"arrays": arrays, "frequencies": program["row_weight"][0], "weights": None},
        "plan": {
            "support": support,
            "weight": np.ones((1, param_count)),
            "asserted": is_informative[:param_count],
            "restrictions": common.convert_restrictions(program["restrictions"]),
            "error_support": errors,
            "noise_ratio": 1 / program["coefficient_weight"][:, 0],
            "calibrated": False,
            "constants": {"mean_weight": np.ones(1), "unit": unit_variance},
        },
        "memory": stage["memory"],
        "earlier_positions": np.arange(previous_param_count),
        "labels": sample["labels"],
        "clusters": sample["clusters"],
    }
