"""The sandwich covariance of a chain under ``memory="auto"``.

The estimates are linear in each sample's scores, so the sample's own sandwich replaces the model-based
covariance of its scores. If clusters or lags span samples, the rows' scores are summed over all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows, scatter_columns
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.errors import GMEError, SampleTooSmallError
from gmeest.estimation.estimate import Estimate
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.options import CovarianceOptions
from gmeest.inference.sandwich import estimate_score_factor
from gmeest.inference.uncertainty import compute_sandwich_correction
from gmeest.sequential.drift import DriftEstimate, evaluate_at, summarize_sample
from gmeest.sequential.history import SampleLoss, compute_noise_ratio, compute_score_whitening
from gmeest.sequential.replay import Replay
from gmeest.sequential.sandwich import compute_dependent_factor
from gmeest.sequential.scores import ScoreSummary
from gmeest.sequential.state import StoredSample


def _compute_score_transform(estimate: Estimate) -> tuple[Array, Array]:
    """Return the matrix that maps a row's score to the gradient of the `SampleLoss`, and its noise."""
    summary = ScoreSummary.from_errors(ErrorDecomposition.from_estimate(estimate), is_first=False)
    whitening = compute_score_whitening(summary)[0]
    scale = np.ravel(estimate.sandwich.score_scale)[:, None]
    return whitening / scale @ (whitening.T @ summary.hessian[0]), summary.noise_variance


def decompose_sample(estimate: DriftEstimate, options: CovarianceOptions) -> ErrorDecomposition:
    """Return the decomposition under a sandwich that the earlier samples had, and that spans no samples."""
    sample_estimate = estimate.sample_estimate
    problem = estimate.problem
    correction = compute_sandwich_correction(sample_estimate, options)
    if options.cov_type == "HC1":  # under fast drift, the sample pays for all the coefficients itself
        nobs = problem.sample.nobs
        leverage = np.sum(
            (sample_estimate.sandwich.hessian_factor @ estimate.sandwich.hessian_inverse.factor) ** 2
        )
        correction = np.maximum(correction, nobs / np.maximum(nobs - leverage, nobs / 10))
    factor = estimate_score_factor(
        problem.estimator.compute_scores(sample_estimate.optimum),
        problem.sample.frequencies[0],
        estimate.sandwich,  # for the rows' leverage among all the samples
        correction,
        options,
        problem.sample,
    )
    robust_factor = factor @ _compute_score_transform(sample_estimate)[0]
    *losses, last = estimate.history.losses
    if estimate.discounted_loss is not None:
        previous_loss = estimate.discounted_loss.replace_noise(last.noise_variance)
        robust_factor = np.concatenate([previous_loss.get_score_factor(True), robust_factor], axis=1)
    robust = estimate.with_robust_losses((*losses, replace(last, robust_factor=compress_rows(robust_factor))))
    return ErrorDecomposition(robust, robust.sandwich, is_robust=True)


