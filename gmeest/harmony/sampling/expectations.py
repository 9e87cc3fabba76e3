"""Expectations of unboxed beliefs, as averages of the heat bath's conditional means."""

from functools import partial
from typing import Any

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.data.memory import validate_memory_use
from gmeest.harmony.kernels.collapsed import average_conditional_means
from gmeest.harmony.sampling.density import Density
from gmeest.harmony.sampling.heat_bath import (
    JOB_SECONDS,
    Draws,
    Limits,
    Sampler,
    fill_implied_values,
    map_row_batches,
    validate_duration,
)
from gmeest.harmony.sampling.mixture_density import MixtureDensity
from gmeest.inference.jobs import create_generator

_MIN_DRAWS = 20
_MAX_DRAWS = 40_000
_CURVE_SECONDS = 1e-7
# Integrating out the unknowns costs the cube of their number, so a row with more uses plain draws.
_MAX_COLLAPSED_VARIABLES = 500


def is_applicable(sampler: Sampler) -> bool:
    """Return whether the beliefs and the sampler's options allow the collapsed sampler."""
    return not sampler.density.space.is_boxed and sampler.thin is None and sampler.scan == "systematic"


def estimate_means(sampler: Sampler, values: Array, nobs: float | None, rng: Any) -> tuple[Array, Array]:
    """Return each cell's expectation and Monte Carlo error. Rows whose chains disagree use plain draws."""
    space = sampler.density.space
    rng = create_generator(rng)
    limits = space.compute_limits(values)
    lower, upper = limits
    is_requested = (lower < upper) & np.isnan(values)
    is_large = np.count_nonzero(lower < upper, axis=1) > _MAX_COLLAPSED_VARIABLES
    if isinstance(sampler.density, MixtureDensity):
        means, errors, relative_errors = _run_mixture(sampler, values, limits, rng)
    elif len(values) == 1 and np.count_nonzero(lower < upper) <= 1:  # exact, so no jobs are planned
        means, errors, relative_errors = _run_collapsed(sampler.density, 16, 250, values, limits, rng)
    else:
        means, errors, relative_errors = _run_in_jobs(
            sampler, values, limits, is_requested & ~is_large[:, None], nobs, rng
        )
    factor = np.where(space.is_linear, space.width, 1.0)
    means = np.minimum(
        np.maximum(space.is_linear * space.box[0] + factor * means, space.bounds[0]), space.bounds[1]
    )
    means = np.where(is_requested, means, fill_implied_values(space, values, limits))
    errors = errors * is_requested * factor
    needs_draws = is_large | ~(relative_errors < 1.0)
    if len(space.identities):
        space.restore_identities(means[:, None], is_requested, np.zeros_like(space.is_integer))
        # Restoring an identity among several linked variables changes the means of their draws.
        members = (space.identities[:, :-1] != 0) & space.is_linked
        needs_draws |= (is_requested @ members.T.astype(int) > 1).any(axis=1)
    if needs_draws.any():
        table = np.concatenate(sampler.sample_rows(values[needs_draws], Draws.to_table, rng))
        means[needs_draws] = table[..., 0]
        errors[needs_draws] = table[..., 2]
    return means, errors


