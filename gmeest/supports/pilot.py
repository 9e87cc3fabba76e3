"""The ridge estimate and the prior variance from which automatic supports are sized.

Partial out the unpenalized columns, standardize the others, and rotate them to principal directions with
eigenvalues d_j and t statistics z_j. The prior variance of a standardized slope is

    tau^2 = max(floor, max_j s^2 (z_j^2 - k) / (k d_j)).

The floor is a weak prior. The second term overrides it where the data contradict it, so that no direction
moves by more than min(|z_j|, k / |z_j|) standard errors. In a wide design the floor and k move geometrically
to the values that `gmeest.supports.wide` gives.
"""

import math
from dataclasses import dataclass

import numpy as np

from gmeest._jit import (
    Array,
    Input1D,
    Input2D,
    Input3D,
    InputMask,
    Output1D,
    Output2D,
    Output3D,
    to_batch,
    typed_kernel,
)
from gmeest.entropy.linalg import matvec
from gmeest.entropy.program import QuadraticLoss
from gmeest.entropy.rank import DESIGN_TOLERANCE
from gmeest.entropy.svd import compute_svd
from gmeest.errors import GMEError
from gmeest.supports.standardization import Standardization, compute_orthonormal_basis
from gmeest.supports.wide import (
    compute_bonferroni_threshold,
    compute_wide_weight,
    estimate_signal_to_noise,
)

# A relative singular value between `DESIGN_TOLERANCE` and these cannot be distinguished from rounding error.
# The second applies if the design is also rank deficient.
_AMBIGUITY_TOLERANCE = 1e-11
_DEFICIENT_AMBIGUITY_TOLERANCE = 1e-9
# Singular values with a smaller relative difference count as equal.
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Pilot:
    """A batch of ridge fits, in the units of the data.

    Attributes
    ----------
    params : ndarray
        (batch_size, param_count).
    prior_sd : ndarray
        (batch_size, param_count). The prior's standard deviation or, for an unpenalized column, a plausible
        magnitude of its coefficient.
    columns : Standardization
    prior_center : ndarray or float
        (batch_size, param_count). The values towards which the slopes are shrunk.
    null_space_inflation : ndarray or float
        (batch_size, 1). The factor, at least 1, by which the rule for wide designs narrowed the prior.
    """

    params: Array
    prior_sd: Array
    columns: Standardization
    prior_center: Array | float = 0.0
    null_space_inflation: Array | float = 1.0


