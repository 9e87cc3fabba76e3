"""Censored regression by generalised maximum entropy."""

from enum import Enum
from typing import Any

import numpy as np

from gmeest.base.error_support import validate_common_error_support
from gmeest.base.inputs import read_array_source, read_model_input
from gmeest.base.model import EntropyModel
from gmeest.base.support_points import read_common_support, validate_point_count
from gmeest.base.supports import mark_reused_supports, read_supports
from gmeest.censored.estimator import TobitEstimator
from gmeest.censored.family import CensoredFamily, validate_first_sample
from gmeest.censored.inequality import InequalityEstimator
from gmeest.censored.likelihood import CensoredSample
from gmeest.censored.results import CensoredResults
from gmeest.entropy.support import Support
from gmeest.errors import GMEError, validate_keywords, validate_names
from gmeest.estimation.estimator import Estimator

_HINTS = {"left": "lower", "right": "upper", "ll": "lower", "ul": "upper", "lb": "lower", "ub": "upper"}


class _Default(Enum):
    """Distinguishes an omitted ``lower`` from None, which means no limit."""

    LOWER = "0 unless upper is given"

    def __repr__(self) -> str:
        return f"<{self.value}>"


class CensoredGME(EntropyModel[CensoredFamily, CensoredResults]):
    """Regression on an outcome that is recorded only between limits: Tobit, with coefficients on supports.

    A row at a limit says that the outcome lies at or beyond it. Estimates are finite under collinearity and
    heavy censoring, and tend to Tobit's as rows are added. Like those, they need roughly normal errors.

    Parameters
    ----------
    endog : array_like
        The outcome, which equals the limit on a censored row.
    exog : array_like
        The regressors, with a column of ones if an intercept is needed.
    support, prior, prior_mean, prior_sd, n_points : optional
        As in `GCE`.
    lower, upper : float, str, array_like or None
        The limits: a number, a column, or a value for each row, infinite where a row has none. None is no
        limit. If neither is given, ``lower`` is 0.
    estimator : {"tobit", "inequality"}
        ``"inequality"`` is Golan, Judge and Perloff's, as in SAS. It is inconsistent.
    error_support, censored_error_support, n_error_points : optional
        For ``"inequality"``: an interval or points, for the errors of uncensored and of censored rows. The
        second defaults to the first, and the first to one that holds the data.
    weights : array_like or str, optional
        Sampling weights, on any scale, or a column that holds them. They do not change a row's sigma.
    freq_weights : array_like or str, optional
        How many times each row counts.
    constraints : str, callable or a list of them, optional
        As in `GME`.
    missing : {"drop", "raise"}

    References
    ----------
    Golan, Judge and Perloff (1997), "Estimation and inference with censored and ordered multinomial response
    data", *Journal of Econometrics* 79.

    Examples
    --------
    >>> mroz = gmeest.datasets.load("mroz")
    >>> results = gmeest.CensoredGME.from_formula("hours ~ educ + exper + kidslt6", mroz, lower=0).fit()
    >>> results.params.round().tolist()[1:]
    [90.0, 62.0, -581.0]
    """

    family_class = CensoredFamily

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        support: Any = None,
        *,
        lower: Any = _Default.LOWER,
        upper: Any = None,
        estimator: str = "tobit",
        error_support: Any = None,
        censored_error_support: Any = None,
        prior: Any = None,
        prior_mean: Any = None,
        prior_sd: Any = None,
        n_points: int = 5,
        n_error_points: int = 3,
        weights: Any = None,
        freq_weights: Any = None,
        constraints: Any = None,
        missing: str = "drop",
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, CensoredGME.__init__, hints=_HINTS)
        validate_names("estimator", [estimator], ("tobit", "inequality"))
        source = read_array_source(endog, exog)
        error_options = {"error_support": error_support, "censored_error_support": censored_error_support}
        for name, value in error_options.items():
            if value is not None and estimator == "tobit":
                raise GMEError(f"Only estimator='inequality' takes {name}. The default's errors are normal.")
            validate_common_error_support(value, source.size, name)
        array_estimator: Estimator = TobitEstimator()
        if estimator == "inequality":
            array_estimator = _build_inequality_estimator(
                error_support, censored_error_support, n_error_points
            )
        if lower is _Default.LOWER:
            lower = 0 if upper is None else None
        model_input = read_model_input(
            CensoredFamily(),
            source,
            missing,
            {"weights": weights, "freq_weights": freq_weights, "lower": lower, "upper": upper},
            support,
            prior,
            {"prior_mean": prior_mean, "prior_sd": prior_sd, **error_options},
        )
        if model_input.previous is None:
            assert isinstance(model_input.data.sample, CensoredSample)
            validate_first_sample(model_input.data.sample, model_input.layout.outcome_name)
        spec = read_supports(
            model_input.layout.names,
            model_input.support,
            model_input.prior,
            prior_mean,
            n_points,
            prior_sd=prior_sd,
        )
        spec = mark_reused_supports(spec, model_input.support)
        super().__init__(model_input.build_parts(array_estimator, spec, constraints))

    @property
    def estimator(self) -> str:
        """``"tobit"`` or ``"inequality"``."""
        return "inequality" if isinstance(self.definition.estimator, InequalityEstimator) else "tobit"

    @property
    def limits(self) -> dict[str, float | None]:
        """The ``"lower"`` and ``"upper"`` limits: infinite if absent, and None if they vary by row."""
        return self.model_family.limits

    def limit(self, name: str) -> float | str | None:
        """Return a limit as it was given.

        Parameters
        ----------
        name : {"lower", "upper"}

        Returns
        -------
        A number, the name of its column, or None if it was given as an array.
        """
        return self.definition.schema.row_columns.get(name, self.limits[name])

    def get_results_class(self) -> type[CensoredResults]:
        return CensoredResults


def _build_inequality_estimator(
    error_support: Any, censored_error_support: Any, n_error_points: int
) -> InequalityEstimator:
    point_count = validate_point_count("n_error_points", n_error_points)
    options = (error_support, error_support if censored_error_support is None else censored_error_support)
    uncensored, censored = (
        read_common_support(option, None, point_count, False, "error support", 1) for option in options
    )
    errors = uncensored.concatenate(censored)
    return InequalityEstimator(
        Support(errors.points, errors.weights), np.array([option is None for option in options])
    )
