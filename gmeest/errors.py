"""Exceptions, warnings, and the validation of options that every model shares."""

import operator
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from itertools import islice, takewhile
from numbers import Integral
from typing import Any

import numpy as np

_MAX_LISTED_NAMES = 12
_MAX_SEARCHED_NAMES = 20_000
_COLLECTED_WARNINGS: ContextVar[list[Warning] | None] = ContextVar("collected warnings", default=None)


class GMEError(ValueError):
    """The base class of gmeest's errors. The message names the cause."""


class InfeasibleError(GMEError):
    """No probabilities on the supports satisfy the data and the restrictions."""


class ConvergenceError(GMEError):
    """A solver did not converge, so there is no estimate to report."""


class NoRowsError(GMEError):
    """A sample has no complete row."""


class SampleTooSmallError(GMEError):
    """A sample has too few rows or clusters for the requested covariance."""


class KeywordError(GMEError, TypeError):
    """An unexpected keyword argument. It is also a TypeError, which Python would raise."""


class GMEWarning(UserWarning):
    """A result that is valid, but needs the user's attention."""


class SeparationWarning(GMEWarning):
    """Regressors predict some outcomes perfectly, so the priors determine the size of their effects."""


class BoundWarning(GMEWarning):
    """An estimate is at a bound of its support."""


def warn(message: str, category: type[Warning] = GMEWarning) -> None:
    """Issue a warning that is attributed to the first stack frame outside the package."""
    if (collected := _COLLECTED_WARNINGS.get()) is not None:
        collected.append(category(message))
        return
    package_directory = os.path.dirname(__file__) + os.sep
    frame = sys._getframe()
    stack_level = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package_directory):
        frame = frame.f_back
        stack_level = stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)


@contextmanager
def collect_warnings() -> Iterator[list[Warning]]:
    """Collect this thread's calls of `warn` in a list, instead of issuing them."""
    token = _COLLECTED_WARNINGS.set(collected := list[Warning]())
    try:
        yield collected
    finally:
        _COLLECTED_WARNINGS.reset(token)


def build_unknown_name_error(
    description: str,
    name: Any,
    valid_names: Iterable[Any],
    hints: Mapping[str, str] | None = None,
    *,
    match_typos: bool = True,
) -> GMEError:
    """Return the error for a ``name`` that is not among ``valid_names``, with a hint if one is unambiguous.

    ``hints`` maps names from other software to the equivalent valid name, as "robust" to "HC1", or to a
    sentence of advice. Otherwise the hint is the only valid name that differs by case, punctuation or, with
    ``match_typos``, one typo.
    """
    name, *names = (
        item.item() if isinstance(item, np.number | np.str_) else item
        for item in (name, *islice(valid_names, _MAX_SEARCHED_NAMES))
    )
    hint = _find_hint(name, names, hints or {}, match_typos)
    listed_names = names[:_MAX_LISTED_NAMES]
    if len(names) > _MAX_LISTED_NAMES:
        name_by_text = {str(item): item for item in names[:2000]}
        closest_names = [
            name_by_text[text] for text in get_close_matches(str(name), name_by_text, _MAX_LISTED_NAMES)
        ]
        listed_names = [*closest_names, *(item for item in listed_names if item not in closest_names)][
            :_MAX_LISTED_NAMES
        ]
    listing = ", ".join(map(repr, listed_names)) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
    sentences = [f"Unknown {description} {name!r}.", hint, f"Valid: {listing or 'none'}."]
    return GMEError(" ".join(filter(None, sentences)))


def _find_hint(name: Any, names: list[Any], hints: Mapping[str, str], match_typos: bool) -> str:
    text_names = [item for item in names if isinstance(item, str)]
    normalized_name = _normalize_name(name)
    for foreign_name, suggestion in hints.items():
        if _normalize_name(foreign_name) == normalized_name and (
            suggestion in text_names or " " in suggestion
        ):
            return f"Did you mean {suggestion!r}?" if suggestion in text_names else suggestion
    for item in names:
        if isinstance(item, str) != isinstance(name, str) and str(item) == str(name):
            return f"Did you mean {item!r}, which is {'' if isinstance(item, str) else 'not '}text?"
    if not isinstance(name, str):
        return ""
    candidates = [item for item in text_names if _normalize_name(item) == normalized_name]
    candidates = candidates or [
        item for item in text_names if match_typos and _is_typo(normalized_name, _normalize_name(item))
    ]
    return f"Did you mean {candidates[0]!r}?" if len(candidates) == 1 else ""


def _normalize_name(name: Any) -> str:
    """Return ``name`` in lower case, without whitespace or separators."""
    return re.sub(r"[\s_]|(?<=[^\W\d])[-.](?=\w)", "", str(name).casefold())


def _is_typo(typed: str, intended: str) -> bool:
    """Return whether ``typed`` is ``intended`` with one letter inserted, deleted, replaced or transposed.

    A different digit or level denotes another variable, and is not a typo.
    """
    if abs(len(typed) - len(intended)) > 1 or typed.partition("[")[2] != intended.partition("[")[2]:
        return False
    prefix_length = _count_common_prefix(typed, intended)
    suffix_length = _count_common_prefix(typed[prefix_length:][::-1], intended[prefix_length:][::-1])
    typed_part = typed[prefix_length : len(typed) - suffix_length]
    intended_part = intended[prefix_length : len(intended) - suffix_length]
    if (
        prefix_length and not intended_part and typed_part == intended[prefix_length - 1]
    ):  # a doubled character
        return True
    if not (typed_part + intended_part).isalpha():
        return False
    if len(typed_part) == len(intended_part) == 2:
        return typed_part == intended_part[::-1]
    # Another first letter often marks another variable, as in lwage, and so does any letter of a short name.
    return (
        prefix_length > 0
        and max(len(typed_part), len(intended_part)) == 1
        and len(intended) > (4 if typed_part and intended_part else 3)
    )


def _count_common_prefix(first: str, second: str) -> int:
    """Return the length of the common prefix of two strings."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def validate_names(
    description: str,
    names: Iterable[Any],
    valid_names: Collection[Any],
    hints: Mapping[str, str] | None = None,
) -> None:
    """Raise for the first of ``names`` that is not in ``valid_names``.

    For ``hints``, see `build_unknown_name_error`.
    """
    for name in names:
        if name not in valid_names:
            raise build_unknown_name_error(description, name, valid_names, hints)


def validate_keywords(
    keywords: Iterable[str],
    function: Callable[..., Any],
    extra_keywords: Collection[str] = (),
    hints: Mapping[str, str] | None = None,
) -> None:
    """Raise for the first keyword that is neither a parameter of ``function`` nor in ``extra_keywords``."""
    for name in keywords:
        if name not in extra_keywords:
            code = function.__code__
            parameter_names = [
                item
                for item in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                if item not in ("self", "cls")
            ]
            if name not in parameter_names:
                raise KeywordError(
                    str(build_unknown_name_error("keyword", name, [*parameter_names, *extra_keywords], hints))
                )


def validate_count(parameter_name: str, value: Any, minimum: int) -> int:
    """Return ``value`` as an int. Raise unless it is an integer of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, int | Integral) or int(value) < minimum:
        raise GMEError(f"{parameter_name} must be an integer of at least {minimum}; got {value!r}.")
    return int(value)
