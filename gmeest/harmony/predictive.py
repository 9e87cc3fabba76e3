"""Intervals, imputations and forecasts from the posterior predictive distribution."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betainc

from gmeest._jit import Array
from gmeest.data import frames
from gmeest.data.memory import validate_memory_use
from gmeest.errors import GMEError
from gmeest.harmony.learning.em import Moments
from gmeest.harmony.learning.posterior import PosteriorDraw, draw_posterior, needs_refits
from gmeest.harmony.learning.update import linearize_scales
from gmeest.harmony.sampling.bound_warnings import warn_of_extrapolation
from gmeest.harmony.sampling.density import Generator
from gmeest.harmony.sampling.heat_bath import validate_duration
from gmeest.harmony.state import BeliefState
from gmeest.harmony.variables.columns import Variables, to_table
from gmeest.inference.jobs import run_jobs, spawn_seeds

_BATCH_CELLS = 5_000_000
_MAX_STEPS = 10_000


def validate_alpha(alpha: Any) -> float:
    if not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise GMEError(f"alpha must lie between 0 and 1, as 0.1 does for a 90% interval, not {alpha!r}.")
    return float(alpha)


def _draw_interval_posterior(
    state: BeliefState, rng: Generator, n_jobs: int | None, progress: bool
) -> list[PosteriorDraw]:
    """Return posterior draws for quantiles: more for a small sample, and fewer if each requires a refit."""
    draw_count = (
        1 if state.nobs is None else 30 if needs_refits(state) else int(np.clip(3000 / state.nobs, 20, 100))
    )
    return draw_posterior(state, draw_count, rng, is_thinned=False, n_jobs=n_jobs, progress=progress)


def _calibrate_alphas(state: BeliefState, alpha: float) -> Array:
    """Return each variable's alpha, reduced if its errors have heavier tails than the beliefs imply.

    Data that need a scale are seldom normal on it. As in conformal prediction, alpha is then at most the
    alpha-quantile of the p-values of the rows' leave-one-out errors.
    """
    space = state.density.space
    alphas = np.full(len(space.names), alpha)
    if (
        state.rows is None
        or needs_refits(state)
        or space.is_boxed
        or not (space.scales or space.lognormal_params.any())
    ):
        return alphas
    coordinates = space.to_unit(state.rows.values[~np.isnan(state.rows.values).any(axis=1)])[
        :, space.is_varying
    ]
    degrees_of_freedom = len(coordinates) - coordinates.shape[1] + len(space.dummy_sets) - 1
    if degrees_of_freedom < 2:
        return alphas
    moments = Moments.from_points(coordinates, np.ones(len(coordinates)))
    z = (coordinates - moments.mean) / moments.std
    precision = np.linalg.inv(moments.compute_correlation())
    precision_products = z @ precision
    squares = (
        precision_products**2 / np.diag(precision) / len(z)
    )  # each row's share of the residual sum of squares
    leverage = (1.0 + np.sum(precision_products * z, axis=1, keepdims=True)) / len(z) - squares
    deleted_fractions = np.sort(np.minimum(squares / np.maximum(1.0 - leverage, 1e-6), 1.0), axis=0)
    p_values = betainc(
        0.5 * degrees_of_freedom, 0.5, 1.0 - deleted_fractions[-max(int(alpha * (len(z) + 1)), 1)]
    )
    alphas[space.is_varying] = np.clip(p_values, 0.1 * alpha, alpha)
    return np.where(space.is_continuous, alphas, alpha)


def _select_quantiles(points: Array, alphas: Array) -> Array:
    """Return (rows, variables, 2) order statistics of (rows, draws, variables), so a count's are integers."""
    ordered = np.sort(points, axis=1)
    columns = np.arange(points.shape[2])
    tail_counts = np.maximum((0.5 * alphas[columns] * (points.shape[1] + 1)).astype(int) - 1, 0)
    return np.stack([ordered[:, tail_counts, columns], ordered[:, -1 - tail_counts, columns]], axis=-1)


