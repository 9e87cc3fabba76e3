"""The base class of every model whose coefficients have supports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd
from statsmodels.base.model import Model

from gmeest._jit import Array
from gmeest.base.definition import FamilyT, ModelDefinition, ModelParts
from gmeest.base.family import Designs, Family
from gmeest.base.fit_record import FitRecord
from gmeest.base.fit_results import FitResults
from gmeest.base.options import choose_method
from gmeest.base.solving import SolvedSample, estimate_uncertainty, get_fitted_row_labels, solve_sample
from gmeest.data.dataset import Source
from gmeest.data.design import Design
from gmeest.data.environment import get_caller_environment
from gmeest.entropy.linalg import scatter_columns
from gmeest.errors import GMEError, validate_keywords, validate_names
from gmeest.estimation.sample import Sample
from gmeest.sequential.options import FitOptions, copy_reusable_keywords
from gmeest.sequential.state import LabeledSample

ResultsT = TypeVar("ResultsT", bound=FitResults)


@dataclass
class ModelData:
    """The names that statsmodels' tools look for in ``model.data``."""

    xnames: list[str]
    ynames: str
    labeled_sample: LabeledSample | None

    @property
    def param_names(self) -> list[str]:
        return self.xnames

    cov_names = param_names

    @property
    def row_labels(self) -> pd.Index | None:
        data = self.labeled_sample
        if data is None or (data.dataset is not None and not data.dataset.labelled):
            return None
        return data.index

    @property
    def frame(self) -> pd.DataFrame | None:
        data = self.labeled_sample
        return None if data is None or data.dataset is None else data.dataset.frame


