"""Format 2 to format 3 for the kind ``choice``."""

import numpy as np

from gmeest.io.format2.fits import FitConverter, SavedChain
from gmeest.io.format2.forms import (
    build_likelihood_expansion_points,
    convert_index_statistics,
    convert_likelihood_nuisance,
    convert_taylor_summary,
    mark_reused_supports,
)
from gmeest.io.format2.records import State, build_record, extend_record


class ChoiceConverter(FitConverter):
    """Converts a fit of `ChoiceGME`."""

    def convert_family(self) -> State:
        declared_categories = self.options["categories"]
        categories = declared_categories or self.state["model"]["designs"]["main"]["categories"]
        return build_record(
            "choice_family",
            categories=tuple(categories),
            is_declared=declared_categories is not None,
            base=self.options["base"],
        )

    def convert_estimator(self) -> State:
        return build_record("logit_estimator")

    def convert_spec(self) -> State:
        return mark_reused_supports(super().convert_spec(), self.options["chosen_supports"])

    def convert_nuisance(self, saved_regularization: State) -> State:
        """Only the last sample's level factor is saved, and only that one is needed to continue the chain."""
        constants = saved_regularization["constants"]
        is_last_sample = saved_regularization is self.state["sample"]["plan"]
        nuisance = convert_likelihood_nuisance(
            constants, self.chain.saved_statistics.get("levels") if is_last_sample else None
        )
        if "ties" not in constants:
            return nuisance
        return extend_record(nuisance, "multinomial_nuisance", contrast_weights=constants["ties"])

    def convert_statistics(self, chain: SavedChain) -> State:
        return convert_index_statistics(chain.saved_statistics, _count_indices(chain))

    def convert_loss_summary(self, chain: SavedChain) -> State:
        return convert_taylor_summary(chain.saved_statistics)

    def convert_expansion_points(self, chain: SavedChain) -> State:
        index_count = _count_indices(chain)
        mixing = 2**0.5 * (np.eye(index_count) - (1 - (index_count + 1) ** -0.5) / index_count)
        return build_likelihood_expansion_points(
            chain.saved_statistics, chain.params, chain.sample_count, mixing
        )

    def convert_diagnostics(self) -> State:
        return build_record("choice_diagnostics", diverging_names=self.fit_statistics["separating"])

    def convert_sample_statistics(self) -> State:
        fit_statistics = self.fit_statistics
        return build_record(
            "choice_statistics",
            log_likelihood=fit_statistics["log_likelihood"],
            null_log_likelihood=fit_statistics["null_log_likelihood"],
            is_weighted=fit_statistics["weighted"],
            total_entropy=fit_statistics["probability_entropy"],
            confusion_matrix=fit_statistics["predictions"],
        )


def _count_indices(chain: SavedChain) -> int:
    column_count = chain.saved_statistics["means"].shape[1] - 1
    return len(chain.params) // column_count


migrate_state = ChoiceConverter.migrate_state
