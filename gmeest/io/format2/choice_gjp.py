"""Format 2 to format 3 for the kind ``choice_gjp``."""

from gmeest.io.format2.choice import ChoiceConverter
from gmeest.io.format2.fits import SavedChain
from gmeest.io.format2.records import State, build_record, convert_support, extend_record


class GJPConverter(ChoiceConverter):
    """Converts a fit of `ChoiceGME` with ``estimator="gjp"``."""

    def convert_estimator(self) -> State:
        return build_record(
            "gjp_estimator",
            error_support=convert_support(self.options["error_support"]),
            scales_errors=self.options["scaled_by_rows"],
        )

    def convert_chain_summary(self, chain: SavedChain) -> None:
        """This estimator has no chains."""

    def convert_diagnostics(self) -> State:
        return extend_record(
            super().convert_diagnostics(),
            "gjp_diagnostics",
            error_points=self.fit_statistics["error_support"],
        )


migrate_state = GJPConverter.migrate_state
