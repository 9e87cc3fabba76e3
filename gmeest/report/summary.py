"""Summaries in statsmodels' look, as text, HTML, LaTeX and CSV."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from statsmodels.iolib import summary as statsmodels_summary
from statsmodels.iolib.table import SimpleTable

from gmeest.errors import GMEError
from gmeest.report import markup, plaintext
from gmeest.report.plaintext import TextGrid


def format_number(value: float, decimals: int = 4) -> str:
    """Format ``value`` in about ten characters, with an exponent only if it is very large or very small."""
    if not isinstance(value, float) and isinstance(value, Integral):
        return str(value)
    magnitude = abs(value)
    if not math.isfinite(magnitude):
        return str(float(value))
    if magnitude >= 1e9 or 0 < magnitude < min(10.0 ** (1 - decimals), 0.01):
        return f"{value:.3e}"
    if magnitude >= 1e4:
        decimals = min(decimals, max(0, 7 - int(math.log10(magnitude))))
    return f"{value + 0.0:.{decimals}f}"


def format_cells(values: Iterable[float], formatter: Callable[[float], str] = format_number) -> list[str]:
    """Format a column of numbers, with an empty string for NaN."""
    return ["" if math.isnan(value) else formatter(value) for value in values]


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else format_number(value)


class Table:
    """Named rows by named columns. Text is shown unchanged, and numbers are formatted by `format_number`."""

    def __init__(
        self, rows: Sequence[str], columns: Mapping[str, Sequence[str | float]], title: str | None = None
    ) -> None:
        self.rows = [str(row) for row in rows]
        self.columns = dict(columns)
        self.title = title
        for name, values in self.columns.items():
            if len(values) != len(self.rows):
                raise GMEError(f"The column {name!r} has {len(values)} entries for {len(self.rows)} rows.")

    def to_grid(self) -> TextGrid:
        columns = [[_format_cell(value) for value in values] for values in self.columns.values()]
        body = [list(row) for row in zip(self.rows, *columns, strict=True)]
        return TextGrid(self.title, ["", *map(str, self.columns)], body)


class _EscapedTable(SimpleTable):
    """A SimpleTable that escapes its cells in HTML, LaTeX and CSV."""

    def __init__(self, grid: TextGrid) -> None:
        super().__init__(grid.rows, title=grid.title or "")
        self.has_header = grid.header is not None
        if self.has_header:
            self.insert(0, grid.header, datatype="header")

    def to_grid(self) -> TextGrid:
        rows = [[str(cell) for cell in row] for row in self.data]
        return (
            TextGrid(self.title, rows[0], rows[1:]) if self.has_header else TextGrid(self.title, None, rows)
        )

    def as_text(self, **options: Any) -> str:
        return plaintext.render_text([self.to_grid()], [])

    def as_html(self, **options: Any) -> str:
        return markup.render_html([self.to_grid()], [])

    def as_latex_tabular(self, center: bool = True, **options: Any) -> str:
        return markup.render_latex([self.to_grid()], [], center)

    def as_csv(self, **options: Any) -> str:
        return markup.render_csv([self.to_grid()], [])


class Summary(statsmodels_summary.Summary):
    """A title, two columns of header fields, tables and notes.

    As in statsmodels, ``tables`` lists the header and then each table as SimpleTables, and changes to that
    list appear in the output. Text is 80 to 100 columns wide; long names wrap and are not truncated.
    """

    def __init__(
        self,
        title: str,
        left: Sequence[tuple[str, str]],
        right: Sequence[tuple[str, str]],
        tables: Sequence[Table],
        notes: Sequence[str] = (),
    ) -> None:
        self.title = title
        self.notes = list(notes)
        row_count = max(len(left), len(right))
        sides = [[*side, *[("", "")] * (row_count - len(side))] for side in (left, right)]
        header_rows = [
            [_format_cell(item) for item in (*left_field, *right_field)]
            for left_field, right_field in zip(*sides, strict=True)
        ]
        self._initial_grids = [TextGrid(title, None, header_rows), *(table.to_grid() for table in tables)]

    @cached_property
    def tables(self) -> list[SimpleTable]:
        return [_EscapedTable(grid) for grid in self._initial_grids]

    @property
    def extra_txt(self) -> str | None:
        return "\n".join(self.notes) or None

    @extra_txt.setter
    def extra_txt(self, text: str | None) -> None:
        self.notes = text.splitlines() if text else []

    def _get_grids(self) -> list[TextGrid]:
        if "tables" not in vars(self):
            return self._initial_grids
        return [_to_text_grid(table) for table in self.tables]

    def as_text(self) -> str:
        return plaintext.render_text(self._get_grids(), self.notes)

    def as_html(self) -> str:
        return markup.render_html(self._get_grids(), self.notes)

    def as_latex(self) -> str:
        """Return the tables as LaTeX, for a document that loads booktabs."""
        return markup.render_latex(self._get_grids(), self.notes)

    def as_csv(self) -> str:
        return markup.render_csv(self._get_grids(), self.notes)

    def __repr__(self) -> str:
        return self.as_text()

    def __getstate__(self) -> dict[str, Any]:
        return {"title": self.title, "notes": self.notes, "_initial_grids": self._get_grids()}


def _to_text_grid(table: SimpleTable) -> TextGrid:
    if isinstance(table, _EscapedTable):
        return table.to_grid()
    rows = [[str(cell).strip() for cell in row] for row in table.data]
    return TextGrid(table.title, rows[0], rows[1:])
