"""Test densities with an explicit harmony, and their means and modes on a grid."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import minimize

from gmeest import Atoms, HarmonyAgent

KINDS = ("pairwise", "convex", "example", "atoms", "tent", "function")
BOUNDS = {"a": (0.0, 1.0), "b": (-2.0, 2.0), "c": (10.0, 15.0)}


class ReferenceDensity(NamedTuple):
    """Beliefs, and the same harmony as a function of (..., n) points on the unit box."""

    beliefs: Any
    harmony: Callable[[np.ndarray], np.ndarray]
    low: np.ndarray
    width: np.ndarray
    gains: Any = "pairwise"


def compute_wave_gains(x):
    """Return the gains of a multimodal density, as a user's function would."""
    return np.sin(7.0 * x[0]) * np.cos(2.0 * x[1]), x[0] * x[1], np.cos(x[-1] - 1.0 - 2.0 * x[0])


def build_quadratic_beliefs(b: np.ndarray, q: np.ndarray, bounds: dict | None = None):
    """Return beliefs with the harmony b'r - r'qr / 2."""
    bounds = bounds or {f"x{i}": (0, 1) for i in range(b.size)}
    names = list(bounds)
    weights = dict(zip(names, b, strict=True))
    for i, j in zip(*np.triu_indices(b.size), strict=True):
        weights[f"{names[i]}^2" if i == j else f"{names[i]}:{names[j]}"] = -q[i, j] / (1 + (i == j))
    return HarmonyAgent.from_weights(weights, bounds)


def build_corner_problem(variable_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """b, q and the global mode of a harmony with many peaks.

    In s = 2r - 1 it is s'Js / 2 + h's, with J_ij = w_ij c_i c_j and h_i = v_i c_i for w, v >= 0, so that the
    corner s = c makes every term as large as it can be. Tight clusters give the other peaks.
    """
    rng = np.random.default_rng(variable_count)
    corner = rng.choice([-1.0, 1.0], variable_count)
    cluster = np.arange(variable_count) // 3
    links = np.triu(
        np.where(cluster[:, None] == cluster, 3.0, 1.0 / variable_count)
        * rng.uniform(0.5, 1.5, (variable_count, variable_count)),
        1,
    )
    coupling = (links + links.T) * np.outer(corner, corner)
    field = rng.uniform(0.2, 0.6, variable_count) * corner
    return 2 * field - 2 * coupling.sum(axis=1), -4 * coupling, (corner + 1) / 2


def build_reference_density(kind: str, variable_count: int) -> ReferenceDensity:
    rng = np.random.default_rng(variable_count)
    bounds = dict(list(BOUNDS.items())[:variable_count])
    names = list(bounds)
    low, high = np.array(list(bounds.values())).T
    width = high - low
    if kind in ("pairwise", "convex"):
        factor = rng.normal(size=(variable_count, variable_count))
        q = (
            20 * factor @ factor.T + 5 * np.eye(variable_count)
            if kind == "pairwise"
            else 4 * (factor + factor.T) - 6 * np.eye(variable_count)
        )
        b = q @ rng.uniform(0.3, 0.7, variable_count)
        beliefs = build_quadratic_beliefs(b, q, bounds)
        return ReferenceDensity(beliefs, lambda r: r @ b - 0.5 * np.sum(r @ q * r, axis=-1), low, width)
    if kind in ("example", "atoms"):
        events = rng.uniform(0.1, 0.9, (4, variable_count))
        weights = rng.uniform(2, 5, 4)
        events[0, 0] = np.nan
        kappa = 0.0 if kind == "example" else 0.93
        atoms = Atoms(pd.DataFrame(low + width * events, columns=names), kappa)

        def compute_harmony(r):
            match = 1 - np.nanmean((r[..., None, :] - events) ** 2, axis=-1)
            return np.maximum(match - kappa, 0) / (1 - kappa) @ weights

        return ReferenceDensity(
            HarmonyAgent.from_weights(weights, bounds, atoms), compute_harmony, low, width, atoms
        )
    if kind == "function":
        weights = np.array([2.0, 0.7, 1.5])

        def compute_harmony(r):
            return np.tensordot(weights, compute_wave_gains(np.moveaxis(low + width * r, -1, 0)), 1)

        return ReferenceDensity(
            HarmonyAgent.from_weights(weights, bounds, compute_wave_gains),
            compute_harmony,
            low,
            width,
            compute_wave_gains,
        )
    # With so few distinct values, the knots are those values and the bounds.
    knots = np.linspace(0, 1, 5)
    data = pd.DataFrame(low + width * np.tile(knots[1:-1, None], (30, variable_count)), columns=names)
    tables = {pair: rng.normal(size=(5, 5)) for pair in zip(*np.triu_indices(variable_count, 1), strict=True)}
    labels = [[f"{name}@{x:g}" for x in np.linspace(*bounds[name], 5)] for name in names]
    weights = {
        f"{labels[i][k]}:{labels[j][m]}": weight
        for (i, j), table in tables.items()
        for (k, m), weight in np.ndenumerate(table)
    }

    def compute_harmony(r):
        tents = np.maximum(1 - 4 * np.abs(r[..., None] - knots), 0)
        return sum(np.sum(tents[..., i, :] @ w * tents[..., j, :], axis=-1) for (i, j), w in tables.items())

    return ReferenceDensity(
        HarmonyAgent(data, "tent", bounds).with_weights(weights), compute_harmony, low, width, "tent"
    )


def build_grid(variable_count: int, known_value: float | None = None) -> np.ndarray:
    """Return cell midpoints on the unit box, with the first coordinate fixed at ``known_value`` if passed."""
    point_count = {1: 4000, 2: 400, 3: 60}[variable_count - (known_value is not None)]
    axes = [(np.arange(point_count) + 0.5) / point_count] * variable_count
    axes[0] = axes[0] if known_value is None else np.array([known_value])
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, variable_count)


def normalize_harmony(harmony: np.ndarray) -> np.ndarray:
    weights = np.exp(harmony - harmony.max())
    return weights / weights.sum()


def integrate_moments(
    case: ReferenceDensity, known_value: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each variable's mean and standard deviation, in the data's units."""
    points = build_grid(case.low.size, known_value)
    probabilities = normalize_harmony(case.harmony(points))
    mean = probabilities @ points
    return case.low + case.width * mean, case.width * np.sqrt(probabilities @ (points - mean) ** 2)


def find_max_harmony(case: ReferenceDensity, known_value: float | None = None) -> float:
    """Return the maximum harmony: the best grid point, refined by Nelder-Mead."""
    points = build_grid(case.low.size, known_value)
    start = points[case.harmony(points).argmax()]
    box = [(0, 1) if i or known_value is None else (known_value, known_value) for i in range(start.size)]
    options = {"xatol": 1e-9, "fatol": 1e-11}
    return -minimize(lambda r: -case.harmony(r), start, method="Nelder-Mead", bounds=box, options=options).fun
