"""The loss of a nonlinear model's residuals, and its Gauss-Newton expansion."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import factorize_least_squares
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.entropy.support import take_batch
from gmeest.estimation.sample import Sample
from gmeest.nonlinear.function import MeanFunction

# Problems are expanded in groups whose Jacobians have at most this many entries.
_MAX_JACOBIAN_CELLS = 2_000_000


@dataclass(frozen=True, eq=False)
class Batch:
    """A record whose fields are arrays with a leading batch axis."""

    def take(self, indices: Any) -> Self:
        """Return a copy of the problems at ``indices``."""
        return replace(self, **{name: array[indices] for name, array in vars(self).items()})

    def assign(self, indices: Any, other: "Batch") -> None:
        """Overwrite the problems at ``indices`` with those of ``other``, in the fields that it has."""
        for name, array in vars(other).items():
            getattr(self, name)[indices] = array

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Return the problems of all ``parts`` in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class Linearization(Batch):
    """The loss at ``params + step`` is about ``value + (|residuals - factor step|^2 - |residuals|^2) / 2``.

    ``value`` is infinite where the function or its Jacobian is not finite. The last K rows of ``factor``
    are the sample's, and any before them the extra term's.
    """

    params: Array  # (batch_size, K)
    value: Array  # (batch_size,)
    factor: Array  # (batch_size, rank, K)
    residuals: Array  # (batch_size, rank)
    residual_products: Array  # (batch_size, G, G), the weighted cross products of the rows' residuals

    def extrapolate(self, params: Array) -> "Linearization":
        """Return the same expansion about the nearby ``params``. The residual products are not updated."""
        change = np.vecdot(self.factor, (params - self.params)[:, None])
        value = self.value - np.vecdot(change, self.residuals - change / 2)
        return Linearization(params, value, self.factor, self.residuals - change, self.residual_products)

    def to_quadratic_loss(self) -> QuadraticLoss:
        """Return the expansion as a function of the parameters."""
        return QuadraticLoss(self.factor, self.residuals + np.vecdot(self.factor, self.params[:, None]))


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualLoss:
    """The loss sum_i w_i |W r_i|^2 / 2 + ``extra``, for the residuals r_i of row i in the G equations.

    Attributes
    ----------
    function : MeanFunction
    sample : Sample
    whitening : ndarray, (G, G)
        W. It is zero for an equation that is profiled or left out.
    profile_df, added_squares : ndarray, (G,)
        An equation with ``profile_df`` > 0 has its variance profiled out. With S its weighted sum of squared
        residuals plus ``added_squares``, it adds ``profile_df`` ln(S) / 2, and so has the variance S / df.
    extra : QuadraticLoss or None
    residual_scales, residual_shifts : ndarray or None
        Each residual r is replaced by r / scale + shift, as in an augmented Lagrangian. Both broadcast to
        (batch_size, N, G).
    """

    function: MeanFunction
    sample: Sample
    whitening: Array
    profile_df: Array
    added_squares: Array
    extra: QuadraticLoss | None = None
    residual_scales: Array | None = None
    residual_shifts: Array | None = None

    def linearize_rows(self, params: Array, indices: Any = slice(None)) -> tuple[Array, Array]:
        """Return the residuals and the means' Jacobian for the problems at ``indices``.

        Both are zero on a row without weight, where the function need not be finite.
        """
        means, jacobian = self.function.linearize(params, self.sample.exog[0])
        endog = take_batch(self.sample.endog, indices)
        residuals = np.subtract(endog.reshape(len(endog), *means.shape[1:]), means, out=means)
        frequencies = take_batch(self.sample.frequencies, indices)
        if not frequencies.all():
            is_absent = np.broadcast_to(frequencies == 0, residuals.shape[:2])
            residuals[is_absent] = 0.0
            jacobian[is_absent] = 0.0
        return residuals, jacobian

    def expand(self, params: Array, indices: Array) -> Linearization:
        """Return the expansions about ``params`` of the problems at ``indices``."""
        cell_count = len(self.sample) * len(self.whitening) * params.shape[1]
        group_size = max(_MAX_JACOBIAN_CELLS // cell_count, 1)
        groups = [slice(start, start + group_size) for start in range(0, len(params), group_size)]
        with np.errstate(all="ignore"):
            return Linearization.concatenate(
                [self._expand(params[group], indices[group]) for group in groups]
            )

    def _expand(self, params: Array, indices: Array) -> Linearization:
        residuals, jacobian = self.linearize_rows(params, indices)
        if self.residual_scales is not None and self.residual_shifts is not None:
            residuals = residuals / self.residual_scales + take_batch(self.residual_shifts, indices)
            jacobian /= self.residual_scales[..., None]
        batch_size, _, equation_count, param_count = jacobian.shape
        weights = take_batch(self.sample.total_weights, indices)
        products = (residuals * weights[:, :, None]).mT @ residuals
        flat_jacobian = jacobian.reshape(batch_size, -1)
        is_finite = products.trace(axis1=1, axis2=2) + np.vecdot(flat_jacobian, flat_jacobian) < 1e250
        if not is_finite.all():
            for array in (residuals, jacobian, products):
                array[~is_finite] = 0.0

        squares = products.diagonal(axis1=1, axis2=2) + self.added_squares
        value = np.log(squares) @ self.profile_df + (self.whitening @ products * self.whitening).sum((1, 2))
        whitening = self.whitening + np.sqrt(self.profile_df / squares)[:, None] * np.eye(equation_count)
        scale = whitening
        if equation_count > 1:
            scale = np.ones((1, 1, 1))
            residuals = residuals @ whitening.mT
            jacobian = whitening[:, None] @ jacobian
            weights = weights.repeat(equation_count, axis=1)
        factor, rotated, _ = factorize_least_squares(
            jacobian.reshape(batch_size, -1, param_count),
            weights,
            residuals.reshape(batch_size, -1),
            targets=np.zeros((batch_size, param_count)),
        )
        factor = factor * scale
        rotated = rotated * scale[:, 0]
        if self.extra is not None:
            extra = self.extra.take(indices)
            extra_residuals = extra.compute_residuals(params)
            value = value + np.vecdot(extra_residuals, extra_residuals)
            factor = stack_rows(extra.factor, factor)
            rotated = stack_rows(extra_residuals, rotated)
        return Linearization(params.copy(), np.where(is_finite, value / 2, np.inf), factor, rotated, products)
