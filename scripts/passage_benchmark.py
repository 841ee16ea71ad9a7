"""Measures how well whole pages of real manuals are ranked, and chooses the size of a passage.

    pip install bm25s PyStemmer lxml
    python scripts/passage_benchmark.py CACHE_FOLDER

It needs Debian 12's apt. The pages are a random sample of the Python and PostgreSQL manuals, and
the queries are entries of their indexes. Scores are exact MaxSim over uncompressed vectors.
"""

import argparse
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import bm25s
import numpy as np
import Stemmer
import xxhash
from corpora.manuals import POSTGRESQL, PYTHON, Manual, Page
from scipy.stats import spearmanr

from latefleet.encoder.checkpoint import resolve
from latefleet.encoder.encoder import Encoder
from latefleet.encoder.passages import SIZES, PassageSizes
from latefleet.encoder.tokenization import Tokenizer, Window

QUERIES_A_PAGE = 12  # at most, so that a few pages with hundreds of entries do not decide
ANSWER_CHARACTERS = 200  # at least, because a link may lead to a bare anchor or a signature
SHORT_PAGE = 4000  # characters; two passages of the largest size
PENALTIES = (0.25, 0.5, 0.75, 1)  # taken off a score, times the logarithm of the page's passages
Span = tuple[int, int]


@dataclass(frozen=True)
class Query:
    text: str
    answers: dict[int, list[Span]]  # for each right page, the places that the index links to


@dataclass(frozen=True)
class Scores:
    pages: np.ndarray  # [queries, pages]
    spans: np.ndarray | None = None  # [queries, pages, 2]: each page's best passage


def sample(manual: Manual, options: argparse.Namespace, pages: list[Page]) -> list[Query]:
    """Adds random pages of the manual to `pages`, and returns queries for them."""
    rng, cache = random.Random(0), options.cache / "debian"
    names, numbers, left = manual.page_names(cache), {}, options.characters
    for name in rng.sample(names, len(names)):
        if left <= 0:
            break
        if 0 < len((page := manual.page(name, cache)).text) <= options.longest:
            numbers[name], left = len(pages), left - len(page.text)
            pages.append(page)
    answers: dict[str, dict[int, list[Span]]] = defaultdict(lambda: defaultdict(list))
    for words, link in manual.entries(cache):
        name, _, anchor = link.partition("#")
        if name in numbers and any(map(str.isalpha, words)):
            length = len(pages[numbers[name]].text)
            start, end = pages[numbers[name]].anchors.get(anchor, (0, length))
            end = min(length, max(end, start + ANSWER_CHARACTERS))
            answers[words][numbers[name]].append((start, end))
    by_page = defaultdict(list)
    for words, right in answers.items():
        by_page[min(right)].append(Query(words, right))
    return [q for own in by_page.values() for q in rng.sample(own, min(len(own), QUERIES_A_PAGE))]


def encode(encoder: Encoder, windows: list[Window], cache: Path) -> list[np.ndarray]:
    digest = xxhash.xxh3_128_hexdigest(b"".join(window.ids.tobytes() for window in windows))
    if not (path := cache / "vectors" / f"{digest}.npz").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name("partial.npz")
        np.savez(partial, *(each.astype(np.float16) for each in encoder.encode_windows(windows)))
        partial.rename(path)
    return [vectors.astype(np.float32) for vectors in np.load(path).values()]


def maxsim(
    encoder: Encoder,
    sizes: PassageSizes | None,
    pages: list[Page],
    queries: list[Query],
    cache: Path,
) -> Scores:
    """With no `sizes`, a page is one bag of vectors."""
    encoded = encode(encoder, [encoder.tokenizer.query(query.text) for query in queries], cache)
    rows, firsts = np.concatenate(encoded), np.cumsum([0, *map(len, encoded[:-1])])
    tokenizer = Tokenizer(encoder.spec, sizes=sizes or SIZES)
    scores, spans, vectors = [], [], 0
    for page in pages:
        windows, table = (
            tokenizer.split(page.text) if sizes else (tokenizer.stored_windows(page.text), [])
        )
        vectors += sum(window.kept.sum() for window in windows)
        maxima = np.array([(rows @ each.T).max(axis=1) for each in encode(encoder, windows, cache)])
        if not len(table):
            maxima, table = maxima.max(axis=0, keepdims=True), np.array([[0, 0, len(page.text)]])
        own = np.add.reduceat(maxima, firsts, axis=1)  # [passages, queries]
        scores.append(own.max(axis=0))
        spans.append(table[own.argmax(axis=0), 1:])
    print(f"{vectors:,} vectors with {sizes or 'one bag'}", flush=True)
    return Scores(np.stack(scores, axis=1), np.stack(spans, axis=1) if sizes else None)


def bm25(pages: list[Page], queries: list[Query]) -> Scores:
    """With the library's defaults, English stop words and stemming."""
    options = {"stemmer": Stemmer.Stemmer("english"), "return_ids": False, "show_progress": False}
    index = bm25s.BM25()
    index.index(bm25s.tokenize([page.text for page in pages], **options), show_progress=False)
    words = bm25s.tokenize([query.text for query in queries], **options)
    nothing = np.zeros(len(pages))
    return Scores(np.array([index.get_scores(each) if each else nothing for each in words]))


