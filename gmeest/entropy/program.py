"""The generalized cross-entropy program and its solution.

With beta_k = z_k'p_k and e_i = v_i'w_i, every linear model in the package is

    minimize    sum_k a_k KL(p_k | q_k) + sum_i n_i KL(w_i | u_i) + ||L beta - t||^2 / 2
    subject to  X beta + e = y  (or <= y),  and linear restrictions R beta = r  (or <= r).

A ``noise_weight`` alpha multiplies every n_i by alpha / (1 - alpha). Arrays have a leading batch axis, of
length one if all problems share them: bootstrap draws are row weights, and a single fit is a batch of one.
N is the number of data rows, K of coefficients, J of restrictions, and G of rows in L.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.linalg import compress_rows, matvec
from gmeest.entropy.support import Support, take_batch

UNIT_ERRORS = Support.uniform(0.0, np.ones((1, 1)), 3)


@dataclass(frozen=True, eq=False)
class Restrictions:
    """Linear restrictions R beta = r or R beta <= r, where R is ``matrix`` and r is ``bound``."""

    matrix: Array  # (batch_size, J, K)
    bound: Array  # (batch_size, J)
    is_equality: Array  # (J,)
    labels: tuple[str, ...]

    def get_binding_mask(self, multipliers: Array) -> Array:
        """Return a mask of the equalities and of the inequalities with negative ``multipliers``."""
        return self.is_equality | (multipliers < 0)

    def select(self, row_indices: Any) -> "Restrictions | None":
        """Return the restrictions at ``row_indices``, or None if there are none."""
        row_indices = np.arange(len(self.labels))[row_indices]
        if len(row_indices) == 0:
            return None
        labels = tuple(self.labels[index] for index in row_indices)
        return Restrictions(
            self.matrix[:, row_indices], self.bound[:, row_indices], self.is_equality[row_indices], labels
        )

    @property
    def equalities(self) -> Array:
        """The rows of ``matrix`` that are equalities, for a batch that shares them."""
        return self.matrix[0, self.is_equality]

    def append_to(self, first: "Restrictions | None") -> "Restrictions":
        """Return the restrictions of ``first`` followed by these."""
        if first is None:
            return self
        return Restrictions(
            stack_rows(first.matrix, self.matrix),
            stack_rows(first.bound, self.bound),
            np.concatenate([first.is_equality, self.is_equality]),
            first.labels + self.labels,
        )

    def take(self, batch_indices: Any) -> "Restrictions":
        """Return the restrictions of the problems at ``batch_indices``."""
        return replace(
            self, matrix=take_batch(self.matrix, batch_indices), bound=take_batch(self.bound, batch_indices)
        )


@dataclass(frozen=True, eq=False)
class QuadraticLoss:
    """The loss ||L beta - t||^2 / 2, which is that of G rows with standard normal errors."""

    factor: Array  # L, (batch_size, G, K)
    target: Array  # t, (batch_size, G)

    @classmethod
    def from_matrix(cls, matrix: Array) -> "QuadraticLoss":
        """Construct the loss from the augmented matrix [L, t], of shape (batch_size, G, K + 1)."""
        return cls(matrix[:, :, :-1], matrix[:, :, -1])

    @classmethod
    def from_derivatives(cls, params: Array, gradient: Array, hessian: Array) -> "QuadraticLoss":
        """Construct the loss with this ``gradient`` and ``hessian`` at ``params``.

        Eigenvalues of the scaled Hessian below 1e-14 of the largest are treated as zero.
        """
        scale = np.sqrt(np.maximum(np.diagonal(hessian, axis1=1, axis2=2), 1e-300))
        eigenvalues, eigenvectors = np.linalg.eigh(hessian / scale[:, :, None] / scale[:, None])
        singular_values = np.sqrt(np.where(eigenvalues > 1e-14 * eigenvalues[:, -1:], eigenvalues, 0.0))
        factor = eigenvectors.mT * singular_values[:, :, None] * scale[:, None]
        return cls(
            factor,
            matvec(factor, params)
            - matvec(eigenvectors.mT, gradient / scale) / _replace_zeros_with_inf(singular_values),
        )

    @property
    def matrix(self) -> Array:
        """The augmented matrix [L, t], of shape (batch_size, G, K + 1)."""
        return stack_rows(self.factor.mT, self.target[:, None]).mT

    def compute_residuals(self, params: Array) -> Array:
        """Return t - L beta, of shape (batch_size, G)."""
        return self.target - matvec(self.factor, params)

    def compute_value(self, params: Array) -> Array:
        """Return the loss at ``params``, of shape (batch_size,)."""
        residuals = self.compute_residuals(params)
        return np.vecdot(residuals, residuals) / 2

    def scale_by(self, multiplier: Array | float) -> "QuadraticLoss":
        """Return the loss times ``multiplier``, a scalar or one value for each problem."""
        row_scale = np.sqrt(multiplier).reshape(-1, 1)
        return QuadraticLoss(self.factor * row_scale[:, :, None], self.target * row_scale)

    def __add__(self, other: "QuadraticLoss | None") -> "QuadraticLoss":
        if other is None:
            return self
        return QuadraticLoss(stack_rows(self.factor, other.factor), stack_rows(self.target, other.target))

    def compress_rows(self) -> "QuadraticLoss":
        """Return the same loss on at most K + 1 rows, rotated so that none is a row of the data."""
        return QuadraticLoss.from_matrix(compress_rows(self.matrix))

    def take(self, batch_indices: Any) -> "QuadraticLoss":
        """Return the losses of the problems at ``batch_indices``."""
        return QuadraticLoss(take_batch(self.factor, batch_indices), take_batch(self.target, batch_indices))


def _replace_zeros_with_inf(values: Array) -> Array:
    return np.where(values > 0, values, np.inf)


@dataclass(frozen=True, eq=False)
class Program:
    """A batch of entropy programs."""

    exog: Array  # X, (batch_size, N, K)
    endog: Array  # y, (batch_size, N)
    coefficients: Support  # z and q, for K variables
    errors: Support  # v and u, for N variables or for one that all rows share
    row_weight: Array  # n, (batch_size, N); zero excludes a row
    coefficient_weight: Array  # a, (batch_size, K)
    restrictions: Restrictions | None = None
    quadratic_loss: QuadraticLoss | None = None
    inequality_count: int = 0  # the number of trailing data rows that are inequalities X beta + e <= y

    @classmethod
    def from_quadratic_loss(
        cls,
        quadratic_loss: QuadraticLoss | None,
        coefficients: Support,
        weight: Array,
        restrictions: Restrictions | None,
    ) -> "Program":
        """Construct a program without data rows. The solvers need one row, so it has one of zero weight."""
        zeros = np.zeros((1, 1))
        exog = np.zeros((1, 1, weight.shape[1]))
        return cls(exog, zeros, coefficients, UNIT_ERRORS, zeros, weight, restrictions, quadratic_loss)

    @property
    def batch_size(self) -> int:
        """The number of problems."""
        arrays = [
            self.exog,
            self.endog,
            self.row_weight,
            self.coefficient_weight,
            self.coefficients.natural_params,
        ]
        arrays += [self.coefficients.offsets, self.errors.offsets]
        if self.quadratic_loss is not None:
            arrays.append(self.quadratic_loss.target)
        return max(len(array) for array in arrays if array is not None)

    def take(self, batch_indices: Any) -> "Program":
        """Return the problems at ``batch_indices``."""
        return Program(
            take_batch(self.exog, batch_indices),
            take_batch(self.endog, batch_indices),
            self.coefficients.take(batch_indices),
            self.errors.take(batch_indices),
            take_batch(self.row_weight, batch_indices),
            take_batch(self.coefficient_weight, batch_indices),
            self.restrictions and self.restrictions.take(batch_indices),
            self.quadratic_loss and self.quadratic_loss.take(batch_indices),
            self.inequality_count,
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """The optimum of each problem. The entries of a problem that has not converged are undefined."""

    params: Array  # beta, (batch_size, K)
    natural_params: Array  # t, (batch_size, K): p_kj is proportional to q_kj exp(t_k z_kj)
    variance: Array  # of z_k under p_k, (batch_size, K)
    error_natural_params: Array  # lambda, (batch_size, N): w_ij is proportional to u_ij exp(lambda_i v_ij)
    error_variance: Array  # of v_i under w_i, (batch_size, N)
    restriction_multipliers: Array  # (batch_size, J): negative if an inequality binds, else zero
    converged: Array  # (batch_size,)
    iterations: int
    is_infeasible: bool = False  # cvxpy returned a certificate of infeasibility for every problem

    @property
    def has_failures(self) -> bool:
        """Whether any problem has not converged."""
        return bool(np.count_nonzero(self.converged) < len(self.converged))

    def with_failures_reset(self, program: Program) -> "Solution":
        """Return a copy with finite values for unconverged problems, so that a batch can continue."""
        if not self.has_failures:
            return self
        support = program.coefficients
        converged = self.converged[:, None]
        return replace(
            self,
            params=np.where(converged, self.params, support.center),
            natural_params=np.where(converged, self.natural_params, 0.0),
            variance=np.where(converged, self.variance, np.maximum(support.variance, 1e-200)),
            error_natural_params=np.where(converged, self.error_natural_params, 0.0),
            error_variance=np.where(converged, self.error_variance, program.errors.variance),
            restriction_multipliers=np.where(converged, self.restriction_multipliers, 0.0),
        )


# The fields of `Solution` that have a batch axis.
BATCH_FIELDS = tuple(field.name for field in fields(Solution) if field.type is Array)


def compute_row_curvature(program: Program, solution: Solution) -> Array:
    """Return n_i / var(w_i), the second derivative of each row's term, or zero on a slack inequality."""
    curvature = program.row_weight / solution.error_variance
    if inequality_count := program.inequality_count:
        curvature[:, -inequality_count:] *= solution.error_natural_params[:, -inequality_count:] < 0
    return curvature


def stack_rows(first: Array, second: Array) -> Array:
    """Concatenate two arrays along axis 1, broadcasting a batch axis of length one."""
    if len(first) != len(second):
        batch_size = max(len(first), len(second))
        first, second = (np.broadcast_to(array, (batch_size, *array.shape[1:])) for array in (first, second))
    return np.concatenate([first, second], axis=1)
