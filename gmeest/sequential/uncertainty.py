"""The covariance of a fit in a chain: which rows it needs, and how they are resampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError, SampleTooSmallError, warn
from gmeest.estimation.estimate import Estimate
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.covariance import Covariance
from gmeest.inference.deletion import delete_units
from gmeest.inference.options import (
    CovarianceOptions,
    count_repeats,
    has_dependent_scores,
    is_model_based,
    is_resampled,
    parse_covariance_options,
)
from gmeest.inference.resampling import Draws, ResidualPool, run_bootstrap, run_jackknife
from gmeest.inference.uncertainty import (
    Uncertainty,
    complete_options,
    compute_uncertainty,
    decompose_empirically,
)
from gmeest.sequential.chain import fit_problem, pool_problem
from gmeest.sequential.drift import DriftEstimate
from gmeest.sequential.drift_sandwich import RowScores, decompose_sample
from gmeest.sequential.labels import read_row_labels
from gmeest.sequential.options import FitOptions, copy_reusable_keywords
from gmeest.sequential.replay import ChainStep, Replay
from gmeest.sequential.sandwich import decompose_chain
from gmeest.sequential.state import ChainState, StoredSample

_KEEP_ROWS = "Keep the rows (keep_data=True, and no remove_data)"
# The draws of every step of a chain are kept up to this many values.
_MAX_ALL_STEP_VALUES = 2e7


def compute_chain_uncertainty(
    errors: ErrorDecomposition,
    stored: StoredSample,
    previous: ChainState | None,
    cov_type: str,
    cov_kwds: Mapping[str, Any] | None,
    use_t: bool | None,
    bias_aware: bool,
) -> tuple[Uncertainty, ErrorDecomposition]:
    """Return the requested covariance, and the decomposition whose scores the chain carries on.

    ``errors`` is the model-based decomposition of the fit to the sample ``stored``. If a later sample of a
    chain is too small for the covariance, that is NaN, with a warning.
    """
    samples = [stored]
    if previous is not None and not is_model_based(cov_type):
        samples = [*_select_previous_samples(previous, errors.estimate, cov_type, cov_kwds or {}), stored]
    request = _CovarianceRequest(cov_type, cov_kwds or {}, use_t, bias_aware)
    try:
        return _compute_requested_uncertainty(errors, samples, previous, request)
    except SampleTooSmallError as error:
        if previous is None:
            raise
        uncertainty = build_undefined_uncertainty(errors.estimate.problem.param_count, cov_type, error)
    is_one_cluster = len(samples) == 1 and has_dependent_scores(cov_type) and errors.sandwich.df_resid[0] > 0
    if not is_one_cluster or isinstance(errors.estimate, DriftEstimate):  # drift may have absorbed its score
        return uncertainty, errors
    # The sample is one more cluster for the samples after it.
    groups = np.zeros(len(errors.estimate.problem.sample), dtype=np.intp)
    options = CovarianceOptions("cluster", groups=groups, use_correction=False)
    return uncertainty, decompose_empirically(errors.estimate, options)


def build_undefined_uncertainty(param_count: int, cov_type: str, cause: SampleTooSmallError) -> Uncertainty:
    """Return a covariance of NaN, and warn of its ``cause``."""
    warn(f"The standard errors are NaN, as the sample is too small for them. {cause}")
    return Uncertainty(Covariance(np.full((param_count, 1), np.nan)), cov_type, "too small a sample")


@dataclass(frozen=True)
class _CovarianceRequest:
    """The user's keywords, before they are validated."""

    cov_type: str
    cov_kwds: Mapping[str, Any]
    use_t: bool | None
    bias_aware: bool

    def parse(self, problem: Problem, samples: Sequence[StoredSample]) -> CovarianceOptions:
        """Return the options for the rows of ``samples``, which ``problem`` or its extra term has."""
        keywords = dict(self.cov_kwds)
        if has_dependent_scores(self.cov_type):
            keywords.pop("independent_samples", None)
        options = parse_covariance_options(
            self.cov_type,
            keywords,
            self.use_t,
            self.bias_aware,
            partial(read_row_labels, [sample.data for sample in samples]),
            problem.estimator.get_capabilities(problem),
        )
        if options.cov_type == "asymptotic":
            return options
        fitted_samples = [problem.sample]
        if problem.extra is not None and len(samples) > 1:
            fitted_samples = [problem.estimator.transform_sample(sample.data.sample) for sample in samples]
        return complete_options(options, problem, fitted_samples)


