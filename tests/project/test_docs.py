"""The examples in the README and the docs run."""

import re

import pytest

from support.docs import PAGES, ROOT, snippets

# By page and language: the files that extract and run those blocks. A `text` block is no code.
RUN_ELSEWHERE = {
    ("README.md", "sh"): "tests/packaging/*.py",
    ("backward.md", "sh"): "tests/hosts/*.py",
    ("c-api.md", "c"): "tests/packaging/*.py",
    ("c-api.md", "sh"): "tests/packaging/*.py",
    ("cuda.md", "py"): "tests/cuda/*.py",
    ("hosts.md", "py"): "tests/hosts/*.py",
    ("hosts.md", "sh"): "tests/hosts/*.py",
    ("install.md", "sh"): "tests/packaging/*.py",
    ("keras.md", "py"): "tests/hosts/*.py",
    ("flax.md", "py"): "tests/hosts/*.py",
    ("pytorch.md", "sh"): "tests/pytorch/*.py",
    ("testing.md", "sh"): "tests/packaging/*.py",
}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda p: p.name)
def test_python_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(snippets(page, "python")), page.name, "exec"), {})


def test_every_snippet_is_run_somewhere():
    fences = {
        (page.name, language)
        for page in PAGES
        for language in re.findall(r"^ *```(\w*)\n.*?^ *```$", page.read_text(), re.DOTALL | re.MULTILINE)
    }
    assert {fence for fence in fences if fence[1] not in ("python", "text")} == set(RUN_ELSEWHERE)
    for (page, _), runner in RUN_ELSEWHERE.items():
        assert any(page in path.read_text() for path in ROOT.glob(runner)), runner


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_architecture_page_names_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    files = [path.as_posix() for top in ("csrc", "kernels", "python") for path in (ROOT / top).rglob("*")]
    section = page[page.index("## Where things are") : page.index("## Choices")]
    names = re.findall(r"`([\w/]+\.(?:py|c|h))`", section)
    assert len(names) > 50
    assert [name for name in names if not any(file.endswith(f"/{name}") for file in files)] == []
