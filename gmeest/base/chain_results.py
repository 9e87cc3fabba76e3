"""Results that can be continued on a further sample."""

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.base.definition import read_next_parts
from gmeest.base.fit_record import DerivedValues, DiagnosticsT, PredictionError, StatisticsT
from gmeest.base.fit_results import FitResults
from gmeest.base.options import read_memory
from gmeest.base.regularization import FixedRegularizer
from gmeest.errors import GMEError, validate_keywords
from gmeest.estimation.sample import Sample
from gmeest.inference.uncertainty import Uncertainty
from gmeest.sequential.history import DriftHistory
from gmeest.sequential.options import FIT_KEYWORDS, FitOptions
from gmeest.sequential.state import ChainState, StoredSamples
from gmeest.sequential.summary import ChainSummary


class ChainResults(FitResults[DiagnosticsT, StatisticsT]):
    """A family implements `_compute_chain_statistics`, and may implement `_compute_prediction_error`."""

    _is_last_sample_view = False

    def update(
        self,
        data: Any,
        memory: float | str | None = None,
        *,
        interval: float | None = None,
        missing: str | None = None,
        **options: Any,
    ) -> Self:
        """Learn from a further sample. These results stay as they are.

        Every option that is not given is that of these results.

        Parameters
        ----------
        data : DataFrame, or for a model made from arrays a tuple of its array arguments
            Columns keep their meaning, and a new level of a category starts from a fresh prior.
        memory : float or "auto", optional
            The weight on the earlier samples. 1 gives the fit to all rows. 0 is Bernardini Papalia's Eq. 8,
            which keeps only the last posterior. Values between forget geometrically. A chain begins with 1.
            ``"auto"`` gives each coefficient its own rate of drift, as in `learn`.
        interval : float, optional
            The time since the last sample, under ``memory="auto"``. The default is the mean so far.
        missing : {"drop", "raise"}, optional
        **options
            Those of the model's ``fit``, and its row-wise options, such as ``weights`` and ``freq_weights``,
            which must be given again if they were arrays. Column names carry over.

        Returns
        -------
        New results.

        Notes
        -----
        Automatic supports follow the rows so far, and given ones never change. A summary of the earlier rows
        stands for them while it is accurate. After that the rows are used. If they were removed, a
        summary that has become unreliable is an error.
        """
        definition = self.model.definition
        row_option_names = definition.schema.family.row_options
        row_options = {name: options.pop(name) for name in row_option_names if name in options}
        validate_keywords(options, ChainResults.update, (*FIT_KEYWORDS, *row_option_names))
        definition.estimator.validate_chain()
        memory = self.fit_options.memory if memory is None else read_memory(memory)
        if interval is not None and not (isinstance(interval, Real) and 0 < float(interval) < np.inf):
            raise GMEError(f"interval must be a positive number; got {interval!r}.")
        missing = definition.schema.missing if missing is None else missing
        state = self.get_chain_state()
        if memory == "auto" and state.summary.drift is None and self.model.sample is not None:
            state = replace(state, summary=self._summarize_chain(starts_drift=True))
        parts = read_next_parts(definition, state, data, memory, missing, row_options, interval)
        return self.model.from_parts(parts).fit(**self.fit_options.merge_keywords(options))

    def get_chain_state(self) -> ChainState:
        """Return what the next sample needs. Users call `update`."""
        parts = self.model.parts
        previous_samples = None if parts.link is None else parts.link.state.stored_samples
        stored_samples = None
        if parts.data is not None and (parts.link is None or previous_samples is not None):
            stored_samples = StoredSamples(self.get_stored_sample(), previous_samples)
        return ChainState(
            summary=self._chain_summary,
            names=self._labels,
            params=self._params,
            sample_count=self.record.sample_count,
            dropped_count=self.record.total_dropped_count,
            options=self.fit_options,
            stored_samples=stored_samples,
        )

    @property
    def _chain_summary(self) -> ChainSummary:
        if self.derived.chain_summary is None:
            self.derived.chain_summary = self._summarize_chain(self.fit_options.memory == "auto")
        return self.derived.chain_summary

    def _summarize_chain(self, starts_drift: bool) -> ChainSummary:
        link = self.model.parts.link
        points = None
        if link is not None:
            points = link.state.summary.get_expansion_points(link.transition, len(self._params))
        return ChainSummary.from_errors(self.get_solved_sample().chain_errors, points, starts_drift)

    def replace_history(self, history: DriftHistory) -> Self:
        """Return the same fit, to be continued from the losses of a learning path's samples."""
        derived = replace(self.derived, chain_summary=replace(self._chain_summary, drift=history))
        return type(self)(self.model, self.record, self.uncertainty, self._solved, derived)

    def compute_derived_values(self) -> DerivedValues[DiagnosticsT, StatisticsT]:
        self.derived.prediction_error = self._prediction_error
        if self.model.definition.estimator.capabilities.chain_error is None:
            self.derived.chain_summary = self._chain_summary
        return super().compute_derived_values()

    def remove_data(self) -> None:
        """Remove the rows. Estimates, tests, the summary, ``predict`` on new rows and `update` still work."""
        if self.record.sample_count > 1:
            self.derived.chain_statistics = self._chain_statistics
        super().remove_data()

    @property
    def has_pooled_rows(self) -> bool:
        """Whether the fit holds arrays over the earlier samples' rows."""
        return self._solved is not None and self._solved.has_pooled_rows

    def release_pooled_rows(self) -> None:
        """Free those arrays, so that a learning path takes linear memory.

        A method that needs them solves the program again, as on a loaded fit.
        """
        if self._solved is not None:
            self.compute_derived_values()
            self.model = self.model.replace_parts(
                regularizer=FixedRegularizer(self._solved.stored.regularization)
            )
            self._solved = None

    def replace_options(self, options: FitOptions, uncertainty: Uncertainty | None = None) -> Self:
        """Return the same fit with a learning path's options, and with its part of that path's resampling."""
        record = replace(self.record, options=options)
        return type(self)(
            self.model, record, uncertainty or self.uncertainty, self._solved, replace(self.derived)
        )

    @property
    def last_sample(self) -> Self:
        """These results, with ``nobs`` and the fit statistics of the last sample of a chain alone."""
        view = type(self)(self.model, self.record, self.uncertainty, self._solved, self.derived)
        view._is_last_sample_view = True
        return view

    @property
    def _reports_chain(self) -> bool:
        return self.record.sample_count > 1 and not self._is_last_sample_view

    @property
    def nobs(self) -> float:
        """The number of rows, counted by their frequencies, over all the samples of a chain."""
        return self.record.total_nobs if self._reports_chain else self._sample_nobs

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for missing values, over all the samples of a chain."""
        return self.record.total_dropped_count if self._reports_chain else self.record.dropped_count

    @property
    def widened(self) -> bool:
        """Whether this sample of a chain made an automatic support over twice as wide."""
        return self.record.was_widened

    @property
    def _statistics(self) -> StatisticsT:
        return self._chain_statistics if self._reports_chain else self._sample_statistics

    @property
    def _chain_statistics(self) -> StatisticsT:
        if self.derived.chain_statistics is None:
            self.derived.chain_statistics = self._compute_chain_statistics()
        return self.derived.chain_statistics

    def _compute_chain_statistics(self) -> StatisticsT:
        """Return the measures of fit over all samples; NaN where removed rows are needed."""
        raise NotImplementedError

    def _list_chain_samples(self) -> list[Sample] | None:
        """Return the rows of each sample of the chain, or None if any were removed."""
        parts = self.model.parts
        previous_samples = None if parts.link is None else parts.link.iterate_samples()
        if parts.data is None or previous_samples is None:
            return None
        return [*previous_samples, self._sample]

    def _pool_chain_samples(self) -> Any:
        """Return one sample of all the chain's rows, or None if any were removed."""
        samples = self._list_chain_samples()
        return None if samples is None else Sample.concatenate(samples)

    def _compute_prediction_error(self, previous_params: Array) -> PredictionError:
        """Return the error of the previous estimates on this sample. New coefficients are zero in them."""
        return PredictionError()

    @property
    def _prediction_error(self) -> PredictionError:
        if self.derived.prediction_error is None:
            link = self.model.parts.link
            if link is None:
                return PredictionError()
            previous_params = np.zeros(len(self._params))
            previous_params[link.transition.previous_indices] = link.state.params
            self.derived.prediction_error = self._compute_prediction_error(previous_params)
        return self.derived.prediction_error

    @property
    def prediction_rmse(self) -> float:
        """In a chain, the root mean squared error with which the last estimates predicted this sample."""
        error = self._prediction_error
        return float(np.sqrt(error.ssr / (error.total_weight or np.nan)))

    @property
    def prediction_rsquared(self) -> float:
        """The R-squared of that prediction. It is negative if this sample's own mean does better."""
        return compute_rsquared(self._prediction_error.ssr, self._prediction_error.tss)


def compute_rsquared(ssr: float, tss: float) -> float:
    """Return 1 - ssr / tss, or NaN if the outcome does not vary."""
    return 1 - ssr / tss if tss > 0 else float("nan")
