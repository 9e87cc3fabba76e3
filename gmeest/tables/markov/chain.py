"""What a `MarkovGCE` takes from earlier results that are its prior."""

import numpy as np

from gmeest.data.alignment import find_labels, to_builtin
from gmeest.entropy.tables.pairs import Pairs, Products, discount_products
from gmeest.errors import GMEError
from gmeest.tables.markov.moves import align_states
from gmeest.tables.markov.results import MarkovResults
from gmeest.tables.markov.shares import Shares


def validate_chain(previous: MarkovResults, row_options: dict[str, bool]) -> None:
    """Raise `GMEError` if either fit uses an option under which cross products are not sufficient."""
    previous_options = {"exog": previous._effects is not None, "closed_panel": previous._options.closed_panel}
    for name, is_used in row_options.items():
        if is_used or previous_options.get(name):
            raise GMEError(
                f"Earlier rows cannot be carried forward under {name}. Fit all the rows together, or give "
                "memory=0 to take only the earlier estimate as the prior."
            )


def read_earlier_products(
    previous: MarkovResults, shares: Shares, pairs: Pairs, memory: float
) -> dict[float, Products]:
    """Return the earlier rows' cross products, in the order of states of ``shares``."""
    origins, destinations = align_states(previous.prior, shares, "prior")
    observed = previous._observed
    if observed is not None and observed.periods is not None and shares.timeline is not None:
        # Other shares in the same periods are new data, as from another region.
        indices = find_labels(observed.labels, shares.labels)
        is_repeated = indices >= 0
        previous_shares = observed.pairs.after[indices[is_repeated]][:, destinations]
        if is_repeated.any() and np.allclose(previous_shares, pairs.after[is_repeated], 0, 1e-12):
            last_label = to_builtin(shares.labels[is_repeated][-1])
            raise GMEError(
                f"The prior already includes these shares up to {last_label!r}, and they would count twice. "
                f"Start shares at {last_label!r}."
            )
    products = {
        step: part.reorder(origins, destinations) for step, part in previous._transition.products.items()
    }
    return discount_products(products, memory, pairs)
