"""Least squares on any number of categorical factors, without their dummies.

The factor with the most levels is eliminated exactly. What remains is its Schur complement, a system in the
other factors' levels, which is solved directly if it is small, and else by conjugate gradients.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from gmeest._jit import Array, lean_kernel, to_kernel_array
from gmeest.errors import ConvergenceError

_MAX_DIRECT_LEVELS = 400
_MAX_DENSE_CELLS = 4_000_000
_TOLERANCE = 1e-11
_MAX_ITERATIONS = 20_000
# Exact leverages decompose a dense matrix of the levels outside the main factor.
_MAX_LEVERAGE_LEVELS = 4000
_LEVERAGE_CHUNK_COLUMNS = 16


@dataclass(frozen=True)
class Projection:
    """Columns [X, y] with the factors partialled out."""

    exog: Array  # (row_count, column_count)
    endog: Array  # (row_count,)
    effects: list[Array]  # for each factor, (level_count, column_count + 1): its part of each column
    rank: int  # of the dummies
    is_iterative: bool  # whether conjugate gradients gave the effects


def drop_singletons(codes: Array, frequencies: Array) -> Array:
    """Return the frequencies, with zero for singletons, which are dropped until none is left."""
    while True:
        singleton_masks = [np.bincount(factor_codes, frequencies) == 1 for factor_codes in codes]
        if not any(mask.any() for mask in singleton_masks):
            return frequencies
        row_masks = [mask[factor_codes] for mask, factor_codes in zip(singleton_masks, codes, strict=True)]
        frequencies = frequencies * ~np.logical_or.reduce(row_masks)


@dataclass(frozen=True)
class _NormalEquations:
    """The blocks of D'WD, for the dummies D of the main factor and of all the others."""

    other_codes: Array  # (factor_count - 1, row_count), numbered through all the other factors
    other_weights: Array  # the diagonal of ``other_table``
    other_table: Any
    cross_table: Any  # (main_count, other_count)
    inverse_weights: Array  # of the main factor's levels; zero for those without weight

    @classmethod
    def from_codes(cls, codes: Array, weights: Array, level_counts: Array) -> Self:
        """The main factor is that with the most levels."""
        main_factor = int(level_counts.argmax())
        other_counts = np.delete(level_counts, main_factor)
        other_count = other_counts.sum()
        other_codes = np.delete(codes, main_factor, axis=0)
        other_codes += (np.cumsum(other_counts) - other_counts)[:, None]
        cross_table = _tabulate_weights(
            codes[main_factor : main_factor + 1], other_codes, weights, (level_counts.max(), other_count)
        )
        other_weights = np.asarray(cross_table.sum(axis=0))
        if len(other_codes) > 1:
            other_table = _tabulate_weights(other_codes, other_codes, weights, (other_count, other_count))
        else:
            other_table = sparse.diags_array(other_weights)
        main_weights = np.asarray(cross_table.sum(axis=1)) / len(other_codes)
        return cls(other_codes, other_weights, other_table, cross_table, _invert_weights(main_weights))

    def factor_inverse(self) -> Array:
        """Return B, (other_count, rank), such that B B' is a generalized inverse of the Schur complement."""
        scale = np.sqrt(_invert_weights(self.other_weights))
        eliminated = self.cross_table.T @ (sparse.diags_array(self.inverse_weights) @ self.cross_table)
        matrix = sparse.csr_array(self.other_table - eliminated).toarray()
        eigenvalues, eigenvectors = np.linalg.eigh(matrix * scale * scale[:, None])
        is_nonzero = eigenvalues > 1e-10
        return eigenvectors[:, is_nonzero] * scale[:, None] / np.sqrt(eigenvalues[is_nonzero])


def _invert_weights(weights: Array) -> Array:
    return 1 / np.where(weights > 0, weights, np.inf)


