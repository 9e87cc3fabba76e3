"""Read ``"y ~ w + [x ~ z1 + z2]"`` as two formulas in patsy's language."""

import re
from typing import Any

from gmeest.data.design import Design
from gmeest.data.formula.design import FormulaDesign
from gmeest.data.formula.parsing import parse_formula
from gmeest.errors import GMEError

_QUOTED_PATTERN = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1""")
_INNERMOST_PATTERN = re.compile(r"\([^()]*\)|(?<=[\w)])\[[^\[\]~]*\]")
_BRACKET_PATTERN = re.compile(r"\[(?P<endogenous>[^\[\]~]*)~(?P<instruments>[^\[\]~]*)\]")
_EXAMPLE = "'y ~ w + [x ~ z1 + z2]', where z1 and z2 are the instruments for x"


def split_formula(formula: Any) -> dict[str, str]:
    """Return the formulas "main" and "instruments". The latter includes the exogenous regressors."""
    if not isinstance(formula, str):
        raise GMEError(f"formula must be a string such as {_EXAMPLE}; got {type(formula).__name__}.")
    masked = _mask_nested_text(formula)
    brackets = list(_BRACKET_PATTERN.finditer(masked))
    tilde_index = masked.find("~")
    has_empty_side = any(not side.strip() for bracket in brackets for side in bracket.groups())
    if not brackets or tilde_index > brackets[0].start() or has_empty_side:
        raise GMEError(
            f"The formula needs an outcome, endogenous regressors and instruments. Write it as {_EXAMPLE}."
        )
    main = _replace_brackets(formula, brackets, "endogenous")
    instruments = _replace_brackets(formula, brackets, "instruments")[tilde_index:]
    exogenous_terms = set(map(frozenset, parse_formula(instruments).terms))
    for bracket in brackets:
        for term in parse_formula(formula[slice(*bracket.span("endogenous"))]).terms:
            if term and frozenset(term) in exogenous_terms:
                raise GMEError(
                    f"{':'.join(term)!r} is endogenous, so it cannot also be an instrument or appear "
                    f"outside the brackets. Write it as {_EXAMPLE}."
                )
    outcome = parse_formula(main).outcome
    if outcome in parse_formula(instruments).factors:
        raise GMEError(f"{outcome!r} is the outcome, so it cannot be an instrument or a regressor.")
    return {"main": main, "instruments": instruments}


def _replace_brackets(formula: str, brackets: list[re.Match[str]], side: str) -> str:
    """Return ``formula`` with each of the ``brackets`` replaced by one ``side`` of it, in parentheses."""
    text = formula
    for bracket in reversed(brackets):
        terms = formula[slice(*bracket.span(side))].strip()
        text = f"{text[: bracket.start()]}({terms}){text[bracket.end() :]}"
    return text


def validate_exogenous_terms(main: Design, instruments: Design) -> None:
    """Raise if an instrument or exogenous term reads all the variables of an endogenous term in its own row.

    A factor that reads other rows, such as a lag, counts as a variable of its own.
    """
    exogenous_terms = _get_term_variables(instruments)
    exogenous_keys = set(map(frozenset, exogenous_terms))
    for term, variables in _get_term_variables(main).items():
        if not variables or frozenset(term) in exogenous_keys:
            continue
        for other, other_variables in exogenous_terms.items():
            if variables <= other_variables:
                raise GMEError(
                    f"{':'.join(other)!r} is used as an instrument, but is a function of the endogenous "
                    f"{':'.join(term)!r}. Move it to the left of ~ in the brackets and add an instrument, as "
                    "in [x + x:w ~ z + z:w]. If it is exogenous, compute it beforehand as a column."
                )


def _get_term_variables(design: Design) -> dict[tuple[str, ...], set[Any]]:
    assert isinstance(design, FormulaDesign)
    parsed = parse_formula(design.formula)
    variables = {
        code: design.scope.labels(code) if design.factor_states[code].is_row_wise else [code]
        for code in parsed.factors
    }
    return {term: {label for code in term for label in variables[code]} for term in parsed.terms}


def _mask_nested_text(formula: str) -> str:
    """Return ``formula`` with an underscore for each character of quoted text, parentheses and subscripts."""

    def mask_match(match: re.Match[str]) -> str:
        return "_" * len(match[0])

    masked = _QUOTED_PATTERN.sub(mask_match, formula)
    while _INNERMOST_PATTERN.search(masked):
        masked = _INNERMOST_PATTERN.sub(mask_match, masked)
    return masked
