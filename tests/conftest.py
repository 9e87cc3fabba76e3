import matplotlib
import pytest

from gmeest.inference import resampling

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture
def refitted_units(monkeypatch):
    """The rows or clusters that a jackknife refits on all the other rows."""
    units = []
    run_batch = resampling._run_jackknife_batch

    def record_batch(refit, frequencies, groups, batch_units):
        units.extend(batch_units)
        return run_batch(refit, frequencies, groups, batch_units)

    monkeypatch.setattr(resampling, "_run_jackknife_batch", record_batch)
    return units
