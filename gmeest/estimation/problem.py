"""What an estimator solves: the loss of a sample, an optional extra term, and the support specification."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.entropy.program import QuadraticLoss
from gmeest.estimation.sample import Sample
from gmeest.estimation.summaries import LossSummary, Statistics, Summary
from gmeest.supports.placement import InheritedPrior
from gmeest.supports.specification import SupportSpec

if TYPE_CHECKING:
    from gmeest.estimation.estimator import Estimator

SampleT = TypeVar("SampleT", bound=Sample, covariant=True)
StatisticsT = TypeVar("StatisticsT", bound=Statistics, covariant=True)
SummaryT = TypeVar("SummaryT", bound=Summary, covariant=True)


@dataclass(frozen=True, eq=False)
class TermCovariance:
    """A joint factor for the extra term's gradient and for the errors of the inherited priors' means.

    Attributes
    ----------
    score_factor : ndarray, (batch_size, rank, param_count)
        For the gradient, without the term's weight.
    prior_error_factor : ndarray or None
        Of the same shape. None if it was not kept, and the errors then have the priors' variances.
    has_prior_error : ndarray, (param_count,)
        The coefficients that ``prior_error_factor`` covers.
    score_scale, noise_variance : ndarray
        Those of the `SandwichParts` in whose units ``score_factor`` is.
    """

    score_factor: Array
    prior_error_factor: Array | None
    has_prior_error: Array
    score_scale: Array
    noise_variance: Array


@dataclass(frozen=True, eq=False)
class ExtraTerm(Generic[StatisticsT, SummaryT]):
    """One more term of the loss: ``weight`` times a summary of rows that are not in the sample."""

    summary: SummaryT
    statistics: StatisticsT
    weight: float = 1.0
    covariance: TermCovariance | None = None  # if the model is true
    robust_covariance: TermCovariance | None = None  # from the rows' scores, if they were computed


@dataclass(frozen=True, eq=False)
class Problem(Generic[SampleT, StatisticsT, SummaryT]):
    """A batch of estimation problems.

    Attributes
    ----------
    estimator : Estimator
    raw_sample : Sample
        The rows as they were read. Estimators work on `sample`.
    spec : SupportSpec
    extra : ExtraTerm or None
    inherited_prior : InheritedPrior or None
        Supports and priors that replace those of ``spec``.
    """

    estimator: "Estimator"
    raw_sample: SampleT
    spec: SupportSpec
    extra: ExtraTerm[StatisticsT, SummaryT] | None = None
    inherited_prior: InheritedPrior | None = None

    @property
    def param_count(self) -> int:
        """The number of coefficients."""
        return len(self.spec.point_counts)

    @property
    def is_pooled(self) -> bool:
        """Whether the objective is that of one fit to all the rows behind `statistics`.

        Otherwise the extra term is discounted, and the priors already hold a part of its information.
        """
        return self.inherited_prior is None

    @cached_property
    def sample(self) -> SampleT:
        """The rows that enter the loss, such as those net of fixed effects."""
        return self.estimator.transform_sample(self.raw_sample)

    @cached_property
    def sample_statistics(self) -> StatisticsT:
        """The statistics of `sample`."""
        return self.estimator.compute_statistics(self)

    @cached_property
    def statistics(self) -> StatisticsT:
        """The statistics of `sample` and of the extra term's rows."""
        if self.extra is None:
            return self.sample_statistics
        return self.sample_statistics.merge(self.extra.statistics, self.extra.weight)

    @property
    def extra_summary(self) -> SummaryT | None:
        """The extra term's loss summary, without its weight."""
        return None if self.extra is None else self.extra.summary

    def get_extra_loss(self, scale: Array | float = 1.0) -> QuadraticLoss | None:
        """Return ``scale`` times the weighted extra term, or None if it is absent or has no weight."""
        if self.extra is None or self.extra.weight == 0:
            return None
        assert isinstance(self.extra.summary, LossSummary)
        return self.extra.summary.loss.scale_by(self.extra.weight * scale)
