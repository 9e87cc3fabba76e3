import pytest

from tests import manual


@pytest.mark.parametrize("page", manual.list_pages(), ids=lambda page: page.name)
def test_page_shows_what_its_code_prints(page, tmp_path):
    for line, documented, printed in manual.run_page(page, tmp_path):
        assert documented is None or manual.is_same_output(documented, printed), (
            f"{page.name}:{line} shows\n{documented}\nbut prints\n{printed}\n"
            f"If that is right, run: python -m tests.manual {page.relative_to(manual.ROOT)}"
        )
    for figure in tmp_path.glob("*.png"):
        assert (manual.ROOT / "docs" / "images" / figure.name).is_file()


@pytest.mark.parametrize(
    ("shown", "printed", "expected"),
    [
        ("x1   0.1234\n=====", "x1 0.1235\n=======\n", True),
        ("-0.0000 3.1e-16", "0.0000 -8.2e-15", True),
        ("1.234e+09", "1.235e+09", True),
        ("0.1234", "0.1237", False),
        ("0.5", "0.6", False),
        ("0.25", "-0.25", False),
        ("428 rows", "429 rows", False),
        ("x1 0.5", "x2 0.5", False),
        ("0.5", "nan", False),
        ("0.5 0.5", "0.5", False),
    ],
)
def test_comparison(shown, printed, expected):
    assert manual.is_same_output(shown, printed) is expected


def test_rewrite(tmp_path):
    page = tmp_path / "page.md"
    first = "```python\nfrom matplotlib import pyplot\nx = 2\npyplot.figure().savefig('a.png')\n```"
    second = "```python\nprint(x + 1)\n```"
    page.write_text(f"{first}\n\n```text\nstale\n```\n\nWords.\n\n{second}\n\nEnd.\n")
    (tmp_path / "figures").mkdir()
    manual.rewrite_page(page, tmp_path / "figures")
    assert page.read_text() == f"{first}\n\nWords.\n\n{second}\n\n```text\n3\n```\n\nEnd.\n"
    assert (tmp_path / "figures" / "a.png").is_file()
