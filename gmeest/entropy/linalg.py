"""Weighted Gram matrices and their triangular factors, for batches of problems.

Every array has a leading batch axis, of length one if all problems share it.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from scipy.linalg import lapack

from gmeest._jit import Array, lean_kernel, summing_helper, to_kernel_array
from gmeest.entropy.rank import SINGULAR_VALUE_TOLERANCE

# Up to this many columns a compiled loop forms a Gram matrix faster than weighting the rows for BLAS.
MAX_NARROW_COLUMNS = 64
_LAPACK_COLUMNS = 150
# On one matrix of fewer cells, NumPy's call overhead exceeds LAPACK's running time.
_SMALL_CELLS = 600
_TILE_ROWS = 128
_REFLECTOR_BLOCK = 16
_BLOCK_CELLS = 100_000
# A Cholesky factor is accepted if each squared pivot is at least this fraction of its diagonal entry.
MIN_RELATIVE_PIVOT = 1e-7
# Each Newton step also corrects the rounding error of the one before, so its factor needs fewer digits.
MIN_NEWTON_PIVOT = 1e-10


@summing_helper
def _accumulate_tile(tile: Array, row_count: int, gram_matrix: Array) -> None:
    """Add tile @ tile' to the upper triangle, in 4 x 2 blocks (sums s and t) that share their loads."""
    order = len(gram_matrix)
    for i in range(0, order, 4):
        for j in range(i, order, 2):
            s0 = 0.0
            s1 = 0.0
            s2 = 0.0
            s3 = 0.0
            t0 = 0.0
            t1 = 0.0
            t2 = 0.0
            t3 = 0.0
            for r in range(row_count):
                a0 = tile[i, r]
                a1 = tile[i + 1, r]
                a2 = tile[i + 2, r]
                a3 = tile[i + 3, r]
                u = tile[j, r]
                v = tile[j + 1, r]
                s0 += a0 * u
                s1 += a1 * u
                s2 += a2 * u
                s3 += a3 * u
                t0 += a0 * v
                t1 += a1 * v
                t2 += a2 * v
                t3 += a3 * v
            for offset, (s, t) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3))):
                if i + offset < order:
                    gram_matrix[i + offset, j] += s
                    if j + 1 < order:
                        gram_matrix[i + offset, j + 1] += t


@lean_kernel
def fill_narrow_gram(
    exog: Array, response: Array, weights: Array, origin: Array, tile: Array, gram_matrix: Array
) -> None:
    """Fill ``gram_matrix`` with Z'WZ, for Z = [[exog, response] - origin, 1].

    Blocks of rows are weighted and transposed into the workspace ``tile``, whose last row holds sqrt(w).
    """
    _, row_count, column_count = exog.shape
    for b in range(len(gram_matrix)):
        exog_batch = min(b, len(exog) - 1)
        endog_batch = min(b, len(response) - 1)
        weight_batch = min(b, len(weights) - 1)
        origin_batch = min(b, len(origin) - 1)
        response_origin = origin[origin_batch, column_count]
        for i in range(gram_matrix.shape[1]):
            for j in range(gram_matrix.shape[1]):
                gram_matrix[b, i, j] = 0.0
        for start in range(0, row_count, _TILE_ROWS):
            tile_row_count = min(_TILE_ROWS, row_count - start)
            first_row = np.uint64(start)
            weight_row = np.uint64(len(tile) - 1)
            for r in range(tile_row_count):
                tile[weight_row, r] = math.sqrt(weights[weight_batch, first_row + np.uint64(r)])
            for r in range(tile_row_count):
                row = first_row + np.uint64(r)
                sqrt_weight = tile[weight_row, r]
                for j in range(column_count):
                    tile[j, r] = sqrt_weight * (exog[exog_batch, row, j] - origin[origin_batch, j])
                tile[column_count, r] = sqrt_weight * (response[endog_batch, row] - response_origin)
                tile[column_count + 1, r] = sqrt_weight
            _accumulate_tile(tile, tile_row_count, gram_matrix[b])
        for i in range(column_count + 2):
            for j in range(i):
                gram_matrix[b, i, j] = gram_matrix[b, j, i]


