"""The linear model by generalised maximum entropy and cross entropy."""

from dataclasses import replace
from numbers import Real
from typing import Any

import pandas as pd

from gmeest.base.absorbed import AbsorbedFactors, read_factors
from gmeest.base.error_support import build_error_spec
from gmeest.base.inputs import ModelInput, read_array_source, read_model_input
from gmeest.base.limits import validate_design_size, validate_total_points
from gmeest.base.model import EntropyModel
from gmeest.base.regularization import LabeledRegularization
from gmeest.base.solving import SolvedSample
from gmeest.base.supports import read_supports
from gmeest.errors import GMEError, KeywordError, validate_keywords, validate_names
from gmeest.estimation.exact import ExactEstimator
from gmeest.estimation.linear import LinearEstimator
from gmeest.estimation.within import WithinEstimator
from gmeest.regression.crossval import CV, CrossValidator
from gmeest.regression.error_support import (
    list_orthogonal_labels,
    read_errors,
    read_moment_errors,
)
from gmeest.regression.exact import ExactResults
from gmeest.regression.family import LinearFamily
from gmeest.regression.panel import PanelResults
from gmeest.regression.results import GMEResults

_PRIOR_OPTIONS = ("prior", "prior_mean", "prior_sd", "error_prior")
_MAX_CROSS_MOMENTS = 5000


