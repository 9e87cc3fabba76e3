"""The selection step: minimize sum_k a_k KL(p_k | q_k) - sum_i n_i ln Phi((2 d_i - 1) z_i'g).

The last term is the least cross entropy, from a standard normal, of an error distribution under which the
observed choice d_i is certain.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import compress_rows, matvec
from gmeest.entropy.program import stack_rows
from gmeest.entropy.solvers.smooth import Expansion, Loss, minimize_ridge
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.likelihood import (
    LikelihoodEstimator,
    LikelihoodOptimum,
    build_homogeneous_loss,
    get_row_weights,
)
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.estimation.sample import Sample
from gmeest.estimation.taylor import TaylorSummary
from gmeest.supports.pilot import Directions
from gmeest.supports.regularization import Regularization

# Shrinking g also shrinks the Mills ratio's variation, so priors are this many times as wide as a logit's.
_PRIOR_WIDTH_FACTOR = 2.0


def compute_third_derivative(index: Array) -> Array:
    """Return the third derivative of -ln Phi at ``index``."""
    mills, excess = compute_mills_ratio(index)
    return mills * (1 - excess * (mills + excess))


@dataclass(frozen=True, eq=False)
class ProbitEstimator(LikelihoodEstimator):
    """The probit of a 0/1 outcome. In a pooled problem its scores cover the extra term's rows too."""

    latent_variance: ClassVar = 1.0

    def build_loss(self, sample: Sample, weights: Array, regularization: Regularization) -> Loss:
        sign = 2 * sample.endog - 1

        def expand_loss(params: Array) -> Expansion:
            index = matvec(sample.exog, params)
            log_cdf = np.empty(index.shape)
            mills, excess = compute_mills_ratio(sign * index, log_cdf)
            moments = CrossProducts.from_rows(sample.exog, index + sign / excess, weights * mills * excess)
            return Expansion(params, -np.vecdot(weights, log_cdf), moments.quadratic_loss)

        return expand_loss

    def compute_prior_variance(self, directions: Directions) -> Array:
        return _PRIOR_WIDTH_FACTOR**2 * super().compute_prior_variance(directions)

    def compute_scores(self, optimum: Optimum) -> Scores:
        sample = optimum.problem.sample
        sign = 2 * sample.endog[0] - 1
        weights = get_row_weights(optimum)[0]
        mills, excess = compute_mills_ratio(sign * (sample.exog[0] @ optimum.params[0]))
        return Scores(sample.exog[0], weights * sign * mills, weights * mills * excess)

    def compute_third_derivatives(self, sample: Sample, params: Array) -> tuple[Array, Array]:
        sign = 2 * sample.endog - 1
        derivatives = compute_third_derivative(sign * matvec(sample.exog, params))
        return sample.exog, sign * sample.total_weights * derivatives

    def _pool_score_factors(self, optimum: Optimum) -> Array | None:
        """Return a factor of B over all rows, under the user's weights; None if B is the Hessian."""
        assert isinstance(optimum, LikelihoodOptimum)
        summary = optimum.problem.extra_summary
        if optimum.problem.sample.weights is None and (summary is None or summary.score_factor is None):
            return None
        factor = optimum.regularization.mean_weight[:, None, None] * self.compute_score_factor(optimum)
        if summary is not None:
            factor = stack_rows(
                factor, summary.loss.factor if summary.score_factor is None else summary.score_factor
            )
        return compress_rows(factor)

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        sandwich = super().compute_sandwich(optimum)
        if not optimum.problem.is_pooled:
            return sandwich
        factor = self._pool_score_factors(optimum)
        if factor is not None:
            factor = factor / optimum.regularization.mean_weight[:, None, None]
        return replace(sandwich, score_factor=factor, omits_extra_scores=False)

    def summarize_loss(self, optimum: Optimum) -> TaylorSummary:
        summary = super().summarize_loss(optimum)
        return (
            replace(summary, score_factor=self._pool_score_factors(optimum))
            if optimum.problem.is_pooled
            else summary
        )

    def is_separated(self, sample: Sample, params: Array, regularization: Regularization) -> bool:
        """Return whether some index predicts every row. Near separation, the fit without priors decides."""
        exog = sample.exog[0]
        frequencies = sample.frequencies[0]

        def count_mispredictions(params: Array) -> float:
            return frequencies @ ((exog @ params[0] > 0) != sample.endog[0])

        if 0 < count_mispredictions(params) <= frequencies.sum() / 20:
            loss = self.build_loss(sample, sample.frequencies, regularization)
            scale = np.sqrt(np.mean(sample.exog**2, axis=1))
            no_priors = build_homogeneous_loss(np.zeros((1, 1, exog.shape[1])))
            params = minimize_ridge(loss, no_priors, scale + (scale == 0), loss(params), 1e-2)[0]
        return not count_mispredictions(params)
