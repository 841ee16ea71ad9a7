"""The plan that every step of a build receives, and how a worker loads or encodes a unit.

The codec and the encoder are imported inside the steps. That keeps the driver's memory small, and a
build from vectors never loads the encoder.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import groupby, pairwise

import numpy as np

from cluster.build.resume.record import GROUPS
from cluster.build.resume.workfolder import WorkFolder
from cluster.build.scan.batches import (
    batch_file,
    lengths_file,
    pooled_lengths,
    texts_to_encode,
    vectors_file,
)
from cluster.build.scan.corpus import GivenVectors
from cluster.build.units import Unit
from latefleet.api.errors import InvalidArgument
from latefleet.codec.pooling import pool_vectors
from latefleet.encoder.cache import EncoderCache
from latefleet.index.building import IndexSettings, keeps_raw
from latefleet.index.segment import RAGGED
from latefleet.storage.groups import ZarrGroup

BLOCK_BYTES = 2**23
SAVE_EVERY_TOKENS = 2**14  # a longer unit is saved in parts this size: 7 seconds on a core


@dataclass(frozen=True, slots=True)
class BuildPlan:
    work: WorkFolder
    settings: IndexSettings
    dim: int
    vectors: int
    given: GivenVectors | None  # None if the batches hold the text or the vectors
    encodes: bool
    keeps_given: bool  # whether the batches' vectors stay uncompressed too, as an upsert's do
    has_text: bool
    device: str  # cpu for the CPU kernels; any other is a device of torch
    encoder_threads: int

    def record_group(self, name: str, group: ZarrGroup) -> None:
        """Notes that a codebook or segment has been written into the index."""
        self.work.save_json(group_file(name), asdict(group))


def group_file(name: str) -> str:
    return f"{GROUPS}/{name}.json"


def recorded_group(work: WorkFolder, name: str) -> ZarrGroup:
    return ZarrGroup.from_json(work.load_json(group_file(name)))


def unit_documents(plan: BuildPlan, unit: Unit) -> dict[str, np.ndarray]:
    """A unit's columns apart from its vectors. Offsets need not start at 0."""
    counted = _loaded(plan.work, lengths_file(unit.batch))
    batch = counted | _loaded(plan.work, batch_file(unit.batch))
    start, stop = unit.first_document, unit.first_document + unit.documents
    columns = {}
    for offsets in RAGGED.keys() & batch.keys():
        bounds = columns[offsets] = batch[offsets][start : stop + 1]
        columns |= {name: batch[name][bounds[0] : bounds[-1]] for name in RAGGED[offsets]}
    vectors = pooled_lengths(counted, plan.settings.pool)[start:stop]
    ends = np.cumulative_sum(vectors, dtype=np.int64, include_initial=True)
    columns |= {"offsets": ends, "raw_offsets": ends, "given": batch["given"][start:stop]}
    if plan.keeps_given and not keeps_raw(plan.vectors):
        columns["raw_offsets"], columns["raw"] = _given_rows(plan, unit)
    return columns


def _given_rows(plan: BuildPlan, unit: Unit) -> tuple[np.ndarray, np.ndarray]:
    """The vectors that came in a unit's rows, after their offsets."""
    offsets = _loaded(plan.work, batch_file(unit.batch))["given_offsets"]
    bounds = offsets[unit.first_document :][: unit.documents + 1]
    if bounds[0] == bounds[-1]:
        return bounds, np.empty((0, plan.dim), np.float16)
    return bounds, np.array(plan.work.rows(vectors_file(unit.batch))[bounds[0] : bounds[-1]])


def _unit_lengths(plan: BuildPlan, unit: Unit) -> np.ndarray:
    """How many vectors each of the unit's documents has before pooling."""
    lengths = _loaded(plan.work, lengths_file(unit.batch))["lengths"]
    return lengths[unit.first_document :][: unit.documents]


def keep_encoded(plan: BuildPlan, unit: Unit) -> None:
    if not plan.work.has(unit.encoded_file):
        plan.work.save(unit.encoded_file, {"vectors": _encode(plan, unit)})


