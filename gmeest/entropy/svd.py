"""The singular value decomposition, for batches of matrices."""

import math

import numpy as np

from gmeest._jit import Array, Input3D, Output2D, Output3D, typed_kernel

# Up to this rank, Jacobi's method ends before LAPACK has set up its work.
_MAX_JACOBI_RANK = 12
_MAX_SWEEPS = 30
_MIN_GRAM_ROWS = 150


def compute_svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the thin SVD (U, s, V'). The vectors of a singular value at rounding level are undefined.

    That of a large, well-conditioned matrix comes from its Gram matrix.
    """
    tall = matrix if matrix.shape[1] >= matrix.shape[2] else matrix.mT
    batch_size, row_count, rank = tall.shape
    if rank <= _MAX_JACOBI_RANK and row_count <= _MIN_GRAM_ROWS:
        vectors = np.empty((batch_size, rank, row_count + rank))
        values = np.empty((batch_size, rank))
        _orthogonalize_columns(tall, vectors, values)
        left = vectors[:, :, :row_count]
        right = vectors[:, :, row_count:]
        return (left.mT, values, right) if tall is matrix else (right.mT, values, left)
    if row_count > _MIN_GRAM_ROWS and rank:
        eigenvalues, right = np.linalg.eigh(tall.mT @ tall)
        if (eigenvalues[:, 0] > 1e-7 * eigenvalues[:, -1]).all():
            values = np.sqrt(eigenvalues[:, ::-1])
            right = right.mT[:, ::-1].copy()
            left = tall @ right.mT
            left /= values[:, None]
            return (left, values, right) if tall is matrix else (right.mT, values, left.mT)
    return np.linalg.svd(matrix, full_matrices=False)


@typed_kernel
def _orthogonalize_columns(matrix: Input3D, vectors: Output3D, values: Output2D) -> None:
    """Rotate pairs of columns of [A; I] until those of A are orthogonal (Hestenes's one-sided Jacobi method).

    The result is [U diag(s); V]. Each row of ``vectors`` gets a column of U followed by one of V.
    """
    batch_size, row_count, rank = matrix.shape
    for b in range(batch_size):
        max_entry = 1e-300
        for j in range(rank):
            for i in range(row_count):
                max_entry = max(max_entry, abs(matrix[b, i, j]))
        for j in range(rank):
            for i in range(row_count + rank):
                vectors[b, j, i] = (
                    matrix[b, i, j] / max_entry if i < row_count else 1.0 * (i - row_count == j)
                )
        for _ in range(_MAX_SWEEPS):
            has_rotated = False
            for j in range(rank):
                for k in range(j + 1, rank):
                    first_square = 0.0
                    second_square = 0.0
                    product = 0.0
                    for i in range(row_count):
                        first_square += vectors[b, j, i] * vectors[b, j, i]
                        second_square += vectors[b, k, i] * vectors[b, k, i]
                        product += vectors[b, j, i] * vectors[b, k, i]
                    difference = first_square - second_square
                    is_orthogonal = product * product <= 1e-30 * first_square * second_square
                    if second_square < 1e-40 or (is_orthogonal and difference >= -1e-14 * first_square):
                        continue
                    # Of the two angles that make the pair orthogonal, this one puts the larger norm first.
                    radius = math.sqrt(difference * difference + 4 * product * product)
                    cosine = difference + radius if difference >= 0 else 2 * product
                    sine = 2 * product if difference >= 0 else radius - difference
                    scale = 1 / math.sqrt(cosine * cosine + sine * sine)
                    cosine *= scale
                    sine *= scale
                    for i in range(row_count + rank):
                        first = vectors[b, j, i]
                        vectors[b, j, i] = cosine * first + sine * vectors[b, k, i]
                        vectors[b, k, i] = cosine * vectors[b, k, i] - sine * first
                    has_rotated = True
            if not has_rotated:
                break
        for j in range(rank):
            first_square = 0.0
            for i in range(row_count):
                first_square += vectors[b, j, i] * vectors[b, j, i]
            norm = math.sqrt(first_square)
            values[b, j] = norm * max_entry
            for i in range(row_count):
                vectors[b, j, i] /= norm + 1e-300
