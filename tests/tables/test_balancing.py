import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse, stats
from scipy.optimize import minimize

from gmeest import GMEError, InfeasibleError, TableGCE, Total
from tests.benchmarks.timing import peak_bytes
from tests.support import reloaded
from tests.tables.classical import fit_proportionally

PRIOR = pd.DataFrame([[40.0, 10, 5], [20, 30, 0], [5, 15, 25], [1, 2, 3]], list("abcd"), list("xyz"))
ROWS = pd.Series([60.0, 70, 50, 20], list("abcd"))
COLUMNS = pd.Series([90.0, 70, 40], list("xyz"))
RAS = fit_proportionally(PRIOR, {(0,): ROWS.to_numpy(), (1,): COLUMNS.to_numpy()})


def fit_table(prior=PRIOR, margins=(ROWS, COLUMNS), **options):
    return TableGCE(prior, margins, **options).fit()


@pytest.mark.parametrize(
    "margins",
    [
        [COLUMNS[::-1], ROWS.sample(frac=1, random_state=1)],
        {"columns": COLUMNS.to_dict(), "index": ROWS[::-1].to_frame()},
        {1: COLUMNS.to_numpy(), 0: ROWS.tolist()},
        [ROWS.reset_index(), COLUMNS.to_frame().T],
        [pl.from_pandas(ROWS[::-1].rename("n").reset_index()), COLUMNS],
        [ROWS.convert_dtypes(), Total(COLUMNS.astype(object), sd=0)],
        [pd.concat([ROWS, pd.Series({"unused": 0.0})]), COLUMNS],
    ],
)
def test_margins_in_any_form_give_ras(margins):
    assert_frame_equal(fit_table(margins=margins).table, pd.DataFrame(RAS, *PRIOR.axes), rtol=1e-8)


@pytest.mark.parametrize(
    "prior",
    [
        PRIOR * 1e18,
        PRIOR * 1e-18,
        PRIOR.iloc[::-1, [2, 0, 1]],
        PRIOR.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(PRIOR[::-1].reset_index()),
    ],
)
def test_priors_in_any_form_give_ras(prior):
    assert_allclose(fit_table(prior).table.loc[ROWS.index, COLUMNS.index], RAS, rtol=1e-8)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_sparse_matrix_stays_sparse(kind):
    table = fit_table(kind(PRIOR.to_numpy())).table
    assert type(table) is kind and table.nnz == 11
    assert_allclose(table.toarray(), RAS, rtol=1e-8)


def test_sparse_frame_stays_sparse():
    table = fit_table(PRIOR.astype(pd.SparseDtype(float, 0.0))).table
    assert table.sparse.density == 11 / 12
    assert_frame_equal(table.sparse.to_dense(), pd.DataFrame(RAS, *PRIOR.axes), rtol=1e-8)


def test_large_sparse_table_is_not_densified():
    size = 200_000
    prior = sparse.diags_array([1.0, 2.0], offsets=[0, 1], shape=(size, size), format="csr")
    assert_allclose(fit_table(prior, [np.full(size, 6.0), None]).table.diagonal()[:-1], 2)


def test_matches_published_gras_example():
    # Junius and Oosterhaven's example, with the answer of the R package riot.
    prior = [[7, 3, 5, -3], [2, 9, 8, 0], [-2, 0, 2, 0]]
    expected = [[8.42434, 3.37524, 5.20042, -2], [3.00100, 12.62476, 10.37424, 0], [-2.42534, 0, 1.42534, 0]]
    assert_allclose(
        fit_table(prior, [[15, 26, -1], [9, 16, 17, -2]], scale_prior=False).table, expected, atol=1e-5
    )


@pytest.fixture(scope="module")
def long():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [["young", "mid", "old"], ["f", "m"], [1, 2, 3, 4]], names=["age", "sex", "area"]
    )
    frame = pd.DataFrame({"n": rng.integers(1, 9, 24), "truth": rng.integers(10, 90, 24)}, index)
    return frame.reset_index().drop(index=[3, 10])


