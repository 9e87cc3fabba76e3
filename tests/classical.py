"""Firth's logit and Tobit by maximum likelihood, as references for tests and benchmarks."""

import numpy as np
from scipy import special, stats


def _minimize_newton(compute_objective, start, iterations=100):
    """Minimise a function that returns its value, gradient and a positive curvature."""
    params = start
    value, gradient, curvature = compute_objective(start)
    for _ in range(iterations):
        step = -np.linalg.lstsq(curvature, gradient, rcond=1e-13)[0]
        if -step @ gradient < 1e-14:
            break
        for _ in range(40):
            if (trial := compute_objective(params + step))[0] <= value + 1e-11:
                break
            step /= 2
        else:
            break
        params = params + step
        value, gradient, curvature = trial
    return params, curvature


def _orthonormalize_columns(x):
    """Return Q and the inverse of R, for x = QR. The inverse maps coefficients on Q to those on x."""
    q, r = np.linalg.qr(x)
    return q, np.linalg.inv(r)


def fit_firth(y, x, categories=2):
    """Maximum likelihood under Jeffreys' prior, with category 0 as the base. Returns estimates and errors."""
    x, inverse_factor = _orthonormalize_columns(x)
    nonbase_count = categories - 1
    chosen = np.eye(categories)[np.asarray(y, int)]
    k = x.shape[1]
    squares = (x[:, :, None] * x[:, None]).reshape(len(x), -1)

    def compute_objective(params):
        logs = special.log_softmax(
            np.column_stack([np.zeros(len(x)), x @ params.reshape(nonbase_count, k).T]), axis=1
        )
        p = np.exp(logs[:, 1:])
        category_covariance = p[:, :, None] * (np.eye(nonbase_count) - p[:, None])
        information = (category_covariance.reshape(len(x), -1).T @ squares).reshape(
            nonbase_count, nonbase_count, k, k
        )
        information = information.swapaxes(1, 2).reshape(nonbase_count * k, -1)
        sign, log_det = np.linalg.slogdet(information)
        if sign <= 0:
            return np.inf, None, None
        inverse = np.linalg.inv(information).reshape(nonbase_count, k, nonbase_count, k).transpose(1, 3, 0, 2)
        hat = (squares @ inverse.reshape(k * k, -1)).reshape(-1, nonbase_count, nonbase_count)
        # The derivative of trace(hat category_covariance) by the probabilities, and then by the indices.
        by_p = np.diagonal(hat, axis1=1, axis2=2) - 2 * np.vecdot(hat, p[:, None])
        adjusted_score = chosen[:, 1:] - p + np.vecdot(category_covariance, by_p[:, None]) / 2
        return -(chosen * logs).sum() - log_det / 2, -(adjusted_score.T @ x).ravel(), information

    params, information = _minimize_newton(compute_objective, np.zeros(nonbase_count * k))
    inverse_factor = np.kron(np.eye(nonbase_count), inverse_factor)
    return inverse_factor @ params, np.sqrt(
        np.diag(inverse_factor @ np.linalg.inv(information) @ inverse_factor.T)
    )


def fit_tobit(y, x, lower=0.0, upper=np.inf, weights=1.0):
    """Return the estimates, their covariance with sigma last, and sigma."""
    x, inverse_factor = _orthonormalize_columns(x)
    unit = np.std(y)
    side = 1.0 * (y >= upper) - (y <= lower)
    columns = np.column_stack([x, -y / unit])
    is_uncensored = side == 0
    weights = np.ones(len(y)) * weights
    last = np.eye(columns.shape[1])[-1]
    count = weights @ is_uncensored

    def compute_objective(params):
        if params[-1] <= 0:
            return np.inf, None, None
        index = columns @ params
        logs = special.log_ndtr(side * index)
        mills = np.exp(stats.norm.logpdf(index) - logs)
        value = weights @ np.where(is_uncensored, index**2 / 2, -logs) - count * np.log(params[-1])
        gradient = (
            weights * np.where(is_uncensored, index, -side * mills)
        ) @ columns - count * last / params[-1]
        hessian_weights = weights * np.where(is_uncensored, 1.0, mills * (mills + side * index))
        return (
            value,
            gradient,
            columns.T * hessian_weights @ columns + count * np.diag(last) / params[-1] ** 2,
        )

    params, curvature = _minimize_newton(compute_objective, last.copy())
    sigma = unit / params[-1]
    beta = inverse_factor @ params[:-1] * unit / params[-1]
    jacobian = np.block([[inverse_factor * sigma, -beta[:, None] / params[-1]], [-last * sigma / params[-1]]])
    return beta, jacobian @ np.linalg.pinv(curvature, rcond=1e-15) @ jacobian.T, sigma
