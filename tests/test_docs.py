import re
from pathlib import Path
from unittest.mock import patch

import pytest

from frugalconv.families.registry import CONVERSIONS, LAYER_COST_RULES
from frugalconv.models import MODEL_REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_PYTHON = [page for page in PAGES if b"```python" in page.read_bytes()]


@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    # The examples' registrations must not reach other tests.
    with patch.dict(MODEL_REGISTRY), patch.dict(CONVERSIONS), patch.dict(LAYER_COST_RULES):
        exec("\n".join(examples), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    links = re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8"))
    assert [name for name, _ in links if not (page.parent / name).exists()] == []
    for name, anchor in (link for link in links if link[1]):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (name or page.name)).read_text(encoding="utf-8"), re.M
        )
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
