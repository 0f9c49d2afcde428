"""Check the manual: its code blocks, its links and the API reference."""

import inspect
import pkgutil
import re
import shlex
from annotationlib import Format
from enum import Enum
from pathlib import Path

import griffe
import pytest

import sparsefold as sf
from sparsefold.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PACKAGES = [sf, sf.imaging, sf.operators, sf.photometric]
# Each object of the API reference, with its `members` option if it has one.
API_ENTRIES = dict(
    re.findall(
        r"^::: (\S+)(?:\s+options:\s+members: \[(.*)\])?",
        (ROOT / "docs/api.md").read_text("utf-8"),
        re.M,
    )
)
API_NAMES = [
    *API_ENTRIES,
    *(
        f"{name}.{member}"
        for name, members in API_ENTRIES.items()
        for member in re.findall(r"\w+", members)
    ),
]


def find_code_blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page)], ids=lambda p: p.name
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    """Run the page's `python` and `sh` blocks in order, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in code.splitlines():
            with pytest.raises(SystemExit, match=r"^0$"):
                main(shlex.split(line, comments=True)[1:])


def find_anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} does not exist"
        assert not anchor or anchor in find_anchors(target)


@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_dir_and_api_reference_show_every_export(package):
    stub = Path(package.__file__).with_suffix(".pyi").read_text("utf-8")
    exports = set(re.findall(r" as (\w+)", stub))
    assert exports
    assert exports <= set(dir(package))
    expected = {
        f"{package.__name__}.{name}" for name in exports if getattr(package, name) not in PACKAGES
    }
    assert not expected - set(API_ENTRIES), "add these names to docs/api.md"


@pytest.mark.parametrize("name", API_NAMES)
def test_docstring_lists_every_parameter(name):
    value = pkgutil.resolve_name(name)
    docstring = inspect.getdoc(value)
    assert docstring
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception | Enum)):
        return
    sections = griffe.Docstring(docstring).parse("numpy", warnings=False)
    documented = {
        item.name.lstrip("*")
        for section in sections
        if section.kind.value in ("parameters", "other parameters", "attributes")
        for item in section.value
    }
    parameters = set(inspect.signature(value, annotation_format=Format.STRING).parameters)
    assert not parameters - {"self"} - documented
