"""The specification of the errors' support and weight: given, by a named rule, or automatic."""

from dataclasses import dataclass

import numpy as np

from gmeest._jit import Array
from gmeest.entropy.support import Support
from gmeest.errors import GMEError

NAMED_ERROR_RULES = ("range", "three_sigma")
ERROR_RULES = ("automatic", *NAMED_ERROR_RULES)


@dataclass(frozen=True, eq=False)
class ErrorSpec:
    """What the user specified for the errors.

    Attributes
    ----------
    rule : str or None
        One of `ERROR_RULES`, or None if the support is given.
    support : Support or None
        On [-1, 1] under a rule. None if the points vary by row.
    noise_weight : float or None
        None calibrates the weight, so that the errors' entropy approximates a normal log likelihood.
    noise_variance : float or None
        The variance to calibrate to. None takes the pilot's.
    """

    rule: str | None
    support: Support | None
    noise_weight: float | None = None
    noise_variance: float | None = None

    def compute_automatic_width(self, noise_sd: Array, max_residual: Array, nobs: Array) -> Array:
        """Return the automatic half-width V = max(3 s, 2 max|r|) N^(1/4).

        Within 2 max|r| the errors' entropy is far from quadratic, and skewed errors then bias the fit. The
        factor N^(1/4) keeps that bias under 0.05 standard errors. Only a calibrated weight offsets it, so
        it is omitted beside a given ``noise_weight``.
        """
        half_width = np.maximum(3 * noise_sd, 2 * max_residual)
        return half_width * nobs**0.25 if self.noise_weight is None else half_width

    def compute_named_width(self, outcome_range: Array, outcome_sd: Array) -> Array:
        """Return the half-width under a named rule. ``outcome_range`` holds each minimum and maximum."""
        width = outcome_range[:, 1] - outcome_range[:, 0]
        if not width.all():
            raise GMEError(
                f"error_support={self.rule!r} has no width, as the outcome is constant. Leave it automatic."
            )
        return 3 * (width / np.sqrt(12) if self.rule == "range" else outcome_sd)
