"""Results with coefficients and a covariance: intervals and tests, as statsmodels gives them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.base.model import LikelihoodModelResults
from statsmodels.base.wrapper import ResultsWrapper
from statsmodels.stats.contrast import ContrastResults, WaldTestResults

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.base import hypotheses
from gmeest.base.hypotheses import compute_critical_value
from gmeest.base.options import validate_fraction
from gmeest.base.results import Results
from gmeest.entropy.rank import compute_row_rank
from gmeest.errors import GMEError, validate_names
from gmeest.inference.information import compute_wald_statistic
from gmeest.inference.uncertainty import Uncertainty
from gmeest.report.estimates import build_estimate_table
from gmeest.report.summary import Table

if TYPE_CHECKING:
    from gmeest.base.estimates import DerivedEstimates


class NotApplicableError(GMEError, AttributeError):
    """Also an AttributeError, so that `hasattr` returns False."""


# Table tools such as stargazer know results with labelled attributes by the wrapper's class. These results
# label their own attributes, so they wrap nothing.
class CoefficientResults(Results, LikelihoodModelResults, ResultsWrapper):
    """Named estimates with their covariance."""

    __getattribute__ = object.__getattribute__
    __dir__ = object.__dir__

    def __init__(self, names: Sequence[str], params: Array, uncertainty: Uncertainty) -> None:
        self._labels = list(names)
        self._params = params
        self.uncertainty = uncertainty

    @cached_property
    def _names(self) -> pd.Index:
        return _build_index(tuple(self._labels))

    def _label_params(self, values: Array) -> pd.Series:
        return pd.Series(values.copy(), index=self._names.view(), copy=False)

    @cached_property
    def params(self) -> pd.Series:
        """The estimates."""
        return self._label_params(self._params)

    @cached_property
    def bse(self) -> pd.Series:
        """The standard errors. Unless ``bias_aware`` was false, they allow for the bias of shrinkage."""
        return self._label_params(self._compute_standard_errors())

    @property
    def sampling_bse(self) -> pd.Series | None:
        """The plain standard errors of the jackknife or the bootstrap; None under an analytic covariance."""
        errors = self.uncertainty.sampling_errors
        return None if errors is None else self._label_params(errors)

    def _compute_standard_errors(self) -> Array:
        return np.sqrt(self.uncertainty.covariance.compute_variances())

    @property
    def tvalues(self) -> pd.Series:
        """Estimates over standard errors; NaN for a coefficient that a restriction fixes."""
        return self._label_params(hypotheses.compute_t_ratios(self._params, self._compute_standard_errors()))

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p values for a zero coefficient."""
        return self._label_params(self._compute_pvalues())

    def _compute_pvalues(self) -> Array:
        tail = -np.abs(hypotheses.compute_t_ratios(self._params, self._compute_standard_errors()))
        return 2 * (special.stdtr(self.uncertainty.df, tail) if self.use_t else special.ndtr(tail))

    @property
    def cov_type(self) -> str:
        """The kind of covariance."""
        return self.uncertainty.cov_type

    @property
    def use_t(self) -> bool:
        """Whether tests and intervals use Student's t, or else the normal distribution."""
        return self.uncertainty.use_t

    @property
    def df_resid_inference(self) -> float:
        """The degrees of freedom of t and F tests."""
        return self.uncertainty.df

    def cov_params(self, r_matrix: Any = None, column: Any = None) -> Any:
        """Return the covariance of the estimates.

        Parameters
        ----------
        r_matrix : str or array, optional
            Gives that of ``r_matrix @ params`` instead.
        column : names or positions, optional
            Gives that of some estimates alone.

        Returns
        -------
        DataFrame, or an array for ``r_matrix``
        """
        covariance = self.uncertainty.covariance
        if r_matrix is not None:
            return covariance.transform(hypotheses.read_hypothesis(r_matrix, self._labels)[0])
        table = pd.DataFrame(covariance.to_matrix(), self._names.view(), self._names.view(), copy=False)
        if column is None:
            return table
        return (table.iloc if np.asarray(column).dtype.kind in "iu" else table.loc)[column, column]

    def conf_int(self, alpha: float = 0.05, method: str = "wald") -> pd.DataFrame:
        """Return confidence intervals.

        Parameters
        ----------
        alpha : float
            Their level is 1 - ``alpha``.
        method : {"wald", "percentile"}
            From the standard errors, or from the bootstrap's draws. The allowance for shrinkage is added in
            quadrature to the distance of each percentile from the estimate. Both kinds stop at any bound
            that was given.

        Returns
        -------
        DataFrame
            The lower ends in column 0, and the upper in column 1.
        """
        validate_names("method", [method], ("wald", "percentile"))
        if method == "wald":
            return pd.DataFrame(self._compute_intervals(alpha), index=self._names.view())
        bounds = self._compute_percentiles(self.draws, alpha)
        signs = np.array([-1.0, 1.0])
        bias_variances = np.maximum(
            self._compute_standard_errors() ** 2 - np.asarray(self.sampling_bse) ** 2, 0.0
        )[:, None]
        distances = np.maximum(signs * (bounds.to_numpy() - self._params[:, None]), 0.0)
        bounds += signs * (
            np.sqrt(distances**2 + self._compute_critical_value(alpha) ** 2 * bias_variances) - distances
        )
        return bounds.clip(*self._get_known_bounds(), axis=0)

    def _get_known_bounds(self) -> tuple[Any, Any]:
        """Return the least and the greatest value that the user allowed each coefficient."""
        return -np.inf, np.inf

    def _compute_critical_value(self, alpha: float) -> float:
        return float(compute_critical_value(alpha, self.uncertainty.df if self.use_t else np.inf))

    def _compute_intervals(self, alpha: float) -> Array:
        bounds = self._params[:, None] + self._compute_critical_value(
            alpha
        ) * self._compute_standard_errors()[:, None] * (-1, 1)
        return np.clip(bounds.T, *self._get_known_bounds()).T

    def _compute_percentiles(self, draws: pd.DataFrame | None, alpha: float) -> pd.DataFrame:
        if draws is None or self.cov_type != "bootstrap":
            raise GMEError("Percentile intervals need a fit with cov_type='bootstrap'.")
        tail = validate_fraction("alpha", alpha, inclusive=False) / 2
        return pd.DataFrame(np.quantile(draws, [tail, 1 - tail], axis=0).T, index=draws.columns)

    @property
    def draws(self) -> pd.DataFrame | None:
        """The estimates from each resample that was solved; None under an analytic covariance.

        The index numbers the bootstrap's draws, or the rows or clusters that the jackknife leaves out.
        """
        draws = self.uncertainty.draws
        if draws is None:
            return None
        return pd.DataFrame(draws.values[:, : len(self._names)], draws.units, self._names.view(), copy=True)

    @property
    def failed_draws(self) -> int:
        """The number of resamples that could not be solved."""
        return 0 if self.uncertainty.draws is None else self.uncertainty.draws.failed_count

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> ContrastResults:
        """Test linear hypotheses one at a time.

        Parameters
        ----------
        r_matrix : str, array or tuple
            Text such as ``"x1 = x2, x3 = 1"``, a matrix R for R beta = 0, or a pair (R, q).
        cov_p : array, optional
            A covariance to use in place of the fit's.
        use_t : bool, optional

        Returns
        -------
        ContrastResults
        """
        effects, values, covariance = self._compute_contrast(r_matrix, cov_p)
        errors = np.sqrt(np.maximum(np.diagonal(covariance), 0.0))
        use_t = self.use_t if use_t is None else use_t
        return hypotheses.build_t_test(effects, values, errors, self.uncertainty.df, use_t)

    def wald_test(
        self, r_matrix: Any, cov_p: Any = None, use_f: bool | None = None, scalar: bool = True
    ) -> ContrastResults:
        """Test linear hypotheses jointly.

        Parameters
        ----------
        r_matrix, cov_p
            As in `t_test`.
        use_f : bool, optional
            By F, or else by chi-square. The default is F if the fit uses t.
        scalar : bool
            False gives the statistic as a 1 x 1 array, as statsmodels once did.

        Returns
        -------
        ContrastResults
        """
        effects, values, covariance = self._compute_contrast(r_matrix, cov_p)
        if cov_p is None:
            self._validate_test_rank(r_matrix)
        statistic, count = compute_wald_statistic(effects - values, covariance)
        use_f = self.use_t if use_f is None else use_f
        return hypotheses.build_joint_test(
            statistic if scalar else np.array([[statistic]]), count, self.uncertainty.df, use_f
        )

    def _validate_test_rank(self, hypothesis: Any) -> None:
        """A covariance from G clusters or draws has rank G - 1 at most, and a larger test always rejects."""
        draws = self.uncertainty.draws
        matrix = hypotheses.read_hypothesis(hypothesis, self._labels)[0]
        unit_counts = {
            "clusters": self.uncertainty.cluster_count,
            "draws": len(draws.values) if self.cov_type == "bootstrap" and draws else 0,
        }
        for unit_name, count in unit_counts.items():
            if not count or len(matrix) < count:
                continue
            rank = compute_row_rank(matrix)
            if rank >= count:
                raise GMEError(
                    f"A joint test of {rank} restrictions needs more than {count} {unit_name}: at most "
                    f"{count - 1} can be tested. Test fewer, or use another covariance."
                )

    def f_test(self, r_matrix: Any, cov_p: Any = None) -> ContrastResults:
        """`wald_test` in its F form.

        Parameters
        ----------
        r_matrix, cov_p
            As in `t_test`.

        Returns
        -------
        ContrastResults
        """
        return self.wald_test(r_matrix, cov_p, use_f=True)

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Sequence[tuple[str, Any]] | None = None,
        combine_terms: Sequence[str] | None = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """Test the columns of each term jointly, such as all the levels of a category.

        Parameters
        ----------
        skip_single : bool
            Leave out the terms that have one column.
        extra_constraints : list of (name, hypothesis), optional
        combine_terms : list of str, optional
            For each, one more test of all the terms whose names contain it.
        scalar : bool
            As in `wald_test`.

        Returns
        -------
        WaldTestResults
        """
        terms = self._get_term_columns()
        groups = {term: names for term, names in terms.items() if len(names) > skip_single}
        for part in combine_terms or ():
            groups[part] = [name for term, names in terms.items() if part in term for name in names]
        hypotheses_by_name = {term: dict.fromkeys(names, 0.0) for term, names in groups.items()} | dict(
            extra_constraints or ()
        )
        tests = [self.wald_test(hypothesis, scalar=scalar) for hypothesis in hypotheses_by_name.values()]
        table = {
            "statistic": [test.statistic for test in tests],
            "pvalue": [test.pvalue.item() for test in tests],
        }
        table["df_constraint"] = [test.df_num if self.use_t else test.df_denom for test in tests]
        table |= {"df_denom": [test.df_denom for test in tests]} if self.use_t else {}
        return WaldTestResults(
            None, "F" if self.use_t else "chi2", None, table=pd.DataFrame(table, list(hypotheses_by_name))
        )

    def _get_term_columns(self) -> dict[str, list[str]]:
        return {name: [name] for name in self._labels}

    def _compute_contrast(self, hypothesis: Any, cov_p: Any) -> tuple[Array, Array, Array]:
        matrix, values = hypotheses.read_hypothesis(hypothesis, self._labels)
        if cov_p is None:
            return matrix @ self._params, values, self.uncertainty.covariance.transform(matrix)
        return matrix @ self._params, values, matrix @ np.asarray(cov_p) @ matrix.T

    def transform_params(self, function: Callable[[pd.Series], Any]) -> "DerivedEstimates":
        """Return a function of the estimates, with standard errors by the delta method.

        Parameters
        ----------
        function : callable
            Takes the labelled estimates, and returns a number, a dict or a Series.

        Returns
        -------
        DerivedEstimates

        Notes
        -----
        The delta method fails where the function is far from linear within a few standard errors, as for a
        ratio whose denominator may be zero. Then fit with ``cov_type="bootstrap"``, and use the result's
        ``conf_int(method="percentile")``, which applies the function to each draw.
        """
        from gmeest.base.transformation import transform_estimates

        return transform_estimates(self, function)

    def tidy(self, alpha: float = 0.05, exponentiate: bool = False) -> pd.DataFrame:
        """Return a table with a row for each term.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``.
        exponentiate : bool
            Give odds ratios or rate ratios: the exponentials of the estimates and of their intervals. The
            standard errors are then by the delta method, and the tests are of a ratio of one.

        Returns
        -------
        DataFrame
            With ``estimate``, ``std_error``, ``statistic``, ``p_value``, ``conf_low`` and ``conf_high``.
        """
        values = np.column_stack([self._params, self.bse, self.tvalues, self.pvalues, self.conf_int(alpha)])
        if exponentiate:
            values[:, [0, 4, 5]] = np.exp(values[:, [0, 4, 5]])
            values[:, 1] *= values[:, 0]
        columns = ["estimate", "std_error", "statistic", "p_value", "conf_low", "conf_high"]
        return pd.DataFrame(values, self._names.rename("term"), columns)

    def coefficient_table(
        self,
        alpha: float = 0.05,
        names: Sequence[str] | None = None,
        rows: Any = slice(None),
        title: str | None = None,
    ) -> Table:
        """Return statsmodels' table of estimates, for a summary.

        Parameters
        ----------
        alpha : float
        names : list of str, optional
            To print in place of the coefficients' own.
        rows : slice or positions, optional
        title : str, optional

        Returns
        -------
        Table
        """
        errors = self._compute_standard_errors()
        columns = (
            self._params,
            errors,
            hypotheses.compute_t_ratios(self._params, errors),
            self._compute_pvalues(),
        )
        values = np.column_stack([*columns, self._compute_intervals(alpha)])[rows]
        names = self._names[rows] if names is None else names
        return build_estimate_table(names, "coef", values, "t" if self.use_t else "z", alpha, title)

    @property
    def llf(self) -> float:
        """Does not apply, unless the model has a likelihood."""
        raise NotApplicableError(
            "This model has no likelihood. Compare fits by entropy_ratio_test or gmeest.compare."
        )

    @property
    def normalized_cov_params(self) -> NoReturn:
        """Does not apply."""
        raise NotApplicableError("The covariance is no multiple of a fixed matrix. Use cov_params().")

    @property
    def initialize(self) -> NoReturn:
        """Does not apply."""
        raise NotApplicableError("Results are made by a model's fit, and are not initialised again.")


@lru_cache(maxsize=16)
def _build_index(names: tuple[str, ...]) -> pd.Index:
    """Building an index of text costs a tenth of a small fit, and repeated fits have the same names."""
    return pd.Index(names)
