"""Gains that the user lists: the paper's knowledge atoms, and any function of the variables."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gmeest._jit import Array, to_kernel_array
from gmeest.errors import GMEError, InfeasibleError
from gmeest.harmony.gains.family import Gains, WeightedPoints, draw_uniform_states, get_unconditional_limits
from gmeest.harmony.gains.pairwise import build_quadratic_sampler
from gmeest.harmony.gains.whitening import Penalty, Whitening
from gmeest.harmony.kernels import general
from gmeest.harmony.kernels.function import compile_gains
from gmeest.harmony.variables.space import Space

MAX_GAINS = 1000
# The number of uniform pseudo-observations added to the data, which keeps every weight finite.
_PSEUDO_COUNT = 0.05
# The variance inflation factor beyond which a combination of gains is penalised.
_MAX_VARIANCE_INFLATION = 20.0


class ExplicitGains(Gains):
    """Gains that are few enough to be evaluated as a (points, gains) matrix."""

    overlap_ridge = 0.0

    def _draw_uniform(self, rng: np.random.Generator, draw_count: int = 20_000) -> Array:
        return draw_uniform_states(self.space, *get_unconditional_limits(self.space), draw_count, rng)[0]

    def build_whitening(self, rows: WeightedPoints, exact: bool, rng: np.random.Generator) -> Whitening:
        if len(self.get_labels()) > MAX_GAINS:
            raise GMEError(
                f"{len(self.get_labels()):,} gains are too many to learn; the limit is {MAX_GAINS:,}. "
                "Use fewer, or gains='tent'."
            )
        # The uniform draws stay near the data, or wide bounds would make them outliers.
        minimum = rows.points.min(axis=0)
        maximum = rows.points.max(axis=0)
        low, high = np.clip(
            [minimum - 0.25 * (maximum - minimum), maximum + 0.25 * (maximum - minimum)], 0.0, 1.0
        )
        uniform_points = self._draw_uniform(rng, 4000)
        nearby_gains = self.compute_basis(
            np.where(self.space.is_continuous, low + uniform_points * (high - low), uniform_points)
        )
        sample = rows.points[rng.choice(len(rows.points), 8000, p=rows.probabilities)]
        gains = np.vstack(
            [self.compute_basis(sample), nearby_gains[:400], self.compute_basis(uniform_points[:400])]
        )
        (center, whitening_matrix), _ = self._decompose_gains(gains)
        if exact:
            return self._assemble_whitening(center, whitening_matrix)
        prior_fraction = _PSEUDO_COUNT / (rows.nobs + _PSEUDO_COUNT)
        prior = (nearby_gains.mean(axis=0) - center) @ whitening_matrix
        inflation = np.sum((whitening_matrix * gains.std(axis=0)[:, None]) ** 2, axis=0)
        return replace(
            self._assemble_whitening(center, whitening_matrix),
            adjust_target=lambda target: target + prior_fraction * (prior - target),
            penalty=Penalty(self.overlap_ridge * np.maximum(inflation - _MAX_VARIANCE_INFLATION, 0.0)),
        )

    def whiten_means(self, means: Array, rng: np.random.Generator) -> Whitening:
        """Return the whitening whose statistics have mean zero when the gains have ``means``."""
        gains = self.compute_basis(self._draw_uniform(rng))
        (center, whitening_matrix), null_space = self._decompose_gains(gains)
        is_violated = np.abs((means - center) @ null_space) > 1e-6
        if is_violated.any():
            loadings = np.abs(null_space[:, is_violated.argmax()]) * np.maximum(gains.std(axis=0), 1e-300)
            collinear_labels = [
                label
                for label, loading in zip(self.get_labels(), loadings, strict=True)
                if loading > 0.01 * loadings.max()
            ]
            raise InfeasibleError(
                f"No density has these moments: the gains {collinear_labels} are linearly dependent, and "
                "the values in mean violate that relation."
            )
        return self._assemble_whitening(means, whitening_matrix)

    @staticmethod
    def _decompose_gains(gains: Array) -> tuple[tuple[Array, Array], Array]:
        """Return the gains' center and whitening matrix, and the combinations of gains that are constant."""
        center = gains.mean(axis=0)
        scale = gains.std(axis=0)
        scale = np.where(np.ptp(gains, axis=0) > 0, scale, np.maximum(np.abs(center), 1.0))
        standardized = (gains - center) / scale
        eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(gains))
        is_kept = eigenvalues > 1e-12
        if not is_kept.any():
            raise GMEError("Every gain is constant within the bounds, so there is nothing to learn.")
        eigenvectors = eigenvectors / scale[:, None]
        return (center, eigenvectors[:, is_kept] / np.sqrt(eigenvalues[is_kept])), eigenvectors[:, ~is_kept]

    def _assemble_whitening(self, center: Array, whitening_matrix: Array) -> Whitening:
        return Whitening(
            self.terms,
            lambda points: (self.compute_basis(points) - center) @ whitening_matrix,
            lambda theta: whitening_matrix @ theta,
            np.zeros(whitening_matrix.shape[1]),
        )


