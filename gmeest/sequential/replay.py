"""Run a chain again on resamples of its rows, or without each of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import matvec, scatter_columns
from gmeest.estimation.estimate import Estimate, Scores
from gmeest.estimation.estimator import Estimator
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.deletion import compute_feedback, compute_unit_scores
from gmeest.inference.resampling import Draws, get_draw_statistics, resample_problem
from gmeest.sequential.summary import ChainSummary, Transition
from gmeest.supports.placement import set_prior_means
from gmeest.supports.regularization import Regularization
from gmeest.supports.specification import SupportSpec


@dataclass(frozen=True, eq=False)
class ChainStep:
    """One sample of a chain, with enough to solve it again. The first has no ``transition``."""

    sample: Sample
    regularization: Regularization
    transition: Transition | None


@dataclass(frozen=True, eq=False)
class _RowLosses:
    """Each row's loss to second order, as a sum over the blocks of `Estimator.compute_deletion_scores`.

    Attributes
    ----------
    exog, scaled_exog : ndarray, (row_count, block_count, param_count)
        The second is divided by `SandwichParts.score_scale`, which differs from step to step.
    multipliers, curvatures : ndarray, (row_count, block_count)
    """

    exog: Array
    scaled_exog: Array
    multipliers: Array
    curvatures: Array

    @classmethod
    def from_scores(cls, scores: Scores, row_count: int, scale: Array) -> Self:
        """Return the losses of one sample's rows."""
        exog = scores.exog.reshape(-1, row_count, scores.exog.shape[1]).swapaxes(0, 1)
        curvatures = np.zeros(len(scores.exog)) if scores.row_curvature is None else scores.row_curvature
        return cls(
            exog,
            exog / scale,
            scores.multipliers.reshape(-1, row_count).T,
            curvatures.reshape(-1, row_count).T,
        )

    def append_to(self, previous: Self | None) -> Self:
        """Return the rows of ``previous`` and then these. Those with fewer blocks gain zero ones."""
        if previous is None:
            return self
        block_count = max(self.exog.shape[1], previous.exog.shape[1])
        arrays = {}
        for name, array in vars(self).items():
            previous_array = getattr(previous, name)
            joined = np.zeros((len(previous_array) + len(array), block_count, *array.shape[2:]))
            joined[: len(previous_array), : previous_array.shape[1]] = previous_array
            joined[len(previous_array) :, : array.shape[1]] = array
            arrays[name] = joined
        return replace(self, **arrays)

    def advance(self, params_change: Array, transition: Transition, param_count: int) -> Self:
        """Return the discounted losses about the next estimates."""
        multipliers = self.multipliers - self.curvatures * np.tensordot(self.exog, params_change, 1)
        losses = replace(
            self, multipliers=transition.memory * multipliers, curvatures=transition.memory * self.curvatures
        )
        indices = transition.previous_indices
        if len(indices) == param_count:
            return losses
        return replace(
            losses,
            exog=scatter_columns(self.exog, indices, param_count),
            scaled_exog=scatter_columns(self.scaled_exog, indices, param_count),
        )

    def compute_deletion_effects(self, scaled_inverse: Array, prior_effects: Array) -> Array:
        """Return the Newton step without each row, given its effect through the priors.

        ``scaled_inverse`` is the inverse Hessian with its columns multiplied by the score scale.
        """
        responses = np.tensordot(self.scaled_exog, scaled_inverse.T, 1)
        changes = prior_effects - matvec(responses.mT, self.multipliers)
        # The Woodbury correction for the row's own curvature.
        leverages = self.curvatures[:, :, None] * (self.exog @ responses.mT)
        complement = (1 + 1e-12) * np.eye(leverages.shape[1]) - leverages
        gradients = self.curvatures * matvec(self.exog, changes)
        return changes + matvec(responses.mT, np.linalg.solve(complement, gradients[:, :, None])[:, :, 0])


