"""Seemingly unrelated regressions by generalised maximum entropy."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.base.inputs import read_model_input
from gmeest.base.model import EntropyModel
from gmeest.base.solving import SolvedSample
from gmeest.base.supports import read_supports
from gmeest.data.dataset import Source
from gmeest.data.environment import get_caller_environment
from gmeest.data.formula.parsing import parse_formula
from gmeest.data.memory import validate_memory_use
from gmeest.errors import GMEError, validate_keywords, validate_names
from gmeest.estimation.estimator import Estimator
from gmeest.systems.family import SystemFamily, build_system_layout, read_equation_arrays, read_equations
from gmeest.systems.gls import GLSEstimator
from gmeest.systems.iterated import IteratedGLSEstimator
from gmeest.systems.layout import SystemLayout
from gmeest.systems.results import SystemResults
from gmeest.systems.stacked import StackedEstimator


class SystemGME(EntropyModel[SystemFamily, SystemResults]):
    """Several regressions on the same rows, with correlated errors and restrictions across them.

    A coefficient is named by its equation and its column, as in ``"food_price"``. Outcomes that add up, as
    budget shares do, are recognised: keep every equation, and the coefficients add up too.

    Parameters
    ----------
    equations : dict
        An ``(endog, exog)`` for each equation's name.
    estimator : {"gls", "stacked"}
        The default weighs the errors by their estimated covariance. ``"stacked"`` is the textbook program on
        all the equations' rows, which does not.
    iterate : bool
        Whether ``"gls"`` iterates the errors' covariance to convergence, and does not shrink it. On wide
        supports that gives iterated SUR, which is maximum likelihood.
    support, n_points, weights, freq_weights, constraints, missing
        As in `GME`. A row with a missing value in one equation is dropped from all.
    prior, prior_mean, prior_sd
        As in `GCE`.
    error_support, n_error_points : optional
        For ``"stacked"``: an interval or points, for all equations or in a dict by equation. The default is
        ``"three_sigma"``, three standard deviations of each outcome.

    References
    ----------
    Zellner (1962), "An efficient method of estimating seemingly unrelated regressions".

    Golan, Judge and Miller (1996), *Maximum Entropy Econometrics: Robust Estimation with Limited Data*.

    Examples
    --------
    >>> couples = gmeest.datasets.load("mroz")
    >>> formulas = {"wife": "educ ~ age + city", "husband": "huseduc ~ husage + city"}
    >>> results = SystemGME.from_formula(formulas, couples, constraints="wife_age = husband_husage").fit()
    >>> results.params[["wife_city", "husband_city"]].round(1).tolist()
    [0.8, 1.5]
    """

    family_class = SystemFamily

    def __init__(
        self,
        equations: Any,
        *,
        estimator: str = "gls",
        iterate: bool = False,
        support: Any = None,
        prior: Any = None,
        prior_mean: Any = None,
        prior_sd: Any = None,
        n_points: int = 5,
        error_support: Any = None,
        n_error_points: int = 3,
        weights: Any = None,
        freq_weights: Any = None,
        constraints: Any = None,
        missing: str = "drop",
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, SystemGME.__init__)
        validate_names("estimator", [estimator], ("gls", "stacked"))
        if error_support is not None and estimator != "stacked":
            raise GMEError("The default estimator has no error support. Use estimator='stacked'.")
        validate_names("value of iterate", [iterate], (False, True))
        if iterate and estimator != "gls":
            raise GMEError("iterate=True needs estimator='gls', as 'stacked' does not weigh by a covariance.")
        source = equations if isinstance(equations, Source) else read_equation_arrays(equations)
        row_options = {"weights": weights, "freq_weights": freq_weights}
        settings = {"error_support": error_support, "prior_mean": prior_mean, "prior_sd": prior_sd}
        model_input = read_model_input(SystemFamily(), source, missing, row_options, support, prior, settings)
        names = model_input.layout.names
        spec = read_supports(
            names, model_input.support, model_input.prior, prior_mean, n_points, prior_sd=prior_sd
        )
        if spec.empirical_bayes:
            raise GMEError(
                "SystemGME has no support='empirical_bayes'. Leave the supports automatic, or give them."
            )
        array_estimator: Estimator = IteratedGLSEstimator() if iterate else GLSEstimator()
        if estimator == "stacked":
            equation_names = list(model_input.schema.designs)
            row_count = source.size * len(equation_names)
            validate_memory_use("The stacked design", row_count, len(names), "Use estimator='gls'.")
            array_estimator = _build_stacked_estimator(equation_names, error_support, n_error_points)
        if model_input.previous is not None:
            previous_estimator = model_input.previous.model.definition.estimator
            _validate_same_estimator(array_estimator, previous_estimator, error_support is not None)
            array_estimator = previous_estimator
        super().__init__(model_input.build_parts(array_estimator, spec, constraints))

    @classmethod
    def from_formula(
        cls, formula: Any, data: Any, subset: Any = None, *, eval_env: Any = None, **options: Any
    ) -> Self:
        """Build the model from a formula for each equation.

        Parameters
        ----------
        formula : dict or list of str
            By the equations' names. Those in a list are named after their outcomes.
        data, subset, eval_env, **options
            As in `GME.from_formula`.

        Returns
        -------
        SystemGME
        """
        if isinstance(formula, list | tuple):
            formulas_by_outcome = {str(parse_formula(text).outcome): text for text in formula}
            if len(formulas_by_outcome) < len(formula):
                raise GMEError(
                    "Two formulas have the same outcome. Give a dict, with a name for each equation."
                )
            formula = formulas_by_outcome
        formulas = read_equations(formula, "{'a': 'ya ~ x', 'b': 'yb ~ x'}")
        return cls(Source.from_formulas(formulas, data, get_caller_environment(eval_env), subset), **options)

    @property
    def formula(self) -> Any:
        """Each equation's, by its name; None for a model made from arrays."""
        return self.design.formula and {name: design.formula for name, design in self.designs.items()}

    @property
    def estimator(self) -> str:
        """The name of the estimator."""
        return "stacked" if isinstance(self.definition.estimator, StackedEstimator) else "gls"

    @property
    def iterate(self) -> bool:
        """Whether the errors' covariance is iterated to convergence."""
        return isinstance(self.definition.estimator, IteratedGLSEstimator)

    @cached_property
    def system_layout(self) -> SystemLayout:
        """The equation and the regressor of each coefficient."""
        return build_system_layout(self.designs)

    @property
    def exog(self) -> Array | None:
        """The regressor of each coefficient, on the rows in use."""
        return None if self.sample is None else self.sample.exog[0][:, self.system_layout.column_indices]

    def predict(self, params: Any, exog: Any = None) -> Array:
        """Return the mean of each outcome.

        Parameters
        ----------
        params : array_like, Series or dict
        exog : array_like, optional
            The regressor of each coefficient. The default is the model's own.

        Returns
        -------
        ndarray
            A column for each equation.
        """
        matrix = self.read_exog(None) if exog is None else np.asarray(exog)
        is_in_equation = np.eye(len(self.designs))[self.system_layout.equation_indices]
        return matrix @ (self.read_params(params)[:, None] * is_in_equation)

    def get_equation_labels(self, solved: SolvedSample) -> Any:
        return [f"{row} of {name}" for row in super().get_equation_labels(solved) for name in self.designs]

    def get_results_class(self) -> type[SystemResults]:
        return SystemResults


