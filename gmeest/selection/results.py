"""The results of `SampleSelectionGME`: the test of selection, the warnings and the summary."""

from collections.abc import Sequence

import numpy as np
from statsmodels.stats.contrast import ContrastResults

from gmeest._jit import Array
from gmeest.base.fit_results import SummaryFields
from gmeest.base.hypotheses import build_t_test
from gmeest.report.estimates import format_count, format_interval
from gmeest.report.summary import Table, format_number
from gmeest.selection.family import MILLS_NAME, SELECTION_PREFIX
from gmeest.selection.posterior_results import PosteriorResults
from gmeest.selection.response import build_latent_error
from gmeest.selection.response_results import ResponseResults


class SelectionResults(PosteriorResults, ResponseResults):
    """A fitted `SampleSelectionGME`.

    ``params``, ``cov_params``, the tests and the tables of supports cover both equations: the outcome's
    coefficients by their names, then ``mills`` (rho times sigma) under the control function, then the
    selection equation's with the prefix ``select_``. Residuals, ``df_resid``, ``fvalue`` and
    ``noise_entropy`` are the outcome equation's.

    Examples
    --------
    >>> mroz = gmeest.datasets.load("mroz")
    >>> results = SampleSelectionGME.from_formula("lwage ~ educ", mroz, "inlf ~ educ + kidslt6").fit()
    >>> results.predict({"educ": 12, "kidslt6": [0, 1]}, which="prob").round(2).tolist()
    [0.61, 0.37]
    """

    saved_kind = "selection"

    def selection_test(self) -> ContrastResults:
        """Test the hypothesis of no selection, rho = 0.

        The standard error of ``mills`` allows for the bias of shrinking it towards zero. Under the hypothesis
        there is none, so this test leaves that allowance out, and is the more powerful.

        Returns
        -------
        ContrastResults
            As from `build_t_test`.
        """
        if not self._corrects_selection:
            raise build_latent_error("a test of selection")
        standard_errors = self.uncertainty.sampling_errors
        if standard_errors is None:
            variances = self._compute_standard_errors() ** 2
            bias = self._diagnostics.mills_bias if self.uncertainty.bias_aware else 0.0
            standard_errors = np.sqrt(np.maximum(variances - bias**2, 1e-8 * variances))
        index = [self._outcome_count]
        return build_t_test(
            self._params[index], np.zeros(1), standard_errors[index], self.df_resid_inference, self.use_t
        )

    def _describe_selection_test(self) -> str:
        return "The test of no selection leaves out its shrinkage bias."

    def _list_warnings(self) -> list[str]:
        messages = []
        if self._is_separated:
            messages.append(
                "The selection regressors separate the selected rows from the others perfectly. The supports "
                "keep the estimates finite, and determine their size."
            )
        if self._corrects_selection and self.rho_at_bound:
            messages.append(
                f"rho is {self.rho:.3f}, at or next to its bound. The two equations may share one error, "
                "or the model may be misspecified."
            )
        return messages

    def _find_unexplained_bounds(self) -> Array:
        is_at_bound = self.record.is_at_bound.copy()
        if self._corrects_selection:
            is_at_bound[self._outcome_count] &= not self.rho_at_bound
            is_at_bound[-len(self.model.selection_design.names) :] &= not self._is_separated
        return is_at_bound

    def _get_title(self) -> str:
        return "Sample Selection GME Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        shared_left, shared_right = super()._list_summary_fields()
        left = [
            ("Selected by:", self.model.selection_design.outcome or "outcome present"),
            ("Estimator:", self.model.estimator),
            *shared_left[:2],
            ("Selected:", format_count(self.nobs_selected)),
            ("Not selected:", format_count(self.nobs_unselected)),
            *shared_left[2:],
        ]
        right = [
            ("sigma:", format_number(self.sigma)),
            *self._list_estimator_fields(),
            *shared_right,
            *self._list_noise_fields(),
        ]
        return left, right

    def _list_noise_fields(self) -> SummaryFields:
        return [
            ("Noise entropy:", f"{self.noise_entropy:.4f}"),
            ("Error support:", format_interval(self._diagnostics.error_points)),
        ]

    def _list_estimator_fields(self) -> SummaryFields:
        latent = self._diagnostics.latent
        if latent is not None:
            return [
                ("Latent support:", format_interval(latent.latent_points)),
                ("Latent entropy:", f"{latent.latent_entropy:.4f}"),
                ("Noise entropy, unselected:", f"{latent.noise_entropy:.4f}"),
            ]
        letter = "t" if self.use_t else "z"
        test = self.selection_test()
        return [
            ("rho:", f"{self.rho:.4f} !" if self.rho_at_bound else f"{self.rho:.4f}"),
            (f"No selection, {letter}:", format_number(test.tvalue.item(), 3)),
            (f"No selection, P>|{letter}|:", f"{test.pvalue.item():.3f}"),
        ]

    def _build_tables(self, names: Sequence[str], alpha: float) -> list[Table]:
        boundary = len(names) - len(self.model.selection_design.names)
        title = "Selection equation" if self._corrects_selection else "Equation of the unselected rows"
        selection_names = [str(name).removeprefix(SELECTION_PREFIX) for name in names[boundary:]]
        return [
            self.coefficient_table(alpha, names[:boundary], slice(boundary), "Outcome equation"),
            self.coefficient_table(alpha, selection_names, slice(boundary, None), title),
        ]

    def summary_notes(self) -> list[str]:
        notes = super().summary_notes()
        if not self._corrects_selection:
            return [
                *notes,
                "The latent estimator corrects no selection bias: its outcome equation equals GME on the "
                "selected rows. estimator='control_function' does correct it.",
                "The second equation has no outcome, so its standard errors mostly reflect the supports.",
            ]
        notes.append(f"{MILLS_NAME} is rho times sigma. {self._describe_selection_test()}")
        if not self._diagnostics.has_exclusion:
            notes.append(
                "No variable is excluded from the outcome equation. The correction then rests on the normal "
                "distribution's shape and on the supports alone."
            )
        return notes
