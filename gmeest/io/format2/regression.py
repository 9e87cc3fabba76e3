"""Format 2 to format 3 for the kind ``regression``."""

import numpy as np

from gmeest.io.format2.fits import FitConverter, SavedChain
from gmeest.io.format2.forms import (
    build_linear_expansion_points,
    convert_linear_statistics,
    convert_linear_summary,
)
from gmeest.io.format2.records import State, build_record, convert_error_spec, convert_rows, convert_support


class RegressionConverter(FitConverter):
    """Converts a fit of `GME` or `GCE`."""

    def convert_family(self) -> State:
        row_wise = self.options["row_wise_errors"]
        row_wise_errors = build_record(
            "row_wise_errors",
            n_points=row_wise["n_points"],
            common_support=convert_support(self.options["errors"]["law"]),
            prior=row_wise["prior"],
            columns=tuple(row_wise["columns"]),
            are_points=row_wise["points"],
            has_row_prior=self._infer_has_row_prior(),
        )
        return build_record("linear_family", row_wise_errors=row_wise_errors, absorbed=None)

    def _infer_has_row_prior(self) -> bool | None:
        """Return whether ``error_prior`` had weights for each row, or None if the file does not show it."""
        has_common_support = self.options["errors"]["law"] is not None
        sample = self.state["sample"]
        if has_common_support and sample is not None:
            return "error_prior" in sample["rows"]["arrays"]
        if has_common_support:
            # Under a row-wise prior, a row's weight in the cross products is divided by its error's variance.
            saved_statistics = self.chain.saved_statistics
            return not np.allclose(
                saved_statistics["weight"],
                saved_statistics["mean_weight"] * saved_statistics["count"],
                1e-10,
                0.0,
            )
        if self.options["row_wise_errors"]["prior"] is not None:
            return False
        if sample is not None and np.ptp(sample["rows"]["arrays"]["error_prior"]) > 0:
            return True
        return None

    def convert_estimator(self) -> State:
        error_spec = convert_error_spec(self.options["errors"])
        return build_record("linear_estimator", error_spec=error_spec, form=self.options["form"])

    def convert_sample(self, rows: State) -> State:
        return convert_rows(rows, "linear_sample", "error_points", "error_prior")

    def convert_nuisance(self, saved_regularization: State) -> State | None:
        is_last_sample = saved_regularization is self.state["sample"]["plan"]
        return self._convert_cv_table() if is_last_sample else None

    def _convert_cv_table(self) -> State | None:
        columns = self.fit_statistics["cross_validation"]
        return None if columns is None else build_record("table", columns=columns)

    def convert_statistics(self, chain: SavedChain) -> State:
        return convert_linear_statistics(chain.saved_statistics)

    def convert_loss_summary(self, chain: SavedChain) -> State:
        return convert_linear_summary(chain.saved_statistics)

    def convert_expansion_points(self, chain: SavedChain) -> State | None:
        saved_statistics = chain.saved_statistics
        if "third_order" not in saved_statistics:  # format 2 has it only beside an inexact loss
            return None
        index_scale = 1.0
        if self.fit_statistics["noise_variance"] is not None:
            noise_weight = self.fit_statistics["noise_weight"]
            error_variance = self.fit_statistics["noise_variance"] * noise_weight / (1 - noise_weight)
            index_scale = float(
                saved_statistics["count"][0] / (saved_statistics["weight"][0] * error_variance)
            )
        return build_linear_expansion_points(saved_statistics, chain.params, chain.sample_count, index_scale)

    def convert_diagnostics(self) -> State:
        fit_statistics = self.fit_statistics
        return build_record(
            "error_diagnostics",
            scale=fit_statistics["scale"],
            equation_count=fit_statistics["equations"],
            errors_at_bound=fit_statistics["pressing_errors"],
            error_points=fit_statistics["error_support"],
            noise_weight=fit_statistics["noise_weight"],
            is_calibrated=fit_statistics["calibrated"],
            noise_variance=fit_statistics["noise_variance"],
            moment_multipliers=fit_statistics["moment_multipliers"],
            cv_table=self._convert_cv_table(),
        )

    def convert_sample_statistics(self) -> State:
        fit_statistics = self.fit_statistics
        return build_record(
            "regression_statistics",
            k_constant=fit_statistics["constant"],
            ssr=fit_statistics["ssr"],
            tss=fit_statistics["tss"],
        )


migrate_state = RegressionConverter.migrate_state
