"""Format 1 to format 2 for the kind ``selection``.

The saved estimates do not change. A chain that continues from them follows the current defaults. The control
function stored its sums on *internal* coefficients (theta, beta, g), with each automatic intercept taken at
the regressors' means. They are mapped to the *reported* coefficients (beta, theta, g).

A quadratic loss is a matrix [F, t] here, which stands for |t - F beta|^2 / 2. Supports are format 2 dicts.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import block_diag

from gmeest._jit import Array
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.entropy.support import Support
from gmeest.io.format1 import common, design, regression
from gmeest.io.format1.common import State

_RANGE_IF_FEASIBLE = "range if feasible"


class _Widths(NamedTuple):
    """The number of regressors in each equation, without the Mills ratio."""

    outcome: int = 0
    selection: int = 0


def migrate_state(state: State) -> State:
    """Return the format 2 state. Within a path, ``state`` lacks the earlier samples' rows."""
    is_control_function = state["model"]["specification"]["estimator"] == "control_function"
    converter_class = _ControlConverter if is_control_function else _LatentConverter
    return converter_class(state).convert_fit()


class _Converter(ABC):
    """What the two estimators' states share."""

    mills_count: int

    def __init__(self, state: State) -> None:
        self.state = state
        self.estimate = state["estimate"]
        self.spec = state["model"]["specification"]
        self.coefficients = self._convert_coefficients()

    @abstractmethod
    def convert_measures(self) -> State:
        """Return the measures that only this estimator has."""

    @abstractmethod
    def convert_plan(self, wave: State) -> State:
        """Return the supports, weights and restrictions of the sample ``wave``."""

    @abstractmethod
    def convert_memory(self, link: State, errors: State, wave: State | None, is_pooled: bool) -> State:
        """Return the summary of the chain up to ``wave``, or up to the fit's own sample if that is None."""

    def convert_fit(self) -> State:
        """Return the whole format 2 state."""
        state = self.state
        estimate = self.estimate
        fit_record = state["facts"]
        is_pooled = fit_record["samples"] == 1 or state["model"]["memory"] == 1
        memory = self.convert_memory(state["link"], estimate["errors"], None, is_pooled)
        sample = None
        if state.get("wave") is not None:
            sample = self._convert_sample(state["wave"], self._get_previous_widths())
            sample["rows"]["arrays"]["exog"][~state["wave"]["observed"]["selected"]] = state["unselected"]
            sample["plan"]["support"] = memory["prior"]
        uncertainty = common.convert_uncertainty(state["uncertainty"])
        # The control function's analytic covariance already allowed for shrinkage.
        uncertainty["bias_aware"] = self.mills_count > 0 and uncertainty["sampling_errors"] is None
        return {
            "model": self._convert_model(),
            "fit": common.convert_fit(
                state["posterior"],
                iterations=0,
                nobs=fit_record["selected"] + fit_record["unselected"],
                total_nobs=float(memory["sums"]["selection_count"][0]),
                **{key: fit_record[key] for key in ("method", "n_dropped", "samples")},
                **{key: estimate[key] for key in ("restrictions", "binding", "df_resid", "widened")},
            ),
            "uncertainty": uncertainty,
            "measures": {
                **{key: fit_record[key] for key in ("selected", "ssr", "tss", "prediction_ssr")},
                **{key: estimate[key] for key in ("sigma", "separated")},
                "predicted": fit_record["selected"],
                "error_support": estimate["errors"]["points"][0, 0],
                "noise_variance": None,
                "has_exclusion": state["has_exclusion"],
                **self.convert_measures(),
            },
            "noise_entropy": estimate["noise_entropy"],
            "shrinkage": estimate["shrinkage"],
            "memory": memory,
            "sample": sample,
            "earlier": self._convert_previous_chain(memory["complete"]),
        }

    def _convert_model(self) -> State:
        model = self.state["model"]
        spec = self.spec
        rule = "automatic" if spec["error_rule"] == _RANGE_IF_FEASIBLE else spec["error_rule"]
        noise_weight = None if self.mills_count or rule == "automatic" else 0.5
        errors = {"rule": rule, "law": spec["errors"], "noise_weight": noise_weight, "noise_variance": None}
        return {
            "class": model["class"],
            "designs": dict(
                zip(("main", "selection"), map(design.migrate_state, model["designs"]), strict=True)
            ),
            "coefficients": self.coefficients,
            "constraints": {"linear": spec["restrictions"], "convex": spec["convex"]},
            "row_columns": {"freq_weights": spec["weights_column"]} if spec["weights_column"] else {},
            "memory": model["memory"],
            "options": {
                "estimator": spec["estimator"],
                "errors": errors,
                "one_for_all": (spec["outcome"]["uniform"], spec["selection"]["uniform"]),
                "latent_support": spec["latent"] and spec["latent"]["points"][0],
                "selection_error_support": spec["selection_errors"] and spec["selection_errors"]["points"][0],
            },
        }

    def _convert_coefficients(self) -> State:
        parts = [
            common.convert_coefficients(self.spec[name], self.spec["n_points"])
            for name in ("outcome", "selection")
        ]
        order = self._get_reported_order(len(parts[0]["counts"]), len(parts[1]["counts"]))
        prior_mean = None
        if any(part["prior_mean"] is not None for part in parts):
            means = [
                np.full(len(part["counts"]), np.nan) if part["prior_mean"] is None else part["prior_mean"]
                for part in parts
            ]
            prior_mean = np.concatenate(means)[order]
        return parts[0] | {
            "support": _reorder_support(_join_supports(parts[0]["support"], parts[1]["support"]), order),
            "automatic": np.concatenate([part["automatic"] for part in parts])[order],
            "counts": np.concatenate([part["counts"] for part in parts])[order],
            "one_for_all": all(part["one_for_all"] for part in parts),
            "prior_mean": prior_mean,
        }

    def _convert_previous_chain(self, is_pooled: bool) -> State | None:
        saved_chain = self.state.get("earlier")
        if saved_chain is None:
            return None
        widths = self._get_previous_widths()
        outcome_design, selection_design = self.state["model"]["designs"]
        names = list(outcome_design["names"][: widths.outcome])
        if self.mills_count:
            names.append("mills")
        names += ["select_" + name for name in selection_design["names"][: widths.selection]]
        waves = saved_chain["waves"] or ()
        previous_widths = [_Widths(), *map(_get_widths, waves)]
        last_wave = waves[-1] if waves else None
        return {
            "names": names,
            "params": saved_chain["params"],
            "samples": saved_chain["samples"],
            "kept": list(map(self._convert_sample, waves, previous_widths)) or None,
            "memory": self.convert_memory(
                saved_chain["link"],
                saved_chain["errors"],
                last_wave,
                saved_chain["samples"] == 1 or is_pooled,
            ),
        }

    def _convert_sample(self, wave: State, previous_widths: _Widths) -> State:
        observed = wave["observed"]
        outcome_count = _get_widths(wave).outcome
        is_selected = observed["selected"]
        endog = np.full(len(is_selected), np.nan)
        endog[is_selected] = observed["endog"]
        exog = np.full((len(is_selected), outcome_count), np.nan)
        exog[is_selected] = observed["exog"]
        arrays = {
            "endog": endog,
            "exog": exog,
            "selected": is_selected.astype(float),
            "selection": observed["selection"],
        }
        return {
            "rows": {"arrays": arrays, "frequencies": observed["frequencies"], "weights": None},
            "plan": self.convert_plan(wave),
            "memory": wave["plan"]["memory"],
            "earlier_positions": self._find_indices(previous_widths, outcome_count),
            "labels": wave["labels"],
            "clusters": wave["clusters"],
        }

    def _convert_restrictions(
        self, outcome: State | None, selection: State | None, widths: _Widths
    ) -> list | None:
        """Return the restrictions of both equations, on the reported coefficients."""
        boundary = widths.outcome + self.mills_count
        order = self._get_reported_order(boundary, widths.selection)
        rows = []
        for restrictions, columns in ((outcome, slice(boundary)), (selection, slice(boundary, None))):
            if restrictions is None:
                continue
            for index, label in enumerate(restrictions["labels"]):
                row = np.zeros(len(order))
                row[columns] = restrictions["matrix"][0, index]
                rows.append(
                    (row[order], restrictions["bound"][0, index], restrictions["is_equality"][index], label)
                )
        if not rows:
            return None
        matrix, bound, is_equality, labels = zip(*rows, strict=True)
        return [np.array([matrix]), np.array([bound]), np.array(is_equality), labels]

    def _get_previous_widths(self) -> _Widths:
        saved_chain = self.state.get("earlier")
        if saved_chain is None:
            return _Widths()
        return _Widths(
            saved_chain["count"], len(saved_chain["params"]) - saved_chain["count"] - self.mills_count
        )

    def _get_reported_order(self, boundary: int, selection_count: int) -> Array:
        """Return the internal index of each reported coefficient. The outcome equation has ``boundary``."""
        order = np.arange(boundary + selection_count)
        order[:boundary] = np.roll(order[:boundary], -self.mills_count)
        return order

    def _find_indices(self, widths: _Widths, outcome_count: int) -> Array:
        """Return the indices of a sample's coefficients in a later one with ``outcome_count`` regressors."""
        if not any(widths):
            return np.arange(0)
        return np.r_[: widths.outcome, outcome_count : outcome_count + self.mills_count + widths.selection]

    def _mark_informative(self, widths: _Widths) -> Array:
        """Return a mask of a sample's supports that were given, or that count as given."""
        is_informative = ~self.coefficients["automatic"][self._find_indices(widths, self.estimate["count"])]
        if self.mills_count:
            is_informative[widths.outcome] = True
        else:
            is_informative[widths.outcome :] = True
        return is_informative


