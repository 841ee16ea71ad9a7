"""The cascade of search stages. A back end (CPU or GPU) supplies each stage's kernels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from latefleet.api.errors import Unavailable
from latefleet.api.traces import COLUMN, empty_traces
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
    def of(cls, rows: np.ndarray, scores: np.ndarray, trace: np.ndarray) -> "TopDocs":
        """One query's exact scores."""
        return cls(np.array([0, len(rows)]), rows, scores, np.full(1, -1.0), trace[None])

    @classmethod
    def unscored(cls, rows: Sequence[int] | np.ndarray) -> "TopDocs":
        return cls.of(np.array(rows, np.int64), np.zeros(len(rows)), empty_traces())

    @classmethod
    def joined(cls, batches: Sequence["TopDocs"]) -> "TopDocs":
        if len(batches) == 1:
            return batches[0]
        offsets, *columns = zip(*batches, strict=True)
        counts = np.concatenate([[0], *(each[1:] - each[:-1] for each in offsets)])
        return cls(counts.cumsum(), *map(np.concatenate, columns))

    def split(self) -> list["TopDocs"]:
        """A batch of one for each query. They are views of this one."""
        _, rows, scores, margins, traces = self
        parts = zip(pairwise(self.offsets.tolist()), margins[:, None], traces[:, None], strict=True)
        return [
            TopDocs(np.array([0, stop - start]), rows[start:stop], scores[start:stop], *own)
            for (start, stop), *own in parts
        ]

    def at(self, places: slice | list[int]) -> "TopDocs":
        """Some of one query's exact hits."""
        return TopDocs.of(self.rows[places], self.scores[places], self.traces[0])

    def merged(self, other: "TopDocs", document_map: DocumentMap) -> "TopDocs":
        """One query's exact hits from two searches, and the work of both."""
        rows, scores = np.append(self.rows, other.rows), np.append(self.scores, other.scores)
        keys = list(zip((-scores).tolist(), document_map.ids(rows), rows.tolist(), strict=True))
        trace = self.traces[0] + other.traces[0]
        trace[_NOT_SUMMED] = np.maximum(self.traces, other.traces)[0, _NOT_SUMMED]
        return TopDocs.of(rows, scores, trace).at(sorted(range(len(keys)), key=keys.__getitem__))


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


def cascade(search: Search, plan: Plan) -> None:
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
