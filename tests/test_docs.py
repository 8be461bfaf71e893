import re
from pathlib import Path

import megatrain_tiered as mt
from tests.support import make_store, metrics_of, random_rows
from tools import options_table

ROOT = Path(__file__).parent.parent


def test_the_table_of_options_is_current():
    assert options_table.PAGE.read_text() == options_table.page(), "run tools/options_table.py"


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in mt.__all__ if not (getattr(mt, name) and f"`{name}" in page)] == []


def test_every_output_key_is_documented(tmp_path):
    store, page = make_store(tmp_path), (ROOT / "docs/stats.md").read_text()
    mt.train(store, random_rows(2), eval_data=random_rows(2))
    keys = {key.replace("evaluation_", "checkpoint_") for key in (*mt.stats(store), *metrics_of(store)[0])}
    assert {key for key in keys if f"`{key}`" not in page} == set()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())]
    assert links and [link for link in links if not link.exists()] == []