class EntropyModel(Model, Generic[FamilyT, ResultsT]):
    """A statsmodels model that is a view of immutable `ModelParts`, and never calls ``Model.__init__``.

    A subclass's constructor reads its arguments through `read_model_input`, and passes the parts to this one.
    It sets ``family_class`` and implements `get_results_class`.
    """

    family_class: ClassVar[type[Family]] = Family

    def __init__(self, parts: ModelParts[FamilyT]) -> None:
        self.parts = parts
        layout = parts.definition.layout
        self.data = ModelData(layout.names, layout.outcome_name, parts.data)

    @classmethod
    def from_parts(cls, parts: ModelParts[Any]) -> Self:
        """Return the model with these ``parts``, as for the next sample of a chain or a loaded fit."""
        model = cls.__new__(cls)
        EntropyModel.__init__(model, parts)
        return model

    @classmethod
    def from_formula(
        cls, formula: str, data: Any, subset: Any = None, *, eval_env: Any = None, **options: Any
    ) -> Self:
        """Build the model from a formula in patsy's language, which is evaluated as Python code.

        Parameters
        ----------
        formula : str
        data : DataFrame
            Of pandas or polars, or a dict of columns.
        subset : array_like, optional
            A boolean mask or row labels.
        eval_env : int or mapping, optional
            Where the formula's other names are looked up. The default is the caller's scope.
        **options
            Those of the class.

        Returns
        -------
        The model.
        """
        source = Source.from_formulas({"main": formula}, data, get_caller_environment(eval_env), subset)
        return cls(source, **options)  # type: ignore[arg-type]

    def fit(
        self,
        method: str | None = None,
        cov_type: str = "asymptotic",
        cov_kwds: Mapping[str, Any] | None = None,
        use_t: bool | None = None,
        *,
        bias_aware: bool = True,
        **unknown: Any,
    ) -> ResultsT:
        """Solve the entropy program.

        Parameters
        ----------
        method : {"dual", "cvxpy"}, optional
            Newton's method on the dual is the default, unless ``constraints`` holds a function. cvxpy solves
            the primal, far more slowly.
        cov_type : str
            ``"asymptotic"`` (or ``"nonrobust"``), ``"HC0"`` to ``"HC3"``, ``"cluster"``, ``"HAC"``,
            ``"hac-panel"``, ``"jackknife"`` or ``"bootstrap"``. A model refuses those that it does not have.
        cov_kwds : dict, optional
            ``groups`` (a column name or labels; two of either cluster in two ways), ``time``, ``maxlags``,
            ``use_correction``, ``reps`` (999), ``scheme`` (``"pairs"``, ``"residual"``, ``"wild"``,
            ``"cluster"`` or ``"block"``), ``block_length``, ``rng``, ``n_jobs`` and ``progress``. In a chain,
            ``independent_samples=True`` states that no cluster or lag spans samples, so that a clustered or
            HAC covariance does not need the previous rows.
        use_t : bool, optional
            Whether tests use Student's t. By default clusters do, on G - 1 degrees of freedom, and other
            sandwiches do not.
        bias_aware : bool
            Whether the covariance allows for the bias of shrinkage. False gives the textbook numbers: those
            of SAS and Stata, or the plain spread of the resamples.

        Returns
        -------
        The model's results.

        Raises
        ------
        InfeasibleError
            If the supports cannot hold the data, or the restrictions conflict.
        ConvergenceError
            If the solver stops short of the optimum.
        """
        validate_keywords(unknown, EntropyModel.fit)
        memory = 1.0 if self.memory is None else self.memory
        options = FitOptions(method, cov_type, copy_reusable_keywords(cov_kwds), use_t, bias_aware, memory)
        method = choose_method(method, bool(self.definition.constraints.convex))
        solved = self.solve(method)
        uncertainty, solved = estimate_uncertainty(self.parts, solved, cov_type, cov_kwds, use_t, bias_aware)
        record = FitRecord.from_solved(solved, self.parts.link, method, options)
        results = self.get_results_class()(self, record, uncertainty, solved)
        results.emit_warnings()
        return results

    def solve(self, method: str) -> SolvedSample:
        """Return the estimator's fit, or raise if it did not converge. Users call `fit`."""
        solved = solve_sample(self.parts, method)
        if not solved.estimate.solution.converged[0]:
            raise solved.estimate.optimum.explain_failure(self.get_equation_labels(solved))
        return solved

    def get_results_class(self) -> type[ResultsT]:
        """Return the class that `fit` instantiates."""
        raise NotImplementedError

    def get_equation_labels(self, solved: SolvedSample) -> Any:
        """Return the names of the rows of the solved program, for error messages."""
        return get_fitted_row_labels(self.parts, solved)

    def replace_parts(self, **changes: Any) -> Self:
        """Return a model with some of its `ModelParts` replaced."""
        return self.from_parts(replace(self.parts, **changes))

    @property
    def definition(self) -> ModelDefinition[FamilyT]:
        """Everything about the model but its rows."""
        return self.parts.definition

    @property
    def model_family(self) -> FamilyT:
        """The options for reading data."""
        return self.parts.definition.schema.family

    @property
    def sample(self) -> Sample | None:
        """The rows in use, as a batch of one; None once they have been removed."""
        return None if self.parts.data is None else self.parts.data.sample

    @property
    def memory(self) -> float | str | None:
        """The weight on the earlier samples; None unless the model continues a chain by ``update``."""
        link = self.parts.link
        if link is None or link.transition.fixes_supports:
            return None
        return "auto" if link.transition.is_automatic else link.transition.memory

    @property
    def designs(self) -> Designs:
        """How data becomes the columns of each block."""
        return self.parts.definition.schema.designs

    @property
    def design(self) -> Design:
        """How data becomes the columns of the model's first equation."""
        return next(iter(self.designs.values()))

    @property
    def term_columns(self) -> dict[str, list[str]]:
        """The names of the coefficients of each term."""
        return {name: term.param_names for name, term in self.model_family.list_terms(self.designs).items()}

    def get_level_contrasts(self, term_name: str) -> tuple[list[Any], Array]:
        """Return the levels of a categorical term, and each level's row over all coefficients."""
        terms = {
            name: term for name, term in self.model_family.list_terms(self.designs).items() if term.design
        }
        validate_names("term", [term_name], terms)
        term = terms[term_name]
        assert term.design is not None and term.design_term is not None
        levels, rows = term.design.level_contrasts(term.design_term)
        if len(term.param_names) != rows.shape[1]:
            raise GMEError(f"Each level of {term_name!r} has several coefficients in this model. Use t_test.")
        indices = np.array([self.exog_names.index(name) for name in term.param_names])
        return levels, scatter_columns(rows, indices, len(self.exog_names))

    def get_current_names(self, previous_names: Sequence[str]) -> Sequence[str]:
        """Return the current names of the coefficients of an earlier sample of the chain.

        Parameters
        ----------
        previous_names : list of str

        Returns
        -------
        list of str
        """
        return self.model_family.rename_params(previous_names, self.designs)

    @property
    def formula(self) -> str | None:
        """None for a model made from arrays."""
        return self.design.formula

    @property
    def endog(self) -> Array | None:
        """The outcome on the rows in use."""
        return None if self.sample is None else self.sample.endog[0]

    @property
    def exog(self) -> Array | None:
        """The regressors on the rows in use."""
        return None if self.sample is None else self.sample.exog[0]

    def read_params(self, params: Any) -> Array:
        """Return coefficients as an array. Labelled ones are matched by name."""
        is_labeled_series = isinstance(params, pd.Series) and params.index.inferred_type == "string"
        if isinstance(params, Mapping) or is_labeled_series:
            validate_names("coefficient", params.keys(), self.exog_names)
            missing_names = [name for name in self.exog_names if name not in params]
            if missing_names:
                raise GMEError(f"params lacks {missing_names[0]!r}.")
            params = [params[name] for name in self.exog_names]
        return np.asarray(params, dtype=float)

    def read_exog(self, exog: Any) -> Array:
        """Return the ``exog`` of `predict` as a matrix. The default is the model's own."""
        if exog is not None:
            return self.design.to_array_design().exog(exog)[0]
        if self.exog is None:
            raise GMEError("This model's rows were removed, so predict needs exog.")
        return self.exog

    def predict(self, params: Any, exog: Any = None) -> Array:
        """Return the linear index of the first equation.

        Parameters
        ----------
        params : array_like, Series or dict
        exog : array_like, optional
            The design's columns. The default is the model's own.

        Returns
        -------
        ndarray
        """
        return self.read_exog(exog) @ self.read_params(params)[: len(self.design.names)]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.endog_names!r} on {len(self.exog_names)} coefficients>"
