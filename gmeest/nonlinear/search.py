"""The search for the optimum of one problem from several starts, with the errors' covariance unknown.

The first stage profiles out each equation's variance. A system or a chain then fixes the covariance at that
of the best optimum's residuals, and descends again from each distinct optimum.
"""

from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array
from gmeest.errors import ConvergenceError, InfeasibleError
from gmeest.estimation.error_covariance import shrink_covariance
from gmeest.estimation.likelihood import thin_sample
from gmeest.nonlinear.diagnosis import (
    Failure,
    describe_nonfinite_start,
    describe_unidentified,
    find_unidentified,
    format_point,
)
from gmeest.nonlinear.exact import EXACT_TOLERANCE, compute_equation_scales, minimize_exactly
from gmeest.nonlinear.function import MeanFunction
from gmeest.nonlinear.loss import ResidualLoss
from gmeest.nonlinear.noise import NoiseModel, NonlinearProblem, compute_whitening
from gmeest.nonlinear.solver import COLD_DAMPING, WARM_DAMPING, Descent, Penalty, minimize_objective
from gmeest.nonlinear.starts import SearchReport, group_optima

_MAX_COVARIANCE_UPDATES = 200
# The iterated covariance has converged once no estimate moves by this many conditional standard errors.
_COVARIANCE_TOLERANCE = 1e-3
# Added to the correlations' diagonal, since outcomes that add up have a singular covariance.
_CORRELATION_RIDGE = 1e-8
# An eigenvalue of the correlations has collapsed if it falls from above the first to below the second.
_NEAR_SINGULAR = 1e-4
_SINGULAR = 1e-6


@dataclass(frozen=True, eq=False)
class SearchResult:
    """Descents with their covariance, and a report or a failure. `Search.run` keeps only the best."""

    descent: Descent
    covariance: Array
    report: SearchReport | None = None
    failure: Failure | None = None


def build_loss(
    problem: NonlinearProblem, function: MeanFunction, covariance: Array, is_noisy: Array
) -> ResidualLoss:
    """Return the loss under a fixed ``covariance``, to which the extra term is rescaled."""
    extra = None
    if problem.extra is not None and is_noisy.any():
        ratios = problem.extra.summary.covariance.diagonal() / covariance.diagonal()
        extra = problem.get_extra_loss(ratios[is_noisy].mean())
    return ResidualLoss(
        function=function,
        sample=problem.sample,
        whitening=compute_whitening(covariance, is_noisy),
        profile_df=np.zeros(len(is_noisy)),
        added_squares=np.ones(len(is_noisy)),
        extra=extra,
    )


def run_descent(
    loss: ResidualLoss, penalty: Penalty, starts: Array, is_noisy: Array, is_warm: bool
) -> Descent:
    """Return the descents from ``starts``, which are close to an optimum if ``is_warm``."""
    if is_noisy.all():
        return minimize_objective(loss, penalty, starts, WARM_DAMPING if is_warm else COLD_DAMPING)
    return minimize_exactly(loss, penalty, starts, ~is_noisy, is_warm)


def describe_failure(loss: ResidualLoss, penalty: Penalty, descent: Descent, is_noisy: Array) -> Failure:
    """Return why none of the descents converged."""
    function = loss.function
    if not np.isfinite(descent.value).any():
        residuals, jacobian = loss.linearize_rows(descent.params[:1])
        return describe_nonfinite_start(
            function.param_names, function.equation_names, descent.params[0], residuals[0], jacobian[0]
        )
    params = descent.params[np.isfinite(descent.value)]
    if not is_noisy.all():
        residuals = loss.linearize_rows(params)[0]
        violations = np.abs(residuals) / compute_equation_scales(loss, penalty, params) * ~is_noisy
        index = violations.max(axis=(1, 2)).argmin()
        row_index, equation_index = np.unravel_index(violations[index].argmax(), violations.shape[1:])
        if violations[index].max() > EXACT_TOLERANCE:
            return Failure(
                InfeasibleError,
                "No start led to a point that satisfies the exact equations within the supports and "
                f"restrictions. The closest, {format_point(function.param_names, params[index])}, leaves a "
                f"residual of {residuals[index, row_index, equation_index]:.4g} in the equation of "
                f"{function.equation_names[equation_index]!r}",
                "Widen the supports, raise n_starts, or give that equation an error.",
                int(row_index),
            )
    point = format_point(function.param_names, descent.params[descent.objective.argmin()])
    return Failure(
        ConvergenceError,
        f"No start converged. The best stopped at {point}",
        "A parameter may be running off to infinity, or the function may not be smooth there. Give the "
        "parameters supports, or another start.",
    )


