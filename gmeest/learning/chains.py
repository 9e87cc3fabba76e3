"""Feed samples to the chain behind a path."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from gmeest._progress import track_progress
from gmeest.base.model import EntropyModel
from gmeest.base.support_results import SupportResults
from gmeest.data.dataset import Source
from gmeest.data.splitting import SamplePartition, is_row_wise_formula
from gmeest.errors import GMEError, NoRowsError, SampleTooSmallError, collect_warnings, warn
from gmeest.inference.options import has_dependent_scores, is_resampled
from gmeest.learning.drift import rebuild_history
from gmeest.learning.messages import emit_grouped_warnings, format_label, warn_of_skipped_samples
from gmeest.learning.steps import PathSettings, PathStep, resample_steps
from gmeest.learning.times import SampleClock
from gmeest.sequential.drift import validate_drift
from gmeest.sequential.options import copy_reusable_keywords
from gmeest.sequential.uncertainty import build_undefined_uncertainty

# Without keep_data, a run at full memory still retains this much until it ends. The first estimates are the
# least precise, so summaries taken at them are those that the rows most often have to replace.
_MAX_RETAINED_CELLS = 4_000_000
_MAX_RETAINED_SAMPLES = 500

ModelBuilder: TypeAlias = Callable[[SamplePartition], EntropyModel[Any, Any]]


@dataclass(frozen=True)
class PathState:
    """The steps of the chain, and the labels of the samples that were fitted and skipped."""

    settings: PathSettings
    steps: list[PathStep] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    skipped_labels: list[Any] = field(default_factory=list)

    def add_samples(
        self,
        parts: Iterable[SamplePartition],
        progress: bool,
        build_model: ModelBuilder | None = None,
        previous: SupportResults | None = None,
    ) -> "PathState":
        """Return the state after further samples. A new path starts from ``previous``, or ``build_model``."""
        settings = self._resolve_covariance(self.steps[-1].results if self.steps else previous)
        run = _PathRun(replace(self, settings=settings), build_model, previous)
        for part in track_progress(parts, None, "Learning", " samples", progress):
            run.add_sample(part)
        if len(run.labels) == len(self.labels):
            raise GMEError("The data holds no sample with a complete row.")
        steps = run.steps
        if not settings.keep_data:
            steps[-1].remove_data(settings)
        elif is_resampled(settings.cov_type):
            steps = resample_steps(steps, settings)
        if run.skip_reason is not None:
            warn_of_skipped_samples(run.skipped_labels[len(self.skipped_labels) :], run.skip_reason)
        emit_grouped_warnings(run.warnings)
        return PathState(settings, steps, run.labels, run.skipped_labels)

    def _resolve_covariance(self, last: SupportResults | None) -> PathSettings:
        """Return the settings with a covariance that the chain after ``last`` can have."""
        settings = self.settings
        if not is_resampled(settings.cov_type):
            return settings
        if settings.memory == "auto" or (last is not None and last.get_chain_state().summary.drift):
            cov_type, cov_kwds = settings.get_analytic_covariance()
            warn(
                f"cov_type={settings.cov_type!r} resamples rows, which cannot show the drift between samples "
                f"that memory='auto' estimates. The path uses the matching cov_type={cov_type!r}."
            )
            return replace(settings, cov_type=cov_type, cov_kwds=cov_kwds)
        if not settings.keep_data:
            raise GMEError(
                f"cov_type={settings.cov_type!r} resamples every sample of a chain, so it needs "
                "keep_data=True and no remove_data. Without the rows, pass cov_type='asymptotic'."
            )
        return settings

    def remove_data(self) -> "PathState":
        """Remove the rows from these fits, and return the state that keeps no further ones."""
        for step in self.steps:
            step.remove_data(self.settings)
        return replace(self, settings=replace(self.settings, keep_data=False))


class _PathRun:
    """The mutable state of one call, on copies of the path's lists."""

    def __init__(
        self, state: PathState, build_model: ModelBuilder | None, previous: SupportResults | None
    ) -> None:
        settings = self.settings = state.settings
        self.build_model = build_model
        self.previous = previous
        self.steps = state.steps[:]
        self.labels = state.labels[:]
        self.skipped_labels = state.skipped_labels[:]
        self.clock = SampleClock(state.labels)
        self.skip_reason: NoRowsError | None = None
        self.warnings: list[tuple[Any, Warning]] = []  # each with its sample's label
        self.cell_count = 0
        self.fit_options: dict[str, Any] = settings.options | {
            "cov_type": settings.cov_type,
            "cov_kwds": settings.cov_kwds,
        }
        if is_resampled(settings.cov_type):  # the path is resampled once, after its last sample
            self.fit_options |= {"cov_type": "asymptotic", "cov_kwds": {}}
        if settings.memory == "auto" and self.steps:
            self.steps[-1] = rebuild_history(self.steps, settings, self.clock.times)

    def add_sample(self, part: SamplePartition) -> None:
        label = len(self.labels) + len(self.skipped_labels) if part.label is None else part.label
        try:
            with collect_warnings() as warnings:
                results = self._fit_sample(part, label)
        except NoRowsError as error:
            self.skip_reason = error
            self.skipped_labels.append(label)
            return
        except GMEError as error:
            raise type(error)(f"In sample {format_label(label)}: {error}") from error
        self.warnings += [(label, warning) for warning in warnings]
        self.cell_count += len(part.positions) * (part.frame.shape[1] + len(results.model.exog_names))
        self.steps.append(PathStep(results, is_first=not self.steps))
        self._release_rows()
        self.labels.append(label)
        self.clock.append(label)

    def _release_rows(self) -> None:
        steps = self.steps
        if self.settings.keep_data:
            if len(steps) > 1:
                steps[-2].release_pooled_rows(self.settings)
            return
        needs_rows = self.settings.memory == 1 or has_dependent_scores(self.settings.cov_type)
        has_capacity = self.cell_count <= _MAX_RETAINED_CELLS and len(self.labels) < _MAX_RETAINED_SAMPLES
        # The last fit holds the rows of those before it.
        for step in steps[-2:-1] if needs_rows and has_capacity else steps[-2:]:
            step.remove_data(self.settings)

    def _fit_sample(self, part: SamplePartition, label: Any) -> SupportResults:
        last = self.steps[-1].results if self.steps else self.previous
        if last is None:
            assert self.build_model is not None
            return self._fit_first_sample(self.build_model(part))
        if not self.steps and self.build_model is not None:
            with collect_warnings():  # it only validates the options against those of the previous model
                self.build_model(part)
        interval = self.clock.compute_interval(label)
        source = _build_source(part, last.model)
        return last.update(source, self.settings.memory, interval=interval, **self.fit_options)

    def _fit_first_sample(self, model: EntropyModel[Any, Any]) -> SupportResults:
        model.definition.estimator.validate_chain()
        if self.settings.memory == "auto":
            validate_drift(model.definition.estimator, len(model.exog_names))
        keywords = {name: value for name, value in self.fit_options.items() if name != "missing"}
        try:
            results = model.fit(**keywords)
        except SampleTooSmallError as error:
            asymptotic: dict[str, Any] = {"cov_type": "asymptotic", "cov_kwds": {}, "use_t": None}
            results = model.fit(**keywords | asymptotic)
            options = replace(
                results.fit_options,
                cov_type=keywords["cov_type"],
                cov_kwds=copy_reusable_keywords(keywords["cov_kwds"]),
                use_t=keywords.get("use_t"),
            )
            uncertainty = build_undefined_uncertainty(len(results.params), options.cov_type, error)
            results = results.replace_options(options, uncertainty)
        return results.replace_options(replace(results.fit_options, memory=self.settings.memory))


def _build_source(part: SamplePartition, model: EntropyModel[Any, Any]) -> Source:
    """Return the sample alone, unless a term such as a lag reads the frame's other rows."""
    formulas = [design.formula for design in model.designs.values()]
    if all(formula is None or is_row_wise_formula(formula) for formula in formulas):
        return Source.from_table(part.to_frame())
    return Source.from_table(part.frame, part.mask)
