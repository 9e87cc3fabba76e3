"""Detection of changes to a matrix that is too large to copy."""

from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError

MAX_COPIED_CELLS = 250_000


@dataclass(frozen=True, slots=True)
class Checksum:
    """Column sums with a different weight for each row, so that they reveal a changed or moved row."""

    sums: Array

    @classmethod
    def from_matrix(cls, matrix: Array) -> "Checksum":
        with np.errstate(all="ignore"):
            return cls(_compute_row_weights(len(matrix)) @ matrix)

    def validate_matrix(self, matrix: Array) -> None:
        """Raise if ``matrix`` differs from the one that this checksum was computed from."""
        with np.errstate(all="ignore"):
            change = np.abs(Checksum.from_matrix(matrix).sums - self.sums)
        # A different number of BLAS threads rounds differently.
        if (
            change.any()
            and not (change <= 1e-13 * (_compute_row_weights(len(matrix)) @ np.abs(matrix))).all()
        ):
            raise GMEError(
                f"exog has changed since the model was created. An array of over {MAX_COPIED_CELLS:,} cells "
                "is not copied: pass a copy, or call remove_data() on the results before reusing it."
            )


def _compute_row_weights(row_count: int) -> Array:
    weights = np.arange(row_count, 2 * row_count, dtype=np.float64)
    weights *= 1 / row_count
    return weights
