"""Rendering of tables as plain text, 80 to 100 columns wide."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

_MIN_WIDTH = 80
_MAX_WIDTH = 100
_COLUMN_SPACING = 2
_FIELD_SPACING = 3  # between the left and right header fields
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_MIN_NAME_WIDTH = 24  # a table is split into panels rather than wrap its names to less than this
_MAX_CELL_WIDTH = _MAX_WIDTH - _MIN_NAME_WIDTH - _COLUMN_SPACING


class TextGrid(NamedTuple):
    """Formatted cells. Rows start with their name; with no header they are label, value, label, value."""

    title: str | None
    header: list[str] | None
    rows: list[list[str]]


def to_single_line(text: str) -> str:
    """Return ``text`` with a space for each line break, tab or other control character."""
    return _CONTROL_PATTERN.sub(" ", text)


def _measure_width(text: str) -> int:
    """Return the display width: 0 for a combining character, 2 for a wide East Asian one, and otherwise 1."""
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
    )


def _wrap_text(text: str, width: int) -> list[str]:
    """Wrap ``text``, after a space or an operator where possible, and indent the continuation lines."""
    if _measure_width(text) <= width and text.isprintable():
        return [text]
    lines = [""]
    for piece in re.findall(r"[^ :,+\[]*[ :,+\[]?", to_single_line(text)):
        for part in [piece] if _measure_width(piece) <= width - 2 else piece:
            if _measure_width((lines[-1] + part).rstrip()) > width:
                lines.append("  ")
            lines[-1] += part
    return [line.rstrip() for line in lines]


def _justify_pair(left: str, right: str, width: int) -> str:
    return left + " " * (width - _measure_width(left) - _measure_width(right)) + right


def _center_title(title: str, width: int) -> list[str]:
    return [" " * ((width - _measure_width(line)) // 2) + line for line in _wrap_text(title, width)]


def _measure_column_widths(grid: TextGrid) -> list[int]:
    if grid.header is None:
        return [
            max(
                (_measure_width(row[column]) + _measure_width(row[column + 1]) + 1 for row in grid.rows),
                default=0,
            )
            for column in (0, 2)
        ]
    names, *cells = (max(map(_measure_width, column)) for column in zip(grid.header, *grid.rows, strict=True))
    return [names, *(min(column_width, _MAX_CELL_WIDTH) + _COLUMN_SPACING for column_width in cells)]


def _render_field(label: str, value: str, width: int) -> list[str]:
    if _measure_width(label) + _measure_width(value) < width and value.isprintable():
        return [_justify_pair(label, value, width)]
    *leading_lines, last_line = _wrap_text(label, width)
    available_width = width - _measure_width(last_line) - 1
    if available_width < width // 2:
        leading_lines = [*leading_lines, last_line]
        last_line = ""
        available_width = width
    pairs = [
        *((line, "") for line in leading_lines),
        *zip_longest([last_line], _wrap_text(value, available_width), fillvalue=""),
    ]
    return [_justify_pair(left, right, width) for left, right in pairs]


def _render_fields(grid: TextGrid, column_widths: list[int], width: int) -> list[str]:
    available_width = width - _FIELD_SPACING
    left_width = available_width // 2
    if sum(column_widths) <= available_width:
        left_width = min(max(left_width, column_widths[0]), available_width - column_widths[1])
    lines = []
    for label, value, other_label, other_value in grid.rows:
        halves = (
            _render_field(label, value, left_width),
            _render_field(other_label, other_value, available_width - left_width),
        )
        lines += [_justify_pair(left, right, width) for left, right in zip_longest(*halves, fillvalue="")]
    return lines


def _render_table(grid: TextGrid, column_widths: list[int], width: int) -> list[str]:
    """Render the columns in as few panels as fit in ``width``, each with the row names."""
    assert grid.header is not None
    available_width = width - min(column_widths[0], _MIN_NAME_WIDTH)
    panels: list[list[int]] = [[]]
    for column in range(1, len(column_widths)):
        if (
            panels[-1]
            and sum(column_widths[other_column] for other_column in [*panels[-1], column]) > available_width
        ):
            panels.append([])
        panels[-1].append(column)
    lines = []
    for panel in panels:
        padding = max(0, width - column_widths[0] - sum(column_widths[column] for column in panel)) // (
            len(panel) + 1
        )
        widths_by_column = {column: column_widths[column] + padding for column in panel}
        header, *body = (_render_row(row, widths_by_column, width) for row in (grid.header, *grid.rows))
        lines += [*header, "-" * width, *(line for row in body for line in row), "-" * width]
    return lines[:-1]


def _render_row(row: list[str], widths_by_column: dict[int, int], width: int) -> list[str]:
    name_width = width - sum(widths_by_column.values())
    line = row[0].ljust(name_width) + "".join(
        [row[column].rjust(column_width) for column, column_width in widths_by_column.items()]
    )
    if len(line) == width and line.isascii() and line.isprintable():
        return [line]
    cells = [
        _wrap_text(row[0], name_width),
        *(
            _wrap_text(row[column], column_width - _COLUMN_SPACING)
            for column, column_width in widths_by_column.items()
        ),
    ]
    return [
        _justify_pair(
            name,
            "".join(_justify_pair("", *pair) for pair in zip(parts, widths_by_column.values(), strict=True)),
            width,
        )
        for name, *parts in zip_longest(*cells, fillvalue="")
    ]


def render_text(grids: Sequence[TextGrid], notes: Sequence[str]) -> str:
    """Render ``grids`` at one common width, followed by ``notes``."""
    widths_by_grid = [_measure_column_widths(grid) for grid in grids]
    required_widths = [
        sum(column_widths) + (_FIELD_SPACING if grid.header is None else 0)
        for grid, column_widths in zip(grids, widths_by_grid, strict=True)
    ]
    width = min(max([_MIN_WIDTH, *required_widths]), _MAX_WIDTH)
    rule = "=" * width
    lines: list[str] = []
    for grid, column_widths in zip(grids, widths_by_grid, strict=True):
        if grid.title:
            lines += [*_center_title(grid.title, width), rule if grid.header is None else "-" * width]
        elif not lines:
            lines.append(rule)
        render_body = _render_fields if grid.header is None else _render_table
        if body := render_body(grid, column_widths, width):
            lines += [*body, rule]
    if notes:
        lines.append("")
    for note in notes:
        marker = re.match(r"(\[\w+\]|[*!]+) ", note)
        indent = " " * len(marker.group()) if marker else ""
        note_lines = textwrap.wrap(
            to_single_line(note), width, subsequent_indent=indent, break_on_hyphens=False
        )
        lines += note_lines or [""]
    return "\n".join(line.rstrip() for line in lines)