def _run_in_jobs(
    sampler: Sampler, values: Array, limits: Limits, is_requested: Array, nobs: float | None, rng: Any
) -> tuple[Array, Array, Array]:
    density = sampler.density
    row_count = max(len(values), 1)
    lower, upper = (np.where(is_requested.any(axis=1, keepdims=True), limit, 0.0) for limit in limits)
    constrained_counts = np.count_nonzero((lower < upper) & (np.isfinite(lower) | np.isfinite(upper)), axis=1)
    curve_counts = np.count_nonzero(
        is_requested & (~density.space.is_linear | density.space.is_linked), axis=1
    )
    sweep_seconds = np.where(
        constrained_counts + (curve_counts > 0) > 1,
        2 * density.update_seconds * constrained_counts + _CURVE_SECONDS * curve_counts,
        0.0,
    )
    affordable_draws = JOB_SECONDS / max(sweep_seconds.sum(), 1e-9)
    # For a single row, the Monte Carlo error should be below the sampling error of the data.
    min_draws = (
        max(min(50 * (nobs or 0), 10 * affordable_draws), 2000)
        if row_count == 1
        else min(40_000 // row_count, 2000)
    )
    draw_count = max(sampler.draws or int(max(min(affordable_draws / 5, _MAX_DRAWS), min_draws)), _MIN_DRAWS)
    validate_duration(sweep_seconds.sum() * draw_count, "Ask for fewer rows or draws.")
    # A long run is split into short ones, which workers can share and Ctrl-C can interrupt.
    repeat_count = max(1, int(sweep_seconds.max(initial=0.0) * draw_count / JOB_SECONDS))
    chain_count = max(sampler.chains or (16 if draw_count >= 1600 else 4), 2)
    chain_length = max(draw_count // (chain_count * repeat_count), 5)
    row_indices = np.arange(len(values)).repeat(repeat_count)
    validate_memory_use(
        "The draws for a row", chain_count * chain_length, values.shape[1], "Ask for fewer chains."
    )
    costs = sweep_seconds[row_indices] * chain_count * (chain_length + 5) + 1e-8 * values.shape[1] * (
        1 + is_requested.sum(axis=1)[row_indices]
    )
    run_job = partial(_run_collapsed, density, chain_count, chain_length)
    limits = (lower[row_indices], upper[row_indices])
    results = map_row_batches(
        run_job, values[row_indices], limits, costs, rng, sampler.n_jobs, sampler.progress
    )
    means, errors, relative_errors = (np.concatenate(arrays) for arrays in zip(*results, strict=True))
    shape = len(values), repeat_count, values.shape[1]
    errors = np.sqrt((errors**2).reshape(shape).sum(axis=1)) / repeat_count
    return means.reshape(shape).mean(axis=1), errors, relative_errors.reshape(shape[:2]).mean(axis=1)


def _run_mixture(sampler: Sampler, values: Array, limits: Limits, rng: Any) -> tuple[Array, Array, Array]:
    """Return a mixture's means and errors, and infinity for each row that needs plain draws instead."""
    density = sampler.density
    space = density.space
    is_free = limits[0] < limits[1]
    free_counts = is_free.sum(axis=1)
    draw_count = sampler.draws or int(np.clip(400_000 // max(is_free.sum(), 1), 100, 4000))
    costs = density.update_seconds * (draw_count * (free_counts - 1) + density.model[1].size)
    validate_duration(costs.sum(), "Ask for fewer rows or draws.")
    run_job = partial(_average_mixture_batch, density, draw_count)
    results = map_row_batches(run_job, values, limits, costs, rng, sampler.n_jobs, sampler.progress)
    means, errors = (np.concatenate(arrays) for arrays in zip(*results, strict=True))
    # The mean on a nonlinear scale is not that of the variable, and simulation noise can cross a bound.
    is_invalid = is_free & (~space.is_linear | (means < limits[0] - 1e-9) | (means > limits[1] + 1e-9))
    return means, errors, np.where(is_invalid.any(axis=1), np.inf, 0.0)


def _average_mixture_batch(
    density: Any, draw_count: int, values: Array, limits: Limits, seed: Any
) -> tuple[Array, Array]:
    return density.average_conditional_means(limits, draw_count, np.random.default_rng(seed))


def _run_collapsed(
    density: Density, chain_count: int, chain_length: int, values: Array, limits: Limits, seed: Any
) -> tuple[Array, Array, Array]:
    """Return the kernel's means and errors, and each row's relative error divided by its tolerance."""
    means, errors = np.zeros((2, *limits[0].shape))
    relative_errors = np.zeros(len(limits[0]))
    lower, upper = map(to_kernel_array, limits)
    shifts = density.compute_shifts(values) * (lower < upper)
    average_conditional_means(
        density.natural_params,
        density.groups,
        lower,
        upper,
        shifts,
        *density.space.curve_table,
        density.space.supports,
        chain_count,
        chain_length,
        means,
        errors,
        relative_errors,
        np.random.default_rng(seed),
    )
    return (
        means + shifts * density.space.is_linear,
        errors,
        relative_errors / max(0.05, min(2.7 / (chain_count * chain_length) ** 0.5, 0.45)),
    )