@dataclass(frozen=True, eq=False)
class Directions:
    """The singular value decomposition of the standardized penalized columns, net of the unpenalized ones."""

    loss: QuadraticLoss
    scale: Array  # (batch_size, column_count)
    is_unpenalized: Array  # (column_count,) True for unpenalized columns
    singular_values: Array  # (batch_size, direction_count) singular values; zero for unidentified directions
    basis: Array  # (batch_size, direction_count, penalized_count) right singular vectors
    projections: Array  # (batch_size, direction_count) the target's component in each direction
    ssr: Array  # (batch_size,) the residual sum of squares of least squares
    slope_rank: Array  # (batch_size,) K, the number of identified directions
    unpenalized_rank: Array  # (batch_size,)
    span: tuple[Array, Array] | None  # `compute_orthonormal_basis` of any nonzero unpenalized columns
    row_count: Array  # (batch_size,) N, the rows of all equations less `unpenalized_rank`; may be infinite
    equation_count: int
    min_df_resid: float  # the minimum of N - K over the batch
    is_wide: bool  # whether the rule for wide designs has weight in any problem

    @classmethod
    def from_loss(
        cls,
        loss: QuadraticLoss,
        scale: Array,
        is_unpenalized: Array,
        column_norms: Array | None = None,
        *,
        row_count: Array | float = np.inf,
        equation_count: int = 1,
    ) -> "Directions":
        """Decompose ``loss``, which stands for ``row_count`` observations of ``equation_count`` equations.

        Rounding error is measured relative to ``column_norms``, the norms before any centering.
        """
        factor = loss.factor
        target = loss.target
        if column_norms is None:
            column_norms = np.sqrt(np.vecdot(factor.mT, factor.mT))
        design_count = max(len(factor), len(scale))
        batch_size = max(design_count, len(target))
        penalized_count = len(is_unpenalized) - np.count_nonzero(is_unpenalized)
        design = np.empty((design_count, factor.shape[1], penalized_count))
        scaled_norms = np.empty((design_count, penalized_count))
        max_entry = np.zeros(design_count)
        has_span = _fill_design(factor, scale, is_unpenalized, column_norms, design, scaled_norms, max_entry)
        span = None
        unpenalized_rank = np.zeros(batch_size)
        if has_span:
            span = compute_orthonormal_basis(factor, is_unpenalized)
            unpenalized_basis = span[0]
            unpenalized_rank += unpenalized_basis.any(axis=1).sum(axis=1)
            design = design - unpenalized_basis @ (unpenalized_basis.mT @ design)
            target = target - matvec(unpenalized_basis, matvec(unpenalized_basis.mT, target))

        left_vectors, values, basis = compute_svd(design)
        spectrum = np.zeros((3, batch_size, values.shape[1]))
        totals = np.zeros((3, batch_size))
        total_row_count = to_batch(row_count if equation_count == 1 else row_count * equation_count)
        min_relative_value, min_df_resid, is_wide = _project_target(
            left_vectors,
            values,
            basis,
            scaled_norms,
            max_entry,
            target,
            total_row_count,
            unpenalized_rank,
            spectrum,
            totals,
        )
        # With no more rows than columns the prior determines the weak directions, so rounding error cannot.
        if min_relative_value < _DEFICIENT_AMBIGUITY_TOLERANCE and np.any(
            total_row_count > len(is_unpenalized)
        ):
            _validate_conditioning(design, spectrum[2], values < 1e-6 * max_entry[:, None])
        return cls(
            loss=loss,
            scale=scale,
            is_unpenalized=is_unpenalized,
            singular_values=spectrum[0],
            basis=basis,
            projections=spectrum[1],
            ssr=totals[0],
            slope_rank=totals[1],
            unpenalized_rank=unpenalized_rank,
            span=span,
            row_count=totals[2],
            equation_count=equation_count,
            min_df_resid=min_df_resid,
            is_wide=is_wide,
        )

    def select_prior_variance(
        self,
        noise: Array,
        floor: Array | float,
        threshold: Array | float,
        *,
        latent_variance: float | None = None,
        mean_weight: Array | float = 1.0,
    ) -> Array:
        """Return tau^2, the prior variance of a standardized slope, of shape (batch_size,).

        Parameters
        ----------
        noise : ndarray
            (batch_size,). The variance of the rows' errors.
        floor : ndarray or float
            The minimum of tau^2 in a design that is not wide.
        threshold : ndarray or float
            The squared t statistic k above which a direction raises tau^2. It broadcasts to
            ``singular_values``.
        latent_variance : float, optional
            For a likelihood with no scale parameter, the variance of the latent error that defines R-squared.
        mean_weight : ndarray or float
            The mean of the rows' weights.
        """
        if self.is_wide:
            slope_rank = self.slope_rank
            row_count = self.row_count
            wide_weight = compute_wide_weight(slope_rank, row_count)
            equation_df = np.maximum((row_count - slope_rank) / self.equation_count, 1.0)
            df_resid = equation_df if latent_variance is None else np.inf
            wide_floor = noise / self.estimate_penalty(mean_weight, latent_variance)
            wide_threshold = compute_bonferroni_threshold(slope_rank, df_resid)[:, None]
            floor = floor ** (1 - wide_weight) * wide_floor**wide_weight
            threshold = threshold ** (1 - wide_weight[:, None]) * wide_threshold ** wide_weight[:, None]
        variance = np.empty(len(self.ssr))
        thresholds = np.array(threshold, np.float64, copy=None, ndmin=2)
        _fill_prior_variance(
            self.singular_values, self.projections, self.basis, noise, to_batch(floor), thresholds, variance
        )
        return variance

    def estimate_penalty(self, mean_weight: Array | float, latent_variance: float | None = None) -> Array:
        """Return the ridge penalty under a uniform prior on R-squared, of shape (batch_size,).

        The parameters are those of `select_prior_variance`.
        """
        is_identified = matvec(self.basis.mT**2, 1.0 * (self.singular_values > 0)) > 1e-12
        column_count = np.maximum(np.count_nonzero(is_identified, axis=1) / self.equation_count, 1.0)
        unit_penalty = column_count * mean_weight / (latent_variance or 1.0)
        signal_to_noise = estimate_signal_to_noise(
            self.singular_values**2 / unit_penalty[:, None],
            self.projections,
            self.ssr if latent_variance is None else None,
            self.row_count,
        )
        return unit_penalty / signal_to_noise

    def fit_ridge(
        self,
        penalty: Array,
        variance: Array,
        columns: Standardization,
        noise: Array,
        floor: Array | float = 0.0,
    ) -> Pilot:
        """Return the ridge fit under ``penalty`` on the standardized slopes.

        ``variance`` is their prior variance and ``noise`` that of the errors, each of shape (batch_size,).
        Unidentified combinations have a prior variance of at least ``floor``.
        """
        shape = (len(self.ssr), len(self.is_unpenalized))
        params = np.zeros(shape)
        prior_sd = np.empty(shape)
        inflation = np.empty((shape[0], 1))
        is_inflated = _fill_ridge_slopes(
            self.singular_values,
            self.projections,
            self.basis,
            self.scale,
            self.is_unpenalized,
            penalty,
            variance,
            to_batch(floor),
            params,
            prior_sd,
            inflation,
        )
        if self.span is not None:
            basis, whitening = self.span
            params[:, self.is_unpenalized] = matvec(
                whitening, matvec(basis.mT, self.loss.compute_residuals(params))
            )
            # An unpenalized coefficient offsets the penalized ones, and so inherits their prior variance.
            loadings = whitening @ (
                basis.mT @ (self.loss.factor * prior_sd[:, None])[:, :, ~self.is_unpenalized]
            )
            sampling_variance = noise[:, None] * np.vecdot(whitening, whitening)
            prior_sd[:, self.is_unpenalized] = np.sqrt(sampling_variance + np.vecdot(loadings, loadings))
        return Pilot(params, prior_sd, columns, null_space_inflation=inflation if is_inflated else 1.0)


