"""MkDocs hooks that let the same pages work in a checkout and on the site.

A page may link to any file of the repository. Each such file outside docs/ becomes a page of the
site, under `repository/`.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")
LANGUAGES = {".c": "c", ".h": "c", ".py": "python", ".rs": "rust"}

# The file in the repository that each generated page shows, by the page's address.
sources = {}


def address(file):
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    return f"repository/{file.relative_to(ROOT)}".removesuffix(".md") + ".md"


def as_markdown(file):
    if file.suffix == ".md":
        return file.read_text()
    listing = f"````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text()}````\n"
    return f"---\nsearch:\n  exclude: true\n---\n# `{file.relative_to(ROOT)}`\n\n{listing}"


def on_files(files, config):
    sources.clear()
    pages = list(DOCS.rglob("*.md"))
    while pages:
        page = pages.pop()
        for link in LINK.findall(page.read_text()):
            file = (page.parent / link).resolve()
            if file.is_relative_to(DOCS) or not file.is_file() or address(file) in sources:
                continue
            sources[address(file)] = file
            files.append(File.generated(config, address(file), content=as_markdown(file)))
            if file.suffix == ".md":
                pages.append(file)


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri
    source = sources.get(here, DOCS / here)
    if source.suffix != ".md":
        return markdown

    def on_site(link):
        return os.path.relpath(address((source.parent / link[0]).resolve()), Path(here).parent)

    # tests/manual.py reads these words in a fence. The site shows titles in their place.
    markdown = re.sub(r'^(```\w+) needs=".*"$', r"\1", markdown, flags=re.MULTILINE)
    markdown = markdown.replace("```text output\n", '```{ .text .output title="Output" }\n')
    markdown = re.sub(r"^(```\w+) file=", r"\1 title=", markdown, flags=re.MULTILINE)
    return LINK.sub(on_site, markdown)