class GME(EntropyModel[LinearFamily, GMEResults]):
    """Linear regression by generalised maximum entropy.

    Each coefficient and each error is the mean of a distribution on a few support points. The estimates are
    the distributions of greatest entropy that satisfy y = X beta + e.

    Parameters
    ----------
    endog : array_like
        The outcome.
    exog : array_like
        The regressors, with a column of ones if an intercept is wanted. They may be collinear, and may
        outnumber the rows.
    support : optional
        Where the coefficients may lie. One specification for all, a dict by name (the others stay
        automatic), an array with a row for each, a DataFrame matched by its index, `CV`, or an earlier
        fit's ``regularization``. One number c means (-c, c), two are an interval, and more are the points
        themselves, as is any DataFrame. By default supports are chosen from the data, and shrink only as far
        as the data allow. ``"empirical_bayes"`` chooses them by marginal likelihood, which shrinks more.
    error_support : optional
        An interval or points for all rows; a table or column names, for a half-width, an interval or points
        in each row; or a rule: ``"range"`` (three sigma of a uniform on the range of y) or ``"three_sigma"``
        (three standard deviations of y). The default always holds the data. 0 makes every row exact.
    n_points, n_error_points : int
        How many points are spread over an interval.
    noise_weight : float, optional
        The weight of the errors' entropy; the coefficients' gets the rest. With an automatic error support
        the default makes the errors weigh as a normal likelihood does. With a given or named one it is 1/2,
        the textbook program. Automatic coefficient supports offset it, so vary it on given supports.
    weights : array_like or str, optional
        As in weighted least squares, on any scale, or a column that holds them. With a robust covariance they
        serve as survey weights.
    freq_weights : array_like or str, optional
        How many times each row counts, in whole numbers, or a column that holds this.
    constraints : str, callable or a list of them, optional
        Linear restrictions such as ``"x1 + x2 = 1"`` or ``"x3 >= 0"``. A function maps the cvxpy vector of
        coefficients to convex constraints.
    absorb : str, list of str or labels, optional
        Factors whose fixed effects are partialled out, as ``C(firm)`` would fit them, however many levels
        they have. The intercept goes with them. The results are then a `PanelResults`.
        ``"region:year"`` names the interaction of two columns.
    form : {"data", "moment"}
        ``"moment"`` replaces the N rows by K. They are X'y/N = X'X beta/N + e if ``error_support`` is given
        in numbers, and else the better-scaled Q'y = Q'X beta + e, with X = QR.
    missing : {"drop", "raise"}
        What to do with rows that have gaps.

    References
    ----------
    Golan, Judge and Miller (1996), *Maximum Entropy Econometrics: Robust Estimation with Limited Data*.

    Examples
    --------
    >>> cement = gmeest.datasets.load("cement")
    >>> results = gmeest.GME.from_formula("y ~ x1 + x2 + x3 + x4", cement).fit()
    >>> results.params.round(1).tolist()[1:]
    [1.4, 0.3, -0.1, -0.3]
    """

    family_class = LinearFamily

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        support: Any = None,
        error_support: Any = None,
        *,
        n_points: int = 5,
        n_error_points: int = 3,
        noise_weight: float | None = None,
        weights: Any = None,
        freq_weights: Any = None,
        constraints: Any = None,
        absorb: Any = None,
        form: str = "data",
        missing: str = "drop",
        **priors: Any,
    ) -> None:
        allows_priors = isinstance(self, GCE)
        for name in () if allows_priors else priors.keys() & _PRIOR_OPTIONS:
            raise KeywordError(f"GME has uniform priors, and takes no {name!r}. Use GCE.")
        validate_keywords(priors, GME.__init__, _PRIOR_OPTIONS if allows_priors else ())
        validate_names("form", [form], ("data", "moment"))
        source = read_array_source(endog, exog)
        prior_mean = priors.get("prior_mean")
        prior_sd = priors.get("prior_sd")
        error_prior = priors.get("error_prior")
        estimator_class = LinearEstimator if absorb is None else WithinEstimator
        if isinstance(error_support, Real) and error_support == 0:
            _validate_exact_options(support, absorb, form, noise_weight, error_prior)
            estimator_class = ExactEstimator
            error_support = None

        row_support = error_support if form == "data" else None
        row_prior = error_prior if form == "data" else None
        rule, row_wise_errors, row_options = read_errors(row_support, row_prior, n_error_points, source.size)
        row_options |= {"weights": weights, "freq_weights": freq_weights}
        family = LinearFamily(row_wise_errors)
        if isinstance(support, LabeledRegularization) and isinstance(
            support.definition.schema.family, LinearFamily
        ):
            family = LinearFamily(support.definition.schema.family.row_wise_errors)
        if absorb is not None:
            row_options["absorb"] = factors = read_factors(absorb, source.rows)
            family = replace(family, absorbed=AbsorbedFactors.from_factors(factors))
        settings = {
            "error_support": error_support,
            "noise_weight": noise_weight,
            "prior_mean": prior_mean,
            "prior_sd": prior_sd,
            "error_prior": error_prior,
            "form": None if form == "data" else form,
        }
        model_input = read_model_input(
            family, source, missing, row_options, support, priors.get("prior"), settings
        )
        names = model_input.layout.names
        row_count = len(model_input.data.sample)
        validate_design_size(row_count, len(names))

        errors = row_wise_errors.common_support
        if form == "moment":
            rule, errors, form = read_moment_errors(error_support, error_prior, n_error_points, names)
        else:
            validate_total_points(
                row_count, n_error_points if errors is None else errors.points.shape[2], "rows"
            )
        if form == "cross" and len(names) > _MAX_CROSS_MOMENTS:
            raise GMEError(
                f"A given error support in the moment form makes K x K rows, and is limited to "
                f"{_MAX_CROSS_MOMENTS:,} coefficients. Use form='data', or leave the error support automatic."
            )
        reused = model_input.regularization
        if reused is not None and isinstance(reused.definition.estimator, ExactEstimator):
            estimator_class = ExactEstimator
        estimator = estimator_class(build_error_spec(rule, errors, error_support, noise_weight), form)

        support = model_input.support
        regularizer = None
        if isinstance(support, CV):
            regularizer = _build_cross_validator(support, model_input)
            support = support.fixed
        spec = read_supports(names, support, model_input.prior, prior_mean, n_points, prior_sd=prior_sd)
        super().__init__(model_input.build_parts(estimator, spec, constraints, regularizer))

    @property
    def linear_estimator(self) -> LinearEstimator:
        """The estimator on arrays."""
        estimator = self.definition.estimator
        assert isinstance(estimator, LinearEstimator)
        return estimator

    @property
    def noise_weight(self) -> float | None:
        """The weight of the errors' entropy; None if it is calibrated, and then the results have it."""
        return self.linear_estimator.error_spec.noise_weight

    @property
    def absorbed_levels(self) -> dict[str, pd.Index]:
        """The levels of each factor in ``absorb``."""
        return self.model_family.absorbed_levels

    def solve(self, method: str) -> SolvedSample:
        solved = super().solve(method)
        if self.model_family.absorbed is not None and self.parts.link is None:
            self.model_family.absorbed.validate_regressors(solved.estimate.problem, self.exog_names)
        return solved

    def get_equation_labels(self, solved: SolvedSample) -> Any:
        form = self.linear_estimator.form
        if form == "orthogonal":
            return list_orthogonal_labels(solved.estimate.optimum.program.exog.shape[1])
        return super().get_equation_labels(solved) if form == "data" else self.exog_names

    def get_results_class(self) -> type[GMEResults]:
        if isinstance(self.definition.estimator, ExactEstimator):
            return ExactResults
        return GMEResults if self.model_family.absorbed is None else PanelResults


