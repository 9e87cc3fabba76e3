"""How much each row moves a fit, under the names of statsmodels' influence measures."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from gmeest._jit import Array
from gmeest.base.coefficient_results import NotApplicableError
from gmeest.base.solving import SolvedSample
from gmeest.entropy.rank import compute_whitening
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.deletion import delete_units
from gmeest.inference.options import CovarianceOptions
from gmeest.inference.sandwich import compute_leverage


@dataclass(frozen=True, repr=False)
class Influence:
    """Each row's influence, from refitting without it on the same supports.

    Attributes
    ----------
    dfbeta : DataFrame
        The estimates less those without the row.
    dfbetas : DataFrame
        The same in standard errors. Where rows have residuals, the errors are rescaled to the noise without
        it.
    """

    dfbeta: pd.DataFrame
    dfbetas: pd.DataFrame
    _distances: Array
    _df: tuple[float, float]
    _leverage: Array | None
    _studentized: tuple[Array, Array] | None

    @classmethod
    def from_changes(
        cls,
        changes: pd.DataFrame,
        covariance: Array,
        df_resid: float,
        leverage: Array | None,
        residuals: Array | None,
    ) -> "Influence":
        """``changes`` is `dfbeta`, and ``residuals`` are in units of the errors' standard deviation."""
        standard_errors = np.sqrt(np.diagonal(covariance))
        scale = 1 / np.where(standard_errors > 0, standard_errors, np.inf)
        standardized = changes * scale
        whitened = changes.to_numpy() @ compute_whitening(covariance)
        rank = max(whitened.shape[1], 1)
        distances = np.vecdot(whitened, whitened) / rank
        studentized = None
        if leverage is not None and residuals is not None and df_resid > 1:
            internal = residuals / np.sqrt(np.where(leverage < 1 - 1e-9, 1 - leverage, np.nan))
            ratio = np.sqrt((df_resid - 1) / np.maximum(df_resid - internal**2, 1e-12))
            standardized = standardized * ratio[:, None]
            studentized = internal, internal * ratio
        return cls(changes, standardized, distances, (rank, df_resid), leverage, studentized)

    @property
    def cooks_distance(self) -> tuple[Array, Array]:
        """Cook's distances, and their tail areas under F."""
        return self._distances, special.fdtrc(*self._df, self._distances)

    @property
    def hat_matrix_diag(self) -> Array:
        """The leverages. Shrinkage lowers them."""
        if self._leverage is None:
            raise NotApplicableError("This model gives its rows no leverage. Use cooks_distance.")
        return self._leverage

    def _get_studentized(self) -> tuple[Array, Array]:
        if self._studentized is None:
            raise NotApplicableError("This fit has no studentized residuals. Use cooks_distance.")
        return self._studentized

    @property
    def resid_studentized_internal(self) -> Array:
        """Residuals over their standard deviations."""
        return self._get_studentized()[0]

    @property
    def resid_studentized_external(self) -> Array:
        """The same, with the noise estimated without the row."""
        return self._get_studentized()[1]

    @property
    def dffits(self) -> tuple[Array, float]:
        """The change in each row's own fitted value, in standard errors, and the usual threshold."""
        leverage = self.hat_matrix_diag
        odds = leverage / np.where(leverage < 1, 1 - leverage, np.nan)
        return self.resid_studentized_external * np.sqrt(odds), 2 * np.sqrt(self._df[0] / len(leverage))

    def summary_frame(self) -> pd.DataFrame:
        """All the measures in one table.

        Returns
        -------
        DataFrame
        """
        table = self.dfbetas.add_prefix("dfb_").assign(cooks_d=self._distances)
        if self._leverage is not None:
            table["hat_diag"] = self._leverage
        if self._studentized is not None:
            table["standard_resid"], table["student_resid"] = self._studentized
            table["dffits"] = self.dffits[0]
        return table

    def __repr__(self) -> str:
        return f"<Influence of {len(self.dfbeta)} rows; see summary_frame()>"


def refit_without_rows(solved: SolvedSample, n_jobs: int | None, progress: bool) -> tuple[Array, Array]:
    """Return the indices of this sample's rows that can be left out, and the estimates without each."""
    draws = delete_units(solved.errors, CovarianceOptions("jackknife", n_jobs=n_jobs, progress=progress))
    start = np.searchsorted(draws.units, solved.first_row)
    return draws.units[start:] - solved.first_row, draws.values[start:]


def compute_influence(solved: SolvedSample, names: pd.Index, n_jobs: int | None, progress: bool) -> Influence:
    """Return the influence of this sample's rows."""
    estimate = solved.estimate
    estimator = estimate.problem.estimator
    row_indices, params = refit_without_rows(solved, n_jobs, progress)
    fitted_rows = row_indices + solved.first_row
    scores = estimator.compute_scores(estimate.optimum)
    leverage = residuals = None
    if scores.row_curvature is not None and estimator.capabilities.has_leverage:
        inverse = ErrorDecomposition.from_scores(estimate, scores).invert_penalized_hessian()
        leverage = compute_leverage(scores, inverse.factor)[fitted_rows]
        if estimate.regularization.errors is not None:
            error_sd = np.sqrt(scores.row_curvature * estimate.sandwich.dispersion[0])
            residuals = (scores.multipliers / error_sd)[fitted_rows]
    changes = pd.DataFrame(estimate.params - params, solved.stored.data.index[row_indices], names)
    covariance = solved.errors.compute_textbook_covariance().to_matrix()
    return Influence.from_changes(
        changes, covariance, float(estimate.sandwich.df_resid[0]), leverage, residuals
    )
