"""The array functions behind the covariances, against dense formulas and plain loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space

from gmeest import GMEError
from gmeest.entropy.inverse import HessianInverse
from gmeest.estimation.estimator import Capabilities
from gmeest.inference.clusters import compute_prediction_errors, count_nested_effects, intersect_clusters
from gmeest.inference.covariance import Covariance, compute_psd_factor, invert_with_priors
from gmeest.inference.information import compute_wald_statistic
from gmeest.inference.options import parse_covariance_options
from gmeest.inference.resampling import Draws


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("row_count", [3, 12])
@pytest.mark.parametrize("equality_count", [0, 2])
def test_inverse_with_priors_matches_the_dense_inverse(row_count, equality_count, rng):
    factor = rng.normal(size=(row_count, 5))
    precision = rng.uniform(0.5, 2, 5)
    equalities = rng.normal(size=(equality_count, 5))
    basis = null_space(equalities) if equality_count else np.eye(5)
    expected = basis @ np.linalg.inv(basis.T @ (factor.T @ factor + np.diag(precision)) @ basis) @ basis.T
    covariance = invert_with_priors(factor, precision, equalities)
    matrix = rng.normal(size=(2, 5))
    assert_allclose(covariance.to_matrix(), expected, atol=1e-12)
    assert_allclose(covariance.compute_variances(), np.diag(expected), atol=1e-12)
    assert_allclose(covariance.apply(matrix), matrix @ expected, atol=1e-12)
    assert_allclose(covariance.transform(matrix), matrix @ expected @ matrix.T, atol=1e-12)


def test_singular_hessian_has_the_pseudoinverse_and_the_priors_in_its_null_space(rng):
    factor = rng.normal(size=(10, 3)) @ rng.normal(size=(3, 4))
    inverse = HessianInverse.from_factor(factor[None], np.empty((0, 4)), np.full((1, 4), 2.0))
    null_basis = null_space(factor)
    expected = np.linalg.pinv(factor.T @ factor, 1e-10) + 4 * null_basis @ null_basis.T
    assert inverse.rank[0] == 3
    assert_allclose(Covariance.from_inverse(inverse.factor[0], inverse).to_matrix(), expected, atol=1e-10)


def test_psd_factor_drops_negative_eigenvalues():
    factor = compute_psd_factor(np.array([[1.0, 2.0], [2.0, 1.0]]))
    assert_allclose(factor.T @ factor, np.full((2, 2), 1.5))


def test_wald_statistic_ignores_units_and_redundant_rows():
    scale = np.array([1e-9, 1e9, 1e9])
    covariance = np.array([[1.0, 0, 0], [0, 4, 4], [0, 4, 4]]) * scale * scale[:, None]
    assert compute_wald_statistic(np.array([1.0, 4, 4]) * scale, covariance) == (pytest.approx(5), 2)
    with pytest.raises(GMEError, match="no variance"):
        compute_wald_statistic(np.ones(1), np.zeros((1, 1)))


def test_draws_give_the_sample_covariance(rng):
    values = rng.normal(size=(30, 3))
    factor = Draws(values, np.arange(30), np.full(30, 1 / 29), 0).compute_covariance_factor(2)
    assert_allclose(factor @ factor.T, np.cov(values[:, :2].T))


def test_prediction_errors_match_refits_without_each_cluster(rng):
    exog = rng.normal(size=(20, 3))
    endog = rng.normal(size=(20, 1))
    groups = np.repeat(np.arange(6), [1, 2, 2, 3, 6, 6])
    basis = np.linalg.qr(exog)[0]
    errors = compute_prediction_errors(
        basis, endog - basis @ (basis.T @ endog), np.ones(20), np.ones(20), groups
    )
    for group in range(6):
        is_left_out = groups == group
        params = np.linalg.lstsq(exog[~is_left_out], endog[~is_left_out])[0]
        assert_allclose(errors[is_left_out], (endog - exog @ params)[is_left_out], atol=1e-6)


def test_nested_effects_are_counted_under_any_coding(rng):
    groups = np.repeat(np.arange(3), 4)
    exog = np.column_stack([np.eye(3)[groups], rng.normal(size=12)]) @ rng.normal(size=(4, 4))
    assert count_nested_effects(exog, np.ones(12), groups).tolist() == [1, 1, 1]
    assert not count_nested_effects(exog, np.ones(12), np.arange(12) % 3).any()


def test_intersection_has_a_cluster_for_each_pair_of_labels():
    clusters = intersect_clusters(np.array([0, 0, 1, 1, 1]), np.array([0, 1, 0, 0, 1]), np.ones(5))
    assert clusters.tolist() == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("cov_type", "cov_kwds", "message"),
    [
        ("HC3", {}, "This model has no cov_type 'HC3'"),
        ("robust", {}, "HC1"),
        ("cluster", {}, "need cov_kwds"),
        ("cluster", {"groups": [[0], [0]]}, "single cluster"),
        ("jackknife", {"groups": [[0, 0], [1, 1]]}, "Only cov_type='cluster' takes two"),
        ("HAC", {"maxlags": -1}, "maxlags"),
        ("HAC", {"use_correction": "cluster"}, "use_correction must be one of"),
        ("bootstrap", {"scheme": "wild"}, "no bootstrap scheme 'wild'"),
        ("bootstrap", {"scheme": "pairs", "groups": [[0], [1]]}, "ignores clusters"),
        ("bootstrap", {"scheme": "pairs", "block_length": 3}, "belongs to scheme='block'"),
    ],
)
def test_invalid_covariance_options_name_their_cause(cov_type, cov_kwds, message):
    with pytest.raises(GMEError, match=message):
        parse_covariance_options(
            cov_type, cov_kwds, None, True, lambda labels, _: np.array(labels), Capabilities()
        )
