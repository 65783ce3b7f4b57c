import re
import runpy
from pathlib import Path

import pytest

import ampexplore as ax

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def check_captures(names):
    """`capture` catches exceptions, so a mistake in an example's model would not stop the example."""
    findings = [finding for run in names.values() if isinstance(run, ax.Capture) for finding in run.findings]
    assert [finding.message for finding in findings if finding.check in ("unrelated-exception", "missing-import")] == []


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch, dot):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("".join(f"{code}check_captures(globals())\n" for code in examples(page)), encoding="utf-8")
    runpy.run_path(str(script), {"check_captures": check_captures}, run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_all_that_is_public():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    public = [*ax.__all__, *(name for name in vars(ax.Capture) if not name.startswith("_"))]
    assert [name for name in public if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []
