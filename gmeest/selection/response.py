"""The model's predictions, of the form x'beta + c h(z'g), and their derivatives by the coefficients."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from gmeest._jit import Array
from gmeest.errors import GMEError, validate_names
from gmeest.estimation.normal import compute_mills_ratio
from gmeest.selection.equations import SelectionSample
from gmeest.selection.family import CONTROL_FUNCTION, LIKELIHOOD

TARGET_DESCRIPTIONS = {
    "mean": "the unconditional mean of the outcome",
    "selected": "the mean of the outcome given selection",
    "unselected": "the mean of the outcome given no selection",
    "prob": "the probability of selection",
}


@dataclass(frozen=True, eq=False)
class Response:
    """The target ``which`` at given coefficients.

    ``theta`` is rho sigma, or None under the latent estimator. ``theta_gradient`` is its gradient by the
    coefficients of the errors' distribution.
    """

    which: str
    outcome_params: Array
    theta: float | None
    theta_gradient: list[float]
    selection_params: Array

    @classmethod
    def from_params(cls, which: str, params: Array, outcome_count: int, estimator_name: str) -> Self:
        """Split ``params``, of which the first ``outcome_count`` belong to the outcome's regressors."""
        validate_names("value of which", [which], TARGET_DESCRIPTIONS)
        theta = None
        gradient = []
        if estimator_name == CONTROL_FUNCTION:
            theta = float(params[outcome_count])
            gradient = [1.0]
        elif estimator_name == LIKELIHOOD:
            rho = float(np.tanh(params[outcome_count]))
            sigma = float(np.exp(params[outcome_count + 1]))
            theta = rho * sigma
            gradient = [sigma * (1 - rho**2), theta]
        elif which in ("unselected", "prob"):
            raise build_latent_error(TARGET_DESCRIPTIONS[which])
        return cls(which, params[:outcome_count], theta, gradient, params[outcome_count + len(gradient) :])

    @property
    def param_count(self) -> int:
        """The number of coefficients."""
        return len(self.outcome_params) + len(self.theta_gradient) + len(self.selection_params)

    @property
    def uses_outcome(self) -> bool:
        """Whether the target has the term x'beta."""
        return self.which != "prob"

    @property
    def uses_selection(self) -> bool:
        """Whether the target has the term c h(z'g)."""
        return self.which != "mean" and self.theta is not None

    @property
    def selection_scale(self) -> float:
        """The factor c."""
        return 1.0 if self.which == "prob" else self.theta or 0.0

    def evaluate_link(self, selection_exog: Array) -> tuple[Array, Array, Array]:
        """Return h and its first two derivatives at z'g, for each row z of ``selection_exog``."""
        index = selection_exog @ self.selection_params
        if self.which == "prob":
            density = np.exp(-(index**2) / 2) / np.sqrt(2 * np.pi)
            return special.ndtr(index), density, -index * density
        sign = 1.0 if self.which == "selected" else -1.0
        mills, excess = compute_mills_ratio(sign * index)
        delta = mills * excess
        return sign * mills, -delta, sign * (delta * excess - mills * (1 - delta))

    def predict(self, exog: Array | None, selection_exog: Array | None) -> Array:
        """Return the target for each row. The term of a matrix that is None is omitted."""
        predictions = 0.0 if exog is None else exog @ self.outcome_params
        if selection_exog is not None:
            predictions = predictions + self.selection_scale * self.evaluate_link(selection_exog)[0]
        return np.asarray(predictions)

    def predict_selected_rows(self, sample: SelectionSample) -> Array:
        """Return `predict` on the selected rows of a batch of one."""
        selection_exog = sample.selection_exog[0, sample.is_selected] if self.uses_selection else None
        return self.predict(sample.exog[0, sample.is_selected], selection_exog)

    def compute_residuals(self, sample: SelectionSample) -> Array:
        """Return the selected outcomes less `predict_selected_rows`."""
        return sample.endog[0, sample.is_selected] - self.predict_selected_rows(sample)

    def compute_jacobian(self, exog: Array | None, selection_exog: Array | None) -> Array:
        """Return the derivatives of `predict`, of shape (row_count, param_count)."""
        rows = exog if selection_exog is None else selection_exog
        assert rows is not None
        outcome_count = len(self.outcome_params)
        jacobian = np.zeros((len(rows), self.param_count))
        if exog is not None:
            jacobian[:, :outcome_count] = exog
        if selection_exog is not None:
            link, derivative, _ = self.evaluate_link(selection_exog)
            boundary = outcome_count + len(self.theta_gradient)
            if self.uses_outcome:
                jacobian[:, outcome_count:boundary] = np.outer(link, self.theta_gradient)
            jacobian[:, boundary:] = self.selection_scale * derivative[:, None] * selection_exog
        return jacobian


def build_latent_error(quantity: str) -> GMEError:
    """Return the error for a ``quantity`` that needs a distribution of selection, which "latent" lacks."""
    return GMEError(
        f"estimator='latent' cannot give {quantity}: its second equation only bounds the unselected rows, "
        "and shares nothing with the first. Use estimator='control_function'."
    )
