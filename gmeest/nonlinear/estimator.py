"""Nonlinear least squares with the parameters on supports: the loss is sum_i r_i' Sigma^-1 r_i / 2."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows
from gmeest.entropy.program import Solution
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.solvers.feasibility import find_restriction_conflict
from gmeest.entropy.support import Support
from gmeest.errors import GMEError, InfeasibleError
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.estimator import Capabilities, Estimator
from gmeest.inference.covariance import invert_with_priors
from gmeest.nonlinear.diagnosis import Failure
from gmeest.nonlinear.function import MeanFunction
from gmeest.nonlinear.loss import Linearization, ResidualLoss
from gmeest.nonlinear.noise import NoiseModel, NonlinearProblem, OutcomeMoments, ResidualSummary
from gmeest.nonlinear.search import Search, SearchResult, build_loss, describe_failure, run_descent
from gmeest.nonlinear.solver import Descent, Penalty
from gmeest.nonlinear.starts import SearchReport, draw_starts
from gmeest.supports.regularization import Regularization

_SYSTEM_CAPABILITIES = Capabilities(is_batched=False, has_leverage=False)
_PARTLY_EXACT_CAPABILITIES = replace(_SYSTEM_CAPABILITIES, has_exact_equations=True)
_EXACT_CAPABILITIES = replace(_PARTLY_EXACT_CAPABILITIES, cov_types=("asymptotic",))
_EQUATION_CAPABILITIES = Capabilities(
    cov_types=(*Capabilities().cov_types, "HC2", "HC3"),
    bootstrap_schemes=(*Capabilities().bootstrap_schemes, "residual", "wild"),
    is_batched=False,
)
# An unpenalized parameter is reported on a support of this many times its estimate or standard error, whose
# weight leaves it no effect on the covariance.
_FREE_WIDTH_FACTOR = 100.0
_FREE_PENALTY_WEIGHT = 1e-12
# Second derivatives are differences of the Jacobian over this many standard errors.
_CURVATURE_STEP = 1e-2


@dataclass(frozen=True, eq=False)
class NonlinearNuisance:
    """The covariance of the errors of a row of unit weight, (G, G), and where a refit starts."""

    covariance: Array
    start_params: Array


@dataclass(frozen=True, eq=False)
class NonlinearOptimum(Optimum[NonlinearProblem, NonlinearNuisance]):
    """An optimum with its last linearization, and the report of any search or else its failure."""

    descent: Descent
    report: SearchReport | None
    failure: Failure | None

    def compute_objective(self) -> Array:
        return self.descent.objective

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        assert self.failure is not None
        return self.failure.to_error(row_labels)


@dataclass(frozen=True, eq=False, kw_only=True)
class NonlinearEstimator(Estimator):
    """Searches from several starts. A refit under a fixed regularization starts from the estimates.

    Attributes
    ----------
    function : MeanFunction
    is_noisy : ndarray, (G,)
        False for an exact equation.
    param_fractions : ndarray, (G,)
        Each equation's fraction of the parameters, for its degrees of freedom.
    start : ndarray, (K,)
        NaN where the first start is the prior's mean.
    start_count, seed, iterate
        The model's ``n_starts``, ``rng`` and ``iterate``.
    """

    function: MeanFunction
    is_noisy: Array
    param_fractions: Array
    start: Array
    start_count: int
    seed: int
    iterate: bool

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        if not self.is_noisy.all():
            return _PARTLY_EXACT_CAPABILITIES if self.is_noisy.any() else _EXACT_CAPABILITIES
        return _EQUATION_CAPABILITIES if len(self.is_noisy) == 1 else _SYSTEM_CAPABILITIES

    def compute_statistics(self, problem: NonlinearProblem) -> OutcomeMoments:
        return OutcomeMoments.from_sample(problem.sample)

    def can_pool(self, problem: NonlinearProblem) -> bool:
        return bool(self.is_noisy.all())

    def build_noise_model(self, problem: NonlinearProblem) -> NoiseModel:
        """Return how the residuals of ``problem`` estimate its errors' covariance."""
        return NoiseModel.from_problem(problem, self.is_noisy, self.param_fractions)

    def optimize(
        self, problem: NonlinearProblem, method: str, regularization: Regularization | None
    ) -> Optimum:
        if regularization is not None:
            return self.solve(problem, regularization, method)
        spec = problem.spec
        regularization = Regularization(
            support=spec.support if problem.inherited_prior is None else problem.inherited_prior.support,
            penalty_weights=np.where(spec.is_automatic, _FREE_PENALTY_WEIGHT, 1.0)[None],
            is_informative=~spec.is_automatic,
            is_unpenalized=spec.is_automatic,
            restrictions=spec.restrictions,
            nuisance=None,
        )
        penalty = _build_penalty(problem, regularization, method)
        result = self._search(problem, penalty)
        return _build_optimum(
            problem, regularization, result.descent, result.covariance, result.report, result.failure
        )

    def _search(self, problem: NonlinearProblem, penalty: Penalty) -> SearchResult:
        """Search within the supports. If that fails, also vary the starts of the unpenalized parameters."""
        first = np.where(np.isnan(self.start), penalty.support.prior_mean[0], self.start)
        if problem.extra is not None:
            first = problem.extra.summary.params[0]
        search = Search(self.function, self.build_noise_model(problem), penalty, self.iterate)

        def run_search(count: int, varies_free: bool) -> SearchResult:
            starts = draw_starts(first, penalty, count, self.seed, varies_free)
            starts, is_feasible = penalty.project_starts(starts, self.function.typical_sizes)
            if not is_feasible.any():
                raise _explain_infeasible_restrictions(penalty)
            return search.run(starts[is_feasible])

        result = run_search(1 if penalty.is_free.all() else self.start_count, varies_free=False)
        has_finite_start = np.isfinite(result.descent.value).all()
        if result.failure is not None and has_finite_start and penalty.is_free.any() and self.start_count > 1:
            second_result = run_search(self.start_count, varies_free=True)
            return second_result if second_result.failure is None else result
        return result

    def solve(
        self,
        problem: NonlinearProblem,
        regularization: Regularization,
        method: str = "dual",
        start: Any = None,
    ) -> NonlinearOptimum:
        covariance = regularization.nuisance.covariance
        penalty = _build_penalty(problem, regularization, method)
        loss = build_loss(problem, self.function, covariance, self.is_noisy)
        starts = regularization.nuisance.start_params + np.zeros((problem.sample.batch_size, 1))
        starts, is_feasible = penalty.project_starts(starts, self.function.typical_sizes)
        descent = (
            run_descent(loss, penalty, starts, self.is_noisy, is_warm=True) if is_feasible.any() else None
        )
        failure = None
        if descent is None:
            descent = Descent.from_starts(loss, penalty, starts)
            failure = Failure(
                InfeasibleError, "The restrictions cannot hold within the supports", "Widen them."
            )
        elif len(starts) == 1 and not descent.converged[0]:
            failure = describe_failure(loss, penalty, descent, self.is_noisy)
        return _build_optimum(problem, regularization, descent, covariance, None, failure)

    def _build_loss(self, optimum: Optimum) -> ResidualLoss:
        return build_loss(
            optimum.problem, self.function, optimum.regularization.nuisance.covariance, self.is_noisy
        )

    def _linearize_noisy_equations(self, optimum: Optimum) -> Linearization:
        assert isinstance(optimum, NonlinearOptimum)
        if self.is_noisy.all():
            return optimum.descent
        return self._build_loss(optimum).expand(optimum.params, np.arange(len(optimum.params)))

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        assert isinstance(optimum, NonlinearOptimum)
        problem = optimum.problem
        descent = optimum.descent
        noise = self.build_noise_model(problem)
        nobs = problem.statistics.moments.row_count
        variances = optimum.regularization.nuisance.covariance.diagonal()
        dispersion = np.ones(len(descent.params))
        df_resid = np.zeros(len(nobs))
        if self.is_noisy.any():
            variances = variances[self.is_noisy]
            df_resid = np.maximum(nobs - noise.param_counts[self.is_noisy].mean(), 0.0)
        if self.is_noisy.sum() == 1:  # it is 1 unless the covariance was estimated on other rows
            covariance = noise.estimate_covariance(descent.residual_products, descent.params)
            dispersion = covariance[:, self.is_noisy, self.is_noisy][:, 0] / variances
        score_factor = None
        if problem.extra is not None or not self.is_noisy.all():
            sample_factor = self._linearize_noisy_equations(optimum).factor[:, -problem.param_count :]
            score_factor = np.sqrt(dispersion)[:, None, None] * sample_factor
        hessian_factor = _remove_rounding_error(descent.factor, self.function.rank_tolerance)
        return SandwichParts(
            hessian_factor=hessian_factor,
            hessian_inverse=optimum.regularization.invert_hessian(hessian_factor),
            nobs=nobs,
            df_resid=df_resid,
            dispersion=dispersion,
            score_factor=score_factor,
            omits_extra_scores=score_factor is not None,
            score_scale=np.full((1, 1), 1 / variances.mean()),
            noise_variance=variances.mean() * dispersion[:, None],
        )

    def compute_deletion_scores(self, optimum: Optimum) -> Scores:
        """The cross Jacobian is the part of the Hessian that Gauss-Newton omits, with its sign reversed."""
        assert isinstance(optimum, NonlinearOptimum)
        scores = self._compute_equation_scores(optimum, optimum.params)
        multipliers = scores.multipliers * np.tile(optimum.problem.sample.frequencies[0], len(self.is_noisy))
        axes = _compute_covariance_axes(optimum)
        changes = [
            multipliers @ (self._compute_equation_scores(optimum, optimum.params + step).exog - scores.exog)
            for step in _CURVATURE_STEP * axes.T
        ]
        jacobian = np.linalg.solve(_CURVATURE_STEP * axes.T, np.nan_to_num(changes, posinf=0, neginf=0))
        return replace(scores, cross_jacobian=jacobian[None].mT)

    def _compute_equation_scores(self, optimum: Optimum, params: Array) -> Scores:
        """Return the scores of the whitened equations, with a block of rows for each."""
        loss = self._build_loss(optimum)
        residuals, jacobian = loss.linearize_rows(params)
        weights = np.tile(optimum.problem.sample.unit_weights[0], len(self.is_noisy))
        return Scores(
            np.concatenate((loss.whitening @ jacobian[0]).transpose(1, 0, 2)),
            weights * (loss.whitening @ residuals[0].T).ravel(),
            weights,
        )

    def compute_scores(self, optimum: Optimum) -> Scores:
        scores = self._compute_equation_scores(optimum, optimum.params)
        if len(self.is_noisy) == 1:
            return scores
        row_count = len(optimum.problem.sample)
        terms = (scores.exog * scores.multipliers[:, None]).reshape(len(self.is_noisy), row_count, -1)
        return Scores(terms.sum(axis=0), np.ones(row_count))

    def decompose_outcome(self, problem: NonlinearProblem, params: Array) -> tuple[Array, Array]:
        sample = problem.sample
        return self.function.compute_means(params[None], sample.exog[0])[0, :, 0], sample.unit_weights[
            0
        ] ** -0.5

    def summarize_loss(self, optimum: Optimum) -> ResidualSummary:
        noise = self.build_noise_model(optimum.problem)
        linearization = self._linearize_noisy_equations(optimum)
        return ResidualSummary(
            linearization.to_quadratic_loss().compress_rows(),
            optimum.regularization.nuisance.covariance,
            optimum.params,
            linearization.residual_products + noise.get_previous_products(optimum.params),
            noise.df,
        )

    def compute_index_factor(self, optimum: Optimum) -> Array:
        """Measure the curvature of the whitened means along the axes z of the estimates' covariance.

        If c_jk is the norm of a second derivative and c the largest sum_k c_jk, linearizing errs by at most
        c |z|^2 / 2 standard errors. With the factor c sqrt(N), that is `ExpansionPoints.compute_error_bound`.
        """
        assert isinstance(optimum, NonlinearOptimum)
        param_count = optimum.problem.param_count
        axes = _compute_covariance_axes(optimum)
        loss = self._build_loss(optimum)
        sample = loss.sample
        row_scale = np.sqrt(sample.total_weights[0])[:, None, None]
        jacobian = loss.linearize_rows(optimum.params)[1][0]
        curvatures = np.empty((param_count, param_count))
        for index, axis in enumerate(axes.T):
            change = np.nan_to_num(
                loss.linearize_rows(optimum.params + _CURVATURE_STEP * axis)[1][0] - jacobian,
                posinf=0,
                neginf=0,
            )
            whitened = (row_scale * (loss.whitening @ change)).reshape(-1, param_count) @ axes
            curvatures[index] = np.linalg.norm(whitened, axis=0) / _CURVATURE_STEP
        scale = np.sqrt(sample.nobs[0]) * curvatures.sum(axis=1).max()
        return compress_rows(scale * np.linalg.inv(axes)[None])


