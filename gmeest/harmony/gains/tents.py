"""Gains for curved relations: piecewise-linear basis functions, and their products in pairs of variables."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.linalg import block_diag, eigh, null_space

from gmeest._jit import Array, to_kernel_array
from gmeest.errors import GMEError, InfeasibleError
from gmeest.harmony.gains.family import Gains, WeightedPoints
from gmeest.harmony.gains.whitening import Penalty, Products, Whitening
from gmeest.harmony.kernels import general
from gmeest.harmony.variables.space import Space

MAX_VARIABLES = 20
_ROUGHNESS_PENALTY = 0.01


def validate_size(variable_count: int) -> None:
    """Raise `GMEError` if there are too many variables for tents."""
    if variable_count > MAX_VARIABLES:
        raise GMEError(
            f"Tents on {variable_count} variables need a table of weights for each of "
            f"{variable_count * (variable_count - 1) // 2:,} pairs; the "
            f"limit is {MAX_VARIABLES} variables. Use gains='pairwise', or fewer columns."
        )


def choose_knots(space: Space, coordinates: Array, nobs: float) -> list[Array]:
    """Return knots midway between even spacing and the quantiles. Their number grows with sqrt(nobs)."""
    partner_count = max(1, space.is_varying.sum() - 1)
    knot_count = (
        int(
            np.clip(
                np.sqrt(nobs / partner_count),
                3,
                24 if partner_count == 1 else max(4, min(17, 50 // partner_count)),
            )
        )
        + 1
    )
    knots = []
    for i, column in enumerate(coordinates.T):
        inner_knots = np.empty(0)
        if space.is_continuous[i]:
            inner_knots = np.unique(column[~np.isnan(column)])
            if inner_knots.size > knot_count:
                quantiles = np.nanquantile(column, np.linspace(0, 1, knot_count))
                inner_knots = 0.5 * (quantiles + np.linspace(inner_knots[0], inner_knots[-1], knot_count))
            inner_knots = inner_knots[np.diff(inner_knots, prepend=0.0) > 1e-9]
        knots.append(np.concatenate([[0.0], inner_knots[inner_knots < 1 - 1e-9], [1.0]]))
    return knots


class Tents(Gains):
    """A tent is 1 at its knot and 0 at the adjacent knots. It is constant outside the box."""

    terms: Products

    def __init__(self, space: Space, knots: list[Array]) -> None:
        super().__init__(space)
        self.knots = knots
        self._knot_counts = np.array([len(positions) for positions in knots])
        self._starts = 1 + np.cumsum(self._knot_counts) - self._knot_counts
        self._variable_indices = np.repeat(np.arange(len(knots)), self._knot_counts)
        self.terms = self._select_products(self._variable_indices)

    def _select_products(self, variable_indices: Array) -> Products:
        """Return the terms: each column, and the products of columns of different variables."""
        is_varying = np.append(True, self.space.is_varying[variable_indices])
        variable_indices = np.append(-1, variable_indices)
        return Products.from_mask(
            (variable_indices[:, None] < variable_indices) & np.outer(is_varying, is_varying)
        )

    def get_labels(self) -> list[str]:
        positions = np.concatenate([self.space.column_from_unit(*item) for item in enumerate(self.knots)])
        names = [
            "",
            *(
                f"{self.space.names[i]}@{x:.6g}"
                for i, x in zip(self._variable_indices, positions, strict=True)
            ),
        ]
        pairs = zip(self.terms.first, self.terms.second, strict=True)
        return [f"{names[i]}:{names[j]}" if i else names[j] for i, j in pairs]

    def compute_basis(self, points: Array) -> Array:
        basis = np.zeros((len(points), self.terms.width))
        rows = np.arange(len(points))
        basis[:, 0] = 1.0
        for start, positions, column in zip(self._starts, self.knots, points.T, strict=True):
            position = np.interp(column, positions, np.arange(positions.size))
            left = np.minimum(position.astype(int), positions.size - 2)
            basis[rows, start + left] = left + 1 - position
            basis[rows, start + left + 1] = position - left
        return basis

    def build_sampler(self, weights: Array) -> tuple[Callable[..., None], Any, float]:
        variable_count = self._knot_counts.size
        max_knot_count = self._knot_counts.max()
        matrix = self.terms.to_matrix(weights)
        slots = np.flatnonzero(np.arange(max_knot_count) < self._knot_counts[:, None])
        main_weights, knots = np.zeros((2, variable_count * max_knot_count))
        pair_weights = np.zeros((variable_count * max_knot_count, variable_count * max_knot_count))
        main_weights[slots] = matrix[0, 1:]
        knots[slots] = np.concatenate(self.knots)
        pair_weights[np.ix_(slots, slots)] = (matrix + matrix.T)[1:, 1:]
        tables = (
            main_weights.reshape(variable_count, max_knot_count),
            pair_weights.reshape(variable_count, max_knot_count, variable_count, max_knot_count),
            to_kernel_array(knots.reshape(variable_count, max_knot_count)),
        )
        return _run_chains, (*tables, self._knot_counts), (25 + 3 * variable_count) * 1e-9 * max_knot_count

    def validate_exact_target(self, means: Array) -> None:
        if (means <= 0).any():
            raise InfeasibleError(
                f"No density has exactly these moments: no row falls under {np.count_nonzero(means <= 0)} of "
                f"the tents, such as {self.get_labels()[means.argmin()]!r}, and every density gives them "
                "some "
                "mass. Leave exact=False."
            )

    def build_whitening(self, rows: WeightedPoints, exact: bool, rng: np.random.Generator) -> Whitening:
        """Return the whitening by the roughness penalty's eigenfunctions, orthonormal on the data."""
        row_indices = np.linspace(0, len(rows.points) - 1, min(len(rows.points), 20_000)).astype(int)
        basis = self.compute_basis(rows.points[row_indices])
        probabilities = rows.probabilities[row_indices] / rows.probabilities[row_indices].sum()
        eigenfunctions = []
        roughness = [np.zeros(1)]
        independent_start = [np.zeros(1)]
        for start, knot_count, positions in zip(self._starts, self._knot_counts, self.knots, strict=True):
            tents = basis[:, start : start + knot_count]
            gram = 0.95 * tents.T @ (tents * probabilities[:, None]) + 0.05 * np.eye(knot_count) / knot_count
            centred = null_space(gram.sum(axis=0)[None])
            second_differences = np.diff(centred, 2, axis=0)
            eigenvalues, eigenvectors = eigh(
                second_differences.T @ second_differences, centred.T @ gram @ centred
            )
            eigenfunctions.append(centred @ eigenvectors)
            areas = np.convolve(np.diff(positions), [0.5, 0.5])
            log_densities = np.log((probabilities @ tents + 0.2 / rows.nobs) / areas)
            independent_start.append(eigenfunctions[-1].T @ gram @ log_densities)
            roughness.append(np.maximum(eigenvalues, 0.0) / (eigenvalues[1] if knot_count > 2 else 1.0))
        whitening_matrix = block_diag(1.0, *eigenfunctions)
        all_roughness = np.concatenate(roughness)
        terms = self._select_products(np.repeat(np.arange(self._knot_counts.size), self._knot_counts - 1))
        partner_count = max(1, self.space.is_varying.sum() - 1)
        # With many variables the tables could fit each row separately, in modes between which chains cannot
        # move.
        penalty_scale = (
            _ROUGHNESS_PENALTY * np.where(terms.first == 0, 1.0, partner_count**4) / min(rows.nobs, 5000.0)
        )
        ridge = penalty_scale * (0.1 + all_roughness[terms.first] + all_roughness[terms.second])
        return Whitening(
            terms,
            lambda points: self.compute_basis(points) @ whitening_matrix,
            lambda theta: self.terms.from_matrix(
                whitening_matrix @ terms.to_matrix(theta) @ whitening_matrix.T
            ),
            np.where(terms.first == 0, np.concatenate(independent_start)[terms.second], 0.0),
            Penalty(0.0 if exact else ridge),
        )


def _run_chains(model: tuple[Array, ...], *arguments: Any) -> None:
    """Run the sampler with a private workspace, so that threads can share the model."""
    general.run_tent_chains((*model, np.empty((3, model[0].shape[1]))), *arguments)