@dataclass(frozen=True, eq=False)
class Search:
    """The search on one problem. If ``iterate``, the covariance is updated until the estimates converge."""

    function: MeanFunction
    noise: NoiseModel
    penalty: Penalty
    iterate: bool

    def run(self, starts: Array) -> SearchResult:
        """Search from ``starts``, which satisfy the supports and restrictions."""
        noise = self.noise
        loss = self._build_profiled_loss()
        descent = self._run_first_stage(loss, starts)
        if not descent.converged.any():
            return self._build_failed_result(
                descent, describe_failure(loss, self.penalty, descent, noise.is_noisy)
            )
        best_index = group_optima(descent, self.penalty)[0][0]
        is_unidentified = self._find_unidentified(descent)
        descent = replace(descent, converged=descent.converged & ~is_unidentified.any(axis=1))
        if not descent.converged.any():
            names = self.function.param_names
            failure = describe_unidentified(names, descent.params[best_index], is_unidentified[best_index])
            return self._build_failed_result(descent, failure)
        best_objective = descent.objective[descent.converged].min()
        has_better_failure = bool(noise.is_noisy.all() and descent.objective.min() < best_objective - 1e-2)
        covariance = self._estimate_covariance(self._take_best(descent))
        if noise.is_noisy.sum() > 1 or noise.problem.extra is not None:
            second_stage = self._run_second_stage(descent, covariance)
            if second_stage.failure is not None:
                return second_stage
            descent = second_stage.descent
            covariance = second_stage.covariance
        report = SearchReport.from_descent(starts, descent, self.penalty, has_better_failure)
        return SearchResult(self._take_best(descent), covariance, report)

    def _run_second_stage(self, descent: Descent, covariance: Array) -> SearchResult:
        """Return all the descents under a fixed covariance, which is updated if ``iterate``."""
        noise = self.noise
        best = self._take_best(descent)
        first_rank = _count_correlation_rank(covariance, _NEAR_SINGULAR)
        # With so few rows the parameters can make the residuals collinear, and the likelihood is unbounded.
        nobs = noise.problem.statistics.moments.row_count[0]
        can_degenerate = nobs < noise.param_counts.sum() + len(covariance)
        for _ in range(_MAX_COVARIANCE_UPDATES):
            loss = build_loss(noise.problem, self.function, covariance, noise.is_noisy)
            descent = self._refine_optima(loss, descent)
            if not descent.converged.any():
                return self._build_failed_result(
                    descent, describe_failure(loss, self.penalty, descent, noise.is_noisy)
                )
            previous_params = best.params
            best = self._take_best(descent)
            change = np.linalg.norm(best.factor[0] @ (best.params - previous_params)[0])
            if not self.iterate or change < _COVARIANCE_TOLERANCE:
                return SearchResult(descent, covariance)
            covariance = self._estimate_covariance(best)
            if can_degenerate and _count_correlation_rank(covariance, _SINGULAR) < first_rank:
                message = (
                    "The errors' covariance became singular, as there are too few rows for the parameters"
                )
                break
        else:
            message = f"The errors' covariance did not converge in {_MAX_COVARIANCE_UPDATES} updates"
        return self._build_failed_result(descent, Failure(ConvergenceError, message, "Use iterate=False."))

    def _build_failed_result(self, descent: Descent, failure: Failure) -> SearchResult:
        first = replace(descent.take([0]), converged=np.zeros(1, dtype=bool))
        return SearchResult(first, np.diag(self.noise.get_default_variances()), None, failure)

    def _find_unidentified(self, descent: Descent) -> Array:
        """Return, for each start that converged, a mask of the unpenalized parameters that it leaves free.

        In a discounted chain none counts, as their wide supports hold them near the last estimates.
        """
        is_free = self.penalty.is_free
        restrictions = self.penalty.restrictions
        equalities = np.empty((0, len(is_free))) if restrictions is None else restrictions.equalities
        is_unidentified = np.zeros(descent.params.shape, dtype=bool)
        for index in np.flatnonzero(descent.converged & is_free.any() & self.noise.problem.is_pooled):
            is_unidentified[index, is_free] = find_unidentified(
                descent.factor[index][:, is_free], equalities[:, is_free], self.function.rank_tolerance
            )
        return is_unidentified

    def _take_best(self, descent: Descent) -> Descent:
        return descent.take(group_optima(descent, self.penalty)[0][:1])

    def _build_profiled_loss(self) -> ResidualLoss:
        noise = self.noise
        return ResidualLoss(
            function=self.function,
            sample=noise.problem.sample,
            whitening=np.diag(
                (noise.is_noisy & ~noise.is_estimable) / np.sqrt(noise.get_default_variances())
            ),
            profile_df=noise.df * noise.is_estimable,
            added_squares=noise.min_squares + noise.get_previous_products()[0].diagonal(),
            extra=noise.problem.get_extra_loss(),
        )

    def _run_first_stage(self, loss: ResidualLoss, starts: Array) -> Descent:
        """On a large sample the starts descend on a subsample, and only their distinct optima on all rows."""
        is_noisy = self.noise.is_noisy
        thinned = thin_sample(loss.sample, starts.shape[1]) if is_noisy.all() else None
        if thinned is not None and self.function.is_row_wise(starts[:1], thinned.exog[0]):
            descent = minimize_objective(replace(loss, sample=thinned), self.penalty, starts)
            if descent.converged.any():
                descent = self._refine_optima(loss, descent)
            if descent.converged.any():
                return descent
        return run_descent(loss, self.penalty, starts, is_noisy, is_warm=False)

    def _refine_optima(self, loss: ResidualLoss, descent: Descent) -> Descent:
        """Descend under ``loss`` from each distinct optimum. A start that had failed gets no objective."""
        representatives, optimum_indices = group_optima(descent, self.penalty)
        refined = run_descent(loss, self.penalty, descent.params[representatives], self.noise.is_noisy, True)
        refined = refined.take(np.maximum(optimum_indices, 0))
        return replace(
            refined,
            value=np.where(np.isfinite(descent.value), refined.value, np.inf),
            penalty=np.where(descent.converged, refined.penalty, np.inf),
            converged=descent.converged & refined.converged,
            iterations=descent.iterations + refined.iterations,
        )

    def _estimate_covariance(self, best: Descent) -> Array:
        """Return the covariance at ``best``. Unless it is iterated, its correlations are shrunk."""
        noise = self.noise
        covariance = noise.estimate_covariance(best.residual_products, best.params)[0]
        is_estimable = noise.is_estimable
        if is_estimable.sum() < 2:
            return covariance
        if not self.iterate:
            block = np.ix_(is_estimable, is_estimable)
            rank = is_estimable.sum(keepdims=True)
            df = noise.df[is_estimable].mean(keepdims=True)
            covariance[block] = shrink_covariance(covariance[block][None], rank, df)[0]
        return covariance + _CORRELATION_RIDGE * np.diag(covariance.diagonal())


def _count_correlation_rank(covariance: Array, tolerance: float) -> int:
    sd = np.sqrt(covariance.diagonal())
    return int((np.linalg.eigvalsh(covariance / sd / sd[:, None]) > tolerance).sum())
