"""The one algorithm that selects supports: place them around a pilot, refit the pilot, and place again.

The first pilot ignores given supports and restrictions. Its refit obeys them, with the adjustable supports
acting as normal priors. If the program is still infeasible, `widen_supports` stretches the adjustable ones.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gmeest._jit import Array, to_batch
from gmeest.entropy.program import Program, QuadraticLoss, Restrictions
from gmeest.supports.pilot import Pilot
from gmeest.supports.placement import (
    InheritedPrior,
    fit_restricted_pilot,
    place_supports,
    widen_until_feasible,
)
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.specification import SupportSpec


@dataclass(frozen=True, eq=False, kw_only=True)
class PilotFit:
    """What an estimator tells `select_supports`.

    Attributes
    ----------
    spec, inherited_prior
        Those of the problem.
    ridge : Pilot or None
        The ridge estimate and its prior standard deviations; None if no support is to be placed.
    intercept_margin : ndarray, (batch_size,) or (batch_size, param_count)
        The least distance, in units of the outcome, that an intercept must be free to move.
    refit : callable or None
        Maps a first regularization to the pilot under it. None if that would be this pilot.
    weight_factors : ndarray or float
        Multiplies the penalty weights.
    max_widening_weight : ndarray or float
        A support that is widened to hold its estimate gains up to this weight, and so shrinks as before.
    is_informative : ndarray or bool
        True for automatic supports that state knowledge nevertheless.
    implied_restrictions : Restrictions or None
        Those that the data imply, besides the user's.
    widens_supports, widens_errors : bool
        Whether infeasibility is cured by stretching the adjustable supports, and the error support too.
    errors, mean_weight, nuisance
        As in `Regularization`.
    start
        Work that the estimator's solver reuses, such as the loss at the pilot estimate.
    """

    spec: SupportSpec
    inherited_prior: InheritedPrior | None
    ridge: Pilot | None = None
    intercept_margin: Array = field(default_factory=partial(to_batch, 1.0))
    refit: Callable[[Regularization], "PilotFit"] | None = None
    weight_factors: Array | float = 1.0
    max_widening_weight: Array | float = 1.0
    is_informative: Array | bool = False
    implied_restrictions: Restrictions | None = None
    widens_supports: bool = False
    widens_errors: bool = False
    errors: ErrorTerm | None = None
    mean_weight: Array = field(default_factory=partial(to_batch, 1.0))
    nuisance: Any = None
    start: Any = None


def select_supports(spec: SupportSpec, pilot: PilotFit) -> tuple[Regularization, PilotFit]:
    """Return the regularization for ``spec``, and the pilot that it was placed around.

    ``pilot`` must have been fitted under ``open_reused_supports(spec)``.
    """
    regularization = place_regularization(pilot)
    if pilot.refit is not None:
        pilot = pilot.refit(regularization)
        regularization = place_regularization(pilot)
    if pilot.spec is not spec:
        regularization = _restore_reused_supports(regularization, spec, pilot.inherited_prior)
    return regularization, pilot


def place_regularization(pilot: PilotFit) -> Regularization:
    """Return the regularization with the automatic supports placed around any pilot estimate."""
    spec = pilot.spec
    support = spec.support if pilot.inherited_prior is None else pilot.inherited_prior.support
    weights = np.zeros((1, len(spec.point_counts))) + pilot.weight_factors
    is_unpenalized = None
    null_space_inflation: Array | float = 1.0
    if pilot.ridge is not None:
        is_unpenalized = spec.is_automatic & pilot.ridge.columns.is_unpenalized
        if isinstance(pilot.ridge.null_space_inflation, np.ndarray):
            null_space_inflation = np.where(spec.is_automatic, pilot.ridge.null_space_inflation, 1.0)
        support = place_supports(spec, pilot.ridge, pilot.intercept_margin, pilot.inherited_prior)
        if isinstance(pilot.max_widening_weight, np.ndarray) or pilot.max_widening_weight > 1:
            widening = np.clip(support.variance / pilot.ridge.prior_sd**2, 1.0, pilot.max_widening_weight)
            weights = weights * np.where(spec.is_automatic & ~is_unpenalized, widening, 1.0)
    implied = pilot.implied_restrictions
    return Regularization(
        support=support,
        penalty_weights=weights,
        is_informative=~spec.is_automatic | pilot.is_informative,
        is_unpenalized=is_unpenalized,
        null_space_inflation=null_space_inflation,
        restrictions=spec.restrictions if implied is None else implied.append_to(spec.restrictions),
        errors=pilot.errors,
        mean_weight=pilot.mean_weight,
        nuisance=pilot.nuisance,
    )


def get_adjustable_mask(spec: SupportSpec, inherited_prior: InheritedPrior | None) -> Array:
    """Return True for each support that may be placed or stretched."""
    if inherited_prior is not None and inherited_prior.is_fixed:
        return spec.is_automatic & ~inherited_prior.is_inherited
    return spec.is_automatic


def is_unconstrained(spec: SupportSpec, inherited_prior: InheritedPrior | None) -> bool:
    """Return whether a ridge estimate about zero already obeys all supports, priors and restrictions."""
    return (
        inherited_prior is None
        and spec.restrictions is None
        and not spec.convex
        and np.count_nonzero(spec.is_automatic) == len(spec.is_automatic)
    )


def refit_ridge(pilot: PilotFit, regularization: Regularization, loss: QuadraticLoss) -> Pilot:
    """Return the pilot's ridge estimate for a quadratic ``loss`` under ``regularization``."""
    assert pilot.ridge is not None
    priors = regularization.build_program(None)
    is_adjustable = get_adjustable_mask(pilot.spec, pilot.inherited_prior)
    params = fit_restricted_pilot(loss, priors, is_adjustable, pilot.ridge.params, pilot.spec.convex)
    return replace(pilot.ridge, params=params)


