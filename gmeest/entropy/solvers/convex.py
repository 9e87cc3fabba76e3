"""Evaluate the user's constraint functions, and rescale the cvxpy constraints that they return.

Clarabel's tolerances are absolute, and cvxpy gives each nonlinear atom an auxiliary variable in the units of
its argument. Both are therefore scaled to order one, which makes the solution invariant to the data's units.
This module imports cvxpy, which is slow: import it inside the function that needs it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.elementwise import Elementwise
from scipy import linalg, sparse

from gmeest._jit import Array
from gmeest.entropy.solvers.whitening import Whitening
from gmeest.errors import GMEError, build_unknown_name_error

_PROBE_COUNT = 4
# The amount by which the eigenvalues of a scaled matrix may be below zero.
_SEMIDEFINITE_SLACK = 1e-7
# Atoms with f(s x_1, s x_2, ...) = s f(x_1, x_2, ...) for s > 0, as `_get_atom_name` spells them.
_HOMOGENEOUS_ATOMS = frozenset(
    {"abs", "max", "min", "maximum", "minimum", "sumlargest", "geomean", "norm1", "norminf", "pnorm"}
    | {"normnuc", "sigmamax", "lambdamax", "lambdasumlargest"}
)


class NamedCoefficients(cp.Variable):
    """A coefficient vector that also accepts a name, or a nested list of names, as an index."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(len(names), name="beta")
        self._indices = {name: index for index, name in enumerate(names)}

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            key = self._get_index(key)
        elif np.ndim(key) > 0 and any(isinstance(item, str) for item in np.asarray(key, dtype=object).flat):
            key = np.vectorize(self._get_index)(np.asarray(key, dtype=object))
        return super().__getitem__(key)

    def _get_index(self, name: str) -> int:
        if name not in self._indices:
            raise build_unknown_name_error("coefficient", name, self._indices)
        return self._indices[name]


def build_scaled_constraints(
    functions: Sequence[Callable[[Any], Any]], params: Any, whitening: Whitening
) -> list[Any]:
    """Return the functions' constraints on the cvxpy expression ``params``, scaled to order one.

    Magnitudes are measured at coefficients within a few standard errors of ``whitening.origin``.
    """
    placeholder = cp.Variable(params.size)
    constraints = [
        item for function in functions for item in evaluate_constraint_function(function, placeholder)
    ]
    scaler = _ConstraintScaler(placeholder, params, whitening)
    scaler.scale_auxiliary_variables(constraints)
    return [scaler.scale_constraint(constraint) for constraint in constraints]


def evaluate_constraint_function(function: Callable[[Any], Any], params: Any) -> list[Any]:
    """Return ``function(params)`` as a validated list of convex cvxpy constraints."""
    returned = function(params)
    constraints = list(returned) if isinstance(returned, list | tuple) else [returned]
    for constraint in constraints:
        if not isinstance(constraint, cp.Constraint):
            raise GMEError(f"A function in constraints must return cvxpy constraints; got {constraint!r}.")
        if not constraint.is_dcp():
            raise GMEError(
                f"A function in constraints returned {constraint}, which is not convex by cvxpy's DCP rules."
            )
        if isinstance(constraint, cp.FiniteSet) or any(
            variable.attributes["boolean"] or variable.attributes["integer"]
            for variable in constraint.variables()
        ):
            raise GMEError(
                f"A function in constraints returned {constraint}, which is not convex: it has boolean or "
                "integer variables. Only continuous variables are allowed; fit each discrete case separately."
            )
    return constraints


