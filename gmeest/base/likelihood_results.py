"""What the results of all models with a likelihood share."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from scipy import special

from gmeest.base.coefficient_results import NotApplicableError
from gmeest.base.fit_record import DiagnosticsT
from gmeest.base.fit_results import FitResults
from gmeest.base.support_results import SupportResults
from gmeest.base.supports import SELECTED_BOUNDS_KEY
from gmeest.errors import GMEWarning

_MAX_LISTED_NAMES = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class LikelihoodStatistics:
    """The log likelihood at the estimates, its maximum without regressors, and whether rows have weights."""

    log_likelihood: float
    null_log_likelihood: float
    is_weighted: bool


LikelihoodStatisticsT = TypeVar("LikelihoodStatisticsT", bound=LikelihoodStatistics)


class LikelihoodResults(FitResults[DiagnosticsT, LikelihoodStatisticsT]):
    """A family supplies ``df_model``."""

    _warning_category = GMEWarning

    @property
    def llf(self) -> float:
        """The log likelihood at the estimates, over all the samples of a chain."""
        return self._statistics.log_likelihood

    @property
    def llnull(self) -> float:
        """The maximum of the log likelihood without regressors."""
        return self._statistics.null_log_likelihood

    @property
    def llr(self) -> float:
        """2 (llf - llnull). Shrinkage leaves it below that of maximum likelihood."""
        return 2 * (self.llf - self.llnull)

    @property
    def llr_pvalue(self) -> float:
        """The p value of `llr`, by chi-square on ``df_model`` degrees of freedom."""
        if self.record.sample_count > 1 or self._statistics.is_weighted:
            raise NotApplicableError("llr is not chi-square in a chain or under weights. Use f_pvalue.")
        return float(special.chdtrc(self.df_model, max(self.llr, 0.0))) if self.df_model > 0 else float("nan")

    @property
    def _identified_param_count(self) -> float:
        return self.record.total_nobs - self.df_resid

    @property
    def aic(self) -> float:
        """Akaike's criterion, 2 (k - llf). As in statsmodels, k counts the identified parameters."""
        return 2 * (self._identified_param_count - self.llf)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, k ln N - 2 llf."""
        return self._identified_param_count * float(np.log(self.nobs)) - 2 * self.llf


class LikelihoodSupportResults(
    LikelihoodResults[DiagnosticsT, LikelihoodStatisticsT],
    SupportResults[DiagnosticsT, LikelihoodStatisticsT],
):
    """The results of a likelihood with coefficients on supports."""

    @property
    def support(self) -> pd.DataFrame:
        """The points of each coefficient's support. As ``support``, they give the same estimates."""
        table = super().support
        spec = self.model.definition.spec
        is_selected = spec.is_automatic if spec.is_reused is None else spec.is_automatic | spec.is_reused
        table.attrs[SELECTED_BOUNDS_KEY] = np.concatenate(self.record.support.bounds).T[is_selected].tolist()
        return table


def format_name_warning(names: list[Any], template: str) -> list[str]:
    """Return ``template`` formatted with the first few ``names``, in a list that is empty without any."""
    name_list = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    if len(names) > _MAX_LISTED_NAMES:
        name_list += ", ..."
    return [template.format(name_list)] if names else []
