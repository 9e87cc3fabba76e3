"""The mean of the outcomes as a function of the parameters, with its Jacobian.

For B parameter vectors, N rows, G equations and K parameters, ``params`` has the shape (B, K), ``exog`` the
shape (N, column_count), the means (B, N, G) and the Jacobian (B, N, G, K). Both are NaN or infinite where the
function is not defined.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.data.stored import StoredValue
from gmeest.errors import GMEError, build_unknown_name_error
from gmeest.nonlinear.dual import RELATIVE_STEP, Dual, get_value
from gmeest.nonlinear.subexpressions import compile_expressions

# The name under which a formula's code reads the design's columns.
COLUMNS_NAME = "_columns"
# Temporary arrays of this size stay in the processor's cache.
_BLOCK_CELLS = 8192


@dataclass(frozen=True, eq=False, kw_only=True)
class MeanFunction(ABC):
    """The right sides of a model's equations.

    Attributes
    ----------
    param_names, equation_names : list of str
    typical_sizes : ndarray, (K,)
        The magnitude of each parameter, which sets the step of a finite difference near zero.
    is_elementwise : bool
        Whether it is known to apply only NumPy's ufuncs. It is then differentiated automatically, and can
        be evaluated on any subset of the rows.
    """

    param_names: list[str]
    equation_names: list[str]
    typical_sizes: Array
    is_elementwise: bool = False

    @property
    def rank_tolerance(self) -> float:
        """The singular value of the Jacobian with unit columns below which it counts as singular."""
        return 1e-10 if self.is_elementwise else 1e-8

    @abstractmethod
    def bind_rows(self, exog: Array) -> Callable[[Array], Array]:
        """Return the function from one vector of parameters to the means, of shape (N, G)."""

    def compute_means(self, params: Array, exog: Array) -> Array:
        """Return the means."""
        evaluate = self.bind_rows(exog)
        means = np.empty((len(params), len(exog), len(self.equation_names)))
        with np.errstate(all="ignore"):
            for index, vector in enumerate(params):
                try:
                    means[index] = evaluate(vector)
                except (ArithmeticError, np.linalg.LinAlgError):
                    means[index] = np.nan
        return means

    def is_row_wise(self, params: Array, exog: Array) -> bool:
        """Return whether the means of a subset of the rows are those that they have among all rows."""
        if self.is_elementwise:
            return True
        try:
            expected = self.compute_means(params, exog)[:, 1::2]
            return np.allclose(self.compute_means(params, exog[1::2]), expected, rtol=1e-12, atol=0)
        except Exception:  # the user's function may rely on the number of rows in any way
            return False

    def linearize(
        self, params: Array, exog: Array, relative_step: float = RELATIVE_STEP
    ) -> tuple[Array, Array]:
        """Return the means and the Jacobian, by central differences, or one-sided ones at a domain's edge."""
        batch_size, param_count = params.shape
        steps = relative_step * np.maximum(np.abs(params), 1e-2 * self.typical_sizes)
        directions = np.vstack([np.zeros(param_count), np.eye(param_count), -np.eye(param_count)])
        points = params[:, None] + steps[:, None] * directions
        values = self.compute_means(points.reshape(-1, param_count), exog)
        values = values.reshape(batch_size, len(directions), *values.shape[1:])
        means, above, below = np.split(values, [1, 1 + param_count], axis=1)
        with np.errstate(all="ignore"):
            differences = above - below
            if not np.isfinite(np.vdot(differences, differences)):
                one_sided = 2 * np.where(np.isfinite(above), above - means, means - below)
                differences = np.where(np.isfinite(differences), differences, one_sided)
            differences /= 2 * steps[:, :, None, None]
        return means[:, 0].copy(), np.ascontiguousarray(np.moveaxis(differences, 1, 3))


