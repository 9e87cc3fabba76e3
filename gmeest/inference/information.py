"""The entropy that a hypothesis or a restriction costs, found by refitting with and without it."""

from dataclasses import replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.program import Restrictions
from gmeest.entropy.rank import compute_row_rank, compute_whitening
from gmeest.entropy.solvers.feasibility import find_contradiction
from gmeest.errors import GMEError, InfeasibleError
from gmeest.estimation.estimate import Estimate
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.covariance import Covariance, invert_with_priors
from gmeest.supports.placement import remove_support_bounds


def compute_entropy_ratio(
    errors: ErrorDecomposition, hypothesis: Restrictions, covariance: Covariance | None, row_labels: Any
) -> tuple[float, int]:
    """Return a chi-square statistic from the rise in the objective under ``hypothesis``, and its df.

    Twice the rise is about the Wald statistic under (A + P)^-1. So it is rescaled by the ratio of the Wald
    statistic under ``covariance`` to that one. Without a covariance it is divided by the dispersion.
    """
    estimate = errors.estimate
    problem = estimate.problem
    regularization = problem.estimator.get_test_regularization(estimate.optimum)
    restrictions = hypothesis.append_to(regularization.restrictions)
    conflict = find_contradiction(restrictions)
    if conflict is not None:
        raise conflict
    prior_sd = regularization.support.standard_deviation[0]
    df = compute_row_rank(restrictions.equalities * prior_sd) - compute_row_rank(
        regularization.equalities * prior_sd
    )
    if not df:
        raise GMEError("The hypothesis cannot be tested: the model's constraints impose it already.")
    if covariance is not None:  # a bound that the data chose is no evidence against a value beyond it
        stretch = 1e2 if problem.spec.convex else 1e4
        support, weights = remove_support_bounds(
            regularization.support, regularization.penalty_weights, ~regularization.is_informative, stretch
        )
        regularization = replace(regularization, support=support, penalty_weights=weights)
    unrestricted = problem.estimator.solve(problem, regularization)
    restricted = problem.estimator.solve(problem, replace(regularization, restrictions=restrictions))
    if not restricted.solution.converged[0]:
        error = restricted.explain_failure(row_labels)
        if isinstance(error, InfeasibleError):
            return np.inf, df
        raise error
    statistic = 2 * max(float(restricted.compute_objective()[0] - unrestricted.compute_objective()[0]), 0.0)
    if covariance is None:
        if estimate.sandwich.cross_jacobian is None:
            return statistic / max(estimate.sandwich.dispersion[0], 1e-300), df
        covariance = errors.compute_textbook_covariance()  # the objective ignores the first step's error
    matrix = hypothesis.matrix[0]
    values = hypothesis.bound[0]
    inverse = invert_with_priors(
        errors.get_penalized_factor(), errors.secant_precision[0], regularization.equalities
    )
    wald = compute_wald_statistic(matrix @ estimate.params[0] - values, covariance.transform(matrix))[0]
    quadratic = compute_wald_statistic(matrix @ unrestricted.params[0] - values, inverse.transform(matrix))[0]
    return wald * (statistic / quadratic if quadratic > 1e-9 else 1.0), df


def compute_wald_statistic(differences: Array, covariance: Array) -> tuple[float, int]:
    """Return the quadratic form and its rank. Rows are standardized first, so that units cannot hide one."""
    whitening = compute_whitening(covariance)
    if not whitening.size:
        raise GMEError(
            "The hypothesis cannot be tested: the fit leaves it no variance. Is it imposed already?"
        )
    whitened = differences @ whitening
    return float(whitened @ whitened), len(whitened)


def refit_without_restrictions(estimate: Estimate) -> Array:
    """Return a row of estimates with each restriction lifted in turn; NaN where that fails."""
    problem = estimate.problem
    restrictions = estimate.regularization.restrictions
    if restrictions is None:
        return np.empty((0, problem.param_count))
    indices = np.arange(len(restrictions.labels))
    params = np.empty((len(indices), problem.param_count))
    for index in indices:
        regularization = replace(estimate.regularization, restrictions=restrictions.select(indices != index))
        solution = problem.estimator.solve(problem, regularization).solution
        params[index] = np.where(solution.converged, solution.params[0], np.nan)
    return params
