"""The saved state of a `LearningPath`."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd

from gmeest.io.records import Schema, State
from gmeest.io.registry import get_saved_class
from gmeest.learning.chains import PathState
from gmeest.learning.path import LearningPath
from gmeest.learning.steps import PathSettings, PathStep
from gmeest.sequential.history import DriftHistory
from gmeest.sequential.options import replace_generator_with_seed
from gmeest.sequential.scores import ScoreSummary

_SETTINGS = Schema("path_settings", PathSettings, "by memory keep_data cov_type cov_kwds options")
_SCORES = Schema(
    "score_summary",
    ScoreSummary,
    "params score curvature=hessian model_root=model_factor robust_root=robust_factor noise=noise_variance "
    "nobs discount=memory",
)

# Earlier versions ran a chain at each of these memories under "auto". The reported one had the least
# prediction loss plus the gain that it had to make over full memory.
_CANDIDATE_MEMORIES = (1.0, 0.98, 0.93, 0.85, 0.7, 0.5, 0.25, 0.0)
_REQUIRED_GAINS = np.array([0.0, *(1.75 - memory for memory in _CANDIDATE_MEMORIES[1:])])


def encode_state(path: LearningPath) -> State:
    state = path.state
    settings = state.settings
    kind = path.results[0].saved_kind
    encode_fit = import_module(f"gmeest.io.states.{kind}").encode_state
    summaries = [step.summarize_scores(settings) for step in state.steps]
    fits = [encode_fit(step.results, step.is_first) for step in state.steps]
    histories = [_get_history(step) for step in state.steps]
    for fit, history, previous in zip(fits[1:], histories[1:], histories, strict=False):
        if history is not None and previous is not None:
            indices = {id(loss): index for index, loss in enumerate(previous.losses)}
            saved = fit["derived"]["chain_summary"]["drift"]
            pairs = zip(history.losses, saved["losses"], strict=True)
            saved["losses"] = tuple(indices.get(id(loss), saved_loss) for loss, saved_loss in pairs)
            if fit is not fits[-1]:
                saved["objective"] = None
    chain = {
        "memory": settings.memory,
        "fits": fits,
        "evidence": [summary and _SCORES.encode(summary) for summary in summaries],
    }
    return {
        "kind": kind,
        "settings": _SETTINGS.encode(
            replace(settings, cov_kwds=replace_generator_with_seed(settings.cov_kwds))
        ),
        "labels": pd.Index(state.labels, tupleize_cols=False),
        "skipped": pd.Index(state.skipped_labels, tupleize_cols=False),
        "chains": [chain],
        "prediction_losses": None,
    }


def decode_state(state: State) -> LearningPath:
    decode_fit = import_module(f"gmeest.io.states.{get_saved_class(state['kind']).saved_kind}").decode_state
    chains = {chain["memory"]: chain for chain in state["chains"]}
    fits = chains[_select_memory(state)]["fits"]
    steps: list[PathStep] = []
    for fit, summary in zip(fits, chains[max(chains)]["evidence"], strict=True):
        saved = (fit["derived"]["chain_summary"] or {}).get("drift") or {}
        previous = _get_history(steps[-1]) if steps and saved else None
        if previous is not None:
            losses = (previous.losses[loss] if isinstance(loss, int) else loss for loss in saved["losses"])
            saved["losses"] = tuple(losses)
        results = decode_fit(fit, steps[-1].results if steps else None)
        steps.append(PathStep(results, not steps, summary and _SCORES.decode(summary)))
    settings = _SETTINGS.decode(state["settings"])
    return LearningPath(PathState(settings, steps, state["labels"].tolist(), state["skipped"].tolist()))


def _get_history(step: PathStep) -> DriftHistory | None:
    return step.results.get_chain_state().summary.drift


def _select_memory(state: State) -> float | str:
    """Return the memory of the chain that the file's path reported."""
    if len(state["chains"]) == 1:
        return state["chains"][0]["memory"]
    losses = state["prediction_losses"]
    totals = (losses["earlier"] + losses["latest"])[:, 0] + _REQUIRED_GAINS
    return _CANDIDATE_MEMORIES[np.nan_to_num(totals, nan=np.inf).argmin()]