@dataclass(frozen=True, eq=False, kw_only=True)
class FormulaFunction(MeanFunction):
    """The right sides of formulas.

    Attributes
    ----------
    formulas : list of str
        As the user wrote them.
    expressions : list of str
        Their right sides, with each term of the data replaced by an item of `COLUMNS_NAME`.
    constants : mapping
        The values of the other names that they read from the caller's scope.
    """

    formulas: list[str]
    expressions: list[str]
    constants: Mapping[str, StoredValue]

    def _evaluate_expressions(self, params: Sequence[Any], exog: Array) -> list[Any]:
        namespace = {"np": np} | {name: value.get() for name, value in self.constants.items()}
        namespace |= dict(zip(self.param_names, params, strict=True))
        namespace[COLUMNS_NAME] = exog.T
        results = []
        codes = compile_expressions(tuple(self.expressions), self.is_elementwise)
        for formula, code in zip(self.formulas, codes, strict=True):
            try:
                results.append(eval(code, namespace))
            except (TypeError, AttributeError, IndexError) as error:
                raise GMEError(f"The formula {formula!r} cannot be evaluated: {error}") from error
        return results

    def bind_rows(self, exog: Array) -> Callable[[Array], Array]:
        def evaluate(params: Array) -> Array:
            means = np.empty((len(exog), len(self.expressions)))
            for index, values in enumerate(self._evaluate_expressions(list(params), exog)):
                if np.shape(values) not in ((), (len(exog),)):
                    raise GMEError(
                        f"The formula {self.formulas[index]!r} must give one number for each of the "
                        f"{len(exog)} rows; got the shape {np.shape(values)}."
                    )
                means[:, index] = values
            return means

        return evaluate

    def linearize(
        self, params: Array, exog: Array, relative_step: float = RELATIVE_STEP
    ) -> tuple[Array, Array]:
        if not self.is_elementwise:
            return super().linearize(params, exog, relative_step)
        batch_size, param_count = params.shape
        means = np.empty((batch_size, len(exog), len(self.expressions)))
        jacobian = np.zeros((*means.shape, param_count))
        duals = [Dual(params[:, index, None], {index: 1}) for index in range(param_count)]
        block_size = max(_BLOCK_CELLS // batch_size, 256)
        with np.errstate(all="ignore"):
            for start in range(0, len(exog), block_size):
                rows = slice(start, start + block_size)
                results = self._evaluate_expressions(duals, np.asfortranarray(exog[rows]))
                for equation_index, result in enumerate(results):
                    means[:, rows, equation_index] = get_value(result)
                    for index, partial in getattr(result, "partials", {}).items():
                        jacobian[:, rows, equation_index, index] = partial
            if np.isfinite(np.vdot(jacobian, jacobian)):
                return means, jacobian
        # The chain rule can give 0 * inf where the derivative exists, as for (x / b)**c at x = 0.
        is_undefined: Any = ~np.isfinite(jacobian).all(axis=(2, 3)) & np.isfinite(means).all(axis=2)
        for index in np.flatnonzero(is_undefined.any(axis=1)):
            row_mask = is_undefined[index]
            jacobian[index, row_mask] = super().linearize(params[[index]], exog[row_mask], relative_step)[1][
                0
            ]
        return means, jacobian


@dataclass(frozen=True, eq=False, kw_only=True)
class PythonFunction(MeanFunction):
    """The user's ``function(params, exog)``.

    Attributes
    ----------
    function : StoredValue
    column_names : list or None
        The labels of ``exog``, if it was a pandas object.
    is_vector : bool
        Whether ``exog`` had one dimension.
    """

    function: StoredValue
    column_names: list[Any] | None
    is_vector: bool

    def bind_rows(self, exog: Array) -> Callable[[Array], Array]:
        function = self.function.get()
        names = pd.Index(self.param_names)
        data: Any = exog[:, 0].copy() if self.is_vector else exog.copy()
        if self.column_names is not None:
            labels = self.column_names
            data = pd.Series(data, name=labels[0]) if self.is_vector else pd.DataFrame(data, columns=labels)

        def evaluate(params: Array) -> Array:
            try:
                output = function(pd.Series(params, names, copy=True), data)
            except KeyError as error:
                valid_names = [*self.param_names, *(self.column_names or ())]
                raise build_unknown_name_error("parameter or column", error.args[0], valid_names) from error
            return self._read_output(output, len(exog))

        return evaluate

    def _read_output(self, output: Any, row_count: int) -> Array:
        """Return the means from an array, or from a table whose columns are matched by name."""
        names = self.equation_names
        if isinstance(output, pd.DataFrame) and set(map(str, output.columns)) == set(names):
            output = output.rename(columns=str)[names]
        elif isinstance(output, Mapping):
            if output.keys() != set(names):
                raise GMEError(f"function must return the outcomes {names}; got the keys {list(output)}.")
            output = np.column_stack([np.broadcast_to(output[name], row_count) for name in names])
        means = np.asarray(output)
        shape = (row_count, len(names))
        is_vector = means.ndim < 2 and min(shape) == 1 and means.size == max(shape)
        if means.dtype.kind not in "biuf" or not (is_vector or means.shape == shape):
            raise GMEError(
                f"function must return real numbers for {row_count} rows and {len(names)} outcomes; got "
                f"{means.dtype} of shape {means.shape}."
            )
        return means.reshape(shape)