class _ControlConverter(_Converter):
    mills_count = 1

    def convert_measures(self) -> State:
        factor = self.state["uncertainty"]["covariance"]["factor"]
        standard_error = np.linalg.norm(factor[self.estimate["count"]])
        null_error = self.estimate["null_error"] or standard_error
        return {"mills_bias": float(np.sqrt(max(standard_error**2 - null_error**2, 0.0)))}

    def convert_plan(self, wave: State) -> State:
        saved_regularization = wave["plan"]
        outcome = saved_regularization["outcome"]
        selection = saved_regularization["selection"]
        widths = _get_widths(wave)
        order = self._get_reported_order(widths.outcome + 1, widths.selection)
        params = self.state["posterior"]["params"][self._find_indices(widths, self.estimate["count"])]
        error_variance = common.compute_variance(saved_regularization["errors"])[0]
        return {
            "support": _build_reported_support(outcome, selection, order, params),
            "weight": np.append(outcome["weight"], selection["weight"])[None, order],
            "asserted": self._mark_informative(widths),
            "restrictions": self._convert_restrictions(
                outcome["restrictions"], selection["restrictions"], widths
            ),
            "error_support": saved_regularization["errors"],
            "noise_ratio": error_variance / saved_regularization["noise"] ** 2,
            "calibrated": True,
            "constants": _add_prefixes(
                outcome={"mean_weight": np.ones(1), "unit": error_variance},
                selection={
                    "mean_weight": np.ones(1),
                    "stabiliser": np.zeros((1, 1, widths.selection)),
                    "start": params[None, -widths.selection :],
                },
            ),
        }

    def convert_memory(self, link: State, errors: State, wave: State | None, is_pooled: bool) -> State:
        outcome = link["outcome"]["equation"]
        selection = link["selection"]["equation"]
        outcome_fit = link["outcome"]["learnt"]
        selection_fit = link["selection"]["learnt"]
        outcome_params = outcome_fit["params"][0]
        selection_params = selection_fit["params"][0]
        boundary = len(outcome_params)
        order = self._get_reported_order(boundary, len(selection_params))
        to_reported = block_diag(outcome["basis"], selection["basis"])[order]
        to_internal = np.linalg.inv(to_reported)
        params = to_reported @ np.append(outcome_params, selection_params)

        prior = _build_reported_support(outcome, selection, order, params)
        prior_natural_params = np.append(outcome_fit["anchor"][0], selection_fit["anchor"][0])
        is_pooled = is_pooled and not prior_natural_params.any()
        if not is_pooled:
            prior_means = _compute_means(_build_internal_support(outcome, selection), prior_natural_params)
            prior["tilt"] = _solve_natural_params(prior, to_reported @ prior_means)

        linearized_params = np.append(outcome_params, outcome_params[0] * selection_params)
        outcome_loss = _convert_loss(outcome_fit["loss"], linearized_params, to_internal)
        least_squares = _convert_loss(
            outcome_fit["loss"], linearized_params, to_internal, link["spread"]["information"]
        )
        theta = params[boundary - 1]
        moments = _recover_outcome_moments(
            least_squares, link, np.append(params[:boundary], theta * params[boundary:])
        )
        outcome_sums = _build_outcome_sums(link, errors, moments)
        is_least_squares = is_pooled and self.spec["error_rule"] == "automatic"
        outcome_sums["loss"] = (_to_loss(moments) if is_least_squares else outcome_loss)[None]
        probit_loss = _convert_loss(
            selection_fit["loss"], selection_params, to_internal[boundary:, boundary:]
        )
        selection_sums = _convert_moments(link["selection"]["moments"])
        selection_sums |= {
            "rows": selection_sums["count"],
            "total_weight": selection_sums["count"],
            "loss": probit_loss[None],
        }

        noise_variance = link["noise"] ** 2
        outcome_factor = outcome_loss[:, :boundary].copy()
        outcome_factor[:, -1] += outcome_loss[:, boundary:-1] @ params[boundary:]
        covariance = _build_chain_covariance(
            block_diag(outcome_factor / noise_variance**0.5, probit_loss[:, :-1]),
            prior,
            np.append(outcome["weight"], selection["weight"])[order],
            self._mark_informative(_Widths(boundary - 1, len(selection_params))),
        )
        param_counts = [boundary, len(selection_params)]
        covariance["level"] = np.repeat([1 / noise_variance, 1.0], param_counts)[None]
        covariance["noise"] = np.repeat([noise_variance, 1.0], param_counts)[None]
        return {
            "prior": prior,
            "posterior_tilt": _solve_natural_params(prior, params),
            "sums": _add_prefixes(outcome_sums, selection_sums),
            "complete": is_pooled,
            "covariance": covariance,
        }