def partial_out_factors(exog: Array, endog: Array, codes: Array, weights: Array) -> Projection:
    """``codes``, (factor_count, row_count), has each row's levels. A level of zero weight gets no effect."""
    level_counts = codes.max(axis=1) + 1
    starts = np.cumsum(level_counts) - level_counts
    main_factor = int(level_counts.argmax())
    stacked_codes = codes + starts[:, None]
    origin = np.append(exog[0], endog[0])
    sums = np.zeros((level_counts.sum(), len(origin) + 1))
    _accumulate_level_sums(
        to_kernel_array(exog), to_kernel_array(endog), origin, stacked_codes, to_kernel_array(weights), sums
    )
    level_weights = sums[:, -1]
    sums = sums[:, :-1]

    main_levels = slice(starts[main_factor], starts[main_factor] + level_counts[main_factor])
    inverse_weights = _invert_weights(level_weights[main_levels])
    rank = int(np.count_nonzero(inverse_weights))
    effects = np.zeros(sums.shape)
    effects[main_levels] = sums[main_levels] * inverse_weights[:, None]
    if len(codes) > 1:
        other_levels = np.delete(np.arange(len(sums)), main_levels)
        equations = _NormalEquations.from_codes(codes, weights, level_counts)
        targets = sums[other_levels] - equations.cross_table.T @ effects[main_levels]
        effects[other_levels], other_rank = _solve_schur_complement(equations, targets)
        effects[main_levels] -= equations.cross_table @ effects[other_levels] * inverse_weights[:, None]
        rank += other_rank
    effects[main_levels] += origin

    factor_effects = np.split(effects, starts[1:])
    for own_effects, own_weights in zip(
        factor_effects[1:], np.split(level_weights, starts[1:])[1:], strict=True
    ):
        mean = own_weights @ own_effects / own_weights.sum()  # the first factor includes the constant
        own_effects -= mean
        factor_effects[0] += mean
    within_exog = np.array(exog, dtype=float, order="C")
    within_endog = np.array(endog, dtype=float)
    _subtract_effects(stacked_codes, effects, within_exog, within_endog)
    is_iterative = bool(len(sums) - level_counts[main_factor] > _MAX_DIRECT_LEVELS)
    return Projection(within_exog, within_endog, factor_effects, rank, is_iterative)


def has_exact_variances(level_counts: Array) -> bool:
    """Return whether `compute_effect_variances` is exact for factors with these numbers of levels."""
    return bool(level_counts.sum() - level_counts.max() <= _MAX_LEVERAGE_LEVELS)


def compute_effect_variances(codes: Array, weights: Array) -> Array:
    """Return d'(D'WD)^- d for each row d of the dummies. Times the row's weight, that is its leverage.

    Unless `has_exact_variances`, it is a lower bound, from the main factor alone.
    """
    level_counts = codes.max(axis=1) + 1
    main_codes = codes[level_counts.argmax()]
    variances = _invert_weights(np.bincount(main_codes, weights))[main_codes]
    if len(codes) == 1 or not has_exact_variances(level_counts):
        return variances
    equations = _NormalEquations.from_codes(codes, weights, level_counts)
    basis = equations.factor_inverse()
    for start in range(0, basis.shape[1], _LEVERAGE_CHUNK_COLUMNS):
        columns = np.ascontiguousarray(basis[:, start : start + _LEVERAGE_CHUNK_COLUMNS])
        rows = -(equations.cross_table @ columns * equations.inverse_weights[:, None]).take(
            main_codes, axis=0
        )
        for factor_codes in equations.other_codes:
            rows += columns.take(factor_codes, axis=0)
        variances += np.vecdot(rows, rows)
    return variances


def find_null_effects(codes: Array, weights: Array) -> list[Array]:
    """Return a generic vector of effects, by factor, that sums to zero on every row of positive weight.

    The sum of the effects of a combination of levels is identified just where this vector also sums to zero.
    It is the difference between pseudorandom effects and their least-squares estimates.
    """
    rng = np.random.default_rng(0)
    effects = [rng.standard_normal(level_count) for level_count in codes.max(axis=1) + 1]
    endog = np.sum([effect[levels] for effect, levels in zip(effects, codes, strict=True)], axis=0)
    estimates = partial_out_factors(np.empty((len(endog), 0)), endog, codes, weights).effects
    return [effect - estimate[:, 0] for effect, estimate in zip(effects, estimates, strict=True)]


