"""Chains whose rows are removed after every sample, against the fit to all rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from statsmodels.genmod import families

from gmeest import CensoredGME, ChoiceGME, GeneralizedLinearGME, GMEError, datasets
from gmeest.entropy.program import QuadraticLoss
from gmeest.estimation.taylor import CubicTerm
from tests.benchmarks.chains_without_rows import DESIGNS, draw_positions, measure_chains, simulate_population

POPULATION = simulate_population(np.random.default_rng(0), 5000)

pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.GMEWarning")


def compute_distance(model_class, formula, samples, **options):
    results = model_class.from_formula(formula, samples[0], **options).fit()
    for sample in samples[1:]:
        results.remove_data()
        results = results.update(sample)
    pooled = model_class.from_formula(formula, pd.concat(samples), **options).fit()
    return ((results.params - pooled.params) / pooled.bse).abs().max()


@pytest.mark.parametrize("design", ["logit, rare level", "Tobit, 83% censored", "selection"])
def test_small_shuffled_samples_give_the_pooled_fit(design):
    model_class, formula, options, _ = DESIGNS[design]
    model = model_class.from_formula(formula, POPULATION, **options)
    positions = draw_positions(
        np.random.default_rng(0), POPULATION, None, (8, 15, 60), "selection" in options
    )
    replications = measure_chains(model, model.fit().params.to_numpy(), positions)
    assert replications["raises"].sum() <= 1
    assert replications["distance"].median() < 0.2 and replications["distance"].max() < 1.5
    assert replications["chain error"].mean() < 1.1 * replications["pooled error"].mean()


@pytest.mark.parametrize("design", ["logit", "Tobit", "gamma"])
def test_sorting_raises_only_by_the_outcome(design):
    model_class, formula, options, outcome = DESIGNS[design]

    def split_sorted(key):
        data = POPULATION[:1500].sort_values(key)
        return [data[start : start + 250] for start in range(0, 1500, 250)]

    assert compute_distance(model_class, formula, split_sorted("x1"), **options) < 0.3
    samples = split_sorted(outcome)
    if samples[0][outcome].nunique() == 1:
        samples[0] = pd.concat([samples[0], samples[-1][-2:]])
    with pytest.raises(GMEError, match="standard error or more"):
        compute_distance(model_class, formula, samples, **options)


@pytest.mark.parametrize(
    ("model_class", "outcome", "options"),
    [
        (ChoiceGME, "I(kids > 2)", {}),
        (CensoredGME, "kids", {"lower": 0}),
        (GeneralizedLinearGME, "kids", {"family": families.Poisson()}),
    ],
)
def test_survey_waves_give_the_pooled_fit(model_class, outcome, options):
    waves = [wave for _, wave in datasets.load("fertil1").groupby("year")]
    assert compute_distance(model_class, f"{outcome} ~ educ + age + black", waves, **options) < 0.3


def test_summary_follows_a_poisson_loss_into_its_tail():
    """With a column for each group, the loss is sum_k n_k (exp(b_k) - y_k b_k)."""
    counts = np.array([5.0, 2.0])
    means = np.array([0.3, 0.01])
    exog = np.eye(2)[None]
    origin = np.zeros((1, 2))
    loss = QuadraticLoss(exog * np.sqrt(counts), np.sqrt(counts) * (means[None] - 1))
    cubic = CubicTerm.from_design(exog, np.ones((1, 2)), origin).add_rows(exog, counts[None], origin)
    for params in np.array([[[-1.0, -2.0]], [[-1.5, -6.0]]]):
        loss, cubic = cubic.move_expansion(loss, params)
        gradient = -loss.factor[0].T @ loss.compute_residuals(params)[0]
        assert_allclose(gradient, counts * (np.exp(params[0]) - means))
        assert_allclose(loss.factor[0].T @ loss.factor[0], np.diag(counts * np.exp(params[0])), atol=1e-12)
