"""The likelihood form: any smooth convex loss of linear indices, in units of log likelihood.

Supports follow the linear model's rule, at a pilot under standard normal priors, and with the threshold
2 + 2 ln n in place of 2.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.information import compute_divergence
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import Program, QuadraticLoss
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.entropy.solvers.feasibility import find_restriction_conflict
from gmeest.entropy.solvers.smooth import Expansion, Loss, minimize_composite, minimize_ridge
from gmeest.errors import ConvergenceError, GMEError
from gmeest.estimation.estimate import Optimum, SandwichParts
from gmeest.estimation.estimator import Capabilities, Estimator
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.estimation.summaries import merge_moments
from gmeest.estimation.taylor import MAX_CUBIC_PARAMS, CubicTerm, TaylorSummary
from gmeest.supports.index import FREE_VARIANCE, IndexDesign
from gmeest.supports.pilot import Directions
from gmeest.supports.placement import remove_support_bounds
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit, get_adjustable_mask, place_regularization, refit_ridge

_SampleT = TypeVar("_SampleT", bound=Sample)

# A fit to every 17th row saves half the passes over all of them.
_THINNING_STRIDE = 17
_MAX_PILOT_FITS = 20
_MAX_CUBIC_ROWS = 20_000
# Two directions count as equally weak if their standard errors are within this factor.
_SIMILAR_STRENGTH = 3.0


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexStatistics:
    """What scales the coefficients of linear indices.

    Attributes
    ----------
    moments : CrossProducts
        Of the regressors and a last column that the estimator chooses, weighted by frequencies alone.
    total_weight : ndarray, (batch_size,)
        The sum of frequencies times weights.
    index_count : int
        The number of indices on those regressors.
    """

    moments: CrossProducts
    total_weight: Array
    index_count: int = 1

    def merge(self, other: Self, weight: float) -> Self:
        """Return the statistics of both sets of rows."""
        moments = merge_moments(self.moments, other.moments)
        return replace(self, moments=moments, total_weight=self.total_weight + other.total_weight)

    @property
    def nobs(self) -> Array:
        """The sum of the frequencies."""
        return self.moments.row_count

    @property
    def row_index_count(self) -> int:
        """The number of indices that a row's loss depends on."""
        return self.index_count


@dataclass(frozen=True, eq=False, kw_only=True)
class LikelihoodNuisance:
    """The constants of a likelihood's objective.

    Attributes
    ----------
    stabilizer : QuadraticLoss
        The weak normal priors that keep unpenalized coefficients finite.
    start_params : ndarray, (batch_size, param_count)
        Where Newton's method starts.
    level_factor : ndarray, optional
        `IndexDesign.level_factor`.
    """

    stabilizer: QuadraticLoss
    start_params: Array
    level_factor: Array | None = None


LikelihoodProblem: TypeAlias = Problem[Any, IndexStatistics, Any]


@dataclass(frozen=True, eq=False)
class LikelihoodOptimum(Optimum[LikelihoodProblem, Any]):
    """An optimum with the sample's loss to second order. Its program holds the other terms."""

    expansion: Expansion

    def compute_objective(self) -> Array:
        program = self.program
        value = np.vecdot(
            program.coefficient_weight, compute_divergence(program.coefficients, self.solution.natural_params)
        )
        value = value + self.expansion.approximate_value(self.params)
        return (
            value
            if program.quadratic_loss is None
            else value + program.quadratic_loss.compute_value(self.params)
        )

    def diagnose_failure(self, row_labels: Any) -> GMEError:
        return find_restriction_conflict(self.program) or ConvergenceError(
            "The solver did not converge. Leave the supports automatic, and centre any regressor whose mean "
            "is far larger than its standard deviation."
        )


