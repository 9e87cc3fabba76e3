"""The records that hold fitted beliefs and the options of the fit."""

from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError, validate_count, validate_names
from gmeest.harmony.gains.choice import GainsSpec
from gmeest.harmony.learning.em import Moments
from gmeest.harmony.learning.targets import MomentFit
from gmeest.harmony.sampling.density import Density
from gmeest.harmony.variables.columns import Variables

MAX_DRAWS = 10_000_000


@dataclass(frozen=True)
class LearnerOptions:
    """The options of `HarmonyAgent.fit`, which `Beliefs.update` uses again."""

    method: str = "newton"
    exact: bool = False
    draws: int | None = None
    maxiter: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        validate_names("method", [self.method], ["newton", "trace"])
        for name, minimum in (("draws", 1000), ("maxiter", 1)):
            if getattr(self, name) is not None:
                validate_count(name, getattr(self, name), minimum)
        if (self.draws or 0) > MAX_DRAWS:
            raise GMEError(
                f"draws={self.draws:,} is over the limit of {MAX_DRAWS:,}, at which the moments "
                "already match to 0.0003 standard deviations."
            )


@dataclass(frozen=True)
class TrainingRows:
    """Training rows with NaN for missing values, and their frequency weights."""

    values: Array
    counts: Array

    def drop_uninformative(self) -> "TrainingRows":
        is_kept = (self.counts > 0) & ~np.isnan(self.values).all(axis=1)
        return self if is_kept.all() else TrainingRows(self.values[is_kept], self.counts[is_kept])

    def compute_mean_and_std(self) -> Array:
        """Return each variable's mean and standard deviation over its observed values, as two rows."""
        is_observed = ~np.isnan(self.values)
        values = np.nan_to_num(self.values)
        observed_nobs = np.maximum(self.counts @ is_observed, 1e-300)
        mean = self.counts @ values / observed_nobs
        return np.array([mean, np.sqrt(self.counts @ (is_observed * (values - mean) ** 2) / observed_nobs)])


@dataclass(frozen=True)
class BeliefState:
    """A density with its variables and, unless its weights were passed, the record of its fit.

    ``mean_and_std`` holds the data's statistics, and ``recent`` the last rows of a time series.
    """

    variables: Variables
    gains_spec: GainsSpec
    density: Density
    options: LearnerOptions = LearnerOptions(exact=True)
    fit: MomentFit | None = None
    mean_and_std: Array | None = None
    nobs: float | None = None
    rows: TrainingRows | None = None
    recent: Array | None = None

    @property
    def moments(self) -> Moments | None:
        """The moments of the coordinates for a default fit, and otherwise None."""
        return self.density.extrapolation.unit_moments if self.density.extrapolation else None
