"""The inverse Mills ratio, accurate far into the lower tail."""

import math

import numpy as np

from gmeest._jit import Array, kernel, to_kernel_array


@kernel
def _fill_mills_ratios(index: Array, mills: Array, excess: Array, log_cdf: Array) -> None:
    for i in range(len(index)):
        u = index[i]
        if u > -12.0:
            cdf = 0.5 * math.erfc(-u * math.sqrt(0.5))
            mills[i] = math.exp(-0.5 * u * u) / (cdf * math.sqrt(2 * math.pi))
            excess[i] = mills[i] + u
            if len(log_cdf):
                log_cdf[i] = math.log(cdf)
        else:  # Laplace's continued fraction, where m + u would cancel and Phi would underflow
            fraction = 0.0
            for depth in range(12, 0, -1):
                fraction = depth / (fraction - u)
            mills[i] = fraction - u
            excess[i] = fraction
            if len(log_cdf):
                log_cdf[i] = -0.5 * u * u - math.log(mills[i] * math.sqrt(2 * math.pi))


def compute_mills_ratio(index: Array, log_cdf: Array | None = None) -> tuple[Array, Array]:
    """Return m = phi(u) / Phi(u) and m + u at u = ``index``. Their product is delta = -dm/du.

    ``log_cdf``, if given, is filled with ln Phi(u).
    """
    index = to_kernel_array(index)
    mills = np.empty_like(index)
    excess = np.empty_like(index)
    _fill_mills_ratios(
        index.ravel(), mills.ravel(), excess.ravel(), np.empty(0) if log_cdf is None else log_cdf.ravel()
    )
    return mills, excess
