"""Format 2 to format 3 for the kind ``panel``."""

import numpy as np

from gmeest.io.format2.fits import SavedChain
from gmeest.io.format2.records import State, build_record, convert_rows, extend_record
from gmeest.io.format2.regression import RegressionConverter


class PanelConverter(RegressionConverter):
    """Converts a fit of `GME` or `GCE` with ``absorb``."""

    def convert_family(self) -> State:
        return super().convert_family() | {
            "absorbed": build_record("absorbed_factors", **self.options["absorbed"])
        }

    def convert_estimator(self) -> State:
        return extend_record(super().convert_estimator(), "within_estimator")

    def convert_sample(self, rows: State) -> State:
        return convert_rows(rows, "panel_sample", "error_points", "error_prior", "levels")

    def convert_statistics(self, chain: SavedChain) -> State:
        return extend_record(
            super().convert_statistics(chain),
            "panel_statistics",
            level_counts=chain.saved_statistics["levels"][0].astype(np.intp),
            singleton_count=self._count_singletons(chain),
        )

    def _count_singletons(self, chain: SavedChain) -> float:
        """Return the singletons of all samples; only the last one's if weighted rows were removed."""
        saved_statistics = chain.saved_statistics
        fitted_count = float(saved_statistics["count"][0])
        if chain.rows is not None:
            return float(sum(rows["frequencies"].sum() for rows in chain.rows)) - fitted_count
        if chain.is_current and self.previous_fit is not None:
            previous = self.previous_fit["derived"]["chain_summary"]["statistics"]
            previous_count = float(previous["moments"]["count"][0]) + previous["singleton_count"]
            return previous_count + self.state["fit"]["nobs"] - fitted_count
        if np.allclose(saved_statistics["weight"], fitted_count, 1e-12, 0.0):
            return float(np.round(saved_statistics["overall_weight"][0] - fitted_count, 6))
        return self.fit_statistics["singletons"] if chain.is_current else 0.0

    def convert_diagnostics(self) -> State:
        return extend_record(
            super().convert_diagnostics(),
            "panel_diagnostics",
            effects=self.fit_statistics["effects"],
            null_effects=None,
        )

    def convert_sample_statistics(self) -> State:
        return extend_record(
            super().convert_sample_statistics(),
            "within_statistics",
            within_tss=self.fit_statistics["within_tss"],
            singleton_count=self.fit_statistics["singletons"],
        )


migrate_state = PanelConverter.migrate_state
