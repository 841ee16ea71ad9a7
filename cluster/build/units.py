"""Cuts a corpus into units: runs of documents that one task encodes or compresses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from cluster.build.corpus import Corpus, InputDigests, Survey
from latefleet.index.segment import pack_documents
from latefleet.index.writer import SegmentCutter
from latefleet.results import Document

# The least and most vectors in a unit. Between them a corpus gets about UNITS_WANTED, so that
# workers finish together. A core encodes the most text in about 15 seconds.
TEXT_UNIT_VECTORS = (2**9, 2**13)
GIVEN_UNIT_VECTORS = (2**15, 2**19)
UNITS_WANTED = 32
MAX_UNIT_CHARACTERS = 2**24
_CHARACTERS_PER_VECTOR = 5


@dataclass(frozen=True, slots=True)
class Unit:
    number: int
    segment: int
    documents: int
    vectors: int
    folder: int  # which vectors folder holds its rows; 0 for text
    first_row: int  # in that folder


def cut_units(
    corpus: Corpus, survey: Survey, count_vectors: Callable[[str], int] | None
) -> Iterator[tuple[Unit, dict[str, np.ndarray]]]:
    """Each unit with its packed documents. The cuts depend on the corpus alone, not on workers."""
    if count_vectors is None:
        total, limits = sum(len(each.vectors) for each in corpus.folders), GIVEN_UNIT_VECTORS
    else:
        total, limits = survey.characters // _CHARACTERS_PER_VECTOR, TEXT_UNIT_VECTORS
    max_vectors = int(np.clip(total // UNITS_WANTED, *limits))
    given = chain.from_iterable(
        ((number, int(length)) for length in np.diff(folder.offsets))
        for number, folder in enumerate(corpus.folders)
    )
    cutter, digests = SegmentCutter(), InputDigests()
    documents: list[Document] = []
    lengths: list[int] = []
    number = segment = folder = first_row = vectors = characters = 0

    def finished() -> tuple[Unit, dict[str, np.ndarray]]:
        unit = Unit(number, segment, len(documents), vectors, folder, first_row)
        return unit, pack_documents(documents, lengths)

    for row in corpus.rows():
        digests.add(row)
        text = row.document.text
        its_folder, length = (0, count_vectors(text)) if count_vectors else next(given, (0, 0))
        its_segment = cutter.place(length)
        is_full = vectors + length > max_vectors or characters > MAX_UNIT_CHARACTERS
        if documents and (is_full or (its_segment, its_folder) != (segment, folder)):
            yield finished()
            first_row = first_row + vectors if its_folder == folder else 0
            number, documents, lengths, vectors, characters = number + 1, [], [], 0, 0
        segment, folder = its_segment, its_folder
        documents.append(row.document)
        lengths.append(length)
        vectors += length
        characters += len(text) + len(str(row.document.metadata))
    corpus.check_unchanged(survey, digests)
    yield finished()