class _LatentConverter(_Converter):
    mills_count = 0

    def convert_measures(self) -> State:
        estimate = self.estimate
        return {
            "latent_support": estimate["latent"]["points"][0, 0],
            "selection_error_support": estimate["selection_errors"]["points"][0, 0],
            "selection_noise_entropy": estimate["latent_entropies"][0],
            "latent_entropy": estimate["latent_entropies"][1],
        }

    def _recover_points(self, wave: State | None) -> tuple[Array, Array]:
        """Return the points of z* and e2. The plan of a ``wave`` holds only their differences."""
        latent_points = self.estimate["latent"]["points"][0]
        error_points = self.estimate["selection_errors"]["points"][0]
        if wave is None:
            return latent_points, error_points
        block = wave["plan"]["blocks"][1]
        differences = block["errors"]["points"].reshape(error_points.size, latent_points.size)
        return block["bound"] + differences[:1].mean() - differences[:1], differences.mean(axis=1)[None]

    def convert_plan(self, wave: State) -> State:
        outcome, selection = wave["plan"]["blocks"]
        widths = _get_widths(wave)
        latent_points, error_points = self._recover_points(wave)
        return {
            "support": _join_supports(outcome["coefficients"], selection["coefficients"]),
            "weight": np.ones((1, sum(widths))),
            "asserted": self._mark_informative(widths),
            "restrictions": self._convert_restrictions(
                outcome["restrictions"], selection["restrictions"], widths
            ),
            "error_support": outcome["errors"],
            "noise_ratio": np.ones(1),
            "calibrated": False,
            "constants": _add_prefixes(
                outcome={"mean_weight": np.ones(1), "unit": common.compute_variance(outcome["errors"])[0]},
                selection={"latent": latent_points, "errors": error_points, "mean_weight": np.ones(1)},
            ),
        }

    def convert_memory(self, link: State, errors: State, wave: State | None, is_pooled: bool) -> State:
        selection_fit = link["selection"]
        widths = _Widths(link["outcome"]["past"]["params"].shape[1], selection_fit["params"].shape[1])
        is_informative = self._mark_informative(widths)
        error_variance = common.compute_variance(errors).item()
        rule = "automatic" if self.spec["error_rule"] in ("automatic", _RANGE_IF_FEASIBLE) else None
        outcome = regression.convert_memory(
            link["outcome"], is_informative[: widths.outcome], 0.5, error_variance, rule, is_pooled
        )
        latent_points, error_points = self._recover_points(wave)
        difference_variance = latent_points.var() + error_points.var()
        posterior = selection_fit["coefficients"]
        prior = _join_supports(
            outcome["prior"], posterior | {"tilt": posterior["tilt"] - selection_fit["pull"]}
        )

        hessian_factor = block_diag(link["outcome"]["past"]["root"][0], np.zeros(widths.selection))
        covariance = _build_chain_covariance(hessian_factor, prior, 1.0, is_informative)
        noise_variance = outcome["covariance"]["noise"].item()
        covariance["scores"][:, :, : widths.outcome] *= np.sqrt(noise_variance / error_variance)
        covariance["level"] = np.repeat([1 / error_variance, 1 / difference_variance], widths)[None]
        covariance["noise"] = np.repeat([noise_variance, difference_variance], widths)[None]
        return {
            "prior": prior,
            "posterior_tilt": np.hstack([outcome["posterior_tilt"], posterior["tilt"]]),
            "sums": _add_prefixes(
                outcome["sums"] | {"extent": np.array([link["extent"]])},
                _build_unselected_sums(link, latent_points.mean(), difference_variance),
            ),
            "complete": outcome["complete"],
            "covariance": covariance,
        }


