"""The cascade of search stages. A back end (CPU or GPU) supplies each stage's kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from latefleet.api.errors import Unavailable
from latefleet.api.results import RetrievalTrace
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan


class DeviceLost(Unavailable):
    """The GPU has failed, and cannot be used again until the process restarts."""


class TopDocs(NamedTuple):
    """A query's best k documents, or its whole shortlist. Best first, with ties by ordinal."""

    ordinals: list[int]
    scores: list[float]
    trace: RetrievalTrace  # all but bytes_read and latency_ms, which the shard adds
    margin: float | None = None  # as in ShardResult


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

    def end_stage(self, stage: str) -> None:
        """Records the time since the previous stage ended, under the name `stage`."""

    def top_docs(self) -> list[TopDocs]:
        """The results, one for each query."""


def cascade(search: Search, plan: Plan) -> None:
    if plan.exhaustive:
        search.select_all()
    else:
        search.probe()
        search.end_stage("centroid_probe")
        search.gather()
        search.end_stage("gather_token_hits")
        search.prune()
        search.end_stage("centroid_prune")
        search.select()
    search.end_stage("select_ndocs")
    if not plan.shortlist:
        search.rescore()
        search.end_stage("rescore")


class Backend(Protocol):
    def search(
        self, queries: Sequence[np.ndarray], plan: Plan, allowed: np.ndarray | None = None
    ) -> list[TopDocs]:
        """Runs `cascade` on float32 [tokens, dim] queries. Safe to call from many threads.

        `allowed` is bool [documents], by row. Only those documents can become candidates.
        """

    def rescore(self, query: np.ndarray, ordinals: list[int], plan: Plan) -> TopDocs:
        """Scores only these documents, which must be distinct. `plan` must be exhaustive."""

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "Backend":
        """A back end for `whole`: this one's documents, followed by the new ones in `added`."""
