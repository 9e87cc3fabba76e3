"""From an estimate and a request to its covariance, and the distribution that its tests use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.inverse import HessianInverse
from gmeest.errors import SampleTooSmallError
from gmeest.estimation.estimate import Estimate
from gmeest.estimation.problem import Problem
from gmeest.estimation.sample import Sample
from gmeest.inference.bias import ErrorDecomposition
from gmeest.inference.clusters import count_nested_dummies, count_nested_params, renumber_clusters
from gmeest.inference.covariance import Covariance
from gmeest.inference.options import CovarianceOptions, get_matching_sandwich
from gmeest.inference.resampling import Draws
from gmeest.inference.sandwich import estimate_score_factor


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """A covariance, with how it was estimated.

    Attributes
    ----------
    covariance : Covariance
    cov_type, use_t, bias_aware
        As in ``fit``.
    detail : str
        For the summary, such as "pairs, 999 draws".
    df : float
        The degrees of freedom of t and F tests.
    cluster_count : int
    draws : Draws or None
        The coefficients and then, from a bootstrap, the normalized noise entropy.
    sampling_errors : ndarray or None
        The standard deviations over the draws.
    moments : tuple of ndarray
        For each of `Estimator.compute_moment_scores`, the sums above a factor of their covariance.
    previous_draws : tuple of Draws
        Those of the earlier steps of a discounted chain. They are not saved.
    """

    covariance: Covariance
    cov_type: str = "asymptotic"
    detail: str = ""
    df: float = np.inf
    use_t: bool = False
    bias_aware: bool = False
    cluster_count: int = 0
    draws: Draws | None = None
    sampling_errors: Array | None = None
    moments: tuple[Array, ...] = ()
    previous_draws: tuple[Draws, ...] = ()


def complete_options(
    options: CovarianceOptions, problem: Problem, samples: Sequence[Sample]
) -> CovarianceOptions:
    """Return ``options`` without empty clusters, and with default lags and block length.

    ``samples`` are the fitted rows that ``options.groups`` label.
    """
    if options.groups is not None:
        options = _drop_empty_clusters(options, samples, problem.param_count)
    if options.cov_type in ("HAC", "hac-panel") and options.maxlags is None:
        period_count = problem.sample.nobs[0] / max(options.cluster_count, 1)
        options = replace(options, maxlags=int(4 * (period_count / 100) ** (2 / 9)))  # Newey and West's rule
    if options.scheme == "block" and options.block_length is None:
        options = replace(options, block_length=int(np.ceil(1.5 * sum(map(len, samples)) ** (1 / 3))))
    return options


def _drop_empty_clusters(
    options: CovarianceOptions, samples: Sequence[Sample], param_count: int
) -> CovarianceOptions:
    """Renumber the clusters without those that have no weight, or whose rows are all fitted exactly."""
    frequencies = np.concatenate([sample.frequencies[0] for sample in samples])
    groupings = [renumber_clusters(groups, frequencies) for groups in options.groupings]
    nobs = frequencies.sum()
    if len(samples) == 1:
        for groups in groupings:
            has_residuals = np.bincount(groups, frequencies) > count_nested_dummies(
                samples[0], param_count, groups
            )
            frequencies = frequencies * has_residuals[groups]
    groupings = [renumber_clusters(groups, frequencies) for groups in groupings]
    options = replace(options, exact_row_count=nobs - frequencies.sum(), groups=groupings[0])
    if options.other_groups is not None:
        options = replace(options, other_groups=groupings[1])
    if options.cluster_count < 2 and (options.cov_type != "hac-panel" or options.has_cluster_correction):
        raise SampleTooSmallError(
            "groups has fewer than two clusters, without those whose rows are all fitted exactly by fixed "
            "effects. Clustered standard errors need at least two."
        )
    return options


def compute_uncertainty(
    errors: ErrorDecomposition,
    options: CovarianceOptions,
    draws: Draws | None = None,
    empirical: ErrorDecomposition | None = None,
) -> tuple[Uncertainty, ErrorDecomposition]:
    """Return the requested covariance, and the decomposition behind it.

    ``errors`` is the model-based decomposition, and ``draws`` are given if the request is for resampling.
    ``empirical`` replaces a sandwich's decomposition from the sample's own rows.

    G clusters give Student's t on G - 1 degrees of freedom. Other sandwiches use the normal distribution, as
    in statsmodels.
    """
    estimate = errors.estimate
    capabilities = estimate.problem.estimator.capabilities
    used_errors = errors
    sampling_errors = None
    if options.cov_type == "asymptotic":
        covariance = _compute_analytic_covariance(
            errors if options.use_correction else _remove_correction(errors), options
        )
    elif draws is not None:
        covariance, sampling_errors = _compute_resampled_covariance(errors, draws, options)
    elif estimate.sandwich.df_resid[0] > 0:
        used_errors = empirical or decompose_empirically(estimate, options)
        covariance = _compute_analytic_covariance(used_errors, options)
    else:
        raise SampleTooSmallError(
            f"cov_type={options.cov_type!r} needs more rows than coefficients. Use 'asymptotic' or "
            "'bootstrap'."
        )
    if capabilities.has_variance_floor and options.bias_aware and options.cov_type != "asymptotic":
        covariance = errors.apply_variance_floor(covariance)

    cluster_count = options.cluster_count
    df = float(cluster_count - 1 if cluster_count else estimate.sandwich.df_resid[0])
    uncertainty = Uncertainty(
        covariance=covariance,
        cov_type=options.cov_type,
        detail=_describe_options(options, draws),
        df=df,
        use_t=_choose_t_distribution(options, capabilities.uses_t, cluster_count, df),
        bias_aware=bool(options.bias_aware),
        cluster_count=cluster_count,
        draws=draws,
        sampling_errors=sampling_errors,
        moments=_compute_moment_covariances(estimate, options),
    )
    return uncertainty, used_errors


def compute_step_uncertainty(
    last: Uncertainty, errors: ErrorDecomposition, draws: Draws, use_t: bool | None
) -> Uncertainty:
    """Return the uncertainty of an earlier step of a chain, from its part of the ``last`` step's draws."""
    options = CovarianceOptions(last.cov_type, last.bias_aware)
    estimate = errors.estimate
    covariance, sampling_errors = _compute_resampled_covariance(
        errors, draws, options, has_matching_sandwich=False
    )
    cluster_count = (
        len(draws.units) if last.cluster_count and last.cov_type == "jackknife" else last.cluster_count
    )
    df = float(cluster_count - 1 if cluster_count else estimate.sandwich.df_resid[0])
    if use_t is None:
        use_t = _choose_t_distribution(
            options, estimate.problem.estimator.capabilities.uses_t, cluster_count, df
        )
    return replace(
        last,
        covariance=covariance,
        detail=last.detail if last.cov_type == "bootstrap" else _describe_options(options, draws),
        df=df,
        use_t=use_t and df > 0,
        cluster_count=cluster_count,
        draws=draws,
        sampling_errors=sampling_errors,
        previous_draws=(),
    )


