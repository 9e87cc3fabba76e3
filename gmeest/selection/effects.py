"""A selection model's target for marginal effects."""

from dataclasses import dataclass

from gmeest._jit import Array
from gmeest.base.effect_averages import ResponseValues
from gmeest.base.effects import EffectTarget
from gmeest.base.family import Designs
from gmeest.base.regressors import list_varying_columns
from gmeest.selection.equations import SelectionSample
from gmeest.selection.family import SELECTION_PREFIX
from gmeest.selection.response import TARGET_DESCRIPTIONS, Response


@dataclass
class _RegressorColumns:
    """The index of a regressor in each equation's design, or None where it is absent."""

    outcome: int | None = None
    selection: int | None = None


def build_effect_target(response: Response, designs: Designs, sample: SelectionSample) -> EffectTarget:
    """Return the target on the equations that ``response`` uses. A regressor of both changes in both."""
    equations = slice(0 if response.uses_outcome else 1, 2 if response.uses_selection else 1)

    def evaluate(*matrices: Array) -> ResponseValues:
        exog = matrices[0] if response.uses_outcome else None
        selection_exog = matrices[-1] if response.uses_selection else None
        jacobian = response.compute_jacobian(exog, selection_exog)
        return response.predict(exog, selection_exog)[None], lambda weights: weights @ jacobian

    regressors = _match_regressors(designs, sample, response)
    return EffectTarget(
        which=response.which,
        description=TARGET_DESCRIPTIONS[response.which],
        evaluate=evaluate,
        designs=[designs["main"], designs["selection"]][equations],
        matrices=[sample.exog[0], sample.selection_exog[0]][equations],
        column_groups={name: [pair.outcome, pair.selection][equations] for name, pair in regressors.items()},
    )


def _match_regressors(
    designs: Designs, sample: SelectionSample, response: Response
) -> dict[str, _RegressorColumns]:
    """Return the columns of each regressor that ``response`` uses. Unnamed columns are matched by value."""
    outcome = designs["main"]
    selection = designs["selection"]
    exog = sample.exog[0, sample.is_selected]
    regressors = {}
    if response.uses_outcome:
        for index in list_varying_columns(outcome, exog):
            regressors[outcome.names[index]] = _RegressorColumns(outcome=index)
    if not response.uses_selection:
        return regressors
    outcome_names = {}
    if outcome.formula and selection.formula:
        outcome_names = {_sort_factors(name): name for name in regressors}
    for index in list_varying_columns(selection, sample.selection_exog[0]):
        name = selection.names[index]
        if response.uses_outcome and not (outcome.labelled and selection.labelled):
            is_equal = (exog == sample.selection_exog[0, sample.is_selected, index, None]).all(axis=0)
            name = outcome.names[is_equal.argmax()] if is_equal.any() else SELECTION_PREFIX + name
        name = outcome_names.get(_sort_factors(name), name)
        regressors.setdefault(name, _RegressorColumns()).selection = index
    return regressors


def _sort_factors(name: str) -> tuple[str, ...]:
    """Return a key that is the same for a:b and b:a."""
    return tuple(sorted(name.split(":")))
