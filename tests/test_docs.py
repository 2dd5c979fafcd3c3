"""Every Python snippet of the manual runs, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    for snippet in snippets(page):
        exec(compile(snippet, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_public_name():
    import jaxadapt

    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [*jaxadapt.__all__, *jaxadapt.paper.__all__, *jaxadapt.nets.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_help_on_every_public_name_has_an_example():
    import jaxadapt as ja

    modules = [ja, ja.paper, ja.nets, ja.gallery, ja.study, ja.plots]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    documented = {name: value.__doc__ or "" for name, value in public.items() if callable(value)}
    assert [name for name, text in documented.items() if ">>>" not in text] == []