class KnowledgeAtoms(ExplicitGains):
    """(xi - kappa)+ / (1 - kappa), where xi is 1 less the mean squared distance to an event."""

    def __init__(self, space: Space, events: Array, kappa: float, names: list[str]) -> None:
        super().__init__(space)
        self.events = events
        self.kappa = kappa
        self.names = names
        self._unit_events = space.to_unit(events)
        self._is_specified = ~np.isnan(events)
        self._distance_weights = self._is_specified / self._is_specified.sum(axis=1, keepdims=True)
        self._centers = np.nan_to_num(self._unit_events)
        max_distances = (self._distance_weights * np.maximum(self._centers, 1.0 - self._centers) ** 2).sum(
            axis=1
        )
        self._is_always_active = bool((1.0 - max_distances >= kappa).all())
        # Nearly equal atoms differ only on thin regions, where large weights of opposite sign would create
        # spikes.
        self.overlap_ridge = 0.0 if self._is_always_active else 1e-3

    def get_labels(self) -> list[str]:
        return self.names

    def get_peak_candidates(self) -> Array:
        return self._unit_events

    def compute_matches(self, points: Array) -> Array:
        """Return xi, the paper's example gain (2.1), of shape (points, atoms)."""
        weighted_centers = self._distance_weights * self._centers
        return (
            1.0
            - points**2 @ self._distance_weights.T
            + 2.0 * points @ weighted_centers.T
            - (weighted_centers * self._centers).sum(axis=1)
        )

    def compute_basis(self, points: Array) -> Array:
        return np.maximum(self.compute_matches(points) - self.kappa, 0.0) / (1.0 - self.kappa)

    def build_sampler(self, weights: Array) -> tuple[Callable[..., None], Any, float]:
        strengths = weights / (1.0 - self.kappa)
        if self._is_always_active:  # U is then a quadratic
            linear = 2.0 * strengths @ (self._distance_weights * self._centers)
            return build_quadratic_sampler(linear, np.diag(2.0 * strengths @ self._distance_weights))
        atom_lists = [*map(np.flatnonzero, self._is_specified.T), np.arange(len(weights))]
        model = (
            to_kernel_array(strengths),
            float(self.kappa),
            np.append(0, np.cumsum(self._is_specified.sum(axis=1))),
            np.nonzero(self._is_specified)[1].copy(),
            self._unit_events[self._is_specified],
            np.cumsum([0, *map(len, atom_lists)]),
            np.concatenate(atom_lists),
        )
        return (
            general.run_atom_chains,
            model,
            1e-7 + 1e-8 * (self._is_specified.sum(axis=1) ** 2).sum() / len(atom_lists),
        )


class FunctionGains(ExplicitGains):
    """The values of ``function(x)``, where x holds the variables in the data's units."""

    def __init__(self, space: Space, function: Callable[[Array], Any]) -> None:
        super().__init__(space)
        self.function = function
        self._compiled = compile_gains(
            function, space.from_unit(self._draw_uniform(np.random.default_rng(0), 64))
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionGains, (self.space, self.function)

    def get_labels(self) -> list[str]:
        return [f"gain{k}" for k in range(self._compiled.gain_count)]

    def compute_basis(self, points: Array) -> Array:
        values = to_kernel_array(self.space.box[0] + points * self.space.width)
        gains = np.empty((len(points), self._compiled.gain_count))
        self._compiled.evaluate(values, gains)
        if not np.isfinite(gains).all():
            row, k = np.argwhere(~np.isfinite(gains))[0]
            point = dict(zip(self.space.names, values[row].tolist(), strict=True))
            raise GMEError(f"gain{k} is {gains[row, k]} at {point}. Pass bounds within which it is finite.")
        return gains

    def build_sampler(self, weights: Array) -> tuple[Callable[..., None], Any, float]:
        model = (
            to_kernel_array(weights),
            to_kernel_array(self.space.box[0]),
            to_kernel_array(self.space.width),
        )
        return self._compiled.run_chains, model, self._compiled.update_seconds
