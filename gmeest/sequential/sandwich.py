"""The sandwich covariance of a discounted chain, from the rows of all its samples.

The recursion for s and e in `gmeest.sequential.summary` is linear in each row's score. Run without
compression, it gives each row's contribution to (s, e) after the last sample. Those contributions are then
summed by cluster, or over lags, as the scores of a single fit are.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.inverse import HessianInverse
from gmeest.entropy.program import stack_rows
from gmeest.estimation.estimate import Estimate, Scores
from gmeest.estimation.problem import TermCovariance
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.clusters import count_nested_params
from gmeest.inference.options import CovarianceOptions, has_dependent_scores
from gmeest.inference.sandwich import estimate_score_factor
from gmeest.sequential.replay import ChainStep, Replay
from gmeest.sequential.summary import ChainCovariance


def decompose_chain(
    estimate: Estimate, steps: Sequence[ChainStep], options: CovarianceOptions
) -> ErrorDecomposition:
    """Return the empirical decomposition of ``estimate``, which is that of the last of the ``steps``."""
    problem = estimate.problem
    replay = Replay(problem.estimator, problem.spec, steps)
    estimates = [*islice(replay.iterate_estimates(), len(steps) - 1), estimate]
    covariance = None
    row_indices = []
    for step, step_estimate in zip(steps, estimates, strict=True):
        term_covariance = None
        start = 0
        if covariance is not None and step.transition is not None:
            term_covariance = covariance.to_term_covariance(
                step.transition, step_estimate.problem.param_count
            )
            start = covariance.score_factor.shape[1]
        row_indices.append(start + np.arange(len(step.sample)))
        errors = _decompose_step(step_estimate, term_covariance, options)
        covariance = ChainCovariance.from_factors(errors.get_joint_factors(), errors.sandwich)
    if not has_dependent_scores(options.cov_type):
        return errors

    contributions = np.concatenate(errors.source_factors, axis=2)[0]
    data_rows = np.concatenate(row_indices)
    data_factor = compute_dependent_factor(contributions[data_rows], estimates, options)
    factor = np.vstack([data_factor, np.delete(contributions, data_rows, axis=0)])[None]
    return replace(
        errors, given_sources=(factor[:, :, : problem.param_count], factor[:, :, problem.param_count :])
    )


def _decompose_step(
    estimate: Estimate, term_covariance: TermCovariance | None, options: CovarianceOptions
) -> ErrorDecomposition:
    """Under dependence, the sample's score factor begins with the score of each of its rows."""
    problem = estimate.problem
    scores = problem.estimator.compute_scores(estimate.optimum)
    errors = ErrorDecomposition.from_scores(estimate, scores)
    row_scores = np.empty((0, scores.exog.shape[1]))
    if has_dependent_scores(
        options.cov_type
    ):  # the factor below then only imputes rows that are fitted exactly
        row_scores = scores.exog * scores.multipliers[:, None]
        scores = replace(scores, multipliers=np.zeros(len(row_scores)))
        options = CovarianceOptions("HC0")
    correction = np.ones(1)
    if estimate.sandwich.df_resid[0] > 0:
        correction = problem.estimator.compute_correction(estimate, is_robust=True)
    factor = estimate_score_factor(
        scores, problem.sample.frequencies[0], errors.sandwich, correction, options, problem.sample
    )
    errors = errors.with_empirical_scores(stack_rows(row_scores[None], factor))
    return replace(errors, given_sources=errors.compute_source_factors(term_covariance))


def compute_dependent_factor(
    contributions: Array, estimates: Sequence[Estimate], options: CovarianceOptions
) -> Array:
    """Return a factor of the sandwich of the ``contributions`` of all the samples' rows."""
    last = estimates[-1]
    nobs = last.sandwich.nobs
    problems = [estimate.problem for estimate in estimates]
    correction = last.problem.estimator.compute_correction(last, is_robust=True)
    if options.has_cluster_correction:
        df = nobs / correction
        start = 0
        for problem in problems:
            groupings = [groups[start : start + len(problem.sample)] for groups in options.groupings]
            df = df + count_nested_params(problem.sample, problem.param_count, groupings)
            start += len(problem.sample)
        correction = (nobs - 1) / np.minimum(df, nobs - 1)
    frequencies = np.concatenate([problem.sample.frequencies[0] for problem in problems])
    # Two-way clustering drops negative eigenvalues, in the metric of the contributions' own covariance.
    metric_factor = (np.sqrt(frequencies)[:, None] * contributions)[None]
    column_count = contributions.shape[1]
    inverse = HessianInverse.from_factor(
        metric_factor, np.empty((0, column_count)), np.ones((1, column_count))
    )
    sandwich = replace(last.sandwich, hessian_factor=metric_factor, hessian_inverse=inverse)
    scores = Scores(contributions, np.ones(len(contributions)))
    return estimate_score_factor(scores, frequencies, sandwich, np.resize(correction, column_count), options)[
        0
    ]