def _choose_t_distribution(options: CovarianceOptions, uses_t: bool, cluster_count: int, df: float) -> bool:
    if options.use_t is not None:
        if options.use_t and df <= 0:
            raise SampleTooSmallError("use_t=True needs residual degrees of freedom, and this fit has none.")
        return bool(options.use_t)
    if cluster_count and options.cov_type != "hac-panel":
        return df > 0
    return uses_t and df > 0 and (options.cov_type == "asymptotic" or options.is_resampled)


def _compute_analytic_covariance(errors: ErrorDecomposition, options: CovarianceOptions) -> Covariance:
    return (
        errors.compute_bias_aware_covariance() if options.bias_aware else errors.compute_textbook_covariance()
    )


def _remove_correction(errors: ErrorDecomposition) -> ErrorDecomposition:
    """Return the decomposition with the noise variance divided by N, and not by N - K."""
    estimate = errors.estimate
    sandwich = estimate.sandwich
    if estimate.regularization.errors is None or sandwich.df_resid[0] <= 0:
        return errors
    factor = 1 / estimate.problem.estimator.compute_correction(estimate, is_robust=False)
    sandwich = replace(
        sandwich,
        dispersion=factor[0] * sandwich.dispersion,
        score_factor=None if sandwich.score_factor is None else np.sqrt(factor) * sandwich.score_factor,
        df_resid=np.zeros(1),
        noise_variance=factor * sandwich.noise_variance,
    )
    return ErrorDecomposition.from_estimate(replace(estimate, sandwich=sandwich))


def decompose_empirically(estimate: Estimate, options: CovarianceOptions) -> ErrorDecomposition:
    """Return the decomposition under the sandwich in ``options``."""
    scores = estimate.problem.estimator.compute_scores(estimate.optimum)
    errors = ErrorDecomposition.from_scores(estimate, scores)
    frequencies = estimate.problem.sample.frequencies[0]
    correction = compute_sandwich_correction(estimate, options)
    return errors.with_empirical_scores(
        estimate_score_factor(
            scores, frequencies, errors.sandwich, correction, options, estimate.problem.sample
        )
    )


