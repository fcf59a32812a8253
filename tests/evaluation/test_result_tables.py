import subprocess
import sys
from pathlib import Path

import pytest

from edgejscc.tables import Column, Table

BENCH = Path(__file__).parents[2] / "bench"


@pytest.fixture
def render_page(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    from render_tables import render_tables
    from result_files import write_result

    columns = [Column("model", "Model"), Column("psnr_db", "PSNR", ".1f")]
    rows = [{"model": "a|b", "psnr_db": 30.04}, {"model": "c", "psnr_db": 31.0}]
    write_result(tmp_path / "scores.json", Table("Scores", columns, rows, ["On one core."]))
    return lambda page: render_tables(page, tmp_path)


def test_docs_match_the_result_files():
    command = [sys.executable, BENCH / "render_tables.py", "--check"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr


def test_render_replaces_only_the_block(render_page):
    page = render_page("Before\n<!-- table: scores -->\nstale\n<!-- end table -->\nAfter\n")
    assert page == (
        "Before\n<!-- table: scores -->\n\n| Model | PSNR |\n|---|---|\n| a\\|b | 30.0 |\n"
        "| c | 31.0 |\n\nOn one core.\n\n<!-- end table -->\nAfter\n"
    )
    assert render_page(page) == page


def test_render_selects_rows_and_columns(render_page):
    selection = '{"columns": ["psnr_db"], "where": {"model": ["c"]}}'
    page = render_page(f"<!-- table: scores {selection} -->\n<!-- end table -->")
    assert "| PSNR |\n|---|\n| 31.0 |\n\n" in page


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("<!-- table: scores -->\nText\n<!-- table: scores -->\n<!-- end table -->", "no end"),
        ('<!-- table: scores {"where": {"model": ["d"]}} -->\n<!-- end table -->', "No row"),
    ],
)
def test_render_rejects_an_invalid_block(render_page, page, message):
    with pytest.raises(ValueError, match=message):
        render_page(page)
