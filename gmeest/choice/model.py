"""Binary and multinomial choice by generalised maximum entropy."""

from collections.abc import Sequence
from typing import Any

from gmeest._jit import Array
from gmeest.base.inputs import read_array_source, read_model_input
from gmeest.base.model import EntropyModel
from gmeest.base.regularization import LabeledRegularization
from gmeest.base.support_points import read_common_support, validate_point_count
from gmeest.base.supports import mark_reused_supports, read_supports
from gmeest.choice.base_results import BaseChoiceResults
from gmeest.choice.estimator import GJPEstimator, LogitEstimator
from gmeest.choice.family import ChoiceFamily
from gmeest.choice.logit import compute_probabilities
from gmeest.choice.results import ChoiceResults, GJPResults
from gmeest.errors import GMEError, validate_keywords, validate_names


class ChoiceGME(EntropyModel[ChoiceFamily, Any]):
    """Binary and multinomial logit, with the coefficients on supports.

    Estimates are finite under separation and collinearity, and tend to maximum likelihood as rows are added.
    With more than two categories they are named like ``"educ[3]"``, and are log odds against the base.

    Parameters
    ----------
    endog : array_like
        Each row's category: numbers, text, booleans or a categorical.
    exog : array_like
        The regressors, with a column of ones if an intercept is needed.
    support, prior, prior_mean, prior_sd, n_points : optional
        As in `GCE`, for the coefficients as they are printed. Automatic supports treat all categories alike,
        so that the base changes no probability.
    base : optional
        The category whose coefficients are zero. The default is the first.
    categories : sequence, optional
        All the categories, in their order. The default is those that occur, sorted unless they have an order.
    estimator : {"logit", "gjp"}
        ``"gjp"`` is Golan, Judge and Perloff's, as in SAS and Stata. It puts supports on errors in the
        probabilities and none on the coefficients, and its fit depends on the base.
    error_support, n_error_points : optional
        For ``"gjp"``: an interval or points. The default is (-1, 0, 1) over the root of N.
    weights : array_like or str, optional
        Sampling weights, on any scale, or a column that holds them.
    freq_weights : array_like or str, optional
        How many times each row counts.
    constraints : str, callable or a list of them, optional
        As in `GME`, such as ``"educ[2] = educ[3]"``.
    missing : {"drop", "raise"}

    References
    ----------
    Golan, Judge and Perloff (1996), "A maximum entropy approach to recovering information from multinomial
    response data", *Journal of the American Statistical Association* 91.

    Examples
    --------
    >>> mroz = gmeest.datasets.load("mroz")
    >>> results = gmeest.ChoiceGME.from_formula("inlf ~ educ + age + kidslt6", mroz).fit()
    >>> results.params.round(1).tolist()[1:]
    [0.2, -0.1, -1.4]
    """

    family_class = ChoiceFamily

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        support: Any = None,
        *,
        base: Any = None,
        categories: Sequence[Any] | None = None,
        estimator: str = "logit",
        error_support: Any = None,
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
        validate_keywords(unknown, ChoiceGME.__init__, hints={"classes": "categories", "baseoutcome": "base"})
        validate_names("estimator", [estimator], ("logit", "gjp"))
        array_estimator = LogitEstimator()
        if estimator == "gjp":
            has_support = support is not None and not isinstance(support, LabeledRegularization)
            if has_support or any(option is not None for option in (prior, prior_mean, prior_sd)):
                raise GMEError(
                    "estimator='gjp' has no supports or priors on its coefficients. Use the default."
                )
            array_estimator = _build_gjp_estimator(error_support, n_error_points)
        elif error_support is not None:
            raise GMEError(
                "Only estimator='gjp' has an error support. The default has supports on coefficients."
            )
        model_input = read_model_input(
            ChoiceFamily.from_options(categories, base),
            read_array_source(endog, exog),
            missing,
            {"weights": weights, "freq_weights": freq_weights},
            support,
            prior,
            {"prior_mean": prior_mean, "prior_sd": prior_sd, "error_support": error_support},
        )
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
        """``"logit"`` or ``"gjp"``."""
        return "gjp" if isinstance(self.definition.estimator, GJPEstimator) else "logit"

    @property
    def categories(self) -> list[Any]:
        """The outcome's categories. One that first occurs in a later sample comes last."""
        return list(self.model_family.categories)

    @property
    def base(self) -> Any:
        """The category whose coefficients are zero."""
        return self.model_family.base

    @property
    def codes(self) -> Array:
        """For each of `categories`, its number in ``endog``: 0 for the base, and then the others in order."""
        return self.model_family.codes

    def predict(self, params: Any, exog: Any = None) -> Array:
        """Return the probability of each of `categories`.

        Parameters
        ----------
        params : array_like, Series or dict
        exog : array_like, optional
            The design's columns. The default is the model's own.

        Returns
        -------
        ndarray
            A column for each category.
        """
        return compute_probabilities(self.read_exog(exog), self.read_params(params))[self.codes].T

    def get_results_class(self) -> type[BaseChoiceResults[Any]]:
        return GJPResults if self.estimator == "gjp" else ChoiceResults


def _build_gjp_estimator(error_support: Any, n_error_points: int) -> GJPEstimator:
    point_count = validate_point_count("n_error_points", n_error_points)
    errors = read_common_support(error_support, None, point_count, False, "error support", 1)
    lower = errors.lower[0, 0]
    upper = errors.upper[0, 0]
    if not lower < 0 < upper:
        raise GMEError(f"error_support must have points on both sides of zero; got ({lower:g}, {upper:g}).")
    return GJPEstimator(errors, scales_errors=error_support is None)
