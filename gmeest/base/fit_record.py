"""The records of a fit that hold no rows."""

from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np

from gmeest._jit import Array
from gmeest.base.solving import SolvedSample
from gmeest.entropy.support import Support
from gmeest.inference.bounds import find_params_at_bound
from gmeest.sequential.options import FitOptions
from gmeest.sequential.state import ChainLink
from gmeest.sequential.summary import ChainSummary

DiagnosticsT = TypeVar("DiagnosticsT")
StatisticsT = TypeVar("StatisticsT")


@dataclass(frozen=True, eq=False, kw_only=True)
class FitRecord:
    """The estimates, their distributions, and the counts of the fit.

    Attributes
    ----------
    params, posterior_natural_params : ndarray, (param_count,)
    support : Support
        A batch of one, with the priors. In a chain those are the last posteriors.
    was_widened : bool
        Whether this sample of a chain made a support over twice as wide.
    is_at_bound, is_unpenalized : ndarray, (param_count,)
        The latter may be None.
    restriction_labels, is_binding
        For each linear restriction.
    method : str
        The solver that was used.
    nobs, dropped_count
        Of this sample. Rows count by their frequencies.
    total_nobs, total_dropped_count, df_resid, sample_count
        Of the chain so far.
    memory : float
        The weight that the earlier samples had.
    options : FitOptions
    """

    params: Array
    posterior_natural_params: Array
    support: Support
    was_widened: bool
    is_at_bound: Array
    is_unpenalized: Array | None
    restriction_labels: tuple[str, ...]
    is_binding: Array
    method: str
    iterations: int
    nobs: float
    dropped_count: int
    total_nobs: float
    total_dropped_count: int
    df_resid: float
    sample_count: int
    memory: float
    options: FitOptions

    @classmethod
    def from_solved(
        cls, solved: SolvedSample, link: ChainLink | None, method: str, options: FitOptions
    ) -> Self:
        """Return the record of a sample that follows ``link``."""
        estimate = solved.estimate
        regularization = estimate.regularization
        data = solved.stored.data
        dropped_count = 0 if data.dataset is None else data.dataset.n_dropped
        support = regularization.support
        was_widened: Array | bool = False
        if link is not None:
            support, was_widened = link.state.summary.transfer_posterior(
                support, link.transition.previous_indices
            )
        return cls(
            params=estimate.params[0],
            posterior_natural_params=estimate.solution.natural_params[0],
            support=support,
            was_widened=bool(np.count_nonzero(was_widened)),
            is_at_bound=find_params_at_bound(solved.errors),
            is_unpenalized=regularization.is_unpenalized,
            restriction_labels=()
            if regularization.restrictions is None
            else regularization.restrictions.labels,
            is_binding=estimate.optimum.is_binding,
            method=method,
            iterations=estimate.solution.iterations,
            nobs=float(data.sample.nobs[0]),
            dropped_count=dropped_count,
            total_nobs=float(estimate.sandwich.nobs[0]),
            total_dropped_count=dropped_count + (0 if link is None else link.state.dropped_count),
            df_resid=float(estimate.sandwich.df_resid[0]),
            sample_count=1 if link is None else link.state.sample_count + 1,
            memory=0.0 if link is None else link.transition.memory,
            options=options,
        )


@dataclass(frozen=True)
class PredictionError:
    """How well the previous estimates of a chain predicted this sample. The default stands for none."""

    ssr: float = np.nan  # the weighted sum of squared errors
    tss: float = np.nan  # that about the sample's own mean
    total_weight: float = np.nan


@dataclass(eq=False)
class DerivedValues(Generic[DiagnosticsT, StatisticsT]):
    """Values that are computed from the rows on first use, and outlive them. None means not yet computed.

    Attributes
    ----------
    diagnostics
        The family's record of whatever else it reports.
    sample_statistics, chain_statistics
        The family's measures of fit, over this sample and over all the samples of a chain.
    """

    diagnostics: DiagnosticsT | None = None
    sample_statistics: StatisticsT | None = None
    chain_statistics: StatisticsT | None = None
    prediction_error: PredictionError | None = None
    noise_entropy: float | None = None
    shrinkage: Array | None = None
    chain_summary: ChainSummary | None = None
