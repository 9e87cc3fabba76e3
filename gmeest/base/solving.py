"""Fit a model's parts, and estimate the covariance."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmeest.base.definition import ModelParts
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Estimate
from gmeest.estimation.problem import Problem
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.uncertainty import Uncertainty
from gmeest.sequential.chain import advance_chain, fit_problem
from gmeest.sequential.state import StoredSample
from gmeest.sequential.uncertainty import compute_chain_uncertainty


@dataclass(frozen=True, eq=False)
class SolvedSample:
    """The part of a fit that holds rows. The estimate's sample may have the earlier samples' rows first.

    Attributes
    ----------
    stored : StoredSample
    errors : ErrorDecomposition
        The model-based one.
    chain_errors : ErrorDecomposition
        That of the requested covariance, whose scores a chain carries on.
    """

    stored: StoredSample
    errors: ErrorDecomposition
    chain_errors: ErrorDecomposition

    @property
    def estimate(self) -> Estimate:
        """The estimator's fit."""
        return self.errors.estimate

    @property
    def first_row(self) -> int:
        """The index of this sample's first row in the estimate's sample."""
        return len(self.estimate.problem.raw_sample) - len(self.stored.data.sample)

    @property
    def has_pooled_rows(self) -> bool:
        """Whether any array runs over the rows of earlier samples too."""
        row_counts = (len(errors.estimate.problem.raw_sample) for errors in (self.errors, self.chain_errors))
        return max(row_counts) > len(self.stored.data.sample)


def solve_sample(parts: ModelParts, method: str) -> SolvedSample:
    """Return the estimator's fit after any earlier samples. It may not have converged."""
    if parts.data is None:
        raise GMEError("This model's rows were removed, so it cannot be fitted again.")
    link = parts.link
    problem: Problem = Problem(parts.definition.estimator, parts.data.sample, parts.definition.spec)
    if link is None:
        estimate = fit_problem(problem, method, parts.regularizer)
    else:
        previous_samples = link.iterate_samples()
        estimate = advance_chain(
            problem, link.state.summary, link.transition, previous_samples, method, parts.regularizer
        )
    errors = ErrorDecomposition.from_estimate(estimate)
    stored = StoredSample(parts.data, estimate.regularization, None if link is None else link.transition)
    return SolvedSample(stored, errors, errors)


def estimate_uncertainty(
    parts: ModelParts,
    solved: SolvedSample,
    cov_type: str,
    cov_kwds: Mapping[str, Any] | None,
    use_t: bool | None,
    bias_aware: bool,
) -> tuple[Uncertainty, SolvedSample]:
    """Return the requested covariance, and ``solved`` with its scores."""
    previous = None if parts.link is None else parts.link.state
    uncertainty, errors = compute_chain_uncertainty(
        solved.errors, solved.stored, previous, cov_type, cov_kwds, use_t, bias_aware
    )
    return uncertainty, solved if errors is solved.chain_errors else replace(solved, chain_errors=errors)


def get_fitted_row_labels(parts: ModelParts, solved: SolvedSample) -> Any:
    """Return the labels of the rows of the estimate's sample."""
    if not solved.first_row:
        return solved.stored.data.index
    assert parts.link is not None and parts.link.state.stored_samples is not None
    samples = (*parts.link.state.stored_samples, solved.stored)
    return np.concatenate([np.asarray(stored.data.index.to_flat_index(), object) for stored in samples])
