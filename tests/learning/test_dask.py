"""`learn` on a Dask DataFrame, against the same rows in pandas."""

import weakref

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.distributed import Client, LocalCluster

from gmeest import GME, GMEError, learn
from tests.support import FORMULA, simulate_regression

DATA = simulate_regression(240).assign(wave=np.arange(240) // 60, region=list("abc") * 80)
PARTITIONED = dd.from_pandas(DATA, npartitions=5)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "processes": False, "protocol": "tcp://"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


def test_partitions_give_the_pooled_fit(client):
    formula = FORMULA + " + region"
    task_count = len(client.get_task_stream())
    path = learn(formula, PARTITIONED[PARTITIONED["wave"] > 0])  # the first partition is then empty
    pooled = GME.from_formula(formula, DATA.query("wave > 0")).fit()
    assert len(client.get_task_stream()) >= task_count + 5
    assert len(path.index) == 4 and not path.skipped and not path.settings.keep_data
    assert ((path.results[-1].params - pooled.params).abs() < 0.01 * pooled.bse).all()
    pd.testing.assert_series_equal(path.results[-1].bse, pooled.bse, rtol=0.01)


def test_by_joins_samples_that_span_partitions(client):
    path = learn(FORMULA, PARTITIONED[PARTITIONED["wave"] < 2], by="wave", memory=0.5)
    path = path.update(PARTITIONED[PARTITIONED["wave"] >= 2])
    pd.testing.assert_frame_equal(path.params, learn(FORMULA, DATA, by="wave", memory=0.5).params)


def test_earlier_partitions_are_freed(client):
    references = []
    live_counts = []

    def record_column(column):
        array = column.to_numpy()
        references.append(weakref.ref(array if array.base is None else array.base))
        live_arrays = {id(array): array for reference in references if (array := reference()) is not None}
        live_counts.append(sum(array.shape[-1] == 50 for array in live_arrays.values()))
        return column

    partitions = dd.from_map(lambda seed: simulate_regression(50, seed), range(12))
    learn("y ~ record_column(x1)", partitions, memory=0.9)
    assert len(live_counts) >= 12 and 1 <= max(live_counts) <= 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learn(FORMULA, PARTITIONED, by="region"), "not sorted by 'region': partition 1"),
        (lambda: learn(FORMULA, PARTITIONED, by=PARTITIONED["wave"]), "by must be column names"),
        (lambda: GME.from_formula(FORMULA, PARTITIONED), r"data\.compute\(\)"),
    ],
)
def test_invalid_use_raises(client, call, message):
    with pytest.raises(GMEError, match=message):
        call()
