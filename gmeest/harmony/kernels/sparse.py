"""The heat bath of a quadratic harmony on a sparse graph. An update reads only a variable's neighbours.

The model is ``(b, starts, neighbors, entries)``, where the last three are the compressed rows of Q.
"""

from typing import Any

from gmeest._jit import Array, inline_helper, kernel
from gmeest.harmony.kernels.general import build_sampler
from gmeest.harmony.kernels.moves import Generator
from gmeest.harmony.kernels.quadratic import draw_quadratic, maximize_quadratic


@inline_helper
def _compute_coefficients(model: Any, r: Array, i: int) -> tuple[float, float]:
    """Return a and b for which the terms of U in coordinate ``i`` are a r[i]^2 + b r[i]."""
    linear, starts, neighbors, entries = model
    a = 0.0
    b = linear[i]
    for position in range(starts[i], starts[i + 1]):
        if neighbors[position] == i:
            a = -0.5 * entries[position]
        else:
            b -= entries[position] * r[neighbors[position]]
    return a, b


@inline_helper
def _compute_local_harmony(model: Any, r: Array, i: int) -> float:
    if i >= 0:
        a, b = _compute_coefficients(model, r, i)
        return (a * r[i] + b) * r[i]
    harmony = 0.0
    for j in range(r.size):
        a, b = _compute_coefficients(model, r, j)
        harmony += (a * r[j] + 0.5 * (b + model[0][j])) * r[j]  # each product of two occurs twice
    return harmony


@inline_helper
def _redraw_coordinate(
    model: Any, r: Array, i: int, low: float, high: float, temperature: float, rng: Generator
) -> None:
    a, b = _compute_coefficients(model, r, i)
    if temperature > 0:
        r[i] = draw_quadratic(a / temperature, b / temperature, low, high, rng)
    else:
        r[i] += maximize_quadratic(a, b + 2.0 * a * r[i], low - r[i], high - r[i])


_run_sampler = build_sampler(_compute_local_harmony, _redraw_coordinate)


@kernel
def run_chains(*arguments: Any) -> None:
    """Run the chains."""
    _run_sampler(*arguments)
