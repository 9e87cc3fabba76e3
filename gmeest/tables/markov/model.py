"""`MarkovGCE`: transition probabilities from shares alone."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy.special import rel_entr

from gmeest._jit import Array
from gmeest.data.alignment import to_builtin
from gmeest.entropy.tables.local_flows import estimate_local_flows
from gmeest.entropy.tables.program import ConflictError
from gmeest.entropy.tables.transition_inference import (
    Posterior,
    approximate_posterior,
    compute_information,
    compute_prior_sensitivity,
    estimate_effect_sds,
)
from gmeest.entropy.tables.transition_maps import (
    compute_exposure_weights,
    compute_marginal_effects,
    expand_logit,
)
from gmeest.entropy.tables.transition_scoring import (
    MAX_DENSE_MOVES,
    estimate_panel_persistence,
    fit_transition,
    predict_shares,
)
from gmeest.entropy.tables.transitions import (
    EFFECT_SD,
    TransitionFit,
    TransitionProblem,
    build_persistent_prior,
    compute_limiting_matrix,
    estimate_persistence,
)
from gmeest.errors import GMEError, InfeasibleError, NoRowsError, validate_keywords, validate_names
from gmeest.inference.covariance import Covariance
from gmeest.inference.uncertainty import Uncertainty
from gmeest.tables.information import InformationSteps
from gmeest.tables.labels import format_label, format_list
from gmeest.tables.markov.chain import read_earlier_products, validate_chain
from gmeest.tables.markov.moves import (
    Covariates,
    normalize_prior,
    read_allowed,
    read_covariates,
    read_error_support,
    read_move_table,
    read_restrictions,
)
from gmeest.tables.markov.records import CovariateEffects, FitOptions, FitStatistics, Observed, Transition
from gmeest.tables.markov.results import MarkovResults
from gmeest.tables.markov.shares import (
    Shares,
    add_entry_exit,
    read_districts,
    read_series,
    validate_closed_panel,
    validate_constant_totals,
)

MAX_MOVES = 3000
MAX_LOCAL_CELLS = 2_000_000
MAX_SUPPORTED_SHARES = 20_000
MAX_JACOBIAN_ENTRIES = 20_000_000
# An earlier estimate near zero must not exclude a move permanently.
_MIN_CARRIED_PROBABILITY = 1e-4


class MarkovGCE:
    """Estimate who moved between states, from the shares in each state alone.

    The model is y_t' = x_t' P + e_t', where x_t and y_t are the shares before and after.

    Parameters
    ----------
    shares : DataFrame or array_like
        Shares or counts, with a column for each state and a row for each period or each (region, period).
        P covers the median step between periods. A step of another length, as over a missing period, is a
        power of P.
    exog : DataFrame, Series or array_like, optional
        Covariates, indexed as ``shares`` or by one level of its index. A period's row applies to the moves
        into that period. Each origin's probabilities are a multinomial logit in them.
    prior : DataFrame, array_like, MarkovResults, "persistent" or "uniform", optional
        Transition probabilities or flows, with a row for each origin. A zero forbids a move. The default is
        "persistent" for a time series: some stay, and the rest move to states in proportion to their size.
        Earlier results pass on their prior, their options and the cross products of their rows.
    memory : float
        The weight on the rows of earlier results. 1 gives the fit to all the rows. 0 takes only the earlier
        estimate, as the prior.
    prior_weight : float, optional
        The prior counts as so many observed moves from each origin; by default, one for each destination.
    allowed : DataFrame or array_like of bool, optional
        False for the moves that cannot happen.
    constraints : str or list of str, optional
        Linear equalities and inequalities, such as ``"small to medium >= medium to small"``.
    entry_exit : bool, optional
        True adds the state "outside", which units enter from and exit to; districts get the origin "entry"
        and the destination "exit". False takes totals that change as sample sizes. By default, totals that
        change by over 5% raise an error.
    pool_size : float, optional
        With ``entry_exit``, the number of units in all states and outside. The default is twice the largest
        total.
    closed_panel : bool
        Whether the rows count the same, independently moving units. The variance of the counts' changes then
        informs how many move.
    error_support : float, pair or array_like, optional
        The support of each share's error: a bound, an interval, or the points. This is the textbook
        estimator, whose default is a uniform prior of weight 1. Without it the errors are normal, and their
        variance is estimated.

    Examples
    --------
    >>> counts = {"renting": [900, 740, 628, 550, 495], "owning": [100, 260, 372, 450, 505]}
    >>> MarkovGCE(pd.DataFrame(counts)).fit().transition.round(2)
             renting  owning
    renting     0.81    0.19
    owning      0.11    0.89
    """

    def __init__(
        self,
        shares: Any,
        *,
        exog: Any = None,
        prior: Any = None,
        memory: float = 1.0,
        prior_weight: float | None = None,
        allowed: Any = None,
        constraints: Any = None,
        entry_exit: bool | None = None,
        pool_size: float | None = None,
        closed_panel: bool = False,
        error_support: Any = None,
        **unknown: Any,
    ) -> None:
        validate_keywords(unknown, MarkovGCE.__init__)
        _validate_options(memory, prior_weight, entry_exit, pool_size, closed_panel)
        data_shares = shares if isinstance(shares, Shares) else read_series(shares)
        row_options = {
            "exog": exog is not None,
            "closed_panel": closed_panel,
            "error_support": error_support is not None,
        }
        if error_support is not None and (exog is not None or closed_panel):
            raise GMEError("exog and closed_panel need normal errors. Leave out error_support.")
        self._prefers_local = data_shares.timeline is None and not (
            any(row_options.values()) or prior is not None or prior_weight or constraints
        )

        previous = prior if isinstance(prior, MarkovResults) and memory else None
        if isinstance(prior, MarkovResults) and entry_exit is None:
            entry_exit = prior._options.entry_exit
            pool_size = pool_size or prior._options.pool_size
        if previous is not None:
            validate_chain(previous, row_options)
            data_shares = _continue_timeline(data_shares, previous._options)
            prior_weight = prior_weight or previous.prior_weight
            constraints = previous._options.constraints if constraints is None else constraints
            pool_size = pool_size or previous._options.pool_size
            if entry_exit and pool_size is None and data_shares.timeline is not None:
                raise GMEError(
                    "To carry regions forward under entry_exit, give both fits the same pool_size."
                )

        shares = data_shares
        if entry_exit:
            shares, pool_size = add_entry_exit(data_shares, pool_size)
        elif pool_size is not None:
            raise GMEError(f"pool_size={pool_size!r} needs entry_exit=True.")
        elif entry_exit is None:
            validate_constant_totals(shares)
        if closed_panel:
            validate_closed_panel(shares)
        self._shares = shares
        self._covariates = None if exog is None else read_covariates(exog, shares)
        _validate_size(shares, self._covariates, row_options)

        pairs = shares.to_pairs()
        is_allowed = read_allowed(allowed, shares, data_shares)
        self.prior_weight = float(prior_weight or (is_allowed.shape[1] if error_support is None else 1))
        problem = TransitionProblem(
            pairs,
            {} if previous is None else read_earlier_products(previous, shares, pairs, memory),
            is_allowed * 1.0,
            self.prior_weight,
            support=None if error_support is None else read_error_support(error_support),
            exog=self._covariates and self._covariates.values,
            is_closed_panel=closed_panel,
        )
        prior_name, prior_values = _read_prior(prior, previous, shares, problem)
        restrictions, constraint_texts = read_restrictions(constraints or [], shares, prior_values > 0)
        self._problem = replace(problem, prior=prior_values, restrictions=restrictions)
        self._options = FitOptions(
            is_districts=shares.timeline is None,
            prior_name=prior_name,
            prior_weight=self.prior_weight,
            error_support=problem.support,
            constraints=constraint_texts,
            entry_exit=None if entry_exit is None else bool(entry_exit),
            pool_size=pool_size,
            closed_panel=bool(closed_panel),
            step_length=1.0 if shares.timeline is None else shares.timeline.step_length,
            time_unit="" if shares.timeline is None else shares.timeline.unit,
        )

    @classmethod
    def from_pairs(cls, before: Any, after: Any, **options: Any) -> Self:
        """Estimate transitions from many districts, each observed twice.

        Parameters
        ----------
        before, after : DataFrame or array_like
            Counts or shares, with a row for each district. The states may differ between the two. With
            counts, larger districts have more weight.
        **options
            As for `MarkovGCE`. The default prior is uniform.

        Returns
        -------
        MarkovGCE
        """
        return cls(read_districts(before, after), **options)

    def fit(
        self,
        method: Literal["dual", "cvxpy"] = "dual",
        *,
        local: bool | None = None,
        aggregation_bias: bool = True,
        **unknown: Any,
    ) -> MarkovResults:
        """Estimate the transition probabilities.

        Parameters
        ----------
        method : {"dual", "cvxpy"}
            cvxpy solves the program as it is stated, and is a slow, independent check.
        local : bool, optional
            Let each district or period have its own flows, which meet its shares exactly, and pool those.
            There are then no standard errors. This is the default for districts, unless the model has a
            prior, a prior weight, covariates, constraints, ``closed_panel`` or an error support.
        aggregation_bias : bool
            For districts, whether standard errors allow each district's probabilities to vary with its shares
            before. False gives those of a regression, which are right only if they do not, as under random
            assignment. The textbook estimator of ``error_support`` has no such allowance.

        Returns
        -------
        MarkovResults

        Raises
        ------
        InfeasibleError
            If the constraints conflict, or the error support or, with ``local``, the allowed moves cannot
            give the shares.
        """
        validate_keywords(unknown, MarkovGCE.fit)
        validate_names("method", [method], ("dual", "cvxpy"))
        validate_names("value of local", [local], (None, False, True))
        validate_names("value of aggregation_bias", [aggregation_bias], (False, True))
        local = self._prefers_local if local is None else local
        shares = self._shares
        problem = self._problem
        labels = shares.labels
        if local:
            _validate_local(problem)
        if local or problem.support is not None or problem.prior.size > MAX_DENSE_MOVES:
            is_unit_step = problem.pairs.steps == 1
            if not is_unit_step.any():
                raise NoRowsError("No two consecutive periods are observed, as this model needs.")
            problem = replace(problem, pairs=problem.pairs.select(is_unit_step))
            labels = labels[is_unit_step]
        pairs = problem.pairs
        is_allowed = problem.prior > 0
        covariates = self._covariates

        try:
            if covariates is not None:
                # Rescaling a covariate gives its effects their estimated prior sd.
                factors = estimate_effect_sds(problem, len(covariates.names)) / EFFECT_SD
                covariates = covariates._replace(
                    values=covariates.values * factors, sd=covariates.sd / factors
                )
                problem = replace(problem, exog=covariates.values)
            fit = fit_transition(problem, method)
        except ConflictError as conflict:
            raise self._build_conflict_error(conflict.row_indices, labels) from None
        flows = None
        effects = None
        drift_evidence = None
        if local:
            try:
                transition, flows = estimate_local_flows(pairs, fit.transition, is_allowed)
            except ConflictError as conflict:
                raise _build_local_error(problem, labels, int(conflict.row_indices[0])) from None
            fit = fit._replace(transition=transition)
            uncertainty = Uncertainty(Covariance(np.full((is_allowed.sum(), 1), np.nan)), "none")
        else:
            is_bias_aware = bool(aggregation_bias) and shares.timeline is None and problem.support is None
            posterior = approximate_posterior(problem, fit, is_bias_aware)
            drift_evidence = posterior.drift_evidence
            uncertainty = Uncertainty(
                Covariance(posterior.factor[np.flatnonzero(is_allowed)]),
                "posterior",
                df=max(fit.df_resid, 3) if fit.df_resid else np.inf,
                use_t=fit.df_resid > 0,
                bias_aware=is_bias_aware,
            )
            effects = covariates and _compute_effects(problem, fit, posterior, covariates)

        timeline = shares.timeline
        last_counts = (pairs.sizes @ pairs.after)[None] if timeline is None else timeline.last_counts
        steady_state = None
        if shares.is_square:
            steady_state = (
                last_counts.sum(axis=0) / last_counts.sum() @ compute_limiting_matrix(fit.transition)
            )
        fitted = predict_shares(problem, fit)
        modes = fit.transition.argmax(axis=1)
        if shares.is_square:
            modes = np.where(is_allowed.diagonal(), np.arange(len(modes)), modes)
        return MarkovResults(
            Transition(
                shares.origins,
                shares.destinations,
                fit.transition,
                problem.prior,
                pairs.exposure.sum(axis=0),
                steady_state,
                problem.products,
            ),
            uncertainty,
            Observed(
                labels,
                pairs,
                fitted,
                timeline and timeline.periods,
                timeline and timeline.regions,
                last_counts,
                flows,
            ),
            effects,
            self._options,
            FitStatistics(
                nobs=len(labels),
                dropped_count=shares.dropped_count + len(shares.labels) - len(labels),
                df_resid=fit.df_resid,
                scale=fit.scale,
                rmse=float(np.sqrt(np.mean((pairs.after - fitted) ** 2))),
                drift_evidence=drift_evidence,
                method=method,
            ),
            _list_information(problem, fit, labels, local),
            partial(compute_prior_sensitivity, problem, modes, partial(_estimate_transition, local=local)),
        )

    def _build_conflict_error(self, indices: Array, labels: pd.Index) -> InfeasibleError:
        texts = self._options.constraints
        constraints = [repr(texts[index]) for index in indices[indices < len(texts)]]
        states, rows = np.divmod(indices[indices >= len(texts)] - len(texts), len(labels))
        if self._problem.support is None or not len(rows):
            return InfeasibleError(
                f"No transition probabilities over the allowed moves satisfy {format_list(constraints)}. "
                "Each origin's probabilities sum to one."
            )
        cells = [
            f"{to_builtin(self._shares.destinations[state])!r} in {to_builtin(labels[row])!r}"
            for state, row in zip(states, rows, strict=True)
        ]
        condition = f" under {format_list(constraints)}" if constraints else ""
        return InfeasibleError(
            f"No transition probabilities{condition} give the shares of {format_list(cells)} to within "
            "error_support. Widen it, or leave it out to have the errors' variance estimated."
        )


def _validate_options(
    memory: Any, prior_weight: Any, entry_exit: Any, pool_size: Any, closed_panel: Any
) -> None:
    validate_names("value of entry_exit", [entry_exit], (None, False, True))
    validate_names("value of closed_panel", [closed_panel], (False, True))
    for name, value in (("prior_weight", prior_weight), ("pool_size", pool_size)):
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < np.inf):
            raise GMEError(f"{name} must be a positive number, not {value!r}.")
    if not (isinstance(memory, Real) and 0 <= float(memory) <= 1):
        raise GMEError(f"memory must be a number from 0 to 1, not {memory!r}.")


def _validate_size(shares: Shares, covariates: Covariates | None, row_options: dict[str, bool]) -> None:
    move_count = len(shares.origins) * len(shares.destinations)
    needs_rows = row_options["exog"] or row_options["closed_panel"]
    subject, limit = (
        ("With exog or closed_panel, MarkovGCE", MAX_DENSE_MOVES) if needs_rows else ("MarkovGCE", MAX_MOVES)
    )
    if move_count > limit:
        raise GMEError(
            f"{subject} is limited to {limit:,} moves, and this problem has {len(shares.origins):,} origins "
            f"by {len(shares.destinations):,} destinations. Merge the small states."
        )
    param_count = move_count * (1 if covariates is None else 1 + len(covariates.names))
    if (
        needs_rows
        and (entry_count := max(len(shares.labels) * move_count, 10 * param_count) * param_count)
        > MAX_JACOBIAN_ENTRIES
    ):
        raise GMEError(
            f"{subject} is limited to {MAX_JACOBIAN_ENTRIES:,} derivatives, about rows x moves^2 x (1 + "
            f"covariates), and this problem has {entry_count:,}. Merge states, or drop covariates."
        )
    if row_options["error_support"] and shares.after.size > MAX_SUPPORTED_SHARES:
        raise GMEError(
            f"error_support is limited to {MAX_SUPPORTED_SHARES:,} shares, and this problem has "
            f"{shares.after.size:,}. Leave it out."
        )


def _validate_local(problem: TransitionProblem) -> None:
    if problem.needs_rows or problem.restrictions is not None:
        raise GMEError("local=True takes no exog, constraints or closed_panel. Pass local=False.")
    if (cell_count := len(problem.pairs.sizes) * problem.prior.size) > MAX_LOCAL_CELLS:
        raise GMEError(
            f"Local flows are limited to {MAX_LOCAL_CELLS:,} rows times moves, and this problem has "
            f"{cell_count:,}. Pass local=False."
        )


def _continue_timeline(shares: Shares, previous: FitOptions) -> Shares:
    """Keep the previous fit's step length, if both measure time in the same unit."""
    if shares.timeline is None or not previous.time_unit or shares.timeline.unit != previous.time_unit:
        return shares
    return replace(shares, timeline=shares.timeline._replace(step_length=previous.step_length))


