import re
import runpy
from collections import Counter
from pathlib import Path
from types import ModuleType

import pytest
from programs import Program

import ampexplore as ax
from ampexplore.analysis.checks import weighing

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def text_of(path):
    return path.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), flags=re.MULTILINE | re.DOTALL)


def prose(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the headings of a page. One that comes again gets a number."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*counts, *(f"{anchor}-{number}" for anchor, count in counts.items() for number in range(1, count))}


def resolves(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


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


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", prose(page))
    broken = [(name, anchor) for name, anchor in links if not resolves(page.parent / (name or page.name), anchor)]
    assert broken == []


def test_the_pages_that_code_and_messages_name_exist():
    sources = [path for folder in ("ampexplore", "benchmarks", "tests") for path in (ROOT / folder).rglob("*.py")]
    broken = [
        (source.name, name, anchor)
        for source in [*sources, *(ROOT / "ampexplore").rglob("*.js"), *NOTEBOOKS, ROOT / "Makefile"]
        for name, anchor in re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", text_of(source))
        if not resolves(ROOT / name, anchor)
    ]
    assert broken == []


@pytest.mark.parametrize("page", sorted((ROOT / "docs" / "tasks").glob("*.md")), ids=lambda page: page.name)
def test_a_task_page_opens_with_its_question_and_an_example(page):
    opening = text_of(page).partition("\n## ")[0]
    question = opening.splitlines()[0].removeprefix("# ")
    assert question.endswith("?") and "```python" in opening
    assert f"[{question}](docs/tasks/{page.name})" in text_of(ROOT / "README.md")


def test_the_readme_leads_to_every_page():
    readme = text_of(ROOT / "README.md")
    names = [page.relative_to(ROOT).as_posix() for page in PAGES if page.name != "README.md"]
    assert [name for name in names if f"]({name})" not in readme] == []


def test_the_check_of_the_contributors_guide_finds_its_program(tmp_path, monkeypatch):
    program_code, check_code = re.findall(r"^```py\n(.*?)^```", text_of(ROOT / "CONTRIBUTING.md"), flags=re.M | re.S)
    (tmp_path / "waste").mkdir()
    file = tmp_path / "waste" / "between_the_halves.py"
    file.write_text(program_code, encoding="utf-8")
    program = Program.from_file(file)
    assert not program.capture(fixed=False).findings

    family = ModuleType("halves")
    family.__package__ = weighing.__package__
    exec(check_code, vars(family))
    monkeypatch.setattr(weighing, "FAMILIES", (*weighing.FAMILIES, family))
    assert program.miss(program.capture(fixed=False).findings) is None
    assert not program.capture(fixed=True).findings


@pytest.mark.parametrize("name", ["docs/internals/architecture.md", "CONTRIBUTING.md"])
def test_the_files_and_names_that_a_guide_mentions_exist(name):
    files = [path for folder in ("ampexplore", "benchmarks", "tests") for path in (ROOT / folder).rglob("*")]
    paths = [path.as_posix() for path in [*files, *ROOT.iterdir()] if "__pycache__" not in path.parts]
    sources = [path for path in files if path.suffix in (".py", ".js")]
    words = {word for source in sources for word in re.findall(r"\w+", text_of(source))}

    def exists(mention):
        if "/" in mention or mention.endswith((".py", ".js", ".json")):
            return any(path.endswith("/" + mention.rstrip("/")) for path in paths)
        return words.issuperset(re.findall(r"\w+", mention))

    mentions = set(re.findall(r"`([\w./()]+)`", prose(ROOT / name)))
    left_to_the_reader = {"ampexplore/analysis/checks/halves.py", "tests/cases/waste/between_the_halves.py", ".venv"}
    assert len(mentions) > 20
    assert sorted(mention for mention in mentions - left_to_the_reader if not exists(mention)) == []


def test_the_reference_names_all_that_is_public():
    reference = text_of(ROOT / "docs" / "reference" / "api.md")
    public = [*ax.__all__, *(name for name in vars(ax.Capture) if not name.startswith("_"))]
    assert [name for name in public if not re.search(rf"`(\w+\.)?{name}\b", reference)] == []
