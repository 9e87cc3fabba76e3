"""A path under ``memory="auto"``: its rates of drift, and its estimates given all the samples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from gmeest.base.options import validate_fraction
from gmeest.base.support_results import SupportResults
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss
from gmeest.errors import GMEError
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.covariance import compute_psd_factor
from gmeest.inference.options import has_dependent_scores, is_model_based
from gmeest.learning import plots
from gmeest.learning.steps import PathSettings, PathStep, list_score_summaries
from gmeest.learning.times import SampleClock
from gmeest.report.support_plots import select_terms
from gmeest.sequential.drift import DriftEstimate
from gmeest.sequential.history import (
    MAX_SAMPLE_LOSSES,
    DriftHistory,
    SampleLoss,
    append_loss,
    compute_score_whitening,
)
from gmeest.sequential.scores import ScoreSummary
from gmeest.sequential.smoother import ResponseCovariance, Smoother, estimate_smoothed
from gmeest.sequential.uncertainty import compute_spanning_scores


class SmoothedPath:
    """Each sample's coefficients, given all the samples of a path. Tables have a row for each sample.

    Attributes
    ----------
    params : DataFrame
        The smoothed estimates.
    bse : DataFrame
        The standard errors allow for drift, and for the uncertainty of its rates.
    filtered_params : DataFrame
        The path's own estimates, given the samples so far.
    """

    def __init__(
        self, params: pd.DataFrame, bse: pd.DataFrame, filtered_params: pd.DataFrame, last: SupportResults
    ) -> None:
        self.params = params
        self.bse = bse
        self.filtered_params = filtered_params
        self._df = last.uncertainty.df if last.use_t else np.inf
        self._bounds = last._get_known_bounds()

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Pointwise confidence intervals, within any given bounds.

        Parameters
        ----------
        alpha : float

        Returns
        -------
        DataFrame
            With the column groups ``"lower"`` and ``"upper"``.
        """
        margin = -special.stdtrit(self._df, validate_fraction("alpha", alpha, inclusive=False) / 2) * self.bse
        sides = {"lower": self.params - margin, "upper": self.params + margin}
        return pd.concat({side: values.clip(*self._bounds, axis=1) for side, values in sides.items()}, axis=1)

    def plot(self, terms: Sequence[str] | str | None = None, alpha: float = 0.05, ax: Any = None) -> Any:
        """Draw each term's estimates with their bands, beside the path's own.

        Parameters
        ----------
        terms : str or list of str, optional
        alpha : float
        ax : an Axes for each term, optional

        Returns
        -------
        Figure
        """
        return plots.plot_smoothed_path(self, select_terms(self.params.columns, terms, ax), alpha, ax)

    def __repr__(self) -> str:
        return f"<SmoothedPath over {len(self.params)} samples; see params, bse and plot()>"


def build_drift_table(last: SupportResults, settings: PathSettings, clock: SampleClock) -> pd.DataFrame:
    """Return `LearningPath.drift`."""
    if settings.memory != "auto":
        raise GMEError(f"Only memory='auto' estimates drift, and this path has memory={settings.memory:g}.")
    history = last.get_chain_state().summary.drift
    rates = None if history is None else history.rates
    columns: dict[str, Any] = {"probability": np.nan, "step_sd": np.nan, "memory": 1.0}
    if rates is not None:
        time_scale = 1.0 if clock.unit else np.sqrt(clock.mean_interval)
        columns = {
            "probability": rates.probability[0],
            "step_sd": rates.step_sd[0] * time_scale,
            "memory": rates.memory[0],
        }
    elif history is None:  # an earlier version chose one memory for all
        columns["memory"] = last.fit_options.memory
    return pd.DataFrame(columns, index=last.params.index)