def _read_prior(
    prior: Any, previous: MarkovResults | None, shares: Shares, problem: TransitionProblem
) -> tuple[str, Array]:
    """Return the prior's name and its probabilities. ``problem.prior`` is 1 for each allowed move."""
    mask = problem.prior
    if previous is not None:
        name = previous._options.prior_name
        values = read_move_table(previous.prior, shares, "prior")
        if name != "persistent":
            return name, normalize_prior(values * mask, shares)
        mask = mask * (values > 0)
    elif isinstance(prior, str) or prior is None:
        has_persistence = shares.timeline is not None and problem.support is None
        name = ("persistent" if has_persistence else "uniform") if prior is None else prior
        validate_names("prior", [name], ("persistent", "uniform"))
    else:
        if isinstance(prior, MarkovResults):
            prior = prior.transition.clip(lower=_MIN_CARRIED_PROBABILITY).where(prior.prior > 0, 0.0)
        return "given", normalize_prior(read_move_table(prior, shares, "prior") * mask, shares)

    if name == "uniform":
        return name, normalize_prior(mask, shares)
    if not shares.is_square:
        raise GMEError("prior='persistent' needs the same states before and after.")
    persistence = estimate_persistence(problem.products.get(1.0, problem.pooled))
    values = normalize_prior(build_persistent_prior(problem.pooled, persistence) * mask, shares)
    if problem.is_closed_panel:
        # The variance limits mobility only from above, since common shocks add to it.
        persistence = max(persistence, estimate_panel_persistence(replace(problem, prior=values)))
        values = normalize_prior(build_persistent_prior(problem.pooled, persistence) * mask, shares)
    return name, values


