"""The results of an `EntropyModel`: counts, tests, influence and the summary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias

import numpy as np
import pandas as pd
from statsmodels.stats.contrast import ContrastResults

from gmeest._jit import Array
from gmeest.base import hypotheses
from gmeest.base.coefficient_results import CoefficientResults
from gmeest.base.family import list_slope_names
from gmeest.base.fit_record import DerivedValues, DiagnosticsT, FitRecord, StatisticsT
from gmeest.base.influence import Influence, compute_influence
from gmeest.base.regularization import FixedRegularizer, LabeledRegularization
from gmeest.base.solving import SolvedSample, estimate_uncertainty
from gmeest.entropy.information import compute_noise_entropy
from gmeest.entropy.program import Restrictions
from gmeest.entropy.support import Support
from gmeest.errors import BoundWarning, GMEError, warn
from gmeest.estimation.sample import Sample
from gmeest.inference.information import compute_entropy_ratio
from gmeest.inference.uncertainty import Uncertainty
from gmeest.report import estimates
from gmeest.report.frames import FrameSummary
from gmeest.report.summary import Summary, Table
from gmeest.sequential.drift import DriftEstimate
from gmeest.sequential.options import FitOptions, copy_reusable_keywords
from gmeest.sequential.state import LabeledSample, StoredSample

if TYPE_CHECKING:
    from gmeest.base.model import EntropyModel

SummaryFields: TypeAlias = list[tuple[str, str]]


class FitResults(CoefficientResults, Generic[DiagnosticsT, StatisticsT]):
    """A fitted model. A family sets ``saved_kind``, and adds ``predict``.

    Whatever it computes from the rows and reports after they are removed goes in two records, which
    `_compute_diagnostics` and `_compute_sample_statistics` return. It adds to the summary through
    `_get_title`, `_list_summary_fields`, `_build_tables` and `_list_warnings`.

    Attributes
    ----------
    model : EntropyModel
    record : FitRecord
    derived : DerivedValues
    """

    _warning_category: type[Warning] = BoundWarning

    def __init__(
        self,
        model: "EntropyModel[Any, Any]",
        record: FitRecord,
        uncertainty: Uncertainty,
        solved: SolvedSample | None,
        derived: DerivedValues[DiagnosticsT, StatisticsT] | None = None,
    ) -> None:
        super().__init__(model.exog_names, record.params, uncertainty)
        self.model = model
        self.record = record
        self.derived = derived or DerivedValues()
        self._solved = solved

    def emit_warnings(self) -> None:
        """Warn of each thing that needs the user's attention. The model's ``fit`` calls this."""
        for message in self._list_warnings():
            warn(message, self._warning_category)

    def _list_warnings(self) -> list[str]:
        """Return the messages that are both warnings and notes in the summary."""
        return []

    @property
    def _data(self) -> LabeledSample:
        return self._get_unchanged_data()

    def _get_unchanged_data(self) -> LabeledSample:
        data = self.model.parts.data
        if data is None:
            raise GMEError("This needs the rows of the data, which were removed from these results.")
        if data.dataset is not None:
            data.dataset.validate_unchanged()
        return data

    @property
    def _sample(self) -> Sample:
        return self._data.sample

    def get_solved_sample(self) -> SolvedSample:
        """Return the estimator's fit on arrays. A loaded fit is solved again on first use."""
        self._get_unchanged_data()
        if self._solved is None:
            self._solved = self.model.solve("dual")
        return self._solved

    def _get_refittable_sample(self, method_name: str) -> SolvedSample:
        """Return `get_solved_sample`, for a method that solves its problem again with changes."""
        solved = self.get_solved_sample()
        if isinstance(solved.estimate, DriftEstimate):
            raise GMEError(
                f"{method_name} refits one entropy program, and a chain that has had memory='auto' averages "
                "over many. Use t_test or wald_test, or a chain with a number as its memory."
            )
        return solved

    def get_stored_sample(self) -> StoredSample:
        """Return this sample's rows with their regularization, without solving again."""
        data = self._data
        if self._solved is not None:
            return self._solved.stored
        parts = self.model.parts
        assert isinstance(parts.regularizer, FixedRegularizer)
        return StoredSample(
            data, parts.regularizer.regularization, None if parts.link is None else parts.link.transition
        )

    def _label_rows(self, values: Array, row_indices: Any = slice(None)) -> pd.Series:
        return pd.Series(values, index=self._data.index[row_indices], copy=True)

    def _read_exog(self, exog: Any, transform: bool) -> tuple[Array, pd.Index | None]:
        """Return the design matrix for the ``exog`` of ``predict``, and the labels of its rows."""
        if exog is None:
            return self._sample.exog[0], self._data.index
        design = self.model.design
        return (design if transform else design.to_array_design()).exog(exog)

    def _compute_diagnostics(self) -> DiagnosticsT:
        raise NotImplementedError

    def _compute_sample_statistics(self) -> StatisticsT:
        raise NotImplementedError

    @property
    def _diagnostics(self) -> DiagnosticsT:
        if self.derived.diagnostics is None:
            self.derived.diagnostics = self._compute_diagnostics()
        return self.derived.diagnostics

    @property
    def _sample_statistics(self) -> StatisticsT:
        if self.derived.sample_statistics is None:
            self.derived.sample_statistics = self._compute_sample_statistics()
        return self.derived.sample_statistics

    @property
    def _statistics(self) -> StatisticsT:
        """The measures of fit that these results report."""
        return self._sample_statistics

    def compute_derived_values(self) -> DerivedValues[DiagnosticsT, StatisticsT]:
        """Return `derived` with every value that outlives the rows."""
        self.derived.diagnostics = self._diagnostics
        self.derived.sample_statistics = self._sample_statistics
        self.derived.noise_entropy = self.noise_entropy
        return self.derived

    @property
    def nobs(self) -> float:
        """The number of rows, counted by their frequencies, over all the samples of a chain."""
        return self.record.total_nobs

    @property
    def n_dropped(self) -> int:
        """The number of rows dropped for missing values, over all the samples of a chain."""
        return self.record.total_dropped_count

    @property
    def df_resid(self) -> float:
        """Rows less the rank of the design, over all the samples of a chain."""
        return self.record.df_resid

    @property
    def method(self) -> str:
        """The solver."""
        return self.record.method

    @property
    def fit_options(self) -> FitOptions:
        """The arguments of ``fit`` and the ``memory``, which are the defaults of ``update``."""
        return self.record.options

    @property
    def regularization(self) -> LabeledRegularization:
        """The supports, priors, weights and restrictions of this fit. As ``support``, they reproduce it."""
        return LabeledRegularization.from_regularization(
            self.get_stored_sample().regularization, self.model.definition
        )

    @property
    def binding(self) -> pd.Series:
        """For each linear restriction, whether it holds the estimates back. An equality always counts."""
        return pd.Series(
            self.record.is_binding, index=list(self.record.restriction_labels), dtype=bool, copy=True
        )

    @property
    def noise_entropy(self) -> float:
        """The normalised entropy of this sample's errors; NaN for a model that has no error support."""
        if self.derived.noise_entropy is None:
            errors = self._get_error_multipliers()
            self.derived.noise_entropy = (
                float("nan") if errors is None else float(compute_noise_entropy(*errors)[0])
            )
        return self.derived.noise_entropy

    def _get_error_multipliers(self) -> tuple[Support, Array, Array] | None:
        """Return the support, multipliers and weights of this sample's errors."""
        optimum = self.get_solved_sample().estimate.optimum
        multipliers = optimum.get_error_multipliers()
        if multipliers is None:
            return None
        support = optimum.regularization.get_errors().support
        rows = slice(-len(self._sample), None)
        if support.points.shape[1] > 1:
            support = support.select(rows)
        return support, multipliers[0][:, rows], multipliers[1][:, rows]

    def _list_slope_names(self) -> list[str]:
        return list_slope_names(self.model.design)

    def _test_all_slopes(self) -> ContrastResults | None:
        try:
            return self.f_test(dict.fromkeys(self._list_slope_names(), 0.0)) if self.df_resid > 0 else None
        except GMEError:
            return None

    @property
    def fvalue(self) -> float:
        """The F statistic that all slopes are zero, under the fit's covariance; NaN if it has none."""
        test = self._test_all_slopes()
        return float("nan") if test is None else float(test.fvalue)

    @property
    def f_pvalue(self) -> float:
        """The p value of `fvalue`."""
        test = self._test_all_slopes()
        return float("nan") if test is None else float(test.pvalue)

    def _get_term_columns(self) -> dict[str, list[str]]:
        return self.model.term_columns

    def t_test_pairwise(
        self,
        term_name: str,
        method: Any = "hs",
        alpha: float = 0.05,
        factor_labels: Sequence[str] | None = None,
    ) -> Any:
        """Compare every two levels of a category, with p values adjusted for their number.

        Parameters
        ----------
        term_name : str
            A term that is one categorical factor, such as ``"C(region)"``.
        method : str or list of str
            As in statsmodels' ``multipletests``.
        alpha : float
        factor_labels : list of str, optional
            To print in place of the levels.

        Returns
        -------
        MultiCompResult
            With the table in ``result_frame``.
        """
        levels, level_rows = self.model.get_level_contrasts(term_name)
        return hypotheses.run_pairwise_tests(
            self, term_name, levels, level_rows, method, alpha, factor_labels
        )

    def entropy_ratio_test(self, r_matrix: Any, use_f: bool = False) -> ContrastResults:
        """Test linear hypotheses by the entropy that imposing them costs.

        The statistic is twice the rise in the objective, scaled so that it is chi-square under the fit's
        covariance. It is infinite if given supports cannot hold the data under the hypothesis. After
        ``bias_aware=False`` it is the textbook's, which assumes independent errors of one variance.

        Parameters
        ----------
        r_matrix : str, array or tuple
            As in `t_test`.
        use_f : bool
            Divide by the number of restrictions, and use the F distribution.

        Returns
        -------
        ContrastResults
        """
        matrix, values = hypotheses.read_hypothesis(r_matrix, self._labels)
        self._validate_test_rank(r_matrix)
        label = f"the hypothesis {r_matrix!r}" if isinstance(r_matrix, str) else "the hypothesis"
        hypothesis = Restrictions(
            matrix[None], values[None], np.ones(len(matrix), dtype=bool), (label,) * len(matrix)
        )
        solved = self._get_refittable_sample("entropy_ratio_test")
        covariance = self.uncertainty.covariance if self.uncertainty.bias_aware else None
        statistic, df = compute_entropy_ratio(
            solved.errors, hypothesis, covariance, self.model.get_equation_labels(solved)
        )
        return hypotheses.build_joint_test(statistic, df, self.uncertainty.df, use_f)

    def get_robustcov_results(
        self,
        cov_type: str = "HC1",
        use_t: bool | None = None,
        *,
        bias_aware: bool | None = None,
        **cov_kwds: Any,
    ) -> Self:
        """Return the same fit with another covariance.

        Parameters
        ----------
        cov_type, use_t, bias_aware
            As in the model's ``fit``. By default a fit that uses Student's t keeps it, as in statsmodels, and
            ``bias_aware`` is the fit's.
        **cov_kwds
            Its ``cov_kwds``, such as ``groups``.

        Returns
        -------
        New results. These stay as they are.
        """
        if use_t is None:
            use_t = True if self.use_t else self.fit_options.use_t
        if bias_aware is None:
            bias_aware = self.fit_options.bias_aware
        uncertainty, solved = estimate_uncertainty(
            self.model.parts, self.get_solved_sample(), cov_type, cov_kwds, use_t, bias_aware
        )
        options = replace(
            self.fit_options,
            cov_type=cov_type,
            cov_kwds=copy_reusable_keywords(cov_kwds),
            use_t=use_t,
            bias_aware=bias_aware,
        )
        derived = replace(self.derived, chain_summary=None)  # it holds the scores of the other covariance
        return type(self)(self.model, replace(self.record, options=options), uncertainty, solved, derived)

    def get_influence(self, n_jobs: int | None = None, progress: bool = True) -> Influence:
        """Return leverage, Cook's distance and the other measures of each row's influence.

        Parameters
        ----------
        n_jobs : int, optional
            Workers, through joblib.
        progress : bool
            Whether long work shows a progress bar.

        Returns
        -------
        Influence
        """
        return compute_influence(
            self._get_refittable_sample("get_influence"), self._names.view(), n_jobs, progress
        )

    def _get_known_bounds(self) -> tuple[Array, Array]:
        spec = self.model.definition.spec
        lower = np.where(spec.is_automatic, -np.inf, self.record.support.lower[0])
        upper = np.where(spec.is_automatic, np.inf, self.record.support.upper[0])
        if spec.restrictions is None:
            return lower, upper
        for row, bound in zip(spec.restrictions.matrix[0], spec.restrictions.bound[0], strict=True):
            indices = np.flatnonzero(row)
            if len(indices) != 1:
                continue
            value = bound / row[indices] + 0.0
            if row[indices[0]] > 0:
                upper[indices] = np.minimum(upper[indices], value)
            else:
                lower[indices] = np.maximum(lower[indices], value)
        return lower, upper

    def summary(
        self,
        yname: str | None = None,
        xname: Sequence[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
        slim: bool = False,
    ) -> Summary:
        """Return the summary, which prints as text and has ``as_html``, ``as_latex`` and ``as_csv``.

        Parameters
        ----------
        yname, xname : optional
            To print in place of the names of the outcome and the coefficients.
        title : str, optional
        alpha : float
            Intervals have the level 1 - ``alpha``.
        slim : bool
            Leave out the tables of supports and restrictions, and most of the header.

        Returns
        -------
        Summary
        """
        names = self._labels if xname is None else list(xname)
        if len(names) != len(self._labels):
            raise GMEError(f"xname has {len(names)} names for {len(self._labels)} coefficients.")
        left, right = self._list_summary_fields()
        if slim:
            left = [("No. Observations:", estimates.format_count(self.nobs))]
            right = right[:1]
        left = [("Dep. Variable:", yname or self.model.endog_names), *left]
        right = [*right, ("Covariance Type:", self.cov_type)]
        tables = self._build_tables(names, alpha)
        notes = self.summary_notes()
        if not slim:
            notes += self._list_support_table_notes()
            if self.record.sample_count > 1:
                left.append(
                    (
                        "Sample:",
                        f"{self.record.sample_count} ({estimates.format_count(self._sample_nobs)} new rows)",
                    )
                )
                right.append(("Memory:", estimates.format_memory(self._reported_memory)))
            tables += self._build_support_tables(names)
            if self.record.restriction_labels:
                tables.append(
                    estimates.build_restriction_table(self.record.restriction_labels, self.record.is_binding)
                )
        return Summary(title or self._get_title(), left, right, tables, notes)

    def summary2(
        self,
        yname: str | None = None,
        xname: Sequence[str] | None = None,
        title: str | None = None,
        alpha: float = 0.05,
    ) -> FrameSummary:
        """Return `summary` with DataFrames as its ``tables``: the header, and then the estimates as numbers.

        Parameters
        ----------
        yname, xname, title, alpha
            As in `summary`.

        Returns
        -------
        FrameSummary
        """
        letter = "t" if self.use_t else "z"
        headings = ["Coef.", "Std.Err.", letter, f"P>|{letter}|", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]
        values = np.column_stack(
            [self._params, self.bse, self.tvalues, self.pvalues, self._compute_intervals(alpha)]
        )
        frame = pd.DataFrame(values, self._labels if xname is None else list(xname), headings)
        return FrameSummary(self.summary(yname, xname, title, alpha), frame)

    @property
    def _reported_memory(self) -> float | str:
        return "auto" if self.fit_options.memory == "auto" else self.record.memory

    @property
    def _sample_nobs(self) -> float:
        return self.record.nobs

    def _get_title(self) -> str:
        return f"{type(self.model).__name__} Results"

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        """Return the left and the right column of the summary's header."""
        left = [
            ("Solver:", self.method),
            ("No. Observations:", estimates.format_count(self.nobs)),
            ("Rows dropped:", str(self.n_dropped)),
            ("Df Residuals:", estimates.format_count(self.df_resid)),
        ]
        return left, []

    def _build_tables(self, names: Sequence[str], alpha: float) -> list[Table]:
        return [self.coefficient_table(alpha, names)]

    def _build_support_tables(self, names: Sequence[str]) -> list[Table]:
        return []

    def _list_support_table_notes(self) -> list[str]:
        return []

    def _list_support_notes(self) -> list[str]:
        return []

    def summary_notes(self) -> list[str]:
        """Return the notes under the summary.

        Returns
        -------
        list of str
        """
        uncertainty = self.uncertainty
        notes = [estimates.format_covariance_note(uncertainty), *self._list_support_notes()]
        if uncertainty.covariance.prior_sd is not None:
            notes.append(
                "The design is singular. Unidentified combinations have the variance of their supports."
            )
        if self.record.is_binding.any():
            restrictions = "equalities" if uncertainty.bias_aware else "restrictions that bind"
            notes.append(f"Standard errors take the {restrictions} as known.")
        return notes + self._list_warnings()

    def remove_data(self) -> None:
        """Remove the rows. Estimates, tests, the summary and ``predict`` on new rows still work."""
        self.derived = replace(self.compute_derived_values())
        self._solved = None
        # The user may still hold the model, and fit it again.
        self.model = self.model.replace_parts(data=None, link=None, regularizer=None)
        if self.cov_type == "jackknife":  # its draws would reveal each row
            self.uncertainty = replace(self.uncertainty, draws=None, previous_draws=())

    def __repr__(self) -> str:
        return f"<Results of {repr(self.model)[1:-1]}; see summary()>"
