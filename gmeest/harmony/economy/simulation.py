"""Simulation of an economy in which agents act, observe the outcomes and update their beliefs."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gmeest.data.memory import validate_memory_use
from gmeest.errors import GMEError, validate_count, validate_names
from gmeest.harmony.beliefs import Beliefs
from gmeest.harmony.learning.update import validate_memory
from gmeest.harmony.variables.columns import format_lag_name
from gmeest.inference.jobs import create_generator, run_jobs, spawn_seeds

Values = Mapping[Any, Any]
Step = Callable[[Values, np.random.Generator], Values]
_MAX_PERIODS = 1_000_000
_MAX_REPS = 100_000


def simulate_agents(
    agents: Mapping[Any, tuple[Beliefs, Any]],
    periods: int,
    *,
    signals: Step | None = None,
    outcomes: Step | None = None,
    update_every: int | Mapping[Any, int | None] | None = 1,
    memory: float | Mapping[Any, float] = 1.0,
    reps: int | None = None,
    return_beliefs: bool = False,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Any:
    """Run agents over periods in which one's action may be another's unknown.

    In each period the signals are revealed; the agents act at once, each knowing only the signals that are
    among its own variables, and its lags; the outcomes follow; and every agent learns from those of the
    period's signals, actions and outcomes that are among its variables.

    Parameters
    ----------
    agents : dict
        From the name of each agent's action to ``(beliefs, policy)``. The policy is a function
        ``policy(beliefs, known, rng)`` that returns the action, or the name of a variable, whose expectation
        is then the action. To make this action another agent's unknown, give it a variable of the same name.
    periods : int
    signals : callable, optional
        ``signals(last, rng)`` returns a dict of the values revealed before anyone acts. ``last`` is
        a dict of the last period's row, and empty at first.
    outcomes : callable, optional
        ``outcomes(row, rng)`` returns a dict of further values, given a dict of the signals and actions.
    update_every : int, None or dict
        The periods between updates of the beliefs; None never updates them. A dict gives each agent its own,
        and 1 to those that it leaves out.
    memory : float or dict
        As in `Beliefs.update`: what earlier observations count for at each update. Below 1 agents forget.
        A dict gives each agent its own, and 1 to those that it leaves out.
    reps : int, optional
        The number of independent economies, which start from the same beliefs.
    return_beliefs : bool
        Also return a dict of the agents' last beliefs, or with ``reps`` a list of such dicts.
    rng : int or numpy.random.Generator, optional
    n_jobs : int, optional
        Workers for the ``reps``, as in joblib. The numbers do not depend on it.
    progress : bool
        Whether a long run shows a bar.

    Returns
    -------
    DataFrame
        A row for each period, with the signals, actions and outcomes. With ``reps`` the index is
        (rep, period).

    Raises
    ------
    GMEError
        If a variable of an agent who learns is never revealed. To hide one on purpose, reveal it as NaN.

    Examples
    --------
    >>> farmer = HarmonyAgent({"price": [7.9, 8.4, 7.1, 8.8, 7.6]}).fit(rng=0)
    >>> history = simulate_agents(
    ...     {"forecast": (farmer, "price")},
    ...     periods=100,
    ...     outcomes=lambda row, rng: {"price": 5 - 0.5 * row["forecast"] + rng.normal(0, 0.2)},
    ...     rng=0,
    ... )
    >>> print(f"{history['forecast'].iloc[-1]:.1f}")
    3.4
    """
    agent_specs = _read_agents(agents, update_every, memory)
    rep_count = validate_count("reps", 1 if reps is None else reps, 1)
    if validate_count("periods", periods, 1) > _MAX_PERIODS or rep_count > _MAX_REPS:
        raise GMEError(
            f"periods={periods:,} with reps={rep_count:,} is too many. The limit is "
            f"{_MAX_PERIODS:,} periods and {_MAX_REPS:,} reps."
        )
    column_count = len(agent_specs) + len({name for spec in agent_specs for name in spec.beliefs.columns})
    validate_memory_use(
        "The history", rep_count * periods, 2 + column_count, "Ask for fewer periods or reps."
    )
    run_economy = partial(_run_economy, agent_specs, periods, signals, outcomes, return_beliefs)
    if reps is None:
        history, final_beliefs = run_economy(progress, rng)
    else:
        jobs = [(progress and (reps == 1 or periods > 2000), seed) for seed in spawn_seeds(rng, reps)]
        histories, beliefs_by_rep = zip(
            *run_jobs(run_economy, jobs, n_jobs=n_jobs, progress=progress, label="Economies"), strict=True
        )
        history = pd.concat(histories, keys=range(reps), names=["rep"])
        final_beliefs = list(beliefs_by_rep)
    return (history, final_beliefs) if return_beliefs else history


@dataclass(frozen=True)
class _AgentSpec:
    """One entry of ``agents``, with its update options."""

    name: Any
    beliefs: Beliefs
    policy: Callable[[Beliefs, Values, np.random.Generator], Any]
    update_every: int | None
    memory: float


class _Agent:
    """An agent's state in one economy: its current beliefs, and the rows since its last update."""

    def __init__(self, spec: _AgentSpec) -> None:
        self.spec = spec
        self.beliefs = spec.beliefs
        beliefs = spec.beliefs
        self._terms = beliefs.variables[: len(beliefs.variables) // (beliefs.lags + 1)]
        self._columns = beliefs.columns
        self._names = list(dict.fromkeys([*self._terms, *self._columns]))
        self._pending_rows: list[Values] = []
        self._recent_rows = deque(beliefs.recent.to_dict("records"), beliefs.lags)

    def _select_observed(self, row: Values) -> dict[Any, Any]:
        return {name: row[name] for name in self._names if name in row}

    def choose_action(self, signals: Values, rng: np.random.Generator) -> Any:
        known = self._select_observed(signals)
        for lag, row in enumerate(reversed(self._recent_rows), start=1):
            known |= {format_lag_name(name, lag): row[name] for name in self._terms if name in row}
        return self.spec.policy(self.beliefs, known, rng)

    def observe_period(self, row: Values, period: int, rng: np.random.Generator) -> None:
        observed = self._select_observed(row)
        update_every = self.spec.update_every
        if self.beliefs.lags:
            self._recent_rows.append(
                observed if self._terms == self._columns else self.beliefs.terms(observed).iloc[0].to_dict()
            )
        if update_every is None:
            return
        self._pending_rows.append(observed)
        if period % update_every == 0 and not all(
            pd.isna(value) for row in self._pending_rows for value in row.values()
        ):
            # Beliefs from moments or weights have the same weight as the rows of their first update.
            nobs = self.beliefs.nobs or period
            self.beliefs = self.beliefs.update(self._pending_rows, self.spec.memory, rng, nobs=nobs)
            self._pending_rows = []

    def validate_revealed(self, revealed: Values, unused_names: list[Any], is_final: bool) -> None:
        """Raise for an unrevealed variable: at once if it seems misspelt, and else at the end."""
        hidden = [name for name in self._columns if name not in revealed]
        if self.spec.update_every is None or not hidden or all(name in revealed for name in self._terms):
            return
        spellings = {str(name).lower(): name for name in unused_names}
        close_matches = [
            (name, match)
            for name in hidden
            for match in get_close_matches(str(name).lower(), spellings, 1, 0.75)
        ]
        if is_final or close_matches:
            name, hint = (
                (close_matches[0][0], f" Is {spellings[close_matches[0][1]]!r} meant for it?")
                if close_matches
                else (hidden[0], "")
            )
            raise GMEError(
                f"Agent {self.spec.name!r} has nothing to learn from about {name!r}, which is never "
                f"revealed: a period holds {list(revealed)}.{hint} Use the same names, reveal it as NaN "
                "while it is hidden, or set update_every=None."
            )


def _run_economy(
    agent_specs: list[_AgentSpec],
    periods: int,
    signals: Step | None,
    outcomes: Step | None,
    return_beliefs: bool,
    progress: bool,
    rng: Any,
) -> tuple[pd.DataFrame, Any]:
    # The environment has its own random stream, so its shocks do not depend on the agents' draws.
    environment_rng, agent_rng = (
        np.random.default_rng(seed) for seed in create_generator(rng).integers(2**63, size=2)
    )
    agents = {spec.name: _Agent(spec) for spec in agent_specs}
    used_names = {
        *agents,
        *(name for spec in agent_specs for name in (*spec.beliefs.variables, *spec.beliefs.columns)),
    }
    rows: list[dict[Any, Any]] = []
    revealed: dict[Any, Any] = {}

    def advance_periods(period_count: int) -> None:
        for _ in range(period_count):
            known = _call_step(signals, "signals", rows[-1] if rows else {}, agents, environment_rng)
            row = known | {name: agent.choose_action(known, agent_rng) for name, agent in agents.items()}
            rows.append(row | _call_step(outcomes, "outcomes", row, row, environment_rng))
            revealed.update(rows[-1])
            for agent in agents.values():
                if len(rows) in (1, periods):
                    agent.validate_revealed(
                        revealed, [name for name in revealed if name not in used_names], len(rows) == periods
                    )
                agent.observe_period(rows[-1], len(rows), agent_rng)

    batch_size = 1 + periods // 10_000
    jobs = [(min(batch_size, periods - start),) for start in range(0, periods, batch_size)]
    list(run_jobs(advance_periods, jobs, n_jobs=1, progress=progress, label="Periods"))
    final_beliefs = {name: agent.beliefs for name, agent in agents.items()} if return_beliefs else None
    return pd.DataFrame(rows).rename_axis("period"), final_beliefs


def _read_agents(agents: Any, update_every: Any, memory: Any) -> list[_AgentSpec]:
    if not (isinstance(agents, Mapping) and agents):
        raise GMEError(
            "agents must be a dict from the name of each agent's action to (beliefs, policy); "
            f"got {agents!r:.60}."
        )
    intervals = _broadcast_option(update_every, "update_every", agents)
    memories = _broadcast_option(memory, "memory", agents)
    agent_specs = []
    for name, agent in agents.items():
        if not (isinstance(agent, tuple | list) and len(agent) == 2 and isinstance(agent[0], Beliefs)):
            raise GMEError(
                f"agents[{name!r}] must be (beliefs, policy), with beliefs from HarmonyAgent.fit; "
                f"got {agent!r:.60}."
            )
        beliefs, policy = agent
        if not callable(policy):
            numeric_names = [variable for variable in beliefs.variables if variable in beliefs.bounds.index]
            validate_names(f"numeric variable of agent {name!r}:", [policy], numeric_names)
            policy = partial(_forecast_variable, policy)
        if intervals[name] is not None:
            validate_count("update_every", intervals[name], 1)
        validate_memory(memories[name])
        agent_specs.append(_AgentSpec(name, beliefs, policy, intervals[name], memories[name]))
    return agent_specs


def _broadcast_option(option: Any, parameter_name: str, agents: Values) -> dict[Any, Any]:
    if not isinstance(option, Mapping):
        return dict.fromkeys(agents, option)
    validate_names(f"agent in {parameter_name}", option, agents)
    return {name: option.get(name, 1) for name in agents}


def _forecast_variable(variable: Any, beliefs: Beliefs, known: Values, rng: np.random.Generator) -> float:
    return float(beliefs.expect(known, rng=rng)[variable])


def _call_step(
    step: Step | None, parameter_name: str, row: Values, reserved_names: Values, rng: np.random.Generator
) -> dict[Any, Any]:
    values = {} if step is None else step(dict(row), rng)
    if not isinstance(values, Mapping | pd.Series):
        raise GMEError(f"{parameter_name} must return a dict of values, not {values!r:.60}.")
    for name in dict(values):
        if name in reserved_names:
            raise GMEError(
                f"{parameter_name} returned {name!r}, which is already the name of a signal or an action."
            )
    return dict(values)
