"""What a chain under ``memory="auto"`` keeps: each sample's loss to second order, and the rates of drift."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.inverse import HessianInverse
from gmeest.entropy.linalg import compress_rows, matvec, scatter_columns
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.estimation.sample import Sample
from gmeest.sequential.scores import ScoreSummary
from gmeest.supports.regularization import Regularization

# Beyond this many, old samples are merged, so that neither a step's time nor the state grows with the chain.
MAX_SAMPLE_LOSSES = 24


def compute_score_whitening(summary: ScoreSummary) -> Array:
    """Return W such that W W' inverts the scores' model-based covariance, as (batch_size, K, rank)."""
    factor = summary.model_factor * np.sqrt(summary.noise_variance)[:, None]
    param_count = factor.shape[2]
    norms = np.linalg.norm(factor, axis=1)
    return HessianInverse.from_factor(factor, np.empty((0, param_count)), 1 / (norms + (norms == 0))).factor


@dataclass(frozen=True, eq=False)
class SampleLoss:
    """Minus the log likelihood of a sample, or of several adjacent ones, to second order.

    Scores s with the Jacobian H and the model-based covariance B have the loss s' B^-1 s / 2, whose Hessian
    is H' B^-1 H. That holds for two-step estimators too, whose H is not symmetric.

    Attributes
    ----------
    matrix : ndarray, (batch_size, K, K + 1)
        `QuadraticLoss.matrix`. It is upper triangular, so row k belongs to the equation of coefficient k.
    noise_variance : ndarray, (batch_size, K)
        The estimate that B used.
    time : float
        The samples' mean.
    sample_count : int
    model_factor, robust_factor : ndarray or None
        Factors of the covariance of its gradient. The first is None if that is its Hessian, and the second
        if no sandwich was computed.
    """

    matrix: Array
    noise_variance: Array
    time: float
    sample_count: int = 1
    model_factor: Array | None = None
    robust_factor: Array | None = None

    @classmethod
    def from_loss(cls, loss: QuadraticLoss, noise_variance: Array, time: float) -> Self:
        """Return ``loss`` in triangular form."""
        matrix = loss.matrix
        param_count = matrix.shape[2] - 1
        if matrix.shape[1] < param_count:
            matrix = stack_rows(matrix, np.zeros((1, param_count, param_count + 1)))
        return cls(compress_rows(matrix)[:, :param_count], noise_variance, time)

    @classmethod
    def from_summary(cls, summary: ScoreSummary, time: float) -> Self:
        """Return the loss of a batch of summaries."""
        whitening = compute_score_whitening(summary)
        factor = whitening.mT @ summary.hessian
        loss = QuadraticLoss(factor, matvec(factor, summary.params) + matvec(whitening.mT, summary.score))
        robust_factor = None if summary.robust_factor is None else summary.robust_factor @ whitening @ factor
        return replace(cls.from_loss(loss, summary.noise_variance, time), robust_factor=robust_factor)

    def get_score_factor(self, is_robust: bool) -> Array:
        """Return a factor of the gradient's covariance: the model's, unless a sandwich's is requested."""
        if is_robust and self.robust_factor is not None:
            return self.robust_factor
        return self.matrix[:, :, :-1] if self.model_factor is None else self.model_factor

    def scale_by(self, weights: Array | float) -> Self:
        """Return the loss times ``weights``: one number, or one for each coefficient's equation."""
        weights = (weights * np.ones(self.noise_variance.shape))[:, None]
        return replace(
            self,
            matrix=self.matrix * np.sqrt(weights).mT,
            model_factor=self.get_score_factor(False) * weights,
            robust_factor=None if self.robust_factor is None else self.robust_factor * weights,
        )

    def replace_noise(self, noise_variance: Array) -> Self:
        """Return the loss under a later estimate of the noise."""
        weights = compute_noise_ratio(self.noise_variance, noise_variance)
        model_factor = None if self.model_factor is None else self.model_factor * np.sqrt(weights)[:, None]
        return replace(self.scale_by(weights), noise_variance=noise_variance, model_factor=model_factor)

    def merge(self, other: Self) -> Self:
        """Return the loss of both, under the noise of ``other``, as if they shared their coefficients."""
        pair = (self.replace_noise(other.noise_variance), other)

        def merge_factors(is_robust: bool) -> Array | None:
            if all((loss.robust_factor if is_robust else loss.model_factor) is None for loss in pair):
                return None
            return compress_rows(stack_rows(*(loss.get_score_factor(is_robust) for loss in pair)))

        sample_count = self.sample_count + other.sample_count
        time = (self.time * self.sample_count + other.time * other.sample_count) / sample_count
        loss = QuadraticLoss.from_matrix(stack_rows(pair[0].matrix, other.matrix))
        return replace(
            self.from_loss(loss, other.noise_variance, time),
            sample_count=sample_count,
            model_factor=merge_factors(False),
            robust_factor=merge_factors(True),
        )

    def add_columns(self, indices: Array, param_count: int) -> Self:
        """Return the loss on ``param_count`` coefficients, with its own at ``indices``."""

        def pad(array: Array | None) -> Array | None:
            return None if array is None else scatter_columns(array, indices, param_count)

        matrix = scatter_columns(self.matrix, np.append(indices, param_count), param_count + 1)
        return replace(
            self,
            matrix=scatter_columns(matrix.mT, indices, param_count).mT,
            noise_variance=scatter_columns(self.noise_variance, indices, param_count),
            model_factor=pad(self.model_factor),
            robust_factor=pad(self.robust_factor),
        )


