"""Test whether the samples of a chain share their coefficients, from a summary of each.

Let u_j be the score of the samples up to j at the estimate that all of them give. If the coefficients are
stable, u_j fluctuates about zero with a variance V_j that follows from the samples' Hessians and the
variances of their scores. The statistic is the mean of u_j' V_j^-1 u_j over the break points j: the average
Lagrange multiplier of Andrews and Ploberger (1994). It is a quadratic form in normal scores, so its
distribution needs no table.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from gmeest._jit import Array
from gmeest.entropy.rank import SINGULAR_VALUE_TOLERANCE, compute_whitening
from gmeest.errors import GMEError
from gmeest.inference.covariance import compute_psd_factor
from gmeest.sequential.scores import ScoreSummary

MAX_TESTED_COEFFICIENTS = 300
_MAX_BLOCKS = 20
_MAX_SCORES = 600
# Each V_j gains this fraction of the whole variance, so that weakly identified directions count for little.
_RIDGE = 0.02
# The ratio of fitted values to noise above which the fit is exact.
_EXACT_FIT_RATIO = 3e12


@dataclass(frozen=True)
class StabilityTest:
    """Whether the samples share their coefficients.

    Attributes
    ----------
    statistic : float
        The average Lagrange multiplier. If nothing changes it is near the number of coefficients.
    pvalue : float
    pvalues : Series
        Of the same test for each coefficient, with no allowance for their number.
    """

    statistic: float
    pvalue: float
    pvalues: pd.Series

    def __repr__(self) -> str:
        return f"<Stability test: statistic={self.statistic:.4g}, p={self.pvalue:.3g}; by term in pvalues>"


def run_stability_test(
    summaries: Sequence[ScoreSummary], names: Sequence[str], equalities: Array
) -> StabilityTest:
    """``equalities``, (equality_count, param_count), are the combinations that restrictions fix."""
    last = summaries[-1]
    scores, hessians, covariances = _compute_partial_sums(
        summaries, min(_MAX_BLOCKS, _MAX_SCORES // len(names))
    )
    basis = _compute_restricted_whitening(covariances[-1], equalities)
    if not basis.shape[1]:
        raise GMEError("The samples leave no coefficient free to change.")
    if np.linalg.norm(basis.T @ hessians[-1] @ last.params) > _EXACT_FIT_RATIO * last.nobs**0.5:
        raise GMEError("The model fits the samples exactly, so their differences are only rounding.")
    scores = scores @ basis
    hessians = basis.T @ hessians @ basis
    covariances = basis.T @ covariances @ basis
    inverse = np.linalg.pinv(hessians[-1], SINGULAR_VALUE_TOLERANCE)
    fractions = hessians[:-1] @ inverse
    bridges = scores[:-1] - fractions @ scores[-1]
    # Each bridge is the sum over blocks of its loading times that block's standard normal scores.
    factors = np.array(
        [compute_psd_factor(increment) for increment in np.diff(covariances, axis=0, prepend=0.0)]
    )
    is_before = np.tri(len(scores) - 1, len(scores))[:, :, None, None] * np.eye(basis.shape[1])
    loadings = np.concatenate(list(((is_before - fractions[:, None]) @ factors.mT).swapaxes(0, 1)), axis=2)
    statistic, pvalue = _compute_average_multiplier(bridges, loadings)
    if np.isnan(pvalue):
        raise GMEError(
            "No coefficient is identified by more than one sample, so there is nothing to compare."
        )
    effects = basis @ inverse
    norms = np.linalg.norm(effects, axis=1, keepdims=True)
    effects = effects / np.where(basis.any(axis=1, keepdims=True) & (norms > 0), norms, np.inf)
    pvalues = [
        _compute_average_multiplier(bridges @ row[:, None], row[None] @ loadings)[1] for row in effects
    ]
    return StabilityTest(statistic, pvalue, pd.Series(pvalues, list(names), dtype=float))


def _find_block_ends(summaries: Sequence[ScoreSummary], block_count: int) -> Array:
    """Return the index of the last sample of each block. Blocks have about equal numbers of rows."""
    sample_count = len(summaries)
    if sample_count <= block_count:
        return np.arange(sample_count)
    block_count = max(block_count, 2)
    nobs = np.array([summary.nobs for summary in summaries])
    block_end_indices = np.searchsorted(nobs, nobs[-1] * np.arange(1, block_count) / block_count)
    return np.append(block_end_indices.clip(max=sample_count - 2), sample_count - 1)


def _compute_partial_sums(summaries: Sequence[ScoreSummary], block_count: int) -> tuple[Array, Array, Array]:
    """Return the scores at the last estimates, Hessians and covariances, up to each block's end."""
    last = summaries[-1]
    block_ends = _find_block_ends(summaries, block_count)
    partial_sums: list[list[Array]] = []
    totals: list[Array] = []
    previous: list[Array] = []
    for index, summary in enumerate(summaries):
        model_factor = summary.model_factor * np.sqrt(last.noise_variance)
        factor = model_factor if summary.robust_factor is None else summary.robust_factor
        current = [
            summary.score + summary.hessian @ (summary.params - last.params),
            summary.hessian,
            factor.T @ factor,
        ]
        if summary.memory is None:
            totals = current
        elif (
            not totals
        ):  # its own part cannot be separated from that of earlier samples, which have no summary
            totals = [0 * value for value in current]
        else:
            carried = (summary.memory * previous[0], summary.memory * previous[1], 0.0)
            totals = [total + value - old for total, value, old in zip(totals, current, carried, strict=True)]
        previous = current
        if index in block_ends and last.memory is None:
            # A fit to all rows so far need not add up its samples' scores, but its efficient form does.
            whitening = _compute_restricted_whitening(
                model_factor.T @ model_factor, np.empty((0, len(summary.params)))
            )
            transform = summary.hessian.T @ whitening @ whitening.T
            partial_sums.append(
                [transform @ totals[0], transform @ totals[1], transform @ totals[2] @ transform.T]
            )
        elif index in block_ends:
            partial_sums.append(totals)
    scores, hessians, covariances = map(np.array, zip(*partial_sums, strict=True))
    return scores, hessians, covariances


