"""The pages of HTML manuals as text, and the entries of their indexes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lxml import etree, html

from .archive import unpacked

_BLOCKS = {"p", "div", "section", "pre", "dt", "dd", "li", "tr", "h1", "h2", "h3", "h4", "h5", "h6"}
_NOT_TEXT = (
    ".//script | .//style | .//a[@class='headerlink']"
    " | .//div[@class='navheader' or @class='navfooter' or @class='toc']"
)
# Generated lists, change logs, and pages that are not in English.
_NOT_PAGES = re.compile(
    r"(^|/)(_|translations/|genindex|bookindex|py-modindex|search\.|contents\.|changelog\.)"
)

Entry = tuple[str, str]  # the words of an index entry, and a link: PAGE or PAGE#ANCHOR


@dataclass(frozen=True)
class Page:
    text: str  # its heading is the first line
    anchors: dict[str, tuple[int, int]]  # the characters of each element that has an id


def _sphinx_entries(folder: Path) -> Iterator[Entry]:
    whole = max(folder.glob("genindex*.html"), key=lambda path: path.stat().st_size)
    for item in html.parse(whole).xpath("//table//li[a]"):
        words = (item.text or "").strip() or item[0].text_content()
        for parent in item.iterancestors("li"):
            # The parent "open() (in module io)" has the child "(in module os)".
            head = (parent.text or "").strip() or parent[0].text_content()
            words = f"{head.partition(' (')[0]} {words}"
        yield from ((words, link.get("href")) for link in item.findall("a"))


def _docbook_entries(folder: Path) -> Iterator[Entry]:
    for term in html.parse(folder / "bookindex.html").xpath("//dt[a[@class='indexterm']]"):
        parents = [within.getprevious() for within in term.iterancestors("dd")]
        words = " ".join(
            (each.text or "").partition("(see")[0].strip(", ") for each in [*parents[::-1], term]
        )
        yield from ((words, link.get("href")) for link in term.findall("a[@class='indexterm']"))


@dataclass(frozen=True)
class Manual:
    name: str
    package: str
    folder: str
    read_index: Callable[[Path], Iterator[Entry]]

    def page_names(self, cache: Path) -> list[str]:
        root = self._root(cache)
        names = (path.relative_to(root).as_posix() for path in root.rglob("*.html"))
        return sorted(name for name in names if not _NOT_PAGES.search(name))

    def page(self, name: str, cache: Path) -> Page:
        tree = html.parse(self._root(cache) / name, html.HTMLParser(encoding="utf-8"))
        [body, *_] = tree.xpath("//div[@role='main']") or tree.xpath("//body")
        for element in body.xpath(_NOT_TEXT):
            element.drop_tree()
        return _as_page(body)

    def entries(self, cache: Path) -> list[Entry]:
        return [
            (" ".join(words.split()), link) for words, link in self.read_index(self._root(cache))
        ]

    def _root(self, cache: Path) -> Path:
        return unpacked(self.package, cache) / "doc" / self.folder / "html"


PYTHON = Manual("python", "python3.11-doc", "python3.11", _sphinx_entries)
POSTGRESQL = Manual("postgresql", "postgresql-doc-15", "postgresql-doc-15", _docbook_entries)
LINUX = Manual("linux", "linux-doc-6.1", "linux-doc-6.1", _sphinx_entries)


def _as_page(body: html.HtmlElement) -> Page:
    """A blank line parts the blocks. Only preformatted text keeps its own line breaks."""
    pieces: list[str] = []
    length, gap, preformatted = 0, "", 0
    starts, anchors = {}, {}
    for event, element in etree.iterwalk(body, ("start", "end", "comment")):
        opens = event == "start"
        preformatted += (element.tag == "pre") * (1 if opens else -1)
        gap = "\n\n" if element.tag in _BLOCKS else gap or " " * (element.tag in ("td", "th", "br"))
        if name := element.get("id"):
            anchors[name] = starts.setdefault(name, length), length
        raw = (element.text if opens else element.tail) or ""
        raw = raw if preformatted else re.sub(r"\s+", " ", raw)
        if words := raw.strip():
            before = gap if gap == "\n\n" else gap + raw[: raw.index(words)]
            pieces.append((before if length else "") + words)
            length, gap = length + len(pieces[-1]), raw[len(raw.rstrip()) :]
        else:
            gap = gap or raw
    return Page("".join(pieces), anchors)
