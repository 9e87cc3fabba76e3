"""What the results of all linear models with absorbed fixed effects share."""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.chain_results import compute_rsquared
from gmeest.base.effects import EffectTarget, build_linear_target
from gmeest.base.fit_results import SummaryFields
from gmeest.base.linear_results import LinearResults
from gmeest.data.factors import read_factor
from gmeest.data.frames import to_row_frame
from gmeest.errors import GMEError, validate_names
from gmeest.estimation.demeaning import Demeaned, compute_within_residuals
from gmeest.estimation.fixed_effects import find_null_effects
from gmeest.report.estimates import format_count

# Null effects are of order one, and their identified sums are zero to the solver's accuracy.
_NULL_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class WithinSquares:
    """Weighted sums of squares without the singletons, and the sum of those rows' frequencies.

    They are of the residuals, of the outcome about its mean, and of the outcome net of the effects.
    """

    ssr: float
    tss: float
    within_tss: float
    singleton_count: float


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectEstimates:
    """Each factor's effects and, for disconnected levels, effects that sum to zero in every row."""

    effects: list[Array]
    null_effects: list[Array] | None


class AbsorbedResults(LinearResults[Any, Any]):
    """A mixin, for a family whose diagnostics are `EffectEstimates` and statistics `WithinSquares`."""

    @property
    def _demeaned(self) -> Demeaned:
        """This sample's rows, after the earlier ones if their levels recur."""
        return self.get_solved_sample().estimate.problem.sample

    def _compute_residuals(self, params: Array) -> Array:
        return compute_within_residuals(self._demeaned, params)[-len(self._sample) :]

    def _estimate_effects(self) -> EffectEstimates:
        demeaned = self._demeaned
        levels = demeaned.codes
        param_count = len(self._params)
        effects = [part[:, -1] - part[:, :param_count] @ self._params for part in demeaned.projection.effects]
        for factor_effects, factor_levels in zip(effects, levels, strict=True):
            factor_effects[np.bincount(factor_levels, demeaned.frequencies[0]) == 0] = np.nan  # singletons
        level_count = sum(np.count_nonzero(~np.isnan(part)) for part in effects)
        null_effects = None
        if len(effects) > 1 and level_count - demeaned.projection.rank >= len(effects):
            null_effects = find_null_effects(levels, (demeaned.total_weights[0] > 0).astype(float))
        return EffectEstimates(effects=effects, null_effects=null_effects)

    def _compute_sample_squares(self) -> WithinSquares:
        sample = self._sample
        demeaned = self._demeaned.take_rows(slice(-len(sample), None))
        weights = demeaned.total_weights[0]
        return WithinSquares(
            ssr=self._compute_ssr(self._params),
            tss=compute_centered_squares(sample.endog[0], weights),
            within_tss=float(weights @ demeaned.endog[0] ** 2),
            singleton_count=float(sample.nobs[0] - demeaned.nobs[0]),
        )

    @property
    def _sample_nobs(self) -> float:
        return self.record.nobs - self._sample_statistics.singleton_count

    @property
    def n_singletons(self) -> float:
        """The rows left out as they have a level to themselves, and so say nothing of the slopes."""
        return self._statistics.singleton_count

    @property
    def rsquared_within(self) -> float:
        """The fraction of the outcome's variation, net of the effects, that the regressors explain."""
        return compute_rsquared(self._statistics.ssr, self._statistics.within_tss)

    @property
    def effects(self) -> pd.Series:
        """The fixed effects, by factor and level.

        The first factor includes the constant, and the others average zero. A level that only singletons
        have, or only samples whose rows were not needed again, is NaN.
        """
        levels = self.model.model_family.absorbed_levels
        parts = [
            pd.Series(values).reindex(range(len(index))).set_axis(index)
            for values, index in zip(self._diagnostics.effects, levels.values(), strict=True)
        ]
        return pd.concat(parts, keys=list(levels), names=["factor", "level"])

    @property
    def fittedvalues(self) -> pd.Series:
        """X beta plus the effects, on the rows in use."""
        return self._label_rows(self._sample.endog[0] - self._compute_residuals(self._params))

    def predict(self, exog: Any = None, transform: bool = True, *, effects: bool = True) -> Any:
        """Predict the outcome, by default on the rows of the fit.

        Parameters
        ----------
        exog : DataFrame, dict or array, optional
            With a column for each absorbed factor, unless ``effects`` is false. An unseen level is an error.
            Levels that the fitted rows do not connect give NaN, as their sum is not identified.
        transform : bool
            False if ``exog`` holds the design's columns, and not the formula's variables.
        effects : bool
            False leaves the effects out, and gives X beta.

        Returns
        -------
        Series, or an array for rows without labels
        """
        if exog is None:
            return self.fittedvalues if effects else super().fittedvalues
        matrix, index = self._read_exog(exog, transform)
        predictions = matrix[:, ~self.model.design.intercept_mask] @ self._params
        if effects and index is None:
            raise GMEError(
                "To add the effects, exog must be a DataFrame with the absorbed columns. Or pass "
                "effects=False."
            )
        if effects:
            predictions = predictions + self._sum_effects(to_row_frame(exog))
        return predictions if index is None else pd.Series(predictions, index=index)

    def _sum_effects(self, frame: pd.DataFrame) -> Array:
        """Return the sum of each row's effects, or NaN where the fitted rows do not connect its levels."""
        diagnostics = self._diagnostics
        total = np.zeros(len(frame))
        null_total = np.zeros(len(frame))
        for factor_index, (name, levels) in enumerate(self.model.model_family.absorbed_levels.items()):
            labels = read_factor(frame, name)
            codes = levels.get_indexer(labels)
            validate_names(f"level of {name!r}:", labels[(codes < 0) & labels.notna()], levels)
            total += pd.Series(diagnostics.effects[factor_index]).reindex(codes).to_numpy()
            if diagnostics.null_effects is not None:
                null_total += pd.Series(diagnostics.null_effects[factor_index]).reindex(codes).to_numpy()
        return np.where(np.abs(null_total) <= _NULL_TOLERANCE, total, np.nan)

    def _build_effect_target(self, method: str) -> EffectTarget:
        if method in ("eyex", "eydx"):
            raise GMEError(
                f"method={method!r} needs the absorbed effects, which have no standard errors. Use C(...) "
                "for them, or method='dydx' or 'dyex'."
            )
        is_slope = ~self.model.design.intercept_mask
        matrix = np.ones((len(self._sample), len(is_slope)))
        matrix[:, is_slope] = self._sample.exog[0]
        target = build_linear_target(self._params)
        return replace(target, evaluate=lambda exog: target.evaluate(exog[:, is_slope]), matrices=[matrix])

    def get_prediction(self, exog: Any = None, transform: bool = True, weights: Any = None) -> NoReturn:
        """Does not apply, as absorbed effects have no standard errors."""
        raise GMEError(
            "Absorbed effects have no standard errors, and so predictions have none. Use C(...) for them."
        )

    def _list_summary_fields(self) -> tuple[SummaryFields, SummaryFields]:
        left, right = super()._list_summary_fields()
        left += [
            (f"Absorbed {name}:", f"{len(levels)} levels")
            for name, levels in self.model.model_family.absorbed_levels.items()
        ]
        right.insert(1, ("Within R-squared:", f"{self.rsquared_within:.3f}"))
        return left, [*right, ("Singletons dropped:", format_count(self.n_singletons))]


def compute_centered_squares(values: Array, weights: Array) -> float:
    """Return the weighted sum of squares about the mean, or zero if there is no weight."""
    return float(weights @ (values - np.average(values, weights=weights)) ** 2) if weights.any() else 0.0
