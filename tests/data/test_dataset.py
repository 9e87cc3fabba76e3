import numpy as np
import pandas as pd
import pytest

from gmeest.data.dataset import Source, read_dataset
from gmeest.data.splitting import split_samples
from gmeest.errors import GMEError

NAN = np.nan


@pytest.fixture
def data():
    return pd.DataFrame(
        {
            "y": [1, 3, NAN, 5, 4, NAN],
            "x": [1.0, 2, 3, 4, 5, 6],
            "z": [2, NAN, 1, 1, 3, 5],
            "g": list("abcaba"),
            "s": [1, 1, 0, 1, 1, 0],
        },
        index=list("uvwxyz"),
    )


def read_formulas(data, designs=None, *, subset=None, formulas=None, **options):
    return read_dataset(Source.from_formulas(formulas, data, {}, subset), designs, **options)


def get_designs(dataset):
    return {name: block.design for name, block in dataset.blocks.items()}


def test_missing_value_drops_row_from_all_blocks(data):
    dataset = read_formulas(
        data,
        formulas={"a": "y ~ x", "b": "~ z"},
        extras={"w": "x", "none": None, "two": ["x", "s"]},
        factors={"firm": ["p", "q", "r", None, "s", "t"]},
    )
    assert dataset.labels.tolist() == ["u", "y"] and dataset.n_dropped == 4 and dataset.labelled
    assert dataset.blocks["a"].endog.tolist() == [1, 4] and dataset.blocks["b"].endog is None
    assert dataset.blocks["b"].exog.tolist() == [[1, 2], [1, 3]]
    assert {key: value.tolist() for key, value in dataset.extras.items()} == {
        "w": [1, 5],
        "two": [[1, 1], [5, 1]],
    }
    assert dataset.factors["firm"].tolist() == ["p", "s"]


def test_arrays_are_labelled_by_position(data):
    dataset = read_dataset(Source.from_arrays({"a": (data.y.to_numpy(), data[["x", "z"]].to_numpy())}))
    assert dataset.labels.tolist() == [0, 3, 4] and not dataset.labelled
    assert dataset.blocks["a"].exog.tolist() == [[1, 2], [4, 1], [5, 3]]


def test_dataset_is_independent_of_input_frame(data):
    dataset = read_formulas(data, formulas={"a": "x ~ s"})
    data["g"] = sorted(data["g"])
    data.loc["u", "g"] = "changed"
    assert dataset.align("g", "groups").tolist() == list("abcaba")


@pytest.mark.parametrize("change", ["cell", "swap"])
def test_change_to_large_array_raises(change):
    exog = np.random.default_rng(0).normal(size=(60_000, 5))
    dataset = read_dataset(Source.from_arrays({"a": (exog[:, 0], exog)}))
    assert dataset.blocks["a"].exog is exog
    dataset.validate_unchanged()
    exog[[7, 801]] = exog[[801, 7]] if change == "swap" else exog[[7, 801]] + np.eye(2, 5) / 100
    with pytest.raises(GMEError, match="has changed"):
        dataset.validate_unchanged()


def test_later_samples_keep_and_extend_columns_and_levels(data):
    first = read_formulas(data.iloc[:2], formulas={"a": "g ~ center(x) + g"}, categorical=["a"])
    later = read_dataset(Source.from_table(data.iloc[2:4]), get_designs(first)).blocks["a"]
    assert later.design.names == ["Intercept", "g[T.b]", "center(x)", "g[T.c]"]
    assert later.exog.tolist() == [[1, 0, 1.5, 1], [1, 0, 2.5, 0]]
    assert later.design.outcome_levels == ["a", "b", "c"] and later.endog.tolist() == [2, 0]
    with pytest.raises(GMEError, match="this model differs"):
        read_formulas(data, get_designs(first), formulas={"a": "g ~ x"})


def test_later_arrays_must_have_the_same_columns(data):
    designs = get_designs(read_dataset(Source.from_arrays({"a": (data.y, data[["x", "s"]])})))
    later = read_dataset(Source.from_arrays({"a": (data.y, data[["s", "x"]])}), designs)
    assert later.blocks["a"].exog[1].tolist() == [2, 1]
    assert read_dataset(Source.from_table(data), designs).blocks["a"].exog[1].tolist() == [2, 1]
    for columns in (["x", "z"], ["x", "s", "z"]):
        with pytest.raises(GMEError, match="this model differs"):
            read_dataset(Source.from_arrays({"a": (data.y, data[columns])}), designs)


@pytest.mark.parametrize("selection", ["s ~ x", "~ x"])
def test_outcome_block_is_required_only_on_selected_rows(data, selection):
    dataset = read_formulas(data, formulas={"o": "y ~ g + center(z)", "s": selection}, selection=("o", "s"))
    assert dataset.labels.tolist() == list("uwxyz")
    assert dataset.selected.tolist() == dataset.blocks["s"].endog.tolist() == [1, 0, 1, 1, 0]
    expected = [[1, 0, 0], [NAN] * 3, [1, 0, -1], [1, 1, 1], [1, 0, 3]]
    np.testing.assert_array_equal(dataset.blocks["o"].exog, expected)
    unselected = read_dataset(
        Source.from_table(data.iloc[[2, 5]]), get_designs(dataset), selection=("o", "s")
    )
    np.testing.assert_array_equal(unselected.blocks["o"].exog, [[NAN] * 3, [1, 0, 3]])


def test_selection_from_arrays(data):
    exog = data[["x", "z"]].assign(x=[1, 2, "n/a", 4, 5, 6])
    source = Source.from_arrays({"o": (data.y, exog), "s": (data.s.to_numpy(), data.x.to_numpy())})
    dataset = read_dataset(source, selection=("o", "s"))
    np.testing.assert_array_equal(dataset.blocks["o"].exog, [[1, 2], [NAN, NAN], [4, 1], [5, 3], [6, 5]])
    assert dataset.blocks["s"].design.outcome == "selected"


@pytest.mark.parametrize(
    "formula, expected",
    [
        ("y ~ C(g) * x + z", [False, True, True, True, False]),
        ("y ~ I(x > 2) + z", [False, False, False]),
        ("y ~ C(x > 2) + z", [False, True, False]),
    ],
)
def test_categorical_columns(data, formula, expected):
    design = read_formulas(data, formulas={"a": formula}).blocks["a"].design
    assert design.column_roles.tolist() == expected
    assert "y" not in design.regressor_variables and "z" in design.regressor_variables


@pytest.mark.parametrize("by", ["when", pd.Grouper(key="when", freq="YS")])
def test_samples_of_one_table_keep_their_lags(data, by):
    data["when"] = pd.to_datetime(["2021", "2020"] * 3)
    masks = [part.mask for part in split_samples(data, by)]
    first = read_formulas(data, formulas={"a": "s ~ 0 + x.shift(1)"}, subset=masks[0])
    later = read_dataset(Source.from_table(data, masks[1]), get_designs(first))
    assert [part.blocks["a"].exog.ravel().tolist() for part in (first, later)] == [[1, 3, 5], [2, 4]]