class _ConstraintScaler:
    """Rewrites constraints on ``placeholder`` as equivalent, scaled constraints on ``params``."""

    def __init__(self, placeholder: Any, params: Any, whitening: Whitening) -> None:
        self._placeholder = placeholder
        self._whitening = whitening
        self._rng = np.random.default_rng(0)
        deviations = whitening.scale * self._rng.normal(size=(_PROBE_COUNT, params.size))
        # Both map the id of a variable to its replacement, as ``tree_copy`` expects.
        self._probes = [{id(placeholder): cp.Constant(whitening.origin + row)} for row in deviations]
        self._substitutions = {id(placeholder): params}

    def scale_auxiliary_variables(self, constraints: Sequence[Any]) -> None:
        """Give each variable that the user created the magnitude of the first constraint that contains it."""
        for constraint in constraints:
            variables = [item for item in constraint.variables() if id(item) not in self._substitutions]
            if not variables:
                continue
            self._set_probe_values(variables, 0.0)
            magnitude = self._compute_common_scale(constraint.args)
            self._set_probe_values(variables, magnitude)
            for variable in variables:
                has_bounds = variable.attributes["bounds"] is not None
                self._substitutions[id(variable)] = variable if has_bounds else magnitude * variable

    def scale_constraint(self, constraint: Any) -> Any:
        """Return an equivalent constraint whose residual is of order one."""
        arguments = [self._scale_expression(argument) for argument in constraint.args]
        if isinstance(constraint, cp.constraints.PSD) and constraint.args[0].ndim == 2:
            return self._scale_semidefinite(constraint.args[0], arguments[0])
        if isinstance(constraint, cp.constraints.Inequality | cp.constraints.Equality):
            scale = self._compute_scale(constraint.args)
        else:
            scale = self._compute_common_scale(constraint.args)
        return constraint.copy([cp.multiply(1 / scale, argument) for argument in arguments])

    def _scale_semidefinite(self, original: Any, matrix: Any) -> Any:
        """Return the constraint D S D >> 0, where S is ``matrix``, the substituted form of ``original``.

        An interior-point method needs a strictly feasible point, and there is none if the equality
        restrictions make S singular, as they do a Slutsky matrix. Rows that they make linearly dependent are
        dropped, with their columns, and a small slack covers singularity that only the constraint implies.
        """
        diagonal = np.sqrt(np.diag(self._compute_scale([original])))
        inverse_scale = 1 / np.outer(diagonal, diagonal)
        indices = np.arange(len(diagonal))
        if [id(variable) for variable in original.variables()] == [id(self._placeholder)]:
            null_basis = self._whitening.null_basis
            blocks = []
            for deviation in self._rng.normal(size=(len(diagonal) + 1, null_basis.shape[1])):
                probe = cp.Constant(self._whitening.origin + null_basis @ deviation)
                value = original.tree_copy({id(self._placeholder): probe}).value * inverse_scale
                blocks.append(value + value.T)
            factor, pivots = linalg.qr(np.vstack(blocks), mode="r", pivoting=True)
            rank = np.count_nonzero(np.abs(np.diag(factor)) > _SEMIDEFINITE_SLACK)
            indices = np.sort(pivots[: max(rank, 1)])
        scaled = cp.multiply(inverse_scale, matrix)[indices][:, indices]
        return scaled >> -_SEMIDEFINITE_SLACK * np.eye(len(indices))

    def _scale_expression(self, expression: Any) -> Any:
        """Rewrite each atom f that is homogeneous of degree d as f(x) = s^d f(x / s)."""
        if expression.is_affine():
            return expression.tree_copy(self._substitutions)
        arguments = [self._scale_expression(argument) for argument in expression.args]
        name = _get_atom_name(expression)
        compute_scale = (
            self._compute_scale if isinstance(expression, Elementwise) else self._compute_common_scale
        )
        if name in _HOMOGENEOUS_ATOMS:
            factor = compute_scale(expression.args)
            scales = [factor] * len(arguments)
        elif name in ("power", "quadform", "quadoverlin"):
            scales = [compute_scale([argument]) for argument in expression.args]
            if name == "power":
                factor = scales[0] ** float(expression.p.value)
            else:
                factor = scales[0] ** 2 * scales[1] ** (1 if name == "quadform" else -1)
        else:
            return expression.copy(arguments)
        scaled: list[Any] = [
            cp.multiply(1 / scale, argument) for scale, argument in zip(scales, arguments, strict=True)
        ]
        # cvxpy 1.6 cannot tell that a product of constants is symmetric.
        if name == "quadform" and scaled[1].is_constant():
            scaled[1] = cp.Constant(scaled[1].value)
        return cp.multiply(factor, expression.copy(scaled))

    def _set_probe_values(self, variables: Sequence[Any], value: float) -> None:
        for probe in self._probes:
            probe.update(
                {id(variable): cp.Constant(np.full(variable.shape, value)) for variable in variables}
            )

    def _compute_magnitude(self, expression: Any) -> Array:
        """Return the largest finite absolute value of each element at the probes, or zero."""
        with np.errstate(all="ignore"):
            probe_values = [expression.tree_copy(probe).value for probe in self._probes]
        values = np.abs([value.toarray() if sparse.issparse(value) else value for value in probe_values])
        return np.max(values, axis=0, where=np.isfinite(values), initial=0.0)

    def _compute_scale(self, expressions: Sequence[Any]) -> Array:
        """Return a positive elementwise scale for expressions that broadcast together."""
        magnitude = np.max(np.broadcast_arrays(*map(self._compute_magnitude, expressions)), axis=0)
        return np.where(magnitude > 0, magnitude, magnitude.max() or 1.0)

    def _compute_common_scale(self, expressions: Sequence[Any]) -> Any:
        """Return one positive scale for all elements of all the expressions."""
        return max(self._compute_magnitude(expression).max() for expression in expressions) or 1.0


def _get_atom_name(expression: Any) -> str:
    """Return the atom's class name in a spelling that is the same in all supported versions of cvxpy."""
    return type(expression).__name__.lower().replace("_", "").removesuffix("approx")
