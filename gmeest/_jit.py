"""Decorators that compile numba kernels, and their disk cache.

Kernels are serial and release the GIL. joblib parallelizes them, because numba's own threads abort under
fork. Pass C-contiguous, writable arrays: any other layout triggers another compilation.
"""

import contextlib
import functools
import hashlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Annotated, Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
# The parameters of a `typed_kernel`, by number of dimensions. Inputs may have any layout, and be read-only.
Input1D: TypeAlias = Annotated[Array, numba.types.Array(numba.float64, 1, "A", readonly=True)]
Input2D: TypeAlias = Annotated[Array, numba.types.Array(numba.float64, 2, "A", readonly=True)]
Input3D: TypeAlias = Annotated[Array, numba.types.Array(numba.float64, 3, "A", readonly=True)]
InputMask: TypeAlias = Annotated[Array, numba.types.Array(numba.boolean, 1, "A", readonly=True)]
Output1D: TypeAlias = Annotated[Array, numba.float64[::1]]
Output2D: TypeAlias = Annotated[Array, numba.float64[:, ::1]]
Output3D: TypeAlias = Annotated[Array, numba.float64[:, :, ::1]]
OutputMask: TypeAlias = Annotated[Array, numba.boolean[::1]]
_SCALAR_TYPES = {bool: numba.boolean, int: numba.int64, float: numba.float64}

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_INLINE_OPTIONS: dict[str, Any] = _HELPER_OPTIONS | {"_nrt": False, "forceinline": True}


def kernel(function: _Function) -> _Function:
    """Compile ``function`` on its first call, and cache the machine code if a directory is writable."""
    return _compile_with_cache(function, _OPTIONS)


def lean_kernel(function: _Function) -> _Function:
    """Compile a `kernel` that, with its helpers, allocates no arrays.

    Without reference counting it compiles and runs faster.
    """
    return _compile_with_cache(function, _OPTIONS | {"_nrt": False, "no_rewrites": True})


def pruned_kernel(function: _Function) -> _Function:
    """Compile a `lean_kernel` without the branches that an argument of None rules out."""
    return _compile_with_cache(function, _OPTIONS | {"_nrt": False})


def typed_kernel(function: _Function) -> _Function:
    """Compile a `lean_kernel` once, for the types in its annotations. Only Python can call it.

    Its arguments need no conversion, so it suits short loops that replace several NumPy calls.
    """
    dispatcher: Any = lean_kernel(function)
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    signature = tuple(_SCALAR_TYPES.get(item) or item.__metadata__[0] for item in annotations)
    lock = threading.Lock()
    is_compiled = not numba.extending.is_jitted(dispatcher)

    @functools.wraps(function)
    def call_kernel(*arguments: Any) -> Any:
        nonlocal is_compiled
        if not is_compiled:
            with lock:
                if not is_compiled:
                    dispatcher.compile(signature)
                    dispatcher.disable_compile()
                    is_compiled = True
        return dispatcher(*arguments)

    return cast(_Function, call_kernel)


def helper(function: _Function) -> _Function:
    """Compile a function that only kernels call. Omitting the Python wrapper saves compilation time."""
    return cast(_Function, numba.njit(**_HELPER_OPTIONS)(function))


def inline_helper(function: _Function) -> _Function:
    """Compile a `helper` that allocates no arrays. Inlining it without reference counts triples its speed."""
    return cast(_Function, numba.njit(**_INLINE_OPTIONS)(function))


def summing_helper(function: _Function) -> _Function:
    """Compile a `helper` whose sums may be reordered, and therefore vectorized.

    NaN and infinity keep their IEEE semantics.
    """
    return cast(_Function, numba.njit(fastmath={"reassoc", "contract"}, **_HELPER_OPTIONS)(function))


