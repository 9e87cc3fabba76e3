"""The quadratic form: a loss that depends on the rows only through their cross products.

Pooled cross products give the fit to all rows exactly. Beside a discounted extra term, nuisance parameters
such as a first stage come from the cross products of the recent rows.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import scatter_columns
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.solvers.dispatch import get_solver
from gmeest.estimation.estimate import Optimum, SandwichParts, Scores
from gmeest.estimation.estimator import Estimator
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.estimation.summaries import LossSummary, add_moment_columns
from gmeest.supports.pilot import Pilot
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit, get_adjustable_mask, is_unconstrained, refit_ridge

# However small the extra term's weight, nuisance parameters rest on this many rows plus twice the columns.
_MIN_RECENT_ROWS = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockSample(Sample):
    """A sample whose columns form blocks. A later sample may append columns to any block but the last."""

    def get_blocks(self) -> list[Array]:
        """Return arrays of shape (batch_size, row_count, width), of which the last holds the outcomes."""
        raise NotImplementedError

    def stack_blocks(self) -> Array:
        """Return the blocks side by side, of shape (batch_size, row_count, column_count)."""
        return np.concatenate(self.get_blocks(), axis=2)


@dataclass(frozen=True, eq=False)
class BlockStatistics:
    """The cross products of the columns of a `BlockSample`.

    Attributes
    ----------
    moments : CrossProducts
        Of the recent rows: all of them, unless some are discounted.
    nobs : ndarray, (batch_size,)
        The count of all rows.
    block_widths : tuple of int
    """

    moments: CrossProducts
    nobs: Array
    block_widths: tuple[int, ...]

    @classmethod
    def from_sample(cls, sample: BlockSample) -> Self:
        """Return the statistics of the rows of ``sample``."""
        blocks = sample.get_blocks()
        exog = np.concatenate([*blocks[:-1], blocks[-1][:, :, :-1]], axis=2)
        moments = CrossProducts.from_rows(exog, blocks[-1][:, :, -1], sample.total_weights, sample.nobs)
        return cls(moments, sample.nobs, tuple(block.shape[2] for block in blocks))

    def merge(self, other: Self, weight: float) -> Self:
        """Return the statistics of both sets of rows, with those of ``other`` discounted by ``weight``."""
        starts = np.cumsum((0, *self.block_widths[:-1]))
        indices = [start + np.arange(width) for start, width in zip(starts, other.block_widths, strict=True)]
        column_count = sum(self.block_widths)
        moments = add_moment_columns(other.moments, np.concatenate(indices)[:-1], column_count - 1)
        if weight < 1:
            moments = moments.scale_by(self.compute_discount(other, weight))
        return replace(self, moments=self.moments + moments, nobs=self.nobs + other.nobs)

    def compute_discount(self, other: Self, weight: float) -> float:
        """Return the weight of ``other`` in `merge`: ``weight``, or more if too few rows would be left."""
        shortfall = np.mean(_MIN_RECENT_ROWS + 2 * sum(self.block_widths) - self.net_nobs)
        return float(np.clip(shortfall / max(other.net_row_count.mean(), 1.0), weight, 1.0))

    @property
    def net_nobs(self) -> Array:
        """`nobs`, less the degrees of freedom of any absorbed effects."""
        return self.nobs

    @property
    def net_row_count(self) -> Array:
        """The same for the rows behind `moments`."""
        return self.moments.row_count

    @property
    def weight_scale(self) -> Array:
        """The factor that gives the weights a mean of one, of shape (batch_size,)."""
        return self.moments.row_count / np.maximum(self.moments.total_weight, 1e-300)

    @cached_property
    def data_factor(self) -> Array:
        """A factor of `moments` at a mean weight of one, of shape (batch_size, rank, column_count)."""
        return self.moments.quadratic_loss.matrix * np.sqrt(self.weight_scale)[:, None, None]


@dataclass(frozen=True, eq=False)
class QuadraticSummary(LossSummary):
    """The loss in units of log likelihood, with the `SandwichParts.score_scale` at which it was taken."""

    score_scale: Array  # (batch_size, param_count)

    def add_columns(self, indices: Array, param_count: int) -> Self:
        summary = super().add_columns(indices, param_count)
        return replace(summary, score_scale=scatter_columns(self.score_scale, indices, param_count))


QuadraticProblem: TypeAlias = Problem[Any, BlockStatistics, QuadraticSummary]


class Criterion(Protocol):
    """A family's loss in units of log likelihood, with its nuisance parameters estimated."""

    @property
    def loss(self) -> QuadraticLoss:
        """The loss of the rows behind the problem's statistics."""

    @property
    def df_model(self) -> Array:
        """The degrees of freedom that the coefficients take, of shape (batch_size,)."""

    @property
    def noise_variance(self) -> Array:
        """The error variance in each coefficient's equation, of shape (batch_size, param_count or 1)."""

    def fit_ridge(self) -> Pilot:
        """Return the ridge estimate that automatic supports are placed around."""

    def build_loss(self, data_factor: Array) -> QuadraticLoss:
        """Return the loss of other rows of the data's columns, under these nuisance parameters."""

    def compute_scores(self, columns: Array, weights: Array, params: Array) -> Scores:
        """Return the scores of the rows ``columns``, (row_count, column_count), for a batch of one."""


@dataclass(frozen=True, eq=False)
class QuadraticOptimum(Optimum[QuadraticProblem, Any]):
    """An optimum with the criterion that was minimized."""

    criterion: Criterion


