"""Makes a large corpus of mixed real English from Debian's archive, in BEIR's layout.

    pip install lxml
    python scripts/mixed_corpus.py DATA_FOLDER DATA_FOLDER/mixed

It needs Debian 12's apt, and takes SciFact and Cranfield from their BEIR folders in DATA_FOLDER.
Each kind of query has two files of judgments: KIND-train to tune with, and KIND-test to report.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from corpora import archive, dictionaries
from corpora.manuals import LINUX, POSTGRESQL, PYTHON, Manual
from corpora.queries import Queries, misspelled, rare_words
from platformdirs import user_cache_path

from latefleet.corpus.queries import read_qrels, read_queries

QUERIES = 600  # of each kind, at most
DICTIONARIES = {"foldoc": 15_000, "gcide": 25_000, "wn": 25_000}  # how many entries to take
MANUALS = {PYTHON: 500, LINUX: 1_000}  # how many pages
COLLECTIONS = ("scifact", "cranfield")
CREDITS = {
    "dict-foldoc": "The Free On-line Dictionary of Computing, edited by Denis Howe",
    "dict-gcide": "The GNU Collaborative International Dictionary of English",
    "dict-wn": "WordNet, Princeton University",
    PYTHON.package: "The Python manual, Python Software Foundation",
    LINUX.package: "The Linux kernel's documentation, by the kernel's developers",
    POSTGRESQL.package: "The PostgreSQL manual's index, PostgreSQL Global Development Group",
}

Texts = dict[str, tuple[str, str]]  # each document's title and text


def some(items: list, count: float) -> list:
    """A fixed random sample, which holds every smaller one."""
    return random.Random(0).sample(items, len(items))[: round(count)]


def packages(cache: Path, share: float) -> tuple[Texts, Queries]:
    """Distinct long descriptions. A synopsis is a query, and is no part of its document."""
    names: dict[str, str] = {}
    described: dict[str, list[str]] = defaultdict(list)
    for name, synopsis, body in archive.descriptions(cache):
        if body:
            names.setdefault(body, name)
            described[body].append(synopsis)
    texts: Texts = {}
    queries: Queries = defaultdict(dict)
    for number, body in some(list(enumerate(names)), share * len(names)):
        texts[f"package-{number}"] = names[body], body
        for synopsis in described[body]:
            if len(synopsis.split()) >= 5:
                queries[synopsis][f"package-{number}"] = 1
    return texts, queries


def pages(manual: Manual, count: float, cache: Path) -> tuple[Texts, Queries]:
    """Whole pages, and the entries of the manual's index that lead to them."""
    texts: Texts = {}
    for name in some(manual.page_names(cache), count):
        title, _, text = manual.page(name, cache).text.partition("\n")
        texts[f"{manual.name}-{name}"] = title, text.strip()
    queries: Queries = defaultdict(dict)
    for words, link in manual.entries(cache):
        id_ = f"{manual.name}-{link.partition('#')[0]}"
        if id_ in texts and any(map(str.isalpha, words)):
            queries[words][id_] = 1
    return texts, queries


def collection(folder: Path) -> tuple[Texts, Queries]:
    with (folder / "corpus.jsonl").open(encoding="utf-8") as lines:
        texts = {
            f"{folder.name}-{row['_id']}": (row["title"], row["text"])
            for row in map(json.loads, lines)
        }
    asked = read_queries(folder / "queries.jsonl")
    return texts, {
        asked[query]: {f"{folder.name}-{id_}": grade for id_, grade in judged.items()}
        for query, judged in read_qrels(folder / "qrels/test.tsv").items()
    }


def gather(data: Path, cache: Path, share: float) -> tuple[Texts, dict[str, Queries]]:
    texts, synopses = packages(cache, share)
    kinds: dict[str, Queries] = {"sentences": synopses, "keywords": {}}
    for manual, count in MANUALS.items():
        own, entries = pages(manual, share * count, cache)
        texts |= own
        kinds["keywords"] |= dict(some(list(entries.items()), QUERIES / len(MANUALS)))
    for name, count in DICTIONARIES.items():
        chosen = some(list(enumerate(dictionaries.entries(name, cache))), share * count)
        texts |= {f"{name}-{number}": ("", text) for number, text in chosen}
    for name in COLLECTIONS:
        own, kinds[name] = collection(data / name)
        texts |= own
    kinds["rare"] = rare_words((id_, " ".join(parts)) for id_, parts in texts.items())
    kinds["misspelled"] = misspelled(synopses, random.Random(0))
    # The corpus lacks this manual. A query needs some judgment to be in a set, so one has grade 0.
    foreign = (words for words, _ in POSTGRESQL.entries(cache) if any(map(str.isalpha, words)))
    kinds["foreign"] = {words: {"cranfield-1": 0} for words in foreign}
    return texts, kinds


def write_queries(out: Path, kinds: dict[str, Queries]) -> None:
    (out / "qrels").mkdir(exist_ok=True)
    lines = []
    for kind, queries in kinds.items():
        chosen = [
            (f"{kind}-query-{n}", text) for n, text in enumerate(some(list(queries), QUERIES))
        ]
        lines += [json.dumps({"_id": query, "text": text}) for query, text in chosen]
        for half, own in {"train": chosen[::2], "test": chosen[1::2]}.items():
            rows = [
                f"{query}\t{id_}\t{grade}"
                for query, text in own
                for id_, grade in queries[text].items()
            ]
            write_lines(out / "qrels" / f"{kind}-{half}.tsv", ["query-id\tcorpus-id\tscore", *rows])
    write_lines(out / "queries.jsonl", lines)


def credits(cache: Path) -> Iterator[str]:
    yield "Package descriptions: Debian 12, by the packages' maintainers, under their licences."
    for package, credit in CREDITS.items():
        licence = archive.unpacked(package, cache) / "doc" / package / "copyright"
        yield f"\n===== {credit}\nDebian's {package} {archive.version(package, cache)}\n"
        yield licence.read_text("utf-8")
    yield "===== SciFact: Wadden and others, 2020, as in BEIR (Thakur and others, 2021)"
    yield "===== Cranfield: Cyril Cleverdon and others, College of Aeronautics, Cranfield"


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cache", type=Path, default=user_cache_path("latefleet") / "debian")
    parser.add_argument(
        "--share", type=float, default=1, help="take only this part of Debian's texts"
    )
    options = parser.parse_args()
    texts, kinds = gather(options.data, options.cache, options.share)
    options.out.mkdir(parents=True, exist_ok=True)
    # Shuffled, so that every shard and every first part of the corpus is as mixed as the whole.
    rows = (
        {"_id": id_, "title": texts[id_][0], "text": texts[id_][1]}
        for id_ in some(list(texts), len(texts))
    )
    write_lines(options.out / "corpus.jsonl", map(json.dumps, rows))
    write_queries(options.out, kinds)
    write_lines(options.out / "SOURCE.txt", credits(options.cache))
    print(f"{len(texts):,} documents in {options.out}; kinds of query: {', '.join(kinds)}")


if __name__ == "__main__":
    main()
