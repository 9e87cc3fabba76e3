"""The logit's probabilities, and its loss to second order.

Category 0 is the base. The coefficients have one block of K for each other category, whose index is its log
odds against the base. An array over J categories and N rows has the shape (batch_size, J, N).
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import compute_gram_factor, matvec
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.solvers.smooth import Expansion, Loss
from gmeest.estimation.sample import Sample

# Maps indices to a further loss on each, with its first and second derivatives.
NoiseLoss: TypeAlias = Callable[[Array], tuple[Array, Array, Array]]

_CHUNK_CELLS = 40_000
# The working response of a grossly mispredicted row is capped, or the other rows would lose precision.
_MAX_WORKING_RESPONSE = 1e6


def compute_indices(exog: Array, params: Array) -> Array:
    """Return the log odds of every category against the base."""
    log_odds = params.reshape(len(params), -1, exog.shape[2]) @ exog.mT
    return np.concatenate([np.zeros((len(log_odds), 1, log_odds.shape[2])), log_odds], axis=1)


def compute_log_probabilities(index: Array) -> Array:
    """Return the log softmax of ``index`` over the categories."""
    log_probabilities = index - index.max(axis=1, keepdims=True)
    log_probabilities -= np.log(np.exp(log_probabilities).sum(axis=1, keepdims=True))
    return log_probabilities


def compute_probabilities(exog: Array, params: Array) -> Array:
    """Return the probabilities, of shape (J, N), for one design matrix and one vector of coefficients."""
    odds = compute_indices(exog[None], params[None])[0]
    odds -= odds.max(axis=0)
    np.exp(odds, out=odds)
    odds /= odds.sum(axis=0)
    return odds


def build_indicators(endog: Array, category_count: int) -> Array:
    """Return a mask that is true at each row's observed category."""
    return endog[:, None] == np.arange(category_count)[:, None]


@lru_cache(maxsize=8)
def get_category_pairs(category_count: int) -> tuple[Array, Array, Array]:
    """Return both categories of every pair, with the base's pairs first, and each pair's contrast."""
    first, second = np.triu_indices(category_count, 1)
    identity = np.eye(category_count)
    return first, second, (identity[second] - identity[first])[:, 1:]


def build_logit_loss(sample: Sample, weights: Array, noise_loss: NoiseLoss | None = None) -> Loss:
    """Return sum_i w_i [ln sum_j exp(x_i'b_j) - x_i'b_(y_i)], plus any ``noise_loss``."""
    return partial(_expand_loss, sample.exog, sample.endog, weights, noise_loss)


def _expand_loss(
    exog: Array, endog: Array, weights: Array, noise_loss: NoiseLoss | None, params: Array
) -> Expansion:
    """Return the loss to second order at ``params``.

    A row's curvature is the sum over pairs of categories of p_j p_l (x'b_l - x'b_j)^2. So each pair is a
    weighted regression, which keeps the precision that a Hessian of nearly collinear columns would lose.
    """
    _, row_count, column_count = exog.shape
    batch_size = max(len(params), len(weights), len(exog))
    index_count = params.shape[1] // column_count
    contrasts = get_category_pairs(index_count + 1)[2]
    pair_count = len(contrasts)
    chunk_size = max(_CHUNK_CELLS // (batch_size * pair_count), 20 * column_count, 2000)
    value = np.zeros(batch_size)
    moments = None
    for start in range(0, row_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        chunk_value, chunk_moments = _expand_chunk(
            exog[:, chunk], endog[:, chunk], weights[:, chunk], noise_loss, params
        )
        value += chunk_value
        moments = chunk_moments + moments
    assert moments is not None
    step_loss = moments.quadratic_loss
    if index_count > 1:
        factor = (
            step_loss.factor.reshape(batch_size, pair_count, -1, 1, column_count)
            * contrasts[:, None, :, None]
        )
        step_loss = QuadraticLoss(
            factor.reshape(batch_size, -1, params.shape[1]), step_loss.target.reshape(batch_size, -1)
        )
        step_loss = QuadraticLoss.from_matrix(
            compute_gram_factor(step_loss.matrix, np.ones((1, step_loss.target.shape[1])))
        )
    target = step_loss.target + matvec(step_loss.factor, params)
    return Expansion(params, value, QuadraticLoss(step_loss.factor, target))


def _expand_chunk(
    exog: Array, endog: Array, weights: Array, noise_loss: NoiseLoss | None, params: Array
) -> tuple[Array, CrossProducts]:
    """Return the loss of some rows, and the cross products of each pair's regression in each problem."""
    index = compute_indices(exog, params)
    category_count = index.shape[1]
    first, second, _ = get_category_pairs(category_count)
    log_probabilities = compute_log_probabilities(index)
    is_observed = build_indicators(endog, category_count)
    value = -np.vecdot(weights, (log_probabilities * is_observed).sum(axis=1))
    probabilities = np.exp(log_probabilities)
    first_probabilities = probabilities[:, first]
    second_probabilities = probabilities[:, second]
    scores = is_observed[:, second] * first_probabilities - is_observed[:, first] * second_probabilities
    curvature = first_probabilities * second_probabilities
    if noise_loss is not None:
        noise_values, noise_gradient, noise_curvature = noise_loss(index[:, 1:])
        value = value + np.vecdot(weights, noise_values.sum(axis=1))
        scores[:, : category_count - 1] -= noise_gradient
        curvature[:, : category_count - 1] += noise_curvature
    np.maximum(curvature, np.abs(scores) / _MAX_WORKING_RESPONSE + 1e-200, out=curvature)
    response, curvature = np.broadcast_arrays(scores / curvature, curvature * weights[:, None])
    pair_exog = exog if len(exog) == 1 else np.repeat(exog, len(first), axis=0)
    shape = (-1, exog.shape[1])
    return value, CrossProducts.from_rows(pair_exog, response.reshape(shape), curvature.reshape(shape))
