"""Regression on a selected sample, by generalised maximum entropy."""

from dataclasses import replace
from functools import reduce
from typing import Any, Self

from gmeest._jit import Array
from gmeest.base.definition import ModelDefinition
from gmeest.base.inputs import get_previous_results, read_model_input
from gmeest.base.model import EntropyModel
from gmeest.base.regularization import LabeledRegularization
from gmeest.base.supports import mark_reused_supports
from gmeest.data.dataset import Source
from gmeest.data.design import Design
from gmeest.data.environment import get_caller_environment
from gmeest.errors import GMEError, validate_keywords, validate_names
from gmeest.selection.equations import SelectionSample
from gmeest.selection.family import (
    CONTROL_FUNCTION,
    ERROR_PARAM_NAMES,
    LIKELIHOOD,
    SelectionFamily,
    read_selection_source,
)
from gmeest.selection.likelihood_results import SelectionLikelihoodResults
from gmeest.selection.options import (
    CoefficientOptions,
    ErrorOptions,
    NameGroups,
    build_estimator,
    read_coefficient_specs,
)
from gmeest.selection.results import SelectionResults
from gmeest.supports.specification import SupportSpec

_HINTS = {
    "noise_weight": "The estimator sets it. To see its effect, use results.sensitivity(noise_weight=...).",
    "error_prior": "A selection model's errors have uniform priors.",
    "form": "A selection model has no moment form.",
    "select": "selection",
    "exog_select": "selection_exog",
    "select_support": "selection_support",
    "select_prior": "selection_prior",
}
_ESTIMATOR_HINTS = dict.fromkeys(("heckman", "heckit", "twostep", "2step", "control"), CONTROL_FUNCTION)
_ESTIMATOR_HINTS |= dict.fromkeys(("ml", "mle", "fiml"), LIKELIHOOD)


