"""Paths and studies of every family."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gmeest import GMEError, LearningStudy, learn
from tests.learning.families import FAMILIES, get_family_arguments, simulate_families
from tests.support import reloaded

WAVE = np.arange(600) // 150
STABLE, BROKEN = (
    simulate_families(np.random.default_rng(1), 600, change * (WAVE == 3)) for change in (0, 2.5)
)

every_family = pytest.mark.parametrize("family", FAMILIES)
pytestmark = pytest.mark.filterwarnings("ignore::gmeest.errors.BoundWarning")


@every_family
def test_path_matches_pooled_fit_and_detects_break(family):
    pooled = learn(data=STABLE, **get_family_arguments(family)).results[0]
    path = learn(data=STABLE, by=WAVE, keep_data=False, **get_family_arguments(family))
    assert ((path.params.iloc[-1] - pooled.params).abs() < 0.1 * pooled.bse).all()
    assert reloaded(path).stability_test().pvalue > 0.05 / len(FAMILIES)
    broken = learn(data=BROKEN, by=WAVE, memory="auto", **get_family_arguments(family))
    assert broken.memory.filter(like="x1").min() <= 0.5
    assert broken.stability_test().pvalues.filter(like="x1").min() < 0.001
    term = broken.memory.filter(like="x1").index[0]
    assert abs(broken.params[term].iloc[-1] - 3) < 3 * broken.bse[term].iloc[-1]
    smoothed = reloaded(broken, remove_data=True).smooth()
    assert abs(smoothed.params[term].iloc[0] - pooled.params[term]) < 2.5 * smoothed.bse[term].iloc[0]
    scaled = BROKEN.assign(**{name: 1e3 * BROKEN[name] for name in ("y", "y2", "seen", "spent")})
    rescaled = learn(data=scaled, by=WAVE, memory="auto", **get_family_arguments(family))
    assert_allclose(rescaled.drift["probability"], broken.drift["probability"], atol=0.01)


@every_family
def test_study_equals_its_paths(family):
    drawn = []

    def record_sample(rng, size):
        drawn.append(simulate_families(rng, size + rng.integers(3)))
        return drawn[-1]

    terms = learn(data=STABLE, **get_family_arguments(family)).params.filter(like="x1").columns
    learners = {"fading": {"memory": 0.5}, "paper's chain": None, "stand-alone GME": None}
    study = LearningStudy(
        simulator=record_sample,
        truth=dict.fromkeys(terms, 0),
        samples=2,
        size=80,
        learners=learners,
        **get_family_arguments(family),
    )
    drawn.clear()
    table = study.run(reps=3, rng=0).table.query("sample == 2").set_index("learner")
    for name, memory, within in (("fading", 0.5, 1e-3), ("full memory", 1, 0.3)):
        fits = [
            learn(data=drawn[r : r + 2], memory=memory, **get_family_arguments(family)).results[-1]
            for r in (0, 2, 4)
        ]
        expected = np.mean([fit.params[terms] for fit in fits], axis=0)
        assert_allclose(
            (table.loc[[name], "bias"] - expected) / fits[0].bse[terms].to_numpy(), 0, atol=within
        )


def test_estimator_without_chain_requires_standalone_learner():
    learners = {"gjp": {"estimator": "gjp", "memory": None}}
    study = LearningStudy(population=STABLE, samples=2, learners=learners, **get_family_arguments("choice"))
    assert (study.run(reps=3, rng=0).table["reps"] == 3).all()
    with pytest.raises(GMEError, match=r"learner 'gjp'.*no prior"):
        LearningStudy(
            population=STABLE, learners={"gjp": {"estimator": "gjp"}}, **get_family_arguments("choice")
        )


def test_replication_with_no_selected_rows_is_dropped():
    study = LearningStudy(population=STABLE, samples=2, size=2, **get_family_arguments("selection"))
    reps = study.run(reps=20, rng=0).table.query("learner == 'full memory'")["reps"]
    assert reps.nunique() == 1 and 10 < reps.iloc[0] < 20


@pytest.mark.parametrize(("family", "term", "truth"), [("instruments", "e", 1), ("censored", "x1", 0.5)])
def test_population_truth_is_family_fit(family, term, truth):
    study = LearningStudy(
        population=simulate_families(np.random.default_rng(0), 20000),
        support=0.3,
        **get_family_arguments(family),
    )
    assert_allclose(study.truth[term], truth, atol=0.03)
