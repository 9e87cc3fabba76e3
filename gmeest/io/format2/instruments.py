"""Format 2 to format 3 for the kind ``instruments``."""

import numpy as np

from gmeest.io.format2.fits import FitConverter, SavedChain
from gmeest.io.format2.forms import convert_block_statistics, convert_quadratic_summary
from gmeest.io.format2.records import State, build_record, convert_rows, convert_support


class IVConverter(FitConverter):
    """Converts a fit of `IVGME`."""

    def convert_family(self) -> State:
        array_roles = None
        if self.options["roles"] is not None:
            exogenous_names, repeated_names = self.options["roles"]
            array_roles = build_record(
                "array_roles", exogenous_names=exogenous_names, repeated_instrument_names=repeated_names
            )
        return build_record("iv_family", formula=self.options["formula"], array_roles=array_roles)

    def convert_estimator(self) -> State:
        if "error_support" not in self.options:
            return build_record("fuller_estimator")
        return build_record(
            "moment_estimator",
            error_support=convert_support(self.options["error_support"]),
            is_three_sigma=self.options["three_sigma"],
        )

    def convert_sample(self, rows: State) -> State:
        """Return the sample. An earlier one has the leading columns of the fit's design."""
        designs = self.state["model"]["designs"]
        roles = self.options["roles"]
        exogenous_names = ["Intercept", *designs["instruments"]["columns"]] if roles is None else roles[0]
        names = designs["main"]["columns"][: rows["arrays"]["exog"].shape[1]]
        is_endogenous = ~np.isin(names, exogenous_names)
        return convert_rows(rows, "iv_sample", "instruments") | {"is_endogenous": is_endogenous}

    def convert_statistics(self, chain: SavedChain) -> State:
        return convert_block_statistics(chain.saved_statistics)

    def convert_loss_summary(self, chain: SavedChain) -> State:
        """Return the summary. The moment estimator has no score scale in format 2, and does not read one."""
        return convert_quadratic_summary({"level": np.ones((1, len(chain.params)))} | chain.saved_statistics)

    def convert_diagnostics(self) -> State:
        reduced_form = self.fit_statistics["reduced_form"]
        return build_record(
            "iv_diagnostics",
            coefficients=reduced_form["coefficients"],
            error_products=reduced_form["squares"],
            df=reduced_form["df"],
            overid_count=reduced_form["spare"],
            origin=reduced_form["origin"],
            units=reduced_form["units"],
            kappa=reduced_form["kappa"],
            is_pooled=self.fit_statistics["complete"],
        )

    def convert_sample_statistics(self) -> State:
        return build_record("iv_statistics", ssr=self.fit_statistics["ssr"], tss=self.fit_statistics["tss"])


migrate_state = IVConverter.migrate_state