@dataclass(frozen=True, eq=False)
class RowScores:
    """The gradients of the `SampleLoss` of every stored sample by row, with the sandwich to sum them by.

    Attributes
    ----------
    gradients : list of ndarray, (row_count, K)
    imputed_factors : list of ndarray, (rank, K)
        The model-based covariance of a sample of one cluster, whose scores' sum cannot be told from drift.
    estimates : list of Estimate
    options : CovarianceOptions
        For all the rows.
    """

    gradients: Sequence[Array]
    imputed_factors: Sequence[Array]
    estimates: Sequence[Estimate]
    options: CovarianceOptions

    @classmethod
    def from_samples(
        cls, estimate: DriftEstimate, samples: Sequence[StoredSample], options: CovarianceOptions
    ) -> Self:
        """Evaluate the ``samples``, of which ``estimate`` has the last, at their smoothed coefficients."""
        if estimate.discounted_loss is not None:
            raise GMEError(
                f"cov_type={options.cov_type!r} cannot be computed again from the rows of a chain that went "
                "from memory='auto' to a number. Keep memory='auto'; or keep the chain's cov_type, with "
                "'independent_samples': True in cov_kwds if it is clustered or HAC."
            )
        problem = estimate.problem
        corrections = _compute_cluster_corrections(options, [len(sample.data.sample) for sample in samples])
        if not corrections[-1]:
            raise SampleTooSmallError("It has a single cluster, whose error cannot be told from drift.")
        steps = [
            replace(sample.step, transition=sample.transition and replace(sample.transition, memory=0.0))
            for sample in samples
        ]
        smoother = estimate.marginal.smoother
        params = smoother.origin + smoother.posterior.states.means[0] @ smoother.basis[0].T
        columns = [np.arange(problem.param_count)]
        for step in steps[:0:-1]:
            assert step.transition is not None
            columns.insert(0, columns[0][step.transition.previous_indices])
        replayed = Replay(problem.estimator, problem.spec, steps).iterate_estimates()
        loss_indices = _find_loss_indices(smoother.losses, len(steps))
        estimates = [
            _move_estimate(provisional, params[None, index, own_columns])
            for index, own_columns, provisional in zip(loss_indices[:-1], columns, replayed, strict=False)
        ]
        estimates.append(estimate.sample_estimate)
        gradients = []
        imputed_factors = []
        for sample_estimate, own_columns, correction in zip(estimates, columns, corrections, strict=True):
            noise_variance = smoother.noise_variance[:, own_columns]
            scores = problem.estimator.compute_scores(sample_estimate.optimum)
            transform, own_noise_variance = _compute_score_transform(sample_estimate)
            transform *= compute_noise_ratio(own_noise_variance, noise_variance) * np.sqrt(correction)
            gradient = scores.exog * scores.multipliers[:, None] @ transform
            imputed = gradient[:0]
            if not correction:
                loss = summarize_sample(ErrorDecomposition.from_estimate(sample_estimate), 0.0)
                imputed = loss.replace_noise(noise_variance).get_score_factor(False)[0]
            gradients.append(scatter_columns(gradient, own_columns, problem.param_count))
            imputed_factors.append(scatter_columns(imputed, own_columns, problem.param_count))
        return cls(gradients, imputed_factors, estimates, options)

    def compute_response_factor(self, losses: Sequence[SampleLoss], responses: Array) -> Array:
        """Return a factor of the covariance of coordinates with these ``responses`` to the ``losses``."""
        indices = _find_loss_indices(losses, len(self.gradients))
        contributions = np.vstack(
            [gradient @ responses[index] for gradient, index in zip(self.gradients, indices, strict=True)]
        )
        imputed = (
            factor @ responses[index] for factor, index in zip(self.imputed_factors, indices, strict=True)
        )
        return np.vstack([compute_dependent_factor(contributions, self.estimates, self.options), *imputed])

    def decompose(self, estimate: DriftEstimate, has_same_sandwich: bool) -> ErrorDecomposition:
        """Return the decomposition over all the rows.

        Each loss also gets the covariance of its own rows' scores, for the rates of drift and for a chain
        without rows. The earlier ones have it already if they had the same sandwich.
        """
        losses = list(estimate.history.losses)
        noise_variance = estimate.marginal.smoother.noise_variance
        identity = np.eye(noise_variance.shape[1])
        for index in range(len(losses) - 1 if has_same_sandwich else 0, len(losses)):
            responses = (np.arange(len(losses)) == index)[:, None, None] * identity
            robust_factor = self.compute_response_factor(losses, responses)[None]
            loss = losses[index]
            robust_factor = compress_rows(robust_factor) * compute_noise_ratio(
                noise_variance, loss.noise_variance
            )
            losses[index] = replace(loss, robust_factor=robust_factor)
        robust = estimate.with_robust_losses(tuple(losses), self.compute_response_factor)
        return ErrorDecomposition(robust, robust.sandwich, is_robust=True)


def _compute_cluster_corrections(options: CovarianceOptions, row_counts: Sequence[int]) -> Array:
    """Return each sample's own G / (G - 1) over that of all the samples, or zero if it has one cluster.

    Drift can absorb the sum of each sample's scores, and so costs each a cluster.
    """
    if options.cov_type != "cluster":
        return np.ones(len(row_counts))
    parts = [np.split(groups, np.cumsum(row_counts)[:-1]) for groups in options.groupings]
    counts = np.array([[len(np.unique(groups)) for groups in part] for part in parts]).min(axis=0)
    corrections = counts / np.maximum(counts - 1, 1) * (1 - 1 / options.cluster_count)
    return (corrections if options.use_correction else 1.0) * (counts > 1)


def _find_loss_indices(losses: Sequence[SampleLoss], sample_count: int) -> Array:
    """Return each sample's index among ``losses``. The first loss may stand for an earlier chain too."""
    indices = np.repeat(np.arange(len(losses)), [loss.sample_count for loss in losses])
    return np.append(np.zeros(sample_count - len(indices), dtype=int), indices)


def _move_estimate(estimate: Estimate, params: Array) -> Estimate:
    """Return the fit at ``params``, as far as its supports and restrictions allow."""
    support = estimate.regularization.support
    margin = (support.upper - support.lower) / 1000
    params = np.clip(params, support.lower + margin, support.upper - margin)
    target = replace(
        estimate.solution, params=params, natural_params=solve_natural_params(support, params)[0]
    )
    return evaluate_at(estimate, estimate.regularization, target)
