"""Data and an independent solver for the tests."""

import io

import cvxpy as cp
import numpy as np
import pandas as pd

import gmeest

FORMULA = "y ~ x1 + x2 + x3"
NAMES = ["Intercept", "x1", "x2", "x3"]
TRUTH = np.array([1.0, 0.6, 0.4, -0.5])
GIVEN = {"support": (-4, 4), "error_support": (-6, 6)}


def simulate_regression(n=40, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=NAMES[1:])
    return data.assign(y=TRUTH[0] + data @ TRUTH[1:] + noise * rng.normal(size=n), g=np.arange(n) % 8)


def build_design(data):
    return np.column_stack([np.ones(len(data)), data[NAMES[1:]]])


def fit(
    data, model=gmeest.GME, formula=FORMULA, cov_type="asymptotic", cov_kwds=None, method=None, **options
):
    bias_aware = options.pop("bias_aware", True)
    return model.from_formula(formula, data, **options).fit(method, cov_type, cov_kwds, bias_aware=bias_aware)


def get_supports(results):
    return {"support": results.support, "error_support": results.error_support}


def reloaded(results, **options):
    stream = io.BytesIO()
    results.save(stream, **options)
    stream.seek(0)
    return gmeest.load(stream)


def solve_primal_program(
    y, x, z, v, q=None, u=None, alpha=0.5, constrain=lambda beta: [], penalty=lambda beta: 0
):
    """Solve Golan, Judge and Miller's cross-entropy program by cvxpy. Return beta, p and the objective."""
    n, k = x.shape
    z = np.asarray(z, dtype=float)
    v = np.asarray(v, dtype=float)
    z = np.broadcast_to(z, (k, z.shape[-1]))
    v = np.broadcast_to(v, (n, v.shape[-1]))
    q, u = (np.broadcast_to(1 / s.shape[1] if w is None else w, s.shape) for w, s in ((q, z), (u, v)))
    p = cp.Variable(z.shape)
    w = cp.Variable(v.shape)
    beta = cp.sum(cp.multiply(z, p), axis=1)
    e = cp.sum(cp.multiply(v, w), axis=1)
    objective = (1 - alpha) / alpha * cp.sum(cp.rel_entr(p, q)) + cp.sum(cp.rel_entr(w, u)) + penalty(beta)
    rows = [x @ beta + e == np.asarray(y), cp.sum(p, axis=1) == 1, cp.sum(w, axis=1) == 1, *constrain(beta)]
    problem = cp.Problem(cp.Minimize(objective), rows)
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10, max_step_fraction=0.9)
    return beta.value, p.value, problem.value
