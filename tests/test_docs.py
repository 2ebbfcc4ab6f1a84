"""The manual's examples run, its links resolve, and the public docstrings are complete."""

import importlib
import inspect
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

import jaxunsup

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]
MODULES = [jaxunsup] + [
    importlib.import_module(f"jaxunsup.{module.name}")
    for module in pkgutil.iter_modules(jaxunsup.__path__)
    if not module.name.startswith("_")
]
FUNCTIONS = {
    f"{module.__name__}.{name}": function
    for module in MODULES
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if name in module.__all__
}


def find_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(filter(find_examples, PAGES)), ids=lambda page: page.name
)
def test_page_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(find_examples(page)), page.name, "exec"), {})


def test_readme_links_exist():
    """`zensical build --strict` checks the links of the other pages."""
    paths = re.findall(r"\]\((?!http)([^)#]+)", README.read_text("utf-8"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_navigation_lists_every_page_and_public_module():
    sections = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]["nav"]
    listed = {page for section in sections for pages in section.values() for page in pages}
    expected = {page.name for page in PAGES[1:]}
    expected |= {f"reference/{module.__name__.split('.')[-1]}.md" for module in MODULES}
    assert listed == expected


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_documents_arguments_result_and_example(name):
    docstring = inspect.getdoc(FUNCTIONS[name])
    signature = inspect.signature(FUNCTIONS[name])
    sections = dict(re.findall(r"^(\w+):\n((?: +.*\n?|\n)+)", docstring, re.MULTILINE))
    arguments = re.findall(r"^ {4}\**(\w+):", sections["Args"], re.MULTILINE)
    assert arguments == list(signature.parameters)
    assert "Returns" in sections or signature.return_annotation is None
    assert ">>> " in sections["Examples"]