def widen_supports(
    regularization: Regularization, pilot: PilotFit, program: Program, converged: Array
) -> Regularization:
    """Return ``regularization`` stretched until ``program`` is feasible, or itself if that cannot help."""
    is_adjustable = get_adjustable_mask(pilot.spec, pilot.inherited_prior)
    wider = widen_until_feasible(program, ~converged, is_adjustable, pilot.widens_errors)
    if wider is program:
        return regularization
    errors = regularization.errors and replace(regularization.errors, support=wider.errors)
    return replace(regularization, support=wider.coefficients, errors=errors)


def open_reused_supports(spec: SupportSpec) -> SupportSpec:
    """Return ``spec`` with the supports that were copied from another fit marked as automatic.

    They then get the penalty weights and normal priors of the rule that chose them.
    """
    is_reused = spec.is_reused
    if is_reused is None or not is_reused.any():
        return spec
    support = spec.support
    lower, upper = support.bounds
    unit_support = support.shift_and_scale(
        np.where(is_reused, (lower + upper) / (lower - upper), 0.0),
        np.where(is_reused, 2 / (upper - lower), 1.0),
    )
    prior_mean = None
    if support.natural_params is not None:
        stated_mean = np.nan if spec.prior_mean is None else spec.prior_mean
        prior_mean = np.where(
            is_reused & (support.natural_params[0] != 0), support.prior_mean[0], stated_mean
        )
    return replace(
        spec,
        support=unit_support,
        is_automatic=spec.is_automatic | is_reused,
        prior_mean=prior_mean,
        is_reused=None,
    )


def _restore_reused_supports(
    regularization: Regularization, spec: SupportSpec, inherited_prior: InheritedPrior | None
) -> Regularization:
    """Put the reused points back, under weights that keep the curvature of the selected penalty."""
    assert spec.is_reused is not None
    selected = regularization.support
    reused = spec.support if inherited_prior is None else inherited_prior.support
    support = replace(selected, points=np.where(spec.is_reused[:, None], reused.points, selected.points))
    if selected.natural_params is not None and reused.natural_params is not None:
        support = replace(
            support, natural_params=np.where(spec.is_reused, reused.natural_params, selected.natural_params)
        )
    variance_ratio = np.where(spec.is_reused, support.variance / selected.variance, 1.0)
    return replace(
        regularization,
        support=support,
        penalty_weights=regularization.penalty_weights * variance_ratio,
        is_informative=~spec.is_automatic,
        is_unpenalized=None
        if regularization.is_unpenalized is None
        else regularization.is_unpenalized & spec.is_automatic,
    )