def _compute_covariance_axes(optimum: NonlinearOptimum) -> Array:
    """Return, as columns, steps of one standard error that together span all the parameters."""
    regularization = optimum.regularization
    precision = regularization.penalty_weights[0] / regularization.support.variance[0]
    return invert_with_priors(optimum.descent.factor[0], precision, np.empty((0, len(precision)))).factor


def _find_free_params(problem: NonlinearProblem, regularization: Regularization) -> Array:
    """Return a mask of the unpenalized parameters. A drifting chain holds them in place by large weights."""
    return problem.spec.is_automatic & (regularization.penalty_weights < 1).all(axis=0)


def _build_penalty(problem: NonlinearProblem, regularization: Regularization, method: str) -> Penalty:
    spec = problem.spec
    return Penalty(
        regularization.support,
        regularization.penalty_weights,
        regularization.restrictions,
        _find_free_params(problem, regularization),
        get_solver(method, spec.convex),
        regularization.restrictions is not None or bool(spec.convex),
    )


def _explain_infeasible_restrictions(penalty: Penalty) -> GMEError:
    zeros = np.zeros((1, len(penalty.is_free)))
    program = penalty.build_program(None, zeros, zeros + 1, np.zeros(1, dtype=int))
    return find_restriction_conflict(program) or InfeasibleError(
        "The constraints cannot hold within the supports."
    )