def _get_widths(wave: State) -> _Widths:
    return _Widths(wave["observed"]["exog"].shape[1], wave["observed"]["selection"].shape[1])


def _add_prefixes(outcome: State, selection: State) -> State:
    """Return both equations' values in one dict, under their format 2 keys."""
    return {
        **{f"outcome_{key}": value for key, value in outcome.items()},
        **{f"selection_{key}": value for key, value in selection.items()},
    }


def _join_supports(first: State, second: State) -> State:
    """Return both supports as one. Points of zero weight pad the shorter."""
    point_count = max(support["points"].shape[2] for support in (first, second))
    points = []
    weights = []
    natural_params = []
    for support in (first, second):
        shape = support["points"].shape
        padding = support["points"][:, :, :1].repeat(point_count - shape[2], axis=2)
        points.append(np.dstack([support["points"], padding]))
        weights.append(np.dstack([np.broadcast_to(support["weights"], shape), np.zeros(padding.shape)]))
        natural_params.append(np.zeros(shape[:2]) if support["tilt"] is None else support["tilt"])
    has_natural_params = first["tilt"] is not None or second["tilt"] is not None
    return {
        "points": np.hstack(points),
        "weights": np.hstack(weights),
        "tilt": np.hstack(natural_params) if has_natural_params else None,
    }


