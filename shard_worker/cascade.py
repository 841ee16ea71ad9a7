"""The cascade, said once. A back end supplies the kernels of its stages."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from latefleet.api.errors import Unavailable
from latefleet.api.results import RetrievalTrace
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan


class DeviceLost(Unavailable):
    """A back end can never search again in this process."""


class TopDocs(NamedTuple):
    """At most k documents, or a whole shortlist. Best first, ties by ordinal."""

    ordinals: list[int]
    scores: list[float]
    trace: RetrievalTrace  # all but bytes_read and latency_ms, which the shard adds
    margin: float | None = None  # as in ShardResult


class Search(Protocol):
    """Some queries on their way through the stages. Each stage leaves its output in here."""

    def probe(self) -> None:
        """Each query vector opens its nearest cells."""

    def gather(self) -> None:
        """The documents with a vector in any opened cell become candidates."""

    def prune(self) -> None:
        """Estimates from centroid scores which candidates can reach the top k."""

    def select(self) -> None:
        """Takes the best survivors, within the vector budget."""

    def select_all(self) -> None:
        """Takes every document."""

    def rescore(self) -> None:
        """Float32 MaxSim over all stored vectors of the selected documents."""

    def end_stage(self, stage: str) -> None:
        """Books the time since the last lap to `stage`."""

    def top_docs(self) -> list[TopDocs]:
        """One for each query."""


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

        `allowed` is bool [documents], by row. The others are never candidates.
        """

    def rescore(self, query: np.ndarray, ordinals: list[int], plan: Plan) -> TopDocs:
        """Scores these distinct documents alone. The plan is an exhaustive one."""

    def extended(self, whole: DocumentMap, added: DocumentMap) -> "Backend":
        """One for `whole`, which is this one's document map joined with `added`."""
