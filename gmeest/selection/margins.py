"""The marginal effects of a selection model."""

from gmeest.base.effects_table import EffectsTable


class MarginalEffects(EffectsTable):
    """The effect of each regressor, as statsmodels' ``get_margeff`` gives it.

    Attributes
    ----------
    margeff : Series
        The effects.
    margeff_cov : DataFrame
        Their covariance.
    """
