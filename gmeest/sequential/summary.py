"""What the samples so far hand to the next one, for a batch of chains. Its size does not depend on the rows.

With l_t the loss of sample t and m the memory, a chain minimizes

    sum_k a_k KL(p_k | q_k with natural parameters c_t) + l_t + m l_{t-1} + m^2 l_{t-2} + ...
    c_t = m c_{t-1} + (1 - m) (the natural parameters of posterior t - 1),

with the earlier losses to second order. At m = 0 that is Bernardini Papalia's Eq. 8, which takes the last
posterior as the prior. At m = 1 it is the fit to all the rows. Between, it is Eq. 8 plus the earlier losses'
curvature about the last estimates, since their gradient there is what moved the last posterior.

The gradient s of the loss and the error e of the informative priors' means go from sample to sample as

    s_t = m s_{t-1} + the scores of sample t,        e_t = m e_{t-1} + (1 - m) (the last estimates' error).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows, scatter_columns
from gmeest.entropy.support import Support
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Optimum, SandwichParts
from gmeest.estimation.problem import ExtraTerm, Problem, TermCovariance
from gmeest.inference.bias import ErrorDecomposition
from gmeest.sequential.approximation import ExpansionPoints
from gmeest.sequential.drift import DriftEstimate, summarize_sample
from gmeest.sequential.history import DriftHistory
from gmeest.sequential.posterior import transfer_posterior
from gmeest.supports.placement import InheritedPrior
from gmeest.supports.specification import compute_insertion_order

MAX_CHAIN_COEFFICIENTS = 5000


@dataclass(frozen=True, eq=False)
class Transition:
    """How a sample follows the one before it.

    Attributes
    ----------
    memory : float
        The weight on the earlier samples' loss.
    previous_indices : ndarray
        The indices of the earlier coefficients among this sample's.
    fixes_supports : bool
        Whether the earlier supports must stay as they are, as when earlier results are given as ``prior``.
    is_automatic : bool
        Whether the memory is ``"auto"``. ``memory`` then applies only if the chain has no `DriftHistory` yet.
    interval : float or None
        The time since the last sample. None is the mean interval so far.
    is_intercept : ndarray or None
        A mask over this sample's coefficients, in a chain that has a `DriftHistory`.
    """

    memory: float
    previous_indices: Array
    fixes_supports: bool = False
    is_automatic: bool = False
    interval: float | None = None
    is_intercept: Array | None = None

    def mark_inherited(self, param_count: int) -> Array:
        """Return a mask of the earlier coefficients among this sample's."""
        is_inherited = np.zeros(param_count, dtype=bool)
        is_inherited[self.previous_indices] = True
        return is_inherited


@dataclass(frozen=True, eq=False)
class ChainCovariance:
    """A joint factor of s, e and the estimates' error; the last two need informative priors.

    ``score_scale`` and ``noise_variance`` are those of the last `SandwichParts`.
    """

    score_factor: Array  # (batch_size, rank, param_count)
    prior_error_factor: Array
    estimate_error_factor: Array
    score_scale: Array
    noise_variance: Array

    @classmethod
    def from_errors(cls, errors: ErrorDecomposition) -> Self:
        """Return the covariance after a fit."""
        factors = errors.get_joint_factors()
        param_count = factors[0].shape[2]
        joint = compress_rows(np.concatenate(factors, axis=2))
        blocks = [joint[:, :, index * param_count : (index + 1) * param_count] for index in range(3)]
        return cls.from_factors(blocks, errors.sandwich)

    @classmethod
    def from_factors(cls, factors: Sequence[Array], sandwich: SandwichParts) -> Self:
        """Return the covariance with the three ``factors``, in the units of ``sandwich``."""
        scores, prior_errors, estimate_errors = factors
        scale, variance = np.broadcast_arrays(
            np.atleast_2d(sandwich.score_scale), np.atleast_2d(sandwich.noise_variance)
        )
        return cls(scores, prior_errors, estimate_errors, scale.copy(), variance.copy())

    def to_term_covariance(self, transition: Transition, param_count: int) -> TermCovariance:
        """Return the covariance for the next problem, which has ``param_count`` coefficients."""

        def add_columns(array: Array) -> Array:
            return scatter_columns(array, transition.previous_indices, param_count)

        prior_errors = None
        if self.prior_error_factor.shape[2]:
            memory = transition.memory
            prior_errors = add_columns(
                memory * self.prior_error_factor + (1 - memory) * self.estimate_error_factor
            )
        scales = [self.score_scale, self.noise_variance]
        if self.score_scale.shape[1] > 1:
            scales = [add_columns(scale) for scale in scales]
        return TermCovariance(
            add_columns(self.score_factor), prior_errors, transition.mark_inherited(param_count), *scales
        )