@dataclass(frozen=True, eq=False)
class Replay:
    """A `Refit` that solves the steps in order, each under its own regularization.

    Attributes
    ----------
    estimator, spec
        Those of the last step.
    steps : sequence of ChainStep
    includes_noise_entropy : bool
        Whether that statistic follows the estimates.
    includes_all_steps : bool
        Whether the statistics of all steps stand side by side, and not those of the last alone.
    """

    estimator: Estimator
    spec: SupportSpec
    steps: Sequence[ChainStep]
    includes_noise_entropy: bool = False
    includes_all_steps: bool = False

    def __call__(self, frequencies: Array, endog: Array | None) -> Array:
        summary = None
        start = 0
        converged = np.array(True)
        statistics = []
        for problem, step in zip(self._build_problems(), self.steps, strict=True):
            rows = slice(start, start + len(step.sample))
            start = rows.stop
            problem = resample_problem(
                problem, frequencies[:, rows], None if endog is None else endog[:, rows]
            )
            optimum = self.estimator.optimize(*_follow_summary(problem, step, summary))
            converged = converged & optimum.solution.converged
            is_last = step is self.steps[-1]
            if not is_last:
                summary = ChainSummary.from_optimum(optimum)
            if is_last or self.includes_all_steps:
                statistics.append(get_draw_statistics(optimum, self.includes_noise_entropy))
        return np.where(converged[:, None], np.hstack(statistics), np.nan)

    def _build_problems(self) -> list[Problem]:
        specs = [self.spec]
        for step in self.steps[:0:-1]:
            assert step.transition is not None
            indices = step.transition.previous_indices
            specs.append(
                specs[-1].select(indices) if len(indices) < len(specs[-1].point_counts) else specs[-1]
            )
        return [
            Problem(self.estimator, step.sample, spec)
            for step, spec in zip(self.steps, specs[::-1], strict=True)
        ]

    def iterate_estimates(self) -> Iterator[Estimate]:
        """Solve each step again, on its own rows and under its own regularization."""
        summary = None
        for problem, step in zip(self._build_problems(), self.steps, strict=True):
            estimate = self.estimator.fit(*_follow_summary(problem, step, summary))
            yield estimate
            summary = ChainSummary.from_optimum(estimate.optimum)

    def approximate_deletions(self, groups: Array | None) -> Array:
        """Return what a call would give without each row or cluster, to first order and in one pass."""
        frequencies = np.concatenate([step.sample.frequencies[0] for step in self.steps])
        unit_count = len(frequencies) if groups is None else groups.max() + 1
        statistics = []
        for index, (params, changes) in enumerate(self._iterate_row_effects(groups is not None)):
            if self.includes_all_steps or index == len(self.steps) - 1:
                values = np.tile(params, (unit_count, 1))
                if groups is None:
                    values[: len(changes)] += changes
                else:
                    np.add.at(values, groups[: len(changes)], changes * frequencies[: len(changes), None])
                statistics.append(values)
        return np.hstack(statistics)

    def _iterate_row_effects(self, has_groups: bool) -> Iterator[tuple[Array, Array]]:
        """Yield each step's estimates, and their change without each row so far.

        A row acts through the priors, and through its own loss, which is kept to second order and discounted.
        """
        losses = None
        params = np.empty(0)
        prior_changes = posterior_changes = np.empty((0, self.steps[0].regularization.param_count))
        for estimate, step in zip(self.iterate_estimates(), self.steps, strict=True):
            problem = estimate.problem
            regularization = estimate.regularization
            param_count = problem.param_count
            if losses is not None and step.transition is not None:
                memory = step.transition.memory
                indices = step.transition.previous_indices
                prior_changes = memory * prior_changes + (1 - memory) * posterior_changes
                # On a support that has moved, the prior has the same change of mean.
                if problem.inherited_prior is not None:
                    ratio = (
                        problem.inherited_prior.support.prior_variance / regularization.support.prior_variance
                    )
                    prior_changes *= ratio[:, indices]
                prior_changes = scatter_columns(prior_changes, indices, param_count)
                losses = losses.advance(estimate.params[0, indices] - params, step.transition, param_count)

            scores = compute_unit_scores(estimate, has_groups)
            scale = np.ravel(estimate.sandwich.score_scale)
            losses = _RowLosses.from_scores(scores, len(step.sample), scale).append_to(losses)
            prior_changes = np.vstack([prior_changes, np.zeros((len(step.sample), param_count))])

            penalized = ErrorDecomposition.from_scores(estimate, scores).invert_penalized_hessian()
            feedback = compute_feedback(estimate, scores, penalized)
            inverse = penalized.to_matrix() if feedback is None else feedback @ penalized.to_matrix()
            prior_effects = (prior_changes * regularization.penalty_weights) @ inverse.T
            changes = losses.compute_deletion_effects(inverse * scale, prior_effects)
            params = estimate.params[0]
            posterior_changes = changes / estimate.solution.variance
            yield params, changes

    def split_draws(self, draws: Draws, is_jackknife: bool, groups: Array | None) -> list[Draws]:
        """Return each step's part of the draws of all steps.

        A step's jackknife leaves out only the rows or clusters up to that step.
        """
        widths = np.array([step.regularization.param_count for step in self.steps])
        widths += (draws.values.shape[1] - widths.sum()) // len(widths)  # the noise entropy
        frequencies = np.concatenate([step.sample.frequencies[0] for step in self.steps])
        row_ends = np.cumsum([len(step.sample) for step in self.steps])
        parts = []
        for values, row_end in zip(
            np.split(draws.values, np.cumsum(widths)[:-1], axis=1), row_ends, strict=True
        ):
            if not is_jackknife or row_end == row_ends[-1]:
                parts.append(replace(draws, values=values))
                continue
            unit_counts = frequencies[:row_end]
            if groups is not None:
                unit_counts = np.bincount(groups[:row_end], unit_counts) > 0
            repeats = np.append(unit_counts, 0.0)[np.minimum(draws.units, len(unit_counts))]
            used = np.flatnonzero(repeats)
            weights = repeats[used] * (1 - 1 / max(repeats.sum(), 1.0))
            parts.append(
                Draws(
                    values[used], draws.units[used], weights, int(np.count_nonzero(unit_counts)) - len(used)
                )
            )
        return parts


def _follow_summary(
    problem: Problem, step: ChainStep, summary: ChainSummary | None
) -> tuple[Problem, str, Regularization]:
    """Return the arguments of the step's fit after ``summary``. Moved priors keep their means."""
    regularization = step.regularization
    if summary is None or step.transition is None:
        return problem, "dual", regularization
    # New coefficients start from the supports that the step had.
    extended = summary.extend_problem(
        replace(problem, spec=replace(problem.spec, support=regularization.support)), step.transition
    )
    if extended.inherited_prior is None:
        return extended, "dual", regularization
    inherited = extended.inherited_prior.support
    support = replace(regularization.support, natural_params=inherited.natural_params)
    has_moved = (support.points != inherited.points).any(axis=2)
    if has_moved.any():
        support = set_prior_means(support, np.where(has_moved, inherited.prior_mean, np.nan))
    return extended, "dual", replace(regularization, support=support)
