"""Instrumental variables by generalised maximum entropy."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from gmeest.base.absorbed import AbsorbedFactors, read_factors
from gmeest.base.error_support import get_column_names, validate_common_error_support
from gmeest.base.inputs import read_model_input
from gmeest.base.model import EntropyModel
from gmeest.base.solving import SolvedSample
from gmeest.base.support_points import read_common_support, validate_point_count
from gmeest.base.supports import read_supports
from gmeest.data.environment import get_caller_environment
from gmeest.entropy.support import Support
from gmeest.errors import GMEError, validate_keywords, validate_names
from gmeest.instruments.family import IVFamily, IVSource, read_instrument_arrays
from gmeest.instruments.formula import split_formula
from gmeest.instruments.fuller import FullerEstimator, get_criterion
from gmeest.instruments.moment import MomentEstimator
from gmeest.instruments.panel import WithinFullerEstimator, WithinMomentEstimator
from gmeest.instruments.panel_results import IVPanelResults
from gmeest.instruments.results import IVResults

# A relative first-stage residual below this is rounding error, of float32 data too.
_MIN_FIRST_STAGE_RESIDUAL = 1e-6


class IVGME(EntropyModel[IVFamily, IVResults]):
    """Linear regression with endogenous regressors, by generalised maximum entropy.

    By default it shrinks Fuller's estimate towards least squares, as far as the instruments are weak. The
    endogenous regressors' intervals and p values hold however weak they are.

    Parameters
    ----------
    endog : array_like
        The outcome.
    exog : array_like
        All the regressors, with a column of ones if an intercept is wanted.
    instruments : array_like
        With or without the exogenous regressors, which always serve as their own instruments.
    endogenous : list of str or int, optional
        The names or indices of the endogenous columns of ``exog``. As in statsmodels, the default is all
        that are not also columns of ``instruments``, apart from a constant.
    estimator : {"fuller", "moment"}
        ``"moment"`` is Golan's (2008), which keeps an error for each row. It tends to two-stage least
        squares, and shares its bias under many or weak instruments.
    support, n_points, weights, freq_weights, constraints, missing
        As in `GME`. Automatic supports leave the exogenous regressors unshrunk.
    absorb : optional
        As in `GME`. The effects are exogenous, and the results are then an `IVPanelResults`.
    prior, prior_mean, prior_sd
        As in `GCE`.
    error_support, n_error_points : optional
        For ``"moment"``: an interval, points, or the default of ``"three_sigma"``.

    References
    ----------
    Fuller (1977), "Some properties of a modification of the limited information estimator".

    Golan (2008), *Information and Entropy Econometrics: A Review and Synthesis*.

    Examples
    --------
    >>> mroz = gmeest.datasets.load("mroz")
    >>> results = IVGME.from_formula("lwage ~ exper + expersq + [educ ~ motheduc + fatheduc]", mroz).fit()
    >>> results.params.round(3)["educ"].item(), results.first_stage.round(1).loc["educ", "F"].item()
    (0.062, 55.4)
    """

    family_class = IVFamily

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        instruments: Any = None,
        *,
        endogenous: Any = None,
        estimator: str = "fuller",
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
        absorb: Any = None,
        missing: str = "drop",
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, IVGME.__init__)
        validate_names("estimator", [estimator], ("fuller", "moment"))
        if error_support is not None and estimator != "moment":
            raise GMEError("The default estimator has no error support. Use estimator='moment'.")
        if not isinstance(endog, IVSource):
            source = read_instrument_arrays((endog, exog, instruments), IVSource)
            source = replace(source, endogenous=endogenous)
        elif endogenous is None and instruments is None:
            source = endog
        else:
            raise GMEError("A formula names its endogenous regressors and instruments itself, as in [x ~ z].")

        row_options = {"weights": weights, "freq_weights": freq_weights}
        family = IVFamily()
        if absorb is not None:
            row_options["absorb"] = factors = read_factors(absorb, source.rows)
            family = IVFamily(absorbed=AbsorbedFactors.from_factors(factors))
        settings = {"error_support": error_support, "prior_mean": prior_mean, "prior_sd": prior_sd}
        model_input = read_model_input(family, source, missing, row_options, support, prior, settings)
        names = model_input.layout.names
        spec = read_supports(
            names, model_input.support, model_input.prior, prior_mean, n_points, prior_sd=prior_sd
        )
        if spec.empirical_bayes:
            raise GMEError(
                "IVGME has no support='empirical_bayes': it has too few penalized slopes to estimate their "
                "prior variance. Leave the supports automatic, or give them."
            )
        array_estimator = FullerEstimator() if absorb is None else WithinFullerEstimator()
        if estimator == "moment":
            moment_class = MomentEstimator if absorb is None else WithinMomentEstimator
            array_estimator = moment_class(*_read_error_support(error_support, n_error_points, source.size))
        super().__init__(model_input.build_parts(array_estimator, spec, constraints))

    @classmethod
    def from_formula(
        cls, formula: str, data: Any, subset: Any = None, *, eval_env: Any = None, **options: Any
    ) -> Self:
        """Build the model from a formula such as ``"y ~ w + [x1 + x2 ~ z1 + z2 + z3]"``.

        Parameters
        ----------
        formula : str
            In patsy's language, with the endogenous regressors and their excluded instruments in brackets.
        data, subset, eval_env, **options
            As in `GME.from_formula`.

        Returns
        -------
        IVGME
        """
        source = IVSource.from_formulas(
            split_formula(formula), data, get_caller_environment(eval_env), subset
        )
        assert isinstance(source, IVSource)
        return cls(replace(source, formula=formula), **options)

    @property
    def formula(self) -> str | None:
        """None for a model made from arrays."""
        return self.model_family.formula

    @property
    def estimator(self) -> str:
        """The name of the estimator."""
        return "moment" if isinstance(self.definition.estimator, MomentEstimator) else "fuller"

    @property
    def endogenous_names(self) -> list[str]:
        """The regressors that are instrumented."""
        return self.model_family.list_endogenous_names(self.designs)

    @property
    def instrument_names(self) -> list[str]:
        """The excluded instruments."""
        return self.model_family.list_excluded_names(self.designs)

    @property
    def absorbed_levels(self) -> dict[str, pd.Index]:
        """The levels of each factor in ``absorb``."""
        return self.model_family.absorbed_levels

    def solve(self, method: str) -> SolvedSample:
        solved = super().solve(method)
        if self.model_family.absorbed is not None and self.parts.link is None:
            self.model_family.absorbed.validate_regressors(solved.estimate.problem, self.exog_names)
        criterion = get_criterion(solved.estimate.optimum)
        criterion.validate_identification()  # the estimator omits this under a given regularization
        errors = criterion.data_factor[0] @ criterion.reduced_form_errors[:, :-1]
        has_variation = criterion.reduced_form_outcomes[:, :-1].any(axis=0)
        is_spanned = has_variation & (np.linalg.norm(errors, axis=0) < _MIN_FIRST_STAGE_RESIDUAL)
        if is_spanned.any():
            raise GMEError(
                f"The endogenous regressor {self.endogenous_names[is_spanned.argmax()]!r} is a linear "
                "combination of the instruments and exogenous regressors, so its estimate would be that of "
                "least squares. Remove an instrument, declare the regressors that determine it endogenous, "
                "or use GME if it is exogenous."
            )
        return solved

    def get_results_class(self) -> type[IVResults]:
        return IVResults if self.model_family.absorbed is None else IVPanelResults


def _read_error_support(error_support: Any, n_error_points: int, row_count: int) -> tuple[Support, bool]:
    """Return the fields of a `MomentEstimator`."""
    if names := get_column_names(error_support):
        if names != ("three_sigma",):
            raise GMEError(
                "error_support must be 'three_sigma', a half-width, an interval or points; got "
                f"{error_support!r}. Unlike GME, IVGME takes one support for all rows, and so no column."
            )
        error_support = None
    validate_common_error_support(error_support, row_count)
    point_count = validate_point_count("n_error_points", n_error_points)
    support = read_common_support(error_support, None, point_count, False, "error support", 1)
    return support, error_support is None
