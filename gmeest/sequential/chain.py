"""The step from one sample to the next, for every estimator."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from gmeest.errors import GMEError
from gmeest.estimation.estimate import Estimate
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.sequential.drift import advance_drift
from gmeest.sequential.summary import ChainSummary, Transition
from gmeest.supports.regularization import Regularization

# Returns the regularization of a problem, in place of the estimator's own selection.
Regularizer: TypeAlias = Callable[[Problem], Regularization]

# Stored rows replace an inexact summary whose error bound exceeds this many standard errors.
DEFAULT_TOLERANCE = 0.02
# They always do up to this many cells, where fitting them costs about as much as the bound.
_MAX_REFITTED_CELLS = 50_000
_KEEP_ROWS = "Keep the rows (keep_data=True, and no remove_data)"


def fit_problem(problem: Problem, method: str, regularizer: Regularizer | None = None) -> Estimate:
    """Return the estimator's fit. A pooled extra term is expanded again about the first solution."""
    estimator = problem.estimator
    optimum = estimator.optimize(problem, method, None if regularizer is None else regularizer(problem))
    if problem.extra is not None and problem.is_pooled:
        summary = problem.extra.summary.recenter(optimum.params)
        if summary is not problem.extra.summary:
            problem = replace(problem, extra=replace(problem.extra, summary=summary))
            return estimator.fit(problem, method, optimum.regularization)
    return Estimate(optimum, estimator.compute_sandwich(optimum))


def pool_problem(problem: Problem, previous_samples: Iterable[Sample]) -> Problem:
    """Return the problem of one fit to ``previous_samples`` and the sample of ``problem``."""
    sample = problem.raw_sample
    return Problem(problem.estimator, sample.concatenate([*previous_samples, sample]), problem.spec)


def advance_chain(
    problem: Problem,
    previous: ChainSummary,
    transition: Transition,
    previous_samples: Iterable[Sample] | None,
    method: str = "dual",
    regularizer: Regularizer | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> Estimate:
    """Fit ``problem`` after the samples in ``previous``, whose rows are ``previous_samples`` if stored.

    At full memory the result is the fit to all rows. The summary stands for the earlier rows while it is
    accurate to ``tolerance`` standard errors, or for as long as it is reliable if the rows are gone.

    Raises
    ------
    GMEError
        If the summary cannot stand for rows that are gone.
    """
    if previous.drift is not None:
        return _advance_drifting_chain(problem, previous, transition, method, regularizer)
    extended = previous.extend_problem(problem, transition)
    if not extended.is_pooled:
        return fit_problem(extended, method, regularizer)
    can_pool = problem.estimator.can_pool(extended)
    points = previous.get_expansion_points(transition, problem.param_count)

    if previous_samples is None:
        if not can_pool:
            raise GMEError(
                f"At full memory this fit needs the rows of the earlier samples. {_KEEP_ROWS}, or "
                "use a memory below 1."
            )
        summarized = fit_problem(extended, method, regularizer)
        if points is not None and points.is_unreliable(summarized).any():
            raise GMEError(
                "The summary of the earlier samples no longer stands for their rows: the estimates have "
                "moved far beyond sampling noise, and may be a standard error or more from the pooled fit. "
                f"{_KEEP_ROWS}, shuffle data that is sorted by its outcome or, if the coefficients have "
                "changed, use a memory below 1."
            )
        return summarized

    estimate = None
    if can_pool and (points is None or not _is_small(problem, previous)):
        estimate = fit_problem(extended, method, regularizer)
        is_accurate = points is None or np.max(points.compute_error_bound(estimate)) <= tolerance
        if is_accurate and estimate.solution.converged.any():
            return estimate
    pooled = fit_problem(pool_problem(problem, previous_samples), method, regularizer)
    if pooled.solution.converged.any() or not (can_pool and problem.estimator.has_named_error_rule):
        return pooled
    # A named error rule may fail to hold the pooled rows, and is widened only beside an extra term.
    return estimate or fit_problem(extended, method, regularizer)


def _advance_drifting_chain(
    problem: Problem,
    previous: ChainSummary,
    transition: Transition,
    method: str,
    regularizer: Regularizer | None,
) -> Estimate:
    assert previous.drift is not None
    indices = transition.previous_indices
    # Convex constraints apply to the last program alone, as their multipliers would hide the loss's gradient.
    unconstrained = replace(problem, spec=replace(problem.spec, convex=()))
    extended = previous.extend_problem(unconstrained, replace(transition, memory=0.0))
    regularization = None
    if regularizer is not None:  # it has the user's priors, and Eq. 8 takes the last posteriors
        regularization = regularizer(extended)
        support = previous.transfer_posterior(regularization.support, indices)[0]
        regularization = replace(regularization, support=support)
    provisional = problem.estimator.fit(extended, "dual", regularization)
    if not provisional.solution.converged.any():
        return provisional
    discount = None if transition.is_automatic else transition.memory
    return advance_drift(
        problem,
        provisional,
        previous.drift,
        indices,
        discount,
        transition.interval,
        transition.is_intercept,
        method,
    )


def _is_small(problem: Problem, previous: ChainSummary) -> bool:
    assert previous.expansion_points is not None
    row_count = previous.expansion_points.row_count + len(problem.raw_sample)
    return problem.raw_sample.batch_size * row_count * problem.param_count <= _MAX_REFITTED_CELLS