def _estimate_transition(problem: TransitionProblem, local: bool) -> Array:
    transition = fit_transition(problem).transition
    return estimate_local_flows(problem.pairs, transition, problem.prior > 0)[0] if local else transition


def _compute_effects(
    problem: TransitionProblem, fit: TransitionFit, posterior: Posterior, covariates: Covariates
) -> CovariateEffects:
    weights = compute_exposure_weights(problem.pairs.exposure)
    logit = expand_logit(fit.transition, fit.effects, covariates.values, weights)
    marginal_effects, jacobian = compute_marginal_effects(logit, fit.effects, weights)
    is_allowed = problem.prior > 0
    param_factor, further_effects = np.split(posterior.factor, [jacobian.shape[-1]])
    factor = jacobian @ param_factor + further_effects.reshape(*marginal_effects.shape, -1)
    return CovariateEffects(
        covariates.names,
        covariates.means,
        logit.baseline,
        fit.effects / covariates.sd,
        (marginal_effects[:, is_allowed] / covariates.sd[:, None]).ravel(),
        (factor[:, is_allowed] / covariates.sd[:, None, None]).reshape(-1, factor.shape[-1]),
        posterior.effect_evidence,
    )


def _list_information(
    problem: TransitionProblem, fit: TransitionFit, labels: pd.Index, local: bool
) -> InformationSteps:
    """Return the information in each row, or in all together where refits would be slow."""
    if problem.needs_rows or local:
        gain = rel_entr(fit.transition, problem.prior).sum(axis=1).mean()
        return InformationSteps(pd.Series({"all rows": gain}, name="information").copy)
    names = [*(["earlier rows"] if problem.earlier else []), *map(format_label, labels)]
    return InformationSteps.from_refits(names, partial(compute_information, problem, fit.scale))


def _build_local_error(problem: TransitionProblem, labels: pd.Index, total_index: int) -> InfeasibleError:
    origin_count, destination_count = problem.prior.shape
    origin_total_count = problem.pairs.before.size
    if total_index < origin_total_count:
        row = total_index // origin_count
    else:
        row = (total_index - origin_total_count) // destination_count
    return InfeasibleError(
        f"In row {to_builtin(labels[row])!r} the allowed moves cannot turn the shares before into those "
        "after, as local flows must. Allow more moves, or pass local=False."
    )