def _label_table(
    variables: Variables, table: Array, statistic_names: list[str], index: pd.Index | None
) -> Any:
    """Label the numeric variables of a (rows, variables, statistics) table by (variable, statistic)."""
    names = [name for name in variables.columns if name not in variables.levels]
    table = table[:, [variables.column_slices[name].start for name in names]].reshape(
        len(table), len(names) * len(statistic_names)
    )
    columns = pd.MultiIndex.from_product([names, statistic_names], names=["variable", None])
    return pd.Series(table[0], columns) if index is None else pd.DataFrame(table, index, columns)


def _compute_interval_batch(
    posterior: list[PosteriorDraw], draw_count: int, alpha: Array, values: Array, seed: Any
) -> Array:
    rng = np.random.default_rng(seed)
    return _select_quantiles(
        np.concatenate([draw.draw_rows(values, draw_count, rng) for draw in posterior], axis=1), alpha
    )


def compute_intervals(
    state: BeliefState,
    values: Array,
    index: pd.Index | None,
    alpha: float,
    draws: int | None,
    rng: Generator,
    n_jobs: int | None,
    progress: bool,
) -> Any:
    draws = draws or int(max(np.clip(400_000 // max(len(values), 1), 400, 20_000), 20 / alpha))
    validate_memory_use(
        "The draws for a row", 3 * draws, values.shape[1], "Ask for fewer draws, or a larger alpha."
    )
    validate_duration(
        state.density.update_seconds * np.isnan(values).sum() * draws, "Ask for fewer rows or draws."
    )
    posterior = _draw_interval_posterior(state, rng, n_jobs, progress)
    batch_size = max(_BATCH_CELLS // (draws * values.shape[1]), 1)
    batches = [values[start : start + batch_size] for start in range(0, len(values) or 1, batch_size)]
    draw_count = -(-draws // len(posterior))
    alphas = _calibrate_alphas(state, alpha)
    jobs = [
        (posterior, draw_count, alphas, *job)
        for job in zip(batches, spawn_seeds(rng, len(batches)), strict=True)
    ]
    endpoints = np.concatenate(
        list(run_jobs(_compute_interval_batch, jobs, n_jobs=n_jobs, progress=progress, label="Intervals"))
    )
    return _label_table(state.variables, endpoints, ["lower", "upper"], index)


def encode_series(variables: Variables, data: Any) -> Array:
    """Encode rows of data. Lags that are not among its columns are taken from its earlier rows."""
    values = variables.encode(variables.select_columns(data))
    series_count = len(variables.unlagged.names)
    lagged_values = variables.append_lags(
        np.vstack([np.full((variables.lags, series_count), np.nan), values[:, :series_count]])
    )
    return np.where(np.isnan(values), lagged_values, values)


def read_history(state: BeliefState, history: Any) -> Array:
    """Return the encoded rows from which a forecast starts."""
    unlagged = state.variables.unlagged
    lags = state.variables.lags
    if lags == 0:
        raise GMEError("These beliefs have no lags, so they cannot forecast. Use HarmonyAgent(data, lags=1).")
    if (
        isinstance(history, pd.Series)
        and len(unlagged.columns) == 1
        and unlagged.columns[0] not in history.index
    ):
        history = history.to_frame(unlagged.columns[0])
    recent = state.recent if history is None else unlagged.encode(unlagged.select_columns(history))[-lags:]
    if recent is None or len(recent) < lags:
        raise GMEError(f"A forecast starts from the last {lags} rows of the series. Pass them as history.")
    row = np.append(np.full(recent.shape[1], np.nan), recent[::-1])[None]
    warn_of_extrapolation(state.density, row)
    return recent


def _impute_once(draw: PosteriorDraw, values: Array, seed: Any) -> Array:
    return draw.draw_rows(values, 1, np.random.default_rng(seed))[:, 0]


def draw_imputations(
    state: BeliefState, data: Any, values: Array, m: int, rng: Generator, n_jobs: int | None, progress: bool
) -> list[pd.DataFrame]:
    """Return ``m`` copies of ``data``, whose encoding is ``values``, with the missing values imputed."""
    variables = state.variables
    validate_memory_use("The imputations", m * (len(values) + 500), values.shape[1], "Ask for a smaller m.")
    frame = frames.to_row_frame(data) if isinstance(data, pd.Series) else to_table(data, variables.columns)
    is_incomplete = np.isnan(values).any(axis=1)
    # An analysis in the data's units is biased by imputations that are linear on other scales.
    state = linearize_scales(state, rng)
    posterior = draw_posterior(state, m, rng, is_thinned=True, n_jobs=n_jobs, progress=progress)
    jobs = [
        (draw, values[is_incomplete], seed) for draw, seed in zip(posterior, spawn_seeds(rng, m), strict=True)
    ]
    completed = []
    filled = values.copy()
    for drawn in run_jobs(_impute_once, jobs, n_jobs=n_jobs, progress=progress, label="Imputations"):
        filled[is_incomplete] = drawn
        table = variables.decode(filled)
        imputed = frame.copy()
        for name in variables.columns:
            if name not in frame.columns and name in variables.unlagged.columns:
                imputed[name] = table[name].array
            elif name in frame.columns and frame[name].hasnans:
                imputed[name] = _restore_dtype(table[name], frame[name])
        completed.append(imputed)
    return completed


def _restore_dtype(filled: pd.Series, original: pd.Series) -> Any:
    """Return the imputed column in the original's dtype, if that can represent it."""
    dtype = original.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        new_levels = [level for level in filled.unique() if level not in dtype.categories]
        return pd.Categorical(filled.astype(object), [*dtype.categories, *new_levels], dtype.ordered)
    if isinstance(filled.dtype, pd.CategoricalDtype):
        return filled.astype(dtype if original.count() else object).array
    if pd.api.types.infer_dtype(original) == "boolean" and filled.isin([0, 1]).all():
        return filled.astype(bool).astype(dtype).array
    is_representable = dtype.kind == "f" or (dtype.kind in "iu" and (filled == filled.round()).all())
    return (filled.astype(dtype) if is_representable else filled).array


def _simulate_paths(draw: PosteriorDraw, start: Array, steps: int, draw_count: int, seed: Any) -> Array:
    """Return (steps, draw_count, variables) paths, in which each draw is the next step's first lag."""
    rng = np.random.default_rng(seed)
    series_count = start.shape[1]
    row = np.append(np.full(series_count, np.nan), start[::-1])
    rows = draw.draw_rows(row[None], draw_count, rng)[0]
    paths = [rows[:, :series_count]]
    for _ in range(steps - 1):
        rows = draw.draw_rows(
            np.hstack([np.full((draw_count, series_count), np.nan), rows[:, :-series_count]]), 1, rng
        )[:, 0]
        paths.append(rows[:, :series_count])
    return np.array(paths)


def compute_forecasts(
    state: BeliefState,
    recent: Array,
    steps: int,
    alpha: float | None,
    draws: int | None,
    rng: Generator,
    n_jobs: int | None,
    progress: bool,
) -> pd.DataFrame:
    """Return the mean of simulated paths from the ``recent`` rows and, with ``alpha``, their intervals."""
    if steps > _MAX_STEPS:
        raise GMEError(f"steps={steps:,} is too many. The limit is {_MAX_STEPS:,}.")
    unlagged = state.variables.unlagged
    index = pd.RangeIndex(1, steps + 1, name="step")
    draws = draws or (1000 if state.density.space.is_boxed else int(np.clip(200_000 // steps, 2000, 20_000)))
    validate_memory_use("The paths", 3 * steps * draws, recent.shape[1], "Ask for fewer steps or draws.")

    def draw_paths(posterior: list[PosteriorDraw]) -> Array:
        draw_count = -(-draws // len(posterior))
        jobs = [
            (draw, recent, steps, draw_count, seed)
            for draw, seed in zip(posterior, spawn_seeds(rng, len(posterior)), strict=True)
        ]
        return np.concatenate(
            list(run_jobs(_simulate_paths, jobs, n_jobs=n_jobs, progress=progress, label="Paths")), axis=1
        )

    means = draw_paths([PosteriorDraw(state.density)] * (1 + steps * draws // 200_000)).mean(axis=1)
    if alpha is None:
        return pd.DataFrame(means, index, unlagged.index)
    table = np.dstack(
        [
            means,
            _select_quantiles(
                draw_paths(_draw_interval_posterior(state, rng, n_jobs, progress)),
                _calibrate_alphas(state, alpha),
            ),
        ]
    )
    return _label_table(unlagged, table, ["mean", "lower", "upper"], index)