@typed_kernel
def _fill_design(
    factor: Input3D,
    scale: Input2D,
    is_unpenalized: InputMask,
    column_norms: Input2D,
    design: Output3D,
    scaled_norms: Output2D,
    max_entry: Output1D,
) -> bool:
    """Fill in the standardized penalized columns, their norms and their largest absolute entry.

    Returns whether any unpenalized column is nonzero.
    """
    has_span = False
    for b in range(len(design)):
        factor_batch = b % len(factor)
        scale_batch = b % len(scale)
        norm_batch = b % len(column_norms)
        for i in range(factor.shape[1]):
            column = 0
            for j in range(len(is_unpenalized)):
                if is_unpenalized[j]:
                    has_span |= factor[factor_batch, i, j] != 0
                else:
                    design[b, i, column] = factor[factor_batch, i, j] / scale[scale_batch, j]
                    scaled_norms[b, column] = column_norms[norm_batch, j] / scale[scale_batch, j]
                    max_entry[b] = max(max_entry[b], abs(design[b, i, column]))
                    column += 1
    return has_span


@typed_kernel
def _project_target(
    left_vectors: Input3D,
    values: Input2D,
    basis: Input3D,
    scaled_norms: Input2D,
    max_entry: Input1D,
    target: Input2D,
    total_row_count: Input1D,
    unpenalized_rank: Input1D,
    spectrum: Output3D,
    totals: Output2D,
) -> tuple[float, float, bool]:
    """Find the identified directions, and regress ``target`` on them. The outputs must start at zero.

    ``spectrum`` gets the identified singular values, the projections, and each singular value relative to its
    rounding error. ``totals`` gets the residual sum of squares, K and N. Returns the minimum of the relative
    singular values, that of N - K, and whether 3 K > N in any problem.
    """
    _, row_count, direction_count = left_vectors.shape
    min_relative_value = math.inf
    min_df_resid = math.inf
    is_wide = False
    for b in range(totals.shape[1]):
        design_batch = b % len(values)
        target_batch = b % len(target)
        for d in range(direction_count):
            # The rounding error of the decomposition itself is relative to the largest singular value.
            min_norm = 1e-2 * max(max_entry[design_batch], values[design_batch, 0])
            squared_norm = min_norm * min_norm + 1e-300
            for j in range(basis.shape[2]):
                term = basis[design_batch, d, j] * scaled_norms[design_batch, j]
                squared_norm += term * term
            relative_value = values[design_batch, d] / math.sqrt(squared_norm)
            spectrum[2, b, d] = relative_value
            min_relative_value = min(min_relative_value, relative_value)
            if relative_value > DESIGN_TOLERANCE:
                spectrum[0, b, d] = values[design_batch, d]
                totals[1, b] += 1
        for i in range(row_count):
            for d in range(direction_count):
                if spectrum[0, b, d] > 0:
                    spectrum[1, b, d] += left_vectors[design_batch, i, d] * target[target_batch, i]
        for i in range(row_count):
            residual = target[target_batch, i]
            for d in range(direction_count):
                residual -= left_vectors[design_batch, i, d] * spectrum[1, b, d]
            totals[0, b] += residual * residual
        totals[2, b] = total_row_count[b % len(total_row_count)] - unpenalized_rank[b]
        min_df_resid = min(min_df_resid, totals[2, b] - totals[1, b])
        is_wide |= 3 * totals[1, b] > totals[2, b]
    return min_relative_value, min_df_resid, is_wide