def test_long_data_equals_proportional_fitting(long):
    def build_cube(name):
        cells = np.zeros(24)
        cells[long.index] = long[name]
        return cells.reshape(3, 2, 4)

    expected = fit_proportionally(
        build_cube("n"), {(0, 2): build_cube("truth").sum(1), (1,): build_cube("truth").sum((0, 2))}, 200
    )
    by_area = long.groupby(["area", "age"])["truth"].sum()
    by_sex = long.groupby("sex")["truth"].sum()
    shuffled = long.sample(frac=1, random_state=0).astype({"age": "category"})
    for margins in (
        [by_area, by_sex],
        [by_sex.rename_axis(None), by_area.unstack()],
        [by_area.reset_index(), pl.from_pandas(by_sex.reset_index())],
        {("age", "area"): by_area, "sex": by_sex.to_dict()},
        {("area", "age"): by_area.rename_axis([None, None]), "sex": by_sex},
    ):
        table = TableGCE.from_long(shuffled, "n", ["age", "sex", "area"], margins).fit().table
        assert table.index.tolist() == list(shuffled[["age", "sex", "area"]].itertuples(index=False))
        assert_allclose(table, expected.ravel()[shuffled.index], rtol=1e-8)
    margins = {(2, 0): build_cube("truth").sum(1).T, 1: build_cube("truth").sum((0, 2))}
    assert_allclose(fit_table(build_cube("n"), margins).table, expected, rtol=1e-8)


def test_long_data_takes_cells_by_column_mask_or_selection(long):
    long = long.assign(known=np.where(long.index == 5, 7.0, np.nan))
    young = (long["age"] == "young") & (long["area"] < 3)
    tables = [
        TableGCE.from_long(
            long, "n", ["age", "sex", "area"], totals={"t": Total(50, cells)}, fixed=fixed, scale_prior=False
        )
        .fit()
        .table
        for cells, fixed in [
            (young[::-1], "known"),
            ({"age": "young", "area": [1, 2]}, {("young", "m", 2): 7}),
        ]
    ]
    free = young & long["known"].isna()
    expected = long["n"].where(~free, long["n"] * 43 / long["n"][free].sum()).where(long["known"].isna(), 7)
    assert_allclose(tables, [expected, expected])


def test_invariant_to_memory_order():
    options = {
        "fixed": np.where(PRIOR == 10, 9, np.nan),
        "totals": {"t": Total(70, (PRIOR > 24).to_numpy(), sd=1)},
    }
    for extra in ({}, options, {"objective": "column_coefficients"}, {"prior_sd": PRIOR.to_numpy() + 1}):
        rows = ROWS.to_numpy() * [2, 1, 0, 1] - [10, 0, 0, 0]
        by_row, by_column = (
            fit_table(np.array(PRIOR, order=k), [rows, COLUMNS.to_numpy()], **extra) for k in "CF"
        )
        assert_allclose(by_row.table, by_column.table, rtol=1e-7)
        assert by_row.forced_zeros.equals(by_column.forced_zeros)


def test_margins_over_levels_of_an_axis():
    prior = PRIOR.set_axis(
        pd.MultiIndex.from_product([["n", "s"], ["farm", "mill"]], names=["region", "sector"])
    )
    regions = pd.Series({"s": 70.0, "n": 130.0}).rename_axis("region")
    build_cube = fit_proportionally(
        PRIOR.to_numpy().reshape(2, 2, 3), {(0,): np.array([130, 70]), (2,): COLUMNS.to_numpy()}
    )
    assert_allclose(fit_table(prior, [regions, COLUMNS]).table, build_cube.reshape(4, 3), rtol=1e-8)
    assert_allclose(fit_table(prior, [ROWS.set_axis(prior.index)[::-1], COLUMNS]).table, RAS, rtol=1e-8)


