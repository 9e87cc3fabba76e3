"""A summary whose tables are DataFrames, as statsmodels' ``summary2`` gives."""

import pandas as pd

from gmeest.report.summary import Summary


class FrameSummary:
    """A summary with the text, HTML and LaTeX of a `Summary`, and its tables as DataFrames.

    Attributes
    ----------
    tables : list of DataFrame
        The header fields, and then the estimates as numbers.
    """

    def __init__(self, summary: Summary, estimates: pd.DataFrame) -> None:
        self.tables = [pd.DataFrame(summary.tables[0].data), estimates]
        self.as_text = summary.as_text
        self.as_html = summary.as_html
        self.as_latex = summary.as_latex

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()
