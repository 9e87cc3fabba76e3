"""One-step deletions of misspecified models on real data, against refits without each row."""

import numpy as np
import pytest
from statsmodels.genmod import families

from gmeest import IVGME, GeneralizedLinearGME, NonlinearGME, SystemGME
from gmeest.datasets import load
from gmeest.inference.deletion import approximate_deletions
from gmeest.inference.resampling import ProblemRefit

# Each equation omits a regressor that matters in it, so the errors' covariance moves the estimates.
SYSTEM = ["kids ~ age + black", "educ ~ meduc + black"]
CURVE = "kids ~ a * np.exp(b * (educ - 12) + c * black)"
CURVE_START = {"a": 1, "b": 0, "c": 0}


@pytest.mark.parametrize(
    ("model_class", "formula", "options"),
    [
        (SystemGME, SYSTEM, {}),
        (SystemGME, SYSTEM, {"iterate": True}),
        (SystemGME, SYSTEM, {"constraints": "kids_black + educ_black = 0", "weights": "age"}),
        (IVGME, "kids ~ age + [educ ~ meduc + black]", {"estimator": "moment", "freq_weights": "copies"}),
        (
            GeneralizedLinearGME,
            "educ ~ meduc + feduc + black",
            {"family": families.NegativeBinomial(alpha=1)},
        ),
        (NonlinearGME, CURVE, {"start": CURVE_START}),
        (NonlinearGME, CURVE, {"start": CURVE_START, "freq_weights": "copies"}),
    ],
)
def test_one_step_deletions_match_refits(model_class, formula, options):
    data = load("fertil1").assign(copies=10)
    estimate = model_class.from_formula(formula, data, **options).fit().get_solved_sample().estimate
    frequencies = estimate.problem.sample.frequencies - np.eye(len(data))[::20]
    expected = ProblemRefit(estimate.problem, estimate.regularization)(frequencies, None) - estimate.params
    actual = approximate_deletions(estimate, None)[::20] - estimate.params
    relative_errors = np.linalg.norm(actual - expected, axis=0) / np.linalg.norm(expected, axis=0)
    assert relative_errors.max() < 0.02