@dataclass(frozen=True, eq=False)
class LikelihoodEstimator(Estimator):
    """A family supplies `build_loss` and `compute_scores`."""

    capabilities: ClassVar = Capabilities(uses_t=False, has_variance_floor=True)
    # The least prior variance of a standardized slope.
    min_prior_variance: ClassVar[float] = 1.0
    # The variance of the latent error, which defines R-squared; None if the likelihood estimates it.
    latent_variance: ClassVar[float | None] = np.pi**2 / 3
    # The prior variance of the index in one level of a category, about the mean over the levels.
    level_variance: ClassVar[float] = np.inf

    @abstractmethod
    def build_loss(self, sample: Any, weights: Array, regularization: Regularization) -> Loss:
        """Return the loss of the rows under ``weights``, as a function of a batch of coefficients."""

    def compute_third_derivatives(self, sample: Any, params: Array) -> tuple[Array, Array] | None:
        """Return rows z and factors t such that the loss's third derivative along d is sum t (z'd)^3."""
        return None

    def compute_statistics(self, problem: LikelihoodProblem) -> IndexStatistics:
        sample = problem.sample
        return IndexStatistics(
            moments=CrossProducts.from_rows(sample.exog, np.zeros((1, len(sample))), sample.frequencies),
            total_weight=sample.total_weights.sum(axis=1),
            index_count=problem.param_count // sample.exog.shape[2],
        )

    def get_index_mixing(self, index_count: int) -> Array:
        """Return `IndexDesign.mixing`."""
        return np.eye(index_count)

    def compute_index_unit(self, problem: LikelihoodProblem) -> Array:
        """Return the unit of the index in which the priors are stated, of shape (batch_size or 1,)."""
        return np.ones(1)

    def compute_index_origin(self, problem: LikelihoodProblem) -> Array | None:
        """Return the index at which the fit starts and its stabilizer is centered, if that is not zero."""
        return None

    def has_information_equality(self, problem: LikelihoodProblem) -> bool:
        """Return whether the Hessian is the covariance of the scores, in place of `compute_score_factor`."""
        return problem.extra is None and problem.sample.weights is None

    def build_index_design(self, problem: LikelihoodProblem) -> IndexDesign:
        """Return the scales of the coefficients."""
        sample = problem.sample
        statistics = problem.statistics
        design = IndexDesign.from_moments(statistics.moments, problem.spec)
        if self.level_variance < np.inf:
            summary = problem.extra_summary
            design = design.add_levels(
                sample.exog,
                sample.frequencies,
                problem.sample_statistics.moments,
                None if summary is None else summary.level_factor,
            )
        design = design.rescale_index(self.compute_index_unit(problem))
        return design.repeat_indices(self.get_index_mixing(statistics.index_count))

    def build_normal_priors(self, regularization: Regularization) -> QuadraticLoss:
        """Return the priors besides those on the supports."""
        return regularization.nuisance.stabilizer

    def build_sample_loss(self, problem: LikelihoodProblem, regularization: Regularization) -> Loss:
        """Return the part of the objective that is not in `build_program`."""
        weights = problem.sample.total_weights / regularization.mean_weight[:, None]
        return self.build_loss(problem.sample, weights, regularization)

    def get_extra_loss(
        self, problem: LikelihoodProblem, regularization: Regularization
    ) -> QuadraticLoss | None:
        """Return the extra term in the units of the objective."""
        return problem.get_extra_loss(1 / regularization.mean_weight)

    def build_program(self, problem: LikelihoodProblem, regularization: Regularization) -> Program:
        """Return the program of the priors and the extra term."""
        extra_loss = self.get_extra_loss(problem, regularization)
        return regularization.build_program(self.build_normal_priors(regularization) + extra_loss)

    def fit_pilot(self, problem: LikelihoodProblem) -> PilotFit:
        if problem.spec.empirical_bayes:
            raise GMEError("support='empirical_bayes' is for linear models. Leave the supports automatic.")
        design = self.build_index_design(problem)
        stabilizer = design.build_stabilizer(problem.spec.is_automatic, self.level_variance)
        origin = self.compute_index_origin(problem)
        start_params = np.zeros(design.columns.scale.shape)
        unit = self.compute_index_unit(problem)
        if origin is not None:
            start_params = design.fit_constant_index(origin / unit)
        pilot = PilotFit(
            spec=problem.spec,
            inherited_prior=problem.inherited_prior,
            intercept_margin=FREE_VARIANCE**0.5 * unit,
            max_widening_weight=np.inf,
            mean_weight=problem.statistics.total_weight / problem.statistics.nobs,
            nuisance=LikelihoodNuisance(
                stabilizer=QuadraticLoss(stabilizer, matvec(stabilizer, start_params)),
                start_params=start_params,
                level_factor=design.level_factor,
            ),
        )
        pilot = self.fit_ridge(problem, pilot, design)
        if not problem.spec.is_automatic.any():
            return replace(pilot, ridge=None)
        return replace(pilot, refit=partial(self._refit_pilot, problem, pilot))

    def fit_ridge(self, problem: LikelihoodProblem, pilot: PilotFit, design: IndexDesign) -> PilotFit:
        """Return ``pilot`` with the ridge estimate on all the rows, whatever supports were given."""
        regularization = place_regularization(pilot)
        columns = design.columns
        other_terms = pilot.nuisance.stabilizer
        if problem.extra is not None:
            other_terms += problem.extra.summary.loss.scale_by(1 / pilot.mean_weight)
        slopes = design.mix_factor(columns.scale[:, None] * np.eye(problem.param_count))[
            :, ~columns.is_unpenalized
        ]
        priors = other_terms + build_homogeneous_loss(slopes)
        params = pilot.nuisance.start_params
        # A repeated pilot starts from the last fit to all the rows, which is nearer than a subsample's.
        thinned = thin_sample(problem.sample, problem.param_count) if pilot.start is None else None
        if thinned is not None:
            loss = self.build_loss(
                thinned, thinned.total_weights / pilot.mean_weight[:, None], regularization
            )
            params = minimize_ridge(loss, priors, columns.scale, loss(params))[0]
        loss = self.build_sample_loss(problem, regularization)
        expansion = loss(params)
        fitted_variance = np.ones(len(params))
        # A wide design overfits under standard normal priors, so refit until tau^2 stops falling.
        for _ in range(_MAX_PILOT_FITS):
            priors = other_terms + build_homogeneous_loss(slopes).scale_by(1 / fitted_variance)
            expansion = minimize_ridge(loss, priors, columns.scale, expansion)[1]
            quadratic = expansion.quadratic_loss + other_terms
            directions = Directions.from_loss(
                QuadraticLoss(design.mix_factor(quadratic.factor, inverse=True), quadratic.target),
                columns.scale,
                columns.is_unpenalized,
                row_count=problem.statistics.nobs,
                equation_count=len(design.mixing),
            )
            prior_variance = self.compute_prior_variance(directions)
            has_fallen = prior_variance < fitted_variance / 1.5
            if not has_fallen.any():
                break
            fitted_variance = np.where(has_fallen, prior_variance, fitted_variance)
        estimate = directions.fit_ridge(
            1 / prior_variance, prior_variance, columns, np.ones(len(params)), self.min_prior_variance
        )
        prior_sd = np.where(
            columns.is_unpenalized, np.maximum(estimate.prior_sd, 1 / columns.scale), estimate.prior_sd
        )
        params = design.mix_factor(estimate.params[:, None], inverse=True)[:, 0]
        return replace(pilot, ridge=replace(estimate, params=params, prior_sd=prior_sd), start=expansion)

    def compute_prior_variance(self, directions: Directions) -> Array:
        """Return tau^2. A direction's threshold allows for chance among the n that are as weak, or weaker.

        Counting all the slopes would let thirty clean controls hide a real effect in one collinear direction.
        """
        values = directions.singular_values
        is_similar = (values[:, None] <= _SIMILAR_STRENGTH * values[:, :, None]) & (values[:, None] > 0)
        thresholds = 2 + 2 * np.log(np.maximum(is_similar.sum(axis=2), 1))
        return directions.select_prior_variance(
            np.ones(1), self.min_prior_variance, thresholds, latent_variance=self.latent_variance
        )

    def _refit_pilot(
        self, problem: LikelihoodProblem, pilot: PilotFit, regularization: Regularization
    ) -> PilotFit:
        """Return the pilot at the estimate under normal priors in place of the adjustable supports."""
        assert pilot.ridge is not None
        is_adjustable = get_adjustable_mask(pilot.spec, pilot.inherited_prior)
        loss = self.build_sample_loss(problem, regularization)
        program = self.build_program(problem, regularization)
        assert program.quadratic_loss is not None
        support = regularization.support
        if is_adjustable.all() and regularization.restrictions is None:
            precision_factor = np.sqrt(regularization.penalty_weights / support.variance)
            priors = QuadraticLoss(
                precision_factor[:, None] * np.eye(problem.param_count), precision_factor * support.prior_mean
            )
            params, expansion = minimize_ridge(
                loss, program.quadratic_loss + priors, pilot.ridge.columns.scale, pilot.start
            )
        else:
            support, weights = remove_support_bounds(support, regularization.penalty_weights, is_adjustable)
            relaxed = replace(program, coefficients=support, coefficient_weight=weights)
            solution, expansion = minimize_composite(loss, relaxed, pilot.start, get_solver(), 1e-2)
            params = np.where(solution.converged[:, None], solution.params, pilot.ridge.params)
        pilot = replace(pilot, ridge=replace(pilot.ridge, params=params), start=expansion)
        if pilot.spec.convex:
            pilot = replace(
                pilot,
                ridge=refit_ridge(pilot, regularization, expansion.quadratic_loss + program.quadratic_loss),
            )
        assert pilot.ridge is not None
        return replace(pilot, nuisance=replace(pilot.nuisance, start_params=pilot.ridge.params))

    def solve(
        self,
        problem: LikelihoodProblem,
        regularization: Regularization,
        method: str = "dual",
        start: Expansion | None = None,
    ) -> LikelihoodOptimum:
        program = self.build_program(problem, regularization)
        loss = self.build_sample_loss(problem, regularization)
        if start is None:
            batch_size = max(problem.sample.batch_size, program.batch_size)
            start = loss(regularization.nuisance.start_params + np.zeros((batch_size, 1)))
        convex = problem.spec.convex
        tolerance = 1e-8 if method == "dual" and not convex else 1e-5
        solution, expansion = minimize_composite(
            loss, program, start, get_solver(method, convex), tolerance, bool(convex)
        )
        solution = solution.with_failures_reset(program)
        nuisance = replace(regularization.nuisance, start_params=solution.params)
        return LikelihoodOptimum(
            problem, replace(regularization, nuisance=nuisance), program, solution, expansion
        )

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        assert isinstance(optimum, LikelihoodOptimum)
        problem = optimum.problem
        regularization = optimum.regularization
        nobs = problem.statistics.nobs
        priors = self.build_normal_priors(regularization)
        hessian_factor = (
            optimum.expansion.quadratic_loss + self.get_extra_loss(problem, regularization)
        ).factor
        inverse = regularization.invert_hessian(hessian_factor)
        has_information_equality = self.has_information_equality(problem)
        return SandwichParts(
            hessian_factor=hessian_factor,
            hessian_inverse=inverse,
            nobs=nobs,
            df_resid=np.maximum(nobs - inverse.rank, 0.0),
            dispersion=np.ones(len(optimum.params)),
            score_factor=None if has_information_equality else self.compute_score_factor(optimum),
            omits_extra_scores=not has_information_equality,
            penalty_gradient=-matvec(priors.factor.mT, priors.compute_residuals(optimum.params)),
            penalty_factor=priors.factor,
            score_scale=1 / regularization.mean_weight[:, None],
        )

    def compute_score_factor(self, optimum: LikelihoodOptimum) -> Array:
        """Return a factor of the sample's B. A weight multiplies a row's score, and so its variance twice."""
        sample = optimum.problem.sample
        if sample.weights is None:
            return optimum.expansion.quadratic_loss.scale_by(1 / optimum.regularization.mean_weight).factor
        weights = sample.frequencies * get_row_weights(optimum) ** 2
        return self.build_loss(sample, weights, optimum.regularization)(optimum.params).quadratic_loss.factor

    def summarize_loss(self, optimum: Optimum) -> Any:
        assert isinstance(optimum, LikelihoodOptimum)
        regularization = optimum.regularization
        loss = optimum.expansion.quadratic_loss + self.get_extra_loss(optimum.problem, regularization)
        loss = loss.scale_by(regularization.mean_weight).compress_rows()
        return TaylorSummary(loss, self._summarize_cubic(optimum), regularization.nuisance.level_factor)

    def _summarize_cubic(self, optimum: LikelihoodOptimum) -> CubicTerm | None:
        problem = optimum.problem
        sample = problem.sample
        is_resample = len(sample.exog) < sample.batch_size
        if is_resample or not problem.is_pooled or problem.param_count > MAX_CUBIC_PARAMS:
            return None
        if problem.extra is not None:
            cubic = problem.extra.summary.cubic
        else:
            prior_sd = optimum.regularization.support.standard_deviation
            cubic = CubicTerm.from_design(self.compute_index_factor(optimum), prior_sd, optimum.params)
        stride = len(sample) // _MAX_CUBIC_ROWS + 1
        derivatives = self.compute_third_derivatives(
            sample.take_rows(slice(None, None, stride)), optimum.params
        )
        if cubic is None or derivatives is None:
            return None
        return cubic.add_rows(derivatives[0], stride * derivatives[1], optimum.params)

    def get_summary_order(self, problem: Problem) -> int:
        summary = problem.extra_summary
        return 3 if isinstance(summary, TaylorSummary) and summary.cubic is not None else 2

    def compute_index_factor(self, optimum: Optimum) -> Array:
        statistics = optimum.problem.sample_statistics
        factor = (
            statistics.moments.quadratic_loss.factor / self.compute_index_unit(optimum.problem)[:, None, None]
        )
        return np.kron(self.get_index_mixing(statistics.index_count), factor)


def build_homogeneous_loss(factor: Array) -> QuadraticLoss:
    """Return the loss |factor beta|^2 / 2."""
    return QuadraticLoss(factor, np.zeros(factor.shape[:2]))


def get_row_weights(optimum: Optimum) -> Array:
    """Return the weight in the objective of one copy of each row, of shape (batch_size, row_count)."""
    return optimum.problem.sample.unit_weights / optimum.regularization.mean_weight[:, None]


def thin_sample(sample: _SampleT, param_count: int) -> _SampleT | None:
    """Return a systematic subsample that stands for a single large sample, or None if it is not one."""
    if sample.batch_size > 1 or len(sample) < _THINNING_STRIDE * max(1000, 50 * param_count):
        return None
    subsample = sample.take_rows(slice(None, None, _THINNING_STRIDE))
    return replace(subsample, frequencies=_THINNING_STRIDE * subsample.frequencies)
