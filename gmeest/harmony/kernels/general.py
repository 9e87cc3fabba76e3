"""A coordinate-wise heat bath for any harmony: tents, knowledge atoms and a user's function.

A family supplies two functions. ``compute_local_harmony(model, r, i)`` returns the terms of U that involve
coordinate i, or all of U for i = -1. ``redraw_coordinate(model, r, i, low, high, temperature, rng)`` sets
r[i] to a conditional draw, or at temperature zero to a maximiser.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gmeest._jit import Array, helper, inline_helper, kernel
from gmeest.harmony.kernels.moves import (
    Generator,
    accept_move,
    draw_exponential,
    integrate_exponential,
    list_free_coordinates,
    propose_flips,
)

LocalHarmony = Callable[[Any, Array, int], float]


def build_slice_sampler(compute_local_harmony: LocalHarmony) -> Callable[..., None]:
    """Return a ``redraw_coordinate`` for a family that has no exact conditional draw."""

    @inline_helper
    def take_slice_step(
        model: Any, r: Array, i: int, low: float, high: float, temperature: float, rng: Generator
    ) -> None:
        """Take Neal's slice step. It shrinks from the full interval, so it can reach any mode."""
        start = r[i]
        best_harmony = compute_local_harmony(model, r, i)
        if temperature > 0:
            level = best_harmony + temperature * math.log(1.0 - rng.random())
            for _ in range(200):
                r[i] = low + (high - low) * rng.random()
                if compute_local_harmony(model, r, i) >= level:
                    return
                low, high = (r[i], high) if r[i] < start else (low, r[i])
            r[i] = start
            return
        step = high - low
        while step > 1e-9:  # a compass search, from the limits inwards
            center = start
            for side in range(2):
                r[i] = max(center - step, low) if side == 0 else min(center + step, high)
                value = compute_local_harmony(model, r, i)
                if value > best_harmony:
                    start = r[i]
                    best_harmony = value
            step *= 0.5
        r[i] = start

    return take_slice_step


def build_sampler(
    compute_local_harmony: LocalHarmony, redraw_coordinate: Callable[..., None]
) -> Callable[..., None]:
    """Return the sampler of one family. It is a closure because numba cannot cache function arguments."""

    @inline_helper
    def flip_coordinate(model: Any, r: Array, i: int) -> float:
        """Flip a discrete coordinate, and return the change in U."""
        previous = compute_local_harmony(model, r, i)
        r[i] = 1.0 - r[i]
        return compute_local_harmony(model, r, i) - previous

    @inline_helper
    def extrapolate_step(
        model: Any,
        r: Array,
        last_step: Array,
        free_indices: Array,
        continuous_count: int,
        low: Array,
        high: Array,
    ) -> None:
        """Repeat the last sweep's step while U increases, as coordinate ascent is slow on a ridge."""
        best_harmony = compute_local_harmony(model, r, -1)
        step_length = 1.0
        while step_length < 1e6:
            for j in range(continuous_count):
                i = free_indices[j]
                last_step[1, j] = r[i]
                r[i] = min(max(r[i] + step_length * last_step[0, j], low[i]), high[i])
            value = compute_local_harmony(model, r, -1)
            if not value > best_harmony:
                for j in range(continuous_count):
                    r[free_indices[j]] = last_step[1, j]
                return
            best_harmony = value
            step_length = 2.0 * step_length

    @helper
    def run_chains(
        model: Any,
        groups: Array,
        states: Array,
        lower: Array,
        upper: Array,
        temperatures: Array,
        thin: int,
        random_scan: bool,
        out: Array,
        rng: Generator,
    ) -> None:
        """Run the chains of one family of gains."""
        index_workspace = np.zeros((3, groups.size), np.int64)
        workspace = np.zeros((3, groups.size))
        free_indices = index_workspace[0]
        cell_ranks = index_workspace[1]
        free_groups = index_workspace[2]
        dummy_values = workspace[2]
        burn_in = temperatures.size - thin * out.shape[2]
        cell = 0
        for row in range(states.shape[0]):
            low = lower[row]
            high = upper[row]
            continuous_count, free_count = list_free_coordinates(groups, low, high, free_indices, cell_ranks)
            for chain in range(states.shape[1]):
                r = states[row, chain]
                draw = 0
                for j in range(free_count):
                    free_groups[j] = groups[free_indices[j]]
                    dummy_values[j] = r[free_indices[j]]
                for sweep in range(temperatures.size):
                    temperature = temperatures[sweep]
                    for _ in range(1 if temperature > 0 else 300):
                        total_change = 0.0
                        for visit in range(free_count):
                            j = int(rng.random() * free_count) if random_scan and temperature > 0 else visit
                            i = free_indices[j]
                            if j < continuous_count:
                                previous = r[i]
                                redraw_coordinate(model, r, i, low[i], high[i], temperature, rng)
                                workspace[0, j] = r[i] - previous
                                total_change += abs(workspace[0, j])
                                continue
                            for paired in range(2):
                                flips = propose_flips(
                                    free_groups,
                                    dummy_values,
                                    j,
                                    continuous_count,
                                    free_count,
                                    paired == 1,
                                    temperature == 0,
                                    rng,
                                )
                                if flips[0] < 0:
                                    continue
                                harmony_change = 0.0
                                for k in flips:
                                    harmony_change += (
                                        flip_coordinate(model, r, free_indices[k]) if k >= 0 else 0.0
                                    )
                                is_accepted = accept_move(harmony_change, temperature, rng)
                                total_change += 1.0 if is_accepted else 0.0
                                for k in flips:
                                    if k >= 0:
                                        dummy_values[k] = (
                                            1.0 - dummy_values[k] if is_accepted else dummy_values[k]
                                        )
                                        r[free_indices[k]] = dummy_values[k]
                        if temperature > 0 or total_change < 1e-8:
                            break
                        extrapolate_step(model, r, workspace, free_indices, continuous_count, low, high)
                    if sweep == burn_in + thin * (draw + 1) - 1:
                        for j in range(free_count):
                            out[cell + cell_ranks[j], chain, draw] = r[free_indices[j]]
                        draw += 1
            cell += free_count

    return run_chains


