"""Pairwise gains interacted with a latent category k: 1[k], 1[k] r_i and 1[k] r_i r_j.

The maximum-entropy density of (k, r) with these moments is a mixture of normal distributions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp

from gmeest._jit import Array, to_kernel_array
from gmeest.errors import GMEError
from gmeest.harmony.gains.pairwise import Pairwise
from gmeest.harmony.gains.whitening import split_into_chunks
from gmeest.harmony.kernels import mixture
from gmeest.harmony.variables.space import Space

MAX_VARIABLES = 50


def validate_size(variable_count: int) -> None:
    """Raise `GMEError` if there are too many variables for a mixture."""
    if variable_count > MAX_VARIABLES:
        raise GMEError(
            f"gains='mixture' got {variable_count:,} variables; the limit is {MAX_VARIABLES}, counting each "
            "level of a category. Use gains='pairwise', or fewer columns."
        )


@dataclass(frozen=True)
class Components:
    """The average of several normal mixtures of ``component_count`` components each, which is one mixture.

    Attributes
    ----------
    probabilities, means, covariances
        Of shapes (components,), (components, variables) and (components, variables, variables).
    sample_covariances
        The covariances of each component's rows, without the prior.
    boundary_masses
        The fraction of each component's rows on each bound, of shape (2, components, variables).
    component_count
        The number of components in each of the averaged mixtures.
    """

    probabilities: Array
    means: Array
    covariances: Array
    sample_covariances: Array
    boundary_masses: Array
    component_count: int

    @cached_property
    def model(self) -> mixture.Model:
        """The model of `kernels.mixture`, whose harmony is the log density."""
        factors = np.linalg.cholesky(self.covariances)
        inverse_factors = np.linalg.inv(factors)
        log_scales = np.log(self.probabilities) - np.log(np.einsum("kii->ki", factors)).sum(axis=1)
        log_scales -= 0.5 * self.means.shape[1] * np.log(2.0 * np.pi)
        return (
            log_scales,
            to_kernel_array(self.means),
            to_kernel_array(inverse_factors.transpose(0, 2, 1) @ inverse_factors),
        )

    @cached_property
    def forms(self) -> Array:
        """Each component's harmony as a symmetric quadratic form in (1, r)."""
        log_scales, means, precisions = self.model
        linear = np.einsum("kij,kj->ki", precisions, means)
        forms = np.empty((len(means), means.shape[1] + 1, means.shape[1] + 1))
        forms[:, 0, 0] = log_scales - 0.5 * np.sum(linear * means, axis=1)
        forms[:, 0, 1:] = 0.5 * linear
        forms[:, 1:, 0] = 0.5 * linear
        forms[:, 1:, 1:] = -0.5 * precisions
        return forms

    def compute_log_density(self, points: Array) -> Array:
        """Return the mixture's log density at (points, variables) coordinates."""
        log_scales, means, precisions = self.model
        log_density = np.empty(len(points))
        for chunk in split_into_chunks(len(points), means.size):
            deviations = points[chunk] - means[:, None]
            squares = np.einsum("kni,kni->kn", deviations @ precisions, deviations)
            log_density[chunk] = logsumexp(log_scales[:, None] - 0.5 * squares, axis=0)
        return log_density


class Mixture(Pairwise):
    """An indicator of each of the ``components``, and its products with the pairwise gains."""

    def __init__(self, space: Space, components: Components) -> None:
        super().__init__(space)
        self.components = components

    def get_labels(self) -> list[str]:
        suffixes = ["", *(f":{label}" for label in super().get_labels())]
        return [
            f"component{k}{suffix}" for k in range(self.components.probabilities.size) for suffix in suffixes
        ]

    def compute_weights(self) -> Array:
        """Return the weights, in the order of the labels."""
        forms = self.components.forms
        return np.column_stack([forms[:, 0, 0], list(map(self.form_to_weights, forms))]).ravel()

    def compute_component_means(self, covariances: Array) -> Array:
        """Return the mean of each gain, if the components have these ``covariances``."""
        components = zip(self.components.probabilities, self.components.means, covariances, strict=True)
        return np.concatenate(
            [
                probability * np.append(1.0, self.moments_to_means(mean, covariance))
                for probability, mean, covariance in components
            ]
        )

    def compute_harmony(self, weights: Array, points: Array) -> Array:
        return self.components.compute_log_density(points)

    def build_sampler(self, weights: Array) -> tuple[Callable[..., None], Any, float]:
        return _run_anneals, self.components.model, 2e-7


def _run_anneals(
    model: mixture.Model,
    groups: Array,
    states: Array,
    lower: Array,
    upper: Array,
    temperatures: Array,
    thin: int,
    random_scan: bool,
    out: Array,
    rng: np.random.Generator,
) -> None:
    """Adapt `mixture.run_anneals` to the signature of a sampler. `MixtureDensity` makes the draws."""
    mixture.run_anneals(model, groups, states, lower, upper, temperatures, rng)
