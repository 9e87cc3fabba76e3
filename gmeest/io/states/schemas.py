"""The saved keys of the records that several families share."""

from dataclasses import replace

from gmeest.base.definition import DataSchema, ModelDefinition
from gmeest.base.family import Family
from gmeest.base.fit_record import DerivedValues, FitRecord, PredictionError
from gmeest.base.likelihood_results import LikelihoodStatistics
from gmeest.base.options import Constraints
from gmeest.data.arrays import ArrayDesign
from gmeest.data.formula.design import FormulaDesign
from gmeest.data.stored import StoredValue
from gmeest.entropy.cross_products import CrossProducts
from gmeest.entropy.program import QuadraticLoss, Restrictions
from gmeest.entropy.support import Support
from gmeest.estimation.likelihood import IndexStatistics, LikelihoodNuisance
from gmeest.estimation.linear import LinearEstimator
from gmeest.estimation.linear_summaries import Departures, LinearSample, LinearStatistics, LinearSummary
from gmeest.estimation.quadratic import BlockStatistics, QuadraticSummary
from gmeest.estimation.sample import Sample
from gmeest.estimation.summaries import AugmentedLossSummary, LossSummary
from gmeest.estimation.taylor import CubicTerm, TaylorSummary
from gmeest.io.designs import (
    decode_design,
    decode_stored,
    encode_design,
    encode_stored,
)
from gmeest.io.records import Converter, Schema, State
from gmeest.sequential.approximation import ExpansionPoints
from gmeest.sequential.history import DriftHistory, DriftObjective, DriftRates, SampleLoss
from gmeest.sequential.options import FitOptions, replace_generator_with_seed
from gmeest.sequential.state import ChainState, LabeledSample, StoredSample, StoredSamples, link_samples
from gmeest.sequential.summary import ChainCovariance, ChainSummary, Transition
from gmeest.supports.error_support import ErrorSpec
from gmeest.supports.regularization import ErrorTerm, Regularization
from gmeest.supports.specification import SupportSpec

SAMPLE_KEYS = "endog exog frequencies weights"
LINEAR_SAMPLE_KEYS = f"{SAMPLE_KEYS} error_points error_prior"
LINEAR_STATISTICS_KEYS = "moments mean_weight within_ssr within_df outcome_range absorbed_df raw_moments"
INDEX_STATISTICS_KEYS = "moments total_weight index_count"
LIKELIHOOD_NUISANCE_KEYS = "stabilizer start_params level_factor"
LIKELIHOOD_STATISTICS_KEYS = "log_likelihood null_log_likelihood is_weighted"

_FIT_OPTIONS = Schema("fit_options", FitOptions, "method cov_type cov_kwds use_t bias_aware memory")
_DEFINITION = Schema("model_definition", ModelDefinition, "schema estimator spec constraints")


def _encode_fit_options(options: FitOptions) -> State:
    return _FIT_OPTIONS.encode(
        replace(options, cov_kwds=options.cov_kwds and replace_generator_with_seed(options.cov_kwds))
    )


def _encode_labeled_sample(data: LabeledSample) -> State:
    if data.dataset is not None:
        data.dataset.validate_unchanged()
    return {"sample": data.sample, "labels": data.index, "label_columns": data.label_columns}


