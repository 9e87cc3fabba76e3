"""Forward-mode automatic differentiation of elementwise NumPy expressions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# The cube root of machine epsilon, which is the optimal relative step of a central difference.
RELATIVE_STEP = 6e-6

# For each argument, the partial derivative as a function of the result and the arguments.
_DERIVATIVES: dict[Any, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda *_: 1, lambda *_: 1),
    np.subtract: (lambda *_: 1, lambda *_: -1),
    np.multiply: (lambda _, x, y: _to_number(y), lambda _, x, y: _to_number(x)),
    np.divide: (lambda _, x, y: 1 / y, lambda result, x, y: result / -y),
    np.power: (
        lambda result, x, y: 2 * x if np.ndim(y) == 0 and y == 2 else y * result / x,
        lambda result, x, y: result * np.log(x),
    ),
    np.maximum: (lambda _, x, y: 1.0 * (x >= y), lambda _, x, y: 1.0 * (x < y)),
    np.minimum: (lambda _, x, y: 1.0 * (x <= y), lambda _, x, y: 1.0 * (x > y)),
    np.negative: (lambda *_: -1,),
    np.absolute: (lambda _, x: np.copysign(1.0, x),),
    np.exp: (lambda result, x: result,),
    np.expm1: (lambda result, x: result + 1,),
    np.log: (lambda _, x: 1 / x,),
    np.log1p: (lambda _, x: 1 / (1 + x),),
    np.sqrt: (lambda result, x: 0.5 / result,),
    np.sin: (lambda _, x: np.cos(x),),
    np.cos: (lambda _, x: -np.sin(x),),
    np.tanh: (lambda result, x: 1 - result**2,),
    np.arctan: (lambda _, x: 1 / (1 + x**2),),
}


class Dual(NDArrayOperatorsMixin):
    """An array with its partial derivatives, keyed by the indices of the parameters that it depends on."""

    def __init__(self, value: Any, partials: dict[int, Any]) -> None:
        self.value = value
        self.partials = partials

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords:
            return NotImplemented
        values = [get_value(item) for item in inputs]
        is_square = ufunc is np.power and np.ndim(values[1]) == 0 and values[1] == 2
        result = np.square(values[0]) if is_square else ufunc(*values)
        if result.dtype == bool:
            return result
        partials: dict[int, Any] = {}
        for position, item in enumerate(inputs):
            if not isinstance(item, Dual):
                continue
            if ufunc in _DERIVATIVES:
                derivative = _DERIVATIVES[ufunc][position](result, *values)
            else:
                derivative = _differentiate_ufunc(ufunc, values, position)
            terms = item.partials
            if not _is_one(derivative):
                terms = {
                    index: derivative if _is_one(partial) else derivative * partial
                    for index, partial in terms.items()
                }
            sums = {index: partials[index] + terms[index] for index in partials.keys() & terms.keys()}
            partials = partials | terms | sums
        return Dual(result, partials)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        condition, *branches = arguments
        condition = get_value(condition)
        first, second = (getattr(branch, "partials", {}) for branch in branches)
        partials = {
            index: np.where(condition, first.get(index, 0.0), second.get(index, 0.0))
            for index in first | second
        }
        return Dual(np.where(condition, *map(get_value, branches)), partials)


def get_value(item: Any) -> Any:
    """Return the value of a `Dual`, and anything else unchanged."""
    return item.value if isinstance(item, Dual) else item


def _to_number(value: Any) -> Any:
    """Return a boolean array as floats, because NumPy adds booleans by logical or."""
    return 1.0 * value if getattr(value, "dtype", None) == np.bool_ else value


def _is_one(value: Any) -> bool:
    """Return whether ``value`` is the integer 1, by which nothing needs to be multiplied."""
    return type(value) is int and value == 1


def _differentiate_ufunc(ufunc: np.ufunc, values: list[Any], position: int) -> Any:
    """Return a central difference by the argument at ``position``."""
    step = RELATIVE_STEP * np.maximum(np.abs(values[position]), 1e-2)
    above, below = (
        ufunc(*values[:position], values[position] + change, *values[position + 1 :])
        for change in (step, -step)
    )
    return (above - below) / (2 * step)