@dataclass(frozen=True, eq=False)
class ChainSummary:
    """The state of a batch of chains after a sample.

    Attributes
    ----------
    prior : Support
        The last sample's, with the natural parameters c.
    posterior_natural_params : ndarray, (batch_size, param_count)
    loss_summary, statistics
        The estimator's records for all the samples.
    is_pooled : bool
        Whether nothing has been discounted.
    covariance : ChainCovariance or None
        The model-based one. None in a resample, which needs only the estimates.
    robust_covariance : ChainCovariance or None
        That under the last fit's sandwich, if it had one.
    expansion_points : ExpansionPoints or None
        None if the loss summary is exact, or the chain is not pooled.
    drift : DriftHistory or None
        Under ``memory="auto"``, and ever after. ``loss_summary`` then covers only the last sample.
    """

    prior: Support
    posterior_natural_params: Array
    loss_summary: Any
    statistics: Any
    is_pooled: bool
    covariance: ChainCovariance | None = None
    robust_covariance: ChainCovariance | None = None
    expansion_points: ExpansionPoints | None = None
    drift: DriftHistory | None = None

    @classmethod
    def from_optimum(cls, optimum: Optimum) -> Self:
        """Return what the next estimates depend on."""
        problem = optimum.problem
        loss_summary = problem.estimator.summarize_loss(optimum)
        return cls(
            optimum.regularization.support,
            optimum.solution.natural_params,
            loss_summary,
            problem.statistics,
            problem.is_pooled,
        )

    @classmethod
    def from_errors(
        cls, errors: ErrorDecomposition, previous_points: ExpansionPoints | None, starts_drift: bool = False
    ) -> Self:
        """Return the whole state after a fit. ``previous_points`` are those of its extra term.

        With ``starts_drift``, the fit's whole loss becomes the first of a `DriftHistory`.
        """
        estimate = errors.estimate
        if isinstance(estimate, DriftEstimate):
            return replace(cls.from_optimum(estimate.optimum), drift=estimate.history)
        problem = estimate.problem
        points = None
        if problem.is_pooled:
            points = ExpansionPoints.from_estimate(
                estimate, None if problem.extra is None else previous_points
            )
        summary = cls.from_optimum(estimate.optimum)
        model_errors = ErrorDecomposition.from_estimate(estimate) if errors.is_robust else errors
        return replace(
            summary,
            covariance=ChainCovariance.from_errors(model_errors),
            robust_covariance=ChainCovariance.from_errors(errors) if errors.is_robust else None,
            expansion_points=points,
            drift=DriftHistory((summarize_sample(errors, 0.0, is_first=True),)) if starts_drift else None,
        )

    def get_expansion_points(self, transition: Transition, param_count: int) -> ExpansionPoints | None:
        """Return `expansion_points` on the next sample's coefficients."""
        return self.expansion_points and self.expansion_points.add_columns(
            transition.previous_indices, param_count
        )

    def extend_problem(self, problem: Problem, transition: Transition) -> Problem:
        """Return the next sample's ``problem`` with these samples as its extra term and inherited prior."""
        param_count = problem.param_count
        if param_count > MAX_CHAIN_COEFFICIENTS:
            raise GMEError(
                f"A chain carries K x K matrices, and is limited to {MAX_CHAIN_COEFFICIENTS:,} coefficients. "
                "Fit the pooled rows, or pass the earlier fit's support and posterior as support and prior."
            )
        memory = transition.memory
        indices = transition.previous_indices
        is_inherited = transition.mark_inherited(param_count)
        has_new_params = len(indices) < param_count
        extra = ExtraTerm(
            self.loss_summary.add_columns(indices, param_count) if has_new_params else self.loss_summary,
            self.statistics,
            memory,
            None if self.covariance is None else self.covariance.to_term_covariance(transition, param_count),
            None
            if self.robust_covariance is None
            else self.robust_covariance.to_term_covariance(transition, param_count),
        )
        if self.is_pooled and memory == 1:
            return Problem(problem.estimator, problem.raw_sample, problem.spec, extra)
        natural_params = (1 - memory) * self.posterior_natural_params
        if self.prior.natural_params is not None:
            natural_params = natural_params + memory * self.prior.natural_params
        support = self.prior.with_natural_params(natural_params)
        if has_new_params:
            support = support.concatenate(problem.spec.support.select(~is_inherited))
            support = support.select(compute_insertion_order(indices, param_count))
        return replace(
            problem,
            extra=extra,
            inherited_prior=InheritedPrior(support, is_inherited, transition.fixes_supports),
        )

    def transfer_posterior(self, support: Support, indices: Array) -> tuple[Support, Array]:
        """Return `transfer_posterior` for the last posteriors, and the next sample's ``support``."""
        return transfer_posterior(self.prior, self.posterior_natural_params, support, indices)
