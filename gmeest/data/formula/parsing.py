"""Parsing of a formula into an outcome and terms, each a product of Python expressions."""

from functools import lru_cache
from typing import Any, NamedTuple

from patsy import ModelDesc, PatsyError

from gmeest.data.formula.internals import iterate_nodes, parse_tree
from gmeest.errors import GMEError


class ParsedFormula(NamedTuple):
    """The outcome's expression, and the expressions of each term of the right side."""

    outcome: str | None
    terms: tuple[tuple[str, ...], ...]  # the intercept is the term with no factors

    @property
    def factors(self) -> list[str]:
        """The expressions of the right side."""
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def expressions(self) -> list[str]:
        """The distinct expressions of both sides."""
        return list(dict.fromkeys([*([self.outcome] if self.outcome else []), *self.factors]))


def parse_formula(formula: Any) -> ParsedFormula:
    if not isinstance(formula, str):
        raise GMEError(f"formula must be a string such as 'y ~ x'; got {type(formula).__name__}.")
    return _parse_cached(formula)


@lru_cache(maxsize=256)
def _parse_cached(formula: str) -> ParsedFormula:
    left_terms, right_terms = _parse_sides(formula)
    outcomes = [factor for term in left_terms for factor in term]
    if len(outcomes) > 1:
        raise GMEError(f"The formula must have one outcome; got {outcomes}. Put arithmetic inside I().")
    return ParsedFormula(outcomes[0] if outcomes else None, right_terms)


def _parse_sides(formula: str) -> list[tuple[tuple[str, ...], ...]]:
    try:
        description = ModelDesc.from_formula(parse_tree(formula))
    except PatsyError as error:
        raise GMEError(f"Cannot read the formula: {error}") from error
    except RecursionError as error:
        raise GMEError("The formula is nested too deeply. Write it as a sum of terms.") from error
    return [
        tuple(tuple(factor.code for factor in term.factors) for term in side)
        for side in (description.lhs_termlist, description.rhs_termlist)
    ]


@lru_cache(maxsize=256)
def validate_powers(formula: str) -> None:
    """Raise for ``x**2``, which crosses x with itself and so is just x."""
    if "**" not in formula:
        return
    for node in iterate_nodes(parse_tree(formula)):
        if node.type == "**":
            base_code, exponent = (operand.origin.relevant_code() for operand in node.args)
            if all(part.type in ("PYTHON_EXPR", ":") for part in iterate_nodes(node.args[0])):
                base = f"({base_code.replace(':', ' * ')})" if node.args[0].type == ":" else base_code
                raise GMEError(
                    f"In a formula ** crosses terms, so it does nothing to {base_code!r}. For a power, write "
                    f"it inside I(), as in I({base}**{exponent})."
                )
