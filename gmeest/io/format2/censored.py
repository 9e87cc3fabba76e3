"""Format 2 to format 3 for the kind ``censored``."""

import numpy as np

from gmeest._jit import Array
from gmeest.io.format2.fits import FitConverter, SavedChain
from gmeest.io.format2.forms import build_expansion_points, convert_index_statistics, mark_reused_supports
from gmeest.io.format2.records import (
    State,
    build_record,
    convert_loss,
    convert_plan,
    convert_rows,
    convert_support,
    extend_record,
)

# The sum "expansions" has the indices times sqrt(0.18).
_INDEX_SCALE = 1 / 0.18**0.5


class CensoredConverter(FitConverter):
    """Converts a fit of `CensoredGME`, with either estimator."""

    @property
    def _is_tobit(self) -> bool:
        return self.options["estimator"] == "tobit"

    def convert_family(self) -> State:
        return build_record("censored_family", **self.options["limits"])

    def convert_estimator(self) -> State:
        if self._is_tobit:
            return build_record("tobit_estimator")
        return build_record(
            "inequality_estimator",
            error_supports=convert_support(self.options["error_supports"]),
            is_automatic=self.options["automatic_errors"],
        )

    def convert_spec(self) -> State:
        return mark_reused_supports(super().convert_spec(), self.options["chosen_supports"])

    def convert_sample(self, rows: State) -> State:
        return convert_rows(rows, "censored_sample", "side", "lower", "upper")

    def convert_regularization(self, saved_regularization: State) -> State:
        if self._is_tobit:
            return convert_plan(
                saved_regularization, _convert_tobit_nuisance(saved_regularization["constants"])
            )
        rows = self.state["sample"]["rows"]
        weights = 1.0 if rows["weights"] is None else rows["weights"]
        mean_weight = np.sum(rows["frequencies"] * weights) / rows["frequencies"].sum()
        error_supports = _select_error_supports(
            saved_regularization["error_support"], rows["arrays"]["side"] != 0
        )
        return convert_plan(saved_regularization, error_supports) | {"mean_weight": np.array([mean_weight])}

    def convert_chain_summary(self, chain: SavedChain) -> State | None:
        return super().convert_chain_summary(chain) if self._is_tobit else None

    def convert_statistics(self, chain: SavedChain) -> State:
        statistics = convert_index_statistics(chain.saved_statistics)
        return extend_record(statistics, "tobit_statistics", side_counts=self._count_sides(chain)[None])

    def _count_sides(self, chain: SavedChain) -> Array:
        """Return the counts of rows by side. Those of the censored rows are NaN if they need removed rows."""
        if chain.rows is not None:
            sides = np.concatenate([rows["arrays"]["side"] for rows in chain.rows]).astype(np.intp)
            return np.bincount(sides + 1, np.concatenate([rows["frequencies"] for rows in chain.rows]), 3)
        if chain.is_current and chain.sample_count == 1:
            return self.fit_statistics["counts"]
        if chain.is_current and self.previous_fit is not None:
            previous_statistics = self.previous_fit["derived"]["chain_summary"]["statistics"]
            return previous_statistics["side_counts"][0] + self.fit_statistics["counts"]
        return np.array([np.nan, chain.saved_statistics["seen_rows"][0], np.nan])

    def convert_loss_summary(self, chain: SavedChain) -> State:
        return build_record(
            "tobit_summary",
            loss=convert_loss(chain.saved_statistics["censored"]),
            uncensored_loss=convert_loss(chain.saved_statistics["seen"]),
            uncensored_weight=chain.saved_statistics["seen_weight"],
        )

    def convert_expansion_points(self, chain: SavedChain) -> State:
        """Format 2 has the displacement. Its expectation is computed with sigma fixed, and so cancels it."""
        saved_statistics = chain.saved_statistics
        displacement = _INDEX_SCALE * saved_statistics["expansions"]
        nobs = float(saved_statistics["count"][0])
        loss = np.concatenate([saved_statistics["seen"], saved_statistics["censored"]], axis=1) * np.sqrt(
            nobs / saved_statistics["total_weight"][0]
        )
        param_count = len(chain.params)
        points = build_expansion_points(
            displacement[:, :, :param_count], chain.params, loss[:, :, :param_count], nobs, chain.sample_count
        )
        return points | {"displacement": convert_loss(displacement)}

    def convert_diagnostics(self) -> State:
        fit_statistics = self.fit_statistics
        return build_record(
            "censored_diagnostics",
            sigma=fit_statistics["sigma"],
            log_sigma_gradient=fit_statistics["sigma_slope"],
            log_sigma_variance=fit_statistics["sigma_variance"],
            rank=fit_statistics["rank"],
            undetermined_names=fit_statistics["unseen"],
        )

    def convert_sample_statistics(self) -> State:
        fit_statistics = self.fit_statistics
        return build_record(
            "censored_statistics",
            log_likelihood=fit_statistics["log_likelihood"],
            null_log_likelihood=fit_statistics["null_log_likelihood"],
            is_weighted=fit_statistics["weighted"],
            side_counts=fit_statistics["counts"],
        )


def _convert_tobit_nuisance(constants: State) -> State:
    factor = constants["stabiliser"] / constants["index_unit"][:, None, None]
    return build_record(
        "tobit_nuisance",
        stabilizer=build_record(
            "quadratic_loss", factor=factor, target=np.vecdot(factor, constants["free_fit"][:, None])
        ),
        start_params=constants["start"],
        level_factor=None,
        sigma=constants["sigma"],
        df_fraction=constants["df_share"],
    )


def _select_error_supports(row_supports: State, is_censored: Array) -> State | None:
    """Return the error supports of an uncensored and of a censored row, from those of all the rows."""
    row_indices = [is_censored.argmin(), is_censored.argmax()]
    arrays = {
        key: values if values is None or values.shape[1] == 1 else values[:, row_indices]
        for key, values in row_supports.items()
    }
    return convert_support(arrays)


migrate_state = CensoredConverter.migrate_state