def list_sample_losses(
    steps: Sequence[PathStep], settings: PathSettings, times: Sequence[float]
) -> list[SampleLoss]:
    """Return the own loss of each of the last samples that have a `ScoreSummary`, at any memory."""
    summaries = [summary.index_batch(None) for summary in list_score_summaries(steps, settings)]
    losses = []
    previous = None
    for summary, time in zip(summaries, times[len(times) - len(summaries) :], strict=True):
        if summary.memory == 0 or (previous is None and summary.memory is None):
            losses.append(SampleLoss.from_summary(summary, time))
        elif previous is None:
            pass  # its own part cannot be separated from that of earlier samples, which have no summary
        elif summary.memory is None:
            losses.append(_subtract_pooled(summary, previous, time))
        else:
            score = previous.score + matvec(previous.hessian, previous.params - summary.params)
            own_summary = replace(
                summary,
                score=summary.score - summary.memory * score,
                hessian=summary.hessian - summary.memory * previous.hessian,
            )
            losses.append(SampleLoss.from_summary(own_summary, time))
        previous = summary
    return losses


def _subtract_pooled(summary: ScoreSummary, previous: ScoreSummary, time: float) -> SampleLoss:
    """Return the loss of the sample between two fits at full memory."""
    current_loss = SampleLoss.from_summary(summary, time)
    previous_loss = SampleLoss.from_summary(previous, time).replace_noise(summary.noise_variance)
    # The differences are taken where the later Hessian is the identity, so that they keep their digits.
    basis = compute_score_whitening(
        replace(summary, model_factor=current_loss.matrix[:, :, :-1], noise_variance=np.ones(1)[None])
    )
    projection = (current_loss.matrix[:, :, :-1] @ basis).mT @ current_loss.matrix[:, :, :-1]
    derivatives = []
    for loss in (current_loss, previous_loss):
        factor = loss.matrix[:, :, :-1] @ basis
        residuals = QuadraticLoss.from_matrix(loss.matrix).compute_residuals(summary.params)
        robust_factor = loss.get_score_factor(True) @ basis
        derivatives.append(
            (factor.mT @ factor, matvec(factor.mT, residuals), robust_factor.mT @ robust_factor)
        )
    hessian, score, robust = (first - second for first, second in zip(*derivatives, strict=True))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian)
    singular_values = np.sqrt(np.where(eigenvalues > 1e-10, eigenvalues, 0.0))
    factor = singular_values[:, :, None] * eigenvectors.mT @ projection
    residuals = matvec(eigenvectors.mT, score) / np.where(singular_values > 0, singular_values, np.inf)
    own_loss = QuadraticLoss(factor, matvec(factor, summary.params) + residuals)
    own_factor = None if current_loss.robust_factor is None else compute_psd_factor(robust[0]) @ projection
    return replace(SampleLoss.from_loss(own_loss, summary.noise_variance, time), robust_factor=own_factor)


def rebuild_history(steps: Sequence[PathStep], settings: PathSettings, times: Sequence[float]) -> PathStep:
    """Return the last step with a `DriftHistory`, so that ``"auto"`` can draw on a path at a fixed memory."""
    last = steps[-1]
    if last.results.get_chain_state().summary.drift is not None:
        return last
    losses = list_sample_losses(steps, settings, times)
    if not losses:
        return last
    start = losses[0].time
    merged: tuple[SampleLoss, ...] = ()
    merged = reduce(append_loss, (replace(loss, time=loss.time - start) for loss in losses), merged)
    return replace(last, results=last.results.replace_history(DriftHistory(merged, times[-1] - start)))


