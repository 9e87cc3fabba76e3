"""The exact estimates without a row, for a loss that depends on the rows only through cross products.

Deleting a row subtracts c d d' from the centered cross products R'R. With R'a = sqrt(c) d, the new factor is
(I - a a' / (1 + sqrt(1 - a'a))) R. So a refit costs nothing that grows with the number of rows.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.estimation.demeaning import Demeaned
from gmeest.estimation.estimate import Optimum
from gmeest.estimation.problem import Problem
from gmeest.estimation.quadratic import BlockStatistics, QuadraticOptimum, QuadraticProblem
from gmeest.supports.regularization import Regularization

# Above this a'a a row may be all of some column, of which rounding error would remain. Such rows are few, as
# a'a sums to at most the number of columns.
_MAX_LEVERAGE = 0.5
# Combinations of unit columns with a smaller norm are rounding error, and stay as they are.
_MIN_SINGULAR_VALUE = 1e-11


@dataclass(frozen=True, eq=False, kw_only=True)
class _DowndatedProblem(Problem):
    """A batch of problems with given statistics. Its rows only describe the columns."""

    transformed_sample: Any
    downdated_statistics: BlockStatistics

    @property
    def sample(self) -> Any:
        return self.transformed_sample

    @property
    def sample_statistics(self) -> BlockStatistics:
        return self.downdated_statistics


@dataclass(frozen=True, eq=False)
class Downdating:
    """The fits of one problem without each row, with its regularization and any extra term fixed."""

    problem: QuadraticProblem
    regularization: Regularization

    @classmethod
    def from_optimum(cls, optimum: Optimum) -> Self | None:
        """Return None if the loss needs the rows, or their leverages on absorbed effects are not exact."""
        if not isinstance(optimum, QuadraticOptimum) or optimum.regularization.errors is not None:
            return None
        sample = optimum.problem.sample
        if isinstance(sample, Demeaned) and not sample.has_leverages:
            return None
        return cls(optimum.problem, optimum.regularization)

    @property
    def cell_count(self) -> int:
        """The size of one refit's work."""
        return max(sum(self.problem.sample_statistics.block_widths), self.problem.param_count) ** 2

    def delete_rows(self, row_indices: Array) -> tuple[Array, Array]:
        """Return the estimates without one copy of each row, and a mask of the rows that it cannot delete."""
        problem = self.problem
        statistics = problem.sample_statistics
        moments = statistics.moments
        rows = problem.sample.take_rows(row_indices)
        weights = rows.unit_weights[0]
        deviations = rows.stack_blocks()[0] - moments.mean
        if isinstance(rows, Demeaned):
            inflation = problem.sample.deletion_factors[row_indices]
            mean = np.tile(moments.mean, (len(weights), 1))
        else:
            inflation = moments.total_weight / np.maximum(moments.total_weight - weights, 1e-300)
            mean = moments.mean - (weights * inflation / moments.total_weight)[:, None] * deviations
        factor = moments.factor[0]
        norms = np.maximum(np.linalg.norm(factor, axis=0), 1e-13 * np.abs(moments.mean[0]) + 1e-300)
        directions = deviations / norms @ np.linalg.pinv(factor / norms, _MIN_SINGULAR_VALUE)
        directions *= np.sqrt(weights * inflation)[:, None]
        leverage = np.vecdot(directions, directions)
        is_skipped = leverage > _MAX_LEVERAGE
        steps = directions * (~is_skipped / (1 + np.sqrt(np.maximum(1 - leverage, 0.0))))[:, None]
        # A row that the effects fit exactly takes a degree of freedom of theirs with it.
        counts = 1.0 * ((inflation > 0) & ~is_skipped)
        downdated = CrossProducts(
            moments.row_count - counts,
            moments.total_weight - counts * weights,
            np.where(is_skipped[:, None], moments.mean, mean),
            factor - steps[:, :, None] * (directions @ factor)[:, None],
        )
        batch = _DowndatedProblem(
            problem.estimator,
            problem.raw_sample,
            problem.spec,
            problem.extra,
            problem.inherited_prior,
            transformed_sample=problem.sample,
            downdated_statistics=replace(statistics, moments=downdated, nobs=statistics.nobs - counts),
        )
        solution = problem.estimator.solve(batch, self.regularization).solution
        return np.where(solution.converged[:, None], solution.params, np.nan), is_skipped
