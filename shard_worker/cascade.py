"""The cascade of search stages. A back end (CPU or GPU) supplies each stage's kernels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from latefleet.api.errors import Unavailable
from latefleet.api.traces import COLUMN, LATENCY, empty_traces
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan

# The stages' columns in a trace.
PROBE, GATHER = COLUMN["centroid_probe"], COLUMN["gather_token_hits"]
PRUNE, SELECT, RESCORE = COLUMN["centroid_prune"], COLUMN["select_ndocs"], COLUMN["rescore"]
_NOT_SUMMED = [COLUMN["query_tokens"], COLUMN["budget_reached"]]


class DeviceLost(Unavailable):
    """The GPU has failed, and cannot be used again until the process restarts."""


class TopDocs(NamedTuple):
    """For each query of a batch, its best k rows or its whole shortlist, best first.

    The columns are those of `ShardResults`, with rows in place of ids.
    """

    offsets: np.ndarray
    rows: np.ndarray
    scores: np.ndarray
    margins: np.ndarray
    traces: np.ndarray  # all but bytes_read, which the shard adds

    @classmethod
    def counted(cls, counts: np.ndarray, *columns: np.ndarray) -> "TopDocs":
        """Takes the number of each query's hits in place of the offsets."""
        offsets = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=offsets[1:])
        return cls(offsets, *columns)

    @classmethod
    def unscored(cls, rows: np.ndarray) -> "TopDocs":
        """As one query's hits."""
        hits = rows.astype(np.int64), np.zeros(len(rows))
        return cls(np.array([0, len(rows)]), *hits, np.full(1, -1.0), empty_traces(1))

    @classmethod
    def joined(cls, batches: Sequence["TopDocs"]) -> "TopDocs":
        if len(batches) == 1:
            return batches[0]
        columns = zip(*((each.counts, *each[1:]) for each in batches), strict=True)
        return cls.counted(*map(np.concatenate, columns))

    @property
    def counts(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def owners(self) -> np.ndarray:
        """Each hit's query."""
        return np.arange(len(self.margins)).repeat(self.counts)

    def with_fewer(self, hits: int) -> list[int]:
        """The queries that have fewer hits."""
        bounds = enumerate(pairwise(self.offsets.tolist()))
        return [at for at, (start, stop) in bounds if stop - start < hits]

    def part(self, start: int, stop: int) -> "TopDocs":
        """A view of some consecutive queries."""
        offsets, queries = self.offsets[start : stop + 1], slice(start, stop)
        hits = slice(offsets[0], offsets[-1])
        columns = self.rows[hits], self.scores[hits], self.margins[queries], self.traces[queries]
        return TopDocs(offsets - offsets[0], *columns)

    def split(self) -> list["TopDocs"]:
        """A batch of one for each query."""
        return [self.part(at, at + 1) for at in range(len(self.margins))]

    def take(self, queries: np.ndarray) -> "TopDocs":
        counts = self.counts[queries]
        hits = (self.offsets[queries + 1] - counts.cumsum()).repeat(counts) + np.arange(
            counts.sum()
        )
        columns = self.rows[hits], self.scores[hits], self.margins[queries], self.traces[queries]
        return TopDocs.counted(counts, *columns)

    def where(self, is_kept: np.ndarray) -> "TopDocs":
        """Takes a bool for each hit."""
        [kept] = is_kept.nonzero()
        return TopDocs(
            kept.searchsorted(self.offsets), self.rows[kept], self.scores[kept], *self[3:]
        )

    def first(self, k: int) -> "TopDocs":
        return self.where(np.arange(len(self.rows)) < (self.offsets[:-1] + k).repeat(self.counts))

    def replaced(self, queries: list[int] | np.ndarray, again: "TopDocs") -> "TopDocs":
        """With `again` for those queries. Their traces have its counts, and the time of both."""
        order = np.arange(len(self.margins))
        order[queries] = len(order) + np.arange(len(queries))
        both = TopDocs.joined([self, again]).take(order)
        both.traces[queries, LATENCY:] += self.traces[queries, LATENCY:]
        return both

    def merged(self, other: "TopDocs", document_map: DocumentMap) -> "TopDocs":
        """Each query's exact hits from two searches, and the work of both."""
        rows, scores = (np.concatenate(pair) for pair in zip(self[1:3], other[1:3], strict=True))
        # Complex numbers sort by their real parts first, and a stable sort merges sorted runs.
        keys = np.empty(len(rows), np.complex128)
        keys.real, keys.imag = np.concatenate([self.owners, other.owners]), -scores
        order = keys.argsort(kind="stable")
        keys, rows = keys[order], rows[order]
        if len(equal := (keys[1:] == keys[:-1]).nonzero()[0]):
            tied = np.union1d(equal, equal + 1)
            columns = keys.searchsorted(keys[tied]).tolist(), document_map.ids(rows[tied])
            rows[tied] = [
                row for *_, row in sorted(zip(*columns, rows[tied].tolist(), strict=True))
            ]
        traces = self.traces + other.traces
        traces[:, _NOT_SUMMED] = np.maximum(self.traces, other.traces)[:, _NOT_SUMMED]
        return TopDocs(self.offsets + other.offsets, rows, scores[order], self.margins, traces)


class Search(Protocol):
    """The state of a query, or a batch of them. Each stage stores its output for the next."""

    def probe(self) -> None:
        """Each query vector opens its nearest cells."""

    def gather(self) -> None:
        """The documents with a vector in any opened cell become candidates."""

    def prune(self) -> None:
        """Estimates from centroid scores which candidates can reach the top k."""

    def select(self) -> None:
        """Takes the best of the prune's survivors, up to `max_vectors` vectors in all."""

    def select_all(self) -> None:
        """Takes every document."""

    def rescore(self) -> None:
        """Float32 MaxSim over all stored vectors of the selected documents."""

    def end_stage(self, stage: int) -> None:
        """Records the time since the previous stage ended."""


class Route(Protocol):
    """What decides which stages run: a plan, or the shape of a GPU's batch."""

    @property
    def exhaustive(self) -> bool: ...

    @property
    def shortlist(self) -> bool: ...


def cascade(search: Search, plan: Route) -> None:
    """The GPU back end calls this as it is. The CPU back end compiles it into a kernel."""
    if plan.exhaustive:
        search.select_all()
    else:
        search.probe()
        search.end_stage(PROBE)
        search.gather()
        search.end_stage(GATHER)
        search.prune()
        search.end_stage(PRUNE)
        search.select()
    search.end_stage(SELECT)
    if not plan.shortlist:
        search.rescore()
        search.end_stage(RESCORE)


class Backend(Protocol):
    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> TopDocs:
        """Runs `cascade` on float32 [tokens, dim] queries. Safe to call from many threads.

        `allowed` is a bitset of rows. Only those can become candidates.
        """

    def rescore(
        self, queries: Sequence[np.ndarray], rows: Sequence[np.ndarray], plan: Plan
    ) -> TopDocs:
        """Scores each query's own rows, which must be distinct. `plan` must be exhaustive."""

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "Backend":
        """A back end for `whole`: this one's documents, followed by the new ones in `added`."""