@lean_kernel
def fill_cholesky_factors(
    matrix: Array, ridge: Array, min_pivot: float, factor: Array, is_well_conditioned: Array
) -> int:
    """Fill ``factor`` with R, where R'R = matrix + diag(ridge). Return the number of failed problems."""
    column_count = factor.shape[1]
    failure_count = 0
    for b in range(len(factor)):
        ridge_batch = min(b, len(ridge) - 1)
        is_well_conditioned[b] = True
        for i in range(column_count):
            row = factor[b, i, i:]
            for j in range(column_count - i):
                row[j] = matrix[b, i, i + j]
            row[0] += ridge[ridge_batch, i]
            diagonal = row[0]
            for previous in range(i):
                previous_row = factor[b, previous, i:]
                multiplier = previous_row[0]
                for j in range(column_count - i):
                    row[j] -= multiplier * previous_row[j]
            if not row[0] > min_pivot * diagonal:
                is_well_conditioned[b] = False
                failure_count += 1
                break
            multiplier = 1.0 / math.sqrt(row[0])
            for j in range(column_count - i):
                row[j] *= multiplier
    return failure_count


@lean_kernel
def substitute_in_place(factor: Array, vectors: Array, forward: bool, backward: bool) -> None:
    """Overwrite each row v of ``vectors`` with R'^-1 v if ``forward``, then with R^-1 v if ``backward``."""
    column_count = factor.shape[1]
    for b in range(len(vectors)):
        factor_batch = min(b, len(factor) - 1)
        for v in range(vectors.shape[1]):
            for i in range(column_count if forward else 0):
                vectors[b, v, i] /= factor[factor_batch, i, i]
                value = vectors[b, v, i]
                for j in range(i + 1, column_count):
                    vectors[b, v, j] -= factor[factor_batch, i, j] * value
            for i in range(column_count - 1 if backward else -1, -1, -1):
                value = vectors[b, v, i]
                for j in range(i + 1, column_count):
                    value -= factor[factor_batch, i, j] * vectors[b, v, j]
                vectors[b, v, i] = value / factor[factor_batch, i, i]


