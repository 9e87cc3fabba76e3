import pytest

import gmeest
from tests.selection.designs import simulate_frame


@pytest.fixture(scope="session")
def mroz():
    return gmeest.datasets.load("mroz")


@pytest.fixture
def frame():
    return simulate_frame(1, 120)


@pytest.fixture(params=["control_function", "latent"])
def estimator(request):
    """The estimators that have an error support."""
    return request.param


@pytest.fixture(params=["control_function", "likelihood", "latent"])
def any_estimator(request):
    return request.param