def _tabulate_weights(row_codes: Array, column_codes: Array, weights: Array, shape: tuple[int, ...]) -> Any:
    """Return the weight of each pair of levels: dense if that is small, and else sparse."""
    pair_shape = (len(row_codes), len(column_codes), len(weights))
    rows = np.broadcast_to(row_codes[:, None], pair_shape).ravel()
    columns = np.broadcast_to(column_codes, pair_shape).ravel()
    weights = np.tile(weights, len(row_codes) * len(column_codes))
    if shape[0] * shape[1] <= _MAX_DENSE_CELLS and shape[1] <= _MAX_DIRECT_LEVELS:
        return np.bincount(rows * shape[1] + columns, weights, shape[0] * shape[1]).reshape(shape)
    return sparse.csr_array((weights, (rows, columns)), shape)


def _solve_schur_complement(equations: _NormalEquations, targets: Array) -> tuple[Array, int]:
    """Solve (table - cross_table' diag(inverse_weights) cross_table) a = targets; also return its rank."""
    level_weights = equations.other_weights
    if len(level_weights) <= _MAX_DIRECT_LEVELS:
        basis = equations.factor_inverse()
        return basis @ (basis.T @ targets), basis.shape[1]

    table = equations.other_table
    cross_table = equations.cross_table
    inverse_weights = equations.inverse_weights
    transposed_table = sparse.csr_array(cross_table.T)
    preconditioner = _invert_weights(level_weights)[:, None]
    solution = np.zeros(targets.shape)
    residual = targets.copy()
    direction = preconditioner * targets
    squared_norm = np.vecdot(residual.T, direction.T)
    threshold = _TOLERANCE**2 * squared_norm + 1e-300
    for _ in range(_MAX_ITERATIONS):
        if (squared_norm <= threshold).all():
            return solution, _count_rank(cross_table, level_weights, len(equations.other_codes))
        product = table @ direction - transposed_table @ (
            inverse_weights[:, None] * (cross_table @ direction)
        )
        curvature = np.vecdot(direction.T, product.T)
        is_active = (squared_norm > threshold) & (curvature > 1e-14 * squared_norm)
        step = np.where(is_active, squared_norm / np.where(curvature > 0, curvature, 1.0), 0.0)
        solution += step * direction
        residual -= step * product
        previous_norm = squared_norm
        squared_norm = np.vecdot(residual.T, (preconditioner * residual).T) * (step > 0)
        direction = preconditioner * residual + squared_norm / np.maximum(previous_norm, 1e-300) * direction
    raise ConvergenceError("The fixed effects did not converge. Their levels are too weakly connected.")


def _count_rank(cross_table: Any, level_weights: Array, factor_count: int) -> int:
    """Each connected component loses one, which is exact for two factors. A further factor loses one more."""
    from scipy.sparse.csgraph import connected_components

    edges = cross_table if cross_table.data.all() else cross_table > 0
    main_count, other_count = cross_table.shape
    node_count = main_count + other_count
    row_starts = np.pad(edges.indptr, (0, other_count), "edge")
    graph = sparse.csr_array((edges.data, edges.indices + main_count, row_starts), (node_count, node_count))
    components = connected_components(graph, directed=False)[1][main_count:]
    component_count = len(np.unique(components[level_weights > 0]))
    return int(np.count_nonzero(level_weights)) - component_count - (factor_count - 1)


# The indices are unsigned: a test for negative ones keeps the reads of scattered levels from overlapping.
@lean_kernel
def _accumulate_level_sums(
    exog: Array, endog: Array, origin: Array, codes: Array, weights: Array, sums: Array
) -> None:
    """Add, for each level, the weighted sums of [X, y] less ``origin``, and of the weights."""
    column_count = np.uint64(exog.shape[1])
    for factor in range(len(codes)):
        for i in range(len(endog)):
            level = np.uint64(codes[factor, i])
            weight = weights[i]
            for j in range(column_count):
                sums[level, j] += weight * (exog[i, j] - origin[j])
            sums[level, column_count] += weight * (endog[i] - origin[column_count])
            sums[level, -1] += weight


@lean_kernel
def _subtract_effects(codes: Array, effects: Array, exog: Array, endog: Array) -> None:
    """Subtract, in place, the ``effects`` of each row's levels from [X, y]."""
    column_count = np.uint64(exog.shape[1])
    for factor in range(len(codes)):
        for i in range(len(endog)):
            level = np.uint64(codes[factor, i])
            for j in range(column_count):
                exog[i, j] -= effects[level, j]
            endog[i] -= effects[level, column_count]
