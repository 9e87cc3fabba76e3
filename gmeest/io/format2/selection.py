"""Format 2 to format 3 for the kind ``selection``. Format 2 prefixes each equation's sums and constants."""

import numpy as np
from scipy.linalg import block_diag

from gmeest._jit import Array
from gmeest.io.format2.fits import FitConverter, SavedChain
from gmeest.io.format2.forms import (
    build_expansion_points,
    compute_design_factor,
    convert_index_statistics,
    convert_likelihood_nuisance,
    convert_linear_statistics,
    convert_linear_summary,
    convert_taylor_summary,
)
from gmeest.io.format2.records import (
    State,
    add_batch_axis,
    build_record,
    convert_cross_products,
    convert_error_spec,
    convert_loss,
    convert_plan,
    convert_rows,
    select_prefix,
)


class SelectionConverter(FitConverter):
    """Converts a fit of `SampleSelectionGME`."""

    @property
    def _has_mills(self) -> bool:
        return self.options["estimator"] == "control_function"

    def convert_family(self) -> State:
        return build_record(
            "selection_family",
            estimator_name=self.options["estimator"],
            has_common_support=tuple(self.options["one_for_all"]),
        )

    def convert_estimator(self) -> State:
        error_spec = convert_error_spec(self.options["errors"])
        if self._has_mills:
            return build_record("control_function_estimator", error_spec=error_spec)
        return build_record(
            "latent_estimator",
            error_spec=error_spec,
            latent_points=self.options["latent_support"],
            selection_error_points=self.options["selection_error_support"],
        )

    def convert_sample(self, rows: State) -> State:
        selection_exog = add_batch_axis(rows["arrays"]["selection"])
        return convert_rows(rows, "selection_sample", "selected") | {"selection_exog": selection_exog}

    def convert_nuisance(self, saved_regularization: State) -> State:
        constants = select_prefix(saved_regularization["constants"], "selection_")
        if self._has_mills:
            nuisance = convert_likelihood_nuisance(constants)
        else:
            nuisance = build_record(
                "latent_supports", latent_points=constants["latent"], error_points=constants["errors"]
            )
        return build_record("selection_nuisance", mean_weight=constants["mean_weight"], nuisance=nuisance)

    def convert_regularization(self, saved_regularization: State) -> State:
        outcome_constants = select_prefix(saved_regularization["constants"], "outcome_")
        return convert_plan(
            saved_regularization | {"constants": outcome_constants},
            self.convert_nuisance(saved_regularization),
        )

    def convert_statistics(self, chain: SavedChain) -> State:
        return build_record(
            "selection_statistics", outcome_range=chain.saved_statistics.get("outcome_extent")
        )

    def convert_loss_summary(self, chain: SavedChain) -> State:
        outcome_sums = select_prefix(chain.saved_statistics, "outcome_")
        selection_sums = select_prefix(chain.saved_statistics, "selection_")
        outcome = build_record(
            "equation_summary",
            summary=convert_linear_summary(outcome_sums),
            statistics=convert_linear_statistics(outcome_sums),
        )
        if not self._has_mills:
            selection = build_record(
                "equation_summary",
                summary=build_record("augmented_loss_summary", loss=convert_loss(selection_sums["loss"])),
                statistics=build_record(
                    "indicator_statistics", moments=convert_cross_products(selection_sums)
                ),
            )
            return build_record("latent_summary", outcome=outcome, selection=selection)
        selection = build_record(
            "equation_summary",
            summary=convert_taylor_summary(selection_sums),
            statistics=convert_index_statistics(selection_sums),
        )
        return build_record(
            "control_summary",
            outcome=outcome,
            selection=selection,
            delta_sum=outcome_sums["delta"],
            complement_loss=convert_loss(outcome_sums["unexplained"]),
        )

    def convert_expansion_points(self, chain: SavedChain) -> State:
        outcome_index, outcome_hessian = self._compute_outcome_factors(chain)
        selection_index, selection_hessian = self._compute_selection_factors(chain)
        return build_expansion_points(
            block_diag(outcome_index, selection_index)[None],
            chain.params,
            block_diag(outcome_hessian, selection_hessian)[None],
            float(chain.saved_statistics["selection_count"][0]),
            chain.sample_count,
        )

    def _compute_outcome_factors(self, chain: SavedChain) -> tuple[Array, Array]:
        """Return the outcome equation's index factor, and a factor of its estimates' inverse covariance."""
        saved_statistics = select_prefix(chain.saved_statistics, "outcome_")
        factor = compute_design_factor(saved_statistics)[0] / np.sqrt(saved_statistics["mean_weight"][0])
        if self._has_mills:  # from the columns [x, m + delta z'g, -delta z] to [x, m]
            selection_count = chain.saved_statistics["selection_means"].shape[1] - 1
            factor, slopes = np.split(factor, [-selection_count], axis=1)
            factor[:, -1] += slopes @ chain.params[-selection_count:]
        hessian_factor = factor / (self.fit_statistics["sigma"] or 1.0)
        errors = self.options["errors"]
        is_quadratic = errors["rule"] == "automatic" and errors["noise_weight"] is None
        index_factor = factor[:0] if is_quadratic else factor / np.std(self.fit_statistics["error_support"])
        return index_factor, hessian_factor

    def _compute_selection_factors(self, chain: SavedChain) -> tuple[Array, Array]:
        """Return the same for the second equation. Inequalities add no information."""
        saved_statistics = select_prefix(chain.saved_statistics, "selection_")
        if self._has_mills:
            mean_weight = saved_statistics["total_weight"][0] / saved_statistics["count"][0]
            index_factor = compute_design_factor(saved_statistics)[0]
            return index_factor, saved_statistics["loss"][0, :, :-1] / np.sqrt(mean_weight)
        score_scale = chain.memory["covariance"]["level"][0, -1]
        index_factor = np.sqrt(score_scale) * saved_statistics["expansions"][0, :, :-2]
        return index_factor, np.zeros((1, index_factor.shape[1]))

    def convert_diagnostics(self) -> State:
        fit_statistics = self.fit_statistics
        latent = None
        if not self._has_mills:
            latent = build_record(
                "latent_diagnostics",
                latent_points=fit_statistics["latent_support"],
                error_points=fit_statistics["selection_error_support"],
                latent_entropy=fit_statistics["latent_entropy"],
                noise_entropy=fit_statistics["selection_noise_entropy"],
            )
        return build_record(
            "selection_diagnostics",
            sigma=fit_statistics["sigma"],
            error_points=fit_statistics["error_support"],
            noise_variance=fit_statistics["noise_variance"],
            is_separated=fit_statistics["separated"],
            has_exclusion=fit_statistics["has_exclusion"],
            mills_bias=fit_statistics["mills_bias"] if self._has_mills else 0.0,
            latent=latent,
        )

    def convert_sample_statistics(self) -> State:
        fit_statistics = self.fit_statistics
        return build_record(
            "outcome_statistics",
            nobs_selected=fit_statistics["selected"],
            ssr=fit_statistics["ssr"],
            tss=fit_statistics["tss"],
        )


migrate_state = SelectionConverter.migrate_state
