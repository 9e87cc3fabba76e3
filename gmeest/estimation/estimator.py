"""The interface of an estimator, and the method that all of them follow.

An estimator minimizes sum_k a_k KL(p_k | q_k) + L(beta), where beta_k is the mean of p_k and L is the loss of
a `Problem`. It works on arrays with a leading batch axis, and knows neither models nor results. A family
subclasses one of the shared forms: `LinearEstimator`, `QuadraticEstimator` or `LikelihoodEstimator`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError
from gmeest.estimation.estimate import Estimate, Optimum, SandwichParts, Scores
from gmeest.estimation.problem import Problem
from gmeest.supports.regularization import Regularization
from gmeest.supports.selection import PilotFit, open_reused_supports, select_supports, widen_supports

ROBUST_COV_TYPES = ("HC0", "HC1", "cluster", "HAC", "hac-panel", "jackknife", "bootstrap")


@dataclass(frozen=True)
class Capabilities:
    """What the shared code may ask of an estimator.

    Attributes
    ----------
    cov_types, bootstrap_schemes : tuple of str
        Those that are defined for it.
    uses_t : bool
        Whether tests use Student's t by default.
    is_batched : bool
        Whether `Estimator.fit` takes all the replications of a study at once.
    has_leverage : bool
        False if the fit has parameters that its scores omit, such as fixed effects.
    has_variance_floor : bool
        Whether rows can be separated, so that robust covariances need the model-based one as a floor.
    has_empirical_scores : bool
        Whether `SandwichParts.score_factor` comes from the rows' residuals even without a robust covariance.
    has_exact_equations : bool
        Whether any equation has no error.
    chain_error : str or None
        Why the estimator cannot be continued on another sample, if it cannot.
    deletion_tolerance, chain_deletion_tolerance : float or None
        The jackknife accepts its one-step deletions once refits of more influential rows agree to this
        fraction; the second is for a discounted chain. None accepts them without refits.
    """

    cov_types: tuple[str, ...] = ("asymptotic", *ROBUST_COV_TYPES)
    bootstrap_schemes: tuple[str, ...] = ("pairs", "cluster", "block")
    uses_t: bool = True
    is_batched: bool = True
    has_leverage: bool = True
    has_variance_floor: bool = False
    has_empirical_scores: bool = False
    has_exact_equations: bool = False
    chain_error: str | None = None
    deletion_tolerance: float | None = 2e-2
    chain_deletion_tolerance: float | None = 0.15


@dataclass(frozen=True, eq=False)
class Estimator(ABC):
    """The mathematics of a family. Its fields are options that hold for any sample."""

    capabilities: ClassVar[Capabilities] = Capabilities()

    def fit(
        self, problem: Problem, method: str = "dual", regularization: Regularization | None = None
    ) -> Estimate:
        """Return the optimum with its sandwich. A failure does not raise: see ``solution.converged``."""
        optimum = self.optimize(problem, method, regularization)
        return Estimate(optimum, self.compute_sandwich(optimum))

    def optimize(self, problem: Problem, method: str, regularization: Regularization | None) -> Optimum:
        """Select the supports, unless ``regularization`` is given, and solve."""
        if regularization is not None:
            return self.solve(problem, regularization, method).reset_failures()
        regularization, pilot = self.regularize(problem)
        optimum = self.solve(problem, regularization, method, pilot.start)
        if not optimum.solution.has_failures:
            return optimum
        if pilot.widens_supports:
            wider = widen_supports(regularization, pilot, optimum.program, optimum.solution.converged)
            if wider is not regularization:
                optimum = self.solve(problem, wider, method)
        return optimum.reset_failures()

    def regularize(self, problem: Problem) -> tuple[Regularization, PilotFit]:
        """Return the regularization that the pilot estimate implies, and the final pilot."""
        opened_spec = open_reused_supports(problem.spec)
        pilot = self.fit_pilot(problem if opened_spec is problem.spec else replace(problem, spec=opened_spec))
        return select_supports(problem.spec, pilot)

    @abstractmethod
    def compute_statistics(self, problem: Problem) -> Any:
        """Return the `Statistics` of ``problem.sample``."""

    def fit_pilot(self, problem: Problem) -> PilotFit:
        """Return the ridge estimate and the scales from which automatic supports are placed.

        An estimator that is composed of others overrides `optimize` instead.
        """
        raise NotImplementedError

    @abstractmethod
    def solve(
        self,
        problem: Problem,
        regularization: Regularization,
        method: str = "dual",
        start: Any = None,
    ) -> Optimum:
        """Minimize the objective under a fixed ``regularization``. ``start`` is `PilotFit.start`."""

    @abstractmethod
    def compute_sandwich(self, optimum: Optimum) -> SandwichParts:
        """Return the Hessian and the model-based covariance of the scores."""

    @abstractmethod
    def compute_scores(self, optimum: Optimum) -> Scores:
        """Return the scores of the rows of a batch of one."""

    @abstractmethod
    def summarize_loss(self, optimum: Optimum) -> Any:
        """Return a loss summary of the whole loss, the extra term included."""

    def compute_deletion_scores(self, optimum: Optimum) -> Scores:
        """Return the scores for one-step deletions. Rows that enter J equations form J stacked blocks."""
        return self.compute_scores(optimum)

    def compute_index_factor(self, optimum: Optimum) -> Array | None:
        """Return M such that |M d|^2 sums the squared changes of the rows' indices under a step d.

        An index is in units over which its row's loss departs from a quadratic, such as log odds. None means
        that `summarize_loss` is exact.
        """
        return None

    def compute_index_params(self, optimum: Optimum) -> tuple[Array, Array]:
        """Return the parameters that `compute_index_factor` multiplies, and their Jacobian by the estimates.

        Any nuisance parameter that the indices depend on comes last.
        """
        return optimum.params, np.eye(optimum.problem.param_count)

    def get_summary_order(self, problem: Problem) -> int:
        """Return the order, 2 or 3, to which the extra term of ``problem`` matches the loss of its rows."""
        return 2

    @property
    def has_named_error_rule(self) -> bool:
        """Whether a textbook rule sets the error support, which may then fail to hold the data."""
        return False

    def can_pool(self, problem: Problem) -> bool:
        """Return whether the extra term, at full weight, can stand for its rows."""
        return True

    def bind_convex_constraints(self, problem: Problem) -> Sequence[Callable[[Any], Any]]:
        """Return the convex constraints as functions of all the coefficients."""
        return problem.spec.convex

    def transform_sample(self, sample: Any) -> Any:
        """Return the rows that enter the loss."""
        return sample

    def get_capabilities(self, problem: Problem) -> Capabilities:
        """Return the capabilities on this problem."""
        return self.capabilities

    def adapt_regularization(self, regularization: Regularization, sample: Any) -> Regularization:
        """Return ``regularization`` for other rows than those that it was selected for."""
        return regularization

    def get_test_regularization(self, optimum: Optimum) -> Regularization:
        """Return the regularization under which the rise in the objective measures a hypothesis."""
        return optimum.regularization

    def compute_correction(self, estimate: Estimate, is_robust: bool) -> Array:
        """Return the small-sample factor N / (N - K) of a batch of one, for all coefficients or for each."""
        return estimate.sandwich.nobs / estimate.sandwich.df_resid

    def compute_moment_scores(self, optimum: Optimum, groups: Array | None) -> Iterable[Scores]:
        """Return the scores of further moments whose covariance should be of the same type as the fit's."""
        return ()

    def decompose_outcome(self, problem: Problem, params: Array) -> tuple[Array, Array]:
        """Return the fitted outcome and each error's relative scale, for the residual and wild bootstraps."""
        raise NotImplementedError

    def validate_chain(self) -> None:
        """Raise `GMEError` if the estimator cannot be continued on another sample."""
        if self.capabilities.chain_error is not None:
            raise GMEError(self.capabilities.chain_error)