def _compute_restricted_whitening(covariance: Array, equalities: Array) -> Array:
    """Return columns W with W' covariance W = I, which span the identified and unrestricted directions."""
    standard_deviations = np.sqrt(np.diagonal(covariance).clip(0.0))
    basis = np.diag(1 / np.where(standard_deviations > 0, standard_deviations, np.inf))
    if len(equalities):
        from scipy.linalg import null_space

        unrestricted = null_space(equalities * np.where(standard_deviations > 0, np.diagonal(basis), 1.0))
        basis = basis @ np.where(np.abs(unrestricted) > 1e-12, unrestricted, 0.0)
    return basis @ compute_whitening(basis.T @ covariance @ basis)


def _compute_average_multiplier(bridges: Array, loadings: Array) -> tuple[float, float]:
    """Return the statistic and its p value, for ``bridges`` that are ``loadings`` times standard normals."""
    factor = np.linalg.cholesky(loadings @ loadings.mT + _RIDGE * np.eye(bridges.shape[1]))
    whitened = np.linalg.solve(factor, np.concatenate([bridges[:, :, None], loadings], axis=2))
    whitened = whitened.reshape(-1, whitened.shape[2]) / np.sqrt(len(bridges))
    statistic = float(whitened[:, 0] @ whitened[:, 0])
    weights = np.linalg.eigvalsh(whitened[:, 1:] @ whitened[:, 1:].T)
    return statistic, _compute_upper_tail(statistic, weights.clip(0.0)) if weights[-1] > 1e-6 else np.nan


def _compute_upper_tail(value: float, weights: Array) -> float:
    """Return P(sum of weights times chi-square(1) variables > value), by the saddlepoint approximation."""
    from scipy.optimize import brentq

    value = value / weights.max()
    weights = weights / weights.max()
    if value < 1e-12:
        return 1.0
    saddlepoint = brentq(
        lambda point: (weights / (1 - 2 * point * weights)).sum() - value,
        -len(weights) / value,
        0.5 - 0.25 / max(value, 1),
    )
    if abs(saddlepoint) <= 1e-5:  # the formula is 0 / 0 at the mean
        saddlepoint = 1e-5
    denominators = 1 - 2 * saddlepoint * weights
    deviance = 2 * saddlepoint * (weights / denominators).sum() + np.log(denominators).sum()
    signed_deviance = np.sign(saddlepoint) * np.sqrt(deviance)
    standardized_point = saddlepoint * np.sqrt(2 * ((weights / denominators) ** 2).sum())
    return float(
        special.ndtr(-signed_deviance - np.log(standardized_point / signed_deviance) / signed_deviance)
    )
