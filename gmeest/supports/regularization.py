"""Everything that is fixed before a problem is solved. Resamples and other refits hold it constant."""

from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from gmeest._jit import Array, to_batch
from gmeest.entropy.inverse import HessianInverse
from gmeest.entropy.program import Program, QuadraticLoss, Restrictions
from gmeest.entropy.support import Support

NuisanceT = TypeVar("NuisanceT", covariant=True)


@dataclass(frozen=True, eq=False)
class ErrorTerm:
    """The errors' support and the weight of their cross entropy.

    Attributes
    ----------
    support : Support
    noise_ratio : ndarray, (batch_size,)
        alpha / (1 - alpha) for the noise weight alpha.
    is_calibrated : bool
        Whether ``noise_ratio`` is proportional to the support's variance.
    unit_variance : ndarray, (batch_size,)
        For supports that vary by row, the factor by which a rule has scaled their variances.
    """

    support: Support
    noise_ratio: Array = field(default_factory=partial(to_batch, 1.0))
    is_calibrated: bool = False
    unit_variance: Array = field(default_factory=partial(to_batch, 1.0))


@dataclass(frozen=True, eq=False, kw_only=True)
class Regularization(Generic[NuisanceT]):
    """The penalty sum_k a_k KL(p_k | q_k), the restrictions, and the constants of the loss.

    Attributes
    ----------
    support : Support
        The coefficients' supports, with their priors q_k.
    penalty_weights : ndarray, (batch_size, param_count)
        The weights a_k.
    is_informative : ndarray, (param_count,)
        True where a support states knowledge, and so narrows the covariance.
    is_unpenalized : ndarray or None
        True where an automatic support is too wide to shrink.
    null_space_inflation : ndarray or float
        The rule for wide designs narrows supports to the size of a typical slope. Intervals must cover the
        large slopes too, so unidentified combinations take the supports' sd times this factor.
    restrictions : Restrictions or None
    errors : ErrorTerm or None
    mean_weight : ndarray, (batch_size,)
        The mean of the rows' weights, by which the loss is divided.
    nuisance
        The estimator's own record of further constants.
    """

    support: Support
    penalty_weights: Array
    is_informative: Array
    is_unpenalized: Array | None = None
    null_space_inflation: Array | float = 1.0
    restrictions: Restrictions | None = None
    errors: ErrorTerm | None = None
    mean_weight: Array = field(default_factory=partial(to_batch, 1.0))
    nuisance: NuisanceT

    @property
    def param_count(self) -> int:
        """The number of coefficients."""
        return len(self.is_informative)

    @property
    def has_informative_priors(self) -> bool:
        """Whether any support states knowledge."""
        return bool(np.count_nonzero(self.is_informative))

    @property
    def equalities(self) -> Array:
        """The rows of the equality restrictions, of shape (equality_count, param_count)."""
        if self.restrictions is None:
            return np.empty((0, self.param_count))
        return self.restrictions.equalities

    @property
    def null_space_sd(self) -> Array:
        """The standard deviation that each coefficient has in unidentified combinations."""
        return self.support.standard_deviation * self.null_space_inflation

    def get_errors(self) -> ErrorTerm:
        """Return `errors`, for an estimator that always has them."""
        assert self.errors is not None
        return self.errors

    def invert_hessian(self, hessian_factor: Array) -> HessianInverse:
        """Return the inverse of a Hessian within the equality restrictions."""
        return HessianInverse.from_factor(hessian_factor, self.equalities, self.null_space_sd)

    def build_program(self, loss: QuadraticLoss | None) -> Program:
        """Return the entropy program of this penalty and a quadratic ``loss``."""
        return Program.from_quadratic_loss(loss, self.support, self.penalty_weights, self.restrictions)