SHARED_SCHEMAS: tuple[Schema | Converter, ...] = (
    # The entropy program.
    Schema("support", Support, "points weights natural_params"),
    Schema("quadratic_loss", QuadraticLoss, "factor target"),
    Schema("restrictions", Restrictions, "matrix bound is_equality labels"),
    Schema("cross_products", CrossProducts, "count=row_count weight=total_weight mean factor"),
    # Supports. A model saves its restrictions as the user gave them.
    Schema(
        "support_spec",
        SupportSpec,
        "support is_automatic point_counts n_points is_common prior_mean empirical_bayes bounds is_reused "
        "is_normal?",
    ),
    Schema("error_spec", ErrorSpec, "rule support noise_weight noise_variance"),
    Schema("error_term", ErrorTerm, "support noise_ratio is_calibrated unit_variance"),
    Schema(
        "regularization",
        Regularization,
        "support penalty_weights is_informative is_unpenalized null_space_inflation restrictions errors "
        "mean_weight nuisance",
    ),
    # The shared estimators.
    Schema("sample", Sample, SAMPLE_KEYS),
    Schema("loss_summary", LossSummary, "loss"),
    Schema("augmented_loss_summary", AugmentedLossSummary, "loss"),
    Schema("linear_estimator", LinearEstimator, "error_spec form"),
    Schema("linear_sample", LinearSample, LINEAR_SAMPLE_KEYS),
    Schema("linear_statistics", LinearStatistics, LINEAR_STATISTICS_KEYS),
    Schema("linear_summary", LinearSummary, "loss departures max_residual"),
    Schema("departures", Departures, "relative_curvature squared_multipliers squared_residuals"),
    Schema("block_statistics", BlockStatistics, "moments nobs block_widths"),
    Schema("quadratic_summary", QuadraticSummary, "loss score_scale"),
    Schema("index_statistics", IndexStatistics, INDEX_STATISTICS_KEYS),
    Schema("likelihood_nuisance", LikelihoodNuisance, LIKELIHOOD_NUISANCE_KEYS),
    Schema("taylor_summary", TaylorSummary, "loss cubic level_factor score_factor"),
    Schema("cubic_term", CubicTerm, "basis derivatives params"),
    # Chains.
    Schema(
        "transition",
        Transition,
        "memory previous_indices fixes_supports is_automatic? interval? is_intercept?",
    ),
    Schema("expansion_points", ExpansionPoints, "displacement expected_displacement row_count harmonic_sum?"),
    Schema(
        "chain_covariance",
        ChainCovariance,
        "score_factor prior_error_factor estimate_error_factor score_scale noise_variance",
    ),
    Schema(
        "chain_summary",
        ChainSummary,
        "prior posterior_natural_params loss_summary statistics is_pooled covariance robust_covariance "
        "expansion_points drift?",
    ),
    Schema("drift_history", DriftHistory, "losses elapsed_time rates objective"),
    Schema("sample_loss", SampleLoss, "matrix noise_variance time sample_count model_factor robust_factor"),
    Schema("drift_rates", DriftRates, "probability ratio step_sd working_ratio"),
    Schema(
        "drift_objective",
        DriftObjective,
        "regularization penalty dispersion bound_margin is_intercept empty_sample",
    ),
    Schema(
        "chain_state", ChainState, "summary names params sample_count dropped_count options stored_samples"
    ),
    Schema("stored_sample", StoredSample, "data regularization transition"),
    Converter(
        "stored_samples",
        StoredSamples,
        lambda samples: {"samples": list(samples)},
        lambda values: link_samples(values["samples"]),
    ),
    Converter(
        "labeled_sample", LabeledSample, _encode_labeled_sample, lambda values: LabeledSample(**values)
    ),
    Converter("fit_options", FitOptions, _encode_fit_options, _FIT_OPTIONS.decode),
    # Models and results.
    Schema("family", Family),
    Schema("data_schema", DataSchema, "family designs missing row_columns array_weights"),
    Schema("constraints", Constraints, "linear=texts convex"),
    Converter("stored", StoredValue, encode_stored, decode_stored),
    Converter(
        "model_definition",
        ModelDefinition,
        _DEFINITION.encode,
        lambda values: ModelDefinition.assemble(**values),
    ),
    Schema(
        "fit_record",
        FitRecord,
        "params posterior_natural_params support was_widened is_at_bound is_unpenalized restriction_labels "
        "is_binding method iterations nobs dropped_count total_nobs total_dropped_count df_resid "
        "sample_count memory options",
    ),
    Schema("prediction_error", PredictionError, "ssr tss total_weight"),
    Schema("likelihood_statistics", LikelihoodStatistics, LIKELIHOOD_STATISTICS_KEYS),
    Schema(
        "derived_values",
        DerivedValues,
        "diagnostics sample_statistics chain_statistics prediction_error noise_entropy shrinkage "
        "chain_summary",
    ),
    *(
        Converter("design", design_class, encode_design, decode_design)
        for design_class in (ArrayDesign, FormulaDesign)
    ),
)
