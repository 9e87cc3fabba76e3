"""What a censored regression predicts, as a function of the latent mean, with its derivatives."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from gmeest._jit import Array

RESPONSE_DESCRIPTIONS = {
    "latent": "the mean of the outcome before it is censored",
    "observed": "the mean of the outcome as it is recorded, limits included",
    "prob": "the probability that the outcome lies between its limits",
}


@dataclass(frozen=True, kw_only=True)
class Response:
    """A prediction at each row's latent mean m, with its derivatives."""

    value: Array
    slope: Array  # by m
    log_sigma_slope: Array  # by ln sigma


def compute_response(which: str, latent_mean: Array, sigma: float, lower: Array, upper: Array) -> Response:
    """Return the response ``which``, a key of `RESPONSE_DESCRIPTIONS`. An absent limit is infinite."""
    if which == "latent":
        zeros = np.zeros(latent_mean.shape)
        return Response(value=latent_mean, slope=zeros + 1, log_sigma_slope=zeros)
    z_limits = np.clip([(limit - latent_mean) / sigma for limit in (lower, upper)], -40.0, 40.0)
    z_lower, z_upper = z_limits
    densities = np.exp(-(z_limits**2) / 2) / np.sqrt(2 * np.pi)
    # differences[p] is z^p phi(z) at the lower limit, minus that at the upper.
    differences = [np.subtract(*(z_limits**power * densities)) for power in range(2)]
    mass_below = special.ndtr(z_lower)
    mass_above = special.ndtr(-z_upper)
    mass_between = np.where(
        z_lower > 0, special.ndtr(-z_lower) - mass_above, special.ndtr(z_upper) - mass_below
    )
    if which == "prob":
        return Response(
            value=mass_between,
            slope=differences[0] / sigma,
            log_sigma_slope=differences[1],
        )
    censored_part = mass_below * np.nan_to_num(lower, neginf=0.0) + mass_above * np.nan_to_num(
        upper, posinf=0.0
    )
    return Response(
        value=censored_part + mass_between * latent_mean + sigma * differences[0],
        slope=mass_between,
        log_sigma_slope=sigma * differences[0],
    )
