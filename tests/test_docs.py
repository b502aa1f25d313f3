"""The examples in the README and the docs run."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import fusestep as fs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page, "python")], ids=lambda p: p.name)
def test_python_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(snippets(page, "python")), page.name, "exec"), {})


def test_c_example_builds_against_the_installed_package(tmp_path):
    (source,) = snippets(ROOT / "docs" / "c-api.md", "c")
    (tmp_path / "step.c").write_text(source)
    library = fs.get_library_dir()
    flags = [f"-I{fs.get_include()}", f"-L{library}", f"-Wl,-rpath,{library}", "-lfusestep"]
    subprocess.run(
        [os.environ.get("CC", "cc"), "-std=c11", "-Wall", "-Werror", "step.c", *flags],
        cwd=tmp_path,
        check=True,
    )
    output = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True).stdout
    assert f"/* {output.strip()} */" in source


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [*fs.__all__, *(name for name in vars(fs.AdamW) if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