def holds(passage: np.ndarray, answer: Span) -> bool:
    """Whether the two share at least half of the shorter."""
    shared = min(passage[1], answer[1]) - max(passage[0], answer[0])
    return bool(2 * shared >= min(passage[1] - passage[0], answer[1] - answer[0]))


def right_pages(pages: list[Page], queries: list[Query]) -> np.ndarray:
    """bool [queries, pages]"""
    return np.array([[n in query.answers for n in range(len(pages))] for query in queries])


def by_length(pages: list[Page], counted: np.ndarray, chances: np.ndarray | int) -> list[str]:
    """How `counted` [queries, pages] follows length, and the highest rate of any page."""
    lengths, counts = [len(page.text) for page in pages], counted.sum(axis=0)
    quarters = np.array_split(counts[np.argsort(lengths)], 4)
    shares = ", ".join(f"{each.sum() / counts.sum():.0%}" for each in quarters)
    rates = counts / chances
    return [shares, f"{spearmanr(lengths, rates).statistic:.2f}", f"{rates.max():.0%}"]


def measure(
    scores: Scores, pages: list[Page], queries: list[Query], half: slice
) -> tuple[np.ndarray, str]:
    """Each query's reciprocal rank, and the cells of the table that follow MRR@10."""
    lengths = np.array([len(page.text) for page in pages])
    right = right_pages(pages, queries[half])
    ranks = np.argsort(np.argsort(-scores.pages[half], kind="stable")) + 1
    best = np.where(right, ranks, len(pages)).min(axis=1)
    reciprocal = np.where(best <= 10, 1 / best, 0)
    is_long = ~right[:, lengths <= np.percentile(lengths, 75)].any(axis=1)
    cells = [f"{reciprocal[~is_long].mean():.3f}, {reciprocal[is_long].mean():.3f}"]
    cells += by_length(pages, (ranks <= 3) & ~right, (~right).sum(axis=0))
    if scores.spans is not None:
        # Any passage would do for a short page, or for a link to most of a page.
        held = [
            any(holds(spans[n], answer) for answer in answers)
            for query, spans in zip(queries[half], scores.spans[half], strict=True)
            for n, answers in query.answers.items()
            if lengths[n] > max(SHORT_PAGE, 2 * np.ptp(answers, axis=1).sum())
        ]
        cells.append(f"{np.mean(held):.0%} of {len(held)}")
    return reciprocal, " | ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cache", type=Path)
    parser.add_argument("--characters", type=int, default=550_000, help="to take of each manual")
    parser.add_argument("--longest", type=int, default=60_000, help="characters in a page")
    parser.add_argument(
        "--sizes",
        nargs="+",
        default=["256", "128", "512", "256+64"],
        help="each PASSAGE or PASSAGE+OVERLAP, in tokens",
    )
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    pages: list[Page] = []
    queries = [query for manual in (PYTHON, POSTGRESQL) for query in sample(manual, options, pages)]
    words = np.percentile([len(page.text.split()) for page in pages], [0, 25, 50, 75, 100])
    print(
        f"{len(queries)} queries; {len(pages)} pages; quartiles of words: {words.round()}",
        flush=True,
    )

    encoder = Encoder(resolve(), threads=options.threads)
    systems = {
        "bm25s": bm25(pages, queries),
        "one bag": maxsim(encoder, None, pages, queries, options.cache),
    }
    for name in options.sizes:
        passage, _, overlap = name.partition("+")
        sizes = PassageSizes(SIZES.whole, int(passage), int(overlap or 0))
        systems[f"passages of {name}"] = best = maxsim(
            encoder, sizes, pages, queries, options.cache
        )
        if sizes == SIZES:
            counts = [max(1, len(encoder.tokenizer.split(page.text).windows)) for page in pages]
            for penalty in PENALTIES:
                lowered = best.pages - penalty * np.log(counts)
                systems[f"{name}, less {penalty} ln(passages)"] = replace(best, pages=lowered)
    report(systems, pages, queries)


def report(systems: dict[str, Scores], pages: list[Page], queries: list[Query]) -> None:
    for title, half in {"To tune": slice(0, None, 2), "To report": slice(1, None, 2)}.items():
        print(
            f"\n| {title} | MRR@10 | Minus one bag's (95%) | Minus bm25s's (95%) | MRR@10 of "
            "answers in shorter pages, and in the longest quarter | Wrong in the top 3: each "
            "quarter's share, by length | Rank correlation with length | Worst page | "
            "Passage holds the answer |"
        )
        measured = {name: measure(each, pages, queries, half) for name, each in systems.items()}
        for name, (ranks, cells) in measured.items():
            gains = [ranks - measured[other][0] for other in ("one bag", "bm25s")]
            shown = [
                f"{each.mean():+.3f} ± {1.96 * each.std() / len(each) ** 0.5:.3f}" for each in gains
            ]
            print(f"| {name} | {ranks.mean():.3f} | {' | '.join(shown)} | {cells} |")
        right = right_pages(pages, queries[half])
        shares, correlation, _ = by_length(pages, right, len(right))
        print(f"| the right pages | | | | | {shares} | {correlation} |")


if __name__ == "__main__":
    main()