def blocks(plan: BuildPlan, unit: Unit, checked: bool = False) -> Iterator[tuple[int, np.ndarray]]:
    """Yields a unit's pooled vectors in blocks, each with its offset in the unit."""
    if plan.given is None:
        is_saved = plan.work.has(unit.encoded_file)
        block = plan.work.load(unit.encoded_file)["vectors"] if is_saved else _encode(plan, unit)
        yield 0, _checked(block, 0, "the model") if checked else block
        return
    step, pool = max(1, BLOCK_BYTES // (2 * plan.dim)), plan.settings.pool
    if pool == 1:
        cuts = np.array([*range(0, unit.rows, step), unit.rows])
    else:  # pooling needs whole documents, so blocks end between them
        ends = np.cumulative_sum(_unit_lengths(plan, unit), include_initial=True)
        cuts = np.unique([*ends[np.searchsorted(ends, range(0, unit.rows, step))], unit.rows])
    ranges = [slice(*bounds) for bounds in pairwise((unit.first_row + cuts).tolist())]
    place = 0
    for number, block in enumerate(plan.given.read(unit.part, ranges)):
        start, stop = cuts[number : number + 2]
        if checked:
            _checked(block, unit.first_row + start, plan.given.label(unit.part))
        if pool > 1:
            documents = np.split(block, ends[(start < ends) & (ends < stop)] - start)
            block = np.concatenate([pool_vectors(each, pool) for each in documents])
        yield place, block
        place += len(block)


def _checked(block: np.ndarray, first_row: int, source: object) -> np.ndarray:
    from latefleet.codec.codebook import check_unit_vectors

    try:
        check_unit_vectors(block, first_row)
    except InvalidArgument as error:
        raise InvalidArgument(f"{source}: {error}") from None
    return block


def _encode(plan: BuildPlan, unit: Unit) -> np.ndarray:
    """The unit's pooled vectors: those that its rows gave, and those of the other rows' text."""
    bounds, given = _given_rows(plan, unit)
    if len(given) == unit.vectors:
        return given
    own = np.split(given, bounds[1:-1] - bounds[0])
    # Sampled units are saved as float16. The rest are rounded too, so all get the same codes.
    pairs = zip(own, _encode_texts(plan, unit), strict=True)
    joined = np.concatenate([vectors for pair in pairs for vectors in pair], dtype=np.float16)
    assert len(joined) == unit.vectors, "miscounted vectors"
    return joined


def _encode_texts(plan: BuildPlan, unit: Unit) -> list[np.ndarray]:
    from latefleet.encoder.passages import EncodedDocument

    assert plan.settings.encoder is not None
    encoder = _encoders(plan.encoder_threads)(plan.settings.encoder, plan.device)
    batch, start = _loaded(plan.work, batch_file(unit.batch)), unit.first_document
    texts = texts_to_encode(batch, start, start + unit.documents)
    split = [encoder.tokenizer.split(text, plan.settings.truncate) for text in texts]
    windows = [window for document in split for window in document.windows]
    parts = iter(np.cumsum([len(window.ids) for window in windows]) // SAVE_EVERY_TOKENS)
    *runs, last = (list(run) for _, run in groupby(windows, lambda _: next(parts)))
    encoded = []
    for number, run in enumerate(runs):
        if not plan.work.has(file := f"{unit.partial_folder}/{number}.npz"):
            plan.work.save(file, {"vectors": np.concatenate(encoder.encode_windows(run))})
        encoded.append(plan.work.load(file)["vectors"])
    rows = np.concatenate([*encoded, *encoder.encode_windows(last)])
    documents = np.split(rows, np.cumsum([document.count() for document in split])[:-1])
    return [
        EncodedDocument(vectors, each.passages).pooled(plan.settings.pool).vectors
        for vectors, each in zip(documents, split, strict=True)
    ]


@lru_cache(maxsize=4)
def _loaded(work: WorkFolder, file: str) -> dict[str, np.ndarray]:
    """Cached, because neighbouring units come from the same batch."""
    return work.load(file)


@lru_cache(maxsize=1)
def _encoders(threads: int) -> EncoderCache:
    return EncoderCache(threads=threads)


def forget_loaded() -> None:
    _loaded.cache_clear()
    _encoders.cache_clear()
