"""A chain's scores to first order, which the stability test and the model of drift share."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows, matvec, scatter_columns
from gmeest.estimation.estimate import Estimate
from gmeest.inference.bias import ErrorDecomposition


def compute_loss_score(estimate: Estimate) -> Array:
    """Return minus the gradient of the whole loss, which the priors and restrictions offset."""
    score = estimate.optimum.prior_gradient + estimate.sandwich.penalty_gradient
    restrictions = estimate.regularization.restrictions
    if restrictions is None:
        return score
    return score - matvec(restrictions.matrix.mT, estimate.solution.restriction_multipliers)


@dataclass(frozen=True, eq=False)
class ScoreSummary:
    """A chain's loss after one sample, without the priors, in units that do not change along the chain.

    Arrays have a leading batch axis, until `index_batch` removes it.

    Attributes
    ----------
    params, score : ndarray, (param_count,)
        The estimates, and the score of the discounted rows there.
    hessian : ndarray, (param_count, param_count)
    model_factor : ndarray, (rank, param_count)
        A factor of the score's covariance if the model is true, per unit of ``noise_variance``.
    robust_factor : ndarray or None
        A sandwich's factor of that covariance.
    noise_variance : ndarray, (param_count,)
    nobs : float
        Of the chain so far.
    memory : float or None
        None if nothing is discounted. Otherwise the factors are of this sample alone.
    """

    params: Array
    score: Array
    hessian: Array
    model_factor: Array
    robust_factor: Array | None
    noise_variance: Array
    nobs: float
    memory: float | None

    @classmethod
    def from_errors(cls, errors: ErrorDecomposition, is_first: bool) -> Self:
        """The first step of a path stands for all that came before it."""
        estimate = errors.estimate
        sandwich = estimate.sandwich
        extra = estimate.problem.extra
        ones = np.ones(estimate.params.shape)
        scale = (sandwich.score_scale * ones)[:, None]
        noise_variance = sandwich.noise_variance * ones
        hessian = errors.sandwich.hessian_factor.mT @ errors.sandwich.hessian_factor
        if sandwich.cross_jacobian is not None:
            hessian = hessian - sandwich.cross_jacobian
        memory = None if is_first or extra is None or estimate.problem.is_pooled else extra.weight

        def get_score_factor(decomposition: ErrorDecomposition) -> Array:
            factor = (
                decomposition.source_factors[0]
                if memory is None
                else decomposition.sandwich.get_score_factor()
            )
            return compress_rows(factor) / scale

        has_empirical_scores = estimate.problem.estimator.capabilities.has_empirical_scores
        if has_empirical_scores:
            model_factor = compress_rows(sandwich.hessian_factor) / np.sqrt(scale)
        else:
            model_factor = get_score_factor(ErrorDecomposition.from_estimate(estimate))
        return cls(
            params=estimate.params,
            score=compute_loss_score(estimate) / scale[:, 0],
            hessian=hessian / scale.mT,
            model_factor=model_factor / np.sqrt(np.maximum(noise_variance, 1e-300))[:, None],
            robust_factor=get_score_factor(errors) if errors.is_robust or has_empirical_scores else None,
            noise_variance=noise_variance,
            nobs=float(sandwich.nobs[0]),
            memory=memory,
        )

    def index_batch(self, index: int | None) -> Self:
        """Return one problem's summary or, for None, this one with a batch axis."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays: dict[str, Any] = {
            name: value[index] for name, value in values.items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def add_columns(self, indices: Array, param_count: int) -> Self:
        """Return the summary on the ``param_count`` coefficients of a later sample."""

        def pad(array: Array) -> Array:
            return scatter_columns(array, indices, param_count)

        return replace(
            self,
            params=pad(self.params),
            score=pad(self.score),
            hessian=pad(pad(self.hessian).mT).mT,
            model_factor=pad(self.model_factor),
            robust_factor=None if self.robust_factor is None else pad(self.robust_factor),
            noise_variance=pad(self.noise_variance),
        )
