"""The probabilities with their Jacobian by the coefficients, for marginal effects."""

import numpy as np

from gmeest._jit import Array
from gmeest.base.effect_averages import ResponseValues
from gmeest.choice.logit import compute_probabilities


def evaluate_probabilities(params: Array, codes: Array, exog: Array) -> ResponseValues:
    """Return the probabilities of the categories ``codes``. The gradient is p_j (1[j = m] - p_m) x."""
    probabilities = compute_probabilities(exog, params)

    def compute_jacobian(weights: Array) -> Array:
        weighted = probabilities[codes] * weights
        blocks = [
            (weighted * ((codes == code)[:, None] - probabilities[code])) @ exog
            for code in range(1, len(probabilities))
        ]
        return np.hstack(blocks)

    return probabilities[codes], compute_jacobian