class SampleSelectionGME(EntropyModel[SelectionFamily, SelectionResults]):
    """An outcome that is observed only in the rows that a second equation selects.

    Parameters
    ----------
    endog : array_like
        The outcome, with an entry for every row. Its values on unselected rows are ignored.
    exog : array_like
        The outcome's regressors, with a column of ones for an intercept. They may have missing values on
        unselected rows.
    selection, selection_exog : array_like
        The selection equation's 0/1 indicator and its regressors; ``selection`` may also hold the pair. Given
        the regressors alone, in either argument, a row is selected where ``endog`` is present.
    estimator : {"control_function", "likelihood", "latent"}, optional
        The default, ``"control_function"``, removes selection bias: a probit on bounded supports gives the
        inverse Mills ratio, which joins the outcome's regressors as ``mills``. ``"likelihood"`` is
        Heckman's likelihood, with the further coefficients ``atanh_rho`` and ``log_sigma``. It is more
        precise under strong selection, if both errors are normal. ``"latent"`` is Bernardini Papalia's
        program. It corrects no selection bias, since its outcome equation is `GME` on the selected rows.
    support, prior, prior_mean, prior_sd : optional
        For the outcome's coefficients, in any shape that `GCE` takes. By name they may also cover the others
        in ``params``, such as ``"mills"``. ``prior`` may be earlier results, whose posterior is then the
        prior of both equations (the paper's Eq. 8), and which bring their estimator, supports and columns.
        ``support`` may be an earlier fit's ``regularization``, which reproduces all its settings.
    error_support : optional
        An interval or points for the outcome's errors, or the rule ``"range"`` or ``"three_sigma"``. The
        default is `GME`'s. The paper's is ``"range"``, which biases the slopes of a skewed or 0/1 outcome.
        The likelihood has no error support.
    selection_support, selection_prior, selection_prior_mean, selection_prior_sd : optional
        For the selection equation's coefficients, by their plain names.
    latent_support, selection_error_support : optional
        Under ``"latent"``, an interval or points for z* and for the second equation's errors.
    constraints : str, callable or a list of them, optional
        Linear restrictions on the names of ``params``: ``"educ >= 0"``, ``"select_age = 0"``, or across the
        equations ``"educ = select_educ"``. A function maps the cvxpy vector of the outcome's coefficients,
        ``mills`` or ``atanh_rho`` and ``log_sigma`` last, to convex constraints.
    n_points, n_error_points : int, optional
        How many points are spread over an interval. Coefficients get 3, or under ``"latent"`` 5.
    weights : array_like or str, optional
        Each row's weight in both equations, on any scale, or a column that holds it. With a robust covariance
        they serve as survey weights.
    freq_weights : array_like or str, optional
        How many times each row counts, in whole numbers, or a column that holds this.
    missing : {"drop", "raise"}
        What to do with a row that lacks a selection variable, or is selected and lacks an outcome variable.
        A dropped row leaves both equations.

    Attributes
    ----------
    estimator : str
    design, selection_design
        How data becomes each equation's columns.

    Notes
    -----
    The control function assumes a normal selection error, and an outcome error whose mean is linear in it.
    A model may have up to 2,000 coefficients.

    References
    ----------
    Bernardini Papalia, *Modeling the Learning from Repeated Samples: a Generalized Cross Entropy Approach*.

    Examples
    --------
    >>> mroz = gmeest.datasets.load("mroz")
    >>> model = gmeest.SampleSelectionGME.from_formula("lwage ~ educ", mroz, "inlf ~ educ + kidslt6")
    >>> model.fit().outcome_params.round(2).tolist()
    [0.16, 0.09]
    """

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        selection: Any = None,
        selection_exog: Any = None,
        *,
        estimator: str | None = None,
        support: Any = None,
        error_support: Any = None,
        prior: Any = None,
        prior_mean: Any = None,
        prior_sd: Any = None,
        selection_support: Any = None,
        selection_prior: Any = None,
        selection_prior_mean: Any = None,
        selection_prior_sd: Any = None,
        latent_support: Any = None,
        selection_error_support: Any = None,
        constraints: Any = None,
        n_points: int | None = None,
        n_error_points: int = 3,
        weights: Any = None,
        freq_weights: Any = None,
        missing: str = "drop",
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, SampleSelectionGME.__init__, hints=_HINTS)
        origin = _find_origin(support, prior)
        if estimator is None:
            estimator = CONTROL_FUNCTION if origin is None else origin.schema.family.estimator_name
        validate_names("estimator", [estimator], ERROR_PARAM_NAMES, _ESTIMATOR_HINTS)
        source = read_selection_source(endog, exog, selection, selection_exog)
        row_options = {"weights": weights, "freq_weights": freq_weights}
        settings = {
            "error_support": error_support,
            "prior_mean": prior_mean,
            "prior_sd": prior_sd,
            "selection_support": selection_support,
            "selection_prior": selection_prior,
            "selection_prior_mean": selection_prior_mean,
            "selection_prior_sd": selection_prior_sd,
            "latent_support": latent_support,
            "selection_error_support": selection_error_support,
        }
        model_input = read_model_input(
            SelectionFamily(estimator), source, missing, row_options, support, prior, settings
        )
        if model_input.previous is not None and selection_prior is not None:
            raise GMEError(
                "Earlier results are the prior of both equations, so selection_prior cannot be given too."
            )

        schema = model_input.schema
        family = schema.family
        if n_points is None:
            default_point_count = 3 if family.corrects_selection else 5
            n_points = default_point_count if origin is None else origin.spec.n_points
        specs = read_coefficient_specs(
            NameGroups(
                schema.designs["main"].names, family.error_param_names, schema.designs["selection"].names
            ),
            CoefficientOptions(model_input.support, model_input.prior, prior_mean, prior_sd),
            CoefficientOptions(selection_support, selection_prior, selection_prior_mean, selection_prior_sd),
            n_points,
        )
        if origin is None:
            family = replace(family, has_common_support=(specs[0].is_common, specs[-1].is_common))
            model_input = replace(model_input, schema=replace(schema, family=family))
        error_options = ErrorOptions(error_support, latent_support, selection_error_support, n_error_points)
        array_estimator = build_estimator(
            family.estimator_name, error_options, n_points, len(model_input.data.sample)
        )
        spec = reduce(SupportSpec.concatenate, specs)
        if family.estimator_name == LIKELIHOOD:
            spec = mark_reused_supports(spec, model_input.support)
        super().__init__(model_input.build_parts(array_estimator, spec, constraints))

    @classmethod
    def from_formula(  # type: ignore[override]
        cls,
        formula: str,
        data: Any,
        selection: str | None = None,
        subset: Any = None,
        *,
        eval_env: Any = None,
        **options: Any,
    ) -> Self:
        """Build the model from two formulas in patsy's language, which are evaluated as Python code.

        Parameters
        ----------
        formula : str
            The outcome equation. Its levels and transforms are learned from the selected rows.
        data : DataFrame
            Of pandas or polars, or a dict of columns.
        selection : str
            The selection equation, whose left side is 0 or 1, or a boolean. Without a left side, a row is
            selected unless its outcome is missing or is the logarithm of zero.
        subset : array_like, optional
            A boolean mask or row labels.
        eval_env : int or mapping, optional
            Where the formulas' other names are looked up. The default is the caller's scope.
        **options
            Those of the class.

        Returns
        -------
        The model.
        """
        if not isinstance(selection, str):
            validate_keywords(options, SampleSelectionGME.__init__, hints=_HINTS)
            raise GMEError("selection must be a formula, such as selection='inlf ~ educ + kidslt6'.")
        formulas = {"main": formula, "selection": selection}
        return cls(Source.from_formulas(formulas, data, get_caller_environment(eval_env), subset), **options)

    def get_results_class(self) -> type[SelectionResults]:
        return SelectionLikelihoodResults if self.estimator == LIKELIHOOD else SelectionResults

    @property
    def estimator(self) -> str:
        """The name of the estimator."""
        return self.model_family.estimator_name

    @property
    def selection_design(self) -> Design:
        """How data becomes the selection equation's columns."""
        return self.designs["selection"]

    @property
    def sample(self) -> SelectionSample | None:
        """The rows in use, as a batch of one; None once they have been removed."""
        sample = super().sample
        assert sample is None or isinstance(sample, SelectionSample)
        return sample

    @property
    def selected(self) -> Array | None:
        """Whether each row in use is selected."""
        return None if self.sample is None else self.sample.is_selected

    @property
    def endog(self) -> Array | None:
        """The outcome on the selected rows."""
        return None if self.sample is None else self.sample.endog[0, self.sample.is_selected]

    @property
    def exog(self) -> Array | None:
        """The outcome's regressors on the selected rows."""
        return None if self.sample is None else self.sample.exog[0, self.sample.is_selected]

    @property
    def selection_exog(self) -> Array | None:
        """The selection equation's regressors on all the rows in use."""
        return None if self.sample is None else self.sample.selection_exog[0]


def _find_origin(support: Any, prior: Any) -> ModelDefinition[SelectionFamily] | None:
    """Return the definition of the selection model behind a regularization or results, if one is given."""
    if isinstance(support, LabeledRegularization):
        definition = support.definition
    else:
        previous = get_previous_results(prior)
        if previous is None:
            return None
        definition = previous.model.definition
    return definition if isinstance(definition.schema.family, SelectionFamily) else None
