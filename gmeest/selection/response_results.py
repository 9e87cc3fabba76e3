"""The predictions and marginal effects of a fitted selection model."""

from typing import Any

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.base.effects import EffectOptions, estimate_marginal_effects, pool_chain_rows
from gmeest.base.prediction import build_prediction
from gmeest.data.frames import is_table
from gmeest.errors import GMEError
from gmeest.selection.effects import build_effect_target
from gmeest.selection.equation_results import EquationResults
from gmeest.selection.margins import MarginalEffects
from gmeest.selection.response import Response


class ResponseResults(EquationResults):
    """The methods that evaluate a `Response`."""

    def _read_regressors(
        self, response: Response, exog: Any, selection: Any, transform: bool
    ) -> tuple[Array | None, Array | None, pd.Index | None]:
        """Return the design matrix of each equation that ``response`` uses, and the labels of the rows."""
        if exog is None and selection is None:
            sample = self._sample
            return (
                sample.exog[0] if response.uses_outcome else None,
                sample.selection_exog[0] if response.uses_selection else None,
                self._data.index,
            )
        outcome_design = self.model.design
        selection_design = self.model.selection_design
        if not transform:
            outcome_design = outcome_design.to_array_design()
            selection_design = selection_design.to_array_design()
        if not response.uses_outcome:
            return None, *selection_design.exog(exog if selection is None else selection)

        if response.uses_selection and selection is None:
            has_names = selection_design.labelled and (is_table(exog) or isinstance(exog, pd.Series))
            if not (has_names or selection_design.formula):
                raise GMEError(
                    f"which={response.which!r} needs the selection regressors too: pass selection=."
                )
            selection = exog
        if exog is None:
            raise GMEError(f"which={response.which!r} needs the outcome's regressors: pass exog.")
        outcome_exog, index = outcome_design.exog(exog)
        if not response.uses_selection:
            return outcome_exog, None, index
        selection_exog, selection_index = selection_design.exog(selection)
        has_same_labels = index is None or selection_index is None or index.equals(selection_index)
        if len(outcome_exog) != len(selection_exog) or not has_same_labels:
            raise GMEError("exog and selection must hold the same rows, in the same order.")
        return outcome_exog, selection_exog, selection_index if index is None else index

    def predict(
        self, exog: Any = None, which: str = "mean", *, selection: Any = None, transform: bool = True
    ) -> Any:
        """Predict, by default on all the rows of the fit.

        Parameters
        ----------
        exog : DataFrame, dict or array, optional
            Columns are matched by name. A row with a missing value gives NaN.
        which : {"mean", "selected", "unselected", "prob"}
            The unconditional mean x'beta, the mean given selection, the mean given no selection, or the
            probability of selection. The latent estimator has only the first two, which it cannot tell apart.
        selection : array_like, optional
            For a model made from arrays, the selection regressors, unless ``exog`` holds them by name.
        transform : bool
            False if the rows hold the designs' columns, and not the formulas' variables.

        Returns
        -------
        Series, or an array for rows without labels
        """
        response = self._build_response(which)
        outcome_exog, selection_exog, index = self._read_regressors(response, exog, selection, transform)
        predictions = response.predict(outcome_exog, selection_exog)
        return predictions if index is None else pd.Series(predictions, index=index)

    def get_prediction(
        self, exog: Any = None, which: str = "mean", *, selection: Any = None, transform: bool = True
    ) -> Any:
        """Return `predict` with delta-method standard errors and intervals, as statsmodels gives them.

        Parameters
        ----------
        exog, which, selection, transform
            As in `predict`.

        Returns
        -------
        PredictionResults
        """
        from statsmodels.regression.linear_model import PredictionResults

        response = self._build_response(which)
        outcome_exog, selection_exog, index = self._read_regressors(response, exog, selection, transform)
        mean = response.predict(outcome_exog, selection_exog)
        jacobian = response.compute_jacobian(outcome_exog, selection_exog)
        variances = self.uncertainty.covariance.transform_variances(jacobian)
        if which == "prob":
            return build_prediction(self, pd.Series(mean, index), variances, 0.0, 1.0)
        if selection_exog is None:
            noise_variance = np.full(len(mean), self.sigma**2)
        else:
            noise_variance = self.sigma**2 * (1 + self.rho**2 * response.evaluate_link(selection_exog)[1])
        distribution = "t" if self.use_t else "norm"
        return PredictionResults(
            mean, variances, noise_variance, self.df_resid_inference, distribution, index
        )

    def get_margeff(
        self, which: str = "selected", at: str = "overall", dummy: bool = False, **options: Any
    ) -> MarginalEffects:
        """Return each variable's marginal effect on a prediction, with delta-method standard errors.

        Parameters
        ----------
        which : {"selected", "mean", "unselected", "prob"}
            What is affected, as in `predict`. The average is over all the rows, selected or not.
        at, dummy, **options
            As in `GMEResults.get_margeff`: ``method``, ``atexog``, ``by`` and ``data``.

        Returns
        -------
        MarginalEffects
        """
        results = pool_chain_rows(self)
        target = build_effect_target(self._build_response(which), self.model.designs, results._sample)
        return estimate_marginal_effects(
            results, [target], EffectOptions(at, dummy, **options), MarginalEffects
        )