def to_kernel_array(values: Any) -> Array:
    """Return ``values`` as a writable C-contiguous float64 array, copying only if necessary."""
    array = np.ascontiguousarray(values, dtype=np.float64)
    return array if array.flags.writeable else array.copy()


def to_batch(value: Array | float) -> Array:
    """Return a number, or one for each problem, as a float64 array of at least one dimension."""
    return np.array(value, np.float64, copy=None, ndmin=1)


def _compile_with_cache(function: _Function, options: dict[str, Any]) -> _Function:
    dispatcher: Any = numba.njit(**options)(function)
    with contextlib.suppress(RuntimeError):  # raised if no cache directory is writable
        dispatcher._cache = _KernelCache(function, dispatcher)
    return cast(_Function, dispatcher)


class _KernelCache(FunctionCache):
    """A disk cache keyed on all the code and constants that are compiled into a kernel.

    numba's own key is the kernel's source file, so it returns stale machine code after a helper in another
    file changes. The key here is in the file name, because numba unpickles an index before it checks it,
    which fails if an argument's class has been renamed.
    """

    def __init__(self, function: Callable[..., Any], dispatcher: Any) -> None:
        super().__init__(function)
        self._dispatcher = dispatcher

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        self._select_cache_file(sig)
        if self._dispatcher.targetoptions.get("_nrt", True):
            return super().load_overload(sig, target_context)
        # The base class first imports all of numba's implementations, which takes a fifth of a short script's
        # time. The machine code of a lean kernel needs none of them.
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        self._select_cache_file(sig)
        super().save_overload(sig, data)

    def _select_cache_file(self, signature: Any) -> None:
        tokens = _iterate_tokens((sys.version, self._dispatcher, signature), [])
        digest = hashlib.sha256("\n".join(tokens).encode()).hexdigest()[:20]
        self._cache_file = IndexDataCacheFile(
            self.cache_path, f"{self._dispatcher.__name__}-{digest}", digest
        )


def _iterate_tokens(value: Any, visited: list[Any]) -> Iterator[str]:
    """Yield strings that identify ``value`` and its dependencies, and are equal in every process.

    They describe the loaded code, which may be older than the files on disk.
    """
    children: Any = ()
    if numba.extending.is_jitted(value):
        function = cast(Any, value).py_func
        yield f"{function.__module__}.{function.__qualname__}"
        if value not in visited:
            visited.append(value)
            closure = [cell.cell_contents for cell in function.__closure__ or ()]
            referenced = _find_referenced_globals(function.__code__, function.__globals__)
            children = (value.targetoptions, function.__code__, function.__defaults__, closure, referenced)
    elif isinstance(value, CodeType):
        children = (value.co_code, value.co_names, value.co_varnames, value.co_consts)
    elif isinstance(value, numba.types.BaseTuple):
        children = (getattr(value, "instance_class", None), cast(Any, value).types)
    elif isinstance(value, np.ndarray):
        children = (value.dtype, value.shape, value.tobytes())
    elif isinstance(value, dict):
        children = sorted(value.items())
    elif isinstance(value, set | frozenset):
        children = sorted(value, key=repr)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items {getattr(value, '_fields', '')}"
        children = value
    elif inspect.isclass(value) or inspect.isroutine(value):
        yield f"{value.__module__}.{value.__qualname__} {getattr(value, '_fields', '')}"
    elif isinstance(value, ModuleType):
        yield value.__name__
    else:
        yield repr(value)
    for child in children:
        yield from _iterate_tokens(child, visited)


def _find_referenced_globals(code: CodeType, namespace: dict[str, Any]) -> list[Any]:
    """Return the globals that ``code`` may read, including attributes of modules of the same package."""
    package = namespace["__name__"].partition(".")[0]
    values = [namespace[name] for name in code.co_names if name in namespace]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if module.__name__.partition(".")[0] == package:
            values += [vars(module)[name] for name in code.co_names if name in vars(module)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            values += _find_referenced_globals(constant, namespace)
    return values
