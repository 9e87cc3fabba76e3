"""Format 2 to format 3 for the kind ``system``."""

import numpy as np
import pandas as pd

from gmeest._jit import Array
from gmeest.io.format2.fits import FitConverter, SavedChain
from gmeest.io.format2.forms import (
    build_linear_expansion_points,
    convert_block_statistics,
    convert_linear_statistics,
    convert_linear_summary,
    convert_quadratic_summary,
)
from gmeest.io.format2.records import State, build_record, convert_rows, convert_support


class SystemConverter(FitConverter):
    """Converts a fit of `SystemGME`."""

    @property
    def _is_stacked(self) -> bool:
        return "error_support" in self.options

    def convert_family(self) -> State:
        return build_record("system_family")

    def convert_estimator(self) -> State:
        if not self._is_stacked:
            return build_record("gls_estimator")
        return build_record(
            "stacked_estimator",
            error_support=convert_support(self.options["error_support"]),
            is_three_sigma=self.options["three_sigma"],
        )

    def convert_sample(self, rows: State) -> State:
        arrays = rows["arrays"]
        exog = np.hstack([arrays[f"exog {index}"] for index in range(arrays["endog"].shape[1])])
        sample = convert_rows(rows | {"arrays": arrays | {"exog": exog}}, "system_sample")
        return sample | {"layout": self._build_layout(self._find_param_indices(rows))}

    def _find_param_indices(self, rows: State) -> Array:
        """Return the indices, among the fit's coefficients, of those of the sample with these ``rows``."""
        saved_chain = self.state["earlier"]
        previous_samples = (saved_chain and saved_chain["kept"]) or []
        indices = np.arange(len(self.chain.params))
        for sample in (self.state["sample"], *reversed(previous_samples)):
            if sample["rows"] is rows:
                break
            indices = indices[sample["earlier_positions"]]
        return indices

    def _build_layout(self, param_indices: Array) -> State:
        """Return the layout of some coefficients. Formulas share columns by name, and arrays do not."""
        designs = list(self.state["model"]["designs"].values())
        equation_indices = np.repeat(np.arange(len(designs)), [len(design["columns"]) for design in designs])
        names = np.array([name for design in designs for name in design["columns"]])[param_indices]
        shares_columns = designs[0]["formula"] is not None
        return build_record(
            "system_layout",
            equation_indices=equation_indices[param_indices],
            column_indices=pd.factorize(names)[0] if shares_columns else np.arange(len(names)),
            regressor_names=names.tolist(),
        )

    def convert_nuisance(self, saved_regularization: State) -> Array:
        return saved_regularization["constants"]["points" if self._is_stacked else "sums"]

    def convert_statistics(self, chain: SavedChain) -> State:
        return convert_block_statistics(chain.saved_statistics)

    def convert_loss_summary(self, chain: SavedChain) -> State:
        if not self._is_stacked:
            return convert_quadratic_summary(chain.saved_statistics)
        return build_record(
            "stacked_summary",
            linear_summary=convert_linear_summary(chain.saved_statistics),
            linear_statistics=convert_linear_statistics(chain.saved_statistics),
            error_points=chain.saved_statistics["points"],
        )

    def convert_expansion_points(self, chain: SavedChain) -> State | None:
        if not self._is_stacked:
            return None
        index_scale = 1 / float(chain.saved_statistics["mean_weight"][0])
        return build_linear_expansion_points(
            chain.saved_statistics, chain.params, chain.sample_count, index_scale
        )

    def convert_diagnostics(self) -> State:
        """Return the diagnostics. Format 2 counts sums for the stacked estimator too, which imposes none."""
        sum_count = 0 if self._is_stacked else self.fit_statistics["identities"]
        return build_record("system_diagnostics", sigma=self.fit_statistics["sigma"], sum_count=sum_count)

    def convert_sample_statistics(self) -> State:
        return build_record(
            "system_statistics", rsquared=self.fit_statistics["rsquared"], tss=self.fit_statistics["tss"]
        )


migrate_state = SystemConverter.migrate_state
