"""Transition probabilities from shares, y_t' = x_t' P + e_t', as a table program.

The cells are the p_ij, with rho = 1 / kappa, exact row sums and a noisy total for each share. Vectors over
the cells are in C order: origins outermost.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.tables.dual import finish_iteration, maximize_program
from gmeest.entropy.tables.matrix_cells import MatrixCells
from gmeest.entropy.tables.newton import DualState, compute_jacobi_scale, compute_sparse_gram, solve_sparse_lu
from gmeest.entropy.tables.pairs import Pairs, Products, merge_products, pool_products
from gmeest.entropy.tables.primal import solve_primal
from gmeest.entropy.tables.program import ConflictError, Matrix, TableProgram, Targets
from gmeest.entropy.tables.variance import decompose_covariance, maximize_variance_likelihood

# The prior sd of the change in a log probability, per unit of a scaled covariate.
EFFECT_SD = 0.5
_USUAL_PERSISTENCE = 0.6
_PERSISTENCE_SD = 0.2
_MAX_DENSE_ENTRIES = 100_000


class Restrictions(NamedTuple):
    """Linear equalities and inequalities on the cells of P."""

    matrix: Array
    targets: Targets


@dataclass(frozen=True)
class TransitionProblem:
    """The data, the prior Q with its weight kappa, and the model of the errors.

    Attributes
    ----------
    pairs : Pairs
    earlier : dict
        The cross products of earlier rows, by step length.
    prior : ndarray, (origin_count, destination_count)
    prior_weight : float
    support : ndarray, optional
        The points of each error's support. Otherwise errors are normal, with variance sigma^2 / W_tj.
    restrictions : Restrictions, optional
    exog : ndarray, (row_count, covariate_count), optional
        Centred covariates, scaled so that their effects have the prior sd `EFFECT_SD`.
    is_closed_panel : bool
        Whether the errors have the covariance of multinomial moves.
    """

    pairs: Pairs
    earlier: dict[float, Products]
    prior: Array
    prior_weight: float
    support: Array | None = None
    restrictions: Restrictions | None = None
    exog: Array | None = None
    is_closed_panel: bool = False

    @cached_property
    def products(self) -> dict[float, Products]:
        """The cross products of all rows, by step length."""
        return merge_products(self.earlier, self.pairs.products)

    @cached_property
    def pooled(self) -> Products:
        """The cross products of all rows, whatever their step length."""
        return pool_products(self.products.values())

    @property
    def needs_rows(self) -> bool:
        """Whether the cross products are insufficient."""
        return self.exog is not None or self.is_closed_panel

    @property
    def is_linear(self) -> bool:
        """Whether the errors are linear in P, with a covariance that does not depend on it."""
        return not self.needs_rows and list(self.products) == [1.0]


class LeastSquares(NamedTuple):
    """The weighted sum of squared errors, |response - design @ params|^2 + ``offset``."""

    design: Matrix
    response: Array
    offset: float = 0.0

    def standardize(self, variance: float) -> "LeastSquares":
        """Divide the sum of squares by the errors' ``variance``."""
        return LeastSquares(
            self.design / variance**0.5, self.response / variance**0.5, self.offset / variance
        )


class TransitionFit(NamedTuple):
    """P, the errors' variance sigma^2, and ``effects`` of shape (origins, destinations, covariates)."""

    transition: Array
    scale: float
    df_resid: float
    effects: Array


def build_persistent_prior(products: Products, persistence: float) -> Array:
    """Return Q, under which a fraction ``persistence`` stays and the rest moves in proportion to size."""
    mean_shares = products.compute_mean(products.after) + 0.01
    return persistence * np.eye(len(mean_shares)) + (1 - persistence) * mean_shares / mean_shares.sum()


def estimate_persistence(products: Products) -> float:
    """Return the pooled slope of the shares on their lags, shrunk towards `_USUAL_PERSISTENCE`."""
    before, after = (
        block - np.outer(products.constant, products.compute_mean(block))
        for block in (products.before, products.after)
    )
    variation = np.sum(products.precision * before**2)
    df_resid = (products.row_count - 1) * (after.shape[1] - 1) - 1
    if variation <= 1e-14 or df_resid <= 0:
        return _USUAL_PERSISTENCE
    slope = np.sum(products.precision * before * after) / variation
    variance = np.sum(products.precision * (after - slope * before) ** 2) / df_resid / variation
    data_weight = _PERSISTENCE_SD**2 / (_PERSISTENCE_SD**2 + variance)
    return float(np.clip(_USUAL_PERSISTENCE + (slope - _USUAL_PERSISTENCE) * data_weight, 0, 0.9))


