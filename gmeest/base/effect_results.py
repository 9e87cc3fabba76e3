"""Results that give marginal effects on one response."""

from typing import Any

from gmeest.base.effects import EffectOptions, EffectTarget, estimate_marginal_effects, pool_chain_rows
from gmeest.base.effects_table import EffectsTable
from gmeest.base.fit_record import DiagnosticsT, StatisticsT
from gmeest.base.fit_results import FitResults


class EffectResults(FitResults[DiagnosticsT, StatisticsT]):
    """A family supplies `_list_effect_targets`."""

    def get_margeff(
        self,
        at: str = "overall",
        dummy: bool = False,
        *,
        method: str = "dydx",
        atexog: Any = None,
        by: str = "variable",
        data: Any = None,
    ) -> EffectsTable:
        """Return each variable's marginal effect on the prediction, with delta-method standard errors.

        Parameters
        ----------
        at : {"overall", "mean"}
            Average the effects over the rows, or take them at the means and the categories' shares.
        dummy : bool
            For numeric 0/1 variables, take the change from 0 to 1 in place of the derivative. Categories
            always give the change from their reference level.
        method : {"dydx", "eyex", "dyex", "eydx"}
            The derivative, the elasticity, or a semi-elasticity. ``ey`` takes the prediction's logarithm,
            and ``ex`` that of a continuous variable.
        atexog : dict, optional
            Values at which to hold variables, by name, such as ``{"age": 40}``.
        by : {"variable", "column"}
            A variable changes in every term that reads it. With ``"column"``, as in statsmodels and in models
            made from arrays, the effect of ``x`` holds ``I(x**2)`` fixed.
        data : DataFrame, optional
            The fit's data. A loaded fit needs it if a variable enters only as, say, ``np.log(x)``.

        Returns
        -------
        EffectsTable
            A system has an effect on each equation that reads the variable, as in ``"price[food]"``. A choice
            among more than two categories has one on each, the base included.
        """
        options = EffectOptions(at, dummy, method=method, atexog=atexog, by=by, data=data)
        results = pool_chain_rows(self)
        return estimate_marginal_effects(
            results, results._list_effect_targets(options), options, EffectsTable
        )

    def _list_effect_targets(self, options: EffectOptions) -> list[EffectTarget]:
        """Return one target, or one for each equation."""
        raise NotImplementedError
