"""Run the code blocks of the manual's pages, and compare or rewrite their documented output.

A page holds ``python`` blocks, each followed by a ``text`` block if it prints. The blocks of one page share a
namespace and a temporary directory. To rewrite the text blocks, and copy to docs/images the figures that
a page saves::

    python -m tests.manual README.md docs/supports.md
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import matplotlib

ROOT = Path(__file__).resolve().parent.parent
_BLOCK = re.compile(
    r"^```python\n(?P<code>.*?)^```$(?P<output>\s*^```text\n(?P<shown>.*?)^```$)?", re.MULTILINE | re.DOTALL
)
_NUMBER = re.compile(r"((?<![\w.])[-+]?(?:\d+\.\d*|\.\d+|\d+(?=e[-+]\d))(?:e[-+]?\d+)?)")
_RULE = re.compile(r"([-=])\1{3,}")
_ROUNDING_NOISE = 1e-11


class Example(NamedTuple):
    line: int
    shown: str | None
    printed: str


def list_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_page(page: Path, working_directory: Path) -> list[Example]:
    """Run a page's blocks in ``working_directory``. Tracebacks have the page's line numbers."""
    matplotlib.use("Agg")
    from matplotlib import pyplot

    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    examples = []
    with contextlib.chdir(working_directory), matplotlib.rc_context():
        for block in _BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile("\n" * line + block["code"], str(page), "exec"), namespace)
            examples.append(Example(line, block["shown"], printed.getvalue()))
    pyplot.close("all")
    return examples


def is_same_output(expected: str, printed: str) -> bool:
    """Whether two outputs differ only in spacing, the length of rules, and one in a decimal's last digit."""
    first, second = (_NUMBER.split(_RULE.sub(r"\1" * 4, text)) for text in (expected, printed))
    words = [["".join(part.split()) for part in parts[::2]] for parts in (first, second)]
    return words[0] == words[1] and all(map(_is_close, first[1::2], second[1::2]))


def _is_close(expected: str, printed: str) -> bool:
    last_digit = 10.0 ** int(Decimal(expected).as_tuple().exponent)
    # pandas and NumPy drop trailing zeros, so "0.5" must not stand for 0.6.
    finest = min(
        last_digit, 10.0 ** int(Decimal(printed).as_tuple().exponent), 0.05 * abs(float(expected)) + 1e-3
    )
    allowed = 1.5 * finest + _ROUNDING_NOISE * max(1.0, abs(float(expected)))
    return abs(float(expected) - float(printed)) <= allowed


def rewrite_page(page: Path, images: Path) -> None:
    """Write each block's output after it, and copy the page's figures to the directory ``images``."""
    with tempfile.TemporaryDirectory() as working_directory:
        examples = iter(run_page(page, Path(working_directory)))
        for figure in Path(working_directory).glob("*.png"):
            shutil.copy(figure, images)

    def render_block(block: re.Match[str]) -> str:
        lines = "\n".join(line.rstrip() for line in next(examples).printed.splitlines()).strip("\n")
        return f"```python\n{block['code']}```" + (f"\n\n```text\n{lines}\n```" if lines else "")

    page.write_text(_BLOCK.sub(render_block, page.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for argument in sys.argv[1:]:
        rewrite_page(Path(argument).resolve(), ROOT / "docs" / "images")