def _compute_requested_uncertainty(
    errors: ErrorDecomposition,
    samples: Sequence[StoredSample],
    previous: ChainState | None,
    request: _CovarianceRequest,
) -> tuple[Uncertainty, ErrorDecomposition]:
    estimate = errors.estimate
    problem = estimate.problem
    if len(samples) > 1 and problem.extra is not None and problem.is_pooled:
        problem = pool_problem(problem, (sample.data.sample for sample in samples[:-1]))
        errors = ErrorDecomposition.from_estimate(fit_problem(problem, "dual"))
    options = request.parse(problem, samples)
    if options.cov_type == "asymptotic":
        return compute_uncertainty(errors, options)
    steps = [sample.step for sample in samples]
    if options.is_resampled:
        *previous_draws, draws = resample_chain(errors, steps, options)
        uncertainty, errors = compute_uncertainty(errors, options, draws)
        return replace(uncertainty, previous_draws=tuple(previous_draws)), errors
    if errors.sandwich.df_resid[0] <= 0:
        return compute_uncertainty(errors, options)
    empirical = None
    if isinstance(estimate, DriftEstimate) and len(samples) == 1:
        empirical = decompose_sample(estimate, options)
    elif isinstance(estimate, DriftEstimate):
        assert previous is not None
        has_same_sandwich = _has_same_sandwich(previous.options, request.cov_type, request.cov_kwds)
        empirical = RowScores.from_samples(estimate, samples, options).decompose(estimate, has_same_sandwich)
    elif problem.extra is not None and len(samples) > 1:
        empirical = decompose_chain(errors.estimate, steps, options)
    return compute_uncertainty(errors, options, empirical=empirical)


def compute_spanning_scores(
    estimate: DriftEstimate, stored: StoredSample, previous: ChainState, options: FitOptions
) -> RowScores | None:
    """Return the scores of all the rows, if the clusters or lags in ``options`` may span samples."""
    cov_kwds = options.cov_kwds or {}
    samples = [*_select_previous_samples(previous, estimate, options.cov_type, cov_kwds), stored]
    if len(samples) == 1:
        return None
    request = _CovarianceRequest(options.cov_type, cov_kwds, options.use_t, options.bias_aware)
    return RowScores.from_samples(estimate, samples, request.parse(estimate.problem, samples))


def _select_previous_samples(
    chain: ChainState, estimate: Estimate, cov_type: str, cov_kwds: Mapping[str, Any]
) -> list[StoredSample]:
    """Return the previous samples whose rows the covariance needs, or raise if they were removed.

    The list is empty if the chain's score covariance can stand for them. That requires the same sandwich in
    the previous fit, and scores that are uncorrelated between samples.
    """
    problem = estimate.problem
    stored_samples = chain.stored_samples
    has_drift = isinstance(estimate, DriftEstimate)
    if has_drift and is_resampled(cov_type):
        raise GMEError(
            f"cov_type={cov_type!r} resamples rows, which cannot show the drift between samples that "
            "memory='auto' estimates. Pass cov_type='HC1' or 'cluster'."
        )
    if stored_samples is not None and (problem.is_pooled or is_resampled(cov_type)):
        return list(stored_samples)
    if is_resampled(cov_type):
        raise GMEError(
            f"cov_type={cov_type!r} resamples all the samples of a chain, and the rows of some were removed. "
            f"{_KEEP_ROWS}, or pass cov_type='asymptotic'."
        )
    assert problem.extra is not None
    if not has_drift and problem.extra.weight == 0 and not estimate.regularization.is_informative.any():
        return []  # the covariance does not depend on the previous samples
    previous = chain.options
    is_same_sandwich = _has_same_sandwich(previous, cov_type, cov_kwds)
    if is_same_sandwich and (not has_dependent_scores(cov_type) or cov_kwds.get("independent_samples")):
        return []
    if stored_samples is not None:
        return list(stored_samples)
    if not is_same_sandwich:
        difference = "other groups" if previous.has_cov_type(cov_type) else repr(previous.cov_type)
        raise GMEError(
            f"cov_type={cov_type!r} needs the rows of the previous samples, which were fitted with "
            f"{difference} and then removed. {_KEEP_ROWS}, or use this covariance from the first sample on."
        )
    raise GMEError(
        f"cov_type={cov_type!r} needs the rows of the previous samples, as clusters and lags can span "
        f"samples, but they were removed. {_KEEP_ROWS}. If errors in different samples are uncorrelated, as "
        "when each cluster lies within one sample, add 'independent_samples': True to cov_kwds."
    )


