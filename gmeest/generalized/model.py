"""Generalized linear models by generalised maximum entropy."""

from typing import Any

from gmeest._jit import Array
from gmeest.base.inputs import read_array_source, read_model_input
from gmeest.base.model import EntropyModel
from gmeest.base.solving import SolvedSample
from gmeest.base.supports import mark_reused_supports, read_supports
from gmeest.errors import GMEError, validate_keywords
from gmeest.generalized.distribution import Distribution
from gmeest.generalized.estimator import QuasiLikelihoodEstimator
from gmeest.generalized.family import GeneralizedFamily
from gmeest.generalized.results import GeneralizedLinearResults


class GeneralizedLinearGME(EntropyModel[GeneralizedFamily, GeneralizedLinearResults]):
    """Counts, probit, fractions and positive outcomes, with the coefficients on supports.

    Estimates are finite under separation and collinearity, and tend to those of statsmodels' ``GLM`` as rows
    are added. The default covariance does not rely on the family's variance function.

    Parameters
    ----------
    endog, exog, support : array_like
        As in `GME`. A binomial outcome is 0 or 1, or a fraction.
    family : statsmodels family
        With its link, such as ``sm.families.Binomial(sm.families.links.Probit())``.
    offset, exposure : array_like or str, optional
        A known term in the index, or one whose logarithm is; or a column that holds it.
    weights : array_like or str, optional
        Precision or sampling weights, on any scale. For a proportion, its number of trials.
    prior, prior_mean, prior_sd, n_points, freq_weights, constraints, missing : optional
        As in `GCE`.

    Examples
    --------
    >>> from statsmodels.genmod.families import Poisson
    >>> fertil1 = gmeest.datasets.load("fertil1")
    >>> results = gmeest.GeneralizedLinearGME.from_formula("kids ~ educ", fertil1, family=Poisson()).fit()
    >>> round(float(results.params["educ"]), 2)
    -0.05
    """

    family_class = GeneralizedFamily

    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        support: Any = None,
        *,
        family: Any = None,
        offset: Any = None,
        exposure: Any = None,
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
        validate_keywords(unknown, GeneralizedLinearGME.__init__, hints={"var_weights": "weights"})
        if family is None:
            family = getattr(getattr(prior, "model", None), "family", None)
        distribution = Distribution.from_family(family)
        row_options = {
            "weights": weights,
            "freq_weights": freq_weights,
            "offset": offset,
            "exposure": exposure,
        }
        model_input = read_model_input(
            GeneralizedFamily(distribution),
            read_array_source(endog, exog),
            missing,
            row_options,
            support,
            prior,
            {"prior_mean": prior_mean, "prior_sd": prior_sd},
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
        super().__init__(model_input.build_parts(QuasiLikelihoodEstimator(distribution), spec, constraints))

    @property
    def family(self) -> Any:
        """The statsmodels family."""
        return self.model_family.distribution.family

    def solve(self, method: str) -> SolvedSample:
        solved = super().solve(method)
        sample = solved.estimate.problem.sample
        distribution = self.model_family.distribution
        if not distribution.compute_means(sample.exog @ solved.estimate.params[0] + sample.offset)[1].all():
            advice = "Use the Log link or, for a binomial outcome, Logit or Probit."
            if distribution.link_name == "Log" and distribution.family_name != "Binomial":
                advice = "They overflow. Take the logarithm of any regressor that has extreme values."
            raise GMEError(
                f"The {distribution.link_name} link puts some fitted means outside the range of the "
                f"{distribution.family_name} family. {advice}"
            )
        return solved

    def predict(self, params: Any, exog: Any = None) -> Array:
        """Return the mean outcome.

        Parameters
        ----------
        params : array_like, Series or dict
        exog : array_like, optional
            The design's columns, for an offset of zero. The default is the model's own rows and offset.

        Returns
        -------
        ndarray
        """
        sample: Any = self.sample
        return self.family.link.inverse(
            super().predict(params, exog) + (sample.offset[0] if exog is None else 0.0)
        )

    def get_results_class(self) -> type[GeneralizedLinearResults]:
        return GeneralizedLinearResults
