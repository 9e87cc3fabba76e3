"""A path's options, and its fit after one sample."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gmeest.base.solving import estimate_uncertainty
from gmeest.base.support_results import SupportResults
from gmeest.errors import GMEError, collect_warnings
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.options import get_matching_sandwich, is_model_based, is_resampled
from gmeest.inference.uncertainty import compute_step_uncertainty
from gmeest.learning.stability import MAX_TESTED_COEFFICIENTS
from gmeest.sequential.drift import DriftEstimate
from gmeest.sequential.scores import ScoreSummary


@dataclass(frozen=True)
class PathSettings:
    """The arguments of `learn` that apply to every sample. ``options`` are further keywords of ``update``."""

    by: Any
    memory: float | str
    keep_data: bool
    cov_type: str
    cov_kwds: dict[str, Any]
    options: dict[str, Any]

    def get_analytic_covariance(self) -> tuple[str, dict[str, Any]]:
        """Return ``cov_type`` and ``cov_kwds`` or, if they resample, those of the matching formula."""
        if not is_resampled(self.cov_type):
            return self.cov_type, self.cov_kwds
        groups = self.cov_kwds.get("groups")
        scheme = "block" if self.cov_kwds.get("block_length") else self.cov_kwds.get("scheme")
        cov_type = get_matching_sandwich(self.cov_type, scheme, groups is not None)
        # Not every model has HC2 and HC3.
        return "HC1" if cov_type.startswith("HC") else cov_type, {} if groups is None else {"groups": groups}


@dataclass
class PathStep:
    """A chain's fit after one sample. Its scores are summarized before its rows are removed."""

    results: SupportResults
    is_first: bool
    score_summary: ScoreSummary | None = None

    def summarize_scores(self, settings: PathSettings) -> ScoreSummary | None:
        """Return the summary for the stability test, which is robust if the path is; None without rows."""
        results = self.results
        parts = results.model.parts
        if (
            self.score_summary is not None
            or parts.data is None
            or len(results.params) > MAX_TESTED_COEFFICIENTS
        ):
            return self.score_summary
        solved = results.get_solved_sample()
        errors = solved.chain_errors
        has_drift = isinstance(solved.estimate, DriftEstimate)
        if isinstance(solved.estimate, DriftEstimate):
            errors = ErrorDecomposition.from_estimate(solved.estimate.sample_estimate)
            solved = replace(solved, errors=errors, chain_errors=errors)
        if has_drift or not (self.is_first or solved.estimate.problem.is_pooled):
            # Below full memory, the summary is of this sample's scores alone.
            parts = replace(parts, link=None)
            errors = solved.errors
        cov_type, cov_kwds = settings.get_analytic_covariance()
        if not errors.is_robust and not is_model_based(cov_type):
            with suppress(GMEError), collect_warnings():  # the first rows may be too few for a sandwich
                errors = estimate_uncertainty(parts, solved, cov_type, cov_kwds, None, True)[1].chain_errors
        self.score_summary = ScoreSummary.from_errors(errors, self.is_first and not has_drift).index_batch(0)
        return self.score_summary

    def release_pooled_rows(self, settings: PathSettings) -> None:
        """Free the fit's arrays over the previous samples, after summarizing its scores."""
        if self.results.has_pooled_rows:
            self.summarize_scores(settings)
            self.results.release_pooled_rows()

    def remove_data(self, settings: PathSettings) -> None:
        """Remove the fit's rows, after summarizing its scores."""
        if self.results.model.sample is not None:
            self.summarize_scores(settings)
            self.results.remove_data()


def list_score_summaries(steps: Sequence[PathStep], settings: PathSettings) -> list[ScoreSummary]:
    """Return the summaries on the last step's coefficients, of the steps after the last that has none."""
    model = steps[-1].results.model
    names = model.exog_names
    summaries: list[ScoreSummary] = []
    for step in steps:
        summary = step.summarize_scores(settings)
        if summary is None:
            summaries.clear()
        else:
            indices = model.definition.schema.find_previous_indices(step.results.model.exog_names, names)
            summaries.append(summary.add_columns(indices, len(names)))
    return summaries


def resample_steps(steps: Sequence[PathStep], settings: PathSettings) -> list[PathStep]:
    """Return the steps with the path's resampled covariance. Those with too few rows keep the asymptotic one.

    A discounted chain is resampled once, for all its steps. At full memory each is one fit to its rows.
    """
    options = settings.cov_kwds | {
        name: value for name, value in settings.options.items() if name in ("use_t", "bias_aware")
    }
    last = steps[-1].results.get_robustcov_results(settings.cov_type, **options)
    previous_draws = list(last.uncertainty.previous_draws)
    resampled_steps = [replace(steps[-1], results=last)]
    for step in steps[-2::-1]:
        results = step.results
        draws = previous_draws.pop() if previous_draws else None
        if draws is not None and len(draws.units) > 1:
            errors = results.get_solved_sample().errors
            uncertainty = compute_step_uncertainty(last.uncertainty, errors, draws, options.get("use_t"))
            results = results.replace_options(last.fit_options, uncertainty)
        elif results.cov_type != last.cov_type:
            with suppress(GMEError), collect_warnings():
                results = results.get_robustcov_results(settings.cov_type, **options)
        resampled_steps.append(replace(step, results=results))
        resampled_steps[-1].release_pooled_rows(settings)
    return resampled_steps[::-1]
