"""MkDocs hooks that make a site of pages which are written to be read on a git host."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
# The files outside docs/ that the site has too, each with its page there.
OUTSIDE = {
    ROOT / "README.md": "index.md",
    ROOT / "CHANGELOG.md": "changelog.md",
    ROOT / "CONTRIBUTING.md": "contributing.md",
} | {example: f"example-{example.stem}.md" for example in ROOT.glob("examples/*.py")}
SOURCES = {page: source for source, page in OUTSIDE.items()}
# Their methods are those of their bases, one for each subject.
IN_PARTS = ("durable.Durable", "durable.Context")

LINK = re.compile(r"\[([^\[\]]*)\]\((?!\w+:)([^)#]+)(#[^)]*)?\)")
DOCSTRINGS = re.compile(r"<!-- docstrings\n(.*?)-->", re.DOTALL)


def on_files(files, config):
    for source, page in OUTSIDE.items():
        text, inclusion = source.read_text(), InclusionLevel.INCLUDED
        if source.suffix == ".py":
            text = f"# {source.relative_to(ROOT)}\n\n```python\n{text}```\n"
            inclusion = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, page, content=text, inclusion=inclusion))
    return files


def on_page_markdown(markdown, page, **_):
    folder = SOURCES.get(page.file.src_uri, DOCS / page.file.src_uri).parent
    markdown = LINK.sub(lambda link: _link_in_site(link, folder), markdown)
    markdown = DOCSTRINGS.sub(lambda names: "\n".join(map(_directive, names[1].split())), markdown)
    return markdown.replace("```python fragment", "```python")


def _link_in_site(link, folder):
    """A link to a file that the site lacks keeps only its text."""
    text, path, anchor = link.groups("")
    target = Path(os.path.normpath(folder / path))
    if target in OUTSIDE:
        return f"[{text}]({OUTSIDE[target]}{anchor})"
    if target.is_relative_to(DOCS):
        return f"[{text}]({target.relative_to(DOCS)}{anchor})"
    return text if target.exists() else link[0]


def _directive(name):
    """A class that users make themselves is written `Name()`, and shows its arguments."""
    path = name.removesuffix("()")
    is_module = path.rpartition(".")[2].islower()
    options = {"merge_init_into_class": is_module or path != name, "show_root_full_path": is_module}
    if path in IN_PARTS:
        options["inherited_members"] = True
    return f"::: {path}\n    options: {options}\n"
