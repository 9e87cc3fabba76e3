"""Input formats, and the errors for invalid input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gmeest import Atoms, GMEError, HarmonyAgent


def fit_weights(data, **options):
    return HarmonyAgent(data, **options).fit(rng=0, draws=2000).weights


@pytest.mark.parametrize(
    "convert_frame",
    [
        pd.DataFrame.convert_dtypes,
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.assign(g=pd.Categorical(frame["g"], list("abcd"))),
        lambda frame: frame.set_axis([5, 5, 1, 1, 0, 9]),
        lambda frame: frame.to_dict("list"),
        pl.from_pandas,
    ],
)
def test_kinds_of_frame_give_the_same_fit(small, convert_frame):
    small = small.assign(x=[1, 2, None, 4, 5, 6])
    pd.testing.assert_series_equal(fit_weights(convert_frame(small)), fit_weights(small))


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_units_do_not_matter(macro, beliefs, scale):
    scaled = HarmonyAgent(macro * scale).fit(rng=0).complete({"unemp": 8 * scale}, rng=0) / scale
    np.testing.assert_allclose(scaled, beliefs.complete({"unemp": 8}, rng=0), rtol=1e-3)


def test_result_shape_follows_known(macro, beliefs):
    known = macro.iloc[[7, 7, 3], ::-1].mask(np.eye(3, dtype=bool))
    for query in (beliefs.expect, beliefs.complete):
        table = query(known, rng=0)
        single_row = query({"unemp": 8.1}, rng=0)
        assert list(table) == list(single_row.index) == list(macro) and single_row["unemp"] == 8.1
        assert table.notna().all().all()
        pd.testing.assert_frame_equal(table[list(known)].where(known.notna()), known, check_exact=True)
        assert query(known[:0]).shape == (0, 3)
    draws = beliefs.sample(known, draws=2, rng=0)
    assert draws.index.tolist() == [(7, 0), (7, 1), (7, 0), (7, 1), (3, 0), (3, 1)]
    several = beliefs.expect(known, lambda d: {"sum": d["infl"] + d["unemp"], "rate": d["tbilrate"]}, rng=0)
    means = beliefs.expect(known, lambda draws: draws, rng=0)
    np.testing.assert_allclose(several, np.column_stack([means["infl"] + means["unemp"], means["tbilrate"]]))


def test_zero_is_not_a_missing_value(beliefs):
    assert (
        beliefs.expect({"infl": 0}, rng=0)["tbilrate"] < beliefs.expect({"infl": None}, rng=0)["tbilrate"] - 1
    )


def test_a_logged_variable_may_be_known_to_be_zero_or_less(macro):
    beliefs = HarmonyAgent(macro, kinds={"tbilrate": "log"}).fit(rng=0)
    prices = beliefs.complete({"tbilrate": [1.0, 0.05, 0.0, -0.5]}, rng=0)["infl"]
    assert macro["infl"].corr(macro["tbilrate"]) > 0 and (np.diff(prices) < 0).all()


def test_constant_copied_and_text_columns(small):
    data = pd.concat([small.assign(c=3.0, k="same", twice=2 * small["x"])] * 5)
    beliefs = HarmonyAgent(data).fit(rng=0)
    draws = beliefs.sample({"g": "b"}, rng=0)
    assert (draws["c"] == 3).all() and (draws["k"] == "same").all() and (draws["g"] == "b").all()
    np.testing.assert_allclose(draws["twice"], 2 * draws["x"], atol=0.01)
    np.testing.assert_allclose(beliefs.expect(rng=0)[["g[a]", "g[b]", "g[c]"]], 1 / 3, atol=0.02)


def test_formula_takes_columns_or_terms(small):
    def half(values):
        return values / 2

    beliefs = HarmonyAgent.from_formula("~ C(g) + half(y) + np.log(x)", small.assign(spare=np.nan)).fit(rng=0)
    table = pd.DataFrame({"C(g)": small["g"], "half(y)": small["y"] / 2, "np.log(x)": np.log(small["x"])})
    pd.testing.assert_series_equal(beliefs.weights, HarmonyAgent(table).fit(rng=0).weights)
    by_column = beliefs.expect({"x": 2, "g": "a"}, rng=0)
    pd.testing.assert_series_equal(by_column, beliefs.expect({"np.log(x)": np.log(2), "C(g)": "a"}, rng=0))
    assert by_column["C(g)[a]"] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: HarmonyAgent(d.assign(c=["1,5"] * 6)), "'c' holds numbers as text, such as '1,5'"),
        (lambda d: HarmonyAgent(d.assign(c=np.inf)), "'c' is not finite"),
        (lambda d: HarmonyAgent(d.assign(c=pd.Timestamp(0))), "'c' holds dates"),
        (lambda d: HarmonyAgent(d.assign(c=np.nan)).fit(), "'c' has no values"),
        (lambda d: HarmonyAgent(d[["x", "x"]]), "2 columns named 'x'"),
        (lambda d: HarmonyAgent(d[:0]), "0 rows"),
        (lambda d: HarmonyAgent(d[:1]).fit(), "nothing to learn"),
        (lambda d: HarmonyAgent({"id": [f"firm {k}" for k in range(50)]}), "'id' has 50 levels"),
        (lambda d: HarmonyAgent(d, "tents"), "Did you mean 'tent'"),
        (lambda d: HarmonyAgent(d, bounds={"xx": (0, 9)}), "Did you mean 'x'"),
        (lambda d: HarmonyAgent(d, bounds={"x": (9, 0)}), "low < high"),
        (lambda d: HarmonyAgent(d, bounds={"x": (0, 5)}), "'x' = 6 is outside the bounds passed"),
        (
            lambda d: HarmonyAgent(d, bounds=(0, 9)).fit(rng=0).expect({"x": 10}),
            "'x' = 10 is outside the bounds",
        ),
        (lambda d: HarmonyAgent(d).fit(rng=0).expect({"g": "z"}), "level of 'g': 'z'"),
        (lambda d: HarmonyAgent(pd.get_dummies(d)).fit(rng=0).expect({"g_a": 0.5}), "neither 0 nor 1"),
        (lambda d: HarmonyAgent(d.assign(c=2 * d["x"])).fit(exact=True), r"\['x', 'c'\] with no variance"),
        (lambda d: HarmonyAgent(d, Atoms([{"z": 1}], 0.5)), "Unknown variable 'z'"),
        (lambda d: HarmonyAgent(d, "tent").fit(exact=True), "no row falls under"),
        (lambda d: Atoms([{"x": 1}], 1.0), "kappa"),
        (lambda d: HarmonyAgent(d, lambda x: x[99]).fit(), "gains function failed"),
        (lambda d: HarmonyAgent(d, freq_weights=[1, -1, 1, 1, 1, 1]), "non-negative"),
        (lambda d: HarmonyAgent.from_formula("y ~ x", d), "no left side"),
        (lambda d: HarmonyAgent.from_moments({"x": 1}), "needs a bound or a variance"),
        (lambda d: HarmonyAgent(np.eye(300), "tent"), "limit is 20 variables"),
        (lambda d: HarmonyAgent(np.eye(300)), "limit is 200 variables"),
        (lambda d: HarmonyAgent(np.eye(501), "example"), "limit is 500"),
        (lambda d: HarmonyAgent(d).fit().expect(chains=10**12), "The limit is"),
        (lambda d: HarmonyAgent(d).fit(draws=10**12), "over the limit"),
        (lambda d: HarmonyAgent(3.0), "must be a DataFrame"),
        (lambda d: HarmonyAgent(d.assign(**{"g[a]": d["x"]})), "another column's level"),
        (lambda d: HarmonyAgent(d, gains=3), "gains must be a name"),
        (lambda d: HarmonyAgent(d, bounds=[(0, 9), (0, 9)]), "2 pairs for 5 variables"),
        (lambda d: HarmonyAgent(d, freq_weights=d["x"][::-1]), "another index"),
        (lambda d: HarmonyAgent(d, freq_weights=np.full(6, 1 / 6)), "sum to 1"),
        (lambda d: Atoms([], 0.5), "at least one event"),
        (lambda d: HarmonyAgent(d, Atoms([{"x": np.nan}], 0.5)), "gives no variable a value"),
        (lambda d: HarmonyAgent(d, Atoms({"x": np.arange(1001.0) / 200}, 0.5)).fit(), "limit is 1,000"),
        (lambda d: HarmonyAgent(d, Atoms([{"x": 900}], 0.99)).fit(), "Every gain is constant"),
        (lambda d: HarmonyAgent(d, lambda x: [[x[0]]]).fit(), "flat sequence"),
        (lambda d: HarmonyAgent(pd.get_dummies(d)).fit(rng=0).expect({"g_a": 1, "g_b": 1}), "Exactly one of"),
        (lambda d: HarmonyAgent.from_weights({}, [(0, 1)]), "dict that names each variable"),
        (lambda d: HarmonyAgent.from_weights({}, {"x": (0, None)}), "a lower and an upper bound"),
        (lambda d: HarmonyAgent.from_weights({}, {"x": (0, 1)}, "tent"), "knots from rows"),
        (lambda d: HarmonyAgent.from_weights([1], {"x": (0, 1)}), "1 values, but needs 2"),
        (lambda d: HarmonyAgent.from_weights([1, np.nan], {"x": (0, 1)}), "finite value for 'x.2'"),
        (lambda d: HarmonyAgent.from_moments([0], [1], gains="example"), "cov goes with pairwise"),
        (lambda d: HarmonyAgent.from_moments([0, 0], np.eye(3)), "2 x 2 matrix"),
        (lambda d: HarmonyAgent.from_moments([0, 0], [[1, 0.2], [0.3, 1]]), "symmetric"),
        (lambda d: HarmonyAgent.from_moments([1], [4], bounds=(0, None)), "Pass the other bound"),
        (
            lambda d: HarmonyAgent.from_moments(
                [0.3, 0.6], bounds={"x": (0, 1)}, gains=Atoms([{"x": 0.5}] * 2, 0.9)
            ).fit(),
            "linearly dependent",
        ),
    ],
)
def test_invalid_data_raises(small, call, message):
    with pytest.raises(GMEError, match=message):
        call(small)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.expect({"unmp": 8}), "Did you mean 'unemp'"),
        (lambda b: b.expect(pd.DataFrame({"unmp": [8]})), "Did you mean 'unemp'"),
        (lambda b: b.expect({"unemp": np.inf}), "not finite"),
        (lambda b: b.expect(chain=2), "Did you mean 'chains'"),
        (lambda b: b.sample(draws=10**13), "The limit is"),
        (lambda b: b.expect(thin=10**10), "days; the limit is one"),
        (lambda b: b.complete(schedule=[1, -1]), "non-negative"),
        (lambda b: b.harmony({"infl": 1}), "'unemp' is missing"),
        (lambda b: b.strengths, "not gains=Atoms"),
        (lambda b: b.update({"infl": 1}, memory=2), "between 0 and 1"),
        (lambda b: b.update({"infl": np.nan}), "no values to learn from"),
        (lambda b: b.expect([1.0, 2.0]), "A row has 2 values"),
        (lambda b: b.expect({"infl": 1e12}), "a billion times"),
        (lambda b: b.expect(draws=10**15), "days; the limit is one"),
        (lambda b: b.complete(schedule=[2, 1], sweeps=2), "its own length"),
        (lambda b: b.plot_density({"infl": [1, 2]}), "one situation"),
        (lambda b: b.plot_density({"infl": 1}, "infl"), "known or constant"),
        (lambda b: b.plot_trace({"infl": 1, "unemp": 5, "tbilrate": 3}), "nothing to plot"),
    ],
)
def test_invalid_query_raises(beliefs, call, message):
    with pytest.raises(GMEError, match=message):
        call(beliefs)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_option_controls_the_progress_bar(small, progress, monkeypatch, capsys):
    monkeypatch.setattr("gmeest._progress._DEFAULT_DELAY_SECONDS", 0.0)
    beliefs = HarmonyAgent(small).fit(exact=True, rng=0, progress=progress)
    assert ("Newton steps" in capsys.readouterr().err) == progress
    beliefs.complete(sweeps=200_000, restarts=16, rng=0, progress=progress)
    assert ("Sweeps" in capsys.readouterr().err) == progress
