"""The linear form without errors: X beta = y, which is a pure inverse problem."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from gmeest.entropy.program import Restrictions
from gmeest.errors import GMEError
from gmeest.estimation.estimate import SandwichParts
from gmeest.estimation.estimator import Capabilities
from gmeest.estimation.linear import LinearEstimator, LinearOptimum, LinearProblem
from gmeest.estimation.linear_summaries import LinearSample
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit

MAX_EXACT_ROWS = 1000


@dataclass(frozen=True, eq=False)
class ExactEstimator(LinearEstimator):
    """Each row is an equality restriction.

    Those restrictions precede the user's, and `Regularization.nuisance` is their number.
    """

    capabilities: ClassVar = Capabilities(
        cov_types=("asymptotic",), is_batched=False, has_leverage=False, has_exact_equations=True
    )

    def can_pool(self, problem: LinearProblem) -> bool:
        """A summary holds a loss, and no restrictions."""
        return False

    def regularize(self, problem: LinearProblem) -> tuple[Regularization, PilotFit]:
        rows = _build_row_restrictions(problem.sample)
        restrictions = _append_restrictions(rows, problem.spec.restrictions)
        restricted_problem = replace(problem, spec=replace(problem.spec, restrictions=restrictions))
        regularization, pilot = super().regularize(restricted_problem)
        return replace(regularization, nuisance=len(rows.labels)), pilot

    def adapt_regularization(self, regularization: Regularization, sample: LinearSample) -> Regularization:
        assert regularization.restrictions is not None
        user_restrictions = regularization.restrictions.select(slice(regularization.nuisance, None))
        rows = _build_row_restrictions(sample)
        restrictions = _append_restrictions(rows, user_restrictions)
        return replace(regularization, restrictions=restrictions, nuisance=len(rows.labels))

    def solve(
        self, problem: LinearProblem, regularization: Regularization, method: str = "dual", start: None = None
    ) -> LinearOptimum:
        """The errors have no weight, so that a row whose restriction is removed has no effect."""
        errors = replace(regularization.get_errors(), noise_ratio=np.zeros(1))
        optimum = super().solve(problem, replace(regularization, errors=errors), method)
        return replace(optimum, regularization=regularization)

    def compute_sandwich(self, optimum: LinearOptimum) -> SandwichParts:
        """Only the priors' variance remains, in the directions that the rows leave free."""
        factor = np.zeros((1, 1, optimum.problem.param_count))
        return SandwichParts(
            hessian_factor=factor,
            hessian_inverse=optimum.regularization.invert_hessian(factor),
            nobs=optimum.problem.statistics.moments.row_count,
            df_resid=np.zeros(1),
            dispersion=np.ones(1),
            score_factor=None if optimum.problem.is_pooled else factor,
            omits_extra_scores=not optimum.problem.is_pooled,
        )


def _append_restrictions(rows: Restrictions, others: Restrictions | None) -> Restrictions:
    return rows if others is None else others.append_to(rows)


def _build_row_restrictions(sample: LinearSample) -> Restrictions:
    row_indices = np.flatnonzero(sample.total_weights[0])
    if len(row_indices) > MAX_EXACT_ROWS:
        raise GMEError(f"error_support=0 is limited to {MAX_EXACT_ROWS:,} rows; got {len(row_indices):,}.")
    labels = tuple(f"row {index}" for index in row_indices)
    is_equality = np.ones(len(labels), dtype=bool)
    return Restrictions(sample.exog[:, row_indices], sample.endog[:, row_indices], is_equality, labels)
