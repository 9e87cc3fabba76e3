"""The censored normal loss, with sigma profiled out.

With Olsen's (1978) parameters v = (beta, -1) / sigma, a row has the index u = [x, y]'v. An uncensored row
costs u^2 / 2 + ln sigma, and one censored on the side s (-1 below, 1 above) costs -ln Phi(s u). That is
convex in v, and the uncensored rows enter only through their cross products.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from gmeest._jit import Array
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss, stack_rows
from gmeest.entropy.solvers.smooth import Expansion, minimize_ridge
from gmeest.estimation.likelihood import build_homogeneous_loss
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.estimation.sample import Sample

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-10  # on a squared step in sigma, in standard errors


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoredSample(Sample):
    """A sample whose ``endog`` equals the limit on a censored row."""

    side: Array  # -1 on a row censored below, 1 on one censored above, and otherwise 0
    lower: Array  # the limits, infinite where a row has none
    upper: Array

    def get_limit(self, name: str) -> Array:
        """Return `lower` or `upper` by ``name``."""
        return self.lower if name == "lower" else self.upper

    def count_sides(self) -> Array:
        """Count the rows censored below, uncensored and censored above; the shape is (batch_size, 3)."""
        return np.stack([np.vecdot(self.frequencies, self.side == side) for side in (-1, 0, 1)], axis=1)


def to_olsen_params(params: Array, sigma: Array) -> Array:
    """Return v = (beta, -1) / sigma."""
    return np.concatenate([params, np.full((len(params), 1), -1.0)], axis=1) / sigma[:, None]


def to_coefficient_loss(loss: QuadraticLoss, sigma: Array) -> QuadraticLoss:
    """Return a loss in v as a loss in beta, with ``sigma`` fixed."""
    factor = loss.factor / sigma[:, None, None]
    return QuadraticLoss(factor[:, :, :-1], loss.target + factor[:, :, -1])


@dataclass(frozen=True)
class ProfileExpansion(Expansion):
    """The loss in beta at the best sigma, and its parts in v."""

    sigma: Array  # (batch_size,)
    uncensored_loss: QuadraticLoss  # of the sample's uncensored rows
    censored_loss: QuadraticLoss  # of its censored rows, to second order
    log_sigma_gradient: Array  # (batch_size, param_count): of the best ln sigma by beta
    log_sigma_variance: Array  # (batch_size,): of its estimate, given beta


@dataclass
class ProfileLoss:
    """A `Loss` in beta. Each search for sigma starts from the last result.

    In v it is the rows' loss plus ``log_sigma_weight`` ln sigma + ``extra_squares`` / (2 sigma^2) +
    ``extra_loss``.
    """

    uncensored_loss: QuadraticLoss
    censored_columns: Array  # (batch_size, n, K + 1): [x, y] on the rows that some problem has censored
    side: Array
    weights: Array  # zero where the row is uncensored in a problem
    log_sigma_weight: Array
    extra_squares: Array
    sigma: Array
    extra_loss: QuadraticLoss | None = None

    @classmethod
    def from_sample(cls, sample: CensoredSample, weights: Array, sigma: Array) -> Self:
        """Return the loss of the rows under ``weights``, with the search starting at ``sigma``."""
        uncensored = CrossProducts.from_rows(sample.exog, sample.endog, weights * (sample.side == 0))
        # If no row is censored, one of zero weight keeps the shapes.
        indices = np.flatnonzero(sample.side.any(axis=0)) if sample.side.any() else np.zeros(1, dtype=np.intp)
        side = sample.side[:, indices]
        return cls(
            uncensored_loss=build_homogeneous_loss(uncensored.quadratic_loss.matrix),
            censored_columns=np.concatenate(
                [sample.exog.take(indices, 1), sample.endog[:, indices, None]], axis=2
            ),
            side=side,
            weights=weights[:, indices] * np.abs(side),
            log_sigma_weight=uncensored.total_weight,
            extra_squares=np.zeros(1),
            sigma=sigma,
        )

    def __call__(self, params: Array, optimizes_sigma: bool = True) -> ProfileExpansion:
        quadratic = self.uncensored_loss + self.extra_loss
        direction = to_olsen_params(params, np.ones(1))
        projection = matvec(quadratic.factor, direction)
        margins = self.side * matvec(self.censored_columns, direction)
        weighted_margins = self.weights * margins
        squares = np.vecdot(projection, projection) + self.extra_squares
        cross_product = np.vecdot(projection, quadratic.target)
        log_cdf = np.empty((len(projection), margins.shape[1]))
        next_precision = np.ones(len(projection)) / self.sigma
        for _ in range(_MAX_ITERATIONS):
            precision = next_precision
            mills, excess = compute_mills_ratio(margins * precision[:, None], log_cdf)
            curvature = mills * excess
            if not optimizes_sigma:
                break
            # With the censored rows to second order in g = 1 / sigma, the best g solves a g^2 - b g = c.
            censored_curvature = np.vecdot(weighted_margins * margins, curvature)
            a = squares + censored_curvature
            b = cross_product + np.vecdot(weighted_margins, mills) + censored_curvature * precision
            c = self.log_sigma_weight
            stable_sum = np.sqrt(b * b + 4 * a * c) + np.abs(b)
            next_precision = np.where(b > 0, stable_sum / (2 * a), 2 * c / stable_sum)
            if not ((next_precision / precision - 1) ** 2 * c > _TOLERANCE).any():
                break
        self.sigma = 1 / precision
        olsen_params = direction * precision[:, None]
        step_loss = CrossProducts.from_rows(
            self.censored_columns, self.side / excess, self.weights * curvature
        ).quadratic_loss
        censored_loss = QuadraticLoss(
            step_loss.factor, step_loss.target + matvec(step_loss.factor, olsen_params)
        )
        scaled_squares = self.extra_squares * precision**2
        value = quadratic.compute_value(olsen_params) - np.vecdot(self.weights, log_cdf)
        value = value + self.log_sigma_weight * np.log(self.sigma) + scaled_squares / 2
        step_loss = QuadraticLoss(quadratic.factor, quadratic.compute_residuals(olsen_params)) + step_loss
        profile, gradient, variance = _profile_out_sigma(
            step_loss, olsen_params, self.log_sigma_weight, scaled_squares
        )
        profile = QuadraticLoss(profile.factor, profile.target + matvec(profile.factor, params))
        return ProfileExpansion(
            params, value, profile, self.sigma, self.uncensored_loss, censored_loss, gradient, variance
        )


def compute_log_likelihood(sample: CensoredSample, params: Array, sigma: float) -> float:
    """Return the log likelihood of a batch of one, under weights of mean one."""
    side = sample.side[0]
    index = (sample.exog[0] @ params - sample.endog[0]) / sigma
    log_density = -(index**2 + np.log(2 * np.pi * sigma**2)) / 2
    return float(sample.normalized_weights @ np.where(side == 0, log_density, special.log_ndtr(side * index)))


def compute_null_log_likelihood(sample: CensoredSample) -> float:
    """Return the maximum over one mean and sigma; NaN if all rows are censored or the outcome is constant."""
    endog = sample.endog[0]
    weights = sample.normalized_weights
    uncensored_weight = weights @ (sample.side[0] == 0)
    if not uncensored_weight or np.ptp(endog[weights > 0]) == 0:
        return float("nan")
    centered = endog - weights @ endog / weights.sum()
    scale = np.sqrt(weights @ centered**2 / weights.sum())
    standardized = replace(sample, endog=centered[None] / scale, exog=np.ones((1, len(sample), 1)))
    loss = ProfileLoss.from_sample(standardized, weights[None], np.ones(1))
    no_priors = build_homogeneous_loss(np.zeros((1, 1, 1)))
    value = minimize_ridge(loss, no_priors, np.ones((1, 1)), loss(np.zeros((1, 1))), 1e-6)[1].value[0]
    return float(-value - uncensored_weight * np.log(scale * np.sqrt(2 * np.pi)))


def _profile_out_sigma(
    step_loss: QuadraticLoss, olsen_params: Array, log_sigma_weight: Array, scaled_squares: Array
) -> tuple[QuadraticLoss, Array, Array]:
    """Convert a loss of a step in v to one of a step in beta, with ln sigma at its optimum.

    Also returns the gradient and the variance of ln sigma. An added row holds the terms in sigma alone.
    """
    sigma_factor = np.sqrt(log_sigma_weight + scaled_squares + 1e-300)
    beta_columns = step_loss.factor[:, :, :-1] * -olsen_params[:, -1:, None]
    beta_columns = stack_rows(beta_columns, np.zeros((1, 1, olsen_params.shape[1] - 1)))
    sigma_column = -stack_rows(matvec(step_loss.factor, olsen_params), sigma_factor[:, None])
    variance = 1 / np.vecdot(sigma_column, sigma_column)
    gradient = -matvec(beta_columns.mT, sigma_column) * variance[:, None]
    target = stack_rows(step_loss.target, ((log_sigma_weight - scaled_squares) / sigma_factor)[:, None])
    return (
        QuadraticLoss(beta_columns + sigma_column[:, :, None] * gradient[:, None], target),
        gradient,
        variance,
    )
