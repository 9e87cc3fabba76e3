"""Rendering of tables as HTML, LaTeX and CSV, with every cell escaped."""

import csv
import html as html_library
import io
import re
from collections.abc import Sequence

from gmeest.report.plaintext import TextGrid, to_single_line

# Brackets and stars are braced, or a row's first one would be an argument of the command before it.
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
)
# A spreadsheet evaluates a cell that starts with one of these characters, unless it is a signed number.
_SPREADSHEET_FORMULA_PATTERN = re.compile(
    r"(?![-+]?(\d[\d,]*\.?\d*(e[-+]?\d+)?%?|inf)?$)\s*[-+=@\uff0b\uff0d\uff1d\uff20]"
)


def _escape_html(text: str) -> str:
    """Escape ``text``.

    Dollar signs get their own elements, so that a notebook does not render mathematics.
    """
    return html_library.escape(text, quote=False).replace("$", "<span>$</span>")


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", to_single_line(text).translate(_LATEX_ESCAPES))


def _is_label(grid: TextGrid, position: int) -> bool:
    return position == 0 or (grid.header is None and position == 2)


def render_html(grids: Sequence[TextGrid], notes: Sequence[str]) -> str:
    lines = []
    for grid in grids:
        lines.append('<table class="simpletable">')
        if grid.title:
            lines.append(f"<caption>{_escape_html(grid.title)}</caption>")
        if grid.header:
            lines.append("<tr>" + "".join(f"<th>{_escape_html(cell)}</th>" for cell in grid.header) + "</tr>")
        for row in grid.rows:
            tags = ("th" if _is_label(grid, position) else "td" for position in range(len(row)))
            cells = (f"<{tag}>{_escape_html(cell)}</{tag}>" for tag, cell in zip(tags, row, strict=True))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        lines.append("</table>")
    if notes:
        lines.append(f"<p>{'<br/>'.join(map(_escape_html, notes))}</p>")
    return "\n".join(lines)


def render_latex(grids: Sequence[TextGrid], notes: Sequence[str], center: bool = True) -> str:
    tables = "\n\n\\medskip\n".join(map(_render_tabular, grids))
    if center:
        tables = f"\\begin{{center}}\n{tables}\n\\end{{center}}"
    return "\n\n".join([tables, *(f"\\noindent {_escape_latex(note)}" for note in notes)])


def _render_tabular(grid: TextGrid) -> str:
    def format_row(cells: Sequence[str], bold: bool) -> str:
        texts = [_escape_latex(cell) for cell in cells]
        styled_texts = [
            f"\\textbf{{{text}}}" if text and (bold or _is_label(grid, position)) else text
            for position, text in enumerate(texts)
        ]
        return " & ".join(styled_texts) + r" \\"

    alignments = "lrlr" if grid.header is None else "l" + "r" * (len(grid.header) - 1)
    lines = [f"\\begin{{tabular}}{{{alignments}}}"]
    if grid.title:
        lines.append(f"\\multicolumn{{{len(alignments)}}}{{c}}{{{_escape_latex(grid.title)}}} \\\\")
    lines.append(r"\toprule")
    if grid.header:
        lines += [format_row(grid.header, bold=True), r"\midrule"]
    return "\n".join(
        [*lines, *(format_row(row, bold=False) for row in grid.rows), r"\bottomrule", r"\end{tabular}"]
    )


def render_csv(grids: Sequence[TextGrid], notes: Sequence[str]) -> str:
    rows: list[list[str]] = []
    for grid in grids:
        rows += [*([[grid.title]] if grid.title else []), *([grid.header] if grid.header else []), *grid.rows]
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(
        map(_escape_csv, row) for row in [*rows, *([note] for note in notes)]
    )
    return stream.getvalue().rstrip("\n")


def _escape_csv(text: str) -> str:
    """Prefix a cell that would be evaluated with an apostrophe, which marks text in spreadsheets."""
    text = to_single_line(text)
    return f"'{text}" if _SPREADSHEET_FORMULA_PATTERN.match(text) else text
