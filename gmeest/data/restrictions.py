"""Linear restrictions on named coefficients, from text such as ``"x1 + x2 = 1, 0 <= x3 <= 1"``."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gmeest._jit import Array
from gmeest.errors import GMEError, build_unknown_name_error

_NUMBER_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_OPERATOR_PATTERN = re.compile(r"<=|>=|==|=<|=>|!=|\*\*|[-+*/^(),;=<>\u2264\u2265\u2212]")
_OPERATOR_ALIASES = {"==": "=", "<": "<=", "=<": "<=", "\u2264": "<=", ">": ">=", "=>": ">=", "\u2265": ">="}
_OPERATOR_ALIASES |= {"^": "**", ";": ",", "\u2212": "-"}
_RELATIONS = ("=", "<=", ">=")


class ParsedRestrictions(NamedTuple):
    """Rows that mean ``matrix @ beta == bound`` or, where not ``is_equality``, ``matrix @ beta <= bound``."""

    matrix: Array
    bound: Array
    is_equality: Array
    labels: list[str]


class _Token(NamedTuple):
    kind: str  # "name", "number", or the operator itself
    value: float
    start: int
    end: int


def parse_restrictions(texts: str | Iterable[str], names: Sequence[str]) -> ParsedRestrictions:
    """Parse restrictions into one row for each relation.

    A text may hold several, separated by commas, and each may be a chain such as ``x1 = x2 = 0``. A strict
    inequality is read as a weak one. In a text with no relation at all, each expression is set to zero, as
    in statsmodels' tests. Backticks quote a name that would otherwise read as a number.
    """
    if not isinstance(texts, Iterable) or isinstance(texts, str | dict):
        texts = [texts]  # type: ignore[list-item]
    rows = []
    equality_flags = []
    labels = []
    for text in texts:
        if not isinstance(text, str):
            raise GMEError(f"A restriction must be text such as 'x1 + x2 = 1'; got {text!r}.")
        for row, relation, label in _parse_relations(text, names):
            if not row[:-1].any():
                raise GMEError(f"The restriction {label!r} involves no coefficient.")
            if not np.isfinite(row).all():
                raise GMEError(f"The restriction {label!r} has a number that is not finite.")
            rows.append(-row if relation == ">=" else row)
            equality_flags.append(relation == "=")
            labels.append(label)
    augmented_matrix = np.array(rows).reshape(len(rows), len(names) + 1)
    return ParsedRestrictions(
        augmented_matrix[:, :-1] + 0.0,
        0.0 - augmented_matrix[:, -1],
        np.array(equality_flags, dtype=bool),
        labels,
    )


def _parse_relations(text: str, names: Sequence[str]) -> Iterator[tuple[Array, str, str]]:
    """Yield each relation's left minus right side, its operator and its label.

    The first has shape (K + 1,): the coefficients, and then the constant.
    """
    tokens = list(_tokenize(text, names))
    has_relation = any(token.kind in _RELATIONS for token in tokens)
    for statement in _split_tokens(tokens, (",",))[0]:
        sides, relations = _split_tokens(statement, _RELATIONS)
        if (
            not relations
            and has_relation
            and statement
            and (statement[0].kind, statement[-1].kind) == ("(", ")")
        ):
            sides, relations = _split_tokens(statement[1:-1], _RELATIONS)
        with np.errstate(all="ignore"):
            linear_forms = [
                (_ExpressionParser(side, text, len(names)).parse(), text[side[0].start : side[-1].end])
                for side in sides
            ]
        if not relations:
            if has_relation:
                raise GMEError(f"In {text!r}, {linear_forms[0][1]!r} needs its own =, <= or >=.")
            linear_forms.append((np.zeros(len(names) + 1), "0"))
            relations = ["="]
        for ((left, left_text), (right, right_text)), relation in zip(
            pairwise(linear_forms), relations, strict=True
        ):
            yield left - right, relation, f"{left_text} {relation} {right_text}"


def _split_tokens(tokens: list[_Token], separators: Sequence[str]) -> tuple[list[list[_Token]], list[str]]:
    """Split ``tokens`` at the ``separators`` outside parentheses. Return the parts and those separators."""
    parts: list[list[_Token]] = [[]]
    found_separators = []
    depth = 0
    for token in tokens:
        depth += (token.kind == "(") - (token.kind == ")")
        if token.kind in separators and not depth:
            parts.append([])
            found_separators.append(token.kind)
        else:
            parts[-1].append(token)
    return parts, found_separators


def _tokenize(text: str, names: Sequence[str]) -> Iterator[_Token]:
    """Yield the tokens of ``text``, ignoring whitespace.

    A name may contain operators and spaces, so the longest matching name takes precedence.
    """
    offsets = [offset for offset, character in enumerate(text) if not character.isspace()]
    compact_text = "".join(text[offset] for offset in offsets)
    compact_names = (("".join(name.split()), name_index) for name_index, name in enumerate(names))
    candidate_names = [
        (compact_name, name_index)
        for compact_name, name_index in compact_names
        if compact_name and compact_name in compact_text
    ]
    position = 0
    for compact_offset, start in enumerate(offsets):
        if start < position:
            continue
        match_ends = [
            (offsets[compact_offset + len(compact_name) - 1] + 1, name_index)
            for compact_name, name_index in candidate_names
            if compact_text.startswith(compact_name, compact_offset)
        ]
        matches = [
            (end, names[name_index] == text[start:end], name_index)
            for end, name_index in match_ends
            if _is_word_boundary(text, end)
        ]
        end, _, name_index = max(matches, default=(start, False, -1))
        number = _NUMBER_PATTERN.match(text, start)
        operator = _OPERATOR_PATTERN.match(text, start)
        if text[start] == "`" and (closing_offset := text.find("`", start + 1)) > 0:
            if (name := text[start + 1 : closing_offset]) not in names:
                raise build_unknown_name_error("coefficient", name, names)
            token = _Token("name", list(names).index(name), start, closing_offset + 1)
        elif matches and not (number and number.end() >= end):
            token = _Token("name", name_index, start, end)
        elif number:
            token = _Token("number", float(number.group()), start, number.end())
        elif operator:
            token = _Token(
                _OPERATOR_ALIASES.get(operator.group(), operator.group()), 0, start, operator.end()
            )
        else:
            raise _build_unknown_token_error(text, start, names)
        position = token.end
        yield token


def _is_word_boundary(text: str, end: int) -> bool:
    return not re.match(r"[\w.:\[(]", text[end : end + 1])


def _build_unknown_token_error(text: str, start: int, names: Sequence[str]) -> GMEError:
    end = start
    depth = 0
    while end < len(text) and (depth or not re.match(r"[-+*/^),;=<>!]", text[end])):
        depth += (text[end] in "([") - (text[end] in ")]")
        end += 1
    word = text[start : max(end, start + 1)].strip()
    error = build_unknown_name_error("coefficient", word, names)
    return GMEError(f"{error} A restriction must be linear in the coefficients.") if "(" in word else error


class _ExpressionParser:
    """A recursive descent parser for one side of a relation.

    Each value has shape (K + 1,): the coefficients, and then the constant.
    """

    def __init__(self, tokens: list[_Token], text: str, coefficient_count: int) -> None:
        self._remaining_tokens = tokens[::-1]
        self._text = text
        self._coefficient_count = coefficient_count

    def parse(self) -> Array:
        value = self._parse_sum()
        if self._remaining_tokens:
            raise self._build_syntax_error()
        return value

    def _pop_token(self, *kinds: str) -> _Token | None:
        return (
            self._remaining_tokens.pop()
            if self._remaining_tokens and self._remaining_tokens[-1].kind in kinds
            else None
        )

    def _parse_sum(self) -> Array:
        value = self._parse_product()
        while sign := self._pop_token("+", "-"):
            value = value + self._parse_product() if sign.kind == "+" else value - self._parse_product()
        return value

    def _parse_product(self) -> Array:
        value = self._parse_power()
        while operator := self._pop_token("*", "/"):
            other = self._parse_power()
            if operator.kind == "/":
                value = value / self._get_constant(other)
            else:
                value = other * self._get_constant(value) if other[:-1].any() else value * other[-1]
        return value

    def _parse_power(self) -> Array:
        if sign := self._pop_token("+", "-"):
            return self._parse_power() if sign.kind == "+" else -self._parse_power()
        value = self._parse_atom()
        if self._pop_token("**"):
            value[-1] = self._get_constant(value) ** self._get_constant(self._parse_power())
        return value

    def _parse_atom(self) -> Array:
        value = np.zeros(self._coefficient_count + 1)
        if token := self._pop_token("name"):
            value[int(token.value)] = 1
        elif token := self._pop_token("number"):
            value[-1] = token.value
        elif not self._pop_token("("):
            raise self._build_syntax_error()
        else:
            value = self._parse_sum()
            if not self._pop_token(")"):
                raise self._build_syntax_error()
        return value

    def _get_constant(self, value: Array) -> np.float64:
        if value[:-1].any():
            raise GMEError(
                f"The restriction {self._text!r} is not linear in the coefficients. For a convex one, pass a "
                "function of the cvxpy variable in constraints."
            )
        return value[-1]

    def _build_syntax_error(self) -> GMEError:
        location = (
            f"at {self._text[self._remaining_tokens[-1].start :]!r}"
            if self._remaining_tokens
            else "where an expression ends early"
        )
        return GMEError(
            f"Cannot read the restriction {self._text!r} {location}. Write it like '2*x1 + x2 <= 1', with =, "
            "<= or >=."
        )
