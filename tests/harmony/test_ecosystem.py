"""Saving, summaries, plots, parallel backends and interrupts."""

import _thread
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numba
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import gmeest
from gmeest import GMEWarning, HarmonyAgent
from gmeest._jit import inline_helper
from gmeest.io.archive import read
from tests.harmony import quadrature
from tests.support import reloaded


@pytest.mark.parametrize("kind", quadrature.KINDS)
def test_every_kind_round_trips_through_save_and_pickle(kind):
    beliefs = quadrature.build_reference_density(kind, 2).beliefs
    for restored in (reloaded(beliefs), pickle.loads(pickle.dumps(beliefs))):
        pd.testing.assert_frame_equal(restored.sample(rng=0), beliefs.sample(rng=0))


def test_loaded_beliefs_answer_and_update_in_a_new_script(small, tmp_path):
    beliefs = HarmonyAgent.from_formula("~ g + y + np.log(x)", small).fit(rng=0)
    beliefs.save(tmp_path / "beliefs")
    query = "update({'x': 7, 'y': 6, 'g': 'a'}, rng=0).expect({'x': 2}, rng=0)['y']"
    script = f"import gmeest; print(gmeest.load('beliefs').{query})"
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True
    ).stdout
    assert float(printed) == pytest.approx(eval(f"beliefs.{query}"))


def test_a_file_saved_by_the_first_version_opens():
    beliefs = gmeest.load(Path(__file__).parents[1] / "saved" / "beliefs.gmeest")
    data = gmeest.datasets.load("macrodata")
    assert beliefs.variables == ["infl", "np.log(unemp)", "tbilrate"] and beliefs.nobs == len(data)
    assert beliefs.expect(rng=0)["infl"] == pytest.approx(data["infl"].mean(), abs=0.06)
    assert beliefs.update(data[:10], rng=0).nobs == len(data) + 10


def test_remove_data_leaves_no_rows(macro, beliefs):
    def find_max_size(node):
        if isinstance(node, dict | list | tuple):
            return max(map(find_max_size, node.values() if isinstance(node, dict) else node), default=0)
        return np.size(node)

    for remove, expected in ((False, macro.size), (True, len(beliefs.weights))):
        stream = io.BytesIO()
        beliefs.save(stream, remove_data=remove)
        assert find_max_size(read(stream)[1]) == expected
    assert str(reloaded(beliefs, remove_data=True).summary()) == str(beliefs.summary())


def test_summary_shows_the_fit_and_keeps_names_as_text(macro):
    beliefs = HarmonyAgent(macro.rename(columns={"infl": "<b>&_%"})).fit(rng=0)
    summary = beliefs.summary()
    text = summary.as_text()
    assert max(map(len, text.splitlines())) <= 100
    for value in (beliefs.weights["unemp^2"], *beliefs.moments.loc["unemp^2"], macro["unemp"].mean()):
        assert f"{value:.4f}" in text
    assert "&lt;b&gt;&amp;" in summary.as_html() and "<b>" not in summary.as_html()
    assert r"\&\_\%" in summary.as_latex()
    assert "first 2 of 9 gains" in beliefs.summary(2).as_text()


def test_plots_mark_expectation_and_completion(beliefs):
    known = {"unemp": 8.0}
    figure = Figure()
    axes = figure.subplots(1, 7)
    assert beliefs.plot_density(known, rng=0, ax=axes[:2]) is figure
    mean, mode = (line.get_xdata()[0] for line in axes[1].lines)
    assert mean == pytest.approx(beliefs.expect(known, lambda draws: draws["tbilrate"], rng=0))
    assert mode == pytest.approx(beliefs.complete(known, rng=0)["tbilrate"])
    beliefs.plot_trace(known, "infl", rng=0, ax=axes[2])
    assert [len(line.get_ydata()) for line in axes[2].lines] == [250] * 4
    beliefs.plot_annealing(known, rng=0, ax=axes[4:])
    assert axes[5].lines[-1].get_ydata()[-1] == pytest.approx(beliefs.harmony(beliefs.complete(known, rng=0)))


def test_a_category_has_one_panel(small):
    beliefs = HarmonyAgent(small).fit(rng=0)
    axes = beliefs.plot_density({"y": 5}, rng=0).axes
    assert [axis.get_xlabel() for axis in axes] == ["x", "g"]
    heights = [bar.get_height() for bar in axes[1].patches]
    np.testing.assert_allclose(heights, beliefs.expect({"y": 5}, rng=0)[2:], atol=0.02)
    assert len(beliefs.plot_trace({"y": 5}, rng=0).axes) == 2


