"""A fit's regularization as users see it, and as ``support`` accepts it."""

from dataclasses import dataclass, fields, replace
from typing import Self

import pandas as pd

from gmeest.base.definition import ModelDefinition
from gmeest.entropy.program import Restrictions
from gmeest.estimation.problem import Problem
from gmeest.supports.regularization import Regularization


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class LabeledRegularization(Regularization):
    """The supports, priors, penalty weights, error support and restrictions under which a model was fitted.

    Given as ``support`` to a model of the same class and coefficients, it replaces all of those, and any
    ``constraints`` are added to its own. Columns keep the meaning that they had in its fit.
    """

    definition: ModelDefinition

    @classmethod
    def from_regularization(cls, regularization: Regularization, definition: ModelDefinition) -> Self:
        """Return ``regularization`` with the names and options of the model that selected it."""
        values = {field.name: getattr(regularization, field.name) for field in fields(Regularization)}
        return cls(**values, definition=definition)

    def summary_frame(self) -> pd.DataFrame:
        """Return each coefficient's bounds, prior mean, penalty weight, and whether it narrows the errors.

        Returns
        -------
        DataFrame
        """
        columns = {
            "lower": self.support.lower[0],
            "upper": self.support.upper[0],
            "prior_mean": self.support.prior_mean[0],
            "penalty_weight": self.penalty_weights[0],
            "is_informative": self.is_informative,
        }
        return pd.DataFrame(columns, index=self.definition.layout.names)

    def __repr__(self) -> str:
        return f"<Regularization of {self.param_count} coefficients; see summary_frame()>"


@dataclass(frozen=True, eq=False)
class FixedRegularizer:
    """A `Regularizer` that returns a regularization which was selected before, with further restrictions."""

    regularization: Regularization
    added_restrictions: Restrictions | None = None

    def __call__(self, problem: Problem) -> Regularization:
        values = {field.name: getattr(self.regularization, field.name) for field in fields(Regularization)}
        regularization = Regularization(**values)
        if self.added_restrictions is not None:
            regularization = replace(
                regularization, restrictions=self.added_restrictions.append_to(regularization.restrictions)
            )
        return problem.estimator.adapt_regularization(regularization, problem.sample)
