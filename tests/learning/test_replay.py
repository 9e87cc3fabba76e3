"""The one-pass deletions of a discounted chain, against running the chain again without each row."""

import numpy as np
import pytest

from gmeest import learn
from gmeest.datasets import load
from gmeest.sequential.replay import Replay
from tests.learning.families import get_family_arguments, simulate_families


def compute_relative_errors(results, row_count):
    definition = results.model.definition
    steps = [stored.step for stored in results.get_chain_state().stored_samples]
    replay = Replay(definition.estimator, definition.spec, steps)
    params = results.params.to_numpy()
    expected = replay(1 - np.eye(row_count)[::5], None) - params
    actual = replay.approximate_deletions(None)[::5] - params
    return np.linalg.norm(actual - expected, axis=0) / np.linalg.norm(expected, axis=0)


@pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")
@pytest.mark.parametrize("family", ["selection", "choice"])
def test_deletions_of_several_equations_match_refits(family):
    data = simulate_families(np.random.default_rng(0), 450)
    path = learn(data=data, by=np.arange(450) // 150, memory=0.6, **get_family_arguments(family))
    assert (compute_relative_errors(path.results[-1], 450) < 0.1).all()


def test_deletions_under_absorbed_effects_match_refits():
    data = load("fertil1").query("year < 78")
    results = learn("kids ~ educ + black", data, by="year", memory=0.6, absorb=["age", "meduc"]).results[-1]
    assert (compute_relative_errors(results, len(data)) < 0.01).all()
