"""What a chain keeps of Heckman's likelihood: its Taylor expansion in the coefficients."""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import matvec, scatter_columns
from gmeest.entropy.program import stack_rows
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.estimation.taylor import TaylorSummary
from gmeest.selection.equations import RowSubset, SelectionSample, split_indices
from gmeest.selection.heckman import HeckmanParams
from gmeest.selection.probit import ProbitEstimator, compute_third_derivative

# A selected row's loss depends on four numbers: x'beta / sigma, a, s and z'g. The cubes of these 20
# directions are a basis of the cubic forms in them.
_DIRECTIONS = np.eye(4)[list(combinations_with_replacement(range(4), 3))].sum(axis=1)
_DUAL_BASIS = np.linalg.inv((_DIRECTIONS @ _DIRECTIONS.T) ** 3)


@dataclass(frozen=True, eq=False, kw_only=True)
class HeckmanSummary(TaylorSummary):
    """The expansion, without the correction of sigma for the degrees of freedom.

    Attributes
    ----------
    probit : TaylorSummary
        The selection equation alone, which sizes the supports of g.
    params : ndarray, (batch_size, param_count)
        The last estimates, at which the next fit starts.
    selected_weight : ndarray, (batch_size,)
        The discounted sum of the selected rows' weights.
    """

    probit: TaylorSummary
    params: Array
    selected_weight: Array

    def add_columns(self, indices: Array, param_count: int) -> Self:
        selection = split_indices(indices, param_count, self.probit.loss.factor.shape[2])[1]
        return replace(
            super().add_columns(indices, param_count),
            probit=self.probit.add_columns(*selection),
            params=scatter_columns(self.params, indices, param_count),
        )


def decompose_third_derivatives(sample: SelectionSample, params: Array) -> tuple[Array, Array]:
    """Return rows r and factors t such that the loss's third derivative along d is sum t (r'd)^3."""
    outcome_count = sample.exog.shape[2]
    point = HeckmanParams.from_params(params, outcome_count)
    selected = RowSubset.from_mask(sample.selected == 1)
    exog = selected.gather(sample.exog)
    selection_exog = selected.gather(sample.selection_exog)
    errors = point.precision * (selected.gather(sample.endog) - matvec(exog, params[:, :outcome_count]))
    factors = (
        _differentiate_selected(point, errors, matvec(selection_exog, point.selection_params)) @ _DUAL_BASIS
    )
    factors *= selected.gather(sample.total_weights)[:, :, None]
    rows = np.empty((*factors.shape, params.shape[1]))
    rows[..., :outcome_count] = (point.precision[:, :, None] * exog)[:, :, None] * _DIRECTIONS[:, :1]
    rows[..., outcome_count : outcome_count + 2] = _DIRECTIONS[:, 1:3]
    rows[..., outcome_count + 2 :] = selection_exog[:, :, None] * _DIRECTIONS[:, 3:]

    unselected = replace(sample.to_selection_sample(), frequencies=sample.frequencies * (1 - sample.selected))
    other_rows, other_factors = ProbitEstimator().compute_third_derivatives(
        unselected, point.selection_params
    )
    other_rows = scatter_columns(other_rows, np.arange(outcome_count + 2, params.shape[1]), params.shape[1])
    return (
        stack_rows(rows.reshape(len(rows), -1, params.shape[1]), other_rows),
        stack_rows(factors.reshape(len(rows), -1), other_factors),
    )


def _differentiate_selected(point: HeckmanParams, errors: Array, index: Array) -> Array:
    """Return the third derivative of e^2 / 2 - ln Phi(u) for each row and each of `_DIRECTIONS`.

    Here u = e sinh a + q cosh a for q = z'g, and ek and uk are the kth derivatives along a direction.
    """
    d_mean, d_a, d_s, d_q = _DIRECTIONS.T
    e, q, sinh, cosh = (values[:, :, None] for values in (errors, index, point.sinh, point.cosh))
    e1 = -d_mean - d_s * e
    e2 = d_s * (d_mean - e1)
    e3 = -d_s * (d_s * d_mean + e2)
    u = sinh * e + cosh * q
    u_by_a = cosh * e + sinh * q
    u_at_fixed_a = sinh * e1 + cosh * d_q
    u1 = d_a * u_by_a + u_at_fixed_a
    u2 = d_a**2 * u + 2 * d_a * (cosh * e1 + sinh * d_q) + sinh * e2
    u3 = d_a**3 * u_by_a + 3 * d_a**2 * u_at_fixed_a + 3 * d_a * cosh * e2 + sinh * e3
    mills, excess = compute_mills_ratio(u)
    return e * e3 + 3 * e1 * e2 + compute_third_derivative(u) * u1**3 + mills * (3 * excess * u1 * u2 - u3)