def _reorder_support(support: State, order: Array) -> State:
    """Return the variables of ``support`` in this ``order``, without natural parameters."""
    return {"points": support["points"][:, order], "weights": support["weights"][:, order], "tilt": None}


def _compute_means(support: State, natural_params: Array) -> Array:
    points = support["points"][0]
    with np.errstate(divide="ignore"):
        log_weights = np.log(support["weights"][0])
    return np.vecdot(special.softmax(log_weights + natural_params[:, None] * points, axis=1), points)


def _solve_natural_params(support: State, means: Array) -> Array:
    return solve_natural_params(Support(support["points"], support["weights"]), means[None])[0]


def _build_internal_support(outcome: State, selection: State) -> State:
    supports = []
    for equation in (outcome, selection):
        offsets = equation["half_width"][:, None] * equation["law"]["points"]
        supports.append(equation["law"] | {"points": np.asarray(equation["middle"])[..., None] + offsets})
    return _join_supports(*supports)


def _build_reported_support(outcome: State, selection: State, order: Array, params: Array) -> State:
    """An intercept taken at the means is centered on its estimate, and widened for the slopes to vary."""
    support = _reorder_support(_build_internal_support(outcome, selection), order)
    half_widths = np.append(outcome["half_width"], selection["half_width"])
    reported_half_widths = np.abs(block_diag(outcome["basis"], selection["basis"])) @ half_widths
    stretch = 1 + 10 * (reported_half_widths / half_widths - 1)[order, None]
    offsets = support["points"] - np.vecdot(support["points"], support["weights"])[:, :, None]
    return support | {"points": np.where(stretch > 1, params[:, None] + stretch * offsets, support["points"])}


def _factorize_quadratic(params: Array, gradient: Array, hessian: Array) -> Array:
    """Return the loss that has this ``gradient`` and ``hessian`` at ``params``."""
    return QuadraticLoss.from_derivatives(params[None], gradient[None], hessian[None]).matrix[0]


def _convert_loss(loss: State, params: Array, to_internal: Array, hessian: Array | None = None) -> Array:
    """Return ``loss`` on the reported coefficients. Under another ``hessian`` it keeps its gradient."""
    gradient = loss["curvature"][0] @ params - loss["moment"][0]
    matrix = _factorize_quadratic(params, gradient, loss["curvature"][0] if hessian is None else hessian)
    factor = np.where(np.abs(matrix[:, :-1]) > 1e-140, matrix[:, :-1], 0.0)
    return np.column_stack([factor @ to_internal, matrix[:, -1]])


