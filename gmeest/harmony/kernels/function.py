"""Compilation of a heat bath for a user's gains function. The code is not cached on disk."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from gmeest._jit import Array, helper
from gmeest.data.stored import PayloadType, StoredValue
from gmeest.errors import GMEError, warn
from gmeest.harmony.kernels.general import build_sampler, build_slice_sampler

_CACHE_SIZE = 16
_compile_entry_point = numba.njit(nogil=True, error_model="numpy")


@dataclass(frozen=True)
class CompiledGains:
    """``evaluate(values, out)`` writes the gains of each row, and ``run_chains`` is the sampler."""

    gain_count: int
    evaluate: Callable[[Array, Array], None]
    run_chains: Callable[..., None]
    update_seconds: float


_cache: dict[Any, tuple[Any, CompiledGains]] = {}
_lock = threading.Lock()


def _build_kernels(gains: Callable[[Array], Any], gain_count: int, update_seconds: float) -> CompiledGains:
    @helper
    def compute_local_harmony(model: Any, r: Array, i: int) -> float:
        weights, origin, width, x = model
        for j in range(r.size):
            x[j] = origin[j] + r[j] * width[j]
        values = gains(x)
        total = 0.0
        for k in range(gain_count):
            total += weights[k] * values[k]
        return total if np.isfinite(total) else -np.inf

    @_compile_entry_point
    def evaluate(points: Array, out: Array) -> None:
        for row in range(len(points)):
            values = gains(points[row])
            for k in range(gain_count):
                out[row, k] = values[k]

    run_sampler = build_sampler(compute_local_harmony, build_slice_sampler(compute_local_harmony))

    @_compile_entry_point
    def run_chains(model: Any, *arguments: Any) -> None:
        run_sampler((model[0], model[1], model[2], np.empty(model[1].size)), *arguments)

    return CompiledGains(gain_count, evaluate, run_chains, update_seconds)


def _matches_python(compiled: CompiledGains, probes: Array, expected: Array) -> bool:
    """Return whether the compiled code, whose globals numba freezes, gives Python's values."""
    if compiled.gain_count != expected.shape[1]:
        return False
    actual = np.empty_like(expected)
    compiled.evaluate(probes.copy(), actual)
    return bool(np.allclose(actual, expected, rtol=1e-9, atol=0.0, equal_nan=True))


def compile_gains(function: Callable[[Array], Any], probes: Array) -> CompiledGains:
    """Compile ``function`` and verify it at ``probes``. If numba cannot compile it, it runs in Python."""
    try:
        with np.errstate(all="ignore"):
            expected = np.array([function(x.copy()) for x in probes], dtype=float)
    except Exception as error:
        raise GMEError(
            f"The gains function failed: {error!r}. It takes an array of the {probes.shape[1]} variables, "
            "in the order of the columns, and returns a sequence of numbers."
        ) from error
    if expected.ndim > 2 or expected.size == 0:
        raise GMEError("The gains function must return a number or a flat sequence of numbers.")
    is_scalar = expected.ndim == 1
    expected = expected.reshape(len(probes), -1)
    # The stored form covers the code and the globals it reads, and is the same for each worker's copy.
    serialized = StoredValue("", function).serialize()
    key = serialized.payload if serialized.payload_type is PayloadType.PICKLE else id(function)
    with _lock:
        if key in _cache and _matches_python(_cache[key][1], probes, expected):
            return _cache[key][1]
        compiled = _compile_with_fallback(function, is_scalar, probes, expected)
        # The reference to the function prevents the reuse of its id.
        _cache[key] = function, compiled
        if len(_cache) > _CACHE_SIZE:
            del _cache[next(iter(_cache))]
    return compiled


def _compile_with_fallback(function: Any, is_scalar: bool, probes: Array, expected: Array) -> CompiledGains:
    gain_count = expected.shape[1]
    try:
        jitted = function if numba.extending.is_jitted(function) else helper(function)
        compiled = _build_kernels(
            helper(lambda x: (jitted(x),)) if is_scalar else jitted, gain_count, 4e-7 + 2e-8 * gain_count
        )
        if _matches_python(compiled, probes, expected):
            return compiled
    except Exception:  # numba's compilation errors have no common base class
        pass
    warn("numba cannot compile the gains function, so it runs in Python, some 50 times more slowly.")

    def call_function(x: Array) -> Array:
        return np.array(function(x), dtype=float).reshape(gain_count)

    @numba.njit
    def call_in_object_mode(x: Array) -> Array:
        with numba.objmode(values="float64[::1]"):
            values = call_function(x)
        return values

    compiled = _build_kernels(call_in_object_mode, gain_count, 2e-5)
    return compiled
