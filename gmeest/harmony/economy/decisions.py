"""Evaluation of a user's functions of the draws, and maximisation of a payoff."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.harmony.sampling import mixing
from gmeest.harmony.sampling.heat_bath import Draws
from gmeest.harmony.variables.columns import Variables

Payoff = Callable[[Any, Any], Any]
_GRID_SIZES = {"expected": 65, "completion": 257, "representative": 513}
_MAX_ACTION_COUNT = 10
_SEARCH_POINTS = 256
_CONTRACTION_COUNT = 6
_PAIR_ADVICE = " To choose among pairs, write each pair as a list."


def evaluate_function(
    f: Callable[[Any], Any], draws: pd.DataFrame, parameter_name: str
) -> tuple[Array, list[Any] | None]:
    """Return ``f`` at each draw, of shape (draws, outputs), and the outputs' names if there are several.

    ``f`` is first called on the whole frame. If that fails, it is called on one row at a time.
    """
    try:
        values, names = _to_columns(f(draws.copy(deep=False)))
        is_vectorized = len(values) == len(draws)
    except (TypeError, ValueError, AttributeError):
        is_vectorized = False
    if not is_vectorized:
        results = [f(row) for _, row in draws.iterrows()]
        try:
            is_labelled = isinstance(results[0], Mapping | pd.Series)
            values, names = _to_columns(pd.DataFrame(results) if is_labelled else np.array(results))
        except (TypeError, ValueError) as error:
            raise GMEError(f"{parameter_name} must return numbers, not {results[0]!r:.60}.") from error
    if np.isnan(values).any():
        raise GMEError(
            f"{parameter_name} is NaN at {draws.iloc[np.isnan(values).any(axis=1).argmax()].to_dict()}."
        )
    return values, names


def _to_columns(result: Any) -> tuple[Array, list[Any] | None]:
    if isinstance(result, Mapping | pd.DataFrame):
        return np.column_stack([np.asarray(column, dtype=float) for _, column in result.items()]), list(
            result
        )
    values = np.asarray(result, dtype=float)
    values = values.T if isinstance(result, tuple | list) else values
    if values.ndim not in (1, 2):
        raise ValueError("not a value for each draw")
    return (values[:, None], None) if values.ndim == 1 else (values, list(range(values.shape[1])))


def summarize_function(
    f: Callable[[Any], Any], variables: Variables, draws: Draws
) -> tuple[Array, list[Any] | None]:
    """Return the statistics of ``f``, of shape (rows, outputs, `STATISTIC_NAMES`), and the outputs' names."""
    tables = []
    names = None
    for points in draws.to_points():  # a row at a time, so that f may use the mean of its own draws
        values, names = evaluate_function(f, variables.decode(points), "f")
        if np.isinf(values).any():
            raise GMEError("f is infinite at some draws, so it has no mean.")
        tables.append(mixing.summarize_chains(values.T.reshape(-1, *draws.series.shape[1:])))
    return np.array(tables), names


@dataclass(frozen=True)
class ActionBox:
    """A vector of continuous actions: ``bounds`` of shape (2, actions), and ``names`` if any."""

    bounds: Array
    names: list[Any] | None

    def to_action(self, position: Array) -> Any:
        """Return the action at a ``position`` in the unit cube: an array, or a dict if it has names."""
        values = self.bounds[0] + position * (self.bounds[1] - self.bounds[0])
        return values if self.names is None else dict(zip(self.names, values.tolist(), strict=True))


def _is_interval(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(end, Real) for end in value)


def _validate_interval(interval: tuple[float, float], advice: str = "") -> None:
    if not -np.inf < interval[0] < interval[1] < np.inf:
        raise GMEError(f"An interval of actions must be finite with low < high, not {interval!r}.{advice}")


def read_actions(actions: Any) -> list[Any] | tuple[float, float] | ActionBox:
    """Return a list of choices, an interval, or the box of a list or a dict of intervals."""
    if _is_interval(actions):
        _validate_interval(actions)
        return actions
    if isinstance(actions, str) or not hasattr(actions, "__iter__") or not (choices := list(actions)):
        raise GMEError(
            "actions must be a list of choices, a tuple (low, high), or a list or dict of such tuples; got "
            f"{actions!r}."
        )
    intervals = list(actions.values()) if isinstance(actions, Mapping) else choices
    if not all(map(_is_interval, intervals)):
        return choices
    if len(intervals) > _MAX_ACTION_COUNT:
        raise GMEError(
            f"actions has {len(intervals)} intervals; the limit is {_MAX_ACTION_COUNT}.{_PAIR_ADVICE}"
        )
    for interval in intervals:
        _validate_interval(interval, _PAIR_ADVICE)
    return ActionBox(np.array(intervals, dtype=float).T, choices if isinstance(actions, Mapping) else None)