def test_long_anneal_is_plotted_in_segments(beliefs):
    _, harmony_axis, path_axis = beliefs.plot_annealing({"unemp": 8.0}, rng=0, schedule="logarithmic").axes
    assert max(len(line.get_xdata()) for line in path_axis.lines) == 40
    assert harmony_axis.lines[-1].get_ydata()[-1] == pytest.approx(
        beliefs.harmony(beliefs.complete({"unemp": 8.0}))
    )


def test_inline_helpers_count_no_references():
    """They rest on numba's private ``_nrt`` option, without which a helper could allocate."""
    allocate = inline_helper(lambda: np.zeros(1).sum())
    with pytest.raises(Exception, match="NRT"):
        numba.njit(lambda: allocate())()


def test_queries_run_with_jit_disabled():
    script = """if True:
        import gmeest
        data = gmeest.datasets.load("mroz")[["hours", "city", "faminc", "kidslt6"]][::20]
        data.iloc[0, 2] = float("nan")
        beliefs = gmeest.HarmonyAgent(data, kinds={"hours": "linear", "kidslt6": "scores"}).fit(rng=0)
        beliefs.complete(rng=0, restarts=2), beliefs.impute(data, 1, rng=0)
        box = gmeest.HarmonyAgent.from_weights([2.0], {"x": (0, 1)}, lambda x: x[0])
        print(beliefs.expect(rng=0, draws=400)["city"] - data["city"].mean())
        print(box.expect(rng=0, draws=1000)["x"])
    """
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    printed = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", script],
        env=environment,
        capture_output=True,
        check=True,
    )
    assert list(map(float, printed.stdout.split())) == pytest.approx([0, 1 / -np.expm1(-2) - 0.5], abs=0.04)


def test_remove_data_raises_if_gains_function_references_rows(macro):
    with pytest.warns(GMEWarning, match="runs in Python"):
        beliefs = HarmonyAgent.from_weights([1.0], {"x": (0, 1)}, lambda x: x[0] / len(macro))
    with pytest.raises(gmeest.GMEError, match="the gains function"):
        beliefs.save(io.BytesIO(), remove_data=True)


def test_a_function_that_numba_cannot_compile_runs_in_python():
    table = {"power": 1}

    with pytest.warns(GMEWarning, match="runs in Python"):
        beliefs = HarmonyAgent.from_weights([2.0], {"x": (0, 1)}, lambda x: [x[0] ** table["power"]])
    assert beliefs.expect(draws=10_000, rng=0)["x"] == pytest.approx(1 / -np.expm1(-2) - 0.5, abs=0.015)


@pytest.fixture(scope="module")
def queries(macro, beliefs):
    """Many rows, and one row with long chains: each is several jobs."""
    rows = pd.concat([macro[["unemp"]]] * 20)

    def run_queries(**options):
        return beliefs.expect(rows, rng=0, **options), beliefs.expect(draws=1_000_000, rng=0, **options)

    return run_queries, run_queries(n_jobs=1)


def test_threads_match_serial_results(queries):
    run_queries, serial = queries
    with ThreadPoolExecutor(2) as pool:
        for answers in pool.map(lambda _: run_queries(), range(2)):
            assert all(actual.equals(expected) for actual, expected in zip(answers, serial, strict=True))


def test_dask_cluster_matches_serial_results(queries):
    distributed = pytest.importorskip("distributed")
    run_queries, serial = queries
    local = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 1, "threads_per_worker": 2}
    with distributed.LocalCluster(**local) as cluster, distributed.Client(cluster):
        with distributed.get_task_stream() as stream, joblib.parallel_config(backend="dask"):
            answers = run_queries()
        assert len(stream.data) >= 2
    assert all(actual.equals(expected) for actual, expected in zip(answers, serial, strict=True))


@pytest.fixture
def interrupt_handler():
    """Install Python's handler of SIGINT. A shell's background job starts with that signal ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.usefixtures("interrupt_handler")
def test_ctrl_c_stops_a_long_chain(beliefs):
    beliefs.expect(draws=1000, thin=1, rng=0)  # compiles the kernel, so the signal arrives during sampling
    threading.Timer(0.2, _thread.interrupt_main).start()
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt):
        beliefs.expect(draws=1000, thin=10**6, chains=1)
    assert time.process_time() - start < 5