def _remove_rounding_error(factor: Array, tolerance: float) -> Array:
    """Return ``factor`` with the singular values below ``tolerance``, on unit columns, set to zero."""
    norms = np.linalg.norm(factor, axis=1, keepdims=True)
    left, singular_values, right = np.linalg.svd(factor / np.maximum(norms, 1e-300), full_matrices=False)
    if (singular_values > tolerance).all():
        return factor
    return (left * (singular_values * (singular_values > tolerance))[:, None]) @ right * norms


def _build_optimum(
    problem: NonlinearProblem,
    regularization: Regularization,
    descent: Descent,
    covariance: Array,
    report: SearchReport | None,
    failure: Failure | None,
) -> NonlinearOptimum:
    """Return the optimum, with each unpenalized parameter on a wide support about its estimate."""
    support = regularization.support
    is_free = _find_free_params(problem, regularization)
    converged = descent.converged & (failure is None)
    if is_free.any() and len(converged) == 1 and converged[0]:
        previous_width = np.abs(support.offsets).max(axis=2)
        if problem.is_pooled:
            factor = descent.factor[0]
            precision = np.where(is_free, 1e-200, regularization.penalty_weights[0] / support.variance[0])
            precision += 1e-24 * np.vecdot(factor.T, factor.T)
            variances = invert_with_priors(factor, precision, regularization.equalities).compute_variances()
            min_width = _FREE_WIDTH_FACTOR * np.sqrt(variances + 1e-200)
        else:  # this sample alone may not identify them
            min_width = previous_width
        half_width = np.maximum(_FREE_WIDTH_FACTOR * np.abs(descent.params), min_width)
        unit_points = support.offsets / previous_width[:, :, None]
        points = descent.params[:, :, None] + half_width[:, :, None] * unit_points
        support = Support(
            np.where(is_free[:, None], points, support.points),
            support.weights,
            None if support.natural_params is None else support.natural_params * ~is_free,
        )
    regularization = replace(
        regularization, support=support, nuisance=NonlinearNuisance(covariance, descent.params)
    )
    program = regularization.build_program(descent.to_quadratic_loss())
    no_errors = np.zeros((len(converged), 1))
    solution = Solution(
        params=descent.params,
        natural_params=descent.natural_params * ~is_free,
        variance=np.where(is_free, support.standard_deviation**2, descent.variance),
        error_natural_params=no_errors,
        error_variance=no_errors + 1,
        restriction_multipliers=descent.restriction_multipliers,
        converged=converged,
        iterations=int(descent.iterations.max()),
    )
    return NonlinearOptimum(problem, regularization, program, solution, descent, report, failure)
