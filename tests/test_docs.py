"""The manual's examples run as written, and its links lead somewhere."""

import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import FunctionType

import pytest

import durable
from durable import Context, Durable, services, testing
from tests.faults.processes import FORKS

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, kind="python"):
    return re.findall(rf"^```{kind}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def _as_main(script, url, folder):
    os.chdir(folder)
    os.environ["DURABLE_DATABASE_URL"] = url
    sys.path.insert(0, str(folder))
    with open("output", "w") as output, redirect_stdout(output):
        runpy.run_path(str(folder / script), run_name="__main__")


def run(script, url, folder):
    process = FORKS.Process(target=_as_main, args=(script, url, folder))
    process.start()
    process.join()
    assert process.exitcode == 0
    return (folder / "output").read_text()


def test_the_readmes_first_example_runs_on_an_empty_database(empty_url, tmp_path):
    (tmp_path / "shop.py").write_text(blocks(ROOT / "README.md")[0])

    assert run("shop.py", empty_url, tmp_path).splitlines() == [
        "charged order 7",
        "receipt for charge-7 sent to ada@example.com",
    ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "README" and blocks(page)], ids=lambda p: p.name
)
@pytest.mark.every_case
def test_a_pages_examples_run_in_order(page, url, tmp_path):
    if page.stem == "pydantic-ai":
        pytest.importorskip("pydantic_ai")
    (tmp_path / "page.py").write_text("\n\n".join(blocks(page)))
    run("page.py", url, tmp_path)


def test_fragments_are_python():
    fragments = [(page, text) for page in PAGES for text in blocks(page, "python fragment")]
    assert [compile(text, page, "exec") for page, text in fragments]


@pytest.mark.slow
def test_the_order_example_ships_one_order_and_undoes_another(empty_url, tmp_path):
    assert run(ROOT / "examples/fulfil_order.py", empty_url, tmp_path).splitlines() == [
        "charged order 1",
        "order 1 completed: lamp shipped",
        "charged order 2",
        "refunded charge-2",
        "released the stock",
        "order 2 failed: NotPaid: 2",
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))

    assert broken == []


def test_the_readme_and_the_site_list_every_page():
    readme, site = (ROOT / "README.md").read_text(), (ROOT / "mkdocs.yml").read_text()
    pages = [page.name for page in ROOT.glob("docs/*.md")]

    assert [page for page in pages if f"docs/{page}" not in readme or f" {page}" not in site] == []


def members_of(owner):
    """With those of the bases in its own package, by which a large class is split."""
    bases = [it for it in getattr(owner, "__mro__", ()) if f"{owner.__module__}." in it.__module__]
    return {name: value for each in (*bases, owner) for name, value in vars(each).items()}


def test_the_reference_lists_every_name_and_includes_its_docstring():
    reference = (ROOT / "docs/api.md").read_text()
    included = " ".join(re.findall(r"<!-- docstrings\n(.*?)-->", reference, re.DOTALL))
    names = [*durable.__all__, *members_of(Durable), *members_of(Context)]

    assert [n for n in names if n[0] != "_" and not re.search(rf"`[\w.@]*\b{n}\b", reference)] == []
    assert [n for n in durable.__all__ if not re.search(rf"\bdurable\.{n}\b", included)] == []


def test_every_public_call_has_a_docstring():
    modules = (durable, services, testing)
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    members = {
        f"{name}.{member}": value
        for name, owner in public.items()
        for member, value in members_of(owner).items()
        if member[0] != "_" and isinstance(value, FunctionType | property)
    }

    assert [name for name, value in (public | members).items() if not value.__doc__] == []
