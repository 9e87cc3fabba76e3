"""The namespace in which a formula looks up the names that are not columns."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from gmeest.errors import GMEError


def get_caller_environment(eval_env: Any = None) -> Mapping[str, Any]:
    """Return the names that a formula may use besides the data's columns: by default the caller's caller's.

    Parameters
    ----------
    eval_env : int, mapping or patsy.EvalEnvironment, optional
        As in statsmodels: a number of additional stack frames, -1 for an empty namespace, or a namespace.
    """
    if isinstance(eval_env, Mapping):
        return eval_env
    if hasattr(eval_env, "namespace"):
        return eval_env.namespace
    if eval_env is not None and not (isinstance(eval_env, Integral) and int(eval_env) >= -1):
        raise GMEError(
            f"eval_env must be a number of frames, -1, a dict or an EvalEnvironment; got {eval_env!r}."
        )
    if eval_env == -1:
        return {}
    try:
        frame = sys._getframe(2 + int(eval_env or 0))
    except ValueError as error:
        raise GMEError(f"eval_env={eval_env} reaches beyond the outermost caller.") from error
    return ChainMap(frame.f_locals, frame.f_globals)