def allocate_gram_workspace(batch_size: int, column_count: int) -> tuple[Array, Array]:
    """Return ``tile``, padded to a multiple of four columns, and ``gram_matrix`` for `fill_narrow_gram`."""
    order = column_count + 2
    return np.zeros(((order + 3) // 4 * 4 + 1, _TILE_ROWS + 8)), np.empty((batch_size, order, order))


def iterate_row_blocks(exog: Array, weights: Array) -> Iterator[tuple[slice, Array]]:
    """Yield slices of rows that are small enough to copy, each with the square roots of its weights."""
    _, row_count, column_count = exog.shape
    block_size = max(_BLOCK_CELLS // column_count, 4 * column_count)
    for start in range(0, row_count, block_size):
        row_slice = slice(start, start + block_size)
        yield row_slice, np.sqrt(weights[:, row_slice, None])


def compute_gram(
    exog: Array, weights: Array, response: Array | None = None, origin: Array | None = None
) -> Array:
    """Return Z'WZ for Z = [[exog, response] - origin, 1], of shape (batch_size, K + 2, K + 2).

    If ``response`` is None, its row and column are undefined.
    """
    column_count = exog.shape[2]
    response = weights if response is None else response
    center = np.zeros((1, column_count + 1)) if origin is None else origin
    batch_size = max(len(exog), len(weights), len(response), len(center))
    if column_count < MAX_NARROW_COLUMNS:
        tile, gram_matrix = allocate_gram_workspace(batch_size, column_count)
        fill_narrow_gram(
            to_kernel_array(exog),
            to_kernel_array(response),
            to_kernel_array(weights),
            to_kernel_array(center),
            tile,
            gram_matrix,
        )
        return gram_matrix
    gram_matrix = np.zeros((batch_size, column_count + 2, column_count + 2))
    for row_slice, sqrt_weights in iterate_row_blocks(exog, weights):
        block = np.empty((batch_size, sqrt_weights.shape[1], column_count + 2))
        np.multiply(
            exog[:, row_slice] if origin is None else exog[:, row_slice] - origin[:, None, :-1],
            sqrt_weights,
            out=block[..., :column_count],
        )
        np.multiply(
            response[:, row_slice, None] - center[:, None, -1:],
            sqrt_weights,
            out=block[..., column_count : column_count + 1],
        )
        block[..., column_count + 1 :] = sqrt_weights
        gram_matrix += block.mT @ block
    return gram_matrix


def compute_cholesky_factors(
    matrix: Array, ridge: Array, min_pivot: float = MIN_RELATIVE_PIVOT
) -> tuple[Array, Array]:
    """Return upper triangular R with R'R = matrix[:K, :K] + diag(ridge), and where R is accurate."""
    batch_size = len(matrix)
    column_count = ridge.shape[1]
    factor = np.zeros((batch_size, column_count, column_count))
    is_well_conditioned = np.empty(batch_size, dtype=bool)
    if column_count < _LAPACK_COLUMNS:
        fill_cholesky_factors(matrix, ridge, min_pivot, factor, is_well_conditioned)
        return factor, is_well_conditioned
    for b in range(batch_size):
        factor[b] = matrix[b, :column_count, :column_count]
        diagonal = np.diagonal(factor[b]) + ridge[b % len(ridge)]
        np.fill_diagonal(factor[b], diagonal)
        # The transpose is in Fortran's order, so LAPACK overwrites it without a copy.
        lapack_status = lapack.dpotrf(factor[b].T, lower=True, overwrite_a=True)[1]
        is_well_conditioned[b] = (
            not lapack_status and (np.diagonal(factor[b]) ** 2 > min_pivot * diagonal).all()
        )
    return factor, is_well_conditioned


def factorize_least_squares(
    exog: Array,
    weights: Array,
    response: Array | None = None,
    *,
    ridge: Array | None = None,
    extra: Array | None = None,
    extra_gram: Array | None = None,
    targets: Array | None = None,
    min_pivot: float = MIN_RELATIVE_PIVOT,
) -> tuple[Array, Array, Array]:
    """Factorize a weighted ridge regression, by Cholesky if it is well conditioned and otherwise by QR.

    Parameters
    ----------
    exog, weights, response : ndarray
        X (batch_size, N, K), the diagonal of W (batch_size, N), and y (batch_size, N).
    ridge, extra : ndarray, optional
        A diagonal penalty (batch_size, K), and further rows E (batch_size, G, K) of unit weight.
    extra_gram : ndarray, optional
        E'E, if it has been computed.
    targets : ndarray, optional
        The responses of the rows diag(sqrt(ridge)) and E, of shape (batch_size, K + G).
    min_pivot : float
        The least squared pivot, over its diagonal entry, of a matrix that counts as well conditioned.

    Returns
    -------
    factor : ndarray, (batch_size, K, K)
        Upper triangular R with R'R = X'WX + diag(ridge) + E'E. It is singular if that matrix is.
    rotated_response : ndarray, (batch_size, K)
        The u for which R b = u solves the regression, if ``response`` and ``targets`` are given.
    is_well_conditioned : ndarray, (batch_size,)
    """
    column_count = exog.shape[2]
    ridge = np.zeros((1, column_count)) if ridge is None else ridge
    gram_matrix = compute_gram(exog, weights, response)
    batch_size = max(len(gram_matrix), len(ridge), 1 if extra is None else len(extra))
    if batch_size > len(gram_matrix):
        gram_matrix = np.repeat(gram_matrix, batch_size, axis=0)
    if extra is not None:
        gram_matrix[:, :column_count, :column_count] += extra.mT @ extra if extra_gram is None else extra_gram
    factor, is_well_conditioned = compute_cholesky_factors(gram_matrix, ridge, min_pivot)
    rotated_response = gram_matrix[:, None, column_count, :column_count].copy()
    if targets is not None:
        rotated_response[:, 0] += np.sqrt(ridge) * targets[:, :column_count] + (
            0.0 if extra is None else matvec(extra.mT, targets[:, column_count:])
        )
        substitute_in_place(factor, rotated_response, True, False)
    if not is_well_conditioned.all():
        ill_conditioned = np.flatnonzero(~is_well_conditioned)

        def take_ill_conditioned(array: Array) -> Array:
            return np.broadcast_to(
                array if len(array) == 1 else array[ill_conditioned], (len(ill_conditioned), *array.shape[1:])
            )

        # Householder QR stays accurate for very large penalties if their rows come first.
        augmented = np.sqrt(take_ill_conditioned(ridge))[:, None, :] * np.eye(column_count)
        if extra is not None:
            augmented = np.concatenate([augmented, take_ill_conditioned(extra)], axis=1)
        augmented = np.dstack(
            [augmented, np.zeros(augmented.shape[:2]) if targets is None else take_ill_conditioned(targets)]
        )
        last_column = weights if response is None else response
        for row_slice, sqrt_weights in iterate_row_blocks(exog, take_ill_conditioned(weights)):
            block = (
                np.dstack(
                    [
                        take_ill_conditioned(exog[:, row_slice]),
                        take_ill_conditioned(last_column[:, row_slice]),
                    ]
                )
                * sqrt_weights
            )
            augmented = compress_rows(np.concatenate([augmented, block], axis=1))
        factor[ill_conditioned] = augmented[:, :column_count, :column_count]
        rotated_response[ill_conditioned, 0] = augmented[:, :column_count, column_count]
    return factor, rotated_response[:, 0], is_well_conditioned


def compute_gram_factor(exog: Array, weights: Array) -> Array:
    """Return a matrix F of at most K rows with F'F = X'WX."""
    if exog.shape[1] <= exog.shape[2]:
        return exog * np.sqrt(weights)[:, :, None]
    return factorize_least_squares(exog, weights)[0]


def compress_rows(rows: Array) -> Array:
    """Return the R of a QR decomposition, which has the Gram matrix of ``rows`` but reveals none of them."""
    if rows.ndim == 3 and len(rows) == 1 and rows.shape[1] >= rows.shape[2] >= _LAPACK_COLUMNS:
        factor = _update_triangle(rows[0])
        if factor is not None:
            return factor[None]
    if rows.ndim < 3 or len(rows) > 1 or not 0 < rows.size < _SMALL_CELLS:
        return np.asarray(np.linalg.qr(rows, mode="r"))
    return (lapack.dgeqrf(rows[0])[0][: rows.shape[2]] * _get_upper_mask(*rows.shape[1:]))[None].copy()


def _update_triangle(rows: Array) -> Array | None:
    """Return R if most of ``rows`` form a triangle, as a factor with a few rows added does; else None.

    Each further row then costs K^2, where a full decomposition costs K^3.
    """
    row_count, column_count = rows.shape
    if row_count > 1.5 * column_count:
        return None
    leading_columns, row_indices = np.unique((rows != 0).argmax(axis=1), return_index=True)
    if 2 * len(row_indices) < column_count:
        return None
    triangle = np.zeros((column_count, column_count), order="F")
    triangle[leading_columns] = rows[row_indices]
    if len(row_indices) < row_count:
        other_rows = np.delete(rows, row_indices, axis=0)
        triangle = lapack.dtpqrt(0, _REFLECTOR_BLOCK, triangle, other_rows, overwrite_a=True)[0]
    return np.ascontiguousarray(triangle)


@lru_cache(maxsize=32)
def _get_upper_mask(row_count: int, column_count: int) -> Array:
    return np.triu(np.ones((min(row_count, column_count), column_count)))


def compute_pseudo_inverse(matrix: Array) -> Array:
    """Return each matrix's pseudoinverse, with columns scaled so that their units do not affect the rank."""
    batch_size, row_count, column_count = matrix.shape
    inverse = np.empty((batch_size, column_count, row_count))
    is_well_conditioned = np.zeros(batch_size, dtype=bool)
    if row_count >= column_count:
        factor, _, is_well_conditioned = factorize_least_squares(matrix, np.ones((1, row_count)))
        inverse[is_well_conditioned] = (
            solve_with_factor(factor[is_well_conditioned], matrix[is_well_conditioned]).mT
            if is_well_conditioned.any()
            else 0.0
        )
    if not is_well_conditioned.all():
        norms = np.linalg.norm(matrix[~is_well_conditioned], axis=1)
        inverse_norms = 1 / np.where(norms > 0, norms, np.inf)
        inverse[~is_well_conditioned] = (
            np.linalg.pinv(
                matrix[~is_well_conditioned] * inverse_norms[:, None], rtol=SINGULAR_VALUE_TOLERANCE
            )
            * inverse_norms[:, :, None]
        )
    return inverse


def solve_with_factor(factor: Array, vectors: Array, *, solve_transpose: bool = True) -> Array:
    """Return (R'R)^-1 v for each row v of ``vectors``, or R^-1 v if ``solve_transpose`` is False."""
    solutions = np.empty((max(len(factor), len(vectors)), *vectors.shape[1:]))
    solutions[...] = vectors
    substitute_in_place(factor, solutions, solve_transpose, True)
    return solutions


def invert_triangular(factor: Array) -> Array:
    """Return R^-1 for each upper triangular R."""
    if factor.shape[1] < _LAPACK_COLUMNS:
        return solve_with_factor(factor, _get_identity(factor.shape[1]), solve_transpose=False).mT
    inverse = np.array(factor, order="C")
    for matrix in inverse:
        lapack.dtrtri(matrix.T, lower=True, overwrite_c=True)
    return inverse


@lru_cache(maxsize=_LAPACK_COLUMNS)
def _get_identity(column_count: int) -> Array:
    return np.eye(column_count)[None]


def scatter_columns(array: Array, positions: Array, column_count: int) -> Array:
    """Return an array with the columns of ``array`` at ``positions``, and zeros in the others."""
    if array.shape[-1] == column_count:
        return array
    expanded = np.zeros((*array.shape[:-1], column_count), dtype=array.dtype)
    expanded[..., positions] = array
    return expanded


def matvec(matrix: Array, vector: Array) -> Array:
    """Return the product of each problem's matrix and vector."""
    if len(matrix) == 1:
        return vector.dot(matrix[0].T) if vector.ndim == 2 else vector @ matrix[0].T
    return (matrix @ vector[:, :, None])[:, :, 0]
