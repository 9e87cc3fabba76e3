"""The ``neighbors`` argument: the graph of a Markov random field on the variables."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError, validate_names
from gmeest.harmony.gains import pairwise
from gmeest.harmony.variables.columns import Variables

MAX_VARIABLES = 2000
# As many as there are among the most variables without a graph.
MAX_PAIRS = pairwise.MAX_VARIABLES * (pairwise.MAX_VARIABLES - 1) // 2


def read_neighbors(neighbors: Any, variables: Variables) -> Array:
    """Return the symmetric mask of the entries of a row that interact, including those of one variable."""
    if len(variables.names) > MAX_VARIABLES:
        raise GMEError(
            f"The data has {len(variables.names):,} variables; with neighbors the limit is "
            f"{MAX_VARIABLES:,}, "
            "counting each level of a category."
        )
    if isinstance(neighbors, str | dict) or not isinstance(neighbors, Iterable):
        raise GMEError(
            f"neighbors must be a list of pairs of variables, such as [('a', 'b')]; got {neighbors!r:.60}."
        )
    slices = variables.column_slices
    mask = np.zeros((len(variables.names), len(variables.names)), dtype=bool)
    for columns in slices.values():
        mask[columns, columns] = True
    for pair in neighbors.to_numpy() if hasattr(neighbors, "to_numpy") else neighbors:
        if isinstance(pair, str | Mapping) or not isinstance(pair, Iterable) or len(names := list(pair)) != 2:
            raise GMEError(f"Each item of neighbors must be a pair of variables; got {pair!r:.60}.")
        validate_names("variable in neighbors", names, slices)
        mask[slices[names[0]], slices[names[1]]] = True
    mask |= mask.T
    if (pair_count := np.count_nonzero(np.triu(mask, 1))) > MAX_PAIRS:
        raise GMEError(
            f"neighbors has {pair_count:,} pairs, counting each level of a category; the limit is "
            f"{MAX_PAIRS:,}."
        )
    return mask