def stack_by_destination(blocks: Array) -> Matrix:
    """Return the matrix over all cells whose rows are ``blocks[j]``, acting on column j of P, for each j."""
    destination_count, _, origin_count = blocks.shape
    columns = np.arange(origin_count) * destination_count + np.arange(destination_count)[:, None, None]
    return _stack_blocks(blocks, columns)


def _stack_blocks(blocks: Array, columns: Array) -> Matrix:
    """Stack ``blocks``, with the entries of block k in the columns ``columns[k, 0]``. Sparse if large."""
    block_count, row_count, width = blocks.shape
    shape = (block_count * row_count, columns.size)
    column_indices = np.repeat(columns[:, 0], row_count, axis=0)
    if shape[0] * shape[1] >= _MAX_DENSE_ENTRIES:
        row_pointers = np.arange(shape[0] + 1) * width
        return sparse.csr_array((blocks.ravel(), column_indices.ravel(), row_pointers), shape=shape)
    matrix = np.zeros(shape)
    matrix[np.arange(shape[0])[:, None], column_indices] = blocks.reshape(-1, width)
    return matrix


def to_dense(matrix: Matrix) -> Array:
    """Return a dense or a sparse matrix as an array."""
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def build_least_squares(products: Products, precision: Array) -> LeastSquares:
    """Return the weighted sum of squares of y - x P, with at most ``origin_count`` rows per destination."""
    origin_count = products.before.shape[1]
    weights = np.sqrt(precision)
    after = products.after * weights
    design = stack_by_destination(weights[:, None, None] * products.before[:origin_count])
    return LeastSquares(design, after[:origin_count].T.ravel(), float(np.sum(after[origin_count:] ** 2)))


def factor_multinomial_covariance(rows: Array) -> Matrix:
    """Return the block-diagonal L with L_i L_i' = diag(p_i) - p_i p_i' for each row p_i."""
    blocks = (np.eye(rows.shape[1]) - rows[:, :, None]) * np.sqrt(rows)[:, None, :]
    return _stack_blocks(blocks, np.arange(rows.size).reshape(len(rows), 1, -1))


def estimate_noise_variance(problem: TransitionProblem, squares: LeastSquares) -> tuple[float, float]:
    """Return the marginal maximum likelihood estimate of sigma^2, and the residual degrees of freedom.

    P is taken as normal about the prior. Any further columns of the design are the covariates' effects.
    """
    prior = problem.prior
    design = squares.design[:, : prior.size]
    residuals = squares.response - design @ prior.ravel()
    loadings = design @ factor_multinomial_covariance(prior) / problem.prior_weight**0.5
    loadings = np.hstack([to_dense(loadings), EFFECT_SD * to_dense(squares.design[:, prior.size :])])
    signal_variances, vectors = decompose_covariance(loadings @ loadings.T)
    scores = residuals @ vectors
    remaining_squares = squares.offset + np.sum((residuals - vectors @ scores) ** 2)
    df_resid = max(problem.pooled.row_count * (prior.shape[1] - 1) - len(scores), 0)
    variance = maximize_variance_likelihood(
        np.ones(len(scores) + 1),
        np.append(signal_variances, 0.0),
        np.append(scores**2, remaining_squares),
        np.append(np.ones(len(scores)), df_resid),
        1e-12,
        1.0,
    )
    return variance, df_resid