def compute_noise_ratio(previous_variance: Array, current_variance: Array) -> Array:
    """Return ``previous_variance`` over ``current_variance``, or one where either noise variance is zero."""
    is_known = (previous_variance > 0) & (current_variance > 0)
    return np.divide(previous_variance, current_variance, out=np.ones(is_known.shape), where=is_known)


def append_loss(losses: Sequence[SampleLoss], loss: SampleLoss) -> tuple[SampleLoss, ...]:
    """Return ``losses`` and ``loss``. If too many, the pair that is smallest for its age is merged."""
    if len(losses) < MAX_SAMPLE_LOSSES:
        return (*losses, loss)
    counts = np.array([sample_loss.sample_count for sample_loss in losses])
    ages = counts.sum() - counts.cumsum() + 1
    index = int(np.argmin((counts[:-1] + counts[1:]) / ages[1:]))
    return (*losses[:index], losses[index].merge(losses[index + 1]), *losses[index + 2 :], loss)


@dataclass(frozen=True, eq=False)
class DriftObjective:
    """The rest of the objective, beside the loss that the samples give for one time.

    Attributes
    ----------
    regularization : Regularization
        The supports with the user's own priors, and the restrictions.
    penalty : QuadraticLoss or None
        Any penalty besides the supports'.
    dispersion : ndarray, (batch_size, K)
        The estimator's loss over minus the log likelihood. It is constant within an equation.
    bound_margin : ndarray or float
        As in `SandwichParts`.
    is_intercept : ndarray, (K,)
    empty_sample : Sample or None
        Without rows. It has the columns that an estimator needs to bind convex constraints, if there are any.
    """

    regularization: Regularization
    penalty: QuadraticLoss | None
    dispersion: Array
    bound_margin: Array | float
    is_intercept: Array
    empty_sample: Sample | None


@dataclass(frozen=True, eq=False)
class DriftRates:
    """How each coefficient drifts. Arrays have the shape (batch_size, K).

    Attributes
    ----------
    probability : ndarray
        That it drifts at all.
    ratio : ndarray
        The posterior median of a step's variance over that of one sample's estimate.
    step_sd : ndarray
        The standard deviation of a step of unit time, at that median.
    working_ratio : ndarray
        The ratio that the smoother used, from which the next sample starts.
    """

    probability: Array
    ratio: Array
    step_sd: Array
    working_ratio: Array

    @property
    def memory(self) -> Array:
        """The geometric memory with the same steady-state gain."""
        return 1 / (1 + self.ratio / 2 + np.sqrt(self.ratio + self.ratio**2 / 4))


@dataclass(frozen=True, eq=False)
class DriftHistory:
    """The losses so far, oldest first. The other fields are None until a sample has been fitted from them.

    ``elapsed_time`` runs from the first sample to the last.
    """

    losses: tuple[SampleLoss, ...]
    elapsed_time: float = 0.0
    rates: DriftRates | None = None
    objective: DriftObjective | None = None

    @property
    def mean_interval(self) -> float:
        """The mean time between two samples, or one if there are none."""
        interval_count = sum(loss.sample_count for loss in self.losses) - 1
        return self.elapsed_time / interval_count if interval_count and self.elapsed_time else 1.0

    def get_start_ratios(self, indices: Array, param_count: int) -> Array:
        """Return the last working ratios on the next sample's coefficients."""
        if self.rates is None:
            return np.zeros((len(self.losses[-1].matrix), param_count))
        return scatter_columns(self.rates.working_ratio, indices, param_count)
