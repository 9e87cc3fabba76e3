"""Detect separation, under which the logit likelihood has no maximum."""

import numpy as np

from gmeest._jit import Array
from gmeest.choice.logit import build_indicators, build_logit_loss, compute_indices, compute_log_probabilities
from gmeest.entropy.solvers.smooth import Expansion, Loss, minimize_ridge
from gmeest.estimation.likelihood import LikelihoodOptimum, build_homogeneous_loss
from gmeest.estimation.sample import Sample
from gmeest.supports.index import IndexDesign


def find_diverging_params(optimum: LikelihoodOptimum, is_slope: Array) -> Array:
    """Return a mask of the coefficients that maximum likelihood would send to infinity, for a batch of one.

    Intercepts are included only if no slope diverges.
    """
    problem = optimum.problem
    no_params = np.zeros(problem.param_count, dtype=bool)
    if problem.extra is not None:  # the previous rows are not available, and may well overlap
        return no_params
    sample = problem.sample
    statistics = problem.statistics
    loss = build_logit_loss(sample, sample.total_weights / optimum.regularization.mean_weight[:, None])
    expansion = optimum.expansion if optimum.regularization.errors is None else loss(optimum.params)
    column_scale = IndexDesign.from_moments(statistics.moments, problem.spec).columns.scale
    scale = np.tile(column_scale, statistics.index_count)
    direction = _find_recession_direction(loss, sample, expansion, scale)
    if direction is None:
        return no_params
    magnitude = np.abs(direction) * scale[0]
    slope_magnitude = magnitude * is_slope
    if slope_magnitude.max() > 1e-2 * magnitude.max():
        magnitude = slope_magnitude
    return magnitude > magnitude.max() / 10


def _find_recession_direction(loss: Loss, sample: Sample, expansion: Expansion, scale: Array) -> Array | None:
    """Return a direction along which the likelihood always rises, or None if it has a maximum.

    It has a maximum if and only if some positive probabilities solve its score equations. Newton's step
    solves them with the probabilities p_j (1 + the change in ln p_j), so it suffices that those are positive.
    """
    no_priors = build_homogeneous_loss(np.zeros((1, 1, expansion.params.shape[1])))
    for tolerance in (np.inf, 1e-1, 1e-3, 1e-6):
        next_params, expansion = minimize_ridge(loss, no_priors, scale, expansion, tolerance)
        step = next_params - expansion.params
        index_change = compute_indices(sample.exog, step)
        if np.abs(index_change).max() < 0.4:
            return None
        index = compute_indices(sample.exog, expansion.params)
        is_observed = build_indicators(sample.endog, index.shape[1])
        is_other_category = ~is_observed & (sample.total_weights[:, None] > 0)
        observed_index = (index * is_observed).sum(axis=1, keepdims=True)
        if (index < observed_index)[is_other_category].all():
            return expansion.params[0]
        mean_change = (np.exp(compute_log_probabilities(index)) * index_change).sum(axis=1, keepdims=True)
        if ((index_change - mean_change)[is_other_category] > -0.9).all():
            return None
    return step[0]
