"""Heckman's likelihood on supports. The coefficients are beta, atanh rho, ln sigma and g.

The supports of beta and g have the prior variances of the control function's. The loss is not convex, so the
estimate is the minimum that descent reaches from the control function, or in a chain from the last estimate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import (
    compute_gram_factor,
    factorize_least_squares,
    matvec,
    solve_with_factor,
)
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.entropy.solvers.smooth import Expansion
from gmeest.estimation.estimate import BOUND_MARGIN, Estimate, Optimum, SandwichParts, Scores
from gmeest.estimation.likelihood import (
    IndexStatistics,
    LikelihoodEstimator,
    LikelihoodNuisance,
    LikelihoodOptimum,
    build_homogeneous_loss,
    get_row_weights,
)
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.estimation.problem import ExtraTerm, Problem
from gmeest.estimation.summaries import add_loss_columns, merge_moments
from gmeest.estimation.taylor import TaylorSummary
from gmeest.selection.control import OUTCOME_PRIOR_WIDTH_FACTOR
from gmeest.selection.equations import (
    RowSubset,
    SelectionSample,
    join_diagonally,
    restrict_convex_constraints,
    split_equations,
    validate_first_sample,
)
from gmeest.selection.heckman import (
    HeckmanLoss,
    HeckmanParams,
    IndexLosses,
    evaluate_rows,
)
from gmeest.selection.heckman_summary import HeckmanSummary, decompose_third_derivatives
from gmeest.selection.probit import ProbitEstimator
from gmeest.selection.profile import compute_profile_excess
from gmeest.supports.least_squares import fit_least_squares_pilot
from gmeest.supports.pilot import Pilot
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit
from gmeest.supports.standardization import Standardization, compute_orthonormal_basis

# A uniform prior on rho has this curvature at rho = 0.
_ATANH_RHO_SD = 0.5**0.5
_MAX_START_RHO = 0.9
_MAX_RESTARTS = 5
_SLOW_ITERATION_COUNT = 100


@dataclass(frozen=True, eq=False, kw_only=True)
class HeckmanStatistics(IndexStatistics):
    """The probit's statistics, the weighted moments of the selected rows, and the sum of squared weights."""

    outcome_moments: CrossProducts
    squared_weight: Array

    @property
    def row_index_count(self) -> int:
        """A selected row has a standardized error and a selection index."""
        return 2

    def merge(self, other: Self, weight: float) -> Self:
        return replace(
            super().merge(other, weight),
            outcome_moments=merge_moments(self.outcome_moments, other.outcome_moments),
            squared_weight=self.squared_weight + other.squared_weight,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class HeckmanNuisance(LikelihoodNuisance):
    """Adds the arguments of `HeckmanLoss`, and the rank of the outcome's design.

    ``df_fraction`` is the fraction of the selected rows' degrees of freedom that is left for sigma.
    """

    reference_sigma: Array
    outcome_rank: Array
    df_fraction: Array
    pseudo_row_weight: float


@dataclass(frozen=True, eq=False)
class HeckmanEstimator(LikelihoodEstimator):
    """The automatic support of atanh rho counts as informative, and that of ln sigma as unpenalized.

    With the latter, sigma is corrected for the degrees of freedom as in least squares.
    """

    capabilities: ClassVar = replace(LikelihoodEstimator.capabilities, uses_t=True)

    def build_loss(
        self, sample: SelectionSample, weights: Array, regularization: Regularization
    ) -> HeckmanLoss:
        return HeckmanLoss.from_sample(sample, weights, regularization.nuisance.reference_sigma)

    def get_extra_loss(self, problem: Problem, regularization: Regularization) -> None:
        """The extra term is part of `build_sample_loss`, where it offsets any negative curvature."""

    def build_sample_loss(self, problem: Problem, regularization: Regularization) -> HeckmanLoss:
        return _build_full_loss(problem, regularization.mean_weight, regularization.nuisance)

    def compute_statistics(self, problem: Problem) -> HeckmanStatistics:
        sample = problem.sample
        selected = RowSubset.from_mask(sample.selected == 1).build_outcome_sample(sample)
        return HeckmanStatistics(
            moments=CrossProducts.from_rows(
                sample.selection_exog, np.zeros((1, len(sample))), sample.frequencies
            ),
            total_weight=sample.total_weights.sum(axis=1),
            outcome_moments=CrossProducts.from_rows(
                selected.exog, selected.endog, selected.total_weights, selected.nobs
            ),
            squared_weight=np.vecdot(sample.total_weights, sample.unit_weights),
        )

    def bind_convex_constraints(self, problem: Problem) -> Sequence[Callable[[Any], Any]]:
        return restrict_convex_constraints(problem).spec.convex

    def regularize(self, problem: Problem) -> tuple[Regularization, PilotFit]:
        return super().regularize(restrict_convex_constraints(problem))

    def fit_pilot(self, problem: Problem) -> PilotFit:
        validate_first_sample(problem)
        spec = problem.spec
        summary: HeckmanSummary | None = problem.extra_summary
        moments = problem.statistics.outcome_moments
        outcome_count = problem.sample.exog.shape[2]
        roles = None if spec.column_roles is None else spec.column_roles[:outcome_count]
        outcome, noise_variance = fit_least_squares_pilot(moments, roles, spec.empirical_bayes)
        if not spec.empirical_bayes:
            outcome = replace(outcome, prior_sd=OUTCOME_PRIOR_WIDTH_FACTOR * outcome.prior_sd)
        sigma = np.sqrt(noise_variance * moments.row_count / moments.total_weight)
        selection = _fit_probit_pilot(problem)
        assert selection.ridge is not None
        if summary is None:
            params = _fit_control_function(problem.sample, outcome, selection.ridge.params, sigma)
        else:
            params = summary.params + np.zeros((len(sigma), 1))

        basis = compute_orthonormal_basis(moments.quadratic_loss.factor, np.ones(outcome_count, bool))[0]
        rank = basis.any(axis=1).sum(axis=1)
        corrects_sigma = float(spec.is_automatic[outcome_count + 1])
        selection_indices = np.arange(outcome_count + 2, problem.param_count)
        nuisance = HeckmanNuisance(
            stabilizer=add_loss_columns(
                selection.nuisance.stabilizer, selection_indices, problem.param_count
            ),
            start_params=params,
            reference_sigma=sigma,
            outcome_rank=rank,
            df_fraction=np.maximum(1 - corrects_sigma * rank / moments.row_count, 0.0),
            pseudo_row_weight=corrects_sigma,
        )
        is_outcome = np.arange(problem.param_count) < outcome_count
        pilot = replace(
            selection,
            spec=spec,
            inherited_prior=problem.inherited_prior,
            ridge=None,
            refit=None,
            intercept_margin=selection.intercept_margin * np.where(is_outcome, sigma[:, None], 1.0),
            is_informative=np.arange(problem.param_count) == outcome_count,
            nuisance=nuisance,
            start=_build_full_loss(problem, selection.mean_weight, nuisance)(params),
        )
        if not spec.is_automatic.any():
            return pilot
        pilot = replace(pilot, ridge=_join_pilots(outcome, selection.ridge, params, sigma))
        return replace(pilot, refit=partial(self._refit_pilot, problem, pilot))

    def solve(
        self,
        problem: Problem,
        regularization: Regularization,
        method: str = "dual",
        start: Expansion | None = None,
    ) -> LikelihoodOptimum:
        constrained = restrict_convex_constraints(problem)
        optimum = super().solve(constrained, regularization, method, start)
        # Where the loss is concave and only a prior makes the objective convex, convergence is linear.
        for _ in range(_MAX_RESTARTS):
            if optimum.solution.converged.all() or optimum.solution.iterations < _SLOW_ITERATION_COUNT:
                break
            optimum = super().solve(constrained, regularization, method, optimum.expansion)
        return replace(optimum, problem=problem)

    def has_information_equality(self, problem: Problem) -> bool:
        """The Hessian covers the extra term's rows too, so all rows must have had one weight."""
        statistics = problem.statistics
        excess = statistics.squared_weight * statistics.nobs / statistics.total_weight**2 - 1
        return problem.is_pooled and bool((excess < 1e-10).all())

    def compute_score_factor(self, optimum: LikelihoodOptimum) -> Array:
        """Return the probit's information above the scores of the outcome given selection.

        Those two parts are uncorrelated. The Hessian of a small sample may be indefinite, and is no use here.
        """
        sample = optimum.problem.sample
        weights = sample.frequencies * get_row_weights(optimum) ** 2
        selection_params = optimum.params[:, sample.exog.shape[2] + 2 :]
        probit_loss = ProbitEstimator().build_loss(
            sample.to_selection_sample(), weights, optimum.regularization
        )
        probit_factor = probit_loss(selection_params).quadratic_loss.factor
        scores = evaluate_rows(sample, optimum.params)[1]
        mills = compute_mills_ratio(matvec(sample.selection_exog, selection_params))[0]
        scores[:, :, -selection_params.shape[1] :] -= mills[:, :, None] * sample.selection_exog
        correction = _count_selected_rows(optimum) / _count_residual_df(optimum)
        factor = compute_gram_factor(scores, weights * sample.selected * correction[:, None])
        return stack_rows(factor, join_diagonally(factor[:, :0, : -selection_params.shape[1]], probit_factor))

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        sandwich = super().compute_sandwich(optimum)
        outcome_count = optimum.problem.sample.exog.shape[2]
        variance = np.ones(optimum.params.shape)
        variance[:, :outcome_count] = np.exp(2 * optimum.params[:, outcome_count + 1, None])
        spec = optimum.problem.spec
        is_automatic = spec.is_automatic if spec.is_reused is None else spec.is_automatic | spec.is_reused
        if is_automatic[outcome_count]:
            assert isinstance(optimum, LikelihoodOptimum)
            loss = self.build_sample_loss(optimum.problem, optimum.regularization)
            sandwich = replace(sandwich, excess_factor=compute_profile_excess(optimum, loss, outcome_count))
        return replace(
            sandwich,
            bound_margin=np.where(is_automatic, 0.0, BOUND_MARGIN),
            df_resid=_count_residual_df(optimum),
            score_scale=sandwich.score_scale / variance,
            noise_variance=variance,
        )

    def compute_correction(self, estimate: Estimate, is_robust: bool) -> Array:
        problem = estimate.problem
        selection_count = problem.sample.selection_exog.shape[2]
        nobs = estimate.sandwich.nobs[0]
        factors = (
            _count_selected_rows(estimate.optimum)[0] / estimate.sandwich.df_resid[0],
            nobs / max(nobs - selection_count, 1.0),
        )
        return np.repeat(factors, [problem.param_count - selection_count, selection_count])

    def compute_scores(self, optimum: Optimum) -> Scores:
        return Scores(
            evaluate_rows(optimum.problem.sample, optimum.params)[1][0], get_row_weights(optimum)[0]
        )

    def summarize_loss(self, optimum: Optimum) -> HeckmanSummary:
        assert isinstance(optimum, LikelihoodOptimum)
        problem = optimum.problem
        sample = problem.sample
        regularization = optimum.regularization
        loss = replace(
            self.build_sample_loss(problem, regularization), df_correction=0.0, pseudo_row_weight=0.0
        )
        probit_loss = ProbitEstimator().build_loss(
            sample.to_selection_sample(), sample.total_weights, regularization
        )
        probit_quadratic = probit_loss(optimum.params[:, sample.exog.shape[2] + 2 :]).quadratic_loss
        if problem.extra is not None:
            probit_quadratic += problem.extra.summary.probit.loss.scale_by(problem.extra.weight)
        return HeckmanSummary(
            loss(optimum.params).quadratic_loss.scale_by(regularization.mean_weight).compress_rows(),
            self._summarize_cubic(optimum),
            probit=TaylorSummary(probit_quadratic.compress_rows()),
            params=optimum.params,
            selected_weight=_sum_selected_weights(problem),
        )

    def compute_third_derivatives(self, sample: SelectionSample, params: Array) -> tuple[Array, Array]:
        return decompose_third_derivatives(sample, params)

    def get_summary_order(self, problem: Problem) -> int:
        return 2 if problem.extra is None or problem.extra.summary.cubic is None else 3

    def compute_index_factor(self, optimum: Optimum) -> Array:
        """Return the derivatives of the standardized errors and of the indices inside Phi."""
        sample = optimum.problem.sample
        loss = self.build_loss(sample, sample.frequencies, optimum.regularization)
        selected, unselected = (
            QuadraticLoss.from_matrix(
                compute_gram_factor(rows.columns, rows.weights)[:, :, np.append(rows.column_indices, 0)]
            )
            for rows in (loss.selected, loss.unselected)
        )
        normal = build_homogeneous_loss(loss.outcome_moments.quadratic_loss.matrix)
        point = HeckmanParams.from_params(optimum.params, sample.exog.shape[2])
        return IndexLosses(normal, selected, unselected, np.zeros(1)).linearize(point).factor


def _count_selected_rows(optimum: Optimum) -> Array:
    return optimum.problem.statistics.outcome_moments.row_count


def _count_residual_df(optimum: Optimum) -> Array:
    """Return the selected rows less the rank of the outcome's design, and at least one."""
    return np.maximum(_count_selected_rows(optimum) - optimum.regularization.nuisance.outcome_rank, 1.0)


def _sum_selected_weights(problem: Problem) -> Array:
    """Return the weight of the selected rows in the sample and in the extra term."""
    total = np.vecdot(problem.sample.total_weights, problem.sample.selected)
    return (
        total
        if problem.extra is None
        else total + problem.extra.weight * problem.extra.summary.selected_weight
    )


def _build_full_loss(problem: Problem, mean_weight: Array, nuisance: HeckmanNuisance) -> HeckmanLoss:
    """Return the loss of the sample and of the extra term, with the correction of sigma."""
    sample = problem.sample
    loss = HeckmanLoss.from_sample(
        sample, sample.total_weights / mean_weight[:, None], nuisance.reference_sigma
    )
    selected_weight = _sum_selected_weights(problem) / mean_weight
    return replace(
        loss,
        extra=problem.get_extra_loss(1 / mean_weight),
        df_correction=(1 - nuisance.df_fraction) * selected_weight,
        pseudo_row_weight=nuisance.pseudo_row_weight,
    )


def _fit_probit_pilot(problem: Problem) -> PilotFit:
    """Return the pilot of the selection equation alone, with a ridge estimate even on given supports."""
    probit = ProbitEstimator()
    extra = problem.extra and ExtraTerm(problem.extra.summary.probit, problem.extra.statistics)
    probit_problem = split_equations(problem)[1].build_problem(
        problem, probit, problem.sample.to_selection_sample(), extra
    )
    pilot = probit.fit_pilot(probit_problem)
    if pilot.ridge is None:
        return probit.fit_ridge(probit_problem, pilot, probit.build_index_design(probit_problem))
    return pilot


def _fit_control_function(
    sample: SelectionSample, outcome: Pilot, selection_params: Array, noise_sd: Array
) -> Array:
    """Return the coefficients from Heckman's second step, under normal priors about the pilot ``outcome``."""
    rows = RowSubset.from_mask(sample.selected == 1)
    selected = rows.build_outcome_sample(sample)
    weights = selected.total_weights * (selected.nobs / selected.total_weights.sum(axis=1))[:, None]
    mills, excess = compute_mills_ratio(matvec(rows.gather(sample.selection_exog), selection_params))
    mean_delta = np.vecdot(weights, mills * excess) / selected.nobs
    slope_ridge = np.where(
        outcome.columns.is_unpenalized, 1e-6 * outcome.columns.scale, noise_sd[:, None] / outcome.prior_sd
    )
    factor, rotated, _ = factorize_least_squares(
        stack_rows(selected.exog.mT, mills[:, None]).mT,
        weights,
        selected.endog - matvec(selected.exog, outcome.params),
        ridge=stack_rows(slope_ridge**2, (1 - mean_delta[:, None]) / _ATANH_RHO_SD**2),
        targets=np.zeros((len(mills), outcome.params.shape[1] + 1)),
    )
    step = solve_with_factor(factor, rotated[:, None], solve_transpose=False)[:, 0]
    theta = step[:, -1]
    sigma = np.sqrt(noise_sd**2 + theta**2 * mean_delta)
    rho = np.clip(theta / sigma, -_MAX_START_RHO, _MAX_START_RHO)
    return np.column_stack([outcome.params + step[:, :-1], np.arctanh(rho), np.log(sigma), selection_params])


def _join_pilots(outcome: Pilot, selection: Pilot, params: Array, sigma: Array) -> Pilot:
    """Return the pilot of all coefficients at ``params``. The prior of ln sigma is centered on ``sigma``."""
    ones = np.ones((len(params), 2))
    error_columns = Standardization(ones, 0 * ones, np.array([False, True]), ())
    prior_center = np.zeros(params.shape)
    prior_center[:, outcome.params.shape[1] + 1] = np.log(sigma)
    inflation = [part.null_space_inflation * np.ones(part.params.shape) for part in (outcome, selection)]
    return Pilot(
        params,
        np.hstack([outcome.prior_sd, ones * [_ATANH_RHO_SD, 1.0], selection.prior_sd]),
        Standardization.concatenate([outcome.columns, error_columns, selection.columns]),
        prior_center,
        np.hstack([inflation[0], ones, inflation[1]]),
    )