@pytest.mark.parametrize(
    "fixed", [{("a", "x"): 30, ("b", "z"): 4}, pd.DataFrame({"z": [4, None], "x": [None, 30]}, ["b", "a"])]
)
def test_fixed_cells_are_subtracted_first(fixed):
    fixed_values = np.zeros((4, 3))
    fixed_values[0, 0] = 30
    fixed_values[1, 2] = 4
    margins = {(0,): ROWS.to_numpy() - fixed_values.sum(1), (1,): COLUMNS.to_numpy() - fixed_values.sum(0)}
    assert_allclose(
        fit_table(fixed=fixed).table,
        fixed_values + fit_proportionally(PRIOR * (fixed_values == 0), margins),
        rtol=1e-8,
    )


def test_proportional_rows_are_not_reported_as_totals():
    prior = pd.DataFrame(np.outer([1, 2, 4, 7], [3, 5, 11]), *PRIOR.axes)
    assert_allclose(fit_table(prior).table, np.outer(ROWS, COLUMNS) / 200)


def test_fixed_cells_exhaust_total_within_rounding():
    results = fit_table(np.ones((2, 3)), [[0.3, 3], None], fixed={(0, 0): 0.1, (0, 1): 0.2})
    assert_allclose(results.table, [[0.1, 0.2, 0], [1, 1, 1]])
    assert results.forced_zeros.tolist() == [(0, 2)]


def test_forced_zero_is_reported():
    results = fit_table([[1, 1], [0, 1]], [[1, 1], [1, 1]])
    assert_allclose(results.table, np.eye(2), rtol=1e-10)
    assert results.forced_zeros.tolist() == [(0, 1)]
    assert "force these cells to zero: (0, 1)" in str(results.summary())


def test_zero_total_forces_only_same_sign_cells_to_zero():
    results = fit_table([[1, 2], [4, -1], [1, 1]], [[0, 0, 4], None], scale_prior=False)
    assert_allclose(results.table, [[0, 0], [2, -2], [2, 2]], atol=1e-9)
    assert results.forced_zeros.tolist() == [(0, 0), (0, 1)]


def test_nan_total_is_unconstrained():
    # The answer of R's mipfp.
    results = fit_table(np.ones((2, 3)), [[40, 60], [np.nan, 10, np.nan]])
    assert_allclose(results.table, [[18, 4, 18], [27, 6, 27]])
    assert len(results.constraints) == 3


def test_balanced_accounts():
    assert_allclose(fit_table([[5, 1], [4, 7]], None, balanced=True).table, [[5, 2], [2, 7]])
    sam = pd.DataFrame([[1, 5], [7, 4]], ["a", "b"], ["b", "a"])
    assert_allclose(fit_table(sam, None, balanced=True).table, [[2, 5], [7, 2]])
    flows = pd.Series({("a", "b"): 1, ("b", "c"): 8, ("c", "a"): 27, ("a", "sink"): 1})
    assert_allclose(fit_table(flows, None, balanced=True).table, [6, 6, 6, 0], atol=1e-8)


def test_noisy_total_is_used_when_prior_is_already_balanced():
    sam = np.array([[5.0, 2, 1], [2, 7, 3], [1, 3, 4]])
    results = fit_table(
        sam, None, balanced=True, totals={"corner": Total(10, (0, 0), sd=0.1)}, scale_prior=False
    )
    assert results.table[0, 0] == pytest.approx(10, abs=0.02)


@pytest.mark.parametrize(("options", "within"), [({"prior_sd": 1e5}, 1e-6), ({}, 0.03)])
def test_conflicting_totals_are_weighted_by_precision(options, within):
    sources = {"census": Total(10, sd=1), "survey": Total(20, sd=2)}
    results = fit_table([[0.25, 0.75]], None, totals=sources, **options)
    assert results.table.sum() == pytest.approx(12, abs=within)
    assert_allclose(results.constraints["error"], [-2, 8], atol=within)