def _validate_same_estimator(current: Estimator, previous: Estimator, has_error_support: bool) -> None:
    """Raise unless ``current`` can continue a fit of ``previous``, whose records are in its own units."""
    if type(current) is not type(previous):
        name = "stacked" if isinstance(previous, StackedEstimator) else "gls"
        option = f"estimator={name!r}"
        if isinstance(current, GLSEstimator) and isinstance(previous, GLSEstimator):
            option = f"iterate={isinstance(previous, IteratedGLSEstimator)}"
        raise GMEError(f"prior is a fit with {option}. Pass that too, or prior_mean=params.")
    if has_error_support and isinstance(current, StackedEstimator) and isinstance(previous, StackedEstimator):
        has_same_rule = np.array_equal(current.is_three_sigma, previous.is_three_sigma)
        if not (
            has_same_rule and np.array_equal(current.error_support.points, previous.error_support.points)
        ):
            raise GMEError("error_support differs from that of the fit in prior, which is kept. Omit it.")


def _build_stacked_estimator(
    equation_names: list[str], error_support: Any, n_error_points: int
) -> StackedEstimator:
    if isinstance(error_support, str):
        validate_names("error_support rule", [error_support], ["three_sigma"])
        error_support = None
    if isinstance(error_support, Mapping):
        validate_names("equation in error_support:", error_support, equation_names)
    spec = read_supports(equation_names, error_support, None, None, n_error_points, "error_")
    if np.ptp(spec.point_counts):
        raise GMEError(
            "error_support must give every equation the same number of points; got "
            f"{spec.point_counts.tolist()}."
        )
    return StackedEstimator(spec.support, is_three_sigma=spec.is_automatic)