@inline_helper
def _compute_atoms_harmony(model: Any, r: Array, i: int) -> float:
    """Return the local harmony of knowledge atoms.

    Atom a owns entries ``starts[a]:starts[a + 1]`` of ``variables`` and ``values``.
    ``members[member_starts[i]:member_starts[i + 1]]`` lists the atoms that involve coordinate i, and the last
    such list holds all atoms.
    """
    strengths, kappa, starts, variables, values, member_starts, members = model
    list_index = i if i >= 0 else r.size
    total = 0.0
    for position in range(member_starts[list_index], member_starts[list_index + 1]):
        atom = members[position]
        distance = 0.0
        for entry in range(starts[atom], starts[atom + 1]):
            distance += (r[variables[entry]] - values[entry]) ** 2
        total += strengths[atom] * max(1.0 - kappa - distance / (starts[atom + 1] - starts[atom]), 0.0)
    return total


@inline_helper
def _locate_interval(knots: Array, sizes: Array, i: int, x: float) -> tuple[int, float]:
    """Return the index of the knot interval that contains ``x``, and the relative position of ``x`` in it."""
    k = 0
    for inner in range(1, sizes[i] - 1):
        k += x >= knots[i, inner]
    return k, min(max((x - knots[i, k]) / (knots[i, k + 1] - knots[i, k]), 0.0), 1.0)


@inline_helper
def _compute_tents_harmony(model: Any, r: Array, i: int) -> float:
    """Return the local harmony of tents, and write its value at each knot of ``i`` to ``workspace[0]``.

    ``main_weights[i, k]`` weights one tent and ``pair_weights[j, l, i, k]`` a product of two. Maxima lie on
    knots, so the ascent needs no extrapolation, and i = -1 returns zero.
    """
    main_weights, pair_weights, knots, sizes, workspace = model
    if i < 0:
        return 0.0
    for k in range(sizes[i]):
        workspace[0, k] = main_weights[i, k]
    for j in range(r.size):
        if j != i:
            left, fraction = _locate_interval(knots, sizes, j, r[j])
            for k in range(sizes[i]):
                workspace[0, k] += (1.0 - fraction) * pair_weights[j, left, i, k] + fraction * pair_weights[
                    j, left + 1, i, k
                ]
    left, fraction = _locate_interval(knots, sizes, i, r[i])
    return (1.0 - fraction) * workspace[0, left] + fraction * workspace[0, left + 1]


@inline_helper
def _redraw_tent_coordinate(
    model: Any, r: Array, i: int, low: float, high: float, temperature: float, rng: Generator
) -> None:
    """Draw coordinate ``i`` exactly from its piecewise exponential conditional density."""
    _, _, knots, sizes, workspace = model
    current_harmony = _compute_tents_harmony(model, r, i)
    max_harmony = current_harmony + 1e-12 if temperature == 0 else -math.inf
    # Clip the knots to [low, high], with positions in row 1 and harmonies in row 2.
    for k in range(sizes[i]):
        workspace[2, k] = workspace[0, k]
        workspace[1, k] = min(max(knots[i, k], low), high)
        if workspace[1, k] != knots[i, k]:
            left, fraction = _locate_interval(knots, sizes, i, workspace[1, k])
            workspace[2, k] = (1.0 - fraction) * workspace[0, left] + fraction * workspace[0, left + 1]
        if workspace[2, k] > max_harmony:
            max_harmony = workspace[2, k]
            r[i] = workspace[1, k]
    if temperature == 0:
        return
    total = 0.0
    for k in range(sizes[i] - 1):
        width = workspace[1, k + 1] - workspace[1, k]
        total += integrate_exponential(
            (workspace[2, k] - max_harmony) / temperature,
            (workspace[2, k + 1] - max_harmony) / temperature,
            width,
        )
        workspace[0, k] = total
    k = 0
    uniform_draw = total * rng.random()
    while k < sizes[i] - 2 and workspace[0, k] <= uniform_draw:
        k += 1
    slope = (workspace[2, k + 1] - workspace[2, k]) / (temperature * (workspace[1, k + 1] - workspace[1, k]))
    r[i] = draw_exponential(slope, workspace[1, k], workspace[1, k + 1], rng)


_run_atoms = build_sampler(_compute_atoms_harmony, build_slice_sampler(_compute_atoms_harmony))
_run_tents = build_sampler(_compute_tents_harmony, _redraw_tent_coordinate)


@kernel
def run_atom_chains(*arguments: Any) -> None:
    """Run the chains under knowledge atoms."""
    _run_atoms(*arguments)


@kernel
def run_tent_chains(*arguments: Any) -> None:
    """Run the chains under tents."""
    _run_tents(*arguments)