def build_pilot(problem: Problem, criterion: Criterion, ridge: Pilot) -> PilotFit:
    """Return the pilot for the estimate ``ridge``, without a refit."""
    return PilotFit(
        spec=problem.spec,
        inherited_prior=problem.inherited_prior,
        ridge=ridge,
        intercept_margin=3 * np.sqrt(criterion.noise_variance),
        max_widening_weight=ridge.null_space_inflation**2,
        start=criterion,
    )


def add_refit(pilot: PilotFit, loss: QuadraticLoss) -> PilotFit:
    """Return ``pilot`` with a refit on ``loss``, if any support, prior or restriction constrains it."""
    is_adjustable = get_adjustable_mask(pilot.spec, pilot.inherited_prior)
    if is_unconstrained(pilot.spec, pilot.inherited_prior) or not is_adjustable.any():
        return pilot
    return replace(pilot, refit=lambda first: replace(pilot, ridge=refit_ridge(pilot, first, loss)))


def compute_sample_factor(problem: Problem[Any, BlockStatistics, Any]) -> Array:
    """Return `BlockStatistics.data_factor` for the sample alone, on the weight scale of all recent rows."""
    scale = np.sqrt(problem.statistics.weight_scale)[:, None, None]
    return problem.sample_statistics.moments.quadratic_loss.matrix * scale


def compute_row_weights(problem: Problem[Any, BlockStatistics, Any]) -> Array:
    """Return the weight of one copy of each row of a batch of one, on that scale, of shape (row_count,)."""
    return problem.statistics.weight_scale * problem.sample.unit_weights[0]


@dataclass(frozen=True, eq=False)
class QuadraticEstimator(Estimator):
    """A family supplies a `BlockSample` and `build_criterion`."""

    @abstractmethod
    def build_criterion(self, problem: QuadraticProblem, regularization: Regularization | None) -> Criterion:
        """Return the loss, with the nuisance constants of ``regularization`` if it has been selected."""

    def compute_statistics(self, problem: QuadraticProblem) -> BlockStatistics:
        return BlockStatistics.from_sample(problem.sample)

    def fit_pilot(self, problem: QuadraticProblem) -> PilotFit:
        criterion = self.build_criterion(problem, None)
        pilot = build_pilot(problem, criterion, criterion.fit_ridge())
        return add_refit(pilot, self.build_loss(problem, criterion))

    def build_sample_loss(self, problem: QuadraticProblem, criterion: Criterion) -> QuadraticLoss:
        """Return the loss of the sample's rows alone."""
        return criterion.build_loss(compute_sample_factor(problem)).compress_rows()

    def build_loss(self, problem: QuadraticProblem, criterion: Criterion) -> QuadraticLoss:
        """Return the whole loss."""
        if problem.is_pooled:
            return criterion.loss
        return self.build_sample_loss(problem, criterion) + problem.get_extra_loss()

    def solve(
        self,
        problem: QuadraticProblem,
        regularization: Regularization,
        method: str = "dual",
        start: Criterion | None = None,
    ) -> QuadraticOptimum:
        criterion = start or self.build_criterion(problem, regularization)
        program = regularization.build_program(self.build_loss(problem, criterion))
        solution = get_solver(method, problem.spec.convex)(program)
        return QuadraticOptimum(problem, regularization, program, solution, criterion)

    def compute_score_scale(self, optimum: QuadraticOptimum) -> Array:
        """Return `SandwichParts.score_scale`. A discounted term keeps its units, and so do its scores."""
        problem = optimum.problem
        scale = problem.statistics.weight_scale[:, None] / optimum.criterion.noise_variance
        scale = scale + np.zeros(problem.param_count)
        if problem.is_pooled or problem.extra is None:
            return scale
        return np.where(problem.extra.summary.score_scale > 0, problem.extra.summary.score_scale, scale)

    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        assert isinstance(optimum, QuadraticOptimum) and optimum.program.quadratic_loss is not None
        problem = optimum.problem
        nobs = problem.statistics.nobs
        hessian_factor = optimum.program.quadratic_loss.factor
        score_scale = self.compute_score_scale(optimum)
        score_factor = None
        if not problem.is_pooled:
            score_factor = self.build_sample_loss(problem, optimum.criterion).factor
        return SandwichParts(
            hessian_factor=hessian_factor,
            hessian_inverse=optimum.regularization.invert_hessian(hessian_factor),
            nobs=nobs,
            df_resid=np.maximum(problem.statistics.net_nobs - optimum.criterion.df_model, 0.0),
            dispersion=np.ones(len(nobs)),
            score_factor=score_factor,
            omits_extra_scores=not problem.is_pooled,
            score_scale=score_scale,
            noise_variance=1 / score_scale,
        )

    def compute_scores(self, optimum: Optimum) -> Scores:
        assert isinstance(optimum, QuadraticOptimum)
        problem = optimum.problem
        columns = problem.sample.stack_blocks()[0]
        return optimum.criterion.compute_scores(columns, compute_row_weights(problem), optimum.params[0])

    def summarize_loss(self, optimum: Optimum) -> QuadraticSummary:
        assert isinstance(optimum, QuadraticOptimum) and optimum.program.quadratic_loss is not None
        return QuadraticSummary(
            optimum.program.quadratic_loss.compress_rows(), self.compute_score_scale(optimum)
        )
