"""Marginal effects, as the results of any model give them."""

from collections.abc import Sequence

import pandas as pd

from gmeest._jit import Array
from gmeest.base.estimates import DerivedEstimates
from gmeest.errors import GMEError
from gmeest.inference.uncertainty import Uncertainty
from gmeest.report.estimates import build_estimate_table
from gmeest.report.summary import Summary


class EffectsTable(DerivedEstimates):
    """The effect of each regressor, under statsmodels' names and under those of `DerivedEstimates`.

    Tests and intervals use the fit's distribution, normal or Student's t.
    """

    saved_kind = "effects"

    def __init__(
        self,
        names: Sequence[str],
        params: Array,
        uncertainty: Uncertainty,
        *,
        nobs: int,
        notes: Sequence[str],
        header: Sequence[tuple[str, str]] = (),
        label: str = "dy/dx",
    ) -> None:
        super().__init__(names, params, uncertainty, title="Marginal Effects", nobs=nobs, notes=notes)
        self._header = list(header)
        self._label = label

    @property
    def margeff(self) -> pd.Series:
        """The effects, as `params`."""
        return self.params

    @property
    def margeff_se(self) -> pd.Series:
        """The standard errors, as `bse`."""
        return self.bse

    @property
    def margeff_cov(self) -> pd.DataFrame:
        """The covariance of the effects, as `cov_params`."""
        return self.cov_params()

    def _compute_percentiles(self, draws: pd.DataFrame | None, alpha: float) -> pd.DataFrame:
        raise GMEError(
            "Marginal effects have no percentile intervals. Use method='wald', which takes a bootstrap's "
            "covariance if the fit has one."
        )

    @property
    def _statistic_name(self) -> str:
        return "t" if self.use_t else "z"

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the table of `tidy` under statsmodels' headings.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``.

        Returns
        -------
        DataFrame
        """
        name = self._statistic_name
        columns = [self._label, "Std. Err.", name, f"Pr(>|{name}|)", "Conf. Int. Low", "Conf. Int. Hi."]
        return pd.DataFrame(self.tidy(alpha).to_numpy(), self._names.view(), columns, copy=True)

    def summary(self, alpha: float = 0.05) -> Summary:
        """Return the same table, which prints as text and has ``as_html``, ``as_latex`` and ``as_csv``.

        Parameters
        ----------
        alpha : float
            Intervals have the level 1 - ``alpha``.

        Returns
        -------
        Summary
        """
        values = self.tidy(alpha).to_numpy()
        table = build_estimate_table(self._labels, self._label, values, self._statistic_name, alpha)
        fields = [("No. Observations:", str(self.nobs)), ("Covariance Type:", self.cov_type)]
        return Summary(self._title, self._header, fields, [table], self._notes)
