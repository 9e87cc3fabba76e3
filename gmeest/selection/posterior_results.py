"""The distributions of a selection model's errors and latent values, row by row."""

import pandas as pd

from gmeest._jit import Array
from gmeest.base.error_support import attach_noise_variance
from gmeest.entropy.solvers.dual import solve_natural_params
from gmeest.errors import GMEError
from gmeest.selection.diagnostics import LatentDiagnostics, compute_unselected_multipliers
from gmeest.selection.equation_results import EquationResults
from gmeest.selection.latent import LatentSupports, build_uniform_support


class PosteriorResults(EquationResults):
    """The multipliers are recovered from the estimates, so a loaded fit is not solved again."""

    def _get_error_points(self) -> Array:
        return self._diagnostics.error_points

    @property
    def multipliers(self) -> pd.Series:
        """The multiplier m of each selected row: its error's posterior is the prior times exp(m v)."""
        residuals = self.resid
        support = build_uniform_support(self._get_error_points()[None])
        return pd.Series(
            solve_natural_params(support, residuals.to_numpy()[None])[0][0], index=residuals.index
        )

    @property
    def error_support(self) -> Array:
        """The support points of the outcome's errors."""
        return attach_noise_variance(self._get_error_points(), self._diagnostics.noise_variance)

    @property
    def error_posterior(self) -> pd.DataFrame:
        """The estimated probabilities on `error_support`, for each selected row."""
        return _compute_posterior(self._get_error_points(), self.multipliers)

    def _get_latent_diagnostics(self) -> LatentDiagnostics:
        latent = self._diagnostics.latent
        if latent is None:
            raise GMEError("Only estimator='latent' has latent values. Try predict(which='unselected').")
        return latent

    def _compute_unselected_multipliers(self) -> pd.Series:
        latent = self._get_latent_diagnostics()
        supports = LatentSupports(latent.latent_points[None], latent.error_points[None])
        sample = self._sample
        multipliers = compute_unselected_multipliers(supports, sample, self._params[self._outcome_count :])
        return self._label_rows(multipliers, ~sample.is_selected)

    @property
    def latent(self) -> pd.Series:
        """Under ``"latent"``, the estimated z* of each unselected row."""
        return self.latent_posterior @ self.latent_support

    @property
    def latent_support(self) -> Array:
        """Under ``"latent"``, the support points of z*."""
        return self._get_latent_diagnostics().latent_points.copy()

    @property
    def latent_posterior(self) -> pd.DataFrame:
        """The estimated probabilities on `latent_support`, for each unselected row."""
        return _compute_posterior(self.latent_support, -self._compute_unselected_multipliers())

    @property
    def selection_error_support(self) -> Array:
        """Under ``"latent"``, the support points of the second equation's errors."""
        return self._get_latent_diagnostics().error_points.copy()

    @property
    def selection_error_posterior(self) -> pd.DataFrame:
        """The estimated probabilities on `selection_error_support`, for each unselected row."""
        return _compute_posterior(self.selection_error_support, self._compute_unselected_multipliers())


def _compute_posterior(points: Array, natural_params: pd.Series) -> pd.DataFrame:
    probabilities = build_uniform_support(points[None]).compute_probabilities(natural_params.to_numpy()[None])
    return pd.DataFrame(probabilities[0], index=natural_params.index)
