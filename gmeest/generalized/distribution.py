"""A statsmodels family and link, held by name so that a saved fit does not depend on their pickles."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from statsmodels.genmod import families

from gmeest._jit import Array
from gmeest._lazy import cached_property
from gmeest.errors import GMEError
from gmeest.generalized import deviances

_FAMILY_NAMES = ("Binomial", "Gamma", "Gaussian", "InverseGaussian", "NegativeBinomial", "Poisson", "Tweedie")
_LINK_NAMES = (
    "Cauchy",
    "CLogLog",
    "Identity",
    "InversePower",
    "InverseSquared",
    "Log",
    "LogC",
    "Logit",
    "LogLog",
    "NegativeBinomial",
    "Power",
    "Probit",
    "Sqrt",
)
# The constructor argument of each class that has one.
_PARAMETER_NAMES = {"NegativeBinomial": "alpha", "Tweedie": "var_power", "Power": "power"}
_CANONICAL_LINKS = {
    "Binomial": "Logit",
    "Gamma": "InversePower",
    "Gaussian": "Identity",
    "InverseGaussian": "InverseSquared",
    "NegativeBinomial": "NegativeBinomial",
    "Poisson": "Log",
}
# The working response of a grossly mispredicted row is capped, or it would cost the others their digits.
_MAX_WORKING_RESPONSE = 1e6


@dataclass(frozen=True, eq=False)
class Distribution:
    """The names of the two classes, each with its keyword arguments."""

    family_name: str
    family_arguments: dict[str, float]
    link_name: str
    link_arguments: dict[str, float]

    @classmethod
    def from_family(cls, family: Any) -> Self:
        """Read an instance, such as ``sm.families.Poisson()``."""
        return cls(
            *_describe_instance(family, "family", _FAMILY_NAMES),
            *_describe_instance(family.link, "link", _LINK_NAMES),
        )

    @cached_property
    def family(self) -> Any:
        """The statsmodels family."""
        link = getattr(families.links, self.link_name)(**self.link_arguments)
        return getattr(families, self.family_name)(link, check_link=False, **self.family_arguments)

    @property
    def mean_range(self) -> tuple[float, float]:
        """The bounds of the outcome and of its mean."""
        if self.family_name == "Gaussian":
            return -np.inf, np.inf
        return 0.0, 1.0 if self.family_name == "Binomial" else np.inf

    @property
    def has_observed_curvature(self) -> bool:
        """Whether `expand_deviance` gives the observed curvature, which it does if that is never negative."""
        is_canonical = _CANONICAL_LINKS.get(self.family_name) == self.link_name
        return is_canonical or self._convex_expansion is not None

    @cached_property
    def _convex_expansion(self) -> Callable[[Array, Array], tuple[Array, Array, Array]] | None:
        """The function of `deviances` for this family and link, if there is one."""
        if self.family_name == "Binomial" and self.link_name in deviances.LOG_CONCAVE_LINKS:
            return partial(deviances.expand_binomial, self.link_name)
        if self.link_name != "Log":
            return None
        if self.family_name == "NegativeBinomial":
            return partial(deviances.expand_negative_binomial, self.family_arguments["alpha"])
        power = self.family_arguments.get("var_power", 0)
        if self.family_name == "Gamma" or power == 2:
            return deviances.expand_gamma
        return partial(deviances.expand_tweedie, power) if 1 < power < 2 else None

    @property
    def allows_zero(self) -> bool:
        """Whether an outcome of zero has a finite deviance."""
        return (
            self.family_name not in ("Gamma", "InverseGaussian")
            and self.family_arguments.get("var_power", 1) < 2
        )

    def compute_means(self, index: Array) -> tuple[Array, Array]:
        """Return the means, clipped to just inside their range, and a mask (or True) of those within it."""
        lower, upper = self.mean_range
        with np.errstate(all="ignore"):
            means = self.family.link.inverse(index)
        min_mean = max(lower + 1e-100, -1e100)
        max_mean = min(upper - 1e-15, 1e100)
        if means.size and min_mean <= means.min() and means.max() <= max_mean:
            return means, np.array(True)
        is_valid = (means >= lower) & (means <= min(upper, 1e100))
        return np.fmin(np.fmax(means, min_mean), max_mean), is_valid

    def compute_information(self, index: Array) -> Array:
        """Return each row's expected curvature."""
        with np.errstate(all="ignore"):
            slopes = np.nan_to_num(self.family.link.inverse_deriv(index), posinf=0, neginf=0)
            return slopes**2 / self.family.variance(self.compute_means(index)[0])

    def compute_log_likelihoods(self, endog: Array, index: Array, scale: float) -> Array:
        """Return each row's log likelihood. As in statsmodels, a discrete family's has no dispersion."""
        if self.family_name == "Binomial":
            saturated = self.family.loglike_obs(endog, np.clip(endog, 1e-100, 1 - 1e-15))
            return saturated - self.expand_deviance(endog, index)[0]
        is_discrete = self.family_name in ("NegativeBinomial", "Poisson")
        return self.family.loglike_obs(
            endog, self.compute_means(index)[0], scale=1.0 if is_discrete else scale
        )

    def expand_deviance(self, endog: Array, index: Array) -> tuple[Array, Array, Array]:
        """Return each row's half deviance, its score by the index, and its curvature."""
        if self._convex_expansion is not None:
            values, scores, curvatures = self._convex_expansion(endog, index)
            return values, scores, np.maximum(curvatures, np.abs(scores) / _MAX_WORKING_RESPONSE + 1e-200)
        means, is_valid = self.compute_means(index)
        with np.errstate(all="ignore"):
            slopes = self.family.link.inverse_deriv(index)
            values = self.family.resid_dev(endog, means, scale=2.0) ** 2
            if not (is_valid.all() and np.isfinite(slopes).all()):
                slopes = np.where(is_valid & np.isfinite(slopes), slopes, 0.0)
                values = np.where(is_valid, values, 1e100)
            ratios = slopes / self.family.variance(means)
        scores = endog - means
        scores *= ratios
        min_curvatures = np.abs(scores * slopes)
        min_curvatures /= _MAX_WORKING_RESPONSE * (np.abs(means) + np.abs(slopes) + 1e-100)
        min_curvatures += 1e-200
        return values, scores, np.maximum(slopes * ratios, min_curvatures, out=min_curvatures)


def _describe_instance(
    instance: Any, role: str, class_names: tuple[str, ...]
) -> tuple[str, dict[str, float]]:
    name = type(instance).__name__
    if name not in class_names or not type(instance).__module__.startswith("statsmodels."):
        raise GMEError(
            f"{role} must be an instance of one of statsmodels' {', '.join(class_names)}, as in "
            f"family=sm.families.Poisson(); got {instance!r}."
        )
    parameter_name = _PARAMETER_NAMES.get(name)
    return name, {} if parameter_name is None else {parameter_name: float(getattr(instance, parameter_name))}