def compute_sandwich_correction(estimate: Estimate, options: CovarianceOptions) -> Array:
    """Return a sandwich's factor N / (N - K), or under clusters (N - 1) / (N - K).

    As in reghdfe and fixest, the latter counts neither singletons nor effects nested in the clusters.
    """
    problem = estimate.problem
    correction = problem.estimator.compute_correction(estimate, is_robust=True)
    if not options.has_cluster_correction:
        return correction
    nobs = estimate.sandwich.nobs
    exact_count = options.exact_row_count
    df = (
        nobs / correction
        + count_nested_params(problem.sample, problem.param_count, options.groupings)
        - exact_count
    )
    sample_nobs = problem.sample.nobs[0] - exact_count
    return (nobs - exact_count) / df * (sample_nobs - 1) / sample_nobs


def _compute_resampled_covariance(
    errors: ErrorDecomposition, draws: Draws, options: CovarianceOptions, has_matching_sandwich: bool = True
) -> tuple[Covariance, Array]:
    """Return the draws' covariance, plus what the matching formula adds for shrinkage, and their sd."""
    estimate = errors.estimate
    problem = estimate.problem
    sampling_factor = draws.compute_covariance_factor(problem.param_count)
    sampling_errors = np.linalg.norm(sampling_factor, axis=1)
    if not options.bias_aware:  # the draws do not vary in the null space
        return Covariance.from_inverse(sampling_factor, estimate.sandwich.hessian_inverse), sampling_errors
    has_matching_sandwich = has_matching_sandwich and problem.extra is None
    sandwich_options = _build_sandwich_options(problem, options) if has_matching_sandwich else None
    if sandwich_options is not None and estimate.sandwich.df_resid[0] > 0:
        errors = decompose_empirically(estimate, sandwich_options)
    # No formula gives the sampling covariance under inequalities or discounting.
    restrictions = estimate.regularization.restrictions
    has_inequalities = bool(problem.spec.convex) or (
        restrictions is not None and not restrictions.is_equality.all()
    )
    has_formula = has_matching_sandwich and not has_inequalities
    excess = errors.compute_excess_covariance(
        errors.compute_sampling_factor() if has_formula else sampling_factor
    )
    return replace(excess, factor=np.hstack([sampling_factor, excess.factor])), sampling_errors


def _build_sandwich_options(problem: Problem, options: CovarianceOptions) -> CovarianceOptions | None:
    """Return the sandwich that ``options`` is or matches; None for the model's covariance."""
    if not options.is_resampled:
        return None if options.cov_type == "asymptotic" else options
    offered = problem.estimator.capabilities.cov_types
    cov_type = get_matching_sandwich(options.cov_type, options.scheme, options.groups is not None)
    if cov_type == "asymptotic":
        return None
    return CovarianceOptions(
        cov_type if cov_type in offered else "HC1",
        groups=options.groups,
        exact_row_count=options.exact_row_count,
        maxlags=(options.block_length or 1) - 1,
    )


def _compute_moment_covariances(estimate: Estimate, options: CovarianceOptions) -> tuple[Array, ...]:
    """Return `Uncertainty.moments`, which need a robust covariance and all the rows."""
    problem = estimate.problem
    sandwich_options = _build_sandwich_options(problem, options)
    if sandwich_options is None or problem.extra is not None:
        return ()
    is_one_way = sandwich_options.cov_type == "cluster" and sandwich_options.other_groups is None
    frequencies = problem.sample.frequencies[0]
    moments = []
    correction = None
    for scores in problem.estimator.compute_moment_scores(
        estimate.optimum, sandwich_options.groups if is_one_way else None
    ):
        moment_count = scores.exog.shape[1]
        identity = np.eye(moment_count)[None]
        inverse = HessianInverse(identity, np.array([moment_count]), {})
        sandwich = replace(estimate.sandwich, hessian_factor=identity, hessian_inverse=inverse)
        if correction is None:
            correction = compute_sandwich_correction(estimate, sandwich_options)
        factor = estimate_score_factor(scores, frequencies, sandwich, correction, sandwich_options)
        moments.append(np.vstack([(frequencies * scores.multipliers) @ scores.exog, factor[0]]))
    return tuple(moments)


def _describe_options(options: CovarianceOptions, draws: Draws | None) -> str:
    details = [options.scheme] if options.cov_type == "bootstrap" else []
    if options.groups is not None:
        counts = " and ".join(f"{groups.max() + 1:,}" for groups in options.groupings)
        details.append(f"{counts} {'units' if options.cov_type == 'hac-panel' else 'clusters'}")
    if options.maxlags is not None:
        details.append(f"maxlags={options.maxlags}")
    if options.block_length is not None:
        details.append(f"blocks of {options.block_length}")
    if draws is not None:
        details.append(f"{len(draws.values):,} draws")
        if draws.failed_count:
            details.append(f"{draws.failed_count:,} more that failed")
    return ", ".join(details)