def _build_moments(count: Array, means: Array, scatter_factor: Array) -> State:
    return {"count": count, "weight": count, "means": means[None], "scatter": scatter_factor[None]}


def _convert_moments(moments: State) -> State:
    """Return format 2 cross products. Format 1 had the response first, and no factorization."""
    scatter = np.roll(moments["scatter"], -1, axis=(0, 1))
    zeros = np.zeros(len(scatter))
    factor = _factorize_quadratic(zeros, zeros, scatter)[:, :-1] * (np.diagonal(scatter) > 0)
    return _build_moments(np.array([moments["count"]]), np.roll(moments["mean"], -1), factor)


def _to_loss(moments: State) -> Array:
    """Return the least-squares loss of format 2 cross products. Its first row is that of the means."""
    return np.vstack([np.sqrt(moments["weight"]) * moments["means"], moments["scatter"][0]])


def _recover_outcome_moments(loss: Array, link: State, params: Array) -> State:
    """Return the cross products of all selected rows, from a ``loss`` that may have been discounted."""
    moments = _convert_moments(link["outcome"]["moments"])
    intercept_index = link["outcome"]["intercept"]
    column_squares = np.sum(_to_loss(moments)[:, :-1] ** 2, axis=0)
    column = column_squares.argmax() if intercept_index is None else intercept_index
    loss = loss * np.sqrt(column_squares[column] / max(np.sum(loss[:, column] ** 2), 1e-300))
    residuals = loss[:, -1] - loss[:, :-1] @ params
    factor = np.pad(loss, ((0, 1), (0, 0)))
    factor[-1, -1] = np.sqrt(max(link["spread"]["squares"] - residuals @ residuals, 0.0))
    means = np.zeros(len(params) + 1)
    if intercept_index is not None:
        intercept_value = moments["means"][0, intercept_index]
        ones = factor[:, intercept_index] / intercept_value
        means = ones @ factor / moments["count"]
        factor -= np.outer(ones, means)
        factor[:, intercept_index] = 0.0
        means[intercept_index] = intercept_value
    return _build_moments(moments["count"], means, factor)


def _build_outcome_sums(link: State, errors: State, moments: State) -> State:
    """Return the control function's outcome sums, without the loss."""
    ssr = link["spread"]["squares"]
    return moments | {
        "mean_weight": np.ones(1),
        "within": np.array([[ssr, link["spread"]["df"]]]),
        "departures": np.array([[moments["count"][0], ssr, ssr]]),
        "delta": link["mean_delta"] * moments["count"],
        "unexplained": np.sqrt(1 - link["mean_delta"]) * _to_loss(moments)[None],
        "extent": link["outcome"]["moments"]["mean"][0] + errors["points"][0, :, [0, -1]].T / 3**0.5,
    }


def _build_unselected_sums(link: State, bound: float, error_variance: float) -> State:
    """Return the latent estimator's second sums, on the columns [z, -1]. ``bound`` is the mean of z*."""
    fit = link["selection"]
    params = fit["params"][0]
    moments = _convert_moments(link["moments"])
    loss = common.build_loss_matrix(
        fit["root"][0] * error_variance**0.5, params, (fit["pull"] + fit["held"])[0] * error_variance
    )[0]
    intercept_index = link["intercept"]
    bound_column = np.zeros(len(loss))
    if intercept_index is not None:
        bound_column = -loss[:, intercept_index] / moments["means"][0, intercept_index]
    # Format 1 has the cross products of all rows, and not those of the unselected rows alone.
    unselected_fraction = 1 - moments["means"][0, -1]
    factor = _to_loss(moments)[:, :-1]
    constant_column = -np.sqrt(moments["count"]) * np.eye(len(factor))[0]
    factor = np.sqrt(unselected_fraction) * np.column_stack([factor, constant_column])
    return moments | {
        "loss": np.column_stack([loss[:, :-1], bound_column, loss[:, -1] + bound_column * bound])[None],
        "expansions": np.column_stack([factor, factor @ np.append(params, min(bound, 0.0))])[None],
    }


def _build_chain_covariance(
    hessian_factor: Array, prior: State, penalty_weights: Array | float, is_informative: Array
) -> State:
    variances = common.compute_variance(prior)[0]
    precisions = penalty_weights / np.maximum(variances, 1e-200)
    return common.build_chain_covariance(hessian_factor, 1.0, precisions, variances, is_informative)
