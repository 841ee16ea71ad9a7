"""Finds the stage at which the cascade drops a document, by searching again with other plans.

It uses only the back end's public methods, so ordinary searches pay nothing for it.
"""

import numpy as np

from latefleet.api.explanations import PROBE, PRUNE, SELECT
from latefleet.api.traces import COLUMN
from latefleet.index.derived import bitsets
from shard_worker.cascade import Backend
from shard_worker.documents.document_map import DocumentMap
from shard_worker.plan import Plan, deeper

_CELLS = COLUMN["cells_probed"]


def last_stage(
    backend: Backend,
    document_map: DocumentMap,
    query: np.ndarray,
    plan: Plan,
    allowed: np.ndarray | None,
    row: int,
) -> str:
    """The last of the probe, the prune and the select that the row enters.

    The row must be in the true top k, because a GPU back end returns only k documents.
    """
    if plan.exhaustive:
        return SELECT
    if plan.may_deepen:
        plans = plan, plan._replace(may_deepen=False)
        final, first = (backend.search((query,), each, allowed).traces[0, _CELLS] for each in plans)
        rows = document_map.rows if allowed is None else bitsets.count(allowed)
        plan = plans[1] if final == first else deeper(plan, rows)
    most = plan.max_pruned + plan.outliers
    all_survivors = plan._replace(min_ndocs=most, max_ndocs=most, max_vectors=document_map.vectors)
    if row in backend.search((query,), all_survivors, allowed).rows:
        return SELECT
    alone = bitsets.of(np.array([row]), document_map.rows)
    [trace] = backend.search((query,), plan, alone).traces
    return PRUNE if trace[COLUMN["candidate_docs"]] else PROBE