@typed_kernel
def _fill_prior_variance(
    values: Input2D,
    projections: Input2D,
    basis: Input3D,
    noise: Input1D,
    floor: Input1D,
    thresholds: Input2D,
    variance: Output1D,
) -> None:
    """Fill in tau^2, by the formula at the top of this module.

    Any rotation of directions with equal singular values is principal too, as in a balanced experiment. The
    directions that count are then the projections of the columns' own axes on their span.
    """
    direction_count = values.shape[1]
    for b in range(len(variance)):
        basis_batch = b % len(basis)
        variance[b] = floor[b % len(floor)]
        start = 0
        for stop in range(1, direction_count + 1):
            value = values[b, start]
            if stop < direction_count and abs(values[b, stop] - value) < _TIE_TOLERANCE * value:
                continue
            max_square = 0.0
            for j in range(basis.shape[2]):
                component = 0.0
                squared_norm = 0.0
                for d in range(start, stop):
                    component += basis[basis_batch, d, j] * projections[b, d]
                    squared_norm += basis[basis_batch, d, j] * basis[basis_batch, d, j]
                if squared_norm > _TIE_TOLERANCE:
                    max_square = max(max_square, component * component / squared_norm)
            if value > 0:
                threshold = thresholds[b % len(thresholds), start % thresholds.shape[1]]
                excess = max_square / threshold - noise[b % len(noise)]
                variance[b] = max(variance[b], excess / (value * value))
            start = stop


@typed_kernel
def _fill_ridge_slopes(
    values: Input2D,
    projections: Input2D,
    basis: Input3D,
    scale: Input2D,
    is_unpenalized: InputMask,
    penalty: Input1D,
    variance: Input1D,
    floor: Input1D,
    params: Output2D,
    prior_sd: Output2D,
    inflation: Output2D,
) -> bool:
    """Add V diag(s / (s^2 + penalty)) U'y to the penalized ``params``, and fill in the other outputs.

    Returns whether any ``inflation`` exceeds 1.
    """
    is_inflated = False
    for b in range(len(params)):
        basis_batch = b % len(basis)
        scale_batch = b % len(scale)
        prior_variance = variance[b % len(variance)]
        inflation[b, 0] = math.sqrt(max(floor[b % len(floor)] / prior_variance, 1.0))
        is_inflated |= inflation[b, 0] > 1
        for j in range(len(is_unpenalized)):
            prior_sd[b, j] = math.sqrt(prior_variance) / scale[scale_batch, j]
        for d in range(values.shape[1]):
            component = (
                values[b, d] * projections[b, d] / (values[b, d] * values[b, d] + penalty[b % len(penalty)])
            )
            column = 0
            for j in range(len(is_unpenalized)):
                if not is_unpenalized[j]:
                    params[b, j] += basis[basis_batch, d, column] * component / scale[scale_batch, j]
                    column += 1
    return is_inflated


def _validate_conditioning(design: Array, relative_values: Array, is_small: Array) -> None:
    """Raise `GMEError` if a singular value of ``design`` that ``is_small`` may be rounding error."""
    is_identified = relative_values > DESIGN_TOLERANCE
    max_rank = np.minimum(design.any(axis=1).sum(axis=1), relative_values.shape[1])
    is_rank_deficient = is_identified.sum(axis=1) < max_rank
    tolerance = np.where(is_rank_deficient, _DEFICIENT_AMBIGUITY_TOLERANCE, _AMBIGUITY_TOLERANCE)
    is_ambiguous = is_identified & is_small & (relative_values < tolerance[:, None])
    if is_ambiguous.any():
        raise GMEError(
            "The regressors are so nearly dependent that rounding error would determine the fit: a relative "
            f"singular value is {relative_values[is_ambiguous].min():.1e}. Centre any variable with high "
            "powers, as in I((year - 2000)**4), or drop a column that is a rounded combination of others."
        )