def _validate_exact_options(
    support: Any, absorb: Any, form: str, noise_weight: float | None, error_prior: Any
) -> None:
    conflicts = {
        "absorb": absorb is not None,
        "form='moment'": form != "data",
        "noise_weight": noise_weight is not None,
        "error_prior": error_prior is not None,
        "cross-validation": isinstance(support, CV),
    }
    for name, is_given in conflicts.items():
        if is_given:
            raise GMEError(f"error_support=0 makes each row exact, so it cannot be combined with {name}.")


def _build_cross_validator(options: CV, model_input: ModelInput[LinearFamily]) -> CrossValidator:
    if model_input.previous is not None:
        raise GMEError("Earlier results bring their own supports, so support cannot be a CV.")
    if model_input.schema.family.absorbed is not None:
        raise GMEError("Cross-validation cannot predict absorbed effects. Leave support automatic.")
    assert model_input.data.dataset is not None
    return CrossValidator(options, model_input.data.dataset)


class GCE(GME):
    """Linear regression by generalised cross entropy: `GME` with priors that need not be uniform.

    It takes the parameters of `GME`, and these.

    Parameters
    ----------
    prior : optional
        Weights on the support points, in any shape that ``support`` takes; they are normalised. Or earlier
        results, whose posterior is then the prior (Bernardini Papalia's Eq. 8). They bring their coefficient
        supports and the meaning of their columns, and the standard errors account for their sample.
    prior_mean : dict or array_like, optional
        Means for the coefficients' priors, each met with the greatest entropy.
    prior_sd : dict or array_like, optional
        Standard deviations that go with ``prior_mean``, such as a published estimate's standard error. The
        prior is then normal, and is truncated to any interval in ``support``.
    error_prior : array_like, optional
        Weights on the error support: one set, or a row of them for each row of the data. An automatic support
        is placed so that their mean is zero.

    Examples
    --------
    >>> cement = gmeest.datasets.load("cement")
    >>> known = {"support": {"x1": (0, 3)}, "prior_mean": {"x1": 1}}
    >>> first = GCE.from_formula("y ~ x1 + x2", cement[:7], **known).fit()
    >>> second = GCE.from_formula("y ~ x1 + x2", cement[7:], prior=first).fit()
    >>> bool(np.allclose(second.prior, first.posterior))
    True
    """

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        support: Any = None,
        error_support: Any = None,
        *,
        prior: Any = None,
        prior_mean: Any = None,
        prior_sd: Any = None,
        error_prior: Any = None,
        **options: Any,
    ) -> None:
        priors = {"prior": prior, "prior_mean": prior_mean, "prior_sd": prior_sd, "error_prior": error_prior}
        super().__init__(endog, exog, support, error_support, **priors, **options)