def _has_same_sandwich(previous: FitOptions, cov_type: str, cov_kwds: Mapping[str, Any]) -> bool:
    has_same_groups = previous.cov_kwds is None or _get_group_columns(cov_kwds) in (
        None,
        _get_group_columns(previous.cov_kwds),
    )
    return previous.has_cov_type(cov_type) and has_same_groups


def _get_group_columns(cov_kwds: Mapping[str, Any]) -> set[str] | None:
    """Return the column names in ``groups``, or None if it has none."""
    keywords = copy_reusable_keywords(cov_kwds)
    if keywords is None or "groups" not in keywords:
        return None
    return {keywords["groups"]} if isinstance(keywords["groups"], str) else set(keywords["groups"])


def resample_chain(
    errors: ErrorDecomposition, steps: Sequence[ChainStep], options: CovarianceOptions
) -> list[Draws]:
    """Return the bootstrap's or the jackknife's draws of the last estimates, after those of earlier steps.

    Only a discounted chain has the latter. Rows are drawn within their samples.
    """
    estimate = errors.estimate
    problem = estimate.problem
    estimator = problem.estimator
    is_jackknife = options.cov_type == "jackknife"
    if sum(step.sample.nobs[0] for step in steps) < 2:
        raise SampleTooSmallError("Resampling needs at least two rows.")
    if is_jackknife and problem.extra is None:
        return [delete_units(errors, options)]

    residuals = None
    if not is_jackknife and options.scheme in ("residual", "wild"):
        counts = [count_repeats(step.sample.frequencies[0], "This bootstrap scheme") for step in steps]
        if options.groups is not None:
            options = replace(options, groups=np.repeat(options.groups, np.concatenate(counts)))
        steps = [
            replace(step, sample=_repeat_rows(step.sample, count))
            for step, count in zip(steps, counts, strict=True)
        ]
        residuals = _build_residual_pool(estimate, Sample.concatenate([step.sample for step in steps]))
    strata = np.repeat(np.arange(len(steps)), [len(step.sample) for step in steps])
    if problem.extra is None:  # nothing was discounted, so the chain is one fit to all its rows
        steps = [
            ChainStep(Sample.concatenate([step.sample for step in steps]), estimate.regularization, None)
        ]
    steps = [
        replace(step, regularization=estimator.adapt_regularization(step.regularization, step.sample))
        for step in steps
    ]

    frequencies = np.concatenate([step.sample.frequencies[0] for step in steps])
    cell_count = len(frequencies) * problem.param_count
    draw_count = (options.cluster_count or len(frequencies)) if is_jackknife else options.reps
    includes_all_steps = (
        len(steps) > 1 and draw_count * len(steps) * problem.param_count <= _MAX_ALL_STEP_VALUES
    )
    replay = Replay(estimator, problem.spec, steps, not is_jackknife, includes_all_steps)
    if is_jackknife:
        # A refit holds the frequencies, and one step's design at a time.
        cell_count = len(frequencies) + max(len(step.sample) for step in steps) * problem.param_count
        approximate = partial(replay.approximate_deletions, options.groups)
        tolerance = estimator.get_capabilities(problem).chain_deletion_tolerance
        draws = run_jackknife(replay, frequencies, options, cell_count, approximate, tolerance)
    else:
        draws = run_bootstrap(replay, frequencies, options, cell_count, strata, residuals)
    return replay.split_draws(draws, is_jackknife, options.groups) if includes_all_steps else [draws]


def _repeat_rows(sample: Sample, counts: Array) -> Sample:
    """Return a row for each count, since each gets its own residual."""
    if (counts == 1).all():
        return sample
    repeated = sample.take_rows(np.repeat(np.arange(len(counts)), counts))
    return replace(repeated, frequencies=np.ones((1, counts.sum())))


def _build_residual_pool(estimate: Estimate, sample: Sample) -> ResidualPool:
    """Return the residuals about the last estimates, inflated for lost degrees of freedom at most twofold."""
    problem: Problem = Problem(estimate.problem.estimator, sample, estimate.problem.spec)
    fitted, scale = problem.estimator.decompose_outcome(problem, estimate.params[0])
    inflation = np.sqrt(len(sample) / max(estimate.sandwich.df_resid[0], len(sample) / 4))
    return ResidualPool(fitted, inflation * (sample.endog[0] - fitted), scale)
