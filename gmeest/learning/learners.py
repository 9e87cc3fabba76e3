"""The learners that a study compares. Each runs a batch of replications over their samples.

A run returns an array (sample_count, MEASURE_COUNT, replication_count, term_count) of estimates, standard
errors, their degrees of freedom, normalized entropies and information gains, with NaN where a replication has
no estimate.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array
from gmeest.base.definition import ModelParts
from gmeest.base.solving import solve_sample
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.information import compute_divergence, compute_normalized_entropies
from gmeest.entropy.linalg import compute_pseudo_inverse
from gmeest.errors import GMEError, collect_warnings
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.inference.bias import ErrorDecomposition
from gmeest.sequential.chain import advance_chain
from gmeest.sequential.state import LabeledSample
from gmeest.sequential.summary import ChainSummary, Transition

MEASURE_COUNT = 5
# The replications in one job, for learners that solve them all at once and for those that do not.
_BATCHED_JOB_SIZE = 250
_UNBATCHED_JOB_SIZE = 2
# The frequency of a row that stands for an empty sample. It keeps the arithmetic finite, and has no effect.
_NEGLIGIBLE_FREQUENCY = 1e-12


@dataclass(frozen=True, eq=False)
class _BatchStep:
    errors: ErrorDecomposition
    previous: ChainSummary | None
    is_solved: Array


@dataclass(frozen=True, eq=False)
class EntropyLearner:
    """A model's estimator, on all replications at once if it can be. Without ``memory``, samples stand alone.

    The link and the regularizer of ``parts`` apply to the first sample.
    """

    parts: ModelParts
    memory: float | str | None

    @property
    def terms(self) -> list[str]:
        """The names of a run's last axis."""
        return self.parts.definition.layout.names

    @property
    def is_batched(self) -> bool:
        """Whether it solves many replications in about the time of one."""
        parts = self.parts
        is_plain = parts.link is None and parts.regularizer is None and not parts.definition.spec.convex
        return is_plain and parts.definition.estimator.capabilities.is_batched

    @property
    def max_batch_size(self) -> int:
        """The most replications in one job."""
        return _BATCHED_JOB_SIZE if self.is_batched else _UNBATCHED_JOB_SIZE

    def __call__(self, samples: Sequence[Sample]) -> Array:
        with collect_warnings():
            if self.memory is None:
                return np.concatenate([self._run_batch([sample]) for sample in samples])
            return self._run_batch(samples)

    def _run_batch(self, samples: Sequence[Sample]) -> Array:
        """An error that one replication raises stops its batch, which is then halved."""
        batch_size = len(samples[0].frequencies)
        metrics = np.full((len(samples), MEASURE_COUNT, batch_size, len(self.terms)), np.nan)
        if batch_size == 1:
            samples = [_drop_absent_rows(sample) for sample in samples]
        if batch_size == 1 or self.is_batched:
            with suppress(GMEError):
                for index, values in enumerate(self._iterate_measures(samples)):
                    metrics[index] = values
                return metrics
        if batch_size == 1:
            return metrics
        halves = slice(batch_size // 2), slice(batch_size // 2, None)
        return np.concatenate(
            [self._run_batch([sample.take_problems(half) for sample in samples]) for half in halves], axis=2
        )

    def _iterate_measures(self, samples: Sequence[Sample]) -> Iterator[Array]:
        return map(self._compute_measures, self._iterate_steps(samples, self.memory or 0.0))

    def _iterate_steps(self, samples: Sequence[Sample], memory: float | str) -> Iterator[_BatchStep]:
        definition = self.parts.definition
        link = self.parts.link
        method = "cvxpy" if definition.spec.convex else "dual"
        is_automatic = isinstance(memory, str)
        transition = Transition(
            0.0 if isinstance(memory, str) else memory,
            np.arange(len(self.terms)),
            is_automatic=is_automatic,
            is_intercept=definition.layout.intercept_mask,
        )
        previous = None if link is None else link.state.summary
        previous_samples: list[Sample] = []
        errors = None
        is_solved = samples[0].frequencies.any(axis=1)
        for sample in map(_fill_empty_problems, samples):
            if errors is None:
                errors = solve_sample(replace(self.parts, data=LabeledSample(sample)), method).errors
            else:
                previous = ChainSummary.from_errors(
                    errors, None if previous is None else previous.expansion_points, is_automatic
                )
                problem: Problem = Problem(definition.estimator, sample, definition.spec)
                stored_samples = previous_samples if link is None else None
                errors = ErrorDecomposition.from_estimate(
                    advance_chain(problem, previous, transition, stored_samples, method)
                )
            previous_samples.append(sample)
            is_solved = is_solved & errors.estimate.solution.converged
            yield _BatchStep(errors, previous, is_solved)

    def _compute_measures(self, step: _BatchStep) -> Array:
        estimate = step.errors.estimate
        problem = estimate.problem
        support = estimate.regularization.support
        natural_params = estimate.solution.natural_params
        entropy = compute_normalized_entropies(support, natural_params, problem.spec.point_counts)[0]
        if (
            step.previous is not None
            and step.previous.posterior_natural_params.shape[1] == problem.param_count
        ):
            support = step.previous.transfer_posterior(support, np.arange(problem.param_count))[0]
        df = np.where(problem.estimator.capabilities.uses_t, estimate.sandwich.df_resid, np.inf)[:, None]
        standard_errors = np.sqrt(step.errors.compute_variances())
        values = np.broadcast_arrays(
            estimate.params, standard_errors, df, entropy, compute_divergence(support, natural_params)
        )
        return np.where(step.is_solved[:, None], values, np.nan)


def _drop_absent_rows(sample: Sample) -> Sample:
    is_present = sample.frequencies[0] > 0
    return sample.take_rows(is_present if is_present.any() else [0])


def _fill_empty_problems(sample: Sample) -> Sample:
    is_empty = ~sample.frequencies.any(axis=1)
    if not is_empty.any():
        return sample
    frequencies = sample.frequencies.copy()
    frequencies[is_empty, 0] = _NEGLIGIBLE_FREQUENCY
    return replace(sample, frequencies=frequencies)


@dataclass(frozen=True)
class LeastSquaresLearner:
    """Least squares, on all rows so far or on each sample alone. What it cannot identify is NaN."""

    terms: list[str]
    is_pooled: bool
    max_batch_size = _BATCHED_JOB_SIZE

    def __call__(self, samples: Sequence[Sample]) -> Array:
        metrics = []
        moments = None
        for sample in samples:
            sample_moments = CrossProducts.from_rows(
                sample.exog, sample.endog, sample.total_weights, sample.nobs
            )
            moments = sample_moments + (moments if self.is_pooled else None)
            metrics.append(_fit_least_squares(moments))
        return np.array(metrics)


def _fit_least_squares(moments: CrossProducts) -> Array:
    loss = moments.quadratic_loss
    inverse = compute_pseudo_inverse(loss.factor)
    params = np.vecdot(inverse, loss.target[:, None])
    identified_fraction = np.vecdot(inverse, loss.factor.mT)
    df = np.rint(moments.row_count - identified_fraction.sum(axis=1))
    variance = 2 * loss.compute_value(params) / np.where(df > 0, df, np.nan)
    standard_errors = np.sqrt(variance[:, None] * np.vecdot(inverse, inverse))
    values = np.broadcast_arrays(params, standard_errors, df[:, None], np.nan, np.nan)
    return np.where(identified_fraction > 1 - 1e-6, values, np.nan)
