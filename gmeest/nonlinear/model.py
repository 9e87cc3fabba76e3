"""Nonlinear regressions, systems and calibration by generalised maximum entropy."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.base.inputs import get_previous_results, read_model_input
from gmeest.base.model import EntropyModel
from gmeest.base.regularization import LabeledRegularization
from gmeest.base.supports import read_supports
from gmeest.data.dataset import Source
from gmeest.data.environment import get_caller_environment
from gmeest.errors import GMEError, validate_count, validate_keywords
from gmeest.nonlinear import inputs
from gmeest.nonlinear.estimator import NonlinearEstimator
from gmeest.nonlinear.family import NonlinearFamily
from gmeest.nonlinear.function import FormulaFunction
from gmeest.nonlinear.results import NonlinearResults

_KEYWORD_HINTS = {"p0": "start", "bounds": "support", "seed": "rng", "random_state": "rng"}


class NonlinearGME(EntropyModel[NonlinearFamily, NonlinearResults]):
    """An equation or a system that is nonlinear in its parameters, with any of them on supports.

    The parameters are the names in ``support``, ``start`` and ``prior_sd``. One with only a start is
    unpenalized, so without supports this is nonlinear least squares. `from_formula` is the usual way in.

    Parameters
    ----------
    endog : array_like
        The outcome, or a column for each equation.
    exog : array_like
        The numeric data that ``function`` reads.
    function : callable
        ``function(params, exog)`` takes a Series of the parameters, and returns the mean of ``endog`` in its
        shape, or a dict of columns. It gets the complete rows of ``exog``, as floats under a new index.
    support : dict, optional
        An interval or points for each name. An interval with an infinite end is only a bound, and its
        parameter needs a start.
    start : dict, optional
        The first start. The default is the prior's mean.
    error_support : 0 or dict, optional
        Zero makes the equations exact, and a dict of zeros those that it names. Other equations have errors
        whose covariance is estimated.
    n_starts : int
        The number of starts, of which all but the first are spread over the supports.
    rng : int or Generator
        The seed of those starts.
    iterate : bool
        Whether a system's covariance is updated until the estimates converge, which gives maximum likelihood
        on wide supports. The default estimates it once, and shrinks its correlations.
    prior, prior_mean, prior_sd, n_points, weights, freq_weights, constraints, missing : optional
        As in `GCE`.

    Examples
    --------
    >>> mroz = gmeest.datasets.load("mroz")
    >>> model = gmeest.NonlinearGME.from_formula(
    ...     "wage ~ a * educ**b", mroz, support={"b": (0, 3)}, start={"a": 1}
    ... )
    >>> round(float(model.fit().params["b"]), 1)
    1.6
    """

    family_class = NonlinearFamily

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        function: Any = None,
        support: Any = None,
        *,
        start: Any = None,
        error_support: Any = None,
        n_starts: int = 8,
        rng: Any = 0,
        iterate: bool = False,
        prior: Any = None,
        prior_mean: Any = None,
        prior_sd: Any = None,
        n_points: int = 5,
        weights: Any = None,
        freq_weights: Any = None,
        constraints: Any = None,
        missing: str = "drop",
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, NonlinearGME.__init__, hints=_KEYWORD_HINTS)
        inherited = _get_inherited_estimator(support, prior)
        names = inputs.list_param_names({"support": support, "start": start, "prior_sd": prior_sd})
        if inherited is not None:
            names = list(dict.fromkeys([*inherited.function.param_names, *names]))
        mean_function, source = inputs.read_equations(endog, exog, function, names)
        names = mean_function.param_names
        model_input = read_model_input(
            NonlinearFamily(mean_function),
            source,
            missing,
            {"weights": weights, "freq_weights": freq_weights},
            support,
            prior,
            {"prior_mean": prior_mean, "prior_sd": prior_sd, "error_support": error_support},
        )
        spec = read_supports(
            names, model_input.support, model_input.prior, prior_mean, n_points, prior_sd=prior_sd
        )
        start_values = inputs.read_start(start, spec, names)
        is_noisy = inputs.read_noisy_mask(error_support, mean_function.equation_names)
        if inherited is None:
            inputs.validate_free_params(spec, start_values, names)
            typical_sizes = inputs.compute_typical_sizes(spec, start_values)
            mean_function = replace(mean_function, typical_sizes=typical_sizes)
            point = np.where(np.isnan(start_values), spec.support.prior_mean[0], start_values)
            fractions = inputs.compute_param_fractions(mean_function, model_input.data.sample.exog[0], point)
        else:
            mean_function = replace(mean_function, typical_sizes=inherited.function.typical_sizes)
            start_values = np.where(np.isnan(start_values), inherited.start, start_values)
            fractions = inherited.param_fractions
            if error_support is not None and (is_noisy != inherited.is_noisy).any():
                raise GMEError("error_support must make the same equations exact as in the earlier fit.")
            is_noisy = inherited.is_noisy
        estimator = NonlinearEstimator(
            function=mean_function,
            is_noisy=is_noisy,
            param_fractions=fractions,
            start=start_values,
            start_count=validate_count("n_starts", n_starts, 1),
            seed=validate_count(
                "rng", rng.integers(2**63) if isinstance(rng, np.random.Generator) else rng, 0
            ),
            iterate=bool(iterate),
        )
        schema = replace(model_input.schema, family=NonlinearFamily(mean_function))
        super().__init__(replace(model_input, schema=schema).build_parts(estimator, spec, constraints))

    @classmethod
    def from_formula(
        cls, formula: Any, data: Any, subset: Any = None, *, eval_env: Any = None, **options: Any
    ) -> Self:
        """Build the model from formulas whose right sides are Python expressions, as in R's ``nls``.

        Parameters
        ----------
        formula : str, or a dict or list of str
            Such as ``"y ~ a * np.exp(-b * x)"``. Several are a system, whose equations may share parameters.
            A left side has no parameters, and may be a number.
        data, subset, eval_env, **options
            As in `GME.from_formula`.

        Returns
        -------
        NonlinearGME
        """
        if "function" in options:
            raise GMEError("Give either a formula or a function, as in NonlinearGME(endog, exog, function).")
        table = Source.from_table(data, subset)
        return cls(inputs.FormulaInput(formula, table, get_caller_environment(eval_env)), **options)

    @property
    def formula(self) -> Any:
        """The formula, or in a system each equation's by its name; None for a Python function."""
        function = self.model_family.function
        if not isinstance(function, FormulaFunction):
            return None
        formulas = dict(zip(function.equation_names, function.formulas, strict=True))
        return formulas if len(formulas) > 1 else function.formulas[0]

    def predict(self, params: Any, exog: Any = None) -> Array:
        """Return the mean outcome, with a column for each equation of a system.

        Parameters
        ----------
        params : array_like, Series or dict
        exog : array_like, optional
            The design's columns. The default is the model's own.

        Returns
        -------
        ndarray
        """
        means = self.model_family.function.compute_means(
            self.read_params(params)[None], self.read_exog(exog)
        )[0]
        return means[:, 0] if means.shape[1] == 1 else means

    def get_results_class(self) -> type[NonlinearResults]:
        return NonlinearResults

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.endog_names!r} on {len(self.exog_names)} parameters>"


def _get_inherited_estimator(support: Any, prior: Any) -> NonlinearEstimator | None:
    """Return the estimator of the fit behind a regularization in ``support``, or results in ``prior``."""
    previous = get_previous_results(prior)
    if isinstance(support, LabeledRegularization):
        estimator = support.definition.estimator
    elif previous is not None:
        estimator = previous.model.definition.estimator
    else:
        return None
    if not isinstance(estimator, NonlinearEstimator):
        raise GMEError("support or prior comes from a model of another class. Try prior_mean and prior_sd.")
    return estimator