@pytest.mark.parametrize("sd", [1e-3, 1e-9])
def test_inconsistent_noisy_margins_split_the_discrepancy(sd):
    results = fit_table(margins=[ROWS, Total(COLUMNS + 1, sd=sd)])
    assert_allclose(results.table, RAS, rtol=1e-6)
    assert "has an error above 4 sd" in str(results.summary())


def test_one_margin_from_two_sources():
    results = fit_table([[1, 3]], [Total([10], sd=1), None], totals={"again": Total(20, sd=2)})
    assert_allclose(results.table, [[3, 9]], rtol=0.03)
    twice = fit_table(margins=[Total(ROWS, sd=1), Total(ROWS * 2, sd=2)], prior_sd=1e5 * PRIOR)
    assert_allclose(twice.table.sum(axis=1), 1.2 * ROWS, rtol=1e-6)
    assert twice.information.index.tolist() == ["rows", "rows (2)"]


@pytest.mark.parametrize(("prior_unit", "unit"), [(1e9, 1), (1e-3, 1e6)])
def test_noisy_margins_do_not_depend_on_units(prior_unit, unit):
    def fit_in_units(prior_unit, unit):
        return fit_table(PRIOR * prior_unit, [ROWS * unit, Total(1.1 * COLUMNS * unit, cv=0.1)]).table / unit

    assert_allclose(fit_in_units(prior_unit, unit), fit_in_units(1, 1), rtol=1e-5)


def test_errors_are_matched_by_label():
    sd = pd.Series({"z": 9.0, "x": 0.0, "y": 3.0})
    results = fit_table(margins=[ROWS, Total(COLUMNS[::-1] * 1.1, sd=sd)]).constraints.loc["columns"]
    assert results["sd"].to_dict() == sd.to_dict()
    assert results.loc["x", "fit"] == pytest.approx(99)


