"""Average differences of a response over the rows, with their Jacobian by the estimates."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gmeest._jit import Array
from gmeest.base.regressors import ChangedColumns, Regressor, Regressors
from gmeest.errors import GMEError

# The response, of shape (output_count, row_count), and a function from weights of that shape to the Jacobian
# of each output's weighted sum, of shape (output_count, param_count).
ResponseValues: TypeAlias = tuple[Array, Callable[[Array], Array]]

_RELATIVE_STEP = 1e-5  # about the cube root of machine epsilon, which is optimal for a central difference


class EffectAverager:
    """Averages differences of a response. Each output gives a row: the effect, then its gradient.

    Rows that are NaN in a design, as a selection model allows on unselected rows, take the others' means.
    """

    def __init__(
        self,
        evaluate: Callable[..., ResponseValues],
        regressors: Regressors,
        fractions: Array,
        at: str,
        method: str,
        atexog: Mapping[Hashable, Any] | None,
    ) -> None:
        self._evaluate = evaluate
        self._regressors = regressors.by_name
        self._fractions = fractions
        self._is_at_mean = at == "mean"
        self._method = method
        self._assignments = {
            name: value for name, value in (atexog or {}).items() if name in self._regressors
        }
        for name, regressor in self._regressors.items():
            if self._is_at_mean and regressor.values is not None and not regressor.contrasts:
                mean = self._compute_mean(regressor.values, np.isnan(regressor.values))
                self._assignments.setdefault(name, mean)
        self._missing_masks = [np.isnan(matrix.sum(axis=1)) for matrix in regressors.matrices]
        assigned_columns, self._change_columns = regressors.assign(self._assignments)
        self._matrices = [matrix.copy(order="F") for matrix in regressors.matrices]
        all_columns = [
            dict(enumerate(matrix.T)) | columns
            for matrix, columns in zip(regressors.matrices, assigned_columns, strict=True)
        ]
        self._baseline_columns = self._impute_columns(all_columns)
        self._write_columns(self._baseline_columns)

    def compute_effects(self) -> dict[str, Array]:
        """Return each effect by its name, with the shape (output_count, 1 + param_count)."""
        effects: dict[str, Array] = {}
        for name, regressor in self._regressors.items():
            if regressor.contrasts:
                effects |= self._compute_changes(name, regressor)
            elif regressor.values is not None:
                effects[str(name)] = self._compute_slope(name, regressor)
        return effects

    def _compute_mean(self, values: Array, missing_mask: Array) -> float:
        return float(np.average(values[~missing_mask], weights=self._fractions[~missing_mask]))

    def _impute_column(self, values: Array, missing_mask: Array) -> Any:
        """Return ``values`` with their mean on the rows of ``missing_mask``, or on all under at="mean"."""
        if np.ndim(values) == 0 or not (self._is_at_mean or missing_mask.any()):
            return values
        mean = self._compute_mean(values, missing_mask)
        return mean if self._is_at_mean else np.where(missing_mask, mean, values)

    def _impute_columns(self, changed: ChangedColumns) -> ChangedColumns:
        return [
            {index: self._impute_column(values, missing_mask) for index, values in columns.items()}
            for columns, missing_mask in zip(changed, self._missing_masks, strict=True)
        ]

    def _write_columns(self, changed: ChangedColumns) -> None:
        for matrix, columns in zip(self._matrices, changed, strict=True):
            for index, values in columns.items():
                matrix[:, index] = values

    def _sum_response(self, changed: ChangedColumns, row_weights: Array) -> tuple[Array, Array]:
        """Return the response by row, or its logarithm, and the Jacobian of its weighted sum."""
        self._write_columns(changed)
        values, compute_jacobian = self._evaluate(*self._matrices)
        if self._method.startswith("dy"):
            jacobian = compute_jacobian(np.broadcast_to(row_weights, values.shape))
        elif (values <= 0).any():
            raise GMEError(
                f"method={self._method!r} needs positive predictions; the least is {values.min():.4g}. Use "
                "method='dydx' or 'dyex'."
            )
        else:
            jacobian = compute_jacobian(row_weights / values)
            values = np.log(values)
        pairs = zip(self._baseline_columns, changed, strict=True)
        self._write_columns([{index: baseline[index] for index in columns} for baseline, columns in pairs])
        return values, jacobian

    def _compute_changes(self, name: Hashable, regressor: Regressor) -> dict[str, Array]:
        """Return the mean change in the response from the reference level to each other level."""
        sums = {}
        for level in (regressor.reference, *regressor.contrasts.values()):
            changed = self._impute_columns(self._change_columns(name, level))
            values, jacobian = self._sum_response(changed, self._fractions)
            sums[level] = np.column_stack([values @ self._fractions, jacobian])
        return {
            label: sums[level] - sums[regressor.reference] for label, level in regressor.contrasts.items()
        }

    def _compute_slope(self, name: Hashable, regressor: Regressor) -> Array:
        """Return the mean derivative of the response by a numeric regressor."""
        assert regressor.values is not None
        values = regressor.values
        is_missing = np.isnan(values)
        scale = float(values[~is_missing].std()) or 1.0
        values = (
            self._assignments[name] if name in self._assignments else self._impute_column(values, is_missing)
        )
        # The step shrinks near zero, where a logarithm or a root ends.
        step = _RELATIVE_STEP * np.where(values == 0, scale, np.clip(np.abs(values), 1e-4 * scale, scale))
        lower_values = np.broadcast_to(np.maximum(values - step, regressor.bounds[0]), is_missing.shape)
        upper_values = np.broadcast_to(np.minimum(values + step, regressor.bounds[1]), is_missing.shape)
        widths = upper_values - lower_values
        try:
            lower = self._change_columns(name, lower_values)
            upper = self._change_columns(name, upper_values)
        except GMEError as error:
            raise GMEError(
                f"The formula has no derivative by {name!r} on some rows. Use atexog, at='mean' or "
                f"by='column'. {error}"
            ) from error
        for lower_columns, upper_columns, missing_mask in zip(lower, upper, self._missing_masks, strict=True):
            if self._is_at_mean or missing_mask.any():
                # Widths vary by row, so the slopes are imputed, and not the upper values.
                for index, column in lower_columns.items():
                    slopes = self._impute_column((upper_columns[index] - column) / widths, missing_mask)
                    lower_columns[index] = self._impute_column(column, missing_mask)
                    upper_columns[index] = lower_columns[index] + slopes * widths
        row_weights = self._fractions / widths
        if self._method.endswith("ex"):
            row_weights *= values
        lower_response, lower_jacobian = self._sum_response(lower, row_weights)
        upper_response, upper_jacobian = self._sum_response(upper, row_weights)
        return np.column_stack(
            [(upper_response - lower_response) @ row_weights, upper_jacobian - lower_jacobian]
        )