def choose_action(
    payoff: Payoff, actions: list[Any] | tuple[float, float] | ActionBox, rule: str, states: pd.DataFrame
) -> Any:
    """Return the action that ``rule`` selects, given draws of the ``states``. Ties go to the first action."""

    def compute_payoffs(action: Any) -> Array:
        values, _ = evaluate_function(
            lambda draws: payoff(action, draws), states, f"The payoff of {action!r}"
        )
        if values.shape[1] > 1:
            raise GMEError(f"payoff must return one number for each draw; got {values.shape[1]}.")
        return values[:, 0]

    if isinstance(actions, ActionBox):
        search = _average_best_positions if rule == "representative" else _maximize_on_cube
        position = search(
            lambda position: compute_payoffs(actions.to_action(position)), actions.bounds.shape[1]
        )
        action = actions.to_action(position)
        return action if actions.names is None else pd.Series(action, name="action")
    choices = np.linspace(*actions, _GRID_SIZES[rule]).tolist() if isinstance(actions, tuple) else actions
    if rule == "representative":
        shares = np.bincount(_find_best_choices(compute_payoffs, choices)[0], minlength=len(choices)) / len(
            states
        )
        if all(isinstance(choice, Real) for choice in choices):
            return float(shares @ np.array(choices, dtype=float))
        labels = [tuple(choice) if isinstance(choice, list | np.ndarray) else choice for choice in choices]
        return pd.Series(shares, index=pd.Index(labels, tupleize_cols=False), name="share")
    means = [compute_payoffs(choice).mean() for choice in choices]
    best = int(np.argmax(means))
    if not isinstance(actions, tuple):
        return choices[best]
    from scipy.optimize import minimize_scalar  # slow to import

    low = choices[max(best - 1, 0)]
    high = choices[min(best + 1, len(choices) - 1)]
    with np.errstate(invalid="ignore"):  # a payoff may be minus infinity
        refined = minimize_scalar(
            lambda fraction: -compute_payoffs(low + fraction * (high - low)).mean(),
            bounds=(0, 1),
            method="bounded",
        )
    return float(low + refined.x * (high - low)) if -refined.fun > means[best] else choices[best]


def _find_best_choices(compute_payoffs: Callable[[Any], Array], choices: Any) -> tuple[Array, Array]:
    """Return the index of each draw's best choice, and its payoff."""
    max_payoffs = compute_payoffs(choices[0])
    best_indices = np.zeros(max_payoffs.size, dtype=int)
    for k in range(1, len(choices)):
        payoffs = compute_payoffs(choices[k])
        best_indices[payoffs > max_payoffs] = k
        max_payoffs = np.maximum(max_payoffs, payoffs)
    return best_indices, max_payoffs


def _spread_positions(low: Array, high: Array, count: int) -> Array:
    """Return a Sobol sequence from ``low`` to ``high``, clipped to the unit cube so that its faces occur."""
    from scipy.stats.qmc import Sobol  # slow to import

    return np.clip(low + (high - low) * Sobol(low.size, scramble=False).random(count), 0.0, 1.0)


def _maximize_on_cube(compute_payoffs: Callable[[Array], Array], dimension: int) -> Array:
    """Return the position of greatest mean payoff: the best of a Sobol sequence, refined by Nelder-Mead."""
    from scipy.optimize import minimize  # slow to import

    def compute_loss(angles: Array) -> float:
        return -compute_payoffs(np.sin(angles) ** 2).mean()

    positions = _spread_positions(np.full(dimension, -0.1), np.full(dimension, 1.1), _SEARCH_POINTS)
    # The position is sin^2 of an unbounded angle, so the simplex cannot collapse on a face of the cube.
    angles = min(np.arcsin(np.sqrt(positions)), key=compute_loss)
    with np.errstate(invalid="ignore"):  # a payoff may be minus infinity
        for step in (0.2, 0.02):
            options = {
                "initial_simplex": angles + step * np.eye(dimension + 1, dimension, -1),
                "xatol": 1e-6,
                "fatol": np.inf,
                "adaptive": dimension > 2,
            }
            angles = minimize(compute_loss, angles, method="Nelder-Mead", options=options).x
    return np.round(np.sin(angles) ** 2, 9)


def _average_best_positions(compute_payoffs: Callable[[Array], Array], dimension: int) -> Array:
    """Return the mean of the draws' best positions, from Sobol sequences that contract around them."""
    low = np.zeros(dimension)
    high = np.ones(dimension)
    best_positions = np.zeros(dimension)
    max_payoffs: Any = -np.inf
    for _ in range(_CONTRACTION_COUNT):
        margin = (high - low) * _SEARCH_POINTS ** (-1.0 / dimension)
        if np.ndim(max_payoffs):
            low = best_positions.min(axis=0)
            high = best_positions.max(axis=0)
        low = low - margin
        high = high + margin
        positions = _spread_positions(low, high, _SEARCH_POINTS)
        indices, payoffs = _find_best_choices(compute_payoffs, positions)
        best_positions = np.where((payoffs >= max_payoffs)[:, None], positions[indices], best_positions)
        max_payoffs = np.maximum(max_payoffs, payoffs)
    return best_positions.mean(axis=0)


def choose_action_by_row(
    choose_one: Callable[[pd.DataFrame], Any], variables: Variables, draws: Draws
) -> list[Any]:
    return [choose_one(variables.decode(points)) for points in draws.to_points()]