def fit_linear(problem: TransitionProblem, method: str = "dual") -> TransitionFit:
    """Estimate a constant P, taking every step as one period.

    In a `ConflictError`, the restrictions come first and are followed by the shares, by destination.
    """
    no_effects = np.zeros((*problem.prior.shape, 0))
    if problem.support is None:
        squares = build_least_squares(problem.pooled, problem.pooled.precision)
        scale, df_resid = estimate_noise_variance(problem, squares)
        return TransitionFit(
            solve_normal(problem, squares.standardize(scale), method), scale, df_resid, no_effects
        )
    before = problem.pairs.before
    design = stack_by_destination(np.broadcast_to(before, (problem.prior.shape[1], *before.shape)))
    shares = problem.pairs.after.T.ravel()
    targets = Targets(shares, np.zeros(len(shares)), np.tile(problem.support, (len(shares), 1)))
    return TransitionFit(
        _solve_program(problem, design, targets, method), float(problem.support.var()), 0, no_effects
    )


def solve_normal(problem: TransitionProblem, squares: LeastSquares, method: str = "dual") -> Array:
    """Return the P that minimises kappa KL(P | Q) plus half the standardised sum of ``squares``."""
    return _solve_program(
        problem, squares.design, Targets(squares.response, np.ones(len(squares.response))), method
    )


def _solve_program(problem: TransitionProblem, design: Matrix, share_targets: Targets, method: str) -> Array:
    origin_count, destination_count = problem.prior.shape
    # The dense rows come last, where they keep the Hessian's factors sparse.
    blocks: list[tuple[Matrix, Targets]] = [
        (design, share_targets),
        (
            np.repeat(np.eye(origin_count), destination_count, axis=1),
            Targets.from_exact(np.ones(origin_count)),
        ),
    ]
    restriction_count = 0
    if problem.restrictions is not None:
        blocks.append(problem.restrictions)
        restriction_count = len(problem.restrictions.matrix)
    if sparse.issparse(design):
        matrix = sparse.vstack([sparse.csr_array(block) for block, _ in blocks], format="csr")
    else:
        matrix = np.vstack([block for block, _ in blocks])
    # A share near zero is held to the accuracy of the others.
    scale_floor = abs(matrix) @ np.full(matrix.shape[1], 1 / destination_count)
    targets = replace(Targets.concatenate([targets for _, targets in blocks]), scale_floor=scale_floor)
    program = TableProgram(problem.prior.ravel(), matrix, targets, 1 / problem.prior_weight)
    try:
        if method == "cvxpy":
            cells = solve_primal(program).cells
        elif problem.support is None:
            cells = _solve_in_stages(program)
        else:
            cells = maximize_program(program).cells
    except ConflictError as conflict:
        indices = (conflict.row_indices + restriction_count) % matrix.shape[0]
        raise ConflictError(np.sort(indices[indices < matrix.shape[0] - origin_count])) from None
    transition = cells.reshape(problem.prior.shape)
    return transition / transition.sum(axis=1, keepdims=True)


class _ArrowCells(MatrixCells):
    """The Hessian has a block for each destination, bordered by the row sums, so its factors stay sparse."""

    def compute_newton_step(self, gradient: Array, variance: Array, accuracy: float) -> Array:
        hessian = compute_sparse_gram(self.matrix, self.magnitudes * self.dispersion)
        scale = compute_jacobi_scale(hessian.diagonal() + variance)
        step = scale * solve_sparse_lu(hessian, scale, scale * gradient, "NATURAL")
        return step * self.compute_step_limit(step)


def _solve_in_stages(program: TableProgram) -> Array:
    """Solve by continuation from a far larger error variance, since precise shares make the dual stiff."""
    cells = (_ArrowCells if sparse.issparse(program.matrix) else MatrixCells)(program)
    max_curvature = (program.matrix**2).sum(axis=0).max() * program.dispersion
    state = DualState.from_prior(cells, program.targets)
    targets = state.targets
    for variance in 10.0 ** np.arange(int(np.log10(max(max_curvature, 1.0))) - 2, 0, -1):
        state.targets = replace(targets, sd=targets.sd * np.sqrt(variance), tolerance=1e-4)
        state.maximize_dual(cells, 20)
    state.targets = targets
    return finish_iteration(program, cells, state).cells


def compute_limiting_matrix(transition: Array) -> Array:
    """Return the Cesaro limit of the powers of P, which exists also for periodic and reducible chains."""
    power = (transition + np.eye(len(transition))) / 2
    for _ in range(6):
        power = np.linalg.matrix_power(power, 2**10)
        power /= power.sum(axis=1, keepdims=True)
    return power
