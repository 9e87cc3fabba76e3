"""Format 2 to format 3 for what every kind of fit has. Each kind subclasses `FitConverter`."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.io.format2.records import (
    State,
    build_record,
    convert_chain_covariance,
    convert_plan,
    convert_rows,
    convert_support,
    convert_support_spec,
)

# Pairs of sums whose ratio is the mean weight, in the likelihood and the quadratic forms.
_WEIGHT_AND_COUNT_KEYS = (("total_weight", "rows"), ("recent_weight", "recent_count"))
_DEFAULT_USE_T_COV_TYPES = ("asymptotic", "jackknife", "bootstrap")


@dataclass(frozen=True, eq=False)
class SavedChain:
    """A format 2 chain after one of its samples.

    Attributes
    ----------
    memory : dict
    params : ndarray, (param_count,)
    sample_count : int
    rows : list of dict, or None
        The format 2 rows of each sample. None unless the fit's own state holds them all.
    is_current : bool
        Whether the chain ends with the fit's own sample, and not with the one before.
    """

    memory: State
    params: Array
    sample_count: int
    rows: list[State] | None
    is_current: bool

    @property
    def saved_statistics(self) -> State:
        """The estimator's sums over all the samples."""
        return self.memory["sums"]


class FitConverter(ABC):
    """Converts one fit. Each ``convert_*`` method returns a format 3 record.

    Attributes
    ----------
    state : dict
        The format 2 fit. ``options`` and ``fit_statistics`` are its family's two parts.
    previous_fit : dict or None
        In a path, the format 3 fit before this one.
    chain, previous_chain : SavedChain
        With and without this sample. The latter is None unless ``state`` holds it.
    """

    def __init__(self, state: State, previous_fit: State | None = None) -> None:
        self.state = state
        self.previous_fit = previous_fit
        self.options: State = state["model"]["options"]
        self.fit_statistics: State = state["measures"]
        self.previous_chain = None
        previous_rows: list[State] | None = [] if state["fit"]["samples"] == 1 else None
        saved_chain = state["earlier"]
        if saved_chain is not None:
            previous_rows = saved_chain["kept"] and [sample["rows"] for sample in saved_chain["kept"]]
            self.previous_chain = SavedChain(
                saved_chain["memory"],
                saved_chain["params"],
                saved_chain["samples"],
                previous_rows,
                is_current=False,
            )
        rows = None
        if previous_rows is not None and state["sample"] is not None:
            rows = [*previous_rows, state["sample"]["rows"]]
        self.chain = SavedChain(
            state["memory"], state["fit"]["params"], state["fit"]["samples"], rows, is_current=True
        )

    @classmethod
    def migrate_state(cls, state: State, previous_fit: State | None = None) -> State:
        """Return the format 3 state of a fit. ``previous_fit`` is the converted fit before it in a path."""
        return cls(state, previous_fit).convert_fit()

    @abstractmethod
    def convert_family(self) -> State:
        """Return the family, from `options`."""

    @abstractmethod
    def convert_estimator(self) -> State:
        """Return the estimator, from `options`."""

    @abstractmethod
    def convert_statistics(self, chain: SavedChain) -> Any:
        """Return the estimator's statistics of the rows of ``chain``."""

    @abstractmethod
    def convert_loss_summary(self, chain: SavedChain) -> Any:
        """Return the estimator's summary of the loss of ``chain``."""

    @abstractmethod
    def convert_diagnostics(self) -> State:
        """Return the diagnostics, from `measures`."""

    @abstractmethod
    def convert_sample_statistics(self) -> State:
        """Return the last sample's measures of fit, from `measures`."""

    def convert_chain_statistics(self) -> State | None:
        """Return the whole chain's measures of fit, or None for the results to compute them on first use."""
        return None

    def convert_sample(self, rows: State) -> State:
        """Return the sample of format 2 ``rows``."""
        return convert_rows(rows, "sample")

    def convert_nuisance(self, saved_regularization: State) -> Any:
        """Return the regularization's ``nuisance``, from the ``constants`` of ``saved_regularization``."""
        return None

    def convert_regularization(self, saved_regularization: State) -> State:
        """Return the regularization of a format 2 ``plan``."""
        return convert_plan(saved_regularization, self.convert_nuisance(saved_regularization))

    def convert_expansion_points(self, chain: SavedChain) -> State | None:
        """Return the expansion points of a pooled ``chain``, or None if its loss summary is exact."""
        return None

    def convert_spec(self) -> State:
        """Return the supports and priors that the user specified."""
        return convert_support_spec(self.state["model"]["coefficients"])

    def convert_prediction_error(self) -> State:
        """Return the error with which the previous estimates predicted this sample."""
        return build_record(
            "prediction_error",
            ssr=self.fit_statistics.get("prediction_ssr", np.nan),
            tss=self.fit_statistics.get("tss", np.nan),
            total_weight=self.fit_statistics.get("predicted", np.nan),
        )

    def convert_chain_summary(self, chain: SavedChain) -> State | None:
        """Return the summary. The one covariance of format 2 serves as model-based and as robust."""
        memory = chain.memory
        return build_record(
            "chain_summary",
            prior=convert_support(memory["prior"]),
            posterior_natural_params=memory["posterior_tilt"],
            loss_summary=self.convert_loss_summary(chain),
            statistics=self.convert_statistics(chain),
            is_pooled=memory["complete"],
            covariance=convert_chain_covariance(memory["covariance"]),
            robust_covariance=None,
            expansion_points=self.convert_expansion_points(chain) if memory["complete"] else None,
        )

    def convert_fit(self) -> State:
        """Return the whole format 3 state."""
        state = self.state
        stored_sample = None
        if state["sample"] is not None:
            has_previous = self.chain.sample_count > 1
            fixes_supports = state["model"]["memory"] is None
            stored_sample = self._convert_stored_sample(state["sample"], has_previous, fixes_supports)
        derived = build_record(
            "derived_values",
            diagnostics=self.convert_diagnostics(),
            sample_statistics=self.convert_sample_statistics(),
            chain_statistics=self.convert_chain_statistics() if self.chain.sample_count > 1 else None,
            prediction_error=self.convert_prediction_error(),
            noise_entropy=state["noise_entropy"],
            shrinkage=state["shrinkage"],
            chain_summary=self.convert_chain_summary(self.chain),
        )
        return {
            "model_class": state["model"]["class"],
            "definition": self.convert_definition(),
            "record": self.convert_fit_record(),
            "uncertainty": state["uncertainty"],
            "derived": derived,
            "stored_sample": stored_sample,
            "previous_state": self._convert_previous_state(),
        }

    def convert_definition(self) -> State:
        """Return the model without its rows."""
        model = self.state["model"]
        schema = build_record(
            "data_schema",
            family=self.convert_family(),
            designs={name: build_record("design", **design) for name, design in model["designs"].items()},
            missing="drop",
            row_columns=model["row_columns"],
            array_weights=self._infer_array_weights(),
        )
        constraints = build_record(
            "constraints",
            linear=tuple(model["constraints"]["linear"]),
            convex=tuple(build_record("stored", **function) for function in model["constraints"]["convex"]),
        )
        return build_record(
            "model_definition",
            schema=schema,
            estimator=self.convert_estimator(),
            spec=self.convert_spec(),
            constraints=constraints,
        )

    def convert_fit_record(self) -> State:
        """Return the estimates and counts. Only a path has the dropped rows of the previous samples."""
        fit = self.state["fit"]
        previous_dropped_count = 0
        if self.previous_fit is not None:
            previous_dropped_count = self.previous_fit["record"]["total_dropped_count"]
        return build_record(
            "fit_record",
            params=fit["params"],
            posterior_natural_params=fit["posterior_tilt"],
            support=convert_support(fit["support"]),
            was_widened=fit["widened"],
            is_at_bound=fit["at_bound"],
            is_unpenalized=None,
            restriction_labels=fit["restrictions"],
            is_binding=fit["binding"],
            method=fit["method"],
            iterations=fit["iterations"],
            nobs=fit["nobs"],
            dropped_count=fit["n_dropped"],
            total_nobs=fit["total_nobs"],
            total_dropped_count=fit["n_dropped"] + previous_dropped_count,
            df_resid=fit["df_resid"],
            sample_count=fit["samples"],
            memory=self.state["model"]["memory"] or 0.0,
            options=self._infer_fit_options(),
        )

    def _convert_stored_sample(
        self, sample: State, has_previous: bool, fixes_supports: bool = False
    ) -> State:
        transition = None
        if has_previous:
            transition = build_record(
                "transition",
                memory=sample["memory"],
                previous_indices=sample["earlier_positions"],
                fixes_supports=fixes_supports,
            )
        data = build_record(
            "labeled_sample",
            sample=self.convert_sample(sample["rows"]),
            labels=sample["labels"],
            label_columns=sample["clusters"],
        )
        regularization = self.convert_regularization(sample["plan"])
        return build_record("stored_sample", data=data, regularization=regularization, transition=transition)

    def _convert_previous_state(self) -> State | None:
        if self.previous_chain is None:
            return None
        saved_chain = self.state["earlier"]
        stored_samples = None
        if saved_chain["kept"]:
            samples = [
                self._convert_stored_sample(sample, has_previous=index > 0)
                for index, sample in enumerate(saved_chain["kept"])
            ]
            stored_samples = build_record("stored_samples", samples=samples)
        return build_record(
            "chain_state",
            summary=self.convert_chain_summary(self.previous_chain),
            names=saved_chain["names"],
            params=saved_chain["params"],
            sample_count=saved_chain["samples"],
            dropped_count=0,
            # The previous fit's cov_type was not saved. As asymptotic, it makes a sandwich use the rows.
            options=self._infer_fit_options() | {"cov_type": "asymptotic", "cov_kwds": {}},
            stored_samples=stored_samples,
        )

    def _infer_fit_options(self) -> State:
        model = self.state["model"]
        uncertainty = self.state["uncertainty"]
        cov_type = uncertainty["cov_type"]
        default_use_t = (
            cov_type in _DEFAULT_USE_T_COV_TYPES and model["class"] != "ChoiceGME" and uncertainty["df"] > 0
        )
        return build_record(
            "fit_options",
            method=self.state["fit"]["method"],
            cov_type=cov_type,
            cov_kwds=_infer_cov_kwds(uncertainty),
            use_t=None if uncertainty["use_t"] == default_use_t else uncertainty["use_t"],
            bias_aware=uncertainty["bias_aware"],
            memory=1.0 if model["memory"] is None else model["memory"],
        )

    def _infer_array_weights(self) -> tuple[str, ...]:
        """Without the rows, ``weights`` show in their mean, and ``freq_weights`` cannot be detected."""
        if self.state["sample"] is not None:
            rows = self.state["sample"]["rows"]
            is_used = {"weights": rows["weights"] is not None, "freq_weights": rows["frequencies"].max() > 1}
        else:
            saved_statistics = self.chain.saved_statistics
            means = [
                saved_statistics[key]
                for key in ("mean_weight", "outcome_mean_weight")
                if key in saved_statistics
            ]
            means += [
                saved_statistics[weight] / saved_statistics[count]
                for weight, count in _WEIGHT_AND_COUNT_KEYS
                if weight in saved_statistics
            ]
            is_used = {"weights": any(not np.allclose(mean, 1.0) for mean in means)}
        row_columns = self.state["model"]["row_columns"]
        return tuple(name for name in is_used if is_used[name] and name not in row_columns)


def _infer_cov_kwds(uncertainty: State) -> State | None:
    """Return the keywords that ``detail`` describes, or None under ``groups``, which it does not name."""
    if uncertainty["clusters"] > 0:
        return None
    detail = uncertainty["detail"]
    keywords: State = {}
    for name, pattern in (("maxlags", r"maxlags=(\d+)"), ("block_length", r"blocks of (\d+)")):
        match = re.search(pattern, detail)
        if match is not None:
            keywords[name] = int(match[1])
    if uncertainty["cov_type"] == "bootstrap":
        draws = uncertainty["draws"]
        keywords["scheme"] = detail.partition(",")[0]
        keywords["reps"] = len(draws["values"]) + draws["failed"]
    return keywords