def smooth_path(
    steps: Sequence[PathStep], settings: PathSettings, filtered_params: pd.DataFrame
) -> SmoothedPath:
    """Return `LearningPath.smooth`."""
    last = steps[-1].results
    history = last.get_chain_state().summary.drift
    if settings.memory != "auto" or history is None:
        raise GMEError(
            "smooth needs a path whose last sample had memory='auto'. Pass that to learn or update."
        )
    if history.objective is None or history.rates is None:  # there is only one sample
        return SmoothedPath(filtered_params, filtered_params * 0 + last.bse, filtered_params, last)
    clock = SampleClock(filtered_params.index)
    losses = list_sample_losses(steps, settings, clock.times)
    index = filtered_params.index[-len(losses) :]
    losses = [*_list_prior_losses(steps[0].results, last), *losses]
    is_robust = (
        not is_model_based(settings.cov_type)
        or last.model.definition.estimator.capabilities.has_empirical_scores
    )
    response_covariance = _get_response_covariance(last)
    quadratic_losses = []
    error_factors = []
    origin = last.params.to_numpy()[None]
    for window, indices in _iterate_windows(losses):
        smoother = Smoother.from_losses(
            window, history.objective, origin, history.mean_interval, history.rates.working_ratio
        )
        for marginal in map(smoother.marginalize, indices):
            quadratic_losses.append(marginal.build_loss(history.objective.dispersion).matrix)
            error_factors.append(marginal.compute_error_factor(is_robust, None, response_covariance))
    definition = last.model.definition
    empty_sample = history.objective.empty_sample
    if empty_sample is None:
        no_rows = np.empty((1, 0))
        empty_sample = Sample(endog=no_rows, exog=no_rows[:, :, None], frequencies=no_rows, weights=None)
    estimate = estimate_smoothed(
        Problem(definition.estimator, empty_sample, definition.spec),
        history.objective,
        QuadraticLoss.from_matrix(np.concatenate(quadratic_losses)),
        np.concatenate(error_factors),
    )
    errors = ErrorDecomposition.from_estimate(estimate)
    converged = estimate.solution.converged[:, None]
    params, bse = (
        pd.DataFrame(np.where(converged, values, np.nan)[-len(index) :], index, filtered_params.columns)
        for values in (estimate.params, np.sqrt(errors.compute_variances()))
    )
    bse[[np.isnan(step.results.uncertainty.covariance.factor).any() for step in steps[-len(index) :]]] = (
        np.nan
    )
    return SmoothedPath(params, bse, filtered_params.iloc[-len(index) :], last)


def _list_prior_losses(first: SupportResults, last: SupportResults) -> list[SampleLoss]:
    """Return the losses from before the path, if it began with an automatic chain as its ``prior``."""
    history = first.get_chain_state().summary.drift
    if history is None:
        return []
    names = last.model.exog_names
    indices = last.model.definition.schema.find_previous_indices(first.model.exog_names, names)
    return [
        replace(loss.add_columns(indices, len(names)), time=loss.time - history.elapsed_time)
        for loss in history.losses[:-1]
    ]


def _get_response_covariance(last: SupportResults) -> ResponseCovariance | None:
    """Return the covariance over all the rows, if the last fit had them and clusters may span samples."""
    link = last.model.parts.link
    if link is None or not has_dependent_scores(last.cov_type) or last.bse.isna().all():
        return None
    solved = last.get_solved_sample()
    assert isinstance(solved.estimate, DriftEstimate)
    scores = compute_spanning_scores(solved.estimate, solved.stored, link.state, last.fit_options)
    return None if scores is None else scores.compute_response_factor


def _iterate_windows(losses: Sequence[SampleLoss]) -> Iterator[tuple[list[SampleLoss], range]]:
    """Yield, for each run of losses, that run amid the others merged by distance, and its indices."""
    runs = [losses[start : start + MAX_SAMPLE_LOSSES] for start in range(0, len(losses), MAX_SAMPLE_LOSSES)]
    later: list[tuple[SampleLoss, ...]] = [()]
    for run in runs[:0:-1]:
        later.append(reduce(append_loss, run[::-1], later[-1]))
    previous_losses: tuple[SampleLoss, ...] = ()
    for run, after in zip(runs, later[::-1], strict=True):
        yield (
            [*previous_losses, *run, *after[::-1]],
            range(len(previous_losses), len(previous_losses) + len(run)),
        )
        previous_losses = reduce(append_loss, run, previous_losses)