def test_column_coefficients_minimise_their_own_cross_entropy():
    start = (PRIOR / PRIOR.sum()).to_numpy()
    is_nonzero = PRIOR.to_numpy() > 0

    def build_shares(free):
        coefficients = np.zeros(start.shape)
        coefficients[is_nonzero] = free
        return coefficients

    def compute_residuals(free):
        return np.r_[
            (build_shares(free) @ COLUMNS.to_numpy() - ROWS.to_numpy())[1:] / 100,
            build_shares(free).sum(0) - 1,
        ]

    expected = minimize(
        lambda free: free @ np.log(free / start[is_nonzero]),
        start[is_nonzero],
        constraints={"type": "eq", "fun": compute_residuals},
        bounds=[(1e-6, 1)] * 11,
        tol=1e-14,
    )
    assert_allclose(
        fit_table(objective="column_coefficients").table / COLUMNS, build_shares(expected.x), atol=1e-6
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"margins": [ROWS, Total(COLUMNS * 1.05, cv=0.05)], "fixed": {("a", "x"): 35}},
        {"margins": [ROWS, Total(COLUMNS * 1.05, support=6)], "prior_sd": PRIOR.where(PRIOR > 1, 0) / 4},
        {"totals": {"gap": Total(10, {("a", "x"): 1, ("b", "x"): -1}), "rough": Total(80, PRIOR > 24, sd=3)}},
    ],
)
def test_equals_cvxpy(options):
    model = TableGCE(PRIOR, **{"margins": [ROWS, COLUMNS]} | options)
    actual = model.fit()
    expected = model.fit(method="cvxpy")
    assert_frame_equal(actual.table, expected.table, rtol=1e-4)
    assert_frame_equal(actual.constraints, expected.constraints, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
@pytest.mark.parametrize("case", ["accounts", "cells", "one-sided account"])
def test_mixed_cells_match_explicit_prior_sd(case, kind):
    rng = np.random.default_rng(0)
    prior = rng.lognormal(0, 1, (250, 250)) * rng.choice([1, 0, -0.1], (250, 250), p=[0.9, 0.05, 0.05])
    truth = prior * rng.lognormal(0, 0.3, prior.shape)
    corner = np.pad(np.ones((20, 30)), [(0, 230), (0, 220)])
    options = {"balanced": True, "totals": {"all": truth.sum()}}
    if case == "cells":
        totals = {"corner": Total(truth[:20, :30].sum(), corner)}
        options = {"margins": [truth.sum(1), truth.sum(0)], "totals": totals, "fixed": {(0, 1): 2}}
    elif case == "one-sided account":
        prior[3] = 0
        prior[:, 3] = np.abs(prior[:, 3]) * (np.arange(250) != 3)
    results, expected = (
        TableGCE(kind(prior), **options, prior_sd=sd).fit() for sd in (None, np.abs(prior) ** 0.5)
    )
    assert abs(results.table - expected.table).max() < 1e-7
    assert results.forced_zeros.equals(expected.forced_zeros)


def test_information_and_entropy():
    results = fit_table()
    assert results.information["rows"] == pytest.approx(stats.entropy(ROWS, PRIOR.sum(axis=1)))
    assert results.information_gain == pytest.approx(stats.entropy(RAS.ravel(), PRIOR.to_numpy().ravel()))
    assert results.normalized_entropy == pytest.approx(stats.entropy(RAS.ravel()) / np.log(11))
    rows, columns = (results.constraints.loc[name, "multiplier"].to_numpy() for name in ("rows", "columns"))
    assert_allclose(PRIOR * 200 / 156 * np.exp(rows[:, None] + columns), RAS, rtol=1e-8)


def test_results_are_accepted_as_prior():
    later = [ROWS[::-1].set_axis(ROWS.index), COLUMNS]
    assert_frame_equal(fit_table(fit_table(), later).table, fit_table(PRIOR, later).table, rtol=1e-8)


@pytest.mark.parametrize("columns", [COLUMNS * (1 + 3e-13), (COLUMNS * (1 + 1e-7)).astype("float32")])
@pytest.mark.parametrize("totals", [None, {"one": Total(40, [("a", "x")])}])
def test_rounding_differences_between_margins_are_accepted(columns, totals):
    assert_allclose(fit_table(margins=[ROWS, columns], totals=totals).table.sum(), COLUMNS, rtol=1e-6)


@pytest.mark.parametrize("method", ["dual", "cvxpy"])
@pytest.mark.parametrize(
    ("prior", "margins", "message"),
    [
        ([[1, 1], [0, 1]], [[1, 2], [2, 1]], r"rows 0 \(1\); columns 0 \(2\)|rows 1 \(2\); columns 1 \(1\)"),
        (np.ones((2, 2)), [[50, 50], [50, 51]], r"sums to 100, and 'columns' to 101.*sd="),
        (PRIOR, [ROWS.mask(ROWS == 20, -1)], r"this total: rows 'd' \(-1\)"),
        (np.eye(2), [[0, 3], [1, 2]], r"rows 0 \(0\); columns 0 \(1\)"),
        (
            np.ones((2, 2, 2)),
            {(0, 1): [[1, 1], [2, 2]], (0, 2): [[2, 1], [1, 2]]},
            "disagree for 0: .* 2, .* 3",
        ),
        (PRIOR, [ROWS, Total(COLUMNS * 2, support=1)], "together: rows .* sum to 200; columns .* sum to 320"),
    ],
)
def test_infeasible_totals_are_reported(prior, margins, message, method):
    with pytest.raises(InfeasibleError, match=message):
        TableGCE(prior, margins).fit(method)


SQUARE = pd.DataFrame([[1, 2], [3, 4]], ["a", "b"], ["a", "b"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"margins": [ROWS.rename({"d": "dd"}), COLUMNS]}, "Unknown label 'dd'. Did you mean 'd'"),
        ({"margins": [ROWS.drop("d"), COLUMNS]}, "lacks the label 'd'"),
        ({"margins": [ROWS.rename({"d": "c"}), COLUMNS]}, "label 'c' more than once"),
        ({"margins": {"colums": COLUMNS}}, "Did you mean 'columns'"),
        ({"margins": [ROWS.to_numpy()]}, "one for each axis"),
        ({"margins": [[1, 2], None]}, r"shape \(2,\), but the table needs \(4,\)"),
        ({"margins": [ROWS.astype(str) + ",0"]}, "numbers as text"),
        ({"margins": [ROWS * np.inf]}, "infinite"),
        ({"margins": [Total(ROWS, sd=-1)]}, "not negative"),
        ({"margins": [Total(ROWS, sd=COLUMNS)]}, "Unknown label 'x'"),
        ({"margins": None}, "no constraint"),
        ({"prior": SQUARE, "margins": [SQUARE.sum(), SQUARE.sum(axis=1)]}, "more than one axis.*dict"),
        ({"prior": PRIOR.set_axis([1, 2, 3, 4]), "margins": {0: ROWS.set_axis(list("1234"))}}, "same type"),
        ({"prior": PRIOR.mask(PRIOR == 30)}, r"nan in the cell \('b', 'y'\)"),
        ({"prior": PRIOR.rename(index={"d": "a"})}, "label 'a' more than once"),
        ({"prior": PRIOR.assign(Total=PRIOR.sum(axis=1))}, "includes 'Total'"),
        ({"prior": pd.concat([PRIOR, PRIOR.sum().to_frame("All").T])}, "includes 'All'"),
        ({"prior": PRIOR.assign(Insgesamt=PRIOR.sum(axis=1))}, "'Insgesamt', which is the sum"),
        ({"prior": PRIOR.set_axis(list("1234")), "margins": [ROWS.set_axis([1, 2, 3, 4])]}, "same type"),
        ({"fixed": PRIOR > 24}, "a number for each cell"),
        ({"fixed": [("a", "x")]}, "a number for each cell"),
        ({"fixed": {"index": "a"}}, "a number for each cell"),
        ({"balanced": "no"}, "Valid: False, True"),
        ({"prior": PRIOR.reset_index()}, "'index' must be numeric.*make it the index"),
        ({"prior": PRIOR.stack().iloc[[0, 1, 0]]}, r"\('a', 'x'\) more than once"),
        ({"prior": PRIOR.stack().iloc[1:], "fixed": {("a", "x"): 1}}, "which the prior lacks"),
        ({"fixed": {("a", "w"): 1}}, "Unknown label 'w'"),
        ({"fixed": {"a": 1}}, "each cell by 2 labels"),
        ({"totals": {"t": ROWS}}, "one number"),
        ({"balanced": True}, "same accounts"),
        ({"prior_sd": PRIOR.iloc[:2]}, r"is nan in \('c', 'x'\)"),
        ({"objective": "column_coefficients", "margins": [ROWS]}, "total for every column"),
        ({"balance": True}, "Did you mean 'balanced'"),
        ({"objective": "flow"}, "Did you mean 'flows'"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(GMEError, match=message):
        fit_table(**options)


def test_size_limits_raise():
    with pytest.raises(GMEError, match="limited to 20,000 unknowns"):
        TableGCE(np.ones((200, 200)), [np.ones(200), None]).fit("cvxpy")
    with pytest.raises(GMEError, match="of this machine's memory"):
        TableGCE(np.broadcast_to(1.0, (10**6, 10**6)), totals={"all": 1})


def test_summary_peak_memory():
    prior = np.random.default_rng(0).uniform(1, 2, (900, 900))
    totals = np.arange(1.0, 901)
    assert peak_bytes(lambda: TableGCE(prior, [totals, totals]).fit().summary()) < 3.5 * prior.nbytes


def test_plot_raises_after_remove_data():
    with pytest.raises(GMEError, match="remove_data"):
        reloaded(fit_table(), remove_data=True).plot()


def test_plots_show_the_cells():
    results = fit_table()
    figure = results.plot()
    assert_allclose(
        np.exp(figure.axes[0].images[0].get_array()[0]), RAS[0] / PRIOR.iloc[0] * 156 / 200, rtol=1e-8
    )
    assert_allclose(
        sorted(results.plot("scatter").axes[0].lines[0].get_ydata()), sorted(RAS[RAS > 0]), rtol=1e-8
    )


@pytest.mark.parametrize("negative_cell", [-3, -60])
def test_signed_table_is_invariant_to_prior_units(negative_cell):
    prior = PRIOR.replace({5: negative_cell})
    truth = 1.3 * prior * np.linspace(0.8, 1.2, 12).reshape(4, 3)
    margins = [truth.sum(axis=1), truth.sum()]
    assert_frame_equal(fit_table(1000 * prior, margins).table, fit_table(prior, margins).table, rtol=1e-8)


def test_partial_totals_at_another_level_need_scale_prior():
    margins = [(1.5 * PRIOR.sum(axis=1)).where(ROWS > 55)]
    with pytest.raises(GMEError, match=r"1\.5 times .* scale_prior=True"):
        fit_table(margins=margins)
    assert_frame_equal(fit_table(margins=margins, scale_prior=True).table, 1.5 * PRIOR)
    assert_allclose(fit_table(margins=margins, scale_prior=False).table.loc["c":], PRIOR.loc["c":])
    assert fit_table(margins=None, totals={"small": Total(3, [("d", "x")])}).table.loc["a", "x"] == 40


def test_prior_sd_is_rescaled_only_if_it_cannot_explain_the_grand_total():
    for factor, expected in ((1.01, [100, 102]), (1000, [1e5, 1e5])):
        results = fit_table([100.0, 100.0], None, totals={"all": 200 * factor}, prior_sd=np.array([0.01, 5]))
        assert_allclose(results.table, expected, rtol=1e-5)


def test_noisy_total_near_the_prior_is_not_ignored():
    results = fit_table([[40, 10], [20, 30]], None, totals={"survey": Total(44.9, [(0, 0)], sd=5)})
    assert 42 < results.table[0, 0] < 44
    assert "Prior cv of a mean cell:" in str(results.summary())


def test_placeholder_prior_does_not_override_its_noisy_total():
    prior = np.full((40, 40), 50.0)
    prior[-1] = 1e-6
    totals = np.r_[prior.sum(axis=1)[:-1], 400]
    assert fit_table(prior, [Total(totals, cv=0.2), None]).table[-1].sum() == pytest.approx(
        400, abs=2.01 * 80
    )


def test_subtotals_of_any_name_raise():
    values = np.random.default_rng(0).uniform(10, 90, (6, 4)).round()
    rows = [*values[:4], values[:4].sum(0), *values[4:], values[4:].sum(0), values.sum(0)]
    prior = pd.DataFrame(rows, [*"abcd", "Intermediate", *"ef", "Value added", "Output"], list("wxyz"))
    for table in (prior, prior[::-1].T):
        with pytest.raises(GMEError, match=r"'Intermediate'.*'Output'|'Output'.*'Intermediate'"):
            TableGCE(table, totals={"all": 1})


def test_chance_sums_of_small_counts_are_not_subtotals():
    counts = np.random.default_rng(0).integers(1, 12, (3000, 3))
    prior = pd.DataFrame(counts, [f"area {k}" for k in range(3000)], list("xyz"))
    assert_allclose(TableGCE(prior, totals={"all": 2 * counts.sum()}).fit().table, 2 * counts)
