"""Small real data sets for the examples: `names` lists them."""

from pathlib import Path

import pandas as pd

from gmeest.errors import validate_names

__all__ = ["describe", "load", "names"]

# A wheel carries the files inside the package; an editable install reads them from the checkout.
_PACKAGED_DIRECTORY = Path(__file__).with_name("_datasets")
_DATA_DIRECTORY = (
    _PACKAGED_DIRECTORY if _PACKAGED_DIRECTORY.is_dir() else Path(__file__).parent.with_name("datasets")
)


def names() -> list[str]:
    """Return the names that `load` and `describe` accept."""
    return sorted(path.stem for path in _DATA_DIRECTORY.glob("*.csv"))


def load(name: str) -> pd.DataFrame:
    """Load a data set as a new DataFrame.

    Parameters
    ----------
    name : str
        One of `names`.

    Examples
    --------
    >>> gmeest.datasets.load("cement").shape
    (13, 5)
    """
    return pd.read_csv(_get_path(name, "csv"))


def describe(name: str) -> str:
    """Return a data set's source, terms of use and column descriptions, as Markdown."""
    return _get_path(name, "md").read_text(encoding="utf-8")


def _get_path(name: str, extension: str) -> Path:
    validate_names("data set", [name], names())
    return _DATA_DIRECTORY / f"{name}.{extension}"
